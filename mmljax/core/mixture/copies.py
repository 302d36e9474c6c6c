"""What mixtures and hidden Markov models share: each row comes from one of `k` copies of a component."""

from collections.abc import Mapping
from functools import partial
from typing import ClassVar, Never

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mmljax.core.errors import ModelError
from mmljax.core.fitter import Fitter
from mmljax.core.likelihood.base import Likelihood
from mmljax.core.model import Model, Submodel, check_size
from mmljax.core.nesting import path_of
from mmljax.core.prior.factors import Prior
from mmljax.core.prior.scales import Scales
from mmljax.core.spaces.layout import Theta
from mmljax.core.table import factors_by_column
from mmljax.core.template import Template
from mmljax.core.typing import Covariates, PyTree, UserFunction
from mmljax.core.user_code import call


class Copies(Model):
    """A pure function of the component and `k`. A subclass says how a row's copy is chosen.

    Attributes:
        kind: What such a model is called.
        chooser: The parameter that holds the chances of the copies, on its last axis. Its prior is uniform.
        reserved: The names that the component's parameters may not have.
    """

    kind: ClassVar[str]
    chooser: ClassVar[str]
    reserved: ClassVar[tuple[str, ...]]

    def __init__(self, component: Model, k: int) -> None:
        self.check_component(component)
        self.component = component
        self.k = k

    def _assemble(
        self,
        likelihood: Likelihood,
        part: Submodel,
        fitter: Fitter,
        requires: Mapping[str, UserFunction],
        init: UserFunction | None = None,
    ) -> None:
        component = self.component
        check_size(likelihood.layout.spaces)
        super().__init__(
            self._log_prior,
            likelihood,
            params=likelihood.layout.spaces,
            init=init,
            sample_prior=component.sample_prior and self._sample_prior,
            name=self.name_for(component, self.k),
            scales=self._scales,
            requires=requires,
            code=fitter,
        )
        self.submodels = (part,)
        self.coding = component.coding
        self.names_columns = component.names_columns
        self.prior_defect = component.prior_defect
        # A report describes the priors of one component.
        factors = component.factors or factors_by_column(component.submodels)
        self.factors = {self.chooser: Prior(jnp.zeros_like, "uniform")} | factors if factors else None
        # Binding changes the object's class, so the recipe holds the class as it is now.
        make = partial(type(self), k=self.k)
        self.made_by(lambda binder: make(binder.model(component, part.data(binder.example))))

    @classmethod
    def check_component(cls, model: Model) -> None:
        if model.code is not None or not model.independent:
            kind = "brings its own code" if model.code is not None else "is of dependent data"
            raise ModelError(
                "A component is fitted by the MML87 formula to a share of each row, so its rows must be "
                f"independent and it can have no code of its own. But {model.name or 'this model'} {kind}."
            )
        if not model.layout.size:
            raise ModelError("The component has no parameters, so all its copies would be the same.")
        for name in {path_of(name)[0] for name in model.params}.intersection(cls.reserved):
            raise ModelError(f'A {cls.kind} has its own "{name}". Rename the component\'s parameter.')

    @classmethod
    def name_for(cls, component: Model, k: int) -> str:
        return f"{cls.kind} of {k} × {component.name or 'model'}"

    @classmethod
    def of(cls, component: Model, k: int) -> Model:
        """That of a model, or of whatever a template builds."""
        return _OfTemplate(cls, component, k) if isinstance(component, Template) else cls(component, k)

    @classmethod
    def shared(cls, component: Model, k: int) -> Model:
        """The same object for each dataset of a batch, so that they agree on their model."""
        if (cls.kind, k) not in component.cache:
            component.cache[cls.kind, k] = cls(component, k)
        return component.cache[cls.kind, k]

    def sized(self, y: PyTree, x: Covariates, n: int | None = None) -> Model:
        built = self.component.sized(y, x, n)
        return self if built is self.component else self.shared(built, self.k)

    def fix(self, /, **values: ArrayLike) -> Never:
        raise _unfixable(self.kind)

    def _scales(self, y: Array, weights: Array, x: Covariates = None) -> Scales:
        raise NotImplementedError

    def _log_prior(self, theta: Theta, scales: Scales | None = None) -> Array:
        raise NotImplementedError

    def _sample_prior(self, key: Array) -> Theta:
        def draw(key: Array) -> Theta:
            assert self.component.sample_prior is not None
            theta = call("sample_prior", self.component.sample_prior, key)
            return self.component.layout.check(theta, "sample_prior")

        first, second = jax.random.split(key)
        chances = jax.random.dirichlet(first, jnp.ones(self.layout.spaces[self.chooser].shape))
        return {self.chooser: chances} | jax.vmap(draw)(jax.random.split(second, self.k))


def _unfixable(kind: str) -> ModelError:
    return ModelError(f"A {kind}'s parameters cannot be fixed. Fix the component's, and use that.")


class _OfTemplate(Template):
    def __init__(self, copies: type[Copies], component: Template, k: int) -> None:
        self.copies = copies
        self.component = component
        self.k = k
        self.name = copies.name_for(component, k)
        self.takes_covariates = component.takes_covariates
        self.names_columns = component.names_columns

    def sized(self, y: PyTree, x: Covariates, n: int | None = None) -> Model:
        return self.copies.shared(self.component.sized(y, x, n), self.k)

    def fix(self, /, **values: ArrayLike) -> Never:
        raise _unfixable(self.copies.kind)
