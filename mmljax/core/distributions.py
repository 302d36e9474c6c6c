"""Reading spaces, log-densities and draws from NumPyro distributions."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammaln
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from mmljax.core import spaces
from mmljax.core.densities import accurate, innermost
from mmljax.core.errors import DataError, ModelError
from mmljax.core.jaxpr.solvers import with_solvers
from mmljax.core.series.autoregression import Autoregression
from mmljax.core.spaces import Space
from mmljax.core.spaces.base import is_traced
from mmljax.core.spaces.correlations import CorrelationCholesky
from mmljax.core.spaces.increasing import Ordered
from mmljax.core.spaces.layout import Theta, stacked
from mmljax.core.typing import Covariates, UserFunction
from mmljax.core.user_code import accepts, call

# Up to this rate, rounding moves a probability in JAX's Poisson sampler by under a thousandth of itself.
SMALL_RATE = 500.0
# An event this many standard deviations early is never late.
MARGIN = 9.0
# Our supports are wider than NumPyro's for these, as `admits` says.
WIDER = (constraints.positive, constraints.circular, constraints.simplex)

Given = TypeVar("Given")
End: TypeAlias = ArrayLike | None


def widen(distribution: Distribution) -> Distribution:
    """A copy with its arrays in the working precision, whatever they were built in."""

    def cast(leaf: ArrayLike) -> ArrayLike:
        is_float = hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)
        return jnp.asarray(leaf, float) if is_float else leaf

    return jax.tree.map(cast, distribution)


def as_written(distribution: Given) -> Given:
    """A copy whose float32 constants are the short decimals that they were rounded from, where there are any.

    Users build their priors under JAX's default precision, which has already turned 0.1 into 0.100000001.
    """

    def restore(leaf: ArrayLike) -> ArrayLike:
        if is_traced(leaf) or getattr(leaf, "dtype", None) != np.float32:
            return leaf
        stored = np.asarray(leaf)
        # Every decimal of six digits survives the round trip through float32.
        short = np.char.mod("%.6g", stored).astype(float)
        return np.where(short.astype(np.float32) == stored, short, stored)

    return jax.tree.map(restore, distribution) if isinstance(distribution, Distribution) else distribution


def is_ours(distribution: Distribution) -> bool:
    """Whether its class is one of this library's own, which a user's subclass of one is not."""
    return type(distribution).__module__.startswith("mmljax.")


def is_in_logs(distribution: Distribution) -> bool:
    """Whether its density and its Fisher information were written to hold at any predictor."""
    with_logits = dist.BernoulliLogits | dist.BinomialLogits | dist.CategoricalLogits
    return isinstance(distribution, with_logits) or is_ours(distribution)


def is_normalised(part: object) -> bool:
    """Whether a distribution is known to integrate to 1, being made only of NumPyro's families or ours."""
    if isinstance(part, list | tuple):
        return all(map(is_normalised, part))
    if not isinstance(part, Distribution | dist.transforms.Transform) or is_ours(part):
        return True
    improper = isinstance(part, dist.ImproperUniform | dist.Unit | dist.MaskedDistribution)
    # A transform refers to its own inverse.
    held = [value for name, value in vars(part).items() if name != "_inv"]
    return type(part).__module__.startswith("numpyro.") and not improper and is_normalised(held)


def elementwise(constraint: constraints.Constraint) -> constraints.Constraint:
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return constraint


def bounds_of(distribution: Distribution) -> tuple[ArrayLike, ArrayLike]:
    constraint = elementwise(distribution.support)
    return getattr(constraint, "lower_bound", -np.inf), getattr(constraint, "upper_bound", np.inf)


def space_of(distribution: Distribution, low: End = None, high: End = None) -> Space | None:
    """The space of one draw, or None if none of ours describes it. `low` and `high` are untraced bounds."""
    constraint = elementwise(distribution.support)
    shape = distribution.shape()
    least, most = bounds_of(distribution)
    low = least if low is None else low
    high = most if high is None else high
    if constraint is constraints.circular:
        return None if shape else spaces.circle()
    if constraint is constraints.boolean:
        return spaces.Counts(1, 0, shape) if shape else spaces.binary()
    if isinstance(constraint, constraints.integer_interval | constraints.integer_greater_than):
        if isinstance(innermost(distribution), dist.CategoricalLogits | dist.CategoricalProbs):
            return spaces.Categories(int(np.asarray(high)), 0, shape)
        lower, upper = (end if is_traced(end) else np.asarray(end).tolist() for end in (low, high))
        return spaces.Counts(np.asarray(upper) if isinstance(upper, list) else upper, lower, shape)
    if isinstance(innermost(distribution), dist.HurdleProbs) and not shape:
        return spaces.censored(spaces.positive(), low=0)
    ranges = constraints.greater_than | constraints.less_than | constraints.interval
    if constraint is constraints.real or isinstance(constraint, ranges):
        return spaces.interval(low, high, shape)
    if constraint is constraints.simplex and len(shape) == 1:
        return spaces.simplex(shape[0])
    if constraint is constraints.sphere and len(shape) == 1:
        return spaces.sphere(shape[0])
    if constraint is constraints.positive_definite and len(shape) == 2:
        return spaces.covariance(shape[0])
    return None


