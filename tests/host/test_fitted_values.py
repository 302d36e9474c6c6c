"""`predict` and `log_prob` without `x`, for a model that has covariates."""

import numpy as np
import pandas as pd
import pytest

import mmljax as mml

RANDOM = np.random.default_rng(0)
X = pd.DataFrame({"dose": RANDOM.uniform(0, 4, 20), "site": np.resize(["a", "b"], 20)})
Y = 2 * X["dose"].to_numpy() + RANDOM.normal(size=20)
LINE = mml.models.linear_regression()


def least_squares(y, *columns):
    design = np.column_stack([np.ones(len(y)), *columns])
    return design @ np.linalg.lstsq(design, y)[0]


@pytest.mark.parametrize(("model", "x"), [(LINE, X), (mml.models.polynomial(1), X["dose"])])
def test_they_are_those_of_the_fitted_rows(model, x):
    fit = mml.fit(model, Y, x, method="ml")
    columns = [X["dose"], X["site"] == "b"][: np.ndim(x)]
    assert fit.predict() == pytest.approx(least_squares(Y, *columns), abs=1e-6)
    with pytest.raises(mml.DataError, match="Pass `x`"):
        fit.log_prob(Y)


def test_each_dataset_of_a_batch_has_its_own():
    xs = RANDOM.normal(size=(3, 20))
    ys = xs + RANDOM.normal(size=(3, 20))
    ys[1, 0] = np.nan
    fits = mml.fit_many(LINE, ys, xs, method="ml")
    assert np.isnan(fits.predict()[1]).all()
    assert fits.predict()[2] == pytest.approx(least_squares(ys[2], xs[2]), abs=1e-6)
    assert fits[2].predict() == pytest.approx(fits.predict()[2])


def test_a_shared_x_is_kept_once_and_survives_being_written_over():
    x = RANDOM.normal(size=20)
    ys = x + RANDOM.normal(size=(4, 20))
    expected = least_squares(ys[3], x)
    fits = mml.fit_many(LINE, ys, x=x, method="ml", chunk_size=2)
    x[:] = 0
    assert fits[3].predict() == pytest.approx(expected, abs=1e-6)
    assert len({id(source.read().data.x) for source in (*fits.sources.parts, *fits[3].sources.parts)}) == 1


def test_rows_that_were_not_fitted_are_never_made_up():
    fit = mml.fit(LINE, Y, X, weights=np.arange(20) < 19, method="ml")
    with pytest.raises(mml.DataError, match="weight zero"):
        fit.predict()
