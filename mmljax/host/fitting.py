"""`fit` and `fit_many`."""

import math
import operator
from collections.abc import Mapping
from typing import SupportsIndex

import numpy as np
import optax
from numpy.typing import ArrayLike
from tqdm.auto import tqdm

from mmljax.core.binding import BoundModel, bind, up_to_date
from mmljax.core.dataset import tree_set
from mmljax.core.errors import DataError, FitError, ModelError
from mmljax.core.fitter import Estimates, Options
from mmljax.core.model import Model
from mmljax.core.optimise.objective import METHODS, Problem
from mmljax.core.optimise.scoring import scoring
from mmljax.core.settings import in_float64
from mmljax.core.status import EXPLANATIONS, MODEL_FAULTS, Status, is_among
from mmljax.host.audit.likelihood import fault_in_model
from mmljax.host.data.accuracy import cells_of, too_coarse
from mmljax.host.data.datasets import Datasets, many_datasets, one_dataset
from mmljax.host.data.groups import Group
from mmljax.host.data.intervals import one_sided_note
from mmljax.host.divided import DividedFits
from mmljax.host.fitters.dense import DENSE
from mmljax.host.fitters.minimiser import Minimiser
from mmljax.host.fitters.modes import find_modes
from mmljax.host.fitters.moving import has_walls, sampled
from mmljax.host.fitters.pipeline import fit_recorded, fitter_of, refusal
from mmljax.host.fitters.regions import as_pairs, find_pieces
from mmljax.host.fitters.solver_checks import fails_within
from mmljax.host.impossible import ruled_out_note
from mmljax.host.records import blank_estimates, blank_like, width_of
from mmljax.host.results import Fit, Fits
from mmljax.host.runtime.devices import in_parallel, thread_count
from mmljax.host.runtime.engine import Engine
from mmljax.host.runtime.shapes import SINGLE, Shape, shape_for
from mmljax.host.smc.posterior import check_dimension
from mmljax.host.sources import Keeper

# The datasets of a group, from a start up to a stop, which one thread fits together.
Task = tuple[Group, Shape, int, int]

# When this many sound datasets in a row find the same fault in a model, the fault is not in the data.
MIN_FAILURES = 64
# Up to this many tables of one design are fitted singly, since single fits of any width share their programs.
FEW_DATASETS = 16
# The seconds of work after which a progress bar appears.
PROGRESS_DELAY = 2.0


def whole_number(value: object, name: str, least: int) -> int:
    """An option that must be an integer."""
    if isinstance(value, bool) or not isinstance(value, SupportsIndex) or not least <= int(value) < 2**63:
        raise ValueError(f"`{name}` must be an integer of at least {least}, not {value!r}.")
    return operator.index(value)


def progress_bar(total: int, progress: bool | None) -> tqdm:
    """By default it shows only on long work, in a terminal or a notebook."""
    disable = None if progress is None else not progress
    return tqdm(total=total, unit=" datasets", disable=disable, delay=0 if progress else PROGRESS_DELAY)


def options_for(
    model: Model,
    method: str,
    *,
    init: Mapping[str, ArrayLike] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int | None = None,
    seed: int = 0,
) -> Options:
    """A fit's options, checked. Call it with float64 enabled."""
    if method not in METHODS:
        raise ValueError(f"`method` must be one of {METHODS}, not {method!r}.")
    fitter = fitter_of(model)
    if method not in fitter.methods:
        raise ModelError(f"The model's own code serves the methods {fitter.methods}, not {method!r}.")
    if not fitter.takes_options and any(option is not None for option in (init, optimizer, max_steps)):
        raise ModelError("The model brings its own code, which takes no `init`, `optimizer` or `max_steps`.")
    if method == "mekld":
        check_dimension(model)
        if optimizer is not None or max_steps is not None:
            raise ValueError('method="mekld" takes no `optimizer` or `max_steps`.')
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(f"`optimizer` must be an optax optimiser, such as optax.lbfgs(), not {optimizer!r}.")
    if isinstance(model.init, Mapping):
        model.layout.check_inside(model.init, "init")
    values = {} if init is None else model.layout.check_inside(init, "init")
    return Options(
        Problem(model, method),
        {name: np.asarray(value) for name, value in values.items()},
        None if optimizer is scoring() else optimizer,
        None if max_steps is None else whole_number(max_steps, "max_steps", 1),
        whole_number(seed, "seed", 0),
    )


def raise_if_model_error(status: np.ndarray, mass: np.ndarray) -> None:
    """Raise if every dataset that was fitted found a fault in the model."""
    fitted = status < Status.MISSING_DATA
    if fitted.any() and is_among(status[fitted], MODEL_FAULTS).all():
        raise fault_in_model(Status(status[fitted][0]), mass[fitted][0])


