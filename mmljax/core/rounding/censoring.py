"""Models of values that are each known only to lie between two ends.

A row is its pair of ends, and its likelihood is the probability between them, or the density if they are
equal. How the ends came about is not modelled, so there is no expectation over them, and the information is
the observed one.
"""

import copy
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from mmljax.core.dataset import Data, tree_take
from mmljax.core.distributions import innermost, is_ours
from mmljax.core.errors import ModelError
from mmljax.core.fisher.from_support import known_support
from mmljax.core.fisher.information import Route
from mmljax.core.jaxpr.graph import Dataflow
from mmljax.core.jaxpr.pieces import may_have_kink, support_tests
from mmljax.core.likelihood.base import Likelihood
from mmljax.core.likelihood.kinds import IndependentRows
from mmljax.core.linalg import select
from mmljax.core.margins.base import Margins
from mmljax.core.model import Model, Submodel
from mmljax.core.prior.scales import Scales
from mmljax.core.recipe import Binder
from mmljax.core.rounding.cells import CELL_ELEMENTS, MATERIAL, ends_of_cell, summed
from mmljax.core.rounding.intervals import NODES, bounds_of, has_closed_form, log_probability
from mmljax.core.spaces import Circle, Space
from mmljax.core.spaces.layout import Theta
from mmljax.core.typing import AnyArray, Covariates, PyTree

# In a dataset this stands for an infinite end, so that every check on what is missing can still refuse inf.
UNBOUNDED = float(np.finfo(float).max)
# An open interval may hold shoulders and second peaks, which a cell is too narrow for. So a density that is
# not known to have one peak and no edge gets this many times a cell's nodes.
FINER = 3
# In the scales, the rows that are open on one side weigh at most this share of the others. A sample that is
# nearly all censored at one point would otherwise seem to have next to no spread.
OPEN_SHARE = 0.5
# Over a standard error, a slope or a curvature may be off by this many nits. That moves an estimate by as
# many standard errors, and a standard error by half that share.
SLOPE_ERROR = 0.05

Pairs = TypeVar("Pairs", Array, np.ndarray)


def ends_of(y: Pairs) -> tuple[Pairs, Pairs]:
    """The low and high ends of rows, as they were given. It serves NumPy and JAX."""
    xp = np if isinstance(y, np.ndarray) else jnp
    ends = xp.where(xp.abs(y) >= xp.finfo(y.dtype).max, xp.copysign(np.inf, y), y)
    return ends[..., 0], ends[..., 1]


def is_exact(y: Pairs) -> Pairs:
    """Whether each row's ends are equal."""
    return y[..., 0] == y[..., 1]


@dataclass(frozen=True, eq=False, repr=False)
class Ends(Space):
    """The pairs of ends that hold some of the `values`."""

    for_parameters = False
    values: Space
    shape: tuple[int, ...] = (2,)

    def __repr__(self) -> str:
        return repr(self.values)

    def contains(self, value: Array) -> Array:
        low, high = ends_of(value)
        least, most = bounds_of(self.values)
        is_value = (low == high) & (low >= least) & (high <= most)
        is_finite = jnp.isfinite(low) & jnp.isfinite(high)
        overlaps = (low < high) & (high > least) & (low < most)
        return (is_value & is_finite) | (overlaps & (is_finite | (not isinstance(self.values, Circle))))

    def reached(self, value: Array) -> Array:
        """Whether an interval reaches the lower end of the support, and whether the upper."""
        low, high = ends_of(value)
        least, most = bounds_of(self.values)
        return jnp.stack([low <= least, high >= most]) & (low < high)


def _flow_of(likelihood: Likelihood, x: Covariates) -> Dataflow:
    return Dataflow(likelihood.log_prob, likelihood.example_theta(), jnp.zeros(()), x)


def _may_end(likelihood: Likelihood, x: Covariates) -> bool:
    return bool(support_tests(_flow_of(likelihood, x)))


def _has_kink(likelihood: Likelihood, x: Covariates) -> bool:
    """The library's own families have none, though they switch between formulas to keep their digits."""
    if likelihood.has_distribution and is_ours(innermost(likelihood.example_distribution(x))):
        return False
    return may_have_kink(_flow_of(likelihood, x))


