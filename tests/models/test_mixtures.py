import itertools

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import optimize, special, stats

import mmljax as mml
from mmljax.core.length import constant_terms
from mmljax.core.mixture import fitter
from mmljax.host.runtime.shapes import LARGE_BATCH

SHAPE, RATE = 1.5, 0.2
POISSON = mml.Model.from_distributions({"rate": dist.Gamma(SHAPE, RATE)}, lambda t: dist.Poisson(t["rate"]))
TWO, THREE = mml.mixture(POISSON, 2), mml.mixture(POISSON, 3)
ROWS = 9


def evidence(y, k):
    """`I0`, summed exactly over every assignment of the rows."""
    members = np.array(list(itertools.product(range(k), repeat=len(y))))[..., None] == np.arange(k)
    n, total, log_gamma = members.sum(1), (members * y[:, None]).sum(1), special.gammaln
    each = log_gamma(n + 1) + log_gamma(SHAPE + total) - (SHAPE + total) * np.log(RATE + n)
    shared = k * (SHAPE * np.log(RATE) - log_gamma(SHAPE)) + log_gamma(k) - log_gamma(k + len(y))
    return log_gamma(y + 1).sum() - shared - special.logsumexp(each.sum(1))


def joint(weights, rates, y):
    return np.asarray(weights) * stats.poisson.pmf(y[:, None], rates)


@pytest.fixture(scope="module")
def overlapping():
    """Frequencies of 0..31, and their fit."""
    y = np.arange(32)
    counts = np.random.default_rng(0).multinomial(20_000, joint([0.7, 0.3], [4, 9], y).sum(1))
    return y, counts, mml.fit(TWO, y, weights=counts)


def test_the_estimate_is_snobs_fixed_point_and_the_length_is_its_formula(overlapping):
    y, counts, fit = overlapping
    weights, rates, n = fit.params["weights"], fit.params["rate"], counts.sum()
    both = joint(weights, rates, y)
    shares = counts[:, None] * both / both.sum(1, keepdims=True)
    sizes = shares.sum(0)
    np.testing.assert_allclose(weights, (sizes + 0.5) / (n + 1), rtol=1e-5)
    np.testing.assert_allclose(rates, (y @ shares + SHAPE - 0.5) / (sizes + RATE), rtol=1e-5)
    components = -stats.gamma.logpdf(rates, SHAPE, scale=1 / RATE) + np.log(sizes / rates) / 2
    rest = np.log(n / weights.prod()) / 2 - np.log(2) + constant_terms(3)
    log_likelihood = counts @ np.log(both.sum(1))
    assert fit.code == "mixture" and fit.log_likelihood == pytest.approx(log_likelihood)
    assert fit.length == pytest.approx(components.sum() + rest - log_likelihood, abs=1e-6)
    assert fit.detail == pytest.approx(1.5 - log_likelihood) and fit.mml87 == pytest.approx(fit.length)


def test_precisions_are_those_of_labelled_rows(overlapping):
    y, counts, fit = overlapping
    weights, rates = fit.params["weights"], fit.params["rate"]
    both = joint(weights, rates, y)
    sizes, edge = counts @ (both / both.sum(1, keepdims=True)), np.exp(0.5 - constant_terms(3) / 3)
    np.testing.assert_allclose(fit.precision["rate"], edge * np.sqrt(rates / sizes), rtol=1e-4)
    np.testing.assert_allclose(fit.precision["weights"], edge * np.sqrt(weights.prod() / sizes.sum()))


def test_standard_errors_allow_for_the_overlap(overlapping):
    y, counts, fit = overlapping
    at = np.array([fit.params["weights"][0], *fit.params["rate"]])

    def logs(t):
        return np.log(joint([t[0], 1 - t[0]], t[1:], y).sum(1))

    scores = optimize.approx_fprime(at, logs, 1e-7)
    expected = np.linalg.inv(counts.sum() * (scores.T * np.exp(logs(at))) @ scores)
    # Those of labelled rows would be under half as large. The fit's information is partly observed.
    np.testing.assert_allclose(fit.covariance, expected, rtol=0.1)
    np.testing.assert_allclose(fit.stderr["rate"] ** 2, np.diag(fit.covariance)[1:])


def test_predictions_are_the_mixtures(overlapping):
    y, _, fit = overlapping
    assert fit.predict() == pytest.approx(fit.params["weights"] @ fit.params["rate"])
    np.testing.assert_allclose(fit.log_prob(y), np.log(joint(*fit.params.values(), y).sum(1)))


def test_compare_chooses_the_number_and_one_copy_is_the_component(overlapping):
    y, counts, _ = overlapping
    models = {"plain": POISSON, 1: mml.mixture(POISSON, 1), 2: TWO}
    comparison = mml.compare(models, y, weights=counts)
    assert comparison.best == 2 and comparison.lengths[1] == pytest.approx(comparison.lengths["plain"])
    for field in ("params", "stderr"):
        one, plain = (getattr(comparison.fits[label], field)["rate"] for label in (1, "plain"))
        np.testing.assert_allclose(one, plain, rtol=1e-6)


@pytest.mark.parametrize("model", [TWO, THREE], ids=["two", "three"])
@pytest.mark.slow
def test_the_length_is_never_a_nit_below_the_evidence(model):
    random = np.random.default_rng(1)
    rates = np.where(random.random((40, ROWS)) < 0.5, 1, random.choice([1, 3, 10, 30], (40, 1)))
    ys = random.poisson(rates * random.choice([0.1, 1], (40, 1)))
    fits = mml.fit_many(model, ys)
    excess = fits.length - [evidence(y, model.k) for y in ys]
    assert fits.ok.all() and excess.min() > -1 and excess.max() < 2 * model.k
    assert set(fits.code) == {"mixture", "region"}


