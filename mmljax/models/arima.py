"""Seasonal ARIMA models, with the exact likelihood."""

from collections.abc import Callable
from functools import reduce
from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy import stats
from numpy.polynomial.polynomial import polymul, polypow

from mmljax.core.errors import ModelError
from mmljax.core.model import Model
from mmljax.core.prior.scales import Scales
from mmljax.core.series.arma import Filter, filtered, multiplied, stationary_filter
from mmljax.core.series.autoregression import burg
from mmljax.core.series.integrated import Integrated
from mmljax.core.series.stationary import Invertible, Stationary
from mmljax.core.series.steps import FromSteps, Steps
from mmljax.core.spaces import Space, positive, real, whole_size
from mmljax.core.spaces.layout import Layout, Theta
from mmljax.models import priors
from mmljax.models.priors import Fixed, PriorLike, shared
from mmljax.models.series import is_noisy, recurrence_noise

# The stationary covariances take memory in the square of the longest lag.
MAX_LAG = 1_000
# With up to this many coefficients, a start is chosen from a grid of their partial autocorrelations, and only
# a fit that is in doubt has restarts. With more, each fit has them.
GRIDDED = 2
# The two grids differ, so that no start has roots that cancel.
AR_GRID = (-0.85, -0.35, 0.35, 0.85)
MA_GRID = (-0.7, -0.25, 0.25, 0.7)
# The filter takes the noise's variance as what is left of the series' own. With noise of this share of the
# spread, that leaves half the digits.
LEAST_NOISE = 1e-4

NOISELESS = (
    f"earlier values predict the series to within rounding or {LEAST_NOISE:g} of its spread, as when it is "
    "exactly periodic, a smooth trend or explosive. Take differences, remove the cycle, or lower the order"
)


class _State(NamedTuple):
    """The filter of the differences; the values that the next difference needs, latest first; and a count."""

    arma: Filter
    recent: Array
    seen: Array


def _log_opening(y: Array, weights: Array, lead: int) -> Array:
    """The first value costs what a stationary model's mean does. The others are steps of a random walk."""
    half = priors.LOCATION_RANGE * priors.moments(y, weights)["spread"]
    changes = jnp.diff(y)
    size = jnp.sqrt(jnp.average(changes**2, weights=weights[1:]))
    walk = (weights[1:] * stats.norm.logpdf(changes, 0, size))[: lead - 1].sum()
    # A constant series, which only `log_prob` can bring here, has no scale to be coded in.
    return jnp.where(half > 0, walk - jnp.log(2 * half), jnp.nan)


def _differencing(d: int, seasonal_d: int, period: int) -> np.ndarray:
    """The coefficients of `(1 - B)ᵈ (1 - Bˢ)ᴰ`, from lag 0."""
    return polymul(polypow([1, -1], d, None), polypow([1, *[0] * (period - 1), -1], seasonal_d, None))


def _polynomials(theta: Theta, period: int) -> tuple[Array, Array]:
    ar = -multiplied(-theta["ar"], -theta["seasonal_ar"], period)
    return ar, multiplied(theta["ma"], theta["seasonal_ma"], period)


def _steps(differencing: np.ndarray, period: int) -> Steps:
    lead = len(differencing) - 1

    def level(theta: Theta, state: _State) -> Array:
        return -(differencing[1:] * state.recent).sum() if lead else theta["mean"]

    def start(theta: Theta) -> _State:
        return _State(stationary_filter(*_polynomials(theta, period)), jnp.zeros(lead), jnp.zeros(()))

    def predict(theta: Theta, state: _State) -> dist.Normal:
        mean = level(theta, state) + state.arma.mean
        mean = jnp.where(state.seen < lead, state.recent[0], mean) if lead else mean
        return dist.Normal(mean, theta["sd"] * jnp.sqrt(state.arma.variance))

    def update(theta: Theta, state: _State, y: Array) -> _State:
        arma = filtered(state.arma, _polynomials(theta, period)[0], y - level(theta, state))
        if not lead:
            return state._replace(arma=arma)
        arma = jax.tree.map(lambda old, new: jnp.where(state.seen < lead, old, new), state.arma, arma)
        return _State(arma, jnp.append(y, state.recent[:-1]), state.seen + 1)

    return Steps(start, predict, update)


