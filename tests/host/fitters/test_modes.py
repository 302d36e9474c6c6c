"""The restarts' economies find what the whole search would."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy import stats as jax_stats
from scipy import optimize, stats

import mmljax as mml
from mmljax.host.runtime.engine import Engine


@pytest.fixture
def kernels(monkeypatch):
    """The name and the problem of each kernel that is run."""
    calls = []
    run = Engine.run

    def spy(engine, kernel, static, *arguments, **how):
        calls.append((kernel.__name__, static[0]))
        return run(engine, kernel, static, *arguments, **how)

    monkeypatch.setattr(Engine, "run", spy)
    return calls


def test_searches_on_samples_of_the_rows_find_the_highest_peak():
    model = mml.Model.from_distributions({"loc": dist.Normal(0, 50)}, lambda t: dist.Cauchy(t["loc"], 0.3))
    random = np.random.default_rng(0)
    ys = random.normal(random.choice([-9, -2, 4, 11], (10, 300)), 0.3)
    grid = np.linspace(-12, 14, 5201)
    best = [stats.cauchy.logpdf(y, grid[:, None], 0.3).sum(1).max() for y in ys]
    assert mml.fit_many(model, ys, method="ml").log_likelihood == pytest.approx(best, abs=0.01)


def test_a_costly_information_only_confirms_the_modes_that_scouts_find(kernels):
    def log_likelihood(theta, y, x):
        return jax_stats.t.logpdf(y, 1 + jnp.exp(theta["slope"] * x), theta["loc"], 0.3)

    priors = {"loc": dist.Normal(0, 20), "slope": dist.Normal(0, 1)}
    model = mml.Model(priors, log_likelihood, params=dict.fromkeys(priors, mml.real()), support=mml.real())
    random = np.random.default_rng(1)
    x = random.normal(size=30)
    y = np.repeat([-6, 0, 7], [14, 6, 10]) + random.normal(0, 0.3, 30)
    fit = mml.fit(model, y, x, method="map", init={"loc": 7.0})
    assert any(problem.scouts for _, problem in kernels)

    def cost(point):
        log_prior = stats.norm.logpdf(point, 0, [20, 1]).sum()
        return -log_prior - stats.t.logpdf(y, 1 + np.exp(point[1] * x), point[0], 0.3).sum()

    ends = [optimize.minimize(cost, [loc, slope]) for loc in (-6, 0, 7) for slope in (-1, 0, 1)]
    assert [fit.params["loc"], fit.params["slope"]] == pytest.approx(
        min(ends, key=lambda end: end.fun).x, abs=1e-3
    )


GROUPS = np.repeat(np.arange(14), 5)
RANDOM = np.random.default_rng(2)
Y = RANDOM.normal(RANDOM.normal(0, 3, 14)[GROUPS])


@pytest.mark.slow
def test_a_hierarchy_is_not_searched(kernels):
    priors = {"mean": dist.Normal(0, 5), "effects": dist.Normal(0, 3).expand([14])}
    model = mml.Model.from_distributions(priors, lambda t, x: dist.Normal(t["mean"] + t["effects"][x], 1))
    fit = mml.fit(model, Y, GROUPS)
    assert "random_starts" not in dict(kernels)
    covariance = 25 + 9 * (GROUPS[:, None] == GROUPS) + np.eye(len(Y))
    assert 0 < fit.length + stats.multivariate_normal(cov=covariance).logpdf(Y) < 2
    assert fit.params["mean"] == pytest.approx(25 * np.linalg.solve(covariance, Y).sum(), abs=0.05)


@pytest.mark.slow
def test_a_hierarchy_with_mirrored_modes_is_searched(kernels):
    priors = {"loading": dist.Normal(0, 3), "effects": dist.Normal(0, 1).expand([14])}
    model = mml.Model.from_distributions(priors, lambda t, x: dist.Normal(t["loading"] * t["effects"][x], 1))
    fit = mml.fit(model, Y, GROUPS)
    assert "random_starts" in dict(kernels) and abs(fit.params["loading"]) > 1
