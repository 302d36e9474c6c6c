"""A change of scale that draws in long tails, so that normal segments, leaves and nodes suit the values."""

from typing import NamedTuple

import numpy as np

# Over a cell this narrow a warp's slope is all but constant, and a difference would lose its digits.
NARROW = 1e-4
# The inverse of a warp stops here, at 1e100 widths, so that a draw from a heavy tail stays a finite float.
FARTHEST = 230.0


class Warp(NamedTuple):
    """`asinh((y - centre) / width)`, which is straight within a width of the centre."""

    centre: float
    width: float

    def __call__(self, y: np.ndarray) -> np.ndarray:
        return np.arcsinh((y - self.centre) / self.width)

    def inverse(self, warped: np.ndarray) -> np.ndarray:
        return self.centre + self.width * np.sinh(np.clip(warped, -FARTHEST, FARTHEST))

    def describe(self, name: object) -> str:
        sign = "+" if self.centre < 0 else "-"
        return f"asinh(({name} {sign} {abs(self.centre):.4g}) / {self.width:.4g})"

    def slope(self, y: np.ndarray, step: float = 0.0) -> np.ndarray:
        """Its mean over the cell of each value that was rounded to this `step`."""
        at_point = 1 / np.hypot(y - self.centre, self.width)
        if not step:
            return at_point
        low, high = (np.arcsinh((y - self.centre + half) / self.width) for half in (-step / 2, step / 2))
        return np.where(step * at_point < NARROW, at_point, (high - low) / step)
