"""Replacing, throughout a traced function, the operations that XLA does badly on a CPU.

Batched LAPACK calls can deadlock. jaxlib shares a large batch among XLA's threads and waits on one of those
same threads, so with a call under way on every core none is left to do the work. A small batch stays on one
thread. A caller's `vmap` makes the batch only after our code has been traced, so each factorisation is
wrapped in a primitive that survives `vmap` and differentiation, and splits its batch when it is compiled.

XLA takes float64 logarithms one at a time, through the C library, and they are a third of the cost of a
batch of fits. Those here use only arithmetic, and are right to a few units in the last place.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import is_
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from mmljax.core.jaxpr.primitives import apply, nested_equations
from mmljax.core.typing import PyTree

# By the name of an operation, a function from its equation to the one that takes its place.
Rules = Mapping[str, Callable[[JaxprEqn], JaxprEqn]]


def rewritten_jaxpr(jaxpr: ClosedJaxpr, rules: Rules, *, inside_first: bool = False) -> ClosedJaxpr:
    """The same jaxpr, with the operations that `rules` names replaced.

    With `inside_first`, the jaxprs within such an operation are rewritten before its rule is given it.
    """
    # JAX lowers a jaxpr once for each identity, so what was shared or unchanged must stay one object.
    done: dict[int, Any] = {}

    def parameter(part: Any) -> Any:
        # A linear solve keeps its jaxprs in a named tuple.
        if type(part) is tuple or (isinstance(part, tuple) and hasattr(part, "_make")):
            items = [parameter(item) for item in part]
            return part if all(map(is_, items, part)) else getattr(part, "_make", tuple)(items)
        if hasattr(part, "eqns") and id(part) not in done:
            done[id(part)] = body(part)
        return done.get(id(part), part)

    def body(jaxpr: Any) -> Any:
        if not isinstance(jaxpr, Jaxpr):
            # Older versions of JAX wrap a jaxpr together with its constants.
            inner = parameter(jaxpr.jaxpr)
            return jaxpr if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner)
        equations = list(map(replaced, jaxpr.eqns))
        return jaxpr if all(map(is_, equations, jaxpr.eqns)) else jaxpr.replace(eqns=equations)

    def replaced(equation: JaxprEqn) -> JaxprEqn:
        rule = rules.get(equation.primitive.name)
        if rule is None:
            return opened(equation)
        return rule(opened(equation) if inside_first else equation)

    def opened(equation: JaxprEqn) -> JaxprEqn:
        params = {name: parameter(value) for name, value in equation.params.items()}
        unchanged = all(map(is_, params.values(), equation.params.values()))
        return equation if unchanged else equation.replace(params=params)

    return parameter(jaxpr)


def as_call(equation: JaxprEqn, function: Callable[..., PyTree]) -> JaxprEqn:
    """The equation with `function` in place of its operation. That must trace to one call, as `jit` does."""
    (call,) = jax.make_jaxpr(function)(*(variable.aval for variable in equation.invars)).eqns
    return equation.replace(primitive=call.primitive, params=call.params)


def rewritten(function: Callable[..., PyTree], rules: Rules) -> Callable[..., PyTree]:
    """The same function of arrays, with the operations that `rules` names replaced."""

    def replaced(*arguments: PyTree) -> PyTree:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = jaxpr_as_fun(rewritten_jaxpr(traced, rules))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return replaced


# Every operand of these has the batch on its leading axes.
FACTORISATIONS = {
    *("cholesky", "lu", "triangular_solve", "tridiagonal_solve"),
    *("qr", "geqrf", "geqp3", "householder_product", "ormqr"),
    *("eigh", "eig", "svd", "schur", "hessenberg", "tridiagonal"),
}
# The most work in one call, in multiplications, which is well below what jaxlib shares out.
MOST_WORK = 2**13

Tangents = Sequence[Array | ad.Zero]
Settings = tuple[tuple[str, object], ...]

_serial = Primitive("in_small_batches")
_serial.multiple_results = True


def _whole(*operands: Array, operation: Primitive, settings: Settings) -> list[Array]:
    results = operation.bind(*operands, **dict(settings))
    return list(results) if operation.multiple_results else [results]


def _in_parts(*operands: Array, **params: Any) -> list[Array]:
    """The factorisation, as a loop over parts of its batch if that is large."""
    matrices = max(operands, key=jnp.ndim)
    batch = matrices.shape[:-2]
    longest = max(max(operand.shape[len(batch) :]) for operand in operands)
    size = max(1, MOST_WORK // max(1, math.prod(matrices.shape[-2:]) * longest))
    if math.prod(batch) <= size:
        return _whole(*operands, **params)
    flat = [operand.reshape(math.prod(batch), *operand.shape[len(batch) :]) for operand in operands]
    results = jax.lax.map(lambda one: _whole(*one, **params), flat, batch_size=size)
    return [result.reshape(*batch, *result.shape[1:]) for result in results]


def _types(*operands: Any, operation: Primitive, settings: Settings) -> list[Any]:
    results, _ = operation.abstract_eval(*operands, **dict(settings))
    return list(results) if operation.multiple_results else [results]


def _batched(operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> PyTree:
    stacked = jax.vmap(lambda *parts: parts, tuple(axes))(*operands)
    results = _serial.bind(*stacked, **params)
    return results, [0] * len(results)


def _jvp(function: Callable[..., PyTree], primals: Sequence[Array], tangents: Tangents) -> PyTree:
    """The function's own derivative, with the factorisations that it brings wrapped in their turn."""
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero | SymbolicZero)}

    def derivative(primals: Sequence[Array], changes: dict[int, Array]) -> PyTree:
        def at(moved: dict[int, Array]) -> PyTree:
            return function(*(moved.get(i, primal) for i, primal in enumerate(primals)))

        return jax.jvp(at, ({i: primals[i] for i in changes},), (changes,))

    return deadlock_free(derivative)(primals, moving)


