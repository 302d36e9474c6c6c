"""Starting values for a fit by blocks.

The first are the dense solver's guesses, with all the rows pooled. If a model's form may give several modes,
the others are the ends of the dense solver's random searches, for each row and for the shared parameters.
They are polished with the observed information, which needs no integral.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from optax.tree import zeros_like

from mmljax.core.dataset import Data, tree_take
from mmljax.core.grouped.formula import BlockedSolution, solve
from mmljax.core.grouped.parts import GroupedParts, Row, map_rows
from mmljax.core.grouped.problem import GroupedProblem, Peak
from mmljax.core.grouped.rows import MARGIN, Conditions, solve_rows
from mmljax.core.jaxpr.multimodality import may_be_multimodal, may_be_multimodal_prior, may_have_narrow_modes
from mmljax.core.linalg import diagonal, invert, select
from mmljax.core.optimise.objective import Problem
from mmljax.core.optimise.random_search import MOST_TRIALS, random_search
from mmljax.core.optimise.starts import first_start
from mmljax.core.spaces.layout import Theta, jvp_columns
from mmljax.core.status import Status
from mmljax.core.typing import AnyArray, Covariates, PyTree

# The first round of guesses may be spent on finding a point that the prior allows.
ROUNDS = 2
# The searches for broad peaks, and for those so narrow that most searches miss them.
SEARCHES = 8
NARROW_SEARCHES = 32
# Besides, a row starts from this many of its values, and from as many draws from its prior.
PLAIN_STARTS = 8
# The modes that are kept for each row, and the anchors from which the whole is solved. Each costs a solution.
KEPT = 4
# The steps that take a row to a mode, and the few that are enough to rank trials of the shared parameters.
POLISHING_STEPS = 40
RANKING_STEPS = 6
# This many rows show the broad modes of the shared parameters. Narrow ones are looked for with every row.
SEARCHED_ROWS = 256
# Two of a row's modes within this many squared widths are one. Further apart, either may prove the better.
SAME = 0.25

LogPrior = Callable[[Theta], Array]


@dataclass(frozen=True, kw_only=True)
class _PooledProblem(Problem):
    """Every row has the same parameters, and `of_rows` takes the place of the rows' prior.

    Under their own prior, rows that are all alike would gain without limit as a hierarchy's scale shrank.
    """

    parts: GroupedParts
    of_rows: LogPrior
    last: Array

    @property
    def origin(self) -> PyTree:
        return self.last

    def log_prior(self, theta: Theta) -> Array:
        if self.method == "ml":
            return jnp.zeros(())
        return self.parts.shared_log_prior(theta, self.scales) + self.of_rows(theta)


def _guess(problem: GroupedProblem, origin: AnyArray, given: Theta, of_rows: LogPrior) -> tuple[Array, Array]:
    """One point for all the rows, and an anchor."""
    unit = problem.unit
    pooled = partial(_PooledProblem, unit.model, unit.method, unit.careful, unit.scales, parts=problem.parts)

    def improve(_: Array, last: Array) -> Array:
        return first_start(pooled(of_rows=of_rows, last=last), problem.data, problem.key, given)

    point = jax.lax.fori_loop(0, ROUNDS, improve, jnp.asarray(origin, float))
    return point[: problem.local.size], point[problem.local.size :]


def start(problem: GroupedProblem, given: Theta) -> tuple[Array, Array]:
    """Points and an anchor: the `given` values, and for the others what the likelihood suggests."""

    def allowed(theta: Theta) -> Array:
        local = problem.parts.local_prior.log_prior_at(problem.parts.complete(theta), problem.unit.scales)
        return jnp.where(local > -jnp.inf, 0, -jnp.inf)

    firsts = {name: value[0] if name in problem.local.spaces else value for name, value in given.items()}
    common, anchor = _guess(problem, problem.unit.origin, firsts, allowed)
    columns = [
        jax.vmap(space.point)(given[name]) if name in given else jnp.tile(common[at], (problem.parts.n, 1))
        for name, space, at, _ in problem.local
    ]
    points = jnp.hstack(columns)
    return jnp.where(jnp.isfinite(points), points, common), anchor


def hierarchy_start(problem: GroupedProblem, given: Theta, points: Array, anchor: Array) -> Array:
    """An anchor at which the rows' prior covers where their likelihoods point, whatever the units."""
    no_step = problem.no_step
    centre = points.mean(0)

    def derivatives(row: Row, point: Array) -> tuple[Array, Array]:
        score = jax.grad(lambda point: problem.row_cost(row, point, anchor, no_step)[1])
        slope, hessian = jvp_columns(score, point, jnp.eye(len(point)))
        return jax.tree.map(jnp.nan_to_num, (slope, jnp.abs(diagonal(hessian))))

    slopes, curvatures = map_rows(derivatives, (problem.rows, points), len(centre) * problem.values_per_row)
    # A likelihood with kinks has no curvature, but its squared slopes stand for that.
    information = jnp.where(curvatures.any(0), curvatures.mean(0), (slopes**2).mean(0))
    variance = (points + slopes / information).var(0) + 1 / information
    spread = jnp.sqrt(jnp.where(jnp.isfinite(variance), variance, 1))

    def covers(theta: Theta) -> Array:
        first = tree_take(problem.rows, 0)
        there = problem.shared.point(theta)
        ends = jnp.stack([centre - spread, centre + spread])
        costs = jax.vmap(lambda end: problem.local_cost(first, end, there, no_step))(ends)
        return -problem.parts.n * costs.mean()

    shared = {name: value for name, value in given.items() if name not in problem.local.spaces}
    local = problem.local.theta(centre)
    guess = _guess(problem, jnp.append(centre, anchor), local | shared, covers)[1]
    return jnp.where(jnp.isfinite(covers(local | problem.shared.theta(guess))), guess, anchor)


