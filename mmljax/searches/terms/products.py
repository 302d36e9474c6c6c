"""The candidate terms of a search: the products of the columns, reduced to what least squares needs."""

import math
from collections.abc import Sequence
from itertools import combinations, combinations_with_replacement
from typing import NamedTuple

import numpy as np

from mmljax.core.errors import DataError, ModelError
from mmljax.models.whitening import BLURRED, EPSILON, OWN_ROUNDING
from mmljax.searches.terms.variables import Column, Term, Variables, values_of

# A move that adds a term with all its factors takes time that grows as 4 to the degree.
MAX_DEGREE = 4
MAX_TERMS = 10_000
# The search holds a few arrays with a row for each observation or term, whichever are fewer.
MAX_ELEMENTS = 25_000_000
# The rows that are factorised at once hold about this many numbers.
BLOCK_ELEMENTS = 4_000_000
# Columns that differ by this many roundings of their values differ by nothing else.
ROUNDINGS = 64


class Equations(NamedTuple):
    """A least-squares problem, with the data's rows on a first axis and each one's equations on a second.

    Attributes:
        predictors: The slope of each equation in each of the row's linear predictors.
        base: Its slope in each parameter that is always in. Those can shift every predictor by a constant.
        target: Its right-hand side.
    """

    predictors: np.ndarray
    base: np.ndarray
    target: np.ndarray

    @classmethod
    def weighted(cls, y: np.ndarray, weights: np.ndarray) -> "Equations":
        roots = np.sqrt(weights)[:, None]
        return cls(roots[..., None], roots[..., None], roots * (y - y[0])[:, None])


class Geometry(NamedTuple):
    """The design's columns and the target, less what the base explains, in coordinates that they share.

    Attributes:
        columns, y: Their vectors, of unit length. A column of the design has one for each predictor.
        total: The target's squared length, before it was scaled.
        rounding, y_rounding: The rounding error of each, as a share of its spread.
        means, spreads: Of the columns, where there is one predictor and the base is an intercept.
    """

    columns: np.ndarray
    y: np.ndarray
    total: float
    rounding: np.ndarray
    y_rounding: float
    means: np.ndarray
    spreads: np.ndarray

    def of_columns(self, kept: Sequence[int]) -> "Geometry":
        vectors = {name: getattr(self, name)[kept] for name in ("rounding", "means", "spreads")}
        return self._replace(columns=np.asfortranarray(self.columns[:, kept]), **vectors)


class Candidates(NamedTuple):
    """The distinct terms that vary. A term is known by its place among them.

    Attributes:
        design, owners: Their columns, term by term, and the place of each one's term.
        factors: For each term, those that divide it, from the lowest degree.
        margins: For each term, the factors that it spans, as "dose*site" spans "dose" if "site" has labels.
        kept: The terms that the user has put in.
    """

    terms: list[Term]
    design: list[Column]
    owners: np.ndarray
    factors: list[list[int]]
    margins: list[list[int]]
    kept: list[int]


def _varying(table: np.ndarray, degree: int, variables: Variables) -> list[int]:
    """The columns that vary. A product with a constant is only another name for a lower term."""
    sizes = np.abs(table).max(0)
    variation = np.ptp(table, axis=0) / np.where(sizes > 0, sizes, 1)
    varying = np.flatnonzero(variation > ROUNDINGS * EPSILON).tolist()
    for column in (column for column in varying if variables.levels[column] is None):
        if np.std(table[:, column] / sizes[column]) ** degree < OWN_ROUNDING * EPSILON / BLURRED:
            raise DataError(
                f"Column {variables.names[column]!r} of `x` varies so little for its size that its terms of "
                f"degree {degree} are lost in rounding error. Centre it."
            )
    return varying


