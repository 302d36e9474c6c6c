"""The work on one chunk: fit, choose and score."""

from collections.abc import Hashable, Iterator
from functools import partial

import jax
import numpy as np
from jax import Array
from scipy.optimize import linear_sum_assignment

from mmljax.core.dataset import Data, tree_set, tree_take
from mmljax.core.fitter import Estimates
from mmljax.core.jaxpr.recording import Recording
from mmljax.core.model import Model
from mmljax.core.optimise.objective import Problem
from mmljax.core.settings import cached_property
from mmljax.core.spaces import wrap
from mmljax.core.spaces.constrained import CONSTRAINT_TOLERANCE
from mmljax.core.status import SUCCESSES, Status
from mmljax.core.typing import PyTree
from mmljax.host.data.intervals import is_censored
from mmljax.host.data.support import all_by_dataset
from mmljax.host.estimated import STATUS_NAMES
from mmljax.host.fitters.pipeline import run_stages
from mmljax.host.fitting import MIN_FAILURES, options_for
from mmljax.host.names import column_names
from mmljax.host.records import blank_estimates, codes_of
from mmljax.host.runtime.engine import Engine, Kernel
from mmljax.host.sources import ChunkSource, Sources
from mmljax.host.uncertainty.assessor import Assessor
from mmljax.studies import divergence
from mmljax.studies.design import LENGTHS, PENALTIES, Drawn
from mmljax.studies.job import Job, without_fitting
from mmljax.studies.table import LEVEL, PLACE, Rows, Span, Words, as_one

# More ways to fail follow the fits' own: an estimator's NaN, criteria that rank no candidate, and a draw from
# the prior that is outside the parameters' spaces.
_STATUSES = (*STATUS_NAMES, "not_finite", "no_score", "invalid_truth")
NOT_FINITE, NO_SCORE, INVALID_TRUTH = range(len(Status), len(Status) + 3)

# A value within this many standard errors of an edge is on it. A smaller rise than `RISE` may be rounding.
ON_EDGE = 1e-3
RISE = 1e-6

# For each model's place and method, the statuses and masses of the first few fits. They show a faulty model.
FaultLog = dict[tuple[int, Hashable], tuple[np.ndarray, np.ndarray]]


def _user_rule(_: Problem, rule: Recording, data: Data, key: Array, values: Array, truth: PyTree) -> Array:
    return rule(values, Drawn(truth, data.y, data.x))


def _succeeded(status: np.ndarray) -> np.ndarray:
    # For so few values this kind compares with each, which is many times faster than the default's table.
    return np.isin(status, np.array(SUCCESSES, status.dtype), kind="sort")


def _codes(model: Model, fit: Estimates) -> Words:
    """The code of each fit, whether or not it succeeded."""
    names, places = codes_of(model, fit)
    return Words(names, places.astype(PLACE))


def _assignments(distances: np.ndarray) -> np.ndarray:
    """For each square matrix, a different column for each row, such that their total is least."""
    columns = distances.argmin(-1)
    # Where no two rows are nearest to the same column, nothing can do better.
    is_contested = (np.sort(columns) != np.arange(columns.shape[1])).any(1)
    for at in np.flatnonzero(is_contested):
        columns[at] = linear_sum_assignment(distances[at])[1]
    return columns


def _nearest_orders(model: Model, places: np.ndarray, fit: Estimates, truth: np.ndarray) -> np.ndarray:
    """For each fit, its component that matches each true one, in typical standard errors."""
    angles = model.layout.angles()[places[0]]
    orders = np.tile(np.arange(len(places)), (len(truth), 1))
    rows = np.flatnonzero(np.isfinite(fit.values + fit.stderr + truth).all(1))
    # These have the axes (replicates, components, parameters).
    values, stderr, true = (part[rows][:, places] for part in (fit.values, fit.stderr, truth))
    scale = np.median(stderr, axis=1, keepdims=True)
    scale = np.where(scale > 0, scale, 1)
    distances = np.empty((len(rows), len(places), len(places)))
    for component in range(len(places)):
        errors = values - true[:, [component]]
        errors[..., angles] = wrap(errors[..., angles])
        distances[:, component] = ((errors / scale) ** 2).sum(-1)
    orders[rows] = _assignments(distances)
    return orders


