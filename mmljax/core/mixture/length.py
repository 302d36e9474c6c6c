"""The length of a mixture's message, and the check that keeps it from falling below `I0`.

The code is that of Snob: Wallace and Boulton (1968), "An information measure for classification". For any
responsibilities `r`, its formula splits into the MML87 length of each component on its share of the rows,
that of the weights, and `Σ r log r`. With each component's own `I0` in place of its formula, the sum is an
upper bound on the mixture's `I0`. So the formula is checked one component at a time.

The lengths of single components leave out the lattice's term, which is added once for all the parameters.

The data's resolution limits how narrow a component can be, through a penalty on its width.
A density stands for the probability of a recording cell only while it changes little across the cell. A
narrower component would be credited with probabilities above 1, and would collapse onto a repeated value.
The limit is read from the likelihood itself, so it needs no word on which parameter is a width.

A component whose likelihood is the cell's own probability gains nothing by collapsing, so it needs no limit.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from mmljax.core.dataset import Data
from mmljax.core.length import LOG_TAU, lattice_excess
from mmljax.core.linalg import diagonal, lazy_cond, may_hold, select
from mmljax.core.mixture.components import (
    Components,
    EMStep,
    Expectation,
    MixtureProblem,
    component_at,
    over_components,
)
from mmljax.core.mixture.prior import Resolution, log_priors
from mmljax.core.optimise.objective import Chart, Problem
from mmljax.core.region.promises import choose
from mmljax.core.region.variational import directions, measure_region, opposite_pairs, over_points
from mmljax.core.rounding.cells import middle_of_cell
from mmljax.core.spaces import Censored, Circle, Space, wrap
from mmljax.core.spaces.layout import Theta
from mmljax.core.spaces.record import by_column
from mmljax.core.typing import AnyArray, Covariates

Result = TypeVar("Result")

# Off a grid, the gaps between values say only how near a component may come to being one value. So the limit
# comes in as the share of the component within about a gap of its centre rises through these, and leaves a
# steep line alone. It never falls below the last share of itself, or an exact relation would have no width.
SPREAD_OUT = 0.15
GATHERED = 0.5
LEAST = 1e-6
# At this power the penalty just covers what a normal density overstates on a grid, and is nil above a cell.
SHARPNESS = 10
# A component whose rows pay more than this is held at its width by the limit, and not by the data.
BINDING = 0.02
# Where the likelihood is by cells, a component is probed across this share of one. A normal then counts as
# limited if its standard deviation is under a third of a cell, when the next cells hold too few rows to tell.
WITHIN_CELL = 0.6
# Without a message such a component would shrink for ever, gaining nothing. This share of its drop stops it
# at a tenth of a cell, where under a millionth of it lies outside.
LEAST_DROP = 1 / 9
# A component is screened on both sides of at most this many directions, each with a part in every parameter.
SCREENED = 4
# One whose region costs more than this beyond its formula is measured again, on so many pairs of points.
DOUBTFUL = 0.25
PAIRS = 64
# Its region is then narrowed by this factor, at most this many times, for as long as that helps.
NARROWING = 0.7
NARROWINGS = 12


class Probe(NamedTuple):
    """A point in the thick of a component, and then the two edges of its cell in each continuous column."""

    y: Array
    x: Covariates
    matters: Array  # Whether there is any penalty. See `Resolution`.
    by_cells: Array | None = None  # The columns whose likelihood is the cell's probability, if any is.


def _centre(space: Space | None, data: Data, logs: Array, resolution: Resolution) -> tuple[Array, Array]:
    """For each column, the mean weighted by density, and the share of the component that is gathered there.

    Unlike any one row, these move smoothly with the component, so EM can converge.
    """
    y = data.y.reshape(len(data.y), -1)
    angles = np.array([isinstance(column, Circle) for column in by_column(space)])
    seen = ~jnp.isnan(y) & ~(space.at_censoring_point(y) if isinstance(space, Censored) else jnp.isinf(y))
    weights = seen * data.weights[:, None]
    y = jnp.where(seen, y, 0)
    logs = jnp.where(data.weights > 0, logs, -jnp.inf)
    dense = weights * jnp.maximum(jnp.nan_to_num(jnp.exp(logs - logs.max())), LEAST**2)[:, None]
    centre = (dense * y).sum(0) / dense.sum(0)
    offsets = y - centre
    if angles.any():
        direction = jnp.arctan2((dense * jnp.sin(y)).sum(0), (dense * jnp.cos(y)).sum(0))
        centre = jnp.where(angles, direction, centre)
        offsets = jnp.where(angles, wrap(y - centre), offsets)
    near = 1 / (1 + (offsets / resolution.width.ravel()) ** 4)
    gathered = jnp.nan_to_num((weights * near).sum(0) / weights.sum(0))
    return centre.reshape(data.y.shape[1:]), gathered.reshape(data.y.shape[1:])


def probe_for(task: MixtureProblem, anchor: Array, data: Data, logs: Array, row: Data) -> Probe:
    """Place a probe. `data` are a component's rows, `logs` their log-densities, and `row` a typical one."""
    model = task.problem.model
    resolution = task.resolution
    continuous = model.unrounded.continuous(data)
    space = model.unrounded.support_at(row.x)
    y = row.y
    if not continuous.any():
        return Probe(y[None], row.x, jnp.zeros((), bool))
    matters = resolution.matters.any()
    centre, gathered = lazy_cond(
        ~matters, (y, jnp.zeros(y.shape)), lambda: _centre(space, data, logs, resolution)
    )
    # A regression has no centre apart from its covariates.
    wanted = continuous.reshape(y.shape) & jnp.isfinite(centre) & (jnp.isnan(y) | (row.x is None))
    y = jnp.where(wanted, centre if space is None else space.project(centre), y)
    share = jnp.clip((gathered - SPREAD_OUT) / (GATHERED - SPREAD_OUT), LEAST, 1)
    widths = resolution.width * jnp.where(resolution.on_grid, 1, share)
    by_cells = None
    if model.accuracy is not None:
        y = middle_of_cell(space, y, model.accuracy)
        by_cells = (model.accuracy * resolution.on_grid > 0).ravel()[continuous]
        widths *= jnp.where(model.accuracy * resolution.on_grid > 0, WITHIN_CELL, 1)
    halves = np.eye(y.size)[continuous].reshape(-1, *y.shape) * widths / 2
    if isinstance(space, Censored):
        halves *= ~space.at_censoring_point(y)
    theta = task.problem.layout.theta(anchor)

    def edge(half: Array) -> Array:
        there = y + half if space is None else space.project(y + half)
        allowed = jnp.isfinite(model.unrounded.log_prob(theta, there, row.x))
        return jnp.where(allowed & (space is None or space.contains(there)), there, y)

    edges = jax.vmap(edge)(jnp.concatenate([halves, -halves]))
    return Probe(jnp.concatenate([y[None], edges]), row.x, matters, by_cells)


