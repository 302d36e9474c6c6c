"""The search for the subset of terms with the shortest message.

A descent adds, drops or swaps one term at a time. Correlated terms trap it, since a wrong term can stand in
for several right ones, and some terms explain nothing until their partners are in. So from each local
minimum the search overshoots, with several more terms at once, prunes, and descends again.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from mmljax.searches.terms.subsets import LeastSquares, Subset, losses

# A move must save this many nits, so that equivalent subsets never replace one another.
GAIN = 1e-6
# The best pairs and families that are tried, and the columns among which pairs are sought.
TRIED = 3
PAIRED = 1000
# Inner products tell two columns apart only if the squared sine of their angle is above this.
PARALLEL = 1e-10
# The terms that are forced in before pruning, beyond half as many as there already are.
OVERSHOOT = 4
# The most columns that one move brings in together.
WHOLESALE = 100
# The search ends when this many random restarts in a row have found nothing shorter.
PATIENCE = 24


def _neighbours(subset: Subset) -> Iterator[Subset]:
    """The best subset with a term more or fewer, if that may be shorter; and the best with one changed."""
    lengths = subset.moves.lengths
    if lengths.min() < (np.inf if subset.is_exact else subset.length):
        yield Subset(subset.problem, subset.moved(int(lengths.argmin())))
    yield from (Subset(subset.problem, places) for places in subset.swaps(1))


def _best_pairs(subset: Subset) -> list[np.ndarray]:
    """Pairs that explain the most together, as two terms that are nearly alike may by differing."""
    alone = subset.column_gains
    among = np.argsort(-alone, kind="stable")[: min(PAIRED, int((alone >= 0).sum()))]
    squares, _, _ = subset.novelty
    units = subset.rest[:, among] / np.sqrt(squares[among])
    cosines = units.T @ units
    singly = subset.residual @ units
    sines = 1 - cosines**2
    second = np.where(sines > PARALLEL, (singly - cosines * singly[:, None]) ** 2, 0)
    gains = np.triu(singly[:, None] ** 2 + second / np.maximum(sines, PARALLEL), 1)
    rows = np.argsort(-gains.max(1, initial=0), kind="stable")[:TRIED]
    return [subset.problem.owners[among[[row, gains[row].argmax()]]] for row in rows]


def _best_families(subset: Subset) -> list[list[int]]:
    """Terms that explain the most together with their factors, as in a product of centred columns."""
    gains, _ = subset.block_gains(subset.problem.families)
    best = np.argsort(-gains, kind="stable")[:TRIED].tolist()
    return [[place, *subset.problem.pool.factors[place]] for place in best]


def _grown(subset: Subset, barred: Iterable[int] = ()) -> Subset:
    """The subset with several more terms, each the best at its turn, whether or not they pay."""
    barred = list(barred)
    for _ in range(min(OVERSHOOT + len(subset.places) // 2, WHOLESALE)):
        gains, counts = subset.additions
        merits = gains / np.maximum(counts, 1)
        merits[barred] = 0
        if merits.max() <= 0:
            break
        subset = subset.plus([int(merits.argmax())])
    return subset


def _pruned(subset: Subset) -> list[int]:
    """The shortest subset on the path that drops the least useful term, again and again."""
    problem = subset.problem
    places = list(subset.places)
    owners = subset.owners
    inverse = subset.inverse
    slopes = subset.slopes
    widths = np.maximum(np.bincount(owners, minlength=problem.count), 1)
    unexplained = subset.unexplained
    dropped = []
    path = [(len(places), len(owners), unexplained)]
    while free := problem.free(places):
        place = free[(losses(inverse, slopes, owners, free) / widths[free]).argmin()]
        stays = owners != place
        for position in np.flatnonzero(~stays):
            norm = np.linalg.norm(inverse[position])
            lost = slopes[position] / norm
            direction = inverse[position] / norm
            shares = inverse @ direction
            slopes = slopes - shares * lost
            inverse = inverse - shares[:, None] * direction
            unexplained = min(1.0, unexplained + lost**2)
        owners = owners[stays]
        inverse = inverse[stays]
        slopes = slopes[stays]
        places.remove(place)
        dropped.append(place)
        path.append((len(places), len(owners), unexplained))
    best = problem.length(*map(np.array, zip(*path, strict=True))).argmin()
    return [place for place in subset.places if place not in dropped[:best]]


class SubsetSearch:
    """The search of one least-squares problem.

    Attributes:
        minima: For each subset that a descent has passed through, the local minimum at which it ended.
        lengths: Those of the local minima.
    """

    def __init__(self, problem: LeastSquares) -> None:
        self.problem = problem
        self.minima: dict[frozenset[int], frozenset[int]] = {}
        self.lengths: dict[frozenset[int], float] = {}
        self.polished: set[frozenset[int]] = set()

    def subset(self, places: Iterable[int]) -> Subset:
        return Subset(self.problem, sorted(places))

    def descend(self, places: Iterable[int]) -> frozenset[int]:
        """The local minimum that steepest descent reaches."""
        passed = [frozenset(places)]
        if passed[0] in self.minima:
            return self.minima[passed[0]]
        subset = self.subset(passed[0])
        while subset.key not in self.minima:
            passed.append(subset.key)
            neighbours = _neighbours(subset) if self.problem.most else ()
            best = min(neighbours, key=lambda other: other.length, default=subset)
            if best.length < subset.length - GAIN:
                subset = best
            else:
                self.minima[subset.key] = subset.key
                self.lengths[subset.key] = subset.length
        end = self.minima[subset.key]
        self.minima |= dict.fromkeys(passed, end)
        return end

    def _among(self, variables: set[int], degree: float, most: int) -> list[int]:
        """The terms of these variables, up to `most` columns. None of them would replace another."""
        problem = self.problem
        terms = enumerate(problem.pool.terms)
        found = [place for place, term in terms if len(term) <= degree and variables.issuperset(term)]
        found = [place for place in found if not problem.margins[place]]
        widths = np.cumsum([len(problem.members[place]) for place in found])
        return found[: np.count_nonzero(widths <= most)]

    def overshoots(self, subset: Subset) -> Iterator[Subset]:
        problem = self.problem
        yield _grown(subset)
        yield from map(subset.plus, _best_families(subset))
        yield from map(subset.plus, _best_pairs(subset))
        used = {column for place in subset.places for column in problem.pool.terms[place]}
        yield subset.plus(self._among(used, np.inf, WHOLESALE))
        # With the linear terms in, a product is judged only by its curvature, whatever its factors' means.
        every = {column for term in problem.pool.terms for column in term}
        for variables in (used, every) if any(problem.pool.factors) else ():
            linear = self._among(variables, 1, min(WHOLESALE, problem.most // 2))
            yield _grown(self.subset(linear))
            yield _grown(subset.plus(linear))
        if len(problem.owners) <= min(WHOLESALE, problem.most):
            yield self.subset(range(problem.count))

    def _is_shorter(self, other: frozenset[int], best: frozenset[int]) -> bool:
        return self.lengths[other] < self.lengths[best] - GAIN

    def polish(self, places: Iterable[int]) -> frozenset[int]:
        """Descend; then overshoot, prune and descend, until no overshoot leads to a shorter message."""
        best = self.descend(places)
        while best not in self.polished and self.problem.most:
            self.polished.add(best)
            tries = (self.descend(_pruned(other)) for other in self.overshoots(self.subset(best)))
            best = next((other for other in tries if self._is_shorter(other, best)), best)
        return best

    def restart(self, best: frozenset[int], random: np.random.Generator) -> frozenset[int]:
        """A descent from the best subset with a random part of it replaced, and barred for a while."""
        stays = random.random(len(best)) < random.random()
        places = np.array(sorted(best), int)
        added = random.integers(self.problem.count, size=random.integers(OVERSHOOT))
        grown = _grown(Subset(self.problem, [*places[stays], *added]), places[~stays])
        return self.descend(_pruned(grown))

    def run(self, places: Iterable[int], seed: int, patience: int = PATIENCE) -> frozenset[int]:
        best = self.polish(places)
        random = np.random.default_rng(seed)
        failures = 0
        while failures < patience and self.problem.most:
            other = self.restart(best, random)
            failures += 1
            if self._is_shorter(other, best):
                best = self.polish(other)
                failures = 0
        return best
