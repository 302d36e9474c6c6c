"""What a fit minimises, with its gradient and curvature, in the solver's coordinates."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Generic, NamedTuple, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from mmljax.core.dataset import Data, tree_take
from mmljax.core.fisher.information import Information, Query, Route
from mmljax.core.fisher.routes import RULES
from mmljax.core.jaxpr.primitives import element_count
from mmljax.core.length import Count, half_log_det, mml87_from_cost
from mmljax.core.linalg import Flag, add_diagonal, diagonal, is_definite, lazy_cond, matmul, may_hold, select
from mmljax.core.model import Model
from mmljax.core.padding import PaddedVector
from mmljax.core.quadrature.vectors import is_covered, node_count
from mmljax.core.spaces.layout import Layout, Theta, jvp_columns
from mmljax.core.typing import AnyArray, PyTree

# A record holds JAX arrays inside a program, and NumPy arrays with a first axis of datasets on the host.
Values = TypeVar("Values", bound=AnyArray)

# With a smaller relative pivot than this, `log det F` has lost half its digits, and needs a better basis.
# In float32 the limit is the second, in units of `eps`.
ILL_CONDITIONED = 1e-7
ILL_CONDITIONED_EPS = 1e4
# In units of `eps`: a pivot is lost to cancellation among the terms of `F`, or to rounding of the basis.
CANCELLED_EPS = 200
ROUNDED_EPS = 4e3
# A scout takes more steps than scoring does, and needs its own program. It repays both where `F` makes this
# many times the numbers that the rows' scores do, since the slope of `F` costs twice as much again.
DEAR = 4
# This many nodes fill a core's vector units, so more lanes would only make datasets wait for one another.
WIDE = 1024


class MethodTerms(NamedTuple):
    """How a method's objective differs from the likelihood. Each flag is a NumPy boolean or a tracer."""

    prior: Flag  # Whether it has the prior.
    fisher: Flag  # Whether it is the MML87 formula, with `½ log det F` and the prior's Jacobian.
    guarded: Flag  # Whether a descent stops once the formula has fallen far below the length of any code.


TERMS = {
    "mml": MethodTerms(prior=np.True_, fisher=np.True_, guarded=np.True_),
    "mml87": MethodTerms(prior=np.True_, fisher=np.True_, guarded=np.False_),
    "ml": MethodTerms(prior=np.False_, fisher=np.False_, guarded=np.False_),
    "map": MethodTerms(prior=np.True_, fisher=np.False_, guarded=np.False_),
    "mekld": MethodTerms(prior=np.True_, fisher=np.False_, guarded=np.False_),
}
METHODS = tuple(TERMS)
# The method of a program that takes its terms as an argument. In a model's cache, it marks a model whose
# formula has been minimised.
ANY_METHOD = "any"


class Settings(NamedTuple):
    """What a program is told about each dataset's `Problem` when it runs. None leaves a field as it is."""

    scales: PyTree = None
    terms: MethodTerms | None = None


