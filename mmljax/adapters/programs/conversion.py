"""`Model.from_numpyro`: a template that builds a program's model for each form of data."""

import copy
import inspect
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from mmljax.adapters.programs.reading import MARKERS, Reading, single_row
from mmljax.adapters.programs.sites import Shape, Sites, UserProgram, blank
from mmljax.core.dataset import example_row, tree_take
from mmljax.core.densities import HURDLES, ZERO_INFLATED, innermost
from mmljax.core.distributions import as_written, draw, prior_density, spaces_of, unmasked
from mmljax.core.errors import DataError, ModelError
from mmljax.core.fisher.known import FAMILIES
from mmljax.core.jaxpr.graph import Graph, run
from mmljax.core.jaxpr.recording import Values
from mmljax.core.likelihood.base import form_of
from mmljax.core.model import Model, converted
from mmljax.core.prior.factors import Prior, written_out
from mmljax.core.recipe import Binder
from mmljax.core.recorded import recorded
from mmljax.core.settings import in_float64
from mmljax.core.spaces import Space
from mmljax.core.spaces.layout import Theta
from mmljax.core.template import Template
from mmljax.core.typing import Covariates, PyTree, UserFunction
from mmljax.core.user_code import call

Built = TypeVar("Built")
Fixed = dict[str, ArrayLike]


# Their `arg_constraints` do not name the arguments that they take.
_NOT_REBUILT = (dist.WishartCholesky, dist.InverseWishartCholesky, dist.GaussianRandomWalk)


class _OnlyRow(Distribution):
    """Any distribution whose first batch axis has the size 1, without that axis."""

    pytree_data_fields = ("rows",)

    def __init__(self, rows: Distribution) -> None:
        self.rows = rows
        super().__init__(rows.batch_shape[1:], rows.event_shape)

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        rank = len(self.rows.batch_shape)
        support = self.rows.support
        if all(jnp.ndim(end) < rank for end in jax.tree.leaves(support)):
            return support
        return jax.tree.map(lambda end: end[0] if jnp.ndim(end) >= rank else end, support)

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(self.rows.mean, self.rows.shape())[0]

    def log_prob(self, value: ArrayLike, intermediates: object = None) -> Array:
        rows = self.rows if self._validate_args else unmasked(self.rows)
        axis = jnp.ndim(value) - len(self.shape())
        return rows.log_prob(jnp.expand_dims(value, axis)).squeeze(axis)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:  # type: ignore[override]
        return draw(self.rows.expand_by(sample_shape), key).reshape(self.shape(sample_shape))


def _only_row(distribution: Distribution) -> Distribution:
    """A distribution without its first batch axis. A family with a known Fisher matrix keeps its type."""
    kind = type(distribution)
    rank = len(distribution.batch_shape)
    is_gated = kind in (*ZERO_INFLATED, *HURDLES)
    if not (is_gated or kind in FAMILIES) or kind in _NOT_REBUILT:
        return _OnlyRow(distribution)
    names = ("loc", "scale_tril") if kind is dist.MultivariateNormal else kind.arg_constraints

    def argument(name: str) -> Array:
        value = getattr(distribution, name)
        return value[0] if jnp.ndim(value) == rank + kind.arg_constraints[name].event_dim else value

    arguments = {name: argument(name) for name in names}
    if "base_dist" in inspect.signature(kind.__init__).parameters:
        base = innermost(distribution.base_dist)
        base = _only_row(base) if len(base.batch_shape) == rank else base
        return kind(base.expand(distribution.batch_shape[1:]), **arguments)
    return kind(**arguments)


