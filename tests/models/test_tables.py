"""Tables of mixed columns, against closed forms and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy import stats as jstats
from scipy import linalg, stats

import mmljax as mml
from mmljax import models
from mmljax.core.binding import up_to_date
from mmljax.core.dataset import Data
from mmljax.core.jaxpr.multimodality import may_be_multimodal
from mmljax.core.length import constant_terms
from mmljax.core.optimise.objective import Problem
from mmljax.host.data.datasets import many_datasets, one_dataset
from mmljax.host.data.schema import sized_for
from mmljax.host.names import display_names

pytestmark = pytest.mark.slow

N = 30
NORMAL, POISSON = models.normal(), models.poisson()
COLUMNS = {"height": NORMAL, "colour": models.categorical(3), "visits": POISSON}
TABLE = models.independent(COLUMNS)
COLOURS = ("blue", "green", "red")


def people(seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "note": [[row] for row in range(N)],
            "visits": pd.array(random.poisson(3, N), "Int64"),
            "colour": random.permutation(np.resize(["red", "green", "red", "blue"], N)),
            "height": random.normal(170, 8, N),
        }
    )
    for column, count in (("height", 4), ("colour", 2), ("visits", 1)):
        frame.loc[random.choice(N, count, replace=False), column] = None
    return frame


def closed_form(frame, weights):
    """The estimates, and the sum of the columns' MML87 lengths without their lattice terms."""
    seen = {name: frame[name].notna().to_numpy() for name in COLUMNS}
    (y, w), (labels, u), (k, v) = ((frame[name][at].to_numpy(), weights[at]) for name, at in seen.items())
    n, mean = w.sum(), np.average(y, weights=w)
    spread, sd = (np.sqrt(w @ (y - mean) ** 2 / divisor) for divisor in (n, n - 1))
    length = np.log(20 * spread * 2 * np.log(1e15) * sd) + np.log(2 * n**2 / sd**4) / 2
    length -= w @ stats.norm.logpdf(y, mean, sd)
    counts = np.array([u[labels == colour].sum() for colour in COLOURS])
    p = (counts + 0.5) / (u.sum() + 1.5)
    length += -np.log(2) + np.log(u.sum() ** 2 / p.prod()) / 2 - counts @ np.log(p)
    k = k.astype(float)
    scale = 2 * (v @ k + 0.5) / v.sum()
    rate = (v @ k + 0.5) / (v.sum() + 1 / scale)
    length += -stats.expon.logpdf(rate, scale=scale) + np.log(v.sum() / rate) / 2
    length -= v @ stats.poisson.logpmf(k, rate)
    return {"height.mean": mean, "height.sd": sd, "colour.p": p, "visits.rate": rate}, length


def exponential(log_prior=lambda theta: -theta["mean"], shift=0, **route):
    return mml.Model(
        log_prior,
        lambda theta, y: jstats.expon.logpdf(y, scale=theta["mean"]) + shift,
        params={"mean": mml.positive()},
        **route,
    )


def read(model, y, weights=None):
    datasets = one_dataset(model, y, None, weights)
    return datasets.model, datasets.groups[0].example.y[: len(next(iter(dict(y).values())))]


@pytest.fixture(scope="module")
def fit():
    return mml.fit(TABLE, people(), accuracy={"height": 0.5})


@pytest.mark.parametrize("seed", range(8))
def test_the_length_is_the_sum_of_the_columns_own_but_for_the_lattice_term(seed):
    frame, weights = people(seed), np.random.default_rng(seed).uniform(0.2, 3, N)
    weights[seed] = 0
    params, length = closed_form(frame, weights)
    fit = mml.fit(TABLE, frame, weights=weights)
    assert fit.code == "mml87"
    assert fit.length == pytest.approx(length + constant_terms(5), abs=1e-7)
    for name, value in params.items():
        assert np.all(np.abs(fit.params[name] - value) < 1e-3 * fit.stderr[name])
    assert fit.missing == pytest.approx({name: weights @ frame[name].isna() for name in COLUMNS})


