"""The interface through which the rest of the library uses a likelihood of any kind."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from mmljax.core.dataset import Data, over_blocks, tree_take
from mmljax.core.errors import ModelError
from mmljax.core.fisher.information import Information, Query, Route
from mmljax.core.jaxpr.recording import Facts, within
from mmljax.core.margins.base import Margins
from mmljax.core.programs import compiled
from mmljax.core.recipe import Binder
from mmljax.core.spaces import Space
from mmljax.core.spaces.layout import Layout, Theta
from mmljax.core.typing import AnyArray, Covariates, PyTree

Answer = TypeVar("Answer")


def without_computing(question: Callable[..., Answer], *arguments: PyTree) -> Answer:
    """Call `question` on tracers, so that none of its operations is run or compiled."""
    answers = []
    jax.eval_shape(lambda *traced: answers.append(question(*traced)), *arguments)
    return answers[0]


def computed_now(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """The result in NumPy, even while a program is being traced. `function` must close over no tracer."""
    with within(None), jax.core.eval_context():
        return jax.device_get(compiled.closure(function, *arguments)(*arguments))


def form_of(tree: PyTree) -> Hashable:
    """The structure, shapes and types of some arrays, and the working precision."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, jax.dtypes.canonicalize_dtype(float), *((leaf.shape, leaf.dtype) for leaf in leaves)


