import runpy
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "autoregressive_order.py"


@pytest.mark.slow
def test_mml_finds_the_order_most_often(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = runpy.run_path(str(SCRIPT))["main"](sizes=[30], highest=1, replicates=400, sunspot_highest=0)
    table = table.loc[30]
    # With two orders the rules are close, so a rival may lead by the noise of the paired difference.
    assert (table["true - MML"] <= 2 * table["true - MML mcse"]).all()
    assert table.loc["MML", "true"] > table.loc["AIC", "true"]
    assert table["high"].idxmax() == "AIC"
    # Estimating a mean and perhaps a coefficient from n points adds between 1/n and a few times that.
    assert table["error"].between(1 + 1 / 30, 1 + 5 / 30).all()
    assert "The paper: MML is the best" in capsys.readouterr().out
    assert (tmp_path / "autoregressive_order.png").stat().st_size
