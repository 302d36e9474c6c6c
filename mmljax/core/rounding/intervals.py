"""The log-probability that a likelihood gives to an interval, in closed form or by quadrature.

Each closed form works in logs and from the nearer tail, so an interval keeps its digits however far out.
"""

import itertools
import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import log_ndtr, logsumexp
from jax.typing import ArrayLike

from mmljax.core import distributions
from mmljax.core.likelihood.base import Likelihood
from mmljax.core.linalg import select
from mmljax.core.spaces import Box, Circle, Space
from mmljax.core.spaces.layout import Theta
from mmljax.core.typing import Covariates

# Where the log of the distribution function changes by less than this, the difference has lost four digits,
# and the density in the middle times the width is right to nine.
NARROW = 1e-4
# The first sides of a normal's box are cut into so many pieces each, by its number of dimensions.
PIECES = {2: (8,), 3: (4, 3), 4: (3, 2, 2)}
# The derivative of a box's probability holds the cube of its dimensions in memory.
MAX_DIMENSIONS = 100

# Each side of the peak has this many nodes. They give eight digits, or five under the heaviest tails.
NODES = 24
# Each round of the search for the peak narrows it threefold, to a millionth of the interval in all.
POINTS = 7
ROUNDS = 13
# The nodes are evenly spread until the log-density has fallen by the first. Past the second is only rounding.
FALLS = np.array([0.25, 36.0])
# Those distances are found by halving a range of so many e-folds, to within a third of themselves.
SPAN = 300.0
HALVINGS = 10
# A density that is given more nodes may also end inside its support. So many halvings find that to 8 digits.
FINE_HALVINGS = 36
# A density may be infinite at an edge of its support. An interval within this many of its own widths of one
# is integrated in the log of the distance from it.
NEAR = 10.0
# The nodes stay this share of the interval from an edge, and this share of the edge's size, so that the
# distance from it keeps seven digits.
CLOSEST = 1e-30
CLOSEST_TO_SIZE = 1e-9
# The rest is added as a power of the distance, if the powers over two successive e-folds agree this well.
POWER_LAW = 1e-3
# This stands for an infinite end.
FAR = 1e60
# A number whose log is this far below 0 is lost in a sum with 1.
LOG_ROUNDING = 40.0
# Beside an infinite end, the search for the peak resolves distances down to this share of the other end.
RESOLVED = 1e-9

_gauss_legendre = cache(np.polynomial.legendre.leggauss)
_SIDES = np.array([[-1.0], [1.0]])


class _Symmetric(NamedTuple):
    """A standard density that is symmetric about zero."""

    log_density: Callable[[Array], Array]
    log_cdf: Callable[[Array], Array]


def _log_laplace_cdf(z: Array) -> Array:
    return jnp.where(z < 0, z - math.log(2), jnp.log1p(-jnp.exp(-jnp.where(z < 0, 0, z)) / 2))


_NORMAL = _Symmetric(lambda z: -(z**2 + math.log(2 * math.pi)) / 2, log_ndtr)
_LAPLACE = _Symmetric(lambda z: -jnp.abs(z) - math.log(2), _log_laplace_cdf)
_LOGISTIC = _Symmetric(lambda z: jax.nn.log_sigmoid(z) + jax.nn.log_sigmoid(-z), jax.nn.log_sigmoid)


def _symmetric(standard: _Symmetric, loc: Array, scale: Array, low: Array, high: Array) -> tuple[Array, ...]:
    """The log-probability, and whether the interval is so narrow that the density is level across it."""
    loc, scale, low, high = jnp.broadcast_arrays(loc, scale, low, high)
    flipped = high - loc > loc - low
    ends = jnp.stack([jnp.where(flipped, high, low), jnp.where(flipped, low, high)])
    finite = jnp.isfinite(ends)
    ends = jnp.where(finite, ends, loc)
    z = jnp.where(flipped, loc - ends, ends - loc) / scale
    below, upto = jnp.where(finite, standard.log_cdf(z), 0)
    narrow = finite[0] & (upto - below < NARROW)
    share = jnp.where(finite[0], -jnp.expm1(jnp.where(narrow | ~finite[0], -1, below - upto)), 1)
    level = standard.log_density(z.mean(0)) + jnp.log(jnp.where(narrow, high - low, 1)) - jnp.log(scale)
    return jnp.where(narrow, level, upto + jnp.log(share)), narrow


