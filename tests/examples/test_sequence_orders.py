import runpy
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "sequence_orders.py"


@pytest.mark.slow
def test_the_study_runs():
    table = runpy.run_path(str(SCRIPT))["arma_orders"](n=60, highest=0, replicates=30)
    assert list(table.index) == ["MML", "AICc", "BIC"]
    assert (table["true"] == 1).all()
    # A standard normal has the entropy 1.419, and two estimates from 60 values add about 1/60.
    assert table["held out"].between(-1.419 - 3 / 60, -1.419).all()