def test_a_dataset_gets_the_same_fit_alone_as_in_a_batch():
    ys = np.random.default_rng(2).poisson(np.resize([1, 8, 30], ROWS), (40, ROWS))
    fits = mml.fit_many(THREE, ys)
    for row in range(4):
        alone = mml.fit(THREE, ys[row])
        assert alone.length == pytest.approx(fits.length[row], abs=1e-6)
        np.testing.assert_allclose(alone.stderr["rate"], fits.stderr["rate"][row], rtol=1e-4)


@pytest.mark.slow
def test_a_large_batch_that_is_regrouped_between_stages_takes_the_same_iterations(monkeypatch):
    ys = np.random.default_rng(4).poisson(np.resize([3, 5], ROWS), (LARGE_BATCH + 1, ROWS))
    staged = mml.fit_many(THREE, ys)
    monkeypatch.setattr(fitter, "_has_stages", lambda runner: False)
    whole = mml.fit_many(THREE, ys)
    assert staged.ok.all() and whole.steps.max() > 2 * fitter.STAGE
    np.testing.assert_allclose(staged.length, whole.length, atol=1e-6)
    np.testing.assert_array_equal(staged.steps, whole.steps)


@pytest.mark.slow
def test_large_datasets_start_from_a_sample_and_end_on_all_their_rows():
    ys = np.random.default_rng(3).poisson(np.resize([2, 2, 9], 3000), (2, 3000))
    fits = mml.fit_many(TWO, ys)
    for y, fit in zip(ys, fits, strict=True):
        values, counts = np.unique(y, return_counts=True)
        assert fit.length == pytest.approx(mml.fit(TWO, values, weights=counts).length, abs=1e-5)


@pytest.mark.slow
def test_a_study_matches_components_to_the_truth_in_its_own_order():
    truth = {"weights": [0.6, 0.4], "rate": [20, 2]}
    frame = mml.simulate(TWO, truth=truth, n=ROWS, replicates=60).to_frame()
    assert frame["ok"].all()
    assert frame["rate[0]"].median() == pytest.approx(20, rel=0.1)
    assert frame["rate[1]"].median() == pytest.approx(2, rel=0.3)


def test_maximum_likelihood_stops_at_the_least_width_though_no_value_repeats():
    y = np.append(np.random.default_rng(1).normal(size=39), 9)
    fit = mml.fit(mml.mixture(mml.models.normal(), 2), y, method="ml")
    assert fit.status == "boundary" and fit.params["mean"] == pytest.approx([y[:-1].mean(), 9])
    assert fit.params["sd"] == pytest.approx([y[:-1].std(), np.diff(np.sort(y)).min() / 2], rel=0.01)


@jax.enable_x64()
def test_missing_cells_carry_no_information():
    y = np.random.default_rng(0).poisson(3.0, (60, 2)).astype(float)
    y[6:, 1] = np.nan
    model = mml.mixture(mml.models.independent({0: POISSON, 1: POISSON}), 1)
    theta = {"weights": np.ones(1), "0.rate": np.array([2.0]), "1.rate": np.array([4.0])}
    np.testing.assert_allclose(np.diag(mml.fisher_information(model, theta, y=y)), [60 / 2, 6 / 4], rtol=0.05)


def test_draws_have_the_mixtures_distribution():
    y = mml.sample(TWO, {"weights": [0.7, 0.3], "rate": [4, 9]}, n=20_000)
    expected = len(y) * joint([0.7, 0.3], [4, 9], np.arange(15)).sum(1)
    assert stats.chi2.sf(((np.bincount(y)[:15] - expected) ** 2 / expected).sum(), 15) > 0.01


@pytest.mark.parametrize("component", [mml.models.exponential(), mml.models.laplace().fix(loc=0)])
def test_the_default_prior_of_several_components_integrates_to_one(component):
    model, scales = mml.mixture(component, 2), {"centre": 3.0, "spread": 3.0, "several": 1.0}
    logs = np.linspace(-40, 40, 801) + np.log(3)
    with jax.enable_x64():
        grid = np.exp(np.stack(np.meshgrid(logs, logs), -1).reshape(-1, 2))
        density = jax.jit(jax.vmap(lambda s: model.log_prior_at({"weights": 0.5, "scale": s}, scales)))(grid)
    assert (np.exp(np.asarray(density)) * grid.prod(1)).sum() * 0.1**2 == pytest.approx(1, abs=2e-3)


def test_more_components_than_rows_are_refused():
    with pytest.raises(mml.DataError, match="fewer rows than the 2 components"):
        mml.fit(TWO, [3])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: mml.mixture(POISSON, 0), "whole number"),
        (lambda: mml.mixture(POISSON, 2.5), "whole number"),
        (lambda: mml.mixture(mml.models.normal, 2), "must be an mml.Model"),
        (lambda: mml.mixture(mml.models.gap(), 2), "own code"),
        (lambda: mml.mixture(mml.models.uniform(), 2), "no parameters"),
        (lambda: mml.mixture(POISSON, 1001), "past the limit"),
        (lambda: TWO.fix(rate=[1, 2]), "Fix the component"),
    ],
)
def test_mistakes_are_named(call, cause):
    with pytest.raises(mml.ModelError, match=cause):
        call()
