"""Whether a function is a polynomial in its argument, and of what degree."""

import math
from collections.abc import Callable

from mmljax.core.jaxpr import primitives as kinds
from mmljax.core.jaxpr.graph import Graph, Operation, is_float
from mmljax.core.typing import PyTree

# Each of these is linear in its floats, taken together. Its other operands only choose among them.
_LINEAR = {*kinds.PICKING, "add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "scatter-add"}


def _degree(graph: Graph, operation: Operation, inputs: list[float]) -> float:
    """That of the outputs, from those of the inputs, of which at least one is not constant."""
    name = operation.name
    if not all(is_float(graph.types[value]) for value in operation.outputs):
        return math.inf
    if name in _LINEAR:
        return max(inputs)
    if name in {"mul", "dot_general"}:
        return sum(inputs)
    if name == "div" and not inputs[1]:
        return inputs[0]
    power = {"square": 2, "integer_pow": operation.equation.params.get("y")}.get(name)
    power = graph.literal(operation.inputs[1]) if name == "pow" else power
    return inputs[0] * power if power is not None and power > 0 and power % 1 == 0 else math.inf


def degrees(function: Callable[[PyTree], PyTree], argument: PyTree) -> list[float]:
    """A bound on the degree of each leaf of the result. It is infinite unless the operations show one."""
    graph = Graph(function, argument)
    known: dict[int, float] = dict.fromkeys(graph.arguments[0], 1)
    for operation in graph.operations:
        inputs = [known.get(value, 0) for value in operation.inputs]
        if any(inputs):
            known |= dict.fromkeys(operation.outputs, _degree(graph, operation, inputs))
    return [known.get(value, 0) for value in graph.results]
