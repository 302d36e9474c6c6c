"""A user's function, frozen: each form of its arguments is traced once, and replayed ever after."""

import inspect
import itertools
import os
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple, Self, cast

import jax
import numpy as np

from mmljax.core.digest import Identity, Skeleton, is_library, split
from mmljax.core.errors import ModelError
from mmljax.core.jaxpr.integers import Inputs
from mmljax.core.jaxpr.recording import Recording, current_trace
from mmljax.core.programs import Bound
from mmljax.core.settings import standard_settings
from mmljax.core.typing import AnyArray, PyTree, UserFunction
from mmljax.core.user_code import StandIn, checked_call, functions_called

# An array that a function can reach, but may never read, is copied into its snapshot up to this many bytes.
SNAPSHOT_BYTES = 2**24

_CATALOGUE = f"{Path(__file__).parents[1] / 'models'}{os.sep}"
_STATIC = (str, int, bool)
serial_numbers = itertools.count()


class _Clock:
    """Numbers the user's calls. Within one of them, a function that has been checked need not be again."""

    def __init__(self) -> None:
        self.now = 0
        self._calls: list[None] = []

    @contextmanager
    def call(self) -> Iterator[None]:
        self.now += 1
        self._calls.append(None)
        try:
            yield
        finally:
            self._calls.pop()
            self.now += 1

    def is_now(self, time: int) -> bool:
        return bool(self._calls) and time == self.now


clock = _Clock()


def unchanging(function: UserFunction) -> UserFunction:
    """Declare that a function reads nothing that can change, so that it need never be traced twice."""
    vars(function)["unchanging_code"] = function.__code__
    return function


def _code_of(function: UserFunction) -> CodeType | None:
    """Unlike its module and its attributes, `functools.wraps` does not pass this on to a user's wrapper."""
    return getattr(getattr(function, "func", function), "__code__", None)


def _is_catalogue(function: UserFunction) -> bool:
    code = _code_of(function)
    return code is not None and code.co_filename.startswith(_CATALOGUE)


def is_unchanging(function: UserFunction) -> bool:
    return _is_catalogue(function) or getattr(function, "unchanging_code", False) == _code_of(function)


def frozen_class(kind: type) -> type:
    """A subclass with the attributes that a user's class has now, whose methods keep today's globals."""

    def frozen(value: object) -> object:
        if isinstance(value, property):
            return property(cast(UserFunction, frozen(value.fget)))
        if not isinstance(value, FunctionType):
            return value
        method = FunctionType(
            value.__code__, dict(value.__globals__), None, value.__defaults__, value.__closure__
        )
        method.__kwdefaults__ = value.__kwdefaults__
        return method

    owners = [owner for owner in reversed(kind.__mro__) if not is_library(owner)]
    names = {
        name: value
        for owner in owners
        for name, value in vars(owner).items()
        if not name.startswith(("__", "_abc"))
    }
    return type(kind.__name__, (kind,), {name: frozen(value) for name, value in names.items()})


def _in_order(model: PyTree, tree: PyTree) -> PyTree:
    """`tree`, with each dict in the order of that in `model`. JAX has sorted them."""
    if type(model) is dict:
        return {key: _in_order(part, tree[key]) for key, part in model.items()}
    return tuple(map(_in_order, model, tree)) if type(model) is tuple else tree


def type_of(leaf: PyTree) -> jax.ShapeDtypeStruct:
    dtype = leaf.dtype if hasattr(leaf, "dtype") else np.result_type(leaf)
    dtype = jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(np.shape(leaf), dtype)


class Call(NamedTuple):
    """The arguments of a call, with a shape and a type in the place of each array."""

    name: str
    inputs: tuple[tuple[PyTree, ...], Inputs]
    has_x: bool
    is_float64: bool

    @classmethod
    def of(cls, name: str, arguments: tuple[PyTree, ...], keywords: Inputs, has_x: bool) -> Self:
        given = (arguments, keywords)
        types = jax.tree.map(lambda leaf: leaf if isinstance(leaf, _STATIC) else type_of(leaf), given)
        return cls(name, _in_order(given, types), has_x, jax.config.jax_enable_x64)  # type: ignore[attr-defined]

    @property
    def form(self) -> Hashable:
        leaves, structure = jax.tree.flatten(self.inputs)
        return structure, self.is_float64, *leaves

    def record(self, function: UserFunction) -> Recording:
        leaves, treedef = jax.tree.flatten(self.inputs)

        def traced(arrays: list[jax.Array]) -> Any:
            given = iter(arrays)
            tree = jax.tree.unflatten(treedef, [v if isinstance(v, _STATIC) else next(given) for v in leaves])
            return checked_call(self.name, function, *_in_order(self.inputs, tree), has_x=self.has_x)

        with standard_settings(), jax.enable_x64(self.is_float64):
            # The numbers in the catalogue's formulas are never data.
            is_users = not _is_catalogue(function)
            return Recording(traced, _arrays(leaves), lifts_scalars=is_users, adapts_solvers=is_users)


def _arrays(tree: PyTree) -> list[PyTree]:
    return [leaf for leaf in jax.tree.leaves(tree) if not isinstance(leaf, _STATIC)]


