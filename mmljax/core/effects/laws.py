"""The distribution of one effect, restated for a vector `z` of standard coordinates.

A *normal* law is a function of a standard normal `z`. It stays regular as its scale goes to zero. Any other
law is mapped to the real line, and `z` is measured from its mode there, in units of its curvature.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import log_ndtr
from numpyro.distributions import Distribution, constraints, transforms

from mmljax.core.densities import accurate, innermost
from mmljax.core.distributions import elementwise, log_prob
from mmljax.core.effects.blocks import times, whitener
from mmljax.core.effects.groups import separate_rows
from mmljax.core.effects.modes import Integrand, find_mode
from mmljax.core.errors import ModelError
from mmljax.core.spaces.layout import Theta
from mmljax.core.typing import PyTree, UserFunction
from mmljax.core.user_code import call

# The slope of the Fisher information holds the mode's second derivative. Two of Newton's steps give that.
NEWTON_STEPS = 2


class Effect(NamedTuple):
    """A random effect, as `effect` returns it."""

    by: str
    distribution: UserFunction


def effect(by: str, distribution: UserFunction) -> Effect:
    """A random effect: one unknown value for each group of rows, which the likelihood integrates out.

    Args:
        by: The name of the column of `x` whose labels give the groups.
        distribution: `(theta)` to the NumPyro distribution of one group's effect, a scalar or a vector.

    Examples:
        >>> import mmljax as mml, numpyro.distributions as dist
        >>> model = mml.Model.from_distributions(
        ...     {"mean": dist.Normal(0, 10), "tau": dist.HalfNormal(5), "sd": dist.HalfNormal(5)},
        ...     lambda theta: dist.Normal(theta["mean"] + theta["u"], theta["sd"]),
        ...     effects={"u": mml.effect("site", lambda theta: dist.Normal(0, theta["tau"]))},
        ... )
        >>> list(model.params)
        ['mean', 'tau', 'sd']
    """
    if not isinstance(by, str):
        raise ModelError(f"`by` must be the name of one column of `x`, not {by!r}.")
    if not callable(distribution) or isinstance(distribution, Distribution):
        raise ModelError(
            "An effect's `distribution` must be a function from `theta` to a NumPyro distribution, as in "
            "lambda theta: dist.Normal(0, theta['tau'])."
        )
    return Effect(by, distribution)


def _from_normal(distribution: Distribution) -> Callable[[Array], Array] | None:
    """The map to it from a standard normal array of its shape, if one is known."""
    d = innermost(distribution)
    if type(d) is dist.Normal:
        return lambda z: d.loc + d.scale * z
    if type(d) in {dist.MultivariateNormal, dist.LowRankMultivariateNormal}:
        return lambda z: d.loc + times(d.scale_tril, z[..., None])[..., 0]
    if type(d) is dist.Laplace:
        # Its density has a kink, on which quadrature converges slowly. This map has a continuous slope.
        def laplace(z: Array) -> Array:
            side = jnp.where(z > 0, 1, -1)
            return d.loc - d.scale * side * (log_ndtr(-side * z) + math.log(2))

        return laplace
    is_image = type(d) in {dist.LogNormal, dist.TransformedDistribution} and d.base_dist.shape() == d.shape()
    base = _from_normal(d.base_dist) if is_image else None
    return base and (lambda z: transforms.ComposeTransform(d.transforms)(base(z)))


def _from_line(distribution: Distribution) -> transforms.Transform:
    """A map to its support. That of a location-scale family starts from the family's standard member."""
    d = innermost(distribution)
    if type(d) is dist.MultivariateStudentT and distribution.shape() == d.event_shape:
        return transforms.LowerCholeskyAffine(d.loc, d.scale_tril)
    if elementwise(d.support) is constraints.real and hasattr(d, "loc") and hasattr(d, "scale"):
        return transforms.AffineTransform(d.loc, d.scale)
    return transforms.biject_to(distribution.support)


