"""The tree estimators of `mmljax.sklearn`. Only that module imports them."""

import math
import warnings
from collections.abc import Callable
from typing import Self

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, validate_data

from mmljax.adapters.estimators import Estimator
from mmljax.core.model import Model
from mmljax.host.data.columns import Column
from mmljax.host.data.conversion import to_pandas
from mmljax.searches.trees.readings import Reading, default_readings, real_readings
from mmljax.searches.trees.result import Tree
from mmljax.searches.trees.search import shortest_tree


def _holds_text(X: object) -> bool:
    cells = X if isinstance(X, np.ndarray) else np.array(X if isinstance(X, list) else [], object)
    return cells.dtype.kind in "OUT" and any(isinstance(cell, str) for cell in cells.flat)


class _TreeEstimator(Estimator):
    """What the two share. `X` may hold labels and missing cells."""

    tree_: Tree | None

    def __init__(self, leaf: Model | None = None) -> None:
        self.leaf = leaf

    def __sklearn_clone__(self) -> Self:
        # Fitting does not change a model, and a copy of it would have to be traced again.
        return super().__sklearn_clone__().set_params(leaf=self.leaf)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _read(self, X: object, *, reset: bool) -> np.ndarray | pd.DataFrame:
        """The rows, without an index. Columns that have no names are matched by position."""
        rows = to_pandas(X, "`X`")
        if isinstance(rows, pd.DataFrame):
            table = self._validated(rows, reset=reset, skip_check_array=True)
            names = getattr(self, "feature_names_in_", pd.RangeIndex(self.n_features_in_))
            return pd.DataFrame(table).set_axis(names, axis=1).reset_index(drop=True)
        dtype = object if _holds_text(rows) else np.float64
        return self._named(self._validated(rows, reset=reset, dtype=dtype, ensure_all_finite=False))

    def _fit(self, rows: object, y: object, read: Callable[[Column], list[Reading]]) -> Self:
        self.tree_ = shortest_tree(y, rows, self.leaf, read)
        self.n_leaves_ = self.tree_.leaves
        self.length_ = self.tree_.length
        return self

    def _target(self, y: object) -> np.ndarray:
        """One column, checked as scikit-learn's estimators check it."""
        return validate_data(self, y=to_pandas(y, "`y`"))


class MMLTreeClassifier(ClassifierMixin, _TreeEstimator):
    """The classification tree that gives the shortest message, by `tree`. It has no size to tune.

    Args:
        leaf: The model of each leaf, such as `models.logistic_regression()`, in place of fixed probabilities.

    Attributes:
        classes_: The labels, sorted.
        n_leaves_: The number of leaves.
        length_: The message length in nits.
        tree_: The result of `tree`, which prints as rules.
        n_features_in_: The number of columns.
        feature_names_in_: Their names, if `X` was a frame whose names are strings.
    """

    def fit(self, X: object, y: object) -> Self:
        """Grow and prune the tree. `X` has the shape `(n_samples, n_features)`."""
        values = self._target(y)
        check_classification_targets(values)
        rows = self._read(X, reset=True)
        check_consistent_length(rows, values)
        self.classes_, codes = np.unique(values, return_inverse=True)
        labels = pd.Categorical.from_codes(codes, pd.Index(self.classes_.tolist()))
        return self._fit(rows, pd.Series(labels, name=getattr(y, "name", None)), default_readings)

    def predict_proba(self, X: object) -> np.ndarray:
        """The probability of each of `classes_`, for each row."""
        check_is_fitted(self, "tree_")
        assert self.tree_ is not None
        return self.tree_.probabilities(self._read(X, reset=False)).to_numpy(copy=True)

    def predict_log_proba(self, X: object) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        return np.log(self.predict_proba(X))

    def predict(self, X: object) -> np.ndarray:
        """The most probable label of each row."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]


class MMLTreeRegressor(RegressorMixin, _TreeEstimator):
    """The regression tree that gives the shortest message, by `tree`. It has no size to tune.

    Args:
        leaf: The model of each leaf, such as `models.linear_regression()`, in place of a level and a spread.

    Attributes:
        n_leaves_: The number of leaves.
        length_: The message length in nits. It is NaN if `y` is constant.
        tree_: The result of `tree`, which prints as rules. It is None if `y` is constant.
        n_features_in_: The number of columns.
        feature_names_in_: Their names, if `X` was a frame whose names are strings.
    """

    def fit(self, X: object, y: object) -> Self:
        """Grow and prune the tree. `X` has the shape `(n_samples, n_features)`."""
        values = check_array(self._target(y), dtype=np.float64, ensure_2d=False, input_name="y")
        rows = self._read(X, reset=True)
        check_consistent_length(rows, values)
        self._constant = float(values[0])
        if np.ptp(values):
            named = pd.Series(values, name=getattr(y, "name", None))
            return self._fit(rows, named, lambda column: real_readings(column.values))
        warnings.warn("`y` is constant, so it is predicted as that, and `length_` is NaN.", stacklevel=2)
        self.tree_ = None
        self.n_leaves_ = 1
        self.length_ = math.nan
        return self

    def predict(self, X: object) -> np.ndarray:
        """The mean of `y` for each row."""
        check_is_fitted(self, "tree_")
        rows = self._read(X, reset=False)
        return np.full(len(rows), self._constant) if self.tree_ is None else self.tree_.predict(rows)