def test_the_report_has_the_labels_and_counts_the_missing_cells(fit):
    assert fit.model.labels == {"colour": COLOURS}
    assert "colour.p[red]" in str(fit) and "colour.p[red]" in list(fit.to_frame()["parameter"])
    assert "left out of the message: 4 in height, 2 in colour, 1 in visits." in str(fit)
    assert fit.accuracy_cost == pytest.approx((N - 4) * np.log(2))


def test_every_form_of_table_is_read_alike_and_by_one_built_model(fit):
    frame = people()
    built = one_dataset(TABLE, frame).model
    expected = one_dataset(fit.model, frame).schema().new_data(frame).y
    codes = frame["colour"].map(dict(zip(COLOURS, range(3), strict=True)))
    by_hand = np.stack([frame["height"], codes, frame["visits"].to_numpy(float, na_value=np.nan)], 1)
    np.testing.assert_array_equal(expected, by_hand)
    objects = frame[list(COLUMNS)].to_numpy(object)
    masked = {name: np.ma.array(frame[name].ffill().bfill(), mask=frame[name].isna()) for name in COLUMNS}
    lists = {name: list(frame[name]) for name in frame} | {"short": [1]}
    for y in (
        lists,
        masked,
        frame.to_records(),
        objects,
        objects.tolist(),
        frame.astype({"colour": "category"}),
    ):
        datasets = one_dataset(TABLE, y)
        assert datasets.model is built
        np.testing.assert_array_equal(datasets.groups[0].example.y[:N], expected)
    assert one_dataset(TABLE, frame[::-1]).model is built


def test_integer_keys_are_positions():
    y = np.arange(12.0).reshape(4, 3)
    model = models.independent({2: NORMAL, 0: POISSON})
    np.testing.assert_array_equal(one_dataset(model, y).groups[0].example.y[:4], y[:, [2, 0]])
    with pytest.raises(mml.DataError, match="no column 2"):
        one_dataset(model, y[:, :2])


@pytest.mark.parametrize(
    ("k", "values", "labels", "codes"),
    [
        (3, [3, 1, 2, 1], (1, 2, 3), [2, 0, 1, 0]),
        (None, [30.0, np.nan, 10, 20], (10, 20, 30), [2, np.nan, 0, 1]),
        (3, [2, 0, 2], (0, 1, 2), [2, 0, 2]),
        (2, [True, None, True], (False, True), [1, np.nan, 1]),
        (3, ["b", "a", pd.NA], ("a", "b", "unseen 1"), [1, 0, np.nan]),
        (None, pd.Categorical(["lo", "hi"], ["lo", "mid", "hi"]), ("lo", "mid", "hi"), [0, 2]),
        (2, pd.Categorical([0, 1], [1, 0]), (1, 0), [1, 0]),
    ],
)
def test_labels(k, values, labels, codes):
    model, y = read(models.independent({"c": models.categorical(k)}), {"c": values})
    assert repr(model.labels["c"]) == repr(labels)
    assert display_names(model) == [f"c.p[{label}]" for label in labels]
    np.testing.assert_array_equal(y[:, 0], codes)


def test_a_row_of_weight_zero_brings_no_label():
    model = models.independent({"c": models.categorical()})
    assert read(model, {"c": ["a", "z", "b"]}, weights=[1, 0, 2])[0].labels == {"c": ("a", "b")}


def test_a_bare_categorical_takes_text_and_keeps_numbers_as_codes():
    datasets = one_dataset(COLUMNS["colour"], ["b", "c", "a"])
    assert datasets.model.labels == ("a", "b", "c")
    assert list(datasets.groups[0].example.y[:3]) == [1, 2, 0]
    assert one_dataset(models.categorical(), [10, 30]).model.labels == (10, 30)
    for y, message in (([], "is empty"), (["a", "a"], "only the label 'a'"), ([0.5, 1.5], "fractions")):
        with pytest.raises(mml.DataError, match=message):
            one_dataset(models.categorical(), y)
    with pytest.raises(mml.DataError, match="outside the model's support"):
        one_dataset(COLUMNS["colour"], [1, 2, 3])


