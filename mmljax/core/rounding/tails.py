"""The log-probability of an interval, from the logs of a distribution's two tails."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erfc

from mmljax.core.rounding.intervals import NARROW
from mmljax.core.special import HALF_LOG_2PI, polynomial

# From here on, the asymptotic series of Mills' ratio and of its slope are good to 1e-12.
MILLS_ASYMPTOTIC = 12.0
# These are the coefficients of `t² (1 - t M(t))` in `1/t²`: the odd double factorials, with alternate signs.
MILLS_SERIES = np.cumprod(np.append(1.0, -np.arange(3.0, 24, 2))).tolist()
# Two values of Mills' ratio this close, for their size, would lose two digits in their difference. Two nodes
# of Gauss's rule then integrate its slope to ten.
CLOSE = 1e-2


def from_tails(
    log_tails: Callable[[Array], tuple[Array, Array]],
    log_density: Callable[[Array], Array],
    ends: tuple[Array, Array],
    bounds: tuple[Array | float, Array | float],
    inside: Array,
) -> Array:
    """The log-probability between the `ends`, from the nearer tail.

    Args:
        log_tails: The logs of the probabilities below and above a value that is strictly within the bounds.
        log_density: The log-density at such a value.
        ends: The interval, which may be infinite or reach past the bounds.
        bounds: Those of the support.
        inside: Any value within the bounds, which stands for an end that is not.
    """
    low, high, inside = jnp.broadcast_arrays(*ends, inside)
    is_empty = (high <= bounds[0]) | (low >= bounds[1])
    has_low = (low > bounds[0]) & ~is_empty
    has_high = (high < bounds[1]) & ~is_empty
    cuts = jnp.stack([jnp.where(has_low, low, inside), jnp.where(has_high, high, inside)])
    below, above = log_tails(cuts)
    from_above = has_low & (~has_high | (above[0] < below[1]))
    whole = jnp.where(from_above, above[0], jnp.where(has_high, below[1], 0))
    has_both = has_low & has_high
    log_left_out = jnp.where(has_both, jnp.where(from_above, above[1], below[0]) - whole, -1)
    narrow = log_left_out > -NARROW
    log_share = jnp.where(has_both, jnp.log(-jnp.expm1(jnp.where(narrow, -1, log_left_out))), 0)
    level = log_density(cuts.mean(0)) + jnp.log(jnp.where(narrow, cuts[1] - cuts[0], 1))
    return jnp.where(is_empty, -jnp.inf, jnp.where(narrow, level, whole + log_share))


def _mills(t: Array) -> tuple[Array, Array]:
    """Mills' ratio `M(t) = Φ(-t)/φ(t)`, and minus its slope, for a `t` that is not far below 0."""
    far = t > MILLS_ASYMPTOTIC
    small = jnp.where(far, 0, t)
    inverse = 1 / jnp.where(far, t, 1)
    ratio = math.sqrt(math.pi / 2) * jnp.exp(small**2 / 2) * erfc(small / math.sqrt(2))
    fall = inverse**2 * polynomial(MILLS_SERIES, inverse**2)
    return jnp.where(far, (1 - fall) * inverse, ratio), jnp.where(far, fall, 1 - small * ratio)


def inverse_gaussian(mean: Array, shape: Array, y: Array) -> tuple[Array, Array]:
    """The logs of the probabilities below and above `y`.

    They are `φ(a) (M(-a) + M(b))` and `φ(a) (M(a) - M(b))`, with `a` and `b` at `√(shape/y) (y/mean ∓ 1)`.
    That leaves out the usual factor `exp(2 shape/mean)`, which overflows near the normal limit.
    """
    half_width = jnp.sqrt(shape / y)
    a = half_width * ((y - mean) / mean)
    middle = a + half_width
    offset = half_width / math.sqrt(3)
    points = [jnp.where(a < 0, -a, a), middle + half_width, middle - offset, middle + offset]
    close = 2 * half_width < CLOSE * jnp.maximum(1, a)
    points[2:] = [jnp.where(close, point, 0) for point in points[2:]]
    ratios, falls = _mills(jnp.stack(points))
    log_height = -(a**2) / 2 - HALF_LOG_2PI
    is_above = close | (a >= 0)
    difference = jnp.where(close, half_width * (falls[2] + falls[3]), ratios[0] - ratios[1])
    direct = log_height + jnp.log(jnp.where(is_above, difference, ratios[0] + ratios[1]))
    other = jnp.log1p(-jnp.exp(direct))
    return jnp.where(is_above, other, direct), jnp.where(is_above, direct, other)
