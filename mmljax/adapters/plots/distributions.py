"""A fitted distribution over rows without covariates: in one column, in two, or as correlations."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import stats

from mmljax.adapters.plots import canvas
from mmljax.adapters.plots.canvas import BARS, INK, Style, angle_ticks, entry, finish, name_ticks
from mmljax.adapters.plots.marks import points
from mmljax.adapters.plots.subjects import GRID, PlotSubject, weighted_quantiles
from mmljax.core.distributions import innermost
from mmljax.core.errors import ModelError
from mmljax.core.observation import reading_of
from mmljax.core.settings import in_float64
from mmljax.core.spaces import Categories, Censored, Circle, Space, wrap
from mmljax.core.spaces.record import Labels, Record, by_column
from mmljax.core.typing import PyTree
from mmljax.host.presentation import Axes, Axis
from mmljax.host.sampling import sample

# More bars than this are too narrow to be told apart.
MAX_BARS = 80
# The share of the rows at each end that may be left off the axis, if they would squeeze the rest.
TAIL = 0.01
# They are left off if they would stretch the axis by more than this factor.
STRETCH = 4
# A density with a pole is cut off at this multiple of the tallest bar.
HEADROOM = 2
# Values lie on a grid if they are this near to it, in steps. That allows for float32.
ON_GRID = 0.01
# The probability inside an ellipse.
LEVEL = 0.95
# Enough for an ellipse to look smooth. With many more, the legend avoids them and covers the data.
CORNERS = 73
# The draws that stand in for a density that has no marginal formula: in a scatter, and in a histogram.
SCATTERED = 500
BINNED = 20_000


def _edges(y: np.ndarray, weights: np.ndarray, whole: bool, k: int) -> np.ndarray:
    """Bins by the rule of Freedman and Diaconis (1981). Rounded data get equally many steps in each."""
    low, lower, upper, high = weighted_quantiles(y, weights, [TAIL, 0.25, 0.75, 1 - TAIL])
    span = high - low
    are_tails_cut = span and np.ptp(y) > STRETCH * span
    kept = y[(y >= low - span) & (y <= high + span)] if are_tails_cut else y
    low = kept.min()
    high = kept.max()
    if low == high:
        return low + np.array([-0.5, 0.5]) * (1 if whole else abs(low) / 10 or 1)
    size = weights.sum()
    count = (high - low) / (2 * (upper - lower)) * size ** (1 / 3) if upper > lower else 0
    count = math.ceil(min(max(count, math.log2(size) + 1, min(12 * k, 2 * size**0.5), 1), MAX_BARS))
    distinct = np.unique(kept)
    step = 1.0 if whole else np.diff(distinct).min(initial=high - low)
    steps = (distinct - distinct[0]) / step
    if not whole and (len(distinct) == len(y) or np.abs(steps - steps.round()).max() > ON_GRID):
        return np.linspace(low, high, count + 1)
    width = step * max(1, round((high - low) / count / step))
    return distinct[0] - step / 2 + width * np.arange((distinct[-1] - distinct[0] + step / 2) // width + 2)


def bins(y: np.ndarray, weights: np.ndarray, angle: bool, whole: bool = False, k: int = 1) -> np.ndarray:
    """The edges of a histogram, fine enough to show `k` components."""
    edges = _edges(y, weights, whole, k)
    if not angle:
        return edges
    return np.linspace(-np.pi, np.pi, math.ceil(min(2 * np.pi / np.diff(edges)[0], MAX_BARS)) + 1)


def histogram(ax: Axes, y: np.ndarray, weights: np.ndarray, edges: np.ndarray, n: float, label: str) -> float:
    """Draw the density of `n` rows, of which these are some. Returns the tallest bar's height."""
    heights = np.histogram(y, edges, weights=weights)[0] / n / np.diff(edges)
    if beyond := weights[(y < edges[0]) | (y > edges[-1])].sum():
        label += f" ({beyond:,.10g} beyond the axis)"
    ax.stairs(heights, edges, fill=True, color=BARS, label=label)
    return heights.max()


def _curves(ax: Axes, subject: PlotSubject, at: np.ndarray, heights: np.ndarray, **style: Any) -> None:
    """A curve for each component, and their sum."""
    for curve, label in zip(heights, subject.legend(), strict=True):
        ax.plot(at, curve, label=label, **style)
    if len(heights) > 1:
        total = {"marker": "_", "markersize": 10} if "marker" in style else {"linestyle": "--"}
        ax.plot(at, heights.sum(0), color=INK, linewidth=1, label="mixture", **style | total)


def _masses(ax: Axes, subject: PlotSubject, outcomes: np.ndarray, title: str) -> Axes:
    counts = np.bincount((subject.y[:, 0] - outcomes[0]).astype(int), subject.rows.weights, len(outcomes))
    ax.bar(outcomes, counts / subject.rows.weights.sum(), color=BARS, label="data")
    size = 6 if len(outcomes) < MAX_BARS / 2 else 3
    _curves(ax, subject, outcomes, subject.densities(outcomes), marker="o", markersize=size, linestyle="")
    if subject.labels is not None and len(outcomes) <= MAX_BARS / 2:
        name_ticks(ax.xaxis, subject.labels)
    else:
        canvas.whole_ticks(ax.xaxis)
    return finish(ax, title, subject.name, "probability")


