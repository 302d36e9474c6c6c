"""What may go wrong in a user's loops and rules for derivatives, as read from their operations."""

from collections.abc import Iterable
from enum import Flag, auto
from functools import reduce
from operator import or_
from typing import Any, cast

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from mmljax.core.digest import is_named
from mmljax.core.jaxpr import foreign
from mmljax.core.jaxpr.graph import is_float
from mmljax.core.jaxpr.primitives import CALLS, INEQUALITIES, nested_jaxprs, scan_sizes

_COMPARISONS = {*INEQUALITIES, "sign", "argmin", "argmax"}


class Risk(Flag):
    NONE = 0
    WRONG_SLOPE = auto()  # Its derivative may not be that of its values.
    FAILURE = auto()  # It may have no answer at some parameters.
    LONG_RUN = auto()  # It may run for far longer at absurd parameters than at likely ones.
    ALL = WRONG_SLOPE | FAILURE | LONG_RUN


def _is_users(traced: Any) -> bool:
    """JAX wraps the body of a loop, and the functions that `custom_root` is given, in its own."""
    source = foreign.source_of(traced)
    return "control_flow" in source or "custom_derivatives.py" in source or not foreign.in_library(traced)


def _compares(equation: JaxprEqn) -> bool:
    """Whether it compares floats, or calls the user's code that does. JAX's own functions allow for that."""
    if equation.primitive.name in _COMPARISONS:
        return is_float(cast(ShapedArray, equation.invars[0].aval))
    bodies = nested_jaxprs(equation.params)
    opened = filter(_is_users, bodies) if equation.primitive.name in CALLS else bodies
    return any(_compares(inner) for body in opened for inner in body.eqns)


def _reached(equations: Iterable[JaxprEqn], sources: Iterable[Any]) -> set[int]:
    """The `id` of each variable that depends on the `sources`."""
    reached = set(map(id, sources))
    for equation in equations:
        if not reached.isdisjoint(map(id, equation.invars)):
            reached.update(map(id, equation.outvars))
    return reached


def is_search(equation: JaxprEqn) -> bool:
    """Whether it is a user's loop whose next state depends on a comparison of its last, as in bisection."""
    name = equation.primitive.name
    if name not in {"scan", "while"}:
        return False
    body = equation.params["jaxpr" if name == "scan" else "body_jaxpr"]
    first, count = scan_sizes(equation) if name == "scan" else (equation.params["body_nconsts"], None)
    if not _is_users(body):
        return False
    carried = _reached(body.eqns, body.invars[first:][:count])
    tests = [inner for inner in body.eqns if not carried.isdisjoint(map(id, inner.invars))]
    decided = _reached(body.eqns, (value for test in filter(_compares, tests) for value in test.outvars))
    return not decided.isdisjoint(map(id, body.outvars[:count]))


def _has_users_rule(equation: JaxprEqn) -> bool:
    """One of JAX's own functions has the right derivative, unless a user has given it another."""
    rule = equation.params.get("jvp_jaxpr_fun") or equation.params.get("bwd")
    return rule is not None and (_is_users(equation.params["call_jaxpr"]) or not foreign.in_library(rule))


def _of_equation(equation: JaxprEqn) -> Risk:
    if is_named(equation) or foreign.may_not_end(equation):
        return Risk.ALL
    if equation.primitive.name == "pure_callback":
        return Risk.FAILURE
    own = Risk.WRONG_SLOPE if _has_users_rule(equation) or is_search(equation) else Risk.NONE
    return reduce(or_, map(risks_of, nested_jaxprs(equation.params)), own)


def risks_of(jaxpr: Any) -> Risk:
    """Those of its solvers, its rules, and its loops of a fixed length that search."""
    return reduce(or_, map(_of_equation, jaxpr.eqns), Risk.NONE)
