import runpy
from pathlib import Path

import numpy as np
import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "strict_mml.py"


@pytest.mark.slow
def test_the_binomial_table_and_the_normal_lattice(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(SCRIPT))
    table = names["main"](binomials=names["BINOMIALS"][:1], step=0.5)
    binomial, normal = (rows for _, rows in table.groupby("problem", sort=False))
    assert list(binomial["low"]) == [0, 6, 15, 24, 30]
    assert list(binomial["mml87_low"]) == pytest.approx(list((binomial["low"] + 1.5) / 32), abs=1e-5)
    assert np.diff(normal["estimate"][3:-3]) == pytest.approx(12**0.5, rel=0.01)
    # Whole cells have a variance smaller by step²/12 than the interval that they fill.
    excess = np.log(2 * np.pi * np.e / 12) / 2 - 0.5**2 / 24
    assert (normal["I1"] - normal["I0"]).max() == pytest.approx(excess, abs=1e-3)
    assert (tmp_path / "strict_mml.png").stat().st_size
