"""NumPyro's families against the variance of SciPy's score, against their limits, and out of their range."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.nn import sigmoid
from numpyro.distributions.transforms import AffineTransform, ExpTransform, PowerTransform
from scipy import linalg, special, stats

import mmljax as mml
from mmljax.core.dataset import Data
from mmljax.core.fisher.information import Query, Route
from mmljax.core.status import Status

# Central differences of this relative step give the scores to about nine digits.
STEP = 1e-5
X = np.array([1.0])


def model_of(family, size):
    return mml.Model.from_distributions(
        lambda theta: 0.0, lambda theta, x: family(*(theta["t"] * x)), params={"t": mml.real(size)}
    )


def information(model, t, x=X):
    theta = {"t": jnp.asarray(t, float)}
    query = Query(theta, jnp.eye(len(t)), False, None, theta)
    return model.likelihood.fisher(query, Data(None, jnp.asarray(x), jnp.ones(len(x))))


def shares_of_line():
    """The nodes and weights of the tanh-sinh rule on the unit interval, less those that round to an end."""
    s = np.arange(-3, 3.01, 1 / 32)
    u = special.expit(np.pi * np.sinh(s))
    return u, np.pi * np.cosh(s) * u * special.expit(-np.pi * np.sinh(s)) / 32


def continuous(frozen, kink=None):
    """A reference: from the parameters to a log-density, and outcomes with their weights."""

    def reference(*t):
        u, weights = shares_of_line()
        if kink is not None:
            below = frozen(*t).cdf(t[kink])
            u = np.concatenate([u * below, below + u * (1 - below)])
            weights = np.concatenate([weights * below, weights * (1 - below)])
        return frozen(*t).logpdf, frozen(*t).ppf(u), weights

    return reference


def discrete(pmf, outcomes=300):
    y = np.arange(outcomes)
    return lambda *t: (lambda y: np.log(pmf(y, *t)), y, pmf(y, *t))


def inflated(pmf):
    return lambda y, gate, *t: gate * (y == 0) + (1 - gate) * pmf(y, *t)


def hurdled(pmf):
    return lambda y, gate, *t: np.where(y == 0, gate, (1 - gate) * pmf(y, *t) / (1 - pmf(0, *t)))


def with_atom(frozen):
    def reference(gate, *t):
        logpdf, y, weights = continuous(frozen)(*t)
        return (
            lambda y: np.where(y == 0, np.log(gate), np.log1p(-gate) + logpdf(y)),
            np.append(y, 0),
            np.append((1 - gate) * weights, gate),
        )

    return reference


def nbinom(y, mean, size):
    return stats.nbinom.pmf(y, size, size / (size + mean))


def ordinal(y, predictor, *cuts):
    return np.diff(special.expit(np.array([-np.inf, *cuts, np.inf]) - predictor))[y]


def kumaraswamy(a, b):
    # The nodes stop short of where `1 - yᵃ` has lost its digits.
    u, weights = (part[:-12] for part in shares_of_line())
    y = (-np.expm1(np.log1p(-u) / b)) ** (1 / a)
    return lambda y: stats.beta.logpdf(y**a, 1, b) + np.log(a * y ** (a - 1)), y, weights


def von_mises(loc, kappa):
    y = np.linspace(-np.pi, np.pi, 400, endpoint=False)
    return stats.vonmises(kappa, loc).logpdf, y, stats.vonmises.pdf(y, kappa, loc) * 2 * np.pi / len(y)


def dirichlet(*a):
    """The shares are broken off a stick."""
    u, weights = (part[12:-12:2] for part in shares_of_line())
    first = stats.beta.ppf(u, a[0], a[1] + a[2])[:, None]
    second = stats.beta.ppf(u, a[1], a[2])
    y = np.stack(np.broadcast_arrays(first, (1 - first) * second, (1 - first) * (1 - second)), -1)
    return lambda y: stats.dirichlet.logpdf(y.T, a), y.reshape(-1, 3), 4 * np.outer(weights, weights).ravel()


def normal(moments, shape):
    """Three Gauss-Hermite nodes an axis are exact for the square of a score."""

    def reference(*t):
        mean, covariance = moments(*t)
        z = np.array(list(product([-(3**0.5), 0, 3**0.5], repeat=len(mean))))
        y = mean + z @ np.linalg.cholesky(covariance).T
        density = stats.multivariate_normal(mean, covariance).logpdf
        weights = np.where(z == 0, 2 / 3, 1 / 6).prod(1)
        return lambda y: density(y.reshape(len(y), -1)), y.reshape(-1, *shape), weights

    return reference


def root(a, b, d=3):
    return a * np.diag(np.arange(1.0, d + 1)) + b * np.tril(np.ones((d, d)))


def square(matrix):
    return matrix @ matrix.T


K = np.array([1.0, -2, 0.5])
CHAIN = np.eye(3, k=1) + np.eye(3, k=-1)


def multivariate_t(df, m, a, b):
    """The vertices of an icosahedron average any polynomial of degree 4 over the directions."""
    corners = [[0, p, q * (1 + 5**0.5) / 2] for p, q in product([-1, 1], repeat=2)]
    directions = np.vstack([np.roll(corners, shift, 1) for shift in range(3)]) / np.linalg.norm(corners[0])
    u, weights = shares_of_line()
    z = np.sqrt(3 * stats.f.ppf(u, 3, df))[:, None, None] * directions
    density = stats.multivariate_t(m * K, square(root(a, b)), df).logpdf
    return density, m * K + z.reshape(-1, 3) @ root(a, b).T, np.repeat(weights / 12, 12)


def wishart(frozen):
    """Bartlett's factor has two chi variates, and one normal in which the score is quadratic."""

    def reference(df, a, b):
        u, weights = (part[16:-16:4] for part in shares_of_line())
        nodes = [stats.chi.ppf(u, df), [0], [-(3**0.5), 0, 3**0.5], stats.chi.ppf(u, df - 1)]
        factors = np.array(list(product(*nodes))).reshape(-1, 2, 2)
        scale = root(a, b, 2)
        factors = scale @ (factors if frozen is stats.wishart else np.linalg.inv(factors).mT)
        weights = 16 * np.prod(list(product(weights, [1 / 6, 2 / 3, 1 / 6], weights)), axis=1)
        return lambda y: frozen.logpdf(y.T, df, square(scale)), factors @ factors.mT, weights

    return reference


