"""Hierarchies and other regions, against their posteriors on a grid."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import mmljax as mml

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
TAU = np.exp(np.linspace(-8, 5, 2601))


def schools(x=None, y=None):
    mu = numpyro.sample("mu", dist.Normal(0, 10))
    tau = numpyro.sample("tau", dist.HalfNormal(10))
    with numpyro.plate("schools", len(x)):
        effects = numpyro.sample("effects", dist.Normal(mu, tau))
    numpyro.sample("y", dist.Normal(effects, x), obs=y)


CENTRED = mml.Model.from_numpyro(schools)
BY_ROWS = mml.RowModel.from_distributions(
    {"mu": dist.Normal(0, 10), "tau": dist.HalfNormal(10)},
    lambda theta: {"effects": dist.Normal(theta["mu"], theta["tau"])},
    lambda theta, x: dist.Normal(theta["effects"], x),
    row_params={"effects": mml.real()},
)


def check(fit, y, errors):
    """Given τ the model is linear, so the effects and their mean integrate out."""
    variances = TAU[:, None] ** 2 + errors**2
    precision = (1 / variances).sum(1) + 1 / 100
    mean = (y / variances).sum(1) / precision
    logs = (
        stats.norm.logpdf(y, 0, np.sqrt(variances)).sum(1)
        + (mean**2 * precision - np.log(100 * precision)) / 2
    )
    logs += stats.halfnorm.logpdf(TAU, scale=10) + np.log(TAU * 0.005)
    shares = special.softmax(logs)
    assert fit.ok and -1 < fit.length + special.logsumexp(logs) < 5
    low, high = fit.interval()["tau"]
    assert shares[(low < TAU) & (high > TAU)].sum() > 0.9
    assert fit.stderr["tau"] == pytest.approx(np.sqrt(shares @ (TAU - shares @ TAU) ** 2), rel=0.15)
    spread = np.sqrt(shares @ (1 / precision + (mean - shares @ mean) ** 2))
    assert fit.stderr["mu"] == pytest.approx(spread, rel=0.15)
    assert np.sqrt(np.diag(fit.covariance)) == pytest.approx(fit.to_frame()["stderr"].to_numpy(), rel=0.02)


@pytest.mark.parametrize("seed", [0, 5])
@pytest.mark.slow
def test_the_centred_eight_schools(seed):
    fit = mml.fit(CENTRED, EFFECTS, ERRORS, seed=seed)
    check(fit, EFFECTS, ERRORS)
    assert fit.undetermined == ("tau",)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "groups", "count"), [(CENTRED, 8, 60), (CENTRED, 30, 4), (BY_ROWS, 8, 8)])
def test_no_hierarchy_fails_or_misses_the_neck_of_its_funnel(model, groups, count):
    random = np.random.default_rng(0)
    errors = np.resize(ERRORS, groups)
    effects = random.normal(0, 10, (count, 1)) + random.normal(0, 10, (count, 1)) * random.normal(
        size=(count, groups)
    )
    ys = random.normal(effects, errors)
    for y in ys:
        check(mml.fit(model, y, errors), y, errors)


def test_both_of_two_mirror_modes_count():
    model = mml.Model.from_distributions(
        {"a": dist.Normal(0, 3)}, lambda theta: dist.Normal(theta["a"] ** 2, 1)
    )
    y = np.linspace(-1.3, 1.7, 12)
    grid = np.linspace(-4, 4, 4001)
    shares = special.softmax(stats.norm.logpdf(y, grid[:, None] ** 2).sum(1) + stats.norm.logpdf(grid, 0, 3))
    fit = mml.fit(model, y)
    assert fit.code == "region"
    assert fit.stderr["a"] == pytest.approx(np.sqrt(shares @ grid**2), rel=0.15)
    assert fit.interval()["a"] == pytest.approx(np.interp([0.025, 0.975], shares.cumsum(), grid), abs=0.03)


@pytest.mark.slow
def test_what_the_data_determine_among_random_slopes_is_not_called_undetermined():
    random = np.random.default_rng(2)
    x = {"group": np.repeat(np.arange(10), 8), "day": np.tile(np.arange(8.0), 10)}
    y = random.normal(250 + random.normal(10, 5, 10)[x["group"]] * x["day"], 20)
    model = mml.Model.from_distributions(
        {
            "level": dist.Normal(250, 100),
            "slope": dist.Normal(0, 30),
            "spread": dist.HalfNormal(20),
            "z": dist.Normal(0, 1).expand([11]),
        },
        lambda t, x: dist.Normal(t["level"] + (t["slope"] + t["spread"] * t["z"][x["group"]]) * x["day"], 20),
    )
    undetermined = mml.fit(model, y, x).undetermined
    # No row belongs to the last group.
    assert "z[10]" in undetermined and not {"level", "slope", "spread"} & set(undetermined)


@pytest.mark.parametrize(("mean", "assertion"), [(1.0, 1e200), (1.0, -1e9)])
def test_an_absurd_length_is_never_ok(mean, assertion):
    model = mml.Model.from_distributions(
        {"mean": dist.Normal(0, 10)},
        lambda theta: dist.Normal(theta["mean"], 1),
        code=mml.Code("absurd", lambda y, weights: mml.Coded({"mean": mean}, assertion, jnp.sum(weights))),
    )
    with pytest.raises(mml.FitError, match="implausible"):
        mml.fit(model, [0.5, 1.5])
