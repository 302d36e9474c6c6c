"""The stages of every fit: scales and requirements, the fitter, the checks, and then `Findings.status`.

Rounded data go through them again, by their cells' probabilities, wherever the density disagrees with those.
Each dataset is judged at its own estimate, so it gets the same fit alone as in any batch.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from mmljax.core.binding import bind
from mmljax.core.code import Code
from mmljax.core.dataset import Data, tree_set, tree_take
from mmljax.core.errors import DataError
from mmljax.core.fitter import Estimates, Fitted, Fitter, Options
from mmljax.core.model import Model
from mmljax.core.optimise.objective import Problem
from mmljax.core.padding import PaddedVector, Padding
from mmljax.core.prior.scales import objection
from mmljax.core.region.promises import SLACK, Summary
from mmljax.core.rounding.cells import AGREES, MATERIAL, Coarseness, coarseness, widening
from mmljax.core.settings import in_float64
from mmljax.core.spaces.layout import Theta
from mmljax.core.staged import CodeFitter
from mmljax.core.status import MODEL_FAULTS, SUCCESSES, Findings, Status, is_among
from mmljax.core.typing import PyTree
from mmljax.host.audit.likelihood import audit, fault_in_model
from mmljax.host.audit.subjects import needs_audit
from mmljax.host.data.accuracy import Cells, without_repeats
from mmljax.host.data.groups import Group
from mmljax.host.fitters.dense import DENSE, first_pass, is_only_mode, is_sure
from mmljax.host.fitters.mekld import MEKLD
from mmljax.host.fitters.moving import MOVING
from mmljax.host.fitters.ridges import check_ridges
from mmljax.host.fitters.solver_checks import check_solvers
from mmljax.host.records import blank_estimates, blank_like
from mmljax.host.runtime.engine import Engine
from mmljax.host.runtime.shapes import SINGLE

# A fault that this many datasets show is the model's, and not an accident of one far estimate.
CONFIRMATIONS = 3

# Floats span this many nits. No honest message spends more than that on the precision of one number.
FLOAT_RANGE = 1420.0
# The share of a very long message that rounding may account for.
ROUNDING = 1e-6

# With more rows times parameters than this, the spare columns would slow each fit by many milliseconds.
MAX_ELEMENTS = 2**17

ONLY_ROW = np.zeros(1, int)

# The datasets of a batch that are tried, for one whose scales the prior can be checked at.
TRIED = 64

# Errors of this size for each row are those of normal data in cells of 0.6 standard deviations. Finer cells
# widen a standard error by under 3%, which is less than the observed information varies by chance.
LOSSY = 0.02


def _needs_audit(problem: Problem, data: Data) -> bool:
    return needs_audit(problem.model, data.x)


def _needs_mass_audit(problem: Problem, data: Data) -> bool:
    return needs_audit(problem.model, data.x, fitted=False)


def check_likelihood(engine: Engine, problem: Problem, fitted: Fitted, starts: np.ndarray | None) -> None:
    """Record each fit's `fault` and `mass`. The mass is NaN where the audit could not be finished.

    A mistake in a formula shows on any data, so a model that has passed is not audited again.
    """
    # A fit of intervals, or of a support that moves, never takes the route that would have checked the mass.
    sampled = fitted.estimates.sampled
    is_routed = np.full(len(fitted.estimates.values), problem.model.uncensored is None)
    is_routed &= True if sampled is None else ~sampled.astype(bool)
    _audit(engine, problem, fitted, starts, is_routed, by_route=True)
    _audit(engine, problem, fitted, starts, ~is_routed, by_route=False)
    # An integral that is rough is also the likeliest reason for a search to stall.
    rows = np.flatnonzero(is_among(fitted.findings.status, [*SUCCESSES, Status.STALLED]))
    inexact = is_misintegrated(engine, problem.model, rows, fitted.estimates.values[rows])
    fitted.findings.fault[rows[inexact]] = Status.INEXACT_INTEGRAL


def _is_accurate(problem: Problem, data: Data, key: Array, values: Array) -> Array:
    return problem.model.likelihood.is_accurate(problem.layout.unflatten(values), data)


def is_misintegrated(engine: Engine, model: Model, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each of `rows`, whether an integral within the likelihood errs by enough to matter."""
    if not (len(rows) and model.likelihood.approximation(engine.example.x)):
        return np.zeros(len(rows), bool)
    return ~engine.run(_is_accurate, (Problem(model, "ml"),), rows, values, brief=True)