def parameter_space_of(prior: Distribution, low: End = None, high: End = None) -> Space | None:
    """`space_of`, with the spaces that only parameters take from NumPyro."""
    constraint = elementwise(prior.support)
    shape = prior.shape()
    if constraint is constraints.ordered_vector and len(shape) == 1:
        return Ordered(shape)
    if constraint is constraints.positive_ordered_vector and len(shape) == 1:
        return Ordered(shape, is_positive=True)
    if constraint is constraints.corr_matrix and len(shape) == 2:
        return spaces.correlation(shape[0])
    if constraint is constraints.corr_cholesky and len(shape) == 2:
        return CorrelationCholesky(shape)
    if constraint is constraints.simplex and len(shape) == 2:
        return stacked(spaces.simplex(shape[1]), shape[0])
    return space_of(prior, low, high)


def unmasked(distribution: Distribution) -> Distribution:
    """A copy that does not replace its log-density with `-inf` outside NumPyro's idea of its support."""
    twin = copy.copy(distribution)
    twin._validate_args = False
    if twin is not innermost(twin):
        twin.base_dist = unmasked(twin.base_dist)
    return twin


def admits(distribution: Distribution, value: Array) -> Array:
    """Whether values are in the support. Unlike NumPyro's, ours has zero in `positive`, and every angle."""
    constraint = elementwise(distribution.support)
    if constraint is constraints.positive:
        return value >= 0
    if constraint is constraints.circular:
        return jnp.isfinite(value)
    if constraint is constraints.simplex and value.ndim == 1:
        return spaces.simplex(len(value)).contains(value)
    return jnp.asarray(constraint.check(value))


def magnitude(logits: Array) -> Array:
    """`abs`, whose derivatives at zero are those on its negative side, to agree with `logits > 0`."""
    return jnp.where(logits > 0, logits, -logits)


def _log_trials(logits: Array, successes: Array, failures: Array) -> Array:
    """`successes log p + failures log(1 - p)`, from one exponential, which the Fisher information shares."""
    against = jnp.where(logits > 0, failures, successes)
    size = magnitude(logits)
    # `0 · inf` is 0. A mask on the counts would spoil the derivative in them at zero.
    certain = size == jnp.inf
    cost = against * jnp.where(certain, 0, size) + jnp.where(certain & (against > 0), jnp.inf, 0)
    return -cost - (successes + failures) * jnp.log1p(jnp.exp(-size))


def log_prob(distribution: Distribution, value: Array) -> Array:
    """The joint log-density of all the elements of `value`."""
    inner = innermost(distribution)
    # NumPyro's own formulas for these have the wrong gradient at logits of exactly zero, where fits start.
    # Nor do these cancel, so the gradient of a diverging fit does not round to zero.
    if isinstance(inner, dist.BernoulliLogits):
        return jnp.sum(_log_trials(jnp.asarray(inner.logits, float), value, 1 - value))
    if isinstance(inner, dist.BinomialLogits):
        n = jnp.asarray(inner.total_count, float)
        ways = gammaln(n + 1) - gammaln(value + 1) - gammaln(n - value + 1)
        return jnp.sum(ways + _log_trials(jnp.asarray(inner.logits, float), value, n - value))
    if isinstance(inner, dist.CategoricalLogits | dist.CategoricalProbs):
        value = value.astype(int)
    return jnp.sum(distribution.log_prob(value))


def _anchoring(prior: Distribution, value: Array) -> Array | float:
    """What NumPyro's density of cutpoints lacks: its Jacobian is that for an `anchor_point` of 0."""
    last = getattr(innermost(prior), "transforms", [None])[-1]
    if not isinstance(last, dist.transforms.SimplexToOrderedTransform):
        return 0.0
    centred = value - jnp.expand_dims(last.anchor_point, -1)
    return jnp.sum(last.log_abs_det_jacobian(value, value) - last.log_abs_det_jacobian(value, centred))


