import pickle

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy import stats as jax_stats
from matplotlib.figure import Figure
from scipy import special, stats

import mmljax as mml

# Each component takes seconds to compile, so the tests share a few.
NORMAL, PLANE = mml.models.normal(), mml.models.multivariate_normal(2)
LINE = mml.models.linear_regression()
NOISE = np.random.default_rng(0).normal(size=1000)


def gumbel(theta, y):
    z = (y - theta["loc"]) / theta["scale"]
    return -z - jnp.exp(-z) - jnp.log(theta["scale"])


GUMBEL = mml.Model(
    lambda t: jax_stats.norm.logpdf(t["loc"], 0, 100) + jax_stats.expon.logpdf(t["scale"], scale=5),
    gumbel,
    params={"loc": mml.real(), "scale": mml.positive()},
    support=mml.real(),
)


def each(clustering, name):
    return np.array([own[name] for own in clustering.components])


@pytest.fixture(scope="module")
def three():
    y = np.concatenate([NOISE[:150], 6 + NOISE[150:250] / 2, 14 + 2 * NOISE[250:300]])
    return y, mml.cluster(NORMAL, y)


def test_classes_responsibilities_and_densities(three):
    y, found = three
    assert found.k == 3 and {1, 2, 3, 4} <= set(found.lengths) and found.length == min(found.lengths.values())
    np.testing.assert_allclose(
        each(found, "mean"), [y[:150].mean(), y[150:250].mean(), y[250:].mean()], atol=0.05
    )
    logs = np.log(found.weights) + stats.norm.logpdf(y[:, None], each(found, "mean"), each(found, "sd"))
    np.testing.assert_allclose(found.responsibilities, special.softmax(logs, 1), atol=1e-9)
    np.testing.assert_allclose(found.assign(y[::7]), found.responsibilities[::7], atol=1e-12)
    np.testing.assert_allclose(found.log_prob(y), special.logsumexp(logs, 1))
    assert np.array_equal(found.labels, np.repeat([0, 1, 2], [150, 100, 50]))


def test_the_fit_the_report_and_the_frame(three):
    found = pickle.loads(pickle.dumps(three[1]))
    assert found.fit.length + 3 * np.log(2) == pytest.approx(found.length)
    # Classes that are well apart have the standard errors of separate samples.
    np.testing.assert_allclose(
        found.fit.stderr["mean"], each(found, "sd") / np.sqrt([150, 100, 50]), rtol=0.03
    )
    frame = found.to_frame()
    assert list(frame["parameter"]) == ["weight", "mean", "sd"] * 3
    np.testing.assert_allclose(frame[frame["parameter"] == "sd"]["estimate"], each(found, "sd"))
    assert str(found).startswith("3 classes") and "inferred from the data" in str(found)


def test_the_precisions_and_the_plot(three):
    found, ax = three[1], Figure().subplots()
    # Eight parameters are stated on the lattice E8.
    errors = each(found, "sd")[:, None] / np.sqrt(found.sizes[:, None] * [1, 2])
    np.testing.assert_allclose(found.precision[:, 1:], errors / np.sqrt(929 / 12960), rtol=1e-3)
    at, total = found.plot(ax).lines[-1].get_data()
    densities = stats.norm.pdf(at[:, None], each(found, "mean"), each(found, "sd"))
    np.testing.assert_allclose(total, densities @ found.weights)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.sampled_from([1e-6, 1e6]), st.integers(0, 100))
def test_units_and_order_change_nothing(three, unit, seed):
    y, found = three
    order = np.random.default_rng(seed).permutation(len(y))
    moved = mml.cluster(NORMAL, y[order] * unit)
    assert moved.length - len(y) * np.log(unit) == pytest.approx(found.length, abs=1e-5)
    np.testing.assert_allclose(moved.responsibilities, found.responsibilities[order], atol=1e-5)


def test_units_that_would_overflow_are_refused(three):
    with pytest.raises(mml.DataError, match="Rescale"):
        mml.cluster(NORMAL, three[0] * 1e-80)


def test_weights_accuracy_and_a_cap(three):
    y, found = three
    assert mml.cluster(NORMAL, y, weights=np.full(300, 2)).length == mml.cluster(NORMAL, np.tile(y, 2)).length
    assert mml.cluster(NORMAL, y, accuracy=0.01).length == pytest.approx(found.length + 300 * np.log(100))
    capped = mml.cluster(NORMAL, y, max_components=2)
    assert capped.k == max(capped.lengths) == 2 and capped.is_capped


