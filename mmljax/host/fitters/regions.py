"""Growing and measuring a dense region, and finding a bound that only floating point has put in its way.

Most likelihoods are kept in logs (`core/jaxpr/logs.py`). In the others, a rate or a probability that has
underflowed in one row can make the likelihood NaN or zero where it is really high. A region then ends
at that bound, and nothing else about it looks wrong.
"""

from itertools import chain
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.dataset import Data, tree_set, tree_take
from mmljax.core.distributions import innermost, is_in_logs
from mmljax.core.jaxpr.graph import Graph, Operation, run
from mmljax.core.length import lattice_excess
from mmljax.core.likelihood.base import Likelihood
from mmljax.core.linalg import select
from mmljax.core.optimise.objective import Chart, Problem
from mmljax.core.region.assessment import Assessment, assess_region
from mmljax.core.region.promises import NARROW, Summary, lies_inside
from mmljax.core.region.variational import CLIFF, MAX_STEPS, Region, fit_region, normal_points
from mmljax.core.spaces.layout import Theta
from mmljax.core.status import Status
from mmljax.core.typing import Covariates, PyTree
from mmljax.host.fitters.minimiser import Minimiser
from mmljax.host.fitters.modes import KEPT, Modes, distinct
from mmljax.host.prior_mass import prior_defect

# A region this many nits dearer than a perfect one, and so many for each parameter, needs more pieces.
WASTE = 0.8
WASTE_EACH = 0.1
# The new pieces take this many steps. Left to converge, they would slide back along a ridge to the old ones.
BRIEF = 8

# The posterior has no mass to speak of where the cost has risen by this many nits.
RISE = 10.0
# Steps down the slope are tried from a gain of 2⁻²⁰ nit to one of 2⁴⁰, and the last is then bisected.
LEAST_GAIN = 2.0**-20
DOUBLINGS = 60
HALVINGS = 60
# A link's value is lost in a sum with 1 when it is this small, or its reciprocal is.
LOST = 1e-15

_BOUNDED = {"logistic", "tanh", "erf"}
_LINKS = _BOUNDED | {"exp", "exp2", "expm1", "pow", "erfc", "custom_jvp_call"}
# What happens within these is not followed.
_OPAQUE = {"scan", "while", "cond"}


class MeasuredRegion(NamedTuple):
    """For each dataset, a region's pieces, its measurements, and which of some estimates lie in it."""

    pieces: Region
    assessment: Assessment
    summary: Summary
    is_inside: np.ndarray

    @property
    def is_sound(self) -> np.ndarray:
        """A region that costs far more on fresh points than on its own was fitted to rounding errors."""
        has_converged = self.pieces.status[:, 0] == Status.OK
        return has_converged & (self.assessment.length < self.pieces.length[:, 0] + CLIFF)

    @property
    def evidence(self) -> np.ndarray:
        """`I0`. Any region bounds it, even one that is still growing because the posterior is improper."""
        unsound_length = np.where(self.is_sound, np.inf, self.pieces.length[:, 0])
        return np.fmin(self.assessment.evidence, np.minimum(self.assessment.length, unsound_length))


def may_be_improper(problem: Problem, rows: np.ndarray) -> bool:
    """Whether the prior fails to integrate to 1, with the scales of the first of these datasets."""
    return prior_defect(problem.model, tree_take(problem.scales, rows[0])) is not None


def _grow(problem: Problem, data: Data, key: Array, chart: Chart, limit: Array) -> Region:
    def cost(anchor: Array, step: Array) -> Array:
        return problem.confined_cost(data, anchor, step)[0]

    points = normal_points(problem.layout.size, 0)
    return fit_region(cost, problem.layout, chart, points=points, limit=limit, data=data).region


def _grown(minimiser: Minimiser, rows: np.ndarray, charts: Chart, wanted: np.ndarray, steps: int) -> Region:
    """A piece from each chart that is `wanted`."""
    charts = jax.tree.map(np.copy, charts)
    pieces = Region(charts, np.full(wanted.shape, np.inf), np.full(wanted.shape, Status.NO_START))
    owners = rows[np.nonzero(wanted)[0]]
    if len(owners):
        limits = np.full(len(owners), steps)
        tree_set(pieces, wanted, minimiser.run(_grow, owners, tree_take(charts, wanted), limits, lanes=1))
    return pieces


def _in_order(pieces: Region) -> Region:
    """Put the cheapest piece first, even if it grew without limit. It replaces any other that is unsound."""
    order = np.argsort(np.nan_to_num(pieces.length, nan=np.inf), axis=1, kind="stable")
    is_sound = np.take_along_axis(pieces.status, order, 1) == Status.OK
    return tree_take(pieces, (np.arange(len(order))[:, None], np.where(is_sound, order, order[:, :1])))


