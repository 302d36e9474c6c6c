import dataclasses

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

import mmljax as mml
from mmljax.host import sources

COIN = mml.Model.from_distributions({"p": dist.Beta(1, 1)}, lambda t: dist.Bernoulli(t["p"]))
COINS = {"fair": COIN.fix(p=0.5), "biased": COIN}
MEAN = mml.Model.from_distributions({"mu": dist.Uniform(-10, 10)}, lambda t: dist.Normal(t["mu"], 1))
MEANS = {"null": MEAN.fix(mu=0), "free": MEAN}
FLIPS = np.repeat([1, 0], [21, 9])


def binomial_length(heads, n):
    p = (heads + 0.5) / (n + 1)
    return np.log(n / (12 * p * (1 - p))) / 2 + 0.5 - heads * np.log(p) - (n - heads) * np.log1p(-p)


def test_lengths_probabilities_and_criteria_have_their_closed_forms():
    result = mml.compare(COINS, FLIPS, prior={"biased": 0.25, "fair": 0.75})
    lengths = np.array([30 * np.log(2) - np.log(0.75), binomial_length(21, 30) - np.log(0.25)])
    assert list(result.lengths.values()) == pytest.approx(lengths, abs=1e-6)
    assert list(result.probabilities.values()) == pytest.approx(scipy.special.softmax(-lengths), abs=1e-6)
    assert result.best == list(COINS)[lengths.argmin()]
    frame = result.to_frame()
    deviance = -2 * np.array([scipy.stats.bernoulli.logpmf(FLIPS, p).sum() for p in (0.5, 0.7)])
    assert frame["model"].tolist() == ["fair", "biased"]
    np.testing.assert_allclose(frame["assertion"] + frame["detail"], lengths, atol=1e-6)
    np.testing.assert_allclose(frame["aic"], deviance + np.array([0, 2]), atol=1e-6)
    np.testing.assert_allclose(frame["bic"], deviance + np.array([0, np.log(30)]), atol=1e-6)
    assert "5-6 nits is strong evidence" in " ".join(str(result).split())
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.best = "fair"


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.integers(2, 32), st.sampled_from([0.999, 1.001]))
def test_the_test_of_a_mean_flips_at_its_threshold(n, factor):
    z = factor * np.sqrt(np.log(n * np.e * 20**2 / 12))
    assert mml.compare(MEANS, np.linspace(-1, 1, n) + z / np.sqrt(n)).best == (
        "null" if factor < 1 else "free"
    )


def test_labels_of_any_type_are_kept_and_escaped():
    labels = [(0, 1), "<b>&", 3, frozenset("a")]
    result = mml.compare(dict(zip(labels, [COIN, *[COINS["fair"]] * 3], strict=True)), FLIPS)
    assert result.best == (0, 1)
    assert result.to_frame()["model"].tolist() == labels
    assert "&lt;b&gt;&amp;" in result._repr_html_()
    assert "<b>" not in result._repr_html_()


@pytest.mark.slow
def test_criteria_come_from_the_data_as_they_were(monkeypatch):
    y = FLIPS.astype(float)
    expected, small = mml.compare(COINS, y).to_frame(), mml.compare(COINS, y)
    monkeypatch.setattr(sources, "COPIED_BYTES", 0)
    ys = np.array([y, y])
    pd.testing.assert_series_equal(mml.compare_many(COINS, ys)[1].to_frame()["aic"], expected["aic"])
    large = mml.compare_many(COINS, ys)
    y[:5] = ys[:, :5] = 0
    pd.testing.assert_frame_equal(small.to_frame(), expected)
    assert large.to_frame()["aic"].isna().all()
    assert large.to_frame()["ml_status"].str.contains("changed").all()


def test_where_maximum_likelihood_fails_the_reason_is_given():
    model = mml.Model.from_distributions({"b": dist.Normal(0, 2)}, lambda t: dist.Bernoulli(logits=t["b"]))
    result = mml.compare({"logit": model, "fair": COINS["fair"]}, np.ones(12))
    frame = result.to_frame()
    assert frame["aic"].isna().tolist() == [True, False]
    assert frame["ml_status"][0] == "diverged"
    assert "diverged" in str(result)


@pytest.mark.parametrize(
    "prior",
    [
        [0.5, 0.5],
        {"fair": 1.0},
        {"fair": 1, "biased": 3},
        {"fair": 1, "biased": 0},
        {"fair": np.nan, "biased": 1},
    ],
)
def test_a_bad_prior_over_models_is_refused(prior):
    with pytest.raises(mml.ModelError, match="`prior`"):
        mml.compare(COINS, FLIPS, prior=prior)


@pytest.mark.parametrize("models", [{}, [COIN], {"a": 1}])
def test_bad_models_are_refused(models):
    with pytest.raises(mml.ModelError, match="`models`"):
        mml.compare(models, FLIPS)


