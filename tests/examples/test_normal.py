import runpy
from pathlib import Path

import numpy as np
import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "normal.py"


@pytest.mark.slow
def test_the_divisor_and_the_thresholds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main, sizes = runpy.run_path(str(SCRIPT))["main"], np.array([10, 1000])
    estimates, tests = main(sizes=[5], replicates=2000, methods=["mml"], test_sizes=sizes)
    row = estimates.loc[5, "mml"]
    # The divisor n would give 0.8.
    assert abs(row["variance"] - 1) < 3 * row["mcse"] < 0.1 and row["fits"] == 2000
    found, paper = tests["deviance"].xs("MML", level="rule"), np.log(sizes * np.e * 10**2 / 12)
    assert found["known"].to_numpy() == pytest.approx(paper, abs=1e-6)
    # Stating two parameters together saves the hexagonal lattice's gain over the square one.
    assert found["unknown"].to_numpy() == pytest.approx(paper + 2 * np.log(12 * 0.080187537), abs=1e-6)
    assert (tmp_path / "normal.png").stat().st_size
