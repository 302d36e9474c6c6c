"""Which plot a fit, a batch of fits or a clustering gets, and the message length along one parameter."""

from collections.abc import Callable, Hashable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.adapters.plots import canvas, distributions
from mmljax.adapters.plots.canvas import INK, axes, finish, forest, nothing, place_of, short
from mmljax.adapters.plots.intervals import survival
from mmljax.adapters.plots.observations import PlotSubject, response, series, subject_of
from mmljax.adapters.reports.fits import METHODS
from mmljax.adapters.reports.page import counted, number
from mmljax.core.dataset import Data
from mmljax.core.formula import weighted_length
from mmljax.core.model import Model
from mmljax.core.observation import reading_of
from mmljax.core.programs import compiled
from mmljax.core.settings import in_float64
from mmljax.core.spaces import Correlation, Covariance, Simplex, Sphere
from mmljax.core.spaces.layout import Layout, Theta, element_names, unit_of
from mmljax.core.spaces.record import Record
from mmljax.host.presentation import Axes, plot_of
from mmljax.host.results import Fit, Fits
from mmljax.models.factors import FactorModel
from mmljax.searches.clusters.clustering import Clustering

# The points on each side of the estimate, and how many standard errors they reach.
SIDE = 40
REACH = 3.5
# The curve is cut off this many nits above the estimate. A parabola reaches 6 at `REACH`.
RISE = 12.0
# The second curve is drawn if it is shorter than the first by this many nits somewhere.
APART = 0.5
# The formula forms the whole Fisher matrix at each point, which for a model of many rows takes too long.
DENSE = 200

Objective = Callable[[Model, Theta, Data], Array]
Names = Sequence[Hashable]


def _formula(model: Model, theta: Theta, data: Data) -> Array:
    return weighted_length(model, theta, data, jnp.asarray(0))[0]


def _likelihood(model: Model, theta: Theta, data: Data) -> Array:
    return -model.likelihood.total(theta, data)


def _posterior(model: Model, theta: Theta, data: Data) -> Array:
    return _likelihood(model, theta, data) - model.log_prior_at(theta, model.scales_of(data))


def _objective(fit: Fit) -> tuple[Objective, str, str]:
    """The function to draw, its name, and why it is not the length if it is not."""
    model = fit.bound
    posterior = "−log prior − log-likelihood (nits)"
    if fit.method == "ml":
        return _likelihood, "−log-likelihood (nits)", "This method has no message length."
    if fit.method not in {"mml", "mml87"}:
        return _posterior, posterior, "This method has no message length."
    if model.code is not None and not (model.code.minimises_formula and model.layout.size <= DENSE):
        caveat = "This is not the length, which the model's code gives only at the estimate."
        return _posterior, posterior, caveat
    if fit.code == "region" and fit.estimates.sampled is not None and fit.estimates.sampled[0]:
        return _posterior, posterior, "The support moves, so the formula does not hold for this fit."
    if fit.code == "region":
        return _formula, "MML87 formula (nits)", "The formula does not hold for this fit."
    return _formula, "message length (nits)", ""


def _set(model: Model, values: np.ndarray, index: int, value: float) -> np.ndarray:
    """The flattened values with one changed, and the rest of a simplex, sphere or covariance adjusted."""
    values = values.copy()
    parameters = zip(model.layout.spaces.values(), model.layout.elements, strict=True)
    space, at = next((space, at) for space, at in parameters if index < at.stop)
    unit = unit_of(space)
    which, place = divmod(index - at.start, int(np.prod(unit.shape)))
    elements = values[at].reshape(-1, int(np.prod(unit.shape)))[which]
    if isinstance(unit, Simplex | Sphere):
        power = 1 if isinstance(unit, Simplex) else 2
        elements[place] = 0
        with np.errstate(all="ignore"):
            elements *= ((1 - np.float64(value) ** power) / (elements**power).sum()) ** (1 / power)
    if isinstance(unit, Covariance | Correlation):
        elements.reshape(unit.shape).T.flat[place] = value
    elements[place] = value
    return values


