"""What every space provides, and the spaces of real and of whole numbers between bounds.

A parameter is held as a *point*: a flat vector that the solver moves by unconstrained steps.
`value` turns a point into what the user's functions see.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# A function of some elements and of their lower and upper bounds.
_Map: TypeAlias = Callable[[Array, Array, Array], Array]


class Space:
    """A set of values, with the measure that densities on it refer to."""

    discrete: ClassVar[bool] = False
    for_parameters: ClassVar[bool] = True
    # Whether the values past its edge would repeat the models within it. `F` is then singular on the edge.
    folds_at_edge: ClassVar[bool] = False
    shape: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        """The number of free coordinates."""
        return int(np.prod(self.shape, dtype=object))

    @property
    def width(self) -> int:
        """The length of a point."""
        return self.size

    def contains(self, value: Array) -> Array:
        """Whether one value lies in the space or on its edge."""
        raise NotImplementedError

    def value(self, point: Array) -> Array:
        raise NotImplementedError

    def point(self, value: Array) -> Array:
        raise NotImplementedError

    def origin(self) -> np.ndarray:
        """The point to start from when nothing is known."""
        return np.zeros(self.width)

    def move(self, point: Array, step: Array) -> Array:
        return point + step

    def log_jacobian(self, point: Array, step: Array) -> Array:
        """The log of the measure per unit volume of `step`."""
        return jnp.zeros((), step.dtype)

    def confine(self, step: Array) -> tuple[Array, Array]:
        """Squeeze steps so that no two reach the same value. Also returns the log-Jacobian."""
        return step, jnp.zeros((), step.dtype)

    def embedding(self, value: Array) -> Array:
        """The change in the flattened value per unit of each of the user's coordinates."""
        return jnp.eye(self.size, dtype=value.dtype)

    def coordinates(self, value: Array, tangents: Array) -> Array:
        """The inverse of `embedding`, applied to columns that are tangent to the space."""
        return tangents

    def project(self, value: Array) -> Array:
        """Bring a value that was displaced along a tangent back to the space."""
        return value

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        """What each coordinate reaches at -inf and at +inf: 0 a finite edge, 1 infinity."""
        return np.ones(self.size), np.ones(self.size)

    def curved(self) -> np.ndarray:
        """Which coordinates are logs or logits."""
        return np.any(np.array(self.edges()) == 0, axis=0)

    def difference(self, point: Array, other: Array) -> Array:
        """The step that moves `point` to `other`."""
        return other - point

    def resolution(self, point: Array) -> Array:
        """The smallest step in each coordinate that changes the value, in units of rounding error."""
        return jnp.ones(self.size, point.dtype)

    def envelope(self) -> "Box":
        """The range of each element on its own, in which intervals are formed."""
        return Box(-np.inf, np.inf, self.shape)


def is_traced(bound: object) -> bool:
    return isinstance(bound, jax.core.Tracer)


