"""`tree`: the choice of a reading of `y`, a prior and a tree, by the length of their message."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mmljax.core.binding import up_to_date
from mmljax.core.errors import DataError, ModelError
from mmljax.core.model import Model
from mmljax.core.settings import in_float64
from mmljax.host.data.checks import check_indexes, common_length
from mmljax.host.data.columns import Column, as_table, read_columns
from mmljax.searches.subsets.base import Subsets, of_rows
from mmljax.searches.trees.forks import NODE
from mmljax.searches.trees.growth import Grown, overgrown, pruned
from mmljax.searches.trees.inputs import LeafInputs, read_response
from mmljax.searches.trees.leaves import leaves_of
from mmljax.searches.trees.predictors import Predictors
from mmljax.searches.trees.readings import Reading, default_readings, reading_for
from mmljax.searches.trees.result import Tree
from mmljax.searches.trees.splitting import TIED

# The most cells in `x`. The root holds about 70 bytes for each.
MAX_CELLS = 50_000_000
# A tree is grown again if it prefers a prior that is this many times greater or less than any that was grown.
FAR = 4


class _Found(NamedTuple):
    """The lengths include the reading's own cost, and that of choosing its prior."""

    reading: Reading
    prior: float
    subsets: Subsets
    grown: Grown
    length: float
    null_length: float


def _is_near(one: float, other: float) -> bool:
    return not (one >= FAR * other or other >= FAR * one) or one == other


def _search(reading: Reading, columns: Sequence[Column]) -> _Found:
    """Each tree that is grown is pruned under every prior."""
    predictors = Predictors(columns, reading.scores)
    prior = next(iter(reading.priors))
    started: list[float] = []
    best = None
    length = null_length = math.inf
    while not any(_is_near(prior, other) for other in started):
        started.append(prior)
        subsets = reading.subsets(prior)
        nodes, own = overgrown(subsets, predictors)
        weights = of_rows([node.rows for node in nodes], subsets.n)
        for other, cost in reading.priors.items():
            lengths = own if len(reading.priors) == 1 else reading.subsets(other).lengths(weights)
            null_length = min(null_length, cost + NODE + lengths[0])
            grown = pruned(nodes, lengths)
            if best is None or cost + grown.length < length - TIED:
                length = cost + grown.length
                best = grown
                prior = other
    assert best is not None
    return _Found(
        reading, prior, reading.subsets(prior), best, length + reading.cost, null_length + reading.cost
    )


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
            readings = default_readings(response)
        else:
            inputs = LeafInputs(leaf, y, list(table.columns))
            readings = [reading_for(leaf, inputs.read(leaf, y, x), are_labels=inputs.are_labels)]
            common_length(y=readings[0].scores, x=table)

        tried = [_search(reading, columns) for reading in readings]
        choice = math.log(len(tried))
        compared = {one.reading.kind: one.length + one.reading.cells + choice for one in tried}
        found = tried[int(np.argmin(list(compared.values())))]
        # If not even one leaf can be fitted, this raises the error of its fit.
        ends = leaves_of(found.subsets, of_rows(found.grown.leaves, len(table)), inputs)
    return Tree(
        length=found.length + choice,
        naming=found.length + choice - found.grown.length + found.grown.naming,
        null_length=float(found.null_length + choice),
        kind=found.reading.kind,
        readings=compared if len(tried) > 1 else {},
        prior={found.reading.prior_name: found.prior} if len(found.reading.priors) > 1 else {},
        grown=found.grown,
        columns=[column._replace(values=np.zeros(0)) for column in columns],
        ends=ends,
    )
