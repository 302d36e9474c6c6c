"""`evidence` and `posterior`: the integral of `h f`, and draws in proportion to it."""

from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from mmljax.core.binding import up_to_date
from mmljax.core.dataset import Data, distinct_rows, padded_size
from mmljax.core.errors import DataError, FitError, ModelError
from mmljax.core.model import Model
from mmljax.core.nesting import nested
from mmljax.core.programs import compiled
from mmljax.core.rounding.cells import AGREES, MATERIAL
from mmljax.core.settings import in_float64
from mmljax.core.status import EXPLANATIONS, Status
from mmljax.host.audit.likelihood import audit, fault_in_model
from mmljax.host.data.accuracy import cells_of, too_coarse, with_model
from mmljax.host.data.datasets import Datasets, one_dataset
from mmljax.host.data.groups import Group
from mmljax.host.fitters.pipeline import first_scales, is_misintegrated, measured
from mmljax.host.fitting import posterior_regions, whole_number
from mmljax.host.presentation import Presented
from mmljax.host.prior_mass import check_prior, prior_defect
from mmljax.host.runtime.engine import Engine
from mmljax.host.runtime.shapes import SINGLE
from mmljax.host.smc.posterior import Posterior, check_dimension

MAX_DRAWS = 10_000_000
# The coarseness of the cells is judged at this many points of the posterior, so that no stray one decides.
JUDGED_POINTS = 9


@dataclass(frozen=True)
class Evidence(Presented):
    """The result of `evidence`.

    Attributes:
        length: `I0 = -log ∫ h f dθ`, in nits: the length of the shortest message that states no estimate.
        error: Its Monte Carlo standard error.
        unchecked: Which of "prior" and "likelihood" could not be checked to integrate to 1.
    """

    length: float
    error: float
    unchecked: tuple[str, ...] = ()


def _explore(datasets: Datasets, seed: int, random: Generator, *, proper: bool) -> Posterior | None:
    """None for a model without parameters. `proper` is whether the prior must be, with its constant."""
    model = datasets.model
    group = datasets.groups[0]
    scales = first_scales(group, only=True)
    defect = prior_defect(model, scales) if proper else None
    if defect:
        raise ModelError(f"{defect} The evidence needs a proper prior, with its normalising constant.")
    if not model.layout.size:
        return None
    is_solvable = model.code is None or model.code.minimises_formula
    try:
        model.route(datasets.example_x)
    except ModelError:  # With no route to the Fisher information, the sampler does without the solver.
        is_solvable = False
    regions = posterior_regions(model, datasets, seed) if is_solvable else []
    explored = Posterior(model, group.example, scales, regions, random)
    if model.likelihood.approximation(datasets.example_x):
        engine = Engine(group.chunk(0, 1), SINGLE, 0)
        values = _some_values(explored, JUDGED_POINTS)
        if np.median(is_misintegrated(engine, model, np.zeros(len(values), int), values)):
            raise FitError(f"The posterior cannot be found: {EXPLANATIONS[Status.INEXACT_INTEGRAL]}.")
    return explored


def _some_values(explored: Posterior | None, count: int) -> np.ndarray:
    """A few draws of the flattened parameters, or one empty row for a model that has none."""
    return np.zeros((1, 0)) if explored is None else explored.values(explored.integral.points[:count])


def _error(datasets: Datasets, explored: Posterior | None, widths: np.ndarray) -> float:
    """The error of taking the density for the probability of such cells, at typical parameters."""
    values = _some_values(explored, JUDGED_POINTS)
    engine = Engine(datasets.groups[0].chunk(0, 1), SINGLE, 0)
    rows = np.zeros(len(values), int)
    widths = np.broadcast_to(widths, (len(values), *widths.shape))
    return float(np.median(measured(engine, datasets.model, rows, values, widths).worst))


def _explore_recorded(
    datasets: Datasets, accuracy: ArrayLike | None, seed: int, random: Generator, *, proper: bool
) -> tuple[Datasets, Posterior | None]:
    """The data as used, and their posterior: by the density if that will do, and else by the cells."""
    explore_data = partial(_explore, seed=seed, random=random, proper=proper)
    group = datasets.groups[0]
    cells = cells_of(group, datasets.widths(accuracy))
    if cells is None:
        return datasets, explore_data(datasets)
    left = cells.widths
    try:
        explored = explore_data(datasets)
        if _error(datasets, explored, cells.widths) <= AGREES:
            return datasets, explored
    except (DataError, FitError, ModelError):
        # The density may fail only for being one: it is unbounded on a repeated value, or at a recorded zero.
        if cells.model is cells.plain:
            raise
    used = datasets
    if cells.model is not cells.plain:
        used = replace(datasets, groups=[with_model(group, cells.model)])
        if group.model.independent:
            rows = distinct_rows(group.example)
            used = replace(used, groups=[Group(cells.model, [rows], padded_size(len(rows.y)))])
        explored = explore_data(used)
        left = cells.not_integrated(group.example.y[None])[0]
    if _error(datasets, explored, left) > MATERIAL:
        raise too_coarse()
    return used, explored