def failure(partial: Fit) -> FitError | DataError:
    if partial.estimates.status[0] == Status.UNSUITABLE:
        return refusal(partial.model, partial.scales)
    if partial.estimates.status[0] == Status.TOO_COARSE:
        return too_coarse()
    named = f" The data do not determine {', '.join(partial.undetermined)}." if partial.undetermined else ""
    if partial.sources is not None:
        model = partial.sources.parts[0].model
        if partial.estimates.status[0] == Status.NO_START:
            named += ruled_out_note(model, partial.dataset)
        named += one_sided_note(model, partial.sources.dataset(0))
    explanation = EXPLANATIONS[Status[partial.status.upper()]]
    return FitError(f"The fit failed ({partial.status}): {explanation}.{named}", partial)


def _tasks(group: Group, model: Model, chunk_size: int | None) -> list[Task]:
    """Equal chunks, in a multiple of the number of threads, keep every core busy to the end."""
    count = group.count
    loops = model.unrounded.loops_over_rows
    shape = shape_for(count, group.rows, group.dataset_bytes, width_of(model), chunk_size, loops=loops)
    # A card takes as long over a chunk that is partly empty.
    threads = 1 if shape.for_card else min(thread_count(), math.ceil(count / shape.lanes))
    chunks = threads * math.ceil(count / (threads * shape.capacity))
    size = min(math.ceil(count / chunks), chunk_size or count)
    return [(group, shape, start, min(start + size, count)) for start in range(0, count, size)]


def _bound_for_results(model: Model, datasets: Datasets) -> BoundModel:
    """A result's model is that of exact values, even if some were censored."""
    example = datasets.groups[0].example
    if model.uncensored is None:
        return bind(model, example)
    return bind(model.uncensored, example._replace(y=example.y[:, 0]))


def _fit_divided(
    options: Options, datasets: Datasets, accuracy: object, chunk_size: int | None, progress: bool | None
) -> Fits:
    """Tables with different levels are fitted design by design. A start serves those that have its shape."""
    each = []
    for _, part, _ in datasets.parts:
        shapes = {name: space.shape for name, space in part.model.params.items()}
        init = {name: value for name, value in options.init.items() if value.shape == shapes.get(name)}
        own = options.with_model(part.model)._replace(init=init)
        size = 1 if len(part) <= FEW_DATASETS else chunk_size
        each.append(fit_datasets(own, part, accuracy=accuracy, chunk_size=size, progress=progress))
    bound = _bound_for_results(options.problem.model, datasets)
    return DividedFits.of(datasets, each, bound, datasets.schema(accuracy))


