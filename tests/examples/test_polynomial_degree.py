import runpy
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "polynomial_degree.py"


@pytest.mark.slow
def test_mml_predicts_better_than_wallaces_figure_and_aic_far_worse(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The study raises if a fit fails, and degree 8 on ten points is the hardest.
    table = runpy.run_path(str(SCRIPT))["main"](degrees=(0, 8), cases={"trigonometric": 60})
    mean = table.loc["trigonometric", "mean"]
    assert mean["MML, domain"] < 0.1857
    # A constant has the error 0.125, and the default must do better where it has points.
    assert table.loc[("trigonometric", "MML, default"), "within"] < 0.125
    assert mean["AIC"] > 100 * 0.1857
    assert (tmp_path / "polynomial_degree.png").stat().st_size