def two_piece(loc, left, right):
    return stats.laplace_asymmetric(np.sqrt(left / right), loc, np.sqrt(left * right))


def transformed(base, *transforms):
    return dist.TransformedDistribution(base, list(transforms))


# The family, its reference, and parameters on both sides of each switch between formulas.
CASES = {
    "Logistic": (dist.Logistic, continuous(stats.logistic), [(1, 2)]),
    "SoftLaplace": (dist.SoftLaplace, continuous(stats.hypsecant), [(1, 2)]),
    "Gumbel": (dist.Gumbel, continuous(stats.gumbel_r), [(1, 2)]),
    "StudentT": (dist.StudentT, continuous(stats.t), [(2.5, 1, 2), (29, 1, 2), (31, 1, 2)]),
    "AsymmetricLaplace": (
        dist.AsymmetricLaplace, continuous(lambda m, s, k: stats.laplace_asymmetric(k, m, s), 0),
        [(1e-4, 2, 0.6)],
    ),
    "AsymmetricLaplaceQuantile": (
        dist.AsymmetricLaplaceQuantile, continuous(lambda m, s, q: two_piece(m, s / (1 - q), s / q), 0),
        [(1e-4, 2, 0.2)],
    ),
    "HalfNormal": (dist.HalfNormal, continuous(lambda s: stats.halfnorm(0, s)), [(2,)]),
    "HalfCauchy": (dist.HalfCauchy, continuous(lambda s: stats.halfcauchy(0, s)), [(2,)]),
    "Levy": (lambda s: dist.Levy(1.0, s), continuous(lambda s: stats.levy(1, s)), [(2,)]),
    "Pareto": (lambda a: dist.Pareto(2.0, a), continuous(lambda a: stats.pareto(a, scale=2)), [(3,)]),
    "Weibull": (dist.Weibull, continuous(lambda s, k: stats.weibull_min(k, scale=s)), [(2, 0.7)]),
    "Gamma": (dist.Gamma, continuous(lambda k, r: stats.gamma(k, scale=1 / r)), [(0.7, 2)]),
    "Chi2": (dist.Chi2, continuous(stats.chi2), [(3,)]),
    "InverseGamma": (dist.InverseGamma, continuous(lambda k, r: stats.invgamma(k, scale=r)), [(3, 2)]),
    "Beta": (dist.Beta, continuous(stats.beta), [(0.7, 3)]),
    "BetaProportion": (
        dist.BetaProportion, continuous(lambda m, k: stats.beta(m * k, (1 - m) * k)), [(0.3, 9)],
    ),
    "Kumaraswamy": (dist.Kumaraswamy, kumaraswamy, [(0.7, b) for b in (1, 1.24, 1.5, 2, 2.24, 2.26, 50)]),
    "VonMises": (dist.VonMises, von_mises, [(1, 0.1), (1, 40)]),
    "RelaxedBernoulli": (
        dist.RelaxedBernoulliLogits,
        lambda t, a: (
            lambda y: stats.logistic.logpdf(special.logit(y), a / t, 1 / t) - np.log(y * (1 - y)),
            special.expit(stats.logistic.ppf(shares_of_line()[0], a / t, 1 / t)),
            shares_of_line()[1],
        ),
        [(3, 0.5)],
    ),
    "log-logistic": (
        lambda m, s: transformed(dist.Logistic(m, s), AffineTransform(0.0, 2.0), ExpTransform()),
        continuous(lambda m, s: stats.fisk(0.5 / s, scale=np.exp(2 * m))), [(0.3, 0.2)],
    ),
    "Fréchet": (
        lambda s, k: transformed(dist.Weibull(s, k), PowerTransform(-1.0)),
        continuous(lambda s, k: stats.invweibull(k, scale=1 / s)), [(2, 3)],
    ),
    "GeometricProbs": (dist.GeometricProbs, discrete(lambda y, p: stats.geom.pmf(y + 1, p)), [(0.3,)]),
    "GeometricLogits": (
        dist.GeometricLogits, discrete(lambda y, a: stats.geom.pmf(y + 1, special.expit(a))), [(-1,)],
    ),
    "NegativeBinomial2": (dist.NegativeBinomial2, discrete(nbinom), [(3, 2), (0.2, 0.05), (30, 100)]),
    "GammaPoisson": (dist.GammaPoisson, discrete(lambda y, k, r: nbinom(y, k / r, k)), [(2, 0.5)]),
    "NegativeBinomialProbs": (
        dist.NegativeBinomialProbs, discrete(lambda y, k, p: stats.nbinom.pmf(y, k, 1 - p)), [(2.5, 0.6)],
    ),
    "NegativeBinomialLogits": (
        dist.NegativeBinomialLogits, discrete(lambda y, k, a: nbinom(y, k * np.exp(a), k)), [(2.5, 0.6)],
    ),
    "BetaBinomial": (
        lambda a, b: dist.BetaBinomial(a, b, 20),
        discrete(lambda y, a, b: stats.betabinom.pmf(y, 20, a, b), 21), [(0.3, 2), (30, 15)],
    ),
    "OrderedLogistic": (
        lambda eta, *cuts: dist.OrderedLogistic(eta, jnp.stack(cuts)), discrete(ordinal, 4),
        [(0.4, -1, 0.5, 2)],
    ),
    "ZeroInflatedPoisson": (
        dist.ZeroInflatedPoisson, discrete(inflated(stats.poisson.pmf), 60),
        [(0.3, 0.05), (0.3, 1), (1e-3, 9)],
    ),
    "zero-inflated negative binomial": (
        lambda g, m, k: dist.ZeroInflatedNegativeBinomial2(m, k, gate_logits=jax.scipy.special.logit(g)),
        discrete(inflated(nbinom)), [(0.3, 3, 2), (0.9, 0.2, 0.5)],
    ),
    "zero-inflated binomial": (
        lambda g, p: dist.ZeroInflatedDistribution(dist.Binomial(6, p), gate=g),
        discrete(inflated(lambda y, p: stats.binom.pmf(y, 6, p)), 7), [(0.3, 0.4)],
    ),
    "zero-inflated geometric": (
        lambda g, p: dist.ZeroInflatedDistribution(dist.Geometric(p), gate=g),
        discrete(inflated(lambda y, p: stats.geom.pmf(y + 1, p))), [(0.3, 0.4)],
    ),
    "HurdlePoisson": (dist.HurdlePoisson, discrete(hurdled(stats.poisson.pmf), 60), [(0.3, 0.5), (0.3, 4)]),
    "hurdle negative binomial": (dist.HurdleNegativeBinomial2, discrete(hurdled(nbinom)), [(0.3, 3, 2)]),
    "HurdleGamma": (dist.HurdleGamma, with_atom(lambda k, r: stats.gamma(k, scale=1 / r)), [(0.3, 3, 2)]),
    "HurdleLogNormal": (
        dist.HurdleLogNormal, with_atom(lambda m, s: stats.lognorm(s, scale=np.exp(m))), [(0.3, 1, 2)],
    ),
    "Dirichlet": (lambda *a: dist.Dirichlet(jnp.stack(a)), dirichlet, [(0.8, 2, 5)]),
    "MultivariateStudentT": (
        lambda df, m, a, b: dist.MultivariateStudentT(df, m * K, root(a, b)), multivariate_t,
        [(3, 1, 0.5, 0.7), (29, 1, 0.5, 0.7)],
    ),
    "LowRankMultivariateNormal": (
        lambda m, w, v: dist.LowRankMultivariateNormal(m * K, w * K[:, None] + 1, v * K**2),
        normal(lambda m, w, v: (m * K, square(w * K[:, None] + 1) + np.diag(v * K**2)), (3,)), [(1, 2, 0.5)],
    ),
    "MatrixNormal": (
        lambda m, a, b: dist.MatrixNormal(m * np.outer(K, K[:2]), root(a, b), root(b, a * b, 2)),
        normal(
            lambda m, a, b: (m * np.kron(K, K[:2]), square(np.kron(root(a, b), root(b, a * b, 2)))), (3, 2)
        ),
        [(1, 2, 0.5)],
    ),
    "CAR": (
        lambda m, r, t: dist.CAR(m * K, r, t, CHAIN),
        normal(lambda m, r, t: (m * K, np.linalg.inv(t * (np.diag(CHAIN.sum(1)) - r * CHAIN))), (3,)),
        [(1, 0.7, 2), (-1, -0.4, 0.1)],
    ),
    "CirculantNormal, of odd length": (
        lambda m, a, b: dist.CirculantNormal(m * K, jnp.stack([a, b, b])),
        normal(lambda m, a, b: (m * K, linalg.circulant([a, b, b])), (3,)), [(1, 2, 0.5)],
    ),
    "CirculantNormal, of even length": (
        lambda m, a, b: dist.CirculantNormal(m * np.arange(4.0), jnp.stack([a, b, b * b, b])),
        normal(lambda m, a, b: (m * np.arange(4.0), linalg.circulant([a, b, b * b, b])), (4,)), [(1, 2, 0.5)],
    ),
    "GaussianRandomWalk": (
        lambda s: dist.GaussianRandomWalk(s, 3), normal(lambda s: (0 * K, square(root(0, s))), (3,)), [(2,)],
    ),
    "Wishart": (
        lambda df, a, b: dist.Wishart(df, scale_tril=root(a, b, 2)), wishart(stats.wishart), [(6, 1, 0.5)],
    ),
    "InverseWishart": (
        lambda df, a, b: dist.InverseWishart(df, scale_tril=root(a, b, 2)), wishart(stats.invwishart),
        [(6, 1, 0.5)],
    ),
}  # fmt: skip


