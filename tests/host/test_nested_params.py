"""Nested dicts of parameters give what the same model gives with flat names."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy import stats
from scipy.stats import multivariate_normal

import mmljax as mml

Y = np.random.default_rng(0).normal(2, 0.5, 30)
TRUTH = {"line": {"at": {"mean": 2.0}}, "noise": {"sd": 0.5}}
PRIOR = {"line": {"at": {"mean": dist.Normal(0, 5)}}, "noise": {"sd": dist.HalfNormal(2)}}
NESTED = mml.Model.from_distributions(PRIOR, lambda t: dist.Normal(t["line"]["at"]["mean"], t["noise"]["sd"]))
DOTTED = mml.Model.from_distributions(
    {"line.at.mean": dist.Normal(0, 5), "noise.sd": dist.HalfNormal(2)},
    lambda t: dist.Normal(t["line.at.mean"], t["noise.sd"]),
)


def is_nested_alike(tree):
    return jax.tree.structure(tree, lambda part: not isinstance(part, dict)) == jax.tree.structure(TRUTH)


def by_hand(log_prior=None):
    def whole_prior(t):
        return stats.norm.logpdf(t["line"]["at"]["mean"], 0, 5) + dist.HalfNormal(2).log_prob(
            t["noise"]["sd"]
        )

    return mml.Model(
        log_prior or whole_prior,
        lambda t, y: stats.norm.logpdf(y, t["line"]["at"]["mean"], t["noise"]["sd"]),
        params={"line": {"at": {"mean": mml.real()}}, "noise": {"sd": mml.positive()}},
        sample=lambda key, t: t["line"]["at"]["mean"] + t["noise"]["sd"] * jax.random.normal(key),
        fisher=lambda t: jnp.diag(jnp.array([1, 2])) / t["noise"]["sd"] ** 2,
        init=lambda y: {"line": {"at": {"mean": y.mean()}}},
        sample_prior=lambda key: TRUTH,
    )


def test_results_nest_and_dotted_names_stay_flat():
    fit = mml.fit(NESTED, Y, init={"noise": {"sd": 1.0}})
    flat = mml.fit(DOTTED, Y)
    assert all(map(is_nested_alike, (fit.params, fit.stderr, fit.precision, fit.interval())))
    assert list(flat.params) == fit.names == ["line.at.mean", "noise.sd"]
    assert fit.length == pytest.approx(flat.length)
    assert fit.interval()["noise"]["sd"] == pytest.approx(flat.interval()["noise.sd"], rel=1e-4)
    assert "prior of noise.sd" in str(fit)
    again = pickle.loads(pickle.dumps(fit))
    assert is_nested_alike(again.params) and np.array_equal(again.log_prob(Y), fit.log_prob(Y))


def test_bad_nested_values_are_refused_by_their_flat_names():
    with pytest.raises(mml.ModelError, match=r"lacks 'noise\.sd'"):
        mml.sample(NESTED, {"line": TRUTH["line"]}, n=3)
    with pytest.raises(mml.ModelError, match=r"both called 'noise\.sd'"):
        mml.sample(NESTED, TRUTH | {"noise.sd": 1.0}, n=3)


@pytest.mark.slow
def test_every_function_of_a_model_sees_nested_parameters():
    expected = mml.fit(NESTED, Y).length
    assert mml.fit(by_hand(), Y).length == pytest.approx(expected)
    given = {"noise": {"sd": lambda sd, scales, t: dist.HalfNormal(2).log_prob(t["noise"]["sd"])}}
    assert mml.message_length(by_hand(PRIOR | given), TRUTH, Y) == pytest.approx(
        mml.message_length(NESTED, TRUTH, Y)
    )
    for model in by_hand().fix(**{"noise.sd": 0.5}), NESTED.fix(noise={"sd": 0.5}):
        mean = mml.fit(model, Y).params["line"]["at"]["mean"]
        assert mean == pytest.approx(Y.sum() / (30 + 0.25 / 25), abs=1e-5)


@pytest.mark.slow
def test_batches_draws_mixtures_and_studies_nest(tmp_path):
    assert mml.fit_many(NESTED, [Y, Y[:20]]).params["noise"]["sd"].shape == (2,)
    assert is_nested_alike(mml.posterior(NESTED, Y, draws=10))
    solved = jax.jit(lambda y: mml.solve(NESTED, y).params)(Y)
    assert is_nested_alike(solved) and solved["noise"]["sd"] == pytest.approx(Y.std(ddof=2), rel=0.01)
    mixed = mml.fit(mml.mixture(NESTED, 2), np.append(Y, -Y))
    assert np.sort(mixed.params["line"]["at"]["mean"]) == pytest.approx([-Y.mean(), Y.mean()], abs=0.01)
    options = {
        "truth": TRUTH,
        "n": 10,
        "replicates": 8,
        "methods": {
            "mml": "mml",
            "plain": lambda y: {"line": {"at": {"mean": y.mean()}}, "noise": {"sd": y.std()}},
        },
        "metrics": {"ratio": lambda model, params, truth: params["noise"]["sd"] / truth["noise"]["sd"]},
        "path": tmp_path,
    }
    frame = mml.simulate(NESTED, **options).to_frame()
    np.testing.assert_allclose(frame["ratio"], frame["noise.sd"] / 0.5)
    assert mml.simulate(NESTED, **options).to_frame().equals(frame)


@pytest.mark.slow
def test_steps_see_nested_parameters():
    model = mml.Model.from_steps(
        {"pull": {"rate": dist.Uniform(-1, 1)}, "noise": {"sd": dist.HalfNormal(2)}},
        start=lambda t: 0 * t["pull"]["rate"],
        predict=lambda t, state: dist.Normal(state, t["noise"]["sd"]),
        update=lambda t, state, y: t["pull"]["rate"] * y,
    )
    y = mml.sample(model, {"pull": {"rate": 0.6}, "noise": {"sd": 0.5}}, n=80)
    fit = mml.fit(model, y)
    assert fit.forecast(1)["mean"].iloc[0] == pytest.approx(fit.params["pull"]["rate"] * y[-1])
    slope = mml.fit(model.fix(noise={"sd": 0.5}), y, method="ml").params["pull"]["rate"]
    assert slope == pytest.approx(y[1:] @ y[:-1] / (y[:-1] @ y[:-1]), abs=1e-5)


@pytest.mark.slow
def test_effects_nest_beside_the_parameters():
    def likelihood(t):
        return dist.Normal(t["line"]["at"]["mean"] + t["line"]["u"], t["noise"]["sd"])

    effect = mml.effect("site", lambda t: dist.Normal(0, 2 * t["noise"]["sd"]))
    model = mml.Model.from_distributions(PRIOR, likelihood, effects={"line": {"u": effect}})
    site = np.arange(30) % 6
    y = Y + np.linspace(-1, 1, 6)[site]
    fit = mml.fit(model, y, {"site": site})
    assert is_nested_alike(fit.params) and len(fit.effects["line.u"]) == 6
    covariance = fit.params["noise"]["sd"] ** 2 * (np.eye(30) + 4 * (site[:, None] == site))
    mean = np.full(30, fit.params["line"]["at"]["mean"])
    assert fit.log_likelihood == pytest.approx(multivariate_normal.logpdf(y, mean, covariance))
    assert list(model.fix(noise={"sd": 0.5}).params) == ["line.at.mean"]
    with pytest.raises(mml.ModelError, match="'line' names both a value and a dict"):
        mml.Model.from_distributions(PRIOR, likelihood, effects={"line": effect})
