"""Spaces that hold observations only."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.spaces.base import Box, Space, is_traced


@dataclass(frozen=True, eq=False, repr=False)
class Counts(Space):
    """Whole numbers from `lower` to `upper`, which the likelihood receives as floats."""

    discrete: ClassVar[bool] = True
    for_parameters: ClassVar[bool] = False
    upper: Any = np.inf
    lower: Any = 0
    shape: tuple[int, ...] = ()

    def __repr__(self) -> str:
        if is_traced(self.upper):
            return "counts(upper=...)"
        return "counts()" if np.all(np.isinf(self.upper)) else f"counts(upper={self.upper})"

    def contains(self, value: Array) -> Array:
        return jnp.all((value >= self.lower) & (value <= self.upper) & (value == jnp.floor(value)))


class Categories(Counts):
    """Labels, which the likelihood receives as integers."""

    def __repr__(self) -> str:
        return f"categories({self.upper + 1})"


@dataclass(frozen=True, eq=False, repr=False)
class Censored(Box):
    """A box with a probability mass on each of its `ends`, which are "low" or "high"."""

    for_parameters: ClassVar[bool] = False
    ends: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"censored({super().__repr__()})"

    def at_censoring_point(self, y: Any) -> Any:
        """For NumPy or JAX."""
        return ((y == self.low) & ("low" in self.ends)) | ((y == self.high) & ("high" in self.ends))


class Binary(Counts):
    def __repr__(self) -> str:
        return "binary()"
