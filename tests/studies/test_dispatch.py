import multiprocessing
import os
import re
import shlex
import subprocess
import sys
from collections import OrderedDict
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from pathlib import Path

import jax.numpy as jnp
import pytest
from distributed import Client, LocalCluster

import mmljax as mml
from mmljax.studies import dispatch, store
from tests.studies import cases
from tests.studies.cases import LOCATION, assert_same, quick


def closures(shrink=0.9):
    methods = {"shrunk": lambda y: {"mu": shrink * y.mean()}}
    return {"model": LOCATION, "truth": {"mu": 1}, "methods": methods, "replicates": 300}


@pytest.fixture(scope="module")
def unbroken():
    return quick(**closures())


def test_threads():
    with ThreadPoolExecutor(3) as pool:
        assert_same(quick(executor=pool, chunk_size=9), quick())


class Elsewhere(Executor):
    """Its worker has to load the job, as one in another process does, and `change` makes it differ."""

    def __init__(self, change):
        self.change = change

    def submit(self, function, *arguments):
        dispatch._jobs.clear()
        self.change()
        future = Future()
        future.set_result(function(*arguments))
        return future


def test_a_worker_with_other_globals_is_refused(monkeypatch):
    # `moments` travels by name, and reads the worker's own DDOF.
    executor = Elsewhere(lambda: monkeypatch.setattr(cases, "DDOF", 2))
    with pytest.raises(mml.ModelError, match="On a worker the study differs in its method 0"):
        quick(executor=executor)


def test_a_worker_whose_function_differs_in_a_rare_branch_is_refused(monkeypatch):
    executor = Elsewhere(lambda: monkeypatch.setattr(cases, "EXTREME", jnp.min))
    with pytest.raises(mml.ModelError, match="On a worker the study differs in its method 0"):
        quick(executor=executor, methods={"guarded": cases.guarded})


def test_a_forked_worker_raises_where_it_would_hang(monkeypatch):
    executor = Elsewhere(lambda: monkeypatch.setattr(dispatch, "_callers", {os.getpid() + 1}))
    with pytest.raises(ValueError, match="spawn"):
        quick(executor=executor)


class Pool(Executor):
    """It stands for several processes, each with its own jobs. `pick` says which gets each task."""

    def __init__(self, monkeypatch, pick):
        self.monkeypatch = monkeypatch
        self.pick = pick
        self.jobs = {}
        self.sent = []
        self.tasks = []

    def submit(self, function, task):
        name = self.pick(task)
        self.tasks.append(task)
        self.sent += [name] * (task.pickled is not None)
        future = Future()
        with self.monkeypatch.context() as patch:
            patch.setattr(dispatch, "_jobs", self.jobs.setdefault(name, OrderedDict()))
            patch.setattr(dispatch.socket, "gethostname", lambda: name)
            future.set_result(function(task))
        return future


def test_the_job_is_sent_once_and_again_to_a_worker_that_restarts(monkeypatch):
    pool = Pool(monkeypatch, lambda task: "first" if task.span.start < 50 else "restarted")
    assert_same(quick(executor=pool, chunk_size=2), quick())
    assert pool.sent == ["first", "restarted"]
    # Dask takes equal tasks for one.
    assert len(set(pool.tasks)) == len(pool.tasks)


def test_a_study_ends_even_if_the_job_never_reaches_the_worker_that_asks(monkeypatch):
    pool = Pool(monkeypatch, lambda task: "asks" if task.pickled is None else "has it")
    assert_same(quick(executor=pool, chunk_size=10), quick())


def test_few_tasks_are_in_flight_and_a_failure_keeps_what_was_done(tmp_path):
    class Counting(Executor):
        submitted, most = 0, 0

        def submit(self, function, *arguments):
            self.submitted += 1
            self.most = max(self.most, self.submitted - len(list(tmp_path.glob("chunk-*"))))
            future = Future()
            if self.submitted == 40:
                future.set_exception(RuntimeError("lost"))
            else:
                future.set_result(function(*arguments))
            return future

    executor = Counting()
    with pytest.raises(RuntimeError, match="lost"):
        quick(executor=executor, chunk_size=2, path=tmp_path)
    assert executor.most <= dispatch.IN_FLIGHT + 2
    assert len(list(tmp_path.glob("chunk-*"))) == executor.submitted - 1
    assert_same(quick(path=tmp_path), quick())


