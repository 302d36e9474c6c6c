"""The search for the shortest network, and the sample from which the arcs take their probabilities."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from mmljax.searches.networks.families import TREE, Families
from mmljax.searches.networks.graphs import (
    Graph,
    ancestral_order,
    arcs_of,
    as_matrix,
    members,
    naming,
    reversible,
)
from mmljax.searches.networks.orders import Orders

# With no more columns than this, every family is scored in every form.
EXHAUSTIVE = 5
# With no more than this, every pair of parents is scored, which finds those that act only together.
ALL_PAIRS = 40
# The search anneals so many orders at once.
CHAINS = 8
# The temperature, in nits, of each sweep of one round.
HEATS = (4.0, 2.0, 1.0, 0.5, 0.1)
# The search ends after so many rounds in a row that find nothing shorter.
PATIENCE = 3
# The sampler's sweeps, and those before them that are thrown away.
SWEEPS = 20
BURN_IN = 4
# Its chains are few, but for tables so narrow that many cost next to nothing.
SAMPLING_CHAINS = 8
NARROW_CHAINS = 256
# Networks are cheaper to draw than orders, so each sweep draws at least so many.
DRAWS = 64
# The neighbours of a family are scored if it is in this share of a sample.
FREQUENT = 0.05


class Search:
    """`best` is the shortest network so far, and `length` is its length."""

    def __init__(self, families: Families) -> None:
        self.families = families
        self.d = families.d
        self.pairs = math.comb(self.d, 2)
        self.random = np.random.default_rng(0)
        self.best = families.constraints.required

    def length(self, graph: Graph) -> float:
        columns = sum(own[parents] for own, parents in zip(self.families.lengths, graph, strict=True))
        return columns + naming(sum(map(int.bit_count, graph)), self.d)

    def _consider(self, graphs: Iterable[Graph]) -> None:
        self.best = min([self.best, *graphs], key=self.length)

    def _arcs(self, graphs: Sequence[Graph]) -> np.ndarray:
        return np.array([sum(map(int.bit_count, graph)) for graph in graphs])

    def _costs(self, graphs: Sequence[Graph]) -> np.ndarray:
        """Minus the log-odds of an arc, at the density that each network suggests."""
        arcs = self._arcs(graphs)
        return np.log((self.pairs - arcs + 1) / (arcs + 1))

    def _ranks(self, graph: Graph) -> np.ndarray:
        """Those of a random order that fits the network."""
        keys = self.random.random(self.d).tolist()
        for child in ancestral_order(graph):
            keys[child] = max(
                [keys[child], *(math.nextafter(keys[parent], 2) for parent in members(graph[child]))]
            )
        return np.argsort(keys).argsort()

    def _turn_arcs(self, *, costly: bool) -> None:
        """Score the two families that keep every dependence when an arc of the best network is reversed."""
        families = self.families
        for parent, child in arcs_of(self.best):
            shared = (self.best[parent] | self.best[child]) & ~(1 << parent)
            is_tree_likely = families.form(child, self.best[child]) == TREE or bool(
                families.reals >> child & 1
            )
            for node, parents in (child, shared), (parent, shared | 1 << child):
                if families.allows(node, parents):
                    families.fit(node, parents, costly=costly and is_tree_likely)

    def _branch(self) -> None:
        """Try the costly forms in the best network."""
        for node, parents in enumerate(self.best):
            self.families.branch(node, parents)
            # A table cannot afford many parents, so some of them may have been taken for children.
            children = sum(1 << child for child, others in enumerate(self.best) if others >> node & 1)
            self.families.try_logit(node, parents | children)

    def _round(self, starts: Sequence[Graph]) -> list[Graph]:
        """Anneal from each network, and score the neighbours of the families that the chains end with."""
        ranks = np.array([self._ranks(graph) for graph in starts])
        costs = self._costs([self.best] * len(starts))
        orders = Orders(self.families.undominated(costs[0]), self.random)
        for heat in HEATS:
            ranks = orders.sweep(ranks, costs, heat, summed=False)
            graphs = orders.graphs(ranks, costs, 0)
            costs = self._costs(graphs)
            self._consider(graphs)
        for graph in [self.best, *graphs]:
            for family in enumerate(graph):
                self.families.explore(*family)
        return sorted(graphs, key=self.length)

    def anneal(self) -> None:
        families = self.families
        for family in families.small(self.d if self.d <= EXHAUSTIVE else int(self.d <= ALL_PAIRS)):
            families.widen(*family)
            families.fit(*family, costly=self.d <= EXHAUSTIVE)
        graphs = [self.best] * CHAINS
        idle = 0
        while idle < PATIENCE:
            before = self.length(self.best)
            graphs = self._round(graphs)
            # The costly forms wait until the network has stopped changing.
            is_steady = self.length(self.best) == before
            if is_steady:
                self._branch()
            self._turn_arcs(costly=is_steady)
            idle = idle + 1 if is_steady else 0
            # The longer half of the chains start again: one from the best, and the others afresh.
            graphs[CHAINS // 2 :] = [self.best, *[families.constraints.required] * (CHAINS // 2 - 1)]

    def _gibbs(self, ranks: np.ndarray, graphs: list[Graph], sweeps: int) -> tuple[np.ndarray, list[Graph]]:
        """Sample the arcs' density, the order and the arcs in turn. Returns the last ranks, and the draws."""
        orders = Orders(self.families.serious, self.random)
        drawn = list(graphs)
        for _ in range(sweeps):
            arcs = self._arcs(drawn[-len(ranks) :])
            costs = np.log(self.random.gamma(self.pairs - arcs + 1) / self.random.gamma(arcs + 1))
            ranks = orders.sweep(ranks, costs, 1, summed=True)
            copies = -(-DRAWS // len(ranks))
            drawn += orders.graphs(np.tile(ranks, (copies, 1)), np.tile(costs, copies), 1)
        self._consider(dict.fromkeys(drawn))
        return ranks, drawn[len(graphs) :]

    def sample(self) -> list[Graph]:
        """Draws from the posterior."""
        chains = NARROW_CHAINS if self.d <= EXHAUSTIVE else SAMPLING_CHAINS
        ranks = np.array([self._ranks(self.best) for _ in range(chains)])
        ranks, drawn = self._gibbs(ranks, [self.best] * chains, BURN_IN)
        for family, count in Counter(chain(*map(enumerate, drawn))).items():
            if count > FREQUENT * len(drawn):
                self.families.explore(*family)
        return self._gibbs(ranks, drawn[-chains:], SWEEPS)[1]

    def run(self) -> tuple[Graph, np.ndarray]:
        """The shortest network, and each arc's probability by its child and its parent."""
        self.anneal()
        drawn = Counter(self.sample())
        shares = np.array(list(drawn.values())) / drawn.total()
        present, either = (
            np.tensordot(shares, as_matrix(list(chain(*graphs)), self.d).reshape(-1, self.d, self.d), 1)
            for graphs in (drawn, [reversible(graph, self.families.constraints) for graph in drawn])
        )
        # Only the priors tell equivalent networks apart, so a reversible arc counts half in each direction.
        return self.best, np.clip(present + (either.T - either) / 2, 0, 1)
