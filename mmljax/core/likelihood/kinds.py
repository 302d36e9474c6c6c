"""The general kinds of likelihood: of independent rows, of a whole dataset, and from a user's functions."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Cauchy, Distribution, TwoSidedTruncatedDistribution, constraints

from mmljax.core import distributions
from mmljax.core.dataset import Data, tree_take
from mmljax.core.distributions import elementwise, of_length
from mmljax.core.errors import ModelError
from mmljax.core.fisher.families import Family
from mmljax.core.fisher.from_support import is_integrable
from mmljax.core.fisher.from_vectors import can_draw
from mmljax.core.fisher.information import Information, Query, Route
from mmljax.core.fisher.routes import RULES, choose_route
from mmljax.core.jaxpr.graph import Graph
from mmljax.core.jaxpr.logs import in_logs, needs_logs
from mmljax.core.jaxpr.recording import Facts
from mmljax.core.likelihood.base import Forecast, Likelihood, computed_now
from mmljax.core.likelihood.numerical import Statistic, by_inversion, integrals, is_inverted, mean_by_sampling
from mmljax.core.likelihood.unimodal import is_unimodal
from mmljax.core.likelihood.vectors import draw_vectors, vector_integrals
from mmljax.core.margins import joint
from mmljax.core.margins.base import Margins
from mmljax.core.margins.rows import margins_of_rows
from mmljax.core.quadrature.vectors import is_covered
from mmljax.core.rounding.cells import ByCells
from mmljax.core.rounding.intervals import has_intervals
from mmljax.core.series import conditioning
from mmljax.core.series.forecasts import normal_forecast
from mmljax.core.spaces import Categories, Circle, Space, Sphere, wrap
from mmljax.core.spaces.base import is_traced
from mmljax.core.spaces.layout import Layout, Theta
from mmljax.core.spaces.record import Record, by_column
from mmljax.core.typing import AnyArray, Covariates, PyTree, UserFunction
from mmljax.core.user_code import accepts, call, scalar

# A shorter mean resultant is the error of quadrature, and has no direction.
NO_DIRECTION = 1e-7


def _has_mean_formula(likelihood: Likelihood, x: Covariates) -> bool:
    distribution = likelihood.example_distribution(x)
    # NumPyro gives a truncated Cauchy no mean, even between two bounds.
    if isinstance(distribution, TwoSidedTruncatedDistribution) and type(distribution.base_dist) is Cauchy:
        return False
    # For these spaces NumPyro's `mean` is NaN, or is not the mean that is wanted.
    is_special = isinstance(likelihood.support_of_unit(x), Circle | Sphere | Categories)
    if is_special and not isinstance(distribution, Family):
        return False
    try:
        distribution.mean  # noqa: B018
    except NotImplementedError:
        return False
    return True


def _declared_continuous(likelihood: Likelihood, x: Covariates) -> np.ndarray | None:
    """A flag for each column of a table or one for the whole row, if a support or distribution gives it."""
    space = likelihood.support_of_unit(x)
    if space is not None:
        return space.continuous if isinstance(space, Record) else np.array(not space.discrete)
    if likelihood.has_distribution:
        constraint = elementwise(likelihood.example_distribution(x).support)
        return np.array(constraints.is_dependent(constraint) or not constraint.is_discrete)
    return None


class Derived(Likelihood):
    """The methods that `IndependentRows` and `Joint` share."""

    def route(self, x: Covariates) -> Route:
        return self.declared_route or self.fact(choose_route, self.unit_form(x))

    def fisher(self, query: Query, data: Data) -> Information:
        return RULES[self.route(data.x)](self, query, data)

    def _is_by_nodes(self, x: Covariates) -> bool:
        """Whether a unit is a vector that has only its support to be drawn and averaged over."""
        return self.independent and is_covered(self.support_at(x)) and not can_draw(self, x)

    def expectation(self, f: Statistic, theta: Theta, x: Covariates, key: Array, n: int | None) -> PyTree:
        """The mean of `f(y)` over one unit, or NaN if it does not converge. `y` is a float array."""
        theta, x = jax.lax.stop_gradient((theta, x))
        if self.independent and is_integrable(self.support_at(x)):
            _, means = integrals(self, f, theta, x)
            return means
        if self._is_by_nodes(x):
            return vector_integrals(self, f, theta, x)[1]
        return mean_by_sampling(lambda key: f(self.draw(key, theta, x, n).astype(float)), key)

    def has_mean_formula(self, x: Covariates) -> bool:
        return self.has_distribution and self.fact(_has_mean_formula, x)

    def mean(self, theta: Theta, x: Covariates, key: Array, n: int | None) -> Array:
        if self.has_mean_formula(x):
            distribution = of_length(self.distribution(theta, x), n)
            return jnp.broadcast_to(distribution.mean, distribution.shape())
        angles = np.array([isinstance(space, Circle) for space in by_column(self.support_of_unit(x))])
        if not angles.any():
            return self.expectation(lambda y: y, theta, x, key, n)
        sine, cosine = self.expectation(lambda y: (jnp.sin(y), jnp.cos(y)), theta, x, key, n)
        angle = jnp.where(jnp.hypot(sine, cosine) > NO_DIRECTION, wrap(jnp.arctan2(sine, cosine)), jnp.nan)
        if angles.all():
            return angle
        return jnp.where(angles, angle, self.expectation(lambda y: y, theta, x, key, n))

    def _drawn(self, key: Array, theta: Theta, x: Covariates, n: int | None) -> Array:
        """A draw as floats. A sampler of counts gives zeros for the NaN of a solver that has failed."""
        drawn = jnp.asarray(self.draw(key, theta, x, n))
        if not self.has_distribution or jnp.issubdtype(drawn.dtype, jnp.floating):
            return drawn.astype(float)
        flags = [jnp.isnan(argument).any() for argument in jax.tree.leaves(self.distribution(theta, x))]
        return jnp.where(jnp.array(flags).any(), jnp.nan, drawn.astype(float))

    def _drawn_fractions(self, x: Covariates, n: int) -> np.ndarray:
        """Whether a draw has a fraction in each element of a row. A sampler may return counts as floats."""
        key = Derived._drawn_fractions
        if key not in self.cache:
            row = self.example_draw(x, n)
            drawn = np.zeros(row.shape)
            if jnp.issubdtype(row.dtype, jnp.floating):
                # Any covariates will do, and ones are less often degenerate than zeros.
                ones = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), self.unit_form(x))
                drawn = computed_now(lambda x: self.draw(jax.random.key(0), self.example_theta(), x, n), ones)
            self.cache[key] = (drawn != np.round(drawn)).reshape(-1, row.size).any(0)
        return self.cache[key]

    def is_discrete(self, x: Covariates, n: int, *, by_drawing: bool = True) -> bool | None:
        declared = self.fact(_declared_continuous, self.unit_form(x))
        if declared is not None:
            return not declared.any()
        if not self.has_sampler:
            return None
        if not jnp.issubdtype(self.example_draw(x, n).dtype, jnp.floating):
            return True
        return False if by_drawing and self._drawn_fractions(x, n).any() else None

    def continuous(self, data: Data) -> np.ndarray:
        flags = self.fact(_declared_continuous, self.unit_form(data.x))
        if flags is None:
            flags = self._drawn_fractions(data.x, data.y.shape[0]) if self.has_sampler else np.array(True)
        return np.broadcast_to(flags, math.prod(data.y.shape[1:]))

    def has_cells(self, data: Data) -> np.ndarray:
        served = bool(self.continuous(data).all()) and self.fact(has_intervals, *self.unit_form(data[:2]))
        return np.full(data.y.shape[1:], served)

    def by_cells(self, widths: AnyArray, has_cells: np.ndarray) -> Likelihood:
        return ByCells(self, widths) if has_cells.any() else self


class IndependentRows(Derived):
    """A subclass defines `log_prob` of one row, and `support_at` or `draw`, or both."""

    def sample(self, key: Array, theta: Theta, x: Covariates, n: int) -> Array:
        """Without a sampler the distribution function is inverted, and a row is NaN unless its mass is 1."""
        theta = jax.lax.stop_gradient(theta)
        if is_inverted(self, x):
            return by_inversion(self, key, theta, x, n)
        if self._is_by_nodes(tree_take(x, 0)):
            return draw_vectors(self, key, theta, x, n)
        return jax.vmap(lambda key, x: self._drawn(key, theta, x, None))(jax.random.split(key, n), x)

    def mass(self, theta: Theta, x: Covariates) -> Array | None:
        if self._is_by_nodes(x):
            return vector_integrals(self, jnp.ones_like, theta, x)[0]
        return integrals(self, jnp.ones_like, theta, x)[0] if is_integrable(self.support_at(x)) else None

    def margins(self, shape: tuple[int, ...], row: PyTree) -> list[Margins]:
        return [margins_of_rows(self, shape, row)]

    def is_unimodal(self, x: Covariates) -> bool:
        return self.fact(is_unimodal, self.unit_form(x))


class Joint(Derived):
    """A subclass defines `log_prob` of a whole dataset, and `draw` or `given_fisher`, or both."""

    independent = False

    def sample(self, key: Array, theta: Theta, x: Covariates, n: int) -> Array:
        y = self._drawn(key, jax.lax.stop_gradient(theta), x, n)
        if y.shape[:1] != (n,):
            raise ModelError(
                f"With independent=False the sampler draws a whole dataset, here of {n} rows, but it "
                f"returned the shape {y.shape}. Let `sample` declare `n`, or ask for the size that it draws."
            )
        return y


class Functions(NamedTuple):
    """The arguments of `Model` with these names. `distribution` is the function of `from_distributions`."""

    log_likelihood: UserFunction
    distribution: UserFunction | None
    support: Space | UserFunction | None
    sample: UserFunction | None
    fisher: UserFunction | str | None


class _Bounds(NamedTuple):
    """The ends of a distribution's support, each None if it is known only in a trace, and a fixed space.

    An end that moves with the parameters is infinite here, since it rules out no value in advance.
    """

    low: ArrayLike | None
    high: ArrayLike | None
    space: Space | None
    moves: bool


def _bounds(likelihood: Likelihood, x: Covariates) -> _Bounds:
    def bounds(theta: Theta, x: Covariates) -> tuple[ArrayLike, ArrayLike]:
        return distributions.bounds_of(likelihood.distribution(theta, x))

    program = Graph(bounds, likelihood.example_theta(), x)
    moving = program.downstream(program.arguments[0]).intersection(program.results)
    if moving and elementwise(likelihood.example_distribution(x).support).is_discrete:
        raise ModelError(
            "The likelihood is of counts whose support moves with the parameters, so it jumps at each whole "
            "number. Make a model for each value of the bound, and pass them to `compare`."
        )
    ends = zip(program.results, (-np.inf, np.inf), strict=True)
    known = (far if end in moving else program.constants.get(end) for end, far in ends)
    low, high = (None if is_traced(end) else end for end in known)
    if low is None or high is None:
        return _Bounds(low, high, None, bool(moving))
    return _Bounds(
        low, high, distributions.space_of(likelihood.example_distribution(x), low, high), bool(moving)
    )


def _takes_labels(likelihood: Likelihood, x: Covariates) -> bool:
    return isinstance(likelihood.support_of_unit(x), Categories)


class FromFunctions(Likelihood):
    """Calls a user's functions and checks what they return."""

    def __init__(self, layout: Layout, functions: Functions, cache: Facts) -> None:
        super().__init__(layout)
        self.functions = functions
        self.cache = cache
        self.has_sampler = functions.sample is not None
        self.has_distribution = functions.distribution is not None
        self.support_varies = callable(functions.support)
        if functions.fisher is not None:
            self.declared_route = Route.FUNCTION if callable(functions.fisher) else Route.OBSERVED
        self._passes_x = accepts(functions.log_likelihood, 3)
        distribution = functions.distribution
        self.takes_covariates = self._passes_x if distribution is None else accepts(distribution, 2)

    def log_prob(self, theta: Theta, y: Array, x: Covariates) -> Array:
        if x is not None and not self._passes_x:
            raise ModelError(
                "`x` was given, but `log_likelihood` does not take it. Write it as (theta, y, x)."
            )
        y = jnp.asarray(y, int if self.fact(_takes_labels, x) else float)
        of_row = "It covers one observation: sum over its elements"
        advice = of_row if self.independent else "Sum over the dataset"
        advice += ", and check the shapes of `y`, `x` and the parameters."

        def as_written(theta: Theta, y: Array) -> Array:
            value = call("log_likelihood", self.functions.log_likelihood, theta, y, x=x)
            return scalar("log_likelihood", value, advice)

        if needs_logs not in self.cache:
            self.cache[needs_logs] = needs_logs(as_written, theta, y)
        value = in_logs(as_written, theta, y) if self.cache[needs_logs] else as_written(theta, y)
        if not (self.has_distribution and self.independent and self.fact(_bounds, x).moves):
            return value
        # NumPyro's formulas go on past the ends of their supports.
        low, high = distributions.bounds_of(self.distribution(theta, x))
        return jnp.where(jnp.all((y >= low) & (y <= high)), value, -jnp.inf)

    def support_at(self, x: Covariates) -> Space | None:
        support = self.functions.support
        if support is None and self.has_distribution and self.independent:
            low, high, space, _ = self.fact(_bounds, x)
            is_fixed = low is not None and high is not None
            return space if is_fixed else distributions.space_of(self.example_distribution(x), low, high)
        if not callable(support):
            return support
        if x is None:
            raise ModelError("`support` is a function of the covariates, but no `x` was given.")
        space = call("support", support, x)
        if not isinstance(space, Space):
            raise ModelError(f"`support` must return a space, but returned {space!r}.")
        return space

    def draw(self, key: Array, theta: Theta, x: Covariates, n: int | None) -> Array:
        if self.functions.sample is None:
            return super().draw(key, theta, x, n)
        size = None if self.independent else n
        return jnp.asarray(call("sample", self.functions.sample, key, theta, x=x, n=size))

    def distribution(self, theta: Theta, x: Covariates) -> Distribution:
        assert self.functions.distribution is not None
        return distributions.build(self.functions.distribution, theta, x)

    def given_fisher(self, theta: Theta, x: Covariates, n: int | None) -> Array:
        assert callable(self.functions.fisher)
        size = None if self.independent else n
        matrix = jnp.asarray(call("fisher", self.functions.fisher, theta, x=x, n=size), float)
        p = self.layout.size
        if matrix.shape != (p, p) and not matrix.size == p == 1:
            raise ModelError(f"`fisher` must return a ({p}, {p}) matrix, but returned shape {matrix.shape}.")
        return matrix.reshape(p, p)


