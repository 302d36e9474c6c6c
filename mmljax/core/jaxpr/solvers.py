"""Giving a user's solvers derivatives of every order, in both modes.

A `while_loop` has forward derivatives only, and `odeint` and diffrax reverse ones only. A fit needs both, and
the second order too. So a call that holds a loop gets the rule `dy = J dx`. Its Jacobian `J` comes from one
run of the loop in forward mode, which is a call of the same kind, and so has such a rule in its turn. The
product is all that is ever transposed, and one run serves any number of tangents or draws of `y`.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun
from jax.flatten_util import ravel_pytree

from mmljax.core.digest import Identity, combined, identity_of, is_named, name_for
from mmljax.core.errors import ModelError
from mmljax.core.jaxpr import foreign
from mmljax.core.jaxpr.forward import (
    Flat,
    Tangents,
    in_forward_mode,
    moving_places,
    needs_rule,
    of_some,
    with_zeros,
)
from mmljax.core.jaxpr.graph import is_float
from mmljax.core.jaxpr.guards import guarded, without_errors
from mmljax.core.jaxpr.primitives import apply, nested_jaxprs
from mmljax.core.jaxpr.rewriting import as_call
from mmljax.core.settings import cached_property

# The most solvers whose traced derivatives are kept for other models, and for other forms of data.
MAX_SOLVERS = 32


class Solver:
    """A jaxpr as a function that always ends, never raises, and has every derivative."""

    def __init__(self, jaxpr: ClosedJaxpr, identity: Identity) -> None:
        self._jaxpr = jaxpr
        self._identity = identity
        self._derivatives: dict[tuple[int, ...], Solver] = {}

    @cached_property
    def _source(self) -> ClosedJaxpr:
        return in_forward_mode(without_errors(self._jaxpr))

    @cached_property
    def function(self) -> Flat:
        safe = jaxpr_as_fun(guarded(self._source))

        def run(*operands: Array) -> list[Array]:
            return safe(*operands)

        # The rule is lost on a digest, so the name stands for all that it is made from.
        run.__name__ = name_for(self._identity)
        jitted = jax.jit(run)
        function = jax.custom_jvp(lambda *operands: jitted(*operands))
        function.defjvp(self._jvp, symbolic_zeros=True)
        return function

    def _with_jacobian(self, places: tuple[int, ...], *operands: Array) -> list[Array]:
        """The results, and then the derivatives of each float along the elements of some operands."""
        function = of_some(jaxpr_as_fun(self._source), operands, places)
        moved = [operands[place] for place in places]
        flat, unravel = ravel_pytree(moved)

        def along(direction: Array) -> tuple[list[Array], list[Array]]:
            _, changes, results = jax.jvp(function, (moved,), (unravel(direction),), has_aux=True)
            return results, changes

        results, jacobians = jax.vmap(along, out_axes=(None, 0))(jnp.eye(flat.size, dtype=flat.dtype))
        floats = [result for result in results if is_float(jax.typeof(result))]
        # A solver may pad its results with values that are never used. Those must not spoil a gradient.
        return [*results, *(jnp.where(jnp.isfinite(y), j, 0) for y, j in zip(floats, jacobians, strict=True))]

    def _derivative(self, places: tuple[int, ...]) -> "Solver":
        if places not in self._derivatives:
            with jax.core.eval_context():
                jaxpr = _explained(jax.make_jaxpr(partial(self._with_jacobian, places)), self._jaxpr.in_avals)
            self._derivatives[places] = Solver(jaxpr, combined(places, [self._identity]))
        return self._derivatives[places]

    def _jvp(self, operands: Sequence[Array], tangents: Tangents) -> tuple[list[Array], list[Array]]:
        places = moving_places(tangents)
        outputs = self._derivative(places).function(*operands)
        results = outputs[: len(self._jaxpr.out_avals)]
        direction, _ = ravel_pytree([tangents[place] for place in places])
        changes = [jnp.tensordot(direction.astype(j.dtype), j, 1) for j in outputs[len(results) :]]
        return results, with_zeros(results, changes)


def _explained(trace: Callable[..., ClosedJaxpr], types: Sequence[Any]) -> ClosedJaxpr:
    try:
        return trace(*types)
    except jax.errors.UnexpectedTracerError as error:
        raise ModelError(
            "A custom derivative in the model closes over a parameter or a covariate, so JAX cannot trace it "
            "again. Pass that value to the function as an argument, or use jax.closure_convert."
        ) from error


_solvers: OrderedDict[str, Solver] = OrderedDict()


def _solver_for(function: Flat, types: Sequence[Any]) -> Solver:
    with jax.core.eval_context():
        jaxpr = jax.make_jaxpr(function)(*types)
    identity = identity_of(jaxpr)
    if identity.is_opaque:
        return Solver(jaxpr, identity)
    solver = _solvers.setdefault(identity.digest, Solver(jaxpr, identity))
    _solvers.move_to_end(identity.digest)
    if len(_solvers) > MAX_SOLVERS:
        _solvers.popitem(last=False)
    return solver


def _unadapted(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    """The equation and all those within it, but for any in a `Solver`."""
    if not is_named(equation):
        yield equation
        for jaxpr in nested_jaxprs(equation.params):
            for inner in jaxpr.eqns:
                yield from _unadapted(inner)


def _replay(equations: Sequence[JaxprEqn], inputs: Sequence[Any], outputs: Sequence[Any]) -> Flat:
    """Some equations as a function. Its `inputs` are all the variables and literals that they do not make."""

    def function(*operands: Array) -> list[Array]:
        values = dict(zip(map(id, inputs), operands, strict=True))
        for equation in equations:
            results = apply(equation, [values[id(variable)] for variable in equation.invars])
            values.update(zip(map(id, equation.outvars), results, strict=True))
        return [values[id(variable)] for variable in outputs]

    return function


def _distinct(variables: Sequence[Any]) -> list[Any]:
    return list({id(variable): variable for variable in variables}.values())


def _ancestors(equation: JaxprEqn, earlier: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """Those of the `earlier` equations that lead to its operands."""
    wanted = set(map(id, equation.invars))
    found = []
    for other in reversed(earlier):
        if not other.effects and not wanted.isdisjoint(map(id, other.outvars)):
            found.append(other)
            wanted.update(map(id, other.invars))
    return found[::-1]


def _as_solver(equation: JaxprEqn, outputs: Sequence[Any], earlier: Sequence[JaxprEqn]) -> JaxprEqn:
    """An equation with only these `outputs`, as a call of a `Solver`.

    A Jacobian has a column for each element that moves. A solver may be given a long vector that a few
    parameters make, or a few numbers that many make, so the call takes in the equations that lead to it, and
    its derivative starts from whichever end is narrower.
    """
    operands = _distinct(equation.invars)
    solver = _solver_for(_replay([equation], operands, outputs), [variable.aval for variable in operands])
    before = _ancestors(equation, earlier)
    made = {id(variable) for other in before for variable in other.outvars}
    roots = _distinct([v for other in (*before, equation) for v in other.invars if id(v) not in made])

    def from_operands(*values: Array) -> list[Array]:
        return solver.function(*_replay(before, roots, operands)(*values))

    def narrowest(places: Sequence[int]) -> Flat:
        reached = {id(roots[place]) for place in places}
        for other in before:
            if not reached.isdisjoint(map(id, other.invars)):
                reached.update(id(v) for v in other.outvars if is_float(cast(ShapedArray, v.aval)))
        width = sum(variable.aval.size for variable in operands if id(variable) in reached)
        if width <= sum(roots[place].aval.size for place in places):
            return from_operands
        return _solver_for(_replay([*before, equation], roots, outputs), [v.aval for v in roots]).function

    function = jax.custom_jvp(from_operands)

    @partial(function.defjvp, symbolic_zeros=True)
    def _(values: Sequence[Array], tangents: Tangents) -> tuple[list[Array], list[Array]]:
        places = moving_places(tangents)
        moved, along = ([[part[place] for place in places]] for part in (values, tangents))
        _, changes, results = jax.jvp(of_some(narrowest(places), values, places), moved, along, has_aux=True)
        return results, with_zeros(results, changes)

    return as_call(equation.replace(invars=roots, outvars=list(outputs)), function)


def adapted(jaxpr: Any) -> Any:
    """The jaxpr, with the same variables, in a form that has every derivative, always ends and never raises.

    One without loops, reverse rules or equinox's errors is returned as it is.
    """
    nested = [inner for equation in jaxpr.eqns for inner in _unadapted(equation)]
    if not any(foreign.is_solver(e) or needs_rule(e) or foreign.is_error(e) for e in nested):
        return jaxpr
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    if inner is not jaxpr:
        return jaxpr.replace(jaxpr=adapted(inner))
    read = {id(v) for group in (inner.outvars, *(e.invars for e in inner.eqns)) for v in group}
    holds_solver = [any(map(foreign.is_solver, _unadapted(equation))) for equation in inner.eqns]
    others = inner.replace(eqns=[e for e, flag in zip(inner.eqns, holds_solver, strict=True) if not flag])
    plain = iter(in_forward_mode(without_errors(others), adapted).eqns)
    earlier: list[JaxprEqn] = []
    equations = []
    for equation, flag in zip(inner.eqns, holds_solver, strict=True):
        if not flag:
            equations.append(next(plain))
            # A digest does not see the user's rule within an adapted equation, so no solver takes one in.
            earlier += [equation] * (equations[-1] is equation)
        elif outputs := [variable for variable in equation.outvars if id(variable) in read]:
            equations.append(_as_solver(equation, outputs, earlier))
    return inner.replace(eqns=equations)


def with_solvers(function: Callable[..., Array]) -> Callable[..., Array]:
    """The same function, of any objects, with the solvers that it runs `adapted`."""

    def replaced(*arguments: object) -> Array:
        return jaxpr_as_fun(adapted(jax.make_jaxpr(lambda: function(*arguments))()))()[0]

    return replaced
