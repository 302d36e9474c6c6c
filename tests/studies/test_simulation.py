import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import mmljax as mml
from mmljax.core import programs
from tests.studies.cases import (
    DOSES,
    LINE,
    LOCATION,
    NORMAL,
    TRUTH,
    assert_same,
    coded,
    mean,
    moments,
    quick,
    slope,
)

pytestmark = pytest.mark.slow

METHODS = {"mml": "mml", "ml": "ml", "moments": moments}
METRICS = {"ratio": lambda model, params, truth: params["sd"] / truth["sd"]}


@pytest.fixture(scope="module")
def study():
    return quick(replicates=4000, methods=METHODS, metrics=METRICS)


def test_the_frame_has_the_promised_rows_and_columns(study):
    frame = study.to_frame()
    assert list(frame) == [
        *["setting", "n", "replicate", "method", "ok", "status", "code", "length", "choice"],
        *["mu", "sd", "true_mu", "true_sd", "stderr_mu", "stderr_sd", "ratio"],
    ]
    assert list(frame["method"]) == list(METHODS) * 4000
    np.testing.assert_array_equal(frame["replicate"], np.arange(4000).repeat(3))
    assert frame["ok"].all() and frame["choice"].isna().all()
    np.testing.assert_array_equal(frame["length"].notna(), frame["method"] == "mml")
    np.testing.assert_allclose(frame["ratio"], frame["sd"] / 2)


def test_rows_are_what_fitting_the_datasets_gives(study):
    frame = study.to_frame(extras=True).query("replicate < 60")
    ys = np.array([study.dataset(replicate)[0] for replicate in range(60)])
    for method in ("mml", "ml"):
        fits, rows = mml.fit_many(NORMAL, ys, method=method), frame[frame["method"] == method]
        np.testing.assert_allclose(rows["length"], fits.length, rtol=1e-12)
        assert list(rows["code"]) == list(fits.code)
        for name, (low, high) in fits.interval().items():
            np.testing.assert_allclose(rows[name], fits.params[name], rtol=1e-9)
            np.testing.assert_allclose(rows[f"stderr_{name}"], fits.stderr[name], rtol=1e-9)
            np.testing.assert_array_equal(
                rows[f"_covered_{name}"], (low <= TRUTH[name]) & (TRUTH[name] <= high)
            )
    np.testing.assert_allclose(frame.query("method == 'moments'")["sd"], ys.std(1, ddof=1), rtol=1e-12)


def test_the_summary_meets_normal_theory(study):
    n, summary = 10, study.summary().set_index(["method", "parameter"])
    c4 = np.sqrt(2 / (n - 1)) * special.gamma(n / 2) / special.gamma((n - 1) / 2)
    kl = (special.digamma((n - 1) / 2) + np.log(2 / n) + (n + 1) / (n - 3) - 1) / 2
    for method, parameter, column, exact in [
        ("ml", "mu", "bias", 0),
        ("ml", "mu", "mse", 4 / n),
        ("ml", "mu", "mae", np.sqrt(8 / n / np.pi)),
        ("ml", "mu", "coverage", 0.95),
        ("ml", "mu", "kl", kl),
        ("ml", "mu", "stderr", 2 * c4 * np.sqrt(n - 1) / n),
        ("moments", "sd", "bias", 2 * (c4 - 1)),
        ("moments", "sd", "ratio", c4),
    ]:
        row = summary.loc[method, parameter]
        assert abs(row[column] - exact) < 3.5 * row[f"{column}_mcse"]
    assert summary.loc[("ml", "mu"), "bias_mcse"] == pytest.approx(2 / np.sqrt(n * 4000), rel=0.05)
    assert np.isnan(summary.loc[("moments", "mu"), "coverage"])


def test_the_report_gives_mean_lengths_and_precisions(study):
    rows, lines = study.to_frame().query("method == 'mml'"), str(study).split("\n")
    last = next(line for line in reversed(lines) if " mml " in line).split()
    assert [last[3], last[5]] == [f"{rows['length'].mean() / nits:.4g}" for nits in (1, np.log(2))]
    # Two parameters are stated on the hexagonal lattice.
    precision = rows["stderr_sd"].mean() / np.sqrt(5 / 36 / np.sqrt(3))
    assert any(" mml " in line and line.endswith(f" {precision:.4g}") for line in lines)


