"""Series whose variance follows their own past."""

from dataclasses import replace
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from mmljax.core.model import Model
from mmljax.core.prior.factors import Prior
from mmljax.core.prior.scales import Scales
from mmljax.core.series.sequential import states_before
from mmljax.core.spaces import interval, positive, real, whole_size
from mmljax.core.spaces.layout import Theta
from mmljax.models import priors
from mmljax.models.priors import PriorLike, shared

# The first variance is the long-run one, `omega / (1 - persistence)`. That has no bound at a persistence of
# 1, so the divisor levels off at this: the first variance is then what a hundred steps build up from zero.
LEAST_DECAY = 0.01
# A start is the best of these sums of all the coefficients, with these shares of them in `alpha`.
PERSISTENCES = (0.2, 0.6, 0.9, 0.98)
SHARES = (0.03, 0.15, 0.6)

# The next variance, and the squared errors and the variances that came before the last, latest first.
State = tuple[Array, Array, Array]


def _start(theta: Theta) -> State:
    decay = jnp.maximum(1 - theta["alpha"].sum() - theta["beta"].sum(), 0)
    variance = theta["omega"] / (decay**4 + LEAST_DECAY**4) ** 0.25
    return variance, jnp.full_like(theta["alpha"][1:], variance), jnp.full_like(theta["beta"][1:], variance)


def _predict(theta: Theta, state: State) -> dist.Normal:
    return dist.Normal(theta["mean"], jnp.sqrt(state[0]))


def _update(theta: Theta, state: State, y: Array) -> State:
    squares = jnp.append((y - theta["mean"]) ** 2, state[1])
    variances = jnp.append(state[0], state[2])[: len(theta["beta"])]
    variance = theta["omega"] + (theta["alpha"] * squares).sum() + (theta["beta"] * variances).sum()
    return variance, squares[:-1], variances[:-1]


def _of_variance(prior: Prior) -> Prior:
    """The prior of a variance whose root has the given one."""

    def log_density(value: Array, scales: Scales) -> Array:
        return prior.log_density(jnp.sqrt(value), scales) - jnp.log(2 * jnp.sqrt(value))

    return replace(prior, log_density=log_density, description=lambda s: f"its root is {prior.describe(s)}")


def _of_lags(count: int) -> Prior:
    """Each of `count` coefficients is distributed as it would be if their sum were below 1, uniformly."""

    def log_density(value: Array) -> Array:
        return jnp.log(count) + (count - 1) * jnp.log1p(-value) if count > 1 else jnp.zeros(())

    return Prior(log_density, f"Beta(1, {count}) for each" if count > 1 else "uniform", normalised=True)


@shared
def garch(
    p: int = 1,
    q: int = 1,
    *,
    mean: PriorLike = None,
    omega: PriorLike = None,
    alpha: PriorLike = None,
    beta: PriorLike = None,
) -> Model:
    """Normal values about one `mean`, whose variance `v` follows the errors `e = y - mean` (Bollerslev 1986):

        v[t] = omega + alpha[0] e[t - 1]² + ... + beta[0] v[t - 1] + ...

    Args:
        p, q: The lengths of `alpha` and of `beta`. With `q=0` it is an ARCH model.
        mean, omega: Priors, in place of those that are flat in the mean and in `log omega`.
        alpha, beta: Priors, in place of Beta(1, p) and Beta(1, q) for each element.

    Examples:
        >>> import mmljax as mml
        >>> list(mml.models.garch().params)
        ['mean', 'omega', 'alpha', 'beta']
    """
    p = whole_size(p, "p", 1)
    q = whole_size(q, "q", 0)
    params = {
        "mean": real(),
        "omega": positive(),
        "alpha": interval(0, 1, (p,)),
        "beta": interval(0, 1, (q,)),
    }
    defaults = {
        "mean": priors.location(),
        "omega": _of_variance(priors.scale()),
        "alpha": _of_lags(p),
        "beta": _of_lags(q),
    }
    grid = np.array(list(product(PERSISTENCES, SHARES if q else (1,))))

    def scales(y: Array, weights: Array) -> Scales:
        return priors.moments(jnp.ravel(y), weights) | {"values": weights.sum()}

    def init(y: Array, *, scales: Scales) -> Theta:
        y = jnp.ravel(y)

        def trial(persistence: Array, share: Array) -> tuple[Array, Theta]:
            theta = {
                "mean": scales["centre"],
                "omega": scales["spread"] ** 2 * (1 - persistence),
                "alpha": jnp.full(p, persistence * share / p),
                "beta": jnp.full(q, persistence * (1 - share) / max(q, 1)),
            }
            variances = states_before(partial(_update, theta), _start(theta), y)[0]
            costs = jnp.log(variances) + (y - theta["mean"]) ** 2 / variances
            return costs.sum(where=jnp.arange(len(y)) < scales["values"]), theta

        costs, thetas = jax.vmap(trial)(*grid.T)
        return {name: values[jnp.argmin(costs)] for name, values in thetas.items()}

    needed = p + q + 2
    short = (
        f"the series is too short for garch({p}, {q}), which needs {needed} values, one for each parameter"
    )
    model = Model.from_steps(
        priors.chosen(defaults, mean=mean, omega=omega, alpha=alpha, beta=beta),
        _start,
        _predict,
        _update,
        params=params,
        init=init,
        name=f"garch({p}, {q})",
        scales=scales,
        requires={short: lambda scales: scales["values"] >= needed, **priors.VARYING},
    )
    model.unrounded.is_start_searched = p == 1 and q <= 1
    # Returns have heavier tails than the model's, and `F` then overstates the precision.
    model.unrounded.has_observed_errors = True
    return model
