"""The best single fork of a node."""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mmljax.searches.subsets.base import Subsets, Weights, of_rows, of_spans
from mmljax.searches.subsets.summed import Summed
from mmljax.searches.trees.candidates import Candidates, Cuts, Partitions
from mmljax.searches.trees.forks import Fork
from mmljax.searches.trees.predictors import Predictors, centred

# About so many cuts of each column are tried at first, and then as many again around the best, until none is
# left. From sums a cut takes under a microsecond, and by fitting it takes about a millisecond.
SUMMED_CUTS = 64
FITTED_CUTS = 4
# Levels are sorted by no more than this many scores, which are those that vary most at the node.
SUMMED_SCORES = 16
FITTED_SCORES = 3
# Lengths that differ by less than this, in nits, differ only by rounding.
TIED = 1e-6


class Split(NamedTuple):
    """A fork; which of the node's rows it sends left; and the lengths of the leaves that it makes, in all."""

    fork: Fork
    is_left: np.ndarray
    leaves: float

    @property
    def length(self) -> float:
        return self.fork.cost - self.fork.slack + self.leaves


def varying_most(scores: np.ndarray, most: int) -> np.ndarray:
    """No more than the `most` variable of these centred scores."""
    if scores.shape[1] <= most:
        return scores
    return scores[:, np.argsort(-(scores**2).mean(0).astype(np.float32), kind="stable")[:most]]


class Splitter:
    """Finds forks on the `predictors`, for leaves whose lengths come from the `subsets`."""

    def __init__(self, subsets: Subsets, predictors: Predictors) -> None:
        self.subsets = subsets
        self.predictors = predictors
        self.is_summed = isinstance(subsets, Summed)

    def lengths(self, parts: list[np.ndarray]) -> np.ndarray:
        """Those of leaves with these rows."""
        if isinstance(self.subsets, Summed):
            statistics = self.subsets.statistics
            return self.subsets.of_totals(np.array([statistics.take(rows, 0).sum(0) for rows in parts]))
        return self.subsets.lengths(of_rows(parts, self.subsets.n))

    def _by_fitting(self, left: Weights, rows: np.ndarray, cell: np.ndarray) -> np.ndarray:
        """Candidates often part the rows alike, and are then fitted once."""
        is_left = left.astype(bool).toarray()[:, cell]
        packed = np.packbits(is_left ^ is_left[:, :1], axis=1)
        _, first, places = np.unique(packed, axis=0, return_index=True, return_inverse=True)
        sides = [rows[cell][side] for one in is_left[first] for side in (one, ~one)]
        return self.lengths(sides).reshape(-1, 2).sum(1)[places.ravel()]

    def _leaves(self, candidates: Candidates, rows: np.ndarray, cells: np.ndarray | None) -> np.ndarray:
        """For each candidate, the lengths of the two sides of every cell, in all."""
        bins, sequence, starts, stops, *_ = candidates
        masks = [np.ones(len(rows), bool)] if cells is None else [cells == one for one in np.unique(cells)]
        if not isinstance(self.subsets, Summed):
            left = sparse.csr_array(of_spans(starts, stops, len(sequence)) @ bins[sequence])
            return np.sum([self._by_fitting(left, rows, mask) for mask in masks], axis=0)
        lengths = np.zeros(len(starts))
        of_node = self.subsets.statistics.take(rows, 0)
        for mask in masks:
            statistics = of_node if cells is None else of_node * mask[:, None]
            running = np.zeros((len(sequence) + 1, statistics.shape[1]))
            np.cumsum((bins @ statistics).take(sequence, 0), axis=0, out=running[1:])
            totals = running.take(stops, 0) - running.take(starts, 0)
            sides = np.concatenate([totals, statistics.sum(0) - totals])
            lengths += self.subsets.of_totals(sides).reshape(2, -1).sum(0)
        return lengths

    def _shortest(self, lengths: np.ndarray, columns: np.ndarray) -> int:
        tied = np.flatnonzero(lengths <= lengths.min() + TIED)
        return int(tied[self.predictors.priority[columns[tied]].argmin()])

    def _cut(self, cuts: Cuts, rows: np.ndarray, cells: np.ndarray | None) -> tuple[Fork, float]:
        """The best cut, with no cost yet for its column; and its leaves' length."""
        most = SUMMED_CUTS if self.is_summed else FITTED_CUTS
        candidates: Candidates | None = cuts.first(most, with_ends=self.is_summed)
        total = -math.inf
        while candidates:
            leaves = self._leaves(candidates, rows, cells)
            lengths = candidates.costs + leaves
            index = self._shortest(lengths, candidates.columns)
            is_rival = cuts.is_new & (candidates.columns == candidates.columns[index])
            total = np.logaddexp.reduce(-lengths[is_rival], initial=total)
            fork = cuts.fork(index, float(candidates.costs[index]))
            candidates = cuts.around(index, most)
        slack = float(lengths[index] + total) if cells is None and total > -math.inf else 0.0
        return fork._replace(slack=slack), float(leaves[index])

    def _partition(
        self, partitions: Partitions, rows: np.ndarray, cells: np.ndarray | None
    ) -> tuple[Fork, float]:
        """The same for unordered columns."""
        candidates = partitions.first(self._scores(rows, cells), len(rows) if self.is_summed else FITTED_CUTS)
        leaves = self._leaves(candidates, rows, cells)
        index = self._shortest(candidates.costs + leaves, candidates.columns)
        return partitions.fork(index, float(candidates.costs[index])), float(leaves[index])

    def _scores(self, rows: np.ndarray, cells: np.ndarray | None) -> np.ndarray:
        sizes = self.predictors.sizes[rows]
        scores = centred(self.predictors.scores.take(rows, 0), sizes)
        if cells is not None:
            # An interaction shows in the scores once their signs alternate from cell to cell.
            signs = 1.0 - 2 * (np.bitwise_count(cells)[:, None] % 2)
            scores = np.hstack([scores, centred(scores * signs, sizes)])
        return varying_most(scores, SUMMED_SCORES if self.is_summed else FITTED_SCORES)

    def best(self, rows: np.ndarray, cells: np.ndarray | None = None) -> Split | None:
        """The fork of these rows that is shortest with a leaf on each side, if they can be parted.

        If `cells` says which side of some other forks each row is on, a bit to each, every cell is forked.
        """
        cuts = Cuts(self.predictors, rows) if len(self.predictors.ordered) else None
        partitions = Partitions(self.predictors, rows) if len(self.predictors.unordered) else None
        available = sum(kind.available for kind in (cuts, partitions) if kind)
        found = [self._cut(cuts, rows, cells)] if cuts and cuts.available else []
        found += [self._partition(partitions, rows, cells)] if partitions and partitions.available else []
        lengths = np.array([fork.cost - fork.slack + leaves for fork, leaves in found])
        if not np.isfinite(lengths).any():
            return None
        fork, leaves = found[self._shortest(lengths, np.array([fork.column for fork, _ in found]))]
        fork = fork._replace(cost=fork.cost + math.log(available))
        return Split(fork, fork.goes_left(self.predictors.columns[fork.column].values[rows]) == 1, leaves)
