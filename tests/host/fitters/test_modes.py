"""The restarts' economies find what the whole search would."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy import stats as jax_stats
from scipy import optimize, special, stats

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


@pytest.mark.parametrize("sizes", [[590, 5, 5], [100] * 8])
def test_each_group_gets_its_highest_peak(sizes):
    """A sample may lack a small group, and can rank the peaks of a large one wrongly."""
    priors = {"loc": dist.Normal(0, 30).expand([len(sizes)])}
    model = mml.Model.from_distributions(priors, lambda t, x: dist.Cauchy(t["loc"][x], 1))
    random = np.random.default_rng(0)
    groups = np.repeat(np.arange(len(sizes)), sizes)
    peaks = 20.0 * (-1) ** np.arange(len(sizes))
    is_near = np.concatenate([np.arange(size) < 0.56 * size for size in sizes])
    y = random.normal(np.where(is_near, peaks[groups], -peaks[groups] / 5), 0.2)
    assert mml.fit(model, y, groups, method="map").params["loc"] == pytest.approx(peaks, abs=0.5)


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_hierarchy_finds_which_scale_explains_the_data(seed):
    """The prior favours a peak at which all is noise, and the data another, about 20 nits better."""
    priors = {"tau": dist.LogNormal(-2, 1), "sd": dist.LogNormal(0, 1), "z": dist.Normal(0, 1).expand([16])}
    model = mml.Model.from_distributions(priors, lambda t, x: dist.Normal(t["tau"] * t["z"][x], t["sd"]))
    random = np.random.default_rng(seed)
    pairs = random.normal(0, 7, (16, 1)) + random.normal(size=(16, 2))
    fit = mml.fit(model, pairs.ravel(), np.repeat(np.arange(16), 2))

    # A pair's sum and difference are independent normals.
    log_tau, log_sd = np.meshgrid(np.arange(-8, 4, 0.02), np.arange(-3, 4, 0.02))
    sums, differences = (pairs @ [[1, 1], [1, -1]] / np.sqrt(2)).T[..., None, None]
    log_joint = stats.norm.logpdf(log_tau, -2) + stats.norm.logpdf(log_sd)
    log_joint += stats.norm.logpdf(sums, 0, np.sqrt(2 * np.exp(2 * log_tau) + np.exp(2 * log_sd))).sum(0)
    log_joint += stats.norm.logpdf(differences, 0, np.exp(log_sd)).sum(0)
    assert -1 < fit.length + special.logsumexp(log_joint, b=0.02**2) < 4
