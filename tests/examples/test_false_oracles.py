import runpy
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "false_oracles.py"


@pytest.mark.slow
def test_only_ml_and_mml87_overfit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = runpy.run_path(str(SCRIPT))["main"](replicates=2000)
    assert list(table["exact"]) == pytest.approx([0, 0.06, 0.46, 0.52], abs=0.005)
    assert ((table["overfit"] - table["exact"]).abs() < 4 * table["mcse"]).all()
    assert (tmp_path / "false_oracles.png").stat().st_size
