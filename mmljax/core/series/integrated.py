"""A sequence whose steps describe its differences, and so say nothing of its first few values.

Those are coded too, so that its length can be compared with that of a model which takes no differences.
"""

from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
from jax import Array

from mmljax.core.dataset import Data
from mmljax.core.recipe import Binder
from mmljax.core.series.steps import FromSteps, Steps
from mmljax.core.spaces.layout import Layout, Theta


class Integrated(FromSteps):
    """The first `lead` values move the state. Their log-density is `opening(y, weights, lead)`."""

    def __init__(self, layout: Layout, steps: Steps, lead: int, opening: Callable[..., Array]) -> None:
        super().__init__(layout, steps)
        self.lead = lead
        self.opening = opening

    def frozen(self, binder: Binder) -> Self:
        binder.note((self.lead, self.opening.__qualname__))
        return super().frozen(binder)

    def as_rows(self, theta: Theta, data: Data) -> Data:
        rows = super().as_rows(theta, data)
        return rows._replace(weights=jnp.where(jnp.arange(len(rows.y)) < self.lead, 0, rows.weights))

    def total(self, theta: Theta, data: Data, *, row_elements: int = 1) -> Array:
        opening = self.opening(jnp.ravel(data.y), data.weights, self.lead)
        return opening + super().total(theta, data, row_elements=row_elements)

    def fitted_means(self, theta: Theta, data: Data, key: Array) -> Array:
        """Nothing comes before the first value, whose code is centred on the mean of them all."""
        return super().fitted_means(theta, data, key).at[0].set(jnp.average(data.y, weights=data.weights))
