"""A user's own model of categories takes labels in `y`."""

import pickle

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest

import mmljax as mml

CODES = np.repeat([0, 1, 2], [5, 9, 2])
SIZES = ["small", "medium", "large"]
WORDS = np.array(SIZES)[CODES]
OWN = mml.Model(
    {"p": dist.Dirichlet(np.ones(3))},
    lambda theta, y: jnp.log(theta["p"][y]),
    params={"p": mml.simplex(3)},
    support=mml.categories(3),
)
ESTIMATES = np.array([5.5, 9.5, 2.5]) / 17.5


def test_text_is_sorted_and_a_categorical_keeps_its_order():
    fit = mml.fit(OWN, list(WORDS))
    assert fit.model.labels == ("large", "medium", "small") and fit.names[0] == "p[large]"
    np.testing.assert_allclose(fit.params["p"], ESTIMATES[::-1], atol=1e-5)
    for y in pd.Categorical(WORDS, SIZES, ordered=True), pl.Series(WORDS, dtype=pl.Enum(SIZES)), CODES:
        np.testing.assert_allclose(mml.fit(OWN, y).params["p"], ESTIMATES, atol=1e-5)
    scores = mml.fit(OWN, pd.Categorical(CODES + 1))
    assert scores.model.labels == (1, 2, 3) and scores.length == pytest.approx(fit.length)


def test_new_data_and_draws_have_the_labels_of_the_fit():
    fit = pickle.loads(pickle.dumps(mml.fit(OWN, pd.Categorical(WORDS, SIZES))))
    reordered = pd.Categorical(["large", "small"])
    np.testing.assert_allclose(np.exp(fit.log_prob(reordered)), ESTIMATES[[2, 0]], atol=1e-5)
    assert list(mml.sample(fit.model, {"p": [0, 0, 1]}, n=2)) == ["large"] * 2
    assert mml.fit(fit.model, WORDS).model.labels == tuple(SIZES)
    assert "'small', 'medium', 'large'" in str(fit)
    with pytest.raises(mml.DataError, match="'huge' at row 1"):
        fit.log_prob(["small", "huge"])


def test_labels_that_do_not_match_the_categories_are_refused():
    with pytest.raises(mml.DataError, match="Declare all of them"):
        mml.fit(OWN, WORDS[:10])
    with pytest.raises(mml.DataError, match="4 labels"):
        mml.fit(OWN, [*WORDS, "huge"])
    with pytest.raises(mml.DataError, match="row 16"):
        mml.fit(OWN, [*WORDS, None])


@pytest.mark.slow
def test_a_batch_shares_its_labels():
    fits = mml.fit_many(OWN, [WORDS, WORDS[5:], [*WORDS, None], WORDS[:14]])
    assert list(fits.status) == ["ok", "ok", "missing_data", "ok"]
    np.testing.assert_allclose(fits.params["p"][1], np.array([2.5, 9.5, 0.5]) / 12.5, atol=1e-5)
    assert list(mml.fit_many(OWN, [[], [np.nan], [], WORDS]).ok) == [False, False, False, True]


@pytest.mark.slow
def test_two_labels_and_booleans_in_programs_and_comparisons():
    def program(x=None, y=None):
        numpyro.sample("y", dist.Bernoulli(logits=numpyro.sample("b", dist.Normal(0, 2)) * x), obs=y)

    def coupled(x=None, y=None):
        program(x - x.mean(), y)

    x = np.linspace(-2, 2, 40)
    is_yes = np.random.default_rng(0).logistic(x) > 0
    words = np.where(is_yes, "yes", "no")
    models = {
        "program": mml.Model.from_numpyro(program),
        "coupled": mml.Model.from_numpyro(coupled),
        "level": mml.Model.from_distributions({"p": dist.Beta(1, 1)}, lambda t: dist.Bernoulli(t["p"])),
    }
    fits = mml.compare(models, words, x).fits
    assert fits["level"].params["p"] == pytest.approx((is_yes.sum() + 0.5) / 41, abs=1e-5)
    expected = mml.fit(models["program"], is_yes, x).params["b"]
    assert [fits[name].params["b"] for name in ("program", "coupled")] == pytest.approx(
        [expected] * 2, abs=1e-4
    )


@pytest.mark.slow
def test_columns_share_their_labels_which_name_no_other_vector():
    model = mml.Model(
        {"p": dist.Beta(1, 1)},
        lambda theta, y: dist.Bernoulli(theta["p"]).log_prob(y).sum(),
        params={"p": mml.interval(0, 1, 2)},
        support=mml.binary(2),
    )
    table = pd.DataFrame({"a": ["yes", "no", "no"], "b": ["yes"] * 3})
    fit = mml.fit(model, table)
    assert fit.names == ["p[0]", "p[1]"] and fit.model.labels == ("no", "yes")
    np.testing.assert_allclose([fit.params["p"], fit.predict()], [[1.5 / 4, 3.5 / 4]] * 2, atol=1e-5)
    with pytest.raises(mml.DataError, match="2 columns that share their labels"):
        mml.fit(model, table.assign(b=["f", "m", "f"]))


def test_an_ordinal_model_refuses_an_order_that_nobody_chose():
    model = mml.Model.from_distributions(
        lambda theta: 0.0, lambda theta: dist.OrderedLogistic(0.0, theta["c"]), params={"c": mml.ordered(2)}
    )
    conflicting = [pd.Categorical(WORDS, order, ordered=True) for order in (SIZES, SIZES[::-1])]
    for ys in [WORDS], conflicting:
        with pytest.raises(mml.DataError, match="only their alphabetical order"):
            mml.fit_many(model, ys)


def test_the_states_of_a_hidden_markov_model_keep_their_components_labels():
    component = mml.fit(OWN, pd.Categorical(WORDS, SIZES)).model
    assert mml.hidden_markov(component, 2).labels == tuple(SIZES)
