"""The incomplete gamma and beta functions, as the logs of both tails, with derivatives in every argument.

JAX's own underflow far out, and lack derivatives in their shapes. These evaluate the continued fractions of
the Digital Library of Mathematical Functions, §8.9 and §8.17, from the side of the smaller tail.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mmljax.core.fisher.from_support import differentiated_forwards
from mmljax.core.linalg import select
from mmljax.core.margins.base import Tails, complement
from mmljax.core.special import HALF_LOG_2PI, log_gap, stirling_error

# A fraction has converged once a step changes it by less than this share, which is above its rounding.
CONVERGED = 1e-13
# Near the mean, a fraction takes about the cube root of its shapes in steps. These serve any count in floats.
MAX_STEPS = 2_000_000
# This stands for a denominator of zero.
TINY = 1e-150
# The fraction of the upper gamma tail is slow near zero, so it takes over only this far above the shape.
UPPER_FROM = 3.0


def _log_fraction(first: Array, terms: Callable[[Array], tuple[Array, Array]]) -> Array:
    """The log of `first + a₁ / (b₁ + a₂ / (b₂ + ...))`, by Lentz's method. `terms(k)` is `(aₖ, bₖ)`."""

    def nonzero(value: Array) -> Array:
        return jnp.where(value == 0, TINY, value)

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        k, value, upper, lower, _ = state
        before = value
        # Odd and even steps differ in size, so they are taken in pairs.
        for a, b in (terms(k), terms(k + 1)):
            upper = nonzero(b + a / upper)
            lower = 1 / nonzero(b + a * lower)
            value *= upper * lower
        return k + 2, value, upper, lower, jnp.abs(value - before) > CONVERGED * jnp.abs(value)

    first = nonzero(first)
    start: tuple[Array, ...] = (jnp.ones(()), first, first, jnp.zeros(()), jnp.ones((), bool))
    _, value, _, _, goes_on = jax.lax.while_loop(lambda s: s[4] & (s[0] < MAX_STEPS), advance, start)
    return jnp.where(goes_on, jnp.nan, jnp.log(value))


def _both(log_tail: Array, is_upper: Array) -> Tails:
    rest = complement(log_tail)
    return select(is_upper, Tails(rest, log_tail), Tails(log_tail, rest))


def _gamma(shape: Array, x: Array) -> Tails:
    is_upper = x > shape + UPPER_FROM

    def terms(k: Array) -> tuple[Array, Array]:
        half = jnp.floor(k / 2)
        of_lower = jnp.where(k > 2 * half, -(shape + half), half) * x, shape + k
        return select(is_upper, (k * (shape - k), x - shape + 2 * k + 1), of_lower)

    log_peak = jnp.log(shape) / 2 - HALF_LOG_2PI - stirling_error(shape)
    log_front = log_peak - shape * log_gap((x - shape) / shape, x / shape)
    return _both(log_front - _log_fraction(jnp.where(is_upper, x - shape + 1, shape), terms), is_upper)


def _beta(a: Array, b: Array, x: Array, rest: Array) -> Tails:
    total = a + b
    is_upper = x * (b + 1) > rest * (a + 1)
    a, b, x, rest = select(is_upper, (b, a, rest, x), (a, b, x, rest))

    def terms(k: Array) -> tuple[Array, Array]:
        half = jnp.floor(k / 2)
        above = jnp.where(k > 2 * half, -(a + half) * (total + half), half * (b - half))
        return above * x / ((a + k - 1) * (a + k)), jnp.ones(())

    excess = x * b - rest * a
    deviance = a * log_gap(excess / a, x * total / a) + b * log_gap(-excess / b, rest * total / b)
    log_peak = jnp.log(b / (a * total)) / 2 - HALF_LOG_2PI
    log_peak += stirling_error(total) - stirling_error(a) - stirling_error(b)
    return _both(log_peak - deviance - _log_fraction(jnp.ones(()), terms), is_upper)


def _with_ends(tails: Tails, is_first: Array, is_last: Array) -> Tails:
    below = jnp.where(is_first, -jnp.inf, jnp.where(is_last, 0, tails.below))
    return Tails(below, jnp.where(is_first, 0, jnp.where(is_last, -jnp.inf, tails.above)))


def _scalars(*arguments: ArrayLike) -> list[Array]:
    return [jnp.asarray(argument, float).reshape(()) for argument in arguments]


def gamma_tails(shape: ArrayLike, x: ArrayLike) -> Tails:
    """Those at `x` of a gamma variate of scale 1. A shape of zero has all its mass below any `x`."""
    shape, x = _scalars(shape, x)
    is_last = (x == jnp.inf) | (shape <= 0)
    is_first = (x <= 0) & ~is_last
    inside = select(is_first | is_last, _scalars(1, 1), [shape, x])
    return _with_ends(differentiated_forwards(_gamma, *inside), is_first, is_last)


def beta_tails(a: ArrayLike, b: ArrayLike, x: ArrayLike, rest: ArrayLike) -> Tails:
    """Those at `x` of a beta variate. `rest` is `1 - x`, which the caller works out without cancellation."""
    a, b, x, rest = _scalars(a, b, x, rest)
    is_last = (a <= 0) | ((rest <= 0) & (b > 0))
    is_first = ((b <= 0) | (x <= 0)) & ~is_last
    inside = select(is_first | is_last, _scalars(1, 1, 0.5, 0.5), [a, b, x, rest])
    return _with_ends(differentiated_forwards(_beta, *inside), is_first, is_last)
