"""The ends of intervals: read from profiles, moved out to rival minima, and put inside their spaces."""

from numbers import Real
from statistics import NormalDist
from typing import NamedTuple

import jax
import numpy as np
from scipy import special

from mmljax.core.fitter import Estimates
from mmljax.core.prior.line import constrain
from mmljax.core.region.promises import Summary
from mmljax.core.spaces import Sphere, wrap
from mmljax.core.spaces.layout import Layout, unit_of
from mmljax.core.status import Status
from mmljax.core.typing import AnyArray
from mmljax.core.uncertainty.profile import STRETCH, Marginals, ProfileNodes
from mmljax.host.fitters.modes import KEPT

SIDES = np.array([-1.0, 1.0])[:, None, None]

POINTS, WEIGHTS = np.polynomial.legendre.leggauss(5)

Pair = tuple[AnyArray, AnyArray]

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
    ends = constrain(lines, np.asarray(envelope.low), np.asarray(envelope.high))[0]
    ends = np.where(edge, values + z * SIDES * fits.stderr, ends)
    middle = np.where(angles & np.isfinite(lines).all(0), lines, values).mean(0)
    held = np.where(angles & ~edge, middle + wrap(np.where(angles, values - middle, 0)), values)
    limit = np.full(len(angles), np.inf)
    for space, at in zip(layout.spaces.values(), layout.elements, strict=True):
        limit[at] = 1 if isinstance(unit_of(space), Sphere) else np.inf
    ends = np.array([np.minimum(ends[0], held), np.maximum(ends[1], held)])
    ends = np.clip(ends, np.maximum(envelope.low, -limit), np.minimum(envelope.high, limit))
    arcs = ends[..., angles]
    is_whole = arcs[1] - arcs[0] >= 2 * np.pi
    whole = np.array([np.nextafter(-np.pi, 0), np.pi])[:, None, None]
    # Rounding can carry a wrapped angle one float past π.
    ends[..., angles] = np.where(is_whole, whole, np.minimum(wrap(np.where(is_whole, 0, arcs)), np.pi))
    return ends


def _cubic(share: AnyArray, values: Pair, slopes: Pair) -> AnyArray:
    """Hermite's cubic, with these values and slopes at the shares 0 and 1."""
    rise = values[1] - values[0]
    bend = (1 - share) * (slopes[0] - rise) - share * (slopes[1] - rise)
    return values[0] + share * (rise + (1 - share) * bend)


def _sides(array: AnyArray, cell: np.ndarray) -> Pair:
    """The entries at the two nodes of each cell."""
    cell = np.clip(cell, 0, array.shape[-1] - 2)[..., None]
    return np.take_along_axis(array, cell, -1)[..., 0], np.take_along_axis(array, cell + 1, -1)[..., 0]


def _quantiles(nodes: ProfileNodes, z: float) -> list[np.ndarray]:
    """The `x` beyond which the density has the mass `Φ(-z)`, below and above."""
    cost = nodes.cost - nodes.cost.min(-1, keepdims=True)
    density = np.exp(-cost)
    widths = np.diff(nodes.x)
    values = cost[..., :-1], cost[..., 1:]
    slopes = widths * nodes.slope[..., :-1], widths * nodes.slope[..., 1:]
    inside = _cubic((1 + POINTS.reshape(-1, *[1] * widths.ndim)) / 2, values, slopes)
    means = np.tensordot(WEIGHTS / 2, np.exp(-inside), 1)
    tails = np.abs(density / nodes.slope)
    below = np.cumsum(np.concatenate([tails[..., :1], widths * means, tails[..., -1:]], -1), -1)
    total = below[..., -1]
    shares = below[..., :-1] / total[..., None]

    def quantile(score: float) -> np.ndarray:
        # Within its cell, `x` is all but linear in the normal score.
        cell = (shares <= special.ndtr(score)).sum(-1) - 1
        scores = special.ndtri(_sides(shares, cell))
        span = scores[1] - scores[0]
        rates = span * total * np.exp(-(scores**2) / 2) / np.sqrt(2 * np.pi) / _sides(density, cell)
        xs = _sides(nodes.x, cell)
        return np.clip(_cubic((score - scores[0]) / span, xs, tuple(rates)), *xs)

    return [quantile(-z), quantile(z)]


def _crossings(nodes: ProfileNodes, z: float) -> list[np.ndarray]:
    """The `x` at which the profile has risen by `z² / 2`, below and above. Infinite if it never does."""
    places = np.arange(nodes.x.shape[-1])
    side = np.sign(places - nodes.profile.argmin(-1)[..., None])
    roots = side * np.sqrt(2 * (nodes.profile - nodes.profile.min(-1, keepdims=True)))

    def crossing(root: float, cell: np.ndarray, reached: np.ndarray) -> np.ndarray:
        low, high = _sides(roots, cell)
        xs = _sides(nodes.x, cell)
        return np.where(reached.any(-1), xs[0] + (root - low) / (high - low) * (xs[1] - xs[0]), root * np.inf)

    below = roots <= -z
    above = roots >= z
    return [crossing(-z, (places * below).max(-1), below), crossing(z, above.argmax(-1) - 1, above)]


def ends_of(marginals: Marginals, z: float) -> np.ndarray:
    """Each element's unconstrained interval, with the ends on the last axis.

    They are quantiles where the walks closed, and otherwise those of the likelihood-ratio interval. The two
    sides are joined, so that the nodes lie on the last axis in increasing order of `x`.
    """
    nodes = jax.tree.map(lambda a: np.concatenate([a[..., 0, ::-1], a[..., 1, :]], -1), marginals.nodes)
    # A walk that was lost has nodes that mean nothing.
    with np.errstate(all="ignore"):
        x = np.stack(_quantiles(nodes, z), -1)
        unclosed = ~np.asarray(marginals.closed)
        x[unclosed] = np.stack(_crossings(ProfileNodes(*(part[unclosed] for part in nodes)), z), -1)
        distances = marginals.errors[..., None] * STRETCH * np.sinh(x)
    return np.add(marginals.centres[..., None], np.where(marginals.errors[..., None] == 0, 0, distances))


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
