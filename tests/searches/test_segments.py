"""Segmentations, against exhaustive searches, SciPy's marginal likelihoods and their invariances."""

import pickle
from itertools import pairwise, product

import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import integrate, stats
from scipy.linalg import toeplitz
from scipy.signal import lfilter
from scipy.special import logsumexp
from statsmodels.datasets import nile

import mmljax as mml
from mmljax.searches.segments import programme
from mmljax.searches.segments.counts import Drift, NegativeBinomial, Poisson
from mmljax.searches.segments.labels import label_kinds
from mmljax.searches.segments.normal import ANGLES, Normal, Standardised, Undivided
from mmljax.searches.segments.programme import Hazards, Search
from mmljax.searches.segments.series import read_series
from mmljax.searches.subsets.base import TWO_PART
from mmljax.searches.subsets.summed import Counts

RANDOM = np.random.default_rng(16)
NOISE = RANDOM.normal(size=200)
TIMES = np.arange(200)
STEPS = np.repeat([0.0, 7, 1, 9], 50) + NOISE
X = RANDOM.normal(size=200)
CASES = {
    "steps": (np.repeat([0.0, 1.5, 0.3, 1], 50) + NOISE, None, None),
    "noise": (NOISE, None, None),
    "teeth": (TIMES % 70 / 10 + NOISE, None, None),
    "walk": (NOISE.cumsum() + 9 * (TIMES > 120), None, None),
    "skewed": (np.exp(NOISE + (TIMES > 80)), None, None),
    "rain": (np.maximum(NOISE + (TIMES > 80) - 1, 0), None, None),
    "counts": (RANDOM.negative_binomial(3, np.repeat([0.5, 0.2], 100)), None, None),
    "labels": (np.append(RANDOM.choice(list("abc"), 120), RANDOM.choice(list("aab"), 80)), None, None),
    "vectors": (np.column_stack([X, X * np.sign(TIMES - 90) + NOISE / 2]), None, None),
    "lags": (NOISE.cumsum() * (TIMES > 90) + X, None, mml.models.autoregressive(2)),
    "regression": (X * (TIMES > 90) + NOISE, X, mml.models.linear_regression()),
}


def table_of(kind):
    """The length of every segment, by start and stop."""
    ends = np.arange(kind.n + 1)
    with np.errstate(all="ignore"):
        lengths = kind.lengths(kind.window(0, kind.n), ends[:, None], ends[None])
    return np.where(ends[:, None] < ends, lengths, np.inf)


def divisions(n):
    return [[0, *np.flatnonzero(cuts) + 1, n] for cuts in product([0, 1], repeat=n - 1)]


@pytest.mark.parametrize(
    "y", [[0.1, -0.4, 0.2, 9.3, 8.8, 9.6, 9.1, 2.0], [0, 1, 0, 9, 14, 8, 11], list("aaabbcb")]
)
def test_the_shortest_and_the_probabilities_are_those_of_an_exhaustive_search(y, monkeypatch):
    monkeypatch.setattr(programme, "CONTENDING", 1e9)
    monkeypatch.setattr(programme, "LEAST_BLOCK", 3)
    found = mml.segment(y)
    kinds = found.view.kinds
    hazards = Hazards.of(len(y))
    every = divisions(len(y))
    data = [
        [kind.cost + table[edges[:-1], edges[1:]].sum() for edges in every]
        for kind, table in zip(kinds, map(table_of, kinds), strict=True)
    ]
    naming = np.log(len(kinds)) + hazards.fixed[:, None] + np.outer(hazards.each, [len(e) - 2 for e in every])
    assert np.exp(-naming).sum() * len(kinds) == pytest.approx(1)
    lengths = (np.array(data)[:, None] + naming).reshape(-1, len(every))
    assert found.length == pytest.approx(lengths.min() + found.view.cost)
    assert found.changes == every[lengths.min(0).argmin()][1:-1]
    shares = np.exp(-lengths - logsumexp(-lengths)).sum(0)
    is_change = [[row in edges[1:] for row in range(len(y))] for edges in every]
    assert found.probabilities == pytest.approx(shares @ is_change, abs=1e-9)


