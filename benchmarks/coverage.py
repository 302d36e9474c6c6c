"""The coverage of `predict_interval`, in batches of simulated regressions.

    python benchmarks/coverage.py [--datasets 400] [--method mml] [case ...]

An observation's coverage is exact for each fit, from SciPy's distribution function. A mean's is a frequency.
"""

import argparse
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

import mmljax as mml

SIZES = (12, 30)
NEW = pd.DataFrame({"a": [0.0, 1.0, -1.5], "b": [0.0, 1.0, 1.0]})
TRIALS = 20
# A random intercept is shared by this many rows. Its deviation is 1, as is that of the noise.
GROUP_ROWS = 3
# An interval holds its lower end, where a count has an atom. No density here has much mass within this.
BELOW = 1e-9


class ZeroInflated(NamedTuple):
    """A Poisson with extra zeros, which SciPy lacks."""

    rate: np.ndarray
    inflation: float

    def rvs(self, random_state):
        is_counted = random_state.uniform(size=self.rate.shape) >= self.inflation
        return random_state.poisson(self.rate) * is_counted

    def cdf(self, y):
        return self.inflation * (y >= 0) + (1 - self.inflation) * stats.poisson.cdf(y, self.rate)

    def mean(self):
        return (1 - self.inflation) * self.rate


TRUTHS = {
    "student_t": lambda eta: stats.t(4, eta),
    "lognormal": lambda eta: stats.lognorm(0.7, scale=np.exp(eta)),
    "gamma": lambda eta: stats.gamma(2, scale=np.exp(eta) / 2),
    "weibull": lambda eta: stats.weibull_min(1.5, scale=np.exp(eta)),
    "inverse_gaussian": lambda eta: stats.invgauss(np.exp(eta) / 20, scale=20),
    "beta": lambda eta: stats.beta(10 * special.expit(eta - 1), 10 * special.expit(1 - eta)),
    "binomial": lambda eta: stats.binom(TRIALS, special.expit(eta - 1)),
    "poisson": lambda eta: stats.poisson(10 * np.exp(eta)),
    "negative_binomial": lambda eta: stats.nbinom(3, 3 / (3 + 10 * np.exp(eta))),
    "zero_inflated_poisson": lambda eta: ZeroInflated(10 * np.exp(eta), 0.3),
}


def predictor(table):
    return 1 + 0.5 * table["a"].to_numpy() - 0.3 * table["b"].to_numpy()


def designs(datasets, random):
    """One table, with this many datasets of each size."""
    sizes = np.repeat(SIZES, datasets)
    table = pd.DataFrame(random.normal(size=(sizes.sum(), 2)), columns=["a", "b"])
    return table.assign(dataset=np.repeat(np.arange(len(sizes)), sizes), n=TRIALS)


def summary(fits, new, truth):
    """For each size, over the fits that are ok. An interval that is unknown counts as a miss."""
    low, high = fits.predict_interval(new)
    least, most = fits.predict_interval(new, of="mean")
    results = {
        "observation": np.nan_to_num(truth.cdf(high) - truth.cdf(low - BELOW)),
        "mean": (least <= truth.mean()) & (truth.mean() <= most),
    }
    frame = pd.DataFrame({name: covered.mean(1) for name, covered in results.items()})
    frame["regions"] = fits.code == "region"
    frame["unknown"] = np.isnan(low + least).any(1)
    sizes = np.repeat(SIZES, len(frame) // len(SIZES))
    errors = frame[["observation", "mean"]][fits.ok].groupby(sizes[fits.ok]).sem().add_suffix(" error")
    means = frame[fits.ok].groupby(sizes[fits.ok]).mean()
    return means.join(errors).assign(ok=fits.ok.reshape(len(SIZES), -1).mean(1))


def of_family(family, datasets, method):
    random = np.random.default_rng(0)
    table = designs(datasets, random)
    table["y"] = TRUTHS[family](predictor(table)).rvs(random_state=random)
    model = mml.models.regression("y ~ a + b", family, trials="n" if family == "binomial" else None)
    fits = mml.fit_many(model, table.groupby("dataset"), method=method)
    return summary(fits, NEW.assign(n=TRIALS), TRUTHS[family](predictor(NEW)))


def of_random_intercept(datasets, method):
    """For rows of each dataset's first group, and of one that it has not seen."""
    random = np.random.default_rng(0)
    table = designs(datasets, random)
    table["g"] = table.groupby("dataset").cumcount() // GROUP_ROWS
    unseen = table["g"].max() + 1
    effects = random.normal(size=(len(SIZES) * datasets, unseen + 1))
    table["y"] = random.normal(predictor(table) + effects[table["dataset"], table["g"]])
    fits = mml.fit_many(mml.models.regression("y ~ a + b + (1 | g)"), table.groupby("dataset"), method=method)
    return pd.concat(
        {
            name: summary(fits, NEW.assign(g=group), stats.norm(predictor(NEW) + effects[:, [group]]))
            for name, group in [("known group", 0), ("new group", unseen)]
        }
    )


def coverages(case, datasets, method):
    if case == "random_intercept":
        return of_random_intercept(datasets, method)
    return of_family(case, datasets, method)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*TRUTHS, "random_intercept"])
    parser.add_argument("--datasets", type=int, default=400)
    parser.add_argument("--method", default="mml")
    options = parser.parse_args()
    for case in options.cases:
        found = coverages(case, options.datasets, options.method)
        print(case, found.round(3).to_string(), sep="\n", flush=True)
