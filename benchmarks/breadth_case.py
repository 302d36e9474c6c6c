"""What a case of the breadth benchmark is, and the peers that many cases share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import numpyro.distributions as dist
import statsmodels.api as sm
from scipy import optimize, special

import mmljax as mml

# No iterative fit may be under this many times its peer's loop.
TARGET = 5
# A parameter's name gives its range. Any that is not named here is positive.
REAL, SHARES = {"loc", "logits", "slope"}, {"p", "gate"}


@dataclass(frozen=True)
class Peer:
    """`fit(y, x)` gives some or all of the ML estimates, by our names. A closed form has no target."""

    name: str
    fit: Callable
    target: float | None = TARGET


@dataclass(frozen=True)
class Case:
    """A model, the data that it is fitted to, and its peer.

    Attributes:
        model: Builds the model.
        truth: The parameters that draw the data, or a function of `n` that gives them.
        covariates: `(random, n)` to one dataset's `x`.
        rival: Builds what `compare_many` sets against it. By default, the model with one parameter fixed.
        sizes: The rows of a small dataset and of a large one.
    """

    model: Callable
    truth: dict | Callable
    peer: Peer
    covariates: Callable | None = None
    rival: Callable | None = None
    sizes: tuple[int, ...] = (80, 5000)


def normal_columns(count):
    return lambda random, n: random.normal(size=(n, count))


def priors_for(names):
    def prior(name):
        return (
            dist.Normal(0, 10)
            if name in REAL
            else dist.Beta(1, 1)
            if name in SHARES
            else dist.LogNormal(0, 2)
        )

    return {name: prior(name) for name in names}


def from_family(family, names):
    return mml.Model.from_distributions(
        priors_for(names), lambda theta: family(*(theta[name] for name in names))
    )


def closed_form(fit):
    return Peer("closed form", lambda y, x: fit(y), None)


def by_scipy(family, *names, target=TARGET, **fixed):
    """`names` are ours for what `family.fit` returns, in its order, with None for what is fixed."""

    def fit(y, x):
        return {name: value for name, value in zip(names, family.fit(y, **fixed), strict=True) if name}

    return Peer(f"`{family.name}.fit`", fit, target)


def by_minimising(log_density, names):
    """BFGS on `log_density(y, *parameters)`, in the logs and logits, from the origin."""
    links = [float if name in REAL else special.expit if name in SHARES else np.exp for name in names]

    def values(point):
        return [link(coordinate) for link, coordinate in zip(links, point, strict=True)]

    def fit(y, x):
        found = optimize.minimize(
            lambda point: -np.mean(log_density(y, *values(point))), np.zeros(len(names))
        )
        return dict(zip(names, values(found.x), strict=True))

    return Peer("SciPy BFGS", fit)


def by_glm(family, target=TARGET):
    def fit(y, x):
        estimates = sm.GLM(y, sm.add_constant(x), family()).fit().params
        return {"intercept": estimates[0], "coefficients": estimates[1:]}

    return Peer("statsmodels' GLM", fit, target)
