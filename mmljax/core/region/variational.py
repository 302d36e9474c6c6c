"""Measuring a region, and finding the cheapest: Gaussian variational inference by natural gradient.

A region `q` is a normal distribution of steps from an anchor. It is cut off wherever the posterior is zero,
and its entropy pays for the cut. Its length is the negative evidence lower bound, plus the cost of a lattice:

    L(q) = E_q[-log h - log f] - entropy(q) + (p/2) log(2πe κ_p)

Every dataset's means are taken on the same fixed points. The mean Hessian comes from Stein's lemma.

References:
    Opper and Archambeau (2009), "The variational Gaussian approximation revisited".
    Khan and Nielsen (2018), "Fast yet simple natural-gradient descent for variational inference in complex
    models".
"""

from collections.abc import Callable
from functools import cache
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp
from scipy import special, stats

from mmljax.core.dataset import BLOCK_ELEMENTS, Data
from mmljax.core.length import constant_terms
from mmljax.core.linalg import diagonal, select
from mmljax.core.optimise.objective import Chart, Values, chart_of
from mmljax.core.optimise.termination import first_of, is_far
from mmljax.core.spaces.layout import Layout
from mmljax.core.status import Status
from mmljax.core.typing import AnyArray, PyTree

# The screen probes at most this many directions, each on both sides.
MAX_DIRECTIONS = 32
# Degrees of freedom of the importance sampler's Student t.
TAIL = 4
# An evaluation of the cost holds about this many arrays of the data's size.
ARRAYS = 8
# An estimate lies in a region if it is within this many standard deviations of the centre on every axis.
INSIDE = 3.0
# Uniform points keep this far from 0 and 1, where a quantile is infinite.
MARGIN = 1e-12

# A region is also cut off where the cost is this many nits above its mean. Such a point swamps the rest.
CLIFF = 30.0
# A region must keep this share of its normal, for the points inside it to be enough.
LEAST_INSIDE = 0.25

# From an anchor and a step to `-log h - log f` per unit of the step: infinite where the posterior is zero.
Cost = Callable[[Array, Array], Array]

# A well-determined model takes about 10 steps, and a barely determined one about 100.
MAX_STEPS = 400
# Until some trial has a finite length, each is this much narrower than the last, for at most so many steps.
NARROWER = 0.1
NARROWINGS = 40
# A region that is fewer rounding errors wide than this has points that coincide, and no true length.
RESOLVED = 30.0
# At its best a region's mean curvature is 1, in its own units. No bound accounts for this many times that.
STEEP = 1e3


@cache
def directions(p: int) -> np.ndarray:
    """Rows of length √p, orthogonal to one another, along no axis: a cubature rule of degree three."""
    random = np.random.default_rng(0).normal(size=(p, min(p, MAX_DIRECTIONS)))
    return np.sqrt(p) * np.linalg.qr(random)[0].T


def _sobol(count: int, dimension: int, seed: int) -> np.ndarray:
    points = stats.qmc.Sobol(dimension, seed=seed).random_base2((count - 1).bit_length())
    return points.clip(MARGIN, 1 - MARGIN)


@cache
def opposite_pairs(p: int, least: int, number: int) -> np.ndarray:
    """Opposite pairs with a standard normal's mean and covariance. Each `number` gives an independent set."""
    half = special.ndtri(_sobol(max(least, 2 * p), p, number))
    half = np.linalg.solve(np.linalg.cholesky(half.T @ half / len(half)), half.T).T
    return np.vstack([half, -half])


def normal_points(p: int, number: int) -> np.ndarray:
    """As many points as a region of `p` parameters is fitted or measured on."""
    return opposite_pairs(p, int(np.clip(24 * p, 64, 1024)), number)


@cache
def student_points(p: int, least: int) -> np.ndarray:
    uniform = _sobol(least, p + 1, 100)
    return special.ndtri(uniform[:, 1:]) * np.sqrt(TAIL / stats.chi2.ppf(uniform[:, :1], TAIL))


