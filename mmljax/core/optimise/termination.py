"""Deciding, after each step, whether a minimisation has ended and how."""

from dataclasses import dataclass
from itertools import chain
from typing import Generic, NamedTuple, Protocol, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mmljax.core.linalg import Flag, diagonal, matmul, quadratic_form, select
from mmljax.core.optimise.objective import Chart, Evaluation, Problem
from mmljax.core.spaces.layout import Layout
from mmljax.core.status import Status
from mmljax.core.typing import AnyArray, PyTree

# The predicted gain, in nits, at which a fit has converged: it is then 5e-6 standard errors from the optimum.
TOLERANCE = 1e-11
# The gain that will do where noise, a kink or a first-order optimiser allows no better: 5e-5 standard errors.
# It also ends a smooth descent of the formula, whose last step then covers nearly all of that distance.
LOOSE_TOLERANCE = 1e-9
# Damping has stalled a descent when its step promises less than this share of the tolerance.
STALLED = 1e-6
# At a true optimum `½ log det F` changes by less than this. On the way to an edge it changes at every step.
SETTLED = 0.02
# A change in `½ log det F` that is no more than rounding error.
NO_DRIFT = 1e-12
# A fit is escaping to an edge once `F` has kept changing over this many steps that gained nothing.
ESCAPING_STEPS = 3
# A formula that has fallen by this many nits, and two for each parameter, since the posterior's mode is far
# below any code.
COLLAPSE = 15.0
# If rounding the parameters could fake this many nits, they are too coarse for their own standard errors.
UNRESOLVED = 1e-2
# A probe of a plateau is this many times `√eps` long, in standard errors, so that it changes the objective
# by well over its rounding error; but at most the second, which matters only in float32.
PROBE_ROOTS = 60
LONGEST_PROBE = 2e-3
# No estimate has a logarithm this large, and the square of such a number is near overflow. In float32 the
# limit is the second, as a share of the largest exponent.
FAR = 280.0
FAR_SHARE = 0.3
# A coordinate is on its way to an edge if its step exceeds the first, for a logarithm, and otherwise the
# second as a share of its size.
LOG_MOVE = 0.05
RELATIVE_MOVE = 1e-3
# A logit of this size is within 0.0001 of its edge.
AT_EDGE = 10.0


class Evaluated(Protocol):
    """What `minimise` needs to know of an objective at one point. It must be a pytree.

    `curvature` is positive semi-definite, and `slack` is the change in `value` that errors could fake.
    """

    @property
    def value(self) -> Array: ...
    @property
    def gradient(self) -> Array: ...
    @property
    def curvature(self) -> Array: ...
    @property
    def slack(self) -> ArrayLike: ...


Point = TypeVar("Point", bound=Evaluated)


class Progress(NamedTuple, Generic[Point]):
    """One step of `minimise`, as a stopping rule sees it."""

    steps: Array  # How many came before this evaluation.
    first: Array  # Whether the optimiser has no earlier point to compare this one with.
    z: Array  # The point that was just evaluated.
    trial: Point  # The objective there.
    previous_z: Array  # The best point before that one, or zeros at the start.
    previous: Point
    best_z: Array  # The best point now.
    best: Point
    accepted: Array  # Whether the trial became the best point.
    update: Array  # The optimiser's step from `z`.
    usable: Array  # Whether that is finite.
    gain: Array  # The fall in the objective that an undamped step from the best point would bring.
    predicted: Array  # The fall that is expected of `update`.
    kinked: Array  # Whether the gradient has been seen to jump.

    @property
    def next_z(self) -> Array:
        """The point that the optimiser would try next."""
        return select(self.usable, self.z + self.update, self.best_z)

    @property
    def heading(self) -> Array:
        """The step that was just taken, or the next one if that was rejected."""
        return select(self.accepted, self.z - self.previous_z, self.update)

    def is_stalled(self, tolerance: ArrayLike) -> Array:
        """Whether the optimiser has no step left that is worth taking."""
        return ~(self.predicted > STALLED * tolerance) | ~self.usable


class Decision(NamedTuple):
    """What a stopping rule makes of a step."""

    status: Array  # `Status.RUNNING` to go on.
    memory: PyTree = None  # What the rule wants to be given at the next step.
    interrupted: Flag = False  # Whether to stop although the status is `RUNNING`.
    best_z: Array | None = None  # Replaces the answer so far.
    next_z: Array | None = None  # Replaces the point to try next.


class StoppingRule(Protocol[Point]):
    """When `minimise` stops. Its memory is any pytree."""

    def init(self) -> PyTree: ...
    def terminate(self, memory: PyTree, progress: Progress[Point]) -> Decision: ...


