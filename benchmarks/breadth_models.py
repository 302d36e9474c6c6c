"""The breadth benchmark's samples, its catalogue models, and a model for each route to `F`."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import statsmodels.api as sm
from jax.scipy import stats as jax_stats
from scipy import optimize, special, stats
from sklearn.decomposition import FactorAnalysis
from sklearn.mixture import GaussianMixture
from statsmodels.tsa.arima.model import ARIMA

import mmljax as mml
from benchmarks import problems
from benchmarks.breadth_case import (
    Case,
    Peer,
    by_glm,
    by_minimising,
    by_scipy,
    closed_form,
    normal_columns,
    priors_for,
)
from mmljax import models


def zero_inflated():
    def counts(theta, x):
        return dist.ZeroInflatedPoisson(
            theta["gate"], jnp.exp(theta["intercept"] + x @ theta["coefficients"])
        )

    priors = {"intercept": dist.Normal(0, 2.5), "coefficients": dist.Normal(0, 2.5).expand([2])}
    return mml.Model.from_distributions(priors | {"gate": dist.Beta(1, 1)}, counts)


def statsmodels_zero_inflated(y, x):
    logit, intercept, *coefficients = sm.ZeroInflatedPoisson(y, sm.add_constant(x)).fit(disp=0).params
    return {"gate": special.expit(logit), "intercept": intercept, "coefficients": coefficients}


def extreme_value():
    def log_likelihood(theta, y):
        shape = theta["shape"]
        z = (y - theta["loc"]) / theta["scale"]
        inside = shape * z > -1
        # At a shape of zero the limit is Gumbel's distribution.
        safe = jnp.where(shape == 0, 1, shape)
        reduced = jnp.where(
            shape == 0, z - shape * z**2 / 2, jnp.log1p(jnp.where(inside, shape * z, 0)) / safe
        )
        return jnp.where(
            inside, -jnp.log(theta["scale"]) - (1 + shape) * reduced - jnp.exp(-reduced), -jnp.inf
        )

    # Below a shape of -½ the Fisher information is infinite.
    priors = priors_for(["loc", "scale"]) | {"shape": dist.Uniform(-0.5, 0.5)}
    params = {"loc": mml.real(), "scale": mml.positive(), "shape": mml.interval(-0.5, 0.5)}
    return mml.Model(priors, log_likelihood, params=params, support=mml.real())


def scipy_extreme_value(y, x):
    c, loc, scale = stats.genextreme.fit(y)
    return {"loc": loc, "scale": scale, "shape": -c}


def scipy_dirichlet(y, x):
    logs = np.log(y).mean(0)

    def cost(point):
        alpha = np.exp(point)
        return special.gammaln(alpha).sum() - special.gammaln(alpha.sum()) - alpha @ logs

    return {"alpha": np.exp(optimize.minimize(cost, np.zeros(len(logs))).x)}


def sklearn_mixture(y, x):
    found = GaussianMixture(2, n_init=3, random_state=0).fit(y[:, None])
    order = np.argsort(found.means_[:, 0])
    return {"mean": found.means_[order, 0], "sd": np.sqrt(found.covariances_[order, 0, 0])}


def sklearn_factor(y, x):
    found = FactorAnalysis(1, svd_method="lapack").fit(y)
    return {"mean": found.mean_, "sd": np.sqrt(found.noise_variance_)}


def statsmodels_autoregression(y, x):
    mean, *coefficients, variance = ARIMA(y, order=(2, 0, 0)).fit().params
    return {"mean": mean, "coefficients": coefficients, "sd": np.sqrt(variance)}


def statsmodels_negative_binomial(y, x):
    log_mean, dispersion = sm.NegativeBinomial(y, np.ones(len(y))).fit(disp=0).params
    return {"mean": np.exp(log_mean), "size": 1 / dispersion}


def least_squares(y, x):
    intercept, *coefficients = np.linalg.lstsq(sm.add_constant(x), y)[0]
    return {"intercept": intercept, "coefficients": coefficients}


def widest_gap(y):
    """The published estimates. ML's, the ends themselves, are a whole standard error further out."""
    ends = np.sort(np.append(y, [0, 1]))
    first = np.diff(ends).argmax()
    inset = (1 - ends[first + 1] + ends[first]) / (len(y) - 2)
    return {"a": ends[first] + inset, "b": ends[first + 1] - inset}


