"""The default prior of the covariance `Σ` of a group's correlated effects.

Let `S` be the covariance with which a group of average size would estimate its own effects. Jeffreys's prior
is `det(Σ + S)^(-(q + 1)/2)`, for `q` effects, and under it the estimate would be REML's. The matrix F
distribution of Mulder and Pericchi (2018), "The matrix-F prior for estimating and testing covariance
matrices", is that prior made proper. It depends only on the eigenvalues of `S⁻¹Σ`, and so on no column's
units, origin or baseline.
"""

import math

import jax.numpy as jnp
from jax import Array
from scipy.special import multigammaln

from mmljax.core.effects.blocks import whitener
from mmljax.core.linalg import diagonal

# Far above `S`, a standard deviation's tail falls as this power of it. It is the pull, in groups, on a lone
# effect's estimate. So groups that are a million times more spread than the noise cost only 7 nits more.
TAIL = 0.5


def cholesky(correlation: Array) -> Array:
    """The lower factor, without LAPACK, whose batched calls can deadlock."""
    return jnp.tril(correlation @ whitener(correlation).T)


def _log_determinant(matrix: Array) -> Array:
    return -2 * jnp.log(diagonal(whitener(matrix))).sum()


def log_matrix_f(sd: Array, correlation: Array, root: Array) -> Array:
    """The joint log-density of the deviations and the correlations, where `S⁻¹ = root.T @ root`.

    `root` is triangular. Near zero the prior of one variance is flat. Several get the further factor
    `√det Σ` of Chung and others (2015), "Weakly informative prior for point estimation of covariance matrices
    in hierarchical models", without which a few groups often give a correlation of exactly ±1.
    """
    q = len(sd)
    lower = (q + 1 + (q > 1)) / 2
    upper = (q - 1 + TAIL) / 2
    constant = float(multigammaln(lower + upper, q) - multigammaln(lower, q) - multigammaln(upper, q))
    factor = cholesky(correlation)
    relative = (root * sd) @ factor
    log_sds = jnp.log(sd).sum()
    log_root = jnp.log(jnp.abs(diagonal(root))).sum()
    log_det = 2 * (log_root + log_sds + jnp.log(diagonal(factor)).sum())
    log_det_sum = _log_determinant(jnp.eye(q) + relative @ relative.T)
    log_jacobian = (q + 1) * log_root + q * (math.log(2) + log_sds)
    return constant + (lower - (q + 1) / 2) * log_det - (lower + upper) * log_det_sum + log_jacobian


def log_uniform_correlation(q: int) -> float:
    """Minus the log of the volume of the correlation matrices, from Lewandowski, Kurowicka and Joe (2009)."""
    return float(q * math.lgamma((q + 1) / 2) - multigammaln((q + 1) / 2, q))
