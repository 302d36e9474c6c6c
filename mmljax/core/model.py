"""A model: a log-prior, a log-likelihood, and where their arguments live."""

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import singledispatch
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from mmljax.core import distributions
from mmljax.core.code import Code, CodeInfo, check_code
from mmljax.core.dataset import Data
from mmljax.core.errors import ModelError
from mmljax.core.fisher.information import Route
from mmljax.core.jaxpr.recording import Facts, Values
from mmljax.core.likelihood.base import Likelihood
from mmljax.core.likelihood.kinds import Functions, JointFromFunctions, RowsFromFunctions
from mmljax.core.nesting import check_paths, flattened, is_nested, nested, taking_nested
from mmljax.core.padding import Padding
from mmljax.core.pickling import Picklable
from mmljax.core.prior.factors import FactorSampler, Prior, ProductPrior, factors_of, seeing_nested
from mmljax.core.prior.normalisation import conditional_prior
from mmljax.core.prior.scales import Scales, scales_from
from mmljax.core.prior.support import PriorSupport, find_support
from mmljax.core.recipe import Binder, Recipe
from mmljax.core.rounding.cells import middles
from mmljax.core.series.steps import FromSteps, Steps
from mmljax.core.settings import cached_property, in_float64
from mmljax.core.spaces import Space
from mmljax.core.spaces.layout import Layout, Theta
from mmljax.core.spaces.record import Labels
from mmljax.core.typing import AnyArray, Covariates, PyTree, UserFunction
from mmljax.core.user_code import accepts, call, declares, scalar

Value = TypeVar("Value")
# A prior may be given as a factor for each parameter.
Factors: TypeAlias = Mapping[str, "Distribution | Prior | UserFunction | Factors"]
Spaces: TypeAlias = Mapping[str, "Space | Spaces"]
# For some parameters, the names along their last axis, or along each of some axes, counted from the last.
Titles: TypeAlias = Mapping[str, Sequence[Hashable] | Mapping[int, Sequence[Hashable]]]

# The Fisher matrix is dense: each step costs p³, and every dataset's result holds p² numbers.
MAX_PARAMETERS = 2_000
# The attributes that a model works out when they are first used.
_DERIVED = ("cache", "bindings", "prior_support", "unrounded")


def _check_params(params: object) -> None:
    if not isinstance(params, Mapping):
        raise ModelError('`params` must be a dict from name to space, such as {"mu": mml.real()}.')
    for name, space in params.items():
        if not isinstance(name, str) or not isinstance(space, Space):
            raise ModelError(
                "`params` must map each name to a space, such as mml.real() with its parentheses, but it "
                f"maps {name!r} to {space!r}."
            )
        if not space.for_parameters:
            raise ModelError(
                f"{name!r} is in {space}, which is for observations only. For a discrete parameter, make a "
                "model for each of its values and pass them to `compare`."
            )


def _nested_for(function: Any, names: Iterable[str], place: int = 0) -> Any:
    """A user's function, which sees `theta` nested. The library's own parts take it flat."""
    is_own = isinstance(function, Likelihood | distributions.LogDensity | distributions.Sampler)
    return taking_nested(function, names, place) if callable(function) and not is_own else function


def _names_in_theta(params: Mapping[str, Space], effects: object) -> list[str]:
    """The flat names of all that a likelihood finds in `theta`."""
    names = [*params, *(flattened(effects) if isinstance(effects, Mapping) else ())]
    check_paths(names)
    return names


def check_size(params: Mapping[str, Space]) -> None:
    """Refuse a model that is too large for anything that forms its Fisher matrix."""
    size = sum(space.size for space in params.values())
    if size > MAX_PARAMETERS:
        raise ModelError(f"The model has {size:,} parameters, past the limit of {MAX_PARAMETERS:,}.")


def _knowing(test: UserFunction, values: Values) -> UserFunction:
    """A requirement that is told the fixed values, if it asks for them."""
    if not declares(test, "fixed"):
        return test
    return lambda scales, fixed=None: test(scales, fixed={**values, **(fixed or {})})


