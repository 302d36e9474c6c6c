"""The integral of each cluster over its effects.

Quadrature is centred on the conditional mode and scaled by the curvature there, as in Liu and Pierce (1994),
"A note on Gauss-Hermite quadrature". For one grouping it climbs a ladder of rules until two agree. With
several it takes the inner effects by one rule, and Laplace's method takes the outer ones. Derivatives pass
through the mode and the curvature, so they are exactly those of the value, as a line search needs.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from mmljax.core.dataset import BLOCK_ELEMENTS
from mmljax.core.effects.blocks import Factor, Vector, diagonals, times
from mmljax.core.effects.modes import Integrand, Mode, find_mode, highest_of
from mmljax.core.effects.rules import LADDERS, Ladder, Rule, inner_rule, ladder_for, starting_points
from mmljax.core.linalg import largest_in_batch, select

# The likelihood of one grouping is accurate to this many nits, or the fit fails.
ACCURACY = 0.01
# With several groupings the inner integrals may be out by this many nits in all, as a length itself may.
INNER_ACCURACY = 1.0
# The finer of two rules is taken once they agree to this many nits, summed over the groups without signs.
# It is then usually a hundred times closer, so a change of rule makes no step that a fit could notice.
AGREEMENT = 3e-3
# A node that lies this many nits below the mode adds nothing, and its derivatives may have overflowed.
NEGLIGIBLE = 60.0
# Within this many conditional standard deviations, a likelihood of NaN is the model's fault and no overflow.
NEAR = 4.0


def _sums(integrand: Integrand, mode: Mode, rule: Rule) -> tuple[Array, Array]:
    """Each group's sum over the nodes, relative to its peak; and whether the likelihood was NaN near one."""
    centre = mode.z.inner
    root = mode.factor.inner.mT
    peak = stop_gradient(mode.values)
    is_used = integrand.is_used

    def at(node: Array, log_weight: Array) -> tuple[Array, Array]:
        z = centre + times(root, node[:, None])[..., 0]
        seen = stop_gradient(integrand.frozen.values(Vector(stop_gradient(z)))) - peak + log_weight
        counts = is_used & jnp.isfinite(seen) & (seen > -NEGLIGIBLE)
        values = integrand.values(Vector(jnp.where(counts[:, None], z, centre)))
        is_faulty = jnp.isnan(seen).any() & (node @ node < NEAR**2)
        return jnp.exp(jnp.where(counts, values - peak + log_weight, -jnp.inf)), is_faulty

    def of_nodes(rule: Rule) -> tuple[Array, Array]:
        sums, faults = jax.vmap(at)(*rule)
        return sums.sum(0), faults.any()

    rule = jax.tree.map(lambda part: jnp.asarray(part, float), rule)
    nodes = len(rule.nodes)
    room = max(1, BLOCK_ELEMENTS // len(integrand.groups.inner))
    size = max(size for size in range(1, min(nodes, room) + 1) if nodes % size == 0)
    if size == nodes:
        return of_nodes(rule)
    parts = jax.tree.map(lambda part: part.reshape(-1, size, *part.shape[1:]), rule)
    sums, faults = jax.lax.map(jax.checkpoint(of_nodes, prevent_cse=False), parts)
    return sums.sum(0), faults.any()


def _logs(integrand: Integrand, mode: Mode, sums: Array) -> Array:
    return (
        stop_gradient(mode.values)
        + jnp.log(jnp.where(integrand.is_used, sums, 1))
        - mode.factor.half_log_dets
    )


class _Climb(NamedTuple):
    """Each group's sum by the last whole rule and by the rule under way, and how the last two differed."""

    whole: Array
    partial: Array
    error: Array
    is_done: Array
    is_faulty: Array


def _by_ladder(integrand: Integrand, mode: Mode, ladder: Ladder) -> tuple[Array, Array]:
    """The log of each group's integral, for one grouping; and a generous estimate of their total error."""
    zeros = jnp.zeros_like(mode.values)

    def climb(state: _Climb, block: Ladder) -> _Climb:
        sums, is_faulty = _sums(integrand, mode, Rule(block.nodes, block.log_weights))
        onward = state._replace(partial=state.partial + sums, is_faulty=state.is_faulty | is_faulty)
        new, old = stop_gradient((onward.partial, state.whole))
        # This is the difference of the logs wherever that is small, and spares the logarithms.
        error = jnp.where(integrand.is_used, jnp.abs(new - old) / jnp.minimum(new, old), 0).sum()
        ended = _Climb(onward.partial, zeros, error, error < AGREEMENT, onward.is_faulty)
        return select(state.is_done, state, select(block.is_last, ended, onward))

    def if_needed(state: _Climb, block: Ladder) -> tuple[_Climb, None]:
        return jax.lax.cond(
            largest_in_batch(~state.is_done), climb, lambda state, _: state, state, block
        ), None

    is_hopeless = ~jnp.isfinite(mode.values.sum())
    start = _Climb(zeros, zeros, jnp.full((), jnp.inf, zeros.dtype), is_hopeless, jnp.asarray(False))
    end = jax.lax.scan(jax.checkpoint(if_needed, prevent_cse=False), start, ladder)[0]
    return _logs(integrand, mode, end.whole), jnp.where(end.is_faulty, jnp.inf, end.error)


def _inner_logs(integrand: Integrand, z: Vector, factor: Factor) -> Array:
    """The log of each inner group's integral about `z.inner`, with the outer effects held at `z.outer`."""
    inner = integrand.given(z.outer)
    centre = Vector(z.inner)
    peaks = inner.frozen.values(stop_gradient(centre))
    mode = Mode(centre, peaks, Factor(inner.groups, factor.inner), jnp.asarray(True))
    return _logs(inner, mode, _sums(inner, mode, inner_rule(z.inner.shape[1]))[0])


def _recentred(integrand: Integrand, mode: Mode) -> Vector:
    """A step of Newton's method from the joint mode, to that of the outer effects with the inner integrated.

    Skewed inner integrals all push one way, so the two are further apart the more groups share an effect.
    """
    z, _, factor, _ = mode
    slope = jax.grad(lambda outer: _inner_logs(integrand, z._replace(outer=outer), factor).sum())(z.outer)
    return jax.tree.map(jnp.add, z, factor.solve(Vector(jnp.zeros_like(z.inner), slope)))


def mode_of(integrand: Integrand, order: int = 1) -> Mode:
    """Where quadrature is centred. Its derivatives are exact up to this `order`."""
    groups = integrand.groups
    start = None if groups.has_outer else highest_of(integrand, starting_points(groups.shape[1]))
    return find_mode(integrand, order, start)


def log_integrals(integrand: Integrand, mode: Mode, is_normal: bool) -> Array:
    """That of each cluster. `is_normal` says whether all the laws are."""
    groups = integrand.groups
    size = groups.shape[1]
    if size not in LADDERS:
        return mode.laplace
    if not groups.has_outer:
        return _by_ladder(integrand, mode, ladder_for(size, is_normal))[0]
    inner = _inner_logs(integrand, _recentred(integrand, mode), mode.factor)
    return groups.of_children(inner) + jnp.log(diagonals(mode.factor.outer)).sum(1)


def _rival(integrand: Integrand, mode: Mode) -> tuple[Mode, Array]:
    """Each group's heaviest other peak, or else its own; and the log of that peak's mass over its own."""
    groups = integrand.groups

    def search(best: tuple[Array, ...], point: Array) -> tuple[tuple[Array, ...], None]:
        found = find_mode(integrand, 0, Vector(jnp.zeros_like(mode.z.inner) + point))
        apart = jnp.linalg.norm(found.z.inner - mode.z.inner, axis=1)
        is_other = apart > diagonals(mode.factor.inner).min(1)
        new = (found.laplace - mode.laplace, found.z.inner, found.values, found.factor.inner)
        return jax.vmap(select)(is_other & (new[0] > best[0]), new, best), None

    own = (jnp.full_like(mode.values, -jnp.inf), mode.z.inner, mode.values, mode.factor.inner)
    odds, z, values, root = jax.lax.scan(search, own, jnp.asarray(starting_points(groups.shape[1]), float))[0]
    return Mode(Vector(z), values, Factor(groups, root), mode.is_found), odds


def with_error(integrand: Integrand, is_normal: bool) -> tuple[Array, Array]:
    """For one grouping, the log of each group's integral and their total error.

    Two rules can agree by both missing a second peak. So the integral is taken again from any such peak.
    """
    mode = mode_of(integrand, 0)
    size = integrand.groups.shape[1]
    if size not in LADDERS:
        return mode.laplace, jnp.full((), jnp.inf)
    rival, odds = _rival(integrand, mode)
    has_rival = jnp.exp(odds).sum() > AGREEMENT / 10

    def about(centre: tuple[Array, ...]) -> tuple[Array, Array]:
        is_needed, z, values, root = centre
        there = Mode(Vector(z), values, Factor(integrand.groups, root), mode.is_found)
        return jax.lax.cond(
            largest_in_batch(is_needed),
            lambda: _by_ladder(integrand, there, ladder_for(size, is_normal)),
            lambda: (values, jnp.zeros((), values.dtype)),
        )

    pairs = [
        (True, has_rival),
        *((own, other) for own, other in zip(_parts(mode), _parts(rival), strict=True)),
    ]
    logs, errors = jax.lax.map(about, tuple(jnp.stack(pair) for pair in pairs))
    # A light peak may be a poor centre, but no more than its own mass can have been missed.
    missed = jnp.fmin(jnp.abs(logs[1] - logs[0]), jax.nn.softplus(odds))
    return logs[0], errors[0] + jnp.where(has_rival, missed.sum(), 0)


def _parts(mode: Mode) -> tuple[Array, Array, Array]:
    return mode.z.inner, mode.values, mode.factor.inner


def is_accurate(integrand: Integrand, is_normal: bool) -> Array:
    """Whether `log_integrals` can be trusted. Of Laplace's method, it knows only whether there is a mode."""
    if not integrand.groups.has_outer:
        return with_error(integrand, is_normal)[1] <= ACCURACY
    mode = mode_of(integrand, 0)
    if integrand.groups.shape[1] not in LADDERS:
        return mode.is_found
    z = _recentred(integrand, mode)
    logs, error = with_error(integrand.given(z.outer), is_normal)
    return mode.is_found & (
        error + jnp.abs((logs - _inner_logs(integrand, z, mode.factor)).sum()) <= INNER_ACCURACY
    )
