"""`segment`, and its result."""

from dataclasses import dataclass, field
from itertools import pairwise
from operator import itemgetter

import numpy as np
import pandas as pd

from mmljax.core.errors import FitError
from mmljax.core.model import Model
from mmljax.core.settings import cached_property
from mmljax.host.estimated import read_only
from mmljax.host.presentation import Presented
from mmljax.host.results import Fit
from mmljax.searches.segments.programme import Search
from mmljax.searches.segments.series import Series, View, read_series


@dataclass(frozen=True, eq=False, repr=False)
class Segmentation(Presented):
    """The segments that `segment` found. Positions count the rows of `y` from 0, whatever its index.

    Attributes:
        changes: The position of each new segment's first value.
        kind: What each segment is, in words.
        length: The whole message, in nits.
        naming: The part of it that names the kind and the changes.
        kinds: For each kind that was tried, the length of its shortest message.
        outliers: The positions of any values that were sent apart, and belong to no segment.
    """

    changes: list[int]
    kind: str
    length: float
    naming: float
    kinds: dict[str, float]
    outliers: list[int]
    series: Series = field(kw_only=True)
    view: View = field(kw_only=True)
    _search: Search = field(kw_only=True)

    @cached_property
    def probabilities(self) -> np.ndarray:
        """For each position, the probability that a new segment begins there, over all the segmentations."""
        probabilities = np.zeros(len(self.series.index))
        probabilities[self.view.rows] = self._search.probabilities()
        return read_only(probabilities)

    @cached_property
    def components(self) -> list[Fit]:
        """The fit of each segment. They are made when first asked for, which compiles their model."""
        return self._search.kind.components(self._search.edges)

    @cached_property
    def levels(self) -> np.ndarray:
        """At each position, its segment's level or line. It is NaN for a row, or a model, that has none."""
        levels = np.full(len(self.series.index), np.nan)
        for start, stop in pairwise(self._search.edges.tolist()):
            if (curve := self._search.kind.curve(start, stop)) is not None:
                levels[self.view.rows[start:stop]] = curve
        return read_only(levels)

    def to_frame(self) -> pd.DataFrame:
        """A row for each segment.

        It has the positions `start` and `stop`, as for a slice; the index's labels of the `first` and `last`
        of those rows; the number of `rows` that it codes; the `probability` of a change at exactly its start;
        and its estimates.
        """
        index = self.series.index.to_flat_index()
        starts = np.array([0, *self.changes])
        stops = np.array([*self.changes, len(index)])
        places = {
            "start": starts,
            "stop": stops,
            "first": index[starts],
            "last": index[stops - 1],
            "rows": np.diff(self._search.edges),
            "probability": np.append(np.nan, self.probabilities[starts[1:]]),
        }
        estimates = self._search.kind.table(self._search.edges)
        estimates = estimates.rename(columns={name: f"{name} (estimate)" for name in places})
        return pd.concat([pd.DataFrame(places), estimates], axis=1)

    def __repr__(self) -> str:
        return f"Segmentation(changes={self.changes}, kind={self.kind!r}, length={self.length:.3f})"


def segment(y: object, x: object = None, *, component: Model | None = None) -> Segmentation:
    """Divide a series into the segments that give the shortest message.

    Args:
        y: The series, oldest first: numbers, labels, vectors or a table. A missing value is left out.
        x: Covariates, for a component that takes them.
        component: The model of each segment. By default, it is the best of a few kinds that suit the
            values, such as a level or a line; or with `x`, a linear regression.

    Examples:
        >>> import mmljax as mml, numpy as np
        >>> y = np.repeat([0, 6, 2], 40) + np.random.default_rng(0).normal(size=120)
        >>> mml.segment(y).changes
        [40, 80]
    """
    series = read_series(y, x, component)
    searches = [Search(view.kinds) for view in series.views]
    lengths = {
        kind.name: float(length + view.cost)
        for view, search in zip(series.views, searches, strict=True)
        for kind, length in zip(view.kinds, search.lengths.min(1), strict=True)
    }
    view, search = min(zip(series.views, searches, strict=True), key=lambda pair: lengths[pair[1].kind.name])
    if not np.isfinite(lengths[search.kind.name]):
        raise FitError("Every division of the series has a segment to which the component cannot be fitted.")
    return Segmentation(
        changes=view.rows[search.edges[1:-1]].tolist(),
        kind=search.kind.name,
        length=lengths[search.kind.name],
        naming=search.naming,
        kinds=dict(sorted(lengths.items(), key=itemgetter(1))),
        outliers=list(view.outliers),
        series=series,
        view=view,
        _search=search,
    )
