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
from scipy import special

from mmljax.core.dataset import Data, tree_take
from mmljax.core.errors import DataError, ModelError
from mmljax.core.likelihood.base import Forecast
from mmljax.core.model import Model
from mmljax.core.optimise.objective import Problem
from mmljax.core.programs import compiled
from mmljax.core.settings import in_float64
from mmljax.core.spaces import wrap
from mmljax.core.typing import Covariates, PyTree
from mmljax.core.uncertainty.normal import NormalApproximation
from mmljax.core.uncertainty.prediction import Level
from mmljax.host.data.checks import common_length
from mmljax.host.data.schema import Schema
from mmljax.host.data.support import bound_for, support_for
from mmljax.host.prediction import without_labels, without_names
from mmljax.host.sources import Sources
from mmljax.host.uncertainty.approximations import Approximations

# An exact forecast takes time in the square of its steps.
MAX_STEPS = 10_000
# New rows join the observed ones in blocks of at least this many, so that memory is linear in their number.
BLOCK = 512
# A sampled posterior's effect on a forecast is measured at this many of its draws, to about a tenth.
POSTERIOR_POINTS = 48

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


def at_values(
    model: Model, points: np.ndarray, data: Data, x: Covariates, tails: np.ndarray, seed: int
) -> np.ndarray:
    """The forecasts if the flattened values were each of the `points`, on the axes (point, field, step, ...).

    `tails` holds the probability to leave on each side, for each element of each step.
    """
    with in_float64():
        program = compiled(_forecast, bound_for(model, data.y, data.x, len(data.y)), len(tails))
        return np.array([jax.device_get(program(values, data, x, tails, seed)) for values in points])


def _axis_points(problem: Problem, normals: NormalApproximation) -> Array:
    """For each fit: the centre, the points a standard deviation up each axis, and those as far down."""
    layout = problem.layout
    axes = np.eye(normals.root.shape[2])
    ws = np.vstack([np.zeros((1, len(axes))), axes, -axes])
    return jax.vmap(lambda normal: jax.vmap(lambda w: layout.flatten(normal.theta(layout, w)))(ws))(normals)


def _probes(approximations: Approximations) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """By fit: a centre and some points, and a matrix from a function there to the parts of its error."""
    assessor = approximations.assessor
    probes: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    for positions, each in approximations.parts:
        if isinstance(each, NormalApproximation):
            with in_float64():
                points = np.asarray(
                    compiled(_axis_points, Problem(assessor.model, approximations.method))(each)
                )
            contrasts = np.kron([1, -1], np.eye(each.root.shape[2])) / 2
        else:
            chosen = np.linspace(0, each.shape[1] - 1, POSTERIOR_POINTS).astype(int)
            points = np.concatenate([assessor.estimates.values[positions, None], each[:, chosen]], 1)
            contrasts = (np.eye(POSTERIOR_POINTS) - 1 / POSTERIOR_POINTS) / np.sqrt(POSTERIOR_POINTS - 1)
        probes |= {int(position): (own, contrasts) for position, own in zip(positions, points, strict=True)}
    return probes


def _wider_tails(found: np.ndarray, contrasts: np.ndarray, angles: np.ndarray, level: Level) -> np.ndarray:
    """The tails at the centre that allow for how the forecasts `found` there and at other points differ.

    As in `predict_interval`, a move in a value's place adds to its noise, and a change in its spread gives
    Satterthwaite's degrees of freedom. For a linear model the ends are then Student's.
    """
    means, lows, highs = np.moveaxis(found, 1, 0)
    # An interval of whole numbers covers half a unit more on each side.
    is_whole = (found[:, 1:] % 1 == 0).all((0, 1))
    widths = np.where(angles, (highs - lows) % (2 * np.pi), highs - lows) + is_whole
    places = np.where(np.isfinite(means).all(0), means, lows + widths / 2)
    moves = np.where(angles, wrap(places - places[0]), places - places[0]) * 2 * level.z / widths[0]
    place, spread = (np.tensordot(contrasts, part[1:], 1) for part in (moves, np.log(widths)))
    widening = np.sqrt(1 + (place**2).sum(0)) * level.widening((spread**2).sum(0))
    return special.ndtr(-level.z * np.where(widths[0] > 0, widening, 1))


def forecast(
    model: Model,
    values: np.ndarray,
    sources: Sources | None,
    shown: np.ndarray,
    schema: Schema,
    approximations: Approximations,
    angles: np.ndarray,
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
    tail = (1 - float(level)) / 2
    student = Level.of(-special.ndtri(tail))
    results = {}
    probes: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    for at, data in _datasets(sources, shown):
        tails = np.full((steps, *data.y.shape[1:]), tail)
        (result,) = at_values(model, values[[at]], data, future, tails, seed)
        # A model that has no forecast has been refused by now, before any work on its uncertainty.
        probes = probes or (_probes(approximations) if model.layout.size else {})
        if at in probes:
            points, contrasts = probes[at]
            with np.errstate(invalid="ignore", divide="ignore"):
                tails = _wider_tails(
                    at_values(model, points, data, future, tails, seed), contrasts, angles, student
                )
            ends = at_values(model, points[:1], data, future, np.nan_to_num(tails), seed)[0, 1:]
            result[1:] = np.where(np.isnan(tails), np.nan, ends)
        results[at] = np.moveaxis(result, 0, 1)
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
