"""Linear, logistic and Poisson regression on the columns of `x`."""

from mmljax.core.model import Model
from mmljax.models.columns import Chosen
from mmljax.models.priors import PriorLike
from mmljax.models.regressions.model import on_columns
from mmljax.models.regressions.parts import Intercept


def linear_regression(
    columns: Chosen = None,
    intercept: Intercept = True,
    *,
    coefficients: PriorLike = None,
    sd: PriorLike = None,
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
    return on_columns(columns, intercept=intercept, coefficients=coefficients, sd=sd)


def logistic_regression(
    columns: Chosen = None, intercept: Intercept = True, *, coefficients: PriorLike = None
) -> Model:
    """`y` is 1 with log-odds `intercept + x @ coefficients`, and otherwise 0.

    Args:
        columns: As for `linear_regression`.
        intercept: Whether there is one; or its prior, in place of that which makes the mean probability
            uniform, like that of `binomial(1)`.
        coefficients: A prior, in place of the multivariate t(2) of scale 1.25 on the whitened columns. One
            that is nearly flat gives the estimate twice the bias of maximum likelihood.
    """
    return on_columns(columns, "binomial", intercept=intercept, coefficients=coefficients)


def poisson_regression(
    columns: Chosen = None, intercept: Intercept = True, *, coefficients: PriorLike = None
) -> Model:
    """`y` is a Poisson count, whose rate has the log `intercept + x @ coefficients`.

    Args:
        columns: As for `linear_regression`.
        intercept: Whether there is one; or its prior, in place of that which gives the overall rate a prior
            like that of `poisson()`.
        coefficients: A prior, in place of the multivariate t(2) of scale 1.25 on the whitened columns.
    """
    return on_columns(columns, "poisson", intercept=intercept, coefficients=coefficients)
