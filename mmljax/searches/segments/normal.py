"""Segments of real values: a level or a line, with normal noise that may follow the previous value."""

import math
from functools import reduce
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from scipy.special import logsumexp, ndtri

import mmljax.models as models
from mmljax.core.length import LOG_TAU
from mmljax.host.fitting import fit
from mmljax.host.results import Fit
from mmljax.models.whitening import EPSILON
from mmljax.searches.segments.kind import REACH, Description, Kind, Window, own_or_plain
from mmljax.searches.subsets.base import TWO_PART
from mmljax.searches.subsets.linear import SHAPE, Linear, normal_evidence, normal_least

# The median size of a standard normal variable.
QUARTILE = float(ndtri(0.75))
# A difference of more than this many deviations is a change or an outlier, and says nothing of the noise.
JUMP = 4.0
# The noise at one place is judged from so many differences. By chance, it very seldom seems this many times
# less than it is.
STRETCH = 15
QUIETER = 4.0
# A value that came from a little arithmetic may be wrong by so many roundings.
ROUNDINGS = 32
# The overall line rises or falls by at most √12 times the series' spread.
RISES = 2 * math.sqrt(12)
# An undivided series' coefficient is the cosine of one of these. That is fine enough where it is needed, in
# series of up to a few hundred rows.
ANGLES = math.pi * (np.arange(32) + 0.5) / 32
# Those of the kinds' names, by whether they have a lag and whether they share the noise.
ENDINGS = {
    (False, True): " with shared noise",
    (False, False): "",
    (True, False): " with a lag",
    (True, True): " with shared noise and lag",
}

Columns: TypeAlias = np.ndarray | list[np.ndarray]


def noise_of(values: np.ndarray, lag: int = 1) -> float:
    """The noise's deviation, from differences, which neither changes nor a trend disturb."""
    differences = values[lag:] - values[:-lag]
    sizes = np.abs(differences - np.median(differences))
    if not sizes.any():
        return 0.0
    is_ordinary = sizes <= JUMP * np.median(sizes[sizes > 0]) / QUARTILE
    return math.sqrt(np.mean(sizes[is_ordinary] ** 2) / 2)


