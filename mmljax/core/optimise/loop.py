"""The one loop by which objectives are minimised, and one round of a fit as a use of it.

Between rounds a batch regroups its unfinished datasets, an ill-conditioned problem changes its basis, and the
Monte Carlo route draws afresh.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from mmljax.core.dataset import Data
from mmljax.core.errors import ModelError
from mmljax.core.fisher.information import Route
from mmljax.core.length import log_det_error
from mmljax.core.linalg import Flag, invert, matmul, may_hold, quadratic_form, select, shifted, whiten
from mmljax.core.optimise.objective import (
    Chart,
    Evaluation,
    Penalty,
    Phase,
    Problem,
    Values,
    evaluate,
    plain_chart,
)
from mmljax.core.optimise.scoring import Optimizer, ScoringState, build_scoring
from mmljax.core.optimise.termination import DescentRule, Point, Progress, StoppingRule, first_of, is_finite
from mmljax.core.status import Status
from mmljax.core.typing import AnyArray, PyTree

# A fit turns to the formula when a step promises fewer nits than the first, or than a standard error in each
# parameter. A search for a mode needs the second.
APPROACH = 1.0
ARRIVAL = 0.01
# A step that promises less than this is near the mode, however much damping has held back.
SPENT = 1e-6
# The turn is made at a point that costs at most this much more than the best: in nits, and in units of `eps`.
TURN_RISE = 1e-3
TURN_RISE_EPS = 1e3

# What optax raises when an optimiser is given parameters or arguments of a form that it does not take.
_MISMATCHES = (AttributeError, KeyError, TypeError, ValueError)

MAX_ROUNDS = 40


class Objective(NamedTuple, Generic[Point]):
    """A function to minimise. `evaluate` takes a point and a context, which is any pytree."""

    evaluate: Callable[[Array, PyTree], Point]
    context: PyTree = None  # For the first evaluation.
    next_context: Callable[[Progress[Point]], PyTree] | None = None  # For later ones, as for a warm start.
    has_changed: Callable[[Point], Array] | None = None  # Whether a point is the first of a new objective.


class Minimised(NamedTuple, Generic[Point]):
    """The best point so far, the objective there and the gain that is left; and then the loop's own state."""

    z: Array
    best: Point
    gain: Array
    status: Array
    steps: Array
    memory: PyTree
    context: PyTree
    next_z: Array
    optimizer: optax.OptState
    interrupted: Array


def _step(objective: Objective, optimizer: Optimizer, last: Minimised) -> tuple[Progress, optax.OptState]:
    """Evaluate the next point, and let the optimiser judge it and propose another."""

    # A line search differentiates this, and insists that it name every other argument.
    def value_fn(z: Array, curvature: Array | None = None, noise: Array | None = None) -> Array:
        held = jax.lax.stop_gradient(z)
        there = objective.evaluate(held, last.context)
        return there.value + there.gradient @ (z - held)

    z = last.next_z
    trial = objective.evaluate(z, last.context)
    changed = False if objective.has_changed is None else objective.has_changed(trial)
    state = last.optimizer
    if isinstance(state, ScoringState):
        state = select(changed, optimizer.init(z), state)
    extra = {"value": trial.value, "grad": trial.gradient, "curvature": trial.curvature, "noise": trial.slack}
    update, state = optimizer.update(trial.gradient, state, z, value_fn=value_fn, **extra)
    if isinstance(state, ScoringState):
        judged = state
    else:
        # Other optimisers judge nothing, so every finite point is accepted and `F` says what is left to gain.
        finite = is_finite(trial)
        gain = quadratic_form(invert(shifted(trial.curvature))[0], trial.gradient) / 2
        unjudged: PyTree = build_scoring(kinks=False).init(z)
        judged = unjudged._replace(accepted=finite, gain=gain, predicted=jnp.where(finite, gain, 0))
    first = (last.steps < 0) | changed
    best_z, best = select(judged.accepted | first, (z, trial), (last.z, last.best))
    progress = Progress(
        steps=last.steps + 1,
        first=first,
        z=z,
        trial=trial,
        previous_z=last.z,
        previous=last.best,
        best_z=best_z,
        best=best,
        update=update,
        usable=jnp.isfinite(update).all(),
        accepted=judged.accepted,
        gain=judged.gain,
        predicted=judged.predicted,
        kinked=judged.kinked,
    )
    return progress, state


