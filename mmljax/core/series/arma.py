"""The exact one-step predictions of an ARMA process, at a cost for each step that is linear in its order.

The Kalman filter of a stationary process changes its covariance by a matrix of rank one, so only that change
is kept (Morf, Sidhu and Kailath 1974). Variances are in units of the innovations' own.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.series.autoregression import innovations_of


class Filter(NamedTuple):
    """What the past says of the values to come.

    Attributes:
        mean, variance: Those of the next value.
        later: The share of the past in each later value, less what the autoregression will carry to it.
        gain: The covariance of the next error of prediction with `later`, and with a last element.
        change: The vector whose square is the next change in the state's covariance.
    """

    mean: Array
    variance: Array
    later: Array
    gain: Array
    change: Array


def multiplied(plain: Array, seasonal: Array, period: int) -> Array:
    """The coefficients, from lag 1, of `(1 + Σ plain Bⁱ)(1 + Σ seasonal Bˢʲ)`, where `s` is the period."""
    longest = period * len(seasonal)
    product = jnp.pad(plain, (0, longest))
    for place, coefficient in enumerate(seasonal):
        lag = period * (place + 1)
        product += coefficient * jnp.pad(jnp.append(1, plain), (lag - 1, longest - lag))
    return product


def _of_autoregression(ar: Array, count: int) -> Array:
    """The first `count` autocovariances, of which there are more than the order."""
    order = len(ar)
    innovations = innovations_of(ar)
    first = jnp.eye(1, count)[0] * jnp.exp(2 * innovations.log_sds[0])
    if not order:
        return first

    def extend(known: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
        lag, weights = row
        before = jax.lax.dynamic_slice_in_dim(known, jnp.maximum(lag - order, 0), order)
        return known.at[lag].set((weights * before).sum()), None

    lags = np.arange(1, count)
    rows = jnp.asarray(lags), innovations.predictors[np.minimum(lags, order)]
    # A loop costs more than the few lags of a small model do.
    return jax.lax.scan(extend, first, rows, unroll=count <= 4)[0]


def autocovariances(ar: Array, ma: Array, count: int) -> Array:
    """Those at the lags from 0 to `count - 1`, which is at least the order of `ar`."""
    weights = jnp.append(1, ma)
    lags = np.arange(len(weights))
    covariances = _of_autoregression(ar, count + len(ma))
    covariances = (covariances[np.abs(np.arange(count + len(ma))[:, None] - lags)] * weights).sum(1)
    return (covariances[np.arange(count)[:, None] + lags] * weights).sum(1)


def stationary_filter(ar: Array, ma: Array) -> Filter:
    """The filter before any value is known."""
    size = max(len(ar), len(ma), 1)
    covariances = autocovariances(ar, ma, size + 1)
    lags = np.arange(size)[:, None] - np.arange(len(ar))
    gain = covariances[1:] - (jnp.where(lags > 0, covariances[lags.clip(0)], 0) * ar).sum(1)
    return Filter(jnp.zeros(()), covariances[0], jnp.zeros(size - 1), gain, gain)


def filtered(state: Filter, ar: Array, value: Array) -> Filter:
    """The filter after one more value of the centred series."""
    ar = jnp.pad(ar, (0, len(state.gain) - len(ar)))
    means = (
        ar * state.mean + jnp.pad(state.later, (0, 1)) + state.gain * ((value - state.mean) / state.variance)
    )
    moved = ar * state.change[0] + jnp.pad(state.change[1:], (0, 1))
    share = state.change[0] / state.variance
    variance = state.variance - share * state.change[0]
    return Filter(means[0], variance, means[1:], state.gain - share * moved, moved - share * state.gain)
