import runpy
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "second_order_terms.py"


@pytest.mark.slow
def test_mml_finds_the_exact_set_where_aic_overfits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = runpy.run_path(str(SCRIPT))["main"](noises=[0.5], runs=5).loc[0.5]
    assert table.loc["MML", "exact"] >= 0.8
    assert table.loc["AIC", "exact"] == 0 and table.loc["AIC", "false"] > 20
    assert table["error"].idxmin() == "MML"
    assert (tmp_path / "second_order_terms.png").stat().st_size
