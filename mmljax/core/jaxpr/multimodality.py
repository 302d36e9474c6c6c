"""Forms of likelihood that often have several peaks, each of which looks sound from close by.

The forms are read from the primitives, with every nested function opened, so that no spelling hides one. A
primitive that is not known counts as such a form, which costs only the time of the restarts.
"""

from collections.abc import Callable, Iterator

from jax import Array

from mmljax.core.dataset import Data
from mmljax.core.jaxpr import primitives as kinds
from mmljax.core.jaxpr.graph import Dataflow, Operation
from mmljax.core.jaxpr.pieces import impossible_values
from mmljax.core.model import Model
from mmljax.core.optimise.objective import Problem
from mmljax.core.spaces import Circle
from mmljax.core.spaces.layout import Theta

# Operations that leave a distance from a position a straight line. A product is judged by its operands.
_STRAIGHT = {*kinds.PICKING, *kinds.SUMS, *kinds.PRODUCTS, *kinds.LOGICAL}
# The logarithm of any of these is a sum of the logarithms of their operands, or one of those.
_FACTORING = {*kinds.PICKING, *kinds.PRODUCTS, *kinds.POWERS}
# These let one explanation of an observation take over from another, or bound the cost of an outlier.
_SATURATING = {*kinds.INEQUALITIES, *kinds.BENDS, *kinds.EXTREMES, *kinds.SIGMOIDS, "log1p"}


def _unguarded(flow: Dataflow) -> Dataflow:
    """A log-density without the tests that only make it -inf or NaN outside its support."""
    impossible = impossible_values(flow)

    def unguarded(operation: Operation) -> list[int]:
        cases = [value for value in operation.inputs[1:] if value not in impossible]
        return cases if operation.name == "select_n" and len(cases) < 2 else list(operation.inputs)

    return flow.with_inputs(unguarded)


def _is_periodic(model: Model, flow: Dataflow) -> bool:
    """Whether a parameter that is not an angle is inside a periodic function, as a frequency is."""
    spaces = model.params
    leaves = zip(sorted(spaces), flow.arguments[0], strict=True)
    linear = flow.downstream(value for name, value in leaves if not isinstance(spaces[name], Circle))
    return any(op.name in kinds.PERIODIC and op.inputs[0] in linear for op in flow.operations)


def _has_bump(flow: Dataflow) -> bool:
    """Whether it has the exponential of a square in a covariate and the parameters, however they meet."""
    varying, observed, given = (flow.downstream(leaves) for leaves in flow.arguments)
    sums = (op.outputs[0] for op in flow.operations if op.name in {"add", "sub"})
    lines = flow.downstream((varying & given).intersection(sums), lambda op: op.name in _FACTORING) - observed
    squares = (op.outputs[0] for op in flow.operations if _squares(op, lines))
    exponents = flow.downstream(squares, lambda op: op.name in _STRAIGHT) - observed
    return any(op.name in kinds.EXPONENTIALS and op.inputs[0] in exponents for op in flow.operations)


def _squares(operation: Operation, values: set[int]) -> bool:
    """Whether it raises one of `values` to a power, or multiplies two of them."""
    if operation.name == "mul":
        return values.issuperset(operation.inputs)
    return operation.name in {"square", "integer_pow", "pow"} and operation.inputs[0] in values


def _has_position(flow: Dataflow, covariates: list[int]) -> bool:
    """Whether a parameter places a feature along a covariate, such as a peak or a change point."""
    varying, observed, given = (flow.downstream(leaves) for leaves in (*flow.arguments[:2], covariates))
    # These set a value of the parameters alone against one of the covariates alone.
    meetings = [
        op
        for op in flow.operations
        if {(value in varying, value in given) for value in op.inputs} == {(True, False), (False, True)}
        and op.outputs[0] not in observed
    ]
    placed = flow.downstream(op.outputs[0] for op in meetings if op.name == "sub") - observed
    # A sum is also how an offset joins an intercept, so it is a distance only where it is squared.
    sums = (op.outputs[0] for op in meetings if op.name == "add")
    shifted = flow.downstream(sums, lambda op: op.name in _FACTORING) - observed
    steps = any(op.name in kinds.INEQUALITIES | kinds.BENDS for op in meetings)
    curves = any(op.outputs[0] in placed and op.name not in _STRAIGHT for op in flow.operations)
    return steps or curves or any(_squares(op, placed) or _squares(op, shifted) for op in flow.operations)


