"""Finding the number of classes, by splitting, merging and deleting them.

A move is proposed from a sample of the rows that it touches, and is judged on all the rows. Large data are
first searched whole on a sample, so that few moves remain to be judged at full cost.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from mmljax.core.mixture.classes import Classes, resampled
from mmljax.core.mixture.code import FINE
from mmljax.core.mixture.settling import Effort
from mmljax.core.mixture.starts import STYLES
from mmljax.core.rows import Data, take
from mmljax.core.solver.objective import Chart
from mmljax.core.status import Status
from mmljax.host.execution.engine import in_parallel
from mmljax.searches.clusters.bench import FEW_ROWS, Bench, Found, room_for

# While moves are judged, a mixture settles to within about a tenth of a nit.
JUDGED, PROPOSED = Effort(300, 1e-2), Effort(40, 5e-2)
# A move must save this many nits, or it has only settled a little further.
MARGIN = 0.05
# The starts from which a class is split, and those from which a whole mixture is begun afresh.
SPLITS, RESTARTS = 5, 3
# How many of the most promising moves of each kind are judged.
TRIED = 2
# One more class may cost more than it saves, where two more would not. The search looks this far ahead.
AHEAD = 2
# Many evenly spaced classes look like a few broad ones until nearly all are found, so it also tries this
# many times as many.
LEAP = 3
# A split is worth finishing if it can come within this many nits of paying for itself.
NEARLY = 10.0
# A class whose rows have changed by less than this share keeps the split that was found for it.
UNCHANGED = 0.05


def _picked(classes: Classes, places: Sequence[int] | np.ndarray) -> Classes:
    return Classes(np.int64(len(places)), *take(tuple(classes[1:]), np.asarray(places, int)))


def _joined(parts: Sequence[Classes]) -> Classes:
    whole = Classes(
        np.int64(sum(part.k for part in parts)),
        *jax.tree.map(lambda *a: np.concatenate(a), *(p[1:] for p in parts)),
    )
    return whole._replace(log_weights=whole.log_weights - np.logaddexp.reduce(whole.log_weights))


def _copies(classes: Classes, place: int, k: int) -> Classes:
    return _joined([_picked(classes, [place] * k)])


def _replaced(classes: Classes, changes: dict[int, Classes | None]) -> Classes:
    """With some classes deleted, and some replaced by several that share out their weight."""
    parts = []
    for place in range(classes.k):
        if place not in changes:
            parts.append(_picked(classes, [place]))
        elif (new := changes[place]) is not None:
            new = _picked(new, np.arange(new.k))
            parts.append(new._replace(log_weights=new.log_weights + classes.log_weights[place]))
    return _joined(parts)


def _each(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    return list(in_parallel(lambda item, _: function(item), items))


def _shortest(candidates: Iterable[Found]) -> Found:
    return min(candidates, key=lambda found: found.length)


class _Split(NamedTuple):
    """The best two classes for the rows of one, and the nits that they save on those rows."""

    weights: np.ndarray
    halves: Classes
    gain: float


class Search:
    """The search on one set of padded rows.

    Attributes:
        found: The shortest mixture so far for each number of classes.
    """

    def __init__(self, bench: Bench, data: Data, most: float, pooled: Found) -> None:
        self.bench, self.data, self.most, self.pooled = bench, data, most, pooled
        self.found, self.is_sampled = {1: pooled}, len(data.weights) > FEW_ROWS
        self._splits: list[_Split] = []
        self._restarted: set[int] = set()

    @property
    def best(self) -> Found:
        return _shortest(self.found.values())

    def _keep(self, found: Found) -> Found:
        """Record a mixture, without the classes for which the rows leave nothing to state."""
        empty = np.flatnonzero(found.settled.last.counts[: found.k] < 1)
        if 0 < len(empty) < found.k:
            return self._keep(self._settled(_replaced(found.classes, dict.fromkeys(empty))))
        if np.isfinite(found.length) and (
            found.k not in self.found or found.length < self.found[found.k].length - MARGIN
        ):
            self.found[found.k] = found
        return found

    def _settled(self, classes: Classes) -> Found:
        return self.bench.settle(self.data, classes, JUDGED._replace(goal=self.best.length))

    def judge(self, proposals: Sequence[Classes]) -> None:
        for found in _each(self._settled, proposals):
            self._keep(found)

    def _rows_of(self, weights: np.ndarray) -> Data:
        return resampled(self.data._replace(weights=weights), FEW_ROWS, np)

    def _split(self, classes: Classes, place: int, weights: np.ndarray) -> _Split:
        for known in self._splits:
            if np.abs(known.weights - weights).sum() < UNCHANGED * weights.sum():
                return known
        bench, rows = self.bench, self._rows_of(weights)
        whole = bench.settle(rows, _copies(classes, place, 1), PROPOSED)
        starts, effort = _copies(whole.classes, 0, 2), PROPOSED._replace(goal=whole.length + NEARLY)
        best = bench.start(rows, starts, effort, 0)
        # A split that plainly pays needs no rival: later moves can mend it.
        for number in range(1, SPLITS) if best.length > whole.length - NEARLY else ():
            best = _shortest([best, bench.start(rows, starts, effort._replace(goal=best.length), number)])
        return _Split(
            weights, best.classes, np.nan_to_num(whole.length - best.length, nan=-np.inf, neginf=-np.inf)
        )

    def split(self, parent: Found, tried: int) -> None:
        """Every class that gains by it at once; and failing that, the likeliest ones singly."""
        if parent.k >= self.most:
            return
        classes, before = parent.classes, self.best
        weights = self.bench.shares(self.data, classes) * self.data.weights
        splits = _each(lambda place: self._split(classes, place, weights[place]), range(parent.k))
        self._splits = (
            splits + [old for old in self._splits if not any(old is new for new in splits)][: 2 * parent.k]
        )
        ranked = sorted(
            (j for j in range(parent.k) if splits[j].gain > -np.inf), key=lambda j: -splits[j].gain
        )
        gaining = [j for j in ranked if splits[j].gain > 0][: int(min(self.most - parent.k, parent.k))]
        if len(gaining) > 1:
            self.judge([_replaced(classes, {j: splits[j].halves for j in gaining})])
        if self.best is before:
            self.judge([_replaced(classes, {j: splits[j].halves}) for j in ranked[:tried]])

    def shrink(self, parent: Found) -> None:
        """Merge the classes that share most rows, and delete the one whose rows would miss it least."""
        if parent.k <= 2:
            return
        classes, shares = parent.classes, self.bench.shares(self.data, parent.classes)
        weights = shares * self.data.weights
        shared = weights @ shares.T / np.sqrt(np.outer(*[weights.sum(1)] * 2))
        pairs = sorted(zip(*np.triu_indices(parent.k, 1), strict=True), key=lambda pair: -shared[pair])

        def merged(pair: tuple[int, int]) -> Classes:
            rows = self._rows_of(weights[list(pair)].sum(0))
            one = self.bench.settle(rows, _copies(classes, pair[0], 1), PROPOSED).classes
            gain = np.logaddexp(*classes.log_weights[list(pair)]) - classes.log_weights[pair[0]]
            return _replaced(
                classes, {pair[0]: one._replace(log_weights=one.log_weights + gain), pair[1]: None}
            )

        losses = -np.log1p(-np.minimum(shares, 1 - 1e-16)) @ self.data.weights
        self.judge(
            [
                *_each(merged, pairs[: 1 if self.is_sampled else TRIED]),
                _replaced(classes, {int(losses.argmin()): None}),
            ]
        )

    def restart(self, k: int, count: int = RESTARTS) -> None:
        """Begin afresh with `k` classes, which escapes a poor early split."""
        if k in self._restarted or not 2 < k <= self.most:
            return
        self._restarted.add(k)
        starts, effort = _copies(self.pooled.classes, 0, k), JUDGED._replace(goal=self.best.length)
        for found in _each(
            lambda number: self.bench.start(self.data, starts, effort, k * len(STYLES) + number),
            range(count),
        ):
            self._keep(found)

    def _moves(self, best: Found) -> Iterable[Callable[[], None]]:
        """The cheapest and likeliest first."""
        yield lambda: self.split(best, TRIED)
        yield lambda: self.shrink(best)
        if self.is_sampled:
            return
        for ahead in range(AHEAD + 1):
            yield lambda k=best.k + ahead: self.restart(k)  # type: ignore[misc]
        # A split and then a merge moves a class from where it is needless to where it is not.
        if best.k + 1 in self.found:
            yield lambda: self.shrink(self.found[best.k + 1])
            yield lambda: self.split(self.found[best.k + 1], 1)
        rows = self.data.weights.sum() // (best.classes.chart.basis.shape[-1] + 1)
        leap = int(min(LEAP * (best.k + 1), self.most, rows, room_for(self.data, best.classes)))
        if leap > best.k + AHEAD:
            yield lambda: self.restart(leap, 1)

    def run(self) -> None:
        """Until no move shortens the message."""
        best = None
        while best is not self.best:
            best = self.best
            for move in self._moves(best):
                move()
                if self.best is not best:
                    break


def search(bench: Bench, data: Data, start: Chart, most: float) -> tuple[Bench, dict[int, Found]]:
    """The best mixture found for each number of classes. The shortest is fully settled."""
    most = min(most, data.weights.sum())
    one = Classes(np.int64(1), take(start, None), np.zeros(1), np.zeros(1), np.zeros(1, bool))
    pooled = bench.settle(data, one, FINE)
    if pooled.status == Status.INEXACT_FISHER and not bench.careful:
        return search(bench._replace(careful=True), data, start, most)
    if pooled.status != Status.OK:
        return bench, {1: pooled}
    whole = Search(bench, data, most, pooled)
    if whole.is_sampled:
        sample = resampled(data, FEW_ROWS, np)
        first = Search(bench, sample, most, bench.settle(sample, pooled.classes, JUDGED))
        first.run()
        whole.judge([first.best.classes] * (first.best.k > 1))
    whole.run()
    finished = set()
    while (k := whole.best.k) not in finished:
        final = bench.settle(data, whole.best.classes, FINE)
        if final.status == Status.INEXACT_FISHER:
            final = bench._replace(careful=True).settle(data, final.classes, FINE)
        whole.found[k] = final
        finished.add(k)
    return bench, whole.found