def over_points(function: Callable[[PyTree], PyTree], points: PyTree, data: Data | None) -> PyTree:
    """`vmap`, over as many points at a time as keeps the memory bounded."""
    if data is None:
        return jax.vmap(function)(points)
    # Points that go together read a wide design once, and need about as much memory as it does.
    room = max(BLOCK_ELEMENTS // ARRAYS, sum(leaf.size for leaf in jax.tree.leaves(data.x)))
    batch = 1 << (max(1, room // data.y.size).bit_length() - 1)
    count = len(jax.tree.leaves(points)[0])
    return jax.vmap(function)(points) if count <= batch else jax.lax.map(function, points, batch_size=batch)


class Measurement(NamedTuple):
    """A region's points, after the cut. Lengths keep whatever constant the terms had."""

    terms: Array  # `-log h - log f + log q` at each point, where `q` is the density before the cut.
    shares: Array  # The points' weights, which total 1. A point that was cut off has none.
    kept: Array  # The share of the region that the cut left.

    def mean(self, values: Array) -> Array:
        """The region's mean of one value for each point."""
        return (self.shares * jnp.where(self.shares > 0, values, 0)).sum()

    @property
    def length(self) -> Array:
        """`L`, without its last term, which is `lattice_excess`."""
        return self.mean(self.terms) - jnp.log(self.kept)

    @property
    def trusted_length(self) -> Array:
        """`length`, or infinity if too few points lie inside."""
        return jnp.where(self.kept >= LEAST_INSIDE, self.length, jnp.inf)

    @property
    def evidence(self) -> Array:
        """`I0`, by importance sampling from the region. It is never above `length`."""
        return -logsumexp(-self.terms, b=self.shares * self.kept, where=self.shares > 0)


def measure_region(terms: Array, inside: Array | None = None, weights: Array | None = None) -> Measurement:
    """By default the points `inside` the cut are those with finite `terms`, and their `weights` are equal."""
    inside = jnp.isfinite(terms) if inside is None else inside
    masses = jnp.where(inside, 1 / terms.size if weights is None else weights, 0).astype(terms.dtype)
    kept = masses.sum()
    return Measurement(terms, masses / kept, kept)


class RegionRule(NamedTuple):
    """How a region steps, and when it stops. The defaults suit a posterior with bounds and funnels."""

    tolerance: float = 1e-3  # The predicted gain, in nits, below which a region has converged.
    loose_tolerance: float = 0.05  # The gain that will do once steps stop helping.
    least_rate: float = 1e-4  # Steps have stopped helping at this rate,
    least_rate_when_close: float = 0.005  # or at this one once the gain is below `loose_tolerance`.
    shape_floor: float = 0.1  # The least curvature believed for a width, which then at most triples.
    centre_floor: float = 0.5  # The least curvature believed for the centre.
    growth: float = 1.5  # Multiplies the rate after a step that gains.
    decay: float = 3.0  # Divides it after any other.
    # Against a soft bound a region must slide and widen together, in short steps. Momentum adds them up.
    has_momentum: bool = True


DEFAULT_RULE = RegionRule()


class Normal(NamedTuple):
    """The distribution of `layout.move(anchor, root @ z)`. `log_volume` is the log-determinant of `root`."""

    anchor: Array
    root: Array
    log_volume: Array


class Region(NamedTuple, Generic[Values]):
    """A region, its length on the points that it was fitted to, and how its search ended."""

    chart: Chart
    length: Values
    status: Values


class RegionSearch(NamedTuple):
    """The end of a search. `normal` is the region with the root that was fitted, which is not triangular."""

    region: Region
    normal: Normal
    steps: Array


class _Trial(NamedTuple):
    """A normal and its length, with the mean gradient and Hessian of the cost in the normal's own units."""

    normal: Normal
    length: Array
    gradient: Array
    hessian: Array
    is_cut: Array
    gain: Array


class _Move(NamedTuple):
    """A change of a normal, in its own units. `log_growth` is the log-determinant of `stretch`."""

    drift: AnyArray
    stretch: AnyArray
    log_growth: AnyArray


class _State(NamedTuple):
    best: _Trial
    rate: Array
    steps: Array
    momentum: _Move


def _evaluate(cost: Cost, layout: Layout, normal: Normal, points: np.ndarray, data: Data | None) -> _Trial:
    p = layout.size

    def shifted_cost(shift: Array, step: Array) -> Array:
        return cost(layout.move(normal.anchor, shift), step)

    def with_slopes(step: Array) -> tuple[Array, Array, Array]:
        if layout.is_flat():
            value, slope = jax.value_and_grad(cost, 1)(normal.anchor, step)
            return value, slope, slope
        value, (by_shift, by_step) = jax.value_and_grad(shifted_cost, (0, 1))(jnp.zeros(p), step)
        return value, by_shift, by_step

    costs, by_shift, by_step = over_points(with_slopes, points @ normal.root.T, data)
    inside = jnp.isfinite(costs + by_step.sum(1))
    gradient = jnp.where(inside[:, None], by_shift, 0).sum(0) @ normal.root / inside.sum()
    hessian = points.T @ jnp.where(inside[:, None], by_step, 0) @ normal.root / inside.sum()
    hessian = (hessian + hessian.T) / 2
    measured = measure_region(costs - (points**2).sum(1) / 2, inside)
    length = measured.trusted_length - normal.log_volume + constant_terms(p)
    gain = (gradient**2).sum() / 2 + ((hessian - np.eye(p)) ** 2).sum() / 4
    return _Trial(normal, length, gradient, hessian, ~inside.all(), gain)


def _next_move(state: _State, rule: RegionRule) -> _Move:
    """The natural-gradient step at the state's rate, added to its momentum."""
    best, rate, steps, momentum = state
    curvatures, axes = jnp.linalg.eigh(best.hessian)
    is_lost = jnp.isinf(best.length)
    widths = jnp.maximum(curvatures, rule.shape_floor) ** (-rate / 2)
    # The first step has no length. It evaluates the start, so that the cost is traced only once.
    widths = jnp.where(is_lost, jnp.where(steps > 0, NARROWER, 1), widths)
    drift = -rate * axes @ (best.gradient @ axes / jnp.maximum(curvatures, rule.centre_floor))
    drift = jnp.where(is_lost, 0, drift) + momentum.drift
    axes = jnp.where(is_lost, np.eye(len(axes)), axes)
    stretch = (axes * widths) @ axes.T @ momentum.stretch
    return _Move(drift, stretch, jnp.log(widths).sum() + momentum.log_growth)


def _moved(layout: Layout, normal: Normal, move: _Move) -> Normal:
    shift = normal.root @ move.drift
    root = layout.carry(normal.anchor, shift, normal.root @ move.stretch)
    log_volume = normal.log_volume + move.log_growth if layout.is_flat() else jnp.linalg.slogdet(root)[1]
    return Normal(layout.move(normal.anchor, shift), root, log_volume)


def _is_escaping(layout: Layout, normal: Normal) -> Array:
    """Whether a region's edge is heading for overflow, as it does when the posterior is improper."""
    extent = INSIDE * jnp.sqrt((normal.root**2).sum(1))
    above = is_far(layout, layout.move(normal.anchor, extent))
    return above | is_far(layout, layout.move(normal.anchor, -extent))


def _is_lost_in_rounding(layout: Layout, chart: Chart, hessian: Array) -> Array:
    """Whether a region is where floats cannot follow the posterior, as in the neck of a funnel."""
    widths = 1 / jnp.linalg.norm(chart.inverse, axis=0)
    rounding = jnp.finfo(widths.dtype).eps * layout.resolution(chart.anchor)
    return ~jnp.all(widths > RESOLVED * rounding) | ~(jnp.abs(diagonal(hessian)).mean() < STEEP)


def fit_region(
    cost: Cost,
    layout: Layout,
    start: Chart,
    *,
    points: np.ndarray,
    rule: RegionRule = DEFAULT_RULE,
    limit: Array | int = MAX_STEPS,
    rounding: Array | float = 0.0,
    data: Data | None = None,
) -> RegionSearch:
    """Minimise the length of a region over its centre and shape, by damped natural-gradient steps.

    Args:
        start: The search starts from this chart's standard normal.
        points: Rows with a standard normal's mean and covariance.
        limit: The most steps. With fewer than `MAX_STEPS`, a region need not converge to be `OK`.
        rounding: The cost's rounding error. Smaller gains and losses are ignored.
        data: What the cost reads, if that is too large to evaluate at all the points at once.
    """
    p = layout.size
    at_rest = _Move(np.zeros(p), np.eye(p), np.zeros(()))

    def step(state: _State) -> _State:
        best, rate, steps, momentum = state
        move = _next_move(state, rule)
        trial = _evaluate(cost, layout, _moved(layout, best.normal, move), points, data)
        is_lost = jnp.isinf(best.length)
        is_better = is_lost | (trial.length < best.length + rounding)
        accumulates = is_better & ~is_lost & (rate < 1) & (limit == MAX_STEPS) & rule.has_momentum
        new_rate = jnp.where(is_better, jnp.minimum(1, rule.growth * rate), rate / rule.decay)
        rate = jnp.where(momentum.drift.any(), rate, new_rate)
        return _State(select(is_better, trial, best), rate, steps + 1, select(accumulates, move, at_rest))

    def is_unfinished(state: _State) -> Array:
        best, rate, steps, _ = state
        can_gain = (best.gain > rule.tolerance + rounding) & ~_is_escaping(layout, best.normal)
        least_rate = jnp.where(best.gain < rule.loose_tolerance, rule.least_rate_when_close, rule.least_rate)
        is_going = jnp.where(jnp.isinf(best.length), steps < NARROWINGS, can_gain)
        return is_going & (rate > least_rate) & (steps < limit)

    normal = Normal(start.anchor, start.basis, jnp.log(diagonal(start.basis)).sum())
    zero = jnp.zeros(())
    blank = _Trial(normal, jnp.full((), jnp.inf), jnp.zeros(p), jnp.eye(p), jnp.zeros((), bool), zero)
    end = jax.lax.while_loop(is_unfinished, step, _State(blank, jnp.ones(()), jnp.zeros((), int), at_rest))
    best = end.best
    # Gradients do not see a bound, so against one a region has converged when no step helps.
    has_converged = (best.gain < rule.loose_tolerance + rounding) | (best.is_cut & (end.steps < MAX_STEPS))
    chart = chart_of(best.normal.anchor, best.normal.root)
    status = first_of(
        (jnp.isinf(best.length), Status.NO_START),
        (_is_lost_in_rounding(layout, chart, best.hessian), Status.IMPLAUSIBLE),
        (_is_escaping(layout, best.normal) | ~(has_converged | (limit < MAX_STEPS)), Status.DIVERGED),
        default=Status.OK,
    )
    return RegionSearch(Region(chart, best.length, status), best.normal, end.steps)
