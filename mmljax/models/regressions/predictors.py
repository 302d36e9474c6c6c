"""The default priors of a linear predictor: one on its overall level, and one on its coefficients given that.

MML87 adds `½ log det F`, which is minus the penalty of Firth (1993), "Bias reduction of maximum likelihood
estimates". Under a flat prior it drives the fit towards outcomes that are certain: larger slopes, and fewer
events. These priors cancel both pulls, and have heavy tails, so that they never pull harder than a few
observations would.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from mmljax.core.prior.factors import Prior
from mmljax.core.prior.scales import Scales
from mmljax.core.spaces.layout import Theta
from mmljax.core.typing import AnyArray
from mmljax.models import priors, whitening
from mmljax.models.priors import LOCATION_RANGE, LOG_SCALE_RANGE, SHAPE_WIDTH, Fixed
from mmljax.models.regressions.links import Link

# The coefficients of the whitened columns have Student's distribution. For `k` logistic slopes of length `r`,
# `det F` is about `(1 + πr²/8)^(-(k + 3)/2)`. With the level's prior, 2 degrees of freedom and a scale of
# 1.13 match that, which turns the Fisher term into Firth's penalty.
DF = 2
# Firth's estimate is unbiased in the mean, and so is more often too small than not. This is a little wider.
EFFECT = 1.25
# A Lomax prior whose mean is this many times the data's pulls a rate up by half a count, as `poisson()` does.
LOMAX_MEAN = 3.5
# The logit of a beta's mean is the difference of the logs of two shapes, each of scale `2 SHAPE_WIDTH`.
LOGIT_WIDTH = 2 * math.sqrt(2) * SHAPE_WIDTH


def fixed_width(scales: Scales) -> Array:
    """The scale of the coefficients where the family sets the noise, as it does for counts."""
    return EFFECT * scales["unit"]


def matched_width(scales: Scales) -> Array:
    """The scale at which the t has the density at zero of the g-prior whose SD is the unit.

    A fit explains no more variance than the data have, so the two then cost within a nit of each other.
    """
    count = jnp.maximum(whitening.used_columns(scales).sum(), 1)
    return scales["unit"] * jnp.exp(gammaln(count / 2 + 1) / count)


def log_student(value: Array, log_width: Array, root: Array, used: AnyArray) -> Array:
    """The log-density of the `used` coefficients, if `root @ value` is multivariate t of this scale."""
    return whitening.student_in(root, value * jnp.exp(-log_width), used, DF) - used.sum() * log_width


def described(width: float, columns: str) -> str:
    return f"multivariate t({DF}), of scale {width:.3g}, once the columns ({columns}) are whitened"


def _log_wide(distance: Array, width: Array | float) -> Array:
    """The log-density of Student's t(2) distribution of this scale."""
    return -jnp.log(width) - 1.5 * jnp.log(2 + (distance / width) ** 2)


def _as_dense_as_flat(half_range: Array | float) -> Array | float:
    """The scale of the t(2) whose peak has the density of a flat prior within this distance of it."""
    return half_range / math.sqrt(2)


def log_variance(logit: Array) -> Array:
    """`log p(1 - p)`."""
    return -jax.nn.softplus(logit) - jax.nn.softplus(-logit)


def _on_natural_scale(link: Link, log_density: Callable[[Array, Scales], Array], words: object) -> Prior:
    """The prior of a level, from that of its mean on the natural scale."""

    def of_level(level: Array, scales: Scales) -> Array:
        value = log_density(link.natural(level), scales) + link.log_slope(level)
        return jnp.where(jnp.isnan(value), -jnp.inf, value) if link.is_bounded else value

    return Prior(of_level, words, normalised=True)  # type: ignore[arg-type]


def uniform_probability(link: Link) -> Prior:
    return _on_natural_scale(link, lambda logit, _: log_variance(logit), "uniform in the mean probability")


def wide_logit(link: Link) -> Prior:
    words = f"Student t(2), of scale {LOGIT_WIDTH:.3g}, on the level"
    return _on_natural_scale(link, lambda logit, _: _log_wide(logit, LOGIT_WIDTH), words)


def _log_prior_of_log_rate(log_rate: Array, scales: Scales) -> Array:
    has_columns = whitening.used_columns(scales).any()
    # Where the events are, the rate may be far above its mean, and an exponential tail would resist that.
    lomax = priors.log_lomax(jnp.exp(log_rate), LOMAX_MEAN * scales["mean"]) + log_rate
    relative = jnp.where(has_columns, 0, log_rate - jnp.log(2 * scales["mean"]))
    return jnp.where(has_columns, lomax, relative - jnp.exp(relative))


def mean_count(link: Link) -> Prior:
    def describe(scales: Scales) -> str:
        where = "the mean of x" if link.is_bounded else "the events' mean x"
        if scales["means"].size:
            return f"Lomax(3) in the rate at {where}, of mean {LOMAX_MEAN * scales['mean']:.3g}"
        return f"exponential in the rate, of mean {2 * scales['mean']:.3g}"

    return _on_natural_scale(link, _log_prior_of_log_rate, describe)