def test_chunks_change_nothing_and_nothing_compiles_again(study, monkeypatch):
    monkeypatch.setattr(programs.compiled, "_compile", None)
    assert_same(study, quick(replicates=4000, methods=METHODS, metrics=METRICS, chunk_size=333))


@settings(max_examples=4, derandomize=True, deadline=None)
@given(st.integers(1, 1500), st.integers(20, 2000), st.permutations([0.0, 1.0, 5.0]))
def test_data_depend_only_on_seed_setting_size_and_number(replicates, chunk_size, means):
    truths, setting = [TRUTH | {"mu": mu} for mu in means], means.index(1.0)
    many = quick(truth=truths, n=[5, 10], replicates=replicates, chunk_size=chunk_size)
    alone = quick(replicates=1500)
    rows = many.to_frame().query(f"setting == {setting} and n == 10")
    np.testing.assert_array_equal(rows["sd"], alone.to_frame()["sd"][:replicates])
    np.testing.assert_array_equal(
        many.dataset(replicates - 1, setting=setting, n=10)[0], alone.dataset(replicates - 1)[0]
    )


def test_no_two_seeds_settings_or_sizes_share_their_noise():
    studies = [quick(truth=[TRUTH, TRUTH, TRUTH | {"mu": 0}], n=[5, 10], seed=seed) for seed in (0, 1, 2**32)]
    spreads = np.sort(np.concatenate([study.to_frame()["sd"] for study in studies]))
    assert np.diff(spreads).min() > 1e-12
    assert studies[0].dataset(0, n=5)[0][0] != studies[0].dataset(0, n=10)[0][0]


def test_truth_from_the_prior():
    frame = quick(truth="prior", replicates=3000).to_frame()
    assert stats.kstest(frame["true_sd"], stats.expon(scale=10).cdf).pvalue > 0.01
    pivot = (frame["mu"] - frame["true_mu"]) / frame["sd"] * np.sqrt(10)
    assert stats.kstest(pivot, stats.t(9).cdf).pvalue > 0.01


def test_a_truth_that_the_prior_draws_outside_its_space_fails():
    model = mml.Model.from_distributions(
        {"sd": dist.Normal()}, lambda theta: dist.Normal(0, theta["sd"]), params={"sd": mml.positive()}
    )
    methods = {"sd": lambda y: {"sd": y.std()}}
    frame = quick(model, truth="prior", methods=methods, replicates=40_000).to_frame()
    assert set(frame["status"]) == {"ok", "invalid_truth"} and abs(frame["ok"].mean() - 0.5) < 0.01
    assert stats.kstest(frame.query("ok")["true_sd"], stats.halfnorm.cdf).pvalue > 0.01


@pytest.mark.parametrize(
    "x", [pd.DataFrame(DOSES), DOSES, lambda key, n: {"dose": jax.random.normal(key, (n,))}]
)
def test_covariates(x):
    study = quick(LINE, truth={"b": 2}, n=6, x=x, methods={"slope": slope})
    (y, seen), row = study.dataset(77), study.to_frame(extras=True).iloc[77]
    dose = np.asarray(seen["dose"])
    assert row["b"] == pytest.approx(np.linalg.lstsq(dose[:, None], y)[0].item())
    assert row["_kl"] == pytest.approx((row["b"] - 2) ** 2 * np.mean(dose**2) / 2)
    if callable(x):
        assert not np.any(dose == study.dataset(76)[1]["dose"])
    else:
        assert type(seen) is type(x)
        pd.testing.assert_frame_equal(pd.DataFrame(seen), pd.DataFrame(x))


