import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import signal, stats
from statsmodels.tsa.arima.model import ARIMA

import mmljax as mml
from tests.forecasts import at_estimate

RANDOM = np.random.default_rng(0)
SERIES = 5 + signal.lfilter([1], [1, -0.9, 0.4], RANDOM.normal(size=114))
SITES = RANDOM.uniform(0, 10, 30)
FIELD = np.sin(SITES) + RANDOM.normal(0, 0.2, 30)


@pytest.fixture(scope="module")
def fit():
    return mml.fit(mml.models.autoregressive(2), SERIES)


def test_an_autoregression(fit):
    values = np.hstack(list(fit.params.values())) ** [1, 1, 1, 2]
    expected = ARIMA(SERIES, order=(2, 0, 0)).filter(values).get_forecast(6).summary_frame(alpha=0.1)
    forecast = fit.forecast(6, level=0.9)
    assert list(forecast) == ["mean", "low", "high"]
    assert at_estimate(fit, 6, level=0.9) == pytest.approx(expected.drop(columns="mean_se").to_numpy())
    assert forecast["mean"].to_numpy() == pytest.approx(expected["mean"].to_numpy())
    widening = (forecast["high"] - forecast["low"]).to_numpy() / (
        2 * stats.norm.ppf(0.95) * expected["mean_se"]
    )
    assert widening.between(1, 1.06).all()


@pytest.mark.slow
def test_a_forecast_of_white_noise_has_students_interval():
    y = SERIES[:8]
    exact = stats.t.interval(0.95, 7, y.mean(), y.std(ddof=1) * np.sqrt(1 + 1 / 8))
    forecast = mml.fit(mml.models.arima(0, 0, 0), y).forecast(2)
    assert forecast[["low", "high"]].to_numpy() == pytest.approx(np.tile(exact, (2, 1)), rel=1e-3)


@pytest.mark.slow
def test_the_coverage_of_a_short_series():
    ys = signal.lfilter([1], [1, -0.7], np.random.default_rng(1).normal(size=(150, 130)))[:, 100:]
    forecasts = mml.fit_many(mml.models.autoregressive(1), ys).forecast(6)
    powers = 0.7 ** np.arange(6)
    truth = stats.norm(ys[:, -1:] * 0.7 * powers, np.sqrt(np.cumsum(powers**2)))
    low, high = (truth.cdf(forecasts[end].to_numpy().reshape(-1, 6)) for end in ("low", "high"))
    assert (high - low).mean(0) == pytest.approx(0.95, abs=0.02)


def test_faulty_requests(fit):
    for steps in (0, 2.5, True):
        with pytest.raises(ValueError, match="`steps`"):
            fit.forecast(steps)
    with pytest.raises(ValueError, match="`level`"):
        fit.forecast(1, level=95)
    with pytest.raises(mml.DataError, match="without covariates"):
        fit.forecast(2, [1, 2])
    with pytest.raises(mml.ModelError, match="no hidden states"):
        _ = fit.states


def process(scaled):
    def field(theta, x):
        covariance = jnp.exp(-jnp.abs(scaled(x)[:, None] - scaled(x)) / 3) + 0.04 * jnp.eye(len(x))
        return dist.MultivariateNormal(theta["mean"], covariance)

    model = mml.Model.from_distributions({"mean": dist.Normal(0, 5)}, field, independent=False)
    return mml.fit(model, FIELD, SITES)


@pytest.mark.slow
def test_a_gaussian_process_predicts_from_the_observed_values():
    fit = process(lambda x: x)
    mean = fit.params["mean"]
    inverse = np.linalg.inv(np.exp(-np.abs(SITES[:, None] - SITES) / 3) + 0.04 * np.eye(30))

    def exact(x):
        across = np.exp(-np.abs(x[:, None] - SITES) / 3)
        variances = 1.04 - (across @ inverse * across).sum(1)
        return stats.norm(mean + across @ inverse @ (FIELD - mean), np.sqrt(variances))

    new = np.linspace(-2, 12, 600)
    assert fit.predict(new) == pytest.approx(exact(new).mean())
    assert fit.predict() == pytest.approx(exact(SITES).mean())
    assert at_estimate(fit, 3, new[:3])[:, 2] == pytest.approx(exact(new[:3]).ppf(0.975))
    assert fit.forecast(3, new[:3])["high"].to_numpy() == pytest.approx(
        fit.predict_interval(new[:3])[1], 0.01
    )


@pytest.mark.slow
def test_new_rows_that_would_move_the_old_ones():
    with pytest.warns(RuntimeWarning, match="scales `x`"):
        assert np.isnan(process(lambda x: x / x.std()).predict([20.0, 30.0])).all()
