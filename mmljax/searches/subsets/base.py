"""What a search asks of the model of its segments or its leaves."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.special import gammaln

from mmljax.host.results import Fit

# A row for each subset, and a column for each row of the data. An entry is a frequency, most often 0 or 1.
Weights: TypeAlias = sparse.csr_array

# A two-part message is this much longer than the marginal likelihood for each parameter that it states.
TWO_PART = math.log(math.pi * math.e / 6) / 2


def log_choose(n: ArrayLike, k: ArrayLike) -> np.ndarray:
    """The cost of naming `k` things among `n`, once their number is known."""
    return gammaln(np.add(n, 1)) - gammaln(np.add(k, 1)) - gammaln(np.subtract(n, k) + 1)


def of_rows(subsets: Sequence[np.ndarray], n: int) -> Weights:
    """The weights of subsets of `n` rows, from the positions of each one's rows."""
    ends = np.cumsum([0, *map(len, subsets)])
    return sparse.csr_array((np.ones(ends[-1]), np.concatenate(subsets), ends), (len(subsets), n))


def of_spans(starts: np.ndarray, stops: np.ndarray, n: int) -> Weights:
    """The weights of runs of consecutive rows, each from its start up to its stop."""
    sizes = stops - starts
    ends = np.append(0, np.cumsum(sizes))
    rows = np.arange(ends[-1]) + np.repeat(starts - ends[:-1], sizes)
    return sparse.csr_array((np.ones(len(rows)), rows, ends), (len(sizes), n))


class Subsets(ABC):
    """One dataset and one model. Every subset has the same prior, which takes any scale from the whole.

    Attributes:
        n: The number of rows.
    """

    n: int

    @abstractmethod
    def lengths(self, weights: Weights) -> np.ndarray:
        """The length of each subset's message. It is 0 for no rows, and infinite where there is no fit."""

    @abstractmethod
    def components(self, weights: Weights) -> list[Fit]:
        """The fit of each subset. None may be empty."""
