"""A function as it was when it was traced, with the numbers that it closed over lifted out as arguments.

Run by itself, a recording uses its own numbers. While a program is traced they are `given` as tracers, so
that the one program serves every recording with the same digest.
"""

from collections import UserDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal
from jax.typing import ArrayLike

from mmljax.core.digest import Identity, are_plain, array_digest, combined, digest_of, identity_of, split
from mmljax.core.jaxpr.primitives import apply, constants_of
from mmljax.core.jaxpr.risks import Risk, risks_of
from mmljax.core.jaxpr.solvers import adapted
from mmljax.core.settings import cached_property
from mmljax.core.typing import AnyArray, PyTree


class Constants:
    """Copies of the arrays that a program takes as arguments, and the `identity` of all but their values."""

    def __init__(self, arrays: Sequence[AnyArray], identity: Identity) -> None:
        self.arrays = arrays
        self.identity = identity
        self._placed: dict[jax.Device, Sequence[AnyArray]] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_placed": {}}

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    @property
    def is_traced(self) -> bool:
        """Whether it was made inside a caller's `jit` or `grad`, and holds values of that trace."""
        return any(isinstance(array, jax.core.Tracer) for array in self.arrays)

    @cached_property
    def exact_digest(self) -> str:
        """A digest that covers the values too."""
        return digest_of(self.identity.digest, [array_digest(array) for array in self.arrays])

    def on(self, device: jax.Device) -> Sequence[AnyArray]:
        """The arrays, which are copied to a device once."""
        if device not in self._placed:
            with jax.core.eval_context():
                self._placed[device] = jax.device_put(self.arrays, device) if self.arrays else ()
        return self._placed[device]

    def current(self) -> Sequence[AnyArray]:
        """The tracers that stand for the arrays in the program that is being traced, or else the arrays."""
        trace = _trace.get()
        if trace is None:
            return self.arrays
        if id(self) not in trace.values:
            trace.unlisted[id(self)] = self
        return trace.values.get(id(self), self.arrays)


@dataclass
class Trace:
    """What is known while one program is traced.

    Attributes:
        values: By the `id` of some constants, what stands for their arrays.
        unlisted: The constants that were used but are no arguments. The program then holds their values.
    """

    values: dict[int, Sequence[AnyArray]]
    unlisted: dict[int, Constants] = field(default_factory=dict)


_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


def current_trace() -> Trace | None:
    return _trace.get()


class Facts(UserDict[Hashable, Any]):
    """A dict of what tracing has found out about a model.

    A fact that was found from the values of its constants must not enter a program that takes them as
    arguments. So there is one dict for use while a program is traced, and another for all other times.
    `shared(is_tracing)` gives a dict that equal models share.
    """

    def __init__(self, shared: Callable[[bool], dict[Hashable, Any]] | None = None) -> None:
        self._shared = shared
        self._dicts: dict[bool, dict[Hashable, Any]] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Facts, ()

    @property
    def data(self) -> dict[Hashable, Any]:  # type: ignore[override]
        is_tracing = _trace.get() is not None
        if is_tracing not in self._dicts:
            self._dicts[is_tracing] = self._shared(is_tracing) if self._shared else {}
        return self._dicts[is_tracing]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(list(self.data))

    def clear(self) -> None:
        self._dicts = {}


@contextmanager
def within(trace: Trace | None) -> Iterator[None]:
    """Make `trace` the current one. With None, all constants have their own values."""
    token = _trace.set(trace)
    try:
        yield
    finally:
        _trace.reset(token)


@contextmanager
def given(constants: Sequence[Constants], values: Sequence[Sequence[AnyArray]]) -> Iterator[None]:
    """Let these values stand for the arrays of the constants, within whatever is being traced already."""
    outer = _trace.get() or Trace({})
    with within(Trace(outer.values | dict(zip(map(id, constants), values, strict=True)), outer.unlisted)):
        yield


def _copied(array: ArrayLike) -> AnyArray:
    is_key = isinstance(array, Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended)
    return array if is_key or isinstance(array, jax.core.Tracer) else np.array(array)  # type: ignore[return-value]


