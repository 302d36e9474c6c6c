"""First machines for long sequences, from hidden Markov models that are fitted by EM.

A long sequence shares no prefix with another, and one wrong arc can put the rest of its walk in the wrong
states. An arc whose target is uncertain recovers from that, and so can be improved by degrees.
"""

import numpy as np

from mmljax.searches.automata.prefixes import PrefixTree
from mmljax.searches.automata.sequences import END

# The sequences are cut into pieces, which are worked on together. They have the sequences' mean size, up to
# the second of these. Under the first, merging the prefix tree does as well.
SHORTEST_PIECE, LONGEST_PIECE = 20, 40
# So many are used. Fewer would support too few states to need this.
FEWEST_PIECES, MOST_PIECES = 5, 150
# With more symbols than this, the last few nearly always reveal the state.
MAX_WIDTH = 12
# Spare states help EM out of its own local optima, and the search merges them afterwards.
STATES = 16
RESTARTS = 4
# In the later rounds each arc's targets are raised to this power, which draws them towards one.
ROUNDS = 120
SHARP_ROUNDS = 40
SHARPNESS = 1.1
# Added to each expected count, so that no piece becomes impossible.
FLOOR = 1e-6


def _pieces(tree: PrefixTree, size: int) -> np.ndarray:
    """Codes, with a row for each step and a column for each piece."""
    depths = np.repeat(np.arange(1, len(tree.levels)), np.diff(tree.levels))
    edges = [np.flatnonzero((depths % size == 0) & (tree.codes != END))[:MOST_PIECES]]
    while len(edges) < size:
        edges.append(tree.parents[edges[-1]])
    return tree.codes[np.array(edges[::-1])]


def _expected(chances: np.ndarray, pieces: np.ndarray) -> np.ndarray:
    """The expected uses of each arc, by the forward-backward algorithm. A piece may begin in any state.

    Both they and the `chances` are by model, state, code and target.
    """
    models, states, width, _ = chances.shape
    arcs = chances.reshape(models, states, -1)
    count = pieces.shape[1]
    places = np.arange(count) * width + pieces
    forward = [np.full((models, count, states), 1 / states)]
    totals = []
    for taken in places:
        joint = (forward[-1] @ arcs).reshape(models, -1, states).take(taken, 1)
        totals.append(joint @ np.ones((states, 1)))
        forward.append(joint / totals[-1])
    uses = np.zeros(arcs.shape)
    backward = np.ones((models, count, states))
    for taken, before, total in zip(places[::-1], forward[-2::-1], totals[::-1], strict=True):
        after = np.zeros((models, count * width, states))
        after[:, taken] = backward / total
        after = after.reshape(models, count, -1)
        uses += before.mT @ after
        backward = after @ arcs.mT
    return chances * uses.reshape(chances.shape)


def hardened(tree: PrefixTree) -> list[np.ndarray]:
    """For each model, a stack of targets: each arc's likeliest, with every state in turn as the first."""
    is_end = tree.codes == END
    size = min(int(tree.weights[~is_end].sum() / tree.weights[is_end].sum()), LONGEST_PIECE)
    if size < SHORTEST_PIECE or not END + 2 < tree.width <= MAX_WIDTH:
        return []
    pieces = _pieces(tree, size)
    if pieces.shape[1] < FEWEST_PIECES:
        return []
    uses = np.random.default_rng(0).exponential(size=(RESTARTS, STATES, tree.width, STATES)) ** 2
    for power in [1.0] * ROUNDS + [SHARPNESS] * SHARP_ROUNDS:
        by_code = uses.sum(-1, keepdims=True)
        by_target = uses**power
        chances = by_code / by_code.sum(-2, keepdims=True) * by_target / by_target.sum(-1, keepdims=True)
        uses = _expected(chances, pieces) + FLOOR
    targets = uses.argmax(-1)[:, None].repeat(STATES, 1)
    targets[..., 0, END] = np.arange(STATES)
    return list(targets)
