"""The probability of each outcome of a finite support."""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from mmljax.core.errors import ModelError
from mmljax.core.margins.base import Margins
from mmljax.core.model import Model
from mmljax.core.spaces import Counts, Space
from mmljax.core.spaces.record import Labels, by_column
from mmljax.core.typing import PyTree
from mmljax.host.data.schema import Schema
from mmljax.host.predictive.blocks import Rows, over_rows
from mmljax.host.predictive.margins import in_order, row_cost

# A frame with more cells than this would take gigabytes.
MAX_CELLS = 2**28


def range_of(space: Space | None) -> Array:
    ends = (space.lower, space.upper) if isinstance(space, Counts) else (-np.inf, np.inf)
    return jnp.stack([jnp.asarray(end, float).reshape(()) for end in ends])


def _bounds(model: Model, shape: tuple[int, ...], values: Array, row: PyTree) -> Array:
    def of_element(margins: Margins, index: Array) -> Array:
        return range_of(margins.at(model.layout.unflatten(values), row, index).space)

    return in_order(model.unrounded.margins(shape, row), of_element)


def bounds_of(model: Model, shape: tuple[int, ...], values: np.ndarray, rows: Rows) -> np.ndarray:
    """The least and the greatest outcome, on the axes (fit, row, element, side)."""
    return over_rows(_bounds, (model, shape), values, rows, row_cost(model, shape, rows.arrays))


def _chances(model: Model, shape: tuple[int, ...], fit: tuple[Array, Array], row: PyTree) -> Array:
    values, outcomes = fit

    def of_element(margins: Margins, index: Array) -> Array:
        margin = margins.at(model.layout.unflatten(values), row, index)
        space = margin.space
        if not isinstance(space, Counts):
            return jnp.zeros(len(outcomes))
        inside = outcomes.clip(space.lower, space.upper)
        return jnp.where(inside == outcomes, jnp.exp(jax.vmap(margin.log_density)(inside)), 0)

    return in_order(model.unrounded.margins(shape, row), of_element)


def chances_of(
    model: Model, shape: tuple[int, ...], values: np.ndarray, rows: Rows, outcomes: np.ndarray
) -> np.ndarray:
    """Those of the `outcomes`, on the axes (fit, row, element, outcome)."""
    fits = values, np.broadcast_to(outcomes, (len(values), len(outcomes)))
    return over_rows(
        _chances, (model, shape), fits, rows, row_cost(model, shape, rows.arrays) + 8 * len(outcomes)
    )


def outcomes_within(bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The outcomes that are possible somewhere, and which of them belong to each element of a row."""
    lower = np.nanmin(bounds[..., 0], (0, 1))
    upper = np.nanmax(bounds[..., 1], (0, 1))
    is_finite = np.isfinite(upper - lower)
    if not is_finite.any():
        raise ModelError(
            "The model's values are continuous or unbounded, so their probabilities cannot be listed. Use "
            "`log_prob` for given values, or `predict_interval`."
        )
    first = lower[is_finite].min()
    last = upper[is_finite].max()
    if (last - first + 1) * bounds[..., 0].size > MAX_CELLS:
        raise ModelError(
            f"There are {last - first + 1:,.0f} outcomes, too many to list for so many rows. Pass fewer "
            "rows, or use `log_prob` for given values."
        )
    outcomes = np.arange(first, last + 1)
    return outcomes, is_finite[:, None] & (outcomes >= lower[:, None]) & (outcomes <= upper[:, None])


def labels_by_element(schema: Schema, size: int) -> list[Sequence[Hashable] | None]:
    """The labels of each element of a flattened row, or None for one that holds numbers."""
    labels = [space.labels if isinstance(space, Labels) else None for space in by_column(schema.coding)]
    return labels if len(labels) == size else labels * size  # type: ignore[return-value]


def columns_for(schema: Schema, outcomes: np.ndarray, is_own: np.ndarray) -> pd.Index:
    """The user's labels, under the name of each column if a row has several."""
    size = len(is_own)
    labels = [
        [int(code) if known is None else known[int(code)] for code in outcomes[own]]
        for known, own in zip(labels_by_element(schema, size), is_own, strict=True)
    ]
    if not schema.shape:
        return pd.Index(labels[0], tupleize_cols=False)
    names = schema.record.columns if schema.record else schema.columns or range(size)
    pairs = [(name, label) for name, own in zip(names, labels, strict=True) for label in own]
    return pd.MultiIndex.from_tuples(pairs, names=["column", "outcome"])
