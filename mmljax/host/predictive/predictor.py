"""Which rows are to be predicted, under which approximation, and the checks of what comes back."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Real

import jax
import numpy as np
import pandas as pd

from mmljax.core.dataset import example_row, padded_size, tree_take
from mmljax.core.errors import DataError, ModelError
from mmljax.core.likelihood.base import without_computing
from mmljax.core.model import Model
from mmljax.core.optimise.objective import Problem
from mmljax.core.series.forecasts import angles_of
from mmljax.core.settings import in_float64
from mmljax.core.typing import Covariates, PyTree
from mmljax.core.uncertainty.prediction import Level
from mmljax.host.data.checks import common_length
from mmljax.host.data.conversion import to_pandas
from mmljax.host.data.schema import Schema
from mmljax.host.data.support import bound_for, support_for
from mmljax.host.derivation import Flattened, recorded
from mmljax.host.effects import FittedEffects
from mmljax.host.forecasting import BLOCK
from mmljax.host.prediction import without_labels
from mmljax.host.predictive import probabilities
from mmljax.host.predictive.blocks import Rows, batches, common_rows, spread_over
from mmljax.host.predictive.intervals import Question, dependent_rows, ends_of_rows
from mmljax.host.predictive.residuals import conditions_of
from mmljax.host.sources import Sources
from mmljax.host.uncertainty.approximations import Approximated, Approximations
from mmljax.host.uncertainty.intervals import normal_quantile

TARGETS = ("observation", "mean")


def _is_numeric(labels: tuple) -> bool:
    """Whether labels are numbers in increasing order, so that two of them bound those in between."""
    return all(isinstance(label, Real) for label in labels) and bool(
        (np.diff(np.array(labels, float)) > 0).all()
    )


@dataclass(frozen=True, eq=False)
class Predictor:
    """It serves the fits that succeeded. Each result has an axis of fits, with NaN for the others."""

    model: Model
    schema: Schema
    sources: Sources
    approximations: Approximations
    effects: FittedEffects

    @property
    def _shape(self) -> tuple[int, ...]:
        shape = self.schema.shape or ()
        return shape[:-1] if self.model.uncensored else shape

    @property
    def _values(self) -> np.ndarray:
        return self.approximations.assessor.estimates.values

    def _has_rows(self, x: object) -> bool:
        return x is not None or self.schema.x is not None or not self.model.independent

    def _count(self) -> int:
        return common_rows(self.sources, self.approximations.succeeded, "Pass `x`.")

    def _length(self, x: object) -> int:
        """The number of rows, for a result that has no fit to count them."""
        if x is not None:
            return len(jax.tree.leaves(to_pandas(x, "`x`"))[0])
        if self._has_rows(x):
            raise DataError("No fit succeeded, so there are no fitted values.")
        return 1

    def _new(self, x: object) -> Covariates:
        read = self.schema.new_covariates(x)
        if read is not None and self.model.independent:
            like_y = np.zeros((common_length(x=read) or 0, *(self.schema.shape or ())))
            support_for(self.model, like_y, read).check_indexes(like_y, read)
        return read

    def _independent(self, new: Covariates, positions: np.ndarray) -> Iterator[tuple[np.ndarray, Rows]]:
        """The places among `positions` of some fits, and the covariates of their rows."""
        if new is not None or self.schema.x is None:
            yield np.arange(len(positions)), Rows(tree_take(new, None), common_length(x=new) or 1)
            return
        count = self._count()
        for batch in batches(self.sources, np.isin(np.arange(len(self._values)), positions)):
            if not batch.data.weights[:, :count].all():
                raise DataError("Rows of weight zero were not fitted. Pass `x`, with the rows to predict.")
            yield np.searchsorted(positions, batch.positions), Rows(batch.data.x, count)

    def _blocks(self, x: object, position: int) -> Iterator[tuple[PyTree, int]]:
        """The rows to be predicted from dependent data, and their count, in blocks that bound the memory."""
        if x is None:
            yield None, self._count()
            return
        data = self.sources.dataset(position)
        new = self.effects.new_rows(x, data) if self.model.groupings else self._new(x)
        count = len(jax.tree.leaves(new)[0])
        # Where each row has parameters of its own, the rows go together.
        size = (
            count if self.model.unrounded.is_pointwise else min(padded_size(count), max(len(data.y), BLOCK))
        )
        for start in range(0, count, size):
            yield (
                tree_take(new, np.minimum(np.arange(start, start + size), count - 1)),
                min(size, count - start),
            )

    def _dependent_ends(
        self, x: object, position: int, approximation: PyTree, of_mean: bool, level: Level
    ) -> np.ndarray:
        data = self.sources.dataset(position)
        model = self.sources.parts[self.sources.owners[position]].model
        question = self._question(bound_for(model, data.y, data.x, len(data.y)), of_mean)
        parts = []
        for new, count in self._blocks(x, position):
            rows = dependent_rows(question, approximation, data, new)
            parts.append(ends_of_rows(question, approximation, level, rows._replace(length=count)))
        ends = np.concatenate(parts, 1)
        ends[:, : model.unrounded.lead] = np.nan
        return ends

    def _question(self, model: Model, of_mean: bool) -> Question:
        return Question(Problem(model, self.approximations.method), self._shape, of_mean)

    def _ends(self, x: object, of_mean: bool, level: Level, fits: Sequence[Approximated]) -> np.ndarray:
        new = self._new(x) if self.model.independent else None
        parts = []
        for positions, each in fits:
            if not self.model.independent:
                for place, position in enumerate(positions):
                    ends = self._dependent_ends(
                        x, position, tree_take(each, slice(place, place + 1)), of_mean, level
                    )
                    parts.append((positions[[place]], ends))
                continue
            question = self._question(self.model, of_mean)
            for places, rows in self._independent(new, positions):
                parts.append(
                    (positions[places], ends_of_rows(question, tree_take(each, places), level, rows))
                )
        positions, ends = map(np.concatenate, zip(*parts, strict=True))
        ends = spread_over(positions, ends, len(self._values))
        return ends if self._has_rows(x) else ends[:, 0]

    def _mean_ends(self, x: object, level: Level, means: Callable[[], np.ndarray]) -> np.ndarray:
        """Where the normal reaches parameters that give no mean, as a t's `df` below 1, draws stand in."""
        approximations = self.approximations
        ends = self._ends(x, True, level, approximations.parts)
        is_lost = np.isnan(ends).any(-1)
        if not is_lost[approximations.succeeded].any() or approximations.method == "ml":
            return ends
        is_lost &= np.isfinite(means()).reshape(is_lost.shape)
        if self._has_rows(x):
            is_lost[:, : self.model.unrounded.lead] = False
        positions = np.flatnonzero(is_lost.reshape(len(ends), -1).any(1) & ~approximations.is_drawn)
        if len(positions):
            drawn = Approximated(positions, approximations.draws(positions))
            ends[is_lost] = self._ends(x, True, level, [drawn])[is_lost]
        return ends

    @property
    def angles(self) -> np.ndarray:
        """A flag for each column of a table, or one for the whole value."""
        with in_float64():
            return without_computing(
                lambda x: angles_of(self.model.unrounded.support_at(x)), example_row(self.schema.x)
            )

    def _has_one_mean(self, x: object) -> bool:
        """Whether all rows have one mean, which is a formula in the parameters and is no angle."""
        with in_float64():
            return not (self._has_rows(x) or self.angles.any()) and self.model.unrounded.has_mean_formula_at(
                None
            )

    def _one_mean_ends(self, level: float) -> np.ndarray:
        """They are as good as a parameter's, and are a parameter's where the mean is one."""
        mean = recorded(
            self.model, lambda theta: self.model.unrounded.mean_at(theta, None, jax.random.key(0))
        )[0]
        return Flattened(mean, self.approximations).ends(level).reshape(-1, *self._shape, 2)

    def _as_labels(self, ends: np.ndarray) -> np.ndarray:
        """The ends of codes as labels, where those are numbers."""
        flat = ends.reshape(-1, int(np.prod(self._shape)), 2)
        for place, labels in enumerate(probabilities.labels_by_element(self.schema, flat.shape[1])):
            if labels is not None:
                known = np.append(
                    np.array(labels, float) if _is_numeric(tuple(labels)) else np.full(len(labels), np.nan),
                    np.nan,
                )
                flat[:, place] = known[np.nan_to_num(flat[:, place], nan=-1).astype(int)]
        return flat.reshape(ends.shape)

    def _refuse_labels(self, of_mean: bool) -> np.ndarray:
        """Which elements of a row have an interval. Some must."""
        size = int(np.prod(self._shape))
        if of_mean:
            has_one = ~np.isnan(without_labels(self.model, self.schema, np.zeros(self._shape)))
        else:
            labels = probabilities.labels_by_element(self.schema, size)
            has_one = np.reshape([own is None or _is_numeric(tuple(own)) for own in labels], self._shape)
        if not has_one.any():
            raise ModelError(
                "The model's values are labels, which have no mean or interval. Use `probabilities`."
            )
        return np.asarray(has_one)

    def interval(self, x: object, level: float, of: str, means: Callable[[], np.ndarray]) -> np.ndarray:
        """The ends, on a last axis. `means` gives the predictions at the estimates."""
        z = normal_quantile(level)
        if not isinstance(of, str) or of not in TARGETS:
            raise ValueError(f'`of` must be "observation" or "mean", not {of!r}.')
        succeeded = self.approximations.succeeded
        if not succeeded.any():
            return np.full((len(succeeded), *[self._length(x)] * self._has_rows(x), *self._shape, 2), np.nan)
        of_mean = of == "mean"
        has_one = self._refuse_labels(of_mean)
        if not of_mean:
            ends = self._ends(x, False, Level.of(z), self.approximations.parts)
        elif self._has_one_mean(x):
            ends = self._one_mean_ends(level)
        else:
            ends = self._mean_ends(x, Level.of(z), means)
        ends = np.where(has_one[..., None], ends if of_mean else self._as_labels(ends), np.nan)
        unknown = (np.isnan(ends).any(-1) & has_one)[succeeded]
        if count := unknown[:, self.model.unrounded.lead :].sum() if self._has_rows(x) else unknown.sum():
            why = (
                "the distribution has no mean, or"
                if of_mean
                else "the likelihood does not integrate to 1, or"
            )
            message = f"{count:,} of {unknown.size:,} intervals are NaN: {why} no sampler could be trusted."
            warnings.warn(message, RuntimeWarning, 3)
        return ends

    def _conditions(self, x: object) -> list[tuple[np.ndarray, Rows]]:
        """Some fits' positions, and the conditions of their rows at the estimates."""
        succeeded = self.approximations.succeeded
        positions = np.flatnonzero(succeeded)
        if self.model.independent:
            return [(positions[places], rows) for places, rows in self._independent(self._new(x), positions)]
        if x is not None:
            raise ModelError(
                "The rows of this model depend on one another. Leave `x` out, for the fitted rows."
            )
        return [
            (positions, Rows(conditions_of(source.model, self._values[positions], data), self._count()))
            for positions, source, data, _ in batches(self.sources, succeeded)
        ]

    def _chances(self, x: object) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The outcomes; which are each element's own; and chances by fit, row, element and outcome."""
        values = self._values
        if self.model.groupings:
            return self._chances_in_groups(x)
        parts = self._conditions(x)
        bounds = [
            probabilities.bounds_of(self.model, self._shape, values[some], rows) for some, rows in parts
        ]
        outcomes, is_own = probabilities.outcomes_within(np.concatenate(bounds))
        chances = [
            probabilities.chances_of(self.model, self._shape, values[some], rows, outcomes)
            for some, rows in parts
        ]
        positions = np.concatenate([some for some, _ in parts])
        return outcomes, is_own, spread_over(positions, np.concatenate(chances), len(values))

    def _chances_in_groups(self, x: object) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if self._shape:
            raise ModelError(
                "With random effects, `probabilities` needs one value in each row. Use `log_prob`."
            )
        positions = np.flatnonzero(self.approximations.succeeded).tolist()
        if x is None:
            self._count()
        rows = [self.sources.covariates(position) if x is None else x for position in positions]
        bounds = [self.effects.bounds(own) for own in (rows if x is None else rows[:1])]
        outcomes, is_own = probabilities.outcomes_within(np.concatenate(bounds))
        chances = [
            self.effects.of_one(position).chances(own, outcomes)
            for position, own in zip(positions, rows, strict=True)
        ]
        return (
            outcomes,
            is_own,
            spread_over(np.array(positions), np.concatenate(chances)[:, :, None], len(self._values)),
        )

    def probabilities(self, x: object, keys: pd.Index | None) -> pd.DataFrame:
        """A row for each fit and each row. `keys` name the fits of a batch."""
        if self.approximations.succeeded.any():
            outcomes, is_own, chances = self._chances(x)
            chances = chances[:, :, is_own]
            columns = probabilities.columns_for(self.schema, outcomes, is_own)
        else:
            chances = np.zeros((len(self._values), self._length(x), 0))
            columns = pd.Index([])
        count = chances.shape[1]
        table = (
            self.schema.reading.table
            if x is None and self.schema.reading and keys is None
            else to_pandas(x, "`x`")
        )
        has_index = isinstance(table, pd.DataFrame | pd.Series) and len(table) == count
        index = table.index if has_index else pd.RangeIndex(count)
        if keys is not None and not self._has_rows(x):
            index = keys
        elif keys is not None:
            levels = [keys.repeat(count), index[np.tile(np.arange(count), len(keys))]]
            index = pd.MultiIndex.from_arrays(
                [part.get_level_values(at) for part in levels for at in range(part.nlevels)]
            )
        return pd.DataFrame(chances.reshape(len(index), len(columns)), index, columns)