def _exponential(family: dist.Exponential, low: Array, high: Array) -> Array:
    bounded = jnp.isfinite(high)
    share = -jnp.expm1(-family.rate * jnp.where(bounded, high - low, 1))
    return jnp.where(bounded, jnp.log(share), 0) - family.rate * low


def _log_normal(family: dist.LogNormal, low: Array, high: Array) -> Array:
    # The ends are measured from one of them, or a narrow interval's width would be lost in their logs.
    unit = jnp.where(low > 0, low, jnp.where(jnp.isfinite(high), high, 1))
    ends = [jnp.log1p((end - unit) / unit) for end in (low, high)]
    return _symmetric(_NORMAL, family.loc - jnp.log(unit), family.scale, *ends)[0]


def log_one_minus_exp(log_size: Array) -> Array:
    """`log(1 - exp(-size))`, for sizes that may be too small or too large for floats."""
    size = jnp.exp(log_size.clip(-LOG_ROUNDING, LOG_ROUNDING))
    return jnp.where(log_size < -LOG_ROUNDING, log_size, jnp.log(-jnp.expm1(-size)))


def weibull(family: dist.Weibull, low: Array, high: Array) -> Array:
    """From the cumulative hazard at `low`, and its rise up to `high`."""
    shape = family.concentration
    has_low = low > 0
    has_high = jnp.isfinite(high)
    low = jnp.where(has_low, low, family.scale)
    high = jnp.where(has_high, high, family.scale)
    log_ratio = jnp.log1p(jnp.where(has_low & has_high, (high - low) / low, 1))
    log_share = jnp.where(has_low, jnp.log(-jnp.expm1(-shape * log_ratio)), 0)
    log_rise = shape * jnp.log(high / family.scale) + log_share
    hazard = jnp.exp(shape * jnp.log(low / family.scale))
    return jnp.where(has_high, log_one_minus_exp(log_rise), 0) - jnp.where(has_low, hazard, 0)


def _uniform(family: dist.Uniform, low: Array, high: Array) -> Array:
    share = (jnp.minimum(high, family.high) - low) / (family.high - family.low)
    return jnp.where(share > 0, jnp.log(jnp.where(share > 0, share, 1)), -jnp.inf)


def _pareto(family: dist.Pareto, low: Array, high: Array) -> Array:
    is_cut = jnp.isfinite(high) & (high > low)
    log_ratio = jnp.log1p((jnp.where(is_cut, high, 2 * low) - low) / low)
    log_share = jnp.where(is_cut, jnp.log(-jnp.expm1(-family.alpha * log_ratio)), 0)
    return jnp.where(high > low, log_share - family.alpha * jnp.log(low / family.scale), -jnp.inf)


INTERVALS: dict[type, Callable[..., Array]] = {
    dist.Normal: lambda family, low, high: _symmetric(_NORMAL, family.loc, family.scale, low, high)[0],
    dist.Laplace: lambda family, low, high: _symmetric(_LAPLACE, family.loc, family.scale, low, high)[0],
    dist.LogNormal: _log_normal,
    dist.Exponential: _exponential,
    dist.Logistic: lambda family, low, high: _symmetric(_LOGISTIC, family.loc, family.scale, low, high)[0],
    dist.Weibull: weibull,
    dist.Uniform: _uniform,
    dist.Pareto: _pareto,
}


def is_closed(family: dist.Distribution) -> bool:
    if type(family) is dist.MixtureSameFamily:
        return not family.shape() and is_closed(distributions.innermost(family.component_distribution))
    return type(family) in INTERVALS or hasattr(family, "log_interval")


