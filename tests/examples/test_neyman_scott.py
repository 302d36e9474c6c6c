import runpy
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "neyman_scott.py"


@pytest.mark.slow
def test_only_mml_is_centred_on_the_variance(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = runpy.run_path(str(SCRIPT))["main"](sizes=[8], replicates=12).loc[8]
    assert list(table["exact"]) == [0.5, 1, 2]
    assert (abs(table["mean"] - table["exact"]) < 3 * table["mcse"]).all()
    # Each estimate is its closed form: to the solver's tolerance, or to MEKLD's Monte Carlo error.
    assert (table["worst error"] < [1e-6, 1e-6, 0.1]).all()
    assert (tmp_path / "neyman_scott.png").stat().st_size