def is_finite(point: Evaluated) -> Array:
    """Whether the objective and its derivatives are all finite."""
    return jnp.isfinite(point.value + point.gradient.sum() + point.curvature.sum())


def first_of(*cases: tuple[Flag, Status | AnyArray], default: Status | AnyArray) -> Array:
    """The status of the first case whose condition holds. With no JAX array among them, it uses NumPy."""
    xp = jnp if any(isinstance(part, Array) for part in (default, *chain(*cases))) else np
    result = xp.asarray(getattr(default, "value", default), int)
    for condition, status in reversed(cases):
        result = xp.where(condition, getattr(status, "value", status), result)
    return result


def is_far(layout: Layout, point: Array) -> Array:
    """Whether a log coordinate is heading for overflow."""
    return jnp.any(jnp.abs(layout.logarithms(point)) > min(FAR, FAR_SHARE * jnp.finfo(point.dtype).maxexp))


def runs_to_edge(layout: Layout, point: Array, step: Array) -> Array:
    """Whether an escaping fit is heading only for finite edges of its space, and not for infinity."""
    curved = layout.curved()
    below, above = layout.edges() > 0
    size = layout.resolution(point)
    moving = jnp.abs(step) > jnp.where(curved, LOG_MOVE, RELATIVE_MOVE * size)
    outwards = curved | (layout.resolution(layout.move(point, -step)) < size)
    infinite = jnp.where(step < 0, below, above)
    return jnp.any(moving & ~infinite) & ~jnp.any(moving & outwards & infinite)


def is_on_fold(layout: Layout, point: Array) -> Flag:
    """Whether a point is on an edge at which its space folds, as a moving average's does at a unit root."""
    logits = [point[at] for _, space, at, _ in layout if space.folds_at_edge and space.size]
    return bool(logits) and jnp.abs(jnp.concatenate(logits)).max() > AT_EDGE


def generic_direction(p: int) -> np.ndarray:
    """A unit vector along which no ordinary pair of parameters cancels."""
    direction = np.sqrt(np.arange(2, p + 2))
    return direction / np.linalg.norm(direction)


class DescentMemory(NamedTuple):
    """What `DescentRule` remembers."""

    first_log_det: Array  # `½ log det F` where the minimisation of this objective began.
    first_value: Array
    escaping: Array  # For how many steps in a row nothing was left to gain, and yet `F` had not settled.
    first_fault: Array  # What the checks of `F` found at the start.
    paused: Array  # Whether the round ended because it reached the posterior's mode.


