"""The routes against each other and against hand-derived matrices, with covariates and constrained spaces."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy import stats
from scipy import special
from scipy import stats as reference

import mmljax as mml
from mmljax.core.dataset import Data
from mmljax.core.fisher.information import Query, Route
from mmljax.core.status import Status

X = np.random.default_rng(0).normal(size=(7, 2))
WEIGHTS = np.arange(1.0, 8)
THETA = {"b": np.array([0.4, -0.7]), "s": np.array(1.7)}
ETA, S = X @ THETA["b"], THETA["s"]
PARAMS = {"b": mml.real(2), "s": mml.positive()}


def flat(theta):
    return 0.0


def found(model, theta=THETA, x=X, weights=WEIGHTS, careful=False):
    def run(theta, x):
        query = Query(theta, model.layout.embedding(theta), careful, jax.random.key(0), theta)
        return model.likelihood.fisher(query, Data(None, x, jnp.asarray(weights)))

    return jax.jit(run)(theta, x)


def by_hand(of_eta, cross, of_s):
    """The matrix for `(b, s)`, from each row's matrix for `(x @ b, s)`."""
    side = X.T @ (WEIGHTS * cross)
    return np.block([[X.T * WEIGHTS * of_eta @ X, side[:, None]], [side, np.sum(WEIGHTS * of_s)]])


def regression(log_density, support):
    return mml.Model(flat, lambda t, y, x: log_density(y, x @ t["b"], t["s"]), params=PARAMS, support=support)


