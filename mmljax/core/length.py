"""The MML87 length: `-log h + ½ log det F + (p/2) log κ_p` for the estimate, `-log f + p/2` for the data."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.linalg import invert

# Mean squared errors per dimension of the best known quantising lattices: Z, A2, A3*, D4, D5*, E6*, E7*, E8.
KAPPA = (1 / 12, 0.080187537, 0.078543281, 0.076603235, 0.075625443, 0.074243697, 0.073116493, 0.071682099)


def lattice_term(p: int) -> float:
    """`(p/2) log κ_p`. Above eight dimensions it is Wallace's approximation."""
    if p == 0:
        return 0.0
    if p <= len(KAPPA):
        return p / 2 * math.log(KAPPA[p - 1])
    return -p / 2 * math.log(2 * math.pi * math.e) + math.log(p * math.pi) / 2 - np.euler_gamma


def cell_edge(p: int) -> float:
    """`1/√κ_p`, in standard errors. It rises from 3.46 for one parameter to 4.13 for very many.

    A cell has the volume `(κ_p^p det F)^(-1/2)`, and is a cube in coordinates in which `F` is the identity.
    The region code charges for the same volume, with the region's covariance in place of `F⁻¹`.
    """
    return math.exp(-lattice_term(p) / p) if p else math.nan


def constant_terms(p: int) -> float:
    """The terms of the length that depend on nothing but the number of parameters."""
    return lattice_term(p) + p / 2


@jax.custom_jvp
def half_log_det(matrix: Array) -> tuple[Array, Array]:
    """`½ log det`, which is not finite unless the matrix is positive definite, and the matrix's pivots."""
    pivots = invert(matrix)[1]
    return jnp.log(pivots).sum() / 2, pivots


@half_log_det.defjvp
def _half_log_det_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    inverse, pivots = invert(primals[0])
    return (jnp.log(pivots).sum() / 2, pivots), ((inverse * tangents[0]).sum() / 2, jnp.zeros_like(pivots))
