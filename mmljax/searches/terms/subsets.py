"""Subsets of the terms: their lengths by least squares, and those of their neighbours by updates of it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dtrtri

from mmljax.core.length import LOG_TAU, mml87
from mmljax.models.priors import LOCATION_RANGE, SCALE_RANGE
from mmljax.models.whitening import BLURRED, OWN_ROUNDING
from mmljax.searches.subsets.base import log_choose
from mmljax.searches.terms.products import ROUNDINGS, Candidates, Geometry
from mmljax.searches.terms.variables import Term

# One number, or an array of them.
Numbers: TypeAlias = Any
# For each width: some terms, and for each a row of that many columns.
Blocks: TypeAlias = list[tuple[np.ndarray, np.ndarray]]

# The iteration for the variance gains at least a digit in every few steps, and at once when rows are many.
TOLERANCE = 1e-12
MAX_STEPS = 200
# Blocks are scored with about this many columns at a time, to bound the memory.
BLOCK = 2048


def naming(k: Numbers, count: int) -> Numbers:
    """The nits that state `k`, at a bit for each term and one to stop, and which `k` of `count` terms."""
    return (k + 1) * math.log(2) + log_choose(count, k)


def variance(n: float, k: Numbers, unexplained: Numbers) -> Numbers:
    """The MML87 estimate of the noise's variance. The prior shrinks the fit by `n / (n + variance)`."""
    inflation = n / (n - k - 1)
    estimate = inflation * unexplained
    for _ in range(MAX_STEPS):
        last = estimate
        estimate = inflation * (unexplained + (1 - unexplained) * (estimate / (n + estimate)) ** 2)
        if not np.count_nonzero(estimate - last > TOLERANCE * estimate):
            break
    return estimate


def regression_length(n: float, k: Numbers, unexplained: Numbers) -> Numbers:
    """The length of `linear_regression`, with an intercept and `k` columns, for a `y` of unit variance.

    Under its prior that depends on the columns only through the share of the variance that they leave
    `unexplained`.
    """
    noise = variance(n, k, unexplained)
    log_noise = np.log(noise)
    log_ranges = math.log(2 * LOCATION_RANGE * 2 * math.log(SCALE_RANGE))
    # The prior is log-uniform in `sd`, and normal in the coefficients, which it shrinks by this factor.
    shrinkage = n / (n + noise)
    explained = 1 - unexplained
    log_prior = -log_ranges - (log_noise + k * LOG_TAU + explained * shrinkage**2) / 2
    fisher = ((k + 2) * (math.log(n) - log_noise) + math.log(2)) / 2
    squares = n * (unexplained + explained * (1 - shrinkage) ** 2) / noise
    log_likelihood = -(n * (LOG_TAU + log_noise) + squares) / 2
    return mml87(log_prior, fisher, log_likelihood, k + 2)


def _incidence(lists: Sequence[Sequence[int]]) -> sparse.csr_array:
    ends = np.cumsum([0, *map(len, lists)])
    listed = np.array([place for places in lists for place in places], int)
    return sparse.csr_array((np.ones(len(listed), int), listed, ends), (len(lists), len(lists)))


