"""The reader that a formula's model brings, and what it has learnt once it has read a table."""

import difflib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mmljax.core.dataset import Frame, listed
from mmljax.core.errors import DataError
from mmljax.core.model import Model
from mmljax.core.pickling import Picklable
from mmljax.core.status import Status
from mmljax.host.data.readers import Read, Recoded
from mmljax.host.data.stacks import Header, Stack, one_table
from mmljax.host.sources import COPIED_BYTES
from mmljax.models.regressions.formulas.expressions import (
    Column,
    Constant,
    Expression,
    Names,
    State,
    columns_in,
)
from mmljax.models.regressions.formulas.matrix import Matrix, learn_matrix
from mmljax.models.regressions.formulas.recoding import recoded
from mmljax.models.regressions.formulas.response import Response, checked_trials
from mmljax.models.regressions.formulas.syntax import quoted, tokens_of
from mmljax.models.regressions.formulas.terms import Formula, formula_of
from mmljax.models.regressions.formulas.variables import Kinds, Variables

# A formula with a dot is first read with this in its place, to find its mistakes and its other columns.
PLACEHOLDER = "the other columns"


def _near(name: str, text: str, names: Sequence[str]) -> str | None:
    """The column that was likely meant: one whose symbols were taken for operators, or one spelt alike."""
    unquoted = [other for other in names if name in other and other in text and quoted(other) != other]
    folded = {other.casefold(): other for other in names}
    alike = [folded[other] for other in difflib.get_close_matches(name.casefold(), folded, 1)]
    return next(iter(unquoted + alike), None)


def _present(needed: Sequence[str], header: Header, text: str) -> Sequence[str]:
    for name in needed:
        if name not in header.names:
            near = _near(name, text, header.names)
            hint = "" if near is None else f" Did you mean {near!r}?"
            hint += f" In a formula, write it as {quoted(near)}." if near and quoted(near) != near else ""
            raise DataError(
                f"The table has no column {name!r}, which {text!r} needs.{hint} Its columns are "
                f"{listed(header.names)}."
            )
    return needed


def _inputs(formula: Formula, trials: Expression | None) -> list[str]:
    """The columns that `x` is made from."""
    return columns_in(*formula.covariates, *formula.offsets, *formula.groupings, *filter(None, [trials]))


def _outputs(response: Response) -> list[str]:
    return columns_in(*filter(None, [response.expression, response.trials, response.event]))


@dataclass(frozen=True, eq=False)
class FormulaReading(Picklable):
    """A `Reading`: the columns, levels and knots of the tables that were fitted.

    Attributes:
        states: For each dataset, what its transforms learnt; or one for all, if they learnt nothing.
        kept, index, spans: The columns that `x` was made from, and where each dataset starts and stops.
    """

    text: str
    left: Response
    matrix: Matrix
    states: Sequence[State]
    kinds: Kinds
    kept: dict[str, Any]
    index: pd.Index
    spans: np.ndarray

    @property
    def response(self) -> str:
        return self.left.title

    @property
    def covariates(self) -> tuple[str, ...]:
        formula = self.matrix.formula
        return tuple(columns_in(*formula.used_in(formula.fixed.terms)))

    @property
    def groups(self) -> tuple[str, ...]:
        return tuple(columns_in(*self.matrix.formula.groupings))

    @property
    def trials(self) -> str | None:
        return self.left.trials.name if isinstance(self.left.trials, Column) else None

    @property
    def table(self) -> pd.DataFrame:
        rows = np.concatenate([np.zeros(0, int), *(np.arange(*span) for span in self.spans)])
        return pd.DataFrame({name: cells[rows] for name, cells in self.kept.items()}, self.index[rows])

    @property
    def is_shared(self) -> bool:
        return len(self.states) <= 1

    def reworded(self, message: str) -> str:
        response = f"the response {self.response!r}"
        terms = {
            "`y`": response,
            " of `x`": "",
            "`columns`": "the formula",
            "The interval": f"In {response}, the interval",
        }
        products = (title for title, pieces in self.matrix.columns.items() if len(pieces) > 1)
        if any(f"column {title!r} of `x` is" in message for title in products):
            message += " An interaction needs rows in each of its cells: merge levels, or leave the term out."
        for theirs, ours in terms.items():
            message = message.replace(theirs, ours)
        return message[0].upper() + message[1:]

    def of_subsets(self, rows: np.ndarray, ends: np.ndarray) -> "FormulaReading":
        kept = {name: cells[rows] for name, cells in self.kept.items()}
        return replace(self, kept=kept, index=self.index[rows], spans=np.column_stack([ends[:-1], ends[1:]]))

    def of_datasets(self, index: Any) -> "FormulaReading":
        positions = np.arange(len(self.spans))[index]
        states = self.states if self.is_shared else [self.states[position] for position in positions]
        if len(positions) != 1 or np.ptp(self.spans[positions]) == len(self.index):
            return replace(self, states=states, spans=self.spans[positions])
        # One fit does not keep the whole batch in memory.
        rows = np.arange(*self.spans[positions[0]])
        kept = {name: cells[rows] for name, cells in self.kept.items()}
        return replace(
            self, states=states, kept=kept, index=self.index[rows], spans=np.array([[0, len(rows)]])
        )

    def columns(self, header: Header, *, with_y: bool = True) -> Sequence[str]:
        needed = _outputs(self.left) * with_y + _inputs(self.matrix.formula, self.left.trials)
        return _present(list(dict.fromkeys(needed)), header, self.text)

    def _variables(self, stack: Stack) -> Variables:
        if not self.is_shared:
            learnt = next((text for state in self.states for text in state), "transforms")
            raise DataError(f"Each dataset has its own {learnt}. Take one fit at a time, as in fits[i].")
        return Variables(stack, self.states[0] if self.states else {}, self.kinds)

    def _x(self, variables: Variables) -> Frame:
        if self.left.trials is not None:
            checked_trials(self.left.trials, variables)
        return self.matrix.frame(self.matrix.find(variables), variables)

    def read(self, stack: Stack, *, with_y: bool = True) -> Read:
        variables = self._variables(stack)
        y, outcomes = (
            self.left.read(variables, is_new=True) if with_y else (None, self.left.totals(variables))
        )
        x = self._x(variables)
        return Read(None, y, x, replace(self, **_rows_of(stack, list(self.kept))), outcomes)

    def new_x(self, table: object) -> Frame:
        return self._x(self._variables(one_table(table, "`x`", lambda h: self.columns(h, with_y=False))))

    def recoded(self, x: Frame, own: "FormulaReading", own_x: Frame) -> Recoded:
        return recoded(self.matrix, x, own.matrix, own_x)

    def known_rows(self, table: object, *, with_y: bool) -> tuple[np.ndarray, pd.DataFrame]:
        whole = one_table(table, "`x`", lambda header: self.columns(header, with_y=with_y))
        # As a dataset of its own, each row gets a status in place of an error.
        rows = Stack(whole.header, whole.columns, whole.index, sizes=np.ones(len(whole), int))
        with suppress(DataError):
            self.matrix.find(Variables(rows, self.states[0], self.kinds))
        columns = {name: column.array for name, column in whole.columns.items()}
        return rows.faults != Status.OTHER_LEVELS, pd.DataFrame(columns, whole.index)

    def new_y(self, table: object) -> object:
        stack = one_table(table, "`y`", lambda header: _present(_outputs(self.left), header, self.text))
        return self.left.read(self._variables(stack), is_new=True)[0]


