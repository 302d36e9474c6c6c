"""A density that ends inside its stated support, as an extreme-value distribution does.

Near such an edge the density is a power of the distance, and the score grows as its reciprocal. A fixed rule
fails there, but not in the logarithm of the distance. The nodes then move with the edge, so that derivatives
stay integrable too. This is only a change of variable: a wrong edge leaves the rule's own checks to fail.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.linalg import select
from mmljax.core.quadrature.integrand import Integrand
from mmljax.core.quadrature.lines import Bulk, Line, locate
from mmljax.core.spaces import Box

# An edge that is more widths than this from the bulk is beyond all that a rule resolves.
FAR = 200.0
# The information is finite if the density falls as a power above 1. Nearer to 1 than this, it lies too deep
# in the tail for floating point.
LEAST_POWER = 1.2
# Within this power of the rounding error of an edge, the distance has too few digits, and the density is
# taken to be its power law.
NEAREST = 0.45


def _nearest_edge(line: Line, integrand: Integrand, bulk: Bulk) -> Array:
    """Where on the line the first of the margins would reach zero, if each were linear in `y`."""
    assert integrand.margins is not None
    y = line.at(bulk.centre)[0]
    margins, slopes = jax.jvp(integrand.margins, (y,), (jnp.ones_like(y),))
    edges = line.box.unconstrain(y - margins / slopes)
    return edges[jnp.argmin(jnp.nan_to_num(jnp.abs(edges - bulk.centre), nan=jnp.inf))]


def away_from_edge(space: Box, integrand: Integrand) -> Integrand:
    """The same density, on a real line whose upper end is the nearest edge, if it has one that will do."""
    line = Line(space, integrand.dtype)
    bulk = locate(partial(line.log_density, integrand), line.scan(fine=False))
    edge = _nearest_edge(line, integrand, bulk)
    span = jax.lax.stop_gradient(edge) - bulk.centre
    rounding = jnp.finfo(line.dtype).eps * (1 + jnp.abs(bulk.centre / span))
    deepest = -NEAREST * jnp.log(rounding)

    def at(t: Array) -> tuple[Array, Array]:
        y, log_slope = line.at(t)
        log_density, score = integrand.score(y)
        return jnp.where((t > line.low) & (t < line.high), log_density + log_slope, -jnp.inf), score

    last, before = jax.vmap(at)(edge - span * jnp.exp(np.array([0, 1], line.dtype) - deepest))[0]
    # A density that vanishes faster than any power may have underflowed at both points.
    power = jnp.where(jnp.isfinite(last), before - last, -np.log(jnp.finfo(line.dtype).tiny))
    is_used = (jnp.abs(span) < FAR * bulk.width) & (power > LEAST_POWER)

    def place(u: Array, edge: Array, power: Array) -> tuple[Array, Array, Array]:
        """The point on the line; the log of what multiplies its density; and that for its score."""
        beyond = jnp.maximum(u - deepest, 0)
        near_edge = (edge - span * jnp.exp(beyond - u), jnp.log(jnp.abs(span)) - u - power * beyond, beyond)
        plain = (bulk.centre + bulk.width * u, jnp.log(bulk.width), 0)
        return select(is_used, near_edge, plain)

    def log_information(u: Array) -> Array:
        t, log_factor, _ = place(u, *jax.lax.stop_gradient((edge, power)))
        log_density = jnp.where(
            (t > line.low) & (t < line.high), line.log_density(integrand, t[None])[0], -jnp.inf
        )
        # The nodes must follow the square of the score, which outlasts the mass.
        return log_density + log_factor + jnp.where(is_used, 2 * jax.nn.softplus(u), 0)

    def score(u: Array) -> tuple[Array, Array]:
        t, log_factor, log_growth = place(u, edge, power)
        log_density, scores = at(t)
        return log_density + log_factor, scores * jnp.exp(log_growth)

    return Integrand(log_information, score, integrand.hints, integrand.size)
