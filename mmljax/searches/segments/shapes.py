"""Noise that is not normal: skewed or heavy-tailed, or with one value that recurs, as no rain does.

Normal segments would follow such noise with many false changes of spread.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.ndimage import median_filter

from mmljax.host.results import Fit
from mmljax.searches.segments.given import Sufficient
from mmljax.searches.segments.joint import Joint, Part
from mmljax.searches.segments.kind import Description, Kind
from mmljax.searches.segments.normal import JUMP, QUARTILE, Normal, Standardised, normal_kinds
from mmljax.searches.segments.outliers import NEIGHBOURS
from mmljax.searches.subsets.linear import recorded_step
from mmljax.searches.subsets.summed import Labels
from mmljax.searches.subsets.warps import Warp

# The centres and widths of the warps that draw in both tails. The unit is the median absolute deviation.
CENTRES = (-1, -0.5, 0, 0.5, 1)
WIDTHS = 2.0 ** np.arange(-2, 3)
# The number of logarithms that draw in each tail, and the furthest of their origins in those units.
LOGARITHMS = 10
FURTHEST = 8.0
FINER = 2 ** np.linspace(-1, 1, 15)
# With a width of this share of the distance to the nearest value, a warp is a logarithm.
NARROW = 1e-3
# A value recurs if it has this share of the rows, and twice as many as any other.
RECURRING = 0.05
# The ending of a kind's name.
WARPED = ", on a warped scale"


def _warps(y: np.ndarray) -> list[Warp]:
    median = np.median(y)
    distances = np.abs(y - median)
    unit = np.median(distances[distances > 0])
    warps = [Warp(median + centre * unit, width * unit) for centre in CENTRES for width in WIDTHS]
    for end, outwards in (y.min(), -1), (y.max(), 1):
        # The nearest origin is about as far from the end as the next few values are.
        nearest = np.quantile(np.abs(y - end)[y != end], 0.02)
        gaps = np.geomspace(min(nearest, unit), FURTHEST * unit, LOGARITHMS)
        warps += [Warp(end + outwards * gap, NARROW * gap) for gap in gaps]
    return warps


def warp_for(y: np.ndarray, step: float) -> tuple[Warp | None, float]:
    """The warp under which the differences are most nearly normal, if it repays its cost; and that."""
    sizes = np.abs(np.diff(y))
    jumps = np.abs(np.diff(median_filter(y, NEIGHBOURS, mode="mirror")))
    is_noise = jumps <= JUMP * np.median(sizes[sizes > 0]) / QUARTILE

    def length(values: np.ndarray, slopes: np.ndarray) -> float:
        variance = np.var(np.diff(values)[is_noise]) / 2 + (step * slopes.max()) ** 2 / 12
        return len(y) * math.log(max(variance, np.finfo(float).tiny)) / 2 - np.log(slopes).sum()

    def length_under(warp: Warp) -> float:
        return length(warp(y), warp.slope(y))

    warps = _warps(y)
    cost = math.log(len(warps))
    best = min(warps, key=length_under)
    end = np.clip(best.centre, y.min(), y.max())
    if end != best.centre:
        # Growth is a line only under the right logarithm, so its origin is stated more finely.
        best = min((Warp(end + (best.centre - end) * by, best.width * by) for by in FINER), key=length_under)
        cost += math.log(len(FINER))
    size = np.ptp(y)
    is_repaid = length_under(best) + cost < length(y / size, np.full(len(y), 1 / size))
    return (best if is_repaid else None), cost


class Reshaped(Joint):
    """Its estimates are those of the `plain` kind, so that they are in the series' own units."""

    def __init__(self, parts: Sequence[Part], name: str, cost: float, plain: Normal) -> None:
        super().__init__(parts, name, cost)
        self.plain = plain

    def components(self, edges: np.ndarray) -> list[Fit]:
        return self.plain.components(edges)

    def describe(self, start: int, stop: int) -> Description:
        return self.plain.describe(start, stop)

    def curve(self, start: int, stop: int) -> np.ndarray | None:
        return self.plain.curve(start, stop)


class Warped(Reshaped):
    """A normal kind, on the scale of a warp."""

    def __init__(self, kind: Normal, warp: Warp, plain: Normal) -> None:
        cost = -np.log(warp.slope(plain.series.y)).sum()
        super().__init__([Part.of(kind)], kind.name + WARPED, cost, plain)
        self.kind = kind
        self.warp = warp

    def curve(self, start: int, stop: int) -> np.ndarray:
        return self.warp.inverse(self.kind.curve(start, stop))


def warped_kinds(y: np.ndarray, times: np.ndarray, step: float, warp: Warp) -> list[Kind]:
    warped = normal_kinds(Standardised.of(warp(y), times, step * warp.slope(y).max()))
    plain = normal_kinds(Standardised.of(y, times, step))
    return [Warped(kind, warp, same) for kind, same in zip(warped, plain, strict=True)]


def recurring_kinds(y: np.ndarray, times: np.ndarray, step: float) -> list[Kind]:
    """If a value recurs, the kind in which a segment has its probability, and a level for the others."""
    values, counts = np.unique(y, return_counts=True)
    if len(values) < 3 or not step or counts.max() < max(RECURRING * len(y), 2 * np.sort(counts)[-2]):
        return []
    value = values[counts.argmax()]
    is_other = y != value
    others = y[is_other]
    own_step = max(step, recorded_step(others))
    warp, cost = warp_for(others, own_step)
    level = Normal(Standardised.of(others, times[is_other], own_step))
    kind = level if warp is None else warped_kinds(others, times[is_other], own_step, warp)[1]
    # The value is named within the range. Lengths are of densities, and its own is spread over one step.
    cost = (
        math.log(2) + cost * (warp is not None) + math.log1p(np.ptp(y) / step) + counts.max() * math.log(step)
    )
    parts = [Part.of(Sufficient(Labels(1 * is_other, (0, 1)), "")), Part.of(kind, is_other)]
    plain = Normal(Standardised.of(y, times, step))
    return [Reshaped(parts, f"a level, and a share of values that are {value:.12g}", cost, plain)]
