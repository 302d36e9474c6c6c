"""Stored rows are shown, or added to, only by the code that gives them."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax.scipy import stats

import mmljax as mml
from mmljax.studies import dispatch, fingerprint, trial
from tests.studies.cases import assert_same, quick, snapshot

# Release 0.1.0 wrote this, from `quick(methods={"=1+1": rarely(jnp.max)}, replicates=RARE)`.
RELEASED = Path(__file__).parent / "version_1_released"
# Among this many replicates a few meet the rare branches below, and none of the first or last few does.
RARE = 120


def rarely(extreme):
    return lambda y: {"mu": jnp.where(y.max() > 6.5, extreme(y), y.mean()), "sd": y.std()}


def estimated(extreme, **options):
    return quick(**{"methods": {"=1+1": rarely(extreme)}, "replicates": RARE} | options)


def upgrade(monkeypatch):
    monkeypatch.setattr(fingerprint, "_versions", lambda: ["a later release"])


@pytest.fixture
def computed(monkeypatch):
    """The number of replicates in each chunk that is computed."""
    counts, run = [], dispatch.run_trials

    def counting(job, span):
        counts.append(span.stop - span.start)
        return run(job, span)

    monkeypatch.setattr(dispatch, "run_trials", counting)
    return counts


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("replicates", [RARE, 2 * RARE])
def test_an_estimator_that_changed_in_a_rare_branch_is_refused(tmp_path, released, replicates):
    path = tmp_path / "study"
    shutil.copytree(RELEASED, path) if released else estimated(jnp.max, path=path)
    before = snapshot(path)
    with pytest.raises(ValueError, match=r"'mu' differs for the method '=1\+1' in replicate"):
        estimated(jnp.min, path=path, replicates=replicates)
    assert snapshot(path) == before


def test_a_sampler_that_changed_in_a_rare_branch_is_refused(tmp_path):
    def model(extreme):
        class Tailed(dist.Normal):
            def sample(self, key, sample_shape=()):
                y = super().sample(key, sample_shape)
                return jnp.where(y > 6.5, extreme(y, -y), y)

        priors = {"mu": dist.Normal(0, 10), "sd": dist.Exponential(0.1)}
        return mml.Model.from_distributions(priors, lambda theta: Tailed(theta["mu"], theta["sd"]))

    quick(model(jnp.maximum), path=tmp_path, replicates=RARE)
    with pytest.raises(ValueError, match="does not give its rows"):
        quick(model(jnp.minimum), path=tmp_path, replicates=RARE)


def test_a_released_study_opens_whole_and_is_checked_once_to_be_extended(tmp_path, computed):
    path = shutil.copytree(RELEASED, tmp_path / "study")
    before = snapshot(path)
    (file,) = path.glob("chunk-*")
    stored = pd.read_csv(file)
    for study in (mml.Study.open(path), estimated(jnp.max, path=path)):
        pd.testing.assert_frame_equal(
            study.to_frame()[["method", "mu"]], stored[["method", "mu"]], rtol=1e-12
        )
    assert snapshot(path) == before
    for replicates, most in ((150, RARE + 30), (160, 2 * 16 + 10), (160, 0)):
        computed.clear()
        study = estimated(jnp.max, path=path, replicates=replicates)
        assert sum(computed) == most
    pd.testing.assert_frame_equal(study.to_frame(), estimated(jnp.max, replicates=160).to_frame())
    assert_same(mml.Study.open(path), study)
    assert snapshot(path)[file.name] == before[file.name]
    assert json.loads((path / "study.json").read_text())["version"] == 1


@pytest.mark.parametrize("upgraded", [False, True])
def test_rows_that_the_library_now_gives_otherwise_are_not_extended(tmp_path, monkeypatch, upgraded):
    first = quick(path=tmp_path)
    before = snapshot(tmp_path)
    monkeypatch.setattr(
        trial._Replicates, "_divergence_at_limit", lambda self, place, fit, rows: np.ones(len(rows))
    )
    if upgraded:
        upgrade(monkeypatch)
        with pytest.warns(UserWarning, match="'_kl' differs.*These are the stored rows"):
            again = quick(path=tmp_path)
        assert_same(again, first)
        assert "stored by another version" in str(again)
    with pytest.raises(ValueError, match=r"'_kl' differs.*Study\.open"):
        quick(path=tmp_path, replicates=101)
    assert snapshot(tmp_path) == before
    assert_same(mml.Study.open(tmp_path), first)


@pytest.mark.slow
def test_a_revised_default_prior_is_told_from_a_users_new_prior(tmp_path, monkeypatch):
    def prior(sd):
        return mml.Prior(lambda mean: stats.norm.logpdf(mean, 0, sd))

    def run(model, **options):
        return quick(model, truth={"mean": 1, "sd": 2}, methods=["map"], path=tmp_path, **options)

    first = run(mml.models.normal())
    before = snapshot(tmp_path)
    upgrade(monkeypatch)
    with pytest.raises(ValueError, match="differs in its model"):
        run(mml.models.normal(mean=prior(1)))
    default = prior(1)
    default.log_density.__module__ = "mmljax.models.priors"
    revised = mml.models.normal(mean=default)
    with pytest.warns(UserWarning, match="These are the stored rows"):
        assert_same(run(revised), first)
    with pytest.raises(ValueError, match="does not give its rows"):
        run(revised, replicates=101)
    assert snapshot(tmp_path) == before


@pytest.mark.slow
def test_a_likelihood_that_changed_in_a_rare_branch_is_refused_after_an_upgrade(tmp_path, monkeypatch):
    def run(extreme):
        model = mml.Model(
            {"mu": dist.Normal(0, 10)},
            lambda theta, y: stats.norm.logpdf(jnp.where(y > 6.5, extreme(y, 6.5), y), theta["mu"], 2),
            params={"mu": mml.real()},
            sample=lambda key, theta: theta["mu"] + 2 * jax.random.normal(key),
            fisher=lambda theta: 0.25,
        )
        return quick(model, truth={"mu": 1}, methods=["ml"], replicates=RARE, path=tmp_path)

    run(jnp.maximum)
    upgrade(monkeypatch)
    with pytest.raises(ValueError, match="'mu' differs for the method 'ml'"):
        run(jnp.minimum)


def test_a_callback_is_never_taken_on_trust(tmp_path):
    shift = [0.0]

    def estimate(y):
        def outside(top):
            return np.where(top > 6.5, shift[0], 0.0).astype(np.float32)

        kind = jax.ShapeDtypeStruct((), np.float32)
        extra = jax.pure_callback(outside, kind, y.max().astype(np.float32), vmap_method="expand_dims")
        return {"mu": y.mean() + extra, "sd": y.std()}

    options = {"methods": {"called": estimate}, "replicates": RARE, "path": tmp_path}
    assert_same(quick(**options), quick(**options))
    shift[0] = 1.0
    with pytest.raises(ValueError, match="does not give its rows"):
        quick(**options)


@pytest.mark.slow
def test_a_prior_that_is_no_longer_declared_vague_is_refused(tmp_path):
    def run(vague):
        prior = mml.Prior(lambda mu: stats.norm.logpdf(mu, 0, 0.3), vague=vague)
        model = mml.Model.from_distributions(
            {"mu": prior}, lambda theta: dist.Normal(theta["mu"], 1), params={"mu": mml.real()}
        )
        return quick(model, truth={"mu": 1}, methods=["map"], path=tmp_path)

    run(True)
    with pytest.raises(ValueError, match="'_covered_mu' differs"):
        run(False)
