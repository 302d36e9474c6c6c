"""The traceable calls, by transformation."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax.scipy import stats
from scipy import stats as reference

import mmljax as mml

Y = np.array([0.3, 1.9, -0.4, 2.2, 1.1])
NORMAL = mml.Model(
    lambda theta: -jnp.log(theta["sd"]),
    lambda theta, y: stats.norm.logpdf(y, theta["mean"], theta["sd"]),
    params={"sd": mml.positive(), "mean": mml.real()},
    support=mml.real(),
)
COIN = mml.Model(
    lambda theta: 0.0,
    lambda theta, y: jnp.log(jnp.where(y == 1, theta["p"], 0.5)),
    params={"p": mml.interval(0, 1)},
    support=mml.binary(),
)


def normal_length(mean, sd):
    assertion = np.log(sd) + np.log(2 * len(Y) ** 2 / sd**4) / 2 + np.log(0.080187537)
    return assertion - reference.norm.logpdf(Y, mean, sd).sum() + 1


def test_the_matrix_is_in_the_order_of_params():
    theta = {"mean": 1, "sd": 2}
    np.testing.assert_allclose(mml.fisher_information(NORMAL, theta), np.diag([0.5, 0.25]), atol=1e-8)
    np.testing.assert_allclose(mml.fisher_information(NORMAL, theta, n=4e9), np.diag([2e9, 1e9]), atol=10)


@pytest.mark.parametrize("y", [Y, list(Y), pd.Series(Y), Y[:, None]])
def test_the_length(y):
    assert mml.message_length(NORMAL, {"mean": 1, "sd": 2}, y) == pytest.approx(normal_length(1, 2), abs=1e-8)


def test_jit_vmap_and_grad():
    def length(sd, y):
        return mml.message_length(NORMAL, {"mean": Y.mean(), "sd": sd}, y)

    sds = np.array([0.5, Y.std(ddof=1), 40])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(length), (0, None)))(sds, Y)
    np.testing.assert_allclose(values, [normal_length(Y.mean(), sd) for sd in sds], atol=1e-8)
    np.testing.assert_allclose(slopes, 4 / sds - 5 * Y.var() / sds**3, atol=1e-8)


@pytest.mark.parametrize("shape", [0.5, 30.0])
def test_float32(shape):
    with jax.enable_x64(False):
        matrix = mml.fisher_information(WEIBULL, {"scale": 3.0, "shape": shape})
        length = mml.message_length(NORMAL, {"mean": 1, "sd": 2}, Y)
    assert matrix.dtype == length.dtype == np.float32
    assert np.linalg.det(matrix) == pytest.approx(np.pi**2 / 54, rel=1e-4)
    assert length == pytest.approx(normal_length(1, 2), rel=1e-5)


WEIBULL = mml.Model.from_distributions(
    {"scale": dist.Exponential(), "shape": dist.Exponential()}, lambda t: dist.Weibull(t["scale"], t["shape"])
)


def test_no_parameters():
    model = mml.Model(lambda theta: 0.0, lambda theta, y: stats.norm.logpdf(y), params={}, support=mml.real())
    assert mml.fisher_information(model, {}).shape == (0, 0)
    assert mml.message_length(model, {}, Y) == pytest.approx(-reference.norm.logpdf(Y).sum())


def test_an_ill_conditioned_model_keeps_its_digits():
    model = mml.Model(
        lambda theta: 0.0,
        lambda theta, y, x: stats.norm.logpdf(y, x @ theta["b"]),
        params={"b": mml.real(3)},
        support=mml.real(),
    )

    def length(x):
        return mml.message_length(model, {"b": np.zeros(3)}, Y, x)

    # Moving the origin of a polynomial does not change the determinant, but takes its condition past 1e16.
    steps = np.arange(5.0)
    assert length(np.vander(steps + 3e4, 3)) == pytest.approx(float(length(np.vander(steps, 3))), abs=1e-5)
    assert length(np.stack([steps, steps / 3, steps**2], 1)) == -np.inf


def test_a_fault_is_an_error_or_else_nan():
    with pytest.raises(mml.ModelError, match=r"does not integrate to 1.*0\.75"):
        mml.fisher_information(COIN, {"p": 0.25})
    with pytest.raises(mml.ModelError, match="does not integrate to 1"):
        mml.message_length(COIN, {"p": 0.25}, [0, 1])
    traced = jax.vmap(jax.value_and_grad(lambda p: mml.message_length(COIN, {"p": p}, [0, 1])))
    np.testing.assert_array_equal(np.isnan(traced(np.array([0.25, 0.5]))), [[True, False]] * 2)


def test_bad_arguments():
    with pytest.raises(mml.ModelError, match="not inside"):
        mml.fisher_information(NORMAL, {"mean": 0, "sd": -1})
    with pytest.raises(mml.ModelError, match="lacks 'sd'"):
        mml.message_length(NORMAL, {"mean": 0}, Y)
    with pytest.raises(mml.DataError, match="positive"):
        mml.fisher_information(NORMAL, {"mean": 0, "sd": 1}, n=0)
    with pytest.raises(mml.DataError, match="5 rows"):
        mml.fisher_information(NORMAL, {"mean": 0, "sd": 1}, n=3, y=Y)


@pytest.mark.parametrize("level", [2, -3])
def test_an_index_out_of_range_is_refused_or_nan(level):
    model = mml.Model.from_distributions(
        {"means": dist.Normal(0, 1).expand([2])}, lambda theta, x: dist.Normal(theta["means"][x], 1)
    )
    theta, x = {"means": np.zeros(2)}, np.array([0, 1, 1, 0, level])
    assert mml.fisher_information(model, theta, x % 2).trace() == pytest.approx(5)
    for call in (
        lambda x: mml.message_length(model, theta, Y, x),
        lambda x: mml.fisher_information(model, theta, x),
    ):
        with pytest.raises(mml.DataError, match="out of range"):
            call(x)
        assert np.isnan(jax.jit(call)(x)).all()
