"""Fitting a mixture of `k` components by EM from several starts, in programs shared with `cluster`.

A program is compiled for the component alone. The number of components, the method, the scales, the
resolution and the stopping rule are its arguments, and a single dataset is padded to one of a few sizes.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.binding import bind
from mmljax.core.dataset import Data, padded_size, tree_set, tree_take
from mmljax.core.fitter import Estimates, Fitted, Fitter, Options, Prepared, Runner, refuse_counted_padding
from mmljax.core.length import cell_edge, detail
from mmljax.core.mixture.components import LEAST_ROOM, Components, MixtureProblem
from mmljax.core.mixture.em import FINE, EMResult, EMStoppingRule, begin_em, continue_em, run_em
from mmljax.core.mixture.prior import Resolution, requirements, resolution_for, scales_for
from mmljax.core.mixture.starts import STYLES, are_new, partitions, resampled, spreads
from mmljax.core.mixture.uncertainty import summarise
from mmljax.core.model import Model, Submodel
from mmljax.core.optimise.objective import ANY_METHOD, Chart, Problem, plain_chart
from mmljax.core.optimise.starts import first_start
from mmljax.core.prior.scales import Scales, counts_padding, unmet
from mmljax.core.status import Status
from mmljax.core.typing import PyTree

# Up to this many rows, an iteration's time is mostly overhead, so all such data share one compilation.
FEW_ROWS = 1024
# A cell costs far more than a density, and rounded rows are often few, so a fit by cells has these sizes too.
FEW_CELLS = (32, 256)
# The components that there is room for at first. There is less where each has more than so many numbers,
# since spare places are copied too. When the room is full it grows by a factor, which takes a compilation.
ROOM = 48
LESS_ROOM = 16
BULKY = 4096
GROWTH = 4
# A column that is on no grid is given cells of this share of its resolution, finer than any component.
EXACT = 1e-9
# Starts are compared on a sample of this many rows, in which a component of a hundredth still has twenty.
SAMPLE = 2048
# A start need only show where it is heading.
ROUGH = EMStoppingRule(60, 1e-2, checks=False)
# Every style of start is tried once, and once more for every so many components.
COMPONENTS_PER_WAVE = 3
# The datasets of a large batch that step together on a CPU. More would wait longer for the slowest. Those of
# a small batch go one at a time, which compiles sooner.
LANES = 16
# Between stages of EM a batch regroups its unfinished datasets, which costs about an iteration. A stage has
# at least this many, and otherwise this share of those so far, so that a long run has few stages.
STAGE = 10
STAGE_SHARE = 0.4

Kernel = Callable[..., PyTree]


def padded(data: Data, *, by_cells: bool = False) -> Data:
    """Add rows of weight zero to NumPy data, up to one of a few sizes. Many rows gain under a quarter."""
    n = len(data.weights)
    step = FEW_ROWS if n <= FEW_ROWS else padded_size(n) // 8 if n <= 2**14 else padded_size(n)
    few = [size for size in FEW_CELLS if by_cells and n <= size]
    index = np.arange(min(few, default=-(-n // step) * step))
    return tree_take(data, index % n)._replace(weights=np.where(index < n, data.weights[index % n], 0))


def room_for(k: int, rows: int, p: int) -> int:
    """The `max_components` of the program for `k` components of `p` parameters, on one padded dataset."""
    room = LESS_ROOM if rows + p * p > BULKY else ROOM
    while room < k:
        room *= GROWTH
    return room


def _scales(problem: Problem, data: Data, key: Array, accuracy: Array | None) -> tuple[Scales, Array, Array]:
    component = problem.model
    data = Submodel(component).data(data)
    scales = scales_for(component, data, accuracy)
    scales = {name: jnp.asarray(value, float) for name, value in scales.items()}
    is_padding_counted = counts_padding(component.scales, data) if component.scales else jnp.zeros((), bool)
    return scales, unmet(requirements(component), scales), is_padding_counted


def find_scales(
    runner: Runner, component: Model, rows: np.ndarray, accuracy: np.ndarray | None
) -> tuple[PyTree, np.ndarray]:
    """`scales_for` the datasets `rows`, and for each a flag for every requirement that they fail."""
    problem = Problem(component, "mml", careful=False, scales={})
    scales, is_unmet, is_counted = runner.run(_scales, (problem,), rows, for_each(rows, accuracy), brief=True)
    refuse_counted_padding(is_counted)
    return scales, is_unmet


def for_each(rows: np.ndarray, tree: PyTree) -> PyTree:
    """The same numbers or arrays for each of the datasets `rows`."""
    return jax.tree.map(lambda leaf: np.repeat(np.asarray(leaf)[None], len(rows), 0), tree)


def _on_task(
    problem: Problem, kernel: Kernel, by_cells: bool, data: Data, key: Array, cells: Resolution, *rest: PyTree
) -> PyTree:
    model = problem.model
    data = Submodel(model).data(data)
    if by_cells:
        model = model.with_cells(cells.width * jnp.where(cells.on_grid, 1, EXACT), data)
    # The solver would take a long fall for a collapse, but a component may start far from its rows.
    problem = replace(problem, model=model, traced_terms=problem.terms._replace(guarded=np.False_))
    return kernel(MixtureProblem(problem, data, key, cells).with_several(False), *rest)


def _set_up(
    problem: Problem, by_cells: bool, data: Data, key: Array, accuracy: Array | None
) -> tuple[Resolution, Array, Chart]:
    def pooled_start(task: MixtureProblem) -> Chart:
        return plain_chart(first_start(task.problem, task.data, task.key, {}), task.problem.layout.size)

    seen = Submodel(problem.model).data(data)
    resolution = resolution_for(problem.model, seen, problem.scales, accuracy, problem.terms.fisher)
    return resolution, spreads(data), _on_task(problem, pooled_start, by_cells, data, key, resolution)


class MixturePrograms(NamedTuple):
    """What the user and each of some datasets fix for every kernel. It holds no data and no program."""

    problem: Problem  # The component's, with the mixture's scales for every dataset of the chunk.
    by_cells: bool
    row_count: int  # The rows of each whole dataset. A runner may hold only a sample of them.
    rows: np.ndarray  # Where the datasets are in the chunk. The fields below have an entry for each.
    resolution: Resolution
    units: np.ndarray  # The spreads of the columns.
    start: Chart  # For one component that holds every row.

    @classmethod
    def set_up(
        cls, runner: Runner, problem: Problem, rows: np.ndarray, accuracy: np.ndarray | None, by_cells: bool
    ) -> "MixturePrograms":
        example = runner.dataset(0)
        problem = replace(problem, model=bind(problem.model, example))
        widths = for_each(rows, accuracy)
        arrays = runner.run(_set_up, (problem, by_cells), rows, widths, any_method=True, brief=True)
        return cls(problem, by_cells, len(example.weights), rows, *arrays)

    def run(self, runner: Runner, kernel: Kernel, *arguments: PyTree, ahead: bool = False) -> PyTree:
        """`kernel(task, *arguments)` for each dataset. With `ahead`, it only starts to compile."""
        call = runner.prepare if ahead else runner.run
        # A search on few rows takes less time than optimising its programs would.
        how = {
            "lanes": LANES if runner.is_large else 1,
            "any_method": True,
            "brief": self.row_count <= FEW_ROWS,
        }
        static = (self.problem, kernel, self.by_cells)
        return call(_on_task, static, self.rows, self.resolution, *arguments, **how)

    def select(self, places: np.ndarray) -> "MixturePrograms":
        arrays = (self.rows, self.resolution, self.units, self.start)
        return MixturePrograms(self.problem, self.by_cells, self.row_count, *tree_take(arrays, places))

    def alone(self, place: int) -> "MixturePrograms":
        """Those of one dataset, for a runner that holds nothing else."""
        one = self.select(np.array([place]))
        problem = replace(self.problem, scales=tree_take(self.problem.scales, one.rows))
        return one._replace(problem=problem, rows=np.zeros(1, int))

    def carefully(self) -> "MixturePrograms":
        return self._replace(problem=replace(self.problem, careful=True))


def _rounded_up(k: int) -> int:
    return -(-k // LEAST_ROOM) * LEAST_ROOM


def _least_room(k: int, p: int) -> int:
    """The `max_components` for a batch, and for standard errors, whose cost grows as its square."""
    return k if p * p > BULKY else _rounded_up(k)


def copies(charts: Chart, k: int, room: int) -> Components:
    """For each dataset, `k` equal components at its chart."""
    zeros = np.zeros((len(charts.anchor), room))
    charts = jax.tree.map(lambda leaf: np.repeat(leaf[:, None], room, 1), charts)
    return Components(np.full(len(zeros), k), charts, zeros - np.log(k), zeros, zeros.astype(bool))


def _has_stages(runner: Runner) -> bool:
    """On a card a finished dataset's lane costs nothing, and copying the state between stages would."""
    return runner.is_large and not runner.is_on_card


