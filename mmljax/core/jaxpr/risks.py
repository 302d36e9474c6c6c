"""What may go wrong in a user's loops and rules for derivatives, as read from their operations."""

from enum import Flag, auto
from typing import Any

from jax.extend.core import JaxprEqn

from mmljax.core.digest import is_named
from mmljax.core.jaxpr import foreign
from mmljax.core.jaxpr.graph import is_float
from mmljax.core.jaxpr.primitives import CALLS, INEQUALITIES, nested_jaxprs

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


def _of_equation(equation: JaxprEqn, is_in_loop: bool) -> Risk:
    name = equation.primitive.name
    bodies = nested_jaxprs(equation.params)
    if is_named(equation) or foreign.is_solver(equation):
        return Risk.ALL
    if name == "pure_callback":
        return Risk.FAILURE
    if name in _COMPARISONS:
        return Risk.WRONG_SLOPE if is_in_loop and is_float(equation.invars[0].aval) else Risk.NONE
    risk = Risk.NONE
    if name == "custom_vjp_call" or (
        name == "custom_jvp_call" and _is_users(equation.params["jvp_jaxpr_fun"])
    ):
        risk = Risk.WRONG_SLOPE
    for body in bodies:
        # What JAX's own functions compare, they allow for.
        is_own = name in CALLS and not _is_users(body)
        inner = risks_of(body, is_in_loop=not is_own and (is_in_loop or (name == "scan" and _is_users(body))))
        risk |= Risk.NONE if is_own and inner == Risk.WRONG_SLOPE else inner
    return risk


def risks_of(jaxpr: Any, *, is_in_loop: bool = False) -> Risk:
    """Those of its solvers, its rules, and its loops of a fixed length that compare numbers."""
    risk = Risk.NONE
    for equation in jaxpr.eqns:
        risk |= _of_equation(equation, is_in_loop)
    return risk
