"""The tails of NumPyro's families, where they have a formula. A `Family` may bring its own, as `tails`."""

import copy
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from mmljax.core.densities import NEGATIVE_BINOMIALS, ZERO_INFLATED, innermost, log_gates, log_trial
from mmljax.core.distributions import bounds_of
from mmljax.core.margins.base import Tails, complement
from mmljax.core.margins.closed import log_sum
from mmljax.core.margins.incomplete import beta_tails, gamma_tails
from mmljax.core.rounding import intervals

Formula = Callable[[Array], Tails]

# Past this, a t's `df` or a negative binomial's size for each count is as good as infinite, and a fraction
# would lose more digits than the limit does.
LIMIT = 1e8


def student_t(df: ArrayLike, z: Array) -> Tails:
    df = jnp.minimum(df, LIMIT)
    # At the centre the formula has no derivative.
    z = jnp.where(z == 0, z + jnp.finfo(float).eps, z)
    outer = beta_tails(df / 2, 0.5, 1 / (1 + z**2 / df), 1 / (1 + df / z**2)).below - jnp.log(2)
    inner = complement(outer)
    return Tails(jnp.where(z < 0, outer, inner), jnp.where(z < 0, inner, outer))


def poisson(rate: ArrayLike, y: Array) -> Tails:
    return gamma_tails(y + 1, rate).swapped


def negative_binomial(mean: ArrayLike, size: ArrayLike, y: Array) -> Tails:
    size = jnp.minimum(size, LIMIT * (1 + jnp.asarray(mean)))
    return beta_tails(size, y + 1, size / (size + mean), mean / (size + mean))


def geometric(log_failure: Array, y: Array) -> Tails:
    above = (y + 1) * log_failure
    return Tails(complement(above), above)


def zero_inflated(log_gate: Array, log_open: Array, counts: Tails) -> Tails:
    """`log_gate` is the log of the chance of an extra zero, and `log_open` that of a count."""
    return Tails(log_sum(jnp.stack([log_gate, log_open + counts.below])), log_open + counts.above)


def _binomial(d: dist.BinomialLogits | dist.BinomialProbs, y: Array) -> Tails:
    log_p, log_q = log_trial(d)
    return beta_tails(d.total_count - y, y + 1, jnp.exp(log_q), jnp.exp(log_p))


FORMULAS: dict[type, Callable[..., Tails]] = {
    dist.StudentT: lambda d, y: student_t(d.df, (y - d.loc) / d.scale),
    dist.Cauchy: lambda d, y: student_t(1.0, (y - d.loc) / d.scale),
    dist.InverseGamma: lambda d, y: gamma_tails(d.concentration, d.rate / y).swapped,
    dist.Poisson: lambda d, y: poisson(d.rate, y),
    **dict.fromkeys((dist.Gamma, dist.Chi2), lambda d, y: gamma_tails(d.concentration, d.rate * y)),
    **dict.fromkeys(
        (dist.Beta, dist.BetaProportion),
        lambda d, y: beta_tails(d.concentration1, d.concentration0, y, 1 - y),
    ),
    **dict.fromkeys((dist.BinomialLogits, dist.BinomialProbs), _binomial),
    **dict.fromkeys((dist.GeometricLogits, dist.GeometricProbs), lambda d, y: geometric(log_trial(d)[1], y)),
    **dict.fromkeys(
        NEGATIVE_BINOMIALS, lambda d, y: negative_binomial(d.concentration / d.rate, d.concentration, y)
    ),
}


def _by_intervals(family: Distribution, y: Array) -> Tails:
    """A support that moves with the parameters may end before `y`."""
    low, high = (jnp.asarray(end, float) for end in bounds_of(family))
    is_first = y <= low
    is_last = y >= high
    below = intervals.closed_form(family, low, jnp.minimum(y, high))
    above = intervals.closed_form(family, jnp.maximum(y, low), high)
    return Tails(jnp.where(is_first, -jnp.inf, below), jnp.where(is_last, -jnp.inf, above))


def formula_of(family: Distribution) -> Formula | None:
    """The tails of a scalar distribution, as a function of a value within its support."""
    family = innermost(family)
    kind = type(family)
    # A subclass that has a density of its own may not have the tails that it inherits.
    own = next(base for base in kind.__mro__ if {"tails", "log_prob"} & vars(base).keys())
    if "tails" in vars(own):
        return family.tails
    if kind in FORMULAS:
        return partial(FORMULAS[kind], family)
    if kind in ZERO_INFLATED and (counts := formula_of(family.base_dist)):
        return lambda y: zero_inflated(*log_gates(family), counts(y))
    is_mixture = kind is dist.MixtureSameFamily
    return partial(_by_intervals, family) if intervals.is_closed(family) and not is_mixture else None


def rough_place(family: Distribution) -> tuple[Array, Array]:
    """A centre and a width from which to search for quantiles, or NaN."""

    def first_known(*names: str) -> Array:
        found = jnp.full((), jnp.nan)
        for name in reversed(names):
            try:
                value = jnp.asarray(getattr(innermost(family), name), float).reshape(())
            except (NotImplementedError, AttributeError):
                continue
            found = jnp.where(jnp.isfinite(value), value, found)
        return found

    sd = jnp.sqrt(first_known("variance"))
    return first_known("mean", "loc", "scale"), jnp.where(sd > 0, sd, first_known("scale"))


def is_elementwise(distribution: Distribution) -> bool:
    """Whether it is an array of independent numbers, which `element_of` can take apart."""
    family = innermost(distribution)
    held = (getattr(family, name, None) for name in family.gather_pytree_data_fields())
    has_own_axis = isinstance(family, dist.MixtureSameFamily | dist.MixtureGeneral)
    parts_are = all(is_elementwise(part) for part in held if isinstance(part, Distribution))
    return not family.event_shape and not has_own_axis and parts_are


def element_of(distribution: Distribution, index: tuple[Array, ...]) -> Distribution:
    """One number of a distribution that `is_elementwise`."""
    family = copy.copy(innermost(distribution))

    def taken(leaf: ArrayLike, event_dim: int = 0) -> Array:
        batch = jnp.shape(leaf)[: jnp.ndim(leaf) - event_dim]
        places = index[len(index) - len(batch) :]
        return jnp.asarray(leaf)[tuple(at if size > 1 else 0 for at, size in zip(places, batch, strict=True))]

    for name in family.gather_pytree_data_fields():
        part = vars(family).get(name)
        constraint = family.arg_constraints.get(name)
        if isinstance(part, Distribution):
            vars(family)[name] = element_of(part, index)
        elif part is not None:
            event_dim = 0 if constraint is None else constraint.event_dim
            vars(family)[name] = jax.tree.map(partial(taken, event_dim=event_dim), part)
    family._batch_shape = ()
    return family
