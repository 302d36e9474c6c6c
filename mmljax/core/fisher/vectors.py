"""The Fisher matrices of NumPyro's families of vectors and matrices, and of our autoregression."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.linalg import solve_triangular

from mmljax.core.fisher.squares import Square, radial_t
from mmljax.core.linalg import matmul
from mmljax.core.series.autoregression import Autoregression
from mmljax.core.special import trigamma_excess


def _batched(d: dist.Distribution, argument: Array, rank: int) -> Array:
    """An argument with `rank` axes of its own, after all those of the batch."""
    own = jnp.shape(argument)[jnp.ndim(argument) - rank :]
    return jnp.broadcast_to(jnp.asarray(argument, float), d.batch_shape + own)


def _whiten_mean(root: Array, change: Array) -> Array:
    return solve_triangular(root, change[..., None], lower=True)[..., 0]


def _whiten_root(root: Array, change: Array) -> Array:
    """The change in `Σ = root rootᵀ`, in the basis in which `Σ` is the identity."""
    whitened = solve_triangular(root, jnp.tril(change), lower=True)
    return whitened + whitened.mT


def _whiten_shape(root: Array, change: Array) -> Array:
    """The same, without the part that only changes the size of `Σ`."""
    whitened = _whiten_root(root, change)
    d = root.shape[-1]
    return whitened - jnp.trace(whitened, axis1=-2, axis2=-1)[..., None, None] * np.eye(d) / d


def _log_size(root: Array) -> Array:
    return jnp.log(jnp.abs(jnp.diagonal(root, axis1=-2, axis2=-1))).mean(-1)


def multivariate_normal(d: dist.MultivariateNormal | dist.LowRankMultivariateNormal) -> list[Square]:
    root = _batched(d, d.scale_tril, 2)
    loc = jnp.broadcast_to(d.loc, root.shape[:-1])
    return [Square(1.0, loc, partial(_whiten_mean, root)), Square(0.5, root, partial(_whiten_root, root))]


def multivariate_t(d: dist.MultivariateStudentT) -> list[Square]:
    root = _batched(d, d.scale_tril, 2)
    loc = jnp.broadcast_to(d.loc, root.shape[:-1])
    df = jnp.asarray(d.df, float)
    (size,) = d.event_shape
    share = (df + size) / (df + size + 2)
    return [
        Square(share[..., None], loc, partial(_whiten_mean, root)),
        Square(share[..., None, None] / 2, root, partial(_whiten_shape, root)),
        *radial_t(df, _log_size(root), size),
    ]


def matrix_normal(d: dist.MatrixNormal) -> list[Square]:
    """The data show the shape of each of the two covariances, but only the product of their sizes."""
    rows = _batched(d, d.scale_tril_row, 2)
    columns = _batched(d, d.scale_tril_column, 2)
    n, p = d.event_shape

    def whiten_mean(change: Array) -> Array:
        return solve_triangular(columns, solve_triangular(rows, change, lower=True).mT, lower=True)

    return [
        Square(1.0, _batched(d, d.loc, 2), whiten_mean),
        Square(p / 2, rows, partial(_whiten_shape, rows)),
        Square(n / 2, columns, partial(_whiten_shape, columns)),
        Square(2.0 * n * p, _log_size(rows) + _log_size(columns)),
    ]


def conditional_autoregression(d: dist.CAR) -> list[Square]:
    """A normal's precision carries the same information as its covariance. It must be symmetric."""
    precision = _batched(d, d.precision_matrix, 2)
    root = jnp.where(jnp.isclose(precision, precision.mT, atol=0), jnp.linalg.cholesky(precision), jnp.nan)
    return [
        Square(1.0, _batched(d, d.loc, 1), lambda change: (root * change[..., None]).sum(-2)),
        Square(0.5, root, partial(_whiten_root, root)),
    ]


def circulant_normal(d: dist.CirculantNormal) -> list[Square]:
    """The Fourier coefficients are independent. Each stands for its conjugate too, unless it is real."""
    (n,) = d.event_shape
    spectrum = _batched(d, d.covariance_rfft, 1)
    repeats = np.where(2 * np.arange(n // 2 + 1) % n, 2.0, 1.0)

    def whiten_mean(change: Array) -> Array:
        return jnp.fft.irfft(jnp.fft.rfft(change) / jnp.sqrt(spectrum), n)

    return [Square(1.0, _batched(d, d.loc, 1), whiten_mean), Square(repeats / 2, jnp.log(spectrum))]


def wishart(d: dist.WishartCholesky | dist.InverseWishartCholesky) -> list[Square]:
    """The degrees of freedom `ν` are orthogonal to the mean `νΣ`, or for the inverse to `Σ/ν`."""
    df = jnp.asarray(d.concentration, float)[..., None]
    power = 0.5 if isinstance(d, dist.WishartCholesky) else -0.5
    root = _batched(d, d.scale_tril, 2) * df[..., None] ** power
    j = np.arange(d.event_shape[-1])
    ratio = df / jnp.where(df > j, df - j, jnp.nan)
    of_df = trigamma_excess((df - j) / 2) * ratio**2 + j * ratio / 2
    return [
        Square(df[..., None] / 2, root, partial(_whiten_root, root)),
        Square(of_df.sum(-1), jnp.log(df[..., 0])),
    ]


def dirichlet(d: dist.Dirichlet) -> list[Square]:
    """`diag(ψ₁(a)) - ψ₁(Σa) 11ᵀ`, as what a draw tells of the shares, and then of the total."""
    a = jnp.asarray(d.concentration, float)
    total = a.sum(-1, keepdims=True)
    both = jnp.concatenate([a, total], -1)
    excess = trigamma_excess(both)
    on_log = both + excess
    share = both / on_log
    # This is `1/ψ₁(a)`, and `shortfall` is how far that is below `a`.
    inverse = both * share
    shortfall = excess * share
    summed = inverse[..., :-1].sum(-1)
    # The two forms of `1/ψ₁(Σa) - Σ 1/ψ₁(a)` cancel at opposite ends.
    gap = jnp.where(
        total[..., 0] < 1, inverse[..., -1] - summed, shortfall[..., :-1].sum(-1) - shortfall[..., -1]
    )

    def of_shares(change: Array) -> Array:
        return change - share[..., :-1] * ((a * change).sum(-1) / summed)[..., None]

    return [
        Square(on_log[..., :-1], jnp.log(a), of_shares),
        Square(gap / summed * on_log[..., -1], jnp.log(total[..., 0])),
    ]


def autoregression(d: Autoregression) -> list[Square]:
    """Each value is normal given those before it, so `F` is a sum over their predictions and errors."""
    innovations = d.innovations
    counts = innovations.counts(d.shape()[0])
    root = innovations.root()
    precisions = counts * jnp.exp(-2 * innovations.log_sds)
    if d.loc.ndim:
        of_mean = Square(1 / d.sd**2, d.loc, lambda change: jnp.concatenate(innovations.whiten(change)))
    else:
        of_mean = Square((precisions * (1 - innovations.predictors.sum(1)) ** 2).sum() / d.sd**2, d.loc)
    return [
        of_mean,
        Square(precisions[:, None], innovations.predictors, lambda change: matmul(change, root)),
        Square(2 * counts, innovations.log_sds + jnp.log(d.sd)),
    ]
