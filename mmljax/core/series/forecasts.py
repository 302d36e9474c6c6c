"""The distribution of a sequence's next values: exact if it is linear and normal, and else by simulation."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri
from numpyro.distributions import Distribution, Normal

from mmljax.core.dataset import tree_take
from mmljax.core.distributions import draw
from mmljax.core.likelihood.base import Forecast
from mmljax.core.spaces import Circle, Space, wrap
from mmljax.core.spaces.record import by_column
from mmljax.core.typing import Covariates, PyTree

# With this many paths, an end of a 95% interval has a Monte Carlo error of 0.01 standard deviations.
PATHS = 2**16
# A sequence is taken as linear if this many pairs of random paths add up, to this share of its spread.
PAIRS = 256
ADDITIVE = 1e-6
# Sums of values far from zero may also be out by this many rounding errors for each step.
ROUNDING = 64

Predict = Callable[[PyTree, Covariates], Distribution]
Update = Callable[[PyTree, Array, Covariates], PyTree]


def normal_forecast(mean: Array, sd: Array, tail: Array) -> Forecast:
    """The interval leaves the probability `tail` on each side."""
    return Forecast(mean, mean + ndtri(tail) * sd, mean - ndtri(tail) * sd)


def angles_of(space: Space | None) -> np.ndarray:
    """A flag for each column of a table, or one for the whole value."""
    return np.array([isinstance(column, Circle) for column in by_column(space)]).squeeze()


def from_draws(mean: Array, draws: Array, tail: Array, angles: np.ndarray) -> Forecast:
    """The ends are among the draws, so that those of a count are whole numbers.

    The interval of an angle lies about its mean, and runs anticlockwise from `low` to `high`.
    """
    place = jnp.broadcast_to(jnp.floor(tail * len(draws)).astype(int), (1, *draws.shape[1:]))
    ordered = jnp.sort(jnp.where(angles, mean + wrap(draws - mean), draws.astype(float)), 0)
    ends = (jnp.take_along_axis(ordered, at, 0)[0] for at in (place, len(draws) - 1 - place))
    ends = (jnp.where(jnp.isnan(ordered[-1]), jnp.nan, end) for end in ends)
    return Forecast(mean, *(jnp.where(angles, wrap(end), end) for end in ends))


def _copies(state: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape)), state)


def _by_impulses(
    predict: Predict, update: Update, state: PyTree, x: Covariates, steps: int, tail: Array, key: Array
) -> tuple[Forecast, Array]:
    """The forecast of a linear sequence with normal steps, and whether this is one.

    Its variance is the sum of the squared responses to one standard deviation of noise at each earlier step.
    """

    def advance(
        states: PyTree, row: tuple[Array, Covariates, Array]
    ) -> tuple[PyTree, tuple[Forecast, Array]]:
        number, x, tail = row
        first, second = jax.random.normal(jax.random.fold_in(key, number), (2, PAIRS))
        noise = jnp.concatenate([jnp.zeros(1), first, second, first + second, jnp.arange(steps) == number])

        def path(state: PyTree, noise: Array) -> tuple[PyTree, Array]:
            distribution = predict(state, x)
            y = distribution.loc + distribution.scale * noise
            return update(state, y, x), y

        states, ys = jax.vmap(path)(states, noise)
        first, second, both, responses = jnp.split(ys[1:] - ys[0], PAIRS * np.arange(1, 4))
        sd = jnp.sqrt((responses**2).sum())
        allowed = ADDITIVE * sd + ROUNDING * (number + 1) * jnp.finfo(sd.dtype).eps * jnp.abs(ys[0])
        return states, (normal_forecast(ys[0], sd, tail), jnp.all(jnp.abs(first + second - both) <= allowed))

    forecast, is_additive = jax.lax.scan(
        advance, _copies(state, 1 + 3 * PAIRS + steps), (jnp.arange(steps), x, tail)
    )[1]
    return forecast, is_additive.all()


def by_paths(
    predict: Predict,
    update: Update,
    state: PyTree,
    x: Covariates,
    steps: int,
    tail: Array,
    key: Array,
    *,
    has_mean: bool,
    angles: np.ndarray,
) -> Forecast:
    """The next values from `state`. With `has_mean`, the steps' means are averaged, and not their draws."""
    example = predict(state, tree_take(x, 0))
    is_normal = type(example) is Normal and not example.shape()

    def advance(states: PyTree, row: tuple[Array, Covariates, Array]) -> tuple[PyTree, Forecast]:
        key, x, tail = row

        def path(state: PyTree, noise: Array) -> tuple[PyTree, Array, Array]:
            distribution = predict(state, x)
            y = distribution.loc + distribution.scale * noise if is_normal else draw(distribution, noise)
            mean = jnp.broadcast_to(distribution.mean, y.shape) if has_mean else y
            return update(state, y, x), y, mean.astype(float)

        # Evenly spread noise makes the first step exact, and the others nearer.
        even = ndtri((jnp.arange(PATHS) + 0.5) / PATHS)
        noise = jax.random.permutation(key, even) if is_normal else jax.random.split(key, PATHS)
        states, ys, means = jax.vmap(path)(states, noise)
        direction = jnp.arctan2(jnp.sin(ys).sum(0), jnp.cos(ys).sum(0))
        return states, from_draws(jnp.where(angles, direction, means.mean(0)), ys, tail, angles)

    def simulated() -> Forecast:
        return jax.lax.scan(advance, _copies(state, PATHS), (jax.random.split(key, steps), x, tail))[1]

    if not is_normal:
        return simulated()
    exact, is_linear = _by_impulses(predict, update, state, x, steps, tail, key)
    return jax.lax.cond(is_linear, lambda: exact, simulated)