def _likelihood(problem: GroupedProblem) -> Problem:
    return replace(problem.unit, model=problem.parts.row)


def may_have_modes(problem: GroupedProblem) -> bool:
    """Whether the form of a row's likelihood, or of its prior, is one that often has several peaks."""
    parts = problem.parts
    theta = parts.unit.likelihood.example_theta()

    def log_prior(local: Theta, others: Theta) -> Array:
        return parts.local_prior.log_prior_at(parts.complete(others | local), problem.unit.scales)

    local = {name: theta[name] for name in parts.local.spaces}
    return may_be_multimodal(_likelihood(problem), problem.data) or (
        problem.unit.method != "ml" and may_be_multimodal_prior(log_prior, local, theta)
    )


def _by_value(y: Array, x: Covariates) -> Data:
    """The values one to a row, with the covariates that match them: their scales suggest the guesses."""
    matching = [leaf.ravel() for leaf in jax.tree.leaves(x) if leaf.shape == y.shape]
    return Data(y.ravel(), matching, jnp.ones(y.size))


def _cost_at(problem: GroupedProblem, anchor: Array, row: Row, point: Array) -> Array:
    return problem.row_cost(row, point, anchor, problem.no_step)[0]


def _row_starts(problem: GroupedProblem, searches: int, anchor: Array, row: Row, point: Array) -> Array:
    """The row's point; the ends of searches; some of its values; and draws from its prior."""
    local = problem.local
    can_draw = problem.parts.local_prior.sample is not None
    key = jax.random.fold_in(problem.key, row.number)

    def draw(key: Array) -> Theta:
        return problem.parts.sample_local(key, problem.theta(row, point, anchor, problem.no_step))

    def at_value(value: Array) -> Array:
        return local.point({name: jnp.full(space.shape, value) for name, space in local.spaces.items()})

    merit = partial(_cost_at, problem, anchor, row)
    data = _by_value(row.y, row.x)
    search = partial(random_search, local, merit, data, key, point, draw=draw if can_draw else None)
    ends = jax.vmap(search)(jnp.arange(searches))
    # A greedy search seldom ends at a lesser mode, which an integral needs too.
    ranks = np.unique(np.linspace(0, row.y.size - 1, PLAIN_STARTS).round().astype(int))
    others = [jax.vmap(at_value)(jnp.sort(row.y.ravel().astype(float))[ranks])]
    if can_draw:
        others.append(jax.vmap(lambda key: local.point(draw(key)))(jax.random.split(key, PLAIN_STARTS)))
    starts = jnp.vstack([point, ends, *others])
    return jnp.where(jnp.isfinite(starts), starts, point)


def _distinct(points: Array, covariances: Array, costs: Array) -> Peak:
    """One row's best modes that differ from one another. Empty places repeat the best."""
    points, covariances, costs = tree_take((points, covariances, costs), jnp.argsort(costs))
    gaps = points - points[:, None]
    precisions = jax.vmap(lambda covariance: invert(covariance)[0])(covariances)
    distances = jnp.einsum("ijk,ikl,ijl->ij", gaps, precisions, gaps)
    repeated = jnp.tril(jnp.maximum(distances, distances.T) < SAME, -1).any(1)
    costs = jnp.where(repeated, jnp.inf, costs)
    order = jnp.argsort(costs)[:KEPT]
    order = jnp.where(jnp.isfinite(costs[order]), order, 0)
    roots = jnp.linalg.cholesky(covariances[order])
    usable = jnp.isfinite(roots).all((1, 2), keepdims=True)
    return Peak(points[order], jnp.where(usable, roots, jnp.eye(points.shape[1])))


