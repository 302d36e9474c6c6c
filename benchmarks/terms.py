"""`select_terms` for logistic and Poisson models of 30 columns, against stepwise BIC and `abess`."""

import math
import time
import warnings
from functools import partial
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


def by_mml(y, x, family, **options):
    terms = mml.select_terms(y, x, family=family, **options).terms
    return {term[0] if len(term) == 1 else term for term in terms}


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


def with_products(rule):
    """The peer, given all the terms that `select_terms` has by default. The columns come first."""

    def choose(y, x, family):
        first, second = np.triu_indices(COLUMNS)
        return rule(y, np.hstack([x, x[:, first] * x[:, second]]), family)

    return choose


def exact_sets(work, rule, peers, repeats):
    """How often the chosen set is exactly the true one. The ratio's column holds the paired difference."""
    for family in FAMILIES:
        cases = list(problems(family, repeats))
        ours, *others = (
            np.array([one(y, x, family) == true for y, x, true in cases], float)
            for one in (rule, *peers.values())
        )
        for peer, theirs in zip(peers, others, strict=True):
            gains = ours - theirs
            difference = f"{gains.mean():+.2f} ± {gains.std(ddof=1) / len(gains) ** 0.5:.2f}"
            yield (
                f"{work}, {family}, {len(cases)} problems",
                f"{ours.mean():.2f}",
                f"{peer}: {theirs.mean():.2f}",
                difference,
                "≥ 0",
                gains.sum() >= 0,
            )


def seconds_each(rule, cases, family):
    start = time.perf_counter()
    for y, x, _ in cases:
        rule(y, x, family)
    return (time.perf_counter() - start) / len(cases)


def times(work, rule, count=None):
    """In wall time, once `select_terms` has met every problem, and the peer one."""
    for family in FAMILIES:
        cases = list(problems(family, 1))[:count]
        seconds_each(rule, cases, family)
        seconds_each(by_stepwise, cases[:1], family)
        ours, theirs = (seconds_each(one, cases, family) for one in (rule, by_stepwise))
        yield (
            f"{work}, {family}, {len(cases)} problems",
            f"{ours * 1e3:.0f} ms",
            f"stepwise statsmodels: {theirs * 1e3:.0f} ms",
            f"{ours / theirs:.2f}",
            "≤ 0.5",
            ours <= theirs / 2,
        )


def terms_found():
    yield from exact_sets("exact terms at degree 1", at_degree_1, PEERS, REPEATS)


def terms_time():
    yield from times("choosing terms at degree 1", at_degree_1)


def terms_default():
    """The default degree gives 495 terms. A peer with only the columns is told that no product is true."""
    peers = PEERS | {"abess with products": with_products(by_abess)}
    yield from exact_sets("exact terms at degree 2", by_mml, peers, REPEATS // 2)
    yield from times("choosing terms at degree 2", by_mml, 4)


at_degree_1 = partial(by_mml, degree=1)
PEERS = {"stepwise BIC": by_stepwise, "abess": by_abess}
BENCHMARKS = [terms_found, terms_time, terms_default]
