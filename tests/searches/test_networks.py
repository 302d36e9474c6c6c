"""Bayesian networks, against enumeration, SciPy and invariances."""

import math
import pickle
from collections import defaultdict
from functools import cache
from itertools import combinations, permutations, product

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import special, stats

import mmljax as mml
from mmljax.searches.networks import nodes
from mmljax.searches.networks.batches import Regressions, Tables
from mmljax.searches.networks.cells import Cells
from mmljax.searches.networks.families import Families
from mmljax.searches.networks.graphs import Constraints, arcs_of, as_matrix, members, naming, reversible
from mmljax.searches.networks.variables import read
from mmljax.searches.subsets.base import TWO_PART
from mmljax.searches.subsets.linear import Linear


def mixed_table(n, seed=0, strength=1.0):
    """dose -> ill <- site, and ill -> fever."""
    random = np.random.default_rng(seed)
    dose = random.normal(size=n)
    site = random.integers(3, size=n)
    ill = strength * (2 * dose + 2 * (site - 1)) > random.logistic(size=n)
    fever = 37 + strength * ill + random.normal(size=n) / 2
    return pd.DataFrame({"dose": dose, "site": np.array(list("abc"))[site], "ill": ill, "fever": fever})


def chain_table(n, d, seed, agreement):
    """Each binary column tends to copy the one before."""
    flips = np.random.default_rng(seed).random((n, d)) > [0.3, *[agreement] * (d - 1)]
    return flips.cumsum(1) % 2


TABLE = mixed_table(400)


@pytest.fixture(scope="module")
def found():
    return mml.network(TABLE)


@cache
def all_graphs(d):
    """Each acyclic graph, with the number of orders that it fits."""
    counts = defaultdict(int)
    for order in permutations(range(d)):
        before = [sum(1 << other for other in order[: order.index(node)]) for node in range(d)]
        for graph in product(*([part for part in range(whole + 1) if not part & ~whole] for whole in before)):
            counts[graph] += 1
    return counts


@cache
def classes(d, required=(), forbidden=()):
    """The graphs that meet the constraints, grouped by their edges and their unjoined parents."""
    grouped = defaultdict(list)
    for graph in all_graphs(d):
        arcs = set(arcs_of(graph))
        if arcs.issuperset(required) and arcs.isdisjoint(forbidden):
            edges = frozenset(map(frozenset, arcs))
            pairs = ((child, pair) for child in range(d) for pair in combinations(members(graph[child]), 2))
            grouped[edges, frozenset(one for one in pairs if frozenset(one[1]) not in edges)].append(graph)
    return list(grouped.values())


def as_graph(arcs, d):
    return tuple(sum(1 << parent for parent, end in arcs if end == child) for child in range(d))


def check_against_enumeration(table, required=(), forbidden=()):
    table = pd.DataFrame(table)
    d = table.shape[1]
    table = table.set_axis(range(d), axis=1)
    ((_, cells, cost),) = read(table)
    families = Families(cells, Constraints((0,) * d, (0,) * d))
    for family in families.small(d):
        families.fit(*family, costly=True)

    def length(graph):
        columns = sum(families.lengths[child][parents] for child, parents in enumerate(graph))
        return naming(len(arcs_of(graph)), d) + columns + cost

    groups = classes(d, required, forbidden)
    shortest = min(length(graph) for group in groups for graph in group)
    chances = np.zeros((d, d))
    total = 0
    for group in groups:
        mass = sum(all_graphs(d)[graph] * math.exp(shortest - length(graph)) for graph in group)
        anywhere = np.any([as_matrix(graph, d) for graph in group], axis=0)
        chances += mass * anywhere / (1 + anywhere.T)
        total += mass
    found = mml.network(table, required=required, forbidden=forbidden)
    assert found.length == pytest.approx(shortest, abs=1e-4)
    assert found.length == pytest.approx(length(as_graph(found.arcs, d)), abs=1e-4)
    expected = {
        (parent, child): chances[child, parent] / total for parent, child in permutations(range(d), 2)
    }
    # Four standard errors of a sample that is worth 2,500 independent draws.
    assert found.probabilities == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize(
    ("table", "constraints"),
    [
        (chain_table(60, 3, 0, 0.7), {}),
        (chain_table(80, 4, 1, 0.7), {"required": ((3, 0),), "forbidden": ((1, 2),)}),
        (np.random.default_rng(2).normal(size=(40, 4)) @ (np.eye(4) + np.tri(4) / 2), {}),
        (mixed_table(60, 3, 0.6), {}),
    ],
)
def test_the_search_and_the_probabilities_agree_with_enumeration(table, constraints):
    check_against_enumeration(table, **constraints)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_five_columns_agree_with_enumeration(seed):
    n = 60 * 3**seed
    table = mixed_table(n, seed, 0.6) if seed % 2 else pd.DataFrame(chain_table(n, 4, seed, 0.8))
    table["last"] = (
        stats.zscore(table.iloc[:, 2:].astype(float)).sum(axis=1) + np.random.default_rng(9).normal(size=n)
        > 1
    )
    check_against_enumeration(table)


