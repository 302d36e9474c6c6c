import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

SCRIPT = Path(__file__).parents[2] / "examples" / "regression_families.py"


def test_every_law_draws_what_it_scores():
    names = runpy.run_path(str(SCRIPT))
    random = np.random.default_rng(0)
    x = np.tile([0.5, -1, 1], (5000, 1))
    for name in ("binomial", "zero_inflated_poisson", "ordinal", "multinomial"):
        law = names["law_at"](name, names["truth"](names["FAMILIES"][name], 1, random), x)
        y = law.rvs(random_state=random)
        _, first, counts = np.unique(y, return_index=True, return_counts=True)
        chances = np.exp(law.logpmf(y))[first]
        assert chances.sum() == pytest.approx(1, abs=0.002)
        assert np.all(np.abs(counts - 5000 * chances) < 4 * stats.binom.std(5000, chances) + 1)


@pytest.mark.slow
def test_mml_beats_ml_in_a_small_logistic_regression():
    table = runpy.run_path(str(SCRIPT))["main"](["binomial"], replicates=64)
    assert not table["no MML"].any()
    assert (table["error difference"] < -2 * table["error mcse"]).all()
    assert (table["held out difference"] > 2 * table["held out mcse"]).all()
