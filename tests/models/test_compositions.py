"""The Dirichlet distribution, against SciPy and the beta."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

import mmljax as mml
from mmljax.models.compositions import Dirichlet

MODEL = mml.models.dirichlet()
SHARES = np.random.default_rng(0).dirichlet([0.5, 2, 30], 40)
DENSITY = jax.jit(lambda alpha, y: Dirichlet(alpha).log_prob(y))


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(0.05, 1e4), min_size=3, max_size=3))
def test_the_density_is_scipys(alpha):
    with jax.enable_x64():
        found = np.asarray(DENSITY(np.array(alpha), SHARES))
    assert found == pytest.approx(stats.dirichlet.logpdf(SHARES.T, alpha), rel=1e-10, abs=1e-9)


def test_a_share_of_zero_has_the_limit_of_the_density():
    with jax.enable_x64():
        found = [float(DENSITY(np.array([a, 2, 3.0]), np.array([0, 0.3, 0.7]))) for a in (0.5, 1, 2)]
    assert found == pytest.approx([np.inf, stats.dirichlet.logpdf([0, 0.3, 0.7], [1, 2, 3]), -np.inf])


def test_a_fit_minimises_the_formula_and_names_its_columns():
    def length(logs):
        alpha = np.exp(logs)
        fisher = len(SHARES) * (np.diag(special.polygamma(1, alpha)) - special.polygamma(1, alpha.sum()))
        variance = alpha + np.pi**2 / 6 - 1
        prior = stats.t.logpdf(np.log(variance**0.5 / alpha), 2, scale=2) + np.log(1 / alpha - 0.5 / variance)
        rounding = 1.5 * (1 + np.log(0.078543281))
        cost = -prior.sum() - stats.dirichlet.logpdf(SHARES.T, alpha).sum()
        return cost + np.linalg.slogdet(fisher)[1] / 2 + rounding

    best = optimize.minimize(length, np.zeros(3))
    fit = mml.fit(MODEL, pd.DataFrame(SHARES, columns=["sand", "silt", "clay"]))
    assert fit.params["alpha"] == pytest.approx(np.exp(best.x), rel=1e-4)
    assert fit.length == pytest.approx(best.fun, abs=1e-6)
    assert fit.labels["alpha"] == ["sand", "silt", "clay"]


@pytest.mark.parametrize(
    ("y", "cause"),
    [
        (100 * SHARES, "sum to 100,.*divide each by its sum"),
        (0.999 * SHARES, "sum to 0.999,"),
        (np.vstack([SHARES[1:], [0, 0.5, 0.5]]), "a share of zero"),
        (np.tile(SHARES[0], (40, 1)), "all the same"),
        (SHARES[:, 0], "use beta"),
    ],
)
def test_bad_data_are_refused_by_name(y, cause):
    with pytest.raises(mml.DataError, match=cause):
        mml.fit(MODEL, y)


@pytest.mark.slow
def test_compositions_cluster():
    random = np.random.default_rng(0)
    alphas = np.array([[2.0, 5, 9], [12, 3, 1]])
    found = mml.cluster(MODEL, np.vstack([random.dirichlet(alpha, 200) for alpha in alphas]))
    assert np.array([one["alpha"] for one in found.components]) == pytest.approx(alphas, rel=0.25)
