"""A machine, and the small changes to it. Each sends a bundle of arcs with one target to another state.

That state may be a new copy of the target, which splits it. A bundle of all its arcs merges it away.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mmljax.searches.automata.code import state_lengths, targeted
from mmljax.searches.automata.prefixes import PrefixTree
from mmljax.searches.automata.sequences import END

# The table of what follows each bundle has at most this many cells. The rarest bundles are left out.
PROFILE_CELLS = 500_000
# In place of a state, these name a copy of the target. Its loops lead back to the original; or only those
# outside the bundle do; or none does.
COPY, COPY_WITH_BUNDLE, COPY_WITH_LOOPS = -1, -2, -3


class Machine(NamedTuple):
    """Every state is visited, and they are numbered as a breadth-first walk from the start meets them."""

    targets: np.ndarray
    counts: np.ndarray
    length: float

    @classmethod
    def of(cls, targets: np.ndarray, counts: np.ndarray, length: float) -> "Machine":
        is_arc = (counts > 0) & (counts.sum(1)[targets] > 0)
        is_arc[:, END] = False
        order = [int(targets[0, END])]
        numbers = {order[0]: 0}
        for state in order:
            for target in targets[state, is_arc[state]].tolist():
                if numbers.setdefault(target, len(order)) == len(order):
                    order.append(target)
        renumbered = np.zeros(len(targets), int)
        renumbered[order] = np.arange(len(order))
        targets = renumbered[targets[order]]
        counts = counts[order]
        is_arc = is_arc[order]
        # A change may send walks where there is no arc yet. They go on to where that symbol most often leads.
        usual = arrivals(targets, counts * is_arc).argmax(1)
        return cls(np.where(is_arc, targets, usual), counts, float(length))


def arrivals(targets: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """How often each code leads to each state."""
    states, width = targets.shape
    return np.bincount((np.arange(width) * states + targets).ravel(), counts.ravel(), targets.size).reshape(
        width, -1
    )


class Move(NamedTuple):
    cells: np.ndarray
    destination: int


def moved(machine: Machine, moves: Sequence[Move], rows: int) -> np.ndarray:
    """The table of targets after the moves, with so many rows."""
    states = len(machine.targets)
    targets = np.zeros((rows, machine.targets.shape[1]), int)
    targets[:states] = machine.targets
    for cells, destination in moves:
        old = machine.targets.flat[cells[0]]
        if destination >= 0:
            # The walks that move take with them any arc that their new state lacks.
            lacking = (machine.counts[destination] == 0) & (machine.counts[old] > 0)
            lacking[END] = False
            targets.put(cells, destination)
            np.copyto(targets[destination], targets[old], where=lacking)
            continue
        before = targets[old].copy()
        targets.put(cells, states)
        targets[states] = targets[old] if destination == COPY_WITH_BUNDLE else before
        if destination == COPY_WITH_LOOPS:
            targets[states, before == old] = states
        states += 1
    return targets


def _halves(profiles: np.ndarray) -> np.ndarray:
    """Two groups of arcs that differ in what follows them, by the first axis of a correspondence analysis."""
    profiles = profiles[:, profiles.any(0)]
    expected = np.outer(profiles.sum(1), profiles.sum(0)) / profiles.sum()
    residuals = (profiles - expected) / np.sqrt(expected)
    scores = residuals[:, np.square(residuals).sum(0).argmax()]
    # A few steps of the power method are enough for a proposal.
    for _ in range(3):
        scores = residuals @ (scores @ residuals)
    return scores > 0


def _bundles(machine: Machine, cells: np.ndarray, profiles: np.ndarray) -> list[np.ndarray]:
    """Places among the `cells`: each alone; and into each state all, those of a symbol, and two halves."""
    targets = machine.targets.take(cells)
    codes = cells % machine.targets.shape[1]
    bundles: set[tuple[int, ...]] = {(place,) for place in range(len(cells))}
    for state in np.unique(targets):
        into = np.flatnonzero(targets == state)
        bundles.add(tuple(into.tolist()))
        if len(into) > 2:
            half = _halves(profiles[into])
            repeated = np.flatnonzero(np.bincount(codes[into]) > 1)
            groups = [half, ~half, *(codes[into] == code for code in repeated)]
            bundles.update(tuple(into[group].tolist()) for group in groups if group.any())
    return [np.array(bundle) for bundle in sorted(bundles)]


def _followers(tree: PrefixTree, machine: Machine) -> tuple[np.ndarray, np.ndarray]:
    """The cells of the arcs, the start among them, and the counts of the codes that come next after each."""
    before = np.append(tree.cells(machine.targets), END)[tree.parents]
    traffic = np.bincount(before, tree.weights)
    cells = np.argsort(-traffic, kind="stable")[: min(np.count_nonzero(traffic), PROFILE_CELLS // tree.width)]
    places = np.full(len(traffic), len(cells))
    places[cells] = np.arange(len(cells))
    counts = np.bincount(
        places[before] * tree.width + tree.codes, tree.weights, (len(cells) + 1) * tree.width
    )
    return cells, counts.reshape(-1, tree.width)[:-1]


def promising(tree: PrefixTree, machine: Machine, most: int) -> list[Move]:
    """The splits, merges and other moves that save the most, as judged by the next symbol alone."""
    counts = machine.counts
    states = len(counts)
    cells, profiles = _followers(tree, machine)
    bundles = _bundles(machine, cells, profiles)
    stops = np.cumsum([0, *map(len, bundles)])
    members = np.concatenate(bundles)
    profiles = sparse.csr_array((np.ones(len(members)), members, stops)) @ profiles
    olds = machine.targets.take(cells[members[stops[:-1]]])
    rests = counts[olds] - profiles
    parts = np.concatenate([counts, rests, profiles])
    per_arc = math.log(states + 1)
    whole, rest, alone = np.split(
        state_lengths(parts) + per_arc * targeted(parts), [states, states + len(rests)]
    )
    saved = whole[olds] - rest
    # In another state the bundle is coded by that state's frequencies, and pays for any arcs that it adds.
    totals = counts.sum(1)
    new_arcs = (profiles > 0) @ (counts == 0).T.astype(float)
    joined = profiles @ np.log((totals[:, None] + tree.width / 2) / (counts + 0.5)).T + per_arc * new_arcs
    changes = joined - saved[:, None]
    changes[np.arange(len(olds)), olds] = np.inf
    is_whole = ~rests.any(1)

    def best(values: np.ndarray, count: int) -> np.ndarray:
        order = np.argsort(values, None, kind="stable")[:count]
        return order[np.isfinite(values.take(order))]

    moves = []
    for bundle in best(np.where(is_whole, np.inf, alone - saved), most // 3):
        own = cells[bundles[bundle]]
        old = olds[bundle]
        loops = np.count_nonzero((machine.targets[old] == old)[END + 1 :] & (profiles[bundle] > 0)[END + 1 :])
        inside = np.count_nonzero((own // tree.width == old) & (own != END))
        kinds = [COPY, *[COPY_WITH_BUNDLE] * bool(inside), *[COPY_WITH_LOOPS] * bool(loops > inside)]
        moves += [Move(own, kind) for kind in kinds]
    moves = moves[: most // 2]
    for is_kind, share in (is_whole, 3), (~is_whole, 1):
        chosen = best(np.where(is_kind[:, None], changes, np.inf), (most - len(moves)) // share)
        moves += [Move(cells[bundles[place // states]], place % states) for place in chosen.tolist()]
    return moves