def _all_columns(
    table: np.ndarray, variables: Variables, degree: int, observations: float, predictors: int
) -> dict[Term, list[Column]]:
    """Each term's columns. A term with a cell for every observation leaves none for the noise."""
    rows = len(table) * predictors
    limit = min(MAX_TERMS, max(MAX_ELEMENTS // rows, math.isqrt(MAX_ELEMENTS))) // predictors
    varying = _varying(table, degree, variables)
    count = math.comb(len(varying) + degree, degree) - 1
    if count > limit:
        raise ModelError(
            f"{len(varying):,} columns give {count:,} terms up to degree {degree}, but with {len(table):,} "
            f"rows the limit is {limit:,}. Lower `degree`, or pass fewer columns."
        )
    found = {}
    cells: dict[Term, list[Column]] = {}
    width = 0
    for order in range(1, degree + 1):
        for term in combinations_with_replacement(varying, order):
            labelled = tuple(variables.labelled(term))
            if labelled not in cells:
                is_power = len(set(labelled)) < len(labelled)
                cells[labelled] = [] if is_power else variables.cells(table, labelled)
            if not 0 < len(cells[labelled]) < observations:
                continue
            width += len(cells[labelled])
            if width > limit:
                widest = max(cells, key=lambda other: len(cells[other]) % observations * (len(other) == 1))
                raise ModelError(
                    f"The terms up to degree {degree} have more than {limit:,} columns, which is the limit, "
                    f"since {variables.name(Column(widest))!r} has {len(cells[widest]):,} labels. Lower "
                    "`degree`, pass fewer columns, or merge the rare labels."
                )
            # A column that the earlier ones span is left out, so the baselines come last.
            found[term] = sorted((Column(term, cell) for _, cell in cells[labelled]), key=variables.baselines)
    return found


def geometry(table: np.ndarray, design: Sequence[Column], equations: Equations, y_size: float) -> Geometry:
    """Reduce the equations to a few that keep their inner products. `y_size` sets the target's rounding."""
    rows, each, predictors = equations.predictors.shape
    base = equations.base.shape[2]
    width = base + len(design) * predictors + 1
    step = max(1, max(width, BLOCK_ELEMENTS // width) // each)
    first = values_of(table[:1], design)[0]
    root = np.zeros((0, width))
    sizes = np.zeros(len(design))
    for start in range(0, rows, step):
        slopes, others, target = (part[start : start + step] for part in equations)
        values = values_of(table[start : start + step], design)
        sizes = np.maximum(sizes, np.abs(values).max(0))
        columns = ((values - first)[:, None, :, None] * slopes[:, :, None]).reshape(len(values), each, -1)
        block = np.concatenate([others, columns, target[..., None]], 2)
        root = np.asarray(np.linalg.qr(np.vstack([root, block.reshape(-1, width)]), "r"))
    vectors = root[base:, base:]
    lengths = np.maximum(np.linalg.norm(vectors, axis=0), np.finfo(float).tiny ** 0.5)
    weights = np.sqrt((equations.predictors**2).sum((0, 1)))
    spreads = lengths[:-1] / np.tile(weights, len(design))
    return Geometry(
        np.asfortranarray(vectors[:, :-1] / lengths[:-1]),
        vectors[:, -1] / lengths[-1],
        lengths[-1] ** 2,
        np.where(vectors[:, :-1].any(0), EPSILON * sizes.repeat(predictors) / spreads, 1),
        EPSILON * y_size * weights[0] / lengths[-1],
        first.repeat(predictors) + root[0, base:-1] / root[0, 0],
        spreads,
    )


def _spanning(plain: Geometry, members: np.ndarray, direction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A term's columns but those that the earlier ones span; and a unit vector that depends on their span."""
    members = members[plain.rounding[members] < 1 / ROUNDINGS]
    if len(members) < 2:
        return members, plain.columns[:, members].sum(1)
    rest = plain.columns[:, members].T.copy()
    is_new = np.zeros(len(members), bool)
    least = OWN_ROUNDING / BLURRED * plain.rounding[members].max()
    for position, column in enumerate(rest):
        length = np.linalg.norm(column)
        is_new[position] = length > least
        column *= 1 / length if is_new[position] else 0
        rest[position + 1 :] -= np.outer(rest[position + 1 :] @ column, column)
    projection = rest @ direction @ rest
    return members[is_new], projection / (np.linalg.norm(projection) or 1)


def _representatives(columns: np.ndarray, rounding: np.ndarray) -> np.ndarray:
    """For each unit vector, the first that it repeats, up to sign and rounding; or else itself."""
    direction = np.random.default_rng(0).normal(size=len(columns))
    projections = np.abs(direction @ columns) / np.linalg.norm(direction)
    first = np.arange(len(projections))
    for place, column in enumerate(columns.T):
        margin = ROUNDINGS * (rounding[:place] + rounding[place])
        for other in np.flatnonzero(np.abs(projections[:place] - projections[place]) <= margin):
            apart = np.linalg.norm(column - np.sign(column @ columns[:, other]) * columns[:, other])
            if apart <= margin[other]:
                first[place] = first[other]
                break
    return first


def _relatives(term: Term, variables: Variables, places: dict[Term, int]) -> tuple[list[int], list[int]]:
    """The term's factors, and those of them that lack only some of its columns of labels."""
    factors = [part for order in range(1, len(term)) for part in combinations(term, order) if part in places]
    numbers = len(term) - len(variables.labelled(term))
    margins = [part for part in factors if len(part) - len(variables.labelled(part)) == numbers]
    first, second = (
        [place for place in dict.fromkeys(map(places.__getitem__, parts)) if place != places[term]]
        for parts in (factors, margins)
    )
    return first, second


def scaled(table: np.ndarray, variables: Variables) -> tuple[np.ndarray, np.ndarray]:
    """The table in units that round nothing and keep its products from overflowing; and those units."""
    is_number = np.array([levels is None for levels in variables.levels], bool)
    units = np.where(is_number, np.ldexp(1.0, np.frexp(np.abs(table).max(0))[1]), 1)
    return table / units, units


def candidates(
    table: np.ndarray,
    variables: Variables,
    y: np.ndarray,
    weights: np.ndarray,
    *,
    degree: int,
    keep: Sequence[Term] = (),
    predictors: int = 1,
) -> tuple[Candidates, Geometry]:
    """The products of up to `degree` columns, and their least squares with `y`, whose size must be near 1."""
    every = _all_columns(table, variables, degree, max(weights.sum(), 2), predictors)
    # Of terms that are equal, the first is the candidate.
    terms = [term for term in dict.fromkeys([*keep, *every]) if term in every]
    design = [column for term in terms for column in every[term]]
    table, units = scaled(table, variables)
    plain = geometry(table, design, Equations.weighted(y, weights), np.abs(y).max())
    direction = np.random.default_rng(1).normal(size=len(plain.y))
    ends = np.cumsum([len(every[term]) for term in terms], dtype=int)
    spans = {
        term: _spanning(plain, np.arange(end - len(every[term]), end), direction)
        for term, end in zip(terms, ends, strict=True)
    }
    terms = [term for term in terms if len(spans[term][0])]
    signatures = np.reshape([spans[term][1] for term in terms], (len(terms), len(direction))).T
    rounding = np.array([plain.rounding[spans[term][0]].sum() for term in terms])
    distinct, owners = np.unique(_representatives(signatures, rounding), return_inverse=True)
    places = dict(zip(terms, owners.tolist(), strict=True))
    terms = [terms[place] for place in distinct]
    if absent := [variables.name(Column(term)) for term in keep if term not in terms]:
        raise DataError(
            f"`keep` has {absent[0]!r}, which is not a candidate. It is above `degree`, is "
            "constant, repeats another term that is kept, or has a label for every row."
        )
    kept = [member for term in terms for member in spans[term][0].tolist()]
    design = [design[member] for member in kept]
    with np.errstate(over="ignore", under="ignore"):
        scales = values_of(units[None], [Column(column.term) for column in design])[0]
    if not np.all(np.isfinite(scales) & (scales > np.finfo(float).tiny / EPSILON)):
        raise DataError(f"The terms of degree {degree} are too large or too small for float64. Rescale `x`.")
    relatives = [_relatives(term, variables, places) for term in terms]
    pool = Candidates(
        terms,
        design,
        np.array([places[column.term] for column in design], int),
        [factors for factors, _ in relatives],
        [margins for _, margins in relatives],
        [places[term] for term in keep],
    )
    plain = plain.of_columns(kept)
    return pool, plain._replace(means=plain.means * scales, spreads=plain.spreads * scales)
