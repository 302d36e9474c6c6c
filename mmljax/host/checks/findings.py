"""Checking one fit: the tests that apply, a second look at those that object, and words for what stands."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from mmljax.core.errors import ModelError
from mmljax.core.settings import cached_property
from mmljax.core.spaces.layout import element_names
from mmljax.host.checks import statistics
from mmljax.host.checks.advice import SYMPTOMS, WORDS, Case
from mmljax.host.checks.cases import dispersion, family_and_values, is_mixture
from mmljax.host.checks.draws import draws_about
from mmljax.host.checks.moments import Residuals
from mmljax.host.checks.ordering import is_arranged
from mmljax.host.checks.rows import CheckedRows
from mmljax.host.checks.statistics import Test
from mmljax.host.data.schema import Schema
from mmljax.host.sources import Sources

# With fewer parameters than this for each value, fitting shrinks the residuals too little to matter.
FEW_PARAMETERS = 0.02
# The most that count as outliers, and not as a tail: a few, or else this share of the rows.
FEW_OUTLIERS = 3
OUTLYING_SHARE = 0.01
# Overdispersed counts have more zeros too. An excess of this share of the rows is named all the same.
MANY_ZEROS = 0.1
# A few outliers can make these tests object.
OF_MOMENTS = {"centre", "spread", "changing spread", "skew", "tails"}

# Shrinking cannot make these tests object, with a statistic that is above (True) or below their rule's range.
NOT_FROM_FITTING = {("spread", True), ("outliers", True), ("outliers", False), ("order", True)}

# The tests of a view, by column and name.
Tests = dict[tuple[int, str], Test]


class Finding(NamedTuple):
    """One check of one column. The words are empty if it passed, or if another finding explains it."""

    column: Hashable
    check: str
    statistic: float
    p_value: float
    contradicts: bool
    finding: str = ""
    advice: str = ""


class View(NamedTuple):
    """One way to see the residuals: at some parameters, and with or without cells for tied values."""

    values: np.ndarray
    rounded: bool = False


@dataclass(frozen=True, eq=False)
class Checker:
    """The checks of one fit.

    Attributes:
        covariance: Gives that of the estimate, which is needed only if a test objects.
        keeps_order: Whether the rows are in the order in which they were given.
        columns, index: The names of the elements of a row; and of the rows, if they have any.
    """

    rows: CheckedRows
    values: np.ndarray
    covariance: Callable[[], np.ndarray]
    keeps_order: bool
    columns: Sequence[Hashable]
    index: pd.Index | None

    @cached_property
    def _described(self) -> tuple[str, list[str]]:
        return family_and_values(self.rows)

    @cached_property
    def _is_sequence(self) -> bool:
        model = self.rows.model
        is_joint = not (model.independent or model.groupings or model.unrounded.is_pointwise)
        return is_joint and (model.unrounded.loops_over_rows or self.rows.data.x is None)

    @cached_property
    def _has_order(self) -> bool:
        rows = self.rows
        if self._is_sequence:
            return True
        # Rows that have weights of their own are those of a table, whose order follows the outcomes.
        if np.ptp(rows.data.weights) or rows.is_table or not self.keeps_order:
            return False
        if is_mixture(rows, self._described[0]):
            return False
        stretch = rows.chosen.in_order
        return stretch.sum() > 1 and not is_arranged(rows.y[stretch], rows.x[stretch])

    def _residuals(self, view: View) -> Iterator[tuple[np.ndarray, Residuals]]:
        """For each column, which rows have a residual, and those."""
        low, high = self.rows.cells(view.values, rounded=view.rounded)
        for ends in zip(low.T, high.T, strict=True):
            known = ~np.isnan(ends[0]) & ~np.isnan(ends[1])
            yield known, Residuals.of(ends[0][known], ends[1][known], self.rows.weights[known])

    def _fitted(self, view: View) -> np.ndarray | None:
        """Numbers in the order of the fitted values: the chance of exceeding the median, as a score."""
        rows = self.rows
        if rows.data.x is None and rows.model.independent:
            return None
        middles = pd.DataFrame(rows.y).quantile(0.5, interpolation="lower").fillna(0).to_numpy()
        return -rows.scores_at(view.values, middles)

    def _chances_of_zero(self, view: View) -> np.ndarray:
        return special.ndtr(self.rows.scores_at(view.values, np.zeros(1)))

    def _among(self, residuals: Residuals) -> float:
        return max(residuals.count, self.rows.total)

    def _order(self, residuals: Residuals) -> Iterator[Test]:
        """The residuals of one group of a random effect are correlated already, but only negatively."""
        for test in statistics.order(residuals):
            if not self.rows.model.groupings:
                yield test
            elif test.name == "order":
                yield test if test.statistic > 0 else test._replace(p_value=1.0)

    def _tests(self, view: View, without: np.ndarray | None = None) -> Tests:
        """Every test that applies, in each column. The values `without` are left out of the sample."""
        rows = self.rows
        kinds = self._described[1]
        fitted = self._fitted(view)
        chances = self._chances_of_zero(view) if {"counts", "successes"} & set(kinds) else None
        # Only the estimate has been fitted to these rows.
        spent = rows.model.layout.size if view.values is self.values else 0
        columns: list[list[Test]] = []
        for column, (known, residuals) in enumerate(self._residuals(view)):
            used = known & rows.chosen.at_random & (True if without is None else ~without[:, column])
            sample = residuals.kept(used[known])
            if not used.any():
                columns.append([])
                continue
            tests = [statistics.centre(sample), statistics.spread(sample, spent), *statistics.shape(sample)]
            tests.append(statistics.outliers(residuals, self._among(residuals)))
            if (
                chances is not None
                and kinds[column] in {"counts", "successes"}
                and rows.model.uncensored is None
            ):
                tests.append(
                    statistics.zeros(rows.y[used, column] == 0, chances[used, column], sample.weights)
                )
            if fitted is not None and np.ptp(np.nan_to_num(fitted[used, column].clip(-1e300, 1e300))):
                tests += statistics.against_fitted(sample, fitted[used, column])
            if self._has_order:
                tests += self._order(residuals.kept(rows.chosen.in_order[known]))
            columns.append(tests)
        # The columns share each test's level.
        return {
            (column, test.name): test._replace(p_value=min(1.0, test.p_value * len(columns)))
            for column, tests in enumerate(columns)
            for test in tests
        }

    @cached_property
    def _first_view(self) -> View:
        """A value on the edge of its support, such as a time of zero, can only have been rounded."""
        low, high = self.rows.cells(self.values)
        if ((np.isnan(low) | np.isnan(high)) & ~np.isnan(self.rows.y)).any():
            raise ModelError(
                "The likelihood does not integrate to 1 over `y` at some rows, so they have no residuals."
            )
        is_on_edge = np.isinf(low) & (low == high)
        return View(self.values, self.rows.accuracy is None and bool(is_on_edge.any()))

    def _second_views(self) -> Iterator[list[View]]:
        """Sets of views, in most of each of which an objection must stand."""
        rows = self.rows
        first = self._first_view
        is_continuous = not {"counts", "successes", "labels"}.issuperset(self._described[1])
        if is_continuous and rows.accuracy is None and not first.rounded and rows.has_ties:
            yield [View(self.values, rounded=True)]
        layout = rows.model.layout
        if layout.size > FEW_PARAMETERS * max(rows.total, rows.weights.sum()) * rows.y.shape[1]:
            drawn = draws_about(layout, self.values, self.covariance)
            yield [first._replace(values=values) for values in drawn]

    def _confirmed(self, tests: Tests) -> Tests:
        """The tests, with the p-value of each that objects raised to what the second views make it."""
        views = self._second_views()
        while any(test.objects for test in tests.values()) and (some := next(views, None)) is not None:
            seconds = list(map(self._tests, some))
            for key, test in tests.items():
                others = (second.get(key) for second in seconds)
                p_values = [one.p_value if one and one.agrees_with(test) else 1.0 for one in others]
                # With no draws, only what fitting cannot have caused stands.
                p_values = p_values or [0.0 if (test.name, test.is_above) in NOT_FROM_FITTING else 1.0]
                if test.objects:
                    tests[key] = test._replace(p_value=max(test.p_value, float(np.median(p_values))))
        return tests

    @cached_property
    def _outliers(self) -> np.ndarray:
        """The size of each value's residual if it is an outlier, and otherwise zero."""
        sizes = np.zeros(self.rows.y.shape)
        for column, (known, residuals) in enumerate(self._residuals(self._first_view)):
            chances = statistics.outlier_chances(residuals, self._among(residuals))
            # Once one has passed the strict level, its companions are named at the usual one.
            sizes[known, column] = np.abs(residuals.nearest) * (chances < 0.05)
        return sizes

    def _standing(self, column: int, objections: dict[str, Test], without: np.ndarray) -> set[str]:
        """The objections that remain when some values are left out."""
        rest = self._tests(self._first_view, without)
        others = ((name, rest.get((column, name))) for name in objections)
        return {name for name, test in others if test and test.objects and test.agrees_with(objections[name])}

    def _leading(self, column: int, objections: dict[str, Test]) -> list[str]:
        """The objections that are not just symptoms of others."""
        rows = self.rows
        names = set(objections)
        is_wide = "spread" in names and objections["spread"].is_above
        outlying = self._outliers > 0
        few = max(FEW_OUTLIERS, OUTLYING_SHARE * rows.chosen.at_random.sum())
        if "outliers" in names and (outlying[:, column] & rows.chosen.at_random) @ rows.weights <= few:
            names -= OF_MOMENTS - self._standing(column, objections, outlying)
            # An outlier inflates a fitted spread, so that the other rows seem to have too little.
            names -= set() if is_wide else {"spread"}
        if is_wide and "zeros" in names and objections["zeros"].statistic < MANY_ZEROS:
            names -= {"zeros"} if "spread" in self._standing(column, objections, rows.y == 0) else set()
        if {"skew", "tails"} <= names and objections["tails"].is_above:
            _, residuals = list(self._residuals(self._first_view))[column]
            if not statistics.is_lopsided(residuals, to_right=objections["skew"].is_above):
                names.remove("skew")
        leading: list[str] = []
        for name in WORDS:
            if name in names and not any(name in SYMPTOMS.get(cause, ()) for cause in leading):
                leading.append(name)
        return leading

    def _row_name(self, row: int) -> str:
        place = int(self.rows.places[row])
        if not self.keeps_order:
            return "a row"
        return f"position {place:,}" if self.index is None else f"row {self.index[[place]].tolist()[0]!r}"

    def _case(self, column: int, names: list[str]) -> Case:
        rows = self.rows
        family, kinds = self._described
        y = rows.y[:, column]
        is_positive = not np.any(y <= 0)
        case = Case(family, kinds[column], is_positive, self._is_sequence, rows.data.x is not None)
        if "spread" in names:
            case = case._replace(dispersion=dispersion(rows, self.values))
        if "zeros" in names:
            chances = self._chances_of_zero(self._first_view)[:, column]
            weights = rows.data.weights * rows.chosen.at_random * ~np.isnan(chances + y)
            shares = np.average([y == 0, np.nan_to_num(chances)], axis=1, weights=weights)
            case = case._replace(zeros=tuple(shares))
        if "outliers" in names:
            sizes = self._outliers[:, column]
            found = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
            case = case._replace(outliers=tuple(map(self._row_name, found)))
        return case

    def findings(self) -> list[Finding]:
        tests = self._confirmed(self._tests(self._first_view))
        findings = []
        for column, label in enumerate(self.columns):
            own = {name: tests[column, name] for name in WORDS if (column, name) in tests}
            objections = {name: test for name, test in own.items() if test.objects}
            leading = self._leading(column, objections) if objections else []
            case = self._case(column, leading) if leading else None
            for name, test in own.items():
                words = WORDS[name](test, case) if case and name in leading else ()
                findings.append(
                    Finding(label, name, float(test.statistic), test.p_value, test.objects, *words)
                )
        return findings


def findings_of(
    sources: Sources, schema: Schema, values: np.ndarray, covariance: Callable[[], np.ndarray]
) -> list[Finding]:
    """The checks of the one fit whose dataset is in `sources`."""
    source = sources.parts[sources.owners[0]]
    rows = CheckedRows.of(source.model, values, sources.dataset(0), schema.accuracy)
    if not len(rows.places):
        return []
    reading = schema.reading
    shape = rows.data.y.shape[1 : -1 if source.model.uncensored else None]
    columns = schema.record.columns if schema.record else schema.columns
    if columns is None or len(columns) != rows.y.shape[1]:
        columns = tuple(element_names("y" if reading is None else reading.response, shape))
    index = None if reading is None else reading.table.index
    with np.errstate(all="ignore"):
        return Checker(rows, values, covariance, source.lengths is not None, columns, index).findings()
