"""The multinomial model: each outcome but the first has its own regression for its log-odds against that one.

The priors treat every pair of outcomes alike, so it does not matter which is first. With two outcomes they
are the binomial's.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.errors import ModelError
from mmljax.core.model import Titles
from mmljax.core.prior.factors import Prior
from mmljax.core.prior.scales import Scales
from mmljax.core.spaces import Box, real
from mmljax.core.spaces.layout import Theta
from mmljax.core.typing import Covariates
from mmljax.models import whitening
from mmljax.models.columns import PaddedColumns
from mmljax.models.priors import PriorLike, lapsing
from mmljax.models.regressions import links, predictors
from mmljax.models.regressions.design import Design
from mmljax.models.regressions.labels import LabelFamily, Names, Outcome
from mmljax.models.regressions.parts import Given, Parts, predictor_priors, rank_requirements

LOGIT = links.OF_PROBABILITY["logit"]


def contrasts(count: int) -> np.ndarray:
    """A triangular factor `L` for `count` log-odds against one baseline.

    If `z` is standard normal, then under `L @ z` so is the log-odds of every pair of outcomes.
    """
    return np.linalg.cholesky((np.eye(count) + 1) / 2)


def _with_baseline(log_odds: Array) -> Array:
    return jnp.pad(log_odds, (1, 0))


class Multinomial(LabelFamily):
    name = "multinomial"
    links = ("logit",)
    levels = "intercept"

    def _width(self, scales: Scales) -> Array:
        """The scale of each whitened coefficient of each pair's log-odds. It keeps the binomial's balance.

        With `K` even outcomes and `k` columns, the Fisher term pushes small slopes outwards in proportion to
        `(k + K + 1)/K`. The t pulls them in by its dimension plus its degrees of freedom, over its scale².
        """
        k = whitening.used_columns(scales).sum()

        def pull_over_push(outcomes: int) -> Array:
            return (k * (outcomes - 1) + predictors.DF) * outcomes / (k + outcomes + 1)

        return predictors.fixed_width(scales) * (pull_over_push(self.outcomes) / pull_over_push(2)) ** 0.5

    @property
    def _white(self) -> np.ndarray:
        return np.tril(np.linalg.inv(contrasts(self.outcomes - 1)))

    def with_own_predictors(self, labels: Names) -> Names:
        return labels[1:]

    def titles(self, labels: Names, columns: Names) -> Titles:
        by_column = {-1: columns} if columns else {}
        return {"intercept": labels[1:], "coefficients": {-2: labels[1:]} | by_column}

    def _log_shares(self, theta: Theta, scales: Scales) -> tuple[Array, Array]:
        """About the logs of the mean probabilities, and the log of each level's slope in its intercept."""
        slopes = theta["coefficients"]
        variance = ((self._white @ slopes @ scales["root"].T) ** 2).sum() / (self.outcomes - 1)
        stretch = jnp.sqrt(1 + LOGIT.flattening * (variance + scales["offset_spread"] ** 2))
        levels = (theta["intercept"] + slopes @ scales["level_means"]) / stretch
        return jax.nn.log_softmax(_with_baseline(levels)), -jnp.log(stretch)

    def _log_information(self, log_shares: Array) -> Array:
        """The log of the geometric mean of what a row tells of the standard contrasts."""
        count = self.outcomes - 1
        return (log_shares.sum() + 2 * np.log(np.diag(contrasts(count))).sum()) / count

    def _log_student(self, value: Array, log_factor: Array, scales: Scales) -> Array:
        log_width = jnp.log(self._width(scales)) + log_factor
        used = jnp.tile(whitening.used_columns(scales), self.outcomes - 1)
        root = jnp.kron(self._white, scales["root"])
        return predictors.log_student(value.ravel(), log_width, root, used)

    def _prior(self, design: Design, given: Given) -> dict[str, PriorLike]:
        def of_intercept(value: Array, scales: Scales, theta: Theta) -> Array:
            log_shares, log_slope = self._log_shares({**theta, "intercept": value}, scales)
            return self.log_uniform(log_shares.sum() + len(value) * log_slope)

        def log_information(theta: Theta, scales: Scales) -> Array:
            return self._log_information(self._log_shares(theta, scales)[0])

        def describe(scales: Scales) -> str:
            words = predictors.described(float(self._width(scales)), design.listed)
            return f"for each pair of outcomes: {words}"

        has_levels = design.has_intercept and "intercept" not in given
        return predictor_priors(
            design,
            Prior(of_intercept, "uniform in the mean probabilities", normalised=True),
            self.following(self._log_student, log_information if has_levels else None, describe),
        )

    def parts(self, design: Design, link: str, given: Given) -> Parts:
        if design.offset_column is not None and not isinstance(design.offset_column, PaddedColumns):
            raise ModelError("The multinomial family has a predictor for each outcome, so it has no offset.")
        count = self.outcomes - 1

        def predictor(theta: Theta, x: Covariates) -> Array:
            return theta.get("intercept", 0) + theta["coefficients"] @ design.columns.table(x, (), jnp)

        def scales(y: Array, weights: Array, x: Covariates = None) -> Scales:
            found = self.summaries(design, LOGIT, y, weights, x)
            information = jnp.exp(self._log_information(jnp.log(found["shares"])))
            return found | {"information": information, "unit": jnp.ones(())}

        def start(scales: Scales) -> Theta:
            shares = scales["shares"]
            return design.by_name(jnp.log(shares[1:] / shares[0]), jnp.zeros((count, design.k)))

        return Parts(
            design.by_name(real((count,)), Box(-jnp.inf, jnp.inf, (count, design.k))),
            {**self._prior(design, given), **given},
            predictor,
            lambda log_odds, theta, x: Outcome(_with_baseline(log_odds)),
            scales,
            start,
            lapsing(rank_requirements(design, given), {"coefficients"}),
        )
