"""`automaton` reads the sequences, runs the search, and returns an `Automaton`."""

from bisect import bisect
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from mmljax.core.errors import DataError
from mmljax.host.fitting import whole_number
from mmljax.host.presentation import Presented
from mmljax.searches.automata.code import structure_length
from mmljax.searches.automata.moves import Machine
from mmljax.searches.automata.prediction import Predictor, arc_probabilities
from mmljax.searches.automata.prefixes import PrefixTree
from mmljax.searches.automata.search import search
from mmljax.searches.automata.sequences import END, NAME, canonical, read

# The time of a search grows with the symbols in all, and its tables with the distinct ones.
MAX_SYMBOLS = 5_000_000
MAX_ALPHABET = 2000


def _uniforms(seed: int) -> Iterator[float]:
    rng = np.random.default_rng(seed)
    while True:
        yield from rng.random(1024).tolist()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Automaton(Presented):
    """The result of `automaton`. Print it for a table of the arcs.

    Every sequence begins in state 0. A state gives a symbol and moves along that symbol's arc, or ends.

    Attributes:
        states: The number of states.
        symbols: The alphabet, the commonest first.
        length: The message length in nits, of the automaton and then the sequences.
        structure_length: The part of it that names the states, the arcs and their targets.
        lengths: The shortest found for each number of states tried. For a loser it is an upper bound.
        is_capped: Whether the search met a limit on its work or its states while it was still gaining.
    """

    states: int
    symbols: tuple[Hashable, ...]
    length: float
    structure_length: float
    lengths: dict[int, float]
    is_capped: bool
    _machine: Machine
    _are_strings: bool

    def __repr__(self) -> str:
        return f"Automaton(states={self.states}, length={self.length:.3f})"

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self._machine)

    def to_frame(self) -> pd.DataFrame:
        """A row for each arc: `state`, `symbol`, `target`, `count` and `probability`.

        Where a sequence may end there is a row whose symbol and target are missing.
        """
        counts = self._machine.counts
        states, codes = np.nonzero(counts)
        order = np.lexsort((-counts[states, codes], codes == END, states))
        arcs = states[order], codes[order]
        symbols = (None, *self.symbols)
        columns = {
            "state": arcs[0],
            "symbol": pd.Series([symbols[code] for code in arcs[1]], dtype=object),
            "target": pd.arrays.IntegerArray(self._machine.targets[arcs], arcs[1] == END),
            "count": counts[arcs].astype(int),
            "probability": arc_probabilities(counts)[arcs],
        }
        return pd.DataFrame(columns)

    def log_prob(self, sequences: object) -> np.ndarray:
        """The log-probability of each sequence, its end included.

        It is finite for any sequence: each state keeps a little for the symbols that it has no arc for.
        """
        given = read(sequences)
        codes = given.coded_by(self.symbols)
        members = (codes[start : start + size].tolist() for start, size in zip(*given.spans(), strict=True))
        return np.fromiter(map(self._predictor.log_prob, members), float)

    def sample(self, n: int, *, seed: int = 0) -> list[str] | list[list[Hashable]]:
        """Draw `n` sequences along the arcs. They are strings if the data were, and else lists."""
        n = whole_number(n, "n", 0)
        uniforms = _uniforms(whole_number(seed, "seed", 0))
        cumulative = arc_probabilities(self._machine.counts).cumsum(1)
        bounds = (cumulative / cumulative[:, -1:]).tolist()
        targets = self._machine.targets.tolist()
        drawn: list[list[Hashable]] = [[] for _ in range(n)]
        for sequence in drawn:
            state = 0
            while (code := bisect(bounds[state], next(uniforms))) != END:
                sequence.append(self.symbols[code - 1])
                state = targets[state][code]
        return ["".join(map(str, sequence)) for sequence in drawn] if self._are_strings else drawn


def automaton(sequences: object) -> Automaton:
    """Infer a probabilistic finite-state grammar: the automaton that states the sequences most briefly.

    The code is after Wallace and Georgeff (1983).

    Args:
        sequences: A list, array or Series of sequences, or a column grouped by sequence. Each is a string of
            characters, or a list, tuple or array of labels. It may be empty. Repeats count.

    Raises:
        DataError: If there are no sequences, a symbol is missing, or there are more than 5,000,000 symbols or
            2,000 distinct ones.

    Examples:
        >>> grammar = automaton(["ab" * repeats for repeats in range(12)])
        >>> grammar.states
        2
    """
    given = read(sequences, MAX_SYMBOLS)
    if not len(given.codes):
        raise DataError(f'{NAME} holds no sequences. One is needed, if only [""].')
    if len(given.symbols) > MAX_ALPHABET:
        raise DataError(
            f"{NAME} has {len(given.symbols):,} distinct symbols, and the limit is {MAX_ALPHABET:,}. "
            "Give the rare ones one label."
        )
    given = canonical(given)
    machines, is_capped = search(PrefixTree.of(given))
    best = machines[0]
    return Automaton(
        states=len(best.targets),
        symbols=given.symbols,
        length=best.length,
        structure_length=structure_length(best.counts),
        lengths=dict(sorted({len(one.targets): one.length for one in reversed(machines)}.items())),
        is_capped=is_capped,
        _machine=best,
        _are_strings=given.are_strings,
    )
