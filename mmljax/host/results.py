"""The results of `fit` and `fit_many`."""

import operator
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, SupportsIndex, TypeAlias, overload

import jax
import numpy as np
import pandas as pd

from mmljax.core.dataset import Data
from mmljax.core.errors import DataError, ModelError
from mmljax.core.settings import cached_property, in_float64
from mmljax.host.checks.findings import Finding, findings_of
from mmljax.host.estimated import read_only
from mmljax.host.names import ByKey, key_columns, places_of
from mmljax.host.predicting import Predicting

# It selects several datasets of a batch.
Selection: TypeAlias = slice | list[int] | list[bool] | np.ndarray | pd.Series


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit(Predicting[float, int, bool, str]):
    """The result of `fit`. Print it for a report.

    Attributes:
        method: As it was passed.
        route: How the Fisher information was obtained.
        observations: The number of rows, or the sum of their weights.
        accuracy_cost: The part of `detail` that is due to `accuracy`.
        missing: For each column of a table, the number of its missing cells, or the sum of their weights.
        is_partial: Whether a failed fit shows the last point reached, in place of NaN.
    """

    _is_single = True

    def _out(self, array: np.ndarray) -> Any:
        return array.item() if array.ndim == 1 else read_only(array[0])

    @property
    def dataset(self) -> Data | None:
        """The dataset, padded with rows of weight zero; or None for a fit that was one of a batch."""
        return self.sources.dataset(0) if self.sources and self.sources.is_single else None

    @cached_property
    def _findings(self) -> list[Finding]:
        if not self.ok or self.sources is None:
            raise DataError("The fit failed, so it has no residuals to check.")
        return findings_of(self.sources, self.schema, self._values[0], lambda: self.covariance)

    def checks(self) -> pd.DataFrame:
        """A row for each test of the residuals: whether it `contradicts` the model, and the report's words.

        The columns are `column`, `check`, `statistic`, `p_value`, `contradicts`, `finding` and `advice`.
        """
        return pd.DataFrame(self._findings, columns=Finding._fields).astype({"contradicts": bool})

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """A row for each scalar parameter: its name, estimate, standard error and interval."""
        low, high = map(self._shown, self.uncertainty.ends(level))
        columns = {"estimate": self._values, "stderr": self._stderr, "low": low, "high": high}
        return pd.DataFrame({"parameter": self.names} | {name: rows[0] for name, rows in columns.items()})

    def __repr__(self) -> str:
        outcome = f"status={self.status!r}, length={self.length:.3f}"
        return f"Fit(method={self.method!r}, {outcome}, params={list(self.params)})"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fits(Predicting[np.ndarray, np.ndarray, np.ndarray, np.ndarray]):
    """The result of `fit_many`: what a `Fit` has, with the datasets on a leading axis. Failed fits are NaN.

    An integer index gives a `Fit`. A slice, a mask or an array of integers gives a `Fits`.

    Attributes:
        keys: A pandas Index of the datasets' keys if `ys` was a groupby or a dict, and otherwise None.
    """

    keys: pd.Index | None = None

    @property
    def _keys(self) -> pd.Index:
        return pd.RangeIndex(len(self), name="dataset") if self.keys is None else self.keys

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
        shared = {one.name: getattr(self, one.name) for one in fields(self)}
        by_dataset = {name: shared[name] for name in ("estimates", "observations", "accuracy_cost")}
        shared["missing"] = {column: counts[index] for column, counts in self.missing.items()}
        shared["sources"] = self.sources and self.sources[index]
        shared["schema"] = self.schema.of_datasets(index)
        shared["keys"] = None if self.keys is None else self.keys[index]
        return shared | jax.tree.map(lambda array: array[index], by_dataset)

    def _some(self, index: Selection) -> "Fits":
        return Fits(**self._selected(index))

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
            return self._some(index)
        array = np.asarray(index)
        if array.ndim == 0 and array.dtype.kind in "iu":
            return self._one(int(array), is_partial=False)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iub"):
            raise TypeError(
                f"Fits are indexed by an integer, a slice, a mask or a list of integers, not {index!r}. "
                "For a parameter, use fits.params[name]."
            )
        return self._some(array if array.size else slice(0))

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
