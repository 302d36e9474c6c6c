"""Making a solver's failure a value. A loop that does not end, or an error raised at run time, gives NaN.

A search visits absurd parameters, and a batch runs as one program, so neither may stop or raise.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxpr_as_fun

from mmljax.core.jaxpr import foreign
from mmljax.core.jaxpr.graph import Graph, is_float
from mmljax.core.jaxpr.primitives import (
    REARRANGING,
    apply,
    constants_of,
    nested_equations,
    nested_jaxprs,
    scan_sizes,
)
from mmljax.core.jaxpr.rewriting import Rules, as_call, rewritten_jaxpr
from mmljax.core.typing import PyTree

# A loop with no limit of its own fails after this many passes. That takes an iteration to float64's precision
# if it gains 0.4% a pass, and is over twice diffrax's limit. A search may pay for it at a thousand trials.
MAX_PASSES = 10_000
# A long series needs more, so `odeint` may take this many more steps for each of its times.
STEPS_PER_TIME = 16
# A loop that draws random numbers is a simulation, whose passes are events. No search for a start runs it.
MAX_EVENTS = 1_000_000

State = list[Array]


def spoilt(values: State, has_failed: Array) -> State:
    """NaN, or the largest integer, wherever `has_failed`, whose axes are the first of each value's."""

    def one(value: Array) -> Array:
        if is_float(jax.typeof(value)):
            return _where(has_failed, jnp.full_like(value, jnp.nan), value)
        if jax.dtypes.issubdtype(value.dtype, jnp.signedinteger):
            return _where(has_failed, jnp.full_like(value, jnp.iinfo(value.dtype).max), value)
        return value

    return [one(jnp.asarray(value)) for value in values]


def _where(flags: Array, chosen: Array, other: Array) -> Array:
    spread = jax.lax.broadcast_in_dim(flags, chosen.shape, range(flags.ndim))
    return jax.lax.select(spread, chosen, other)


def _counts_passes(equation: JaxprEqn) -> bool:
    """Whether a loop's condition requires an integer that it carries to be below a written number."""
    condition = equation.params["cond_jaxpr"]
    graph = Graph(jaxpr_as_fun(condition), *condition.in_avals)
    carried = {value for (value,) in graph.arguments[equation.params["cond_nconsts"] :]}

    def origin(value: int) -> int:
        maker = graph.makers.get(value)
        is_copy = maker is not None and maker.name in {*REARRANGING, "nonbatchable"}
        return origin(maker.inputs[0]) if maker and is_copy else value

    def requires_it(value: int) -> bool:
        maker = graph.makers.get(origin(value))
        if maker is None or maker.name not in {"and", "lt", "le", "gt", "ge"}:
            return False
        if maker.name == "and":
            return any(map(requires_it, maker.inputs))
        count, end = maker.inputs if maker.name in {"lt", "le"} else maker.inputs[::-1]
        limit = graph.literal(end)
        is_count = origin(count) in carried and not is_float(graph.types[origin(count)])
        return is_count and limit is not None and 0 < limit < jnp.inf

    return requires_it(graph.results[0])


def _parts(
    equation: JaxprEqn, operands: State
) -> tuple[Callable[[State], Array], Callable[..., State], State]:
    """A loop's condition and body as functions of its state, and its first state."""
    params = equation.params
    body = params["cond_nconsts"]
    state = body + params["body_nconsts"]
    # Equinox goes on while any member of a batch does, so one that never ended would spoil them all.
    condition = rewritten_jaxpr(params["cond_jaxpr"], {"unvmap_any": _by_member, "nonbatchable": _passed_on})

    def going(carried: State) -> Array:
        return jnp.asarray(jaxpr_as_fun(condition)(*operands[:body], *carried)[0])

    def step(carried: State) -> State:
        return jaxpr_as_fun(params["body_jaxpr"])(*operands[body:state], *carried)

    return going, step, list(operands[state:])


def _run(
    going: Callable[[State], Array], step: Callable[[State], State], state: State, limit: Array | int
) -> State:
    """The state after at most `limit` passes. Under a user's `vmap`, `going` has a flag for each member."""

    def unfinished(loop: tuple[Array, State]) -> Array:
        return going(loop[1]).any() & (loop[0] < limit)

    def advance(loop: tuple[Array, State]) -> tuple[Array, State]:
        passes, old = loop
        flags = going(old)
        new = step(old)
        return passes + 1, list(map(partial(_where, flags), new, old)) if flags.ndim else new

    return jax.lax.while_loop(unfinished, advance, (jnp.zeros((), int), state))[1]


def _bounded(equation: JaxprEqn) -> JaxprEqn:
    if not foreign.is_users_loop(equation) or _counts_passes(equation):
        return equation

    def loop(*operands: Array) -> State:
        going, step, state = _parts(equation, list(operands))
        state = _run(going, step, state, MAX_EVENTS if foreign.draws_at_random(equation) else MAX_PASSES)
        return spoilt(state, going(state))

    return as_call(equation, jax.jit(loop))


# The places in the state of the loop of `odeint`.
_COUNT, _TIME, _STEP, _LAST_TIME, _STATE_SIZE = 0, 3, 4, 5, 7
_NO_LIMIT = 2**31 - 1


