"""The scikit-learn estimators. Each number of columns is a compilation, so mixtures keep to two or three.

The checks that need other numbers of columns are marked `slow`.
"""

import importlib
import pickle
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils import estimator_checks

import mmljax as mml
from mmljax.sklearn import MMLMixture, MMLRegressor

RANDOM = np.random.default_rng(0)
TRUTH = RANDOM.permutation(np.repeat([0, 1, 2], [120, 80, 40]))
BLOBS = np.array([[0, 0], [12, 0], [24, 14]])[TRUTH] + RANDOM.normal(size=(240, 2)) @ [[1, 0.6], [0, 0.8]]
TABLE = pd.DataFrame(RANDOM.normal(1, 1, (200, 4)), columns=["dose", "age", "mass", "site"])
RESPONSE = 3 + 2 * TABLE["dose"] - TABLE["age"] * TABLE["mass"] + RANDOM.normal(0, 0.5, 200)

# These checks fit 1, 3, 4, 5 or 10 columns.
OTHER_WIDTHS = {
    "check_fit2d_1feature",
    "check_n_features_in_after_fitting",
    "check_positive_only_tag_during_fit",
    "check_estimators_dtypes",
    "check_dtype_object",
    "check_array_api_input",
}


def checks_of(estimator):
    for instance, check in estimator_checks.estimator_checks_generator(estimator):
        name = check.func.__name__
        marks = [pytest.mark.slow] * (isinstance(estimator, MMLMixture) and name in OTHER_WIDTHS)
        yield pytest.param(instance, check, id=f"{type(estimator).__name__}-{name}", marks=marks)


@pytest.mark.parametrize(("estimator", "check"), [*checks_of(MMLRegressor()), *checks_of(MMLMixture())])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    monkeypatch.delitem(sys.modules, "mmljax.sklearn")
    with pytest.raises(ImportError, match=r"mmljax\[sklearn\]"):
        importlib.import_module("mmljax.sklearn")


def test_regressor_is_select_terms():
    fitted, found = (
        MMLRegressor(random_state=3).fit(TABLE, RESPONSE),
        mml.select_terms(RESPONSE, TABLE, seed=3),
    )
    assert fitted.terms_ == [(0,), (1, 2)] and fitted.term_names_ == ["dose", "age*mass"]
    assert (fitted.length_, fitted.sd_) == pytest.approx((found.length, found.sd))
    assert_allclose(fitted.predict(TABLE), found.predict(TABLE))
    # The prior shrinks least squares by n / (n + unexplained variance), here under 1e-3.
    least = LinearRegression().fit(np.c_[TABLE["dose"], TABLE["age"] * TABLE["mass"]], RESPONSE)
    assert_allclose([fitted.intercept_, *fitted.coef_], [least.intercept_, *least.coef_], rtol=1e-3)
    assert pickle.loads(pickle.dumps(fitted)).selection_.names == fitted.term_names_
    with pytest.raises(ValueError, match="same order"):
        fitted.predict(TABLE.iloc[:, ::-1])


def test_regressor_in_a_parallel_search_over_a_one_hot_pipeline():
    table = TABLE.assign(site=np.arange(200) % 3, same=1.0)
    response = RESPONSE + 4 * (table["site"] == 1)
    encoder = make_column_transformer((OneHotEncoder(), ["site"]), remainder="passthrough")
    grid = {"mmlregressor__degree": [1, 2]}
    search = GridSearchCV(make_pipeline(encoder, MMLRegressor()), grid, cv=3, n_jobs=2, error_score="raise")
    assert search.fit(table, response).best_estimator_[-1].terms_ == [(1,), (3,), (4, 5)]


def test_regressor_with_nothing_to_choose():
    with pytest.warns(UserWarning, match="`y` is constant"):
        flat = MMLRegressor().fit(TABLE, np.full(200, 7))
    assert flat.predict(TABLE[:2]).tolist() == [7, 7] and np.isnan(flat.length_)
    assert MMLRegressor().fit(np.ones((4, 2)), [1, 2, 3, 6]).predict([[5, 5]]) == pytest.approx([3])
    assert MMLRegressor().fit([[0], [1]], [1, 2]).terms_ == []
    with pytest.raises(ValueError, match="1 sample"):
        MMLRegressor().fit([[0]], [1])


@pytest.fixture(scope="module")
def mixture():
    return MMLMixture().fit(BLOBS)


def test_mixture_finds_what_gaussian_mixture_must_be_told(mixture):
    assert mixture.n_components_ == 3
    assert_array_equal(mixture.labels_, TRUTH)
    told = GaussianMixture(3, means_init=mixture.means_, random_state=0).fit(BLOBS)
    # MML and maximum likelihood differ by a few parts in the size of a class, the least of which is 40.
    assert_allclose(mixture.weights_, told.weights_, atol=1 / 240)
    assert_allclose(mixture.means_, told.means_, atol=1 / 40)
    assert_allclose(mixture.covariances_, told.covariances_, atol=4 / 40)


def test_mixture_densities_are_scipys_and_clusters(mixture):
    rows = np.linspace([-5, -3], [30, 16], 200)
    parts = zip(mixture.weights_, mixture.means_, mixture.covariances_, strict=True)
    joint = np.column_stack([weight * stats.multivariate_normal.pdf(rows, *rest) for weight, *rest in parts])
    assert_allclose(mixture.score_samples(rows), np.log(joint.sum(1)))
    assert_allclose(mixture.score_samples(rows), mixture.clustering_.log_prob(rows))
    assert_allclose(mixture.predict_proba(rows), joint / joint.sum(1, keepdims=True), atol=1e-12)
    assert_allclose(mixture.predict_proba(rows), mixture.clustering_.assign(rows), atol=1e-12)
    assert mixture.score(rows) == pytest.approx(np.log(joint.sum(1)).mean())
    assert mixture.predict_proba([[1e6, 1e6]]).sum() == pytest.approx(1)


