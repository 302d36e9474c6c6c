"""Fitting a model whose support may move: by the formula where that holds, and else from posterior draws."""

from contextlib import suppress
from dataclasses import fields, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.dataset import Data, tree_set, tree_take
from mmljax.core.fitter import Fitted, Fitter, Options, Prepared
from mmljax.core.optimise.objective import Chart, Problem
from mmljax.core.quadrature.edges import LEAST_POWER
from mmljax.core.region.ensemble import Sampled, by_ensemble
from mmljax.core.region.promises import choose, lies_inside
from mmljax.core.region.walls import (
    JUMP,
    declares_walls,
    has_family_with_walls,
    may_have_walls,
    nearest_power,
    possible_points,
    survey,
)
from mmljax.core.status import Findings, Status, is_among
from mmljax.host.fitters.dense import DENSE, DenseFitter, first_pass, screened
from mmljax.host.fitters.minimiser import Minimiser
from mmljax.host.records import blank_estimates
from mmljax.host.runtime.engine import Engine
from mmljax.host.smc.rounds import MAX_DIMENSION

# The ways in which a descent ends when it has met a wall.
BLOCKED = (
    *(Status.MOVING_SUPPORT, Status.INEXACT_FISHER, Status.SAMPLER_MISMATCH),
    *(Status.NO_START, Status.STALLED, Status.DIVERGED),
)


class Quantiles(NamedTuple):
    """The unconstrained quantiles of each element of one fit, at `SCORES`."""

    lines: np.ndarray


def _is_served(problem: Problem) -> bool:
    """The bare formula has nothing to fall back on, and walkers are too slow in many dimensions."""
    is_small = 0 < problem.layout.size <= MAX_DIMENSION
    return problem.method in {"mml", "ml", "map"} and problem.model.independent and is_small


def has_walls(engine: Engine, problem: Problem) -> bool:
    """Whether the support is known to move, and the model can be fitted all the same."""
    return _is_served(problem) and engine.known(problem, declares_walls)


def _possible_starts(minimiser: Minimiser, rows: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, ...]:
    """A start that allows every row, whether one was found, and the powers of the walls around it."""
    start = start.copy()
    is_possible, powers = minimiser.run(survey, rows, start)
    lost = np.flatnonzero(~is_possible)
    if len(lost):
        start[lost] = minimiser.run(possible_points, rows[lost], start[lost], lanes=1)[0][:, 0]
        is_possible[lost], powers[lost] = minimiser.run(survey, rows[lost], start[lost])
    return start, is_possible, powers


def sampled(minimiser: Minimiser, rows: np.ndarray, start: np.ndarray) -> Sampled:
    """What each dataset's posterior draws give."""
    ends, is_possible = minimiser.run(possible_points, rows, start, lanes=1)
    draws = minimiser.run(by_ensemble, rows, np.where(is_possible[..., None], ends, ends[:, :1]), lanes=1)
    return draws._replace(status=np.where(is_possible[:, 0], draws.status, Status.NO_START))


def _is_inside(problem: Problem, data: Data, key: Array, chart: Chart, point: Array) -> Array:
    return lies_inside(problem.layout.difference(chart.anchor, point), (chart.basis**2).sum(1) ** 0.5)