def _differentiated(primals: Sequence[Array], tangents: Tangents, **params: Any) -> PyTree:
    results, changes = _jvp(partial(_whole, **params), primals, tangents)
    # Pivots are integers, which have no derivative.
    return results, [ad.Zero(jax.typeof(t)) if t.dtype == jax.dtypes.float0 else t for t in changes]


def _transposed(cotangents: Tangents, *operands: Any, **params: Any) -> list[Any]:
    """Only a solve is linear, and only in its last operand."""
    *matrix, unknown = operands

    def transpose(matrix: list[Array], cotangent: Array) -> Array:
        return jax.linear_transpose(lambda b: _whole(*matrix, b, **params), unknown.aval)([cotangent])[0]

    return [None] * len(matrix) + [deadlock_free(transpose)(matrix, ad.instantiate_zeros(cotangents[0]))]


_serial.def_impl(_in_parts)
_serial.def_abstract_eval(_types)
mlir.register_lowering(_serial, mlir.lower_fun(_whole, multiple_results=True))
mlir.register_lowering(_serial, mlir.lower_fun(_in_parts, multiple_results=True), "cpu")
batching.primitive_batchers[_serial] = _batched
ad.primitive_jvps[_serial] = _differentiated
ad.primitive_transposes[_serial] = _transposed


def _wrapped(equation: JaxprEqn) -> JaxprEqn:
    params = {"operation": equation.primitive, "settings": tuple(equation.params.items())}
    return equation.replace(primitive=_serial, params=params)


def _with_wrapped_rule(equation: JaxprEqn) -> JaxprEqn:
    """A custom derivative, such as a determinant's, is traced only when a caller asks for it."""
    if FACTORISATIONS.isdisjoint(inner.primitive.name for inner in nested_equations(equation)):
        return equation

    def original(*operands: Array) -> list[Array]:
        return apply(equation, operands)

    function = jax.custom_jvp(rewritten(original, FACTORISATION_RULES))
    function.defjvp(partial(_jvp, original), symbolic_zeros=True)
    return as_call(equation, function)


def deadlock_free(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """The same function of arrays, whose factorisations take small batches however it is transformed."""
    return rewritten(function, {**FACTORISATION_RULES, "custom_jvp_call": _with_wrapped_rule})


_MANTISSA_BITS = 52
_ROOT_HALF = np.sqrt(0.5).view(np.int64)


def _log(x: Array, less_one: Array | None) -> Array:
    """With `x = 2ᵏ (1 + f)` and `1 + f` within √2 of 1, `log(1 + f) = 2 artanh(f / (2 + f))`."""
    bits = jax.lax.bitcast_convert_type(x, jnp.int64)
    k = (bits - _ROOT_HALF) >> _MANTISSA_BITS
    f = jax.lax.bitcast_convert_type(bits - (k << _MANTISSA_BITS), jnp.float64) - 1
    f = f if less_one is None else jnp.where(k == 0, less_one, f)
    square = (f / (2 + f)) ** 2
    series = jnp.zeros_like(f)
    for power in range(21, 1, -2):
        series = (series + 2 / power) * square
    ordinary = (x > 0) & (x < jnp.inf)
    # Subtracting zero keeps the sign of `log1p(-0.0)`, without which JAX's binomial sampler never returns.
    scaled = f * (2 + series) - (-k).astype(jnp.int32).astype(jnp.float64) * np.log(2) * (2 + f)
    # XLA copies cheap arithmetic into everything that uses it, but not a division. So that comes last.
    special = jnp.where(x == 0, -jnp.inf, jnp.where(x > 0, x, jnp.nan))
    return jnp.where(ordinary, scaled, special) / jnp.where(ordinary, 2 + f, 1)


LOGARITHMS = {"log": jax.jit(lambda x: _log(x, None)), "log1p": jax.jit(lambda x: _log(1 + x, x))}


def _vectorised(equation: JaxprEqn) -> JaxprEqn:
    """A jaxpr's equation for a logarithm, replaced if it is large."""
    kind = cast(ShapedArray, equation.invars[0].aval)
    # A small array does not repay the longer compilation.
    if kind.dtype != np.float64 or kind.size < 512:
        return equation
    return as_call(equation, LOGARITHMS[equation.primitive.name])


# These change no number.
FACTORISATION_RULES: Rules = dict.fromkeys(FACTORISATIONS, _wrapped)
# For a function whose derivatives have all been taken.
FAST: Rules = {**FACTORISATION_RULES, **dict.fromkeys(LOGARITHMS, _vectorised)}
