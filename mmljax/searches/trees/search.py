"""`tree`: the choice of a reading of `y`, a prior and a tree, by the length of their message."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mmljax.core.binding import up_to_date
from mmljax.core.errors import DataError, ModelError
from mmljax.core.model import Model
from mmljax.core.settings import in_float64
from mmljax.host.data.checks import check_indexes, common_length
from mmljax.host.data.columns import Column, as_table, read_columns
from mmljax.searches.subsets.base import Subsets, of_rows
from mmljax.searches.trees.blurring import blurred
from mmljax.searches.trees.forks import NODE
from mmljax.searches.trees.growth import Grown, overgrown, pruned
from mmljax.searches.trees.inputs import LeafInputs, read_response
from mmljax.searches.trees.leaves import LabelLeaves, leaves_of
from mmljax.searches.trees.predictors import Predictors
from mmljax.searches.trees.readings import Reading, default_readings, reading_for
from mmljax.searches.trees.result import Tree

# The most cells in `x`. The root holds about 70 bytes for each.
MAX_CELLS = 50_000_000
# The choice of prior has nearly always settled after so many trees.
MOST_GROWTHS = 4
# With more rows than this a tree takes seconds, and is not grown again for a mere factor of 2 in its prior.
MANY_ROWS = 20_000


class _Found(NamedTuple):
    """The lengths include the reading's own cost, and that of choosing its prior."""

    reading: Reading
    prior: float
    subsets: Subsets
    grown: Grown
    length: float
    null_length: float


def _search(reading: Reading, columns: Sequence[Column]) -> _Found:
    """A tree is pruned under every prior, and grown again under the best, since its cuts depend on that."""
    predictors = Predictors(columns, reading.scores)
    prior = next(iter(reading.priors))
    found: dict[float, _Found] = {}
    while prior not in found and len(found) < MOST_GROWTHS:
        subsets = reading.subsets(prior)
        nodes, own = overgrown(subsets, predictors)
        weights = of_rows([node.rows for node in nodes], subsets.n)
        by_prior = {
            other: own if other == prior else reading.subsets(other).lengths(weights)
            for other in reading.priors
        }
        costs = {other: reading.cost + cost for other, cost in reading.priors.items()}
        null_length = NODE + min(costs[other] + float(lengths[0]) for other, lengths in by_prior.items())
        trees = {other: pruned(nodes, lengths) for other, lengths in by_prior.items()}
        totals = {other: costs[other] + grown.length for other, grown in trees.items()}
        found[prior] = _Found(reading, prior, subsets, trees[prior], totals[prior], null_length)
        best = min(totals, key=totals.__getitem__)
        if subsets.n <= MANY_ROWS or not prior / 2 <= best <= 2 * prior:
            prior = best
    return min(found.values(), key=lambda one: one.length)


def _blank(column: Column) -> Column:
    """Without its rows. One with no known cell has no labels, and so takes anything in new rows."""
    return column._replace(values=np.zeros(0), labels=() if np.isnan(column.values).all() else column.labels)


def tree(y: object, x: object, *, leaf: Model | None = None) -> Tree:
    """The decision tree that gives the shortest message for `y`, of those that the search finds.

    Args:
        y: Labels, counts or real values. Text, booleans, a Categorical and two whole values are labels.
            Other whole numbers are read in whichever of the three ways is shortest.
        x: The columns to fork on: numbers, labels, ordered categories or booleans, with any missing cells.
        leaf: The model of each leaf, if not the default for `y`. One that takes covariates is given `x`.

    Examples:
        >>> import mmljax as mml
        >>> dose = list(range(40))
        >>> mml.tree(["ill" if one < 16 else "well" for one in dose], {"dose": dose}).rules
        ['dose <= 15.5', 'dose > 15.5']
    """
    return shortest_tree(y, x, leaf, default_readings)


def shortest_tree(y: object, x: object, leaf: Model | None, read: Callable[[Column], list[Reading]]) -> Tree:
    """`tree`, with the function that gives the readings of `y` if there is no `leaf`."""
    if not isinstance(leaf, Model | None):
        raise ModelError(f"`leaf` must be a model, such as models.poisson(), or None, not {leaf!r}.")
    if x is None:
        raise DataError("`x` is None. Pass the columns on which the tree may fork.")
    table = as_table(x, "`x`")
    if not len(table):
        raise DataError("`x` is empty. At least one row is needed.")
    if table.size > MAX_CELLS:
        raise DataError(f"`x` has {table.size:,} cells, and a tree takes at most {MAX_CELLS:,}.")
    check_indexes(y=y, x=table)
    columns = read_columns(table)
    with in_float64(), up_to_date(leaf):
        if leaf is None:
            inputs = None
            response = read_response(y)
            common_length(y=response.values, x=table)
            readings = read(response)
        else:
            inputs = LeafInputs(leaf, y, list(table.columns))
            readings = [reading_for(leaf, inputs.read(leaf, y, x), are_labels=inputs.are_labels)]
            common_length(y=readings[0].scores, x=table)

        tried = [_search(reading, columns) for reading in readings]
        tried.sort(key=lambda one: one.length + one.reading.cells)
        found = tried[0]
        choice = math.log(len({reading.kind for reading in readings}))
        compared = {one.reading.kind: one.length + one.reading.cells + choice for one in tried[::-1]}
        # If not even one leaf can be fitted, this raises the error of its fit.
        ends = leaves_of(found.subsets, found.grown, inputs)
    grown = found.grown
    if isinstance(ends, LabelLeaves):
        grown = blurred(grown, columns, ends.summed.codes, ends.estimates().to_numpy())
    return Tree(
        length=found.length + choice,
        naming=found.length + choice - found.grown.length + found.grown.naming,
        null_length=min(one.null_length for one in tried if one.reading.kind == found.reading.kind) + choice,
        kind=found.reading.kind,
        readings=compared if len(compared) > 1 else {},
        prior={found.reading.prior_name: found.prior} if len(found.reading.priors) > 1 else {},
        grown=grown,
        columns=list(map(_blank, columns)),
        ends=ends,
    )
