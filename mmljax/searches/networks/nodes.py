"""The forms in which a column may depend on its parents. Each is fitted as it is built."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache

import numpy as np
from scipy import linalg, stats

from mmljax.searches.networks.cells import COLLINEAR, Cells, Combinations, Design
from mmljax.searches.subsets.base import TWO_PART
from mmljax.searches.subsets.linear import SHAPE, normal_evidence
from mmljax.searches.subsets.summed import Labels
from mmljax.searches.trees.growth import grow

# The rows of one table share a Dirichlet prior: flat, or one of two that expect some labels to be rare.
ALPHAS = (1.0, 1 / 3, 1 / 9)
# A table cuts a real parent into so many equal parts.
BINS = 4
# The prior deviation of a log-odds, and of its change with one deviation of a parent (Gelman et al. 2008).
LOG_ODDS_SD = 2.5
# Newton's method stops when it expects to gain fewer nits than this.
CONVERGED = 1e-10
# The residual deviations that a regression may expect, as shares of its column's. Each has half the prior
# probability of the one before. The last is less than any that can be told from rounding error.
NOISES = 4.0 ** -np.arange(10)
NOISE_COSTS = math.log(2) * np.arange(1, len(NOISES) + 1)


class Node(ABC):
    """A column's law, given its parents.

    Attributes:
        form: What a report calls it.
        length: That of the column, once the parents and the form are known.
    """

    form: str
    length: float

    @abstractmethod
    def log_prob(self, cells: Cells) -> np.ndarray:
        """The log-density of each row's value."""

    @abstractmethod
    def draw(self, cells: Cells, random: np.random.Generator) -> np.ndarray:
        """A value for each row. Only the parents are read."""


class LabelNode(Node):
    child: int

    @abstractmethod
    def log_probabilities(self, cells: Cells) -> np.ndarray:
        """Those of each label, for each row."""

    def log_prob(self, cells: Cells) -> np.ndarray:
        codes = cells.values[self.child].astype(int)
        return self.log_probabilities(cells)[np.arange(len(codes)), codes]

    def draw(self, cells: Cells, random: np.random.Generator) -> np.ndarray:
        logs = self.log_probabilities(cells)
        return (logs + random.gumbel(size=logs.shape)).argmax(1)


@cache
def dirichlet(levels: int, alpha: float) -> Labels:
    """The code for counts of so many labels."""
    return Labels(np.zeros(0, int), range(levels), alpha)


def mixed(lengths: np.ndarray) -> np.ndarray:
    """The length under a mixture of the codes on the first axis, whose `lengths` include naming them."""
    return -np.logaddexp.reduce(-lengths)


def row_lengths(counts: np.ndarray) -> np.ndarray:
    """The length of each row of a table, under each of the `ALPHAS` on a new first axis."""
    return np.array([dirichlet(counts.shape[-1], alpha).of_totals(counts) for alpha in ALPHAS])


def table_length(by_alpha: np.ndarray) -> np.ndarray:
    return mixed(by_alpha) + math.log(len(ALPHAS))


def _counts(cells: Cells, child: int, places: np.ndarray, size: int) -> np.ndarray:
    """A table of the child's labels with `size` rows. `places` gives the one for each row of the data."""
    k = cells.levels[child]
    return 1.0 * np.bincount(places * k + cells.values[child].astype(int), minlength=size * k).reshape(
        size, k
    )


def _condensed(cells: Cells, child: int, parents: Sequence[int]) -> tuple[Cells, np.ndarray]:
    """Rows, and the counts of the child's labels in each. Rows are merged if all parents are labels."""
    levels = cells.levels[list(parents)]
    if not levels.all():
        return cells, cells.design([child])
    combinations = Combinations(cells.values[list(parents)].astype(int), levels)
    examples = np.zeros(combinations.count, int)
    examples[combinations.places] = np.arange(len(combinations.places))
    counts = _counts(cells, child, combinations.places, combinations.count)
    return cells._replace(values=cells.values[:, examples]), counts


def _coded(counts: np.ndarray) -> tuple[float, np.ndarray]:
    """The length of a table of counts, and the posterior mean of its probabilities."""
    by_alpha = row_lengths(counts).sum(1)
    each = [dirichlet(counts.shape[1], alpha).probabilities(counts) for alpha in ALPHAS]
    return float(table_length(by_alpha)), np.average(each, 0, np.exp(by_alpha.min() - by_alpha))