def row_modes(problem: GroupedProblem, points: Array, anchor: Array) -> Peak:
    """The best modes of each row's posterior, given the shared parameters."""
    searches = NARROW_SEARCHES if may_have_narrow_modes(_likelihood(problem), problem.data) else SEARCHES
    elements = searches * (problem.values_per_row + MOST_TRIALS * problem.local.size)
    given = Conditions(anchor, problem.no_step)
    observed = replace(problem, observed=True)

    def polish(starts: Array) -> tuple[Array, Array, Array]:
        ends = solve_rows(observed, starts, given, POLISHING_STEPS)[0]
        costs = map_rows(partial(_cost_at, problem, anchor), (problem.rows, ends.point), elements)
        return ends.point, ends.covariance, jnp.where(ends.status == Status.DIVERGED.value, jnp.inf, costs)

    starts = map_rows(partial(_row_starts, problem, searches, anchor), (problem.rows, points), elements)
    polished = jax.lax.map(polish, starts.swapaxes(0, 1))
    return map_rows(_distinct, tuple(leaf.swapaxes(0, 1) for leaf in polished), elements)


def shared_starts(problem: GroupedProblem, points: Array, anchor: Array) -> Array:
    """The ends of searches for the shared parameters, best first. Each trial starts the rows at `points`."""
    n = problem.parts.n
    narrow = may_have_narrow_modes(_likelihood(problem), problem.data)
    chosen = np.linspace(0, n - 1, n if narrow else min(n, SEARCHED_ROWS)).round().astype(int)
    fewer = replace(problem.parts, n=len(chosen))
    few = replace(problem, parts=fewer, rows=tree_take(problem.rows, chosen), observed=True)

    @partial(jax.jit, inline=True)
    def merit(anchor: Array) -> Array:
        each, total = solve_rows(few, points[chosen], Conditions(anchor, problem.no_step), RANKING_STEPS)
        cost = total.cost
        if problem.unit.has_length:
            # Without Laplace's integral over the rows, a hierarchy's scale would gain from going to zero.
            cost -= jnp.log(jax.vmap(diagonal)(jnp.linalg.cholesky(each.covariance))).sum()
        cost = cost * n / len(chosen) + problem.shared_cost(anchor, problem.no_step)
        return jnp.where(jnp.isfinite(cost), cost, jnp.inf)

    data = problem.data if problem.rows.y.ndim == 1 else _by_value(problem.rows.y, problem.rows.x)
    draw = problem.parts.sample_shared if problem.parts.shared.sample_prior else None
    search = partial(random_search, problem.shared, merit, data, problem.key, anchor, draw=draw)
    ends = jax.lax.map(search, jnp.arange(NARROW_SEARCHES if narrow else SEARCHES))
    return ends[jnp.argsort(jax.lax.map(merit, ends))]


def with_modes(problem: GroupedProblem, points: Array, anchor: Array) -> tuple[GroupedProblem, Array, Array]:
    """The problem with its rows' modes, and the points and the anchor from which to grow a region."""
    modes_at = jax.jit(partial(row_modes, problem), inline=True)
    modes = modes_at(points, anchor)
    if problem.shared.size:
        anchor = shared_starts(problem, modes.centre[:, 0], anchor)[0]
        modes = modes_at(modes.centre[:, 0], anchor)
    return replace(problem, modes=modes), modes.centre[:, 0], anchor


def best_solution(problem: GroupedProblem, points: Array, anchor: Array) -> BlockedSolution:
    """The best minimum from several anchors. If none is found, the failure from the first."""
    modes_at = jax.jit(partial(row_modes, problem), inline=True)

    @partial(jax.jit, inline=True)
    def solved(points: Array, anchor: Array) -> BlockedSolution:
        modes = modes_at(points, anchor)
        return solve(replace(problem, modes=modes), modes.centre[:, 0], anchor)

    if not problem.shared.size:
        return solved(points, anchor)

    def value(solution: BlockedSolution) -> Array:
        objective = solution.rows.formula if problem.unit.has_length else solution.rows.cost
        return jnp.where(solution.status <= Status.BOUNDARY.value, objective, jnp.inf)

    points = modes_at(points, anchor).centre[:, 0]
    anchors = jnp.vstack([anchor, shared_starts(problem, points, anchor)[: KEPT - 1]])

    def attempt(number: Array, best: BlockedSolution) -> BlockedSolution:
        # The last attempt starts from the best, since the rows may have other modes there.
        reached = (best.rows.each.point, problem.shared.move(best.anchor, best.step))
        new = solved(*select(number < KEPT, (points, anchors[number % KEPT]), reached))
        return select((number == 0) | (value(new) < value(best) - MARGIN), new, best)

    return jax.lax.fori_loop(0, KEPT + 1, attempt, zeros_like(solved.eval_shape(points, anchor)))
