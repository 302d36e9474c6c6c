"""Vectors and matrices over all the effects, with the sparsity that their groups give them.

A matrix has a small block for each inner group, a dense block for each cluster's outer effects, and a border
between each group and its cluster. Its Cholesky factor has the same pattern, so nested groupings cost in
proportion to their size. With one grouping there are only the small blocks, and the other fields are None.
"""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from mmljax.core.effects.groups import Groups
from mmljax.core.linalg import SMALL
from mmljax.core.typing import PyTree

# Elimination is written out up to this size. Past it, that takes longer to compile than it saves.
UNROLLED = 6


def times(a: Array, b: Array) -> Array:
    """The product of two stacks of matrices. A small one is written to fuse with its neighbours."""
    if a.shape[-1] > SMALL:
        return a[0] @ b if a.ndim == 3 and len(a) == 1 else a @ b
    return (a[..., None] * b[..., None, :, :]).sum(-2)


def diagonals(matrices: Array) -> Array:
    return (matrices * np.eye(matrices.shape[-1], dtype=bool)).sum(-1)


def plus_diagonals(matrices: Array, values: Array) -> Array:
    return matrices + values[..., None] * np.eye(matrices.shape[-1], dtype=bool)


def whitener(matrices: Array) -> Array:
    """The inverse of the Cholesky factor of each of a stack. It is finite only for a definite matrix."""
    size = matrices.shape[-1]
    identity = jnp.broadcast_to(jnp.eye(size, dtype=matrices.dtype), matrices.shape)
    if size > UNROLLED:
        return solve_triangular(jnp.linalg.cholesky(matrices), identity, lower=True)
    left = jnp.concatenate([matrices, identity], -1)
    rows = []
    for _ in range(size):
        row = left[..., 0, 1:] * jax.lax.rsqrt(left[..., 0, :1])
        rows.append(row[..., -size:])
        left = left[..., 1:, 1:] - row[..., :-size, None] * row[..., None, :]
    return jnp.stack(rows, -2)


class Vector(NamedTuple):
    """The axes are (inner group, coordinate) and (cluster, outer coordinate)."""

    inner: Array
    outer: PyTree = None

    @classmethod
    def zeros(cls, groups: Groups) -> "Vector":
        return cls(jnp.zeros(groups.shape[:2]), jnp.zeros(groups.shape[2:]) if groups.has_outer else None)

    @classmethod
    def summed(cls, groups: Groups, rows: Array) -> "Vector":
        """The sum of a vector for each row, over that row's own effects."""
        size = groups.shape[1]
        inner = groups.by_inner(rows[:, :size])
        if not groups.has_outer:
            return cls(inner)
        outer = jnp.zeros(groups.shape[2:]).at[groups.cluster[:, None], groups.places].add(rows[:, size:])
        return cls(inner, outer)

    def of_rows(self, groups: Groups) -> Array:
        """Each row's own entries."""
        inner = self.inner[groups.inner]
        if not groups.has_outer:
            return inner
        return jnp.hstack([inner, self.outer[groups.cluster[:, None], groups.places]])

    def by_cluster(self, groups: Groups) -> Array:
        """The sum of each cluster's entries."""
        inner = groups.of_children(self.inner.sum(-1))
        return inner + self.outer.sum(-1) if groups.has_outer else inner


class Matrix(NamedTuple):
    """`below` and `beside` are the border's two halves, each on the axes (group, outer, inner coordinate)."""

    inner: Array
    outer: PyTree = None
    below: PyTree = None
    beside: PyTree = None

    @classmethod
    def summed(cls, groups: Groups, rows: Array, *, symmetric: bool = True) -> "Matrix":
        """The sum of a matrix for each row, over that row's own effects."""
        count, size, clusters, width = groups.shape
        inner = groups.by_inner(rows[:, :size, :size])
        if not groups.has_outer:
            return cls(inner)

        def border(rows: Array) -> Array:
            zeros = jnp.zeros((count, width, size))
            return zeros.at[groups.inner[:, None], groups.places].add(rows[:, size:, :size])

        outer = jnp.zeros((clusters, width, width)).at[_pairs(groups)].add(rows[:, size:, size:])
        below = border(rows)
        return cls(inner, outer, below, below if symmetric else border(rows.mT))

    def of_rows(self, groups: Groups) -> Array:
        """Each row's own entries of a symmetric matrix."""
        inner = self.inner[groups.inner]
        if not groups.has_outer:
            return inner
        below = self.below[groups.inner[:, None], groups.places]
        return jnp.block([[inner, below.mT], [below, self.outer[_pairs(groups)]]])

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.inner.mT, None if self.outer is None else self.outer.mT, self.beside, self.below)

    @property
    def diagonal(self) -> Vector:
        return jax.tree.map(diagonals, Vector(self.inner, self.outer))

    def plus(self, diagonal: Vector) -> "Matrix":
        inner, outer = jax.tree.map(plus_diagonals, Vector(self.inner, self.outer), diagonal)
        return self._replace(inner=inner, outer=outer)


