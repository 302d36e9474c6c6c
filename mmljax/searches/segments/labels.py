"""Segments of labels, which are independent or follow a Markov chain."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

import mmljax.models as models
from mmljax.core.errors import DataError
from mmljax.host.fitting import fit
from mmljax.host.results import Fit
from mmljax.searches.segments.given import Sufficient, refuse_wide
from mmljax.searches.segments.kind import Kind, Window, own_or_plain
from mmljax.searches.subsets.base import TWO_PART
from mmljax.searches.subsets.summed import Labels, dirichlet_evidence, entropy_of

# A chain has a statistic for each pair of labels, and the time grows with their number.
MAX_LABELS = 50


class Markov(Sufficient):
    """Each segment has probabilities for what follows each label. The series' first is sent at even odds."""

    summed: Labels

    def __init__(self, labels: Labels) -> None:
        super().__init__(labels, "a Markov chain")
        self.k = len(labels.labels)
        self.width = self.k**2
        self.cost = np.log(self.k)
        self.pairs = np.append(-1, self.k * labels.codes[:-1] + labels.codes[1:])

    def window(self, pivot: int, stop: int) -> Window:
        return Window.of(1.0 * (self.pairs[:stop] == np.arange(self.width)[:, None]), pivot)

    def _transitions(self, window: Window, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        totals = window.totals(starts, stops)
        return np.moveaxis(totals.reshape(self.k, self.k, *totals.shape[1:]), (0, 1), (-2, -1))

    def lengths(self, window: Window, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        counts = self._transitions(window, starts, stops)
        stated = np.minimum(counts.sum(-1), self.k - 1)
        return (dirichlet_evidence(counts) + TWO_PART * stated).sum(-1)

    def least(self, window: Window, start: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return entropy_of(self._transitions(window, start, stops)).sum(-1)

    def describe(self, start: int, stop: int) -> dict[Hashable, float]:
        codes = self.summed.codes[max(start - 1, 0) : stop]
        repeats = np.mean(codes[1:] == codes[:-1]) if len(codes) > 1 else np.nan
        return super().describe(start, stop) | {"repeats": repeats}

    def _own_fit(self, start: int, stop: int) -> Fit | None:
        """That of a table with a column for each label, which holds what followed it."""
        codes = self.summed.codes[max(start - 1, 0) : stop]
        labels = pd.Index([*self.summed.labels], tupleize_cols=False)
        table = {
            f"after {labels[code]}": pd.Categorical.from_codes(
                np.where(codes[:-1] == code, codes[1:], -1), labels
            )
            for code in np.unique(codes[:-1])
        }
        return fit(models.independent(dict.fromkeys(table, models.categorical())), table) if table else None

    def components(self, edges: np.ndarray) -> list[Fit]:
        return own_or_plain(self._own_fit, self.summed, edges)


def label_kinds(codes: np.ndarray, labels: Sequence[Hashable]) -> list[Kind]:
    k = len(labels)
    if k > MAX_LABELS:
        raise DataError(
            f"`y` has {k:,} different labels in {len(codes):,} rows, and the limit is {MAX_LABELS}. Merge "
            "the rare ones, or pass component=models.categorical(), which takes them to be independent."
        )
    refuse_wide(len(codes), k**2, f"{k} labels")
    summed = Labels(codes, labels)
    return [Sufficient(summed, "independent labels"), Markov(summed)]
