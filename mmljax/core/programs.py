"""The one place that compiles. A program is keyed by what it computes, and not by the objects that asked."""

import gc
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from mmljax.core.digest import Identity, combined, digest_of, identity_of_skeleton, split
from mmljax.core.jaxpr.primitives import element_count
from mmljax.core.jaxpr.recording import Constants, Recording, Trace, current_trace, given, within
from mmljax.core.jaxpr.rewriting import (
    FACTORISATION_RULES,
    FAST,
    LOGARITHMS,
    Rules,
    deadlock_free,
    rewritten_jaxpr,
)
from mmljax.core.pickling import Picklable
from mmljax.core.settings import cached_property, current_device, standard_settings
from mmljax.core.typing import AnyArray, PyTree

Kept = TypeVar("Kept")

# A program whose operations make no more numbers than this, with each `while` taken once, is not optimised.
# It then runs for a few milliseconds at most, and optimising it would take a hundred times as long.
CHEAP_ELEMENTS = 2**19
# The most programs that are kept in memory. The least recently used go first.
MAX_PROGRAMS = 512
# Where XLA still has its older code generator, that compiles in half the time, to code as fast but for some
# loops over logarithms. With this many of those, the newer one saves the half second that it costs.
MANY_LOGARITHMS = 2**25
CPU_OPTIONS: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
# Each change that these passes make sends XLA round its whole simplification again. One thread is enough to
# generate a small program's code, and leaves the other cores to tracing.
_LOOP_PASSES = ("while-loop-invariant-code-motion", "simplify-while-loops", "while-loop-constant-sinking")
CHEAP_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_disable_hlo_passes": ",".join(_LOOP_PASSES),
    "xla_cpu_parallel_codegen_split_count": 1,
}
# LLVM would leave half of each AVX-512 register empty.
THOROUGH_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
# Kernels that a card chose by timing them would round differently from one process to the next. Scatters are
# left to add in any order, since XLA's ordered ones take a whole batch's elements one at a time.
CARD_OPTIONS: dict[str, Any] = {"xla_gpu_autotune_level": 0}
# JAX's settings that change what a trace computes.
SETTINGS = (
    "jax_enable_x64",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_default_matmul_precision",
)


class Bound:
    """Something frozen that a program can be keyed by, as a `BoundModel` is.

    Attributes:
        identity: That of all it computes, but for the values of its constants.
        constants: Those that a program takes as arguments.
        serial_number: It keys the programs that hold more of this object than `identity` covers.
        is_traced: Whether it holds values of a caller's `jit` or `grad`.
    """

    identity: Identity
    constants: Sequence[Constants]
    serial_number: int
    is_traced = False

    def check_unchanged(self) -> None:
        """Raise if tracing it now would not give what `identity` describes."""


class Program(NamedTuple):
    """An executable of flat lists of arrays, the structure of its result, and the memory of a call."""

    executable: jax.stages.Compiled
    structure: jax.tree_util.PyTreeDef
    working_bytes: int


class _Pending(NamedTuple):
    """A program that XLA may still be compiling, and the shapes and types of its result."""

    program: Future[Program]
    shapes: PyTree

    @classmethod
    def of(cls, program: Program) -> "_Pending":
        finished: Future[Program] = Future()
        finished.set_result(program)
        return cls(finished, jax.tree.unflatten(program.structure, program.executable.out_info))

    @property
    def has_failed(self) -> bool:
        return self.program.done() and self.program.exception() is not None


class Store(NamedTuple):
    """What the host adds: programs that outlive the process or serve another card, and a watch on memory."""

    load: Callable[[str, jax.Device], Program | None] = lambda key, device: None
    save: Callable[[str, jax.Device, Program], None] = lambda key, device, program: None
    copy_to: Callable[[Program, jax.Device], Program | None] = lambda program, device: None
    make_room: Callable[[Callable[[], None]], None] = lambda drop: None


