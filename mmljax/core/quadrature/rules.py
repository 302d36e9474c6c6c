"""Fixed rules for the moments of the score: cheap, and enough for a smooth density with one peak."""

from collections.abc import Callable
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.linalg import diagonal
from mmljax.core.quadrature.edges import away_from_edge
from mmljax.core.quadrature.integrand import Integrand, Moments, atoms, moments
from mmljax.core.quadrature.lines import Bulk, largest_count, line_for, locate
from mmljax.core.spaces import Box, Censored, Circle, Counts, Space

NODES = 88
# A fixed rule is trusted only when its checks are far inside the promised 1e-5 nit, because they estimate
# its error only roughly.
STRICT = 1e-7
# A tail ends where its mass is this many nits below the peak's. It is probed at these numbers of widths.
DEPTH = 25.0
RUNGS = np.array([1.7, 2.3, 3, 3.9, 5.2, 7.6, 10, 15, 23, 35, 60, 150, 700, 1e4, 1e7, 1e11, 1e16])
# Nodes are set off centre, so that a symmetric density's errors cannot cancel in the checks.
OFF_CENTRE = 0.31
# The probes see the error of a rule with half the nodes. The rule's own is at most a fraction of that at a
# kink, and about its square elsewhere. This weight holds them to 3e-6.
PROBED = 0.03
# The first scan for the bulk of a density looks at these counts.
SCAN = np.array([0, 2, 6, 16, 40, 150, 600, 4e3, 1e5, 1e7, 1e10, 1e15])
# Counts are graded when even steps would put fewer than this many nodes below the peak.
CROWDED = 22
# Missing mass may be the fault of the rule, and then counts this many times over in its error.
MISSING = 10

# A graded rule sums a slowly varying function over many counts, from its values at this many.
COUNT_NODES = 112
# Rule `level` covers the counts up to about `(COUNT_NODES - 1) * RATIO**level`. Level 0 takes them all.
RATIO = 2**0.5
LEVELS = 32
# The growth sets in at this node, over this many nodes: late and gently enough for a pole just below zero.
ONSET = 20.0
EASING = 5.0
# The function is interpolated through this many neighbours on each side. Fewer estimate the error.
SIDE = 7


def _extent(log_density: Callable[[Array], Array], bulk: Bulk) -> Array:
    """The rungs below and above its centre at which a density has become negligible."""
    rungs = RUNGS[:-1].astype(bulk.width.dtype)
    values = log_density(bulk.centre + bulk.width * np.concatenate([-rungs, rungs]))
    live = values.reshape(2, -1) + np.log(rungs) > bulk.peak - DEPTH
    return jnp.where(live, np.arange(1, len(RUNGS)), 0).max(-1)


@cache
def _line_rules() -> np.ndarray:
    """For each pair of rungs, nodes and weights in widths: `t = centre + core * sinh(knee * sinh(x))`.

    Light tails get nearly even nodes, and heavy ones fast-growing gaps. The nodes crowd towards the shorter
    tail, where the density falls fastest. The coefficients minimise the error over normal, gamma,
    extreme-value, Student, logistic and beta densities. The checks do not rely on them.
    """
    below = RUNGS[:, None, None]
    above = RUNGS[:, None]
    short = np.minimum(np.minimum(below, above), 70)
    long = np.log(np.maximum(below, above))
    centre = 1.23 * short**0.88 * np.tanh(4.5 * (1 / above - 1 / below))
    core = 17 * short**-0.05 * long**-1.04
    knee = 0.12 * short**0.9 * long**-0.15
    first, last = (np.arcsinh(np.arcsinh((end - centre) / core) / knee) for end in (-below, above))
    x = first + (last - first) * (np.arange(NODES) + OFF_CENTRE) / NODES
    weights = (last - first) / NODES * core * np.cosh(knee * np.sinh(x)) * knee * np.cosh(x)
    return np.stack([centre + core * np.sinh(knee * np.sinh(x)), weights], -2).reshape(-1, 2, NODES)


