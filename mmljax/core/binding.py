"""Binding a model to the form of its data: frozen, traced once, and known by what it computes."""

import copy
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial, reduce
from itertools import chain
from operator import or_
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mmljax.core import distributions, programs
from mmljax.core.code import Code
from mmljax.core.dataset import Data, map_in_order
from mmljax.core.digest import Identity, combined, identity_of_object, is_library, split
from mmljax.core.errors import ModelError
from mmljax.core.jaxpr.integers import forget_plans
from mmljax.core.jaxpr.recording import Constants, Facts, Recording, Values, within
from mmljax.core.jaxpr.risks import Risk
from mmljax.core.likelihood.base import Likelihood, form_of, row_form
from mmljax.core.model import Model
from mmljax.core.prior.factors import FactorSampler, Prior, ProductPrior
from mmljax.core.prior.scales import longer_size
from mmljax.core.recipe import Recipe
from mmljax.core.recorded import (
    Call,
    Recorded,
    changed_since,
    clock,
    frozen_class,
    is_unchanging,
    recorded,
    serial_numbers,
    type_of,
)
from mmljax.core.settings import cached_property
from mmljax.core.spaces import Categories, Space
from mmljax.core.spaces.layout import Theta
from mmljax.core.typing import Covariates, PyTree, UserFunction
from mmljax.core.user_code import accepts, arguments_for, declares

# What reports say of a model, and its twin. None of it enters a program.
_DESCRIPTIVE = ("name", "titles", "column_axes", "described", "padding", "coding", "deterministic")
# The forms of data for which a model keeps its binding.
MAX_BINDINGS = 16


def _array_type(shape: tuple[int, ...], dtype: type = float) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))


@dataclass(eq=False)
class Use:
    """A function and its arguments. Another `Use` among those stands for the scales that it returns.

    One that is `by_value` is never replayed. It identifies code that programs run by themselves.
    """

    name: str
    function: Recorded
    arguments: tuple[PyTree, ...]
    x: Covariates
    optional: dict[str, PyTree]
    is_float64: bool
    by_value: bool = False

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "recording"}

    @cached_property
    def recording(self) -> Recording | None:
        """None if the function fails. It fails again, with its message, wherever it is really needed."""

        def known(argument: PyTree) -> PyTree:
            if not isinstance(argument, Use):
                return argument
            assert argument.recording is not None
            return {name: _array_type(np.shape(value)) for name, value in argument.recording.shapes.items()}

        with suppress(Exception), jax.enable_x64(self.is_float64):
            given, keywords = arguments_for(self.name, self.function, self.arguments, self.x, self.optional)
            keywords = {name: known(value) for name, value in keywords.items()}
            has_x = len(given) > len(self.arguments)
            return self.function.recording(Call.of(self.name, tuple(map(known, given)), keywords, has_x))
        return None

    @property
    def identity(self) -> Identity:
        if self.recording is None and self.by_value:
            return Identity("unknown", is_opaque=True)
        if self.recording is not None and self.by_value:
            return Identity(self.recording.exact_digest, self.recording.identity.is_opaque, holds_data=True)
        parameters = self.function.__signature__.parameters.values()
        signature = [(part.name, part.kind, part.default is part.empty) for part in parameters]
        return combined(signature, [self.recording.identity] if self.recording else [])


def _answers(likelihood: UserFunction, theta: Theta, y: Array, x: Covariates = None) -> list[PyTree]:
    """What the library may ask of a distribution, wherever it gives an answer."""
    distribution = distributions.build(likelihood, theta, x)
    inner = distributions.innermost(distribution)
    questions = (
        lambda: distributions.observe(distribution, y),
        # Only as it was written does the density show its own rules for derivatives.
        lambda: distribution.log_prob(y.reshape(distribution.shape())),
        lambda: distributions.draw(distribution, jax.random.key(0)),
        lambda: distributions.bounds_of(distribution),
        lambda: distribution.mean,
        lambda: inner.cdf(y),
        lambda: list(map(tuple, inner.fisher_terms())),
    )
    answers = []
    for question in questions:
        with suppress(Exception):
            answers.append(jax.tree.map(jnp.asarray, question()))
    return answers


