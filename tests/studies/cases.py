"""Cheap studies that the tests share, in this process and in others."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax.scipy import stats

import mmljax as mml

NORMAL = mml.Model.from_distributions(
    {"mu": dist.Normal(0, 10), "sd": dist.Exponential(0.1)},
    lambda theta: dist.Normal(theta["mu"], theta["sd"]),
)
TRUTH = {"mu": 1.0, "sd": 2.0}
DDOF = 1
EXTREME = jnp.max


def moments(y, x):
    return {"mu": y.mean(), "sd": y.std(ddof=DDOF)}


def guarded(y):
    return {"mu": jnp.where(y.max() > 100, EXTREME(y), y.mean()), "sd": y.std()}


def rooted(y):
    """It fails where the mean is under 1."""
    return {"mu": jnp.sqrt(y.mean() - 1), "sd": y.std()}


def quick(model=NORMAL, **options):
    """A study that compiles no solver."""
    defaults = {"truth": TRUTH, "n": 10, "replicates": 100, "methods": {"moments": moments}}
    return mml.simulate(model, **defaults | options)


def location(prior_sd=10.0, ceiling=1e6):
    """The ceiling is a constant that no data ever meet."""
    return mml.Model(
        lambda theta: stats.norm.logpdf(theta["mu"], 0, prior_sd),
        lambda theta, y: stats.norm.logpdf(jnp.minimum(y, ceiling), theta["mu"]),
        params={"mu": mml.real()},
        sample=lambda key, theta: theta["mu"] + jax.random.normal(key),
    )


LOCATION = location()
LINE = mml.Model.from_distributions({"b": dist.Normal(0, 5)}, lambda t, x: dist.Normal(t["b"] * x["dose"], 1))
DOSES = {"dose": np.arange(1, 7), "other": np.linspace(0, 1, 6)}


def slope(y, x):
    return {"b": y @ x["dose"] / (x["dose"] @ x["dose"])}


def mean(y):
    return {"mu": y.mean()}


def coded(params, estimate, methods=("mml",), sd=1.0):
    """A normal model about the sum of its parameter `mu`. Its own code compiles in no time."""
    return mml.Model(
        {"mu": mml.Prior(lambda mu: stats.norm.logpdf(mu), normalised=True)},
        lambda theta, y: stats.norm.logpdf(y, theta["mu"].sum(), sd),
        params={"mu": mml.real(params)},
        sample=lambda key, theta: theta["mu"].sum() + sd * jax.random.normal(key),
        code=mml.Code("own", estimate, methods),
    )


def assert_same(one, other):
    pd.testing.assert_frame_equal(one.to_frame(extras=True), other.to_frame(extras=True), check_exact=True)
    pd.testing.assert_frame_equal(one.summary(), other.summary(), check_exact=True)


def snapshot(path):
    return {file.name: (file.read_bytes(), file.stat().st_mtime_ns) for file in path.iterdir()}
