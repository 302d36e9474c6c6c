"""The sequence that three functions define: `start`, `predict` and `update`.

Its information is `Σ Jᵀ I J` along the observed past, where `I` is that of a step's predictive distribution
and `J` the Jacobian of its arguments. The sum is an unbiased estimate of `F`, and is never indefinite.
"""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import CategoricalLogits, CategoricalProbs, Distribution, constraints

from mmljax.core import distributions
from mmljax.core.dataset import Data, tree_take
from mmljax.core.errors import ModelError
from mmljax.core.fisher.information import Information, Query, Route, exact
from mmljax.core.fisher.routes import from_scores
from mmljax.core.jaxpr.graph import Graph
from mmljax.core.jaxpr.recording import Facts
from mmljax.core.likelihood.base import Forecast, Likelihood, row_form
from mmljax.core.likelihood.kinds import Functions, RowsFromFunctions
from mmljax.core.margins.base import Margins
from mmljax.core.recipe import Binder
from mmljax.core.series.forecasts import angles_of, by_paths
from mmljax.core.series.sequential import Sequential, require_past, states_before
from mmljax.core.spaces import Space, real
from mmljax.core.spaces.layout import Layout, Theta
from mmljax.core.typing import Covariates, PyTree, UserFunction
from mmljax.core.user_code import accepts, call

# The name of the displacement along which a state is linearised. No keyword of `fix` could spell it.
_SHIFT = "shift of the state"


class Steps(NamedTuple):
    """The arguments of `Model.from_steps` with these names."""

    start: UserFunction
    predict: UserFunction
    update: UserFunction

    def check(self) -> None:
        for name, function, arguments in zip(self._fields, self, ("", ", state", ", state, y"), strict=True):
            count = 1 + arguments.count(",")
            is_function = callable(function) and not isinstance(function, Distribution)
            if not (
                is_function and (accepts(function, count) or (arguments and accepts(function, count + 1)))
            ):
                with_x = f" or (theta{arguments}, x)" if arguments else ""
                raise ModelError(f"`{name}` must be a function of (theta{arguments}){with_x}.")


def _rows(layout: Layout, distribution: UserFunction) -> Likelihood:
    density = distributions.LogDensity(distribution)
    functions = Functions(density, distribution, None, distributions.Sampler(distribution), None)
    return RowsFromFunctions(layout, functions, Facts())


def _tidy(data: Data) -> Data:
    """The data, with the first row in the place of each that is padding."""

    def replaced(leaf: Array) -> Array:
        return jnp.where((data.weights > 0).reshape(-1, *[1] * (leaf.ndim - 1)), leaf, leaf[0])

    return data._replace(y=replaced(jnp.asarray(data.y)), x=jax.tree.map(replaced, data.x))


def _as_step(row: PyTree) -> Covariates:
    return {"state": row["state"], "x": row["x"]}


def _as_arrays(name: str, state: PyTree) -> PyTree:
    try:
        return jax.tree.map(jnp.asarray, state)
    except (TypeError, ValueError) as error:
        raise ModelError(f"The state that `{name}` returns must hold only numbers and arrays.") from error


def _check_unchanged(before: PyTree, after: PyTree) -> None:
    shapes = [jax.tree.map(jnp.shape, state) for state in (before, after)]
    if len({jax.tree.structure(before), jax.tree.structure(after)}) > 1 or shapes[0] != shapes[1]:
        raise ModelError(
            f"The state changes shape: `start` returns {shapes[0]}, but `update` turns it into {shapes[1]}. "
            "It must keep its structure and its shapes. To keep a history, shift an array of a fixed length."
        )