def _with_formula(minimiser: Minimiser, rows: np.ndarray, draws: Sampled, by_region: Fitted) -> Fitted:
    """Where `F` is finite, the formula has the same chance against the region as in any other fit."""
    minimum = screened(minimiser, rows, minimiser.minimise(rows, draws.chart.anchor))
    anchors = minimum.descent.chart.anchor
    formula_holds, keeps_minimum = choose(
        minimum.descent.value,
        is_minimum=minimum.is_minimum,
        evidence=np.fmin(draws.evidence, draws.length),
        region_length=draws.length,
        is_inside=minimiser.run(_is_inside, rows, draws.chart, anchors),
        passed_screen=minimum.passed_screen,
    )
    by_formula = minimum.fitted(minimiser.problem)
    for name in ("values", "mml87", "log_likelihood", "cost"):
        getattr(by_region.estimates, name)[keeps_minimum] = getattr(by_formula.estimates, name)[keeps_minimum]
    centred = np.flatnonzero(~formula_holds & ~keeps_minimum)
    if len(centred):
        there = minimiser.evaluate(rows[centred], draws.chart.anchor[centred])
        by_region.estimates.mml87[centred] = np.where(there.fault == Status.OK, there.value, np.nan)
    # A profile knows nothing of a wall, so the intervals are the posterior's under either code.
    by_formula.estimates.sampled[:] = by_region.estimates.sampled
    tree_set(by_region, formula_holds, tree_take(by_formula, formula_holds))
    return by_region


def _from_draws(minimiser: Minimiser, rows: np.ndarray, start: np.ndarray, *, slopes: bool = True) -> Fitted:
    """The formula has its chance only if the likelihood's `slopes` can be trusted."""
    problem = minimiser.problem
    draws = sampled(minimiser, rows, start)
    is_infinite = problem.has_length & (draws.power <= 1)
    estimates = blank_estimates(len(rows), problem.model)._replace(
        **draws.summary._asdict(),
        **{name: getattr(draws, name) for name in ("length", "detail", "log_likelihood", "cost", "status")},
        mml87=np.where(is_infinite, np.inf, np.nan),
        error=np.zeros(len(rows)),
        region=np.full(len(rows), problem.has_length),
        steps=draws.sweeps,
        mass=np.ones(len(rows)),
    )
    for place in np.flatnonzero(draws.status != Status.NO_START):
        estimates.sampled[place] = Quantiles(draws.quantiles[place])
    fitted = Fitted.of(estimates)
    regular = np.flatnonzero(problem.has_length & (draws.status == Status.OK) & (draws.power > LEAST_POWER))
    if slopes and len(regular):
        tree_set(fitted, regular, _with_formula(minimiser, *tree_take((rows, draws, fitted), regular)))
    return fitted


def _is_blocked(fitted: Fitted) -> np.ndarray:
    """Whether a fit has failed as one does at a wall, or has a region in which `F` could not be found."""
    estimates = fitted.estimates
    return is_among(fitted.findings.status, BLOCKED) | (estimates.region & np.isnan(estimates.mml87))


def _hides_walls(problem: Problem, data: Data) -> bool:
    """Whether an edge may move across the fixed nodes of a quadrature, whose derivatives do not see it."""
    likelihood = problem.model.unrounded
    return likelihood.independent and bool(likelihood.approximation(data.x)) and may_have_walls(problem, data)


def _has_true_slopes(problem: Problem, data: Data, key: Array, values: Array, covariance: Array) -> Array:
    theta = problem.layout.unflatten(values)
    tangents = problem.layout.embedding(theta) @ jnp.linalg.cholesky(covariance)
    return problem.model.unrounded.has_true_slopes(theta, tangents, data)


def _misled(minimiser: Minimiser, rows: np.ndarray, fitted: Fitted) -> np.ndarray:
    """The places of the fits that rest on false derivatives. Regions and draws rest only on values."""
    estimates = fitted.estimates
    problem = minimiser.problem
    is_by_values = estimates.region if problem.has_length else estimates.sampled.astype(bool)
    places = np.flatnonzero((fitted.findings.status == Status.OK) & ~is_by_values)
    if not (len(places) and problem.layout.size and minimiser.engine.known(problem, _hides_walls)):
        return places[:0]
    given = estimates.values[places], estimates.covariance[places]
    return places[~minimiser.run(_has_true_slopes, rows[places], *given, any_method=True, brief=True)]


