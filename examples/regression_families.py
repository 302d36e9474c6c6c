"""MML beside maximum likelihood in small regressions of every family: the coefficients, and prediction.

Each dataset has covariates and coefficients of its own. SciPy draws the data and scores the held-out rows.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit, softmax

import mmljax as mml

FORMULA = "y ~ a + b + treated"
COLUMNS = ["a", "b", "treated"]
# The two normal columns have this correlation, and this share of the rows is treated.
CORRELATION = 0.5
TREATED = 0.4
COVARIANCE = np.array([[1, CORRELATION, 0], [CORRELATION, 1, 0], [0, 0, TREATED * (1 - TREATED)]])
# The standard deviation of the true predictor.
SIGNALS = {"weak": 0.4, "strong": 1.2}
HELD_OUT = 200


class Law(NamedTuple):
    """A distribution that SciPy lacks, with the two methods that are used here."""

    rvs: Callable
    logpmf: Callable


def zero_inflated(rate, inflation):
    def rvs(random_state):
        return random_state.poisson(rate) * (random_state.uniform(size=rate.shape) >= inflation)

    def logpmf(y):
        with np.errstate(divide="ignore"):
            counted = np.log1p(-inflation) + stats.poisson.logpmf(y, rate)
            return np.logaddexp(np.log(inflation * (y == 0)), counted)

    return Law(rvs, logpmf)


def labels(chances):
    """From the probabilities of the labels 0, 1, ..., on the first axis."""

    def rvs(random_state):
        return (chances.cumsum(0)[:-1] < random_state.uniform(size=chances.shape[1:])).sum(0)

    return Law(rvs, lambda y: np.log(np.take_along_axis(chances, y[None], 0)[0]))


def ordinal(predictor, cutpoints):
    ends = np.concatenate([[-np.inf], cutpoints, [np.inf]])[:, None] - predictor
    # This is the difference of two logistic probabilities, which does not cancel in either tail.
    return labels(expit(ends[1:]) * expit(-ends[:-1]) * -np.expm1(ends[:-1] - ends[1:]))


class Family(NamedTuple):
    """`law` takes the predictor and the `others`. As these leave, the family tends to the `limit`."""

    law: Callable
    intercept: float | list | None
    others: dict = {}  # noqa: RUF012
    limit: str | None = None


FAMILIES = {
    "normal": Family(lambda eta, sd: stats.norm(eta, sd), 1, {"sd": 1}),
    "student_t": Family(lambda eta, scale, df: stats.t(df, eta, scale), 1, {"scale": 1, "df": 4}, "normal"),
    "lognormal": Family(lambda eta, log_sd: stats.lognorm(log_sd, scale=np.exp(eta)), 1, {"log_sd": 0.7}),
    "gamma": Family(lambda eta, shape: stats.gamma(shape, scale=np.exp(eta) / shape), 1, {"shape": 2}),
    "inverse_gaussian": Family(
        lambda eta, shape: stats.invgauss(np.exp(eta) / shape, scale=shape), 1, {"shape": 8}
    ),
    "weibull": Family(lambda eta, shape: stats.weibull_min(shape, scale=np.exp(eta)), 1, {"shape": 1.5}),
    "beta": Family(
        lambda eta, precision: stats.beta(precision * expit(eta), precision * expit(-eta)),
        -0.5,
        {"precision": 20},
    ),
    "binomial": Family(lambda eta: labels(expit(np.stack([-eta, eta]))), -0.5),
    "poisson": Family(lambda eta: stats.poisson(np.exp(eta)), 0.5),
    "negative_binomial": Family(
        lambda eta, size: stats.nbinom(size, size / (size + np.exp(eta))), 1, {"size": 2}, "poisson"
    ),
    "zero_inflated_poisson": Family(
        lambda eta, inflation: zero_inflated(np.exp(eta), inflation), 1, {"inflation": 0.3}, "poisson"
    ),
    "ordinal": Family(ordinal, None, {"cutpoints": np.array([-1.2, 0, 1.2])}),
    "multinomial": Family(lambda eta: labels(softmax(np.vstack([0 * eta[:1], eta]), 0)), [0, -0.3]),
}


def law_at(name, params, x):
    family = FAMILIES[name]
    intercept = np.asarray(params.get("intercept", 0))[..., None]
    return family.law(intercept + params["coefficients"] @ x.T, *(params[key] for key in family.others))


def covariates(n, random):
    normal = random.multivariate_normal([0, 0], COVARIANCE[:2, :2], n)
    return np.column_stack([normal, random.permutation(n) < TREATED * n])


def truth(family, signal, random):
    """Coefficients in a random direction, of the size that gives the predictor the deviation `signal`."""
    direction = random.normal(size=(*np.shape(family.intercept), len(COLUMNS)))
    direction /= np.linalg.norm(direction, axis=-1, keepdims=True)
    coefficients = signal * direction @ np.linalg.inv(np.linalg.cholesky(COVARIANCE))
    intercept = {} if family.intercept is None else {"intercept": np.array(family.intercept)}
    return {"coefficients": coefficients, **intercept, **family.others}


def estimates(name, tables, method):
    """Each table's family and parameters, or None if it has no estimate."""
    fits = mml.fit_many(mml.models.regression(FORMULA, name), tables, method=method, progress=False)
    found = [
        (name, {key: values[i] for key, values in fits.params.items()}) if ok else None
        for i, ok in enumerate(fits.ok)
    ]
    limit = FAMILIES[name].limit
    if method == "ml" and limit and not fits.ok.all():
        # Where `df` or `size` has no finite estimate, or `inflation` is 0, ML is that of the limit.
        at_limit = np.isin(fits.status, ["diverged", "boundary"])
        of_limit = estimates(limit, tables, method)
        found = [of_limit[i] if at_limit[i] else one for i, one in enumerate(found)]
    return found


