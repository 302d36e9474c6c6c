"""Stacks of values from one space, and a model's named parameters laid out as one vector."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from mmljax.core.errors import ModelError
from mmljax.core.nesting import flattened
from mmljax.core.spaces import Box, Circle, Space, Sphere
from mmljax.core.typing import AnyArray, PyTree

Theta = dict[str, Array]


@dataclass(frozen=True, eq=False, repr=False)
class Stacked(Space):
    """A point, like a step, is those of the `count` values one after another."""

    unit: Space
    count: int

    def __repr__(self) -> str:
        return f"{self.count} of {self.unit}"

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (self.count, *self.unit.shape)

    @property
    def size(self) -> int:
        return self.count * self.unit.size

    @property
    def width(self) -> int:
        return self.count * self.unit.width

    def _each(self, method: Callable[..., PyTree], *vectors: Array) -> PyTree:
        return jax.vmap(method)(*(vector.reshape(self.count, -1) for vector in vectors))

    def contains(self, value: Array) -> Array:
        return jax.vmap(self.unit.contains)(value).all()

    def value(self, point: Array) -> Array:
        return self._each(self.unit.value, point)

    def point(self, value: Array) -> Array:
        return jax.vmap(self.unit.point)(value).ravel()

    def origin(self) -> np.ndarray:
        return np.tile(self.unit.origin(), self.count)

    def move(self, point: Array, step: Array) -> Array:
        return self._each(self.unit.move, point, step).ravel()

    def log_jacobian(self, point: Array, step: Array) -> Array:
        return self._each(self.unit.log_jacobian, point, step).sum()

    def confine(self, step: Array) -> tuple[Array, Array]:
        steps, log_jacobians = self._each(self.unit.confine, step)
        return steps.ravel(), log_jacobians.sum()

    def embedding(self, value: Array) -> Array:
        return block_diag(*jax.vmap(self.unit.embedding)(value))

    def coordinates(self, value: Array, tangents: Array) -> Array:
        each = tangents.reshape(self.count, -1, tangents.shape[-1])
        return jax.vmap(self.unit.coordinates)(value, each).reshape(self.size, tangents.shape[-1])

    def project(self, value: Array) -> Array:
        return jax.vmap(self.unit.project)(value)

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        below, above = self.unit.edges()
        return np.tile(below, self.count), np.tile(above, self.count)

    def difference(self, point: Array, other: Array) -> Array:
        return self._each(self.unit.difference, point, other).ravel()

    def resolution(self, point: Array) -> Array:
        return self._each(self.unit.resolution, point).ravel()

    def envelope(self) -> Box:
        box = self.unit.envelope()
        return Box(box.low, box.high, self.shape)


def stacked(space: Space, count: int) -> Space:
    return Box(space.low, space.high, (count, *space.shape)) if type(space) is Box else Stacked(space, count)


def unit_of(space: Space) -> Space:
    """The space that a stack repeats, or else the space itself."""
    return space.unit if isinstance(space, Stacked) else space


class _Block(NamedTuple):
    """Parameters that are worked on together, with their places in a point, a step and the values."""

    names: Sequence[str]
    space: Space
    at: slice | np.ndarray
    by: slice | np.ndarray
    within: slice | np.ndarray


def _slices(lengths: list[int]) -> list[slice]:
    ends = np.cumsum(lengths, dtype=int)
    return [slice(int(end - length), int(end)) for end, length in zip(ends, lengths, strict=True)]


def element_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """`sd` for a scalar; `b[0]`, `b[1]`, ... for an array."""
    return [f"{name}[{','.join(map(str, index))}]" if shape else str(name) for index in np.ndindex(shape)]


class Layout:
    """Each method applies the `Space` method of the same name to every parameter, in order.

    Args:
        alike: All the names, in groups that each have one space. A group is worked on as a stack, so that the
            operations do not multiply with a table's like columns.

    Attributes:
        size: The number of free coordinates, `p`.
        points, steps, elements: Each parameter's slice of a point, of a step and of the flattened values.
    """

    def __init__(self, spaces: Mapping[str, Space], alike: Sequence[Sequence[str]] = ()) -> None:
        self.spaces = dict(spaces)
        self.size = sum(space.size for space in spaces.values())
        self.points = _slices([space.width for space in spaces.values()])
        self.steps = _slices([space.size for space in spaces.values()])
        self.elements = _slices([int(np.prod(space.shape)) for space in spaces.values()])
        places = dict(zip(spaces, zip(self.points, self.steps, self.elements, strict=True), strict=True))
        self._is_stacked = 0 < len(alike) < len(spaces)
        self._blocks = [_Block([name], space, *places[name]) for name, space in spaces.items()]
        if self._is_stacked:
            self._blocks = []
            for names in alike:
                where = (np.r_[parts] for parts in zip(*map(places.get, names), strict=True))
                self._blocks.append(_Block(names, stacked(spaces[names[0]], len(names)), *where))

    def _join(self, place: str, parts: Iterable[Array]) -> Array:
        """A part for each block, put along the first axis at that `place` of the block."""
        joined = jnp.concatenate(list(parts)) if self._blocks else jnp.zeros(0)
        return joined[self._order(place)] if self._is_stacked else joined

    def _order(self, place: str) -> np.ndarray:
        return np.concatenate([getattr(block, place) for block in self._blocks]).argsort()

    def _values(self, theta: Theta) -> Iterator[tuple[_Block, Array]]:
        for block in self._blocks:
            values = [theta[name] for name in block.names]
            yield block, jnp.stack(values) if self._is_stacked else values[0]

    def _named(self, values: Iterable[Array]) -> Theta:
        """The inverse of `_values`."""
        theta: Theta = {}
        for block, value in zip(self._blocks, values, strict=True):
            theta.update(zip(block.names, jnp.unstack(value) if self._is_stacked else [value], strict=True))
        return {name: theta[name] for name in self.spaces}

    def __iter__(self) -> Iterator[tuple[str, Space, slice, slice]]:
        return zip(self.spaces, self.spaces.values(), self.points, self.steps, strict=True)

    def units(self) -> Iterator[tuple[Space, slice]]:
        """Each space and its slice of a step, with a stack taken apart."""
        for _, space, _, by in self:
            unit = unit_of(space)
            for i in range(space.count if isinstance(space, Stacked) else 1):
                yield unit, slice(by.start + i * unit.size, by.start + (i + 1) * unit.size)

    def theta(self, point: Array) -> Theta:
        return self._named(block.space.value(point[block.at]) for block in self._blocks)

    def point(self, theta: Theta) -> Array:
        return self._join("at", (block.space.point(value) for block, value in self._values(theta)))

    def origin(self) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(space.origin() for space in self.spaces.values())])

    def move(self, point: Array, step: Array) -> Array:
        if len(point) == len(step):  # Only a sphere does not move by addition, and its points are longer.
            return point + step
        return self._join("at", (space.move(point[at], step[by]) for _, space, at, by, _ in self._blocks))

    def log_jacobian(self, point: Array, step: Array) -> Array:
        terms = (space.log_jacobian(point[at], step[by]) for _, space, at, by, _ in self._blocks)
        return sum(terms, jnp.zeros(()))

    def confine(self, step: Array) -> tuple[Array, Array]:
        if not self._turns().any():
            return step, jnp.zeros((), step.dtype)
        pairs = [block.space.confine(step[block.by]) for block in self._blocks]
        return self._join("by", (pair[0] for pair in pairs)), sum((pair[1] for pair in pairs), jnp.zeros(()))

    def edges(self) -> np.ndarray:
        return np.hstack([np.zeros((2, 0)), *(space.edges() for space in self.spaces.values())])

    def curved(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, bool), *(space.curved() for space in self.spaces.values())])

    def difference(self, point: Array, other: Array) -> Array:
        return self._join("by", (space.difference(point[at], other[at]) for _, space, at, *_ in self._blocks))

    def is_flat(self) -> bool:
        """Whether a step from one point, however long, is the same step from any other."""
        return not any(isinstance(unit_of(space), Circle | Sphere) for space in self.spaces.values())

    def _turns(self) -> np.ndarray:
        kinds = [isinstance(unit_of(space), Circle) for space in self.spaces.values()]
        return np.repeat(np.array(kinds, bool), [space.size for space in self.spaces.values()])

    def wraps(self, step: Array) -> Array:
        """Whether a step goes more than half way round a circle."""
        return jnp.any(self._turns() & (jnp.abs(step) > np.pi))

    def release(self, step: Array) -> Array:
        """The inverse of `confine`."""
        if not self._turns().any():
            return step
        most = 1 - jnp.finfo(step.dtype).eps
        return jnp.where(self._turns(), np.pi * jnp.arctanh(jnp.clip(step / np.pi, -most, most)), step)

    def carry(self, point: Array, step: Array, directions: Array) -> Array:
        """Columns of steps from `point`, restated from where `step` leads. Only spheres change them."""
        if len(point) == len(step):
            return directions
        there = self.move(point, step)
        return jvp_columns(lambda step: self.difference(there, self.move(point, step)), step, directions)[1].T

    def logarithms(self, point: Array) -> Array:
        """The coordinates that are logs or logits, and zero for the others."""
        if len(point) > self.size:
            places = [np.arange(at.start, at.start + space.size) for _, space, at, _ in self]
            point = point[np.concatenate(places)]
        return point * self.curved()

    def envelope(self) -> Box:
        """The range of each of the flattened values."""
        boxes = [space.envelope() for space in self.spaces.values()]
        low = np.concatenate([np.zeros(0), *(np.broadcast_to(box.low, box.shape).ravel() for box in boxes)])
        high = np.concatenate([np.zeros(0), *(np.broadcast_to(box.high, box.shape).ravel() for box in boxes)])
        return Box(low, high, low.shape)

    def angles(self) -> np.ndarray:
        """Which of the flattened values are angles."""
        kinds = [isinstance(unit_of(space), Circle) for space in self.spaces.values()]
        return np.repeat(np.array(kinds, bool), [at.stop - at.start for at in self.elements])

    def resolution(self, point: Array) -> Array:
        return self._join("by", (block.space.resolution(point[block.at]) for block in self._blocks))

    def by_element(self, function: Callable[..., Array], point: Array, step: Array) -> Array:
        """A number for each of the flattened values, from a function of a space, its point and its step."""
        parts = (function(space, point[at], step[by]).ravel() for _, space, at, by, _ in self._blocks)
        return self._join("within", parts)

    def map_values(self, function: Callable[[Array], Array], theta: Theta) -> Theta:
        """Apply an elementwise function to each parameter's value."""
        return self._named(function(value) for _, value in self._values(theta))

    def flatten(self, theta: Theta) -> Array:
        return self._join("within", (value.ravel() for _, value in self._values(theta)))

    def unflatten(self, elements: AnyArray) -> dict[str, Any]:
        """The inverse of `flatten`, along the last axis, for NumPy or JAX."""
        if isinstance(elements, Array) and elements.ndim == 1:
            return self._named(elements[block.within].reshape(block.space.shape) for block in self._blocks)
        return {
            name: elements[..., at].reshape(elements.shape[:-1] + space.shape)
            for (name, space), at in zip(self.spaces.items(), self.elements, strict=True)
        }

    def element_names(self) -> list[str]:
        return [label for name, space in self.spaces.items() for label in element_names(name, space.shape)]

    def embedding(self, theta: Theta) -> Array:
        blocks = [block.space.embedding(value) for block, value in self._values(theta)]
        matrix = block_diag(*blocks) if blocks else jnp.zeros((0, 0))
        return matrix[self._order("within")][:, self._order("by")] if self._is_stacked else matrix

    def coordinates(self, theta: Theta, tangents: Array) -> Array:
        parts = [b.space.coordinates(value, tangents[b.within]) for b, value in self._values(theta)]
        return self._join("by", parts) if parts else tangents

    def tangents(self, point: Array, step: Array, basis: Array) -> Array:
        """The change in the flattened values when `step` changes by each column of `basis`."""
        return jvp_columns(lambda step: self.flatten(self.theta(self.move(point, step))), step, basis)[1].T

    def displace(self, theta: Theta, change: Array) -> Theta:
        """Move `theta` in a straight line, by a change in its flattened values."""
        return self._named(
            block.space.project(value + change[block.within].reshape(block.space.shape))
            for block, value in self._values(theta)
        )

    def check(self, theta: PyTree, what: str, *, partial: bool = False) -> Theta:
        """A user's dict of values as float arrays, once its names and shapes are known to be right."""
        if not isinstance(theta, Mapping):
            kind = type(theta).__name__
            raise ModelError(f"`{what}` must be a dict from parameter name to value, not {kind}.")
        theta = flattened(theta)
        if not partial:  # An empty array, such as the coefficients of order 0, need not be given.
            theta = {name: [] for name, space in self.spaces.items() if space.shape == (0,)} | dict(theta)
        unknown = [name for name in theta if name not in self.spaces]
        missing = [] if partial else [name for name in self.spaces if name not in theta]
        if unknown or missing:
            fault = f"has the unknown name {unknown[0]!r}" if unknown else f"lacks {missing[0]!r}"
            raise ModelError(f"`{what}` {fault}. The model's parameters are {list(self.spaces)}.")
        values = {}
        for name, value in theta.items():
            array = jnp.asarray(value, float)
            space = self.spaces[name]
            shape = array.shape
            if shape not in {space.shape, ()}:
                raise ModelError(f"`{what}` gives {name!r} the shape {shape}, but its space is {space}.")
            values[name] = jnp.broadcast_to(array, space.shape)
        return values

    def check_inside(self, theta: PyTree, what: str, *, partial: bool = True, edges: bool = False) -> Theta:
        """`check`, for concrete values that must lie inside their spaces, or with `edges` on their edges."""
        values = self.check(theta, what, partial=partial)
        for name, value in values.items():
            space = self.spaces[name]
            if not (space.contains(value) and jnp.isfinite(value if edges else space.point(value)).all()):
                raise ModelError(f"`{what}` gives {name!r} the value {value}, which is not inside {space}.")
        return values


def jvp_columns(function: Callable[[Array], PyTree], at: Array, directions: Array) -> tuple[PyTree, PyTree]:
    """A function's value, and its derivatives along the columns of `directions`, on a leading axis."""
    return jax.vmap(lambda direction: jax.jvp(function, (at,), (direction,)), 1, (None, 0))(directions)
