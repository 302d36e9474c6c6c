"""Draws and means of vector observations, from a log-likelihood and its support alone."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from mmljax.core.dataset import BLOCK_ELEMENTS
from mmljax.core.fisher.from_support import allowed_error, known_support
from mmljax.core.fisher.from_vectors import HALF_RULE_ERROR, grid_verdict, split_vector
from mmljax.core.likelihood.base import Likelihood
from mmljax.core.likelihood.numerical import Statistic, choose
from mmljax.core.quadrature.grids import grid_for
from mmljax.core.quadrature.integrand import Integrand
from mmljax.core.quadrature.vectors import NODES, Nodes, node_count, nodes_for, roughness
from mmljax.core.spaces import Space
from mmljax.core.spaces.layout import Theta
from mmljax.core.status import Status
from mmljax.core.typing import Covariates, PyTree

# A chain forgets its start by a factor of `1 - 1/w` a step, where the density is at most `w` times the
# proposal's. This many steps leave under 1e-4 of it at a ratio of 4, which a grid reaches only far in a tail.
CHAIN_STEPS = 32
# A proposal is tried on this many draws, and must keep this share of them as its effective sample size.
TRIALS = 256
LEAST_EFFICIENCY = 0.5
# The chain corrects the error of the grid, so that may be this large, as it is at a kink.
ROUGHEST = 2e-3

# From some keys to a draw for each.
Sampler = Callable[[Array], Array]


def _density(likelihood: Likelihood, theta: Theta, x: Covariates) -> tuple[Space, Integrand]:
    space = known_support(likelihood, x)
    cut = split_vector(likelihood, space, theta, x)
    return space, cut.integrand(*cut.head(theta, x))


def _uniform(key: Array) -> Array:
    """A number in (0, 1]."""
    return 1 - jax.random.uniform(key)


def _by_outcomes(space: Space, density: Integrand, keys: Array) -> Array:
    nodes = nodes_for(space, density, True)
    masses = jnp.exp(nodes.log_probabilities(density))
    places = jax.vmap(lambda key: choose(masses, _uniform(key))[0])(keys)
    is_sound = jnp.abs(masses.sum() - 1) <= allowed_error(masses.dtype)
    return jnp.where(is_sound, nodes.ys[places], jnp.nan)


def _by_chains(space: Space, density: Integrand, keys: Array) -> Array:
    """Each draw ends its own chain of Metropolis and Hastings, which proposes from the grid's histogram."""
    grid = grid_for(space, density, NODES[space.size][True])
    logs = Nodes(grid.ys, grid.log_weights).log_probabilities(density)
    masses = jnp.exp(logs)
    cumulative = jnp.cumsum(masses.ravel())
    mass = cumulative[-1]

    def propose(key: Array) -> tuple[Array, Array]:
        """A value, and the log of its importance weight."""
        first, second = jax.random.split(key)
        cell = jnp.minimum(jnp.searchsorted(cumulative, mass * _uniform(first)), masses.size - 1)
        y, log_volume = grid.within(space, cell, jax.random.uniform(second, (space.size,)))
        log_ratio = density.function(y) + log_volume - logs.ravel()[cell]
        return y, jnp.where(log_ratio < jnp.inf, log_ratio, -jnp.inf)

    def step(state: tuple[Array, Array], key: Array) -> tuple[tuple[Array, Array], None]:
        first, second = jax.random.split(key)
        y, log_ratio = propose(first)
        moves = log_ratio > state[1] + jnp.log(_uniform(second))
        return (jnp.where(moves, y, state[0]), jnp.where(moves, log_ratio, state[1])), None

    def chain(key: Array) -> Array:
        start = jnp.full(space.shape, jnp.nan, density.dtype), jnp.asarray(-jnp.inf, density.dtype)
        return jax.lax.scan(step, start, jax.random.split(key, CHAIN_STEPS))[0][0]

    ratios = jnp.exp(jax.vmap(propose)(jax.random.split(jax.random.key(0), TRIALS))[1])
    error = roughness(masses[..., None], range(space.size))[0]
    is_sound = (error <= ROUGHEST) & (jnp.abs(mass - 1) <= allowed_error(mass.dtype) + error)
    is_sound &= ratios.mean() ** 2 >= LEAST_EFFICIENCY * (ratios**2).mean()
    return jnp.where(is_sound, jax.vmap(chain)(keys), jnp.nan)


def draw_vectors(likelihood: Likelihood, key: Array, theta: Theta, x: Covariates, n: int) -> Array:
    """Draw `n` rows. One is NaN unless its density has a mass of 1, and is smooth enough for the grid."""

    def rows(x: Covariates, keys: Array) -> Array:
        space, density = _density(likelihood, theta, x)
        return (_by_outcomes if space.discrete else _by_chains)(space, density, keys).astype(float)

    keys = jax.random.split(key, n)
    if x is None:
        return rows(None, keys)
    space = likelihood.support_of_rows(x)
    assert space is not None
    most = max(1, BLOCK_ELEMENTS // (node_count(space, True) * space.size))
    # Blocks of a size that divides the rows compile once.
    size = next(size for size in range(min(n, most), 0, -1) if n % size == 0)
    return jax.lax.map(lambda row: rows(*row)[0], (x, keys[:, None]), batch_size=size)


def vector_integrals(
    likelihood: Likelihood, f: Statistic, theta: Theta, x: Covariates
) -> tuple[Array, PyTree]:
    """The mass of one row's density, and the mean of `f(y)`.

    Each is NaN if it does not converge, and so is the mean if the mass is not 1.
    """
    space, density = _density(likelihood, theta, x)
    nodes = nodes_for(space, density, True)
    masses = jnp.exp(nodes.log_probabilities(density))[..., None]
    ys = nodes.ys.reshape(-1, *space.shape).astype(float)
    shapes = jax.eval_shape(f, ys[0])
    _, unravel = ravel_pytree(jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), shapes))
    values = jax.vmap(lambda y: jnp.append(1.0, ravel_pytree(f(y))[0]))(ys)
    terms = jnp.where(masses > 0, masses * values.reshape(*masses.shape[:-1], -1), 0)
    add_up = partial(jnp.sum, axis=tuple(range(terms.ndim - 1)))
    sums = add_up(terms)
    errors = jnp.zeros_like(sums)
    if not space.discrete:
        errors = roughness(terms, range(space.size)) / (add_up(jnp.abs(terms)) + jnp.finfo(sums.dtype).tiny)
    mass = sums[0]
    status = grid_verdict(mass, jnp.zeros(()), errors[0])
    is_sound = (status == Status.OK.value) & (errors[1:] <= HALF_RULE_ERROR)
    means = jnp.where(is_sound, sums[1:] / mass, jnp.nan)
    return jnp.where(status == Status.INEXACT_FISHER.value, jnp.nan, mass), unravel(means)