@pytest.mark.parametrize("step", [1e-9, 0.1, 0.5, 1, 3])
@pytest.mark.slow
def test_one_normal_sample_is_one_class_however_it_is_rounded(step):
    found = mml.cluster(NORMAL, np.round(NOISE / step) * step)
    assert found.k == 1 and 2 in found.lengths and (step < 0.1 or found.resolution == pytest.approx(step))


def test_one_class_has_the_components_own_length():
    assert mml.cluster(NORMAL, NOISE).length == pytest.approx(mml.fit(NORMAL, NOISE).length + np.log(2))


@pytest.mark.slow
def test_a_repeated_value_is_a_class_within_its_cell():
    assert mml.cluster(NORMAL, np.append(NOISE[:200], [0.5] * 5)).k == 1
    found = mml.cluster(NORMAL, np.append(np.round(NOISE[:200], 1), [7.0] * 100), accuracy=0.1)
    assert found.k == 2 and 0.01 < found.components[1]["sd"] < 0.02 and found.limited == [1]


@pytest.mark.parametrize("values", [[2, 9], [0, 1], [2, 9, 16], [10, 20, 30], [1, 5, 20], [0.1, 0.7, 0.8, 3]])
def test_a_few_repeated_values_need_an_accuracy_and_are_then_a_class_each(values):
    y = np.repeat(values, 300)
    with pytest.raises(mml.DataError, match="Pass `accuracy`"):
        mml.cluster(NORMAL, y)
    found = mml.cluster(NORMAL, y, accuracy=0.01)
    np.testing.assert_allclose(each(found, "mean"), values, atol=1e-3)
    assert found.limited == list(range(len(values))) and found.length > len(y) * np.log(len(values))


def test_coarsely_rounded_classes_are_fitted_by_their_cells():
    y = np.round(0.4 * NOISE + 3.3 * (np.arange(1000) % 2))[:, None]
    found = mml.cluster(NORMAL, y[:, 0], accuracy=1)
    classes = stats.norm(each(found, "mean"), each(found, "sd"))
    cells = found.weights * (classes.cdf(y + 0.5) - classes.cdf(y - 0.5))
    np.testing.assert_allclose(each(found, "sd"), 0.4, atol=0.03)
    np.testing.assert_allclose(found.responsibilities, cells / cells.sum(1, keepdims=True), atol=1e-9)
    assert found.fit.detail == pytest.approx(2.5 - np.log(cells.sum(1)).sum())
    # The grid shows by itself.
    assert mml.cluster(NORMAL, y[:, 0]).length == pytest.approx(found.length)


def test_a_grid_shows_through_finer_values_and_through_subtraction():
    mixed = np.where(np.arange(1000) < 100, np.round(2 * NOISE, 1), np.round(2 * NOISE))
    mixed[:50] = 2 * NOISE[:50]
    before = np.round(70 + 15 * NOISE[::-1], 1)
    after = np.round(before + 0.3 * NOISE, 1)
    for y, step in ((mixed, 1), (after - before, 0.1), (np.float32(after) - np.float32(before), 0.1)):
        found = mml.cluster(NORMAL, y)
        assert found.k == 1 and found.resolution == pytest.approx(step, rel=1e-3)


def test_a_small_tight_class_of_unrounded_data_keeps_its_width():
    found = mml.cluster(NORMAL, np.append(NOISE[:100], 9 + 1e-4 * NOISE[100:108]))
    assert found.components[-1]["sd"] == pytest.approx(1e-4 * NOISE[100:108].std(ddof=1), rel=0.1)


def test_a_tight_class_is_not_mistaken_for_rounding():
    found = mml.cluster(NORMAL, np.concatenate([NOISE[:200], NOISE[:5], 5 + 1e-6 * NOISE[200:300]]))
    assert found.components[-1]["sd"] == pytest.approx(1e-6 * NOISE[200:300].std(ddof=1), rel=0.01)


@pytest.mark.slow
def test_many_classes_and_nested_ones_are_found_without_compiling(three, caplog):
    with jax.log_compiles():
        assert mml.cluster(NORMAL, NOISE + 10 * (np.arange(1000) % 20)).k == 20
        nested = mml.cluster(NORMAL, NOISE * np.repeat([1, 5], 500))
    assert "Compiling" not in caplog.text
    np.testing.assert_allclose(np.sort(each(nested, "sd")), [1, 5], rtol=0.15)


