"""The models and data that the benchmarks fit."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy import stats
from scipy import special

import mmljax as mml

PRIOR_SD = 2.5


def logistic_data(count, n=100, p=5):
    random = np.random.default_rng(0)
    xs = random.normal(size=(count, n, p))
    ys = random.random((count, n)) < special.expit(xs @ np.linspace(-1, 1, p) * np.sqrt(5 / p))
    return ys.astype(float), xs


def logistic_plain(p=5, sd=PRIOR_SD):
    def log_likelihood(theta, y, x):
        logit = x @ theta["b"]
        return y * logit - jax.nn.softplus(logit)

    return mml.Model(
        lambda theta: stats.norm.logpdf(theta["b"], 0, sd).sum(),
        log_likelihood,
        params={"b": mml.real(p)},
        support=mml.binary(),
    )


def logistic_family(p=5):
    return mml.Model.from_distributions(
        {"b": dist.Normal(0, PRIOR_SD).expand([p])}, lambda theta, x: dist.Bernoulli(logits=x @ theta["b"])
    )


def weibull_data(count, n=20):
    return 2 * np.random.default_rng(1).weibull(1.5, (count, n))


def weibull_plain():
    def log_likelihood(theta, y):
        shape, scale = theta["shape"], theta["scale"]
        return jnp.log(shape / scale) + (shape - 1) * jnp.log(y / scale) - (y / scale) ** shape

    return mml.Model(
        lambda theta: (
            stats.expon.logpdf(theta["shape"], scale=5) + stats.expon.logpdf(theta["scale"], scale=5)
        ),
        log_likelihood,
        params={"shape": mml.positive(), "scale": mml.positive()},
        support=mml.positive(),
    )


def decay_data(count, n=50):
    x = np.linspace(0, 5, n)
    return 3 * np.exp(-0.8 * x) + 0.5 + np.random.default_rng(2).normal(0, 0.1, (count, n)), x


def decay(theta, x):
    return theta["height"] * jnp.exp(-theta["rate"] * x) + theta["floor"]


def decay_family():
    priors = {
        "height": dist.Normal(0, 10),
        "rate": dist.Exponential(1),
        "floor": dist.Normal(0, 10),
        "sd": dist.Exponential(1),
    }
    return mml.Model.from_distributions(priors, lambda theta, x: dist.Normal(decay(theta, x), theta["sd"]))


def decay_plain():
    def log_prior(theta):
        normals = stats.norm.logpdf(theta["height"], 0, 10) + stats.norm.logpdf(theta["floor"], 0, 10)
        return normals - theta["rate"] - theta["sd"]

    return mml.Model(
        log_prior,
        lambda theta, y, x: stats.norm.logpdf(y, decay(theta, x), theta["sd"]),
        params={"height": mml.real(), "rate": mml.positive(), "floor": mml.real(), "sd": mml.positive()},
        support=mml.real(),
    )


def normal_plain():
    return mml.Model(
        lambda theta: stats.norm.logpdf(theta["mu"], 0, 100) + stats.expon.logpdf(theta["sigma"], scale=10),
        lambda theta, y: stats.norm.logpdf(y, theta["mu"], theta["sigma"]),
        params={"mu": mml.real(), "sigma": mml.positive()},
        support=mml.real(),
    )


def gamma_data(n):
    random = np.random.default_rng(3)
    x = np.column_stack([np.ones(n), random.normal(size=n)])
    return random.gamma(np.exp(x @ [1, 0.3]), np.exp(x @ [0, 0.5])), x


def gamma_plain():
    """The shape depends on the covariates, so every row needs a quadrature of its own."""
    return mml.Model(
        lambda theta: sum(stats.norm.logpdf(value, 0, 5).sum() for value in theta.values()),
        lambda theta, y, x: stats.gamma.logpdf(
            y, jnp.exp(x @ theta["shape"]), scale=jnp.exp(x @ theta["scale"])
        ),
        params={"shape": mml.real(2), "scale": mml.real(2)},
        support=mml.positive(),
    )


SPOT = {"height": 500.0, "across": 2.0, "down": 2.0, "width": 1.0, "floor": 10.0}


def spot(theta, x):
    squared = (x[..., 0] - theta["across"]) ** 2 + (x[..., 1] - theta["down"]) ** 2
    return theta["height"] * jnp.exp(-squared / (2 * theta["width"] ** 2)) + theta["floor"]


def spot_data(count, side=5):
    """Gpufit's problem: the photons of a Gaussian spot, near the middle of a few pixels."""
    random = np.random.default_rng(4)
    x = np.indices((side, side)).reshape(2, -1).T.astype(float)
    centres = {name: SPOT[name] + random.uniform(-0.5, 0.5, (count, 1)) for name in ("across", "down")}
    return random.poisson(np.asarray(spot(SPOT | centres, x))).astype(float), x


def spot_family():
    priors = {
        "height": dist.Exponential(1 / 1000),
        "across": dist.Normal(2, 2),
        "down": dist.Normal(2, 2),
        "width": dist.LogNormal(0, 1),
        "floor": dist.Exponential(1 / 100),
    }
    return mml.Model.from_distributions(priors, lambda theta, x: dist.Poisson(spot(theta, x)))


def mixture_data(count, n=120):
    random = np.random.default_rng(5)
    return random.normal(size=(count, n)) + 4 * (random.random((count, n)) < 0.4)
