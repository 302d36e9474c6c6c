"""Fitting rounded data: by the density where that agrees with the cells' probabilities, and else by those.

Each dataset is judged at its own estimate, so it gets the same fit alone as in any batch.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.data.rows import Data
from mmljax.core.mixture.model import Mixture
from mmljax.core.model import Model
from mmljax.core.region.promises import SLACK
from mmljax.core.rounding.coarseness import AGREES, MATERIAL, Coarseness, coarseness
from mmljax.core.rounding.uncertainty import widening
from mmljax.core.solver.objective import Problem
from mmljax.core.status import MODEL_FAULTS, SUCCESSES, Status
from mmljax.core.tracing.user_code import declares
from mmljax.host.data.cells import Cells, without_repeats
from mmljax.host.execution.engine import Engine, Shape
from mmljax.host.records import Chunk, Estimates
from mmljax.host.stages.minimiser import put
from mmljax.host.stages.pipeline import Options, fit_chunk

# Errors of this size for each row are those of normal data in cells of 0.6 standard deviations. Finer cells
# widen a standard error by under 3%, which is less than the observed information varies by chance.
LOSSY = 0.02


def _coarseness(problem: Problem, data: Data, key: Array, values: Array, widths: Array) -> Coarseness:
    return coarseness(problem.model, problem.layout.unflatten(values), data, widths)


def measured(engine: Engine, model: Model, rows: np.ndarray, values: np.ndarray, widths: Any) -> Coarseness:
    """`values` and `widths` have an entry for each of `rows`. If no width is set, nothing is compiled."""
    if not (len(rows) and widths.any()):
        return Coarseness(np.zeros(len(rows)), np.zeros(len(rows)))
    return engine.run(_coarseness, (Problem(model, "ml", careful=False),), rows, values, widths)


def _widened(problem: Problem, data: Data, key: Array, values: Array, covariance: Array) -> tuple[Array, ...]:
    layout = problem.layout
    theta = layout.unflatten(values)
    embedding = layout.embedding(theta)
    root = jnp.linalg.cholesky(covariance)
    root @= widening(problem.model, theta, embedding @ root, data)
    return jnp.linalg.norm(embedding @ root, axis=1), root @ root.T


def _widen(engine: Engine, model: Model, rows: np.ndarray, estimates: Estimates) -> None:
    """Give these fits the standard errors of the cells, and not of values that were never seen."""
    static = (Problem(model, "ml", careful=False),)
    stderr, covariance = engine.run(
        _widened, static, rows, estimates.values[rows], estimates.covariance[rows]
    )
    found = np.isfinite(stderr).all(1)
    rows = rows[found]
    before = estimates.stderr[rows]
    estimates.spread[rows] *= np.divide(stderr[found], before, np.ones_like(before), where=before > 0)
    estimates.stderr[rows] = stderr[found]
    estimates.covariance[rows] = covariance[found]


def _by_cells(options: Options, model: Model, chunk: Chunk, shape: Shape, device: Any) -> Estimates:
    return fit_chunk(options._replace(problem=replace(options.problem, model=model)), chunk, shape, device)


def _on_inferred_grid(options: Options, chunk: Chunk, shape: Shape, device: Any) -> Estimates:
    """A mixture's classes could exploit a grid that the user did not mention, so that is judged too."""
    model, estimates = options.problem.model, fit_chunk(options, chunk, shape, device)
    widths = estimates.scales["resolution"] * estimates.scales["on_grid"]
    gridded = (widths > 0).reshape(len(widths), -1).any(1)
    rows = np.flatnonzero(gridded & np.isin(estimates.status, SUCCESSES))
    if len(rows):
        found = measured(
            Engine(chunk, shape, device, options.seed), model, rows, estimates.values[rows], widths[rows]
        )
        coarse = rows[(found.length > SLACK) | (estimates.status[rows] == Status.BOUNDARY)]
        if len(coarse):
            assert isinstance(model, Mixture)
            part = without_repeats(model, chunk, coarse)
            put(estimates, coarse, _by_cells(options, model.on_grid(), part, shape, device))
    return estimates


def _fit_to_accuracy(
    options: Options, cells: Cells, chunk: Chunk, shape: Shape, device: Any
) -> tuple[Estimates, np.ndarray]:
    model, by_cells = options.problem.model, np.zeros(len(chunk.status), bool)
    is_own = model.code is not None and not isinstance(model, Mixture)
    if model.code is not None and is_own and declares(model.code.estimate, "accuracy"):
        return _by_cells(options, cells.model, chunk, shape, device), ~by_cells

    estimates, engine = fit_chunk(options, chunk, shape, device), Engine(chunk, shape, device, options.seed)
    widths = np.broadcast_to(cells.widths, (len(by_cells), *cells.widths.shape))
    fitted = np.flatnonzero(np.isin(estimates.status, SUCCESSES))
    error = np.full(len(by_cells), np.inf)
    error[fitted] = measured(engine, model, fitted, estimates.values[fitted], widths[fitted]).worst
    # The density may have failed only for being one, as at a recorded zero.
    coarse = np.flatnonzero(
        (error > AGREES) & (chunk.status == Status.OK) & ~np.isin(estimates.status, MODEL_FAULTS)
    )
    if len(coarse) and not is_own and cells.model is not model:
        part = without_repeats(model, chunk, coarse)
        found = _by_cells(options, cells.model, part, shape, device)
        per_row = error[coarse] / np.sqrt(
            part.data.weights.sum(-1) * (1 if model.independent else cells.widths.size)
        )
        lossy = np.flatnonzero((per_row > LOSSY) & np.isin(found.status, SUCCESSES) & ~found.region)
        if len(lossy) and model.code is None and model.params and options.problem.method != "mekld":
            _widen(Engine(part, shape, device, options.seed), cells.model, lossy, found)
        put(estimates, coarse, found)
        by_cells[coarse] = True
        fitted = coarse[np.isin(found.status, SUCCESSES)]
        left = cells.not_integrated(chunk.data.y[fitted])
        error[coarse] = 0
        error[fitted] = measured(engine, model, fitted, estimates.values[fitted], left).worst
    estimates.status[(error > MATERIAL) & np.isin(estimates.status, SUCCESSES)] = Status.TOO_COARSE
    return estimates, by_cells


def fit_recorded(options: Options, cells: Cells | None, chunk: Chunk, shape: Shape, device: Any) -> Estimates:
    """`fit_chunk`, for data that were recorded to these `cells`. Call it with float64 enabled."""
    by_cells = np.zeros(len(chunk.status), bool)
    if cells is not None:
        estimates, by_cells = _fit_to_accuracy(options, cells, chunk, shape, device)
    elif isinstance(options.problem.model, Mixture):
        estimates = _on_inferred_grid(options, chunk, shape, device)
    else:
        estimates = fit_chunk(options, chunk, shape, device)
    return estimates._replace(by_cells=by_cells)
