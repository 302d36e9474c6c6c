"""The model of one row given its effects, with those in their standard coordinates `z`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from mmljax.core.densities import innermost
from mmljax.core.effects.laws import Law
from mmljax.core.jaxpr.degrees import degrees
from mmljax.core.likelihood.base import Likelihood
from mmljax.core.spaces import Box
from mmljax.core.spaces.layout import Theta
from mmljax.core.typing import Covariates, PyTree


@dataclass(frozen=True)
class Conditional:
    """`row` has the effects among its parameters. `theta` holds the shared ones, with any that are fixed.

    Attributes:
        laws: In the order of `z`, in which those of one grouping stand together.
    """

    row: Likelihood
    laws: Sequence[Law]

    @property
    def size(self) -> int:
        return sum(law.size for law in self.laws)

    @property
    def is_normal(self) -> bool:
        return all(law.is_normal for law in self.laws)

    @property
    def places(self) -> list[slice]:
        """Each law's slice of `z`."""
        return [slice(*ends) for ends in pairwise(accumulate((law.size for law in self.laws), initial=0))]

    @property
    def groupings(self) -> list[int]:
        """The place of each law's grouping."""
        names = list(dict.fromkeys(law.by for law in self.laws))
        return [names.index(law.by) for law in self.laws]

    def frames(self, theta: Theta, *, moving: bool = False) -> list[PyTree]:
        return [law.frame(theta, moving=moving) for law in self.laws]

    def effects(self, theta: Theta, frames: Sequence[PyTree], z: Array) -> tuple[Theta, list[Array]]:
        """The effects' values by name, and the log-density of each law's part of `z`."""
        pairs = {
            law.name: law.at(theta, frame, z[at])
            for law, frame, at in zip(self.laws, frames, self.places, strict=True)
        }
        return {name: value for name, (value, _) in pairs.items()}, [log for _, log in pairs.values()]

    def term(self, arguments: PyTree, z: Array, row: PyTree) -> Array:
        """One row's term of an `Integrand`. An effect that is `given`, by a flag and a value, is held."""
        theta, frames = arguments
        y, x, weight, shares, given = row
        effects, log_densities = self.effects(theta, frames, z)
        prior = sum(shares[at] * log for at, log in zip(self.groupings, log_densities, strict=True))
        return weight * self.row.log_prob(theta | held(effects, given), y, x) + prior

    def _normal(self, theta: Theta, x: Covariates) -> tuple[Array, Array] | None:
        """The mean and the covariance, if the row's family is a normal or a fixed image of one."""
        whole = self.row.distribution(theta, x)
        d = innermost(whole)
        if type(d) in {dist.Normal, dist.LogNormal}:
            mean, scale = (jnp.broadcast_to(part, whole.shape()).ravel() for part in (d.loc, d.scale))
            return mean.astype(float), jnp.diag(scale.astype(float) ** 2)
        if type(d) is dist.MultivariateNormal and len(whole.shape()) == 1:
            return jnp.broadcast_to(d.loc, whole.shape()).astype(float), d.scale_tril @ d.scale_tril.T
        return None

    def moments(self, theta: Theta, z: Array, x: Covariates) -> tuple[Array, Array, Array]:
        """The mean, the covariance and the total probability of a row that `is_linear`."""
        theta = theta | self.effects(theta, self.frames(theta), z)[0]
        if self.row.has_distribution:
            moments = self._normal(theta, x)
            assert moments is not None
            return *moments, jnp.ones(())
        space = self.row.support_at(x)
        assert space is not None

        def log_density(y: Array) -> Array:
            return self.row.log_prob(theta, y.reshape(space.shape), x)

        zeros = jnp.zeros(space.size)
        precision = -jax.hessian(log_density)(zeros)
        covariance = 1 / precision if space.size == 1 else jnp.linalg.inv(precision)
        mean = covariance @ jax.grad(log_density)(zeros)
        half_log_det = jnp.log(jnp.diagonal(jnp.linalg.cholesky(2 * jnp.pi * covariance))).sum()
        return mean, covariance, jax.lax.stop_gradient(jnp.exp(log_density(mean) + half_log_det))

    def is_linear(self, theta: Theta, x: Covariates) -> bool:
        """Whether its operations show a linear mixed model: normal rows, whose means are linear in `z`."""
        if not self.is_normal:
            return False
        frames = self.frames(theta)
        zeros = jnp.zeros(self.size)

        def whole(z: Array) -> Theta:
            return theta | self.effects(theta, frames, z)[0]

        if self.row.has_distribution:
            found = degrees(lambda z: self._normal(whole(z), x), zeros)
            return bool(found) and found[0] <= 1 and found[1] == 0
        space = self.row.support_at(x)
        if type(space) is not Box or space.has_low.any() or space.has_high.any():
            return False
        pair = (zeros, jnp.zeros(space.shape))
        return degrees(lambda pair: self.row.log_prob(whole(pair[0]), pair[1], x), pair) == [2]


def held(effects: Theta, given: Mapping[str, tuple[Array | None, Array]]) -> Theta:
    """The effects, with the value that is given for each one whose flag is set or is None."""
    return effects | {
        name: value if flag is None else jnp.where(flag, value, effects[name])
        for name, (flag, value) in given.items()
    }
