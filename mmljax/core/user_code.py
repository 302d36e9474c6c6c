"""Calling a user's functions, and turning what goes wrong in them into errors that give the fix."""

import difflib
import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mmljax.core.dataset import Frame
from mmljax.core.errors import DataError, ModelError
from mmljax.core.jaxpr.integers import Inputs, integer_columns, without_overflow
from mmljax.core.typing import Covariates, PyTree, UserFunction

Arguments = tuple[PyTree, ...]


class StandIn(ABC):
    """A stand-in for a user's function, which makes its own `checked_call` when it needs one."""

    @abstractmethod
    def checked(self, name: str, arguments: Arguments, keywords: Inputs, *, has_x: bool) -> PyTree: ...

    def __call__(self, *arguments: PyTree, **keywords: PyTree) -> PyTree:
        return self.checked("the model's function", arguments, keywords, has_x=False)


_called: ContextVar[list[UserFunction] | None] = ContextVar("called", default=None)


@contextmanager
def functions_called() -> Iterator[list[UserFunction]]:
    """A list of the functions that go through `checked_call` meanwhile."""
    called: list[UserFunction] = []
    token = _called.set(called)
    try:
        yield called
    finally:
        _called.reset(token)


def accepts(function: UserFunction, count: int, **keywords: object) -> bool:
    """Whether `function` can be called with this many positional arguments, and these keywords."""
    try:
        inspect.signature(function).bind(*range(count), **keywords)
    except TypeError:
        return False
    return True


def declares(function: UserFunction, name: str) -> bool:
    return name in inspect.signature(function).parameters


@contextmanager
def naming(part: str) -> Iterator[None]:
    """Start the message of an error with the part of a model that raised it, unless it does already."""
    try:
        yield
    except (DataError, ModelError) as error:
        if not str(error).startswith(part):
            error.args = (f"{part}: {error}",)
        raise


def arguments_for(
    name: str, function: UserFunction, arguments: Arguments, x: Covariates, optional: Inputs
) -> tuple[Arguments, Inputs]:
    """The arguments, with `x` if the function takes it; and the `optional` keywords that it declares."""
    keywords = {key: v for key, v in optional.items() if v is not None and declares(function, key)}
    if x is not None and accepts(function, len(arguments) + 1, **keywords):
        return (*arguments, x), keywords
    if accepts(function, len(arguments), **keywords):
        return arguments, keywords
    if x is None and accepts(function, len(arguments) + 1, **keywords):
        raise ModelError(f"`{name}` takes covariates, but no `x` was given.")
    raise ModelError(
        f"`{name}` is called with {len(arguments)} argument(s), but its signature is "
        f"{inspect.signature(function)}."
    )


def call(
    name: str, function: UserFunction, *arguments: PyTree, x: Covariates = None, **optional: PyTree
) -> PyTree:
    """Call `function(*arguments)`, with `x` if it takes it, and the `optional` keywords that it declares."""
    given, keywords = arguments_for(name, function, arguments, x, optional)
    has_x = len(given) > len(arguments)
    if isinstance(function, StandIn):
        return function.checked(name, given, keywords, has_x=has_x)
    return checked_call(name, function, given, keywords, has_x=has_x)


def checked_call(
    name: str, function: UserFunction, arguments: Arguments, keywords: Inputs, *, has_x: bool
) -> PyTree:
    """Call a function so that its integers cannot overflow, and its errors give their remedy."""
    if (called := _called.get()) is not None:
        called.append(function)
    # Of the arguments that come before `x`, only labels of `y` are integers. They come last.
    before = len(arguments) - has_x
    names = [f"argument {place}" for place in range(1, before)] + ["y"] * bool(before) + ["x"] * has_x
    inputs = dict(zip(names, arguments, strict=True))
    return without_overflow(partial(explained, name, function, **keywords), inputs, function, keywords)


def explained(name: str, function: UserFunction, inputs: Inputs, /, **keywords: PyTree) -> PyTree:
    """Call `function` once, on the values of `inputs` as they are. What it raises is given its remedy."""
    arguments = inputs.values()
    try:
        # A copy of each dict keeps a function that edits its `theta` from changing ours.
        return function(*(dict(a) if type(a) is dict else a for a in arguments), **keywords)
    except (DataError, ModelError):
        raise
    except KeyError as error:
        names = [v.columns if isinstance(v, Frame) else v for v in (*arguments, *keywords.values())]
        known = [str(key) for group in names if isinstance(group, dict | tuple) for key in group]
        close = difflib.get_close_matches(str(error.args[0]) if error.args else "", known, 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ModelError(
            f"`{name}` asks for {error}, but the parameters and covariates are {known}.{hint}"
        ) from error
    except AttributeError as error:
        if isinstance(error.obj, jax.Array | Frame) or "Tracer has no attribute" in str(error):
            raise ModelError(
                f"`{name}` treats a JAX array as a pandas object ({error}). Take a column as x['name'], "
                "which is already an array."
            ) from error
        if not isinstance(error.obj, dict):
            raise
        raise ModelError(
            f"`{name}` asks a dict for the attribute {error.name!r}. Index it by name, as in "
            f"theta[{error.name!r}]."
        ) from error
    except (jax.errors.TracerArrayConversionError, jax.errors.TracerIntegerConversionError) as error:
        raise ModelError(
            f"`{name}` passes a traced value to NumPy, SciPy or plain Python, or indexes a NumPy array or a "
            "list with one. Use jax.numpy (jnp) and jax.scipy in their place."
        ) from error
    except jax.errors.TracerBoolConversionError as error:
        raise ModelError(
            f"`{name}` uses a traced value in a Python `if`, `and`, `or`, `max` or `min`. Use "
            "jnp.where(condition, a, b), jnp.maximum or jnp.minimum."
        ) from error
    except jax.errors.ConcretizationTypeError as error:
        raise ModelError(
            f"`{name}` needs the concrete value of a traced array, as float() and the math module do. Use "
            "jax.numpy (jnp) in their place."
        ) from error
    except (TypeError, ValueError, IndexError) as error:
        shapes = ", ".join(str(jax.tree.map(jnp.shape, argument)) for argument in arguments)
        whole = ", ".join(integer_columns(inputs)) if "integer" in str(error).lower() else ""
        hint = whole and f" The integers are {whole}. For arithmetic, convert them with .astype(float)."
        if "x" in inputs and re.search("0-d|unsized", str(error)):
            hint += ". It is given one row of `x`. If it needs them all, pass independent=False."
        raise ModelError(f"`{name}` failed on arguments of shapes {shapes}: {error}{hint}") from error


def scalar(name: str, value: ArrayLike, advice: str) -> Array:
    """What a user's function returned, as one float."""
    if not isinstance(value, int | float) and not hasattr(value, "shape"):
        raise ModelError(f"`{name}` must return a scalar, but returned {type(value).__name__}.")
    if jnp.size(value) != 1:
        raise ModelError(f"`{name}` must return a scalar, but returned shape {jnp.shape(value)}. {advice}")
    return jnp.asarray(value, float).reshape(())
