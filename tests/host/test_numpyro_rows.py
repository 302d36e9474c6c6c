"""Every NumPyro family, with an argument that differs by row. Its draws, `F` and mean must agree.

The reference is the family's own density, built for one row at a time from plain numbers, so that nothing in
it is traced or batched.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions.constraints import integer_interval
from numpyro.distributions.transforms import AffineTransform
from scipy import stats

import mmljax as mml
from mmljax.host.data.schema import Schema
from mmljax.host.prediction import known_means

ROWS = np.array([2, 5])
DRAWS = 1500
A = 1.5
STEP = 1e-5
K = np.array([1.0, 2, 3])
ROOT = np.array([[1, 0], [0.5, 1]])
CHAIN = np.array([[0.0, 1, 0], [1, 0, 1], [0, 1, 0]])
HALVES = dist.Categorical(np.array([0.5, 0.5]))


def chance(a):
    return a / (1 + a)


def shares(a, x):
    return jax.nn.softmax(a * K / x)


# From the parameter and a row's whole number.
QUICK = {
    "DirichletMultinomial": lambda a, x: dist.DirichletMultinomial(a * K, x, total_count_max=30),
    "Multinomial": lambda a, x: dist.Multinomial(x, shares(a, 3), total_count_max=30),
    "Binomial": lambda a, x: dist.Binomial(x, chance(a)),
}
OTHERS = {
    "AsymmetricLaplace": lambda a, x: dist.AsymmetricLaplace(a, 1.0, x / 3),
    "AsymmetricLaplaceQuantile": lambda a, x: dist.AsymmetricLaplaceQuantile(0.0, a, x / 7),
    "Bernoulli": lambda a, x: dist.Bernoulli(chance(a / x)),
    "BernoulliLogits": lambda a, x: dist.Bernoulli(logits=a / x),
    "Beta": lambda a, x: dist.Beta(a, x),
    "BetaBinomial": lambda a, x: dist.BetaBinomial(a, 2.0, x),
    "BetaNegativeBinomial": lambda a, x: dist.BetaNegativeBinomial(a, 8.0, x),
    "BetaProportion": lambda a, x: dist.BetaProportion(chance(a), 2.0 * x),
    "BinomialLogits": lambda a, x: dist.Binomial(x, logits=a),
    "CAR": lambda a, x: dist.CAR(a * jnp.ones(3), 0.5, 1.0 * x, CHAIN),
    "Categorical": lambda a, x: dist.Categorical(shares(a, x)),
    "CategoricalLogits": lambda a, x: dist.Categorical(logits=a * K / x),
    "Cauchy": lambda a, x: dist.Cauchy(a, x),
    "Chi2": lambda a, x: dist.Chi2(a * x),
    "CirculantNormal": lambda a, x: dist.CirculantNormal(a * jnp.ones(4), x * jnp.array([3.0, 1, 0.5, 1])),
    "Dagum": lambda a, x: dist.Dagum(a, 6.0, x),
    "Dirichlet": lambda a, x: dist.Dirichlet(a * K + x),
    "DirichletMultinomial without a maximum": lambda a, x: dist.DirichletMultinomial(a * K, x),
    "Repeated": lambda a, x: dist.DirichletMultinomial(a * K, x).expand([2]).to_event(1),
    "DiscreteUniform": lambda a, x: dist.DiscreteUniform(1, x),
    "DoublyTruncatedPowerLaw": lambda a, x: dist.DoublyTruncatedPowerLaw(-a, 1.0, 1.0 * x),
    "Exponential": lambda a, x: dist.Exponential(a * x),
    "Folded": lambda a, x: dist.FoldedDistribution(dist.Normal(a, x / 3)),
    "Gamma": lambda a, x: dist.Gamma(a, x),
    "GammaPoisson": lambda a, x: dist.GammaPoisson(x, a),
    "GaussianCopula": lambda a, x: dist.GaussianCopula(dist.Normal(a, x), jnp.array([[1, 0.5], [0.5, 1]])),
    "GaussianRandomWalk": lambda a, x: dist.GaussianRandomWalk(a * x, 3),
    "GaussianStateSpace": lambda a, x: dist.GaussianStateSpace(2, jnp.eye(2) * a / x, scale_tril=ROOT),
    "Geometric": lambda a, x: dist.Geometric(chance(a / x)),
    "GeometricLogits": lambda a, x: dist.Geometric(logits=a - x),
    "Gompertz": lambda a, x: dist.Gompertz(a, x),
    "Gumbel": lambda a, x: dist.Gumbel(a, x),
    "HalfCauchy": lambda a, x: dist.HalfCauchy(a * x),
    "HalfNormal": lambda a, x: dist.HalfNormal(a * x),
    "HurdleGamma": lambda a, x: dist.HurdleGamma(chance(a / x), a, x),
    "HurdleLogNormal": lambda a, x: dist.HurdleLogNormal(chance(a / x), a, 0.5),
    "HurdleLogits": lambda a, x: dist.HurdleDistribution(dist.Gamma(a, x), gate_logits=a - x),
    "HurdleNegativeBinomial2": lambda a, x: dist.HurdleNegativeBinomial2(chance(a / x), a, x),
    "HurdlePoisson": lambda a, x: dist.HurdlePoisson(chance(a), a * x),
    "InverseGamma": lambda a, x: dist.InverseGamma(4 + a, x),
    "InverseWishart": lambda a, x: dist.InverseWishart(8.0 + x, scale_tril=a * ROOT),
    "Kumaraswamy": lambda a, x: dist.Kumaraswamy(a, x),
    "Laplace": lambda a, x: dist.Laplace(x, a),
    "Levy": lambda a, x: dist.Levy(1.0 * x, a),
    "LKJ": lambda a, x: dist.LKJ(3, a * x),
    "LKJCholesky": lambda a, x: dist.LKJCholesky(3, a * x),
    "Logistic": lambda a, x: dist.Logistic(a, x),
    "LogNormal": lambda a, x: dist.LogNormal(a, x / 7),
    "LogUniform": lambda a, x: dist.LogUniform(1.0, 1.0 * x),
    "LowerTruncatedPowerLaw": lambda a, x: dist.LowerTruncatedPowerLaw(-5 - a, 1.0 * x),
    "LowRankMultivariateNormal": lambda a, x: dist.LowRankMultivariateNormal(K, a * K[:, None], x * K),
    "MatrixNormal": lambda a, x: dist.MatrixNormal(a * ROOT, x * ROOT, ROOT),
    "MixtureGeneral": lambda a, x: dist.MixtureGeneral(HALVES, [dist.Normal(a), dist.Laplace(x)]),
    "MixtureSameFamily": lambda a, x: dist.MixtureSameFamily(
        HALVES, dist.Poisson(a * x * (1 + ROOT)).to_event(1)
    ),
    "Mixture of binomials": lambda a, x: dist.MixtureGeneral(
        HALVES, [dist.Binomial(x, chance(a)), dist.Binomial(x, 0.1)], support=integer_interval(0, x)
    ),
    "MultinomialLogits": lambda a, x: dist.Multinomial(x, logits=a * K / 3, total_count_max=30),
    "MultivariateNormal": lambda a, x: dist.MultivariateNormal(a * K[:2], scale_tril=a * x * ROOT),
    "MultivariateStudentT": lambda a, x: dist.MultivariateStudentT(3.0 + x, a * K[:2], ROOT),
    "NegativeBinomial2": lambda a, x: dist.NegativeBinomial2(a, x),
    "NegativeBinomialLogits": lambda a, x: dist.NegativeBinomialLogits(x, a),
    "NegativeBinomialProbs": lambda a, x: dist.NegativeBinomialProbs(x, chance(a)),
    "Normal": lambda a, x: dist.Normal(a * x, a),
    "OrderedLogistic": lambda a, x: dist.OrderedLogistic(a * x / 3, K),
    "Pareto": lambda a, x: dist.Pareto(1.0 * x, 4 + a),
    "Poisson": lambda a, x: dist.Poisson(a * x),
    "ProjectedNormal": lambda a, x: dist.ProjectedNormal(a * K / x),
    "RelaxedBernoulli": lambda a, x: dist.RelaxedBernoulli(1.0 * x, logits=a),
    "SineBivariateVonMises": lambda a, x: dist.SineBivariateVonMises(a, 0.0, 1.0 * x, 2.0, 0.5),
    "SineSkewed": lambda a, x: dist.SineSkewed(dist.VonMises(a * K[:1], x).to_event(1), K[:1] / 2),
    "SoftLaplace": lambda a, x: dist.SoftLaplace(a, x),
    "StudentT": lambda a, x: dist.StudentT(3.0 + x, a),
    "Transformed": lambda a, x: dist.TransformedDistribution(dist.Normal(0, a), AffineTransform(x, 1.0 * x)),
    "TruncatedCauchy": lambda a, x: dist.TruncatedCauchy(a, low=0.0, high=1.0 * x),
    "TruncatedGamma": lambda a, x: dist.TruncatedGamma(2.0, a, low=x / 3),
    "TruncatedNormal": lambda a, x: dist.TruncatedNormal(a, low=x / 2),
    "TruncatedNormal above": lambda a, x: dist.TruncatedNormal(a, high=x / 2),
    "Uniform": lambda a, x: dist.Uniform(0.0, 1.0 * x),
    "VonMises": lambda a, x: dist.VonMises(a, x),
    "Weibull": lambda a, x: dist.Weibull(a, x),
    "Wishart": lambda a, x: dist.Wishart(3.0 + x, scale_tril=a * ROOT),
    "WishartCholesky": lambda a, x: dist.WishartCholesky(3.0 + x, scale_tril=a * ROOT),
    "ZeroInflatedBinomial": lambda a, x: dist.ZeroInflatedDistribution(dist.Binomial(x, chance(a)), gate=0.3),
    "ZeroInflatedLogits": lambda a, x: dist.ZeroInflatedDistribution(dist.Poisson(1.0 * x), gate_logits=-a),
    "ZeroInflatedNegativeBinomial2": lambda a, x: dist.ZeroInflatedNegativeBinomial2(a, x, gate=0.3),
    "ZeroInflatedPoisson": lambda a, x: dist.ZeroInflatedPoisson(0.3, a * x),
    "ZeroSumNormal": lambda a, x: dist.ZeroSumNormal(a * x, (3,)),
    "RightCensored": lambda a, x: dist.RightCensoredDistribution(dist.Exponential(a * x), x > 9),
}  # fmt: skip
WITHOUT_MEAN = {"Cauchy", "HalfCauchy", "Levy"}
# Their outcomes are labels, whose codes are not averaged.
LABELLED = {"Categorical", "CategoricalLogits", "OrderedLogistic"}
# Their predictions are directions.
DIRECTIONAL = {"VonMises", "ProjectedNormal", "SineBivariateVonMises", "SineSkewed"}


def is_near(values, expected, relative=1e-6):
    """Whether the mean of some draws is within five standard errors."""
    error = values.std(0) / np.sqrt(len(values))
    return np.all(np.abs(values.mean(0) - expected) <= 5 * error + relative * np.abs(expected) + 1e-9)


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_each_row_has_its_own_draws_information_and_mean(name):
    family = (QUICK | OTHERS)[name]
    model = mml.Model.from_distributions({"a": dist.Exponential(1.0)}, lambda t, x: family(t["a"], x))
    drawn = mml.sample(model, {"a": A}, x=np.repeat(ROWS, DRAWS))
    means = known_means(model, np.array([[A]]), ROWS, Schema(x=ROWS), None)[0]
    for x, ys, mean in zip(ROWS.tolist(), np.split(drawn, len(ROWS)), means, strict=True):
        with jax.enable_x64(), numpyro.validation_enabled(False):
            fisher = mml.fisher_information(model, {"a": A}, np.array([x])).item()
            log_prob = jax.jit(lambda a, ys, x=x: family(a, x).log_prob(ys))
            scores = (np.asarray(log_prob(A + STEP, ys)) - np.asarray(log_prob(A - STEP, ys))) / (2 * STEP)
        assert is_near(scores, 0)
        # The Monte Carlo route has an error of its own.
        assert is_near(scores**2, fisher, relative=0.02)
        if name in WITHOUT_MEAN | LABELLED:
            assert not np.isfinite(mean)
        elif name not in DIRECTIONAL:
            assert is_near(ys, mean)


def test_a_dirichlet_multinomial_has_each_rows_total_and_the_information_of_the_whole_sum():
    model = mml.Model.from_distributions(
        {"a": dist.Exponential(0.3).expand([3])},
        lambda t, x: dist.DirichletMultinomial(t["a"], x, total_count_max=30),
    )
    totals = np.array([5, 10, 20])
    assert list(mml.sample(model, {"a": K}, x=totals).sum(1)) == [5, 10, 20]
    assert list(mml.sample(model, {"a": K / 1e4}, x=totals).max(1)) == [5, 10, 20]
    expected = np.zeros((3, 3))
    totals = np.append(totals, [0, 1])
    for n in totals:
        ys = np.array([(i, j, n - i - j) for i in range(n + 1) for j in range(n + 1 - i)])
        logs = [
            [stats.dirichlet_multinomial.logpmf(ys, K + sign * step, n) for step in STEP * np.eye(3)]
            for sign in (1, -1)
        ]
        scores = np.subtract(*logs) / (2 * STEP)
        expected += scores * stats.dirichlet_multinomial.pmf(ys, K, n) @ scores.T
    with jax.enable_x64():
        np.testing.assert_allclose(mml.fisher_information(model, {"a": K}, totals), expected, rtol=1e-6)
