"""The marginal likelihood and its information, against dense normal algebra and SciPy's quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, special, stats

import mmljax as mml
from mmljax.core.binding import bind
from mmljax.core.dataset import Data
from mmljax.core.effects.groups import census, plan_for
from mmljax.core.effects.rules import LADDERS, ladder_for
from mmljax.core.fisher.information import Route
from mmljax.core.jaxpr.degrees import degrees
from mmljax.core.programs import compiled

PRIOR = {"b": dist.Normal(0, 5), "tau": dist.HalfNormal(3), "s": dist.HalfNormal(3)}


def _integral(model, theta, data):
    return model.likelihood.total(theta, data), model.likelihood.is_accurate(theta, data)


def integral(model, theta, y, x, weights=None):
    data = Data(np.asarray(y, float), x, np.ones(len(y)) if weights is None else weights)
    theta = {name: np.float64(value) for name, value in theta.items()}
    return compiled(_integral, bind(model.sized(y, x), data))(theta, data)


def designs():
    random = np.random.default_rng(0)
    n = 60
    fine = random.integers(24, size=n)
    t = random.normal(size=n)
    yield "one", {"g": random.choice([-3.5, 0.1, 7.0, 1e9], n), "t": t}
    yield "crossed", {"g": random.integers(9, size=n), "h": 100 * random.integers(4, size=n), "t": t}
    fine = random.integers(200, size=3 * n)
    yield "nested", {"g": fine, "h": fine % 40, "k": fine % 20, "t": random.normal(size=3 * n)}


def linear_model(x):
    """Its noise varies by row, and its parameters enter the effects' law, their loadings and the mean."""

    def pair(theta):
        root = jnp.array([[theta["tau"], 0], [0.3, theta["s"]]])
        return dist.MultivariateNormal(jnp.array([theta["b"], 0]), scale_tril=root)

    others = [by for by in "hk" if by in x]
    effects = {"g": mml.effect("g", pair)}
    effects |= {by: mml.effect(by, lambda theta: dist.Normal(0, theta["tau"] ** 2)) for by in others}

    def likelihood(theta, x):
        mean = theta["g"][0] + theta["g"][1] * x["t"] + theta["b"] * sum(theta[by] for by in others)
        return dist.Normal(mean + theta["b"] * x["t"], theta["s"] * jnp.exp(theta["b"] * x["t"] / 4))

    def moments(values):
        b, tau, s = values
        z = jnp.column_stack([np.ones_like(x["t"]), x["t"]]) @ jnp.array([[tau, 0], [0.3, s]])
        shared = sum(np.equal.outer(x[by], x[by]) for by in others) * (b * tau**2) ** 2
        noise = jnp.diag((s * jnp.exp(b * x["t"] / 4)) ** 2)
        return b + b * x["t"], np.equal.outer(x["g"], x["g"]) * (z @ z.T) + shared + noise

    return mml.Model.from_distributions(PRIOR, likelihood, effects=effects), moments


@pytest.mark.parametrize(
    "x", [pytest.param(x, id=name, marks=[pytest.mark.slow] * (name != "one")) for name, x in designs()]
)
def test_a_linear_mixed_model_has_the_exact_likelihood_and_information(x):
    model, moments = linear_model(x)
    theta = {"b": 0.7, "tau": 1.3, "s": 0.6}
    values = np.array(list(theta.values()))
    both = jax.jit(lambda values: (moments(values), jax.jacfwd(moments)(values)))
    (mean, covariance), (of_mean, of_covariance) = jax.device_get(both(values))
    y = np.random.default_rng(1).multivariate_normal(mean, covariance)
    assert integral(model, theta, y, x)[0] == pytest.approx(
        stats.multivariate_normal(mean, covariance).logpdf(y)
    )
    precision = np.linalg.inv(covariance)
    scaled = np.einsum("ij,jka->aik", precision, of_covariance)
    exact = of_mean.T @ precision @ of_mean + np.einsum("aij,bji->ab", scaled, scaled) / 2
    np.testing.assert_allclose(mml.fisher_information(model, theta, x), exact, rtol=1e-9)


def test_a_plain_normal_density_is_found_to_be_linear_and_is_checked():
    def model(constant):
        def density(theta, y):
            return jax.scipy.stats.norm.logpdf(y, theta["b"] + theta["u"], theta["s"]) + constant

        effects = {"u": mml.effect("g", lambda theta: dist.Normal(0, theta["tau"]))}
        params = {"b": mml.real(), "tau": mml.positive(), "s": mml.positive()}
        return mml.Model(PRIOR, density, params=params, support=mml.real(), effects=effects)

    x = {"g": np.arange(12) % 3}
    theta = {"b": 0.0, "tau": 1.0, "s": 2.0}
    assert model(0).route(x) is Route.MIXED
    assert mml.fisher_information(model(0), theta, x)[0, 0] == pytest.approx(3 / (1 + 4 / 4))
    with pytest.raises(mml.ModelError, match="does not integrate to 1"):
        mml.fisher_information(model(0.5), theta, x)