def _audit(
    engine: Engine,
    problem: Problem,
    fitted: Fitted,
    starts: np.ndarray | None,
    among: np.ndarray,
    *,
    by_route: bool,
) -> None:
    """Audit the fits that `among` marks. They were fitted `by_route`, or else only the mass matters."""
    model = problem.model
    status = fitted.findings.status
    is_unjudged = among & (status < Status.MISSING_DATA) & ~is_among(status, MODEL_FAULTS)
    is_unjudged &= fitted.findings.reading == Status.OK
    if not is_unjudged.any() or not engine.known(problem, _needs_audit if by_route else _needs_mass_audit):
        return

    def theta_of(row: int) -> Theta:
        # A fit that failed, as one without its constant often does, may have ended anywhere.
        if status[row] != Status.OK and starts is not None:
            return jax.device_get(problem.layout.theta(starts[row]))
        return model.layout.unflatten(fitted.estimates.values[row])

    name = (check_likelihood, by_route, engine.signature)
    finding = model.cache.get(name)
    rows = np.flatnonzero(is_unjudged)
    converged_first = rows[np.argsort(status[rows] != Status.OK, kind="stable")]
    for row in converged_first[:CONFIRMATIONS] if finding is None else ():
        finding = audit(model, theta_of(row), engine.dataset(row), fitted=by_route)
        if not finding.is_fault:
            if status[row] == Status.OK:
                model.cache[name] = finding
            break
        fitted.findings.fault[row] = finding.status
        fitted.estimates.mass[row] = finding.mass
        is_unjudged[row] = finding.status not in MODEL_FAULTS
    assert finding is not None
    if finding.part:
        # A status could not say which column is at fault.
        raise fault_in_model(*finding)
    fitted.estimates.mass[is_unjudged] = finding.mass
    if finding.is_fault:
        fitted.findings.fault[is_unjudged] = finding.status


def is_contradicted(length: ArrayLike, cost: ArrayLike, numbers: ArrayLike) -> np.ndarray:
    """Whether a length is other than `cost`, that at its estimate, plus the precision of so many `numbers`.

    A cost that is not finite contradicts nothing, since a model's own code may have no use for its prior.
    """
    with np.errstate(invalid="ignore"):
        gap = np.abs(np.subtract(length, cost))
        return ~np.isfinite(length) | (gap > FLOAT_RANGE * np.add(1, numbers) + ROUNDING * np.abs(cost))


def _check_plausibility(problem: Problem, fitted: Fitted, numbers: ArrayLike) -> None:
    """The last check on every fit: that its estimate is finite, and agrees with its own length."""
    estimates, findings = fitted
    contradicted = problem.has_length & is_contradicted(estimates.length, estimates.cost, numbers)
    findings.is_implausible[:] = ~np.isfinite(estimates.values).all(1) | contradicted


class _Twin(NamedTuple):
    """The fit of a model's padded twin to one dataset, as far as its start."""

    engine: Engine
    options: Options
    start: np.ndarray
    padding: Padding[Model]

    @property
    def scales(self) -> PyTree:
        """The model's own, with a first axis of one dataset."""
        spare = self.padding.spare
        return {
            name: part
            if name in self.padding.unpadded
            else part[:, *(slice(n - spare) for n in part.shape[1:])]
            for name, part in self.options.problem.scales.items()
            if name != "spare"
        }

    def fit(self, problem: Problem) -> Fitted | None:
        """The fit of the model's own `problem`. A twin confirms only a clean fit, and else gives None."""
        engine, options, start, padding = self
        first = first_pass(engine, options, ONLY_ROW, start)
        if not is_sure(engine, options, first).all() and not is_only_mode(engine, options, first, start):
            return None
        # The twin has the model's likelihood, so its audit serves, and the model itself is never traced.
        audited = first.fitted(options.problem)
        check_likelihood(engine, options.problem, audited, None)
        assert options.problem.padded is not None
        used = np.flatnonzero(options.problem.padded.in_use(padding.spare))
        summary = Summary(*(part[np.ix_(ONLY_ROW, *[used] * (part.ndim - 1))] for part in first.summary))
        estimates = first._replace(summary=summary).fitted(problem).estimates
        fitted = Fitted(estimates._replace(mass=audited.estimates.mass, scales=self.scales), audited.findings)
        _check_plausibility(problem, fitted, len(used))
        return fitted