def _description(prior: Prior, *, has_scales: bool) -> str | UserFunction:
    """What reports are to say of a factor, whatever becomes of the globals that its description reads."""
    if callable(prior.description) and not is_library(prior.description):
        # A description that fails must stop only a report.
        with suppress(Exception):
            return split(prior.description)[0].fill() if has_scales else prior.describe(None)
    return prior.description


class Binding:
    """All that the user's model `source` computes with, for one form of data. It is a recipe's `Binder`."""

    def __init__(self, source: Model, example: Data) -> None:
        self.source = source
        self.example = example
        self.form = form_of(example)
        self.recipe = source.recipe if source.recipe and source.recipe.makes(source) else None
        self.seen = Recipe.of(source, lambda binder: source)
        self.used_at = clock.now
        self.is_float64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
        self.parts: list[BoundModel] = []
        self.functions: list[Recorded] = []
        self.uses: list[Use] = []
        self.lifted: list[Values] = []
        self.notes: list[object] = []
        # The user's own classes of distribution, as they are now.
        self.classes: dict[type, type] = {}

    def model(self, part: Any, example: Data | None = None) -> Any:
        self.parts.append(bind(part, self.example if example is None else example))
        return self.parts[-1]

    def values(self, values: Mapping[str, ArrayLike]) -> Values:
        self.lifted.append(Values(values))
        return self.lifted[-1]

    def note(self, fact: object) -> None:
        self.notes.append(fact)

    def _recorded(self, function: UserFunction) -> Recorded:
        self.functions.append(recorded(function))
        return self.functions[-1]

    def function(
        self, name: str, function: UserFunction, *arguments: PyTree, x: Covariates = None, **optional: PyTree
    ) -> Recorded:
        """A user's function is traced now. One that never changes waits until a program needs the digest."""
        stand_in = self._recorded(function)
        self.uses.append(Use(name, stand_in, arguments, x, optional, self.is_float64))
        if not stand_in.is_pure:
            _ = self.uses[-1].recording
        return stand_in

    def frozen(self) -> Model:
        """A copy of the model, with a recording in the place of each function."""
        model = copy.copy(self.source)
        model.recipe = None
        theta = {name: _array_type(space.shape) for name, space in model.params.items()}
        key = jax.ShapeDtypeStruct((), jax.random.key_dtype())
        if isinstance(model.init, Mapping):
            model.init = self.values(model.init)
        scales = self._freeze_scales(model)
        self._freeze_prior(model, key, theta, scales)
        self._freeze_likelihood(model, key, theta)
        if callable(model.init):
            model.init = self.function("init", model.init, self.example.y, x=self.example.x, scales=scales)
        self._freeze_code(model)
        self.note([type(getattr(model, name)) for name in ("log_likelihood", "sample", "fisher", "init")])
        return model

    def _freeze_scales(self, model: Model) -> Use | None:
        if model.scales is None:
            return None
        y, x, weights = self.example
        model.scales = self.function("scales", model.scales, y, weights, x=x)
        scales = self.uses[-1]
        if self.source.unrounded.takes_padding and not scales.function.is_pure:
            size = longer_size(weights.shape[0])
            y, x, weights = jax.tree.map(lambda a: a.update(shape=(size, *a.shape[1:])), self.example)
            self.function("scales", model.scales, y, weights, x=x)
        model.requires = {text: self.function("requires", f, scales) for text, f in model.requires.items()}
        return scales

    def _freeze_prior(self, model: Model, key: PyTree, theta: PyTree, scales: PyTree) -> None:
        if not isinstance(model.log_prior, ProductPrior):
            reads_scales = declares(model.log_prior, "scales") or not accepts(model.log_prior, 1)
            arguments = (theta, scales) if scales and reads_scales else (theta,)
            model.log_prior = self.function("log_prior", model.log_prior, *arguments)
        else:
            factors = {}
            for name, prior in model.log_prior.factors.items():
                arguments = prior.arguments(name, theta, scales)
                density = self.function(f"log_prior[{name!r}]", prior.log_density, *arguments)
                sample = prior.sample and self.function("sample", prior.sample, key)
                text = _description(prior, has_scales=model.scales is not None)
                factors[name] = replace(prior, log_density=density, description=text, sample=sample)
                self.note(prior.vague)
            model.factors = factors
            model.log_prior = ProductPrior(factors)
            if isinstance(model.sample_prior, FactorSampler):
                model.sample_prior = FactorSampler.of(factors)
                return
        if model.sample_prior is not None:
            model.sample_prior = self.function("sample_prior", model.sample_prior, key)

    def _freeze_likelihood(self, model: Model, key: PyTree, theta: PyTree) -> None:
        n = None if model.independent else self.example.weights.shape[0]
        y, x = row_form(self.example[:2]) if model.independent else self.example[:2]
        if isinstance(model.log_likelihood, Likelihood):
            if frozen := model.log_likelihood.frozen(self):
                model.log_likelihood = frozen
                return
            self.note(model.log_likelihood)
            self.function("log_likelihood", partial(model.log_likelihood), theta, y, x=x)
            self.uses[-1].by_value = True
            return
        space = model.support
        if callable(model.support):
            model.support = self.function("support", model.support, row_form(self.example.x))
            space = self.uses[-1].recording and self.uses[-1].recording.shapes
        else:
            self.note(space)
        if isinstance(space, Space) and (y is not None or model.independent):
            dtype = int if isinstance(space, Categories) else float
            y = _array_type(space.shape if y is None else y.shape, dtype)
        if model.distribution_function is not None:
            model.distribution_function = self.function("likelihood", model.distribution_function, theta, x=x)
            use = self.uses[-1]
            # Programs call the methods of a user's own class of distribution, so those count too.
            if not use.function.is_pure and use.recording and use.recording.result.foreign_classes:
                self.classes = {kind: frozen_class(kind) for kind in use.recording.result.foreign_classes}
                self.function("distribution", partial(_answers, use.function), theta, y, x=x)
                self.uses[-1].by_value = True
        if isinstance(model.log_likelihood, distributions.LogDensity):
            model.log_likelihood = replace(model.log_likelihood, likelihood=use.function)
        else:
            model.log_likelihood = self.function("log_likelihood", model.log_likelihood, theta, y, x=x)
        if isinstance(model.sample, distributions.Sampler):
            model.sample = replace(model.sample, likelihood=use.function)
        elif model.sample is not None:
            model.sample = self.function("sample", model.sample, key, theta, x=x, n=n)
        if callable(model.fisher):
            model.fisher = self.function("fisher", model.fisher, theta, x=x, n=n)

    def _freeze_code(self, model: Model) -> None:
        """A code's functions are costly, so each is traced only when a program calls it."""
        code = model.code
        # The catalogue's own codes read nothing of the user's but their models' priors.
        is_pure = all(function.is_pure for function in self.functions)
        if not isinstance(code, Code) or (is_pure and is_unchanging(code.estimate)):
            self.note(code)
            return
        work = code.groundwork
        packing = code.packing
        self.note((code.name, len(code.retries), code.quantiles, packing and packing.columns))
        if work is not None:
            work = work._replace(model=self.model(work.model), function=self._recorded(work.function))
        model.code = code._replace(
            estimate=self._recorded(code.estimate),
            retries=tuple(map(self._recorded, code.retries)),
            packing=packing and packing._replace(unpack=self._recorded(packing.unpack)),
            groundwork=work,
        )

    @cached_property
    def is_traced(self) -> bool:
        """Whether it holds values of a caller's `jit` or `grad`."""
        recordings = [use.recording for use in self.uses if not use.function.is_pure and use.recording]
        spaces = [v for v in (*self.source.params.values(), self.source.support) if isinstance(v, Space)]
        has_traced_bound = any(isinstance(v, jax.core.Tracer) for s in spaces for v in vars(s).values())
        parts: list[Constants | BoundModel] = [*recordings, *self.lifted, *self.parts]
        return has_traced_bound or any(part.is_traced for part in parts)

    def is_current(self) -> bool:
        """Whether the user's model still computes what was recorded."""
        source = self.source
        if isinstance(source, BoundModel):
            return True
        given = source.init if self.recipe is None and isinstance(source.init, Mapping) else None
        return (
            self.seen.makes(source)
            and all(part.binding.is_current() for part in self.parts)
            and all(function.is_current() and not function.classes for function in self.functions)
            and (given is None or Values(given).exact_digest == self.lifted[0].exact_digest)
        )

    def forget(self) -> None:
        """Drop all that was found out about the user's model and its parts."""
        if not isinstance(self.source, BoundModel):
            self.source.forget()
            for part in self.parts:
                part.binding.forget()


