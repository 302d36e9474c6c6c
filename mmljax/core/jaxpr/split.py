"""Splitting a log-likelihood at the few values through which the parameters reach `y`.

The *head* computes those values, `c`, from the parameters and covariates. The *tail* computes the
log-density from `c` and `y`. Then `F = Jᵀ G J`, where `G` is the information about `c` and `J = dc/dθ`,
so the integral costs the same however many parameters there are.

Dimensional analysis of the tail finds a scale parameter. Multiply `y` by λ, and change one other value to
match. If the log-density then only gains a multiple of `log λ`, one integral serves every scale.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from scipy.sparse import csgraph, csr_array

from mmljax.core.jaxpr.graph import Graph, Operation, as_number, is_float, run
from mmljax.core.jaxpr.primitives import is_gate
from mmljax.core.quadrature.integrand import FEW_VALUES, Integrand
from mmljax.core.spaces.layout import Theta, jvp_columns
from mmljax.core.typing import Covariates


class Homogeneity(NamedTuple):
    """A value is multiplied by `λ**degree`, or if `additive` it gains `degree * log λ`.

    The degree is NaN if it is not known until the function is run. It never depends on `y`.
    """

    degree: float
    additive: bool = False


# The value `sign * (y + Σ sign_k m_k)`, its sign, and each `m_k` with its own.
Residual = tuple[int, int, list[tuple[int, int]]]

_INVARIANT = Homogeneity(0.0)
# A scale, a rate, a variance and a precision, and their logarithms.
_CANDIDATES = [Homogeneity(degree, is_log) for is_log in (False, True) for degree in (1.0, -1.0, 2.0, -2.0)]
# The capacity of an edge that a minimum cut must not cross.
UNCUTTABLE = 2**30
_COPIES = {"broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze"}
_PICKS = {"dynamic_slice", "gather", "slice"}
_KEEP_SIGN = _COPIES | _PICKS | {"add", "div", "integer_pow", "max", "min", "mul", "pow"}
_POWERS = {"abs": 1.0, "neg": 1.0, "square": 2.0, "sqrt": 0.5, "rsqrt": -0.5}
# The least input of each operation that has one.
_DOMAINS = {"log": 0, "log1p": -1, "pow": 0, "sqrt": 0, "rsqrt": 0}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}


def _literals(graph: Graph) -> dict[int, float]:
    """The scalars that are written into the function."""
    numbers = {v: as_number(value) for v, value in graph.constants.items()}
    known = {v: float(number) for v, number in numbers.items() if isinstance(number, int | float)}
    for operation in graph.operations:
        sign = -1 if operation.name == "neg" else operation.name in _COPIES
        if sign and operation.inputs[0] in known and is_float(graph.types[operation.outputs[0]]):
            known[operation.outputs[0]] = sign * known[operation.inputs[0]]
    return known


def _positive_by_form(graph: Graph, declared: set[int]) -> set[int]:
    """Values that cannot be negative, given that those `declared` cannot."""
    known = declared | {v for v, number in _literals(graph).items() if number >= 0}
    for operation in graph.operations:
        name = operation.name
        inputs = operation.inputs
        even = operation.equation.params.get("y", 1) % 2 == 0 or (name == "mul" and inputs[0] == inputs[1])
        kept = name in _KEEP_SIGN and known.issuperset(inputs[:1] if name in _PICKS else inputs)
        if even or kept or name in {"exp", "abs", "square", "sqrt", "rsqrt", "logistic"}:
            known.update(operation.outputs)
    return known


def _never_negative(graph: Graph, declared: set[int]) -> set[int]:
    """Those, and the values that cannot be negative where the result is a number."""
    known = _positive_by_form(graph, declared)
    for operation in reversed(graph.operations):
        name = operation.name
        unknown = set(operation.inputs) - known
        factor = name in {"mul", "div"} and len(unknown) == 1 and len(set(operation.inputs)) == 2
        inherits = (factor or name in _COPIES) and operation.outputs[0] in known
        if inherits or name in {"log", "sqrt", "rsqrt"}:
            known |= unknown
    return known


def _shared(rules: Sequence[Homogeneity], numbers: Sequence[float]) -> Homogeneity | None:
    """The one rule that these values obey. An infinite constant obeys any, and zero any that multiplies."""
    rule = next(rule for rule in rules if rule != _INVARIANT)
    obeys = [
        other.degree == rule.degree and other.additive == rule.additive
        for other, number in zip(rules, numbers, strict=True)
        if not (np.isinf(number) or (number == 0 and not rule.additive))
    ]
    return rule if len(obeys) == 1 or all(obeys) else None


def _propagated(
    operation: Operation, rules: list[Homogeneity], numbers: list[float], steady: list[bool]
) -> Homogeneity | None:
    """A result's rule, from its inputs' rules, values (NaN if unknown) and independence of `y`."""
    name = operation.name
    first = rules[0]
    last = rules[-1]
    sign = -1 if name in {"sub", "div"} else 1
    additive = all(rule.additive or rule == _INVARIANT for rule in rules)
    multiplicative = not any(rule.additive for rule in rules)
    if name in _COPIES or name == "reduce_sum" or is_gate(operation.equation):
        return first
    if name in {"add", "sub"} and additive:
        return Homogeneity(first.degree + sign * last.degree, True)
    if name in {"add", "sub", "max", "min"}:
        return _shared(rules, numbers)
    if name in _COMPARISONS:
        itself = operation.inputs[0] == operation.inputs[1]
        return _INVARIANT if itself or _shared(rules, numbers) else None
    if name == "select_n":
        return _shared(rules[1:], numbers[1:]) if first == _INVARIANT else None
    if name == "is_finite" or (name == "sign" and multiplicative):
        return _INVARIANT
    if not multiplicative:
        if name in {"neg", "exp"}:
            return Homogeneity(-first.degree, True) if name == "neg" else Homogeneity(first.degree)
        if name == "mul" and first == _INVARIANT and steady[0]:
            return Homogeneity(last.degree * numbers[0], True)
        if name in {"mul", "div"} and last == _INVARIANT and steady[1] and numbers[1] != 0:
            return Homogeneity(first.degree * numbers[1] ** sign, True)
        return None
    if name in {"mul", "div"}:
        return Homogeneity(first.degree + sign * last.degree)
    if name in _POWERS or name == "integer_pow":
        return Homogeneity(first.degree * (_POWERS.get(name) or operation.equation.params["y"]))
    if name == "pow" and last == _INVARIANT and steady[1]:
        return Homogeneity(first.degree * numbers[1])
    return Homogeneity(first.degree, True) if name == "log" else None


def _find_scale(
    graph: Graph, tail: Sequence[Operation], entry: int, crossing: Sequence[int]
) -> tuple[int, Homogeneity] | None:
    """Which of the `crossing` values sets the scale of the value `entry`, and how, if any does."""
    literals = _literals(graph)
    observed = graph.downstream(graph.arguments[1])

    def holds(rules: dict[int, Homogeneity]) -> bool:
        for operation in tail:
            if rules.keys().isdisjoint(operation.inputs):
                continue
            # Only scalars are followed, so that a degree is the same for every element.
            if any(graph.types[v].size != 1 for v in operation.inputs + operation.outputs):
                return False
            inputs = [rules.get(v, _INVARIANT) for v in operation.inputs]
            numbers = [literals.get(v, np.nan) for v in operation.inputs]
            rule = _propagated(operation, inputs, numbers, [v not in observed for v in operation.inputs])
            if rule is None or (rule.degree != 0 and not is_float(graph.types[operation.outputs[0]])):
                return False
            if rule.degree != 0:
                rules[operation.outputs[0]] = rule
        # A degree that is not known here is checked by the integral, whose mean score is otherwise not zero.
        result = rules.get(graph.results[0], _INVARIANT)
        return result.additive and (result.degree == -1 or bool(np.isnan(result.degree)))

    trials = [(i, rule) for i, v in enumerate(crossing) if graph.types[v].size == 1 for rule in _CANDIDATES]
    return next(
        ((i, rule) for i, rule in trials if holds({entry: Homogeneity(1.0), crossing[i]: rule})), None
    )


def _narrowest(graph: Graph, carriers: set[int], needed: set[int]) -> list[int]:
    """The values of least total size that separate the parameters from `needed`; of equals, the latest."""
    count = len(graph.types)
    source = 2 * count
    sink = 2 * count + 1
    # Value v is the edge from node 2v, where it is computed, to node 2v + 1, where it is used.
    edges = {(2 * v, 2 * v + 1): min(max(graph.types[v].size, 1), UNCUTTABLE) for v in carriers}
    edges |= {(source, 2 * v): UNCUTTABLE for v in graph.arguments[0]}
    edges |= {(2 * v + 1, sink): UNCUTTABLE for v in needed}
    for operation in graph.operations:
        for before in carriers.intersection(operation.inputs):
            for after in carriers.intersection(operation.outputs):
                # The backward edge keeps whatever a head value is made from in the head.
                edges[2 * before + 1, 2 * after] = edges[2 * after, 2 * before] = UNCUTTABLE
    rows, columns = np.array(list(edges), np.int32).T
    capacity = csr_array((np.array(list(edges.values()), np.int32), (rows, columns)), shape=(sink + 1,) * 2)
    spare = capacity.astype(np.int64) - csgraph.maximum_flow(capacity, source, sink).flow
    tail = set(csgraph.breadth_first_order((spare > 0).T, sink, return_predecessors=False))
    return sorted(v for v in carriers if 2 * v not in tail and 2 * v + 1 in tail)


def _tests_finiteness(graph: Graph, operation: Operation) -> bool:
    """Whether an operation only asks if its input is a finite number, as NumPyro does of every `y`."""
    if operation.name not in {"eq", "ne"}:
        return operation.name == "is_finite"
    value, other = operation.inputs
    return value == other or as_number(graph.constants.get(other)) in {np.inf, -np.inf}


def _shifts(graph: Graph, observed: set[int]) -> Residual:
    """Follow `y` while it is only added to."""
    residual = graph.arguments[1][0]
    sign = 1
    terms: list[tuple[int, int]] = []
    while residual not in graph.results:
        users = [op for op in graph.operations if residual in op.inputs and not _tests_finiteness(graph, op)]
        differences = [op for op in users if op.name == "sub" and not observed.issuperset(op.inputs)]
        for op in [op for op in users if op.name in _COMPARISONS and len(differences) == 1]:
            if {*op.inputs} == {*differences[0].inputs}:
                graph.compare_with_zero(op, differences[0])
                users.remove(op)
        if len(users) != 1 or graph.types[users[0].outputs[0]].size != 1:
            break
        name = users[0].name
        inputs, outputs = users[0][1:]
        others = [value for value in inputs if value not in observed]
        if name in {"add", "sub"} and len(others) == 1:
            terms.append((others[0], sign if name == "add" else -sign))
            sign *= -1 if name == "sub" and inputs[1] == residual else 1
        elif name != "convert_element_type" or graph.types[outputs[0]].dtype != graph.types[residual].dtype:
            break
        residual = outputs[0]
    return residual, sign, terms


class SplitDensity:
    """A log-likelihood `(theta, y, x)` of one observation, as a tail that takes `y` and `head(theta, x)`.

    With `translate`, and where `y` enters only as `y - m`, the tail is the density of `y - m`, moved by an
    amount that is zero but has the derivative of `m`. It then does not depend on `m`: under `vmap` one
    integral serves every row, and a huge `m` costs no digits. With `rescale`, the same goes for a
    scale, and it helps to know which parameters are `positive`.
    """

    def __init__(
        self,
        function: Callable[..., Array],
        theta: Theta,
        y: Array,
        x: Covariates,
        *,
        translate: bool,
        rescale: bool,
        positive: Collection[str],
        is_y_positive: bool,
    ) -> None:
        self._graph = graph = Graph(function, theta, y, x)
        observed = graph.downstream(graph.arguments[1])
        unshifted: Residual = (graph.arguments[1][0], 1, [])
        self._entry, self._sign, self._terms = _shifts(graph, observed) if translate else unshifted
        parameters = graph.arguments[0]
        carriers = {v for v in graph.downstream(parameters) - observed if is_float(graph.types[v])}
        # `y` itself may still be tested for being finite, which any stand-in passes.
        self._tested = {op.inputs[0] for op in graph.operations if _tests_finiteness(graph, op)}
        self._tested &= observed - graph.downstream([self._entry])
        given = [self._entry, *self._tested]
        late = [op for op in graph.needed_for(graph.results, given) if observed.issuperset(op.outputs)]
        needed = carriers & {*graph.results, *(v for op in late for v in op.inputs)}
        self._crossing = _narrowest(graph, carriers, needed) if needed else []
        # What carries no derivative from the crossing values is computed once, in the head.
        moving = observed | (graph.downstream(self._crossing) & carriers)
        operations = graph.needed_for(graph.results, [*given, *self._crossing])
        tail = [op for op in operations if moving.intersection(op.outputs)]
        self._early = [op for op in tail if observed.isdisjoint(op.outputs)]
        self._late = [op for op in tail if not observed.isdisjoint(op.outputs)]
        early = {*self._crossing, *(v for op in self._early for v in op.outputs)}
        self._prepared = sorted(early & {*graph.results, *(v for op in self._late for v in op.inputs)})
        made = {*given, *self._crossing, *(v for op in tail for v in op.outputs)}
        used = {*graph.results, *(v for op in tail for v in op.inputs)} - made
        traced = {v for v, value in graph.constants.items() if isinstance(value, jax.core.Tracer)}
        self._fixed = {v: graph.constants[v] for v in (used & graph.constants.keys()) - traced}
        self._carried = sorted(used - self._fixed.keys())
        self._head = graph.needed_for([*self._crossing, *self._carried, *(v for v, _ in self._terms)])

        # Values that are only compared with `y` move a jump in the density, which the score does not see.
        smooth = set(graph.results)
        for operation in reversed(tail):
            if smooth.intersection(operation.outputs):
                smooth.update(v for v in operation.inputs if is_float(graph.types[v]))
        sources = [*self._crossing, *[self._entry] * bool(self._terms)]
        elements = [v for v in sources for _ in range(graph.types[v].size)]
        self.thresholds = np.array([v not in smooth for v in elements], bool)
        self.size = bool(self._terms) + sum(graph.types[v].size for v in self._crossing)

        declared = {v for name, v in zip(sorted(theta), parameters, strict=True) if name in positive}
        safe = _positive_by_form(graph, declared | set(graph.arguments[1] if is_y_positive else []))
        # Where such an input leaves its domain, the density ends at a point that moves with the parameters.
        risky = (observed & graph.downstream(parameters)) - safe
        self._margins = [op for op in self._late if op.name in _DOMAINS and op.inputs[0] in risky]

        self._scale = _find_scale(graph, tail, self._entry, self._crossing) if rescale else None
        shaping = {*self._crossing, *self._carried}
        self._signed = False
        if self._scale:
            index, rule = self._scale
            scale = self._crossing[index]
            self._signed = not (rule.additive or scale in _never_negative(graph, declared))
            shaping -= set() if self._signed else {scale}
        self.depends_on_row = not shaping.isdisjoint(graph.downstream(graph.arguments[2]))
        self.is_constant = not self.depends_on_row and shaping.isdisjoint(graph.downstream(parameters))
        # A standard density that `is_constant` is made from these, which may be tracers.
        origins = {*used, *(v for op in graph.needed_for(self._carried) for v in op.inputs)}
        self.shaping_constants = [graph.constants[v] for v in sorted(origins & graph.constants.keys())]

    def head(self, theta: Theta, x: Covariates) -> tuple[list[Array], list[Array]]:
        """The crossing values, and the other values that the tail needs."""
        graph = self._graph
        given = zip(graph.arguments[0] + graph.arguments[2], jax.tree.leaves((theta, x)), strict=True)
        values = run(self._head, graph.constants | dict(given))
        crossing = [jnp.asarray(values[v]) for v in self._crossing]
        if self._terms:
            crossing.append(jnp.asarray(-sum(sign * jnp.reshape(values[v], ()) for v, sign in self._terms)))
        return crossing, [jnp.asarray(values[v]) for v in self._carried]

    def standard(self, crossing: list[Array]) -> list[Array]:
        """The crossing values of the same density, moved to the origin and brought to unit scale."""
        crossing = list(crossing)
        if self._terms:
            crossing[-1] = jnp.zeros((), float)
        if self._scale:
            index, rule = self._scale
            value = jax.lax.stop_gradient(crossing[index])
            unit = jnp.full_like(value, 0 if rule.additive else 1)
            crossing[index] = jnp.sign(value) if self._signed else unit
        return crossing

    def _size(self, value: Array) -> Array:
        return jnp.abs(value) if self._signed else jnp.where(value > 0, value, jnp.nan)

    def placement(self, crossing: list[Array]) -> tuple[Array | float, Array | float]:
        """The shift and the scale that take the standard density to this one."""
        shift = crossing[-1] if self._terms else 0.0
        if not self._scale:
            return shift, 1.0
        index, rule = self._scale
        value = crossing[index].reshape(())
        if rule.additive:
            return shift, jnp.exp(value / rule.degree)
        value = self._size(value) if abs(rule.degree) == 1 else jnp.sqrt(self._size(value))
        return shift, value if rule.degree > 0 else 1 / value

    def standardised(self, crossing: list[Array], changes: list[Array]) -> list[Array]:
        """Changes in the crossing values, as changes in those of the standard density."""
        changes = list(changes)
        if self._scale:
            index, rule = self._scale
            if self._terms:
                changes[-1] /= self.placement(crossing)[1]
            if not rule.additive:
                changes[index] /= self._size(crossing[index])
        return changes

    def constant_arguments(self) -> tuple[list[Array], list[Array]]:
        """The standard crossing values and the carried ones, of a density that `is_constant`."""
        graph = self._graph
        values = run(graph.needed_for(self._carried), graph.constants)
        blank = [jnp.zeros(graph.types[v].shape, graph.types[v].dtype) for v in self._crossing]
        blank += [jnp.zeros(())] * bool(self._terms)
        return self.standard(blank), [jnp.asarray(values[v]) for v in self._carried]

    def _middle(self, crossing: list[Array], carried: list[Array]) -> list[Array]:
        """What the tail makes of the crossing values before `y` enters. It is the same at every node."""
        values = self._fixed | dict(zip(self._carried, carried, strict=True))
        values = run(self._early, values | dict(zip(self._crossing, crossing, strict=False)))
        return [jnp.asarray(values[v]) for v in self._prepared] + crossing[len(self._crossing) :]

    def _values(self, y: Array, middle: list[Array], carried: list[Array]) -> dict[int, Array]:
        """All that the tail computes."""
        entry = self._sign * (y - middle[-1]) if self._terms else y
        entry = jnp.reshape(entry, self._graph.types[self._entry].shape)
        values = self._fixed | dict(zip(self._carried, carried, strict=True)) | {self._entry: entry}
        values |= {v: jnp.zeros(self._graph.types[v].shape) for v in self._tested}
        values |= zip(self._prepared, middle, strict=False)
        return run(self._late, values)

    def _tail(self, y: Array, middle: list[Array], carried: list[Array]) -> Array:
        return jnp.asarray(self._values(y, middle, carried)[self._graph.results[0]])

    def integrand(self, crossing: list[Array], carried: list[Array]) -> Integrand:
        """The density at these values, with its score in the crossing ones."""
        vector, unravel = ravel_pytree(crossing)

        def prepare(vector: Array) -> list[Array]:
            return self._middle(unravel(vector), carried)

        def backwards(y: Array) -> tuple[Array, Array]:
            return jax.value_and_grad(lambda vector: self._tail(y, prepare(vector), carried))(vector)

        def forwards(y: Array) -> tuple[Array, Array]:
            def one(change: list[Array]) -> tuple[Array, Array]:
                return jax.jvp(lambda middle: self._tail(y, middle, carried), (middle,), (change,))

            return jax.vmap(one, out_axes=(None, 0), axis_size=self.size)(changes)

        def margins(y: Array) -> Array:
            values = self._values(y, middle, carried)
            return jnp.hstack([jnp.ravel(values[op.inputs[0]]) - _DOMAINS[op.name] for op in self._margins])

        # Backwards, each `y` has its own derivative of all that is prepared, such as a table of outcomes.
        width = sum(self._graph.types[v].size for v in self._prepared)
        if self.size > FEW_VALUES and width <= self.size**2:
            middle = prepare(vector)
            score = backwards
        else:
            middle, changes = jvp_columns(prepare, vector, jnp.eye(self.size, dtype=vector.dtype))
            score = forwards
        frozen = jax.lax.stop_gradient((middle, carried))
        hints = ravel_pytree(frozen[0])[0].astype(float)
        return Integrand(
            lambda y: self._tail(y, *frozen), score, hints, self.size, margins if self._margins else None
        )