def _to_next_time(loop: JaxprEqn, operands: State, limit: Array | int) -> State:
    """The state of `odeint` at the next of its times, or NaN if it does not step there."""
    going, step, state = _parts(loop, operands)

    def changed(state: State, changes: dict[int, Array]) -> State:
        return [changes.get(place, value) for place, value in enumerate(state)]

    def with_fixed_step(state: State) -> State:
        return step(changed(state, {_STEP: jax.lax.stop_gradient(state[_STEP])}))

    state = _run(going, with_fixed_step, state, limit)

    def is_before_target(time: Array) -> Array:
        fresh = {_COUNT: jnp.zeros_like(state[_COUNT]), _STEP: jnp.ones_like(state[_STEP])}
        return going(changed(state, fresh | {_TIME: time}))

    has_stepped = state[_LAST_TIME] < state[_TIME]
    is_past = has_stepped & ~is_before_target(state[_LAST_TIME])
    return spoilt(state, is_before_target(state[_TIME]) | is_past)


def checked_odeint(equation: JaxprEqn) -> JaxprEqn:
    """The scan of `odeint`, with a derivative that solves the sensitivity equations, and no extrapolation.

    Where `odeint` gives up, or its times are out of order, it returns finite numbers that solve nothing.
    """
    body = equation.params["jaxpr"]
    loops = [inner for inner in body.eqns if inner.primitive.name == "while"]
    if not foreign.is_odeint(body) or [len(loop.outvars) for loop in loops] != [_STATE_SIZE]:
        return equation
    (loop,) = loops
    # The condition holds any `mxstep` of the user's, which is for each interval.
    has_limit = _counts_passes(loop)
    first, carried = scan_sizes(equation)

    def interval(constants: State, carry: tuple[Array, State], stacked: State) -> PyTree:
        left, state = carry
        values = constants_of(body) | dict(zip(body.invars, [*constants, *state, *stacked], strict=True))

        def read(variables: Sequence[Any]) -> State:
            return [v.val if isinstance(v, Literal) else values[v] for v in variables]

        for inner in body.eqns:
            if inner is loop:
                results = _to_next_time(loop, read(loop.invars), _NO_LIMIT if has_limit else left)
                counts = results[_COUNT]
                left -= jnp.max(jnp.where(counts > left, 0, counts)).astype(left.dtype)
            else:
                results = apply(inner, read(inner.invars))
            values.update(zip(inner.outvars, results, strict=True))
        outputs = read(body.outvars)
        return (left, outputs[:carried]), outputs[carried:]

    def solve(*operands: Array) -> State:
        most = MAX_PASSES + STEPS_PER_TIME * equation.params["length"]
        start = (jnp.asarray(most), list(operands[first : first + carried]))
        (_, state), stacked = jax.lax.scan(
            partial(interval, list(operands[:first])),
            start,
            list(operands[first + carried :]),
            length=equation.params["length"],
            reverse=equation.params["reverse"],
        )
        return [*state, *stacked]

    return as_call(equation, jax.jit(solve))


def _any(flags: Array) -> Array:
    return jnp.any(flags)


def _identity(value: Array) -> Array:
    return jnp.copy(value)


def _by_member(equation: JaxprEqn) -> JaxprEqn:
    """Equinox's test of a whole batch, as a test of each member of any batch that is made later."""
    return as_call(equation, jax.jit(_any))


def _passed_on(equation: JaxprEqn) -> JaxprEqn:
    return as_call(equation, jax.jit(_identity))


def _as_nan(equation: JaxprEqn) -> JaxprEqn:
    if not foreign.is_error(equation):
        return equation
    first = equation.params["num_consts"]
    test = first + len(equation.outvars)
    return as_call(equation, jax.jit(lambda *operands: spoilt(list(operands[first:test]), operands[test])))


def _error_tests(jaxpr: Any) -> Iterator[JaxprEqn]:
    """The equations, at any depth, that give an `error_if` its test."""
    nested = (inner for top in jaxpr.eqns for inner in (top, *nested_equations(top)))
    for body in (jaxpr, *(part for equation in nested for part in nested_jaxprs(equation.params))):
        read = {
            id(value) for equation in body.eqns if foreign.is_error(equation) for value in equation.invars
        }
        tests = (equation for equation in body.eqns if equation.primitive.name == "unvmap_any")
        yield from (test for test in tests if id(test.outvars[0]) in read)


def without_errors(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """The jaxpr with NaN in place of each error of equinox, for just the members of a batch that raise it."""
    tests = set(map(id, _error_tests(jaxpr)))
    rules: Rules = {
        "unvmap_any": lambda equation: _by_member(equation) if id(equation) in tests else equation,
        "custom_jvp_call": _as_nan,
        # These only assert how they are transformed, and the first does so by raising.
        "nonbatchable": _passed_on,
        "nontraceable": _passed_on,
    }
    return rewritten_jaxpr(jaxpr, rules, inside_first=True)


def _expanded(equation: JaxprEqn) -> JaxprEqn:
    if not foreign.is_composite(equation):
        return equation
    call = as_call(equation, jax.jit(foreign.implementation(equation)))
    return call.replace(params=call.params | {"jaxpr": _without_composites(call.params["jaxpr"])})


def _without_composites(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    return rewritten_jaxpr(jaxpr, dict.fromkeys([*foreign.COMPOSITES, foreign.HIGH_LEVEL], _expanded))


def guarded(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """The jaxpr in a form that always ends and never raises. That may be batched, but not differentiated."""
    quiet = without_errors(_without_composites(jaxpr))
    return rewritten_jaxpr(quiet, {"while": _bounded}, inside_first=True)