def _grid(layout: Layout, index: int, value: float, error: float) -> np.ndarray:
    """Values on both sides of the estimate, short of the edges of its space."""
    reach = REACH * error if 0 < error < np.inf else abs(value) / 2 or 1.0
    if layout.angles()[index]:
        return value + min(reach, np.pi) * np.linspace(-1, 1, 2 * SIDE + 1)
    box = layout.envelope()
    low = max(value - reach, box.low[index])
    high = min(value + reach, box.high[index])
    return np.concatenate([np.linspace(low, value, SIDE + 2)[1:-1], np.linspace(value, high, SIDE + 2)[:-1]])


def _objective_at(model: Model, objective: Objective, values: Array, data: Data) -> Array:
    """The objective at some flattened values, or NaN if they are outside their spaces."""
    theta = model.layout.unflatten(values)
    value = objective(model, theta, data)
    is_inside = jnp.array([space.contains(theta[name]) for name, space in model.params.items()]).all()
    return jnp.where(is_inside & jnp.isfinite(value), value, jnp.nan)


def _embedding(layout: Layout, values: Array) -> Array:
    return layout.embedding(layout.unflatten(values))


def _curves(fit: Fit, index: int, grid: np.ndarray, objective: Objective) -> Iterator[np.ndarray]:
    """The objective with the other parameters held, and then with them following, if they can."""
    model = fit.bound
    estimate = fit.estimates.values[0]
    slopes = [np.zeros(())]
    if model.code is None and model.layout.size > 1:
        # They follow along the valley of the normal approximation.
        embedding = np.asarray(compiled(_embedding, model.layout)(estimate))
        column = embedding @ fit.covariance @ embedding[index]
        slopes += [column / column[index]] if column[index] > 0 else []
    assert fit.sources is not None
    fitted = fit.sources.parts[0].model
    program = compiled(_objective_at, model if fitted.uncensored is None else fitted, objective)
    data = jax.device_put(fit.dataset)
    for slope in slopes:
        points = (_set(model, estimate + slope * (value - estimate[index]), index, value) for value in grid)
        curve = np.array([program(values, data) for values in points])
        yield curve + fit.accuracy_cost * (objective is _formula)


def _along_parameter(ax: Axes, fit: Fit, index: int, title: str) -> Axes:
    """`index` is that of one of the flattened values."""
    objective, quantity, caveat = _objective(fit)
    value = fit.estimates.values[0, index]
    error = fit.estimates.stderr[0, index]
    grid = _grid(fit.bound.layout, index, value, error)
    colour = canvas.next_colour(ax)
    with in_float64():
        held, *others = _curves(fit, index, grid, objective)
    alone = fit.bound.layout.size == 1
    ax.plot(grid, held, color=colour, label=None if alone else "the others held at their estimates")
    others = [curve for curve in others if np.any(np.where(np.isnan(held), np.inf, held) - curve > APART)]
    for curve in others:
        ax.plot(grid, curve, color=colour, linestyle="--", label="the others following it")
    ax.axvline(value, color=INK, linewidth=1, label=f"estimate, {number(value, error)}")
    width = fit.widths[0, index]
    half, label = (width / 2, f"precision, {width:.3g}") if np.isfinite(width) else (error, "± stderr")
    if np.isfinite(width) or error > 0:
        ends = np.clip([value - half, value + half], grid[0], grid[-1])
        ax.axvspan(*ends, label=label, color=colour, alpha=0.15, linewidth=0)
    marks = [held[SIDE]]
    if fit.code == "region" and objective is _formula:
        ax.axhline(fit.length, color=INK, linestyle=":", label="length of the region code")
        marks.append(fit.length)
    ax.set_xlim(grid[0], grid[-1])
    drawn = np.concatenate([held, *others, marks])
    if np.isfinite(held[SIDE]) and np.nanmax(drawn) > max(marks) + RISE:
        ax.set_ylim(np.nanmin(drawn) - RISE / 20, max(marks) + RISE)
    ax.ticklabel_format(axis="y", useOffset=False)
    return finish(ax, f"{title} {caveat}".strip(), fit.names[index], quantity)


