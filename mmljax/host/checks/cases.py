"""The facts about a model and its data that decide what a failed check should suggest."""

import math
from contextlib import suppress

import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.dataset import tree_take
from mmljax.core.distributions import innermost
from mmljax.core.jaxpr.graph import Dataflow
from mmljax.core.likelihood.base import Likelihood, without_computing
from mmljax.core.model import Model
from mmljax.core.rounding.censoring import Ends
from mmljax.core.settings import in_float64
from mmljax.core.spaces import Box, Categories, Censored, Circle, Counts, Space
from mmljax.core.spaces.base import is_traced
from mmljax.core.spaces.record import by_column
from mmljax.core.typing import Covariates, PyTree
from mmljax.host.checks.ordering import adds_densities, sets_zero_apart
from mmljax.host.checks.rows import CheckedRows
from mmljax.host.predictive.blocks import Rows, over_rows
from mmljax.host.predictive.margins import FORMULA_ELEMENTS


def _kind_of(space: Space | None) -> str:
    if isinstance(space, Ends):
        return _kind_of(space.values)
    if isinstance(space, Categories):
        return "labels"
    if isinstance(space, Counts):
        if is_traced(space.upper):
            return "successes"
        return (
            "counts"
            if np.all(space.upper == np.inf)
            else "labels"
            if np.all(space.upper == 1)
            else "successes"
        )
    if isinstance(space, Circle):
        return "angles"
    if isinstance(space, Box) and not isinstance(space, Censored):
        if is_traced(space.low) or is_traced(space.high) or np.any(np.isfinite(space.high)):
            return "bounded"
        return "positive" if np.all(np.isfinite(space.low)) else "real"
    return "real"


def _inner(rows: CheckedRows) -> Likelihood:
    """The likelihood of a row's own value, given any random effects."""
    model = rows.model.uncensored or rows.model
    return (model.submodels[0].model if model.groupings else model).unrounded


def _read(likelihood: Likelihood, x: Covariates) -> tuple[str, list[str]]:
    kinds = list(map(_kind_of, by_column(likelihood.support_at(x))))
    if not (likelihood.independent and likelihood.has_distribution):
        return "", kinds
    return type(innermost(likelihood.example_distribution(x))).__name__.lower(), kinds


def family_and_values(rows: CheckedRows) -> tuple[str, list[str]]:
    """The name of one row's distribution, and the kind of values in each column, as `Case` has them."""
    with in_float64():
        family, kinds = without_computing(lambda x: _read(_inner(rows), x), tree_take(rows.data.x, 0))
    width = rows.y.shape[1]
    return family, kinds if len(kinds) == width else kinds[:1] * width


def _is_written_mixture(likelihood: Likelihood, y: Array, x: Covariates) -> bool:
    kind = _kind_of(likelihood.support_at(x))
    flow = Dataflow(likelihood.log_prob, likelihood.example_theta(), y, x)
    # The logistic function of one label has the same form, and no classes.
    if kind == "labels" and not y.ndim:
        return False
    return adds_densities(flow) or (kind == "counts" and sets_zero_apart(flow))


def is_mixture(rows: CheckedRows, family: str) -> bool:
    """Whether the model is one. If it has no named `family`, that is read from its operations."""
    likelihood = _inner(rows)
    if rows.model.unrounded.exchangeable is not None or "mixture" in family or "inflated" in family:
        return True
    if family or not likelihood.independent:
        return False
    y = rows.data.y[0, ..., 0] if rows.model.uncensored else rows.data.y[0]
    with in_float64():
        return likelihood.fact(_is_written_mixture, y, tree_take(rows.data.x, 0))


def _pearson(model: Model, values: Array, row: PyTree) -> Array:
    y, x = row
    distribution = model.unrounded.distribution(model.layout.unflatten(values), x)
    square = (y - distribution.mean) ** 2
    return jnp.where(square == 0, 0, square / distribution.variance).reshape(())


def dispersion(rows: CheckedRows, values: np.ndarray) -> float:
    """Pearson's statistic over its degrees of freedom, or NaN if the model does not state a variance."""
    model = rows.model
    if not (model.independent and model.unrounded.has_distribution) or rows.data.y.ndim > 1:
        return math.nan
    weights = rows.data.weights * rows.chosen.at_random
    share = 1 - model.layout.size / (weights.sum() * rows.total / rows.chosen.at_random.sum())
    with suppress(NotImplementedError):
        arrays = Rows(tree_take(rows.data[:2], None), len(weights))
        squares = over_rows(_pearson, (model,), values[None], arrays, FORMULA_ELEMENTS)[0]
        ratio = float(np.average(squares, weights=weights) / share) if share > 0 else math.nan
        return ratio if np.isfinite(ratio) else math.nan
    return math.nan
