import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

SCRIPT = Path(__file__).parents[2] / "examples" / "von_mises.py"


def test_the_classical_estimators_on_the_sphere():
    names, y = runpy.run_path(str(SCRIPT)), stats.vonmises_fisher([0, 0, 1], 2, seed=0).rvs(8)
    with jax.enable_x64():
        ml, schou = jax.jit(lambda y: (names["ml"](y)["kappa"], names["schou"](y)["kappa"]))(y)
    # The density of the resultant length `R` is proportional to `c(κ)^n / c(κR)`, with `c(κ) = κ / sinh κ`.
    r, c = np.linalg.norm(y.sum(0)), lambda kappa: 1 / special.spherical_in(0, kappa)
    marginal = optimize.minimize_scalar(lambda kappa: np.log(c(kappa * r) / c(kappa) ** 8), bounds=(0.01, 20))
    assert [float(ml), float(schou)] == pytest.approx([stats.vonmises_fisher.fit(y)[1], marginal.x], rel=1e-5)


@pytest.mark.slow
def test_ml_is_the_worst_and_mml_the_best(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = runpy.run_path(str(SCRIPT))["main"](dimensions=[2], sizes=[15], kappas=[10.0], replicates=300)
    errors = table.loc[2, 15, 10.0][["bias", "mae", "mse", "kl"]].abs()
    assert not table["failures"].any() and set(errors.idxmax()) == {"ML"}
    assert set(errors[["mae", "mse", "kl"]].idxmin()) == {"MML"}
    assert (tmp_path / "von_mises.png").stat().st_size
