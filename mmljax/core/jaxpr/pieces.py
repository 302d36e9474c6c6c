"""Reading where a log-density is made of pieces that meet at a point which moves with the parameters.

Each function takes the `Dataflow` of a log-density whose first arguments are the parameters and `y`.
"""

from math import isfinite

from mmljax.core.jaxpr import primitives as kinds
from mmljax.core.jaxpr.graph import Dataflow, Operation, as_number

# `jnp.select` stacks its conditions, and takes the first that holds by `argmax`.
_LOGIC = {*kinds.REARRANGING, "and", "or", "not", "reduce_and", "reduce_or", "stack", "concatenate", "argmax"}
_CORNERS = {"abs", "reduce_max", "reduce_min", *kinds.BENDS, *kinds.INEQUALITIES}


def impossible_values(flow: Dataflow) -> set[int]:
    """The constants that are infinite or NaN, and their copies."""
    numbers = {value: as_number(constant) for value, constant in flow.constants.items()}
    ends = [value for value, number in numbers.items() if isinstance(number, float) and not isfinite(number)]
    return flow.downstream(ends, lambda operation: operation.name in {*kinds.REARRANGING, "neg"})


def _joint_operations(flow: Dataflow) -> list[Operation]:
    """Those that depend on both the parameters and `y`."""
    joint = flow.downstream(flow.arguments[0]) & flow.downstream(flow.arguments[1])
    return [operation for operation in flow.operations if operation.outputs[0] in joint]


def support_tests(flow: Dataflow) -> set[int]:
    """The comparisons of `y` with the parameters that decide whether the log-density is -inf."""
    impossible = impossible_values(flow)
    choices = (op.inputs for op in flow.operations if op.name == "select_n")
    guards = {flag for flag, *cases in choices if len(set(cases) - impossible) == 1 < len(set(cases))}
    tests = (op.outputs[0] for op in _joint_operations(flow) if op.name in kinds.INEQUALITIES)
    return {test for test in tests if guards & flow.downstream([test], lambda op: op.name in _LOGIC)}


def may_have_kink(flow: Dataflow) -> bool:
    """Whether it may have a corner, as Laplace's has. What only keeps an exponential in range makes none."""
    joint = _joint_operations(flow)
    exponentials = {op.outputs[0] for op in joint if op.name == "exp"}
    harmless = support_tests(flow)
    # A softplus is written with `max` and `abs`, inside a function that has its own derivative.
    harmless |= flow.enclosed if exponentials & flow.enclosed else set()
    # A logsumexp takes the `abs` of a sum of exponentials, and subtracts a maximum that has no derivative.
    positive = flow.downstream(exponentials, lambda op: op.name in {"reduce_sum", *kinds.REARRANGING})
    harmless |= {op.outputs[0] for op in joint if op.name == "abs" and op.inputs[0] in positive}
    corners = {op.outputs[0] for op in joint if op.name in _CORNERS} - harmless
    return not flow.downstream(corners, lambda op: op.name != "stop_gradient").isdisjoint(flow.results)
