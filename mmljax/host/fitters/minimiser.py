"""Driving the solver's rounds over the datasets of a chunk, from a start for each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import optax

from mmljax.core.binding import bind
from mmljax.core.dataset import tree_set, tree_take
from mmljax.core.jaxpr.risks import Risk
from mmljax.core.optimise.loop import MAX_ROUNDS, Plan, SolverResult, descend, is_sampled, step_limit
from mmljax.core.optimise.objective import ANY_METHOD, Chart, Problem, has_dear_fisher, has_wide_fisher
from mmljax.core.status import MODEL_FAULTS, Status, is_among
from mmljax.core.typing import PyTree
from mmljax.host.runtime.engine import Engine

# The most steps in each round. Most fits end in the first, and the last is repeated.
SCHEDULE = (12, 40, 150, 400)
# The fields of a descent's result that the host seldom reads.
MATRICES = ("basis", "inverse", "correlation")
# Adaptive quadrature takes very different times for different datasets.
CAREFUL_LANES = 4
# A restart that has not come near a mode in this many steps is given up.
APPROACH_STEPS = 200
# The most steps of a scout, which are those of the first two rounds.
SCOUT_STEPS = sum(SCHEDULE[:2])


def status_after(rounds: int, whole: Plan, so_far: SolverResult[np.ndarray]) -> np.ndarray:
    """Each descent's status after so many rounds. Those that stay unfinished are to have another."""
    unfinished = so_far.is_unfinished
    arrived = (whole.steps == 0) | (whole.stop_at_mode & ~so_far.finding_mode)
    # A rule for `F` that is wrong at both ends of a round will not come right in the next.
    faulty = (so_far.fault != Status.OK) & (so_far.first_fault != Status.OK) & (not whole.stop_at_mode)
    spent = (so_far.steps >= whole.steps) | (rounds == MAX_ROUNDS) | faulty
    return np.select([unfinished & arrived, unfinished & spent], [Status.OK, Status.MAX_STEPS], so_far.status)


def needs_care(whole: Plan, ended: SolverResult[np.ndarray]) -> np.ndarray:
    """Whether a descent should be made again, with adaptive quadrature and the bundle method."""
    ran_off = is_among(ended.status, [Status.DIVERGED, Status.UNIDENTIFIED, Status.NO_START])
    inexact = np.where(ran_off, ended.first_fault, ended.fault) == Status.INEXACT_FISHER
    # The mode is only a stage, which a rough Fisher information reaches as well as an exact one.
    at_mode = whole.stop_at_mode & (ended.status == Status.OK)
    rough = is_among(ended.status, [Status.KINKED, Status.STALLED])
    return rough | (inexact & np.isfinite(ended.cost) & ~at_mode)


def status_with_faults(whole: Plan, ended: SolverResult[np.ndarray]) -> np.ndarray:
    """How each descent ended, once the checks of `F` at its start and at its end are taken into account."""
    failed = ended.status != Status.OK
    # A check that fails only where a fit has run off to says nothing about the model.
    stayed = is_among(ended.status, [Status.OK, Status.STALLED, Status.MAX_STEPS, Status.RUNNING])
    strayed = stayed & failed & (ended.first_fault == Status.OK) & is_among(ended.fault, MODEL_FAULTS)
    # A fault of the model that was there from the start explains any failure.
    blamed = failed & is_among(ended.first_fault, MODEL_FAULTS) & np.isfinite(ended.cost)
    excused = whole.stop_at_mode & (ended.fault == Status.INEXACT_FISHER)
    faulty = stayed & (ended.fault != Status.OK) & ~excused
    cases = [blamed, strayed, faulty]
    return np.select(cases, [ended.first_fault, Status.DIVERGED, ended.fault], ended.status)