def scores(estimate, true, x, y):
    """The squared error of a coefficient, and the log-likelihood of a held-out row, each on average."""
    if estimate is None:
        return np.nan, np.nan
    name, params = estimate
    law = law_at(name, params, x)
    with np.errstate(divide="ignore"):
        logs = law.logpmf(y) if hasattr(getattr(law, "dist", law), "logpmf") else law.logpdf(y)
    return np.mean((params["coefficients"] - true["coefficients"]) ** 2), logs.mean()


def outcomes(name, n, replicates, seed):
    """A row for each dataset, with the scores of both methods."""
    random = np.random.default_rng([seed, n, list(FAMILIES).index(name)])
    signals = np.repeat(list(SIGNALS), replicates)
    tables = []
    tests = []
    for signal in signals:
        true = truth(FAMILIES[name], SIGNALS[signal], random)
        x = np.vstack([covariates(n, random), covariates(HELD_OUT, random)])
        y = law_at(name, true, x).rvs(random_state=random)
        tables.append(pd.DataFrame(x[:n], columns=COLUMNS).assign(y=y[:n]))
        tests.append((true, x[n:], y[n:]))
    rows = pd.DataFrame({"family": name, "n": n, "signal": signals})
    for method in ("MML", "ML"):
        pairs = zip(estimates(name, tables, method.lower()), tests, strict=True)
        rows[[f"error {method}", f"held out {method}"]] = [scores(one, *test) for one, test in pairs]
    return rows


def summary(rows):
    """Means over the datasets that both methods fit. That spares ML its worst, which are separated."""
    both = rows.dropna()
    line = {f"no {method}": rows[f"error {method}"].isna().mean() for method in ("MML", "ML")}
    for measure in ("error", "held out"):
        difference = both[f"{measure} MML"] - both[f"{measure} ML"]
        line[f"{measure} MML"] = both[f"{measure} MML"].mean()
        line[f"{measure} ML"] = both[f"{measure} ML"].mean()
        line[f"{measure} difference"] = difference.mean()
        line[f"{measure} mcse"] = difference.sem()
        line[f"{measure} median"] = difference.median()
    return pd.Series(line)


def main(families=tuple(FAMILIES), n=30, replicates=250, seed=1):
    print(f"{FORMULA}, from {n} rows. A difference is MML's less ML's.\n")
    tables = []
    for name in families:
        groups = outcomes(name, n, replicates, seed).groupby(["family", "signal"], sort=False)
        tables.append(groups.apply(summary, include_groups=False))
        print(tables[-1].to_string(float_format="{:.4g}".format), end="\n\n", flush=True)
    return pd.concat(tables)


if __name__ == "__main__":
    main(sys.argv[1:] or tuple(FAMILIES))
