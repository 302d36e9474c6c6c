"""The probability that each term is in, where a subset's probability is in proportion to `exp(-length)`.

The subsets are visited from the shortest outwards. In each, updates give the probability of every term given
the others, and those are averaged. That is exact if all are visited; and if some are not, it still counts a
term that is in none of those that are.
"""

import heapq
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.special import expit, softmax

from mmljax.models.whitening import EPSILON
from mmljax.searches.terms.subsets import LeastSquares, Subset

# From a subset, and whether it matters, to its true length; or to None, if it does not.
Judge: TypeAlias = Callable[[frozenset[int], bool], float | None]

# The most subsets that are visited, and the fewest. Between those, the visits read this many numbers in all.
MOST_VISITS = 1024
FEWEST_VISITS = 64
WORK = 10**8
# Where least squares is only an approximation, this many of the first visits are fitted.
FITTED = 64
# A fit is worth a compilation if its subset may have a tenth of the probability of the shortest.
MATTERS = math.log(10)
# An error in a drop of more than this many nits is the likelihood's, since the prior's is less.
UNDERSTATED = 1.0
# A subset that is this many nits longer than the shortest has a millionth of its probability.
NEGLIGIBLE = 14.0
# The additions or drops, and the swaps, that are followed from one subset.
MOVES = 64
SWAPS = 4


class Visit(NamedTuple):
    """A subset.

    Attributes:
        length, approximate: Its length, if that is known; and its length by least squares.
        k, fitted_k: The number of its coefficients, and that of the last fitted subset on the way to it.
        rises, widths: For each term, what adding or dropping it alone adds to the length and to `k`.
    """

    length: float | None
    approximate: float
    k: int
    fitted_k: int
    rises: np.ndarray
    widths: np.ndarray


class Entry(NamedTuple):
    """A subset that is to be visited.

    Attributes:
        estimate, correction: Its length as yet, and the part of that which is not from least squares.
        fitted_k: The number of coefficients where that correction was measured.
        is_far: Whether it is more than one term from there.
    """

    estimate: float
    correction: float
    places: list[int]
    fitted_k: int
    is_far: bool = False


def _lost(subset: Subset) -> np.ndarray:
    """The log-likelihood that the approximation loses without each of the subset's free terms."""
    return subset.geometry.total * np.maximum(subset.moves.unexplained - subset.unexplained, EPSILON) / 2


