"""The summaries from which the priors of a linear predictor take their scale, and its fit starts.

Beside those of `whitening.solved`, each function gives these:

    level_means, level_offset: The columns and the offset at which the predictor's level is measured.
    level: The data's own level, on the scale of the predictor.
    unit: The change in the predictor that counts as an ordinary effect.
    origin: Without an intercept, the level about which the prior is centred, less the offset.
    start, start_slopes: The starting intercept and coefficients.
"""

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logsumexp

from mmljax.core.prior.scales import Scales
from mmljax.models import priors, whitening
from mmljax.models.regressions import bulk
from mmljax.models.regressions.design import Rows
from mmljax.models.regressions.links import Link

# Under a bounded link, a start keeps this share of its distance from the bound, whatever the offsets.
MARGIN = 0.1


def _whitened(values: Array, rows: Rows, padding: Scales, centred: bool) -> Scales:
    found = whitening.whiten(values, rows.weights, rows.table, centred=centred)
    return whitening.solved(found | padding) | _means(rows, found, centred)


def _whitened_bulk(values: Array, rows: Rows, padding: Scales, centred: bool) -> Scales:
    """The same for the bulk of the rows. Far rows soon have certain outcomes, and then tell nothing."""
    shares = bulk.discounts(rows.table, rows.weights)
    in_bulk = rows._replace(weights=rows.weights * shares)
    found = whitening.whiten(values, in_bulk.weights, rows.table, centred=centred)
    found["sizes"] = whitening.largest(rows.table, jnp.sqrt(shares))
    found["rows"] = rows.weights.sum()
    return whitening.solved(found | padding) | _means(in_bulk, found, centred)


def _means(rows: Rows, whitened: Scales, centred: bool) -> Scales:
    """The means of the columns and of the offset. `constant` is the columns' best fit to 1, once whitened."""
    offset = priors.moments(rows.offset, rows.weights)
    found = {"level_offset": offset["centre"], "offset_spread": offset["spread"]}
    if centred:
        return found | {"level_means": whitened["means"]}
    means = rows.weights @ rows.table / rows.weights.sum()
    inverse = whitening.inverse_root(whitened)
    constant = means @ inverse
    return found | {"level_means": means, "constant": constant, "constant_slopes": inverse @ constant}


def _over_events(scales: Scales, rows: Rows, events: Array, total: Array) -> Scales:
    """Under a log link the level is taken where the events are, for there the slopes do not affect it."""
    means = scales["level_means"]
    exposure = logsumexp(jnp.where(rows.weights > 0, rows.offset, -jnp.inf), b=rows.weights)
    return {
        "level_means": means + events @ (rows.table - means) / total,
        "level_offset": exposure - jnp.log(rows.weights.sum()),
    }


def _level_start(scales: Scales, rows: Rows, link: Link, start: Array) -> Scales:
    """The start at which the columns have no effect, and the predictor is `start` at the level's offset."""
    constant = start - scales["level_offset"]
    if link.is_bounded:
        # An offset must not take any row past the bound, which is at zero.
        side = jnp.sign(start)
        least = jnp.where(rows.weights > 0, side * rows.offset, jnp.inf).min()
        constant = side * jnp.maximum(side * constant, MARGIN * side * start - least)
    if "constant" not in scales:
        return {"start": constant, "start_slopes": jnp.zeros_like(scales["means"])}
    return {"start_slopes": (constant if link.is_bounded else scales["origin"]) * scales["constant_slopes"]}


def _about(natural: Array, scales: Scales, link: Link) -> Scales:
    """The level of a mean with this `natural` value. The unit is a change of 1 in that value."""
    level = link.predictor(natural)
    origin = jnp.zeros(()) if link.is_bounded else -scales["level_offset"]
    return {"level": level, "unit": jnp.exp(-link.log_slope(level)), "origin": origin}


