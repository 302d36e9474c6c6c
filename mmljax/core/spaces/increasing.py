"""Vectors whose elements increase."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.spaces.base import Box, Space


@dataclass(frozen=True, repr=False)
class Ordered(Space):
    """A point is the first element and the logs of the gaps. If `is_positive`, the first is a gap from 0."""

    shape: tuple[int, ...]
    is_positive: bool = False

    def __repr__(self) -> str:
        return f"{'positive_' * self.is_positive}ordered({self.shape[0]})"

    @property
    def _is_gap(self) -> np.ndarray:
        return (np.arange(self.size) > 0) | self.is_positive

    @property
    def _gaps(self) -> Box:
        return Box(np.where(self._is_gap, 0.0, -np.inf), np.inf, self.shape)

    def contains(self, value: Array) -> Array:
        return self._gaps.contains(jnp.diff(value, prepend=0))

    def value(self, point: Array) -> Array:
        return jnp.cumsum(self._gaps.value(point))

    def point(self, value: Array) -> Array:
        return self._gaps.point(jnp.diff(value, prepend=0))

    def origin(self) -> np.ndarray:
        return np.where(self._is_gap, 0.0, (1 - self.size) / 2)

    def log_jacobian(self, point: Array, step: Array) -> Array:
        return self._gaps.log_jacobian(point, step)

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        return self._gaps.edges()

    def resolution(self, point: Array) -> Array:
        of_value = jnp.abs(self.value(point)) * jnp.exp(-self._gaps.log_det_jacobian(point))
        return jnp.maximum(jnp.abs(point), of_value)

    def envelope(self) -> Box:
        return Box(0.0 if self.is_positive else -np.inf, np.inf, self.shape)