def changed(column, value):
    frame = people().astype({column: object})
    frame.loc[3, column] = value
    return frame


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (people().drop(columns="visits"), "no column 'visits'"),
        (people().assign(height=np.nan), "'height' of `y` is wholly missing"),
        (people().assign(colour=None), "'colour' of `y` is wholly missing"),
        (people().assign(height=1.0), "in column 'height', they are constant"),
        (changed("height", np.inf), "'height' of `y` has an infinite value at row 3"),
        (changed("height", "tall"), "'height' of `y` holds the text 'tall' at row 3"),
        (changed("visits", -1), "'visits' of `y` has the value -1.0 at row 3, .* support, counts"),
        (changed("colour", "teal"), "'colour' of `y` has 4 labels .*'teal'"),
        (changed("colour", 0.5), "'colour' of `y` has the label 0.5 at row 3"),
        (dict(people()) | {"visits": [1, 2]}, "column 'visits' has 2"),
        (dict(people()) | {"visits": people()["visits"][::-1]}, "indexes .* disagree"),
        (np.ones((5, 4)), "the model has the 3 column"),
    ],
)
def test_bad_data_are_refused_by_column(y, message):
    with pytest.raises(mml.DataError, match=message):
        mml.fit(TABLE, y)


def test_labels_are_not_guessed_for_categories_that_differ():
    for column in (models.categorical(3, [1, 2, 3]), models.categorical(3).fix(p=[0.1, 0.2, 0.7])):
        with pytest.raises(mml.DataError, match="not known which"):
            one_dataset(models.independent({"c": column}), {"c": ["b", "c"]})


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": models.autoregressive(1)}, "'a' .* dependent data"),
        ({"a": models.gap()}, "'a' .* own code"),
        ({"a": models.normal}, "'a' needs a model"),
        ({"a": TABLE}, "'a' has a table"),
        ({"a": exponential(support=mml.real(2))}, "'a': .* tuple of names"),
        ({"a": NORMAL, ("a", "b"): models.multivariate_normal(2)}, "'a' has two models"),
        ({}, "must be a dict"),
    ],
)
def test_what_cannot_be_a_column_is_refused(columns, message):
    with pytest.raises(mml.ModelError, match=message):
        one_dataset(models.independent(columns), {"a": [0.1, 0.5, 0.7]})


def test_new_data(fit):
    params, new = fit.params, {"colour": ["red", None], "height": [np.nan, 160], "visits": [2, None]}
    expected = [
        np.log(params["colour.p"][2]) + stats.poisson.logpmf(2, params["visits.rate"]),
        stats.norm.logpdf(160, params["height.mean"], params["height.sd"]),
    ]
    assert fit.log_prob(new) == pytest.approx(expected, rel=1e-12)
    assert fit.predict() == pytest.approx([params["height.mean"], np.nan, params["visits.rate"]], nan_ok=True)
    with pytest.raises(mml.DataError, match="'colour' of `y` has the label 'teal' at row 1"):
        fit.log_prob(new | {"colour": ["red", "teal"]})


def test_accuracy_charges_the_observed_continuous_cells():
    censored = mml.Model(
        lambda theta: -theta["mean"],
        lambda theta, y: -y / theta["mean"] - jnp.where(y < 9, jnp.log(theta["mean"]), 0),
        params={"mean": mml.positive()},
        support=mml.censored(mml.positive(), high=9),
    )
    model = models.independent({"a": NORMAL, "k": POISSON, "t": censored})
    y = {"a": [1, np.nan, 3], "k": [1, 2, 3], "t": [9, 2, np.nan]}
    datasets = one_dataset(model, y, weights=[1, 2, 4])
    for accuracy in ({"a": 0.1, "t": 0.5}, {"t": 0.5, "k": 7, "a": 0.1}, [0.1, 1, 0.5], np.array([0.1, 0.5])):
        assert datasets.accuracy_cost(accuracy) == pytest.approx(5 * np.log(10) + 2 * np.log(2))
    assert datasets.accuracy_cost(0.5) == pytest.approx(7 * np.log(2))
    for accuracy, message in (
        ({"a": 1}, "lacks 't'"),
        ({"a": 1, "t": 1, "z": 1}, "names 'z'"),
        (0, "positive"),
    ):
        with pytest.raises(mml.DataError, match=message):
            datasets.accuracy_cost(accuracy)
    with pytest.raises(mml.DataError, match="different orders"):
        one_dataset(model, dict(reversed(y.items()))).accuracy_cost([0.1, 0.5])


