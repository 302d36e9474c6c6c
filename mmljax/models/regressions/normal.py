"""A mean that is linear in its parameters, plus normal noise."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from mmljax.core.dataset import Data, padded_size
from mmljax.core.prior.factors import Prior
from mmljax.core.prior.scales import Scales
from mmljax.core.spaces import Space, positive
from mmljax.core.spaces.layout import Theta
from mmljax.core.typing import Covariates
from mmljax.models import priors, whitening
from mmljax.models.priors import Fixed, PriorLike, Requirements, lapsing
from mmljax.models.regressions.design import Design
from mmljax.models.regressions.links import NATURAL
from mmljax.models.regressions.parts import Given, Parts, predictor_priors, rank_requirements
from mmljax.models.regressions.predictors import OF_LOCATION

# Rounding may move the fitted values by this many standard errors. The solver gives up at 0.05.
UNRESOLVED = 0.02
# The most nits by which rounding may change the likelihood, where a few rows stand for many.
CONDENSING_ERROR = 1e-4

CANCELLING = "Centre the columns of `x`, and drop any that is nearly collinear"
VARYING = {"`y` is constant, so it gives the priors no scale": lambda scales: scales["spread"] > 0}


def _resolved(scales: Scales, size: Array) -> Array:
    """Whether the residuals stand clear of the rounding error in numbers of this size."""
    return whitening.EPSILON * size * jnp.sqrt(scales["rows"]) < UNRESOLVED * scales["residual"]


def inexact(noise: str, advice: str = CANCELLING) -> Requirements:
    """What the parameter `noise` needs of the residuals of least squares."""
    exact = f"the fit is exact, to within the rounding error of `y`, so there is no `{noise}` to estimate"
    lost = f"the residuals are lost in the rounding error of terms that cancel. {advice}"
    hold = f"with .fix({noise}=...)"
    requires = {
        f"{exact}. To find the coefficients, hold it {hold}": lambda s: _resolved(s, s["size"]),
        f"{lost}; or, if the fit is exact, hold `{noise}` {hold}": lambda s: _resolved(
            s, s["size"] + jnp.abs(s["slopes"]) @ s["sizes"]
        ),
    }
    return lapsing(requires, {noise}, {"coefficients"})


def _degrees_of_freedom(scales: Scales, count: int) -> Array:
    return scales["rows"] - (count - whitening.spare_columns(scales))


def enough_rows(noise: str, count: int) -> Requirements:
    """The parameter `noise` needs a row beyond those that `count` coefficients can fit."""
    needed = f"{count} coefficient{'s' * (count != 1)} and `{noise}` need at least {count + 1}"
    requires = {f"there are too few rows: {needed}": lambda scales: _degrees_of_freedom(scales, count) > 0}
    return lapsing(requires, {noise}, {"coefficients"})


def residual_spread(scales: Scales, count: int) -> Array:
    """The deviation about a least-squares fit of `count` coefficients; if that is exact, about the mean."""
    freedom = jnp.maximum(_degrees_of_freedom(scales, count), 1)
    noise = scales["residual"] * jnp.sqrt(scales["rows"] / freedom)
    return jnp.where(_resolved(scales, scales["size"]), noise, scales["spread"])


def with_normal_noise(
    mean: Callable[[Theta, Covariates], Array],
    params: dict[str, Space],
    prior: dict[str, PriorLike],
    *,
    sd: PriorLike,
    scaled: bool,
    scales: Callable[..., Scales],
    start: Callable[[Array, Array], Theta],
    requires: Requirements,
    advice: str = CANCELLING,
) -> Parts:
    """The model of `y` as `mean(theta, x)` plus noise.

    `params` and `prior` are of the mean's parameters. The prior reads the spread of `y` if `scaled`, and
    `requires` things of `x`. `scales` gives the summaries of `whitening.solved`, and `start` the parameters
    from the constant and the slopes of least squares. `advice` says what to do about terms that cancel.
    """
    count = sum(space.size for space in params.values())

    def starting_values(scales: Scales) -> Theta:
        constant = scales["centre"] - scales["means"] @ scales["slopes"]
        return start(constant, scales["slopes"]) | {"sd": residual_spread(scales, count)}

    return Parts(
        params | {"sd": positive()},
        prior | priors.chosen({"sd": priors.scale()}, sd=sd),
        mean,
        lambda predictor, theta, x: dist.Normal(predictor, theta["sd"]),
        scales,
        starting_values,
        {
            **(enough_rows("sd", count) if sd is None else {}),
            **(VARYING if scaled or sd is None else {}),
            **lapsing(requires, {"coefficients"}),
            **(inexact("sd", advice) if sd is None else {}),
        },
        is_linear=True,
    )


def condensed(width: int, scales: Scales) -> Data | None:
    """Rows for a twin of this `width`, with the means and the covariances of the columns and of `y`.

    Those are all that a linear regression's likelihood reads. The rows are pairs on either side of the means.
    """
    k = len(scales["means"])
    size = scales["size"] + np.abs(scales["slopes"]) @ scales["sizes"]
    # The rounding errors of many rows would cancel, but those of a few heavy ones do not.
    if whitening.EPSILON * size * scales["rows"] > CONDENSING_ERROR * scales["residual"]:
        return None
    root = np.block([[scales["root"], scales["projection"][:, None]], [np.zeros(k), scales["residual"]]])
    pairs = np.append(scales["means"], scales["centre"]) + np.sqrt(k + 1) * np.vstack([root, -root])
    count = padded_size(2 * (width + 1))
    weights = np.where(np.arange(count) < len(pairs), scales["rows"] / len(pairs), 0)
    rows = np.resize(pairs, (count, k + 1))
    x = {
        "columns": np.pad(rows[:, :k], [(0, 0), (0, width - k)]),
        "spare": np.full(count, float(width - k)),
        "offset": np.zeros((count, 1)),
        "trials": np.ones((count, 1)),
    }
    return Data(rows[:, k], x, weights)


def _unless_censored(name: str, usual: Prior, wider: Prior) -> Prior:
    """The `usual` prior, unless open intervals may hide how far the columns take `y`."""

    def is_hidden(scales: Scales) -> Array:
        return (scales["open_share"] > 0) & whitening.used_columns(scales).any()

    def with_level(scales: Scales) -> Scales:
        level = {"level": scales["centre"], "level_means": scales["means"], "level_offset": jnp.zeros(())}
        return scales | level | {"unit": scales["spread"]}

    def log_density(value: Array, scales: Scales, theta: Theta, fixed: Fixed = None) -> Array:
        theta = {**theta, name: value}
        plain = usual.at(name, theta, scales, fixed)
        return jnp.where(is_hidden(scales), wider.at(name, theta, with_level(scales), fixed), plain)

    def describe(scales: Scales, fixed: Fixed = None) -> str:
        if is_hidden(scales):
            return wider.describe(with_level(scales), fixed)
        return usual.describe(scales, fixed)

    return Prior(log_density, describe, normalised=True, vague=True)


def linear(design: Design, given: Given) -> Parts:
    """Linear regression, under Zellner's g-prior."""

    def scales(y: Array, weights: Array, x: Covariates = None) -> Scales:
        rows = design.rows(y, weights, x)
        found = whitening.whiten(y - rows.offset, weights, rows.table, centred=design.has_intercept)
        found["size"] = jnp.maximum(found["size"], jnp.abs(y).max())
        found["open_share"] = jnp.zeros(())
        return whitening.solved(found | design.columns.padding_scales(x))

    sd = given.get("sd")
    level = whitening.on_average(priors.location()) if design.k else priors.location()
    level = priors.beside_own_noise(level, "intercept", "sd", sd)
    wider = OF_LOCATION.coefficients(NATURAL, design.listed, given_level=False)
    defaults = predictor_priors(
        design,
        _unless_censored("intercept", level, OF_LOCATION.intercept(NATURAL)) if design.k else level,
        _unless_censored("coefficients", whitening.g_prior(design.listed), wider),
    )
    return with_normal_noise(
        design.predictor,
        design.params,
        defaults | dict(given),
        sd=sd,
        scaled=any(name not in given and space.size for name, space in design.params.items()),
        scales=scales,
        start=design.by_name,
        requires=rank_requirements(design, given),
    )
