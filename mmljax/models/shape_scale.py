"""Distributions of positive values and of proportions. Their scales share one prior, and their shapes one."""

import math

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from mmljax.core.model import Model
from mmljax.core.prior.factors import Prior
from mmljax.core.prior.scales import Scales
from mmljax.core.spaces import positive, real
from mmljax.core.spaces.layout import Theta
from mmljax.core.special import log_gap
from mmljax.models import priors
from mmljax.models.families import Beta, Gamma, InverseGaussian, Weibull
from mmljax.models.priors import LOG_SCALE_RANGE, Parameter, PriorLike, assemble, shared

# The standard deviation of the log of an exponential variate.
LOG_SPREAD = math.pi / math.sqrt(6)
WEIBULL_SHAPE = priors.shape(lambda k: math.log(LOG_SPREAD) - jnp.log(k), f"{LOG_SPREAD:.3f}/shape")
# That of an inverse Gaussian variate rises to this as the mean grows, and the variate tends to Lévy's.
LEVY_LOG_SPREAD = math.pi / math.sqrt(2)
# The prior of an inverse Gaussian's `shape/mean`, and its total mass. The spread of the log is approximated
# to within a fifth. Towards its limit the prior falls as Jeffreys's does, so the estimate of the mean stays
# near the data's however skewed they are.
WALD_SPREAD = priors.shape(
    lambda ratio: -jnp.log(jnp.sqrt(ratio) + 1 / LEVY_LOG_SPREAD),
    f"1/(√(shape/mean) + {1 / LEVY_LOG_SPREAD:.3f})",
)
WALD_MASS = priors.mass_below(math.log(LEVY_LOG_SPREAD) / priors.SHAPE_WIDTH)

NO_ZEROS = {
    "they include a zero, where this density is zero or infinite. If it is a small value that was rounded, "
    "replace it with half the width of the rounding": lambda scales: scales["least"] > 0
}
NOT_ALL_ZEROS = {"they are all zero, so they have no scale to estimate": lambda scales: scales["centre"] > 0}

INTERIOR = {
    "they include a 0 or a 1, where the beta density is zero or infinite. If it was rounded to there, move "
    "it inwards by half the width of the rounding": lambda scales: scales["margin"] > 0
}


def _logs(y: Array, weights: Array) -> Scales:
    logs = jnp.log(jnp.where(y > 0, y, 1))
    moments = priors.moments(logs, weights)
    return {
        "least": y.min(),
        "geometric_mean": jnp.exp(moments["centre"]),
        # Values that differ only by rounding can have logs that differ by all of their size.
        "spread": jnp.where(priors.moments(y, weights)["spread"] > 0, moments["spread"], 0),
        # A Weibull shape above this makes the largest value outweigh all the others.
        "steepest": (3 + jnp.log1p(weights.sum()))
        / jnp.maximum(logs.max() - moments["centre"], priors.ROUNDING),
    }


@shared
def exponential(*, scale: PriorLike = None) -> Model:
    """The exponential distribution, whose mean is `scale`. Its default estimate is the data's mean.

    Args:
        scale: A prior, in place of the one that is flat in the log.
    """
    parameters = {"scale": Parameter(positive(), priors.scale("centre"), scale, NOT_ALL_ZEROS)}
    return assemble(
        "exponential", lambda m: dist.Exponential(1 / m), parameters, priors.moments, lambda s: [s["centre"]]
    )


def _gamma_scales(y: Array, weights: Array) -> Scales:
    moments = priors.moments(y, weights)
    mean = jnp.where(moments["centre"] > 0, moments["centre"], 1)
    y_or_one = jnp.where(y > 0, y, 1)
    # This is the log of the mean, less the mean of the logs.
    gap = jnp.average(log_gap((y_or_one - mean) / mean, y_or_one / mean), weights=weights)
    return moments | {"least": y.min(), "gap": gap}


def _gamma_start(scales: Scales) -> list[Array]:
    # Maximum likelihood solves log k - ψ(k) = gap, whose left side is about 1/2k + 1/12k².
    gap = scales["gap"]
    shape = jnp.where(scales["spread"] > 0, (1 + jnp.sqrt(1 + 4 * gap / 3)) / (4 * gap), 1)
    return [shape, scales["centre"] / shape]


@shared
def gamma(*, shape: PriorLike = None, scale: PriorLike = None) -> Model:
    """The gamma distribution, whose mean is `shape * scale`. The data must be above zero.

    Args:
        shape, scale: Priors, in place of a wide one on the relative spread, and one that is flat in the log.
    """
    # The range is that of the mean, since at a large shape the scale is far below the data's.
    default = priors.by_shape(priors.scale("centre"), 1)
    parameters = {
        "shape": Parameter(positive(), priors.gamma_shape(), shape, priors.VARYING),
        "scale": Parameter(positive(), default, scale),
    }
    return assemble("gamma", Gamma, parameters, _gamma_scales, _gamma_start, NO_ZEROS)


