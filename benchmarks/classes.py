"""`cluster` against scikit-learn's sweep by BIC and against Snob, and its growth."""

import ctypes
import os
import sys
from contextlib import contextmanager

import numpy as np
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import mmljax as mml
from benchmarks.scale import memory_row, peak_gigabytes, timed

CLASSES, COLUMNS, REPEATS = 6, 5, 3
# The small problems have this many rows, and each has one of these numbers of classes.
FEW_ROWS = 300
FEW_CLASSES = (2, 3, 4, 2, 3, 4)
# The distance between neighbouring classes, in standard deviations. Snob can take nearer ones for a factor.
APART = 10
# The least adjusted Rand index between the true classes and those found, which allows for a stray row or two.
AGREEMENT = 0.95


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


def ring(seed, k):
    """Two columns of `k` round classes on a circle, and the class of each row."""
    random = np.random.default_rng(seed)
    angles = 2 * np.pi * (np.arange(k) / k + random.random())
    means = APART / (2 * np.sin(np.pi / k)) * np.column_stack([np.cos(angles), np.sin(angles)])
    labels = random.integers(k, size=FEW_ROWS)
    return means[labels] + random.normal(size=(FEW_ROWS, 2)), labels


@contextmanager
def silenced():
    """Snob prints from C, so the file descriptor itself is redirected."""
    sys.stdout.flush()
    original = os.dup(1)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(original, 1)
        os.close(original)


def by_snob(y):
    """Each row's class, and the seconds that the fit took."""
    # Only this benchmark needs it.
    import snob

    with silenced():
        fit, seconds = timed(lambda: snob.SNOBClassifier({"a": "real", "b": "real"}, seed=1).fit(y))
        return fit.fetch_assignments(len(y)).sort_values("item")["major_class"].to_numpy(), seconds


def few_rows():
    """The best of some alternating runs counts for each problem. Both must find the true classes."""
    component = mml.models.multivariate_normal(2)
    mml.cluster(component, ring(0, 2)[0])
    totals = np.zeros(2)
    for seed, k in enumerate(FEW_CLASSES, 1):
        y, truth = ring(seed, k)
        runs = [[timed(lambda y=y: mml.cluster(component, y).labels), by_snob(y)] for _ in range(REPEATS)]
        for pair in runs:
            for labels, _ in pair:
                assert len(set(labels)) == k, "the number of classes is wrong"
                assert adjusted_rand_score(truth, labels) > AGREEMENT, "the classes are wrong"
        totals += np.min([[seconds for _, seconds in pair] for pair in runs], axis=0)
    ours, peer = totals / len(FEW_CLASSES)
    work = f"`cluster`, {FEW_ROWS} rows and 2 columns, as a speed"
    yield (
        work,
        f"{ours * 1e3:.0f} ms",
        f"Snob: {peer * 1e3:.0f} ms",
        f"{peer / ours:.3g}",
        "≥ 1",
        ours <= peer,
    )


BENCHMARKS = [clustering, few_rows]
