"""Intervals for a value or a mean, under a normal approximation, at a cost that no number of rows raises.

Both work on a standard normal vector `w`, whose first `p` elements move the parameters and whose others are
any latent noise, such as a group's effects. An end is the value at the likeliest `w` that lies so many
standard deviations out, which is the first-order reliability method. How far out that is comes from
Satterthwaite's degrees of freedom, `1 / (2 var(log spread))`. For a linear model the ends are Student's.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import stats

from mmljax.core.margins.base import Margin, just_below
from mmljax.core.spaces import Censored, Circle, Counts, wrap
from mmljax.core.uncertainty.normal import NormalApproximation

SIDES = np.array([-1.0, 1.0])
# Student's quantiles are tabulated at these reciprocals of the degrees of freedom. That gives six digits.
RECIPROCALS = np.linspace(0, 1, 1025)
# The likeliest point is found once it moves by less than this, which changes an end by about its square.
SETTLED = 0.02
MAX_STEPS = 6
# Differences are taken over so many standard deviations, which is beyond the error of a numerical mean.
DIFFERENCE = 0.02
# Two scores that are nearer than this are those of one cut.
SAME_CUT = 1e-9


class Level(NamedTuple):
    """The normal quantile of a level, and the logs of the ratios to it of Student's."""

    z: Array | np.ndarray
    log_ratios: Array | np.ndarray

    @classmethod
    def of(cls, z: float) -> "Level":
        ratios = stats.t.isf(stats.norm.sf(z), 1 / RECIPROCALS[1:]) / z
        return cls(np.array(z), np.log(np.append(1, ratios)))

    def repeated(self, count: int) -> "Level":
        return Level(*(np.broadcast_to(part, (count, *part.shape)) for part in self))

    def widening(self, variances: np.ndarray) -> np.ndarray:
        """Student's quantile over the normal's, given the variances of the logs of standard deviations."""
        return np.exp(np.interp(2 * variances, RECIPROCALS, self.log_ratios))

    def log_widening(self, spread: Array) -> Array:
        """`spread` is the gradient in `w` of the log of a standard deviation."""
        return jnp.interp(2 * spread @ spread, RECIPROCALS, self.log_ratios)


def _finite(array: Array) -> Array:
    return jnp.nan_to_num(array, posinf=0, neginf=0)


def _unit(vector: Array) -> Array:
    # Scaling first keeps the squares within the floats.
    scaled = _finite(vector / jnp.abs(vector).max(initial=0))
    return _finite(scaled / jnp.linalg.norm(scaled))


def _linearised(at: Callable[[Array], Margin], w: Array, score: Array) -> tuple[Array, Array, Array]:
    """The quantile at `score`; and the score of the nearest cut beside it, with that score's gradient."""
    margin = at(w)
    y = margin.quantile(score)
    linear = jax.value_and_grad(lambda w, cut: at(w).tails(cut).score)
    if not isinstance(margin.space, Counts | Censored):
        found, slope = linear(w, y)
    else:
        scores, slopes = jax.vmap(linear, (None, 0))(w, jnp.stack([just_below(margin.space, y), y]))
        nearest = jnp.argmin(jnp.abs(scores - score))
        found, slope = scores[nearest], slopes[nearest]
    return y, jnp.where(jnp.isfinite(found), found, score), _finite(slope)


class _Search(NamedTuple):
    """Each array but `spread` has an entry for each side."""

    w: Array
    scores: Array
    spread: Array
    ends: Array
    steps: Array
    is_settled: Array


