"""A batch whose tables have different levels gives each the fit that it gets alone."""

import pickle

import numpy as np
import pandas as pd
import pytest

import mmljax as mml
from mmljax.models import regression

random = np.random.default_rng(0)
ROWS = 30
# The levels of each group. Most have all, and the others lack one, lack the baseline, or have a stray one.
LEVELS = {"a": "pqr", "b": "pq", "c": "qr", "d": "pqr", "e": "p", "f": "Pqr", "g": "pr"}
TABLE = pd.concat(
    [pd.DataFrame({"k": key, "f": np.resize(list(levels), ROWS)}) for key, levels in LEVELS.items()],
    ignore_index=True,
)
TABLE["x"] = random.normal(size=len(TABLE))
TABLE["y"] = TABLE["x"] + (TABLE["f"] == "r") + random.normal(size=len(TABLE))
MODEL = regression("y ~ f + x")
NEW = pd.DataFrame({"f": ["p", "q", "r"], "x": 0.5, "y": 1.0}, index=[7, 8, 9])


@pytest.fixture(scope="module")
def fits():
    return mml.fit_many(MODEL, TABLE.groupby("k"))


@pytest.fixture(scope="module")
def alone():
    return {key: mml.fit(MODEL, table) for key, table in TABLE.groupby("k") if key != "e"}


def test_each_group_gets_its_own_fit(fits, alone):
    assert list(fits.status) == ["ok"] * 4 + ["other_levels"] + ["ok"] * 2
    frame = pickle.loads(pickle.dumps(fits))[::-1].to_frame().set_index("k")
    for key, fit in alone.items():
        assert fits.loc[key].names == fit.names
        np.testing.assert_allclose(fits.loc[key].params["coefficients"], fit.params["coefficients"], 1e-5)
        np.testing.assert_allclose(frame.loc[key, "length"], fit.length)
        np.testing.assert_allclose(frame.loc[key, "stderr_sd"], fit.stderr["sd"], 1e-5)
    assert not fits.loc["e"].ok
    assert "In 6 datasets a factor lacks a level" in str(fits)


def test_a_coefficient_is_shown_only_where_it_means_the_same(fits, alone):
    assert fits.labels["coefficients"] == ["f=P", "f=q", "f=r", "x"]
    values = np.column_stack([fits.params["intercept"], fits.params["coefficients"]])
    shown = ["".join(".#"[flag] for flag in row) for row in np.isfinite(values).tolist()]
    assert shown == ["#.###", "#.#.#", "....#", "#.###", ".....", "....#", "#..##"]
    np.testing.assert_allclose(values[6, 3:], alone["g"].params["coefficients"], 1e-5)
    kept = np.flatnonzero(np.isfinite(np.diag(fits.covariance[6])))
    np.testing.assert_allclose(fits.covariance[6][np.ix_(kept, kept)], alone["g"].covariance, 1e-4, 1e-8)
    slope = fits.derive(lambda theta: theta["coefficients"][2:])
    np.testing.assert_allclose(slope.estimate, values[:, 3:])
    np.testing.assert_allclose(slope.stderr, fits.stderr["coefficients"][:, 2:])


@pytest.mark.slow
def test_a_comparison_of_a_coefficient_that_a_table_lacks_is_unknown(fits):
    _, q, r, x = fits.params["coefficients"].T
    derived = fits.derive(lambda theta: theta["coefficients"][1:3] > theta["coefficients"][2:])
    expected = np.where(np.isnan([q - r, r - x]), np.nan, [q > r, r > x])
    np.testing.assert_array_equal(derived.estimate, expected.T)


def test_a_new_row_is_predicted_by_the_fits_that_have_its_level(fits, alone):
    means = fits.predict(NEW)
    logs = fits.log_prob(NEW)
    for place, (key, levels) in enumerate(LEVELS.items()):
        known = NEW["f"].isin(list(levels)).to_numpy() & (key != "e")
        assert np.isnan(means[place, ~known]).all()
        if known.any():
            np.testing.assert_allclose(means[place, known], alone[key].predict(NEW[known]), 1e-5)
            np.testing.assert_allclose(logs[place, known], alone[key].log_prob(NEW[known]), 1e-5)
    np.testing.assert_allclose(fits.predict()[2], alone["c"].predict(), 1e-5)
    assert np.isnan(fits[~fits.ok].predict(NEW)).all()
    with pytest.raises(mml.DataError, match="has the level 'z'"):
        fits.predict(NEW.assign(f=["p", "q", "z"]))


@pytest.mark.slow
def test_intervals_and_comparisons_are_those_of_each_group(fits, alone):
    ends = np.array(fits.interval()["coefficients"])
    np.testing.assert_allclose(ends[:, 6, 2:], alone["g"].interval()["coefficients"], 1e-4)
    ends = np.array(fits.predict_interval(NEW))
    np.testing.assert_allclose(ends[:, 2, 1:], alone["c"].predict_interval(NEW[1:]), 1e-4)
    models = {"both": MODEL, "x": regression("y ~ x")}
    comparisons = mml.compare_many(models, TABLE.groupby("k"))
    columns = ["parameters", "length", "aic"]
    expected = mml.compare(models, TABLE[TABLE.k == "b"]).to_frame()[columns]
    np.testing.assert_allclose(comparisons.to_frame().query("k == 'b'")[columns], expected, 1e-6)
    np.testing.assert_allclose(comparisons.loc["b"].to_frame()[columns], expected, 1e-6)
    assert "6 of 7 datasets" in str(comparisons)
