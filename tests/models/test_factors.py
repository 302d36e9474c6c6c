"""Nearly every dataset here has the shape (ROWS, COLUMNS), so that each model is compiled once."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import special, stats

import mmljax as mml
from mmljax.core.length import lattice_term
from mmljax.models import priors

ROWS, COLUMNS = 32, 5
MODELS = {k: mml.models.factor(k) for k in range(3)}
LOADINGS = np.array([[1.2, 0.2], [1.0, -0.7], [0.9, 0.8], [0.8, -0.6], [0.5, 0.7]])
SD = np.array([0.6, 0.5, 0.6, 0.7, 0.6])


def drawn(k, n, seed=0, sd=SD):
    random = np.random.default_rng(seed)
    return random.normal(size=(n, k)) @ LOADINGS[:, :k].T + sd * random.normal(size=(n, COLUMNS))


def condensed(y):
    """ROWS weighted rows with the same count, mean and covariance."""
    noise = np.random.default_rng(0).normal(size=(ROWS, y.shape[1]))
    white = np.linalg.qr(noise - noise.mean(0))[0] * np.sqrt(ROWS)
    rows = y.mean(0) + white @ np.linalg.cholesky(np.cov(y.T, bias=True)).T
    return {"y": rows, "weights": np.full(ROWS, len(y) / ROWS)}


def first(n, y):
    return {"y": y, "weights": 1.0 * (np.arange(ROWS) < n)}


def covariance_of(params):
    return params["loadings"] @ params["loadings"].T + np.diag(params["sd"] ** 2)


def integrated(y, k, draws=100_000):
    """`I0`: the mean exactly, `loadings / sd` drawn from its prior, and the columns' scales by importance."""
    (n, columns), random = y.shape, np.random.default_rng(1)
    ratios = (
        np.sqrt(k)
        * random.normal(size=(draws, columns, k))
        @ np.linalg.inv(random.normal(size=(draws, k, k)))
    )
    shape = np.eye(columns) + ratios @ ratios.mT
    proposal = stats.t(6, scale=np.sqrt(1 / n))
    logs = proposal.rvs((draws, columns), random_state=random)
    sd = y.std(0, ddof=1) * np.exp(logs) / np.sqrt(np.diagonal(shape, axis1=1, axis2=2))
    covariance = shape * sd[:, None] * sd[..., None]
    distance = np.einsum("dij,ij->d", np.linalg.inv(covariance), n * np.cov(y.T, bias=True))
    terms = -(n - 1) / 2 * np.linalg.slogdet(2 * np.pi * covariance)[1] - distance / 2
    ranges = 2 * priors.LOCATION_RANGE * y.std(0) * 2 * np.log(priors.SCALE_RANGE) * np.sqrt(n)
    return np.log(ranges).sum() + np.log(draws) - special.logsumexp(terms - proposal.logpdf(logs).sum(1))


def test_no_factors_is_a_normal_for_each_column():
    y = drawn(0, ROWS)
    fit, normal = mml.fit(MODELS[0], y), mml.models.normal()
    apart = sum(mml.fit(normal, column).length - lattice_term(2) for column in y.T)
    assert fit.length - lattice_term(2 * COLUMNS) == pytest.approx(apart, abs=1e-6)
    np.testing.assert_allclose(fit.params["sd"], y.std(0, ddof=1), rtol=1e-5)
    assert fit.params["loadings"].shape == (COLUMNS, 0) and fit.scores(y).shape == (ROWS, 0)


@pytest.mark.parametrize(("true", "k", "n"), [(0, 1, 20), (1, 1, 10), (0, 2, 12), (2, 2, 8), (1, 2, 4)])
@pytest.mark.slow
def test_length_is_a_little_above_the_integral(true, k, n):
    y = drawn(true, ROWS, sd=2 * SD)
    fit = mml.fit(MODELS[k], **first(n, y))
    p = fit.model.layout.size
    waste = fit.length - integrated(y[:n], k) - lattice_term(p) - p / 2 * np.log(2 * np.pi * np.e)
    # A normal region wastes something on a skewed posterior, but under a nit for every ten parameters.
    assert fit.code == "factor" and 0 < waste < p / 10


def test_at_large_n_it_is_the_formula():
    y = drawn(2, 20_000)
    fit = mml.fit(MODELS[2], **condensed(y))
    assert fit.model.layout.size == 2 * COLUMNS + 2 * COLUMNS - 1
    with jax.enable_x64():
        formula = float(mml.message_length(fit.model, fit.params, y))
        fisher = np.asarray(mml.fisher_information(fit.model, fit.params, n=len(y)))
    assert fit.length == pytest.approx(formula, abs=0.05)
    assert fit.detail == pytest.approx(len(fisher) / 2 - fit.log_likelihood, abs=0.05)
    np.testing.assert_allclose(np.linalg.eigvals(fisher @ fit.covariance).real, 1, atol=0.1)
    # A cell's edge lies between √12 standard errors, for one parameter, and √(2πe), for very many.
    edges = fit.precision["loadings"] / fit.stderr["loadings"]
    assert (np.sqrt(12) < edges).all() and (edges < np.sqrt(2 * np.pi * np.e)).all()


