"""What the dynamic programme asks of a kind of segment."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from mmljax.core.errors import DataError, FitError
from mmljax.host.results import Fit
from mmljax.searches.subsets.base import Subsets, of_spans

# A row of a table of segments.
Description = dict[Hashable, float]
# A window serves the stops within this many times √n of its pivot.
REACH = 2


class Window(NamedTuple):
    """Running sums of statistics, outwards from a `pivot`.

    Those of a segment near the pivot take in no distant row, and so none of its rounding error.

    Attributes:
        sums: A row for each statistic, and a column for each boundary from 0.
        parts: The windows of a kind that is made of others.
    """

    pivot: int
    sums: np.ndarray
    parts: Sequence["Window"] = ()

    @classmethod
    def of(cls, statistics: Sequence[np.ndarray] | np.ndarray, pivot: int) -> "Window":
        values = np.asarray(statistics)
        sums = np.zeros((len(values), values.shape[1] + 1))
        values[:, pivot:].cumsum(1, out=sums[:, pivot + 1 :])
        (-values[:, :pivot])[:, ::-1].cumsum(1, out=sums[:, :pivot][:, ::-1])
        return cls(pivot, sums)

    def totals(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Each statistic's sums over the segments, whose `starts` and `stops` are broadcast."""
        # Unlike indexing, `take` leaves each statistic contiguous.
        return self.sums.take(stops, 1) - self.sums.take(starts, 1)


class Coder(ABC):
    """A series, and one code for each of its segments. A segment runs from its start up to its stop.

    Attributes:
        name: What each segment is, in words.
        n: The number of rows.
        cost: The nits that state whatever all the segments share.
        width: The number of statistics that a segment has.
        is_undivided: Whether the whole series is its only segment.
    """

    name: str
    n: int
    cost: float = 0.0
    width: int = 1
    is_undivided: bool = False

    @abstractmethod
    def window(self, pivot: int, stop: int) -> Window:
        """For segments that stop near the `pivot`, and no later than `stop`."""

    @abstractmethod
    def lengths(self, window: Window, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Those of the segments. `starts` and `stops` are broadcast. An empty segment's has no meaning."""

    @abstractmethod
    def least(self, window: Window, start: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """The least that these rows can add to a segment that began before them.

        Their predictive probability is at most their greatest likelihood, so minus the log of that serves.
        """

    def allowance(self, starts: np.ndarray, stop: int, later: int) -> np.ndarray | float:
        """What must be taken from `least` if a segment's prior changes as it grows from `stop` to `later`."""
        return 0.0


class Kind(Coder):
    """A code for segments, and the estimates of any that are chosen."""

    @abstractmethod
    def components(self, edges: np.ndarray) -> list[Fit]:
        """The fit of the rows between each two `edges`."""

    @abstractmethod
    def describe(self, start: int, stop: int) -> Description:
        """A segment's estimates."""

    def curve(self, start: int, stop: int) -> np.ndarray | None:
        """A segment's level at each of its rows, if it has one."""
        return None

    def table(self, edges: np.ndarray) -> pd.DataFrame:
        """The estimates of the segments between the `edges`."""
        return pd.DataFrame([self.describe(*ends) for ends in pairwise(edges.tolist())])


def own_or_plain(own: Callable[[int, int], Fit | None], plain: Subsets, edges: np.ndarray) -> list[Fit]:
    """Each segment's `own` fit, or the `plain` one where it has none, as when it is too short or exact."""
    fits = {}
    for place, ends in enumerate(pairwise(edges.tolist())):
        with suppress(DataError, FitError):
            if (found := own(*ends)) is not None:
                fits[place] = found
    places = range(len(edges) - 1)
    lacking = np.setdiff1d(places, list(fits)).astype(int)
    if len(lacking):
        spans = of_spans(edges[lacking], edges[lacking + 1], plain.n)
        fits |= dict(zip(lacking.tolist(), plain.components(spans), strict=True))
    return [fits[place] for place in places]
