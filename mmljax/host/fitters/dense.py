"""The default fitter: one descent with the whole `F`, a screen, and restarts or a region if in doubt."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from mmljax.core.dataset import tree_set, tree_take
from mmljax.core.fitter import Estimates, Fitted, Fitter, Options, Prepared
from mmljax.core.jaxpr.multimodality import may_be_multimodal
from mmljax.core.length import detail
from mmljax.core.optimise.loop import SolverResult
from mmljax.core.optimise.objective import METHODS, Problem
from mmljax.core.optimise.starts import first_start
from mmljax.core.region.promises import RULED_OUT, Screen, Summary, choose, on_plateau, screen, screen_passes
from mmljax.core.spaces.layout import Layout
from mmljax.core.status import MODEL_FAULTS, SUCCESSES, Status, is_among
from mmljax.host.fitters.minimiser import Minimiser
from mmljax.host.fitters.modes import KEPT, SAME, Modes, distance_to, find_modes, modes_after
from mmljax.host.fitters.regions import MeasuredRegion, best_region, may_be_improper, underflows
from mmljax.host.records import blank_estimates
from mmljax.host.runtime.engine import Engine
from mmljax.host.uncertainty.intervals import find_rivals

# A minimum this much flatter than `F` says, in some direction, may be a shoulder or a saddle.
FLAT = 0.4
# An eigenvalue of the scaled Fisher information below this is rounding error.
SINGULAR = 1e-12
# A coordinate takes part in a direction if its square is more than this share of the direction's.
INVOLVED = 1e-6

# A restart must be shorter by this many nits to replace the first fit, so that mirror images never do.
MARGIN = 1e-3
# A sound minimum within this many squared standard errors of a mode is where a descent from there would end.
OWN_MODE = 1.0
# One more descent from an optimum comes to rest, and the next starts from rest.
REPEATS = 2

# A few doubtful datasets among many get a narrow block of their own, since a wide one would be mostly empty.
FEW = 2
MANY = 256


class Candidate(NamedTuple):
    """A possible estimate for each dataset; or several, on a second axis."""

    descent: SolverResult
    screen: Screen
    summary: Summary
    is_on_plateau: np.ndarray

    @property
    def succeeded(self) -> np.ndarray:
        return is_among(self.descent.status, SUCCESSES) & ~self.is_on_plateau

    @property
    def is_minimum(self) -> np.ndarray:
        """Whether it is a local minimum in the interior."""
        return (self.descent.status == Status.OK) & ~self.is_on_plateau

    @property
    def passed_screen(self) -> np.ndarray:
        return self.is_minimum & screen_passes(self.screen.excess)

    @property
    def is_curved(self) -> np.ndarray:
        return self.screen.curvature > FLAT

    @property
    def is_clean(self) -> np.ndarray:
        return self.passed_screen & self.is_curved & ~self.screen.conflict

    def fitted(self, problem: Problem) -> Fitted:
        """The candidate as a fit whose length, if the method has one, is the formula."""
        descent = self.descent
        estimates = blank_estimates(len(descent.value), problem.model)._replace(
            **self.summary._asdict(),
            **{name: getattr(descent, name) for name in ("error", "steps", "mass", "cost")},
            log_likelihood=self.screen.log_likelihood,
            status=descent.status.copy(),
        )
        if problem.has_length:
            estimates.length[:] = estimates.mml87[:] = descent.value
            is_defined = ~np.isnan(descent.value)
            estimates.detail[is_defined] = detail(estimates.log_likelihood[is_defined], problem.layout.size)
        fitted = Fitted.of(estimates)
        fitted.findings.is_on_plateau[:] = self.is_on_plateau
        return fitted


def screened(minimiser: Minimiser, rows: np.ndarray, descent: SolverResult) -> Candidate:
    seen, summary = minimiser.run(screen, rows, descent.chart, descent.cost, any_method=True)
    return Candidate(descent, seen, summary, np.zeros(len(rows), bool))


def undetermined(layout: Layout, correlation: np.ndarray) -> np.ndarray:
    """Which of the flattened values take part in a direction that carries no information."""
    values, vectors = np.linalg.eigh(np.nan_to_num(correlation, posinf=0, neginf=0))
    involved = (vectors**2 * (np.abs(values) < SINGULAR)[:, None]).sum(2) > INVOLVED
    involved &= np.isfinite(correlation).all((1, 2))[:, None]
    named = np.zeros((len(values), len(layout.element_names())), bool)
    for steps, elements in zip(layout.steps, layout.elements, strict=True):
        # The coordinates of a simplex or a sphere each move all its values.
        is_elementwise = elements.stop - elements.start == steps.stop - steps.start
        named[:, elements] = involved[:, steps] if is_elementwise else involved[:, steps].any(1)[:, None]
    return named


def _shortest(candidates: Candidate, is_eligible: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each dataset, the place and length of its shortest eligible candidate: infinite if none is."""
    values = np.where(is_eligible, candidates.descent.value, np.inf)
    handicap = (np.arange(values.shape[1]) > 0) * (MARGIN + np.nan_to_num(candidates.descent.noise))
    places = np.argmin(values + handicap, axis=1)
    return places, values[np.arange(len(values)), places]


