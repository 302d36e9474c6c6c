"""The families of real values, of positive values and of proportions."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import digamma, logit

from mmljax.core.prior.factors import Prior
from mmljax.core.prior.scales import Scales
from mmljax.core.spaces import positive
from mmljax.core.spaces.layout import Theta
from mmljax.models import location_scale, priors, shape_scale, whitening
from mmljax.models.families import Beta, Gamma, InverseGaussian, StudentT, Weibull
from mmljax.models.regressions import links, normal, predictors, summaries
from mmljax.models.regressions.design import Design, Rows
from mmljax.models.regressions.links import Link
from mmljax.models.regressions.parts import Given, Parts
from mmljax.models.regressions.scalar import Linked, ScalarFamily

POSITIVE_MEAN = {
    "their mean is not above zero, as this link needs. Use the identity link": lambda s: s["mean"] > 0
}


def _noise(scales: Scales, centred: bool) -> Array:
    return normal.residual_spread(scales, len(scales["means"]) + centred)


def _shifted(scales: Scales, shift: Array) -> Scales:
    """The summaries, for a predictor that is above the mean of the transformed values by `shift`."""
    moved = {"level": scales["level"] + shift, "start": scales["start"] + shift}
    if "constant_slopes" in scales:
        moved["start_slopes"] = scales["start_slopes"] + shift * scales["constant_slopes"]
    return scales | moved


# Real values.


def _real_summaries(rows: Rows, link: Link, padding: Scales, centred: bool) -> Scales:
    scales = summaries.of_transformed(rows.y, rows, padding, centred)
    return scales | {"noise": _noise(scales, centred)}


def _curve_summaries(rows: Rows, link: Link, padding: Scales, centred: bool) -> Scales:
    scales = summaries.of_linearised(rows, link, padding, centred)
    return scales | {"noise": scales["spread"]}


def _additive(
    distribution: Callable[[Array, Theta], dist.Distribution],
    more: Callable[[Scales, Rows], Scales],
    requires: priors.Requirements,
) -> dict[str, Linked]:
    """The links of a mean to which noise is added. `more` adds to their summaries."""

    def extended(summarise: Callable[..., Scales]) -> Callable[..., Scales]:
        return lambda rows, *others: more(summarise(rows, *others), rows)

    identity = Linked(
        links.NATURAL,
        lambda mean, theta, _: distribution(mean, theta),
        extended(_real_summaries),
        predictors.OF_LOCATION,
        requires,
        is_linear=True,
    )
    curved = {
        name: Linked(
            links.OF_POSITIVE[name],
            lambda log, theta, _: distribution(jnp.exp(log), theta),
            extended(_curve_summaries),
            predictors.OF_CURVE,
            {**POSITIVE_MEAN, **requires},
        )
        for name in ("log", "inverse", "sqrt")
    }
    return {"identity": identity} | curved


class _Normal(ScalarFamily):
    def parts(self, design: Design, link: str, given: Given) -> Parts:
        return normal.linear(design, given) if link == "identity" else super().parts(design, link, given)


NORMAL = _Normal(
    "normal",
    _additive(
        lambda mean, theta: dist.Normal(mean, theta["sd"]), lambda s, _: s | {"start_sd": s["noise"]}, {}
    ),
    {"sd": (positive(), priors.scale())},
    noise="sd",
)


def _t_summaries(scales: Scales, rows: Rows) -> Scales:
    """The predictor can pass through one more row for each column, which counts as a tie."""
    plain = location_scale.t_scales(rows.y, rows.weights)
    columns = whitening.used_columns(scales).sum()
    tied = jnp.minimum(plain["tied"] + columns / scales["rows"], jnp.maximum(plain["tied"], 0.5))
    start = {"start_scale": jnp.minimum(scales["noise"], plain["bulk"]) / 2, "start_df": jnp.asarray(4.0)}
    return scales | {"bulk": plain["bulk"], "tied": tied} | start


STUDENT_T = ScalarFamily(
    "Student t",
    _additive(
        lambda mean, theta: StudentT(mean, theta["scale"], theta["df"]),
        _t_summaries,
        {location_scale.TIES: location_scale.has_no_spike},
    ),
    {"scale": (positive(), location_scale.t_scale()), "df": (positive(), location_scale.DF)},
    noise="scale",
)


# Positive values.


def _log_summaries(rows: Rows, link: Link, padding: Scales, centred: bool) -> Scales:
    """`noise` is the spread of the logs about the start."""
    least = {"least": rows.y.min()}
    if link.is_bounded:
        scales = summaries.of_linearised(rows, link, padding, centred)
        return scales | least | {"noise": priors.moments(summaries.logs(rows.y), rows.weights)["spread"]}
    scales = summaries.of_logs(summaries.logs(rows.y), rows, padding, centred)
    return scales | least | {"noise": _noise(scales, centred)}


def _positive(
    distribution: Callable[..., dist.Distribution],
    start: Callable[[Scales], tuple[Scales, Array]],
    names: tuple[str, ...] = ("log",),
    prior: predictors.PredictorPrior = predictors.OF_POSITIVE,
) -> dict[str, Linked]:
    """`start` gives the shape, and by how much the log link's predictor exceeds the mean of `log y`."""

    def summarise(rows: Rows, link: Link, padding: Scales, centred: bool) -> Scales:
        scales = _log_summaries(rows, link, padding, centred)
        scales["noise"] = jnp.where(scales["noise"] > 0, scales["noise"], 1)
        scales["typical"] = jnp.exp(jnp.average(summaries.logs(rows.y), weights=rows.weights))
        shape, shift = start(scales)
        return (scales if link.is_bounded else _shifted(scales, shift)) | shape

    return {
        name: Linked(
            links.OF_POSITIVE[name], distribution, summarise, prior, shape_scale.NO_ZEROS, name == "log"
        )
        for name in names
    }


