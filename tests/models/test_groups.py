"""Neyman-Scott, against its closed forms."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import mmljax as mml

MODEL = mml.models.neyman_scott(repeats=3)
# More groups than one block holds, and than a stored covariance allows.
N, J = 2101, 3
RANDOM = np.random.default_rng(0)
Y = 10 * RANDOM.normal(size=(N, 1)) + 2 * RANDOM.normal(size=(N, J))


def squares(y):
    return J * (y - y[:, :1]).var(1).sum()


def formula(y, sd, width):
    """Wallace's constant for N + 1 parameters, the two flat priors, and `det F = 2NJ J^N / σ^(2N+2)`."""
    constant = -(N + 1) / 2 * np.log(2 * np.pi) + np.log((N + 1) * np.pi) / 2 - np.euler_gamma
    log_det = np.log(2 * N * J) + N * np.log(J) - (2 * N + 2) * np.log(sd)
    cost = N * np.log(width) + np.log(2 * np.log(1e15) * sd)
    return constant + cost + log_det / 2 - stats.norm.logpdf(y, y.mean(1, keepdims=True), sd).sum()


def test_the_estimate_its_length_and_its_errors():
    fit, sd = mml.compare({"groups": MODEL}, Y).fits["groups"], np.sqrt(squares(Y) / (N * (J - 1)))
    assert list(fit.params) == ["means", "sd"] and fit.params["sd"] == pytest.approx(sd, rel=1e-8)
    assert fit.params["means"] == pytest.approx(Y.mean(1), abs=1e-8)
    assert fit.code == "mml87" and fit.length == pytest.approx(formula(Y, sd, 20 * Y.std()), abs=1e-6)
    variances = sd**2 * np.append(np.full(N, 1 / J), 1 / (2 * N * J))
    np.testing.assert_allclose(fit.covariance, np.diag(variances), rtol=1e-7, atol=1e-12)
    assert fit.stderr["means"] == pytest.approx(np.sqrt(variances[:-1]))
    # The real spread of the root of a mean square.
    assert fit.stderr["sd"] == pytest.approx(sd / np.sqrt(2 * N * (J - 1)), rel=1e-4)
    assert "prior of means  flat on" in str(fit) and "\nsd " in str(fit)

    # I0 is a gamma integral, once the means have been integrated out.
    half = N * (J - 1) / 2
    evidence = N * np.log(20 * Y.std() * J**0.5) + np.log(4 * np.log(1e15)) - special.gammaln(half)
    assert 0 < fit.length - evidence - half * np.log(np.pi * squares(Y)) < 5


def test_the_interval_of_sd_counts_only_the_degrees_of_freedom_within_groups():
    fit = mml.fit(MODEL, Y)
    exact = np.sqrt(squares(Y) / stats.chi2.ppf([0.975, 0.025], N * (J - 1)))
    # By F⁻¹ alone, each end would be out by 0.4%.
    assert fit.interval()["sd"] == pytest.approx(exact, rel=5e-4)
    means = stats.norm.interval(0.95, Y.mean(1), fit.params["sd"] / np.sqrt(J))
    np.testing.assert_allclose(fit.interval()["means"], means, atol=1e-7)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.sampled_from([1e-9, 1.0, 1e9]), st.floats(-1e9, 1e9), st.floats(0, 1e9))
def test_units_and_a_distant_group_change_only_what_they_should(unit, shift, outlier):
    y = unit * (Y + shift + outlier * (np.arange(N) == 0)[:, None])
    fit = mml.fit(MODEL, y)
    assert fit.code == "mml87"
    assert fit.params["sd"] ** 2 == pytest.approx(squares(y) / (N * (J - 1)), rel=1e-6, abs=0)
    assert fit.params["means"] == pytest.approx(y.mean(1), rel=0, abs=1e-5 * unit)


def test_predictions_are_those_of_each_group():
    fit = mml.fit(MODEL, Y)
    means = np.repeat(fit.params["means"][:, None], J, 1)
    assert fit.predict() == pytest.approx(means)
    assert fit.log_prob(Y + 1) == pytest.approx(stats.norm.logpdf(Y + 1, means, fit.params["sd"]).sum(1))
    with pytest.raises(mml.DataError, match="2,101 rows, but the data have 5"):
        fit.log_prob(Y[:5])


def test_the_dense_matrix_has_the_published_determinant():
    with jax.enable_x64():
        matrix = mml.fisher_information(MODEL, {"means": 0, "sd": 1.7}, n=4)
    assert np.linalg.det(matrix) == pytest.approx(2 * 4 * J * J**4 / 1.7**10)


@pytest.mark.parametrize(
    ("y", "options", "cause"),
    [
        (Y[:3, :1], {}, "one measurement"),
        (Y[:, [0, 0, 0]], {}, "repeats within every group are identical"),
        (Y[..., None], {}, "groups, repeats"),
        (Y, {"weights": np.ones(N)}, "parameters of its own"),
    ],
)
def test_bad_input_is_named(y, options, cause):
    with pytest.raises(mml.DataError, match=cause):
        mml.compare({"groups": MODEL}, y, **options)
