"""A fit by way of a padded twin is the model's own, and models of different widths share its programs."""

import copy

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import mmljax as mml
from mmljax.host.fitters import dense, pipeline
from mmljax.host.runtime.engine import Engine

RANDOM = np.random.default_rng(3)
X = pd.DataFrame(RANDOM.normal(size=(150, 3)) * [1, 20, 0.1] + [0, 100, 0], columns=list("abc"))
X["site"] = RANDOM.choice(list("uvw"), 150)
BINARY = (RANDOM.random(150) < 1 / (1 + np.exp(-X["a"]))).astype(int)
COUNTS = RANDOM.poisson(np.exp(1 + 0.3 * X["a"]))
REALS = 1 + X["a"] ** 2 + 0.05 * X["b"] + RANDOM.normal(size=150)
WIDE = RANDOM.normal(size=(150, 20))
models = mml.models


def first_passes(monkeypatch, *arguments, **keywords):
    """A fit, and the problem and the candidate of each first pass that it made."""
    passes = []
    first_pass = dense.first_pass

    def spy(engine, options, rows, start):
        first = first_pass(engine, options, rows, start)
        # A rehearsal only compiles.
        if type(engine) is Engine:
            passes.append((options.problem, first))
        return first

    with monkeypatch.context() as patch:
        patch.setattr(dense, "first_pass", spy)
        patch.setattr(pipeline, "first_pass", spy)
        return mml.fit(*arguments, **keywords), passes


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("model", "y", "x", "method"),
    [
        (models.logistic_regression(["b", "site", "a"]), BINARY, X, "mml"),
        slow(models.logistic_regression([]), BINARY, X, "mml"),
        slow(models.logistic_regression(["a"], intercept=False), BINARY, X, "map"),
        slow(models.poisson_regression([]), COUNTS, X, "mml"),
        slow(models.poisson_regression(["a", "site"]), COUNTS, X, "mml87"),
        slow(models.linear_regression([]), REALS, X, "mml"),
        slow(models.linear_regression(["c", "b"]), REALS, X, "mml"),
        slow(models.linear_regression(), REALS, WIDE, "mml"),
        slow(models.polynomial(0), REALS, X["a"], "mml"),
        slow(models.polynomial(1), REALS, X["b"], "mml"),
        slow(models.polynomial(3), REALS, X["b"], "mml"),
        slow(models.polynomial(2, domain=(0, 200)), REALS, X["b"], "mml"),
    ],
)
def test_the_twin_gives_the_models_own_fit_and_screen(monkeypatch, model, y, x, method):
    fit, [(problem, first)] = first_passes(monkeypatch, model, y, x, method=method)
    monkeypatch.setattr(pipeline, "MAX_ELEMENTS", 0)
    monkeypatch.setattr(pipeline, "_condensed_fit", lambda engine, options: None)
    exact, [(exact_problem, exact_first)] = first_passes(monkeypatch, model, y, x, method=method)
    assert problem.padded is not None and exact_problem.padded is None
    for name in ("length", "detail", "log_likelihood", "covariance"):
        np.testing.assert_allclose(getattr(fit, name), getattr(exact, name), rtol=1e-7, atol=1e-12)
    for name, value in exact.params.items():
        np.testing.assert_allclose(fit.params[name], value, rtol=1e-7)
    for name, value in exact.scales.items():
        np.testing.assert_allclose(fit.scales[name], value, rtol=1e-7, atol=1e-12)
    for seen, expected in zip(first.screen, exact_first.screen, strict=True):
        np.testing.assert_allclose(seen, expected, atol=1e-7)


@pytest.mark.slow
def test_a_dataset_in_doubt_is_in_the_same_doubt_for_the_model_itself(monkeypatch):
    """The curve is far steeper at the ends of this domain than the prior expects."""
    _, passes = first_passes(monkeypatch, models.polynomial(2, domain=(-5, 5)), REALS, X["a"])
    (problem, first), (exact_problem, exact_first) = passes
    assert problem.padded is not None and exact_problem.padded is None
    assert first.screen.conflict.all()
    np.testing.assert_allclose(np.array(first.screen), np.array(exact_first.screen), atol=1e-7)


def test_regressions_of_other_widths_compile_nothing_and_agree_with_statsmodels():
    mml.fit(models.logistic_regression(["b", "site", "a"]), BINARY, X, method="ml")
    compiled = []

    def listen(event, seconds, **_):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    choices = [[], ["c"], ["a", "b"]]
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        fits = [mml.fit(models.logistic_regression(names), BINARY, X, method="ml") for names in choices]
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled
    for names, fit in zip(choices, fits, strict=True):
        peer = sm.Logit(BINARY.to_numpy(), np.column_stack([np.ones(len(X)), X[names]])).fit(disp=False)
        np.testing.assert_allclose(
            np.append(fit.params["intercept"], fit.params["coefficients"]), peer.params, rtol=1e-6
        )
        np.testing.assert_allclose(fit.covariance, peer.cov_params(), rtol=1e-4)


@pytest.mark.slow
def test_a_dataset_that_the_twin_refuses_is_refused_by_name():
    with pytest.raises(mml.DataError, match="column 'twice' of `x` is constant, or collinear"):
        mml.fit(models.logistic_regression(["a", "twice"]), BINARY, X.assign(twice=2 * X["a"]))


def test_a_changed_model_has_no_twin():
    model = models.linear_regression().sized(REALS.to_numpy(), WIDE)
    assert model.padding is not None
    assert model.fix(sd=1).padding is None and copy.copy(model).padding is None
    model.log_prior = lambda theta: 0.0
    assert model.padding is None
    assert models.linear_regression().sized(REALS.to_numpy(), WIDE).log_prior is not model.log_prior
    assert models.linear_regression(sd=lambda sd: -sd).sized(REALS.to_numpy(), WIDE).padding is None
