import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

SCRIPT = Path(__file__).parents[2] / "examples" / "overlapping_normals.py"


@pytest.mark.slow
def test_only_shared_rows_approach_the_truth(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = runpy.run_path(str(SCRIPT))["main"](sizes=[30_000], replicates=1).loc[30_000]
    # Cut at 0, a class's mean is that of |y|.
    limit = 2 * stats.foldnorm.mean(1)
    assert table.loc["hard", "separation"] == pytest.approx(limit, abs=0.02)
    assert table.loc["hard", "sd"] == pytest.approx(np.sqrt(2 - limit**2 / 4), abs=0.02)
    assert table.loc["MML", "error"] < table.loc["hard", "error"] / 2