@dataclass(frozen=True)
class Problem:
    """A model and the method by which to fit it."""

    model: Model
    method: str
    careful: bool = False  # Whether this is a second attempt, with `adaptive_quadrature` and `handles_kinks`.
    # Whether the spread of the rows' scores stands in for `F`. That can lead to a mode, and no further.
    scouts: bool = field(default=False, kw_only=True)
    # Whether every descent ends at the mode, so that the program can leave out the slope of `F`.
    seeks_mode: bool = field(default=False, kw_only=True)
    scales: PyTree = field(default=None, compare=False)  # One dataset's in a program, and else a chunk's.
    # Inside a program for `ANY_METHOD`, the terms of the method that it was called for.
    traced_terms: MethodTerms | None = field(default=None, compare=False, kw_only=True)
    # For a padded twin, where its spare coordinates are; and inside a program, a flag for each of the others.
    padded: PaddedVector | None = field(default=None, kw_only=True)
    in_use: AnyArray | None = field(default=None, compare=False, kw_only=True)

    def split(self, rows: np.ndarray, *, any_method: bool = False) -> tuple[Self, Settings]:
        """The part that identifies a program, and the part that is its argument for each of `rows`.

        With `any_method`, the method belongs to the second part wherever one program can serve.
        """
        static = replace(self, scales=None)
        scales = tree_take(self.scales, rows)
        if not (any_method and self._shares_programs()):
            return static, Settings(scales)
        terms = jax.tree.map(lambda flag: np.full(len(rows), flag), self.terms)
        return replace(static, method=ANY_METHOD), Settings(scales, terms)

    def _shares_programs(self) -> bool:
        # A program for any method differentiates the prior and `F`. That may be slow or impossible, so a
        # method that needs neither uses one only if the model has been fitted by the formula.
        if self.has_length:
            return True
        if not self.model.cache.get(ANY_METHOD):
            return False
        support = self.model.prior_support
        return self.layout is support.layout and np.array_equal(self.origin, support.origin)

    def given(self, data: Data, settings: Settings | None = None) -> Self:
        """The problem of one dataset, inside a program. Scales that were not passed are computed."""
        scales, terms = settings or Settings()
        scales = self.model.scales_of(data) if scales is None else scales
        in_use = None if self.padded is None else self.padded.in_use(data.x["spare"][0])
        return replace(self, scales=scales, traced_terms=terms or self.traced_terms, in_use=in_use)

    @property
    def terms(self) -> MethodTerms:
        return self.traced_terms or TERMS[self.method]

    @property
    def has_length(self) -> bool:
        """Whether the objective is the formula. A program for `ANY_METHOD` must read `terms` instead."""
        return bool(TERMS[self.method].fisher)

    @property
    def adaptive_quadrature(self) -> bool:
        """Whether `F` is integrated adaptively, and not by a fixed rule."""
        return self.careful

    @property
    def handles_kinks(self) -> bool:
        """Whether scoring becomes a bundle method at a kink, and does not just report it."""
        return self.careful

    @property
    def layout(self) -> Layout:
        return self.model.layout if self.method == "ml" else self.model.prior_support.layout

    @property
    def origin(self) -> np.ndarray:
        return self.model.layout.origin() if self.method == "ml" else self.model.prior_support.origin

    @property
    def parameter_count(self) -> Count:
        """The `p` of the formula and of the stopping rule."""
        return self.layout.size if self.in_use is None else self.in_use.sum()

    def route(self, data: Data) -> Route:
        """How a descent gets its curvature. Dependent rows have no scores, so a scout uses the Hessian."""
        if self.scouts:
            return Route.SCORES if self.model.independent else Route.OBSERVED
        return self.model.likelihood.route(data.x)

    def information(self, query: Query, data: Data) -> Information:
        likelihood = self.model.likelihood
        return (
            RULES[self.route(data)](likelihood, query, data)
            if self.scouts
            else likelihood.fisher(query, data)
        )

    def log_prior(self, theta: Theta) -> Array:
        if not may_hold(self.terms.prior):
            return jnp.zeros(())
        # Masking the argument too keeps a NaN in the derivatives of an unused prior out of the gradient.
        theta = self.layout.map_values(lambda v: select(self.terms.prior, v, jax.lax.stop_gradient(v)), theta)
        return select(self.terms.prior, self.model.log_prior_at(theta, self.scales), 0)

    def log_weight(self, anchor: Array, step: Array, theta: Theta | None = None) -> Array:
        """The log-prior. For the methods with a length it is per unit of `step`, which makes it invariant."""
        log_prior = self.log_prior(theta or self.layout.theta(self.layout.move(anchor, step)))
        if not may_hold(self.terms.fisher):
            return log_prior
        return log_prior + select(self.terms.fisher, self.layout.log_jacobian(anchor, step), 0)

    def cost(self, data: Data, anchor: Array, step: Array, *, rough: bool = False) -> tuple[Array, Array]:
        """The objective without its Fisher term, infinite where it is undefined; and the log-likelihood."""
        theta = self.layout.theta(self.layout.move(anchor, step))
        likelihood = self.model.likelihood
        log_likelihood = (likelihood.rough_total if rough else likelihood.total)(theta, data)
        cost = -log_likelihood - self.log_weight(anchor, step, theta)
        return jnp.where(jnp.isfinite(cost), cost, jnp.inf), log_likelihood

    def confined_cost(self, data: Data, anchor: Array, step: Array) -> tuple[Array, Array]:
        """`cost`, per unit of steps that cannot wrap round a circle."""
        confined, log_jacobian = self.layout.confine(step)
        cost, log_likelihood = self.cost(data, anchor, confined)
        return cost - log_jacobian, log_likelihood


