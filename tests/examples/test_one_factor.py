import runpy
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "examples" / "one_factor.py"


def test_mml_follows_the_iteration_where_joint_likelihood_fails(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    n = 5000
    table = runpy.run_path(str(SCRIPT))["main"](sizes=[n], replicates=4).loc[n]
    # Sampling error is of order 1/√n, and two efficient estimators differ by order 1/n.
    assert table.loc["MML", "error"] < 2 / n**0.5 < table.loc["joint ML", "error"] / 3
    assert table.loc["MML", "from iteration"] < 5 / n
    assert list(table["collapsed"]) == [0, 0, 1]
    assert (tmp_path / "one_factor.png").stat().st_size
