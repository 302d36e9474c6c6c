"""The results of `fit` and `fit_many`."""

import copy
import operator
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, SupportsIndex, TypeAlias, TypeVar, overload

import jax
import numpy as np
import pandas as pd

from mmljax.core.binding import BoundModel
from mmljax.core.dataset import Data
from mmljax.core.errors import DataError, ModelError
from mmljax.core.fisher.information import Route
from mmljax.core.fitter import Estimates
from mmljax.core.length import cell_edge
from mmljax.core.model import Model
from mmljax.core.nesting import nested
from mmljax.core.prior.scales import Scales
from mmljax.core.settings import cached_property, in_float64
from mmljax.core.status import SUCCESSES, Status
from mmljax.host import forecasting, prediction
from mmljax.host.data.schema import Schema
from mmljax.host.deterministic import Derived, derived
from mmljax.host.effects import FittedEffects
from mmljax.host.names import ByKey, display_names, key_columns, labels_of, places_of
from mmljax.host.predictive.residuals import residuals
from mmljax.host.presentation import Presented
from mmljax.host.records import code_names
from mmljax.host.separately import fit_by_fit
from mmljax.host.sources import Sources
from mmljax.host.uncertainty.assessor import Assessor, unpacked

Number = TypeVar("Number", bound=float | np.ndarray)
Whole = TypeVar("Whole")
Flag = TypeVar("Flag")
Text = TypeVar("Text")
# It selects several datasets of a batch.
Selection: TypeAlias = slice | list[int] | list[bool] | np.ndarray | pd.Series

# Arrays of these share one string for each name, so a million statuses take 8 MB.
STATUS_NAMES = np.array([Status(code).name.lower() for code in range(len(Status))], object)


