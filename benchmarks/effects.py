"""Random intercepts: a batch against a loop of statsmodels' `MixedLM`, and growth with the groups."""

import warnings

import numpy as np
import numpyro.distributions as dist

import mmljax as mml
from benchmarks.scale import memory_row, peak_gigabytes, timed
from benchmarks.speed import rates, row

DATASETS = 1_024
# The peer fits only the first few datasets.
LOOPED = 40
GROUPS = 10_000
TRUTH = {"b": np.array([1.0, 0.5]), "tau": 0.8, "sd": 1.0}


def intercepts_model(family="normal"):
    prior = {"b": dist.Normal(0, 10).expand([2]), "tau": dist.HalfNormal(10)}

    def predictor(theta, x):
        return theta["b"][0] + theta["b"][1] * x["t"] + theta["u"]

    effects = {"u": mml.effect("group", lambda theta: dist.Normal(0, theta["tau"]))}
    if family == "binary":
        return mml.Model.from_distributions(
            prior, lambda theta, x: dist.Bernoulli(logits=predictor(theta, x)), effects=effects
        )
    return mml.Model.from_distributions(
        prior | {"sd": dist.HalfNormal(10)},
        lambda theta, x: dist.Normal(predictor(theta, x), theta["sd"]),
        effects=effects,
    )


def intercepts_data(count, groups, rows, family="normal"):
    """Each dataset has its own groups, of unequal sizes and in no order."""
    random = np.random.default_rng(0)
    xs = {"group": random.integers(groups, size=(count, rows)), "t": random.normal(size=(count, rows))}
    effects = np.take_along_axis(random.normal(0, TRUTH["tau"], (count, groups)), xs["group"], 1)
    mean = TRUTH["b"][0] + TRUTH["b"][1] * xs["t"] + effects
    return (random.logistic(mean) > 0 if family == "binary" else random.normal(mean, TRUTH["sd"])), xs


def mixed_lm(ys, xs):
    from statsmodels.regression.mixed_linear_model import MixedLM

    estimates = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for y, group, t in zip(ys, xs["group"], xs["t"], strict=False):
            fit = MixedLM(y, np.column_stack([np.ones(len(t)), t]), group).fit()
            estimates.append([*fit.fe_params, fit.cov_re[0, 0] ** 0.5, fit.scale**0.5])
    return np.array(estimates)


def random_intercepts(count=DATASETS, looped=LOOPED):
    ys, xs = intercepts_data(count, 30, 240)
    model = intercepts_model()
    rate, results = rates(3, ours=lambda: mml.fit_many(model, ys, xs), peer=lambda: mixed_lm(ys[:looped], xs))
    fits = results["ours"]
    ours, stderr = (np.column_stack(list(part.values()))[:looped] for part in (fits.params, fits.stderr))
    # REML is another estimator, though a close one.
    assert fits.ok.all() and np.all(np.abs(ours - results["peer"]) < stderr / 2), "the answers differ"
    yield row("random intercepts (n=240, 30 groups)", "`MixedLM` loop", rate["ours"], rate["peer"], 5)


def _growth(family, groups):
    model = intercepts_model(family)
    warm = []
    for count in (groups, groups // 10):
        ys, xs = intercepts_data(1, count, 10 * count, family)
        x = {name: part[0] for name, part in xs.items()}
        fit, seconds = timed(lambda y=ys[0], x=x: mml.fit(model, y, x))
        assert all(
            np.all(np.abs(fit.params[name] - TRUTH[name]) < 5 * fit.stderr[name]) for name in fit.params
        )
        if count == groups:
            work = f"{10 * count:,} {family} rows in {count:,} groups, with compilation"
            yield memory_row(work, seconds, peak_gigabytes(), 2)
        warm.append(min(timed(lambda y=ys[0], x=x: mml.fit(model, y, x))[1] for _ in range(2)))
    ratio = warm[0] / warm[1]
    yield (
        "ten times the groups",
        f"{warm[0]:.2f} s",
        f"a tenth: {warm[1]:.3f} s",
        f"{ratio:.3g}",
        "≤ 12",
        ratio <= 12,
    )


def many_groups(groups=GROUPS):
    yield from _growth("normal", groups)


def many_binary_groups(groups=GROUPS):
    yield from _growth("binary", groups)


BENCHMARKS = [random_intercepts, many_groups, many_binary_groups]
