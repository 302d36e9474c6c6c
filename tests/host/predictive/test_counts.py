"""Residuals, probabilities and intervals of discrete values, in a batch that holds a failed fit."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mmljax as mml

SIZE = 20
YS = np.random.default_rng(0).binomial(SIZE, 0.3, (60, 25)).astype(float)
YS[3, 0] = np.nan


@pytest.fixture(scope="module")
def fits():
    return mml.fit_many(mml.models.binomial(SIZE), YS)


def test_residuals_are_drawn_from_their_cells_and_are_standard_normal(fits):
    residuals = fits.residuals()
    assert np.isnan(residuals[3]).all()
    shares = stats.norm.cdf(residuals[fits.ok])
    fitted = stats.binom(SIZE, fits.params["p"][fits.ok, None])
    assert ((fitted.cdf(YS[fits.ok] - 1) < shares) & (shares < fitted.cdf(YS[fits.ok]))).all()
    assert stats.kstest(shares.ravel(), "uniform").pvalue > 0.05
    np.testing.assert_allclose(fits[7].residuals(), residuals[7])
    assert (fits.residuals(seed=1) != residuals).all()


def test_probabilities_have_a_column_for_each_outcome(fits):
    frame = fits.probabilities()
    assert list(frame.columns) == list(range(SIZE + 1)) and frame.index.name == "dataset"
    np.testing.assert_allclose(frame, stats.binom.pmf(np.arange(SIZE + 1), SIZE, fits.params["p"][:, None]))


@pytest.mark.slow
def test_intervals_are_whole_numbers_that_cover(fits):
    low, high = (end[fits.ok] for end in fits.predict_interval())
    truth = stats.binom(SIZE, 0.3)
    assert (low % 1 == 0).all() and 0.95 < (truth.cdf(high) - truth.cdf(low - 1)).mean() < 0.98
    np.testing.assert_allclose(fits.predict_interval(of="mean"), SIZE * np.array(fits.interval()["p"]))
    assert np.isnan(fits[3].predict_interval()).all()


def test_a_table_has_a_column_each_and_labels_have_no_interval():
    table = pd.DataFrame({"size": [1.0, np.nan, 2.5, 0.2, 4.0, 3.1], "colour": list("rgrrbg")})
    model = mml.models.independent({"size": mml.models.normal(), "colour": mml.models.categorical()})
    fit = mml.fit(model, table, weights=[1, 2, 1, 0, 1, 3])
    residuals = fit.residuals()
    expected = (table["size"] - fit.params["size.mean"]) / fit.params["size.sd"]
    np.testing.assert_allclose(residuals[:, 0], expected.mask(table.index == 3))
    assert list(np.flatnonzero(np.isnan(residuals[:, 1]))) == [3]
    chances = fit.probabilities()["colour"]
    assert list(chances.columns) == ["b", "g", "r"]
    np.testing.assert_allclose(chances.iloc[0], fit.params["colour.p"])