def find_pieces(minimiser: Minimiser, rows: np.ndarray, modes: Modes, start: np.ndarray) -> Region:
    """For each dataset, a piece on each of its modes.

    A posterior with no mode, such as a funnel, gets one from `start`, unless the prior is improper: the
    posterior may then be improper too, along a valley anywhere in which a region would settle.
    """
    fetched = minimiser.engine.fetched
    charts = jax.tree.map(np.copy, fetched(modes.chart))
    wanted = np.isfinite(modes.cost)
    is_modeless = ~wanted[:, 0]
    if is_modeless.any():
        at_start = minimiser.curvature(rows[is_modeless], start[is_modeless]).chart
        tree_set(charts, (is_modeless, 0), fetched(at_start))
        wanted[is_modeless, 0] = True
    pieces = _grown(minimiser, rows, charts.scaled(NARROW), wanted, MAX_STEPS)
    is_unbounded = is_modeless & (is_modeless.any() and may_be_improper(minimiser.problem, rows))
    # Deep in a funnel, rounding can pass for a mode. A piece from there only slides further in.
    is_rounded = pieces.status == Status.IMPLAUSIBLE
    status = np.where(is_unbounded[:, None] | is_rounded, Status.DIVERGED, pieces.status)
    pieces = pieces._replace(status=status)
    is_unsound = status != Status.OK
    lost = np.flatnonzero(~is_modeless & (is_unsound.all(1) | is_rounded.any(1)))
    if len(lost) and not may_be_improper(minimiser.problem, rows):
        no_modes = tree_take(modes._replace(cost=np.full_like(modes.cost, np.inf)), lost)
        again = tree_take(find_pieces(minimiser, rows[lost], no_modes, start[lost]), (slice(None), 0))
        owners, places = np.nonzero(is_unsound[lost] & (again.status == Status.OK)[:, None])
        tree_set(pieces, (lost[owners], places), tree_take(again, owners))
    return _in_order(pieces)


def _measure(problem: Problem, data: Data, key: Array, pieces: Region, estimates: Array) -> PyTree:
    assessment, summary = assess_region(problem, data, pieces)
    steps = jax.vmap(problem.layout.difference, (None, 0))(pieces.chart.anchor[0], estimates)
    return assessment, summary, lies_inside(steps - assessment.offset, assessment.width)


def _with_more(minimiser: Minimiser, rows: np.ndarray, old: MeasuredRegion) -> Region:
    """The best distinct pieces, of the old ones and of those grown from the overlooked points."""
    charts = old.pieces.chart._replace(anchor=old.assessment.overlooked).scaled(NARROW)
    new = _grown(minimiser, rows, charts, np.ones((len(rows), KEPT), bool), BRIEF)
    # The cheapest piece gives the estimate, so that one must converge.
    is_cheaper = new.length < old.pieces.length[:, :1]
    converged = _grown(minimiser, rows, new.chart, is_cheaper, MAX_STEPS)
    tree_set(new, is_cheaper, tree_take(converged, is_cheaper))
    both = jax.tree.map(lambda first, second: np.hstack([first, second]), old.pieces, new)
    lengths = np.where(both.status == Status.OK, both.length, np.inf)
    chart, length = minimiser.engine.fetched(distinct(minimiser, rows, Modes(both.chart, lengths)))
    return _in_order(Region(chart, length, np.where(np.isfinite(length), Status.OK, Status.NO_START)))


def _rehearse(minimiser: Minimiser, rows: np.ndarray, modes: Modes, estimates: np.ndarray) -> None:
    """Start to compile both of a region's programs, so that the second is ready when the pieces are."""
    rows, modes, estimates = minimiser.engine.fetched(tree_take((rows, modes, estimates), slice(1)))
    static = (minimiser.problem,)
    limits = np.full(1, MAX_STEPS)
    minimiser.engine.prepare(_grow, static, rows, tree_take(modes.chart, np.s_[:, 0]), limits, lanes=1)
    pieces = Region(modes.chart, modes.cost, np.full(modes.cost.shape, Status.OK))
    minimiser.engine.prepare(_measure, static, rows, pieces, estimates, lanes=1)


def best_region(
    minimiser: Minimiser, rows: np.ndarray, modes: Modes, start: np.ndarray, estimates: np.ndarray
) -> MeasuredRegion:
    """`estimates` holds several points for each dataset."""
    p = minimiser.problem.layout.size

    def measured(among: np.ndarray | slice, pieces: Region) -> MeasuredRegion:
        measures = minimiser.run(_measure, rows[among], pieces, estimates[among], lanes=1)
        return MeasuredRegion(pieces, *measures)

    _rehearse(minimiser, rows, modes, estimates)
    region = measured(slice(None), find_pieces(minimiser, rows, modes, start))
    waste = region.assessment.length - region.assessment.evidence - lattice_excess(p)
    wasteful = np.flatnonzero((region.pieces.status[:, 0] == Status.OK) & (waste > WASTE + WASTE_EACH * p))
    if len(wasteful):
        old = tree_take(region, wasteful)
        fuller = measured(wasteful, _with_more(minimiser, rows[wasteful], old))
        is_better = fuller.assessment.length < old.assessment.length
        tree_set(region, wasteful[is_better], tree_take(fuller, is_better))
    return region