def scipy_table(y, x):
    shape, _, scale = stats.gamma.fit(y["wait"], floc=0)
    return {"height.mean": y["height"].mean(), "wait.shape": shape, "wait.scale": scale}


def scipy_directions(y, x):
    return dict(zip(["mu", "kappa"], stats.vonmises_fisher.fit(y), strict=True))


LINE = {"intercept": 0.3, "coefficients": np.array([0.8, -0.5, 0.2])}
SHAPE_SCALE = {"shape": 1.5, "scale": 2.0}
SPREAD = np.array([[2, 0.6, 0], [0.6, 1, 0.3], [0, 0.3, 1]])
FACTOR = {"mean": np.zeros(5), "loadings": np.linspace(0.7, 1.5, 5)[:, None], "sd": np.ones(5)}
WEIBULL = by_scipy(stats.weibull_min, "shape", None, "scale", floc=0)

CATALOGUE = {
    "autoregressive": Case(
        partial(models.autoregressive, 2), {"mean": 3.0, "coefficients": np.array([0.5, -0.3]), "sd": 2.0},
        Peer("statsmodels' ARIMA", statsmodels_autoregression), rival=partial(models.autoregressive, 1),
    ),
    "beta": Case(
        models.beta, {"a": 2.0, "b": 5.0}, by_scipy(stats.beta, "a", "b", None, None, floc=0, fscale=1)
    ),
    "binomial": Case(partial(models.binomial, 10), {"p": 0.3}, closed_form(lambda y: {"p": y.mean() / 10})),
    "categorical": Case(
        partial(models.categorical, 3), {"p": np.array([0.2, 0.3, 0.5])},
        closed_form(lambda y: {"p": np.bincount(y, minlength=3) / len(y)}),
    ),
    "dirichlet": Case(
        partial(models.dirichlet, 3), {"alpha": np.array([1.0, 2, 5])}, Peer("SciPy BFGS", scipy_dirichlet)
    ),
    "exponential": Case(models.exponential, {"scale": 2.0}, closed_form(lambda y: {"scale": y.mean()})),
    "factor": Case(
        partial(models.factor, 1, d=5), FACTOR, Peer("`FactorAnalysis`", sklearn_factor),
        rival=partial(models.factor, 0, d=5),
    ),
    "gamma": Case(models.gamma, SHAPE_SCALE, by_scipy(stats.gamma, "shape", None, "scale", floc=0)),
    "gap": Case(models.gap, {"a": 0.3, "b": 0.6}, closed_form(widest_gap), rival=models.uniform),
    "generalised_extreme_value": Case(
        models.generalised_extreme_value, {"loc": 1.0, "scale": 2.0, "shape": 0.1},
        Peer("`genextreme.fit`", scipy_extreme_value),
        rival=lambda: models.generalised_extreme_value().fix(shape=0),
    ),
    "geometric": Case(models.geometric, {"p": 0.3}, closed_form(lambda y: {"p": 1 / (1 + y.mean())})),
    "independent": Case(
        lambda: models.independent({"height": models.normal(), "wait": models.gamma()}),
        {"height.mean": 1.0, "height.sd": 2.0, "wait.shape": 1.5, "wait.scale": 2.0},
        Peer("`gamma.fit`", scipy_table),
    ),
    "inverse_gaussian": Case(
        models.inverse_gaussian, {"mean": 2.0, "shape": 4.0},
        closed_form(lambda y: {"mean": y.mean(), "shape": 1 / np.mean(1 / y - 1 / y.mean())}),
    ),
    "laplace": Case(
        models.laplace, {"loc": 1.0, "scale": 2.0}, by_scipy(stats.laplace, "loc", "scale", target=None)
    ),
    "linear_regression": Case(
        models.linear_regression, LINE | {"sd": 1.0}, Peer("`lstsq`", least_squares, None), normal_columns(3),
        partial(models.linear_regression, [0, 1]),
    ),
    "logistic_regression": Case(
        models.logistic_regression, LINE, by_glm(sm.families.Binomial), normal_columns(3),
        partial(models.logistic_regression, [0, 1]),
    ),
    "lognormal": Case(
        models.lognormal, {"log_mean": 1.0, "log_sd": 0.5},
        closed_form(lambda y: {"log_mean": np.log(y).mean(), "log_sd": np.log(y).std()}),
    ),
    "mixture": Case(
        lambda: mml.mixture(models.normal(), 2),
        {"weights": np.array([0.4, 0.6]), "mean": np.array([-2.0, 2]), "sd": np.ones(2)},
        Peer("`GaussianMixture`, 3 starts", sklearn_mixture), rival=lambda: mml.mixture(models.normal(), 1),
    ),
    "multivariate_normal": Case(
        partial(models.multivariate_normal, 3), {"mean": np.ones(3), "covariance": SPREAD},
        closed_form(lambda y: {"mean": y.mean(0), "covariance": np.cov(y.T, ddof=0)}),
    ),
    "negative_binomial": Case(
        models.negative_binomial, {"mean": 5.0, "size": 2.0},
        Peer("statsmodels", statsmodels_negative_binomial), rival=models.poisson,
    ),
    "neyman_scott": Case(
        models.neyman_scott, lambda n: {"means": np.linspace(-20, 20, n), "sd": 1.0},
        # ML is inconsistent for `sd`.
        closed_form(lambda y: {"means": y.mean(1)}), rival=lambda: models.neyman_scott().fix(sd=1.0),
    ),
    "normal": Case(models.normal, {"mean": 1.0, "sd": 2.0}, by_scipy(stats.norm, "mean", "sd", target=None)),
    "pareto_ii": Case(
        models.pareto_ii, SHAPE_SCALE, by_scipy(stats.lomax, "shape", None, "scale", floc=0),
        rival=models.exponential,
    ),
    "poisson": Case(models.poisson, {"rate": 3.0}, closed_form(lambda y: {"rate": y.mean()})),
    "poisson_regression": Case(
        models.poisson_regression, LINE, by_glm(sm.families.Poisson), normal_columns(3),
        partial(models.poisson_regression, [0, 1]),
    ),
    "polynomial": Case(
        partial(models.polynomial, 3), {"coefficients": np.array([1, -1, 0.5, 2]), "sd": 0.3},
        Peer("`polyfit`", lambda y, x: {"coefficients": np.polyfit(x, y, 3)[::-1]}, None),
        lambda random, n: random.uniform(-1, 1, n), partial(models.polynomial, 2),
    ),
    "student_t": Case(
        models.student_t, {"loc": 1.0, "scale": 2.0, "df": 4.0}, by_scipy(stats.t, "df", "loc", "scale"),
        rival=models.normal,
    ),
    "uniform": Case(models.uniform, {}, closed_form(lambda y: {}), rival=models.gap),
    "von_mises": Case(
        models.von_mises, {"mu": 1.0, "kappa": 3.0}, by_scipy(stats.vonmises, "kappa", "mu", None, fscale=1)
    ),
    "von_mises_fisher": Case(
        partial(models.von_mises_fisher, 3), {"kappa": 5.0, "mu": np.array([2.0, -1, 2]) / 3},
        Peer("`vonmises_fisher.fit`", scipy_directions),
    ),
    "weibull": Case(models.weibull, SHAPE_SCALE, WEIBULL),
}  # fmt: skip