@pytest.mark.parametrize(
    ("d", "required", "forbidden"),
    [(4, (), ()), (4, ((0, 1),), ((2, 3),)), pytest.param(5, ((0, 1), (2, 3)), (), marks=pytest.mark.slow)],
)
def test_an_arc_is_reversible_if_an_equivalent_network_reverses_it(d, required, forbidden):
    constraints = Constraints(as_graph(required, d), as_graph(forbidden, d))
    for group in classes(d, required, forbidden):
        shared = set.intersection(*(set(arcs_of(graph)) for graph in group))
        for graph in group:
            assert set(arcs_of(reversible(graph, constraints))) == set(arcs_of(graph)) - shared


def test_the_probabilities_of_all_orders_and_arcs_sum_to_one():
    chances = (count * math.exp(-naming(len(arcs_of(graph)), 4)) for graph, count in all_graphs(4).items())
    assert sum(chances) == pytest.approx(1)


def test_the_probabilities_of_all_columns_of_labels_sum_to_at_most_one():
    total = 0
    for labels in product(range(2), repeat=5):
        cells = Cells(np.array([[-1.5, -0.5, 0, 0.5, 1.5], labels]), np.array([0, 2]), np.zeros(2))
        total += np.exp([-form(cells, 1, [0]).length for form in (nodes.Table, nodes.Logit, nodes.Tree)])
    assert np.all(total <= 1) and total[:2].min() > 0.4


def test_a_regression_is_a_mixture_of_conjugate_ones():
    cells = read(TABLE)[0].cells
    y = cells.values[3]
    ill = cells.values[2]
    for node, columns, weights in (
        (nodes.Regression(cells, 3, [0, 1]), cells.design([0, 1])[:, :-1], np.ones((1, len(y)))),
        (nodes.Regression(cells, 3, [0], [2]), cells.design([0]), np.array([ill, 1 - ill])),
    ):
        each = [Linear(y, columns, noise=noise).lengths(weights).sum() for noise in nodes.NOISES]
        # The groups have about the same deviation, so next to nothing is given up for heavy tails.
        expected = -special.logsumexp(-nodes.NOISE_COSTS - each)
        assert node.length == pytest.approx(expected, abs=0.05 if node.groups else 1e-8)


def test_a_logits_length_is_near_the_integral():
    cells = read(TABLE)[0].cells
    grid = np.linspace(-4, 4, 81)
    signs = 2 * cells.values[2] - 1
    logs = special.log_expit(signs * (grid[:, None, None] + grid[:, None] * cells.values[0])).sum(-1)
    prior = stats.norm.logpdf(grid, 0, nodes.LOG_ODDS_SD) + np.log(grid[1] - grid[0])
    evidence = -special.logsumexp(logs + prior + prior[:, None])
    assert nodes.Logit(cells, 2, [0]).length == pytest.approx(evidence + 2 * TWO_PART, abs=0.02)


