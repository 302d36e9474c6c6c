"""The bulk of a design's rows, whose moments no long tail or code for a missing value can dominate."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from mmljax.core.dataset import Data, over_blocks
from mmljax.core.typing import PyTree
from mmljax.models.priors import ROUNDING

# A value serves as the median if no more than this share of the weight lies on either side of it. The mean
# of a symmetric column usually does, so that nothing need be sorted.
SIDE = 0.6
# It does not serve if no value is within this share of the mean distance from it, as between a column's real
# values and a code for missing ones.
GAP = 0.5
# A value is far out past this many median deviations, which for normal data are 3.4 to 4 standard deviations.
FAR = 5.0
# In a column whose tail goes well beyond FAR, the values just short of it are tail too, and would dominate
# the variance. So the limit is drawn in, as far as this, which still holds four fifths of normal data.
NEAR = 2.0

Bracket = tuple[Array, Array]
# From some rows of the design to the values whose medians are wanted, and the weight of each value.
Measure = Callable[[Data], tuple[Array, Array]]


def _by_block(statistic: Callable[[Array, Array], PyTree], measure: Measure, rows: Data) -> PyTree:
    """A statistic of the values and their weights in each block of rows, with the blocks on a first axis."""
    return over_blocks(lambda block: statistic(*measure(block)), rows, rows.x.shape[1])


def _inside(values: Array, weights: Array, bracket: Bracket) -> Array:
    return (values > bracket[0]) & (values < bracket[1]) & (weights > 0)


def _least_within(measure: Measure, rows: Data, bracket: Bracket) -> Array:
    def least(values: Array, weights: Array) -> Array:
        return jnp.where(_inside(values, weights, bracket), values, jnp.inf).min(0)

    return _by_block(least, measure, rows).min(0)


def _mean_within(measure: Measure, rows: Data, bracket: Bracket, least: Array) -> Array:
    """The mean of each column's values strictly inside its bracket. It is exact if all equal the `least`."""

    def sums(values: Array, weights: Array) -> tuple[Array, Array]:
        inside = _inside(values, weights, bracket)
        kept = jnp.where(inside, weights, 0)
        return (kept * jnp.where(inside, values - least, 0)).sum(0), kept.sum(0)

    excess, total = (part.sum(0) for part in _by_block(sums, measure, rows))
    return least + excess / jnp.where(total > 0, total, 1)


def _sides(measure: Measure, rows: Data, pivot: Array) -> tuple[Array, Array]:
    """Whether each pivot is too low to serve as the median, and whether it is too high."""

    def sums(values: Array, weights: Array) -> tuple[Array, ...]:
        distances = jnp.abs(values - pivot)
        return (
            jnp.where(weights > 0, distances, jnp.inf).min(0),
            jnp.where(values > pivot, weights, 0).sum(0),
            jnp.where(values < pivot, weights, 0).sum(0),
            (weights * distances).sum(0),
            weights.sum(0),
        )

    nearest, *parts = _by_block(sums, measure, rows)
    above, below, distance, total = (part.sum(0) for part in parts)
    in_gap = nearest.min(0) * total > GAP * distance
    too_low = (above > SIDE * total) | (in_gap & (above > below))
    too_high = (below > SIDE * total) | (in_gap & (below > above))
    return too_low, too_high


def _rough_median(measure: Callable[..., tuple[Array, Array]], rows: Data, centre: Array) -> Array:
    """A middle value of each column, by quickselect with the mean as pivot. With no weight it is `inf`."""
    # A loop of unknown length has no reverse derivative, and the bracket that it finds needs none.
    fixed_rows, fixed_centre = jax.lax.stop_gradient((rows, centre))
    fixed = (partial(measure, centre=fixed_centre), fixed_rows)

    def narrow(state: tuple[Bracket, Array, Array]) -> tuple[Bracket, Array, Array]:
        low, high = state[0]
        least = _least_within(*fixed, (low, high))
        pivot = _mean_within(*fixed, (low, high), least)
        too_low, too_high = _sides(*fixed, pivot)
        new_low = jnp.where(too_low, pivot, low)
        new_high = jnp.where(too_high, pivot, high)
        return (new_low, new_high), least, ((new_low > low) | (new_high < high)).any()

    unbounded = jnp.full(rows.x.shape[1], jnp.inf, rows.x.dtype)
    start = ((-unbounded, unbounded), unbounded, jnp.asarray(True))
    bracket, least, _ = jax.lax.while_loop(lambda state: state[2], narrow, start)
    return _mean_within(partial(measure, centre=centre), rows, bracket, least)


def _values(rows: Data, centre: Array) -> tuple[Array, Array]:
    return rows.x, rows.weights[:, None]


def _deviations(rows: Data, centre: Array) -> tuple[Array, Array]:
    deviations = jnp.abs(rows.x - centre)
    return deviations, rows.weights[:, None] * (deviations > ROUNDING * jnp.abs(centre))


def discounts(table: Array, weights: Array) -> Array:
    """For each row, 1 unless one of its values is beyond its column's limit, and then less.

    The mean and the standard deviation of a long-tailed column describe none of its rows. Moments taken with
    these weights describe most of them, and are the plain moments when no row is far out.

    A discount is the fourth power of the limit over the distance. That makes a row's share of the variance
    fade as it moves out, which the square would not. Values that equal the median are left out of the median
    deviation. So an indicator, however rare, has no far rows, and a column that is mostly zero is measured by
    its other values.
    """
    if not table.shape[1]:
        return jnp.ones(len(table))
    rows = Data(None, table, weights)
    centre = _rough_median(_values, rows, jnp.zeros(()))
    usual = _rough_median(_deviations, rows, centre)
    usual = jnp.where(usual < jnp.inf, usual, 1)

    def largest(deviations: Array, weights: Array) -> Array:
        return jnp.where(weights > 0, deviations, 0).max(0)

    furthest = _by_block(largest, partial(_deviations, centre=centre), rows).max(0) / usual
    limits = jnp.maximum(FAR**2 / jnp.maximum(furthest, FAR), NEAR)
    return jnp.maximum((jnp.abs(table - centre) / usual / limits).max(1), 1) ** -4
