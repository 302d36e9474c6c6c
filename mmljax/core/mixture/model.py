"""The model whose every row comes from one of `k` copies of another, and its likelihood."""

from dataclasses import dataclass
from typing import Never

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp
from jax.typing import ArrayLike

from mmljax.core.code import Packing
from mmljax.core.dataset import Data, tree_take
from mmljax.core.errors import ModelError
from mmljax.core.fisher.from_support import is_integrable
from mmljax.core.likelihood.base import Likelihood
from mmljax.core.likelihood.kinds import IndependentRows
from mmljax.core.mixture.fitter import EMFitter
from mmljax.core.mixture.prior import mixture_log_prior, requirements, scales_for
from mmljax.core.model import Model, Submodel, check_size
from mmljax.core.nesting import path_of
from mmljax.core.prior.factors import Prior
from mmljax.core.prior.scales import Scales
from mmljax.core.spaces import Circle, Simplex, Space
from mmljax.core.spaces.layout import Layout, Theta, stacked
from mmljax.core.spaces.record import by_column
from mmljax.core.table import factors_by_column
from mmljax.core.typing import AnyArray, Covariates, PyTree
from mmljax.core.user_code import call

UNFIXABLE = "A mixture's parameters cannot be fixed. Fix the component's, and mix that."


def _has_angles(component: Likelihood, x: Covariates) -> bool:
    return any(isinstance(space, Circle) for space in by_column(component.support_at(x)))


class MixtureLikelihood(IndependentRows):
    """Its parameters are `weights`, and the component's with the copies on a new first axis."""

    has_sampler = True

    def __init__(self, component: Likelihood, k: int) -> None:
        spaces = {name: stacked(space, k) for name, space in component.layout.spaces.items()}
        super().__init__(Layout({"weights": Simplex((k,))} | spaces))
        self.component = component
        self.k = k
        self.takes_covariates = component.takes_covariates
        self.support_varies = component.support_varies
        self.exchangeable = np.hstack([np.r_[at].reshape(k, -1) for at in self.layout.elements])

    def _thetas(self, theta: Theta) -> Theta:
        return {name: theta[name] for name in self.component.layout.spaces}

    def _x(self, x: Covariates) -> Covariates:
        return x if self.component.takes_covariates else None

    def log_prob(self, theta: Theta, y: Array, x: Covariates) -> Array:
        # The component refuses an `x` that the mixture was not told to ignore.
        x = self._x(x) if self.takes_covariates else x
        logs = jax.vmap(self.component.log_prob, (0, None, None))(self._thetas(theta), y, x)
        return logsumexp(jnp.log(theta["weights"]) + logs)

    def log_probs(self, theta: Theta, data: Data) -> Array:
        data = data._replace(x=self._x(data.x)) if self.takes_covariates else data
        logs = jax.vmap(self.component.log_probs, (0, None))(self._thetas(theta), data)
        return logsumexp(jnp.log(theta["weights"])[:, None] + logs, 0)

    def support_at(self, x: Covariates) -> Space | None:
        return self.component.support_at(self._x(x))

    def draw(self, key: Array, theta: Theta, x: Covariates, n: int | None) -> Array:
        first, second = jax.random.split(key)
        chosen = jax.random.categorical(first, jnp.log(theta["weights"]))
        thetas = self._thetas(theta)
        x = self._x(x)
        if self.component.has_sampler and not is_integrable(self.component.support_at(x)):
            # Without a support, only the type of a draw tells whether it is discrete.
            return self.component.draw(second, tree_take(thetas, chosen), x, None)
        # Every component draws, so that a distribution function is tabulated once for all the rows.
        rows = jax.vmap(lambda one: self.component.sample(second, one, tree_take(x, None), 1))(thetas)
        return rows[chosen, 0]

    def mean(self, theta: Theta, x: Covariates, key: Array, n: int | None) -> Array:
        # The mean directions of the components do not give that of the mixture.
        if self.component.fact(_has_angles, self._x(x)):
            return super().mean(theta, x, key, n)
        means = jax.vmap(lambda one: self.component.mean(one, self._x(x), key, n))(self._thetas(theta))
        return jnp.tensordot(theta["weights"], means, 1)

    def has_mean_formula(self, x: Covariates) -> bool:
        x = self._x(x)
        return not self.component.fact(_has_angles, x) and self.component.has_mean_formula(x)

    def mass(self, theta: Theta, x: Covariates) -> Array | None:
        masses = jax.vmap(lambda one: self.component.mass(one, self._x(x)))(self._thetas(theta))
        return None if masses is None else theta["weights"] @ masses

    def is_discrete(self, x: Covariates, n: int, *, by_drawing: bool = True) -> bool | None:
        return self.component.is_discrete(self._x(x), n, by_drawing=by_drawing)

    def continuous(self, data: Data) -> np.ndarray:
        return self.component.continuous(data._replace(x=self._x(data.x)))

    def has_cells(self, data: Data) -> np.ndarray:
        return self.component.has_cells(data._replace(x=self._x(data.x)))

    def by_cells(self, widths: AnyArray, has_cells: np.ndarray) -> Likelihood:
        rounded = MixtureLikelihood(self.component.by_cells(widths, has_cells), self.k)
        rounded.takes_covariates = self.takes_covariates
        return rounded


