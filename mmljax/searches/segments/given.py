"""Segments under a model that is given: by its sufficient statistics, or else by fitting every one."""

import numpy as np
import pandas as pd

from mmljax.core.errors import DataError, FitError
from mmljax.core.model import Model
from mmljax.host.data.datasets import Datasets
from mmljax.host.results import Fit
from mmljax.searches.segments.kind import Description, Kind, Window
from mmljax.searches.segments.normal import least_step, noise_of
from mmljax.searches.subsets.base import Subsets, of_spans
from mmljax.searches.subsets.choice import subsets_for
from mmljax.searches.subsets.linear import Linear
from mmljax.searches.subsets.summed import Counts, Labels, Summed

# A model with no sufficient statistics is fitted to each of the n(n + 1)/2 segments: here two million.
MAX_FITTED_ROWS = 2000
# The segments that are handed over at a time hold about this many rows in all.
GATHERED_ROWS = 2**23
# The running sums hold at most so many numbers, which keeps a search within a gigabyte.
MAX_SUMS = 2 * 10**7


def refuse_wide(n: int, width: int, cause: str) -> None:
    if n * width > MAX_SUMS:
        raise DataError(
            f"{n:,} rows with {cause} need {n * width:,} running sums, and the limit is {MAX_SUMS:,}. Divide "
            "the series, or use fewer."
        )


class Sufficient(Kind):
    """Each segment has a conjugate model, whose statistics are summed over its rows."""

    def __init__(self, summed: Summed, name: str) -> None:
        self.summed = summed
        self.name = name
        self.n, self.width = summed.statistics.shape

    def window(self, pivot: int, stop: int) -> Window:
        return Window.of(self.summed.statistics[:stop].T, pivot)

    def lengths(self, window: Window, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return self.summed.of_totals(np.moveaxis(window.totals(starts, stops), 0, -1))

    def least(self, window: Window, start: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return self.summed.least(window.totals(start, stops).T)

    def components(self, edges: np.ndarray) -> list[Fit]:
        return self.summed.components(of_spans(edges[:-1], edges[1:], self.n))

    def curve(self, start: int, stop: int) -> np.ndarray | None:
        summed = self.summed
        if isinstance(summed, Linear) and summed.k:
            totals = summed.statistics[start:stop].sum(0, keepdims=True)
            return summed.mean(totals, summed.columns[start:stop])
        if isinstance(summed, Linear | Counts):
            return np.full(stop - start, summed.y[start:stop].mean())
        return None

    def describe(self, start: int, stop: int) -> Description:
        summed = self.summed
        if isinstance(summed, Labels):
            shares = np.bincount(summed.codes[start:stop], minlength=len(summed.labels)) / (stop - start)
            return {f"p[{label}]": share for label, share in zip(summed.labels, shares, strict=True)}
        assert isinstance(summed, Linear | Counts)
        y = summed.y[start:stop]
        if isinstance(summed, Counts):
            return {"rate": y.mean()}
        return least_squares(summed, start, stop)


def least_squares(linear: Linear, start: int, stop: int) -> Description:
    """A segment's own estimates. Coefficients that its rows do not determine are NaN."""
    y = linear.y[start:stop]
    columns = linear.columns[start:stop]
    means = columns.mean(0)
    whitened = (columns - means) @ linear.whitening.matrix
    standardised = (y - y.mean()) / linear.spread
    slopes, _, rank, _ = np.linalg.lstsq(whitened, standardised, rcond=len(y) * 1e-12)
    squares = np.sum((standardised - whitened @ slopes) ** 2)
    freedom = len(y) - 1 - rank
    sd = linear.spread * np.sqrt(squares / freedom) if freedom > 0 else np.nan
    if not linear.k:
        return {"mean": y.mean(), "sd": sd}
    coefficients = linear.spread * linear.whitening.matrix @ slopes * (1 if rank == linear.k else np.nan)
    names = (f"coefficients[{name}]" for name in linear.names or range(linear.k))
    named: Description = dict(zip(names, coefficients, strict=True))
    return {"intercept": y.mean() - means @ coefficients, **named, "sd": sd}


class Fitted(Kind):
    """Every segment is fitted, once. Nothing is skipped, since such a model gives no bound."""

    def __init__(self, subsets: Subsets, name: str) -> None:
        if subsets.n > MAX_FITTED_ROWS:
            raise DataError(
                "The component has no closed form, so it would be fitted to each of the "
                f"{subsets.n * (subsets.n + 1) // 2:,} segments of {subsets.n:,} rows. The limit is "
                f"{MAX_FITTED_ROWS:,} rows. Divide or thin the series, or take a component that has one: the "
                "default for a single column, or normal, poisson, categorical, linear_regression or "
                "autoregressive with its default priors."
            )
        self.subsets = subsets
        self.name = name
        self.n = subsets.n
        self._lengths = np.full((self.n + 1, self.n + 1), np.inf)
        self._fits: dict[bytes, list[Fit]] = {}
        starts, stops = np.triu_indices(self.n + 1, 1)
        order = np.argsort(stops - starts, kind="stable")
        batches = np.cumsum((stops - starts)[order]) // GATHERED_ROWS
        for some in np.split(order, np.flatnonzero(np.diff(batches)) + 1):
            self._lengths[starts[some], stops[some]] = subsets.lengths(
                of_spans(starts[some], stops[some], self.n)
            )
        if np.isinf(self._lengths).all():
            self.components(np.array([0, self.n]))
            raise FitError("The component could be fitted to no segment.")

    def window(self, pivot: int, stop: int) -> Window:
        return Window(pivot, self._lengths)

    def lengths(self, window: Window, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return self._lengths[starts, stops]

    def least(self, window: Window, start: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return np.full(len(stops), np.nan)

    def components(self, edges: np.ndarray) -> list[Fit]:
        if edges.tobytes() not in self._fits:
            self._fits[edges.tobytes()] = self.subsets.components(of_spans(edges[:-1], edges[1:], self.n))
        return self._fits[edges.tobytes()]

    def describe(self, start: int, stop: int) -> Description:
        return _estimates(self.components(np.array([start, stop]))[0])

    def table(self, edges: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(map(_estimates, self.components(edges)))


def _estimates(component: Fit) -> Description:
    return dict(zip(component.names, component._values[0], strict=True))


def for_series(linear: Linear) -> Linear:
    """The regression, with a prior that expects the noise of the differences of its residuals."""
    residuals = (
        linear.y - linear.mean(linear.statistics.sum(0, keepdims=True), linear.columns)
    ) / linear.spread
    step = max(linear.step, least_step(linear.y, linear.n) / linear.spread)
    noise = np.hypot(noise_of(residuals), step / np.sqrt(12))
    return Linear(linear.y, linear.columns, linear.names, noise=noise, step=step * linear.spread)


def given_kind(model: Model, whole: Datasets) -> Kind:
    """`whole` has been read for the `model`."""
    subsets = subsets_for(model, whole)
    name = whole.model.name or "the component"
    if isinstance(subsets, Summed):
        refuse_wide(subsets.n, subsets.statistics.shape[1], "so many labels or columns")
        return Sufficient(for_series(subsets) if isinstance(subsets, Linear) else subsets, name)
    return Fitted(subsets, name)
