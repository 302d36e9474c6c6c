"""What a formula makes of a table, and what it refuses. Nothing is fitted, so nothing is compiled."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from scipy.interpolate import BSpline

import mmljax as mml
from mmljax.core.status import Status
from mmljax.host.data.stacks import many_tables, one_table
from mmljax.models import regression
from mmljax.models.regressions.groups import Grouping

N = 240
random = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "y": random.lognormal(size=N),
        "x": random.normal(size=N),
        "z": random.uniform(1, 3, N),
        "a": random.choice(["p", "q", "r"], N),
        "b": random.choice(["s", "t"], N),
        "flag": random.random(N) < 0.5,
        "count": random.integers(1, 6, N),
        "k": np.arange(N) % 6,
    },
    index=np.arange(N) + 100,
)


def read(model, table=TABLE, weights=None):
    reader = (regression(model) if isinstance(model, str) else model).reader
    return reader.read(one_table(table, "`y`", reader.columns, weights))


def read_many(model, tables, weights=None):
    reader = (regression(model) if isinstance(model, str) else model).reader
    stack = many_tables(tables, reader.columns, weights)
    return reader.read(stack), stack


def statuses(stack):
    return [Status(fault).name.lower() for fault in stack.faults]


def with_cell(column, value, table=TABLE):
    cells = table[column].to_numpy(float if isinstance(value, float) else object).copy()
    cells[3] = value
    return table.assign(**{column: cells})


def design(found):
    ones = np.ones((len(found.x), int(found.reading.matrix.formula.fixed.intercept)))
    return np.hstack([ones, found.x.cells])


def assert_same_span(ours, theirs):
    rank = np.linalg.matrix_rank
    assert ours.shape[1] == rank(ours) == rank(theirs) == rank(np.hstack([ours, theirs]))


@pytest.mark.parametrize(
    "right",
    [
        *("a * b", "a:b", "0 + a:b", "a:b + a", "a / b", "a / (b + x)", "(a + b) / x", "x:a", "x + x:a:b"),
        *("(a + b + x)**2", "(a + b) * (a + b)", "a * b * x - a:b:x", "a * b - b:a", "x * z * a", "1"),
        *("a + b - 1", "-1 + x + a", "0 + flag", "x:flag", "C(count) * x", "C(a, Sum) * b", "z:x + x:z:a"),
        *("I(x**2) + I(-z**2)", "I((x + z) * z) + I(x + z * z)", "a * bs(z, df=5)", "center(x):scale(z)"),
    ],
)
def test_the_design_spans_what_statsmodels_does(right):
    assert_same_span(design(read(f"y ~ {right}")), smf.ols(f"y ~ {right}", TABLE).exog)


@pytest.mark.parametrize("empty", [None, "p", "r"])
@pytest.mark.parametrize("seed", range(12))
def test_any_terms_give_a_design_of_full_rank(seed, empty):
    table = TABLE.assign(b=TABLE["b"].mask(TABLE["a"] == empty, "t"))
    draw = np.random.default_rng(seed)
    names = ["a", "b", "flag", "x", "z"]
    terms = [draw.choice(names, draw.integers(1, 4), replace=False) for _ in range(4)]
    intercept = int(draw.integers(2))
    blocks = [np.ones((N, intercept))]
    for term in terms:
        block = np.ones((N, 1))
        for name in term:
            cells = table[[name]] if name in "xz" else pd.get_dummies(table[name])
            block = (block[:, :, None] * cells.to_numpy(float)[:, None]).reshape(N, -1)
        blocks.append(block)
    formula = f"y ~ {intercept} + " + " + ".join(map(":".join, terms))
    assert_same_span(design(read(formula, table)), np.hstack(blocks))


@pytest.mark.parametrize("right", ["a * b", "a / b", "a * b * flag * x", "C(a, Sum) * b * bs(z, df=3)"])
def test_an_empty_cell_has_no_coefficient_and_no_prediction(right):
    table = TABLE[(TABLE["a"] != "p") | (TABLE["b"] != "s")]
    found = read(f"y ~ {right}", table)
    assert_same_span(design(found), smf.ols(f"y ~ {right}", table).exog)
    np.testing.assert_allclose(found.reading.new_x(table[:5]).cells, found.x.cells[:5])
    with pytest.raises(mml.DataError, match=r"no row in which .* is 'p' and b is 's', as at row"):
        found.reading.new_x(TABLE)


def test_arithmetic_is_that_of_r():
    small = TABLE.assign(count=(TABLE["count"] * 20).astype("int8"))
    cells = read("y ~ I(-x^2) + I(count**2) + I(flag + flag) + I(z / 1e-3) + I(2**-count)", small).x.cells
    count = small["count"].astype(float)
    expected = [-(small.x**2), count**2, 2 * small.flag, small.z * 1000, 0.5**count]
    np.testing.assert_allclose(cells.T, expected)


def test_columns_are_named_and_levels_keep_their_order():
    table = TABLE.assign(a=pd.Categorical(TABLE["a"], ["unused", "r", "p", "q"]))
    found = read("y ~ x:a + flag + a + T(b, 't') + offset(log(z))", table)
    titles = ("flag", "a=p", "a=q", "T(b, 't')=s", "x:a=r", "x:a=p", "x:a=q", "offset(log(z))")
    assert found.x.columns == titles
    np.testing.assert_allclose(found.x.cells[:, -2:].T, [table.x * (table.a == "q"), np.log(table.z)])


def test_a_dot_is_the_columns_without_another_use():
    model = regression("y ~ . - b + offset(z) + (1 | k)", "weibull", event="flag")
    assert read(model, weights="count").reading.matrix.fixed == ("x", "a=q", "a=r")


@pytest.mark.parametrize(
    ("right", "groups"),
    [
        ("(x | k)", [Grouping("k", ("x",))]),
        ("(x - 1 | k)", [Grouping("k", ("x",), False)]),
        ("(x || k)", [Grouping("k"), Grouping("k", ("x",), False)]),
        ("(1 | k) + (0 + x | k)", [Grouping("k"), Grouping("k", ("x",), False)]),
        ("(1 | a/b)", [Grouping("a"), Grouping("a:b")]),
        ("(b | a)", [Grouping("a", ("b=t",))]),
    ],
)
def test_random_effects(right, groups):
    assert list(read(f"y ~ x + {right}").reading.matrix.groups) == groups


def test_the_groups_of_an_interaction_are_its_combinations():
    table = {"y": [1, 2, 3, 4], "a": ["1:2", "1", "1", "1"], "b": ["3", "2:3", "3", "3"]}
    codes = read("y ~ (1 | a:b)", table).x.cells[:, 0]
    assert len(set(codes)) == 3 and codes[2] == codes[3]


@pytest.mark.parametrize(
    "held",
    [
        lambda table: table.convert_dtypes(),
        lambda table: table.convert_dtypes(dtype_backend="pyarrow"),
        lambda table: table.astype(object),
        lambda table: table.astype({"a": "category"}).set_axis([0] * N),
        lambda table: table.assign(junk=[{}] * N, gap=np.nan),
        lambda table: table.to_dict("list") | {"junk": None},
        lambda table: table.to_records(),
        pl.from_pandas,
    ],
)
def test_a_table_may_be_held_in_any_way(held):
    formula = "y ~ x * a + flag + log(count) + C(k) + I(a == 'p'):z"
    found, expected = read(formula, held(TABLE)), read(formula)
    assert found.x.columns == expected.x.columns
    np.testing.assert_array_equal(found.x.cells, expected.x.cells)
    np.testing.assert_array_equal(found.y, TABLE["y"])


def test_new_rows_get_what_was_learnt():
    knots = [1.5, 2.5]

    def cube(values):
        return values**3

    formula = "y ~ a + scale(x) + poly(z, 2) + bs(z, knots=knots) + ns(x, df=3) + cube(x - np.median(x))"
    model = regression(formula)
    knots[0] = 2.0
    found = read(pickle.loads(pickle.dumps(model)))
    reading = pickle.loads(pickle.dumps(found.reading))
    for rows in (slice(1), slice(5, 9)):
        np.testing.assert_allclose(
            reading.new_x(TABLE.drop(columns="y").iloc[rows]).cells, found.x.cells[rows]
        )
    np.testing.assert_allclose(found.x.cells[:, -1], (TABLE.x - TABLE.x.median()) ** 3)
    every = [TABLE.z.min()] * 4 + [1.5, 2.5] + [TABLE.z.max()] * 4
    assert_same_span(design(found)[:, [0, *range(6, 11)]], BSpline.design_matrix(TABLE.z, every, 3).toarray())
    pd.testing.assert_frame_equal(reading.table, TABLE[["a", "x", "z"]])


def test_weights_are_repeated_rows_and_a_row_without_weight_may_hold_anything():
    weights = np.arange(N) % 3
    table = with_cell("a", "stray", with_cell("z", np.nan))
    formula = "y ~ a + scale(x) + bs(z, df=5)"
    found, repeated = read(formula, table, weights), read(formula, table.iloc[np.repeat(range(N), weights)])
    np.testing.assert_allclose(np.repeat(found.x.cells, weights, 0), repeated.x.cells)


def test_names_and_labels_are_never_run():
    calls = []

    def boom(*_):
        calls.append(1)

    table = TABLE[["y", "x"]].assign(**{"boom(x)": TABLE.z, "a` + boom(x) + `b": TABLE.k})
    table["dose (mg)"] = np.where(TABLE.flag, "boom(x)", "1 + ")
    assert read(regression("y ~ ."), table).x.columns == (*table.columns[1:4], "dose (mg)=boom(x)")
    np.testing.assert_allclose(read(regression("y ~ log(`boom(x)`)"), table).x.cells[:, 0], np.log(TABLE.z))
    assert not calls


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ dose mg", "'mg' is out of place.*backticks"),
        ("y ~ dose-mg", "removes mg.*backticks"),
        ("y ~ dose(mg)", "no function 'dose'.*backticks"),
        ("y ~ cost$", "Unexpected character.*backticks"),
        ("y ~ `dose", "not closed"),
        ("y ~ x | k", "in brackets"),
        ("y ~ x * (1 | k)", "term of its own"),
        ("y ~ x:offset(z)", "term of its own"),
        ("y ~ x^2", r"write I\(x\*\*2\)"),
        ("y ~ x +", "ends too soon"),
        ("~ x", "needs a response"),
        ("y + z ~ x", "one response"),
        ("y ~ x + y", "also one of its terms"),
        ("cbind(y, z) ~ x", "trials="),
        ("y ~ log(C(k))", "makes a factor"),
        ("y ~ I(0 < x < 1)", "cannot be chained"),
        ("y ~ log(x, 2)", "takes 1 argument. For another base"),
        ("y ~ np.maximum(x, z, k)", "takes 2 arguments"),
    ],
)
def test_a_mistaken_formula_is_refused_at_once(formula, message):
    with pytest.raises(mml.ModelError, match=message):
        regression(formula)


def test_a_misspelt_column_is_never_a_python_variable():
    cuont = TABLE["count"]  # noqa: F841
    for formula in ("y ~ cuont", "y ~ log(cuont)", "y ~ . - cuont", "y ~ np.add(x, cuont)", "cuont ~ x"):
        with pytest.raises(mml.DataError, match=r"no column 'cuont'.*Did you mean 'count'"):
            read(regression(formula))


ROW = r"at row 3 \(labelled 103\)"


@pytest.mark.parametrize(
    ("formula", "options", "table", "message"),
    [
        ("y ~ I(x > 0)", {}, with_cell("x", np.nan), f"'x' has a missing value {ROW}"),
        ("y ~ a", {}, with_cell("a", None), f"'a' has a missing value {ROW}"),
        ("y ~ flag", {}, with_cell("flag", None).convert_dtypes(), f"'flag' has a missing value {ROW}"),
        ("y ~ (1 | k)", {}, with_cell("k", np.nan), f"'k' has a missing value {ROW}"),
        ("y ~ x", {}, with_cell("y", np.inf), f"'y' has an infinite value {ROW}"),
        ("y ~ x", {}, with_cell("x", "n/a"), f"'x' holds 'n/a' {ROW}"),
        ("y ~ x", {}, with_cell("x", "n/a").astype(str).assign(y=1), "'x' holds numbers as text.*row 3"),
        ("y ~ offset(log(z))", {}, with_cell("z", 0.0), rf"log\(z\) is not finite {ROW}. There 'z' is 0"),
        ("y ~ I(log(z) > 0)", {}, with_cell("z", -1.0), f"not finite {ROW}"),
        ("y ~ x", {}, TABLE.assign(x=pd.Timestamp("2020")), "'x' has the type datetime"),
        ("y ~ a", {}, TABLE.assign(a="p"), "'a' is 'p' in every row"),
        ("y ~ x", {}, TABLE.rename(columns={"z": "x"}), "several columns named 'x'"),
        ("y ~ a + `a=q`", {}, TABLE.assign(**{"a=q": TABLE.x}), "both be called 'a=q'"),
        ("y ~ x", {}, {"y": [1, 2], "x": [1]}, "lengths differ"),
        ("y ~ x", {}, TABLE.to_numpy(), "whole table"),
        (
            "k ~ x",
            {"family": "binomial", "trials": "n"},
            TABLE.assign(n=5 - 3 * (TABLE.index == 103)),
            f"'k' has 3 successes {ROW}, above the 2 trials of column 'n'",
        ),
        (
            "flag ~ x",
            {"family": "binomial", "trials": "count"},
            with_cell("count", 2.5),
            f"'count' has the value 2.5 {ROW}",
        ),
        ("k ~ x", {"family": "binomial"}, TABLE, "'k' has the value 2 at row 2.*`trials`"),
        ("y ~ x", {"family": "weibull", "event": "k"}, TABLE.assign(k=TABLE.flag + 1), r"table\['k'\] == 2"),
        ("b ~ x", {"family": "ordinal"}, TABLE, "'b' have only their alphabetical order"),
        ("a ~ x", {"family": "ordinal"}, TABLE.astype({"a": "category"}), "alphabetical order"),
    ],
)
def test_bad_input_is_named(formula, options, table, message):
    with pytest.raises(mml.DataError, match=message):
        read(regression(formula, **options), table)


def test_a_new_level_is_named():
    with pytest.raises(mml.DataError, match=f"Column 'a' has the level 'new' {ROW}"):
        read("y ~ x:a").reading.new_x(with_cell("a", "new"))


def test_a_new_table_finds_its_nested_groups_whatever_the_type_of_their_numbers():
    for fitted, new in [(int, float), (float, int)]:
        found = read("y ~ (1 | a/k)", TABLE.astype({"k": fitted}))
        assert found.reading.new_x(TABLE.astype({"k": new})).kinds == found.x.kinds


def test_functions_see_a_new_table_in_the_types_of_the_fit():
    def code(labels):
        return labels.cat.codes

    order = pd.CategoricalDtype(["r", "p", "q"], ordered=True)
    table = TABLE.astype({"a": order, "b": pd.CategoricalDtype(["t", "s"])})
    reading = read(regression("y ~ I(a > 'p') + code(b) + I(k == 2)"), table).reading
    new = pd.DataFrame({"a": ["r", "q", "p"], "b": ["s", "new", "t"], "k": [2, 1, 2]})
    for held in (new, new.astype("category")):
        np.testing.assert_array_equal(reading.new_x(held).cells.T, [[0, 1, 0], [1, 2, 0], [1, 0, 1]])
    with pytest.raises(mml.DataError, match="'a' has the level 'z' at row 0"):
        reading.new_x(new.assign(a="z"))
    with pytest.raises(mml.DataError, match="Column 'k'"):
        reading.new_x(new.assign(k="2"))


@pytest.mark.parametrize(
    "function",
    [
        *(lambda x: (x - x.mean()) / x.std(), lambda x: x.rank(), np.cumsum),
        *(lambda x: x.clip(upper=x.quantile(0.99)), lambda x: x < x.quantile(0.01)),
    ],
)
def test_a_function_of_other_rows_is_refused(function):
    with pytest.raises(mml.ModelError, match="depends on the other rows"):
        read(regression("y ~ function(x)"))


@pytest.mark.parametrize(
    "held",
    [
        lambda table: table.groupby("k"),
        lambda table: dict(list(table.groupby("k"))),
        lambda table: [pl.from_pandas(part) for _, part in table.groupby("k")],
    ],
)
def test_each_table_of_a_batch_is_read_as_it_would_be_alone(held):
    def fragile(values):
        if (values > 100).any():
            raise ValueError("too large")
        return values**2

    table = TABLE.copy()
    table.loc[100, "z"] = 1e3
    table.loc[101, "a"] = "stray"
    table.loc[(table.k == 2) & (table.a == "p"), "a"] = "q"
    table.loc[103, "x"] = np.nan
    model = regression("y ~ fragile(z) + a * scale(x) + bs(z, df=4) + I(x > np.median(x))")
    found, stack = read_many(model, held(table), "count")
    assert statuses(stack) == ["unreadable", "ok", "ok", "missing_data", "ok", "ok"]
    assert [list(some) for some in stack.by_design] in ([[4, 5], [1], [2]], [[4, 5], [2], [1]])
    found = model.reader.read(stack := stack.part(np.array([4, 5]))[0], with_y=False)
    for place, k in enumerate((4, 5)):
        alone = read(model, table[table.k == k], "count")
        assert found.x.columns == alone.x.columns
        np.testing.assert_allclose(found.x.cells[stack.rows(place)], alone.x.cells)
        np.testing.assert_allclose(
            found.reading.of_datasets([place]).new_x(TABLE).cells, alone.reading.new_x(TABLE).cells
        )


@pytest.mark.parametrize(
    ("right", "is_added"),
    [
        ("ns(x, df=4)", True),
        ("z + bs(x, df=5)", True),
        ("cc(x, period=2, df=4)", True),
        ("a + ns(x, df=4)", False),
        ("ns(x, df=4, center=False)", False),
    ],
)
def test_a_spline_without_an_intercept_can_fit_a_level(right, is_added):
    found = read(f"y ~ 0 + {right}")
    assert found.x.columns[-1].endswith("[level]") == is_added
    assert np.linalg.matrix_rank(found.x.cells) == len(found.x.columns)
    line = np.linalg.lstsq(found.x.cells, np.full(N, 5.0))[0]
    np.testing.assert_allclose(found.reading.new_x(TABLE[:9]).cells @ line, 5)


@pytest.mark.parametrize("trials", ["k", 3, None])
def test_a_study_refuses_candidates_with_other_trials(trials):
    model = regression("y ~ x", "binomial", trials="count")
    candidates = {"same": model, "other": regression("y ~ x", "binomial", trials=trials)}
    with pytest.raises(mml.ModelError, match="differ in their trials: 'count' and"):
        mml.simulate(
            model, replicates=2, truth={"intercept": 0, "coefficients": [1]}, x=TABLE, candidates=candidates
        )


def test_one_numeral_beside_a_word_is_a_label():
    assert read("y ~ b", TABLE.replace({"b": {"s": "4"}})).x.columns == ("b=t",)


def test_only_an_interaction_is_said_to_need_rows_in_its_cells():
    reading = read("y ~ `x:z` + a:x", TABLE.assign(**{"x:z": TABLE.z})).reading
    assert "interaction" in reading.reworded("column 'a=q:x' of `x` is constant.")
    assert "interaction" not in reading.reworded("column 'x:z' of `x` is constant.")


def test_a_table_that_cannot_be_read_harms_no_other():
    table = TABLE.assign(a=pd.Categorical(TABLE["a"], ["r", "p", "q"]))
    other = TABLE.astype({"a": "category"}).assign(a=lambda t: t.a.cat.rename_categories({"r": "stray"}))
    tables = [None, table.drop(columns="x"), table[:0], with_cell("x", "?", table), other, table, table]
    found, stack = read_many("y ~ x + a", tables)
    assert statuses(stack) == ["unreadable", "unreadable", "empty", "unreadable", "ok", "ok", "ok"]
    assert found.x.columns == ("x", "a=p", "a=q", "a=stray")


@pytest.mark.parametrize(("family", "column"), [("binomial", "b"), ("multinomial", "a")])
def test_a_stray_outcome_fails_only_its_table(family, column):
    _, stack = read_many(regression(f"{column} ~ x", family), with_cell(column, "typo").groupby("k"))
    assert statuses(stack) == ["ok"] * 3 + ["other_levels"] + ["ok"] * 2


def test_events_coded_as_1_and_2_fail_the_whole_batch():
    table = TABLE.assign(status=np.where(TABLE.k == 0, 1, TABLE.flag + 1))
    with pytest.raises(mml.DataError, match="recode"):
        read_many(regression("y ~ x", "weibull", event="status"), table.groupby("k"))


@pytest.mark.slow
def test_the_parser_is_imported_only_when_it_is_used():
    subprocess.run(
        [sys.executable, "-c", "import sys, mmljax; assert 'formulae' not in sys.modules"], check=True
    )
