"""The negative binomial's information on its size, against sums over the counts and against its limits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats

from mmljax.core.fisher.overdispersion import WIDEST, size_information

INFORMATION = jax.jit(size_information)


def by_summation(mean, size):
    """The mean square of the score of `log size`, whose digamma functions are a cumulative sum."""
    law = stats.nbinom(size, size / (size + mean))
    y = np.arange(law.isf(1e-18) + 20)
    harmonic = np.concatenate([[0], np.cumsum(1 / (size + y[:-1]))])
    score = size * (harmonic - np.log1p(mean / size) + (mean - y) / (size + mean))
    return law.pmf(y) @ score**2


@settings(derandomize=True, deadline=None, database=None)
@given(st.floats(-4, 3.5), st.floats(-4, 3.5))
def test_it_is_the_mean_square_of_the_score(log10_odds, log10_size):
    size = 10**log10_size
    mean = min(10**log10_odds * size, 1e4)
    assert INFORMATION(np.log(mean / size), size) == pytest.approx(by_summation(mean, size), rel=1e-9, abs=0)


@pytest.mark.parametrize("size", [1e-9, 1e-3, 0.05, 0.6, 1.0, 4.0])
@pytest.mark.parametrize("log_odds", [12, WIDEST - 0.01, WIDEST + 0.01, 40, 300])
def test_counts_too_large_to_sum_agree_with_adaptive_quadrature(log_odds, size):
    q = special.expit(log_odds)

    def integrand(t):
        x = -np.expm1(-t)
        return np.exp(-size * t) * (-np.log(special.expit(-log_odds) + q * np.exp(-t)) / x - q)

    end = log_odds + 40
    near = integrate.quad(integrand, 0, end, points=[1, log_odds], epsabs=0, epsrel=1e-11)[0]
    expected = size**2 * near + size * integrand(end)
    assert INFORMATION(float(log_odds), size) == pytest.approx(expected, rel=1e-9, abs=0)


@pytest.mark.parametrize(("log_odds", "size"), [(-300, 1e-12), (-40, 3.0), (0, 1e15), (30, 1e100)])
def test_at_a_small_mean_or_a_large_size_it_is_the_first_term_of_its_series(log_odds, size):
    first = special.expit(log_odds) ** 2 * size / (1 + size) / 2
    assert INFORMATION(float(log_odds), size) == pytest.approx(first, rel=1e-9, abs=0)


def test_its_slopes_and_curvatures_are_those_of_the_sum():
    def found(logs):
        return size_information(logs[0] - logs[1], jnp.exp(logs[1]))

    slope = jax.jit(jax.grad(found))
    curvature = jax.jit(jax.hessian(found))
    step = 1e-4
    for logs in np.log([(3, 2), (0.2, 0.05), (300, 40), (500, 0.5)]):
        ahead, behind = logs + step * np.eye(2), logs - step * np.eye(2)
        rises = [
            by_summation(*np.exp(a)) - by_summation(*np.exp(b)) for a, b in zip(ahead, behind, strict=True)
        ]
        assert np.asarray(slope(logs)) == pytest.approx(np.array(rises) / (2 * step), rel=1e-5)
        turns = [slope(a) - slope(b) for a, b in zip(ahead, behind, strict=True)]
        assert np.asarray(curvature(logs)) == pytest.approx(np.array(turns) / (2 * step), rel=1e-5)


def test_each_row_may_have_its_own_size():
    means = np.array([0.5, 4, 90])
    sizes = np.array([[0.3], [25]])
    expected = np.vectorize(by_summation)(means, sizes)
    assert np.asarray(INFORMATION(np.log(means / sizes), sizes)) == pytest.approx(expected, rel=1e-9)