PROBIT = reference.norm.pdf(ETA) ** 2 / (reference.norm.cdf(ETA) * reference.norm.sf(ETA))
REGRESSIONS = {
    "probit": (
        lambda y, eta, s: stats.norm.logcdf((2 * y - 1) * eta), mml.binary(), by_hand(PROBIT, 0, 0),
    ),
    "logistic": (
        lambda y, eta, s: y * eta - jax.nn.softplus(eta), mml.binary(),
        by_hand(special.expit(ETA) * special.expit(-ETA), 0, 0),
    ),
    "nonlinear": (
        lambda y, eta, s: stats.norm.logpdf(y, jnp.sin(eta), s), mml.real(),
        by_hand(np.cos(ETA) ** 2 / S**2, 0, 2 / S**2),
    ),
    "heteroscedastic": (
        lambda y, eta, s: stats.norm.logpdf(y, s, jnp.exp(eta)), mml.real(), by_hand(2, 0, np.exp(-2 * ETA)),
    ),
    "quantile": (
        lambda y, eta, s: jnp.log(0.09 / s) - jnp.where(y > eta, 0.9, -0.1) * (y - eta) / s, mml.real(),
        by_hand(0.09 / S**2, 0, 1 / S**2),
    ),
    "kink that is not a shift": (
        lambda y, eta, s: stats.laplace.logpdf(y / s, eta / s) - jnp.log(s), mml.real(),
        by_hand(1 / S**2, 0, 1 / S**2),
    ),
    "gamma": (
        lambda y, eta, s: stats.gamma.logpdf(y, s, scale=jnp.exp(eta) / s), mml.positive(),
        by_hand(S, 0, special.polygamma(1, S) - 1 / S),
    ),
    "negative rate": (
        lambda y, eta, s: (rate := eta - 5) * y + jnp.log(-rate), mml.positive(),
        by_hand((ETA - 5) ** -2, 0, 0),
    ),
    "scale of either sign": (
        lambda y, eta, s: stats.norm.logpdf((y - s) / eta) - jnp.log(jnp.abs(eta)), mml.real(),
        by_hand(2 / ETA**2, 0, 1 / ETA**2),
    ),
    "poisson": (
        lambda y, eta, s: stats.poisson.logpmf(y, jnp.exp(5 * eta)), mml.counts(),
        by_hand(25 * np.exp(5 * ETA), 0, 0),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", REGRESSIONS)
def test_regressions_get_the_expected_matrix(name):
    log_density, support, expected = REGRESSIONS[name]
    result = found(regression(log_density, support), careful=name == "quantile" or "kink" in name)
    assert result.fault == Status.OK
    np.testing.assert_allclose(result.matrix, expected, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("careful", [False, True])
def test_a_support_that_depends_on_x(careful):
    trials = np.array([0, 1, 2, 30, 200, 5000, 10**6])
    model = mml.Model(
        flat,
        lambda t, y, x: stats.binom.logpmf(y, x["trials"], jax.nn.sigmoid(x["x"] @ t["b"])),
        params=PARAMS,
        support=lambda x: mml.counts(upper=x["trials"]),
    )
    result = found(model, x={"x": X, "trials": trials}, careful=careful)
    assert result.fault == Status.OK
    expected = by_hand(trials * special.expit(ETA) * special.expit(-ETA), 0, 0)
    np.testing.assert_allclose(result.matrix, expected, rtol=1e-7)


def test_truncation_at_a_covariate():
    def log_likelihood(t, y, x):
        return stats.pareto.logpdf(y, t["s"], scale=jnp.exp(x[0]))

    model = mml.Model(
        flat, log_likelihood, params=PARAMS, support=lambda x: mml.interval(jnp.exp(x[0]), np.inf)
    )
    result = found(model)
    assert result.fault == Status.OK
    np.testing.assert_allclose(result.matrix, by_hand(0, 0, 1 / S**2), rtol=1e-7)


@pytest.mark.parametrize("k", [3, 12])
def test_categories_on_a_simplex(k):
    p = np.random.default_rng(k).dirichlet(np.ones(k))
    params = {"p": mml.simplex(k)}
    plain = mml.Model(flat, lambda t, y: jnp.log(t["p"][y]), params=params, support=mml.categories(k))
    family = mml.Model.from_distributions(flat, lambda t: dist.Categorical(t["p"]), params=params)
    for model in (plain, family):
        np.testing.assert_allclose(
            found(model, {"p": p}, None, [1.0]).matrix, np.diag(1 / p[:-1]) + 1 / p[-1]
        )


FAMILIES = {
    "normal": (lambda eta, s: dist.Normal(eta, s), by_hand(1 / S**2, 0, 2 / S**2)),
    "log-normal": (lambda eta, s: dist.LogNormal(eta, s), by_hand(1 / S**2, 0, 2 / S**2)),
    "laplace": (lambda eta, s: dist.Laplace(eta, s), by_hand(1 / S**2, 0, 1 / S**2)),
    "cauchy": (lambda eta, s: dist.Cauchy(eta, s), by_hand(0.5 / S**2, 0, 0.5 / S**2)),
    "vector": (lambda eta, s: dist.Normal(eta, s).expand([3]), 3 * by_hand(1 / S**2, 0, 2 / S**2)),
    "probit": (lambda eta, s: dist.Bernoulli(stats.norm.cdf(eta)), by_hand(PROBIT, 0, 0)),
    "binomial": (lambda eta, s: dist.Binomial(9, stats.norm.cdf(eta)), by_hand(9 * PROBIT, 0, 0)),
    "logits": (lambda eta, s: dist.Binomial(9, logits=eta), 9 * REGRESSIONS["logistic"][2]),
    "categorical": (lambda eta, s: dist.Categorical(logits=jnp.array([0, eta])), REGRESSIONS["logistic"][2]),
    "poisson": (lambda eta, s: dist.Poisson(jnp.exp(5 * eta)), REGRESSIONS["poisson"][2]),
    "exponential": (lambda eta, s: dist.Exponential(5 - eta), REGRESSIONS["negative rate"][2]),
    "gamma": (lambda eta, s: dist.Gamma(s, s * jnp.exp(-eta)), REGRESSIONS["gamma"][2]),
    "student": (lambda eta, s: dist.StudentT(3, eta, s), by_hand(2 / (3 * S**2), 0, 1 / S**2)),
    "half-normal": (lambda eta, s: dist.HalfNormal(jnp.exp(eta)), by_hand(2, 0, 0)),
    "truncated": (lambda eta, s: dist.TruncatedNormal(0, jnp.exp(eta), low=0), by_hand(2, 0, 0)),
    "geometric": (lambda eta, s: dist.Geometric(logits=eta), by_hand(special.expit(-ETA), 0, 0)),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_numpyro_families(name):
    family, expected = FAMILIES[name]
    model = mml.Model.from_distributions(flat, lambda t, x: family(x @ t["b"], t["s"]), params=PARAMS)
    assert model.route(X) is (Route.QUADRATURE if name == "truncated" else Route.FAMILY)
    result = found(model)
    assert result.fault == Status.OK
    np.testing.assert_allclose(result.matrix, expected, rtol=1e-7, atol=1e-7)


def test_a_covariance_by_its_family_and_by_monte_carlo():
    theta = {"m": np.zeros(2), "c": np.array([[2.0, 0.6], [0.6, 1.0]])}
    params = {"m": mml.real(2), "c": mml.covariance(2)}
    family = mml.Model.from_distributions(
        flat, lambda t: dist.MultivariateNormal(t["m"], t["c"]), params=params
    )
    sampled = mml.Model(flat, family.log_likelihood, params=params, sample=family.sample)
    exact, estimate = (found(model, theta, None, [1.0]) for model in (family, sampled))
    assert np.linalg.det(exact.matrix) == pytest.approx(np.linalg.det(theta["c"]) ** -4 / 4)
    assert estimate.fault == Status.OK
    assert np.all(
        np.abs(estimate.matrix - exact.matrix) < 4 * estimate.batches.std(0) / len(estimate.batches) ** 0.5
    )


def test_a_direction_on_the_sphere():
    model = mml.Model(
        flat,
        lambda t, y, x: stats.norm.logpdf(y, x @ t["u"]),
        params={"u": mml.sphere(3)},
        support=mml.real(),
    )
    result = found(model, {"u": np.array([2.0, -1, -2]) / 3}, 2 * np.eye(3), np.ones(3))
    np.testing.assert_allclose(result.matrix, 4 * np.eye(2), atol=1e-8)


def test_discrete_draws_give_the_right_gradient():
    model = mml.Model(
        flat,
        lambda t, y, x: y * (x @ t["b"]) - jax.nn.softplus(x @ t["b"]),
        params={"b": mml.real(2)},
        sample=lambda key, t, x: jax.random.bernoulli(key, jax.nn.sigmoid(x @ t["b"])),
    )

    def exact(b):
        return jnp.linalg.slogdet(X.T * (jax.nn.sigmoid(X @ b) * jax.nn.sigmoid(-X @ b)) @ X)[1]

    def estimate(b):
        return jnp.linalg.slogdet(mml.fisher_information(model, {"b": b}, X))[1]

    b = 2 * THETA["b"]
    for ours, theirs in zip(*(jax.jit(jax.value_and_grad(f))(b) for f in (estimate, exact)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=0.03)


def test_dependent_data_by_monte_carlo():
    walk = mml.Model(
        flat,
        lambda t, y: stats.norm.logpdf(jnp.diff(y, prepend=0), t["drift"], 2).sum(),
        params={"drift": mml.real()},
        sample=lambda key, t, n: jnp.cumsum(t["drift"] + 2 * jax.random.normal(key, (n,))),
        independent=False,
    )
    assert mml.fisher_information(walk, {"drift": 1.0}, n=20)[0, 0] == pytest.approx(5, rel=0.05)


def test_a_sampler_of_another_distribution_is_found_out():
    model = mml.Model(
        flat,
        lambda t, y: stats.norm.logpdf(y, 0, t["s"]),
        params={"s": mml.positive()},
        sample=lambda key, t: t["s"] ** 2 * jax.random.uniform(key),
    )
    with pytest.raises(mml.ModelError, match="different distributions"):
        mml.fisher_information(model, {"s": 1.2})


def test_observed_and_given_matrices():
    def log_likelihood(t, y):
        return stats.cauchy.logpdf(y, t["m"])

    y, params = np.array([0.1, -0.5, 3]), {"m": mml.real()}
    observed = mml.Model(flat, log_likelihood, params=params, fisher="observed")
    given = mml.Model(flat, log_likelihood, params=params, fisher=lambda t: 0.5)
    hessian = np.sum(2 * (1 - y**2) / (1 + y**2) ** 2)
    assert mml.fisher_information(observed, {"m": 0.0}, y=y)[0, 0] == pytest.approx(hessian)
    assert mml.fisher_information(given, {"m": 0.0}, n=3)[0, 0] == 1.5
    with pytest.raises(mml.ModelError, match="Pass `y`"):
        mml.fisher_information(observed, {"m": 0.0})


def test_a_model_with_no_parameters_needs_no_route():
    model = mml.Model(lambda theta: 0.0, lambda theta, y: -y.sum(), params={}, independent=False)
    assert mml.message_length(model, {}, jnp.array([1.0, 2.5])) == 3.5


def test_the_monte_carlo_length_has_a_gradient_with_covariates():
    model = mml.Model(
        lambda theta: 0.0,
        lambda theta, y, x: jax.scipy.stats.norm.logpdf(y, x, theta["sd"]),
        params={"sd": mml.positive()},
        sample=lambda key, theta, x: x + theta["sd"] * jax.random.normal(key),
    )
    x = np.arange(4.0)
    slope = jax.jit(jax.grad(lambda sd: mml.message_length(model, {"sd": sd}, x, x)))(1.0)
    # Four exact fits give 4, and ½ log F gives -1. The Monte Carlo error is about 0.05.
    assert slope == pytest.approx(3, abs=0.2)


@pytest.mark.parametrize("careful", [False, True])
def test_a_standard_density_of_traced_constants_is_integrated_before_the_loop(careful):
    def steps(df):
        model = regression(lambda y, eta, s: stats.t.logpdf(y, df, eta, s), mml.real())

        def step(theta, _):
            query = Query(theta, jnp.eye(3), careful, None, theta)
            return theta, model.likelihood.fisher(query, Data(None, jnp.asarray(X), WEIGHTS)).matrix

        return jax.lax.scan(step, THETA, length=1)[1][0]

    traced = jax.jit(steps).trace(4.0)
    (loop,) = (equation for equation in traced.jaxpr.eqns if equation.params.get("length") == 1)
    assert "while" not in str(loop)
    program = traced.lower().compile()
    for df in (4.0, 9.5):
        expected = by_hand((df + 1) / (df + 3) / S**2, 0, 2 * df / (df + 3) / S**2)
        np.testing.assert_allclose(program(df), expected, rtol=1e-6, atol=1e-6)
