"""The bulk of a design's rows, whose moments no long tail or code for a missing value can dominate."""

import jax
import jax.numpy as jnp
from jax import Array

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


def _mean_within(values: Array, weights: Array, bracket: Bracket) -> Array:
    """The mean of each column's values strictly inside its bracket. It is exact if they are all equal."""
    low, high = bracket
    inside = (values > low) & (values < high) & (weights > 0)
    least = jnp.where(inside, values, jnp.inf).min(0)
    kept = jnp.where(inside, weights, 0)
    excess = jnp.where(inside, values - least, 0)
    total = kept.sum(0)
    return least + (kept * excess).sum(0) / jnp.where(total > 0, total, 1)


def _rough_median(values: Array, weights: Array) -> Array:
    """A middle value of each column, by quickselect with the mean as pivot. With no weight it is `inf`."""
    # A loop of unknown length has no reverse derivative, and the bracket that it finds needs none.
    fixed_values, fixed_weights = jax.lax.stop_gradient((values, weights))
    total = fixed_weights.sum(0)

    def narrow(state: tuple[Bracket, Array]) -> tuple[Bracket, Array]:
        (low, high), _ = state
        pivot = _mean_within(fixed_values, fixed_weights, (low, high))
        above = jnp.where(fixed_values > pivot, fixed_weights, 0).sum(0)
        below = jnp.where(fixed_values < pivot, fixed_weights, 0).sum(0)
        distances = jnp.abs(fixed_values - pivot)
        nearest = jnp.where(fixed_weights > 0, distances, jnp.inf).min(0)
        in_gap = nearest * total > GAP * (fixed_weights * distances).sum(0)
        too_low = (above > SIDE * total) | (in_gap & (above > below))
        too_high = (below > SIDE * total) | (in_gap & (below > above))
        new_low = jnp.where(too_low, pivot, low)
        new_high = jnp.where(too_high, pivot, high)
        return (new_low, new_high), ((new_low > low) | (new_high < high)).any()

    unbounded = jnp.full(values.shape[1], jnp.inf, values.dtype)
    start = ((-unbounded, unbounded), jnp.asarray(True))
    bracket, _ = jax.lax.while_loop(lambda state: state[1], narrow, start)
    return _mean_within(values, weights, bracket)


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
    centre = _rough_median(table, weights[:, None])
    deviations = jnp.abs(table - centre)
    counted = weights[:, None] * (deviations > ROUNDING * jnp.abs(centre))
    usual = _rough_median(deviations, counted)
    distances = deviations / jnp.where(usual < jnp.inf, usual, 1)
    furthest = jnp.where(counted > 0, distances, 0).max(0)
    limits = jnp.maximum(FAR**2 / jnp.maximum(furthest, FAR), NEAR)
    return jnp.maximum((distances / limits).max(1), 1) ** -4
