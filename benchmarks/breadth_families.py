"""Each of NumPyro's families as a likelihood, beside SciPy's fit or BFGS on a density in NumPy.

Left out are those whose only parameters move the support (the uniforms, `Delta`), those with none
(`TruncatedPolyaGamma`), and those that are no density (`Unit`, `ImproperUniform`, the censored ones).
`GaussianCopulaBeta` is too, as it needs TensorFlow Probability.
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.transforms import ExpTransform
from scipy import linalg, special, stats

from benchmarks.breadth_case import Case, by_minimising, by_scipy, closed_form, from_family

K = np.array([1.0, 2, 3])
ROOT = np.array([[1, 0, 0], [0.5, 1, 0], [0.2, -0.3, 1]])
SPREAD = ROOT @ ROOT.T
CHAIN = np.array([[0.0, 1, 0], [1, 0, 1], [0, 1, 0]])
RING = np.array([3.0, 1, 0.5, 1])
HALVES = np.array([0.5, 0.5])
LOC_SCALE = {"loc": 1.0, "scale": 2.0}
expit = special.expit


def normal(y, mean, covariance):
    return stats.multivariate_normal.logpdf(y.reshape(len(y), -1), mean, covariance, allow_singular=True)


def nbinom(y, mean, size):
    return stats.nbinom.logpmf(y, size, size / (size + mean))


def gamma(y, shape, rate):
    return stats.gamma.logpdf(y, shape, scale=1 / rate)


def inflated(base):
    return lambda y, gate, *rest: np.log(gate * (y == 0) + (1 - gate) * np.exp(base(y, *rest)))


def hurdle(base, is_discrete=True):
    def log_density(y, gate, *rest):
        cut = np.log(-np.expm1(base(0, *rest))) if is_discrete else 0
        return np.where(y == 0, np.log(gate), np.log1p(-gate) + base(y, *rest) - cut)

    return log_density


def truncated(family, low, high):
    """`family(*parameters)` gives the shapes, location and scale of a family in `scipy.stats`."""
    base, arguments = family

    def log_density(y, *parameters):
        given = arguments(*parameters)
        return base.logpdf(y, *given) - np.log(base.cdf(high, *given) - base.cdf(low, *given))

    return log_density


NORMAL = (stats.norm, lambda loc, scale: (loc, scale))
CAUCHY = (stats.cauchy, lambda loc, scale: (loc, scale))
GAMMA = (stats.gamma, lambda shape, rate: (shape, 0, 1 / rate))


def correlation(rho):
    return (1 - rho) * np.eye(3) + rho


def copula(y, rho, loc, scale):
    return normal(y, loc * np.ones(3), scale**2 * correlation(rho))


def lkj(log_determinants, eta):
    """In three dimensions, up to a constant."""
    normaliser = 2 * special.gammaln(eta + 1) - special.gammaln(eta + 0.5) - special.gammaln(eta)
    return (eta - 1) * log_determinants + normaliser


def projected_normal(y, scale):
    t = y @ (scale * K)
    radial = (1 + t**2) * stats.norm.cdf(t) + t * stats.norm.pdf(t)
    return np.log(radial / (2 * np.pi)) - (scale**2 * K @ K - t**2) / 2


def sine_von_mises(y, loc, kappa):
    # Given the first angle, the second is a von Mises variate, which leaves one periodic integral.
    grid = np.linspace(-np.pi, np.pi, 64, endpoint=False)
    normaliser = (
        4 * np.pi**2 * np.mean(np.exp(kappa * np.cos(grid)) * special.i0(np.hypot(2, np.sin(grid) / 2)))
    )
    first, second = y[:, 0] - loc, y[:, 1]
    return (
        kappa * np.cos(first) + 2 * np.cos(second) + np.sin(first) * np.sin(second) / 2 - np.log(normaliser)
    )


def state_space(y, p):
    before = np.concatenate([np.zeros_like(y[:, :1]), y[:, :-1]], 1)
    return stats.norm.logpdf(y, p * before).sum((1, 2))


def diffusion(y, rate, scale):
    return stats.norm.logpdf(y[:, 1:], (1 - rate) * y[:, :-1], scale).sum(1) + stats.norm.logpdf(y[:, 0])


def wishart(family, is_root=False):
    """The Jacobian of a Cholesky factor does not depend on the parameters."""
    return lambda y, df, scale: family.logpdf((y @ y.mT if is_root else y).T, 2 + df, scale**2 * SPREAD)


def of_mean(name, estimate=lambda mean: mean):
    return closed_form(lambda y: {name: estimate(y.mean())})


# The family, the true parameters in its order, and a peer or else a log-density of `y` and those parameters.
TABLE = {
    "AsymmetricLaplace": (
        partial(dist.AsymmetricLaplace, asymmetry=0.6), LOC_SCALE,
        by_scipy(stats.laplace_asymmetric, None, "loc", "scale", f0=0.6),
    ),
    "AsymmetricLaplaceQuantile": (
        partial(dist.AsymmetricLaplaceQuantile, quantile=0.2), LOC_SCALE,
        lambda y, loc, scale: stats.laplace_asymmetric.logpdf(y, 0.5, loc, scale / 0.4),
    ),
    "BernoulliLogits": (dist.BernoulliLogits, {"logits": 0.5}, of_mean("logits", special.logit)),
    "BernoulliProbs": (dist.BernoulliProbs, {"p": 0.3}, of_mean("p")),
    "Beta": (dist.Beta, {"a": 2.0, "b": 5.0}, by_scipy(stats.beta, "a", "b", None, None, floc=0, fscale=1)),
    "BetaBinomial": (
        partial(dist.BetaBinomial, total_count=20), {"a": 2.0, "b": 3.0},
        lambda y, a, b: stats.betabinom.logpmf(y, 20, a, b),
    ),
    "BetaNegativeBinomial": (
        partial(dist.BetaNegativeBinomial, n=5.0), {"a": 3.0, "b": 4.0},
        lambda y, a, b: stats.betanbinom.logpmf(y, 5, b, a),
    ),
    "BetaProportion": (
        dist.BetaProportion, {"p": 0.3, "total": 7.0}, lambda y, p, k: stats.beta.logpdf(y, p * k, k - p * k),
    ),
    "BinomialLogits": (
        partial(dist.BinomialLogits, total_count=10), {"logits": 0.5},
        of_mean("logits", lambda mean: special.logit(mean / 10)),
    ),
    "BinomialProbs": (
        partial(dist.BinomialProbs, total_count=10), {"p": 0.3}, of_mean("p", lambda m: m / 10),
    ),
    "CAR": (
        lambda p, precision: dist.CAR(0 * K, p, precision, CHAIN), {"p": 0.5, "precision": 2.0},
        lambda y, p, tau: normal(y, 0 * K, np.linalg.inv(tau * (np.diag(CHAIN.sum(1)) - p * CHAIN))),
    ),
    "CategoricalLogits": (
        lambda slope: dist.CategoricalLogits(slope * K), {"slope": 0.5},
        lambda y, slope: special.log_softmax(slope * K)[y],
    ),
    "CategoricalProbs": (
        lambda p: dist.CategoricalProbs(jnp.stack([p, (1 - p) / 2, (1 - p) / 2])), {"p": 0.3},
        closed_form(lambda y: {"p": np.mean(y == 0)}),
    ),
    "Cauchy": (dist.Cauchy, LOC_SCALE, by_scipy(stats.cauchy, "loc", "scale")),
    "Chi2": (dist.Chi2, {"df": 3.0}, by_scipy(stats.chi2, "df", None, None, floc=0, fscale=1)),
    "CirculantNormal": (
        lambda loc, scale: dist.CirculantNormal(loc * np.ones(4), scale * RING), LOC_SCALE,
        lambda y, loc, scale: normal(y, loc * np.ones(4), scale * linalg.circulant(RING)),
    ),
    "Dagum": (
        dist.Dagum, {"shape": 1.0, "sharpness": 3.0, "scale": 2.0},
        by_scipy(stats.burr, "sharpness", "shape", None, "scale", floc=0),
    ),
    "Dirichlet": (
        lambda *a: dist.Dirichlet(jnp.stack(a)), {"a": 1.0, "b": 2.0, "c": 3.0},
        lambda y, *a: stats.dirichlet.logpdf(y.T, a),
    ),
    "DirichletMultinomial": (
        lambda *a: dist.DirichletMultinomial(jnp.stack(a), 20), {"a": 1.0, "b": 2.0, "c": 3.0},
        lambda y, *a: stats.dirichlet_multinomial.logpmf(y, a, 20),
    ),
    "DoublyTruncatedPowerLaw": (
        lambda a: dist.DoublyTruncatedPowerLaw(-1 - a, 1.0, 9.0), {"a": 1.5},
        by_scipy(stats.truncpareto, "a", None, None, None, fc=9, floc=0, fscale=1),
    ),
    "EulerMaruyama": (
        lambda rate, scale: dist.EulerMaruyama(K, lambda y, t: (-rate * y, scale), dist.Normal()),
        {"rate": 0.5, "scale": 2.0}, diffusion,
    ),
    "Exponential": (dist.Exponential, {"rate": 2.0}, of_mean("rate", np.reciprocal)),
    "FoldedDistribution": (
        lambda mean, scale: dist.FoldedDistribution(dist.Normal(mean, scale)), {"mean": 2.0, "scale": 1.0},
        lambda y, mean, scale: stats.foldnorm.logpdf(y, mean / scale, 0, scale),
    ),
    "Gamma": (dist.Gamma, {"shape": 1.5, "rate": 2.0}, by_scipy(stats.gamma, "shape", None, None, floc=0)),
    "GammaPoisson": (dist.GammaPoisson, {"size": 2.0, "rate": 0.5}, lambda y, k, r: nbinom(y, k / r, k)),
    "GaussianCopula": (
        lambda p, loc, scale: dist.GaussianCopula(dist.Normal(loc, scale), correlation(p)),
        {"p": 0.4} | LOC_SCALE, copula,
    ),
    "GaussianRandomWalk": (
        partial(dist.GaussianRandomWalk, num_steps=3), {"scale": 2.0},
        closed_form(lambda y: {"scale": np.sqrt(np.mean(np.diff(y, prepend=0) ** 2))}),
    ),
    "GaussianStateSpace": (
        lambda p: dist.GaussianStateSpace(3, p * np.eye(2), scale_tril=np.eye(2)), {"p": 0.5}, state_space,
    ),
    "GeometricLogits": (dist.GeometricLogits, {"logits": -0.5}, of_mean("logits", lambda m: -np.log(m))),
    "GeometricProbs": (dist.GeometricProbs, {"p": 0.3}, of_mean("p", lambda mean: 1 / (1 + mean))),
    "Gompertz": (
        dist.Gompertz, {"shape": 0.3, "rate": 2.0}, by_scipy(stats.gompertz, "shape", None, None, floc=0),
    ),
    "Gumbel": (dist.Gumbel, LOC_SCALE, by_scipy(stats.gumbel_r, "loc", "scale")),
    "HalfCauchy": (dist.HalfCauchy, {"scale": 2.0}, by_scipy(stats.halfcauchy, None, "scale", floc=0)),
    "HalfNormal": (
        dist.HalfNormal, {"scale": 2.0}, by_scipy(stats.halfnorm, None, "scale", target=None, floc=0),
    ),
    "HurdleGamma": (dist.HurdleGamma, {"gate": 0.3, "shape": 1.5, "rate": 2.0}, hurdle(gamma, False)),
    "HurdleLogNormal": (
        dist.HurdleLogNormal, {"gate": 0.3} | LOC_SCALE,
        closed_form(lambda y: {"gate": np.mean(y == 0), "loc": np.log(y[y > 0]).mean()}),
    ),
    "HurdleLogits": (
        lambda logits, rate: dist.HurdleLogits(dist.Poisson(rate), logits), {"logits": -0.5, "rate": 3.0},
        lambda y, logits, rate: hurdle(stats.poisson.logpmf)(y, expit(logits), rate),
    ),
    "HurdleNegativeBinomial2": (
        dist.HurdleNegativeBinomial2, {"gate": 0.3, "mean": 6.0, "size": 2.0}, hurdle(nbinom),
    ),
    "HurdlePoisson": (dist.HurdlePoisson, {"gate": 0.3, "rate": 3.0}, hurdle(stats.poisson.logpmf)),
    "InverseGamma": (
        dist.InverseGamma, {"shape": 3.0, "rate": 2.0},
        by_scipy(stats.invgamma, "shape", None, "rate", floc=0),
    ),
    "InverseWishart": (
        lambda df, scale: dist.InverseWishart(2 + df, scale_tril=scale * ROOT), {"df": 4.0, "scale": 2.0},
        wishart(stats.invwishart),
    ),
    "InverseWishartCholesky": (
        lambda df, scale: dist.InverseWishartCholesky(2 + df, scale_tril=scale * ROOT),
        {"df": 4.0, "scale": 2.0}, wishart(stats.invwishart, True),
    ),
    "Kumaraswamy": (
        dist.Kumaraswamy, {"a": 2.0, "b": 3.0},
        lambda y, a, b: np.log(a * b) + (a - 1) * np.log(y) + (b - 1) * np.log1p(-(y**a)),
    ),
    "LKJ": (partial(dist.LKJ, 3), {"eta": 2.0}, lambda y, eta: lkj(np.linalg.slogdet(y)[1], eta)),
    "LKJCholesky": (
        partial(dist.LKJCholesky, 3), {"eta": 2.0}, lambda y, eta: lkj(2 * np.linalg.slogdet(y)[1], eta),
    ),
    "Laplace": (dist.Laplace, LOC_SCALE, by_scipy(stats.laplace, "loc", "scale", target=None)),
    "LeftTruncatedDistribution": (
        partial(dist.TruncatedNormal, low=-1.0), LOC_SCALE, truncated(NORMAL, -1, np.inf),
    ),
    "LeftTruncatedGamma": (
        partial(dist.TruncatedGamma, low=0.3), {"shape": 3.0, "rate": 2.0}, truncated(GAMMA, 0.3, np.inf),
    ),
    "Levy": (partial(dist.Levy, 0.0), {"scale": 2.0}, closed_form(lambda y: {"scale": stats.hmean(y)})),
    "LogNormal": (
        dist.LogNormal, LOC_SCALE, closed_form(lambda y: {"loc": np.log(y).mean(), "scale": np.log(y).std()}),
    ),
    "Logistic": (dist.Logistic, LOC_SCALE, by_scipy(stats.logistic, "loc", "scale")),
    "LowRankMultivariateNormal": (
        lambda loc, w, v: dist.LowRankMultivariateNormal(loc * K, w * K[:, None], v * K),
        {"loc": 1.0, "loading": 1.0, "noise": 0.5},
        lambda y, loc, w, v: normal(y, loc * K, w**2 * np.outer(K, K) + np.diag(v * K)),
    ),
    "LowerTruncatedPowerLaw": (
        lambda a: dist.LowerTruncatedPowerLaw(-1 - a, 1.0), {"a": 3.0},
        closed_form(lambda y: {"a": 1 / np.log(y).mean()}),
    ),
    "MatrixNormal": (
        lambda loc, scale: dist.MatrixNormal(loc * ROOT, scale * ROOT, ROOT), LOC_SCALE,
        lambda y, loc, scale: stats.matrix_normal.logpdf(y, loc * ROOT, scale**2 * SPREAD, SPREAD),
    ),
    "MixtureGeneral": (
        lambda loc, s: dist.MixtureGeneral(dist.Categorical(HALVES), [dist.Normal(loc), dist.Cauchy(0, s)]),
        LOC_SCALE, lambda y, loc, scale: np.log((stats.norm.pdf(y, loc) + stats.cauchy.pdf(y, 0, scale)) / 2),
    ),
    "MixtureSameFamily": (
        lambda loc, scale: dist.MixtureSameFamily(dist.Categorical(HALVES), dist.Normal(loc, scale * K[::2])),
        LOC_SCALE, lambda y, loc, scale: np.log(stats.norm.pdf(y[:, None], loc, scale * K[::2]).mean(1)),
    ),
    "MultinomialLogits": (
        lambda slope: dist.MultinomialLogits(slope * K, 10), {"slope": 0.5},
        lambda y, slope: stats.multinomial.logpmf(y, 10, special.softmax(slope * K)),
    ),
    "MultinomialProbs": (
        lambda p: dist.MultinomialProbs(jnp.stack([p, (1 - p) / 2, (1 - p) / 2]), 10), {"p": 0.3},
        closed_form(lambda y: {"p": y[:, 0].mean() / 10}),
    ),
    "MultivariateNormal": (
        lambda loc, scale: dist.MultivariateNormal(loc * K, scale_tril=scale * ROOT), LOC_SCALE,
        lambda y, loc, scale: normal(y, loc * K, scale**2 * SPREAD),
    ),
    "MultivariateStudentT": (
        lambda df, loc, scale: dist.MultivariateStudentT(df, loc * K, scale * ROOT), {"df": 4.0} | LOC_SCALE,
        lambda y, df, loc, scale: stats.multivariate_t.logpdf(y, loc * K, scale**2 * SPREAD, df),
    ),
    "NegativeBinomial2": (dist.NegativeBinomial2, {"mean": 5.0, "size": 2.0}, nbinom),
    "NegativeBinomialLogits": (
        dist.NegativeBinomialLogits, {"size": 2.0, "logits": 1.0},
        lambda y, size, logits: stats.nbinom.logpmf(y, size, expit(-logits)),
    ),
    "NegativeBinomialProbs": (
        dist.NegativeBinomialProbs, {"size": 2.0, "p": 0.7}, lambda y, k, p: stats.nbinom.logpmf(y, k, 1 - p),
    ),
    "Normal": (dist.Normal, LOC_SCALE, by_scipy(stats.norm, "loc", "scale", target=None)),
    "OrderedLogistic": (
        lambda loc, scale: dist.OrderedLogistic(loc, scale * (K - 2)), LOC_SCALE,
        lambda y, loc, scale: np.log(np.diff(expit(scale * (K - 2) - loc), prepend=0, append=1))[y],
    ),
    "Pareto": (partial(dist.Pareto, 1.0), {"a": 3.0}, closed_form(lambda y: {"a": 1 / np.log(y).mean()})),
    "Poisson": (dist.Poisson, {"rate": 3.0}, of_mean("rate")),
    "ProjectedNormal": (lambda scale: dist.ProjectedNormal(scale * K), {"scale": 0.5}, projected_normal),
    "RelaxedBernoulliLogits": (
        dist.RelaxedBernoulliLogits, {"temperature": 2.0, "logits": 0.5},
        lambda y, t, logits: stats.logistic.logpdf(special.logit(y), logits / t, 1 / t),
    ),
    "RightTruncatedDistribution": (
        partial(dist.TruncatedCauchy, high=5.0), LOC_SCALE, truncated(CAUCHY, -np.inf, 5),
    ),
    "RightTruncatedGamma": (
        partial(dist.TruncatedGamma, high=4.0), {"shape": 3.0, "rate": 2.0}, truncated(GAMMA, 0, 4),
    ),
    "SineBivariateVonMises": (
        lambda loc, kappa: dist.SineBivariateVonMises(loc, 0.0, kappa, 2.0, 0.5), {"loc": 1.0, "kappa": 3.0},
        sine_von_mises,
    ),
    "SineSkewed": (
        lambda kappa, p: dist.SineSkewed(dist.VonMises(np.zeros(1), kappa).to_event(1), p[None]),
        {"kappa": 1.0, "p": 0.5},
        lambda y, kappa, p: stats.vonmises.logpdf(y, kappa) + np.log1p(p * np.sin(y)),
    ),
    "SoftLaplace": (dist.SoftLaplace, LOC_SCALE, by_scipy(stats.hypsecant, "loc", "scale")),
    "StudentT": (dist.StudentT, {"df": 4.0} | LOC_SCALE, by_scipy(stats.t, "df", "loc", "scale")),
    "TransformedDistribution": (
        lambda loc, scale: dist.TransformedDistribution(dist.Logistic(loc, scale), ExpTransform()),
        {"loc": 1.0, "scale": 0.3}, lambda y, loc, scale: stats.fisk.logpdf(y, 1 / scale, 0, np.exp(loc)),
    ),
    "TwoSidedTruncatedDistribution": (
        partial(dist.TruncatedNormal, low=-3.0, high=5.0), LOC_SCALE, truncated(NORMAL, -3, 5),
    ),
    "TwoSidedTruncatedGamma": (
        partial(dist.TruncatedGamma, low=0.3, high=4.0), {"shape": 3.0, "rate": 2.0},
        truncated(GAMMA, 0.3, 4),
    ),
    "VonMises": (
        dist.VonMises, {"angle": 1.0, "kappa": 3.0},
        by_scipy(stats.vonmises, "kappa", "angle", None, fscale=1),
    ),
    "Weibull": (
        dist.Weibull, {"scale": 2.0, "shape": 1.5},
        by_scipy(stats.weibull_min, "shape", None, "scale", floc=0),
    ),
    "Wishart": (
        lambda df, scale: dist.Wishart(2 + df, scale_tril=scale * ROOT), {"df": 4.0, "scale": 2.0},
        wishart(stats.wishart),
    ),
    "WishartCholesky": (
        lambda df, scale: dist.WishartCholesky(2 + df, scale_tril=scale * ROOT), {"df": 4.0, "scale": 2.0},
        wishart(stats.wishart, True),
    ),
    "ZeroInflatedLogits": (
        lambda logits, p: dist.ZeroInflatedLogits(dist.Binomial(10, p), logits), {"logits": -0.5, "p": 0.4},
        lambda y, logits, p: inflated(stats.binom.logpmf)(y, expit(logits), 10, p),
    ),
    "ZeroInflatedNegativeBinomial2": (
        lambda gate, mean, size: dist.ZeroInflatedNegativeBinomial2(mean, size, gate=gate),
        {"gate": 0.3, "mean": 6.0, "size": 2.0}, inflated(nbinom),
    ),
    "ZeroInflatedPoisson": (
        dist.ZeroInflatedPoisson, {"gate": 0.3, "rate": 3.0}, inflated(stats.poisson.logpmf),
    ),
    "ZeroSumNormal": (
        partial(dist.ZeroSumNormal, event_shape=(3,)), {"scale": 2.0},
        closed_form(lambda y: {"scale": np.sqrt(1.5 * np.mean(y**2))}),
    ),
}  # fmt: skip

FAMILIES = {
    name: Case(
        partial(from_family, family, list(truth)),
        truth,
        by_minimising(peer, list(truth)) if callable(peer) else peer,
    )
    for name, (family, truth, peer) in TABLE.items()
}