def _at(candidates: Candidate, places: np.ndarray) -> Candidate:
    return tree_take(candidates, (np.arange(len(places)), places))


def _restarted(minimiser: Minimiser, rows: np.ndarray, first: Candidate, modes: Modes) -> Candidate:
    """For each dataset, its first fit and then one from each mode that the first did not come from."""
    candidates = jax.tree.map(lambda leaf: np.repeat(leaf[:, None], KEPT + 1, 1), first)
    # A place stays like this if it has no mode.
    candidates.descent.status[:, 1:] = Status.NO_START
    is_new = np.isfinite(modes.cost)
    sound = np.flatnonzero(first.passed_screen & is_new[:, 0])
    if len(sound):
        best = tree_take(modes.chart, (sound, 0))
        distances = minimiser.run(
            distance_to, rows[sound], best, first.descent.chart.anchor[sound], any_method=True
        )
        is_new[sound, 0] = ~(distances < OWN_MODE)
    owners, places = np.nonzero(is_new)
    if len(owners):
        descent = minimiser.finish(rows[owners], tree_take(modes.chart, (owners, places)))
        tree_set(candidates, (owners, places + 1), screened(minimiser, rows[owners], descent))
    return candidates


def _are_on_plateaus(minimiser: Minimiser, rows: np.ndarray, candidates: Candidate) -> np.ndarray:
    """Which of the optima that failed the screen prove to be on a plateau.

    A last step may move only the parameters that are well determined. From rest, a descent probes them all.
    """
    is_doubted = candidates.is_minimum & ~candidates.passed_screen
    is_level = np.zeros_like(is_doubted)
    chart = tree_take(candidates.descent.chart, is_doubted)
    for _ in range(REPEATS if is_doubted.any() else 0):
        again = minimiser.finish(rows[np.nonzero(is_doubted)[0]], chart)
        is_level[is_doubted] |= again.status == Status.DIVERGED
        chart = again.chart
    # Where rounding swamps the last gains, as with columns far from zero, only a longer step shows a plateau.
    is_doubted &= ~is_level
    if is_doubted.any():
        chart = tree_take(candidates.descent.chart, is_doubted)
        is_level[is_doubted] = minimiser.run(on_plateau, rows[np.nonzero(is_doubted)[0]], chart)
    return is_level


def _best(minimiser: Minimiser, first: Candidate, candidates: Candidate) -> Candidate:
    """Each dataset's shortest success, unless the first run's failure shows that it is no estimate."""
    problem = minimiser.problem
    places, length = _shortest(candidates, candidates.succeeded)
    if not problem.has_length and not minimiser.engine.known(problem, may_be_multimodal):
        # With one peak, a run that went lower and failed has passed the minimum that was found. If it
        # diverged, it need only have gone as low.
        went_lower = ~first.succeeded & (first.descent.value < length - MARGIN - first.descent.noise)
        ran_off = (first.descent.status == Status.DIVERGED) & (first.descent.value < length + MARGIN)
        places[went_lower | ran_off] = 0
    return _at(candidates, places)


def _by_region(
    minimiser: Minimiser, rows: np.ndarray, formula: Estimates, region: MeasuredRegion, anchors: np.ndarray
) -> Fitted:
    """Fits with the region's length in place of the `formula`'s, whose estimates are at these `anchors`."""
    problem = minimiser.problem
    there = minimiser.evaluate(rows, anchors)
    estimates = formula._replace(
        **region.summary._asdict(),
        length=region.assessment.length,
        detail=region.assessment.detail,
        mml87=np.where(there.status == Status.INEXACT_FISHER, np.nan, there.value),
        log_likelihood=there.log_likelihood,
        error=np.zeros(len(rows)),
        status=np.where(is_among(there.status, MODEL_FAULTS), there.status, Status.OK),
        region=np.ones(len(rows), bool),
        mass=there.mass,
        undetermined=undetermined(problem.layout, minimiser.engine.fetched(there.correlation)),
        cost=there.cost,
    )
    for place in range(len(rows)):
        estimates.pieces[place] = tree_take(region.pieces.chart, place)
    fitted = Fitted.of(estimates)
    sound = np.flatnonzero(estimates.status == Status.OK)
    fitted.findings.underflows[sound] = underflows(minimiser, rows[sound], estimates.values[sound])
    return fitted


