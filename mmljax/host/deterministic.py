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


def _roots(model: Model, values: np.ndarray, stderr: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Square roots of the flattened values' covariances, with their correlations and the stated errors."""
    layout = model.layout
    embeddings = computed_now(jax.vmap(lambda values: layout.embedding(layout.unflatten(values))), values)
    is_known = np.isfinite(covariance).all((1, 2))[:, None, None]
    with np.errstate(invalid="ignore", divide="ignore"):
        scales = np.sqrt(np.diagonal(covariance, 0, 1, 2))[..., None]
        variances, axes = np.linalg.eigh(
            np.where(is_known, np.nan_to_num(covariance / scales / scales.mT), 0)
        )
        roots = embeddings @ (scales * axes * np.sqrt(np.maximum(variances, 0))[:, None])
        sizes = np.linalg.norm(roots, axis=2, keepdims=True)
        return np.where(is_known, np.where(sizes > 0, roots / sizes, 0) * stderr[..., None], np.nan)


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
        roots = _roots(model, values, stderr, covariance)
        estimates, changes = at(int(sizes.min()))
        longest = at(int(sizes.max()))[0] if np.ptp(sizes) else estimates
    failed = np.where(np.isnan(values).any(1), np.nan, 0)
    results = {}
    for name, estimate in estimates.items():
        if not np.array_equal(estimate, longest.get(name, ()), equal_nan=True):
            continue
        change = changes[name] if changes[name].dtype.kind == "f" else np.zeros(changes[name].shape)
        error = np.sqrt((change**2).sum(1))
        # A constant, such as the diagonal of a correlation matrix, changes only by rounding.
        error = np.where(error <= np.spacing(np.abs(estimate)), 0, error)
        results[name] = Derived((estimate.T + failed).T, (error.T + failed).T)
    return results