class Between(IndependentRows):
    """The likelihood of intervals that hold values of the likelihood `uncensored`.

    With a `width`, equal ends stand for a cell of that width, whose probability is divided by it.
    """

    def __init__(self, uncensored: Likelihood, width: AnyArray | None = None) -> None:
        super().__init__(uncensored.layout)
        self.width = width
        self.uncensored = uncensored
        self.takes_covariates = uncensored.takes_covariates
        self.support_varies = uncensored.support_varies

    def _nodes(self, x: Covariates) -> int:
        is_simple = self.uncensored.is_unimodal(tree_take(x, None))
        return NODES * (1 if is_simple and not self.uncensored.fact(_may_end, x) else FINER)

    def _log_probability(self, theta: Theta, low: Array, high: Array, x: Covariates) -> Array:
        """That of an interval, or the log-density if its ends are equal."""
        likelihood = self.uncensored
        least, most = bounds_of(likelihood.support_at(x))
        is_certain = (low <= least) & (high >= most)
        if not likelihood.fact(has_closed_form, x):
            return jnp.where(is_certain, 0, log_probability(likelihood, theta, low, high, x, self._nodes(x)))
        is_point = low == high
        # Masking the parameters too keeps a NaN in the unused case out of the derivatives.
        frozen = jax.lax.stop_gradient(theta)
        density = likelihood.log_prob(select(is_point, theta, frozen), low, x)
        masked = select(is_point | is_certain, frozen, theta)
        probability = log_probability(likelihood, masked, low, jnp.where(is_point, jnp.inf, high), x)
        return jnp.where(is_point, density, jnp.where(is_certain, 0, probability))

    def log_prob(self, theta: Theta, y: Array, x: Covariates) -> Array:
        low, high = ends_of(y)
        if self.width is None:
            return self._log_probability(theta, low, high, x)
        is_point = low == high
        low, high = select(is_point, ends_of_cell(low, self.width), (low, high))
        return self._log_probability(theta, low, high, x) - jnp.log(jnp.where(is_point, high - low, 1))

    def approximation(self, x: Covariates) -> str:
        return "" if self.uncensored.fact(has_closed_form, self.unit_form(x)) else "quadrature"

    def total(self, theta: Theta, data: Data, *, row_elements: int = 1) -> Array:
        elements = self.layout.size + CELL_ELEMENTS * FINER * bool(self.approximation(data.x))
        return super().total(theta, data, row_elements=row_elements * max(elements, 1))

    def _log_masses(self, theta: Theta, data: Data) -> Array:
        """For each row, the log of the sum of the probabilities below, within and above its interval."""

        def log_mass(row: tuple[Array, Covariates]) -> Array:
            y, x = row
            space = self.uncensored.support_at(x)
            low, high = ends_of(y)
            first, last = (high - 2 * np.pi, high) if isinstance(space, Circle) else bounds_of(space)
            cuts = jnp.stack([first, low, high, last]).clip(first, last)

            def log_part(start: Array, stop: Array) -> Array:
                # Beyond an edge, a part has no derivatives, and `where` leaves them out.
                log = log_probability(self.uncensored, theta, start, stop, x, self._nodes(x))
                return jnp.where((start < stop) & jnp.isfinite(log), log, -jnp.inf)

            return logsumexp(jax.vmap(log_part)(cuts[:-1], cuts[1:]))

        return jax.lax.map(log_mass, (data.y, data.x), batch_size=CELL_ELEMENTS)

    def is_accurate(self, theta: Theta, data: Data) -> Array:
        """The probabilities below, within and above each interval must sum to 1."""
        errors = summed(self._log_masses(theta, data), jnp.where(is_exact(data.y), 0, data.weights))
        return jnp.maximum(*errors) <= MATERIAL

    def has_true_slopes(self, theta: Theta, tangents: Array, data: Data) -> Array:
        """Those sums must not change. They seem to where the density jumps, or ends too steeply."""

        def derivatives(tangent: Array) -> tuple[Array, Array]:
            def log_mass(step: Array) -> Array:
                return data.weights @ self._log_masses(self.layout.displace(theta, step * tangent), data)

            return jax.jvp(lambda step: jax.jvp(log_mass, (step,), (1.0,))[1], (0.0,), (1.0,))

        slopes, curvatures = jax.lax.map(derivatives, tangents.T)
        is_hessian = self.route(data.x) is Route.OBSERVED
        return jnp.abs(jnp.append(slopes, curvatures) if is_hessian else slopes).max() <= SLOPE_ERROR

    def route(self, x: Covariates) -> Route:
        # A Hessian does not see a corner.
        return Route.SCORES if self.uncensored.fact(_has_kink, self.unit_form(x)) else Route.OBSERVED

    def support_at(self, x: Covariates) -> Ends:
        return Ends(known_support(self.uncensored, x))

    def margins(self, shape: tuple[int, ...], row: PyTree) -> list[Margins]:
        return self.uncensored.margins(shape, row)

    def mean_at(self, theta: Theta, row: PyTree, key: Array) -> Array:
        return self.uncensored.mean_at(theta, row, key)

    def has_mean_formula_at(self, row: PyTree) -> bool:
        return self.uncensored.has_mean_formula_at(row)

    def has_cells(self, data: Data) -> np.ndarray:
        return np.array(True)

    def by_cells(self, widths: AnyArray, has_cells: np.ndarray) -> Likelihood:
        return Between(self.uncensored, widths)

    def exact_values(self, data: Data) -> tuple[Likelihood, Data]:
        return self.uncensored, Data(data.y[:, 0], data.x, data.weights * is_exact(data.y))

    def as_values(self, data: Data) -> Data:
        """A typical value for each row: the middle of its interval, or a point beyond its only end."""

        def cut(y: Array, x: Covariates) -> tuple[Array, Array, Array]:
            space = self.support_at(x)
            ends = jnp.stack(ends_of(y)).clip(*bounds_of(space.values))
            return ends[0], ends[1], space.reached(y)

        low, high, reached = jax.vmap(cut)(data.y, data.x)
        is_empty = reached.all(1)
        weights = jnp.where(is_empty, 0, data.weights)
        middles = jnp.where(jnp.isinf(low), high, jnp.where(jnp.isinf(high), low, low + (high - low) / 2))
        middles = jnp.where(is_empty, middles[jnp.argmax(weights)], middles)
        total = weights.sum()
        open_weights = weights @ reached
        closed_weights = total - open_weights
        # Measured from one of the values, constant data have no spread however the sum rounds.
        offsets = middles - middles[0]
        squares = weights @ (offsets - weights @ offsets / total) ** 2
        beyond = jnp.sqrt(squares / jnp.where(closed_weights.min() > 0, closed_weights.min(), total))
        values = middles + beyond * (1.0 * jnp.isinf(high) - jnp.isinf(low))
        is_capped = (closed_weights > 0) & (open_weights > OPEN_SHARE * closed_weights)
        shares = jnp.where(is_capped, OPEN_SHARE * closed_weights / open_weights, 1)
        weights *= jnp.where(reached, shares, 1).prod(1)
        return Data(values, data.x, weights * (data.weights.sum() / weights.sum()))


