"""The likelihood of a sequence, as the product of each value's probability given those before it."""

from abc import abstractmethod
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.dataset import Data
from mmljax.core.errors import ModelError
from mmljax.core.likelihood.kinds import Joint
from mmljax.core.spaces.layout import Theta
from mmljax.core.typing import Covariates, PyTree

# A step of a state of up to this many numbers costs less than a turn of the loop, so a turn takes several.
SMALL_STATE = 3
UNROLLED = 4


def states_before(advance: Callable[[PyTree, PyTree], PyTree], first: PyTree, rows: PyTree) -> PyTree:
    """The state before each row. A derivative repeats each step, which is faster than storing its parts."""
    is_small = sum(leaf.size for leaf in jax.tree.leaves(first)) <= SMALL_STATE
    step = jax.checkpoint(lambda state, row: (advance(state, row), state), prevent_cse=False)
    return jax.lax.scan(step, first, rows, unroll=UNROLLED if is_small else 1)[1]


def require_past(data: Data) -> None:
    if data.y is None:
        raise ModelError("A sequence's Fisher information is summed along its observed values. Pass `y`.")


class Sequential(Joint):
    """No value depends on a later one, so rows of weight zero may follow the last, and change nothing."""

    has_sampler = True
    loops_over_rows = True

    @property
    def takes_padding(self) -> bool:
        return True

    @abstractmethod
    def total(self, theta: Theta, data: Data, *, row_elements: int = 1) -> Array:
        """The log-likelihood of the rows that count."""

    @abstractmethod
    def fitted_means(self, theta: Theta, data: Data, key: Array) -> Array:
        """The mean of each value, given those before it."""

    def log_prob(self, theta: Theta, y: Array, x: Covariates) -> Array:
        return self.total(theta, Data(y, x, jnp.ones(len(y))))

    def log_probs(self, theta: Theta, data: Data) -> Array:
        return self.total(theta, data)

    def has_cells(self, data: Data) -> np.ndarray:
        return np.full(data.y.shape[1:], False)

    def reads_observed(self, x: Covariates) -> bool:
        return True

    def means_given(self, theta: Theta, data: Data, x: Covariates, key: Array) -> Array:
        raise ModelError(
            "A sequence's values depend on those before them. Call predict() with no `x` for the mean of "
            "each fitted value given its past, or forecast(steps, x) for the values that come next."
        )
