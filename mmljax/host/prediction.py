"""Means and log-densities of new data, at the estimates of one fit or many."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.dataset import BLOCK_ELEMENTS, Data, example_row, padded_size, tree_take
from mmljax.core.errors import ModelError
from mmljax.core.fisher.from_support import TOLERANCE
from mmljax.core.likelihood.base import Likelihood
from mmljax.core.model import Model
from mmljax.core.programs import compiled
from mmljax.core.settings import in_float64
from mmljax.core.spaces import Categories
from mmljax.core.spaces.layout import Theta
from mmljax.core.spaces.record import Labels, by_column
from mmljax.core.typing import Covariates, PyTree
from mmljax.host.data.checks import common_length
from mmljax.host.data.conversion import to_pandas
from mmljax.host.data.intervals import Intervals, OfIntervals, refuse_reversed, table_of
from mmljax.host.data.observations import Observed
from mmljax.host.data.schema import Schema, in_support
from mmljax.host.data.support import bound_for, support_for

# This many pairs of a fit and a row are evaluated at once: many of a formula, and few of an integral.
FORMULAS = 4096
INTEGRALS = 16

Kernel = Callable[..., Array]


def _mean(model: Model, n: int | None, theta: Theta, x: Covariates, seed: Array) -> Array:
    return model.unrounded.mean(theta, x, jax.random.key(seed), n)


def _mass(model: Model, n: int | None, theta: Theta, x: Covariates, seed: Array) -> Array:
    mass = model.unrounded.mass(theta, x)
    return jnp.ones(()) if mass is None else mass


def _log_probs(model: Model, n: int | None, theta: Theta, unit: Data, seed: Array) -> Array:
    if model.independent:
        return model.unrounded.log_prob(theta, unit.y, unit.x)
    return model.unrounded.log_probs(theta, unit)


def _of_pairs(
    kernel: Kernel, model: Model, n: int | None, values: Array, units: PyTree, seed: Array
) -> Array:
    thetas = model.layout.unflatten(values)
    return jax.vmap(partial(kernel, model, n), (0, 0, None))(thetas, units, seed)


def _over_pairs(
    kernel: Kernel, model: Model, values: np.ndarray, rows: PyTree, most: int, n: int | None, seed: int
) -> np.ndarray:
    """A kernel's result for each fit and each row, in blocks of at most `most` pairs. A failed fit gets NaN.

    There is no axis of rows if there are no `rows`, or if they are dependent and so are passed whole.
    """
    function = compiled(_of_pairs, kernel, model, n)
    units = rows if model.independent else tree_take(rows, None)
    leaves = jax.tree.leaves(units)
    count = len(leaves[0]) if leaves else 1
    fitted = np.flatnonzero(~np.isnan(values).any(1))
    total = len(fitted) * count
    elements = 1 + values.shape[1] + sum(leaf[0].size for leaf in leaves)
    size = 1 if total == 1 else max(1, min(most, padded_size(total), BLOCK_ELEMENTS // elements))
    blocks = []
    with in_float64():
        for start in range(0, total, size):
            fit, unit = np.divmod(np.minimum(np.arange(start, start + size), total - 1), count)
            blocks.append(np.asarray(function(values[fitted[fit]], tree_take(units, unit), seed)))
        if not total:
            result = function.prepare(np.zeros((1, values.shape[1])), tree_take(units, slice(1)), seed)
            blocks.append(np.zeros(result.shape))
    shape = blocks[0].shape[1:]
    results = np.full((len(values), count, *shape), np.nan)
    results[fitted] = np.concatenate(blocks)[:total].reshape(len(fitted), count, *shape)
    return results if model.independent and leaves else results[:, 0]


def _of_successes(values: np.ndarray, results: np.ndarray) -> np.ndarray:
    """The results of the fits that succeeded. The others' statuses say why theirs are NaN."""
    return results[~np.isnan(values).any(1)]


def _warn_of_nan(values: np.ndarray, results: np.ndarray, what: str, why: str) -> None:
    unknown = np.isnan(_of_successes(values, results))
    if unknown.any():
        # The user called a method of a result, which called this module.
        warnings.warn(f"{unknown.sum():,} of {unknown.size:,} {what} are NaN: {why}.", RuntimeWarning, 4)


def _check_masses(values: np.ndarray, masses: np.ndarray) -> None:
    """A row that fails under every fit is the model's fault. One fit's failure must not stop a batch."""
    faulty = ~(np.abs(_of_successes(values, masses) - 1) <= TOLERANCE).any(0).ravel()
    if faulty.any():
        where = f" at {faulty.sum():,} of {len(faulty):,} rows, first at row {faulty.argmax()}"
        raise ModelError(
            f"The likelihood does not integrate to 1 over `y`{where * (len(faulty) > 1)}, so it gives no "
            "mean. If `x` holds an event indicator, a censored row's likelihood is a probability of "
            "survival, and no density. To predict the uncensored value, pass an `x` that marks every row as "
            "an event, as in x.assign(event=1). Otherwise restore the normalising constant, and check "
            "`support`."
        )


