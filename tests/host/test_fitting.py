"""The options of `fit` and `fit_many`, and how they fail."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax.scipy import stats as jstats
from scipy import optimize, special, stats

import mmljax as mml
from tests import zoo

Y = np.random.default_rng(0).normal(3, 2, 20)


@pytest.fixture
def compilations():
    events = []

    def listen(name, *_, **__):
        if name.endswith("backend_compile_duration"):
            events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_a_second_fit_compiles_nothing_and_leaves_the_precision_alone(compilations):
    mml.fit(zoo.normal(), Y)
    compilations.clear()
    fit = mml.fit(zoo.normal(), Y[:17] + 1, seed=5)
    assert not compilations and not jax.config.jax_enable_x64
    assert fit.params["sd"] == pytest.approx(Y[:17].std(ddof=1), rel=1e-5)


@pytest.mark.slow
def test_a_large_batch_matches_the_closed_form_and_a_bad_dataset_harms_no_other():
    ys = np.random.default_rng(1).normal(size=(16_500, 20))
    ys[3, 5], ys[16_385] = np.nan, 1.5
    fits = mml.fit_many(zoo.normal(), ys)
    assert {i: fits.status[i] for i in np.flatnonzero(~fits.ok)} == {3: "missing_data", 16_385: "diverged"}
    expected = np.where(fits.ok, [ys.mean(1), ys.std(1, ddof=1)], np.nan)
    np.testing.assert_allclose([fits.params["mean"], fits.params["sd"]], expected, atol=1e-5)
    assert fits.length[-1] == pytest.approx(mml.fit(zoo.normal(), ys[-1]).length, abs=1e-9)


@pytest.mark.slow
def test_each_dataset_gets_what_fit_gives_it_at_any_chunk_size():
    random = np.random.default_rng(2)
    xs = random.normal(size=(23, 79, 4))
    ys = random.random((23, 79)) < special.expit(xs.sum(2))
    ys[7] = xs[7, :, 0] > 0
    model = zoo.logistic(4, 100)
    singly = [mml.fit(model, y, x) for y, x in zip(ys, xs, strict=True)]
    assert singly[7].code == "region"
    fits = mml.fit_many(model, ys, xs, chunk_size=5)
    assert list(fits.code) == [fit.code for fit in singly]
    np.testing.assert_allclose(fits.params["b"], [fit.params["b"] for fit in singly], atol=1e-5)
    np.testing.assert_allclose(fits.length, [fit.length for fit in singly], atol=1e-6)


@pytest.mark.slow
def test_six_hundred_lengths_need_few_compilations(compilations):
    random = np.random.default_rng(3)
    ys = [random.integers(0, 21, n) for n in random.permutation(600) + 1]
    fits = mml.fit_many(zoo.binomial(), ys)
    np.testing.assert_allclose(fits.params["p"], [(y.sum() + 1.5) / (20 * len(y) + 4) for y in ys], atol=1e-6)
    assert len(compilations) <= 5


def test_a_weight_is_the_row_repeated():
    weights = np.arange(20) % 3
    weighted, repeated = (
        mml.fit(zoo.normal(), Y, weights=weights),
        mml.fit(zoo.normal(), np.repeat(Y, weights)),
    )
    assert weighted.params == pytest.approx(repeated.params) and weighted.stderr == pytest.approx(
        repeated.stderr
    )
    assert weighted.length == pytest.approx(repeated.length, abs=1e-9)


def test_accuracy_adds_to_the_detail_alone():
    plain, rounded = mml.fit(zoo.normal(), Y), mml.fit(zoo.normal(), Y, accuracy=0.01)
    assert (rounded.assertion, rounded.detail) == pytest.approx(
        (plain.assertion, plain.detail + 20 * np.log(100))
    )


@pytest.mark.parametrize(("unit", "shift"), [(1e9, 0), (1e-9, 0), (1, 1e9)])
@pytest.mark.slow
def test_units_change_only_what_they_should(unit, shift):
    x = np.linspace(0, 4, 30)
    y = 2 * np.exp(-x) + 1 + np.random.default_rng(4).normal(0, 0.1, 30)

    def log_prior(theta):
        level = jstats.norm.logpdf(theta["floor"], shift, 10 * unit) + jstats.norm.logpdf(
            theta["height"], 0, 10 * unit
        )
        return level - theta["rate"] + jstats.expon.logpdf(theta["sd"], scale=unit)

    def length(values):
        floor, height, rate, sd = values
        jacobian = np.column_stack([np.ones(30), np.exp(-rate * x), -height * x * np.exp(-rate * x)]) / sd
        prior = stats.norm.logpdf([floor, height], 0, 10).sum() - rate - sd
        likelihood = stats.norm.logpdf(y, floor + height * np.exp(-rate * x), sd).sum()
        return zoo.formula(prior, likelihood, np.linalg.det(jacobian.T @ jacobian) * 60 / sd**2, 4)

    model = mml.Model(
        log_prior,
        lambda t, y, x: jstats.norm.logpdf(y, t["floor"] + t["height"] * jnp.exp(-t["rate"] * x), t["sd"]),
        params={"floor": mml.real(), "height": mml.real(), "rate": mml.positive(), "sd": mml.positive()},
        support=mml.real(),
    )
    fit = mml.fit(model, y * unit + shift, x)
    best = optimize.minimize(
        length, [1, 2, 1, 0.1], method="Nelder-Mead", options={"xatol": 1e-9, "fatol": 1e-12}
    )
    estimates = (np.array(list(fit.params.values())) - [shift, 0, 0, 0]) / [unit, unit, 1, unit]
    np.testing.assert_allclose(estimates, best.x, atol=1e-5)
    assert fit.length - 30 * np.log(unit) == pytest.approx(best.fun, abs=1e-4)


@pytest.mark.parametrize("optimizer", [optax.lbfgs(), optax.adam(0.05)], ids=["lbfgs", "adam"])
def test_any_optax_optimiser(optimizer):
    fit = mml.fit(zoo.normal(), Y, optimizer=optimizer, init={"mean": 0, "sd": 5})
    assert fit.params == pytest.approx({"mean": Y.mean(), "sd": Y.std(ddof=1)}, abs=1e-4)


def test_an_optimiser_that_fails_is_not_rescued():
    with pytest.raises(mml.FitError, match="max_steps"):
        mml.fit(zoo.poisson(), [3, 5], optimizer=optax.sgd(0.0), init={"rate": 50})


def test_running_out_of_steps_is_an_error_with_the_partial_fit():
    with pytest.raises(mml.FitError, match="max_steps") as caught:
        mml.fit(zoo.normal(), Y, init={"mean": 100, "sd": 1e3}, max_steps=2)
    assert (caught.value.fit.status, caught.value.fit.steps) == ("max_steps", 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "mle"}, "method"),
        ({"init": {"sd": -1}}, "not inside"),
        ({"init": {"sigma": 1}}, "unknown name"),
        ({"optimizer": "adam"}, "optax"),
        ({"max_steps": 0}, "max_steps"),
        ({"seed": 1.5}, "seed"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        mml.fit(zoo.normal(), Y, **options)


@pytest.mark.parametrize(
    ("log_likelihood", "support", "method", "message"),
    [
        (lambda t, y: -((y - t["a"]) ** 2) / 2, mml.real(), "mml", "2.5066"),
        (lambda t, y: jstats.uniform.logpdf(y, 0, t["a"]), mml.positive(), "mml87", "support moves"),
    ],
)
@pytest.mark.slow
def test_a_mistaken_model_is_an_error_even_in_a_batch(log_likelihood, support, method, message):
    model = mml.Model(lambda t: -t["a"], log_likelihood, params={"a": mml.positive()}, support=support)
    with pytest.raises(mml.ModelError, match=message):
        mml.fit_many(model, np.abs([Y, Y]), method=method, init={"a": 10.0})


@pytest.mark.slow
def test_a_dropped_constant_is_found_even_with_a_fisher_function():
    def model(constant):
        return mml.Model(
            lambda t: 0.0,
            lambda t, y: constant + y * jnp.log(t["p"]) + (1 - y) * jnp.log1p(-t["p"]),
            params={"p": mml.interval(0, 1)},
            support=mml.binary(),
            fisher=lambda t: 1 / (t["p"] * (1 - t["p"])),
        )

    assert mml.fit(model(0), [1, 0, 1, 1]).params["p"] == pytest.approx(0.7, abs=1e-5)
    with pytest.raises(mml.ModelError, match="integrate to 2"):
        mml.fit(model(np.log(2)), [1, 0, 1, 1])


@pytest.mark.slow
def test_the_monte_carlo_route_reports_its_error():
    model = mml.Model(
        zoo.poisson().log_prior,
        zoo.poisson().log_likelihood,
        params={"rate": mml.positive()},
        sample=lambda key, theta: jax.random.poisson(key, theta["rate"]),
    )
    y = [2, 0, 3, 1]
    exact, fit = mml.fit(zoo.poisson(), y), mml.fit(model, y)
    assert 0 < fit.length_error < 0.01 and abs(fit.length - exact.length) < 4 * fit.length_error
    assert fit.params["rate"] == pytest.approx(6.5 / 4.1, abs=0.01)
    assert mml.fit(model, y).length == fit.length != mml.fit(model, y, seed=1).length


def test_censored_weibull_survival(data_dir):
    table = pd.read_csv(data_dir / "real" / "gehan.csv").query("treat == '6-MP'")

    def log_likelihood(theta, y, x):
        z = theta["shape"] * jnp.log(y / theta["scale"])
        return x * (jnp.log(theta["shape"] / y) + z) - jnp.exp(z)

    params = {"shape": mml.positive(), "scale": mml.positive()}
    model = mml.Model(
        lambda t: -t["shape"] - t["scale"] / 30, log_likelihood, params=params, fisher="observed"
    )
    fit = mml.fit(model, table["time"], table["cens"], method="ml")
    data = stats.CensoredData.right_censored(table["time"], table["cens"] == 0)
    shape, _, scale = stats.weibull_min.fit(data, floc=0)
    assert fit.params == pytest.approx({"shape": shape, "scale": scale}, rel=1e-4)
    assert np.isnan(fit.length)