def distribution(ax: Axes, subject: PlotSubject, title: str) -> Axes:
    """Scalar observations without covariates."""
    y = subject.y[:, 0]
    weights = subject.rows.weights
    support = subject.support
    with in_float64():
        space = subject.model.unrounded.support_at(None)
    whole = support.discrete and bool(np.all(y == np.floor(y)))
    if isinstance(space, Categories):
        return _masses(ax, subject, np.arange(int(space.upper) + 1.0), title)
    if whole and np.ptp(y) < MAX_BARS:
        near = np.arange(y.min() - 2, y.max() + 3)
        return _masses(ax, subject, near[support.contains(near[None], None, True)[0]], title)
    censored = space if isinstance(space, Censored) else None
    seen = ~censored.at_censoring_point(y) if censored else np.ones(len(y), bool)
    if seen.any():
        edges = bins(y[seen], weights[seen], subject.is_angle, whole, len(subject.proportions))
        ceiling = HEADROOM * histogram(ax, y[seen], weights[seen], edges, weights.sum(), "data")
        margin = np.ptp(edges) / 20 * (not subject.is_angle)
        grid = np.linspace(edges[0] - margin, edges[-1] + margin, GRID)
        grid = np.unique(grid.round()) if whole else grid
        grid = grid[support.contains(grid[None], None, True)[0]]
        grid = grid[~censored.at_censoring_point(grid)] if censored else grid
        heights = subject.densities(grid)
        _curves(ax, subject, grid, heights)
        if np.nanmax(heights) > ceiling:
            ax.set_ylim(0, ceiling)
    # A mass has no height on a scale of density, so the legend gives it.
    for end in [float(getattr(censored, name)) for name in censored.ends] if censored else []:
        share = weights[y == end].sum() / weights.sum()
        fitted = subject.densities(np.array([end])).sum()
        label = f"censored at {end:.4g}: {share:.1%} of the data, {fitted:.1%} fitted"
        ax.axvline(end, color=canvas.next_colour(ax), linestyle=":", label=entry(label))
    if subject.is_angle:
        angle_ticks(ax.xaxis)
    name = subject.name + " (radians)" * subject.is_angle
    return finish(ax, title, name, "probability" if whole else "density")


def _normal_moments(subject: PlotSubject) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each component's mean and covariance. There are none unless the rows are normal."""
    d = subject.y.shape[1]

    def read(distribution: dist.Distribution) -> PyTree:
        inner = innermost(distribution)
        if isinstance(inner, dist.MultivariateNormal) and inner.shape() == (d,):
            return jnp.broadcast_to(inner.loc, d), inner.scale_tril @ inner.scale_tril.T
        if isinstance(inner, dist.Normal) and subject.rows.y.ndim == 2:
            return jnp.broadcast_to(inner.loc, d), jnp.diag(jnp.broadcast_to(inner.scale**2, d))
        return None

    return list(zip(*subject.of_distribution(read) or (), strict=True))


def _draws(subject: PlotSubject, count: int) -> np.ndarray | None:
    """With the axes (components, draws, columns), or None if the model cannot draw rows of numbers."""
    model = subject.model
    if subject.rows.x is not None or subject.columns:
        return None
    try:
        drawn = [sample(model, model.layout.unflatten(values), n=count) for values in subject.values]
    except ModelError:
        return None
    return np.reshape(drawn, (len(drawn), count, -1))


def _centres(subject: PlotSubject, places: list[int]) -> np.ndarray | None:
    """Each component's means of these columns, if it has them all. Labels have none."""
    if subject.rows.x is not None or (means := subject.means(None)) is None:
        return None
    means = means.reshape(len(means), -1)[:, places]
    return means if np.isfinite(means).all() else None


def _spaces(subject: PlotSubject) -> list[Space | None]:
    """The space of each column of a table. Other columns have None."""
    record = reading_of(subject.model, subject.rows.x)
    return by_column(record) if isinstance(record, Record) else [None] * subject.y.shape[1]


def default_places(subject: PlotSubject) -> list[int]:
    """The two columns with the largest share of their variance between the components; else the first."""
    if subject.assignments is None or len(subject.proportions) == 1:
        return [0] if subject.columns or subject.y.shape[1] == 1 else [0, 1]
    spaces = _spaces(subject)
    shares = []
    for y, space in zip(subject.y.T, spaces, strict=True):
        weights = np.where(np.isnan(y), 0, subject.rows.weights)
        values = np.exp(1j * np.nan_to_num(y)) if isinstance(space, Circle) else np.nan_to_num(y)
        values = values - np.average(values, weights=weights)
        member = (subject.assignments == np.unique(subject.assignments[weights > 0])[:, None]) * weights
        between = (abs(member @ values) ** 2 / member.sum(1)).sum()
        total = weights @ abs(values) ** 2
        shares.append(between / total if total else 0)
    order = np.argsort(-np.array(shares), stable=True).tolist()
    return sorted(sorted(order, key=lambda at: isinstance(spaces[at], Labels))[:2])