class Exploration:
    """The visits to the shortest subsets.

    Attributes:
        lengths: That of each one, or else an estimate from the neighbour that led to it.
        barred: The subsets that a move led to, but that hold a term which their others span.
        best, origin: The subset that was chosen, and what the `judge` adds to its length.
        factors: For each term, how many times the approximation understates what is lost without it. That
            is large where the outcomes are nearly separated, as Hauck and Donner found of Wald's test.
    """

    def __init__(self, problem: LeastSquares, judge: Judge | None) -> None:
        self.problem = problem
        self.judge = judge
        self.visits: dict[frozenset[int], Visit] = {}
        self.lengths: dict[frozenset[int], float] = {}
        self.barred: set[frozenset[int]] = set()
        self.queue: list[Entry] = []
        self.shortest = math.inf
        self.best: frozenset[int] = frozenset()
        self.origin = 0.0
        self.factors = np.full(problem.count, np.nan)

    def _known(self, subset: Subset, estimate: float) -> float | None:
        if self.judge is None:
            return subset.length
        matters = estimate < self.shortest + MATTERS
        length = self.judge(subset.key, matters) if len(self.visits) < FITTED else None
        if length is not None and not self.visits:
            self.origin = length - subset.length
        return None if length is None else length - self.origin

    def _measure(self, subset: Subset, length: float, judge: Judge) -> None:
        """Find the `factors` of the subset's terms, by fitting it without each."""
        lost = _lost(subset)
        for place in self.problem.free(subset.places):
            rise = subset.moves.lengths[place] - subset.length
            if np.isnan(self.factors[place]) and rise < NEGLIGIBLE:
                smaller = judge(subset.key - {place}, not self.visits)
                error = 0 if smaller is None else smaller - self.origin - length - rise
                self.factors[place] = 1 + error / lost[place] if error > UNDERSTATED else 1

    def _understated(self, subset: Subset) -> np.ndarray:
        """What the approximation misses of the cost of dropping each term."""
        places = [place for place in self.problem.free(subset.places) if self.factors[place] > 1]
        missed = np.zeros(self.problem.count)
        missed[places] = (self.factors[places] - 1) * _lost(subset)[places]
        return missed

    def _corrected(self, subset: Subset, correction: float) -> float:
        """The length of a subset that is not fitted. By any route, it pays for the terms that it lacks."""
        lacked = [place for place in self.best - subset.key if self.factors[place] > 1]
        if lacked:
            correction = max(correction, self._understated(subset.plus(self.best))[lacked].max())
        return subset.length + correction

    def _visit(self, subset: Subset, entry: Entry) -> None:
        known = self._known(subset, entry.estimate)
        if known is None and entry.is_far:
            return
        length = self._corrected(subset, entry.correction) if known is None else known
        self.shortest = min(self.shortest, length)
        if self.judge is not None and length < self.shortest + MATTERS:
            self._measure(subset, length, self.judge)
        moves = subset.moves
        corrections = length - subset.length + self._understated(subset)
        estimates = moves.lengths + corrections
        rises = np.where(moves.is_single, estimates - length, np.inf) if length < math.inf else estimates
        fitted_k = entry.fitted_k if known is None else subset.k
        self.visits[subset.key] = Visit(known, subset.length, subset.k, fitted_k, rises, moves.k - subset.k)
        self.lengths[subset.key] = length
        for place in np.argsort(estimates, kind="stable")[:MOVES].tolist():
            if estimates[place] < self.shortest + NEGLIGIBLE:
                near = Entry(estimates[place], corrections[place], subset.moved(place), fitted_k)
                heapq.heappush(self.queue, near)
        is_early = len(self.visits) <= FEWEST_VISITS
        if is_early and (self.judge is None or length < self.shortest + MATTERS):
            for other in (Subset(self.problem, places) for places in subset.swaps(SWAPS)):
                correction = length - subset.length
                far = Entry(other.length + correction, correction, other.places, fitted_k, True)
                heapq.heappush(self.queue, far)

    def run(self, starts: Iterable[Iterable[int]]) -> None:
        problem = self.problem
        limit = np.clip(WORK // problem.geometry.columns.size, FEWEST_VISITS, MOST_VISITS)
        best, *others = (Subset(problem, sorted(places)) for places in starts)
        self.best = best.key
        self.queue = sorted(Entry(other.length, 0.0, other.places, best.k, True) for other in others)
        self._visit(best, Entry(best.length, 0.0, best.places, best.k))
        while self.queue and len(self.visits) < limit and self.queue[0].estimate < self.shortest + NEGLIGIBLE:
            entry = heapq.heappop(self.queue)
            if frozenset(entry.places) not in self.visits:
                subset = Subset(problem, entry.places)
                if subset.key != frozenset(entry.places):
                    self.barred.add(frozenset(entry.places))
                if subset.key not in self.visits:
                    self._visit(subset, entry)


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
    judge: Judge | None = None,
) -> np.ndarray:
    """Each term's probability.

    Args:
        starts: Subsets from which to set out: the best, and then others such as local minima.
        judge: It is needed if the lengths of the `problem` are approximations.
    """
    if not problem.most:
        return np.zeros(problem.count)
    exploration = Exploration(problem, judge)
    exploration.run(starts)
    visits = exploration.visits
    error = _error_per_coefficient(visits)
    lengths = {key: exploration.lengths[key] + error * (one.k - one.fitted_k) for key, one in visits.items()}
    rises = {key: visit.rises + error * visit.widths for key, visit in visits.items()}
    for key in visits:
        for place in key:
            smaller = key - {place}
            if smaller in visits and math.isfinite(min(lengths[key], lengths[smaller])):
                rises[key][place] = lengths[smaller] - lengths[key]
                rises[smaller][place] = lengths[key] - lengths[smaller]
    for key in exploration.barred:
        for place in key:
            if key - {place} in visits:
                rises[key - {place}][place] = np.inf
    total = np.zeros(problem.count)
    for key, probability in zip(visits, softmax(-np.array(list(lengths.values()))), strict=True):
        log_odds = -rises[key]
        log_odds[list(key)] *= -1
        total += probability * expit(log_odds)
    total[problem.kept] = 1
    return total.clip(0, 1)
