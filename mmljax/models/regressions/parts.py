"""What a family supplies to a regression, and the model that is made of it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from mmljax.core.effects.laws import Effect
from mmljax.core.jaxpr.recording import Values
from mmljax.core.model import Model
from mmljax.core.prior.factors import Prior
from mmljax.core.prior.scales import Scales
from mmljax.core.recipe import COMPUTING
from mmljax.core.spaces import Space
from mmljax.core.spaces.layout import Theta
from mmljax.core.typing import Covariates
from mmljax.models import whitening
from mmljax.models.columns import Names
from mmljax.models.priors import PriorLike, Requirements
from mmljax.models.regressions.design import Design

# Whether there is an intercept, or its prior.
Intercept: TypeAlias = bool | PriorLike
# The priors that the user has given, by the names of their parameters. None of them is None.
Given: TypeAlias = Mapping[str, PriorLike]

NO_COLUMNS = Prior(lambda value: value.sum(), "none, as there are no columns", normalised=True)


def _allowing_for(fixed: Values, model: Model) -> Model:
    """A model whose coefficients have just been `fixed`, with its starting intercept moved to suit them."""
    parent = model.parent
    recipe = model.recipe
    assert parent is not None and recipe is not None

    def init(y: Array, x: Covariates = None, *, scales: Scales) -> Theta:
        start = parent.starting_values(y, x, scales)
        start["intercept"] -= (fixed.in_trace("coefficients") - start["coefficients"]) @ scales["means"]
        return {name: value for name, value in start.items() if name in model.params}

    model.init = init
    model.made_by(lambda binder: _allowing_for(binder.values(fixed), recipe.build(binder)))
    return model


class Regression(Model):
    """A model whose starting intercept allows for coefficients that are fixed."""

    def __setattr__(self, name: str, value: object) -> None:
        # A twin stands only for the model as it was built.
        if name in COMPUTING:
            vars(self).pop("padding", None)
        super().__setattr__(name, value)

    def fix(self, /, **values: ArrayLike) -> Model:
        model = super().fix(**values)
        if "coefficients" not in values or "intercept" not in model.params:
            return model
        return _allowing_for(Values({"coefficients": model.fixed_values["coefficients"]}), model)


class Parts(NamedTuple):
    """A regression, just before it becomes a model.

    Attributes:
        predictor: From `theta` and one row of `x` to the linear predictor.
        distribution: From that predictor, `theta` and the row to the distribution of its `y`.
        scales: `(y, weights, x=None)` to the summaries. Each is a number, or has axes over the columns.
        start: From those summaries to starting values.
        params, prior, requires, effects: As for `Model.from_distributions`.
        level: From `theta` and the summaries to the level on which the intercept's prior is put, and the log
            of its slope in the intercept. It is None where the coefficients' prior does not follow one.
        is_bounded: Whether some predictors give no distribution.
        is_linear: Whether the start is a least-squares fit of the predictor to a transform of `y`.
    """

    params: dict[str, Space]
    prior: dict[str, PriorLike]
    predictor: Callable[[Theta, Covariates], Array]
    distribution: Callable[[Array, Theta, Covariates], Distribution]
    scales: Callable[..., Scales]
    start: Callable[[Scales], Theta]
    requires: Requirements
    effects: Mapping[str, Effect] | None = None
    level: Callable[[Theta, Scales], tuple[Array, Array]] | None = None
    is_bounded: bool = False
    is_linear: bool = False

    def model(self, **options: Any) -> Model:
        """The `options` are those of `Model.from_distributions`."""
        return Regression.from_distributions(
            self.prior,
            lambda theta, x=None: self.distribution(self.predictor(theta, x), theta, x),
            params=self.params,
            init=lambda y, x=None, *, scales: self.start(scales),
            scales=self.scales,
            requires=self.requires,
            effects=self.effects,
            **options,
        )


class OfNumbers:
    """What a `Family` says of its outcomes if they are numbers, which need no names."""

    def template(self, for_labels: Callable[[Any, Names], Model]) -> Model:
        return for_labels(self, ())

    def name_outcomes(self, model: Model, labels: Names, design: Design) -> None:
        return

    def with_own_predictors(self, labels: Names) -> Names:
        return ()


class Family(Protocol):
    """A family of regressions. Equal families share their models, so it must be hashable.

    Attributes:
        name: What reports and errors call it.
        links: The names of its links, with the default first.
        takes_trials: Whether it may be given a column of trials.
    """

    @property
    def name(self) -> str: ...

    @property
    def links(self) -> tuple[str, ...]: ...

    @property
    def takes_trials(self) -> bool: ...

    def __hash__(self) -> int: ...

    def parts(self, design: Design, link: str, given: Given) -> Parts:
        """The regression with default priors, but for those that are `given`."""

    def template(self, for_labels: Callable[[Any, Names], Model]) -> Model:
        """The model for any data, given that of a family with some labels for its outcomes."""

    def name_outcomes(self, model: Model, labels: Names, design: Design) -> None:
        """Make a model read these labels, and name its parameters' elements by them."""

    def with_own_predictors(self, labels: Names) -> Names:
        """The outcomes that each have a linear predictor, if there is more than the one."""


def predictor_priors(design: Design, intercept: Prior, coefficients: Prior) -> dict[str, PriorLike]:
    """These priors, for those of the predictor's parameters that the design has."""
    return design.by_name(intercept, coefficients if design.k else NO_COLUMNS)


def rank_requirements(design: Design, given: Given) -> Requirements:
    """What the default prior of the coefficients needs of the columns."""
    is_whitened = design.k and "coefficients" not in given
    return whitening.full_rank(design.columns.names, design.has_intercept) if is_whitened else {}
