"""The likelihood of a hidden Markov model, whose chain starts from its stationary distribution.

Its information is that of the values together with their states, as a mixture's is: a multinomial for each
row of the transitions, and the component's for each state's share of the rows. The values alone carry less,
so the length errs long.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.dataset import Data
from mmljax.core.fisher.information import Information, Query, Route, furthest_from_one, gram
from mmljax.core.likelihood.base import Forecast, Likelihood
from mmljax.core.linalg import diagonal
from mmljax.core.margins.base import Margins
from mmljax.core.mixture.model import MixtureLikelihood
from mmljax.core.series.forecasts import PATHS, angles_of, from_draws
from mmljax.core.series.sequential import Sequential, require_past, states_before
from mmljax.core.spaces import Simplex, Space
from mmljax.core.spaces.layout import Layout, Theta, jvp_columns, stacked
from mmljax.core.typing import Covariates, PyTree

# With this chance of every move, a chain that cannot leave some states still has one stationary distribution.
LEAK = 1e-30
# A density that falls by this many nits on both sides of a value, within its cell, holds that value alone.
SPIKE = 4.0


def stationary_distribution(transitions: Array) -> Array:
    """By state reduction, which subtracts nothing and so keeps its digits (Grassmann et al. 1985)."""
    matrix = transitions + LEAK
    arrivals = []
    for last in range(len(matrix) - 1, 0, -1):
        arrivals.append(matrix[:last, last] / matrix[last, :last].sum())
        matrix = matrix[:last, :last] + jnp.outer(arrivals[-1], matrix[last, :last])
    shares = jnp.ones(1)
    for arriving in reversed(arrivals):
        shares = jnp.append(shares, (shares * arriving).sum())
        shares /= shares.sum()
    return shares


def _moved(shares: Array, transitions: Array) -> Array:
    return (shares[:, None] * transitions).sum(0)


def _forward(transitions: Array, logs: Array) -> tuple[Array, Array, Array]:
    """From each row's log-density in each state: the states' chances before it and after it, and its own."""
    largest = jax.lax.stop_gradient(logs.max(1))
    densities = jnp.exp(logs - jnp.where(jnp.isfinite(largest), largest, 0)[:, None])

    def advance(before: Array, densities: Array) -> Array:
        joint = before * densities
        return _moved(joint / joint.sum(), transitions)

    before = states_before(advance, stationary_distribution(transitions), densities)
    joint = before * densities
    return before, joint / joint.sum(1, keepdims=True), jnp.log(joint.sum(1)) + largest


class HiddenMarkovLikelihood(Sequential):
    """Its parameters are `transitions`, and the component's with the states on a new first axis."""

    has_observed_errors = True

    def __init__(self, component: Likelihood, k: int) -> None:
        spaces = {name: stacked(space, k) for name, space in component.layout.spaces.items()}
        super().__init__(Layout({"transitions": stacked(Simplex((k,)), k)} | spaces))
        self.component = component
        self.k = k
        moves, *others = (np.r_[at].reshape(k, -1) for at in self.layout.elements)
        self.state_places = np.hstack(others), moves
        # Each value comes from a mixture, whose weights are the states' chances given the past.
        self.mixture = MixtureLikelihood(component, k)
        self.takes_covariates = component.takes_covariates
        self.support_varies = component.support_varies

    def _thetas(self, theta: Theta) -> Theta:
        return {name: theta[name] for name in self.component.layout.spaces}

    def _x(self, x: Covariates) -> Covariates:
        # The component refuses an `x` that the model was not told to ignore.
        return None if self.takes_covariates and not self.component.takes_covariates else x

    def _logs(self, theta: Theta, data: Data) -> Array:
        """Each row's log-density in each state. Padding copies other rows, so it is as finite as they are."""
        rows = data._replace(x=self._x(data.x))
        return jax.vmap(self.component.log_probs, (0, None), 1)(self._thetas(theta), rows)

    def total(self, theta: Theta, data: Data, *, row_elements: int = 1) -> Array:
        logs = _forward(theta["transitions"], self._logs(theta, data))[2]
        # After an impossible row, the states' chances are undefined.
        is_possible = ~jnp.any((logs == -jnp.inf) & (data.weights > 0))
        return jnp.where(is_possible, jnp.where(data.weights > 0, logs, 0).sum(), -jnp.inf)

    def hidden_states(self, theta: Theta, data: Data) -> Array:
        """The derivative of the forward pass is the backward pass."""

        def total(logs: Array) -> Array:
            return (data.weights * _forward(theta["transitions"], logs)[2]).sum()

        return jax.grad(total)(self._logs(theta, data))

    def has_collapsed(self, theta: Theta, data: Data, widths: Array) -> Array:
        """Whether a state is far narrower than cells of these `widths`, about a row that it holds."""
        logs = self._logs(theta, data)
        states = self.hidden_states(theta, data)
        steps = widths / 2 * np.eye(widths.size).reshape(-1, *widths.shape)

        def is_spike(step: Array) -> Array:
            below, above = (self._logs(theta, data._replace(y=data.y + side)) for side in (-step, step))
            # A face outside the support has no density, whatever the formula gives there.
            is_level = (below > logs - SPIKE) | (above > logs - SPIKE)
            return jnp.any(~is_level & (states > 0.5))

        return jax.lax.map(is_spike, steps).any()

    def route(self, x: Covariates) -> Route:
        return self.component.route(self._x(x))

    def fisher(self, query: Query, data: Data) -> Information:
        require_past(data)
        theta = query.theta
        transitions = theta["transitions"]
        p = query.tangents.shape[1]
        shares = _forward(transitions, self._logs(theta, data))[1] * data.weights[:, None]
        of_moves, *others = (query.tangents[at].reshape(self.k, -1, p) for at in self.layout.elements)

        def of_state(one: Theta, sampled_at: Theta, tangents: Array, weights: Array) -> Information:
            own = query._replace(theta=one, sampled_at=sampled_at, tangents=tangents)
            return self.component.fisher(own, Data(data.y, self._x(data.x), weights))

        thetas = self._thetas(theta), self._thetas(query.sampled_at)
        each = jax.vmap(of_state)(*thetas, jnp.concatenate(others, 1), shares.T)
        departures = (shares[:-1] * data.weights[1:, None]).sum(0)
        moves = jnp.moveaxis(of_moves, -1, 0)
        first, slopes = jvp_columns(
            lambda flat: stationary_distribution(flat.reshape(self.k, -1)),
            transitions.ravel(),
            of_moves.reshape(-1, p),
        )
        of_chain = gram(moves * (departures[:, None] / transitions), moves) + gram(slopes / first, slopes)
        return Information(
            of_chain + each.matrix.sum(0),
            diagonal(of_chain) + each.abs_diagonal.sum(0),
            each.fault.max(),
            furthest_from_one(each.mass),
            None if each.batches is None else of_chain + each.batches.sum(0),
        )

    def sample(self, key: Array, theta: Theta, x: Covariates, n: int) -> Array:
        theta = jax.lax.stop_gradient(theta)
        first, second = jax.random.split(key)

        def advance(chances: Array, noise: Array) -> tuple[Array, Array]:
            state = jnp.argmax(jnp.log(chances) + noise)
            return theta["transitions"][state], state

        noise = jax.random.gumbel(first, (n, self.k))
        states = jax.lax.scan(advance, stationary_distribution(theta["transitions"]), noise)[1]
        rows = jax.vmap(lambda one: self.component.sample(second, one, self._x(x), n))(self._thetas(theta))
        return rows[states, jnp.arange(n)]

    def draw(self, key: Array, theta: Theta, x: Covariates, n: int | None) -> Array:
        assert n is not None
        return self.sample(key, theta, x, n)

    def fitted_means(self, theta: Theta, data: Data, key: Array) -> Array:
        before = _forward(theta["transitions"], self._logs(theta, data))[0]

        def mean(weights: Array, x: Covariates) -> Array:
            return self.mixture.mean(self._thetas(theta) | {"weights": weights}, x, key, None)

        return jax.vmap(mean)(before, self._x(data.x))

    def forecast(
        self, theta: Theta, data: Data, x: Covariates, steps: int, tail: Array, key: Array
    ) -> Forecast:
        angles = angles_of(self.support_of_rows(data.x))

        def advance(chances: Array, row: tuple[Covariates, Array]) -> tuple[Array, Forecast]:
            x, tail = row
            chances = _moved(chances, theta["transitions"])
            mixed = self._thetas(theta) | {"weights": chances}
            copies = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (PATHS, *leaf.shape)), x)
            draws = self.mixture.sample(key, mixed, copies, PATHS)
            return chances, from_draws(self.mixture.mean(mixed, x, key, None), draws, tail, angles)

        after = _forward(theta["transitions"], self._logs(theta, data))[1]
        return jax.lax.scan(advance, after[(data.weights > 0).sum() - 1], (self._x(x), tail))[1]

    def conditions(self, theta: Theta, data: Data) -> PyTree:
        """The logs of the states' chances, which stay chances when they are moved along their slopes."""
        chances = _forward(theta["transitions"], self._logs(theta, data))[0]
        return {"logits": jnp.log(chances + LEAK), "x": self._x(data.x)}

    def _as_mixture(self, theta: Theta, row: PyTree) -> tuple[Theta, Covariates]:
        return self._thetas(theta) | {"weights": jax.nn.softmax(row["logits"])}, row["x"]

    def margins(self, shape: tuple[int, ...], row: PyTree) -> list[Margins]:
        return [margins.through(self._as_mixture) for margins in self.mixture.margins(shape, row["x"])]

    def mean_at(self, theta: Theta, row: PyTree, key: Array) -> Array:
        return self.mixture.mean_at(*self._as_mixture(theta, row), key)

    def has_mean_formula_at(self, row: PyTree) -> bool:
        return self.mixture.has_mean_formula_at(row["x"])

    def support_at(self, x: Covariates) -> Space | None:
        return self.component.support_at(self._x(x))

    def is_discrete(self, x: Covariates, n: int, *, by_drawing: bool = True) -> bool | None:
        return self.component.is_discrete(self._x(x), n, by_drawing=by_drawing)

    def continuous(self, data: Data) -> np.ndarray:
        return self.component.continuous(data._replace(x=self._x(data.x)))
