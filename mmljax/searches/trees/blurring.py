"""Averaging a tree's probabilities of labels over the places where each of its cuts might lie."""

import math
from collections.abc import Sequence

import numpy as np

from mmljax.host.data.columns import Column
from mmljax.searches.trees.growth import Grown

# A cut's likelihood is raised to this power. Its branches were fitted to the same rows with the cut where it
# is, so the full likelihood would be too sure of that place.
TEMPER = 0.5
# Places less likely than this, beside the likeliest, are dropped, so that most rows reach only one leaf.
NEGLIGIBLE = 1e-4


def _blur(values: np.ndarray, log_ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A `Fork.blur`, from each row's value and the log of how much likelier its label is on the left."""
    distinct, places = np.unique(values, return_inverse=True)
    logs = TEMPER * np.bincount(places, log_ratios).cumsum()[:-1]
    weights = np.exp(logs - logs.max())
    first, last = np.flatnonzero(weights > NEGLIGIBLE)[[0, -1]]
    beyond = weights[first : last + 1][::-1].cumsum()[::-1]
    return distinct[first : last + 2], np.append(beyond / beyond[0], 0)


def blurred(grown: Grown, columns: Sequence[Column], codes: np.ndarray, probabilities: np.ndarray) -> Grown:
    """The tree with a `blur` for each cut. `probabilities` are by leaf and label, and `codes` by row."""
    leaves = [place for place, node in enumerate(grown.nodes) if node.fork is None]
    by_place = dict(zip(leaves, probabilities, strict=True))

    def log_probs(start: int, rows: np.ndarray) -> np.ndarray:
        """Those of the rows' labels, if they were sent down the branch from `start`."""
        total = np.zeros(len(codes))
        for place, reached, shares in grown.descend(columns, rows, start):
            total[reached] += shares * by_place[place][codes[reached]]
        return np.log(total[rows])

    nodes = list(grown.nodes)
    for place, (rows, fork, children) in enumerate(grown.nodes):
        if fork is None or fork.gap[0] == -math.inf:
            continue
        values = columns[fork.column].values
        known = rows[~np.isnan(values[rows])]
        left, right = (log_probs(child, known) for child in children)
        nodes[place] = nodes[place]._replace(fork=fork._replace(blur=_blur(values[known], left - right)))
    return grown._replace(nodes=nodes)
