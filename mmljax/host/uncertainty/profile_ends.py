"""The ends of intervals, read from profiles. It is written for NumPy and JAX alike.

A few fits' ends are found on the host, which spares some compilation. A large batch's are found on the
device, so that its profiles are never copied.
"""

import jax
import jax.scipy.special
import numpy as np
import scipy.special
from jax import Array

from mmljax.core.dataset import Data
from mmljax.core.optimise.objective import Problem
from mmljax.core.typing import AnyArray
from mmljax.core.uncertainty.profile import RULED_OUT, SIDES, STRETCH, Marginals, ProfileNodes, marginals

POINTS, WEIGHTS = np.polynomial.legendre.leggauss(5)
# A walk that has gone this far in a log without closing is within 1% of the edge, and has levelled off.
LEVELLED = 5.0

Pair = tuple[AnyArray, AnyArray]


def _distance(x: AnyArray, errors: AnyArray) -> AnyArray:
    """How far an element's unconstrained value is from the estimate."""
    return errors * STRETCH * x.__array_namespace__().sinh(x)


def _cubic(share: AnyArray, values: Pair, slopes: Pair) -> AnyArray:
    """Hermite's cubic, with these values and slopes at the shares 0 and 1."""
    rise = values[1] - values[0]
    bend = (1 - share) * (slopes[0] - rise) - share * (slopes[1] - rise)
    return values[0] + share * (rise + (1 - share) * bend)


def _sides(array: AnyArray, cells: AnyArray) -> Pair:
    """The entries at the two nodes of each cell."""
    xp = array.__array_namespace__()
    cells = xp.clip(cells, 0, array.shape[-1] - 2)
    return xp.take_along_axis(array, cells, -1), xp.take_along_axis(array, cells + 1, -1)


def _quantiles(nodes: ProfileNodes, scores: AnyArray) -> AnyArray:
    """The `x` below which the density has the mass `Φ(score)`, for each score."""
    xp = nodes.x.__array_namespace__()
    special = scipy.special if xp is np else jax.scipy.special
    cost = nodes.cost - nodes.cost.min(-1, keepdims=True)
    density = xp.exp(-cost)
    widths = xp.diff(nodes.x)
    values = cost[..., :-1], cost[..., 1:]
    slopes = widths * nodes.slope[..., :-1], widths * nodes.slope[..., 1:]
    shape = (-1, *[1] * widths.ndim)
    inside = _cubic((1 + POINTS.reshape(shape)) / 2, values, slopes)
    means = (WEIGHTS.reshape(shape) / 2 * xp.exp(-inside)).sum(0)
    tails = xp.abs(density / nodes.slope)
    below = xp.cumsum(xp.concatenate([tails[..., :1], widths * means, tails[..., -1:]], -1), -1)
    total = below[..., -1:]
    shares = below[..., :-1] / total

    # Within its cell, `x` is all but linear in the normal score.
    cells = (shares[..., None, :] <= special.ndtr(scores)[:, None]).sum(-1) - 1
    at_nodes = special.ndtri(xp.stack(_sides(shares, cells)))
    span = at_nodes[1] - at_nodes[0]
    rates = span * total * xp.exp(-(at_nodes**2) / 2) / np.sqrt(2 * np.pi) / xp.stack(_sides(density, cells))
    xs = _sides(nodes.x, cells)
    return xp.clip(_cubic((scores - at_nodes[0]) / span, xs, tuple(rates)), *xs)


def _crossings(nodes: ProfileNodes, scores: AnyArray, errors: AnyArray, bounded: AnyArray) -> AnyArray:
    """The distances at which the profile has risen by `score² / 2`, below and above; or else infinity."""
    xp = nodes.x.__array_namespace__()
    places = np.arange(nodes.x.shape[-1])
    # Near an edge a likelihood may be all rounding error. A fall that would rule out the estimate is ignored.
    at_estimate = nodes.profile[..., len(places) // 2, None]
    falls = at_estimate - nodes.profile.min(-1, keepdims=True) > scores[1] ** 2 / 2 + RULED_OUT
    profile = xp.where(falls, xp.maximum(nodes.profile, at_estimate), nodes.profile)
    side = xp.sign(places - xp.where(falls, len(places) // 2, profile.argmin(-1, keepdims=True)))
    roots = side * xp.sqrt(2 * (profile - profile.min(-1, keepdims=True)))
    below = roots <= scores[0]
    above = roots >= scores[1]
    cells = xp.stack([(places * below).max(-1), above.argmax(-1) - 1], -1)
    reached = xp.stack([below.any(-1), above.any(-1)], -1)
    low, high = _sides(roots, cells)
    share = (scores - low) / (high - low)
    xs = _sides(nodes.x, cells)
    distances = _distance(xs[0] + share * (xs[1] - xs[0]), errors)

    # If the profile levels off towards an edge, its root is linear in the distance to that, not in the log.
    is_lower = profile[..., :1] < profile[..., -1:]
    reach = _distance(xp.where(is_lower, -nodes.x[..., :1], nodes.x[..., -1:]), errors)
    sign = xp.where(is_lower, 1, -1)
    first, second = (sign * _distance(x, errors) for x in xs)
    from_edge = sign * xp.logaddexp(first + xp.log1p(-share), second + xp.log(share))
    return xp.where(reached, xp.where(bounded & (reach > LEVELLED), from_edge, distances), scores * np.inf)


def ends_of(walks: Marginals, z: AnyArray | float) -> AnyArray:
    """Each element's unconstrained interval, with the ends on the last axis.

    They are quantiles where the walks closed, and otherwise those of the likelihood-ratio interval. The two
    sides are joined, so that the nodes lie on the last axis in increasing order of `x`.
    """
    xp = walks.closed.__array_namespace__()
    nodes = jax.tree.map(lambda a: xp.concatenate([a[..., 0, ::-1], a[..., 1, :]], -1), walks.nodes)
    errors = walks.errors[..., None]
    # A walk that was lost has nodes that mean nothing.
    with np.errstate(all="ignore"):
        quantiles = _distance(_quantiles(nodes, z * SIDES), errors)
        crossings = _crossings(nodes, z * SIDES, errors, walks.bounded[..., None])
    distances = xp.where(walks.closed[..., None], quantiles, crossings)
    return walks.centres[..., None] + xp.where(errors == 0, 0, distances)


def profile_ends(problem: Problem, data: Data, key: Array, values: Array, z: Array) -> tuple[AnyArray, Array]:
    """A kernel that gives one fit's unconstrained ends, and which of its profiles closed."""
    walks = marginals(problem, data, key, values, z)
    return ends_of(walks, z), walks.closed
