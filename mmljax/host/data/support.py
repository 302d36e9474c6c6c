"""What a model's support says of each row: whether it is possible, and which of its values are continuous."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from mmljax.core.binding import BoundModel, bind
from mmljax.core.dataset import BLOCK_ELEMENTS, Data, tree_take
from mmljax.core.distributions import admits, elementwise
from mmljax.core.errors import DataError
from mmljax.core.fisher.from_support import known_support
from mmljax.core.jaxpr.graph import Graph
from mmljax.core.jaxpr.integers import indexes_within
from mmljax.core.likelihood.base import Likelihood, form_of, without_computing
from mmljax.core.model import Model
from mmljax.core.observation import reading_of
from mmljax.core.programs import compiled
from mmljax.core.rounding.censoring import Ends
from mmljax.core.settings import in_float64
from mmljax.core.spaces import Box, Censored, Circle, Counts, Space
from mmljax.core.spaces.base import is_traced
from mmljax.core.spaces.layout import Theta
from mmljax.core.spaces.record import Record, by_column
from mmljax.core.typing import Covariates

# Compiled checks always see this many rows, or fewer if rows are wide, so each is compiled once.
BLOCK_ROWS = 8192

# A test of one unit, which gives a flag for the unit or for each of its rows or cells.
Check = Callable[[Model, Array, Covariates], Array | None]


def by_row(flags: np.ndarray) -> np.ndarray:
    """Whether all the flags of a row are set, for an array with the axes (datasets, rows, ...)."""
    return np.asarray(flags.all(tuple(range(2, flags.ndim)))) if flags.ndim > 2 else flags


def all_by_dataset(flags: np.ndarray) -> np.ndarray:
    """Whether all the flags of a dataset are set, for an array with the datasets on its first axis."""
    # Most often all are set, and NumPy sees that many times faster than it reduces short rows.
    if flags.all():
        return np.ones(len(flags), bool)
    return np.asarray(flags.reshape(len(flags), -1).all(1))


def _in_blocks(function: Callable[..., Array], y: np.ndarray, x: Covariates, block: int) -> np.ndarray:
    """A compiled function of rows of `y` and `x`, in blocks of one size. A shorter `x` is repeated."""
    elements = sum(leaf[0].size for leaf in jax.tree.leaves((y, x)))
    block = max(1, min(block, BLOCK_ELEMENTS // elements))
    period = len((jax.tree.leaves(x) or [y])[0])
    parts = []
    with in_float64():
        for start in range(0, len(y), block):
            index = np.minimum(np.arange(start, start + block), len(y) - 1)
            parts.append(np.asarray(function(y[index], tree_take(x, index % period))))
    return np.concatenate(parts)[: len(y)]


def _in_space(model: Model, y: Array, x: Covariates) -> Array:
    return known_support(model.unrounded, x).contains(y)


def _at_censoring_point(model: Model, y: Array, x: Covariates) -> Array:
    space = model.unrounded.support_at(x)
    assert isinstance(space, Censored | Record)
    return space.at_censoring_point(y)


def _ends_reached(model: Model, y: Array, x: Covariates) -> Array:
    space = model.unrounded.support_at(x)
    assert isinstance(space, Ends)
    return space.reached(y)


def _admitted(likelihood: Likelihood, theta: Theta, y: Array, x: Covariates) -> Array | None:
    """NumPyro's test of a unit, for dependent data and for supports that are none of our spaces."""
    distribution = likelihood.distribution(theta, x)
    constraint = elementwise(distribution.support)
    is_unbounded = constraint is constraints.real or constraint is constraints.circular
    if is_unbounded or constraints.is_dependent(constraint):
        return None
    if y.shape != distribution.shape():
        return None  # The likelihood itself refuses this, and says why.
    inside = admits(distribution, y)
    return inside.all() if likelihood.independent or not inside.ndim else inside.reshape(len(y), -1).all(1)


def _in_constraint(model: Model, y: Array, x: Covariates) -> Array | None:
    return _admitted(model.unrounded, model.unrounded.example_theta(), y, x)


def _indexes_within(model: Model, y: Array, x: Covariates) -> Array | None:
    """Whether the indexes that a unit takes from `x` are in range, or None if it takes none."""
    if model.uncensored is not None:
        return _indexes_within(model.uncensored, y[..., 0], x)
    if model.submodels and not model.independent:
        # The model of one row can say which row is at fault.
        return jax.vmap(partial(_indexes_within, model.submodels[0].model))(y, x)
    return indexes_within(model.unrounded.log_prob, model.unrounded.example_theta(), y, x)


def _of_units(check: Check, model: Model, y: Array, x: Covariates) -> Array | None:
    return jax.vmap(partial(check, model))(y, x)


