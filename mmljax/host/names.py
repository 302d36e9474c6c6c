"""What results call the flattened parameters, and how they find a batch's datasets by key."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from mmljax.core.model import Model
from mmljax.core.observation import reading_of
from mmljax.core.spaces import Simplex
from mmljax.core.spaces.layout import element_names, unit_of
from mmljax.core.spaces.record import Labels, prefix_of
from mmljax.core.typing import Covariates
from mmljax.host.data.observations import are_positions

Names = tuple[Hashable, ...]
# For some parameters, the names along some of their axes, which are counted from the last: -1, -2.
Axes = dict[str, dict[int, Names]]


def _titles(model: Model, columns: Names | None) -> Axes:
    """The names along the axes that run over the columns of `x` or of `y`, in a model and its submodels."""
    titles: Axes = {}
    for name, given in model.titles.items():
        axes = given if isinstance(given, Mapping) else {-1: given}
        titles[name] = {axis: tuple(names) for axis, names in axes.items()}
    for part in model.submodels:
        titles |= part.named(_titles(part.model, columns and part.column_names(columns)))
    if columns and not are_positions(columns) and len(set(map(str, columns))) == len(columns):
        titles |= {name: dict.fromkeys(axes, columns) for name, axes in model.column_axes.items()}
    return titles


def labels_of(model: Model, x: Covariates = None, columns: Names | None = None) -> Axes:
    """The names along each axis that runs over columns or categories.

    `x` is a dataset's covariates, which a support that depends on them needs. `columns` are those of its `y`.
    """
    space = reading_of(model, x)
    if isinstance(space, Labels):
        labels = {} if space.shape else {"p": space.labels}
    else:
        labels = {} if space is None else {f"{prefix_of(key)}p": names for key, names in space.labels.items()}
    # In a user's own model, a `p` that is no simplex may run over anything, such as two groups.
    shares = {name for name, space in model.params.items() if isinstance(unit_of(space), Simplex)}
    axes: Axes = {name: {-1: names} for name, names in labels.items() if name in shares}
    return _fitting(model, axes | _titles(model, columns))


def _fitting(model: Model, labels: Axes) -> Axes:
    """The labels whose number matches the length of their axis."""
    return {
        name: labels[name]
        for name, space in model.params.items()
        if name in labels
        and all(names and space.shape[axis:][:1] == (len(names),) for axis, names in labels[name].items())
    }


def display_names(model: Model, x: Covariates = None, columns: Names | None = None) -> list[str]:
    """`layout.element_names()`, with `labels_of` for positions: `colour.p[red]`, `coefficients[dose]`."""
    return _written(model, labels_of(model, x, columns))


def column_names(model: Model) -> list[str]:
    """The names that a study uses. It draws labels as their codes, so only coefficients have names."""
    return _written(model, _fitting(model, _titles(model, None)))


def _written(model: Model, labels: Mapping[str, Mapping[int, Names]]) -> list[str]:
    names = []
    for name, space in model.params.items():
        if name not in labels:
            names += element_names(name, space.shape)
            continue
        sizes = enumerate(space.shape, -len(space.shape))
        axes = (labels[name].get(axis, range(size)) for axis, size in sizes)
        # Labels such as 1 and "1" print alike.
        texts = (map(str if len(set(map(str, axis))) == len(axis) else repr, axis) for axis in axes)
        names += [f"{name}[{','.join(at)}]" for at in product(*texts)]
    return names


def places_of(keys: pd.Index | None) -> pd.Series:
    """Each dataset's position, by key."""
    if keys is None:
        raise AttributeError("These datasets have no `loc`, as `ys` was not a groupby or a dict. Use [i].")
    # In the index that a groupby makes, pandas cannot find a key that has a missing part.
    keys = pd.MultiIndex.from_frame(keys.to_frame(allow_duplicates=True)) if keys.nlevels > 1 else keys
    return pd.Series(np.arange(len(keys)), keys)


class ByKey:
    """The `loc` of a batch's results, which finds datasets by key as that of a pandas Series does."""

    def __init__(self, results: Any, places: pd.Series) -> None:
        self._results = results
        self._places = places

    # Python would otherwise iterate by asking for the keys 0, 1, 2, ...
    __iter__ = None

    def __getitem__(self, key: Hashable | list[Hashable] | slice) -> Any:
        places = self._places.loc[key]
        return self._results[places.to_numpy() if isinstance(places, pd.Series) else places]


def under_keys(frame: pd.DataFrame, keys: pd.Index, counts: int | Sequence[int]) -> pd.DataFrame:
    """A frame that holds so many rows of each dataset in turn, with their keys first in its index."""
    parts = keys.repeat(counts), frame.index
    levels = [part.get_level_values(at) for part in parts for at in range(part.nlevels)]
    return frame.set_axis(pd.MultiIndex.from_arrays(levels))


def stacked_frames(frames: Sequence[pd.DataFrame], keys: pd.Index) -> pd.DataFrame:
    """A frame for each key, as one."""
    return under_keys(pd.concat(frames), keys, list(map(len, frames)))


def key_columns(keys: pd.Index | None, taken: Collection[str]) -> dict[str, ExtensionArray]:
    """A column for each level of the keys. A name that is `taken` gets `key_` in front."""
    columns: dict[str, ExtensionArray] = {}
    if keys is None:
        return columns
    for level, given in enumerate(keys.names):
        default = "key" if keys.nlevels == 1 else f"key_{level}"
        name = default if given is None else str(given)
        while name in taken or name in columns:
            name = f"key_{name}"
        columns[name] = keys.get_level_values(level).array
    return columns
