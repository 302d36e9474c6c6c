"""`network`, and its result."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from graphlib import CycleError
from itertools import permutations
from typing import TypeAlias

import numpy as np
import pandas as pd

from mmljax.core.dataset import listed
from mmljax.core.errors import ModelError
from mmljax.host.fitting import whole_number
from mmljax.host.presentation import Presented
from mmljax.searches.networks.cells import Cells
from mmljax.searches.networks.families import Families
from mmljax.searches.networks.graphs import (
    Constraints,
    Graph,
    ancestral_order,
    arcs_of,
    members,
    naming,
    reversible,
)
from mmljax.searches.networks.nodes import Node, lone_node
from mmljax.searches.networks.search import Search
from mmljax.searches.networks.variables import Reading, Variable, read, read_new

# A parent and its child.
Arc: TypeAlias = tuple[Hashable, Hashable]

# An arc is not called oriented unless it is so many times as probable as its reverse.
ORIENTED = 3
# Columns are sorted by numbers rounded to so many decimals, which units and the order of rows do not change.
DECIMALS = 7


@dataclass(frozen=True, eq=False, repr=False)
class Network(Presented):
    """The Bayesian network that `network` chose.

    Attributes:
        arcs: Each `(parent, child)` of the shortest network, by the columns' names or else their positions.
        unoriented: Those of the `arcs` whose direction the data do not settle: an equivalent network has the
            reverse, or the reverse is over a third as probable.
        probabilities: The posterior one of every `(parent, child)`, whether or not it is among the `arcs`.
            Where equivalent networks differ, the two directions share it equally. They come from a sample.
        forms: For each column, how it depends on its parents: "table", "tree" or "logit" for labels, and
            "normal", "regression" or "regressions" for real values.
        length: The whole message, in nits.
        naming: The part of it that names the order and the arcs.
        null_length: What `length` would be with no arcs.
        observations: The number of rows.
    """

    arcs: list[Arc]
    unoriented: list[Arc]
    probabilities: dict[Arc, float]
    forms: dict[Hashable, str]
    length: float
    naming: float
    null_length: float
    observations: int
    _variables: list[Variable] = field(kw_only=True)
    # The nodes know the columns by their places in `_order`.
    _order: list[int] = field(kw_only=True)
    _nodes: dict[int, Node] = field(kw_only=True)

    @property
    def warps(self) -> dict[Hashable, str]:
        """For each real column that was modelled on another scale, its formula."""
        return {one.column.name: one.warp.describe(one.column.name) for one in self._variables if one.warp}

    def log_prob(self, table: object) -> np.ndarray:
        """The log-density of each row, with the parameters of the shortest network integrated out."""
        cells, logs = read_new(table, self._variables)
        cells = cells.take(self._order)
        return logs + np.sum([node.log_prob(cells) for node in self._nodes.values()], axis=0)

    def sample(self, n: int, *, seed: int = 0) -> pd.DataFrame:
        """`n` new rows, each drawn from the distribution of `log_prob`."""
        n = whole_number(n, "n", 0)
        random = np.random.default_rng(whole_number(seed, "seed", 0))
        levels = np.array([self._variables[column].levels for column in self._order])
        cells = Cells(np.zeros((len(levels), n)), levels, np.zeros(len(levels)))
        for place, node in self._nodes.items():
            cells.values[place] = node.draw(cells, random)
        drawn = zip(self._variables, cells.values[np.argsort(self._order)], strict=True)
        return pd.DataFrame(
            {variable.column.name: variable.decode(values, random) for variable, values in drawn}
        )

    def to_frame(self) -> pd.DataFrame:
        """A row for each arc: its probability, that of its reverse, their sum, and whether it is oriented."""
        forward = np.array([self.probabilities[arc] for arc in self.arcs])
        reverse = np.array([self.probabilities[arc[::-1]] for arc in self.arcs])
        return pd.DataFrame(
            {
                "parent": [parent for parent, _ in self.arcs],
                "child": [child for _, child in self.arcs],
                "probability": forward,
                "reverse": reverse,
                "either": np.minimum(forward + reverse, 1),
                "oriented": np.array([arc not in self.unoriented for arc in self.arcs], bool),
            }
        )

    def __repr__(self) -> str:
        return f"Network(arcs={self.arcs}, length={self.length:.3f})"


def _parents(arcs: Iterable[Arc], names: list[Hashable], argument: str) -> Graph:
    """A user's arcs, as the set of parents of each column."""
    parents = [0] * len(names)
    for arc in arcs if isinstance(arcs, Iterable) and not isinstance(arcs, str) else [arcs]:
        if not isinstance(arc, tuple | list | np.ndarray) or len(arc) != 2:
            raise TypeError(f"`{argument}` must be a list of (parent, child) pairs, but has {arc!r}.")
        if unknown := [name for name in arc if name not in names]:
            raise ModelError(f"`{argument}` names {unknown[0]!r}, but the columns are {listed(names)}.")
        parents[names.index(arc[1])] |= 1 << names.index(arc[0])
    return tuple(parents)


