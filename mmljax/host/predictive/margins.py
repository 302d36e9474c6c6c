"""A loop over the margins of a row, and what one row of it costs."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.likelihood.base import Likelihood, form_of, without_computing
from mmljax.core.likelihood.numerical import TABLE
from mmljax.core.margins.base import Margins
from mmljax.core.model import Model
from mmljax.core.settings import in_float64
from mmljax.core.typing import PyTree

# A formula holds about this many numbers at once. Most of a table's are never touched.
FORMULA_ELEMENTS = 128
TABLE_ELEMENTS = TABLE // 4


def in_order(groups: Sequence[Margins], function: Callable[..., Array], *rows: Array) -> Array:
    """`function(margins, index, *elements)` for each element of the `rows`, in their flattened order."""

    def of_group(margins: Margins) -> Array:
        elements = [row.ravel()[margins.places] for row in rows]
        if len(margins.places) == 1:
            return function(margins, jnp.zeros((), int), *(element[0] for element in elements))[None]
        return jax.vmap(lambda *own: function(margins, *own))(jnp.arange(len(margins.places)), *elements)

    order = np.concatenate([margins.places for margins in groups]).argsort()
    return jnp.concatenate(list(map(of_group, groups)))[order]


def _cost(likelihood: Likelihood, shape: tuple[int, ...], row: PyTree) -> int:
    theta = likelihood.example_theta()
    costs = (
        len(margins.places)
        * (FORMULA_ELEMENTS if margins.at(theta, row, jnp.zeros((), int)).is_closed else TABLE_ELEMENTS)
        for margins in likelihood.margins(shape, row)
    )
    return sum(costs) + sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(row))


def row_cost(model: Model, shape: tuple[int, ...], conditions: PyTree) -> int:
    """The numbers that the margins of one row hold. `conditions` are on the axes (fit, row, ...)."""
    row = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[2:], leaf.dtype), conditions)
    with in_float64():
        key = (row_cost, shape, form_of(row))
        if key not in model.cache:
            model.cache[key] = without_computing(lambda row: _cost(model.unrounded, shape, row), row)
    return model.cache[key]
