"""The Fisher matrices of NumPyro's families of counts and labels, and of those with an atom at zero."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike

from mmljax.core.densities import LOG_ZEROS, innermost, log_gates, log_trial
from mmljax.core.distributions import magnitude
from mmljax.core.fisher import squares
from mmljax.core.fisher.squares import Square, Staged
from mmljax.core.special import gap_from_log
from mmljax.core.typing import PyTree

# Past this total the sums for a Dirichlet-multinomial cost more than Monte Carlo does.
MAX_TOTAL = 2**12
# Past this many trials the sum for a beta-binomial has more terms than the rule for counts has nodes.
MAX_TRIALS = 2**7


def reciprocal(variance: ArrayLike) -> Array:
    """`1 / variance`, or 0 for a certain outcome, such as a count at no exposure, which has no information.

    The input is masked wherever the derivative, `-1 / variance²`, would overflow.
    """
    variance = jnp.asarray(variance, float)
    certain = jnp.abs(variance) < jnp.finfo(variance.dtype).tiny ** 0.5
    return jnp.where(certain, 0, jax.lax.reciprocal(jnp.where(certain, 1, variance)))


def logistic_variance(logits: Array) -> Array:
    odds = jnp.exp(-magnitude(logits))
    return odds / (1 + odds) ** 2


def multinomial(d: dist.MultinomialProbs | dist.MultinomialLogits) -> list[Square]:
    return [Square(jnp.asarray(d.total_count)[..., None] * reciprocal(d.probs), d.probs)]


def negative_binomial(d: dist.GammaPoisson) -> Staged:
    size = jnp.asarray(d.concentration, float)
    log_p, log_q = log_trial(d)
    return Staged((jnp.log(size) + log_p - log_q, size), lambda inputs: squares.negative_binomial(*inputs))


def ordered_logistic(d: dist.OrderedLogistic) -> list[Square]:
    """`σ(b) - σ(a)` is `σ(b) σ(-a) (1 - exp(a - b))`, whose log holds at any predictor."""
    cutpoints = jnp.asarray(d.cutpoints, float)
    cuts = cutpoints - jnp.asarray(d.predictor, float)[..., None]
    gaps = jnp.diff(cutpoints)
    log_gaps = jnp.where(gaps == 0, -jnp.inf, jnp.log(-jnp.expm1(-jnp.where(gaps == 0, 1, gaps))))

    def padded(terms: Array, before: int, after: int) -> Array:
        return jnp.pad(terms, [(0, 0)] * (terms.ndim - 1) + [(before, after)])

    logs = padded(jax.nn.log_sigmoid(cuts), 0, 1) + padded(jax.nn.log_sigmoid(-cuts), 1, 0)
    logs = logs + padded(log_gaps, 1, 1)
    return [Square(jnp.exp(logs), logs)]


def largest_total(d: dist.DirichletMultinomial | dist.BetaBinomial) -> int | None:
    """The length of the sums, or None if it is too great or is not known until the function is run."""
    traced = isinstance(d.total_count, jax.core.Tracer)
    total = getattr(d, "total_count_max", None) if traced else np.max(d.total_count)
    limit = MAX_TRIALS if isinstance(d, dist.BetaBinomial) else MAX_TOTAL
    return None if total is None or total > limit else max(int(total), 1)


def _log_beta_binomial(a: Array, b: Array, n: Array, j: np.ndarray) -> tuple[Array, Array]:
    """The logs of the chances of no successes in `n` trials, and of each `j + 1` on the last axis.

    Ratios of successive probabilities keep their digits at a large concentration, where `betaln` does not.
    """
    counted = j < n
    left = jnp.where(counted, n - j, 1)
    log_zero = -jnp.where(counted, jnp.log1p(a / (b + j)), 0).sum(-1, keepdims=True)
    log_ratios = jnp.log(left / (j + 1) * (a + j) / (b + (left - 1)))
    return log_zero, jnp.where(counted, log_zero + jnp.cumsum(log_ratios, -1), -jnp.inf)


def beta_binomial(d: dist.BetaBinomial) -> list[Square]:
    """One square for each outcome."""
    a, b, n = (
        jnp.broadcast_to(jnp.asarray(argument, float), d.batch_shape)[..., None]
        for argument in (d.concentration1, d.concentration0, d.total_count)
    )
    logs = jnp.concatenate(_log_beta_binomial(a, b, n, np.arange(largest_total(d) or 0)), -1)
    return [Square(jnp.exp(logs), logs)]


def dirichlet_multinomial(distribution: dist.DirichletMultinomial) -> list[Square]:
    """What the counts tell of the shares, and then of the concentrations `a`, from one total `n`.

    `F = diag(d) - c 11ᵀ`, with `dᵢ = Σ P(yᵢ > j) / (aᵢ + j)²` and `c = Σ 1 / (Σa + j)²` over `j < n`. Each
    `yᵢ` is beta-binomial, so the sums run over the counts of one category, and not over whole outcomes.
    """
    j = np.arange(largest_total(distribution) or 0)
    concentration = jnp.broadcast_to(jnp.asarray(distribution.concentration, float), distribution.shape())
    each = concentration[..., None]
    whole = each.sum(-2, keepdims=True)
    # A row with a total of 0 is worked out for 1, and then given no weight.
    total = jnp.asarray(distribution.total_count, float)[..., None]
    n = jnp.maximum(total, 1)[..., None]
    chances = jnp.exp(_log_beta_binomial(each, whole - each, n, j)[1])
    diagonal = (chances * jnp.cumsum((each + j) ** -2, -1)).sum(-1)
    shared = jnp.where(j < n, (whole + j) ** -2, 0).sum(-1)
    harmonic = 1 / (1 / diagonal).sum(-1, keepdims=True)
    # A total beyond the declared `total_count_max` would cut the sums short.
    weight = jnp.where(total > len(j), jnp.nan, total > 0)

    def of_total(change: Array) -> Array:
        return change.sum(-1, keepdims=True)

    def of_shares(change: Array) -> Array:
        return change - of_total(change) * harmonic / diagonal

    return [
        Square(weight * diagonal, concentration, of_shares),
        Square(weight * jnp.maximum(harmonic - shared, 0), concentration, of_total),
    ]


def _scaled(terms: list[Square], factor: Array) -> list[Square]:
    return [square._replace(weight=square.weight * factor) for square in terms]


def _beyond_zero(kind: type, log_zero: Array, terms: list[Square]) -> tuple[Array, list[Square]]:
    """The log of the chance of a count above zero, and the squares of such counts.

    Those are the base's own `terms`, less what it tells just by being zero or not.
    """
    # Below this chance of a count, a third derivative would overflow, and the row has next to no information.
    certain = log_zero > -(jnp.finfo(log_zero.dtype).tiny ** 0.25)
    safe = jnp.where(certain, -1, log_zero)
    log_more = jnp.log(-jnp.expm1(safe))
    if kind is dist.Poisson:
        # This difference, `λ (1 - λ/(exp λ - 1))`, is taken by hand.
        rate = -safe
        small = jnp.minimum(rate, 1)
        near = gap_from_log(jnp.expm1(small), small) / jnp.expm1(small)
        share = jnp.where(small < 1, near, 1 - rate * jnp.exp(-rate - log_more))
        terms = [Square(rate * share, jnp.log(rate))]
    else:
        (of_zero,) = squares.bernoulli(safe, log_more)
        terms = [*terms, of_zero._replace(subtracted=True)]
    return jnp.where(certain, -jnp.inf, log_more), _scaled(terms, jnp.where(certain, 0.0, 1.0))


def with_atom(d: dist.ZeroInflatedProbs | dist.HurdleProbs, of_base: Staged) -> Staged:
    """What a value tells by being zero or not, and then by its size."""
    base = innermost(d.base_dist)

    def formula(inputs: PyTree) -> list[Square]:
        (log_gate, log_open), log_zero, base_inputs = inputs
        terms = of_base.formula(base_inputs)
        log_more = jnp.zeros(())
        if log_zero is not None:
            log_more, terms = _beyond_zero(type(base), log_zero, terms)
        if isinstance(d, dist.HurdleProbs):
            of_zero = squares.bernoulli(log_gate, log_open)
            log_share = log_open - jnp.where(jnp.isneginf(log_more), 0, log_more)
        else:
            of_zero = squares.bernoulli(jnp.logaddexp(log_gate, log_open + log_zero), log_open + log_more)
            log_share = log_open
        return [*of_zero, *_scaled(terms, jnp.exp(log_share))]

    log_zero = LOG_ZEROS[type(base)](base) if base.support.is_discrete else None
    return Staged((log_gates(d), log_zero, of_base.inputs), formula)
