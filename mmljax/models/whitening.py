"""The priors of a linear predictor, in a basis in which the design is white.

There they depend on the units and the origin of no column, and a nearly collinear design is like any other.

The design of a padded twin ends in columns of zeros, and its scales give their number as `spare`. Their rows
and columns of `root` are zero, so their coefficients affect nothing.
"""

import math
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln

from mmljax.core.dataset import TALL, Data, over_blocks
from mmljax.core.length import LOG_TAU
from mmljax.core.linalg import diagonal, invert
from mmljax.core.padding import WIDTHS, in_use
from mmljax.core.prior.factors import Prior
from mmljax.core.prior.scales import Scales
from mmljax.core.spaces.layout import Theta
from mmljax.core.typing import AnyArray
from mmljax.models import priors
from mmljax.models.columns import named
from mmljax.models.priors import Fixed, Requirements

EPSILON = 2.0**-52
# Rounding may move a whitened column by this share of its spread. Lengths are then good to 0.001 nit.
BLURRED = 3e-3
# The solver takes a column for redundant when under 1e-12 of it is new. Counted this many times over, its
# own rounding error is BLURRED just before that.
OWN_ROUNDING = 16
# Up to this many columns, plain loops replace LAPACK, whose batched calls can deadlock on a few cores.
# A padded design, with `y` beside it, must be within it too: Householder's method mishandles zero columns.
LOOPED = max(WIDTHS) + 1
# While no column's variance inflation factor passes this, the cross-products keep ten digits of the factor.
INFLATION = 1e5
# Below this, the terms of a sum of squares are near to underflow.
SMALLEST = 1e-280


def spare_columns(scales: Scales) -> Array | int:
    """How many of the design's columns are padding."""
    return scales.get("spare", 0)


def used_columns(scales: Scales) -> AnyArray:
    """A flag for each column of the design that is not padding."""
    return in_use(len(scales["means"]), spare_columns(scales))


def triangular_factor(table: Array) -> Array:
    """The square `R` of a QR factorisation. That of modified Gram-Schmidt is as accurate as Householder's."""
    rows, k = table.shape
    if k > LOOPED:
        return jnp.linalg.qr(jnp.pad(table, [(0, max(0, k - rows)), (0, 0)]), mode="r")
    sizes = jnp.abs(table).max(0)
    sizes = jnp.where(sizes > 0, sizes, 1)

    def eliminate(rest: Array, j: Array) -> tuple[Array, Array]:
        length = jnp.linalg.norm(rest[j])
        unit = rest[j] / jnp.where(length > 0, length, 1)
        row = jnp.where(jnp.arange(k) >= j, (rest * unit).sum(1), 0)
        return rest - row[:, None] * unit, row

    return jax.lax.scan(eliminate, (table / sizes).T, jnp.arange(k))[1] * sizes


def _triangular_inverse(root: Array) -> Array:
    k = len(root)
    if k > LOOPED:
        return solve_triangular(root, jnp.eye(k))

    def substitute(done: Array, inverse: Array) -> Array:
        i = k - 1 - done
        return inverse.at[i].set(((jnp.arange(k) == i) - (root[i][:, None] * inverse).sum(0)) / root[i, i])

    return jax.lax.fori_loop(0, k, substitute, jnp.zeros_like(root)) if k else root


def _factor_of(table: Callable[[Data], Array], rows: Data) -> Array:
    """The `triangular_factor` of `table(rows)`. Of a tall one, Cholesky's is much cheaper where it serves."""
    if len(rows.weights) <= TALL:
        return triangular_factor(table(rows))

    def by_blocks() -> Array:
        # The blocks' factors, one above another, have the factor of the whole.
        roots = over_blocks(lambda block: triangular_factor(table(block)), rows, 1)
        return triangular_factor(roots.reshape(-1, roots.shape[-1]))

    products = over_blocks(lambda block: table(block).T @ table(block), rows, 1).sum(0)
    squares = jax.lax.stop_gradient(diagonal(products))
    correlation = jax.lax.stop_gradient(products) / jnp.outer(squares**0.5, squares**0.5)
    inverse, pivots = invert(correlation)
    serves = jnp.all((pivots > 0) & (diagonal(inverse) < INFLATION) & (squares > SMALLEST))
    return jax.lax.cond(serves, lambda: jnp.linalg.cholesky(products).T, by_blocks)


def largest(table: Array, factors: Array) -> Array:
    """The largest magnitude in each column, once the rows are multiplied by these `factors`."""
    rows = Data(None, table, factors)
    return over_blocks(lambda block: jnp.abs(block.weights[:, None] * block.x).max(0), rows, 1).max(0)


