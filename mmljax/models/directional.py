"""Distributions of directions: angles on the circle, and unit vectors."""

import math
import operator

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from scipy.special import betaln

from mmljax.core.bessel import log_area, log_normaliser, mean_cosine
from mmljax.core.fisher import squares
from mmljax.core.fisher.families import Family
from mmljax.core.model import Model
from mmljax.core.prior.factors import Prior
from mmljax.core.prior.scales import Scales
from mmljax.core.spaces import Space, circle, positive, sphere, wrap
from mmljax.models.families import Terms
from mmljax.models.priors import Fixed, Parameter, PriorLike, assemble, shared

# Directions that are closer than this, in radians, may differ only by the rounding of a few turns or a norm.
SAME_DIRECTION = 1e-13
# A fit starts at this concentration if the directions cancel.
LEAST_START = 1e-3

IDENTICAL = (
    "they all point in one direction, or are a single value, so the concentration has no finite estimate. "
    "Give `kappa` a prior with a lighter tail, or fix it"
)


def _unit(direction: Array) -> Array:
    """The unit vector of an angle or a vector. `κ` would magnify any error in a vector's length."""
    if jnp.ndim(direction) == 0:
        return jnp.array([jnp.cos(direction), jnp.sin(direction)])
    return direction / jnp.linalg.norm(direction)


def _angle(vector: Array) -> Array:
    return wrap(jnp.arctan2(vector[1], vector[0]))


