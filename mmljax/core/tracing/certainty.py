"""Derivatives for outcomes that are certain.

JAX's discrete densities are written with `xlogy(count, p)` and `xlog1py(count, -p)`. Where a count of zero
meets a probability that is zero, or has rounded to it, their value is right but their derivative is 0/0.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import special

from mmljax.core.spaces.layout import Theta
from mmljax.core.tracing.program import Operation, Program, run


def _mended(function: Any, offset: float) -> Callable[[Array, Array], Array]:
    """`function`, which is `x log(offset + y)`, with a derivative of zero where both factors vanish."""
    mended = jax.custom_jvp(function.fun)

    @mended.defjvp
    def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
        x, y = primals
        # Below this, the `y²` of a second derivative underflows.
        certain = (x == 0) & (jnp.abs(offset + y) < jnp.finfo(y.dtype).tiny ** 0.5)
        safe = jnp.where(certain, 1, y)
        log = jnp.log1p(safe) if offset else jnp.log(safe)
        return mended(x, y), tangents[0] * log + tangents[1] * (x / (offset + safe))

    return mended


_MENDED = {"xlogy": _mended(special.xlogy, 0.0), "xlog1py": _mended(special.xlog1py, 1.0)}


def _replacement(program: Program, operation: Operation, moving: set[int]) -> Callable[..., Array] | None:
    if operation.name != "custom_jvp_call" or [i in moving for i in operation.inputs] != [False, True]:
        return None
    # A `vmap` within the likelihood can lay out matrices in ways that plain broadcasting does not follow.
    if any(program.types[i].ndim > 1 for i in operation.inputs):
        return None
    return _MENDED.get(operation.equation.params["call_jaxpr"].debug_info.func_name)


def _trace(log_density: Callable[[Theta], Array], theta: Theta) -> tuple[Program, list[Any]]:
    """The program, and for each operation its replacement or None. `theta` keeps the user's order."""
    program = Program(lambda leaves: log_density(dict(zip(theta, leaves, strict=True))), list(theta.values()))
    moving = program.downstream(program.arguments[0])
    return program, [_replacement(program, operation, moving) for operation in program.operations]


def needs_mending(log_density: Callable[[Theta], Array], theta: Theta) -> bool:
    return any(_trace(log_density, theta)[1])


def mended_density(log_density: Callable[[Theta], Array], theta: Theta) -> Array:
    """`log_density(theta)`, with a finite derivative where an outcome is certain."""
    program, replacements = _trace(log_density, theta)
    values = program.constants | dict(zip(program.arguments[0], theta.values(), strict=True))
    for operation, function in zip(program.operations, replacements, strict=True):
        inputs = {i: values[i] for i in operation.inputs}
        if function:
            values[operation.outputs[0]] = function(*(jnp.asarray(value) for value in inputs.values()))
        else:
            values |= run([operation], inputs)
    return jnp.asarray(values[program.results[0]])


def xlogy(x: Array, y: Array | float) -> Array:
    return _MENDED["xlogy"](x, jnp.asarray(y, x.dtype))


def xlog1py(x: Array, y: Array | float) -> Array:
    return _MENDED["xlog1py"](x, jnp.asarray(y, x.dtype))
