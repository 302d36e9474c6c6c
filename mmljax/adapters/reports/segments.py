"""The report of a segmentation."""

import math

import numpy as np
import pandas as pd

from mmljax.adapters.reports.page import Page, Table, counted, in_nits_and_bits, more, number
from mmljax.host.presentation import page_of
from mmljax.searches.segments.segmentation import Segmentation

# More segments, estimates or outliers than these would not fit a screen.
MAX_SEGMENTS = 30
MAX_ESTIMATES = 6
MAX_OUTLIERS = 8
# The columns of the frame that come before the estimates.
PLACES = 6


def _labels(index: pd.Index, positions: object) -> list[str]:
    """As pandas prints them, so that dates have no time of day unless they need one."""
    labels = index.to_flat_index()[np.asarray(positions, int)]
    if isinstance(labels, pd.DatetimeIndex):
        return list(map(str, labels.astype(str)))
    return [f"{label:.12g}" if isinstance(label, float) else str(label) for label in labels]


def _segments(result: Segmentation) -> list[Table | str]:
    frame = result.to_frame()
    shown = frame.head(MAX_SEGMENTS)
    estimates = shown.iloc[:, PLACES : PLACES + MAX_ESTIMATES]
    # Estimates far from zero need enough digits to tell the segments apart.
    spreads = estimates.max() - estimates.min()
    columns = [
        _labels(result.series.index, shown["start"]),
        _labels(result.series.index, shown["stop"] - 1),
        [f"{rows:,}" for rows in shown["rows"]],
        ["", *(f"{probability:.2f}" for probability in shown["probability"][1:])],
        *(
            ["" if math.isnan(value) else number(value, spreads[name]) for value in column]
            for name, column in estimates.items()
        ),
    ]
    header = ("first", "last", "rows", "P(start)", *map(str, estimates))
    return [
        Table(header, list(zip(*columns, strict=True))),
        more(len(frame) - MAX_SEGMENTS, " segments, in to_frame()"),
        more(frame.shape[1] - PLACES - MAX_ESTIMATES, " estimates, in to_frame()"),
    ]


@page_of.register
def of_segmentation(result: Segmentation) -> Page:
    series = result.series
    found = counted(len(result.changes), "change") if result.changes else "no change"
    verdict = (
        f"Found {found} in {counted(len(series.index), 'row')}. Each segment is modelled as: {result.kind}."
    )
    expected = f"Over all the segmentations, the mean number of changes is {result.probabilities.sum():.2f}."
    expected += " P(start) is the probability of a change at exactly that row." * bool(result.changes)
    facts = []
    if result.outliers:
        listed = ", ".join(_labels(series.index, result.outliers[:MAX_OUTLIERS]))
        listed += ", ..." * (len(result.outliers) > MAX_OUTLIERS)
        facts.append(("sent apart", f"{counted(len(result.outliers), 'outlier')}, at {listed}"))
    if missing := len(series.index) - len(result.view.rows) - len(result.outliers):
        facts.append(("left out", counted(missing, "missing row")))
    parts = {"naming the kind and the changes": result.naming, "data": result.length - result.naming}
    others = [(name, f"{length - result.length:.1f}") for name, length in list(result.kinds.items())[1:4]]
    return Page(
        verdict,
        [
            *_segments(result),
            expected,
            Table(None, facts) if facts else "",
            in_nits_and_bits("message", parts | {"length": result.length}),
            Table(("next kinds", "nits more"), others) if others else "",
        ],
    )
