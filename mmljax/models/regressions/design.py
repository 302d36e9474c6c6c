"""What a regression reads from its covariates: the columns, and any offset and numbers of trials."""

from collections.abc import Hashable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.errors import DataError
from mmljax.core.model import Model
from mmljax.core.padding import Padding
from mmljax.core.spaces import Box, Space, real
from mmljax.core.spaces.layout import Theta
from mmljax.core.typing import AnyArray, Covariates
from mmljax.models.columns import Columns, PaddedColumns, named


class Rows(NamedTuple):
    """A dataset as a regression sees it. Unless it has its own, each offset is 0 and each row one trial."""

    y: Array
    weights: Array
    table: Array
    offset: Array
    trials: Array


def one_column(x: Covariates, name: Hashable | None, use: str) -> Columns | None:
    """The column of numbers that the argument `use` names, if it names any."""
    if name is None:
        return None
    column = Columns(x, (name,), argument=use)
    if column.has_labels:
        raise DataError(f"`{use}` names the column {name!r}, which holds labels and not numbers.")
    return column


@dataclass(frozen=True)
class Design:
    """The linear predictor `intercept + columns @ coefficients + offset`, and a binomial's trials."""

    columns: Columns
    has_intercept: bool = True
    offset_column: Columns | None = None
    trials_column: Columns | None = None

    @property
    def k(self) -> int:
        return len(self.columns.names)

    @property
    def has_trials(self) -> bool:
        return self.trials_column is not None

    @property
    def listed(self) -> str:
        """The columns' names, for a message."""
        return named(self.columns.names)

    @property
    def params(self) -> dict[str, Space]:
        return self.by_name(real(), Box(-jnp.inf, jnp.inf, (self.k,)))

    def by_name(self, intercept: Any, coefficients: Any) -> dict[str, Any]:
        """The arguments, under the names of those parameters that the predictor has."""
        return ({"intercept": intercept} if self.has_intercept else {}) | {"coefficients": coefficients}

    def offset(self, x: Covariates, rows: tuple[int, ...] = (), xp: ModuleType = jnp) -> Any:
        column = self.offset_column
        return xp.zeros(rows) if column is None else column.table(x, rows, xp)[..., 0]

    def trials(self, x: Covariates, rows: tuple[int, ...] = (), xp: ModuleType = jnp) -> Any:
        column = self.trials_column
        return xp.ones(rows) if column is None else column.table(x, rows, xp)[..., 0]

    def predictor(self, theta: Theta, x: Covariates) -> Array:
        """The linear predictor of one row."""
        total = theta.get("intercept", 0) + self.columns.table(x, (), jnp) @ theta["coefficients"]
        return total if self.offset_column is None else total + self.offset(x)

    def rows(self, y: Array, weights: Array, x: Covariates) -> Rows:
        table = self.columns.table(x, y.shape, jnp)
        return Rows(y, weights, table, self.offset(x, y.shape), self.trials(x, y.shape))

    def padded(self, width: int) -> "Design":
        """The design of a twin with room for `width` columns. It serves with an offset and without."""
        trials = PaddedColumns(1, "trials") if self.has_trials else None
        return Design(PaddedColumns(width), self.has_intercept, PaddedColumns(1, "offset"), trials)

    def padding(self, twin: Model, width: int) -> Padding[Model]:
        """How the `twin` of that design stands for a model of this one."""
        spare = width - self.k

        def columns(x: Covariates, rows: tuple[int, ...]) -> np.ndarray:
            return np.pad(self.columns.table(x, rows, np), [(0, 0), (0, spare)])

        def others(x: Covariates, rows: tuple[int, ...]) -> dict[str, AnyArray]:
            return {"offset": self.offset(x, rows, np)[:, None], "trials": self.trials(x, rows, np)[:, None]}

        return Padding(twin, "coefficients", spare, columns, others)
