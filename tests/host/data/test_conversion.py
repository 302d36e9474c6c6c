"""Numbers and frames are read as users hold them, in any library."""

import re
from datetime import date, timedelta

import dask.dataframe as dd
import jax
import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import mmljax as mml
from mmljax.host.data.covariates import covariates
from mmljax.host.data.datasets import many_datasets, one_dataset

Y = [1.0, 2.0, 4.0]
NANOSECONDS = np.array([1, 2, 4], "m8[ns]")
TIMES = {
    "durations": list(NANOSECONDS),
    "dates": list(NANOSECONDS + np.datetime64("2000")),
    "among floats": [1.5, None, NANOSECONDS[0]],
    "among integers": [1, 2, NANOSECONDS[0]],
    "rows": list(NANOSECONDS[:, None]),
    "masked rows": list(np.ma.array(NANOSECONDS[:, None])),
    "objects": np.fromiter(NANOSECONDS, object),
    "pandas": list(pd.to_timedelta([1, 2, 4], "D")),
    "python": [timedelta(1), timedelta(2), timedelta(4)],
    "python dates": [date(2000, 1, day) for day in (1, 2, 4)],
}
M = mml.models
RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "dose": RANDOM.uniform(0, 4, 12),
        "age": RANDOM.integers(20, 80, 12),
        "site": list("bca") * 4,
        "size": pd.Categorical(["small", "large"] * 6, ["small", "medium", "large"]),
        "smokes": [True, False, False] * 4,
        "visits": pd.array([1, None, 3] * 4, "Int64"),
        "cured": pd.array([True, None, False] * 4, "boolean"),
        "note": ["x", None, "y"] * 4,
        "when": pd.date_range("2020", periods=12),
    }
)
COLUMNS = M.independent(
    {"age": M.normal(), "dose": M.normal(), "visits": M.poisson()}
    | {name: M.categorical() for name in ("site", "size", "smokes", "cured", "note")}
)
ANYTHING = mml.Model(lambda theta: 0.0, lambda theta, y, x=None: 0.0, params={"a": mml.real()})


@pytest.mark.parametrize("times", TIMES.values(), ids=TIMES)
@pytest.mark.parametrize("argument", ["y", "x", "weights"])
def test_dates_and_durations_must_be_converted(times, argument):
    inputs = {"y": Y, "x": Y, "weights": None} | {argument: times}
    with pytest.raises(mml.DataError, match=f"`{argument}` .* in units of your choice"):
        mml.fit(mml.models.linear_regression(), **inputs)


def polars(table):
    declared = {name: pl.Enum(table[name].cat.categories) for name in table.select_dtypes("category")}
    return pl.from_pandas(table, schema_overrides=declared)


def chunked(table):
    whole = pa.Table.from_pandas(table)
    return pa.concat_tables([whole[:5], whole[5:]])


LIBRARIES = {
    "polars": polars,
    "lazy": lambda table: polars(table).lazy(),
    "narwhals": lambda table: nw.from_native(polars(table)),
    "arrow": chunked,
    "batch": pa.RecordBatch.from_pandas,
    "dask": lambda table: dd.from_pandas(table, 3),
}
every_library = pytest.mark.parametrize("convert", LIBRARIES.values(), ids=LIBRARIES)