class FromSteps(Sequential):
    """Calls a user's three functions, and checks what they return."""

    # Once it is frozen, the shapes and types of the state and of one value.
    _known_types: tuple[PyTree, jax.ShapeDtypeStruct] | None = None

    def __init__(self, layout: Layout, steps: Steps) -> None:
        super().__init__(layout)
        self.steps = steps
        self.takes_covariates = accepts(steps.predict, 3) or accepts(steps.update, 4)

    def with_steps(self, steps: Steps, layout: Layout) -> Self:
        twin = copy.copy(self)
        twin.steps = steps
        twin.layout = layout
        twin.cache = Facts()
        twin._known_types = None
        return twin

    def frozen(self, binder: Binder) -> Self:
        theta = jax.eval_shape(self.example_theta)
        x = row_form(binder.example.x)
        start, predict, update = self.steps
        # The user's functions may have changed since anything was found out about them.
        state, y = self.with_steps(self.steps, self.layout).fact(_types, x)
        binder.note((type(self), self.takes_covariates))
        steps = Steps(
            binder.function("start", start, theta),
            binder.function("predict", predict, theta, state, x=x),
            binder.function("update", update, theta, state, y, x=x),
        )
        twin = self.with_steps(steps, self.layout)
        twin._known_types = (state, y)
        return twin

    def restated(
        self, layout: Layout, theta_of: Callable[[Theta], Theta], x_of: Callable[..., Covariates]
    ) -> Self:
        start, predict, update = self.steps
        steps = Steps(
            lambda theta: call("start", start, theta_of(theta)),
            lambda theta, state, x=None: call("predict", predict, theta_of(theta), state, x=x_of(x)),
            lambda theta, state, y, x=None: call("update", update, theta_of(theta), state, y, x=x_of(x)),
        )
        twin = self.with_steps(steps, layout)
        twin._known_types = self._known_types
        # The search for a start knows nothing of values that are fixed.
        twin.is_start_searched &= layout.size == self.layout.size
        return twin

    def types(self, x: Covariates) -> tuple[PyTree, jax.ShapeDtypeStruct]:
        """The shapes and types of the state and of one value, for a row with covariates like `x`."""
        if x is not None and not self.takes_covariates:
            raise ModelError(
                "`x` was given, but neither `predict` nor `update` takes it. Write (theta, state, x) or "
                "(theta, state, y, x)."
            )
        return self._known_types or self.fact(_types, x)

    def _typed(self, state: PyTree, x: Covariates) -> PyTree:
        return jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), state, self.types(x)[0])

    def start(self, theta: Theta, x: Covariates) -> PyTree:
        return self._typed(call("start", self.steps.start, theta), x)

    def predict(self, theta: Theta, state: PyTree, x: Covariates) -> Distribution:
        distribution = call("predict", self.steps.predict, theta, state, x=x)
        if not isinstance(distribution, Distribution):
            kind = type(distribution).__name__
            raise ModelError(f"`predict` must return a NumPyro distribution, not {kind}.")
        return distribution

    def update(self, theta: Theta, state: PyTree, y: Array, x: Covariates) -> PyTree:
        like = self.types(x)[1]
        # A value of the wrong size is refused by its density, which says why.
        y = jnp.asarray(y, like.dtype).reshape(like.shape) if y.size == like.size else jnp.zeros_like(like)
        return self._typed(call("update", self.steps.update, theta, state, y, x=x), x)

    def _of_row(self, theta: Theta, given: Covariates) -> Distribution:
        return self.predict(theta, given["state"], given["x"])

    def _linearised(self, theta: Theta, given: Covariates) -> Distribution:
        """The state moves with the parameter `_SHIFT`, along slopes that are given by the leaf's place."""
        leaves, structure = jax.tree.flatten(given["state"])
        for place, slopes in given["slopes"].items():
            leaves[int(place)] += (jnp.moveaxis(slopes, 0, -1) * theta[_SHIFT]).sum(-1)
        own = {name: value for name, value in theta.items() if name != _SHIFT}
        return self.predict(own, jax.tree.unflatten(structure, leaves), given["x"])

    @property
    def step(self) -> Likelihood:
        """The likelihood of one value, as a row whose covariates are a dict of the `state` and `x`."""
        if _rows not in self.cache:
            self.cache[_rows] = _rows(self.layout, self._of_row)
        return self.cache[_rows]

    def first_row(self, x: Covariates) -> Covariates:
        return {"state": self.start(self.example_theta(), x), "x": x}

    def as_rows(self, theta: Theta, data: Data) -> Data:
        """The data as `step` takes them. Padding repeats the first step, so it is finite wherever that is."""
        data = _tidy(data)
        first = self.start(theta, tree_take(data.x, 0))

        def advance(state: PyTree, row: tuple[Array, Covariates, Array]) -> PyTree:
            y, x, goes_on = row
            return jax.tree.map(partial(jnp.where, goes_on), self.update(theta, state, y, x), first)

        states = states_before(advance, first, (data.y, data.x, jnp.append(data.weights[1:] > 0, False)))
        return data._replace(x={"state": states, "x": data.x})

    def total(self, theta: Theta, data: Data, *, row_elements: int = 1) -> Array:
        return self.step.total(theta, self.as_rows(theta, data), row_elements=row_elements)

    def fitted_means(self, theta: Theta, data: Data, key: Array) -> Array:
        given = self.as_rows(theta, data).x
        mean = partial(self.step.mean, theta, key=key, n=None)
        return (
            jax.vmap(mean)(given) if self.step.has_mean_formula(row_form(given)) else jax.lax.map(mean, given)
        )

    def conditions(self, theta: Theta, data: Data) -> PyTree:
        return self.as_rows(theta, data).x

    def margins(self, shape: tuple[int, ...], row: PyTree) -> list[Margins]:
        groups = self.step.margins(shape, _as_step(row))
        return [margins.through(lambda theta, row: (theta, _as_step(row))) for margins in groups]

    def mean_at(self, theta: Theta, row: PyTree, key: Array) -> Array:
        return self.step.mean_at(theta, _as_step(row), key)

    def has_mean_formula_at(self, row: PyTree) -> bool:
        return self.step.has_mean_formula_at(_as_step(row))

    def support_at(self, x: Covariates) -> Space | None:
        return self.step.support_at(self.first_row(x)) if self.fact(_has_one_support, x) else None

    def is_known_normalised(self, x: Covariates) -> bool:
        return self.fact(_is_normalised, row_form(x))

    def route(self, x: Covariates) -> Route:
        return self.fact(_route, row_form(x))

    def fisher(self, query: Query, data: Data) -> Information:
        require_past(data)
        p = query.tangents.shape[1]
        if not p:
            return exact(jnp.zeros((0, 0)))
        moving = self.fact(_moving_leaves, row_form(data.x))

        def states(change: Array) -> tuple[dict[str, Array], Data]:
            rows = self.as_rows(self.layout.displace(query.theta, change), data)
            leaves = jax.tree.leaves(rows.x["state"])
            return {str(place): leaves[place] for place in moving}, rows

        def along(tangent: Array) -> tuple[dict[str, Array], Data]:
            return jax.jvp(states, (jnp.zeros_like(tangent),), (tangent,), has_aux=True)[1:]

        slopes, rows = jax.vmap(along, 1, (1, None))(query.tangents)
        rows = rows._replace(x=rows.x | {"slopes": slopes})
        if (_SHIFT, p) not in self.cache:
            self.cache[_SHIFT, p] = _rows(
                Layout({**self.layout.spaces, _SHIFT: real((p,))}), self._linearised
            )
        step = self.cache[_SHIFT, p]
        theta = {**query.theta, _SHIFT: jnp.zeros(p)}
        query = query._replace(
            theta=theta, tangents=jnp.vstack([query.tangents, jnp.eye(p)]), sampled_at=theta
        )
        return (
            from_scores(step, query, rows) if self.route(data.x) is Route.SCORES else step.fisher(query, rows)
        )

    def draw(self, key: Array, theta: Theta, x: Covariates, n: int | None) -> Array:
        assert n is not None

        def advance(state: PyTree, row: tuple[Array, Covariates]) -> tuple[PyTree, Array]:
            key, x = row
            y = distributions.draw(self.predict(theta, state, x), key)
            return self.update(theta, state, y, x), y

        return jax.lax.scan(advance, self.start(theta, tree_take(x, 0)), (jax.random.split(key, n), x))[1]

    def is_discrete(self, x: Covariates, n: int, *, by_drawing: bool = True) -> bool | None:
        return self.fact(_is_discrete, row_form(x))

    def continuous(self, data: Data) -> np.ndarray:
        return np.full(math.prod(data.y.shape[1:]), not self.fact(_is_discrete, row_form(data.x)))

    def forecast(
        self, theta: Theta, data: Data, x: Covariates, steps: int, tail: Array, key: Array
    ) -> Forecast:
        y, given = tree_take(self.as_rows(theta, data)[:2], (data.weights > 0).sum() - 1)
        state = self.update(theta, given["state"], y, given["x"])
        has_mean = self.step.has_mean_formula({"state": state, "x": tree_take(x, 0)})
        moves = partial(self.predict, theta), partial(self.update, theta)
        angles = angles_of(self.support_of_rows(data.x))
        return by_paths(*moves, state, x, steps, tail, key, has_mean=has_mean, angles=angles)