@pytest.mark.parametrize("case", CASES)
def test_skipping_starts_loses_nothing(case):
    kinds = read_series(*CASES[case]).views[-1].kinds
    search = Search(kinds)
    hazards = search.hazards
    n = kinds[0].n
    for kind, lengths in zip(kinds, search.lengths, strict=True):
        table = table_of(kind)
        opened = np.zeros((len(hazards.each), n + 1))
        for stop in range(1, n + 1):
            opened[:, stop] = (opened[:, :stop] + table[:stop, stop]).min(1) + hazards.each
        assert lengths == pytest.approx(
            opened[:, n] - hazards.each + hazards.fixed + kind.cost + np.log(len(kinds))
        )
        if kind.is_undivided:
            continue
        starts, stops = np.arange(100), np.arange(104, n + 1)
        least = kind.least(kind.window(100, n), np.array([100]), stops)
        bounds = (table[starts, 100] - kind.allowance(starts, 100, n))[:, None] + least
        assert np.all(bounds <= table[:100, 104:] + 1e-6)


def test_a_long_series_probabilities_are_near_those_with_nothing_left_out(monkeypatch):
    y = np.random.default_rng(1).normal(size=600) + 0.5 * (np.arange(600) > 250)
    exact = mml.segment(y).probabilities
    monkeypatch.setattr(programme, "SHORT_SERIES", 0)
    assert mml.segment(y).probabilities == pytest.approx(exact, abs=1e-3)


@pytest.mark.parametrize(("has_line", "has_lag"), list(product([False, True], repeat=2)))
def test_a_normal_segments_length_is_that_of_the_multivariate_t(has_line, has_lag):
    series = Standardised.of(STEPS, TIMES)
    kind = Normal(series, has_line=has_line, has_lag=has_lag)
    rows = np.arange(45 + has_lag, 57)
    elapsed = rows - 45.0
    covariance = kind.noise**2 * np.eye(len(rows)) + has_line * np.outer(elapsed, elapsed) / 12**2
    first = kind.values[45]
    if has_lag:
        previous = kind.values[rows - 1] - first
        covariance += np.mean(np.diff(kind.values) ** 2) + np.outer(previous, previous)
        alone = TWO_PART - stats.cauchy(0, np.hypot(1, kind.noise)).logpdf(first)
        law = stats.multivariate_t(np.full(len(rows), first), covariance, df=1)
    else:
        alone = 0
        law = stats.multivariate_t(np.zeros(len(rows)), covariance + 1, df=1)
    expected = alone - law.logpdf(kind.values[rows]) + TWO_PART * (2 + has_line + has_lag)
    assert table_of(kind)[45, 57] == pytest.approx(expected)


def test_a_segment_with_shared_noise_is_multivariate_normal():
    series = Standardised.of(STEPS, TIMES)
    kind = Normal(series, shares_noise=True)
    law = stats.multivariate_normal(np.zeros(12), 1 + kind.noise**2 * np.eye(12))
    assert table_of(kind)[45, 57] == pytest.approx(TWO_PART - law.logpdf(series.values[45:57]))


def test_a_segment_with_a_shared_lag_is_a_stationary_autoregression_given_its_first_value():
    kind = Normal(Standardised.of(lfilter([1], [1, -0.7], NOISE), TIMES), has_lag=True, shares_noise=True)
    values = kind.values[45:57]
    # The level is so uncertain that the first value says nothing of the noise.
    covariance = 1e6 + kind.noise**2 * toeplitz(kind.coefficient ** np.arange(12)) / (1 - kind.coefficient**2)
    others = stats.multivariate_normal(None, covariance).logpdf(values) - stats.norm(0, 1e3).logpdf(values[0])
    assert kind.coefficient == pytest.approx(0.7, abs=0.2)
    assert table_of(kind)[45, 57] - table_of(kind)[45, 46] == pytest.approx(TWO_PART - others, abs=1e-4)


