"""MEKLD: the parameters whose distribution is nearest, in posterior-expected KL divergence, to the truth's.

They maximise `E_posterior E_{y ~ θ} log f(y | estimate)`. The outer mean is over weighted draws of `θ`. The
inner one is a sum over a small support, and otherwise is taken over simulated data.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.dataset import BLOCK_ELEMENTS, Data, padded_size, tree_set, tree_take
from mmljax.core.errors import FitError, ModelError
from mmljax.core.fitter import Fitted, Fitter, Options
from mmljax.core.likelihood.numerical import is_inverted
from mmljax.core.linalg import add_diagonal, invert, select, shifted
from mmljax.core.model import Model
from mmljax.core.optimise.loop import Objective, minimise
from mmljax.core.optimise.objective import Chart, Problem, chart_of
from mmljax.core.optimise.scoring import Trial, build_scoring
from mmljax.core.optimise.starts import first_start
from mmljax.core.optimise.termination import Decision, Progress, first_of, is_finite
from mmljax.core.quadrature.integrand import is_summed_whole, outcomes
from mmljax.core.region.assessment import describe, importance_draws
from mmljax.core.region.promises import Summary
from mmljax.core.region.variational import Region, student_points
from mmljax.core.spaces import Counts
from mmljax.core.spaces.layout import Theta
from mmljax.core.status import MODEL_FAULTS, Status, is_among
from mmljax.core.typing import AnyArray, Covariates, PyTree
from mmljax.host.fitters.minimiser import Minimiser
from mmljax.host.fitters.modes import find_modes
from mmljax.host.fitters.regions import as_pairs, find_pieces
from mmljax.host.records import blank_estimates
from mmljax.host.runtime.engine import Engine
from mmljax.host.smc.posterior import Posterior

# The fewest rows that are simulated: in all, from each draw, and for each row of the data.
LEAST_ROWS = 2**15
ROWS_PER_DRAW = 8
ROWS_PER_ROW = 4
# A sampler is taken to hold this many numbers for each that it draws.
SAMPLER_ELEMENTS = 64
# Lighter draws are ignored. They lie so far out that simulating from them overflows.
NEGLIGIBLE = 1e-12
# The gain, in nits, at which the search stops; and the gain that will do at a kink of the simulated rows.
TOLERANCE = 1e-9
LOOSE_TOLERANCE = 1e-3
# A step that promises fewer nits than this has been damped to nothing.
LEAST_STEP = 1e-3 * TOLERANCE
MAX_STEPS = 200
# In units of the posterior's precision. It leaves a parameter that the likelihood ignores where it started.
RIDGE = 1e-6
GOLDEN = (np.sqrt(5) - 1) / 2

ThetaAt = Callable[[Array], Theta]

# Each draw simulates a whole dependent dataset. Fewer are made where those would hold more values than this.
SIMULATED_VALUES = 2**24
# Importance sampling is trusted if its draws are worth this share of as many independent ones.
EFFECTIVE_SHARE = 0.05
# The largest Monte Carlo error that is reported as a result, in the posterior's standard deviations.
WORST_ERROR = 0.15
# The chart is that of one piece of the posterior, and the whole is taken to be at most this much wider.
WIDEST = 3


class _Divergence(NamedTuple):
    """Functions of the chart's coordinates."""

    cost: Callable[[Array], Array]  # The expected cost of a fresh dataset.
    slopes: Callable[[Array], Array]  # For each draw, its own gradient of that.
    curvature: Array  # The Fisher information at the chart's anchor.


