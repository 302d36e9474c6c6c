"""Running a function of one dataset over a chunk of them, on a CPU or a card."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.binding import bind
from mmljax.core.dataset import Data, tree_take
from mmljax.core.digest import is_importable
from mmljax.core.likelihood.base import form_of
from mmljax.core.model import Model
from mmljax.core.optimise.objective import Problem, Settings
from mmljax.core.programs import compiled
from mmljax.core.settings import cached_property, current_device
from mmljax.core.typing import PyTree
from mmljax.host.records import Chunk
from mmljax.host.runtime.devices import (
    PROGRAMS_AT_ONCE,
    is_out_of_memory,
    memory_of,
    next_card,
    queue_for,
    thread_count,
)
from mmljax.host.runtime.shapes import SINGLE, Shape, power_of_two
from mmljax.host.runtime.shelf import Shelf, is_ticket

Answer = TypeVar("Answer")
Kernel = Callable[..., PyTree]

# The shares of a card's memory for the programs that are under way, and for all the threads' shelves.
PROGRAM_SHARE = 0.5
SHELF_SHARE = 0.125

# On this many numbers, a brief kernel runs in less time than optimising it would take, and a fit by maximum
# likelihood loses little by sharing the formula's programs.
SMALL_JOB = 2**14


def _padded(array: np.ndarray, size: int) -> np.ndarray:
    if len(array) == size:
        return array
    padded = np.zeros((size, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded


def _over_datasets(
    kernel: Kernel,
    static: tuple[Problem, ...],
    shared: tuple[bool, bool],
    lanes: int,
    data: Data,
    seed: Array,
    count: Array,
    items: PyTree,
    common: tuple[PyTree, ...],
) -> PyTree:
    """`kernel` over the first `count` of the `items`, each of which is a dataset's number and arguments."""
    key = jax.random.key(seed)
    size = len(items[0])

    def one(row: Array | int, settings: Settings, arguments: PyTree) -> PyTree:
        parts = zip(data, (False, *shared), strict=True)
        own = Data(*(part if same else tree_take(part, row) for part, same in parts))
        return kernel(static[0].given(own, settings), *static[1:], own, key, *arguments, *common)

    def block(items: PyTree) -> PyTree:
        if lanes > 1:
            return jax.vmap(one)(*items)
        row, *rest = jax.tree.map(lambda leaf: jax.lax.squeeze(leaf, [0]), items)
        results = one(row if len(data.y) > 1 else 0, *rest)
        return jax.tree.map(lambda leaf: jax.lax.expand_dims(jnp.asarray(leaf), [0]), results)

    if size == 1:
        return block(items)

    @jax.jit
    def block_from(start: Array) -> PyTree:
        # Spare lanes repeat the last dataset, so that they finish when it does.
        return block(tree_take(items, jnp.minimum(start + jnp.arange(lanes), count - 1)))

    def write(number: Array, results: PyTree) -> PyTree:
        start = number * lanes
        return jax.tree.map(
            lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, start, 0),
            results,
            block_from(start),
        )

    if size == lanes:
        return block_from(count * 0)
    shapes = block_from.eval_shape(count * lanes)
    blank = jax.tree.map(lambda leaf: jnp.zeros((size, *leaf.shape[1:]), leaf.dtype), shapes)
    return jax.lax.fori_loop(0, -(-count // lanes), write, blank)


class _How(NamedTuple):
    """What a caller knows of a kernel.

    Attributes:
        lanes: The most datasets that should step together on a CPU, if it is wide or uneven in its work.
        brief: Whether it evaluates the model no more than a few hundred times.
        any_method: Whether it reads the method only through `Problem.terms`, so that methods share it.
        common: Its last arguments, which are the same for every dataset.
        shelved: The names of the matrices among its results that only other kernels need.
    """

    lanes: int = 0
    brief: bool = False
    any_method: bool = False
    common: tuple[PyTree, ...] = ()
    shelved: tuple[str, ...] = ()


class _Call(NamedTuple):
    """A kernel with all its arguments, for any number of datasets."""

    kernel: Kernel
    static: tuple[PyTree, ...]
    items: PyTree  # Each dataset's number, settings and arguments.
    how: _How

    @property
    def datasets(self) -> int:
        return len(self.items[0])

    def part(self, start: int, size: int) -> "_Call":
        return self._replace(items=tree_take(self.items, slice(start, start + size)))


class Engine:
    """One chunk's data on one device. Regrouping its datasets moves only their indices.

    Make it with float64 enabled. On a card, the matrices that a kernel has `shelved` stay there, and the host
    gets tickets in their place. Those can be passed to later kernels, or be `fetched`.
    """

    def __init__(self, chunk: Chunk, shape: Shape, seed: int) -> None:
        self.chunk = chunk
        self.shape = shape
        self.seed = np.int64(seed)
        card = next_card() if shape.for_card else None
        self.device = card or current_device()
        self._shelf = card and Shelf(card, SHELF_SHARE * memory_of(card) / thread_count())
        self.shared = (chunk.shared_x, chunk.shared_weights)
        self.example = Data(
            *(
                jax.tree.map(lambda a, same=same: jax.ShapeDtypeStruct(a.shape[not same :], a.dtype), part)
                for part, same in zip(chunk.data, (False, *self.shared), strict=True)
            )
        )
        self.signature = (form_of(self.example), shape.capacity, self.shared)
        self._data: Data | None = None
        self._bound: dict[Model, Model] = {}

    @classmethod
    def of_dataset(cls, data: Data, seed: int) -> "Engine":
        return cls(Chunk.of(data), SINGLE, seed)

    @property
    def is_single(self) -> bool:
        return self.shape.capacity == 1

    @property
    def is_large(self) -> bool:
        return self.shape.is_large

    @property
    def is_on_card(self) -> bool:
        return self._shelf is not None

    def dataset(self, row: int) -> Data:
        return self.chunk.select(row).data

    def on_dataset(self, data: Data) -> "Engine":
        """An engine for one other dataset, with the same seed."""
        return self.of_dataset(data, int(self.seed))

    def _bound_model(self, model: Model) -> Model:
        if model not in self._bound:
            self._bound[model] = bind(model, self.example)
        return self._bound[model]

    def bound(self, problem: Problem) -> Problem:
        """The problem as it identifies a program: with its model bound to these data, and without scales."""
        return replace(problem, model=self._bound_model(problem.model), scales=None)

    def known(self, problem: Problem, question: Callable[[Problem, Data], Answer]) -> Answer:
        """The answer to a question that depends on the shapes of the data, and not on their values."""
        problem = self.bound(problem)
        name = (question, problem.method, problem.careful, problem.scouts, problem.padded, self.signature)
        if name not in problem.model.cache:
            problem.model.cache[name] = compiled(question, problem).answer(self.example)
        return problem.model.cache[name]

    def repeated(self, matrix: np.ndarray, count: int) -> np.ndarray:
        """One matrix for each of `count` datasets, in the form of those that are shelved."""
        one = self._shelf.put(matrix) if self._shelf else matrix
        return np.broadcast_to(one, (count, *one.shape))

    def fetched(self, tree: PyTree) -> PyTree:
        """The same arrays, with its matrix in the place of each ticket."""
        shelf = self._shelf
        return jax.tree.map(lambda leaf: shelf.on_host(leaf) if shelf and is_ticket(leaf) else leaf, tree)

    def _call(self, kernel: Kernel, static: PyTree, rows: np.ndarray, arguments: PyTree, how: _How) -> _Call:
        problem = replace(static[0], model=self._bound_model(static[0].model))
        problem, settings = problem.split(rows, any_method=how.any_method and self._is_small)
        return _Call(kernel, (problem, *static[1:]), (rows, settings, arguments), how)

    @cached_property
    def _is_small(self) -> bool:
        return self.is_single and sum(leaf.size for leaf in jax.tree.leaves(self.example)) <= SMALL_JOB

    def _placed(self, chunk: Chunk, size: int) -> Data:
        parts = zip(chunk.data, (False, *self.shared), strict=True)
        padded = (part if same else jax.tree.map(lambda a: _padded(a, size), part) for part, same in parts)
        # A program takes a few numbers sooner than `device_put` does.
        return Data(*padded) if self._is_small else jax.device_put(Data(*padded), self.device)

    def _program(self, call: _Call, size: int, lanes: int, *, alone: bool = False) -> tuple[compiled, PyTree]:
        """The program for `size` datasets, and its arguments. Those that run `alone` bring their own data."""
        rows, *rest = call.items
        if alone:
            data = self._placed(self.chunk.select(rows), size)
            rows = np.arange(len(rows))
        else:
            data = self._data = self._data or self._placed(self.chunk, self.shape.capacity)

        def argument(leaf: np.ndarray) -> PyTree:
            return (
                self._shelf.on_device(leaf, size) if self._shelf and is_ticket(leaf) else _padded(leaf, size)
            )

        thorough = False if call.how.brief and self._is_small else self.shape.is_large or None
        items = jax.tree.map(argument, (rows, *rest))
        inputs = (data, self.seed, np.int64(call.datasets), items, call.how.common)
        return self._compiled(call, lanes, thorough), inputs

    def _compiled(self, call: _Call, lanes: int, thorough: bool | None) -> compiled:
        """The model keeps it for the next call, if nothing in it can change."""
        problem, *others = call.static
        static = (call.kernel, call.static, self.shared, lanes)
        build = partial(compiled, _over_datasets, *static, device=self.device, thorough=thorough)
        if not all(part is None or is_importable(part) for part in (call.kernel, *others)):
            return build()
        name = (static, self.device, thorough)
        callers = problem.model.callers
        return callers.get(name) or callers.setdefault(name, build())

    def _received(self, results: PyTree, call: _Call) -> PyTree:
        """A program's results in NumPy, less the spare lanes'."""
        if not self._shelf:
            return jax.tree.map(lambda leaf: np.asarray(leaf)[: call.datasets], results)
        named, structure = jax.tree.flatten_with_path(results)
        stays = [bool(path) and getattr(path[-1], "name", None) in call.how.shelved for path, _ in named]
        copies = jax.device_get(
            [None if stay else leaf for (_, leaf), stay in zip(named, stays, strict=True)]
        )
        pairs = zip(named, copies, strict=True)
        leaves = [self._shelf.put(leaf) if copy is None else copy for (_, leaf), copy in pairs]
        return jax.tree.unflatten(structure, [leaf[: call.datasets] for leaf in leaves])

    def _on_card(self, call: _Call, usual: int) -> tuple[PyTree, int]:
        """The results for the first few datasets, and their number: as many as there is memory for.

        The compiled program says what it needs. If the card runs out all the same, the number is halved. The
        model keeps what was learnt, for the other chunks.
        """
        assert self._shelf is not None
        problem = call.static[0]
        widths = problem.model.cache
        room = PROGRAM_SHARE * memory_of(self.device) / PROGRAMS_AT_ONCE
        name = (call.kernel, problem.method, problem.careful, problem.seeks_mode, self.signature, usual, room)
        while True:
            lanes, is_crowded = widths.get(name, (usual, False))
            first = call.part(0, lanes)
            try:
                program, inputs = self._program(first, lanes, lanes, alone=is_crowded)
                needed = program.working_bytes(*inputs)
                if needed > room and lanes > 1:
                    widths[name] = (power_of_two(lanes * room / needed, lanes), is_crowded)
                    continue
                with queue_for(self.device):
                    return self._received(jax.block_until_ready(program(*inputs)), first), first.datasets
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if not is_out_of_memory(error) or (lanes == 1 and is_crowded):
                    raise
            self._data = None
            self._shelf.empty()
            widths[name] = (max(1, lanes // 2), True)

    def prepare(
        self, kernel: Kernel, static: tuple[PyTree, ...], rows: np.ndarray, *arguments: PyTree, **how: Any
    ) -> PyTree:
        """Start to compile what `run` would, in the background. It returns zeros for the results."""
        call = self._call(kernel, static, rows, arguments, _How(**how))
        size, lanes = self.shape.for_kernel(call.how.lanes, on_card=bool(self._shelf))
        program, inputs = self._program(call.part(0, size), size, lanes)
        shapes = program.prepare(*inputs)
        return jax.tree.map(lambda leaf: np.zeros((len(rows), *leaf.shape[1:]), leaf.dtype), shapes)

    def run(
        self, kernel: Kernel, static: tuple[PyTree, ...], rows: np.ndarray, *arguments: PyTree, **how: Any
    ) -> PyTree:
        """`kernel(*static, data, key, *arguments)` for the datasets `rows`, as writable NumPy arrays.

        `static` starts with the `Problem`, and each argument has an entry for each of `rows`. The keywords
        are the fields of `_How`.
        """
        call = self._call(kernel, static, rows, arguments, _How(**how))
        size, lanes = self.shape.for_kernel(call.how.lanes, on_card=bool(self._shelf))
        parts = []
        done = 0
        while done < call.datasets:
            part = call.part(done, size)
            if self._shelf:
                results, count = self._on_card(part, lanes)
            else:
                program, inputs = self._program(part, size, lanes)
                results = self._received(program(*inputs), part)
                count = part.datasets
            parts.append(results)
            done += count
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