def read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Result(Presented, Generic[Number, Whole, Flag, Text]):
    """What `Fit` and `Fits` share. `estimates` has a leading axis, which a `Fit` drops on the way out."""

    # The model as it was at the fit. Every later call uses it, and never the user's functions.
    bound: BoundModel
    schema: Schema
    method: str
    estimates: Estimates
    route: Route
    observations: Number
    accuracy_cost: Number
    missing: dict[Hashable, Number] = field(default_factory=dict)
    # The datasets, from which intervals, fitted values and plots are worked out when they are asked for.
    sources: Sources | None = None
    is_partial: bool = False

    @cached_property
    def model(self) -> Model:
        """The user's model, or the one that a template built. It reads tables as the fit read them."""
        if self.schema.reading is None:
            return self.bound.source
        model = copy.copy(self.bound.source)
        model.reader = self.schema.reading
        return model

    def _out(self, array: np.ndarray) -> Any:
        return read_only(array)

    @cached_property
    def _ok(self) -> np.ndarray:
        return np.isin(self.estimates.status, SUCCESSES)

    @cached_property
    def _visible(self) -> np.ndarray:
        return self._ok | self.is_partial

    def _shown(self, array: np.ndarray) -> np.ndarray:
        """`array`, with NaN for the datasets that have no result."""
        return array if self._visible.all() else np.where(self._visible, array.T, np.nan).T

    def _by_name(self, elements: np.ndarray) -> dict[str, Any]:
        return nested(self._by_flat_name(elements), self.bound.params)

    def _by_flat_name(self, elements: np.ndarray) -> dict[str, np.ndarray]:
        parts = self.bound.layout.unflatten(read_only(elements))
        return {name: part[0] if isinstance(self, Fit) else part for name, part in parts.items()}

    @cached_property
    def _values(self) -> np.ndarray:
        return self._shown(self.estimates.values)

    @cached_property
    def uncertainty(self) -> Assessor:
        """The standard errors and intervals of the flattened values, for reports and plots."""
        return Assessor(self.bound, self.method, self.estimates, self.sources, np.ravel(self.observations))

    @cached_property
    def _stderr(self) -> np.ndarray:
        return self._shown(self.uncertainty.stderr)

    @property
    def params(self) -> dict[str, np.ndarray]:
        """The estimates, by name."""
        return self._by_name(self._values)

    @property
    def stderr(self) -> dict[str, np.ndarray]:
        """The standard errors, in the shapes of the estimates."""
        return self._by_name(self._stderr)

    @cached_property
    def _derived(self) -> dict[str, Derived]:
        if self.bound.deterministic is None or self.sources is None or np.isnan(self._values).any(1).all():
            return {}
        covariance = self.covariance.reshape(len(self._values), *self.covariance.shape[-2:])
        by_row = isinstance(self, Fit)
        return derived(self.bound, self.sources, self._values, self._stderr, covariance, by_row=by_row)

    @property
    def deterministic(self) -> dict[str, np.ndarray]:
        """A NumPyro program's deterministic sites, at the estimates. A batch omits those that read `x`."""
        return {name: self._masked(read_only(site.estimate)) for name, site in self._derived.items()}

    @property
    def deterministic_stderr(self) -> dict[str, np.ndarray]:
        """The standard errors of `deterministic`, by the delta method."""
        return {name: self._masked(read_only(site.stderr)) for name, site in self._derived.items()}

    @cached_property
    def widths(self) -> np.ndarray:
        """`precision`, with a row of flattened values for each dataset."""
        estimates = self.estimates
        edge = cell_edge(self.bound.layout.size)
        widths = estimates.stderr * edge if estimates.precision is None else estimates.precision
        return self._shown(np.where(np.isnan(estimates.length)[:, None], np.nan, widths))

    @property
    def precision(self) -> dict[str, np.ndarray]:
        """The width of the cell to which the message rounds each estimate. NaN where there is no message."""
        return self._by_name(self.widths)

    @property
    def names(self) -> list[str]:
        """What reports and frames call the scalar parameters, such as `sd`, `b[0]` and `mean[height]`."""
        return display_names(self.bound, self.schema.x, self.schema.columns)

    @property
    def labels(self) -> dict[str, list[Hashable]]:
        """For each parameter whose last axis runs over named columns or over categories, their names."""
        axes = labels_of(self.bound, self.schema.x, self.schema.columns)
        return {name: list(names[-1]) for name, names in axes.items() if -1 in names}

    @cached_property
    def covariance(self) -> np.ndarray:
        """`F⁻¹`, or for a region the posterior's covariance, in the coordinates of `fisher_information`."""
        covariance = unpacked(self.bound, self.estimates.covariance)
        return self._out(self._shown(self.uncertainty.with_posterior_covariance(covariance)))

    @cached_property
    def length(self) -> Number:
        """The message length in nits: `assertion + detail`. It is NaN for a method that has none."""
        return self._out(self._shown(self.estimates.length + self.accuracy_cost))

    @cached_property
    def assertion(self) -> Number:
        """The length of the first part, which states the estimate."""
        return self._out(self._shown(self.estimates.length - self.estimates.detail))

    @cached_property
    def detail(self) -> Number:
        """The length of the second part, which states the data."""
        return self._out(self._shown(self.estimates.detail + self.accuracy_cost))

    @cached_property
    def mml87(self) -> Number:
        """The bare MML87 formula at `params`."""
        return self._out(self._shown(self.estimates.mml87 + self.accuracy_cost))

    @cached_property
    def length_error(self) -> Number:
        """The Monte Carlo standard error of `length`."""
        return self._out(self._shown(np.where(np.isnan(self.estimates.length), np.nan, self.estimates.error)))

    @cached_property
    def log_likelihood(self) -> Number:
        """At `params`, as a log-density. Less `accuracy_cost`, it is the log-probability of the cells."""
        return self._out(self._shown(self.estimates.log_likelihood))

    @cached_property
    def ok(self) -> Flag:
        """Whether the fit reached a minimum."""
        return self._out(self._ok)

    @cached_property
    def status(self) -> Text:
        """How the fit ended: "ok", "boundary", or the reason that it failed."""
        return self._out(STATUS_NAMES[self.estimates.status])

    @cached_property
    def code(self) -> Text:
        """The code whose length is reported: "mml87", "region", the model's own, or "none"."""
        return self._out(np.where(self._ok, code_names(self.bound, self.estimates), "none"))

    @property
    def scales(self) -> Scales | None:
        """What the prior took from the data, or None if the model has no `scales`."""
        return jax.tree.map(self._out, self.estimates.scales)

    @property
    def resolution(self) -> float | np.ndarray | None:
        """For a mixture, what limits a component's width in each column: `accuracy`, or else inferred."""
        if self.bound.unrounded.exchangeable is None:
            return None
        accuracy = self.schema.accuracy
        inferred = self.estimates.scales["resolution"]
        return self._out(inferred if accuracy is None else np.broadcast_to(accuracy, inferred.shape))

    @cached_property
    def steps(self) -> Whole:
        """The steps that the optimiser took."""
        return self._out(self.estimates.steps)

    @cached_property
    def undetermined(self) -> Any:
        """A tuple of the names of the scalar parameters that the data leave near their prior."""
        flags = self.uncertainty.undetermined
        names = np.array(self.names if flags.any() else [], object)
        tuples = np.empty(len(flags), object)
        tuples.fill(())
        for row in np.flatnonzero(flags.any(1)):
            tuples[row] = tuple(names[flags[row]])
        return self._out(tuples)

    def interval(self, level: float = 0.95) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """`(low, high)` for each parameter, element by element, inside its space.

        An angle's interval runs anticlockwise from `low` to `high`, so `low > high` if it passes through π.
        """
        low, high = (self._by_flat_name(self._shown(end)) for end in self.uncertainty.ends(level))
        return nested({name: (low[name], high[name]) for name in low}, self.bound.params)

    @property
    def _effects(self) -> FittedEffects:
        assert self.sources is not None
        by_cells = np.broadcast_to(self.estimates.by_cells, len(self._visible))
        return FittedEffects(self.bound, self.schema, self._values, self._visible, by_cells, self.sources)

    @property
    def effects(self) -> dict[str, pd.DataFrame]:
        """For each random effect, a frame of each group's conditional `estimate` and `stderr`.

        Those of a vector are `estimate[0]` and so on. A batch has its datasets on a first level of the index.
        """
        frames = self._effects.frames() if self.bound.groupings else {}
        keys = getattr(self, "keys", None)

        def joined(each: dict[int, pd.DataFrame]) -> pd.DataFrame:
            if isinstance(self, Fit) or not each:
                return each.get(0, pd.DataFrame(columns=["estimate", "stderr"]))
            index = pd.Index(list(each), name="dataset") if keys is None else keys[list(each)]
            return pd.concat(each.values(), keys=index, names=index.names)

        return {name: joined(each) for name, each in frames.items()}

    def _masked(self, array: np.ndarray) -> np.ndarray:
        # A model without parameters has no NaN among its values to mark a failed fit.
        shown = self._shown(array)
        return shown[0] if isinstance(self, Fit) else shown

    @fit_by_fit
    def predict(self, x: object = None, *, seed: int = 0) -> np.ndarray:
        """The mean of `y` at the estimate, for each row of `x`. It is NaN where there is no mean.

        Without `x`, a model that has covariates gives the means of the rows that were fitted. An angle's mean
        is its circular one. `seed` is for a mean that only Monte Carlo can reach.

        A Gaussian process predicts from all the observed values, and a sequence from those before each one.
        """
        if self._reads_observed:
            given = self.schema.new_covariates(x)
            means = forecasting.means(*self._observed, given, seed)
            return self._masked(prediction.without_labels(self.bound, self.schema, means))
        if x is None and self.schema.x is not None:
            return self._fitted_values(seed)
        if self.bound.groupings:
            return self._masked(self._effects.predict(x, seed))
        n = None
        if x is None and not self.bound.independent:
            sizes = np.unique(np.ravel(self.observations)[self._visible])
            if len(sizes) != 1:
                raise DataError("The datasets have no one length to predict. Use fits[i].predict().")
            n = int(sizes[0])
        return self._masked(prediction.predict(self.bound, self._values, x, self.schema, n, seed))

    @cached_property
    def _reads_observed(self) -> bool:
        if self.bound.independent or self.sources is None:
            return False
        return forecasting.reads_observed(self.bound, self.sources.dataset(int(np.argmax(self._visible))))

    @property
    def _observed(self) -> tuple[Model, np.ndarray, Sources | None, np.ndarray]:
        return self.bound, self._values, self.sources, self._visible

    def forecast(self, steps: int, x: object = None, *, level: float = 0.95, seed: int = 0) -> pd.DataFrame:
        """For a sequence, a frame of each next value's `mean`, and the `low` and `high` of its interval.

        It is the distribution at the estimate, so it leaves out the parameters' uncertainty. `x` has a row
        for each step. `seed` is for the paths that are simulated, unless the model is linear and normal.
        """
        frame = forecasting.forecast(*self._observed, self.schema, steps, x, level, seed)
        if not isinstance(self, Fits):
            return frame
        keys = pd.RangeIndex(len(self), name="dataset") if self.keys is None else self.keys
        return frame.set_index(keys.repeat(steps), append=True).reorder_levels(
            [*range(1, keys.nlevels + 1), 0]
        )

    @property
    def states(self) -> np.ndarray:
        """For `hidden_markov`: the probability of each state at each row, given the whole sequence."""
        return self._masked(forecasting.states(*self._observed))

    def _fitted_values(self, seed: int) -> np.ndarray:
        sources = self.sources
        assert sources is not None
        positions = np.flatnonzero(self._visible)
        if not len(positions):
            raise DataError("No fit succeeded, so there are no fitted values.")
        share_x = all(source.unchecked(0, 1).shared_x for source in sources.parts)
        xs = [sources.covariates(position) for position in positions[: 1 if share_x else None]]
        if len(xs) == 1:
            return self.predict(xs[0], seed=seed)
        if len({len(jax.tree.leaves(x)[0]) for x in xs}) > 1:
            raise DataError("The datasets differ in length. Pass `x`, or use fits[i].predict().")
        means = [
            self[position].predict(x, seed=seed)  # type: ignore[index]
            if self.bound.groupings
            else prediction.predict(self.bound, self._values[[position]], x, self.schema, None, seed)[0]
            for position, x in zip(positions, xs, strict=True)
        ]
        fitted = np.full((len(self._visible), *means[0].shape), np.nan)
        fitted[positions] = means
        return fitted

    @fit_by_fit
    def log_prob(self, y: object, x: object = None) -> np.ndarray:
        """The log-density of each observation at the estimate, or of the whole of dependent data."""
        y, x = self.schema.split(y, x)
        if x is None and self.schema.x is not None:
            raise DataError("The model was fitted with covariates. Pass `x`, with a row for each row of `y`.")
        if self.bound.groupings:
            return self._masked(self._effects.log_prob(y, x))
        return self._masked(prediction.log_prob(self.bound, self._values, y, x, self.schema))

    def residuals(self, *, seed: int = 0) -> np.ndarray:
        """The quantile residual of each value of `y`: standard normal, if the model is right.

        It is the normal score of the value's place in its fitted distribution. A discrete, rounded or
        censored value has a range of places, and `seed` is for the draw from that range. A sequence's are
        one step ahead. A missing value and a row of weight zero have NaN.
        """
        return self._masked(residuals(self._values, self.sources, self._visible, self.schema.accuracy, seed))

    def scores(self, y: object) -> np.ndarray:
        """For `models.factor`: the mean of the factors given each row of `y`, of the shape `(rows, k)`."""
        if not hasattr(self.bound, "scores"):
            raise ModelError("This model has no factors to score. Only a fit of models.factor has `scores`.")
        return self.bound.scores(self.params, self.schema.new_data(y).y)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit(_Result[float, int, bool, str]):
    """The result of `fit`. Print it for a report.

    Attributes:
        method: As it was passed.
        route: How the Fisher information was obtained.
        observations: The number of rows, or the sum of their weights.
        accuracy_cost: The part of `detail` that is due to `accuracy`.
        missing: For each column of a table, the number of its missing cells, or the sum of their weights.
        is_partial: Whether a failed fit shows the last point reached, in place of NaN.
    """

    def _out(self, array: np.ndarray) -> Any:
        return array.item() if array.ndim == 1 else read_only(array[0])

    @property
    def dataset(self) -> Data | None:
        """The dataset, padded with rows of weight zero; or None for a fit that was one of a batch."""
        return self.sources.dataset(0) if self.sources and self.sources.is_single else None

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """A row for each scalar parameter: its name, estimate, standard error and interval."""
        low, high = map(self._shown, self.uncertainty.ends(level))
        columns = {"estimate": self._values, "stderr": self._stderr, "low": low, "high": high}
        return pd.DataFrame({"parameter": self.names} | {name: rows[0] for name, rows in columns.items()})

    def __repr__(self) -> str:
        outcome = f"status={self.status!r}, length={self.length:.3f}"
        return f"Fit(method={self.method!r}, {outcome}, params={list(self.params)})"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fits(_Result[np.ndarray, np.ndarray, np.ndarray, np.ndarray]):
    """The result of `fit_many`: what a `Fit` has, with the datasets on a leading axis. Failed fits are NaN.

    An integer index gives a `Fit`. A slice, a mask or an array of integers gives a `Fits`.

    Attributes:
        keys: A pandas Index of the datasets' keys if `ys` was a groupby or a dict, and otherwise None.
    """

    keys: pd.Index | None = None

    @cached_property
    def _by_key(self) -> pd.Series:
        return places_of(self.keys)

    @property
    def loc(self) -> ByKey:
        """`fits.loc[key]` is the `Fit` of that key. A list of keys, or part of a key, gives a `Fits`."""
        return ByKey(self, self._by_key)

    def __len__(self) -> int:
        return len(self.estimates.status)

    def _selected(self, index: Selection) -> dict[str, Any]:
        """The fields of the result for some of the datasets."""
        shared = {name: getattr(self, name) for name in self.__dataclass_fields__}
        by_dataset = {name: shared[name] for name in ("estimates", "observations", "accuracy_cost")}
        shared["missing"] = {column: counts[index] for column, counts in self.missing.items()}
        shared["sources"] = self.sources and self.sources[index]
        shared["schema"] = self.schema.of_datasets(index)
        shared["keys"] = None if self.keys is None else self.keys[index]
        return shared | jax.tree.map(lambda array: array[index], by_dataset)

    def _one(self, index: SupportsIndex, *, is_partial: bool) -> Fit:
        position = operator.index(index)
        if not -len(self) <= position < len(self):
            raise IndexError(f"There is no fit {position}: the batch has {len(self)}.")
        # A list as the index makes copies, so that one fit does not keep the whole batch in memory.
        parts = self._selected([position])
        del parts["keys"]
        parts["sources"] = self.sources and self.sources.alone(position)
        if self.sources and any(part.model.uncensored for part in self.sources.parts):
            # A dataset with no censored row was fitted as plain values.
            with in_float64():
                parts["route"] = parts["sources"].parts[0].model.route(self.schema.x)
        parts |= {name: float(parts[name][0]) for name in ("observations", "accuracy_cost")}
        parts["missing"] = {column: float(counts[0]) for column, counts in parts["missing"].items()}
        parts["is_partial"] = is_partial
        return Fit(**parts)

    @overload
    def __getitem__(self, index: int | np.integer) -> Fit: ...
    @overload
    def __getitem__(self, index: Selection) -> "Fits": ...
    def __getitem__(self, index: int | np.integer | Selection) -> "Fit | Fits":
        if isinstance(index, slice):
            return Fits(**self._selected(index))
        array = np.asarray(index)
        if array.ndim == 0 and array.dtype.kind in "iu":
            return self._one(int(array), is_partial=False)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iub"):
            raise TypeError(
                f"Fits are indexed by an integer, a slice, a mask or a list of integers, not {index!r}. "
                "For a parameter, use fits.params[name]."
            )
        return Fits(**self._selected(array if array.size else slice(0)))

    def __iter__(self) -> Iterator[Fit]:
        return (self[position] for position in range(len(self)))

    def partial(self, index: int) -> Fit:
        """Like `fits[index]`, but a failed fit shows the last point reached, which is not an estimate."""
        return self._one(index, is_partial=True)

    def to_frame(self) -> pd.DataFrame:
        """A row for each dataset: its keys, status and lengths, and each scalar parameter with its error."""
        names = self.names
        outcomes = ("ok", "status", "code", "length", "assertion", "detail", "log_likelihood")
        labels = [*outcomes, *names, *(f"stderr_{name}" for name in names)]
        if clashes := [label for label, count in Counter(labels).items() if count > 1]:
            raise ModelError(f"The frame would have two columns named {clashes[0]!r}. Rename that parameter.")
        columns = [*(getattr(self, name) for name in outcomes), *self._values.T, *self._stderr.T]
        keys = key_columns(self.keys, {"dataset", *labels})
        return pd.DataFrame(keys | dict(zip(labels, columns, strict=True))).rename_axis("dataset")

    def __repr__(self) -> str:
        outcome = f"datasets={len(self)}, ok={self.ok.sum()}"
        return f"Fits(method={self.method!r}, {outcome}, params={list(self.params)})"
