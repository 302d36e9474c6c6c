"""Walls: where a support that moves with the parameters reaches a row, and the likelihood ends.

Near its edge a density is a power of the distance. The Fisher information is finite if that power is above 1,
and the likelihood is unbounded if it is below 0. See Smith (1985), "Maximum likelihood estimation in a class
of nonregular cases".
"""

from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.dataset import Data
from mmljax.core.fisher.information import Route
from mmljax.core.jaxpr.graph import Dataflow
from mmljax.core.jaxpr.pieces import support_tests
from mmljax.core.linalg import select
from mmljax.core.model import Leaf
from mmljax.core.optimise.objective import Chart, Problem, Values
from mmljax.core.optimise.random_search import random_search

# So many random searches look for parameters that allow every row.
SEARCHES = 16
# In such a search a row that is impossible costs this much, which is more than any float's `arcsinh`.
IMPOSSIBLE = 2000.0
# The gap between two walls may be a tiny share of a coordinate's size. Small steps, of shares that span this
# many powers of ten, reach down to rounding. A search that has missed the gap tries so many of them.
DECADES = 14.0
NUDGES = 1024

# A wall is looked for between these powers of two of a coordinate's size, and then bisected to rounding.
NEAREST = -40
FURTHEST = 6
HALVINGS = 54
# The power is read between these shares of the coordinate's size: clear of rounding, and of any smooth slope.
DISTANCES = np.array([1e-12, 1e-10])
# A power this near to 0 is a jump.
JUMP = 0.01
# A row whose log-density is below this at the wall has underflowed, or vanishes faster than matters.
UNDERFLOW = -600.0


def _continuous_leaves(problem: Problem, data: Data) -> list[Leaf]:
    leaves = problem.model.leaves(problem.model.unrounded.example_theta(), data, distinct=True)
    rows = len(data.weights)
    return [one for one in leaves if not one.model.unrounded.is_discrete(one.data.x, rows, by_drawing=False)]


def _tests_support(leaf: Leaf) -> bool:
    likelihood = leaf.model.unrounded
    flow = Dataflow(likelihood.log_prob, likelihood.example_theta(), *likelihood.first_unit(leaf.data[:2]))
    return bool(support_tests(flow))


def declares_walls(problem: Problem, data: Data) -> bool:
    """Whether the log-density is -inf by a comparison of `y` with the parameters."""
    return any(map(_tests_support, _continuous_leaves(problem, data)))


def has_family_with_walls(problem: Problem, data: Data) -> bool:
    """Whether such a density has a formula for `F`, which unlike quadrature holds right up to infinity."""
    leaves = _continuous_leaves(problem, data)
    return any(leaf.model.route(leaf.data.x) is Route.FAMILY and _tests_support(leaf) for leaf in leaves)


def may_have_walls(problem: Problem, data: Data) -> bool:
    """Whether it could still end unannounced, as by the log of a negative number. No known family does."""
    return any(
        leaf.model.route(leaf.data.x) is not Route.FAMILY for leaf in _continuous_leaves(problem, data)
    )


def sizes_at(problem: Problem, point: Array) -> Array:
    """The order of magnitude of each coordinate, which is 1 for a logarithm."""
    sizes = jnp.where(problem.layout.curved(), 1, problem.layout.resolution(point))
    return jnp.where(sizes > 0, sizes, 1)


def _log_probs(problem: Problem, data: Data, point: Array) -> Array:
    return problem.model.likelihood.log_probs(problem.layout.theta(point), data)


