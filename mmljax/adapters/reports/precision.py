"""The precision to which a message states each parameter: the width of its quantising cell.

A cell has the volume `(κ_p^p det F)^(-1/2)`, and is a cube in coordinates in which `F` is the identity. One
unit of those moves a parameter by its standard error, so the edge is `stderr / √κ_p`. For one parameter that
is `√(12/F)`, and for uncorrelated ones the widths multiply to the volume. The region code charges for the
same volume, with the region's covariance in place of `F⁻¹`.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.length import lattice_term
from mmljax.core.local.whole import Rows
from mmljax.host.results import Fit, Fits
from mmljax.models.factors import FactorModel
from mmljax.searches.clusters.clustering import Clustering


def cell_edge(p: int) -> float:
    """`1/√κ_p`, in standard errors. It rises from 3.46 for one parameter to 4.13 for very many."""
    return math.exp(-lattice_term(p) / p) if p else math.nan


def precision_of(result: Fit | Fits) -> np.ndarray | None:
    """A width for each dataset and flattened value, or None where the standard errors do not give it.

    That is so for a method without a length, and for a code that quantises in a way of its own.
    """
    model = result.model
    by_covariance = model.code is None or isinstance(model, Rows | FactorModel)
    if result.method not in {"mml", "mml87"} or not by_covariance:
        return None
    return result.estimates.stderr * cell_edge(model.layout.size)


def class_precision(clustering: Clustering) -> np.ndarray:
    """A row for each class: the width for its weight, and then for each of its flattened values.

    A class is stated by the information in its share of the rows. Where classes overlap, that is finer than
    their standard errors suggest, since those allow for not knowing which rows are whose.
    """
    model, settled, weights = clustering.model, clustering._settled, clustering.weights
    layout, chart = model.component.reach.layout, settled.last.classes.chart

    def spread(anchor: Array, basis: Array) -> Array:
        return jnp.linalg.norm(layout.tangents(anchor, jnp.zeros(layout.size), basis), axis=1)

    with jax.enable_x64():
        compiled = model.component.cache.setdefault(class_precision, jax.jit(jax.vmap(spread)))
        spreads = np.asarray(compiled(chart.anchor, chart.basis))
    spreads = spreads * np.reshape(np.where(settled.check.region, settled.check.excess.width, 1), (-1, 1))
    of_weights = np.sqrt(weights * (1 - weights) / clustering.sizes.sum())
    return np.column_stack([of_weights, spreads[clustering._order]]) * cell_edge(model.layout.size)
