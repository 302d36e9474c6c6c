"""Kinds made of others: a message in several parts, and a part that only some of the rows have."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mmljax.searches.segments.kind import Coder, Kind, Window

Term = Callable[[Window, np.ndarray, np.ndarray], np.ndarray]


class Part(NamedTuple):
    """A kind, and for each boundary of the series the number of the kind's rows that come before it."""

    kind: Coder
    ranks: np.ndarray

    @classmethod
    def of(cls, kind: Coder, is_own: np.ndarray | None = None) -> "Part":
        """By default it has every row. One that lacks some must have no lag."""
        return cls(kind, np.arange(kind.n + 1) if is_own is None else np.append(0, np.cumsum(is_own)))


class Joint(Kind):
    """A segment's length is the sum of its parts'. A subclass says what its estimates are."""

    def __init__(self, parts: Sequence[Part], name: str, cost: float) -> None:
        self.parts = parts
        self.name = name
        self.n = len(parts[0].ranks) - 1
        self.cost = cost + sum(kind.cost for kind, _ in parts)
        self.width = max(kind.width for kind, _ in parts)
        self.is_undivided = any(kind.is_undivided for kind, _ in parts)

    def window(self, pivot: int, stop: int) -> Window:
        windows = [kind.window(min(ranks[pivot], kind.n - 1), ranks[stop]) for kind, ranks in self.parts]
        return Window(pivot, np.zeros(0), windows)

    def _summed(
        self, terms: Sequence[Term], window: Window, starts: np.ndarray, stops: np.ndarray
    ) -> np.ndarray:
        """The sum of each part's term, over the parts that have rows in a segment."""
        total = np.zeros(())
        for term, (_, ranks), own in zip(terms, self.parts, window.parts, strict=True):
            first = ranks[starts]
            last = ranks[stops]
            total = total + np.where(first < last, term(own, first, last), 0)
        return total

    def lengths(self, window: Window, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return self._summed([kind.lengths for kind, _ in self.parts], window, starts, stops)

    def least(self, window: Window, start: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return self._summed([kind.least for kind, _ in self.parts], window, start, stops)

    def allowance(self, starts: np.ndarray, stop: int, later: int) -> np.ndarray | float:
        return sum(kind.allowance(ranks[starts], ranks[stop], ranks[later]) for kind, ranks in self.parts)