def test_a_batch_pools_its_labels_and_a_bad_dataset_harms_no_other():
    first, second = people(1).replace({"colour": {"blue": "red"}}), people(2)
    fits = mml.fit_many(TABLE, [first, dict(second), first.assign(visits=None), first[["height"]]])
    assert list(fits.status) == ["ok", "ok", "missing_data", "unreadable"]
    for own, frame in zip(fits, (first, second), strict=False):
        assert own.length == pytest.approx(closed_form(frame, np.ones(N))[1] + constant_terms(5), abs=1e-7)
    assert fits[1].missing == {"height": 4, "colour": 2, "visits": 1}
    assert "column 'visits' is wholly missing" in str(fits)


def test_a_stacked_batch_pools_its_labels():
    ys = np.array([[[1.5, 10], [2.5, 20]], [[np.nan, 30], [4.5, 10]]])
    datasets = many_datasets(models.independent({"a": NORMAL, "c": models.categorical()}), ys)
    assert datasets.model.labels == {"c": (10, 20, 30)}
    assert datasets.groups[0].chunk(0, 2).data.y[:, :2, 1].tolist() == [[0, 1], [2, 0]]
    assert list(datasets.missing["a"]) == [0, 1]


def gumbel(theta, y):
    z = (y - theta["loc"]) / theta["scale"]
    return -z - jnp.exp(-z) - jnp.log(theta["scale"])


def test_a_missing_cell_has_no_slope_even_where_its_stand_in_overflows():
    column = mml.Model(lambda _: 0.0, gumbel, params={"loc": mml.real(), "scale": mml.positive()})
    model = sized_for(models.independent({"a": column, "b": POISSON}), None, None)
    theta, row = {"a.loc": 1e4, "a.scale": 1.0, "b.rate": 2.0}, jnp.array([np.nan, 3])
    slopes = jax.jit(jax.grad(model.unrounded.log_prob))(theta, row, None)
    assert slopes == {"a.loc": 0, "a.scale": 0, "b.rate": 0.5}


@jax.enable_x64()
def test_rows_with_missing_cells_have_their_slopes_after_they_are_traced():
    model = sized_for(models.independent({"a": models.categorical(2), "b": POISSON}), None, None)
    theta = {"a.p": jnp.array([0.25, 0.75]), "b.rate": 2.0}
    data = Data(jnp.array([[0, np.nan], [np.nan, 3], [1, 4.0]]), None, jnp.ones(3))
    by_row = jax.jit(lambda theta: jax.vmap(model.unrounded.log_prob, (None, 0, None))(theta, data.y, None))
    expected = np.log([0.25, 1, 0.75]) + np.append(0, stats.poisson.logpmf([3, 4], 2))
    for densities in (by_row, lambda theta: model.likelihood.log_probs(theta, data)):
        np.testing.assert_allclose(densities(theta), expected)
        slopes = jax.jacrev(densities)(theta)
        np.testing.assert_allclose(slopes["a.p"], [[4, 0], [0, 0], [0, 4 / 3]])
        np.testing.assert_allclose(slopes["b.rate"], [0, 0.5, 1])


def test_a_table_is_rugged_only_if_a_column_is(fit):
    data = Data(np.ones((2, 3)), None, np.ones(2))
    heavy = sized_for(models.independent(COLUMNS | {"height": models.student_t()}), None, None)
    assert [may_be_multimodal(Problem(model, "mml", False), data) for model in (fit.model, heavy)] == [
        False,
        True,
    ]


