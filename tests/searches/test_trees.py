"""Decision trees, against an exhaustive search, closed forms and invariances."""

import itertools
import math
import pickle
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import integrate, stats
from scipy.special import logsumexp

import mmljax as mml
from mmljax.host.data.columns import read_columns
from mmljax.searches.subsets.base import TWO_PART, of_rows
from mmljax.searches.subsets.summed import Labels, Overdispersed
from mmljax.searches.trees.forks import cut_costs, partition_costs
from mmljax.searches.trees.growth import grow

BIT = math.log(2)


def table(n, seed=0):
    random = np.random.default_rng(seed)
    x = pd.DataFrame(random.normal(size=(n, 3)), columns=["u", "v", "w"])
    x["g"] = random.choice(list("abcde"), n)
    x["flag"] = random.random(n) < 0.5
    x["size"] = pd.Categorical(random.choice(["S", "M", "L"], n), ["S", "M", "L"], ordered=True)
    return x, random


def forks_of(values):
    """Every test of a column, as its probability and the rows that it sends left."""
    if isinstance(values[0], str):
        pooled = [value if values.count(value) > 1 else "pool" for value in values]
        levels = sorted(set(pooled))
        for size in range(1, len(levels) // 2 + 1):
            parts = list(itertools.combinations(levels, size))
            parts = parts[: len(parts) // 2] if 2 * size == len(levels) else parts
            yield from ((1 / len(parts) / (len(levels) // 2), np.isin(pooled, part)) for part in parts)
        return
    is_missing = np.isnan(values)
    distinct = np.unique(np.array(values)[~is_missing])
    weights = [math.gcd(min(cut, len(distinct) - cut), 2**20) for cut in range(1, len(distinct))]
    if is_missing.any() and len(distinct):
        yield 1 / 3 if weights else 1, is_missing
    for weight, value in zip(weights, distinct, strict=False):
        is_left = np.array(values) <= value
        for side in [is_left, is_left | is_missing] if is_missing.any() else [is_left]:
            yield weight / sum(weights) / (3 if is_missing.any() else 1), side


def shortest_of_all(y, x):
    """The least length of any tree, for labels of 0 and 1 under a uniform prior."""

    def leaf(rows):
        ones = y[list(rows)].sum()
        return BIT + math.log((len(rows) + 1) * math.comb(len(rows), ones)) + TWO_PART

    @cache
    def best(rows):
        by_column = {name: list(forks_of([x[name][row] for row in rows])) for name in x}
        by_column = {name: tests for name, tests in by_column.items() if tests}
        lengths = [leaf(rows)]
        for name, tests in by_column.items():
            start = BIT + math.log(len(by_column))
            sides = [(p, tuple(np.array(rows)[left]), tuple(np.array(rows)[~left])) for p, left in tests]
            lengths += [start - math.log(p) + best(left) + best(right) for p, left, right in sides]
            if name != "g":
                lengths += [start - logsumexp([math.log(p) - leaf(a) - leaf(b) for p, a, b in sides])]
        return min(lengths)

    return best(tuple(range(len(y))))


def test_small_trees_are_the_shortest_of_all():
    gaps = []
    for seed in range(8):
        random = np.random.default_rng(seed)
        x = {"u": random.choice([0, 1, 2, 3, np.nan], 40), "g": random.choice(list("abc"), 40).tolist()}
        y = 1 * (((x["u"] > 1) | (np.array(x["g"]) == "a") & (seed % 2 > 0)) ^ (random.random(40) < 0.05))
        gaps.append(grow(Labels(y, (0, 1)), read_columns(x)).length - shortest_of_all(y, x))
    assert min(gaps) > -1e-9 and np.sum(np.abs(gaps) < 1e-9) >= 7


def test_a_cut_among_thousands_is_the_best_one():
    x, random = table(3000)
    y = 1 * (random.random(3000) < np.where(x["u"] > 0.4, 0.8, 0.3))
    labels = Labels(y, (0, 1))
    left = labels.statistics[x["u"].argsort()].cumsum(0)
    lengths = labels.of_totals(left[:-1]) + labels.of_totals(left[-1] - left[:-1])
    lengths += cut_costs(np.arange(1, 3000), 3000)
    grown = grow(labels, read_columns(x["u"]))
    assert len(grown.leaves[0]) == lengths.argmin() + 1
    # The sum leaves out cuts that were not tried, so it errs on the long side.
    assert -1e-9 < grown.length - (3 * BIT - logsumexp(-lengths)) < 1


@pytest.mark.parametrize("count", [2, 3, 4, 7, 12, 33])
def test_the_codes_of_cuts_and_partitions_are_complete(count):
    left = np.arange(1, count)
    assert np.exp(-cut_costs(left, count)).sum() == pytest.approx(1)
    ways = [math.comb(count, size) / 2 for size in left]
    assert ways @ np.exp(-partition_costs(left, np.array(count))) == pytest.approx(1)


def test_the_probabilities_of_all_outcomes_sum_to_at_most_one():
    columns = read_columns({"u": [1, 2, 3, 4, 5, None, None], "g": list("aabbbcc")})
    outcomes = map(np.array, itertools.product([0, 1], repeat=7))
    assert 0.3 < sum(math.exp(-grow(Labels(y, (0, 1), 0.1), columns).length) for y in outcomes) <= 1


def test_overdispersed_counts_have_their_marginal_likelihood():
    y = np.array([0.0, 7, 2, 15, 1])
    counts = Overdispersed(y, 2.0)
    prior = stats.betaprime(*counts.shapes, scale=2.0)
    mass, _ = integrate.quad(
        lambda mean: prior.pdf(mean) * stats.nbinom.pmf(y, 2, 2 / (2 + mean)).prod(), 0, 500, epsabs=0
    )
    assert counts.evidence(counts.statistics.sum(0)) == pytest.approx(-math.log(mass))


@pytest.mark.parametrize(
    ("rule", "leaves"),
    [
        (lambda x: (x["u"] > 0) ^ (x["v"] > 0), 4),
        (lambda x: x["g"].isin(["a", "d"]) ^ x["flag"], 4),
        (lambda x: (x["u"] > 0) ^ (x["w"] > 0) ^ x["flag"], 8),
        (lambda x: x["u"].abs() < 0.5, 3),
        (lambda x: x["size"] > "S", 2),
    ],
)
def test_it_finds_the_rule(rule, leaves):
    x, _ = table(500)
    new, _ = table(500, 1)
    tree = mml.tree(rule(x), x)
    assert tree.leaves == leaves and (tree.predict(new) == rule(new)).mean() > 0.95


def test_noise_and_names_give_one_leaf():
    x, random = table(200)
    named = x.assign(name=[f"row {row}" for row in range(200)], same=1)
    named.loc[:3, "name"] = "twin"
    bimodal = 10 * (random.random(200) < 0.5) + random.normal(size=200)
    for y in random.choice(["a", "b"], 200), bimodal, random.negative_binomial(1, 0.05, 200):
        assert mml.tree(y, named).leaves == 1


@pytest.mark.parametrize(
    "noise",
    [
        lambda random: random.lognormal(0, 1.5, 400),
        lambda random: random.standard_t(2, 400),
        lambda random: random.lognormal(size=400) * (random.random(400) < 0.5),
    ],
)
def test_the_shape_of_the_noise_earns_no_forks(noise):
    x, random = table(400)
    y = noise(random) * np.where(x["flag"], 10, 1)
    tree = pickle.loads(pickle.dumps(mml.tree(y, x)))
    assert tree.rules == ["flag = False", "flag = True"] and "asinh" in str(tree)
    np.testing.assert_allclose(tree.predict(x), pd.Series(y).groupby(x["flag"]).transform("mean"))
    grid = np.sinh(np.linspace(-16, 16, 4000)) / 100
    row = x.iloc[[0] * 4001].to_dict("list")
    *densities, at_zero = np.exp(tree.log_prob([*grid, 0], row))
    assert np.trapezoid(densities, grid) + at_zero * (y == 0).any() == pytest.approx(1, abs=1e-3)
    assert mml.tree(3.5 * y - 7, x).length == pytest.approx(tree.length + np.count_nonzero(y) * math.log(3.5))


@pytest.mark.parametrize(
    "noise",
    [
        lambda random: 10 * random.integers(2, size=300) + random.normal(size=300),
        lambda random: 20 * random.integers(3, size=300) + random.normal(size=300),
        lambda random: random.normal(size=300).clip(-0.7, 0.7),
        lambda random: random.choice([0.99, 1.49, 4.99, 9.99], 300),
        lambda random: np.where(np.arange(300) % 70, random.normal(size=300), 999),
    ],
)
def test_modes_earn_no_forks_even_of_levels_with_two_rows(noise):
    x, random = table(300)
    assert mml.tree(noise(random), x.assign(pair=pd.Categorical(np.arange(300) // 2))).leaves == 1


def test_leaves_with_modes_and_atoms_have_a_distribution():
    x, random = table(400)
    y = (12 * (random.random(400) < np.where(x["flag"], 0.8, 0.3)) + random.normal(size=400)).clip(-0.5, 12.5)
    tree = mml.tree(y, x)
    assert tree.rules == ["flag = False", "flag = True"] and "mixtures of" in " ".join(str(tree).split())
    grid = np.linspace(-30, 40, 3000)
    *densities, floor, ceiling = np.exp(
        tree.log_prob([*grid, -0.5, 12.5], x.iloc[[0] * 3002].to_dict("list"))
    )
    assert np.trapezoid(densities, grid) + floor + ceiling == pytest.approx(1, abs=1e-3)
    others = np.isin(y, [-0.5, 12.5], invert=True).sum()
    assert mml.tree(1 - 3 * y, x).length == pytest.approx(tree.length + others * math.log(3))


def test_probabilities_are_averaged_over_the_places_of_a_cut():
    random = np.random.default_rng(0)
    u = np.arange(200.0)
    y = random.random(200) < np.where(u < 100, 0.2, 0.8)
    tree = mml.tree(y, u)
    left, right = tree.to_frame()[True]
    logs = np.array([stats.bernoulli.logpmf(y, np.where(u < cut, left, right)).sum() for cut in u[1:]])
    weights = np.exp(logs / 2 - logsumexp(logs / 2))
    expected = np.where(u[:, None] < u[1:], left, right) @ weights
    np.testing.assert_allclose(tree.probabilities(u)[True], expected, atol=1e-3)
    np.testing.assert_allclose(tree.log_prob(y, u), stats.bernoulli.logpmf(y, expected), atol=5e-3)


def test_a_column_that_was_all_missing_may_hold_anything_later():
    tree = mml.tree(["a", "b"] * 9, {"g": ["p", "q"] * 9, "note": [None] * 18})
    for note in "text", 1.5, None:
        assert tree.predict([{"g": "q", "note": note}]) == ["b"]


@pytest.mark.parametrize("kind", ["labels", "real values"])
def test_nothing_depends_on_orders_names_or_units(kind):
    x, random = table(150)
    x["v"] = x["v"].round().mask(x["w"] > 1)
    x["twin"] = x["u"] + 1e-3 * random.normal(size=150)
    signal = 2 * (x["u"] > 0) + 2 * x["g"].isin(["a", "b"]) + 3 * x["v"].isna() + random.normal(size=150) / 3
    y = (signal // 2).astype(int).astype(str) + "s" if kind == "labels" else signal
    new = table(200, 1)[0].assign(twin=random.normal(size=200))
    tree = mml.tree(y, x)

    def changed(rows):
        return (
            rows.assign(u=32 + 1e6 * rows["u"], g=rows["g"].map(dict(zip("abcde", "zyxwv", strict=True))))
            .iloc[:, ::-1]
            .to_numpy()
        )

    order = random.permutation(150)
    sizes = {"S": 0, "M": 1, "L": 2}
    x, new_x = (rows.assign(size=rows["size"].map(sizes).astype(int)) for rows in (x, new))
    other = mml.tree((y if kind == "labels" else 100 * y).to_numpy()[order], changed(x)[order])
    assert tree.kind == kind and other.leaves == tree.leaves > 3
    if kind == "labels":
        assert other.length == pytest.approx(tree.length)
        np.testing.assert_allclose(other.probabilities(changed(new_x)), tree.probabilities(new))
    else:
        assert other.length == pytest.approx(tree.length + 150 * math.log(100))
        np.testing.assert_allclose(other.predict(changed(new_x)), 100 * tree.predict(new))


@pytest.mark.parametrize(
    ("draw", "kind"),
    [
        (lambda random, high: 1.0 * (random.random(400) < 0.2 + 0.6 * high), "labels"),
        (
            lambda random, high: np.where(high, random.choice([0, 3], 400), random.choice([1, 2], 400)),
            "labels",
        ),
        (lambda random, high: random.poisson(1 + 3 * high), "counts"),
        (lambda random, high: random.negative_binomial(1, 1 / (5 + 30 * high)), "counts"),
        (lambda random, high: random.normal(160 + 15 * high, 4).round(), "real values"),
    ],
)
def test_whole_numbers_are_read_soundly(draw, kind):
    x, random = table(400)
    tree = mml.tree(draw(random, x["flag"].to_numpy()), x)
    assert (tree.kind, tree.rules) == (kind, ["flag = False", "flag = True"])
    assert f"read as {kind}" in str(tree) and "To say otherwise" in " ".join(str(tree).split())
    values = np.arange(1500) if kind != "labels" else tree.probabilities(x).columns
    assert np.exp(tree.log_prob(values, x.iloc[[0] * len(values)].to_dict("list"))).sum() == pytest.approx(1)


def test_whole_numbers_that_are_read_as_real_have_probabilities():
    x, random = table(300)
    spread = random.normal(160, 9, 300).round()
    for y in np.where(x["flag"], 200, spread), np.where(random.random(300) < 0.3, x["flag"] + 40, spread):
        tree = mml.tree(y, x)
        assert tree.kind == "real values"
        for flag in False, True:
            rows = x.iloc[[0] * 900].assign(flag=flag).to_dict("list")
            assert 0.99 < np.exp(tree.log_prob(np.arange(-300, 600), rows)).sum() < 1 + 1e-4


def test_missing_cells_and_new_levels():
    x = pd.DataFrame({"u": [*range(40), *[None] * 20], "g": ["a"] * 15 + ["b"] * 45})
    assert mml.tree(x["u"].isna(), x).rules == ["u is missing", "u is known"]
    assert mml.tree(~(x["u"] >= 10), x).rules == ["(u <= 9.5 or missing)", "u > 9.5"]
    tree = mml.tree(x["g"] == "a", x[["g"]])
    first, second, *unknown = tree.probabilities({"g": ["a", "b", "new", None]})[True]
    np.testing.assert_allclose(unknown, first / 4 + 3 * second / 4)


def test_regressions_in_the_leaves_match_least_squares():
    x, random = table(400)
    y = np.where(x["g"] < "c", 1 + 2 * x["u"], -x["u"]) + random.normal(size=400) / 4
    tree = pickle.loads(pickle.dumps(mml.tree(y, x, leaf=mml.models.regression("y ~ u"))))
    assert sorted(tree.rules) == ["g in {a, b}", "g in {c, d, e}"]
    for rows, (_, leaf) in zip(tree.grown.leaves, tree.to_frame().iterrows(), strict=True):
        line = stats.linregress(x["u"][rows], y[rows])
        np.testing.assert_allclose(
            leaf[["intercept", "u"]].astype(float), [line.intercept, line.slope], atol=0.01
        )
        means = leaf["intercept"] + leaf["u"] * x["u"][rows]
        np.testing.assert_allclose(tree.predict(x)[rows], means)
        expected = stats.norm.logpdf(y[rows], means, leaf["sd"]).mean()
        assert tree.log_prob(y, x)[rows].mean() == pytest.approx(expected, abs=0.02)


@pytest.mark.slow
def test_any_model_may_be_the_leaf():
    x, random = table(100)
    y = random.exponential(np.where(x["u"] > 0, 30, 1))
    tree = pickle.loads(pickle.dumps(mml.tree(y, x[["u", "g"]], leaf=mml.models.exponential())))
    assert tree.leaves == 2 and tree.rules[0].startswith("u <=")
    for rows in tree.grown.leaves:
        means = tree.predict(x)[rows]
        np.testing.assert_allclose(means, y[rows].mean(), rtol=0.2)
        np.testing.assert_allclose(tree.log_prob(y, x)[rows], stats.expon.logpdf(y[rows], scale=means))
    assert tree.length == pytest.approx(tree.naming + sum(fit.length for fit in tree.components))


@pytest.mark.slow
def test_the_fit_of_a_leaf_of_overdispersed_counts_has_about_its_length():
    y = np.random.default_rng(0).negative_binomial(2, 0.1, 100)
    tree = mml.tree(y, np.zeros(100))
    counts = Overdispersed(1.0 * y, tree.prior["size"])
    assert tree.components[0].length == pytest.approx(
        counts.lengths(of_rows([np.arange(100)], 100))[0], abs=0.05
    )


def test_data_as_users_hold_them():
    x, _ = table(80)
    x = x[["u", "g", "flag"]].assign(u=x["u"].round(1).mask(x["v"] > 1))
    y = np.where((x["u"] > 0) | (x["g"] == "a"), "yes", "no")
    tree = mml.tree(y, x)
    columns = x.astype(object).where(x.notna(), None).to_dict("list")
    for held in (
        columns,
        pl.DataFrame(columns),
        x.to_numpy().tolist(),
        x.to_dict("records"),
        x.convert_dtypes(),
    ):
        other = mml.tree(list(y), held)
        assert other.length == pytest.approx(tree.length)
        np.testing.assert_allclose(other.probabilities(held), tree.probabilities(x))


@pytest.mark.parametrize(
    ("y", "x"), [(["a"], [[1.0]]), ([3] * 9, range(9)), (["a", "b"] * 5, np.ones((10, 2)))]
)
def test_the_least_of_data_give_one_leaf(y, x):
    tree = mml.tree(y, list(x))
    assert tree.rules == ["always"] and tree.predict(list(x))[0] == y[0] and "one leaf" in str(tree)


@pytest.mark.parametrize(
    ("y", "x", "message"),
    [
        ([], [], "empty"),
        ([0.5, 0.5], [1, 2], "constant"),
        (["a", None], [1, 2], "missing value"),
        ([0, 1, 1], [1, 2], "lengths differ"),
        ([0, 1], [1, np.inf], "infinite"),
        ([[0, 1], [1, 0]], [1, 2], "one value for each row"),
        (pd.Series([0, 1], [1, 0]), pd.Series([1, 2]), "indexes"),
        ([f"a{row}" for row in range(1001)] * 2, np.arange(2002), "at most 1,000"),
        ([f"a{row}" for row in range(50)], np.arange(50), "different label in every row"),
        ([0, 1], pd.DataFrame([[1, 2], [3, 4]], columns=["a", "a"]), "several columns"),
    ],
)
def test_bad_data_are_refused(y, x, message):
    with pytest.raises(mml.DataError, match=message):
        mml.tree(y, x)


def test_bad_new_data_are_refused():
    tree = mml.tree(["a", "b"] * 9, {"g": ["p", "q"] * 9})
    with pytest.raises(mml.DataError, match="one column named 'g'"):
        tree.predict({"h": ["p"]})
    with pytest.raises(mml.DataError, match="holds no text"):
        tree.predict({"g": [1]})
    with pytest.raises(mml.DataError, match="not one of the tree's labels"):
        tree.log_prob(["c"], {"g": ["p"]})
    with pytest.raises(mml.ModelError, match="has the response 'u'"):
        mml.tree(np.arange(20.0), table(20)[0], leaf=mml.models.regression("u ~ v"))


def test_users_text_stays_text():
    from matplotlib.figure import Figure

    tree = mml.tree(["<b>", r"$\bad$"] * 9, {"<i>$_$": ["p", "q"] * 9})
    assert "<b>" not in tree._repr_html_() and "&lt;i&gt;" in tree._repr_html_()
    ax = tree.plot(Figure().subplots())
    ax.figure.draw_without_rendering()
    assert {text.get_text() for text in ax.texts} == {"<i>$_$ = p", "<i>$_$ = q"}


@pytest.mark.slow
def test_a_leaf_may_be_a_formula_of_any_family():
    x, random = table(100)
    y = random.poisson(np.exp(1.5 + np.where(x["flag"], 0.5, -0.5) * x["u"]))
    tree = mml.tree(y, x[["u", "flag"]], leaf=mml.models.regression("y ~ u", "poisson"))
    assert tree.rules == ["flag = False", "flag = True"]
    np.testing.assert_allclose(tree.log_prob(y, x), stats.poisson.logpmf(y, tree.predict(x)))
