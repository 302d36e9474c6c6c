"""What the fitted values of dependent data say of other values: forecasts, conditional means and states."""

import operator
import warnings
from collections.abc import Callable, Iterator
from numbers import Real
from typing import SupportsIndex

import jax
import numpy as np
import pandas as pd
from jax import Array

from mmljax.core.dataset import Data, tree_take
from mmljax.core.errors import DataError, ModelError
from mmljax.core.likelihood.base import Forecast
from mmljax.core.model import Model
from mmljax.core.programs import compiled
from mmljax.core.settings import in_float64
from mmljax.core.typing import Covariates, PyTree
from mmljax.host.data.checks import common_length
from mmljax.host.data.schema import Schema
from mmljax.host.data.support import bound_for, support_for
from mmljax.host.prediction import without_labels, without_names
from mmljax.host.sources import Sources

# An exact forecast takes time in the square of its steps.
MAX_STEPS = 10_000
# New rows join the observed ones in blocks of at least this many, so that memory is linear in their number.
BLOCK = 512

_UNKNOWN = (
    "predictions are NaN or infinite. Either the distribution has no mean, or new rows of `x` change that of "
    "the fitted rows, as they do if the model scales `x` by its own mean, or inverts a matrix of all rows."
)


def _forecast(
    model: Model, steps: int, values: Array, data: Data, x: Covariates, tail: Array, seed: Array
) -> Forecast:
    return model.unrounded.forecast(
        model.layout.unflatten(values), data, x, steps, tail, jax.random.key(seed)
    )


def _means(model: Model, values: Array, data: Data, x: Covariates, seed: Array) -> Array:
    theta = model.layout.unflatten(values)
    if x is None:
        return model.unrounded.fitted_means(theta, data, jax.random.key(seed))
    return model.unrounded.means_given(theta, data, x, jax.random.key(seed))


def _states(model: Model, values: Array, data: Data) -> Array:
    return model.likelihood.hidden_states(model.layout.unflatten(values), data)


def _run(
    kernel: Callable[..., PyTree],
    model: Model,
    static: tuple[int, ...],
    values: np.ndarray,
    data: Data,
    *others: PyTree,
) -> PyTree:
    with in_float64():
        model = bound_for(model, data.y, data.x, len(data.y))
        return jax.device_get(compiled(kernel, model, *static)(values, data, *others))


def _datasets(sources: Sources | None, shown: np.ndarray) -> Iterator[tuple[int, Data]]:
    if sources is None or not shown.any():
        raise DataError("No fit succeeded, so there is nothing to predict from.")
    return ((position, sources.dataset(position)) for position in np.flatnonzero(shown).tolist())


def _stacked(results: dict[int, np.ndarray], count: int) -> np.ndarray:
    """The results by position, with NaN for a fit that has none."""
    shapes = {result.shape for result in results.values()}
    if len(shapes) > 1:
        raise DataError("The datasets differ in length. Ask each fit by itself, as in fits[i].")
    stacked = np.full((count, *shapes.pop()), np.nan)
    stacked[list(results)] = list(results.values())
    return stacked


def _warn_of_unknown(results: np.ndarray) -> None:
    if unknown := np.sum(~np.isfinite(results)):
        warnings.warn(f"{unknown:,} of {results.size:,} {_UNKNOWN}", RuntimeWarning, 4)


def _check_indexes(model: Model, data: Data, x: Covariates) -> None:
    if x is not None:
        both = jax.tree.map(lambda new, old: np.concatenate([new, old]), x, data.x)
        y = np.resize(data.y, (common_length(x=both) or 0, *data.y.shape[1:]))
        support_for(model, y, both).check_indexes(y, both)


def reads_observed(model: Model, data: Data) -> bool:
    """Whether the model predicts from the observed values of datasets like this one."""
    if model.independent:
        return False
    with in_float64():
        return bound_for(model, data.y, data.x, len(data.y)).unrounded.reads_observed(data.x)