def test_an_undivided_series_is_a_mixture_of_multivariate_ts():
    kind = Undivided(Standardised.of(NOISE[:12].cumsum(), TIMES[:12]))
    covariances = [1 + kind.noise**2 * toeplitz(one ** np.arange(12)) / (1 - one) for one in np.cos(ANGLES)]
    each = [stats.multivariate_t(None, covariance, df=1).logpdf(kind.values) for covariance in covariances]
    assert table_of(kind)[0, 12] == pytest.approx(3 * TWO_PART - logsumexp(each, b=1 / len(each)))


def test_the_length_of_counts_is_the_integral():
    y = CASES["counts"][0] * 1.0
    drift = Drift(1 + TIMES / 200)
    some = slice(150, 156)
    prior = stats.expon(scale=1 / Counts(y).prior_rate)
    mass = integrate.quad(
        lambda r: prior.pdf(r) * stats.poisson.pmf(y[some], r * drift[0][some]).prod(), 0, 30
    )
    assert table_of(Poisson(Counts(y), drift))[150, 156] == pytest.approx(
        TWO_PART - np.log(mass[0]), abs=1e-3
    )
    kind = NegativeBinomial(Counts(y), drift)
    sizes = kind.statistics[0, some]
    p = np.linspace(0, 1, 2001)[1:-1]
    mass = stats.beta.pdf(p, kind.shape, 1) @ stats.nbinom.pmf(y[some], sizes, p[:, None]).prod(1) / 2000
    assert table_of(kind)[150, 156] == pytest.approx(TWO_PART - np.log(mass))


def test_the_messages_of_all_series_of_labels_have_at_most_the_probability_one():
    lengths = [
        Search(label_kinds(np.array(codes), "ab")).lengths.min() for codes in product([0, 1], repeat=5)
    ]
    assert 0.1 < np.exp(-np.array(lengths)).sum() <= 1


def test_the_nile_changed_after_1898():
    found = mml.segment(nile.load_pandas().data.set_index("year")["volume"])
    frame = found.to_frame()
    assert found.changes == [28] == [found.probabilities.argmax()]
    assert frame[["first", "last"]].to_numpy().tolist() == [[1871, 1898], [1899, 1970]]
    assert frame["mean"].tolist() == pytest.approx([1097.75, 849.97], abs=0.01)
    assert "1898" in str(found)


@pytest.mark.parametrize(("scale", "offset"), [(1e-150, 0), (-1e150, 0), (1, 1e11)])
def test_the_units_do_not_matter(scale, offset):
    y = CASES["teeth"][0]
    plain, scaled = mml.segment(y), mml.segment(y * scale + offset)
    assert scaled.changes == plain.changes == [70, 140]
    assert scaled.length == pytest.approx(plain.length + len(y) * np.log(abs(scale)), abs=0.01)


def test_neither_a_steep_trend_nor_a_great_step_hides_a_small_change():
    assert mml.segment(STEPS + 1e7 * TIMES).changes == [50, 100, 150]
    assert mml.segment(STEPS + 1e6 * (TIMES >= 20)).changes == [20, 50, 100, 150]


@pytest.mark.parametrize(
    "y",
    [
        np.round(NOISE / 3) / 10,
        TIMES * 0.1,
        np.float32(TIMES * 0.1),
        RANDOM.standard_t(2, 200),
        np.exp(NOISE),
        np.exp(TIMES / 20 + NOISE / 10),
        np.maximum(NOISE - 0.5, 0),
        RANDOM.negative_binomial(0.5, 0.1, 200),
        RANDOM.poisson(np.linspace(0.5, 8, 200)),
        np.array(list("ab"))[np.cumsum(RANDOM.random(200) < 0.1) % 2],
        [1.5, 2.5],
    ],
)
def test_a_series_with_no_change_gets_none(y):
    assert mml.segment(y).changes == []


def test_short_series_that_wander_seldom_get_a_change():
    noise = np.random.default_rng(2).normal(size=(60, 80))
    assert np.mean([bool(mml.segment(y).changes) for y in lfilter([1], [1, -0.8], noise)[:, -30:]]) < 0.1


