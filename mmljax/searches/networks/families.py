"""The families that a search has scored. A family is a column and a set of parents."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
from numpy.typing import ArrayLike

from mmljax.core.settings import cached_property
from mmljax.searches.networks.batches import Regressions, Tables
from mmljax.searches.networks.cells import Cells
from mmljax.searches.networks.graphs import Constraints, members
from mmljax.searches.networks.nodes import Logit, Node, Regression, Table, Tree

# The forms. The first two are scored in batches.
TABLE, REGRESSION, LOGIT, GROUPS, TREE = range(5)
# Lengths are rounded to a multiple of this. Sums of them are then exact, so rounding error breaks no tie.
GRAIN = 2.0**-20
# A family is set aside if it is less probable than this, beside one that has only some of its parents.
NEGLIGIBLE = 1e-3
# That judgement takes each column to have up to this many parents, on average.
USUAL_PARENTS = 2
# A table with no more probabilities than this costs about as much to state as a tree costs to name.
SMALL_TABLE = 8
# A logit's cost grows with the square of its coefficients, so it may have only so many.
MAX_COEFFICIENTS = 100
# So many extra parents are tried in the forms that are fitted one at a time, for each way of ranking them.
PROMISING = 3


def _least(extras: Sequence[int], scores: ArrayLike) -> list[int]:
    return [extras[place] for place in np.round(np.divide(scores, GRAIN)).argsort(stable=True)[:PROMISING]]


class Families:
    """A family's length is that of the shortest form that has been tried, with the cost of naming the form.

    Attributes:
        lengths: For each column, by its set of parents.
        serious: Those that are not negligible.
    """

    def __init__(self, cells: Cells, constraints: Constraints) -> None:
        self.cells = cells
        self.constraints = constraints
        self.d = len(cells.levels)
        self._levels = cells.levels.tolist()
        self.reals = sum(1 << column for column in range(self.d) if not cells.levels[column])
        self.margin = math.log(2 * USUAL_PARENTS / max(self.d, 1) / NEGLIGIBLE)
        self.lengths: list[dict[int, float]] = [{} for _ in range(self.d)]
        self.serious: list[dict[int, float]] = [{} for _ in range(self.d)]
        # The least length of a family or of any with only some of its parents.
        self._floors: list[dict[int, float]] = [{} for _ in range(self.d)]
        self._forms: dict[tuple[int, int], int] = {}
        self._tried: set[tuple[int, int, int]] = set()
        self._widened: set[tuple[int, int]] = set()
        self._explored: set[tuple[int, int]] = set()
        self._branched: set[tuple[int, int]] = set()
        for child, parents in enumerate(constraints.required):
            self.fit(child, parents, costly=True)

    @cached_property
    def _tables(self) -> Tables:
        return Tables(self.cells)

    @cached_property
    def _regressions(self) -> Regressions:
        return Regressions(self.cells)

    def forms(self, child: int, parents: int) -> tuple[int, ...]:
        """Those that are open to a family. All are equally probable."""
        if self.reals >> child & 1:
            return (REGRESSION, GROUPS) if parents & ~self.reals else (REGRESSION,)
        if parents & self.reals:
            return TABLE, LOGIT, TREE
        if parents.bit_count() < 2:
            return (TABLE,)
        rows = math.prod(self._levels[parent] for parent in members(parents))
        return (TABLE, LOGIT, TREE) if rows * (self._levels[child] - 1) > SMALL_TABLE else (TABLE, LOGIT)

    def _node(self, child: int, parents: int, form: int) -> Node | None:
        columns = members(parents)
        levels = self.cells.levels
        if form == TABLE:
            return Table(self.cells, child, columns)
        if form == REGRESSION:
            return Regression(self.cells, child, columns)
        if form == GROUPS:
            return Regression(
                self.cells, child, members(parents & self.reals), members(parents & ~self.reals)
            )
        if form == LOGIT:
            size = (levels[child] - 1) * (1 + sum(max(levels[column] - 1, 1) for column in columns))
            return Logit(self.cells, child, columns) if 0 < size <= MAX_COEFFICIENTS else None
        return Tree(self.cells, child, columns)

    def node(self, child: int, parents: int) -> Node:
        """The family, fitted in the form that gave its length."""
        node = self._node(child, parents, self.form(child, parents))
        assert node is not None
        return node

    def _record(self, child: int, parents: int, length: float) -> bool:
        """Returns whether it is the family's shortest."""
        length = round((length + math.log(len(self.forms(child, parents)))) / GRAIN) * GRAIN
        if length >= self.lengths[child].get(parents, math.inf):
            return False
        floors = self._floors[child]
        floor = min([length, *[floors.get(parents ^ 1 << parent, length) for parent in members(parents)]])
        floors[parents] = floor
        self.lengths[child][parents] = length
        if length < floor + self.margin:
            self.serious[child][parents] = length
        return True

    def undominated(self, cost: float) -> list[dict[int, float]]:
        """The families that could be the best for some order, if each arc has at least this `cost`."""
        slack = max(-cost, 0)
        return [
            {parents: length for parents, length in serious.items() if length <= floors[parents] + slack}
            for serious, floors in zip(self.serious, self._floors, strict=True)
        ]

    def allows(self, child: int, parents: int) -> bool:
        required = self.constraints.required[child]
        return parents & required == required and not parents & (
            self.constraints.forbidden[child] | 1 << child
        )

    def _extras(self, child: int, parents: int) -> tuple[int, ...]:
        return members((1 << self.d) - 1 & ~(parents | self.constraints.forbidden[child] | 1 << child))

    def fit(self, child: int, parents: int, *, costly: bool) -> None:
        """Try the forms of one family. The `costly` ones are trees, and logits on labels alone."""
        first, *others = self.forms(child, parents)
        if not costly:
            others = [form for form in others if form == GROUPS or (form == LOGIT and parents & self.reals)]
        for form in others if parents in self.lengths[child] else [first, *others]:
            self._try(child, parents, form)

    def _try(self, child: int, parents: int, form: int) -> None:
        if (child, parents, form) in self._tried:
            return
        self._tried.add((child, parents, form))
        node = self._node(child, parents, form)
        if node and node.length < math.inf and self._record(child, parents, node.length):
            self._forms[child, parents] = form

    def try_logit(self, child: int, parents: int) -> None:
        if self.allows(child, parents) and LOGIT in self.forms(child, parents):
            self.fit(child, parents, costly=False)
            self._try(child, parents, LOGIT)

    def widen(self, child: int, parents: int) -> None:
        """Score the first form of each family that has one more parent."""
        if (child, parents) in self._widened:
            return
        self._widened.add((child, parents))
        known = self.lengths[child]
        extras = [extra for extra in self._extras(child, parents) if parents | 1 << extra not in known]
        if extras:
            batch = self._regressions if self.reals >> child & 1 else self._tables
            lengths = batch.added(child, members(parents), np.array(extras))
            for extra, length in zip(extras, lengths.tolist(), strict=True):
                self._record(child, parents | 1 << extra, length)

    def _more(self, child: int, parents: int) -> list[int]:
        """The sets with one more parent that are worth fitting one at a time."""
        extras = self._extras(child, parents)
        found = _least(extras, [self.lengths[child][parents | 1 << extra] for extra in extras])
        if self.reals >> child & 1:
            # A label may change only a spread or a slope, which a plain regression does not see.
            found += [extra for extra in extras if not self.reals >> extra & 1]
        elif extras and (self.reals or self.form(child, parents) == LOGIT):
            found += _least(extras, self._regressions.added(child, members(parents), np.array(extras)))
        return [parents | 1 << extra for extra in found]

    def form(self, child: int, parents: int) -> int:
        """The one that gave the family its length."""
        return self._forms.get((child, parents), self.forms(child, parents)[0])

    def _fewer(self, child: int, parents: int) -> list[int]:
        return [parents ^ 1 << parent for parent in members(parents & ~self.constraints.required[child])]

    def explore(self, child: int, parents: int) -> None:
        """Score the families that drop, swap or add one parent, in the forms that are not costly."""
        if (child, parents) in self._explored:
            return
        self._explored.add((child, parents))
        for fewer in [*self._fewer(child, parents), parents]:
            self.fit(child, fewer, costly=False)
            self.widen(child, fewer)
        for more in self._more(child, parents):
            self.fit(child, more, costly=False)

    def branch(self, child: int, parents: int) -> None:
        """Try the costly forms of a family, and of those of its neighbours that stand to gain."""
        self.explore(child, parents)
        if self.reals >> child & 1 or (child, parents) in self._branched:
            return
        self._branched.add((child, parents))
        self.fit(child, parents, costly=True)
        others = []
        if extras := self._extras(child, parents):
            savings = self._tables.local_savings(child, members(parents), np.array(extras))
            # The best of many columns saves about the log of their number by chance.
            worthy = np.flatnonzero(savings > math.log(self.d))
            others += [
                parents | 1 << extra for extra in _least([extras[i] for i in worthy], -savings[worthy])
            ]
        if self.form(child, parents) == TREE:
            others += self._fewer(child, parents)
            others += self._more(child, parents)
        for other in others:
            self.fit(child, other, costly=True)
        if self.form(child, parents) == LOGIT:
            for other in [*self._fewer(child, parents), *self._more(child, parents)]:
                self.try_logit(child, other)

    def small(self, most: int) -> Iterator[tuple[int, int]]:
        """The families with at most so many parents besides those that are required, the smallest first."""
        for child, required in enumerate(self.constraints.required):
            for size in range(most + 1):
                for extras in combinations(self._extras(child, required), size):
                    yield child, required | sum(1 << extra for extra in extras)