def _padding(engine: Engine, options: Options) -> Padding[Model] | None:
    """None unless the model has a twin, and this is the usual fit of one sound dataset."""
    problem = options.problem
    model = problem.model
    is_usual = not options.init and options.optimizer is None and options.max_steps is None
    if not is_usual or problem.method == "mekld" or not engine.is_single:
        return None
    is_plain = engine.chunk.data.y.ndim == 2 + (model.uncensored is not None)
    return model.padding if is_plain and model.layout.size and engine.chunk.status[0] == Status.OK else None


def _twin_on(data: Data, padding: Padding[Model], options: Options) -> _Twin | None:
    """None unless the `data`, which are in the twin's form, suit it."""
    engine = Engine.of_dataset(data, options.seed)
    twin = bind(padding.twin, engine.example)
    steps = dict(zip(twin.params, twin.layout.steps, strict=True))
    vector = PaddedVector(
        twin.layout.size, steps[padding.parameter].stop, twin.params[padding.parameter].shape
    )
    options = options._replace(problem=replace(options.problem, model=twin, scales=None, padded=vector))
    scales, is_suitable, start = DENSE.prepare(engine, options, ONLY_ROW)
    return _Twin(engine, options.with_scales(scales), start, padding) if is_suitable.all() else None


def _is_small(engine: Engine, padding: Padding[Model]) -> bool:
    return engine.chunk.data.y.shape[1] * padding.twin.layout.size <= MAX_ELEMENTS


def _twin(engine: Engine, options: Options) -> _Twin | None:
    """The twin on the rows themselves, if they are few."""
    padding = _padding(engine, options)
    if padding is None or not _is_small(engine, padding):
        return None
    y, x, weights = engine.dataset(0)
    return _twin_on(Data(y, padding.covariates(x, y.shape[:1]), weights), padding, options)


def length_by_twin(engine: Engine, options: Options) -> float | None:
    """The length of one dataset, if its model's twin finds a clean fit. Only the twin is compiled."""
    twin = _twin(engine, options)
    fitted = twin and twin.fit(options.problem)
    return float(fitted.estimates.length[0]) if fitted and fitted.findings.succeeded[0] else None


def _condensed_fit(engine: Engine, options: Options) -> Fitted | None:
    """A clean fit of many rows by the twin, on a few that have the same likelihood, if there are such."""
    padding = _padding(engine, options)
    if padding is None or padding.condensed is None or _is_small(engine, padding):
        return None
    scales, is_suitable, _ = replace(DENSE, find_start=None).prepare(engine, options, ONLY_ROW)
    data = padding.condensed(tree_take(scales, 0)) if is_suitable.all() else None
    twin = data and _twin_on(data, padding, options)
    fitted = twin and twin.fit(options.problem)
    return fitted and fitted._replace(estimates=fitted.estimates._replace(scales=scales))


def fitter_of(model: Model) -> Fitter[Engine]:
    """The fitter that a model names. One that names none is dense."""
    if isinstance(model.code, Code):
        return CodeFitter.of(model.code)
    return model.code if isinstance(model.code, Fitter) else DENSE


def fitter_for(problem: Problem) -> Fitter[Engine]:
    """The model's fitter, unless the method needs the whole posterior."""
    if problem.method == "mekld" and problem.model.layout.size:
        return MEKLD
    return MOVING if problem.model.code is None else fitter_of(problem.model)


