"""Which device does a piece of work, and the threads that keep the devices busy."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context
from functools import cache
from itertools import count
from typing import TypeVar

import jax

from mmljax.core.settings import chosen_device, in_float64

Task = TypeVar("Task")
Result = TypeVar("Result")

# A card that does not say how much memory it has is taken to be a small one.
ASSUMED_MEMORY = 2**32
# So many programs may be under way on a card, so that one's waits and copies overlap the others' work.
PROGRAMS_AT_ONCE = 4

_turns = count()


def cards() -> list[jax.Device]:
    """The accelerators that may be used: the one that `jax.default_device` names, or else all of them."""
    chosen = chosen_device()
    return [device for device in ([chosen] if chosen else jax.local_devices()) if device.platform != "cpu"]


def next_card() -> jax.Device | None:
    """Each of the `cards` in turn."""
    devices = cards()
    return devices[next(_turns) % len(devices)] if devices else None


def memory_of(card: jax.Device) -> int:
    """The bytes that JAX may use there."""
    return (card.memory_stats() or {}).get("bytes_limit", ASSUMED_MEMORY)


@cache
def queue_for(card: jax.Device) -> threading.Semaphore:
    """A program holds this while it runs, and so while it holds its working memory."""
    return threading.Semaphore(PROGRAMS_AT_ONCE)


def is_out_of_memory(error: Exception) -> bool:
    """cuSOLVER counts its workspace in 32 bits, and cannot size one for over about two million matrices."""
    return any(sign in str(error).lower() for sign in ("resource_exhausted", "out of memory", "_buffersize("))


def thread_count() -> int:
    """One for each core, and enough to fill every card's queue."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores, PROGRAMS_AT_ONCE * len(cards()))


def in_parallel(function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
    """`function(task)` for each task, in float64 and in order, with few results held at once."""
    chosen = chosen_device()

    def work(task: Task) -> Result:
        with jax.default_device(chosen), in_float64():
            return function(task)

    if isinstance(tasks, Sequence) and len(tasks) == 1:
        # In this thread it starts sooner and can be interrupted. As in any other, it sees no caller's trace.
        with jax.core.eval_context():
            result = Context().run(work, tasks[0])
        yield result
        return
    threads = thread_count()
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for task in tasks:
            pending.append(pool.submit(work, task))
            if len(pending) > 4 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