def _title(result: Fit | Fits) -> str:
    return f"{short(result.bound.name or 'Model')}, by {METHODS.get(result.method, result.method)}."


def _element(result: Fit | Fits, parameter: str) -> int:
    """The place among the flattened values of the one that a user names, as reports do or by position."""
    names = result.names
    plain = result.bound.layout.element_names()
    if isinstance(parameter, str) and parameter not in names:
        space = result.bound.params.get(parameter)
        elements = [parameter.replace(", ", ",")] if space is None else element_names(parameter, space.shape)
        if len(elements) > 1:
            example = names[plain.index(elements[0])]
            raise ValueError(f"{parameter!r} is an array. Name one element, such as {example!r}.")
        if elements and elements[0] in plain:
            return plain.index(elements[0])
    return place_of(parameter, names, "parameter")


def _places(column: object, names: Names) -> list[int]:
    """The one or two columns that a user names, or gives the positions of."""
    chosen = list(column) if isinstance(column, list | tuple) else [column]
    places = []
    for one in chosen:
        is_position = isinstance(one, int | np.integer) and one not in names and 0 <= one < len(names)
        places.append(place_of(one, range(len(names)) if is_position else names, "column"))
    if len(places) not in {1, 2} or len(set(places)) < len(places):
        raise ValueError(f"`column` must be one column, or two different ones, not {column!r}.")
    return places


def _over_data(ax: Axes, subject: PlotSubject, column: object, names: Names, title: str) -> Axes | None:
    """Draw the fit over its data. Returns None if the model gives nothing to draw."""
    model = subject.model
    x = subject.rows.x
    width = subject.y.shape[1]
    record = reading_of(model, x)
    if isinstance(record, Record):
        names = record.columns
    names = names or element_names(subject.name, subject.rows.y.shape[1:])
    places = None if column is None else _places(column, names)
    if not model.unrounded.is_pointwise and x is None:
        (place, *more) = places or [0]
        if more:
            raise ValueError("A series is drawn one `column` at a time.")
        title += f" 1 of {width} columns." * (places is None and width > 1)
        return series(ax, subject._replace(name=str(names[place])), place, title)
    if subject.ends is not None and x is None:
        return survival(ax, subject, title)
    if width == 1 and not subject.columns:
        draw = distributions.distribution if model.independent and x is None else response
        return draw(ax, subject._replace(name=str(names[0])), title)
    if not subject.columns and (x is not None or not model.independent):
        if places is not None:
            raise ValueError("This plot shows every column against its fitted mean. Leave `column` out.")
        return response(ax, subject, title)
    if places is None and isinstance(model, FactorModel) and len(subject.proportions) == 1 and width > 2:
        return distributions.correlations(ax, subject, title)
    if places is None:
        places = distributions.default_places(subject)
        title += f" {len(places)} of {width} columns." * (len(places) < width)
    for at, part in enumerate(subject.columns):
        if all(part.at.start <= place < part.at.stop for place in places):
            chosen = None if part.x(x) is not None else [names[place] for place in places]
            title += subject.missing_note(places)
            return _over_data(ax, subject.column(at), chosen, names[part.at], title)
    if len(places) == 2:
        return distributions.pair(ax, subject, places, names, title)
    return distributions.marginal(ax, subject, places[0], names[places[0]], title)


def _estimates(ax: Axes, fit: Fit, title: str) -> Axes:
    frame = fit.to_frame()
    if frame.empty:
        return nothing(ax, title, "No parameters, and no data to draw.")
    title += forest(ax, list(frame["parameter"]), frame["estimate"], frame["low"], frame["high"])
    return finish(ax, title, "estimate, with its 95% interval")


