"""Subsets under any model, by fitting them all in one batch."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import jax
import numpy as np
from jax import Array

from mmljax.core.dataset import MIN_ROWS, Data, map_in_order, padded_size, tree_take
from mmljax.core.errors import ModelError
from mmljax.core.jaxpr.recording import Values
from mmljax.core.model import Model
from mmljax.core.prior.scales import Scales
from mmljax.core.settings import in_float64
from mmljax.core.typing import Covariates
from mmljax.host.data.datasets import Datasets
from mmljax.host.data.groups import Group
from mmljax.host.fitters.pipeline import first_scales
from mmljax.host.fitting import failure, fit_datasets, options_for
from mmljax.host.results import Fit, Fits
from mmljax.searches.subsets.base import Subsets, Weights

# Subsets are padded to the whole dataset's size, or to a share of it that is a power of this. Each size costs
# a compilation.
SHRINKAGE = 16
# The bytes of data that are gathered at a time.
GATHERED_BYTES = 2**27


def _with_scales(model: Model, scales: Values) -> Model:
    """The model whose prior takes these `scales`, whatever data it is fitted to."""

    def same(y: Array, weights: Array, x: Covariates = None) -> Scales:
        return {name: scales.in_trace(name) for name in scales}

    twin = copy.copy(model)
    twin.scales = same
    twin.made_by(lambda binder: _with_scales(binder.model(model), binder.values(scales)))
    return twin


class FittedSubsets(Subsets):
    """Each length is that of `fit`, with the scales of the whole dataset.

    Args:
        whole: The dataset, as it was read for the model.

    Attributes:
        is_ordered: Whether the rows are a sequence, so that a subset must be a run of them.
    """

    def __init__(self, whole: Datasets) -> None:
        (group,) = whole.groups
        model = group.model
        if not model.unrounded.takes_padding or model.groupings:
            raise ModelError(
                "The model has parameters or effects that belong to particular rows, or a "
                "likelihood for the whole dataset, so it cannot be fitted to parts of it. Use a model of "
                "independent rows or, for segments, one from `Model.from_steps`."
            )
        self.n = group.own_rows(0)
        self.is_ordered = not model.independent
        self._whole = whole
        self._data = tree_take(group.example, slice(self.n))
        with whole.in_users_terms():
            scales = first_scales(group, only=True)
        self._model = model if scales is None else _with_scales(model, Values(scales))

    def _size_for(self, counts: np.ndarray) -> np.ndarray:
        """The rows to which subsets of these sizes are padded."""
        sizes = [padded_size(self.n)]
        while sizes[0] // SHRINKAGE >= MIN_ROWS:
            sizes.insert(0, padded_size(sizes[0] // SHRINKAGE))
        return np.array(sizes)[np.searchsorted(sizes, counts)]

    def _gathered(self, weights: Weights, size: int) -> Datasets:
        """The subsets as a batch. Each one's spare rows repeat its first, with no weight."""
        places = weights.indptr[:-1, None] + np.arange(size)
        is_own = places < weights.indptr[1:, None]
        places = np.where(is_own, places, places[:, :1])
        y, x, given = map_in_order(lambda leaf: leaf[weights.indices[places]], self._data._asdict()).values()
        data = Data(y, x, given * weights.data[places] * is_own)
        reading = self._whole.reading and self._whole.reading.of_subsets(weights.indices, weights.indptr)
        groups = [Group(self._model, data)]
        return replace(self._whole, groups=groups, observations=data.weights.sum(1), reading=reading)

    def _batches(self, weights: Weights) -> Iterator[tuple[np.ndarray, Fits]]:
        """The positions of some of the subsets that have rows, and their fits."""
        weights = weights.sorted_indices()
        weights.eliminate_zeros()
        counts = np.diff(weights.indptr)
        sizes = np.where(counts > 0, self._size_for(counts), 0)
        row_bytes = sum(leaf[:1].nbytes for leaf in jax.tree.leaves(self._data))
        for size in np.unique(sizes[sizes > 0]).tolist():
            alike = np.flatnonzero(sizes == size)
            for some in np.array_split(alike, -(-len(alike) * size * row_bytes // GATHERED_BYTES)):
                # A lone subset is taken twice, to share the programs of a batch.
                taken = np.resize(some, max(len(some), 2))
                with in_float64():
                    datasets = self._gathered(weights[taken], size)
                    fits = fit_datasets(options_for(datasets.model, "mml"), datasets, progress=False)
                yield some, fits[: len(some)]

    def lengths(self, weights: Weights) -> np.ndarray:
        lengths = np.zeros(weights.shape[0])
        for some, fits in self._batches(weights):
            lengths[some] = np.where(fits.ok, fits.length, np.inf)
        return lengths

    def components(self, weights: Weights) -> list[Fit]:
        found: dict[int, Fit] = {}
        for some, fits in self._batches(weights):
            if not fits.ok.all():
                raise failure(fits.partial(int(fits.ok.argmin())))
            found |= dict(zip(some.tolist(), fits, strict=True))
        return [found[position] for position in range(weights.shape[0])]
