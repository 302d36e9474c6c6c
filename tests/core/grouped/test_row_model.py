"""Fits by blocks, against the dense solver and against integrals on a grid."""

import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from scipy import special, stats

import mmljax as mml
from mmljax.core import programs
from mmljax.core.dataset import Data

RANDOM = np.random.default_rng(0)


def region_constant(p):
    """`(p/2) log(2πe κ_p)`, by Wallace's approximation: the least that a region costs above `I0`."""
    return np.log(p * np.pi) / 2 - np.euler_gamma


@pytest.mark.slow
def test_blocks_agree_with_the_dense_solver():
    """Two parameters of each row and two shared ones, all coupled, under priors that matter."""
    x = RANDOM.normal(size=(4, 7))
    y = RANDOM.normal(size=(4, 1)) + x / 2 + RANDOM.normal(size=x.shape) * np.exp(x / 3)
    own, shared = {"level": dist.Normal(0, 3), "sd": dist.Gamma(2, 1)}, {"b": dist.Normal(0, 1).expand([2])}

    def likelihood(theta, x):
        level, sd, b = theta["level"][..., None], theta["sd"][..., None], theta["b"]
        return dist.Normal(level + b[0] * x, sd * jnp.exp(b[1] * x))

    model = mml.RowModel.from_distributions(shared, own, likelihood)
    priors = {name: prior.expand([4]) for name, prior in own.items()} | shared
    dense = mml.Model.from_distributions(priors, likelihood, independent=False)
    fit, expected = (mml.fit(one, y, x, method="mml87") for one in (model, dense))
    assert fit.length == pytest.approx(expected.length, abs=1e-9)
    assert fit.detail == pytest.approx(expected.detail, abs=1e-5)
    for name in priors:
        assert fit.params[name] == pytest.approx(expected.params[name], abs=1e-5)
    assert fit.covariance == pytest.approx(expected.covariance, abs=1e-5)
    assert fit.covariance @ mml.fisher_information(model, fit.params, x) == pytest.approx(
        np.eye(10), abs=1e-9
    )
    # The inverse of the dense formula's Hessian has the curvature of the profile in its shared block.
    start, unravel = np.concatenate([fit.params[name] for name in priors]), dense.layout.unflatten
    with jax.enable_x64():
        slope = jax.jit(jax.grad(lambda flat: mml.message_length(dense, unravel(flat), y, x)))
        hessian = [np.subtract(slope(start + step), slope(start - step)) / 2e-5 for step in 1e-5 * np.eye(10)]
    errors = np.sqrt(np.diag(np.linalg.inv(hessian)))[8:]
    # Four rows leave the formula a little short of a parabola. `F⁻¹` gives only half of these.
    assert fit.stderr["b"] == pytest.approx(errors, rel=0.02)


COUNTS = mml.RowModel.from_distributions(
    {"width": dist.HalfNormal(5), "exposure": dist.Gamma(2, 1)},
    lambda theta: {"log_rate": dist.Normal(0, theta["width"])},
    lambda theta: dist.Poisson(theta["exposure"] * jnp.exp(theta["log_rate"])),
    row_params={"log_rate": mml.real()},
).fix(width=10, exposure=1)


@pytest.mark.parametrize(
    ("y", "code"),
    [
        (np.arange(3000, 3030), "mml87"),
        # The screen doubts these, and `I0` then shows the formula to hold.
        (np.arange(30) % 2 + 1, "mml87"),
        # The formula's minimum for a zero is at -50, and 9 nits too short.
        (np.append(0, np.arange(3001, 3030)), "region"),
        (np.zeros(30), "region"),
    ],
)
def test_a_length_is_the_formulas_only_where_that_holds(y, code):
    fit, grid = mml.fit(COUNTS, y), np.linspace(-70, 10, 16001)
    joint = stats.norm.logpdf(grid, 0, 10) + stats.poisson.logpmf(y[:, None], np.exp(grid))
    evidence = -(special.logsumexp(joint, 1) + np.log(grid[1] - grid[0])).sum()
    assert fit.code == code and fit.length > evidence - 1
    if code == "mml87":
        estimate = fit.params["log_rate"]
        assert np.exp(estimate) + estimate / 100 == pytest.approx(y - 0.5)
        return
    shares = special.softmax(joint, 1)
    mean = shares @ grid
    assert fit.length == pytest.approx(evidence + region_constant(30), abs=0.01)
    assert fit.params["log_rate"] == pytest.approx(mean, abs=0.01)
    assert fit.stderr["log_rate"] == pytest.approx(np.sqrt(shares @ grid**2 - mean**2), rel=0.01)