def _differenced(y: Array, count: Array, differencing: np.ndarray) -> tuple[Array, Array]:
    """The differences of the first `count` values, with a weight for each. Padding repeats the first."""
    lead = len(differencing) - 1
    padded = jnp.pad(jnp.ravel(y), (0, lead))
    lags = np.flatnonzero(differencing)
    series = reduce(jnp.add, [differencing[lag] * padded[lead - lag :][: len(y)] for lag in lags])
    counted = jnp.arange(len(y)) < jnp.maximum(count - lead, 1)
    return jnp.where(counted, series, series[0]), counted.astype(float)


def _profile(theta: Theta, series: Array, weights: Array, period: int) -> tuple[Array, Array]:
    """Minus twice the log-likelihood of a centred series at its best `sd`, less a constant; and that `sd`."""
    ar, ma = _polynomials(theta, period)

    def advance(state: Filter, value: Array) -> tuple[Filter, tuple[Array, Array]]:
        return filtered(state, ar, value), ((value - state.mean) ** 2 / state.variance, state.variance)

    squares, variances = jax.lax.scan(advance, stationary_filter(ar, ma), series)[1]
    variance = jnp.average(squares, weights=weights)
    return weights @ jnp.log(variance * variances), jnp.sqrt(variance)


def _init(spaces: dict[str, Stationary], differencing: np.ndarray, period: int) -> Callable[..., Theta]:
    layout = Layout(spaces)
    grids = [MA_GRID if name.endswith("ma") else AR_GRID for name, s in spaces.items() for _ in range(s.size)]

    def init(y: Array, *, scales: Scales) -> Theta:
        series, weights = _differenced(y, scales["values"], differencing)
        level = {} if len(differencing) > 1 else {"mean": scales["centre"]}
        series = weights * (series - level.get("mean", 0)) / scales["spread"]
        if layout.size <= GRIDDED:
            partials = jnp.array(list(product(*grids)), float)
        else:
            order = spaces["ar"].size
            partials = jnp.pad(burg(series, order), (0, layout.size - order))[None]
        thetas = jax.vmap(layout.theta)(2 * jnp.arctanh(partials))
        costs, sds = jax.vmap(lambda theta: _profile(theta, series, weights, period))(thetas)
        best = jnp.argmin(costs)
        return (
            {name: values[best] for name, values in thetas.items()}
            | level
            | {"sd": scales["spread"] * sds[best]}
        )

    return init


def _seasonal_orders(seasonal: object) -> tuple[int, ...]:
    if seasonal is None:
        return 0, 0, 0, 1
    if not isinstance(seasonal, tuple | list) or len(seasonal) != 4:
        raise ModelError(f"`seasonal` must be (P, D, Q, period), such as (0, 1, 1, 12), not {seasonal!r}.")
    orders = [whole_size(value, name, 0) for value, name in zip(seasonal, "PDQ", strict=False)]
    return *orders, whole_size(seasonal[3], "period", 2) if any(orders) else 1


