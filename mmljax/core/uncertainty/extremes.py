"""The greatest value of a function over a confidence region, which is a ball in whitened coordinates `w`.

A value is ruled out when the nearest point that gives it is too far from the estimate, as in a likelihood-
ratio test. That is Fieller's interval for a ratio. Where the surface of such points curves away from the
estimate, as that of a sum of squares does, chance alone makes it further, and the ball grows by
Barndorff-Nielsen's correction `r*`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.uncertainty.prediction import SIDES

# A chord is searched at these shares of its length, and then again around the best of them.
SHARES = np.linspace(0, 1, 33)
# The search tries so many random chords at least, and ends when a step adds less than this share of the rise.
LEAST_STEPS = 4
MAX_STEPS = 60
GAIN = 1e-5
# At a smooth top, the cosine between the point and its gradient is this near to 1.
ALIGNED = 1e-3
# The radius is corrected until it changes by less than this many standard errors.
MAX_CORRECTIONS = 12
SETTLED = 0.005
# The curvature of a surface is measured over so many standard errors.
BEND_STEPS = (0.1, 1.0)
# A point within this share of the radius is a turning point of the function, and not on the ball's surface.
INSIDE = 0.98
# The search cannot tell a turning point's value from zero if it is under this share of the rise.
RESOLUTION = 1e-2
# On an even grid, the last step before a pole is at least 3 times the one before that.
STEEPENING = 2.5

Function = Callable[[Array], Array]


def has_pole(results: Array) -> Array:
    """Whether each column is monotone but for one leap back, towards which it steepens, as `1 / x` is."""
    steps = jnp.diff(results, axis=0)
    sizes = jnp.abs(steps)
    # Equality with the greatest would not do, since XLA may work out a size twice and round it differently.
    is_leap = jax.nn.one_hot(sizes.argmax(0), len(sizes), dtype=bool, axis=0)
    is_against = jnp.abs(jnp.where(is_leap, -jnp.sign(steps), jnp.sign(steps)).sum(0)) == len(steps)
    is_steep_before = is_leap[2:] & (sizes[1:-1] > STEEPENING * sizes[:-2])
    is_steep_after = is_leap[:-2] & (sizes[1:-1] > STEEPENING * sizes[2:])
    return is_against & (is_steep_before | is_steep_after).any(0)


def unit(vector: Array) -> Array:
    """The direction of a vector, or zero if it has none."""
    return jnp.nan_to_num(vector / jnp.linalg.norm(vector), posinf=0, neginf=0)


class Summit(NamedTuple):
    """The highest point found.

    Attributes:
        headings: The sum of the gradients' directions, each where the sum so far pointed. It finds a kink.
        is_cut_short: Whether the function was still rising where it became undefined.
    """

    w: Array
    value: Array
    headings: Array
    has_pole: Array
    is_cut_short: Array
    steps: Array
    is_done: Array


def summit(function: Function, size: int, radius: Array, is_needless: Array) -> Summit:
    """By the Frank-Wolfe method: each step searches a chord, to where the linearised function is greatest."""
    origin = jnp.zeros(size)
    first = function(origin)
    probes = jnp.asarray(np.random.default_rng(0).normal(size=(MAX_STEPS, size)))

    def along(starts: Array, ends: Array) -> tuple[Array, Array]:
        points = starts + SHARES[:, None, None] * (ends - starts)
        return points, jax.vmap(jax.vmap(function))(points)

    def climb(last: Summit) -> Summit:
        places = jnp.stack([last.w, radius * unit(last.headings)])
        heading, averaged = jax.vmap(lambda w: unit(jax.jacfwd(function)(w)))(places)
        headings = last.headings + averaged
        targets = radius * jnp.stack([heading, unit(headings), unit(probes[last.steps])])
        points, coarse = along(last.w, targets)
        place, chord = jnp.unravel_index(jnp.nanargmax(coarse), coarse.shape)
        around = (place + SIDES.astype(int)).clip(0, len(SHARES) - 1)
        points, fine = along(*points[around, chord, None])
        best = jnp.nanargmax(fine[:, 0])
        value = jnp.fmax(fine[best, 0], last.value)
        is_pole = has_pole(coarse).any()
        is_cut_short = jnp.isnan(fine[(best + 1).clip(max=len(SHARES) - 1), 0])
        is_stalled = ~(value - last.value > GAIN * (value - first)) & (last.steps >= LEAST_STEPS)
        # A point may stall at a kink short of the top, but then its gradient does not point outwards.
        is_settled = is_stalled & ((heading @ last.w > radius * (1 - ALIGNED)) | ~heading.any())
        w = jnp.where(value > last.value, points[best, 0], last.w)
        is_done = is_settled | is_pole | is_cut_short
        return Summit(w, value, headings, is_pole, is_cut_short, last.steps + 1, is_done)

    false = jnp.zeros((), bool)
    start = Summit(origin, first, origin, false, false, jnp.zeros((), int), is_needless)
    return jax.lax.while_loop(lambda last: ~last.is_done & (last.steps < MAX_STEPS), climb, start)


def _log_bend(function: Function, w: Array) -> Array:
    """`Σ log(1 + |w| κ)`, over the curvatures `κ` by which the level surface at `w` turns from the origin.

    They are measured over a short step and a long one, which spans the kink of a maximum. The greater counts.
    """
    across = jnp.eye(len(w)) - jnp.outer(unit(w), unit(w))

    def over(length: Array) -> Array:
        def turn(axis: Array) -> Array:
            normals = jax.vmap(lambda side: unit(jax.jacfwd(function)(w + side * length * axis)))(SIDES)
            return -SIDES @ normals / (2 * length)

        curvature = jax.lax.map(turn, across) @ across
        sign, log_det = jnp.linalg.slogdet(jnp.eye(len(w)) + jnp.linalg.norm(w) * curvature)
        return jnp.where((sign > 0) & jnp.isfinite(log_det), log_det, 0)

    return jax.lax.map(over, jnp.asarray(BEND_STEPS)).max()


class _Correction(NamedTuple):
    """The `end` over the last ball, and the `radius` of the next."""

    radius: Array
    end: Array
    has_pole: Array
    steps: Array
    is_done: Array


def upper_end(function: Function, size: int, distance: Array, is_needless: Array) -> tuple[Array, Array]:
    """The end that lies at this `distance` if the function is linear; and whether the region holds a pole."""
    first = function(jnp.zeros(size))

    def correct(last: _Correction) -> _Correction:
        radius = last.radius
        top = summit(function, size, radius, last.is_done)
        is_inside = jnp.linalg.norm(top.w) < INSIDE * radius
        # The correction only widens, since it fails where several points of a surface are nearly as close.
        wider = distance + jnp.maximum(_log_bend(function, top.w), 0) / (2 * radius)
        is_zero = is_inside & (top.value < 0) & (-top.value < RESOLUTION * (top.value - first))
        end = jnp.where(top.is_cut_short, jnp.nan, jnp.where(is_zero, 0, top.value))
        is_done = is_inside | top.has_pole | top.is_cut_short | ~(wider > radius + SETTLED)
        return _Correction(wider, end, top.has_pole, last.steps + 1, is_done)

    start = _Correction(distance, first, jnp.zeros((), bool), jnp.zeros((), int), is_needless)
    last = jax.lax.while_loop(lambda last: ~last.is_done & (last.steps < MAX_CORRECTIONS), correct, start)
    return last.end, last.has_pole


def ball_ends(function: Function, size: int, z: Array, is_needless: Array) -> Array:
    """Both ends of a scalar `function` of a standard normal `w`. A pole makes them infinite."""

    def of_side(side: Array) -> tuple[Array, Array]:
        return upper_end(lambda w: side * function(w), size, z, is_needless)

    ends, poles = jax.lax.map(of_side, jnp.asarray(SIDES))
    return SIDES * jnp.where(poles.any(), jnp.inf, ends)
