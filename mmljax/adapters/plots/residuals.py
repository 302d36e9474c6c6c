"""Quantile residuals: against the normal's quantiles, and against the fitted values."""

from typing import NamedTuple

import numpy as np
from scipy import special

from mmljax.adapters.plots import canvas
from mmljax.adapters.plots.canvas import DATA, INK, MAX_POINTS, finish, short
from mmljax.adapters.plots.layouts import SPREAD
from mmljax.adapters.plots.marks import GROUPS, areas_of, group_means
from mmljax.adapters.plots.predictors import Predictors
from mmljax.adapters.plots.subjects import PlotSubject
from mmljax.adapters.reports.page import counted
from mmljax.host.checks.rows import CheckedRows
from mmljax.host.predictive.residuals import Cells
from mmljax.host.presentation import Axes
from mmljax.host.results import Fit

# A mean of fewer residuals than this is too noisy to show a trend.
PER_GROUP = 8


class Shown(NamedTuple):
    """Residuals of one column, the `rows` of `checked` that they belong to, and words for the title."""

    checked: CheckedRows
    rows: np.ndarray
    values: np.ndarray
    weights: np.ndarray
    note: str


def shown_residuals(fit: Fit, column: int) -> Shown:
    """Those of `fit.residuals()`. A large dataset is sampled, and a table of frequencies is written out."""
    assert fit.sources is not None and fit.dataset is not None
    checked = CheckedRows.of(
        fit.sources.parts[0].model, fit.estimates.values[0], fit.dataset, fit.schema.accuracy, MAX_POINTS
    )
    rows = np.flatnonzero(checked.chosen.at_random)
    weights = checked.weights[rows]
    total = checked.total
    random = np.random.default_rng(0)
    if len(rows) == total and not checked.is_table:
        every = fit.residuals()
        values = every.reshape(len(every), -1)[checked.places, column]
    else:
        if checked.is_table:
            total = int(fit.observations)
            counts = weights.astype(int)
            if counts.sum() > MAX_POINTS:
                counts = random.multinomial(MAX_POINTS, weights / weights.sum())
            rows = rows.repeat(counts)
            weights = np.ones(len(rows))
        low, high = checked.cells(fit.estimates.values[0])
        values = Cells(low[rows, column], high[rows, column]).drawn(random.random(len(rows)))
    note = f" {len(rows):,} of {total:,} rows, at random." * (len(rows) < total)
    for kind, flags in {"Missing": np.isnan(values), "Infinite": np.isinf(values)}.items():
        note += f" {kind}: {counted(flags.sum(), 'residual')}." * bool(flags.any())
    drawn = np.isfinite(values)
    return Shown(checked, rows[drawn], values[drawn], weights[drawn], note)


def quantile_plot(ax: Axes, shown: Shown, name: str, level: float | None, title: str) -> Axes:
    order = np.argsort(shown.values)
    weights = shown.weights[order]
    shares = (weights.cumsum() - weights / 2) / weights.sum()
    expected = special.ndtri(shares)
    ax.scatter(expected, shown.values[order], areas_of(weights), DATA, alpha=0.7, linewidths=0)
    colour = canvas.next_colour(ax)
    ax.plot(expected[[0, -1]], expected[[0, -1]], color=colour, linewidth=1, label="if the model is right")
    if level is not None:
        # The k-th of n uniform values has a beta distribution.
        n = weights.sum() ** 2 / (weights @ weights)
        ranks = np.clip(n * shares + 0.5, 1, n)
        tail = special.betaincinv(ranks, n + 1 - ranks, [[(1 - level) / 2], [(1 + level) / 2]])
        label = f"{100 * level:.4g}% range of each point"
        ax.fill_between(
            expected, *special.ndtri(tail), color=colour, alpha=0.15, linewidth=0, label=label, zorder=0.5
        )
    return finish(ax, title + shown.note, "standard normal quantile", f"quantile residual of {short(name)}")


def _across(fit: Fit, subject: PlotSubject, shown: Shown, column: int) -> tuple[np.ndarray, str]:
    """Each row's fitted value and its name; or its position, if the fitted values are all the same."""
    checked = shown.checked
    places = checked.places[shown.rows]
    across = np.zeros(len(places))
    name = f"fitted mean of {short(subject.name)}"
    if subject.has_labels and checked.data.x is not None:
        last = int(subject.y.max())
        scores = checked.scores_at(fit.estimates.values[0], np.array([last - 1]))
        across = special.ndtr(-scores[shown.rows, column])
        name = f"fitted probability of {short(last if subject.labels is None else subject.labels[last])}"
    elif checked.data.x is not None or not subject.model.independent:
        is_by_row = subject.model.independent or bool(subject.model.groupings)
        some = subject.kept(subject.rows_at(places)) if is_by_row else subject
        if (means := some.means(some.rows.x)) is not None:
            means = np.tensordot(some.proportions, means, 1)
            means = np.broadcast_to(means, some.rows.y.shape).reshape(some.y.shape)[:, column]
            across = means if is_by_row else means[subject.rows_at(places)]
    return (across, name) if np.isfinite(across).all() and np.ptp(across) else (places, "position of the row")


def residual_plot(
    ax: Axes, fit: Fit, subject: PlotSubject, column: int, against: object, level: float | None, title: str
) -> Axes:
    shown = shown_residuals(fit, column)
    jitter = np.zeros(len(shown.values))
    levels = None
    if against is None:
        across, name = _across(fit, subject, shown, column)
    else:
        covariate = Predictors.of(subject).named(against, "against")
        across = covariate.values[subject.rows_at(shown.checked.places[shown.rows])]
        name = covariate.name
        levels = covariate.levels
    if levels is not None:
        jitter = np.random.default_rng(0).uniform(-0.3, 0.3, len(across)) * SPREAD
        if len(levels) <= canvas.MAX_ROWS:
            canvas.name_ticks(ax.xaxis, levels)
    ax.scatter(across + jitter, shown.values, areas_of(shown.weights), DATA, alpha=0.5, linewidths=0)
    colour = canvas.next_colour(ax)
    ax.axhline(0, color=INK, linewidth=0.8)
    if (groups := min(GROUPS, len(across) // PER_GROUP)) > 1:
        means = group_means(across, shown.values, shown.weights, groups, at_levels=levels is not None)
        ax.plot(
            *means, "s" if levels else "s-", color=colour, markersize=4, linewidth=1, label="means of groups"
        )
    if level is not None:
        reach = special.ndtri((1 + level) / 2)
        label = f"holds {100 * level:.4g}%, if the model is right"
        ax.axhspan(-reach, reach, color=colour, alpha=0.1, linewidth=0, label=label, zorder=0.5)
    return finish(ax, title + shown.note, name, "quantile residual")