def prior_density(prior: Distribution, space: Space) -> Callable[[Array], Array]:
    """The log-density of a prior on `space`, which is `-inf` wherever that reaches past the prior's bounds.

    NumPyro's own mask is a part of its validation, which `widen` and any other copy of a pytree switch off.
    """
    ends = bounds_of(prior)
    if isinstance(space, spaces.Box) and not any(is_traced(end) for end in (*ends, space.low, space.high)):
        low, high = map(np.asarray, ends)
        is_bounded = bool(np.any(np.less(space.low, low) | np.greater(space.high, high)))
    else:
        is_bounded = any(is_traced(end) or np.isfinite(end).any() for end in ends)

    def log_density(value: Array) -> Array:
        wide = widen(prior)
        if elementwise(wide.support) is constraints.ordered_vector:
            return log_prob(wide, value) + _anchoring(wide, value)
        if not is_bounded or elementwise(wide.support) is constraints.circular:
            return log_prob(wide, value)
        low, high = bounds_of(wide)
        if isinstance(space, spaces.Circle):
            # An angle counts as its copy in the turn that starts at the lower bound.
            value = jnp.where((value >= low) & (value <= high), value, low + (value - low) % (2 * np.pi))
        return jnp.where(jnp.all((value >= low) & (value <= high)), log_prob(wide, value), -jnp.inf)

    return log_density