def run_stages(engine: Engine, options: Options) -> Fitted:
    """Fit and check every sound dataset of a chunk. Call it with float64 enabled."""
    model = options.problem.model
    fitter = fitter_for(options.problem)
    twin = _twin(engine, options)
    clean = _condensed_fit(engine, options) if twin is None else twin.fit(options.problem)
    if clean is not None:
        return clean

    chunk = engine.chunk
    count = len(chunk.status)
    fitted = Fitted(blank_estimates(count, model), Findings.blank(count))
    fitted.findings.reading[:] = chunk.status
    rows = np.flatnonzero(chunk.status == Status.OK)
    if not len(rows):
        scales = jax.eval_shape(lambda data: tree_take(model.scales_of(data), None), engine.example)
        return fitted._replace(estimates=fitted.estimates._replace(scales=blank_like(count, scales)))

    prepared = fitter.prepare(engine, options, rows)
    scales, starts = blank_like(count, (prepared.scales, prepared.start))
    tree_set((scales, starts), rows, (prepared.scales, prepared.start))
    fitted.findings.is_unsuitable[rows] = ~prepared.is_suitable
    rows = rows[prepared.is_suitable]
    if len(rows):
        options = options.with_scales(scales)
        tree_set(fitted, rows, fitter.fit(engine, options, rows, tree_take(starts, rows)))
        check_solvers(engine, options.problem, fitted)
        check_ridges(engine, options.problem, fitted)
        check_likelihood(engine, options.problem, fitted, starts)
        y, _, weights = chunk.data
        stated = weights.sum(-1) * np.prod(y.shape[2:]) if fitter.may_state_rows else 0
        _check_plausibility(options.problem, fitted, model.layout.size + stated)
    return fitted._replace(estimates=fitted.estimates._replace(scales=scales))


def refusal(model: Model, scales: PyTree) -> DataError:
    return DataError(f"The model cannot be fitted to these data: {objection(model.requires, scales)}.")


def first_scales(group: Group, *, only: bool = False) -> PyTree:
    """The scales of a group's first suitable dataset, or None. The `only` one is refused if unsuitable."""
    model = group.model
    if model.scales is None:
        return None
    options = Options(Problem(model, "mml"), {})
    # A single dataset shares this program with its fit. A batch cannot, so no start is compiled for it.
    fitter = fitter_of(model) if group.count == 1 else replace(fitter_of(model), find_start=None)
    for position in range(min(group.count, TRIED)):
        chunk = group.chunk(position, position + 1)
        if chunk.status[0] != Status.OK:
            continue
        with in_float64():
            engine = Engine(chunk, SINGLE, options.seed)
            twin = _twin(engine, options)
            if twin is not None:
                return tree_take(twin.scales, 0)
            prepared = tree_take(fitter.prepare(engine, options, np.zeros(1, int)), 0)
        if prepared.is_suitable:
            return prepared.scales
        if only:
            raise refusal(model, prepared.scales)
    return None


def _coarseness(problem: Problem, data: Data, key: Array, values: Array, widths: Array) -> Coarseness:
    return coarseness(problem.model.likelihood, problem.layout.unflatten(values), data, widths)


def measured(
    engine: Engine, model: Model, rows: np.ndarray, values: np.ndarray, widths: np.ndarray
) -> Coarseness:
    """`values` and `widths` have an entry for each of `rows`. If no width is set, nothing is compiled."""
    if not (len(rows) and widths.any()):
        return Coarseness(np.zeros(len(rows)), np.zeros(len(rows)))
    return engine.run(_coarseness, (Problem(model, "ml"),), rows, values, widths)


def _widened(problem: Problem, data: Data, key: Array, values: Array, covariance: Array) -> tuple[Array, ...]:
    layout = problem.layout
    theta = layout.unflatten(values)
    embedding = layout.embedding(theta)
    root = jnp.linalg.cholesky(covariance)
    factor = widening(problem.model.likelihood, theta, embedding @ root, data)
    root @= factor
    is_level = (factor**2).sum(0).max() > data.weights.sum()
    return jnp.linalg.norm(embedding @ root, axis=1), root @ root.T, is_level