def as_pairs(pieces: Region) -> list[tuple[np.ndarray, np.ndarray]]:
    """The distinct, sound pieces of a single dataset's region, as anchors and bases."""
    chart = tree_take(pieces.chart, 0)
    firsts = np.unique(pieces.length[0], return_index=True)[1]
    return [(chart.anchor[i], chart.basis[i]) for i in firsts if pieces.status[0, i] == Status.OK]


def _links(likelihood: Likelihood, data: Data) -> tuple[Graph, list[Operation]]:
    """The program of one unit's log-density, and the links in it that the parameters pass through."""
    program = Graph(likelihood.log_prob, likelihood.example_theta(), *likelihood.first_unit((data.y, data.x)))
    moving = program.downstream(program.arguments[0])
    links = [op for op in program.operations if op.name in _LINKS | _OPAQUE]
    return program, [link for link in links if moving.intersection(link.inputs)]


def _has_unsafe_link(likelihood: Likelihood, data: Data) -> bool:
    if likelihood.has_distribution:
        distribution = likelihood.example_distribution(likelihood.first_unit(data.x))
        if is_in_logs(innermost(distribution)):
            return False
    return bool(_links(likelihood, data)[1])


def _may_underflow(problem: Problem, data: Data) -> bool:
    """Whether the parameters pass through a link that is not known to be safe."""
    leaves = problem.model.leaves(problem.model.likelihood.example_theta(), data, distinct=True)
    return any(_has_unsafe_link(leaf.model.unrounded, leaf.data) for leaf in leaves)


def _is_saturated(link: Operation, value: Array) -> Array:
    if link.name in _OPAQUE:
        return jnp.asarray(True)
    size = jnp.abs(value)
    if link.name == "custom_jvp_call":
        # Of the functions with their own derivatives, a softmax or a softplus can be a link, but not `xlogy`.
        return jnp.any((size < LOST) & ((size > 0) | (len(link.inputs) == 1)))
    return jnp.any((size < LOST) | (size > (1 - LOST if link.name in _BOUNDED else 1 / LOST)))


def _has_saturated(likelihood: Likelihood, theta: Theta, data: Data) -> Array:
    """Whether a row has no finite likelihood or slope, and a link that has reached the end of its range."""
    program, links = _links(likelihood, data)

    def row(y: Array, x: Covariates) -> Array:
        leaves = zip(chain(*program.arguments), jax.tree.leaves((theta, y, x)), strict=True)
        values = run(program.operations, program.constants | dict(leaves))
        flags = [_is_saturated(link, values[link.outputs[0]]) for link in links]
        return jnp.stack(flags).any() & ~_is_finite(jax.value_and_grad(likelihood.log_prob)(theta, y, x))

    if not likelihood.independent:
        return row(data.y, data.x)
    return jnp.any(jax.vmap(row)(data.y, data.x) & (data.weights > 0))


def _is_finite(tree: object) -> Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def underflows(minimiser: Minimiser, rows: np.ndarray, values: np.ndarray) -> np.ndarray | bool:
    """A descent stalls where a rate underflows, but a region takes that for a bound of the posterior."""
    is_possible = len(rows) > 0 and minimiser.engine.known(minimiser.problem, _may_underflow)
    return is_possible and minimiser.run(_meets_underflow, rows, values, lanes=minimiser.lanes)


def _meets_underflow(problem: Problem, data: Data, key: Array, values: Array) -> Array:
    """Whether the way downhill from the flattened `values` meets such a bound before the cost has risen."""
    layout = problem.layout
    anchor = layout.point(layout.unflatten(values))
    cost_and_slope = jax.value_and_grad(lambda step: problem.cost(data, anchor, step)[0])
    cost, slope = cost_and_slope(jnp.zeros(layout.size))
    direction = -slope / (slope @ slope)

    def narrow(number: Array, ends: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        inside, outside, at_bound = ends
        doubled = LEAST_GAIN * 2.0 ** jnp.minimum(number, DOUBLINGS)
        gain = jnp.where(jnp.isinf(outside), doubled, (inside + outside) / 2)
        cost_there, slope_there = cost_and_slope(gain * direction)
        finite = _is_finite((cost_there, slope_there))
        passable = finite & (cost_there < cost + RISE)
        return select(passable, (gain, outside, at_bound), (inside, gain, ~finite))

    start = (jnp.zeros(()), jnp.full((), jnp.inf), jnp.asarray(False))
    _, outside, at_bound = jax.lax.fori_loop(0, DOUBLINGS + HALVINGS, narrow, start)
    # A little further on, the row that is at fault cannot be saved by a difference in rounding.
    theta = layout.theta(layout.move(anchor, outside * (1 + LEAST_GAIN) * direction))
    return at_bound & jnp.isfinite(direction).all() & _has_saturated(problem.model.unrounded, theta, data)
