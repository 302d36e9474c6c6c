"""The rows that a plot of a fit shows, and their fitted means: against a covariate, time or each other."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from numpyro.distributions import Distribution

from mmljax.adapters.plots import canvas
from mmljax.adapters.plots.canvas import DATA, INK, Style, entry, finish, sample_note, short, thinned
from mmljax.adapters.reports.page import counted
from mmljax.core.dataset import Data, Frame, map_in_order, tree_take
from mmljax.core.errors import ModelError
from mmljax.core.likelihood.product import Column
from mmljax.core.model import Model
from mmljax.core.observation import reading_of
from mmljax.core.programs import compiled
from mmljax.core.rounding.censoring import ends_of
from mmljax.core.series.autoregression import Autoregression
from mmljax.core.settings import in_float64
from mmljax.core.spaces import Categories, Circle, wrap
from mmljax.core.spaces.record import Labels
from mmljax.core.typing import Covariates, PyTree
from mmljax.host import forecasting, prediction
from mmljax.host.data.schema import Schema
from mmljax.host.data.support import Support, support_for
from mmljax.host.presentation import Axes
from mmljax.host.results import Fit

# The points on a curve. One number for every curve lets them share a compilation.
GRID = 512
# The points on a curve of means, each of which may cost an integral.
CURVE = 128
# Outcomes that are 0 or 1 show nothing one at a time, so they are averaged in so many groups.
GROUPS = 10
# The most labels whose probabilities are drawn: the length of the default cycle of colours.
MAX_LABELS = 10


class PlotSubject(NamedTuple):
    """A fit, or one column of it. A model that is no mixture is one component."""

    model: Model  # Of one component.
    values: np.ndarray  # Flattened, with a row for each component.
    proportions: np.ndarray
    rows: Data  # Those that have a weight, without padding.
    name: str  # Of the observations.
    label: str  # Of the fit.
    assignments: np.ndarray | None = None  # The component of each row, where that is known.
    ends: np.ndarray | None = None  # Of each row, if some are censored. `rows` then hold a point of each.
    predict: Callable[[Covariates], np.ndarray] | None = None  # Means that use the groups' own effects.

    @property
    def support(self) -> Support:
        return support_for(self.model, self.rows.y, self.rows.x)

    @property
    def columns(self) -> list[Column]:
        """The parts of a table's model. Any other model has none."""
        return [part for part in self.model.submodels if isinstance(part, Column)]

    @property
    def is_angle(self) -> bool:
        return self.support.kind is Circle

    @property
    def y(self) -> np.ndarray:
        """The observations, with a column for each of their elements."""
        y = self.rows.y.reshape(len(self.rows.y), -1)
        return wrap(y) if self.is_angle else y

    @property
    def labels(self) -> Sequence[Hashable] | None:
        space = reading_of(self.model, self.rows.x)
        return space.labels if isinstance(space, Labels) else None

    def legend(self) -> list[str]:
        """An entry for each component."""
        if len(self.proportions) == 1:
            return [entry(self.label)]
        return [f"class {at} ({share:.0%})" for at, share in enumerate(self.proportions)]

    def kept(self, rows: np.ndarray) -> "PlotSubject":
        data = Data(*(map_in_order(lambda leaf: leaf[rows], part) for part in self.rows))
        assignments = None if self.assignments is None else self.assignments[rows]
        return self._replace(rows=data, assignments=assignments, ends=tree_take(self.ends, rows))

    def missing_note(self, places: Sequence[int]) -> str:
        """Words for the title, if some rows cannot be drawn for lack of a cell in these columns."""
        missing = np.isnan(self.y[:, places]).any(1)
        return f" Missing: {counted(self.rows.weights[missing].sum(), 'row')}." * bool(missing.any())

    def column(self, place: int) -> "PlotSubject":
        """One of a table's models, on the rows in which its cells are not missing."""
        column = self.columns[place]
        ends = np.cumsum([len(part.model.layout.angles()) for part in self.columns])
        values = np.split(self.values, ends, axis=1)[place]
        cells = self.rows.y[:, column.at]
        rows = Data(cells.reshape(len(cells), *column.shape), column.x(self.rows.x), self.rows.weights)
        subject = self._replace(model=column.model, values=values, rows=rows, name=str(column.key))
        return subject.kept(~np.isnan(cells).all(1))

    def densities(self, y: np.ndarray, x: Covariates = None) -> np.ndarray:
        """Each component's density at these scalars, times its proportion. It is zero outside the support."""
        schema = Schema(shape=self.rows.y.shape[1:], x=self.rows.x)
        return self.proportions[:, None] * np.exp(prediction.log_prob(self.model, self.values, y, x, schema))

    def of_distribution(self, read: Callable[[Distribution], PyTree]) -> PyTree:
        """The arrays that `read` takes from each component's NumPyro distribution, if it has just one.

        It is traced, because NumPyro would refuse a concrete covariance that rounding has left asymmetric.
        """
        model = self.model
        likelihood = model.unrounded
        if not likelihood.has_distribution or self.rows.x is not None:
            return None
        each = jax.vmap(lambda values: read(likelihood.distribution(model.layout.unflatten(values), None)))
        with in_float64():
            return jax.device_get(compiled.closure(each, self.values)(self.values))

    def means(self, x: Covariates) -> np.ndarray | None:
        """Each component's mean of `y` at `x`, or None if there is none or the model cannot give it."""
        n = None if self.model.independent or x is not None else len(self.rows.y)
        schema = Schema(reading_of(self.model, self.rows.x), x=self.rows.x)
        try:
            if forecasting.reads_observed(self.model, self.rows):
                return forecasting.means_of(self.model, self.values[0], self.rows, x, 0)[None]
            means = prediction.known_means(self.model, self.values, x, schema, n)
        except ModelError:
            return None
        return means if np.isfinite(means).any() else None