class Chart(NamedTuple, Generic[Values]):
    """Coordinates `z` that stand for the point `layout.move(anchor, basis @ z)`.

    A basis in which `F` is near the identity avoids squaring the condition number of an ill-posed problem,
    because derivatives are taken along it before they are multiplied. It is upper triangular.
    """

    anchor: Values
    basis: Values
    inverse: Values

    @property
    def is_rebased(self) -> Array:
        """Whether it has axes of its own."""
        return jnp.any(self.basis != np.eye(len(self.basis)))

    def scaled(self, factor: AnyArray | float) -> "Chart":
        return Chart(self.anchor, self.basis * factor, self.inverse / factor)

    def moved(self, layout: Layout, step: Array) -> "Chart":
        """The same axes, from the point that `step` reaches."""
        start, basis, inverse = map(jnp.asarray, self)
        anchor = layout.move(start, step)
        if len(anchor) == len(step):
            return Chart(anchor, basis, inverse)
        return chart_of(anchor, layout.carry(start, step, basis))


def chart_of(anchor: Array, root: Array) -> Chart:
    """The chart in which a normal of covariance `root @ root.T` is standard."""
    basis = jnp.linalg.qr(root[::-1].T, mode="r").T[::-1, ::-1]
    basis *= jnp.sign(diagonal(basis))
    return Chart(anchor, basis, solve_triangular(basis, jnp.eye(len(basis), dtype=basis.dtype)))


def plain_chart(anchor: Array, size: int) -> Chart:
    return Chart(anchor, jnp.eye(size, dtype=anchor.dtype), jnp.eye(size, dtype=anchor.dtype))


class Phase(NamedTuple):
    """Which objective a descent is minimising.

    The formula falls without limit wherever `F` is singular, so a fit first approaches the posterior's mode,
    and only then turns to the formula.
    """

    finding_mode: Array  # Whether the descent has still to turn.
    turn_below: Array  # It turns at the next point whose cost is below this.
    ends_at_turn: Flag = False  # Whether it stops there, and so has no use for the slope of `F`.


class Evaluation(NamedTuple):
    """What is being minimised, at one point. Derivatives are in the chart's coordinates."""

    value: Array
    gradient: Array
    curvature: Array
    cost: Array  # The value without the Fisher term.
    formula: Array  # The MML87 length, or the cost for a method that has no length.
    log_likelihood: Array
    fisher: Information
    log_det: Array  # `½ log det F`.
    ill: Array  # Whether `F` needs a better basis.
    singular: Array  # Whether no basis would help.
    noise: Array  # The gain that rounding the parameters could fake.
    rounding_gain: Array  # The part of that which says that they are too coarse for their standard errors.
    finding_mode: Array  # Whether `value` is still the posterior's cost.
    turned: Array  # Whether the descent turned to the formula at this point.

    @property
    def slack(self) -> Array:
        """The change in `value` that rounding the parameters could fake, ten standard errors out."""
        return 10 * jnp.sqrt(self.rounding_gain)


# From an anchor and a step to an extra cost, with its gradient and its semi-definite curvature in the step.
Penalty: TypeAlias = Callable[[Array, Array], tuple[Array, Array, Array]]


