"""Fits a second, as ratios to peers. Every pair is first checked to give the same estimates."""

import time

import numpy as np

import mmljax as mml
from benchmarks import peers, problems

DATASETS = 32_768
# The slow peers fit only the first few datasets.
LOOPED, VMAPPED = 300, 4_000
REPEATS = 5


def rates(repeats=REPEATS, /, **runs):
    """Each run's datasets a second, and its result. Runs alternate, and the best of each counts."""
    results = {name: run() for name, run in runs.items()}
    best = dict.fromkeys(runs, 0.0)
    for _ in range(repeats):
        for name, run in runs.items():
            start = time.perf_counter()
            count = len(run())
            best[name] = max(best[name], count / (time.perf_counter() - start))
    return best, results


def table(fits):
    return [np.column_stack(list(part.values())) for part in (fits.params, fits.stderr)]


def check(fits, estimates):
    ours, stderr = (part[: len(estimates)] for part in table(fits))
    assert fits.ok.all() and np.all(np.abs(ours - estimates) < 1e-3 * stderr), "the answers differ"


def row(work, peer, rate, peer_rate, target):
    ratio = rate / peer_rate
    return (
        work,
        f"{rate:,.0f} fits/s",
        f"{peer}: {peer_rate:,.0f}",
        f"{ratio:.3g}",
        "" if target is None else f"≥ {target}",
        target is None or ratio >= target,
    )


def logistic():
    ys, xs = problems.logistic_data(DATASETS)
    plain, family = problems.logistic_plain(), problems.logistic_family()
    rate, results = rates(
        plain=lambda: mml.fit_many(plain, ys, xs),
        family=lambda: mml.fit_many(family, ys, xs),
        scipy=lambda: peers.scipy_logistic(ys[:LOOPED], xs[:LOOPED]),
        optax=lambda: peers.optax_logistic(ys[:VMAPPED], xs[:VMAPPED]),
        numba=lambda: peers.numba_logistic(ys, xs),
    )
    for route in ("plain", "family"):
        for peer in ("scipy", "optax", "numba"):
            check(results[route], results[peer])
    yield row("logistic (n=100, p=5), plain function", "SciPy BFGS loop", rate["plain"], rate["scipy"], 40)
    yield row("logistic, `from_distributions`", "SciPy BFGS loop", rate["family"], rate["scipy"], 50)
    slower, faster = sorted([rate["plain"], rate["family"]])
    yield row("logistic, the slower route", "`vmap` of `optax.lbfgs`", slower, rate["optax"], 7)
    yield row("logistic, the faster route", "Numba, all cores", faster, rate["numba"], 0.6)


def weibull():
    ys, model = problems.weibull_data(DATASETS), problems.weibull_plain()
    rate, results = rates(
        ours=lambda: mml.fit_many(model, ys), scipy=lambda: peers.scipy_weibull(ys[:LOOPED])
    )
    check(results["ours"], results["scipy"])
    yield row("Weibull (n=20), plain function", "SciPy BFGS loop", rate["ours"], rate["scipy"], 30)


def decay():
    ys, x = problems.decay_data(DATASETS)
    plain, family = problems.decay_plain(), problems.decay_family()
    rate, results = rates(
        plain=lambda: mml.fit_many(plain, ys, x=x), family=lambda: mml.fit_many(family, ys, x=x)
    )
    check(results["plain"], table(results["family"])[0])
    work = "decay curve (n=50, p=3 and σ), plain function"
    yield row(work, "`from_distributions`", rate["plain"], rate["family"], 0.5)


def hopeless():
    """Separated data, under a prior so wide that the formula fails and the region code is needed."""
    ys, xs = problems.logistic_data(4000)
    spoilt, model = ys.copy(), problems.logistic_plain(sd=100)
    spoilt[[10, 2000, 3990]] = xs[[10, 2000, 3990], :, 0] > 0
    for method in ("mml", "ml"):
        rate, results = rates(
            clean=lambda method=method: mml.fit_many(model, ys, xs, method=method),
            spoilt=lambda method=method: mml.fit_many(model, spoilt, xs, method=method),
        )
        assert np.sum(results["spoilt"].code == "region" if method == "mml" else ~results["spoilt"].ok) >= 3
        yield row(
            f"three separated datasets in 4,000, `{method}`", "none", rate["spoilt"], rate["clean"], 0.5
        )


def intervals():
    """What asking for intervals adds, as `simulate` does for its coverage."""
    ys, xs = problems.logistic_data(DATASETS // 4)
    model = problems.logistic_family()
    rate, _ = rates(
        without=lambda: mml.fit_many(model, ys, xs),
        asking=lambda: mml.fit_many(model, ys, xs).interval()["b"][0],
    )
    yield row("logistic, with intervals", "without", rate["asking"], rate["without"], None)


BENCHMARKS = [logistic, weibull, decay, hopeless, intervals]