@dataclass(frozen=True, eq=False)
class _Uncensored(Submodel):
    def data(self, data: Data) -> Data:
        """Checks need only some value of each row. Its nearer end will do, and needs no program."""
        xp = np if isinstance(data.y, np.ndarray) else jnp
        low, high = ends_of(data.y)
        return super().data(data._replace(y=xp.nan_to_num(xp.where(xp.isinf(low), high, low), posinf=0)))


def _of_intervals(model: Model) -> Model:
    likelihood = model.unrounded.with_rows(Between)
    assert likelihood is not None

    def scales(y: Array, weights: Array, x: Covariates = None) -> Scales | None:
        found = model.scales_of(likelihood.as_values(Data(y, x, weights)))
        # A prior that allows for the spread hidden in rows with an infinite end has an entry for their share.
        # None is added, since a batch keeps its censored and its plain datasets' scales together.
        if not (isinstance(found, dict) and "open_share" in found):
            return found
        is_open = jnp.isinf(jnp.stack(ends_of(y))).any(0)
        return found | {"open_share": weights @ is_open / weights.sum()}

    def init(y: Array, x: Covariates = None, *, scales: Scales | None = None) -> Theta:
        return model.starting_values(likelihood.as_values(Data(y, x, jnp.ones(len(y)))).y, x, scales)

    def build(binder: Binder) -> Model:
        y = jax.ShapeDtypeStruct(binder.example.y.shape[:1], float)
        return _of_intervals(binder.model(model, binder.example._replace(y=y)))

    twin = copy.copy(model)
    twin.uncensored = model
    twin.submodels = (_Uncensored(model),)
    twin.log_likelihood = likelihood
    twin.scales = model.scales and scales
    twin.init = init if callable(model.init) else model.init
    twin.made_by(build)
    if model.padding is not None:
        twin.padding = model.padding._replace(twin=of_intervals(model.padding.twin), condensed=None)
    return twin


def of_intervals(model: Model) -> Model:
    """The model whose rows are intervals that hold values of `model`. Each model has just one."""
    if model.unrounded.with_rows(Between) is None:
        raise ModelError(
            "`between` needs independent rows, but this model's rows depend on one another, as they do in a "
            "sequence. Censor a model whose rows are independent, or are so given random effects."
        )
    if model.code is not None:
        raise ModelError(
            f"{model.name or 'The model'} brings its own code, which takes no intervals. For a mixture, "
            "write its likelihood with NumPyro's MixtureSameFamily, or as a plain function."
        )
    if of_intervals not in model.cache:
        model.cache[of_intervals] = _of_intervals(model)
    return model.cache[of_intervals]
