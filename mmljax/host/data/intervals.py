"""`between`: reading values that are known only by their ends, as rows of pairs for the model of those."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Number
from typing import NoReturn

import jax
import numpy as np
import pandas as pd

from mmljax.core.dataset import Data, example_row
from mmljax.core.errors import DataError, ModelError
from mmljax.core.likelihood.base import without_computing
from mmljax.core.model import Model
from mmljax.core.rounding.censoring import UNBOUNDED, ends_of, is_exact, of_intervals
from mmljax.core.settings import in_float64
from mmljax.core.spaces import Box, Censored, Circle
from mmljax.core.template import Template
from mmljax.core.typing import Covariates, PyTree
from mmljax.host.data.checks import check_indexes, common_length, row_name
from mmljax.host.data.conversion import NO_INDEX, GroupBy, Rows, as_vector, has_index, numbers, to_pandas
from mmljax.host.data.support import support_for


@dataclass(frozen=True, eq=False)
class Intervals:
    """The result of `between`. The ends are as they were given, and are read when they meet a model."""

    low: object
    high: object

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise DataError(
            "`between` cannot be used here. It must be the whole of `y`, in `fit`, `compare`, their batched "
            "forms, `evidence`, `posterior` or a fit's `log_prob`. In `simulate`, return it from `censor`."
        )


def between(low: object, high: object) -> Intervals:
    """Values that are each known only to lie between `low` and `high`. Pass the result as `y`.

    Equal ends are an exact value, and an end may be infinite. The model stays that of the uncensored value.

    Args:
        low, high: An end for each row, or one number for all. For `fit_many`, arrays or lists with the
            datasets on their first axes, or groupbys or dicts. A list or a dict of results will do too.

    Examples:
        >>> import mmljax as mml, numpy as np
        >>> y = mml.between([3.0, 9.0, 4.0, 12.0], [3.0, np.inf, 4.0, np.inf])
        >>> print(mml.fit(mml.models.exponential(), y, method="ml").params["scale"].round(3))
        14.0
    """
    return Intervals(low, high)


def _is_single(end: object) -> bool:
    return isinstance(end, Number) or getattr(end, "ndim", None) == 0


def _stacked(low: object, high: object) -> np.ndarray:
    """Pairs of ends on a last axis."""
    given = {"low": low, "high": high}
    ends = {name: numbers([end] if _is_single(end) else end, f"`{name}`") for name, end in given.items()}
    if not (_is_single(low) or _is_single(high)):
        common_length(**ends)
        if ends["low"].shape != ends["high"].shape:
            raise DataError(f"`low` has the shape {ends['low'].shape}, but `high` has {ends['high'].shape}.")
    return np.stack(np.broadcast_arrays(*ends.values()), -1, dtype=float).clip(-UNBOUNDED, UNBOUNDED)


def table_of(y: Intervals) -> pd.DataFrame:
    """One dataset's pairs of ends, under the user's index if there is one."""
    low = to_pandas(y.low, "`low`")
    high = to_pandas(y.high, "`high`")
    check_indexes(low=low, high=high)
    pairs = _stacked(low, high)
    columns = {name: as_vector(pairs[..., at], f"`{name}`") for at, name in enumerate(("low", "high"))}
    indexes = [end.index for end in (low, high) if has_index(end)]
    return pd.DataFrame(columns, indexes[0] if indexes else pd.RangeIndex(len(pairs), name=NO_INDEX))


def _member(y: object) -> Rows:
    """One dataset of a batch. What cannot be read becomes text, which the reader refuses for it alone."""
    try:
        return table_of(y if isinstance(y, Intervals) else Intervals(y, y))
    except DataError as error:
        return [str(error)]


def _split(end: object, name: str) -> Rows:
    held = to_pandas(end, name)
    return dict(iter(held)) if isinstance(held, GroupBy) else held


def batch_of(ys: object) -> Rows | None:
    """The pairs of ends of each dataset of a batch, or None if it has no intervals."""
    if not isinstance(ys, Intervals):
        members = ys.values() if isinstance(ys, Mapping) else ys if isinstance(ys, list | tuple) else ()
        if not any(isinstance(member, Intervals) for member in members):
            return None
        datasets = list(map(_member, members))
        return dict(zip(ys, datasets, strict=True)) if isinstance(ys, Mapping) else datasets
    ends = [_split(ys.low, "`low`"), _split(ys.high, "`high`")]
    many = [end for end in ends if not _is_single(end)]
    if any(isinstance(end, Mapping) for end in many):
        keyed = [end for end in many if isinstance(end, Mapping)]
        if len(keyed) < len(many) or keyed[0].keys() != keyed[-1].keys():
            raise DataError("`low` and `high` must have the same keys. Group both in the same way.")
        return {
            key: _member(Intervals(*(end[key] if isinstance(end, Mapping) else end for end in ends)))
            for key in keyed[0]
        }
    if any(isinstance(end, list | tuple) and len(end) and not _is_single(end[0]) for end in many):
        count = common_length(**dict(zip(("low", "high"), many, strict=False))) or 0
        return [_member(Intervals(*(e if _is_single(e) else e[at] for e in ends))) for at in range(count)]
    check_indexes(low=ends[0], high=ends[1])
    pairs = _stacked(*ends)
    if pairs.ndim != 3:
        raise DataError("`low` and `high` must hold a dataset at each place on their first axis. Use `fit`.")
    return pairs


def _check_support(model: Model, x: Covariates) -> None:
    with in_float64():
        space = without_computing(model.unrounded.support_at, example_row(x))
    if space is None:
        raise ModelError("`between` needs the model's `support`, such as mml.positive(), to integrate over.")
    if space.discrete:
        raise ModelError(
            f"`between` is for continuous values, but the model's are discrete: its support is {space}. Pass "
            "the values themselves, or model the intervals as categories."
        )
    if space.shape or not isinstance(space, Box | Circle):
        raise ModelError(f"`between` needs one number in each row, but the model's support is {space}.")
    if isinstance(space, Censored):
        raise ModelError(
            "The model's support is censored already. With `between`, give the model of the uncensored value."
        )


def model_of_intervals(built: Model, x: Covariates) -> Model:
    """The model whose rows are intervals that hold values of a `built` one, if it can have them."""
    model = of_intervals(built)
    _check_support(built, x)
    return model


class OfIntervals(Template):
    """It builds `model` for single values, and then gives the model of their intervals."""

    def __init__(self, model: Model) -> None:
        if not isinstance(model, Model):
            raise ModelError(f"`model` must be an mml.Model, not {type(model).__name__}.")
        self.model = model
        self.names_columns = model.names_columns
        self.groupings = model.groupings

    def sized(self, y: PyTree, x: Covariates, n: int | None = None) -> Model:
        built = self.model.sized(y.like(jax.ShapeDtypeStruct(y.shape[:1], np.float32)), x, n)
        return model_of_intervals(built, x)


def is_censored(y: np.ndarray) -> np.ndarray:
    """Whether each row is anything but a finite value."""
    return ~is_exact(y) | (np.abs(y[..., 0]) == UNBOUNDED)


def refuse_reversed(given: Rows, data: Data) -> None:
    reversed_rows = np.flatnonzero((data.y[:, 0] > data.y[:, 1]) & (data.weights > 0))
    if len(reversed_rows):
        row = int(reversed_rows[0])
        low, high = ends_of(data.y[row])
        others = f", and in {len(reversed_rows) - 1:,} more" if len(reversed_rows) > 1 else ""
        raise DataError(
            f"`low` is above `high` at {row_name(given, (row,))} ({low:g} > {high:g}){others}. Correct the "
            "ends. A value that is known only to be above `low` has a `high` of inf."
        )


def one_sided_note(model: Model, data: Data) -> str:
    """Words for the error of a fit that failed, if that is the likely cause."""
    if model.uncensored is None:
        return ""
    is_one_sided = support_for(model, data.y, data.x).is_one_sided(data.y[None], data.x, True)[0]
    return " Every row is censored on the same side, so the data give only a bound." if is_one_sided else ""


def refuse_intervals(model: Model, given: Rows, data: Data) -> None:
    """Say what is wrong with one dataset of intervals, which has been judged faulty."""
    refuse_reversed(given, data)
    support = support_for(model, data.y, data.x)
    support.check_indexes(data.y, data.x)
    outside = np.flatnonzero(~support.contains(data.y[None], data.x, True)[0] & (data.weights > 0))
    if len(outside):
        row = int(outside[0])
        low, high = ends_of(data.y[row])
        raise DataError(
            f"The interval from {low:g} to {high:g}, at {row_name(given, (row,))}, is outside the model's "
            f"support, {support.describe(data.x, row)}. Correct it, or choose a model that allows it."
        )
    raise DataError(
        "Every row is censored on the same side, so the data give only a bound, and no scale for the model's "
        "prior. Write the model with a prior of your own, by Model.from_distributions."
    )