def test_faulty_data_and_estimates_are_counted():
    model = mml.Model.from_distributions({"rate": dist.Exponential(1)}, lambda t: dist.Exponential(t["rate"]))

    def generate(key, n):
        y = jax.random.uniform(key, (n,))
        return y.at[1].set(jnp.select([y[0] < 0.1, y[0] < 0.2], [jnp.nan, -1.0], 1.0)), None

    methods = {"fussy": lambda y: {"rate": jnp.where(y[0] > 0.9, jnp.inf, y[0])}}
    study = quick(model, truth=None, generate=generate, methods=methods, replicates=200)
    first, frame = np.array([study.dataset(i)[0][0] for i in range(200)]), study.to_frame()
    cases = [first < 0.1, first < 0.2, first > 0.9], ["missing_data", "outside_support", "not_finite"]
    expected = np.select(*cases, "ok")
    assert list(frame["status"]) == list(expected)
    np.testing.assert_array_equal(frame["rate"], np.where(expected == "ok", first, np.nan))
    assert study.failures().set_index("status")["count"].to_dict() == {
        s: np.sum(expected == s) for s in cases[1]
    }
    summary = study.summary().iloc[0]
    assert summary["failures"] == np.sum(expected != "ok") == round(200 * summary["failure_rate"])
    assert summary["mean"] == pytest.approx(first[expected == "ok"].mean())
    assert "bias" not in summary and f"{summary['failures']} of its 200 rows failed" in str(study)


def test_errors_of_angles_are_wrapped():
    model = mml.Model(
        lambda theta: -jnp.log(2 * jnp.pi),
        lambda theta, y: jax.scipy.stats.norm.logpdf(jnp.sin(y - theta["mu"]), 0, 0.1),
        params={"mu": mml.circle()},
        sample=lambda key, theta: theta["mu"] + 0.1 * jax.random.normal(key),
    )
    study = quick(model, truth={"mu": 3 * np.pi}, methods={"first": lambda y: {"mu": y[0]}}, replicates=2000)
    assert study.to_frame()[["mu", "true_mu"]].abs().max(axis=None) <= np.pi
    assert study.summary()["mse"].item() == pytest.approx(0.01, rel=0.1)


def test_a_changed_global_is_never_served_from_a_cache():
    shift = [0.0]
    model = mml.Model.from_distributions({"mu": dist.Normal()}, lambda t: dist.Normal(t["mu"] + shift[0], 1))
    options = {"truth": {"mu": 0}, "methods": {"mean": mean}}
    before = quick(model, **options)
    shift[0] = 3.0
    np.testing.assert_allclose(quick(model, **options).to_frame()["mu"], before.to_frame()["mu"] + 3)
    assert before.dataset(0)[0].mean() == pytest.approx(before.to_frame()["mu"][0])


def test_estimators_that_differ_only_inside_a_callback_are_told_apart():
    def by_numpy(reduce):
        def estimate(y):
            kind = jax.ShapeDtypeStruct((), y.dtype)
            mu = jax.pure_callback(lambda y: reduce(y, axis=-1), kind, y, vmap_method="expand_dims")
            return {"mu": mu, "sd": 1}

        return estimate

    study = quick(methods={"min": by_numpy(np.min), "max": by_numpy(np.max)})
    y = study.dataset(0)[0]
    assert list(study.to_frame()["mu"][:2]) == pytest.approx([y.min(), y.max()])


def test_a_template_is_built_for_each_size_and_a_code_without_errors_has_no_coverage():
    def build(y, x, n):
        """A parameter for each row, all estimated alike, with a variance of 1."""
        return coded(n, lambda y, weights: mml.Coded({"mu": y.mean() / n}, n, 0.0), sd=n**1.5)

    study = quick(mml.Template(build), truth={"mu": 1}, n=[2, 3], methods=["mml"], replicates=1000)
    frame, summary = study.to_frame(), study.summary()
    np.testing.assert_array_equal(frame["length"], frame["n"])
    np.testing.assert_array_equal(frame["true_mu[2]"], np.where(frame["n"] == 3, 1, np.nan))
    assert list(summary["parameter"]) == ["mu[0]", "mu[1]", "mu[0]", "mu[1]", "mu[2]"]
    assert all(abs(summary["mse"] - 1) < 3.5 * summary["mse_mcse"]) and summary["coverage"].isna().all()
    assert study.dataset(0, n=3)[0].mean() / 3 == pytest.approx(frame["mu[2]"][1000])


def test_estimators_that_agree_at_one_size_are_told_apart_at_another():
    def order_statistic(share):
        return lambda y: {"mu": jnp.sort(y)[int(share * len(y))], "sd": 1.0}

    study = quick(n=[5, 10], methods={share: order_statistic(share) for share in (0.0, 0.1)})
    means = study.summary().query("parameter == 'mu'").set_index(["n", "method"])["mean"]
    assert means[5, 0.0] == means[5, 0.1] and means[10, 0.0] < means[10, 0.1]


