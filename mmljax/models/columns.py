"""The columns of the covariates, whether those are an array, a frame or a dict."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mmljax.core.dataset import Frame, Levels, listed
from mmljax.core.errors import DataError, ModelError
from mmljax.core.prior.scales import Scales
from mmljax.core.typing import AnyArray, Covariates

# The name or position of one column, or those of several. None stands for them all.
Chosen: TypeAlias = Iterable[Hashable] | Hashable | None
Names: TypeAlias = tuple[Hashable, ...]

# A report or an error names this many columns.
NAMED = 12


def named(names: Sequence[Hashable]) -> str:
    return ", ".join(map(str, names[:NAMED])) + (", ..." if names[NAMED:] else "")


def wanted_columns(columns: Chosen) -> Names | None:
    """A constructor's `columns`, checked as far as they can be without the data."""
    if columns is None:
        return None
    if isinstance(columns, set | frozenset):
        raise ModelError("`columns` gives the order of the coefficients, so it must be a list and not a set.")
    given = columns if isinstance(columns, Iterable) and not isinstance(columns, str) else [columns]
    wanted = tuple(column.item() if isinstance(column, np.generic) else column for column in given)
    if any(isinstance(column, bool) or not isinstance(column, Hashable) for column in wanted):
        raise ModelError(f"`columns` must list names or positions, not {columns!r}. Convert a mask to those.")
    return wanted


def _width(row: AnyArray, name: str) -> int:
    if row.ndim > 1:
        raise DataError(
            f"{name} must have the shape (n,) or (n, k), but its rows have the shape {row.shape}."
        )
    return row.size


def _names(row: Covariates) -> list[Hashable]:
    """The name of each column. Those of an array are their positions."""
    if row is None:
        return []
    if isinstance(row, Frame):
        return list(row.columns)
    if not isinstance(row, Mapping):
        return list(range(_width(row, "`x`")))
    for key, part in row.items():
        if isinstance(part, Mapping) or _width(part, f"`x[{key!r}]`") != 1:
            raise DataError(f"Each entry of the dict `x` must be one column, but {key!r} is not. Split it.")
    return list(row)


def all_but(row: Covariates, others: Names) -> Names | None:
    """The columns that are chosen by default, if the `others` have another use."""
    return tuple(name for name in _names(row) if name not in others) if others else None


def _position(column: Hashable, names: list[Hashable], argument: str) -> int:
    """A name comes before a position, as it does in pandas."""
    if names.count(column) > 1:
        raise DataError(f"`x` has several columns named {column!r}. Rename them.")
    if column in names:
        return names.index(column)
    if isinstance(column, int) and -len(names) <= column < len(names):
        return column % len(names)
    has = f"the columns of `x` are {names}" if names else "no `x` was given"
    raise DataError(f"`{argument}` asks for {column!r}, but {has}.")


class _Source(NamedTuple):
    """A column of a frame, and the levels of it that have an indicator. Both are None for numbers."""

    name: Hashable
    place: int
    levels: Names | None = None
    indicated: Names | None = None


def _check_labels(source: _Source, x: Frame, place: int) -> None:
    levels = x.levels(place)
    if levels is None:
        raise DataError(f"Column {source.name!r} of `x` holds numbers, but the model was built for labels.")
    new = set(levels.seen).difference(source.levels or ())
    if new:
        raise DataError(
            f"Column {source.name!r} of `x` has the level {min(new, key=levels.codes.__getitem__)!r}, which "
            f"the fitted data did not have. Its levels are {listed(source.levels or ())}."
        )