@pytest.mark.parametrize("n", [300, 100_000])
@pytest.mark.parametrize("true", MODELS)
def test_compare_finds_the_number_of_factors(true, n):
    for seed in range(3):
        assert mml.compare(MODELS, **condensed(drawn(true, n, seed))).best == true


def test_standard_errors_match_the_spread_of_the_estimates():
    fits = [mml.fit(MODELS[2], **condensed(drawn(2, 3000, seed))) for seed in range(80)]
    for name in ("mean", "loadings", "sd"):
        spread = np.std([fit.params[name] for fit in fits], axis=0, ddof=1)
        ratio = np.mean([fit.stderr[name] for fit in fits], axis=0) / spread
        assert np.abs(np.log(ratio)).max() < 4 / np.sqrt(2 * len(fits))


@pytest.mark.parametrize("seed", range(8))
def test_rotation_is_fixed_whatever_the_units_and_order(seed):
    random = np.random.default_rng(seed)
    y, k = drawn(seed % 3, ROWS, seed), 1 + seed % 2
    units, order = 10.0 ** random.choice([-6, 0, 6], COLUMNS), random.permutation(COLUMNS)
    shift = 100 * random.normal(size=COLUMNS)
    fit, moved = (mml.fit(MODELS[k], rows) for rows in (y, random.permutation((y + shift) * units)[:, order]))
    ratios = fit.params["loadings"] / fit.params["sd"][:, None]
    strengths = np.sort((ratios**2).sum(0))[::-1]
    np.testing.assert_allclose(ratios.T @ ratios, np.diag(strengths), atol=1e-9)
    assert (ratios.sum(0) > 0).all()
    assert moved.length == pytest.approx(fit.length + ROWS * np.log(units).sum(), abs=1e-6)
    for part in ("params", "stderr"):
        for name in ("loadings", "sd"):
            expected = (getattr(fit, part)[name].T * units).T[order]
            np.testing.assert_allclose(getattr(moved, part)[name], expected, rtol=1e-5)


