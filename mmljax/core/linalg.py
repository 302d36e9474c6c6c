"""Linear algebra on the small symmetric matrices of a fit, shaped for large batches."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap
from jax.scipy.linalg import solve_triangular

from mmljax.core.typing import AnyArray, PyTree

Tree = TypeVar("Tree")
# A condition that is either known while a program is traced, or is one of its values.
Flag: TypeAlias = bool | np.bool_ | AnyArray

# Up to this size, elementwise code across a batch beats one LAPACK call for each matrix.
SMALL = 12
# Elimination loses a few `eps` of a pivot for each row, so a shift of this many keeps the pivots positive.
SHIFT_EPS = 16


def matmul(a: Array, b: Array) -> Array:
    """A matrix times a matrix or a vector. A small product is written to fuse with its neighbours."""
    if a.shape[-1] > SMALL:
        return a @ b
    return (a * b).sum(-1) if b.ndim == 1 else (a[..., None] * b).sum(-2)


def quadratic_form(matrix: Array, vector: Array) -> Array:
    return (vector * matmul(matrix, vector)).sum()


def diagonal(matrix: Array) -> Array:
    """A strided slice fuses with its neighbours, which the gather of `jnp.diagonal` does not."""
    size = len(matrix)
    return jax.lax.slice(jax.lax.reshape(matrix, (size * size,)), (0,), (size * size,), (size + 1,))


def take(vector: Array, places: np.ndarray) -> Array:
    """`vector[places]`. A short one is masked and summed, since a gather's gradient compiles to a loop."""
    if len(vector) > SMALL:
        return vector[places]
    return jnp.where(places[..., None] == np.arange(len(vector)), vector, 0).sum(-1)


def add_diagonal(matrix: Array, values: AnyArray | float) -> Array:
    return matrix + jnp.where(np.eye(len(matrix), dtype=bool), values, 0)


def invert(matrix: Array) -> tuple[Array, Array]:
    """The inverse, and the pivots of elimination: all positive if and only if the matrix is definite."""
    size = len(matrix)
    if size > SMALL:
        root = jnp.linalg.cholesky(matrix)
        half = solve_triangular(root, jnp.eye(size, dtype=matrix.dtype), lower=True)
        return half.T @ half, diagonal(root) ** 2
    if size <= 1:
        return 1 / matrix, matrix.ravel()

    def sweep(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        swept, pivots = state
        here = jnp.arange(size) == k
        row = jax.lax.dynamic_index_in_dim(swept, k, keepdims=False, allow_negative_indices=False)
        pivot = jax.lax.dynamic_index_in_dim(row, k, keepdims=False, allow_negative_indices=False)
        row = jnp.where(here, -1, row)
        rest = jnp.where(here | here[:, None], 0, swept)
        return rest - row[:, None] * (row / pivot), jnp.where(here, pivot, pivots)

    swept, pivots = jax.lax.fori_loop(0, size, sweep, (matrix, jnp.zeros(size, matrix.dtype)))
    return -swept, pivots


def is_definite(matrix: Array) -> Array:
    """Whether a matrix is positive definite, or within rounding of it."""
    return jnp.all(invert(shifted(matrix))[1] > 0)


@custom_vmap
def largest_in_batch(value: AnyArray) -> Array:
    """The value; or under `vmap`, the largest of all the datasets' values, as one number.

    A branch on that stays a branch, and a loop up to it slices its arrays and does not gather them.
    """
    return jnp.asarray(value)


@largest_in_batch.def_vmap
def _largest_of(size: int, is_batched: list[bool], values: Array) -> tuple[Array, bool]:
    return largest_in_batch(values.max(0)), False


def lazy_cond(settled: Array, answer: Tree, otherwise: Callable[[], Tree]) -> Tree:
    """`lax.cond`, except that under `vmap` it still skips `otherwise` when no dataset needs it."""
    # A loop of at most one pass would not do, since XLA hoists the work out of it.
    is_needed = largest_in_batch(jnp.logical_not(settled))
    return jax.lax.cond(is_needed, lambda: select(settled, answer, otherwise()), lambda: answer)


def shifted(matrix: Array) -> Array:
    """A semi-definite matrix made definite, by as little as rounding allows."""
    scale = diagonal(matrix)
    share = SHIFT_EPS * len(matrix) * jnp.finfo(matrix.dtype).eps
    return add_diagonal(matrix, jnp.where(scale > 0, share * scale, 1))


def whiten(matrix: Array) -> tuple[Array, Array]:
    """The upper triangular `W` for which `Wᵀ matrix W` is the identity, and its inverse."""
    root = jnp.linalg.cholesky(shifted(matrix))
    return solve_triangular(root, jnp.eye(len(matrix), dtype=matrix.dtype), lower=True).T, root.T


def may_hold(condition: Flag) -> bool:
    """Whether the program needs the code for when `condition` is true."""
    return isinstance(condition, Array) or bool(condition)


def select(condition: Flag, new: Tree, old: PyTree) -> Tree:
    """`jnp.where` over two pytrees. It adds no operation if the condition is known while tracing."""
    if isinstance(condition, bool | np.bool_):
        return new if condition else old

    def leaf(new: Array, old: Array) -> Array:
        # `lax.select` takes half the time to trace and to lower, but it neither broadcasts nor promotes.
        plain = isinstance(new, Array) and isinstance(old, Array) and not np.ndim(condition)
        alike = plain and (new.shape, new.dtype) == (old.shape, old.dtype)
        return jax.lax.select(condition, new, old) if alike else jnp.where(condition, new, old)

    return jax.tree.map(leaf, new, old)
