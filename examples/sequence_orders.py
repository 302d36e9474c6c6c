"""The orders of an ARMA process and the number of hidden states, chosen by MML, AICc and BIC.

Each structure is the true one equally often, and each series has parameters of its own. MML predicts from its
own estimates, and the other rules from those of maximum likelihood.
"""

import numpy as np
import pandas as pd
from scipy import stats

import mmljax as mml

RULES = ("MML", "AICc", "BIC")
HELD_OUT = 500


def stationary_coefficients(order, random):
    """A draw that is uniform on the stationarity region, by rejection from a box that holds it."""
    while True:
        coefficients = random.uniform(-1, 1, order) * 2 ** max(order - 1, 0)
        if np.all(np.abs(np.roots([1, *-coefficients])) < 1):
            return coefficients


def arma_truth(orders, random):
    ar, ma = (stationary_coefficients(order, random) for order in orders)
    return {"mean": 0, "ar": ar, "ma": -ma, "seasonal_ar": [], "seasonal_ma": [], "sd": 1}


def hidden_truth(k, random):
    """Neighbouring means are 1 to 3 apart. A state lasts for 2.5 to 20 steps, and any other may follow it."""
    stay = random.uniform(0.6, 0.95, k) if k > 1 else np.ones(1)
    moves = random.exponential(size=(k, k)) * (1 - np.eye(k))
    moves /= moves.sum(1, keepdims=True).clip(1e-300)
    return {
        "transitions": np.diag(stay) + (1 - stay[:, None]) * moves,
        "mean": random.uniform(1, 3, k).cumsum(),
        "sd": stats.loguniform.rvs(0.5, 1.5, size=k, random_state=random),
    }


def simulated(candidates, truths, draw_truth, n, replicates, seed):
    """Each series' true structure, the series, and another from the same process."""
    random = np.random.default_rng(seed)
    labels = [label for label in truths for _ in range(replicates)]
    pairs = []
    for label in labels:
        truth = draw_truth(label, random)
        seeds = random.integers(2**31, size=2)
        pairs.append([mml.sample(candidates[label], truth, n=HELD_OUT, seed=int(s)) for s in seeds])
    pairs = np.array(pairs)
    return labels, pairs[:, 0, :n], pairs[:, 1]


def outcomes(candidates, truths, draw_truth, n, replicates, seed):
    """A row for each series and rule. A rule passes over a candidate whose fit failed."""
    labels, ys, held_out = simulated(candidates, truths, draw_truth, n, replicates, seed)
    by_mml, by_ml = (
        [mml.fit_many(model, ys, method=method, progress=False) for model in candidates.values()]
        for method in ("mml", "ml")
    )
    p = np.array([[model.layout.size] for model in candidates.values()])
    deviance = -2 * np.array([fits.log_likelihood for fits in by_ml])
    scores = [[fits.length for fits in by_mml], deviance + 2 * p * n / (n - p - 1), deviance + p * np.log(n)]
    true = np.array([list(candidates).index(label) for label in labels])
    for rule, score, fits in zip(RULES, scores, (by_mml, by_ml, by_ml), strict=True):
        choices = np.nanargmin(score, 0)
        log_probs = [fits[choice][i].log_prob(held_out[i]) for i, choice in enumerate(choices)]
        columns = {
            "true": choices == true,
            "too small": p[choices, 0] < p[true, 0],
            "too large": p[choices, 0] > p[true, 0],
            "failed": np.isnan(score).mean(0),
            "held out": np.array(log_probs) / HELD_OUT,
        }
        yield pd.DataFrame(columns, dtype=float).rename_axis("series").assign(rule=rule)


def summarise(frames):
    """Means with their Monte Carlo errors. Those against MML are paired, since rules share their data."""
    rows = pd.concat(frames)
    ours = rows[rows["rule"] == "MML"]
    for name in ("true", "held out"):
        rows[f"{name} - MML"] = rows[name].to_numpy() - ours[name].loc[rows.index].to_numpy()
    groups = rows.groupby("rule", sort=False)
    table = groups.mean().join(groups.sem().add_suffix(" mcse"))
    means = [name for name in table if not name.endswith("mcse")]
    shown = {c: table[c].map("{:.4f}".format) + table[f"{c} mcse"].map(" ± {:.4f}".format) for c in means}
    shown["its median"] = groups["held out - MML"].median().map("{:.4f}".format)
    print(pd.DataFrame(shown).to_string(), end="\n\n", flush=True)
    return table


def arma_orders(n=100, highest=2, replicates=300, seed=1):
    """The truths and the candidates are all the orders with `p + q` up to `highest`."""
    orders = [(p, q) for p in range(highest + 1) for q in range(highest + 1 - p)]
    candidates = {(p, q): mml.models.arima(p, 0, q) for p, q in orders}
    print(f"ARMA orders, from {n} values")
    return summarise(outcomes(candidates, orders, arma_truth, n, replicates, seed))


def hidden_states(n=200, most=3, replicates=200, seed=1):
    """The truths and the candidates have from 1 to `most` normal states."""
    candidates = {k: mml.hidden_markov(mml.models.normal(), k) for k in range(1, most + 1)}
    print(f"Hidden states, from {n} values")
    return summarise(outcomes(candidates, list(candidates), hidden_truth, n, replicates, seed))


def main():
    return arma_orders(), hidden_states()


if __name__ == "__main__":
    main()
