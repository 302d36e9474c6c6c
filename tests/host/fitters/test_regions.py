"""What a length promises, against `I0` from closed forms and grids."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax.scipy import stats as jstats
from scipy import special, stats

import mmljax as mml
from tests import zoo


def linear_evidence(y, designs, noise, sd=10):
    """`log ∫ h f` over N(0, sd²) coefficients, for each of a stack of design matrices."""
    k = designs.shape[-1]
    precision = designs.mT @ designs / noise**2 + np.eye(k) / sd**2
    projected = (y @ designs) / noise**2
    explained = (projected * np.linalg.solve(precision, projected[..., None])[..., 0]).sum(-1)
    base = stats.norm.logpdf(y, 0, noise).sum() - k * np.log(sd)
    return base + explained / 2 - np.linalg.slogdet(precision)[1] / 2


def check(fits, evidence, most):
    assert fits.ok.all()
    assert np.all(fits.length >= evidence - 1)
    region = fits.code == "region"
    assert np.all(fits.length[region] <= evidence[region] + most)
    assert np.all(fits.length[~region] == fits.mml87[~region])


@pytest.mark.slow
def test_a_needless_second_decay_does_not_win():
    x = np.linspace(0, 4, 30)
    ys = 2 * np.exp(-x) + np.random.default_rng(0).normal(0, 0.1, (20, 30))
    log_rates, step = np.linspace(-9, 9, 451, retstep=True)
    columns, prior = (
        np.exp(-np.outer(np.exp(log_rates), x)),
        stats.norm.logpdf(log_rates, 0, 2) + np.log(step),
    )
    pairs = np.stack(np.broadcast_arrays(columns[:, None], columns[None]), -1)
    one, two = (mml.fit_many(zoo.decays(terms), ys, x=x) for terms in (1, 2))
    check(
        one,
        -np.array([special.logsumexp(linear_evidence(y, columns[..., None], 0.1) + prior) for y in ys]),
        3,
    )
    both = prior + prior[:, None]
    check(two, -np.array([special.logsumexp(linear_evidence(y, pairs, 0.1) + both) for y in ys]), 3)
    assert np.mean(one.length < two.length) >= 0.9


@pytest.mark.slow
def test_a_sinusoid_of_zero_amplitude_does_not_win():
    x = np.arange(40.0)
    ys = np.random.default_rng(1).normal(size=(20, 40))
    angles = np.outer((np.arange(6000) + 0.5) / 2000, x)
    designs = np.stack([np.sin(angles), np.cos(angles)], -1)
    evidence = np.log(6000) - np.array([special.logsumexp(linear_evidence(y, designs, 1)) for y in ys])
    fits = mml.fit_many(zoo.sinusoid(), ys, x=x)
    check(fits, evidence, 3)
    assert np.mean(-stats.norm.logpdf(ys).sum(1) < fits.length) >= 0.9


@pytest.mark.slow
def test_a_sinusoid_is_found_among_its_many_local_minima():
    random, x = np.random.default_rng(2), np.arange(40.0)
    frequencies = np.linspace(0.3, 2.8, 20)
    fits = mml.fit_many(
        zoo.sinusoid(), 2 * np.sin(np.outer(frequencies, x) + 1) + random.normal(size=(20, 40)), x=x
    )
    np.testing.assert_allclose(fits.params["frequency"], frequencies, atol=0.04)


@pytest.mark.slow
def test_a_sparse_multinomial_keeps_its_published_estimate():
    y = np.random.default_rng(3).integers(0, 30, 10)
    counts = np.bincount(y, minlength=30)
    evidence = special.gammaln(40) - special.gammaln(30) - special.gammaln(counts + 1).sum()
    fit = mml.fit(zoo.multinomial(30), y)
    assert fit.code == "region" and fit.mml87 < evidence - 1
    assert evidence - 1 <= fit.length <= evidence + 5
    np.testing.assert_allclose(fit.params["p"], (counts + 0.5) / 25, rtol=1e-4)
    # The Dirichlet posterior gives the standard errors, and the mean detail.
    np.testing.assert_allclose(fit.stderr["p"], stats.dirichlet(counts + 1).var() ** 0.5, rtol=0.4)
    assert fit.detail == pytest.approx(counts @ (special.digamma(40) - special.digamma(counts + 1)), abs=0.7)


@pytest.mark.slow
def test_von_mises_on_uniform_angles():
    ys = np.random.default_rng(4).uniform(-np.pi, np.pi, (40, 16))
    # The prior's distribution function is 1 - 1/√(1 + κ²).
    kappa = np.sqrt(((np.arange(20_000) + 0.5) / 20_000) ** -2 - 1)
    resultant = np.abs(np.exp(1j * ys).sum(1))[:, None] * kappa
    terms = np.log(special.i0e(resultant)) + resultant - 16 * (np.log(2 * np.pi * special.i0e(kappa)) + kappa)
    check(mml.fit_many(zoo.von_mises(), ys), np.log(20_000) - special.logsumexp(terms, axis=1), 3)


@pytest.fixture(scope="module")
def endometrial(data_dir):
    table = pd.read_csv(data_dir / "real" / "endometrial.csv")
    return table["HG"].to_numpy(), np.column_stack([np.ones(len(table)), table[["NV", "PI", "EH"]]])


def test_endometrial_where_the_formula_holds(endometrial):
    fit = mml.fit(zoo.logistic(4, 2.5), *endometrial)
    assert fit.code == "mml87"
    assert (round(fit.params["b"][1], 2), round(fit.length, 2)) == (4.13, 38.71)
    with pytest.raises(mml.FitError, match="diverged") as caught:
        mml.fit(zoo.logistic(4, 2.5), *endometrial, method="ml")
    assert not caught.value.fit.ok and caught.value.fit.params["b"][1] > 15


@pytest.mark.parametrize("sd", [10, 15, 100])
def test_separated_data_give_no_runaway_estimate(endometrial, sd):
    y, x = endometrial
    # Importance sampling: the prior for NV's coefficient, and a Student t for the rest.
    random = np.random.default_rng(5)
    others = x[x[:, 1] == 0][:, [0, 2, 3]]
    proposal = stats.multivariate_t(
        [4.3, -0.04, -2.9], np.linalg.inv(0.1 * others.T @ others), 5, seed=random
    )
    rest, nv = proposal.rvs(100_000), np.abs(random.normal(0, sd, 100_000))
    draws = np.insert(rest, 1, nv, axis=1)
    log_weights = special.log_expit(draws @ x.T * (2 * y - 1)).sum(1) + stats.norm.logpdf(rest, 0, sd).sum(1)
    log_weights -= proposal.logpdf(rest) + np.log(2 * 100_000)
    weights, evidence = special.softmax(log_weights), -special.logsumexp(log_weights)

    fit = mml.fit(zoo.logistic(4, sd), y, x)
    assert fit.code == "region" and evidence - 1 <= fit.length <= evidence + 3
    below = weights @ (draws < fit.params["b"])
    assert np.all((below > 0.005) & (below < 0.995))
    np.testing.assert_allclose(fit.stderr["b"], np.sqrt(weights @ (draws - weights @ draws) ** 2), rtol=0.6)
    if sd == 10:
        assert mml.fit(zoo.logistic(4, sd), y, x, method="mml87").params["b"][1] == pytest.approx(50, abs=1)


@pytest.mark.slow
def test_parameters_that_the_data_do_not_determine_are_named():
    model = mml.Model(
        lambda theta: sum(jstats.norm.logpdf(theta[name], 1, 3) for name in theta),
        lambda theta, y: jstats.norm.logpdf(y, theta["a"] + theta["b"], jnp.exp(theta["s"])),
        params=dict.fromkeys(["a", "b", "ignored", "s"], mml.real()),
        support=mml.real(),
    )
    y = np.random.default_rng(6).normal(4, 1, 30)
    fit = mml.fit(model, y)
    assert fit.code == "region" and list(fit.undetermined) == ["a", "b", "ignored"] and "ignored" in str(fit)
    assert (fit.params["ignored"], fit.stderr["ignored"]) == pytest.approx((1, 3), abs=0.1)
    assert fit.params["a"] + fit.params["b"] == pytest.approx(y.mean(), abs=0.03)
    with pytest.raises(mml.FitError, match="a, b, ignored"):
        mml.fit(model, y, method="ml")


def test_a_posterior_against_the_wall_of_its_prior():
    model = mml.Model(
        lambda theta: jnp.where((theta["mu"] > 2) & (theta["mu"] < 7), -np.log(5), -jnp.inf),
        lambda theta, y: jstats.norm.logpdf(y, theta["mu"]),
        params={"mu": mml.real()},
        support=mml.real(),
    )
    y = np.linspace(0, 2, 16)
    evidence = -stats.norm.logpdf(y, 1).sum() - np.log(np.sqrt(2 * np.pi / 16) * stats.norm.sf(4) / 5)
    fit = mml.fit(model, y)
    assert fit.code == "region" and evidence <= fit.length <= evidence + 1
    assert 2 < fit.interval()["mu"][0] < fit.params["mu"] < 2.1
    mode = mml.fit(model, y, method="map")
    assert mode.status == "boundary" and mode.params["mu"] == pytest.approx(2, abs=1e-8)
    assert mml.fit(model, y + 3).params["mu"] == pytest.approx(4, abs=1e-5)


def test_a_wall_that_is_not_a_box():
    model = mml.Model(
        lambda theta: jnp.where(
            theta["m"][0] < theta["m"][1], jstats.norm.logpdf(theta["m"]).sum() + np.log(2), -jnp.inf
        ),
        lambda theta, y, x: jstats.norm.logpdf(y, theta["m"][x]),
        params={"m": mml.real(2)},
        support=mml.real(),
    )
    x = np.arange(16) % 2
    y = np.where(x == 0, 0.3, -0.3) + np.repeat(np.linspace(-1, 1, 8), 2)
    unordered = linear_evidence(y, np.eye(2)[x], 1, sd=1)
    evidence = -unordered - np.log(2 * stats.norm.sf(0.6 * 8 / 9 / np.sqrt(2 / 9)))
    fit = mml.fit(model, y, x)
    assert evidence - 1 <= fit.length <= evidence + 3 and fit.params["m"][0] < fit.params["m"][1]


@pytest.mark.parametrize("y", [[2.0], [2.0, 2.0, 2.0]])
def test_an_improper_posterior_has_no_estimate(y):
    with pytest.raises(mml.FitError, match="diverged"):
        mml.fit(zoo.normal(), y)


@pytest.mark.slow
def test_an_interval_in_a_funnel_holds_most_of_the_posterior():
    y, sd = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    prior = {
        "tau": dist.HalfCauchy(5),
        "effects": lambda value, _, theta: dist.Normal(4, theta["tau"]).log_prob(value),
    }
    model = mml.Model.from_distributions(
        prior,
        lambda theta, x: dist.Normal(theta["effects"], x),
        params={"tau": mml.positive(), "effects": mml.real(8)},
        independent=False,
    )
    low, high = mml.fit(model, y, sd).interval()["tau"]
    tau = stats.halfcauchy.ppf((np.arange(4000) + 0.5) / 4000, scale=5)
    density = stats.norm.pdf(y, 4, np.hypot(tau[:, None], sd)).prod(1)
    # The region's own interval holds about 0.4.
    assert density[(low < tau) & (tau < high)].sum() / density.sum() > 0.9
