"""The tests of residuals, against SciPy, statsmodels and simulation."""

import numpy as np
import pytest
from scipy import special, stats
from statsmodels.tsa.stattools import acf

from mmljax.host.checks import statistics
from mmljax.host.checks.moments import Residuals
from mmljax.host.checks.ordering import is_arranged

INF = np.inf


def exact(values, weights=None):
    return Residuals.of(values, values, np.ones(len(values)) if weights is None else weights)


def every_test(residuals, fitted):
    return [
        statistics.centre(residuals),
        statistics.spread(residuals, 0),
        *statistics.shape(residuals),
        statistics.outliers(residuals, residuals.count),
        *statistics.against_fitted(residuals, fitted),
        *statistics.order(residuals),
    ]


@pytest.mark.parametrize(
    ("low", "high"), [(-INF, INF), (-INF, -0.3), (0.2, 1.1), (2, INF), (-12, -11), (45, INF)]
)
def test_the_moments_of_a_cell_are_those_of_a_truncated_normal(low, high):
    powers = Residuals.of(np.array([low]), np.array([high]), np.ones(1)).powers[:, 0]
    expected = [stats.truncnorm.moment(order, low, high) for order in (1, 2, 3, 4)]
    np.testing.assert_allclose(powers, expected, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("n", [20, 75, 2000])
def test_skewness_and_kurtosis_match_scipy(n):
    values = np.random.default_rng(n).gamma(30, size=n) / 5 - 6
    skew, tails = statistics.shape(exact(values))
    assert skew[1:3] == pytest.approx((stats.skew(values), stats.skewtest(values).pvalue))
    assert tails[1:3] == pytest.approx((stats.kurtosis(values), stats.kurtosistest(values).pvalue))


def test_the_spread_of_exact_values_is_a_chi_square_test():
    values = 1.3 * np.random.default_rng(0).normal(size=50)
    assert statistics.spread(exact(values), 1).p_value == pytest.approx(
        2 * stats.chi2.sf(50 * values.var(), 50)
    )
    shrunk = statistics.spread(exact(values / 3), 20)
    assert shrunk.p_value == pytest.approx(2 * stats.chi2.cdf(50 * values.var() / 9, 30))


def test_zeros_of_one_chance_get_the_binomial_test():
    test = statistics.zeros(np.arange(100) < 25, np.full(100, 0.1), np.ones(100))
    assert test[1:3] == pytest.approx((0.15, 2 * stats.binom.sf(24, 100, 0.1)))


def test_a_season_is_found_at_its_lag():
    values = np.random.default_rng(0).normal(size=312)
    values = values[12:] + values[:-12]
    first, longer, _ = statistics.order(exact(values))
    scores = stats.norm.ppf((stats.rankdata(values) - 0.5) / 300)
    assert not first.objects and longer.objects and longer.lag == 12
    assert longer.statistic == pytest.approx(acf(scores, nlags=12)[12])


def test_a_weight_counts_as_copies():
    random = np.random.default_rng(1)
    low = random.normal(size=12)
    weights = random.integers(1, 9, 12)
    merged = Residuals.of(low, low + 0.5, weights)
    copies = Residuals.of(low.repeat(weights), low.repeat(weights) + 0.5, np.ones(weights.sum()))
    first, second = ([statistics.spread(one, 1), *statistics.shape(one)] for one in (merged, copies))
    np.testing.assert_allclose([test[1:3] for test in first], [test[1:3] for test in second])


@pytest.mark.parametrize(("n", "mean"), [(5, None), (40, None), (200, None), (60, 0.3), (60, 8)])
def test_true_residuals_are_rarely_objected_to(n, mean):
    random = np.random.default_rng(n)
    objections = 0
    for _ in range(600):
        if mean is None:
            residuals = exact(random.normal(size=n))
        else:
            y = random.poisson(mean, n)
            below = np.where(y > 0, special.pdtr(np.maximum(y - 1, 0), mean), 0)
            residuals = Residuals.of(special.ndtri(below), special.ndtri(special.pdtr(y, mean)), np.ones(n))
        objections += any(test.objects for test in every_test(residuals, random.random(n)))
    assert objections / 600 < 1 / 50


def test_a_trivial_misfit_is_significant_but_not_objected_to():
    random = np.random.default_rng(0)
    values = 1.03 * random.gamma(400, size=200_000) / 20 - 20.6
    tests = {test.name: test for test in every_test(exact(values), random.random(len(values)))}
    assert tests["skew"].p_value < 1e-10 and tests["spread"].p_value < 1e-10
    assert not [name for name, test in tests.items() if test.objects]


def test_only_an_order_that_depends_on_y_is_set_aside():
    random = np.random.default_rng(0)
    y = random.normal(size=(120, 1))
    none = np.zeros((120, 0))
    group = np.repeat(np.arange(40.0), 3)[:, None]
    time = np.arange(120.0)[:, None]
    assert not is_arranged(y, none) and not is_arranged(y.cumsum(0), none) and not is_arranged(y, group)
    assert not is_arranged(time + y / 10, time)
    assert is_arranged(-np.sort(y, 0), random.normal(size=(120, 2)))
    assert is_arranged(np.sort(y.reshape(10, 12)).reshape(-1, 1), none)
    assert is_arranged(np.sort(y.reshape(40, 3) > 0).reshape(-1, 1) * 1.0, group)
    assert is_arranged(np.repeat([2.0, 0, 3, 1], 30)[:, None], none)
    assert is_arranged(np.sort(y, 0), np.hstack([np.sort(y, 0), y]))