class Values(Constants, Mapping[str, AnyArray]):
    """A dict of numbers, such as those given to `fix`, that programs take as arguments."""

    def __init__(self, values: Mapping[str, ArrayLike]) -> None:
        self.shapes = {name: np.shape(value) for name, value in values.items()}
        arrays = [_copied(value) for value in values.values()]
        super().__init__(arrays, Identity(digest_of(self.shapes, [str(array.dtype) for array in arrays])))

    def __getitem__(self, name: str) -> AnyArray:
        return dict(zip(self.shapes, self.current(), strict=True))[name]

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __or__(self, other: Mapping[str, AnyArray]) -> dict[str, AnyArray]:
        return {**self, **other}

    def __ror__(self, other: Mapping[str, AnyArray]) -> dict[str, AnyArray]:
        return {**other, **self}

    def in_trace(self, name: str) -> Array:
        """A value in the working precision. Any recording that reads it lifts it out, however plain it is."""
        return jnp.asarray(self[name].reshape(-1), float).reshape(self.shapes[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


def _is_computed(value: object) -> bool:
    """Whether part of a function's result passes through its jaxpr. Sizes and plain numbers do not."""
    if isinstance(value, jax.core.Tracer):
        return True
    if not isinstance(value, float | np.ndarray | np.generic | Array):
        return False
    # An infinite bound must be known while a program is traced.
    return bool(np.isfinite(np.asarray(value)).all()) and (bool(np.ndim(value)) or not are_plain(value))


class Recording(Constants):
    """`function(*example)`, traced once. It can be called with any arrays of the same shapes and types.

    The result may be any object, such as a distribution or a space. Every array is lifted out, and with
    `lifts_scalars` so is each number that is not plain. With `adapts_solvers`, its loops and its reverse
    rules are replayed in a form that has every derivative.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *example: PyTree,
        lifts_scalars: bool = True,
        adapts_solvers: bool = True,
    ) -> None:
        self._adapts_solvers = adapts_solvers

        def flat(*arguments: PyTree) -> list[Array]:
            result, leaves = split(function(*arguments), _is_computed)
            self.result = result.with_copies()
            return leaves

        # What another recording closes over becomes a constant of this one, at its own value.
        with within(None):
            self.jaxpr = jax.make_jaxpr(flat)(*example)
        self._inner = getattr(self.jaxpr, "jaxpr", self.jaxpr)
        operands = [variable for equation in self._inner.eqns for variable in equation.invars]
        operands += self._inner.outvars
        literals = {id(v): v for v in operands if isinstance(v, Literal)}.values()
        pairs = [*constants_of(self.jaxpr).items(), *((literal, literal.val) for literal in literals)]
        arrays = {id(key): value for key, value in pairs if not isinstance(key, Literal) or np.ndim(value)}
        # The scalars travel as one vector for each type, which keeps a program's arguments few.
        self._scalars: dict[str, list[Literal]] = {}
        for literal in literals if lifts_scalars else ():
            dtype = cast(ShapedArray, literal.aval).dtype
            if not np.ndim(literal.val) and not are_plain(np.asarray(literal.val, dtype)):
                self._scalars.setdefault(dtype.name, []).append(literal)
        vectors = [np.array([v.val for v in group], dtype) for dtype, group in self._scalars.items()]
        self._array_keys = list(arrays)
        lifted = {*arrays, *(id(literal) for group in self._scalars.values() for literal in group)}
        # Literals that are one object share one argument, so the digest says which argument each one is.
        order = {key: place for place, key in enumerate(map(id, literals)) if key in lifted}
        sharing = [order[id(v)] for v in operands if id(v) in order]
        result = Identity(self.result.digest, not self.result.is_portable, self.result.holds_data)
        identity = combined(sharing, [identity_of(self.jaxpr, lifted), result])
        super().__init__([*map(_copied, arrays.values()), *vectors], identity)

    @cached_property
    def _equations(self) -> Sequence[JaxprEqn]:
        if not self._adapts_solvers:
            return self._inner.eqns
        with within(None):
            return adapted(self._inner).eqns

    @cached_property
    def risks(self) -> Risk:
        return risks_of(self._inner) if self._adapts_solvers else Risk.NONE

    @property
    def shapes(self) -> Any:
        """The result, with a shape and a type in the place of each computed array."""
        return self.result.fill(self.jaxpr.out_avals)

    def __call__(self, *arguments: PyTree) -> Any:
        return self.run(self.current(), jax.tree.leaves(arguments))

    def run(
        self,
        constants: Sequence[AnyArray],
        leaves: Sequence[ArrayLike],
        classes: Mapping[type, type] | None = None,
    ) -> Any:
        """The result, from values for the lifted arrays and the leaves of the arguments."""
        values: dict[int, Any] = dict(zip(self._array_keys, constants, strict=False))
        values.update(zip(map(id, self._inner.invars), leaves, strict=True))
        for group, vector in zip(self._scalars.values(), constants[len(self._array_keys) :], strict=True):
            scalars = jax.lax.unstack(vector) if isinstance(vector, Array) else vector
            values.update(zip(map(id, group), scalars, strict=True))

        def read(variable: Any) -> Any:
            return values.get(id(variable), getattr(variable, "val", None))

        for equation in self._equations:
            outputs = apply(equation, [read(variable) for variable in equation.invars])
            values.update(zip(map(id, equation.outvars), outputs, strict=True))
        return self.result.fill([read(variable) for variable in self._inner.outvars], classes)

    def equals(self, other: "Recording") -> bool:
        """Whether the two compute the same from the same numbers."""
        return self.identity.digest == other.identity.digest and all(
            np.array_equal(ours, theirs, equal_nan=ours.dtype.kind == "f")
            if isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray)
            else self.exact_digest == other.exact_digest
            for ours, theirs in zip(self.arrays, other.arrays, strict=True)
        )
