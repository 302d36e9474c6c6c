"""The regression of `y` on any subset of the terms, and the search among those.

The normal family's length is that of least squares. For any other, the likelihood is replaced by its
quadratic approximation about the best fit so far, which is a weighted least-squares problem. The search of
that proposes subsets, and real fits judge them.
"""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution
from scipy.special import gammaln

from mmljax.core.binding import up_to_date
from mmljax.core.dataset import Data
from mmljax.core.errors import DataError, FitError
from mmljax.core.fisher.information import Query
from mmljax.core.model import Model
from mmljax.core.optimise.objective import Problem
from mmljax.core.settings import in_float64
from mmljax.host.data.conversion import Rows
from mmljax.host.data.datasets import one_dataset
from mmljax.host.fitters.pipeline import ONLY_ROW, length_by_twin
from mmljax.host.fitting import fit, options_for
from mmljax.host.results import Fit
from mmljax.host.runtime.engine import Engine
from mmljax.host.runtime.shapes import SINGLE
from mmljax.models.priors import KEPT_MODELS
from mmljax.models.regressions.model import on_columns
from mmljax.models.regressions.predictors import DF, EFFECT
from mmljax.searches.terms.products import Candidates, Equations, Geometry, geometry, scaled
from mmljax.searches.terms.search import GAIN, PATIENCE, SubsetSearch
from mmljax.searches.terms.subsets import LeastSquares, Numbers, Subset, regression_length
from mmljax.searches.terms.variables import Column, Variables, values_of

FamilyLike = str | Callable[..., Distribution]

# A direction in which no row has this share of the average information has none but rounding error.
NO_INFORMATION = 1e-10
# A row is given at least this share, so that an outcome that the fit rules out keeps a finite residual.
LEAST_INFORMATION = 1e-12
# The approximation may be off by this many nits for each coefficient that changes, since it knows the prior
# only roughly; and by this share of the change in the log-likelihood, which is not quadratic.
PRIOR_ERROR = 0.5
CURVATURE_ERROR = 0.25
# Besides the drops, this many of the additions and of the swaps that are in doubt are fitted.
DOUBTS = 4
# Among few terms the overshoots and the doubts cover most rivals, so the restarts are in proportion to them.
TERMS_PER_RESTART = 20
# A sum of squares is more than chance would leave if it is this many standard deviations above its mean.
DISPERSED = 3


@lru_cache(KEPT_MODELS)
def regression_of(family: FamilyLike, has_columns: bool) -> Model:
    """A model that is used again is not traced again, which is two thirds of the time of a small fit."""
    return on_columns(None if has_columns else (), family)


@dataclass(frozen=True, eq=False)
class Sample:
    """The data of a search.

    Attributes:
        y, given_weights: As the user holds them.
        counts: For each row, whether it has any weight.
        table, weights: The variables and the frequencies of the rows that count.
    """

    family: FamilyLike
    variables: Variables
    y: Rows
    given_weights: np.ndarray | None
    counts: np.ndarray
    table: np.ndarray
    weights: np.ndarray
    seed: int

    def values(self, design: list[Column]) -> np.ndarray:
        """These columns, for all the rows. With none there is one of zeros, which gives the rows' number."""
        values = np.zeros((len(self.counts), max(len(design), 1)))
        values[self.counts, : len(design)] = values_of(self.table, design)
        return values

    def fit(self, x: Rows, width: int) -> Fit:
        model = regression_of(self.family, width > 0)
        return fit(model, self.y, x, weights=self.given_weights, seed=self.seed)

    def length_if_cheap(self, design: list[Column]) -> float | None:
        """The length of `fit` on these columns, unless that needs programs of its own."""
        model = regression_of(self.family, bool(design))
        with in_float64(), up_to_date(model), suppress(DataError):
            (group,) = one_dataset(model, self.y, self.values(design), self.given_weights).groups
            engine = Engine(group.chunk(0, 1), SINGLE, self.seed)
            return length_by_twin(engine, options_for(group.model, "mml", seed=self.seed))
        return None


def _row_derivatives(problem: Problem, data: Data, key: Array, values: Array) -> tuple[Array, Array]:
    """Each row's score and Fisher information, at its own row of the parameters' `values`."""
    likelihood = problem.model.likelihood
    unflatten = problem.layout.unflatten

    def of_row(y: Array, x: Array, value: Array) -> tuple[Array, Array]:
        row = Data(y[None], x[None], jnp.ones(1))
        theta = unflatten(value)
        score = jax.jacfwd(lambda value: likelihood.total(unflatten(value), row))(value)
        return score, likelihood.fisher(Query(theta, jnp.eye(len(value)), False, key, theta), row).matrix

    return jax.vmap(of_row)(data.y, data.x, values)