def variance_of_score(reference, t):
    _, y, weights = reference(*t)
    steps = STEP * np.diag(t)
    logs = [[reference(*(t + sign * step))[0](y) for step in steps] for sign in (1, -1)]
    scores = np.subtract(*logs) / (2 * STEP * t[:, None])
    return scores * weights @ scores.T


@pytest.mark.parametrize("name", CASES)
def test_the_matrix_and_the_density_are_scipys(name):
    family, reference, points = CASES[name]
    model = model_of(family, len(points[0]))
    assert model.route(X) is Route.FAMILY
    found = jax.jit(lambda t: information(model, t))
    log_probs = jax.jit(jax.vmap(lambda t, y: model.likelihood.log_prob({"t": t}, y, X[0]), (None, 0)))
    for t in np.array(points, float):
        expected = variance_of_score(reference, t)
        scale = np.sqrt(np.outer(np.diag(expected), np.diag(expected)))
        assert found(t).fault == Status.OK
        np.testing.assert_allclose(found(t).matrix / scale, expected / scale, atol=1e-6, rtol=0)
        log_density, y, weights = reference(*t)
        usual = y[np.argsort(weights)[-4:]]
        np.testing.assert_allclose(log_probs(t, usual), log_density(usual), atol=1e-10, rtol=0)