def _draw(key: Array, mu: Array, kappa: Array) -> Array:
    """A draw by rejection, which proposes a uniform direction that is moved conformally towards `mu`.

    The source is Wood (1994), "Simulation of the von Mises Fisher distribution".
    """
    rank = len(mu) - 1
    b = rank / (2 * kappa + jnp.hypot(2 * kappa, rank))

    def propose(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, first, second = jax.random.split(state[0], 3)
        uniform = _unit(jax.random.normal(first, mu.shape, mu.dtype))
        height = uniform @ mu
        stretch = 1 + height + b * (1 - height)
        # This is `1 - μ·y`, without the subtraction.
        drop = 2 * b * (1 - height) / stretch
        log_ratio = kappa * (2 * b / (1 + b) - drop) + rank * jnp.log((1 + b) / stretch)
        y = (1 - drop) * mu + 2 * jnp.sqrt(b) / stretch * (uniform - height * mu)
        return key, y, log_ratio < jnp.log(jax.random.uniform(second))

    return jax.lax.while_loop(lambda state: state[2], propose, (key, mu, jnp.asarray(True)))[1]


class _Directional(Family):
    """The density is proportional to `exp(κ μ·y)`. Its `mean` is the mean direction."""

    pytree_data_fields = ("mu", "kappa")

    def __init__(self, mu: Array, kappa: Array) -> None:
        self.mu = jnp.asarray(mu, float)
        self.kappa = jnp.asarray(kappa, float)
        super().__init__(event_shape=self.mu.shape)

    @property
    def d(self) -> int:
        return self.event_shape[0] if self.event_shape else 2

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        return constraints.sphere if self.event_shape else constraints.circular

    @property
    def mean(self) -> Array:
        return jnp.where(self.kappa > 0, self.mu, jnp.nan)

    def _drop(self, y: Array) -> Array:
        """`1 - μ·y`, from the chord, which does not cancel."""
        if self.event_shape:
            return jnp.sum((_unit(y) - _unit(self.mu)) ** 2) / 2
        # Wrapping first keeps the digits of `mu` when `y` is many turns away.
        return 2 * jnp.sin((wrap(y) - self.mu) / 2) ** 2

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        return -self.kappa * self._drop(value) - log_normaliser(self.d, self.kappa)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        assert not sample_shape, "A model draws one observation at a time."
        y = _draw(key, _unit(self.mu), self.kappa)
        return y if self.event_shape else _angle(y)

    def fisher_terms(self) -> Terms:
        return squares.von_mises_fisher(self.d, self.mu, self.kappa)

    def divergence(self, other: Distribution) -> Array | None:
        if not isinstance(other, _Directional) or other.event_shape != self.event_shape:
            return None
        normaliser, slope = jax.value_and_grad(log_normaliser, 1)(self.d, self.kappa)
        turn = other.kappa * mean_cosine(self.d, self.kappa) * self._drop(other.mu)
        return log_normaliser(self.d, other.kappa) - normaliser - slope * (other.kappa - self.kappa) + turn


def _direction_prior(space: Space, d: int) -> Prior:
    def sample(key: Array) -> Array:
        vector = _unit(jax.random.normal(key, (d,)))
        return vector if space.shape else _angle(vector)

    where = "sphere" if space.shape else "circle"
    return Prior(lambda mu: -log_area(d), f"uniform on the {where}", sample, normalised=True)


def _concentration_prior(d: int) -> Prior:
    """The distribution of the length of `κμ`, if that has the Cauchy distribution in R^d."""
    log_mass = float(betaln(d / 2, 0.5)) - math.log(2)

    def sample(key: Array) -> Array:
        normal = jax.random.normal(key, (d + 1,))
        return jnp.linalg.norm(normal[1:]) / jnp.abs(normal[0])

    def log_density(kappa: Array) -> Array:
        return (d - 1) * jnp.log(kappa) - (d + 1) / 2 * jnp.log1p(kappa**2) - log_mass

    description = f"proportional to kappa{f'^{d - 1}' * (d > 2)} / (1 + kappa^2)^{(d + 1) / 2:g}"
    return Prior(log_density, description, sample, normalised=True)


def _resultant(y: Array, weights: Array) -> Scales:
    """The `mean` of the unit vectors, and their `spread` about it, which is `√(1 - |mean|²)`."""
    units = jax.vmap(_unit)(y)
    share = weights / weights.sum()
    # Measured from one of them, identical directions have no spread however the sum rounds.
    offsets = units - units[0]
    shift = share @ offsets
    return {"mean": units[0] + shift, "spread": jnp.sqrt(share @ ((offsets - shift) ** 2).sum(1))}


def _is_dispersed(scales: Scales, fixed: Fixed = None) -> ArrayLike:
    away = jnp.linalg.norm(scales["mean"] - _unit(fixed["mu"])) if fixed and "mu" in fixed else 0
    return scales["spread"] + away > SAME_DIRECTION


def _directional(space: Space, d: int, name: str, mu: PriorLike, kappa: PriorLike) -> Model:
    def start(scales: Scales) -> list[Array]:
        # This approximation to maximum likelihood is from Banerjee et al. (2005), "Clustering on the unit
        # hypersphere using von Mises-Fisher distributions".
        length = jnp.linalg.norm(scales["mean"])
        direction = scales["mean"] / length if space.shape else _angle(scales["mean"])
        concentration = jnp.maximum(length * (d - length**2) / scales["spread"] ** 2, LEAST_START)
        return [direction, jnp.where(scales["spread"] > SAME_DIRECTION, concentration, 1)]

    parameters = {
        "mu": Parameter(space, _direction_prior(space, d), mu),
        "kappa": Parameter(positive(), _concentration_prior(d), kappa, {IDENTICAL: _is_dispersed}),
    }
    return assemble(name, _Directional, parameters, _resultant, start)


@shared
def von_mises(*, mu: PriorLike = None, kappa: PriorLike = None) -> Model:
    """Angles in radians, with the density `exp(κ cos(y - μ)) / (2π I₀(κ))`.

    Args:
        mu, kappa: Priors, in place of the uniform one and of `κ / (1 + κ²)^(3/2)`.

    Examples:
        >>> import mmljax as mml
        >>> mml.sample(mml.models.von_mises(), {"mu": 0.5, "kappa": 1e6}, n=3).round(1)
        array([0.5, 0.5, 0.5])
    """
    return _directional(circle(), 2, "von Mises", mu, kappa)


@shared
def von_mises_fisher(d: int, *, mu: PriorLike = None, kappa: PriorLike = None) -> Model:
    """Unit vectors in R^d, one in each row, with a density proportional to `exp(κ μ·y)`.

    Args:
        d: The length of a vector, at least 2.
        mu, kappa: Priors, in place of the uniform one and of `κ^(d-1) / (1 + κ²)^((d+1)/2)`.
    """
    model = _directional(sphere(d), operator.index(d), "von Mises-Fisher", mu, kappa)
    model.column_axes = {"mu": (-1,)}
    return model
