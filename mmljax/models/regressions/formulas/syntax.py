"""The syntax tree of a formula, from the scanner and the parser of `formulae`, set to agree with R."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from formulae import expr
from formulae.parser import ParseError, Parser
from formulae.scanner import ScanError, Scanner
from formulae.token import Token

from mmljax.core.errors import ModelError
from mmljax.models.priors import KEPT_MODELS

# One of the classes of `formulae.expr`, which have no common base.
Node: TypeAlias = Any

QUOTING = "A column whose name has spaces or symbols goes in backticks, as in `dose (mg)`."
NEEDS_SIDES = 'It needs a response, a ~ and some terms, as in "y ~ x" or "y ~ 1".'
_EXPONENT = re.compile(r"[eE][+-]?\d+")
_PLAIN_NAME = re.compile(r"[^\W\d_][\w.]*")


class _Scanner(Scanner):
    """It also knows `^`, `||` and numbers such as 1e-3."""

    current: int

    def scan_token(self) -> None:
        if self.match("^"):
            self.add_token("STAR_STAR")
        elif self.code.startswith("||", self.current):
            self.current += 2
            self.add_token("PIPE")
        else:
            super().scan_token()

    def number(self) -> None:
        super().number()
        if exponent := _EXPONENT.match(self.code, self.current):
            self.current = exponent.end()
            self.tokens.pop()
            self.add_token("NUMBER", float(self.code[self.start : self.current]))


class _Parser(Parser):
    """A power binds before a sign. The library would read `-x**2` as `(-x)**2`."""

    def multiple_interaction(self) -> Node:
        return self.unary()

    def unary(self) -> Node:
        if self.match(["PLUS", "MINUS"]):
            return expr.Unary(self.previous(), self.unary())
        base = self.call()
        return expr.Binary(base, self.previous(), self.unary()) if self.match("STAR_STAR") else base


def quoted(name: str) -> str:
    """A column's name as a formula would have it."""
    return name if _PLAIN_NAME.fullmatch(name) and name not in {"True", "False", "None"} else f"`{name}`"


def unreadable(formula: str, cause: str) -> ModelError:
    return ModelError(f"The formula {formula!r} cannot be read. {cause}")


@lru_cache(KEPT_MODELS)
def tokens_of(formula: str) -> tuple[Token, ...]:
    left, tilde, right = formula.partition("~")
    if not (left.strip() and tilde and right.strip()):
        raise unreadable(formula, NEEDS_SIDES)
    try:
        return tuple(_Scanner(formula).scan(add_intercept=False))
    except ScanError as error:
        raise unreadable(formula, f"{str(error).rstrip('.')}. {QUOTING}") from None
    except IndexError:
        raise unreadable(formula, "A backtick is not closed.") from None


def _with_columns(tokens: Sequence[Token], columns: Sequence[str]) -> Iterator[Token]:
    """The sum of `columns` in the place of a dot. Their names become tokens, and are never scanned."""
    for token in tokens:
        if token.kind != "PERIOD":
            yield token
            continue
        yield Token("LEFT_PAREN", "(")
        for place, column in enumerate(columns):
            yield from [Token("PLUS", "+")] * (place > 0)
            yield Token("BQNAME", f"`{column}`")
        yield Token("RIGHT_PAREN", ")")


@lru_cache(KEPT_MODELS)
def sides_of(formula: str, others: tuple[str, ...]) -> tuple[Node, Node]:
    """The trees on the left and on the right of `~`. A dot stands for the columns `others`."""
    parser = _Parser(list(_with_columns(tokens_of(formula), others)))
    try:
        tree = parser.parse()
    except ParseError as error:
        if parser.at_end():
            raise unreadable(formula, "It ends too soon: a term or a bracket is missing.") from None
        raise unreadable(formula, f"{str(error).rstrip('.')}. {QUOTING}") from None
    except RecursionError:
        raise unreadable(formula, "It is nested too deeply.") from None
    # The parser stops, without a word, at the first token that it cannot use.
    if not parser.at_end():
        advice = "A random effect goes in brackets, as in (1 | g), and a comparison in I(), as in I(x > 0)."
        raise unreadable(formula, f"{parser.peek().lexeme!r} is out of place. {QUOTING} {advice}")
    if not (isinstance(tree, expr.Binary) and tree.operator.kind == "TILDE"):
        raise unreadable(formula, NEEDS_SIDES)
    return tree.left, tree.right
