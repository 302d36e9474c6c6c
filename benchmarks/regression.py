"""`models.regression` against statsmodels' formula interface. Both sides read the formula and the table."""

import warnings

import numpy as np
import pandas as pd

import mmljax as mml
from benchmarks.speed import rates, row

ROWS = 1_000
MANY_ROWS = 1_000_000
COLUMNS = 20
GROUPS = 10_000
GROUP_ROWS = 100
# The peer fits only the first few groups.
LOOPED = 100
FAMILIES = ("normal", "binomial", "poisson", "gamma", "negative_binomial")
EVERYDAY = "y ~ age * site + np.log(dose)"


def response(family, predictor, random):
    mean = np.exp(predictor)
    return {
        "normal": lambda: random.normal(predictor),
        "binomial": lambda: 1 * (random.logistic(predictor) > 0),
        "poisson": lambda: random.poisson(mean),
        "gamma": lambda: random.gamma(3, mean / 3),
        "negative_binomial": lambda: random.negative_binomial(2, 2 / (2 + mean)),
    }[family]()


def everyday_table(family, rows):
    random = np.random.default_rng(0)
    age = random.normal(50, 10, rows)
    dose = random.lognormal(size=rows)
    site = random.choice(["north", "south", "west"], rows)
    predictor = 0.3 + 0.03 * (age - 50) + 0.4 * np.log(dose) + 0.3 * (site == "west")
    return pd.DataFrame({"y": response(family, predictor, random), "age": age, "dose": dose, "site": site})


def wide_table(family, rows):
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, COLUMNS))
    table = pd.DataFrame(x, columns=[f"x{column}" for column in range(COLUMNS)])
    return table.assign(y=response(family, x @ random.normal(0, 0.15, COLUMNS), random))


def by_statsmodels(formula, family, table):
    import statsmodels.api as sm
    import statsmodels.formula.api as smf

    if family == "normal":
        return smf.ols(formula, table).fit()
    if family == "negative_binomial":
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return smf.negativebinomial(formula, table).fit(disp=False, maxiter=200)
    families = {
        "binomial": sm.families.Binomial(),
        "poisson": sm.families.Poisson(),
        "gamma": sm.families.Gamma(sm.families.links.Log()),
    }
    return smf.glm(formula, table, family=families[family]).fit()


def check(fit, peer):
    """The libraries order their terms differently, so the fitted means are compared."""
    ours = fit.predict()
    theirs = np.asarray(peer.predict())
    assert np.median(np.abs(ours - theirs)) < 0.1 * theirs.std(), "the answers differ"


def _one_fit(work, formula, family, table, repeats, most):
    rate, results = rates(
        repeats,
        ours=lambda: [mml.fit(mml.models.regression(formula, family), table)],
        peer=lambda: [by_statsmodels(formula, family, table)],
    )
    check(results["ours"][0], results["peer"][0])
    ratio = rate["peer"] / rate["ours"]
    ours, peer = (f"{1e3 / rate[side]:,.1f} ms" for side in ("ours", "peer"))
    return f"{family}, {work}", ours, f"statsmodels: {peer}", f"{ratio:.3g}", f"≤ {most}", ratio <= most


def formula_fit(rows=ROWS):
    for family in FAMILIES:
        yield _one_fit(f"{rows:,} rows", EVERYDAY, family, everyday_table(family, rows), 30, 1)


def formula_large(rows=MANY_ROWS):
    for family in FAMILIES:
        table = wide_table(family, rows)
        formula = "y ~ " + " + ".join(table.columns[:-1])
        yield _one_fit(f"{rows:,} rows, {COLUMNS} columns", formula, family, table, 1, 0.5)


def _groups(family, groups):
    table = everyday_table(family, groups * GROUP_ROWS)
    table["group"] = np.arange(len(table)) // GROUP_ROWS
    first = table[table["group"] < LOOPED]
    rate, results = rates(
        1,
        ours=lambda: mml.fit_many(mml.models.regression(EVERYDAY, family), table.groupby("group")),
        peer=lambda: [by_statsmodels(EVERYDAY, family, part) for _, part in first.groupby("group")],
    )
    assert results["ours"].ok.all()
    for place in range(3):
        check(results["ours"][place], results["peer"][place])
    work = f"{family}, {groups:,} groups of {GROUP_ROWS}"
    return row(work, "statsmodels loop", rate["ours"], rate["peer"], 20)


def formula_groups(groups=GROUPS):
    for family in FAMILIES:
        yield _groups(family, groups)


BENCHMARKS = [formula_fit, formula_large, formula_groups]
