"""The coverage of `predict_interval`, in batches of simulated regressions.

    python benchmarks/coverage.py [--datasets 400] [--method mml] [family ...]

An observation's coverage is exact for each fit, from SciPy's distribution function. A mean's is a frequency.
"""

import argparse

import numpy as np
import pandas as pd
from scipy import special, stats

import mmljax as mml

SIZES = (12, 30)
NEW = pd.DataFrame({"a": [0.0, 1.0, -1.5], "b": [0.0, 1.0, 1.0]})
TRUTHS = {
    "student_t": lambda eta: stats.t(4, eta),
    "gamma": lambda eta: stats.gamma(2, scale=np.exp(eta) / 2),
    "weibull": lambda eta: stats.weibull_min(1.5, scale=np.exp(eta)),
    "inverse_gaussian": lambda eta: stats.invgauss(np.exp(eta) / 20, scale=20),
    "beta": lambda eta: stats.beta(10 * special.expit(eta - 1), 10 * special.expit(1 - eta)),
    "binomial": lambda eta: stats.binom(20, special.expit(eta - 1)),
    "poisson": lambda eta: stats.poisson(10 * np.exp(eta)),
    "negative_binomial": lambda eta: stats.nbinom(3, 3 / (3 + 10 * np.exp(eta))),
}


def predictor(table):
    return 1 + 0.5 * table["a"].to_numpy() - 0.3 * table["b"].to_numpy()


def coverages(family, datasets, method):
    random = np.random.default_rng(0)
    sizes = np.repeat(SIZES, datasets)
    table = pd.DataFrame(random.normal(size=(sizes.sum(), 2)), columns=["a", "b"])
    table["y"] = TRUTHS[family](predictor(table)).rvs(random_state=random)
    table["n"] = 20
    model = mml.models.regression("y ~ a + b", family, trials="n" if family == "binomial" else None)
    fits = mml.fit_many(model, table.groupby(np.repeat(np.arange(len(sizes)), sizes)), method=method)
    new = NEW.assign(n=20)
    truth = TRUTHS[family](predictor(new))
    low, high = fits.predict_interval(new)
    least, most = fits.predict_interval(new, of="mean")
    results = {
        "observation": truth.cdf(high) - truth.cdf(low - hasattr(truth.dist, "pmf")),
        "mean": (least <= truth.mean()) & (truth.mean() <= most),
    }
    frame = pd.DataFrame({name: covered.mean(1) for name, covered in results.items()})
    frame["regions"] = fits.code == "region"
    frame["unknown"] = np.isnan(low + least).any(1)
    return frame[fits.ok].groupby(sizes[fits.ok]).mean().assign(ok=fits.ok.reshape(len(SIZES), -1).mean(1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(TRUTHS))
    parser.add_argument("--datasets", type=int, default=400)
    parser.add_argument("--method", default="mml")
    options = parser.parse_args()
    for family in options.families:
        print(family, coverages(family, options.datasets, options.method).round(3), sep="\n", flush=True)