def subject_of(fit: Fit) -> PlotSubject:
    """The subject of a fit that has kept its dataset."""
    data = fit.dataset
    assert data is not None
    label = short(fit.bound.name or "fit")
    subject = PlotSubject(fit.bound, fit.estimates.values, np.ones(1), data, "y", label)
    if fit.bound.groupings and fit.ok:
        subject = subject._replace(predict=fit.predict)
    assert fit.sources is not None
    if fit.sources.parts[0].model.uncensored is not None:
        ends = np.column_stack(ends_of(data.y))
        finite = np.where(np.isfinite(ends), ends, 0).sum(1) / np.isfinite(ends).sum(1).clip(1)
        subject = subject._replace(rows=data._replace(y=finite), ends=ends)
        return subject.kept((data.weights > 0) & np.isfinite(ends).any(1))
    if (places := fit.bound.unrounded.exchangeable) is not None:
        (part,) = fit.bound.submodels
        table = fit.estimates.values[0, places]
        subject = PlotSubject(part.model, table[:, 1:], table[:, 0], part.data(data), "y", label)
    return subject.kept(data.weights > 0)


def weighted_quantiles(values: np.ndarray, weights: np.ndarray, levels: ArrayLike) -> np.ndarray:
    """The least values at which the weight so far reaches each level."""
    totals = pd.Series(weights).groupby(values).sum().cumsum()
    places = np.searchsorted(totals.to_numpy(), np.multiply(levels, totals.iloc[-1]))
    return totals.index.to_numpy()[np.minimum(places, len(totals) - 1)]


class Covariate(NamedTuple):
    """One column of `x`. A categorical one holds the place of each row's level."""

    name: str
    values: np.ndarray
    levels: Sequence[Hashable] | None = None


def _covariates(x: Covariates, name: str = "x") -> list[Covariate]:
    if x is None:
        return []
    if isinstance(x, dict):
        return [column for key, part in x.items() for column in _covariates(part, str(key))]
    if isinstance(x, Frame):
        used = [(at, str(column)) for at, column in enumerate(x.columns) if at not in x.withheld]
        return [Covariate(key, x.cells[:, at], getattr(x.levels(at), "labels", None)) for at, key in used]
    table = x.reshape(len(x), -1).T
    return [Covariate(name + f"[{at}]" * (len(table) > 1), values) for at, values in enumerate(table)]


