"""Drawing a dataset from a model, in the form in which a user would hold it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TypeAlias

import jax
import numpy as np
import pandas as pd
from jax import Array
from jax.typing import ArrayLike

from mmljax.core.binding import up_to_date
from mmljax.core.dataset import tree_take
from mmljax.core.errors import DataError, ModelError
from mmljax.core.model import Model
from mmljax.core.observation import reading_of
from mmljax.core.programs import compiled
from mmljax.core.settings import in_float64
from mmljax.core.spaces import Space
from mmljax.core.spaces.layout import Theta
from mmljax.core.spaces.record import Labels, Record
from mmljax.core.template import Template
from mmljax.core.typing import Covariates
from mmljax.host.data.checks import common_length
from mmljax.host.data.covariates import side_by_side
from mmljax.host.data.groupings import groupings_of, with_labels
from mmljax.host.data.labels import decode
from mmljax.host.data.readers import check_outcomes, reader_of
from mmljax.host.data.schema import Schema, sized_for
from mmljax.host.data.stacks import one_table
from mmljax.host.data.support import bound_for, support_for
from mmljax.host.fitting import whole_number

# Past this, a float is no longer a whole number that a 64-bit integer can hold.
LARGEST_COUNT = 2.0**63

Sample: TypeAlias = np.ndarray | pd.DataFrame | pd.Categorical

NOT_DRAWN = (
    "The model gave NaN or infinite draws. Check that the likelihood integrates to 1 over `support` at these "
    "parameters, with all its normalising constants, and that any solver or `sample` function is finite "
    "there."
)


def fixed_covariates(x: object, sizes: list[int]) -> tuple[Covariates, list[int]]:
    """Covariates in 64 bits, and the sizes of the datasets to draw: those asked for, or the length of `x`."""
    read = Schema().new_covariates(x)
    rows = common_length(x=read)
    if rows is None and not sizes:
        raise DataError("Pass `n`, the number of observations to draw, or their covariates `x`.")
    if rows is not None and sizes not in ([], [rows]):
        raise DataError(f"`x` has {rows} rows, but `n` asks for {', '.join(map(str, sizes))}. Leave `n` out.")
    return read, sizes if rows is None else [rows]


def through_readers(models: Sequence[Model], x: object) -> tuple[list[Model], object]:
    """Models that take a whole table, as ordinary ones, with covariates that hold the columns of them all."""
    readers = [reader for model in models if (reader := reader_of(model))]
    if not readers:
        return list(models), x
    if len(readers) < len(models) or x is None or callable(x):
        raise ModelError(
            "A formula takes its covariates from a table. Pass one as `x`, and give every model a formula."
        )
    reads = [
        reader.read(one_table(x, "`x`", partial(reader.columns, with_y=False)), with_y=False)
        for reader in readers
    ]
    for read in reads:
        if read.reading.response != reads[0].reading.response:
            raise ModelError(
                f"The models have the different responses {reads[0].reading.response!r} and "
                f"{read.reading.response!r}, but are all given the values that are drawn. Give them one."
            )
    # Models that differ only in their `trials` have one name, so each is known by its place too.
    check_outcomes(
        {
            f"{place}: {model.name}": read.outcomes
            for place, (model, read) in enumerate(zip(models, reads, strict=True))
        }
    )
    plain = [read.model or model for read, model in zip(reads, models, strict=True)]
    return plain, side_by_side([read.x for read in reads])


def built_to_draw(model: Model, params: Mapping[str, ArrayLike], x: Covariates, n: int) -> Model:
    """The model, or what a template builds when there is no `y` yet."""
    model = model.for_params(params) if isinstance(model, Template) else model
    try:
        return model.sized(None, x, n) if isinstance(model, Model) else sized_for(model, None, x, n)
    except (AttributeError, TypeError) as error:
        if "NoneType" not in str(error):
            raise
        raise ModelError(
            f"The template failed ({error}). When data are to be drawn it gets None for `y`, and for `x` if "
            "none is given. Pass `x` if it needs that, or else a built model, such as a fit's `model`."
        ) from error


def as_held(space: Space | None, y: np.ndarray, discrete: bool) -> Sample:
    """Drawn data in a form that reads back as the same: a frame for a table, and labels for their codes."""
    if isinstance(space, Record):
        parts = {
            name: as_held(field.space, cells, bool(field.discrete))
            for field, at in space.places()
            for name, cells in zip(field.columns, y[:, at].T, strict=True)
        }
        return pd.DataFrame(parts)
    if isinstance(space, Labels) and not (space.are_codes and type(space.labels[0]) is int):
        return decode(space, y)
    whole = discrete and np.all((np.abs(y) < LARGEST_COUNT) & (y == np.floor(y)))
    return np.array(y, np.int64 if whole else float)


def _draw(model: Model, n: int, seed: Array, theta: Theta, x: Covariates) -> Array:
    # A fit's Monte Carlo draws start from the seed's own key, and must not be these data.
    key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), 2**31)
    return model.unrounded.sample(key, theta, x, n)


def sample(
    model: Model, params: Mapping[str, ArrayLike], *, n: int | None = None, x: object = None, seed: int = 0
) -> Sample:
    """Draw one dataset from a model.

    The model's sampler is used if it has one. Otherwise the distribution function of its log-likelihood is
    inverted over its `support`.

    Args:
        model: The model.
        params: A value for every parameter.
        n: The number of observations. With `x` it is the number of rows, and may be left out.
        x: The observations' covariates: an array, a frame, or a dict of arrays. For a formula, a table.
        seed: The same seed gives the same data.

    Returns:
        The observations on the first axis: integers if the support is discrete, and else float64. A table
        is a frame, and labels other than 0, 1, 2, ... are a pandas Categorical.

    Examples:
        >>> import mmljax as mml, numpyro.distributions as dist
        >>> coin = mml.Model.from_distributions({"p": dist.Beta(1, 1)}, lambda t: dist.Bernoulli(t["p"]))
        >>> print(mml.sample(coin, {"p": 0.3}, n=100_000).mean().round(1))
        0.3
    """
    (model,), x = through_readers([model], x)
    x = with_labels(x, groupings_of(model))
    x, (n,) = fixed_covariates(x, [] if n is None else [whole_number(n, "n", 1)])
    with in_float64(), up_to_date(model):
        model = bound_for(built_to_draw(model, params, x, n), None, x, n)
        seed = whole_number(seed, "seed", 0)
        theta = model.layout.check_inside(params, "params", partial=False, edges=True)
        y = np.asarray(compiled(_draw, model, n)(seed, theta, x))
    if not np.isfinite(y).all():
        raise ModelError(NOT_DRAWN)
    support = support_for(model, y, x)
    support.check_indexes(y, x)
    inside = support.contains(y[None], tree_take(x, None), False)[0]
    if not inside.all():
        row = int(np.argmin(inside))
        raise ModelError(
            f"The model's sampler drew {y[row]}, which is outside its support, {support.describe(x, row)}. "
            "Correct `sample` or `support`."
        )
    return as_held(reading_of(model, x), y, support.discrete)