@pytest.mark.slow
def test_dask_with_a_worker_killed_midway(tmp_path, monkeypatch, unbroken):
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        local_directory=str(tmp_path / "dask"),
    )
    add, added = store.Directory.add, []
    with cluster, Client(cluster) as client:
        victim = cluster.workers[0].process.process
        assert victim.pid in client.run(os.getpid).values()

        def add_and_kill(self, span, content):
            add(self, span, content)
            added.append(span)
            if len(added) == 5:
                os.kill(victim.pid, 9)

        monkeypatch.setattr(store.Directory, "add", add_and_kill)
        study = quick(**closures(), executor=client.get_executor(), chunk_size=10, path=tmp_path / "study")
        assert victim.pid not in client.run(os.getpid).values()
    assert len(added) == 30
    assert_same(study, unbroken)


@pytest.mark.slow
def test_the_manuals_commands_give_each_worker_its_own_card(tmp_path, unbroken):
    manual = (Path(__file__).parents[2] / "docs" / "simulation.md").read_text("utf-8")
    *servers, caller = re.search(r"```sh\n(dask scheduler.*?)\n```", manual, re.DOTALL)[1].splitlines()
    assert caller.startswith("JAX_PLATFORMS=cpu python")
    with ExitStack() as stack:
        for line in servers:
            before, command = line.removesuffix("&").replace(":8787", ":0").split("dask ")
            environment = os.environ | dict(setting.split("=") for setting in before.split())
            arguments = [sys.executable, "-m", "dask", *shlex.split(command)]
            server = stack.enter_context(subprocess.Popen(arguments, cwd=tmp_path, env=environment))
            stack.callback(server.terminate)
        client = stack.enter_context(Client(scheduler_file=tmp_path / "scheduler.json", timeout=120))
        client.wait_for_workers(2, timeout=120)
        assert sorted(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == ["0", "1"]
        assert all(address.startswith("tcp://127.0.0.1:") for address in client.nthreads())
        assert_same(quick(**closures(), executor=client.get_executor(), chunk_size=10), unbroken)


# Starting a process costs seconds, so one with two cards serves the tests below. The last of them kills it.
START = """
import sys
# Another installed package may be called `tests`.
sys.path.append(folder)
import jax
jax.config.update("jax_num_cpu_devices", 2)
from mmljax.core import programs
from mmljax.host.runtime import devices, shapes
devices.cards = shapes.cards = jax.local_devices
shapes.CARD_JOB, shapes.CARD_LANES = 0, 64
programs.used, original = [], programs.compiled._compile
programs.cache.store = programs.Store(copy_to=programs.cache.store.copy_to)
programs.compiled._compile = lambda self, *given: programs.used.append(self) or original(self, *given)
"""
COMPILED = (
    "sum(program.function.__name__ == '_over_datasets'"
    " for program in __import__('mmljax').core.programs.used)"
)
DEVICES = """
from mmljax.host.runtime.engine import Engine
from cases import quick
used, run = set(), Engine.run
Engine.run = lambda engine, *given, **how: used.add(engine.device) or run(engine, *given, **how)
quick(path=path, chunk_size=20)
assert len(used) == 2
"""
KILLED = """
import os
from cases import quick
left = iter(range(4))
def fsync(descriptor):
    if next(left, None) is None:
        os.ftruncate(descriptor, 100)
        os.kill(os.getpid(), 9)
os.fsync = fsync
quick(path=path, chunk_size=10)
"""


@pytest.fixture(scope="module")
def process():
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), exec, (START, {"folder": os.path.dirname(__file__)})
    ) as pool:
        yield pool


def test_a_process_gets_closures_once_and_compiles_once_for_all_its_devices(process, unbroken, monkeypatch):
    submit, tasks = process.submit, []
    with monkeypatch.context() as patch:
        patch.setattr(process, "submit", lambda function, task: tasks.append(task) or submit(function, task))
        assert_same(quick(**closures(), executor=process, chunk_size=50), unbroken)
    assert sum(task.pickled is not None for task in tasks) == 1
    # The generator, the estimator and the log-likelihood.
    assert process.submit(eval, COMPILED).result() == 3


def test_every_device_is_used(process, tmp_path):
    process.submit(exec, DEVICES, {"path": tmp_path}).result()
    assert_same(quick(path=tmp_path), quick())


@pytest.mark.skipif(sys.platform == "win32", reason="there is no SIGKILL")
def test_a_process_killed_in_the_middle_of_a_write_is_resumed_by_another(process, tmp_path):
    with pytest.raises(BrokenProcessPool):
        process.submit(exec, KILLED, {"path": tmp_path}).result()
    assert (tmp_path / store.PARTIAL).stat().st_size == 100
    with pytest.raises(ValueError, match="only the first 30 of 100"):
        mml.Study.open(tmp_path)
    assert_same(mml.Study.open(tmp_path, replicates=30), quick(replicates=30))
    assert_same(quick(path=tmp_path, chunk_size=64), quick())
    assert len(list(tmp_path.glob("chunk-*"))) == 3 + 2 and not (tmp_path / store.PARTIAL).exists()
