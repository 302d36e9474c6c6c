"""The result of a batch whose tables have different levels, and so different lists of coefficients.

The tables of each design are fitted as a batch of their own, which is a part. The whole shows the parameters
of all the levels, with NaN for those that a table does not estimate.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any, Literal, NamedTuple, SupportsIndex

import numpy as np
import pandas as pd

from mmljax.core.binding import BoundModel
from mmljax.core.errors import DataError
from mmljax.core.model import Model
from mmljax.core.settings import cached_property
from mmljax.host.data.conversion import to_pandas
from mmljax.host.data.datasets import Datasets
from mmljax.host.data.readers import Recoded
from mmljax.host.data.schema import Schema
from mmljax.host.derivation import Derivation, Flattened, Gathered
from mmljax.host.names import labels_of, under_keys
from mmljax.host.records import blank_estimates
from mmljax.host.results import Fit, Fits, Selection
from mmljax.host.sources import Sources

# The fields of `Estimates` that hold a number for each flattened value, and those that hold one for each fit.
BY_ELEMENT = ("values", "stderr", "centre", "spread", "undetermined")
BY_FIT = (
    "length",
    "detail",
    "mml87",
    "log_likelihood",
    "error",
    "status",
    "region",
    "steps",
    "mass",
    "by_cells",
)


class Matched(NamedTuple):
    """The places of the same things in the whole and in a part."""

    whole: np.ndarray
    own: np.ndarray


class Part(NamedTuple):
    """The `fits` of the datasets at `positions`, and how their flattened values and coordinates match."""

    positions: np.ndarray
    fits: Fits
    elements: Matched
    coordinates: Matched

    def fill(self, whole: np.ndarray, own: np.ndarray) -> None:
        """Copy an array whose last axes are (dataset, element)."""
        whole[..., self.positions[:, None], self.elements.whole] = own[..., self.elements.own]


def _elements(model: Model, schema: Schema) -> list[tuple[str, tuple]]:
    """Each flattened value's parameter, with its label on each axis; or else its place and the length."""
    labels = labels_of(model, schema.x, schema.columns)
    elements = []
    for name, space in model.params.items():
        axes = (
            labels.get(name, {}).get(axis, [(place, size) for place in range(size)])
            for axis, size in enumerate(space.shape, -len(space.shape))
        )
        elements += [(name, at) for at in product(*axes)]
    return elements


def _matched(model: Model, schema: Schema, fits: Fits, recoded: Recoded) -> tuple[Matched, Matched]:
    own = {
        (name, at): place
        for place, (name, at) in enumerate(_elements(fits.bound, fits.schema))
        if not name.startswith(recoded.parameters) and not (at and at[-1] in recoded.columns)
    }
    places = np.array([own.get(element, -1) for element in _elements(model, schema)], int)
    sizes = {name: space.size for name, space in fits.bound.params.items()}
    firsts = dict(zip(sizes, np.cumsum([0, *sizes.values()]).tolist(), strict=False))
    spans = dict(zip(sizes, fits.bound.layout.elements, strict=True))
    coordinates = []
    for (name, space), span in zip(model.params.items(), model.layout.elements, strict=True):
        is_found = places[span] >= 0
        if is_found.any() and len(is_found) == space.size:
            coordinates += np.where(is_found, places[span] - spans[name].start + firsts[name], -1).tolist()
        else:
            # The coordinates of a matrix or a simplex stand or fall together.
            coordinates += [firsts[name] + at if is_found.all() else -1 for at in range(space.size)]
    return _where_found(places), _where_found(np.array(coordinates, int))


def _where_found(places: np.ndarray) -> Matched:
    return Matched(np.flatnonzero(places >= 0), places[places >= 0])


@dataclass(frozen=True, eq=False)
class _Uncertainty:
    """What an `Assessor` tells a result, gathered from those of the parts."""

    parts: Sequence[Part]
    shape: tuple[int, ...]

    def _gathered(self, blank: np.ndarray, read: Callable[[Any], np.ndarray]) -> np.ndarray:
        for part in self.parts:
            part.fill(blank, read(part.fits.uncertainty))
        return blank

    @cached_property
    def stderr(self) -> np.ndarray:
        return self._gathered(np.full(self.shape, np.nan), lambda own: own.stderr)

    @cached_property
    def undetermined(self) -> np.ndarray:
        return self._gathered(np.zeros(self.shape, bool), lambda own: own.undetermined)

    @property
    def unsampled(self) -> int:
        return sum(part.fits.uncertainty.unsampled for part in self.parts)

    def ends(self, level: float) -> np.ndarray:
        return self._gathered(np.full((2, *self.shape), np.nan), lambda own: own.ends(level))

    def with_posterior_covariance(self, blank: np.ndarray) -> np.ndarray:
        covariance = blank.copy()
        for positions, fits, _, (whole, own) in self.parts:
            covariance[np.ix_(positions, whole, whole)] = fits.covariance[:, own[:, None], own]
        return covariance