def _on_axes(chart: Chart, matrix: Array) -> Array:
    """The diagonal that a matrix in the chart's coordinates has on the plain axes."""
    return (chart.inverse * matmul(matrix, chart.inverse)).sum(0)


def _conditioning(chart: Chart, fisher: Information, pivots: Array) -> tuple[Array, Array]:
    on_diagonal = diagonal(fisher.matrix)
    eps = jnp.finfo(pivots.dtype).eps
    ill = ~jnp.all(pivots > max(ILL_CONDITIONED, ILL_CONDITIONED_EPS * eps) * on_diagonal)
    cancelled = pivots < CANCELLED_EPS * eps * fisher.abs_diagonal
    rounded = pivots < (ROUNDED_EPS * eps) ** 2 * _on_axes(chart, fisher.matrix) * diagonal(chart.basis) ** 2
    # On the plain axes, a pivot that is lost may only show that the basis is a bad one.
    lost = chart.is_rebased & (cancelled | rounded | jnp.isnan(pivots))
    return ill, jnp.any((on_diagonal == 0) | lost)


def evaluate(
    problem: Problem, data: Data, chart: Chart, key: Array, penalty: Penalty | None, z: Array, phase: Phase
) -> Evaluation:
    """The objective at the point `z` of the chart."""
    layout = problem.layout
    terms = problem.terms
    step = matmul(chart.basis, z)
    cost_and_slope = jax.value_and_grad(partial(problem.cost, data, chart.anchor), has_aux=True)
    (cost, log_likelihood), slope = cost_and_slope(step)
    if penalty is not None:
        extra_cost, extra_slope, extra_curvature = penalty(chart.anchor, step)
        cost = jnp.where(jnp.isfinite(extra_cost), cost + extra_cost, jnp.inf)
        slope += extra_slope
    finding_mode = phase.finding_mode & ~(cost < phase.turn_below)

    # While the formula is minimised, Monte Carlo draws are frozen at the anchor.
    is_frozen = ~phase.finding_mode & terms.fisher
    sampled_at = layout.theta(layout.move(chart.anchor, jnp.where(is_frozen, 0, step)))
    # `F` is in the chart's coordinates. Its tangents are held fixed, so its gradient is that in the user's.
    tangents = layout.tangents(chart.anchor, step, chart.basis)

    def fisher_term(step: Array) -> tuple[Array, tuple[Information, Array]]:
        theta = layout.theta(layout.move(chart.anchor, step))
        query = Query(theta, tangents, problem.adaptive_quadrature, key, sampled_at)
        fisher = problem.information(query, data)
        if problem.in_use is not None:
            # The model ignores a spare coordinate, so with unit information it stays put and costs nothing.
            spare = 1.0 * ~problem.in_use
            matrix = add_diagonal(fisher.matrix, spare)
            fisher = fisher._replace(matrix=matrix, abs_diagonal=fisher.abs_diagonal + spare)
        log_det, pivots = half_log_det(fisher.matrix)
        return log_det, (fisher, pivots)

    if may_hold(terms.fisher) and not problem.seeks_mode:
        (log_det, (fisher, pivots)), fisher_slope = jax.value_and_grad(fisher_term, has_aux=True)(step)
        fisher_slope += jax.grad(layout.log_jacobian, 1)(chart.anchor, step)
        is_wanted = ~jnp.logical_or(finding_mode, phase.ends_at_turn) & terms.fisher
        slope += jnp.where(is_wanted, fisher_slope, 0)
    else:
        log_det, (fisher, pivots) = fisher_term(step)
    length = mml87_from_cost(cost, log_det - jnp.log(diagonal(chart.basis)).sum(), problem.parameter_count)
    formula = select(terms.fisher, length, cost)

    is_observed = problem.route(data) is Route.OBSERVED
    curvature = absolute(fisher.matrix) if is_observed else fisher.matrix
    on_axes = _on_axes(chart, curvature)
    columns = [] if penalty is None else [matmul(chart.basis.T, extra_curvature)]
    if may_hold(terms.prior):
        prior_slope = jax.grad(lambda step: -problem.log_weight(chart.anchor, step))
        columns.append(jvp_columns(prior_slope, step, chart.basis)[1])
    if columns:
        curvature = with_prior(curvature, matmul(sum(columns[1:], columns[0]), chart.basis))
    if layout.curved().any():
        curvature += matmul(chart.basis.T * coordinate_curvature(layout, slope), chart.basis)

    noise, rounding_gain = rounding_noise(layout, layout.move(chart.anchor, step), slope, on_axes)
    ill, singular = _conditioning(chart, fisher, pivots)
    return Evaluation(
        value=jnp.where(finding_mode, cost, formula),
        gradient=matmul(chart.basis.T, slope),
        curvature=curvature,
        cost=cost,
        formula=formula,
        log_likelihood=log_likelihood,
        fisher=fisher,
        log_det=log_det,
        ill=ill,
        singular=singular,
        noise=noise,
        rounding_gain=rounding_gain,
        finding_mode=finding_mode,
        turned=phase.finding_mode & ~finding_mode,
    )