def state_columns(model: Model, fit: Estimates, source: Model, truth: np.ndarray) -> np.ndarray | None:
    """For each fit, the order of its values that matches its hidden states to the truth's, if it has any."""
    if model.unrounded.state_places is None or source.layout.element_names() != model.layout.element_names():
        return None
    places, moves = model.unrounded.state_places
    orders = _nearest_orders(model, places, fit, truth)
    columns = np.empty(truth.shape, int)
    columns[:, places] = places[orders]
    columns[:, moves] = moves[orders[:, :, None], orders[:, None]]
    return columns


def relabelled(model: Model, fit: Estimates, source: Model, truth: np.ndarray) -> Estimates:
    """Each fit with its components in the order that is nearest the truth, in typical standard errors.

    Nothing changes unless the model has exchangeable components, and the same parameters as the `source`.
    """
    places = model.unrounded.exchangeable
    if places is None or source.layout.element_names() != model.layout.element_names():
        return fit
    columns = np.tile(np.arange(places.size), (len(truth), 1))
    columns[:, places] = places[_nearest_orders(model, places, fit, truth)]
    names = ("values", "stderr", "centre", "spread", "precision")
    return fit._replace(**{name: np.take_along_axis(getattr(fit, name), columns, 1) for name in names})


def _covered(truth: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    covered = np.where(low > high, (truth >= low) | (truth <= high), (truth >= low) & (truth <= high))
    # A constant, such as the diagonal of a correlation matrix, may be drawn with a rounding error.
    covered |= (low == high) & (abs(truth - low) <= CONSTRAINT_TOLERANCE * abs(low))
    # A model's own code may give no standard error, and so no interval.
    return np.where(np.isnan(low) | np.isnan(high), np.nan, covered)


class _Replicates:
    """As many replicates as are fitted at once. A model is known by its place among those that are fitted.

    `fits` holds each model's by a method: the name of one of `fit`'s, or a user's estimator's column.
    """

    def __init__(self, job: Job, span: Span) -> None:
        self.job = job
        self.design = job.designs[span.n]
        self.rules = job.rules[span.n]
        self.span = span
        self.count = span.size
        self.everyone = np.arange(self.count)
        self.drawn = job.draw(span)
        self.fits: dict[tuple[int, Hashable], Estimates] = {}
        self.groups = {model: job.group(model, self.drawn) for model in set(self.design.all_models)}
        chunks = {model: group.chunk(0, self.count) for model, group in self.groups.items()}
        # Data that are impossible for the model that made them are no dataset, whatever a candidate allows.
        source = self.design.source
        self.faults = np.full(self.count, Status.OK, np.int8)
        if source:
            is_valid = all_by_dataset(~np.isnan(self._true_values))
            self.faults = np.where(is_valid, chunks[source].status, INVALID_TRUTH)
        self.rows = job.schema.blank(self.count)
        self.rows = self.rows._replace(status=Words(_STATUSES, self.rows.status.places))
        self.codes: list[Words] = []
        self.is_plain = np.ones(self.count, bool)
        if self.design.censored:
            recorded = job.as_recorded(span, self.drawn)
            self.is_plain[:] = ~is_censored(recorded.y).any(1)
            chunks |= {model: job.group(model, recorded).chunk(0, self.count) for model in self.design.fitted}
        self.engines = {}
        for model, chunk in chunks.items():
            status = np.where(self.faults != Status.OK, self.faults, chunk.status)
            self.engines[model] = Engine(chunk._replace(status=status), job.shape(model, span.n), 0)

    @cached_property
    def _true_values(self) -> np.ndarray:
        assert self.design.source is not None and self.drawn.truth is not None
        parts = [self.drawn.truth[name].reshape(self.count, -1).T for name in self.design.source.params]
        # Each parameter's values lie together, as they will in the rows.
        values = np.vstack([np.zeros((0, self.count)), *parts]).T
        angles = self.design.source.layout.angles()
        values[:, angles] = wrap(values[:, angles])
        return values

    def _index(self, rows: np.ndarray) -> np.ndarray | slice:
        """What picks the replicates `rows`, which are in order. It copies nothing if all are wanted."""
        return slice(None) if len(rows) == self.count else rows

    def _run(self, kernel: Kernel, model: Model, static: tuple, rows: np.ndarray, *given: PyTree) -> PyTree:
        """A kernel that fits nothing, on the replicates `rows`. Each argument covers every replicate."""
        static = (without_fitting(model), *static)
        return self.engines[model].run(kernel, static, rows, *tree_take(given, self._index(rows)))

    def _apply(self, rule: Recording, model: Model, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self._run(_user_rule, model, (rule,), rows, values, self.drawn.truth)

    def _parts(self, place: int) -> list[tuple[Model, Engine]]:
        """The model that is fitted, with its data. As in `fit`, an uncensored replicate has the plain one."""
        model = self.design.fitted[place]
        engine = self.engines[model]
        if model.uncensored is None:
            return [(model, engine)]
        chunk = engine.chunk
        censored = chunk._replace(status=np.where(self.is_plain, Status.EMPTY, chunk.status))
        values = chunk.data._replace(y=chunk.data.y[..., 0])
        plain = chunk._replace(data=values, status=np.where(self.is_plain, chunk.status, Status.EMPTY))
        parts = (model, censored), (self.design.models[place], plain)
        return [(each, Engine(part, engine.shape, 0)) for each, part in parts]

    def _fit(self, place: int, method: str) -> Estimates:
        if (place, method) not in self.fits:
            model = self.design.models[place]
            source = self.design.source
            parts = self._parts(place)
            fit, *others = (run_stages(engine, options_for(each, method)).decided() for each, engine in parts)
            for plain in others:
                tree_set(fit, self.is_plain, tree_take(plain, self.is_plain))
            self.fits[place, method] = relabelled(model, fit, source, self._true_values) if source else fit
        return self.fits[place, method]

    def _estimate(self, column: int, label: Hashable) -> Estimates:
        model = self.design.fitted[0]
        blank = jax.tree.map(
            lambda leaf: np.broadcast_to(leaf, (self.count, *leaf.shape[1:])), blank_estimates(1, model)
        )
        values = self._apply(self.rules[0].methods[label], model, blank.values, self.everyone)
        status = self.engines[model].chunk.status
        status = np.where((status == Status.OK) & ~all_by_dataset(np.isfinite(values)), NOT_FINITE, status)
        self.fits[0, column] = blank._replace(values=values, status=status)
        return self.fits[0, column]

    def _scores(self, label: Hashable, place: int, fit: Estimates) -> tuple[np.ndarray, np.ndarray]:
        """A candidate's scores by one method, of which the least wins; and their statuses."""
        model = self.design.fitted[place]
        method = self.design.methods[label]
        if callable(method):
            scores = self._apply(self.rules[place].methods[label], model, fit.values, self.everyone)
        elif method in LENGTHS:
            scores = fit.length + np.log(len(self.design.models))
        else:
            penalty = PENALTIES[method](model.layout.size, self.span.n)
            # A candidate that is too large for the criterion loses, however its fit went.
            if penalty == np.inf:
                return np.full(self.count, np.inf), self.faults
            scores = penalty - 2 * fit.log_likelihood
        return scores, np.where(_succeeded(fit.status) & np.isnan(scores), NO_SCORE, fit.status)

    def _record(self, column: int, status: np.ndarray, length: np.ndarray | float, code: Words) -> None:
        """The methods are recorded in order. The first name of a `code` is "none"."""
        ok = _succeeded(status)
        self.rows.ok[:, column] = ok
        self.rows.status.places[:, column] = status
        self.codes.append(Words(code.names, ok * code.places)[:, None])
        np.copyto(self.rows.numbers[0, :, column], length, where=ok)

    def _choose(self, column: int, label: Hashable, fitted_by: str) -> None:
        models = self.design.models
        fits = [self._fit(place, fitted_by) for place in range(len(models))]
        pairs = [self._scores(label, place, fit) for place, fit in enumerate(fits)]
        scores, statuses = map(np.array, zip(*pairs, strict=True))
        # A candidate that failed might have won, so there is no choice without it.
        failed = ~_succeeded(statuses)
        place = np.where(failed.any(0), failed.argmax(0), scores.argmin(0))
        chosen = place, self.everyone
        status = np.where(~failed.any(0) & (scores.min(0) == np.inf), NO_SCORE, statuses[chosen])
        length = scores[chosen] if fitted_by in LENGTHS else np.nan
        codes = Words.joined([_codes(model, fit)[None] for model, fit in zip(models, fits, strict=True)])
        self._record(column, status, length, codes[chosen])
        self.rows.choice[:, column] = np.where(self.rows.ok[:, column], place, -1)
        self.rows.failed[:, column] = np.where(failed.any(0) & (self.faults == Status.OK), place, -1)

    @cached_property
    def _tests(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Fresh datasets from each replicate's truth, and their true log-likelihoods."""
        source = self.design.source
        assert source is not None
        ys = [self.job.draw(self.span, 1 + at).y for at in range(divergence.TEST_DATASETS)]
        at_truth = partial(self._run, divergence.log_likelihood, source, (), self.everyone, self._true_values)
        return [(y, at_truth(y)) for y in ys]

    def _divergence(self, place: int, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        source = self.design.source
        model = self.design.models[place]
        rule = self.rules[place].divergence
        assert source is not None
        true = self.groups[source].support
        fitted = self.groups[model].support
        continuous = [part.record.continuous if part.record else not part.discrete for part in (true, fitted)]
        if np.any(continuous[0] != continuous[1]) or true.censored != fitted.censored:
            return np.full(len(rows), np.nan)
        if rule is None:
            at_fit = partial(self._run, divergence.log_likelihood, model, (), rows, values)
            return (
                np.mean([at_truth[self._index(rows)] - at_fit(y) for y, at_truth in self._tests], 0)
                / self.span.n
            )

        def run(rule: divergence.Rule, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            static = (rule, source, self.job.fixed_truth(self.span))
            return self._run(divergence.mean_over_rows, model, static, rows, values, self.drawn.truth)

        divergences, is_model = run(rule, rows)
        doubted = is_model & np.isnan(divergences)
        if rule is divergence.by_shared_panels and doubted.any():
            divergences[doubted] = run(divergence.by_expectation, rows[doubted])[0]
        return np.where(is_model, divergences, np.nan)

    def _divergence_at_limit(self, place: int, fit: Estimates, rows: np.ndarray) -> np.ndarray:
        """A fit on the boundary stops just short of it, where a divergence that is infinite looks finite."""
        divergences = self._divergence(place, fit.values, rows)
        on_edge = np.flatnonzero(fit.status[self._index(rows)] == Status.BOUNDARY)
        if not len(on_edge):
            return divergences
        envelope = self.design.models[place].layout.envelope()

        def further(factor: float) -> np.ndarray:
            """With the values that are on an edge moved to `factor` times their distance from it."""
            values = fit.values
            for gap in (values - envelope.low, values - envelope.high):
                values = values + (factor - 1) * np.where(abs(gap) < ON_EDGE * fit.stderr, gap, 0)
            return self._divergence(place, values, rows[on_edge])

        near, far = map(further, (10, 100))
        # At each tenfold approach to an edge, a logarithm rises as before, and a smooth function a tenth.
        with np.errstate(invalid="ignore"):
            divergences[on_edge[divergences[on_edge] - near > np.maximum(RISE, (near - far) / 2)]] = np.inf
        return divergences

    def _numbers(
        self, place: int, method: Hashable, rows: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For one model's fits in the replicates `rows`, the places of some columns and their numbers."""
        design = self.design
        schema = self.job.schema
        fit = self.fits[place, method]
        model = design.models[place]
        metrics = self.rules[place].metrics
        names = column_names(model)
        index = self._index(rows)
        # Intervals are found from the fit as it stands, so hidden states are matched only on the way out.
        order = state_columns(model, fit, design.source, self._true_values) if design.source else None

        def matched(numbers: np.ndarray, among: np.ndarray | slice = index) -> np.ndarray:
            return numbers if order is None else np.take_along_axis(numbers, order[among], 1)

        values = matched(fit.values, slice(None))
        yield schema.places(names), values[index]
        if metrics is not None:
            yield schema.places(design.metrics), self._apply(metrics, model, values, rows)
        if design.source is not None:
            yield schema.places(["_kl"]), self._divergence_at_limit(place, fit, rows)[:, None]
        # A user's estimator has no standard errors.
        if not isinstance(method, str):
            return
        sizes = np.full(self.count, self.span.n)
        parts = tuple(ChunkSource(each, on.chunk, sizes, on.shape) for each, on in self._parts(place))
        sources = Sources(parts, self.is_plain * (len(parts) - 1), self.everyone)[index]
        assessor = Assessor(model, method, tree_take(fit, index), sources, sizes[index], in_thread=True)
        yield schema.places(names, "stderr_"), matched(assessor.stderr)
        if design.source is not None and design.labels is None and names:
            low, high = map(matched, assessor.ends(LEVEL))
            yield schema.places(names, "_covered_"), _covered(self._true_values[index], low, high)

    def _fill_numbers(self, place: int, method: Hashable, columns: list[int]) -> None:
        """Put the numbers of one model's fits wherever the methods in these `columns` used them."""
        rows = self.rows
        uses = np.array(
            [rows.ok[:, at] & (np.maximum(rows.choice[:, at], 0) == place) for at in columns], bool
        )
        needed = np.flatnonzero(uses.any(0))
        if not len(needed):
            return
        for places, numbers in self._numbers(place, method, needed):
            for column, is_used in zip(columns, uses, strict=True):
                if is_used.all():
                    rows.numbers[places, :, column] = numbers.T
                else:
                    rows.numbers[places, np.flatnonzero(is_used)[:, None], column] = numbers[is_used[needed]]

    def finished(self) -> Rows:
        design = self.design
        rows = self.rows
        for column, label in enumerate(design.methods):
            fitted_by = design.fitted_by(label)
            if fitted_by is not None and design.labels is not None:
                self._choose(column, label, fitted_by)
            else:
                fit = self._estimate(column, label) if fitted_by is None else self._fit(0, fitted_by)
                self._record(column, fit.status, fit.length, _codes(design.models[0], fit))
        methods = [design.fitted_by(label) or column for column, label in enumerate(design.methods)]
        for place, method in self.fits:
            self._fill_numbers(place, method, [at for at, name in enumerate(methods) if name == method])
        if design.source is not None:
            places = self.job.schema.places(column_names(design.source), "true_")
            rows.numbers[places] = self._true_values.T[..., None]
        return rows._replace(code=Words.joined(self.codes, 1))


def run_trials(job: Job, span: Span) -> tuple[Rows, FaultLog]:
    """A chunk's rows, and the log of its first replicates. Call it with float64 enabled."""
    blocks = []
    log: FaultLog = {}
    for part in span.split(job.capacity(span.n)):
        replicates = _Replicates(job, part)
        blocks.append(replicates.finished())
        for key, fit in replicates.fits.items():
            fitted = np.flatnonzero(fit.status < Status.MISSING_DATA)[:MIN_FAILURES]
            log.setdefault(key, (fit.status[fitted], fit.mass[fitted]))
    return as_one(blocks), log
