"""The expressions in a formula, such as `log(dose + 1)`: what their names refer to, and their values."""

import copy
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from formulae import expr
from formulae.categorical import ENCODINGS, Encoding, Sum, Treatment
from formulae.transforms import TRANSFORMS

from mmljax.core.errors import ModelError
from mmljax.core.settings import in_float64
from mmljax.host.data.conversion import numbers
from mmljax.models.regressions.formulas.syntax import QUOTING, Node, quoted

# What the calls of an expression have learnt from the fitted rows, such as a spline's knots, by their text.
State: TypeAlias = dict[str, Any]
# Floats or booleans in NumPy, and anything else, such as labels and dates, in pandas.
Values: TypeAlias = np.ndarray | pd.Series


@dataclass(frozen=True, eq=False)
class Column:
    text: str
    name: str


@dataclass(frozen=True, eq=False)
class Constant:
    text: str
    value: Any


@dataclass(frozen=True, eq=False)
class Call:
    """`is_own` if the function is one of the library's, or of NumPy's that work element by element."""

    text: str
    function: Callable[..., Any]
    arguments: tuple["Expression", ...]
    keywords: Mapping[str, "Expression"]
    is_own: bool = True


Expression: TypeAlias = Column | Constant | Call


def _as_number(value: Any) -> Any:
    """NumPy would add booleans as a logical or, and refuse an integer's negative power."""
    return value * 1.0 if isinstance(value, int) or getattr(value, "dtype", None) == np.bool_ else value


def _arithmetic(operation: Callable[..., Any], *operands: Any) -> Any:
    return operation(*map(_as_number, operands))


def _comparison(operation: Callable[..., Any], left: Any, right: Any) -> Any:
    """A comparison with NaN, as in `log(x) > 0` for a negative `x`, is NaN and not false."""
    result = np.asarray(operation(left, right), bool)
    unknown = np.asarray(pd.isna(left) | pd.isna(right))
    return np.where(unknown, np.nan, result) if unknown.any() else result


def _identity(value: Any) -> Any:
    return value


def _vector(*values: Any) -> list[Any]:
    return list(values)


def labelled(data: Any, contrast: Any = None, levels: Any = None) -> tuple[Any, Encoding, Any]:
    """`C`: what is to be taken for labels, their contrasts, and their order."""
    contrast = contrast() if isinstance(contrast, type) else contrast or Treatment()
    if not isinstance(contrast, Encoding):
        raise TypeError(f'the contrast must be Sum or Treatment("level"), not {contrast!r}')
    return data, contrast, levels


def against(data: Any, ref: Any = None, levels: Any = None) -> tuple[Any, Encoding, Any]:
    """`T`: `C` with a chosen baseline."""
    return data, Treatment(ref), levels


def summing(data: Any, omit: Any = None, levels: Any = None) -> tuple[Any, Encoding, Any]:
    """`S`: `C` with effects that sum to zero."""
    return data, Sum(omit), levels


def offset(value: Any) -> Any:
    return value


FACTORS = {"C": labelled, "factor": labelled, "T": against, "S": summing}
_ELEMENTWISE = ("log", "log2", "log10", "log1p", "exp", "expm1", "sqrt", "abs", "sin", "cos", "tan")
# The arguments of these, after the first, are settings and not columns.
_WITH_SETTINGS = {
    **{name: TRANSFORMS[name] for name in ("bs", "cr", "cc", "poly", "scale", "center", "standardize")},
    "ns": TRANSFORMS["cr"],
    **FACTORS,
}
_SPLINES = tuple(TRANSFORMS[name] for name in ("bs", "cr", "cc"))
_FUNCTIONS = {
    **{name: getattr(np, name) for name in _ELEMENTWISE},
    **_WITH_SETTINGS,
    **ENCODINGS,
    **{"I": _identity, "c": _vector, "offset": offset},
}
_CONSTANTS = {"np.pi": np.pi, "np.e": np.e, "np.inf": np.inf}
_COMPARISONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_BINARY = {
    **{sign: partial(_arithmetic, getattr(operator, name)) for sign, name in zip(
        ("+", "-", "*", "/", "**", "^"), ("add", "sub", "mul", "truediv", "pow", "pow"), strict=True
    )},
    **{sign: partial(_comparison, getattr(operator, name)) for sign, name in _COMPARISONS.items()},
}  # fmt: skip
_UNARY = {"+": partial(_arithmetic, operator.pos), "-": partial(_arithmetic, operator.neg)}
# What to write in the place of functions that other libraries' formulas have.
_INSTEAD = {
    "cbind": 'Put the successes on the left, and name their totals with trials="column".',
    "Surv": 'Put the time on the left, and name the column that says if it was observed with event="column".',
    "Q": QUOTING,
    "s": "For a spline, write bs(x, df=5) or ns(x, df=5).",
}


