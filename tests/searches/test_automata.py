"""Automata: the code, the search against an exhaustive one, known grammars, invariances and bad input."""

import math
import pickle
import re
from collections import Counter, defaultdict
from itertools import product

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure

import mmljax as mml
from mmljax.searches.automata import grammar, search
from mmljax.searches.automata.code import structure_length
from mmljax.searches.automata.prefixes import PrefixTree
from mmljax.searches.automata.sequences import canonical, read

GAINES = ["CAAAB", "BBAAB", "CAAB", "BBAB", "CAB", "BBB", "CB"]
REBER = [
    {"B": 1},
    {"T": 2, "P": 3},
    {"S": 2, "X": 4},
    {"T": 3, "V": 5},
    {"X": 3, "S": 6},
    {"P": 4, "V": 6},
    {"E": 7},
    {"": 0},
]


def walks(machine, n, seed, most=math.inf):
    """A machine is a list of states, each with the target of each symbol. The empty symbol ends a walk."""
    rng = np.random.default_rng(seed)
    drawn = []
    for _ in range(n):
        state = 0
        symbols = []
        while len(symbols) < most and (symbol := list(machine[state])[rng.integers(len(machine[state]))]):
            symbols.append(symbol)
            state = machine[state][symbol]
        drawn.append("".join(symbols))
    return drawn


def plain_length(targets, sequences):
    """The code, one symbol at a time."""
    width = len(set("".join(sequences))) + 1
    seen = defaultdict(list)
    for sequence in sequences:
        state = 0
        for symbol in sequence:
            seen[state].append(symbol)
            state = targets[state, symbol]
        seen[state].append("")
    states = len(seen)
    length = states * math.log(2) - math.log(math.factorial(states - 1))
    for symbols in seen.values():
        arcs = len(set(symbols))
        length += math.log(width * math.comb(width, arcs)) + len(set(symbols) - {""}) * math.log(states)
        length += (arcs - 1) * math.log(math.pi * math.e / 6) / 2
        so_far = Counter()
        for position, symbol in enumerate(symbols):
            so_far[symbol] += 1
            length -= math.log(so_far[symbol] / (position + arcs))
    return length


def targets_of(result):
    return {(arc.state, arc.symbol): arc.target for arc in result.to_frame().dropna().itertuples()}


def strings(alphabet, longest):
    return ["".join(symbols) for size in range(longest + 1) for symbols in product(alphabet, repeat=size)]


@pytest.fixture(scope="module")
def reber():
    return mml.automaton(walks(REBER, 100, 0))


def test_the_reber_grammar_is_found(reber):
    true = {(state, symbol): to for state, arcs in enumerate(REBER) for symbol, to in arcs.items()}
    assert reber.states == 8 and not reber.is_capped
    assert reber.length == pytest.approx(plain_length(true, walks(REBER, 100, 0)))
    assert reber.length == min(reber.lengths.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("machine", "n", "most"),
    [
        pytest.param(
            [{"a": 1, "b": 2, "": 0}, {"a": 0, "b": 3}, {"a": 3, "b": 0}, {"a": 2, "b": 1}],
            200,
            math.inf,
            id="parity",
        ),
        pytest.param([{"0": 0, "1": 1}, {"1": 0}], 1, 30_000, id="one long sequence"),
        pytest.param(
            [*(dict.fromkeys("acgt", state + 1) for state in range(30)), {"": 0}],
            300,
            math.inf,
            id="one size",
        ),
        pytest.param(REBER, 10_000, math.inf, id="many sequences"),
    ],
)
def test_known_machines_are_found(machine, n, most):
    sequences = walks(machine, n, 1, most)
    true = {(state, symbol): to for state, arcs in enumerate(machine) for symbol, to in arcs.items()}
    result = mml.automaton(sequences)
    assert result.states == len(machine)
    assert result.length == pytest.approx(plain_length(true, sequences))


def test_gaines_sentences():
    result = mml.automaton(GAINES)
    assert result.length == pytest.approx(plain_length(targets_of(result), GAINES))
    assert result.states == 4
    assert all(re.fullmatch("(C|BB)A*B", sentence) for sentence in result.sample(200))


