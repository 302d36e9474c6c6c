import runpy
from pathlib import Path

import pytest
from statsmodels.datasets import nile

SCRIPT = Path(__file__).parents[2] / "examples" / "change_point.py"


@pytest.mark.slow
def test_the_nile_changed_after_1898(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = runpy.run_path(str(SCRIPT))["main"]().to_frame()
    data = nile.load_pandas().data
    assert table["last"].tolist() == [1898, 1970]
    assert table["mean"].tolist() == pytest.approx(
        data["volume"].groupby(data["year"] > 1898).mean().tolist()
    )
    assert (tmp_path / "change_point.png").stat().st_size