@shared
def arima(
    p: int,
    d: int = 0,
    q: int = 0,
    *,
    seasonal: tuple[int, int, int, int] | None = None,
    mean: PriorLike = None,
    ar: PriorLike = None,
    ma: PriorLike = None,
    seasonal_ar: PriorLike = None,
    seasonal_ma: PriorLike = None,
    sd: PriorLike = None,
) -> Model:
    """A Gaussian ARIMA model, with the exact likelihood. `y` is one series, oldest first.

    With `B` the lag and `s` the period, `z = (1 - B)ᵈ (1 - Bˢ)ᴰ y` follows

        (1 - Σ ar Bⁱ)(1 - Σ seasonal_ar Bˢʲ)(z - mean) = (1 + Σ ma Bⁱ)(1 + Σ seasonal_ma Bˢʲ) sd e

    There is a `mean` only if nothing is differenced. The first `d + D s` values have no differences, and are
    coded by themselves, so that models of any orders can be compared.

    Args:
        p, d, q: The numbers of autoregressive lags, of differences, and of moving-average lags.
        seasonal: `(P, D, Q, period)`, the same for lags that are multiples of the period.
        mean, sd: Priors, in place of those that are flat in the mean and in `log sd`.
        ar, ma, seasonal_ar, seasonal_ma: Priors, in place of those that are uniform on the coefficients of
            stationary and invertible processes.

    Examples:
        >>> import mmljax as mml
        >>> mml.models.arima(0, 1, 1, seasonal=(0, 1, 1, 12)).params["seasonal_ma"]
        invertible(1)
    """
    p, d, q = (whole_size(value, name, 0) for value, name in zip((p, d, q), "pdq", strict=True))
    seasonal_p, seasonal_d, seasonal_q, period = _seasonal_orders(seasonal)
    lead = d + seasonal_d * period
    ar_lags = p + seasonal_p * period
    longest = max(ar_lags, q + seasonal_q * period)
    if max(lead, longest) > MAX_LAG:
        raise ModelError(
            f"The model reaches back {max(lead, longest):,} values, past the limit of {MAX_LAG:,}."
        )
    if lead and mean is not None:
        raise ModelError("A series that is differenced has no `mean`, so it takes no prior for one.")
    differencing = _differencing(d, seasonal_d, period)
    spaces = {
        "ar": Stationary((p,)),
        "ma": Invertible((q,)),
        "seasonal_ar": Stationary((seasonal_p,)),
        "seasonal_ma": Invertible((seasonal_q,)),
    }
    params: dict[str, Space] = {**({} if lead else {"mean": real()}), **spaces, "sd": positive()}
    defaults = {} if lead else {"mean": priors.beside_own_noise(priors.location(), "mean", "sd", sd)}
    defaults |= {name: space.uniform() for name, space in spaces.items()} | {"sd": priors.scale()}
    prior = priors.chosen(
        defaults, mean=mean, ar=ar, ma=ma, seasonal_ar=seasonal_ar, seasonal_ma=seasonal_ma, sd=sd
    )

    def scales(y: Array, weights: Array) -> Scales:
        series, counted = _differenced(y, weights.sum(), differencing)
        moments = priors.moments(series, counted)
        # Differences are no finer than the rounding of the values that they come from.
        rounding = priors.ROUNDING * np.abs(differencing).sum() * jnp.abs(y).max() if lead else 0
        spread = jnp.where(moments["spread"] > rounding, moments["spread"], 0)
        standard = (series - moments["centre"]) / jnp.where(spread > 0, spread, 1)
        noise = spread * recurrence_noise(standard, ar_lags, counted.sum())
        return moments | {"spread": spread, "values": weights.sum(), "noise": noise}

    layout = Layout(params)
    needed = lead + max(layout.size, longest + 1, 2)
    name = f"arima({p}, {d}, {q})" + f"({seasonal_p}, {seasonal_d}, {seasonal_q})[{period}]" * (period > 1)
    constant = (
        "their differences are constant, so they have no noise to estimate" if lead else priors.CONSTANT
    )

    def has_noise(scales: Scales, fixed: Fixed = None) -> Array:
        is_clear = is_noisy(scales) & (scales["noise"] > LEAST_NOISE * scales["spread"])
        return jnp.logical_or(is_clear, "ar" in (fixed or ()))

    requires = {
        f"the series is too short for {name}, which needs {needed} values": lambda s: s["values"] >= needed,
        constant: lambda scales: scales["spread"] > 0,
        NOISELESS: has_noise,
    }
    steps = _steps(differencing, period)
    likelihood = Integrated(layout, steps, lead, _log_opening) if lead else FromSteps(layout, steps)
    likelihood.is_start_searched = Layout(spaces).size <= GRIDDED
    init = _init(spaces, differencing, period)
    return Model(prior, likelihood, params=params, init=init, name=name, scales=scales, requires=requires)