def test_a_likelihood_that_is_not_normalised_is_blamed():
    def coin(**options):
        return mml.Model(
            lambda theta: 0.0, lambda theta, y: 0.0 * y, params={}, support=mml.binary(), **options
        )

    with pytest.raises(mml.ModelError, match="integrates to 1"):
        mml.simulate(coin(), truth={}, n=5, replicates=10)
    with pytest.raises(mml.ModelError, match="integrate to 2"):
        mml.simulate(coin(sample=lambda key, theta: jax.random.bernoulli(key)), truth={}, n=5, replicates=10)


def test_reports_and_progress(capsys):
    study = quick(methods={"<b>": moments}, metrics={"mse": lambda model, params, truth: 1.0})
    assert capsys.readouterr().err == ""
    assert "&lt;b&gt;" in study._repr_html_() and "None failed" in str(study)
    assert list(study.summary()["metric_mse"]) == [1, 1]
    study = quick(progress=True, methods={None: moments, 1: moments})
    assert "100/100" in capsys.readouterr().err
    assert repr(list(study.summary()["method"])) == "[None, None, 1, 1]"


TWICE = mml.Model(lambda theta: 0.0, lambda theta, y: 0.0, params={"b": mml.real(1), "b[0]": mml.real()})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"truth": None}, "Pass one of"),
        ({"generate": lambda key, n: (jnp.ones(n), None)}, "Pass one of"),
        ({"truth": None, "generate": lambda key, n: jnp.ones(n)}, "the pair"),
        ({"truth": None, "generate": lambda key, n: (jnp.ones(3), None)}, "asked for 10 rows"),
        ({"truth": None, "generate": lambda key, n: (np.random.normal(size=n), None)}, "not with NumPy"),
        ({"truth": {"mu": 0}}, "lacks 'sd'"),
        ({"truth": {"mu": 0, "sd": -1}}, "not inside"),
        ({"truth": "posterior"}, "`truth` must be"),
        ({"model": LOCATION, "truth": "prior"}, "sample_prior"),
        ({"model": TWICE, "truth": {"b": 0, "b[0]": 1}}, "two columns named 'b.0.'"),
        ({"model": mml.Template(lambda y, x: coded(y.shape, mean))}, "gets None for `y`"),
        ({"model": coded((), mean), "truth": {"mu": 0}, "methods": ["ml"]}, "serves only"),
        ({"model": None}, "must be an mml.Model"),
        ({"n": None}, "Pass `n`"),
        ({"n": [5, 5]}, "different sizes"),
        ({"x": np.ones(3)}, "has 3 rows"),
        ({"replicates": 0}, "at least 1"),
        ({"replicates": 2**40}, "past the limit"),
        ({"methods": ["aic"]}, "must be one of"),
        ({"methods": [moments]}, "give it a name"),
        ({"methods": {"m": lambda y, x: {"mu": np.mean(np.asarray(y)), "sd": 1}}}, "jax.numpy"),
        ({"methods": {"m": lambda y, x: {"mu": y.mean()}}}, "lacks 'sd'"),
        ({"criteria": {"c": lambda model, params, y, x: 0.0}}, "Pass `candidates`"),
        ({"metrics": {"true_sd": lambda model, params, truth: 0.0}}, "two columns named 'true_sd'"),
        ({"metrics": {"n": lambda model, params, truth: 0.0}}, "two columns named 'n'"),
        ({"metrics": {"m": lambda model, params, truth: jnp.ones(2)}}, "must return a scalar"),
        ({"executor": 4}, "get_executor"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        quick(**options)


@pytest.fixture(scope="module")
def two_sizes():
    return quick(n=[5, 10])


@pytest.mark.parametrize(
    "where", [{"replicate": 100}, {"replicate": -1}, {"setting": 1}, {"n": 7}, {"n": None}]
)
def test_only_the_studys_own_datasets_can_be_asked_for(two_sizes, where):
    with pytest.raises(ValueError, match=next(iter(where))):
        two_sizes.dataset(**{"replicate": 0, "n": 5} | where)