@dataclass
class _Cache:
    """Tracing holds the interpreter anyway, so one lock covers it. XLA works outside that, on the pool."""

    programs: OrderedDict[Hashable, tuple[object, Any]]
    lock: threading.RLock
    pool: ThreadPoolExecutor
    store: Store

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Tracing makes many objects and little garbage, so looking for that would add half to its time."""
        with self.lock:
            was_collecting = gc.isenabled()
            gc.disable()
            try:
                yield
            finally:
                if was_collecting:
                    gc.enable()

    def find(self, *keys: Hashable) -> Any:
        for key in keys:
            try:
                self.programs.move_to_end(key)
                return self.programs[key][1]
            except KeyError:
                continue
        return None

    def keep(self, key: Hashable, held: object, program: Kept) -> Kept:
        """`held` stays alive with the program, since the key has its address."""
        self.programs[key] = (held, program)
        if len(self.programs) > MAX_PROGRAMS:
            self.programs.popitem(last=False)
        return program


cache = _Cache(
    OrderedDict(), threading.RLock(), ThreadPoolExecutor(os.cpu_count(), "mmljax-compiler"), Store()
)


def _is_operand(value: object) -> bool:
    return isinstance(value, Bound | Constants | Picklable | float)


def _type_of(leaf: AnyArray) -> jax.ShapeDtypeStruct:
    kind = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype)


def _form_of(leaf: AnyArray) -> Hashable:
    return (leaf.shape, leaf.dtype) if hasattr(leaf, "dtype") else type(leaf).__name__


def _recipe(jaxpr: ClosedJaxpr, device: jax.Device, thorough: bool) -> tuple[dict[str, Any], Rules]:
    """XLA's options for a device, and the operations that are replaced on it."""
    if device.platform != "cpu":
        return CARD_OPTIONS if device.platform == "gpu" else {}, {}
    if thorough:
        generator = CPU_OPTIONS if element_count(jaxpr, LOGARITHMS) < MANY_LOGARITHMS else {}
        return generator | THOROUGH_OPTIONS, FAST
    return CPU_OPTIONS | CHEAP_OPTIONS, FACTORISATION_RULES