def _means(
    model: Model, values: np.ndarray, x: Covariates, n: int | None, seed: int, *, strict: bool
) -> np.ndarray:
    """If `strict`, a row whose likelihood is no density is an error, and not just NaN."""
    rows = common_length(x=x) or n or 1
    model = bound_for(model, None, x, rows)
    likelihood = model.unrounded
    n = None if model.independent else rows
    with in_float64():
        is_formula = likelihood.has_mean_formula(likelihood.unit_form(x))
    means = _over_pairs(_mean, model, values, x, FORMULAS if is_formula else INTEGRALS, n, seed)
    if strict and not is_formula and np.isnan(_of_successes(values, means)).any():
        _check_masses(values, _over_pairs(_mass, model, values, x, INTEGRALS, None, 0))
    if x is not None and len(means):
        like_y = np.zeros(means.shape[1:])
        support_for(model, like_y, x).check_indexes(like_y, x)
    return means


def _has_many_categories(likelihood: Likelihood, x: Covariates) -> bool:
    space = likelihood.support_at(x)
    return isinstance(space, Categories) and space.upper > 1


def is_of_labels(model: Model, schema: Schema) -> bool:
    """Whether the outcomes are three or more categories. Those have no mean, even if written as 0, 1, 2."""
    if model.coding is not None:
        return len(model.labels) != 2
    with in_float64():
        return model.unrounded.fact(_has_many_categories, example_row(schema.x))


def without_labels(model: Model, schema: Schema, means: np.ndarray) -> np.ndarray:
    """The means, with NaN for those of labels."""
    return (
        np.full(means.shape, np.nan) if is_of_labels(model, schema) else without_names(model, schema, means)
    )


def without_names(model: Model, schema: Schema, means: np.ndarray) -> np.ndarray:
    """A mean or a quantile of the codes says nothing of labels that are not those codes.

    A user's model of two outcomes keeps its mean, which is the probability of the second label.
    """
    if model.coding is not None:
        return means if len(model.labels) == 2 else np.full(means.shape, np.nan)
    named = [isinstance(space, Labels) and not space.are_codes for space in by_column(schema.coding)]
    return np.where(named, np.nan, means) if any(named) else means


def known_means(model: Model, values: np.ndarray, x: object, schema: Schema, n: int | None) -> np.ndarray:
    """`predict`, with NaN for any row that has no mean. It is for a caller that reports such rows itself."""
    means = _means(model, values, schema.new_covariates(x), n, 0, strict=False)
    return without_labels(model, schema, means)


def predict(
    model: Model, values: np.ndarray, x: object, schema: Schema, n: int | None, seed: int
) -> np.ndarray:
    """The mean of `y`, for each fit and each row of `x`. Dependent data without `x` have `n` rows."""
    means = _means(model, values, schema.new_covariates(x), n, seed, strict=True)
    if not is_of_labels(model, schema):
        _warn_of_nan(
            values, means, "predictions", "the distribution has no mean, or none that could be computed"
        )
    return without_labels(model, schema, means)


def read_new(model: Model, y: object, x: object, schema: Schema) -> tuple[Model, Data, bool]:
    """The model that serves new values or intervals, their rows, and whether `y` was a single number."""
    if isinstance(y, Intervals):
        y = table = table_of(y)
        schema = replace(schema, shape=(2,), columns=None)
        refuse_reversed(table, Data(table.to_numpy(), None, np.ones(len(table))))
        model = OfIntervals(model).sized(Observed(y), schema.x)
    rows = to_pandas(y, "`y`")
    single = not isinstance(rows, list | tuple | Mapping) and np.ndim(rows) == 0
    data = schema.new_data(np.reshape(rows, 1) if single else rows, x)
    return bound_for(model, data.y, data.x, len(data.y)), data, single


def log_prob(model: Model, values: np.ndarray, y: object, x: object, schema: Schema) -> np.ndarray:
    """The log-density of each row of `y`, or of the whole of dependent data, under each fit."""
    model, data, single = read_new(model, y, x, schema)
    possible = in_support(model, data)
    densities = _over_pairs(_log_probs, model, values, data, FORMULAS, None, 0).reshape(len(values), -1)
    by_row = model.unrounded.is_pointwise
    # Outside the support a likelihood's formula may give any number at all.
    impossible = ~(possible if by_row else possible.all()) & ~np.isnan(values).any(1, keepdims=True)
    densities = np.where(impossible, -np.inf, densities)
    _warn_of_nan(values, densities, "log-densities", "the likelihood gives NaN for those observations")
    return densities if by_row and not single else densities[:, 0]
