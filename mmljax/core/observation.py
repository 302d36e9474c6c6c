"""What a model says about the form of one observation. Tracing finds it, so nothing is compiled."""

import jax

from mmljax.core.dataset import example_row, form_of_rows, rows_like
from mmljax.core.errors import DataError
from mmljax.core.likelihood.base import Likelihood, without_computing
from mmljax.core.model import Model
from mmljax.core.settings import in_float64
from mmljax.core.spaces.record import Field, Labels, Record
from mmljax.core.typing import Covariates


def may_name(model: Model) -> bool:
    """Whether the model's support may have columns or labels, as far as is known without `x`."""
    has_names = callable(model.support) or isinstance(model.support, Record | Labels)
    return model.unrounded.takes_padding and (has_names or isinstance(model.log_likelihood, Likelihood))


def _without_traced_space(field: Field) -> Field:
    traced = field.space and any(isinstance(value, jax.core.Tracer) for value in vars(field.space).values())
    return Field(field.key, None, field.discrete) if traced else field


def reading_of(model: Model, x: Covariates) -> Record | Labels | None:
    """The model's support if that says how `y` is read, as a table or as labels, and otherwise None.

    `x` is a dataset's covariates. A field whose space depends on them is given no space.
    """
    if model.coding is not None or not may_name(model):
        return model.coding
    # Tables that differ only in their labels may share `model.cache`, but each likelihood has its own.
    facts = model.unrounded.cache
    if reading_of not in facts:
        with in_float64():
            space = without_computing(model.unrounded.support_at, example_row(x))
        if isinstance(space, Record):
            space = Record([_without_traced_space(field) for field in space.fields])
        facts[reading_of] = space if isinstance(space, Record | Labels) else None
    return facts[reading_of]


def check_shape(shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    """Refuse a `y` whose rows do not have the `expected` shape. A column can stand for a vector."""
    given = shape[1:]
    if given != expected and not {given, expected} <= {(), (1,)}:
        whole = ", or pass independent=False if it describes them all." if shape == expected else "."
        raise DataError(
            f"`y` has the shape {shape}, so each observation has the shape {given}, but the model's "
            f"support has the shape {expected}. Put the observations on the first axis"
            + (whole if expected else ", or use `fit_many` for several datasets.")
        )


def _shape_taken(likelihood: Likelihood, shape: tuple[int, ...], x: Covariates) -> tuple[int, ...]:
    space = without_computing(likelihood.support_at, example_row(x))
    if space is not None:
        check_shape(shape, space.shape)
        return space.shape
    if shape[1:] != (1,):
        return shape[1:]
    # A column left as it is would broadcast against a vector of means, to a matrix, with no error.
    return (1,) if likelihood.has_sampler and likelihood.example_draw(x, shape[0]).shape == (1,) else ()


def observation_shape(model: Model, shape: tuple[int, ...], x: Covariates) -> tuple[int, ...]:
    """The shape in which the likelihood takes each row of a `y` of this shape. Each form is traced once."""
    key = (observation_shape, shape[model.independent :], form_of_rows(x))
    if key not in model.cache:
        with in_float64():
            model.cache[key] = _shape_taken(model.unrounded, shape, rows_like(x, shape[0]))
    return model.cache[key]