def fit_datasets(
    options: Options,
    datasets: Datasets,
    *,
    accuracy: object = None,
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> Fits:
    """Fit datasets that have been read, a chunk to a thread. Call it with float64 enabled."""
    model = options.problem.model
    if datasets.parts:
        return _fit_divided(options, datasets, accuracy, chunk_size, progress)
    chunk_size = None if chunk_size is None else whole_number(chunk_size, "chunk_size", 1)
    accuracy_cost = datasets.accuracy_cost(accuracy)
    route = model.route(datasets.example_x)
    options = options._replace(accuracy=datasets.widths(accuracy))
    tasks = [task for group in datasets.groups for task in _tasks(group, model, chunk_size)]
    keeper = Keeper(datasets.groups)

    def work(task: Task) -> tuple[np.ndarray, Estimates]:
        group, shape, start, stop = task
        chunk = group.chunk(start, stop)
        cells = cells_of(group, options.accuracy)
        engine = Engine(chunk, shape, options.seed)
        estimates = fit_recorded(engine, options.with_model(group.model), cells)
        keeper.keep(group, chunk, start, shape, cells)
        return chunk.positions, estimates

    estimates = blank_estimates(len(datasets), model)._replace(by_cells=np.zeros(len(datasets), bool))
    estimates.status[:] = Status.EMPTY
    fitted = 0
    with progress_bar(len(datasets), progress) as bar:
        for number, (positions, part) in enumerate(in_parallel(work, tasks)):
            if number == 0:
                estimates = estimates._replace(scales=blank_like(len(datasets), part.scales))
            tree_set(estimates, positions, part)
            bar.update(len(positions))
            before = fitted
            fitted += (part.status < Status.MISSING_DATA).sum()
            if before < MIN_FAILURES <= fitted:
                raise_if_model_error(estimates.status, estimates.mass)
    raise_if_model_error(estimates.status, estimates.mass)
    return Fits(
        bound=_bound_for_results(model, datasets),
        schema=datasets.schema(accuracy),
        method=options.problem.method,
        estimates=estimates,
        route=route,
        observations=datasets.observations,
        accuracy_cost=accuracy_cost,
        missing=datasets.missing,
        keys=datasets.keys,
        sources=keeper.sources(),
    )


def fit(
    model: Model,
    y: object,
    x: object = None,
    *,
    method: str = "mml",
    weights: object = None,
    accuracy: ArrayLike | None = None,
    init: Mapping[str, ArrayLike] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int | None = None,
    seed: int = 0,
) -> Fit:
    """Fit a model to one dataset.

    Args:
        model: The model.
        y: The observations, on the first axis of anything array-like. For a formula, the whole table.
        x: Their covariates: an array, a frame, or a dict of arrays.
        method: `"mml"`, whose length is safe to compare; `"mml87"`, the bare formula; `"ml"`; `"map"`; or
            `"mekld"`, which has the least posterior-expected Kullback-Leibler divergence.
        weights: Frequencies. A weight of 3 is the row three times. For a formula it may name a column.
        accuracy: The width to which continuous data are recorded: one number, or one for each column.
        init: Starting values for some or all of the parameters.
        optimizer: Any optax optimiser, in place of `scoring()`.
        max_steps: The most steps that the optimiser may take.
        seed: For restarts, and for the Monte Carlo route.

    Raises:
        DataError, ModelError: With the cause and the fix.
        FitError: If the fit does not converge. Its `fit` holds the last point reached.

    Examples:
        >>> import mmljax as mml, numpyro.distributions as dist
        >>> coin = mml.Model.from_distributions({"p": dist.Beta(1, 1)}, lambda t: dist.Bernoulli(t["p"]))
        >>> print(mml.fit(coin, [1, 0, 1, 1]).params["p"].round(4))  # (3 + ½) / (4 + 1)
        0.7
    """
    with in_float64(), up_to_date(model):
        datasets = one_dataset(model, y, x, weights)
        options = options_for(
            datasets.model, method, init=init, optimizer=optimizer, max_steps=max_steps, seed=seed
        )
        fits = fit_datasets(options, datasets, accuracy=accuracy, progress=False)
    if fits.ok[0]:
        return fits[0]
    with datasets.in_users_terms():
        raise failure(fits.partial(0))


def fit_many(
    model: Model,
    ys: object,
    xs: object = None,
    *,
    x: object = None,
    method: str = "mml",
    weights: object = None,
    accuracy: ArrayLike | None = None,
    init: Mapping[str, ArrayLike] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int | None = None,
    seed: int = 0,
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> Fits:
    """Fit a model to many datasets, on every core and device. Each gets what `fit` would give it.

    A dataset that is faulty, or whose fit fails, gets `ok=False`, a `status` that says why, and NaN.

    Args:
        ys: An array with datasets on its first axis, or a list of datasets of any lengths. Or a pandas
            groupby or a dict, whose keys the result keeps.
        xs: Covariates for each dataset. If `ys` has keys, a groupby or a dict with the same ones.
        x: Covariates that all the datasets share.
        weights: Frequencies for each dataset, given as `xs` is, or one vector for all.
        chunk_size: The most datasets that one thread holds at a time. It changes no result.
        progress: Whether to show a progress bar. By default, on long work in a terminal or a notebook.
        model, method, accuracy, init, optimizer, max_steps, seed: As for `fit`.
    """
    with in_float64(), up_to_date(model):
        datasets = many_datasets(model, ys, xs, x, weights)
        options = options_for(
            datasets.model, method, init=init, optimizer=optimizer, max_steps=max_steps, seed=seed
        )
        return fit_datasets(options, datasets, accuracy=accuracy, chunk_size=chunk_size, progress=progress)


def posterior_regions(model: Model, datasets: Datasets, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Normal regions `layout.move(anchor, basis @ z)` around the best modes of one dataset's posterior.

    They are in `model.prior_support.layout`, best first. There are none if the posterior is improper.
    """
    with in_float64():
        options = options_for(model, "mml", seed=seed)
        rows = np.zeros(1, int)
        engine = Engine(datasets.groups[0].chunk(0, 1), SINGLE, options.seed)
        scales, _, start = DENSE.prepare(engine, options, rows)
        minimiser = Minimiser(engine, options.with_scales(scales).problem)
        if has_walls(engine, minimiser.problem):
            draws = sampled(minimiser, rows, start)
            return [(draws.chart.anchor[0], draws.chart.basis[0])] if draws.status[0] == Status.OK else []
        regions = as_pairs(find_pieces(minimiser, rows, find_modes(minimiser, rows, start), start))
        if regions and fails_within(minimiser, *regions[0]):
            raise FitError(f"The posterior cannot be found: {EXPLANATIONS[Status.SOLVER_FAILED]}.")
        return regions