def test_each_route_gives_its_block_from_the_rows_observed_in_it():
    binomial = mml.Model(
        lambda _: 0.0,
        lambda theta, y, x: jstats.binom.logpmf(y, 4, theta["p"] * x),
        params={"p": mml.interval(0, 1)},
        support=mml.counts(upper=4),
    )
    model = models.independent(
        {
            "sum": binomial,
            "own": exponential(fisher=lambda theta: theta["mean"] ** -2),
            "fixed": POISSON.fix(rate=2.0),
            "seen": exponential(fisher="observed"),
            ("u", "v"): models.multivariate_normal(2).fix(covariance=np.diag([1, 4.0])),
        }
    )
    gap, x = np.nan, np.array([1, 0.5, 0.25])
    y = {"sum": [1, gap, 0], "own": [gap, gap, 1], "fixed": [1, 2, gap], "seen": [3, 5, gap]}
    y |= {"u": [1, gap, 2], "v": [1, gap, 3]}
    theta = {"sum.p": 0.4, "own.mean": 3.0, "seen.mean": 2.0, "u,v.mean": [0, 0]}
    summed = sum(4 * share**2 / (0.4 * share * (1 - 0.4 * share)) for share in (1, 0.25))
    expected = linalg.block_diag(summed, 1 / 9, 2 * 8 / 2**3 - 2 / 2**2, np.diag([2, 2 / 4]))
    with jax.enable_x64():
        assert np.asarray(mml.fisher_information(model, theta, x, y=y)) == pytest.approx(expected, rel=1e-12)
    with pytest.raises(mml.DataError, match="only some of them are missing at row 0"):
        one_dataset(model, y | {"u": [gap, gap, 2]}, x)


def test_a_columns_support_may_depend_on_the_covariates():
    column = mml.Model(
        lambda _: 0.0,
        lambda theta, y, x: jstats.binom.logpmf(y, x["trials"], theta["p"]),
        params={"p": mml.interval(0, 1)},
        support=lambda x: mml.counts(upper=x["trials"]),
    )
    model, x = models.independent({"won": column, "c": models.categorical()}), {"trials": [2, 5, 3]}
    assert one_dataset(model, {"won": [2, 5, None], "c": list("aba")}, x).missing["won"] == 1
    with pytest.raises(mml.DataError, match=r"'won' of `y` has the value 4.0 at row 2, .* counts\(upper=3\)"):
        one_dataset(model, {"won": [2, 5, 4], "c": list("aba")}, x)


def test_an_unnormalised_column_is_refused_though_it_has_its_own_fisher():
    column = mml.Model(
        lambda _: 0.0,
        lambda theta, y: y * jnp.log(theta["p"]) + (3 - y) * jnp.log1p(-theta["p"]),
        params={"p": mml.interval(0, 1)},
        support=mml.counts(upper=3),
        fisher=lambda theta: 3 / theta["p"] / (1 - theta["p"]),
    )
    with pytest.raises(mml.ModelError, match=r"Column 'k': .* does not integrate to 1"):
        mml.fit(models.independent({"k": column}), {"k": [1, 2]})


def test_fix(fit):
    for model in (TABLE, fit.model):
        fixed = sized_for(model.fix(**{"height.sd": 8.0}), people().assign(height=1.0), None)
        assert list(fixed.params) == ["height.mean", "colour.p", "visits.rate"]
        assert fixed.labels == fit.model.labels
        for name in ("sd", "height.sigma"):
            with pytest.raises(mml.ModelError, match="unknown name"):
                model.fix(**{name: 1.0})


def test_compare_agrees_with_the_closed_form():
    frame = people()
    known = TABLE.fix(**{"height.mean": 170, "height.sd": 8, "colour.p": np.ones(3) / 3, "visits.rate": 3})
    lengths = mml.compare({"free": TABLE, "known": known}, frame).lengths
    height, visits = (frame[name].dropna().to_numpy(float) for name in ("height", "visits"))
    detail = (
        (N - 2) * np.log(3) - stats.norm.logpdf(height, 170, 8).sum() - stats.poisson.logpmf(visits, 3).sum()
    )
    assert lengths["known"] == pytest.approx(detail + np.log(2), abs=1e-9)
    free = closed_form(frame, np.ones(N))[1] + constant_terms(5)
    assert lengths["free"] == pytest.approx(free + np.log(2), abs=1e-7)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"a": exponential(support=mml.positive())}, r"codes the columns \['a', 'b'\], but .* \['a'\]"),
        ({"a": models.binomial(9), "b": models.uniform()}, "as continuous the values of column 'a'"),
        ({"a": models.uniform(), "b": exponential(lambda t: -2 * t["mean"])}, "'b': .* integrates to 0.5"),
    ],
)
def test_compare_refuses_lengths_that_mean_different_things(other, message):
    first = models.independent({"a": models.uniform(), "b": models.binomial(9)})
    with pytest.raises(mml.ModelError, match=message):
        mml.compare({1: first, 2: models.independent(other)}, {"a": [0, 1, 1], "b": [1, 0, 1]})


