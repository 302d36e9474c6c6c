"""The ends of intervals: moved out to rival minima, and put inside their spaces."""

from numbers import Real
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from scipy import special

from mmljax.core.fitter import Estimates
from mmljax.core.prior.line import constrain
from mmljax.core.region.promises import Summary
from mmljax.core.spaces import Sphere, wrap
from mmljax.core.spaces.layout import Layout, unit_of
from mmljax.core.status import Status
from mmljax.host.fitters.modes import KEPT

SIDES = np.array([-1.0, 1.0])[:, None, None]

# Minima whose log-likelihoods agree to this many nits are one, perhaps with its components relabelled.
SAME_LIKELIHOOD = 1e-3
# A minimum with less of the probability than this is beyond the reach of any usual level.
NEGLIGIBLE = 1e-4


def normal_quantile(level: float) -> float:
    """How many standard errors a normal interval reaches to each side."""
    if not (isinstance(level, Real) and 0 < level < 1):
        raise ValueError(f"`level` must be a probability between 0 and 1, such as 0.95, not {level!r}.")
    return -NormalDist().inv_cdf((1 - level) / 2)


def is_on_edge(estimates: Estimates) -> np.ndarray:
    """Which values are on an edge of their space, where the unconstrained value is infinite."""
    return (estimates.status == Status.BOUNDARY)[:, None] | (estimates.stderr == 0)


def in_spaces(layout: Layout, fits: Estimates, lines: np.ndarray, z: float, edge: np.ndarray) -> np.ndarray:
    """The intervals whose unconstrained ends are `lines`, each widened if need be to hold its estimate.

    Both have the axes (end, dataset, element). Values that are on an `edge` have no unconstrained form, and
    reach `z` standard errors to each side.
    """
    envelope = layout.envelope()
    angles = layout.angles()
    values = fits.values
    low = np.asarray(envelope.low)
    high = np.asarray(envelope.high)
    # A batch is large, so each step is taken only for the elements that need it.
    bounded = np.isfinite(low) | np.isfinite(high)
    ends = lines.copy()
    ends[..., bounded] = constrain(lines[..., bounded], low[bounded], high[bounded])[0]
    if edge.any():
        ends = np.where(edge, values + z * SIDES * fits.stderr, ends)
    turns = values[:, angles]
    middle = np.where(np.isfinite(lines[..., angles]).all(0), lines[..., angles], turns).mean(0)
    held = values.copy()
    held[:, angles] = np.where(edge[:, angles], turns, middle + wrap(turns - middle))
    limit = np.full(len(angles), np.inf)
    for space, at in zip(layout.spaces.values(), layout.elements, strict=True):
        limit[at] = 1 if isinstance(unit_of(space), Sphere) else np.inf
    np.minimum(ends[0], held, out=ends[0])
    np.maximum(ends[1], held, out=ends[1])
    np.clip(ends, np.maximum(low, -limit), np.minimum(high, limit), out=ends)
    arcs = ends[..., angles]
    is_whole = arcs[1] - arcs[0] >= 2 * np.pi
    whole = np.array([np.nextafter(-np.pi, 0), np.pi])[:, None, None]
    # Rounding can carry a wrapped angle one float past π.
    ends[..., angles] = np.where(is_whole, whole, np.minimum(wrap(np.where(is_whole, 0, arcs)), np.pi))
    return ends


class Rivals(NamedTuple):
    """The probability of each of one dataset's other minima, and its unconstrained normal approximation."""

    shares: np.ndarray
    centre: np.ndarray
    spread: np.ndarray


def find_rivals(
    at_estimate: np.ndarray, values: np.ndarray, log_likelihoods: np.ndarray, minima: Summary
) -> np.ndarray:
    """Each dataset's `Rivals` or None, from its estimate's log-likelihood and several candidate minima.

    A candidate that failed has an infinite value.
    """
    with np.errstate(invalid="ignore"):
        same = np.abs(log_likelihoods[:, :, None] - log_likelihoods[:, None]) < SAME_LIKELIHOOD
        repeated = np.tril(same & np.isfinite(values)[:, None], -1).any(2)
        shares = special.softmax(np.where(repeated, -np.inf, -values), axis=1)
        is_rival = (shares > NEGLIGIBLE) & (np.abs(log_likelihoods - at_estimate[:, None]) >= SAME_LIKELIHOOD)
    rivals = np.empty(len(at_estimate), object)
    for row in np.flatnonzero(is_rival.any(1)):
        at = row, is_rival[row]
        rivals[row] = Rivals(shares[at], minima.centre[at], minima.spread[at])
    return rivals


def reaching(lines: np.ndarray, rivals: Rivals, z: float, angles: np.ndarray) -> np.ndarray:
    """One fit's low and high ends, moved out until no rival has more than a tail's worth beyond them."""
    counted = rivals.shares > special.ndtr(-z)
    reach = -special.ndtri(special.ndtr(-z) / rivals.shares[counted])[:, None] * rivals.spread[counted]
    centres = rivals.centre[counted]
    middle = np.where(angles, lines, 0).mean(0)
    centres = np.where(angles, middle + wrap(centres - middle), centres)
    low, high = lines
    ends = np.array([np.vstack([low, centres - reach]).min(0), np.vstack([high, centres + reach]).max(0)])
    # With every place taken there are probably more minima, about as far beyond these as they are apart.
    if counted.sum() >= KEPT - 1:
        ends += np.array([[-1.0], [1.0]]) * np.ptp(ends, axis=0) / counted.sum()
    return ends