@pytest.mark.parametrize(
    ("log_prior", "fault"), [(lambda t: 0.0, "improper"), (lambda t: -(t["mu"] ** 2) / 2, "2.51")]
)
def test_a_prior_that_is_not_normalised_is_refused(log_prior, fault):
    model = mml.Model.from_distributions(log_prior, MEAN.distribution_function, params={"mu": mml.real()})
    with pytest.raises(mml.ModelError, match=f"'vague'.*{fault}"):
        mml.compare({"free": MEAN, "vague": model}, [0.1, 0.2])


def test_densities_meet_probabilities_only_through_accuracy():
    models = {"fair": COINS["fair"], "normal": MEANS["null"]}
    with pytest.raises(mml.ModelError, match=r"'normal' treats as continuous.*'fair'.*`accuracy`"):
        mml.compare(models, FLIPS)
    frame = mml.compare(models, FLIPS, accuracy=0.5).to_frame()
    cells = scipy.stats.norm.cdf(FLIPS + 0.25) - scipy.stats.norm.cdf(FLIPS - 0.25)
    expected = np.array([30 * np.log(2), -np.log(cells).sum()])
    np.testing.assert_allclose(frame["detail"], expected)
    np.testing.assert_allclose(frame["aic"], 2 * expected)


def test_a_model_without_covariates_ignores_those_of_its_rivals():
    given = mml.Model.from_distributions({}, lambda t, x: dist.Bernoulli(x))
    x = np.where(FLIPS, 0.9, 0.2)
    lengths = mml.compare({"fair": COINS["fair"], "given": given}, FLIPS, x).lengths
    assert list(lengths.values()) == pytest.approx([31 * np.log(2), -np.log(0.9**21 * 0.8**9 / 2)])
    with pytest.raises(mml.ModelError, match="does not take it"):
        mml.compare(COINS, FLIPS, x)


def test_a_failure_names_its_model():
    impossible = mml.Model(lambda t: 0.0, lambda t, y: jnp.log(1 - y), params={}, support=mml.binary())
    with pytest.raises(mml.FitError, match="'never'") as caught:
        mml.compare({"biased": COIN, "never": impossible}, FLIPS)
    assert not caught.value.fit.ok
    with pytest.raises(mml.DataError, match=r"'fair'.*outside"):
        mml.compare(COINS, [0, 2])


@pytest.mark.slow
def test_a_batch_gives_each_dataset_its_own_comparison():
    ys = np.array([FLIPS, np.arange(30) % 2, FLIPS, np.arange(30) < 4], float)
    ys[2, 0] = np.nan
    batch = mml.compare_many(COINS, ys)
    assert batch.best.tolist() == ["biased", "fair", None, "biased"]
    assert batch.status.tolist() == ["ok", "ok", "missing_data", "ok"]
    assert np.isnan(batch.probabilities["fair"]).tolist() == (~batch.ok).tolist()
    for index in (0, 1, 3):
        pd.testing.assert_frame_equal(batch[index].to_frame(), mml.compare(COINS, ys[index]).to_frame())
    assert batch[batch.ok][-1].to_frame().equals(batch[3].to_frame())
    assert batch.to_frame()["dataset"].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert "3 of 4" in str(batch)
    assert "FAILED" in str(batch[2])
    assert "missing_data" in batch._repr_html_()


@pytest.mark.slow
def test_absences_from_school_are_overdispersed(data_dir):
    days = pd.read_csv(data_dir / "real" / "quine.csv")["Days"]
    model = mml.Model.from_distributions(
        {"mean": dist.Exponential(0.05), "size": dist.LogNormal(0, 2)},
        lambda t: dist.NegativeBinomial2(t["mean"], t["size"]),
    )
    poisson = mml.Model.from_distributions(
        {"mean": dist.Exponential(0.05)}, lambda t: dist.Poisson(t["mean"])
    )
    result = mml.compare({"Poisson": poisson, "negative binomial": model}, days)
    assert result.best == "negative binomial"
    assert result.lengths["Poisson"] - result.lengths["negative binomial"] > 700


def test_the_error_is_that_of_the_first_model_at_fault_however_long_it_takes():
    improper = mml.Model(
        lambda theta: 0.0, lambda theta, y: -((y - theta["mu"]) ** 2), params={"mu": mml.real()}
    )
    unreadable = mml.models.multivariate_normal(2)
    with pytest.raises(mml.ModelError, match=r"Model 'first'.*improper"):
        mml.compare({"first": improper, "second": improper, "third": unreadable}, [0.5, 1.5])
    with pytest.raises(mml.DataError, match="Model 'first'"):
        mml.compare({"first": unreadable, "second": improper}, [0.5, 1.5])
