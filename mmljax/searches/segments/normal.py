"""Segments of real values: a level or a line, with normal noise that may follow the previous value."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

import mmljax.models as models
from mmljax.core.length import LOG_TAU
from mmljax.host.fitting import fit
from mmljax.host.results import Fit
from mmljax.models.whitening import EPSILON
from mmljax.searches.segments.kind import Description, Kind, Window, own_or_plain
from mmljax.searches.subsets.base import TWO_PART
from mmljax.searches.subsets.linear import Linear, normal_evidence, normal_least, recorded_step

# The median size of a standard normal variable.
QUARTILE = float(ndtri(0.75))
# A difference of more than this many deviations is a change or an outlier, and says nothing of the noise.
JUMP = 4.0
# A value that came from a little arithmetic may be wrong by so many roundings.
ROUNDINGS = 32


def noise_of(values: np.ndarray) -> float:
    """The noise's deviation, from the first differences, which neither changes nor a trend disturb."""
    differences = np.diff(values)
    sizes = np.abs(differences - np.median(differences))
    if not sizes.any():
        return 0.0
    is_ordinary = sizes <= JUMP * np.median(sizes[sizes > 0]) / QUARTILE
    return math.sqrt(np.mean(sizes[is_ordinary] ** 2) / 2)


def _float_step(values: np.ndarray) -> float:
    """The width to which values are rounded as floats, which shows in an exact line or far from zero."""
    largest = np.abs(values).max()
    with np.errstate(over="ignore"):
        is_single = np.array_equal(values.astype(np.float32), values)
    return float(np.spacing(np.float32(largest)) if is_single else ROUNDINGS * EPSILON * largest)


def least_step(values: np.ndarray, rows: int) -> float:
    """The finest width to which sums of squares over so many `rows`, of this range, resolve their noise.

    The sums' rounding error grows as `rows^1.5`. With this width it moves a length by under a tenth of a nit.
    """
    return float(np.ptp(values)) * math.sqrt(3 * EPSILON * rows**1.5)


class Standardised(NamedTuple):
    """A series, whose `values` have the mean 0 and the deviation 1. `step` and `noise` are in those units.

    Attributes:
        y, times: The values as they were given, and the position of each.
        step: The width to which they were rounded.
    """

    y: np.ndarray
    times: np.ndarray
    values: np.ndarray
    spread: float
    step: float
    noise: float

    @classmethod
    def of(cls, y: np.ndarray, times: np.ndarray, step: float = 0.0) -> "Standardised":
        """The values must vary. `step` is any width to which they are known to be rounded."""
        size = np.ptp(y)
        shifted = (y - y[0]) / size
        values = (shifted - shifted.mean()) / shifted.std()
        spread = float(size * shifted.std())
        step = max(step, recorded_step(y), _float_step(y)) / spread
        return cls(y, times.astype(float), values, spread, step, noise_of(values))


def _detrended(series: Standardised) -> tuple[np.ndarray, float]:
    """The standardised residuals from the overall line, and their share of the series' spread."""
    times = series.times - series.times.mean()
    residuals = series.values - times * (times @ series.values / (times @ times))
    share = math.sqrt(residuals.var() + series.step**2 / 12)
    return residuals / share, share


