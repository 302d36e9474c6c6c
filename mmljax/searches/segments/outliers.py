"""Values far from their neighbours, which are sent apart so that each does not need two changes."""

import math
from typing import NamedTuple

import numpy as np
from scipy.ndimage import median_filter

from mmljax.searches.segments.normal import QUARTILE, STRETCH
from mmljax.searches.subsets.base import log_choose

# A value is compared with the median of so many, so a run of one or two can be outliers, but not of three.
NEIGHBOURS = 5
# An outlier's distance from its neighbours is Cauchy, with a scale of this many deviations of the noise.
REACH = 4.0
# At most this share of the values are outliers.
MOST = 0.1


class Outliers(NamedTuple):
    """Their `rows`, and the `cost` of naming them and of sending their values after all the others."""

    rows: np.ndarray
    cost: float


def _naming(counts: np.ndarray, n: int) -> np.ndarray:
    """The cost of their number, whose probability is `1/((count + 1)(count + 2))`, and of their places."""
    places = log_choose(n, counts)
    return np.log((counts + 1) * (counts + 2)) + places


def _cauchy(distances: np.ndarray, scale: float) -> np.ndarray:
    return math.log(math.pi * scale) + 2 * np.log(np.hypot(1, distances / scale))


def _noise(values: np.ndarray) -> np.ndarray:
    """About each value: that of the whole series or of the stretch on either side, whichever is greatest."""
    sizes = np.abs(np.diff(values))
    local = median_filter(sizes, STRETCH, mode="mirror")
    middles = np.arange(len(values)) + np.array([[-1 - STRETCH // 2], [STRETCH // 2]])
    beside = local[np.clip(middles, 0, len(local) - 1)].max(0)
    whole = np.median(sizes[sizes > 0])
    # So few differences often seem half as large again as they are.
    return np.maximum(whole, beside - whole / 2) / (QUARTILE * math.sqrt(2))


def outliers_of(y: np.ndarray, *, are_counts: bool) -> Outliers:
    """As many of the furthest as shorten a message in which the others are normal about their local median.

    The values must vary. Counts are judged by their roots, whose noise depends less on their level.
    """
    n = len(y)
    values = np.sqrt(y + 3 / 8) if are_counts else y
    distances = np.abs(values - median_filter(values, NEIGHBOURS, mode="mirror")) / _noise(values)
    order = np.argsort(-distances, kind="stable")[: int(MOST * n)]
    saved = np.append(0, np.cumsum(distances[order] ** 2 / 2 - _cauchy(distances[order], REACH)))
    counts = np.arange(len(saved))
    count = int(np.argmin(_naming(counts, n) - saved - counts * math.log(2 * math.pi) / 2))
    if not np.ptp(np.delete(y, order[:count])):
        count = 0
    rows = np.sort(order[:count])
    kept = np.delete(np.arange(n), rows)
    cost = float(_naming(np.array(count), n))
    if count:
        sizes = np.abs(np.diff(y[kept]))
        noise = np.median(sizes[sizes > 0])
        cost += _cauchy(y[rows] - np.interp(rows, kept, y[kept]), REACH * noise).sum()
    return Outliers(rows, cost)