def censoring_marks(ax: Axes, subject: PlotSubject, at: np.ndarray, *, across: bool = False) -> None:
    """Draw each censored row `at` its place: an arrowhead on its only end, or a line between the two."""
    assert subject.ends is not None
    low, high = subject.ends.T
    kinds = {
        "right-censored": (np.isinf(high), ">" if across else "^"),
        "left-censored": (np.isinf(low), "<" if across else "v"),
        "interval-censored": (np.isfinite(low + high) & (low < high), None),
    }
    for name, (is_kind, marker) in kinds.items():
        rows = np.flatnonzero(is_kind)
        if not len(rows):
            continue
        label = f"{name}: {counted(subject.rows.weights[rows].sum(), 'row')}{sample_note(len(rows))}"
        rows = rows[thinned(len(rows))]
        if marker is None:
            draw = ax.hlines if across else ax.vlines
            draw(at[rows], low[rows], high[rows], color=INK, linewidth=0.8, alpha=0.35, label=label)
        else:
            place = (subject.y[rows, 0], at[rows]) if across else (at[rows], subject.y[rows, 0])
            ax.plot(*place, marker, color=INK, markerfacecolor="none", markersize=4, label=label)


def points(ax: Axes, subject: PlotSubject, x: np.ndarray, y: np.ndarray) -> list[str]:
    """Draw each row with an area that grows with its weight. Returns the components' colours, unlabelled."""
    colours = [canvas.next_colour(ax) for _ in subject.proportions]
    if subject.ends is not None:
        censoring_marks(ax, subject, x)
        exact = np.flatnonzero(subject.ends[:, 0] == subject.ends[:, 1])
        if not len(exact):
            return colours
        subject = subject.kept(exact)
        x = x[exact]
        y = y[exact]
    shown = thinned(len(y))
    weights = subject.rows.weights[shown]
    area = float(np.clip(4000 / len(shown), 4, 20))
    # `cluster` merges repeated rows into weights, which should not make the others vanish.
    areas = np.maximum(area * weights / max(np.median(weights), weights.max() / 16), 2.0)
    note = sample_note(len(y))
    style: Style = {"color": DATA, "label": "data" + note}
    if subject.assignments is not None and len(colours) > 1:
        label = "rows" + note if note else None
        style = {"color": [colours[at] for at in subject.assignments[shown]], "label": label}
    ax.scatter(x[shown], y[shown], areas, alpha=0.5, linewidths=0, **style)
    return colours


