"""`compare` and `compare_many`."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from mmljax.core.binding import up_to_date
from mmljax.core.errors import DataError, FitError, ModelError
from mmljax.core.model import Model
from mmljax.core.prior.scales import Scales
from mmljax.core.settings import in_float64
from mmljax.core.template import sharing_covariates
from mmljax.host.comparison_results import Comparison, Comparisons, Criteria, for_each_model
from mmljax.host.data.accuracy import cells_of, with_model
from mmljax.host.data.datasets import Datasets, batch_reader, dataset_reader
from mmljax.host.data.observations import are_positions
from mmljax.host.data.readers import check_outcomes, reader_of
from mmljax.host.fitters.pipeline import first_scales
from mmljax.host.fitting import failure, fit_datasets, options_for, whole_number
from mmljax.host.prior_mass import prior_defect
from mmljax.host.results import Fits

# Probabilities are often stored in float32, or written to six digits.
PRIOR_TOLERANCE = 1e-5
# Sums of the same weights, taken in different orders, agree this well.
COUNT_TOLERANCE = 1e-9


@contextmanager
def naming(label: Hashable) -> Iterator[None]:
    try:
        yield
    except (DataError, ModelError, FitError) as error:
        error.args = (f"Model {label!r}: {error}",)
        raise


def _probabilities(prior: object, labels: list[Hashable]) -> np.ndarray:
    if prior is None:
        return np.full(len(labels), 1 / len(labels))
    if not isinstance(prior, Mapping) or set(prior) != set(labels):
        raise ModelError(f"`prior` must be a dict with a probability for each of {labels}, not {prior!r}.")
    for label in labels:
        value = np.asarray(prior[label])
        if value.shape or value.dtype.kind not in "fiu" or not value > 0:
            raise ModelError(
                f"`prior` gives {label!r} the probability {prior[label]!r}, but it must be a positive "
                "number. Leave out a model that is impossible."
            )
    values = np.array([prior[label] for label in labels], float)
    total = values.sum()
    if not abs(total - 1) <= PRIOR_TOLERANCE:
        raise ModelError(f"The probabilities in `prior` sum to {total:.6g}, not 1. Divide them by that.")
    return values


def _continuous_values(datasets: Datasets) -> np.ndarray | None:
    """How many values of each dataset the model gives a density, and not a probability. None if unknown."""
    model = datasets.model
    group = datasets.groups[0]
    if datasets.record is not None and any(field.discrete is None for field in datasets.record.fields):
        return None
    if group.support.kind is None and model.unrounded.is_discrete(group.example.x, group.rows) is None:
        return None
    return -datasets.accuracy_cost(math.e)


def _mixed_measures(continuous: Hashable, discrete: Hashable, values: str) -> ModelError:
    return ModelError(
        f"Model {continuous!r} treats as continuous {values} that model {discrete!r} treats as discrete, and "
        "a density cannot be compared with a probability. Pass `accuracy`, the width to which the data were "
        "recorded: 1 for whole numbers."
    )


def _check_columns(datasets: Mapping[Hashable, Datasets]) -> None:
    """Refuse models of different columns. A table's message is shorter for each column that it ignores."""
    tables = {label: read.record for label, read in datasets.items() if read.record is not None}
    for label, record in list(tables.items())[:1]:
        for other, read in datasets.items():
            width = read.groups[0].example.y[0].size
            if set(tables[other].columns) != set(record.columns) if other in tables else width != record.size:
                coded = list(tables[other].columns) if other in tables else f"all {width} of `y`"
                raise ModelError(
                    f"Model {label!r} codes the columns {list(record.columns)}, but model {other!r} codes "
                    f"{coded}. Lengths can be compared only for the same data, so give each column a model "
                    "in both."
                )
            in_order = other not in tables or tables[other].columns == record.columns
            if not (in_order or read.columns or are_positions(record.columns)):
                raise ModelError(
                    f"Models {label!r} and {other!r} list their columns in different orders, and `y` has no "
                    "names to match them by. Pass a frame or a dict."
                )


def check_readers(models: Mapping[Hashable, Model]) -> None:
    """Refuse a model that picks its response from a table beside one that would take the table for `y`."""
    labels = {reader_of(model) is None: label for label, model in models.items()}
    if len(labels) > 1:
        raise ModelError(
            f"Model {labels[False]!r} finds its response in a table, but model {labels[True]!r} does not, so "
            'they cannot be given the same data. Give each a formula: "y ~ 1" has no covariates.'
        )


def check_measures(datasets: Mapping[Hashable, Datasets]) -> None:
    """Refuse a density beside a probability. Only one has units, so their logs differ by any amount."""
    # Two tables may have as many continuous values as each other, but in different columns.
    users: dict[tuple[Hashable, bool | None], Hashable] = {}
    for label, read in datasets.items():
        for field in () if read.record is None else read.record.fields:
            users |= {(column, field.discrete): label for column in field.columns}
    for name, _ in users:
        if (name, False) in users and (name, True) in users:
            raise _mixed_measures(users[name, False], users[name, True], f"the values of column {name!r}")
    counts = {label: _continuous_values(read) for label, read in datasets.items()}
    known = [(label, count) for label, count in counts.items() if count is not None]
    for label, count in known[1:]:
        # A dataset that a model cannot read has no values, and fails on its own.
        shared = (datasets[label].observations > 0) & (datasets[known[0][0]].observations > 0)
        excess = (count - known[0][1])[shared]
        if (np.abs(excess) > COUNT_TOLERANCE * np.abs(count[shared])).any():
            pair = (label, known[0][0]) if np.nansum(excess) > 0 else (known[0][0], label)
            raise _mixed_measures(*pair, "some values")


