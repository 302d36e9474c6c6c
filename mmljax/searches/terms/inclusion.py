"""The probability that each term is in, where a subset's probability is in proportion to `exp(-length)`.

The subsets are visited from the shortest outwards. In each, updates give the probability of every term given
the others, and those are averaged. That is exact if all are visited; and if some are not, it still counts a
term that is in none of those that are.
"""

import heapq
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from mmljax.searches.terms.subsets import LeastSquares, Subset

# The most subsets that are visited, and the fewest. Between those, the visits read this many numbers in all.
MOST_VISITS = 1024
FEWEST_VISITS = 64
WORK = 10**8
# Where least squares is only an approximation, this many of the first visits are fitted.
FITTED = 64
# A subset that is this many nits longer than the shortest has a millionth of its probability.
NEGLIGIBLE = 14.0
# The additions or drops, and the swaps, that are followed from one subset.
MOVES = 64
SWAPS = 4


class Visit(NamedTuple):
    """A subset.

    Attributes:
        length, approximate: Its length, if that is known; and its length by least squares.
        k: The number of its coefficients.
        rises, widths: For each term, what adding or dropping it alone adds to `approximate` and to `k`.
    """

    length: float | None
    approximate: float
    k: int
    rises: np.ndarray
    widths: np.ndarray


def _visits(
    problem: LeastSquares, starts: Iterable[Iterable[int]], judge: Callable[[frozenset[int]], float] | None
) -> tuple[dict[frozenset[int], Visit], dict[frozenset[int], float]]:
    """The subsets; and each one's length, or else an estimate from that of the neighbour that led to it."""
    limit = np.clip(WORK // problem.geometry.columns.size, FEWEST_VISITS, MOST_VISITS)
    visits: dict[frozenset[int], Visit] = {}
    lengths: dict[frozenset[int], float] = {}
    # An entry has an estimate of the length, the part of it that corrects least squares, and the terms.
    queue = [(Subset(problem, places).length, 0.0, sorted(places)) for places in map(list, starts)]
    heapq.heapify(queue)
    shortest = math.inf
    origin = None
    while queue and len(visits) < limit and queue[0][0] < shortest + NEGLIGIBLE:
        _, correction, places = heapq.heappop(queue)
        if frozenset(places) in visits or (subset := Subset(problem, places)).key in visits:
            continue
        known = subset.length if judge is None else None
        if judge is not None and len(visits) < FITTED:
            origin = judge(subset.key) - subset.length if origin is None else origin
            known = judge(subset.key) - origin
            correction = known - subset.length
        moves = subset.moves
        rises = np.where(moves.is_single, moves.lengths - subset.length, np.inf)
        visits[subset.key] = Visit(known, subset.length, subset.k, rises, moves.k - subset.k)
        lengths[subset.key] = subset.length + correction
        shortest = min(shortest, lengths[subset.key])
        reach = shortest + NEGLIGIBLE - correction
        for place in np.argsort(moves.lengths, kind="stable")[:MOVES].tolist():
            if moves.lengths[place] < reach:
                heapq.heappush(queue, (moves.lengths[place] + correction, correction, subset.moved(place)))
        for swapped in subset.swaps(SWAPS) if len(visits) <= FEWEST_VISITS and reach > -math.inf else ():
            other = Subset(problem, swapped)
            heapq.heappush(queue, (other.length + correction, correction, other.places))
    return visits, lengths


def _error_per_coefficient(visits: dict[frozenset[int], Visit]) -> float:
    """By how much least squares understates a coefficient's cost, judged by neighbours that were fitted."""
    errors = []
    for key, visit in visits.items():
        for smaller in (visits.get(key - {place}) for place in key):
            if smaller and visit.length is not None and smaller.length is not None and visit.k > smaller.k:
                error = visit.length - visit.approximate - smaller.length + smaller.approximate
                errors.append(error / (visit.k - smaller.k))
    finite = [error for error in errors if math.isfinite(error)]
    return float(np.median(finite)) if finite else 0.0


def inclusion(
    problem: LeastSquares,
    starts: Iterable[Iterable[int]],
    judge: Callable[[frozenset[int]], float] | None = None,
) -> np.ndarray:
    """Each term's probability.

    Args:
        starts: Subsets from which to set out, such as the local minima of a search.
        judge: The true length of a subset, if that of the `problem` is an approximation.
    """
    if not problem.most:
        return np.zeros(problem.count)
    visits, lengths = _visits(problem, starts, judge)
    error = _error_per_coefficient(visits)
    rises = {key: visit.rises + error * visit.widths for key, visit in visits.items()}
    for key in visits:
        for place in key:
            smaller = key - {place}
            if smaller in visits and math.isfinite(min(lengths[key], lengths[smaller])):
                rises[key][place] = lengths[smaller] - lengths[key]
                rises[smaller][place] = lengths[key] - lengths[smaller]
    total = np.zeros(problem.count)
    for key, probability in zip(visits, softmax(-np.array(list(lengths.values()))), strict=True):
        log_odds = -rises[key]
        log_odds[list(key)] *= -1
        total += probability * expit(log_odds)
    total[problem.kept] = 1
    return total.clip(0, 1)
