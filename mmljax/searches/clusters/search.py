"""Finding the number of components, by splitting, merging and deleting them.

A move is proposed from a sample of the rows that it touches, and is judged on all the rows. Large data are
first searched whole on a sample, so that few moves remain to be judged at full cost.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, combinations
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array
from scipy.special import softmax

from mmljax.core.dataset import Data, tree_take
from mmljax.core.mixture.components import Components, MixtureProblem, component_log_densities, e_step
from mmljax.core.mixture.em import FINE, TRIAL, EMResult, EMStoppingRule, run_em
from mmljax.core.mixture.fitter import (
    FEW_ROWS,
    Kernel,
    MixturePrograms,
    converged,
    copies,
    for_each,
    order_of,
    prepare_search,
    room_for,
)
from mmljax.core.mixture.starts import are_new, partitions, resampled
from mmljax.core.rounding.cells import Coarseness, of_rows
from mmljax.core.status import SUCCESSES, Status
from mmljax.core.typing import PyTree
from mmljax.host.runtime.devices import in_parallel
from mmljax.host.runtime.engine import Engine

# Each number of components is half as probable as the one before.
PER_COMPONENT = math.log(2)
Item = TypeVar("Item")
Result = TypeVar("Result")

# While moves are judged, a mixture converges to within about a tenth of a nit.
JUDGED = EMStoppingRule(300, 1e-2)
PROPOSED = EMStoppingRule(40, 5e-2)
ONCE = EMStoppingRule(1, 0.0)
# A move must save this many nits, or it has only converged a little further.
MARGIN = 0.05
# How many of the most promising moves of each kind are judged.
TRIED = 2
# One more component may cost more than it saves, where two more would not. The search looks this far ahead.
AHEAD = 2
# Many evenly spaced components look like a few broad ones until nearly all are found, so the search also
# tries this many times as many.
LEAP = 3
# The starts of a split race for a few iterations, unless one saves this many nits. The winner is finished.
HEAT = EMStoppingRule(TRIAL, 5e-2, -np.inf)
PLAINLY = 10.0
# A component whose rows have changed by less than this share keeps the split that was found for it.
UNCHANGED = 0.05
# The starts from which a component is split, and a whole mixture is begun afresh; and for either on a sample.
SPLITS = 5
RESTARTS = 3
BRIEF = 2


def picked(components: Components, places: Sequence[int] | np.ndarray) -> Components:
    return components.taken(np.asarray(places, int), np.array(len(places)))


def joined(parts: Sequence[Components]) -> Components:
    """All the components of some mixtures that have no spare places, with weights that total 1."""
    whole = jax.tree.map(lambda *leaves: np.concatenate([np.atleast_1d(leaf) for leaf in leaves]), *parts)
    log_weights = whole.log_weights - np.logaddexp.reduce(whole.log_weights)
    return whole._replace(k=np.array(whole.k.sum()), log_weights=log_weights)


class FittedMixture(NamedTuple):
    """A mixture that EM has fitted. One that could not reach its goal is not checked."""

    result: EMResult
    is_checked: bool

    @property
    def components(self) -> Components:
        return self.result.last.components

    @property
    def k(self) -> int:
        return int(self.components.k)

    @property
    def order(self) -> np.ndarray:
        return order_of(self.result, self.k)

    @property
    def status(self) -> Status:
        return Status(int(self.result.status))

    @property
    def length(self) -> float:
        """The length of a message that states the number of components too."""
        return float(self.result.check.length) + self.k * PER_COMPONENT


def _coarseness(task: MixtureProblem, components: Components, widths: Array) -> Coarseness:
    def log_densities(rows: Data) -> Array:
        return e_step(task._replace(data=rows), components).total

    return of_rows(task.problem.model.likelihood, log_densities, task.data, widths)


class Proposals(NamedTuple):
    """The programs of one dataset, and any padded rows to run them on. The methods need float64 enabled."""

    programs: MixturePrograms
    seed: int
    data: Data

    @property
    def engine(self) -> Engine:
        return Engine.of_dataset(self.data, self.seed)

    def on(self, data: Data) -> "Proposals":
        return self._replace(data=data)

    def by_density(self) -> "Proposals":
        return self._replace(programs=self.programs._replace(by_cells=False))

    def pooled_start(self) -> Components:
        return tree_take(copies(self.programs.start, 1, 1), 0)

    def room(self, k: int) -> int:
        return room_for(k, len(self.data.weights), self.programs.problem.layout.size)

    def _with_room(self, components: Components) -> Components:
        """The components in use and enough spare places, as a batch of one dataset."""
        k = int(components.k)
        return components.taken(np.minimum(np.arange(self.room(k)), k - 1)[None], np.array([k]))

    def _run(self, kernel: Kernel, components: Components, *rest: PyTree) -> PyTree:
        arguments = (self._with_room(components), *for_each(self.programs.rows, rest))
        return tree_take(self.programs.run(self.engine, kernel, *arguments), 0)

    def prepare(self) -> None:
        """Compile the programs of a search side by side."""
        engine = self.engine
        start = self._with_room(self.pooled_start())
        prepare_search(self.programs, engine, start, np.zeros((1, len(self.data.weights)), int))
        self.programs.run(engine, component_log_densities, start, ahead=True)

    def starts(self, pooled: Components, wave: int, count: int) -> dict[int, np.ndarray]:
        """By their numbers, the labels of those of `count` partitions that differ from the ones before.

        `pooled` are copies of one component that holds every row.
        """
        k = int(pooled.k)
        found = self._run(partitions, pooled, self.programs.units[0], wave, count, self.room(k))
        numbers = np.flatnonzero(are_new(tree_take(found, None), k, count))
        return {int(number): found.labels[number].astype(int) for number in numbers}

    def run_em(
        self, start: Components, rule: EMStoppingRule, labels: np.ndarray | None = None
    ) -> FittedMixture:
        """The goal of the `rule` includes the cost of stating the number of components.

        With `labels`, EM begins from their groups, and `start` are copies of one pooled component.
        """
        if labels is None:
            labels = np.full(len(self.data.weights), -1)
        goal = rule.goal - start.k * PER_COMPONENT
        # Lengths on a sample serve only to propose.
        rule = rule._replace(goal=goal, checks=len(labels) == self.programs.row_count)
        result = self._run(run_em, start, labels, rule)
        return FittedMixture(result, is_checked=bool(result.last.formula < goal))

    def finish(self, components: Components) -> FittedMixture:
        result = converged(self.programs, self.engine, self._with_room(components))
        return FittedMixture(tree_take(result, 0), is_checked=True)

    def log_joint(self, components: Components) -> np.ndarray:
        """For each component in use, the log of its weight times each row's density."""
        k = int(components.k)
        return self._run(component_log_densities, components)[:k] + components.log_weights[:k, None]

    def responsibilities(self, components: Components) -> np.ndarray:
        """For each component in use, the probability that each row belongs to it."""
        penalties = components.width_penalty[: int(components.k), None]
        with np.errstate(invalid="ignore"):
            return softmax(self.log_joint(components) - penalties, axis=0)

    def coarseness(self, components: Components, widths: np.ndarray) -> Coarseness:
        """That of the mixture's density, across cells of these widths."""
        if not widths.any():
            return Coarseness(0.0, 0.0)
        return self.by_density()._run(_coarseness, components, widths)