def check_component(model: Model) -> None:
    if model.code is not None or not model.independent:
        kind = "brings its own code" if model.code is not None else "is of dependent data"
        raise ModelError(
            "A component is fitted by the MML87 formula to a share of each row, so its rows must be "
            f"independent and it can have no code of its own. But {model.name or 'this model'} {kind}."
        )
    if not model.layout.size:
        raise ModelError("The component has no parameters, so all its copies would be the same.")
    if any(path_of(name)[0] == "weights" for name in model.params):
        raise ModelError('A mixture calls its proportions "weights". Rename the component\'s parameter.')


@dataclass(frozen=True, eq=False)
class _Component(Submodel):
    def theta(self, theta: Theta) -> Theta:
        """A mixture is checked at the parameters of its heaviest component."""
        heaviest = theta["weights"].argmax()
        return {name: theta[name][heaviest] for name in self.model.params}


class Mixture(Model):
    """A pure function of the component and `k`. Its likelihood and its fitter do all that is special."""

    def __init__(self, component: Model, k: int) -> None:
        check_component(component)
        self.component = component
        self.k = k
        likelihood = MixtureLikelihood(component.unrounded, k)
        check_size(likelihood.layout.spaces)
        few = f"there are fewer rows than the {k} components"
        super().__init__(
            self._log_prior,
            likelihood,
            params=likelihood.layout.spaces,
            sample_prior=component.sample_prior and self._sample_prior,
            name=f"mixture of {k} × {component.name or 'model'}",
            scales=self._scales,
            requires={few: lambda scales: scales["observations"] >= k} | requirements(component),
            code=EMFitter(k=k, packing=Packing(likelihood.layout.size, jnp.asarray)),
        )
        part = _Component(component)
        self.submodels = (part,)
        self.coding = component.coding
        self.names_columns = component.names_columns
        self.prior_defect = component.prior_defect
        # A report describes the priors of one component.
        factors = component.factors or factors_by_column(component.submodels)
        self.factors = {"weights": Prior(jnp.zeros_like, "uniform")} | factors if factors else None
        self.made_by(lambda binder: Mixture(binder.model(component, part.data(binder.example)), k))

    def sized(self, y: PyTree, x: Covariates, n: int | None = None) -> Model:
        built = self.component.sized(y, x, n)
        return self if built is self.component else mixed(built, self.k)

    def fix(self, /, **values: ArrayLike) -> Never:
        raise ModelError(UNFIXABLE)

    def _scales(self, y: Array, weights: Array, x: Covariates = None) -> Scales:
        data = self.submodels[0].data(Data(y, x, weights))
        return scales_for(self.component, data) | {"several": jnp.asarray(self.k > 1)}

    def _log_prior(self, theta: Theta, scales: Scales | None = None) -> Array:
        thetas = {name: theta[name] for name in self.component.params}
        return mixture_log_prior(self.component, thetas, scales, jnp.ones(self.k, bool))

    def _sample_prior(self, key: Array) -> Theta:
        def draw(key: Array) -> Theta:
            assert self.component.sample_prior is not None
            theta = call("sample_prior", self.component.sample_prior, key)
            return self.component.layout.check(theta, "sample_prior")

        first, second = jax.random.split(key)
        thetas = jax.vmap(draw)(jax.random.split(second, self.k))
        return {"weights": jax.random.dirichlet(first, jnp.ones(self.k))} | thetas


def mixed(component: Model, k: int) -> Mixture:
    """The same object for each dataset of a batch, so that they agree on their model."""
    if (Mixture, k) not in component.cache:
        component.cache[Mixture, k] = Mixture(component, k)
    return component.cache[Mixture, k]
