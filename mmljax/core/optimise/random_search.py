"""Greedy random searches for the starts of a fit that is in doubt. They evaluate nothing but the cost."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logit, ndtri

from mmljax.core.dataset import Data, tree_take
from mmljax.core.fisher.information import Query
from mmljax.core.fisher.routes import from_scores
from mmljax.core.linalg import invert
from mmljax.core.optimise.objective import Problem
from mmljax.core.optimise.starts import (
    Merit,
    Moments,
    covariate_table,
    descend_greedily,
    guessed_points,
    merit_at,
    moments_of,
)
from mmljax.core.spaces import Box, Circle, Space, Sphere
from mmljax.core.spaces.layout import Layout, Theta
from mmljax.core.typing import AnyArray
from mmljax.core.user_code import call

# The fewest and the most trials of a random search.
LEAST_TRIALS = 64
MOST_TRIALS = 384
# Uniform draws stay above this, so that their normal scores and logits are finite.
LEAST_UNIFORM = 1e-9
# A search only has to end on some slope of a peak. So where the peaks are broad, each search judges its
# trials on its own sample of the rows, as the starts of robust regression do: at least this many, and this
# many for each parameter. Different samples also favour different peaks.
LEAST_ROWS = 32
ROWS_PER_PARAMETER = 8
# A fair sample has about the information of all the rows. One with under this share, in some direction, has
# missed the rows that decide it.
LEAST_SHARE = 0.01


class _Draws(NamedTuple):
    """Random numbers, by trial and coordinate. All but the first two are uniform, until `row` is an index."""

    normal: Array
    logistic: Array
    row: Array
    column: Array
    kind: Array
    anywhere: Array


class Moves(NamedTuple):
    """All that is random in one search, by trial. It does not depend on the data, so datasets share it."""

    begins_near: Array  # Whether the search begins at the given point.
    draws: _Draws
    from_prior: Array  # A point to jump to, in place of one that the data suggest, wherever it is finite.
    places: Array  # The coordinates that a jump changes.
    is_nudge: Array  # Whether the trial is a small step, and not a jump.
    nudges: Array  # That step, relative to the size of each coordinate.
    sample: AnyArray  # Uniform numbers that pick a sample of the rows.


def _jumps(data: Data, moments: Moments, space: Space, near: Array, draws: _Draws) -> Array:
    """The points of one parameter to which a random search may jump, one for each trial."""
    if isinstance(space, Circle):
        return 2 * np.pi * draws.kind
    if isinstance(space, Sphere):
        return jax.vmap(space.project)(draws.normal)

    def observed(values: Array) -> Array:
        values = values.reshape(len(values), -1)
        return values[draws.row, (draws.column * values.shape[1]).astype(int)]

    guesses = jnp.vstack([near, guessed_points(space, moments)])
    guess = jnp.take_along_axis(guesses, (draws.column * len(guesses)).astype(int), 0)
    # Most values are a guess with noise, whose sign may be flipped. The others are values of `y`, or of `x`.
    sign = jnp.where(draws.kind < 0.2, -1, 1)
    points = jnp.where(space.curved(), guess + draws.normal, guess * jnp.exp(draws.normal) * sign)
    if isinstance(space, Box):
        x = covariate_table(data)
        seen = observed(data.y)
        if x is not None:
            seen = jnp.where(draws.kind < 0.85, seen, observed(x))
        seen = seen.reshape(len(seen), *space.shape)
        points = jnp.where(draws.kind < 0.75, points, jax.vmap(space.point)(seen))
    # In place of those a value may lie anywhere, which is likelier if it is bounded on both sides.
    is_enclosed = ~np.any(space.edges(), axis=0)
    is_kept = jnp.isfinite(points) & (draws.anywhere > np.where(is_enclosed, 0.7, 0.1))
    return jnp.where(is_kept, points, draws.logistic)


def _changed_places(layout: Layout, style: Array, pick: Array, included: Array) -> Array:
    """What each trial changes: a coordinate, a parameter, or about half of them. A sphere moves whole."""
    spaces = layout.spaces.values()
    owner = np.repeat(np.arange(len(spaces)), [space.width for space in spaces])
    on_sphere = np.array([isinstance(space, Sphere) for space in spaces])[owner]
    picked = (pick * len(owner)).astype(int)
    alone = (style < 0.7) & ~on_sphere
    places = jnp.where(alone, picked == np.arange(len(owner)), jnp.asarray(owner)[picked] == owner)
    return places | ((style > 0.85) & (included[:, np.searchsorted(owner, owner)] < 0.5))


def random_moves(
    layout: Layout, key: Array, index: Array, draw: Callable[[Array], Theta] | None, *, is_brief: bool = False
) -> Moves:
    """Those of the search numbered `index`. One search in four begins at the given point.

    `draw`, if given, takes a key to a draw from the prior, for a third of the trials. The shares of the moves
    need only give every kind a fair chance.
    """
    most = LEAST_TRIALS if is_brief else MOST_TRIALS
    shape = (int(np.clip(48 * layout.size, LEAST_TRIALS, most)), len(layout.origin()))
    trials = shape[0]
    point_key, prior_key, move_key = jax.random.split(jax.random.fold_in(key, index), 3)
    level, row, column, kind, anywhere, included = jax.random.uniform(
        point_key, (6, *shape), minval=LEAST_UNIFORM
    )
    draws = _Draws(ndtri(level), logit(level), row, column, kind, anywhere)
    from_prior = jnp.full(shape, jnp.nan)
    if draw is not None:
        drawn = jax.vmap(lambda key: layout.point(draw(key)))(jax.random.split(prior_key, trials))
        from_prior = jnp.where((np.arange(trials) % 3 == 1)[:, None], drawn, from_prior)
    style, pick, nudge = jax.random.uniform(move_key, (3, trials, 1))
    places = _changed_places(layout, style, pick, included)
    nudges = jnp.where(places, draws.normal * 10 ** (-7 * nudge), 0)
    steps = nudges[:, np.concatenate([at.start + np.arange(space.size) for _, space, at, _ in layout])]
    size = max(LEAST_ROWS, 1 << (ROWS_PER_PARAMETER * layout.size - 1).bit_length())
    sample = (np.arange(size) + jax.random.uniform(jax.random.fold_in(move_key, 3), (size,))) / size
    return Moves(index % 4 == 0, draws, from_prior, places, nudge < 0.3, steps, sample)


def _rows_by_weight(data: Data, uniform: AnyArray) -> Array:
    """Rows are drawn by weight, so that padding and repeated rows change nothing."""
    return jnp.searchsorted(jnp.cumsum(data.weights), uniform * data.weights.sum())


def _search(layout: Layout, merit: Merit, data: Data, near: Array, moves: Moves) -> Array:
    draws = moves.draws._replace(row=_rows_by_weight(data, moves.draws.row))
    jumps = partial(_jumps, data, moments_of(data))
    points = jnp.hstack(
        [jumps(space, near[at], tree_take(draws, np.s_[:, at])) for _, space, at, _ in layout]
    )
    points = jnp.where(jnp.isfinite(moves.from_prior), moves.from_prior, points)

    def propose(number: Array, best: Array, least: Array) -> Array:
        step = moves.nudges[number] * jnp.where(layout.curved(), 1, layout.resolution(best))
        jumped = jnp.where(moves.places[number], points[number], best)
        changed = jnp.where(moves.is_nudge[number], layout.move(best, step), jumped)
        # Until some point will do, every coordinate jumps.
        return jnp.where(number == 0, best, jnp.where(jnp.isinf(least), points[number], changed))

    return descend_greedily(merit, propose, jnp.where(moves.begins_near, near, points[0]), len(points))


def random_search(
    layout: Layout,
    merit: Merit,
    data: Data,
    key: Array,
    near: Array,
    index: Array,
    draw: Callable[[Array], Theta] | None = None,
) -> Array:
    """The end of the search with these `random_moves`. `data` only suggests values."""
    return _search(layout, merit, data, near, random_moves(layout, key, index, draw))


def moves_of_problem(problem: Problem, is_brief: bool, seed: Array, indexes: Array) -> Moves:
    """The `random_moves` of several searches of a problem's layout."""
    sample = problem.model.sample_prior

    def draw(key: Array) -> Theta:
        assert sample is not None
        return problem.layout.check(call("sample_prior", sample, key), "sample_prior")

    moves = partial(random_moves, problem.layout, jax.random.key(seed), draw=None if sample is None else draw)
    return jax.vmap(partial(moves, is_brief=is_brief))(indexes)


