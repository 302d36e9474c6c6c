"""The marginal likelihood of rows that share random effects."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core import distributions
from mmljax.core.dataset import BLOCK_ELEMENTS, Data, tree_take
from mmljax.core.effects import prediction
from mmljax.core.effects.blocks import times
from mmljax.core.effects.conditional import Conditional
from mmljax.core.effects.groups import Groups, Plan, codes_of, groups_of, labels_in
from mmljax.core.effects.information import exact_rows, information_of, nearest_rows
from mmljax.core.effects.integral import is_accurate, log_integrals, mode_of
from mmljax.core.effects.laws import Law
from mmljax.core.effects.modes import ROUGH_STEPS, Integrand, Mode, find_mode, quadratic_mode
from mmljax.core.errors import ModelError
from mmljax.core.fisher.from_support import is_integrable
from mmljax.core.fisher.information import Information, Query, Route
from mmljax.core.jaxpr.recording import Facts, Values
from mmljax.core.likelihood.base import Likelihood, row_form
from mmljax.core.likelihood.kinds import Joint
from mmljax.core.likelihood.numerical import TABLE, is_inverted
from mmljax.core.margins.base import Margins
from mmljax.core.margins.latent import averaged, left_out
from mmljax.core.rounding.censoring import Between
from mmljax.core.spaces import Space
from mmljax.core.spaces.layout import Layout, Theta
from mmljax.core.typing import AnyArray, Covariates, PyTree

# A row on one of these routes has no smooth expected information to be linearised.
WITHOUT_MATRIX = {Route.OBSERVED, Route.SCORES, Route.MONTE_CARLO}


def _is_linear(likelihood: "Marginal", x: Covariates) -> bool:
    return likelihood.conditional.is_linear(likelihood.whole(likelihood.example_theta()), x)


class Marginal(Joint):
    """The unit is the whole dataset. A row of weight zero is padding.

    Attributes:
        row: The likelihood of one row, whose parameters are the shared ones and then its effects.
        fixed: Any shared parameters that are not in `layout`.
        plan: The room for groups. One grouping can do without, and then has a slot for each row.
        by: The names of the groupings.
        conditional: The row and the laws, in the order of the plan.
    """

    # Groups may be few, and the `F` of a model that is not linear is only that of one near it.
    has_observed_errors = True

    def __init__(
        self, layout: Layout, row: Likelihood, laws: Sequence[Law], fixed: Values, plan: Plan | None
    ) -> None:
        super().__init__(layout)
        self.row = row
        self.laws = laws
        self.fixed = fixed
        self.plan = plan
        self.by = tuple(dict.fromkeys(law.by for law in laws))
        self.sizes = [sum(law.size for law in laws if law.by == by) for by in self.by]
        order = [self.by[at] for at in plan.order] if plan else self.by
        self.conditional = Conditional(row, sorted(laws, key=lambda law: order.index(law.by)))
        self.has_sampler = row.has_sampler or row.support_varies or is_integrable(row.support_at(None))
        self.support_varies = row.support_varies
        self.latent_size = self.conditional.size

    @property
    def takes_padding(self) -> bool:
        return True

    def whole(self, theta: Theta) -> Theta:
        return theta | {name: self.fixed.in_trace(name) for name in self.fixed}

    def typical(self, theta: Theta) -> Theta:
        """The parameters of a row whose effects are in the body of their laws."""
        whole = self.whole(theta)
        return whole | {law.name: law.typical(whole) for law in self.laws}

    def with_rows(self, restate: Callable[[Likelihood], Likelihood]) -> "Marginal":
        twin = copy.copy(self)
        twin.cache = Facts()
        twin.row = restate(self.row)
        twin.conditional = replace(self.conditional, row=twin.row)
        twin.has_sampler = twin.row.has_sampler
        return twin

    def is_linear(self, x: Covariates) -> bool:
        """Whether rows with these covariates make a linear mixed model."""
        return self.fact(_is_linear, row_form(x))

    def route(self, x: Covariates) -> Route:
        of_row = self._informing(x).row.route(x)
        if not self.layout.size:
            return Route.EMPTY
        if self.is_linear(x):
            return Route.MIXED
        return Route.OBSERVED if of_row in WITHOUT_MATRIX else Route.LINEARISED

    def _informing(self, x: Covariates) -> "Marginal":
        """The likelihood whose information is used: the uncensored one, unless that is a linear model.

        Censoring only loses information, so that errs long. The observed information takes third derivatives
        through the quadrature, and for such rows those take minutes to compile.
        """
        if not isinstance(self.row, Between):
            return self
        values = self.with_rows(lambda _: self.row.uncensored)  # type: ignore[attr-defined]
        return values if values.route(x) is Route.LINEARISED else self

    def approximation(self, x: Covariates) -> str:
        if self.is_linear(x):
            return ""
        return "adaptive quadrature" if len(self.by) == 1 else "Laplace's approximation"

    def _groups(self, data: Data) -> Groups:
        columns = [labels_in(data.x, by) for by in self.by]
        if self.plan is None and len(self.by) > 1:
            raise ModelError("A model with several groupings must be sized for its data before it is used.")
        plan = self.plan or Plan((len(data.weights),), (1,))
        return groups_of(plan, columns, self.sizes, jnp.asarray(data.weights, float))

    def _integrand(self, theta: Theta, data: Data) -> Integrand:
        groups = self._groups(data)
        theta = self.whole(theta)
        arguments = (theta, self.conditional.frames(theta))
        return Integrand(self.conditional.term, arguments, (*data, groups.shares, {}), groups)

    def _mode(self, integrand: Integrand, x: Covariates) -> Mode:
        if self.is_linear(x):
            return quadratic_mode(integrand)
        # Quadrature hardly depends on its centre. Laplace's method does, up to the slope of a Hessian.
        return mode_of(integrand, 1 if len(self.by) == 1 else 3 if self.route(x) is Route.OBSERVED else 2)

    def total(self, theta: Theta, data: Data, *, row_elements: int = 1) -> Array:
        integrand = self._integrand(theta, data)
        mode = self._mode(integrand, data.x)
        is_exact = self.is_linear(data.x)
        logs = mode.laplace if is_exact else log_integrals(integrand, mode, self.conditional.is_normal)
        return jnp.where(integrand.groups.has_room, logs.sum(), jnp.nan)

    def rough_total(self, theta: Theta, data: Data) -> Array:
        """Laplace's method. At absurd parameters, quadrature would climb through every rule in vain."""
        if self.is_linear(data.x):
            return self.total(theta, data)
        return find_mode(self._integrand(theta, data), 0, most_steps=ROUGH_STEPS).laplace.sum()

    def is_accurate(self, theta: Theta, data: Data) -> Array:
        holds = is_accurate(self._integrand(theta, data), self.conditional.is_normal)
        return holds & self.row.is_accurate(self.typical(theta), data)

    def log_probs(self, theta: Theta, data: Data) -> Array:
        return self.total(theta, data)

    def log_prob(self, theta: Theta, y: Array, x: Covariates) -> Array:
        return self.total(theta, Data(y, x, jnp.ones(len(y))))

    def fisher(self, query: Query, data: Data) -> Information:
        route = self.route(data.x)
        if route not in {Route.MIXED, Route.LINEARISED}:
            return super().fisher(query, data)
        groups = self._groups(data)

        def displaced(step: Array) -> Theta:
            return self.whole(self.layout.displace(query.theta, query.tangents @ step))

        if route is Route.MIXED:
            linear = exact_rows(self.conditional, displaced, query.tangents.shape[1], data)
        else:
            linear = nearest_rows(self._informing(data.x).conditional, displaced, query, data)
        found = information_of(linear, self.conditional, displaced, groups)
        return found._replace(matrix=jnp.where(groups.has_room, found.matrix, jnp.nan))

    def effects(self, theta: Theta, data: Data) -> tuple[Theta, Theta]:
        """Each row's effects at the conditional mode, and their errors by the curvature there."""
        whole = self.whole(theta)
        frames = self.conditional.frames(whole)

        def values(z: Array) -> Theta:
            return self.conditional.effects(whole, frames, z)[0]

        def of_row(z: Array, covariance: Array) -> tuple[Theta, Theta]:
            def error(slopes: Array) -> Array:
                flat = slopes.reshape(-1, len(z))
                return jnp.sqrt((times(flat, covariance) * flat).sum(1)).reshape(slopes.shape[:-1])

            return values(z), jax.tree.map(error, jax.jacfwd(values)(z))

        return jax.vmap(of_row)(*self.modes(theta, data))

    def modes(self, theta: Theta, data: Data) -> tuple[Array, Array]:
        """Each row's standard coordinates `z` at the conditional mode, and their covariance."""
        integrand = self._integrand(theta, data)
        mode = self._mode(integrand, data.x)
        return mode.z.of_rows(integrand.groups), mode.factor.inverse.of_rows(integrand.groups)

    def of_row(self, theta: Theta, z: Array) -> Theta:
        """The parameters of a row whose effects have the standard coordinates `z`."""
        whole = self.whole(theta)
        return whole | self.conditional.effects(whole, self.conditional.frames(whole), z)[0]

    def conditions(self, theta: Theta, data: Data) -> PyTree:
        """A row's effects are as all the other rows leave them."""

        def of_row(z: Array, covariance: Array, y: Array, x: Covariates) -> PyTree:
            return left_out(z, covariance, lambda z: self.row.log_prob(self.of_row(theta, z), y, x))

        return {"latent": jax.vmap(of_row)(*self.modes(theta, data), data.y, data.x), "x": data.x}

    def conditions_at(self, theta: Theta, data: Data, new: PyTree) -> dict[str, PyTree]:
        """`new` is a `NewRows`."""
        z, covariance = self.modes(theta, data)
        if new is not None:
            z, covariance = prediction.of_groups(self.conditional, z, covariance, new.rows)
        is_new = {} if new is None else new.is_new
        return {
            "z": z,
            "root": jnp.linalg.cholesky(covariance),
            "x": (data.x if new is None else new.x, is_new),
        }

    def _as_row(self, theta: Theta, row: PyTree) -> tuple[Theta, Covariates]:
        """The parameters and covariates of a row of `conditions_at`."""
        x, is_new = row["x"]
        own = self.of_row(theta, row["z"] + row["root"] @ row["noise"])
        return own | prediction.drawn_afresh(self.conditional, own, is_new, row["noise"]), x

    def margins(self, shape: tuple[int, ...], row: PyTree) -> list[Margins]:
        if "latent" not in row:
            return [margins.through(self._as_row) for margins in self.row.margins(shape, row["x"][0])]
        groups = self.row.margins(shape, row["x"])
        return [
            averaged(margins, lambda theta, row, z: (self.of_row(theta, z), row["x"])) for margins in groups
        ]

    def mean_at(self, theta: Theta, row: PyTree, key: Array) -> Array:
        return self.row.mean_at(*self._as_row(theta, row), key)

    def has_mean_formula_at(self, row: PyTree) -> bool:
        return self.row.has_mean_formula_at(row["x"][0])

    def means_at(self, theta: Theta, x: Covariates, given: PyTree, key: Array) -> Array:
        """Each row's mean. An effect is averaged over, except where it is `given` by a flag and a value."""
        return prediction.means(self.conditional, self.whole(theta), x, given, key)

    def log_probs_at(self, theta: Theta, y: Array, x: Covariates, given: PyTree) -> Array:
        """Each row's own log-density, with effects as for `means_at`."""
        return prediction.log_probs(self.conditional, self.whole(theta), y, x, given, self.is_linear(x))

    def has_mean_formula(self, x: Covariates) -> bool:
        return self.row.has_mean_formula(row_form(x))

    def mean(self, theta: Theta, x: Covariates, key: Array, n: int | None) -> Array:
        return self.means_at(theta, x, {}, key)

    def draw(self, key: Array, theta: Theta, x: Covariates, n: int | None) -> Array:
        """Every group gets new effects."""
        theta = self.whole(theta)
        row_key, *keys = jax.random.split(key, 1 + len(self.laws))
        effects = {}
        for law, law_key in zip(self.laws, keys, strict=True):
            labels = labels_in(x, law.by)
            by_row = jax.random.split(law_key, len(labels))[codes_of(labels, len(labels))]
            effects[law.name] = jax.vmap(distributions.draw, (None, 0))(law.distribution(theta), by_row)

        def draw(row: tuple[Array, Theta, Covariates]) -> Array:
            key, own, x = row
            # Without a support, only the type of a draw tells whether it is discrete.
            if self.row.has_sampler and self.row.support_at(x) is None:
                return self.row.draw(key, theta | own, x, None)
            return self.row.sample(key, theta | own, tree_take(x, None), 1)[0]

        rows = (jax.random.split(row_key, len(labels)), effects, x)
        if is_inverted(self.row, x):
            return jax.lax.map(draw, rows, batch_size=BLOCK_ELEMENTS // TABLE)
        return jax.vmap(draw)(rows)

    def support_at(self, x: Covariates) -> Space | None:
        return self.row.support_at(x)

    def is_discrete(self, x: Covariates, n: int, *, by_drawing: bool = True) -> bool | None:
        return self.row.is_discrete(x, n, by_drawing=by_drawing)

    def continuous(self, data: Data) -> np.ndarray:
        return self.row.continuous(data)

    def has_cells(self, data: Data) -> np.ndarray:
        return self.row.has_cells(data)

    def by_cells(self, widths: AnyArray, has_cells: np.ndarray) -> Likelihood:
        return self.with_rows(lambda row: row.by_cells(widths, has_cells))

    def as_values(self, data: Data) -> Data:
        return self.row.as_values(data)

    def exact_values(self, data: Data) -> tuple[Likelihood, Data]:
        row, rows = self.row.exact_values(data)
        return (self if row is self.row else self.with_rows(lambda _: row)), rows
