"""Identifying an object by what it holds, and a traced function by what it computes.

Spaces, NumPyro distributions and a user's own classes are not pytrees, or lose attributes as pytrees, so
objects are taken apart through the pickle protocol. Nothing is written or read from outside.

A *plain* number looks written into a formula. It stays in a compiled program, where the analyses and XLA can
use it. Any other becomes an argument, so that a new value compiles nothing and no stored program holds it.
"""

import copy
import hashlib
import io
import math
import pickle
from collections.abc import Callable, Container, Mapping, Sequence
from enum import Enum
from functools import cached_property, lru_cache
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import cloudpickle
import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jax.typing import ArrayLike

from mmljax.core.jaxpr import foreign
from mmljax.core.jaxpr.graph import is_float
from mmljax.core.jaxpr.primitives import apply, constants_of
from mmljax.core.pickling import Picklable

# A person writes no more digits than this. A mean or a standard deviation has sixteen.
WRITTEN_DIGITS = 4
# An array with more distinct values than this is a table, however round they are.
FEW_VALUES = 8

_Array = jax.Array | np.ndarray | np.generic
_ROOTS = (math.sqrt(2), math.sqrt(3), math.sqrt(math.pi), math.sqrt(math.tau), math.sqrt(6) / math.pi)
_LOGS = (math.log(2), math.log(10), math.log(math.pi), math.log(math.tau))
# The constants of densities. Dividing by 3 or by 360 covers the usual fractions too.
_FACTORS = np.array([1, 3, 360, math.pi, math.pi**2, math.e, np.euler_gamma, *_ROOTS, *_LOGS])

# The packages whose code is the same in every process that has the same versions of them.
LIBRARIES = {"builtins", "collections", "copyreg", "functools"}
LIBRARIES |= {"cloudpickle", "jax", "mmljax", "numpy", "numpyro", "optax"}
_OPENED = (int, float, complex, bytes, tuple, list, dict, set, frozenset, slice, range, type(None), np.dtype)
# A fit differentiates a likelihood three times at most, and the rule for one derivative may hold another.
DERIVATIVES = 3
# Python functions that give derivatives. The digest has the operations that they trace to instead.
_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}
_NAMED = "mmljax_solver_"


@lru_cache(maxsize=4096)
def _is_plain(number: float, precision: float = 2**-52) -> bool:
    """Whether it is a short decimal or a power of two, perhaps times or over a mathematical constant."""
    size = abs(number)
    if not 1e-30 < size < 1e30:
        return True
    mantissa = math.frexp(size)[0]
    if min(mantissa - 0.5, 1 - mantissa) <= 4 * precision:
        return True
    candidates = np.append(size * _FACTORS, size / _FACTORS)
    digits = candidates / 10 ** (np.floor(np.log10(candidates)) + 1 - WRITTEN_DIGITS)
    return bool((np.abs(digits - np.round(digits)) <= 4 * precision * digits).any())


def are_plain(array: _Array | float) -> bool:
    """Whether an array holds a few plain numbers and nothing else."""
    if isinstance(array, jax.core.Tracer):
        return False
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended):
        return True
    values = np.asarray(array)
    distinct = np.unique(values) if values.ndim else values[None]
    if len(distinct) > FEW_VALUES:
        return False
    if values.dtype.kind != "f":
        return True
    precision = float(np.finfo(values.dtype).eps)
    return all(_is_plain(number, precision) for number in distinct.tolist())


def is_library(definition: object) -> bool:
    """Whether a class, a function or a module belongs to one of the `LIBRARIES`."""
    module = getattr(definition, "__name__" if isinstance(definition, ModuleType) else "__module__", "")
    return (module or "").partition(".")[0] in LIBRARIES