def _has_steep_mode(minimiser: Minimiser, rows: np.ndarray, minimum: Chart) -> np.ndarray:
    """Whether the posterior's mode has an edge so steep that `F` is infinite there, or nearly so.

    The formula rises without limit on the way to such a mode, so it has a minimum short of it whatever the
    data say.
    """
    # Where `F` is infinite, the mode's own chart has no width.
    modes = minimum._replace(anchor=minimiser.approach(rows, minimum.anchor).chart.anchor)
    return minimiser.run(nearest_power, rows, modes) <= LEAST_POWER


class MovingFitter(DenseFitter):
    """It is the dense fitter until a model declares a wall, or a fit fails at one."""

    def prepare(self, runner: Engine, options: Options, rows: np.ndarray) -> Prepared:
        is_declared = False
        # Unsuitable data must be refused first. The fit raises any error that is still relevant.
        with suppress(Exception):
            is_declared = has_walls(runner, options.problem)
        # A descent may never be needed, so none is compiled in advance.
        return (
            Fitter.prepare(self, runner, options, rows)
            if is_declared
            else super().prepare(runner, options, rows)
        )

    def fit(self, runner: Engine, options: Options, rows: np.ndarray, start: np.ndarray) -> Fitted:
        problem = options.problem
        minimiser = Minimiser(runner, problem, options.max_steps)
        way = self._between_walls if has_walls(runner, problem) else self._until_blocked
        fitted = way(minimiser, options, rows, start)
        misled = _misled(minimiser, rows, fitted)
        if len(misled) and _is_served(problem):
            tree_set(fitted, misled, _from_draws(minimiser, rows[misled], start[misled], slopes=False))
        else:
            fitted.findings.fault[misled] = Status.INEXACT_INTEGRAL
        return fitted

    def _until_blocked(
        self, minimiser: Minimiser, options: Options, rows: np.ndarray, start: np.ndarray
    ) -> Fitted:
        problem = options.problem
        runner = minimiser.engine
        fitted = super().fit(runner, options, rows, start)
        blocked = np.flatnonzero(_is_blocked(fitted))
        if len(blocked) and _is_served(problem) and runner.known(problem, may_have_walls):
            start, is_possible, powers = _possible_starts(minimiser, rows[blocked], start[blocked])
            is_walled = is_possible & ~np.isinf(powers).all(1)
            if is_walled.any():
                blocked = blocked[is_walled]
                tree_set(fitted, blocked, _from_draws(minimiser, rows[blocked], start[is_walled]))
        return fitted

    def _between_walls(
        self, minimiser: Minimiser, options: Options, rows: np.ndarray, start: np.ndarray
    ) -> Fitted:
        problem = options.problem
        engine = minimiser.engine
        fitted = Fitted(blank_estimates(len(rows), problem.model), Findings.blank(len(rows)))
        fitted.findings.ending[:] = Status.NO_START
        start, is_left, powers = _possible_starts(minimiser, rows, start)
        smooth = np.flatnonzero(is_left & (np.abs(powers) > JUMP).all(1))
        if len(smooth):
            if options.optimizer is None:
                # Adaptive quadrature would spend long on an `F` that is infinite.
                descent = replace(minimiser, takes_care=False).minimise(rows[smooth], start[smooth])
                first = screened(minimiser, rows[smooth], descent)
            else:
                first = first_pass(engine, options, rows[smooth], start[smooth])
            is_clear = first.passed_screen & first.is_curved if problem.has_length else first.is_minimum
            if problem.has_length and engine.known(problem, has_family_with_walls):
                is_clear &= ~_has_steep_mode(minimiser, rows[smooth], first.descent.chart)
            clear = smooth[is_clear]
            if len(clear):
                done = self.finish(engine, options, rows[clear], start[clear], tree_take(first, is_clear))
                tree_set(fitted, clear, done)
                is_left[clear] = _is_blocked(done) | done.estimates.region
        if is_left.any():
            tree_set(fitted, is_left, _from_draws(minimiser, rows[is_left], start[is_left]))
        return fitted


MOVING = MovingFitter(**{field.name: getattr(DENSE, field.name) for field in fields(DENSE)})
