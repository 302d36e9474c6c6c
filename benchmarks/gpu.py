"""A card's answers against the CPU's, and then its rates. Without a card it all runs on the CPU, smaller."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np

import mmljax as mml
from benchmarks import peers, problems
from benchmarks.breadth import Datasets
from benchmarks.breadth_models import CATALOGUE, ROUTES, SAMPLES
from benchmarks.speed import check, rates, row

KINDS = {
    "a family's matrix": CATALOGUE["poisson_regression"],
    "summation": ROUTES["sum"],
    "quadrature": ROUTES["quadrature"],
    "quadrature up to an edge": SAMPLES["extreme_value"],
    "Monte Carlo": ROUTES["monte_carlo"],
    "observed information": ROUTES["observed"],
    "restarts and regions": SAMPLES["student_t"],
    "a mixture": SAMPLES["mixture"],
    "vector observations": CATALOGUE["multivariate_normal"],
    "directions": CATALOGUE["von_mises_fisher"],
    "a series": CATALOGUE["autoregressive"],
    "row parameters": CATALOGUE["neyman_scott"],
    "a code of its own": CATALOGUE["factor"],
}
CHECKED = 48
# Answers agree within this many nits, and this share of a standard error. A region, and a mixture's
# EM, stop when less than the first is left to gain.
NITS, STANDARD_ERRORS = 1e-3, 0.05
# The peer is given chunks of this many datasets on a card, and of `peers.CPU_CHUNK` on a CPU.
PEER_CHUNK = 2**16


def _fitted_on(device, model, batch, **options):
    with jax.default_device(device):
        return mml.fit_many(model, *batch, **options)


def _agreement(name):
    """Without a card, the CPU is compared with itself at another width."""
    case = KINDS[name]
    data = Datasets(case, case.sizes[0])
    batch = data.batch(CHECKED)
    ours = _fitted_on(jax.local_devices()[0], data.model, batch)
    again = _fitted_on(jax.local_devices()[0], data.model, batch)
    cpu = _fitted_on(jax.local_devices(backend="cpu")[0], data.model, batch, chunk_size=CHECKED // 2)
    nits = np.abs(ours.length - cpu.length)
    errors = np.max(np.abs(ours.estimates.values - cpu.estimates.values) / cpu.estimates.stderr, axis=1)
    agree = ours.ok & (ours.status == cpu.status) & (ours.code == cpu.code)
    agree &= (nits < NITS) & (errors < STANDARD_ERRORS)
    repeats = np.array_equal(ours.estimates.values, again.estimates.values) and np.array_equal(
        ours.length, again.length
    )
    figure = f"{agree.sum()} of {CHECKED} agree, and {'repeat exactly' if repeats else 'do not repeat'}"
    peer = f"the CPU: within {nits.max():.0e} nit, {errors.max():.0e} s.e."
    return f"answers: {name}", figure, peer, "", "all", agree.all() and repeats


def _logistic(scale, on_card):
    ys, xs = problems.logistic_data(2**13 * scale)
    chunk = PEER_CHUNK if on_card else peers.CPU_CHUNK
    share = slice(len(ys) // 4)
    runs = {
        "ours": partial(mml.fit_many, problems.logistic_plain(), ys, xs),
        "optax": partial(peers.optax_logistic, ys[share], xs[share], chunk),
    }

    def report(rate, results):
        check(results["ours"], results["optax"])
        return row(
            "logistic (n=100, p=5), plain function", "`vmap` of `optax.lbfgs`", rate["ours"], rate["optax"], 5
        )

    return runs, report


def _rate(work, rate, *, target=None):
    return work, f"{rate:,.0f} fits/s", "", "", f"≥ {target:,}" if target else "", rate >= (target or 0)


def _spot(scale, on_card):
    ys, x = problems.spot_data(2**11 * scale)

    def report(rate, results):
        fits = results["ours"]
        scores = (fits.params["width"] - problems.SPOT["width"]) / fits.stderr["width"]
        assert fits.ok.all() and abs(scores.mean()) < 0.2 and abs(scores.std() - 1) < 0.1, (
            "the answers are wrong"
        )
        return _rate("Gpufit's Gaussian spot (5×5 pixels, p=5)", rate["ours"], target=6_000_000 * on_card)

    return {"ours": partial(mml.fit_many, problems.spot_family(), ys, x=x)}, report


def _study(work, model, truth, n, x, replicates):
    def run():
        return mml.simulate(model, truth=truth, n=n, x=x, replicates=replicates, progress=False).to_frame()

    def report(rate, results):
        assert results["ours"]["ok"].all(), "some fits failed"
        return _rate(f"{work}; {np.mean(results['ours']['code'] == 'region'):.0%} are regions", rate["ours"])

    return {"ours": run}, report


def _doubtful(scale, on_card):
    case = SAMPLES["logistic_regression"]
    x = case.covariates(np.random.default_rng(0), 15)
    return _study(
        "a study of logistic regressions (n=15, p=4)", case.model(), case.truth, 15, x, 2**8 * scale
    )


def _clean(scale, on_card):
    truth = {"shape": 1.5, "scale": 2.0}
    return _study("a study of Weibull fits (n=20)", problems.weibull_plain(), truth, 20, None, 2**13 * scale)


def _mixture(scale, on_card):
    ys = problems.mixture_data(2**9 * scale)

    def report(rate, results):
        fits = results["ours"]
        assert fits.ok.all() and abs(np.median(np.ptp(fits.params["mean"], axis=1)) - 4) < 0.1, (
            "the answers are wrong"
        )
        return _rate("`mixture(normal(), 2)` (n=120)", rate["ours"])

    return {"ours": partial(mml.fit_many, mml.mixture(mml.models.normal(), 2), ys)}, report


def gpu():
    device = jax.local_devices()[0]
    on_card = device.platform != "cpu"
    timed = [case(128 if on_card else 1, on_card) for case in (_logistic, _spot, _clean, _doubtful, _mixture)]

    def on_device(run):
        with jax.default_device(device):
            return run()

    # A card compiles slowly, so everything is compiled side by side before anything is timed.
    with ThreadPoolExecutor(len(KINDS) + len(timed) if on_card else 2) as pool:
        warm = [pool.submit(on_device, run) for runs, _ in timed for run in runs.values()]
        yield from pool.map(_agreement, KINDS)
        for future in warm:
            future.result()
    for runs, report in timed:
        yield report(*rates(2, **{name: partial(on_device, run) for name, run in runs.items()}))
