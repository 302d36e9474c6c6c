"""`cluster` against scikit-learn's sweep by BIC, and its growth."""

import numpy as np
from sklearn.mixture import GaussianMixture

import mmljax as mml
from benchmarks.scale import memory_row, peak_gigabytes, timed

CLASSES, COLUMNS, REPEATS = 6, 5, 3


def blobs(n, spread):
    """The same classes for any `n`. Their centres have the standard deviation `spread`, and they about 1."""
    random = np.random.default_rng(0)
    means, shape = random.normal(0, spread, (CLASSES, COLUMNS)), (CLASSES, COLUMNS, COLUMNS)
    roots = np.linalg.qr(random.normal(size=shape))[0] * random.uniform(0.5, 1.5, (CLASSES, 1, COLUMNS))
    labels = random.integers(CLASSES, size=n)
    return means[labels] + np.einsum("nij,nj->ni", roots[labels], random.normal(size=(n, COLUMNS)))


def by_bic(y):
    fits = (GaussianMixture(k, n_init=3, random_state=0).fit(y) for k in range(1, 11))
    return min(fits, key=lambda fit: fit.bic(y)).n_components


def least_times(*runs):
    """The runs alternate. Each must find the true number of classes."""
    results = [[timed(run) for run in runs] for _ in range(REPEATS)]
    assert all(k == CLASSES for row in results for k, _ in row), "the number of classes is wrong"
    return np.min([[seconds for _, seconds in row] for row in results], axis=0)


def clustering():
    component, few, many = mml.models.multivariate_normal(COLUMNS), blobs(10_000, 4), blobs(100_000, 4)
    seconds = timed(lambda: mml.cluster(component, few))[1]
    yield (
        "first `cluster` (10,000 rows, 5 columns, 6 classes), with compilation",
        f"{seconds:.1f} s",
        "",
        "",
        "",
        True,
    )
    for name, y in (("well apart", few), ("overlapping", blobs(10_000, 1.5))):
        ours, peer = least_times(lambda y=y: mml.cluster(component, y).k, lambda y=y: by_bic(y))
        work, sweep = f"`cluster`, classes {name}", f"scikit-learn's BIC sweep: {peer:.2f} s"
        yield work, f"{ours:.2f} s", sweep, f"{ours / peer:.3g}", "≤ 1", ours <= peer
    large, small = least_times(lambda: mml.cluster(component, many).k, lambda: mml.cluster(component, few).k)
    ratio = large / small
    yield (
        "`cluster`, ten times the rows",
        f"{large:.2f} s",
        f"a tenth: {small:.2f} s",
        f"{ratio:.3g}",
        "≤ 12",
        ratio <= 12,
    )
    yield memory_row("`cluster`, 100,000 rows", large, peak_gigabytes(), 3)


BENCHMARKS = [clustering]
