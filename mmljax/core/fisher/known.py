"""Which of NumPyro's distributions have a known Fisher matrix, and on what conditions.

A distribution is looked up by its exact class, since a subclass may have another density.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from itertools import pairwise

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, nn
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints, transforms

from mmljax.core.densities import HURDLES, LOG_ZEROS, NEGATIVE_BINOMIALS, ZERO_INFLATED, innermost, log_trial
from mmljax.core.distributions import elementwise
from mmljax.core.fisher import counts, overdispersion, squares, vectors
from mmljax.core.fisher.counts import logistic_variance, reciprocal
from mmljax.core.fisher.squares import Square, Staged, as_staged, log_scale
from mmljax.core.series.autoregression import Autoregression
from mmljax.core.typing import PyTree

Formula = Callable[..., list[Square] | Staged]


def _of(formula: Formula, *names: str) -> Formula:
    """A formula, applied to the arguments of a distribution that have these names."""
    return lambda d: formula(*(jnp.asarray(getattr(d, name), float) for name in names))


def _location_scale(of_location: float, of_scale: float) -> Formula:
    return lambda d: squares.location_scale(of_location, of_scale, d.loc, d.scale)


def _scale(information: float, name: str = "scale") -> Formula:
    return lambda d: [Square(information, log_scale(getattr(d, name)))]


def _gamma(shape: Array, rate: Array) -> list[Square]:
    return squares.gamma(shape, jnp.log(shape / rate))


def _quantile(loc: Array, scale: Array, quantile: Array) -> list[Square]:
    return squares.asymmetric_laplace(loc, scale / (1 - quantile), scale / quantile)


# Their densities and their arguments are taken on trust, and cost a fit no check.
TRUSTED: dict[type, Formula] = {
    dist.Normal: _location_scale(1, 2),
    dist.LogNormal: _location_scale(1, 2),
    dist.Laplace: _location_scale(1, 1),
    dist.Cauchy: _location_scale(0.5, 0.5),
    dist.MultivariateNormal: vectors.multivariate_normal,
    Autoregression: vectors.autoregression,
    dist.BernoulliLogits: lambda d: [Square(logistic_variance(d.logits), d.logits)],
    dist.BernoulliProbs: lambda d: [Square(reciprocal(d.probs * (1 - d.probs)), d.probs)],
    dist.BinomialLogits: lambda d: [Square(d.total_count * logistic_variance(d.logits), d.logits)],
    dist.BinomialProbs: lambda d: [Square(d.total_count * reciprocal(d.probs * (1 - d.probs)), d.probs)],
    dist.CategoricalLogits: lambda d: [Square(nn.softmax(d.logits), nn.log_softmax(d.logits))],
    dist.CategoricalProbs: lambda d: [Square(reciprocal(d.probs), d.probs)],
    dist.MultinomialProbs: counts.multinomial,
    dist.MultinomialLogits: counts.multinomial,
    dist.DirichletMultinomial: counts.dirichlet_multinomial,
    dist.Poisson: lambda d: [Square(reciprocal(d.rate), d.rate)],
    dist.Exponential: _scale(1.0, "rate"),
    dist.Gamma: _of(_gamma, "concentration", "rate"),
}

FAMILIES: dict[type, Formula] = {
    **TRUSTED,
    dist.Logistic: _location_scale(1 / 3, (3 + np.pi**2) / 9),
    dist.SoftLaplace: _location_scale(0.5, np.pi**2 / 8),
    dist.Gumbel: _of(squares.gumbel, "loc", "scale"),
    dist.StudentT: _of(squares.student_t, "df", "loc", "scale"),
    dist.AsymmetricLaplace: _of(squares.asymmetric_laplace, "loc", "left_scale", "right_scale"),
    dist.AsymmetricLaplaceQuantile: _of(_quantile, "loc", "scale", "quantile"),
    dist.HalfNormal: _scale(2.0),
    dist.HalfCauchy: _scale(0.5),
    dist.Levy: _scale(0.5),
    dist.Pareto: _scale(1.0, "alpha"),
    dist.Weibull: _of(squares.weibull, "concentration", "scale"),
    dist.Kumaraswamy: _of(squares.kumaraswamy, "concentration1", "concentration0"),
    dist.VonMises: _of(lambda mu, kappa: squares.von_mises_fisher(2, mu, kappa), "loc", "concentration"),
    dist.BetaBinomial: counts.beta_binomial,
    dist.OrderedLogistic: counts.ordered_logistic,
    dist.Dirichlet: vectors.dirichlet,
    dist.LowRankMultivariateNormal: vectors.multivariate_normal,
    dist.MultivariateStudentT: vectors.multivariate_t,
    dist.MatrixNormal: vectors.matrix_normal,
    dist.CAR: vectors.conditional_autoregression,
    dist.CirculantNormal: vectors.circulant_normal,
    dist.GaussianRandomWalk: lambda d: [Square(2.0 * d.num_steps, log_scale(d.scale))],
    **dict.fromkeys([dist.Chi2, dist.InverseGamma], TRUSTED[dist.Gamma]),
    **dict.fromkeys([dist.Beta, dist.BetaProportion], _of(squares.beta, "concentration1", "concentration0")),
    **dict.fromkeys([dist.GeometricProbs, dist.GeometricLogits], lambda d: squares.geometric(*log_trial(d))),
    **dict.fromkeys(NEGATIVE_BINOMIALS, counts.negative_binomial),
    **dict.fromkeys([dist.WishartCholesky, dist.InverseWishartCholesky], vectors.wishart),
}

SUMS_OVER_COUNTS = (dist.DirichletMultinomial, dist.BetaBinomial)
# Each of these is a one-to-one function of its `base_dist`, and so has the same information.
IMAGES = (dist.TransformedDistribution, dist.RelaxedBernoulliLogits, dist.Wishart, dist.InverseWishart)
# Each of these maps the whole of the first set one-to-one onto the second.
BIJECTIONS = {
    transforms.AffineTransform: (constraints.real, constraints.real),
    transforms.ExpTransform: (constraints.real, constraints.positive),
    transforms.PowerTransform: (constraints.positive, constraints.positive),
    transforms.SigmoidTransform: (constraints.real, constraints.unit_interval),
    transforms.SoftplusTransform: (constraints.real, constraints.softplus_positive),
}
# The formulas leave out any change in these arguments.
FIXED = {
    dist.TransformedDistribution: "transforms",
    dist.Pareto: "scale",
    dist.Levy: "loc",
    dist.BinomialProbs: "total_count",
    dist.BinomialLogits: "total_count",
}


def _size_of_log_gamma(x: Array) -> Array:
    return x * jnp.log1p(x)


def _count_terms(d: dist.GammaPoisson) -> Array:
    log_p, log_q = log_trial(d)
    # The terms that cancel grow with the lesser of the size and the mean.
    least = d.concentration * jnp.exp(jnp.minimum(log_p - log_q, 0))
    return least * jnp.log1p(d.concentration)


# The size of the terms that cancel in the log-density of a usual draw, where that has no bound.
CANCELLING: dict[type, Callable[..., ArrayLike]] = {
    dist.Poisson: lambda d: _size_of_log_gamma(d.rate),
    dist.Weibull: lambda d: d.concentration * (1 + jnp.abs(jnp.log(d.scale))),
    dist.Pareto: lambda d: d.alpha,
    dist.VonMises: lambda d: d.concentration,
    # Here it is the formula for the information whose terms cancel.
    dist.Kumaraswamy: lambda d: 1 / d.concentration0**2,
    dist.Dirichlet: lambda d: _size_of_log_gamma(d.concentration.sum(-1)),
    dist.LowRankMultivariateNormal: lambda d: (d.cov_factor**2).sum(-1) / d.cov_diag,
    **dict.fromkeys([dist.BinomialProbs, dist.BinomialLogits], lambda d: _size_of_log_gamma(d.total_count)),
    **dict.fromkeys(NEGATIVE_BINOMIALS, _count_terms),
    **dict.fromkeys(
        [dist.Beta, dist.BetaProportion], lambda d: _size_of_log_gamma(d.concentration1 + d.concentration0)
    ),
    **dict.fromkeys(
        [dist.Gamma, dist.Chi2, dist.InverseGamma, dist.WishartCholesky, dist.InverseWishartCholesky],
        lambda d: _size_of_log_gamma(d.concentration),
    ),
}


def layers(distribution: Distribution) -> Iterator[Distribution]:
    """A distribution, and each one within it that it transforms or gives an atom at zero."""
    inner = innermost(distribution)
    yield inner
    if type(inner) in (*IMAGES, *ZERO_INFLATED, *HURDLES):
        yield from layers(inner.base_dist)


def _is_one_to_one(d: dist.TransformedDistribution) -> bool:
    """Whether each transform takes just what the one before gives. NumPyro does not ask this."""
    if any(type(transform) not in BIJECTIONS for transform in d.transforms):
        return False
    steps = [(None, elementwise(d.base_dist.support)), *(BIJECTIONS[type(step)] for step in d.transforms)]
    is_chained = all(given is taken for (_, given), (taken, _) in pairwise(steps))
    return is_chained and elementwise(d.support) is steps[-1][1]


def _is_known_about(outer: Distribution, base: Distribution) -> bool:
    """Whether the matrix of `outer` follows from that of its base."""
    if type(outer) in IMAGES:
        return type(base) not in HURDLES and (type(outer) is not IMAGES[0] or _is_one_to_one(outer))
    if base.support.is_discrete:
        return type(base) in LOG_ZEROS
    # A hurdle's values are taken to be zero or positive.
    return type(base) not in HURDLES and base.support is constraints.positive


def has_formula(distribution: Distribution) -> bool:
    """Whether `squares_of` gives its matrix, so long as `held_fixed` does not move with the parameters."""
    parts = list(layers(distribution))
    base = parts[-1]
    if type(base) in SUMS_OVER_COUNTS and counts.largest_total(base) is None:
        return False
    return type(base) in FAMILIES and all(_is_known_about(*pair) for pair in pairwise(parts))


def series_length(distribution: Distribution) -> int:
    """How many terms its formula sums for each argument, by which memory is reckoned."""
    *_, base = layers(distribution)
    if type(base) in SUMS_OVER_COUNTS:
        return counts.largest_total(base) or 1
    return overdispersion.TERMS if type(base) in NEGATIVE_BINOMIALS else 1


def held_fixed(distribution: Distribution) -> list[PyTree]:
    """Its transforms, and the arguments that are ends of its support."""
    return [getattr(part, FIXED[type(part)]) for part in layers(distribution) if type(part) in FIXED]


def untransformed(distribution: Distribution) -> Distribution:
    """The outermost layer that is more than a function of the next."""
    return next(part for part in layers(distribution) if type(part) not in IMAGES)


def squares_of(distribution: Distribution) -> Staged:
    """The matrix of `untransformed(distribution)`."""
    inner = untransformed(distribution)
    if type(inner) not in FAMILIES:
        return counts.with_atom(inner, squares_of(inner.base_dist))
    found = FAMILIES[type(inner)](inner)
    return found if isinstance(found, Staged) else as_staged(found)


def _is_outside(part: Distribution) -> Iterator[Array]:
    """For each argument that has bounds, whether it is beyond them. One on a bound may only have rounded."""
    for name, constraint in part.arg_constraints.items():
        bounded = elementwise(constraint)
        if isinstance(bounded, constraints.greater_than | constraints.interval):
            value = jnp.asarray(getattr(part, name), float)
            yield jnp.any((value < bounded.lower_bound) | (value > getattr(bounded, "upper_bound", np.inf)))


def is_invalid(distribution: Distribution) -> Array:
    """Whether an argument is out of its range, where NumPyro's formula may be finite but is no density."""
    flags = (flag for part in layers(distribution) for flag in _is_outside(part))
    return reduce(jnp.logical_or, flags, jnp.asarray(False))


def rounding_error(distribution: Distribution) -> Array:
    """About how far rounding moves the log-density of a usual draw."""
    *_, base = layers(distribution)
    size = jnp.asarray(CANCELLING[type(base)](base) if type(base) in CANCELLING else 0, float)
    return jnp.finfo(size.dtype).eps * size.max()
