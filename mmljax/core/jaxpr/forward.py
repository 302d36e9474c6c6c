"""Forward-mode derivatives for code that defines only reverse ones, with `jax.custom_vjp`.

A user's rule is always followed. The adjoint of a known solver is not, since forward mode through the
solver's loop gives the same derivative for far less.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun
from jax.flatten_util import ravel_pytree

from mmljax.core.jaxpr import foreign
from mmljax.core.jaxpr.graph import Graph, is_float, run
from mmljax.core.jaxpr.guards import checked_odeint
from mmljax.core.jaxpr.primitives import apply, nested_equations
from mmljax.core.jaxpr.rewriting import Rules, as_call, rewritten_jaxpr
from mmljax.core.jaxpr.risks import is_search
from mmljax.core.typing import PyTree

# The rows of a Jacobian that are made at once, which keeps memory linear in the size of a function's result.
ROWS = 256
# A difference over this share of a number keeps four digits if a callback has eight, and eight at best.
RELATIVE_STEP = 1e-4

Flat = Callable[..., list[Array]]
Tangents = Sequence[Array | SymbolicZero]
# What is done to the jaxpr of a derivative, so that it can be differentiated in its turn.
Adapter = Callable[[ClosedJaxpr], ClosedJaxpr]


def moving_places(tangents: Tangents) -> tuple[int, ...]:
    is_zero = [isinstance(t, SymbolicZero) or t.dtype == jax.dtypes.float0 for t in tangents]
    return tuple(place for place, flag in enumerate(is_zero) if not flag)


def of_some(function: Flat, operands: Sequence[Array], places: Sequence[int]) -> Callable[..., PyTree]:
    """The function of a list of the operands at these places. It gives its floats, then all its results."""

    def restricted(moved: list[Array]) -> tuple[list[Array], list[Array]]:
        changed = dict(zip(places, moved, strict=True))
        results = function(*(changed.get(place, operand) for place, operand in enumerate(operands)))
        return [result for result in results if is_float(jax.typeof(result))], list(results)

    return restricted


def with_zeros(results: Sequence[Array], changes: Sequence[Array]) -> list[PyTree]:
    """A tangent for each result, from those of the floats among them."""
    given = iter(changes)
    blank = partial(np.zeros, dtype=jax.dtypes.float0)
    return [next(given) if is_float(jax.typeof(value)) else blank(value.shape) for value in results]


def _by_rows(pullback: Callable[..., PyTree], floats: list[Array], tangents: list[Array]) -> list[Array]:
    """The Jacobian times the tangents, from one reverse pass for each element of the result."""
    flat, unravel = ravel_pytree(floats)

    def change(index: Array) -> Array:
        (row,) = pullback(unravel((jnp.arange(flat.size) == index).astype(flat.dtype)))
        products = [jnp.sum(part * tangent) for part, tangent in zip(row, tangents, strict=True)]
        return jnp.asarray(sum(products), flat.dtype)

    indexes = jnp.arange(flat.size)
    is_few = flat.size <= ROWS
    return unravel(jax.vmap(change)(indexes) if is_few else jax.lax.map(change, indexes, batch_size=ROWS))


def _pushed(
    equation: JaxprEqn, places: Sequence[int], operands: list[Array], tangents: list[Array]
) -> PyTree:
    """The results of a call with a rule, and the changes in its floats."""
    function = of_some(lambda *given: apply(equation, given), operands, places)
    moved = [operands[place] for place in places]
    if equation.primitive.name == "custom_jvp_call":
        _, changes, results = jax.jvp(function, (moved,), (tangents,), has_aux=True)
        return results, changes
    floats, pullback, results = jax.vjp(function, moved, has_aux=True)

    def transposed(tangents: list[Array]) -> list[Array]:
        # The rule is linear, so its own reverse derivative, taken anywhere, is the forward one.
        _, pushforward = jax.vjp(pullback, list(map(jnp.zeros_like, floats)))
        return pushforward((tangents,))[0]

    # A rule that runs a loop or a callback on its cotangents has no reverse derivative.
    with suppress(ValueError, TypeError, NotImplementedError):
        traced = jax.make_jaxpr(transposed)(tangents)
        return results, jaxpr_as_fun(traced)(*tangents)
    return results, _by_rows(pullback, floats, tangents)


def _has_no_slope(equation: JaxprEqn) -> bool:
    """Whether its result may have a derivative only by a rule."""
    return equation.primitive.name in {"pure_callback", "stop_gradient"} or is_search(equation)


def needs_rule(equation: JaxprEqn) -> bool:
    """Whether it has a rule in reverse only, or a user's rule that may be right in the first order only."""
    if equation.primitive.name != "custom_jvp_call":
        return equation.primitive.name == "custom_vjp_call"
    return foreign.has_written_rule(equation) and any(map(_has_no_slope, nested_equations(equation)))


