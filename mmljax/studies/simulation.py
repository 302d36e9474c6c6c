"""`simulate`, and the checks of its arguments."""

import os
import warnings
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from mmljax.core.binding import up_to_date
from mmljax.core.dataset import map_in_order
from mmljax.core.errors import ModelError
from mmljax.core.model import Model
from mmljax.core.optimise.objective import METHODS
from mmljax.core.settings import in_float64
from mmljax.core.template import sharing_covariates
from mmljax.core.typing import UserFunction
from mmljax.core.user_code import accepts
from mmljax.host.comparison import check_measures, check_proper, naming
from mmljax.host.data.datasets import Datasets
from mmljax.host.data.groupings import groupings_of, with_labels
from mmljax.host.fitters.pipeline import first_scales
from mmljax.host.fitting import MIN_FAILURES, raise_if_model_error, whole_number
from mmljax.host.sampling import NOT_DRAWN, fixed_covariates, through_readers
from mmljax.studies.design import LENGTHS, PENALTIES, Design, Drawn, built
from mmljax.studies.dispatch import Dispatcher
from mmljax.studies.fingerprint import check_repeatable, fingerprint
from mmljax.studies.job import Job
from mmljax.studies.reuse import Reuse
from mmljax.studies.store import ChunkStore, Directory, Manifest
from mmljax.studies.study import Study
from mmljax.studies.table import Span
from mmljax.studies.trial import FaultLog

# A replicate's number enters its key as 32 bits.
MAX_REPLICATES = 2**32
# The replicates that are drawn to check the models against, before any work.
PREVIEW = 8


def _functions(given: object, name: str, arguments: tuple[str, ...]) -> dict[Any, UserFunction]:
    form = f"({', '.join(arguments)})"
    if given is not None and not isinstance(given, Mapping):
        raise ValueError(f"`{name}` must be a dict from name to a function of {form}, not {given!r}.")
    for label, function in (given or {}).items():
        if not callable(function) or not accepts(function, len(arguments)):
            raise ValueError(f"`{name}[{label!r}]` must be a function of {form}.")
    return dict(given or {})


def _methods(
    methods: object, criteria: dict[Hashable, UserFunction], choosing: bool
) -> tuple[dict[Hashable, str | UserFunction], list[str]]:
    """All the methods that are to run, and the labels of those that were not asked for."""
    if not isinstance(methods, Mapping):
        names = list(methods) if isinstance(methods, Sequence) and not isinstance(methods, str) else [methods]
        if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
            raise ValueError(
                f"`methods` must list different names, not {methods!r}. To pass an estimator, give it a name "
                'in a dict: {"mml": "mml", "mine": function}.'
            )
        methods = dict(zip(names, names, strict=True))
    known = (*LENGTHS, *PENALTIES) if choosing else METHODS
    for method in methods.values():
        if not (method in known if isinstance(method, str) else callable(method) and not choosing):
            raise ValueError(
                f"With `candidates`, a method must be one of {known}, not {method!r}. Pass other "
                "rules as `criteria`."
                if choosing
                else f"A method must be one of {known} or a function (y, x) -> params, not {method!r}."
            )
    if criteria and not choosing:
        raise ValueError("`criteria` choose between models. Pass `candidates` too.")
    if not methods and not choosing:
        raise ValueError('`methods` is empty. Name at least one, such as "mml".')
    added = choosing and PENALTIES.keys().isdisjoint(methods.values())
    standard = {name: name for name in PENALTIES if added and name not in methods and name not in criteria}
    clashes = [label for label in criteria if label in methods]
    if clashes:
        raise ValueError(f"{clashes[0]!r} names both a method and a criterion. Rename one of them.")
    return {**methods, **standard, **criteria}, list(standard)


def _check_source(model: object, truth: object, generate: object, x: object, candidates: object) -> None:
    if (truth is None) == (generate is None):
        raise ValueError(
            "Pass one of `truth`, the parameters at which the model generates the data, and `generate`, a "
            "function (key, n) -> (y, x)."
        )
    needless = model is None and truth is None and candidates is not None
    if not (needless or isinstance(model, Model)):
        raise ModelError(
            f"`model` must be an mml.Model, not {type(model).__name__}. It may be None only with both "
            "`generate` and `candidates`."
        )
    models = list(candidates.values()) if isinstance(candidates, Mapping) else []
    if candidates is not None and not (models and all(isinstance(each, Model) for each in models)):
        raise ModelError(
            '`candidates` must be a dict from label to mml.Model, such as {"null": a, "full": b}.'
        )
    if generate is not None and x is not None:
        raise ValueError("`generate` returns the covariates too, so leave `x` out.")
    for name, function in (("generate", generate), ("x", x if callable(x) else None)):
        if function is not None and not (callable(function) and accepts(function, 2)):
            raise ValueError(f"`{name}` must be a function of (key, n).")


