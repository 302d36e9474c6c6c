"""The design matrix of a formula: which columns it has, and their values."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from formulae.contrasts import pick_contrasts

from mmljax.core.dataset import Frame, Levels
from mmljax.core.errors import DataError
from mmljax.core.model import MAX_PARAMETERS
from mmljax.host.data.groupings import LARGEST_CODE
from mmljax.host.data.stacks import Stack
from mmljax.models.regressions.formulas.cells import SPANNED, Cells
from mmljax.models.regressions.formulas.expressions import Expression, is_spline
from mmljax.models.regressions.formulas.factors import (
    Factor,
    bare,
    codes_of,
    groups_of,
    is_factor,
    learn_factor,
)
from mmljax.models.regressions.formulas.terms import Formula, Sum, Term
from mmljax.models.regressions.formulas.variables import Variables, title_of
from mmljax.models.regressions.groups import Grouping

# The matrix is filled this many rows at a time, which stay in cache while each column is written.
BLOCK_ROWS = 4096


class Piece(NamedTuple):
    """One column of a variable: a `place` among its numbers, or a `contrast` with a value for each level."""

    text: str
    title: str
    place: int = 0
    contrast: np.ndarray | None = None


# A column of the matrix. That of no pieces is the constant.
Product: TypeAlias = tuple[Piece, ...]
# Each variable's numbers as a matrix, or its codes, by its text.
Found: TypeAlias = dict[str, np.ndarray]


def _codings(terms: Sum, factors: Mapping[str, Factor]) -> Iterator[dict[str, bool]]:
    """For each block of columns, its variables, and whether each factor keeps all its levels.

    A factor loses a level where the terms before it, with the same numeric variables, span that already.
    """
    families: dict[Term, dict[Term, list[str]]] = defaultdict(dict)
    for term in ((),) * terms.intercept + terms.terms:
        numeric = tuple(text for text in term if text not in factors)
        families[numeric][term] = [text for text in term if text in factors]
    codings = {term: coded for family in families.values() for term, coded in pick_contrasts(family).items()}
    for term in terms.terms:
        for coding in codings[term]:
            yield {text: coding.get(text, False) for text in term if text in coding or text not in factors}


def _pieces(expression: Expression, factor: Factor | None, width: int, *, is_full: bool) -> list[Piece]:
    title = title_of(expression)
    if factor is None:
        titles = [title] if width == 1 else [f"{title}[{place}]" for place in range(width)]
        return [Piece(expression.text, name, place) for place, name in enumerate(titles)]
    code = factor.contrast.code_with_intercept if is_full else factor.contrast.code_without_intercept
    coded = code(list(factor.levels))
    titles = [f"{title}={label}" for label in coded.labels]
    if coded.labels == ["True"] and factor.levels[1] is True and bare(expression) is expression:
        titles = [title]
    contrasts = coded.matrix.T.astype(float)
    return [Piece(expression.text, name, place, contrasts[place]) for place, name in enumerate(titles)]


def _contrasts(pieces: Product) -> dict[str, np.ndarray]:
    return {piece.text: piece.contrast for piece in pieces if piece.contrast is not None}


def _identity(pieces: Product) -> list[tuple[str, object]]:
    return [(one.text, one.place if one.contrast is None else one.contrast.tobytes()) for one in pieces]


def _clash(title: str) -> DataError:
    return DataError(
        f"Two of the formula's columns would both be called {title!r}. Rename a column or a label."
    )


@dataclass(frozen=True, eq=False)
class Matrix:
    """The columns that a formula has in the table that was fitted. Any other table is given the same.

    Attributes:
        factors: By their texts, the variables that hold labels.
        columns: By their titles, the pieces that each column is the product of.
        fixed, groups: The titles of the columns that have coefficients, and the random effects.
        trials: What gives a binomial's totals, if anything does.
        incomplete: The cells of each interaction that lacks some.
    """

    formula: Formula
    factors: dict[str, Factor]
    columns: dict[str, Product]
    fixed: tuple[str, ...]
    groups: tuple[Grouping, ...]
    trials: Expression | None
    incomplete: tuple[Cells, ...]

    @property
    def offset_title(self) -> str | None:
        return " + ".join(f"offset({part.text})" for part in self.formula.offsets) or None

    @property
    def trials_title(self) -> str | None:
        return None if self.trials is None else f"trials({self.trials.text})"

    def find(self, variables: Variables) -> Found:
        """The variables' values in new rows."""
        found = {
            part.text: codes_of(part, self.factors[part.text], variables)
            if part.text in self.factors
            else _numbers(part, variables)
            for part in self.formula.covariates
        }
        for cells in self.incomplete:
            cells.refuse_others(self.factors, found, variables.stack)
        return found

    def _others(self, variables: Variables) -> dict[str, tuple[np.ndarray, Levels | bool]]:
        """The columns that have no coefficients, each with its labels or whether it holds integers."""
        others: dict[str, tuple[np.ndarray, Levels | bool]] = {}
        if self.offset_title is not None:
            others[self.offset_title] = sum(map(variables.numeric_vector, self.formula.offsets)), False  # type: ignore[assignment]
        if self.trials is not None:
            others[str(self.trials_title)] = variables.numeric_vector(self.trials), False
        if clashes := others.keys() & self.columns.keys():
            raise _clash(clashes.pop())
        for by in dict.fromkeys(one.by for one in self.formula.random):
            title = _title_of_groups(self.formula, by)
            if title in self.columns:
                # A number with a slope names its own groups.
                if len(by) > 1 or [piece.text for piece in self.columns[title]] != list(by):
                    raise _clash(title)
                continue
            others[title] = _groups(self.formula.used_in([by]), variables)
        return others

    def frame(self, found: Found, variables: Variables) -> Frame:
        others = self._others(variables)
        count = len(variables.stack)
        cells = np.empty((count, len(self.columns) + len(others)))
        for start in range(0, count, BLOCK_ROWS):
            rows = slice(start, start + BLOCK_ROWS)
            for place, pieces in enumerate(self.columns.values()):
                cells[rows, place] = _product(pieces, found, rows)
            for place, (values, _) in enumerate(others.values(), len(self.columns)):
                cells[rows, place] = values[rows]
        if not variables.stack.counted.all():
            # A row that does not count may hold anything, and takes the values of one that does.
            cells[~variables.stack.counted] = cells[variables.stack.counted.argmax()]
        kinds = [False] * len(self.columns) + [kind for _, kind in others.values()]
        levels = tuple(kind if isinstance(kind, Levels) else None for kind in kinds)
        return Frame(cells, (*self.columns, *others), tuple(map(bool, kinds)), levels if any(levels) else ())