def _drops(at_probe: Array) -> Array:
    """For each column, the sum of the falls from the centre to the two edges of its cell."""
    return 2 * at_probe[0] - at_probe[1:].reshape(2, -1, *at_probe.shape[1:]).sum(0)


def _penalties(drops: Array) -> Array:
    return jnp.expm1(jnp.log1p(drops**SHARPNESS) / SHARPNESS)


class WidthPenalty(NamedTuple):
    """What a component of `row_count` rows pays for being narrow.

    The drop is 1 for a normal whose standard deviation is half a cell. There the penalty rises as fast as the
    log-density of a repeated value does, so no component is narrower.
    """

    problem: Problem
    probe: Probe
    row_count: Array

    def _shares(self) -> Array:
        """The share of each column's drop that is paid for."""
        if self.probe.by_cells is None:
            return jnp.ones(())
        return jnp.where(self.probe.by_cells, jnp.where(self.problem.terms.fisher, 0, LEAST_DROP), 1)

    def _if_any(self, applies: Array, compute: Callable[[], Result], zeros: Result) -> Result:
        return zeros if len(self.probe.y) == 1 else lazy_cond(~applies, zeros, compute)

    def per_row(self, theta: Theta) -> tuple[Array, Array]:
        """The nits that each row pays, and whether the resolution, and not the rows, sets the width."""

        def compute() -> tuple[Array, Array]:
            log_density = self.problem.model.unrounded.log_prob
            logs = jax.vmap(log_density, (None, 0, None))(theta, self.probe.y, self.probe.x)
            drops = jnp.maximum(_drops(logs), 0)
            paid = jnp.where(self._shares() > 0, self._shares() * drops, 0)
            return _penalties(paid).sum(), _penalties(drops).sum() > BINDING

        return self._if_any(self.probe.matters, compute, (jnp.zeros(()), jnp.zeros((), bool)))

    def expand(self, anchor: Array, step: Array) -> tuple[Array, Array, Array]:
        """The penalty of all the rows, with its slope and curvature in `step`.

        The curvature is that of Gauss-Newton in the log of each drop, so it needs only first derivatives of
        the likelihood. It is exact for a normal, the log of whose drop is linear in that of its width.
        """
        layout = self.problem.layout
        shares = self._shares()

        def log_density(step: Array, y: Array) -> Array:
            theta = layout.theta(layout.move(anchor, step))
            return self.problem.model.unrounded.log_prob(theta, y, self.probe.x)

        def compute() -> tuple[Array, Array, Array]:
            logs, scores = jax.vmap(jax.value_and_grad(log_density), (None, 0))(step, self.probe.y)
            drops = shares * jnp.maximum(_drops(logs), 0)
            slopes = shares * _drops(scores).T
            penalties = _penalties(drops)
            ratios = drops / (1 + penalties)
            # These are `g'` and `g'' + g' / drop`, for the penalty `g` of each drop.
            first = ratios ** (SHARPNESS - 1)
            second = ratios ** (SHARPNESS - 2) * (SHARPNESS - (SHARPNESS - 1) * ratios**SHARPNESS)
            second /= 1 + penalties
            count = self.row_count
            return count * penalties.sum(), count * slopes @ first, count * (slopes * second) @ slopes.T

        zeros = jnp.zeros(()), jnp.zeros(len(step)), jnp.zeros((len(step), len(step)))
        return self._if_any(self.probe.matters & jnp.any(shares > 0), compute, zeros)


