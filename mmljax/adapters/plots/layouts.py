"""Which covariate runs across a plot and which splits its curves, and the points at which those are drawn."""

from typing import NamedTuple

import numpy as np

from mmljax.adapters.plots import canvas
from mmljax.adapters.plots.canvas import entry, short
from mmljax.adapters.plots.predictors import MAX_CURVES, Covariate, Predictors
from mmljax.adapters.plots.subjects import CURVE
from mmljax.core.errors import DataError
from mmljax.core.typing import Covariates
from mmljax.host.presentation import Axes

# The share of the gap between two levels that their points and curves take up.
SPREAD = 0.6


class Slice(NamedTuple):
    """The rows of one level of a factor, or all of them, and the values of `across` for their curve."""

    label: str | None
    rows: np.ndarray
    grid: np.ndarray
    shift: float = 0.0


class PlotLayout(NamedTuple):
    """`across` is on the horizontal axis, and each level of `by` has a curve."""

    predictors: Predictors
    across: Covariate
    by: Covariate | None

    @property
    def factor(self) -> Covariate | None:
        """`across` with its levels, if the model has no values between them."""
        if self.across.levels is not None:
            return self.across
        factor = self.across.as_factor(canvas.MAX_ROWS)
        if factor is None or self.predictors.table is None:
            return None
        # A formula may read numbers as labels, as in C(dose).
        between = np.unique(self.across.values)[:2].mean()
        try:
            x = self.predictors.at(np.zeros(1, int), {self.across.place: between})
            assert self.predictors.subject.fit is not None
            self.predictors.subject.fit.schema.new_covariates(x)
        except DataError:
            return factor
        return None

    def _grid(self, rows: np.ndarray, is_factor: bool) -> np.ndarray:
        grid = np.unique(self.across.values[rows])
        if is_factor:
            return grid
        # Whole numbers may be indices or counts, unless a formula reads them.
        if self.predictors.table is not None or np.any(grid != np.floor(grid)):
            return np.linspace(grid[0], grid[-1], CURVE)
        return grid[np.linspace(0, len(grid) - 1, min(CURVE, len(grid))).astype(int)]

    def slices(self) -> list[Slice]:
        is_factor = self.factor is not None
        if self.by is None:
            rows = np.arange(len(self.across.values))
            return [Slice(None, rows, self._grid(rows, is_factor))]
        by = self.by.as_factor(MAX_CURVES)
        assert by is not None and by.levels is not None
        codes = np.unique(by.values).astype(int)
        shifts = SPREAD * ((np.arange(len(codes)) + 0.5) / len(codes) - 0.5) * is_factor
        slices = []
        for code, shift in zip(codes, shifts, strict=True):
            rows = np.flatnonzero(by.values == code)
            label = entry(f"{short(by.name)} = {short(by.levels[code])}")
            slices.append(Slice(label, rows, self._grid(rows, is_factor), shift))
        return slices

    def x(self, slices: list[Slice], *, new_groups: bool = True) -> Covariates:
        """The model's covariates along every curve, one after another."""
        rows = np.concatenate([np.full(len(one.grid), one.rows[0]) for one in slices])
        changes = self.predictors.held(self.across, self.by)
        changes[self.across.place] = np.concatenate([one.grid for one in slices])
        return self.predictors.at(rows, changes, new_groups=new_groups)

    def positions(self, values: np.ndarray) -> np.ndarray:
        """Where values of `across` stand on the axis."""
        if self.across.levels is None and self.factor is not None:
            return np.searchsorted(np.unique(self.across.values), values).astype(float)
        return values.astype(float)

    def name_levels(self, ax: Axes) -> None:
        if (factor := self.factor) is not None and factor.levels is not None:
            if len(factor.levels) <= canvas.MAX_ROWS:
                canvas.name_ticks(ax.xaxis, factor.levels)
            ax.set_xlim(-0.5, len(factor.levels) - 0.5)

    def note(self) -> str:
        """Words for the title, if the curves hold other covariates fixed."""
        drawn = {self.across.place, self.by and self.by.place}
        is_partial = any(term.place not in drawn for term in self.predictors.terms)
        return " The fit is drawn at the other covariates' medians or commonest levels." * is_partial


def _is_small_factor(covariate: Covariate) -> bool:
    return covariate.as_factor() is not None and len(np.unique(covariate.values)) <= MAX_CURVES


def layout_of(
    predictors: Predictors, against: object, by: object, *, may_split: bool = True
) -> PlotLayout | None:
    """What the user chose. Otherwise one covariate, or one and a factor; or None if there are more."""
    across = None if against is None else predictors.named(against, "against")
    split = None if by is None else predictors.named(by, "by")
    if split is not None and len(np.unique(split.values)) > MAX_CURVES:
        raise ValueError(f"`by` draws a curve for each value, but {by!r} has more than {MAX_CURVES}.")
    chosen = {column.place for column in (across, split) if column is not None}
    if against is not None and against == by:
        raise ValueError("`against` and `by` must be different columns.")
    others = [term for term in predictors.terms if term.place not in chosen]
    others.sort(
        key=lambda term: (_is_small_factor(term), -len(np.unique(term.values))) if len(others) == 2 else 0
    )
    if across is None:
        if split is not None and len(others) > 1:
            raise ValueError("The model has several covariates. Say which runs across, as in against='dose'.")
        if not others:
            return None if split is None else PlotLayout(predictors, split, None)
        across = others.pop(0)
    if split is None and may_split and len(others) == 1 and _is_small_factor(others[0]):
        split = others.pop()
    return PlotLayout(predictors, across, split) if chosen or not others else None
