"""Proving from a traced program that it treats every row alike, and each apart from the others.

The program is traced with a number of rows that is the size of nothing else, so that size marks the axis of
rows. An operation that is not known to keep rows apart counts as coupling them, which only costs speed.
"""

import math
import zlib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from mmljax.core.tracing.program import Operation, Program

# These change how an array is held, and not its numbers.
REARRANGING = {"broadcast_in_dim", "convert_element_type", "copy", "copy_p", "reshape", "squeeze"}
# These keep rows apart whenever their results still have all the rows.
_APART = {
    *("abs", "add", "add_any", "and", "clamp", "div", "eq", "ge", "gt", "le", "lt", "max", "min", "mul"),
    *("ne", "neg", "not", "or", "rem", "select_n", "sign", "sub", "xor", "ceil", "floor", "round"),
    *("cbrt", "exp", "exp2", "expm1", "integer_pow", "log", "log1p", "logistic", "pow", "rsqrt", "sqrt"),
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh", "sin", "sinh", "tan"),
    *("tanh", "square", "bessel_i0e", "bessel_i1e", "digamma", "erf", "erf_inv", "erfc", "igamma", "lgamma"),
    *("igammac", "is_finite", "stop_gradient", "argmax", "argmin", "reduce_and", "reduce_max", "reduce_min"),
    *("reduce_or", "reduce_prod", "reduce_sum", "cholesky", "concatenate", "dot_general", "dynamic_slice"),
    *("slice", "split", "stack", "transpose", "unstack", *(REARRANGING - {"reshape"})),
}
# These work along the axes that a setting names.
_ALONG = {"rev": "dimensions", "sort": "dimension", "iota": "dimension"}
_ALONG |= dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis")


def _inner(program: Program, operation: Operation) -> Program:
    """The function that a `custom_jvp_call` stands for."""
    kinds = [program.types[value] for value in operation.inputs]
    shapes = [jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type) for kind in kinds]
    return Program(jaxpr_as_fun(operation.equation.params["call_jaxpr"]), *shapes)


def sizes_in(program: Program) -> set[int]:
    return {size for kind in program.types for size in kind.shape}


def _keeps_apart(program: Program, operation: Operation, rows: int) -> bool:
    before, after = ([program.types[v].shape for v in part] for part in (operation.inputs, operation.outputs))
    name, settings = operation.name, operation.equation.params
    if not any(rows in shape for shape in (*before, *after)):
        return True
    if any(shape.count(rows) != 1 for shape in after):
        return False
    if name in _ALONG:
        return after[0].index(rows) not in np.ravel(settings[_ALONG[name]])
    if not any(rows in shape for shape in before):
        return name == "broadcast_in_dim"
    if name == "custom_jvp_call":
        return rows_apart(_inner(program, operation), rows)
    if name == "reshape":
        leading = {math.prod(shape[: shape.index(rows)]) for shape in (before[0], after[0])}
        return len(leading) == 1 and settings["dimensions"] is None
    if name == "gather" and rows in before[0]:
        axis = before[0].index(rows)
        return settings["slice_sizes"][axis] == rows or (
            axis in settings["dimension_numbers"].operand_batching_dims
        )
    return name in _APART or name == "gather"


def rows_apart(program: Program, rows: int) -> bool:
    """Whether each row of the results is made from that row of the arguments alone, wherever it stands."""
    used = {*program.results, *(value for operation in program.operations for value in operation.inputs)}
    return not any(rows in program.types[v].shape for v in used & program.constants.keys()) and all(
        _keeps_apart(program, operation, rows) for operation in program.operations
    )


def _contents(value: Any) -> Any:
    if isinstance(value, jax.core.Tracer) or jax.dtypes.issubdtype(
        jax.typeof(value).dtype, jax.dtypes.extended
    ):
        return id(value)
    return zlib.crc32(np.asarray(value, float).tobytes())


def formulas(program: Program, values: Iterable[int]) -> list[int]:
    """A hash of the formula of each value, with its constants and without its shapes.

    It is the same for two numbers of rows unless the program computes with that number, or branches on it.
    """
    known = {value: hash(("constant", _contents(constant))) for value, constant in program.constants.items()}
    leaves = [value for argument in program.arguments for value in argument]
    known |= {value: hash(("argument", place)) for place, value in enumerate(leaves)}
    for operation in program.operations:
        inputs, settings = [known[value] for value in operation.inputs], operation.equation.params
        if operation.name in REARRANGING:
            known[operation.outputs[0]] = inputs[0]
            continue
        details = [repr(settings.get(name)) for name in ("y", "start_indices")]
        if operation.name == "custom_jvp_call":
            inner = _inner(program, operation)
            details.append(repr(formulas(inner, inner.results)))
        for place, value in enumerate(operation.outputs):
            known[value] = hash((operation.name, place, *details, *inputs))
    return [known[value] for value in values]
