"""Which parameters change their meaning when a table lacks some of a batch's levels, such as the baseline."""

from collections.abc import Sequence

import numpy as np

from mmljax.core.dataset import Frame
from mmljax.host.data.readers import Recoded
from mmljax.models.regressions.formulas.matrix import Matrix

# The parameters that hold the level of the predictor.
LEVELS = ("intercept", "cutpoints")
# Columns of length 1 that owe less than this to another owe it only rounding error.
NO_SHARE = 1e-6

# The columns of one sum of terms by their titles. That of an intercept is None.
Design = dict[str | None, np.ndarray]


def _design(x: Frame, titles: Sequence[str], has_intercept: bool) -> Design:
    design: Design = {None: np.ones(len(x.cells))} if has_intercept else {}
    return design | {title: x.cells[:, x.columns.index(title)] for title in titles}


def _of_length_one(columns: Sequence[np.ndarray]) -> np.ndarray:
    matrix = np.column_stack(columns)
    lengths = np.linalg.norm(matrix, axis=0)
    return matrix / np.where(lengths > 0, lengths, 1)


def _changed(whole: Design, own: Design) -> set[str | None]:
    """The columns of `own` that are not the `whole`'s, or whose coefficients take up those of others."""
    same = {title for title in own.keys() & whole.keys() if np.allclose(own[title], whole[title], atol=0)}
    others = [column for title, column in whole.items() if title not in same and column.any()]
    if not others or not own:
        return own.keys() - same
    shares = np.linalg.lstsq(_of_length_one(list(own.values())), _of_length_one(others))[0]
    takes_up = np.abs(shares).max(1) > NO_SHARE
    return {title for title, flag in zip(own, takes_up, strict=True) if flag or title not in same}


def _of_effects(matrix: Matrix, x: Frame, by: str) -> Design:
    groupings = [grouping for grouping in matrix.groups if grouping.by == by]
    slopes = [title for grouping in groupings for title in grouping.columns]
    return _design(x, slopes, any(grouping.intercept for grouping in groupings))


def recoded(whole: Matrix, x: Frame, own: Matrix, own_x: Frame) -> Recoded:
    """`x` and `own_x` are what the two matrices make of the same rows."""
    has_intercept = whole.formula.fixed.intercept
    changed = _changed(_design(x, whole.fixed, has_intercept), _design(own_x, own.fixed, has_intercept))
    parameters = list(LEVELS) if None in changed else []
    for by in dict.fromkeys(grouping.by for grouping in own.groups):
        if _changed(_of_effects(whole, x, by), _of_effects(own, own_x, by)):
            parameters += [f"sd_{by}", f"correlation_{by}"]
    return Recoded(tuple(parameters), frozenset(title for title in changed if title is not None))
