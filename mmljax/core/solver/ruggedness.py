"""Forms of likelihood that often have several peaks, each of which looks sound from close by."""

from mmljax.core.data.rows import Data, take
from mmljax.core.solver.objective import Problem
from mmljax.core.spaces import Binary, Circle
from mmljax.core.tracing.program import Operation, Program

# Operations that turn a distance from a position into a bump, a step or a bend.
_SHAPES = {
    "exp",
    "logistic",
    "tanh",
    "erf",
    "erfc",
    "atan",
    "integer_pow",
    "square",
    "pow",
    "abs",
    "max",
    "min",
}
_SHAPES |= {"select_n", "custom_jvp_call"}


def _program(problem: Problem, data: Data) -> Program:
    model = problem.model
    y, x = take((data.y, data.x), 0) if model.independent else (data.y, data.x)
    return Program(model.log_density, model.example_theta(), y, x)


def _is_periodic(problem: Problem, program: Program) -> bool:
    """Whether a parameter that is not an angle is inside a sine or cosine, as a frequency is."""
    spaces = problem.model.params
    leaves = zip(sorted(spaces), program.arguments[0], strict=True)
    linear = program.downstream(value for name, value in leaves if not isinstance(spaces[name], Circle))
    return any(op.name in {"sin", "cos", "tan"} and op.inputs[0] in linear for op in program.operations)


def _has_position(program: Program) -> bool:
    """Whether a parameter places a feature along a covariate, such as a peak or a change point."""
    varying, observed, given = (program.downstream(leaves) for leaves in program.arguments)
    kinds = {(True, False), (False, True)}
    distances = [
        op.outputs[0]
        for op in program.operations
        if op.name == "sub" and {(value in varying, value in given) for value in op.inputs} == kinds
    ]
    placed = program.downstream(distances) - observed
    return any(
        op.outputs[0] in placed
        and (op.name in _SHAPES or (op.name == "mul" and placed.issuperset(op.inputs)))
        for op in program.operations
    )


def hides_peaks(problem: Problem, data: Data) -> bool:
    """Whether the highest peak may be so narrow that a few starts all agree on another."""
    program = _program(problem, data)
    return _is_periodic(problem, program) or _has_position(program)


def is_rugged(problem: Problem, data: Data) -> bool:
    """Whether it is periodic, has a position, or takes the log of a sum in `y` and a parameter.

    Mixtures and heavy tails do the last.
    """
    program = _program(problem, data)
    varying, observed = (program.downstream(leaves) for leaves in program.arguments[:2])
    sums = {op.outputs[0] for op in program.operations if op.name in {"add", "reduce_sum", "dot_general"}}
    sums |= {op.outputs[0] for op in program.operations if op.name == "abs" and op.inputs[0] in sums}
    space = problem.model.support_of_rows(data.x)
    # For two outcomes, a sum in `y` is only a way to choose between them.
    binary = isinstance(space, Binary)

    def is_log_of_sum(operation: Operation) -> bool:
        if observed.isdisjoint(operation.inputs) or not varying.issuperset(operation.inputs):
            return False
        if operation.name == "custom_jvp_call":
            return "logaddexp" in operation.equation.params["call_jaxpr"].jaxpr.debug_info.func_name
        return operation.name == "log1p" or (operation.name == "log" and operation.inputs[0] in sums)

    mixed = not binary and any(map(is_log_of_sum, program.operations))
    return mixed or hides_peaks(problem, data)
