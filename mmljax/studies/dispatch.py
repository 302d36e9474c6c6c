"""Running a job's chunks on this machine's devices, or on any executor. Only results come back."""

import os
import socket
import threading
import uuid
from collections import OrderedDict
from collections.abc import Generator, Hashable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import closing
from itertools import islice
from typing import NamedTuple

import cloudpickle

from mmljax.core.errors import ModelError
from mmljax.core.settings import in_float64
from mmljax.host.fitting import progress_bar
from mmljax.host.runtime.devices import in_parallel, thread_count
from mmljax.host.runtime.shapes import CPU_LANES
from mmljax.studies.fingerprint import difference, fingerprint, operations
from mmljax.studies.job import Job
from mmljax.studies.table import Rows, Span, to_csv
from mmljax.studies.trial import FaultLog, run_trials

# An executor does not say how many workers it has. This many chunks are in flight, and two more for each
# worker that has answered, so the number grows to suit any cluster and no further.
IN_FLIGHT = 8
# A small study is cut into this many chunks for an executor.
EXECUTOR_CHUNKS = 64
# A worker keeps this many jobs, with their recordings.
JOBS_KEPT = 4

_jobs: OrderedDict[str, Job] = OrderedDict()
_loading = threading.Lock()
# The process that gave out work. A fork of it inherits the number.
_callers: set[int] = set()

# A chunk's replicates; its rows, as CSV if they are to be stored; and the log of its first fits.
Finished = tuple[Span, Rows | bytes, FaultLog]


def _finish(job: Job, span: Span, encoded: bool) -> Finished:
    rows, log = run_trials(job, span)
    return span, to_csv(job.schema, span, rows) if encoded else rows, log


def _on_devices(job: Job, spans: Iterator[Span], encoded: bool) -> Generator[Finished]:
    yield from in_parallel(lambda span: _finish(job, span, encoded), spans)


def _loaded(pickled: bytes) -> Job:
    job, expected, counts = cloudpickle.loads(pickled)
    here = fingerprint(job, probed=False)
    changed = difference(expected, here)
    if changed is None and expected["versions"] == here["versions"]:
        changed = next((name for name, used in operations(job).items() if used != counts[name]), None)
    if changed:
        raise ModelError(
            f"On a worker the study differs in its {changed}. Functions of an imported module travel by "
            "name, so each worker needs the same code, the same values in that module's globals, and the "
            "same version and settings of JAX."
        )
    return job


def _on_worker(token: str, pickled: bytes, span: Span, encoded: bool) -> tuple[Hashable, Finished]:
    """Every task carries the job, so that a worker that joins late, or is restarted, needs no setting up."""
    if _callers - {os.getpid()}:
        raise ValueError(
            "The executor forked its workers, and JAX hangs after a fork. Make it with "
            'mp_context=multiprocessing.get_context("spawn").'
        )
    with in_float64():
        with _loading:
            if token not in _jobs:
                _jobs[token] = _loaded(pickled)
            _jobs.move_to_end(token)
            job = _jobs[token]
            while len(_jobs) > JOBS_KEPT:
                _jobs.popitem(last=False)
        finished = _finish(job, span, encoded)
    return (socket.gethostname(), os.getpid(), threading.get_ident()), finished


def _on_executor(executor: Executor, job: Job, spans: Iterator[Span], encoded: bool) -> Generator[Finished]:
    """Chunks in the order in which they finish."""
    token = uuid.uuid4().hex
    pickled = cloudpickle.dumps((job, fingerprint(job, probed=False), operations(job)))
    _callers.add(os.getpid())
    pending: set[Future[tuple[Hashable, Finished]]] = set()
    seen: set[Hashable] = set()
    # Threads of this process share the job itself, and so its recordings.
    with _loading:
        _jobs[token] = job
    try:
        while True:
            for span in islice(spans, IN_FLIGHT + 2 * len(seen) - len(pending)):
                pending.add(executor.submit(_on_worker, token, pickled, span, encoded))
            if not pending:
                return
            done, pending = wait(pending, return_when=FIRST_COMPLETED)
            # What has been finished is kept before a failure is raised.
            for future in sorted(done, key=lambda task: task.cancelled() or task.exception() is not None):
                worker, finished = future.result()
                seen.add(worker)
                yield finished
    finally:
        for future in pending:
            future.cancel()
        with _loading:
            _jobs.pop(token, None)


class Dispatcher(NamedTuple):
    """Where a job is done: on the executor, or else on this machine's devices."""

    job: Job
    executor: Executor | None
    progress: bool | None

    def run(self, spans: list[Span], *, encoded: bool = False, title: str = "") -> Generator[Finished]:
        """These replicates, in chunks, under a progress bar."""
        job = self.job
        total = sum(span.size for span in spans)
        threads = thread_count() if self.executor is None else EXECUTOR_CHUNKS
        share = -(-total // (threads * CPU_LANES)) * CPU_LANES
        chunks = (
            chunk for gap in spans for chunk in gap.split(job.chunk_size or job.task_size(gap.n, share))
        )
        if self.executor is None:
            results = _on_devices(job, chunks, encoded)
        else:
            results = _on_executor(self.executor, job, chunks, encoded)
        with progress_bar(total, self.progress) as bar, closing(results):
            bar.set_description(title, refresh=False)
            for finished in results:
                yield finished
                bar.update(finished[0].size)
