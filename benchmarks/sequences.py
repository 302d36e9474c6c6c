"""Batches of series, as ratios to loops of their peers. Every pair is first checked to agree."""

import warnings

import numpy as np
from arch import arch_model
from hmmlearn.hmm import GaussianHMM
from statsmodels.tsa.arima.model import ARIMA

import mmljax as mml
from benchmarks.speed import rates, row

DATASETS = 512
# The peers fit only the first few series.
LOOPED = 30
REPEATS = 2
TARGET = 5
# The peers maximise the likelihood, and begin a series in their own ways. So the estimates are not equal, and
# the typical one must be within this many standard errors.
APART = 0.5


def series(model, truth, n, count):
    return np.stack([mml.sample(model, truth, n=n, seed=seed) for seed in range(count)])


def measured(work, name, model, ys, peer):
    """`peer` takes one series to its flattened estimates, in the order of the model's."""
    with warnings.catch_warnings(action="ignore"):
        rate, results = rates(
            REPEATS,
            ours=lambda: mml.fit_many(model, ys, progress=False),
            peer=lambda: [peer(y) for y in ys[:LOOPED]],
        )
    assert results["ours"].ok.all(), "some fits failed"
    fits = results["ours"][:LOOPED]
    ours, stderr = (
        np.hstack([values.reshape(len(fits), -1) for values in part.values()])
        for part in (fits.params, fits.stderr)
    )
    assert np.all(np.median(np.abs(ours - results["peer"]) / stderr, 0) < APART), "the answers differ"
    return row(f"{work} (n={ys.shape[1]:,})", f"{name} loop", rate["ours"], rate["peer"], TARGET)


def by_arch(y):
    return arch_model(y).fit(disp="off").params.to_numpy()


def by_statsmodels(y):
    *others, variance = ARIMA(y, order=(1, 0, 1)).fit().params
    return [*others, variance**0.5]


def by_hmmlearn(y):
    """One start, at its default tolerance."""
    fit = GaussianHMM(2, n_iter=200, random_state=0).fit(y[:, None])
    order = np.argsort(fit.means_[:, 0])
    return np.r_[
        fit.transmat_[order][:, order].ravel(), fit.means_[order, 0], fit.covars_[order, 0, 0] ** 0.5
    ]


def garch(count=DATASETS):
    model = mml.models.garch()
    ys = series(model, {"mean": 0.05, "omega": 0.05, "alpha": [0.1], "beta": [0.85]}, 1000, count)
    yield measured("GARCH(1,1)", "`arch`", model, ys, by_arch)


def arma(count=DATASETS):
    model = mml.models.arima(1, 0, 1)
    ys = series(model, {"mean": 1, "ar": [0.6], "ma": [0.3], "sd": 1}, 200, count)
    yield measured("ARMA(1,1)", "statsmodels", model, ys, by_statsmodels)


def hidden_markov(count=DATASETS):
    model = mml.hidden_markov(mml.models.normal(), 2)
    ys = series(model, {"transitions": [[0.9, 0.1], [0.2, 0.8]], "mean": [0, 3], "sd": [1, 1]}, 300, count)
    yield measured("two hidden normal states", "`hmmlearn`", model, ys, by_hmmlearn)


BENCHMARKS = [garch, arma, hidden_markov]
