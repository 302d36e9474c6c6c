"""The values that a model works out from its parameters, such as a NumPyro program's deterministic sites."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from mmljax.core.dataset import tree_take
from mmljax.core.likelihood.base import computed_now
from mmljax.core.model import Model
from mmljax.core.settings import in_float64
from mmljax.core.spaces.layout import jvp_columns
from mmljax.core.typing import Covariates
from mmljax.core.user_code import call
from mmljax.host.sources import Sources
from mmljax.host.uncertainty.approximations import roots_of


class Derived(NamedTuple):
    """A function of the parameters at their estimates, and its standard error by the delta method."""

    estimate: np.ndarray
    stderr: np.ndarray


def _at(
    model: Model, n: int, by_row: bool, x: Covariates, values: Array, root: Array
) -> tuple[dict[str, Array], ...]:
    """The values, and their derivatives along the columns of `root`."""
    sites = model.deterministic
    assert sites is not None
    theta = model.layout.unflatten(values)

    def displaced(change: Array) -> dict[str, Array]:
        moved = {**model.fixed_values, **model.layout.displace(theta, change)}
        shared, of_rows = call("deterministic", sites, moved, x=x, n=n)
        return shared | of_rows if by_row else shared

    return jvp_columns(displaced, 0 * values, root)


def delta_errors(estimates: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """Standard errors, from the `changes` along each column of a covariance's root, on their second axis."""
    errors = np.sqrt((changes**2).sum(1))
    # A constant, such as the diagonal of a correlation matrix, changes only by rounding.
    return np.where(errors <= np.spacing(np.abs(estimates)), 0, errors)


def derived(
    model: Model,
    sources: Sources,
    values: np.ndarray,
    stderr: np.ndarray,
    covariance: np.ndarray,
    *,
    by_row: bool,
) -> dict[str, Derived]:
    """Each value for each fit. Failed fits have NaN for `values`, but one at least must have succeeded.

    Those that read the covariates are left out unless `by_row`, which is for a single fit. So are any that
    change with the number of rows, where the datasets differ in that.
    """
    fitted = np.flatnonzero(~np.isnan(values).any(1))
    sizes = sources.sizes(fitted)
    x = sources.dataset(fitted[0]).x
    by_row = by_row and (x is None or sources.has_all_rows(0))

    def at(n: int) -> tuple[dict[str, np.ndarray], ...]:
        rows = tree_take(x, np.arange(n) * by_row)
        return computed_now(jax.vmap(partial(_at, model, n, by_row), (None, 0, 0)), rows, values, roots)

    with in_float64():
        roots = roots_of(model, values, stderr, covariance)
        estimates, changes = at(int(sizes.min()))
        longest = at(int(sizes.max()))[0] if np.ptp(sizes) else estimates
    failed = np.where(np.isnan(values).any(1), np.nan, 0)
    results = {}
    for name, estimate in estimates.items():
        if not np.array_equal(estimate, longest.get(name, ()), equal_nan=True):
            continue
        change = changes[name] if changes[name].dtype.kind == "f" else np.zeros(changes[name].shape)
        error = delta_errors(estimate, change)
        results[name] = Derived((estimate.T + failed).T, (error.T + failed).T)
    return results
