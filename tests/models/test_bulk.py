"""The discounts of rows that lie far out."""

import jax
import numpy as np
import pandas as pd
import pytest

from mmljax.models import bulk

ROWS = 200
RANDOM = np.random.default_rng(0)
EVEN = RANDOM.uniform(-1, 1, ROWS)
TAILED = RANDOM.lognormal(0, 2, ROWS)
compiled = jax.jit(bulk.discounts)


def discounts(*columns, weights=None):
    table = np.column_stack(columns).astype(float)
    with jax.enable_x64():
        return np.asarray(compiled(table, np.ones(len(table)) if weights is None else weights))


@pytest.mark.parametrize(
    "column",
    [
        EVEN,
        np.arange(ROWS) == 3,
        np.arange(ROWS) > 0,
        np.arange(ROWS) % 2,
        np.full(ROWS, 0.1),
        np.where(np.arange(ROWS) < 5, 1000 + EVEN, 0),
        np.select([np.arange(ROWS) < 5, np.arange(ROWS) < 60], [1, 0.1 + 0.2], 0.3),
    ],
)
def test_even_columns_and_indicators_have_no_far_rows(column):
    assert (discounts(column, EVEN) == 1).all()


@pytest.mark.parametrize("count", [1, 20, 70, 95])
@pytest.mark.parametrize("far", [999, -1e12])
def test_far_values_leave_the_spread_of_the_rest(count, far):
    column = np.where(np.arange(ROWS) < count, far, EVEN)
    variance = np.cov(column, aweights=discounts(column, EVEN))
    assert variance == pytest.approx(EVEN[count:].var(), rel=0.2)


@pytest.mark.parametrize(("unit", "shift"), [(-1, 0), (1e-9, 0), (1e9, 1e4)])
def test_units_and_origins_change_no_discount(unit, shift):
    assert discounts((TAILED + shift) * unit, EVEN) == pytest.approx(discounts(TAILED, EVEN), rel=1e-8)


def test_a_factors_baseline_changes_no_discount():
    levels = pd.get_dummies(RANDOM.choice(3, ROWS, p=[0.02, 0.48, 0.5])).to_numpy().T
    assert discounts(TAILED, *levels[1:]) == pytest.approx(discounts(TAILED, *levels[:-1]))


def test_weights_are_repeated_rows():
    weights = np.arange(ROWS) % 3
    repeated = discounts(np.repeat(TAILED, weights), np.repeat(EVEN, weights))
    assert np.repeat(discounts(TAILED, EVEN, weights=weights * 1.0), weights) == pytest.approx(repeated)


def test_the_reverse_derivative_is_that_of_finite_differences():
    def total(column):
        return bulk.discounts(column[:, None], np.ones(ROWS)).sum()

    with jax.enable_x64():
        slope = float(jax.jit(jax.grad(total))(TAILED) @ EVEN)
    change = discounts(TAILED + 1e-7 * EVEN).sum() - discounts(TAILED - 1e-7 * EVEN).sum()
    assert slope == pytest.approx(change / 2e-7, rel=1e-4)
