"""What reports call the flattened parameters."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from mmljax.core.data.inputs import reading_of
from mmljax.core.mixture.model import Mixture
from mmljax.core.model import Model
from mmljax.core.spaces.layout import element_names
from mmljax.core.spaces.record import Labels, prefix_of


def _titles(model: Model) -> dict[str, tuple[Hashable, ...]]:
    """What a regression calls its coefficients, by itself, in a mixture or in a table."""
    if model.columns:
        parts = [(prefix_of(column.key), _titles(column.model)) for column in model.columns]
        return {prefix + name: own for prefix, titles in parts for name, own in titles.items()}
    return _titles(model.component) if isinstance(model, Mixture) else dict(getattr(model, "titles", {}))


def labels_of(model: Model, x: Any = None) -> dict[str, tuple[Hashable, ...]]:
    """For each parameter whose last axis runs over columns or categories, their names.

    `x` is a dataset's covariates, which a support that depends on them needs.
    """
    space = reading_of(model, x)
    if isinstance(space, Labels):
        labels = {"p": space.labels}
    else:
        labels = {} if space is None else {f"{prefix_of(key)}p": own for key, own in space.labels.items()}
    return _fitting(model, labels | _titles(model))


def _fitting(model: Model, labels: Mapping[str, tuple[Hashable, ...]]) -> dict[str, tuple[Hashable, ...]]:
    spaces = model.params.items()
    return {
        name: labels[name]
        for name, own in spaces
        if labels.get(name) and own.shape[-1:] == (len(labels[name]),)
    }


def display_names(model: Model, x: Any = None) -> list[str]:
    """`layout.element_names()`, with `labels_of` for positions: `colour.p[red]`, `coefficients[dose]`."""
    return _written(model, labels_of(model, x))


def column_names(model: Model) -> list[str]:
    """What a study calls them. It draws labels as their codes, so only coefficients have names."""
    return _written(model, _fitting(model, _titles(model)))


def _written(model: Model, labels: Mapping[str, tuple[Hashable, ...]]) -> list[str]:
    names = []
    for name, own in model.params.items():
        if not (known := labels.get(name)):
            names += element_names(name, own.shape)
            continue
        # Labels such as 1 and "1" print alike.
        write = str if len(set(map(str, known))) == len(known) else repr
        names += [
            f"{name}[{','.join([*map(str, at[:-1]), write(known[at[-1]])])}]" for at in np.ndindex(own.shape)
        ]
    return names