def prepare_search(programs: MixturePrograms, runner: Runner, start: Components, labels: np.ndarray) -> None:
    """Start to compile EM, which takes longest, and trace the starts' program meanwhile."""
    rows = programs.rows
    rule = for_each(rows, FINE)
    if not _has_stages(runner):
        programs.run(runner, run_em, start, labels, rule, ahead=True)
    else:
        rounds = programs.run(runner, begin_em, start, ahead=True)
        programs.run(runner, continue_em, rounds, labels, rule, for_each(rows, STAGE), ahead=True)
    programs.run(runner, partitions, start, programs.units, *for_each(rows, (0, 0, 0)), ahead=True)


def _by_em(
    programs: MixturePrograms, runner: Runner, start: Components, labels: np.ndarray, rule: EMStoppingRule
) -> EMResult:
    """`run_em` for each dataset. A CPU runs a large batch in stages, so that few wait for a slow one."""
    rules = for_each(programs.rows, rule)
    if not _has_stages(runner):
        return programs.run(runner, run_em, start, labels, rules)
    rounds = programs.run(runner, begin_em, start)
    rounds, result = programs.run(runner, continue_em, rounds, labels, rules, for_each(programs.rows, STAGE))
    state = rounds.state
    while (state.is_pausing | ~state.is_finished).any():
        # The check at the end of a round is costly, so it waits until every dataset needs it.
        is_iterating = ~state.is_pausing & ~state.is_finished
        places = np.flatnonzero(is_iterating if is_iterating.any() else state.is_pausing)
        iterations = np.maximum(STAGE, STAGE_SHARE * state.iterations).astype(int)
        arguments = tree_take((rounds, labels, rules, iterations), places)
        tree_set((rounds, result), places, programs.select(places).run(runner, continue_em, *arguments))
    return result