def _formula_or_region(
    minimiser: Minimiser, rows: np.ndarray, candidates: Candidate, modes: Modes, start: np.ndarray
) -> Fitted:
    """The formula where it proves to hold after all, and the region code elsewhere."""
    region = best_region(minimiser, rows, modes, start, candidates.descent.chart.anchor)
    formula_holds, keeps_minimum = choose(
        candidates.descent.value,
        is_minimum=candidates.is_minimum,
        evidence=region.evidence[:, None],
        region_length=np.where(region.is_sound, region.assessment.length, np.inf)[:, None],
        is_inside=region.is_inside,
        passed_screen=candidates.passed_screen,
    )
    has_mode = np.isfinite(modes.cost[:, :1])
    if not has_mode.all() and may_be_improper(minimiser.problem, rows):
        # The posterior may be improper, and the formula level along the valley that makes it so.
        formula_holds &= has_mode | candidates.is_curved
    places, length = _shortest(candidates, formula_holds)
    fitted = _at(candidates, places).fitted(minimiser.problem)
    fitted.findings.has_no_code[:] = np.isinf(length) & ~region.is_sound
    coded = np.flatnonzero(np.isinf(length) & region.is_sound)
    if len(coded):
        # A region's estimate is the shortest minimum that lies in it, or else its centre.
        places, length = _shortest(candidates, keeps_minimum)
        minimum = _at(candidates, places)
        is_kept = np.isfinite(length[:, None])
        np.copyto(region.summary.values, minimum.summary.values, where=is_kept)
        anchors = np.where(is_kept, minimum.descent.chart.anchor, region.assessment.middle)
        parts = tree_take((rows, fitted.estimates, region, anchors), coded)
        tree_set(fitted, coded, _by_region(minimiser, *parts))
    return fitted


def reconsider(
    minimiser: Minimiser, rows: np.ndarray, first: Candidate, start: np.ndarray, modes: Modes | None = None
) -> Fitted:
    """The best of several starts; and for `method="mml"`, a region where that is still in doubt."""
    problem = minimiser.problem
    modes = modes or modes_after(minimiser, rows, first.descent, start)
    candidates = _restarted(minimiser, rows, first, modes)
    if not problem.has_length:
        candidates = candidates._replace(is_on_plateau=_are_on_plateaus(minimiser, rows, candidates))
    best = _best(minimiser, first, candidates)
    fitted = best.fitted(problem)
    best_mode = modes.cost[:, 0]
    is_near_mode = np.isfinite(best_mode) & (best.descent.cost <= best_mode + RULED_OUT / 2)
    unsure = np.flatnonzero(~best.passed_screen | ~is_near_mode)
    if problem.method == "mml" and len(unsure):
        parts = tree_take((rows, candidates, modes, start), unsure)
        tree_set(fitted, unsure, _formula_or_region(minimiser, *parts))
    estimates = fitted.estimates
    values = np.where(candidates.is_minimum, candidates.descent.value, np.inf)
    log_likelihoods = candidates.screen.log_likelihood
    rivals = find_rivals(estimates.log_likelihood, values, log_likelihoods, candidates.summary)
    # A region's intervals are those of the whole posterior already.
    estimates.rivals[~estimates.region] = rivals[~estimates.region]
    return fitted


def _by_scoring(minimiser: Minimiser, rows: np.ndarray, start: np.ndarray) -> SolverResult:
    """Descend from `start`. A descent that blames the model is replaced by a sound one from the best mode.

    At an absurd start, a sound model's mass may lie beyond the range of floating point.
    """
    descent = minimiser.minimise(rows, start)
    blamed = np.flatnonzero(is_among(descent.status, MODEL_FAULTS))
    if len(blamed) and minimiser.problem.layout.size:
        mode = tree_take(find_modes(minimiser, rows[blamed], start[blamed]), (slice(None), 0))
        has_mode = np.isfinite(mode.cost)
        if has_mode.any():
            again = minimiser.finish(rows[blamed[has_mode]], tree_take(mode.chart, has_mode))
            is_sound = again.first_fault == Status.OK
            tree_set(descent, blamed[has_mode][is_sound], tree_take(again, is_sound))
    return descent


