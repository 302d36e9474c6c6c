"""Tables of mixed columns, each with a model of its own."""

import hashlib
import pickle
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from mmljax.core.dataset import example_row, tree_take
from mmljax.core.errors import ModelError
from mmljax.core.likelihood.base import without_computing
from mmljax.core.likelihood.product import Column
from mmljax.core.model import Model
from mmljax.core.settings import in_float64
from mmljax.core.spaces import Categories, Space
from mmljax.core.spaces.base import is_traced
from mmljax.core.spaces.record import Field, Labels, Record, columns_of, labelled
from mmljax.core.table import Product, by_key
from mmljax.core.template import Template, takes_covariates
from mmljax.core.typing import Covariates, PyTree
from mmljax.core.user_code import naming
from mmljax.host.data.observations import Observed, arranged, observed
from mmljax.models.discrete import Categorical

Models = Mapping[Hashable, Model]
Shape = tuple[int, ...]


def _check_model(key: Hashable, model: object) -> None:
    if not isinstance(model, Model):
        raise ModelError(
            f"Column {key!r} needs a model, such as models.normal() with its parentheses, not {model!r}."
        )
    if isinstance(model, _Table | Product):
        raise ModelError(f"Column {key!r} has a table as its model. Merge the two dicts of columns.")
    if isinstance(model, Template):
        return
    if not model.independent or model.code is not None:
        fault = "brings its own code" if model.independent else "is of dependent data"
        raise ModelError(
            f"Column {key!r} cannot have {model.name or 'this model'!r} as its model, which {fault}. A "
            "column needs independent rows and the MML87 formula. Fit it apart, and add the lengths."
        )


def _observations(model: Model, width: int, x: Covariates) -> tuple[Space | None, bool | None, Shape, bool]:
    """What a column's model observes, if that is discrete, its shape, and if its space depends on `x`."""
    likelihood = model.unrounded

    def moves(x: Covariates) -> bool:
        space = likelihood.support_at(x)
        return space is not None and any(map(is_traced, vars(space).values()))

    # Any row of covariates gives the kind of space, and ones are less often degenerate than zeros.
    x = jax.tree.map(np.ones_like, x)
    space = likelihood.support_at(jax.device_put(x))
    if isinstance(space, Record):
        raise ModelError("A model of a table cannot be a column of another.")
    shape: Shape = (width,) if width > 1 else ()
    if space is not None:
        shape = space.shape
    elif likelihood.has_sampler:
        shape = likelihood.example_draw(tree_take(x, None), 1).shape
    if shape != (width,) and not (shape == () and width == 1):
        raise ModelError(
            f"Its model's observations have the shape {shape}, but its key names {width} column(s). A model "
            "of vectors needs a tuple of names as its key, one for each element."
        )
    discrete = likelihood.is_discrete(tree_take(x, None), 1) if space is None else space.discrete
    return space, discrete, shape, x is not None and without_computing(moves, x)


def _without_repeats(models: Models) -> Models:
    """The models, with one object for all those that have the same code and close over the same values.

    That one is then traced for them all. The catalogue's copies hold the very same objects, which is quick to
    see. Others are compared by their pickles, if they have a namesake to be compared with.
    """

    def holdings(model: Model) -> Hashable:
        return type(model), *((name, id(value)) for name, value in model.__getstate__().items())

    def contents(model: Model) -> Hashable:
        # What a model closes over may refuse to be pickled in any way, and it then stands only for itself.
        with suppress(Exception):
            if namesakes[type(model), model.name] > 1:
                return hashlib.sha256(pickle.dumps(model)).digest()
        return model

    def merged(models: Models, identify: Callable[[Model], Hashable]) -> Models:
        firsts: dict[Hashable, Model] = {}
        distinct = dict.fromkeys(models.values())
        chosen = {model: firsts.setdefault(identify(model), model) for model in distinct}
        return {key: chosen[model] for key, model in models.items()}

    distinct = merged(models, holdings)
    namesakes = Counter((type(model), model.name) for model in set(distinct.values()))
    return merged(distinct, contents)