def _trapezoidal(space: Space, integrand: Integrand) -> tuple[Array, Array]:
    """Nodes and their weights."""
    line = line_for(space, integrand)

    def log_density(t: Array) -> Array:
        return jnp.where((t >= line.low) & (t <= line.high), line.log_density(integrand, t), -jnp.inf)

    bulk = locate(partial(line.log_density, integrand), line.scan(fine=False))
    if isinstance(space, Circle):
        # This map of the circle onto itself crowds nodes into the bulk, and keeps the rule periodic.
        slope = np.tan(np.pi * ((np.arange(NODES) + OFF_CENTRE) / NODES - 0.5)).astype(line.dtype)
        squeeze = jnp.minimum(1, 2.5 * bulk.width)
        weights = 2 * np.pi / NODES * squeeze * (1 + slope**2) / (1 + (squeeze * slope) ** 2)
        return line.at(bulk.centre + 2 * jnp.arctan(squeeze * slope))[0], weights
    below, above = _extent(log_density, bulk)
    nodes, weights = bulk.width * jnp.asarray(_line_rules(), line.dtype)[below * len(RUNGS) + above]
    t = bulk.centre + nodes
    y, derivative = jax.jvp(line.box.constrain, (t,), (jnp.ones_like(t),))
    return y, jnp.where((t > line.low) & (t < line.high), derivative * weights, 0)


