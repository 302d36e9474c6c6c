"""What is drawn is read back from the axes, and compared with SciPy or a closed form."""

import sys
from dataclasses import replace

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import mmljax as mml
from tests import zoo
from tests.studies.cases import TRUTH, moments, quick

Y, WEIGHTS = np.array([2, 0, 3, 1, 4, 7]), np.array([1, 2, 3, 1, 0, 2])
NOISE = np.random.default_rng(0).normal(size=(30, 3))
AWKWARD = ["$x_1$", "$\\frac{", "_hidden"]


@pytest.fixture
def ax():
    settings = dict(plt.rcParams)
    figure, ax = plt.subplots()
    figures = plt.get_fignums()
    yield ax
    figure.canvas.draw()
    assert plt.get_fignums() == figures and dict(plt.rcParams) == settings
    plt.close(figure)


def stated(likelihood, y, x=None, *, support=None, independent=True, assertion=1.0, detail=1.0, name=None):
    """A fit at `a = 0.5`, by a code that compiles in no time."""
    coded = mml.Coded({"a": 0.5}, assertion, detail, stderr={"a": 0.1})
    options = {"code": mml.Code("stated", lambda y, weights, x=None: coded), "name": name}
    if support is None:
        model = mml.Model.from_distributions(
            {"a": dist.Normal()}, likelihood, independent=independent, **options
        )
    else:
        model = mml.Model(
            {"a": dist.Normal()}, likelihood, params={"a": mml.real()}, support=support, **options
        )
    return mml.fit(model, y, x)


def legend(ax):
    return [text.get_text().replace(r"\$", "$").lstrip("\u200b") for text in ax.get_legend().get_texts()]


def test_masses_over_weighted_frequencies(ax):
    fit = mml.fit(zoo.poisson(), Y, weights=WEIGHTS)
    assert fit.plot(ax) is ax
    outcomes, masses = ax.lines[0].get_data()
    np.testing.assert_allclose(masses, stats.poisson.pmf(outcomes, fit.params["rate"]))
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], np.bincount(Y, WEIGHTS, 10) / 9)


def test_the_length_along_a_parameter_honours_weights(ax):
    fit = mml.fit(zoo.poisson(), Y, weights=WEIGHTS)
    rates, lengths = fit.plot(ax, parameter="rate").lines[0].get_data()
    likelihood = stats.poisson.logpmf(Y, rates[:, None]) @ WEIGHTS
    expected = zoo.formula(stats.expon.logpdf(rates, scale=10), likelihood, 9 / rates, 1)
    np.testing.assert_allclose(lengths, expected, rtol=1e-8)
    assert lengths.min() == pytest.approx(fit.length)
    assert legend(ax)[-1] == f"precision, {np.sqrt(12 * fit.params['rate'] / 9):.3g}"


def test_a_method_without_a_length_says_what_it_draws(ax):
    rates, costs = (
        replace(mml.fit(zoo.poisson(), Y), method="ml").plot(ax, parameter="rate").lines[0].get_data()
    )
    np.testing.assert_allclose(costs, -stats.poisson.logpmf(Y, rates[:, None]).sum(1))
    assert "log-likelihood" in ax.get_ylabel() and "no message length" in ax.get_title()


def test_a_density_over_a_histogram_that_owns_up_to_an_outlier(ax):
    y = np.append(np.random.default_rng(0).normal(size=999), 1e6)
    at, density = stated(lambda t: dist.Cauchy(t["a"]), y, name="_$\\frac{$").plot(ax).lines[0].get_data()
    np.testing.assert_allclose(density, stats.cauchy.pdf(at, 0.5))
    heights, edges, _ = ax.patches[0].get_data()
    assert heights @ np.diff(edges) == pytest.approx(0.999)
    assert legend(ax) == ["data (1 beyond the axis)", "_$\\frac{$"]


def test_a_censored_mass_is_not_drawn_as_density(ax):
    def log_likelihood(theta, y):
        return -theta["a"] * y + jnp.where(y < 2, jnp.log(theta["a"]), 0)

    stated(log_likelihood, [0.1, 0.7, 1.5, 2.0], support=mml.censored(mml.positive(), high=2)).plot(ax)
    heights, edges, _ = ax.patches[0].get_data()
    assert heights @ np.diff(edges) == pytest.approx(0.75)
    assert legend(ax)[-1] == f"censored at 2: 25.0% of the data, {np.exp(-1):.1%} fitted"


