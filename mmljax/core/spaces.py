"""The spaces in which parameters and observations live.

A parameter is held as a *point*: a flat vector that the solver moves by unconstrained steps.
`value` turns a point into what the user's functions see.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.errors import ModelError

Shape = int | Sequence[int]

# Every outcome of a categorical support is visited at every row and step.
MAX_CATEGORIES = 100_000
# Unit vectors and proportions are often stored in float32, or printed to six digits.
CONSTRAINT_TOLERANCE = 1e-5


class Space:
    """A set of values, with the measure that densities on it refer to."""

    discrete: ClassVar[bool] = False
    for_parameters: ClassVar[bool] = True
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


def _is_traced(bound: Any) -> bool:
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
        if not self.has_high.any() and not _is_traced(self.low) and np.all(self.low == 0):
            return f"positive({shape})"
        return f"interval({self.low}, {self.high}{shape and ', '}{shape})"

    def _finite(self, bound: Any) -> np.ndarray:
        return np.broadcast_to(True if _is_traced(bound) else np.isfinite(bound), self.shape)

    @property
    def has_low(self) -> np.ndarray:
        return self._finite(self.low)

    @property
    def has_high(self) -> np.ndarray:
        return self._finite(self.high)

    def _by_kind(self, argument: Array, free: Any, above: Any, below: Any, between: Any) -> Array:
        """Apply to each element the function `(argument, low, high)` for its kind of bounds."""
        lower, upper = self.has_low, self.has_high
        low = jnp.where(lower, self.low, 0).astype(argument.dtype)
        high = jnp.where(upper, self.high, 0).astype(argument.dtype)
        kinds = [(~lower & ~upper, free), (lower & ~upper, above), (~lower & upper, below)]
        result = argument
        for mask, function in [*kinds, (lower & upper, between)]:
            if mask.all():
                return function(argument, low, high)
            if mask.any():
                # Masking the input too keeps another kind's overflow out of the gradient.
                result = jnp.where(mask, function(jnp.where(mask, argument, 0), low, high), result)
        return result

    def from_line(self, u: Array) -> Array:
        """The elementwise map from the real line."""

        def between(u: Array, low: Array, high: Array) -> Array:
            # Measured from the nearest of the ends and the middle, so that a wide box loses no digits.
            width = high - low
            near_end = jnp.where(u < 0, low + width * jax.nn.sigmoid(u), high - width * jax.nn.sigmoid(-u))
            return jnp.where(jnp.abs(u) < 1, (low + high) / 2 + width / 2 * jnp.tanh(u / 2), near_end)

        return self._by_kind(
            u, lambda u, a, b: u, lambda u, a, b: a + jnp.exp(u), lambda u, a, b: b - jnp.exp(-u), between
        )

    def to_line(self, value: Array) -> Array:
        def between(y: Array, low: Array, high: Array) -> Array:
            offset = (2 * y - (low + high)) / (high - low)
            return jnp.where(jnp.abs(offset) < 0.5, 2 * jnp.arctanh(offset), jnp.log((y - low) / (high - y)))

        return self._by_kind(
            value, lambda y, a, b: y, lambda y, a, b: jnp.log(y - a), lambda y, a, b: -jnp.log(b - y), between
        )

    def log_slope(self, u: Array) -> Array:
        """The log-derivative of `from_line`."""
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
        return self.from_line(point.reshape(self.shape))

    def point(self, value: Array) -> Array:
        return self.to_line(value).ravel()

    def log_jacobian(self, point: Array, step: Array) -> Array:
        return self.log_slope((point + step).reshape(self.shape)).sum()

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        return 1.0 * ~self.has_low.ravel(), 1.0 * ~self.has_high.ravel()

    def resolution(self, point: Array) -> Array:
        u = point.reshape(self.shape)
        return jnp.maximum(jnp.abs(u), jnp.abs(self.from_line(u)) * jnp.exp(-self.log_slope(u))).ravel()

    def envelope(self) -> "Box":
        return self


@dataclass(frozen=True, repr=False)
class Simplex(Space):
    """A point is the log-ratios to the last element."""

    shape: tuple[int, ...]

    def __repr__(self) -> str:
        return f"simplex({self.shape[0]})"

    @property
    def size(self) -> int:
        return self.shape[0] - 1

    def contains(self, value: Array) -> Array:
        return jnp.all(value >= 0) & (jnp.abs(value.sum() - 1) <= CONSTRAINT_TOLERANCE)

    def value(self, point: Array) -> Array:
        return jax.nn.softmax(jnp.append(point, 0))

    def point(self, value: Array) -> Array:
        return jnp.log(value[:-1] / value[-1])

    def log_jacobian(self, point: Array, step: Array) -> Array:
        return jax.nn.log_softmax(jnp.append(point + step, 0)).sum()

    def embedding(self, value: Array) -> Array:
        return jnp.asarray(np.vstack([np.eye(self.size), -np.ones(self.size)]), value.dtype)

    def coordinates(self, value: Array, tangents: Array) -> Array:
        return tangents[:-1]

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(self.size), np.zeros(self.size)

    def envelope(self) -> Box:
        return Box(0.0, 1.0, self.shape)


def wrap(angle: Any) -> Any:
    """An angle in (-π, π], for NumPy or JAX. One already there is not rounded."""
    return angle + 2 * np.pi * ((np.pi - angle) // (2 * np.pi))


@dataclass(frozen=True, repr=False)
class Circle(Space):
    def __repr__(self) -> str:
        return "circle()"

    def contains(self, value: Array) -> Array:
        return jnp.isfinite(value)

    def value(self, point: Array) -> Array:
        return wrap(point[0])

    def point(self, value: Array) -> Array:
        return value[None]

    def difference(self, point: Array, other: Array) -> Array:
        return wrap(other - point)

    def confine(self, step: Array) -> tuple[Array, Array]:
        arc = Box(-np.pi, np.pi, (1,))
        return arc.from_line(step * 2 / np.pi), arc.log_slope(step * 2 / np.pi).sum() + np.log(2 / np.pi)


@dataclass(frozen=True, repr=False)
class Sphere(Space):
    """A point is the unit vector itself, and a step is a stereographic projection centred on it."""

    shape: tuple[int, ...]

    def __repr__(self) -> str:
        return f"sphere({self.shape[0]})"

    @property
    def size(self) -> int:
        return self.shape[0] - 1

    @property
    def width(self) -> int:
        return self.shape[0]

    def contains(self, value: Array) -> Array:
        return jnp.abs(jnp.linalg.norm(value) - 1) <= CONSTRAINT_TOLERANCE

    def value(self, point: Array) -> Array:
        return point

    def point(self, value: Array) -> Array:
        return self.project(value)

    def origin(self) -> np.ndarray:
        return np.eye(self.width)[-1]

    def move(self, point: Array, step: Array) -> Array:
        quarter = step @ step / 4
        return self.project((1 - quarter) * point + self.embedding(point) @ step)

    def difference(self, point: Array, other: Array) -> Array:
        return 2 * other @ self.embedding(point) / (1 + point @ other)

    def log_jacobian(self, point: Array, step: Array) -> Array:
        return -self.size * jnp.log1p(step @ step / 4)

    def embedding(self, value: Array) -> Array:
        # The reflection that takes the last axis to ±value takes the others to a tangent basis.
        mirror = value.at[-1].add(jnp.where(value[-1] < 0, -1, 1))
        reflection = jnp.eye(self.width, dtype=value.dtype) - 2 * jnp.outer(mirror, mirror) / (
            mirror @ mirror
        )
        return reflection[:, :-1]

    def coordinates(self, value: Array, tangents: Array) -> Array:
        return self.embedding(value).T @ tangents

    def project(self, value: Array) -> Array:
        return value / jnp.linalg.norm(value)


@dataclass(frozen=True, repr=False)
class Covariance(Space):
    """A point is `L` and `log D` of `L D² Lᵀ`, by rows. `L` has a unit diagonal, and the units of `Dᵢ/Dⱼ`."""

    shape: tuple[int, ...]

    def __repr__(self) -> str:
        return f"covariance({self.shape[0]})"

    @property
    def size(self) -> int:
        return self.shape[0] * (self.shape[0] + 1) // 2

    @property
    def _triangle(self) -> tuple[np.ndarray, np.ndarray]:
        return np.tril_indices(self.shape[0])

    @property
    def _on_diagonal(self) -> np.ndarray:
        return np.equal(*self._triangle)

    def contains(self, value: Array) -> Array:
        scale = jnp.sqrt(jnp.outer(jnp.diag(value), jnp.diag(value)))
        symmetric = jnp.all(jnp.abs(value - value.T) <= CONSTRAINT_TOLERANCE * scale)
        return symmetric & jnp.all(jnp.isfinite(jnp.linalg.cholesky(value)))

    def value(self, point: Array) -> Array:
        lower = (
            jnp.zeros(self.shape, point.dtype).at[self._triangle].set(jnp.where(self._on_diagonal, 1, point))
        )
        root = lower * jnp.exp(point[self._on_diagonal])
        return root @ root.T

    def point(self, value: Array) -> Array:
        root = jnp.linalg.cholesky(value)
        point = (root / jnp.diag(root))[self._triangle]
        return point.at[np.flatnonzero(self._on_diagonal)].set(jnp.log(jnp.diag(root)))

    def log_jacobian(self, point: Array, step: Array) -> Array:
        d = self.shape[0]
        return d * np.log(2) + 2 * jnp.arange(d, 0, -1) @ (point + step)[self._on_diagonal]

    def embedding(self, value: Array) -> Array:
        rows, columns = self._triangle
        matrices = np.zeros((*self.shape, self.size))
        matrices[rows, columns, np.arange(self.size)] = matrices[columns, rows, np.arange(self.size)] = 1
        return jnp.asarray(matrices.reshape(-1, self.size), value.dtype)

    def coordinates(self, value: Array, tangents: Array) -> Array:
        return tangents.reshape(*self.shape, -1)[self._triangle]

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        return 1.0 * ~self._on_diagonal, np.ones(self.size)

    def resolution(self, point: Array) -> Array:
        rows, columns = self._triangle
        logs = point[self._on_diagonal]
        return jnp.maximum(jnp.abs(point), jnp.exp(logs[rows] - logs[columns]))

    def envelope(self) -> Box:
        return Box(np.where(np.eye(self.shape[0]), 0, -np.inf), np.inf, self.shape)


@dataclass(frozen=True, eq=False, repr=False)
class Counts(Space):
    """Whole numbers from `lower` to `upper`, which the likelihood receives as floats."""

    discrete: ClassVar[bool] = True
    for_parameters: ClassVar[bool] = False
    upper: Any = np.inf
    lower: Any = 0
    shape: tuple[int, ...] = ()

    def __repr__(self) -> str:
        if _is_traced(self.upper):
            return "counts(upper=...)"
        return "counts()" if np.all(np.isinf(self.upper)) else f"counts(upper={self.upper})"

    def contains(self, value: Array) -> Array:
        return jnp.all((value >= self.lower) & (value <= self.upper) & (value == jnp.floor(value)))


class Categories(Counts):
    """Labels, which the likelihood receives as integers."""

    def __repr__(self) -> str:
        return f"categories({self.upper + 1})"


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


def _whole(number: Any, name: str, least: int) -> int:
    try:
        whole = operator.index(number)
    except TypeError:
        raise ModelError(f"`{name}` must be a fixed integer, not {number!r}.") from None
    if whole < least:
        raise ModelError(f"`{name}` must be at least {least}, not {whole}.")
    return whole


def _shape(shape: Shape) -> tuple[int, ...]:
    return tuple(_whole(length, "shape", 1) for length in (shape if isinstance(shape, Sequence) else [shape]))


def _bound(bound: Any) -> Any:
    return bound if _is_traced(bound) else np.asarray(bound, float)[()]


def real(shape: Shape = ()) -> Space:
    """Real numbers, or arrays of them."""
    return Box(-np.inf, np.inf, _shape(shape))


def positive(shape: Shape = ()) -> Space:
    """Positive numbers, or arrays of them."""
    return Box(0.0, np.inf, _shape(shape))


def interval(low: Any, high: Any, shape: Shape = ()) -> Space:
    """Numbers between `low` and `high`. The bounds may be infinite, and may be arrays."""
    low, high = _bound(low), _bound(high)
    if not (_is_traced(low) or _is_traced(high) or np.all(low < high)):
        raise ModelError(f"An interval needs low < high, but got low={low} and high={high}.")
    return Box(low, high, np.broadcast_shapes(_shape(shape), np.shape(low), np.shape(high)))


def simplex(k: int) -> Space:
    """`k` positive numbers that sum to 1. Densities are on the first `k - 1`."""
    return Simplex((_whole(k, "k", 2),))


def circle() -> Space:
    """An angle in radians. Any real is accepted, and results lie in (-π, π]."""
    return Circle()


def sphere(d: int) -> Space:
    """A unit vector of length `d`. Densities are per unit of surface area."""
    return Sphere((_whole(d, "d", 2),))


def covariance(d: int) -> Space:
    """A positive-definite `d` by `d` matrix. Densities are on its lower triangle."""
    return Covariance((_whole(d, "d", 1),) * 2)


class _Binary(Counts):
    def __repr__(self) -> str:
        return "binary()"


def binary() -> Space:
    """An observation that is 0 or 1."""
    return _Binary(1)


def categories(k: int) -> Space:
    """An observation that is one of the integers 0, ..., `k - 1`."""
    if _whole(k, "k", 1) > MAX_CATEGORIES:
        raise ModelError(
            f"categories({k}) is past the limit of {MAX_CATEGORIES:,} outcomes in a summed support. Use "
            "counts(upper=...) if the outcomes are ordered, or pass `sample` or `fisher` in place of "
            "`support`."
        )
    return Categories(int(k) - 1)


def counts(upper: Any = None) -> Space:
    """An observation that is 0, 1, 2, ..., up to and including `upper` if that is given."""
    if upper is None:
        return Counts()
    if _is_traced(upper):
        return Counts(upper)
    if np.ndim(upper) or not upper >= 0 or upper != np.floor(upper):
        raise ModelError(f"`upper` must be one whole number that is not negative, not {upper!r}.")
    return Counts(int(upper) if np.isfinite(upper) else np.inf)


def censored(space: Space, *, low: Any = None, high: Any = None) -> Space:
    """A scalar observation from `space` that is recorded as `low` or `high` when it lies beyond them.

    At a censoring point the log-likelihood returns the log-probability of being censored there:

        def log_likelihood(theta, y):
            return -y / theta["mean"] - jnp.where(y < 10, jnp.log(theta["mean"]), 0)

        support = mml.censored(mml.positive(), high=10)
    """
    if not isinstance(space, Box) or space.shape:
        raise ModelError(f"Only a scalar real(), positive() or interval() can be censored, not {space}.")
    if low is None and high is None:
        raise ModelError("censored() needs `low`, `high` or both: the points at which values are censored.")
    interior = interval(space.low if low is None else low, space.high if high is None else high)
    assert isinstance(interior, Box)
    ends = tuple(name for name, end in (("low", low), ("high", high)) if end is not None)
    return Censored(interior.low, interior.high, (), ends)