def _as_ordinary(
    model: Model | None, candidates: Mapping[Any, Model] | None, x: object
) -> tuple[Model | None, Mapping[Any, Model] | None, object]:
    """The arguments, with each model that takes a whole table turned into an ordinary one."""
    sources = [] if model is None else [model]
    # A candidate that is the source must stay so, to be built for the same truth.
    models = list(dict.fromkeys([*sources, *(candidates or {}).values()]))
    ordinary, x = through_readers(models, x)
    plain = dict(zip(models, ordinary, strict=True))
    return model and plain[model], candidates and {label: plain[one] for label, one in candidates.items()}, x


def _sizes(n: int | Sequence[int] | None) -> list[int]:
    sizes = [] if n is None else [whole_number(size, "n", 1) for size in (n if np.ndim(n) else [n])]  # type: ignore[union-attr]
    if n is not None and (not sizes or len(set(sizes)) < len(sizes)):
        raise ValueError(f"`n` must be one size or a list of different sizes, not {n!r}.")
    return sizes


def _check_models(job: Job) -> None:
    """Refuse what no amount of work could mend. This also records the generators, for `Study.dataset`."""
    check_repeatable(job)
    checked = []
    for n, design in sorted(job.designs.items()):
        drawn = job.draw(Span(0, n, 0, PREVIEW))
        if design.source is not None and not design.source.unrounded.has_sampler and np.isnan(drawn.y).all():
            raise ModelError(NOT_DRAWN)
        if design.labels is not None and job.written[n].models not in checked:
            checked.append(job.written[n].models)
            _check_candidates(job, design, drawn)


def _check_candidates(job: Job, design: Design, drawn: Drawn) -> None:
    candidates = dict(zip(design.labels or [], design.models, strict=True))
    if any(method in LENGTHS for method in design.methods.values()):
        for label, model in candidates.items():
            with naming(label):
                check_proper(model, first_scales(job.group(model, drawn)))
    sizes = np.full(PREVIEW, float(drawn.y.shape[1]))
    try:
        check_measures({label: Datasets([job.group(m, drawn)], sizes) for label, m in candidates.items()})
    except ModelError as error:
        cause = str(error).partition(" Pass `accuracy`")[0]
        raise ModelError(f"{cause} Make all the candidates discrete, or all continuous.") from None


def _check_faults(labels: list[Hashable] | None, log: FaultLog, least: int) -> None:
    """Raise a fault that all of the first fits find. That is the model's, and would fail every fit."""
    for (place, _), (status, mass) in log.items():
        if len(status) >= least:
            with naming(labels[place]) if labels else nullcontext():
                raise_if_model_error(status, mass)


def _fill(dispatcher: Dispatcher, store: ChunkStore) -> None:
    job = dispatcher.job
    gaps = store.missing(*job.spans)
    left = sum(span.size for span in job.spans)
    first: FaultLog = {}
    with closing(dispatcher.run(gaps, encoded=store.takes_encoded)) as results:
        for span, content, log in results:
            for key, (status, mass) in log.items():
                before = first.get(key, (status[:0], mass[:0]))
                if len(before[0]) < MIN_FAILURES:
                    first[key] = np.append(before[0], status), np.append(before[1], mass)
            left -= span.size
            # A study that has been done whole is judged even if it is small.
            _check_faults(job.design.labels, first, MIN_FAILURES if left else 1)
            store.add(span, content)


def _stored(dispatcher: Dispatcher, path: Path) -> Study:
    """Nothing is written, not even the lock, unless rows must be added and are known to belong."""
    job = dispatcher.job
    given = Manifest(job.schema, fingerprint(job), job.replicates)
    store = Directory.at(path, given)
    reuse = Reuse(dispatcher, store, given)
    change = None
    if store.has_manifest and not store.missing(*job.spans):
        if change := reuse.check_showing():
            warnings.warn(
                f"{path} was made by other versions of mmljax or JAX, and today's give other rows: {change}. "
                "These are the stored rows. For today's, choose another `path`.",
                stacklevel=3,
            )
    else:
        reuse.check_adding()
        with store.writing(given):
            _fill(dispatcher, store)
    if store.strays:
        warnings.warn(
            f"{path} holds chunks that are damaged or of another study, {len(store.strays):,} in all, "
            f"such as {min(store.strays)}. They were left alone, and not read.",
            stacklevel=3,
        )
    return Study(job.replicates, job.schema, store, job, is_outdated=change is not None)


