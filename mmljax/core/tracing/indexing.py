"""Finding where a covariate indexes past the end of an array.

JAX raises no error there. It clamps the index for the value and drops it for the gradient, so a fit would
stop at a point that is not the minimum of anything.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.tracing.program import Operation, Program, run

# An index in any other mode was clipped or filled on purpose.
UNCHECKED = jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS


def _limits(program: Program, operation: Operation) -> list[tuple[int, np.ndarray]]:
    """Each value that the operation uses as an index, and the largest that it may be."""
    if operation.name not in {"gather", "dynamic_slice"}:
        return []
    settings = operation.equation.params
    last = np.subtract(program.types[operation.inputs[0]].shape, settings["slice_sizes"])
    if operation.name == "dynamic_slice":
        return list(zip(operation.inputs[1:], last, strict=True))
    axes = list(settings["dimension_numbers"].start_index_map)
    return [(operation.inputs[1], last[axes])] if settings["mode"] == UNCHECKED else []


def indexes_within(function: Callable[..., Any], theta: Any, y: Any, x: Any) -> Array | None:
    """Whether every index that `function(theta, y, x)` takes from `x` is in range. None if it takes none."""
    program = Program(function, theta, y, x)
    fixed = program.downstream(program.arguments[2]) - program.downstream(
        program.arguments[0] + program.arguments[1]
    )
    limits = [pair for op in program.operations for pair in _limits(program, op) if pair[0] in fixed]
    if not limits:
        return None
    known = program.constants | dict(zip(program.arguments[2], jax.tree.leaves(x), strict=True))
    values = run(program.needed_for(index for index, _ in limits), known)
    return jnp.array(
        [jnp.all((values[index] >= 0) & (values[index] <= last)) for index, last in limits]
    ).all()