@singledispatch
def converted(program: object, observed: str) -> "Model":
    """The model of a probabilistic program. The adapter for NumPyro registers itself here."""
    raise NotImplementedError("No adapter reads programs.")


@singledispatch
def integrate_out(effects: object, model: "Model") -> None:
    """Turn a new model into one with these random effects. `core/effects` registers itself here."""
    raise ModelError('`effects` must be a dict, such as {"u": mml.effect("subject", distribution)}.')


@dataclass(frozen=True, eq=False)
class Submodel:
    """A model within another, such as a table's column, a mixture's component or a grouped model's row.

    Checks, names and reports go through these. Each method turns something of the whole into the part's.
    """

    model: "Model"

    @property
    def label(self) -> str:
        """The words with which a message about this part starts, if it needs any."""
        return ""

    def named(self, values: Mapping[str, Value]) -> dict[str, Value]:
        """Something for each of the part's parameters, under the whole model's names for them."""
        return dict(values)

    def theta(self, theta: Theta) -> Theta:
        """The parameters at which the part is checked, less those of `row_theta`."""
        return {name: theta[name] for name in self.model.params}

    def row_theta(self, theta: Theta) -> Theta:
        """The part's parameters that have a value for each row."""
        return {}

    def x(self, x: Covariates) -> Covariates:
        return x if self.model.likelihood.takes_covariates else None

    def data(self, data: Data) -> Data:
        return data._replace(x=self.x(data.x))

    def scales(self, scales: Scales | None) -> Scales | None:
        return None if self.model.scales is None else scales

    def column_names(self, names: tuple[Hashable, ...]) -> tuple[Hashable, ...]:
        """The names of the columns of `y` that the part describes."""
        return names

    def priors(self) -> tuple["Model", ...]:
        """The models whose priors must each integrate to 1."""
        return (self.model,)


class Leaf(NamedTuple):
    """A model that has no submodels, with its share of a larger model's parameters and data."""

    model: "Model"
    theta: Theta
    row_theta: Theta
    data: Data
    label: str


