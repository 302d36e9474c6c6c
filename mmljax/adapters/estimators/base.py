"""What the estimators share: scikit-learn's conventions for seeds, column names and pickling."""

from numbers import Integral
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state

from mmljax.core.model import Model
from mmljax.host.presentation import Presented
from mmljax.models.whitening import EPSILON
from mmljax.searches.terms.products import ROUNDINGS


def seed_of(random_state: Any) -> int:
    """An integer is the seed itself, so that an estimator repeats the function that it wraps."""
    random = check_random_state(random_state)
    return int(random_state if isinstance(random_state, Integral) else random.randint(2**31 - 1))


def varies(values: np.ndarray) -> Any:
    """Whether each column differs from a constant by more than rounding error."""
    return np.ptp(values, axis=0) > ROUNDINGS * EPSILON * np.abs(values).max(0)


class Estimator(BaseEstimator):
    """An estimator that plain `pickle` can store, although models and results hold closures."""

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        held = {name: state.pop(name) for name in list(state) if isinstance(state[name], Model | Presented)}
        return state | {"_cloudpickled": cloudpickle.dumps(held)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        held = cloudpickle.loads(state.pop("_cloudpickled"))
        super().__setstate__(state | held)

    def _named(self, table: np.ndarray, columns: Any = slice(None)) -> Any:
        """Some columns of a validated `X`, under the names that they came with."""
        if not hasattr(self, "feature_names_in_"):
            return table[:, columns]
        return pd.DataFrame(table[:, columns], columns=self.feature_names_in_[columns])
