"""`select_terms` for logistic and Poisson models of 30 columns, against stepwise BIC and `abess`."""

import math
import time
import warnings
from itertools import product

import numpy as np

import mmljax as mml

COLUMNS = 30
FAMILIES = ("binomial", "poisson")
# The rows, the number of true terms, and the correlation of neighbouring columns.
SETTINGS = list(product((200, 500), (2, 4, 7), (0.0, 0.6)))
REPEATS = 8
# The sizes of the true coefficients are uniform in these ranges, in which the weakest are hard to find.
EFFECTS = {"binomial": (0.5, 1.5), "poisson": (0.15, 0.45)}
SEED = 1987


def problems(family, repeats, seed=SEED):
    random = np.random.default_rng([seed, FAMILIES.index(family)])
    for _, (rows, k, correlation) in product(range(repeats), SETTINGS):
        lags = np.abs(np.subtract.outer(range(COLUMNS), range(COLUMNS)))
        x = random.multivariate_normal(np.zeros(COLUMNS), correlation**lags, rows)
        true = random.choice(COLUMNS, k, replace=False)
        slopes = random.uniform(*EFFECTS[family], k) * random.choice([-1, 1], k)
        predictor = random.uniform(-0.5, 1) + x[:, true] @ slopes
        y = (
            1 * (random.logistic(predictor) > 0)
            if family == "binomial"
            else random.poisson(np.exp(predictor))
        )
        yield y, x, set(true.tolist())


def by_mml(y, x, family):
    return {column for (column,) in mml.select_terms(y, x, degree=1, family=family).terms}


def by_stepwise(y, x, family):
    """Add or drop the column that lowers BIC most. `Logit` and `Poisson` are faster than `GLM`."""
    import statsmodels.api as sm

    model = sm.Logit if family == "binomial" else sm.Poisson

    def bic(columns):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            fit = model(y, np.column_stack([np.ones(len(y)), x[:, sorted(columns)]])).fit(disp=False)
        return len(columns) * math.log(len(y)) - 2 * fit.llf

    chosen = set()
    least = bic(chosen)
    while True:
        value, column = min((bic(chosen ^ {column}), column) for column in range(x.shape[1]))
        if value >= least:
            return chosen
        least = value
        chosen ^= {column}


def by_abess(y, x, family):
    import abess

    model = abess.LogisticRegression() if family == "binomial" else abess.PoissonRegression()
    return set(np.flatnonzero(model.fit(x, y).coef_).tolist())


def terms_found():
    """How often the chosen set is exactly the true one. The ratio's column holds the paired difference."""
    for family in FAMILIES:
        cases = list(problems(family, REPEATS))
        ours, *others = (
            np.array([rule(y, x, family) == true for y, x, true in cases], float)
            for rule in (by_mml, by_stepwise, by_abess)
        )
        for peer, theirs in zip(("stepwise BIC", "abess"), others, strict=True):
            gains = ours - theirs
            difference = f"{gains.mean():+.2f} ± {gains.std(ddof=1) / len(gains) ** 0.5:.2f}"
            work = f"exact terms, {family}, {len(cases)} problems"
            yield (
                work,
                f"{ours.mean():.2f}",
                f"{peer}: {theirs.mean():.2f}",
                difference,
                "≥ 0",
                gains.sum() >= 0,
            )


def terms_time():
    """In CPU time, once each has met every problem."""
    for family in FAMILIES:
        cases = list(problems(family, 1))
        seconds = {}
        for rule in (by_mml, by_stepwise) * 2:
            start = time.process_time()
            for y, x, _ in cases:
                rule(y, x, family)
            seconds[rule] = (time.process_time() - start) / len(cases)
        ours, theirs = seconds.values()
        peer = f"stepwise statsmodels: {theirs * 1e3:.0f} ms"
        yield (
            f"choosing terms, {family}",
            f"{ours * 1e3:.0f} ms",
            peer,
            f"{ours / theirs:.2f}",
            "≤ 0.5",
            ours <= theirs / 2,
        )


BENCHMARKS = [terms_found, terms_time]