def test_a_curve_against_one_covariate(ax):
    name = AWKWARD[1]
    fit = stated(
        lambda t, x: dist.Normal(t["a"] * x[name] ** 2), NOISE[:, 0], pd.DataFrame({name: NOISE[:, 1]})
    )
    at, means = fit.plot(ax).lines[0].get_data()
    np.testing.assert_allclose(means, at**2 / 2)
    np.testing.assert_array_equal(ax.collections[0].get_offsets(), NOISE[:, [1, 0]])
    assert ax.get_xlabel() == name


def test_observed_against_fitted_for_several(ax):
    stated(lambda t, x: dist.Normal(t["a"] * x.sum()), NOISE[:, 0], NOISE[:, 1:]).plot(ax)
    np.testing.assert_allclose(ax.collections[0].get_offsets().T, [NOISE[:, 1:].sum(1) / 2, NOISE[:, 0]])


@pytest.fixture(scope="module")
def survival():
    """Exponential lifetimes of mean `exp(a z)`, with an event indicator."""

    def log_likelihood(theta, y, x):
        return -y * jnp.exp(-theta["a"] * x["z"]) - x["event"] * theta["a"] * x["z"]

    x = pd.DataFrame({"z": NOISE[:, 1], "event": 1 * (np.arange(30) % 3 > 0)})
    y = np.exp(NOISE[:, 0] + 3 * (1 - x["event"]))
    return stated(log_likelihood, y, x, support=mml.positive()), y, x


def test_censored_rows_are_drawn_and_counted(ax, survival):
    fit, y, x = survival
    events, censored = (drawn.get_offsets() for drawn in fit.plot(ax).collections)
    seen = x["event"] == 1
    np.testing.assert_allclose(events.T, [np.exp(x["z"][seen] / 2), y[seen]], rtol=1e-6)
    np.testing.assert_allclose(censored[:, 1], y[~seen])
    assert ax.get_ylim()[1] > y.max() and ax.get_xlim()[0] > 0
    assert "10 values with no fitted mean, at the left" in legend(ax)


def test_censored_rows_are_predicted_only_as_events(survival):
    fit, y, x = survival
    with pytest.raises(mml.ModelError, match=r"at 10 of 30 rows, first at row 0.*event indicator"):
        fit.predict(x)
    means = np.exp(x["z"] / 2)
    np.testing.assert_allclose(fit.predict(x.assign(event=1)), means, rtol=1e-6)
    expected = np.where(x["event"], stats.expon.logpdf(y, scale=means), stats.expon.logsf(y, scale=means))
    np.testing.assert_allclose(fit.log_prob(y, x), expected)


def test_a_mean_that_does_not_exist_is_owned_up_to(ax):
    x = np.linspace(1.1, 8, 30)
    fit = stated(lambda t, x: dist.Pareto(1.0, t["a"] * x), 1 + NOISE[:, 0] ** 2, x)
    assert "gives no mean" in " ".join(fit.plot(ax).get_title().split())
    assert len(ax.collections[0].get_offsets()) == 30
    with pytest.warns(RuntimeWarning, match="1 of 1 predictions are NaN"):
        assert np.isnan(stated(lambda t: dist.Cauchy(t["a"]), NOISE[:, 0]).predict())


def test_rows_of_weight_zero_are_counted_but_padding_is_not(ax):
    assert "weight" not in mml.fit(zoo.poisson(), Y).plot(ax).get_title()
    title = mml.fit(zoo.poisson(), Y, weights=[1, 0, 2, 1, 1, 0]).plot(ax).get_title()
    assert "2 rows of weight 0" in " ".join(title.split())


def test_a_columns_missing_cells_are_counted(ax):
    table = pd.DataFrame({"a": Y, "b": [1, None, 2, None, None, 5]})
    fit = mml.fit(mml.models.independent(dict.fromkeys(table, zoo.poisson())), table)
    assert "Missing: 3 rows" in " ".join(fit.plot(ax, column="b").get_title().split())
    assert "Missing" not in fit.plot(ax, column="a").get_title()


def test_a_sample_of_many_rows_says_so(ax):
    y, *x = np.random.default_rng(0).normal(size=(3, 6000))
    title = stated(lambda t, x: dist.Normal(t["a"] * x.sum()), y, np.transpose(x)).plot(ax).get_title()
    assert "5,000 of 6,000 rows" in title and len(ax.collections[0].get_offsets()) == 5000


