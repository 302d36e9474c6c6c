"""The spaces of labels, and of a table's rows. They say how `y` is read, whatever model has them."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.spaces import Categories, Censored, Space


@dataclass(frozen=True, eq=False, repr=False)
class Labels(Categories):
    """Categories that users call by name. The likelihood receives a label's place among the `labels`."""

    labels: tuple[Hashable, ...] = ()

    @property
    def are_codes(self) -> bool:
        """Whether each label equals its place, as 0, 1, 2 and False, True do."""
        return self.labels == tuple(range(len(self.labels)))


def labelled(labels: Sequence[Hashable], shape: tuple[int, ...] = ()) -> Labels:
    return Labels(len(labels) - 1, 0, shape, tuple(labels))


def columns_of(key: Hashable) -> tuple[Hashable, ...]:
    return key if isinstance(key, tuple) else (key,)


def prefix_of(key: Hashable) -> str:
    """What the names of a column's parameters start with."""
    return ",".join(map(str, columns_of(key))) + "."


@dataclass(frozen=True, eq=False)
class Field:
    """The part of a row that one model describes.

    Attributes:
        key: The name of its column, or a tuple of names if its values are vectors.
        space: That of its values, if the model gives one.
        discrete: Whether they have probabilities and not densities, or None if that is not known.
    """

    key: Hashable
    space: Space | None
    discrete: bool | None

    @property
    def columns(self) -> tuple[Hashable, ...]:
        return columns_of(self.key)

    def contains(self, cells: Array) -> Array:
        """Whether its cells in one row are all missing, or else make a value of its space."""
        inside = jnp.isfinite(cells).all()
        if self.space is not None:
            inside &= self.space.contains(cells.reshape(self.space.shape))
        return inside | jnp.isnan(cells).all()


class Record(Space):
    """One row of a table, as a float vector with a code for each label and NaN for each missing cell.

    Attributes:
        columns: The name of each element.
        continuous: Whether each element has a density, as it is taken to if nothing says otherwise.
    """

    for_parameters: ClassVar[bool] = False

    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = tuple(fields)
        self.columns = tuple(name for field in fields for name in field.columns)
        self.continuous = np.array([not field.discrete for field in fields for _ in field.columns], bool)
        self.shape = (len(self.columns),)

    def __repr__(self) -> str:
        return f"record({', '.join(f'{field.key!r}: {field.space}' for field in self.fields)})"

    @property
    def discrete(self) -> bool:  # type: ignore[override]
        return not self.continuous.any()

    @property
    def labels(self) -> dict[Hashable, tuple[Hashable, ...]]:
        """For each categorical column, its labels in the order of their codes."""
        return {field.key: field.space.labels for field in self.fields if isinstance(field.space, Labels)}

    def places(self) -> Iterator[tuple[Field, slice]]:
        """Each field, and its slice of a row."""
        start = 0
        for field in self.fields:
            yield field, slice(start, start + len(field.columns))
            start += len(field.columns)

    def contains(self, value: Array) -> Array:
        """Fields that have the same space are tested together, so that a wide table compiles quickly."""
        alike: dict[Hashable, tuple[Field, list[range]]] = {}
        for field, at in self.places():
            space = field.space.upper if isinstance(field.space, Labels) else field.space
            alike.setdefault((space, len(field.columns)), (field, []))[1].append(range(at.start, at.stop))
        flags = [jax.vmap(field.contains)(value[np.array(cells)]) for field, cells in alike.values()]
        return jnp.concatenate(flags).all()

    def at_censoring_point(self, value: Array) -> Array:
        """A flag for each cell of a row."""

        def flags(space: Space | None, cells: Array) -> Array:
            return space.at_censoring_point(cells) if isinstance(space, Censored) else cells < -jnp.inf

        return jnp.concatenate([flags(field.space, value[at]) for field, at in self.places()])


def by_column(space: Space | None) -> list[Space | None]:
    """The space of each column of a table. Any other space is its own only entry."""
    if not isinstance(space, Record):
        return [space]
    return [field.space for field in space.fields for _ in field.columns]
