"""The Fisher information of a model whose effects are integrated out.

For a linear mixed model it is the exact matrix of `y ~ N(μ, A Aᵀ + R)`, which is

    F = dμᵀ V⁻¹ dμ + ½ tr(V⁻¹ dV V⁻¹ dV)

worked out through the sparse `S = (I + Aᵀ R⁻¹ A)⁻¹`. Any other model is given the matrix of the linear mixed
model that is nearest to it. Each row's score in a parameter is regressed on the scores of a shift and of a
linear map of its effects, over the effects' distribution. Those two stand for `dμ` and `dA`, and the residual
is information that no effect can hide. Every part is semi-definite, and needs no data.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.dataset import BLOCK_ELEMENTS, Data, tree_take
from mmljax.core.effects.blocks import (
    Factor,
    Matrix,
    Vector,
    diagonals,
    grams,
    plus_diagonals,
    times,
    whitener,
)
from mmljax.core.effects.conditional import Conditional
from mmljax.core.effects.groups import Groups
from mmljax.core.effects.rules import normal_points
from mmljax.core.fisher.families import SUM_TOLERANCE
from mmljax.core.fisher.information import Information, Query, Route, furthest_from_one
from mmljax.core.linalg import diagonal
from mmljax.core.spaces.layout import Theta, jvp_columns
from mmljax.core.status import Status
from mmljax.core.typing import Covariates, PyTree

# A row's matrix by quadrature or summation holds about this many numbers at once.
INTEGRAL_SIZE = 512
# Noise dilutes the third cumulant of an effect by the power 3/2 of its reliability. Information is the square
# of that, and higher cumulants lose more.
SHAPE_POWER = 3
# A residual of less than this share is the regression's ridge and rounding. It would swamp the information
# in a scale that is going to zero.
EXPLAINED = 1e-8

# From a step along the query's tangents to the shared parameters.
Displaced = Callable[[Array], Theta]


class Linear(NamedTuple):
    """A linear mixed model, whitened so that `R = I`. Changes have the parameters on their first axis.

    Attributes:
        loadings: `A`, on the axes (row, element of the row, coordinate of its effects).
        of_mean, of_loadings, of_noise: `dμ`, `dA` and `dR`. The last may be None.
        residual: Any other information, and the checks of the rows.
    """

    loadings: Array
    of_mean: Array
    of_loadings: Array
    of_noise: Array | None
    residual: Information


def exact_rows(conditional: Conditional, displaced: Displaced, p: int, data: Data) -> Linear:
    """The parts of a model that is linear already."""
    zeros = jnp.zeros(conditional.size)

    def parts(step: Array) -> tuple[Array, ...]:
        theta = displaced(step)

        def of_row(x: Covariates) -> tuple[Array, ...]:
            at_zero, slopes = jvp_columns(
                lambda z: conditional.moments(theta, z, x), zeros, jnp.eye(len(zeros))
            )
            mean, covariance, mass = at_zero
            return mean[:, None], slopes[0].T, covariance, mass

        return jax.vmap(of_row)(data.x)

    (_, loadings, noise, masses), (of_mean, of_loadings, of_noise, _) = jvp_columns(
        parts, jnp.zeros(p), jnp.eye(p)
    )
    white = whitener(noise) * (data.weights > 0)[:, None, None]
    mass = furthest_from_one(jax.lax.stop_gradient(masses))
    fault = jnp.where(jnp.abs(mass - 1) > SUM_TOLERANCE, Status.UNNORMALISED.value, Status.OK.value)
    return Linear(
        times(white, loadings),
        times(white, of_mean),
        times(white, of_loadings),
        times(times(white, of_noise), white.mT),
        Information(jnp.zeros((p, p)), jnp.zeros(p), fault.astype(int), mass),
    )


def _regressed(matrices: Array, p: int) -> tuple[Array, Array, Array, Array]:
    """From one row's information in the parameters and `z` at each of the `normal_points`.

    It returns `A`, then `dμ` and `dA` side by side, the information that those explain, and all there is.
    """
    size = matrices.shape[-1] - p
    points, weights = normal_points(size)
    factors = np.column_stack([np.ones(len(points)), points])
    count = factors.shape[1] * size
    squares = jnp.einsum(
        "ksr,kij->sirj", np.einsum("k,ks,kr->ksr", weights, factors, factors), matrices[:, p:, p:]
    )
    squares = squares.reshape(count, count)
    products = jnp.einsum("ks,kia->sia", weights[:, None] * factors, matrices[:, p:, :p]).reshape(count, p)
    # A row that sees its effects through one predictor has a singular matrix. Any solution fits alike.
    scale = diagonals(squares)
    ridge = jnp.where(scale > 0, jnp.finfo(scale.dtype).eps ** (2 / 3) * scale, 1)
    white = whitener(plus_diagonals(squares, ridge))
    explained = times(white, products)
    coefficients = times(white.mT, explained).reshape(-1, size, p)
    loadings = times(white[:size, :size], squares[:size, :size])
    return (
        loadings,
        times(loadings, coefficients).T,
        explained.T,
        jnp.tensordot(weights, matrices[:, :p, :p], 1),
    )


def _in_blocks(function: Callable[[Data], tuple[PyTree, PyTree]], data: Data, elements: int) -> PyTree:
    """`function` gives arrays by row, which are joined, and totals, which are stacked by block."""
    n = len(data.weights)
    blocks = min(n, -(-n * elements // BLOCK_ELEMENTS))
    if blocks <= 1:
        rows, totals = function(data)
        return rows, tree_take(totals, None)
    index = np.arange(blocks * -(-n // blocks)).reshape(blocks, -1)
    parts = tree_take(data, jnp.arange(index.size).reshape(index.shape) % n)
    parts = parts._replace(weights=jnp.pad(data.weights, (0, index.size - n)).reshape(index.shape))
    rows, totals = jax.lax.map(jax.checkpoint(function, prevent_cse=False), parts)
    return jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:])[:n], rows), totals


def nearest_rows(conditional: Conditional, displaced: Displaced, query: Query, data: Data) -> Linear:
    """The parts of the linear mixed model that is nearest to any other."""
    row = conditional.row
    p = query.tangents.shape[1]
    size = p + conditional.size
    points = normal_points(conditional.size)[0]

    def flattened(step: Array) -> Array:
        theta = displaced(step[:p])
        frames = conditional.frames(theta, moving=True)
        effects = jax.vmap(lambda z: conditional.effects(theta, frames, z)[0])(points + step[p:])
        return jax.vmap(lambda effects: row.layout.flatten(theta | effects))(effects)

    values, tangents = jvp_columns(flattened, jnp.zeros(size), jnp.eye(size))

    def of_row(x: Covariates) -> tuple[PyTree, ...]:
        def at(values: Array, tangents: Array) -> Information:
            theta = row.layout.unflatten(values)
            there = query._replace(theta=theta, tangents=tangents.T, sampled_at=theta)
            return row.fisher(there, Data(None, tree_take(x, None), jnp.ones(1)))

        found = jax.vmap(at, (0, 1))(values, tangents)
        # A mistake in the likelihood shows at the centre. Far from it, a check may fail only by rounding.
        return *_regressed(found.matrix, p), found.fault[0], found.mass[0]

    def block(rows: Data) -> tuple[PyTree, PyTree]:
        loadings, changes, explained, whole, faults, masses = jax.vmap(of_row)(rows.x)
        counts = (rows.weights > 0)[:, None, None]
        explained = grams(jnp.moveaxis(explained * counts, 1, 0))
        totals = ((whole * counts).sum(0), explained, faults.max(), furthest_from_one(masses))
        return (loadings * counts, changes * counts[..., None]), totals

    is_integrated = row.route(data.x) in {Route.SUM, Route.QUADRATURE}
    elements = len(points) * size * (size + INTEGRAL_SIZE * is_integrated)
    (loadings, changes), (wholes, explained, faults, masses) = _in_blocks(
        block, data._replace(y=None), elements
    )
    changes = jnp.moveaxis(changes, 1, 0)
    whole = wholes.sum(0)
    left = whole - explained.sum(0)
    counts = diagonal(left) > EXPLAINED * diagonal(whole)
    left = jnp.where(counts & counts[:, None], left, 0)
    residual = Information(left, counts * diagonal(whole), faults.max(), furthest_from_one(masses))
    return Linear(loadings, changes[..., :1], changes[..., 1:], None, residual)


def _of_shapes(
    conditional: Conditional, displaced: Displaced, p: int, groups: Groups, reliabilities: Array
) -> Array:
    """What the effects show of their laws' shapes, beyond a location and a scale, as of a t's tails.

    `reliabilities` are the shares of the variance of each row's `z` that the data explain.
    """
    total = jnp.zeros((p, p))
    for law, at, grouping in zip(conditional.laws, conditional.places, conditional.groupings, strict=True):
        if law.is_normal:
            continue
        points, weights = normal_points(law.size)

        def log_densities(step: Array, law: PyTree = law, points: np.ndarray = points) -> Array:
            theta = displaced(step)
            frame = law.frame(theta, moving=True)
            return jax.vmap(lambda z: law.at(theta, frame, z)[1])(points)

        logs, scores = jvp_columns(log_densities, jnp.zeros(p), jnp.eye(p))
        chances = jax.nn.softmax(logs + np.log(weights) + (points**2).sum(1) / 2)
        scores -= (scores @ chances)[:, None]
        reliability = reliabilities[:, at].mean(1)
        total += (groups.shares[:, grouping] @ reliability**SHAPE_POWER) * grams(scores * chances, scores)
    return total


def information_of(
    linear: Linear, conditional: Conditional, displaced: Displaced, groups: Groups
) -> Information:
    loadings, of_mean, of_loadings, of_noise, residual = linear
    ones = jax.tree.map(jnp.ones_like, Vector.zeros(groups))
    squares = times(loadings.mT, loadings)
    factor = Factor.of(groups, Matrix.summed(groups, squares).plus(ones))
    covariances = factor.inverse.of_rows(groups)
    # This is `I - S`. Its diagonal is taken from `S AᵀA`, which keeps its digits as a scale goes to zero.
    reliabilities = Vector.summed(groups, (covariances * squares).sum(2)).of_rows(groups)
    explained = plus_diagonals(
        jnp.where(np.eye(conditional.size, dtype=bool), 0, -covariances), reliabilities
    )
    # This is the change in `R⁻¹ A`, in the whitened basis.
    weighted = of_loadings if of_noise is None else of_loadings - times(of_noise, loadings)

    def through_effects(of_mean: Array, of_loadings: Array, weighted: Array) -> tuple[Vector, Matrix, Matrix]:
        shift = Vector.summed(groups, times(loadings.mT, of_mean)[..., 0])
        stretch = Matrix.summed(groups, times(loadings.mT, of_loadings), symmetric=False)
        of_precision = Matrix.summed(groups, times(of_loadings.mT, loadings) + times(loadings.mT, weighted))
        of_precision = factor.whitened_rows(factor.whitened_rows(of_precision).transposed)
        return factor.whitened(shift), factor.whitened_rows(stretch), of_precision

    shift, stretch, of_precision = jax.vmap(through_effects)(of_mean, of_loadings, weighted)
    added = grams(of_mean) + grams(times(of_loadings, explained), of_loadings)
    added += grams((of_precision, of_noise)) / 2
    if not conditional.is_normal:
        added += _of_shapes(conditional, displaced, len(added), groups, reliabilities)
    hidden = grams((shift, stretch))
    if of_noise is not None:
        hidden -= grams(times(times(of_noise, loadings), covariances), weighted + of_loadings)
    matrix = added - hidden + residual.matrix
    sizes = diagonal(added) + jnp.abs(diagonal(hidden)) + residual.abs_diagonal
    return residual._replace(matrix=(matrix + matrix.T) / 2, abs_diagonal=sizes)
