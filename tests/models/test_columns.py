import subprocess
import sys

import cloudpickle
import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import mmljax as mml
from mmljax.host.data.covariates import covariates
from mmljax.models.columns import Columns

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
TRIAL = pd.DataFrame(
    {
        "when": pd.date_range("2020", periods=60),
        "site": RANDOM.choice(["B", "C", "A"], 60),
        "dose": RANDOM.normal(size=60),
        "age": np.where(np.arange(60) == 7, np.nan, 40),
        "year": np.repeat([2021, 2020], 30),
    }
)
Y = 1 + 2 * TRIAL["dose"] + 3 * (TRIAL["site"] == "C") + RANDOM.normal(size=60)
GROUPS = TRIAL.assign(y=Y).groupby("year")
MODEL = mml.models.linear_regression(["dose", "site"])
NAMES = ["intercept", "coefficients[dose]", "coefficients[site=B]", "coefficients[site=C]", "sd"]


@pytest.fixture(scope="module")
def fit():
    return mml.fit(MODEL, Y, TRIAL)


@pytest.fixture(scope="module")
def fits():
    return mml.fit_many(MODEL, GROUPS["y"], GROUPS, method="ml")


def design(x, *arguments):
    read = covariates(x)
    columns = Columns(read, *arguments)
    return pd.DataFrame(columns.table(read, (len(read),), np), columns=columns.names)


def test_labels_are_coded_as_pandas_codes_them():
    x = pd.DataFrame({"n": [1, 2, 3], "a": list("zxy"), "b": pd.Categorical([1, 5, 1], [9, 5, 3, 1])})
    used = x.assign(b=x["b"].cat.remove_unused_categories())
    expected = pd.get_dummies(used, prefix_sep="=", drop_first=True).astype(float)
    pd.testing.assert_frame_equal(design(x), expected)
    pd.testing.assert_frame_equal(design(x[::-1]), expected[::-1].reset_index(drop=True))
    assert list(design(x, None, False)) == ["n", "a=x", "a=y", "a=z", "b=1"]
    assert list(design({"n": [1, 2, 3], "a": list("zxy")})) == ["n", "a=y", "a=z"]
    assert list(design(x["a"])) == ["a=y", "a=z"]


def test_absences_from_school_match_statsmodels(data_dir):
    quine = pd.read_csv(data_dir / "real" / "quine.csv")
    ours = mml.fit(mml.models.poisson_regression(), quine["Days"], quine.iloc[:, 1:5], method="ml")
    theirs = smf.poisson("Days ~ Eth + Sex + Age + Lrn", quine).fit(disp=False)
    names = [name.replace("[T.", "=").rstrip("]") for name in theirs.params.index[1:]]
    assert ours.labels == {"coefficients": names}
    np.testing.assert_allclose(ours.to_frame()[["estimate", "stderr"]].T, [theirs.params, theirs.bse], 1e-5)
    np.testing.assert_allclose(ours.predict(quine.iloc[-3:, ::-1]), theirs.predict(quine[-3:]), 1e-6)


def test_the_length_is_that_of_any_other_coding(fit):
    x = np.column_stack([TRIAL["site"] == "A", TRIAL["site"] == "B", TRIAL["dose"]])
    dose, b, c = fit.params["coefficients"]
    theta = fit.params | {
        "intercept": fit.params["intercept"] + c,
        "coefficients": np.array([-c, b - c, dose]),
    }
    with jax.enable_x64():
        other = float(mml.message_length(mml.models.linear_regression(), theta, Y, x))
    assert fit.length == pytest.approx(other, abs=1e-8)
    assert list(fit.to_frame()["parameter"]) == NAMES
    assert "coefficients[site=C]" in str(fit)