def test_a_weight_is_a_repeated_row():
    y = drawn(1, ROWS)
    weighted = mml.fit(MODELS[1], y, weights=2 * (np.arange(ROWS) < ROWS // 2))
    repeated = mml.fit(MODELS[1], np.repeat(y[: ROWS // 2], 2, axis=0))
    assert weighted.length == pytest.approx(repeated.length, abs=1e-8)


def test_maximum_likelihood_agrees_with_scikit_learn():
    decomposition = pytest.importorskip("sklearn.decomposition")
    y = drawn(2, 500)
    fit = mml.fit(MODELS[2], **condensed(y), method="ml")
    peer = decomposition.FactorAnalysis(2, tol=1e-11, max_iter=100_000, svd_method="lapack").fit(y)
    flips = np.sign((peer.components_ / np.sqrt(peer.noise_variance_)).sum(1))
    assert fit.log_likelihood == pytest.approx(len(y) * peer.score(y), abs=1e-6)
    np.testing.assert_allclose(fit.params["loadings"], peer.components_.T * flips, atol=1e-4)
    with jax.enable_x64():
        fisher = np.asarray(mml.fisher_information(fit.model, fit.params, n=len(y)))
    np.testing.assert_allclose(fisher @ fit.covariance, np.eye(len(fisher)), atol=1e-6)
    np.testing.assert_allclose(fit.scores(y), peer.transform(y) * flips, atol=1e-3)


def test_no_variance_vanishes_where_that_of_maximum_likelihood_does():
    # The best fit to these correlations gives the first column a negative variance.
    loadings = np.array([[1.05, 0], [0.6, 0.4], [0.6, -0.4], [0.5, 0.4], [0.5, -0.4]])
    correlation = np.where(np.eye(COLUMNS), 1, loadings @ loadings.T)
    white = np.linalg.qr(drawn(0, ROWS) - drawn(0, ROWS).mean(0))[0] * np.sqrt(ROWS)
    data = {"y": white @ np.linalg.cholesky(correlation).T, "weights": np.full(ROWS, 3)}
    likeliest, fit = mml.fit(MODELS[2], **data, method="ml"), mml.fit(MODELS[2], **data)
    assert likeliest.status == "boundary" and likeliest.params["sd"][0] < 0.01
    assert fit.status == "ok" and fit.params["sd"].min() > 0.1


def test_scores_densities_and_draws():
    y, new = drawn(2, ROWS), drawn(2, 7, seed=1)
    fit = mml.fit(MODELS[2], pd.DataFrame(y, columns=list("abcde")))
    mean, covariance = fit.params["mean"], covariance_of(fit.params)
    np.testing.assert_allclose(
        fit.scores(new), (new - mean) @ np.linalg.solve(covariance, fit.params["loadings"])
    )
    np.testing.assert_allclose(fit.log_prob(new), stats.multivariate_normal(mean, covariance).logpdf(new))
    turned = pd.DataFrame(new, columns=list("abcde")).iloc[:, ::-1]
    np.testing.assert_allclose(fit.scores(turned), fit.scores(new))
    np.testing.assert_allclose(fit.log_prob(turned), fit.log_prob(new))
    draws = mml.sample(mml.models.factor(2), fit.params, n=20_000)
    np.testing.assert_allclose(
        np.cov(draws.T), covariance, atol=4 * covariance.max() * np.sqrt(2 / len(draws))
    )
    with pytest.raises(mml.DataError, match=r"has the shape \(5,\). Put the observations on the first axis"):
        fit.scores(new[0])
    with pytest.raises(mml.DataError, match=r"NaN|missing"):
        fit.scores(new * np.nan)


def test_priors_of_ones_own():
    """With the mean and deviations all but known, one factor's integral is over the loadings alone."""
    y, tight = drawn(1, ROWS)[:12, :3], 1e-3
    own = {"mean": dist.Normal(0.2, tight), "loadings": dist.Normal(0, 1), "sd": dist.LogNormal(0, tight)}
    fit = mml.fit(mml.models.factor(1, **own), y)
    draws = np.random.default_rng(0).normal(size=(200_000, 3))
    strength = 1 + (draws**2).sum(1)
    gains = (((y - 0.2) @ draws.T) ** 2).sum(0) / strength / 2 - len(y) / 2 * np.log(strength)
    integral = np.log(len(draws)) - special.logsumexp(gains) - stats.norm.logpdf(y, 0.2).sum()
    assert 0 < fit.length - integral - lattice_term(9) - 4.5 * np.log(2 * np.pi * np.e) < 0.5
    np.testing.assert_allclose(fit.params["mean"], 0.2, atol=tight)
    np.testing.assert_allclose(fit.stderr["mean"], tight, rtol=0.01)


def test_a_prior_that_a_rotation_changes_is_refused():
    tilted = mml.Prior(lambda value: dist.Normal(0.5, 1).log_prob(value), normalised=True)
    with pytest.raises(mml.ModelError, match="every rotation"):
        mml.models.factor(1, d=3, loadings=tilted)


@pytest.mark.slow
def test_holzinger_swineford_has_three_factors(data_dir):
    table = pd.read_csv(data_dir / "real" / "holzinger_swineford.csv").loc[:, "x1":"x9"]
    comparison = mml.compare({k: mml.models.factor(k) for k in (2, 3, 4)}, table)
    assert comparison.best == 3
    assert {"mean[x1]", "loadings[x9,2]", "sd[x5]"} <= set(comparison.fits[3].to_frame()["parameter"])
    # The visual, verbal and speed tests: each is most like another of its own three.
    common = comparison.fits[3].params["loadings"]
    directions = common / np.linalg.norm(common, axis=1, keepdims=True)
    assert list((directions @ directions.T - np.eye(9)).argmax(1) // 3) == [0, 0, 0, 1, 1, 1, 2, 2, 2]


Y = drawn(1, ROWS)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (first(1, Y), "too few rows"),
        (first(3, Y), "too few rows"),
        ({"y": Y, "weights": np.full(ROWS, 1 / ROWS)}, "weights that sum"),
        ({"y": 0 * Y + Y[0]}, "rows are identical"),
        ({"y": np.c_[Y[:, 1:], np.full(ROWS, 0.1)]}, "column is constant"),
        ({"y": np.c_[Y[:, 1:], Y[:, 1:].sum(1)]}, "collinear"),
        (first(4, np.c_[Y[:, 1:], 3 * Y[:, 1]]), "collinear"),
        ({"y": Y[:, :4]}, "at most 1"),
        ({"y": Y[:, 0]}, "must be a table"),
    ],
)
def test_bad_data_are_refused_with_the_cause(data, cause):
    with pytest.raises((mml.DataError, mml.ModelError), match=cause):
        mml.fit(MODELS[2], **data)


@pytest.mark.parametrize("k", [-1, 1.5, True, "2", None])
def test_k_must_be_a_count(k):
    with pytest.raises(mml.ModelError, match="whole number"):
        mml.models.factor(k)
