"""Models in which each row has parameters of its own."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from mmljax.core import distributions
from mmljax.core.dataset import BLOCK_ELEMENTS, Data, tree_take
from mmljax.core.errors import DataError, ModelError
from mmljax.core.fisher.from_support import is_integrable
from mmljax.core.fisher.information import Route
from mmljax.core.grouped.fitter import blocked_fitter
from mmljax.core.grouped.parts import (
    FLAT,
    GroupedParts,
    PriorForm,
    Row,
    RowSubmodel,
    local_prior_of,
    prior_only,
)
from mmljax.core.grouped.problem import dense_fisher
from mmljax.core.likelihood.base import row_form
from mmljax.core.likelihood.kinds import Joint
from mmljax.core.likelihood.numerical import TABLE
from mmljax.core.margins.base import Margins
from mmljax.core.margins.latent import averaged
from mmljax.core.model import Model
from mmljax.core.nesting import is_nested
from mmljax.core.optimise.objective import absolute
from mmljax.core.prior.factors import Prior
from mmljax.core.prior.scales import Scales
from mmljax.core.prior.support import PriorSupport
from mmljax.core.quadrature.vectors import is_covered
from mmljax.core.recipe import Binder
from mmljax.core.settings import cached_property, in_float64
from mmljax.core.spaces import Box, Space
from mmljax.core.spaces.layout import Layout, Theta
from mmljax.core.template import Template
from mmljax.core.typing import Covariates, PyTree, UserFunction
from mmljax.core.user_code import call

# An integral over one row's support is so large that only 16 rows are integrated at once.
INTEGRAL_SIZE = BLOCK_ELEMENTS // 16


class GroupedLikelihood(Joint):
    """The unit is the whole dataset, since no row can be repeated or left out. `x` is that of one row."""

    is_pointwise = True

    def __init__(self, parts: GroupedParts, x: Covariates) -> None:
        super().__init__(parts.whole(parts.row.layout))
        self.parts = parts
        self.row = parts.row.likelihood
        space = self.row.support_at(x)
        self.has_sampler = self.row.has_sampler or is_integrable(space) or is_covered(space)
        self.support_varies = self.row.support_varies
        self.declared_route = self.row.declared_route or Route.FUNCTION

    def log_probs(self, theta: Theta, data: Data) -> Array:
        y, x, _ = data
        size = y[0].size
        return self.parts.each_row(lambda at, row: self.row.log_prob(at, row.y, row.x), theta, y, x, size)

    def log_prob(self, theta: Theta, y: Array, x: Covariates) -> Array:
        return self.log_probs(theta, Data(y, x, None)).sum()

    def support_at(self, x: Covariates) -> Space | None:
        return self.row.support_at(x)

    def given_fisher(self, theta: Theta, x: Covariates, n: int | None) -> Array:
        return dense_fisher(self.parts, theta, x)

    def draw(self, key: Array, theta: Theta, x: Covariates, n: int | None) -> Array:
        def draw(theta: Theta, row: Row) -> Array:
            row_key = jax.random.fold_in(key, row.number)
            # Without a support, only the type of a draw tells whether it is discrete.
            if self.row.has_sampler and self.row.support_at(row.x) is None:
                return self.row.draw(row_key, theta, row.x, None)
            return self.row.sample(row_key, theta, tree_take(row.x, None), 1)[0]

        return self.parts.each_row(draw, theta, None, x, 1 if self.row.has_sampler else TABLE)

    def has_mean_formula(self, x: Covariates) -> bool:
        return self.row.has_mean_formula(row_form(x))

    def mean(self, theta: Theta, x: Covariates, key: Array, n: int | None) -> Array:
        size = 1 if self.has_mean_formula(x) else INTEGRAL_SIZE
        return self.parts.each_row(lambda at, row: self.row.mean(at, row.x, key, None), theta, None, x, size)

    def mass(self, theta: Theta, x: Covariates) -> Array | None:
        return self.parts.each_row(lambda at, row: self.row.mass(at, row.x), theta, None, x, INTEGRAL_SIZE)

    def _as_row(self, theta: Theta, row: PyTree, local: Array | None = None) -> tuple[Theta, Covariates]:
        """One row's parameters and covariates. `local` is flattened values for its own parameters."""
        parts = self.parts
        own: Row = row["x"]
        shared = {name: theta[name] for name in parts.shared.params}
        if local is not None:
            return parts.complete(parts.local.unflatten(local) | shared, own), own.x
        return parts.complete(
            {name: theta[name][own.number] for name in parts.local.spaces} | shared, own
        ), own.x

    def conditions_at(self, theta: Theta, data: Data, new: PyTree) -> dict[str, PyTree]:
        return {"x": self.parts.rows(None, data.x if new is None else new)}

    def conditions(self, theta: Theta, data: Data) -> PyTree:
        """A row's parameters were fitted to its own values, which takes their variance from its residuals."""
        parts = self.parts
        scales = parts.row.scales_of(data)

        def of_row(at: Theta, row: Row) -> PyTree:
            def cost(local: Array) -> Array:
                moved = at | parts.local.unflatten(local)
                return -self.row.log_prob(moved, row.y, row.x) - parts.local_prior.log_prior_at(moved, scales)

            point = parts.local.flatten(at)
            covariance = jnp.linalg.inv(absolute(jax.hessian(cost)(point)))
            return {"point": point, "shift": 0 * point, "covariance": -covariance}

        rows = self.conditions_at(theta, data, None)
        return rows | {"latent": parts.each_row(of_row, theta, data.y, data.x)} if parts.local.size else rows

    def margins(self, shape: tuple[int, ...], row: PyTree) -> list[Margins]:
        groups = self.parts.row.unrounded.margins(shape, row["x"].x)
        if "latent" in row:
            return [averaged(margins, self._as_row) for margins in groups]
        return [margins.through(self._as_row) for margins in groups]

    def mean_at(self, theta: Theta, row: PyTree, key: Array) -> Array:
        return self.row.mean(*self._as_row(theta, row), key, None)

    def has_mean_formula_at(self, row: PyTree) -> bool:
        return self.row.has_mean_formula(row["x"].x)

    def is_discrete(self, x: Covariates, n: int, *, by_drawing: bool = True) -> bool | None:
        return self.row.is_discrete(x, n, by_drawing=by_drawing)

    def continuous(self, data: Data) -> np.ndarray:
        return self.row.continuous(data)