def test_mixture_samples(mixture):
    rows, labels = mixture.sample(200_000)
    # Each tolerance is over four standard errors.
    assert_allclose(np.bincount(labels) / len(labels), mixture.weights_, atol=0.005)
    for label in range(3):
        assert_allclose(rows[labels == label].mean(0), mixture.means_[label], atol=0.03)
        assert_allclose(np.cov(rows[labels == label].T), mixture.covariances_[label], atol=0.04)
    with pytest.raises(NotFittedError):
        MMLMixture().sample()


def test_clones_and_pickles_compile_nothing(mixture, caplog):
    with jax.log_compiles():
        copy = pickle.loads(pickle.dumps(mixture))
        assert_array_equal(copy.predict_proba(BLOBS), mixture.predict_proba(BLOBS))
        assert copy.clustering_.length == mixture.length_
        assert_array_equal(clone(copy).fit_predict(BLOBS[:100]), TRUTH[:100])
    assert "Compiling" not in caplog.text


def test_mixture_in_a_pipeline_and_a_search(mixture):
    assert_array_equal(make_pipeline(StandardScaler(), MMLMixture()).fit_predict(BLOBS), TRUTH)
    search = GridSearchCV(MMLMixture(), {"max_components": [1, 5]}, cv=2, error_score="raise").fit(BLOBS)
    assert search.best_estimator_.n_components_ == 3


@pytest.mark.slow
def test_mixture_in_other_processes():
    assert_allclose(*(cross_val_score(MMLMixture(), BLOBS, cv=2, n_jobs=jobs) for jobs in (None, 2)))


def widened(rows):
    a, b = rows.T
    return pd.DataFrame({"same": 5.0, "a": a, "twice": 2 * a + 1, "b": b, "sum": a + b})


def test_redundant_columns_are_left_out_and_restored(mixture):
    with pytest.warns(UserWarning, match=r"\['same', 'twice', 'sum'\]"):
        wide = MMLMixture().fit(widened(BLOBS))
    assert wide.support_.tolist() == [False, True, False, True, False]
    assert wide.length_ == pytest.approx(mixture.length_)
    assert_allclose(wide.score_samples(widened(BLOBS)), mixture.score_samples(BLOBS))
    assert_allclose(wide.means_, widened(mixture.means_))
    linear = np.array([[0, 1, 2, 0, 1], [0, 0, 0, 1, 1]])
    assert_allclose(wide.covariances_, linear.T @ mixture.covariances_ @ linear, atol=1e-12)
    assert_allclose(wide.sample(5)[0], widened(mixture.sample(5)[0]))


@pytest.mark.filterwarnings("ignore:Columns")
@pytest.mark.parametrize(
    "accuracy", [[9, 0.01, 9, 0.001, 9], {"b": 0.001, "a": 0.01, "same": 9, "twice": 9, "sum": 9}]
)
def test_accuracy_follows_the_columns_that_are_kept(mixture, accuracy):
    length = MMLMixture(accuracy=accuracy).fit(widened(BLOBS)).length_
    assert length == pytest.approx(mixture.length_ - 240 * np.log(0.01 * 0.001), abs=1e-3)


@pytest.mark.parametrize(
    ("options", "rows", "message"),
    [
        ({}, BLOBS[:1], "1 sample"),
        ({}, BLOBS[:2], "too few rows"),
        ({}, np.ones((9, 2)), "Every column"),
        ({}, BLOBS * 1e170, "Rescale"),
        ({"component": 3}, BLOBS, "max_components"),
        ({"max_components": 0}, BLOBS, "max_components"),
        ({"accuracy": [1, 1, 1]}, BLOBS, "2 columns"),
        ({"accuracy": {"a": 1}}, BLOBS, "`accuracy` names"),
        ({"accuracy": -1}, BLOBS, "positive"),
        ({"random_state": "a"}, BLOBS, "seed"),
    ],
)
def test_mixture_refusals(options, rows, message):
    with pytest.raises(ValueError, match=message):
        MMLMixture(**options).fit(rows)


def test_another_component(mixture):
    # The default's own model is compiled already, but here it is treated as any other.
    model = mixture.clustering_.model.component
    other = pickle.loads(pickle.dumps(mixture)).set_params(component=model).fit(BLOBS.tolist())
    assert other.length_ == pytest.approx(mixture.length_)
    assert other.score(BLOBS) == pytest.approx(mixture.score(BLOBS))
    assert_array_equal(other.predict(BLOBS), TRUTH)
    assert not hasattr(other, "means_") and not hasattr(other, "sample")
    assert clone(other).component is model
    assert_array_equal(pickle.loads(pickle.dumps(other)).predict(BLOBS), TRUTH)


@pytest.mark.slow
def test_a_table_with_labels_and_missing_cells():
    table = pd.DataFrame({"size": BLOBS[:, 0], "kind": np.array(["p", "q", "q"])[TRUTH]})
    table.loc[0, "size"] = np.nan
    model = mml.models.independent({"size": mml.models.normal(), "kind": mml.models.categorical(2)})
    fitted = pickle.loads(pickle.dumps(MMLMixture(model).fit(table)))
    assert_array_equal(fitted.predict(table)[1:], TRUTH[1:])


@pytest.mark.slow
@pytest.mark.parametrize("holder", [np.array, pd.DataFrame])
def test_one_column_of_counts(holder):
    counts = np.random.default_rng(0).poisson(np.array([[2], [40], [40]])[TRUTH])
    assert_array_equal(
        MMLMixture(mml.models.poisson()).fit(holder(counts)).predict(holder(counts)), TRUTH > 0
    )
