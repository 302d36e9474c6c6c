"""The margin of a value that depends on latent variables, which the value itself helped to estimate."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from mmljax.core.margins.base import Margin, Margins, Tails
from mmljax.core.spaces.layout import Theta
from mmljax.core.typing import PyTree


def left_out(point: Array, covariance: Array, log_density: Callable[[Array], Array]) -> PyTree:
    """The normal posterior of the variables without one term, from its mode and covariance with that term."""
    slope = jax.grad(log_density)(point)
    kept = jnp.eye(len(point)) + covariance @ jax.hessian(log_density)(point)
    without = jnp.linalg.solve(kept, covariance)
    # Where the rest is not concave, the term is an outlier that moved nothing.
    without = jnp.where((jnp.diagonal(without) >= 0).all(), without, covariance)
    return {"point": point, "shift": -without @ slope, "covariance": without}


class Averaged(Margin):
    """`at(point)` averaged over a normal, with its normal score taken as linear about the given point.

    That is exact for a normal value whose mean is linear in the variables.
    """

    def __init__(self, at: Callable[[Array], Margin], latent: PyTree) -> None:
        self._at = at
        self._latent = latent
        self._nearest = at(latent["point"])
        self.space = self._nearest.space
        self.is_closed = self._nearest.is_closed

    def tails(self, y: Array) -> Tails:
        latent = self._latent
        score, slope = jax.value_and_grad(lambda point: self._at(point).tails(y).score)(latent["point"])
        slope = jnp.where(jnp.isfinite(score), slope, 0)
        return Tails.of_score(
            (score + slope @ latent["shift"]) / jnp.sqrt(1 + slope @ latent["covariance"] @ slope)
        )

    def log_density(self, y: Array) -> Array:
        raise NotImplementedError("It serves only for residuals.")

    def quantile(self, score: Array) -> Array:
        raise NotImplementedError("It serves only for residuals.")

    @property
    def hints(self) -> Array:
        return self._nearest.hints


def averaged(margins: Margins, restate: Callable[[Theta, PyTree, Array], tuple[Theta, PyTree]]) -> Margins:
    """Those of rows that have a "latent" normal. `restate(theta, row, point)` gives `margins` their own."""

    def at(theta: Theta, row: PyTree, index: Array) -> Margin:
        return Averaged(lambda point: margins.at(*restate(theta, row, point), index), row["latent"])

    return margins._replace(at=at)