class GroupedModel(Model):
    """A model of dependent data, with a fitter that knows the blocks of its Fisher information."""

    def __init__(self, parts: GroupedParts, x: Covariates) -> None:
        self.parts = parts
        self.row_x = x
        row = parts.row
        likelihood = GroupedLikelihood(parts, x)
        can_draw_prior = parts.local_prior.sample and (parts.shared.sample_prior or not parts.shared.params)
        route = row.route(tree_take(x, None))
        super().__init__(
            self._log_prior,
            likelihood,
            params=likelihood.layout.spaces,
            init=self._init,
            sample_prior=self._sample_prior if can_draw_prior else None,
            name=row.name,
            scales=row.scales,
            requires=row.requires,
            code=blocked_fitter(parts, route) if parts.local.spaces else None,
        )
        self.submodels = (RowSubmodel(row, parts),)
        # A report describes the priors of one row.
        self.factors = parts.unit.factors
        self.made_by(self._rebuilt)

    def _rebuilt(self, binder: Binder) -> Model:
        parts = self.parts
        row, shared, prior = map(binder.model, (parts.row, parts.shared, parts.local_prior))
        fixed_shared, fixed_local = map(binder.values, (parts.fixed_shared, parts.fixed_local))
        return GroupedModel(GroupedParts(parts.n, row, shared, prior, fixed_shared, fixed_local), self.row_x)

    @cached_property
    def prior_support(self) -> PriorSupport:
        layout, origin = self.parts.unit.prior_support
        local = self.parts.split(layout)[0]
        repeated = [np.tile(origin[at], self.parts.n) for at in local.points]
        return PriorSupport(self.parts.whole(layout), np.concatenate([*repeated, origin[local.size :]]))

    def _log_prior(self, theta: Theta, scales: Scales | None = None) -> Array:
        prior = self.parts.local_prior
        local = self.parts.each_row(lambda theta, _: prior.log_prior_at(theta, scales), theta, None, None)
        return self.parts.shared_log_prior(theta, scales) + local.sum()

    def _sample_prior(self, key: Array) -> Theta:
        parts = self.parts
        first, second = jax.random.split(key)
        shared = parts.sample_shared(first)
        given = parts.complete(parts.unit.likelihood.example_theta() | shared)
        return shared | jax.vmap(parts.sample_local, (0, None))(jax.random.split(second, parts.n), given)

    def _init(self, y: Array, x: Covariates = None, *, scales: Scales | None = None) -> PyTree:
        init = self.parts.row.init
        given = call("init", init, y, x=x, scales=scales) if callable(init) else init
        if not isinstance(given, Mapping):
            return given
        fixed = {*self.parts.fixed_shared, *self.parts.fixed_local}
        return {name: self._for_each_row(name, value) for name, value in given.items() if name not in fixed}

    def _for_each_row(self, name: str, value: ArrayLike) -> ArrayLike:
        """One row's value of a local parameter stands for that of every row."""
        space = self.parts.local.spaces.get(name)
        if space is None or np.shape(value) != space.shape:
            return value
        return jnp.broadcast_to(jnp.asarray(value, float), self.params[name].shape)

    def fix(self, /, **values: ArrayLike) -> Model:
        """A local parameter takes one value for all the rows, or one for each."""
        with in_float64():
            spread = {name: self._for_each_row(name, value) for name, value in values.items()}
            fixed = jax.tree.map(np.asarray, self.layout.check_inside(spread, "fix", edges=True))
        model = GroupedModel(self.parts.fix(fixed), self.row_x)
        model.name = self.name
        return model


