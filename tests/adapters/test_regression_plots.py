"""Curves, bands, residuals and survival curves are read back from the axes, and compared with peers."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from matplotlib.figure import Figure
from scipy import special, stats

import mmljax as mml
from mmljax.models import regression
from tests.adapters.test_plots import legend, stated

RANDOM = np.random.default_rng(0)
N = 60
TABLE = pd.DataFrame(
    {"x": RANDOM.uniform(0, 3, N), "z": RANDOM.normal(size=N), "arm": np.tile(["$a", "b$"], N // 2)}
)
TABLE["y"] = TABLE["x"] ** 2 + RANDOM.normal(size=N)
TABLE["size"] = RANDOM.integers(5, 40, N)


def drawn(fit, **options):
    figure = Figure()
    ax = fit.plot(figure.subplots(), **options)
    figure.draw_without_rendering()
    return ax


def labelled(ax, label):
    (artist,) = (
        artist for artist in [*ax.lines, *ax.collections] if artist.get_label().replace("\\", "") == label
    )
    return artist


@pytest.fixture(scope="module")
def parabola():
    return mml.fit(regression("y ~ x + I(x**2)"), TABLE)


def test_a_formula_of_one_covariate_is_a_curve_with_the_exact_bands(parabola):
    ax = drawn(parabola, level=0.9)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x", "y")
    peer = smf.ols("y ~ x + I(x**2)", TABLE).fit()
    at, means = ax.lines[0].get_data()
    np.testing.assert_allclose(means, peer.predict(pd.DataFrame({"x": at})), atol=0.03)
    for label, is_observation in ("the mean", False), ("an observation", True):
        at, ends = labelled(ax, f"90% interval for {label}").get_paths()[0].vertices.T
        exact = peer.get_prediction(pd.DataFrame({"x": at})).conf_int(obs=is_observation, alpha=0.1)
        assert np.abs(exact - ends[:, None]).min(1).max() < 0.05
    assert legend(drawn(parabola, level=None)) == ["data", "fitted mean"]


def test_a_function_of_one_column_of_a_frame_is_a_curve():
    fit = stated(lambda t, x: dist.Normal(t["a"] * jnp.sin(x["z"])), TABLE["y"], TABLE)
    ax = drawn(fit, level=None)
    at, means = ax.lines[0].get_data()
    np.testing.assert_allclose(means, np.sin(at) / 2)
    assert ax.get_xlabel() == "z"


def test_each_level_of_a_factor_has_its_curve():
    fit = mml.fit(regression("y ~ x * arm"), TABLE)
    ax = drawn(fit, level=None)
    for arm in "$a", "b$":
        at, means = labelled(ax, f"arm = {arm}").get_data()
        np.testing.assert_allclose(means, fit.predict(pd.DataFrame({"x": at, "arm": arm})))


def test_other_covariates_are_held_at_their_medians_only_on_request():
    fit = mml.fit(regression("y ~ x + z"), TABLE)
    assert drawn(fit).get_xlabel() == "fitted mean"
    ax = drawn(fit, against="z", level=None)
    at, means = ax.lines[0].get_data()
    np.testing.assert_allclose(
        means, fit.predict(pd.DataFrame({"z": at, "x": np.sort(TABLE["x"])[N // 2 - 1]}))
    )
    assert "medians" in ax.get_title()


def test_successes_are_proportions():
    table = TABLE.assign(wins=np.random.default_rng(1).binomial(TABLE["size"], special.expit(TABLE["z"])))
    fit = mml.fit(regression("wins ~ z", "binomial", trials="size"), table)
    ax = drawn(fit, level=None)
    np.testing.assert_allclose(ax.collections[0].get_offsets()[:, 1], table["wins"] / table["size"])
    at, means = ax.lines[0].get_data()
    np.testing.assert_allclose(
        means, special.expit(fit.params["intercept"] + at * fit.params["coefficients"])
    )
    assert ax.get_ylabel() == "wins / size"


def test_counts_are_adjusted_to_one_exposure():
    table = TABLE.assign(events=np.random.default_rng(1).poisson(TABLE["size"] * np.exp(TABLE["z"])))
    ax = drawn(mml.fit(regression("events ~ z + offset(log(size))", "poisson"), table), level=None)
    typical = np.sort(table["size"])[N // 2 - 1]
    np.testing.assert_allclose(
        ax.collections[0].get_offsets()[:, 1], table["events"] * typical / table["size"]
    )
    assert ax.get_ylabel() == f"events, adjusted to size = {typical}"


def test_the_residuals_are_drawn_against_quantiles_and_fitted_values(parabola):
    residuals = parabola.residuals()
    expected = stats.norm.ppf((np.arange(N) + 0.5) / N)
    offsets = drawn(parabola, kind="quantiles").collections[0].get_offsets()
    np.testing.assert_allclose(offsets.T, [expected, np.sort(residuals)])
    offsets = drawn(parabola, kind="residuals").collections[0].get_offsets()
    np.testing.assert_allclose(offsets.T, [parabola.predict(), residuals])
    offsets = drawn(parabola, kind="residuals", against="x").collections[0].get_offsets()
    np.testing.assert_allclose(offsets.T, [TABLE["x"], residuals])


def test_survival_curves_by_group():
    times = np.random.default_rng(2).exponential(size=N)
    is_seen = np.arange(N) % 3 > 0
    y = mml.between(times, np.where(is_seen, times, np.inf))
    model = mml.Model.from_distributions(
        {"a": dist.Normal()}, lambda t, x: dist.Exponential(jnp.exp(t["a"] * ((x["arm"] == "$a") + x["z"])))
    )
    fit = mml.fit(model, y, TABLE)
    ax = drawn(fit)
    steps = [line for line in ax.lines if line.get_drawstyle() == "steps-post"]
    for step, (arm, rows) in zip(steps, TABLE.groupby("arm"), strict=True):
        sample = stats.CensoredData.right_censored(times[rows.index], ~is_seen[rows.index])
        np.testing.assert_allclose(step.get_ydata()[1:], stats.ecdf(sample).sf.evaluate(step.get_xdata()[1:]))
        at, above = labelled(ax, f"arm = {arm}").get_data()
        rates = np.exp(fit.params["a"] * ((arm == "$a") + rows["z"].to_numpy()))
        np.testing.assert_allclose(above, np.exp(-np.outer(at, rates)).mean(1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "qq"}, "Choose from 'fit', 'quantiles'"),
        ({"against": "w"}, "Choose from 'x'"),
        ({"by": "x"}, "more than 8"),
        ({"level": 95}, "between 0 and 1"),
        ({"kind": "quantiles", "by": "x"}, "no use for `by`"),
        ({"kind": "residuals", "parameter": "sd"}, "not both"),
    ],
)
def test_mistakes_are_named(parabola, options, message):
    with pytest.raises(ValueError, match=message):
        drawn(parabola, **options)