def assert_same(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


def contents(datasets):
    return [group.chunk(0, group.count)[:2] for group in datasets.groups], datasets.observations


@every_library
def test_covariates_of_every_type(convert):
    assert_same(covariates(convert(TABLE)), covariates(TABLE))
    counted = TABLE["note"].notna()
    assert_same(covariates(convert(TABLE), weights=counted), covariates(TABLE, weights=counted))


@every_library
def test_a_table_is_read_by_name_in_a_fit_and_afterwards(convert):
    expected = one_dataset(COLUMNS, TABLE)
    datasets = one_dataset(COLUMNS, convert(TABLE))
    assert datasets.record.labels == expected.record.labels
    assert_same(contents(datasets), contents(expected))
    schema = expected.schema()
    assert_same(schema.new_data(convert(TABLE.iloc[:, ::-1])), schema.new_data(TABLE))


@every_library
def test_new_rows_are_matched_by_name(convert):
    schema = one_dataset(ANYTHING, TABLE[["dose", "age"]], TABLE[["site", "age", "size"]]).schema()
    new = schema.new_data(convert(TABLE[["age", "dose"]]), convert(TABLE[["size", "dose", "age", "site"]]))
    np.testing.assert_array_equal(new.y, TABLE[["dose", "age"]])
    np.testing.assert_array_equal(new.x.cells.T, [[1, 2, 0] * 4, TABLE["age"], [0, 2] * 6])


@every_library
@pytest.mark.parametrize("column", ["visits", "cured", "note", "site", "when", "absent"])
def test_errors_are_those_of_pandas(convert, column):
    def error(table):
        with pytest.raises(mml.DataError) as caught:
            one_dataset(M.independent({column: M.normal()}) if column == "absent" else M.normal(), table)
        return re.sub(r"\[[nmu]?s\]", "", str(caught.value))

    table = TABLE[["dose" if column == "absent" else column]]
    assert error(convert(table)) == error(table)


@pytest.mark.parametrize("library", ["polars", "arrow", "batch", "dask"])
def test_series_and_dicts_of_them(library):
    def read(table):
        x = {"site": table["site"], "age": table["age"]}
        return contents(one_dataset(ANYTHING, table["dose"], x, table["age"]))

    table = LIBRARIES[library](TABLE)
    assert_same(read(table), read(TABLE))
    assert one_dataset(M.linear_regression(), table["dose"], table["age"]).example_x.columns == ("age",)


def test_rows_without_an_index_are_matched_by_position():
    shuffled = TABLE.set_axis(RANDOM.permutation(12))
    x = {"site": polars(TABLE)["site"], "age": shuffled["age"]}
    read = one_dataset(ANYTHING, shuffled["dose"], x).example_x
    np.testing.assert_array_equal(read.cells[:12].T, [[1, 2, 0] * 4, TABLE["age"]])


@every_library
@pytest.mark.parametrize("hold", [list, lambda parts: dict(enumerate(parts))], ids=["list", "dict"])
def test_lists_and_dicts_of_frames(convert, hold):
    ys = [TABLE[["dose", "age"]][:5], TABLE[["age", "dose"]][5:]]
    xs = [TABLE[["site", "age"]][:5], TABLE[["age", "site"]][5:]]
    datasets = many_datasets(ANYTHING, hold(map(convert, ys)), hold(map(convert, xs)))
    assert_same(contents(datasets), contents(many_datasets(ANYTHING, ys, xs)))


@pytest.mark.parametrize("library", ["polars", "lazy", "arrow", "dask"])
@pytest.mark.parametrize("keys", [["site"], ["size", "site"]])
def test_groups(library, keys):
    def groups(columns):
        table = LIBRARIES[library](TABLE[keys + columns])
        return table.groupby(keys, observed=True)[columns] if library == "dask" else table.group_by(keys)

    by_pandas = TABLE.groupby(keys, observed=True)
    expected = many_datasets(ANYTHING, by_pandas["dose"], by_pandas[["age", "smokes"]])
    datasets = many_datasets(ANYTHING, groups(["dose"]), groups(["age", "smokes"]))
    assert datasets.keys.tolist() == expected.keys.tolist()
    assert_same(contents(datasets), contents(expected))


def test_a_polars_categorical_is_sorted_whatever_else_the_process_has_seen():
    pl.Series(["z", "other"], dtype=pl.Categorical)
    assert covariates(pl.Series("g", ["z", "a"], pl.Categorical)).kinds[0].labels == ("a", "z")


def test_structured_arrays_are_read_by_name():
    ab, ba = (TABLE[names].to_records(index=False) for names in (["dose", "age"], ["age", "dose"]))
    chunk = many_datasets(ANYTHING, [ab, ba], [ab, ba]).groups[0].chunk(0, 2)
    np.testing.assert_array_equal(chunk.data.y[1], chunk.data.y[0])
    np.testing.assert_array_equal(chunk.data.x.cells[1], chunk.data.y[0])
    schema = one_dataset(ANYTHING, ab).schema()
    np.testing.assert_array_equal(schema.new_data(ba).y, TABLE[["dose", "age"]])


@every_library
def test_accuracy_by_name(convert):
    datasets = one_dataset(ANYTHING, TABLE[["dose", "age"]])
    assert datasets.widths(convert(pd.DataFrame({"age": [1.0], "dose": [0.1]}))).tolist() == [0.1, 1]
    assert datasets.widths(pl.Series([0.1, 1])).tolist() == [0.1, 1]


def test_what_cannot_be_read_by_name_is_refused():
    class Sheet:
        columns = ("a", "b")

        def __array__(self, dtype=None, copy=None):
            return np.ones((3, 2))

    with pytest.raises(mml.DataError, match="`x` is a Sheet, whose columns cannot be read by name"):
        one_dataset(ANYTHING, [1, 2, 3], Sheet())
    with pytest.raises(mml.DataError, match="Use `fit_many`"):
        one_dataset(ANYTHING, polars(TABLE).group_by("site"))
    with pytest.raises(mml.DataError, match="another order"):
        one_dataset(ANYTHING, pl.LazyFrame({"y": range(50)}).select(pl.col("y").shuffle()))


@every_library
def test_searches_and_estimators(convert):
    from mmljax.sklearn import MMLRegressor

    x = TABLE[["dose", "age"]]
    y = (3 * x["dose"] + RANDOM.normal(0, 0.1, 12)).to_frame("y")
    terms = mml.select_terms(convert(y), convert(x), degree=1)
    assert terms.names == ["dose"] == MMLRegressor(1).fit(convert(x), y["y"]).term_names_
    np.testing.assert_allclose(terms.predict(convert(x[["age", "dose"]])), y["y"], atol=0.5)


def test_a_traceable_call_reads_by_name_under_grad():
    model = M.independent({"age": M.normal(), "dose": M.normal()})
    others = {"age.sd": 10.0, "dose.mean": 2.0, "dose.sd": 1.0}
    slope = jax.grad(lambda mean: mml.message_length(model, others | {"age.mean": mean}, polars(TABLE)))
    assert slope(50.0) == pytest.approx((50 - TABLE["age"]).sum() / 100, abs=1e-4)