def wide_log(link: Link, half_range: float = LOG_SCALE_RANGE) -> Prior:
    """It costs what the scale of a gamma distribution does."""
    width = _as_dense_as_flat(half_range)

    def describe(scales: Scales) -> str:
        return f"at the mean of x: Student t(2), of scale {width:.3g}, on the log, about the data's own"

    return _on_natural_scale(
        link, lambda log, scales: _log_wide(log - link.natural(scales["level"]), width), describe
    )


def wide_location(link: Link) -> Prior:
    """It costs what the mean of a normal distribution does."""

    def width(scales: Scales) -> Array | float:
        return _as_dense_as_flat(LOCATION_RANGE * scales["unit"])

    return Prior(
        lambda level, scales: _log_wide(level - scales["level"], width(scales)),
        lambda s: f"the level is Student t(2), of scale {width(s):.3g}, about {s['level']:.6g}",
        normalised=True,
        vague=True,
    )


class PredictorPrior(NamedTuple):
    """The prior of a predictor's level, and of its coefficients given that.

    The level is a function of the parameters that the slopes hardly affect once the data are given. A prior
    on it therefore leaves the slopes alone, however steep they are.

    Attributes:
        level_prior: From the link to the prior of the level.
        width: From the scales to the scale of the whitened coefficients.
        log_information: From a mean on its natural scale to the log of one row's information on that, up to a
            constant. It is None if that is constant.
    """

    level_prior: Callable[[Link], Prior]
    width: Callable[[Scales], Array]
    log_information: Callable[[Array], Array] | None = None

    def intercept(self, link: Link) -> Prior:
        """The intercept's prior, given the coefficients."""
        of_level = self.level_prior(link)

        def log_density(value: Array, scales: Scales, theta: Theta) -> Array:
            level, log_jacobian = level_of({**theta, "intercept": value}, scales, link)
            return of_level.at("level", {"level": level}, scales) + log_jacobian

        return Prior(log_density, of_level.describe, normalised=True, vague=of_level.vague)

    def _log_error(self, level: Array, link: Link) -> Array:
        """The log of a coefficient's standard error at this level, up to a constant."""
        of_family = 0 if self.log_information is None else self.log_information(link.natural(level)) / 2
        return -of_family - link.log_slope(level)

    def coefficients(self, link: Link, columns: str, *, given_level: bool) -> Prior:
        """The coefficients of the whitened `columns` have the multivariate t distribution.

        With `given_level`, its scale follows the level as their standard errors do, and is the `width` at the
        data's own level. Otherwise the Fisher term would take half an event from the fitted total for each
        column. The joint prior is then that of the level, times this one given the level.
        """

        def log_density(value: Array, scales: Scales, theta: Theta, fixed: Fixed = None) -> Array:
            log_width = jnp.log(self.width(scales))
            if given_level and "intercept" not in (fixed or ()):
                level, _ = level_of({**theta, "coefficients": value}, scales, link)
                change = self._log_error(level, link) - self._log_error(scales["level"], link)
                log_width += jnp.where(jnp.isnan(change), 0, change) if link.is_bounded else change
            if "constant_slopes" in scales:
                value = value - scales["origin"] * scales["constant_slopes"]
            return log_student(value, log_width, scales["root"], whitening.used_columns(scales))

        def describe(scales: Scales) -> str:
            return described(float(self.width(scales)), columns)

        return Prior(log_density, describe, normalised=True, vague=self.width is matched_width)


def level_of(theta: Theta, scales: Scales, link: Link) -> tuple[Array, Array]:
    """The predictor's level, and the log of its slope in the intercept.

    For a probability, it is about the predictor that gives the mean probability.
    """
    slopes = theta["coefficients"]
    level = theta["intercept"] + scales["level_means"] @ slopes + scales["level_offset"]
    if not link.flattening:
        return level, jnp.zeros(())
    variance = ((scales["root"] @ slopes) ** 2).sum() + scales["offset_spread"] ** 2
    stretch = jnp.sqrt(1 + link.flattening * variance)
    return level / stretch, -jnp.log(stretch)


OF_TRIALS = PredictorPrior(uniform_probability, fixed_width, log_variance)
OF_COUNTS = PredictorPrior(mean_count, fixed_width, lambda log_mean: log_mean)
OF_UNKNOWN = PredictorPrior(wide_logit, fixed_width)
OF_POSITIVE = PredictorPrior(wide_log, matched_width)
OF_LOCATION = PredictorPrior(wide_location, matched_width)
# Where the noise is additive, a row tells more of the log of its mean the larger that is.
OF_CURVE = OF_LOCATION._replace(log_information=lambda log_mean: 2 * log_mean)
OF_PROPORTIONS = PredictorPrior(
    wide_logit, lambda scales: jnp.minimum(matched_width(scales), EFFECT), log_variance
)
