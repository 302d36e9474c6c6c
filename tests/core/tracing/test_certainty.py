import jax
import numpy as np
import pytest
import scipy.stats as exact
from jax.scipy import stats

import mmljax as mml


def test_a_probability_that_rounds_to_zero_or_one_is_no_fault():
    x, y = np.array([-60, -30, -1, 0.5, 2, 12, 60]), np.array([0, 0, 1, 0, 1, 1, 1])
    model = mml.Model(
        lambda theta: 0.0,
        lambda theta, y, x: stats.bernoulli.logpmf(y, stats.norm.cdf(theta["b"] * x)),
        params={"b": mml.real()},
        support=mml.binary(),
    )

    def length(b):
        weights = np.exp(2 * exact.norm.logpdf(b * x) - exact.norm.logcdf(b * x) - exact.norm.logsf(b * x))
        return np.log(np.e * weights @ x**2 / 12) / 2 - exact.norm.logcdf((2 * y - 1) * b * x).sum()

    value, slope = jax.jit(jax.value_and_grad(lambda b: mml.message_length(model, {"b": b}, y, x)))(1.0)
    assert value == pytest.approx(length(1), abs=1e-9)
    assert slope == pytest.approx((length(1 + 1e-5) - length(1 - 1e-5)) / 2e-5, abs=1e-7)