def digest_of(*parts: object) -> str:
    """A hash of things that their `repr` describes in full."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def array_digest(array: _Array) -> str:
    if isinstance(array, jax.core.Tracer):
        return f"tracer {id(array)}"
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    values = np.asarray(array, order="C")
    return f"{values.dtype}{values.shape}{hashlib.sha256(values.reshape(-1).view(np.uint8).data).hexdigest()}"


def is_importable(value: object) -> bool:
    """Whether it is a function that a name describes. cloudpickle opens the closure and globals of others."""
    if not isinstance(value, FunctionType) or value.__closure__:
        return False
    return "<" not in value.__qualname__ and value.__module__ != "__main__"


def _is_atom(value: object) -> bool:
    """Whether a value is kept whole and by reference."""
    if isinstance(value, str | type | ModuleType | Enum | _Array):
        return True
    if isinstance(value, FunctionType):
        return is_importable(value)
    if isinstance(value, (*_OPENED, CellType, CodeType, MethodType)):
        return False
    is_compiled = type(value).__module__.startswith(("jax", "builtins"))
    return is_compiled or not (hasattr(value, "__dict__") or hasattr(value, "__slots__"))


class _Splitter(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, is_leaf: Callable[[object], bool]) -> None:
        super().__init__(file)
        self.is_leaf = is_leaf
        self.leaves: list[Any] = []
        self.atoms: list[object] = []

    def persistent_id(self, value: object) -> int | None:
        # The numbers that this returns are pickled in their turn.
        if type(value) is int:
            return None
        if self.is_leaf(value):
            self.leaves.append(value)
            return -len(self.leaves)
        if _is_atom(value):
            self.atoms.append(value)
            return len(self.atoms) - 1
        return None


class _Filler(pickle.Unpickler):
    parts: Sequence[object]

    def persistent_load(self, place: int) -> object:
        return self.parts[place]


def _name_of(atom: object) -> str | None:
    """What tells an atom from others in any process, or None if only its identity does."""
    if isinstance(atom, str | Enum):
        return repr(atom)
    if isinstance(atom, jax.core.Tracer):
        return None
    if isinstance(atom, _Array):
        return array_digest(atom) if atom.dtype != object else None
    if isinstance(atom, ModuleType):
        return atom.__name__
    if isinstance(atom, type) or (hasattr(atom, "__qualname__") and is_library(atom)):
        return f"{atom.__module__}.{atom.__qualname__}"  # type: ignore[attr-defined]
    return None


class Skeleton:
    """An object without the leaves that were taken out of it.

    Attributes:
        stream: Its pickle, in which numbers stand for the leaves and the atoms.
        atoms: Its strings, classes, importable functions and other parts that are held by reference.
    """

    def __init__(self, stream: bytes, atoms: Sequence[object]) -> None:
        self.stream = stream
        self.atoms = atoms

    def with_copies(self, most_bytes: float = np.inf) -> "Skeleton":
        """With its own copy of each array up to this size, since the user may write over the originals."""
        atoms = [
            atom.copy() if isinstance(atom, np.ndarray) and atom.nbytes <= most_bytes else atom
            for atom in self.atoms
        ]
        return Skeleton(self.stream, atoms)

    def fill(self, leaves: Sequence[object] = (), classes: Mapping[type, type] | None = None) -> Any:
        """A copy of the object, with these leaves, and with other `classes` in the place of its own."""
        atoms = [classes.get(a, a) if classes and isinstance(a, type) else a for a in self.atoms]
        filler = _Filler(io.BytesIO(self.stream))
        # The leaves have negative numbers.
        filler.parts = [*atoms, *reversed(leaves)]
        return filler.load()

    @cached_property
    def _names(self) -> list[str | None]:
        return [_name_of(atom) for atom in self.atoms]

    @cached_property
    def digest(self) -> str:
        """It holds the identities of some atoms, so it is valid only while this skeleton is kept."""
        names = [name or id(atom) for name, atom in zip(self._names, self.atoms, strict=True)]
        return digest_of(self.stream, names)

    @property
    def is_portable(self) -> bool:
        """Whether the digest means the same in another process."""
        return None not in self._names

    @property
    def foreign_classes(self) -> list[type]:
        """The user's own classes. The digest has their names, but does not cover their methods."""
        return [atom for atom in self.atoms if isinstance(atom, type) and not is_library(atom)]

    @property
    def is_self_contained(self) -> bool:
        """Whether a pickle of it refers to no module but the libraries."""
        named = [atom for atom in self.atoms if isinstance(atom, type | ModuleType) and not is_library(atom)]
        return self.is_portable and all(getattr(atom, "__module__", "") == "__main__" for atom in named)

    @property
    def holds_data(self) -> bool:
        """Whether any of its arrays could have come from a user's data."""
        arrays = (atom for atom in self.atoms if isinstance(atom, _Array))
        return not all(map(are_plain, arrays))


def split(value: object, is_leaf: Callable[[object], bool] = lambda _: False) -> tuple[Skeleton, list[Any]]:
    """The skeleton of an object, and its leaves in a fixed order."""
    file = io.BytesIO()
    splitter = _Splitter(file, is_leaf)
    splitter.dump(value)
    return Skeleton(file.getvalue(), splitter.atoms), splitter.leaves


