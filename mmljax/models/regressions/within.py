"""How a regression's columns and residuals vary within groups and between them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mmljax.core.effects.blocks import whitener
from mmljax.core.effects.groups import codes_of

# A whitened column with less than this share of its variance within groups has no slope of its own there.
CONSTANT_WITHIN = 1e-10


class Split(NamedTuple):
    """The mean squares and products of some columns, as a sum of two matrices, and the number of groups."""

    within: Array
    between: Array
    groups: Array

    @classmethod
    def of(cls, columns: Array, shares: Array, labels: Array) -> "Split":
        """The rows' `shares` sum to 1."""
        codes = codes_of(labels, len(shares))
        sizes = jax.ops.segment_sum(shares, codes, len(shares))
        sums = jax.ops.segment_sum(shares[:, None] * columns, codes, len(shares))
        means = sums / jnp.where(sizes > 0, sizes, 1)[:, None]
        deviations = columns - means[codes]
        return cls((deviations.T * shares) @ deviations, means.T @ sums, (sizes > 0).sum())

    def share_within(self, k: int) -> Array:
        """That of the variance of the first `k` columns."""
        within = jnp.trace(self.within[:k, :k])
        total = within + jnp.trace(self.between[:k, :k])
        return within / jnp.where(total > 0, total, 1)

    def better_slopes(self, rows: Array) -> tuple[Array, Array]:
        """A change in the slopes of the last column on the others, and the groups' variance about the result.

        Where the slopes within groups contradict those between them, each has a peak of the likelihood. The
        change is to those within, if a random intercept then fits better, and is otherwise zero.
        """
        k = len(self.within) - 1
        white = whitener(self.within[:k, :k] + CONSTANT_WITHIN * jnp.eye(k)) if k else jnp.eye(0)
        changes = jnp.stack([jnp.zeros(k), white.T @ white @ self.within[:k, k]])
        weights = jnp.column_stack([-changes, jnp.ones(2)])
        within, between = (((weights @ part) * weights).sum(1) for part in (self.within, self.between))
        freedom = rows - self.groups
        noise = within / freedom
        deviances = freedom * jnp.log(noise) + self.groups * jnp.log(
            jnp.maximum(between / self.groups, noise)
        )
        is_better = (deviances[1] < deviances[0]) & (freedom > k)
        return jnp.where(is_better, changes[1], 0), jnp.where(is_better, between[1], 0)


def lies_within(inner: Array, outer: Array, shares: Array) -> Array:
    """Whether the rows of each `inner` group, of those that count, are all in one `outer` group."""
    count = len(shares)
    inner, outer = codes_of(inner, count), codes_of(outer, count)
    last = jax.ops.segment_max(jnp.where(shares > 0, outer, -1), inner, count)
    return ((outer == last[inner]) | (shares == 0)).all()
