"""Parameters drawn from about their estimate, at which residuals are no longer shrunk by fitting.

Residuals at the true parameters are independent and standard normal. So are those at a draw from the
posterior (Johnson 2007), however many parameters there are. Those at the estimate are not.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.errors import ModelError
from mmljax.core.programs import compiled
from mmljax.core.settings import in_float64
from mmljax.core.spaces.layout import Layout

# A finding must stand at most of these draws. An odd number leaves no tie.
DRAWS = 7
# A log or a logit moves by at most this. Its normal approximation does not hold any further.
MAX_STEP = 1.0
# The square root of a larger covariance would take seconds.
MAX_PARAMETERS = 1000


def _moved(layout: Layout, values: Array, changes: Array) -> Array:
    """The values after each change of their coordinates, which is made along the unconstrained ones."""
    theta = layout.unflatten(values)
    point = layout.point(theta)
    tangents = layout.tangents(point, jnp.zeros(layout.size), jnp.eye(layout.size))
    steps = jnp.linalg.solve(layout.coordinates(theta, tangents), changes.T).T
    steps = jnp.where(layout.curved(), steps.clip(-MAX_STEP, MAX_STEP), steps)
    return jax.vmap(lambda step: layout.flatten(layout.theta(layout.move(point, step))))(steps)


def draws_about(layout: Layout, values: np.ndarray, covariance_of: Callable[[], np.ndarray]) -> np.ndarray:
    """Flattened values from the normal approximation, or none if that is too large or was not stored."""
    try:
        covariance = covariance_of() if layout.size <= MAX_PARAMETERS else None
    except ModelError:
        covariance = None
    if covariance is None:
        return np.zeros((0, len(values)))
    # A parameter that has no variance stays where it is.
    scales = np.sqrt(np.abs(np.diag(covariance)))
    scales = np.where(np.isfinite(scales), scales, 0)
    with np.errstate(invalid="ignore", divide="ignore"):
        correlations = covariance / scales / scales[:, None]
    variances, axes = np.linalg.eigh(np.nan_to_num(correlations, posinf=0, neginf=0))
    normals = np.random.default_rng(0).normal(size=(DRAWS, len(scales)))
    changes = normals @ (axes * np.sqrt(variances.clip(0))) @ axes.T * scales
    with in_float64():
        drawn = np.asarray(compiled(_moved, layout)(values, changes))
    return np.where(np.isfinite(drawn).all(1, keepdims=True), drawn, values)