def _rows_of(stack: Stack, names: Sequence[str]) -> dict[str, Any]:
    """The fields of a reading that keep the user's rows. They are copied unless they are many."""
    is_small = len(stack) * len(names) * np.float64().itemsize <= COPIED_BYTES
    arrays = {name: stack.columns[name].array for name in names}
    kept = {name: cells.copy() if is_small else cells for name, cells in arrays.items()}
    return {
        "kept": kept,
        "index": stack.index,
        "spans": np.column_stack([stack.starts, stack.sizes.cumsum()]),
    }


@dataclass(frozen=True, eq=False)
class FormulaReader(Picklable):
    """A `Reader`, which learns its columns from each table that is fitted.

    Attributes:
        build: From a `Matrix` to the ordinary model of its columns.
    """

    text: str
    names: Names
    family: str | None
    trials: str | int | None
    event: str | None
    build: Callable[[Matrix], Model]
    _formulas: dict[tuple[str, ...], Formula] = field(default_factory=dict)

    @cached_property
    def _has_dot(self) -> bool:
        return any(token.kind == "PERIOD" for token in tokens_of(self.text))

    @cached_property
    def written(self) -> Formula:
        """The formula without the columns that a dot stands for."""
        return formula_of(self.text, self.names, [PLACEHOLDER] if self._has_dot else None)

    @cached_property
    def left(self) -> Response:
        trials: Expression | None = None
        if isinstance(self.trials, str):
            trials = Column(quoted(self.trials), self.trials)
        elif self.trials is not None:
            trials = Constant(str(self.trials), self.trials)
        event = None if self.event is None else Column(quoted(self.event), self.event)
        return Response(self.written.response, self.family, trials, event)

    def _formula(self, header: Header) -> Formula:
        """A dot stands for the columns that have no other use."""
        if not self._has_dot:
            return self.written
        used = {
            *header.taken,
            *_outputs(self.left),
            *columns_in(*self.written.offsets, *self.written.groupings),
        }
        others = tuple(name for name in header.names if name not in used)
        if not others:
            raise DataError(f"The table has no other column for the dot in {self.text!r} to stand for.")
        if others not in self._formulas:
            self._formulas.clear()
            self._formulas[others] = formula_of(self.text, self.names, others)
        return self._formulas[others]

    def columns(self, header: Header, *, with_y: bool = True) -> Sequence[str]:
        outputs = _present(_outputs(self.left) * with_y, header, self.text)
        formula = self._formula(header)
        # A misspelling in a term that is removed would leave that term in.
        _present(columns_in(*formula.variables.values()), header, self.text)
        return _present(
            list(dict.fromkeys([*outputs, *_inputs(formula, self.left.trials)])), header, self.text
        )

    def read(self, stack: Stack, *, with_y: bool = True) -> Read:
        formula = self._formula(stack.header)
        variables = Variables(stack)
        y, outcomes = (
            self.left.read(variables, is_new=False) if with_y else (None, self.left.totals(variables))
        )
        matrix, found = learn_matrix(formula, self.left.trials, variables)
        x = matrix.frame(found, variables)
        states: list[State] = [{}]
        if any(variables.states.values()):
            # A dataset that failed has no fit, and borrows a state with which to give its NaN.
            spare = variables.states[int(stack.sound[0])]
            states = [spare if fault else variables.states[at] for at, fault in enumerate(stack.faults)]
        rows = _rows_of(stack, _inputs(formula, self.left.trials))
        reading = FormulaReading(self.text, self.left, matrix, states, variables.kinds, **rows)
        return Read(self.build(matrix), y, x, reading, outcomes)
