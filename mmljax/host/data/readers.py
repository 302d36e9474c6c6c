"""What the host asks of a model that brings its own reader, and so takes whole tables for `y` and `x`."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from mmljax.core.dataset import Frame
from mmljax.core.errors import DataError, ModelError
from mmljax.core.model import Model


class Outcome(NamedTuple):
    """A column that says which data a message states, the words that name it, and how to make it agree."""

    name: str
    values: np.ndarray | pd.Series
    advice: str


class Recoded(NamedTuple):
    """What means something else for some tables than for their batch, as an effect does by another baseline.

    Attributes:
        parameters: How the names of whole parameters begin.
        columns: The titles of coefficients.
    """

    parameters: tuple[str, ...]
    columns: frozenset[str]


class Reading(Protocol):
    """How the tables of one call were read, with all that was learnt from them. It is a `Reader` too."""

    @property
    def response(self) -> str:
        """The name of `y`."""

    @property
    def covariates(self) -> tuple[str, ...]:
        """The columns of `table` that the fixed effects are functions of."""

    @property
    def groups(self) -> tuple[str, ...]:
        """The columns of `table` that name groups."""

    @property
    def trials(self) -> str | None:
        """The column of `table` that holds the numbers of trials."""

    @property
    def table(self) -> pd.DataFrame:
        """The user's own columns that `x` was made from."""

    @property
    def is_shared(self) -> bool:
        """Whether the datasets would all make the same `x` of a new table."""

    def new_x(self, table: object) -> Frame:
        """The covariates of a new table."""

    def new_y(self, table: object) -> object:
        """The observations of a new table."""

    def reworded(self, message: str) -> str:
        """An error of the ordinary model, in terms of the table."""

    def of_subsets(self, rows: np.ndarray, ends: np.ndarray) -> "Reading":
        """The reading of a batch that is taken from one table. Its datasets are `rows`, parted at `ends`."""

    def of_datasets(self, index: Any) -> "Reading":
        """The reading of some of a batch's datasets."""

    def recoded(self, x: Frame, own: Any, own_x: Frame) -> Recoded:
        """How the `own` reading of some datasets differs. `x` and `own_x` are of the same rows."""

    def known_rows(self, table: object, *, with_y: bool) -> tuple[np.ndarray, pd.DataFrame]:
        """Which rows of a new table have only levels that were fitted; and the columns that it reads."""


class Read(NamedTuple):
    """A table's rows, as an ordinary `model` takes them.

    Attributes:
        model: None if the model that brought the reader takes them itself.
        y: A Series or `Intervals`. None if it was not asked for.
        outcomes: By their roles. Lengths can be compared only where the roles that both have are equal.
    """

    model: Model | None
    y: Any
    x: Frame
    reading: Reading
    outcomes: Mapping[str, Outcome]


class Reader(Protocol):
    """A model's `reader`. A `Header` and a `Stack` are those of `stacks.py`."""

    def columns(self, header: Any, *, with_y: bool = True) -> Sequence[str]:
        """The columns that it needs of a table with this `Header`."""

    def read(self, stack: Any, *, with_y: bool = True) -> Read:
        """Read a `Stack` of those columns, and tell it of each fault."""


def reader_of(model: object) -> Reader | None:
    """What is not a model is refused when it is sized."""
    return model.reader if isinstance(model, Model) else None


def _are_same(one: np.ndarray | pd.Series, other: np.ndarray | pd.Series) -> bool:
    """A missing value is in a row that has no weight, or in a dataset that fails."""
    first, second = np.asarray(one), np.asarray(other)
    known = pd.notna(first) & pd.notna(second)
    return bool((first[known] == second[known]).all())


def check_outcomes(outcomes: Mapping[Hashable, Mapping[str, Outcome]]) -> None:
    """Refuse models that took different data from one table."""
    firsts: dict[str, tuple[Hashable, Outcome]] = {}
    for label, own in outcomes.items():
        for role, outcome in own.items():
            first, expected = firsts.setdefault(role, (label, outcome))
            if outcome is not expected and not _are_same(outcome.values, expected.values):
                raise ModelError(
                    f"Models {first!r} and {label!r} differ in their {role}: {expected.name} and "
                    f"{outcome.name}. Lengths can be compared only for the same data. {outcome.advice}"
                )


def refuse_covariates(**given: object) -> None:
    for name, value in given.items():
        if value is not None:
            raise DataError(
                f"The model finds its response and its covariates in one table, so leave `{name}` out, and "
                "pass that table first."
            )


@contextmanager
def in_readers_terms(reading: Reading | None) -> Iterator[None]:
    """Errors about `y` and `x` are reworded for a user who passed neither, but one table."""
    try:
        yield
    except DataError as error:
        if reading is not None:
            error.args = (reading.reworded(str(error)),)
        raise