def test_batches_give_the_lengths_of_single_nodes():
    cells = read(TABLE.assign(twin=TABLE["site"], total=TABLE["dose"] + TABLE["fever"]))[0].cells
    extras = np.array([4, 5])
    tables = [nodes.Table(cells, 2, [0, 1, extra]).length for extra in extras]
    regressions = [nodes.Regression(cells, 3, [0, 1, extra]).length for extra in extras]
    assert Tables(cells).added(2, [0, 1], extras) == pytest.approx(tables)
    assert Regressions(cells).added(3, [0, 1], extras) == pytest.approx(regressions)


def test_labels_and_real_values_depend_on_each_other(found):
    assert found.arcs == [("dose", "ill"), ("site", "ill"), ("ill", "fever")] and not found.unoriented
    assert found.forms == {"dose": "normal", "site": "table", "ill": "logit", "fever": "regression"}
    assert min(found.probabilities[arc] for arc in found.arcs) > 0.9
    assert found.null_length > found.length > -found.log_prob(TABLE).sum()


def test_equivalent_networks_share_their_probability():
    table = chain_table(1000, 3, 1, 0.9)
    found = mml.network(table)
    assert found.unoriented == found.arcs and set(map(frozenset, found.arcs)) == {
        frozenset((0, 1)),
        frozenset((1, 2)),
    }
    assert found.probabilities[0, 1] == pytest.approx(0.5, abs=0.02) == found.probabilities[1, 0]
    known = mml.network(table, required=[(0, 1)])
    assert known.arcs == [(0, 1), (1, 2)] and not known.unoriented and known.probabilities[1, 0] == 0


def test_a_threshold_is_a_tree_and_a_changing_slope_has_groups():
    x, noise, other = np.random.default_rng(0).normal(size=(3, 400))
    table = {"x": x, "band": (x > -0.3) & (x < 1), "sign": other > 0, "y": np.sign(other) * x + noise / 2}
    found = mml.network(table)
    assert found.arcs == [("x", "band"), ("x", "y"), ("sign", "y")]
    assert (found.forms["band"], found.forms["y"]) == ("tree", "regressions")
    drawn = found.sample(2000)
    assert (drawn["band"] == drawn["x"].between(-0.3, 1)).mean() > 0.97
    assert (drawn["y"] - (2 * drawn["sign"] - 1) * drawn["x"]).std() == pytest.approx(0.5, abs=0.06)


def test_many_parents_whose_effects_add_are_a_logit():
    random = np.random.default_rng(0)
    causes = random.integers(2, size=(2000, 8))
    found = mml.network(pd.DataFrame(causes).assign(y=2 * (causes.sum(1) - 4) > random.logistic(size=2000)))
    assert found.arcs == [(cause, "y") for cause in range(8)] and found.forms["y"] == "logit"


def test_an_idle_parent_opens_no_cheaper_form():
    random = np.random.default_rng(0)
    causes = random.integers(2, size=(3000, 4))
    found = mml.network(pd.DataFrame(causes).assign(y=causes[:, :3].sum(1) > random.logistic(1, 1, 3000)))
    assert found.arcs == [(cause, "y") for cause in range(3)] and found.probabilities[3, "y"] < 0.2


def test_heavy_tails_fake_no_arcs_but_unequal_spreads_are_one():
    random = np.random.default_rng(0)
    groups = random.integers(3, size=500)
    table = {
        "group": groups,
        "skewed": random.lognormal(size=500),
        "wild": random.standard_cauchy(500),
        "mostly 0": random.normal(size=500) * (random.random(500) < 0.15),
        "spread": random.normal(size=500) * (1 + groups),
    }
    assert mml.network(table).arcs == [("group", "spread")]


def test_parents_that_act_only_together_are_found_among_many():
    table = np.random.default_rng(0).integers(2, size=(300, 12))
    table[:, 5] = table[:, 2] ^ table[:, 9]
    found = mml.network(table)
    assert len(found.arcs) == 2 and {end for arc in found.arcs for end in arc} == {2, 5, 9}
    assert found.unoriented == found.arcs


