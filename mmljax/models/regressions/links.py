"""The links between a linear predictor and a mean.

Each is written as a map to the mean's natural scale: the logit of a probability, the log of a positive mean,
or a real mean itself. Families and priors work on that scale, so none of them needs a case for each link.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import log_ndtr, ndtri

# Past this predictor, a complementary log-log link makes a failure cost 1e13 nits.
CERTAIN = 30.0


class Link(NamedTuple):
    """A link function.

    Attributes:
        natural: From a predictor to the mean on its natural scale. It is NaN where there is no such mean.
        predictor: The inverse of that.
        is_bounded: Whether some predictors give no mean.
        flattening: A normal predictor of variance `v` gives about the mean probability of its own mean
            divided by `√(1 + flattening · v)`.
    """

    natural: Callable[[Array], Array]
    predictor: Callable[[Array], Array]
    is_bounded: bool = False
    flattening: float = 0.0

    def log_slope(self, predictor: Array) -> Array:
        """The log of the size of the derivative of `natural`."""
        return jnp.log(jnp.abs(jax.jvp(self.natural, (predictor,), (jnp.ones_like(predictor),))[1]))


# The predictor is the mean on its natural scale.
NATURAL = Link(lambda predictor: predictor, lambda natural: natural)


def _power(exponent: float) -> Link:
    """The predictor is this power of the mean."""
    return Link(lambda predictor: jnp.log(predictor) / exponent, lambda log: jnp.exp(exponent * log), True)


OF_POSITIVE = {
    "log": NATURAL,
    "identity": _power(1),
    "inverse": _power(-1),
    "sqrt": _power(0.5),
    "inverse_squared": _power(-2),
}


def _logit_of_cloglog(predictor: Array) -> Array:
    """`log(exp(exp(predictor)) - 1)`, which tends to the predictor in the lower tail."""
    held = predictor.clip(-CERTAIN, CERTAIN)
    hazard = jnp.exp(held)
    return hazard + jnp.log(-jnp.expm1(-hazard)) + (predictor - held)


def _symmetric(quantile: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """From a logit to a symmetric distribution's quantile, by way of the nearer tail."""
    return lambda logit: jnp.where(logit > 0, -1, 1) * quantile(jax.nn.sigmoid(-jnp.abs(logit)))


OF_PROBABILITY = {
    "logit": NATURAL._replace(flattening=math.pi / 8),
    "probit": Link(lambda z: log_ndtr(z) - log_ndtr(-z), _symmetric(ndtri), flattening=1.0),
    "cloglog": Link(_logit_of_cloglog, lambda logit: jnp.log(jax.nn.softplus(logit)), flattening=1.0),
    "cauchit": Link(
        lambda z: jnp.log(jnp.arctan2(1, -z) / jnp.arctan2(1, z)),
        _symmetric(lambda p: -1 / jnp.tan(math.pi * p)),
        flattening=2 / math.pi,
    ),
    "log": Link(lambda log: log - jnp.log(-jnp.expm1(log)), jax.nn.log_sigmoid, True),
    "identity": Link(lambda p: jnp.log(p) - jnp.log1p(-p), jax.nn.sigmoid, True),
}