def possible_points(problem: Problem, data: Data, key: Array, near: Array) -> tuple[Array, Array]:
    """The ends of several searches that first make every row possible, best first; and which of them did."""

    def merit(point: Array) -> Array:
        logs = _log_probs(problem, data, point)
        is_possible = jnp.isfinite(logs)
        log_weight = problem.log_weight(point, jnp.zeros(problem.layout.size))
        cost = -(data.weights * jnp.where(is_possible, logs, 0)).sum() - log_weight
        return jnp.where(
            jnp.isfinite(log_weight), IMPOSSIBLE * (~is_possible).sum() + jnp.arcsinh(cost), jnp.inf
        )

    values = problem.model.likelihood.as_values(data)

    def search(number: Array) -> tuple[Array, Array]:
        def nudge(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            count, point, least = state
            keys = jax.random.split(jax.random.fold_in(key, number + SEARCHES * count))
            shares = 10 ** (-DECADES * jax.random.uniform(keys[0], (problem.layout.size,)))
            step = (count > 0) * shares * sizes_at(problem, point) * jax.random.normal(keys[1], shares.shape)
            trial = problem.layout.move(point, step)
            value = merit(trial)
            return count + 1, *select(value < least, (trial, value), (point, least))

        end = random_search(problem.layout, merit, values, key, near, number)
        state = jnp.zeros((), int), end, jnp.full((), jnp.inf)
        return jax.lax.while_loop(lambda now: (now[0] < NUDGES) & (now[2] > IMPOSSIBLE / 2), nudge, state)[1:]

    ends, merits = jax.lax.map(search, jnp.arange(SEARCHES))
    order = jnp.argsort(merits)
    return ends[order], merits[order] < IMPOSSIBLE / 2


class Walls(NamedTuple, Generic[Values]):
    """The first wall each way along each axis. Where there is none, both fields are infinite."""

    distance: Values  # In units of the axis's size.
    power: Values  # NaN if the wall is false: quadrature has lost a support that lies inside an interval.


def walls_around(problem: Problem, data: Data, point: Array, sizes: Array) -> Walls:
    """Those around a `point` that allows every row."""
    layout = problem.layout
    is_interval = problem.model.unrounded.exact_values(data)[1].weights < data.weights

    def along(direction: Array) -> Walls:
        def logs_at(distance: Array) -> Array:
            return _log_probs(problem, data, layout.move(point, distance * direction))

        def narrow(number: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            inside, outside = ends
            doubled = 2.0 ** jnp.minimum(NEAREST + number, FURTHEST)
            trial = jnp.where(jnp.isinf(outside), doubled, (inside + outside) / 2)
            is_possible = jnp.isfinite(logs_at(trial)).all()
            return jnp.where(is_possible, trial, inside), jnp.where(is_possible, outside, trial)

        start = (jnp.zeros(()), jnp.full((), jnp.inf))
        inside, outside = jax.lax.fori_loop(0, FURTHEST - NEAREST + HALVINGS, narrow, start)
        magnitude = jnp.abs(direction) @ layout.resolution(point) / (direction @ direction)
        gaps = DISTANCES * (1 + inside + magnitude)
        beyond, nearer, further = jax.vmap(logs_at)(jnp.append(outside + gaps[0], inside - gaps))
        has_ended = ~jnp.isfinite(beyond)
        # Where all the rows end together, it is the parameters themselves that have become invalid.
        is_edge = ~has_ended.all() | (data.y == data.y[0]).all()
        powers = (further - nearer) / np.log(DISTANCES[1] / DISTANCES[0])
        power = jnp.where(has_ended & (nearer > UNDERFLOW), powers, jnp.inf).min()
        is_wall = jnp.isfinite(outside) & is_edge & jnp.isfinite(power)
        # The probability of an interval never jumps.
        is_false = (has_ended & is_interval & (jnp.abs(powers) < JUMP)).any()
        power = jnp.where(is_false, jnp.nan, power)
        return Walls(jnp.where(is_wall, inside, jnp.inf), jnp.where(is_wall, power, jnp.inf))

    return jax.lax.map(along, jnp.vstack([jnp.diag(sizes), -jnp.diag(sizes)]))


def survey(problem: Problem, data: Data, key: Array, point: Array) -> tuple[Array, Array]:
    """Whether a point is possible, and the powers of the walls around it."""
    cost = problem.cost(data, point, jnp.zeros(problem.layout.size))[0]
    return jnp.isfinite(cost), walls_around(problem, data, point, sizes_at(problem, point)).power


def nearest_power(problem: Problem, data: Data, key: Array, chart: Chart) -> Array:
    """The power of the wall that is fewest standard errors from a chart's anchor."""
    walls = walls_around(problem, data, chart.anchor, 1 / jnp.linalg.norm(chart.inverse, axis=0))
    return walls.power[jnp.argmin(walls.distance)]
