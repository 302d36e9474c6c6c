"""Fitting a mixture from one start by EM, in which the M step is the component's own weighted fit.

Where components overlap, EM converges slowly. So each iteration starts from beyond the last, with Nesterov's
momentum, which is dropped whenever the iterations turn back. That is the gradient restart of O'Donoghue and
Candès (2015), "Adaptive restart for accelerated gradient schemes".
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from optax.tree import zeros_like

from mmljax.core.length import lattice_excess
from mmljax.core.linalg import Flag, lazy_cond, matmul, may_hold, select
from mmljax.core.mixture.components import (
    Components,
    EMStep,
    Expectation,
    MixtureProblem,
    component_at,
    e_step,
    over_components,
)
from mmljax.core.mixture.length import (
    Centre,
    EMLength,
    Excess,
    WidthPenalty,
    check_formula,
    laplace,
    probe_for,
    shared_terms,
)
from mmljax.core.optimise.loop import Plan, descend
from mmljax.core.optimise.objective import Chart
from mmljax.core.optimise.termination import first_of
from mmljax.core.status import MODEL_FAULTS, Status
from mmljax.core.typing import AnyArray, PyTree

# The most steps of the solver in one M step, and in the first, which may start from far away.
STEPS = 12
FIRST_STEPS = 60
# A step that gains less than this for each row is too short for scoring to misjudge, and is taken unseen.
TRUSTED = 0.02
# If the iterations turn back this many times in a row, as at a kink, no more steps are taken unseen.
ZIGZAGS = 3
# A component whose `I0` exceeds its formula by this many nits, and half a nit for each parameter, may have
# been drawn to where `F` vanishes. The mixture is then tried with that component at its posterior's mode.
ABSURD = 2.0
# The formula is checked after at most this many iterations, which is the most that a runaway can waste.
ROUND = 100
# On a ridge the components may drift on and on. They have converged if a round gains less than this.
LEVEL = 1e-3
# An iteration that lengthens the message by this much has been carried too far by its momentum.
RISE = 0.5
# A start is given up after this many iterations, if so many more at its pace would not reach its goal.
TRIAL = 5
PATIENCE = 25
# The statuses with which an M step leaves a component without an estimate.
LOST = (Status.DIVERGED, Status.UNIDENTIFIED, Status.NO_START)

# A step, and what the check of the formula can reuse if that step moved nothing.
_Iteration = tuple[EMStep, Expectation, Centre]


class EMStoppingRule(NamedTuple):
    """When EM stops. It is an argument of the program, so every rule shares one compilation."""

    iterations: int | AnyArray
    tolerance: float | AnyArray  # An iteration's movement, in squared standard errors, at convergence.
    goal: float | AnyArray = np.inf  # EM gives up if this is out of reach. A longer length is left unchecked.
    checks: bool | AnyArray = True  # Whether the formula is checked. It alone will do for a proposal.


# An estimate converges to a ten-thousandth of a standard error.
FINE = EMStoppingRule(3000, 1e-8)


class EMResult(NamedTuple):
    """Where EM ended. `check.length` is infinite if some component has no estimate."""

    last: EMStep
    check: EMLength
    iterations: AnyArray
    is_converged: AnyArray
    status: PyTree = None  # This and `values` are filled in last.
    values: PyTree = None  # The flattened parameters of each component.


def _iterate(
    task: MixtureProblem, old: Components, labels: Array, steps: Array, trust: Array, into: Array
) -> _Iteration:
    """An E step and an M step. With no `steps` of the solver, it only measures the components.

    If there are `labels`, each row belongs wholly to one component. The E step overwrites `into`.
    """
    problem = task.problem
    expectation = e_step(task, old, into)
    is_labelled = labels[0] >= 0

    def m_step(j: Array) -> tuple[EMStep, Centre]:
        """Refit one component, and give its part of each field."""
        chart, is_degenerate, logs = component_at((old.chart, old.is_degenerate, expectation.logs), j)
        log_responsibilities = expectation.log_responsibilities(j)
        rows, typical = task.rows_of(jnp.where(is_labelled, labels == j, jnp.exp(log_responsibilities)), logs)
        entropy = jnp.where(is_labelled | (rows.weights == 0), 0, -rows.weights * log_responsibilities).sum()
        count = rows.weights.sum()
        penalty = WidthPenalty(problem, probe_for(task, chart.anchor, rows, logs, typical), count)

        at_mode = is_degenerate & task.has_length
        plan = Plan(steps, finding_mode=at_mode, stop_at_mode=at_mode, rebase=True)
        trusted = trust * count
        fit = descend(problem, None, rows, task.key, chart, plan, trusted=trusted, penalty=penalty.expand)
        length = select(task.has_length, laplace(fit.cost, fit.chart), fit.cost)
        is_lost = ((fit.status == np.array(LOST)).any() & (steps > 0)) | ~jnp.isfinite(length)
        chart = select(is_lost, chart, fit.chart)
        width_penalty, is_limited = penalty.per_row(problem.layout.theta(chart.anchor))
        part = EMStep(
            Components(old.k, chart, jnp.zeros(()), width_penalty, is_degenerate | is_lost),
            formula=jnp.where(is_lost, jnp.inf, length) - entropy,
            bare=fit.value - lattice_excess(problem.layout.size) - entropy,
            cost=jnp.zeros(()),
            counts=count,
            fault=fit.fault,
            error=fit.error,
            is_limited=is_limited,
        )
        return part, Centre(penalty.probe, fit.cost, fit.log_likelihood)

    parts, centres = over_components(m_step, old)
    # MML adds half a row to each count. Any other method only keeps the log of an empty one finite.
    extra = jnp.where(task.has_length, 0.5, 1e-300)
    log_weights = jnp.log(parts.counts + extra) - jnp.log(parts.counts.sum() + old.k * extra)
    new = parts.components._replace(
        k=old.k,
        chart=jax.vmap(select)(old.used, parts.components.chart, old.chart),
        log_weights=select(steps > 0, log_weights, old.log_weights),
        width_penalty=select(steps > 0, parts.components.width_penalty, old.width_penalty),
    )
    shared = shared_terms(task, new, parts.counts)
    formula = parts.formula.sum() + shared
    step = parts._replace(
        components=new,
        formula=jnp.where(jnp.isnan(formula), jnp.inf, formula),
        bare=parts.bare.sum() + shared,
        cost=-jnp.where(task.data.weights > 0, task.data.weights * expectation.total, 0).sum(),
    )
    return step, expectation, centres


def _movement(task: MixtureProblem, old: Components, new: EMStep) -> Array:
    """The move from `old` to the new components, in their standard errors."""

    def of_component(chart: Chart, anchor: Array) -> Array:
        return -matmul(chart.inverse, task.problem.layout.difference(chart.anchor, anchor))

    of_weights = (new.components.log_weights - old.log_weights) * jnp.sqrt(new.counts)
    both = jnp.column_stack([jax.vmap(of_component)(new.components.chart, old.chart.anchor), of_weights])
    return jnp.where(old.used[:, None], both, 0)


def _extrapolated(task: MixtureProblem, old: Components, new: Components, momentum: Array) -> Components:
    layout = task.problem.layout

    def beyond(anchor: Array, previous: Array) -> Array:
        return layout.move(anchor, -momentum * layout.difference(anchor, previous))

    anchor = jax.vmap(beyond)(new.chart.anchor, old.chart.anchor)
    log_weights = new.log_weights + momentum * (new.log_weights - old.log_weights)
    log_weights = jax.nn.log_softmax(jnp.where(new.used, log_weights, -jnp.inf))
    anchor, log_weights = select(momentum > 0, (anchor, log_weights), (new.chart.anchor, new.log_weights))
    return new._replace(chart=new.chart._replace(anchor=anchor), log_weights=log_weights)


class _EMState(NamedTuple):
    """The state between two iterations."""

    last: EMStep
    start: Components  # Where the next iteration begins.
    pace: Array  # The last iteration's move.
    iterations: Array
    streak: Array  # The iterations since the momentum was last dropped.
    zigzags: Array  # The iterations in a row that have turned back.
    is_pausing: Array  # Whether the next iteration only measures the components, and ends the round.
    is_finished: Array
    is_converged: Array


def _advanced(task: MixtureProblem, rule: EMStoppingRule, state: _EMState, new: EMStep) -> _EMState:
    """Judge an iteration, and choose where the next begins."""
    last = state.last
    overshot = (state.streak > 1) & ~(new.formula < last.formula + RISE)
    em_move = _movement(task, state.start, new)
    pace = _movement(task, last.components, new)
    turned = overshot | ((em_move * jnp.where(state.streak > 1, pace, state.pace)).sum() < 0)
    streak = jnp.where(turned | (state.iterations < 2), 1, state.streak + 1)

    distance = (pace**2).sum()
    is_still = ((em_move**2).sum() + distance < rule.tolerance) & (state.iterations > 0)
    is_converged = is_still & jnp.isfinite(new.formula) & ~overshot
    # A component that has only just become degenerate may still be fitted at its mode.
    has_failed = jnp.isinf(new.formula) & jnp.all(new.components.is_degenerate == state.start.is_degenerate)
    gain = jnp.maximum(last.formula - new.formula, distance / PATIENCE)
    is_hopeless = (state.iterations >= TRIAL) & (new.formula - PATIENCE * gain > rule.goal)
    iterations = state.iterations + 1
    is_finished = is_converged | ((has_failed | is_hopeless) & ~overshot) | (iterations >= rule.iterations)
    is_pausing = is_finished | (iterations % ROUND == 0)

    kept = select(overshot, last, new)
    momentum = jnp.where(is_pausing, 0, (streak - 1) / (streak + 2))
    start = _extrapolated(task, last.components, kept.components, momentum)
    zigzags = jnp.where(turned | (state.zigzags >= ZIGZAGS), state.zigzags + 1, 0)
    return _EMState(kept, start, pace, iterations, streak, zigzags, is_pausing, is_finished, is_converged)


class Rounds(NamedTuple):
    """All the state of EM. `abandoned` is the shortest mixture that was given up for an absurd component."""

    state: _EMState
    latest: EMResult
    abandoned: EMResult


def _unchecked(length: AnyArray, components: Components) -> EMLength:
    zeros = jnp.zeros(components.max_components)
    return EMLength(length, jnp.zeros((), bool), Excess(zeros, zeros, zeros, width=zeros + 1))


def _end_round(task: MixtureProblem, rule: EMStoppingRule, rounds: Rounds, measured: _Iteration) -> Rounds:
    """Check the formula. If it is absurd for some component, EM goes on with that one at its mode."""
    state = rounds.state
    last = measured[0]
    components = last.components
    p = task.problem.layout.size
    is_regular = components.used & ~components.is_degenerate
    # The formula's reward for emptying a component is taken back even where there is no check.
    emptied = jnp.where(is_regular, p / 2 * jnp.log1p(1 / last.counts), 0)
    penalty = select(task.has_length, emptied.sum(), jnp.where(components.is_degenerate.any(), jnp.inf, 0))
    check = _unchecked(last.formula + penalty, components)
    if may_hold(task.has_length):
        is_wanted = jnp.logical_and(last.formula < rule.goal, rule.checks & task.has_length)
        check = lazy_cond(~is_wanted, check, lambda: check_formula(task, *measured))

    is_level = jnp.abs(last.formula - rounds.latest.last.formula) < LEVEL
    latest = EMResult(last, check, state.iterations, state.is_converged | is_level)
    is_absurd = is_regular & ~(check.excess.evidence <= ABSURD + p / 2 + emptied)
    again = is_absurd.any()
    state = state._replace(
        last=last,
        start=components._replace(is_degenerate=components.is_degenerate | is_absurd),
        streak=jnp.where(again, 1, state.streak),
        is_pausing=jnp.zeros((), bool),
        is_finished=(state.is_finished | is_level) & ~again,
        is_converged=state.is_converged | is_level,
    )
    is_shortest = again & (check.length < rounds.abandoned.check.length)
    abandoned = select(is_shortest, latest._replace(is_converged=jnp.ones((), bool)), rounds.abandoned)
    return Rounds(state, latest, abandoned)


def _status(ended: EMResult) -> Array:
    last = ended.last
    used = last.components.used
    faults = jnp.where(used & ~last.components.is_degenerate, last.fault, Status.OK.value)
    return first_of(
        *(((faults == fault.value).any(), fault) for fault in MODEL_FAULTS),
        (jnp.isinf(ended.check.length), Status.DIVERGED),
        ((faults == Status.INEXACT_FISHER.value).any(), Status.INEXACT_FISHER),
        (~ended.is_converged, Status.MAX_STEPS),
        ((used & last.is_limited).any(), Status.BOUNDARY),
        default=Status.OK,
    )


def _ended(task: MixtureProblem, rounds: Rounds) -> EMResult:
    layout = task.problem.layout
    _, latest, abandoned = rounds
    ended = select(abandoned.check.length < latest.check.length, abandoned, latest)
    values = jax.vmap(lambda anchor: layout.flatten(layout.theta(anchor)))(ended.last.components.chart.anchor)
    return ended._replace(status=_status(ended), values=values)


def begin_em(task: MixtureProblem, components: Components) -> Rounds:
    """The state before the first iteration."""
    components = components._replace(is_degenerate=jnp.zeros_like(components.is_degenerate))
    zero = jnp.zeros((), int)
    no = jnp.zeros((), bool)
    infinite = jnp.full((), jnp.inf, float)
    zeros = jnp.zeros(components.max_components)
    unfitted = EMStep(
        components,
        formula=infinite,
        bare=infinite,
        cost=infinite,
        counts=zeros,
        fault=zeros.astype(int),
        error=zeros,
        is_limited=zeros.astype(bool),
    )
    pace = jnp.zeros((components.max_components, task.problem.layout.size + 1))
    state = _EMState(unfitted, components, pace, zero, zero, zero, no, no, no)
    nothing = EMResult(unfitted, _unchecked(infinite, components), zero, no)
    return Rounds(state, nothing, nothing)


def _next_round(
    task: MixtureProblem,
    labels: Array,
    rule: EMStoppingRule,
    may_go_on: Callable[[_EMState], Flag],
    rounds: Rounds,
) -> Rounds:
    """Iterate to the end of the round, and check the formula; or only for as long as it `may_go_on`."""
    components = rounds.state.start
    task = task.with_several(components.k > 1)
    zero = jnp.zeros((), int)
    # Tracing an iteration is most of the cost of setting up, so its shapes and its use share one trace.
    iterate = jax.jit(partial(_iterate, task), inline=True)
    logs = jnp.zeros((components.max_components, len(labels)))
    blank = zeros_like(iterate.eval_shape(components, labels, zero, jnp.zeros(()), logs))

    def advance(carry: tuple[_EMState, _Iteration, Array]) -> tuple[_EMState, _Iteration, Array]:
        state, (_, expectation, _), _ = carry
        is_first = state.iterations == 0
        steps = jnp.where(state.is_pausing, zero, jnp.where(is_first, FIRST_STEPS, STEPS))
        trusted = jnp.where(state.is_pausing | (state.zigzags >= ZIGZAGS), jnp.zeros(()), TRUSTED)
        new = iterate(state.start, jnp.where(is_first, labels, -1), steps, trusted, expectation.logs)
        return select(state.is_pausing, state, _advanced(task, rule, state, new[0])), new, state.is_pausing

    def is_running(carry: tuple[_EMState, _Iteration, Array]) -> Array:
        state, _, is_measured = carry
        return ~is_measured & may_go_on(state)

    first = (rounds.state, blank, jnp.zeros((), bool))
    state, measured, is_measured = jax.lax.while_loop(is_running, advance, first)
    rounds = rounds._replace(state=state)
    rule = rule._replace(checks=rule.checks & is_measured)
    return select(is_measured, _end_round(task, rule, rounds, measured), rounds)


def run_em(task: MixtureProblem, components: Components, labels: Array, rule: EMStoppingRule) -> EMResult:
    """Fit from `components`; or, unless `labels` are negative, from the groups that they give the rows."""
    next_round = partial(_next_round, task, labels, rule, lambda _: True)
    rounds = jax.lax.while_loop(
        lambda rounds: ~rounds.state.is_finished, next_round, begin_em(task, components)
    )
    return _ended(task, rounds)


def continue_em(
    task: MixtureProblem, rounds: Rounds, labels: Array, rule: EMStoppingRule, iterations: Array
) -> tuple[Rounds, EMResult]:
    """One stage of `run_em`, and the result if that was the last.

    A stage either takes up to so many more `iterations`, or it ends a round whose iterations are over.
    """
    first = rounds.state

    def may_go_on(state: _EMState) -> Array:
        return first.is_pausing | (~state.is_pausing & (state.iterations < first.iterations + iterations))

    rounds = _next_round(task, labels, rule, may_go_on, rounds)
    return rounds, _ended(task, rounds)