def simulate(
    model: Model | None,
    *,
    replicates: int,
    truth: Mapping[str, ArrayLike] | Sequence[Mapping[str, ArrayLike]] | str | None = None,
    generate: UserFunction | None = None,
    n: int | Sequence[int] | None = None,
    x: object = None,
    censor: UserFunction | None = None,
    methods: Sequence[str] | Mapping[Any, str | UserFunction] = ("mml",),
    candidates: Mapping[Any, Model] | None = None,
    criteria: Mapping[Any, UserFunction] | None = None,
    metrics: Mapping[str, UserFunction] | None = None,
    seed: int = 0,
    path: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> Study:
    """Run estimators, or rules for choosing a model, on many simulated datasets.

    A replicate whose data are faulty, or whose fit fails, gets `ok=False`, a `status` that says why, and NaN.

    Args:
        model: It generates the data at `truth`, and is fitted to them unless there are `candidates`.
        replicates: The number of datasets at each setting and size.
        truth: A dict of parameters; a list of them, one for each setting; or `"prior"`, to draw them afresh.
        generate: In place of `truth`, a JAX function `(key, n) -> (y, x)`.
        n: One size, or a list of them.
        x: Covariates that all replicates share, or a JAX function `(key, n)` that draws each one's. For
            models with formulas, a table.
        censor: A JAX function `(key, y)` or `(key, y, x)`, to `between(low, high)`: what is recorded of `y`.
        methods: Names, as for `fit`; or a dict from label to a name or a JAX estimator `(y, x) -> params`.
            With `candidates` the names are "mml", "mml87", "aic", "aicc", "bic" and "hq". The last four are
            all added unless some of them are named, or a candidate's own code has no "ml".
        candidates: Models to choose between, by label, with equal prior probabilities.
        criteria: More rules for choosing, by label: JAX functions `(model, ml_params, y, x)`. The least wins.
        metrics: Columns, by name: JAX functions `(model, params, truth)` of the model fitted or chosen.
        seed: A replicate's data depend only on this, its setting, its size and its number.
        path: A directory that keeps each finished chunk. The same call resumes or extends the study.
        executor: Any `concurrent.futures.Executor`, such as Dask's `client.get_executor()`, to do the work.
        chunk_size: The replicates in one task, and in one file. It changes no result.
        progress: Whether to show a progress bar. By default, on long work in a terminal or a notebook.

    Raises:
        ModelError: If a model or a function is mistaken, or if `compare` would refuse the candidates.
        ValueError: If `path` holds anything but this study, or rows are to be added to some that today's code
            does not give.

    Examples:
        >>> import mmljax as mml, numpyro.distributions as dist
        >>> coin = mml.Model.from_distributions({"p": dist.Beta(1, 1)}, lambda t: dist.Bernoulli(t["p"]))
        >>> study = mml.simulate(coin, truth={"p": 0.3}, n=40, replicates=1000)
        >>> print(study.summary()["mean"].round(1).item())
        0.3
    """
    replicates = whole_number(replicates, "replicates", 1)
    if replicates > MAX_REPLICATES:
        raise ValueError(f"`replicates` is past the limit of {MAX_REPLICATES:,} for each setting and size.")
    chunk_size = None if chunk_size is None else whole_number(chunk_size, "chunk_size", 1)
    if executor is not None and not isinstance(executor, Executor):
        raise ValueError(
            f"`executor` must be a concurrent.futures.Executor, not {type(executor).__name__}. With Dask, "
            "pass client.get_executor()."
        )
    with in_float64(), up_to_date(model, candidates):
        _check_source(model, truth, generate, x, candidates)
        if censor is not None and not (callable(censor) and (accepts(censor, 2) or accepts(censor, 3))):
            raise ValueError("`censor` must be a function of (key, y) or (key, y, x).")
        metrics = _functions(metrics, "metrics", ("model", "params", "truth"))
        if not all(isinstance(name, str) for name in metrics):
            raise ValueError(f"`metrics` become columns, so their names must be text, not {list(metrics)}.")
        criteria = _functions(criteria, "criteria", ("model", "ml_params", "y", "x"))
        model, candidates, x = _as_ordinary(model, candidates, x)
        groupings = groupings_of(model, *(candidates or {}).values())
        fixed, sizes = fixed_covariates(None if callable(x) else with_labels(x, groupings), _sizes(n))
        labelled, unasked = _methods(methods, criteria, candidates is not None)
        design = Design(
            source=None if truth is None else model,
            generate=generate,
            settings=[None],
            sizes=sizes,
            # It is copied, so that later edits of the user's array do not change `Study.dataset`.
            x=map_in_order(np.array, fixed),
            draw_x=x if callable(x) else None,
            models=sharing_covariates(candidates.values()) if candidates else [cast(Model, model)],
            labels=None if candidates is None else list(candidates),
            methods=labelled,
            unasked=unasked,
            metrics=metrics,
            seed=whole_number(seed, "seed", 0),
            censor=censor,
        )
        job = Job(built(design, truth), replicates, chunk_size)
        _check_models(job)
        dispatcher = Dispatcher(job, executor, progress)
        if path is not None:
            return _stored(dispatcher, Path(path).expanduser().absolute())
        store = ChunkStore()
        _fill(dispatcher, store)
        return Study(replicates, job.schema, store, job)