class compiled:
    """`function(*static, *arguments)` as a compiled function of the arguments, which are pytrees of arrays.

    Args:
        function: One that reads nothing but its arguments and the library's own constants.
        static: Bound models, recordings, and plain values or records that may hold them.
        device: Where it runs. By default, where JAX would put a new array.
        thorough: Whether to optimise it fully, for a large job. By default, its size decides.
    """

    def __init__(
        self,
        function: Callable[..., PyTree],
        *static: object,
        device: jax.Device | None = None,
        thorough: bool | None = None,
    ) -> None:
        self.function = function
        self.static = static
        self.device = device or current_device()
        self.thorough = thorough
        self._skeleton, leaves = split((function, static, thorough), _is_operand)
        self._floats = [leaf for leaf in leaves if isinstance(leaf, float)]
        self._operands = [leaf for leaf in leaves if not isinstance(leaf, float)]
        self._bound = [operand for operand in self._operands if isinstance(operand, Bound)]
        if not all(isinstance(operand, Bound | Constants) for operand in self._operands):
            raise TypeError(f"A program needs bound models, but was given {self._operands}. Use `bind`.")
        groups = (part.constants if isinstance(part, Bound) else [part] for part in self._operands)
        listed = [constants for group in groups for constants in group]
        self._constants = list({id(constants): constants for constants in listed}.values())
        # A recording that is listed twice is one argument, so the key says which are the same.
        places = {
            id(constants): place for place, constants in enumerate(c for c in self._constants if c.arrays)
        }
        self._sharing = [places[id(constants)] for constants in listed if constants.arrays]

    @classmethod
    def closure(cls, function: Callable[..., PyTree], *example: PyTree) -> "compiled":
        """Any function, as it is now, for arguments like these. It is traced to see what it computes."""
        with jax.core.eval_context():
            return cls(Recording.__call__, Recording(function, *example))

    @cached_property
    def _identity(self) -> Identity:
        static = identity_of_skeleton(self._skeleton, self._floats)
        return combined(self._sharing, [static, *(part.identity for part in self._operands)])

    def _keys(self, use: Hashable, structure: Hashable, leaves: list[AnyArray]) -> tuple[Hashable, Hashable]:
        """The key of what any equal model may share, and that of what is kept for these models alone."""
        settings = (getattr(jax.config, name) for name in SETTINGS)
        shared = (use, self._identity.digest, structure, *settings, *map(_form_of, leaves))
        return shared, (shared, *(part.serial_number for part in self._bound))

    def __call__(self, *arguments: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(arguments)
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        # Inside another program, the constants are that one's arguments.
        if current_trace() is not None and (is_traced or any(part.arrays for part in self._constants)):
            return self.function(*self.static, *arguments)
        if is_traced or self._holds_tracers:
            return self._within_trace()(*arguments)
        executable, result, _ = self._pending(structure, leaves).program.result()
        arrays = [array for constants in self._constants for array in constants.on(self.device)]
        return jax.tree.unflatten(result, executable(arrays, leaves))

    def prepare(self, *arguments: PyTree) -> PyTree:
        """Trace it now and compile it in the background. It returns the shapes and types of the result."""
        leaves, structure = jax.tree.flatten(arguments)
        return self._pending(structure, leaves).shapes

    def working_bytes(self, *arguments: PyTree) -> int:
        """The memory that a call takes beside its arguments, by XLA's analysis of the compiled program."""
        leaves, structure = jax.tree.flatten(arguments)
        return self._pending(structure, leaves).program.result().working_bytes

    def answer(self, *arguments: PyTree) -> Any:
        """What the function returns when it is traced, if that depends only on the forms of the arguments."""
        leaves, structure = jax.tree.flatten(arguments)
        shared, private = self._keys("answer", structure, leaves)
        answers = cache.find(shared, private)
        if answers is None:
            answers = []
            with cache.tracing():
                unlisted = self._trace(
                    lambda *given: answers.append(self.function(*given)), structure, leaves
                )[2]
                cache.keep(private if unlisted else shared, self._held, answers)
        return answers[0]

    @cached_property
    def _holds_tracers(self) -> bool:
        return any(part.is_traced for part in self._bound) or any(part.is_traced for part in self._constants)

    @property
    def _held(self) -> object:
        return (self._skeleton, self._operands) if self._identity.is_opaque else None

    def _within_trace(self) -> Callable[..., PyTree]:
        """For use inside a caller's `jit`, `vmap` or `grad`, which compiles it as part of its own program.

        JAX traces rules for derivatives later than their functions, so here the constants stay what they are.
        """
        key = (self._identity.digest, *(part.serial_number for part in self._bound))
        key += tuple(constants.exact_digest for constants in self._constants)
        jitted = cache.find(key) or jax.jit(deadlock_free(lambda *given: self.function(*self.static, *given)))
        if not self._holds_tracers:
            with cache.lock:
                cache.keep(key, None, jitted)
        return jitted

    def _trace(
        self, function: Callable[..., PyTree], structure: jax.tree_util.PyTreeDef, leaves: list[AnyArray]
    ) -> tuple[ClosedJaxpr, PyTree, list[Constants]]:
        """The jaxpr, the shapes of its result, and the constants that it holds by value."""

        def lifted(values: list[Sequence[AnyArray]], leaves: list[AnyArray]) -> PyTree:
            with given(self._constants, values):
                return function(*self.static, *jax.tree.unflatten(structure, leaves))

        for part in self._bound:
            part.check_unchanged()
        trace = Trace({})
        types = jax.tree.map(_type_of, ([list(constants.arrays) for constants in self._constants], leaves))
        with jax.core.eval_context(), within(trace):
            jaxpr, shapes = jax.make_jaxpr(lifted, return_shape=True)(*types)
        return jaxpr, shapes, list(trace.unlisted.values())

    def _pending(self, structure: jax.tree_util.PyTreeDef, leaves: list[AnyArray]) -> _Pending:
        shared, private = self._keys(self.device, structure, leaves)
        pending = cache.find(shared, private)
        if pending is not None and not pending.has_failed:
            return pending
        with cache.tracing():
            pending = cache.find(shared, private)
            if pending is not None and not pending.has_failed:
                return pending
            cache.store.make_room(cache.programs.clear)
            program = self._from_like_device(structure, leaves)
            if program:
                return cache.keep(private, self._held, _Pending.of(program))
            stored = self._name_in_store(structure, leaves)
            program = cache.store.load(stored, self.device) if stored else None
            if program:
                return cache.keep(shared, None, _Pending.of(program))
            jaxpr, shapes, unlisted = self._trace(self.function, structure, leaves)
            if not unlisted:
                return cache.keep(shared, self._held, self._compile(jaxpr, shapes, stored))
            # The program holds recordings that the key does not cover, so others share it only after tracing.
            exact = (shared, *(constants.exact_digest for constants in unlisted))
            pending = cache.find(exact) or self._compile(jaxpr, shapes, None)
            if not any(constants.identity.is_opaque for constants in unlisted):
                cache.keep(exact, self._held, pending)
            return cache.keep(private, self._held, pending)

    def _from_like_device(self, structure: jax.tree_util.PyTreeDef, leaves: list[AnyArray]) -> Program | None:
        for other in self.device.client.local_devices():
            pending = cache.find(*self._keys(other, structure, leaves))
            if pending and other.device_kind == self.device.device_kind and not pending.program.exception():
                return cache.store.copy_to(pending.program.result(), self.device)
        return None

    def _name_in_store(self, structure: jax.tree_util.PyTreeDef, leaves: list[AnyArray]) -> str | None:
        """A key that means the same in any process. A program that could hold a user's data has none."""
        arguments, _ = split(jax.tree.unflatten(structure, [str(_type_of(leaf)) for leaf in leaves]))
        if self._identity.is_opaque or self._identity.holds_data or not arguments.is_portable:
            return None
        settings = [getattr(jax.config, name) for name in SETTINGS]
        return digest_of(self._identity.digest, arguments.digest, settings)

    def _compile(self, jaxpr: ClosedJaxpr, shapes: PyTree, stored: str | None) -> _Pending:
        thorough = element_count(jaxpr) > CHEAP_ELEMENTS if self.thorough is None else self.thorough
        options, rules = _recipe(jaxpr, self.device, thorough)
        flat = jaxpr_as_fun(rewritten_jaxpr(jaxpr, rules))

        def program(constants: list[AnyArray], leaves: list[AnyArray]) -> list[jax.Array]:
            return flat(*constants, *leaves)

        types = [jax.ShapeDtypeStruct(kind.shape, kind.dtype) for kind in jaxpr.in_avals]
        count = sum(len(constants.arrays) for constants in self._constants)
        placed = jax.sharding.make_single_device_sharding(self.device)
        with jax.core.eval_context():
            lowered = jax.jit(program, in_shardings=placed).lower(types[:count], types[count:])
        is_float64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
        device = self.device

        def finish() -> Program:
            with standard_settings(), jax.enable_x64(is_float64):
                executable = lowered.compile(options)
            memory = executable.memory_analysis()
            needed = memory.temp_size_in_bytes + memory.output_size_in_bytes if memory else 0
            finished = Program(executable, jax.tree.structure(shapes), needed)
            if stored:
                cache.store.save(stored, device, finished)
            return finished

        return _Pending(cache.pool.submit(finish), shapes)
