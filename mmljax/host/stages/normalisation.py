"""Checking the total probability of a model whose own `fisher` function takes the place of quadrature."""

import copy

import numpy as np

from mmljax.core.data.rows import Data
from mmljax.core.fisher.from_support import is_integrable
from mmljax.core.solver.objective import Problem
from mmljax.core.status import Status
from mmljax.host.records import Estimates
from mmljax.host.stages.minimiser import Minimiser


def _twin(problem: Problem, data: Data) -> Problem | None:
    """The problem by way of its support, if it has one that would otherwise go unused."""
    model = problem.model
    if not (callable(model.fisher) and model.independent and is_integrable(model.support_of_rows(data.x))):
        return None
    twin = copy.copy(model)
    twin.fisher = None
    return Problem(twin, "ml" if problem.method == "ml" else "map", careful=False)


def check_mass(minimiser: Minimiser, rows: np.ndarray, points: np.ndarray, estimates: Estimates) -> None:
    """Mark the fits whose likelihood is unnormalised at `points`. If the first passes, all do."""
    twin = minimiser.engine.known(minimiser.problem, _twin)
    if twin is None:
        return
    checker = Minimiser(minimiser.engine, twin)
    if checker.evaluate(rows[:1], points[:1]).status[0] == Status.UNNORMALISED:
        found = checker.evaluate(rows, points)
        wrong = found.status == Status.UNNORMALISED
        estimates.status[wrong], estimates.mass[wrong] = Status.UNNORMALISED, found.mass[wrong]