def _widen(engine: Engine, problem: Problem, fitted: Fitted, errors: np.ndarray) -> None:
    """Where the density's `errors` were large, use the cells' standard errors, and not exact values'."""
    estimates = fitted.estimates
    is_lossy = errors > LOSSY * np.sqrt(engine.chunk.data.weights.sum(-1))
    # A region takes its standard errors from the cells' likelihood already.
    rows = np.flatnonzero(is_lossy & fitted.findings.succeeded & ~estimates.region)
    is_expected = problem.model.uncensored is None
    if not (len(rows) and problem.model.params and fitter_for(problem).needs_widening and is_expected):
        return
    inputs = estimates.values[rows], estimates.covariance[rows]
    stderr, covariance, is_level = engine.run(_widened, (Problem(problem.model, "ml"),), rows, *inputs)
    # Values in only two cells are fitted ever better as a scale shrinks, until rounding hides the gain.
    fitted.findings.is_level[rows] = is_level & (problem.method == "ml")
    is_finite = np.isfinite(stderr).all(1)
    rows = rows[is_finite]
    before = estimates.stderr[rows]
    estimates.spread[rows] *= np.divide(stderr[is_finite], before, np.ones_like(before), where=before > 0)
    estimates.stderr[rows] = stderr[is_finite]
    estimates.covariance[rows] = covariance[is_finite]


def _on_rows(engine: Engine, model: Model, rows: np.ndarray) -> Engine:
    return Engine(without_repeats(model, engine.chunk, rows), engine.shape, int(engine.seed))


def _on_inferred_grid(engine: Engine, options: Options) -> Fitted:
    """A mixture's components could exploit a grid that the user did not mention, so that is judged too."""
    model = options.problem.model
    fitter = fitter_of(model)
    fitted = run_stages(engine, options)
    widths = fitter.inferred_grid(fitted.estimates.scales)
    if widths is None:
        return fitted
    has_grid = (widths > 0).reshape(len(widths), -1).any(1)
    rows = np.flatnonzero(has_grid & fitted.findings.succeeded)
    error = measured(engine, model, rows, fitted.estimates.values[rows], widths[rows]).length
    coarse = rows[(error > SLACK) | (fitted.findings.status[rows] == Status.BOUNDARY)]
    if len(coarse):
        on_grid = options.with_model(fitter.on_grid(model))
        tree_set(fitted, coarse, run_stages(_on_rows(engine, model, coarse), on_grid))
    return fitted


def _errors(engine: Engine, model: Model, fitted: Fitted, widths: np.ndarray) -> np.ndarray:
    """For each dataset, the worst of its `Coarseness` in cells of its `widths`; infinite if it has no fit."""
    errors = np.full(len(widths), np.inf)
    rows = np.flatnonzero(fitted.findings.succeeded)
    errors[rows] = measured(engine, model, rows, fitted.estimates.values[rows], widths[rows]).worst
    return errors


def fit_recorded(engine: Engine, options: Options, cells: Cells | None) -> Estimates:
    """Fit a chunk whose data were recorded to these `cells`. Call it with float64 enabled."""
    model = options.problem.model
    fitter = fitter_of(model)
    chunk = engine.chunk
    count = len(chunk.status)
    if cells is None:
        return _on_inferred_grid(engine, options).decided()._replace(by_cells=np.zeros(count, bool))
    if fitter.reads_accuracy:
        fitted = run_stages(engine, options.with_model(cells.model))
        return fitted.decided()._replace(by_cells=np.ones(count, bool))

    fitted = run_stages(engine, options)
    widths = np.repeat(cells.widths[None], count, 0)
    errors = _errors(engine, model, fitted, widths)
    # A fit that failed is tried again too, since the density may be at fault, as at a recorded zero.
    is_sound = (chunk.status == Status.OK) & ~is_among(fitted.findings.status, MODEL_FAULTS)
    by_cells = (errors > AGREES) & is_sound
    by_cells &= by_cells.any() and fitter.fits_cells and cells.model is not model
    rows = np.flatnonzero(by_cells)
    if len(rows):
        cell_engine = _on_rows(engine, model, rows)
        cell_options = options.with_model(cells.model)
        again = run_stages(cell_engine, cell_options)
        _widen(cell_engine, cell_options.problem, again, errors[rows])
        tree_set(fitted, rows, again)
        widths[~by_cells] = 0
        widths[rows] = cells.not_integrated(chunk.data.y[rows])
        errors = _errors(engine, model, fitted, widths)
    fitted.findings.is_too_coarse[:] = errors > MATERIAL
    return fitted.decided()._replace(by_cells=by_cells)