@lru_cache(maxsize=512)
def _shared_facts(digest: str, is_tracing: bool) -> dict[Hashable, Any]:
    return {}


class BoundModel(Model, programs.Bound):
    """A model for data of one form, whose functions replay what they computed when it was bound.

    Bound models with equal digests share their programs, and pass their `constants` to them as arguments.
    """

    binding: Binding

    @property
    def source(self) -> Model:
        """The user's own model."""
        source = self.binding.source
        return source.source if isinstance(source, BoundModel) else source

    @property
    def digest(self) -> str:
        return self.identity.digest

    @cached_property
    def identity(self) -> Identity:  # type: ignore[override]
        binding = self.binding
        with within(None), jax.enable_x64(binding.is_float64):
            facts = (self.params, self._bounds_of_prior(), self.independent, self.has_cells)
            entries: list[BoundModel | Use | Values] = [*binding.parts, *binding.uses, *binding.lifted]
            cells = None if isinstance(self.cells, Values) else self.cells
            parts = [identity_of_object((facts, cells, binding.notes)), *(e.identity for e in entries)]
            identity = combined(binding.recipe and binding.recipe.build.__qualname__, parts)
        # What the digest cannot describe is not shared with any other model.
        return combined(self.serial_number, [identity]) if identity.is_opaque else identity

    def _bounds_of_prior(self) -> object:
        """Programs hold them as they are. A faulty prior raises wherever it is really needed."""
        with suppress(ModelError):
            layout, origin = self.prior_support
            return layout.spaces, origin
        return None

    @cached_property
    def constants(self) -> list[Constants]:  # type: ignore[override]
        binding = self.binding
        replayed = [use.recording for use in binding.uses if use.recording is not None and not use.by_value]
        return [*chain(*(part.constants for part in binding.parts)), *replayed, *binding.lifted]

    @property
    def risks(self) -> Risk:
        """What may go wrong in the solvers of the user's functions, and of their classes of distribution."""
        uses = [use for use in self.binding.uses if not use.by_value or use.name == "distribution"]
        recordings = [use.recording for use in uses if use.recording is not None]
        parts: list[BoundModel | Recording] = [*self.binding.parts, *recordings]
        return reduce(or_, (part.risks for part in parts), Risk.NONE)

    @property
    def is_traced(self) -> bool:  # type: ignore[override]
        return self.binding.is_traced

    @property
    def _is_identified(self) -> bool:
        """Whether the digest covers all of its functions. It omits any that is traced only on demand."""
        binding = self.binding
        covered = {use.function for use in binding.uses if use.recording is not None}
        return covered.issuperset(binding.functions) and all(part._is_identified for part in binding.parts)

    def check_unchanged(self) -> None:
        for part in self.binding.parts:
            part.check_unchanged()
        functions = [use.function for use in self.binding.uses if use.by_value]
        if all(function.is_current() for function in functions):
            return
        # It goes on with the classes as they were, and so is never again current.
        for function in self.binding.functions:
            function.classes = function.classes or self.binding.classes
        if not all(function.is_current() for function in functions):
            raise changed_since("the likelihood's own class")

    def _facts(self, is_tracing: bool) -> dict[Hashable, Any]:
        """A model that is built again finds what was learnt of the last one."""
        # A model that has a padded twin may never need its digest.
        if self.padding is not None or self.is_traced or not self._is_identified:
            return {}
        values = [] if is_tracing else [constants.exact_digest for constants in self.constants]
        return _shared_facts(combined(values, [self.identity]).digest, is_tracing)

    @cached_property
    def cache(self) -> Facts:
        return Facts(self._facts)

    @cached_property
    def serial_number(self) -> int:  # type: ignore[override]
        return next(serial_numbers)

    @cached_property
    def callers(self) -> dict[Hashable, programs.compiled]:
        """Its compiled functions. Working out their identities again would be a tenth of a small fit."""
        return {}

    def sized(self, y: PyTree, x: Covariates, n: int | None = None) -> Model:
        return self

    def __copy__(self) -> Self:
        """A copy is made to be changed, so it is no longer bound. Its functions are still recordings."""
        twin: Self = object.__new__(type(self).__bases__[-1] if type(self) is not BoundModel else Model)
        vars(twin).update(self.__getstate__())
        del twin.binding
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        derived = {"identity", "constants", "serial_number", "callers"}
        return {name: value for name, value in super().__getstate__().items() if name not in derived}