def _poisson(key: Array, rate: Array) -> Array:
    """A draw that is exact at any rate. JAX's sampler works in float32, so it gets only a small remainder.

    A Poisson process that has its `m`-th event at time `t < rate` has `m + Poisson(rate - t)` events in all.
    """

    def skip_ahead(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, count, rate = state
        key, used = jax.random.split(key)
        events = jnp.floor(rate - MARGIN * jnp.sqrt(rate))
        large = rate > SMALL_RATE
        time = jax.random.gamma(used, jnp.where(large, events, 1))
        return key, count + jnp.where(large, events, 0), rate - jnp.where(large, time, 0)

    valid = jnp.isfinite(rate) & (rate >= 0)
    state = (key, jnp.zeros_like(rate), jnp.where(valid, rate, 0))
    key, count, rate = jax.lax.while_loop(lambda state: jnp.any(state[2] > SMALL_RATE), skip_ahead, state)
    return jnp.where(valid, count + jax.random.poisson(key, rate), jnp.nan)


def _multinomial(key: Array, total: Array, shares: Array) -> Array:
    """NumPyro's sampler draws `total_count_max` items, however small a scalar `total_count` is."""
    # JAX's versions disagree on whether its `shape` has the last axis, so it is not passed.
    totals = jnp.broadcast_to(jnp.asarray(total, float), shares.shape[:-1])
    return jax.random.multinomial(key, totals, shares)


def _mixed(mixture: dist.MixtureSameFamily | dist.MixtureGeneral, key: Array, shape: Sequence[int]) -> Array:
    """A mixture's own sampler would call those of its components, and not `draw`."""
    first, second = jax.random.split(key)
    batch = shape[: len(shape) - mixture.event_dim]
    if isinstance(mixture, dist.MixtureSameFamily):
        each = draw(mixture.component_distribution.expand((*batch, mixture.mixture_size)), first)
    else:
        keys = jax.random.split(first, mixture.mixture_size)
        parts = zip(mixture.component_distributions, keys, strict=True)
        each = jnp.stack([draw(part.expand(batch), key) for part, key in parts], len(batch))
    chosen = mixture.mixing_distribution.expand(batch).sample(second)
    index = jnp.reshape(chosen, (*batch, *[1] * (1 + mixture.event_dim)))
    return jnp.take_along_axis(each, index, len(batch)).reshape(shape)


def draw(distribution: Distribution, key: Array) -> Array:
    """One draw. Counts are drawn here where NumPyro loses accuracy at large rates, or mistakes a total."""
    inner = innermost(distribution)
    shape = distribution.shape()
    first, second = jax.random.split(key)
    if type(inner) is dist.Poisson:
        return _poisson(key, jnp.broadcast_to(jnp.asarray(inner.rate, float), shape))
    if isinstance(inner, dist.GammaPoisson):
        return _poisson(second, jax.random.gamma(first, inner.concentration, shape) / inner.rate)
    if isinstance(inner, dist.discrete.ZeroInflatedProbs):
        counts = draw(inner.base_dist.expand(shape), second)
        return jnp.where(jax.random.bernoulli(first, inner.gate, shape), 0, counts)
    # NumPyro's binomial sampler takes only integers, and a row's total may have become a float.
    if isinstance(getattr(inner, "total_count", None), jax.core.Tracer):
        total = jnp.asarray(inner.total_count, float)
        if isinstance(inner, dist.BinomialProbs | dist.BinomialLogits):
            return jax.random.binomial(key, total, inner.probs, shape)
        if isinstance(inner, dist.BetaBinomial):
            chance = jax.random.beta(first, inner.concentration1, inner.concentration0, shape)
            return jax.random.binomial(second, total, chance, shape)
    if isinstance(inner, dist.MixtureSameFamily | dist.MixtureGeneral) and inner.support.is_discrete:
        return _mixed(inner, key, shape)
    if isinstance(inner, dist.DirichletMultinomial):
        # Taken in logs, the shares do not all round to zero at small concentrations.
        shares = jax.nn.softmax(jax.random.loggamma(first, inner.concentration, shape))
        return _multinomial(second, inner.total_count, shares)
    if isinstance(inner, dist.MultinomialProbs | dist.MultinomialLogits):
        return _multinomial(key, inner.total_count, jnp.broadcast_to(inner.probs, shape))
    return distribution.sample(key)


def build(likelihood: UserFunction, theta: Theta, x: Covariates) -> Distribution:
    """The distribution that a user's `likelihood` returns."""
    if x is not None and not accepts(likelihood, 2):
        raise ModelError("`x` was given, but `likelihood` does not take it. Write it as (theta, x).")
    distribution = call("likelihood", likelihood, theta, x=x)
    if not isinstance(distribution, Distribution):
        kind = type(distribution).__name__
        raise ModelError(f"`likelihood` must return a NumPyro distribution, not {kind}.")
    return distribution


def of_length(distribution: Distribution, n: int | None) -> Distribution:
    """A distribution for `n` dependent rows, if it is one that leaves its length to the data."""
    return distribution.of_length(n) if n and isinstance(distribution, Autoregression) else distribution


def observe(distribution: Distribution, y: Array) -> Array:
    """The log-density of an observation, which must have the distribution's shape."""
    distribution = of_length(distribution, len(y) if y.ndim else None)
    if y.shape != distribution.shape() and not y.size == np.prod(distribution.shape()) == 1:
        raise DataError(
            f"`likelihood` describes values of shape {distribution.shape()}, but is given one of shape "
            f"{y.shape}. Check the shapes of `y` and `x`, or use the distribution's .expand(shape)."
        )
    y = y.reshape(distribution.shape())
    constraint = elementwise(distribution.support)
    # No recording replays the methods of a user's own class, so any solver in those is adapted here.
    density = log_prob if is_normalised(distribution) else with_solvers(log_prob)
    if not any(constraint is wider for wider in WIDER):
        return density(accurate(distribution), y)
    total = density(accurate(unmasked(distribution)), y)
    # Where a density vanishes at zero, as the log-normal's does, its formula may be NaN there.
    vanishes = jnp.isnan(total) & jnp.any(y == 0)
    return jnp.where(admits(distribution, y).all() & ~vanishes, total, -jnp.inf)


@dataclass(frozen=True)
class LogDensity:
    """The `log_likelihood` that a function from `theta` to a distribution defines."""

    likelihood: UserFunction

    def __call__(self, theta: Theta, y: Array, x: Covariates = None) -> Array:
        return observe(build(self.likelihood, theta, x), y)


@dataclass(frozen=True)
class Sampler:
    """The `sample` that such a function defines."""

    likelihood: UserFunction

    def __call__(self, key: Array, theta: Theta, x: Covariates = None, *, n: int | None = None) -> Array:
        return draw(of_length(build(self.likelihood, theta, x), n), key)


def spaces_of(priors: Mapping[str, Distribution], stated: Mapping[str, Space]) -> dict[str, Space]:
    """The space of each parameter: the one stated, or else the support of its prior."""
    if unknown := stated.keys() - priors.keys():
        raise ModelError(f"`params` names {sorted(unknown)}, for which `prior` has no distribution.")
    params = {}
    for name, prior in priors.items():
        if name not in stated and not isinstance(prior, Distribution):
            raise ModelError(
                f"The prior of {name!r} must be a NumPyro distribution, not {type(prior).__name__}, unless "
                "`params` gives its space."
            )
        space = stated.get(name) or parameter_space_of(as_written(prior))
        if space is None:
            raise ModelError(
                f"The prior of {name!r} has the support {prior.support} and shape {prior.shape()}, which is "
                "none of mmljax's spaces. Restate the parameter in one of them."
            )
        params[name] = space
    return {name: params[name] for name in (stated if len(stated) == len(params) else params)}


def expanded(prior: Distribution, space: Space) -> Distribution:
    """A prior repeated to fill its space, so that its draws have the right shape."""
    leading = space.shape[: len(space.shape) - len(prior.shape())]
    return prior.expand_by(leading) if leading else prior