def _wave(nodes: int) -> np.ndarray:
    """A cosine and a sine, at nearly the highest frequency that equally spaced nodes resolve."""
    phase = 2 * np.pi * (nodes // 2 - 2) * np.arange(nodes) / nodes
    return np.array([np.cos(phase), np.sin(phase)])


def _interpolation(nodes: np.ndarray, points: np.ndarray, below: int, above: int) -> np.ndarray:
    """The matrix that takes values at `nodes` to those at `points`. Stencils narrow towards the ends."""
    k = np.arange(COUNT_NODES)[:, None]
    offsets = np.arange(-below, above + 1)
    used = np.abs(offsets) <= np.minimum(k, k[::-1])
    near = np.clip(k + offsets, 0, COUNT_NODES - 1)
    pairs = used[:, None] & used[..., None] & (offsets != offsets[:, None])
    gaps = np.where(pairs, nodes[near][..., None] - nodes[near][:, None], 1)
    lagrange = np.where(pairs, (points[:, None] - nodes[near])[:, None] / gaps, 1).prod(-1)
    matrix = np.zeros((COUNT_NODES, COUNT_NODES))
    np.add.at(matrix, (k, near), used * lagrange)
    return matrix


@cache
def _graded_rules() -> np.ndarray:
    """For each level: counts, their weights, and multipliers of those that measure its errors.

    Each is the trapezoidal rule in `k`, for a smooth map `y(k)` that starts as the identity and then grows
    exponentially. The function is interpolated to `y(k)` from the counts nearest to those points.
    """
    k = np.arange(COUNT_NODES)
    rates = np.geomspace(0.02, 0.5, 500)[:, None]
    gate = np.exp((ONSET - k) / EASING)
    growth = np.exp(rates * (k - ONSET) - gate) * rates * 8
    slopes = growth * (rates + gate / EASING)
    rules = [[k, np.ones(COUNT_NODES), *_wave(COUNT_NODES), 0 * k, 0 * k]]
    for index in np.searchsorted(growth[:, -1], k[-1] * (RATIO ** np.arange(1, LEVELS) - 1)):
        points = k + growth[index]
        slope = slopes[index]
        nodes = np.round(points)
        stencils = [(SIDE, SIDE), (SIDE, SIDE - 1), (SIDE - 1, SIDE - 1)]
        matrix, *rougher = (_interpolation(nodes, points, *stencil) for stencil in stencils)
        weights = (1 + slope) @ matrix
        probes = [*(slope * _wave(COUNT_NODES)) @ matrix, *(1 + slope) @ (matrix - rougher)]
        rules.append([nodes, weights, *probes / weights])
    return np.array(rules)


def log_count_tail(log_density: Callable[[Array], Array], first: Array, last: Array) -> Array:
    """The log of the probability of the counts from `first` to `last`, in either direction.

    It is for a tail, whose terms fall away from `first`. They are summed until they are negligible.
    """
    direction = jnp.where(last < first, -1.0, 1.0)
    length = jnp.abs(last - first)

    def logs_at(offsets: Array) -> Array:
        logs = jax.vmap(log_density)(first + direction * jnp.minimum(offsets, length))
        return jnp.where((offsets <= length) & (logs < jnp.inf), logs, -jnp.inf)

    probes = np.append(0, 4.0 ** np.arange(1, 26))
    sizes = jax.lax.stop_gradient(logs_at(jnp.minimum(probes, length))) + np.log1p(probes)
    extent = jnp.minimum(4 * jnp.where(sizes > sizes[0] - DEPTH, probes, 0).max(), length)
    level = jnp.ceil(jnp.log(jnp.maximum(1, extent / (COUNT_NODES - 1))) / np.log(RATIO))
    stride = jnp.ceil(RATIO ** jnp.maximum(level - (LEVELS - 1), 0))
    offsets, weights = jnp.asarray(_graded_rules()[:, :2])[jnp.minimum(level, LEVELS - 1).astype(int)]
    logs = logs_at(stride * offsets)
    top = jax.lax.stop_gradient(logs.max())
    return jnp.log(stride * weights @ jnp.exp(logs - jnp.where(top > -jnp.inf, top, 0))) + top


def _on_counts(space: Counts, integrand: Integrand) -> tuple[Array, Array, Array]:
    """One of the `_graded_rules`, the count that it starts from, and the stride by which it is stretched."""
    dtype = integrand.dtype

    def log_density(t: Array) -> Array:
        inside = (t >= space.lower) & (t <= space.upper)
        return jnp.where(inside, integrand.log_density(jnp.round(t)), -jnp.inf)

    scan = jnp.minimum(jnp.asarray(SCAN, dtype) + space.lower, largest_count(space, dtype))
    bulk = locate(log_density, scan, finest=1)
    bulk = bulk._replace(width=jnp.maximum(bulk.width, 1))
    rungs = jnp.asarray(RUNGS, dtype)[_extent(log_density, bulk)]
    ends = bulk.centre + np.array([-1, 1], dtype) * rungs * bulk.width
    first, last = jnp.round(jnp.clip(ends, space.lower, space.upper))
    # On a wide, smooth peak, a sum over every k-th count is as exact as the trapezoidal rule.
    spacing = jnp.maximum(1, (last - first) / (COUNT_NODES - 1))
    # A long tail on a peak that the first count cuts short needs fine steps there, and long ones later.
    uneven = (first == space.lower) & ((CROWDED * spacing > bulk.centre - first) | (spacing < 4))
    level = jnp.minimum(jnp.ceil(jnp.log(spacing) / float(np.log(RATIO))), LEVELS - 1)
    level = jnp.where(uneven, level, 0).astype(int)
    stride = jnp.where(uneven, 1, jnp.ceil(spacing))
    return jnp.asarray(_graded_rules(), dtype)[level], first, stride


def _estimate(probability: Array, scores: Array, total: Moments, probes: Array) -> Array:
    """The error in the second moments, from `probes`, of which the last picks the nodes that cut a tail.

    The mass and the mean score do not vouch for them: a mixture's density is smoother than its score.
    """
    probability, scores, second = jax.lax.stop_gradient((probability, scores, total.second))
    sums = (probes * probability) @ scores**2
    shares = jnp.abs(sums) / (diagonal(second) + jnp.finfo(second.dtype).tiny)
    return (shares * np.array([*[PROBED] * (len(probes) - 1), 1], shares.dtype)[:, None]).sum()


def _sum(space: Counts, integrand: Integrand) -> tuple[Moments, Array]:
    rule, first, stride = _on_counts(space, integrand)
    ys = first + stride * rule[0]
    index = np.arange(COUNT_NODES)
    probability, scores = integrand.terms(ys, jnp.where(ys <= space.upper, stride * rule[1], 0))
    total = moments(probability, scores)
    consecutive = ys[-1] - first < COUNT_NODES
    ends = (index == index[-1]) | (index == 0) & ((stride > 1) | (first > space.lower))
    error = _estimate(probability, scores, total, jnp.vstack([jnp.where(consecutive, 0, rule[2:]), ends]))
    return total, error + jnp.where(consecutive, 0, jnp.abs(total.mass - 1))


def _integral(space: Space, integrand: Integrand) -> tuple[Moments, Array]:
    ys, weights = _trapezoidal(space, integrand)
    probability, scores = integrand.terms(ys, weights)
    total = moments(probability, scores)
    if isinstance(space, Censored):
        total = total.plus(moments(*atoms(space, integrand)))
    used = jnp.pad(weights > 0, 1, constant_values=isinstance(space, Circle))
    probes = jnp.vstack([_wave(NODES).astype(weights.dtype), ~(used[:-2] & used[2:])])
    # Densities on an interval tend to hold a beta function, which JAX computes only roughly.
    rough = getattr(space, "has_low", False) and getattr(space, "has_high", False)
    missing = 0 if rough else MISSING * jnp.abs(total.mass - 1)
    return total, _estimate(probability, scores, total, probes) + missing


def fixed_rule(space: Space, integrand: Integrand) -> tuple[Moments, Array]:
    """The moments, and their relative error. It includes missing mass, if the rule may be to blame."""
    if integrand.margins is not None and type(space) is Box:
        integrand = away_from_edge(space, integrand)
        space = Box(-np.inf, np.inf)
    total, error = _sum(space, integrand) if isinstance(space, Counts) else _integral(space, integrand)
    return total, jax.lax.stop_gradient(error)
