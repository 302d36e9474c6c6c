"""A traced function as a flat list of operations, which can be analysed and run in parts."""

import copy
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from itertools import chain
from typing import Any, NamedTuple, Self, cast

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive, Var
from jax.extend.core.primitives import select_n_p
from jax.typing import ArrayLike

from mmljax.core.jaxpr.primitives import (
    CALLS,
    apply,
    constants_of,
    is_gate,
    nested_jaxprs,
    scan_sizes,
    stand_in_for,
)
from mmljax.core.typing import PyTree

# A constant that was rounded to float32 on its way still matches.
SAME_CONSTANT = 1e-6


class Operation(NamedTuple):
    """One primitive, with its inputs and outputs as indices of the graph's values."""

    equation: JaxprEqn
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.equation.primitive.name


Test = Callable[[Operation], bool]


def is_float(kind: ShapedArray) -> bool:
    return jax.dtypes.issubdtype(kind.dtype, np.floating)


def as_number(value: ArrayLike | None) -> int | float | None:
    """A constant as a Python number, if it is one number that is known already."""
    if value is None or isinstance(value, jax.core.Tracer) or np.ndim(value):
        return None
    is_key = jax.dtypes.issubdtype(jax.typeof(value).dtype, jax.dtypes.extended)
    return None if is_key else np.asarray(value).item()


def _comparable(setting: tuple[str, object]) -> Hashable:
    """A parameter of an equation, by its identity if it holds something like a list."""
    try:
        hash(setting)
    except TypeError:
        return id(setting[1])
    return setting


