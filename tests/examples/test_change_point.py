import runpy
from pathlib import Path

import pytest
from statsmodels.datasets import nile

SCRIPT = Path(__file__).parents[2] / "examples" / "change_point.py"


@pytest.mark.slow
def test_the_nile_changed_after_1898(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = runpy.run_path(str(SCRIPT))["main"](candidates=1)
    assert list(table.index) == ["none", 1898] and table.loc["none", "probability"] < 1e-6
    data = nile.load_pandas().data
    groups = data["volume"].groupby(data["year"] > 1898)
    sd = ((groups.var() @ (groups.size() - 1)) / (len(data) - 2)) ** 0.5
    assert list(table.loc[1898, ["before", "after", "sd"]]) == pytest.approx([*groups.mean(), sd], rel=1e-6)
    assert (tmp_path / "change_point.png").stat().st_size
