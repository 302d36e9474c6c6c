"""The catalogue: ordinary models, with default priors that take their scale from the data."""

from mmljax.models.arima import arima
from mmljax.models.compositions import dirichlet
from mmljax.models.directional import von_mises, von_mises_fisher
from mmljax.models.discrete import binomial, categorical, geometric, negative_binomial, poisson
from mmljax.models.extremes import generalised_extreme_value, pareto_ii
from mmljax.models.factors import factor
from mmljax.models.gaps import gap, uniform
from mmljax.models.garch import garch
from mmljax.models.groups import neyman_scott
from mmljax.models.location_scale import laplace, multivariate_normal, normal, student_t
from mmljax.models.polynomials import polynomial
from mmljax.models.regressions.cases import linear_regression, logistic_regression, poisson_regression
from mmljax.models.regressions.formulas.model import regression
from mmljax.models.series import autoregressive
from mmljax.models.shape_scale import beta, exponential, gamma, inverse_gaussian, lognormal, weibull
from mmljax.models.tables import independent

__all__ = [
    "arima",
    "autoregressive",
    "beta",
    "binomial",
    "categorical",
    "dirichlet",
    "exponential",
    "factor",
    "gamma",
    "gap",
    "garch",
    "generalised_extreme_value",
    "geometric",
    "independent",
    "inverse_gaussian",
    "laplace",
    "linear_regression",
    "logistic_regression",
    "lognormal",
    "multivariate_normal",
    "negative_binomial",
    "neyman_scott",
    "normal",
    "pareto_ii",
    "poisson",
    "poisson_regression",
    "polynomial",
    "regression",
    "student_t",
    "uniform",
    "von_mises",
    "von_mises_fisher",
    "weibull",
]