def _column(
    key: Hashable, unbuilt: Model, start: int, cells: Observed | None, x: Covariates, n: int | None
) -> tuple[Column, Field, bool]:
    """A column that starts at this element of a row, its field, and whether its space depends on `x`."""
    takes_x = takes_covariates(unbuilt)
    x = x if takes_x else None
    with naming(f"Column {key!r}"):
        model = unbuilt.sized(cells, x, n)
    _check_model(key, model)
    width = len(columns_of(key))
    known = ("observations", width, x is None)
    if known not in model.cache:
        with jax.core.eval_context(), in_float64(), naming(f"Column {key!r}"):
            model.cache[known] = _observations(model, width, example_row(x))
    space, discrete, shape, moves = model.cache[known]
    space = space if shape else model.coding or space
    if isinstance(space, Categories) and not (isinstance(space, Labels) or shape or moves):
        exchangeable = isinstance(model, Categorical) and model.exchangeable
        space = labelled(arranged(cells, space.upper + 1, exchangeable=exchangeable))
    if isinstance(model, Categorical):
        # The field holds the labels. Without them, all columns of as many categories are alike.
        model = model.unnamed or model
    return Column(model, key, slice(start, start + width), shape, takes_x), Field(key, space, discrete), moves


class _Table(Template):
    """The product of the columns' models, once they are built for the data and their labels are known."""

    def __init__(self, models: Models) -> None:
        self.models = dict(models)
        self.name = "independent columns"
        self.takes_covariates = any(map(takes_covariates, models.values()))

    def sized(self, y: PyTree, x: Covariates, n: int | None = None) -> Model:
        y = observed(y)
        names = tuple(name for key in self.models for name in columns_of(key))
        columns: list[Column] = []
        fields = []
        moving = set()
        for key, unbuilt in _without_repeats(self.models).items():
            cells = None if y is None else y.column(key, names)
            column, field, moves = _column(key, unbuilt, columns[-1].at.stop if columns else 0, cells, x, n)
            columns.append(column)
            fields.append(field)
            moving |= {key} if moves else set()
        record = Record(fields)
        # Labels are told apart by how they are written, since False equals 0.
        parts = ([column.model for column in columns], repr(record.labels), moving)
        latest = self.cache.get(Product)
        if latest is None or self.cache.get(Column) != parts:
            with jax.core.eval_context(), in_float64():
                latest = Product(columns, record, frozenset(moving))
            self.cache.update({Product: latest, Column: parts})
        return latest

    def fix(self, /, **values: ArrayLike) -> Model:
        models = {}
        for key, fixed in by_key(values, self.models).items():
            with naming(f"Column {key!r}"):
                models[key] = self.models[key].fix(**fixed) if fixed else self.models[key]
        return _Table(models)


def _key(key: Hashable) -> Hashable:
    names = tuple(name.item() if isinstance(name, np.generic) else name for name in columns_of(key))
    if not names or any(isinstance(name, bool | tuple) or name is None for name in names):
        raise ModelError(f"A column is given by its name or position, or by a tuple of those, not {key!r}.")
    return names if len(names) > 1 else names[0]


def independent(columns: Mapping[Any, Model]) -> Model:
    """A table whose columns are independent, each with its own model. A missing cell is left out.

    `y` is a frame, a dict of columns or a structured array, whose other columns are ignored. In a plain
    array, integer keys are positions, and other keys name its columns in order. A parameter is called
    `"<column>.<name>"`, and a fit's `model.labels` has the labels of each categorical column.

    Args:
        columns: The model of each column. A tuple of columns may share a model of vectors. Those models that
            take covariates are given `x`.
    """
    if not isinstance(columns, Mapping) or not columns:
        raise ModelError(
            '`columns` must be a dict from column to model, such as {"height": models.normal()}.'
        )
    keys = [_key(key) for key in columns]
    counts = Counter(str(name) for key in keys for name in columns_of(key))
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ModelError(f"Column {repeated[0]!r} has two models. Each column is coded once.")
    for key, model in zip(keys, columns.values(), strict=True):
        _check_model(key, model)
    return _Table(dict(zip(keys, columns.values(), strict=True)))
