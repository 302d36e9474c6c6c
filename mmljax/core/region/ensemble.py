"""A posterior that is piled against a wall: its draws, its region and its mode, all without derivatives.

Slopes do not see a wall, and there is no `F` to give the scale. So an ensemble of walkers samples the
posterior, each half taking its proposals from the other, and the region is shaped like the draws.

The other samplers cannot do this. Importance sampling and the Hamiltonian chains start from a region, and the
chains need slopes. Sequential Monte Carlo needs a proposal that lands between the walls, and is run from the
host for one dataset at a time. The ensemble needs one possible point, and is one program for a whole batch.

References:
    ter Braak (2006), "A Markov chain Monte Carlo version of the genetic algorithm Differential Evolution".
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.dataset import Data, tree_take
from mmljax.core.length import constant_terms
from mmljax.core.linalg import diagonal
from mmljax.core.optimise.objective import Chart, Problem, Values, chart_of
from mmljax.core.optimise.termination import first_of, is_far
from mmljax.core.region.assessment import assess_region, describe
from mmljax.core.region.promises import Summary
from mmljax.core.region.variational import INSIDE, RESOLVED, TAIL, Region, over_points
from mmljax.core.region.walls import DECADES, JUMP, sizes_at, walls_around
from mmljax.core.status import Status
from mmljax.core.uncertainty.posterior import agree, lines_of, quantiles_of

# An ensemble has at least this many walkers, and this many for each parameter.
LEAST_WALKERS = 128
WALKERS_EACH = 16
# A round keeps this many draws of each walker. After the first few, every other round is twice as long.
DRAWS = 64
ROUNDS = 16
SHORT_ROUNDS = 4
# A walker this many nits above the median, and two more for each parameter, has been left behind.
BEHIND = 12.0
# Besides one for all the draws, a region has a piece for each of so many slices of them.
SLICES = 3

# The mode is found by halving the temperature so many times, with so many sweeps for each parameter at each.
COOLINGS = 40
SWEEPS_EACH = 6
# It has been reached if the last few coolings gained less than this many nits.
LAST_COOLINGS = 8
SETTLED = 1e-5
# A mode within this many standard deviations of a wall is on it.
TOUCHING = 1e-5

# The cost of each row of steps.
Costs = Callable[[Array], Array]


class Walkers(NamedTuple):
    steps: Array
    costs: Array


def _log_student(chart: Chart, steps: Array) -> Array:
    squares = (((steps - chart.anchor) @ chart.inverse.T) ** 2).sum(1)
    return -(TAIL + steps.shape[1]) / 2 * jnp.log1p(squares / TAIL)


def _chart_of(steps: Array) -> Chart:
    """The chart, anchored at a step, in which some steps have a standard normal's mean and covariance."""
    mean = steps.mean(0)
    return chart_of(mean, (steps - mean).T / math.sqrt(len(steps)))


def _half_sweep(costs_of: Costs, walkers: Walkers, temperature: Array | float, key: Array) -> Walkers:
    """Move the first half of the walkers, and put it last.

    Each proposes a share of the difference of two others, or else a draw from a Student's t like the others.
    """
    half = len(walkers.costs) // 2
    moving = tree_take(walkers, slice(half))
    others = tree_take(walkers, slice(half, None))
    p = moving.steps.shape[1]
    keys = jax.random.split(key)
    kind, share, first, second, test, *spread = jax.random.uniform(keys[0], (5 + TAIL // 2, half))
    first = (first * half).astype(int)
    second = (first + 1 + (second * (half - 1)).astype(int)) % half
    factor = 2.38 / math.sqrt(2 * p) * 10 ** -(share**2)
    nudged = moving.steps + factor[:, None] * (others.steps[first] - others.steps[second])
    chart = _chart_of(others.steps)
    chi_square = -2 * jnp.log1p(-jnp.stack(spread)).sum(0)
    student = jax.random.normal(keys[1], (half, p)) * jnp.sqrt(TAIL / chi_square)[:, None]
    drawn = chart.anchor + student @ chart.basis.T
    is_drawn = kind < 0.5
    steps = jnp.where(is_drawn[:, None], drawn, nudged)
    costs = costs_of(steps)
    hastings = jnp.where(is_drawn, _log_student(chart, moving.steps) - _log_student(chart, drawn), 0)
    is_accepted = (moving.costs - costs) / temperature + hastings > jnp.log(test)
    moved = Walkers(
        jnp.where(is_accepted[:, None], steps, moving.steps), jnp.where(is_accepted, costs, moving.costs)
    )
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), others, moved)


