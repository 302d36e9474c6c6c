"""Optimising and sampling orders of the nodes, for many chains at once.

Once the order is given each node takes its parents by itself, so a move can sum over all the networks that
fit each place of one node (Friedman and Koller 2003), or take the best of them (Teyssier and Koller 2005).
"""

from collections.abc import Mapping, Sequence

import numpy as np

from mmljax.searches.networks.graphs import Graph, as_matrix


def _words(sets: np.ndarray) -> np.ndarray:
    """Booleans on the last axis, as words of 64 bits on the first."""
    packed = np.zeros((*sets.shape[:-1], -(-sets.shape[-1] // 64) * 8), np.uint8)
    packed[..., : -(-sets.shape[-1] // 8)] = np.packbits(sets, -1)
    return np.ascontiguousarray(packed.view(np.uint64).transpose(-1, *range(sets.ndim - 1)))


def _maxima(groups: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    maxima = np.full(count, -np.inf)
    np.maximum.at(maxima, groups, values)
    return maxima


def _log_sums(groups: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    maxima = _maxima(groups, values, count)
    # A group with any values sums to 1 or more.
    return maxima + np.log(np.maximum(np.bincount(groups, np.exp(values - maxima[groups]), count), 1))


class Orders:
    """Each chain has `ranks`, the place of each node, and `costs`, minus the prior log-odds of an arc.

    Args:
        lengths: For each node, the length of its column under each set of parents that it may take.
    """

    def __init__(self, lengths: Sequence[Mapping[int, float]], random: np.random.Generator) -> None:
        self.d = len(lengths)
        self.random = random
        self.counts = np.array([len(own) for own in lengths])
        self.sets = np.array([parents for own in lengths for parents in own], object)
        self.lengths = np.array([length for own in lengths for length in own.values()])
        self.children = np.repeat(np.arange(self.d), self.counts)
        self.has = as_matrix(self.sets.tolist(), self.d)
        self.sizes = self.has.sum(1)
        self.words = _words(self.has)

    def _open(self, is_before: np.ndarray, costs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The chain, family and log-weight of each family whose parents are before its child."""
        late = np.repeat(_words(~is_before), self.counts, -1) & self.words[:, None]
        is_open = np.bitwise_or.reduce(late) == 0
        chains = np.repeat(np.arange(len(costs)), np.count_nonzero(is_open, 1))
        families = np.flatnonzero(is_open) - chains * len(self.lengths)
        return chains, families, -self.lengths[families] - costs[chains] * self.sizes[families]

    def _places(self, others: np.ndarray, node: int, costs: np.ndarray, summed: bool) -> np.ndarray:
        """The log-weight of each place for the `node`, which has the rank -1 among the `others`."""
        count, d = others.shape
        is_before = others[:, None] < others[:, :, None]
        is_before[:, node] = True
        chains, families, weights = self._open(is_before, costs)
        children = self.children[families]
        # Another node's families are grouped by its rank, and by whether they hold this node.
        groups = others.take(chains * d + children) + d * self.has[:, node][families]
        # This node's are grouped by the first place at which they are open.
        own = np.flatnonzero(children == node)
        groups[own] = 2 * d + ((others[chains[own]] + 1) * self.has[families[own]]).max(1)
        total, add = (_log_sums, np.logaddexp) if summed else (_maxima, np.maximum)
        totals = total(groups + 3 * d * chains, weights, 3 * d * count).reshape(count, 3, d)
        without = totals[:, 0, :-1]
        either = add(without, totals[:, 1, :-1])
        places = add.accumulate(totals[:, 2], 1)
        places[:, 1:] += without.cumsum(1)
        places[:, :-1] += either[:, ::-1].cumsum(1)[:, ::-1]
        return places

    def sweep(self, ranks: np.ndarray, costs: np.ndarray, heat: float, *, summed: bool) -> np.ndarray:
        """Draw a new place for each node in turn. If `summed` and at a `heat` of 1, it is Gibbs sampling."""
        for node in self.random.permutation(self.d):
            ranks = ranks - (ranks > ranks[:, [node]])
            ranks[:, node] = -1
            weights = self._places(ranks, node, costs, summed)
            places = (weights + heat * self.random.gumbel(size=ranks.shape)).argmax(1)
            ranks += ranks >= places[:, None]
            ranks[:, node] = places
        return ranks

    def graphs(self, ranks: np.ndarray, costs: np.ndarray, heat: float) -> list[Graph]:
        """A network for each chain's order: the best at a `heat` of 0, and a posterior draw at 1."""
        chains, families, weights = self._open(ranks[:, None] < ranks[:, :, None], costs)
        weights += heat * self.random.gumbel(size=len(weights))
        groups = chains * self.d + self.children[families]
        is_best = weights == _maxima(groups, weights, ranks.size)[groups]
        chosen = np.zeros(ranks.size, int)
        np.maximum.at(chosen, groups[is_best], families[is_best])
        return list(map(tuple, self.sets[chosen].reshape(ranks.shape).tolist()))
