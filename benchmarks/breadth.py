"""Every model, route and family through each call, with `fit_many` set against a loop of a peer's ML fit.

Times leave out compilation. A row whose fits fail, or whose estimates are not the peer's, says so and is
not met.
"""

import time
import warnings
from functools import partial

import numpy as np

import mmljax as mml
from benchmarks.breadth_families import FAMILIES
from benchmarks.breadth_models import CATALOGUE, ROUTES, SAMPLES
from benchmarks.scale import timed
from benchmarks.speed import REPEATS, rates, row

# A batch grows until one run takes about this many seconds.
BUDGET = 1.0
# A batch of under `FULL` datasets may be mostly padding, so it grows until it takes `LONG_BUDGET`.
FULL, LONG_BUDGET = 1024, 10.0
# The first batch is small enough for the slowest case, and none is more than `GROWTH` times the one before.
FIRST_BATCH, GROWTH = 4, 16
# A batch has at most this many datasets, and this many rows in all.
MAX_BATCH, MAX_ROWS = 2**15, 2**22
# A large batch repeats this many datasets, since they are drawn one at a time.
DISTINCT = 256
# The large size is left out if one fit would take more seconds than this, at the same cost a row.
MAX_SECONDS = 60.0
# MML and ML differ by a fraction of a standard error. In the median dataset, no parameter may differ by more.
STANDARD_ERRORS = 1.0
# The peer fits at least this many datasets for that check.
CHECKED = 16
DRAWS = 1000