def _types(sequence: FromSteps, x: Covariates) -> tuple[PyTree, jax.ShapeDtypeStruct]:
    """An integer that `update` turns into a float, such as a start of 0, is a float all along."""
    theta = sequence.example_theta()
    after = _as_arrays("start", call("start", sequence.steps.start, theta))
    types = None
    while types != (types := [leaf.dtype for leaf in jax.tree.leaves(after)]):
        state = after
        distribution = sequence.predict(theta, state, x)
        is_label = isinstance(distributions.innermost(distribution), CategoricalLogits | CategoricalProbs)
        y = jnp.zeros(distribution.shape(), int if is_label else float)
        after = _as_arrays("update", call("update", sequence.steps.update, theta, state, y, x=x))
        _check_unchanged(state, after)
        after = jax.tree.map(
            lambda old, new: new.astype(jnp.promote_types(old.dtype, new.dtype)), state, after
        )
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), (after, y))


def _example(sequence: FromSteps, x: Covariates) -> Distribution:
    return sequence.step.example_distribution(sequence.first_row(x))


def _is_normalised(sequence: FromSteps, x: Covariates) -> bool:
    return distributions.is_normalised(_example(sequence, x))


def _is_discrete(sequence: FromSteps, x: Covariates) -> bool:
    support = distributions.elementwise(_example(sequence, x).support)
    return not constraints.is_dependent(support) and support.is_discrete