class Model(Picklable):
    """A statistical model, written as JAX functions of a dict of parameters, `theta`.

    Args:
        log_prior: `(theta)` or `(theta, scales)` to the log of the prior density, a scalar. Or a dict with a
            factor for each parameter: a NumPyro distribution, a log-density function or a `Prior`.
        log_likelihood: `(theta, y)` or `(theta, y, x)` to the normalised log-density of one observation.
        params: The space of each parameter, by name. Dicts may nest, and `theta` then nests alike.
        support: The space of one observation, or a function from its `x` to that space. With it, the Fisher
            information comes from summation or quadrature.
        sample: `(key, theta)` or `(key, theta, x)` to one observation. It gives the Fisher information by
            Monte Carlo, where there is no `support` that quadrature can reach.
        fisher: `(theta)` or `(theta, x)` to one observation's Fisher matrix, or `"observed"`.
        init: Starting values for some or all of the parameters, or a JAX function of `(y)` or `(y, x)` that
            returns them. It is passed `scales=` if it declares it.
        sample_prior: `(key)` to a `theta` drawn from the prior.
        independent: If False, `log_likelihood`, `sample` and `fisher` cover the whole dataset at once, and
            the last two are passed `n=` if they declare it.
        name: What reports call the model.
        scales: A JAX function from `(y, weights)` or `(y, weights, x)` to a dict of summaries of a dataset,
            from which the prior takes its scale. Rows of weight zero are padding, and must not count.
        requires: Tests of those `scales`, each under the words that say what is wrong with a dataset that
            fails it, as in `{"the data are constant": lambda scales: scales["sd"] > 0}`. After `fix`,
            a test that declares `fixed=None` is passed the dict of fixed values.
        code: A `Code` that takes the place of the MML87 formula and its solver.
        effects: Random effects, each an `effect` under its name. The functions of one observation find
            its group's value in `theta`, and the matrix of `fisher` covers the effects after `params`.

    Examples:
        >>> import mmljax as mml
        >>> from jax.scipy import stats
        >>> model = mml.Model(
        ...     lambda theta: stats.expon.logpdf(theta["rate"], scale=10),
        ...     lambda theta, y: stats.poisson.logpmf(y, theta["rate"]),
        ...     params={"rate": mml.positive()},
        ...     support=mml.counts(),
        ... )
        >>> print(mml.fit(model, [2, 0, 3, 1]).params["rate"].round(3))
        1.585
    """

    # How it is bound, if it was made from other models.
    recipe: Recipe["Model"] | None = None
    # The models that a table, a mixture or a grouped model is made of.
    submodels: tuple[Submodel, ...] = ()
    # A twin that shares its programs with models of other sizes. A copy may differ, so it loses the twin.
    padding: "Padding[Model] | None" = None
    # Reports use the names along a parameter's axes, and the axes that run over the columns of `y`.
    titles: Titles = MappingProxyType({})
    column_axes: Mapping[str, tuple[int, ...]] = MappingProxyType({})
    # Reports describe each term of a prior that is one function with these words.
    described: Mapping[str, str] = MappingProxyType({})
    # Whether it is given a named Series as a frame of one column, to name a parameter after.
    names_columns = False
    # What turns a whole table into its `y` and `x`, if it takes tables: a `Reader` of the host layer.
    reader: Any = None
    # The names of its categories, in a copy that was made for data that hold labels.
    coding: Labels | None = None
    # `(theta, x, n=)` to two dicts of values for results: those that do not read `x`, and those that do.
    deterministic: UserFunction | None = None
    # The columns of `x` whose labels name the groups of its random effects.
    groupings: tuple[str, ...] = ()
    # `with_cells` sets these for each element of a row: the "width" of its cell, and whether it has one.
    cells: Mapping[str, AnyArray] | None = None
    has_cells: np.ndarray | None = None
    # If its rows are intervals, the model of the values that they hold.
    uncensored: "Model | None" = None

    def __init__(
        self,
        log_prior: UserFunction | Factors,
        log_likelihood: UserFunction,
        *,
        params: Spaces,
        support: Space | Callable[..., Space] | None = None,
        sample: UserFunction | None = None,
        fisher: UserFunction | str | None = None,
        init: Mapping[str, ArrayLike] | UserFunction | None = None,
        sample_prior: UserFunction | None = None,
        independent: bool = True,
        name: str | None = None,
        scales: UserFunction | None = None,
        requires: Mapping[str, UserFunction] | None = None,
        code: Code | CodeInfo | None = None,
        effects: Mapping[str, Any] | None = None,
    ) -> None:
        nests = any(map(is_nested, (params, log_prior, effects)))
        params, log_prior, init = map(flattened, (params, log_prior, init))
        _check_params(params)
        if nests:
            log_prior = seeing_nested(log_prior, params)
            names = _names_in_theta(params, effects)
            log_likelihood = _nested_for(log_likelihood, names)
            sample = _nested_for(sample, names, 1)
            fisher = _nested_for(fisher, names)
        if code is None:
            check_size(params)
        else:
            check_code(code)
        self.factors: dict[str, Prior] | None = None
        if isinstance(log_prior, Mapping):
            self.factors = factors_of(log_prior, params)
            log_prior = ProductPrior(self.factors)
            sample_prior = sample_prior or FactorSampler.of(self.factors)
        are_tests = isinstance(requires, Mapping) and all(map(callable, requires.values()))
        if requires and not (scales and are_tests):
            raise ModelError("`requires` must be a dict from a message to a test of the model's `scales`.")
        for label, function in (("log_prior", log_prior), ("log_likelihood", log_likelihood)):
            if not callable(function):
                raise ModelError(f"`{label}` must be a function, not {type(function).__name__}.")
        for label, optional in (("sample", sample), ("sample_prior", sample_prior), ("scales", scales)):
            if not (optional is None or callable(optional)):
                raise ModelError(f"`{label}` must be a function, not {type(optional).__name__}.")
        if not (init is None or callable(init) or isinstance(init, Mapping)):
            raise ModelError(f"`init` must be a dict of values or a function, not {type(init).__name__}.")
        if not (fisher is None or callable(fisher) or (isinstance(fisher, str) and fisher == "observed")):
            raise ModelError(f'`fisher` must be a function or "observed", not {fisher!r}.')
        depends_on_x = callable(support) and not accepts(support, 0)
        if not (support is None or isinstance(support, Space) or depends_on_x):
            raise ModelError(
                "`support` must be a space, such as mml.real() with its parentheses, or a function from an "
                f"observation's `x` to one, not {support!r}."
            )
        self.log_prior = log_prior
        self.log_likelihood = log_likelihood
        self.params = dict(params)
        self.support = support
        self.sample = sample
        self.fisher = fisher
        self.init = init
        self.sample_prior = sample_prior
        self.independent = independent
        if isinstance(log_likelihood, Likelihood):
            self.independent = log_likelihood.independent
        self.name = name
        self.scales = scales
        self.requires = dict(requires or {})
        self.code = code
        self.layout = Layout(params)
        # Set by `from_distributions`.
        self.distribution_function: UserFunction | None = None
        # Set by `fix`: the model that it was called on, the values, and why the prior was not renormalised.
        self.parent: Model | None = None
        self.fixed_values: Mapping[str, AnyArray] = {}
        self.prior_defect: str | None = None
        if effects is not None:
            integrate_out(effects, self)

    @classmethod
    def from_distributions(
        cls,
        prior: Factors | UserFunction,
        likelihood: UserFunction,
        *,
        params: Spaces | None = None,
        init: Mapping[str, ArrayLike] | UserFunction | None = None,
        independent: bool = True,
        name: str | None = None,
        scales: UserFunction | None = None,
        requires: Mapping[str, UserFunction] | None = None,
        sample_prior: UserFunction | None = None,
        code: Code | CodeInfo | None = None,
        effects: Mapping[str, Any] | None = None,
    ) -> "Model":
        """A model from NumPyro distributions.

        Args:
            prior: A distribution for each parameter, by name; or, with `params`, any `log_prior` of `Model`.
            likelihood: `(theta)` or `(theta, x)` to the distribution of one observation.
            params: The parameters' spaces. With distributions as priors, they follow from the supports.
            init, independent, name, scales, requires, sample_prior, code, effects: As for `Model`.
        """
        if not callable(likelihood) or isinstance(likelihood, Distribution):
            raise ModelError("`likelihood` must be a function from `theta` to a NumPyro distribution.")
        nests = any(map(is_nested, (params, prior, effects)))
        params, prior = map(flattened, (params, prior))
        _check_params(params or {})
        if isinstance(prior, Mapping):
            params = distributions.spaces_of(prior, params or {})
        elif isinstance(prior, Distribution):
            raise ModelError('`prior` must name its parameter, as in {"mu": distribution}.')
        elif params is None:
            raise ModelError("A `prior` that is a function needs `params`, the space of each parameter.")
        if nests:
            likelihood = taking_nested(likelihood, _names_in_theta(params, effects))
            params = nested(params, params)

        model = cls(
            prior,
            distributions.LogDensity(likelihood),
            params=params,
            sample=distributions.Sampler(likelihood),
            init=init,
            independent=independent,
            name=name,
            scales=scales,
            requires=requires,
            sample_prior=sample_prior,
            code=code,
        )
        model.distribution_function = likelihood
        if effects is not None:
            integrate_out(effects, model)
        return model

    @classmethod
    def from_steps(
        cls,
        prior: Factors | UserFunction,
        start: UserFunction,
        predict: UserFunction,
        update: UserFunction,
        *,
        params: Spaces | None = None,
        init: Mapping[str, ArrayLike] | UserFunction | None = None,
        name: str | None = None,
        scales: UserFunction | None = None,
        requires: Mapping[str, UserFunction] | None = None,
    ) -> "Model":
        """A model of a sequence, from the distribution of each value given a state that sums up the past.

        The likelihood, the sampler, the Fisher information and forecasts follow from the three functions.

        Args:
            prior, params: As for `from_distributions`.
            start: `(theta)` to the first state, which may be any pytree of arrays.
            predict: `(theta, state)` or `(theta, state, x)` to the NumPyro distribution of the next value.
            update: `(theta, state, y)` or `(theta, state, y, x)` to the state after that value.
            init, name, scales, requires: As for `Model`.

        Examples:
            >>> import mmljax as mml, numpyro.distributions as dist
            >>> walk = mml.Model.from_steps(
            ...     {"sd": dist.Exponential(1.0)},
            ...     start=lambda theta: 0.0,
            ...     predict=lambda theta, last: dist.Normal(last, theta["sd"]),
            ...     update=lambda theta, last, y: y,
            ... )
            >>> mml.sample(walk, {"sd": 2.0}, n=50).shape
            (50,)
        """
        steps = Steps(start, predict, update)
        steps.check()
        plain = cls.from_distributions(prior, predict, params=params)
        likelihood = FromSteps(plain.layout, Steps(*(taking_nested(step, plain.params) for step in steps)))
        spaces = nested(plain.params, plain.params)
        return cls(prior, likelihood, params=spaces, init=init, name=name, scales=scales, requires=requires)

    @staticmethod
    def from_numpyro(program: UserFunction, *, observed: str = "y") -> "Model":
        """A model from a NumPyro program, whose latent sites become the parameters.

        The result is a `Template`: the program is read when it meets data, and a fit's `model` is what was
        built. Rows are taken as independent only where the program's operations show that they are.

        Args:
            program: A function that takes the whole dataset as `y`, and the covariates, if any, as `x`.
            observed: The name of the site that has `obs=y`.

        Raises:
            ModelError: On first use, naming the site, if the program cannot be converted.

        Examples:
            >>> import mmljax as mml, numpyro, numpyro.distributions as dist
            >>> def program(x=None, y=None):
            ...     rate = numpyro.sample("rate", dist.Exponential(0.1))
            ...     numpyro.sample("y", dist.Poisson(rate), obs=y)
            >>> print(mml.fit(mml.Model.from_numpyro(program), [2, 0, 3, 1]).params["rate"].round(3))
            1.585
        """
        return converted(program, observed)

    def fix(self, /, **values: ArrayLike) -> "Model":
        """The model with some parameters held at known values, and so no longer parameters.

        The prior of the others is their prior given these values. `compare` refuses the result if that
        could not be normalised. A prior that is a dict loses the fixed parameters' factors.
        """
        if not values:
            return self
        if self.code is not None:
            raise ModelError("The model's own code covers all its parameters, so none of them can be fixed.")
        with in_float64():
            fixed = Values(self.layout.check_inside(values, "fix", edges=True))
        return self._fixed(fixed, Values)

    def _fixed(self, fixed: Values, lift: Callable[[Mapping[str, ArrayLike]], Values]) -> "Model":
        """`lift` makes numbers into arguments of programs."""

        def whole(theta: Theta) -> Theta:
            theta = flattened(theta)
            return {name: fixed.in_trace(name) if name in fixed else theta[name] for name in self.params}

        def free(values: Mapping[str, Value]) -> dict[str, Value]:
            return {name: value for name, value in flattened(values).items() if name not in fixed}

        model = self.restated(whole, lambda x: x)
        model.params = free(self.params)
        model.layout = Layout(model.params)
        model.log_likelihood = (
            self.unrounded.restated(model.layout, whole, lambda x: x) or model.log_likelihood
        )
        model.parent = self
        model.fixed_values = {**self.fixed_values, **fixed}
        model.requires = {message: _knowing(test, fixed) for message, test in self.requires.items()}
        if callable(self.fisher):
            steps = [at for name, _, _, at in self.layout if name not in fixed]
            kept = np.array([i for at in steps for i in range(at.start, at.stop)], int)
            given = self.unrounded.given_fisher
            model.fisher = lambda theta, x=None, *, n=None: given(whole(theta), x, n)[np.ix_(kept, kept)]
        if callable(self.init):
            model.init = lambda y, x=None, *, scales=None: free(self.starting_values(y, x, scales))
        elif self.init:
            model.init = lift(free(self.init))
        if self.factors is not None:
            model.factors = {name: self.factors[name].within(whole, name, fixed) for name in model.params}
            model.log_prior = ProductPrior(model.factors)
            model.sample_prior = FactorSampler.of(model.factors)
        elif self.scales is not None and model.params:
            model.log_prior = lambda theta, scales: self.log_prior_at(whole(theta), scales)
            model.sample_prior = None
            model.prior_defect = (
                "`fix` cannot renormalise one function of the data's `scales`. Write the prior as a dict, "
                "with a factor for each parameter."
            )
        else:
            prior = conditional_prior(self.log_prior_at, self.prior_support, fixed, self.prior_defect, lift)
            model.log_prior = prior.log_prior
            model.prior_defect = prior.defect
            draw = self.sample_prior
            model.sample_prior = (lambda key: free(draw(key))) if draw and prior.independent else None
        model.made_by(lambda binder: binder.model(self)._fixed(binder.values(fixed), binder.values))
        return model

    def restated(self, theta_of: Callable[[Theta], Theta], x_of: Callable[..., Covariates]) -> "Model":
        """A copy whose density, sampler and distribution first pass their arguments through these."""
        likelihood = self.unrounded

        def sample(key: Array, theta: Theta, x: Covariates = None, *, n: int | None = None) -> Array:
            return likelihood.draw(key, theta_of(theta), x_of(x), n).astype(float)

        model = copy.copy(self)
        model.log_likelihood = lambda theta, y, x=None: likelihood.log_prob(theta_of(theta), y, x_of(x))
        model.sample = None if self.sample is None else sample
        if self.distribution_function is not None:
            distribution = likelihood.distribution
            model.distribution_function = lambda theta, x=None: distribution(theta_of(theta), x_of(x))
        return model

    def sized(self, y: PyTree, x: Covariates, n: int | None = None) -> "Model":
        """The model for data like these, either of which may be None. An ordinary model does not change."""
        return self

    def sized_for_all(self, xs: Iterable[Covariates]) -> "Model":
        """The model for a batch with these covariates, once it has been `sized` for some of them."""
        return self

    def as_programs_see(self, x: Covariates, y_shape: tuple[int, ...]) -> Covariates:
        """The covariates without any names that the model has no use for. `y_shape` is that of one row."""
        return x

    def __repr__(self) -> str:
        return f"Model({self.name + ', ' if self.name else ''}params={self.params})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in {*_DERIVED, "padding"}}

    def forget(self) -> None:
        """Drop all that has been found out about the model, since one of its functions has changed."""
        for name in _DERIVED:
            vars(self).pop(name, None)

    def made_by(self, build: Callable[[Binder], "Model"]) -> None:
        """Say how to build this model anew from bound parts. Call it once its attributes are all set."""
        self.recipe = Recipe.of(self, build)

    @cached_property
    def cache(self) -> Facts:
        """Small facts that tracing has found."""
        return Facts()

    @cached_property
    def bindings(self) -> dict[Hashable, Any]:
        """Its bound models, by the form of their data."""
        return {}

    @cached_property
    def prior_support(self) -> PriorSupport:
        """Where the prior is not zero, whatever the data."""
        if self.code is not None or (self.scales is not None and self.factors is None):
            return PriorSupport(self.layout, self.layout.origin())
        if self.scales is None or self.factors is None:
            return find_support(self.log_prior_at, self.layout)
        unscaled = ProductPrior({name: prior for name, prior in self.factors.items() if prior.stands_alone})
        return find_support(lambda theta: jnp.asarray(unscaled(theta), float), self.layout)

    @cached_property
    def unrounded(self) -> Likelihood:
        """The likelihood of values that were recorded exactly."""
        if isinstance(self.log_likelihood, Likelihood):
            return self.log_likelihood
        functions = Functions(
            self.log_likelihood, self.distribution_function, self.support, self.sample, self.fisher
        )
        kind = RowsFromFunctions if self.independent else JointFromFunctions
        return kind(self.layout, functions, self.cache)

    @property
    def labels(self) -> Any:
        """The labels of its categories, in the order of their codes."""
        if self.coding is None:
            raise AttributeError("The model has no `labels`. A fit's `model` has them if `y` held labels.")
        return self.coding.labels

    @property
    def accuracy(self) -> AnyArray | None:
        """The widths of the cells. A program takes them as an argument, so they are read at each use."""
        return None if self.cells is None else self.cells["width"]

    @property
    def likelihood(self) -> Likelihood:
        """The likelihood of the values as they were recorded."""
        if self.cells is None or self.has_cells is None:
            return self.unrounded
        return self.unrounded.by_cells(self.cells["width"], self.has_cells)

    def with_cells(self, widths: AnyArray, data: Data) -> "Model":
        """A copy for data like these that were rounded to `widths`, or the model itself if it has no cells.

        The copy shares the model's cache, and `widths` may be traced.
        """
        has_cells = self.unrounded.has_cells(data)
        return self._rounded({"width": widths * has_cells}, has_cells) if has_cells.any() else self

    def _rounded(self, cells: Mapping[str, AnyArray], has_cells: np.ndarray) -> "Model":
        twin = copy.copy(self)
        twin.cells = cells
        twin.has_cells = has_cells
        twin.cache = self.cache
        twin.prior_support = self.prior_support
        twin.made_by(lambda binder: binder.model(self)._rounded(binder.values(cells), has_cells))
        return twin

    def route(self, x: Covariates) -> Route:
        """How a fit to rows with these covariates finds its Fisher information. Nothing is computed."""
        return self.likelihood.route(x) if self.code is None else Route.OWN

    def leaves(self, theta: Theta, data: Data, *, distinct: bool = False) -> Iterator[Leaf]:
        """The innermost submodels, or the model itself if it has none.

        With `distinct`, a model that serves for several parts comes once, which suits questions about form.
        """
        if not self.submodels:
            yield Leaf(self, theta, {}, data, "")
        firsts = {part.model: part for part in reversed(self.submodels)}
        for part in (part for part in self.submodels if not distinct or part is firsts[part.model]):
            for leaf in part.model.leaves(part.theta(theta), part.data(data), distinct=distinct):
                yield leaf._replace(row_theta=part.row_theta(theta), label=part.label or leaf.label)

    def scales_of(self, data: Data) -> Scales | None:
        if self.scales is None:
            return None
        y = middles(self.unrounded, data.y, data.x, self.accuracy)
        return scales_from(self.scales, data._replace(y=y))

    def log_prior_at(self, theta: Theta, scales: Scales | None = None) -> Array:
        scaled = scales is not None and (declares(self.log_prior, "scales") or not accepts(self.log_prior, 1))
        value = call("log_prior", self.log_prior, theta, *[scales] * scaled)
        return scalar("log_prior", value, "Sum it over the elements.")

    def starting_values(self, y: Array, x: Covariates, scales: Scales | None) -> Theta:
        y = middles(self.unrounded, y, x, self.accuracy)
        given = call("init", self.init, y, x=x, scales=scales) if callable(self.init) else self.init
        return self.layout.check(given or {}, "init", partial=True)
