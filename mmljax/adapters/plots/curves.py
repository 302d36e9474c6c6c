"""The fitted mean along one covariate, over the rows: a curve for each level of a factor, with its bands."""

from typing import Any

import numpy as np

from mmljax.adapters.plots import bands, canvas
from mmljax.adapters.plots.canvas import DATA, finish, short
from mmljax.adapters.plots.layouts import SPREAD, PlotLayout, Slice
from mmljax.adapters.plots.marks import is_binary, points, special_marks
from mmljax.adapters.plots.predictors import Predictors
from mmljax.adapters.plots.subjects import PlotSubject
from mmljax.host.presentation import Axes

# The most groups of a random effect that get a curve of their own.
MAX_GROUPS = 30


def gaps_in(means: np.ndarray) -> str:
    return " Where the curve is missing, the model gives no mean." * (not np.isfinite(means).all())


def curve(
    ax: Axes, at: np.ndarray, y: np.ndarray, *, at_levels: bool, angle: bool = False, **style: Any
) -> None:
    if at_levels:
        style |= {"linestyle": "", "marker": "_", "markersize": 18, "markeredgewidth": 2}
    elif angle:
        jumps = np.flatnonzero(np.abs(np.diff(y)) > np.pi) + 1
        at = np.insert(at, jumps, at[jumps])
        y = np.insert(y, jumps, np.nan)
    ax.plot(at, y, **style)


def _on_one_scale(predictors: Predictors) -> PlotSubject:
    """The subject with each row at the exposure of the curves: one trial, or a typical offset."""
    subject = predictors.subject
    if predictors.trials is None and not predictors.exposures:
        return subject
    count = len(subject.y)
    factors = np.ones(count)
    shifts = np.zeros(count)
    weights = subject.rows.weights
    name = subject.name
    if predictors.trials is not None:
        trials = predictors.trials.values
        factors = 1 / np.where(trials > 0, trials, np.nan)
        weights = weights * trials
        name = f"{name} / {predictors.trials.name}"
    elif not is_binary(subject):
        typical = {one.place: np.asarray(one.typical(weights)) for one in predictors.exposures}
        own, there = (subject.means(predictors.at(np.arange(count), changes)) for changes in ({}, typical))
        if own is None or there is None:
            return subject
        # Under a log link an offset multiplies the mean. Under the identity it is added, whatever the row.
        firsts = np.zeros(count, int)
        moved = {one.place: one.values for one in predictors.exposures}
        first = subject.means(predictors.at(firsts, moved))
        if first is not None and not np.allclose(there[0, 0] - first, there - own):
            factors = (there / own).ravel()
        shifts = there.ravel() - factors * own.ravel()
        at = ", ".join(f"{short(one.name)} = {typical[one.place]:.6g}" for one in predictors.exposures)
        name = f"{name}, adjusted to {at}"
    y = (subject.y[:, 0] * factors + shifts).reshape(subject.rows.y.shape)
    ends = None if subject.ends is None else subject.ends * factors[:, None] + shifts[:, None]
    return subject._replace(rows=subject.rows._replace(y=y, weights=weights), ends=ends, name=name)


def _rows(ax: Axes, layout: PlotLayout, shown: PlotSubject, slices: list[Slice]) -> list[str]:
    """Draw the rows. Returns a colour for each slice, or for each component if there is one slice."""
    across = layout.positions(layout.across.values)
    jitter = np.zeros(len(across))
    if layout.factor is not None:
        jitter = np.random.default_rng(0).uniform(-0.3, 0.3, len(across)) * SPREAD / len(slices)
    y = shown.y[:, 0]
    if len(slices) > 1:
        assignments = np.zeros(len(y), int)
        for place, one in enumerate(slices):
            assignments[one.rows] = place
            across[one.rows] += one.shift
        shown = shown._replace(assignments=assignments)
    colours = points(ax, shown, across + jitter, y, len(slices))
    for one, colour in zip(slices, colours if len(slices) > 1 else [None], strict=True):
        special_marks(
            ax,
            shown.kept(one.rows),
            across[one.rows],
            y[one.rows],
            colour,
            at_levels=layout.factor is not None,
        )
    return colours


