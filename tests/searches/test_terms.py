"""`select_terms`."""

import pickle
from itertools import combinations, combinations_with_replacement
from math import comb

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmljax as mml
from mmljax.searches.terms import products as candidates
from mmljax.searches.terms.subsets import naming, regression_length

LINEAR = mml.models.linear_regression()
RANDOM = np.random.default_rng(0)
X, NOISE = RANDOM.normal(size=(60, 4)) + 1, RANDOM.normal(size=60)
TRUE = [(0, 3), (1,), (2, 2)]


def columns(x, terms):
    return np.column_stack([x[:, term].prod(1) for term in terms] or [np.zeros((len(x), 0))])


def correlated(random, n, k, correlation):
    return random.multivariate_normal(np.zeros(k), correlation ** np.abs(np.arange(k) - np.c_[:k]), n)


Y = 2 + columns(X, TRUE) @ [1, -2, 0.5] + NOISE / 2


@pytest.mark.parametrize("noise", [1e-7, 0.5, 1.5])
@pytest.mark.slow
def test_it_is_the_regression_on_the_terms_plus_their_names(noise):
    y = Y + (noise - 0.5) * NOISE
    found = mml.select_terms(y, X)
    fit = mml.fit(LINEAR, y, columns(X, found.terms))
    assert found.terms == TRUE and found.naming == pytest.approx(np.log(2**4 * comb(14, 3)))
    assert found.length == pytest.approx(fit.length + found.naming, abs=1e-6)
    ours, theirs = found.to_frame(), fit.to_frame()[:-1]
    assert ours["estimate"].to_numpy() == pytest.approx(theirs["estimate"], abs=1e-5 * noise)
    assert found.stderr == pytest.approx(theirs["stderr"], rel=1e-5)
    assert found.sd == pytest.approx(fit.params["sd"], rel=1e-5)
    assert found.predict(X[:3]) == pytest.approx(fit.predict(columns(X[:3], TRUE)), abs=1e-5 * noise)


def test_the_names_form_a_code():
    assert sum(comb(40, k) * np.exp(-naming(k, 40)) for k in range(41)) == pytest.approx(1 - 2.0**-41)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sampled_from([0, 3, 100]), st.sampled_from([12, 40]))
def test_it_finds_what_enumeration_does(seed, mean, n):
    random = np.random.default_rng(seed)
    x = correlated(random, n, 3, 0.9) + mean
    every = columns(x, [term for k in (1, 2) for term in combinations_with_replacement(range(3), k)])
    y = every @ (random.normal(size=9) * (random.random(9) < 0.4)) + random.normal(size=n) / 5
    every, centred, lengths = (every - every.mean(0)) / every.std(0), (y - y.mean()) / y.std(), []
    for subset in (list(subset) for k in range(10) for subset in combinations(range(9), k)):
        residuals = centred - every[:, subset] @ np.linalg.lstsq(every[:, subset], centred)[0]
        lengths.append(regression_length(n, len(subset), np.mean(residuals**2)) + naming(len(subset), 9))
    assert mml.select_terms(y, x).length == pytest.approx(min(lengths) + n * np.log(y.std()), abs=1e-5)


def test_terms_that_explain_nothing_alone_are_found():
    random = np.random.default_rng(1)
    x, noise = random.normal(size=(200, 12)), random.normal(size=200) / 3
    shifted, twins = x + 20, np.column_stack([x[:, :-1], x[:, 0] + x[:, -1] / 100])
    assert mml.select_terms(x[:, 2] * x[:, 7] + noise, shifted).terms == [(2,), (2, 7), (7,)]
    assert mml.select_terms(x[:, -1] + noise, twins).terms == [(0,), (11,)]
    crossed = [(0, 1), (2, 3), (4, 5)]
    assert mml.select_terms(columns(shifted, crossed).sum(1) + noise, shifted).terms == crossed


def test_noise_gives_no_terms():
    found = mml.select_terms(NOISE, X)
    assert found.terms == [] and found.length == pytest.approx(found.null_length)
    assert found.predict(X[:2]) == pytest.approx([NOISE.mean()] * 2)
    assert found.sd == pytest.approx(NOISE.std(ddof=1))


