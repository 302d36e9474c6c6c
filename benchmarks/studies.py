"""What a study costs the host for each replicate, which limits it however fast the device is."""

import tempfile
import time
from concurrent.futures import Executor, Future
from contextlib import nullcontext
from unittest import mock

import jax
import numpy as np

import mmljax as mml
from benchmarks import problems
from mmljax.core.programs import compiled
from mmljax.host.runtime import shapes

# The cost is the difference between two studies, which leaves out what any call costs.
FEW, MANY = 2**17, 2**19
REPEATS = 3
# A CPU is given chunks as large as a card's. In its own, each call of a program outweighs the replicates.
CARD_CHUNKS = {"CPU_CHUNK": FEW, "CPU_CHUNK_BYTES": 2**30}
TRUTH = {"mu": 0.5, "sigma": 2.0}


class InThisThread(Executor):
    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future


def host_seconds(run):
    """This thread's CPU time outside compiled programs. Waiting for a device or a disk is not counted."""
    call = compiled.__call__
    inside = 0.0

    def timed(program, *arguments):
        nonlocal inside
        start = time.thread_time()
        results = jax.block_until_ready(call(program, *arguments))
        inside += time.thread_time() - start
        return results

    with mock.patch.object(compiled, "__call__", timed):
        start = time.thread_time()
        run()
        return time.thread_time() - start - inside


def moments(y):
    return {"mu": y.mean(), "sigma": y.std(ddof=1)}


def summarised(model, method, replicates, is_stored):
    with tempfile.TemporaryDirectory() if is_stored else nullcontext() as path:
        summary = mml.simulate(
            model,
            truth=TRUTH,
            n=20,
            replicates=replicates,
            methods={"only": method},
            path=path,
            executor=InThisThread(),
            chunk_size=FEW,
            progress=False,
        ).summary()
    assert not summary["failures"].any() and np.all(summary["bias"].abs() < 0.1), "the answers are wrong"


def microseconds(model, method, is_stored):
    def least(replicates):
        runs = (
            host_seconds(lambda: summarised(model, method, replicates, is_stored)) for _ in range(REPEATS)
        )
        return min(runs)

    # Nothing that is timed may compile.
    for replicates in (FEW, MANY):
        summarised(model, method, replicates, is_stored)
    return 1e6 * (least(MANY) - least(FEW)) / (MANY - FEW)


def host_cost():
    model = problems.normal_plain()
    cases = [
        ("an estimator, in memory", moments, False, 0.22),
        ("an estimator, stored", moments, True, 0.76),
        ("`mml` with its intervals, in memory", "mml", False, None),
        ("`mml` with its intervals, stored", "mml", True, None),
    ]
    for name, method, is_stored, target in cases:
        with mock.patch.multiple(shapes, **CARD_CHUNKS):
            cost = microseconds(model, method, is_stored)
        yield (
            f"the host's share of a replicate (n=20), with the summary: {name}",
            f"{cost:.2f} µs",
            "",
            "",
            "" if target is None else f"≤ {target} µs",
            target is None or cost <= target,
        )


BENCHMARKS = [host_cost]