def test_a_series_is_predicted_one_step_ahead(ax):
    y = NOISE[:, 0]
    stated(lambda t: mml.Autoregression(1.0, t["a"], 1.0), y, independent=False).plot(ax)
    np.testing.assert_allclose(ax.lines[1].get_ydata(), np.append(np.nan, 1 + (y[:-1] - 1) / 2))


def test_an_ellipse_holds_what_it_says(ax):
    covariance = np.array([[2, 0, 1], [0, 1, 0], [1, 0, 3.0]])
    fit = stated(lambda t: dist.MultivariateNormal(t["a"] * jnp.ones(3), covariance), NOISE)
    offsets = fit.plot(ax, column=(0, 2)).lines[0].get_xydata() - 0.5
    distances = (offsets @ np.linalg.inv(covariance[::2, ::2]) * offsets).sum(1)
    np.testing.assert_allclose(stats.chi2.cdf(distances, 2), 0.95)


@pytest.mark.slow
def test_a_batch_and_one_fit_from_it_show_intervals(ax):
    fits = mml.fit_many(zoo.poisson(), [Y, Y + 1, -Y])
    np.testing.assert_array_equal(fits.plot(ax).lines[0].get_xdata(), fits.params["rate"])
    assert "1 FAILED" in ax.get_title()
    ends = fits[1].plot(ax).collections[-1].get_segments()[0][:, 0]
    np.testing.assert_allclose(ends, fits[1].interval()["rate"])
    assert fits[2].plot(ax).texts[0].get_text().startswith("FAILED")
    with pytest.raises(ValueError, match="does not keep its data"):
        fits[1].plot(ax, parameter="rate")


def test_a_few_nits_in_thousands_are_visible(ax):
    parts = [(5.0, -9000.0), (8.0, -9001.0), (2.0, -4000.0)]
    models = [stated(lambda t: dist.Normal(t["a"]), Y, assertion=a, detail=d).model for a, d in parts]
    mml.compare(dict(zip(AWKWARD, models, strict=True)), Y).plot(ax)
    ends = [bar.get_x() + bar.get_width() for bar in ax.containers[1]]
    assert ends[1] - ends[0] == pytest.approx(2) and np.ptp(ax.get_xlim()) < 60
    assert [text.get_text() for text in ax.texts] == ["shortest", "+2.00", "▸ cut off: +4,997.00"]
    assert [text.get_text() for text in ax.get_yticklabels()] == AWKWARD and "-9,001.00" in ax.get_xlabel()


def test_a_study_draws_each_methods_error_against_n(ax):
    study = quick(n=[10, 5], replicates=20, methods=dict.fromkeys(AWKWARD, moments))
    rows = study.to_frame()
    errors = ((rows["sd"] - TRUTH["sd"]) ** 2).groupby(rows["n"]).mean()
    study.plot(ax, parameter="sd")
    np.testing.assert_allclose(ax.containers[0][0].get_xydata().T, [errors.index, errors])
    assert legend(ax) == AWKWARD
    with pytest.raises(ValueError, match=r"no metric 'rmse'.*'mse'"):
        study.plot(ax, metric="rmse")


def test_the_results_of_searches(ax):
    terms = mml.select_terms(3 * NOISE[:, 1] + NOISE[:, 0], NOISE[:, 1:], degree=1)
    np.testing.assert_allclose(terms.plot(ax).lines[0].get_xdata(), terms.coefficients / terms.stderr[1:])
    assert mml.Evidence(12.5, 0.1).plot(ax).collections[-1].get_segments()[0][:, 0] == pytest.approx(
        [12.3, 12.7]
    )
    parts = {"estimates": np.array([-np.inf, 0.4]), "probabilities": np.array([0.5, 0.5])}
    strict = mml.StrictMML(groups=[(0, 0), (1, 3)], length=2, evidence_length=1, parameter="p", **parts)
    assert strict.plot(ax).collections[-1].get_segments()[0].tolist() == [[0.5, 0.4], [3.5, 0.4]]


def test_mistakes_are_named(monkeypatch):
    fit = mml.fit(zoo.poisson(), Y)
    with pytest.raises(ValueError, match=r"no parameter 'mean'\. Choose from 'rate'"):
        fit.plot(parameter="mean")
    with pytest.raises(TypeError, match="by keyword"):
        fit.plot("rate")
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"mmljax\[plot\]"):
        fit.plot()
