"""The log-probability that a model gives to an interval, cut to its support."""

import math
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from mmljax.core import distributions
from mmljax.core.rounding.closed_forms import INTERVALS, MAX_DIMENSIONS, log_normal_box
from mmljax.core.rounding.quadrature import log_integral
from mmljax.core.spaces import Box, Circle, Space
from mmljax.core.spaces.layout import Theta

if TYPE_CHECKING:
    from mmljax.core.model import Model


def space_of_unit(model: "Model", x: Any) -> Space | None:
    """The space of what `log_density` takes: one observation, or each value of a dependent dataset."""
    if model.independent:
        return model.support_at(x)
    if model.likelihood is None or model.support is not None:
        return model.support_of_rows(x)
    return None


def bounds_of(space: Space | None) -> tuple[Any, Any]:
    """Those of each element. An angle has none, and neither has a value whose space is unknown."""
    return (space.low, space.high) if isinstance(space, Box) else (-np.inf, np.inf)


def _is_normal_vector(distribution: dist.Distribution) -> bool:
    is_one = type(distribution) is dist.MultivariateNormal and not distribution.batch_shape
    return is_one and distribution.event_shape[0] <= MAX_DIMENSIONS


def has_intervals(model: "Model", shape: tuple[int, ...], x: Any) -> bool:
    """Whether `log_probability` serves a continuous model, whose `log_density` takes this shape and `x`."""
    space = space_of_unit(model, x)
    if not (space is None or isinstance(space, Box | Circle)):
        return False
    if model.independent and math.prod(shape) == 1:
        return True
    if model.likelihood is None:
        return False
    own = model.example_distribution(x)
    inner = distributions.innermost(own)
    return _is_normal_vector(own) or (type(inner) in INTERVALS and own.shape() == shape)


def _by_closed_form(model: "Model", theta: Theta, low: Array, high: Array, x: Any) -> Array | None:
    if model.likelihood is None:
        return None
    own = model.distribution(theta, x)
    inner = distributions.innermost(own)
    if _is_normal_vector(own):
        return log_normal_box(own, low.ravel(), high.ravel())
    if type(inner) in INTERVALS:
        least = distributions.bounds_of(inner)[0]
        return INTERVALS[type(inner)](inner, jnp.maximum(low, least), high).sum()
    return inner.log_interval(low, high).sum() if hasattr(inner, "log_interval") else None


def log_probability(model: "Model", theta: Theta, low: Array, high: Array, x: Any) -> Array:
    """The log-probability that an observation lies between `low` and `high`, element by element.

    An end of a scalar's interval may be infinite. A mass at a censoring point is not counted.
    """
    space = space_of_unit(model, x)
    least, most = bounds_of(space)
    low = jnp.maximum(low, least)
    high = jnp.minimum(high, low + 2 * np.pi if isinstance(space, Circle) else most)
    if (found := _by_closed_form(model, theta, low, high, x)) is not None:
        return found
    support = Box(np.reshape(least, ()), np.reshape(most, ()))

    def log_density(theta: Theta, y: Array) -> Array:
        return model.log_density(theta, y.reshape(low.shape), x)

    return log_integral(log_density, theta, low.reshape(()), high.reshape(()), support)
