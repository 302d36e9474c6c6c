"""Subsets of real values under a linear regression, or with no columns under a level and a spread."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from scipy.special import gammaln

import mmljax.models as models
from mmljax.core.errors import DataError
from mmljax.core.length import LOG_TAU
from mmljax.core.prior.factors import Prior
from mmljax.core.prior.scales import Scales
from mmljax.core.spaces.layout import Theta
from mmljax.host.data.datasets import Datasets, one_dataset
from mmljax.searches.subsets.summed import Summed

# The shape of the variance's inverse-gamma prior. It is worth one observation.
SHAPE = 0.5
# Values that differ by less than this share of their range are one value.
TIED = 1e-12


def recorded_step(values: np.ndarray) -> float:
    """The least gap between the values, if ties show that they were rounded; and otherwise 0."""
    gaps = np.diff(np.sort(values))
    is_apart = gaps > TIED * gaps.sum()
    return float(gaps[is_apart].min()) if is_apart.any() and not is_apart.all() else 0.0


def normal_evidence(
    rows: np.ndarray, squares: np.ndarray, log_ratio: np.ndarray, noise: float, step: float = 0.0
) -> np.ndarray:
    """`I0` of a linear regression under a normal-inverse-gamma prior.

    Args:
        rows: Their number.
        squares: The least sum of the squared residuals and of the coefficients' penalty.
        log_ratio: That of the determinants of the coefficients' precision, posterior over prior.
        noise: The deviation that the prior expects.
        step: The width to which the values were rounded. The variance within a cell is added to each
            square, which by Jensen's inequality bounds the cost of the cells, so that ties earn no more
            than they are worth.
    """
    shape = SHAPE + rows / 2
    prior = SHAPE * noise**2
    posterior = prior + (np.maximum(squares, 0) + rows * step**2 / 12) / 2
    constant = gammaln(SHAPE) - SHAPE * np.log(prior)
    return (rows * LOG_TAU + log_ratio) / 2 + shape * np.log(posterior) - gammaln(shape) + constant


def normal_least(rows: np.ndarray, squares: np.ndarray, step: float = 0.0) -> np.ndarray:
    """Minus the log of the greatest likelihood, from the least sum of squares. See `normal_evidence`."""
    return rows * (LOG_TAU + 1 + np.log(np.maximum(squares, 0) / rows + step**2 / 12)) / 2


class Whitening(NamedTuple):
    """`(values - means) @ matrix` has uncorrelated columns of mean 0 and variance 1."""

    means: np.ndarray
    matrix: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Whitening":
        means = values[0] + (values - values[0]).mean(0)
        sizes = np.abs(values - means).max(0, initial=0)
        root = np.linalg.qr((values - means) / np.where(sizes > 0, sizes, 1), mode="r") / len(values) ** 0.5
        if len(root) < len(means) or (np.abs(np.diag(root)) < TIED).any():
            raise DataError("A column of `x` is constant, or is collinear with others. Leave it out.")
        return cls(means, np.linalg.inv(root * np.sign(np.diag(root))[:, None]) / sizes[:, None])

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return (values - self.means) @ self.matrix


class Linear(Summed):
    """`y` is normal about a linear function of the `columns`, under a normal-inverse-gamma prior.

    The prior is stated for the standardised `y` and the whitened columns, so it is free of their units. If a
    subset's deviation is `noise`, its level and each coefficient have the prior deviation of all of `y`.

    Args:
        y, columns, names: The values; and the columns of shape `(n, k)` and their names, if there are any.
        noise: The deviation that the prior expects, as a share of that of `y`.
        step: The width to which `y` was rounded, in its own units.
    """

    def __init__(
        self,
        y: np.ndarray,
        columns: np.ndarray | None = None,
        names: Sequence[Hashable] = (),
        *,
        noise: float = 1.0,
        step: float = 0.0,
    ) -> None:
        self.y = y
        self.columns = np.zeros((len(y), 0)) if columns is None else columns
        self.names = names
        self.noise = noise
        self.n, self.k = self.columns.shape
        self.parameters = self.k + 2
        if not np.ptp(y):
            raise DataError(
                f"Every value of `y` is {y[0]:g}, so it has no spread from which to take a prior."
            )
        standard = Whitening.of(y[:, None])
        self.centre = float(standard.means[0])
        self.spread = float(1 / standard.matrix[0, 0])
        self.step = step / self.spread
        self.whitening = Whitening.of(self.columns)
        self.statistics = self.statistics_of(y, self.columns)

    def _design(self, columns: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(columns)), self.whitening(columns)])

    def statistics_of(self, y: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
        """The products of each pair among 1, the whitened columns and the standardised `y`."""
        columns = np.zeros((len(y), 0)) if columns is None else columns
        table = np.column_stack([self._design(columns), (y - self.centre) / self.spread])
        first, second = np.triu_indices(self.k + 2)
        return table[:, first] * table[:, second]

    def sizes(self, totals: np.ndarray) -> np.ndarray:
        return totals[..., 0]

    def _eliminated(self, totals: np.ndarray, *, has_prior: bool = True) -> list[np.ndarray]:
        """The rows of the posterior's products after Gaussian elimination, each from its pivot on."""
        rows = np.split(np.moveaxis(totals, -1, 0).astype(float), np.arange(self.k + 2, 1, -1).cumsum())
        for place, row in enumerate(rows[:-1]):
            # The data's part of a pivot is never negative, whatever the rounding.
            row[0] = (
                np.maximum(row[0], 0) + self.noise**2 if has_prior else np.where(row[0] > 0, row[0], np.inf)
            )
            for ahead in range(1, len(row)):
                rows[place + ahead] -= row[ahead:] * (row[ahead] / row[0])
        return rows

    def evidence(self, totals: np.ndarray) -> np.ndarray:
        *pivots, squares = (row[0] for row in self._eliminated(totals))
        log_ratio = np.log(np.array(pivots) / self.noise**2).sum(0)
        rows = self.sizes(totals)
        return normal_evidence(rows, squares, log_ratio, self.noise, self.step) + rows * np.log(self.spread)

    def least(self, totals: np.ndarray) -> np.ndarray:
        rows = self.sizes(totals)
        squares = self._eliminated(totals, has_prior=False)[-1][0]
        return normal_least(rows, squares, self.step) + rows * np.log(self.spread)

    def mean(self, totals: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
        """The posterior mean of `y` for each of the `totals`, at the matching row of the `columns`."""
        solution = np.zeros((0, *totals.shape[:-1]))
        for row in self._eliminated(totals)[-2::-1]:
            solution = np.concatenate([[(row[-1] - (row[1:-1] * solution).sum(0)) / row[0]], solution])
        level = solution[0] if columns is None else (self._design(columns).T * solution).sum(0)
        return self.centre + self.spread * level

    def deviation(self, totals: np.ndarray) -> np.ndarray:
        """That of the noise, at the posterior mean of its precision."""
        squares = np.maximum(self._eliminated(totals)[-1][0], 0) + 2 * SHAPE * self.noise**2
        return self.spread * np.sqrt(squares / (self.sizes(totals) + 2 * SHAPE))

    def _priors(self) -> tuple[Prior, Prior, Prior]:
        """Those of the level, the coefficients and the deviation, in the data's units."""
        means, matrix = self.whitening
        root = np.linalg.inv(matrix)
        log_determinant = np.linalg.slogdet(root)[1]
        centre, noise, spread = np.array([self.centre, self.noise, self.spread])

        def level(value: Array, scales: Scales, theta: Theta) -> Array:
            shift = theta["coefficients"] @ means if "coefficients" in theta else 0
            return dist.Normal(centre, theta["sd"] / noise).log_prob(value + shift)

        def coefficients(value: Array, scales: Scales, theta: Theta) -> Array:
            return dist.Normal(0, theta["sd"] / noise).log_prob(root @ value).sum() + log_determinant

        def sd(value: Array) -> Array:
            ratio = value / (noise * spread)
            return dist.InverseGamma(SHAPE, SHAPE).log_prob(ratio**2) + jnp.log(2 * ratio**2 / value)

        return (
            Prior(level, "normal, about the mean of all the data", normalised=True),
            Prior(coefficients, "normal, once the columns are whitened", normalised=True),
            Prior(sd, "inverse-gamma in the variance, worth one observation", normalised=True),
        )

    def dataset(self) -> Datasets:
        level, coefficients, sd = self._priors()
        if not self.k:
            return one_dataset(models.normal(mean=level, sd=sd), self.y)
        x = pd.DataFrame(self.columns, columns=list(self.names) or None)
        return one_dataset(models.linear_regression(None, level, coefficients=coefficients, sd=sd), self.y, x)