class RowsFromFunctions(FromFunctions, IndependentRows):
    """The functions cover one row."""


class JointFromFunctions(FromFunctions, Joint):
    """The functions cover the whole dataset."""

    # It is the error in a Gaussian process's estimate of its own value.
    latent_size = 1

    def reads_observed(self, x: Covariates) -> bool:
        return self.fact(conditioning.is_gaussian_process, x)

    def means_given(self, theta: Theta, data: Data, x: Covariates, key: Array) -> Array:
        return conditioning.gaussian_process(self, theta, data, x)[0]

    def conditions(self, theta: Theta, data: Data) -> PyTree:
        if self.has_distribution and self.fact(joint.is_known, data.x):
            return joint.conditions(self.distribution(theta, data.x), data.y)
        return super().conditions(theta, data)

    def margins(self, shape: tuple[int, ...], row: PyTree) -> list[Margins]:
        return [joint.margins(shape)]

    def conditions_at(self, theta: Theta, data: Data, new: PyTree) -> dict[str, PyTree]:
        if self.reads_observed(data.x):
            return joint.normal_rows(
                *conditioning.noisy_process(self, theta, data, data.x if new is None else new)
            )
        own = super().conditions_at(theta, data, new)
        whole = of_length(self.distribution(theta, data.x), len(data.y))
        # As `mean` is, these are not given the other rows.
        return own if "rows" in own else joint.normal_rows(whole.mean, jnp.sqrt(whole.variance))

    def mean_at(self, theta: Theta, row: PyTree, key: Array) -> Array:
        return joint.mean(row)

    def has_mean_formula_at(self, row: PyTree) -> bool:
        return True

    def forecast(
        self, theta: Theta, data: Data, x: Covariates, steps: int, tail: Array, key: Array
    ) -> Forecast:
        if self.reads_observed(data.x):
            return normal_forecast(*conditioning.gaussian_process(self, theta, data, x), tail)
        if self.fact(conditioning.is_autoregression, data.x):
            return conditioning.autoregression(self, theta, data, x, steps, tail)
        return super().forecast(theta, data, x, steps, tail, key)