@cache
def _bound_class(kind: type[Model]) -> type[BoundModel]:
    """A bound model keeps the methods of its own class, such as the names of its labels."""
    return BoundModel if kind is Model else type(kind.__name__, (BoundModel, kind), {})


def bind(model: Model, example: Data) -> BoundModel:
    """The model, frozen as it is now, for datasets with the shapes and types of `example`.

    A template must have been sized. `example.y` is None if data are only to be drawn.
    """
    y, x, weights = example
    # Programs see only shapes and types, and only `x` may hold integers.
    y = y if y is None else _array_type(y.shape)
    example = Data(y, map_in_order(type_of, x), _array_type(weights.shape))
    form = form_of(example)
    if isinstance(model, BoundModel) and form == model.binding.form:
        return model
    with programs.cache.lock, within(None):
        bound = model.bindings.pop(form, None)
        if bound is not None and not bound.binding.is_current():
            bound.binding.forget()
            bound = None
        bound = bound or _bound_anew(model, example)
        vars(bound).update({name: getattr(model, name) for name in _DESCRIPTIVE if name in vars(model)})
        bound.binding.used_at = clock.now
        # A model may outlive the trace whose values it has read.
        if not bound.binding.is_traced:
            model.bindings[form] = bound
        if len(model.bindings) > MAX_BINDINGS:
            del model.bindings[next(iter(model.bindings))]
    return bound


