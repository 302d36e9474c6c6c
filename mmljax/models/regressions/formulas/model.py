"""`regression`: the model of a formula."""

import copy
import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from numbers import Integral
from typing import Any

from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from mmljax.core.errors import ModelError
from mmljax.core.model import Model
from mmljax.core.template import Template
from mmljax.core.typing import Covariates, PyTree
from mmljax.models.priors import KEPT_MODELS, PriorLike
from mmljax.models.regressions.model import on_columns

# These are arguments of `on_columns` that the formula gives.
IN_THE_FORMULA = {"offset": "offset(log(exposure))", "groups": "(1 | g)", "columns": "a + b"}
DISCRETE = ("binomial", "poisson", "negative_binomial", "zero_inflated_poisson", "ordinal", "multinomial")


@dataclass(frozen=True, eq=False)
class _Builder:
    """It gives the ordinary model of a `Matrix`.

    Attributes:
        options: The keywords of `on_columns` that the formula does not give.
        fixed: The values of each call of `fix`.
    """

    name: str
    options: Mapping[str, Any]
    fixed: tuple[Mapping[str, ArrayLike], ...] = ()

    def __call__(self, matrix: Any) -> Model:
        roles = ("offset", matrix.offset_title), ("trials", matrix.trials_title), ("groups", matrix.groups)
        return _built(self, matrix.fixed, (*roles, ("intercept", matrix.formula.fixed.intercept)))


@lru_cache(KEPT_MODELS)
def _built(builder: _Builder, columns: tuple[str, ...], roles: tuple[tuple[str, Any], ...]) -> Model:
    """The next table with these columns finds the model bound already."""
    model = on_columns(columns, **{**dict(roles), **builder.options})
    model.name = builder.name
    for values in builder.fixed:
        model = model.fix(**values)
    return model


@lru_cache(KEPT_MODELS)
def _with_default_priors(name: str, family: str, link: str | None) -> _Builder:
    return _Builder(name, {"family": family, "link": link})


class FormulaModel(Template):
    """A model whose `reader` turns a table into `y` and `x`, and gives the ordinary model of those."""

    def __init__(self, reader: Any, name: str) -> None:
        self.reader = reader
        self.name = name

    def sized(self, y: PyTree, x: Covariates, n: int | None = None) -> Model:
        raise ModelError(
            f"{self!r} takes a whole table, so it cannot be part of another model, or be given arrays. Use a "
            "regression on columns, such as models.linear_regression()."
        )

    def fix(self, /, **values: ArrayLike) -> Model:
        builder = self.reader.build
        fixed = replace(builder, fixed=(*builder.fixed, copy.deepcopy(values)))
        return FormulaModel(replace(self.reader, build=fixed), builder.name)

    def __repr__(self) -> str:
        return f"Model({self.name})"


def _check_arguments(
    formula: object, family: object, trials: object, event: object, priors: Mapping[str, object]
) -> None:
    if not isinstance(formula, str):
        raise ModelError(f'`formula` must be text, such as "y ~ x", not a {type(formula).__name__}.')
    is_count = isinstance(trials, Integral) and not isinstance(trials, bool) and int(trials) > 0
    if not (isinstance(trials, str | None) or is_count):
        raise ModelError("`trials` must be the name of a column of the table, or a positive whole number.")
    if not isinstance(event, str | None):
        raise ModelError("`event` must be the name of a column of the table.")
    if event is not None and family in DISCRETE:
        raise ModelError(f'`event` is for times, but the family {family!r} is discrete. Try "weibull".')
    for name, example in IN_THE_FORMULA.items():
        if name in priors:
            raise ModelError(f'There is no `{name}`. Put it in the formula, as in "y ~ x + {example}".')
    for name in {"data", "weights"} & priors.keys():
        raise ModelError(f"A model holds no `{name}`. Pass it to `fit`: mml.fit(model, table, weights=...).")
    if isinstance(priors.get("intercept"), bool):
        raise ModelError('`intercept` takes a prior. For a model without one, write "y ~ 0 + x".')


def regression(
    formula: str,
    family: str | Callable[..., Distribution] = "normal",
    *,
    link: str | None = None,
    trials: str | int | None = None,
    event: str | None = None,
    **priors: PriorLike,
) -> Model:
    """The regression that a formula states. Its `y` is the whole table, and `predict` takes a new one.

    Args:
        formula: As in R: `"claims ~ age * district + offset(log(holders)) + (1 | agent)"`. A name is a column
            of the table, and goes in backticks if it has spaces or symbols. A function may be your own.
        family: "normal", "student_t", "lognormal", "gamma", "inverse_gaussian", "weibull", "beta",
            "binomial", "poisson", "negative_binomial", "zero_inflated_poisson", "ordinal" or "multinomial".
            Or a function from the linear predictor and `theta` to a NumPyro distribution.
        link: One of the family's links, in place of its default.
        trials: The column that holds a binomial's totals, or one total for every row.
        event: The column that is true or 1 where a time was observed, and false or 0 where it was censored.
        priors: Priors in place of the defaults, and for the other parameters of your own family, by name.

    Examples:
        >>> import mmljax as mml
        >>> table = {"dose": [1, 2, 4, 8, 16], "response": [0.1, 1.4, 2.9, 4.1, 5.6]}
        >>> fit = mml.fit(mml.models.regression("response ~ log2(dose)"), table)
        >>> print(fit.labels["coefficients"], fit.predict({"dose": [32]}).round(1))
        ['log2(dose)'] [6.9]
    """
    # `formulae` brings much of SciPy with it, which would slow the import of this package.
    from mmljax.models.regressions.formulas.expressions import Names
    from mmljax.models.regressions.formulas.reader import FormulaReader

    _check_arguments(formula, family, trials, event, priors)
    priors = {name: prior for name, prior in priors.items() if prior is not None}
    options: dict[str, Any] = {"family": family, "link": link, **priors}
    kind = on_columns([], trials=None if trials is None else "trials", **options).name
    name = f"{kind} of {' '.join(formula.split())}"
    frame = inspect.currentframe()
    caller = frame and frame.f_back
    names = Names(ChainMap(dict(caller.f_locals), caller.f_globals) if caller else {})
    is_plain = isinstance(family, str) and not priors
    builder = _with_default_priors(name, family, link) if is_plain else _Builder(name, options)
    reader = FormulaReader(
        formula, names, family if isinstance(family, str) else None, trials, event, builder
    )
    if not reader.written.fixed.intercept and "intercept" in options:
        raise ModelError(f"There is a prior for the intercept, but {formula!r} has none.")
    names.close()
    return FormulaModel(reader, name)