class Names:
    """The user's functions and settings that a formula names, as they were when the model was made."""

    def __init__(self, scope: Mapping[str, Any]) -> None:
        self._scope = scope
        self._found: dict[str, Any] = {}

    def close(self) -> None:
        """Let go of the caller's variables, once the formula has been read."""
        self._scope = {}

    def find(self, name: str) -> Any:
        """What a name such as `stats.norm.cdf` refers to. It is a KeyError if there is nothing."""
        if name not in self._found:
            first, *attributes = name.split(".")
            try:
                root = np if first in {"np", "numpy"} else self._scope[first]
                found = reduce(getattr, attributes, root)
            except AttributeError:
                raise KeyError(name) from None
            self._found[name] = found if callable(found) else copy.deepcopy(found)
        return self._found[name]


def _function(name: str, names: Names) -> Callable[..., Any]:
    try:
        function = _FUNCTIONS[name] if name in _FUNCTIONS else names.find(name)
    except KeyError:
        function = None
    if not callable(function):
        known = "A formula knows log, sqrt, I, C, scale, poly, bs, those of `np`, and your own."
        raise ModelError(f"There is no function {name!r}. {_INSTEAD.get(name, f'{known} {QUOTING}')}")
    return function


def _setting(node: Node, names: Names) -> Expression:
    """A bare name in the place of a setting, as in `bs(x, knots=mine)`, is Python's and never a column."""
    if not isinstance(node, expr.Variable) or node.name.lexeme in _CONSTANTS:
        return expression_of(node, names)
    name = node.name.lexeme
    try:
        return Constant(name, ENCODINGS[name] if name in ENCODINGS else names.find(name))
    except KeyError:
        raise ModelError(
            f"{name!r} stands where a setting goes, but no Python variable has that name. A label goes in "
            "quotes."
        ) from None


def _check_ufunc(name: str, function: np.ufunc, count: int, keywords: Mapping[str, Expression]) -> None:
    """NumPy would take a further argument for its output, and write over that column."""
    if count != function.nin or keywords:
        base = " For another base, use log2, log10 or I(log(x) / log(5))." if function is np.log else ""
        raise ModelError(f"{name}() takes {function.nin} argument{'s' * (function.nin > 1)}.{base}")


def _call_of(node: expr.Call, names: Names) -> Call:
    if not isinstance(node.callee, expr.Variable):
        raise ModelError(f"Something that is not a function's name is followed by a bracket. {QUOTING}")
    name = node.callee.name.lexeme
    function = _function(name, names)
    later = _setting if name in _WITH_SETTINGS else expression_of
    given = [argument for argument in node.args if not isinstance(argument, expr.Assign)]
    first = _setting if name in ENCODINGS else expression_of
    arguments = tuple((later if place else first)(part, names) for place, part in enumerate(given))
    later = _setting if name in ENCODINGS else later
    assigned = (argument for argument in node.args if isinstance(argument, expr.Assign))
    keywords = {part.name.name.lexeme: later(part.value, names) for part in assigned}
    if isinstance(function, np.ufunc):
        _check_ufunc(name, function, len(arguments), keywords)
    texts = [*(part.text for part in arguments), *(f"{key}={part.text}" for key, part in keywords.items())]
    is_own = name in _FUNCTIONS or isinstance(function, np.ufunc)
    return Call(f"{name}({', '.join(texts)})", function, arguments, keywords, is_own)


def _is_comparison(node: Node) -> bool:
    return isinstance(node, expr.Binary) and node.operator.lexeme in _COMPARISONS


