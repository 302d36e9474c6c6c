"""The joint density of the rows and their effects, and its mode in each cluster's effects."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from mmljax.core.effects.blocks import Factor, Matrix, Vector, chosen, whitener
from mmljax.core.effects.groups import Groups
from mmljax.core.spaces.layout import jvp_columns
from mmljax.core.typing import PyTree

# From above, Newton's method descends an exponential by one unit a step, so this allows for any sane start.
MAX_STEPS = 100
# A mode that takes more steps than this belongs to parameters that are no good as a start.
ROUGH_STEPS = 12
# A step that fails multiplies the damping by this, and one that succeeds divides it.
DAMPING_FACTOR = 8.0
# Less damping than this would only slow the last steps.
LEAST_DAMPING = 0.01
# A step may lose this many rounding errors of the value, and still count as a gain.
ROUNDING = 100


class Integrand(NamedTuple):
    """The log of the joint density, which is the sum over the rows of `term(arguments, z, row)`.

    `z` holds the row's own effects. A term has the row's share of their prior, less `log 2π / 2` for each.
    """

    term: Callable[[PyTree, Array, PyTree], Array]
    arguments: PyTree
    rows: PyTree
    groups: Groups

    @property
    def frozen(self) -> "Integrand":
        return self._replace(arguments=stop_gradient(self.arguments), rows=stop_gradient(self.rows))

    def given(self, outer: Array) -> "Integrand":
        """That of the inner effects alone, with the outer ones held at these values."""

        def term(arguments: PyTree, z: Array, row: tuple[Array, PyTree]) -> Array:
            return self.term(arguments, jnp.concatenate([z, row[0]]), row[1])

        groups = self.groups
        rows = (outer[groups.cluster[:, None], groups.places], self.rows)
        return Integrand(term, self.arguments, rows, groups.inner_alone)

    def _each(self, function: Callable[..., PyTree], z: Vector) -> PyTree:
        return jax.vmap(function, (None, 0, 0))(self.arguments, z.of_rows(self.groups), self.rows)

    def values(self, z: Vector) -> Array:
        return self.groups.by_cluster(self._each(self.term, z))

    def slope(self, z: Vector) -> Vector:
        return Vector.summed(self.groups, self._each(jax.grad(self.term, 1), z))

    @property
    def unused(self) -> Vector:
        """1 for each coordinate of a slot that holds no group, and 0 for the others."""
        groups = self.groups
        ones = jnp.ones((len(groups.inner), groups.shape[1] + groups.places.shape[1]))
        return jax.tree.map(lambda count: jnp.where(count > 0, 0.0, 1.0), Vector.summed(groups, ones))

    @property
    def is_used(self) -> Array:
        """Whether each inner slot holds a group."""
        return self.groups.counts > 0

    def expansion(self, z: Vector, unused: Vector) -> "Expansion":
        def of_row(arguments: PyTree, z: Array, row: PyTree) -> tuple[Array, Array, Array]:
            with_slope = jax.value_and_grad(lambda z: self.term(arguments, z, row))
            (value, slope), (_, hessian) = jvp_columns(with_slope, z, jnp.eye(len(z), dtype=z.dtype))
            return value, slope, -hessian

        values, slopes, curvatures = self._each(of_row, z)
        curvature = Matrix.summed(self.groups, curvatures).plus(unused)
        return Expansion(z, self.groups.by_cluster(values), Vector.summed(self.groups, slopes), curvature)


class Expansion(NamedTuple):
    """The log of each cluster's integrand at `z`, to second order. `curvature` is minus the Hessian."""

    z: Vector
    values: Array
    slope: Vector
    curvature: Matrix


class _Search(NamedTuple):
    best: Expansion
    damping: Array
    is_done: Array
    is_found: Array
    steps: Array


