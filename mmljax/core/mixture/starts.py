"""First guesses at which rows belong together, for any component.

Rows are grouped by k-means on features that every model has: the columns of `y`, plain and whitened, and
each row's score and log-density under one pooled fit. Scores tell regression lines apart, and see no cut in a
circle. The log-density tells a narrow component from a wide one with the same centre.

The centres are seeded as in Arthur and Vassilvitskii (2007), "k-means++: the advantages of careful seeding".
"""

from itertools import combinations
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.dataset import Data, tree_take
from mmljax.core.linalg import largest_in_batch, matmul, select
from mmljax.core.mixture.components import (
    LEAST_ROOM,
    Components,
    MixtureProblem,
    component_at,
    with_component,
)
from mmljax.core.optimise.objective import Chart
from mmljax.core.typing import AnyArray, Covariates

# Each new centre is the best of this many rows, the centres then take up to this many steps, and the whole is
# the best of this many tries.
CANDIDATES = 3
STEPS = 8
TRIES = 4
# A direction with less than this share of the variance is not magnified any further.
FLAT = 1e-6
# A feature further out than this, in standard deviations, would only claim a centre for an outlier.
REACH = 5.0
COLUMNS, WHITENED, SCORES, DENSITY, ONE_SCORE = range(5)
# The features that successive starts use.
STYLES = (COLUMNS, WHITENED, SCORES, DENSITY, ONE_SCORE, COLUMNS, WHITENED, SCORES)
# Two partitions are one start if no group of either has more than this share outside its match in the other.
# That overlooks only rows of hardly any weight, such as those of other components when one is split.
ALIKE = 1e-3
# The labels of every start are copied to the host, so they are kept small.
LABEL = np.int32


def _standard(values: Array, weights: Array) -> tuple[Array, Array]:
    """The mean and standard deviation of each column's finite values."""
    counted = jnp.isfinite(values) & (weights > 0)[:, None]
    share = counted * weights[:, None]
    values = jnp.where(counted, values, 0)
    share /= jnp.maximum(share.sum(0), 1e-300)
    mean = (share * values).sum(0)
    sd = jnp.sqrt((share * (values - mean) ** 2).sum(0))
    return mean, jnp.where(sd > 0, sd, 1)


def spreads(data: Data) -> Array:
    """The standard deviation of each column of `y`."""
    return _standard(data.y.reshape(len(data.y), -1), data.weights)[1]


def row_scores(task: MixtureProblem, chart: Chart) -> tuple[Array, Array]:
    """Each row's log-density at the chart's anchor, and its gradient in the chart's coordinates."""
    layout = task.problem.layout
    data = task.data

    def log_density(z: Array, y: Array, x: Covariates) -> Array:
        theta = layout.theta(layout.move(chart.anchor, matmul(chart.basis, z)))
        return task.problem.model.unrounded.log_prob(theta, y, x)

    return jax.vmap(jax.value_and_grad(log_density), (None, 0, 0))(jnp.zeros(layout.size), data.y, data.x)


def _features(task: MixtureProblem, chart: Chart, units: Array) -> tuple[Array, np.ndarray]:
    """Each feature of each row of the data, and the kind of each feature."""
    logs, scores = row_scores(task, chart)
    y = task.data.y.reshape(len(task.data.y), -1)
    values = jnp.column_stack([y, scores, logs])
    mean, sd = _standard(values, task.data.weights)
    standard = jnp.nan_to_num((values - mean) / sd.at[: len(units)].set(units))
    columns = standard[:, : len(units)]
    share = task.data.weights / task.data.weights.sum()
    variances, axes = jnp.linalg.eigh((columns.T * share) @ columns)
    whitened = jnp.nan_to_num(columns @ (axes / jnp.sqrt(jnp.maximum(variances, FLAT * variances[-1]))))
    kinds = np.repeat([COLUMNS, WHITENED, SCORES, DENSITY], [len(units), len(units), scores.shape[1], 1])
    others = jnp.hstack([whitened, standard[:, len(units) :]]).clip(-REACH, REACH)
    return jnp.hstack([columns, others]).T, kinds


class _Lloyd(NamedTuple):
    """The state of k-means between two steps."""

    centres: Array
    labels: Array
    squares: Array
    steps: Array
    has_moved: Array


