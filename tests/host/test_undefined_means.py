"""The interval of a mean that the estimate has, and some nearby parameters lack."""

import pandas as pd
import pytest
import statsmodels.formula.api as smf

import mmljax as mml


@pytest.mark.slow
def test_a_t_whose_df_may_be_below_one_has_an_interval_for_its_mean():
    """At the origin it holds the intercept's interval, and outliers widen it less than least squares'."""
    table = pd.DataFrame(
        {
            "a": [0.55, -0.49, -0.71, -0.71, 1.36, -0.79, 0.22, 1.14, -0.21, -1.34, 1.29, -1.69],
            "b": [1.76, 0.09, -1.18, -0.34, 0.0, 0.14, -0.68, -1.89, 0.67, 0.36, 0.45, -0.73],
            "y": [1.14, -2.98, -0.19, 1.5, 2.09, 0.93, 1.19, 2.71, 1.89, 0.63, 1.85, 4.5],
        }
    )
    fit = mml.fit(mml.models.regression("y ~ a + b", "student_t"), table)
    assert fit.params["df"] > 1
    low, high = fit.predict_interval({"a": [0.0], "b": [0.0]}, of="mean")
    least, most = fit.interval()["intercept"]
    assert low < least < most < high
    below, above = smf.ols("y ~ a + b", table).fit().conf_int().loc["Intercept"]
    assert high - low < above - below