def _coordinate(axis: Axis, subject: PlotSubject, place: int) -> np.ndarray:
    y = subject.y[:, place]
    space = _spaces(subject)[place]
    if isinstance(space, Labels):
        name_ticks(axis, space.labels)
        return y + np.random.default_rng(place).uniform(-0.25, 0.25, len(y))
    if isinstance(space, Circle):
        angle_ticks(axis)
        return wrap(y)
    return y


def pair(ax: Axes, subject: PlotSubject, at: list[int], names: Sequence[Hashable], title: str) -> Axes:
    """Two columns, with an ellipse for each normal component, and else draws from the fit or its means."""
    missing = np.isnan(subject.y[:, at]).any(1)
    if missing.all():
        raise ValueError(f"No row has both {names[at[0]]!r} and {names[at[1]]!r}. Choose another `column`.")
    title += subject.missing_note(at)
    shown = subject.kept(~missing)
    x = _coordinate(ax.xaxis, shown, at[0])
    y = _coordinate(ax.yaxis, shown, at[1])
    components = zip(points(ax, shown, x, y), subject.legend(), strict=True)
    styles: list[Style] = [{"color": colour, "label": label} for colour, label in components]
    if moments := _normal_moments(subject):
        turn = np.linspace(0, 2 * np.pi, CORNERS)
        circle = np.sqrt(stats.chi2.ppf(LEVEL, 2)) * np.array([np.cos(turn), np.sin(turn)])
        for (mean, covariance), style in zip(moments, styles, strict=True):
            ax.plot(*(mean[at, None] + np.linalg.cholesky(covariance[np.ix_(at, at)]) @ circle), **style)
        title += f" Ellipses hold {LEVEL:.0%}." if len(moments) > 1 else f" The ellipse holds {LEVEL:.0%}."
    elif subject.assignments is None and (draws := _draws(subject, SCATTERED)) is not None:
        for drawn, share, style in zip(draws, subject.proportions, styles, strict=True):
            some = drawn[: int(np.ceil(share * np.clip(len(x), SCATTERED / 5, SCATTERED))), at]
            ax.plot(*some.T, "+", markersize=4, alpha=0.5, **style)
        title += " Crosses are draws from the fit."
    elif (centres := _centres(subject, at)) is not None:
        for centre, style in zip(centres, styles, strict=True):
            ax.plot(*centre[:, None], "X", markersize=10, markeredgecolor=INK, **style)
        title += " Crosses are fitted means."
    elif subject.assignments is not None:
        for style in styles:
            ax.plot([], [], "o", **style)
    else:
        title += " Only the data are drawn."
    ax.margins(y=0.15)
    return finish(ax, title, *(str(names[i]) for i in at))


def marginal(ax: Axes, subject: PlotSubject, place: int, name: Hashable, title: str) -> Axes:
    """One element of vector observations."""
    weights = subject.rows.weights
    edges = _edges(subject.y[:, place], weights, whole=False, k=len(subject.proportions))
    histogram(ax, subject.y[:, place], weights, edges, weights.sum(), "data")
    if moments := _normal_moments(subject):
        grid = np.linspace(edges[0], edges[-1], GRID)
        heights = [stats.norm.pdf(grid, mean[place], cov[place, place] ** 0.5) for mean, cov in moments]
        _curves(ax, subject, grid, subject.proportions[:, None] * heights)
    elif (draws := _draws(subject, BINNED)) is not None:
        heights = [np.histogram(drawn[:, place], edges)[0] / BINNED / np.diff(edges) for drawn in draws]
        _curves(ax, subject, (edges[1:] + edges[:-1]) / 2, subject.proportions[:, None] * heights)
        title += " The curve is from draws."
    else:
        title += " The model gives nothing to draw over the data."
    return finish(ax, title, str(name), "density")


def correlations(ax: Axes, subject: PlotSubject, title: str) -> Axes:
    """What a factor model is to explain: the correlation of each pair of columns."""

    def above_diagonal(matrix: np.ndarray) -> np.ndarray:
        scale = np.sqrt(np.diag(matrix))
        return (matrix / scale / scale[:, None])[np.triu_indices(len(matrix), 1)]

    ((_, covariance),) = _normal_moments(subject)
    fitted = above_diagonal(covariance)
    seen = above_diagonal(np.cov(subject.y.T, aweights=subject.rows.weights, bias=True))
    shown = canvas.thinned(len(seen))
    label = entry(f"{subject.label}: pairs of columns{canvas.sample_note(len(seen))}")
    ax.plot(fitted[shown], seen[shown], "o", markersize=4, label=label)
    canvas.diagonal(ax, [seen, fitted])
    return finish(ax, title, "fitted correlation", "observed correlation")
