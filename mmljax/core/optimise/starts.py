"""Starting values, found from the scale of the data so that they do not depend on its units."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mmljax.core.dataset import Data
from mmljax.core.jaxpr.graph import hoisted
from mmljax.core.linalg import select
from mmljax.core.optimise.objective import Problem
from mmljax.core.quadrature.integrand import is_summed_whole
from mmljax.core.spaces import Box, Circle, Covariance, Ordered, Space, Sphere
from mmljax.core.spaces.layout import Layout, Theta

# What a search for a start minimises over a layout's points. It is infinite at a point that will not do.
Merit: TypeAlias = Callable[[Array], Array]

# A log-probability above this is rounding error at an absurd point.
ABOVE_CERTAIN = 1e-6


class Moments(NamedTuple):
    """The mean and standard deviation of `y`, by column; and those of the most variable covariate."""

    mean: Array
    sd: Array
    x_mean: Array | None = None
    x_sd: Array | None = None


def _mean_and_sd(values: Array, weights: Array) -> tuple[Array, Array]:
    share = (weights / weights.sum()).reshape(-1, *[1] * (values.ndim - 1))
    mean = (share * values).sum(0)
    return mean, jnp.sqrt((share * (values - mean) ** 2).sum(0))


def covariate_table(data: Data) -> Array | None:
    """The covariates that have a value for each row, as one table."""
    n = len(data.weights)
    columns = [jnp.reshape(leaf, (n, -1)) for leaf in jax.tree.leaves(data.x) if jnp.shape(leaf)[:1] == (n,)]
    return jnp.hstack(columns).astype(float) if columns else None


def moments_of(data: Data) -> Moments:
    x = covariate_table(data)
    if x is None:
        return Moments(*_mean_and_sd(data.y, data.weights))
    mean, sd = _mean_and_sd(x, data.weights)
    return Moments(*_mean_and_sd(data.y, data.weights), mean[jnp.argmax(sd)], sd.max())


def _guesses(space: Space, moments: Moments) -> list[ArrayLike]:
    """Values that a parameter might plausibly be near. Those outside its space are passed over."""
    mean, sd = (part if part.shape == space.shape else part.mean() for part in (moments.mean, moments.sd))
    if isinstance(space, Circle):
        return list(np.arange(1, 6) * np.pi / 3)
    if isinstance(space, Sphere):
        return [moments.mean] if moments.mean.shape == space.shape else []
    if isinstance(space, Covariance):
        variance = (moments.sd if moments.sd.shape == space.shape[:1] else sd) ** 2
        return [jnp.eye(space.shape[0]) * variance, jnp.eye(space.shape[0]) / variance]
    if isinstance(space, Ordered):
        offsets = np.linspace(-1, 1, space.size)
        about_y = moments.mean.mean() + moments.sd.mean() * offsets
        if moments.x_mean is None or moments.x_sd is None:
            return [about_y]
        return [about_y, moments.x_mean + moments.x_sd * offsets]
    if not isinstance(space, Box):
        return []
    size = jnp.abs(mean)
    locations = [mean] if moments.x_mean is None else [mean, moments.x_mean]
    x_widths = [] if moments.x_sd is None else [moments.x_sd]
    rates = [1 / width for width in x_widths]
    slopes = [sd / width for width in x_widths]
    if not (space.has_low.any() or space.has_high.any()):
        signed = [signed for rate in rates for signed in (rate, -rate)]
        return [*locations, sd, jnp.log(size), jnp.log(sd), *slopes, 1.0, -1.0, *signed]
    widths = [sd, size, *x_widths, *rates, *slopes, sd**2, 1 / sd, 1 / sd**2, 1 / size]
    end = jnp.where(space.has_low, space.low, space.high)
    inwards = np.where(space.has_low, 1.0, -1.0)
    return [*locations, *(end + inwards * width for width in widths), end + inwards]


def guessed_points(space: Space, moments: Moments) -> Array:
    """The points of a parameter's guesses, one to a row."""
    guesses = [jnp.broadcast_to(guess, space.shape) for guess in _guesses(space, moments)]
    return jax.vmap(space.point)(jnp.stack(guesses).astype(float)) if guesses else jnp.zeros((0, space.width))


def descend_greedily(merit: Merit, propose: Callable[..., Array], start: Array, trials: int) -> Array:
    """The best of some trials, each made by `propose(number, best point, its merit)`."""
    merit = hoisted(merit, start)

    def attempt(number: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        trial = propose(number, *best)
        value = merit(trial)
        return select(jnp.isfinite(trial).all() & (value < best[1]), (trial, value), best)

    return jax.lax.fori_loop(0, trials, attempt, (start, jnp.asarray(jnp.inf, start.dtype)))[0]


def best_guesses(layout: Layout, merit: Merit, data: Data, start: Array, given: Theta) -> Array:
    """`start`, with the best guess for each parameter that is not `given`. They are tried one at a time."""
    unknown = [(space, at) for name, space, at, _ in layout if name not in given]
    # Widths go first: until they are about right, they swamp any comparison of locations.
    unknown.sort(key=lambda entry: not entry[0].curved().any())
    moments = moments_of(data)
    index = np.arange(len(start))
    # The first trial changes nothing.
    points = [start[None]]
    places = [np.zeros((1, len(start)), bool)]
    for space, at in unknown:
        guessed = guessed_points(space, moments)
        if len(guessed):
            points.append(jnp.pad(guessed, [(0, 0), (at.start, len(start) - at.stop)]))
            places.append(np.tile((at.start <= index) & (index < at.stop), (len(guessed), 1)))
    if len(points) == 1:
        return start
    table = jnp.concatenate(points)
    masks = jnp.asarray(np.concatenate(places))

    def propose(number: Array, best: Array, _: Array) -> Array:
        return jnp.where(masks[number % len(table)], table[number % len(table)], best)

    # The guesses are tried twice, because the best for one parameter depends on the values of the others.
    return descend_greedily(merit, propose, start, len(table) * (2 if len(points) > 2 else 1))


def merit_at(problem: Problem, data: Data, point: Array) -> Array:
    cost, log_likelihood = problem.cost(data, point, jnp.zeros(problem.layout.size), rough=True)
    space = problem.model.likelihood.support_of_rows(data.x)
    is_discrete = space is not None and space.discrete
    return select(is_discrete and log_likelihood > ABOVE_CERTAIN, jnp.full((), jnp.inf), cost)


def first_start(problem: Problem, data: Data, key: Array, init: Theta) -> Array:
    """The user's and the model's starting values, and the best guesses for the other parameters."""
    layout = problem.layout
    given = problem.model.starting_values(data.y, data.x, problem.scales) | init
    start = jnp.asarray(problem.origin, float)
    if given.keys() >= layout.spaces.keys():
        point = layout.point(given)
        return jnp.where(jnp.isfinite(point), point, start)
    for name, space, at, _ in layout:
        if name in given:
            part = space.point(given[name])
            start = start.at[at].set(jnp.where(jnp.isfinite(part), part, start[at]))
    support = problem.model.likelihood.support_of_rows(data.x)
    if support is not None and is_summed_whole(support):  # Such data have no scale.
        return start
    values = problem.model.likelihood.as_values(data)
    return best_guesses(layout, partial(merit_at, problem, data), values, start, given)