def _numbers(expression: Expression, variables: Variables) -> np.ndarray:
    values = variables.numbers(expression)
    return values[:, None] if values.ndim == 1 else values


def _product(pieces: Product, found: Found, rows: slice | np.ndarray) -> np.ndarray | float:
    if not pieces:
        return 1.0
    first, *others = (
        found[text][rows, place] if contrast is None else contrast[found[text][rows]]
        for text, _, place, contrast in pieces
    )
    if not others:
        return first
    with np.errstate(invalid="ignore", over="ignore"):
        return math.prod(others, start=first)


def _title_of_groups(formula: Formula, by: Term) -> str:
    return ":".join(title_of(bare(part)) for part in formula.used_in([by]))


def _groups(by: list[Expression], variables: Variables) -> tuple[np.ndarray, Levels | bool]:
    """Small whole numbers stand for themselves, as they do in the `x` of any model with random effects."""
    held = variables.labels(bare(by[0]))
    if len(by) == 1 and isinstance(held, pd.Series) and held.dtype.kind in "iu":
        values = variables.numbers(bare(by[0]))
        if not (np.abs(values) > LARGEST_CODE).any():
            return values, True
    codes, labels = groups_of(by, variables)
    return codes, Levels(tuple(labels), tuple(labels), declared=True)