def _read_form(model: BoundModel, n: int, y: Array, x: Covariates) -> dict[str, object]:
    """The attributes of a `Support` that tracing shows."""
    likelihood = model.unrounded
    unit = likelihood.first_unit((y, x))
    space = likelihood.support_of_rows(x)
    fixed = None
    check: Check | None = None
    if isinstance(space, Box | Counts | Circle) and not any(map(is_traced, vars(space).values())):
        fixed = space
    elif space is not None:
        check = _in_space
    elif likelihood.has_distribution:
        theta = {name: np.zeros(domain.shape) for name, domain in model.params.items()}
        program = Graph(partial(_admitted, likelihood), theta, *unit)
        # Where the support moves with the parameters, no observation is impossible in advance.
        if program.results and program.downstream(program.arguments[0]).isdisjoint(program.results):
            check = _in_constraint
    # No model of the catalogue takes an index from `x`.
    binding = model.binding
    is_catalogue = binding.recipe is None and all(function.is_pure for function in binding.functions)
    return {
        "kind": None if space is None else type(space),
        "discrete": bool(likelihood.is_discrete(x, n, by_drawing=False)),
        "censored": any(isinstance(part, Censored) for part in by_column(space)),
        "has_indexes": x is not None and not is_catalogue and _indexes_within(model, *unit) is not None,
        "fixed": fixed,
        "check": check,
    }


@dataclass(frozen=True)
class Support:
    """A model's support, for datasets shaped like one example. Use `support_for` to get one.

    Its methods take `y` with the axes (datasets, rows, ...), and `x` likewise unless it is shared.

    Attributes:
        kind: The class of the space, or None if the model does not give one.
        discrete, censored: Whether observations are. A table is discrete if all its columns are, and censored
            if any is.
        record: For a table, its columns and labels; else None.
        fixed, check: The space if NumPy can check it, and otherwise any test of a unit.
    """

    model: Model
    record: Record | None
    kind: type[Space] | None
    discrete: bool
    censored: bool
    has_indexes: bool
    fixed: Space | None
    check: Check | None

    def _compiled(self, check: Check, y: np.ndarray, x: Covariates, shared_x: bool) -> np.ndarray:
        function = compiled(_of_units, check, self.model)
        if not self.model.independent and (self.kind is None or check is _indexes_within):
            each = _in_blocks(function, y, tree_take(x, None) if shared_x else x, BLOCK_ROWS // y.shape[1])
            return np.broadcast_to(each.reshape(len(y), -1), y.shape[:2])

        def rows(array: np.ndarray) -> np.ndarray:
            return array.reshape(-1, *array.shape[2:])

        flags = _in_blocks(function, rows(y), x if shared_x else jax.tree.map(rows, x), BLOCK_ROWS)
        return flags.reshape(*y.shape[:2], *flags.shape[1:])

    def contains(self, y: np.ndarray, x: Covariates, shared_x: bool) -> np.ndarray:
        """Whether each finite row lies in the support or on its edge."""
        space = self.fixed
        if isinstance(space, Box):
            return by_row((y >= np.asarray(space.low)) & (y <= np.asarray(space.high)))
        if isinstance(space, Counts):
            within = (y >= np.asarray(space.lower)) & (y <= np.asarray(space.upper))
            return by_row(within & (y == np.floor(y)))
        if self.check is None:
            return np.ones(y.shape[:2], bool)
        return self._compiled(self.check, y, x, shared_x)

    def indexes_within(self, y: np.ndarray, x: Covariates, shared_x: bool) -> np.ndarray:
        """Whether every index that the model takes from each row of `x` is in range."""
        if not self.has_indexes:
            return np.ones(y.shape[:2], bool)
        return self._compiled(_indexes_within, y, x, shared_x)

    def check_indexes(self, y: np.ndarray, x: Covariates) -> None:
        """Refuse one dataset whose covariates index past the end of an array."""
        within = self.indexes_within(y[None], x, True)[0]
        if not within.all():
            where = f", at row {within.argmin()}" if within.any() else ""
            raise DataError(
                f"The model takes an index from `x` that is out of range{where}. "
                "Codes must run from 0 to one less than the length of the array that they index, and a "
                "parameter that is indexed by labels needs an element for each label."
            )

    def at_censoring_point(self, y: np.ndarray, x: Covariates, shared_x: bool) -> np.ndarray:
        """A flag for each row, or for each cell of a table."""
        if isinstance(self.fixed, Censored):
            return self.fixed.at_censoring_point(y)
        return self._compiled(_at_censoring_point, y, x, shared_x)

    def is_one_sided(self, y: np.ndarray, x: Covariates, shared_x: bool) -> np.ndarray:
        """For each dataset of intervals, whether all of them reach the same end of the support."""
        return np.any(np.all(self._compiled(_ends_reached, y, x, shared_x), axis=1), axis=1)

    def describe(self, x: Covariates, row: int) -> str:
        """The support of one row of a dataset, in words."""
        with in_float64():
            x = jax.tree.map(jnp.asarray, tree_take(x, row) if self.model.independent or self.kind else x)
            likelihood = self.model.unrounded
            return str(likelihood.support_at(x) if self.kind else likelihood.example_distribution(x).support)


def bound_for(model: Model, y: np.ndarray | None, x: Covariates, n: int) -> BoundModel:
    """The model, bound for `n` such rows. A binding for independent rows serves any number of them."""
    if isinstance(model, BoundModel) and model.independent:
        return model
    with in_float64():
        return bind(model, Data(y, x, np.empty(n)))


def support_for(model: Model, y: np.ndarray, x: Covariates) -> Support:
    """The model's support, for datasets like this one, which is in float64. Each form is traced once."""
    model = bound_for(model, y, x, len(y))
    with in_float64():
        key = (Support, form_of(model.unrounded.unit_form((y, x))))
        if key not in model.cache:
            model.cache[key] = without_computing(partial(_read_form, model, len(y)), y, x)
    reading = reading_of(model, x)
    return Support(model, reading if isinstance(reading, Record) else None, **model.cache[key])
