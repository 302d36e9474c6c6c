import jax
import numpy as np
import pytest
from scipy import linalg
from statsmodels.tsa.arima_process import arma_acovf

from mmljax.core.series.arma import filtered, multiplied, stationary_filter


@jax.jit
def predictions(ar, ma, y):
    def advance(state, value):
        return filtered(state, ar, value), (state.mean, state.variance)

    return jax.lax.scan(advance, stationary_filter(ar, ma), y)[1]


@pytest.mark.parametrize(("p", "q"), [(0, 2), (3, 1), (2, 4)])
def test_the_filter_is_the_cholesky_factor_of_the_covariance(p, q):
    random = np.random.default_rng([p, q])
    for _ in range(20):
        ar, ma = (np.atleast_1d(np.poly(random.uniform(-0.95, 0.95, order)))[1:] for order in (p, q))
        y = random.normal(size=30)
        root = linalg.cholesky(linalg.toeplitz(arma_acovf([1, *ar], [1, *ma], 30)), lower=True)
        means, variances = predictions(-ar, ma, y)
        assert variances == pytest.approx(np.diag(root) ** 2, rel=1e-7)
        assert means == pytest.approx(y - np.diag(root) * np.linalg.solve(root, y), abs=1e-6)


def test_seasonal_polynomials_multiply():
    product = multiplied(np.array([0.5, -0.2, 0.1]), np.array([0.3, 0.4]), 2)
    assert product == pytest.approx(np.convolve([1, 0.5, -0.2, 0.1], [1, 0, 0.3, 0, 0.4])[1:])
