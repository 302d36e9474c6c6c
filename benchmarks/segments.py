"""`segment` against `ruptures`' PELT: the F1 of the changes, false alarms, time and memory."""

import resource
import time
from functools import partial

import numpy as np
import ruptures
from scipy.optimize import linear_sum_assignment
from scipy.signal import lfilter

import mmljax as mml

SERIES = 50
ROWS = 300
# A change counts as found if one is reported within this many rows.
MARGIN = 5
LEAST_SEGMENT = 20
NOISES = 100
SEED = 1898


def places(random, n, count):
    """Changes at random, but for a least distance."""
    spare = np.sort(random.integers(0, n - LEAST_SEGMENT * (count + 1), count))
    return spare + LEAST_SEGMENT * np.arange(1, count + 1)


def signed(random, low, high, count):
    return random.uniform(low, high, count) * random.choice([-1, 1], count)


def series(random, shape, n=ROWS, count=None):
    """Jumps of 1 to 3 deviations of white noise; or of 3 to 6, where the series also drifts."""
    count = random.integers(1, 6) if count is None else count
    changes = places(random, n, count)
    segments = np.searchsorted(changes, np.arange(n), side="right")
    sizes = (3, 6) if shape in {"lines", "autocorrelated"} else (1, 3)
    signal = signed(random, *sizes, count + 1).cumsum()[segments]
    noise = random.standard_t(3, n) if shape == "heavy tails" else random.normal(size=n)
    if shape == "lines":
        signal += random.normal(0, 0.05, count + 1)[segments].cumsum()
    if shape == "autocorrelated":
        noise = lfilter([1], [1, -0.7], noise)
    return signal + noise, changes


def f1(found, true):
    is_near = np.abs(np.subtract.outer(found, true)) <= MARGIN
    return 2 * is_near[linear_sum_assignment(is_near, maximize=True)].sum() / (len(found) + len(true))


def pelt(y, *, by_noise=False, jump=5):
    """Least squares. The penalty is `3 log n` for standardised data, or BIC's for the differences' noise.

    By default it tries every fifth position.
    """
    noise = np.median(np.abs(np.diff(y))) / 0.954
    scale, factor = (noise, 2) if by_noise else (y.std(), 3)
    return ruptures.Pelt("l2", jump=jump).fit(y / scale).predict(pen=factor * np.log(len(y)))[:-1]


def with_error(values):
    return f"{np.mean(values):.2f} ± {np.std(values, ddof=1) / len(values) ** 0.5:.2f}"


def segment_quality():
    """The peer has whichever of its two penalties does better on each kind of series."""
    random = np.random.default_rng(SEED)
    for shape in "levels", "lines", "autocorrelated", "heavy tails":
        problems = [series(random, shape) for _ in range(SERIES)]
        ours = np.array([f1(mml.segment(y).changes, true) for y, true in problems])
        peers = [[f1(pelt(y, by_noise=by_noise), true) for y, true in problems] for by_noise in (False, True)]
        peer = max(peers, key=np.mean)
        cells = (
            with_error(ours),
            f"PELT: {'; '.join(map(with_error, peers))}",
            f"gain {with_error(ours - peer)}",
        )
        yield (f"F1 of changes, {shape} (n={ROWS})", *cells, "> 0", ours.mean() > np.mean(peer))
    noises = [random.normal(size=random.integers(30, 500)) for _ in range(NOISES)]
    alarms = sum(bool(mml.segment(y).changes) for y in noises)
    peer = sum(bool(pelt(y, by_noise=True)) for y in noises[:SERIES])
    cells = f"{alarms} of {NOISES}", f"PELT: {peer} of {SERIES}", ""
    yield ("series of noise with a change", *cells, "≤ 1 in 20", alarms <= NOISES / 20)


def segment_short():
    """A short series that wanders looks much like one with steps."""
    random = np.random.default_rng(SEED)
    for n in 15, 30:
        noises = lfilter([1], [1, -0.8], random.normal(size=(2 * NOISES, ROWS)))[:, -n:]
        alarms = [bool(mml.segment(y).changes) for y in noises]
        work = f"share with a false change, autocorrelation 0.8 (n={n})"
        yield work, with_error(alarms), "", "", "≤ 0.05", np.mean(alarms) <= 0.05


def seconds(function, y):
    start = time.process_time()
    function(y)
    return time.process_time() - start


def segment_time():
    random = np.random.default_rng(SEED)
    for count, jump in (3, 5), (10, 5), (50, 5), (50, 1):
        y, _ = series(random, "levels", 5000, count)
        ours = min(seconds(mml.segment, y) for _ in range(2))
        peer = seconds(partial(pelt, by_noise=True, jump=jump), y)
        cells = f"{ours:.2f} s", f"PELT, jump={jump}: {peer:.2f} s", f"{peer / ours:.3g}"
        yield (f"segment, {count} changes (n=5,000)", *cells, "≥ 2", peer >= 2 * ours)


def segment_memory():
    """A series with no change is the worst case."""
    taken = seconds(mml.segment, np.random.default_rng(SEED).normal(size=100_000))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    yield ("segment, no change (n=100,000)", f"{taken:.0f} s, {peak:.2f} GB", "", "", "≤ 2 GB", peak <= 2)


BENCHMARKS = [segment_quality, segment_short, segment_time, segment_memory]
