"""Segments of counts: Poisson or negative binomial, about a level or a multiple of one shared drift."""

import math
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.signal import lfilter
from scipy.special import betaln, gammaln, xlogy

import mmljax.models as models
from mmljax.host.fitting import fit
from mmljax.host.results import Fit
from mmljax.searches.segments.kind import Description, Kind, Window, own_or_plain
from mmljax.searches.subsets.base import TWO_PART
from mmljax.searches.subsets.summed import Counts

# With a greater total, the rounding of the log-factorials would pass a hundredth of a nit.
MAX_TOTAL = 1e12
# The logs of the variance beyond the Poisson's, over the mean: from too little to see, to millions.
LOG_EXCESS = (-4.0, 16.0)
# A wandering rate gives a share to a moving average of the past, in which the last count has a weight.
SHARES = (0.25, 0.5, 0.75, 0.9, 0.98)
WEIGHTS = 0.5 ** np.arange(7)


def _stated(length: Callable[[float], float], low: float, high: float, cells: float) -> tuple[float, float]:
    """The middle of the best of about so many equal cells, and the cost of naming it."""
    count = math.ceil(cells)
    width = (high - low) / count
    best = minimize_scalar(length, bounds=(low, high), method="bounded", options={"xatol": width / 4}).x
    return low + width * (min((best - low) // width, count - 1) + 0.5), math.log(count)


class Drift(NamedTuple):
    """Each row's rate as a multiple of its segment's, from what the receiver knows, and the cost of that."""

    exposures: np.ndarray
    cost: float = 0.0
    name: str = ""


def _misfit(y: np.ndarray, exposures: np.ndarray) -> float:
    """Minus the Poisson log-likelihood of one segment, but for a constant."""
    return y.sum() * math.log(exposures.sum()) - y @ np.log(exposures)


def _trend(y: np.ndarray, times: np.ndarray, *, is_linear: bool) -> Drift:
    places = (times - times.mean()) / np.abs(times - times.mean()).max()

    def exposures(tilt: float) -> np.ndarray:
        return 1 + tilt * places if is_linear else np.exp(2 * np.arctanh(tilt) * places)

    # The tilt's information is about a third of the total, or four thirds, and its cell is √(12/information).
    cells = math.sqrt(y.sum() + 1) * (1 if is_linear else 2) / 3
    tilt, cost = _stated(lambda tilt: _misfit(y, exposures(tilt)), -1, 1, cells)
    return Drift(exposures(tilt), cost, "a linear trend" if is_linear else "an exponential trend")


def _wandering(y: np.ndarray) -> Drift:
    relative = np.append(0, y[:-1] / y.mean() - 1)
    pasts = [lfilter([weight], [1, weight - 1], relative) for weight in WEIGHTS]
    best = min((1 + share * past for share, past in product(SHARES, pasts)), key=lambda one: _misfit(y, one))
    return Drift(best, math.log(len(SHARES) * len(WEIGHTS)), "a wandering rate")


def _drift(y: np.ndarray, times: np.ndarray) -> Drift:
    """The drift that best explains the series with no change."""
    drifts = [_trend(y, times, is_linear=True), _trend(y, times, is_linear=False), _wandering(y)]
    best = min(drifts, key=lambda drift: drift.cost + _misfit(y, drift.exposures))
    return best._replace(cost=best.cost + math.log(len(drifts)))


class Poisson(Kind):
    """Each segment has a rate, with the prior of `Counts`."""

    width = 3

    def __init__(self, counts: Counts, drift: Drift, family: str = "Poisson") -> None:
        self.counts = counts
        self.drift = drift
        self.n = counts.n
        self.name = f"{family} counts" + f" about {drift.name}" * bool(drift.name)
        self.cost = drift.cost
        y = counts.y
        self.statistics = np.array([drift.exposures, y, gammaln(y + 1) - y * np.log(drift.exposures)])

    def window(self, pivot: int, stop: int) -> Window:
        return Window.of(self.statistics[:, :stop], pivot)

    def lengths(self, window: Window, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return self.counts.evidence(np.moveaxis(window.totals(starts, stops), 0, -1)) + TWO_PART

    def least(self, window: Window, start: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return self.counts.least(window.totals(start, stops).T)

    def curve(self, start: int, stop: int) -> np.ndarray:
        exposures = self.drift.exposures[start:stop]
        return exposures * self.counts.y[start:stop].sum() / exposures.sum()

    def describe(self, start: int, stop: int) -> Description:
        return {"mean": self.counts.y[start:stop].mean()}

    def _about_drift(self, start: int, stop: int, family: str) -> Fit:
        table = {"count": self.counts.y[start:stop], "drift": self.drift.exposures[start:stop]}
        return fit(models.regression("count ~ offset(log(drift))", family), table)

    def _own_fit(self, start: int, stop: int) -> Fit | None:
        return self._about_drift(start, stop, "poisson") if self.drift.name else None

    def components(self, edges: np.ndarray) -> list[Fit]:
        return own_or_plain(self._own_fit, self.counts, edges)


class NegativeBinomial(Poisson):
    """The size is stated once, and a row's is in proportion to its exposure.

    Each segment's probability has the beta prior that tends to the Poisson's prior as the size grows.
    """

    def __init__(self, counts: Counts, drift: Drift) -> None:
        super().__init__(counts, drift, "negative binomial")
        y = counts.y
        # The log of the excess has an information of up to n/2.
        cells = (LOG_EXCESS[1] - LOG_EXCESS[0]) * math.sqrt(self.n / 24)
        log_excess, cost = _stated(self._misfit_in_pairs, *LOG_EXCESS, cells)
        size = y.mean() / math.exp(log_excess)
        sizes = size * drift.exposures
        self.cost += cost
        self.shape = 1 + size * counts.prior_rate
        self.statistics = np.array([sizes, y, np.log(y + sizes) + betaln(y + 1, sizes)])

    def _misfit_in_pairs(self, log_excess: float) -> float:
        """Given the sum of two neighbours, their split does not depend on their level."""
        y = self.counts.y
        sizes = y.mean() / math.exp(log_excess) * self.drift.exposures
        return float(np.sum(betaln(sizes[1:], sizes[:-1]) - betaln((y + sizes)[1:], (y + sizes)[:-1])))

    def lengths(self, window: Window, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        size, total, orders = window.totals(starts, stops)
        return orders - betaln(self.shape + size, 1 + total) + (TWO_PART - math.log(self.shape))

    def least(self, window: Window, start: np.ndarray, stops: np.ndarray) -> np.ndarray:
        size, total, orders = window.totals(start, stops)
        return orders + size * np.log1p(total / size) - xlogy(total, total / (size + total))

    def _own_fit(self, start: int, stop: int) -> Fit:
        if self.drift.name:
            return self._about_drift(start, stop, "negative_binomial")
        return fit(models.negative_binomial(), self.counts.y[start:stop])


def count_kinds(y: np.ndarray, times: np.ndarray) -> list[Kind]:
    """The counts must vary."""
    counts = Counts(y)
    drifts = Drift(np.ones(len(y))), _drift(y, times)
    return [family(counts, drift) for drift in drifts for family in (Poisson, NegativeBinomial)]
