"""`cluster` against scikit-learn's `GaussianMixture` with BIC, on seeded problems in two dimensions.

A problem has 1 to 5 tilted normal classes, of unequal weights, and 50 to 1,000 rows. Their centres are
scattered over a square that is often small enough for them to overlap.
"""

import numpy as np
import pandas as pd
from sklearn.mixture import GaussianMixture

import mmljax as mml

HELD_OUT = 5000


def problem(seed):
    """The true number of classes, rows to fit, and rows to test on."""
    random, k = np.random.default_rng(seed), 1 + seed % 5
    n, half_side = random.choice([50, 100, 200, 500, 1000]), random.choice([4, 6, 10])
    weights, means = random.dirichlet(np.full(k, 5.0)), random.uniform(-half_side, half_side, (k, 2))
    roots = np.linalg.qr(random.normal(size=(k, 2, 2)))[0] * random.uniform(0.4, 1.5, (k, 1, 2))
    labels = random.choice(k, n + HELD_OUT, p=weights)
    y = means[labels] + np.einsum("nij,nj->ni", roots[labels], random.normal(size=(len(labels), 2)))
    return k, y[:n], y[n:]


def by_bic(y):
    fits = (GaussianMixture(k, n_init=3, random_state=0).fit(y) for k in range(1, 9))
    return min(fits, key=lambda fit: fit.bic(y))


def rows_for(component, seed):
    k, y, test = problem(seed)
    ours, peer = mml.cluster(component, y), by_bic(y)
    found = {"MML": (ours.k, ours.log_prob(test).mean()), "BIC": (peer.n_components, peer.score(test))}
    for method, (chosen, score) in found.items():
        outcomes = {"true k": chosen == k, "too few": chosen < k, "too many": chosen > k}
        yield {"seed": seed, "n": len(y), "method": method, **outcomes, "held out": score}


def main(problems=300, component=None):
    component = component or mml.models.multivariate_normal(2)
    frame = pd.DataFrame(row for seed in range(problems) for row in rows_for(component, seed))
    both = pd.concat([frame, frame.assign(n="all")]).drop(columns="seed")
    table = both.groupby(["n", "method"]).mean()
    print("The share of problems with each outcome, and the held-out log-likelihood of a row:")
    print(table.to_string(float_format="{:.3f}".format))
    paired = frame.pivot(index="seed", columns="method", values=["true k", "held out"]).astype(float)
    for name in ("true k", "held out"):
        lead = paired[name, "MML"] - paired[name, "BIC"]
        print(f"MML's lead in {name}: {lead.mean():.3f} ± {lead.sem():.3f}, median {lead.median():.3f}")
    return table


if __name__ == "__main__":
    main()