class Binning:
    """The codes of some columns in a table. Real values are cut at their quantiles."""

    def __init__(self, cells: Cells, columns: Sequence[int]) -> None:
        self.columns = list(columns)
        self.levels = np.where(cells.levels > 0, cells.levels, BINS)[self.columns]
        self.cuts = {
            place: np.quantile(cells.values[column], np.arange(1, BINS) / BINS, method="midpoint")
            for place, column in enumerate(columns)
            if not cells.levels[column]
        }

    def __call__(self, cells: Cells) -> np.ndarray:
        values = cells.values[self.columns]
        for place, cuts in self.cuts.items():
            values[place] = np.searchsorted(cuts, values[place])
        return values.astype(int)


class Table(LabelNode):
    """The labels have their own probabilities for each combination of the parents."""

    form = "table"

    def __init__(self, cells: Cells, child: int, parents: Sequence[int]) -> None:
        self.child = child
        self.binning = Binning(cells, parents)
        self.combinations = Combinations(self.binning(cells), self.binning.levels)
        counts = _counts(cells, child, self.combinations.places, self.combinations.count + 1)
        self.length, self.probabilities = _coded(counts)

    def log_probabilities(self, cells: Cells) -> np.ndarray:
        return np.log(self.probabilities)[self.combinations(self.binning(cells))]


class Tree(LabelNode):
    """The labels have their own probabilities in each leaf of a tree. The leaves are coded as a table's rows.

    A tree must fork on every parent, or else an arc that does nothing would cost next to nothing.
    """

    form = "tree"

    def __init__(self, cells: Cells, child: int, parents: Sequence[int]) -> None:
        self.child = child
        self.parents = parents
        labels = Labels(np.zeros(0, int), range(cells.levels[child]), ALPHAS[1])
        examples, labels.statistics = _condensed(cells, child, parents)
        self.grown = grow(labels, examples.columns(parents))
        counts = np.array([labels.statistics[rows].sum(0) for rows in self.grown.leaves])
        length, self.probabilities = _coded(counts)
        self.length = self.grown.naming + length if len(self.grown.used) == len(parents) else math.inf

    def log_probabilities(self, cells: Cells) -> np.ndarray:
        shares = self.grown.shares(cells.columns(self.parents), cells.values.shape[1])
        return np.log(shares.T @ self.probabilities)