def _weibull_start(scales: Scales) -> list[Array]:
    shape = jnp.where(scales["spread"] > 0, jnp.minimum(LOG_SPREAD / scales["spread"], scales["steepest"]), 1)
    return [shape, scales["geometric_mean"] * jnp.exp(np.euler_gamma / shape)]


@shared
def weibull(*, shape: PriorLike = None, scale: PriorLike = None) -> Model:
    """The Weibull distribution, with survival `exp(-(y/scale)^shape)`. The data must be above zero.

    Args:
        shape, scale: Priors, in place of a wide one on the relative spread, and one that is flat in the log.
    """
    parameters = {
        "shape": Parameter(positive(), WEIBULL_SHAPE, shape, priors.VARYING),
        "scale": Parameter(positive(), priors.scale("geometric_mean"), scale),
    }
    return assemble("weibull", Weibull, parameters, _logs, _weibull_start, NO_ZEROS)


@shared
def lognormal(*, log_mean: PriorLike = None, log_sd: PriorLike = None) -> Model:
    """The distribution whose log is normal, with this mean and deviation. The data must be above zero.

    Args:
        log_mean, log_sd: Priors, in place of a flat one, and a wide one on the relative spread.
    """

    def start(scales: Scales) -> list[Array]:
        return [jnp.log(scales["geometric_mean"]), scales["spread"]]

    flat = Prior(
        lambda value, s: priors.flat_between(value - start(s)[0], -LOG_SCALE_RANGE, LOG_SCALE_RANGE),
        lambda s: f"flat on {np.log(s['geometric_mean']):.6g} ± {LOG_SCALE_RANGE:.3g}",
        normalised=True,
    )
    parameters = {
        "log_mean": Parameter(real(), flat, log_mean),
        "log_sd": Parameter(positive(), priors.shape(jnp.log, "log_sd"), log_sd, priors.VARYING),
    }
    return assemble("lognormal", dist.LogNormal, parameters, _logs, start, NO_ZEROS)


def _inverse_gaussian_scales(y: Array, weights: Array) -> Scales:
    moments = priors.moments(y, weights)
    mean = jnp.where(moments["centre"] > 0, moments["centre"], 1)
    deviances = (y - mean) / mean * ((y - mean) / jnp.where(y > 0, y, 1))
    return moments | {"least": y.min(), "deviance": jnp.average(deviances, weights=weights)}


def _inverse_gaussian_start(scales: Scales) -> list[Array]:
    return [scales["centre"], scales["centre"] / jnp.where(scales["spread"] > 0, scales["deviance"], 1)]


def log_prior_of_wald_shape(shape: Array, mean: Array) -> Array:
    """That of an inverse Gaussian's shape, given its mean."""
    return WALD_SPREAD.log_density(shape / mean) - jnp.log(WALD_MASS * mean)


@shared
def inverse_gaussian(*, mean: PriorLike = None, shape: PriorLike = None) -> Model:
    """The inverse Gaussian distribution, whose variance is `mean³/shape`. The data must be above zero.

    In SciPy it is `invgauss(mean/shape, scale=shape)`.

    Args:
        mean, shape: Priors, in place of one that is flat in the log, and a wide one on the relative spread.
    """

    def given_mean(value: Array, scales: Scales, theta: Theta) -> Array:
        return log_prior_of_wald_shape(value, theta["mean"])

    # The mass of the spreads that this family cannot have goes to a wider range of means. So at any spread
    # that it can have, it costs what the other families do.
    on_mean = priors.scale("centre", factor=priors.SCALE_RANGE ** (1 / WALD_MASS))
    on_shape = Prior(given_mean, WALD_SPREAD.describe, normalised=True)
    parameters = {
        "mean": Parameter(positive(), on_mean, mean),
        "shape": Parameter(positive(), on_shape, shape, priors.VARYING),
    }
    scales = _inverse_gaussian_scales
    return assemble(
        "inverse_gaussian", InverseGaussian, parameters, scales, _inverse_gaussian_start, NO_ZEROS
    )


def _beta_scales(y: Array, weights: Array) -> Scales:
    margins = y * (1 - y)
    product = jnp.average(margins, weights=weights)
    return priors.moments(y, weights) | {"margin": margins.min(), "product": product}


def _beta_start(scales: Scales) -> list[Array]:
    # The method of moments: E[y(1 - y)] is a + b times the variance.
    total = scales["product"] / scales["spread"] / scales["spread"]
    return [total * scales["centre"], total * (1 - scales["centre"])]


@shared
def beta(*, a: PriorLike = None, b: PriorLike = None) -> Model:
    """The beta distribution, whose mean is `a/(a + b)`. The data must lie strictly between 0 and 1.

    Args:
        a, b: Priors. By default each has that of a gamma shape, since `y/(1 - y)` is a ratio of gamma
            variates with these shapes.
    """
    parameters = {
        "a": Parameter(positive(), priors.gamma_shape("a"), a, priors.VARYING),
        "b": Parameter(positive(), priors.gamma_shape("b"), b, priors.VARYING),
    }
    return assemble("beta", Beta, parameters, _beta_scales, _beta_start, INTERIOR)
