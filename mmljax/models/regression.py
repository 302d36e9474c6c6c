"""Linear, logistic and Poisson regression."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from mmljax.core.errors import ModelError
from mmljax.core.model import Model
from mmljax.core.prior.factors import Prior
from mmljax.core.prior.scales import Scales
from mmljax.core.template import Template
from mmljax.models import links, priors, whitening
from mmljax.models.assembly import lapsing
from mmljax.models.columns import Columns, wanted_columns
from mmljax.models.families.counts import LogPoisson
from mmljax.models.predictors import Predictor, Regression, with_normal_noise


def _template(
    name: str, build: Callable[[Predictor], Model], columns: Any, intercept: Any, coefficients: Any
) -> Model:
    wanted = wanted_columns(columns)
    if not (isinstance(intercept, bool | Prior) or callable(intercept)):
        raise ModelError(
            f"`intercept` must be True, False or a prior, not {intercept!r}. To hold it at a value, use the "
            "model's `fix`."
        )

    def named(y: Any, x: Any) -> Model:
        columns = Columns(x, wanted, intercept is not False)
        model = build(Predictor(columns, intercept, coefficients))
        assert isinstance(model, Regression)
        model.titles = {"coefficients": columns.titles} if columns.titles else {}
        return model

    template = Template(named, name=name)
    template.names_columns = True
    return template


def linear_regression(
    columns: Any = None, intercept: Any = True, *, coefficients: Any = None, sd: Any = None
) -> Model:
    """`y = intercept + x @ coefficients`, plus normal noise of standard deviation `sd`.

    `x` is an array of shape `(n,)` or `(n, k)`, a frame or a dict of columns. With no columns, or no `x`,
    `coefficients` is empty, and the model is `normal()` under another name. A column of text, or a
    pandas Categorical, has a coefficient for each level but the first. A fit's `labels` name them.

    Args:
        columns: The names or positions of the columns to use, in the coefficients' order. All by default.
        intercept: Whether there is one; or its prior, in place of that which makes the prediction at the mean
            of `x` flat, like the mean of `normal()`.
        coefficients: A prior, in place of the normal one in which each whitened column has the SD of `y`.
        sd: A prior, in place of the one that is flat in `log sd`.

    Examples:
        >>> import mmljax as mml
        >>> fit = mml.fit(mml.models.linear_regression(), [2.1, 3.9, 6.2, 7.8, 10.1], [1, 2, 3, 4, 5])
        >>> print(fit.params["coefficients"].round(2))
        [1.99]
    """

    def build(predictor: Predictor) -> Model:
        def scales(y: Array, weights: Array, x: Any = None) -> Scales:
            table = predictor.table(y, x)
            return whitening.solved(whitening.whiten(y, weights, table, centred=predictor.has_intercept))

        level = whitening.on_average(priors.location()) if predictor.k else priors.location()
        return with_normal_noise(
            predictor,
            predictor.params,
            predictor.prior(priors.beside_own_noise(level, "intercept", "sd", sd), whitening.g_prior),
            sd=sd,
            scaled=intercept is True or (coefficients is None and predictor.k > 0),
            scales=scales,
            start=predictor.own,
            requires=predictor.requires,
            advice="Centre the columns of `x`, and drop any that is nearly collinear",
        )

    return _template("linear regression", build, columns, intercept, coefficients)


def _generalised(
    predictor: Predictor, family: Callable[[Array], dist.Distribution], link: links.Link
) -> Model:
    def scales(y: Array, weights: Array, x: Any = None) -> Scales:
        return links.summaries(y, weights, predictor.table(y, x), centred=predictor.has_intercept)

    def init(y: Array, x: Any = None, *, scales: Scales) -> dict[str, Array]:
        return predictor.own(link.observed(scales), jnp.zeros(predictor.k))

    has_level = predictor.has_intercept and predictor.given["intercept"] is None
    return Regression.from_distributions(
        predictor.prior(
            links.intercept_prior(link), partial(links.coefficients_prior, link, given_level=has_level)
        ),
        lambda theta, x=None: family(predictor(theta, x)),
        params=predictor.params,
        init=init,
        scales=scales,
        requires=lapsing(predictor.requires, {"coefficients"}),
    )


def logistic_regression(columns: Any = None, intercept: Any = True, *, coefficients: Any = None) -> Model:
    """`y` is 1 with log-odds `intercept + x @ coefficients`, and otherwise 0.

    Args:
        columns: As for `linear_regression`.
        intercept: Whether there is one; or its prior, in place of that which makes the mean probability
            uniform, like that of `binomial(1)`.
        coefficients: A prior, in place of the multivariate t(2) of scale 1.25 on the whitened columns. One
            that is nearly flat gives the estimate twice the bias of maximum likelihood.
    """

    def build(predictor: Predictor) -> Model:
        return _generalised(predictor, lambda logit: dist.Bernoulli(logits=logit), links.LOGIT)

    return _template("logistic regression", build, columns, intercept, coefficients)


def poisson_regression(columns: Any = None, intercept: Any = True, *, coefficients: Any = None) -> Model:
    """`y` is a Poisson count, whose rate has the log `intercept + x @ coefficients`.

    Args:
        columns: As for `linear_regression`.
        intercept: Whether there is one; or its prior, in place of that which gives the overall rate a prior
            like that of `poisson()`.
        coefficients: A prior, in place of the multivariate t(2) of scale 1.25 on the whitened columns.
    """

    def build(predictor: Predictor) -> Model:
        return _generalised(predictor, LogPoisson, links.LOG)

    return _template("Poisson regression", build, columns, intercept, coefficients)