def _blends(flow: Dataflow, arguments: int = 2) -> bool:
    """Whether the first `arguments`, such as `theta` and `y`, meet in the log of a sum or a choice by size.

    Mixtures and heavy tails do so, however they are written.
    """
    joint = set.intersection(*map(flow.downstream, flow.arguments[:arguments]))
    operations = [op for op in flow.operations if op.outputs[0] in joint]
    sums = [op.outputs[0] for op in operations if op.name not in _FACTORING | kinds.EXPONENTIALS]
    # A sum in an exponent is no sum once its logarithm is taken.
    unfactored = flow.downstream(sums, lambda op: op.name in _FACTORING)
    return any(
        op.name in _SATURATING or (op.name in kinds.LOGARITHMS | {"div"} and op.inputs[-1] in unfactored)
        for op in operations
    )


def _iterates(flow: Dataflow, varying: set[int]) -> bool:
    """Whether the parameters decide when a loop ends. What such a solver finds may have any form."""
    loops = (op for op in flow.operations if op.name == "join" and len(op.inputs) == 3)
    return any(loop.inputs[2] in varying for loop in loops)


def _has_narrow_features(model: Model, flow: Dataflow) -> bool:
    varying = flow.downstream(flow.arguments[0])
    opaque = any(op.name not in kinds.KNOWN and not varying.isdisjoint(op.inputs) for op in flow.operations)
    if opaque or _iterates(flow, varying) or _is_periodic(model, flow) or _has_bump(flow):
        return True
    # These arrays may serve as covariates without being in `x`, as the times of a series do.
    grids = [value for value in flow.constants if flow.types[value].size > 1]
    grids += [op.outputs[0] for op in flow.operations if op.name == "iota"]
    return _has_position(flow, flow.arguments[2]) or _has_position(flow, grids)


def _parts(model: Model, data: Data) -> Iterator[tuple[Model, Data, Dataflow]]:
    """The model or its distinct parts, with their data. One that has a code of its own is read whole."""
    leaves = model.leaves(model.unrounded.example_theta(), data, distinct=True)
    parts = [(leaf.model, leaf.data) for leaf in leaves] if model.code is None else [(model, data)]
    for part, rows in parts:
        likelihood = part.unrounded
        flow = Dataflow(likelihood.log_prob, likelihood.example_theta(), *likelihood.first_unit(rows[:2]))
        yield part, rows, _unguarded(flow)


def has_frequency(problem: Problem, data: Data) -> bool:
    return any(_is_periodic(model, flow) for model, _, flow in _parts(problem.model, data))


def may_have_narrow_modes(problem: Problem, data: Data) -> bool:
    """Whether the highest peak may be so narrow that a few starts all agree on another."""
    return any(_has_narrow_features(model, flow) for model, _, flow in _parts(problem.model, data))


def may_be_multimodal(problem: Problem, data: Data) -> bool:
    """Whether it is periodic, has a position, or is like a mixture or a heavy tail."""
    return any(
        _has_narrow_features(model, flow) or (_blends(flow) and not model.unrounded.is_unimodal(rows.x))
        for model, rows, flow in _parts(problem.model, data)
    )


def may_be_multimodal_prior(log_prior: Callable[[Theta, Theta], Array], theta: Theta, given: Theta) -> bool:
    """Whether `log_prior(theta, given)` is like a mixture or a heavy tail in `theta`."""
    return _blends(_unguarded(Dataflow(log_prior, theta, given)), arguments=1)
