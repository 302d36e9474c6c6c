import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import mmljax as mml
from tests.studies.cases import NORMAL, assert_same, coded

KNOWN = NORMAL.fix(mu=0, sd=1)
CANDIDATES = {"NA": KNOWN, ("free", 2): NORMAL}
OPTIONS = {
    "truth": {"mu": 0.5, "sd": 1},
    "n": 10,
    "replicates": 200,
    "candidates": CANDIDATES,
    "criteria": {"mine": lambda model, params, y, x: jnp.abs(y[0] - params.get("mu", 0))},
    "metrics": {"size": lambda model, params, truth: len(model.params)},
}


@pytest.fixture(scope="module")
def study():
    return mml.simulate(NORMAL, **OPTIONS)


@pytest.fixture(scope="module")
def ys(study):
    return np.array([study.dataset(replicate)[0] for replicate in range(200)])


def test_mml_chooses_as_compare_does(study, ys):
    rows, compared = study.to_frame().query("method == 'mml'"), mml.compare_many(CANDIDATES, ys)
    assert list(rows["choice"]) == list(compared.best) and rows["choice"].nunique() == 2
    np.testing.assert_allclose(rows["length"], np.minimum(*compared.lengths.values()), rtol=1e-12)


def test_criteria_follow_their_formulas(study, ys):
    n, frame, summary = 10, study.to_frame(extras=True), study.summary().set_index("method")
    gain = (ys**2).sum(1) - n * np.log(ys.var(1)) - n
    penalties = {"aic": 4, "aicc": 4 + 12 / (n - 3), "bic": 2 * np.log(n), "hq": 4 * np.log(np.log(n))}
    free = {name: gain > penalty for name, penalty in penalties.items()}
    free["mine"] = abs(ys[:, 0] - ys.mean(1)) < abs(ys[:, 0])
    assert list(summary.index) == ["mml", *free]
    for name, chosen in free.items():
        rows = frame[frame["method"] == name]
        assert list(rows["choice"]) == [("free", 2) if flag else "NA" for flag in chosen]
        np.testing.assert_allclose(rows["mu"], np.where(chosen, ys.mean(1), np.nan), atol=1e-5)
        np.testing.assert_array_equal(rows["size"], 2 * chosen)
        np.testing.assert_allclose(rows["_kl"][~chosen], 0.5**2 / 2)
        assert summary.loc[name, "choice_('free', 2)"] == pytest.approx(chosen.mean())
        assert summary.loc[name, "choice_NA_mcse"] == pytest.approx(chosen.std(ddof=1) / np.sqrt(200))


def test_choices_survive_storage(study, tmp_path):
    mml.simulate(NORMAL, **OPTIONS, path=tmp_path, chunk_size=70)
    assert_same(study, mml.Study.open(tmp_path))


def test_a_failed_candidate_fails_the_row_and_is_named():
    def generate(key, n):
        y = jax.random.normal(key, (n,))
        return jnp.where(y[0] > 1, y[0], y), None

    criteria = {"nan": lambda model, params, y, x: jnp.log(y[0])}
    study = mml.simulate(
        None,
        generate=generate,
        n=10,
        replicates=30,
        candidates=CANDIDATES,
        methods=["bic"],
        criteria=criteria,
    )
    first = np.array([study.dataset(replicate)[0][0] for replicate in range(30)])
    rows = study.to_frame().query("method == 'bic'")
    assert (first > 1).any() and list(rows["ok"]) == list(rows["choice"].notna()) == list(first <= 1)
    counts = study.failures().groupby(["method", "candidate"], sort=False)["count"].sum().to_dict()
    assert counts == {
        ("bic", ("free", 2)): np.sum(first > 1),
        ("nan", ("free", 2)): np.sum(first > 1),
        ("nan", "NA"): np.sum(first < 0),
    }
    np.testing.assert_allclose(
        study.summary()[["failure_rate", "choice_NA", "choice_('free', 2)"]].sum(axis=1), 1
    )


def test_a_candidate_too_large_for_a_criterion_loses_even_if_its_fit_fails():
    wide = coded(500, lambda y, weights: mml.Coded({"mu": np.nan}), methods=("ml",))
    candidates = {"wide": wide, "known": KNOWN}
    study = mml.simulate(KNOWN, truth={}, n=10, replicates=3, candidates=candidates, methods=["aic", "aicc"])
    assert list(study.to_frame()["choice"]) == [None, "known"] * 3
    # Its many parameters do not leave a chunk, and so a file, with room for only a few replicates.
    assert study.job.capacity(10) >= 128


def test_the_standard_criteria_are_left_out_if_a_code_has_no_maximum_likelihood():
    own = coded((), lambda y, weights: mml.Coded({"mu": 0.0}, 0.0, 14.0))
    options = {"truth": {}, "n": 10, "replicates": 20, "candidates": {"known": KNOWN, "own": own}}
    study = mml.simulate(KNOWN, **options)
    known = [-stats.norm.logpdf(study.dataset(replicate)[0]).sum() for replicate in range(20)]
    np.testing.assert_allclose(study.to_frame()["length"], np.minimum(known, 14) + np.log(2))
    with pytest.raises(mml.ModelError, match="'bic' needs a fit by 'ml', but the own code of model 'own'"):
        mml.simulate(KNOWN, **options, methods=["mml", "bic"])


def test_what_compare_refuses_is_refused():
    flat = mml.Model.from_distributions(
        lambda t: 0.0, lambda t: dist.Normal(t["mu"]), params={"mu": mml.real()}
    )
    counts = mml.Model.from_distributions({}, lambda theta: dist.Poisson(3.0))
    for other, message in (
        (flat, "'other': The prior is improper"),
        (counts, "'known' treats as continuous"),
    ):
        with pytest.raises(mml.ModelError, match=message):
            mml.simulate(KNOWN, truth={}, n=10, replicates=5, candidates={"known": KNOWN, "other": other})
    with pytest.raises(ValueError, match="must be one of"):
        mml.simulate(KNOWN, truth={}, n=10, replicates=5, candidates=CANDIDATES, methods=["map"])
