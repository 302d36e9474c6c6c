"""The model whose every row comes from one of `k` copies of another, and its likelihood."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from mmljax.core.code import Packing
from mmljax.core.dataset import Data, tree_take
from mmljax.core.fisher.from_support import is_integrable
from mmljax.core.likelihood.base import Likelihood
from mmljax.core.likelihood.kinds import IndependentRows
from mmljax.core.margins.base import Margin, Margins
from mmljax.core.margins.mixed import mixed
from mmljax.core.mixture.copies import Copies
from mmljax.core.mixture.fitter import EMFitter
from mmljax.core.mixture.prior import mixture_log_prior, requirements, scales_for
from mmljax.core.model import Model, Submodel
from mmljax.core.prior.scales import Scales
from mmljax.core.spaces import Circle, Simplex, Space
from mmljax.core.spaces.layout import Layout, Theta, stacked
from mmljax.core.spaces.record import by_column
from mmljax.core.typing import AnyArray, Covariates, PyTree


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

    def margins(self, shape: tuple[int, ...], row: PyTree) -> list[Margins]:
        def of_mixture(margins: Margins) -> Margins:
            def at(theta: Theta, x: Covariates, index: Array) -> Margin:
                def component(k: Array) -> Margin:
                    return margins.at(tree_take(self._thetas(theta), k), self._x(x), index)

                return mixed(component, jnp.log(theta["weights"]))

            return margins._replace(at=at)

        return list(map(of_mixture, self.component.margins(shape, self._x(row))))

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


@dataclass(frozen=True, eq=False)
class _Component(Submodel):
    def theta(self, theta: Theta) -> Theta:
        """A mixture is checked at the parameters of its heaviest component."""
        heaviest = theta["weights"].argmax()
        return {name: theta[name][heaviest] for name in self.model.params}


class Mixture(Copies):
    """Each row's copy is chosen afresh. Its likelihood and its fitter do all that is special."""

    kind = "mixture"
    chooser = "weights"
    reserved = ("weights",)

    def __init__(self, component: Model, k: int) -> None:
        super().__init__(component, k)
        likelihood = MixtureLikelihood(component.unrounded, k)
        fitter = EMFitter(k=k, packing=Packing(likelihood.layout.size, jnp.asarray))
        few = f"there are fewer rows than the {k} components"
        requires = {few: lambda scales: scales["observations"] >= k} | requirements(component)
        self._assemble(likelihood, _Component(component), fitter, requires)

    def _scales(self, y: Array, weights: Array, x: Covariates = None) -> Scales:
        data = self.submodels[0].data(Data(y, x, weights))
        return scales_for(self.component, data) | {"several": jnp.asarray(self.k > 1)}

    def _log_prior(self, theta: Theta, scales: Scales | None = None) -> Array:
        thetas = {name: theta[name] for name in self.component.params}
        return mixture_log_prior(self.component, thetas, scales, jnp.ones(self.k, bool))