def _with_data(ax: Axes, fit: Fit, subject: PlotSubject, column: object, title: str, weightless: int) -> Axes:
    """The fit over its data, or else its estimates. `weightless` counts the rows of weight zero."""
    note = f" Left out: {counted(weightless, 'row')} of weight 0." * bool(weightless)
    drawn = _over_data(ax, subject, column, fit.schema.columns or (), title + note)
    return drawn or _estimates(ax, fit, f"{title} The model gives no means, so no data are drawn.")


@plot_of.register
def of_fit(fit: Fit, ax: Axes | None, *, parameter: str | None = None, column: object = None) -> Axes:
    if parameter is not None and column is not None:
        raise ValueError("Pass `parameter` or `column`, not both.")
    if fit.dataset is None and not (parameter is None and column is None):
        raise ValueError(
            "A fit from a batch does not keep its data. Call `fit` on that dataset, and plot that."
        )
    element = None if parameter is None else _element(fit, parameter)
    title = _title(fit)
    ax = axes(ax)
    if not fit.ok:
        if not fit.is_partial or np.isnan(fit.estimates.values).any() or fit.dataset is None:
            return nothing(ax, title, f"FAILED ({fit.status})")
        title = f"FAILED ({fit.status}): the last point reached, which is not an estimate."
    if element is not None:
        return _along_parameter(ax, fit, element, title)
    if fit.dataset is None:
        return _estimates(ax, fit, title)
    assert fit.sources is not None
    return _with_data(ax, fit, subject_of(fit), column, title, fit.sources.weightless(0))


@plot_of.register
def of_clustering(clustering: Clustering, ax: Axes | None, *, column: object = None) -> Axes:
    fit = clustering.fit
    assert fit.dataset is not None
    subject = subject_of(fit)._replace(assignments=clustering.distinct_labels[fit.dataset.weights > 0])
    title = f"{clustering.k} class{'es' * (clustering.k > 1)} of {short(subject.model.name or 'the model')}."
    weightless = int(np.isnan(clustering.responsibilities[:, 0]).sum())
    return _with_data(axes(ax), fit, subject, column, title, weightless)


@plot_of.register
def of_fits(fits: Fits, ax: Axes | None, *, parameter: str | None = None) -> Axes:
    names = fits.names
    ok = fits.ok
    index = 0 if parameter is None else _element(fits, parameter)
    ax = axes(ax)
    title = f"{_title(fits)} {counted(len(fits), 'dataset')}"
    title += "." if ok.all() else f", of which {(~ok).sum():,} FAILED."
    if not ok.any():
        return nothing(ax, title, "No fit succeeded.")
    angle = bool(names) and fits.bound.layout.angles()[index]
    if angle:
        canvas.angle_ticks(ax.xaxis)
    if names and len(fits) <= canvas.MAX_ROWS:
        pairs = zip(range(len(fits)) if fits.keys is None else fits.keys, ok, strict=True)
        keys = [f"{key}{' (FAILED)' * (not good)}" for key, good in pairs]
        parts = fits.estimates.values, *fits.uncertainty.ends(0.95)
        title += forest(ax, keys, *(np.where(ok, part[:, index], np.nan) for part in parts))
        return finish(ax, title, f"{names[index]}, with its 95% interval", "dataset")
    values = (fits.estimates.values[:, index] if names else -fits.log_likelihood)[ok]
    ones = np.ones(len(values))
    distributions.histogram(ax, values, ones, distributions.bins(values, ones, angle), len(ones), "datasets")
    if not angle:
        ax.axvline(np.median(values), color=INK, linewidth=1, label=f"median, {np.median(values):.4g}")
    return finish(ax, title, f"estimate of {names[index]}" if names else "−log-likelihood (nits)", "density")
