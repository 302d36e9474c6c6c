"""The datasets behind a result, which it keeps for its intervals, fitted values, criteria and plots."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np

from mmljax.core.dataset import Data, map_in_order, tree_take
from mmljax.core.errors import DataError
from mmljax.core.model import Model
from mmljax.core.typing import Covariates
from mmljax.host.data.accuracy import Cells
from mmljax.host.data.groups import Group
from mmljax.host.records import Chunk
from mmljax.host.runtime.shapes import SINGLE, Shape

# The most data that a batch's result copies. A copy of more could be what exhausts the memory.
COPIED_BYTES = 2**26


def _unshared(chunk: Chunk) -> Data:
    """The arrays that have an entry for each dataset. What the datasets share is None."""
    y, x, weights = chunk.data
    return Data(y, None if chunk.shared_x else x, None if chunk.shared_weights else weights)  # type: ignore[arg-type]


def _sharing(chunk: Chunk, shared: Data) -> Chunk:
    """The chunk, with what its datasets share taken from `shared`."""
    y, x, weights = chunk.data
    x = shared.x if chunk.shared_x else x
    return chunk._replace(data=Data(y, x, shared.weights if chunk.shared_weights else weights))


def _copied(chunk: Chunk) -> Chunk:
    """The chunk, with a copy of what its datasets do not share."""
    copies = Data(*(map_in_order(np.array, part) for part in _unshared(chunk)))
    return _sharing(chunk._replace(data=copies), chunk.data)


def _read_again(group: Group, shared: Data, first: int, start: int, stop: int) -> Chunk:
    return _sharing(group.chunk(first + start, first + stop), shared)


def _checksums(chunk: Chunk) -> np.ndarray:
    """For each dataset, a sum of its 32-bit words with random multipliers, which any edit changes."""
    random = np.random.default_rng(0)
    totals = np.zeros(len(chunk.status), np.uint64)
    for leaf in jax.tree.leaves(_unshared(chunk)):
        words = np.ascontiguousarray(leaf).reshape(len(totals), -1).view(np.uint32)
        totals += np.einsum("ij,j->i", words, random.integers(2**64, size=words.shape[1], dtype=np.uint64))
    return totals


@dataclass(frozen=True, eq=False)
class ChunkSource:
    """Some datasets that were fitted together, by a bound `model`.

    Attributes:
        held: The datasets; or a function that reads those from `start` up to `stop` again.
        lengths: The number of rows in each, without padding; or None if the rows were sorted and merged.
        cells: The cells to which the data were rounded, if any were given.
        checksums: Those of the datasets as they were fitted, if they were not copied then.
    """

    model: Model
    held: Chunk | Callable[[int, int], Chunk]
    lengths: np.ndarray | None
    shape: Shape
    cells: Cells | None = None
    checksums: np.ndarray | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"held": self.held(0, self.count) if callable(self.held) else self.held}

    @property
    def count(self) -> int:
        return 1 if self.lengths is None else len(self.lengths)

    def fitted_model(self, by_cells: bool) -> Model:
        """The model whose likelihood a fit used, which for coarse data is that of their cells."""
        return self.cells.model if self.cells and by_cells else self.model

    def unchecked(self, start: int, stop: int) -> Chunk:
        """The datasets from `start` up to `stop`, whether or not they have been written over."""
        return self.held(start, stop) if callable(self.held) else self.held.select(slice(start, stop))

    def read(self, start: int = 0, stop: int | None = None) -> Chunk:
        """The datasets from `start` up to `stop`, as they were fitted."""
        chunk = self.unchecked(start, self.count if stop is None else stop)
        if self.checksums is not None and (_checksums(chunk) != self.checksums[start:stop]).any():
            raise DataError(
                "The data were too large to copy, and have been written over since the fit. Fit again, and "
                "ask for intervals, fitted values and criteria before any change."
            )
        return chunk


@dataclass(frozen=True, eq=False)
class Sources:
    """Fit `i` of a result is of the dataset `rows[i]` in `parts[owners[i]]`."""

    parts: tuple[ChunkSource, ...]
    owners: np.ndarray
    rows: np.ndarray
    # Whether the call that made the result had just one dataset.
    is_single: bool = False

    @classmethod
    def of(cls, source: ChunkSource, *, is_single: bool = False) -> "Sources":
        return cls((source,), np.zeros(source.count, int), np.arange(source.count), is_single)

    @classmethod
    def of_merged(cls, model: Model, rows: Data) -> "Sources":
        """A single dataset whose rows were sorted, and whose repeats became weights."""
        return cls.of(ChunkSource(model, Chunk.of(rows), None, SINGLE), is_single=True)

    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> "Sources":
        return replace(self, owners=self.owners[index], rows=self.rows[index])

    def alone(self, position: int) -> "Sources":
        """One of the datasets, copied so that it does not keep the others in memory."""
        source = self.parts[self.owners[position]]
        row = int(self.rows[position])
        is_all = source.count == 1 and not callable(source.held)
        held = source.held if is_all else _copied(source.unchecked(row, row + 1))
        lengths, checksums = tree_take((source.lengths, source.checksums), np.array([row]))
        single = ChunkSource(source.model, held, lengths, SINGLE, source.cells, checksums)
        return Sources.of(single, is_single=self.is_single)

    def grouped(self, positions: np.ndarray) -> Iterator[tuple[ChunkSource, np.ndarray]]:
        """Each source of the fits at `positions`, with those of them that come from it."""
        positions = positions[np.argsort(self.owners[positions], kind="stable")]
        owners, firsts = np.unique(self.owners[positions], return_index=True)
        return zip((self.parts[owner] for owner in owners), np.split(positions, firsts[1:]), strict=False)

    def dataset(self, position: int) -> Data:
        """One fit's dataset, padded with rows of weight zero."""
        row = int(self.rows[position])
        return self.parts[self.owners[position]].read(row, row + 1).select(0).data

    def _given_rows(self, position: int) -> slice:
        lengths = self.parts[self.owners[position]].lengths
        if lengths is None:
            raise DataError("This result does not keep the order of its rows. Pass `x`.")
        return slice(lengths[self.rows[position]])

    def weightless(self, position: int) -> int:
        """The number of one fit's rows to which the user gave a weight of zero."""
        return int((self.dataset(position).weights[self._given_rows(position)] == 0).sum())

    def has_all_rows(self, position: int) -> bool:
        """Whether one fit's rows were all kept as they were given."""
        return self.parts[self.owners[position]].lengths is not None and not self.weightless(position)

    def sizes(self, positions: np.ndarray) -> np.ndarray:
        """The numbers of rows that were given for these fits, in any order. Merged rows count by weight."""
        sizes = [
            [round(self.dataset(some[0]).weights.sum())]
            if part.lengths is None
            else part.lengths[self.rows[some]]
            for part, some in self.grouped(positions)
        ]
        return np.concatenate(sizes)

    def covariates(self, position: int) -> Covariates:
        """One fit's `x`, without padding."""
        if self.weightless(position):
            raise DataError("Rows of weight zero were not fitted. Pass `x`, with the rows to predict.")
        rows = self._given_rows(position)
        return map_in_order(lambda leaf: leaf[rows], self.dataset(position).x)