def test_the_density_integrates_to_one_and_the_sample_follows_it(found):
    doses = np.linspace(-6, 6, 61)
    fevers = np.linspace(33, 42, 46)
    grid = pd.DataFrame(product(doses, "abc", [False, True], fevers), columns=TABLE.columns)
    masses = np.exp(found.log_prob(grid)) * 0.2**2
    assert masses.sum() == pytest.approx(1, abs=1e-4)
    drawn = found.sample(20_000)
    assert drawn.equals(found.sample(20_000)) and list(drawn) == list(TABLE)
    for measure in (lambda rows: rows["ill"] * rows["dose"], lambda rows: (rows["fever"] - 37) ** 2):
        assert measure(drawn).mean() == pytest.approx(
            masses @ measure(grid), abs=4 * stats.sem(measure(drawn))
        )


def test_nothing_depends_on_order_units_or_the_names_of_labels():
    table = mixed_table(150, 1, 0.7).join(pd.DataFrame(chain_table(150, 3, 1, 0.8), columns=list("pqr")))
    table["copy"] = table["dose"]
    other = table.assign(
        dose=1e9 + 1e6 * table["dose"], site=table["site"].map({"a": "z", "b": "x", "c": "y"})
    )
    first = mml.network(table)
    second = mml.network(other.iloc[::-1, ::-1])
    assert set(first.arcs) == set(second.arcs) and set(first.unoriented) == set(second.unoriented)
    assert second.probabilities == pytest.approx(first.probabilities)
    assert second.length == pytest.approx(first.length + 150 * math.log(1e6))
    assert second.log_prob(other) == pytest.approx(first.log_prob(table) - math.log(1e6), abs=1e-4)


def test_a_call_repeats_exactly(found):
    again = mml.network(TABLE)
    assert (again.length, again.probabilities) == (found.length, found.probabilities)


def test_data_as_users_hold_them(found):
    table = pl.from_pandas(TABLE.assign(ill=1 * TABLE["ill"]).astype({"dose": "float32"}))
    other = mml.network(table)
    assert other.arcs == found.arcs and other.length == pytest.approx(found.length)
    assert other.log_prob(table.to_dict(as_series=False)) == pytest.approx(found.log_prob(TABLE), abs=1e-4)


def test_constant_columns_have_no_arcs_and_cost_nothing(found):
    other = mml.network(TABLE.assign(one=1.5, word="same"))
    assert other.arcs == found.arcs and other.length == pytest.approx(found.length)
    assert other.probabilities["one", "ill"] == 0 and set(other.sample(3)["one"]) == {1.5}
    assert mml.network({"a": [1, 1], "b": ["x", "x"]}).length == pytest.approx(0)
    assert mml.network({"a": [1, 1], "b": [1, 2]}, required=[("b", "a")]).arcs == [("b", "a")]
    assert not mml.network(TABLE[["dose"]]).arcs


def test_an_exact_relation_has_a_finite_length():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 3)), columns=list("abc"))
    found = mml.network(table.assign(total=table["a"] + table["b"]))
    assert {end for arc in found.arcs for end in arc} == {"a", "b", "total"} and np.isfinite(found.length)
    drawn = found.sample(50)
    assert drawn["total"].to_numpy() == pytest.approx(drawn["a"] + drawn["b"], abs=1e-3)


@pytest.mark.parametrize(
    ("table", "options", "error", "words"),
    [
        (TABLE[:1], {}, mml.DataError, "at least 2 rows"),
        (np.zeros((5, 101)), {}, mml.DataError, "limit is 100"),
        (TABLE.assign(key=[f"k{row}" for row in range(400)]), {}, mml.DataError, "'key' has a different"),
        (TABLE.assign(key=[f"k{row // 2}" for row in range(400)]), {}, mml.DataError, "200 labels"),
        (TABLE.assign(site=TABLE["site"].shift()), {}, mml.DataError, "'site' has a missing cell at row 0"),
        (TABLE, {"required": [("dose", "ill"), ("ill", "dose")]}, mml.ModelError, "cycle.*'dose' -> 'ill'"),
        (TABLE, {"required": [("ill", "ill")]}, mml.ModelError, "cycle"),
        (TABLE, {"required": [("dose", "ill")], "forbidden": [("dose", "ill")]}, mml.ModelError, "both"),
        (TABLE, {"forbidden": [("dose", "age")]}, mml.ModelError, "names 'age'"),
        (TABLE, {"required": ("dose", "ill")}, TypeError, "pairs"),
    ],
)
def test_bad_input_is_refused_by_name(table, options, error, words):
    with pytest.raises(error, match=words):
        mml.network(table, **options)