def _constraints(required: Iterable[Arc], forbidden: Iterable[Arc], names: list[Hashable]) -> Constraints:
    given = Constraints(_parents(required, names, "required"), _parents(forbidden, names, "forbidden"))
    for parent, child in arcs_of([one & other for one, other in zip(*given, strict=True)]):
        raise ModelError(f"The arc {(names[parent], names[child])!r} is both required and forbidden.")
    try:
        ancestral_order(given.required)
    except CycleError as error:
        cycle = " -> ".join(repr(names[column]) for column in error.args[1])
        raise ModelError(f"The `required` arcs form a cycle, which no network has: {cycle}.") from None
    return given


def _canonical(cells: Cells, columns: list[int], names: list[Hashable]) -> list[int]:
    """The `columns` in an order that comes from their contents, and from their names if those are alike."""
    marks = np.zeros((len(columns), cells.values.shape[1]))
    for own, column in zip(marks, columns, strict=True):
        values = cells.values[column]
        codes = values.astype(int)
        own += np.bincount(codes)[codes] / len(codes) if cells.levels[column] else np.tanh(values)
    # Any irregular function of whole rows serves to tell apart columns that are alike by themselves.
    keys = np.array([marks.mean(1), (marks * np.cos(marks.sum(0))).mean(1)]).T.round(DECIMALS).tolist()
    by_key = sorted(zip(keys, (repr(names[column]) for column in columns), columns, strict=True))
    return [column for *_, column in by_key]


def _among(graph: Graph, columns: Sequence[int]) -> Graph:
    """The part of the graph on these columns, each of which is known by its place among them."""
    return tuple(
        sum(1 << place for place, parent in enumerate(columns) if graph[child] >> parent & 1)
        for child in columns
    )


def network(table: object, *, required: Iterable[Arc] = (), forbidden: Iterable[Arc] = ()) -> Network:
    """Find the Bayesian network over the columns that gives the table the shortest message.

    Text, booleans and Categoricals are labels, and so are numbers that repeat at most 10 values. Other
    numbers are real values. Either kind may depend on either.

    Args:
        table: A frame, a dict of columns or a 2-D array, with no missing cells.
        required: The arcs that the network must have, each as `(parent, child)`.
        forbidden: Those that it may not have. To keep two columns apart, list both directions.

    Examples:
        >>> import mmljax as mml, numpy as np
        >>> rain, hose, noise = np.random.default_rng(0).normal(size=(3, 200))
        >>> mml.network({"rain": rain, "hose": hose, "wet": rain + hose + noise > 0}).arcs
        [('rain', 'wet'), ('hose', 'wet')]
    """
    readings = read(table)
    names = [variable.column.name for variable in readings[0].variables]
    given = _constraints(required, forbidden, names)
    found = [_shortest(reading, given) for reading in readings]
    best = min(found, key=lambda one: one.length)
    return replace(best, null_length=min(one.null_length for one in found))


def _shortest(reading: Reading, given: Constraints) -> Network:
    variables, cells, _ = reading
    names = [variable.column.name for variable in variables]
    # A constant column can say nothing of another, so it is left out of the search unless an arc needs it.
    joined = {end for arc in arcs_of(given.required) for end in arc}
    searched = [column for column, values in enumerate(cells.values) if np.ptp(values) or column in joined]
    order = _canonical(cells, searched, names)
    d = len(order)
    constraints = Constraints(*(_among(graph, order) for graph in given))
    families = Families(cells.take(order), constraints)
    best, chances = Search(families).run() if d > 1 else (constraints.required, np.zeros((d, d)))
    order += sorted(set(range(len(names))) - set(order))
    cells = cells.take(order)
    nodes = {place: families.node(place, best[place]) for place in ancestral_order(best)}
    alone = [lone_node(cells, place) for place in range(len(order))]
    nodes |= dict(list(enumerate(alone))[d:])

    def named(arcs: Iterable[tuple[int, int]]) -> list[Arc]:
        places = sorted((order[parent], order[child]) for parent, child in arcs)
        return [(names[parent], names[child]) for parent, child in places]

    probabilities = dict.fromkeys(permutations(names, 2), 0.0)
    for parent, child in permutations(range(d), 2):
        probabilities[names[order[parent]], names[order[child]]] = float(chances[child, parent])
    either = reversible(best, constraints)
    cost = naming(len(arcs_of(best)), d)
    columns = sum(own[parents] for own, parents in zip(families.lengths, best, strict=True))
    return Network(
        arcs=named(arcs_of(best)),
        unoriented=named(
            (parent, child)
            for parent, child in arcs_of(best)
            if parent in members(either[child]) or chances[child, parent] < ORIENTED * chances[parent, child]
        ),
        probabilities=probabilities,
        forms={name: nodes[order.index(column)].form for column, name in enumerate(names)},
        length=cost + columns + sum(node.length for node in alone[d:]) + reading.cost,
        naming=cost,
        null_length=naming(0, d) + sum(node.length for node in alone) + reading.cost,
        observations=cells.values.shape[1],
        _variables=variables,
        _order=order,
        _nodes=nodes,
    )