def test_skewed_vectors_get_their_changes_and_no_others():
    y = np.random.default_rng(3).lognormal(size=(200, 2))
    assert mml.segment(y).changes == []
    y[120:, 1] *= 200
    found = mml.segment(y)
    assert found.changes == [120]
    assert found.to_frame().loc[1, "mean[1]"] == pytest.approx(y[120:, 1].mean())
    assert mml.segment(y * [1e3, -1]).length == pytest.approx(found.length + 200 * np.log(1e3))


@pytest.mark.parametrize("ratio", [1e2, 1e4])
def test_a_noisy_stretch_hides_no_change_in_a_quiet_one(ratio):
    found = mml.segment(np.where(TIMES < 90, NOISE + 6 * (TIMES >= 40), ratio * NOISE))
    assert (found.changes, found.outliers) == ([40, 90], [])


@pytest.mark.parametrize(("scale", "offset"), [(100, 0), (50, 7)])
def test_two_values_in_other_units_are_not_counts(scale, offset):
    y = 1 * (np.where(TIMES < 100, 1.3, -1.3) < NOISE)
    assert mml.segment(y * scale + offset).changes == mml.segment(y).changes != []


def test_later_writes_to_the_series_do_not_reach_the_result():
    y = STEPS.copy()
    found = mml.segment(y, component=mml.models.autoregressive(1))
    y[:] = 0
    assert found.levels[0] == pytest.approx(STEPS[:50].mean())


def test_outliers_and_missing_values_keep_their_positions():
    y = STEPS.copy()
    y[[0, 30, 100, 101]] = np.nan
    y[[70, 199]] += 40
    found = mml.segment(y)
    assert (found.changes, found.outliers) == ([50, 102, 150], [70, 199])
    assert found.probabilities.shape == (200,) and found.probabilities[102] > 0.99
    assert found.to_frame()["rows"].tolist() == [48, 49, 48, 49]
    assert "4 missing rows" in str(found) and "2 outliers, at 70, 199" in str(found)
    assert (
        mml.segment(np.ma.masked_invalid(y)).length
        == mml.segment(pd.array(y, "Float64")).length
        == found.length
    )


def test_the_names_of_labels_do_not_matter():
    y = pd.Series(CASES["labels"][0])
    found = mml.segment(y)
    renamed = mml.segment(y.map({"a": "z", "b": "<b>", "c": "$"}).astype("category"))
    assert renamed.changes == found.changes != [] and renamed.length == pytest.approx(found.length)
    assert "<b>" not in renamed._repr_html_()


def test_vectors_may_be_mixed_in_any_way():
    # The change is in the difference of two columns that move together, and is faint in each alone.
    y = np.column_stack([10 * X + NOISE + 4 * (TIMES >= 60), 10 * X])
    matrix = np.array([[0, 2], [-3, 1]])
    found, mixed = mml.segment(y), mml.segment(y @ matrix + 7)
    assert found.changes == mixed.changes == [60]
    assert mixed.length == pytest.approx(found.length + 200 * np.log(6))
    assert found.to_frame().loc[0, "mean[1]"] == pytest.approx(10 * X[:60].mean())


def test_a_change_of_correlation_alone_is_found_by_the_multivariate_t():
    found = mml.segment(CASES["vectors"][0])
    assert np.abs(np.subtract(found.changes, [90])).max() < 5
    kind = found.view.kinds[-1].parts[0].kind
    first, second = kind.values[:, :2].T
    weight = kind.precision + 1
    alone = stats.multivariate_t([0, 0], kind.noise * weight / kind.precision, df=1)
    scatter = kind.noise + np.outer(first, first) * kind.precision / weight
    after = stats.multivariate_t(first / weight, scatter * (weight + 1) / weight / 2, df=2)
    expected = 4 * TWO_PART - alone.logpdf(first) - after.logpdf(second)
    assert table_of(kind)[0, 2] == pytest.approx(expected)