def has_wide_fisher(problem: Problem, data: Data) -> bool:
    """Whether one row's `F` has so many nodes that datasets gain nothing by stepping together."""
    if problem.route(data) not in {Route.SUM, Route.QUADRATURE}:
        return False
    space = problem.model.likelihood.support_of_rows(data.x)
    return space is not None and is_covered(space) and node_count(space, False) >= WIDE


def has_dear_fisher(problem: Problem, data: Data) -> bool:
    """Whether `F` is an integral that costs far more than the likelihood's slopes at the data."""
    if problem.route(data) not in {Route.SUM, Route.QUADRATURE, Route.MONTE_CARLO}:
        return False
    theta = problem.model.likelihood.example_theta()
    query = Query(theta, problem.model.layout.embedding(theta), False, jax.random.key(0), theta)

    def size(problem: Problem) -> int:
        return element_count(jax.make_jaxpr(partial(problem.information, query))(data))

    return size(problem) > DEAR * size(replace(problem, scouts=True))


def absolute(matrix: Array) -> Array:
    """An observed information with its negative eigenvalues turned, so that it gives a descent direction."""
    scale = jnp.sqrt(jnp.abs(diagonal(matrix)))
    scale = jnp.where(scale > 0, scale, 1)
    values, vectors = jnp.linalg.eigh(matrix / scale / scale[:, None])
    return (vectors * jnp.abs(values)) @ vectors.T * scale * scale[:, None]


def with_prior(fisher: Array, hessian: Array) -> Array:
    """`F` plus the Hessian of `-log h`, whose entries count as zero where they are not finite.

    A prior that curves the wrong way, as in the tail of a Cauchy, must not cancel more than half of `F`.
    Where it would, only the sizes of its diagonal are added.
    """
    hessian = jnp.where(jnp.isfinite(hessian), hessian, 0)
    on_diagonal = diagonal(hessian)
    dominant = jnp.all(jnp.abs(hessian).sum(1) <= 2 * on_diagonal)
    usable = lazy_cond(dominant, dominant, lambda: is_definite(hessian + fisher / 2))
    return jnp.where(usable, fisher + hessian, add_diagonal(fisher, jnp.abs(on_diagonal)))


def coordinate_curvature(layout: Layout, slope: Array) -> Array:
    """What each log or logit coordinate adds to the diagonal, since it bends by about the size of its slope.

    This caps a step at two units, vanishes at an interior optimum, and is the only curvature at a boundary.
    """
    return layout.curved() * jnp.abs(slope) / 2


def rounding_noise(layout: Layout, point: Array, slope: Array, on_diagonal: Array) -> tuple[Array, Array]:
    """The gain that rounding `point` could fake, and the part due to the curvature's diagonal on its axes."""
    rounding = 2 * jnp.finfo(point.dtype).eps * layout.resolution(point)
    from_curvature = (on_diagonal * rounding**2).sum()
    return from_curvature + (jnp.abs(slope) * rounding).sum(), from_curvature
