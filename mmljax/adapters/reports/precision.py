"""The precision to which a message states each parameter: the width of its quantising cell.

A cell has the volume `(κ_p^p det F)^(-1/2)`, and is a cube in coordinates in which `F` is the identity. One
unit of those moves a parameter by its standard error, so the edge is `stderr / √κ_p`. For one parameter that
is `√(12/F)`, and for uncorrelated ones the widths multiply to the volume. The region code charges for the
same volume, with the region's covariance in place of `F⁻¹`.
"""

import numpy as np

from mmljax.core.length import cell_edge
from mmljax.core.local.whole import Rows
from mmljax.host.results import Fit, Fits
from mmljax.models.factors import FactorModel


def precision_of(result: Fit | Fits) -> np.ndarray | None:
    """A width for each dataset and flattened value, or None where the standard errors do not give it.

    That is so for a method without a length, and for a code that quantises in a way of its own.
    """
    model = result.model
    by_covariance = model.code is None or isinstance(model, Rows | FactorModel)
    if result.method not in {"mml", "mml87"} or not by_covariance:
        return None
    return result.estimates.stderr * cell_edge(model.layout.size)