class Columns:
    """The columns that a model uses, of covariates whose rows are like `row`.

    A column of labels becomes an indicator for each level that occurs but the first. Without an `intercept`,
    the first such column keeps all its levels. The `names` are like "dose" and "site=B", or are positions.
    There would be about `offered` of them if every column were chosen.
    """

    def __init__(
        self,
        row: Covariates,
        wanted: Names | None = None,
        intercept: bool = True,
        *,
        argument: str = "columns",
    ) -> None:
        names = _names(row)
        chosen = (
            range(len(names)) if wanted is None else [_position(column, names, argument) for column in wanted]
        )
        self._keys = [names[position] for position in chosen] if isinstance(row, Mapping) else []
        self._whole = list(chosen) == list(range(len(names)))
        self._frame = row.columns if isinstance(row, Frame) else None
        kinds = row.kinds if isinstance(row, Frame) else ()
        self.offered = len(names) + sum(len(kind.seen) - 2 for kind in kinds if isinstance(kind, Levels))
        self._sources: list[_Source] = []
        self.names: list[Hashable] = []
        for position in chosen:
            name = names[position]
            levels = row.levels(position) if isinstance(row, Frame) else None
            if levels is None:
                self._sources.append(_Source(name, position))
                self.names.append(name)
                continue
            # A single level is kept, to be refused by name as any constant column is.
            indicated = levels.seen[intercept and len(levels.seen) > 1 :]
            intercept = True
            write = str if len(set(map(str, levels.seen))) == len(levels.seen) else repr
            self._sources.append(_Source(name, position, levels.seen, indicated))
            self.names += [f"{name}={write(level)}" for level in indicated]

    def __eq__(self, other: object) -> bool:
        # Labels are told apart by how they are written, since False equals 0.
        is_equal = type(other) is type(self) and vars(self) == vars(other)
        return is_equal and repr(vars(self)) == repr(vars(other))

    def __hash__(self) -> int:
        return hash(tuple(self.names))

    @property
    def has_labels(self) -> bool:
        return any(source.levels is not None for source in self._sources)

    @property
    def titles(self) -> tuple[str, ...] | None:
        """The names as text, if they tell the columns apart and are more than positions."""
        titles = tuple(map(str, self.names))
        useful = len(set(titles)) == len(titles) and not all(isinstance(name, int) for name in self.names)
        return titles if useful else None

    def _place(self, source: _Source, x: Frame) -> int:
        """A fit's model may be given another frame, whose columns are then found by name."""
        if x.columns == self._frame:
            return source.place
        if x.columns.count(source.name) != 1:
            raise DataError(f"`x` needs one column named {source.name!r}, but has {list(x.columns)}.")
        return x.columns.index(source.name)

    def _of_frame(self, x: Frame, rows: tuple[int, ...], xp: ModuleType) -> Any:
        cells = xp.asarray(x.cells, float).reshape(*rows, -1)
        places = [self._place(source, x) for source in self._sources]
        x.check_numbers(p for p, source in zip(places, self._sources, strict=True) if source.levels is None)
        if not self.has_labels:
            return cells if places == list(range(len(x.columns))) else cells[..., np.array(places)]
        spread = []
        codes = []
        for source, place in zip(self._sources, places, strict=True):
            wanted = [np.nan]
            if source.indicated is not None:
                _check_labels(source, x, place)
                wanted = [x.kinds[place].codes.get(level, -1) for level in source.indicated]  # type: ignore[union-attr]
            spread += [place] * len(wanted)
            codes += wanted
        picked = cells[..., np.array(spread)]
        is_number = np.isnan(codes)
        return xp.where(is_number, picked, picked == np.where(is_number, -1, codes))

    def table(self, x: Covariates, rows: tuple[int, ...], xp: ModuleType) -> Any:
        """The values, with the shape `(*rows, k)`. `xp` is NumPy or `jax.numpy`, and decides their type."""

        def flat(part: Covariates) -> AnyArray:
            return xp.asarray(part.values if isinstance(part, Frame) else part, float).reshape(*rows, -1)

        if not self.names:
            return xp.zeros((*rows, 0))
        if self._frame is not None and isinstance(x, Frame):
            return self._of_frame(x, rows, xp)
        if self.has_labels:
            raise DataError("The model was built for columns of labels, so `x` must be a frame.")
        if self._keys:
            parts = [x[[key]] if isinstance(x, Frame) else x[key] for key in self._keys]
            return xp.concatenate([flat(part) for part in parts], -1)
        return flat(x) if self._whole else flat(x)[..., np.array([source.place for source in self._sources])]

    def padding_scales(self, x: Covariates) -> Scales:
        """What the scales must say of padding, of which these columns have none."""
        return {}


class PaddedColumns(Columns):
    """The columns of a padded twin, whose `x` is made by `Padding.covariates`."""

    def __init__(self, width: int, entry: str = "columns") -> None:
        super().__init__(np.zeros(width))
        self._entry = entry

    def table(self, x: Covariates, rows: tuple[int, ...], xp: ModuleType) -> Any:
        return x[self._entry]

    def padding_scales(self, x: Covariates) -> Scales:
        return {"spare": x["spare"].max()}
