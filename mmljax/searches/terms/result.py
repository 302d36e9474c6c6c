"""The result of `select_terms`."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from mmljax.core.errors import DataError
from mmljax.core.settings import cached_property
from mmljax.host.data.checks import common_length, named_parts
from mmljax.host.data.conversion import has_index, to_pandas
from mmljax.host.data.schema import Schema
from mmljax.host.presentation import Presented
from mmljax.host.results import Fit
from mmljax.searches.terms.inclusion import inclusion
from mmljax.searches.terms.regressions import FittedSearch, Linearisation, Regressions
from mmljax.searches.terms.variables import Column, Term, values_of


@dataclass(frozen=True, eq=False, repr=False)
class Terms(Presented):
    """The terms that `select_terms` chose, and the regression on them.

    Attributes:
        terms: For each, the positions of the columns that it multiplies: `(3,)`, `(3, 3)` or `(3, 7)`. They
            are in ascending order, as Python sorts tuples. The intercept is always in, and is not listed.
        names: The same in words, such as `"dose*age"`.
        kept: The names of those that were not open to choice.
        columns: The name of each coefficient. A term with labels has several, such as `"dose*site=B"`.
        intercept, coefficients: The MML estimates, for the raw products. A multinomial's have a first axis
            for the outcomes but the first. An ordinal's intercept is 0, since its cutpoints stand for that.
        sd: The normal family's estimate of the noise. For another it is None: see `fit.params`.
        stderr: The standard errors of the intercept and then the coefficients. They ignore the search.
        length: The whole message in nits: `naming`, and the length of `fit`.
        naming: The cost of saying which terms.
        null_length: What `length` would be with no terms but those that are kept.
        candidates: The number of distinct terms that were open to the search.
        observations: The number of rows, or the sum of their weights.
        exact: Whether the terms fit `y` to within rounding error. `sd` is then the size of that error, and
            `length` that of data with so much noise.
    """

    terms: list[Term]
    names: list[str]
    intercept: float | np.ndarray
    coefficients: np.ndarray
    sd: float | None
    stderr: np.ndarray
    length: float
    naming: float
    null_length: float
    candidates: int
    observations: float
    exact: bool
    kept: list[str] = field(kw_only=True)
    columns: list[str] = field(kw_only=True)
    _design: list[Column] = field(kw_only=True)
    _schema: Schema = field(kw_only=True)
    _regressions: Regressions = field(kw_only=True)
    # The chosen subset, and then others at which the search had come to rest.
    _minima: list[frozenset[int]] = field(kw_only=True)

    def _frame(self, values: np.ndarray, rows: object) -> pd.DataFrame:
        """It has the index of the user's `rows`, so that it can be matched with them."""
        index = next((part.index for _, part in named_parts(rows=rows) if has_index(part)), None)
        if not self.columns:
            return pd.DataFrame({"intercept": np.ones(len(values))}, index)
        return pd.DataFrame(values, index, self.columns)

    @cached_property
    def fit(self) -> Fit:
        """The regression on the chosen terms, for intervals and checks. Its `x` is `design(x)`."""
        sample = self._regressions.sample
        return sample.fit(self._frame(sample.values(self._design), sample.y), len(self.columns))

    @cached_property
    def inclusion(self) -> dict[str, float]:
        """The probability that each candidate is in the regression, by its name, from the likeliest."""
        regressions = self._regressions
        if self.sd is None:
            search = FittedSearch(regressions, Linearisation(regressions.sample))
            found = inclusion(search.about(self._minima[0]), self._minima, search.judge)
        else:
            found = inclusion(regressions.plain, self._minima)
        names = regressions.names
        return {names[place]: float(found[place]) for place in np.argsort(-found, kind="stable")}

    def design(self, x: object) -> pd.DataFrame:
        """The `columns` for new rows `x`, which are like those that the search was given."""
        x = to_pandas(x, "`x`")
        read = self._schema.new_covariates(x)
        rows = common_length(x=read)
        if rows is None:
            raise DataError("`x` is missing or empty. At least one row is needed.")
        sample = self._regressions.sample
        variables = sample.variables
        table = variables.table(read, rows, {position for term in self.terms for position in term})
        for term in self.terms:
            if new := set(variables.cells(table, term)).difference(variables.cells(sample.table, term)):
                cell = min(new).cell
                name = variables.name(Column(tuple(position for position, _ in cell), cell))
                raise DataError(f"`x` has rows with {name!r}, but the fitted data had none.")
        return self._frame(values_of(table, self._design), x)

    def predict(self, x: object) -> np.ndarray:
        """The mean of `y` for each row of `x`, as `fit.predict` gives it."""
        design = self.design(x)
        if self.sd is None:
            return self.fit.predict(design)
        return self.intercept + design[self.columns].to_numpy(float) @ self.coefficients

    def probabilities(self, x: object) -> pd.DataFrame:
        """If `y` has a few outcomes, a frame with the probability of each, for each row of `x`."""
        return self.fit.probabilities(self.design(x))

    def to_frame(self) -> pd.DataFrame:
        """A row for the intercept and for each coefficient: its name, degree, estimate and standard error.

        A multinomial has those rows for each `outcome` but the first.
        """
        estimates = np.concatenate([np.expand_dims(self.intercept, -1), self.coefficients], -1)
        copies = np.size(self.intercept)
        frame = pd.DataFrame(
            {
                "term": ["intercept", *self.columns] * copies,
                "degree": [0, *(len(column.term) for column in self._design)] * copies,
                "estimate": estimates.ravel(),
                "stderr": self.stderr.ravel(),
            }
        )
        if np.ndim(self.intercept):
            outcomes = self.fit.labels["intercept"]
            frame.insert(0, "outcome", [outcome for outcome in outcomes for _ in estimates[0]])
        has_intercept = self.sd is not None or "intercept" in self.fit.params
        return frame if has_intercept else frame[1:].reset_index(drop=True)

    def __repr__(self) -> str:
        return f"Terms(terms={self.terms}, length={self.length:.3f})"