@dataclass(eq=False)
class _ProgramFunctions:
    """The functions of a model, each of which runs the program on `n` rows like `x` and `y`."""

    source: UserProgram
    x: Covariates
    y: np.ndarray
    n: int
    params: Mapping[str, Space]

    def _without_data(self, function: Callable[..., list[Array]], given: PyTree) -> list[Array]:
        """`function(given, x, y)`, whose results read no data. Only the steps that they need are run."""
        program = Graph(function, given, blank(self.x, self.n), blank(self.y, self.n))
        known = program.constants | dict(zip(program.arguments[0], jax.tree.leaves(given), strict=True))
        values = run(program.operations, known)
        return [jnp.asarray(values[value]) for value in program.results]

    def _density(self, sites: Sites, name: str, theta: Theta) -> Array:
        return prior_density(as_written(sites.latent[name]), self.params[name])(theta[name])

    def log_prior(self, theta: Theta) -> Array:
        def total(theta: Theta, x: Covariates, y: Array) -> list[Array]:
            sites = self.source.run(lambda name, _: theta[name], x, y)
            terms = [self._density(sites, name, theta) for name in theta]
            return [sum([*terms, *sites.factors.values()], jnp.zeros(()))]

        return self._without_data(total, theta)[0]

    def log_factor(self, name: str, value: Array, scales: object, theta: Theta) -> Array:
        """One site's density, given the others."""

        def factor(theta: Theta, x: Covariates, y: Array) -> list[Array]:
            return [self._density(self.source.run(lambda name, _: theta[name], x, y), name, theta)]

        return self._without_data(factor, theta)[0]

    def sample_prior(self, fixed: Values, key: Array) -> Theta:
        free = [name for name in self.params if name not in fixed]

        def ancestral(key: Array, x: Covariates, y: Array) -> list[Array]:
            keys = dict(zip(free, jax.random.split(key, len(free)), strict=True))
            theta = {}

            def choose(name: str, prior: Distribution) -> Array:
                value = prior.sample(keys[name]) if name in keys else fixed.in_trace(name)
                theta[name] = jnp.broadcast_to(value, prior.shape())
                return theta[name]

            self.source.run(choose, x, y)
            return [theta[name] for name in free]

        return dict(zip(free, self._without_data(ancestral, key), strict=True))

    def deterministic(self, theta: Theta, x: Covariates = None, *, n: int) -> tuple[Theta, Theta]:
        """For `n` rows, the sites that do not read `x`, and those that do. Any that reads `y` is left out."""
        x = None if self.x is None else x

        def sites(theta: Theta, x: Covariates, y: Array) -> Theta:
            return self.source.run(lambda name, _: theta[name], x, y).deterministic

        y = jnp.zeros((n, *self.y.shape))
        values = sites(theta, x, y)
        program = Graph(sites, theta, x, y)
        from_x, from_y = map(program.downstream, program.arguments[1:])
        results = {
            name: r for name, r in zip(sorted(values), program.results, strict=True) if r not in from_y
        }
        shared = {name: values[name] for name, result in results.items() if result not in from_x}
        return shared, {name: values[name] for name in results if name not in shared}

    def _observed(self, theta: Theta, x: Covariates, n: int) -> tuple[Distribution, Shape]:
        y = jnp.zeros((n, *self.y.shape))
        return self.source.over_rows(self.source.run(lambda name, _: theta[name], x, y), y.shape)

    def of_row(self, theta: Theta, x: Covariates) -> Distribution:
        inner, batch = self._observed(theta, tree_take(jax.tree.map(jnp.asarray, x), None), 1)
        return (_only_row(inner) if len(inner.batch_shape) == len(batch) else inner).expand(batch[1:])

    def of_dataset(self, theta: Theta, x: Covariates) -> Distribution:
        n = self.n if x is None else len(jax.tree.leaves(x)[0])
        if n != self.n:
            with in_float64():
                built, other = (Reading(self.source, self.x, self.y, rows) for rows in (self.n, n))
            if not built.has_prior_of(other):
                raise DataError(
                    f"The program's latent sites change with the number of rows, so its model for {self.n} "
                    f"rows does not describe {n}. Fit each size by itself."
                )
        inner, batch = self._observed(theta, x, n)
        return inner.expand(batch)


def _described(reading: Reading, name: str) -> str:
    if parents := reading.parents[name]:
        return f"{reading.families[name]}, given {', '.join(sorted(parents))}"
    prior = reading.constant("prior", name)
    return reading.families[name] if prior is None else written_out(as_written(prior))


def _assemble(reading: Reading, x: Covariates, y: np.ndarray, independent: bool, fixed: Fixed) -> Model:
    params = {name: reading.space(name) for name in reading.shapes}
    parents = reading.parents
    priors = {name: None if parents[name] else reading.constant("prior", name) for name in params}
    for name, prior in priors.items():
        # A bound written in float32 is read as it is for any other model.
        with suppress(ModelError):
            params |= spaces_of({name: prior}, {})
    parts = _ProgramFunctions(reading.source, x, y, reading.n, params)
    # `fix` drops the factors of a dict, which conditions on the fixed sites only if they have no free parent.
    drops = fixed and all(parents.get(name, set()) <= fixed.keys() for name in fixed)
    described = {name: _described(reading, name) for name in params}
    factors = {
        name: Prior(partial(parts.log_factor, name), described[name]) if prior is None else prior
        for name, prior in priors.items()
    }
    likelihood = parts.of_row if independent else parts.of_dataset
    model = Model.from_distributions(
        factors if not reading.factors and (drops or not any(parents.values())) else parts.log_prior,
        (lambda theta: likelihood(theta, None)) if x is None else likelihood,
        params=params,
        independent=independent,
    )
    model.described = described | dict.fromkeys(reading.factors, "a `factor` of the program")
    drawable = not (reading.factors or reading.flat)
    model.sample_prior = partial(parts.sample_prior, Values({})) if drawable else None
    if reading.has_deterministic:
        sites = model.deterministic = recorded(parts.deterministic)
        # This first trace is what any later one is checked against, should the program change.
        theta = {
            name: jax.ShapeDtypeStruct(space.shape, jnp.result_type(float)) for name, space in params.items()
        }
        jax.eval_shape(
            lambda theta, x: call("deterministic", sites, theta, x=x, n=reading.n), theta, blank(x, reading.n)
        )
    model = model.fix(**fixed)
    if not drops:
        return model
    return _with_sampler(model, partial(parts.sample_prior, Values(fixed)) if drawable else None)