@dataclass(frozen=True)
class DescentRule:
    """When one round of a fit ends, and why."""

    problem: Problem
    chart: Chart
    limit: ArrayLike  # The most steps to take.
    pause_at_mode: Flag
    is_scoring: bool  # The steps of Fisher scoring can be trusted near an optimum.
    trusted: Array | None = (
        None  # A step that promises fewer nits than this is the last, and is taken unseen.
    )

    @property
    def _eps(self) -> float:
        return float(jnp.finfo(self.chart.anchor.dtype).eps)

    @property
    def _probe_length(self) -> float:
        return min(PROBE_ROOTS * self._eps**0.5, LONGEST_PROBE)

    def init(self) -> DescentMemory:
        zero = jnp.zeros((), self.chart.anchor.dtype)
        count = jnp.zeros((), int)
        return DescentMemory(zero, zero, escaping=count, first_fault=count, paused=jnp.zeros((), bool))

    def _is_settled(self, progress: Progress[Evaluation], drift: Array) -> Array:
        """Whether a real step left `F` unchanged, and the rest of the way would too."""
        distance = jnp.sqrt(quadratic_form(progress.best.curvature, progress.z - progress.previous_z))
        steady = drift * jnp.sqrt(2 * progress.gain) <= SETTLED * distance + NO_DRIFT
        moved = (distance > self._probe_length / 10) | (self.problem.layout.size == 0)
        return ~progress.first & (drift < 2 * SETTLED) & steady & moved

    def terminate(self, memory: DescentMemory, progress: Progress[Evaluation]) -> Decision:
        problem = self.problem
        layout = problem.layout
        trial = progress.trial
        best = progress.best
        at_start = progress.steps == 0
        point = layout.move(self.chart.anchor, matmul(self.chart.basis, progress.best_z))
        # A smooth descent has converged at the tight tolerance. The loose one will do if it cannot go on.
        takes_last_step = self.is_scoring and not problem.handles_kinks
        loose = max(LOOSE_TOLERANCE, 100 * self._eps)
        tight = max(TOLERANCE, 10 * self._eps) if self.is_scoring else loose
        tight = select(takes_last_step and problem.terms.fisher, loose, tight)

        # These are the signs. Only a descent of the final objective can be stalled or flat.
        final = ~trial.finding_mode
        on_formula = final & problem.terms.fisher
        stalled = final & progress.is_stalled(tight)
        rough = stalled | (progress.kinked & problem.handles_kinks)
        flat = final & (progress.gain < best.noise + jnp.where(rough, loose, tight))
        drift = jnp.abs(trial.log_det - progress.previous.log_det)
        settled = self._is_settled(progress, drift)
        memory = DescentMemory(
            first_log_det=select(progress.first, trial.log_det, memory.first_log_det),
            first_value=select(progress.first, trial.value, memory.first_value),
            escaping=jnp.where(flat & ~settled, memory.escaping + ~progress.first, 0),
            first_fault=select(at_start, trial.fisher.fault, memory.first_fault),
            paused=trial.turned & self.pause_at_mode,
        )
        escaped = memory.escaping >= ESCAPING_STEPS
        to_edge = runs_to_edge(layout, point, matmul(self.chart.basis, progress.heading))
        collapsed = ~(best.log_det - memory.first_log_det > -COLLAPSE) & jnp.isfinite(memory.first_log_det)
        unidentified = best.singular & (flat | stalled | on_formula)
        undefined = progress.first & ~is_finite(trial)
        too_short = best.value < memory.first_value - COLLAPSE - 2 * problem.parameter_count

        status = first_of(
            # The model rules out the starting point.
            (at_start & ~jnp.isfinite(trial.cost), Status.NO_START),
            # A parameter is near overflow, or its standard error is smaller than its rounding error.
            (is_far(layout, point), Status.DIVERGED),
            ((flat | memory.paused) & (best.rounding_gain > UNRESOLVED), Status.DIVERGED),
            # The mode was reached, and the formula is left to the next round.
            (memory.paused, Status.RUNNING),
            # Nothing is left to gain, yet `F` keeps changing. On the plain axes, rounding alone can do that
            # to an ill-conditioned `F`. Otherwise the fit is sliding to a finite edge, or to infinity.
            (escaped & best.ill & ~best.singular & ~self.chart.is_rebased, Status.ILL_CONDITIONED),
            (escaped & to_edge, Status.BOUNDARY),
            (escaped, Status.DIVERGED),
            # On a fold `F` is singular by construction, and the likelihood often has its maximum there.
            (unidentified & ~on_formula & is_on_fold(layout, point), Status.BOUNDARY),
            # `F` is singular. Either it vanished on the way here, or the model has a redundant parameter.
            (unidentified & collapsed, Status.DIVERGED),
            (unidentified, Status.UNIDENTIFIED),
            # `F` has too few digits to go on with, so the next round works in a basis that whitens it.
            (best.ill & ((flat & ~(drift > 2 * SETTLED)) | stalled | on_formula), Status.ILL_CONDITIONED),
            # The formula is undefined at the mode, or a derivative is undefined at the starting point.
            (undefined & trial.turned, Status.DIVERGED),
            (undefined, Status.NO_START),
            # Nothing is left to gain, and `F` has stopped changing.
            (flat & settled, Status.OK),
            # The gradient jumps although `F` does not, which calls for the bundle method.
            (progress.kinked & (not problem.handles_kinks) & (drift < SETTLED), Status.KINKED),
            # No step lowers the objective, although its gradient says that one should.
            (stalled & ~flat & collapsed, Status.DIVERGED),
            (stalled & ~flat, Status.STALLED),
            # The formula is falling towards a singular `F`, and no longer measures any code.
            (on_formula & too_short & problem.terms.guarded, Status.DIVERGED),
            default=Status.RUNNING,
        )

        # The last step changes the objective by less than the tolerance, so it is taken unseen.
        unseen = (status == Status.OK.value) & (progress.gain < tight) & ~progress.kinked & takes_last_step
        if self.trusted is not None:
            going = (status == Status.RUNNING.value) & final & ~memory.paused
            good_enough = going & progress.accepted & progress.usable & (progress.gain < self.trusted)
            status = jnp.where(good_enough, Status.OK.value, status)
            unseen |= good_enough
        next_z = progress.next_z
        best_z = select(unseen, next_z, progress.best_z)
        # On a plateau the gradient rounds to zero. Only a real step shows that `F` has not settled there.
        motionless = flat & (quadratic_form(best.curvature, next_z - best_z) < (self._probe_length / 5) ** 2)
        probe = (self._probe_length * generic_direction(len(best_z))).astype(best_z.dtype)
        next_z = select(motionless, best_z + probe / jnp.sqrt(diagonal(best.curvature)), next_z)
        interrupted = memory.paused | (progress.steps >= self.limit)
        return Decision(status, memory, interrupted, best_z, next_z)