def _has_one_support(sequence: FromSteps, x: Covariates) -> bool:
    """Whether the values that are possible depend on neither the past nor the parameters."""

    def bounds(theta: Theta, state: PyTree, x: Covariates) -> PyTree:
        return distributions.bounds_of(sequence.predict(theta, state, x))

    program = Graph(bounds, sequence.example_theta(), sequence.types(x)[0], x)
    return program.downstream([*program.arguments[0], *program.arguments[1]]).isdisjoint(program.results)


def _route(sequence: FromSteps, x: Covariates) -> Route:
    """Monte Carlo at every step would be slow and noisy. The scores' squares have the same mean."""
    route = sequence.step.route(tree_take(sequence.first_row(x), None))
    return Route.SCORES if route is Route.MONTE_CARLO else Route.STEPS


def _moving_leaves(sequence: FromSteps, x: Covariates) -> list[int]:
    """The places of the state's leaves that have a slope. A past value has none, and may bound the next."""
    theta = sequence.example_theta()
    state, y = sequence.types(x)
    start = Graph(sequence.start, theta, x)
    update = Graph(sequence.update, theta, state, y, x)

    def reached(program: Graph, sources: list[int]) -> set[int]:
        values = program.downstream([*program.arguments[0], *sources])
        return {place for place, value in enumerate(program.results) if value in values}

    moving = reached(start, [])
    while more := reached(update, [update.arguments[1][place] for place in moving]) - moving:
        moving |= more
    leaves = jax.tree.leaves(state)
    return [place for place in sorted(moving) if jnp.issubdtype(leaves[place].dtype, jnp.floating)]