@dataclass(frozen=True, eq=False, repr=False)
class Box(Space):
    """Arrays whose elements lie between bounds, which may be infinite. A traced bound counts as finite."""

    low: Any
    high: Any
    shape: tuple[int, ...] = ()

    def __repr__(self) -> str:
        shape = f"shape={self.shape}" if self.shape else ""
        if not (self.has_low.any() or self.has_high.any()):
            return f"real({shape})"
        if not self.has_high.any() and not is_traced(self.low) and np.all(self.low == 0):
            return f"positive({shape})"
        return f"interval({self.low}, {self.high}{shape and ', '}{shape})"

    @property
    def has_low(self) -> np.ndarray:
        return np.broadcast_to(is_traced(self.low) or np.isfinite(self.low), self.shape)

    @property
    def has_high(self) -> np.ndarray:
        return np.broadcast_to(is_traced(self.high) or np.isfinite(self.high), self.shape)

    def _by_kind(self, argument: Array, free: _Map, above: _Map, below: _Map, between: _Map) -> Array:
        """Apply to each element the function `(argument, low, high)` for its kind of bounds."""
        argument = jnp.asarray(argument)
        lower = self.has_low
        upper = self.has_high
        # Bounds that are known add no operation to a trace.
        xp = jnp if is_traced(self.low) or is_traced(self.high) else np
        low = xp.where(lower, self.low, 0).astype(argument.dtype)
        high = xp.where(upper, self.high, 0).astype(argument.dtype)
        kinds = [(~lower & ~upper, free), (lower & ~upper, above), (~lower & upper, below)]
        result = argument
        for mask, function in [*kinds, (lower & upper, between)]:
            if mask.all():
                return function(argument, low, high)
            if mask.any():
                # Masking the input too keeps another kind's overflow out of the gradient.
                result = jnp.where(mask, function(jnp.where(mask, argument, 0), low, high), result)
        return result

    def constrain(self, u: Array) -> Array:
        """The elementwise map from the real line."""

        def between(u: Array, low: Array, high: Array) -> Array:
            # Measured from the nearest of the ends and the middle, so that a wide box loses no digits.
            width = high - low
            near_end = jnp.where(u < 0, low + width * jax.nn.sigmoid(u), high - width * jax.nn.sigmoid(-u))
            return jnp.where(jnp.abs(u) < 1, (low + high) / 2 + width / 2 * jnp.tanh(u / 2), near_end)

        return self._by_kind(
            u, lambda u, a, b: u, lambda u, a, b: a + jnp.exp(u), lambda u, a, b: b - jnp.exp(-u), between
        )

    def unconstrain(self, value: Array) -> Array:
        def between(y: Array, low: Array, high: Array) -> Array:
            offset = (2 * y - (low + high)) / (high - low)
            return jnp.where(jnp.abs(offset) < 0.5, 2 * jnp.arctanh(offset), jnp.log((y - low) / (high - y)))

        return self._by_kind(
            value, lambda y, a, b: y, lambda y, a, b: jnp.log(y - a), lambda y, a, b: -jnp.log(b - y), between
        )

    def log_det_jacobian(self, u: Array) -> Array:
        """The log-derivative of `constrain`."""
        return self._by_kind(
            u,
            lambda u, a, b: jnp.zeros_like(u),
            lambda u, a, b: u,
            lambda u, a, b: -u,
            lambda u, a, b: jnp.log(b - a) - u - 2 * jax.nn.softplus(-u),
        )

    def contains(self, value: Array) -> Array:
        return jnp.all((value >= self.low) & (value <= self.high))

    def value(self, point: Array) -> Array:
        return self.constrain(point.reshape(self.shape))

    def point(self, value: Array) -> Array:
        return self.unconstrain(value).ravel()

    def log_jacobian(self, point: Array, step: Array) -> Array:
        return self.log_det_jacobian((point + step).reshape(self.shape)).sum()

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        return 1.0 * ~self.has_low.ravel(), 1.0 * ~self.has_high.ravel()

    def resolution(self, point: Array) -> Array:
        u = point.reshape(self.shape)
        if not self.curved().any():
            return jnp.abs(point)
        of_value = jnp.abs(self.constrain(u)) * jnp.exp(-self.log_det_jacobian(u))
        return jnp.maximum(jnp.abs(u), of_value).ravel()

    def envelope(self) -> "Box":
        return self


@dataclass(frozen=True, eq=False, repr=False)
class Counts(Space):
    """Whole numbers from `lower` to `upper`, which the likelihood receives as floats."""

    discrete: ClassVar[bool] = True
    for_parameters: ClassVar[bool] = False
    upper: Any = np.inf
    lower: Any = 0
    shape: tuple[int, ...] = ()

    def __repr__(self) -> str:
        if is_traced(self.upper):
            return "counts(upper=...)"
        return "counts()" if np.all(np.isinf(self.upper)) else f"counts(upper={self.upper})"

    def contains(self, value: Array) -> Array:
        return jnp.all((value >= self.lower) & (value <= self.upper) & (value == jnp.floor(value)))


class Categories(Counts):
    """Labels, which the likelihood receives as integers."""

    def __repr__(self) -> str:
        return f"categories({self.upper + 1}{f', shape={self.shape}' * bool(self.shape)})"


@dataclass(frozen=True, eq=False, repr=False)
class Censored(Box):
    """A box with a probability mass on each of its `ends`, which are "low" or "high"."""

    for_parameters: ClassVar[bool] = False
    ends: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"censored({super().__repr__()})"

    def at_censoring_point(self, y: Any) -> Any:
        """For NumPy or JAX."""
        return ((y == self.low) & ("low" in self.ends)) | ((y == self.high) & ("high" in self.ends))


class Binary(Counts):
    def __repr__(self) -> str:
        return f"binary(shape={self.shape})" if self.shape else "binary()"