def _sources(parts: Sequence[Part], count: int) -> Sources:
    """A dataset that is in no part has no fit, and is never read."""
    chunks: list = []
    owners, rows = np.zeros((2, count), int)
    for positions, fits, *_ in parts:
        assert fits.sources is not None
        owners[positions] = fits.sources.owners + len(chunks)
        rows[positions] = fits.sources.rows
        chunks += fits.sources.parts
    return Sources(tuple(chunks), owners, rows)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DividedFits(Fits):
    """`Fits` whose `bound` model names the parameters, and whose `parts` answer every other question."""

    parts: tuple[Part, ...]

    @classmethod
    def of(cls, datasets: Datasets, each: Sequence[Fits], bound: BoundModel, schema: Schema) -> "DividedFits":
        """From the fits of `each` of the parts of the `datasets`."""
        count = len(datasets)
        parts = tuple(
            Part(read.positions, fits, *_matched(bound, schema, fits, read.recoded))
            for read, fits in zip(datasets.parts, each, strict=True)
        )
        estimates = blank_estimates(count, bound)._replace(by_cells=np.zeros(count, bool))
        estimates.status[:] = datasets.faults
        observations = np.zeros(count)
        accuracy_cost = np.zeros(count)
        for part in parts:
            observations[part.positions] = part.fits.observations
            accuracy_cost[part.positions] = part.fits.accuracy_cost
            for name in BY_ELEMENT:
                part.fill(getattr(estimates, name), getattr(part.fits.estimates, name))
            for name in BY_FIT:
                getattr(estimates, name)[part.positions] = getattr(part.fits.estimates, name)
        return cls(
            bound=bound,
            schema=schema,
            method=each[0].method,
            estimates=estimates,
            route=each[0].route,
            observations=observations,
            accuracy_cost=accuracy_cost,
            keys=datasets.keys,
            sources=_sources(parts, count),
            parts=parts,
        )

    def _some(self, index: Selection) -> Fits:
        chosen = np.arange(len(self))[index]
        parts = []
        for part in self.parts:
            positions = np.flatnonzero(np.isin(chosen, part.positions))
            if len(positions):
                fits = part.fits[np.searchsorted(part.positions, chosen[positions])]
                parts.append(part._replace(positions=positions, fits=fits))
        return replace(DividedFits(**self._selected(index)), parts=tuple(parts))

    def _one(self, index: SupportsIndex, *, is_partial: bool) -> Fit:
        position = operator.index(index)
        for positions, fits, *_ in self.parts:
            if len(places := np.flatnonzero(positions == position + len(self) * (position < 0))):
                return fits._one(places[0], is_partial=is_partial)
        return self._undivided._one(index, is_partial=is_partial)

    @cached_property
    def uncertainty(self) -> Any:
        return _Uncertainty(self.parts, self.estimates.values.shape)

    @property
    def parameter_counts(self) -> np.ndarray:
        counts = super().parameter_counts.copy()
        for part in self.parts:
            counts[part.positions] = part.fits.parameter_counts
        return counts

    @cached_property
    def widths(self) -> np.ndarray:
        widths = np.full(self.estimates.values.shape, np.nan)
        for part in self.parts:
            part.fill(widths, part.fits.widths)
        return widths

    @property
    def scales(self) -> Any:
        """Those that are one number for each dataset. The others run over each fit's own columns."""
        scales: dict[str, np.ndarray] = {}
        for positions, fits, *_ in self.parts:
            for name, values in (fits.scales or {}).items():
                if np.ndim(values) == 1:
                    scales.setdefault(name, np.full(len(self), np.nan))[positions] = values
        return scales or None

    @property
    def _fitted(self) -> list[Part]:
        """The parts in which a fit succeeded. If there is none, the whole answers as a batch that failed."""
        parts = [part for part in self.parts if part.fits.ok.any()]
        every = _where_found(np.arange(self.estimates.values.shape[1]))
        return parts or [Part(np.arange(len(self)), self._undivided, every, every)]

    @property
    def _undivided(self) -> Fits:
        return Fits(**{one.name: getattr(self, one.name) for one in fields(Fits)})

    def _answers(
        self, ask: Callable[[Fits, Any], Any], table: object, *, with_y: bool = False
    ) -> list[tuple[np.ndarray, np.ndarray | None, Any]]:
        """Each part's positions, the rows whose levels it has unless it has all, and its answer for those."""
        parts = self._fitted
        if table is None:
            return [(part.positions, None, ask(part.fits, None)) for part in parts]
        readings = [part.fits.schema.reading for part in parts]
        known = [reading.known_rows(table, with_y=with_y) for reading in readings if reading]
        is_known = np.any([flags for flags, _ in known], 0)
        if not is_known.all():
            # A level that no table has is a mistake, which the whole's reading names.
            self.schema.of_datasets([0]).designed(table)
        if not is_known.any():
            ask(parts[0].fits, table)
        return [
            (part.positions, None, ask(part.fits, table))
            if flags.all()
            else (part.positions, flags, ask(part.fits, rows[flags]))
            for part, (flags, rows) in zip(parts, known, strict=True)
            if flags.any()
        ]

    def _joined(self, answers: Sequence[tuple[np.ndarray, np.ndarray | None, np.ndarray]]) -> np.ndarray:
        """The answers on one axis of datasets, with NaN in the rows whose levels a fit does not have."""
        wholes = []
        for positions, flags, answer in answers:
            whole = answer
            if flags is not None:
                # One number for the whole table is unknown if any row is.
                whole = np.full((len(positions), len(flags), *answer.shape[2:])[: answer.ndim], np.nan)
                if answer.ndim > 1:
                    whole[:, flags] = answer
            wholes.append(whole)
        if len({whole.shape[1:] for whole in wholes}) > 1:
            raise DataError("The datasets differ in length. Ask each fit by itself, as in fits[i].")
        joined = np.full((len(self), *wholes[0].shape[1:]), np.nan)
        for (positions, *_), whole in zip(answers, wholes, strict=True):
            joined[positions] = whole
        return joined

    def predict(self, x: object = None, *, seed: int = 0) -> np.ndarray:
        return self._joined(self._answers(lambda fits, x: fits.predict(x, seed=seed), x))

    def log_prob(self, y: object, x: object = None) -> np.ndarray:
        if x is not None:
            raise DataError("The model finds its covariates in the table. Pass that alone.")
        return self._joined(self._answers(lambda fits, y: fits.log_prob(y), y, with_y=True))

    def residuals(self, *, seed: int = 0) -> np.ndarray:
        return self._joined(self._answers(lambda fits, _: fits.residuals(seed=seed), None))

    def predict_interval(
        self, x: object = None, *, level: float = 0.95, of: Literal["observation", "mean"] = "observation"
    ) -> tuple[np.ndarray, np.ndarray]:
        answers = self._answers(lambda fits, x: np.stack(fits.predict_interval(x, level=level, of=of), -1), x)
        ends = self._joined(answers)
        return ends[..., 0], ends[..., 1]

    def probabilities(self, x: object = None) -> pd.DataFrame:
        answers = self._answers(lambda fits, x: fits.probabilities(x), x)
        columns = max((frame.columns for *_, frame in answers), key=len)
        arrays = []
        for positions, flags, frame in answers:
            # A count that is beyond the trials of all of a part's rows has no chance there.
            filled = frame.reindex(columns=columns, fill_value=0.0).mask(frame.isna().all(axis=1), axis=0)
            arrays.append((positions, flags, filled.to_numpy().reshape(len(positions), -1, len(columns))))
        chances = self._joined(arrays)
        count = chances.shape[1]
        table = to_pandas(x, "`x`")
        index = table.index if isinstance(table, pd.DataFrame) else pd.RangeIndex(count)
        frame = pd.DataFrame(chances.reshape(-1, len(columns)), index[np.tile(np.arange(count), len(self))])
        return under_keys(frame.set_axis(columns, axis=1), self._keys, count)

    def _effect_frames(self) -> dict[str, dict[int, pd.DataFrame]]:
        frames: dict[str, dict[int, pd.DataFrame]] = {}
        for positions, fits, *_ in self.parts:
            for name, each in fits._effect_frames().items():
                frames.setdefault(name, {}).update({int(positions[at]): one for at, one in each.items()})
        return {name: dict(sorted(each.items())) for name, each in frames.items()}

    def derive(self, function: Callable[[Any], Any]) -> Derivation:
        size = self.estimates.values.shape[1]
        flattened = []
        for positions, fits, (whole, own), _ in self._fitted:
            places = np.full(size, -1)
            places[whole] = own
            derived = Derivation.of(
                function, fits._approximations, is_single=False, seen_as=(self.bound, places)
            )
            assert isinstance(derived._flattened, Flattened)
            flattened.append((positions, derived._flattened))
        return replace(derived, _flattened=Gathered(flattened, len(self)))