def _bound_anew(model: Model, example: Data) -> BoundModel:
    forget_plans()
    if isinstance(model, BoundModel):
        model.check_unchanged()
    binding = Binding(model, example)
    bound = cast(BoundModel, binding.frozen() if binding.recipe is None else binding.recipe.build(binding))
    bound.forget()
    bound.__class__ = _bound_class(cast(Hashable, type(bound)))
    bound.binding = binding
    return bound


def _with_built(model: Model) -> Iterator[Model]:
    """A model, and those that it has built and kept, as a template does."""
    yield model
    for built in model.cache.values():
        if isinstance(built, Model) and built is not model:
            yield from _with_built(built)


@contextmanager
def up_to_date(*models: object) -> Iterator[None]:
    """The span of one call of the user's, within which no function of a model changes.

    What was found out about a model before it was bound, such as its support, is dropped if the model has
    changed since the last call. Each argument is a model or a dict of them. The caller refuses anything else.
    """
    groups = [part.values() if isinstance(part, Mapping) else [part] for part in models]
    with clock.call():
        for model in (model for group in groups for model in group if isinstance(model, Model)):
            family = list(_with_built(model))
            bindings = [bound.binding for member in family for bound in member.bindings.values()]
            latest = max(bindings, key=lambda binding: binding.used_at, default=None)
            if latest is not None and not latest.is_current():
                latest.forget()
                for member in family:
                    member.forget()
        yield
