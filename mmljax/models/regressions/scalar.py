"""The regression of one number on one linear predictor, for any family and link."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

from jax import Array
from numpyro.distributions import Distribution

from mmljax.core.prior.factors import Prior
from mmljax.core.prior.scales import Scales
from mmljax.core.spaces import Space
from mmljax.core.spaces.layout import Theta
from mmljax.core.typing import Covariates
from mmljax.models.priors import Requirements, lapsing
from mmljax.models.regressions import normal
from mmljax.models.regressions.design import Design, Rows
from mmljax.models.regressions.links import Link
from mmljax.models.regressions.parts import Given, OfNumbers, Parts, predictor_priors, rank_requirements
from mmljax.models.regressions.predictors import PredictorPrior, level_of


class Linked(NamedTuple):
    """A family under one link.

    Attributes:
        distribution: From the mean on its natural scale, `theta` and the trials, if any, to that of `y`.
        summaries: From the rows, the link, the padding's scales and whether there is an intercept, to the
            scales. Beside those of `summaries.py` they hold each other parameter's start, as `start_sd`.
        requires: What the likelihood requires of the data.
        is_linear: Whether the summaries' least-squares fit is exact just when the regression's is.
    """

    link: Link
    distribution: Callable[[Array, Theta, Array | None], Distribution]
    summaries: Callable[[Rows, Link, Scales, bool], Scales]
    prior: PredictorPrior
    requires: Requirements = MappingProxyType({})
    is_linear: bool = False


@dataclass(frozen=True, eq=False)
class ScalarFamily(OfNumbers):
    """A `Family` with one linear predictor.

    Attributes:
        linked: The family under each link, with the default first.
        others: The space and the default prior of each of its other parameters, or a function from the link
            to that prior.
        noise: Which of those sets the spread of a continuous response.
    """

    name: str
    linked: Mapping[str, Linked]
    others: Mapping[str, tuple[Space, Prior | Callable[[Link], Prior]]] = field(default_factory=dict)
    noise: str | None = None
    takes_trials: bool = False

    @property
    def links(self) -> tuple[str, ...]:
        return tuple(self.linked)

    def _requires(self, design: Design, linked: Linked, given: Given) -> Requirements:
        rank = lapsing(rank_requirements(design, given), {"coefficients"})
        if self.noise is None:
            return {**linked.requires, **rank}
        if self.noise in given:
            return {**linked.requires, **normal.VARYING, **rank}
        rows = normal.enough_rows(self.noise, design.k + design.has_intercept)
        inexact = normal.inexact(self.noise) if linked.is_linear else {}
        return {**linked.requires, **normal.VARYING, **rank, **rows, **inexact}

    def parts(self, design: Design, link: str, given: Given) -> Parts:
        linked = self.linked[link]

        def distribution(predictor: Array, theta: Theta, x: Covariates) -> Distribution:
            trials = design.trials(x) if design.has_trials else None
            return linked.distribution(linked.link.natural(predictor), theta, trials)

        def scales(y: Array, weights: Array, x: Covariates = None) -> Scales:
            padding = design.columns.padding_scales(x)
            return linked.summaries(design.rows(y, weights, x), linked.link, padding, design.has_intercept)

        def start(scales: Scales) -> Theta:
            others = {name: scales[f"start_{name}"] for name in self.others}
            return design.by_name(scales.get("start"), scales["start_slopes"]) | others

        given_level = design.has_intercept and "intercept" not in given
        coefficients = linked.prior.coefficients(linked.link, design.listed, given_level=given_level)
        defaults = predictor_priors(design, linked.prior.intercept(linked.link), coefficients)
        others = {name: one(linked.link) if callable(one) else one for name, (_, one) in self.others.items()}
        return Parts(
            design.params | {name: space for name, (space, _) in self.others.items()},
            defaults | others | dict(given),
            design.predictor,
            distribution,
            scales,
            start,
            self._requires(design, linked, given),
            level=lambda theta, scales: level_of(theta, scales, linked.link),
            is_bounded=linked.link.is_bounded,
            is_linear=linked.is_linear,
        )
