"""Interactions of factors in which some combinations of levels do not occur.

Such a cell has no coefficient, and a new row cannot be predicted in it.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mmljax.core.status import Status
from mmljax.host.data.stacks import Stack
from mmljax.models.regressions.formulas.factors import Factor, occurring
from mmljax.models.regressions.formulas.terms import Term

# Contrasts are small whole numbers, so what is left of a column that others span is rounding error.
SPANNED = 1e-8


class Cells(NamedTuple):
    """Whether the fitted rows had each cell. There is an axis for each factor of the `term`."""

    term: Term
    occurs: np.ndarray

    @classmethod
    def of(
        cls, term: Term, factors: Mapping[str, Factor], codes: Mapping[str, np.ndarray], stack: Stack
    ) -> "Cells":
        shape = [len(factors[text].levels) for text in term]
        places = np.ravel_multi_index([codes[text] for text in term], shape, "clip")
        return cls(term, occurring(stack, places, int(np.prod(shape)), ":".join(term)).reshape(shape))

    def _column(self, contrasts: Mapping[str, np.ndarray]) -> np.ndarray:
        """The product of some of the factors' contrasts, in each cell that occurs."""
        codes = dict(zip(self.term, np.nonzero(self.occurs), strict=True))
        values = np.ones(self.occurs.sum())
        for text, contrast in contrasts.items():
            values *= contrast[codes[text]]
        return values

    def estimable(self, columns: Sequence[Mapping[str, np.ndarray]], reduced: Sequence[str]) -> list[bool]:
        """Which of these products of contrasts add to the model.

        A factor has lost a level, and is `reduced`, only if other terms span every function of the rest.
        """
        codes = np.argwhere(self.occurs)
        margins = []
        for text in reduced:
            rest = np.delete(codes, self.term.index(text), 1)
            margins += [1.0 * (rest == cell).all(1) for cell in np.unique(rest, axis=0)]
        return _independent([*margins, *map(self._column, columns)])[len(margins) :]

    def refuse_others(
        self, factors: Mapping[str, Factor], codes: Mapping[str, np.ndarray], stack: Stack
    ) -> None:
        def message(row: int, where: str) -> str:
            levels = " and ".join(
                f"{text} is {factors[text].levels[codes[text][row]]!r}" for text in self.term
            )
            return f"The fitted data had no row in which {levels}, as at {where}, so its effect is not known."

        stack.refuse(~self.occurs[tuple(codes[text] for text in self.term)], Status.OTHER_LEVELS, message)


def _independent(columns: Sequence[np.ndarray]) -> list[bool]:
    """Whether each column adds to the span of those before it, by Gram-Schmidt."""
    basis = np.zeros((len(columns), len(columns[0])))
    rank = 0
    flags = []
    for column in columns:
        # The second pass removes the rounding error of the first.
        rest = column - basis[:rank] @ column @ basis[:rank]
        rest -= basis[:rank] @ rest @ basis[:rank]
        size = np.linalg.norm(rest)
        flags.append(bool(size > SPANNED))
        if flags[-1]:
            basis[rank] = rest / size
            rank += 1
    return flags
