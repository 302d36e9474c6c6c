"""A linear model's residuals, intervals and contrasts are those of least squares."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm

import mmljax as mml

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(7, 2))
Y = 1e4 + X @ [1, 2] + RANDOM.normal(size=7)
NEW = np.array([[0.0, 0.0], [8.0, -9.0]])
EXACT = sm.OLS(Y, sm.add_constant(X)).fit()


@pytest.fixture(scope="module", params=["mml", pytest.param("ml", marks=pytest.mark.slow)])
def fit(request):
    return mml.fit(mml.models.linear_regression(), Y, X, method=request.param)


def assert_ends(found, exact, tolerance):
    exact = np.transpose(exact)
    assert np.abs((found - exact) / (exact[1] - exact[0])).max() < tolerance


@pytest.mark.parametrize("of", ["observation", "mean"])
@pytest.mark.parametrize("level", [0.5, 0.95, 0.999])
def test_intervals_are_students(fit, of, level):
    for x in (NEW, None):
        exact = EXACT.get_prediction(sm.add_constant(X if x is None else x, has_constant="add"))
        ends = exact.conf_int(obs=of == "observation", alpha=1 - level)
        assert_ends(fit.predict_interval(x, level=level, of=of), ends, 1e-4)


def test_residuals_are_standardised(fit):
    np.testing.assert_allclose(fit.residuals(), (Y - fit.predict()) / fit.params["sd"], atol=1e-9)


def test_functions_of_a_parameter_of_a_contrast_and_of_nothing(fit):
    def function(theta):
        difference = theta["coefficients"][0] - theta["coefficients"][1]
        return {
            "odds": jnp.exp(-theta["coefficients"]),
            "of": {"contrast": difference, "exp": jnp.exp(difference)},
            "one": 1,
        }

    derived = fit.derive(function)
    ends = derived.interval(0.9)
    np.testing.assert_allclose(ends["odds"], np.exp(-np.array(fit.interval(0.9)["coefficients"][::-1])))
    np.testing.assert_allclose(derived.stderr["odds"], derived.estimate["odds"] * fit.stderr["coefficients"])
    assert_ends(ends["of"]["contrast"], EXACT.t_test([0, 1, -1]).conf_int(0.1)[0], 1e-3)
    np.testing.assert_allclose(ends["of"]["exp"], np.exp(ends["of"]["contrast"]), rtol=1e-6)
    assert ends["one"] == (1, 1) and derived.stderr["one"] == 0
    assert list(derived.to_frame(0.9)["name"]) == ["odds[0]", "odds[1]", "of.contrast", "of.exp", "one"]


def test_a_pickle_gives_the_same_interval(fit):
    ends = fit.predict_interval(NEW)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fit)).predict_interval(NEW), ends)


def test_what_cannot_be_answered_is_refused(fit):
    with pytest.raises(ValueError, match="`of` must be"):
        fit.predict_interval(of="median")
    with pytest.raises(ValueError, match="`level` must be"):
        fit.predict_interval(level=95)
    with pytest.raises(mml.ModelError, match="continuous or unbounded"):
        fit.probabilities()
    with pytest.raises(TypeError, match="takes a function"):
        fit.derive("sd")
    with pytest.raises(mml.ModelError, match="must return numbers"):
        fit.derive(lambda theta: "sd")
