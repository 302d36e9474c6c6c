"""The autoregression, and what series require of their noise."""

from types import FunctionType
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mmljax.core.model import Model
from mmljax.core.prior.factors import Prior
from mmljax.core.prior.scales import Scales
from mmljax.core.series.autoregression import Autoregression, burg, coefficients_of
from mmljax.core.series.stationary import stationary
from mmljax.core.spaces import positive, real
from mmljax.core.spaces.layout import Theta
from mmljax.core.user_code import accepts
from mmljax.models import priors
from mmljax.models.priors import Fixed, PriorLike, shared

# Noise of this share of the spread puts a root about its square from the unit circle, where float64
# coefficients have few digits left to place it with.
LEAST_NOISE = 1e-6

NOISELESS = (
    "the series is not stationary noise, since earlier values predict it to within rounding or "
    f"{LEAST_NOISE:g} of its spread, as when it is exactly periodic, a smooth trend or explosive. Remove the "
    "cycle or the trend, or lower the order"
)


def _standardised(y: Array) -> tuple[Array, Scales]:
    scales = priors.moments(y, jnp.ones(len(y)))
    return (y - scales["centre"]) / jnp.where(scales["spread"] > 0, scales["spread"], 1), scales


def recurrence_noise(series: Array, order: int, count: ArrayLike) -> Array:
    """The error of the best recurrence that serves forwards and backwards, as a stationary one must.

    Where it is zero the likelihood has no maximum. Burg's error would not show that: a sinusoid leaves some.
    Only the first `count` values are used.
    """
    rows = len(series) - order
    if rows <= order // 2 + 1:  # Some recurrence fits any series so short.
        return jnp.ones(())
    windows = jnp.stack([series[start : start + rows] for start in range(order + 1)], 1)
    counted = (jnp.arange(rows) < count - order)[:, None]
    windows = jnp.where(counted, windows - windows.mean(0, where=counted), 0)
    error = jnp.abs(jnp.linalg.qr(jnp.vstack([windows, windows[:, ::-1]]), mode="r")[-1, -1])
    return jnp.where(counted.sum() > order // 2 + 1, error / jnp.sqrt(2 * counted.sum()), 1)


def is_noisy(scales: Scales, fixed: Fixed = None) -> ArrayLike:
    if {"coefficients", "sd"} & set(fixed or ()):  # The likelihood then has a maximum.
        return True
    rounding = priors.ROUNDING * jnp.abs(scales["centre"])
    return scales["noise"] > jnp.maximum(LEAST_NOISE * scales["spread"], rounding)


def _reads_scales(prior: PriorLike) -> bool:
    if isinstance(prior, Prior):
        return not prior.stands_alone
    return isinstance(prior, FunctionType) and not accepts(prior, 1)


@shared
def autoregressive(
    order: int, *, mean: PriorLike = None, coefficients: PriorLike = None, sd: PriorLike = None
) -> Model:
    """A stationary Gaussian autoregression, with the exact likelihood. `y` is one series, oldest first.

    Its parameters are the series' `mean`, the `coefficients` from lag 1, and the innovations' `sd`. Order 0
    has an empty array of coefficients, and the estimates and the length of `normal()`.

    Args:
        order: The number of lags.
        mean, sd: Priors, in place of those that are flat in the mean and in `log sd`.
        coefficients: A prior, in place of the one that is uniform on the stationarity region.

    Examples:
        >>> import mmljax as mml
        >>> model = mml.models.autoregressive(2)
        >>> model.params
        {'mean': real(), 'coefficients': stationary(2), 'sd': positive()}
    """
    space = stationary(order)
    order = space.size
    params = {"mean": real(), "coefficients": space, "sd": positive()}
    location = priors.beside_own_noise(priors.location(), "mean", "sd", sd)
    defaults = {"mean": location, "coefficients": space.uniform(), "sd": priors.scale()}
    prior = priors.chosen(defaults, mean=mean, coefficients=coefficients, sd=sd)

    def scales(y: Array, weights: Array) -> Scales:
        series, moments = _standardised(y)
        noise = moments["spread"] * recurrence_noise(series, order, len(series))
        return moments | {"values": weights.sum(), "noise": noise}

    def init(y: Array) -> Theta:
        series, moments = _standardised(y)
        partials = burg(series, order)
        sd = moments["spread"] * jnp.sqrt(jnp.prod(1 - partials**2))
        return {"mean": moments["centre"], "coefficients": coefficients_of(partials), "sd": sd}

    def is_long_enough(scales: Scales, fixed: Fixed = None) -> Array:
        free = params.keys() - set(fixed or ())
        return scales["values"] >= sum(params[name].size for name in free)

    needed = f"{order + 2} values, one for each parameter"
    short = f"the series is too short for order {order}, which needs {needed}"
    checks: dict[str, Any] = {}
    if order:
        requires = {short: is_long_enough, **priors.VARYING, NOISELESS: is_noisy}
        checks = {"scales": scales, "requires": requires}
    elif any(map(_reads_scales, prior.values())):
        checks = {"scales": priors.moments, "requires": priors.VARYING}
    return Model.from_distributions(
        prior,
        lambda theta: Autoregression(theta["mean"], theta["coefficients"], theta["sd"]),
        params=params,
        init=init,
        independent=False,
        name=f"autoregressive({order})",
        **checks,
    )
