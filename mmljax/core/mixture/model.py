"""The model whose every row comes from one of `k` copies of another."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln, logsumexp

from mmljax.core.candidates import takes_covariates
from mmljax.core.code import Code, Coded, Groundwork, Packing
from mmljax.core.data.rows import Data, take
from mmljax.core.draw import draw_dataset
from mmljax.core.errors import ModelError
from mmljax.core.fisher.from_support import is_integrable
from mmljax.core.mixture.classes import Task, with_several
from mmljax.core.mixture.code import classes_at, described, finished, searched
from mmljax.core.mixture.length import log_prior_of_first
from mmljax.core.mixture.resolution import Resolution, continuous_cells, inferred_resolution
from mmljax.core.mixture.settling import Settled
from mmljax.core.model import Model, check_size
from mmljax.core.prior.factors import Prior
from mmljax.core.solver.objective import Problem
from mmljax.core.spaces import Simplex, Space
from mmljax.core.spaces.layout import Theta
from mmljax.core.spaces.stacked import stacked
from mmljax.core.status import Status
from mmljax.core.tables.product import factors_by_column
from mmljax.core.tracing.user_code import call

# Mixtures of up to this many components share a compilation, as do those of up to twice as many, and so on.
ROOM = 6
UNFIXABLE = "A mixture's parameters cannot be fixed. Fix the component's, and mix that."


def check_component(model: Model) -> None:
    if model.code is not None or not model.independent:
        kind = "brings its own code" if model.code is not None else "is of dependent data"
        raise ModelError(
            "A component is fitted by the MML87 formula to a share of each row, so its rows must be "
            f"independent and it can have no code of its own. But {model.name or 'this model'} {kind}."
        )
    if not model.layout.size:
        raise ModelError("The component has no parameters, so all its copies would be the same.")
    if "weights" in model.params:
        raise ModelError('A mixture calls its proportions "weights". Rename the component\'s parameter.')


def task_for(
    component: Model,
    data: Data,
    key: Array,
    scales: Any,
    accuracy: Any,
    *,
    method: str = "mml",
    careful: bool = False,
) -> Task:
    """`scales` are the mixture's. `accuracy` is the user's, for each element of an observation, or None."""
    cells = continuous_cells(component, data).reshape(data.y.shape[1:])
    problem = Problem(component, method, careful, with_several(component, scales, 0))
    everywhere = jnp.asarray(cells, float)
    if accuracy is None:
        matters = scales["repeats"] if problem.has_length else everywhere
        resolution = Resolution(scales["resolution"], scales["on_grid"], matters)
    else:
        resolution = Resolution(jnp.where(cells, accuracy, 0), on_grid=everywhere, matters=everywhere)
    return Task(problem, data, key, resolution)


def scales_for(component: Model, data: Data) -> dict[str, Any]:
    width, on_grid, repeats = inferred_resolution(component, data)
    own = {"resolution": width, "on_grid": on_grid, "repeats": repeats, "observations": data.weights.sum()}
    return (component.scales_of(data) or {}) | own


def _without_x(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda theta, y: function(theta, y)


class Mixture(Model):
    """Its parameters are `weights`, and the component's with the classes on a new first axis."""

    def __init__(self, component: Model, k: int) -> None:
        check_component(component)
        self.component, self.k = component, k
        spaces = {name: stacked(space, k) for name, space in component.params.items()}
        params = {"weights": Simplex((k,))} | spaces
        check_size(params)
        few = f"there are fewer rows than the {k} components"
        super().__init__(
            self._log_prior,
            self._log_likelihood if takes_covariates(component) else _without_x(self._log_likelihood),
            params=params,
            sample=self._sample,
            sample_prior=component.sample_prior and self._sample_prior,
            name=f"mixture of {k} × {component.name or 'model'}",
            scales=self._scales,
            requires={few: lambda scales: scales["observations"] >= k} | component.requires,
            code=Code(
                "mixture",
                self._estimate,
                methods=("mml", "ml", "map"),
                fisher="each component's own, on its share of the rows",
                retries=(self._carefully,),
                packing=Packing(sum(space.size for space in params.values()), lambda matrix: matrix),
                groundwork=Groundwork(component, _Search(component, -(-k // ROOM) * ROOM), k),
            ),
        )
        self.prior_defect = component.prior_defect
        # They are those of one component, for the report to describe.
        own = component.factors or factors_by_column(component.columns)
        self.factors = {"weights": Prior(jnp.zeros_like, "uniform")} | own if own else None

    def sized(self, y: Any, x: Any, n: int | None = None) -> Model:
        built = self.component.sized(y, x, n)
        return self if built is self.component else mixed(built, self.k)

    def fix(self, /, **values: Any) -> Model:
        raise ModelError(UNFIXABLE)

    def support_at(self, x: Any) -> Space | None:
        return self.component.support_at(self.seen(x))

    def seen(self, x: Any) -> Any:
        return x if takes_covariates(self.component) else None

    @property
    def places(self) -> np.ndarray:
        """For each class, where its weight and then its own parameters are among the flattened values."""
        return np.hstack([np.arange(at.start, at.stop).reshape(self.k, -1) for at in self.layout.elements])

    def split(self, theta: Theta) -> tuple[Array, Theta]:
        return theta["weights"], {name: theta[name] for name in self.component.params}

    def _scales(self, y: Array, weights: Array, x: Any = None) -> dict[str, Any]:
        return scales_for(self.component, Data(y, self.seen(x), weights)) | {"several": self.k > 1}

    def _log_prior(self, theta: Theta, scales: Any = None) -> Array:
        component, thetas = self.component, self.split(theta)[1]
        own = with_several(component, scales, self.k > 1)
        each = jax.vmap(component.log_prior_at, (0, None))(thetas, own)
        return (
            gammaln(1.0 * self.k)
            + each.sum()
            + log_prior_of_first(component, thetas, own, jnp.ones(self.k, bool))
        )

    def _log_likelihood(self, theta: Theta, y: Array, x: Any = None) -> Array:
        weights, thetas = self.split(theta)
        return logsumexp(
            jnp.log(weights) + jax.vmap(self.component.log_density, (0, None, None))(thetas, y, x)
        )

    def _sample(self, key: Array, theta: Theta, x: Any = None) -> Array:
        (weights, thetas), (first, second), x = self.split(theta), jax.random.split(key), self.seen(x)
        component, chosen = self.component, jax.random.categorical(first, jnp.log(weights))
        if component.sample is not None and not is_integrable(component.support_at(x)):
            # Without a support, only the type of a draw tells whether it is discrete.
            return call("sample", component.sample, second, take(thetas, chosen), x=x)
        # Every class draws, so that a distribution function is tabulated once for all the rows.
        return jax.vmap(lambda own: draw_dataset(component, second, own, take(x, None), 1)[0])(thetas)[chosen]

    def _sample_prior(self, key: Array) -> Theta:
        first, second = jax.random.split(key)

        def draw(key: Array) -> Theta:
            assert self.component.sample_prior is not None
            return self.component.layout.check(
                call("sample_prior", self.component.sample_prior, key), "sample_prior"
            )

        return {"weights": jax.random.dirichlet(first, jnp.ones(self.k))} | jax.vmap(draw)(
            jax.random.split(second, self.k)
        )

    def _estimate(
        self,
        y: Array,
        weights: Array,
        x: Any = None,
        *,
        method: str,
        scales: Any,
        key: Array,
        last: Settled,
        accuracy: Any = None,
    ) -> Coded:
        task = task_for(self.component, Data(y, self.seen(x), weights), key, scales, accuracy, method=method)
        coded = described(task, self.layout, last)
        return coded._replace(retry=coded.status == Status.INEXACT_FISHER.value)

    def _carefully(
        self,
        y: Array,
        weights: Array,
        x: Any = None,
        *,
        method: str,
        scales: Any,
        key: Array,
        last: Coded,
        accuracy: Any = None,
    ) -> Coded:
        data = Data(y, self.seen(x), weights)
        task = task_for(self.component, data, key, scales, accuracy, method=method, careful=True)
        return described(task, self.layout, finished(task, classes_at(task, last.params)))


@dataclass(frozen=True)
class _Search:
    """The search for any number of classes up to `room`. Equal ones share a compilation."""

    component: Model
    room: int

    def __call__(
        self,
        y: Array,
        weights: Array,
        x: Any = None,
        *,
        method: str,
        key: Array,
        setting: Array,
        accuracy: Any = None,
    ) -> Settled:
        data = Data(y, x if takes_covariates(self.component) else None, weights)
        task = task_for(self.component, data, key, scales_for(self.component, data), accuracy, method=method)
        return searched(task, setting, self.room)


def mixed(component: Model, k: int) -> Mixture:
    """The same mixture each time, so that what it has compiled is kept."""
    if (Mixture, k) not in component.cache:
        component.cache[Mixture, k] = Mixture(component, k)
    return component.cache[Mixture, k]
