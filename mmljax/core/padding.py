"""How models that differ only in their number of terms share their compiled programs.

Such a model offers a twin with room for more terms. The twin is an ordinary model, which is told by its
covariates how many of its last terms are spare, and ignores those. The solver leaves the spare coordinates
out of the length, so the twin's fit is the model's own.
"""

import math
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from jax import Array

from mmljax.core.dataset import Data
from mmljax.core.prior.scales import Scales
from mmljax.core.typing import AnyArray, Covariates

Twin = TypeVar("Twin")

# The numbers of terms that a twin may have room for. Each costs its own compilation.
WIDTHS = (8, 16, 32)


def padded_width(terms: int) -> int | None:
    """The least of the `WIDTHS` that holds this many terms, if any does."""
    return next((width for width in WIDTHS if width >= terms), None)


def in_use(size: int, spare: Array | int) -> AnyArray:
    """A flag for each of `size` terms, which is false for the last `spare` of them."""
    return np.arange(size) < size - spare


class PaddedVector(NamedTuple):
    """Where a twin's padded parameter ends, among the `size` coordinates of all its parameters.

    It has this `shape`, and is padded along its last axis.
    """

    size: int
    end: int
    shape: tuple[int, ...]

    def in_use(self, spare: Array | int) -> AnyArray:
        """A flag for each coordinate, which is false for the last `spare` of the padded axis."""
        to_end = self.end - 1 - np.arange(self.size)
        is_outside = (to_end < 0) | (to_end >= math.prod(self.shape))
        return is_outside | (to_end % self.shape[-1] >= spare)


class Padding(NamedTuple, Generic[Twin]):
    """A model's twin, whose `scales` are each a number, or an array whose axes run over the terms."""

    twin: Twin
    parameter: str  # The one parameter that is longer in the twin. It is real.
    spare: int  # How many places at the end of its last axis the model lacks.
    # A NumPy function from the model's covariates, and the shape of their rows, to the twin's.
    columns: Callable[[Covariates, tuple[int, ...]], AnyArray]
    # The same, for any other entries of the twin's covariates, such as an offset.
    others: Callable[[Covariates, tuple[int, ...]], dict[str, AnyArray]] | None = None
    unpadded: tuple[str, ...] = ()  # Any of the scales whose axes run over something else.
    # From the model's scales to a few weighted rows for the twin, with the likelihood of the whole dataset.
    # It gives None where rounding would make them differ.
    condensed: Callable[[Scales], Data | None] | None = None

    def covariates(self, x: Covariates, rows: tuple[int, ...]) -> dict[str, AnyArray]:
        """The twin's `x`."""
        others = self.others(x, rows) if self.others else {}
        return {"columns": self.columns(x, rows), "spare": np.full(rows, float(self.spare))} | others