def _snapshot(function: UserFunction) -> Skeleton | None:
    """A copy of the closure and the globals that a function reads, unless it comes from a module."""
    with suppress(Exception):
        return split(function)[0].with_copies(SNAPSHOT_BYTES)
    return None


class Recorded(StandIn, Bound):
    """It is called as `function` is, and gives what that gave when it was first traced.

    A form of arguments that comes later is traced only from a function that is shown not to have changed.
    One that `is_pure` is known never to change, as the catalogue's are.
    """

    identity = Identity("function")
    constants = ()

    def __init__(self, function: UserFunction, *, is_pure: bool) -> None:
        self.function = function
        self.is_pure = is_pure
        self.serial_number = next(serial_numbers)
        self._checked_at = clock.now
        self.__signature__ = inspect.signature(function)
        self._snapshot = None if is_pure else _snapshot(function)
        self._recordings: dict[Hashable, tuple[Call, Recording]] = {}
        # The classes to use in the place of any in its result that have changed since.
        self.classes: dict[type, type] = {}
        # After unpickling, the digests that the recordings had.
        self._expected: list[tuple[Call, str]] = []

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A jaxpr cannot be pickled, so it is traced again after loading, and checked against its digest."""
        function = self.function if self.is_pure else next(self._unchanged(), None)
        # A function that is pickled whole needs no check, and its digest may depend on the order of a set.
        is_whole = function is not None and self._snapshot is not None and self._snapshot.is_self_contained
        pairs = () if self.is_pure or is_whole else self._recordings.values()
        digests = [(call, old.exact_digest) for call, old in pairs if not old.identity.is_opaque]
        return {
            "function": function or self.function,
            "is_pure": self.is_pure,
            "classes": self.classes,
            "expected": self._expected or digests,
            # Another version of JAX traces a function differently, so then only a known change counts.
            "version": jax.__version__ if function else None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Recorded.__init__(self, state["function"], is_pure=state["is_pure"])
        self._checked_at = -1
        self.classes = state["classes"]
        self._expected = state["expected"] if state["version"] in {None, jax.__version__} else []

    def _matches(self, function: UserFunction) -> bool:
        # An error is raised again, in full, when the model is next bound.
        with suppress(Exception):
            is_same = all(call.record(function).equals(old) for call, old in list(self._recordings.values()))
            return is_same and all(call.record(function).exact_digest == old for call, old in self._expected)
        return False

    def _unchanged(self) -> Iterator[UserFunction]:
        """The function and its snapshot, if they still compute what was recorded."""
        if self.is_current():
            yield self.function
        with suppress(Exception):
            if self._snapshot is not None and self._matches(copy := self._snapshot.fill()):
                yield copy

    def is_current(self) -> bool:
        """Whether the function still computes what was recorded."""
        if self.is_pure or clock.is_now(self._checked_at):
            return True
        is_same = self._matches(self.function)
        self._checked_at = clock.now if is_same else -1
        return is_same

    def recording(self, call: Call) -> Recording:
        """That for one form of arguments."""
        form = call.form
        if form not in self._recordings:
            function = next(self._unchanged(), None)
            if function is None:
                raise changed_since(f"`{call.name}`")
            with functions_called() as called:
                recording = call.record(function)
            self._recordings.setdefault(form, (call, recording))
            # A function of the catalogue may call a prior that the user gave.
            self.is_pure &= all(map(is_unchanging, called))
        return self._recordings[form][1]

    def _constants(self, recording: Recording) -> Sequence[AnyArray] | None:
        """In a program, the arrays of a pure function that is called in a form which was not foreseen.

        The digest of any other form identifies such a function, and it closes over the same arrays in all.
        """
        trace = current_trace()
        if trace is None or id(recording) in trace.values or not self.is_pure:
            return None
        listed = [other for _, other in list(self._recordings.values()) if id(other) in trace.values]
        pairs = [pair for other in listed for pair in zip(other.arrays, other.current(), strict=True)]
        if not pairs:
            return list(recording.arrays) if listed else None
        matches = [[new for old, new in pairs if np.array_equal(old, array)] for array in recording.arrays]
        return [equal[0] for equal in matches] if all(len(equal) == 1 for equal in matches) else None

    def checked(self, name: str, arguments: tuple[PyTree, ...], keywords: Inputs, *, has_x: bool) -> Any:
        recording = self.recording(Call.of(name, arguments, keywords, has_x))
        constants = self._constants(recording)
        constants = recording.current() if constants is None else constants
        return recording.run(constants, _arrays((arguments, keywords)), self.classes)


def changed_since(what: str) -> ModelError:
    return ModelError(
        f"This needs {what} to be run again, but it no longer computes what it did at the fit: a global, an "
        "attribute or an array that it reads has changed. Restore that, or fit the model again."
    )


@lru_cache(maxsize=1024)
def _pure(function: UserFunction) -> Recorded:
    return Recorded(function, is_pure=True)


def recorded(function: UserFunction) -> Recorded:
    """The stand-in for a function. All the models that hold one pure function share its recordings."""
    if isinstance(function, Recorded):
        return function
    if is_unchanging(function) and _pure(function).is_pure:
        return _pure(function)
    return Recorded(function, is_pure=False)