def test_a_sample_has_the_models_distribution_and_labels(fit):
    drawn = mml.sample(fit.model, fit.params, n=4000)
    assert list(drawn) == list(COLUMNS) and drawn["visits"].dtype == int
    assert sized_for(TABLE, drawn, None).labels == fit.model.labels
    normal = stats.norm(fit.params["height.mean"], fit.params["height.sd"])
    assert stats.kstest(drawn["height"], normal.cdf).pvalue > 1e-3
    counts = drawn["colour"].value_counts()[list(COLOURS)]
    assert stats.chisquare(counts, 4000 * fit.params["colour.p"]).pvalue > 1e-3
    assert stats.pearsonr(drawn["height"], drawn["visits"]).pvalue > 1e-3


def test_a_study_fits_the_data_that_it_shows():
    model = models.independent({"c": models.categorical(2), "won": models.binomial(4)})
    source = sized_for(model, {"c": ["x", "y"], "won": [1, 2]}, None)
    truth = {"c.p": [0.3, 0.7], "won.p": 0.4}
    study = mml.simulate(source, truth=truth, n=N, replicates=2, methods=("ml",))
    y, row = study.dataset(1)[0], study.to_frame().iloc[1]
    assert row["c.p[1]"] == pytest.approx((y["c"] == "y").mean(), abs=1e-5)
    assert row["won.p"] == pytest.approx(y["won"].mean() / 4, abs=1e-5)
    swapped = models.independent({"won": models.binomial(4), "c": models.categorical(2)})
    with pytest.raises(mml.ModelError, match="in the same order"):
        mml.simulate(source, truth=truth, n=N, replicates=2, candidates={1: model, 2: swapped})


def test_the_support_alone_says_how_a_table_is_read(fit):
    record = fit.model.unrounded.support_at(None)
    wrapper = mml.Model(lambda _: 0.0, lambda theta, y: 0.0, params={}, support=record)
    datasets = one_dataset(wrapper, people())
    assert record.columns == tuple(COLUMNS) and list(record.continuous) == [True, False, False]
    assert datasets.missing == fit.missing
    assert datasets.accuracy_cost(0.5) == pytest.approx(fit.accuracy_cost)


def test_a_columns_prior_is_told_of_several_components():
    prior = mml.Prior(lambda value, scales: scales["centre"] + scales["several"])
    model = sized_for(models.independent({"a": models.poisson(rate=prior)}), None, None)
    assert model.log_prior_at({"a.rate": 1.0}, {"a.centre": 2.0, "several": 1.0}) == 3


def test_columns_are_alike_only_while_the_values_that_they_read_are():
    def column(unit):
        return mml.Model(
            lambda theta: -theta["mean"],
            lambda theta, y: jstats.expon.logpdf(y, scale=theta["mean"] * unit[0]),
            params={"mean": mml.positive()},
            fisher=lambda theta: theta["mean"] ** -2,
        )

    units = {"a": [1.0], "b": [1.0]}
    table = models.independent({name: column(unit) for name, unit in units.items()})
    y = {"a": np.array([1.0, 2.0]), "b": np.array([3.0, 4.0])}
    for unit, kinds in ((1.0, 1), (2.5, 2)):
        units["b"][0] = unit
        with up_to_date(table), jax.enable_x64():
            likelihood = one_dataset(table, y).model.likelihood
            density = jax.jit(likelihood.log_prob)({"a.mean": 2.0, "b.mean": 2.0}, np.array([1.0, 3.0]), None)
        assert len(likelihood.kinds) == kinds
        assert density == pytest.approx(stats.expon.logpdf([1, 3], scale=[2, 2 * unit]).sum())
