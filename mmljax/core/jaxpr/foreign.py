"""Recognising the code of JAX's ODE solver, and of equinox and the solvers built on it, in a jaxpr.

None of those packages is imported. Code that is not recognised counts as the user's own, which is slower and
never wrong: its rules for derivatives are then traced and followed.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpyro
from jax.extend.core import JaxprEqn

from mmljax.core.jaxpr.primitives import nested_equations

_LIBRARY_FOLDERS = [Path(folder).as_posix() for folder in (*jax.__path__, *numpyro.__path__)]
_LIBRARY_FOLDERS.append(Path(__file__).parents[2].as_posix())
SOLVER_PACKAGES = ("diffrax", "equinox", "lineax", "optimistix")
# These put a function and its rule, which may be the user's, inside functions of their own.
_WRAPPERS = ("/equinox/_ad.py", "/equinox/_module/")
# The rules that these files define only choose how a loop's own derivative is computed.
_ADJOINTS = ("/equinox/internal/_loop/checkpointed.py", "/diffrax/_adjoint.py")
# Equinox's primitives that hold Python objects, and whose implementations are ordinary JAX code.
COMPOSITES = {"vprim", "linear_solve"}
# Newer JAX has primitives of this name, which hide their functions in the same way.
HIGH_LEVEL = "call_hi_primitive"
# JAX's derivatives of these are loops, which have no reverse mode.
_SERIES = {"hyp1f1", "hyp2f1"}


def source_of(traced: Any) -> str:
    """The name of a jaxpr's or a rule's function, with its file and line."""
    return getattr(traced, "jaxpr", traced).debug_info.func_src_info.replace("\\", "/")


def in_library(traced: Any) -> bool:
    """Whether a jaxpr or a rule is of a function of JAX, NumPyro or this library."""
    source = source_of(traced)
    return any(f" at {folder}/" in source for folder in _LIBRARY_FOLDERS)


def is_odeint(traced: Any) -> bool:
    return "/jax/experimental/ode.py" in source_of(traced)


def _caller(equation: JaxprEqn) -> str:
    """The file from which a function with a custom derivative was called."""
    frames = getattr(equation.source_info.traceback, "frames", ())
    files = (frame.file_name.replace("\\", "/") for frame in frames)
    passed = (f"{_LIBRARY_FOLDERS[0]}/", *_WRAPPERS)
    return next((file for file in files if not any(part in file for part in passed)), "")


def is_adjoint(equation: JaxprEqn) -> bool:
    """Whether a custom derivative is a solver's way to differentiate its loop in reverse.

    Forward mode through the loop gives the same derivative, so such a rule need not be followed.
    """
    body = equation.params.get("call_jaxpr")
    if body is None:
        return False
    return is_odeint(body) or (_WRAPPERS[0] in source_of(body) and _caller(equation).endswith(_ADJOINTS))


def is_error(equation: JaxprEqn) -> bool:
    """Whether it is equinox's `error_if`. Its operands are the values that it passes on, then the test."""
    if equation.primitive.name != "custom_jvp_call":
        return False
    body = equation.params["call_jaxpr"]
    if _WRAPPERS[0] not in source_of(body):
        return False
    branches = [inner for inner in body.eqns if inner.primitive.name == "cond"]
    steps = [step for inner in branches for branch in inner.params["branches"] for step in branch.eqns]
    callbacks = (getattr(step.params.get("callback"), "callback_func", None) for step in steps)
    return any(getattr(callback, "__module__", "") == "equinox._errors" for callback in callbacks)


def has_packaged_rule(equation: JaxprEqn) -> bool:
    """Whether a custom derivative's rule is all a solver package's code, so that its version describes it."""
    rule = equation.params.get("jvp_jaxpr_fun") or equation.params["bwd"]
    source = source_of(rule)
    if _WRAPPERS[0] in source and not source.startswith("_nondifferentiable"):
        return is_error(equation) or is_adjoint(equation)
    modules = filter(None, map(sys.modules.get, SOLVER_PACKAGES))
    return any(f" at {Path(module.__path__[0]).as_posix()}/" in source for module in modules)


def has_written_rule(equation: JaxprEqn) -> bool:
    """Whether a `custom_jvp` was given its rule by a user, with `defjvp`, `defjvps` or equinox's wrapper."""
    rule = equation.params["jvp_jaxpr_fun"]
    if "custom_derivatives.py" in source_of(rule):
        return not in_library(equation.params["call_jaxpr"])
    return not (in_library(rule) or has_packaged_rule(equation))


def package_versions(equation: JaxprEqn) -> list[object]:
    """Those of the packages that a recognised rule or primitive may run, whichever others are imported."""
    rule = equation.params.get("jvp_jaxpr_fun") or equation.params.get("bwd")
    names = [name for name in SOLVER_PACKAGES if rule is not None and f"/{name}/" in source_of(rule)]
    names = names or ["equinox", "lineax"][: 1 + (equation.primitive.name == "linear_solve")]
    return [getattr(sys.modules.get(name), "__version__", None) for name in names]


def is_composite(equation: JaxprEqn) -> bool:
    """Whether it is a solver that hides its code: one of the `COMPOSITES`, or `custom_root` in newer JAX."""
    is_root = type(equation.params.get("_prim")).__name__ == "CustomRoot"
    return is_root or equation.primitive.name in COMPOSITES


def implementation(equation: JaxprEqn) -> Callable[..., list[jax.Array]]:
    """One of the `COMPOSITES` or a `HIGH_LEVEL` primitive, as a function of its operands."""
    if (primitive := equation.params.get("_prim")) is not None:
        return lambda *operands: jax.tree.leaves(primitive.expand(*primitive.in_tree.unflatten(operands)))
    return lambda *operands: list(equation.primitive.impl(*operands, **equation.params))


def is_users_loop(equation: JaxprEqn) -> bool:
    """Whether it is a `while` other than those of the libraries' samplers and linear solvers, which end."""
    if equation.primitive.name != "while":
        return False
    body = equation.params["body_jaxpr"]
    is_optimiser = "/jax/_src/scipy/optimize/" in source_of(body)
    return is_odeint(body) or is_optimiser or "control_flow" in source_of(body) or not in_library(body)


def may_not_end(equation: JaxprEqn) -> bool:
    return is_users_loop(equation) or is_composite(equation)


def _is_series(equation: JaxprEqn) -> bool:
    body = equation.params.get("call_jaxpr")
    return body is not None and body.debug_info.func_name.lstrip("_") in _SERIES


def is_solver(equation: JaxprEqn) -> bool:
    """Whether it runs a loop that JAX alone may not differentiate in both modes."""
    return may_not_end(equation) or _is_series(equation)


def draws_at_random(equation: JaxprEqn) -> bool:
    return any(inner.primitive.name == "random_bits" for inner in nested_equations(equation))