def observation_ends(at: Callable[[Array], Margin], p: int, size: int, level: Level) -> Array:
    """The ends for a new value, whose margin is `at(w)` for a `w` of this `size`.

    The value's own normal score is one more element of `w`. The scores of the two ends show how the
    parameters move the margin's place, which is as good as noise, and how they change its spread.
    """
    is_parameter = np.arange(size) < p
    # The spread is measured with the latent noise at its likeliest, which takes a step to find.
    measured_at = int(size > p)
    is_angle = isinstance(at(jnp.zeros(size)).space, Circle)

    def spread_of(slopes: Array, intercepts: Array) -> Array:
        norms = jnp.sqrt(1 + ((slopes * ~is_parameter) ** 2).sum(1))
        slopes = slopes * is_parameter / norms[:, None]
        distance = SIDES @ (intercepts / norms)
        spread = jnp.where(distance > SAME_CUT, -SIDES @ slopes / distance, 0)
        # What goes with a move in the place, as a Poisson's spread does, is allowed for by that move.
        place = slopes.mean(0)
        return spread - _finite(place * (place @ spread) / (place @ place + spread @ spread))

    def improve(search: _Search) -> _Search:
        ys, found, slopes = jax.vmap(lambda w, score: _linearised(at, w, score))(search.w, search.scores)
        intercepts = found - (slopes * search.w * ~is_parameter).sum(1)
        spread = jnp.where(search.steps == measured_at, spread_of(slopes, intercepts), search.spread)
        log_widening = level.log_widening(spread)
        has_moved = search.steps > measured_at
        # The parameters' errors grow with the spread, as the noise does.
        units = jnp.where(is_parameter, jnp.exp(log_widening) * (search.steps >= measured_at), 1)
        slopes = (slopes + intercepts[:, None] * spread) * jnp.where(has_moved, units, units > 0)
        scores = level.z * SIDES / jnp.sqrt(1 + (slopes**2).sum(1))
        w = _finite(spread * log_widening / (spread @ spread)) - scores[:, None] * slopes * units
        ys = jnp.where(is_angle & has_moved, search.ends + wrap(ys - search.ends), ys)
        # Every trial is as far out as any other, so the most extreme is the nearest to the end.
        ends = jnp.where(
            search.steps > measured_at + 1, SIDES * jnp.fmax(SIDES * ys, SIDES * search.ends), ys
        )
        is_settled = has_moved & (jnp.abs(w - search.w).max(initial=0) < SETTLED)
        return _Search(w, scores, spread, ends, search.steps + 1, is_settled)

    zeros = jnp.zeros((2, size))
    first = _Search(zeros, level.z * SIDES, zeros[0], jnp.zeros(2), jnp.zeros((), int), jnp.zeros((), bool))
    return jax.lax.while_loop(
        lambda search: ~search.is_settled & (search.steps < MAX_STEPS), improve, first
    ).ends


def by_differences(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """The gradient of a function that autodiff cannot see into."""

    def gradient(w: Array) -> Array:
        steps = DIFFERENCE * np.eye(len(w))[:, None] * SIDES[:, None]
        return (
            jax.lax.map(function, (w + steps).reshape(-1, len(w))).reshape(-1, 2) @ SIDES / (2 * DIFFERENCE)
        )

    return gradient


def function_ends(
    function: Callable[[Array], Array],
    gradient: Callable[..., Array],
    normal: NormalApproximation,
    size: int,
    level: Level,
) -> Array:
    """The ends for `function(w)`. They are those of the delta method, on the scale on which it is linear."""
    p = normal.root.shape[1]
    slope = _finite(gradient(jnp.zeros(size)))
    along = _unit(slope)
    spread = jnp.zeros(size)
    if normal.gradient.size:
        variances = ((along[:p] @ normal.probed) ** 2).sum(-1) + along[p:] @ along[p:]
        spread = spread.at[:p].set(normal.gradient @ _finite(jnp.log(variances[0] / variances[1]) / 2))
    turned = SIDES @ jax.lax.map(gradient, DIFFERENCE * SIDES[:, None] * along) / (2 * DIFFERENCE)
    spread += _finite(turned / (slope @ along))
    # A spread that changes only along with the function is a matter of its scale.
    spread -= along * (along @ spread)
    reach = level.z * jnp.exp(level.log_widening(spread))
    return jax.lax.map(function, reach * SIDES[:, None] * along)
