"""Two overlapping normals. Sharing each row between the classes is consistent, and giving it to one is not.

Hard assignment is maximum likelihood over the parameters and the labels together. It cuts the data in two, so
each class loses the tail that lies under the other: the means move apart and the deviations shrink, however
many rows there are.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import stats

import mmljax as mml

TRUTH = {"weights": np.array([0.5, 0.5]), "mean": np.array([-1.0, 1.0]), "sd": np.array([1.0, 1.0])}


def hard_assignment(y):
    """It starts at the truth, and is told that the weights are equal and so are the deviations."""
    mean, sd, labels = TRUTH["mean"], TRUTH["sd"], None
    for _ in range(10):
        labels = stats.norm.logpdf(y[:, None], mean, sd).argmax(1)
        mean = np.array([y[labels == j].mean() for j in range(2)])
        sd = np.full(2, (y - mean[labels]).std())
    return {"mean": mean, "sd": sd}


def rows_for(model, n, replicates):
    ys = np.array([mml.sample(model, TRUTH, n=n, seed=seed) for seed in range(replicates)])
    fits = mml.fit_many(model, ys)
    if not fits.ok.all():
        raise RuntimeError(f"Some fits failed:\n{fits}")
    hard = list(map(hard_assignment, ys))
    for method, estimates in {"MML": [fit.params for fit in fits], "hard": hard}.items():
        means, sds = (np.array([own[name] for own in estimates]) for name in ("mean", "sd"))
        error = np.sqrt(np.mean(np.square([means - TRUTH["mean"], sds - TRUTH["sd"]])))
        yield {
            "n": n,
            "method": method,
            "separation": np.diff(means).mean(),
            "sd": sds.mean(),
            "error": error,
        }


def main(sizes=(1_000, 10_000, 100_000), replicates=20):
    model = mml.mixture(mml.models.normal(), 2)
    table = pd.DataFrame(row for n in sizes for row in rows_for(model, n, replicates)).set_index(
        ["n", "method"]
    )
    print("The true means are 2 apart, and both deviations are 1. The error is the RMS over all four.")
    print(table.to_string(float_format="{:.3f}".format))
    axes = table["error"].unstack().plot(loglog=True, marker="o", ylabel="RMS error", figsize=(6, 4))
    axes.set_title("Two overlapping normals")
    axes.figure.savefig("overlapping_normals.png", bbox_inches="tight")
    plt.close(axes.figure)
    return table


if __name__ == "__main__":
    main()
