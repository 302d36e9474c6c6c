import jax
import numpy as np
import pytest

from mmljax.core.dataset import TALL
from mmljax.models import whitening
from mmljax.models.regressions import bulk

ROWS = TALL + 1001
whiten = jax.jit(lambda y, weights, table: whitening.whiten(y, weights, table, centred=True))


@pytest.mark.parametrize(("unit", "new"), [(1, 1), (1, 1e-2), (1, 1e-7), (1e-170, 1), (1e170, 1)])
def test_a_tall_table_has_the_factor_of_numpys_qr(unit, new):
    random = np.random.default_rng(0)
    a, b, noise = random.normal(size=(3, ROWS))
    table = np.column_stack([a + 5, a + new * b, np.arange(ROWS) == ROWS - 1])
    y = a + noise
    weights = random.integers(1, 4, ROWS) * 1.0
    both = np.column_stack([table, y])
    share = weights / weights.sum()
    expected = np.linalg.qr(share[:, None] ** 0.5 * (both - share @ both), mode="r")
    with jax.enable_x64():
        found = jax.tree.map(np.asarray, whiten(y, weights, unit * table))
    assert np.diag(found["root"]) / unit == pytest.approx(np.abs(np.diag(expected))[:3], rel=1e-8)
    assert found["residual"] == pytest.approx(abs(expected[3, 3]), rel=1e-8)
    assert found["sizes"] / unit == pytest.approx(np.abs(table).max(0))


def test_a_tall_table_has_the_bulk_of_its_distinct_rows():
    random = np.random.default_rng(1)
    distinct = np.column_stack([random.pareto(0.8, 500), random.normal(size=500)])
    picks = random.integers(500, size=ROWS)
    with jax.enable_x64():
        tall = np.asarray(jax.jit(bulk.discounts)(distinct[picks], np.ones(ROWS)))
        short = np.asarray(jax.jit(bulk.discounts)(distinct, 1.0 * np.bincount(picks)))
    assert tall.min() < 1e-6
    assert tall == pytest.approx(short[picks], rel=1e-9)
