"""Intervals for the mean and for observations: bands along a curve, or bars at the levels of a factor."""

import warnings
from typing import Any, Literal, NamedTuple

import numpy as np

from mmljax.adapters.plots.subjects import PlotSubject
from mmljax.core.errors import DataError, ModelError
from mmljax.core.typing import Covariates
from mmljax.host.presentation import Axes

Of = Literal["mean", "observation"]


class Band(NamedTuple):
    """The opacity of a kind of interval's band, and the width of its bar."""

    opacity: float
    width: float


BANDS: dict[Of, Band] = {"mean": Band(0.25, 6.0), "observation": Band(0.12, 1.2)}


def ends_at(subject: PlotSubject, x: Covariates, of: Of, level: float | None) -> np.ndarray | None:
    """The low and the high ends at each row, or None if the model has none."""
    if subject.fit is None or level is None or subject.is_angle:
        return None
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            ends = np.array(subject.fit.predict_interval(x, level=level, of=of))
    except (ModelError, DataError):
        return None
    ends = ends.reshape(2, ends.shape[1], -1) if ends.ndim > 1 else ends.reshape(2, 1, 1)
    return np.where(np.isfinite(ends), ends, np.nan) if np.isfinite(ends).all(0).any() else None


def label_of(of: str, level: float | None, *, has_groups: bool = False) -> str:
    mean = "a new group's mean" if has_groups else "the mean"
    return f"{100 * (level or 0):.4g}% interval for {mean if of == 'mean' else 'an observation'}"


def draw(
    ax: Axes,
    at: np.ndarray,
    ends: np.ndarray,
    of: Of,
    colour: Any,
    label: str | None,
    *,
    as_bars: bool = False,
) -> None:
    band = BANDS[of]
    if as_bars:
        ax.vlines(at, *ends, color=colour, linewidth=band.width, alpha=0.5, label=label or "")
    else:
        ax.fill_between(at, *ends, color=colour, alpha=band.opacity, linewidth=0, label=label, zorder=0.5)
