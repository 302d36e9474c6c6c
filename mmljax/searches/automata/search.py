"""The search for the machine with the shortest message: a beam for each number of states."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from mmljax.searches.automata.code import message_lengths, sizes
from mmljax.searches.automata.hidden import hardened
from mmljax.searches.automata.merging import merged
from mmljax.searches.automata.moves import Machine, Move, moved, promising
from mmljax.searches.automata.prefixes import PrefixTree
from mmljax.searches.automata.sequences import END

MAX_STATES = 200
# The search begins on the top of the tree, with this many edges, which grow by this factor each stage.
FIRST_EDGES = 8000
GROWTH = 6
# The beam keeps this many machines of each size, for sizes this near to that of the best.
BEAM = 3
NEAR = 3
# The number of moves that are tried on a machine lies between these, and is as many as this work allows.
FEWEST_MOVES, MOST_MOVES = 24, 300
MOVES_WORK = 1_000_000
# The work of the calls in trying moves on a machine, however small.
OVERHEAD = 300_000
# The work of one cell of a table in finding a length.
CELL_WORK = 5
# The moves that gain are tried together in so many combinations: the best two, and so on up to all.
COMBINATIONS = 6
# A stage ends after this much work with no gain, about a second; or after this much in all.
PATIENCE = 100_000_000
MAX_WORK = 2_000_000_000
# Lengths that agree to this many decimals are taken for those of one machine.
DECIMALS = 6


class Beam:
    """The best machines of each size that have been met, on one tree."""

    def __init__(self, tree: PrefixTree) -> None:
        self.tree = tree
        self.kept: defaultdict[int, dict[float, Machine]] = defaultdict(dict)
        self.expanded: set[tuple[int, float]] = set()
        self.work = 0

    def ranked(self) -> list[Machine]:
        machines = (machine for kept in self.kept.values() for machine in kept.values())
        return sorted(machines, key=lambda machine: machine.length)

    def offer(self, targets: np.ndarray) -> np.ndarray:
        """Keep the best of a stack of tables. Returns all their lengths."""
        counts = self.tree.counts(targets)
        lengths = message_lengths(counts)
        states = sizes(counts).tolist()
        keys = lengths.round(DECIMALS).tolist()
        self.work += self.tree.work(len(targets)) + CELL_WORK * targets.size
        for place in np.argsort(keys, kind="stable").tolist():
            kept = self.kept[states[place]]
            is_room = len(kept) < BEAM or keys[place] < max(kept)
            if is_room and keys[place] not in kept and states[place] <= MAX_STATES:
                kept[keys[place]] = Machine.of(targets[place], counts[place], lengths[place])
                if len(kept) > BEAM:
                    del kept[max(kept)]
        return lengths

    def _try(self, machine: Machine, plans: Sequence[Sequence[Move]]) -> np.ndarray:
        rows = len(machine.targets) + max(sum(move.destination < 0 for move in plan) for plan in plans)
        return self.offer(np.stack([moved(machine, plan, rows) for plan in plans]))

    def expand(self, machine: Machine) -> None:
        """Try each promising move, and then the best of them together."""
        self.expanded.add(_key(machine))
        self.work += OVERHEAD + self.tree.work(1)
        most = np.clip(MOVES_WORK // (self.tree.size + machine.targets.size), FEWEST_MOVES, MOST_MOVES)
        moves = promising(self.tree, machine, most)
        if not moves:
            return
        lengths = self._try(machine, [[move] for move in moves])
        gainful: list[Move] = []
        taken: set[int] = set()
        for place in np.argsort(lengths, kind="stable")[: np.count_nonzero(lengths < machine.length)]:
            if taken.isdisjoint(moves[place].cells.tolist()):
                taken.update(moves[place].cells.tolist())
                gainful.append(moves[place])
        if len(gainful) > 1:
            counts = np.unique(np.geomspace(2, len(gainful), COMBINATIONS).round().astype(int))
            self._try(machine, [gainful[:count] for count in counts])

    def descend(self, patience: int) -> bool:
        """Expand the best machine that is waiting, until none is. Returns whether the best was expanded."""
        shortest = np.inf
        gained_at = self.work
        while True:
            ranked = self.ranked()
            best = ranked[0]
            if best.length < shortest:
                shortest = best.length
                gained_at = self.work
            near = (machine for machine in ranked if abs(len(machine.targets) - len(best.targets)) <= NEAR)
            waiting = next((machine for machine in near if _key(machine) not in self.expanded), None)
            if waiting is None or self.work > min(gained_at + patience, MAX_WORK):
                return waiting is not best
            self.expand(waiting)


def _key(machine: Machine) -> tuple[int, float]:
    return len(machine.targets), float(np.round(machine.length, DECIMALS))


def _counters(tree: PrefixTree) -> list[np.ndarray]:
    """The machine with a state for each position, if it beats one state, as for sequences of one size."""
    depth = len(tree.levels) - 1
    if depth > MAX_STATES:
        return []
    counter = np.minimum(np.arange(depth) + 1, depth - 1)[:, None] * (np.arange(tree.width) != END)
    own, plain = message_lengths(tree.counts(np.stack([counter, 0 * counter])))
    return [counter[None]] if own < plain else []


def search(tree: PrefixTree) -> tuple[list[Machine], bool]:
    """The best machines that were found, in order; and whether a limit cut the search short."""
    found: list[Machine] = []
    edges = FIRST_EDGES
    # Each start is a stack of tables.
    starts = [
        np.zeros((1, 1, tree.width), int),
        merged(tree.top(FIRST_EDGES * GROWTH), MAX_STATES // 4)[None],
    ]
    starts += hardened(tree)
    while True:
        top = tree if tree.size < 2 * edges else tree.top(edges)
        if top is tree:
            starts += _counters(tree)
        # Each start has a beam to itself, so that one which is better at first does not crowd out the other.
        beams = [Beam(top) for _ in starts]
        for beam, start in zip(beams, starts, strict=True):
            beam.offer(start)
        finished = [beam.descend(PATIENCE) for beam in beams]
        found = sorted(
            (machine for beam in beams for machine in beam.ranked()), key=lambda machine: machine.length
        )
        if top is tree:
            return found, not all(finished) or len(found[0].targets) == MAX_STATES
        starts = [found[0].targets[None]]
        edges *= GROWTH
