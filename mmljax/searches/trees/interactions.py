"""Forks that pay only together, as those of an exclusive-or do.

Score tests of the products of coarse features, which take a few products of matrices, suggest two or three
forks. Each is then improved in turn while the others are held, and the message's length judges the outcome.
"""

import math

import numpy as np

from mmljax.searches.trees.forks import NODE
from mmljax.searches.trees.predictors import Predictors, centred
from mmljax.searches.trees.splitting import Split, Splitter, varying_most

# No interaction of fewer rows than this could pay for its three forks.
FEWEST_ROWS = 16
# The most multiplications in the tests of a whole table, which take about a second. A node has its share.
MULTIPLICATIONS = 2e9
# Products are tested for no more features than these, however few the rows.
MOST_IN_PAIRS = 1000
MOST_IN_TRIPLES = 48
# Only so many scores are tested, which are those that vary most at the node.
MOST_SCORES = 3
# A level is a feature if it has this share of the node's rows.
COMMON = 1 / 32


def _features(predictors: Predictors, rows: np.ndarray, most: int) -> tuple[np.ndarray, int]:
    """The `most` preferred, centred; and how many of them come before those of the outer quartiles."""
    ranks = predictors.ranks[:most, rows]
    lower, median, upper = np.sort(ranks, axis=1)[:, len(rows) * np.arange(1, 4) // 4].T[:, :, None]
    codes = predictors.codes[:, rows]
    counts = np.bincount(codes.ravel())
    common = np.flatnonzero(counts >= max(2, COMMON * len(rows)))[:most]
    main = np.vstack([np.sign(ranks - median), codes[predictors.owners[common]] == common[:, None]])
    main = main[np.ptp(main, axis=1) > 0]
    outer = np.vstack([(ranks > lower)[(lower < median)[:, 0]], (ranks < upper)[(upper > median)[:, 0]]])
    features = np.vstack([main, outer], dtype=float)[:most]
    return features - features.mean(1, keepdims=True), min(len(main), most)


def _strongest_pair(features: np.ndarray, weights: np.ndarray) -> tuple[float, list[int]]:
    """Half the greatest chi-square of a product of two features with a column of `weights`; and the two."""
    squares = features**2
    halves = np.zeros((len(features), len(features)))
    for weight in weights.T:
        # One more row's worth of variance keeps a product that is nearly always zero from seeming large.
        variances = (squares * weight**2) @ squares.T + np.mean(weight**2) / 16 + np.finfo(float).tiny
        halves = np.maximum(halves, ((features * weight) @ features.T) ** 2 / variances / 2)
    halves = np.triu(halves, 1).astype(np.float32)
    return float(halves.max()), list(divmod(int(halves.argmax()), len(features)))


def _strongest_triple(features: np.ndarray, scores: np.ndarray) -> tuple[float, list[int]]:
    found = []
    for first in range(len(features) - 2):
        half, pair = _strongest_pair(features[first + 1 :], scores * features[first, :, None])
        found.append((half, [first, *(first + 1 + place for place in pair)]))
    return max(found, key=lambda one: one[0])


def _improved(splitter: Splitter, rows: np.ndarray, sides: list[np.ndarray]) -> tuple[Split, float] | None:
    """The first of some forks that start from these `sides`, and the length of the full tree of them all."""
    depth = len(sides)
    splits: list[Split] = []
    for _ in range(depth + 1):
        cells = np.sum([side.astype(int) << bit for bit, side in enumerate(sides[1:])], axis=0)
        split = splitter.best(rows, cells)
        if split is None:
            return None
        splits.insert(0, split)
        sides = [*sides[1:], split.is_left]
    forks = sum(2**level * (splits[level].fork.cost + 2 * NODE) for level in range(depth))
    return splits[0], forks + splits[0].leaves


def interaction(splitter: Splitter, rows: np.ndarray, gain: float) -> tuple[Split, float] | None:
    """A fork that leads to an interaction, and that subtree's length; if one promises more than `gain`.

    `gain` is what the best single fork saves. Three forks are sought only if that is nothing.
    """
    predictors = splitter.predictors
    if len(rows) < FEWEST_ROWS:
        return None
    scores = varying_most(centred(predictors.scores.take(rows, 0), predictors.sizes[rows]), MOST_SCORES)
    allowed = MULTIPLICATIONS / len(predictors.scores) / scores.shape[1]
    features, main = _features(predictors, rows, min(MOST_IN_PAIRS, int(allowed ** (1 / 2))))
    if len(features) < 2:
        return None
    half, chosen = _strongest_pair(features, scores)
    # The forks must at least pay for their nodes and for naming their features.
    if half < max(gain, 0) + 6 * NODE + 2 * math.log(len(features)):
        count = min(main, MOST_IN_TRIPLES, int(allowed ** (1 / 3)))
        if gain > 0 or count < 3:
            return None
        least = 14 * NODE + 3 * math.log(count)
        # Half a chi-square is at most half the number of rows.
        if len(rows) < 4 * least:
            return None
        half, chosen = _strongest_triple(features[:count], scores)
        if half < least:
            return None
    return _improved(splitter, rows, list(features[chosen] > 0))
