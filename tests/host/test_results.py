"""Results are built from stated numbers here, so that every expected value is known."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy import stats as jstats
from scipy import stats

import mmljax as mml
from mmljax.core.binding import bind
from mmljax.core.dataset import Data
from mmljax.core.fisher.routes import Route
from mmljax.core.fitter import Estimates
from mmljax.core.observation import reading_of
from mmljax.core.settings import in_float64
from mmljax.core.status import Status
from mmljax.host.data.datasets import one_dataset
from mmljax.host.data.schema import Schema
from mmljax.host.results import Fits

Z = stats.norm.ppf(0.975)
NORMAL = mml.Model.from_distributions(
    {"mu": dist.Normal(0, 10), "sd": dist.Exponential()},
    lambda theta: dist.Normal(theta["mu"], theta["sd"]),
    name="<b>normal</b>",
)


def made(model, values, *, method="mml", route=Route.FAMILY, example_x=None, cost=0.0, **stated):
    values = np.array(values, float)
    count, p = len(values), model.layout.size
    each = {"length": 10.0, "detail": 7.0, "mml87": 10.0, "log_likelihood": -6.0, "error": 0.0, "mass": 1.0}
    each |= {"status": Status.OK, "region": False, "steps": 4}
    elements = {"values": values, "stderr": 0.1, "centre": values, "spread": 0.1, "undetermined": False}
    arrays = {name: np.array(np.broadcast_to(stated.get(name, v), count)) for name, v in each.items()}
    arrays |= {
        name: np.array(np.broadcast_to(stated.get(name, v), values.shape)) for name, v in elements.items()
    }
    with in_float64():
        bound = bind(model, Data(None, example_x, np.ones(3)))
    return Fits(
        bound=bound,
        method=method,
        estimates=Estimates(covariance=np.tile(np.eye(p), (count, 1, 1)), **arrays),
        route=route,
        observations=np.full(count, 3.0),
        accuracy_cost=np.full(count, cost),
        schema=Schema(reading_of(bound, example_x), x=example_x),
    )


def flat(params, log_likelihood=lambda theta, y: 0.0, log_prior=lambda theta: 0.0, **options):
    return mml.Model(log_prior, log_likelihood, params=params, **options)


def words(result):
    return " ".join(str(result).split())


@pytest.fixture
def fits():
    status = [Status.OK, Status.DIVERGED, Status.OK]
    return made(NORMAL, [[1, 2], [3, 4], [5, 6]], status=status, region=[False, False, True], cost=0.5)


def test_a_failed_fit_shows_nan_unless_its_last_point_is_asked_for(fits):
    np.testing.assert_array_equal(fits.params["sd"], [2, np.nan, 6])
    assert (list(fits.ok), list(fits.code)) == ([True, False, True], ["mml87", "none", "region"])
    assert list(fits.status) == ["ok", "diverged", "ok"]
    for name in ("length", "assertion", "detail", "mml87", "log_likelihood", "length_error", "covariance"):
        assert np.isnan(getattr(fits, name)[1]).all()
        assert np.isnan(getattr(fits[1], name)).all()
    failed = fits[1]
    assert np.isnan(
        [failed.stderr["mu"], *failed.interval()["mu"], failed.predict(), failed.log_prob(0)]
    ).all()
    assert (fits.partial(1).params, fits.partial(1).ok) == ({"mu": 3, "sd": 4}, False)


def test_a_fit_holds_plain_numbers_and_is_frozen(fits):
    fit = fits[0]
    found = fit.length, fit.assertion, fit.detail, fit.mml87, fit.ok, fit.status, fit.steps, fit.undetermined
    assert found == (10.5, 3.0, 7.5, 10.5, True, "ok", 4, ())
    assert list(map(type, found)) == [float, float, float, float, bool, str, int, tuple]
    assert type(fit.params["mu"]) is np.float64
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.length = 0
    with pytest.raises(ValueError, match="read-only"):
        fits.params["mu"][0] = 0


@pytest.mark.parametrize("index", [slice(None, None, -2), [2, 0], [], np.array([True, False, True])])
def test_indexing_follows_numpy(fits, index):
    np.testing.assert_array_equal(fits[index].params["mu"], np.array([1, np.nan, 5])[index])


def test_integers_and_iteration_give_single_fits(fits):
    assert fits[-1].params["mu"] == fits[np.int64(2)].params["mu"] == 5
    assert [fit.ok for fit in fits] == [True, False, True]
    with pytest.raises(IndexError):
        fits[3]
    with pytest.raises(TypeError, match=r"fits.params\[name\]"):
        fits["mu"]


def test_frames(fits):
    assert fits.to_frame().loc[2, ["code", "length", "sd", "stderr_sd"]].tolist() == ["region", 10.5, 6, 0.1]
    row = fits[0].to_frame().set_index("parameter").loc["mu"]
    assert row.to_dict() == pytest.approx(
        {"estimate": 1, "stderr": 0.1, "low": 1 - Z / 10, "high": 1 + Z / 10}
    )
    with pytest.raises(mml.ModelError, match="two columns named 'length'"):
        made(flat({"length": mml.real()}), [[1]]).to_frame()


def test_intervals_are_normal_on_each_spaces_line():
    found = made(NORMAL, [[1, 2]], centre=[1, np.log(2)], spread=[0.5, 3])[0].interval(0.9)
    assert found["mu"] == pytest.approx(stats.norm(1, 0.5).interval(0.9))
    assert found["sd"] == pytest.approx(stats.lognorm(3, scale=2).interval(0.9))
    with pytest.raises(ValueError, match="`level`"):
        made(NORMAL, [[1, 2]]).interval(95)


def test_intervals_stop_at_the_priors_walls_except_for_ml():
    walled = flat({"a": mml.real()}, log_prior=lambda theta: jstats.uniform.logpdf(theta["a"], 1, 2))
    edge = {"status": Status.BOUNDARY, "stderr": 0.5, "centre": -np.inf, "spread": np.nan}
    assert made(walled, [[1]], **edge)[0].interval()["a"] == pytest.approx((1, 1 + Z / 2))
    assert made(walled, [[1]], method="ml")[0].interval()["a"] == pytest.approx((1 - Z / 10, 1 + Z / 10))


CURVED = flat({"angle": mml.circle(), "unit": mml.sphere(2), "p": mml.simplex(2)})


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.floats(-3.14, 3.14), st.floats(-3.14, 3.14), st.floats(1e-3, 10), st.floats(0.01, 0.99))
def test_intervals_hold_the_estimate_and_stay_in_the_space(angle, centre, spread, p):
    values = [angle, np.cos(angle), np.sin(angle), p, 1 - p]
    fit = made(CURVED, [values], centre=[centre, *values[1:3], centre, -centre], spread=spread)[0]
    found = fit.interval()
    for name, least in ("unit", -1), ("p", 0):
        assert np.all(
            np.diff([[least] * 2, found[name][0], fit.params[name], found[name][1], [1, 1]], axis=0) >= 0
        )
    low, high = found["angle"]
    assert -np.pi < min(low, high) <= max(low, high) <= np.pi
    arc = high - low + 2 * np.pi * (high < low)
    assert (angle - low + 1e-12) % (2 * np.pi) <= arc + 2e-12
    assert arc >= min(2 * np.pi, 2 * Z * spread) - 1e-12


def test_log_prob_has_a_value_for_each_fit_and_row(fits):
    y = np.linspace(-3, 3, 5000)
    np.testing.assert_allclose(fits.log_prob(y), stats.norm.logpdf(y, [[1], [np.nan], [5]], [[2], [4], [6]]))
    with pytest.raises(mml.DataError, match="row 1"):
        fits.log_prob([0, np.nan])


def test_a_plain_function_predicts_by_quadrature():
    def weibull(theta, y, x):
        scale = jnp.exp(theta["b"] * x)
        return jnp.log(2 * y / scale**2) - (y / scale) ** 2

    fit, x = made(flat({"b": mml.real()}, weibull, support=mml.positive()), [[0.5]])[0], np.arange(3.0)
    truth = stats.weibull_min(2, scale=np.exp(x / 2))
    np.testing.assert_allclose(fit.predict(x), truth.mean(), rtol=1e-7)
    np.testing.assert_allclose(fit.log_prob([1, -1, 2], x), truth.logpdf([1, -1, 2]))


def test_an_angles_mean_is_circular():
    model = mml.Model.from_distributions({"mu": dist.VonMises(0, 1)}, lambda t: dist.VonMises(t["mu"], 1.0))
    np.testing.assert_allclose(made(model, [[3.0], [-0.5]]).predict(), [3, -0.5], rtol=1e-7)


def test_labels_have_no_mean_even_if_they_are_integers():
    model = mml.Model.from_distributions(
        {"p": dist.Dirichlet(np.ones(3))}, lambda t: dist.Categorical(t["p"])
    )
    fit = mml.fit(model, [0, 1, 2, 2, 2, 1])
    with pytest.warns(RuntimeWarning, match="use `probabilities`"):
        assert np.isnan(fit.predict())
    with pytest.raises(mml.ModelError, match="labels"):
        fit.predict_interval(of="mean")
    np.testing.assert_allclose(fit.probabilities(), [np.array([1.5, 2.5, 3.5]) / 7.5], atol=1e-5)


def test_dependent_data_have_one_density_and_a_mean_for_each_row():
    model = mml.Model.from_distributions(
        {"a": dist.Normal()},
        lambda t, x: dist.MultivariateNormal(t["a"] * x, np.eye(3) + 1),
        independent=False,
    )
    fit, x = made(model, [[2.0]])[0], np.arange(3.0)
    np.testing.assert_allclose(fit.predict(x), 2 * x)
    assert fit.log_prob([1, 0, 2], x) == pytest.approx(
        stats.multivariate_normal(2 * x, np.eye(3) + 1).logpdf([1, 0, 2])
    )


def test_new_covariates_are_matched_to_the_fitted_ones():
    model = mml.Model.from_distributions(
        {"b": dist.Normal().expand([2])}, lambda t, x: dist.Normal(x @ t["b"] + 100 * x["age"])
    )
    fitted = one_dataset(model, [1], pd.DataFrame({"age": [1], "dose": [0.5]})).example_x
    fit = made(model, [[1, 10]], example_x=fitted)[0]
    new = {"name": ["a", "b"], "dose": [1, 2], "age": [0.5, 3]}
    for x in new, pd.DataFrame(new), [[0.5, 1], [3, 2]]:
        np.testing.assert_allclose(fit.predict(x), [60.5, 323])
    with pytest.raises(mml.DataError, match="lacks 'dose'"):
        fit.predict(pd.DataFrame({"age": [1]}))
    with pytest.raises(mml.DataError, match="first axis"):
        fit.predict([0.5, 1])
    assert not jax.config.jax_enable_x64


def test_a_report_starts_with_its_verdict(fits):
    assert words(fits[0]).startswith("Converged (ok).")
    assert words(fits[1]).startswith("FAILED (diverged): the estimate diverged")
    assert "region code" in words(fits[2]).split("parameter estimate")[0]
    assert words(fits).startswith("2 of 3 fits converged. 1 FAILED")
    assert "diverged (1 dataset, first fits[1])" in words(fits)
    assert "not an estimate. parameter value mu 3.000" in words(fits.partial(1))
    assert words(fits[[1]]).startswith("0 of 1 fit converged")


def test_a_report_gives_the_length_in_parts_and_in_bits(fits):
    assert "assertion 3.000 4.328 detail 7.500 10.820 length 10.500 15.148" in words(fits[0])
    assert "constant" not in words(fits[0])
    assert "assertion" not in words(made(NORMAL, [[1, 2]], method="ml", length=np.nan)[0])


def test_a_report_shows_the_digits_that_the_error_resolves():
    assert "mu 1000000000.1235 0.001000" in words(made(NORMAL, [[1e9 + 0.12345, 2]], stderr=1e-3)[0])


def test_a_report_gives_every_caveat():
    model = flat({"b": mml.real(2)})
    batch = made(
        model, [[1, 2]], route=Route.OBSERVED, error=0.02, undetermined=[False, True], method="mml87"
    )
    assert batch[0].undetermined == batch.undetermined[0] == ("b[1]",)
    for result in batch, batch[0]:
        for caveat in "precision is left out", "up to a constant", "0.02 nits", "them): b[1].", "bare MML87":
            assert caveat in words(result)


def test_html_escapes_the_users_text(fits):
    for result in fits, fits[0]:
        assert "&lt;b&gt;normal" in result._repr_html_()
        assert "<b>" not in result._repr_html_()


def test_a_model_without_parameters():
    model = flat({}, lambda theta, y: jstats.norm.logpdf(y), support=mml.real())
    batch = made(model, [[], []], status=[Status.OK, Status.EMPTY])
    np.testing.assert_allclose(batch.log_prob([1.0]), [[stats.norm.logpdf(1)], [np.nan]])
    assert (batch[0].interval(), len(batch[0].to_frame())) == ({}, 0)
    assert "0 parameters" in words(batch[0])
    assert "0 parameters" in words(batch)