class Datasets:
    """A case's data at one size. A batch of any length starts with the same datasets."""

    def __init__(self, case, n):
        self.case, self.n, self.model = case, n, case.model()
        self.truth = case.truth(n) if callable(case.truth) else case.truth
        self.pairs = []

    def first(self, count):
        """The first `count` pairs of `y` and `x`."""
        for seed in range(len(self.pairs), min(count, DISTINCT)):
            x = self.case.covariates and self.case.covariates(np.random.default_rng(seed), self.n)
            self.pairs.append((mml.sample(self.model, self.truth, n=self.n, x=x, seed=seed), x))
        return [self.pairs[index % DISTINCT] for index in range(count)]

    def batch(self, count):
        """`ys` and `xs`, as `fit_many` takes them."""
        ys, xs = zip(*self.first(count), strict=True)
        return np.stack(ys) if isinstance(ys[0], np.ndarray) else list(ys), None if xs[
            0
        ] is None else np.stack(xs)

    def within_budget(self, prepare, *, is_padded=True):
        """The run `prepare(count)` of the largest batch that the budget allows, and that count."""
        most = min(MAX_BATCH, MAX_ROWS // self.n)
        count = FIRST_BATCH
        while True:
            run = prepare(count)
            run()
            seconds = timed(run)[1]
            filling = min(LONG_BUDGET / seconds, FULL / count) if is_padded else 0
            growth = min(max(BUDGET / seconds, filling), GROWTH, most / count)
            if growth < 2:
                return run, count
            count *= 2 ** int(np.log2(growth))


def least_seconds(run):
    """The result, and the best time after the run that compiles. A slow call is not repeated."""
    result = run()
    deadline = time.perf_counter() + BUDGET
    times = [timed(run)[1]]
    while len(times) < REPEATS and time.perf_counter() < deadline:
        times.append(timed(run)[1])
    return result, min(times)


def peer_loop(peer, pairs):
    # A peer warns of each dataset that has no finite ML estimate.
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return [peer.fit(y, x) for y, x in pairs]


def failures(ok):
    return [f"{1 - np.mean(ok):.2%} failed"] if not np.all(ok) else []


def disagreement(fits, estimates):
    """A complaint, if our estimates are too far from the peer's."""
    gaps = [
        max(
            (np.max(np.abs(fit.params[name] - value) / fit.stderr[name]) for name, value in theirs.items()),
            default=0,
        )
        for fit, theirs in ((fits[index], theirs) for index, theirs in enumerate(estimates) if fits.ok[index])
    ]
    gap = np.median(gaps)
    return [] if gap <= STANDARD_ERRORS else [f"{gap:.2g} standard errors from the peer"]


def judged(cells, complaints):
    work, *figures, met = cells
    return "; ".join([work, *complaints]), *figures, met and not complaints


def untargeted(work, figure, complaints=()):
    return judged((work, figure, "", "", "", True), complaints)


def one_fit(work, data):
    pair = data.first(1)
    _, seconds = least_seconds(lambda: mml.fit(data.model, *pair[0]))
    _, theirs = least_seconds(lambda: peer_loop(data.case.peer, pair))
    peer = f"{data.case.peer.name}: {theirs * 1e3:.3g} ms"
    return work, f"{seconds * 1e3:.3g} ms", peer, f"{theirs / seconds:.3g}", "", True


def many_fits(work, data):
    peer = data.case.peer
    ours, count = data.within_budget(lambda count: partial(mml.fit_many, data.model, *data.batch(count)))
    theirs, _ = data.within_budget(lambda count: partial(peer_loop, peer, data.first(count)), is_padded=False)
    rate, results = rates(ours=ours, theirs=theirs)
    fits, estimates = results["ours"], results["theirs"][: min(count, DISTINCT)]
    if len(estimates) < min(count, CHECKED):
        estimates = peer_loop(peer, data.first(min(count, CHECKED)))
    cells = row(work, peer.name, rate["ours"], rate["theirs"], peer.target)
    return judged(cells, failures(fits.ok) + disagreement(fits, estimates))


def in_batches(work, data, unit, prepare, ok=lambda result: result.ok):
    run, count = data.within_budget(prepare)
    result, seconds = least_seconds(run)
    return untargeted(work, f"{count / seconds:,.0f} {unit}/s", failures(ok(result)))


def comparisons(work, data):
    fixed = dict(list(data.truth.items())[:1])
    models = {"own": data.model, "rival": data.case.rival() if data.case.rival else data.model.fix(**fixed)}
    return in_batches(
        work, data, "comparisons", lambda count: partial(mml.compare_many, models, *data.batch(count))
    )


def study(work, data):
    ((_, x),) = data.first(1)

    def prepare(count):
        return partial(mml.simulate, data.model, truth=data.truth, n=data.n, x=x, replicates=count)

    return in_batches(work, data, "replicates", prepare, lambda study: study.to_frame()["ok"].to_numpy())


def mekld(work, data):
    def prepare(count):
        return partial(mml.fit_many, data.model, *data.batch(count), method="mekld")

    return in_batches(work, data, "fits", prepare)


def after_fitting(question, work, data):
    """A result keeps its answers, so each run fits afresh."""

    def run(ys, xs):
        fits = mml.fit_many(data.model, ys, xs)
        question(fits, None if xs is None else xs[0])
        return fits

    return in_batches(work, data, "fits", lambda count: partial(run, *data.batch(count)))


def evidence(work, data):
    found, seconds = least_seconds(lambda: mml.evidence(data.model, *data.first(1)[0]))
    return untargeted(work, f"{seconds:.3g} s", failures(np.isfinite(found.length)))


def posterior(work, data):
    draws, seconds = least_seconds(lambda: mml.posterior(data.model, *data.first(1)[0], draws=DRAWS))
    return untargeted(
        work, f"{seconds:.3g} s", failures([np.isfinite(part).all() for part in draws.values()])
    )


BATCH = {"`fit_many`": many_fits}
FITTING = {"`fit`": one_fit, **BATCH, "`compare_many`": comparisons, "`simulate`": study}
OTHER_CALLS = {
    "`evidence`": evidence,
    f"`posterior`, {DRAWS} draws": posterior,
    '`fit_many` by `"mekld"`': mekld,
    "`fit_many` and `interval`": partial(after_fitting, lambda fits, x: fits.interval()),
    "`fit_many` and `predict`": partial(after_fitting, lambda fits, x: fits.predict(x)),
}

# These few take the other calls, which compile much more.
CALLED = {
    **{name: CATALOGUE[name] for name in ("normal", "student_t", "logistic_regression")},
    **{name: ROUTES[name] for name in ("family", "quadrature")},
    "zero_inflated": SAMPLES["zero_inflated"],
}
GROUPS = {
    "samples": (SAMPLES, BATCH),
    "model": (CATALOGUE, FITTING),
    "route": (ROUTES, FITTING),
    "family": (FAMILIES, FITTING),
    "calls": (CALLED, OTHER_CALLS),
}


def attempted(measure, work, data):
    """One refusal must not cost the rest of a long table."""
    try:
        return measure(work, data)
    except (mml.FitError, mml.ModelError, mml.DataError) as error:
        return untargeted(work, "", [f"{type(error).__name__}: {str(error).partition('. ')[0]}"])


def is_too_slow(small, n):
    _, seconds = least_seconds(lambda: mml.fit_many(small.model, *small.batch(1)))
    return seconds * n / small.n > MAX_SECONDS


def rows(group, name):
    cases, measures = GROUPS[group]
    case = cases[name]
    small = Datasets(case, case.sizes[0])
    is_sound = False
    for n in case.sizes:
        work = f"{group}:{name} (n={n})"
        if n != small.n and (not is_sound or is_too_slow(small, n)):
            yield untargeted(work, "", ["left out, as the small size is too slow or is refused"])
            continue
        data = small if n == small.n else Datasets(case, n)
        found = [attempted(measure, f"{work}, {call}", data) for call, measure in measures.items()]
        is_sound = any(figure for _, figure, *_ in found)
        yield from found


BENCHMARKS = {
    f"{group}:{name}": partial(rows, group, name) for group, (cases, _) in GROUPS.items() for name in cases
}
