"""The cumulative model of ordered labels, `P(y ≤ j) = G(cutpoints[j] - predictor)`.

It is that of McCullagh (1980), "Regression models for ordinal data". With two outcomes, and a symmetric `G`,
its likelihood and its priors are the binomial's.
"""

from itertools import pairwise

import jax
import jax.numpy as jnp
from jax import Array

from mmljax.core.errors import ModelError
from mmljax.core.model import Titles
from mmljax.core.prior.factors import Prior
from mmljax.core.prior.scales import Scales
from mmljax.core.spaces import ordered
from mmljax.core.spaces.layout import Theta
from mmljax.core.typing import Covariates
from mmljax.host.data.observations import Observed
from mmljax.host.data.outcomes import is_order_chosen, unordered
from mmljax.models import whitening
from mmljax.models.priors import lapsing
from mmljax.models.regressions import links, predictors
from mmljax.models.regressions.design import Design
from mmljax.models.regressions.labels import LabelFamily, Names, Outcome
from mmljax.models.regressions.links import Link
from mmljax.models.regressions.parts import NO_COLUMNS, Given, Parts, rank_requirements


def log_probabilities(cuts: Array, link: Link) -> Array:
    """Those between the `cuts`. `σ(b) - σ(a)` is `σ(b) σ(-a) (1 - exp(a - b))`, which holds in both tails."""
    logits = link.natural(cuts)
    # Far out, rounding can close a gap. An outcome that has no probability must still have a finite log.
    gaps = jnp.maximum(jnp.diff(logits), jnp.finfo(logits.dtype).eps ** 2)
    below = jnp.pad(jax.nn.log_sigmoid(logits), (0, 1))
    above = jnp.pad(jax.nn.log_sigmoid(-logits), (1, 0))
    return below + above + jnp.pad(jnp.log(-jnp.expm1(-gaps)), 1)


def _information(cuts: Array, link: Link) -> Array:
    """What one row tells of its predictor."""
    logs, scores = jax.jvp(lambda cuts: log_probabilities(cuts, link), (cuts,), (jnp.ones_like(cuts),))
    return jnp.exp(logs) @ scores**2 + jnp.finfo(logs.dtype).tiny


def _levels(theta: Theta, scales: Scales, link: Link) -> tuple[Array, Array]:
    """About the cuts that give the mean probabilities, and the log of the slope of each in its cutpoint."""
    levels, log_slope = predictors.level_of({**theta, "intercept": -theta["cutpoints"]}, scales, link)
    return -levels, log_slope


def _observed_logits(scales: Scales) -> Array:
    shares = scales["shares"]
    return jnp.log(jnp.cumsum(shares)[:-1] / jnp.cumsum(shares[::-1])[-2::-1])


def _log_student(value: Array, log_factor: Array, scales: Scales) -> Array:
    log_width = jnp.log(predictors.fixed_width(scales)) + log_factor
    return predictors.log_student(value, log_width, scales["root"], whitening.used_columns(scales))


class Ordinal(LabelFamily):
    name = "ordinal"
    links = ("logit", "probit", "cloglog")
    levels = "cutpoints"

    def check(self, y: Observed) -> None:
        levels = y.labels()
        if levels is not None and not is_order_chosen(y, levels):
            raise unordered(levels.labels, y.name)

    def titles(self, labels: Names, columns: Names) -> Titles:
        return {"cutpoints": tuple(f"{low}|{high}" for low, high in pairwise(labels))}

    def _prior(self, design: Design, link: Link, given: Given) -> dict[str, Prior]:
        def of_cutpoints(value: Array, scales: Scales, theta: Theta) -> Array:
            levels, log_slope = _levels({**theta, "cutpoints": value}, scales, link)
            log_densities = predictors.log_variance(link.natural(levels)) + link.log_slope(levels)
            return self.log_uniform((log_densities + log_slope).sum())

        def log_information(theta: Theta, scales: Scales) -> Array:
            return jnp.log(_information(_levels(theta, scales, link)[0], link))

        def describe(scales: Scales) -> str:
            return predictors.described(float(predictors.fixed_width(scales)), design.listed)

        slopes = self.following(_log_student, None if "cutpoints" in given else log_information, describe)
        return {
            "cutpoints": Prior(of_cutpoints, "uniform in the mean probabilities", normalised=True),
            "coefficients": slopes if design.k else NO_COLUMNS,
        }

    def parts(self, design: Design, link: str, given: Given) -> Parts:
        if not design.has_intercept:
            raise ModelError("The ordinal family's `cutpoints` stand for the intercept. Do not remove it.")
        linked = links.OF_PROBABILITY[link]

        def scales(y: Array, weights: Array, x: Covariates = None) -> Scales:
            found = self.summaries(design, linked, y, weights, x)
            logits = _observed_logits(found)
            information = _information(linked.predictor(logits), linked)
            # An ordinary effect is one that the data would see as clearly as a change of 1 in the logit.
            unit = jnp.sqrt(_information(logits, links.NATURAL) / information)
            return found | {"information": information, "unit": unit}

        def start(scales: Scales) -> Theta:
            stretch = jnp.sqrt(1 + linked.flattening * scales["offset_spread"] ** 2)
            cutpoints = linked.predictor(_observed_logits(scales)) * stretch + scales["level_offset"]
            return {"cutpoints": cutpoints, "coefficients": jnp.zeros(design.k)}

        return Parts(
            {"cutpoints": ordered(self.outcomes - 1), "coefficients": design.params["coefficients"]},
            {**self._prior(design, linked, given), **given},
            design.predictor,
            lambda predictor, theta, x: Outcome(log_probabilities(theta["cutpoints"] - predictor, linked)),
            scales,
            start,
            lapsing(rank_requirements(design, given), {"coefficients"}),
        )