class Logit(LabelNode):
    """The labels' log-odds are linear in the parents. The length is MML87's, at the posterior mode."""

    form = "logit"

    def __init__(self, cells: Cells, child: int, parents: Sequence[int]) -> None:
        self.child = child
        self.design = Design(cells, parents)
        # Each coefficient has a standard normal prior, and no label is a baseline.
        self.contrasts = linalg.helmert(cells.levels[child]) * LOG_ODDS_SD / math.sqrt(2)
        examples, counts = _condensed(cells, child, parents)
        design = self.design(examples)
        sizes = counts.sum(1, keepdims=True)
        coefficients = np.zeros((design.shape[1], len(self.contrasts)))
        step = np.zeros_like(coefficients)
        cost = gain = math.inf
        while gain > CONVERGED:
            trial = coefficients + step
            logs = self._logs(design, trial)
            trial_cost = (trial**2).sum() / 2 - np.vdot(logs, counts)
            if trial_cost > cost + CONVERGED:
                step /= 2
                gain /= 2
                continue
            coefficients = trial
            cost = trial_cost
            probabilities = np.exp(logs)
            slope = design.T @ (counts - sizes * probabilities) @ self.contrasts.T - coefficients
            information = self._information(design * sizes**0.5, probabilities)
            step = np.linalg.solve(information, slope.ravel()).reshape(slope.shape)
            gain = np.vdot(step, slope) / 2
        self.coefficients = coefficients + step
        probabilities = np.exp(self._logs(design, self.coefficients))
        information = self._information(design * sizes**0.5, probabilities)
        self.length = float(cost + np.linalg.slogdet(information)[1] / 2 + TWO_PART * coefficients.size)

    def _logs(self, design: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        logits = (coefficients @ self.contrasts).T @ design.T
        logits -= logits.max(0)
        return (logits - np.log(np.exp(logits).sum(0))).T

    def _information(self, design: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """That of the data and of the prior."""
        means = (design[:, :, None] * (probabilities @ self.contrasts.T)[:, None]).reshape(len(design), -1)
        by_label = np.array([(design.T * own) @ design for own in probabilities.T])
        products = self.contrasts[:, None] * self.contrasts
        squares = np.tensordot(by_label, products, (0, 2)).transpose(0, 2, 1, 3).reshape(means.shape[1], -1)
        return squares - means.T @ means + np.eye(len(squares))

    def log_probabilities(self, cells: Cells) -> np.ndarray:
        return self._logs(self.design(cells), self.coefficients)


def regression_length(rows: int, ranks: np.ndarray, unexplained: np.ndarray, step: float) -> np.ndarray:
    """That of a `Regression` with no groups, from its rank and the share of variance that it leaves."""
    noises = NOISES[:, None]
    unexplained = np.maximum(unexplained, COLLINEAR)
    squares = rows * (unexplained + (1 - unexplained) * noises**2 / (rows + noises**2))
    log_ratio = (ranks + 1) * np.log1p(rows / noises**2)
    evidence = normal_evidence(np.array(rows), squares, log_ratio, noises, step)  # type: ignore[arg-type]
    return mixed(evidence + NOISE_COSTS[:, None]) + TWO_PART * np.minimum(ranks + 2, rows)


class Regression(Node):
    """A real column is normal about a linear function of the `parents`, under the prior of `subsets.Linear`.

    Each combination of the labels in the columns `groups` has its own coefficients and deviation.
    """

    def __init__(self, cells: Cells, child: int, parents: Sequence[int], groups: Sequence[int] = ()) -> None:
        self.form = "regressions" if groups else "regression" if parents else "normal"
        self.child = child
        self.groups = list(groups)
        self.design = Design(cells, parents)
        self.combinations = Combinations(cells.values[self.groups].astype(int), cells.levels[self.groups])
        places = self.combinations.places
        table = np.vstack([self.design(cells).T, cells.values[child]])
        size = len(table) - 1
        products = np.zeros((self.combinations.count + 1, size + 1, size + 1))
        for one, other in zip(*np.triu_indices(size + 1), strict=True):
            sums = np.bincount(places, table[one] * table[other], len(products))
            products[:, one, other] = products[:, other, one] = sums
        rows = products[:, 0, 0]
        # One decomposition of each group's design serves every prior.
        spreads, self.axes = np.linalg.eigh(products[:, :-1, :-1])
        is_seen = spreads > COLLINEAR * rows[:, None]
        spreads = spreads * is_seen
        sums = np.einsum("gij,gi->gj", self.axes, products[:, -1, :-1]) * is_seen
        explained = sums**2 / np.where(is_seen, spreads, 1)
        residual = np.maximum(products[:, -1, -1] - explained.sum(1), COLLINEAR * rows)
        penalties = NOISES[:, None, None] ** 2
        precisions = spreads + penalties
        squares = residual + (explained * penalties / precisions).sum(-1)
        log_ratio = np.log(precisions / penalties).sum(-1)
        step = cells.steps[child]
        lengths = normal_evidence(rows, squares, log_ratio, NOISES[:, None], step).sum(1) + NOISE_COSTS  # type: ignore[arg-type]
        self.length = float(mixed(lengths) + TWO_PART * np.minimum(size + 1, rows).sum())
        best = lengths.argmin()
        self.precisions = precisions[best]
        self.coefficients = sums / self.precisions
        self.freedom = 2 * SHAPE + rows
        self.variances = (2 * SHAPE * NOISES[best] ** 2 + squares[best] + rows * step**2 / 12) / self.freedom
        if groups:
            self.length += self._heavy_tails(cells, rows)

    def _heavy_tails(self, cells: Cells, rows: np.ndarray) -> float:
        """The part of the saving from unequal deviations that is given up, since heavy tails would fake it.

        Its size by chance is in proportion to the variance of the squared errors (Box 1953). That is measured
        over all the groups together, and within them only if they differ even so.
        """
        squares = (cells.values[self.child] - self._predictive(cells)[1]) ** 2
        saving = rows @ np.log(np.average(self.variances, weights=rows) / self.variances) / 2

        def kept(squares: np.ndarray) -> float:
            return saving / max(np.var(squares / max(squares.mean(), COLLINEAR)) / 2, 1)

        # A group's level and deviation cost about the log of its rows.
        if kept(squares) > np.log1p(rows).sum():
            squares /= self.variances[self.combinations.places]
        return float(saving - kept(squares))

    def _predictive(self, cells: Cells) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The degrees of freedom, the centre and the scale of each row's t distribution."""
        places = self.combinations(cells.values[self.groups].astype(int))
        design = self.design(cells)
        design = np.einsum("ni,nij->nj", design, self.axes[places]) if self.groups else design @ self.axes[0]
        leverages = (design**2 / self.precisions[places]).sum(1)
        scales = np.sqrt(self.variances[places] * (1 + leverages))
        return self.freedom[places], (design * self.coefficients[places]).sum(1), scales

    def log_prob(self, cells: Cells) -> np.ndarray:
        return stats.t.logpdf(cells.values[self.child], *self._predictive(cells))

    def draw(self, cells: Cells, random: np.random.Generator) -> np.ndarray:
        freedom, centres, scales = self._predictive(cells)
        return centres + scales * random.standard_t(freedom)


def lone_node(cells: Cells, column: int) -> Node:
    """A column with no parents."""
    return Table(cells, column, ()) if cells.levels[column] else Regression(cells, column, ())