def _batch(items: PyTree, elements: int) -> int:
    """How many of a power of two of items to take at once, if each holds so many elements."""
    return min(len(jax.tree.leaves(items)[0]), 1 << (max(1, BLOCK_ELEMENTS // elements).bit_length() - 1))


def _each(function: Callable[[PyTree], PyTree], items: PyTree, elements: int) -> PyTree:
    """`vmap`, in bounded memory."""
    return jax.lax.map(jax.checkpoint(function), items, batch_size=_batch(items, elements))


def _total(function: Callable[[PyTree], Array], items: PyTree, elements: int) -> Array:
    """The sum of `_each`, whose terms are never all held."""
    size = _batch(items, elements)
    blocks = jax.tree.map(lambda leaf: leaf.reshape(len(leaf) // size, size, *leaf.shape[1:]), items)
    zero = jnp.zeros(jax.eval_shape(function, tree_take(items, 0)).shape)

    def add(total: Array, block: PyTree) -> tuple[Array, None]:
        return total + jax.vmap(function)(block).sum(0), None

    return jax.lax.scan(add, zero, blocks)[0]


def _summed(model: Model, data: Data, ys: Array, at: ThetaAt, thetas: Theta, shares: Array) -> _Divergence:
    """By a sum over all the outcomes `ys`."""
    p = model.layout.size
    weights = data.weights.sum()[None] if data.x is None else data.weights

    def table(theta: Theta) -> Array:
        row = jax.vmap(model.unrounded.log_prob, (None, 0, None))
        return jax.vmap(row, (None, None, 0), axis_size=len(weights))(theta, ys, data.x)

    def possible(z: Array) -> Array:
        return jnp.where(central > -jnp.inf, table(at(z)), 0)

    def expected(theta: Theta) -> Array:
        return weights[:, None] * jnp.exp(table(theta))

    central = table(at(jnp.zeros(p)))
    predictive = _total(lambda draw: draw[1] * expected(draw[0]), (thetas, shares), central.size)

    def slopes(z: Array) -> Array:
        scores = jax.jacfwd(possible)(z)
        return _each(lambda theta: -jnp.tensordot(expected(theta), scores, 2), thetas, central.size)

    scores = jax.jacfwd(possible)(jnp.zeros(p))
    curvature = jnp.einsum("ij,ijp,ijq->pq", weights[:, None] * jnp.exp(central), scores, scores)
    return _Divergence(lambda z: -(predictive * possible(z)).sum(), slopes, curvature)


class _Rows(NamedTuple):
    """The rows simulated from the draw of this `number` and from the anchor, weighted for that draw."""

    number: Array
    ys: Array
    weights: Array


def _simulated(
    model: Model, data: Data, key: Array, at: ThetaAt, thetas: Theta, shares: Array
) -> _Divergence:
    """Each draw's rows are paired with rows from the anchor, and both serve both, by the balance heuristic.

    The anchor's mean score is known to be zero. Calibrating the weights to that leaves only the noise in the
    small difference between the two distributions, so the error in standard errors does not grow with `n`.
    """
    count = len(shares)
    origin = jnp.zeros(model.layout.size)
    m = len(data.weights)
    scale = 1.0
    if model.independent:
        m = max(ROWS_PER_DRAW, max(LEAST_ROWS, ROWS_PER_ROW * padded_size(m)) // count)
        scale = data.weights.sum() / m

    def covariates(index: Array) -> Covariates:
        if not model.independent:
            return data.x
        # Rows are spread evenly by weight, so that padding changes nothing.
        places = ((index * m + jnp.arange(m) + 0.5) * GOLDEN) % 1 * data.weights.sum()
        return tree_take(data.x, jnp.searchsorted(jnp.cumsum(data.weights), places))

    def densities(theta: Theta, index: Array, ys: Array) -> Array:
        """With the axes (source, row). A dependent dataset is one row."""
        x = covariates(index)
        if not model.independent:
            return jax.vmap(lambda y: model.unrounded.total(theta, data._replace(y=y)))(ys)[:, None]
        return jax.vmap(lambda y: jax.vmap(model.unrounded.log_prob, (None, 0, 0))(theta, y, x))(ys)

    def simulate(draw: tuple[Array, Theta]) -> _Rows:
        index, theta = draw
        # The same random numbers for both make much of the remaining noise cancel.
        sample = partial(model.likelihood.sample, jax.random.fold_in(key, index), x=covariates(index), n=m)
        both = jax.tree.map(lambda *values: jnp.stack(values), theta, at(origin))
        ys = jax.vmap(sample)(both)
        logs = jax.vmap(densities, (0, None, None))(both, index, ys)
        return _Rows(index, ys, jax.nn.sigmoid(logs[0] - logs[1]))

    def logs_at(rows: _Rows, z: Array) -> Array:
        return densities(at(z), rows.number, rows.ys)

    def cost(z: Array, rows: _Rows) -> Array:
        return -scale * (rows.weights * logs_at(rows, z)).sum()

    def information(item: tuple[_Rows, Array]) -> Array:
        rows, share = item
        scores = jax.jacfwd(partial(logs_at, rows))(origin)
        return share * scale * jnp.einsum("sr,srp,srq->pq", 1 - rows.weights, scores, scores)

    def calibrate(rows: _Rows) -> Array:
        return rows.weights + (1 - rows.weights) * jax.jvp(partial(logs_at, rows), (origin,), (tilt,))[1]

    width = m * (data.y[0].size + len(origin))
    simulated = _each(simulate, (jnp.arange(count), thetas), SAMPLER_ELEMENTS * width)
    noise = _each(partial(jax.grad(cost), origin), simulated._replace(weights=1 - simulated.weights), width)
    curvature = _total(information, (simulated, shares), width + len(origin) ** 2)
    tilt = invert(shifted(curvature))[0] @ (shares @ noise)
    calibrated = simulated._replace(weights=_each(calibrate, simulated, width))
    return _Divergence(
        cost=lambda z: shares @ _each(partial(cost, z), calibrated, width),
        slopes=lambda z: _each(partial(jax.grad(cost), z), simulated, width) - noise,
        curvature=curvature,
    )


class _SmallGain:
    """The curvature is fixed and the posterior is proper, so only the gain that is left matters."""

    def init(self) -> None:
        return None

    def terminate(self, memory: None, progress: Progress[Trial]) -> Decision:
        going = (progress.gain > TOLERANCE) & (progress.predicted > LEAST_STEP)
        going &= progress.steps + 1 < MAX_STEPS
        converged = is_finite(progress.best) & (progress.gain < LOOSE_TOLERANCE)
        return Decision(first_of((going, Status.RUNNING), (converged, Status.OK), default=Status.STALLED))


class _Estimate(NamedTuple):
    summary: Summary
    log_likelihood: AnyArray
    status: AnyArray


def _estimate(
    problem: Problem, data: Data, key: Array, chart: Chart, draws: Array, shares: Array
) -> _Estimate:
    """The estimate from a power of two of posterior `draws`, whose weights are `shares`."""
    model = problem.model
    layout = problem.layout
    origin = jnp.zeros(problem.layout.size)

    def at(z: Array) -> Theta:
        return layout.theta(layout.move(chart.anchor, chart.basis @ z))

    kept = shares > NEGLIGIBLE
    thetas = jax.vmap(layout.theta)(jnp.where(kept[:, None], draws, chart.anchor))
    weights = jnp.where(kept, shares, 0)
    space = model.likelihood.support_of_rows(data.x)
    if model.independent and isinstance(space, Counts) and not space.shape and is_summed_whole(space):
        objective = _summed(model, data, jnp.asarray(outcomes(space, float)), at, thetas, weights)
    elif model.uncensored is not None:
        # The divergence is that of values to come, which are not censored.
        objective = _simulated(model.uncensored, data._replace(y=data.y[:, 0]), key, at, thetas, weights)
    else:
        objective = _simulated(model, data, key, at, thetas, weights)
    curvature = add_diagonal(objective.curvature, RIDGE)

    def evaluate(z: Array, _: None) -> Trial:
        return Trial(z, *jax.value_and_grad(objective.cost)(z), curvature)

    ended = minimise(Objective(evaluate), origin, _SmallGain(), build_scoring(kinks=False))
    converged = ended.status == Status.OK.value
    theta = at(select(converged, ended.z, origin))
    steps = jax.vmap(layout.difference, (None, 0))(chart.anchor, draws)
    summary = describe(problem, chart, steps, shares)[-1]._replace(values=layout.flatten(theta))

    # The Monte Carlo error is judged against the posterior's spread, both in the chart's coordinates.
    moves = (weights[:, None] * objective.slopes(ended.z)) @ invert(shifted(curvature))[0]
    error = jnp.sqrt((moves**2).sum(0)).max()
    spread = jnp.sqrt(shares @ jnp.where(shares[:, None] > 0, steps @ chart.inverse.T, 0) ** 2)
    precise = converged & (error <= WORST_ERROR * jnp.clip(spread.min(), 1, WIDEST))
    status = first_of((precise, Status.OK), default=Status.IMPRECISE)
    return _Estimate(summary, model.likelihood.total(theta, data), status)


def _draw_count(problem: Problem, data: Data) -> int:
    count = np.clip(1024 * problem.layout.size, 4096, 16384)
    if is_inverted((problem.model.uncensored or problem.model).unrounded, data.x):
        count //= 4  # Without a sampler, each draw tabulates a distribution function.
    if not problem.model.independent:
        count = np.clip(SIMULATED_VALUES // data.y.size, 1024, count)
    return 1 << (int(count).bit_length() - 1)


def _by_importance(problem: Problem, data: Data, key: Array, charts: Chart) -> tuple[_Estimate, Array]:
    """The estimate, and whether its draws can be trusted."""
    count = _draw_count(problem, data)
    points, log_weights = importance_draws(problem, data, charts, student_points(problem.layout.size, count))
    shares = jax.nn.softmax(log_weights.ravel())
    estimate = _estimate(problem, data, key, tree_take(charts, 0), points.reshape(count, -1), shares)
    return estimate, shares @ shares < 1 / (EFFECTIVE_SHARE * count)


def _from_draws(problem: Problem, data: Data, key: Array, anchor: Array, values: Array) -> _Estimate:
    layout = problem.layout
    points = jax.vmap(lambda row: layout.point(layout.unflatten(row)))(values)
    steps = jax.vmap(layout.difference, (None, 0))(anchor, points)
    chart = chart_of(anchor, jnp.linalg.cholesky(jnp.atleast_2d(jnp.cov(steps.T))))
    return _estimate(problem, data, key, chart, points, jnp.full(len(points), 1 / len(points)))


def _by_tempering(engine: Engine, problem: Problem, row: np.ndarray, pieces: Region) -> _Estimate | None:
    """For one dataset whose posterior is too irregular for importance sampling. None if this fails too."""
    random = np.random.default_rng(int(engine.seed))
    data = engine.dataset(int(row[0]))
    scales = tree_take(problem.scales, row[0])
    try:
        posterior = Posterior(problem.model, data, scales, as_pairs(pieces), random)
        values = posterior.draw(engine.known(problem, _draw_count), random)
    except (FitError, ModelError):
        return None
    return engine.run(_from_draws, (problem,), row, pieces.chart.anchor[:, 0], values[None], lanes=1)


class MekldFitter(Fitter[Engine]):
    """Finds the pieces of the posterior as for a region code, draws from them, and estimates by the draws."""

    def fit(self, runner: Engine, options: Options, rows: np.ndarray, start: np.ndarray) -> Fitted:
        problem = replace(options.problem, method="mml")
        minimiser = Minimiser(runner, problem)
        pieces = find_pieces(minimiser, rows, find_modes(minimiser, rows, start), start)
        checked = minimiser.evaluate(rows, pieces.chart.anchor[:, 0])
        status = np.where(is_among(checked.status, MODEL_FAULTS), checked.status, pieces.status[:, 0])
        estimates = blank_estimates(len(rows), problem.model)._replace(status=status, mass=checked.mass)
        sound = np.flatnonzero(status == Status.OK)
        if not len(sound):
            return Fitted.of(estimates)
        summary = Summary(*(getattr(estimates, name) for name in Summary._fields))
        results = _Estimate(summary, estimates.log_likelihood, status)
        drawn, trusted = minimiser.run(_by_importance, rows[sound], tree_take(pieces.chart, sound), lanes=1)
        tree_set(results, sound, drawn)
        for one in sound[~trusted, None]:
            again = _by_tempering(runner, problem, rows[one], tree_take(pieces, one))
            if again is None:
                status[one] = Status.IMPRECISE
            else:
                tree_set(results, one, again)
        return Fitted.of(estimates)


MEKLD = MekldFitter(name="mekld", methods=("mekld",), find_start=first_start)
