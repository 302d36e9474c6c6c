"""The one regression, of any family on some columns of `x`."""

import copy
import difflib
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache, partial

import numpy as np
from numpyro.distributions import Distribution

from mmljax.core.errors import ModelError
from mmljax.core.model import Model
from mmljax.core.padding import padded_width
from mmljax.core.prior.factors import Prior
from mmljax.core.template import Template
from mmljax.core.typing import Covariates
from mmljax.models.columns import Chosen, Columns, Names, all_but, wanted_columns
from mmljax.models.priors import KEPT_MODELS, PriorLike
from mmljax.models.regressions import continuous, counts, mixed, normal
from mmljax.models.regressions.design import Design, one_column
from mmljax.models.regressions.groups import Effects, Grouping, check_groupings
from mmljax.models.regressions.multinomial import Multinomial
from mmljax.models.regressions.ordinal import Ordinal
from mmljax.models.regressions.own import OwnFamily
from mmljax.models.regressions.parts import Family, Given, Intercept

FAMILIES: dict[str, Family] = {
    "normal": continuous.NORMAL,
    "student_t": continuous.STUDENT_T,
    "lognormal": continuous.LOGNORMAL,
    "gamma": continuous.GAMMA,
    "inverse_gaussian": continuous.INVERSE_GAUSSIAN,
    "weibull": continuous.WEIBULL,
    "beta": continuous.BETA,
    "binomial": counts.BINOMIAL,
    "poisson": counts.POISSON,
    "negative_binomial": counts.NEGATIVE_BINOMIAL,
    "zero_inflated_poisson": counts.ZERO_INFLATED_POISSON,
    "ordinal": Ordinal(),
    "multinomial": Multinomial(),
}

# Regressions that have names of their own, by family and link.
NAMES = {("normal", "identity"): "linear regression", ("binomial", "logit"): "logistic regression"}

# Models of fewer columns than `x` offers are padded to its width, up to this, so that they all share a twin.
SHARED_WIDTH = 16
# A multinomial's twin has at most this many coefficients. With more, each fit would cost what compiling does.
PADDED_COEFFICIENTS = 128


def _one_of(value: object, choices: Iterable[str], what: str) -> str:
    choices = list(choices)
    if isinstance(value, str) and value in choices:
        return value
    close = difflib.get_close_matches(str(value).lower(), choices, 1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise ModelError(f"{what} must be one of {choices}, not {value!r}.{hint}")


def _family(family: str | Callable[..., Distribution], link: str | None) -> Family:
    if not callable(family) or isinstance(family, Distribution):
        return FAMILIES[_one_of(family, FAMILIES, "`family`, unless it is a function,")]
    if link is not None:
        raise ModelError("A `family` that is a function applies its own link. Leave out `link`.")
    return OwnFamily(family)


def _name(family: Family, link: str) -> str:
    other = f" with the {link} link" if link != family.links[0] else ""
    return NAMES.get((family.name, link), f"{family.name} regression{other}")


def _model(family: Family, link: str, design: Design, given: Given, effects: tuple[Effects, ...]) -> Model:
    parts = (
        mixed.with_effects(family, link, design, effects, given)
        if effects
        else family.parts(design, link, given)
    )
    if unknown := [name for name in given if name not in parts.params]:
        raise ModelError(f"There is a prior for {unknown[0]!r}, but the parameters are {list(parts.params)}.")
    return parts.model()


@lru_cache(KEPT_MODELS)
def _with_default_priors(family: Family, link: str, design: Design, effects: tuple[Effects, ...]) -> Model:
    return _model(family, link, design, {}, effects)


def _with_twin(family: Family, link: str, design: Design, effects: tuple[Effects, ...]) -> Model:
    model = copy.copy(_with_default_priors(family, link, design, effects))
    width = padded_width(max(design.k, min(design.columns.offered, SHARED_WIDTH)))
    predictors = math.prod(model.params["coefficients"].shape[:-1])
    if width is not None and not effects and width * predictors <= PADDED_COEFFICIENTS:
        twin = _with_default_priors(family, link, design.padded(width), ())
        model.padding = design.padding(twin, width)._replace(unpadded=("shares",))
        if (family, link) == (continuous.NORMAL, "identity"):
            model.padding = model.padding._replace(condensed=partial(normal.condensed, width))
    return model


def on_columns(
    columns: Chosen,
    family: str | Callable[..., Distribution] = "normal",
    *,
    link: str | None = None,
    intercept: Intercept = True,
    offset: Hashable | None = None,
    trials: Hashable | None = None,
    groups: Sequence[Grouping] = (),
    **priors: PriorLike,
) -> Model:
    """The regression of `y` on the predictor `intercept + x[columns] @ coefficients + x[offset]`.

    Args:
        columns: The names or positions of the columns of `x`. None stands for all that have no other use.
        family: One of `FAMILIES`, or a function from the predictor and `theta` to a NumPyro distribution.
        link: One of the family's links, in place of its default.
        intercept: Whether there is one, or its prior.
        offset, trials: The columns of `x` that hold the offset, and a binomial's numbers of trials.
        groups: The random effects.
        priors: Priors in place of the defaults, under their parameters' names.
    """
    wanted = wanted_columns(columns)
    if not (isinstance(intercept, bool | Prior) or callable(intercept)):
        raise ModelError(
            f"`intercept` must be True, False or a prior, not {intercept!r}. To hold it at a value, use the "
            "model's `fix`."
        )
    given = {name: prior for name, prior in priors.items() if prior is not None}
    given |= {} if isinstance(intercept, bool) else {"intercept": intercept}
    kind = _family(family, link)
    link = kind.links[0] if link is None else _one_of(link, kind.links, f"The {kind.name} family's `link`")
    if trials is not None and not kind.takes_trials:
        raise ModelError(f"`trials` are the totals of a binomial, but the family is {kind.name}.")
    groups = tuple(groups)
    check_groupings(groups)
    in_use = (offset, trials, *(grouping.by for grouping in groups))
    others = tuple(name for name in in_use if name is not None)

    def build(kind: Family, labels: Names, y: np.ndarray | None, x: Covariates) -> Model:
        has_intercept = intercept is not False
        chosen = Columns(x, all_but(x, others) if wanted is None else wanted, has_intercept)
        design = Design(
            chosen, has_intercept, one_column(x, offset, "offset"), one_column(x, trials, "trials")
        )
        used = {name: prior for name, prior in given.items() if design.k or name != "coefficients"}
        effects = Effects.of(groups, x)
        model = (
            _model(kind, link, design, used, effects) if given else _with_twin(kind, link, design, effects)
        )
        model.titles = {"coefficients": chosen.titles} if chosen.titles else {}
        kind.name_outcomes(model, labels, design)
        if effects:
            mixed.name_effects(model, effects, kind.with_own_predictors(labels))
        return model

    def for_labels(kind: Family, labels: Names) -> Template:
        return Template(lambda y, x: build(kind, labels, y, x))

    template = kind.template(for_labels)
    template.name = _name(kind, link)
    template.names_columns = True
    template.groupings = tuple(dict.fromkeys(grouping.by for grouping in groups))
    return template
