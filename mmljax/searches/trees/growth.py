"""Growing a tree past its shortest, and pruning it back."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mmljax.host.data.columns import Column
from mmljax.host.data.labels import UNKNOWN
from mmljax.searches.subsets.base import Subsets, Weights, of_rows
from mmljax.searches.subsets.summed import Labels, Summed
from mmljax.searches.trees.forks import NODE, Fork
from mmljax.searches.trees.interactions import interaction
from mmljax.searches.trees.predictors import Predictors
from mmljax.searches.trees.splitting import TIED, Split, Splitter

# So many forks in a row may fail to pay before a branch stops growing. More take twice the time each, and
# seldom find more, since interactions have a search of their own.
PATIENCE = 1


class Node(NamedTuple):
    """The rows that reach a node. If it has a `fork`, its `children` are their places among the nodes."""

    rows: np.ndarray
    fork: Fork | None = None
    children: tuple[int, ...] = ()


class Grown(NamedTuple):
    """A tree, and the length of the message that names it and gives `y`.

    Attributes:
        nodes: Each is followed by its left branch, and then by its right one.
    """

    nodes: list[Node]
    length: float

    @property
    def leaves(self) -> list[np.ndarray]:
        """The rows of each leaf."""
        return [node.rows for node in self.nodes if node.fork is None]

    @property
    def naming(self) -> float:
        """The part of the length that names the tree."""
        return sum(NODE + (node.fork.cost - node.fork.slack if node.fork else 0) for node in self.nodes)

    @property
    def used(self) -> list[int]:
        """The positions of the columns on which it forks."""
        return sorted({node.fork.column for node in self.nodes if node.fork})

    def descend(
        self, columns: Sequence[Column], rows: np.ndarray, start: int = 0
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """For each leaf under the node `start`: its place, the `rows` that reach it, and its share of each.

        A row goes both ways at a fork that never saw its like, in the proportions of the fitted rows.
        """
        waiting = [(start, rows, np.ones(len(rows)))]
        while waiting:
            place, rows, shares = waiting.pop()
            node = self.nodes[place]
            if node.fork is None:
                yield place, rows, shares
                continue
            column = columns[node.fork.column]
            values = column.values[rows]
            left = node.fork.left_shares(values)
            is_new = np.isnan(left) | ((values == UNKNOWN) & (column.labels is not None))
            left[is_new] = len(self.nodes[node.children[0]].rows) / len(node.rows)
            for child, share in zip(node.children[::-1], (1 - left, left), strict=True):
                waiting.append((child, rows[share > 0], (shares * share)[share > 0]))

    def shares(self, columns: Sequence[Column], n: int) -> Weights:
        """For each leaf, its share of each of `n` new rows."""
        _, rows, shares = zip(*self.descend(columns, np.arange(n)), strict=True)
        pattern = of_rows(rows, n)
        values = np.concatenate(shares)
        return sparse.csr_array((values, pattern.indices, pattern.indptr), pattern.shape)


@dataclass
class _Bud:
    """A node that may yet fork: its length as a leaf, and its best single fork."""

    rows: np.ndarray
    length: float
    split: Split | None

    @property
    def gain(self) -> float:
        return self.length - self.split.length - 2 * NODE if self.split else -math.inf


def _buds(splitter: Splitter, parts: list[np.ndarray]) -> list[_Bud]:
    buds = []
    for rows, length in zip(parts, splitter.lengths(parts).tolist(), strict=True):
        subsets = splitter.subsets
        is_pure = isinstance(subsets, Labels) and subsets.statistics.take(rows, 0).any(0).sum() == 1
        buds.append(_Bud(rows, length, None if is_pure else splitter.best(rows)))
    return buds


def _branch(splitter: Splitter, bud: _Bud, failures: int) -> tuple[Fork, list[_Bud], int] | None:
    """A bud's fork, its children, and how many forks in a row have then failed to pay; unless it stops."""
    if bud.split is None or (bud.gain <= 0 and failures >= PATIENCE):
        return None

    def children_of(split: Split) -> list[_Bud]:
        return _buds(splitter, [bud.rows[split.is_left], bud.rows[~split.is_left]])

    # Fits are too dear to spend on a fork that does not pay.
    children = children_of(bud.split) if bud.gain > 0 or splitter.is_summed else []
    if joint := interaction(splitter, bud.rows, bud.gain):
        split, length = joint
        greedy = bud.gain + sum(max(child.gain, 0) for child in children)
        if bud.length - length > max(greedy, 0) + TIED:
            return split.fork, children_of(split), 0
    return (bud.split.fork, children, 0 if bud.gain > 0 else failures + 1) if children else None


def overgrown(subsets: Subsets, predictors: Predictors) -> tuple[list[Node], np.ndarray]:
    """The nodes of a tree that is too large, each after its parent; and their lengths as leaves."""
    splitter = Splitter(subsets, predictors)
    waiting = [(bud, 0) for bud in _buds(splitter, [np.arange(len(predictors.sizes))])]
    nodes = []
    for bud, failures in waiting:
        if branch := _branch(splitter, bud, failures):
            fork, children, failures = branch
            nodes.append(Node(bud.rows, fork, (len(waiting), len(waiting) + 1)))
            waiting += [(child, failures) for child in children]
        else:
            nodes.append(Node(bud.rows))
    return nodes, np.array([bud.length for bud, _ in waiting])


def pruned(nodes: list[Node], lengths: np.ndarray) -> Grown:
    """The shortest tree that can be had by making forks into leaves, which would have these `lengths`."""
    as_leaf = (lengths + NODE).tolist()
    best = as_leaf.copy()
    kept: dict[int, Fork] = {}
    for place, (_, fork, children) in reversed(list(enumerate(nodes))):
        if fork is None:
            continue
        as_last = NODE + fork.cost - fork.slack + sum(as_leaf[child] for child in children)
        forked = NODE + fork.cost + sum(best[child] for child in children)
        if forked < min(as_last, best[place]) - TIED:
            best[place] = forked
            kept[place] = fork._replace(slack=0.0)
        elif as_last < best[place] - TIED:
            best[place] = as_last
            kept[place] = fork
            for child in children:
                kept.pop(child, None)
    order: dict[int, int] = {}
    waiting = [0]
    while waiting:
        place = waiting.pop()
        order[place] = len(order)
        waiting += nodes[place].children[::-1] if place in kept else ()

    def renumbered(place: int) -> Node:
        rows, _, children = nodes[place]
        return Node(rows, kept.get(place), tuple(order[child] for child in children if place in kept))

    return Grown(list(map(renumbered, order)), best[0])


def scores_of(subsets: Summed) -> np.ndarray:
    """The statistics that vary. One of two labels says all that the other does."""
    if isinstance(subsets, Labels):
        seen = subsets.statistics[:, subsets.statistics.any(0)]
        return seen[:, :1] if seen.shape[1] == 2 else seen
    return subsets.statistics[:, 1:]


def grow(subsets: Summed, columns: Sequence[Column]) -> Grown:
    """The shortest tree that is found on these `columns`, under one prior for the leaves."""
    predictors = Predictors(columns, scores_of(subsets), subsets.sizes(subsets.statistics))
    return pruned(*overgrown(subsets, predictors))
