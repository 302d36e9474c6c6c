"""The forks that are tried at a node. Rows are numbered within the node."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mmljax.searches.subsets.base import Weights
from mmljax.searches.trees.forks import PLACES_FOR_MISSING, Fork, cut_costs, partition_costs, roundness
from mmljax.searches.trees.predictors import DECIMALS, Predictors


class Candidates(NamedTuple):
    """Forks, of which each sends left the rows of the bins `sequence[start:stop]`.

    Attributes:
        columns: The position of each one's column.
        costs: That of naming each one's test, given its column.
    """

    bins: Weights
    sequence: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    columns: np.ndarray
    costs: np.ndarray


def _roundest(distinct: int, low: int, high: int, most: int) -> np.ndarray:
    """About the `most` roundest cuts between `low` and `high`, or all if there are no more."""
    cuts = np.arange(low + 1, high)
    if len(cuts) <= most:
        return cuts
    return cuts[roundness(cuts, distinct) >= 2 ** round(math.log2(len(cuts) / most))]


@lru_cache(maxsize=4096)
def _first_cuts(distinct: int, most: int, with_ends: bool) -> tuple[np.ndarray, np.ndarray]:
    """The cuts that are tried first, and their costs. `with_ends` adds 1, 2, 4... values from either end."""
    cuts = _roundest(distinct, 0, distinct, most)
    if with_ends and len(cuts) < distinct - 1:
        powers = 2 ** np.arange((distinct // 2).bit_length())
        cuts = np.unique(np.concatenate([cuts, powers, distinct - powers]))
    return cuts, cut_costs(cuts, distinct)


class Cuts:
    """The ordered columns at a node, each sorted with its missing cells first.

    Attributes:
        available: How many of them can fork.
        is_new: Which of the last candidates had not been tried before.
    """

    # For each of the last candidates, its column's place and its cut; and the cuts between which they lie.
    _places: np.ndarray
    _cuts: np.ndarray
    _window: tuple[int, int]

    def __init__(self, predictors: Predictors, rows: np.ndarray) -> None:
        self._predictors = predictors
        self._n = len(rows)
        ranks = predictors.ranks[:, rows]
        self._order = ranks.argsort(1)
        self._ranks = np.take_along_axis(ranks, self._order, 1)
        is_new = self._ranks > 0
        is_new[:, 1:] &= self._ranks[:, 1:] != self._ranks[:, :-1]
        self._runs = np.flatnonzero(is_new)
        self._distinct = is_new.sum(1)
        self._first = self._distinct.cumsum() - self._distinct
        self._has_missing = self._ranks[:, 0] == 0
        self._usable = np.flatnonzero(self._distinct + self._has_missing > 1)
        self.available = len(self._usable)

    def first(self, most: int, *, with_ends: bool) -> Candidates:
        """About the `most` roundest cuts of each column."""
        tried = [_first_cuts(count, most, with_ends) for count in self._distinct[self._usable].tolist()]
        places = np.repeat(self._usable, [len(cuts) for cuts, _ in tried])
        cuts, costs = map(np.concatenate, zip(*tried, strict=True))
        return self._candidates(places, cuts, costs, self._usable[self._has_missing[self._usable]])

    def around(self, index: int, most: int) -> Candidates | None:
        """The last candidate of this `index`, with finer cuts beside it; or None if all have been tried."""
        place = self._places[index]
        cut = self._cuts[index]
        distinct = int(self._distinct[place])
        tried = self._cuts[self._places == place]
        low = tried[tried < cut].max(initial=self._window[0])
        high = tried[tried > cut].min(initial=min(distinct, self._window[1]))
        if not cut or high - low <= 2:
            return None
        cuts = np.union1d(_roundest(distinct, low, high, most), [cut])
        candidates = self._candidates(np.full(len(cuts), place), cuts, cut_costs(cuts, distinct), cuts[:0])
        self._window = (low, high)
        self.is_new = self._cuts != cut
        return candidates

    def _candidates(
        self, places: np.ndarray, cuts: np.ndarray, costs: np.ndarray, alone: np.ndarray
    ) -> Candidates:
        """Each cut with any missing cells on either side, and the missing cells of some columns `alone`."""
        twice = self._has_missing[places]
        self._window = (0, self._n)
        self._places = np.concatenate([places, places[twice], alone])
        self._cuts = np.concatenate([cuts, cuts[twice], 0 * alone])
        self._is_missing_left = np.arange(len(self._cuts)) >= len(cuts)
        self.is_new = np.ones(len(self._cuts), bool)
        has_choice = self._has_missing & (self._distinct > 1)
        costs = np.concatenate([costs, costs[twice], 0 * alone])
        costs += math.log(PLACES_FOR_MISSING) * has_choice[self._places]

        first = self._first[self._places]
        starts = np.where(self._is_missing_left, self._places * self._n, self._runs[first])
        stops = self._runs[first + self._cuts]
        edges = np.unique(np.concatenate([starts, stops]))
        members = self._order.ravel()[edges[0] : edges[-1]]
        bins = sparse.csr_array((np.ones(len(members)), members, edges - edges[0]), (len(edges) - 1, self._n))
        spans = (edges.searchsorted(starts), edges.searchsorted(stops))
        columns = self._predictors.ordered[self._places]
        return Candidates(bins, np.arange(len(edges) - 1), *spans, columns, costs)

    def fork(self, index: int, cost: float) -> Fork:
        """One of the last candidates."""
        place = self._places[index]
        missing = float(self._is_missing_left[index]) if self._has_missing[place] else math.nan
        fork = Fork(int(self._predictors.ordered[place]), cost, missing)
        if not self._cuts[index]:
            return fork
        run = self._runs[self._first[place] + self._cuts[index]]
        low, high = self._predictors.distinct[place][self._ranks.ravel()[run - 1 : run + 1]].tolist()
        return fork._replace(gap=(low, high))


class Partitions:
    """The unordered columns at a node. A missing cell is one more level.

    The levels of a column that have one row each are pooled, since to part them would be to memorise `y`.

    Attributes:
        available: How many of the columns can fork.
    """

    def __init__(self, predictors: Predictors, rows: np.ndarray) -> None:
        self._predictors = predictors
        codes = predictors.codes[:, rows]
        sizes = predictors.sizes[rows]
        self._counts = np.bincount(codes.ravel(), np.tile(sizes, len(codes)), len(predictors.levels))
        self._pooled = np.where(
            self._counts == 1, predictors.pools[predictors.owners], np.arange(len(self._counts))
        )
        pooled = self._pooled.astype(codes.dtype)[codes].ravel()
        counts = np.bincount(pooled)
        self._present = np.flatnonzero(counts)
        members = pooled.argsort(kind="stable") % len(rows)
        ends = np.append(0, counts[self._present].cumsum())
        self._bins = sparse.csr_array((np.ones(len(members)), members, ends), (len(ends) - 1, len(rows)))
        self._sizes = self._bins @ sizes
        self._owners = predictors.owners[self._present]
        self._levels = np.bincount(self._owners)
        self.available = int((self._levels > 1).sum())

    def first(self, scores: np.ndarray, most: int) -> Candidates:
        """Each column's levels are sorted by the mean of each score, and parted at up to `most` places."""
        # A mean is shrunk as if by one more row, so that a rare level is not taken for an extreme one.
        means = ((self._bins @ scores).T / (self._sizes + 1)).round(DECIMALS)
        sequence = np.lexsort((means, np.broadcast_to(self._owners, means.shape))).ravel()
        levels = self._levels[self._owners]
        first = (self._levels.cumsum() - self._levels)[self._owners]
        left = np.arange(len(levels)) - first
        nearer = np.minimum(left, levels - left)
        tried = np.flatnonzero((left > 0) & ((nearer == 1) | (left % -(-levels // most) == 0)))
        offsets = len(levels) * np.arange(len(means))[:, None]
        spans = ((offsets + first[tried]).ravel(), (offsets + tried).ravel())
        columns = np.tile(self._predictors.unordered[self._owners[tried]], len(means))
        costs = np.tile(partition_costs(left[tried], levels[tried]), len(means))
        self._last = Candidates(self._bins, sequence, *spans, columns, costs)
        return self._last

    def fork(self, index: int, cost: float) -> Fork:
        """One of the last candidates."""
        left = self._present[self._last.sequence[self._last.starts[index] : self._last.stops[index]]]
        owners = self._predictors.owners
        own = np.flatnonzero((owners == owners[left[0]]) & (self._counts > 0))
        is_left = np.isin(self._pooled[own], left)
        values = self._predictors.levels[own]
        is_known = ~np.isnan(values)
        missing = math.nan if is_known.all() else float(is_left[~is_known][0])
        levels = (np.sort(values[is_known & is_left]), np.sort(values[is_known & ~is_left]))
        return Fork(int(self._last.columns[index]), cost, missing, levels=levels)
