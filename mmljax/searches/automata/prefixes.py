"""The prefix tree of the sequences, and the walks of many machines down it at once.

A machine's `targets` has a row for each state and a column for each code, and names a state even where
there is no arc. The walks begin at `targets[0, END]`. A cell is a place in the flattened table.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mmljax.searches.automata.sequences import END, Sequences

# Work is counted in steps, each of one machine along one edge in NumPy, so that a search repeats exactly.
# These are the costs of the calls for one level of the tree, and of a step in plain Python.
LEVEL_WORK = 400
PYTHON_WORK = 8
# So many steps are tallied together. They fit in the cache.
BLOCK = 2**17


class PrefixTree(NamedTuple):
    """Its edges, level by level. Each has a parent (-1 at the root), a code, and the sequences that share it.

    `levels` holds where each level starts, and where the last stops. `width` is the number of codes.
    """

    parents: np.ndarray
    codes: np.ndarray
    weights: np.ndarray
    levels: np.ndarray
    width: int

    @classmethod
    def of(cls, sequences: Sequences) -> "PrefixTree":
        """The tree is the same for any order of the sequences."""
        text = sequences.codes.astype(">u2").tobytes()
        members = sorted(
            text[2 * start : 2 * (start + size)] for start, size in zip(*sequences.spans(), strict=True)
        )
        sequences = sequences._replace(codes=np.frombuffer(b"".join(members), ">u2").astype(int))
        codes = sequences.codes
        starts, sizes = sequences.spans()
        owners, depths = sequences.places()
        # A sequence leaves the path of the one before at the first code in which they differ.
        differs = (codes != codes[np.arange(len(codes)) - np.append(0, sizes)[owners]]) | (owners == 0)
        shared = np.minimum.reduceat(np.where(differs, depths, len(codes)), starts)
        order = np.argsort(depths, kind="stable")
        is_new = (depths >= shared[owners])[order]
        edges = np.empty(len(codes), int)
        edges[order] = np.cumsum(is_new) - 1
        firsts = order[is_new]
        parents = np.where(depths[firsts] == 0, -1, edges[firsts - 1])
        levels = np.append(0, np.cumsum(np.bincount(depths[firsts])))
        return cls(
            parents, codes[firsts], np.bincount(edges).astype(float), levels, len(sequences.symbols) + 1
        )

    @property
    def size(self) -> int:
        return len(self.codes)

    def top(self, edges: int) -> "PrefixTree":
        """The first levels, with at most so many edges unless the root has more."""
        levels = self.levels[: max(2, np.searchsorted(self.levels, edges, "right"))]
        kept = slice(levels[-1])
        return PrefixTree(self.parents[kept], self.codes[kept], self.weights[kept], levels, self.width)

    def work(self, machines: int) -> int:
        """What it costs to walk so many machines, by the quicker way."""
        return min(LEVEL_WORK * len(self.levels) + machines * self.size, PYTHON_WORK * machines * self.size)

    def _is_thin(self, machines: int) -> bool:
        return self.work(machines) == PYTHON_WORK * machines * self.size

    def _by_levels(self, targets: np.ndarray) -> Iterator[np.ndarray]:
        """Blocks of the cells that are taken: a row for each edge, and a column for each machine."""
        offsets = np.arange(len(targets)) * targets[0].size
        rows = (targets * self.width + offsets[:, None, None]).ravel()
        codes = self.codes[:, None]
        # Each parent's place within its own level.
        parents = self.parents - np.repeat(np.append(-1, self.levels[:-2]), np.diff(self.levels))
        cells = offsets[None] + END
        block = []
        first = 0
        for start, stop in pairwise(self.levels.tolist()):
            cells = rows.take(cells.take(parents[start:stop], 0))
            cells += codes[start:stop]
            block.append(cells)
            if (stop - first) * len(targets) >= max(BLOCK, targets.size) or stop == len(codes):
                yield np.concatenate(block)
                block = []
                first = stop

    def cells(self, targets: np.ndarray) -> np.ndarray:
        """The cell that one machine takes at each edge."""
        if not self._is_thin(1):
            return np.concatenate(list(self._by_levels(targets[None])))[:, 0]
        rows = (targets * self.width).ravel().tolist()
        cells = [END]
        for parent, code in zip((self.parents + 1).data, self.codes.data, strict=True):
            cells.append(rows[cells[parent]] + code)
        return np.array(cells[1:])

    def counts(self, targets: np.ndarray) -> np.ndarray:
        """How often each of a stack of machines takes each arc."""
        if self._is_thin(len(targets)):
            each = [np.bincount(self.cells(one), self.weights, one.size) for one in targets]
            return np.reshape(each, targets.shape)
        counts = np.zeros(targets.size)
        first = 0
        for block in self._by_levels(targets):
            weights = self.weights[first : first + len(block)].repeat(len(targets))
            counts += np.bincount(block.ravel(), weights, targets.size)
            first += len(block)
        return counts.reshape(targets.shape)