def _with_sampler(model: Model, sampler: UserFunction | None) -> Model:
    """A model from `fix`, with another sampler of its prior, and with a recipe that includes it."""
    assert model.recipe is not None
    build = model.recipe.build

    def rebuild(binder: Binder) -> Model:
        key = jax.ShapeDtypeStruct((), jax.random.key_dtype())
        return _with_sampler(build(binder), sampler and binder.function("sample_prior", sampler, key))

    model.sample_prior = sampler
    model.made_by(rebuild)
    return model


@converted.register(object)
class Converted(Template):
    """A NumPyro program. Independent rows share one model, and coupled ones get a model for each number."""

    def __init__(self, program: UserFunction, observed: str) -> None:
        self.source = UserProgram(program, observed)
        self.fixed: Fixed = {}
        name = getattr(program, "__name__", "")
        self.name = name if name.isidentifier() else None
        self.takes_covariates = self.source.takes_x

    def _kept(self, key: Hashable, x: Covariates, y: np.ndarray, n: int, make: Callable[[], Built]) -> Built:
        """`make()`, which is kept for as long as the program computes the same for `n` rows."""
        try:
            recording = self.source.recording(x, y, n)
        except (DataError, ModelError):
            return make()
        # The template may outlive a caller's trace, so it keeps none of that trace's values.
        if recording.is_traced:
            return make()
        if key not in self.cache or not recording.equals(self.cache[key, UserProgram.recording]):
            self.cache[key] = make()
            self.cache[key, UserProgram.recording] = recording
        return self.cache[key]

    def _row_shapes(self, x: Covariates, n: int) -> list[Shape]:
        """The shapes that an observation may have, when there is no `y` to show it."""
        shapes: list[Shape] = [()]
        for y in (None, blank(np.zeros(()), n)):
            with suppress(ModelError):
                _, shape, plated = self.source.outline(blank(x, n), y)
                shapes += [shape[1:]] if plated else [shape[1:], shape]
        return list(dict.fromkeys(shapes))

    def _single_row(self, x: Covariates, y: np.ndarray) -> Reading | None:
        return self._kept((single_row, form_of(x), y.shape), x, y, 1, partial(single_row, self.source, x, y))

    def _built(self, x: Covariates, y: np.ndarray, n: int) -> Model:
        reading = Reading(self.source, x, y, n)
        single = self._single_row(x, y)
        if single is None or not reading.repeats(single):
            return _assemble(reading, x, y, False, self.fixed)
        assemble = partial(_assemble, single, x, y, True, self.fixed)
        return self._kept((_assemble, form_of(x), y.shape), x, y, 1, assemble)

    def _model(self, x: Covariates, shapes: list[Shape], n: int) -> Model:
        """The model for the first of these shapes of observation that the program describes."""
        ys = [np.zeros(shape) for shape in shapes]
        if len(ys) > 1:
            ys.sort(key=lambda y: self._single_row(x, y) is None)
        errors = []
        for y in ys:
            try:
                return self._kept((Converted, form_of(x), y.shape, n), x, y, n, partial(self._built, x, y, n))
            except (DataError, ModelError) as error:
                errors.append(error)
        raise errors[0]

    def sized(self, y: PyTree, x: Covariates, n: int | None = None) -> Model:
        leaves = jax.tree.leaves((y, x))
        n = leaves[0].shape[0] if leaves else int(n) if isinstance(n, Integral) else None
        x = example_row(x)
        with jax.core.eval_context(), in_float64():
            if y is None:
                shapes = self._row_shapes(x, n or MARKERS[0])
            else:
                shapes = [(), (1,)] if y.shape[1:] == (1,) else [tuple(y.shape[1:])]
            model = self._model(x, shapes, n or 1)
        model.name = self.name
        return model

    def fix(self, /, **values: ArrayLike) -> Model:
        if again := values.keys() & self.fixed.keys():
            raise ModelError(f"{sorted(again)} are fixed already.")
        other = copy.copy(self)
        other.fixed = self.fixed | copy.deepcopy(values)
        return other