@dataclass(frozen=True)
class Minimiser:
    """Minimises a problem's objective. `rows` names the dataset of each start, and may repeat one.

    The status of a result says how the minimisation ended, and is one of the findings that decide a fit's.
    """

    engine: Engine
    problem: Problem
    max_steps: int | None = None
    lanes: int = 0  # If given, it limits how many starts step together.
    optimizer: optax.GradientTransformation | None = None  # A user's, in place of Fisher scoring.
    takes_care: bool = True  # Whether a descent that falls short is made again, by the careful rules.

    def minimise(self, rows: np.ndarray, anchors: np.ndarray) -> SolverResult[np.ndarray]:
        """The formula by way of the posterior's mode, or the objective of a method that has no length."""
        return self.finish(rows, self._charts(anchors), finding_mode=self.problem.has_length)

    def finish(self, rows: np.ndarray, chart: Chart, *, finding_mode: bool = False) -> SolverResult:
        """Descend from the charts' anchors. A user's optimiser works on their axes."""
        steps = self.max_steps or step_limit(self.optimizer)
        result = self._in_tiers(rows, chart, Plan(steps, finding_mode, rebase=self.optimizer is not None))
        done = np.flatnonzero(result.status == Status.OK)
        if len(done) and self._is_sampled:
            # The draws that are reported are the estimate's own, as in `message_length`.
            final = replace(self, optimizer=None).evaluate(rows[done], result.chart.anchor[done])
            tree_set(result, done, final._replace(steps=result.steps[done]))
        return result

    def approach(
        self, rows: np.ndarray, anchors: np.ndarray, steps: int = APPROACH_STEPS
    ) -> SolverResult[np.ndarray]:
        """Go to the mode, and give a chart that whitens the curvature there."""
        plan = Plan(steps, finding_mode=True, stop_at_mode=True)
        # A large batch or a solver repays a leaner program, which takes the same steps.
        is_dear = self.engine.is_large or Risk.LONG_RUN in self.risks
        problem = replace(self.problem, seeks_mode=is_dear and self.problem.has_length)
        return replace(self, problem=problem)._in_tiers(rows, self._charts(anchors), plan)

    def scout(self, rows: np.ndarray, anchors: np.ndarray) -> SolverResult[np.ndarray]:
        """Go as far towards the mode as a few steps will, without `F`. The end is only a start."""
        scout = replace(self, problem=replace(self.problem, scouts=True, seeks_mode=True))
        return scout._in_rounds(rows, self._charts(anchors), Plan(SCOUT_STEPS, True, stop_at_mode=True))

    @property
    def risks(self) -> Risk:
        return bind(self.problem.model, self.engine.example).risks

    @property
    def has_dear_fisher(self) -> bool:
        return self.engine.known(self.problem, has_dear_fisher)

    def curvature(self, rows: np.ndarray, anchors: np.ndarray) -> SolverResult[np.ndarray]:
        """Give a chart that whitens the curvature, without moving."""
        return self._in_rounds(rows, self._charts(anchors), Plan(0, finding_mode=True, stop_at_mode=True))

    def evaluate(self, rows: np.ndarray, anchors: np.ndarray) -> SolverResult[np.ndarray]:
        """Give the objective, without moving. `correlation` is on the plain axes."""
        result = self._in_tiers(rows, self._charts(anchors), Plan(0))
        ill = np.flatnonzero(result.ill)
        if len(ill):
            again = self._in_tiers(rows[ill], tree_take(result.chart, ill), Plan(0, rebase=True))
            tree_set(result, ill, again._replace(correlation=result.correlation[ill]))
        return result

    def run(self, kernel: Callable[..., PyTree], rows: np.ndarray, *arguments: PyTree, **how: Any) -> PyTree:
        """`Engine.run`, for a kernel whose only static argument is the problem."""
        return self.engine.run(kernel, (self.problem,), rows, *arguments, **how)

    @property
    def _is_sampled(self) -> bool:
        return bool(self.engine.known(self.problem, is_sampled))

    def _charts(self, anchors: np.ndarray) -> Chart[np.ndarray]:
        identity = self.engine.repeated(np.eye(self.problem.layout.size), len(anchors))
        return Chart(anchors, identity, identity)

    def _in_tiers(self, rows: np.ndarray, chart: Chart, plan: Plan) -> SolverResult[np.ndarray]:
        """Descend with the cheap rule and optimiser, and with the careful ones wherever those fell short."""
        result = self._in_rounds(rows, chart, plan)
        redo = np.flatnonzero(needs_care(plan, result) & self.takes_care)
        if len(redo):
            again = self._carefully(rows[redo], tree_take(chart, redo), tree_take(result, redo), plan)
            tree_set(result, redo, again)
        return result._replace(status=status_with_faults(plan, result))

    def _carefully(self, rows: np.ndarray, chart: Chart, first: SolverResult, plan: Plan) -> SolverResult:
        """Go on from where the `first` attempt ended if that was near an optimum, and else start again."""
        near = is_among(first.status, [Status.OK, Status.KINKED])
        start = chart._replace(anchor=np.where(near[:, None], first.chart.anchor, chart.anchor))
        onwards = plan._replace(finding_mode=np.where(near, first.finding_mode, plan.finding_mode))
        again = replace(self, problem=replace(self.problem, careful=True, seeks_mode=False))._in_rounds(
            rows, start, onwards
        )
        # A start that passed the checks of `F` stays cleared, wherever the second attempt began.
        first_fault = np.where(first.first_fault == Status.OK, Status.OK, again.first_fault)
        return again._replace(steps=again.steps + near * first.steps, first_fault=first_fault)

    def _in_rounds(self, rows: np.ndarray, chart: Chart, plan: Plan) -> SolverResult[np.ndarray]:
        result = self._round(0, rows, chart, plan)
        for rounds in range(1, MAX_ROUNDS + 1):
            result = result._replace(status=status_after(rounds, plan, result))
            left = np.flatnonzero(result.is_unfinished)
            if not len(left):
                break
            so_far = tree_take(result, left)
            latest = self._round(rounds, rows[left], so_far.chart, so_far.next_plan(plan))
            tree_set(result, left, so_far.followed_by(latest))
        return result

    def _round(self, number: int, rows: np.ndarray, chart: Chart, plan: Plan) -> SolverResult[np.ndarray]:
        """The first rounds are short, so that no dataset keeps the others of its block waiting for long."""
        if self.optimizer is None:
            plan = plan._replace(steps=np.minimum(plan.steps, SCHEDULE[min(number, len(SCHEDULE) - 1)]))
        plans = Plan(*(np.full(len(rows), part) for part in plan))
        is_alone = self._is_sampled or self.engine.known(self.problem, has_wide_fisher)
        lanes = 1 if is_alone else CAREFUL_LANES if self.problem.adaptive_quadrature else self.lanes
        static = (self.problem, self.optimizer)
        is_scoring = self.optimizer is None
        how = {"lanes": lanes, "any_method": is_scoring, "shelved": MATRICES}
        result = self.engine.run(descend, static, rows, chart, plans, **how)
        if is_scoring and self.problem.has_length:
            self.problem.model.cache[ANY_METHOD] = True
        return result
