"""One hidden factor: MML is consistent, and maximum likelihood over the loadings and scores together is not.

Wallace and Freeman (1992) estimate a single factor by an iteration. Treating each row's score as a parameter,
maximum likelihood instead sets the scores equal to one column, whose noise then vanishes, whatever N is.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import mmljax as mml

CLAIM = (
    "MML and the Wallace-Freeman iteration approach the truth together. Joint maximum likelihood does not."
)
TRUTH = {
    "mean": np.zeros(6),
    "loadings": np.array([[0.9], [0.8], [0.7], [0.6], [0.5], [0.4]]),
    "sd": np.array([0.6, 0.7, 0.8, 0.9, 1.0, 1.1]),
}
ITERATIONS = 2000
# The joint likelihood has no maximum. Its ascent is stopped once a deviation is this share of its column's.
COLLAPSED = 1e-6


def wallace_freeman(y):
    """The loadings and deviations at the fixed point of the iteration, for `b = loadings / sd`."""
    n, columns = y.shape
    covariance, b = np.cov(y.T), np.ones(columns)
    for _ in range(ITERATIONS):
        sd = np.sqrt(np.diag(covariance) / (1 + b**2))
        if (n - 1) * (b @ b) < columns:
            return np.zeros(columns), np.sqrt(np.diag(covariance))
        b = covariance / np.outer(sd, sd) @ b * (1 - columns / ((n - 1) * (b @ b))) / (1 + b @ b)
    return b * sd, sd


def joint_likelihood(y):
    """Maximise in turn over the scores, and over the loadings and deviations, starting from the truth."""
    centred, loadings, sd = y - y.mean(0), TRUTH["loadings"][:, 0], TRUTH["sd"]
    for _ in range(ITERATIONS):
        scores = centred @ (loadings / sd**2)
        scores /= scores.std()
        loadings = scores @ centred / len(y)
        sd = (centred - np.outer(scores, loadings)).std(0)
        if (sd < COLLAPSED * centred.std(0)).any():
            break
    return loadings, sd


def rows_for(model, n, replicates):
    ys = np.array([mml.sample(model, TRUTH, n=n, seed=seed) for seed in range(replicates)])
    fits = mml.fit_many(model, ys)
    if not fits.ok.all():
        raise RuntimeError(f"Some fits failed:\n{fits}")
    estimates = {
        "MML": (fits.params["loadings"][..., 0], fits.params["sd"]),
        "Wallace-Freeman": np.stack([wallace_freeman(y) for y in ys], 1),
        "joint ML": np.stack([joint_likelihood(y) for y in ys], 1),
    }
    for method, (loadings, sd) in estimates.items():
        errors = pd.Series(np.sqrt(((loadings - TRUTH["loadings"][:, 0]) ** 2).mean(1)))
        yield {
            "N": n,
            "method": method,
            "error": errors.mean(),
            "mcse": errors.sem(),
            "from iteration": np.sqrt(((loadings - estimates["Wallace-Freeman"][0]) ** 2).mean(1)).mean(),
            "collapsed": (sd < COLLAPSED * ys.std(1)).any(1).mean(),
        }


def draw(table):
    figure, axes = plt.subplots(figsize=(6, 4), layout="constrained")
    groups = table.reset_index().groupby("method", sort=False)
    for style, (method, rows) in zip(("o-", "x--", "s-"), groups, strict=True):
        axes.errorbar(rows["N"], rows["error"], rows["mcse"], fmt=style, label=method)
    axes.set(xscale="log", yscale="log", xlabel="rows, N", ylabel="root mean square error of the loadings")
    axes.set_title("One factor in six columns")
    axes.legend()
    figure.savefig("one_factor.png")
    plt.close(figure)


def main(sizes=(50, 200, 2000, 20_000), replicates=100):
    model = mml.models.factor(1)
    table = pd.DataFrame(row for n in sizes for row in rows_for(model, n, replicates))
    table = table.set_index(["N", "method"])
    print(CLAIM, "Root mean square differences of the loadings, from the truth and the iteration:", sep="\n")
    print(table.to_string(float_format="{:.5f}".format))
    draw(table)
    return table


if __name__ == "__main__":
    main()