def _for_own_noise(values: np.ndarray, noise: float) -> float:
    """The noise that a prior should expect of segments that each have their own.

    The prior allows far more noise than it expects, but not far less. So it expects no more than a few times
    that of the quietest stretch in which every value moves.
    """
    differences = np.diff(values)
    stretches = differences[: len(differences) // STRETCH * STRETCH].reshape(-1, STRETCH)
    quietest = stretches[stretches.all(1)].std(1).min(initial=np.inf) / math.sqrt(2)
    return min(noise, QUIETER * quietest)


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
        """The values must vary. `step` is any width to which they were rounded."""
        size = np.ptp(y)
        shifted = (y - y[0]) / size
        values = (shifted - shifted.mean()) / shifted.std()
        spread = float(size * shifted.std())
        step = max(step, _float_step(y)) / spread
        return cls(y, times.astype(float), values, spread, step, noise_of(values))


def _detrended(series: Standardised) -> tuple[np.ndarray, float]:
    """The standardised residuals from the overall line, and their share of the series' spread."""
    times = series.times - series.times.mean()
    residuals = series.values - times * (times @ series.values / (times @ times))
    share = math.sqrt(residuals.var() + series.step**2 / 12)
    return residuals / share, share


def _persistence(values: np.ndarray) -> tuple[float, float]:
    """One lag's coefficient and its innovations' deviation, from differences, which changes spare."""
    near = noise_of(values)
    far = noise_of(values, 2) if len(values) > 2 else near
    # It is kept from the ends of its range by more than its standard error.
    limit = 1 - 1 / (1 + math.sqrt(len(values)))
    coefficient = float(np.clip((far / near) ** 2 - 1, -limit, limit)) if near else 0.0
    return coefficient, near * math.sqrt(1 + coefficient)


class Normal(Kind):
    """Each segment is a regression, under a normal-inverse-gamma prior that expects the series' noise.

    A segment's first level, and a line's rise over the whole segment, have the spread of all the series. For
    lines, the overall line is stated first and taken away, so that a steep trend hides no change. With a lag,
    a segment's first value is sent alone and the others are measured from it.

    Args:
        has_line, has_lag: Whether the regression is on the time, and on the previous value.
        shares_noise: Whether the noise, with any lag's coefficient, is stated once for all the segments.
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
        self.name = ("a line" if has_line else "a level") + ENDINGS[has_lag, shares_noise]
        self.n = len(series.values)
        self._fits_lag = has_lag and not shares_noise
        self.k = has_line + self._fits_lag
        self.width = (self.k + 1) * (self.k + 4) // 2
        self.values, share = _detrended(series) if has_line else (series.values, 1.0)
        self.cost = self.n * math.log(series.spread * share)
        if has_line:
            # The overall line's level and rise are stated to within the spread that is left.
            self.cost += math.log(RISES) - 2 * math.log(min(share, 1))

        # A level is measured from one of its own values, unless it lies within reach of the pivot.
        rows = self.n if self.k else REACH * math.isqrt(self.n)
        self.step = max(series.step / share, least_step(self.values, rows))
        self.coefficient, noise = (
            _persistence(self.values) if has_lag and shares_noise else (0.0, series.noise / share)
        )
        noise = noise if shares_noise else _for_own_noise(self.values, noise)
        self.noise = math.sqrt(noise**2 + self.step**2 / 12)
        previous = np.append(self.values[0], self.values[:-1])
        responses = self.values - self.coefficient * previous
        intercepts = (1 - self.coefficient) * self.values * has_lag
        # Any time, any previous value and the response: at each row, and as each start's prior has them.
        is_used = [has_line, self._fits_lag, True]
        self._columns = np.array([series.times, previous, responses])[is_used]
        self._origins = np.array([series.times, self.values, intercepts])[is_used]
        # The intercept's prior has this precision, relative to the noise's.
        self.precision = self.noise**2
        if self._fits_lag:
            self.precision /= max(np.mean(np.diff(self.values) ** 2), self.noise**2)
        elif has_lag:
            self.precision = (1 + self.coefficient) / (1 - self.coefficient)
            # The coefficient is uniform, and is stated to within 1/√n times √12.
            self.cost += math.log1p(2 * math.sqrt(self.n / 12)) + TWO_PART
        self._tabulate()

    def _tabulate(self) -> None:
        """Work out what depends only on a segment's first value, or on the number of its rows."""
        ratio = 1 + 1 / self.noise**2
        alone = normal_evidence(np.array(1), self.values**2 / ratio, np.log(ratio), self.noise, self.step)
        self._alone = alone + TWO_PART
        rows = np.arange(self.n + 1)
        self._shares = -1 / (rows + self.precision)
        self._shapes = SHAPE + rows / 2
        # The length of rows with no residuals, and the squares that their prior and their rounding supply.
        stated = np.minimum(rows, self.k + 2 - self.shares_noise)
        self._exact = TWO_PART * stated + np.log1p(rows / self.precision) / 2
        self._squares = 2 * SHAPE * self.noise**2 + rows * self.step**2 / 12
        if self.shares_noise:
            self._exact += self._under_shared_noise(rows, np.zeros(()))
            # Stating the noise costs what it would in a single segment whose noise was just as expected.
            squares = np.array(self.n * self.noise**2)
            own = normal_evidence(rows[-1], squares, np.zeros(()), self.noise)
            self.cost += float(own - normal_least(rows[-1], squares)) + TWO_PART
        else:
            self._exact += normal_evidence(rows, np.zeros(()), np.zeros(()), self.noise, self.step)

    def window(self, pivot: int, stop: int) -> Window:
        return Window.of(_with_products(self._columns[:, :stop] - self._columns[:, pivot, None]), pivot)

    def _centred(self, totals: np.ndarray, shares: np.ndarray) -> list[list[np.ndarray]]:
        """The products about the means, from the diagonal on. `shares` is minus one over the rows' weight."""
        raw = iter(totals[self.k + 1 :])
        products = [[next(raw) for _ in range(place, self.k + 1)] for place in range(self.k + 1)]
        _add_outer(products, totals, totals[: self.k + 1] * shares)
        return products

    def _durations(self, starts: np.ndarray, stops: np.ndarray | int) -> np.ndarray:
        return self.series.times.take(stops - 1) - (self.series.times.take(starts, mode="clip") - 1)

    def lengths(self, window: Window, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        seconds = starts + self.has_lag
        rows = stops - seconds
        # The intercept's prior acts as one more row, whose weight is its precision.
        origins = self._origins.take(starts, 1, mode="clip")
        origins.T[...] -= self._columns[:, window.pivot]
        before = window.sums.take(seconds, 1, mode="clip") - self.precision * _with_products(origins)
        products = self._centred(window.sums.take(stops, 1) - before, self._shares.take(rows, mode="clip"))

        lengths = self._exact.take(rows, mode="clip")
        penalties = [(self.noise * self._durations(starts, stops)) ** 2] if self.has_line else []
        ratios = []
        for place, penalty in enumerate(penalties + [self.noise**2] * self._fits_lag):
            products[place][0] = np.abs(products[place][0]) + penalty
            ratios.append(products[place][0] / penalty)
            _eliminate(products, place)
        if ratios:
            lengths += np.log(reduce(np.multiply, ratios)) / 2
        squares = np.abs(products[-1][0])
        if self.shares_noise:
            lengths += squares * (0.5 / self.noise**2)
        else:
            ratio = 1 + squares / self._squares.take(rows, mode="clip")
            lengths += self._shapes.take(rows, mode="clip") * np.log(ratio)
        if self.has_lag:
            lengths += self._alone.take(starts, mode="clip")
        return lengths

    def _under_shared_noise(self, rows: np.ndarray, squares: np.ndarray) -> np.ndarray:
        each = LOG_TAU / 2 + math.log(self.noise) + (self.step / self.noise) ** 2 / 24
        return rows * each + np.maximum(squares, 0) / (2 * self.noise**2)

    def least(self, window: Window, start: np.ndarray, stops: np.ndarray) -> np.ndarray:
        rows = stops - start
        products = self._centred(window.totals(start, stops), -1 / rows)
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
        if not x or len(y) - self.has_lag < len(x) + 2:
            return None
        rows = slice(int(self.has_lag), None)
        return fit(models.linear_regression(), y[rows], pd.DataFrame(x)[rows])

    def components(self, edges: np.ndarray) -> list[Fit]:
        noise = math.hypot(self.series.noise, self.series.step / math.sqrt(12))
        return own_or_plain(self._regression, Linear(self.series.y, noise=noise), edges)


class Undivided(Normal):
    """One stationary autoregression, whose coefficient has the arcsine prior.

    It is the rival of a change in a short series that wanders. The other kinds with a lag do not know that a
    series is stationary, or take the coefficient from differences, and so pay too much for one.
    """

    is_undivided = True

    def __init__(self, series: Standardised) -> None:
        super().__init__(series, has_lag=True)
        self.name = "a level with a lag, and no change"
        lengths = np.array([self._given(math.cos(angle)) for angle in ANGLES])
        self._length = math.log(len(ANGLES)) - logsumexp(-lengths) + TWO_PART * min(self.n, 3)

    def _given(self, coefficient: float) -> np.ndarray:
        """`I0`, as that of a regression of the innovations on the level's share in each."""
        first = math.sqrt(1 - coefficient**2)
        shares = np.append(first, np.full(self.n - 1, 1 - coefficient))
        innovations = np.append(first * self.values[0], self.values[1:] - coefficient * self.values[:-1])
        variance = self.noise**2 * (1 + coefficient)
        level = shares @ innovations / (shares @ shares + variance)
        squares = np.sum((innovations - level * shares) ** 2) + variance * level**2
        log_ratio = np.log1p(shares @ shares / variance) - 2 * math.log(first)
        return normal_evidence(np.array(self.n), squares, log_ratio, math.sqrt(variance), self.step)

    def lengths(self, window: Window, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return np.where((starts == 0) & (stops == self.n), self._length, np.inf)


def _with_products(columns: np.ndarray) -> np.ndarray:
    """The columns, which are on the first axis, and then the upper triangle of their products."""
    return np.concatenate([columns, *(column * columns[place:] for place, column in enumerate(columns))])


def _add_outer(products: list[list[np.ndarray]], ones: Columns, others: Columns) -> None:
    """Add an outer product to the upper triangle of a symmetric matrix."""
    for place, row in enumerate(products):
        for ahead, product in enumerate(row):
            product += ones[place] * others[place + ahead]


def _eliminate(products: list[list[np.ndarray]], place: int) -> None:
    """One step of Gaussian elimination."""
    pivot, *row = products[place]
    inverse = -1 / pivot
    _add_outer(products[place + 1 :], [product * inverse for product in row], row)


def normal_kinds(series: Standardised) -> list[Normal]:
    divided = [
        Normal(series, has_line=has_line, has_lag=has_lag, shares_noise=shares_noise)
        for has_line in (False, True)
        for has_lag, shares_noise in ENDINGS
        if not (has_line and has_lag and shares_noise)
    ]
    return [*divided, Undivided(series)]