class Linearisation:
    """The quadratic approximations of a family's likelihood.

    They come from its regression on a column of ones, in which a row's coefficient stands for its predictor.

    Attributes:
        is_predictor: For each of that model's parameters, whether it is such a coefficient.
    """

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.template = regression_of(sample.family, True)
        with in_float64(), up_to_date(self.template):
            ones = np.ones((len(sample.counts), 1))
            (group,) = one_dataset(self.template, sample.y, ones, sample.given_weights).groups
            self.engine = Engine(group.chunk(0, 1), SINGLE, sample.seed)
        self.model = group.model
        self.rows = group.rows
        spaces = self.model.params.items()
        self.is_predictor = np.concatenate([[name == "coefficients"] * space.size for name, space in spaces])

    def _derivatives(self, about: Fit, predictors: np.ndarray) -> Iterator[np.ndarray]:
        others = [np.ravel(about.params[name]) for name in self.model.params if name != "coefficients"]
        counted = np.flatnonzero(self.sample.counts)
        values = np.zeros((self.rows, len(self.is_predictor)))
        values[:, ~self.is_predictor] = np.concatenate(others)
        values[np.ix_(counted, self.is_predictor)] = predictors
        with in_float64():
            problem = Problem(self.model, "ml")
            found = self.engine.run(_row_derivatives, (problem,), ONLY_ROW, values[None], brief=True)
        return (np.nan_to_num(part[0, counted], posinf=0, neginf=0) for part in found)

    def equations(self, about: Fit, design: list[Column]) -> Equations:
        """Those whose least squares is a step of Fisher scoring from a fit on this `design`."""
        sample = self.sample
        slopes = np.reshape(about.params["coefficients"], (self.is_predictor.sum(), len(design)))
        predictors = values_of(sample.table, design) @ slopes.T
        scores, information = self._derivatives(about, predictors)
        units = np.sqrt(np.average(information.diagonal(0, 1, 2), 0, sample.weights))
        units[units == 0] = 1
        values, vectors = np.linalg.eigh(information / units / units[:, None])
        counts = values.max(0) > NO_INFORMATION * values.max()
        roots = np.sqrt(np.maximum(values[:, counts], LEAST_INFORMATION))
        directions = vectors[..., counts].swapaxes(1, 2)
        factors = roots[..., None] * directions * units
        residuals = np.einsum("ijk,ik->ij", directions, scores / units) / roots
        fitted = np.einsum("ijk,ik->ij", factors[..., self.is_predictor], predictors - predictors.mean(0))
        frequencies = np.sqrt(sample.weights)[:, None]
        factors *= frequencies[..., None]
        target = frequencies * (fitted + residuals)
        return Equations(factors[..., self.is_predictor], factors[..., ~self.is_predictor], target)


@dataclass(frozen=True)
class Quadratic:
    """Laplace's approximation to a regression's length, up to a constant, under the coefficients' t prior.

    Attributes:
        total: The sum of squares with no terms.
        ratio: That of a coefficient's prior variance to its sampling variance.
        expected: The sum of squares that the right terms would leave.
        is_dispersed: Whether any more than that is put down to a dispersion greater than the family's.
    """

    total: float
    ratio: float
    expected: float
    is_dispersed: bool = False

    def __call__(self, k: Numbers, unexplained: Numbers) -> Numbers:
        squares = self.total * unexplained
        power = (k + DF) / 2
        pull = power * np.log1p((self.total - squares) / (DF * self.ratio))
        if self.is_dispersed:
            excess = np.maximum(squares / self.expected, 1)
            squares = np.minimum(squares, self.expected) + self.expected * np.log(excess)
        return squares / 2 + k / 2 * math.log(self.ratio * DF / 2) - gammaln(power) + pull


class Regressions:
    """The regressions of a sample on the subsets of its candidates.

    Attributes:
        plain: The least-squares problem of the normal family. For any, it says which columns a subset has.
        names: Those of the candidates.
    """

    def __init__(self, sample: Sample, pool: Candidates, plain: Geometry, hierarchy: bool) -> None:
        self.sample = sample
        self.pool = pool
        self.n = float(sample.weights.sum())
        self.plain = LeastSquares(pool, plain, partial(regression_length, self.n), self.n, hierarchy)
        self.names = sample.variables.titles(map(Column, pool.terms))

    def subset(self, places: Iterable[int]) -> Subset:
        """With the lower degrees first, so that a product has only the columns that its factors lack."""
        return Subset(self.plain, sorted(places, key=self.plain.rank))

    def design(self, places: Iterable[int]) -> list[Column]:
        return sorted(self.pool.design[column] for column in self.subset(places).columns)