class LeastSquares:
    """Which subsets of the candidates are allowed, and the length of each.

    Args:
        cost: A regression's length, from its number of coefficients and the share that it leaves unexplained.
        n: The number of observations. The intercept and the noise each need one.
        hierarchy: Whether a term needs its factors.

    Attributes:
        owners, members: The term of each of the geometry's columns, and the columns of each term.
        kept, needs: The terms that are always in; and for each term, the others that it brings.
        margins: For each term, the others that it takes the place of.
        most: The greatest number of coefficients.
    """

    def __init__(
        self,
        pool: Candidates,
        geometry: Geometry,
        cost: Callable[[Numbers, Numbers], Numbers],
        n: float,
        hierarchy: bool,
    ) -> None:
        self.pool = pool
        self.geometry = geometry
        self.cost = cost
        self.hierarchy = hierarchy
        self.count = len(pool.terms)
        predictors = len(geometry.rounding) // max(len(pool.design), 1)
        self.owners = pool.owners.repeat(predictors)
        self.members: list[list[int]] = [[] for _ in pool.terms]
        for column, place in enumerate(self.owners.tolist()):
            self.members[place].append(column)
        self.most = max(0, min(*geometry.columns.shape, math.floor(n - 2) * predictors))
        self.needs = pool.factors if hierarchy else [[]] * self.count
        self.kept = sorted(self._with_factors(pool.kept), key=self.rank)
        kept = set(self.kept)
        self.margins = [[at for at in some if not hierarchy and at not in kept] for some in pool.margins]
        self.has_margins = any(self.margins)

    def rank(self, place: int) -> tuple[int, int, Term]:
        """A key that sorts a term before any that may span it: by degree, and then by width."""
        term = self.pool.terms[place]
        return len(term), len(self.members[place]), term

    def columns_of(self, places: Iterable[int]) -> list[int]:
        return [column for place in places for column in self.members[place]]

    def _with_factors(self, places: Iterable[int]) -> list[int]:
        return list(dict.fromkeys(one for place in places for one in (*self.needs[place], place)))

    def allowed(self, places: Iterable[int]) -> list[int]:
        """The kept terms and these, each after any that it needs, and without any that it replaces."""
        wanted = self._with_factors([*self.kept, *map(int, places)])
        if not self.has_margins:
            return wanted
        replaced = {margin for place in wanted for margin in self.margins[place]}
        return [place for place in wanted if place not in replaced]

    def free(self, places: Sequence[int]) -> list[int]:
        """Those of a subset's terms that it may drop."""
        held = {factor for place in places for factor in self.needs[place]}.union(self.kept)
        return [place for place in places if place not in held]

    def naming(self, terms: Numbers) -> Numbers:
        """The receiver knows the terms that are kept."""
        return naming(terms - len(self.kept), self.count - len(self.kept))

    def length(self, terms: Numbers, k: Numbers, unexplained: Numbers) -> Numbers:
        return self.cost(k, unexplained) + self.naming(terms)

    def blocks(self, companions: Sequence[Sequence[int]]) -> Blocks:
        """The columns of each term together with its `companions`."""
        by_width: dict[int, dict[int, list[int]]] = {}
        for place, others in enumerate(companions):
            columns = self.columns_of([place, *others])
            by_width.setdefault(len(columns), {})[place] = columns
        blocks = []
        for width, alike in by_width.items():
            places = np.array(list(alike))
            rows = np.array(list(alike.values()))
            step = max(1, BLOCK // width)
            blocks += [(places[at : at + step], rows[at : at + step]) for at in range(0, len(places), step)]
        return blocks

    @cached_property
    def entering(self) -> Blocks:
        return self.blocks(self.needs)

    @cached_property
    def families(self) -> Blocks:
        return self.blocks(self.pool.factors)

    @cached_property
    def relations(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        return _incidence(self.needs), _incidence(self.margins)


class Moves(NamedTuple):
    """What adding or dropping each term would do. A length is infinite where the move is not allowed.

    Attributes:
        lengths, unexplained, k: Those of the subset that it leads to.
        is_single: Whether it changes no other term.
    """

    lengths: np.ndarray
    unexplained: np.ndarray
    k: np.ndarray
    is_single: np.ndarray


def losses(inverse: np.ndarray, slopes: np.ndarray, owners: np.ndarray, places: list[int]) -> np.ndarray:
    """The share of the variance that is lost with the columns of each of some terms."""
    count = max(places, default=0) + 1
    found = np.bincount(owners, slopes**2 / np.einsum("ij,ij->i", inverse, inverse), count)[places]
    widths = np.bincount(owners, minlength=count)[places]
    for position in np.flatnonzero(widths > 1):
        own = owners == places[position]
        lost = slopes[own] @ dtrtri(np.linalg.qr(inverse[own].T, "r"))[0]
        found[position] = lost @ lost
    return found


class Subset:
    """Least squares on some of the candidates.

    It leaves out any column that those before it span, and any free term that the others span, as regions
    span their countries.

    Attributes:
        places, columns, k: Its terms, its columns, and the number of those.
        overlaps: Whether any column was left out.
    """

    def __init__(self, problem: LeastSquares, places: Iterable[int]) -> None:
        self.problem = problem
        self.geometry = geometry = problem.geometry
        self._take(places)
        while self.overlaps and (spanned := self._spanned()):
            self._take(self.replacing(min(spanned, key=problem.rank)))
        self.key = frozenset(self.places)
        projection = geometry.y @ self.basis
        self.slopes = self.inverse @ projection
        self.residual = geometry.y - self.basis @ projection
        # Below the rounding error of the sum, one exact fit is as good as another.
        rounding = geometry.y_rounding + np.abs(self.slopes) @ geometry.rounding[self.columns]
        self.floor = float(ROUNDINGS * rounding) ** 2
        self.unexplained = min(1.0, max(float(self.residual @ self.residual), self.floor))
        self.is_exact = bool(self.k and self.unexplained <= self.floor)

    def _take(self, places: Iterable[int]) -> None:
        problem = self.problem
        self.places = problem.allowed(places)
        self.columns = problem.columns_of(self.places)
        wanted = len(self.columns)
        while not self._factorise():
            pass
        self.k = len(self.columns)
        self.owners = problem.owners[self.columns]
        if self.k < wanted:
            self.places = problem.allowed(self.owners)
        self.overlaps = self.k < len(problem.columns_of(self.places))

    def _spanned(self) -> list[int]:
        """The free terms whose columns could all be replaced by other terms' columns that were left out."""
        problem = self.problem
        spare = sorted(set(problem.columns_of(self.places)).difference(self.columns))
        shares = self.inverse @ (self.basis.T @ self.geometry.columns[:, spare])
        found = []
        for place in problem.free(self.places):
            block = shares[self.owners == place][:, problem.owners[spare] != place]
            if len(block) <= block.shape[1] and np.linalg.matrix_rank(block, BLURRED) == len(block):
                found.append(place)
        return found

    def _factorise(self) -> bool:
        """Factorise the columns; or else remove one that is not new, or the terms that have no room."""
        most = self.problem.most
        tried = self.columns[:most]
        self.basis, root = np.linalg.qr(self.geometry.columns[:, tried])
        rounding = self.geometry.rounding[tried]
        sound = root.diagonal() ** 2 > (OWN_ROUNDING / BLURRED * rounding) ** 2
        if sound.all():
            self.inverse = dtrtri(root)[0] if tried else root
            sound = rounding @ np.abs(self.inverse) < BLURRED
        if not sound.all():
            del self.columns[sound.argmin()]
            return False
        if len(self.columns) > most:
            owners = self.problem.owners
            self.columns = [column for column in tried if owners[column] != owners[self.columns[most]]]
        return len(self.columns) == len(tried)

    @cached_property
    def length(self) -> float:
        return float(self.problem.length(len(self.places), self.k, self.unexplained))

    def plus(self, places: Iterable[int]) -> "Subset":
        return Subset(self.problem, [*self.places, *places])

    def replacing(self, dropped: int, *added: int) -> list[int]:
        return [*(place for place in self.places if place != dropped), *added]

    def moved(self, place: int) -> list[int]:
        """The terms, once this one is added or dropped."""
        return self.replacing(place) if place in self.key else self.problem.allowed([*self.places, place])

    @cached_property
    def projections(self) -> np.ndarray:
        return self.basis.T @ self.geometry.columns

    @cached_property
    def rest(self) -> np.ndarray:
        """What each column has that the subset lacks. Subtracting squared lengths would lose it."""
        return self.geometry.columns - (self.projections.T @ self.basis.T).T

    @cached_property
    def novelty(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of each `rest`: its squared length, the least that is above rounding, and its product with `y`."""
        rounding = self.geometry.rounding
        inherited = rounding[self.columns] @ np.abs(self.inverse @ self.projections)
        least = (np.maximum(rounding + inherited, OWN_ROUNDING * rounding) / BLURRED) ** 2
        return np.einsum("ij,ij->j", self.rest, self.rest), least, self.residual @ self.rest

    @cached_property
    def column_gains(self) -> np.ndarray:
        """The share of the variance that each column would add, or -1 if it has nothing new."""
        squares, least, products = self.novelty
        return np.where(squares > least, products**2 / np.maximum(squares, least), -1)

    def block_gains(self, blocks: Blocks) -> tuple[np.ndarray, np.ndarray]:
        """For each term, the share of the variance that its block would add, and how many new columns."""
        _, least, _ = self.novelty
        gains = np.zeros(self.problem.count)
        counts = np.zeros(self.problem.count, int)
        for places, members in blocks:
            if members.shape[1] == 1:
                single = self.column_gains[members[:, 0]]
                gains[places] = np.maximum(single, 0)
                counts[places] = single >= 0
                continue
            # This is Gram-Schmidt, for all the blocks of a width at once.
            rest = self.rest.T[members.T]
            for position, new in enumerate(rest):
                squares = np.einsum("ij,ij->i", new, new)
                is_new = squares > least[members[:, position]]
                new /= np.sqrt(np.where(is_new, squares, np.inf))[:, None]
                later = rest[position + 1 :]
                later -= np.einsum("kij,ij->ki", later, new)[..., None] * new
                gains[places] += (new @ self.residual) ** 2
                counts[places] += is_new
        return gains, counts

    @cached_property
    def additions(self) -> tuple[np.ndarray, np.ndarray]:
        """The `block_gains` of adding each term. One that cannot be added has no new columns."""
        gains, counts = self.block_gains(self.problem.entering)
        counts[(self.k + counts > self.problem.most) | self.is_exact] = 0
        counts[self.places] = 0
        return np.where(counts > 0, gains, 0), counts

    @cached_property
    def moves(self) -> Moves:
        problem = self.problem
        gains, counts = self.additions
        squares = self.residual @ self.residual - gains
        k = self.k + counts
        is_allowed = counts > 0
        others = np.zeros(problem.count, int)
        if problem.hierarchy or problem.has_margins:
            is_in = np.isin(np.arange(problem.count), self.places)
            needs, margins = problem.relations
            others = (needs @ ~is_in - margins @ is_in) * is_allowed
        terms = len(self.places) + is_allowed + others
        free = problem.free(self.places)
        is_allowed[free] = True
        terms[free] -= 1
        squares[free] += losses(self.inverse, self.slopes, self.owners, free)
        k[free] -= np.bincount(self.owners, minlength=problem.count)[free]
        # Without a term, a column of another that it had spanned comes back.
        for place in free if self.overlaps else ():
            smaller = Subset(problem, self.replacing(place))
            squares[place] = smaller.unexplained
            k[place] = smaller.k
            terms[place] = len(smaller.places)
            others[place] = len(self.places) - 1 - len(smaller.places)
        unexplained = squares.clip(max(self.floor, np.finfo(float).tiny), 1)
        lengths = np.where(is_allowed, problem.length(terms, k, unexplained), np.inf)
        return Moves(lengths, unexplained, k, others == 0)

    def swaps(self, count: int) -> Iterator[list[int]]:
        """The terms after each of the few swaps that look best, judged by one column for another."""
        problem = self.problem
        free = problem.free(self.places)
        if self.is_exact or not free:
            return
        squares, least, products = self.novelty
        norms = np.linalg.norm(self.inverse, axis=1)[:, None]
        shares = self.inverse @ self.projections / norms
        lost = self.slopes[:, None] / norms
        squares = squares + shares**2
        changes = np.where(squares > least, (products + shares * lost) ** 2 / (squares + least), -1) - lost**2
        is_out = np.ones(problem.count, bool)
        is_out[self.places] = False
        changes[:, ~is_out[problem.owners]] = -np.inf
        if len(free) < len(self.places):
            changes[~np.isin(self.owners, free)] = -np.inf
        for _ in range(count):
            position, column = divmod(int(changes.argmax()), changes.shape[1])
            if changes[position, column] > -np.inf:
                yield self.replacing(int(self.owners[position]), int(problem.owners[column]))
            changes[position, column] = -np.inf
        for place in (place for place in free if problem.margins[place]):
            margins = problem.margins[place]
            yield from (self.replacing(place, margin) for margin in margins)
            if len(margins) > 1:
                yield self.replacing(place, *margins)
