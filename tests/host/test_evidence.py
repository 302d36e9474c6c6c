"""Only the endometrial model has a route to the Fisher information, which is slow to compile."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy import stats
from scipy.special import betaln, gammaln, i0e, logsumexp, multigammaln

import mmljax as mml

COIN = mml.Model(
    lambda t: stats.beta.logpdf(t["p"], 2, 3),
    lambda t, y: stats.bernoulli.logpmf(y, t["p"]),
    params={"p": mml.interval(0, 1)},
)


def gaussian_marginal(y, design, prior_sd, noise_sd):
    """`log ∫ N(y | design @ b, noise_sd) N(b | 0, prior_sd) db`, for a stack of designs."""
    scaled, z = design * prior_sd / noise_sd, y / noise_sd
    precision = np.eye(design.shape[-1]) + scaled.mT @ scaled
    pull = scaled.mT @ z
    explained = (pull * np.linalg.solve(precision, pull[..., None])[..., 0]).sum(-1)
    return (
        explained - z @ z - np.linalg.slogdet(precision)[1] - len(y) * np.log(2 * np.pi * noise_sd**2)
    ) / 2


def midpoints(count):
    return (np.arange(count) + 0.5) / count


def regression():
    random = np.random.default_rng(0)
    x = random.normal(size=(40, 30)) + 3 * random.normal(size=(40, 1))
    y = x @ random.normal(size=30) + random.normal(size=40)
    model = mml.Model(
        lambda t: stats.norm.logpdf(t["b"], 0, 3).sum(),
        lambda t, y, x: stats.norm.logpdf(y, x @ t["b"]),
        params={"b": mml.real(30)},
    )
    return model, y, x, -gaussian_marginal(y, x, 3, 1)


def multinomial(alpha=1.0):
    y = np.array([0, 0, 0, 3, 3, 7, 11, 12, 20, 29])
    model = mml.Model(
        lambda t: stats.dirichlet.logpdf(t["p"], np.full(30, alpha)),
        lambda t, y: jnp.log(t["p"][y.astype(int)]),
        params={"p": mml.simplex(30)},
    )
    rising = gammaln(np.bincount(y) + alpha) - gammaln(alpha)
    return model, y, None, gammaln(30 * alpha + 10) - gammaln(30 * alpha) - rising.sum()


def sinusoid(amplitude=0.0):
    x = np.arange(40.0)
    y = amplitude * np.sin(1.3 * x) + np.random.default_rng(1).normal(size=40)
    model = mml.Model(
        lambda t: stats.norm.logpdf(t["a"], 0, 5).sum() - np.log(3),
        lambda t, y, x: stats.norm.logpdf(
            y, t["a"][0] * jnp.sin(t["w"] * x) + t["a"][1] * jnp.cos(t["w"] * x)
        ),
        params={"a": mml.real(2), "w": mml.interval(0, 3)},
    )
    phases = 3 * midpoints(20_000)[:, None] * x
    terms = gaussian_marginal(y, np.stack([np.sin(phases), np.cos(phases)], -1), 5, 1)
    return model, y, x, np.log(len(terms)) - logsumexp(terms)


def two_decays(second=0.0):
    x = np.linspace(0, 5, 30)
    y = 3 * np.exp(-x) + second * np.exp(-8 * x) + 0.1 * np.random.default_rng(2).normal(size=30)
    model = mml.Model(
        lambda t: (
            stats.norm.logpdf(t["a"], 0, 5) + stats.norm.logpdf(jnp.log(t["k"]), 0, 2) - jnp.log(t["k"])
        ).sum(),
        lambda t, y, x: stats.norm.logpdf(y, t["a"] @ jnp.exp(-t["k"] * x), 0.1),
        params={"a": mml.real(2), "k": mml.positive(2)},
    )
    curves = np.exp(-np.exp(scipy.stats.norm.ppf(midpoints(400), 0, 2))[:, None] * x)
    terms = gaussian_marginal(y, np.stack(np.broadcast_arrays(curves[:, None], curves), -1), 5, 0.1)
    return model, y, x, np.log(terms.size) - logsumexp(terms)


def von_mises():
    y = np.random.default_rng(3).uniform(-np.pi, np.pi, 20)
    model = mml.Model(
        lambda t: jnp.log(t["kappa"] / (2 * np.pi)) - 1.5 * jnp.log1p(t["kappa"] ** 2),
        lambda t, y: stats.vonmises.logpdf(y - t["mu"], t["kappa"]),
        params={"mu": mml.circle(), "kappa": mml.positive()},
    )
    kappa, resultant = np.sqrt(midpoints(100_000) ** -2 - 1), abs(np.exp(1j * y).sum())
    terms = np.log(i0e(kappa * resultant)) + kappa * resultant - 20 * (np.log(2 * np.pi * i0e(kappa)) + kappa)
    return model, y, None, np.log(len(terms)) - logsumexp(terms)


def funnel(groups=8):
    """Centred random effects, on data that show none."""
    y = np.random.default_rng(4).normal(size=groups)
    model = mml.Model(
        lambda t: (
            stats.norm.logpdf(t["mu"], 0, 5)
            + stats.expon.logpdf(t["tau"])
            + stats.norm.logpdf(t["b"], t["mu"], t["tau"]).sum()
        ),
        lambda t, y, x: stats.norm.logpdf(y, t["b"][x]),
        params={"b": mml.real(groups), "mu": mml.real(), "tau": mml.positive()},
    )
    terms = [gaussian_marginal(y, np.ones((groups, 1)), 5, np.hypot(1, np.log(u))) for u in midpoints(2000)]
    return model, y, np.arange(groups), np.log(len(terms)) - logsumexp(terms)


def direction():
    y = scipy.stats.vonmises_fisher([0.6, 0, 0, -0.8], 1.0).rvs(5, random_state=5)
    constant = np.log(4 * np.pi**2 * scipy.special.i1(1))
    model = mml.Model(
        lambda t: -np.log(2 * np.pi**2), lambda t, y: y @ t["v"] - constant, params={"v": mml.sphere(4)}
    )
    r = np.linalg.norm(y.sum(0))
    return model, y, None, 5 * constant - np.log(2 * scipy.special.i1(r) / r)


def covariance():
    y = np.random.default_rng(6).normal(size=(6, 2)) @ [[1, 2], [0, 0.5]]
    model = mml.Model(
        lambda t: (
            -3.5 * jnp.linalg.slogdet(t["s"])[1] - jnp.trace(jnp.linalg.inv(t["s"])) / 2 - np.log(8 * np.pi)
        ),
        lambda t, y: stats.multivariate_normal.logpdf(y, jnp.zeros(2), t["s"]),
        params={"s": mml.covariance(2)},
    )
    scatter = np.linalg.slogdet(np.eye(2) + y.T @ y)[1]
    return model, y, None, 6 * np.log(np.pi) + 5 * scatter + multigammaln(2, 2) - multigammaln(5, 2)


def far_and_narrow():
    y = np.array([0.3, -1.2, 0.8])
    model = mml.Model(
        lambda t: stats.norm.logpdf(t["m"], 1e9, 1e6),
        lambda t, y: stats.norm.logpdf(y, t["m"]),
        params={"m": mml.real()},
    )
    return model, y + 1e9, None, -gaussian_marginal(y, np.ones((3, 1)), 1e6, 1)


CASES = {
    "regression": regression,
    "multinomial": multinomial,
    "no sinusoid": sinusoid,
    "sinusoid": lambda: sinusoid(3.0),
    "one decay": two_decays,
    "two decays": lambda: two_decays(4.0),
    "von Mises": von_mises,
    "funnel": funnel,
    "direction": direction,
    "covariance": covariance,
    "far and narrow": far_and_narrow,
}


def assert_agrees(found, exact):
    assert 0 < found.error < 0.05
    assert abs(found.length - exact) < 4 * found.error


LONG = {"regression", "multinomial", "funnel"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in LONG)) for name in CASES]
)
def test_evidence_agrees_with_an_exact_integral(name):
    model, y, x, exact = CASES[name]()
    assert_agrees(mml.evidence(model, y, x), exact)


@pytest.mark.slow
def test_separated_data_under_a_wide_prior(data_dir):
    table = pd.read_csv(data_dir / "real" / "endometrial.csv")
    y, x = table["HG"].to_numpy(), np.column_stack([np.ones(len(table)), table[["NV", "PI", "EH"]]])
    model = mml.Model.from_distributions(
        {"b": dist.Normal(0, 100).expand([4])}, lambda t, x: dist.Bernoulli(logits=x @ t["b"])
    )
    # The reference is plain importance sampling, with the prior as the proposal for NV.
    random, count = np.random.default_rng(0), 100_000
    spread = [[2.7, -0.04, -1.15], [-0.04, 0.002, 0.003], [-1.15, 0.003, 0.72]]
    others = scipy.stats.multivariate_t([4.6, -0.045, -3.1], 1.5 * np.array(spread), df=4)
    rest, nv = others.rvs(count, random), random.normal(0, 100, count)
    logits = np.insert(rest, 1, nv, 1) @ x.T
    terms = (y * logits - np.logaddexp(0, logits)).sum(1) + scipy.stats.norm.logpdf(rest, 0, 100).sum(1)
    terms -= others.logpdf(rest)
    assert_agrees(mml.evidence(model, y, x), np.log(count) - logsumexp(terms))
    draws = mml.posterior(model, y, x, draws=4000)["b"]
    assert draws[:, 1].mean() == pytest.approx(scipy.special.softmax(terms) @ nv, abs=4)


@settings(max_examples=5, derandomize=True, deadline=None)
@given(st.integers(0, 10_000), st.integers(1, 10_000))
def test_a_coin_at_any_counts(heads, tails):
    found = mml.evidence(COIN, [1, 0], weights=[heads, tails], seed=heads)
    assert_agrees(found, betaln(2, 3) - betaln(2 + heads, 3 + tails))


def test_draws_follow_the_posterior_and_repeat():
    draws = mml.posterior(COIN, [1, 1, 0, 1], draws=10_000)["p"]
    assert draws.shape == (10_000,)
    assert draws.dtype == np.float64
    assert scipy.stats.kstest(draws, scipy.stats.beta(5, 4).cdf).pvalue > 1e-3
    assert len(np.unique(draws)) > 9_900
    np.testing.assert_array_equal(draws, mml.posterior(COIN, [1, 1, 0, 1], draws=10_000)["p"])
    assert not jax.config.jax_enable_x64


def test_mirrored_modes_get_equal_shares():
    model, y, x, _ = two_decays(4.0)
    rates = mml.posterior(model, y, x, draws=8000)["k"]
    assert (rates[:, 0] < rates[:, 1]).mean() == pytest.approx(0.5, abs=0.03)


def test_no_parameters_and_accuracy():
    model = mml.Model(lambda t: 0.0, lambda t, y: stats.norm.logpdf(y), params={}, support=mml.real())
    found = mml.evidence(model, [1.0, 2.0], accuracy=0.1)
    assert found.length == pytest.approx(-np.log(0.1 * scipy.stats.norm.pdf([1, 2])).sum())
    assert f"{found.length:.3f}" in str(found)
    assert mml.posterior(model, [1.0], draws=3) == {}


def test_an_improper_prior_has_draws_but_no_evidence():
    y = np.array([1.0, 2.5, 0.2, 1.9, 3.0, 1.1])
    model = mml.Model(
        lambda t: -jnp.log(t["s"]),
        lambda t, y: stats.norm.logpdf(y, t["m"], t["s"]),
        params={"m": mml.real(), "s": mml.positive()},
    )
    with pytest.raises(mml.ModelError, match="improper"):
        mml.evidence(model, y)
    exact = scipy.stats.t(5, y.mean(), scipy.stats.sem(y))
    assert scipy.stats.kstest(mml.posterior(model, y, draws=4000)["m"], exact.cdf).pvalue > 1e-3


def test_a_plateau_far_below_the_mode_is_improper():
    model = mml.Model(
        lambda t: -jnp.log(t["s"]),
        lambda t, y: stats.norm.logpdf(y, 0, jnp.hypot(1, t["s"])),
        params={"s": mml.positive()},
    )
    with pytest.raises(mml.ModelError, match=r"posterior is improper.*'s'"):
        mml.posterior(model, [5.0, -7.0, 6.0, -4.0], draws=10)


@pytest.mark.slow
def test_separation_under_a_flat_prior_is_refused(monkeypatch):
    monkeypatch.setattr("mmljax.host.smc.posterior.ROUNDS", 4)
    model = mml.Model(
        lambda t: 0.0,
        lambda t, y, x: -jax.nn.softplus((1 - 2 * y) * (t["b"][0] + t["b"][1] * x)),
        params={"b": mml.real(2)},
    )
    with pytest.raises((mml.ModelError, mml.FitError), match="improper"):
        mml.posterior(model, [0, 0, 1, 1], np.arange(1.0, 5), draws=10)


def test_mass_beyond_the_range_of_floats_is_refused():
    model = mml.Model(
        lambda t: stats.gamma.logpdf(t["rate"], 1e-3),
        lambda t, y: stats.poisson.logpmf(y, t["rate"]),
        params={"rate": mml.positive()},
    )
    with pytest.raises(mml.FitError, match="float64"):
        mml.evidence(model, [0, 0])


def test_limits():
    large = mml.Model(lambda t: 0.0, lambda t, y: 0.0, params={"b": mml.real(51)})
    with pytest.raises(mml.ModelError, match="limit of 50"):
        mml.evidence(large, [1.0])
    with pytest.raises(ValueError, match="draws"):
        mml.posterior(COIN, [1], draws=0)
