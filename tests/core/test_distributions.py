import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import scipy.stats as exact
from scipy import special

import mmljax as mml
from mmljax.core.distributions import log_prob

SPREAD = np.array([[2.0, 0.5], [0.5, 1.0]])
# Each is built under float32, as in a user's program: the prior, its space, a value and the log-density.
PRIORS = {
    "normal": (lambda: dist.Normal(1e9 + 1, 0.1), "real()", 1e9 + 1.25, exact.norm.logpdf(0.25, 0, 0.1)),
    "half-normal": (lambda: dist.HalfNormal(0.3), "positive()", 1.0, exact.halfnorm.logpdf(1, 0, 0.3)),
    "gamma": (lambda: dist.Gamma(0.1, 0.7), "positive()", 2.0, exact.gamma.logpdf(2, 0.1, scale=1 / 0.7)),
    "inverse gamma": (
        lambda: dist.InverseGamma(2.1, 0.7),
        "positive()",
        2.0,
        exact.invgamma.logpdf(2, 2.1, scale=0.7),
    ),
    "beta": (lambda: dist.Beta(2.1, 30.3), "interval(0.0, 1.0)", 0.3, exact.beta.logpdf(0.3, 2.1, 30.3)),
    "uniform": (lambda: dist.Uniform(0.1, 0.7), "interval(0.1, 0.7)", 0.3, -np.log(0.6)),
    "t": (lambda: dist.StudentT(3.3, 0.1, 2.2), "real()", 1.0, exact.t.logpdf(1, 3.3, 0.1, 2.2)),
    "vector": (
        lambda: dist.Laplace(jnp.array([0.1, 0.2]), 0.3),
        "real(shape=(2,))",
        np.ones(2),
        exact.laplace.logpdf(1, [0.1, 0.2], 0.3).sum(),
    ),
    "truncated": (
        lambda: dist.TruncatedNormal(0.1, 0.7, low=0.0),
        "positive()",
        1.0,
        exact.truncnorm.logpdf(1, -1 / 7, np.inf, 0.1, 0.7),
    ),
    "Dirichlet": (
        lambda: dist.Dirichlet(jnp.array([0.1, 2.2, 3.3])),
        "simplex(3)",
        np.array([0.2, 0.3, 0.5]),
        exact.dirichlet.logpdf([0.2, 0.3, 0.5], [0.1, 2.2, 3.3]),
    ),
    "von Mises": (lambda: dist.VonMises(0.1, 2.2), "circle()", 1.0, exact.vonmises.logpdf(1, 2.2, 0.1)),
    "Wishart": (
        lambda: dist.Wishart(4.1, jnp.eye(2)),
        "covariance(2)",
        SPREAD,
        exact.wishart.logpdf(SPREAD, 4.1, np.eye(2)),
    ),
}


def with_prior(prior):
    return mml.Model.from_distributions({"a": prior}, lambda t: dist.Normal(t["a"].sum(), 1))


@pytest.mark.parametrize("name", PRIORS)
def test_a_prior_built_in_float32_keeps_its_digits(name):
    build, space, value, expected = PRIORS[name]
    with jax.enable_x64(False):
        model = with_prior(build())
    assert repr(model.params["a"]) == space
    assert float(jax.jit(model.log_prior_at)({"a": value})) == pytest.approx(expected, abs=1e-12)


def test_dependent_data():
    lags = np.abs(np.subtract.outer(np.arange(4), np.arange(4)))
    model = mml.Model.from_distributions(
        {"m": dist.Normal(0, 1)},
        lambda t: dist.MultivariateNormal(jnp.full(4, t["m"]), 0.5**lags),
        independent=False,
    )
    y, information = np.array([0.3, 1.0, -0.2, 0.8]), np.linalg.inv(0.5**lags).sum()
    detail = 0.5 - exact.multivariate_normal.logpdf(y, np.full(4, 0.4), 0.5**lags)
    expected = -exact.norm.logpdf(0.4) + np.log(information / 12) / 2 + detail
    assert float(jax.jit(lambda m: mml.message_length(model, {"m": m}, y))(0.4)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("prior", "likelihood", "advice"),
    [
        ({"a": 1.0}, lambda t: dist.Normal(), "must be a NumPyro distribution"),
        ({"a": dist.Poisson(1)}, lambda t: dist.Normal(), "observations only"),
        (
            {"a": dist.WishartCholesky(3, scale_tril=np.eye(2))},
            lambda t: dist.Normal(),
            "none of mmljax's spaces",
        ),
        ({"a": dist.Normal()}, dist.Normal(), "must be a function"),
        (lambda t: 0.0, lambda t: dist.Normal(), "needs `params`"),
        ({"a": dist.Exponential()}, lambda t: t["a"], "must return a NumPyro distribution"),
        ({"a": dist.Exponential()}, lambda t: dist.Uniform(0, t["a"]), "support moves"),
    ],
)
def test_mistakes(prior, likelihood, advice):
    with pytest.raises(mml.ModelError, match=advice):
        mml.message_length(mml.Model.from_distributions(prior, likelihood), {"a": 2.0}, np.ones(2))


def test_a_stated_space_must_have_the_shape_of_its_prior():
    with pytest.raises(mml.ModelError, match="expand"):
        mml.Model.from_distributions(
            {"a": dist.Normal(0, jnp.ones(2))}, dist.Normal, params={"a": mml.real(3)}
        )


def test_compound_counts_have_the_right_variance_at_huge_means():
    model = mml.Model.from_distributions(
        {"mean": dist.LogNormal(20, 5)},
        lambda theta: dist.ZeroInflatedNegativeBinomial2(theta["mean"], 1e12, gate=0.2).expand([20_000]),
    )
    counts = np.asarray(
        jax.jit(lambda key: model.likelihood.draw(key, {"mean": 1e9}, None, None))(jax.random.key(0))
    )
    # Each tolerance is about four standard errors.
    assert np.mean(counts == 0) == pytest.approx(0.2, abs=0.012)
    assert counts[counts > 0].var() == pytest.approx(1.001e9, 0.045)


def test_infinite_logits_are_certainties():
    logits, successes = np.meshgrid([-np.inf, -800, 0, 1.5, np.inf], [0.0, 1, 3])
    found = jax.vmap(lambda logit, k: log_prob(dist.Binomial(3, logits=logit), k))
    expected = exact.binom.logpmf(successes, 3, special.expit(logits))
    expected[1:, 1] = np.log(3) - 800, -2400
    np.testing.assert_allclose(found(logits.ravel(), successes.ravel()), expected.ravel(), atol=1e-12)