def of_trials(rows: Rows, link: Link, padding: Scales, centred: bool) -> Scales:
    """For successes. A row weighs as its trials do, so that pooling like rows changes no prior."""
    each = rows._replace(weights=rows.weights * rows.trials)
    scales = _whitened_bulk(rows.y / jnp.maximum(rows.trials, 1), each, padding, centred)
    # Half a trial of each kind gives a level to outcomes that are all alike.
    successes = rows.weights @ rows.y + 0.5
    failures = rows.weights @ (rows.trials - rows.y) + 0.5
    scales |= _about(jnp.log(successes / failures), scales, link)
    stretch = jnp.sqrt(1 + link.flattening * scales["offset_spread"] ** 2)
    return scales | _level_start(scales, each, link, scales["level"] * stretch)


def of_counts(rows: Rows, link: Link, padding: Scales, centred: bool) -> Scales:
    """For counts. Their `mean` has half a count added, which gives a scale to data that are all zero."""
    scales = _whitened_bulk(rows.y, rows, padding, centred)
    total = rows.weights @ rows.y + 0.5
    scales["mean"] = total / scales["rows"]
    if not link.is_bounded:
        scales |= _over_events(scales, rows, rows.weights * rows.y, total)
    scales |= _about(jnp.log(scales["mean"]), scales, link)
    return scales | _level_start(scales, rows, link, scales["level"])


def of_unknown(rows: Rows, link: Link, padding: Scales, centred: bool) -> Scales:
    """For a predictor of which nothing is known, and which is taken to have no units."""
    scales = _whitened_bulk(rows.offset, rows, padding, centred)
    scales |= _about(jnp.zeros(()), scales, link)
    return scales | _level_start(scales, rows, link, scales["level"])


def of_transformed(values: Array, rows: Rows, padding: Scales, centred: bool) -> Scales:
    """For continuous `values` that are the predictor plus noise, as the logs of a gamma sample are."""
    scales = _whitened(values - rows.offset, rows, padding, centred)
    scales["size"] = jnp.maximum(scales["size"], jnp.abs(values).max())
    level = jnp.average(values, weights=rows.weights)
    start = scales["centre"] - scales["means"] @ scales["slopes"]
    found = {"level": level, "unit": scales["spread"], "origin": jnp.zeros(())}
    return scales | found | {"start": start, "start_slopes": scales["slopes"]}


def logs(y: Array) -> Array:
    """Values that have no log are refused elsewhere, by name."""
    return jnp.log(jnp.where(y > 0, y, 1))


def of_logs(values: Array, rows: Rows, padding: Scales, centred: bool) -> Scales:
    """`of_transformed`, for values whose origin is arbitrary, as that of a log is.

    Without an intercept the prior is centred on their mean, so that the means of cells are free of units.
    """
    scales = of_transformed(values, rows, padding, centred)
    # The log of a rounded number has an error of its own.
    scales["size"] += 1
    if centred:
        return scales
    origin = scales["level"] - scales["level_offset"]
    missed = scales["projection"] - origin * scales["constant"]
    return scales | {"origin": origin, "unit": jnp.sqrt(scales["residual"] ** 2 + missed @ missed)}


def of_linearised(rows: Rows, link: Link, padding: Scales, centred: bool) -> Scales:
    """For continuous values about a positive mean, by the link's tangent at their own `mean`."""
    moments = priors.moments(rows.y, rows.weights)
    mean = jnp.where(moments["centre"] > 0, moments["centre"], 1)
    scales = _whitened(rows.y, rows, padding, centred)
    scales["mean"] = moments["centre"]
    if not link.is_bounded:
        sizes = rows.weights * jnp.abs(rows.y)
        scales |= _over_events(scales, rows, sizes, jnp.where(sizes.any(), sizes.sum(), 1))
    scales |= _about(jnp.log(mean), scales, link)
    scales["unit"] *= scales["spread"] / mean
    scales["origin"] += 0 if link.is_bounded else scales["level"]
    return scales | _level_start(scales, rows, link, scales["level"])
