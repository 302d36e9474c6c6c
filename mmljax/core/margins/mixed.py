"""A weighted mixture of margins: of a mixture's components, or of one row under many values of `theta`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from mmljax.core.margins.base import Margin, Tails
from mmljax.core.margins.closed import Closed, Listed, log_sum
from mmljax.core.margins.tabulated import MASS_TOLERANCE, Sampled, Tabulated
from mmljax.core.typing import PyTree


def mixed(component: Callable[[Array], Margin], log_weights: Array) -> Margin:
    """`component(k)` is the margin of the weight `k`, where `k` may be traced. All must have one support."""
    places = jnp.arange(len(log_weights))
    first = component(places[0])

    def each(question: Callable[..., PyTree]) -> PyTree:
        return jax.vmap(lambda place: question(component(place)))(places)

    def log_density(y: Array) -> Array:
        return log_sum(log_weights + each(lambda margin: margin.log_density(y)))

    def tails(y: Array) -> Tails:
        return Tails(*(log_sum(log_weights + logs) for logs in each(lambda margin: margin.tails(y))))

    if isinstance(first, Sampled):
        shares = each(lambda margin: jax.nn.log_softmax(margin.log_weights)) + log_weights[:, None]
        return Sampled(first.space, each(lambda margin: margin.draws).ravel(), shares.ravel())
    if isinstance(first, Listed):
        return Listed(first.space, log_density, MASS_TOLERANCE)
    if not isinstance(first, Closed):
        return Tabulated.of(first.space, log_density, each(lambda margin: margin.hints).T.ravel())
    weights = jnp.exp(log_weights)
    centres = each(lambda margin: margin.centre)
    widths = jnp.nan_to_num(each(lambda margin: margin.width))
    centre = weights @ centres
    return Closed(first.space, log_density, tails, centre, weights @ (widths + jnp.abs(centres - centre)))