class Keeper:
    """It protects the datasets of one call from the user, who may write over the arrays that were passed.

    A single dataset or a small batch is copied. A large batch is read again, and checked, when it is needed.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        self._count = sum(group.count for group in groups)
        size = sum(group.count * group.dataset_bytes for group in groups)
        self._copies = self._count == 1 or size <= COPIED_BYTES
        self._shared = {
            group: group.example._replace(
                x=map_in_order(np.array, group.example.x) if group.shared_x else None,
                weights=np.array(group.example.weights),
            )
            for group in groups
        }
        self._kept: list[tuple[np.ndarray, ChunkSource]] = []

    def keep(self, group: Group, chunk: Chunk, first: int, shape: Shape, cells: Cells | None) -> None:
        """Keep a chunk that begins at `first` in its group. Threads may call this at once."""
        count = len(chunk.status)
        lengths = np.broadcast_to(group.rows, count)
        # A chunk with rows of no weight has been gathered into new arrays already.
        is_gathered = not chunk.data.weights.all()
        if is_gathered:
            lengths = np.fromiter(map(group.own_rows, range(first, first + count)), int)
        shared = self._shared[group]
        if self._copies:
            kept = _sharing(chunk, shared)
            source = ChunkSource(group.model, kept if is_gathered else _copied(kept), lengths, shape, cells)
        else:
            read = partial(_read_again, group, shared, first)
            source = ChunkSource(group.model, read, lengths, shape, cells, _checksums(chunk))
        self._kept.append((chunk.positions, source))

    def sources(self) -> Sources:
        """Call it once every chunk has been kept."""
        kept = sorted(self._kept, key=lambda pair: pair[0][0])
        owners, rows = np.zeros((2, self._count), int)
        for owner, (positions, _) in enumerate(kept):
            owners[positions] = owner
            rows[positions] = np.arange(len(positions))
        return Sources(tuple(source for _, source in kept), owners, rows, is_single=self._count == 1)
