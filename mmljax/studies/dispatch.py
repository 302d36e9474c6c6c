"""Running a job's chunks on this machine's devices, or on any executor. Only results come back."""

import os
import socket
import threading
import uuid
from collections import OrderedDict
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import closing
from itertools import count, islice
from typing import NamedTuple

import cloudpickle

from mmljax.core.errors import ModelError
from mmljax.core.settings import in_float64
from mmljax.host.fitting import progress_bar
from mmljax.host.runtime.devices import in_parallel, thread_count
from mmljax.host.runtime.shapes import CPU_LANES
from mmljax.studies.fingerprint import difference, fingerprint, operations
from mmljax.studies.formats.parquet_chunks import to_parquet
from mmljax.studies.job import Job
from mmljax.studies.table import Rows, Span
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

# A chunk's replicates; its rows, as Parquet if they are to be stored; and the log of its first fits.
Finished = tuple[Span, Rows | bytes, FaultLog]


# A process that works on chunks, by its host and its id.
Process = tuple[str, int]


class _Task(NamedTuple):
    """A chunk for an executor.

    Attributes:
        token: It names the job.
        number: It tells a second attempt from the first, whose answer Dask would otherwise give again.
        pickled: The job, if a worker is known to lack it.
    """

    token: str
    number: int
    span: Span
    encoded: bool
    pickled: bytes | None


class _Answer(NamedTuple):
    """Who got a task, and the chunk; or None in its place, if that process lacks the job."""

    process: Process
    thread: int
    finished: Finished | None


def _finish(job: Job, span: Span, encoded: bool) -> Finished:
    rows, log = run_trials(job, span)
    return span, to_parquet(job.schema, span, rows) if encoded else rows, log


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


def _job_for(task: _Task) -> Job | None:
    with _loading:
        if task.token not in _jobs:
            if task.pickled is None:
                return None
            _jobs[task.token] = _loaded(task.pickled)
        _jobs.move_to_end(task.token)
        while len(_jobs) > JOBS_KEPT:
            _jobs.popitem(last=False)
        return _jobs[task.token]


def _on_worker(task: _Task) -> _Answer:
    """A worker asks for a job that it lacks, so one that joins late, or restarts, needs no setting up."""
    if _callers - {os.getpid()}:
        raise ValueError(
            "The executor forked its workers, and JAX hangs after a fork. Make it with "
            'mp_context=multiprocessing.get_context("spawn").'
        )
    answer = _Answer((socket.gethostname(), os.getpid()), threading.get_ident(), None)
    with in_float64():
        job = _job_for(task)
        if job is None:
            return answer
        finished = _finish(job, task.span, task.encoded)
    return answer._replace(finished=finished)


def _on_executor(executor: Executor, job: Job, spans: Iterator[Span], encoded: bool) -> Generator[Finished]:
    """Chunks in the order in which they finish.

    A task cannot be aimed at a worker. But one that lacks the job is idle, so it is likely to get the next
    task, which carries it. If another does, the chunk is still done, and the first worker asks again.
    """
    token = uuid.uuid4().hex
    pickled = cloudpickle.dumps((job, fingerprint(job, probed=False), operations(job)))
    _callers.add(os.getpid())
    # Each task's chunk, and the process for which it carries the job, if any.
    pending: dict[Future[_Answer], tuple[Span, Process | None]] = {}
    # The chunks that are to be sent, each with the process that returned it for lack of the job, if any.
    waiting: list[tuple[Span, Process | None]] = []
    numbers = count()
    seen: set[tuple[Process, int]] = set()
    # Threads of this process share the job itself, and so its recordings.
    with _loading:
        _jobs[token] = job
    try:
        while True:
            room = IN_FLIGHT + 2 * len(seen) - len(pending) - len(waiting)
            waiting += [(span, None) for span in islice(spans, room)]
            for span, lacking in waiting:
                # A process may return many tasks while the job is on its way, and needs only one copy.
                is_carried = lacking is not None and all(lacking != other for _, other in pending.values())
                task = _Task(token, next(numbers), span, encoded, pickled if is_carried else None)
                pending[executor.submit(_on_worker, task)] = span, lacking if is_carried else None
            waiting.clear()
            if not pending:
                return
            done, _ = wait(pending, return_when=FIRST_COMPLETED)
            # What has been finished is kept before a failure is raised.
            for future in sorted(done, key=lambda task: task.cancelled() or task.exception() is not None):
                span, _ = pending.pop(future)
                process, thread, finished = future.result()
                if finished is None:
                    waiting.append((span, process))
                else:
                    seen.add((process, thread))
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