def closed_form(family: dist.Distribution, low: Array, high: Array) -> Array:
    if type(family) is dist.MixtureSameFamily:
        logs = closed_form(distributions.innermost(family.component_distribution), low, high)
        return logsumexp(logs + jax.nn.log_softmax(family.mixing_distribution.logits))
    if type(family) not in INTERVALS:
        return family.log_interval(low, high)
    return INTERVALS[type(family)](family, jnp.maximum(low, distributions.bounds_of(family)[0]), high)


def has_closed_form(likelihood: Likelihood, x: Covariates) -> bool:
    """Whether the probability of a scalar's interval needs no quadrature."""
    if not likelihood.has_distribution:
        return False
    return is_closed(distributions.innermost(likelihood.example_distribution(x)))


def _log_box_by_moments(mean: Array, covariance: Array, low: Array, high: Array) -> Array:
    """Each value's probability given the intervals of those before it, which leave the rest about normal.

    This is the method of Mendell and Elston (1974), "Multifactorial qualitative traits: genetic analysis and
    prediction of recurrence risks". It is exact without correlation and for narrow sides, and its
    probabilities sum to 1 over any grid, so a length that rests on them is that of a real code.
    """

    def condition(state: tuple[Array, Array], j: Array) -> tuple[tuple[Array, Array], Array]:
        mean, covariance = state
        sd = jnp.sqrt(covariance[j, j])
        log_probability, narrow = _symmetric(_NORMAL, mean[j], sd, low[j], high[j])
        z = (jnp.stack([low[j], high[j]]) - mean[j]) / sd
        heights = jnp.exp(jnp.where(narrow, 0, _NORMAL.log_density(z) - log_probability)) * np.array([1, -1])
        shift = jnp.where(narrow, z.mean(), heights.sum()).clip(z[0], z[1])
        explained = jnp.where(narrow, 1, -heights @ (z - shift)).clip(0, 1)
        column = covariance[j] / sd
        return (mean + shift * column, covariance - explained * jnp.outer(column, column)), log_probability

    return jax.lax.scan(condition, (mean, covariance), jnp.arange(len(mean)))[1].sum()


def _log_normal_box(family: dist.MultivariateNormal, low: Array, high: Array) -> Array:
    """The log-probability of a finite box. The error falls as the fourth power of the pieces' width."""
    pieces = PIECES.get(len(low), ())
    pieces += (1,) * (len(low) - len(pieces))
    corners = np.array(list(itertools.product(*map(range, pieces))))
    # A side that is a few rounding errors wide cannot be cut, so its pieces coincide and are averaged.
    divisible = high - low > jnp.abs(high) * NARROW**2
    lows = jnp.where(divisible, low + (high - low) * corners / np.array(pieces), low)
    highs = jnp.where(divisible, low + (high - low) * (corners + 1) / np.array(pieces), high)
    logs = jax.vmap(partial(_log_box_by_moments, family.loc, family.covariance_matrix))(lows, highs)
    return logsumexp(logs) - jnp.where(divisible, 0, np.log(pieces)).sum()


class _Variable(NamedTuple):
    """The variable of integration: the value itself, or the support's unbounded coordinate if `mapped`."""

    support: Box
    mapped: Array

    def place(self, y: Array) -> Array:
        return jnp.where(self.mapped, self.support.unconstrain(y), y)

    def log_density(self, log_density: Callable[[Array], Array], places: Array) -> Array:
        def at(t: Array) -> Array:
            value = log_density(jnp.where(self.mapped, self.support.constrain(t), t))
            value += jnp.where(self.mapped, self.support.log_det_jacobian(t), 0)
            return jnp.where(value < jnp.inf, value, -jnp.inf)

        return jax.vmap(at)(places.ravel()).reshape(places.shape)