def test_other_degrees():
    assert mml.select_terms(X[:, 1] + NOISE / 4, X, degree=1).terms == [(1,)]
    assert mml.select_terms(X[:, 0] ** 2 * X[:, 2] + NOISE / 4, X, degree=3).terms == [(0, 0, 2)]


def test_units_change_nothing():
    units, plain = np.array([1e9, -1e-9, 1e60, 7]), mml.select_terms(Y, X)
    moved = mml.select_terms(1e-9 * (Y + 1e6), X * units)
    assert moved.terms == TRUE and moved.length + 60 * np.log(1e9) == pytest.approx(plain.length, abs=1e-6)
    assert moved.predict(X * units) * 1e9 - 1e6 == pytest.approx(plain.predict(X), abs=1e-6)


def test_constant_and_repeated_columns_add_no_candidates():
    found = mml.select_terms(Y, np.column_stack([np.full(60, 0.1), X, -0.3 * X[:, 2], np.zeros(60)]))
    assert found.terms == [(1, 4), (2,), (3, 3)] and found.candidates == 14
    assert found.length == pytest.approx(mml.select_terms(Y, X).length)


def test_indicators_have_no_squares():
    dummies = np.eye(3)[np.arange(60) % 3]
    found = mml.select_terms(3 * dummies[:, 1] + NOISE / 4, dummies)
    assert found.terms == [(1,)] and found.candidates == 3


def test_an_exact_fit_takes_no_more_terms():
    found = mml.select_terms(Y - NOISE / 2, X)
    assert found.terms == TRUE and found.exact and "exactly" in str(found)
    assert found.coefficients == pytest.approx([1, -2, 0.5], rel=1e-12) and found.sd < 1e-11


@pytest.mark.parametrize("n", [2, 3, 5])
def test_a_few_rows_leave_one_for_the_noise(n):
    found = mml.select_terms(Y[:n], X[:n])
    assert len(found.terms) <= n - 2 and found.length <= found.null_length and found.sd > 0


def test_many_rows_are_factorised_in_blocks(monkeypatch):
    whole = mml.select_terms(Y, X)
    monkeypatch.setattr(candidates, "BLOCK_ELEMENTS", 1)
    blocked = mml.select_terms(Y, X)
    assert (blocked.length, blocked.intercept) == pytest.approx((whole.length, whole.intercept))


@pytest.mark.parametrize("form", [pd.DataFrame, dict])
def test_named_columns(form):
    frame = pd.DataFrame(X, columns=["dose", "age", "<b>", "area"])
    found = pickle.loads(pickle.dumps(mml.select_terms(pd.Series(Y), form(frame))))
    assert found.terms == TRUE and found.names == ["dose*area", "age", "<b>^2"]
    assert "dose*area" in str(found) and "&lt;b&gt;^2" in found._repr_html_()
    assert found.predict(frame.iloc[:, ::-1]) == pytest.approx(mml.select_terms(Y, X).predict(X))


@pytest.mark.parametrize(
    ("y", "x", "cause"),
    [
        (np.r_[np.nan, Y[1:]], X, "missing value"),
        (Y, np.where(X > 3, np.inf, X), "infinite value"),
        (Y[1:], X, "lengths differ"),
        (0 * Y + 0.1, X, "constant"),
        (X, X, "one number for each row"),
        (Y, X + 1e9, "Column 0 .* Centre it"),
        (Y, X * 1e200, "Rescale"),
        (pd.Series(Y)[::-1], pd.DataFrame(X), "indexes"),
    ],
)
def test_bad_data_are_refused_by_cause(y, x, cause):
    with pytest.raises(mml.DataError, match=cause):
        mml.select_terms(y, x)


def test_the_limits_are_stated():
    with pytest.raises(ValueError, match="at most 4"):
        mml.select_terms(Y, X, degree=5)
    with pytest.raises(mml.ModelError, match="limit is 10,000"):
        mml.select_terms(Y, np.tile(X, 50))
