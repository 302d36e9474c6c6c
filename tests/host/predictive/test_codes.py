"""Intervals of a model that brings its own code."""

import jax.numpy as jnp
import numpyro.distributions as dist
import pytest

import mmljax as mml


def test_a_code_with_no_covariance_predicts_from_the_posterior():
    def estimate(y, weights):
        return mml.Coded({"top": y.max() * (1 + 0.5 / weights.sum())}, assertion=1.0, detail=1.0)

    model = mml.Model(
        {"top": dist.LogUniform(0.01, 100)},
        lambda theta, y: jnp.where(y <= theta["top"], -jnp.log(theta["top"]), -jnp.inf),
        params={"top": mml.positive()},
        support=mml.positive(),
        code=mml.Code("edge", estimate),
    )
    # The posterior is Pareto's, so a new value passes any `u` above 1.9 with the chance (1.9 / u)⁴ / 5.
    exact = 0.025 * 1.9 * 5 / 4, 1.9 * 8**0.25
    assert mml.fit(model, [0.3, 1.9, 1.2, 0.7]).predict_interval() == pytest.approx(exact, rel=0.05)