def row_form(rows: PyTree) -> PyTree:
    """The shapes and types of one row. Unlike indexing, this adds nothing to a trace."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), rows)


class Forecast(NamedTuple):
    """The mean of each value to come, and the ends of an interval for it."""

    mean: Array
    low: Array
    high: Array


class Likelihood(ABC):
    """The distribution of a dataset, given the parameters `theta` and the covariates `x`.

    A *unit* is what `log_prob` covers: one row if the rows are independent, and otherwise the whole dataset.
    The methods can be traced. A new kind usually subclasses `IndependentRows` or `Joint`, which derive all
    else from `log_prob` and from `support_at` or `draw`. `Model` takes an instance as its `log_likelihood`.

    Attributes:
        layout: The parameters' spaces.
        cache: Small facts that tracing has found.
        independent: Whether the rows are independent, so that they can be weighted and padded.
        takes_covariates: Whether it may be given an `x`.
        has_sampler: Whether it defines `draw`.
        has_distribution: Whether it defines `distribution`.
        support_varies: Whether `support_at` reads `x`.
        declared_route: `Route.FUNCTION` if it defines `given_fisher`, `Route.OBSERVED`, or else None.
        exchangeable: If groups of parameters can swap labels, as a mixture's components can, the places of
            each group among the flattened values, in one row for each group.
        state_places: The same for hidden states; and the places of the transitions between them.
        is_start_searched: Whether the model's `init` tries each peak, so that a clean fit needs no restarts.
        has_observed_errors: Whether standard errors come from the curvature at the data, and not from `F`.
        loops_over_rows: Whether it takes the rows one at a time.
        lead: The number of first rows that only start a sequence off, and have no margins.
        latent_size: The number of standard normal variables that stand for what the data leave unknown of a
            row that is to be predicted, such as its group's effects.
    """

    independent = True
    takes_covariates = True
    has_sampler = False
    has_distribution = False
    support_varies = False
    declared_route: Route | None = None
    exchangeable: np.ndarray | None = None
    state_places: tuple[np.ndarray, np.ndarray] | None = None
    is_start_searched = False
    has_observed_errors = False
    loops_over_rows = False
    lead = 0
    latent_size = 0

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.cache = Facts()

    @property
    def is_pointwise(self) -> bool:
        """Whether `log_probs` has a value for each row."""
        return self.independent

    @property
    def takes_padding(self) -> bool:
        """Whether rows of weight zero may follow the last row."""
        return self.independent

    def __call__(self, theta: Theta, y: Array, x: Covariates = None) -> Array:
        """A likelihood also serves as a `log_likelihood` function."""
        return self.log_prob(theta, y, x)

    @abstractmethod
    def log_prob(self, theta: Theta, y: Array, x: Covariates) -> Array:
        """The log-density of one unit."""

    def log_probs(self, theta: Theta, data: Data) -> Array:
        """The log-density of each row, whatever its weight; or a scalar, if the rows have none apart."""
        if not self.independent:
            return self.log_prob(theta, data.y, data.x)
        return jax.vmap(self.log_prob, (None, 0, 0))(theta, data.y, data.x)

    def total(self, theta: Theta, data: Data, *, row_elements: int = 1) -> Array:
        """The weighted log-likelihood of a dataset, in blocks of rows that each hold `row_elements`."""
        if not self.independent:
            return self.log_prob(theta, data.y, data.x)

        def block(rows: Data) -> Array:
            return (rows.weights * self.log_probs(theta, rows)).sum()

        return over_blocks(block, data, row_elements).sum()

    def rough_total(self, theta: Theta, data: Data) -> Array:
        """`total`, or anything cheaper that serves to rank starting points. It needs no derivatives."""
        return self.total(theta, data)

    @abstractmethod
    def route(self, x: Covariates) -> Route:
        """How `fisher` is found for rows with these covariates. Nothing is computed."""

    @abstractmethod
    def fisher(self, query: Query, data: Data) -> Information:
        """The Fisher information in the rows of `data`."""

    @abstractmethod
    def sample(self, key: Array, theta: Theta, x: Covariates, n: int) -> Array:
        """One dataset of `n` rows, as floats. `x` has `n` rows too, or is None."""

    @abstractmethod
    def mean(self, theta: Theta, x: Covariates, key: Array, n: int | None) -> Array:
        """The mean of one unit, or NaN if it has none. The mean of an angle is its mean direction.

        `key` drives any Monte Carlo, and `n` is the number of rows of a dependent dataset.
        """

    def has_mean_formula(self, x: Covariates) -> bool:
        """Whether `mean` costs no more than a density does, for a unit with these covariates."""
        return False

    def mass(self, theta: Theta, x: Covariates) -> Array | None:
        """The total probability of one unit, NaN if it does not converge, or None if no rule reaches it."""
        return None

    def conditions(self, theta: Theta, data: Data) -> PyTree:
        """For each row, all that its distribution depends on but `theta`, given the rows before it."""
        if self.independent:
            return data.x
        raise ModelError(
            "The likelihood covers the whole dataset at once, so it gives no distribution for one row. Write "
            "a sequence with Model.from_steps, or jointly normal data as a MultivariateNormal."
        )

    def margins(self, shape: tuple[int, ...], row: PyTree) -> list[Margins]:
        """The distributions of the elements of a row of this shape, whose `conditions` are like `row`."""
        raise NotImplementedError

    def conditions_at(self, theta: Theta, data: Data, new: PyTree) -> dict[str, PyTree]:
        """Those of dependent rows that are to be predicted from `data`: the `new` ones, or else its own.

        What is under "x" does not depend on `theta`. Each row is later given "noise", of `latent_size`.
        """
        if new is not None:
            raise ModelError(
                "The rows of this model depend on one another, so it predicts only those that were fitted. "
                "Leave `x` out, or for the next values of a sequence use forecast(steps, x)."
            )
        return self.conditions(theta, data)

    def mean_at(self, theta: Theta, row: PyTree, key: Array) -> Array:
        """The mean of a row that has these conditions."""
        return self.mean(theta, row, key, None)

    def has_mean_formula_at(self, row: PyTree) -> bool:
        """Whether `mean_at` is a formula, and so has derivatives."""
        return self.has_mean_formula(row)

    def support_at(self, x: Covariates) -> Space | None:
        """The space of the row whose covariates are `x`, if it is known."""
        return None

    def draw(self, key: Array, theta: Theta, x: Covariates, n: int | None) -> Array:
        """One unit from the kind's own sampler. A type other than float shows that it is discrete."""
        raise ModelError(
            "The model cannot be sampled. Pass `sample`, or for independent observations a `support`: of "
            "scalars, of up to 100,000 outcomes, or of up to three continuous values."
        )

    def distribution(self, theta: Theta, x: Covariates) -> Distribution:
        """The NumPyro distribution of one unit."""
        raise NotImplementedError

    def given_fisher(self, theta: Theta, x: Covariates, n: int | None) -> Array:
        """The kind's own Fisher matrix of one unit."""
        raise NotImplementedError

    @abstractmethod
    def is_discrete(self, x: Covariates, n: int, *, by_drawing: bool = True) -> bool | None:
        """Whether `n` rows with the covariates `x` have probabilities, or None if that is not known.

        If nothing declares it, a draw may be made, and a fraction in the draw shows that they do not.
        """

    @abstractmethod
    def continuous(self, data: Data) -> np.ndarray:
        """Whether each element of a flattened row has a density, as it does unless something says not."""

    @abstractmethod
    def has_cells(self, data: Data) -> np.ndarray:
        """Whether each element of a row is continuous and has cells that can be integrated."""

    @abstractmethod
    def by_cells(self, widths: AnyArray, has_cells: np.ndarray) -> "Likelihood":
        """The likelihood of rows that were rounded to `widths`, in the elements that `has_cells` marks."""

    def is_unimodal(self, x: Covariates) -> bool:
        """Whether the way in which `y` enters is known to make no second peak, for rows like `x`."""
        return False

    def as_values(self, data: Data) -> Data:
        """The rows as plain values, whose sizes suggest those of the parameters."""
        return data

    def exact_values(self, data: Data) -> tuple["Likelihood", Data]:
        """The likelihood and the rows to which an `accuracy` applies. Any other row has no weight."""
        return self, data

    def approximation(self, x: Covariates) -> str:
        """The name of the method, if `total` holds an integral that is not exact for rows like `x`."""
        return ""

    def is_accurate(self, theta: Theta, data: Data) -> Array:
        """Whether that `approximation` holds at `theta`, as far as it can tell."""
        return jnp.asarray(True)

    def is_known_normalised(self, x: Covariates) -> bool:
        """Whether it needs no audit, being built from distributions that integrate to 1."""
        return False

    def reads_observed(self, x: Covariates) -> bool:
        """Whether dependent rows with these covariates are predicted from the values that were observed."""
        return False

    def fitted_means(self, theta: Theta, data: Data, key: Array) -> Array:
        """If it `reads_observed`, the mean of each row of `data`."""
        return self.means_given(theta, data, data.x, key)

    def means_given(self, theta: Theta, data: Data, x: Covariates, key: Array) -> Array:
        """If it `reads_observed`, the mean at each row of `x`, given `data`."""
        raise NotImplementedError

    def forecast(
        self, theta: Theta, data: Data, x: Covariates, steps: int, tail: Array, key: Array
    ) -> Forecast:
        """The values that follow `data`. `tail` has the probability to leave on each side of each of them."""
        raise ModelError("This model does not say how its data go on. Write it with Model.from_steps.")

    def hidden_states(self, theta: Theta, data: Data) -> Array:
        """The probability of each hidden state at each row."""
        raise ModelError("This model has no hidden states. Only a fit of hidden_markov has `states`.")

    def frozen(self, binder: Binder) -> Self | None:
        """A copy whose user's functions have passed through `binder`, if it holds any."""
        return None

    def restated(
        self, layout: Layout, theta_of: Callable[[Theta], Theta], x_of: Callable[..., Covariates]
    ) -> Self | None:
        """A copy that first passes its arguments through these, if the kind can make one."""
        return None

    def with_rows(self, restate: Callable[["Likelihood"], "Likelihood"]) -> "Likelihood | None":
        """The likelihood with that of one row passed through `restate`, if a row has one of its own."""
        return restate(self) if self.independent else None

    def has_true_slopes(self, theta: Theta, tangents: Array, data: Data) -> Array:
        """Whether its derivatives hold too, along `tangents` that are each about a standard error long."""
        return jnp.asarray(True)

    def ignoring_covariates(self) -> Self:
        """A copy that accepts an `x`, of a kind that never reads one."""
        twin = copy.copy(self)
        twin.takes_covariates = True
        return twin

    def first_unit(self, rows: PyTree) -> PyTree:
        """The first row, or all of them if they are dependent."""
        return tree_take(rows, 0) if self.independent else rows

    def unit_form(self, rows: PyTree) -> PyTree:
        """The shapes and types of `first_unit(rows)`."""
        return row_form(rows) if self.independent else rows

    def support_of_rows(self, x: Covariates) -> Space | None:
        """The space of the first row."""
        return self.support_at(tree_take(x, 0))

    def support_of_unit(self, x: Covariates) -> Space | None:
        """The space of the unit whose covariates are `x`, or of each row of it if it is a dataset."""
        return self.support_at(x) if self.independent else self.support_of_rows(x)

    def example_theta(self) -> Theta:
        return self.layout.theta(jnp.asarray(self.layout.origin(), float))

    def example_distribution(self, x: Covariates) -> Distribution:
        """The distribution of one unit at some parameters, to read its type and support from."""
        return self.distribution(self.example_theta(), x)

    def example_draw(self, x: Covariates, n: int) -> jax.ShapeDtypeStruct:
        """The shape and type of one row from `draw`, for `n` rows with the covariates `x`."""

        def draw(x: Covariates) -> Array:
            return self.draw(jax.random.key(0), self.example_theta(), x, n)

        drawn = jax.eval_shape(draw, self.unit_form(x))
        return drawn if self.independent else row_form(drawn)

    def fact(self, question: Callable[..., Answer], *arguments: PyTree) -> Answer:
        """`question(self, *arguments)`, which is traced once for each form of the arguments."""
        key = (question, form_of(arguments))
        if key not in self.cache:
            self.cache[key] = without_computing(lambda *traced: question(self, *traced), *arguments)
        return self.cache[key]