def _swept(
    costs_of: Costs, walkers: Walkers, temperature: Array | float, key: Array, count: Array | int
) -> Walkers:
    def step(number: Array, walkers: Walkers) -> Walkers:
        return _half_sweep(costs_of, walkers, temperature, jax.random.fold_in(key, number))

    return jax.lax.fori_loop(0, 2 * count, step, walkers)


def _gathered(walkers: Walkers, temperature: Array | float) -> tuple[Walkers, Array]:
    """The walkers, with copies of the better ones for those that are left behind; and whether any was."""
    count, p = walkers.steps.shape
    order = jnp.argsort(walkers.costs)
    possible = jnp.isfinite(walkers.costs).sum()
    is_behind = ~(walkers.costs <= walkers.costs[order[possible // 2]] + (BEHIND + 2 * p) * temperature)
    places = jnp.where(is_behind, order[np.arange(count) % (possible // 2 + 1)], np.arange(count))
    return tree_take(walkers, places), is_behind.any()


def _costs(problem: Problem, data: Data, anchor: Array) -> Costs:
    def cost(step: Array) -> Array:
        return jnp.where(problem.layout.wraps(step), jnp.inf, problem.cost(data, anchor, step)[0])

    return lambda steps: over_points(cost, steps, data)


class _Round(NamedTuple):
    number: Array
    walkers: Walkers
    draws: Walkers
    agreed: Array


def _sample(problem: Problem, data: Data, key: Array, starts: Array) -> _Round:
    """Draws as steps from the first of the `starts`, each of which allows every row."""
    layout = problem.layout
    p = layout.size
    anchor = starts[0]
    # The mode of the prior's density is found without its Jacobian, but the posterior has that.
    costs_of = _costs(replace(problem, method="mml") if problem.method == "map" else problem, data, anchor)
    count = max(LEAST_WALKERS, WALKERS_EACH * p)
    keys = jax.random.split(key, 3)
    steps = jax.vmap(layout.difference, (None, 0))(anchor, starts)[np.arange(count) % len(starts)]
    shares = 10 ** (-1 - DECADES * jax.random.uniform(keys[0], (count, 1)))
    steps += shares * sizes_at(problem, anchor) * jax.random.normal(keys[1], steps.shape)
    steps = steps.at[0].set(0)

    def run_round(last: _Round) -> _Round:
        sweeps = 1 << jnp.maximum(last.number - SHORT_ROUNDS + 2, 0) // 2

        def draw(walkers: Walkers, key: Array) -> tuple[Walkers, Walkers]:
            walkers = _swept(costs_of, walkers, 1.0, key, sweeps)
            return walkers, walkers

        round_keys = jax.random.split(jax.random.fold_in(keys[2], last.number), DRAWS)
        walkers, draws = jax.lax.scan(draw, last.walkers, round_keys)
        walkers, was_behind = _gathered(walkers, 1.0)
        # A walker that has only just caught up was behind for most of its draws.
        was_behind |= _gathered(Walkers(walkers.steps, draws.costs.mean(0)), 1.0)[1]
        return _Round(last.number + 1, walkers, draws, agree(draws.steps) & ~was_behind & (last.number > 0))

    walkers = _gathered(Walkers(steps, costs_of(steps)), np.inf)[0]
    blank = jax.tree.map(lambda leaf: jnp.zeros((DRAWS, *leaf.shape)), walkers)
    start = _Round(jnp.zeros((), int), walkers, blank, jnp.array(False))
    return jax.lax.while_loop(lambda last: ~last.agreed & (last.number < ROUNDS), run_round, start)


def _pieces(problem: Problem, anchor: Array, draws: Walkers) -> Region:
    """A piece like all the draws, and one like each slice of them along their most skewed coordinate."""
    steps = draws.steps
    skews = (((steps - steps.mean(0)) / steps.std(0)) ** 3).mean(0)
    ordered = steps[jnp.argsort(steps[:, jnp.argmax(jnp.abs(skews))])]
    charts = [_chart_of(part) for part in (steps, *jnp.array_split(ordered, SLICES))]
    placed = [chart._replace(anchor=anchor).moved(problem.layout, chart.anchor) for chart in charts]
    p = problem.layout.size
    # This is the length of the first piece if the posterior is normal. It only has to be near.
    length = draws.costs.mean() - p / 2 - jnp.log(diagonal(charts[0].basis)).sum() + constant_terms(p)
    stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *placed)
    return Region(stacked, jnp.full(len(charts), length), jnp.full(len(charts), Status.OK.value))


def _cooled(problem: Problem, data: Data, key: Array, anchor: Array, walkers: Walkers) -> tuple[Array, Array]:
    """The step to the mode, by simulated annealing, and whether that has settled."""
    costs_of = _costs(problem, data, anchor)

    def cool(walkers: Walkers, number: Array) -> tuple[Walkers, Array]:
        temperature = 0.5**number
        sweeps = SWEEPS_EACH * (problem.layout.size + 1)
        walkers = _swept(costs_of, walkers, temperature, jax.random.fold_in(key, number), sweeps)
        return _gathered(walkers, temperature)[0], walkers.costs.min()

    warm = Walkers(walkers.steps, costs_of(walkers.steps))
    walkers, least = jax.lax.scan(cool, warm, jnp.arange(COOLINGS))
    return walkers.steps[jnp.argmin(walkers.costs)], least[-LAST_COOLINGS] - least[-1] < SETTLED


class Sampled(NamedTuple, Generic[Values]):
    """The estimate is the posterior's centre, or its mode if the method has no length."""

    status: Values
    chart: Chart  # At the estimate, and shaped like the draws.
    summary: Summary
    quantiles: Values
    power: Values  # That of the density at the walls that the posterior reaches, or else at the nearest.
    cost: Values
    log_likelihood: Values
    length: Values
    detail: Values
    evidence: Values
    sweeps: Values


def by_ensemble(problem: Problem, data: Data, key: Array, starts: Array) -> Sampled:
    """Fit one dataset from several points that allow every row. Do not `vmap` it."""
    layout = problem.layout
    anchor = starts[0]
    last = _sample(problem, data, key, starts)
    draws = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), last.draws)
    shape = _chart_of(draws.steps)
    widths = 1 / jnp.linalg.norm(shape.inverse, axis=0)
    if problem.has_length:
        # The points that allow every row need not hold their own mean.
        nearest = draws.steps[jnp.argmax(_log_student(shape, draws.steps))]
        step = jnp.where(jnp.isfinite(problem.cost(data, anchor, shape.anchor)[0]), shape.anchor, nearest)
        has_settled = jnp.array(True)
        assessment = assess_region(problem, data, _pieces(problem, anchor, draws))[0]
        lengths = assessment.length, assessment.detail, assessment.evidence
    else:
        step, has_settled = _cooled(problem, data, jax.random.fold_in(key, 1), anchor, last.walkers)
        lengths = (jnp.full((), jnp.nan),) * 3
    chart = shape._replace(anchor=anchor).moved(layout, step)
    values = layout.flatten(layout.theta(chart.anchor))
    shares = jnp.full(len(draws.costs), 1 / len(draws.costs))
    summary = describe(problem, shape._replace(anchor=anchor), draws.steps, shares)[-1]._replace(
        values=values
    )
    walls = walls_around(problem, data, chart.anchor, widths)
    nearest_wall = walls.distance.min()
    power = jnp.where(walls.distance <= jnp.maximum(INSIDE, nearest_wall), walls.power, jnp.inf).min()
    is_on_wall = (nearest_wall < TOUCHING) & (not problem.has_length)
    is_resolved = jnp.all(widths > RESOLVED * jnp.finfo(widths.dtype).eps * layout.resolution(chart.anchor))
    status = first_of(
        (jnp.isnan(power), Status.INEXACT_INTEGRAL),
        (is_far(layout, chart.anchor) | ~is_resolved | (is_on_wall & (power < -JUMP)), Status.DIVERGED),
        (~last.agreed | ~has_settled, Status.MAX_STEPS),
        (is_on_wall, Status.BOUNDARY),
        default=Status.OK,
    )
    quantiles = quantiles_of(lines_of(problem, values, anchor, draws.steps), shares)
    cost, log_likelihood = problem.cost(data, anchor, step)
    return Sampled(status, chart, summary, quantiles, power, cost, log_likelihood, *lengths, last.number)