def first_pass(engine: Engine, options: Options, rows: np.ndarray, start: np.ndarray) -> Candidate:
    """Descend and screen. After `Fitter.prepare`, this is all that a clean fit compiles."""
    minimiser = Minimiser(engine, options.problem, options.max_steps)
    if options.optimizer is None:
        return screened(minimiser, rows, _by_scoring(minimiser, rows, start))
    # A user's optimiser works on axes along which one observation carries about one unit of information.
    is_start_given = options.init or options.problem.model.init
    chart = engine.fetched((minimiser.curvature if is_start_given else minimiser.approach)(rows, start).chart)
    observations = engine.chunk.data.weights.sum(-1)
    scale = np.sqrt(observations[rows] if observations.ndim else observations).reshape(-1, 1, 1)
    descent = replace(minimiser, optimizer=options.optimizer).finish(rows, chart.scaled(scale))
    return screened(minimiser, rows, descent)


def is_sure(engine: Engine, options: Options, first: Candidate) -> np.ndarray:
    """Whether a first pass found the estimate, with no sign of another peak or of a formula too short."""
    is_searched = options.problem.model.unrounded.is_start_searched and not options.init
    return first.is_clean & (is_searched or not engine.known(options.problem, may_be_multimodal))


def is_only_mode(engine: Engine, options: Options, first: Candidate, start: np.ndarray) -> bool:
    """Whether the first pass on a single dataset is clean, and restarts find no peak but its own."""
    if not first.is_clean.all():
        return False
    row = np.zeros(1, int)
    minimiser = Minimiser(engine, options.problem)
    modes = find_modes(minimiser, row, start)
    if np.isfinite(modes.cost).sum() != 1:
        return False
    best = tree_take(modes.chart, (row, 0))
    return bool(minimiser.run(distance_to, row, best, first.descent.chart.anchor, any_method=True)[0] < SAME)


def is_final(options: Options, descent: SolverResult) -> np.ndarray:
    """Whether a second pass could not change how a descent ended, or was not asked to."""
    problem = options.problem
    # The formula may have led to where the likelihood is all rounding error. A region then judges the fault.
    is_confirmed = (descent.first_fault != Status.OK) | (problem.method != "mml")
    is_faulty = is_among(descent.status, MODEL_FAULTS) & is_confirmed
    is_at_users_limit = (descent.status == Status.MAX_STEPS) & (options.max_steps is not None)
    return is_faulty | is_at_users_limit | (problem.layout.size == 0)


class _Rehearsal(Engine):
    """An engine that only starts to compile each program, in the background, and returns zeros."""

    run = Engine.prepare


class DenseFitter(Fitter[Engine]):
    def prepare(self, runner: Engine, options: Options, rows: np.ndarray) -> Prepared:
        """The first time, trace the whole clean path, so that XLA compiles its programs side by side."""
        cache = options.problem.model.cache
        name = (_Rehearsal, options.problem.method, runner.signature, runner.shape)
        if self.find_start is not None and options.optimizer is None and name not in cache:
            cache[name] = True
            rehearsal = _Rehearsal(runner.chunk, runner.shape, options.seed)
            firsts = np.zeros_like(rows)
            # Unsuitable data must be refused first. The real pass raises any error that is still relevant.
            with suppress(Exception):
                scales, _, start = super().prepare(rehearsal, options, firsts)
                first_pass(rehearsal, options.with_scales(scales), firsts, start)
        return super().prepare(runner, options, rows)

    def fit(self, runner: Engine, options: Options, rows: np.ndarray, start: np.ndarray) -> Fitted:
        return self.finish(runner, options, rows, start, first_pass(runner, options, rows, start))

    def finish(
        self, runner: Engine, options: Options, rows: np.ndarray, start: np.ndarray, first: Candidate
    ) -> Fitted:
        """The rest of a fit, after its `first` pass."""
        problem = options.problem
        fitted = first.fitted(problem)
        doubted = np.flatnonzero(~is_sure(runner, options, first) & ~is_final(options, first.descent))
        if len(doubted):
            lanes = FEW if len(doubted) <= FEW and len(rows) >= MANY else 0
            minimiser = Minimiser(runner, problem, lanes=lanes)
            second = reconsider(minimiser, *tree_take((rows, first, start), doubted))
            # Restarts use scoring. If a user's optimiser failed, their success must not hide that.
            is_adopted = first.succeeded[doubted] | second.estimates.region | (options.optimizer is None)
            tree_set(fitted, doubted[is_adopted], tree_take(second, is_adopted))
        singular = np.flatnonzero(fitted.findings.ending == Status.UNIDENTIFIED)
        if len(singular):
            there = Minimiser(runner, problem).evaluate(rows[singular], first.descent.chart.anchor[singular])
            correlation = runner.fetched(there.correlation)
            fitted.estimates.undetermined[singular] = undetermined(problem.layout, correlation)
        return fitted


DENSE = DenseFitter(
    name="mml87",
    methods=METHODS,
    find_start=first_start,
    takes_options=True,
    may_state_rows=False,
    fits_cells=True,
    needs_widening=True,
)
