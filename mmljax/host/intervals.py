"""Intervals from each parameter's normal approximation, kept inside its space."""

from numbers import Real
from statistics import NormalDist

import jax
import numpy as np

from mmljax.core.model import Model
from mmljax.core.settings import in_float64
from mmljax.core.spaces import Sphere, wrap
from mmljax.core.spaces.stacked import unit_of
from mmljax.core.status import Status
from mmljax.host.records import Estimates


def intervals(model: Model, method: str, estimates: Estimates, level: float) -> tuple[np.ndarray, np.ndarray]:
    """The low and high ends for each of the flattened values, with the datasets on the first axis."""
    if not (isinstance(level, Real) and 0 < level < 1):
        raise ValueError(f"`level` must be a probability between 0 and 1, such as 0.95, not {level!r}.")
    z = -NormalDist().inv_cdf((1 - level) / 2) * np.array([-1.0, 1.0])[:, None, None]
    # Maximum likelihood ignores the prior, and so the prior's walls too.
    layout = model.layout if method == "ml" else model.reach.layout
    envelope, angles = layout.envelope(), layout.angles()
    values, centre = estimates.values, estimates.centre
    from_line = model.cache.setdefault(("from_line", method == "ml"), jax.jit(envelope.from_line))
    # A model's own code may put an estimate exactly on an edge, where this is `inf - inf`.
    with in_float64(), np.errstate(invalid="ignore"):
        ends = np.asarray(from_line(centre + z * estimates.spread))
    # An edge is infinitely far along the line.
    on_edge = (estimates.status == Status.BOUNDARY)[:, None] | (estimates.stderr == 0)
    ends = np.where(on_edge, values + z * estimates.stderr, ends)
    held = np.where(angles & ~on_edge, centre + wrap(np.where(angles, values - centre, 0)), values)
    limit = np.full(len(angles), np.inf)
    for space, at in zip(layout.spaces.values(), layout.elements, strict=True):
        limit[at] = 1 if isinstance(unit_of(space), Sphere) else np.inf
    ends = np.array([np.minimum(ends[0], held), np.maximum(ends[1], held)])
    ends = np.clip(ends, np.maximum(envelope.low, -limit), np.minimum(envelope.high, limit))
    arcs = ends[..., angles]
    whole = np.array([np.nextafter(-np.pi, 0), np.pi])[:, None, None]
    # Rounding can carry a wrapped angle one float past π.
    ends[..., angles] = np.where(arcs[1] - arcs[0] >= 2 * np.pi, whole, np.minimum(wrap(arcs), np.pi))
    return ends[0], ends[1]
