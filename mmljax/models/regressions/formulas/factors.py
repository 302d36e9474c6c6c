"""The variables that hold labels: their levels, and the code of each row."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulae.categorical import Encoding, Treatment

from mmljax.core.dataset import listed
from mmljax.core.errors import DataError, ModelError
from mmljax.core.model import MAX_PARAMETERS
from mmljax.core.status import Status
from mmljax.host.data.labels import holds_labels, is_categorical, ranked, refuse_numbers_as_text
from mmljax.host.data.stacks import Stack
from mmljax.models.regressions.formulas.expressions import FACTORS, Call, Expression, value_of
from mmljax.models.regressions.formulas.variables import Variables, subject_of


class Factor(NamedTuple):
    """The levels that the fitted rows had, in their order."""

    levels: tuple[Hashable, ...]
    contrast: Encoding


def _is_declared(expression: Expression) -> bool:
    return isinstance(expression, Call) and expression.function in FACTORS.values()


def bare(expression: Expression) -> Expression:
    """The variable without any `C()` around it."""
    return (
        expression.arguments[0] if isinstance(expression, Call) and _is_declared(expression) else expression
    )


def _settings(expression: Expression) -> tuple[Encoding, Sequence[Hashable] | None]:
    """The contrasts that `C()` asks for, and any order of the levels."""
    if not (isinstance(expression, Call) and _is_declared(expression)):
        return Treatment(), None
    try:
        arguments = [value_of(part, {}, 0, {}) for part in expression.arguments[1:]]
        keywords = {key: value_of(part, {}, 0, {}) for key, part in expression.keywords.items()}
        _, contrast, order = expression.function(None, *arguments, **keywords)
        return contrast, None if order is None else list(dict.fromkeys(order))
    except (KeyError, TypeError) as error:
        raise ModelError(f"The settings in {expression.text} cannot be used: {error}.") from None


def is_factor(expression: Expression, variables: Variables) -> bool:
    if _is_declared(expression):
        return True
    values = variables[expression]
    if isinstance(values, np.ndarray):
        return values.ndim == 1 and values.dtype == np.bool_
    # Stray numbers among text are labels too.
    kind = pd.api.types.infer_dtype(values)
    return kind in {"string", "categorical", "mixed", "mixed-integer"} or holds_labels(values)


def level_sets(stack: Stack, places: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sets of levels that sound datasets have, as flags; which each has; and how many have each."""
    present = np.zeros((len(stack.sizes), count), bool)
    present[stack.owners[stack.counted], places[stack.counted]] = True
    present = present[stack.sound]
    _, firsts, which, votes = np.unique(
        np.packbits(present, 1), True, return_inverse=True, return_counts=True, axis=0
    )
    return present[firsts], which.reshape(-1), votes


def occurring(stack: Stack, places: np.ndarray, count: int, subject: str) -> np.ndarray:
    """Which labels occur. A batch is divided where its datasets differ in that."""
    occurs = np.bincount(places[stack.counted], minlength=count) > 0
    if occurs.sum() > MAX_PARAMETERS:
        raise DataError(
            f"{subject} has {occurs.sum():,} levels, past the limit of {MAX_PARAMETERS:,} parameters. Leave "
            "it out, or give it a random effect, as in (1 | g)."
        )
    if stack.is_batch:
        stack.divide(level_sets(stack, occurs.cumsum()[places] - 1, int(occurs.sum()))[1])
    return occurs


def _order_in_batch(stack: Stack, places: np.ndarray, occurs: np.ndarray, subject: str) -> np.ndarray:
    """The places of a batch's levels. The baseline is that of most datasets, and so no stray label."""
    order = np.flatnonzero(occurs)
    sets, which, votes = level_sets(stack, occurs.cumsum()[places] - 1, len(order))
    is_varied = sets.sum(1) > 1
    if len(order) > 1 and not is_varied.all():
        message = f"{subject} has the same level in every row, so it can have no effect."
        stack.fail(stack.sound[~is_varied[which]], Status.OTHER_LEVELS, message)
    if not is_varied.any():
        return order
    baseline = order[np.bincount(sets.argmax(1), votes * is_varied).argmax()]
    order = order[sets[is_varied].any(0)]
    return np.append(baseline, order[order != baseline])


def _coded(
    stack: Stack, places: np.ndarray, labels: Sequence[Hashable], levels: Sequence[Hashable], fault: Any
) -> np.ndarray:
    """Each row's place among the `levels`, from its place among the `labels`. `fault` words an error."""
    known = {level: code for code, level in enumerate(levels)}
    codes = np.array([*(known.get(label, -1) for label in labels), -1])[places]
    stack.refuse(codes < 0, Status.OTHER_LEVELS, lambda row, where: fault(labels[places[row]], where))
    return codes


def learn_factor(expression: Expression, variables: Variables) -> tuple[Factor, np.ndarray]:
    """A factor of the levels that occur, and the rows' codes."""
    stack = variables.stack
    subject = subject_of(bare(expression))
    values = variables.labels(bare(expression))
    places, labels = ranked(values, subject)
    contrast, order = _settings(expression)
    if order is not None:
        lacks = "{0} has the level {1!r} at {2}, which `levels` lacks."
        places = _coded(stack, places, labels, order, lambda *found: lacks.format(subject, *found))
        labels = list(order)
    occurs = occurring(stack, places, len(labels), subject)
    kept = _order_in_batch(stack, places, occurs, subject) if stack.is_batch else np.flatnonzero(occurs)
    levels = tuple(labels[place] for place in kept)
    if not (_is_declared(expression) or is_categorical(values) or isinstance(levels[0], bool)):
        refuse_numbers_as_text(
            levels, subject, lambda word: stack.row_name(int(np.argmax(places == labels.index(word))))
        )
    if len(levels) == 1:
        raise DataError(f"{subject} is {levels[0]!r} in every row, so it can have no effect. Leave it out.")
    baseline = getattr(contrast, "reference", getattr(contrast, "omit", None))
    if baseline is not None and baseline not in levels:
        raise DataError(
            f"{expression.text} names the level {baseline!r}, but the levels are {listed(levels)}."
        )
    codes = np.zeros(len(labels), int)
    codes[kept] = np.arange(len(kept))
    return Factor(levels, contrast), codes[places]


def codes_of(expression: Expression, factor: Factor, variables: Variables) -> np.ndarray:
    """The codes of new rows."""
    subject = subject_of(bare(expression))

    def fault(label: Hashable, where: str) -> str:
        return (
            f"{subject} has the level {label!r} at {where}, which the fitted data did not have. Its levels "
            f"are {listed(factor.levels)}."
        )

    places, labels = ranked(variables.labels(bare(expression)), subject)
    return _coded(variables.stack, places, labels, factor.levels, fault)


def _written(label: Hashable) -> str:
    """Equal numbers are written alike, so that a new table's 1.0 is the group that was fitted as 1."""
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    return repr(label) if ":" in str(label) else str(label)


def groups_of(by: Sequence[Expression], variables: Variables) -> tuple[np.ndarray, list[Hashable]]:
    """Each row's group, and the groups' labels. Those of an interaction are written as "a:b"."""
    first, *others = (ranked(variables.labels(bare(part)), subject_of(bare(part))) for part in by)
    codes, labels = first
    if others:
        labels = list(map(_written, labels))
    for places, names in others:
        pairs, codes = np.unique(codes.clip(0).astype(int) * len(names) + places.clip(0), return_inverse=True)
        labels = [
            f"{labels[pair // len(names)]}:{_written(names[pair % len(names)])}" for pair in pairs.tolist()
        ]
    return codes.clip(0), labels
