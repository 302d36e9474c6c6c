"""JAX's primitives by what they do, and reading a jaxpr's equations alike on every version of JAX.

A reader that meets a primitive which is not listed here must take the safe side.
"""

from collections.abc import Container, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Primitive
from jax.extend.core.primitives import erf_inv_p, erfc_p, lgamma_p
from jax.scipy import special

# These change how an array is held, and not its numbers.
REARRANGING = {"broadcast_in_dim", "convert_element_type", "copy", "copy_p", "reshape", "squeeze"}
# Each element of the result is an element of an operand. A `join` stands for the passes of a loop.
PICKING = {
    *("concatenate", "dynamic_slice", "dynamic_update_slice", "gather", "pad", "rev", "scatter", "select_n"),
    *("slice", "split", "stack", "tile", "transpose", "unstack", "stop_gradient", "join", *REARRANGING),
}
SUMS = {"add", "add_any", "sub", "reduce_sum", "cumsum", "dot_general", "scatter-add", "conv_general_dilated"}
PRODUCTS = {"mul", "div", "neg", "reduce_prod", "cumprod"}
POWERS = {"abs", "cbrt", "integer_pow", "pow", "rsqrt", "sqrt", "square"}
EXPONENTIALS = {"exp", "exp2"}
LOGARITHMS = {"log", "log2", "log1p"}
# These level off at both ends.
SIGMOIDS = {"atan", "erf", "erfc", "logistic", "tanh", "igamma", "igammac", "regularized_incomplete_beta"}
PERIODIC = {"sin", "cos", "tan", "rem", "round", "floor", "ceil"}
OTHER_FUNCTIONS = {
    *("acos", "acosh", "asin", "asinh", "atan2", "atanh", "cosh", "sinh", "expm1", "erf_inv", "polynomial"),
    *("bessel_i0e", "bessel_i1e", "digamma", "lgamma", "polygamma", "zeta", "one_minus_square", "nextafter"),
}
INEQUALITIES = {"lt", "le", "gt", "ge", "lt_to", "le_to"}
LOGICAL = {"eq", "ne", "is_finite", "and", "or", "not", "xor"}
# These choose among their operands by size: element by element, and along an axis.
BENDS = {"max", "min", "clamp", "sign"}
EXTREMES = {"reduce_max", "reduce_min", "cummax", "cummin", "argmax", "argmin", "sort", "cumlogsumexp"}
MATRICES = {
    *("cholesky", "custom_linear_solve", "eigh", "lu", "lu_pivots_to_permutation", "qr", "svd"),
    "triangular_solve",
}

ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div", "neg", "select_n", "stop_gradient", *POWERS, *EXPONENTIALS),
    *(*LOGARITHMS, *SIGMOIDS, *PERIODIC, *OTHER_FUNCTIONS, *INEQUALITIES, *LOGICAL, *BENDS),
}
KNOWN = {*ELEMENTWISE, *PICKING, *SUMS, *PRODUCTS, *EXTREMES, *MATRICES, "reduce_and", "reduce_or", "iota"}

# These call one jaxpr on their operands. They differ only in how they are compiled or differentiated.
CALLS = {"jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}


def scan_sizes(equation: JaxprEqn) -> tuple[int, int]:
    """How many of a `scan`'s operands are constants, and how many are carried. The rest are stacked."""
    body = equation.params["jaxpr"]

    def unstacked(outer: list, inner: list) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carried = unstacked(equation.outvars, body.outvars)
    return unstacked(equation.invars, body.invars) - carried, carried


def constants_of(jaxpr: Any) -> dict[Any, Any]:
    """The values of a jaxpr's constant variables. In older versions of JAX, only a closed one has any."""
    return dict(zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=True))


def nested_jaxprs(parameters: dict[str, Any]) -> list[Any]:
    """The jaxprs among an equation's parameters."""
    groups = (value if isinstance(value, tuple | list) else [value] for value in parameters.values())
    return [part for group in groups for part in group if hasattr(part, "eqns")]


def nested_equations(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    """The equations within this one, at any depth."""
    for jaxpr in nested_jaxprs(equation.params):
        for inner in jaxpr.eqns:
            yield inner
            yield from nested_equations(inner)


def apply(equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """The outputs of an equation's operation on `operands`."""
    primitive = equation.primitive
    # Where an equation was first written says whose code it is.
    with source_info_util.user_context(equation.source_info.traceback), equation.ctx.manager:
        result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(result) if primitive.multiple_results else [result]


def element_count(jaxpr: Any, only: Container[str] | None = None) -> int:
    """How many numbers a jaxpr's operations, or `only` some, make. Each `while`'s body is taken once."""
    total = 0
    for equation in jaxpr.eqns:
        nested = sum(element_count(inner, only) for inner in nested_jaxprs(equation.params))
        is_counted = only is None or equation.primitive.name in only
        made = is_counted * sum(getattr(variable.aval, "size", 0) for variable in equation.outvars)
        total += nested * equation.params.get("length", 1) or made
    return total


@jax.custom_jvp
def stop_gradient_where(value: Array, closed: Array) -> Array:
    """An identity that derivatives cannot pass where `closed` is set."""
    # Under `vmap` the value must have a row wherever its derivative has one, or JAX cannot differentiate it
    # once it has been traced, as in `jit` or `cond`. XLA removes the selection.
    return jnp.where(closed, value, value)


@stop_gradient_where.defjvp
def _slope(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # A selection, and not a product, so that a NaN stops here too.
    return stop_gradient_where(*primals), jnp.where(primals[1], 0, tangents[0])


def is_gate(equation: JaxprEqn) -> bool:
    """Whether a traced equation is `stop_gradient_where`, whose value does not depend on its flag."""
    is_custom = equation.primitive.name == "custom_jvp_call"
    return is_custom and equation.params["call_jaxpr"].debug_info.func_name == "stop_gradient_where"


@cache
def _stand_ins() -> dict[str, Primitive]:
    """By where each function is defined. One that is not found here is read like any other code."""
    half = np.float32(0.5)
    traces = [
        (jax.make_jaxpr(special.betaln)(half, half), lgamma_p),
        (jax.make_jaxpr(special.log_ndtr)(half), lgamma_p),
        (jax.make_jaxpr(special.ndtr)(half), erfc_p),
        (jax.make_jaxpr(special.ndtri)(half), erf_inv_p),
    ]
    calls = [(traced.eqns[0], primitive) for traced, primitive in traces if len(traced.eqns) == 1]
    return {body.debug_info.func_src_info: p for call, p in calls for body in nested_jaxprs(call.params)}


def stand_in_for(call: JaxprEqn) -> Primitive | None:
    """A primitive of a like shape for a special function, whose switches of series say nothing of a model."""
    # Every special function is longer than this, so a model with only short calls traces none of them.
    if not any(islice(nested_equations(call), 20, None)):
        return None
    return _stand_ins().get(nested_jaxprs(call.params)[0].debug_info.func_src_info)