def test_mixtures_of_any_k_and_any_method_reuse_the_programs_of_cluster(three, caplog):
    y, found = three
    fit = found.fit
    with jax.log_compiles():
        fits = {k: mml.fit(mml.mixture(NORMAL, k), y) for k in (1, 2, 3)}
        ml = mml.fit(mml.mixture(NORMAL, 3), y[:-7], method="ml")
    assert "Compiling" not in caplog.text
    assert fits[3].length == pytest.approx(fit.length) and fits[1].length > fits[2].length > fit.length
    np.testing.assert_allclose(fits[3].covariance, fit.covariance, rtol=1e-3, atol=1e-8)
    # The maximum-likelihood estimate is a fixed point of plain EM.
    weights, means, sds = (ml.params[name] for name in ("weights", "mean", "sd"))
    shares = special.softmax(np.log(weights) + stats.norm.logpdf(y[:-7, None], means, sds), 1)
    np.testing.assert_allclose(sds**2, np.average((y[:-7, None] - means) ** 2, 0, shares), rtol=1e-4)


def test_covariates_that_the_component_cannot_take_are_refused(three):
    y = three[0]
    with pytest.raises(mml.ModelError, match="`x` was given"):
        mml.cluster(NORMAL, y, y)
    with pytest.raises(mml.ModelError, match="`x` was given"):
        mml.fit(mml.mixture(NORMAL, 2), y, y)


def test_galaxies(data_dir):
    found = mml.cluster(NORMAL, pd.read_csv(data_dir / "real" / "galaxies.csv")["dat"])
    assert list(np.bincount(found.labels)) == [7, 72, 3]


def test_faithful(data_dir):
    frame = pd.read_csv(data_dir / "real" / "faithful.csv")[["eruptions", "waiting"]]
    found = mml.cluster(PLANE, frame)
    np.testing.assert_allclose(each(found, "mean"), [[2.04, 54.5], [4.29, 80.0]], rtol=0.01)
    np.testing.assert_allclose(found.resolution, [1 / 60, 1], rtol=0.03)
    np.testing.assert_allclose(found.assign(frame[["waiting", "eruptions"]]), found.responsibilities)
    ax = found.plot(Figure().subplots())
    points = ax.collections[0]
    pairs = zip(points.get_facecolors()[:, 0], found.assign(points.get_offsets().data).argmax(1), strict=True)
    assert len(set(pairs)) == len(ax.lines) == 2 and ax.get_ylabel() == "waiting"


@pytest.mark.slow
def test_a_coarse_column_does_not_hide_the_classes_in_another():
    y = np.column_stack([NOISE + 5 * (np.arange(1000) % 2), np.round(0.25 * NOISE[::-1])])
    found = mml.cluster(PLANE, y)
    np.testing.assert_allclose(each(found, "mean")[:, 0], [0, 5], atol=0.15)
    assert found.limited == [0, 1]


def test_a_column_of_two_values_is_named():
    with pytest.raises(mml.DataError, match=r"Pass `accuracy`.*positions \[1\]"):
        mml.cluster(PLANE, np.column_stack([NOISE, np.repeat([2, 9], 500)]))


@pytest.mark.slow
def test_a_rounded_gamma_sample_is_one_class():
    found = mml.cluster(mml.models.gamma(), np.floor(np.random.default_rng(0).gamma(1.2, 2, 1000)) + 0.5)
    assert found.k == 1 and found.components[0]["shape"] == pytest.approx(1.2, abs=0.15)


def test_a_clustering_is_frozen_and_survives_joblib(tmp_path):
    calls, exposure = [], {"days": 1.0}

    def log_likelihood(theta, y):
        calls.append(None)
        return jax_stats.poisson.logpmf(y, exposure["days"] * theta["rate"])

    model = mml.Model(
        lambda theta: jax_stats.expon.logpdf(theta["rate"], scale=20),
        log_likelihood,
        params={"rate": mml.positive()},
        support=mml.counts(),
        fisher=lambda theta: exposure["days"] / theta["rate"],
    )
    found = mml.cluster(model, np.random.default_rng(0).poisson(np.repeat([2, 20], 100)))
    calls.clear()
    exposure["days"] = 3.0
    new = np.arange(1500) % 30
    densities = stats.poisson.pmf(new[:, None], each(found, "rate")) @ found.weights
    np.testing.assert_allclose(found.log_prob(new), np.log(densities))
    assert not calls
    joblib.dump(found, tmp_path / "found")
    loaded = joblib.load(tmp_path / "found")
    np.testing.assert_allclose(loaded.log_prob(new), np.log(densities))
    assert loaded.fit.predict() == pytest.approx(found.weights @ each(found, "rate"))


