import runpy
from pathlib import Path

import numpy as np
import pytest
import statsmodels.api as sm

SCRIPT = Path(__file__).parents[2] / "examples" / "outliers.py"


@pytest.mark.slow
def test_four_days_of_the_stack_loss_data_are_outliers():
    table, by_row = runpy.run_path(str(SCRIPT))["main"](most=4)
    assert table["rows"][0] == (1, 3, 4, 21) and set(by_row.nlargest(4).index) == {1, 3, 4, 21}
    assert np.exp(-table["naming"]).sum() == pytest.approx(1)
    data = sm.datasets.stackloss.load_pandas()
    weights = np.where(np.isin(np.arange(1, 22), table["rows"][0]), 1 / 25, 1)
    peer = sm.WLS(data.endog, sm.add_constant(data.exog), weights).fit()
    # The prior of `sd` is flat near zero, which takes one degree of freedom.
    assert table["sd"][0] == pytest.approx((peer.ssr / (peer.df_resid - 1)) ** 0.5, rel=0.01)
