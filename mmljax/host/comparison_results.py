"""The results of `compare` and `compare_many`, with AIC and BIC for when a table asks for them."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, overload

import numpy as np
import pandas as pd

from mmljax.core.errors import DataError, ModelError
from mmljax.core.settings import cached_property, in_float64
from mmljax.core.status import SUCCESSES
from mmljax.host.estimated import STATUS_NAMES, read_only
from mmljax.host.fitters.pipeline import fit_recorded
from mmljax.host.fitting import options_for, raise_if_model_error
from mmljax.host.names import ByKey, key_columns, places_of
from mmljax.host.presentation import Presented
from mmljax.host.results import Fit, Fits, Selection
from mmljax.host.runtime.devices import in_parallel
from mmljax.host.runtime.engine import Engine
from mmljax.host.sources import ChunkSource

FitOrFits = TypeVar("FitOrFits", Fit, Fits)
Number = TypeVar("Number")
Answer = TypeVar("Answer")
# For each dataset: AIC, BIC, and how the maximum-likelihood fit ended.
Scores = tuple[np.ndarray, np.ndarray, np.ndarray]

# With more data than this, one model keeps the cores busy and compiling is a small part of the work. Several
# at once would only multiply the memory, and delay an error or an interrupt.
SIDE_BY_SIDE_BYTES = 2**21


def for_each_model(
    work: Callable[[Hashable], Answer], labels: Iterable[Hashable], data_bytes: int
) -> dict[Hashable, Answer]:
    """`work(label)` for each label, in threads, so that XLA compiles for one while Python traces the next.

    If several fail, the error is that of the first. Call it with float64 enabled.
    """
    labels = list(labels)
    is_small = data_bytes <= SIDE_BY_SIDE_BYTES
    answers = in_parallel(work, labels) if is_small else map(work, labels)
    return dict(zip(labels, answers, strict=True))


@dataclass(frozen=True, eq=False)
class Criteria:
    """AIC and BIC, from maximum-likelihood fits to the datasets that the MML `fits` have kept."""

    fits: dict[Hashable, Fits]
    seed: int
    data_bytes: int

    @cached_property
    def scores(self) -> dict[Hashable, Scores]:
        with in_float64():
            return for_each_model(self._scores, self.fits, self.data_bytes)

    def _scores(self, label: Hashable) -> Scores:
        fits = self.fits[label]
        sources = fits.sources
        assert sources is not None

        def maximise(source: ChunkSource) -> tuple[np.ndarray, ...]:
            options = options_for(source.model, "ml", seed=self.seed)._replace(accuracy=fits.schema.accuracy)
            engine = Engine(source.read(), source.shape, self.seed)
            estimates = fit_recorded(engine, options, source.cells)
            return estimates.status, estimates.mass, estimates.log_likelihood

        places = np.cumsum([0, *(source.count for source in sources.parts)])[sources.owners] + sources.rows
        try:
            batches = zip(*in_parallel(maximise, sources.parts), strict=True)
            status, mass, log_likelihood = (np.concatenate(parts)[places] for parts in batches)
            raise_if_model_error(status, mass)
        except (DataError, ModelError) as error:
            why = (
                str(error) if isinstance(error, ModelError) else "the data were changed after the comparison"
            )
            return np.full(len(fits), np.nan), np.full(len(fits), np.nan), np.full(len(fits), why, object)
        # A dataset that could not be read has no rows of its own among the sources.
        status = np.where(fits.observations > 0, status, fits.estimates.status)
        ok = np.isin(status, SUCCESSES)
        # With `accuracy` the likelihood is a probability, so that discrete and continuous models compare.
        deviance = 2 * (fits.accuracy_cost - np.where(ok, log_likelihood, np.nan))
        p = fits.parameter_counts
        log_n = np.log(np.where(ok, fits.observations, 1))
        return deviance + 2 * p, deviance + p * log_n, STATUS_NAMES[status]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Compared(Presented, Generic[FitOrFits, Number]):
    """What `Comparison` and `Comparisons` share. Private arrays have the axes (models, datasets)."""

    _fits: dict[Hashable, FitOrFits]
    _prior: np.ndarray
    _criteria: Criteria
    # The places of these datasets among those that the criteria cover.
    _positions: np.ndarray

    def _out(self, array: np.ndarray) -> Any:
        return read_only(array)

    def _stack(self, name: str) -> np.ndarray:
        return np.array([np.atleast_1d(getattr(fit, name)) for fit in self._fits.values()])

    def _by_label(self, array: np.ndarray) -> dict[Hashable, Number]:
        return {label: self._out(row) for label, row in zip(self._fits, array, strict=True)}

    @cached_property
    def _labels(self) -> np.ndarray:
        return np.fromiter(self._fits, object, len(self._fits))

    @cached_property
    def _lengths(self) -> np.ndarray:
        return self._stack("length") - np.log(self._prior)[:, None]

    @cached_property
    def _probabilities(self) -> np.ndarray:
        weights = np.exp(self._lengths.min(0) - self._lengths)
        return weights / weights.sum(0)

    @cached_property
    def _ok(self) -> np.ndarray:
        return np.logical_and.reduce(self._stack("ok"))

    @property
    def fits(self) -> dict[Hashable, FitOrFits]:
        """Each model's fit, by label. Its length does not include the model's prior probability."""
        return dict(self._fits)

    @property
    def prior(self) -> dict[Hashable, float]:
        """Each model's prior probability."""
        return dict(zip(self._fits, self._prior.tolist(), strict=True))

    @property
    def lengths(self) -> dict[Hashable, Number]:
        """Each model's message length in nits, including `-log prior`."""
        return self._by_label(self._lengths)

    @property
    def probabilities(self) -> dict[Hashable, Number]:
        """Each model's probability, in proportion to `exp(-length)`."""
        return self._by_label(self._probabilities)

    @cached_property
    def best(self) -> Any:
        """The label of the model with the shortest message, or None for a dataset on which a fit failed."""
        best = self._labels[self._lengths.argmin(0)]
        best[~self._ok] = None
        return self._out(best)

    @cached_property
    def ok(self) -> Any:
        """Whether every model was fitted."""
        return self._out(self._ok)

    @cached_property
    def status(self) -> Any:
        """Either "ok", or the status of the first fit that failed."""
        first = self._stack("status")[self._stack("ok").argmin(0), np.arange(len(self._ok))]
        return self._out(np.where(self._ok, "ok", first).astype(object))

    def _frame(self, keys: pd.Index | None = None) -> pd.DataFrame:
        scores = [self._criteria.scores[label] for label in self._fits]
        aic, bic, ml_status = (np.array(part)[:, self._positions] for part in zip(*scores, strict=True))
        columns = {
            "dataset": np.arange(len(self._ok)),
            "model": self._labels[:, None],
            "parameters": self._stack("parameter_counts"),
            "prior": self._prior[:, None],
            "assertion": self._stack("assertion") - np.log(self._prior)[:, None],
            "detail": self._stack("detail"),
            "length": self._lengths,
            "difference": self._lengths - self._lengths.min(0),
            "probability": self._probabilities,
            "code": self._stack("code"),
            "status": self._stack("status"),
            "aic": aic,
            "bic": bic,
            "ml_status": ml_status,
        }
        shape = self._lengths.shape
        frame = pd.DataFrame({name: np.broadcast_to(c, shape).T.ravel() for name, c in columns.items()})
        if len(set(map(type, self._fits))) == 1:
            frame["model"] = frame["model"].infer_objects()
        for place, (name, column) in enumerate(key_columns(keys, columns).items(), 1):
            frame.insert(place, name, column.repeat(shape[0]))
        return frame


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(_Compared[Fit, float]):
    """The result of `compare`. Print it for a table."""

    def _out(self, array: np.ndarray) -> Any:
        return array.item()

    def to_frame(self) -> pd.DataFrame:
        """A row for each model, in the order given. The first call makes the ML fits for AIC and BIC.

        `assertion` includes `-log prior`, so that `length` is `assertion + detail`. Where `aic` and `bic` are
        NaN, `ml_status` says why.
        """
        return self._frame().drop(columns="dataset")

    def __repr__(self) -> str:
        lengths = {label: round(length, 3) for label, length in self.lengths.items()}
        return f"Comparison(best={self.best!r}, lengths={lengths})"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparisons(_Compared[Fits, np.ndarray]):
    """The result of `compare_many`: what a `Comparison` has, with the datasets on a leading axis.

    A dataset on which any fit failed has `ok=False`, None as its `best`, and NaN for its probabilities. An
    integer index gives a `Comparison`. A slice, a mask or an array of integers gives a `Comparisons`.
    """

    def __len__(self) -> int:
        return len(self._positions)

    @property
    def keys(self) -> pd.Index | None:
        """The datasets' keys if `ys` was a groupby or a dict, and otherwise None."""
        return next(iter(self._fits.values())).keys

    @cached_property
    def _by_key(self) -> pd.Series:
        return places_of(self.keys)

    @property
    def loc(self) -> ByKey:
        """`loc[key]` is the `Comparison` of that key. A list of keys, or part of one, gives `Comparisons`."""
        return ByKey(self, self._by_key)

    @overload
    def __getitem__(self, index: int | np.integer) -> Comparison: ...
    @overload
    def __getitem__(self, index: Selection) -> "Comparisons": ...
    def __getitem__(self, index: int | np.integer | Selection) -> "Comparison | Comparisons":
        fits: dict[Hashable, Any] = {label: fits[index] for label, fits in self._fits.items()}
        kind = Comparison if isinstance(next(iter(fits.values())), Fit) else Comparisons
        positions = np.atleast_1d(self._positions[index])
        return kind(_fits=fits, _prior=self._prior, _criteria=self._criteria, _positions=positions)

    def __iter__(self) -> Iterator[Comparison]:
        return (self[position] for position in range(len(self)))

    def to_frame(self) -> pd.DataFrame:
        """A row for each dataset and model: `dataset`, its keys, and the columns of a `Comparison`'s."""
        return self._frame(self.keys)

    def __repr__(self) -> str:
        return f"Comparisons(models={list(self._fits)}, datasets={len(self)}, ok={self.ok.sum()})"
