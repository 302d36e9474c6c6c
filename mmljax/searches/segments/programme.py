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

from mmljax.searches.segments.kind import REACH, Kind, Window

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

# Combines the lengths of alternative messages, along the first axis.
Combine: TypeAlias = Callable[[np.ndarray], np.ndarray]
# The stops of each of a few consecutive blocks, which share their running sums.
Span: TypeAlias = list[np.ndarray]

shortest: Combine = np.minimum.reduce


def pooled(lengths: np.ndarray) -> np.ndarray:
    """The length of their total probability. SciPy's `logsumexp` is too slow to call for each row."""
    least = np.minimum(lengths.min(0), np.finfo(float).max)
    return least - np.log(np.exp(least - lengths).sum(0))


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
    """A row for each start, and a column for each stop. An empty segment's has no meaning."""
    size = max(1, CELLS // (len(stops) * kind.width))
    if len(starts) > size:
        return np.concatenate([_lengths(kind, window, some, stops) for some in _pieces(starts, size)])
    # NumPy is quickest with the longer axis last.
    if len(starts) > 2 * len(stops):
        return kind.lengths(window, starts[None], stops[:, None]).T
    return kind.lengths(window, starts[:, None], stops[None])


def _pieces(starts: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (starts[at : at + size] for at in range(0, len(starts), size))


def _window(kind: Kind, span: Span) -> Window:
    return kind.window((span[0][0] + span[-1][-1]) // 2 - 1, span[-1][-1])


def _closure(entered: np.ndarray, within: np.ndarray, each: np.ndarray, combine: Combine) -> np.ndarray:
    """By hazard, the lengths up to and with a change at each boundary of a block.

    Args:
        entered: Those with no earlier change in the block.
        within: Those of the block's segments, by start and stop.
        each: The cost of a change, by hazard.
    """
    # With the boundaries first, each step works on one stretch of memory.
    opened = np.moveaxis(entered, -1, 0).copy()
    steps = np.add(np.moveaxis(within, (-2, -1), (0, 1))[..., None], each[..., 0], order="C")
    # The diagonal stands for no earlier change, and adds nothing.
    steps[range(len(steps)), range(len(steps))] = 0
    for row in range(1, len(opened)):
        opened[row] = combine(opened[: row + 1] + steps[: row + 1, row])
    return np.moveaxis(opened, 0, -1)


class Sweep:
    """One pass forward.

    Args:
        each: The cost of a change, with a row for each kind and a column for each hazard. Infinity leaves a
            pair out.
        margin: For a block's stops, how far behind a start must be to be skipped, by kind and hazard.

    Attributes:
        opened: By kind, hazard and boundary, the length of the rows before it and of a change there.
        starts: By kind and a block's first stop, the earlier starts that were not skipped.
    """

    def __init__(
        self,
        kinds: Sequence[Kind],
        each: np.ndarray,
        combine: Combine,
        margin: Callable[[np.ndarray], np.ndarray | float],
    ) -> None:
        self.kinds = kinds
        self.each = each
        self.combine = combine
        self.spans = spans_of(kinds[0].n)
        self.opened = np.zeros((*each.shape, kinds[0].n + 1))
        self.opened[np.isinf(each), 0] = np.inf
        self.starts: list[dict[int, np.ndarray]] = [{} for _ in kinds]
        for span in self.spans:
            self._advance(span, [np.where(np.isinf(each), -np.inf, margin(stops)) for stops in span])

    @property
    def totals(self) -> np.ndarray:
        """The length of the whole series, by kind and hazard."""
        return np.where(np.isinf(self.each), np.inf, self.opened[..., -1] - self.each)

    def _through(self, place: int, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """By hazard and stop, the length of the messages whose last segment has one of these starts."""
        return self.combine(self.opened[place].T[starts, :, None] + np.ascontiguousarray(lengths)[:, None])

    def _enter(
        self, place: int, window: Window, stops: np.ndarray, anchored: np.ndarray, margin: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """For one kind, the lengths by starts before the block, and those of the block's own segments.

        `anchored` has the lengths of the segments that stop at the block's anchor.
        """
        kind = self.kinds[place]
        anchor = len(anchored)
        starts = np.arange(anchor, stops[0])
        if anchor:
            reached = self.opened[place, :, :anchor] + anchored
            leaders = sorted(set(reached.argmin(1).tolist()))
            starts = np.concatenate([leaders, starts])
        lengths = _lengths(kind, window, np.concatenate([starts, stops]), stops)
        entered = self._through(place, starts, lengths[: len(starts)])
        within = lengths[len(starts) :]
        if anchor:
            limits = (entered - kind.least(window, np.array([anchor]), stops)).max(1) + margin
            reached -= kind.allowance(np.arange(anchor), anchor, stops[-1])
            # A bound that is NaN skips nothing.
            is_skipped = (reached > np.where(margin == -np.inf, margin, limits)[:, None]).all(0)
            is_skipped[leaders] = True
            others = np.flatnonzero(~is_skipped)
            for some in _pieces(others, CELLS // len(stops)):
                further = self._through(place, some, _lengths(kind, window, some, stops))
                entered = self.combine(np.array([entered, further]))
            starts = np.concatenate([others, starts])
        self.starts[place][stops[0]] = np.sort(starts).astype(np.int32)
        return entered, within

    def _advance(self, span: Span, margins: Sequence[np.ndarray]) -> None:
        anchors = np.array([max(stops[0] - LEAD, 0) for stops in span])
        windows = [_window(kind, span) for kind in self.kinds]
        anchored = [
            _lengths(kind, window, np.arange(anchors[-1] + 1), anchors)
            for kind, window in zip(self.kinds, windows, strict=True)
        ]
        each = self.each[..., None]
        for block, stops in enumerate(span):
            parts = (
                self._enter(
                    place, window, stops, anchored[place][: anchors[block], block], margins[block][place]
                )
                for place, window in enumerate(windows)
            )
            entered, within = map(np.array, zip(*parts, strict=True))
            self.opened[..., stops] = _closure(entered + each, within, each, self.combine)

    def _backwards(self, place: int) -> Iterator[tuple[Window, np.ndarray, np.ndarray]]:
        """From the last block to the first: its window, the earlier starts that were kept, and its stops."""
        for span in reversed(self.spans):
            window = _window(self.kinds[place], span)
            for stops in reversed(span):
                yield window, self.starts[place][stops[0]], stops

    def edges(self, place: int, hazard: int) -> np.ndarray:
        """0, the changes of the shortest message of this kind and hazard, and `n`."""
        kind = self.kinds[place]
        edges = [kind.n]
        for window, earlier, stops in self._backwards(place):
            while edges[-1] >= stops[0]:
                starts = np.append(earlier, stops[stops < edges[-1]])
                lengths = _lengths(kind, window, starts, np.array(edges[-1:]))[:, 0]
                edges.append(starts[np.argmin(self.opened[place, hazard, starts] + lengths)])
        return np.array(edges[::-1])

    def remainders(self, place: int) -> np.ndarray:
        """By hazard and boundary, the length of the rows after a change there, over the same segments."""
        kind = self.kinds[place]
        each = self.each[place, :, None]
        after = np.full((len(each), kind.n + 1), np.inf)
        for window, earlier, stops in self._backwards(place):
            within = _lengths(kind, window, stops, stops)
            closed = np.where(stops == kind.n, 0, after[:, stops] + each)
            # Backwards, the segments' stops take the place of their starts.
            closed = _closure(closed[:, ::-1], within.T[::-1, ::-1], each, pooled)[:, ::-1]
            after[:, stops] = closed - each
            for some in _pieces(earlier, CELLS // len(stops)):
                further = pooled(closed.T[..., None] + _lengths(kind, window, some, stops).T[:, None])
                after[:, some] = pooled(np.array([after[:, some], further]))
        return after


def spans_of(n: int) -> list[Span]:
    """The stops, from 1 to `n`."""
    size = max(LEAST_BLOCK, math.isqrt(n))
    blocks = np.split(np.arange(1, n + 1), range(size, n, size))
    count = max(1, int(2 * REACH * math.sqrt(n) / size))
    return [blocks[at : at + count] for at in range(0, len(blocks), count)]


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
        self._is_swept = np.array([not kind.is_undivided for kind in kinds])
        swept = [kind for kind in kinds if not kind.is_undivided]
        self.edges = np.array([0, kinds[0].n])
        self.lengths = self._fixed.copy()
        with np.errstate(all="ignore"):
            for place in np.flatnonzero(~self._is_swept).tolist():
                self.lengths[place] += kinds[place].lengths(
                    kinds[place].window(0, kinds[0].n), *self.edges[:, None]
                )
            sweep = Sweep(swept, np.tile(self.hazards.each, (len(swept), 1)), shortest, lambda stops: SLACK)
            self.lengths[self._is_swept] += sweep.totals
            place, hazard = map(int, np.unravel_index(self.lengths.argmin(), self.lengths.shape))
            if self._is_swept[place]:
                self.edges = sweep.edges(swept.index(kinds[place]), hazard)
        self.kind = kinds[place]
        self.naming = float(named[hazard] + (len(self.edges) - 2) * self.hazards.each[hazard])

    def probabilities(self) -> np.ndarray:
        """That each row begins a new segment. The first does not."""
        n = self.kind.n
        behind = self.lengths - self.lengths[self._is_swept].min()
        places = np.flatnonzero(self._is_swept & (behind.min(1) < CONTENDING))
        behind = behind[places]
        each = np.where(behind < CONTENDING, self.hazards.each, np.inf)

        def margin(stops: np.ndarray) -> np.ndarray:
            is_far = n <= SHORT_SERIES or np.abs(self.edges[1:] - stops.mean()).min() <= len(stops)
            return np.maximum((FAR if is_far else NEAR) - behind, 0)

        with np.errstate(all="ignore"):
            sweep = Sweep([self.kinds[place] for place in places.tolist()], each, pooled, margin)
            fixed = self._fixed[places]
            total = pooled(np.append(sweep.totals + fixed, self.lengths[~self._is_swept]))
            probabilities = np.zeros(n + 1)
            for place, is_kept in enumerate(np.isfinite(each)):
                lengths = sweep.opened[place] + sweep.remainders(place) + fixed[place, :, None]
                probabilities += np.exp(total - lengths[is_kept]).sum(0)
        return np.append(0, np.minimum(probabilities[1:n], 1))
