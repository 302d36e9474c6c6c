"""Pareto II and the generalised extreme value, fitted. Every dataset has one shape, so each compiles once."""

import jax
import numpy as np
import pytest
from scipy import special, stats

import mmljax as mml
from mmljax.models.extremes import _extreme_scales, _extreme_start

ROWS = 256
PARETO = mml.models.pareto_ii()
EXTREME = mml.models.generalised_extreme_value()


def fitted(model, y):
    """The dataset is filled up with rows of weight zero."""
    return mml.fit(model, np.resize(y, ROWS).astype(float), weights=1.0 * (np.arange(ROWS) < len(y)))


def pareto_evidence(y):
    """`I0`, on a grid in the logs of the shape and of `scale/shape`."""
    shape = np.exp(np.arange(-6, 14, 0.1))[:, None]
    unit = np.median(y) * np.exp(np.arange(-12, 12, 0.05))
    logs = stats.lomax.logpdf(y[:, None, None], shape, scale=shape * unit).sum(0)
    prior = stats.betaprime.pdf(shape, 2, 1.5) * shape / (2 * np.log(1e15))
    return -special.logsumexp(logs, b=prior * 0.1 * 0.05)


@pytest.mark.parametrize("y", [stats.lomax.rvs(1.5, size=30, random_state=0), [0.3, 2, 9]])
def test_a_pareto_length_is_near_the_evidence(y):
    assert -1 < fitted(PARETO, y).length - pareto_evidence(np.array(y)) < 1


@pytest.mark.slow
def test_light_tails_get_a_finite_shape_and_lose_to_the_exponential():
    y = np.random.default_rng(0).uniform(1, 2, ROWS)
    fit = fitted(PARETO, y)
    assert 30 < fit.params["shape"] < 1000
    assert fit.predict() == pytest.approx(y.mean(), rel=0.02)
    assert 0 < fit.length - pareto_evidence(y) < 1
    assert fit.length > fitted(mml.models.exponential(), y).length + 2


def test_a_few_zeros_do_not_draw_the_pareto_into_a_spike():
    y = stats.lomax.rvs(2, scale=30, size=ROWS, random_state=0)
    exact, rounded = (fitted(PARETO, data) for data in (y, y.round()))
    assert (y.round() == 0).sum() > 3
    assert rounded.params == pytest.approx(exact.params, rel=0.05)


@pytest.mark.parametrize("shape", [-0.2, 0.0, 0.8])
def test_an_extreme_value_is_near_scipys_in_any_units(shape):
    y = stats.genextreme.rvs(-shape, 10, 2, size=ROWS, random_state=0)
    fit = fitted(EXTREME, y)
    c, loc, scale = stats.genextreme.fit(y, -shape, loc=10, scale=2)
    assert fit.code == "mml87"
    for name, value in {"loc": loc, "scale": scale, "shape": -c}.items():
        assert abs(fit.params[name] - value) < 0.4 * fit.stderr[name]
    for factor in (1e-9, 1e9):
        moved = fitted(EXTREME, factor * (y - 1e4))
        assert moved.length == pytest.approx(fit.length + ROWS * np.log(factor), abs=1e-5)
        assert moved.params["shape"] == pytest.approx(fit.params["shape"], abs=1e-5)


def test_a_very_heavy_tail_starts_near_the_likelihoods_peak():
    shapes = np.repeat([2.0, 3, 5], 10)[:, None]
    y = stats.genextreme.rvs(-shapes, size=(len(shapes), 1000), random_state=0)
    starts = jax.jit(jax.vmap(lambda y: _extreme_start(_extreme_scales(y, np.ones(len(y))))))(y)
    loc, scale, shape = np.array(starts)[..., None]
    lost = stats.genextreme.logpdf(y, -shapes) - stats.genextreme.logpdf(y, -shape, loc, scale)
    assert lost.sum(1).max() < 3


@pytest.mark.slow
def test_a_very_heavy_tail_is_fitted_near_the_likelihoods_peak():
    y = stats.genextreme.rvs(-2.5, size=ROWS, random_state=0)
    fit = fitted(EXTREME, y)
    found = stats.genextreme.logpdf(y, -fit.params["shape"], fit.params["loc"], fit.params["scale"]).sum()
    assert fit.code == "mml87" and found > stats.genextreme.logpdf(y, -2.5).sum() - 0.5


@pytest.mark.slow
def test_a_steep_upper_end_is_not_held_above_a_shape_of_minus_a_half():
    y = stats.genextreme.rvs(0.75, 10, 2, size=ROWS, random_state=0)
    fit = fitted(EXTREME, y)
    assert fit.code == "region" and fit.mml87 == np.inf
    assert abs(fit.params["shape"] + stats.genextreme.fit(y, 0.75, loc=10, scale=2)[0]) < fit.stderr["shape"]


def test_an_extreme_value_length_is_near_the_evidence():
    y = stats.genextreme.rvs(-0.1, size=40, random_state=1)
    loc, log_scale, shape = np.ix_(*np.linspace([-1, -1, -0.6], [1, 1, 1.2], 41).T)
    logs = stats.genextreme.logpdf(y[:, None, None, None], -shape, loc, np.exp(log_scale)).sum(0)
    prior = stats.t.pdf(shape, 2, scale=0.5) / (20 * y.std()) / (2 * np.log(1e15))
    evidence = -special.logsumexp(logs, b=prior * 0.05 * 0.05 * 0.045)
    assert 0 < fitted(EXTREME, y).length - evidence < 1


@pytest.mark.parametrize(
    ("model", "y", "cause"),
    [
        (PARETO, [0, 0], "all zero"),
        (PARETO, [0, 0, 0, 1, 2], "too many of them are zero"),
        (PARETO, [1, -2], "support"),
        (EXTREME, [3, 3], "constant"),
        (EXTREME, [1, 1, 1, 2, 5], "equal the least"),
    ],
)
def test_bad_data_are_refused_by_name(model, y, cause):
    with pytest.raises(mml.DataError, match=cause):
        fitted(model, y)
