"""Subsets under a model with sufficient statistics and a conjugate prior, whose lengths have closed forms."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from scipy.special import betaln, gammaln, xlogy

import mmljax.models as models
from mmljax.core.prior.factors import Prior
from mmljax.core.settings import cached_property, in_float64
from mmljax.host.data.datasets import Datasets, one_dataset
from mmljax.host.results import Fit
from mmljax.searches.subsets.base import TWO_PART, Subsets, Weights
from mmljax.searches.subsets.fitted import FittedSubsets


class Summed(Subsets):
    """A length is `I0`, which is minus the log of the marginal likelihood, and `TWO_PART` for each parameter.

    The statistics are on the last axis of `totals`, so a search may add and subtract them as it likes.

    Attributes:
        statistics: Those of each row, whose sums over a subset are its `totals`.
        parameters: How many the model has.
    """

    statistics: np.ndarray
    parameters: int

    @abstractmethod
    def sizes(self, totals: np.ndarray) -> np.ndarray:
        """The number of rows."""

    @abstractmethod
    def evidence(self, totals: np.ndarray) -> np.ndarray:
        """`I0`."""

    def least(self, totals: np.ndarray) -> np.ndarray:
        """The least that these rows can add to any others' `I0`: minus their greatest log-likelihood."""
        return np.full(totals.shape[:-1], -np.inf)

    @abstractmethod
    def dataset(self) -> Datasets:
        """The rows, read for the ordinary model that has the same likelihood and prior."""

    def of_totals(self, totals: np.ndarray) -> np.ndarray:
        """The lengths. A few rows do not need every parameter to be stated."""
        return self.evidence(totals) + TWO_PART * np.minimum(self.parameters, self.sizes(totals))

    def log_predictive(self, totals: np.ndarray, statistics: np.ndarray) -> np.ndarray:
        """The posterior predictive log-density of rows with these `statistics`."""
        return self.evidence(totals) - self.evidence(totals + statistics)

    def lengths(self, weights: Weights) -> np.ndarray:
        return self.of_totals(weights @ self.statistics)

    @cached_property
    def _fitted(self) -> FittedSubsets:
        with in_float64():
            return FittedSubsets(self.dataset())

    def components(self, weights: Weights) -> list[Fit]:
        return self._fitted.components(weights)


def dirichlet_evidence(counts: np.ndarray, alpha: float = 1.0) -> np.ndarray:
    """`I0` of a sequence of labels, from their `counts` on the last axis, under a Dirichlet prior."""
    k = counts.shape[-1]
    each = (gammaln(counts + alpha) - gammaln(alpha)).sum(-1)
    return gammaln(counts.sum(-1) + k * alpha) - gammaln(k * alpha) - each


def entropy_of(counts: np.ndarray) -> np.ndarray:
    """Minus the greatest log-likelihood of a sequence of labels, from their `counts` on the last axis."""
    rows = counts.sum(-1)
    return xlogy(rows, rows) - xlogy(counts, counts).sum(-1)


class Labels(Summed):
    """`codes` are places among the `labels`. Their probabilities have a Dirichlet prior."""

    def __init__(self, codes: np.ndarray, labels: Sequence[Hashable], alpha: float = 1.0) -> None:
        self.codes = codes
        self.labels = labels
        self.alpha = alpha
        self.n = len(codes)
        self.parameters = len(labels) - 1
        self.statistics = self.statistics_of(codes)

    def statistics_of(self, codes: np.ndarray) -> np.ndarray:
        return 1.0 * (codes[:, None] == np.arange(len(self.labels)))

    def sizes(self, totals: np.ndarray) -> np.ndarray:
        return totals.sum(-1)

    def evidence(self, totals: np.ndarray) -> np.ndarray:
        return dirichlet_evidence(totals, self.alpha)

    def least(self, totals: np.ndarray) -> np.ndarray:
        return entropy_of(totals)

    def probabilities(self, totals: np.ndarray) -> np.ndarray:
        """The posterior predictive ones."""
        return (totals + self.alpha) / (totals + self.alpha).sum(-1, keepdims=True)

    def dataset(self) -> Datasets:
        y = pd.Categorical.from_codes(self.codes, pd.Index([*self.labels], tupleize_cols=False))
        return one_dataset(models.categorical(len(self.labels), self.alpha), y)


class Counts(Summed):
    """Poisson counts. As in `models.poisson`, the rate's prior is exponential, with twice the data's mean."""

    parameters = 1

    def __init__(self, y: np.ndarray) -> None:
        self.y = y
        self.n = len(y)
        self.prior_rate = self.n / (2 * y.sum() + 1)
        self.statistics = self.statistics_of(y)

    def statistics_of(self, y: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(y)), y, gammaln(y + 1)])

    def sizes(self, totals: np.ndarray) -> np.ndarray:
        return totals[..., 0]

    def evidence(self, totals: np.ndarray) -> np.ndarray:
        rows, total, orders = np.moveaxis(totals, -1, 0)
        exposure = rows + self.prior_rate
        return orders - gammaln(total + 1) + (total + 1) * np.log(exposure) - np.log(self.prior_rate)

    def least(self, totals: np.ndarray) -> np.ndarray:
        rows, total, orders = np.moveaxis(totals, -1, 0)
        return orders + total - xlogy(total, total / rows)

    def mean(self, totals: np.ndarray) -> np.ndarray:
        """The posterior mean of the rate."""
        return (totals[..., 1] + 1) / (totals[..., 0] + self.prior_rate)

    def dataset(self) -> Datasets:
        return one_dataset(models.poisson(rate=dist.Exponential(self.prior_rate)), self.y)


class Overdispersed(Counts):
    """Negative binomial counts of one known `size`, whose variance is `mean + mean² / size`.

    `mean / size` has the conjugate beta prime prior. It is centred on the data's mean, and is about as wide
    as an exponential prior, which it becomes as the size grows.
    """

    least = Summed.least

    def __init__(self, y: np.ndarray, size: float) -> None:
        self.size = size
        super().__init__(y)
        ratio = (y.sum() + 1) / len(y) / size
        self.shapes = (1 + ratio, 1 + 1 / ratio)

    def statistics_of(self, y: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(y)), y, np.log(y + self.size) + betaln(y + 1, self.size)])

    def _posterior(self, totals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.shapes[0] + totals[..., 1], self.shapes[1] + self.size * totals[..., 0]

    def evidence(self, totals: np.ndarray) -> np.ndarray:
        return totals[..., 2] + betaln(*self.shapes) - betaln(*self._posterior(totals))

    def mean(self, totals: np.ndarray) -> np.ndarray:
        """The mean at the posterior's mode in its logarithm. The prior's tail would inflate any average."""
        first, second = self._posterior(totals)
        return self.size * first / second

    def dataset(self) -> Datasets:
        first, second, size, constant = np.array([*self.shapes, self.size, betaln(*self.shapes)])

        def mean(value: Array) -> Array:
            ratio = value / size
            return first * jnp.log(ratio) - (first + second) * jnp.log1p(ratio) - jnp.log(value) - constant

        prior = Prior(mean, "beta prime, about the mean of all the data", normalised=True)
        return one_dataset(models.negative_binomial(mean=prior).fix(size=size), self.y)
