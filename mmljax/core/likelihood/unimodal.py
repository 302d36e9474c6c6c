"""The families whose likelihood has one peak for any data, whatever their formulas look like."""

import numpyro.distributions as dist
from numpyro.distributions import Distribution

from mmljax.core.densities import HURDLES, NEGATIVE_BINOMIALS, ZERO_INFLATED, innermost
from mmljax.core.fisher import known
from mmljax.core.fisher.families import moves
from mmljax.core.likelihood.base import Likelihood
from mmljax.core.spaces import Binary
from mmljax.core.typing import Covariates, PyTree

# Exponential families, whose log-likelihood is concave in the natural parameters, even if zero is cut off.
EXPONENTIAL = {
    *(dist.Normal, dist.LogNormal, dist.HalfNormal, dist.MultivariateNormal, dist.VonMises),
    *(dist.Exponential, dist.Gamma, dist.Chi2, dist.InverseGamma, dist.Pareto, dist.Levy),
    *(dist.Beta, dist.BetaProportion, dist.Dirichlet, dist.WishartCholesky, dist.InverseWishartCholesky),
    *(dist.Poisson, dist.GeometricProbs, dist.GeometricLogits, dist.BinomialProbs, dist.BinomialLogits),
}
# The arguments only shift or scale a log-concave density: of `y`, of its log, or of a latent value.
LOG_CONCAVE = {
    *(dist.Laplace, dist.Logistic, dist.SoftLaplace, dist.Gumbel, dist.Weibull, dist.HalfCauchy),
    dist.OrderedLogistic,
}
# Each of these is of one of those two kinds while this argument is fixed, and can have several peaks if not.
SHAPES = {
    dist.AsymmetricLaplace: "asymmetry",
    dist.AsymmetricLaplaceQuantile: "quantile",
    **dict.fromkeys(NEGATIVE_BINOMIALS, "concentration"),
}


def _held_fixed(distribution: Distribution) -> list[PyTree]:
    *_, base = known.layers(distribution)
    shapes = [getattr(base, SHAPES[type(base)])] if type(base) in SHAPES else []
    return [*known.held_fixed(distribution), *shapes]


def _has_one_peak(distribution: Distribution) -> bool:
    """This holds if `_held_fixed` does not move. A hurdle's likelihood is its gate's times its base's."""
    *outer, base = map(type, known.layers(distribution))
    is_plain = all(kind in known.IMAGES or kind in HURDLES for kind in outer)
    is_concave = base in EXPONENTIAL or base in LOG_CONCAVE or base in SHAPES
    return is_plain and is_concave and known.has_formula(distribution)


def _has_one_peak_on_like_rows(distribution: Distribution) -> bool:
    """Whether it has for a sample from one distribution, though a regression may have several.

    For such a sample, a zero-inflated family is a hurdle whose gate is bounded below.
    """
    kinds = list(map(type, known.layers(distribution)))
    if len(kinds) == 2 and kinds[0] in ZERO_INFLATED:
        return kinds[1] in EXPONENTIAL
    return kinds[0] in NEGATIVE_BINOMIALS


def is_unimodal(likelihood: Likelihood, x: Covariates) -> bool:
    # For two outcomes, a sum in `y` is only a way to choose between them.
    space = likelihood.support_at(x)
    if isinstance(space, Binary) and not space.shape:
        return True
    if not likelihood.has_distribution:
        return False
    distribution = likelihood.example_distribution(x)
    if getattr(innermost(distribution), "unimodal", False):
        return True
    if x is None and not distribution.shape() and _has_one_peak_on_like_rows(distribution):
        return True
    return _has_one_peak(distribution) and not moves(likelihood, x, _held_fixed)