def _repeated(components: Components, place: int, k: int) -> Components:
    return joined([picked(components, [place] * k)])


def _replaced(components: Components, changes: dict[int, Components | None]) -> Components:
    """Delete some components, and replace some by several that share out their weight."""
    parts = []
    for place in range(components.k):
        new = changes.get(place)
        if place not in changes:
            parts.append(picked(components, [place]))
        elif new is not None:
            new = picked(new, range(new.k))
            parts.append(new._replace(log_weights=new.log_weights + components.log_weights[place]))
    return joined(parts)


def _each(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    return list(in_parallel(function, items))


class _Split(NamedTuple):
    """The best two components for the rows of one, and the nits that they save on those rows."""

    weights: np.ndarray
    halves: Components
    gain: float


class Search:
    """The search on the rows of `proposals`. That on a sample is brief, since one on all rows follows."""

    def __init__(self, proposals: Proposals, most: float, pooled: FittedMixture, is_brief: bool) -> None:
        self.proposals = proposals
        self.weights = proposals.data.weights
        self.max_components = most
        self.pooled = pooled
        self.is_brief = is_brief
        self.by_k = {1: pooled}  # The shortest mixture so far for each number of components.
        self.is_sampled = len(self.weights) > FEW_ROWS
        self._splits: list[_Split] = []
        self._restarted: dict[int, int] = {}  # The starts that each number of components has had.

    @property
    def best(self) -> FittedMixture:
        return min(self.by_k.values(), key=lambda mixture: mixture.length)

    def _keep(self, mixture: FittedMixture) -> None:
        """Record a mixture, without the components for which the rows leave nothing to state."""
        empty = np.flatnonzero(mixture.result.last.counts[: mixture.k] < 1)
        to_beat = self.by_k[mixture.k].length - MARGIN if mixture.k in self.by_k else np.inf
        if 0 < len(empty) < mixture.k:
            self._keep(self._judged(_replaced(mixture.components, dict.fromkeys(empty))))
        elif -np.inf < mixture.length < to_beat:
            self.by_k[mixture.k] = mixture

    def _judged(self, components: Components) -> FittedMixture:
        return self.proposals.run_em(components, JUDGED._replace(goal=self.best.length))

    def judge(self, proposed: Sequence[Components]) -> None:
        for mixture in _each(self._judged, proposed):
            self._keep(mixture)

    def _rows_of(self, weights: np.ndarray) -> Proposals:
        return self.proposals.on(resampled(self.proposals.data._replace(weights=weights), FEW_ROWS))

    def _split(self, components: Components, place: int, weights: np.ndarray) -> _Split:
        for known in self._splits:
            if np.abs(known.weights - weights).sum() < UNCHANGED * weights.sum():
                return known
        rows = self._rows_of(weights)
        whole = rows.run_em(_repeated(components, place, 1), PROPOSED)
        pooled = _repeated(whole.components, 0, 2)
        heats = []
        for labels in rows.starts(pooled, 0, BRIEF if self.is_brief else SPLITS).values():
            heats.append(rows.run_em(pooled, HEAT, labels))
            # A split that plainly pays needs no rival, since later moves can mend it.
            if heats[-1].length < whole.length - PLAINLY:
                break
        best = min(heats, key=lambda heat: heat.length)
        if not best.result.is_converged:
            best = rows.run_em(best.components, PROPOSED._replace(goal=whole.length))
        gain = np.nan_to_num(whole.length - best.length, nan=-np.inf, neginf=-np.inf)
        return _Split(weights, best.components, gain)

    def split(self, parent: FittedMixture, tried: int) -> None:
        """Split at once every component that gains by it; and failing that, the likeliest ones singly."""
        if parent.k >= self.max_components:
            return
        components = parent.components
        before = self.best
        weights = self.proposals.responsibilities(components) * self.weights
        splits = _each(lambda place: self._split(components, place, weights[place]), range(parent.k))
        older = [old for old in self._splits if not any(old is new for new in splits)]
        self._splits = splits + older[: 2 * parent.k]
        possible = [j for j in range(parent.k) if splits[j].gain > -np.inf]
        ranked = sorted(possible, key=lambda j: -splits[j].gain)
        most = int(min(self.max_components - parent.k, parent.k))
        gaining = [j for j in ranked if splits[j].gain > 0][:most]
        if len(gaining) > 1:
            self.judge([_replaced(components, {j: splits[j].halves for j in gaining})])
        if self.best is before:
            singly = [j for j in ranked[:tried] if j in gaining or not gaining]
            self.judge([_replaced(components, {j: splits[j].halves}) for j in singly])

    def shrink(self, parent: FittedMixture) -> None:
        """Merge the components that share most rows, and delete the one whose rows would miss it least."""
        if parent.k <= 2:
            return
        components = parent.components
        responsibilities = self.proposals.responsibilities(components)
        weights = responsibilities * self.weights
        shared = weights @ responsibilities.T / np.sqrt(np.outer(weights.sum(1), weights.sum(1)))
        pairs = sorted(combinations(range(parent.k), 2), key=lambda pair: -shared[pair])

        def merged(pair: tuple[int, int]) -> Components:
            kept, dropped = pair
            rows = self._rows_of(weights[kept] + weights[dropped])
            one = rows.run_em(_repeated(components, kept, 1), PROPOSED).components
            gain = np.logaddexp(*components.log_weights[list(pair)]) - components.log_weights[kept]
            heavier = one._replace(log_weights=one.log_weights + gain)
            return _replaced(components, {kept: heavier, dropped: None})

        merges = _each(merged, pairs[: 1 if self.is_sampled or self.is_brief else TRIED])
        losses = -np.log1p(-np.minimum(responsibilities, np.nextafter(1, 0))) @ self.weights
        self.judge([*merges, _replaced(components, {int(losses.argmin()): None})])

    def restart(self, best: FittedMixture) -> None:
        """Begin afresh with as many components and with more, which escapes a poor early split."""
        supported = self.weights.sum() // (best.components.chart.basis.shape[-1] + 1)
        room = self.proposals.room(best.k)
        leap = int(min(LEAP * (best.k + 1), self.max_components, supported, room))
        near = [k for k in range(max(best.k, 3), best.k + AHEAD + 1) if k <= self.max_components]
        counts = {leap: 1} if leap > best.k + AHEAD else {}
        counts |= dict.fromkeys(near, BRIEF if self.is_brief else RESTARTS)
        counts = {k: count for k, count in counts.items() if count > self._restarted.get(k, 0)}
        rule = JUDGED._replace(goal=best.length)

        def untried(k: int) -> list[tuple[Components, np.ndarray]]:
            pooled = _repeated(self.pooled.components, 0, k)
            starts = self.proposals.starts(pooled, k, counts[k])
            return [(pooled, starts[number]) for number in starts if number >= self._restarted.get(k, 0)]

        def begin(start: tuple[Components, np.ndarray]) -> FittedMixture:
            pooled, labels = start
            return self.proposals.run_em(pooled, rule, labels)

        starts = list(chain.from_iterable(_each(untried, counts)))
        self._restarted |= counts
        for mixture in _each(begin, starts):
            # One start says little about so many components, unless it wins.
            if mixture.k in near or mixture.length < best.length:
                self._keep(mixture)

    def _moves(self, best: FittedMixture) -> Iterable[Callable[[], None]]:
        """The moves from `best`, with the cheapest and likeliest first."""
        yield lambda: self.split(best, 1 if self.is_brief else TRIED)
        yield lambda: self.shrink(best)
        if self.is_sampled:
            return
        yield lambda: self.restart(best)
        # A split and then a merge moves a component from where it is needless to where it is not.
        if best.k + 1 in self.by_k and not self.is_brief:
            yield lambda: self.shrink(self.by_k[best.k + 1])
            yield lambda: self.split(self.by_k[best.k + 1], 1)

    def run(self) -> None:
        """Make moves until none shortens the message."""
        best = None
        while best is not self.best:
            best = self.best
            for move in self._moves(best):
                move()
                if self.best is not best:
                    break

    def finish(self) -> None:
        """Check every length, and let the shortest mixture converge, until one stays the shortest."""
        unchecked = [mixture.components for mixture in self.by_k.values() if not mixture.is_checked]
        checked = _each(lambda components: self.proposals.run_em(components, ONCE), unchecked)
        self.by_k |= {mixture.k: mixture for mixture in checked}
        finished = set()
        while self.best.k not in finished:
            best = self.best
            self.by_k[best.k] = self.proposals.finish(best.components)
            finished.add(best.k)
        self.by_k = {k: mixture for k, mixture in self.by_k.items() if np.isfinite(mixture.length)}

    def coarseness(self, widths: np.ndarray) -> Coarseness:
        return self.proposals.coarseness(self.best.components, widths)


def search(proposals: Proposals, max_components: float) -> Search:
    """A finished search. Its best mixture has fully converged."""
    data = proposals.data
    most = min(max_components, data.weights.sum())
    start = proposals.pooled_start()
    sample = resampled(data, FEW_ROWS)
    datasets = [data] if sample is data else [data, sample]
    if sample is data:
        proposals.prepare()
    pooled, *on_sample = _each(lambda rows: proposals.on(rows).run_em(start, FINE), datasets)
    if pooled.status is Status.INEXACT_FISHER and not proposals.programs.problem.careful:
        careful = search(proposals._replace(programs=proposals.programs.carefully()), most)
        # Nothing after the search needs `F`, so it can share the ordinary programs.
        careful.proposals = proposals
        return careful
    whole = Search(proposals, most, pooled, is_brief=False)
    if pooled.status not in SUCCESSES:
        return whole
    if on_sample and np.isfinite(on_sample[0].length):
        first = Search(proposals.on(sample), most, on_sample[0], is_brief=True)
        first.run()
        if first.best.k > 1:
            whole.judge([first.best.components])
    whole.run()
    whole.finish()
    return whole