def _groups(ax: Axes, layout: PlotLayout, slices: list[Slice], colours: list[str]) -> None:
    """A thin curve for each group of the first random effect, over the range of its own rows."""
    groups = layout.predictors.groups[0]
    distinct = np.unique(groups.values)
    chosen = distinct[np.linspace(0, len(distinct) - 1, min(MAX_GROUPS, len(distinct))).astype(int)]
    parts = []
    for one, colour in zip(slices, colours, strict=False):
        for group in chosen:
            rows = one.rows[groups.values[one.rows] == group]
            own = layout.across.values[rows]
            if len(rows) and np.ptp(own):
                grid = one.grid[(one.grid >= own.min()) & (one.grid <= own.max())]
                parts.append((Slice(None, rows, grid), colour if len(slices) > 1 else DATA))
    means = (
        layout.predictors.subject.means(layout.x([part for part, _ in parts], new_groups=False))
        if parts
        else None
    )
    if means is None:
        return
    some = f" ({len(chosen)} of {len(distinct):,})" * (len(chosen) < len(distinct))
    label: str | None = canvas.entry(f"each {short(groups.name)}{some}")
    for (part, colour), heights in zip(
        parts, _apart(means.ravel(), [part for part, _ in parts]), strict=True
    ):
        ax.plot(part.grid, heights, color=colour, linewidth=0.6, alpha=0.5, label=label, zorder=1.5)
        label = None


def _apart(along: np.ndarray, slices: list[Slice]) -> list[np.ndarray]:
    """The part of a last axis that belongs to each slice."""
    return np.split(along, np.cumsum([len(one.grid) for one in slices])[:-1], axis=-1)


def _dependent(layout: PlotLayout) -> tuple[Slice, np.ndarray | None]:
    """Dependent rows have means only all together, so the curve joins those."""
    subject = layout.predictors.subject
    order = np.argsort(layout.across.values)
    means = subject.means(subject.rows.x)
    return Slice(None, order, layout.across.values[order]), None if means is None else means[:, order]


def against_covariate(ax: Axes, layout: PlotLayout, level: float | None, title: str) -> Axes | None:
    """None, with nothing drawn, if a level has no means, as that of an event indicator for censored rows."""
    predictors = layout.predictors
    subject = predictors.subject
    shown = _on_one_scale(predictors)
    is_by_row = subject.model.independent or bool(subject.model.groupings)
    if is_by_row:
        slices = layout.slices()
        x = layout.x(slices)
        means = subject.means(x)
        if len(slices) > 1 and (
            means is None or any(np.isnan(part).all() for part in _apart(means.ravel(), slices))
        ):
            return None
    else:
        only, means = _dependent(layout)
        slices = [only]
        x = subject.rows.x
    colours = _rows(ax, layout, shown, slices)
    layout.name_levels(ax)
    if means is None:
        return finish(ax, f"{title} The model gives no mean to draw.", layout.across.name, shown.quantity)
    at_levels = layout.factor is not None
    places = [layout.positions(one.grid) + one.shift for one in slices]
    heights = [row for part in _apart(means.reshape(len(means), -1), slices) for row in part]
    labels = subject.legend() if len(slices) == 1 else [one.label for one in slices]
    for at, height, colour, label in zip(places * len(means), heights, colours, labels, strict=True):
        curve(ax, at, height, at_levels=at_levels, angle=subject.is_angle, color=colour, label=label)
    if predictors.groups and not at_levels:
        _groups(ax, layout, slices, colours)
    # Observations of different exposures have no one interval, and several such bands would hide each other.
    has_scatter = shown is subject and not is_binary(subject) and (at_levels or len(slices) == 1)
    for of in list(bands.BANDS)[: 1 + has_scatter]:
        if (ends := bands.ends_at(subject, x, of, level)) is None:
            continue
        ends = ends[..., 0] if is_by_row else ends[:, slices[0].rows, 0]
        label = bands.label_of(of, level, has_groups=bool(predictors.groups))
        for at, part, colour in zip(places, _apart(ends, slices), colours, strict=True):
            bands.draw(ax, at, part, of, colour, label, as_bars=at_levels)
            label = None
    title += layout.note() + " The mean is over all groups." * bool(predictors.groups) + gaps_in(means)
    if at_levels or predictors.groups:
        canvas.leave_room_for_legend(ax)
    return finish(ax, title, layout.across.name, shown.quantity)