def whiten(y: Array, weights: Array, table: Array, *, centred: bool) -> Scales:
    """Summaries of the least-squares problem, from a QR factorisation, which does not square its condition.

    Returns:
        `centre`, `spread`: Those of `y`. Unless `centred`, they are zero and the root mean square.
        `means`, `root`: Those of the columns, whose covariance is `root.T @ root`. It is triangular.
        `projection`, `residual`: `y` along each whitened column, and the root mean square of what is left.
        `size`, `sizes`: The largest magnitudes of `y` and of each column, which set their rounding errors.
        `rows`: The sum of the weights.
    """
    k = table.shape[1]
    rows = Data(y, table, weights / weights.sum())
    # Measured from one of its own values, a constant column is exactly zero. A discounted row may be so far
    # out that the others would lose their digits to it.
    heaviest = jnp.argmax(weights)
    origin = centred * jnp.append(table[heaviest], y[heaviest])

    def offsets(block: Data) -> Array:
        return jnp.column_stack([block.x, block.y]) - origin

    shift = centred * over_blocks(lambda block: block.weights @ offsets(block), rows, k + 1).sum(0)
    means = origin + shift
    root = _factor_of(lambda block: jnp.sqrt(block.weights)[:, None] * (offsets(block) - shift), rows)
    moments = priors.moments(y, weights)
    return {
        "centre": centred * moments["centre"],
        "spread": moments["spread"] if centred else jnp.hypot(moments["centre"], moments["spread"]),
        "means": means[:k],
        "root": root[:k, :k],
        "projection": root[:k, k],
        "residual": jnp.abs(root[k, k]),
        "size": jnp.abs(y).max(),
        "sizes": largest(table, jnp.ones(len(y))),
        "rows": weights.sum(),
    }


def inverse_root(scales: Scales) -> Array:
    """The inverse of `root`, with ones in place of any zeros on its diagonal."""
    root = scales["root"]
    return _triangular_inverse(root + jnp.diag((jnp.diag(root) == 0) * 1.0))


def solved(scales: Scales) -> Scales:
    """The summaries, with what follows from inverting `root`.

    `blur` is the rounding error of each whitened column, as a share of its spread, and at most 1. `slopes`
    are the least-squares coefficients, or zero if a column is blurred.
    """
    lost = jnp.diag(scales["root"]) == 0
    inverse = inverse_root(scales)
    errors = EPSILON * scales["sizes"][:, None] * jnp.abs(inverse)
    blur = jnp.maximum(errors.sum(0), OWN_ROUNDING * jnp.diag(errors))
    blur = jnp.where(lost | ~(blur < 1), 1, blur) * used_columns(scales)
    slopes = jnp.where((blur < BLURRED).all(), inverse @ scales["projection"], 0)
    return scales | {"blur": blur, "slopes": slopes}


def _log_determinant(root: Array, used: AnyArray) -> Array:
    return jnp.log(jnp.abs(diagonal(root)) + ~used).sum()


def normal_in(root: Array, value: Array, used: AnyArray) -> Array:
    """The log-density of the `used` elements of `value`, if triangular `root @ value` is standard normal."""
    return _log_determinant(root, used) - (((root @ value) ** 2).sum() + used.sum() * LOG_TAU) / 2


def student_in(root: Array, value: Array, used: AnyArray, df: float) -> Array:
    """`normal_in`, for a vector for which `root @ value` has the standard multivariate t distribution."""
    count = used.sum()
    power = (count + df) / 2
    constant = gammaln(power) - math.lgamma(df / 2) - count / 2 * math.log(df * math.pi)
    squares = ((root @ value) ** 2).sum()
    return constant + _log_determinant(root, used) - power * jnp.log1p(squares / df)


def g_prior(columns: str) -> Prior:
    """Zellner's (1986) g-prior: each whitened column's coefficient is normal, with the SD of `y`."""
    return Prior(
        lambda value, scales: normal_in(scales["root"] / scales["spread"], value, used_columns(scales)),
        lambda scales: f"normal, of SD {scales['spread']:.3g}, once the columns ({columns}) are whitened",
        normalised=True,
        vague=True,
    )


def on_average(level: Prior) -> Prior:
    """The intercept's prior, given the coefficients, from that of the predictor at the columns' means."""

    def log_density(value: Array, scales: Scales, theta: Theta, fixed: Fixed = None) -> Array:
        return level.at("level", {"level": value + scales["means"] @ theta["coefficients"]}, scales, fixed)

    def describe(scales: Scales, fixed: Fixed = None) -> str:
        return f"at the mean of x: {level.describe(scales, fixed)}"

    return Prior(log_density, describe, normalised=True, vague=level.vague)


def full_rank(names: Sequence[Hashable], intercept: bool) -> Requirements:
    """What a g-prior needs of the design. The first column that fails is the one that is named."""
    count = len(names) + intercept

    def is_new(place: int) -> Callable[[Scales], Array]:
        return lambda scales: scales["blur"][place] < BLURRED

    few = (
        f"there are fewer rows than the {count} coefficients. Leave out some of the columns ({named(names)})"
    )
    requires = {few: lambda scales: scales["rows"] >= count - spare_columns(scales)}
    empty = "constant" if intercept else "zero"
    for place, name in enumerate(names):
        again = " (listed again)" * (name in names[:place])
        fault = (
            f"{empty}, or collinear with the columns before it ({named(names[:place])})" if place else empty
        )
        message = (
            f"column {name!r}{again} of `x` is {fault}, to within rounding error. Leave it out; or, if the "
            "columns vary little for their size, centre them"
        )
        requires.setdefault(message, is_new(place))
    return requires
