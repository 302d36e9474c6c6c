"""The terms of a formula, by the algebra of Wilkinson and Rogers (1973).

The resolver of `formulae` is not used. It reads `(1 | g) + (0 + x | g)` as `(x | g)`, tells `a:b` from `b:a`,
and refuses a spline in an interaction.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from formulae import expr

from mmljax.core.errors import ModelError
from mmljax.models.regressions.formulas.expressions import (
    FACTORS,
    Call,
    Expression,
    Names,
    columns_in,
    expression_of,
    offset,
    parts_of,
)
from mmljax.models.regressions.formulas.syntax import QUOTING, Node, sides_of, unreadable

# The texts of the variables that are multiplied, in the order in which the formula first has them.
Term: TypeAlias = tuple[str, ...]


class Sum(NamedTuple):
    """Terms, with main effects first and each order of interaction after the last."""

    intercept: bool
    terms: tuple[Term, ...]


class Random(NamedTuple):
    """`(effects | by)`. The groups are the combinations of the variables in `by`."""

    by: Term
    effects: Sum
    is_correlated: bool


class Formula(NamedTuple):
    """`variables` has the expression for each text in a term, whether or not that term was removed."""

    response: Expression
    fixed: Sum
    offsets: tuple[Expression, ...]
    random: tuple[Random, ...]
    variables: dict[str, Expression]

    def used_in(self, terms: Iterable[Term]) -> list[Expression]:
        return [self.variables[text] for text in dict.fromkeys(text for term in terms for text in term)]

    @property
    def covariates(self) -> list[Expression]:
        """The variables of the fixed effects and of the random slopes."""
        return self.used_in(
            term for part in (self.fixed, *(one.effects for one in self.random)) for term in part.terms
        )

    @property
    def groupings(self) -> list[Expression]:
        return self.used_in(one.by for one in self.random)


def _summands(node: Node) -> Iterator[tuple[bool, Node]]:
    """Each part of a sum, and whether it is added. A sum of a thousand columns is too deep to recurse on."""
    parts = []
    while isinstance(node, expr.Binary) and node.operator.kind in {"PLUS", "MINUS"}:
        parts.append((node.operator.kind == "PLUS", node.right))
        node = node.left
    for is_added, part in reversed([*parts, (True, node)]):
        while isinstance(part, expr.Unary):
            is_added = is_added == (part.operator.kind == "PLUS")
            part = part.right
        yield is_added, part


def _is_random(node: Node) -> bool:
    inner = node.expression if isinstance(node, expr.Grouping) else None
    return isinstance(inner, expr.Binary) and inner.operator.kind == "PIPE"


def _is_offset(node: Node) -> bool:
    callee = node.callee if isinstance(node, expr.Call) else None
    return isinstance(callee, expr.Variable) and callee.name.lexeme == "offset"


def _checked(expression: Expression, *, may_be_factor: bool = True) -> Expression:
    for part in parts_of(expression):
        if isinstance(part, Call) and part.function is offset:
            raise ModelError("offset() must be added as a term of its own, with one argument.")
        is_factor = isinstance(part, Call) and part.function in FACTORS.values()
        if is_factor and (part is not expression or not may_be_factor or not part.arguments):  # type: ignore[union-attr]
            raise ModelError(f"{part.text} makes a factor, which no other function can take.")
    return expression


class _Expansion:
    """It multiplies out the brackets of a formula, and keeps the variables that it meets."""

    def __init__(self, names: Names, has_dot: bool) -> None:
        self.names = names
        self.has_dot = has_dot
        self.variables: dict[str, Expression] = {}
        self._places: dict[str, int] = {}

    def _joined(self, *terms: Term) -> Term:
        return tuple(sorted(set().union(*terms), key=self._places.__getitem__))

    def _product(self, left: Sequence[Term], right: Sequence[Term]) -> list[Term]:
        return [self._joined(one, other) for one in left for other in right]

    def _variable(self, node: Node) -> Term:
        expression = _checked(expression_of(node, self.names))
        if not columns_in(expression):
            raise ModelError(
                f"{expression.text} is no column, so it cannot be a term. Arithmetic goes in I()."
            )
        self.variables.setdefault(expression.text, expression)
        self._places.setdefault(expression.text, len(self._places))
        return (expression.text,)

    def _power(self, node: expr.Binary) -> list[Term]:
        base = self.terms(node.left)
        order = node.right.value if isinstance(node.right, expr.Literal) else None
        if not isinstance(order, int) or order < 1 or (len(base) == 1 and not self.has_dot):
            raise ModelError(
                "Outside I(), a power stands for interactions, as in (a + b + c)**2. For the square of x, "
                "write I(x**2)."
            )
        terms = base
        for _ in range(min(order, len(base)) - 1):
            terms = list(dict.fromkeys(terms + self._product(terms, base)))
        return terms

    def terms(self, node: Node) -> list[Term]:
        if _is_random(node):
            raise ModelError("A random effect such as (1 | g) must be added as a term of its own.")
        if isinstance(node, expr.Grouping):
            return self.terms(node.expression)
        if not isinstance(node, expr.Binary):
            return [self._variable(node)]
        kind = node.operator.kind
        if kind in {"PLUS", "MINUS"}:
            return self._added(_summands(node))
        if kind == "STAR_STAR":
            return self._power(node)
        if kind not in {"COLON", "STAR", "SLASH"}:
            raise ModelError(f"{node.operator.lexeme!r} is out of place. A comparison goes in I().")
        left = self.terms(node.left)
        right = self.terms(node.right)
        if kind == "SLASH":
            return left + self._product([self._joined(*left)], right)
        return (left + right) * (kind == "STAR") + self._product(left, right)

    def _added(self, summands: Iterable[tuple[bool, Node]]) -> list[Term]:
        terms: dict[Term, None] = {}
        for is_added, node in summands:
            given = dict.fromkeys(self.terms(node))
            if is_added:
                terms |= given
            elif self.has_dot or given.keys() & terms.keys():
                terms = {term: None for term in terms if term not in given}
            else:
                raise ModelError(
                    f"It removes {' + '.join(map(':'.join, given))}, which is not one of its terms. A "
                    f"difference goes in I(), as in I(a - b). {QUOTING}"
                )
        return list(terms)

    def sum(self, summands: Iterable[tuple[bool, Node]]) -> Sum:
        intercept = True
        others = []
        for is_added, node in summands:
            if isinstance(node, expr.Literal) and node.value in {0, 1}:
                intercept = is_added == (node.value == 1)
            else:
                others.append((is_added, node))
        return Sum(intercept, tuple(sorted(self._added(others), key=len)))

    def random(self, node: expr.Binary) -> list[Random]:
        effects = self.sum(_summands(node.left))
        if not (effects.intercept or effects.terms):
            raise ModelError("A random effect needs an intercept or a slope, as in (1 | g).")
        return [
            Random(by, effects, node.operator.lexeme == "|") for by in dict.fromkeys(self.terms(node.right))
        ]


def _formula(left: Node, right: Node, names: Names, has_dot: bool) -> Formula:
    if isinstance(left, expr.Binary):
        raise ModelError(f"There can be one response, and arithmetic goes in I(), as in I(a - b). {QUOTING}")
    response = _checked(expression_of(left, names))
    if not columns_in(response):
        raise ModelError(f"The response {response.text} is no column. {QUOTING}")
    expansion = _Expansion(names, has_dot)
    fixed = []
    offsets = {}
    random = []
    for is_added, node in _summands(right):
        if is_added and _is_random(node):
            random.append(node.expression)
        elif is_added and _is_offset(node) and len(node.args) == 1:
            expression = _checked(expression_of(node.args[0], names), may_be_factor=False)
            offsets[expression.text] = expression
        else:
            fixed.append((is_added, node))
    terms = expansion.sum(fixed)
    effects = dict.fromkeys(one for node in random for one in expansion.random(node))
    if (response.text,) in terms.terms:
        raise ModelError(f"The response {response.text} is also one of its terms.")
    return Formula(response, terms, tuple(offsets.values()), tuple(effects), expansion.variables)


def formula_of(text: str, names: Names, others: Sequence[str] | None = None) -> Formula:
    """The formula, in which any dot stands for the columns `others`."""
    left, right = sides_of(text, tuple(others or ()))
    try:
        return _formula(left, right, names, others is not None)
    except ModelError as error:
        raise unreadable(text, str(error)) from None