def test_the_elements_of_a_batch_add_up():
    def family(gate, mean, size, rows=slice(None)):
        base = dist.NegativeBinomial2(mean * K[:2] ** 2, size)
        return dist.ZeroInflatedDistribution(base, gate=gate / K[rows, None] ** 2)

    t = (0.2, 3, 2)
    parts = [
        variance_of_score(
            discrete(lambda y, g, m, k, a=a, b=b: inflated(nbinom)(y, g / a, m * b, k)), np.array(t)
        )
        for a, b in product(K**2, K[:2] ** 2)
    ]
    np.testing.assert_allclose(information(model_of(family, 3), t).matrix, sum(parts), rtol=1e-6)


exp = jnp.exp
# The family of one predictor, that predictor, and the leading term of the information on it.
LIMITS = {
    "t": (lambda t: dist.StudentT(exp(t), 0, 1 / (1 + exp(-t))), 30, 1.5 * np.exp(-60)),
    "multivariate t": (
        lambda t: dist.MultivariateStudentT(exp(t), K, np.eye(3) * (1 + 3 * exp(-t)) ** (-1 / 3)),
        30, 7.5 * np.exp(-60),
    ),
    "size": (lambda t: dist.NegativeBinomial2(3.0, exp(t)), 25, 4.5 * np.exp(-50)),
    "huge mean": (lambda t: dist.NegativeBinomial2(exp(t), 2.0), 600, 2),
    "beta-binomial": (lambda t: dist.BetaBinomial(exp(t), 2 * exp(t), 10), 18, 5 * np.exp(-36)),
    "Dirichlet": (lambda t: dist.Dirichlet(exp(t) * K**2), 18, 1),
    "sparse Dirichlet": (lambda t: dist.Dirichlet(exp(t) * K**2), -30, 2),
    "Wishart": (lambda t: dist.Wishart(exp(t), np.eye(3) * exp(-t)), 18, 3),
    "tiny gate": (lambda t: dist.ZeroInflatedPoisson(sigmoid(t), 2.0), -40, np.exp(-80) * np.expm1(2)),
    "tiny rate": (lambda t: dist.ZeroInflatedPoisson(0.25, exp(t)), -100, 0.75 * np.exp(-100)),
    "low hurdle": (lambda t: dist.HurdlePoisson(0.25, exp(t)), -100, 0.375 * np.exp(-100)),
    "certain success": (lambda t: dist.Geometric(sigmoid(t)), 100, np.exp(-100)),
    "far ordinal": (lambda t: dist.OrderedLogistic(t, np.arange(2.0)), 100, np.exp(-99)),
}  # fmt: skip


