"""Correlation matrices and their Cholesky factors.

A point is the logits of the partial correlations of a canonical vine, by rows, as in Lewandowski, Kurowicka
and Joe (2009), "Generating random correlation matrices based on vines and extended onion method".
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.linalg import matmul, take
from mmljax.core.spaces.base import Box
from mmljax.core.spaces.constrained import CONSTRAINT_TOLERANCE, Constrained


def _log_unexplained(logits: Array) -> Array:
    """`log(1 - r²)` for the correlations `r = tanh(logits / 2)`."""
    return np.log(4.0).item() - logits - 2 * jax.nn.softplus(-logits)


class _Vine(Constrained):
    """What the two forms share. The user's coordinates are the strict lower triangle, by rows."""

    @property
    def size(self) -> int:
        return self.shape[0] * (self.shape[0] - 1) // 2

    @property
    def _triangle(self) -> tuple[np.ndarray, np.ndarray]:
        return np.tril_indices(self.shape[0], -1)

    @property
    def _below(self) -> np.ndarray:
        return np.tri(self.shape[0], k=-1, dtype=bool)

    @property
    def _diagonal(self) -> np.ndarray:
        return np.eye(self.shape[0], dtype=bool)

    def _spread(self, values: Array, elsewhere: float) -> Array:
        """A matrix with these values below its diagonal."""
        places = np.zeros(self.shape, int)
        places[self._triangle] = np.arange(self.size)
        return jnp.where(self._below, take(values, places), elsewhere)

    def _lengths(self, point: Array) -> Array:
        """The length of each row of the factor, from each column on."""
        logs = self._spread(_log_unexplained(point), 0)
        return jnp.exp(matmul(logs, jnp.asarray(self._below.T, point.dtype)) / 2)

    def _root(self, point: Array) -> Array:
        return jnp.where(self._below.T, 0, self._spread(jnp.tanh(point / 2), 1) * self._lengths(point))

    def _point_of_root(self, root: Array) -> Array:
        later = jnp.sqrt(matmul(root**2, jnp.asarray(self._below, root.dtype))[self._triangle])
        return 2 * jnp.arcsinh(root[self._triangle] / later)

    def _slopes(self, point: Array) -> Array:
        """The derivative of each element of the factor in its own coordinate."""
        return self._lengths(point)[self._triangle] * jnp.exp(_log_unexplained(point)) / 2

    def _log_volume(self, point: Array, later: np.ndarray) -> Array:
        """The log of a triangular Jacobian, in which each correlation shrinks this many `later` slopes."""
        powers = jnp.asarray(1 + later / 2, point.dtype)
        return (powers * _log_unexplained(point)).sum() - self.size * np.log(2.0).item()

    def coordinates(self, value: Array, tangents: Array) -> Array:
        return tangents.reshape(*self.shape, -1)[self._triangle]

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(self.size), np.zeros(self.size)

    def resolution(self, point: Array) -> Array:
        return jnp.maximum(jnp.abs(point), 1 / self._slopes(point))


class Correlation(_Vine):
    """Positive-definite matrices with ones on the diagonal."""

    def contains(self, value: Array) -> Array:
        is_symmetric = jnp.all(jnp.abs(value - value.T) <= CONSTRAINT_TOLERANCE)
        has_ones = jnp.all(jnp.abs(jnp.diag(value) - 1) <= CONSTRAINT_TOLERANCE)
        return is_symmetric & has_ones & jnp.all(jnp.isfinite(jnp.linalg.cholesky(value)))

    def value(self, point: Array) -> Array:
        root = self._root(point)
        return jnp.where(self._diagonal, 1, matmul(root, root.T))

    def point(self, value: Array) -> Array:
        return self._point_of_root(jnp.linalg.cholesky(value))

    def log_jacobian(self, point: Array, step: Array) -> Array:
        return self._log_volume(point + step, self.shape[0] - 2 - self._triangle[1])

    def embedding(self, value: Array) -> Array:
        rows, columns = self._triangle
        matrices = np.zeros((*self.shape, self.size))
        matrices[rows, columns, np.arange(self.size)] = 1
        matrices[columns, rows, np.arange(self.size)] = 1
        return jnp.asarray(matrices.reshape(-1, self.size), value.dtype)

    def envelope(self) -> Box:
        # The diagonal is constant. A bound that it lay on would make its unconstrained value infinite.
        high = np.where(self._diagonal, np.inf, 1.0)
        return Box(-high, high, self.shape)


class CorrelationCholesky(_Vine):
    """Lower triangular matrices with rows of unit length and a positive diagonal, as `LKJCholesky` draws."""

    def __repr__(self) -> str:
        return f"correlation_cholesky({self.shape[0]})"

    def contains(self, value: Array) -> Array:
        is_lower = jnp.all(jnp.where(self._below.T, value == 0, True)) & jnp.all(jnp.diag(value) >= 0)
        return is_lower & jnp.all(jnp.abs((value**2).sum(1) - 1) <= CONSTRAINT_TOLERANCE)

    def value(self, point: Array) -> Array:
        return self._root(point)

    def point(self, value: Array) -> Array:
        return self._point_of_root(value)

    def log_jacobian(self, point: Array, step: Array) -> Array:
        rows, columns = self._triangle
        return self._log_volume(point + step, rows - 1 - columns)

    def embedding(self, value: Array) -> Array:
        rows, columns = self._triangle
        axes = np.arange(self.size)
        matrices = jnp.zeros((*self.shape, self.size), value.dtype).at[rows, columns, axes].set(1)
        matrices = matrices.at[rows, rows, axes].set(-value[rows, columns] / value[rows, rows])
        return matrices.reshape(-1, self.size)

    def project(self, value: Array) -> Array:
        lower = jnp.where(self._below, value, 0)
        return lower + jnp.diag(jnp.sqrt(1 - (lower**2).sum(1)))

    def envelope(self) -> Box:
        # The first row and the upper triangle are constant, and so get no bounds.
        high = np.where(self._below | self._diagonal, 1.0, np.inf)
        high[0] = np.inf
        # A diagonal element is 1 where its row's correlations are 0, which is no edge of the space.
        is_length = self._diagonal & np.isfinite(high)
        return Box(np.where(is_length, 0.0, -high), np.where(is_length, np.inf, high), self.shape)