def parameter_count(task: MixtureProblem, components: Components) -> Array:
    """The number of the mixture's free parameters, with its weights."""
    return jnp.asarray(components.k) * (task.problem.layout.size + 1) - 1


def laplace(cost: Array, chart: Chart) -> Array:
    """`-log h - log f + ½ log det(F/2π)`, for the `F` that the chart whitens."""
    return cost - jnp.log(diagonal(chart.basis)).sum() - len(chart.basis) / 2 * LOG_TAU


def _of_weights(components: Components, counts: AnyArray) -> Array:
    """`laplace` for the weights, as the parameters of a multinomial that has these counts."""
    k = components.k
    log_weights = jnp.where(components.used, components.log_weights, 0)
    return (k - 1) / 2 * (jnp.log(counts.sum()) - LOG_TAU) - gammaln(1.0 * k) - (counts + 0.5) @ log_weights


def shared_terms(task: MixtureProblem, components: Components, counts: AnyArray) -> Array:
    """All of the objective but the components' own lengths and `Σ r log r`."""
    problem = task.problem
    cost = -jnp.where(components.used, components.log_weights, 0) @ counts
    if not may_hold(task.has_length):
        return cost
    length = _of_weights(components, counts) - gammaln(components.k + 1.0)
    length += lattice_excess(parameter_count(task, components))
    if problem.model.scales is not None:
        thetas = jax.vmap(problem.layout.theta)(components.chart.anchor)
        length -= log_priors(problem.model, thetas, problem.scales, components.used)[1]
    return select(task.has_length, length, cost)


class Centre(NamedTuple):
    """What the M step found at a component's estimate, which is the centre of its region."""

    probe: Probe
    cost: Array
    log_likelihood: Array


class Excess(NamedTuple):
    """How much more than `laplace` a component costs, by its region and by an estimate of its `I0`."""

    region: Array
    evidence: Array
    detail: Array  # How much more its rows cost over the region than at the estimate.
    width: Array  # The region's width, as a share of the chart's.


