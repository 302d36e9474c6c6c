"""Labels have no mean, so each one's probability is drawn beside its frequency in groups of rows."""

import numpy as np

from mmljax.adapters.plots import canvas
from mmljax.adapters.plots.canvas import entry, finish, short
from mmljax.adapters.plots.curves import curve
from mmljax.adapters.plots.layouts import SPREAD, PlotLayout
from mmljax.adapters.plots.marks import group_means
from mmljax.adapters.plots.subjects import PlotSubject
from mmljax.adapters.reports.page import counted
from mmljax.core.typing import Covariates
from mmljax.host.presentation import Axes

# The most labels whose probabilities are drawn: the length of the default cycle of colours.
MAX_LABELS = 10


def _commonest(subject: PlotSubject) -> tuple[dict[int, str], str]:
    """The legend's entry for each code that is drawn, and words for the title if some are not."""
    totals = np.bincount(subject.y[:, 0].astype(int), subject.rows.weights)
    codes = np.sort(np.argsort(-totals)[:MAX_LABELS]).tolist()
    entries = {code: entry(short(code if subject.labels is None else subject.labels[code])) for code in codes}
    others = np.delete(totals, codes).sum()
    note = f" The {MAX_LABELS} commonest labels, without the {counted(others, 'row')} of the others."
    return entries, note * bool(others)


def _chances(subject: PlotSubject, x: Covariates, count: int, codes: list[int]) -> np.ndarray:
    """The probability of each code, at each of the `count` rows of `x`."""
    if subject.fit is not None and subject.model.groupings:
        return subject.fit.probabilities(x).to_numpy().T[codes]
    return np.array([subject.densities(np.full(count, float(code)), x).sum(0) for code in codes])


def along_covariate(ax: Axes, layout: PlotLayout, title: str) -> Axes:
    subject = layout.predictors.subject
    entries, note = _commonest(subject)
    (only,) = layout.slices()
    chances = _chances(subject, layout.x([only]), len(only.grid), list(entries))
    at_levels = layout.factor is not None
    across = layout.positions(layout.across.values)
    for place, (code, label) in enumerate(entries.items()):
        colour = canvas.next_colour(ax)
        shift = SPREAD * ((place + 0.5) / len(entries) - 0.5) * at_levels
        at, shares = group_means(across, subject.y[:, 0] == code, subject.rows.weights, at_levels=at_levels)
        ax.plot(at + shift, shares, "o", color=colour, markersize=5, label=label)
        curve(ax, layout.positions(only.grid) + shift, chances[place], at_levels=at_levels, color=colour)
    layout.name_levels(ax)
    ax.set_ylim(-0.03, 1.03)
    quantity = f"{short(subject.name)}: probability (lines) and frequency (points)"
    return finish(ax, title + note + layout.note(), layout.across.name, quantity)


def calibration(ax: Axes, subject: PlotSubject, title: str) -> Axes:
    subject, sampled = subject.sampled()
    entries, note = _commonest(subject)
    chances = _chances(subject, subject.rows.x, len(subject.y), list(entries))
    for (code, label), own in zip(entries.items(), chances, strict=True):
        means = group_means(own, subject.y[:, 0] == code, subject.rows.weights)
        ax.plot(*means, "o", color=canvas.next_colour(ax), markersize=5, label=label)
    canvas.diagonal(ax, [0, 1])
    quantity = f"frequency of {short(subject.name)}, in groups of rows"
    return finish(ax, title + sampled + note, "fitted probability", quantity)