def _unchecked(datasets: Datasets, explored: Posterior | None) -> tuple[str, ...]:
    """Refuse a likelihood that does not integrate to 1, and name what could not be checked."""
    model = datasets.model
    group = datasets.groups[0]
    # A mistake in a formula shows on any data, so a model that has passed is not checked again.
    name = (_unchecked, group.example.y.shape[model.independent :])
    finding = model.cache.get(name)
    if finding is None:
        theta = model.layout.unflatten(_some_values(explored, 1)[0])
        finding = audit(model, theta, group.example, fitted=False)
        if finding.is_fault:
            raise fault_in_model(*finding)
        model.cache[name] = finding
    prior = () if check_prior(model, first_scales(group, only=True)).checked else ("prior",)
    return (*prior, "likelihood") if np.isnan(finding.mass) else prior


def _log_likelihood(model: Model, data: Data) -> jax.Array:
    return model.likelihood.total(model.likelihood.example_theta(), data)


def evidence(
    model: Model,
    y: object,
    x: object = None,
    *,
    weights: object = None,
    accuracy: ArrayLike | None = None,
    seed: int = 0,
) -> Evidence:
    """`I0 = -log ∫ h f dθ`, by sequential Monte Carlo, for a model of up to 50 parameters.

    No two-part message is shorter on average. The arguments are as for `fit`.

    Raises:
        ModelError: If the prior or the likelihood does not integrate to 1.
        FitError: If the sampler's own diagnostics say that its result cannot be trusted.

    Examples:
        >>> import mmljax as mml, numpyro.distributions as dist
        >>> coin = mml.Model.from_distributions({"p": dist.Beta(1, 1)}, lambda t: dist.Bernoulli(t["p"]))
        >>> round(mml.evidence(coin, [1, 0, 1, 1]).length, 1)  # log 20
        3.0
    """
    with in_float64(), up_to_date(model):
        datasets = one_dataset(model, y, x, weights)
        random = np.random.default_rng(whole_number(seed, "seed", 0))
        check_dimension(datasets.model)
        accuracy_cost = float(datasets.accuracy_cost(accuracy)[0])
        with datasets.in_users_terms():
            used, explored = _explore_recorded(datasets, accuracy, seed, random, proper=True)
        unchecked = _unchecked(datasets, explored)
        if explored is not None:
            integral = explored.integral
            return Evidence(float(accuracy_cost - integral.log_mass), integral.error, unchecked)
        total = float(compiled(_log_likelihood, used.model)(used.groups[0].example))
    if not np.isfinite(total):
        raise FitError(f"The log-likelihood is {total}. Check that the model allows every observation.")
    return Evidence(accuracy_cost - total, 0.0, unchecked)


def posterior(
    model: Model,
    y: object,
    x: object = None,
    *,
    draws: int,
    weights: object = None,
    accuracy: ArrayLike | None = None,
    seed: int = 0,
) -> dict[str, np.ndarray]:
    """Draws from the posterior of a model of up to 50 parameters: by name, with the draws on the first axis.

    They are equally weighted, in random order, and nearly independent. The prior need not be normalised, or
    even proper. The other arguments are as for `fit`.

    Raises:
        ModelError: If the posterior is found to be improper.
        FitError: If the sampler's own diagnostics say that its draws cannot be trusted.
    """
    draws = whole_number(draws, "draws", 1)
    if draws > MAX_DRAWS:
        raise ValueError(f"`draws` is {draws:,}, past the limit of {MAX_DRAWS:,}.")
    with in_float64(), up_to_date(model):
        datasets = one_dataset(model, y, x, weights)
        model = datasets.model
        random = np.random.default_rng(whole_number(seed, "seed", 0))
        check_dimension(model)
        if not model.layout.size:
            return model.layout.unflatten(np.zeros((draws, 0)))
        with datasets.in_users_terms():
            _, explored = _explore_recorded(datasets, accuracy, seed, random, proper=False)
        assert explored is not None
        return nested(model.layout.unflatten(explored.draw(draws, random)), model.params)