@pytest.mark.parametrize("name", LIMITS)
def test_the_matrix_keeps_its_digits_near_a_limit(name):
    family, t, expected = LIMITS[name]
    found = jax.jit(lambda t: information(model_of(family, 1), t))(np.array([t], float))
    assert found.fault == Status.OK
    assert found.matrix.item() == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize(
    ("family", "y", "limit"),
    [
        (lambda t: dist.StudentT(t), 1.5, stats.norm.logpdf(1.5)),
        (lambda t: dist.MultivariateStudentT(t, K, np.eye(3)), 2 * K, stats.norm.logpdf(K).sum()),
        (lambda t: dist.NegativeBinomial2(3.0, t).expand([2]), [0, 5], stats.poisson.logpmf([0, 5], 3).sum()),
        (lambda t: dist.ZeroInflatedNegativeBinomial2(3.0, t, gate=0.5), 0, np.log((1 + np.exp(-3)) / 2)),
        (lambda t: dist.HurdleNegativeBinomial2(0.5, 1 / t, 2.0), 1, np.log(0.5)),
        (lambda t: dist.BetaBinomial(t, 3 * t, 10), 4, stats.binom.logpmf(4, 10, 0.25)),
    ],
)
def test_the_density_keeps_its_digits_near_a_limit(family, y, limit):
    found = jax.jit(model_of(family, 1).likelihood.log_prob)({"t": np.array([1e15])}, np.array(y), 1.0)
    assert found == pytest.approx(limit, abs=1e-11)


