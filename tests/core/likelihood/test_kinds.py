"""A new kind of likelihood is one class, which the rest of the library serves without knowing it."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from scipy import stats

import mmljax as mml
from mmljax.core.fisher.information import Route
from mmljax.core.likelihood.kinds import IndependentRows, Joint
from mmljax.core.spaces.layout import Layout

PARAMS = {"scale": mml.positive()}
RATE = 0.25


class Rayleigh(IndependentRows):
    def log_prob(self, theta, y, x):
        return jnp.log(y / theta["scale"] ** 2) - (y / theta["scale"]) ** 2 / 2

    def support_at(self, x):
        return mml.positive()


class RandomWalk(Joint):
    has_sampler = True
    declared_route = Route.FUNCTION

    def log_prob(self, theta, y, x):
        return norm.logpdf(jnp.diff(y, prepend=0), scale=theta["scale"]).sum()

    def draw(self, key, theta, x, n):
        return theta["scale"] * jax.random.normal(key, (n,)).cumsum()

    def given_fisher(self, theta, x, n):
        return jnp.full((1, 1), 2 * n / theta["scale"] ** 2)


def model_of(kind):
    return mml.Model({"scale": dist.Exponential(RATE)}, kind(Layout(PARAMS)), params=PARAMS)


def mml87_scale(power, squares):
    """Where `power log s + squares / 2s² + RATE s - log s` is least. The last term is `½ log F`."""
    return np.roots([RATE, power - 1, 0, -squares]).real.max()


def test_a_kind_of_independent_rows_is_sampled_fitted_and_predicted():
    model = model_of(Rayleigh)
    y = mml.sample(model, {"scale": 2.0}, n=500)
    assert stats.kstest(y, stats.rayleigh(scale=2).cdf).pvalue > 0.01
    fit = mml.fit(model, y)
    scale = mml87_scale(2 * len(y), y @ y)
    assert fit.ok and fit.params["scale"] == pytest.approx(scale, rel=1e-5)
    assert fit.predict() == pytest.approx(stats.rayleigh.mean(scale=scale), rel=1e-5)
    np.testing.assert_allclose(fit.log_prob(y[:3]), stats.rayleigh.logpdf(y[:3], scale=scale), rtol=1e-4)


def test_a_joint_kind_is_sampled_fitted_and_predicted():
    model = model_of(RandomWalk)
    y = mml.sample(model, {"scale": 2.0}, n=300)
    steps = np.diff(y, prepend=0)
    assert stats.kstest(steps, stats.norm(scale=2).cdf).pvalue > 0.01
    fit = mml.fit(model, y)
    scale = mml87_scale(len(y), steps @ steps)
    assert fit.ok and fit.params["scale"] == pytest.approx(scale, rel=1e-5)
    assert fit.log_prob(y) == pytest.approx(stats.norm.logpdf(steps, scale=scale).sum())


def test_the_route_and_the_support_are_found_once_for_each_form_of_data():
    calls = []

    def distribution(theta, x):
        calls.append(x.shape)
        return dist.Gompertz(theta["scale"] * jnp.exp(x.sum()), 2.0)

    likelihood = mml.Model.from_distributions({"scale": dist.Exponential(RATE)}, distribution).likelihood
    assert likelihood.route(np.zeros((5, 2))) is Route.QUADRATURE
    calls.clear()
    assert likelihood.route(np.ones((70, 2))) is Route.QUADRATURE
    assert str(likelihood.support_at(np.ones(2))) == str(mml.positive())
    assert not calls
    likelihood.route(np.zeros((5, 3)))
    assert set(calls) == {(3,)}
