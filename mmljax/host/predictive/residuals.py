"""Quantile residuals: Dunn and Smyth (1996), "Randomized quantile residuals"."""

import warnings
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from mmljax.core.dataset import Data
from mmljax.core.errors import ModelError
from mmljax.core.margins.base import Margin, Margins, just_below
from mmljax.core.model import Model
from mmljax.core.rounding.censoring import ends_of
from mmljax.core.spaces import Censored, Circle, Counts
from mmljax.core.typing import PyTree
from mmljax.host.predictive.blocks import Rows, batches, common_rows, over_datasets, over_rows, spread_over
from mmljax.host.predictive.margins import in_order, row_cost
from mmljax.host.sources import Sources


class Cells(NamedTuple):
    """The normal scores between which each value lies. Those of an exact value are equal."""

    low: np.ndarray
    high: np.ndarray

    def drawn(self, shares: np.ndarray) -> np.ndarray:
        """A standard normal draw from between each pair, made from uniform numbers."""
        shares = shares.clip(np.finfo(float).epsneg)
        # The draw is made in the nearer tail, in logs.
        sign = np.where(self.high > -self.low, -1, 1)
        with np.errstate(invalid="ignore"):
            low, high = special.log_ndtr(sign * np.stack(self))
            logs = np.logaddexp(low + np.log1p(-shares), high + np.log(shares))
        return np.where(self.low == self.high, self.low, sign * special.ndtri_exp(logs))


def _scores(margin: Margin, low: Array, high: Array, *, is_exact: bool) -> Array:
    """The scores just below `low` and at `high`."""
    space = margin.space
    if is_exact and not isinstance(space, Counts | Censored):
        return jnp.tile(margin.tails(high).score, 2)
    first, last = jax.vmap(lambda y: margin.tails(y).score)(jnp.stack([just_below(space, low), high]))
    # A cell of angles may hold the point at which the circle is cut.
    return jnp.stack([first, jnp.where(isinstance(space, Circle) & (last < first), jnp.inf, last)])


def _of_row(model: Model, is_exact: bool, values: Array, row: PyTree) -> Array:
    y, widths, conditions = row
    theta = model.layout.unflatten(values)
    low, high = ends_of(y) if model.uncensored else (y, y)

    def of_element(margins: Margins, index: Array, low: Array, high: Array, width: Array) -> Array:
        margin = margins.at(theta, conditions, index)
        is_missing = jnp.isnan(low)
        has_cell = (low == high) & (not isinstance(margin.space, Counts))
        if isinstance(margin.space, Censored):
            has_cell &= ~margin.space.at_censoring_point(low)
        half = jnp.where(has_cell, width / 2, 0)
        low, high = (jnp.where(is_missing, 0, end) for end in (low - half, high + half))
        return jnp.where(is_missing, jnp.nan, _scores(margin, low, high, is_exact=is_exact))

    return in_order(model.unrounded.margins(low.shape, conditions), of_element, low, high, widths)


def _conditions(model: Model, values: Array, data: Data) -> PyTree:
    return model.unrounded.conditions(model.layout.unflatten(values), data)


def conditions_of(model: Model, values: np.ndarray, data: Data) -> PyTree:
    """What the distribution of each row depends on, with the axes (fit, row, ...)."""
    return data.x if model.independent else over_datasets(_conditions, (model,), values, data)


def cells_given(
    model: Model, values: np.ndarray, y: np.ndarray, conditions: PyTree, accuracy: np.ndarray | None
) -> Cells:
    """The cells of any values `y`, in rows that have these `conditions`."""
    shape = y.shape[2 : -1 if model.uncensored else None]
    count = y.shape[1]
    widths = np.broadcast_to(0.0 if accuracy is None else accuracy, (1, count, *shape))
    static = (model, accuracy is None and model.uncensored is None)
    rows = Rows((y, widths, conditions), count)
    scores = over_rows(_of_row, static, values, rows, row_cost(model, shape, conditions))
    return Cells(*np.moveaxis(scores, -1, 0).reshape(2, len(values), count, *shape))


def cells_of(model: Model, values: np.ndarray, data: Data, accuracy: np.ndarray | None = None) -> Cells:
    """The cells of some fits' rows, on the axes (fit, row, ...). `data` has an axis of fits, as in `Rows`.

    A missing value and a row of weight zero have NaN, as do those whose likelihood does not integrate to 1.
    """
    cells = cells_given(model, values, data.y, conditions_of(model, values, data), accuracy)
    is_used = (data.weights > 0) & (np.arange(data.y.shape[1]) >= model.unrounded.lead)
    return Cells(*(np.where(is_used.T, end.T, np.nan).T for end in cells))


def _report(unknown: np.ndarray) -> None:
    if not unknown.any():
        return
    # One fit's failure must not stop a batch.
    if unknown.reshape(len(unknown), -1).any(1).all():
        row = np.argwhere(unknown[0])[0, 0]
        raise ModelError(
            f"The likelihood does not integrate to 1 over `y` at row {row}, so it gives no residual there. "
            "If `x` marks the censored rows, write the model of the uncensored value and pass `y` as "
            "mml.between(low, high). Otherwise restore the normalising constant, and check `support`."
        )
    message = f"{unknown.sum():,} residuals are NaN: the likelihood could not be integrated at those rows."
    warnings.warn(message, RuntimeWarning, 4)


def _uniform(seed: int, y: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Each dataset has a stream of its own, which is the same in any batch, and is not one that drew `y`."""
    return np.random.default_rng([seed, zlib.crc32(y.tobytes()), 1]).random(shape)


def residuals(
    values: np.ndarray, sources: Sources | None, shown: np.ndarray, accuracy: np.ndarray | None, seed: int
) -> np.ndarray:
    """Those of the rows that were given, with NaN for a fit that is not `shown`."""
    parts = []
    for positions, source, data, _ in batches(sources, shown):
        assert sources is not None
        model = source.model
        count = common_rows(sources, shown, "Fit its model to them with `fit`.")
        cells = Cells(*(ends[:, :count] for ends in cells_of(model, values[positions], data, accuracy)))
        ys = data.y[:, :count]
        drawn = cells.low
        if (cells.low < cells.high).any():
            drawn = cells.drawn(np.stack([_uniform(seed, y, drawn.shape[1:]) for y in ys]))
        is_used = (data.weights[:, :count] > 0) & (np.arange(count) >= model.unrounded.lead)
        is_given = ~np.isnan(ys[..., 0] if model.uncensored else ys)
        parts.append((positions, drawn, np.isnan(cells.low + cells.high) & (is_used.T & is_given.T).T))
    positions, drawn, unknown = map(np.concatenate, zip(*parts, strict=True))
    _report(unknown)
    return spread_over(positions, drawn, len(values))