def _pairs(groups: Groups) -> tuple[Array, Array, Array]:
    return groups.cluster[:, None, None], groups.places[:, :, None], groups.places[:, None, :]


def chosen(groups: Groups, flags: Array, new: PyTree, old: PyTree) -> PyTree:
    """Of two vectors or two matrices, `new` in the clusters that are flagged and `old` in the others."""
    of_inner = groups.of_parent(flags)

    def field(name: str, new: Array | None, old: Array) -> Array | None:
        if new is None:
            return None
        own = flags if name == "outer" else of_inner
        return jnp.where(own.reshape(-1, *[1] * (new.ndim - 1)), new, old)

    return type(new)(*map(field, new._fields, new, old))


def _through_groups(groups: Groups, left: Array, right: Array) -> Array:
    """The sum of `left @ right.mT` over each cluster's inner groups."""
    if groups.shape[2] == 1:
        return jnp.tensordot(left, right, ((0, 2), (0, 2)))[None]
    return groups.of_children(times(left, right.mT))


class Factor(NamedTuple):
    """A Cholesky factor `L`, as the inverses of its diagonal blocks and as its border."""

    groups: Groups
    inner: Array
    outer: PyTree = None
    border: PyTree = None

    @classmethod
    def of(cls, groups: Groups, matrix: Matrix) -> "Factor":
        inner = whitener(matrix.inner)
        if not groups.has_outer:
            return cls(groups, inner)
        border = times(matrix.below, inner.mT)
        return cls(groups, inner, whitener(matrix.outer - _through_groups(groups, border, border)), border)

    @property
    def half_log_dets(self) -> Array:
        """`log det L` of each cluster."""
        logs = jax.tree.map(lambda block: -jnp.log(diagonals(block)), Vector(self.inner, self.outer))
        return logs.by_cluster(self.groups)

    def whitened(self, vector: Vector) -> Vector:
        """`L⁻¹ vector`."""
        inner = times(self.inner, vector.inner[..., None])
        if self.outer is None:
            return Vector(inner[..., 0])
        rest = vector.outer[..., None] - self.groups.of_children(times(self.border, inner))
        return Vector(inner[..., 0], times(self.outer, rest)[..., 0])

    def solve(self, vector: Vector) -> Vector:
        """`L⁻ᵀ L⁻¹ vector`."""
        inner, outer = jax.tree.map(lambda part: part[..., None], self.whitened(vector))
        if self.outer is not None:
            outer = times(self.outer.mT, outer)
            inner -= (self.border * self.groups.of_parent(outer)).sum(1)[..., None]
        return jax.tree.map(lambda part: part[..., 0], Vector(times(self.inner.mT, inner), outer))

    def whitened_rows(self, matrix: Matrix) -> Matrix:
        """`L⁻¹ matrix`, which has the same pattern."""
        inner = times(self.inner, matrix.inner)
        if self.outer is None:
            return Matrix(inner)
        beside = times(matrix.beside, self.inner.mT)
        outer = times(self.outer, matrix.outer - _through_groups(self.groups, self.border, beside))
        below = times(self.groups.of_parent(self.outer), matrix.below - times(self.border, inner))
        return Matrix(inner, outer, below, beside)

    @property
    def inverse(self) -> Matrix:
        """The entries of `L⁻ᵀ L⁻¹` that lie in the pattern."""
        inner = times(self.inner.mT, self.inner)
        if self.outer is None:
            return Matrix(inner)
        outer = times(self.outer.mT, self.outer)
        slopes = times(self.border, self.inner)
        below = -times(self.groups.of_parent(outer), slopes)
        return Matrix(inner - times(slopes.mT, below), outer, below, below)


def grams(left: PyTree, right: PyTree = None) -> Array:
    """The inner products of trees whose arrays have the parameters on their first axes."""
    lefts = jax.tree.leaves(left)
    pairs = zip(lefts, lefts if right is None else jax.tree.leaves(right), strict=True)
    return reduce(jnp.add, (a.reshape(len(a), -1) @ b.reshape(len(b), -1).T for a, b in pairs))