def _excess(penalty: WidthPenalty, rows: Data, chart: Chart, centre: Centre, degenerate: AnyArray) -> Excess:
    """Screen a component. If it is doubtful, measure ever narrower regions on more points.

    The screen's points are the first batch, and the others follow, so the program holds the likelihood once.
    """
    problem = penalty.problem
    layout = problem.layout
    count = penalty.row_count
    p = layout.size
    screened = np.vstack([directions(p)[:SCREENED], -directions(p)[:SCREENED]])
    points = np.vstack([np.resize(screened, (2 * SCREENED, p)), opposite_pairs(p, PAIRS, 1)])
    batches = jnp.asarray(points.reshape(-1, 2 * SCREENED, p))
    in_screen = np.arange(len(points)) < len(screened)
    in_pairs = np.arange(len(points)) >= 2 * SCREENED
    # `F` vanishes with the component's rows, but the prior still confines it, about as one more row would.
    widest = jnp.where(degenerate, 1, jnp.sqrt(count / (count + 1)))

    def costs_at(step: Array) -> Array:
        cost, log_likelihood = problem.confined_cost(rows, chart.anchor, step)
        per_row, _ = penalty.per_row(layout.theta(layout.move(chart.anchor, layout.confine(step)[0])))
        return jnp.stack([cost + count * per_row, log_likelihood])

    def measure(width: Array, is_screen: Array) -> Excess:
        def fill(batch: Array, results: Array) -> Array:
            steps = width * component_at(batches, batch) @ chart.basis.T
            return results.at[batch].set(over_points(costs_at, steps, rows))

        first, last = jnp.where(is_screen, np.array([0, 1]), np.array([1, len(batches)]))
        results = jax.lax.fori_loop(first, last, fill, jnp.zeros((*batches.shape[:2], 2)))
        costs, log_likelihoods = results.reshape(-1, 2).T
        terms = costs - centre.cost - (points**2).sum(1) / 2 - p * jnp.log(width)
        weights = jnp.where(is_screen, in_screen / in_screen.sum(), in_pairs / in_pairs.sum())
        region = measure_region(terms, weights=weights)
        evidence = jnp.where(is_screen, region.trusted_length, region.evidence)
        detail = region.mean(centre.log_likelihood - log_likelihoods)
        return Excess(region.trusted_length, evidence, detail, width)

    def attempt(state: tuple[Excess, Array, Array]) -> tuple[Excess, Array, Array]:
        best, attempts, _ = state
        is_screen = attempts == 0
        new = measure(jnp.where(is_screen, 1, widest * NARROWING ** (attempts - 1)), is_screen)
        passes = is_screen & (new.region < DOUBTFUL) & ~degenerate & (count > p)
        # The screen has too few points to be compared with the others.
        is_better = (attempts <= 1) | (new.region < best.region) | jnp.isinf(best.region)
        is_finished = passes | ~is_better | (attempts == NARROWINGS)
        return select(is_better, new, best), attempts + 1, is_finished

    zero = jnp.zeros(())
    start = (Excess(zero, zero, zero, zero), zero, jnp.zeros((), bool))
    best, _, _ = jax.lax.while_loop(lambda state: ~state[-1], attempt, start)
    return best._replace(evidence=jnp.minimum(best.evidence, best.region))


def _overlap(task: MixtureProblem, components: Components) -> Array:
    """What the labels fail to save where components are alike. It is `log m!` for `m` that are identical."""

    def distance(chart: Chart, other: Array) -> Array:
        return jnp.sum((chart.inverse @ task.problem.layout.difference(chart.anchor, other)) ** 2)

    squares = jax.vmap(jax.vmap(distance, (None, 0)), (0, None))(components.chart, components.chart.anchor)
    shared = jnp.exp(-jnp.maximum(squares, squares.T) / 8)
    earlier = components.used[:, None] & np.tri(len(shared), k=-1, dtype=bool)
    return jnp.log1p(jnp.where(earlier & ~jnp.isnan(shared), shared, 0).sum(1)).sum()


class EMLength(NamedTuple):
    """A mixture's length, whether that is the region code's, and each component's `Excess`."""

    length: AnyArray
    is_region: AnyArray
    excess: Excess


def check_formula(task: MixtureProblem, step: EMStep, expectation: Expectation, centres: Centre) -> EMLength:
    """Choose between the regions and the formula, which is the length with `laplace` for each component."""
    components = step.components
    counts = step.counts
    k = components.k

    def of_component(j: Array) -> Excess:
        chart, degenerate = component_at((components.chart, components.is_degenerate), j)
        centre, logs = component_at((centres, expectation.logs), j)
        rows, _ = task.rows_of(jnp.exp(expectation.log_responsibilities(j)), logs)
        penalty = WidthPenalty(task.problem, centre.probe, jnp.asarray(counts)[j])
        return _excess(penalty, rows, chart, centre, degenerate)

    excess = over_components(of_component, components)
    exact = gammaln(counts.sum() + k) - gammaln(1.0 * k) - gammaln(counts + 1).sum()
    shared = exact - _of_weights(components, counts) + _overlap(task, components)
    # Both lengths are measured from the formula.
    evidence = excess.evidence.sum() + shared - lattice_excess(parameter_count(task, components))
    is_minimum = ~(components.used & components.is_degenerate).any()
    holds = choose(jnp.zeros(()), is_minimum=is_minimum, evidence=evidence).formula_holds
    length = jnp.where(holds, step.formula, step.formula + excess.region.sum() + shared)
    return EMLength(jnp.where(jnp.isnan(length), jnp.inf, length), ~holds, excess)