@pytest.mark.slow
def test_a_hierarchy_far_from_zero_has_its_posteriors_region():
    """The likelihood ignores `mu` and `tau`, so `F` is singular. `mu`'s prior has walls that the data set."""
    model = mml.RowModel.from_distributions(
        {
            "mu": lambda mu, scales: jnp.where(abs(mu - scales["mean"]) < 5, -np.log(10), -np.inf),
            "tau": dist.HalfNormal(5),
        },
        lambda theta: {"effect": dist.Normal(theta["mu"], theta["tau"])},
        lambda theta: dist.Normal(theta["effect"], 1),
        params={"mu": mml.real()},
        row_params={"effect": mml.real()},
        scales=lambda y, weights: {"mean": y.mean()},
    )
    y = 3 * np.random.default_rng(1).normal(size=20)
    fit = mml.fit(model, 1e9 + y)

    mu, log_tau = np.meshgrid(y.mean() + np.linspace(-5, 5, 101), np.linspace(-4, 3, 141))
    tau = np.exp(log_tau)
    joint = stats.norm.logpdf(y, mu[..., None], np.hypot(tau, 1)[..., None]).sum(2)
    joint += stats.halfnorm.logpdf(tau, scale=5) + log_tau - np.log(10)
    shares, kept = special.softmax(joint), tau**2 / (1 + tau**2)
    waste = fit.length + special.logsumexp(joint) + np.log(0.1 * 0.05) - region_constant(22)
    assert fit.code == "region" and fit.mml87 == -np.inf and -3 * fit.length_error < waste < 0.1
    assert np.log(fit.params["tau"]) == pytest.approx((shares * log_tau).sum(), abs=0.03)
    # The posterior of the first effect and `mu`.
    means = np.array([kept * y[0] + (1 - kept) * mu, mu]).reshape(2, -1)
    covariance = np.cov(means, aweights=shares.ravel(), bias=True) + np.diag([(shares * kept).sum(), 0])
    found = np.array([fit.params["effect"][0], fit.params["mu"]]) - 1e9
    assert found == pytest.approx(means @ shares.ravel(), abs=0.03)
    assert fit.covariance[np.ix_([0, 20], [0, 20])] == pytest.approx(covariance, rel=0.1)
    with pytest.raises(mml.FitError, match="unidentified"):
        mml.fit(model, 1e9 + y, method="ml")


def plain(log_row_prior, **options):
    options = {"params": {"tau": mml.positive()}, "row_params": {"level": mml.real()}} | options
    return mml.RowModel(
        {"tau": dist.HalfNormal(1)},
        log_row_prior,
        lambda theta, y: norm.logpdf(y, theta["level"], theta["tau"]),
        support=mml.real(),
        **options,
    )


def test_fixed_rows_leave_the_formula_of_the_shared_parameters():
    model = plain(lambda theta: norm.logpdf(theta["level"], 0, theta["tau"])).fix(level=[1.0, 2.0, 4.0])
    y, tau = np.array([0.5, 2.5, 3.0]), 0.8
    expected = -stats.halfnorm.logpdf(tau) - stats.norm.logpdf(y, [1, 2, 4], tau).sum()
    expected += np.log(2 * 3 / tau**2 / 12) / 2 + 0.5
    copy = cloudpickle.loads(cloudpickle.dumps(model))
    assert mml.message_length(copy, {"tau": tau}, y) == pytest.approx(expected)


def test_a_row_prior_that_drops_a_shared_scale_is_refused():
    with pytest.raises(mml.ModelError, match="integrates to"):
        mml.compare({"a": plain(lambda theta: norm.logpdf(theta["level"] / theta["tau"]))}, [1.0, 2.0])


def test_the_prior_is_drawn_level_by_level():
    model = plain(
        lambda theta: norm.logpdf(theta["level"], 0, theta["tau"]),
        sample_row_prior=lambda key, theta: {"level": theta["tau"] * jax.random.normal(key)},
    )
    theta = jax.jit(model.sized(None, None, 4000).sample_prior)(jax.random.key(0))
    assert stats.kstest(theta["level"] / theta["tau"], "norm").pvalue > 0.001


@pytest.mark.parametrize(
    ("row_params", "cause"),
    [({}, "is empty"), ({"tau": mml.real()}, "in both"), ({"p": mml.simplex(3)}, "real, positive or in an")],
)
def test_mistaken_spaces_are_named(row_params, cause):
    with pytest.raises(mml.ModelError, match=cause):
        plain(lambda theta: 0.0, row_params=row_params)


