"""Checking, about each estimate, that a model's solvers have an answer and the right derivative.

A search takes a solver's failure for a bound of the posterior. And JAX differentiates a loop pass by pass,
which misses all that reaches it through a comparison, as in bisection. Either would give a sound-looking fit.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.integrate import simpson

from mmljax.core.dataset import Data, tree_take
from mmljax.core.fitter import Fitted
from mmljax.core.jaxpr.risks import Risk
from mmljax.core.optimise.objective import Problem
from mmljax.core.status import Status, is_among
from mmljax.core.typing import PyTree
from mmljax.host.fitters.minimiser import Minimiser
from mmljax.host.runtime.engine import Engine

# A failure is looked for up to this many standard errors away. It does no harm if the cost has first risen by
# this many nits, since a normal has under 1% of its mass beyond such a point.
FARTHEST = 3.0
HARMLESS = 2.8
# This many halvings find where it begins to within a hundredth of a standard error.
HALVINGS = 9
# The slope is integrated over this many standard errors, on finer grids for as long as it seems to be wrong.
SPAN = 2.0
INTERVALS = (4, 16, 128)
# The integral may miss the change in the cost by so many nits, and by this share of the change. A slope that
# is out by 4%, and a standard error with it, misses by more.
SLACK = 0.03
SLACK_SHARE = 0.025
# A solver's own error makes small jumps in the cost, between which the slope is right. Those may add up to
# this many times as much, which is a third of a nit. They are told apart over this many standard errors.
ROUGH = 4.0
NEAR = 1e-3
# After these endings the curvature gives a scale on which to look.
HAVE_ERRORS = (Status.OK, Status.STALLED, Status.MAX_STEPS)
# After the others, this share of each coordinate stands for its standard error.
SHORT_STEP = 0.05
CHECKED = (*HAVE_ERRORS, Status.BOUNDARY, Status.UNIDENTIFIED, Status.UNDERFLOW)
# So many lines are read at once, which bounds the memory.
LINES = 32
# Only a model with parameters for each row has more, and its curvature cannot be held whole.
MOST_PARAMETERS = 2000


class Reading(NamedTuple):
    """For each dataset, what is found at some distance along each of its lines."""

    cost: np.ndarray
    slope: np.ndarray
    has_failed: np.ndarray


# From some of the datasets, and a distance along each of their lines.
Probe = Callable[[np.ndarray, np.ndarray | float], Reading]


def _anchor(problem: Problem, data: Data, key: Array, values: Array) -> tuple[Array, Array]:
    """The point of an estimate, and the size of each of its coordinates."""
    layout = problem.layout
    point = layout.point(layout.unflatten(values))
    return point, jnp.where(layout.curved(), 1, layout.resolution(point))


def _along_lines(
    problem: Problem, data: Data, key: Array, anchor: Array, steps: Array, lines: Array
) -> PyTree:
    def read(step: Array, line: Array) -> tuple[Array, ...]:
        cost_at = partial(problem.cost, data, anchor)
        cost, slope, log_likelihood = jax.jvp(cost_at, (step,), (line,), has_aux=True)
        log_prior = problem.log_weight(anchor, step)
        has_failed = (~jnp.isfinite(log_likelihood) & (log_prior > -jnp.inf)) | jnp.isnan(log_prior)
        return cost, slope, has_failed

    return jax.lax.map(lambda pair: read(*pair), (steps, lines), batch_size=LINES)


def _meets_failure(probe: Probe, centre: Reading) -> np.ndarray:
    """Whether the likelihood stops being finite, along some line, before the cost has risen much."""
    is_near = probe(np.arange(len(centre.cost)), FARTHEST).has_failed
    inside = np.zeros(is_near.shape)
    outside = np.full(is_near.shape, FARTHEST)
    for _ in range(HALVINGS):
        among = np.flatnonzero(is_near.any(1))
        if not len(among):
            break
        middle = (inside[among] + outside[among]) / 2
        there = probe(among, middle)
        is_near[among] &= there.has_failed | (there.cost < centre.cost[among] + HARMLESS)
        inside[among] = np.where(there.has_failed, inside[among], middle)
        outside[among] = np.where(there.has_failed, middle, outside[among])
    return np.any(is_near, axis=1)


def _misses(probe: Probe, centre: Reading) -> np.ndarray:
    """Along each line, by how many times the slack the slope fails to add up to the change in the cost."""
    misses = np.full(centre.cost.shape, np.inf)
    for count in INTERVALS:
        among = np.flatnonzero((misses > 1).any(1))
        if not len(among):
            break
        distances = np.linspace(0, SPAN, count + 1)
        readings = [tree_take(centre, among), *(probe(among, distance) for distance in distances[1:])]
        with np.errstate(invalid="ignore", over="ignore"):
            change = readings[-1].cost - readings[0].cost
            integral = simpson(np.stack([reading.slope for reading in readings]), x=distances, axis=0)
            miss = np.abs(integral - change) / (SLACK + SLACK_SHARE * np.abs(change))
        misses[among] = np.minimum(misses[among], miss)
    return misses


def _has_wrong_slope(probe: Probe, centre: Reading) -> np.ndarray:
    """Whether the slope misses the change in the cost, along some line, by more than small jumps explain."""
    misses = _misses(probe, centre)
    is_wrong = misses > ROUGH
    among = np.flatnonzero((misses > 1).any(1) & ~is_wrong.any(1))
    if len(among):
        before, after = (probe(among, SPAN + side) for side in (-NEAR, NEAR))
        with np.errstate(invalid="ignore", over="ignore"):
            slope = (after.cost - before.cost) / (2 * NEAR)
            differs = np.abs((before.slope + after.slope) / 2 - slope) > SLACK_SHARE * np.abs(slope)
        is_wrong[among] = differs & (misses[among] > 1)
    return np.any(is_wrong, axis=1)


def _lines(basis: np.ndarray) -> np.ndarray:
    """Each line moves one coordinate by a standard error, and the others as they follow it."""
    with np.errstate(all="ignore"):
        covariance = basis @ basis.mT
        return covariance / np.sqrt(np.diagonal(covariance, 0, 1, 2))[..., None]


def _probe(minimiser: Minimiser, rows: np.ndarray, anchors: np.ndarray, lines: np.ndarray) -> Probe:
    """It reads each of the `lines` in both directions."""
    lines = np.concatenate([lines, -lines], 1)

    def probe(among: np.ndarray, distance: np.ndarray | float) -> Reading:
        steps = np.asarray(distance)[..., None] * lines[among]
        return Reading(*minimiser.run(_along_lines, rows[among], anchors[among], steps, lines[among]))

    return probe


def check_solvers(engine: Engine, problem: Problem, fitted: Fitted) -> None:
    """Record the `fault` of each fit that a solver may have misled. A model without one costs nothing."""
    minimiser = Minimiser(engine, problem)
    risks = minimiser.risks
    if not (risks and 0 < problem.layout.size <= MOST_PARAMETERS):
        return
    status = fitted.findings.status
    rows = np.flatnonzero(is_among(status, CHECKED) & np.isfinite(fitted.estimates.values).all(1))
    if not len(rows):
        return
    anchors, sizes = minimiser.run(_anchor, rows, fitted.estimates.values[rows])
    # A model with a code of its own may have no `F` that can be held whole.
    scout = Minimiser(engine, replace(problem, scouts=problem.model.code is not None))
    basis = engine.fetched(scout.curvature(rows, anchors).chart).basis
    has_errors = is_among(status[rows], HAVE_ERRORS) & np.isfinite(basis).all((1, 2))
    axes = SHORT_STEP * np.where(sizes > 0, sizes, 1)[..., None] * np.eye(sizes.shape[1])
    probe = _probe(minimiser, rows, anchors, np.where(has_errors[:, None, None], _lines(basis), axes))
    centre = probe(np.arange(len(rows)), 0.0)
    fitted.findings.fault[rows[_has_wrong_slope(probe, centre)]] = Status.WRONG_SLOPE
    if Risk.FAILURE in risks:
        fitted.findings.fault[rows[_meets_failure(probe, centre)]] = Status.SOLVER_FAILED


def fails_within(minimiser: Minimiser, anchor: np.ndarray, basis: np.ndarray) -> bool:
    """Whether a solver cuts off the posterior of a single dataset, which is near this normal region."""
    if Risk.FAILURE not in minimiser.risks:
        return False
    only = np.zeros(1, int)
    probe = _probe(minimiser, only, anchor[None], _lines(basis[None]))
    return bool(_meets_failure(probe, probe(only, 0.0))[0])