LAWS = {
    "normal": (lambda tau: dist.Normal(0, tau), lambda tau: stats.norm(0, tau)),
    "t": (lambda tau: dist.StudentT(3, 0, tau), lambda tau: stats.t(3, 0, tau)),
    "laplace": (lambda tau: dist.Laplace(0, tau), lambda tau: stats.laplace(0, tau)),
    "gamma": (lambda tau: dist.Gamma(2 / tau, 1 / tau), lambda tau: stats.gamma(2 / tau, scale=tau)),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "normal")) for name in LAWS]
)
def test_binary_pairs_are_integrated_to_a_hundredth_of_a_nit(name):
    """Three hundred groups share three outcomes, so their errors add up and cannot cancel."""
    ours, theirs = LAWS[name]
    model = mml.Model.from_distributions(
        {"b": PRIOR["b"], "tau": PRIOR["tau"]},
        lambda theta: dist.Bernoulli(logits=theta["b"] + theta["u"]),
        effects={"u": mml.effect("g", lambda theta: ours(theta["tau"]))},
    )
    y = np.tile([0, 0, 0, 1, 1, 1], 100)
    x = {"g": np.arange(600) // 2}
    for tau in (0.05, 1.0, 4.0, 12.0):
        law = theirs(tau)

        def chance(ones, law=law):
            def at_quantile(share):
                logit = law.ppf(share) - 1
                return special.expit(logit) ** ones * special.expit(-logit) ** (2 - ones)

            return integrate.tanhsinh(at_quantile, [0, 0.5], [0.5, 1]).integral.sum()

        total, is_accurate = integral(model, {"b": -1.0, "tau": tau}, y, x)
        assert is_accurate
        assert total == pytest.approx(100 * np.log([chance(ones) for ones in range(3)]).sum(), abs=0.005)


@pytest.mark.slow
def test_gamma_frailty_is_the_negative_multinomial():
    model = mml.Model.from_distributions(
        {"b": PRIOR["b"], "k": dist.HalfNormal(5)},
        lambda theta: dist.Poisson(jnp.exp(theta["b"]) * theta["u"]),
        effects={"u": mml.effect("g", lambda theta: dist.Gamma(theta["k"], theta["k"]))},
    )
    random = np.random.default_rng(0)
    x = {"g": np.arange(200) % 50}
    for b, k in [(0.0, 0.3), (7.0, 2.0), (1.0, 500.0)]:
        y = random.poisson(np.exp(b) * random.gamma(k, 1 / k, 50)[x["g"]]).reshape(4, 50)
        totals = stats.nbinom.logpmf(y.sum(0), k, k / (k + 4 * np.exp(b)))
        shares = stats.multinomial.logpmf(y.T, y.sum(0), np.full(4, 0.25))
        total, is_accurate = integral(model, {"b": b, "k": k}, y.ravel(), x)
        assert is_accurate and total == pytest.approx(totals.sum() + shares.sum(), abs=0.005)


@pytest.mark.slow
def test_two_effects_of_binary_data_agree_with_a_fine_grid():
    model = mml.Model.from_distributions(
        PRIOR,
        lambda theta, x: dist.Bernoulli(logits=theta["b"] + theta["u"] + theta["v"] * x["t"]),
        effects={
            "u": mml.effect("g", lambda theta: dist.Normal(0, theta["tau"])),
            "v": mml.effect("g", lambda theta: dist.Normal(0, theta["s"])),
        },
    )
    random = np.random.default_rng(0)
    x = {"g": np.arange(160) % 40, "t": random.normal(size=160)}
    y = random.random(160) < special.expit(3 * random.normal(size=40)[x["g"]])
    z = np.linspace(-7, 7, 201)
    logits = 0.5 + 3 * z[:, None, None] + 2 * z[:, None] * x["t"]
    chances = special.expit(np.where(y, logits, -logits)).reshape(201, 201, 4, 40).prod(2)
    weights = stats.norm.pdf(z) * (z[1] - z[0])
    total, is_accurate = integral(model, {"b": 0.5, "tau": 3.0, "s": 2.0}, y, x)
    assert is_accurate
    assert total == pytest.approx(np.log(np.einsum("i,j,ijg", weights, weights, chances)).sum(), abs=0.005)


@pytest.mark.slow
def test_the_information_is_the_same_wherever_the_scale_is_written():
    def information(likelihood, law):
        prior = {"b": PRIOR["b"], "tau": PRIOR["tau"]}
        model = mml.Model.from_distributions(prior, likelihood, effects={"u": mml.effect("g", law)})
        return mml.fisher_information(model, {"b": 3.0, "tau": 0.5}, {"g": np.arange(40) % 4})

    centred = information(lambda t: dist.Poisson(jnp.exp(t["u"])), lambda t: dist.Normal(t["b"], t["tau"]))
    scaled = information(lambda t: dist.Poisson(jnp.exp(t["b"] + t["tau"] * t["u"])), lambda t: dist.Normal())
    np.testing.assert_allclose(centred, scaled, atol=1e-6)
    # Large counts all but show the four effects, each of which is then one normal observation.
    np.testing.assert_allclose(centred, np.diag([4, 8]) / 0.5**2, rtol=0.05, atol=0.2)


@pytest.mark.parametrize("size", LADDERS)
def test_each_ladder_starts_with_a_rule_that_is_exact_for_a_normal(size):
    nodes, log_weights, is_last = ladder_for(size, True)
    first = slice(is_last.argmax() + 1)
    assert np.exp(log_weights[first] - (nodes[first] ** 2).sum(-1) / 2).sum() == pytest.approx(1)


def test_nested_groupings_cost_in_proportion_to_their_size():
    def coupling(classes):
        table = census([np.arange(classes), np.arange(classes) // 4])
        return plan_for(table, [1, 1], 4).coupling([1, 1])

    assert coupling(2**16) == 16 * coupling(2**12)


def test_degrees():
    def function(z):
        return (
            3 - z[0] / 2,
            (z @ z) * z[1],
            jnp.exp(z[0]),
            1 / z[0],
            jnp.where(z[0] > 0, z[0], 0),
            jnp.ones(()),
        )

    assert degrees(function, jnp.zeros(2)) == [1, 3, np.inf, np.inf, np.inf, 0]
