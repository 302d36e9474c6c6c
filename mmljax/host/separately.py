"""New tables for a batch in which each dataset has learnt its own way to read one, as a spline has knots."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
import pandas as pd

from mmljax.core.dataset import Frame
from mmljax.host.names import stacked_frames

Method = TypeVar("Method", bound=Callable[..., Any])


def _stacked(parts: list[Any], keys: pd.Index) -> Any:
    """The fits' results, with the datasets on a first axis or on a first level of the index."""
    if isinstance(parts[0], tuple):
        return tuple(_stacked(list(each), keys) for each in zip(*parts, strict=True))
    if not isinstance(parts[0], pd.DataFrame):
        return np.stack(parts)
    return stacked_frames(parts, keys)


def fit_by_fit(method: Method) -> Method:
    """A method of a result that takes new `y` or `x`. Such a batch hands the table to each fit in turn."""

    @wraps(method)
    def separately(result: Any, *given: object, **options: object) -> Any:
        reading = result.schema.reading
        inputs = (*given, options.get("y"), options.get("x"))
        if reading is None or reading.is_shared or all(isinstance(one, Frame | None) for one in inputs):
            return method(result, *given, **options)
        return _stacked([method(fit, *given, **options) for fit in result], result._keys)

    return cast(Method, separately)