def expression_of(node: Node, names: Names) -> Expression:
    """A name that is not called, and is not a setting, is a column and never a Python variable."""
    match node:
        case expr.Variable(level=None) if node.name.lexeme in _CONSTANTS:
            return Constant(node.name.lexeme, _CONSTANTS[node.name.lexeme])
        case expr.Variable(level=None):
            return Column(node.name.lexeme, node.name.lexeme)
        case expr.QuotedName():
            name = node.expression.lexeme[1:-1]
            return Column(quoted(name), name)
        case expr.Literal():
            return Constant(repr(node.value), node.value)
        case expr.Call():
            return _call_of(node, names)
        case expr.Grouping():
            inner = expression_of(node.expression, names)
            return Call(f"({inner.text})", _identity, (inner,), {})
        case expr.Unary():
            inner = expression_of(node.right, names)
            return Call(node.operator.lexeme + inner.text, _UNARY[node.operator.lexeme], (inner,), {})
        case expr.Binary() if _is_comparison(node) and _is_comparison(node.left):
            raise ModelError("Comparisons cannot be chained. Multiply them, as in I((0 < x) * (x < 1)).")
        case expr.Binary() if node.operator.lexeme in _BINARY:
            left = expression_of(node.left, names)
            right = expression_of(node.right, names)
            sign = node.operator.lexeme.replace("^", "**")
            return Call(f"{left.text} {sign} {right.text}", _BINARY[sign], (left, right), {})
    raise ModelError(
        'Within a function, only arithmetic and comparisons can be used, as in I(site == "B"). ' + QUOTING
    )


def parts_of(expression: Expression) -> Iterator[Expression]:
    """The expression, and all that are within it."""
    yield expression
    if isinstance(expression, Call):
        for argument in (*expression.arguments, *expression.keywords.values()):
            yield from parts_of(argument)


def columns_in(*expressions: Expression) -> list[str]:
    parts = (part for expression in expressions for part in parts_of(expression))
    return list(dict.fromkeys(part.name for part in parts if isinstance(part, Column)))


def has_users_functions(expression: Expression) -> bool:
    return any(isinstance(part, Call) and not part.is_own for part in parts_of(expression))


def is_spline(expression: Expression) -> bool:
    return isinstance(expression, Call) and expression.function in _SPLINES


def _is_stateful(call: Call) -> bool:
    return bool(getattr(call.function, "__stateful_transform__", False))


def may_learn(expression: Expression) -> bool:
    calls = (part for part in parts_of(expression) if isinstance(part, Call))
    return any(_is_stateful(call) or not call.is_own for call in calls)


def plain(values: Any) -> Any:
    """A function's result as `Values`, unless it is a single value."""
    if isinstance(values, pd.Categorical | pd.Index):
        values = pd.Series(values)
    if not getattr(values, "ndim", 0) or (isinstance(values, pd.Series) and values.dtype.kind not in "fiub"):
        return values
    array = numbers(values, "It") if isinstance(values, pd.Series) else np.asarray(values)
    if array.dtype.kind not in "fiub":
        return pd.Series(array)
    return array if array.dtype.kind == "b" else array.astype(float, copy=False)


def _by_user(call: Call, arguments: list[Any], keywords: dict[str, Any], rows: int, state: State) -> Any:
    """A function that is given Series. One that sums up a column, as `np.mean` does, keeps its result."""

    def held(value: Any) -> Any:
        is_column = isinstance(value, np.ndarray | pd.Series) and value.shape == (rows,)
        # It is a copy, since the function may write over it.
        return pd.Series(value, copy=True).reset_index(drop=True) if is_column else value

    with in_float64():
        result = call.function(*map(held, arguments), **{key: held(value) for key, value in keywords.items()})
    result = np.asarray(result) if isinstance(result, list) and len(result) == rows else result
    if np.shape(result)[:1] == (rows,):
        return plain(result)
    if columns_in(call):
        state[call.text] = result
    return result


def value_of(expression: Expression, columns: Mapping[str, Values], rows: int, state: State) -> Any:
    """The value for `rows` rows. What the `state` lacks is learnt from them, and added to it."""
    if isinstance(expression, Column):
        column = columns[expression.name]
        # pandas would align Series by their indexes, which may repeat.
        return column.reset_index(drop=True) if isinstance(column, pd.Series) else column
    if isinstance(expression, Constant):
        return expression.value
    is_stateful = _is_stateful(expression)
    if expression.text in state and not is_stateful:
        return state[expression.text]
    arguments = [value_of(part, columns, rows, state) for part in expression.arguments]
    keywords = {key: value_of(part, columns, rows, state) for key, part in expression.keywords.items()}
    if is_stateful:
        if expression.text not in state:
            state[expression.text] = expression.function()
        return state[expression.text](*map(_as_column, arguments), **keywords)
    if not expression.is_own:
        return _by_user(expression, arguments, keywords, rows, state)
    if isinstance(expression.function, np.ufunc) and not expression.function.__name__.startswith("logical"):
        arguments = list(map(_as_number, arguments))
    return expression.function(*arguments, **keywords)


def _as_column(value: Any) -> Any:
    return np.asarray(value, float) if isinstance(value, np.ndarray | pd.Series) else value
