"""The margins of a dataset that is one NumPyro distribution: each row's, given those before it."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.linalg import solve_triangular
from numpyro.distributions import Distribution

from mmljax.core.likelihood.base import Likelihood
from mmljax.core.margins.base import Margin, Margins
from mmljax.core.margins.closed import Normal
from mmljax.core.margins.families import element_of, is_elementwise
from mmljax.core.margins.rows import NORMAL_VECTORS, margin_of
from mmljax.core.series.autoregression import Autoregression
from mmljax.core.spaces.layout import Theta
from mmljax.core.typing import Covariates, PyTree


def is_known(likelihood: Likelihood, x: Covariates) -> bool:
    whole = likelihood.example_distribution(x)
    is_normal = type(whole) in {Autoregression, dist.GaussianRandomWalk, *NORMAL_VECTORS}
    return (is_normal and not whole.batch_shape) or is_elementwise(whole)


def normal_rows(mean: Array, sd: Array, error: Array | float = 0.0) -> PyTree:
    """The conditions of normal rows. `error` is the part of `sd` that is due to not knowing the mean.

    The log keeps an `sd` positive when it is moved along its slope.
    """
    sd, error = (jnp.broadcast_to(part, mean.shape) for part in (sd, error))
    return {"mean": mean, "log_sd": jnp.log(sd), "error": error, "x": None}


def conditions(whole: Distribution, y: Array) -> PyTree:
    """Those of each row of `y`, under a distribution that `is_known`."""
    if type(whole) is Autoregression:
        innovations = whole.innovations
        errors = jnp.concatenate(innovations.whiten(y - whole.loc))
        widths = jnp.exp(innovations.log_sds[np.minimum(np.arange(len(y)), innovations.order)])
        return normal_rows(y - errors * widths, whole.sd * widths)
    if type(whole) is dist.GaussianRandomWalk:
        return normal_rows(jnp.append(0, y[:-1]), whole.scale)
    if type(whole) in NORMAL_VECTORS:
        sd = jnp.diagonal(whole.scale_tril)
        return normal_rows(y - sd * solve_triangular(whole.scale_tril, y - whole.mean, lower=True), sd)
    each = jax.vmap(lambda index: element_of(whole, jnp.unravel_index(index, whole.shape())))
    return {"rows": jax.vmap(each)(jnp.arange(y.size).reshape(len(y), -1)), "x": None}


def _at(theta: Theta, row: PyTree, index: Array) -> Margin:
    if "mean" in row:
        return Normal(row["mean"], jnp.exp(row["log_sd"]))
    return margin_of(jax.tree.map(lambda leaf: leaf[index], row["rows"]))


def margins(shape: tuple[int, ...]) -> Margins:
    return Margins(np.arange(math.prod(shape)), _at)


def mean(row: PyTree) -> Array:
    if "mean" in row:
        return row["mean"] + row["error"] * row["noise"][0]
    return jax.vmap(lambda element: element.mean)(row["rows"])
