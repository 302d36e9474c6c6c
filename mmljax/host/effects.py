"""What a fit's own data say of its groups' effects, and predictions that use that."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from jax import Array

from mmljax.core.binding import bind
from mmljax.core.dataset import Data, padded_size, tree_take
from mmljax.core.effects.model import MarginalModel
from mmljax.core.effects.prediction import NewRows
from mmljax.core.errors import ModelError
from mmljax.core.model import Model
from mmljax.core.programs import compiled
from mmljax.core.settings import in_float64
from mmljax.core.spaces.layout import element_names
from mmljax.core.typing import Covariates, PyTree
from mmljax.host.data.checks import common_length
from mmljax.host.data.groupings import check_like, column_of, distinct, places_among, with_labels
from mmljax.host.data.schema import Schema, in_support
from mmljax.host.data.support import bound_for, support_for
from mmljax.host.prediction import is_of_labels, read_new, without_labels
from mmljax.host.predictive.blocks import Rows, over_rows
from mmljax.host.predictive.probabilities import range_of
from mmljax.host.sources import Sources


def _effects(model: MarginalModel, values: Array, data: Data) -> PyTree:
    return model.marginal.effects(model.layout.unflatten(values), data)


def _means(model: MarginalModel, values: Array, data: Data, given: PyTree, seed: Array) -> Array:
    return model.marginal.means_at(model.layout.unflatten(values), data.x, given, jax.random.key(seed))


def _log_probs(model: MarginalModel, values: Array, data: Data, given: PyTree, seed: Array) -> Array:
    return model.marginal.log_probs_at(model.layout.unflatten(values), data.y, data.x, given)


def _log_chances(model: MarginalModel, values: Array, data: Data, given: PyTree, seed: Array) -> Array:
    """Each row of `y` lists some outcomes."""
    return jax.lax.map(lambda y: _log_probs(model, values, data._replace(y=y), given, seed), data.y.T).T


def _bounds(model: MarginalModel, _: Array, x: Covariates) -> Array:
    return range_of(model.marginal.support_at(x))


def _rows_in_groups(fitted: dict[str, np.ndarray], given: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """`NewRows.rows`, from the codes of the groups of the fitted rows and of the new ones."""

    def matches(groupings: list[str]) -> np.ndarray:
        known, new = (pd.MultiIndex.from_arrays([codes[by] for by in groupings]) for codes in (fitted, given))
        firsts = np.flatnonzero(~known.duplicated())
        return np.append(firsts, -1)[known[firsts].get_indexer(new)]

    in_all = matches(list(fitted))
    if len(fitted) == 1:
        return dict.fromkeys(fitted, in_all)
    return {by: np.where(in_all < 0, matches([by]), in_all) for by in fitted}


class Estimated(NamedTuple):
    """One effect of one fit, with its groups on the first axes."""

    labels: pd.Index
    estimates: np.ndarray
    errors: np.ndarray
    titles: Sequence[Hashable] = ()  # The names of a vector's elements, if it has any.

    def to_frame(self) -> pd.DataFrame:
        shape = self.estimates.shape[1:]
        names = [*element_names("estimate", shape), *element_names("stderr", shape)]
        if shape == (len(self.titles),):
            names = [f"{part}[{title}]" for part in ("estimate", "stderr") for title in self.titles]
        parts = [part.reshape(len(self.labels), -1) for part in (self.estimates, self.errors)]
        return pd.DataFrame(np.hstack(parts), self.labels, names)


@dataclass(frozen=True, eq=False)
class FittedEffects:
    """The effects of a batch of fits, whose flattened `values` are NaN unless they are `visible`."""

    model: Model
    schema: Schema
    values: np.ndarray
    visible: np.ndarray
    by_cells: np.ndarray
    sources: Sources

    @property
    def _columns(self) -> dict[str, str]:
        """The grouping of each effect."""
        return {law.name: law.by for law in self.model.marginal.laws}  # type: ignore[attr-defined]

    def _estimated(self) -> Iterator[tuple[int, dict[str, Estimated]]]:
        for position in np.flatnonzero(self.visible).tolist():
            data = self.sources.dataset(position)
            source = self.sources.parts[self.sources.owners[position]]
            with in_float64():
                model = bind(source.fitted_model(self.by_cells[position]), data)
                estimates, errors = jax.device_get(compiled(_effects, model)(self.values[position], data))
            found = {}
            for name, by in self._columns.items():
                labels, rows = distinct(column_of(data.x, by), by)
                found[name] = Estimated(
                    labels, estimates[name][rows], errors[name][rows], tuple(self.model.titles.get(name, ()))
                )
            yield position, found

    def frames(self) -> dict[str, dict[int, pd.DataFrame]]:
        """For each effect, the frame of each fit by its position."""
        frames: dict[str, dict[int, pd.DataFrame]] = {name: {} for name in self._columns}
        for position, found in self._estimated():
            for name, estimated in found.items():
                frames[name][position] = estimated.to_frame()
        return frames

    def _over_fits(
        self, kernel: Callable[..., PyTree], model: Model, x: object, data: Data, seed: int = 0
    ) -> np.ndarray:
        """A kernel's result for each fit and each of the new rows, whose labels are in the user's `x`."""
        n = len(data.weights)
        index = np.arange(padded_size(n)) % n
        rows = tree_take(data, index)
        like_y = rows.y[:, 0] if kernel is _log_chances else rows.y
        model = bound_for(model, like_y, rows.x, len(index))
        results = {}
        for position, found in self._estimated():
            given = {}
            for name, by in self._columns.items():
                places = places_among(column_of(x, by), found[name].labels.tolist(), by)[index]
                given[name] = (None if (places >= 0).all() else places >= 0, found[name].estimates[places])
            with in_float64():
                result = compiled(kernel, model)(self.values[position], rows, given, seed)
            results[position] = np.asarray(result)[:n]
        shape = next((result.shape for result in results.values()), (n, *(self.schema.shape or ())))
        stacked = np.full((len(self.values), *shape), np.nan)
        stacked[list(results)] = np.reshape(list(results.values()), (-1, *shape))
        return stacked

    def _warn_of_nan(self, results: np.ndarray, what: str) -> None:
        if count := int(np.isnan(results[self.visible]).sum()):
            message = f"{count:,} {what} are NaN: they do not exist, or could not be integrated accurately."
            warnings.warn(message, RuntimeWarning, 4)

    def _held(self, x: object) -> object:
        held = with_labels(self.schema.designed(x), self.model.groupings)
        for by in self.model.groupings:
            check_like(column_of(held, by), column_of(self.schema.x, by), by)
        return held

    def new_rows(self, x: object, data: Data) -> NewRows:
        """The rows of a user's `x`, matched to the groups of one fit's `data`."""
        held = self._held(x)
        fitted = {}
        given = {}
        for by in self.model.groupings:
            column = column_of(data.x, by)
            labels = distinct(column, by)[0].tolist()
            fitted[by] = places_among(column, labels, by)
            given[by] = places_among(column_of(held, by), labels, by)
        is_new = {by: places < 0 for by, places in given.items() if (places < 0).any()}
        for law in self.model.marginal.laws:  # type: ignore[attr-defined]
            if law.by in is_new and law.shape and not law.is_normal:
                raise ModelError(
                    f"The effect {law.name!r} is a vector that is not normal, so a new group has no "
                    "interval. Predict the groups that were fitted, or draw new ones with `sample`."
                )
        return NewRows(self._read(held), _rows_in_groups(fitted, given), is_new)

    def _read(self, held: object) -> Covariates:
        read = self.schema.new_covariates(held)
        like_y = np.zeros((common_length(x=read) or 0, *(self.schema.shape or ())))
        support_for(self.model, like_y, read).check_indexes(like_y, read)
        return read

    def predict(self, x: object, seed: int) -> np.ndarray:
        """The mean of each row, at its group's estimated effects or averaged over those of a new group."""
        held = self._held(x)
        read = self._read(held)
        n = common_length(x=read) or 0
        like_y = np.zeros((n, *(self.schema.shape or ())))
        means = self._over_fits(_means, self.model, held, Data(like_y, read, np.ones(n)), seed)
        if not is_of_labels(self.model, self.schema):
            self._warn_of_nan(means, "predictions")
        return without_labels(self.model, self.schema, means)

    def of_one(self, position: int) -> "FittedEffects":
        some = [position]
        parts = {name: getattr(self, name)[some] for name in ("values", "visible", "by_cells")}
        return replace(self, sources=self.sources[some], **parts)

    def bounds(self, x: object) -> np.ndarray:
        """The least and the greatest outcome of each row, in the form that `outcomes_within` takes."""
        read = self._read(self._held(x))
        rows = Rows(tree_take(read, None), common_length(x=read) or 0)
        return over_rows(_bounds, (self.model,), np.zeros((1, 1)), rows, 1)[:, :, None]

    def chances(self, x: object, outcomes: np.ndarray) -> np.ndarray:
        """Those of each outcome, on the axes (fit, row, outcome), with effects as for `predict`."""
        held = self._held(x)
        read = self._read(held)
        lower, upper = self.bounds(held)[0, :, 0].T[..., None]
        inside = outcomes.clip(lower, upper)
        logs = self._over_fits(_log_chances, self.model, held, Data(inside, read, np.ones(len(inside))))
        return np.where(inside == outcomes, np.exp(logs), 0)

    def log_prob(self, y: object, x: Covariates) -> np.ndarray:
        """The log-density of each row by itself, with effects as for `predict`."""
        held = self._held(x)
        model, data, is_single = read_new(self.model, y, held, self.schema)
        # Outside the support a likelihood's formula may give any number at all.
        possible = in_support(model, data)
        densities = np.full((len(self.values), len(possible)), -np.inf)
        if possible.any():
            inside = np.where(possible, np.arange(len(possible)), possible.argmax())
            found = self._over_fits(_log_probs, model, held, tree_take(data, inside))
            densities = np.where(possible, found.reshape(len(found), len(possible), -1)[..., 0], -np.inf)
        densities[~self.visible] = np.nan
        self._warn_of_nan(densities, "log-densities")
        return densities[:, 0] if is_single else densities