def _k_means(values: Array, chosen: Array, weights: Array, k: Array, uniform: Array) -> tuple[Array, Array]:
    """The labels and the sum of squares of greedy k-means++.

    Args:
        values: A row for each feature.
        chosen: 1 for each feature that counts, and 0 for the others.
        uniform: A row of random numbers for each centre.
    """
    norms = chosen @ values**2
    far = jnp.full(len(weights), jnp.inf)

    def squares_from(centre: Array) -> Array:
        return norms - (2 * centre) @ values + (centre**2).sum()

    def add_centre(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        centres, nearest = state
        cumulative = jnp.cumsum(weights * jnp.where(j == 0, 1, nearest))
        rows = chosen * values.T[(cumulative < component_at(uniform, j)[:, None] * cumulative[-1]).sum(1)]
        trials = jnp.clip(jax.vmap(squares_from)(rows), 0, nearest)
        centre, nearest = component_at((rows, trials), jnp.where(j == 0, 0, jnp.argmin(trials @ weights)))
        return with_component(centres, j, centre), nearest

    def improve(last: _Lloyd) -> _Lloyd:
        def closer(j: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            squares = squares_from(component_at(last.centres, j))
            return select(squares < best[1], (j.astype(LABEL), squares), best)

        def recentre(j: Array, centres: Array) -> Array:
            members = jnp.where(labels == j, weights, 0)
            count = members.sum()
            mean = chosen * (values @ members) / count
            return with_component(centres, j, jnp.where(count > 0, mean, component_at(centres, j)))

        labels, squares = jax.lax.fori_loop(0, k, closer, (jnp.zeros_like(last.labels), far))
        centres = jax.lax.fori_loop(0, k, recentre, last.centres)
        return _Lloyd(centres, labels, squares @ weights, last.steps + 1, (centres != last.centres).any())

    centres, _ = jax.lax.fori_loop(0, k, add_centre, (jnp.zeros((len(uniform), len(values))), far))
    first = _Lloyd(
        centres, jnp.zeros(len(weights), LABEL), jnp.zeros(()), jnp.zeros((), int), jnp.array(True)
    )
    ended = jax.lax.while_loop(lambda state: state.has_moved & (state.steps < STEPS), improve, first)
    return ended.labels, ended.squares


class Partitions(NamedTuple):
    """Some ways to group the rows of a dataset. On the host, each field has a first axis of datasets."""

    labels: AnyArray  # A row for each of `STYLES`.
    weights: AnyArray  # Those of the dataset's rows.


def partitions(
    task: MixtureProblem, pooled: Components, units: Array, wave: Array, count: Array, stride: Array
) -> Partitions:
    """Labels below `pooled.k` for each of the first `count` of the `STYLES`, and zeros for the others.

    Args:
        pooled: Copies of one component that holds every row.
        units: The spreads of the columns in the whole of the data, of which these rows may be one component.
        wave: Each wave of starts has random numbers of its own.
        stride: The centres for which each try has random numbers, so that a start does not depend on the room
            in the arrays. It is at most `LEAST_ROOM` more than `pooled.max_components`.
    """
    k, wave, count, stride = map(largest_in_batch, (pooled.k, wave, count, stride))
    weights = task.data.weights
    values, kinds = _features(task, tree_take(pooled.chart, 0), units)
    size = len(kinds) + pooled.max_components * CANDIDATES
    offsets = jnp.arange(TRIES) * (len(kinds) + stride * CANDIDATES)

    def add_start(number: Array, starts: Array) -> Array:
        style = jnp.array(STYLES)[number]
        key = jax.random.fold_in(task.key, wave * len(STYLES) + number)
        stream = jax.random.uniform(key, (TRIES * (size + LEAST_ROOM * CANDIDATES),))

        def attempt(offset: Array) -> tuple[Array, Array]:
            uniform = jax.lax.dynamic_slice_in_dim(stream, offset, size)
            one = jnp.arange(len(kinds)) == jnp.argmax((kinds == SCORES) * uniform[: len(kinds)])
            chosen = jnp.where(style == ONE_SCORE, one, style == kinds).astype(float)
            return _k_means(values, chosen, weights, k, uniform[len(kinds) :].reshape(-1, CANDIDATES))

        labels, squares = jax.vmap(attempt)(offsets)
        return with_component(starts, number, labels[jnp.argmin(squares)])

    blank = jnp.zeros((len(STYLES), len(weights)), LABEL)
    return Partitions(jax.lax.fori_loop(0, count, add_start, blank), weights)


def _are_alike(first: np.ndarray, second: np.ndarray, weights: np.ndarray, k: int) -> np.ndarray:
    """For each dataset, whether two rows of labels make nearly the same groups, in any order."""
    cells = (np.arange(len(first))[:, None] * k + first) * k + second
    table = np.bincount(cells.ravel(), weights.ravel(), len(first) * k * k).reshape(-1, k, k)
    return np.all([table.max(axis) >= (1 - ALIKE) * table.sum(axis) for axis in (1, 2)], axis=(0, 2))


def are_new(found: Partitions, k: int, count: int) -> np.ndarray:
    """For each dataset, whether each of its first `count` partitions differs from those before it."""
    labels, weights = map(np.asarray, found)
    is_new = np.ones((len(labels), count), bool)
    for earlier, later in combinations(range(count), 2):
        both = np.flatnonzero(is_new[:, earlier] & is_new[:, later])
        is_new[both, later] = ~_are_alike(labels[both, earlier], labels[both, later], weights[both], k)
    return is_new


def resampled(data: Data, rows: int) -> Data:
    """A systematic sample by weight of NumPy data, if there are more than `rows`.

    A drawn row weighs at most 1, or the sample's own chance features would pass for the data's.
    """
    if len(data.weights) <= rows:
        return data
    cumulative = np.cumsum(data.weights)
    step = cumulative[-1] / rows
    drawn = tree_take(data, np.searchsorted(cumulative, (np.arange(rows) + 0.5) * step))
    return drawn._replace(weights=np.full(rows, min(step, 1.0)))