def _search(integrand: Integrand, start: Vector, unused: Vector, most_steps: int) -> _Search:
    """Newton's method with Levenberg-Marquardt damping. No cluster's steps depend on those of another."""
    groups = integrand.groups
    zeros = Vector.zeros(groups)
    eps = jnp.finfo(zeros.inner.dtype).eps

    def advance(search: _Search) -> _Search:
        best, damping, is_done, is_found, steps = search
        sizes = jax.tree.map(lambda part: 1 + jnp.abs(part), best.curvature.diagonal)
        outer = sizes.outer if sizes.outer is None else sizes.outer * damping[:, None]
        damped = best.curvature.plus(Vector(sizes.inner * groups.of_parent(damping)[:, None], outer))
        step = Factor.of(groups, damped).solve(best.slope)
        gain = jax.tree.map(jnp.multiply, step, best.slope).by_cluster(groups)
        is_first = steps == 0
        has_ended = ~is_first & ~is_done & ((gain < eps**0.8) | ~jnp.isfinite(best.values))
        # At a kink it is the damping that makes the gain small.
        is_found |= has_ended & (gain * (1 + damping) < eps**0.5)
        is_done |= has_ended
        moves = ~is_done & jnp.isfinite(gain)
        trial = integrand.expansion(
            chosen(groups, moves, jax.tree.map(jnp.add, best.z, step), best.z), unused
        )
        gains = trial.values >= best.values - ROUNDING * eps * (1 + jnp.abs(best.values))
        is_better = is_first | (moves & gains & jnp.isfinite(trial.values))
        z, slope, curvature = (chosen(groups, is_better, trial[at], best[at]) for at in (0, 2, 3))
        best = Expansion(z, jnp.where(is_better, trial.values, best.values), slope, curvature)
        eased = jnp.where(damping > LEAST_DAMPING * DAMPING_FACTOR, damping / DAMPING_FACTOR, 0)
        damping = jnp.where(is_better, eased, jnp.maximum(damping * DAMPING_FACTOR, 1))
        return _Search(best, damping, is_done, is_found, steps + 1)

    count, size, clusters, width = groups.shape
    border = jnp.zeros((count, width, size))
    outer = (jnp.zeros((clusters, width, width)), border, border) if groups.has_outer else ()
    blank = Expansion(start, jnp.zeros(clusters), zeros, Matrix(jnp.zeros((count, size, size)), *outer))
    no = jnp.zeros(clusters, bool)
    first = _Search(blank, jnp.zeros(clusters), no, no, jnp.zeros((), int))
    return jax.lax.while_loop(
        lambda search: ~search.is_done.all() & (search.steps < most_steps), advance, first
    )


def _definite(groups: Groups, curvature: Matrix) -> Matrix:
    """Quadrature can do with any scale, so the prior's stands in where the curvature gives none."""
    if groups.has_outer:
        return curvature
    is_definite = jnp.isfinite(whitener(stop_gradient(curvature.inner))).all((1, 2), keepdims=True)
    return Matrix(jnp.where(is_definite, curvature.inner, np.eye(groups.shape[1], dtype=bool)))


class Mode(NamedTuple):
    """The conditional mode, the log of each cluster's integrand there, and the factor of its curvature."""

    z: Vector
    values: Array
    factor: Factor
    is_found: Array

    @property
    def laplace(self) -> Array:
        """The log of each cluster's integral, by Laplace's method."""
        return self.values - self.factor.half_log_dets


def quadratic_mode(integrand: Integrand) -> Mode:
    """For an integrand whose log is quadratic, one step of Newton's method is exact."""
    start = integrand.expansion(Vector.zeros(integrand.groups), integrand.unused)
    factor = Factor.of(integrand.groups, start.curvature)
    z = factor.solve(start.slope)
    return Mode(z, integrand.values(z), factor, jnp.asarray(True))


def highest_of(integrand: Integrand, points: np.ndarray) -> Vector:
    """For each group of a single grouping, the point at which its integrand is highest."""
    integrand = integrand.frozen
    zeros = Vector.zeros(integrand.groups).inner
    tried = jnp.asarray(points, zeros.dtype)
    values = jax.lax.map(lambda point: integrand.values(Vector(zeros + point)), tried)
    return Vector(tried[jnp.where(jnp.isfinite(values), values, -jnp.inf).argmax(0)])


def find_mode(
    integrand: Integrand, order: int = 1, start: Vector | None = None, most_steps: int = MAX_STEPS
) -> Mode:
    """Its derivatives are exact up to this `order`, since each step from the mode corrects one more."""
    groups = integrand.groups
    unused = integrand.unused
    start = Vector.zeros(groups) if start is None else start
    best, _, _, is_found, _ = stop_gradient(_search(integrand.frozen, start, unused, most_steps))
    factor = Factor.of(groups, _definite(groups, best.curvature))
    # Where the search ended on a kink the slope is not zero, and only its change may move the centre.
    offset = chosen(groups, is_found, Vector.zeros(groups), best.slope)
    z = best.z
    for _ in range(order):
        z = jax.tree.map(jnp.add, z, factor.solve(jax.tree.map(jnp.subtract, integrand.slope(z), offset)))
    there = integrand.expansion(z, unused) if order else best
    return Mode(z, there.values, Factor.of(groups, _definite(groups, there.curvature)), is_found.all())
