"""The space of the coefficients of a stationary autoregression, and of an invertible moving average."""

from dataclasses import dataclass, replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial.polynomial import polyfromroots
from scipy.special import betaln

from mmljax.core.prior.factors import Prior
from mmljax.core.series.autoregression import coefficients_of, partials_of
from mmljax.core.spaces import Box, Space, whole_size
from mmljax.core.typing import UserFunction


@dataclass(frozen=True, repr=False)
class Stationary(Space):
    """A point is the logits of the partial autocorrelations, each of which is free to lie in (-1, 1)."""

    shape: tuple[int, ...]

    def __repr__(self) -> str:
        return f"stationary({self.size})"

    @property
    def _powers(self) -> tuple[np.ndarray, np.ndarray]:
        """The Jacobian from partial autocorrelations is the product of these powers of 1 - r and 1 + r."""
        lags = np.arange(1, self.size + 1)
        return lags // 2, (lags - 1) // 2

    @property
    def log_volume(self) -> float:
        """The log of the region's volume."""
        minus, plus = self._powers
        return float(np.sum((minus + plus + 1) * np.log(2) + betaln(minus + 1, plus + 1)))

    def uniform(self) -> Prior:
        """The prior that is uniform on the region. It can be drawn from."""

        def sample(key: Array) -> Array:
            # At lag k, (1 + r) / 2 has a beta distribution which is that of the median of k uniform draws.
            draws = jnp.where(np.tri(self.size, dtype=bool), jax.random.uniform(key, self.shape * 2), 1)
            return coefficients_of(2 * jnp.sort(draws)[np.arange(self.size), self._powers[1]] - 1)

        return Prior(
            lambda _: -self.log_volume, "uniform on the stationarity region", sample, normalised=True
        )

    def contains(self, value: Array) -> Array:
        # On the edge there is no stationary distribution.
        return jnp.all(jnp.abs(partials_of(value)) < 1)

    def value(self, point: Array) -> Array:
        return coefficients_of(jnp.tanh(point / 2))

    def point(self, value: Array) -> Array:
        return 2 * jnp.arctanh(partials_of(value))

    def log_jacobian(self, point: Array, step: Array) -> Array:
        minus, plus = self._powers
        logits = point + step
        lags = minus + plus + 1
        return jnp.sum(lags * np.log(2) + (plus + 1) * logits - (lags + 1) * jax.nn.softplus(logits))

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(self.size), np.zeros(self.size)

    def resolution(self, point: Array) -> Array:
        return 1 + jnp.cosh(point)

    def envelope(self) -> Box:
        # The region's convex hull has a corner for each polynomial whose roots are all 1 or -1.
        roots = 2 * np.tri(self.size + 1, self.size, -1) - 1
        corners = np.array([-polyfromroots(row)[-2::-1] for row in roots])
        return Box(corners.min(0), corners.max(0), self.shape)


class Invertible(Stationary):
    """The coefficients of an invertible moving average, which are minus those of a stationary process."""

    folds_at_edge = True

    def __repr__(self) -> str:
        return f"invertible({self.size})"

    def uniform(self) -> Prior:
        prior = super().uniform()
        draw = cast(UserFunction, prior.sample)
        return replace(
            prior, description="uniform on the invertibility region", sample=lambda key: -draw(key)
        )

    def contains(self, value: Array) -> Array:
        return super().contains(-value)

    def value(self, point: Array) -> Array:
        return -super().value(point)

    def point(self, value: Array) -> Array:
        return super().point(-value)

    def envelope(self) -> Box:
        box = super().envelope()
        return Box(-box.high, -box.low, self.shape)


def stationary(order: int) -> Stationary:
    """The coefficients of a stationary autoregression, lag 1 first. Densities are on the coefficients.

    Its method `uniform()` gives the prior that is uniform on it.

    Examples:
        >>> import mmljax as mml, numpy as np
        >>> print(np.exp(mml.stationary(2).log_volume).round(6))  # a triangle
        4.0
    """
    return Stationary((whole_size(order, "order", 0),))