def random_starts(
    problem: Problem, by_samples: bool, data: Data, key: Array, near: Array, moves: Moves
) -> tuple[Array, Array]:
    """The ends of several searches for a low cost, one to a row; and whether each needs all the rows.

    One does if it ends where a row that it has not seen is impossible, or if its sample says next to nothing
    of some parameter, as when it lacks a small group.
    """
    layout = problem.layout
    size = moves.sample.shape[1]
    by_samples = by_samples and problem.model.independent and len(data.weights) > size
    values = problem.model.likelihood.as_values(data)

    def search(moves: Moves) -> tuple[Array, Array]:
        if not by_samples:
            return _search(layout, partial(merit_at, problem, data), values, near, moves), jnp.zeros((), bool)
        weights = jnp.full(size, data.weights.sum() / size)
        seen = tree_take(data, _rows_by_weight(data, moves.sample))._replace(weights=weights)
        end = _search(layout, partial(merit_at, problem, seen), values, near, moves)
        theta = layout.theta(end)
        query = Query(theta, layout.embedding(theta), False, key, theta)
        part, whole = (from_scores(problem.model.likelihood, query, rows).matrix for rows in (seen, data))
        is_informed = jnp.all(invert(part - LEAST_SHARE * whole)[1] > 0)
        return end, ~is_informed | jnp.isinf(merit_at(problem, data, end))

    return jax.vmap(search)(moves)
