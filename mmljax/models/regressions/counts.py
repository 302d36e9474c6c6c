"""The families of successes and of counts."""

from collections.abc import Callable

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from mmljax.core.prior.factors import Prior
from mmljax.core.prior.scales import Scales
from mmljax.core.spaces import interval, positive
from mmljax.core.spaces.layout import Theta
from mmljax.models import discrete, priors
from mmljax.models.families import LogPoisson
from mmljax.models.regressions import links, predictors, summaries
from mmljax.models.regressions.design import Rows
from mmljax.models.regressions.distributions import LogNegativeBinomial, ZeroInflatedPoisson
from mmljax.models.regressions.links import Link
from mmljax.models.regressions.scalar import Linked, ScalarFamily


def _binomial(logit: Array, theta: Theta, trials: Array | None) -> dist.Distribution:
    return dist.Bernoulli(logits=logit) if trials is None else dist.Binomial(trials, logits=logit)


BINOMIAL = ScalarFamily(
    "binomial",
    {
        name: Linked(link, _binomial, summaries.of_trials, predictors.OF_TRIALS)
        for name, link in links.OF_PROBABILITY.items()
    },
    takes_trials=True,
)


def _linked(
    distribution: Callable[..., dist.Distribution], summarise: Callable[..., Scales]
) -> dict[str, Linked]:
    """The families of counts share one prior on their predictor, so that only their shapes are compared."""
    return {
        name: Linked(links.OF_POSITIVE[name], distribution, summarise, predictors.OF_COUNTS)
        for name in ("log", "identity", "sqrt")
    }


POISSON = ScalarFamily("Poisson", _linked(lambda log, theta, _: LogPoisson(log), summaries.of_counts))


def _with_size(rows: Rows, link: Link, padding: Scales, centred: bool) -> Scales:
    """The size starts where it explains the counts' variance, as the columns as yet explain none."""
    scales = summaries.of_counts(rows, link, padding, centred)
    mean = scales["mean"]
    excess = priors.moments(rows.y, rows.weights)["spread"] ** 2 - mean
    return scales | {"start_size": mean**2 / jnp.maximum(excess, mean / jnp.sqrt(scales["rows"]))}


NEGATIVE_BINOMIAL = ScalarFamily(
    "negative binomial",
    _linked(lambda log, theta, _: LogNegativeBinomial(log, theta["size"]), _with_size),
    {"size": (positive(), discrete.SIZE)},
)


def _with_inflation(rows: Rows, link: Link, padding: Scales, centred: bool) -> Scales:
    """Half of the zeros start as inflation."""
    scales = summaries.of_counts(rows, link, padding, centred)
    zeros = (rows.weights @ (rows.y == 0) + 0.5) / (scales["rows"] + 1)
    return scales | {"start_inflation": zeros / 2}


UNIFORM = Prior(lambda value: priors.flat_between(value, 0, 1), "uniform", normalised=True)

ZERO_INFLATED_POISSON = ScalarFamily(
    "zero-inflated Poisson",
    _linked(lambda log, theta, _: ZeroInflatedPoisson(log, theta["inflation"]), _with_inflation),
    {"inflation": (interval(0, 1), UNIFORM)},
)