def _best_start(programs: MixturePrograms, runner: Runner, k: int, room: int) -> Components:
    """For each dataset, the shortest mixture that a few iterations reach from any start."""
    rows = programs.rows
    together = np.zeros((len(rows), min(programs.row_count, SAMPLE)), int)
    one = copies(programs.start, 1, room)
    prepare_search(programs, runner, one, together)
    pooled = _by_em(programs, runner, one, together, ROUGH).last.components
    start = copies(tree_take(pooled.chart, np.s_[:, 0]), k, room)

    def of_wave(wave: int) -> tuple[Components, np.ndarray]:
        numbers = for_each(rows, (wave, len(STYLES), _rounded_up(k)))
        found = programs.run(runner, partitions, start, programs.units, *numbers)
        # Starts of one style take about as many iterations, so they step together.
        styles, places = np.nonzero(are_new(found, k, len(STYLES)).T)
        labels = found.labels[places, styles].astype(int)
        result = _by_em(programs.select(places), runner, tree_take(start, places), labels, ROUGH)
        order = np.lexsort((result.check.length, places))
        winners = order[np.searchsorted(places[order], np.arange(len(rows)))]
        return tree_take((result.last.components, result.check.length), winners)

    results = map(of_wave, range(1, 2 + k // COMPONENTS_PER_WAVE))
    best, shortest = next(results)
    for components, length in results:
        is_better = length < shortest
        tree_set((best, shortest), is_better, tree_take((components, length), is_better))
    return best


def _start(programs: MixturePrograms, runner: Runner, k: int, room: int) -> Components:
    if k == 1:
        return copies(programs.start, 1, room)
    if programs.row_count <= SAMPLE:
        return _best_start(programs, runner, k, room)
    starts = [
        _best_start(programs.alone(place), runner.on_dataset(resampled(runner.dataset(row), SAMPLE)), k, room)
        for place, row in enumerate(programs.rows)
    ]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *starts)


def converged(programs: MixturePrograms, runner: Runner, components: Components) -> EMResult:
    """Run EM to the end, and again with adaptive quadrature where the Fisher information needs that."""
    unlabelled = np.full((len(programs.rows), programs.row_count), -1)
    result = _by_em(programs, runner, components, unlabelled, FINE)
    again = np.flatnonzero(result.status == Status.INEXACT_FISHER)
    if len(again):
        start = tree_take(result.last.components, again)
        tree_set(
            result, again, _by_em(programs.select(again).carefully(), runner, start, unlabelled[again], FINE)
        )
    if programs.problem.has_length:
        # The formula's derivatives are known to exist now, so the other methods can share this program.
        programs.problem.model.cache[ANY_METHOD] = True
    return result


def order_of(result: EMResult, k: int) -> np.ndarray:
    """The places of the components in use, in order of the first element of their first parameter."""
    return np.argsort(result.values[..., :k, 0], axis=-1, kind="stable")


def estimates_of(
    programs: MixturePrograms, runner: Runner, model: Model, result: EMResult, *, by_density: bool = False
) -> Estimates:
    """The estimates of the mixture `model`. With `by_density`, the log-likelihood ignores any cells."""
    places = model.likelihood.exchangeable
    assert places is not None
    k = len(places)
    layout = programs.problem.layout
    last = result.last
    check = result.check
    count = len(programs.rows)
    order = order_of(result, k)[:, np.minimum(np.arange(_least_room(k, layout.size)), k - 1)]
    index = np.arange(count)[:, None], order
    components = last.components.taken(index, np.full(count, k))
    widths = np.where(check.is_region[:, None], check.excess.width[index], 1)
    components = components._replace(chart=components.chart.scaled(widths[..., None, None]))
    summary = programs.run(runner, summarise, components, last.counts[index])

    def flat(of_components: np.ndarray) -> np.ndarray:
        values = np.empty((count, places.size))
        values[:, places] = of_components[:, :k]
        return values

    # The model's coordinates are all the weights but the last, and then each parameter of every component.
    table = np.arange(k * (layout.size + 1)).reshape(k, -1)
    coordinates = np.concatenate([table[:-1, 0], *(table[:, 1:][:, by].ravel() for by in layout.steps)])
    p = model.layout.size
    at_estimate = -np.asarray(last.cost)
    by_regions = detail(at_estimate, k - 1) + check.excess.detail.sum(1)
    of_data = np.where(check.is_region, by_regions, detail(at_estimate, p))
    has_length = programs.problem.has_length
    length, of_data, bare = np.where(has_length, [check.length, of_data, last.bare], np.nan)
    values = flat(summary.values)
    is_coded = np.isfinite(values).all(1) & summary.is_inside
    is_coded &= np.isfinite(length + of_data) | (not has_length)
    log_likelihood = summary.log_density if by_density else summary.log_likelihood
    return Estimates(
        values=values,
        stderr=flat(summary.stderr),
        covariance=summary.covariance[:, coordinates[:, None], coordinates],
        centre=flat(summary.centre),
        spread=flat(summary.spread),
        length=length,
        detail=of_data,
        mml87=bare,
        log_likelihood=log_likelihood,
        error=np.linalg.norm(last.error, axis=1),
        status=np.where(~is_coded & (result.status == Status.OK), Status.NOT_CODED, result.status),
        region=np.asarray(check.is_region),
        steps=np.asarray(result.iterations),
        mass=np.ones(count),
        undetermined=np.zeros(values.shape, bool),
        precision=flat(summary.labelled_stderr) * cell_edge(p),
        cost=-log_likelihood - summary.log_prior,
    )


@dataclass(frozen=True, kw_only=True)
class EMFitter(Fitter[Runner]):
    """The fitter of a model whose one submodel is its component."""

    k: int
    by_inferred_cells: bool = False  # Whether each dataset is fitted by the cells of its own grid.
    name: str = "mixture"
    methods: tuple[str, ...] = ("mml", "ml", "map")
    fisher: str = "each component's own, on its share of the rows"
    fits_cells: bool = True

    def _by_cells(self, model: Model) -> bool:
        return self.by_inferred_cells or model.accuracy is not None

    def _padded(self, runner: Runner, model: Model) -> Runner:
        """A single dataset takes the shape that `cluster` gives it, so that the two share their programs."""
        if not runner.is_single:
            return runner
        data = model.submodels[0].data(runner.dataset(0))
        return runner.on_dataset(padded(tree_take(data, data.weights > 0), by_cells=self._by_cells(model)))

    def prepare(self, runner: Runner, options: Options, rows: np.ndarray) -> Prepared:
        model = options.problem.model
        accuracy = None if model.accuracy is None else options.accuracy
        scales, is_unmet = find_scales(self._padded(runner, model), model.submodels[0].model, rows, accuracy)
        is_suitable = ~is_unmet.any(1) & (scales["observations"] >= self.k)
        return Prepared(scales | {"several": np.full(len(rows), float(self.k > 1))}, is_suitable)

    def fit(self, runner: Runner, options: Options, rows: np.ndarray, start: None) -> Fitted:
        model = options.problem.model
        runner = self._padded(runner, model)
        problem = replace(options.problem, model=model.submodels[0].model)
        programs = MixturePrograms.set_up(runner, problem, rows, options.accuracy, self._by_cells(model))
        p = problem.layout.size
        is_shared = runner.is_single and p * p <= BULKY
        room = room_for(self.k, programs.row_count, p) if is_shared else _least_room(self.k, p)
        result = converged(programs, runner, _start(programs, runner, self.k, room))
        return Fitted.of(estimates_of(programs, runner, model, result, by_density=self.by_inferred_cells))

    def inferred_grid(self, scales: PyTree) -> np.ndarray:
        return scales["resolution"] * scales["on_grid"]

    def on_grid(self, model: Model) -> Model:
        twin = copy.copy(model)
        twin.code = replace(self, by_inferred_cells=True)
        return twin
