"""A formula's model in each of the library's calls. Most share the programs of one linear regression."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import mmljax as mml
from mmljax.models import regression

N = 120
random = np.random.default_rng(1)
TABLE = pd.DataFrame({"x": random.normal(size=N), "z": random.uniform(1, 3, N), "k": np.arange(N) % 4})
TABLE["g"] = random.choice(["a", "b", "c"], N)
TABLE["y"] = 8 + TABLE["x"] * (1 + (TABLE["g"] == "b")) + random.normal(size=N)
TABLE["count"] = random.binomial(6, 0.5, N)
TABLE["seen"] = random.random(N) < 0.7
NEW = pd.DataFrame({"x": [0.5, -1.0], "z": [2.0, 1.5], "g": ["c", "b"], "y": [8.0, 5.0]})
FORMULA = "y ~ scale(x) * g + np.log(z)"


@pytest.fixture(scope="module")
def fit():
    return mml.fit(regression(FORMULA), TABLE)


def test_predictions_agree_with_statsmodels(fit):
    peer = smf.ols(FORMULA, TABLE).fit().get_prediction(NEW)
    means = fit.predict(NEW.drop(columns="y"))
    assert (np.abs(means - peer.predicted_mean) < 0.1 * peer.se_mean).all()
    np.testing.assert_allclose(fit.log_prob(NEW), stats.norm.logpdf(NEW["y"], means, fit.params["sd"]))
    np.testing.assert_allclose(fit.log_prob(NEW["y"], NEW), fit.log_prob(NEW))
    assert FORMULA in fit.model.name


def test_a_fit_and_its_model_remember_the_table(fit):
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fit)).predict(NEW), fit.predict(NEW))
    drawn = mml.sample(fit.model, fit.params | {"sd": 1e-9}, x=NEW)
    np.testing.assert_allclose(drawn, fit.predict(NEW))


def test_weights_may_name_a_column():
    weighted = mml.fit(regression(FORMULA), TABLE.assign(w=np.arange(N) % 3), weights="w")
    repeated = mml.fit(regression(FORMULA), TABLE.iloc[np.repeat(range(N), np.arange(N) % 3)])
    assert weighted.length == pytest.approx(repeated.length)
    np.testing.assert_allclose(weighted.params["coefficients"], repeated.params["coefficients"], rtol=1e-5)


def test_compare_chooses_the_terms_that_made_the_data():
    models = {right: regression(f"y ~ {right}") for right in ("1", "x + g", "x * g", "x * g + z")}
    result = mml.compare(models, TABLE)
    assert result.best == "x * g"
    np.testing.assert_allclose(result.fits["1"].predict(NEW), [TABLE["y"].mean()] * 2, rtol=1e-6)


@pytest.mark.parametrize(
    ("one", "other", "message"),
    [
        (regression("y ~ x"), regression("log(y) ~ x"), r"'y' and 'log\(y\)'.*lognormal"),
        (regression("y ~ x"), regression("z ~ x"), "differ in their response"),
        (regression("y ~ x"), regression("y ~ x", event="seen"), "same `event`"),
        (
            regression("count ~ x", "binomial", trials=6),
            regression("count ~ x", "binomial", trials=7),
            "same `trials`",
        ),
        (regression("y ~ x"), mml.models.normal(), "Give each a formula"),
    ],
)
def test_compare_refuses_different_data(one, other, message):
    with pytest.raises(mml.ModelError, match=message):
        mml.compare({"one": one, "other": other}, TABLE)


def test_a_response_outside_the_family_is_named():
    with pytest.raises(mml.DataError, match=r"The response 'y' has the value .* at row 0"):
        mml.fit(regression("y ~ x", "poisson"), TABLE)


def test_the_table_is_passed_once():
    with pytest.raises(mml.DataError, match="leave `x` out"):
        mml.fit(regression("y ~ x"), TABLE["y"], TABLE)


@pytest.mark.slow
@pytest.mark.parametrize("is_faulty", [False, True])
def test_each_group_gets_what_fit_would_give_it(is_faulty):
    table = TABLE.assign(x=TABLE["x"].mask((TABLE.index == 0) & is_faulty))
    fits = mml.fit_many(regression(FORMULA), table.groupby("k"))
    assert list(fits.status) == ["missing_data" if is_faulty else "ok", "ok", "ok", "ok"]
    alone = mml.fit(regression(FORMULA), table[table["k"] == 2])
    assert fits.length[2] == pytest.approx(alone.length)
    np.testing.assert_allclose(fits.loc[2].params["coefficients"], alone.params["coefficients"], rtol=1e-5)
    np.testing.assert_allclose(fits.predict(NEW)[2], alone.predict(NEW), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [N, N - 1])
def test_groups_are_compared_with_a_model_of_no_columns(rows):
    groups = TABLE[:rows].groupby("k")
    result = mml.compare_many({"none": regression("y ~ 1"), "x": regression("y ~ x")}, groups)
    assert list(result.best) == ["x"] * 4
    np.testing.assert_allclose(result.fits["none"].params["intercept"], groups["y"].mean(), rtol=1e-6)


@pytest.mark.slow
def test_an_event_is_censoring_on_the_right():
    fit = mml.fit(regression("y ~ x", event="seen").fix(sd=2.0), TABLE, method="ml")
    law = stats.norm(fit.predict(TABLE[["x"]]), 2.0)
    expected = np.where(TABLE["seen"], law.logpdf(TABLE["y"]), law.logsf(TABLE["y"]))
    np.testing.assert_allclose(fit.log_prob(TABLE), expected, rtol=1e-6)
    assert fit.log_likelihood == pytest.approx(expected.sum())


@pytest.mark.slow
def test_a_zero_that_the_density_cannot_take_is_found():
    with pytest.raises(mml.DataError, match="The response 'y' is 0 at row 3"):
        mml.fit(regression("y ~ x", "lognormal"), TABLE.assign(y=TABLE["y"].mask(TABLE.index == 3, 0)))


@pytest.mark.slow
def test_a_study_takes_a_table_of_covariates():
    truth = {"intercept": 1.0, "coefficients": [2.0, 0.0, -1.0], "sd": 0.01}
    study = mml.simulate(regression("y ~ log(z) + g"), truth=truth, x=TABLE[["z", "g"]], replicates=8)
    np.testing.assert_allclose(
        study.dataset(0)[0], 1 + 2 * np.log(TABLE["z"]) - (TABLE["g"] == "c"), atol=0.05
    )
    np.testing.assert_allclose(study.summary()["mean"][:4], [1, 2, 0, -1], atol=0.01)