@pytest.mark.parametrize("seed", range(6))
def test_no_machine_of_three_states_is_shorter(seed):
    rng = np.random.default_rng(seed)
    machine = [{str(symbol): rng.integers(3) for symbol in rng.choice(["a", "b"], 2)} for _ in range(3)]
    machine[rng.integers(3)][""] = 0
    sequences = [*walks(machine, 8, seed, most=8), "ab"]
    cells = list(product(range(3), "ab"))
    tables = (dict(zip(cells, targets, strict=True)) for targets in product(range(3), repeat=6))
    shortest = min(plain_length(table, sequences) for table in tables)
    result = mml.automaton(sequences)
    assert result.length == pytest.approx(plain_length(targets_of(result), sequences))
    assert result.length == pytest.approx(shortest) if result.states <= 3 else result.length < shortest


@pytest.mark.parametrize(("states", "symbols"), [(1, 3), (2, 2), (3, 1)])
def test_the_machines_of_each_size_have_no_more_than_their_share(states, symbols):
    rows = [(end, *to) for end in (0, None) for to in product([None, *range(states)], repeat=symbols)]
    total = 0
    for machine in product(rows[: len(rows) // 2] + rows[len(rows) // 2 + 1 :], repeat=states):
        order = [0]
        for state in order:
            order += [to for to in dict.fromkeys(machine[state][1:]) if to not in [None, *order]]
        # Each machine is counted once, in the order of a breadth-first walk.
        if order == list(range(states)):
            total += math.exp(-structure_length(np.not_equal(np.array(machine, object), None)))
    assert total == pytest.approx(1 / 2) if states == 1 else 0 < total < 2.0**-states


def test_the_lengths_of_all_datasets_are_those_of_a_code():
    pairs = [pair for pair in product(strings("a", 3), repeat=2) if any(pair)]
    assert sum(math.exp(-mml.automaton(pair).length) for pair in pairs) < 1


def test_any_sequence_has_a_probability_and_they_sum_to_at_most_one():
    result = mml.automaton(["ab", "", "ab", "abab"] * 5)
    assert result.states == 2
    texts = strings("abx", 5)
    log_prob = result.log_prob(texts)
    assert np.isfinite(log_prob).all()
    # Any other character is as likely as x.
    assert (0x110000 - 2.0) ** np.char.count(texts, "x") @ np.exp(log_prob) < 1
    # What is missing belongs to longer strings, since each step's probabilities sum to 1.
    predictor = result._predictor
    assert (predictor.by_arc + predictor.by_escape) @ [1, 1, 1, 0x110000] == pytest.approx(1)
    assert predictor.landings.sum(1) == pytest.approx(1)


def test_a_walk_finds_its_way_again_after_a_slip(reber):
    slipped, longer, right, right_longer = reber.log_prob(
        ["BTS?SXSE", "BTS?SSSSXSE", "BTSSXSE", "BTSSSSSXSE"]
    )
    assert slipped < right - 10
    assert longer - slipped == pytest.approx(right_longer - right, abs=0.05)


def test_samples_follow_the_probabilities(reber):
    drawn = reber.sample(4000, seed=1)
    assert drawn == reber.sample(4000, seed=1) != reber.sample(4000, seed=2)
    for text, count in Counter(drawn).most_common(4):
        expected = 4000 * np.exp(reber.log_prob([text])[0])
        assert abs(count - expected) < 4 * expected**0.5
    assert reber.sample(0) == [] and reber.log_prob([]).shape == (0,)


@pytest.mark.parametrize("seed", range(8))
def test_neither_order_nor_names_change_what_is_searched(seed):
    rng = np.random.default_rng(seed)
    # In the cycles every symbol looks like every other until one is singled out.
    cycles = [[0, 1], [1, 2], [2, 0], [3, 4], [4, 3], [5, 5]]
    sequences = [rng.integers(8, size=rng.integers(4)) for _ in range(9)] if seed % 2 else cycles
    names = rng.permutation(8)
    renamed = [names[sequences[place]] for place in rng.permutation(len(sequences))]
    one, other = (PrefixTree.of(canonical(read(given))) for given in (sequences, renamed))
    assert all(map(np.array_equal, one, other))


def test_renamed_symbols_give_the_same_automaton():
    renamed = [sentence.translate(str.maketrans("ABC", "zyx")) for sentence in reversed(GAINES)]
    one, other = mml.automaton(GAINES), mml.automaton(renamed)
    pd.testing.assert_frame_equal(
        one.to_frame().drop(columns="symbol"), other.to_frame().drop(columns="symbol")
    )
    assert one.log_prob(["ABBA?"]) == other.log_prob(["zyyz!"])


NUMBERS = [[1, 2, 2], [1, 2, 1], [2, 2, 2], [1, 2, 2]]
STEPS = pd.DataFrame({"id": np.repeat(range(4), 3), "symbol": np.ravel(NUMBERS)})


@pytest.mark.parametrize(
    "given",
    [
        tuple(map(tuple, NUMBERS)),
        np.array(NUMBERS, np.float32),
        [np.array(row, np.int8) for row in NUMBERS],
        [pd.Categorical(row) for row in NUMBERS],
        pd.Series(NUMBERS, index=[3, 3, 1, 0]),
        pd.DataFrame({"visits": NUMBERS}),
        pl.Series(NUMBERS),
        STEPS.groupby("id")["symbol"],
        map(iter, NUMBERS),
    ],
    ids=lambda given: type(given).__name__,
)
def test_data_as_users_hold_them(given):
    sequences = read(given)
    assert sequences.symbols == (1, 2)
    assert sequences.codes.tolist() == [code for row in NUMBERS for code in [*row, 0]]


def test_samples_are_of_the_kind_of_the_data():
    assert mml.automaton(np.array(["ab"] * 30)).sample(1) == ["ab"]
    assert mml.automaton([["go", 1, (2, 3)]] * 30).sample(1) == [["go", 1, (2, 3)]]


@pytest.mark.parametrize("sequences", [[""], ["", ""], ["a"], ["abcdefgh"], ["aaaa"], ["", "a"]])
def test_the_least_data(sequences):
    result = mml.automaton(sequences)
    assert result.states == 1
    assert result.length == pytest.approx(plain_length(defaultdict(int), sequences))
    assert np.isfinite(result.log_prob(["", "az"])).all()
    assert "1 state," in str(result)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ([], "no sequences"),
        ("abab", "one string"),
        (None, "must be a list"),
        ([1, 2, 1], r"pass \[sequence\]"),
        (["ab", None], "Sequence 1 is missing"),
        (pd.Series(["ab", np.nan]), "Sequence 1 is missing"),
        ([[], [1, np.nan]], "Sequence 1 has nan at position 1"),
        ([[1, 0.5]], "must be whole"),
        ([{"a", "b"}], "of type set"),
        ([[["a"], ["b"]]], "one label"),
        (Counter(["ab"]), "mapping"),
        (STEPS, "is a table"),
        (STEPS.groupby("id"), "is a table"),
        ([range(2001)], "2,001 distinct"),
        (["a" * grammar.MAX_SYMBOLS], "limit is 5,000,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(given, cause):
    with pytest.raises(mml.DataError, match=cause):
        mml.automaton(given)


def test_a_search_that_is_cut_short_says_so(monkeypatch):
    monkeypatch.setattr(search, "MAX_WORK", 0)
    assert "The search stopped" in str(mml.automaton(GAINES))


def test_it_pickles_and_shows_text_as_text(reber):
    copy = pickle.loads(pickle.dumps(reber))
    assert str(copy) == str(reber) and copy.log_prob(["BTXSE"]) == reber.log_prob(["BTXSE"])
    assert reber.to_frame().groupby("state")["probability"].sum().tolist() == pytest.approx([1] * 8)
    result = mml.automaton([["<b>", "$^^$"]] * 30)
    assert "<b>" not in result._repr_html_() and "&lt;b&gt;" in result._repr_html_()
    ax = result.plot(Figure().subplots())
    ax.figure.draw_without_rendering()
    assert {"$^^$: 1", "end"} < {text.get_text() for text in ax.texts}


def test_a_machine_whose_states_no_recent_symbols_reveal_is_found_from_one_sequence():
    machine = [
        {"a": 0, "b": 3},
        {"a": 3, "b": 5},
        {"a": 5, "c": 0},
        {"a": 1, "c": 1},
        {"b": 2, "c": 4},
        {"a": 4, "c": 2},
    ]
    sequences = walks(machine, 1, 0, 800)
    targets = {(state, symbol): to for state, arcs in enumerate(machine) for symbol, to in arcs.items()}
    found = mml.automaton(sequences)
    assert (found.states, found.length) == (6, pytest.approx(plain_length(targets, sequences)))
