"""The rows of a fit against their fitted means, or in their order."""

import numpy as np
from scipy import special

from mmljax.adapters.plots import bands, canvas
from mmljax.adapters.plots.canvas import DATA, INK, entry, finish, sample_note, thinned
from mmljax.adapters.plots.curves import gaps_in
from mmljax.adapters.plots.marks import points, special_marks
from mmljax.adapters.plots.predictors import Covariate
from mmljax.adapters.plots.subjects import PlotSubject
from mmljax.adapters.reports.page import counted
from mmljax.core.series.autoregression import Autoregression
from mmljax.host.presentation import Axes

# In a longer series, several values share a pixel, and a band shows nothing.
MAX_BANDED = 5000


def against_fitted(ax: Axes, subject: PlotSubject, trials: Covariate | None, title: str) -> Axes | None:
    """None if the model gives no means. Successes in `trials` are drawn as proportions."""
    rows = thinned(len(subject.y))
    if subject.model.independent or subject.model.groupings:
        subject, note = subject.sampled()
        title += note
    means = subject.means(subject.rows.x)
    if means is None:
        return None
    if trials is not None:
        totals = np.where(trials.values > 0, trials.values, np.nan)[rows]
        means = means / totals
        shares = subject.rows._replace(
            y=subject.rows.y / totals, weights=subject.rows.weights * trials.values[rows]
        )
        subject = subject._replace(rows=shares, name=f"{subject.name} / {trials.name}")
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
    special_marks(ax, cells, fitted[known], y[known])
    canvas.diagonal(ax, fitted[known], INK if by_component else colours[0])
    return finish(
        ax, title, "fitted mean" + " in the row's class" * by_component, f"observed {subject.quantity}"
    )


def _autoregression(subject: PlotSubject, level: float | None) -> tuple[np.ndarray, np.ndarray | None] | None:
    """If the series is one: each value's prediction from its past, and its interval at the estimate."""
    parameters = subject.of_distribution(
        lambda one: (one.loc, one.coefficients, one.sd) if isinstance(one, Autoregression) else None
    )
    if parameters is None:
        return None
    (mean,), (coefficients,), (sd,) = parameters
    lags = np.append(0, coefficients)
    predicted = mean + np.convolve(subject.y[:, 0] - mean, lags)[: len(subject.y)]
    predicted[: len(lags) - 1] = np.nan
    if level is None:
        return predicted, None
    return predicted, predicted + sd * special.ndtri([[(1 - level) / 2], [(1 + level) / 2]])


def series(ax: Axes, subject: PlotSubject, place: int, level: float | None, title: str) -> Axes:
    """One column of dependent rows, in their order."""
    ax.plot(subject.y[:, place], color=DATA, linewidth=0.8, label="data")
    level = level if len(subject.y) <= MAX_BANDED else None
    ends = None
    if (ahead := _autoregression(subject, level)) is not None:
        predicted, ends = ahead
        ax.plot(predicted, linewidth=1, label=entry(f"{subject.label}, one step ahead"))
    elif (means := subject.means(subject.rows.x)) is not None:
        means = np.broadcast_to(means[0], subject.rows.y.shape).reshape(subject.y.shape)[:, place]
        kind = "one step ahead" if subject.model.unrounded.loops_over_rows else "mean"
        ax.plot(means, label=entry(f"{subject.label}, {kind}"))
        title += gaps_in(means)
        if (every := bands.ends_at(subject, None, "observation", level)) is not None:
            ends = np.broadcast_to(every, (2, *subject.y.shape))[..., place]
    else:
        title += " The model gives no mean to draw."
    if ends is not None:
        label = bands.label_of("observation", level)
        bands.draw(ax, np.arange(len(subject.y)), ends, "observation", ax.lines[-1].get_color(), label)
    canvas.whole_ticks(ax.xaxis)
    canvas.leave_room_for_legend(ax)
    return finish(ax, title, "position in the series", subject.name)
