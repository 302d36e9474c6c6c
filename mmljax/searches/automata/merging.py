"""A first machine, made by merging the nodes of the prefix tree from its root outwards.

It sees differences that show only several symbols later, which no one small change to a machine reveals.
"""

import heapq
import math

import numpy as np

from mmljax.searches.automata.code import state_lengths
from mmljax.searches.automata.prefixes import PrefixTree
from mmljax.searches.automata.sequences import END

# The tables of the tree's nodes have at most this many cells.
CELLS = 1_000_000
# A node is compared with the states by this many of its commonest continuations.
CONTINUATIONS = 40
# Past this many arcs, those that are left are rare, and the moves of the search place them more cheaply.
MAX_ARCS = 400
# This node has no counts, and stands for any that does not exist.
NOWHERE = 0
ROOT = 1


class _Folded:
    """The tree, with some of its nodes folded into others."""

    def __init__(self, tree: PrefixTree) -> None:
        nodes = np.arange(tree.size) + ROOT + 1
        self.children = np.full((tree.size + ROOT + 1, tree.width), NOWHERE)
        self.counts = np.zeros(self.children.shape)
        self.children[tree.parents + ROOT + 1, tree.codes] = np.where(tree.codes == END, NOWHERE, nodes)
        self.counts[tree.parents + ROOT + 1, tree.codes] = tree.weights

    def savings(self, node: int, states: list[int]) -> np.ndarray:
        """What merging saves at each continuation of a node (the rows), for each of the states."""
        own: list[int] = []
        partners = []
        waiting = [(0.0, node, np.array(states))]
        while waiting and len(own) < CONTINUATIONS:
            _, node, others = heapq.heappop(waiting)
            own.append(node)
            partners.append(others)
            for code in self.children[node].nonzero()[0].tolist():
                heapq.heappush(
                    waiting,
                    (-self.counts[node, code], self.children[node, code], self.children[others, code]),
                )
        first = self.counts[own][:, None]
        second = self.counts[np.array(partners)]
        alone, apart, together = np.split(
            state_lengths(np.hstack([first, second, first + second])), [1, 1 + len(states)], 1
        )
        return alone + apart - together

    def fold(self, node: int, state: int) -> None:
        pairs = [(node, state)]
        while pairs:
            node, state = pairs.pop()
            self.counts[state] += self.counts[node]
            for code in self.children[node].nonzero()[0].tolist():
                if self.children[state, code] == NOWHERE:
                    self.children[state, code] = self.children[node, code]
                else:
                    pairs.append((self.children[node, code], self.children[state, code]))


def merged(tree: PrefixTree, most: int) -> np.ndarray:
    """The targets of a machine of at `most` so many states.

    The busiest arc that leaves the states goes to the one that saves most, among those that no continuation
    contradicts. If there is none, its node becomes a state.
    """
    folded = _Folded(tree.top(CELLS // tree.width))
    states = [ROOT]
    for _ in range(MAX_ARCS):
        children = folded.children[states]
        traffic = folded.counts[states] * ~np.isin(children, [NOWHERE, *states])
        if not traffic.any():
            break
        place, code = np.unravel_index(traffic.argmax(), traffic.shape)
        node = children[place, code]
        savings = folded.savings(node, states)
        is_possible = (savings.min(0) >= 0) | (len(states) == most)
        if is_possible.any():
            state = states[np.where(is_possible, savings.sum(0), -math.inf).argmax()]
            folded.children[states[place], code] = state
            folded.fold(node, state)
        else:
            states.append(node)
    numbers = np.zeros(len(folded.children), int)
    numbers[states] = np.arange(len(states))
    return numbers[folded.children[states]]
