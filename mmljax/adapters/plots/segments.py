"""The plot of a segmentation: the series, its segments, and beneath them the probability of a change."""

from itertools import pairwise

import numpy as np
import pandas as pd

from mmljax.adapters.plots.canvas import (
    DATA,
    INK,
    MAX_ROWS,
    axes,
    finish,
    name_ticks,
    next_colour,
    sample_note,
    short,
    thinned,
)
from mmljax.adapters.reports.page import counted
from mmljax.host.data.labels import ranked
from mmljax.host.presentation import Axes, plot_of
from mmljax.searches.segments.segmentation import Segmentation

# A probability of 1 takes this share of the axes' height.
STRIP = 0.2
# More of a table's columns than this would hide each other.
MAX_COLUMNS = 6


def _times(index: pd.Index) -> tuple[np.ndarray, str]:
    """Where to draw the rows, and the axis' name. An index serves if it is of rising numbers or dates."""
    times = index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index
    if times.dtype.kind in "iufM" and times.is_monotonic_increasing and times.is_unique:
        times = times.tz_localize(None) if isinstance(times, pd.DatetimeIndex) else times
        return times.to_numpy(), "" if index.name is None else short(index.name)
    return np.arange(len(index)), "position"


def _values(column: pd.Series) -> tuple[np.ndarray, list | None]:
    """The heights of its points, and the labels for which they stand if they are not numbers."""
    if pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column):
        return column.to_numpy(float, na_value=np.nan), None
    places, labels = ranked(column, "`y`")
    return np.where(places < 0, np.nan, places), labels


def _draw_series(ax: Axes, result: Segmentation, times: np.ndarray) -> str:
    """Returns the name of the vertical axis."""
    table = result.series.shown
    rows = thinned(len(times))
    if table.shape[1] == 1:
        values, labels = _values(table.iloc[:, 0])
        ax.plot(times[rows], values[rows], ".", color=DATA, markersize=3)
        if result.outliers:
            ax.plot(times[result.outliers], values[result.outliers], "x", color=INK, label="outlier")
        if labels is not None and len(labels) <= MAX_ROWS:
            name_ticks(ax.yaxis, labels)
        return short(table.columns[0]) + sample_note(len(times))
    shown = table.iloc[:, :MAX_COLUMNS]
    for place, (_, column) in enumerate(shown.items()):
        values = _values(column)[0]
        heights = (values - np.nanmin(values)) / (np.nanmax(values) - np.nanmin(values) or 1)
        ax.plot(times[rows], place + 0.8 * (heights[rows] - 0.5), ".", color=DATA, markersize=3)
    name_ticks(ax.yaxis, list(shown.columns))
    return "each column, over its range" + sample_note(len(times))


@plot_of.register
def of_segmentation(result: Segmentation, ax: Axes | None) -> Axes:
    ax = axes(ax)
    times, name = _times(result.series.index)
    vertical = _draw_series(ax, result, times)
    colour = next_colour(ax)
    for start, stop in pairwise([0, *result.changes, len(times)]):
        rows = start + np.flatnonzero(np.isfinite(result.levels[start:stop]))
        ax.plot(times[rows], result.levels[rows], color=colour)
    if times.dtype.kind == "M":
        from matplotlib.dates import ConciseDateFormatter

        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
    ticks = ax.get_yticks()
    low, high = ax.get_ylim()
    ax.set_yticks(ticks[(low <= ticks) & (ticks <= high)])
    ax.set_ylim(high - (high - low) / (1 - STRIP), high)
    across = ax.get_xaxis_transform()
    ax.vlines(times[result.changes], STRIP, 1, transform=across, color=colour, linestyle=":", linewidth=1)
    ax.plot(times, STRIP * result.probabilities, transform=across, color=colour, drawstyle="steps-mid")
    ax.plot([0, 1], [STRIP, STRIP], transform=ax.transAxes, color=INK, linewidth=0.8)
    words = "probability of a change, from 0 to 1"
    ax.text(0.99, STRIP - 0.01, words, transform=ax.transAxes, ha="right", va="top", fontsize="small")
    found = counted(len(result.changes), "change") if result.changes else "No change"
    return finish(ax, f"{found}: {result.kind}", name, vertical)