def minimise(
    objective: Objective[Point], start: Array, rule: StoppingRule[Point], optimizer: Optimizer
) -> Minimised[Point]:
    """Minimise from `start` until the rule says to stop, with one evaluation for each step.

    The start is always evaluated, and is not counted as a step. The shape of the loop is that of Rader, Lyons
    and Kidger (2024), "Optimistix: modular optimisation in JAX and Equinox".
    """
    # Tracing the objective is most of the cost of setting up, so its shapes and its uses share one trace.
    evaluate_at = jax.jit(objective.evaluate, inline=True)

    def iterate(last: Minimised[Point]) -> Minimised[Point]:
        progress, state = _step(objective._replace(evaluate=evaluate_at), optimizer, last)
        decision = rule.terminate(last.memory, progress)
        return Minimised(
            z=progress.best_z if decision.best_z is None else decision.best_z,
            best=progress.best,
            gain=progress.gain,
            status=decision.status,
            steps=progress.steps,
            memory=decision.memory,
            context=objective.next_context(progress) if objective.next_context else last.context,
            next_z=progress.next_z if decision.next_z is None else decision.next_z,
            optimizer=state,
            interrupted=jnp.asarray(decision.interrupted),
        )

    def is_running(last: Minimised[Point]) -> Array:
        # If the body tested the status, XLA would compute it twice, at a fifth of the cost of a small step.
        return (last.status == Status.RUNNING.value) & ~last.interrupted

    unstarted = Minimised(
        z=start,
        best=optax.tree.zeros_like(evaluate_at.eval_shape(start, objective.context)),
        gain=jnp.zeros((), start.dtype),
        status=jnp.asarray(Status.RUNNING.value, int),
        steps=jnp.asarray(-1, int),
        memory=rule.init(),
        context=objective.context,
        next_z=start,
        optimizer=optimizer.init(start),
        interrupted=jnp.zeros((), bool),
    )
    return jax.lax.while_loop(is_running, iterate, unstarted)


