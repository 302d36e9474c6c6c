"""What reports call the flattened parameters."""

from typing import Any

import numpy as np

from mmljax.core.inputs import reading_of
from mmljax.core.layout import element_names
from mmljax.core.model import Model
from mmljax.core.record import Labels, prefix_of


def display_names(model: Model, x: Any = None) -> list[str]:
    """`layout.element_names()`, with a label in place of its code, as in `colour.p[red]`.

    `x` is a dataset's covariates, which a support that depends on them needs.
    """
    space = reading_of(model, x)
    if isinstance(space, Labels):
        labels = {"p": space.labels}
    else:
        labels = {} if space is None else {f"{prefix_of(key)}p": own for key, own in space.labels.items()}
    names = []
    for name, own in model.params.items():
        known = labels.get(name, ())
        if not known or own.shape[-1:] != (len(known),):
            names += element_names(name, own.shape)
            continue
        # Labels such as 1 and "1" print alike.
        write = str if len(set(map(str, known))) == len(known) else repr
        names += [
            f"{name}[{','.join([*map(str, at[:-1]), write(known[at[-1]])])}]" for at in np.ndindex(own.shape)
        ]
    return names
