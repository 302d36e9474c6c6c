"""A scalar support as a line, and where on that line a density's mass lies."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mmljax.core.quadrature.integrand import Integrand
from mmljax.core.spaces import Box, Circle, Counts, Space, wrap

# The bulk of a density is where it is within this many nits of its highest value.
BULK = 2.0
ZOOM_POINTS = 12
# Each zoom shrinks the range about four times, so this spans all the magnitudes that a line allows.
MAX_ZOOMS = 320
# The bulk is measured once it fills this share of the range.
RESOLVED = 0.3
# A line stops short of an edge by the rounding error to this power, so that the distance keeps a few digits.
EDGE_POWER = 0.7
# It comes within this share of an interval's width of each end, unless rounding prevents that.
EDGE_SHARE = 1e-6

# The first scan of a line looks at these values or logarithms.
_DECADES = np.array([1.0, 6, 100, 1e5, 1e15, 1e100])
_LOGARITHMS = np.array([0.8, 2.5, 5, 10, 30, 230])


class Line:
    """A coordinate `t` on a continuous support: itself, a log, a logit, or an angle from `rotation`.

    Attributes:
        low, high: The range of `t` in which `y` is told apart from the ends, and its square is finite.
    """

    def __init__(self, box: Box, dtype: np.dtype, rotation: Array | None = None) -> None:
        self.box = box
        self.dtype = dtype
        self.rotation = rotation
        self.bounded = bool(box.has_low or box.has_high)
        info = jnp.finfo(dtype)
        smallest = float(info.tiny) ** (1 / 3)
        width = box.high - box.low if box.has_low and box.has_high else None

        def extent(end: ArrayLike, finite: np.ndarray) -> ArrayLike:
            if rotation is not None:
                return np.pi
            if not finite:
                return -np.log(smallest) if self.bounded else 1 / smallest
            gap = jnp.abs(end) * info.eps**EDGE_POWER
            if width is not None:
                gap = jnp.minimum(gap / width, EDGE_SHARE + 8 * info.eps * jnp.abs(end) / width)
            return -jnp.log(gap + smallest)

        self.low = -jnp.asarray(extent(box.low, box.has_low), dtype)
        self.high = jnp.asarray(extent(box.high, box.has_high), dtype)

    def at(self, t: Array, *, exactly: bool = False) -> tuple[Array, Array]:
        """`y` and `log dy/dt`. With `exactly`, the slope is that at `y` as it was rounded."""
        y = self.box.constrain(t)
        log_det_jacobian = self.box.log_det_jacobian(self.box.unconstrain(y) if exactly else t)
        if self.rotation is not None:
            y += self.rotation
            y -= 2 * np.pi * jnp.round(y / (2 * np.pi))
        return y, log_det_jacobian

    def scan(self, fine: bool) -> Array:
        if self.rotation is not None:
            return jnp.linspace(-np.pi, np.pi, 128 if fine else ZOOM_POINTS, dtype=self.dtype)
        points = _LOGARITHMS if self.bounded else _DECADES
        if fine:
            extra = np.arange(0, 30, 0.5) if self.bounded else [0, *2.0 ** np.arange(-10, 42)]
            points = np.union1d(points, extra)
        points = np.minimum(points, float(jnp.finfo(self.dtype).max)).astype(self.dtype)
        return jnp.clip(np.union1d(-points, points), self.low, self.high)

    def hints(self, values: Array) -> Array:
        """Where `values` would lie, as locations on the support or on the line. A needle may be there."""
        on_support = self.box.unconstrain(values if self.rotation is None else wrap(values - self.rotation))
        hints = jnp.concatenate([on_support, values]) if self.bounded else on_support
        return jnp.clip(jnp.nan_to_num(hints), self.low, self.high)

    def log_density(self, integrand: Integrand, t: Array) -> Array:
        y, log_det_jacobian = self.at(t)
        return integrand.log_density(y) + log_det_jacobian


def line_for(space: Space, integrand: Integrand) -> Line:
    """A circle is cut opposite the density's peak, so that the peak lies in the middle of the line."""
    dtype = integrand.dtype
    if isinstance(space, Circle):
        angles = jnp.linspace(-np.pi, np.pi, 16, endpoint=False, dtype=dtype)
        return Line(Box(-np.inf, np.inf), dtype, angles[jnp.argmax(integrand.log_density(angles))])
    assert isinstance(space, Box)
    return Line(space, dtype)


def largest_count(space: Counts, dtype: np.dtype) -> Array:
    """The top of the support, or else the last whole number that the floating-point type can count to."""
    return jnp.minimum(jnp.asarray(space.upper, dtype), 1 / jnp.finfo(dtype).eps - 1)


class Bulk(NamedTuple):
    """The middle of a density: where it is, how wide, and its highest log-density."""

    centre: Array
    width: Array
    peak: Array


def _bracket(points: Array, values: Array) -> tuple[Array, Array, Array]:
    """The points just outside the bulk, and whether the bulk fills enough of the range to be measured."""
    bulk = values >= values.max() - BULK
    before = jnp.concatenate([points[:1], points[:-1]])
    after = jnp.concatenate([points[1:], points[-1:]])
    low, high, first, last = jnp.where(bulk, jnp.stack([-before, after, -points, points]), -jnp.inf).max(-1)
    return -low, high, last + first > RESOLVED * (points[-1] - points[0])


def locate(
    log_density: Callable[[Array], Array], scan: Array, finest: float = 0.0, most: int = MAX_ZOOMS
) -> Bulk:
    """The bulk around the highest point of `scan`, which must be sorted.

    It needs no derivatives, and follows the log-density where the density itself has underflowed.
    """
    fractions = np.linspace(0, 1, ZOOM_POINTS, dtype=scan.dtype)

    def zoom(state: tuple[Array, ...]) -> tuple[Array, ...]:
        points, _, _, zooms, _ = state
        values = log_density(points)
        low, high, resolved = _bracket(points, values)
        resolved = (zooms > 0) & (resolved | (points[-1] - points[0] <= finest * ZOOM_POINTS))
        closer = low + (high - low) * fractions
        if turns:
            # A density with two ends may lie between the points. They then close in on where it was seen.
            is_lost = was_seen & (values.max() == -jnp.inf)
            closer = jnp.where(is_lost, seen_at + (points - seen_at) / 2, closer)
            resolved &= ~is_lost
        return closer, points, values, zooms + 1, resolved | (zooms >= most)

    # A short scan is the loop's first turn, which saves compiling the density once more.
    turns = int(len(scan) != ZOOM_POINTS)
    if turns:
        scanned = log_density(scan)
        seen_at = scan[jnp.argmax(scanned)]
        was_seen = scanned.max() > -jnp.inf
        low, high, _ = _bracket(scan, scanned)
        scan = low + (high - low) * fractions
    state: tuple[Array, ...] = (scan, scan, scan, jnp.asarray(turns, int), jnp.zeros((), bool))
    _, points, values, _, _ = jax.lax.while_loop(lambda state: ~state[-1], zoom, state)
    peak = values.max()
    powers = fractions ** np.arange(3)[:, None].astype(scan.dtype)
    mass, first, second = (jnp.exp(values - peak) * powers).sum(-1)
    mean = first / mass
    span = points[-1] - points[0]
    centre = points[0] + span * mean
    return Bulk(centre, span * jnp.sqrt(second / mass - mean**2 + 0.25 / ZOOM_POINTS**2), peak)
