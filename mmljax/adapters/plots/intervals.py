"""Censored rows without covariates: the share of values above each point, by the data and by the fit."""

import numpy as np

from mmljax.adapters.plots.canvas import DATA, finish
from mmljax.adapters.plots.observations import CURVE, PlotSubject, censoring_marks
from mmljax.host import prediction
from mmljax.host.data.intervals import between
from mmljax.host.data.schema import Schema
from mmljax.host.presentation import Axes

# EM stops when no share moves by this much, which is far below a pixel, or else after so many steps.
TOLERANCE = 1e-7
MAX_STEPS = 5000


def turnbull(low: np.ndarray, high: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ends in order, and the estimated share of values above each. It assumes no family.

    This is the estimate of Turnbull (1976), "The empirical distribution function with arbitrarily grouped,
    censored and truncated data". For right-censored rows it is that of Kaplan and Meier.
    """
    ends = np.unique([low, high])
    # An interval holds its high end, and its low one only if they are equal.
    first = np.searchsorted(ends, low) + (low < high)
    stop = np.searchsorted(ends, high) + 1
    masses = np.isin(np.arange(len(ends)), stop - 1) / len(np.unique(stop))
    for _ in range(MAX_STEPS):
        below = np.append(0, masses.cumsum())
        shares = weights / weights.sum() / (below[stop] - below[first])
        changes = np.bincount(first, shares, len(below)) - np.bincount(stop, shares, len(below))
        last = masses
        masses = masses * changes.cumsum()[:-1]
        if np.abs(masses - last).max() < TOLERANCE:
            break
    return ends, 1 - masses.cumsum()


def survival(ax: Axes, subject: PlotSubject, title: str) -> Axes:
    """A histogram cannot hold censored rows, but a survival curve can."""
    assert subject.ends is not None
    low, high = subject.ends.T
    ends, above = turnbull(low, high, subject.rows.weights)
    shown = np.isfinite(ends)
    if not shown.any():
        return finish(ax, f"{title} No row has a finite end.")
    steps = np.append(ends[shown][0], ends[shown]), np.append(1, above[shown])
    ax.step(*steps, where="post", color=DATA, linewidth=1, label="data, by Kaplan-Meier or Turnbull")
    censoring_marks(ax, subject, np.interp(subject.y[:, 0], ends[shown], above[shown]), across=True)
    grid = np.linspace(ends[shown][0], ends[shown][-1], CURVE)
    upper = np.full(CURVE, np.pi if subject.is_angle else np.inf)
    logs = prediction.log_prob(subject.model, subject.values, between(grid, upper), None, Schema(shape=()))
    ax.plot(grid, np.exp(logs[0]), label=subject.legend()[0])
    return finish(ax, title, subject.name, "share of the values above")
