"""A mixture's components while they are fitted, and the E step, which shares each row out among them.

Arrays have room for more components than are in use, and loops run over those in use. One compilation
therefore serves every number of components up to `max_components`. The datasets of a batch all have the same
number.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.dataset import Data, tree_take
from mmljax.core.linalg import Flag, largest_in_batch
from mmljax.core.mixture.prior import Resolution, with_several
from mmljax.core.optimise.objective import Chart, Problem
from mmljax.core.typing import AnyArray, PyTree

Result = TypeVar("Result")

# A row with a smaller responsibility changes no sum. It is left out, as its log-density may have overflowed.
NEGLIGIBLE = 1e-30
# Where spare places are costly, mixtures of up to this many components share a program, as do those of up to
# twice as many, and so on.
LEAST_ROOM = 6


class Components(NamedTuple):
    """Each array but `k`, the number in use, has an axis of components, after any axis of datasets."""

    k: AnyArray
    chart: Chart  # It is anchored at the estimate, and whitens the information of the component's rows.
    log_weights: AnyArray
    width_penalty: AnyArray  # What each row of the component pays for its being narrow.
    is_degenerate: AnyArray  # Whether the formula fails for the component, which is then fitted at its mode.

    @property
    def max_components(self) -> int:
        return self.log_weights.shape[-1]

    @property
    def used(self) -> Array:
        return jnp.arange(self.max_components) < self.k

    def taken(self, index: PyTree, k: AnyArray) -> "Components":
        """The components at `index`, of which the first `k` are in use."""
        arrays = (self.chart, self.log_weights, self.width_penalty, self.is_degenerate)
        return Components(k, *tree_take(arrays, index))


class EMStep(NamedTuple):
    """The components after one iteration. The last four fields have an entry for each."""

    components: Components
    formula: AnyArray  # The length before it is checked, or the objective of a method that has no length.
    bare: AnyArray  # The same, with the MML87 formula for the degenerate components too.
    cost: AnyArray  # The part of it that states the rows, given the estimates.
    counts: AnyArray  # Its share of the rows.
    fault: AnyArray  # This and `error` are those of its weighted fit.
    error: AnyArray
    is_limited: AnyArray  # Whether its width is set by the resolution, and not by its rows.


class MixtureProblem(NamedTuple):
    """What is fixed while a mixture is fitted. `problem` is the component's, with the whole data's scales."""

    problem: Problem
    data: Data
    key: Array
    resolution: Resolution

    @property
    def has_length(self) -> Flag:
        return self.problem.terms.fisher

    def with_several(self, several: Flag) -> "MixtureProblem":
        scales = with_several(self.problem.model, self.problem.scales, several)
        return self._replace(problem=replace(self.problem, scales=scales))

    def log_densities(self, anchor: Array) -> Array:
        logs = self.problem.model.likelihood.log_probs(self.problem.layout.theta(anchor), self.data)
        return jnp.where(jnp.isnan(logs), -jnp.inf, logs)

    def rows_of(self, responsibilities: Array, logs: Array) -> tuple[Data, Data]:
        """A component's share of the rows, and its typical row, which stands in for those that it leaves out.

        The typical row is the one whose log-density, of those in `logs`, is nearest their mean.
        """
        counted = responsibilities > NEGLIGIBLE
        weights = jnp.where(counted, responsibilities * self.data.weights, 0)
        mean = jnp.where(weights > 0, weights * logs, 0).sum() / weights.sum()
        distances = jnp.abs(logs - mean)
        distances = jnp.where(jnp.isnan(distances), 0, jnp.minimum(distances, np.finfo(float).max))
        typical = tree_take(self.data, jnp.argmin(jnp.where(weights > 0, distances, jnp.inf)))

        def counted_only(rows: Array, row: Array) -> Array:
            return jnp.where(counted.reshape(-1, *[1] * row.ndim), rows, row)

        y, x = jax.tree.map(counted_only, (self.data.y, self.data.x), (typical.y, typical.x))
        return Data(y, x, weights), typical


def over_components(
    function: Callable[[Array], Result], components: Components, into: Result | None = None
) -> Result:
    """Stack `function(j)` for each component in use. The unused places hold zeros, or what `into` holds."""
    # Its shapes and its use share one trace.
    traced = jax.jit(function, inline=True)
    k = largest_in_batch(components.k)
    first = jnp.zeros_like(k)
    room = components.max_components
    if into is None:
        into = jax.tree.map(lambda leaf: jnp.zeros((room, *leaf.shape), leaf.dtype), traced.eval_shape(first))
    return jax.lax.fori_loop(first, k, lambda j, results: with_component(results, j, traced(j)), into)


def with_component(tree: Result, j: Array, part: Result) -> Result:
    """The arrays with `part` at an index that is never negative."""
    put = partial(jax.lax.dynamic_update_index_in_dim, index=j, axis=0, allow_negative_indices=False)
    return jax.tree.map(put, tree, part)


def component_at(tree: Result, j: Array) -> Result:
    """`tree_take` for an index that is never negative, which takes a quarter of the operations."""
    return jax.tree.map(
        lambda leaf: jax.lax.dynamic_index_in_dim(leaf, j, keepdims=False, allow_negative_indices=False), tree
    )


class Expectation(NamedTuple):
    """The result of an E step."""

    logs: Array  # The log-density of each row under each component.
    offsets: Array  # The log of each component's weight, less its width penalty.
    total: Array  # The log-density of each row under the mixture, with those penalties.

    def log_responsibilities(self, j: Array) -> Array:
        logs, offset = component_at((self.logs, self.offsets), j)
        return logs + offset - self.total


def component_log_densities(task: MixtureProblem, components: Components, into: Array | None = None) -> Array:
    """The log-density of each row under each component."""
    anchors = components.chart.anchor
    return over_components(lambda j: task.log_densities(component_at(anchors, j)), components, into)


def e_step(task: MixtureProblem, components: Components, into: Array | None = None) -> Expectation:
    """It overwrites the logs `into`, if given. Clearing a large room can take longer than the step itself."""
    logs = component_log_densities(task, components, into)
    offsets = jnp.subtract(components.log_weights, components.width_penalty)
    zeros = jnp.zeros(logs.shape[1])
    joint = Expectation(logs, offsets, zeros).log_responsibilities
    k = largest_in_batch(components.k)
    top = jax.lax.fori_loop(0, k, lambda j, top: jnp.maximum(top, joint(j)), zeros - jnp.inf)
    total = jax.lax.fori_loop(0, k, lambda j, total: total + jnp.exp(joint(j) - top), zeros)
    return Expectation(logs, offsets, top + jnp.log(total))