def check_proper(model: Model, scales: Scales | None) -> None:
    if defect := prior_defect(model, scales):
        raise ModelError(
            f"{defect} Lengths can be compared only under proper priors, with their normalising constants."
        )


def _check_prior(datasets: Datasets, accuracy: object, *, is_single: bool) -> None:
    datasets = datasets.parts[0].datasets if datasets.parts else datasets
    group = datasets.groups[0]
    cells = cells_of(group, datasets.widths(accuracy))
    scales = first_scales(group, only=is_single and cells is None)
    # Data that the density cannot take, such as a recorded zero, may still suit the model of their cells.
    if scales is None and cells is not None and group.model.scales is not None:
        scales = first_scales(with_model(group, cells.model), only=is_single)
    check_proper(datasets.model, scales)


def _compare(
    models: Mapping[Hashable, Model],
    read: Callable[[Model], Datasets],
    has_covariates: bool,
    prior: object,
    accuracy: object,
    seed: int,
    *,
    is_single: bool = False,
    chunk_size: int | None = None,
    progress: bool | None = False,
) -> Comparisons:
    if not isinstance(models, Mapping) or not models:
        raise ModelError('`models` must be a dict from label to model, such as {"null": a, "full": b}.')
    for label, model in models.items():
        if not isinstance(model, Model):
            raise ModelError(f"`models` must hold mml.Models, but {label!r} is a {type(model).__name__}.")
    check_readers(models)
    probabilities = _probabilities(prior, list(models))
    seed = whole_number(seed, "seed", 0)
    if has_covariates:
        models = dict(zip(models, sharing_covariates(models.values()), strict=True))
    datasets: dict[Hashable, Datasets] = {}
    # The bytes of data, for the model that reads the most.
    size = 0

    def check_prior(label: Hashable) -> None:
        with naming(label), datasets[label].in_users_terms():
            _check_prior(datasets[label], accuracy, is_single=is_single)

    def fit(label: Hashable) -> Fits:
        with naming(label), datasets[label].in_users_terms():
            options = options_for(datasets[label].model, "mml", seed=seed)
            fits = fit_datasets(
                options, datasets[label], accuracy=accuracy, chunk_size=chunk_size, progress=progress
            )
            if is_single and not fits.ok[0]:
                raise failure(fits.partial(0))
            return fits

    # Every check comes before any fit, so that a late mistake costs no wait.
    try:
        for label, model in models.items():
            with naming(label):
                datasets[label] = read(model)
            size = max(size, sum(group.count * group.dataset_bytes for group in datasets[label].groups))
    except (DataError, ModelError):
        # The error to report is that of the first model at fault, which may be an earlier one's prior.
        for_each_model(check_prior, datasets, size)
        raise
    check_outcomes({label: read.outcomes or {} for label, read in datasets.items()})
    for_each_model(check_prior, datasets, size)
    _check_columns(datasets)
    if accuracy is None:
        check_measures(datasets)
    fits = for_each_model(fit, models, size)
    positions = np.arange(len(next(iter(fits.values()))))
    criteria = Criteria(fits, seed, size)
    return Comparisons(_fits=fits, _prior=probabilities, _criteria=criteria, _positions=positions)


def compare(
    models: Mapping[Any, Model],
    y: object,
    x: object = None,
    *,
    prior: Mapping[Any, float] | None = None,
    weights: object = None,
    accuracy: object = None,
    seed: int = 0,
) -> Comparison:
    """Fit each model to one dataset, and choose the one with the shortest message.

    Args:
        models: The candidates, under labels of any hashable type.
        prior: Their probabilities, by label. They are equal by default.
        y, x, weights, accuracy, seed: As for `fit`.

    Raises:
        ModelError: If a prior is improper or does not integrate to 1, or if discrete and continuous
            likelihoods are mixed without `accuracy`, or if the models code different responses or columns.
        FitError: If a fit fails. Like the other errors, it names the model.

    Examples:
        >>> import mmljax as mml, numpyro.distributions as dist
        >>> coin = mml.Model.from_distributions({"p": dist.Beta(1, 1)}, lambda t: dist.Bernoulli(t["p"]))
        >>> mml.compare({"fair": coin.fix(p=0.5), "biased": coin}, [1, 0], weights=[80, 20]).best
        'biased'
    """
    with in_float64(), up_to_date(models):
        read = dataset_reader(y, x, weights)
        return _compare(models, read, x is not None, prior, accuracy, seed, is_single=True)[0]


def compare_many(
    models: Mapping[Any, Model],
    ys: object,
    xs: object = None,
    *,
    x: object = None,
    prior: Mapping[Any, float] | None = None,
    weights: object = None,
    accuracy: object = None,
    seed: int = 0,
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> Comparisons:
    """`compare`, on each of many datasets. One on which a fit fails gets `ok=False`, and harms no other.

    Args:
        models, prior: As for `compare`.
        ys, xs, x, weights, accuracy, seed, chunk_size, progress: As for `fit_many`.
    """
    with in_float64(), up_to_date(models):
        read = batch_reader(ys, xs, x, weights)
        has_x = xs is not None or x is not None
        return _compare(models, read, has_x, prior, accuracy, seed, chunk_size=chunk_size, progress=progress)