def _refuse_nested(*dicts: object) -> None:
    if any(map(is_nested, dicts)):
        raise ModelError(
            'The dicts of a RowModel cannot nest. Give its parameters flat names, such as "layer.w".'
        )


class RowModel(Template):
    """A model in which each row has parameters of its own, beside those that all the rows share.

    A fit costs time and memory in proportion to the number of rows. In its results the rows' parameters come
    first, each with a leading axis of rows.

    Args:
        log_prior: The prior of the shared parameters, in any form that `Model` takes.
        log_row_prior: The prior of one row's parameters given the shared ones, in the same forms. Its
            `theta` holds both.
        log_likelihood: `(theta, y)` or `(theta, y, x)` to the log-density of one row. `theta` holds the
            shared parameters and that row's own.
        params: The spaces of the shared parameters.
        row_params: The spaces of one row's parameters: `real`, `positive` or `interval`, of any shape.
        support, sample, fisher: As for `Model`, of one row. The matrix has the row's parameters first.
        init: Starting values, or a function of the whole of `(y)` or `(y, x)` that gives them. A row
            parameter has one value for all the rows, or one for each.
        sample_prior, sample_row_prior: `(key)` to the shared parameters, and `(key, theta)` to one row's.
        name, scales, requires: As for `Model`.

    Examples:
        >>> import mmljax as mml, numpyro.distributions as dist
        >>> model = mml.RowModel.from_distributions(
        ...     {}, {"rate": dist.Exponential(0.1)}, lambda theta: dist.Poisson(theta["rate"])
        ... )
        >>> print(mml.fisher_information(model, {"rate": [0.5, 4.0]}, n=2))
        [[2.   0.  ]
         [0.   0.25]]
    """

    def __init__(
        self,
        log_prior: PriorForm,
        log_row_prior: PriorForm,
        log_likelihood: UserFunction,
        *,
        params: Mapping[str, Space],
        row_params: Mapping[str, Space],
        support: Space | UserFunction | None = None,
        sample: UserFunction | None = None,
        fisher: UserFunction | str | None = None,
        init: Mapping[str, ArrayLike] | UserFunction | None = None,
        sample_prior: UserFunction | None = None,
        sample_row_prior: UserFunction | None = None,
        name: str | None = None,
        scales: UserFunction | None = None,
        requires: Mapping[str, UserFunction] | None = None,
    ) -> None:
        _refuse_nested(log_prior, log_row_prior, params, row_params)
        local, shared = (prior_only(FLAT, spaces).params for spaces in (row_params, params))
        if not local:
            raise ModelError("`row_params` is empty. Without parameters for each row, use `Model`.")
        for key, space in local.items():
            if key in shared:
                raise ModelError(f"{key!r} is in both `params` and `row_params`. It must be in just one.")
            if not isinstance(space, Box):
                raise ModelError(
                    f"A row's own parameters must be real, positive or in an interval, but {key!r} is in "
                    f"{space}. Make it from such parameters inside the likelihood."
                )
        self._row = Model(
            FLAT,
            log_likelihood,
            params=local | shared,
            support=support,
            sample=sample,
            fisher=fisher,
            init=init,
            name=name,
            scales=scales,
            requires=requires,
        )
        if not (callable(log_row_prior) or isinstance(log_row_prior, Mapping)):
            raise ModelError(f"`log_row_prior` must be a function or a dict, not {log_row_prior!r}.")
        if not (sample_row_prior is None or callable(sample_row_prior)):
            raise ModelError(f"`sample_row_prior` must be a function, not {sample_row_prior!r}.")
        self._shared = prior_only(log_prior, params, sample_prior=sample_prior, scales=scales)
        self._local = Layout(row_params)
        self._local_prior = local_prior_of(log_row_prior, sample_row_prior, self._local, self._row)
        super().__init__(self._build, name=name)

    def _build(self, y: np.ndarray | None, x: Covariates, n: int | None) -> Model:
        if not isinstance(n, int) or n < 1:
            raise DataError(
                "The model has parameters for each row, so it needs at least one row of data, or their "
                f"number as `n`, a fixed whole number. It was given {n!r}."
            )
        return GroupedModel(GroupedParts(n, self._row, self._shared, self._local_prior, {}, {}), x)

    @classmethod
    def from_distributions(  # type: ignore[override]
        cls,
        prior: PriorForm,
        row_prior: PriorForm,
        likelihood: UserFunction,
        *,
        params: Mapping[str, Space] | None = None,
        row_params: Mapping[str, Space] | None = None,
        init: Mapping[str, ArrayLike] | UserFunction | None = None,
        name: str | None = None,
        scales: UserFunction | None = None,
        requires: Mapping[str, UserFunction] | None = None,
    ) -> "RowModel":
        """A row model from NumPyro distributions.

        Args:
            prior: That of the shared parameters, as for `Model.from_distributions`.
            row_prior: A dict like `prior`, for one row's parameters. For a hierarchy, a function from the
                shared `theta` to a dict of distributions, with `row_params`.
            likelihood: `(theta)` or `(theta, x)` to the distribution of one row.
            params, row_params: The spaces. With a dict of distributions they follow from the supports.
            init, name, scales, requires: As for `RowModel`.
        """
        shared = Model.from_distributions(prior, likelihood, params=params)
        local_prior = row_prior
        sample_local = None
        if isinstance(row_prior, Mapping):
            row_params = Model.from_distributions(row_prior, likelihood, params=row_params).params
        elif callable(row_prior) and not isinstance(row_prior, Distribution) and row_params is not None:
            local_prior, sample_local = _conditional(row_prior, dict(row_params))
        else:
            raise ModelError(
                "`row_prior` must be a dict from name to distribution; or a function that returns one, with "
                "`row_params`, the space of each of a row's parameters."
            )
        model = cls(
            prior,
            local_prior,
            shared.log_likelihood,
            params=shared.params,
            row_params=row_params,
            sample=shared.sample,
            init=init,
            sample_row_prior=sample_local,
            name=name,
            scales=scales,
            requires=requires,
        )
        model._row.distribution_function = likelihood
        return model

    def __repr__(self) -> str:
        spaces = f"params={self._shared.params}, row_params={self._local.spaces}"
        return f"RowModel({self.name + ', ' if self.name else ''}{spaces})"


def _conditional(row_prior: UserFunction, spaces: dict[str, Space]) -> tuple[dict[str, Prior], UserFunction]:
    """The factors and the sampler of a function from the shared parameters to a row's distributions."""

    def given(theta: Theta, name: str) -> Distribution:
        shared = {key: value for key, value in theta.items() if key not in spaces}
        priors = call("row_prior", row_prior, shared)
        if not (isinstance(priors, Mapping) and isinstance(priors.get(name), Distribution)):
            raise ModelError(f"`row_prior` must return a dict with a NumPyro distribution for {name!r}.")
        return distributions.expanded(priors[name], spaces[name])

    def factor(name: str) -> Prior:
        words = "the model's own distribution, given the shared parameters"
        return Prior(lambda value, scales, theta: distributions.log_prob(given(theta, name), value), words)

    def draw(key: Array, theta: Theta) -> Theta:
        keys = jax.random.split(key, len(spaces))
        return {name: given(theta, name).sample(key) for key, name in zip(keys, spaces, strict=True)}

    return {name: factor(name) for name in spaces}, draw
