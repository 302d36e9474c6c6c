"""Giving names to the outcomes of any model of categories, from data that hold labels."""

import copy
from collections.abc import Hashable

import numpyro.distributions as dist
import pandas as pd

from mmljax.core.dataset import Levels, listed, rows_like
from mmljax.core.distributions import innermost, space_of
from mmljax.core.errors import DataError
from mmljax.core.likelihood.base import Likelihood, without_computing
from mmljax.core.model import Model
from mmljax.core.observation import reading_of
from mmljax.core.recipe import Recipe
from mmljax.core.settings import in_float64
from mmljax.core.spaces import Binary, Categories, Counts, Ordered
from mmljax.core.spaces.base import is_traced
from mmljax.core.spaces.layout import unit_of
from mmljax.core.spaces.record import Labels, labelled
from mmljax.core.typing import Covariates
from mmljax.host.data.observations import Observed, arranged


def _outcomes(likelihood: Likelihood, x: Covariates) -> tuple[int, tuple[int, ...]] | None:
    """The number of categories and the shape of a row, if that is one of them or a vector of them."""
    space = likelihood.support_of_rows(x)
    is_series = space is None and likelihood.has_distribution and not likelihood.independent
    if is_series:
        space = space_of(likelihood.example_distribution(x))
    if not isinstance(space, Counts) or len(space.shape) > 1 + is_series or is_traced(space.upper):
        return None
    # NumPyro's arrays of booleans are read as counts from 0 to 1.
    is_binary = isinstance(space, Binary) or (space.shape and repr((space.lower, space.upper)) == "(0, 1)")
    return (space.upper + 1, space.shape[is_series:]) if is_binary or isinstance(space, Categories) else None


def _is_ordinal(model: Model, x: Covariates) -> bool:
    likelihood = model.unrounded
    distribution = likelihood.has_distribution and likelihood.example_distribution(likelihood.first_unit(x))
    has_cutpoints = any(isinstance(unit_of(space), Ordered) for space in model.params.values())
    return has_cutpoints or isinstance(innermost(distribution), dist.OrderedLogistic)


def is_order_chosen(y: Observed, levels: Levels) -> bool:
    """Words that are merely in alphabetical order, as pandas and the reader leave them, may mean nothing."""
    column = y.value.iloc[:, 0] if isinstance(y.value, pd.DataFrame) else y.value
    # Datasets or columns that declare different orders leave none declared.
    is_declared = levels.declared and getattr(getattr(column, "dtype", None), "ordered", False)
    labels = levels.labels
    words = [label for label in labels if isinstance(label, str)]
    return bool(is_declared) or len(words) < 2 or len(labels) < 3 or words != sorted(words)


def unordered(labels: tuple[Hashable, ...], name: str) -> DataError:
    return DataError(
        f"The model is ordinal, but the labels of {name} have only their alphabetical order: "
        f"{listed(labels)}. State their order, with pandas.Categorical(y, [...], ordered=True)."
    )


def _named(model: Model, labels: tuple[Hashable, ...], shape: tuple[int, ...]) -> Model:
    """The same copy for each dataset of a batch, so that they agree on their model."""
    # Labels are told apart by how they are written, since False equals 0.
    key = (_named, repr(labels), shape)
    twin = model.cache.get(key)
    if twin is None or not Recipe.of(model, lambda binder: model).makes(twin):
        twin = model.cache[key] = copy.copy(model)
        twin.coding = labelled(labels, shape)
    twin.name = model.name
    return twin


def with_labels(model: Model, y: Observed | None, x: Covariates) -> Model:
    """A copy that reads the labels in `y` as its categories, or else the model itself.

    A model that has labels already keeps them, and numbers that are its codes are taken as they are.
    """
    if y is None or not y.has_named_cells:
        return model
    rows = rows_like(x, len(y))
    with in_float64():
        found = without_computing(lambda x: _outcomes(model.unrounded, x), rows)
    if found is None or isinstance(reading_of(model, x), Labels):
        return model
    k, shape = found
    if not (shape or y.has_names):
        return model
    cells = y.cells() if shape else y
    levels = cells.labels()
    assert levels is not None
    if all(isinstance(label, int) and 0 <= label < k for label in levels.labels):
        return model
    if len(levels.seen) > k:
        advice = "Correct the data, or the model's support."
        if shape:
            advice = (
                f"Each row is {shape[0]} columns that share their labels. Code any others as 0 to {k - 1}."
            )
        raise DataError(
            f"`y` has {len(levels.seen):,} labels ({listed(levels.seen)}), but the model has {k} categories. "
            + advice
        )
    labels = arranged(cells, k, exchangeable=False)
    with in_float64():
        if not is_order_chosen(cells, levels) and without_computing(lambda x: _is_ordinal(model, x), rows):
            raise unordered(labels, y.name)
    return _named(model, labels, shape)
