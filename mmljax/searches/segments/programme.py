"""The dynamic programme over the segmentations of a series, for the shortest and for their total probability.

Each boundary between rows is a change with one probability, the hazard, which is one of a few. Given the kind
and the hazard, a message's length is a sum over its segments. So the shortest that ends at each stop follows
from those that end earlier, and likewise the sum of their probabilities.

Stops are taken in blocks. For each block, every earlier start is screened by a bound:

    length(start, stop) >= length(start, anchor) + least(anchor, stop)

where the anchor is just before the block. A start that cannot be the best is skipped for that block alone.
This also spares a series with no change, so that with blocks of about √n the time grows as `n^1.5`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from mmljax.searches.segments.kind import Kind, Window

# The lowest hazard expects this many changes, so that the first costs `log 2n`: a bit, and its place.
FEWEST = 0.5
# Each hazard is this multiple of the last. The nearest then costs under a quarter of a nit a change too much.
RATIO = 4
# A smaller block would spend its time in Python.
LEAST_BLOCK = 48
# The anchor is this far before its block, since the greatest likelihood of a few rows bounds nothing.
LEAD = 16
# The numbers that are worked on at a time. So few stay in the processor's cache.
CELLS = 2**17
# A start is kept if its bound is within this many nits of the best, which covers rounding error.
SLACK = 0.25
# For probabilities, a segment is left out only if it is this many nits behind: far, if it stops near a change
# of the shortest message or near the end, or if the series is short; and otherwise near.
FAR = 30.0
NEAR = 8.0
SHORT_SERIES = 2000
# Probabilities are averaged over the kinds and hazards whose shortest messages are within this of the best.
CONTENDING = 10.0

# Combines the lengths of alternative messages, along the last axis.
Combine: TypeAlias = Callable[[np.ndarray], np.ndarray]


def shortest(lengths: np.ndarray) -> np.ndarray:
    return lengths.min(-1)


def pooled(lengths: np.ndarray) -> np.ndarray:
    """The length of their total probability. SciPy's `logsumexp` is too slow to call for each row."""
    least = np.minimum(lengths.min(-1), np.finfo(float).max)
    return least - np.log(np.exp(least[..., None] - lengths).sum(-1))


class Hazards(NamedTuple):
    """Naming a hazard and then `k` changes takes `fixed + k * each` nits."""

    fixed: np.ndarray
    each: np.ndarray

    @classmethod
    def of(cls, n: int) -> "Hazards":
        """They expect up to `2√n` changes, and each is half as probable as the last."""
        steps = np.arange(1 + int(math.log(2 * math.sqrt(n) / FEWEST, RATIO)))
        odds = FEWEST * RATIO**steps / n
        shares = 0.5**steps / (0.5**steps).sum()
        return cls((n - 1) * np.log1p(odds) - np.log(shares), -np.log(odds))