def means_of(model: Model, values: np.ndarray, data: Data, x: Covariates, seed: int) -> np.ndarray:
    """One fit's means at the rows of `x`, or without it at the rows that were fitted."""
    n = int(np.count_nonzero(data.weights))
    pairs = zip(jax.tree.leaves(x), jax.tree.leaves(data.x), strict=False)
    if all(np.array_equal(new, old[:n]) for new, old in pairs) and (x is None) >= (data.x is None):
        return _run(_means, model, (), values, data, None, seed)[:n]
    size = max(n, BLOCK)
    blocks = [tree_take(x, slice(at, at + size)) for at in range(0, common_length(x=x) or 0, size)]
    means = np.concatenate([_run(_means, model, (), values, data, block, seed) for block in blocks])
    for block in blocks:
        _check_indexes(model, data, block)
    return means


def means(
    model: Model, values: np.ndarray, sources: Sources | None, shown: np.ndarray, x: Covariates, seed: int
) -> np.ndarray:
    """`means_of` each fit that is `shown`."""
    results = {at: means_of(model, values[at], data, x, seed) for at, data in _datasets(sources, shown)}
    stacked = _stacked(results, len(values))
    _warn_of_unknown(stacked[shown])
    return stacked


def states(model: Model, values: np.ndarray, sources: Sources | None, shown: np.ndarray) -> np.ndarray:
    """For each fit, the probability of each hidden state at each row."""
    results = {
        at: _run(_states, model, (), values[at], data)[: np.count_nonzero(data.weights)]
        for at, data in _datasets(sources, shown)
    }
    return _stacked(results, len(values))


def _future_covariates(schema: Schema, steps: int, x: object) -> Covariates:
    if x is None and schema.x is not None:
        raise DataError(
            f"The model was fitted with covariates. Pass `x`, with a row for each of the {steps} steps."
        )
    if x is not None and schema.x is None:
        raise DataError("The model was fitted without covariates. Leave `x` out.")
    future = schema.new_covariates(x)
    if (rows := common_length(x=future)) not in {None, steps}:
        raise DataError(f"`x` has {rows} rows, but the forecast has {steps} steps. It needs a row for each.")
    return future


def forecast(
    model: Model,
    values: np.ndarray,
    sources: Sources | None,
    shown: np.ndarray,
    schema: Schema,
    steps: int,
    x: object,
    level: float,
    seed: int,
) -> pd.DataFrame:
    """A row for each fit and each step, with the steps of one fit together."""
    if model.independent:
        raise ModelError("Only a sequence has a forecast. For independent rows, use `predict`.")
    if isinstance(steps, bool) or not isinstance(steps, SupportsIndex) or not 1 <= int(steps) <= MAX_STEPS:
        raise ValueError(f"`steps` must be an integer from 1 to {MAX_STEPS:,}, not {steps!r}.")
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise ValueError(f"`level` must lie between 0 and 1, as 0.95 does, not {level!r}.")
    steps = operator.index(steps)
    future = _future_covariates(schema, steps, x)
    tail = np.float64(1 - float(level)) / 2
    results = {}
    for at, data in _datasets(sources, shown):
        results[at] = np.stack(_run(_forecast, model, (steps,), values[at], data, future, tail, seed), 1)
    _check_indexes(model, data, future)
    stacked = _stacked(results, len(values))
    _warn_of_unknown(stacked[shown])
    stacked = without_names(model, schema, stacked)
    stacked[:, :, 0] = without_labels(model, schema, stacked[:, :, 0])
    columns = pd.Index(Forecast._fields)
    if stacked.ndim > 3:
        names = schema.record.columns if schema.record else schema.columns
        columns = pd.MultiIndex.from_product([columns, names or range(stacked[0, 0, 0].size)])
    index = pd.Index(np.tile(np.arange(1, steps + 1), len(values)), name="step")
    return pd.DataFrame(stacked.reshape(len(index), -1), index, columns)