def _differenced(equation: JaxprEqn) -> JaxprEqn:
    """A callback or a search within a rule, with central differences for the derivative that it lacks.

    That is of the second order in the model. It gives the slope of `F`, and never `F` itself.
    """

    def call(*operands: Array) -> list[Array]:
        return apply(equation, operands)

    function = jax.custom_jvp(call)

    @partial(function.defjvp, symbolic_zeros=True)
    def _(operands: Sequence[Array], tangents: Tangents) -> tuple[list[Array], list[Array]]:
        places = moving_places(tangents)
        flat, unravel = ravel_pytree([operands[place] for place in places])
        moved = of_some(function, operands, places)

        def column(index: Array) -> list[Array]:
            width = RELATIVE_STEP * jnp.where(flat[index] == 0, 1, jnp.abs(flat[index]))
            above, below = (moved(unravel(flat.at[index].add(side)))[0] for side in (width, -width))
            slopes = [(high - low) / (2 * width) for high, low in zip(above, below, strict=True)]
            # A step may leave the function's domain, from an edge that does not move.
            return [jnp.where(jnp.isfinite(slope), slope, 0) for slope in slopes]

        direction, _ = ravel_pytree([tangents[place] for place in places])
        jacobians = jax.lax.map(column, jnp.arange(flat.size))
        results = function(*operands)
        return results, with_zeros(
            results, [jnp.tensordot(direction, j, 1).astype(j.dtype) for j in jacobians]
        )

    return as_call(equation, function)


def _with_differences(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """Only a callback or a search that has no rule of its own is differenced."""

    def if_search(equation: JaxprEqn) -> JaxprEqn:
        return _differenced(equation) if is_search(equation) else equation

    kept = dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), lambda equation: equation)
    return rewritten_jaxpr(
        jaxpr, {**kept, "pure_callback": _differenced, "scan": if_search, "while": if_search}
    )


def _changes(equation: JaxprEqn, places: Sequence[int], operands: list[Array], tangents: list[Array]) -> Flat:
    """The changes in a call's floats, as a function of its operands, their tangents and its results.

    A rule often finds the results again, by code that has no derivative or a wrong one. Taking them from the
    call itself gives them the rule's own derivative, and so makes the second order right.
    """
    graph = Graph(partial(_pushed, equation, places), operands, tangents)
    count = len(equation.outvars)
    made = graph.results[:count]

    def changes(operands: list[Array], tangents: list[Array], results: list[Array]) -> list[Array]:
        known = dict(zip(made, results, strict=True)) | graph.given(operands, tangents)
        values = run(graph.needed_for(graph.results[count:], made), known)
        return [values[change] for change in graph.results[count:]]

    return changes


def _with_forward_rule(adapt: Adapter, equation: JaxprEqn) -> JaxprEqn:
    body = jaxpr_as_fun(equation.params["call_jaxpr"])
    if foreign.is_adjoint(equation):
        return as_call(equation, jax.jit(body))
    if not needs_rule(equation):
        return equation

    @jax.custom_jvp
    def reversible(*operands: Array) -> list[Array]:
        return body(*operands)

    @partial(reversible.defjvp, symbolic_zeros=True)
    def _(operands: Sequence[Array], tangents: Tangents) -> tuple[list[Array], list[Array]]:
        places = moving_places(tangents)
        moved = [jnp.asarray(tangents[place]) for place in places]
        results = reversible(*operands)
        traced = jax.make_jaxpr(_changes(equation, places, list(operands), moved))(
            list(operands), moved, results
        )
        changes = jaxpr_as_fun(adapt(_with_differences(traced)))(*operands, *moved, *results)
        return results, with_zeros(results, changes)

    return as_call(equation, reversible)


def in_forward_mode(jaxpr: ClosedJaxpr, adapt: Adapter = lambda jaxpr: jaxpr) -> ClosedJaxpr:
    """The same jaxpr with a first derivative in forward mode, or all if `adapt` gives its rules theirs."""
    rule = partial(_with_forward_rule, adapt)
    rules: Rules = {"custom_vjp_call": rule, "custom_jvp_call": rule, "scan": checked_odeint}
    return rewritten_jaxpr(jaxpr, rules, inside_first=True)