def _lengths(kind: Kind, window: Window, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """A row for each stop, and a column for each start."""
    rows = max(1, CELLS // (len(starts) * kind.width))
    parts = [
        kind.lengths(window, starts[None], stops[at : at + rows, None]) for at in range(0, len(stops), rows)
    ]
    return np.where(starts < stops[:, None], np.concatenate(parts), np.inf)


def _pieces(starts: np.ndarray, stops: np.ndarray) -> Iterator[np.ndarray]:
    size = CELLS // len(stops)
    return (starts[at : at + size] for at in range(0, len(starts), size))


class Sweep:
    """One pass forward.

    Args:
        each: The cost of a change, with a row for each kind and a column for each hazard. Infinity leaves a
            pair out.
        margins: For each block, how far behind the best a start must be to be skipped, by kind and hazard.

    Attributes:
        opened: By kind, hazard and boundary, the length of the rows before it and of a change there.
        starts: By block and kind, the starts before the block that were not skipped.
    """

    def __init__(
        self, kinds: Sequence[Kind], each: np.ndarray, combine: Combine, margins: Sequence[np.ndarray]
    ) -> None:
        self.kinds = kinds
        self.each = each
        self.combine = combine
        self.blocks = blocks_of(kinds[0].n)
        self.opened = np.zeros((*each.shape, kinds[0].n + 1))
        self.opened[np.isinf(each), 0] = np.inf
        self.starts: list[list[np.ndarray]] = []
        for stops, margin in zip(self.blocks, margins, strict=True):
            self._advance(stops, np.broadcast_to(margin, each.shape))

    @property
    def totals(self) -> np.ndarray:
        """The length of the whole series, by kind and hazard."""
        return np.where(np.isinf(self.each), np.inf, self.opened[..., -1] - self.each)

    def _enter(
        self, place: int, window: Window, stops: np.ndarray, margin: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For one kind: the earlier starts that matter, the lengths by those, and the block's segments."""
        kind = self.kinds[place]
        opened = self.opened[place]
        anchor = max(stops[0] - LEAD, 0)
        starts = np.arange(anchor, stops[0])
        if anchor:
            distant = np.arange(anchor)
            reached = opened[:, :anchor] + _lengths(kind, window, distant, np.array([anchor]))
            leaders = np.unique(reached.argmin(1))
            starts = np.append(leaders, starts)
        lengths = _lengths(kind, window, np.append(starts, stops), stops)
        entered = self.combine(opened[:, None, starts] + lengths[:, : len(starts)])
        within = lengths[:, len(starts) :]
        if anchor:
            least = kind.least(window, np.array([anchor]), stops)
            limits = (entered - least).max(1) + margin
            # A bound that is NaN skips nothing.
            is_skipped = reached - kind.allowance(distant, anchor, stops[-1]) > limits[:, None]
            is_needed = ~is_skipped[np.isfinite(self.each[place])].all(0)
            is_needed[leaders] = False
            others = distant[is_needed]
            for some in _pieces(others, stops):
                further = self.combine(opened[:, None, some] + _lengths(kind, window, some, stops))
                entered = self.combine(np.stack([entered, further], -1))
            starts = np.append(others, starts)
        return np.sort(starts).astype(np.int32), entered, within

    def _advance(self, stops: np.ndarray, margins: np.ndarray) -> None:
        parts = (
            self._enter(place, kind.window(stops[0] - 1, stops[-1]), stops, margins[place])
            for place, kind in enumerate(self.kinds)
        )
        starts, entered, within = zip(*parts, strict=True)
        self.starts.append(list(starts))
        opened = np.array(entered)
        # Each stop's own column holds its length by earlier starts, to which the diagonal adds nothing.
        segments = np.array(within)[:, None]
        segments[..., range(len(stops)), range(len(stops))] = 0
        for row in range(len(stops)):
            alternatives = opened[..., : row + 1] + segments[..., row, : row + 1]
            opened[..., row] = self.combine(alternatives) + self.each
        self.opened[..., stops] = opened

    def edges(self, place: int, hazard: int) -> np.ndarray:
        """0, the changes of the shortest message of this kind and hazard, and `n`."""
        kind = self.kinds[place]
        edges = [kind.n]
        for stops, earlier in zip(self.blocks[::-1], self.starts[::-1], strict=True):
            if edges[-1] < stops[0]:
                continue
            window = kind.window(stops[0] - 1, stops[-1])
            starts = np.append(earlier[place], stops)
            while edges[-1] >= stops[0]:
                lengths = _lengths(kind, window, starts, np.array(edges[-1:]))[0]
                edges.append(starts[np.argmin(self.opened[place, hazard, starts] + lengths)])
        return np.array(edges[::-1])

    def remainders(self, place: int) -> np.ndarray:
        """By hazard and boundary, the length of the rows after a change there, over the same segments."""
        kind = self.kinds[place]
        each = self.each[place]
        after = np.full((len(each), kind.n + 1), np.inf)
        for stops, earlier in zip(self.blocks[::-1], self.starts[::-1], strict=True):
            window = kind.window(stops[0] - 1, stops[-1])
            within = _lengths(kind, window, stops, stops).T
            np.fill_diagonal(within, 0)
            closed = after[:, stops]
            for row in reversed(range(len(stops))):
                is_end = stops[row] == kind.n
                closed[:, row] = 0 if is_end else pooled(closed[:, row:] + within[row, row:]) + each
            after[:, stops] = closed - each[:, None]
            for some in _pieces(earlier[place], stops):
                further = pooled(closed[:, None] + _lengths(kind, window, some, stops).T)
                after[:, some] = pooled(np.stack([after[:, some], further], -1))
        return after


def blocks_of(n: int) -> list[np.ndarray]:
    """The stops, from 1 to `n`."""
    size = max(LEAST_BLOCK, math.isqrt(n))
    return np.split(np.arange(1, n + 1), range(size, n, size))


class Search:
    """The shortest message over the `kinds`, which are named with equal probability, and all segmentations.

    Attributes:
        lengths: Of the shortest message, by kind and hazard.
        kind, edges: Those of the shortest of all. The edges are 0, the changes and `n`.
        naming: The part of its length that names the kind and the changes.
    """

    def __init__(self, kinds: Sequence[Kind]) -> None:
        self.kinds = kinds
        self.hazards = Hazards.of(kinds[0].n)
        named = math.log(len(kinds)) + self.hazards.fixed
        self._fixed = named + np.array([[kind.cost] for kind in kinds])
        each = np.tile(self.hazards.each, (len(kinds), 1))
        with np.errstate(all="ignore"):
            sweep = Sweep(kinds, each, shortest, [np.array(SLACK)] * len(blocks_of(kinds[0].n)))
            self.lengths = sweep.totals + self._fixed
            place, hazard = map(int, np.unravel_index(self.lengths.argmin(), each.shape))
            self.edges = sweep.edges(place, hazard)
        self.kind = kinds[place]
        self.naming = float(named[hazard] + (len(self.edges) - 2) * self.hazards.each[hazard])

    def probabilities(self) -> np.ndarray:
        """That each row begins a new segment. The first does not."""
        n = self.kind.n
        behind = self.lengths - self.lengths.min()
        places = np.flatnonzero(behind.min(1) < CONTENDING)
        behind = behind[places]
        each = np.where(behind < CONTENDING, self.hazards.each, np.inf)
        margins = []
        for stops in blocks_of(n):
            is_far = n <= SHORT_SERIES or np.abs(self.edges[1:] - stops.mean()).min() <= len(stops)
            margins.append(np.maximum((FAR if is_far else NEAR) - behind, 0))
        with np.errstate(all="ignore"):
            sweep = Sweep([self.kinds[place] for place in places.tolist()], each, pooled, margins)
            fixed = self._fixed[places]
            total = pooled((sweep.totals + fixed).ravel())
            probabilities = np.zeros(n + 1)
            for place, is_kept in enumerate(np.isfinite(each)):
                lengths = sweep.opened[place] + sweep.remainders(place) + fixed[place, :, None]
                probabilities += np.exp(total - lengths[is_kept]).sum(0)
        return np.append(0, np.minimum(probabilities[1:n], 1))