@pytest.mark.parametrize("values", [[0.0, 2.5, 0.0], [0, 1, 0], [10, 11, 12], list("aba")])
def test_steps_with_no_noise_are_changes(values):
    assert mml.segment(np.repeat(values, 12)).changes == [12, 24]
    assert mml.segment(np.repeat(values, [5, 90, 5])).changes == [5, 95]


def test_an_autoregression_finds_a_change_of_sign_and_a_jump():
    y = np.append(lfilter([1], [1, -0.9], NOISE[:100]), lfilter([1], [1, 0.9], NOISE[100:]) + 50)
    found = mml.segment(y, component=mml.models.autoregressive(1))
    assert found.changes == [100]
    assert found.to_frame().loc[1, "coefficients[0]"] == pytest.approx(
        stats.linregress(y[100:-1], y[101:]).slope
    )


def test_a_regression_has_each_segments_own_estimates():
    y = np.where(TIMES < 80, 3 * X, 9 - X) + NOISE / 5
    found = mml.segment(y, pd.DataFrame({"dose": X}))
    line = stats.linregress(X[80:], y[80:])
    assert found.changes == [80]
    estimates = found.to_frame().loc[1, ["intercept", "coefficients[dose]"]].tolist()
    assert estimates == pytest.approx([line.intercept, line.slope])


def test_a_result_pickles_and_plots():
    found = pickle.loads(pickle.dumps(mml.segment(pd.Series(STEPS, pd.date_range("2020", periods=200)))))
    assert "2020-02-20" in str(found)
    ax = found.plot()
    assert ax.get_title().startswith("3 changes")
    assert "Feb" in [label.get_text() for label in ax.get_xticklabels()]
    plt.close(ax.figure)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([], {}, "empty"),
        ([np.nan] * 3, {}, "wholly missing"),
        ([2.0], {}, "single row"),
        ([3] * 9, {}, "Every value of `y` is 3"),
        ([3] * 9, {"component": mml.models.normal()}, "Every value of `y` is 3"),
        (NOISE[:3], {"component": mml.models.autoregressive(3)}, "too short for 3 lags"),
        (list("aaa"), {}, "Every value of `y` is 'a'"),
        ([1, np.inf, 2], {}, "infinite value at row 1"),
        (["1.5", "2.5", "?"], {}, "numbers as text"),
        ([f"id{row}" for row in range(99)], {}, "99 different labels"),
        (pd.date_range("2020", periods=5), {}, "real numbers"),
        (np.zeros(500_001), {}, "limit is 500,000"),
        (np.column_stack([X, 2 * X]), {}, "follows from the others"),
        (NOISE, {"x": X[1:]}, "lengths differ"),
        pytest.param(
            np.tile(NOISE, 11),
            {"component": mml.models.laplace()},
            "limit is 2,000 rows",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_bad_data_are_refused_by_name(y, options, message):
    with pytest.raises(mml.DataError, match=message):
        mml.segment(y, **options)


@pytest.mark.slow
def test_a_users_model_of_a_sequence_is_segmented_as_by_fitting_each_part():
    model = mml.Model.from_steps(
        {"sd": dist.LogNormal(0.0, 3.0)},
        lambda theta: 0.0,
        lambda theta, last: dist.Normal(last / 2, theta["sd"]),
        lambda theta, last, y: y,
    )
    y = NOISE[:24] * np.repeat([0.1, 10], 12)
    found = mml.segment(y, component=model)
    alone = [mml.fit(model, y[start:stop]).length for start, stop in pairwise([0, *found.changes, 24])]
    assert found.changes == [12]
    assert [fit.length for fit in found.components] == pytest.approx(alone)
    assert found.length == pytest.approx(found.naming + sum(alone))


@pytest.mark.slow
def test_the_components_of_lines_have_their_slopes():
    found = mml.segment(CASES["teeth"][0])
    slopes = [fit.params["coefficients"][0] for fit in found.components]
    assert slopes == pytest.approx(found.to_frame()["slope"].tolist(), rel=0.02)
