"""The families whose likelihood has one peak for any data, whatever their formulas look like."""

import numpyro.distributions as dist
from numpyro.distributions import Distribution

from mmljax.core.densities import HURDLES, NEGATIVE_BINOMIALS, innermost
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
    *(dist.OrderedLogistic, dist.AsymmetricLaplace, dist.AsymmetricLaplaceQuantile),
}
# With these free, the likelihood can peak at several of the observations.
SKEWS = {dist.AsymmetricLaplace: "asymmetry", dist.AsymmetricLaplaceQuantile: "quantile"}


def _held_fixed(distribution: Distribution) -> list[PyTree]:
    *_, base = known.layers(distribution)
    skews = [getattr(base, SKEWS[type(base)])] if type(base) in SKEWS else []
    return [*known.held_fixed(distribution), *skews]


def _has_one_peak(distribution: Distribution) -> bool:
    """A hurdle's likelihood is its gate's times its base's. A zero-inflated one is a mixture's."""
    *outer, base = map(type, known.layers(distribution))
    if not outer and base in NEGATIVE_BINOMIALS:
        return True
    is_plain = all(kind in known.IMAGES or kind in HURDLES for kind in outer)
    return is_plain and base in EXPONENTIAL | LOG_CONCAVE and known.has_formula(distribution)


def is_unimodal(likelihood: Likelihood, x: Covariates) -> bool:
    # For two outcomes, a sum in `y` is only a way to choose between them.
    if isinstance(likelihood.support_at(x), Binary):
        return True
    if not likelihood.has_distribution:
        return False
    distribution = likelihood.example_distribution(x)
    if getattr(innermost(distribution), "unimodal", False):
        return True
    return _has_one_peak(distribution) and not moves(likelihood, x, _held_fixed)