class Identity(NamedTuple):
    """Functions with equal digests compute the same, in every branch and every derivative.

    Attributes:
        is_opaque: Whether it calls Python, or holds another object that the digest cannot describe.
        holds_data: Whether it holds numbers that could have come from a user's data.
    """

    digest: str
    is_opaque: bool = False
    holds_data: bool = False


def combined(label: object, parts: Sequence[Identity]) -> Identity:
    """The identity of something that is made of `parts` in the way that `label` describes."""
    digest = digest_of(label, [part.digest for part in parts])
    return Identity(digest, any(part.is_opaque for part in parts), any(part.holds_data for part in parts))


def identity_of_skeleton(skeleton: Skeleton, floats: Sequence[float]) -> Identity:
    """That of a skeleton together with the floats that were taken out of it."""
    is_opaque = not skeleton.is_portable or bool(skeleton.foreign_classes)
    holds_data = skeleton.holds_data or not all(map(are_plain, floats))
    return Identity(digest_of(skeleton.digest, floats), is_opaque, holds_data)


def identity_of_object(value: object) -> Identity:
    """That of anything but a jaxpr. The caller keeps an opaque one alive, as the digest has its address."""
    skeleton, leaves = split(value, lambda part: isinstance(part, float | Picklable))
    floats = [leaf for leaf in leaves if isinstance(leaf, float)]
    identity = identity_of_skeleton(skeleton, floats)
    return identity._replace(is_opaque=identity.is_opaque or len(floats) < len(leaves))


# JAX keeps one jaxpr for each of its own jitted functions, so most nested ones have been seen before.
_known: WeakKeyDictionary[Jaxpr | ClosedJaxpr, Identity] = WeakKeyDictionary()


def _copy(value: ArrayLike) -> ArrayLike:
    """A jaxpr holds views of the NumPy arrays that its function read, and the user may write over those."""
    return copy.deepcopy(value) if isinstance(value, np.ndarray) else value


def _traced_identity(function: Callable[..., object], equation: JaxprEqn, depth: int) -> Identity:
    try:
        return identity_of(jax.make_jaxpr(function)(*(v.aval for v in equation.invars)), depth=depth)
    except Exception as error:
        # A rule need not be differentiable in its turn. It raises again if that derivative is ever wanted.
        return Identity(type(error).__name__)


def _derivative(equation: JaxprEqn, depth: int, *, in_reverse: bool) -> Identity:
    kinds = [cast(ShapedArray, variable.aval) for variable in equation.invars]
    moving = [
        i for i, kind in enumerate(kinds) if i >= equation.params.get("num_consts", 0) and is_float(kind)
    ]

    def derivative(*operands: Array) -> object:
        def at(*moved: Array) -> list[Array]:
            changed = dict(zip(moving, moved, strict=True))
            return apply(equation, [changed.get(i, operand) for i, operand in enumerate(operands)])

        primals = [operands[i] for i in moving]
        if not in_reverse:
            return jax.jvp(at, primals, primals)
        results, pullback = jax.vjp(at, *primals)
        return pullback(results)

    return _traced_identity(derivative, equation, depth + 1)


def _custom_derivative(equation: JaxprEqn, depth: int) -> Identity:
    """A user's rule is traced, since it can change while the function's value stays the same."""
    rule = equation.params.get("jvp_jaxpr_fun") or equation.params["fwd_jaxpr_thunk"]
    if foreign.has_packaged_rule(equation):
        return Identity(digest_of(rule.debug_info.func_name, foreign.package_versions(equation)))
    # `defjvps`, `custom_gradient` and `custom_root` put a user's functions inside a rule of JAX's own.
    may_wrap = any(name in rule.debug_info.func_src_info for name in ("custom_derivatives.py", "solves.py"))
    if (foreign.in_library(rule) and not may_wrap) or depth >= DERIVATIVES:
        return Identity(rule.debug_info.func_name)
    return _derivative(equation, depth, in_reverse="bwd" in equation.params)


def _composite(equation: JaxprEqn, depth: int) -> Identity:
    """Newer JAX has primitives that hold functions and do not print them, as that of `custom_root` does."""
    parts = [_traced_identity(foreign.implementation(equation), equation, depth)]
    if not depth:
        parts += [_derivative(equation, DERIVATIVES - 2, in_reverse=flag) for flag in (False, True)]
    return combined("composite", parts)._replace(holds_data=True)


