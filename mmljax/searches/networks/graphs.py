"""Directed acyclic graphs. A set of nodes is an integer with a bit for each."""

import math
from collections.abc import Sequence
from functools import lru_cache
from graphlib import TopologicalSorter
from itertools import combinations
from typing import NamedTuple, TypeAlias

import numpy as np

# The set of parents of each node.
Graph: TypeAlias = tuple[int, ...]


class Constraints(NamedTuple):
    """For each node, the parents that it must have and those that it may not."""

    required: Graph
    forbidden: Graph


@lru_cache(2**16)
def members(nodes: int) -> tuple[int, ...]:
    return tuple(node for node in range(nodes.bit_length()) if nodes >> node & 1)


def arcs_of(graph: Sequence[int]) -> list[tuple[int, int]]:
    return [(parent, child) for child, parents in enumerate(graph) for parent in members(parents)]


def as_matrix(sets: Sequence[int], d: int) -> np.ndarray:
    """A row of `d` booleans for each set."""
    packed = np.frombuffer(b"".join(nodes.to_bytes(d // 8 + 1, "little") for nodes in sets), np.uint8)
    return np.unpackbits(packed.reshape(len(sets), d // 8 + 1), 1, d, "little").view(bool)


def ancestral_order(graph: Graph) -> list[int]:
    """Parents come before their children. Raises `graphlib.CycleError` if there is no such order."""
    return list(TopologicalSorter(dict(enumerate(map(members, graph)))).static_order())


def naming(arcs: int, d: int) -> float:
    """The cost of an order of `d` nodes, of the number of arcs, and of which pairs have them."""
    pairs = math.comb(d, 2)
    return math.lgamma(d + 1) + math.log(pairs + 1) + math.log(math.comb(pairs, arcs))


def reversible(graph: Graph, constraints: Constraints) -> Graph:
    """The arcs that point the other way in some equivalent network that meets the constraints.

    Equivalent networks have the same edges, and the same pairs of unjoined parents. The four rules of Meek
    (1995) find every other arc on which they agree.
    """
    arcs = arcs_of(graph)
    joined = list(graph)
    for parent, child in arcs:
        joined[parent] |= 1 << child
    # The arcs that are known to be compelled, by their child and by their parent.
    into = [0] * len(graph)
    out_of = [0] * len(graph)

    def is_compelled(parent: int, child: int) -> bool:
        if graph[child] & ~joined[parent] & ~(1 << parent):
            return True
        if constraints.required[child] >> parent & 1 or constraints.forbidden[parent] >> child & 1:
            return True
        if into[parent] & ~joined[child] or out_of[parent] & into[child]:
            return True
        shared = members(into[child] & joined[parent])
        unjoined = (
            1 << one | 1 << other for one, other in combinations(shared, 2) if not joined[one] >> other & 1
        )
        if any(pair & ~graph[parent] for pair in unjoined):
            return True
        return any(into[one] & joined[parent] & ~joined[child] for one in shared)

    while True:
        undecided = []
        for parent, child in arcs:
            if is_compelled(parent, child):
                into[child] |= 1 << parent
                out_of[parent] |= 1 << child
            else:
                undecided.append((parent, child))
        if len(undecided) == len(arcs):
            return tuple(parents & ~compelled for parents, compelled in zip(graph, into, strict=True))
        arcs = undecided