@pytest.mark.slow
def test_a_large_hierarchy_has_its_posteriors_errors_where_tau_may_be_zero():
    model = mml.RowModel.from_distributions(
        {"mu": dist.Normal(0, 10), "tau": dist.HalfNormal(5)},
        lambda theta: {"effect": dist.Normal(theta["mu"], theta["tau"])},
        lambda theta: dist.Normal(theta["effect"], 1),
        row_params={"effect": mml.real()},
    )
    tau, mu = np.linspace(1e-4, 2, 4000), np.linspace(-0.5, 0.5, 401)[:, None]
    for seed, truth in enumerate([0, 0.2, 0.35], 10):
        y = np.random.default_rng(seed).normal(size=300) * np.hypot(1, truth)
        log_joint = -150 * (np.log1p(tau**2) + (y.var() + (y.mean() - mu) ** 2) / (1 + tau**2))
        shares = special.softmax(log_joint - tau**2 / 50 - mu**2 / 200).sum(0)
        fit = mml.fit(model, y)
        low, high = fit.interval()["tau"]
        assert [shares[tau < low].sum(), shares[tau > high].sum()] == pytest.approx([0.025] * 2, abs=0.015)
        assert fit.stderr["tau"] == pytest.approx(np.sqrt(shares @ tau**2 - (shares @ tau) ** 2), rel=0.1)


def test_fixed_values_of_both_kinds_reach_the_likelihood_of_each_row():
    model = mml.RowModel.from_distributions(
        {"slope": dist.Normal(0, 1), "shift": dist.Normal(0, 1)},
        {"level": dist.Normal(0, 1), "sd": dist.Gamma(2, 1)},
        lambda theta, x: dist.Normal(theta["level"] + theta["shift"] + theta["slope"] * x, theta["sd"]),
    )
    x = np.array([1.0, -2.0, 0.5])
    y = np.array([0.3, 1.0, -1.0])
    sd = np.array([1.0, 2.0, 3.0])
    theta = {"level": np.array([0.1, 0.2, 0.3]), "slope": np.array(0.7)}
    with jax.enable_x64():
        fixed = model.fix(sd=sd, shift=4.0).sized(y, x)
        likelihood = fixed.likelihood
        log_probs = jax.jit(likelihood.log_probs)(theta, Data(y, x, None))
        means = jax.jit(lambda theta: likelihood.mean(theta, x, jax.random.key(0), 3))(theta)
        masses = jax.jit(likelihood.mass)(theta, x)
        log_prior = jax.jit(fixed.log_prior_at)(theta)
    assert np.asarray(means) == pytest.approx(theta["level"] + 4 + 0.7 * x)
    assert np.asarray(log_probs) == pytest.approx(stats.norm.logpdf(y, means, sd))
    assert np.asarray(masses) == pytest.approx(np.ones(3))
    assert float(log_prior) == pytest.approx(stats.norm.logpdf([0.1, 0.2, 0.3, 0.7]).sum())


def test_models_that_differ_only_in_numbers_share_programs_and_not_answers(monkeypatch):
    """With a known `sd`, each level is a normal posterior's mode."""
    centre = np.array([0.3])
    model = mml.RowModel.from_distributions(
        {"shift": dist.Normal(0, 1)},
        {"level": lambda level: norm.logpdf(level, centre), "sd": dist.Gamma(2, 1)},
        lambda theta: dist.Normal(theta["level"] + theta["shift"], theta["sd"]),
        row_params={"level": mml.real()},
    )
    y = np.array([0.3, 1.0, -1.0])

    def check(shift, sd):
        fit = mml.fit(model.fix(shift=shift, sd=sd), y, method="mml87")
        assert fit.params["level"] == pytest.approx((y - shift + centre * sd**2) / (1 + sd**2), abs=1e-6)
        return fit

    first = check(0.37, np.array([1.1, 2.2, 3.3]))
    monkeypatch.setattr(programs.compiled, "_compile", lambda *_: pytest.fail("A program was compiled."))
    centre[0] = -1.7
    check(-4.21, np.array([0.7, 0.3, 1.9]))
    monkeypatch.undo()
    assert pickle.loads(pickle.dumps(first)).predict() == pytest.approx(first.params["level"] + 0.37)


@pytest.mark.parametrize("fixed", [{}, {"level": 0.0}])
def test_an_index_past_the_end_of_a_shared_parameter_is_refused(fixed):
    model = mml.RowModel.from_distributions(
        {"effect": dist.Normal(0, 1).expand([2])},
        {"level": dist.Normal(0, 1)},
        lambda theta, x: dist.Normal(theta["level"] + theta["effect"][x], 1),
    )
    with pytest.raises(mml.DataError, match="index"):
        mml.fit(model.fix(**fixed), np.ones((3, 2)), np.array([[0, 1], [0, 1], [0, 2]]))