def _group_means(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    groups = np.searchsorted(weighted_quantiles(x, weights, np.arange(1, GROUPS) / GROUPS), x)
    totals = np.bincount(groups, weights)
    return [np.bincount(groups, weights * part)[totals > 0] / totals[totals > 0] for part in (x, y)]


def _marks(ax: Axes, subject: PlotSubject, x: np.ndarray, y: np.ndarray) -> None:
    """Mark what the points alone do not show: the rates of 0/1 outcomes, censoring, and angles."""
    rows = subject.rows
    if np.isin(y, (0, 1)).all() and subject.ends is None:
        ax.plot(*_group_means(x, y, rows.weights), "s", color=INK, markersize=4, label="means of groups")
    elif subject.support.censored and rows.y.ndim == 1:
        at = np.flatnonzero(subject.support.at_censoring_point(rows.y[None], rows.x, True)[0])
        label = "censored" + sample_note(len(at))
        at = at[thinned(len(at))]
        ax.plot(x[at], y[at], "x", color=INK, markersize=4, label=label)
    if subject.is_angle:
        canvas.angle_ticks(ax.yaxis)


def _along(covariate: Covariate, like: Covariates) -> tuple[np.ndarray, Covariates]:
    """Values of the only covariate at which to draw a curve, and the same in the form of `like`."""
    grid = np.unique(covariate.values)
    # Whole numbers may be indices or counts, which have no values between them.
    if covariate.levels is None and np.any(grid != np.floor(grid)):
        grid = np.linspace(grid[0], grid[-1], CURVE)
    elif len(grid) > CURVE:
        grid = grid[np.linspace(0, len(grid) - 1, CURVE).astype(int)]
    return grid, map_in_order(lambda x: np.multiply.outer(grid.astype(x.dtype), np.ones_like(x[0])), like)


def _curve(ax: Axes, covariate: Covariate, at: np.ndarray, y: np.ndarray, angle: bool, **style: Any) -> None:
    if covariate.levels is not None:
        canvas.name_ticks(ax.xaxis, covariate.levels)
        ax.set_xlim(-0.5, len(covariate.levels) - 0.5)
        style |= {"linestyle": "", "marker": "_", "markersize": 18, "markeredgewidth": 2}
    if angle:
        jumps = np.flatnonzero(np.abs(np.diff(y)) > np.pi) + 1
        at = np.insert(at, jumps, at[jumps])
        y = np.insert(y, jumps, np.nan)
    ax.plot(at, y, **style)


def _gaps_in(means: np.ndarray) -> str:
    return " Where the curve is missing, the model gives no mean." * (not np.isfinite(means).all())


def _against_covariate(ax: Axes, subject: PlotSubject, covariate: Covariate, title: str) -> Axes:
    y = subject.y[:, 0]
    colours = points(ax, subject, covariate.values, y)
    _marks(ax, subject, covariate.values, y)
    if subject.model.independent:
        grid, x = _along(covariate, subject.rows.x)
        means = subject.means(x)
    else:
        order = np.argsort(covariate.values)
        means = subject.means(subject.rows.x)
        grid = covariate.values[order]
        means = None if means is None else means[:, order]
    if means is None:
        return finish(ax, f"{title} The model gives no mean to draw.", covariate.name, subject.name)
    for curve, colour, label in zip(means, colours, subject.legend(), strict=True):
        _curve(ax, covariate, grid, curve.ravel(), subject.is_angle, color=colour, label=label)
    return finish(ax, title + _gaps_in(means), covariate.name, subject.name)


def _sampled(subject: PlotSubject, title: str) -> tuple[PlotSubject, str]:
    """As many rows as are worth a fitted value each, and a title that says so if that is not all."""
    count = len(subject.y)
    rows = thinned(count)
    return subject.kept(rows), title + f" {len(rows):,} of {count:,} rows, at random." * (len(rows) < count)


def _against_fitted(ax: Axes, subject: PlotSubject, title: str) -> Axes | None:
    if subject.model.independent or subject.predict:
        subject, title = _sampled(subject, title)
    means = subject.predict(subject.rows.x)[None] if subject.predict else subject.means(subject.rows.x)
    if means is None:
        return None
    y = subject.y
    means = means.reshape(len(means), len(y), -1)
    if subject.assignments is not None:
        fitted = means[subject.assignments, np.arange(len(y))]
    elif subject.is_angle:
        fitted = np.angle(np.tensordot(subject.proportions, np.exp(1j * means), 1))
    else:
        fitted = np.tensordot(subject.proportions, means, 1)
    fitted = np.broadcast_to(fitted, y.shape).ravel()
    known = np.isfinite(fitted)
    if not known.any():
        return None
    cells = subject.kept(np.repeat(np.arange(len(y)), y.shape[1])[known])
    y = y.ravel()
    colours = points(ax, cells, fitted[known], y[known])
    if count := int((~known).sum()):
        # Values that have no fitted mean, such as censored ones, are drawn at their height on the left.
        shown = y[~known][thinned(count)]
        label = f"{counted(count, 'value')} with no fitted mean, at the left{sample_note(count)}"
        margin = np.full(len(shown), 0.015)
        ax.scatter(margin, shown, color=INK, marker="_", transform=ax.get_yaxis_transform(), label=label)
        ax.update_datalim(np.column_stack([shown, shown]), updatex=False)
    by_component = subject.assignments is not None and len(colours) > 1
    for colour, label in zip(colours, subject.legend(), strict=True) if by_component else ():
        ax.plot([], [], "o", color=colour, label=label)
    _marks(ax, cells, fitted[known], y[known])
    canvas.diagonal(ax, fitted[known], INK if by_component else colours[0])
    return finish(ax, title, "fitted mean" + " in the row's class" * by_component, f"observed {subject.name}")


def _labels(ax: Axes, subject: PlotSubject, covariates: list[Covariate], title: str) -> Axes:
    """Labels have no mean, so each one's probability is drawn beside its frequency in groups of rows."""
    single = len(covariates) == 1
    if not single:
        subject, title = _sampled(subject, title)
    y = subject.y[:, 0].astype(int)
    weights = subject.rows.weights
    totals = np.bincount(y, weights)
    commonest = np.sort(np.argsort(-totals)[:MAX_LABELS])
    if others := np.delete(totals, commonest).sum():
        title += f" The {MAX_LABELS} commonest labels, without the {counted(others, 'row')} of the others."
    grid, x = _along(covariates[0], subject.rows.x) if single else (y, subject.rows.x)
    for code in commonest:
        colour = canvas.next_colour(ax)
        label = entry(short(code if subject.labels is None else subject.labels[code]))
        chances = subject.densities(np.full(len(grid), float(code)), x).sum(0)
        across = covariates[0].values if single else chances
        ax.plot(*_group_means(across, y == code, weights), "o", color=colour, label=label)
        if single:
            _curve(ax, covariates[0], grid, chances, angle=False, color=colour)
    if single:
        return finish(ax, title, covariates[0].name, "fitted probability (lines) and frequency (points)")
    canvas.diagonal(ax, [0, 1])
    return finish(ax, title, "fitted probability", "frequency, in groups of rows")


def response(ax: Axes, subject: PlotSubject, title: str) -> Axes | None:
    """Rows with covariates, or with parameters of their own. None if the model gives nothing to draw."""
    covariates = [one for one in _covariates(subject.rows.x) if one.name not in subject.model.groupings]
    kind = subject.support.kind
    is_label = kind is not None and issubclass(kind, Categories) and subject.y.shape[1] == 1
    if subject.model.independent and is_label:
        return _labels(ax, subject, covariates, title)
    if len(covariates) == subject.y.shape[1] == 1:
        return _against_covariate(ax, subject, covariates[0], title)
    return _against_fitted(ax, subject, title)


def series(ax: Axes, subject: PlotSubject, place: int, title: str) -> Axes:
    """One column of dependent rows, in their order."""
    ax.plot(subject.y[:, place], color=DATA, linewidth=0.8, label="data")
    parameters = subject.of_distribution(
        lambda series: (series.loc, series.coefficients) if isinstance(series, Autoregression) else None
    )
    if parameters is not None:
        # Each value is predicted from those before it, once there are enough of them.
        (mean,), (coefficients,) = parameters
        lags = np.append(0, coefficients)
        predicted = mean + np.convolve(subject.y[:, 0] - mean, lags)[: len(subject.y)]
        predicted[: len(lags) - 1] = np.nan
        ax.plot(predicted, linewidth=1, label=entry(f"{subject.label}, one step ahead"))
    elif (means := subject.means(subject.rows.x)) is not None:
        means = np.broadcast_to(means[0], subject.rows.y.shape).reshape(subject.y.shape)[:, place]
        kind = "one step ahead" if subject.model.unrounded.loops_over_rows else "mean"
        ax.plot(means, label=entry(f"{subject.label}, {kind}"))
        title += _gaps_in(means)
    else:
        title += " The model gives no mean to draw."
    canvas.whole_ticks(ax.xaxis)
    return finish(ax, title, "position in the series", subject.name)
