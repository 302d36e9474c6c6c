"""A chunk of datasets on its way into a fit, and room for the estimates on their way out."""

from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np

from mmljax.core.code import CodeInfo
from mmljax.core.dataset import Data, map_in_order
from mmljax.core.fitter import STORED_COVARIANCE, Estimates
from mmljax.core.model import Model
from mmljax.core.typing import PyTree
from mmljax.core.uncertainty.posterior import SCORES


class Chunk(NamedTuple):
    """Datasets of one shape, in float64, that are fitted together."""

    positions: np.ndarray  # Where each dataset stands in the user's batch.
    data: Data  # Each array has the datasets on its first axis, unless it is shared.
    shared_x: bool  # Whether one `x` serves every dataset.
    shared_weights: bool
    status: np.ndarray  # `Status.OK`, or what is wrong with each dataset. A faulty one is never read.

    @classmethod
    def of(cls, data: Data) -> "Chunk":
        """One sound dataset."""
        return cls(np.zeros(1, int), data._replace(y=data.y[None]), True, True, np.zeros(1, np.int8))

    def select(self, index: int | slice | np.ndarray) -> "Chunk":
        """Some of its datasets. With an integer, the `data` are those of one, and have no axis for it."""
        parts = zip(self.data, (False, self.shared_x, self.shared_weights), strict=True)
        data = Data(*(part if shared else map_in_order(itemgetter(index), part) for part, shared in parts))
        return self._replace(positions=self.positions[index], data=data, status=self.status[index])


def covariance_shape(model: Model) -> tuple[int, int]:
    """The shape of the covariance that each fit stores: whole, packed or empty."""
    p = model.layout.size
    if model.code is None or p <= STORED_COVARIANCE:
        return p, p
    return (p, model.code.packing.columns) if model.code.packing else (0, 0)


def width_of(model: Model) -> int:
    """How many parameters a row touches, which sets the work of a step."""
    return covariance_shape(model)[1] or model.layout.size


def blank_like(count: int, batch: PyTree) -> PyTree:
    """NaN for `count` datasets, in the shapes of a batch of any size."""
    return jax.tree.map(lambda leaf: np.full((count, *leaf.shape[1:]), np.nan), batch)


def blank_estimates(count: int, model: Model) -> Estimates:
    """Room for all that the model's fitter returns."""
    elements = len(model.layout.angles())

    def nan(*shape: int) -> np.ndarray:
        return np.full((count, *shape), np.nan)

    blank = Estimates(
        **{name: nan(elements) for name in ("values", "stderr", "centre", "spread")},
        **{name: nan() for name in ("length", "detail", "mml87", "log_likelihood", "error", "mass", "cost")},
        covariance=nan(*covariance_shape(model)),
        status=np.zeros(count, np.int8),
        region=np.zeros(count, bool),
        steps=np.zeros(count, np.int32),
        undetermined=np.zeros((count, elements), bool),
    )
    if model.code is None or (isinstance(model.code, CodeInfo) and model.code.has_regions):
        return blank._replace(**{name: np.empty(count, object) for name in ("pieces", "rivals", "sampled")})
    quantiles = {name: nan(len(SCORES), *model.params[name].shape) for name in model.code.quantiles}
    return blank._replace(precision=nan(elements), quantiles=quantiles or None)


def codes_of(model: Model, estimates: Estimates) -> tuple[tuple[str, ...], np.ndarray]:
    """The names of a model's codes, and the place among them of each fit's, whether or not it succeeded."""
    names = ("none", "mml87" if model.code is None else model.code.name, "region")
    return names, ~np.isnan(estimates.length) * (1 + estimates.region.astype(np.int8))


def code_names(model: Model, estimates: Estimates) -> np.ndarray:
    """The code of each fit, as objects."""
    names, places = codes_of(model, estimates)
    return np.array(names, object)[places]
