"""The result of `tree`."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from mmljax.core.settings import cached_property
from mmljax.host.data.checks import check_indexes
from mmljax.host.data.columns import Column, as_table, columns_like
from mmljax.host.data.conversion import has_index
from mmljax.host.presentation import Presented
from mmljax.host.results import Fit
from mmljax.searches.trees.growth import Grown
from mmljax.searches.trees.leaves import Leaves
from mmljax.searches.trees.rules import rules_of


def _mixed(shares: sparse.coo_array, results: np.ndarray) -> np.ndarray:
    """For each row, the mean of its leaves' results, weighted by their shares."""
    entries = np.arange(shares.nnz)
    by_row = sparse.csr_array((shares.data, (shares.col, entries)), (shares.shape[1], shares.nnz))
    shape = results.shape[1:]
    return (by_row @ results.reshape(shares.nnz, math.prod(shape))).reshape(shares.shape[1], *shape)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Tree(Presented):
    """The result of `tree`. Print it for its rules.

    Attributes:
        length: That of the whole message in nits: the choice of prior, the tree, its leaves and `y`.
        naming: The part of it that names the prior and the tree.
        null_length: That of the shortest message with one leaf.
        kind: What `y` was read as: "labels", "counts" or "real values"; or the name of the `leaf` given.
        readings: For whole numbers, the length under each reading that was tried, all as probabilities.
        prior: What was chosen for the leaves' prior, if anything: its "alpha", "noise" or "size".
    """

    length: float
    naming: float
    null_length: float
    kind: str
    readings: dict[str, float]
    prior: dict[str, float]
    grown: Grown
    columns: list[Column]
    ends: Leaves

    @property
    def leaves(self) -> int:
        """The number of leaves."""
        return len(self.grown.leaves)

    @property
    def observations(self) -> int:
        """The number of rows."""
        return len(self.grown.nodes[0].rows)

    @property
    def rules(self) -> list[str]:
        """For each leaf, the conditions that lead to it."""
        return rules_of(self.grown, self.columns)

    @cached_property
    def components(self) -> list[Fit]:
        """The `Fit` of each leaf, whose errors take the tree as given. The first use may compile."""
        return self.ends.components()

    def _shares(self, table: pd.DataFrame) -> sparse.coo_array:
        return self.grown.shares(columns_like(table, self.columns), len(table)).tocoo()

    def predict(self, x: object) -> np.ndarray:
        """For each row of `x`, the most probable label, or else the mean of `y`."""
        if self.ends.are_labels:
            probabilities = self.probabilities(x)
            return probabilities.columns.to_numpy()[probabilities.to_numpy().argmax(1)]
        shares = self._shares(as_table(x, "`x`"))
        return _mixed(shares, self.ends.means(shares, x))

    def probabilities(self, x: object) -> pd.DataFrame:
        """The probability of each label, in a column under it, with a row for each row of `x`.

        They are its leaf's, but near a cut they are averaged over the places where that might lie.
        """
        table = as_table(x, "`x`")
        shares = self._shares(table)
        found = self.ends.probabilities(shares, x)
        index = table.index if has_index(table) else None
        return pd.DataFrame(_mixed(shares, found.to_numpy()), index, found.columns)

    def log_prob(self, y: object, x: object) -> np.ndarray:
        """The log of each row's probability, or of its density if `y` was read as real values.

        If ties showed that the fitted values were rounded, it is the mean density over a value's cell.
        """
        table = as_table(x, "`x`")
        check_indexes(y=y, x=table)
        shares = self._shares(table)
        log_probs = np.full(len(table), -np.inf)
        np.logaddexp.at(log_probs, shares.col, np.log(shares.data) + self.ends.log_probs(shares, y, x))
        return log_probs

    def to_frame(self) -> pd.DataFrame:
        """A row for each leaf: its `rule`, its number of `rows`, and its probabilities or its estimates."""
        first = pd.DataFrame({"rule": self.rules, "rows": list(map(len, self.grown.leaves))})
        estimates = self.ends.estimates().rename(columns={name: f"{name} (estimate)" for name in first})
        return pd.concat([first, estimates], axis=1).rename_axis("leaf")

    def __repr__(self) -> str:
        return f"Tree(leaves={self.leaves}, kind={self.kind!r}, length={self.length:.3f})"
