"""The user's debugging modes do not reach inside a call, and are theirs again after it."""

from contextlib import contextmanager

import jax
import numpy as np
import numpyro.distributions as dist
import pytest

import mmljax as mml

X = np.random.default_rng(0).normal(size=(12, 2))
Y = X @ np.array([1.0, -2.0]) + np.random.default_rng(1).normal(size=12)
RIDGE = np.linalg.solve(X.T @ X + np.eye(2), X.T)


@contextmanager
def debugging():
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.debug_nans(True),
        jax.disable_jit(),
    ):
        yield
        assert jax.config.jax_numpy_rank_promotion == "raise" and jax.config.jax_disable_jit


def ridge():
    prior = {"b": dist.Normal(0.0, 1.0).expand([2])}
    return mml.Model.from_distributions(prior, lambda theta, x: dist.Normal(x @ theta["b"], 1.0))


def test_a_fit_and_its_results_give_the_closed_form():
    with jax.enable_x64(False), debugging():
        fit = mml.fit(ridge(), Y, X)
        assert fit.params["b"] == pytest.approx(RIDGE @ Y)
        assert fit.predict(X) == pytest.approx(X @ RIDGE @ Y)
        assert np.mean(fit.interval()["b"], axis=0) == pytest.approx(RIDGE @ Y, abs=1e-3)
        assert np.asarray(mml.fisher_information(fit.model, fit.params, X)) == pytest.approx(
            X.T @ X, rel=1e-5
        )


@pytest.mark.slow
def test_derivatives_that_are_taken_outside_a_call_give_the_closed_form():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        model = ridge()
        influence = jax.jit(jax.jacrev(lambda y: mml.solve(model, y, X).params["b"]))(Y)
        slope = jax.grad(lambda b: mml.message_length(model, {"b": b}, Y, X))(np.zeros(2))
    assert np.asarray(influence) == pytest.approx(RIDGE, abs=1e-6)
    assert np.asarray(slope) == pytest.approx(-X.T @ Y)


def test_scoring_by_itself_steps_to_the_least_squares():
    optimizer = mml.scoring()
    point = np.zeros(2)
    with debugging():
        step, _ = optimizer.update(-X.T @ Y, optimizer.init(point), point, value=1.0, curvature=X.T @ X)
    assert np.asarray(step) == pytest.approx(np.linalg.lstsq(X, Y)[0], rel=1e-2)