def _sample(name, n, target):
    case = CATALOGUE[name]
    return replace(case, sizes=(n,), peer=replace(case.peer, target=target))


SAMPLES = {
    "zero_inflated": Case(
        zero_inflated, {"intercept": 1.0, "coefficients": np.array([0.5, -0.3]), "gate": 0.3},
        Peer("statsmodels", statsmodels_zero_inflated), normal_columns(2), sizes=(200,),
    ),
    "extreme_value": Case(
        extreme_value, {"loc": 1.0, "scale": 2.0, "shape": -0.2},
        Peer("`genextreme.fit`", scipy_extreme_value),
        sizes=(70,),
    ),
    "logistic_regression": _sample("logistic_regression", 15, 10),
    "mixture": _sample("mixture", 120, 5),
    "student_t": _sample("student_t", 80, 30),
}  # fmt: skip


def weibull_with(**route):
    plain = problems.weibull_plain()
    return mml.Model(plain.log_prior, plain.log_likelihood, params=plain.params, **route)


def weibull_fisher(theta):
    shape, scale = theta["shape"], theta["scale"]
    cross = (np.euler_gamma - 1) / scale
    of_shape = (np.pi**2 / 6 + (1 - np.euler_gamma) ** 2) / shape**2
    return jnp.array([[of_shape, cross], [cross, (shape / scale) ** 2]])


