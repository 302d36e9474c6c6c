"""Finding a ridge of the likelihood that an approximate Fisher information does not show.

Binary rows in groups of one say nothing of their effects' spread, but that `F` takes them to.
A prior settles such a ridge. Maximum likelihood stops anywhere along it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.dataset import Data
from mmljax.core.fisher.information import Route
from mmljax.core.fitter import Fitted
from mmljax.core.optimise.objective import Problem
from mmljax.core.region.promises import PROBE
from mmljax.core.status import Status
from mmljax.core.uncertainty.geometry import chart_at, curvature_along
from mmljax.host.runtime.engine import Engine

# A direction is level if it has less than this share of the curvature that `F` gives it. The bend of a ridge
# fakes about `PROBE` squared.
LEVEL = 1e-3
# A value takes part in a level direction if that moves it by this many of the standard errors that `F` gives.
MOVED = 0.1


def _undetermined(problem: Problem, data: Data, key: Array, values: Array, covariance: Array) -> Array:
    layout = problem.layout
    anchor, basis, _ = chart_at(problem, data, key, values, covariance)
    slope = jax.grad(lambda step: problem.cost(data, anchor, step)[0])
    curvatures, directions = jnp.linalg.eigh(curvature_along(slope, basis, PROBE, data))
    tangents = layout.tangents(anchor, jnp.zeros(layout.size), basis)
    moves = tangents @ (directions * (curvatures < LEVEL))
    return jnp.linalg.norm(moves, axis=1) > MOVED * jnp.linalg.norm(tangents, axis=1)


def check_ridges(engine: Engine, problem: Problem, fitted: Fitted) -> None:
    """Fail each fit by maximum likelihood that lies on such a ridge."""
    estimates, findings = fitted
    if problem.method != "ml" or problem.model.route(engine.example.x) is not Route.LINEARISED:
        return
    rows = np.flatnonzero(findings.status == Status.OK)
    if len(rows):
        inputs = estimates.values[rows], estimates.covariance[rows]
        flags = engine.run(_undetermined, (problem,), rows, *inputs, brief=True)
        estimates.undetermined[rows] = flags
        findings.ending[rows[flags.any(1)]] = Status.UNIDENTIFIED