def test_a_component_from_no_catalogue():
    random = np.random.default_rng(1)
    locs, scales = np.array([0, 8, 200]), np.array([1, 0.5, 0.1])
    found = mml.cluster(GUMBEL, random.gumbel(locs, scales, (300, 3)).ravel())
    assert np.all(np.abs(each(found, "loc") - locs) < 0.2 * scales)
    np.testing.assert_allclose(each(found, "scale"), scales, rtol=0.15)


@pytest.mark.slow
def test_steep_lines_keep_their_width_though_rows_repeat():
    x, upper = np.linspace(0, 10, 60), np.arange(60) % 2
    again = np.append(np.arange(60), np.arange(0, 60, 3))
    found = mml.cluster(LINE, (2 * x + 0.3 * upper + 0.02 * NOISE[:60])[again], x[again])
    np.testing.assert_allclose(each(found, "sd"), [0.02, 0.02], rtol=0.25)


@pytest.mark.slow
def test_two_crossing_lines():
    x, upper = np.random.default_rng(2).uniform(-2, 2, 300), np.arange(300) % 2 == 0
    found = mml.cluster(LINE, np.where(upper, 1 + 2 * x, 1.5 - x) + 0.3 * NOISE[:300], x)
    np.testing.assert_allclose(each(found, "coefficients")[:, 0], [2, -1], atol=0.07)
    assert found.assign([4.0, 0.0], [1.5, 1.5]).argmax(1).tolist() == [0, 1]
    slopes = [np.polyfit(*line.get_data(), 1)[0] for line in found.plot(Figure().subplots()).lines]
    np.testing.assert_allclose(slopes, each(found, "coefficients")[:, 0])


@pytest.mark.slow
def test_a_table_with_angles_across_the_cut_labels_and_missing_cells():
    random, first = np.random.default_rng(3), np.arange(600) < 400
    angle = random.vonmises(np.where(first, np.pi, 1), 8)
    colour = np.where(random.random(600) < np.where(first, 0.8, 0.2), "red", "blue")
    frame = pd.DataFrame({"angle": angle, "colour": colour}).mask(random.random((600, 2)) < 0.1)
    table = mml.models.independent({"angle": mml.models.von_mises(), "colour": mml.models.categorical()})
    found = mml.cluster(table, frame)
    assert found.k == 2 and found.missing == frame.isna().sum().to_dict()
    large, small = (found.components[place] for place in np.argsort(-found.weights))
    assert np.cos(large["angle.mu"] - np.pi) > np.cos(0.06) and small["angle.mu"] == pytest.approx(
        1, abs=0.08
    )
    assert large["colour.p"][1] == pytest.approx(0.8, abs=0.06)
    empty = frame.isna().all(axis=1)
    np.testing.assert_allclose(found.responsibilities[empty], np.tile(found.weights, (empty.sum(), 1)))


@pytest.mark.parametrize(
    ("component", "y", "cause"),
    [
        (NORMAL, [1.0], "a single value"),
        (NORMAL, [1.0] * 9, "constant"),
        (GUMBEL, [1.0] * 9, "is constant"),
        (PLANE, np.column_stack([NOISE, np.ones(1000)]), "a column is constant"),
        (NORMAL, [1, np.nan, 2], "missing value"),
    ],
)
def test_bad_data_are_named(component, y, cause):
    with pytest.raises(mml.DataError, match=cause):
        mml.cluster(component, y)


def test_an_improper_prior_is_refused():
    flat = mml.Model(lambda t: -jnp.log(t["scale"]), gumbel, params=GUMBEL.params, support=mml.real())
    with pytest.raises(mml.ModelError, match="improper"):
        mml.cluster(flat, NOISE)


@pytest.mark.slow
def test_a_row_that_no_class_can_give_is_refused_and_not_left_out_of_the_length():
    component = mml.Model(
        lambda theta: -theta["mean"],
        lambda theta, y: jnp.where(y > 0, -y / theta["mean"] - jnp.log(theta["mean"]), -jnp.inf),
        params={"mean": mml.positive()},
        fisher=lambda theta: theta["mean"] ** -2,
    )
    y = np.append(np.random.default_rng(0).exponential(2, 24), -1)
    with pytest.raises(mml.DataError, match="Row 24 of `y` has a probability of zero"):
        mml.cluster(component, y, max_components=2)
