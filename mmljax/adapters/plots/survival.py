"""Survival curves: the share of values above each point, by the data and by the fit, in groups of rows."""

import jax
import numpy as np
from scipy import special

from mmljax.adapters.plots import canvas
from mmljax.adapters.plots.canvas import DATA, MAX_POINTS, entry, finish, short, thinned
from mmljax.adapters.plots.marks import censoring_marks
from mmljax.adapters.plots.predictors import MAX_CURVES, Covariate, Predictors
from mmljax.adapters.plots.subjects import CURVE, PlotSubject, weighted_quantiles
from mmljax.core.dataset import map_in_order
from mmljax.core.errors import ModelError
from mmljax.host.checks.rows import as_table
from mmljax.host.predictive.residuals import cells_given, conditions_of
from mmljax.host.presentation import Axes
from mmljax.host.results import Fit

# EM stops when no share moves by this much, which is far below a pixel, or else after so many steps.
TOLERANCE = 1e-7
MAX_STEPS = 5000
# A group's curve is the mean of those of at most so many rows, each at so many times.
AVERAGED = 256
TIMES = 48
# More marks of censoring than this would hide the curve that they are on.
MAX_MARKS = 300


def turnbull(low: np.ndarray, high: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ends in order, and the estimated share of values above each. It assumes no family.

    This is the estimate of Turnbull (1976), "The empirical distribution function with arbitrarily grouped,
    censored and truncated data". For right-censored rows it is that of Kaplan and Meier, which needs no EM.
    """
    ends = np.unique([low, high])
    if np.all((low == high) | (high == np.inf)):
        places = np.searchsorted(ends, low)
        at_risk = np.bincount(places, weights, len(ends))[::-1].cumsum()[::-1]
        events = np.bincount(places, weights * (low == high), len(ends))
        return ends, np.cumprod(1 - events / np.where(at_risk > 0, at_risk, 1))
    # An interval holds its high end, and its low one only if they are equal.
    first = np.searchsorted(ends, low) + (low < high)
    stop = np.searchsorted(ends, high) + 1
    masses = np.isin(np.arange(len(ends)), stop - 1) / len(np.unique(stop))
    for _ in range(MAX_STEPS):
        below = np.append(0, masses.cumsum())
        shares = weights / weights.sum() / (below[stop] - below[first])
        changes = np.bincount(first, shares, len(below)) - np.bincount(stop, shares, len(below))
        last = masses
        masses = masses * changes.cumsum()[:-1]
        if np.abs(masses - last).max() < TOLERANCE:
            break
    return ends, 1 - masses.cumsum()


def is_right_censored(subject: PlotSubject) -> bool:
    """Whether some rows are censored, and none on the left, as with times to an event."""
    return subject.ends is not None and bool(np.isfinite(subject.ends[:, 0]).all())


def _with_ends(subject: PlotSubject) -> PlotSubject:
    if subject.ends is not None:
        return subject
    y = subject.y[:, 0]
    ends = np.column_stack([y, y])
    if subject.support.censored:
        at = subject.support.at_censoring_point(subject.rows.y[None], subject.rows.x, True)[0].ravel()
        space = subject.support.fixed
        is_low = at & (y == (y.min() if space is None else getattr(space, "low", np.nan)))
        is_low &= space is not None
        ends[is_low, 0] = -np.inf
        ends[at & ~is_low, 1] = np.inf
    return subject._replace(ends=ends)


def _factor(predictors: Predictors, by: object) -> Covariate | None:
    """The column that the user names, in thirds if it has many values; or else the model's first factor."""
    if by is None:
        terms = sorted(predictors.terms, key=lambda term: term.levels is None)
        factors = (factor for term in terms if (factor := term.as_factor()) is not None)
        return next((factor for factor in factors if len(np.unique(factor.values)) <= MAX_CURVES), None)
    column = predictors.named(by, "by")
    if (factor := column.as_factor(MAX_CURVES)) is not None:
        if len(np.unique(factor.values)) > MAX_CURVES:
            raise ValueError(f"`by` draws a curve for each level, but {by!r} has more than {MAX_CURVES}.")
        return factor
    cuts = np.unique(weighted_quantiles(column.values, predictors.subject.rows.weights, [1 / 3, 2 / 3]))
    codes = np.searchsorted(cuts, column.values)
    parts = (column.values[codes == code] for code in range(codes.max() + 1))
    return column._replace(values=codes, levels=[f"{part.min():.4g} to {part.max():.4g}" for part in parts])


def _fitted(fit: Fit, subject: PlotSubject, times: np.ndarray) -> np.ndarray:
    """The mean, over the subject's rows, of the probability of exceeding each time."""
    assert fit.sources is not None and fit.dataset is not None and subject.places is not None
    model = fit.sources.parts[0].model
    values = fit.estimates.values
    weights = subject.rows.weights
    rows = np.arange(len(weights))
    if len(rows) > MAX_POINTS:
        rows = thinned(len(rows))
    # Rows with the same covariates have the same curve.
    patterns = as_table(subject.kept(rows).rows.x, len(rows))
    _, firsts, copies = np.unique(patterns, axis=0, return_index=True, return_inverse=True)
    weights = np.bincount(copies.ravel(), weights[rows])
    if len(firsts) > AVERAGED:
        steps = (np.arange(AVERAGED) + 0.5) / AVERAGED
        firsts = firsts[np.searchsorted(weights.cumsum(), steps * weights.sum())]
        weights = np.ones(AVERAGED)
    places = subject.places[rows[firsts]].repeat(len(times))
    whole = jax.tree.map(lambda leaf: leaf[None], fit.dataset)
    conditions = map_in_order(lambda leaf: leaf[:, places], conditions_of(model, values, whole))
    y = np.tile(times, len(firsts)).reshape(1, -1, *subject.rows.y.shape[1:])
    y = y if model.uncensored is None else np.stack([y, y], -1)
    scores = cells_given(model, values, y, conditions, None).high.reshape(len(firsts), -1)
    if np.isnan(scores).all(1).any():
        raise ModelError(
            "The likelihood does not integrate to 1 over `y`, so it has no survival curve. Write the model "
            "of the uncensored value, and pass `y` as mml.between(low, high)."
        )
    above = special.ndtr(-scores)
    # The circle was cut opposite its mean, and the plot cuts it at π.
    return np.average((above - above[:, -1:]) % 1 if subject.is_angle else above, 0, weights)


def _estimated(ax: Axes, subject: PlotSubject, colour: str | None) -> np.ndarray:
    """Draw the data's own curve, in the colour of its group if it is one. Returns its finite ends."""
    assert subject.ends is not None
    low, high = subject.ends.T
    ends, above = turnbull(low, high, subject.rows.weights)
    shown = np.isfinite(ends)
    ends = ends[shown]
    above = above[shown]
    # A step of less than a pixel need not be drawn.
    some = np.unique(np.linspace(0, len(ends) - 1, min(len(ends), MAX_POINTS)).astype(int))
    steps = np.append(ends[0], ends[some]), np.append(1, above[some])
    label = None if colour else "data, by Kaplan-Meier" + " or Turnbull" * (not _is_plain(subject))
    ax.step(*steps, where="post", color=colour or DATA, linewidth=0.9, label=label)
    heights = np.interp(subject.y[:, 0], ends, above)
    if colour is None and len(heights) <= MAX_MARKS:
        censoring_marks(ax, subject, heights, across=True)
    elif 0 < (is_open := np.isinf(subject.ends[:, 1])).sum() <= MAX_MARKS:
        ax.plot(subject.y[is_open, 0], heights[is_open], "|", color=colour or DATA, markersize=6)
    return ends


def _is_plain(subject: PlotSubject) -> bool:
    """Whether every row is exact or right-censored."""
    assert subject.ends is not None
    low, high = subject.ends.T
    return bool(np.all((low == high) | (high == np.inf)))


def survival(ax: Axes, fit: Fit, subject: PlotSubject, by: object, title: str) -> Axes:
    """A histogram cannot hold censored rows, but a survival curve can."""
    subject = _with_ends(subject)
    if not len(subject.rows.y):
        return finish(ax, f"{title} No row has a finite end.")
    if not _is_plain(subject):
        subject, note = subject.sampled()
        title += note
    has_covariates = subject.rows.x is not None
    factor = _factor(Predictors.of(subject), by) if has_covariates or by is not None else None
    groups = {entry("fit, averaged over the rows" if has_covariates else subject.label): subject}
    if factor is not None and factor.levels is not None:
        codes = np.unique(factor.values).astype(int)
        labels = (entry(f"{short(factor.name)} = {short(factor.levels[code])}") for code in codes)
        groups = {
            label: subject.kept(factor.values == code) for label, code in zip(labels, codes, strict=True)
        }
    for label, group in groups.items():
        colour = canvas.next_colour(ax)
        ends = _estimated(ax, group, None if factor is None else colour)
        last = np.pi if subject.is_angle else ends[-1]
        times = np.linspace(min(ends[0], subject.y.min()), last, TIMES if has_covariates else CURVE)
        ax.plot(times, _fitted(fit, group, times), color=colour, linewidth=1.8, label=label)
    if factor is not None:
        estimate = "Kaplan-Meier" if _is_plain(subject) else "Turnbull"
        title += f" Steps are {estimate} estimates, and curves the fit's."
    ax.set_ylim(-0.03, 1.03)
    return finish(ax, title, subject.name, "survival: the share of the values above")
