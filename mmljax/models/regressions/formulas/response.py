"""The left of a formula: the response, with any numbers of trials and any record of censoring."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from mmljax.core.errors import DataError
from mmljax.core.status import Status
from mmljax.host.data.intervals import Intervals, between
from mmljax.host.data.labels import is_categorical, ranked
from mmljax.host.data.outcomes import unordered
from mmljax.host.data.readers import Outcome
from mmljax.models.regressions.formulas.expressions import Column, Expression
from mmljax.models.regressions.formulas.factors import bare, level_sets
from mmljax.models.regressions.formulas.variables import Variables, subject_of, title_of

# The families whose response is a label, even if it is a number.
OF_LABELS = ("ordinal", "multinomial")

ONE_RESPONSE = (
    'Give every model the same left side. In place of "log(y) ~ x", compare "y ~ x" with the family '
    '"lognormal".'
)


def checked_trials(trials: Expression, variables: Variables) -> np.ndarray:
    totals = variables.numeric_vector(trials)
    variables.stack.refuse(
        (totals < 0) | (totals != np.floor(totals)),
        Status.OUTSIDE_SUPPORT,
        lambda row, where: (
            f"{subject_of(trials)} has the value {totals[row]:g} at {where}, but `trials` must "
            "be whole numbers, and not negative."
        ),
    )
    return totals


def _observed(event: Column, variables: Variables) -> np.ndarray:
    """Whether each time was observed."""
    stack = variables.stack
    values = variables[event]
    cells = np.asarray(values)
    is_observed = cells == 1
    rule = "but `event` must be true or 1 where the time was observed, and false or 0 where it was censored"

    def message(row: int, where: str) -> str:
        shown = f"{cells[row]:g}" if isinstance(values, np.ndarray) else repr(cells[row])
        return (
            f"Column {event.name!r} has the value {shown} at {where}, {rule}. If {shown} marks an event, "
            f"recode it with table[{event.name!r}] = table[{event.name!r}] == {shown}."
        )

    faulty = ~is_observed & (cells != 0)
    # With the codes 1 and 2, a dataset that has only the first must not pass for one that is all observed.
    if stack.is_batch and not (stack.counted & (cells == 0)).any() and (stack.counted & (cells == 2)).any():
        row = int(np.argmax(stack.counted & (cells == 2)))
        raise DataError(message(row, f"{stack.row_name(row)} of dataset {stack.owners[row]}"))
    stack.refuse(faulty, Status.UNREADABLE, message)
    return np.asarray(is_observed, bool)


@dataclass(frozen=True, eq=False)
class Response:
    expression: Expression
    family: str | None
    trials: Expression | None
    event: Column | None

    @property
    def title(self) -> str:
        return title_of(bare(self.expression))

    def _check_order(self, values: pd.Series) -> None:
        """pandas sorts the categories that it is not told, so an alphabetical order may mean nothing."""
        _, labels = ranked(values, self.title)
        words = [label for label in labels if isinstance(label, str)]
        is_chosen = is_categorical(values) and (values.cat.ordered or words != sorted(words))
        if words and not is_chosen:
            raise unordered(tuple(labels), f"the response {self.title!r}")

    def _refuse_stray_labels(self, values: pd.Series, variables: Variables) -> None:
        """A batch shares its outcomes, so a label of just one dataset would change the others' model."""
        stack = variables.stack
        places, labels = ranked(values, self.title)
        if len(labels) <= 2 or (is_categorical(values) and self.family in OF_LABELS):
            return
        _, _, votes = sets = level_sets(stack, places, len(labels))
        holders = votes @ sets[0]
        is_common = holders > 1
        if self.family == "binomial":
            is_common &= holders >= np.sort(holders)[-2]
        if is_common.sum() > 1:
            message = f"{subject_of(self.expression)} has a label at {{}} that the other datasets lack."
            stack.refuse(
                ~is_common[places], Status.OTHER_LEVELS, lambda _, where: message.replace("{}", where)
            )

    def _values(self, variables: Variables, *, is_new: bool) -> pd.Series:
        expression = bare(self.expression)
        values = variables.labels(expression) if self.family in OF_LABELS else variables.vector(expression)
        cells = values.array if isinstance(values, pd.Series) else values
        series = pd.Series(cells, variables.stack.index, name=self.title, copy=False)
        if self.family == "ordinal" and not is_new:
            self._check_order(series)
        has_labels = self.family in OF_LABELS or (self.family == "binomial" and isinstance(values, pd.Series))
        if has_labels and variables.stack.is_batch and not is_new:
            self._refuse_stray_labels(series, variables)
        return series

    def totals(self, variables: Variables) -> dict[str, Outcome]:
        """A binomial's trials, which say what its response means even where that is still to be drawn."""
        advice = "Give every binomial model the same `trials`."
        if self.trials is not None:
            return {
                "trials": Outcome(repr(title_of(self.trials)), checked_trials(self.trials, variables), advice)
            }
        ones = Outcome("one in each row", np.broadcast_to(1.0, len(variables.stack)), advice)
        return {"trials": ones} if self.family == "binomial" else {}

    def _check_successes(self, variables: Variables) -> None:
        if self.trials is None:
            values = variables.vector(bare(self.expression))
            variables.stack.refuse(
                values > 1 if isinstance(values, np.ndarray) else np.zeros(len(values), bool),
                Status.OUTSIDE_SUPPORT,
                lambda row, where: (
                    f"{subject_of(self.expression)} has the value {values[row]:g} at {where}, but "
                    "must be 0 or 1. If it counts successes, name the column of their totals with `trials`."
                ),
            )
            return
        totals = checked_trials(self.trials, variables)
        name = f"column {self.trials.name!r}" if isinstance(self.trials, Column) else "every row"
        successes = variables.numeric_vector(bare(self.expression))
        variables.stack.refuse(
            successes > totals,
            Status.OUTSIDE_SUPPORT,
            lambda row, where: (
                f"{subject_of(self.expression)} has {successes[row]:g} successes at {where}, "
                f"above the {totals[row]:g} trials of {name}. `trials` counts "
                "the successes and the failures together."
            ),
        )

    def read(self, variables: Variables, *, is_new: bool) -> tuple[pd.Series | Intervals, dict[str, Outcome]]:
        """`y`, and what `compare` must find the same. `is_new` if the model has its labels already."""
        values = self._values(variables, is_new=is_new)
        outcomes = {"response": Outcome(repr(self.title), values, ONE_RESPONSE)}
        if self.family == "binomial":
            self._check_successes(variables)
        outcomes |= self.totals(variables)
        advice = "Give every model the same `event`."
        if self.event is None:
            return values, outcomes | {
                "censoring": Outcome("none", np.broadcast_to(True, len(values)), advice)
            }
        is_observed = _observed(self.event, variables)
        outcomes["censoring"] = Outcome(repr(self.event.name), is_observed, advice)
        times = variables.numeric_vector(bare(self.expression))
        return between(pd.Series(times, values.index), np.where(is_observed, times, np.inf)), outcomes