def _distribution(name: str, function: UserFunction, theta: Theta) -> Distribution:
    distribution = call(f"effects[{name!r}]", function, theta)
    if not isinstance(distribution, Distribution):
        kind = type(distribution).__name__
        raise ModelError(f"The distribution of the effect {name!r} must be one of NumPyro's, not {kind}.")
    return distribution


class Law(NamedTuple):
    """An effect, with the shapes of its value and of its point on the real line.

    The methods take a `frame`: None for a normal law, and else the origin and the axes of `z` on the line.
    """

    name: str
    by: str
    function: UserFunction
    shape: tuple[int, ...]
    line_shape: tuple[int, ...]
    is_normal: bool

    @classmethod
    def of(cls, name: str, effect: Effect, theta: Theta) -> "Law":
        """Call it on tracers."""
        distribution = _distribution(name, effect.distribution, theta)
        shape = tuple(distribution.shape())
        if _from_normal(distribution):
            return cls(name, *effect, shape, shape, True)
        try:
            line_shape = tuple(_from_line(distribution).inverse_shape(shape))
        except NotImplementedError:
            raise ModelError(
                f"The effect {name!r} has the support {distribution.support}, but it must be continuous, "
                "with a support that NumPyro can map to the real line."
            ) from None
        return cls(name, *effect, shape, line_shape, False)

    @property
    def size(self) -> int:
        return math.prod(self.line_shape)

    def distribution(self, theta: Theta) -> Distribution:
        return _distribution(self.name, self.function, theta)

    def _on_line(self, theta: Theta, point: Array) -> tuple[Array, Array]:
        """The value at a point of the line, and the log-density of that point."""
        distribution = self.distribution(theta)
        transform = _from_line(distribution)
        point = point.reshape(self.line_shape)
        value = transform(point)
        log_jacobian = jnp.sum(transform.log_abs_det_jacobian(point, value))
        return value, log_prob(accurate(distribution), value) + log_jacobian

    def at(self, theta: Theta, frame: PyTree, z: Array) -> tuple[Array, Array]:
        """The value at `z`, and the log-density of `z` without the normal's constant."""
        if self.is_normal:
            from_normal = _from_normal(self.distribution(theta))
            assert from_normal is not None
            return from_normal(z.reshape(self.shape)), -(z * z).sum() / 2
        origin, axes, log_volume = frame
        value, log_density = self._on_line(theta, origin + times(axes, z[:, None])[:, 0])
        return value, log_density + log_volume + self.size * math.log(2 * math.pi) / 2

    def typical(self, theta: Theta) -> Array:
        """Some value in the body of the distribution."""
        zeros = jnp.zeros(self.size)
        return self.at(theta, None, zeros)[0] if self.is_normal else self._on_line(theta, zeros)[0]

    def frame(self, theta: Theta, *, moving: bool = False) -> PyTree:
        """An integral is the same in any frame, so only one that is `moving` has derivatives."""
        if self.is_normal:
            return None

        def log_density(theta: Theta, point: Array, _: None = None) -> Array:
            return self._on_line(theta, point)[1]

        def axes_at(point: Array) -> Array:
            curvature = -jax.hessian(log_density, 1)(theta, point)
            is_definite = jnp.isfinite(whitener(jax.lax.stop_gradient(curvature))).all()
            return whitener(jnp.where(is_definite, curvature, np.eye(self.size, dtype=bool))).T

        mode = find_mode(Integrand(log_density, theta, None, separate_rows(1, 1, self.size)).frozen, 0)
        origin, axes = jax.lax.stop_gradient((mode.z.inner[0], mode.factor.inner[0].T))
        if moving:
            for _ in range(NEWTON_STEPS):
                axes = axes_at(origin)
                step = axes @ (jax.grad(log_density, 1)(theta, origin) @ axes)
                origin += jnp.where(mode.is_found, step, 0)
            axes = axes_at(origin)
        return origin, axes, jnp.log(jnp.diagonal(axes)).sum()
