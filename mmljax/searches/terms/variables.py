"""The columns of `x` as the variables of terms: their values, their labels and their names."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mmljax.core.dataset import Frame, Levels, example_row
from mmljax.core.errors import DataError, ModelError
from mmljax.core.typing import Covariates
from mmljax.models.columns import Columns, named

Term = tuple[int, ...]


class Column(NamedTuple):
    """A column of the design. It is the term's numbers multiplied, in the rows that are in the `cell`.

    The `cell` has a pair `(position, code)` for each of the term's columns of labels.
    """

    term: Term
    cell: tuple[tuple[int, int], ...] = ()


def products(table: np.ndarray, terms: Sequence[Term]) -> np.ndarray:
    """A column for each term."""
    return values_of(table, [Column(term) for term in terms])


def values_of(table: np.ndarray, columns: Sequence[Column]) -> np.ndarray:
    values = np.ones((len(table), len(columns)), order="F")
    for place, (term, cell) in enumerate(columns):
        codes = dict(cell)
        for position in term:
            factor = table[:, position]
            values[:, place] *= factor == codes[position] if position in codes else factor
    return values


def _distinct(names: Iterable[str]) -> list[str]:
    """A name that is repeated, as when a column is called "a*b", gets a number."""
    found: dict[str, None] = {}
    for name in names:
        written = name
        count = 1
        while written in found:
            count += 1
            written = f"{name} ({count})"
        found[written] = None
    return list(found)


class Variables(NamedTuple):
    """The name of each column of `x`, and its `levels`, which are None for numbers."""

    names: list[Hashable]
    levels: list[Levels | None]

    @classmethod
    def of(cls, x: Covariates) -> "Variables":
        if isinstance(x, Frame):
            return cls(list(x.columns), [x.levels(place) for place in range(len(x.columns))])
        names = Columns(example_row(x)).names
        return cls(names, [None] * len(names))

    def table(self, x: Covariates, rows: int, used: Iterable[int] = ()) -> np.ndarray:
        """The values, with a code for each label. Only a fault in a column that is `used` is an error."""
        if not isinstance(x, Frame):
            return Columns(example_row(x)).table(x, (rows,), np)
        for position in used:
            x.levels(position)
        return np.asarray(x.cells, float)

    def labelled(self, term: Term) -> list[int]:
        return [position for position in term if self.levels[position] is not None]

    def cells(self, table: np.ndarray, term: Term) -> list[Column]:
        """The term's columns: one for each combination of its labels that occurs."""
        labelled = self.labelled(term)
        if not labelled:
            return [Column(term)]
        cells = np.unique(table[:, labelled].astype(int), axis=0).tolist()
        return [Column(term, tuple(zip(labelled, cell, strict=True))) for cell in cells]

    def baselines(self, column: Column) -> int:
        """How many of the cell's labels are the first of their column."""
        cell = ((self.levels[position], code) for position, code in column.cell)
        return sum(levels is not None and levels.codes[levels.seen[0]] == code for levels, code in cell)

    def _factor(self, position: int, power: int = 1, code: int | None = None) -> str:
        name = self.names[position]
        levels = self.levels[position]
        written = f"x[{name}]" if isinstance(name, int) else str(name)
        if levels is not None and code is not None:
            return f"{written}={levels.labels[code]}"
        return written + f"^{power}" * (power > 1)

    def name(self, column: Column) -> str:
        """As in "dose^2*site" or, with a cell, "dose^2*site=B"."""
        codes = dict(column.cell)
        return "*".join(self._factor(at, power, codes.get(at)) for at, power in Counter(column.term).items())

    def titles(self, columns: Iterable[Column]) -> list[str]:
        return _distinct(map(self.name, columns))

    def _position(self, column: object) -> int:
        """A name comes before a position, as it does in pandas."""
        written: list[Hashable] = [self._factor(position) for position in range(len(self.names))]
        for names in (self.names, written):
            if names.count(column) > 1:
                raise DataError(f"`x` has several columns named {column!r}. Rename them.")
            if column in names:
                return names.index(column)
        if isinstance(column, int | np.integer) and 0 <= column < len(self.names):
            return int(column)
        raise DataError(f"`keep` asks for {column!r}, but the columns of `x` are {named(self.names)}.")

    def _term(self, given: object) -> Term:
        if isinstance(given, bool | np.bool_):
            raise ModelError("`keep` must list names or positions. Convert a mask to those.")
        if isinstance(given, tuple | list) and given not in self.names:
            # The integers of a term are positions, as they are in a result's `terms`.
            positions = range(len(self.names))
            return tuple(sorted(int(one) if one in positions else self._position(one) for one in given))
        if not isinstance(given, str) or given in self.names:
            return (self._position(given),)
        factors = []
        for factor in map(str.strip, given.replace("**", "^").split("*")):
            name, _, power = factor.rpartition("^")
            is_power = bool(name) and power.isdecimal() and len(power) == 1 and factor not in self.names
            factors += [self._position(name)] * int(power) if is_power else [self._position(factor)]
        return tuple(sorted(factors))

    def terms(self, keep: object) -> list[Term]:
        """The terms that a user has named, as "dose", "dose*age", "dose^2", a position or a tuple."""
        several = keep if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]
        terms = set() if keep is None else set(map(self._term, several))
        return sorted(terms - {()}, key=lambda term: (len(term), term))
