import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmljax as mml
from mmljax.host.data.datasets import one_dataset


def model(support=None, **options):
    functions = (lambda theta: 0.0, lambda theta, y, x=None: 0.0)
    return mml.Model(*functions, params={"a": mml.real()}, support=support, **options)


def family(likelihood, **options):
    return mml.Model.from_distributions({"a": dist.Normal()}, likelihood, **options)


REAL = model(mml.real())
SERIES = pd.Series([1.0, 2.0, 3.0], index=list("abc"))


@pytest.mark.parametrize(
    ("y", "x", "weights", "message"),
    [
        ([1, np.nan, 2], None, None, r"`y` has a missing value .* row 1\."),
        ([1, 2, None], None, None, "missing value .* row 2"),
        ([np.inf, -np.inf], None, None, "infinite value at row 0, and 1 more"),
        (np.ma.array([1, 2], mask=[0, 1]), None, None, "masked.* row 1"),
        (SERIES.astype("Int64").where(SERIES < 3), None, None, r"row 2 \(labelled 'c'\)"),
        ([1, "2", 3], None, None, "text '2' at row 1"),
        ([1, 2j], None, None, "2j at row 1"),
        (pd.Series(pd.to_datetime(["2020-01-01"])), None, None, "datetime64"),
        ([], None, None, "empty"),
        (3.0, None, None, "not a single float"),
        ([[1, 2], [3]], None, None, "differ in length"),
        (np.ones((3, 2)), None, None, r"shape \(3, 2\).*fit_many"),
        ([1, 2], [1, 2, 3], None, "`y` has 2 rows, but `x` has 3"),
        ([1, 2], {"a": [1, 2], "b": [1]}, None, r"`x\['b'\]` has 1"),
        ([1, 2], {"a": [1, 2], "b": 1}, None, r"`x\['b'\]` must be an array"),
        ([1, 2], [[1, 2], [3, np.nan]], None, "`x` has a missing .* row 1, column 1"),
        (SERIES, SERIES[["a", "c", "b"]].to_frame(), None, "disagree: row 1 is labelled 'b' .* 'c'"),
        (SERIES, {"a": SERIES[::-1]}, None, r"indexes of `y` and `x\['a'\]`"),
        (SERIES, None, SERIES.reset_index(drop=True), "indexes of `y` and `weights`"),
        ([1, 2], None, [1, -1], "value -1.0 at row 1"),
        ([1, 2], None, [np.nan, 1], "value nan at row 0"),
        ([1, 2], None, [0, 0], "zero"),
        ([1, 2], None, [1], "`weights` has 1"),
        ([1, 2], None, np.ones((2, 2)), "one number for each row"),
    ],
)
def test_bad_input_is_named(y, x, weights, message):
    with pytest.raises(mml.DataError, match=message):
        one_dataset(REAL, y, x, weights)


@pytest.mark.parametrize(
    ("subject", "good", "bad", "x"),
    [
        (model(mml.positive()), 0, -1e-300, None),
        (model(mml.interval(0, 1)), 1, 1 + 1e-15, None),
        (model(mml.interval([0, 2], [1, 3])), [1, 2], [2, 2], None),
        (model(mml.binary()), 1, 2, None),
        (model(mml.counts()), 1e9, 0.5, None),
        (model(mml.categories(3)), 2, 3, None),
        (model(mml.censored(mml.positive(), high=5)), 5, 5.1, None),
        (model(mml.simplex(2)), [0.3, 0.7], [0.3, 0.6], None),
        (model(mml.sphere(2)), [0.6, 0.8], [1, 1], None),
        (model(mml.covariance(2)), [[2, 1], [1, 2]], [[1, 2], [2, 1]], None),
        (model(mml.positive(), independent=False), 1, -1, None),
        (model(lambda x: mml.counts(upper=x["n"])), 4, 4, pd.DataFrame({"n": [4, 5, 3]})),
        (model(lambda x: mml.interval(x, np.inf)), 1, 1, [0.0, 1.0, 2.0]),
        (family(lambda t: dist.Poisson(t["a"])), 0, -1, None),
        (family(lambda t, x: dist.Binomial(x, logits=t["a"])), 4, 4, [4, 5, 3]),
        (family(lambda t: dist.Multinomial(3, logits=t["a"] * np.ones(2))), [1, 2], [2, 2], None),
        (family(lambda t, x: dist.Poisson(t["a"] * x).to_event(1), independent=False), 1, 1.5, [1, 2, 3]),
    ],
)
def test_the_support_is_checked_row_by_row(subject, good, bad, x):
    with pytest.raises(mml.DataError, match="at row 2, which is outside the model's support"):
        one_dataset(subject, [good, good, bad], x)
    assert one_dataset(subject, [good, good], None if x is None else x[:2]).observations == [2]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=70).filter(any))
def test_every_row_of_a_chunk_is_a_row_that_counts(weights):
    counted, rows = np.array(weights) > 0, np.arange(len(weights))
    datasets = one_dataset(REAL, np.where(counted, rows, np.nan), {"row": rows}, weights)
    y, x, padded = jax.tree.map(lambda leaf: leaf[0], datasets.groups[0].chunk(0, 1).data)
    assert counted[x["row"]].all()
    np.testing.assert_array_equal(y, x["row"])
    np.testing.assert_array_equal(np.bincount(x["row"], padded, len(rows)), weights)
    assert datasets.observations == [sum(weights)]


def test_dependent_data_are_not_padded_or_weighted():
    series = model(mml.real(), independent=False)
    np.testing.assert_array_equal(one_dataset(series, [1, 2, 3]).groups[0].chunk(0, 1).data.y, [[1, 2, 3]])
    with pytest.raises(mml.DataError, match="independent=False"):
        one_dataset(series, [1, 2], weights=[1, 1])


def test_equal_labels_of_different_types_agree():
    x = pd.Series([1, 2], index=pd.Index([5, 6], dtype="Int64"))
    assert len(one_dataset(REAL, pd.Series([1, 2], index=[5, 6]), x)) == 1


def test_a_fixed_support_compiles_nothing(caplog):
    subjects = model(mml.counts()), family(lambda t: dist.Gamma(jax.numpy.exp(t["a"]), 1.2345))
    with jax.log_compiles():
        for subject in subjects:
            one_dataset(subject, [1, 2, 3])
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]
