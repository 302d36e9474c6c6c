"""The rows of a fit as points, with marks for what points alone do not show."""

import numpy as np

from mmljax.adapters.plots import canvas
from mmljax.adapters.plots.canvas import DATA, INK, Style, sample_note, thinned
from mmljax.adapters.plots.subjects import PlotSubject, weighted_quantiles
from mmljax.adapters.reports.page import counted
from mmljax.host.presentation import Axes

# Outcomes that are 0 or 1 show nothing one at a time, so they are averaged in so many groups.
GROUPS = 10


def censoring_marks(ax: Axes, subject: PlotSubject, at: np.ndarray, *, across: bool = False) -> None:
    """Draw each censored row `at` its place: an arrowhead on its only end, or a line between the two."""
    assert subject.ends is not None
    low, high = subject.ends.T
    kinds = {
        "right-censored": (np.isinf(high), ">" if across else "^"),
        "left-censored": (np.isinf(low), "<" if across else "v"),
        "interval-censored": (np.isfinite(low + high) & (low < high), None),
    }
    for name, (is_kind, marker) in kinds.items():
        rows = np.flatnonzero(is_kind)
        if not len(rows):
            continue
        label = f"{name}: {counted(subject.rows.weights[rows].sum(), 'row')}{sample_note(len(rows))}"
        rows = rows[thinned(len(rows))]
        if marker is None:
            draw = ax.hlines if across else ax.vlines
            draw(at[rows], low[rows], high[rows], color=INK, linewidth=0.8, alpha=0.35, label=label)
        else:
            place = (subject.y[rows, 0], at[rows]) if across else (at[rows], subject.y[rows, 0])
            ax.plot(*place, marker, color=INK, markerfacecolor="none", markersize=4, label=label)


def areas_of(weights: np.ndarray) -> np.ndarray:
    """The areas of points, which are smaller the more there are."""
    area = float(np.clip(4000 / len(weights), 4, 20))
    # `cluster` merges repeated rows into weights, which should not make the others vanish.
    return np.maximum(area * weights / max(np.median(weights), weights.max() / 16), 2.0)


def points(ax: Axes, subject: PlotSubject, x: np.ndarray, y: np.ndarray, sets: int = 1) -> list[str]:
    """Draw each row with an area that grows with its weight.

    Returns the colours, unlabelled, of the components, or of so many `sets` to which the rows are assigned.
    """
    colours = [canvas.next_colour(ax) for _ in range(max(sets, len(subject.proportions)))]
    if subject.ends is not None:
        censoring_marks(ax, subject, x)
        exact = np.flatnonzero(subject.ends[:, 0] == subject.ends[:, 1])
        if not len(exact):
            return colours
        subject = subject.kept(exact)
        x = x[exact]
        y = y[exact]
    shown = thinned(len(y))
    areas = areas_of(subject.rows.weights[shown])
    note = sample_note(len(y))
    style: Style = {"color": DATA, "label": "data" + note}
    if subject.assignments is not None and len(colours) > 1:
        label = "rows" + note if note else None
        style = {"color": [colours[at] for at in subject.assignments[shown]], "label": label}
    ax.scatter(x[shown], y[shown], areas, alpha=0.5, linewidths=0, **style)
    return colours


def group_means(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, count: int = GROUPS, *, at_levels: bool = False
) -> list[np.ndarray]:
    """The means of `x` and `y` in so many groups of about equal weight along `x`, or at its levels."""
    cuts = np.unique(x) if at_levels else weighted_quantiles(x, weights, np.arange(1, count) / count)
    groups = np.searchsorted(cuts, x)
    totals = np.bincount(groups, weights)
    return [np.bincount(groups, weights * part)[totals > 0] / totals[totals > 0] for part in (x, y)]


def is_binary(subject: PlotSubject) -> bool:
    return subject.ends is None and bool(np.isin(subject.y, (0, 1)).all())


def special_marks(
    ax: Axes,
    subject: PlotSubject,
    x: np.ndarray,
    y: np.ndarray,
    colour: str | None = None,
    *,
    at_levels: bool = False,
) -> None:
    """Mark what the points alone do not show: the rates of 0/1 outcomes, censoring, and angles."""
    rows = subject.rows
    if is_binary(subject):
        is_named = "means of groups" in ax.get_legend_handles_labels()[1]
        means = group_means(
            x, y, rows.weights, GROUPS if colour is None else GROUPS // 2, at_levels=at_levels
        )
        ax.plot(*means, "s", color=colour or INK, markersize=4, label=None if is_named else "means of groups")
    elif subject.support.censored and rows.y.ndim == 1:
        at = np.flatnonzero(subject.support.at_censoring_point(rows.y[None], rows.x, True)[0])
        label = "censored" + sample_note(len(at))
        at = at[thinned(len(at))]
        ax.plot(x[at], y[at], "x", color=INK, markersize=4, label=label)
    if subject.is_angle:
        canvas.angle_ticks(ax.yaxis)
