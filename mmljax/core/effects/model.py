"""A model with random effects: a prior on the shared parameters, and a marginal likelihood."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple, cast

import jax
import numpy as np
from jax.typing import ArrayLike

from mmljax.core.dataset import Data, Frame, Levels, Unnamed, form_of_rows, rows_like
from mmljax.core.effects.groups import FEW_ROWS, Plan, census, labels_in, plan_for, worst_census
from mmljax.core.effects.laws import Effect, Law
from mmljax.core.effects.likelihood import Marginal
from mmljax.core.effects.rules import LADDERS
from mmljax.core.errors import DataError, ModelError
from mmljax.core.grouped.parts import FLAT, prior_only
from mmljax.core.jaxpr.recording import Values
from mmljax.core.likelihood.base import Likelihood, row_form, without_computing
from mmljax.core.model import Model, Submodel, integrate_out
from mmljax.core.nesting import flattened, taking_nested
from mmljax.core.prior.scales import Scales
from mmljax.core.prior.support import PriorSupport
from mmljax.core.recipe import Binder
from mmljax.core.rounding.censoring import of_intervals
from mmljax.core.settings import cached_property, in_float64
from mmljax.core.spaces import real
from mmljax.core.spaces.base import is_traced
from mmljax.core.spaces.layout import Theta
from mmljax.core.typing import Covariates, PyTree


class Parts(NamedTuple):
    """`shared` holds the prior, the scales and the starting values. The others are as for `Marginal`."""

    shared: Model
    row: Model
    laws: Sequence[Law]
    fixed: Values
    plan: Plan | None = None


@dataclass(frozen=True, eq=False)
class GivenEffects(Submodel):
    """The model of one row, which is checked at typical effects."""

    marginal: Marginal
    shared: Model

    def theta(self, theta: Theta) -> Theta:
        return self.marginal.typical(theta)

    def priors(self) -> tuple[Model, ...]:
        return (self.shared,)

    def scales(self, scales: Scales | None) -> Scales | None:
        return scales


def _types(params: PyTree) -> PyTree:
    floats = jax.dtypes.canonicalize_dtype(float)
    return {name: jax.ShapeDtypeStruct(space.shape, floats) for name, space in params.items()}


class MarginalModel(Model):
    """What `Model` makes when it is given `effects`."""

    def __init__(self, parts: Parts) -> None:
        shared, row, laws, fixed, plan = parts
        vars(self).update(vars(copy.copy(shared)))
        self.parts = parts
        self.log_likelihood = Marginal(shared.layout, row.unrounded, laws, fixed, plan)
        self.groupings = self.marginal.by
        self.submodels = (GivenEffects(row, self.marginal, shared),)
        self.made_by(self._rebuilt)

    @property
    def marginal(self) -> Marginal:
        """The likelihood of the values as they were recorded."""
        return cast(Marginal, self.likelihood)

    def _rebuilt(self, binder: Binder) -> Model:
        shared, row, laws, fixed, plan = self.parts
        names = {law.name for law in laws}
        theta = _types({name: space for name, space in row.params.items() if name not in names})
        laws = [
            law._replace(function=binder.function(f"effects[{law.name!r}]", law.function, theta))
            for law in laws
        ]
        binder.note((plan, [law._replace(function=None) for law in laws]))  # type: ignore[arg-type]
        return self._with(Parts(binder.model(shared), binder.model(row), laws, binder.values(fixed), plan))

    def _with(self, parts: Parts) -> "MarginalModel":
        model = MarginalModel(parts)
        model.name = self.name
        model.coding = self.coding
        model.titles = self.titles
        return model

    @cached_property
    def prior_support(self) -> PriorSupport:
        return self.parts.shared.prior_support

    def forget(self) -> None:
        super().forget()
        self.marginal.cache.clear()

    def fix(self, /, **values: ArrayLike) -> Model:
        shared = self.parts.shared.fix(**values)
        return self._with(self.parts._replace(shared=shared, fixed=Values(shared.fixed_values)))

    def _census(self, x: Covariates, *, is_example: bool = False) -> np.ndarray | None:
        """None if one program can serve any groups. An example of zeros says nothing of the labels."""
        columns = [labels_in(x, by) if not _is_abstract(x) else None for by in self.groupings]
        rows = jax.tree.leaves(x)[0].shape[0]
        if len(columns) == 1 and rows <= FEW_ROWS:
            return None
        if any(column is None or is_traced(column) for column in columns):
            return worst_census(len(columns), rows)
        table = census(list(map(np.asarray, columns)))
        return worst_census(len(columns), rows) if is_example and (table[-1] == 1).all() else table

    def _planned(self, table: np.ndarray | None) -> Model:
        plan = None if table is None else plan_for(table, self.marginal.sizes, self.layout.size)
        if table is not None and plan is None:
            counts = (f"{count:,.0f} of {by!r}" for by, count in zip(self.groupings, table[-1], strict=True))
            raise DataError(
                f"The groupings are crossed, with room needed for {' and '.join(counts)}, which is past the "
                "limit on their dense matrices. If one is nested in another, give its groups labels that are "
                "unique in the whole dataset. If `x` is drawn or traced, every row counts as a group: pass a "
                "fixed `x`."
            )
        if plan == self.parts.plan:
            return self
        if (Plan, plan) not in self.cache:
            self.cache[Plan, plan] = self._with(self.parts._replace(plan=plan))
        self.cache[Plan, plan].name = self.name
        return self.cache[Plan, plan]

    def sized(self, y: PyTree, x: Covariates, n: int | None = None) -> Model:
        """A twin with room for these groups. Drawing data needs none."""
        if y is None and n is not None:
            if not _is_abstract(x):
                for by in self.groupings:
                    labels_in(x, by)
            return self
        model = self._planned(self._census(x, is_example=n is not None))
        size = self.marginal.sizes[0]
        if len(self.groupings) == 1 and size not in LADDERS:
            with in_float64():
                is_linear = self.marginal.is_linear(rows_like(x, 1))
            if not is_linear:
                raise ModelError(
                    f"Each group has {size} effects, but quadrature reaches only {max(LADDERS)}. More can be "
                    "integrated only if the rows are normal, with means that are linear in normal effects."
                )
        return model

    def sized_for_all(self, xs: Iterable[Covariates]) -> Model:
        """A dataset that is faulty or past the limit gets no room, and fails by itself."""
        if self.parts.plan is None and len(self.groupings) == 1:
            return self
        if self.uncensored is not None:
            return of_intervals(self.uncensored.sized_for_all(xs))
        covered: list[np.ndarray] = []
        for x in xs:
            try:
                table = self._census(x)
            except DataError:
                continue
            table = worst_census(1, FEW_ROWS) if table is None else table
            merged = reduce(np.maximum, covered, table)
            if plan_for(merged, self.marginal.sizes, self.layout.size):
                covered = [merged]
        return self._planned(covered[0]) if covered else self

    def as_programs_see(self, x: Covariates, y_shape: tuple[int, ...]) -> Covariates:
        """Labels that only name groups are no part of a program, so one serves datasets with any labels."""
        if not isinstance(x, Frame) or not x.kinds:
            return x
        if self.uncensored is not None:
            return self.uncensored.as_programs_see(x, ())
        kinds = tuple(
            Unnamed(f"Column {name!r} of `x` only names the groups.", levels=kind)
            if name in self.groupings and isinstance(kind, Levels)
            else kind
            for name, kind in zip(x.columns, x.kinds, strict=True)
        )
        unnamed = replace(x, kinds=kinds)
        rows = replace(unnamed, cells=np.zeros((2, len(kinds))))
        key = (Unnamed, form_of_rows(rows), y_shape)
        if key not in self.cache:
            self.cache[key] = self._can_read(Data(np.zeros((2, *y_shape)), rows, np.ones(2)))
        return unnamed if self.cache[key] else x

    def _can_read(self, data: Data) -> bool:
        row = self.parts.row.unrounded

        def read(data: Data, unit: PyTree, key: jax.Array) -> None:
            theta = row.example_theta()
            self.starting_values(data.y, data.x, self.scales_of(data))
            row.log_prob(theta, *unit)
            row.support_at(unit[1])
            if row.has_sampler:
                row.draw(key, theta, unit[1], None)
            if callable(self.parts.row.fisher):
                row.given_fisher(theta, unit[1], None)

        # Any other fault is raised again, in its own place, from the covariates as they were given.
        try:
            with in_float64():
                without_computing(
                    read, data, row_form(data[:2]), jax.ShapeDtypeStruct((), jax.random.key_dtype())
                )
        except (DataError, ModelError):
            return False
        return True


def _is_abstract(x: Covariates) -> bool:
    return any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(x))


def _check(effects: Mapping[str, Effect], model: Model) -> None:
    for name, effect in effects.items():
        if not isinstance(name, str) or not isinstance(effect, Effect):
            raise ModelError(
                f"`effects` must map each name to an mml.effect(by, distribution), not {effect!r}."
            )
        if name in model.params:
            raise ModelError(
                f"{name!r} is both a parameter and an effect. An effect has no prior of its own."
            )
    if not model.independent or model.code is not None or isinstance(model.log_likelihood, Likelihood):
        raise ModelError(
            "With `effects` the likelihood is a function of one row, and rows are independent given the "
            "effects. Leave out `independent=False` and `code`."
        )


@integrate_out.register(Mapping)
def _integrate_out(effects: Mapping[str, Effect], model: Model) -> None:
    if not effects:
        return
    effects = flattened(effects)
    _check(effects, model)
    effects = {name: Effect(by, taking_nested(law, model.params)) for name, (by, law) in effects.items()}
    with in_float64():
        theta = _types(model.params)
        laws = without_computing(lambda theta: [Law.of(*pair, theta) for pair in effects.items()], theta)
    params = model.params | {law.name: real(law.shape) for law in laws}
    options = {name: getattr(model, name) for name in ("support", "sample", "fisher")}
    row = Model(FLAT, model.log_likelihood, params=params, **options)
    row.distribution_function = model.distribution_function
    if not row.unrounded.takes_covariates:
        row = row.restated(lambda theta: theta, lambda x: None)
    options = {name: getattr(model, name) for name in ("init", "sample_prior", "name", "scales", "requires")}
    shared = prior_only(model.log_prior, model.params, **options)
    shared.factors = model.factors
    vars(model).clear()
    model.__class__ = MarginalModel
    MarginalModel.__init__(model, Parts(shared, row, laws, Values({})))  # type: ignore[arg-type]