class Graph:
    """The operations that `function(*arguments)` needs for its result, with nested `jit` calls opened up.

    An expression that is written twice is one value. A call of one of JAX's special functions stays whole.

    Attributes:
        types, makers: The shape and dtype of each value, and the operation that makes it.
        constants: The values that are known without running anything.
        arguments, results: The values that are the leaves of each argument, and of the result.
    """

    def __init__(self, function: Callable[..., PyTree], *arguments: PyTree) -> None:
        self.traced = traced = jax.make_jaxpr(function)(*arguments)
        self.types: list[ShapedArray] = []
        self.constants: dict[int, Any] = {}
        self.operations: list[Operation] = []
        self._seen: dict[Hashable, list[int]] = {}
        inputs = iter(traced.invars)
        self.arguments = [[self._new(next(inputs)) for _ in jax.tree.leaves(tree)] for tree in arguments]
        self.results = self._open(traced, list(chain(*self.arguments)))
        self._prune()

    def _prune(self) -> None:
        self.makers = {value: operation for operation in self.operations for value in operation.outputs}
        self.operations = self.needed_for(self.results)

    def _new(self, variable: Var | Literal) -> int:
        self.types.append(cast(ShapedArray, variable.aval))
        return len(self.types) - 1

    def _open(self, traced: ClosedJaxpr, inputs: Sequence[int]) -> list[int]:
        known = dict(zip(traced.invars, inputs, strict=True))

        def constant(variable: Var | Literal, value: ArrayLike | None) -> int:
            number = as_number(value)
            key = (variable.aval, id(value) if number is None else repr(number))
            if key not in self._seen:
                self._seen[key] = [self._new(variable)]
                self.constants[self._seen[key][0]] = value
            return self._seen[key][0]

        def read(variable: Var | Literal) -> int:
            return constant(variable, variable.val) if isinstance(variable, Literal) else known[variable]

        for variable, value in constants_of(traced).items():
            known[variable] = constant(variable, value)
        for equation in traced.eqns:
            sources = tuple(read(variable) for variable in equation.invars)
            known.update(zip(equation.outvars, self._outputs(equation, sources), strict=True))
        return [read(variable) for variable in traced.outvars]

    def _outputs(self, equation: JaxprEqn, sources: tuple[int, ...]) -> list[int]:
        if equation.primitive.name == "jit" and stand_in_for(equation) is None:
            return self._open(equation.params["jaxpr"], sources)
        key = (equation.primitive, sources, *map(_comparable, equation.params.items()))
        if key not in self._seen:
            self._seen[key] = [self._new(variable) for variable in equation.outvars]
            self.operations.append(Operation(equation, sources, tuple(self._seen[key])))
        return self._seen[key]

    def compare_with_zero(self, comparison: Operation, difference: Operation) -> None:
        """Rewrite a comparison of `a` with `b` as the equivalent one of their `difference` with 0."""
        (result,) = difference.outputs
        zero = len(self.types)
        self.types.append(self.types[result])
        self.constants[zero] = self.types[result].dtype.type(0)
        inputs = (result, zero) if comparison.inputs == difference.inputs else (zero, result)
        first, second = sorted(self.operations.index(op) for op in (comparison, difference))
        del self.operations[second]
        self.operations[first : first + 1] = [difference, comparison._replace(inputs=inputs)]
        self.makers[comparison.outputs[0]] = self.operations[first + 1]

    def needed_for(self, targets: Iterable[int], given: Iterable[int] = ()) -> list[Operation]:
        """The operations that compute `targets`, when `given` need not be computed."""
        visited = set(given)
        wanted = list(targets)
        kept = set()
        while wanted:
            if (value := wanted.pop()) in self.makers and value not in visited:
                visited.add(value)
                kept.add(id(self.makers[value]))
                wanted += self.makers[value].inputs
        return [operation for operation in self.operations if id(operation) in kept]

    def with_inputs(self, kept: Callable[[Operation], Iterable[int]]) -> Self:
        """A copy to be read, in which each operation has only some inputs, and nothing is left unneeded."""
        pruned = copy.copy(self)
        pruned.operations = [op._replace(inputs=tuple(kept(op))) for op in self.operations]
        pruned._prune()
        return pruned

    def downstream(self, sources: Iterable[int], through: Test | None = None) -> set[int]:
        """`sources`, and every value that depends on them by way of operations that pass `through`."""
        reached = set(sources)
        for operation in filter(through, self.operations):
            inputs = operation.inputs[:1] if is_gate(operation.equation) else operation.inputs
            if reached.intersection(inputs):
                reached.update(operation.outputs)
        return reached

    def given(self, *arguments: PyTree) -> dict[int, Any]:
        """The values to `run` it from: the constants, and the leaves of these arguments."""
        return self.constants | dict(zip(chain(*self.arguments), jax.tree.leaves(arguments), strict=True))

    def source(self, value: int) -> int:
        """The value of which this one is a copy, perhaps in another float type."""
        maker = self.makers.get(value)
        if maker is None or maker.name not in {"convert_element_type", "copy"}:
            return value
        is_copy = is_float(self.types[maker.inputs[0]]) and is_float(self.types[value])
        return self.source(maker.inputs[0]) if is_copy else value

    def maker(self, value: int) -> Operation | None:
        return self.makers.get(self.source(value))

    def literal(self, value: int) -> float | None:
        """The number that is written into the function, if every element of the value is that number."""
        maker = self.makers.get(value)
        if maker is not None and maker.name in {"convert_element_type", "copy", "broadcast_in_dim"}:
            rounds = maker.name == "convert_element_type" and not is_float(self.types[value])
            return None if rounds else self.literal(maker.inputs[0])
        number = as_number(self.constants.get(value))
        return float(number) if isinstance(number, int | float) else None

    def match(self, value: int, function: Callable[..., Array], *shapes: tuple[int, ...]) -> list[int] | None:
        """The arguments of the call to `function` that made `value`, or None if no such call did.

        `function` is traced on arguments of these `shapes`, so it may be spelt differently in each JAX.
        """
        pattern = _traced(function, shapes, np.dtype(self.types[value].dtype))
        bound: dict[int, int] = {}

        def matches(ours: int, wanted: int) -> bool:
            if (number := pattern.literal(wanted)) is not None:
                written = self.literal(ours)
                return written is not None and math.isclose(written, number, rel_tol=SAME_CONSTANT)
            ours = self.source(ours)
            wanted = pattern.source(wanted)
            if wanted in bound or wanted not in pattern.makers:
                return bound.setdefault(wanted, ours) == ours
            bound[wanted] = ours
            maker = self.makers.get(ours)
            if maker is None or _kind(maker) != _kind(pattern.makers[wanted]):
                return False
            return all(map(matches, maker.inputs, pattern.makers[wanted].inputs))

        return [bound[leaf] for (leaf,) in pattern.arguments] if matches(value, pattern.results[0]) else None