def weibull_draw(key, theta):
    return theta["scale"] * jax.random.exponential(key) ** (1 / theta["shape"])


def weibull_family():
    priors = {"shape": dist.Exponential(0.2), "scale": dist.Exponential(0.2)}
    return mml.Model.from_distributions(priors, lambda theta: dist.Weibull(theta["scale"], theta["shape"]))


def counts_plain():
    def log_likelihood(theta, y):
        return jax_stats.nbinom.logpmf(y, theta["size"], theta["p"])

    params = {"size": mml.positive(), "p": mml.interval(0, 1)}
    return mml.Model(priors_for(params), log_likelihood, params=params, support=mml.counts())


def statsmodels_logit(y, x):
    return {"b": sm.Logit(y, x).fit(disp=0).params}


def scipy_gamma_regression(y, x):
    def log_density(y, *point):
        return stats.gamma.logpdf(y, np.exp(x @ np.log(point[:2])), scale=np.exp(x @ np.log(point[2:])))

    found = np.log(list(by_minimising(log_density, "abcd").fit(y, x).values()))
    return {"shape": found[:2], "scale": found[2:]}


ROUTES = {
    "function": Case(
        partial(weibull_with, fisher=weibull_fisher, support=mml.positive()), SHAPE_SCALE, WEIBULL,
    ),
    "observed": Case(partial(weibull_with, fisher="observed", support=mml.positive()), SHAPE_SCALE, WEIBULL),
    "family": Case(weibull_family, SHAPE_SCALE, WEIBULL),
    "sum": Case(
        problems.logistic_plain, {"b": np.linspace(-1, 1, 5)}, Peer("statsmodels' Logit", statsmodels_logit),
        normal_columns(5),
    ),
    "counts": Case(counts_plain, {"size": 2.0, "p": 0.3}, by_minimising(stats.nbinom.logpmf, ["size", "p"])),
    "quadrature": Case(problems.weibull_plain, SHAPE_SCALE, WEIBULL),
    "quadrature_by_row": Case(
        problems.gamma_plain, {"shape": np.array([1, 0.3]), "scale": np.array([0, 0.5])},
        Peer("SciPy BFGS", scipy_gamma_regression), lambda random, n: sm.add_constant(random.normal(size=n)),
    ),
    "monte_carlo": Case(partial(weibull_with, sample=weibull_draw), SHAPE_SCALE, WEIBULL),
}  # fmt: skip