def _gamma_shape(log_spread: Array) -> Array:
    """The shape at which the log of a gamma variate has about this standard deviation."""
    variance = log_spread**2
    return (1 + jnp.sqrt(1 + 4 * (np.pi**2 / 6 - 1) * variance)) / (2 * variance)


def _gamma_start(scales: Scales) -> tuple[Scales, Array]:
    shape = _gamma_shape(scales["noise"])
    return {"start_shape": shape}, jnp.log(shape) - digamma(shape)


def _weibull_start(scales: Scales) -> tuple[Scales, Array]:
    shape = shape_scale.LOG_SPREAD / scales["noise"]
    return {"start_shape": shape}, np.euler_gamma / shape


def _inverse_gaussian_start(scales: Scales) -> tuple[Scales, Array]:
    variance = scales["noise"] ** 2
    return {"start_shape": scales["typical"] / variance}, variance / 2


def _inverse_gaussian_shape(link: Link) -> Prior:
    """The plain family's prior, given the mean at the predictor's level."""

    def log_density(value: Array, scales: Scales, theta: Theta) -> Array:
        level = predictors.level_of(theta, scales, link)[0] if "intercept" in theta else scales["level"]
        log_mean = link.natural(level)
        # The level's own prior rules out one that gives no mean.
        mean = jnp.exp(jnp.where(jnp.isnan(log_mean), 0, log_mean))
        return shape_scale.log_prior_of_wald_shape(value, mean)

    return Prior(log_density, shape_scale.WALD_SPREAD.description, normalised=True)


LOGNORMAL = ScalarFamily(
    "log-normal",
    _positive(
        lambda log, theta, _: dist.LogNormal(log, theta["log_sd"]),
        lambda scales: ({"start_log_sd": scales["noise"]}, jnp.zeros(())),
    ),
    {"log_sd": (positive(), priors.shape(jnp.log, "log_sd"))},
    noise="log_sd",
)

GAMMA = ScalarFamily(
    "gamma",
    _positive(
        lambda log, theta, _: Gamma(theta["shape"], jnp.exp(log) / theta["shape"]),
        _gamma_start,
        ("log", "inverse", "identity", "sqrt"),
    ),
    {"shape": (positive(), priors.gamma_shape())},
    noise="shape",
)

WEIBULL = ScalarFamily(
    "Weibull",
    _positive(lambda log, theta, _: Weibull(theta["shape"], jnp.exp(log)), _weibull_start),
    {"shape": (positive(), shape_scale.WEIBULL_SHAPE)},
    noise="shape",
)

INVERSE_GAUSSIAN = ScalarFamily(
    "inverse Gaussian",
    _positive(
        lambda log, theta, _: InverseGaussian(jnp.exp(log), theta["shape"]),
        _inverse_gaussian_start,
        tuple(links.OF_POSITIVE),
        predictors.PredictorPrior(
            partial(predictors.wide_log, half_range=priors.LOG_SCALE_RANGE / shape_scale.WALD_MASS),
            predictors.matched_width,
            lambda log_mean: -log_mean,
        ),
    ),
    {"shape": (positive(), _inverse_gaussian_shape)},
    noise="shape",
)


# Proportions.


def _beta(logit: Array, theta: Theta, trials: Array | None) -> dist.Distribution:
    return Beta(theta["precision"] * jax.nn.sigmoid(logit), theta["precision"] * jax.nn.sigmoid(-logit))


def _beta_summaries(rows: Rows, link: Link, padding: Scales, centred: bool) -> Scales:
    margins = rows.y * (1 - rows.y)
    y = jnp.where(margins > 0, rows.y, 0.5)
    scales = summaries.of_transformed(link.predictor(logit(y)), rows, padding, centred)
    scales["size"] += 1
    mean = jnp.average(y, weights=rows.weights)
    scales["level"] = link.predictor(logit(mean))
    # The logit of `y` has about the variance of the log of a gamma variate of shape `precision · variance`.
    variance = mean * (1 - mean)
    noise = _noise(scales, centred) * jnp.exp(link.log_slope(scales["level"]))
    precision = _gamma_shape(jnp.where(noise > 0, noise, 1)) / variance
    return scales | {"margin": margins.min(), "variance": variance, "start_precision": precision}


_SHAPE = priors.gamma_shape("k")
PRECISION = Prior(
    lambda value, scales: _SHAPE.log_density(value * scales["variance"]) + jnp.log(scales["variance"]),
    lambda scales: f"{_SHAPE.description}, for k = {scales['variance']:.3g} precision",
    normalised=True,
)

BETA = ScalarFamily(
    "beta",
    {
        name: Linked(link, _beta, _beta_summaries, predictors.OF_PROPORTIONS, shape_scale.INTERIOR, True)
        for name, link in links.OF_PROBABILITY.items()
        if not link.is_bounded
    },
    {"precision": (positive(), PRECISION)},
    noise="precision",
)