def run(operations: Iterable[Operation], values: dict[int, Any]) -> dict[int, Any]:
    """`values`, extended with the outputs of `operations`. A value that was given is never replaced."""
    values = dict(values)
    for equation, inputs, outputs in operations:
        for index, value in zip(outputs, apply(equation, [values[i] for i in inputs]), strict=True):
            values.setdefault(index, value)
    return values


def _kind(operation: Operation) -> tuple[str, int, str | None]:
    called = operation.equation.params.get("call_jaxpr")
    return operation.name, len(operation.inputs), None if called is None else called.debug_info.func_name


@cache
def _traced(function: Callable[..., Array], shapes: tuple[tuple[int, ...], ...], dtype: np.dtype) -> Graph:
    return Graph(function, *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))


# A value that a loop carries is its starting value or the result of an earlier pass.
_JOIN = Primitive("join")


class Dataflow(Graph):
    """A `Graph` that can be read and not run. It is the same graph however the function is spelt.

    A `cond` is a `select_n` among its branches. A loop's body appears once, and feeds back through a `join`.
    The values that are `enclosed` are made in a nested function that a `Graph` would leave shut.
    """

    def __init__(self, function: Callable[..., PyTree], *arguments: PyTree) -> None:
        self.enclosed: set[int] = set()
        super().__init__(function, *arguments)

    def _outputs(self, equation: JaxprEqn, sources: tuple[int, ...]) -> list[int]:
        if equation.primitive.name == "jit" or not nested_jaxprs(equation.params):
            return self._opened(equation, sources)
        # An expression that is written both inside and outside is computed twice, and so is two values.
        outside = self._seen
        self._seen = {}
        first = len(self.types)
        outputs = self._opened(equation, sources)
        self.enclosed.update(range(first, len(self.types)))
        self._seen = outside
        return outputs

    def _opened(self, equation: JaxprEqn, sources: tuple[int, ...]) -> list[int]:
        name = equation.primitive.name
        if is_gate(equation):
            return [sources[0]]
        params = equation.params
        stand_in = stand_in_for(equation) if name in CALLS else None
        if name in CALLS and stand_in is None:
            return self._open(nested_jaxprs(params)[0], sources)
        if stand_in is None and name not in {"cond", "scan", "while"}:
            return super()._outputs(equation, sources)

        first, count = scan_sizes(equation) if name == "scan" else (0, len(equation.outvars))
        outputs = [self._new(variable) for variable in equation.outvars[:count]]

        def link(primitive: Primitive, inputs: Iterable[Sequence[int]]) -> list[int]:
            simple = equation.replace(primitive=primitive, params={})
            for values, output in zip(inputs, outputs, strict=True):
                self.operations.append(Operation(simple, tuple(values), (output,)))
            return outputs

        if stand_in is not None:
            return link(stand_in, [sources])
        if name == "cond":
            branches = [self._open(branch, sources[1:]) for branch in params["branches"]]
            return link(select_n_p, [(sources[0], *cases) for cases in zip(*branches, strict=True)])
        if name == "scan":
            results = self._open(params["jaxpr"], (*sources[:first], *outputs, *sources[first + count :]))
            return link(_JOIN, zip(sources[first : first + count], results, strict=False)) + results[count:]
        body = params["cond_nconsts"]
        state = body + params["body_nconsts"]
        (going,) = self._open(params["cond_jaxpr"], (*sources[:body], *outputs))
        results = self._open(params["body_jaxpr"], (*sources[body:state], *outputs))
        return link(_JOIN, [(*pair, going) for pair in zip(sources[state:], results, strict=True)])

    def downstream(self, sources: Iterable[int], through: Test | None = None) -> set[int]:
        reached = set(sources)
        while len(further := super().downstream(reached, through)) > len(reached):
            reached = further
        return reached


def hoisted(function: Callable[[Array], Array], example: Array) -> Callable[[Array], Array]:
    """The same function, whose operations that do not depend on its argument are done once, now.

    In a loop XLA would repeat them, and a count's `log y!` takes longer than the rest of its density.
    """
    graph = Graph(function, example)
    ((argument,),) = graph.arguments
    moving = graph.downstream([argument])
    late = [operation for operation in graph.operations if not moving.isdisjoint(operation.inputs)]
    early = [operation for operation in graph.operations if moving.isdisjoint(operation.inputs)]
    known = run(early, dict(graph.constants))
    return lambda value: run(late, known | {argument: value})[graph.results[0]]