def test_new_rows_are_matched_by_name_and_label(fit):
    mean = fit.params["intercept"] + fit.params["coefficients"] @ [2, 0, 1]
    row = {"other": ["?"], "site": ["C"], "dose": [2]}
    reordered = pd.DataFrame(row).astype({"site": pd.CategoricalDtype(["Z", "C"])})
    for x in row, pd.DataFrame(row), reordered:
        assert fit.predict(x) == pytest.approx([mean])
    assert fit.log_prob([mean], row) == pytest.approx([-np.log(2 * np.pi * fit.params["sd"] ** 2) / 2])
    assert mml.sample(fit.model, fit.params | {"sd": 1e-9}, x=reordered) == pytest.approx([mean])


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ({"site": ["A", "D"], "dose": [1, 1]}, "'site' of `x` has the level 'D' at row 1"),
        ({"site": [1], "dose": [1]}, "'site' of `x` has the level 1"),
        ({"site": [None], "dose": [1]}, "missing value .* column 'site'"),
        ({"site": ["A"], "dose": ["high"]}, "'dose' .* text 'high'"),
        ({"site": ["A"]}, "lacks 'dose'"),
        ({"site": "A", "dose": 1}, "Put it in a list"),
        (np.ones((1, 3)), "shape"),
    ],
)
def test_new_rows_that_do_not_match_are_refused(fit, x, message):
    with pytest.raises(mml.DataError, match=message):
        fit.predict(x)


def test_a_level_that_was_only_declared_has_no_prediction():
    x = TRIAL.astype({"site": pd.CategoricalDtype(list("ABCD"))})
    built = MODEL.sized(Y.to_numpy(), covariates(x))
    theta = {"intercept": 0.0, "coefficients": np.zeros(3), "sd": 1.0}
    with pytest.raises(mml.DataError, match="'site' of `x` has the level 'D'"):
        mml.sample(built, theta, x=x.assign(site="D"))


def test_columns_that_cannot_serve_are_refused():
    with pytest.raises(mml.DataError, match="row 7, column 'age'"):
        mml.fit(mml.models.linear_regression(["dose", "age"]), Y, TRIAL)
    with pytest.raises(mml.DataError, match="polynomial needs numbers"):
        mml.fit(mml.models.polynomial(1), Y, TRIAL["site"])
    with pytest.raises(mml.DataError, match="row 7, column 'age'"):
        mml.select_terms(Y, TRIAL[["dose", "age"]])


def test_each_group_gets_its_own_least_squares(fits):
    frame = fits.to_frame()
    for year, rows in GROUPS:
        expected = smf.ols("y ~ dose + site", rows).fit().params[["dose", "site[T.B]", "site[T.C]"]]
        np.testing.assert_allclose(fits.loc[year].params["coefficients"], expected, 1e-6)
        np.testing.assert_allclose(frame.loc[frame["year"] == year, NAMES[1:4]].squeeze(), expected, 1e-6)


READ_BACK = """
import pickle, sys
results, x = pickle.load(sys.stdin.buffer)
fit, fits = results[:2]
found = [(str(r), r.to_frame()) for r in results], [(r.predict(x), r.interval()) for r in (fit, fits)]
pickle.dump(found, sys.stdout.buffer)
"""


def test_results_work_in_another_process_and_their_frames_are_tidy(fit, fits):
    known = mml.Model.from_distributions({}, lambda theta, x: dist.Normal(3.0 * (x["site"] == "C")))
    guess = {"guess": lambda y, x: fit.params}
    results = [
        fit,
        fits,
        mml.compare({1: known}, Y, TRIAL),
        mml.simulate(MODEL, truth=fit.params, x=TRIAL, replicates=2, methods=guess),
    ]
    sent = cloudpickle.dumps((results, TRIAL[:2]))
    child = subprocess.run([sys.executable, "-c", READ_BACK], input=sent, capture_output=True, check=False)
    assert child.returncode == 0, child.stderr.decode()
    shown, predicted = cloudpickle.loads(child.stdout)
    for result, (text, frame) in zip(results, shown, strict=True):
        assert text == str(result)
        pd.testing.assert_frame_equal(frame, result.to_frame())
        assert frame.columns.is_unique
        assert all(type(name) is str for name in frame.columns)
        assert all(pd.api.types.is_scalar(cell) for cell in frame.to_numpy().flat)
    np.testing.assert_equal(predicted, [(r.predict(TRIAL[:2]), r.interval()) for r in results[:2]])
    assert {"coefficients[site=B]", "true_coefficients[dose]"} < set(shown[3][1])
    assert list(results[3].dataset(0)[1]["site"]) == list(TRIAL["site"])
