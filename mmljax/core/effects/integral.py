"""The integral of each cluster over its effects.

Quadrature is centred on the conditional mode and scaled by the curvature there, as in Liu and Pierce (1994),
"A note on Gauss-Hermite quadrature". For one grouping it climbs a ladder of rules until two agree. With
several it takes the inner effects by one rule, and Laplace's method takes the outer ones. Derivatives pass
through the mode and the curvature, so they are exactly those of the value, as a line search needs.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from mmljax.core.dataset import BLOCK_ELEMENTS
from mmljax.core.effects.blocks import Factor, Vector, diagonals, times
from mmljax.core.effects.modes import Integrand, Mode, find_mode, highest_of
from mmljax.core.effects.rules import LADDERS, Ladder, Rule, inner_rule, ladder_for, starting_points
from mmljax.core.linalg import largest_in_batch, select
from mmljax.core.typing import AnyArray, PyTree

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


def _sums(integrand: Integrand, mode: Mode, rule: Rule, *, has_slopes: bool = True) -> tuple[Array, Array]:
    """Each group's sum over the nodes, relative to its peak; and whether the likelihood was NaN near one."""
    centre = mode.z.inner
    root = mode.factor.inner.mT
    peak = stop_gradient(mode.values)
    is_used = integrand.is_used

    def at(node: AnyArray, log_weight: AnyArray) -> tuple[Array, Array]:
        z = centre + times(root, jnp.asarray(node)[:, None])[..., 0]
        logs = integrand.frozen.values(Vector(stop_gradient(z))) - peak + log_weight
        counts = is_used & jnp.isfinite(logs) & (logs > -NEGLIGIBLE)
        is_faulty = jnp.isnan(logs).any() & (node @ node < NEAR**2)
        if has_slopes:
            logs = integrand.values(Vector(jnp.where(counts[:, None], z, centre))) - peak + log_weight
        return jnp.exp(jnp.where(counts, logs, -jnp.inf)), is_faulty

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
    """How far a ladder has been climbed.

    Attributes:
        whole, partial: Each group's sum by the last whole rule, and by the rule under way.
        error: How the last two rules differed, or infinity if the likelihood was NaN near a mode.
        first, stop, block: The blocks that the last whole rule spans, and the next block.
    """

    whole: Array
    partial: Array
    error: Array
    is_faulty: Array
    first: Array
    stop: Array
    block: Array


def _climb(integrand: Integrand, mode: Mode, ladder: Ladder) -> _Climb:
    """For one grouping, take ever finer rules until two agree. The result has no derivatives."""
    integrand = integrand.frozen
    z, values, root = stop_gradient(_parts(mode))
    mode = Mode(Vector(z), values, Factor(integrand.groups, root), mode.is_found)
    zeros = jnp.zeros_like(mode.values)

    def climb(state: _Climb) -> _Climb:
        sums, is_faulty = _sums(integrand, mode, ladder.block(state.block), has_slopes=False)
        new = state.partial + sums
        onward = state._replace(partial=new, is_faulty=state.is_faulty | is_faulty, block=state.block + 1)
        # This is the difference of the logs wherever that is small, and spares the logarithms.
        gaps = jnp.abs(new - state.whole) / jnp.minimum(new, state.whole)
        error = jnp.where(integrand.is_used, gaps, 0).sum()
        ended = _Climb(new, zeros, error, onward.is_faulty, state.stop, onward.block, onward.block)
        return select(jnp.asarray(ladder.is_last)[state.block], ended, onward)

    def goes_on(state: _Climb) -> Array:
        is_possible = jnp.isfinite(mode.values.sum())
        return is_possible & ~(state.error < AGREEMENT) & (state.block < len(ladder.is_last))

    none = jnp.zeros((), int)
    start = _Climb(zeros, zeros, jnp.full((), jnp.inf, zeros.dtype), jnp.asarray(False), none, none, none)
    end = jax.lax.while_loop(goes_on, climb, start)
    return end._replace(error=jnp.where(end.is_faulty, jnp.inf, end.error))


@jax.custom_jvp
def _with_slopes_of(values: Array, twin: Array) -> Array:
    """`values`, with the derivatives of a `twin` that is equal to them and so is never itself computed."""
    return values


_with_slopes_of.defjvp(lambda arguments, changes: (_with_slopes_of(*arguments), changes[1]))


def _by_ladder(integrand: Integrand, mode: Mode, ladder: Ladder) -> Array:
    """The log of each group's integral, for one grouping. Derivatives pass through the last rule alone.

    Reverse mode needs loops of fixed length. With one loop inside another, most idle blocks are never met.
    """
    end = _climb(integrand, mode, ladder)

    def over(blocks: Array, total: Array) -> Array:
        if not blocks.ndim:
            sums = _sums(integrand, mode, ladder.block(jnp.minimum(blocks, end.stop - 1)))[0]
            return total + jnp.where(blocks < end.stop, sums, 0)

        def if_needed(total: Array, blocks: Array) -> tuple[Array, None]:
            is_needed = largest_in_batch(blocks.min() < end.stop)
            return jax.lax.cond(is_needed, over, lambda _, total: total, blocks, total), None

        return jax.lax.scan(jax.checkpoint(if_needed, prevent_cse=False), total, blocks)[0]

    side = math.ceil(math.sqrt(ladder.longest))
    twin = over(end.first + np.arange(side**2).reshape(side, side), jnp.zeros_like(end.whole))
    return _logs(integrand, mode, _with_slopes_of(end.whole, twin))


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
        return _by_ladder(integrand, mode, ladder_for(size, is_normal))
    inner = _inner_logs(integrand, _recentred(integrand, mode), mode.factor)
    return groups.of_children(inner) + jnp.log(diagonals(mode.factor.outer)).sum(1)


def _rival(integrand: Integrand, mode: Mode) -> tuple[Mode, Array]:
    """Each group's heaviest other peak, or else its own; and the log of that peak's mass over its own."""
    groups = integrand.groups

    def search(best: PyTree, point: Array) -> tuple[PyTree, None]:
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

        def integrated() -> tuple[Array, Array]:
            end = _climb(integrand, there, ladder_for(size, is_normal))
            return _logs(integrand, there, end.whole), end.error

        return jax.lax.cond(largest_in_batch(is_needed), integrated, lambda: (values, jnp.zeros(())))

    pairs = zip((jnp.asarray(True), *_parts(mode)), (has_rival, *_parts(rival)), strict=True)
    logs, errors = jax.lax.map(about, tuple(map(jnp.stack, pairs)))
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