# The covariates of rows that are far out, and outcomes that are possible there.
FAR = {
    "zero-inflated": (lambda a, b, x: dist.ZeroInflatedPoisson(sigmoid(b), exp(a * x)), [-900, -300, 9], 1),
    "no exposure": (lambda a, b, x: dist.ZeroInflatedPoisson(sigmoid(b), exp(a) * x), [0], 0),
    "gate": (lambda a, b, x: dist.ZeroInflatedPoisson(sigmoid(a * x), exp(b)), [-900, -300, 300, 900], 1),
    "hurdle": (lambda a, b, x: dist.HurdlePoisson(sigmoid(b), exp(a * x)), [-900, -300, -150], 2),
    "overdispersed": (lambda a, b, x: dist.NegativeBinomial2(exp(a * x), exp(b)), [-900, -300, 300], 1),
    "overdispersed, no exposure": (lambda a, b, x: dist.NegativeBinomial2(exp(a) * x, exp(b)), [0], 0),
    "both": (
        lambda a, b, x: dist.ZeroInflatedNegativeBinomial2(exp(a * x), exp(b), gate=0.3), [-900, -150], 1,
    ),
    "geometric": (lambda a, b, x: dist.Geometric(sigmoid(a * x + b)), [-900, 900], 1),
    "ordinal": (lambda a, b, x: dist.OrderedLogistic(a * x, b * np.arange(2.0)), [-900, 900], 1),
    "t": (lambda a, b, x: dist.StudentT(exp(a * x), b), [-20, 60], 1),
}  # fmt: skip


@pytest.mark.parametrize("name", FAR)
def test_far_rows_leave_two_finite_derivatives(name):
    family, far, outcome = FAR[name]
    model = mml.Model.from_distributions(
        lambda theta: 0.0, lambda theta, x: family(*theta["t"], x), params={"t": mml.real(2)}
    )
    x = jnp.array([0.5, 1, *far])

    def length(t):
        detail = jax.vmap(lambda x: model.likelihood.log_prob({"t": t}, jnp.asarray(outcome), x))(x)
        return jnp.linalg.slogdet(information(model, t, x).matrix)[1] / 2 - detail.sum()

    t = np.ones(2)
    curvature, slope = jax.jit(jax.jacfwd(lambda t: (jax.grad(length)(t),) * 2, has_aux=True))(t)
    value = jax.jit(length)
    differences = [(value(t + step) - value(t - step)) / (2 * STEP) for step in STEP * np.eye(2)]
    np.testing.assert_allclose(slope, differences, rtol=1e-5, atol=1e-6)
    assert np.isfinite(curvature).all()


@pytest.mark.parametrize(
    "family",
    [
        lambda t: dist.Beta(t, t),
        lambda t: dist.VonMises(0.0, t),
        lambda t: dist.InverseGamma(t, t),
        lambda t: dist.ZeroInflatedPoisson(0.3, t),
        lambda t: dist.NegativeBinomial2(t, t),
    ],
)
def test_a_noisy_density_is_reported_and_a_negative_argument_has_no_matrix(family):
    found = jax.jit(lambda t: information(model_of(family, 1), t))
    faults = [found(np.array([t])).fault for t in (1e6, 1e13)]
    assert faults == [Status.OK, Status.INEXACT_FISHER]
    assert np.isnan(found(np.array([-2.5])).matrix)


class Halved(dist.Gumbel):
    def log_prob(self, value):
        return super().log_prob(value) - np.log(2)


@pytest.mark.parametrize(
    ("family", "message"),
    [
        (lambda t: dist.Pareto(t, 2.0), "support moves"),
        (lambda t: dist.ZeroInflatedDistribution(dist.Binomial(10 * t, 0.5), gate=0.3), "support moves"),
        (lambda t: transformed(dist.Normal(t), PowerTransform(0.5)), "integrate to 1"),
        (lambda t: Halved(t), "integrate to 1"),
    ],
)
def test_what_a_formula_does_not_cover_is_still_refused(family, message):
    with pytest.raises(mml.ModelError, match=message):
        mml.fisher_information(model_of(family, 1), {"t": np.array([0.5])}, X)


def test_an_edge_that_moves_has_finite_information_if_the_density_vanishes_there():
    found = mml.fisher_information(model_of(lambda t: dist.Levy(t, 2.0), 1), {"t": np.array([0.5])}, X[:1])
    np.testing.assert_allclose(found, 21 / (2 * 2.0**2), rtol=1e-6)


def test_a_transform_that_moves_is_integrated():
    model = model_of(lambda m, s: transformed(dist.Normal(m), AffineTransform(0.0, s)), 2)
    assert model.route(X) is Route.QUADRATURE
    found = mml.fisher_information(model, {"t": np.array([1.0, 2])}, X)
    np.testing.assert_allclose(found, [[1, 0.5], [0.5, 0.75]], rtol=1e-6)