def _with_slow_weights(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """`optax.lookahead` moves a pair of vectors. The solver follows the fast one, and the slow is state."""

    def init(fast: PyTree) -> tuple[optax.OptState, Array]:
        return optimizer.init(optax.LookaheadParams.init_synced(fast)), fast

    def update(gradient: PyTree, state: PyTree, fast: PyTree = None) -> tuple[Array, PyTree]:
        inner, slow = state
        steps, inner = optimizer.update(gradient, inner, optax.LookaheadParams(fast, slow))
        return steps.fast, (inner, slow + steps.slow)

    return optax.GradientTransformation(init, update)


def adapted(optimizer: optax.GradientTransformation, start: Array) -> Optimizer:
    """A user's optimiser as the solver calls it. One that cannot be called so is refused."""
    with suppress(*_MISMATCHES):
        state = jax.eval_shape(optimizer.init, optax.LookaheadParams.init_synced(start))
        if isinstance(state, optax.LookaheadState):
            optimizer = _with_slow_weights(optimizer)
    inner = optax.with_extra_args_support(optimizer)

    def update(gradient: PyTree, state: PyTree, params: PyTree = None, **extra: object) -> PyTree:
        try:
            return inner.update(gradient, state, params, **extra)
        except ModelError:
            raise
        except _MISMATCHES as error:
            raise ValueError(
                f"`optimizer` failed on a vector of parameters ({error}). Its `update` is given the "
                f"gradient, its state, the vector, and the keywords {sorted(extra)}. An optax.lookahead must "
                "be the outermost transformation, around an optimiser that needs only gradients."
            ) from error

    return Optimizer(inner.init, update)


class Plan(NamedTuple):
    """What a round is to do. Every field may differ between the datasets of a batch."""

    steps: int | AnyArray  # The most steps to take. With none, the round only evaluates its starting point.
    finding_mode: bool | AnyArray = False  # Whether to minimise the posterior's cost before the formula.
    stop_at_mode: bool | AnyArray = False  # Whether to end the round once that is done.
    rebase: bool | AnyArray = False  # Whether to work in the chart's basis, or on the plain axes.


class SolverResult(NamedTuple, Generic[Values]):
    """Where a round ended."""

    chart: Chart[Values]  # Anchored there. It whitens `F`; or the curvature, at the posterior's mode.
    status: Values
    steps: Values
    finding_mode: Values
    ill: Values  # Whether the next round needs the chart's basis.
    value: Values  # The objective: for the methods with a length, the formula.
    cost: Values  # The objective without its Fisher term.
    log_likelihood: Values
    noise: Values  # How much of `value` rounding could account for.
    error: Values  # The Monte Carlo error of the formula.
    fault: Values  # What the checks of `F` found at the end.
    first_fault: Values  # What they found at the start.
    mass: Values
    correlation: Values  # `F` in the round's basis, with the rounding error of each entry made equal.

    @property
    def is_unfinished(self) -> AnyArray:
        """Whether it ended only because it ran out of steps, reached the mode or needs a new basis."""
        return (self.status == Status.RUNNING.value) | (self.status == Status.ILL_CONDITIONED.value)

    def next_plan(self, whole: Plan) -> Plan:
        """What is left of the plan for a `whole` descent."""
        return Plan(whole.steps - self.steps, self.finding_mode, whole.stop_at_mode, self.ill)

    def followed_by(self, latest: "SolverResult") -> "SolverResult":
        """One result for these rounds and the latest. If that could not start, these had run off."""
        status = first_of((latest.status == Status.NO_START.value, Status.DIVERGED), default=latest.status)
        return latest._replace(status=status, steps=self.steps + latest.steps, first_fault=self.first_fault)


def step_limit(optimizer: optax.GradientTransformation | None) -> int:
    """The most steps of all rounds together. A user's optimiser may be of the first order."""
    return 6_000 if optimizer is None else 20_000


def is_sampled(problem: Problem, data: Data) -> Flag:
    """Whether the objective rests on Monte Carlo draws, which are frozen at each round's anchor."""
    by_draws = may_hold(problem.terms.fisher) and problem.route(data) is Route.MONTE_CARLO
    return by_draws and problem.terms.fisher


def _next_phase(problem: Problem, plan: Plan, progress: Progress[Evaluation]) -> Phase:
    """Once the mode is near, the descent turns to the formula at the next point that is no worse."""
    p = problem.parameter_count
    enough = jnp.where(plan.stop_at_mode, ARRIVAL, jnp.maximum(APPROACH, p / 2))
    unhindered = (progress.gain < enough * (1 + p)) | (progress.predicted < SPENT)
    near = (progress.predicted < enough) & unhindered | ~progress.usable
    cost = progress.best.cost
    no_worse = cost + TURN_RISE + TURN_RISE_EPS * float(jnp.finfo(cost.dtype).eps) * jnp.abs(cost)
    return Phase(
        progress.trial.finding_mode, jnp.where(near, no_worse, -jnp.inf), jnp.asarray(plan.stop_at_mode, bool)
    )


def descend(
    problem: Problem,
    optimizer: optax.GradientTransformation | None,
    data: Data,
    key: Array,
    chart: Chart,
    plan: Plan,
    *,
    trusted: Array | None = None,
    penalty: Penalty | None = None,
) -> SolverResult:
    """One round of a fit, from the chart's anchor. The optimiser is Fisher scoring unless one is given.

    A caller that will come back with new weights can end the round early: a step that promises fewer than
    `trusted` nits is then the last, and is taken unseen. With scoring, a `penalty` adds to the cost.
    """
    dtype = chart.anchor.dtype
    start = jnp.zeros(problem.layout.size, dtype)
    chart = select(plan.rebase, chart, plain_chart(chart.anchor, len(start)))
    solver = build_scoring(kinks=problem.handles_kinks) if optimizer is None else adapted(optimizer, start)
    is_scoring = optimizer is None or isinstance(jax.eval_shape(solver.init, start), ScoringState)
    sampled = is_sampled(problem, data)
    phase = Phase(
        jnp.asarray(plan.finding_mode, bool),
        jnp.full((), -np.inf, dtype),
        jnp.asarray(plan.stop_at_mode, bool),
    )
    at = partial(evaluate, problem, data, chart, key, penalty)
    objective = Objective(at, phase, partial(_next_phase, problem, plan), lambda trial: trial.turned)
    rule = DescentRule(problem, chart, plan.steps, plan.stop_at_mode | sampled, is_scoring, trusted)
    return _result(problem, chart, minimise(objective, start, rule, solver), sampled)


def _result(problem: Problem, chart: Chart, ended: Minimised[Evaluation], sampled: Flag) -> SolverResult:
    best = ended.best
    fisher = best.fisher
    at_mode = ended.context.finding_mode | ended.memory.paused
    whitening, colouring = whiten(select(at_mode, best.curvature, fisher.matrix))
    identity = jnp.eye(len(whitening))
    whitening, colouring = select(jnp.isfinite(whitening).all(), (whitening, colouring), (identity, identity))
    whitened = Chart(chart.anchor, matmul(chart.basis, whitening), matmul(colouring, chart.inverse))
    status = ended.status
    error = jnp.zeros_like(best.cost)
    if may_hold(sampled) and fisher.batches is not None:
        error = select(sampled, log_det_error(fisher.batches, whitening @ whitening.T), error)
        # Draws from more than a standard error away weigh too unevenly.
        distant = (jnp.sum(matmul(colouring, ended.z) ** 2) > 1) & sampled
        status = jnp.where(distant & (status == Status.OK.value), Status.RUNNING.value, status)
    scale = jnp.sqrt(jnp.where(fisher.abs_diagonal > 0, fisher.abs_diagonal, 1))
    return SolverResult(
        chart=whitened.moved(problem.layout, matmul(chart.basis, ended.z)),
        status=status,
        steps=ended.steps,
        finding_mode=ended.context.finding_mode,
        ill=best.ill | chart.is_rebased,
        value=jnp.where(best.singular & problem.terms.fisher, -jnp.inf, best.formula),
        cost=best.cost,
        log_likelihood=best.log_likelihood,
        noise=best.noise + jnp.sqrt(best.rounding_gain),
        error=error,
        fault=fisher.fault,
        first_fault=ended.memory.first_fault,
        mass=fisher.mass,
        correlation=fisher.matrix / scale / scale[:, None],
    )
