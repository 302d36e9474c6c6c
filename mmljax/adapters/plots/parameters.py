"""The message length along one parameter."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.adapters.plots import canvas
from mmljax.adapters.plots.canvas import INK, finish
from mmljax.adapters.reports.page import number
from mmljax.core.dataset import Data
from mmljax.core.formula import weighted_length
from mmljax.core.model import Model
from mmljax.core.programs import compiled
from mmljax.core.settings import in_float64
from mmljax.core.spaces import Correlation, Covariance, Simplex, Sphere
from mmljax.core.spaces.layout import Layout, Theta, unit_of
from mmljax.host.presentation import Axes
from mmljax.host.results import Fit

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


def along_parameter(ax: Axes, fit: Fit, index: int, title: str) -> Axes:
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
