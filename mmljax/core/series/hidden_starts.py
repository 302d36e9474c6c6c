"""Starts for a hidden Markov model, each of which shares the rows among the states in a different way."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.dataset import Data, tree_take
from mmljax.core.fisher.information import Query
from mmljax.core.linalg import add_diagonal, diagonal, invert
from mmljax.core.model import Model
from mmljax.core.optimise.objective import Problem
from mmljax.core.optimise.starts import first_start
from mmljax.core.prior.scales import Scales
from mmljax.core.spaces.layout import Theta

# A row keeps this weight in the other states, so that none starts without rows or without spread.
SPILL = 0.02
# States that last show in an average over this many neighbours on each side.
REACH = 4
# A random start may give a state to each of this many stretches of the sequence.
STRETCHES = 12
# The component takes this many scoring steps towards a state's rows, each the best of these lengths.
STEPS = 2
LENGTHS = (0.0, 1.0, 0.3, 0.05)
# This share is added to the diagonal of `F`, which the rows of one state may leave singular.
RIDGE = 1e-6


def start_count(k: int) -> int:
    """Each of the four kinds of start is used again, at random, for each state past the second."""
    return 4 * (k - 1) if k > 1 else 1


def _ranks(values: Array, weights: Array) -> Array:
    """For each value, the share of the rows that come before it in order."""
    order = jnp.argsort(jnp.where(weights > 0, values, jnp.inf))
    return jnp.zeros(len(values)).at[order].set((jnp.arange(len(values)) + 0.5) / weights.sum())


def _smoothed(values: Array, weights: Array) -> Array:
    def total(part: Array) -> Array:
        padded = jnp.pad(part, REACH)
        return sum((padded[at : at + len(part)] for at in range(1, 2 * REACH + 1)), padded[: len(part)])

    return total(weights * values) / jnp.maximum(total(weights), 1)


def _states(data: Data, k: int, key: Array, number: Array) -> Array:
    """A state for each row: by its value, by its neighbours' level or spread, or by its place."""
    weights = data.weights
    columns = data.y.reshape(len(weights), -1)
    known = (weights[:, None] > 0) & ~jnp.isnan(columns)
    centred = jnp.where(known, columns - columns.mean(0, where=known), 0)
    sizes = jnp.abs(centred).sum(0)
    direction, cuts, stretches = jax.random.split(jax.random.fold_in(key, number), 3)
    values = (centred / jnp.where(sizes > 0, sizes, 1)) @ jax.random.normal(direction, sizes.shape)
    stretch = (jnp.arange(len(weights)) * STRETCHES / weights.sum()).astype(int).clip(0, STRETCHES - 1)
    places = jnp.where(number < 4, jnp.arange(STRETCHES), jax.random.permutation(stretches, STRETCHES))
    features = [values, _smoothed(values, weights), _smoothed(jnp.abs(values), weights), places[stretch]]
    shares = jnp.where(number < 4, 1, jax.random.uniform(cuts, (k,), minval=0.1) ** 2)
    ranks = _ranks(jnp.stack(features)[number % 4], weights)
    return (ranks[:, None] > jnp.cumsum(shares)[:-1] / shares.sum()).sum(1)


def _towards(component: Model, scales: Scales | None, key: Array, data: Data) -> Theta:
    """Parameters of the component that suit these weighted rows, under the prior that `scales` give."""
    problem = Problem(component, "mml", scales=scales)
    layout = problem.layout
    still = jnp.zeros(layout.size)

    def improved(_: int, point: Array) -> Array:
        def cost(step: Array) -> Array:
            return problem.cost(data, point, step)[0]

        theta = layout.theta(point)
        query = Query(theta, layout.tangents(point, still, jnp.eye(layout.size)), False, key, theta)
        fisher = component.likelihood.fisher(query, data).matrix
        step = -invert(add_diagonal(fisher, RIDGE * diagonal(fisher)))[0] @ jax.grad(cost)(still)
        steps = np.array(LENGTHS)[:, None] * jnp.where(jnp.isfinite(step), step, 0)
        return layout.move(point, steps[jnp.argmin(jax.vmap(cost)(steps))])

    own = Problem(component, "mml", scales=component.scales_of(data))
    return layout.theta(jax.lax.fori_loop(0, STEPS, improved, first_start(own, data, key, {})))


def hidden_start(
    component: Model, k: int, data: Data, scales: Scales | None, key: Array, number: Array
) -> Theta:
    """The start of this `number`. `data` and `scales` are as the component takes them."""
    members = jax.nn.one_hot(_states(data, k, key, number), k) * data.weights[:, None]
    moves = 1 + members[:-1].T @ members[1:]
    weights = members.T + SPILL * data.weights
    thetas = jax.vmap(lambda weights: _towards(component, scales, key, data._replace(weights=weights)))(
        weights
    )
    return {"transitions": moves / moves.sum(1, keepdims=True)} | thetas


def in_order(theta: Theta, first: str) -> Theta:
    """The same model, with its states in order of the first element of the parameter `first`."""
    order = jnp.argsort(theta[first].reshape(len(theta[first]), -1)[:, 0])
    ordered = tree_take(theta, order)
    return ordered | {"transitions": ordered["transitions"][:, order]}