def name_for(identity: Identity) -> str:
    """A name for a jitted function that gives it this identity, whatever transforms its jaxpr afterwards."""
    return f"{_NAMED}{identity.is_opaque:d}{identity.holds_data:d}_{identity.digest}"


def is_named(equation: JaxprEqn) -> bool:
    """Whether it calls a function whose name is from `name_for`."""
    return equation.primitive.name == "jit" and equation.params["name"].startswith(_NAMED)


def _summary(equation: JaxprEqn, depth: int) -> Identity | None:
    """The identity of an operation whose parameters hold Python objects that do not bear on its result."""
    if foreign.is_error(equation):
        return Identity("error_if")
    if equation.primitive.name in foreign.COMPOSITES:
        traced = _traced_identity(foreign.implementation(equation), equation, depth)
        return combined(foreign.package_versions(equation), [traced])
    return None


def _parameter(value: object, parts: list[Identity], depth: int) -> str:
    """The text of an equation's parameter. The identities of the functions in it are added to `parts`."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
        if not depth and value not in _known:
            _known[value] = identity_of(value)
        parts.append(identity_of(value, depth=depth) if depth else _known[value])
        return "jaxpr"
    # A random generator is a tuple of JAX's functions.
    if type(value).__name__ == "PRNGImpl":
        return str(value.name)  # type: ignore[attr-defined]
    if isinstance(value, tuple | list):
        return repr([_parameter(part, parts, depth) for part in value])
    text = repr(value)
    if " at 0x" not in text and not isinstance(value, np.ndarray | Array):
        return text
    # A callback is known by its code and by the values that it closes over.
    parts.append(identity_of_object(getattr(value, "callback_func", value))._replace(is_opaque=True))
    return "object"


def identity_of(jaxpr: Jaxpr | ClosedJaxpr, lifted: Container[int] | None = None, depth: int = 0) -> Identity:
    """The identity of a jaxpr. Each array that it covers is replaced by a copy, so that it stays true.

    Args:
        lifted: The `id` of each variable or literal that will be an argument, so that only its type counts.
        depth: How many rules for derivatives it lies within.
    """
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    if lifted is None and getattr(jaxpr, "consts", None):
        jaxpr.consts[:] = map(_copy, jaxpr.consts)  # type: ignore[union-attr]
    constants = constants_of(jaxpr)
    places = {variable: place for place, variable in enumerate((*inner.constvars, *inner.invars))}
    held = [value for variable, value in constants.items() if id(variable) not in (lifted or ())]
    lines: list[object] = [str(variable.aval) for variable in places]
    parts: list[Identity] = []

    def read(variable: object) -> object:
        if not isinstance(variable, Literal):
            return places[variable]
        if id(variable) in (lifted or ()):
            return f"argument {variable.aval}"
        variable.val = _copy(variable.val)
        held.append(variable.val)
        return str(variable.aval)

    for equation in inner.eqns:
        settings = {name: value for name, value in equation.params.items() if name not in _RULES}
        if (known := _summary(equation, depth)) is not None:
            parts.append(known)
            settings = {}
        texts = {name: _parameter(value, parts, depth) for name, value in settings.items()}
        if is_named(equation):
            is_opaque, holds_data = equation.params["name"].removeprefix(_NAMED)[:2]
            parts.append(Identity("named", is_opaque == "1", holds_data == "1"))
        if "_prim" in settings:
            parts.append(_composite(equation, depth))
        if known is None and len(settings) < len(equation.params):
            parts.append(_custom_derivative(equation, depth))
        lines.append((equation.primitive.name, texts, [read(variable) for variable in equation.invars]))
        places.update({variable: len(places) + i for i, variable in enumerate(equation.outvars)})
    lines.append([read(variable) for variable in inner.outvars])

    is_traced = any(isinstance(value, jax.core.Tracer) for value in held)
    # The tables in JAX's own functions are no data. The caller answers for the outermost function.
    # JAX wraps the body of a loop or a branch, and this module a user's rule, so those may be the user's.
    is_wrapped = bool(depth) or "control_flow" in inner.debug_info.func_src_info
    is_users = lifted is None and (is_wrapped or not foreign.in_library(inner))
    holds_data = is_users and any(np.size(value) > 1 or not are_plain(value) for value in held)
    parts.append(Identity(digest_of(*map(array_digest, held)), is_traced, holds_data))
    return combined(lines, parts)