def _peak(log_density: Callable[[Array], Array], ends: Array) -> tuple[Array, Array]:
    """Where the density is highest, and its log there."""
    # The search is even in a short interval, and logarithmic along one that has a far end.
    far = jnp.abs(ends) >= FAR / 2
    anchor = jnp.where(far[0], jnp.where(far[1], 0, ends[1]), ends[0])
    unit = jnp.where(
        far.any(), jnp.where(anchor == 0, RESOLVED, RESOLVED * jnp.abs(anchor)), ends[1] - ends[0]
    )

    def place(u: Array) -> Array:
        return jnp.clip(anchor + unit * jnp.sinh(u), ends[0], ends[1])

    def narrow(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        points = jnp.linspace(state[0][0], state[0][1], POINTS)
        values = log_density(place(points))
        # Points that rounding cannot tell from the anchor tie, and the peak may lie beyond the last of them.
        best = jnp.argmax(jnp.where(values == values.max(), jnp.abs(points), -1))
        return points[jnp.clip(best + np.array([-1, 1]), 0, POINTS - 1)], points[best], values[best]

    bracket = jnp.arcsinh((ends - anchor) / unit)
    _, best, top = jax.lax.fori_loop(0, ROUNDS, narrow, (bracket, bracket[0], bracket[0]))
    return place(best), top


def _rule(log_density: Callable[[Array], Array], ends: Array, count: int) -> tuple[Array, Array]:
    """Nodes between the ends, `count` on each side of the peak, and the logs of their weights."""
    roots, root_weights = _gauss_legendre(count)
    peak, top = _peak(log_density, ends)
    lengths = jnp.abs(ends - peak)[:, None]

    def halve(step: Array, shrink: Array) -> Array:
        trial = shrink - SPAN * 0.5 ** (step + 1)
        fallen = log_density(peak + _SIDES * lengths * jnp.exp(trial)) < top - FALLS
        return jnp.where(fallen, trial, shrink)

    halvings = HALVINGS if count == NODES else FINE_HALVINGS
    shares = jnp.exp(jax.lax.fori_loop(0, halvings, halve, jnp.zeros((2, 2))))
    scale = lengths * shares[:, :1]
    reach = jnp.arcsinh(shares[:, 1:] / shares[:, :1])
    u = reach * (roots + 1) / 2
    weights = scale * jnp.cosh(u) * reach * root_weights / 2
    nodes = (peak + _SIDES * scale * jnp.sinh(u)).ravel()
    # Where the density has ended or overflowed, its derivatives may be NaN. Such a node stands at the peak.
    is_live = log_density(nodes) > top - 2 * FALLS[1]
    return jnp.where(is_live, nodes, peak), jnp.where(is_live, jnp.log(weights).ravel(), -jnp.inf)


def _log_remainders(values: Array, at_edge: Array) -> Array:
    """The mass beyond each end, from the log-density there and at the next two whole steps inwards."""
    values = jnp.where(at_edge[:, None] & jnp.isfinite(values).all(1, keepdims=True), values, 0)
    power, further = jnp.diff(values).T
    holds = jnp.abs(further - power) < POWER_LAW * power
    return jnp.where(holds, values[:, 0] - jnp.log(jnp.where(holds, power, 1)), -jnp.inf)


def log_integral(
    log_density: Callable[..., Array], theta: Theta, ends: Array, support: Box, count: int
) -> Array:
    """The log of the probability between two `ends`, which lie in `support` and may be infinite.

    It is differentiable in `theta`. A density may be far narrower than the interval, or fall by thousands of
    nits across it, so the peak is found first, and each side has a Gauss-Legendre rule graded to its fall.
    Equal ends give the log-density. They put every node there, so that its derivatives are compiled once.
    """
    point = jax.lax.stop_gradient(ends[0])
    is_point = ends[0] == ends[1]
    ends = jax.lax.stop_gradient(ends.clip(-FAR, FAR))
    edges = jax.lax.stop_gradient(jnp.array([support.low, support.high], float))
    width = ends[1] - ends[0]
    variable = _Variable(support, (jnp.abs(ends - edges) < NEAR * width).any())
    at_edge = (ends == edges) & ~is_point
    margins = jnp.maximum(CLOSEST * jnp.where(width < FAR / 2, width, 1), CLOSEST_TO_SIZE * jnp.abs(ends))
    margins = jnp.minimum(margins, width * math.exp(-NEAR))
    ends = jax.vmap(variable.place)(ends - _SIDES[:, 0] * jnp.where(at_edge, margins, 0))

    frozen = jax.lax.stop_gradient(theta)
    rule = _rule(partial(variable.log_density, partial(log_density, frozen)), ends, count)
    nodes, log_weights = jax.lax.stop_gradient(rule)
    nodes = jnp.where(is_point, point, nodes)
    log_weights = jnp.where(is_point, -math.log(len(nodes)), log_weights)
    # Without a bound there is no remainder to find.
    probes = (ends[:, None] - _SIDES * np.arange(3))[:, : 3 * bool(support.has_low | support.has_high)]
    # A probe that is not needed stands at a node, where the density's derivatives are finite.
    probes = jnp.where(at_edge[:, None], probes, nodes[0])
    values = variable.log_density(lambda y: log_density(theta, y), jnp.append(nodes, probes))
    terms = values[: len(nodes)] + log_weights
    if probes.size:
        terms = jnp.append(terms, _log_remainders(values[len(nodes) :].reshape(2, 3), at_edge))
    total = logsumexp(terms)
    # The cap takes off only the rule's error, so it leaves the derivatives as they are.
    return total - jax.lax.stop_gradient(jnp.where(is_point, 0, jnp.maximum(total, 0)))


def bounds_of(space: Space | None) -> tuple[ArrayLike, ArrayLike]:
    """Those of each element. An angle has none, and neither has a value whose space is unknown."""
    return (space.low, space.high) if isinstance(space, Box) else (-np.inf, np.inf)


def _is_normal_vector(distribution: dist.Distribution) -> bool:
    is_one = type(distribution) is dist.MultivariateNormal and not distribution.batch_shape
    return is_one and distribution.event_shape[0] <= MAX_DIMENSIONS


def has_intervals(likelihood: Likelihood, y: Array, x: Covariates) -> bool:
    """Whether `log_probability` serves a continuous likelihood, whose units are like `y` and `x`."""
    space = likelihood.support_of_unit(x)
    if not (space is None or isinstance(space, Box | Circle)):
        return False
    if likelihood.independent and y.size == 1:
        return True
    if not likelihood.has_distribution:
        return False
    distribution = likelihood.example_distribution(x)
    inner = distributions.innermost(distribution)
    return _is_normal_vector(distribution) or (type(inner) in INTERVALS and distribution.shape() == y.shape)


def log_probability(
    likelihood: Likelihood, theta: Theta, low: Array, high: Array, x: Covariates, nodes: int = NODES
) -> Array:
    """The log-probability that an observation lies between `low` and `high`, element by element.

    An end of a scalar's interval may be infinite. A mass at a censoring point is not counted.
    """
    space = likelihood.support_of_unit(x)
    least, most = bounds_of(space)
    low = jnp.maximum(low, least)
    high = jnp.minimum(high, low + 2 * np.pi if isinstance(space, Circle) else most)
    if likelihood.has_distribution:
        distribution = likelihood.distribution(theta, x)
        inner = distributions.innermost(distribution)
        if _is_normal_vector(distribution):
            return _log_normal_box(distribution, low.ravel(), high.ravel())
        if is_closed(inner):
            return closed_form(inner, low, high).sum()
        # A support that moves may be so small a part of the interval that no search would find it.
        first, last = jax.lax.stop_gradient(distributions.bounds_of(distribution))
        within = jnp.maximum(low, first), jnp.minimum(high, last)
        if not isinstance(space, Circle):
            low, high = select(jnp.all(within[0] < within[1]), within, (low, high))
    support = Box(np.reshape(least, ()), np.reshape(most, ()))

    def log_density(theta: Theta, y: Array) -> Array:
        return likelihood.log_prob(theta, y.reshape(low.shape), x)

    return log_integral(log_density, theta, jnp.stack([low.reshape(()), high.reshape(())]), support, nodes)