class FittedSearch:
    """The search for a family other than the normal.

    Attributes:
        fits, failures: For each subset that has been tried, its fit or the reason that it has none.
    """

    def __init__(self, regressions: Regressions, linearisation: Linearisation) -> None:
        self.regressions = regressions
        self.linearisation = linearisation
        self.sample = regressions.sample
        self.fits: dict[frozenset[int], Fit] = {}
        self.failures: dict[frozenset[int], DataError | FitError] = {}

    def length(self, places: Iterable[int]) -> float:
        """That of the real fit, with the naming. It is infinite if there is no fit."""
        key = frozenset(places)
        if key not in self.fits and key not in self.failures:
            design = self.regressions.design(key)
            try:
                self.fits[key] = self.sample.fit(self.sample.values(design), len(design))
            except (DataError, FitError) as error:
                self.failures[key] = error
        naming = float(self.regressions.plain.naming(len(key)))
        return self.fits[key].length + naming if key in self.fits else math.inf

    def judge(self, key: frozenset[int], matters: bool) -> float | None:
        """The `length` of a subset. If it would be slow to find and hardly `matters`, it is None."""
        if matters or key in self.fits:
            return self.length(key)
        length = self.sample.length_if_cheap(self.regressions.design(key))
        return None if length is None else length + float(self.regressions.plain.naming(len(key)))

    def about(self, key: frozenset[int]) -> LeastSquares:
        """The least-squares problem that approximates the lengths near a subset that has been fitted."""
        if math.isinf(self.length(key)):
            raise self.failures[key]
        regressions = self.regressions
        found = self.fits[key]
        equations = self.linearisation.equations(found, self.regressions.design(key))
        table, _ = scaled(self.sample.table, self.sample.variables)
        size = np.abs(equations.target).max() / np.abs(equations.predictors).max()
        reduced = geometry(table, regressions.pool.design, equations, size)
        information = (equations.predictors**2).sum((0, 1)).mean()
        assert found.scales is not None
        ratio = 1 + information * (EFFECT * float(found.scales["unit"])) ** 2
        cost = Quadratic(reduced.total, ratio, regressions.n * equations.target.shape[1])
        return LeastSquares(regressions.pool, reduced, cost, regressions.n, regressions.plain.hierarchy)

    def _doubts(self, here: Subset) -> Iterator[list[int]]:
        """The neighbours that the approximation cannot rule out, from the most promising."""
        if not here.problem.most:
            return

        def promise(length: Numbers, k: Numbers, unexplained: Numbers) -> Numbers:
            change = here.geometry.total * np.abs(unexplained - here.unexplained) / 2
            errors = PRIOR_ERROR * np.maximum(np.abs(k - here.k), 1) + CURVATURE_ERROR * change
            return here.length - length + errors

        moves = here.moves
        order = np.argsort(moves.lengths, kind="stable")
        doubted = order[promise(moves.lengths, moves.k, moves.unexplained)[order] > 0].tolist()
        additions = [place for place in doubted if place not in here.key][:DOUBTS]
        yield from (here.moved(place) for place in doubted if place in here.key or place in additions)
        for other in (Subset(here.problem, places) for places in here.swaps(DOUBTS)):
            if promise(other.length - PRIOR_ERROR, other.k, other.unexplained) > 0:
                yield other.places

    def _proposals(self, key: frozenset[int], search: SubsetSearch) -> Iterator[Iterable[int]]:
        """Subsets that may be shorter, from the cheapest to find."""
        # Until the strong terms are in, their effects pass for noise that every other term seems to explain.
        here = search.subset(key)
        cost = search.problem.cost
        assert isinstance(cost, Quadratic)
        if cost.total * here.unexplained > cost.expected + DISPERSED * math.sqrt(2 * cost.expected):
            dispersed = copy.copy(search.problem)
            dispersed.cost = replace(cost, is_dispersed=True)
            if not (cautious := SubsetSearch(dispersed).descend(key)) <= key:
                yield cautious
        yield search.descend(key)
        yield from self._doubts(here)
        yield search.run(key, self.sample.seed, min(PATIENCE, search.problem.count // TERMS_PER_RESTART))
        reach = here.length + 2 * PRIOR_ERROR
        minima = sorted(search.lengths, key=search.lengths.__getitem__)[:DOUBTS]
        yield from (other for other in minima if search.lengths[other] < reach)

    def run(self) -> frozenset[int]:
        best = self.regressions.subset(()).key
        while True:
            search = SubsetSearch(self.about(best))
            keys = (self.regressions.subset(places).key for places in self._proposals(best, search))
            shorter = next((key for key in keys if self.length(key) < self.length(best) - GAIN), None)
            if shorter is None:
                break
            best = shorter
        # A subset that promised to be shorter, as one that fits exactly does, must not be passed over.
        promised = self.regressions.subset(search.descend(best)).key
        if promised in self.failures:
            error = self.failures[promised]
            names = self.sample.variables.titles(self.regressions.design(promised))
            error.args = (f"The most promising terms, {names}, cannot be fitted. {error}",)
            raise error
        return best
