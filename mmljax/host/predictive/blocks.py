"""Running a function of one fit and one row over many of each, in blocks of a few sizes."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from mmljax.core.dataset import BLOCK_ELEMENTS, Data, map_in_order, padded_size, tree_take
from mmljax.core.errors import DataError
from mmljax.core.programs import compiled
from mmljax.core.settings import in_float64
from mmljax.core.typing import PyTree
from mmljax.host.runtime.shapes import power_of_two
from mmljax.host.sources import ChunkSource, Sources

# The most pairs of a fit and a row that step together. A loop runs until the slowest of them ends.
LANES = 1024
# With fewer numbers than this in all, optimising a program would take longer than it saves.
LARGE_JOB = 8 * BLOCK_ELEMENTS

Kernel = Callable[..., PyTree]


class Rows(NamedTuple):
    """Arrays on the axes (fit, row, ...). A first axis of length 1 serves every fit."""

    arrays: PyTree
    length: int


def _of_block(kernel: Kernel, static: tuple, shared: tuple[bool, ...], fits: PyTree, rows: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(rows)

    def of_fit(fit: PyTree, leaves: list[jax.Array]) -> PyTree:
        own = jax.tree.unflatten(structure, leaves)
        if not leaves:
            return tree_take(kernel(*static, fit, own), None)
        return jax.vmap(lambda row: kernel(*static, fit, row))(own)

    leaves = [leaf[0] if is_shared else leaf for leaf, is_shared in zip(leaves, shared, strict=True)]
    if len(jax.tree.leaves(fits)[0]) == 1:
        return tree_take(of_fit(tree_take(fits, 0), leaves), None)
    return jax.vmap(of_fit, (0, [None if is_shared else 0 for is_shared in shared]))(fits, leaves)


def over_rows(kernel: Kernel, static: tuple, fits: PyTree, rows: Rows, elements: int) -> PyTree:
    """`kernel(*static, fit, row)`, on the axes (fit, row, ...). One call holds so many `elements` at once."""
    count = len(jax.tree.leaves(fits)[0])
    lanes = power_of_two(BLOCK_ELEMENTS / elements, LANES)
    height = 1 if rows.length == 1 else min(lanes, padded_size(rows.length))
    width = 1 if count == 1 else min(lanes // height, padded_size(count))
    leaves = jax.tree.leaves(rows.arrays)
    shared = tuple(len(leaf) == 1 or width == 1 for leaf in leaves)
    thorough = count * rows.length * elements > LARGE_JOB
    program = compiled(_of_block, kernel, static, shared, thorough=thorough)

    def places(total: int, size: int) -> Iterator[np.ndarray]:
        return (np.minimum(np.arange(start, start + size), total - 1) for start in range(0, total, size))

    def block(some: np.ndarray, index: np.ndarray) -> PyTree:
        own = jax.tree.map(lambda leaf: leaf[some[:, None] if len(leaf) > 1 else [[0]], index], rows.arrays)
        return jax.device_get(program(tree_take(fits, some), own))

    def joined(parts: list[PyTree], axis: int) -> PyTree:
        return jax.tree.map(lambda *leaves: np.concatenate(leaves, axis), *parts)

    with in_float64():
        bands = [
            joined([block(some, index) for index in places(rows.length, height)], 1)
            for some in places(count, width)
        ]
    return jax.tree.map(lambda leaf: leaf[:count, : rows.length], joined(bands, 0))


class Batch(NamedTuple):
    """Fits whose datasets are held together. Each array of `data` has an axis of fits, as in `Rows`."""

    positions: np.ndarray
    source: ChunkSource
    data: Data
    lengths: np.ndarray | None


def batches(sources: Sources | None, shown: np.ndarray) -> Iterator[Batch]:
    """The datasets of the fits that are `shown`, with their padding."""
    if sources is None or not shown.any():
        raise DataError("No fit succeeded, so there is nothing to predict from.")
    for source, positions in sources.grouped(np.flatnonzero(shown)):
        places = sources.rows[positions]
        chunk = source.read().select(places)
        parts = zip(chunk.data, (False, chunk.shared_x, chunk.shared_weights), strict=True)
        data = Data(*(map_in_order(lambda a: a[None], part) if shared else part for part, shared in parts))
        yield Batch(positions, source, data, None if source.lengths is None else source.lengths[places])


def common_rows(sources: Sources, shown: np.ndarray, instead: str) -> int:
    """The number of rows that were given for each fit that is `shown`, which must be the same."""
    if any(part.lengths is None for part in sources.parts):
        raise DataError(f"This result does not keep the order of its rows. {instead}")
    sizes = np.unique(sources.sizes(np.flatnonzero(shown)))
    if len(sizes) > 1:
        raise DataError("The datasets differ in length. Ask each fit by itself, as in fits[i].")
    return int(sizes[0])


def over_datasets(kernel: Kernel, static: tuple, fits: PyTree, data: Data, elements: int = 1) -> PyTree:
    """`kernel(*static, fit, dataset)` for each fit. It holds so many `elements` for each of its numbers."""
    size = elements * sum(leaf[0].size for leaf in jax.tree.leaves(data))
    whole = Rows(jax.tree.map(lambda leaf: leaf[:, None], data), 1)
    return jax.tree.map(lambda leaf: leaf[:, 0], over_rows(kernel, static, fits, whole, size))


def spread_over(positions: np.ndarray, results: np.ndarray, count: int) -> np.ndarray:
    """The results of the fits at `positions`, with NaN for the others."""
    whole = np.full((count, *results.shape[1:]), np.nan)
    whole[positions] = results
    return whole