class Normal(Kind):
    """Each segment is a regression, under a normal-inverse-gamma prior that expects the series' noise.

    A segment's first level, and a line's rise over the whole segment, have the spread of all the series. For
    lines, the overall line is stated first and taken away, so that a steep trend hides no change. With a lag,
    a segment's first value is sent alone and the others are measured from it.

    Args:
        has_line, has_lag: Whether the regression is on the time, and on the previous value.
        shares_noise: Whether the noise is stated once for all the segments.
    """

    def __init__(
        self,
        series: Standardised,
        *,
        has_line: bool = False,
        has_lag: bool = False,
        shares_noise: bool = False,
    ) -> None:
        self.series = series
        self.has_line = has_line
        self.has_lag = has_lag
        self.shares_noise = shares_noise
        self.name = "a line" if has_line else "a level"
        self.name += " with a lag" * has_lag + " with shared noise" * shares_noise
        self.n = len(series.values)
        self.k = has_line + has_lag
        self.width = (self.k + 1) * (self.k + 4) // 2
        self.values, share = _detrended(series) if has_line else (series.values, 1.0)
        # A level is measured from one of its own values, unless it lies within one block of about √n rows.
        rows = self.n if self.k else math.isqrt(self.n)
        self.step = max(series.step / share, least_step(self.values, rows))
        self.noise = math.sqrt((series.noise / share) ** 2 + self.step**2 / 12)
        self.pace = max(math.sqrt(np.mean(np.diff(self.values) ** 2)), self.noise)
        # The overall line's level and rise are stated to within the spread that is left.
        self.cost = self.n * math.log(series.spread * share) - 2 * math.log(min(share, 1))
        if shares_noise:
            self.cost += self._cost_of_noise()
        # The values are standardised, so one alone has the noise of their rounding and this ratio.
        ratio = 1 + 1 / self.noise**2
        self.alone = TWO_PART + normal_evidence(
            np.array(1), self.values**2 / ratio, np.log(ratio), self.noise, self.step
        )

    def _cost_of_noise(self) -> float:
        """What a single segment pays for its noise, if that is just as the prior expects."""
        rows = np.array(self.n)
        known = self.n * (LOG_TAU + 1 + 2 * math.log(self.noise)) / 2
        return float(normal_evidence(rows, rows * self.noise**2, np.zeros(()), self.noise)) - known + TWO_PART

    def _columns(self, rows: np.ndarray | slice, pivot: int) -> list[np.ndarray]:
        """The time, the previous value and the value, as the kind has them, measured from the `pivot`."""
        times = self.series.times
        columns = [times[rows] - times[pivot]] if self.has_line else []
        if self.has_lag:
            previous = self.values[np.maximum(np.arange(self.n)[rows] - 1, 0)]
            columns.append(previous - self.values[pivot])
        return [*columns, self.values[rows] - self.values[pivot]]

    def window(self, pivot: int, stop: int) -> Window:
        columns = self._columns(slice(stop), pivot)
        products = [one * other for place, one in enumerate(columns) for other in columns[place:]]
        return Window.of(columns + products, pivot)

    def _moments(
        self, window: Window, starts: np.ndarray, stops: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, list[list[np.ndarray]]]:
        """The rows' number, their columns' means, and the centred products from the diagonal on."""
        rows = np.maximum(stops - starts, 0)
        totals = window.totals(starts, stops)
        means = totals[: self.k + 1] / np.maximum(rows, 1)
        raw = iter(totals[self.k + 1 :])
        products = [
            [next(raw) - totals[place] * mean for mean in means[place:]] for place in range(self.k + 1)
        ]
        return rows, means, products

    def _durations(self, starts: np.ndarray, stops: np.ndarray | int) -> np.ndarray:
        return self.series.times[stops - 1] - self.series.times[np.minimum(starts, self.n - 1)] + 1

    def _posterior(
        self, window: Window, starts: np.ndarray, stops: np.ndarray
    ) -> tuple[np.ndarray, list[list[np.ndarray]], np.ndarray]:
        """The regression's rows, its eliminated products, and the ratio of its determinants."""
        rows, means, products = self._moments(window, np.minimum(starts + self.has_lag, stops.max()), stops)
        firsts = np.minimum(starts, self.n - 1)
        *origins, first = self._columns(firsts, window.pivot)
        if self.has_lag:
            origins[-1] = level = first
        else:
            level = first - self.values[firsts]
        # The intercept is integrated out first, which adds the distance of the means from the prior's.
        precision = (self.noise / self.pace if self.has_lag else self.noise) ** 2
        ratio = 1 + rows / precision
        weight = rows / ratio
        distances = [mean - origin for mean, origin in zip(means, [*origins, level], strict=True)]
        for place, row in enumerate(products):
            weighted = weight * distances[place]
            for product, distance in zip(row, distances[place:], strict=True):
                product += weighted * distance
        penalties = [(self.noise * self._durations(starts, stops)) ** 2] if self.has_line else []
        for place, penalty in enumerate(penalties + [self.noise**2] * self.has_lag):
            products[place][0] = np.maximum(products[place][0], 0) + penalty
            ratio = ratio * (products[place][0] / penalty)
            _eliminate(products, place)
        return rows, products, ratio

    def lengths(self, window: Window, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        rows, products, ratio = self._posterior(window, starts, stops)
        if self.shares_noise:
            lengths = self._under_shared_noise(rows, products[-1][0]) + np.log(ratio) / 2
        else:
            lengths = normal_evidence(rows, products[-1][0], np.log(ratio), self.noise, self.step)
        lengths += TWO_PART * np.minimum(rows, self.k + 2 - self.shares_noise)
        return lengths + self.alone[np.minimum(starts, self.n - 1)] if self.has_lag else lengths

    def _under_shared_noise(self, rows: np.ndarray, squares: np.ndarray) -> np.ndarray:
        each = LOG_TAU / 2 + math.log(self.noise) + (self.step / self.noise) ** 2 / 24
        return rows * each + np.maximum(squares, 0) / (2 * self.noise**2)

    def least(self, window: Window, start: np.ndarray, stops: np.ndarray) -> np.ndarray:
        rows, _, products = self._moments(window, start, stops)
        for place in range(self.k):
            products[place][0] = np.where(products[place][0] > 0, products[place][0], np.inf)
            _eliminate(products, place)
        if self.shares_noise:
            return self._under_shared_noise(rows, products[-1][0])
        return normal_least(rows, products[-1][0], self.step)

    def allowance(self, starts: np.ndarray, stop: int, later: int) -> np.ndarray | float:
        # The slope's prior narrows as the segment grows, and its density rises by at most this.
        return (
            np.log(self._durations(starts, later) / self._durations(starts, stop)) if self.has_line else 0.0
        )

    def curve(self, start: int, stop: int) -> np.ndarray:
        """The mean, or the least-squares line."""
        y = self.series.y[start:stop]
        times = self.series.times[start:stop] - self.series.times[start:stop].mean()
        level = y[0] + np.mean(y - y[0])
        slope = times @ (y - level) / (times @ times) if self.has_line and len(y) > 1 else 0.0
        return level + slope * times

    def describe(self, start: int, stop: int) -> Description:
        curve = self.curve(start, stop)
        residuals = (self.series.y[start:stop] - curve) / self.series.spread
        squares = residuals @ residuals
        freedom = len(curve) - 1 - self.has_line
        described: Description = {"mean": curve.mean()}
        if self.has_line:
            duration = self.series.times[stop - 1] - self.series.times[start]
            described["slope"] = (curve[-1] - curve[0]) / duration if duration else math.nan
        described["sd"] = self.series.spread * math.sqrt(squares / freedom) if freedom > 0 else math.nan
        if self.has_lag:
            is_known = freedom > 1 and squares > 0
            described["autocorrelation"] = residuals[1:] @ residuals[:-1] / squares if is_known else math.nan
        return described

    def _regression(self, start: int, stop: int) -> Fit | None:
        y = self.series.y[start:stop]
        x = {"time": self.series.times[start:stop] - self.series.times[start]} if self.has_line else {}
        x |= {"previous": np.roll(y, 1)} if self.has_lag else {}
        if not x or len(y) - self.has_lag < self.k + 2:
            return None
        rows = slice(int(self.has_lag), None)
        return fit(models.linear_regression(), y[rows], pd.DataFrame(x)[rows])

    def components(self, edges: np.ndarray) -> list[Fit]:
        noise = math.hypot(self.series.noise, self.series.step / math.sqrt(12))
        return own_or_plain(self._regression, Linear(self.series.y, noise=noise), edges)


def _eliminate(products: list[list[np.ndarray]], place: int) -> None:
    """One step of Gaussian elimination, in the upper triangle of a symmetric matrix."""
    pivot, *row = products[place]
    for ahead, later in enumerate(products[place + 1 :]):
        share = row[ahead] / pivot
        for product, other in zip(later, row[ahead:], strict=True):
            product -= share * other


def normal_kinds(series: Standardised) -> list[Normal]:
    return [
        Normal(series, has_line=has_line, has_lag=has_lag, shares_noise=shares_noise)
        for has_line in (False, True)
        for has_lag, shares_noise in ((False, True), (False, False), (True, False))
    ]
