"""`evidence` and `posterior`: the integral of `h f`, and draws in proportion to it."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from mmljax.core.errors import FitError, ModelError
from mmljax.core.fisher.routes import Route, route_of
from mmljax.core.local.whole import Rows
from mmljax.core.model import Model
from mmljax.core.settings import in_float64
from mmljax.core.tracing.freshness import up_to_date
from mmljax.host.data.datasets import Datasets, one_dataset
from mmljax.host.fitting import posterior_regions, whole_number
from mmljax.host.integration.exploration import Explored, check_dimension, explore
from mmljax.host.presentation import Presented
from mmljax.host.prior_mass import prior_defect
from mmljax.host.stages.suitability import first_scales

MAX_DRAWS = 10_000_000


@dataclass(frozen=True)
class Evidence(Presented):
    """The result of `evidence`.

    Attributes:
        length: `I0 = -log ∫ h f dθ`, in nits: the length of the shortest message that states no estimate.
        error: Its Monte Carlo standard error.
    """

    length: float
    error: float


def _regions(model: Model, datasets: Datasets, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The solver's view of the posterior. A model with no route to the Fisher information does without."""
    try:
        route = route_of(model, datasets.example_x)
    except ModelError:
        return []
    solvable = route is not Route.OWN or isinstance(model, Rows)
    return posterior_regions(model, datasets, seed) if solvable else []


def _explore(datasets: Datasets, scales: Any, seed: int, random: np.random.Generator) -> Explored:
    model, group = datasets.model, datasets.groups[0]
    return explore(model, group.example, scales, _regions(model, datasets, seed), random)


def evidence(
    model: Model, y: Any, x: Any = None, *, weights: Any = None, accuracy: Any = None, seed: int = 0
) -> Evidence:
    """`I0 = -log ∫ h f dθ`, by sequential Monte Carlo, for a model of up to 50 parameters.

    No two-part message is shorter on average. The arguments are as for `fit`.

    Raises:
        ModelError: If the prior is improper, or does not integrate to 1.
        FitError: If the sampler's own diagnostics say that its result cannot be trusted.

    Examples:
        >>> import mmljax as mml, numpyro.distributions as dist
        >>> coin = mml.Model.from_distributions({"p": dist.Beta(1, 1)}, lambda t: dist.Bernoulli(t["p"]))
        >>> round(mml.evidence(coin, [1, 0, 1, 1]).length, 1)  # log 20
        3.0
    """
    with in_float64(), up_to_date(model):
        datasets = one_dataset(model, y, x, weights)
        model, random = datasets.model, np.random.default_rng(whole_number(seed, "seed", 0))
        check_dimension(model)
        accuracy_cost = float(datasets.accuracy_cost(accuracy)[0])
        scales = first_scales(datasets.groups[0], only=True)
        if defect := prior_defect(model, scales):
            raise ModelError(f"{defect} The evidence needs a proper prior, with its normalising constant.")
        if model.layout.size:
            found = _explore(datasets, scales, seed, random).integral
            return Evidence(float(accuracy_cost - found.log_mass), found.error)
        theta, data = model.example_theta(), datasets.groups[0].example
        log_likelihood = float(jax.jit(model.total_log_likelihood)(theta, data))
    if not math.isfinite(log_likelihood):
        raise FitError(
            f"The log-likelihood is {log_likelihood}. Check that the model allows every observation."
        )
    return Evidence(accuracy_cost - log_likelihood, 0.0)


def posterior(
    model: Model, y: Any, x: Any = None, *, draws: int, weights: Any = None, seed: int = 0
) -> dict[str, np.ndarray]:
    """Draws from the posterior of a model of up to 50 parameters: by name, with the draws on the first axis.

    They are equally weighted, in random order, and nearly independent. The prior need not be normalised, or
    even proper. The other arguments are as for `fit`.

    Raises:
        ModelError: If the posterior is found to be improper.
        FitError: If the sampler's own diagnostics say that its draws cannot be trusted.
    """
    if (draws := whole_number(draws, "draws", 1)) > MAX_DRAWS:
        raise ValueError(f"`draws` is {draws:,}, past the limit of {MAX_DRAWS:,}.")
    with in_float64(), up_to_date(model):
        datasets = one_dataset(model, y, x, weights)
        model, random = datasets.model, np.random.default_rng(whole_number(seed, "seed", 0))
        check_dimension(model)
        if not model.layout.size:
            return model.layout.unflatten(np.zeros((draws, 0)))
        scales = first_scales(datasets.groups[0], only=True)
        return model.layout.unflatten(_explore(datasets, scales, seed, random).draw(draws, random))