def test_a_new_label_is_refused_unless_it_was_declared(found):
    new = TABLE[:2].assign(site="d")
    with pytest.raises(mml.DataError, match="'site' has a label at row 0"):
        found.log_prob(new)
    declared = mml.network(TABLE.astype({"site": pd.CategoricalDtype(list("abcd"))}))
    assert np.isfinite(declared.log_prob(new)).all()


def test_the_result_pickles_and_shows_itself():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    pytest.importorskip("networkx")
    table = TABLE.drop(columns="site").rename(columns={"dose": "<b>$x$"})
    found = pickle.loads(pickle.dumps(mml.network(table)))
    assert "<b>$x$ -- ill" in str(found) or "ill -- <b>$x$" in str(found)
    assert "<b>" not in found._repr_html_() and len(found.to_frame()) == len(found.arcs) == 2
    assert {text.get_text() for text in found.plot(figure.subplots()).texts} == set(table)


def test_counts_that_were_not_seen_have_a_probability():
    counts = np.repeat([1, 2, 3, 7, 8], [9, 12, 6, 2, 1])
    found = mml.network({"count": counts, "high": counts > 2})
    grid = pd.DataFrame(product(range(70), [False, True]), columns=["count", "high"])
    probabilities = np.exp(found.log_prob(grid))
    assert probabilities.min() > 0 and probabilities.sum() == pytest.approx(1)
    drawn = np.bincount(found.sample(40_000)["count"], minlength=70)
    expected = 40_000 * probabilities.reshape(-1, 2).sum(1)
    assert (np.abs(drawn - expected) < 4 * np.sqrt(expected) + 1).all()
    with pytest.raises(mml.DataError, match="read as counts"):
        found.log_prob({"count": [2.5], "high": [True]})


def test_codes_keep_all_of_the_probability():
    found = mml.network({"code": np.arange(60) % 6})
    assert np.exp(found.log_prob(np.arange(6))).sum() == pytest.approx(1)
    with pytest.raises(mml.DataError, match="read as labels: 0, 1, 2"):
        found.log_prob([6])


def test_skewed_columns_are_warped_and_fake_no_arcs():
    random = np.random.default_rng(0)
    logs = random.normal(size=(4, 300))
    logs[1] += logs[0]
    # One row is extreme in two columns that are independent.
    logs[2:, 0] = 3.5
    table = pd.DataFrame(np.exp(1.5 * logs.T), columns=list("abcd"))
    found = pickle.loads(pickle.dumps(mml.network(table)))
    assert list(map(set, found.arcs)) == [{"a", "b"}] and "asinh((c" in " ".join(str(found).split())
    assert mml.network(7 * table - 3).length == pytest.approx(found.length + table.size * math.log(7))
    quartiles = [rows.quantile([0.25, 0.5, 0.75]) for rows in (found.sample(4000), table)]
    np.testing.assert_allclose(*quartiles, rtol=0.35)


def test_a_warped_column_has_a_density_and_its_length():
    values = np.random.default_rng(0).lognormal(0, 1.5, 200)
    found = mml.network({"a": values})
    grid = np.sinh(np.linspace(-20, 20, 8000)) / 100
    assert found.warps and np.trapezoid(np.exp(found.log_prob(grid)), grid) == pytest.approx(1, abs=1e-3)
    assert 5 < found.length + found.log_prob(values).sum() < 20
    whole = mml.network({"a": (2 * values).round()})
    assert whole.warps and np.exp(whole.log_prob(np.arange(-999, 9999))).sum() == pytest.approx(1, abs=0.02)


def test_a_linear_relation_between_skewed_columns_is_not_warped():
    random = np.random.default_rng(0)
    first, second = random.gamma(2, size=(2, 300))
    found = mml.network({"a": first, "b": second, "sum": first + second + random.normal(size=300) / 100})
    assert not found.warps and len(found.arcs) == 2