class _Planner:
    """It lists the columns of each sum of terms. A column that two sums share is kept once."""

    def __init__(self, formula: Formula, factors: dict[str, Factor], found: Found, stack: Stack) -> None:
        self._formula = formula
        self._factors = factors
        self._found = found
        self._stack = stack
        self.incomplete: dict[Term, Cells] = {}
        self.columns: dict[str, Product] = {}

    def _block(self, coding: Mapping[str, bool]) -> Iterator[Product]:
        pieces = [
            _pieces(
                self._formula.variables[text],
                self._factors.get(text),
                self._found[text].shape[-1],
                is_full=is_full,
            )
            for text, is_full in coding.items()
        ]
        if len(self.columns) + math.prod(map(len, pieces)) > MAX_PARAMETERS:
            raise DataError(
                f"With the term {':'.join(coding)} the model passes the limit of "
                f"{MAX_PARAMETERS:,} parameters."
            )
        return product(*pieces)

    def _estimable(self, coding: Mapping[str, bool]) -> list[Product]:
        """A block's columns, less those that the rest span because a cell of its factors is empty."""
        block = list(self._block(coding))
        term = tuple(text for text in coding if text in self._factors)
        cells = Cells.of(term, self._factors, self._found, self._stack) if len(term) > 1 else None
        if cells is None or cells.occurs.all():
            return block
        self.incomplete[term] = cells
        places = [tuple(piece.place for piece in pieces if piece.text in term) for pieces in block]
        contrasts = dict(zip(places, map(_contrasts, block), strict=True))
        flags = cells.estimable(list(contrasts.values()), [text for text in term if not coding[text]])
        is_kept = dict(zip(contrasts, flags, strict=True))
        return [pieces for pieces, place in zip(block, places, strict=True) if is_kept[place]]

    def titles(self, terms: Sum) -> tuple[str, ...]:
        titles: dict[str, None] = {}
        for coding in _codings(terms, self._factors):
            for pieces in self._estimable(coding):
                title = ":".join(piece.title for piece in pieces)
                known = self.columns.setdefault(title, pieces)
                if title in titles or (known is not pieces and _identity(known) != _identity(pieces)):
                    raise _clash(title)
                titles[title] = None
        return tuple(titles)

    def with_level(self, titles: tuple[str, ...]) -> tuple[str, ...]:
        """A spline's columns have mean zero. If no others can give the curve a level, it gets a constant."""
        fixed = self._formula.fixed
        numeric = (
            [self._formula.variables[text] for text in term if text not in self._factors]
            for term in fixed.terms
        )
        splines = [parts[0] for parts in numeric if len(parts) == 1 and is_spline(parts[0])]
        if fixed.intercept or not splines:
            return titles
        rows = np.flatnonzero(self._stack.counted)
        columns = np.column_stack([_product(self.columns[title], self._found, rows) for title in titles])
        columns = np.nan_to_num(columns / np.abs(columns).max(0).clip(np.finfo(float).tiny))
        if np.abs(columns @ np.linalg.lstsq(columns, np.ones(len(rows)))[0] - 1).max() < SPANNED:
            return titles
        title = f"{splines[0].text}[level]"
        if self.columns.setdefault(title, ()):
            raise _clash(title)
        return (*titles, title)

    def groupings(self) -> Iterator[Grouping]:
        for by, effects, is_correlated in self._formula.random:
            title = _title_of_groups(self._formula, by)
            slopes = self.titles(effects)
            if is_correlated:
                yield Grouping(title, slopes, effects.intercept)
                continue
            yield from [Grouping(title)] * effects.intercept
            yield from (Grouping(title, (slope,), intercept=False) for slope in slopes)


def learn_matrix(formula: Formula, trials: Expression | None, variables: Variables) -> tuple[Matrix, Found]:
    """The matrix for the rows that are to be fitted, and the variables' values in them."""
    labelled = [part for part in formula.covariates if is_factor(part, variables)]
    found = {part.text: _numbers(part, variables) for part in formula.covariates if part not in labelled}
    factors = {}
    for part in labelled:
        factors[part.text], found[part.text] = learn_factor(part, variables)
    planner = _Planner(formula, factors, found, variables.stack)
    fixed = planner.with_level(planner.titles(formula.fixed))
    groups = tuple(planner.groupings())
    return Matrix(
        formula, factors, planner.columns, fixed, groups, trials, tuple(planner.incomplete.values())
    ), found
