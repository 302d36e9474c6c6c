"""Reading sequences of symbols, and numbering the symbols in a way that ignores their names."""

from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.typing import DataFrameGroupBy, SeriesGroupBy

from mmljax.core.errors import DataError
from mmljax.host.data.conversion import to_pandas
from mmljax.host.data.labels import ranked

NAME = "`sequences`"
# The code of the mark that follows each sequence. Those of the symbols begin at 1.
END = 0
# Among so few symbols that look alike, each is tried as the first. More are nearly always interchangeable.
TRIED = 12


class Sequences(NamedTuple):
    """The `codes` of all the sequences in a row, each followed by `END`. Code 1 is the first of `symbols`."""

    codes: np.ndarray
    symbols: tuple[Hashable, ...]
    are_strings: bool

    def spans(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each sequence starts, and its size with its `END`."""
        stops = np.flatnonzero(self.codes == END) + 1
        sizes = np.diff(stops, prepend=0)
        return stops - sizes, sizes

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """The sequence of each code, and its position there."""
        starts, sizes = self.spans()
        owners = np.repeat(np.arange(len(sizes)), sizes)
        return owners, np.arange(len(owners)) - starts[owners]

    def coded_by(self, symbols: Sequence[Hashable]) -> np.ndarray:
        """The codes in another alphabet. Any symbol that it lacks has the code after its last."""
        known = {symbol: code for code, symbol in enumerate(symbols, 1)}
        return np.array([END, *(known.get(symbol, len(known) + 1) for symbol in self.symbols)])[self.codes]


def _members(given: object) -> Iterable[object]:
    given = to_pandas(given, NAME)
    if isinstance(given, str | bytes):
        raise DataError(
            f"{NAME} is one string, where a list of sequences is needed. For one sequence pass [text], and "
            "for one of each word text.split()."
        )
    if isinstance(given, SeriesGroupBy):
        return [group for _, group in given]
    if isinstance(given, pd.DataFrame) and given.shape[1] == 1:
        return given.iloc[:, 0]
    if isinstance(given, pd.DataFrame | DataFrameGroupBy):
        raise DataError(
            f"{NAME} is a table. Pass its column of sequences; or table.to_numpy(), if each row is one; or "
            'table.groupby("id")["symbol"], if each row is a step.'
        )
    if isinstance(given, Mapping):
        raise DataError(f"{NAME} is a mapping. Pass its values(), or the elements() of a Counter.")
    if not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
        raise DataError(f"{NAME} must be a list of strings or of lists of labels, not {given!r}.")
    return np.asarray(given) if hasattr(given, "devices") else given


def _symbols_of(member: object, position: int) -> Sequence[object]:
    if isinstance(member, str | list | tuple):
        return member
    member = to_pandas(member, NAME)
    if pd.api.types.is_scalar(member) and pd.isna(member):
        raise DataError(f'Sequence {position} is missing. Drop it or, if it is empty, write it as "" or [].')
    is_unordered = isinstance(member, Set | Mapping)
    if is_unordered or not isinstance(member, Iterable) or getattr(member, "ndim", 1) != 1:
        raise DataError(
            f"Sequence {position} is of type {type(member).__name__}, and must be a string or a list of "
            "labels. For one sequence, pass [sequence]."
        )
    return member.tolist() if hasattr(member, "tolist") else list(member)


def read(given: object, most: float = np.inf) -> Sequences:
    """A user's sequences, which may have at `most` so many symbols and ends in all."""
    members = [_symbols_of(member, position) for position, member in enumerate(_members(given))]
    sizes = np.array([len(member) for member in members], int)
    if (total := sizes.sum() + len(sizes)) > most:
        raise DataError(f"{NAME} has {total:,} symbols and ends, and the limit is {most:,}. Pass a sample.")
    cells = pd.Series(np.fromiter(chain.from_iterable(members), object, sizes.sum()), dtype=object)
    places, symbols = ranked(cells, "Each sequence")
    stops = np.cumsum(sizes)
    fractions = [place for place, symbol in enumerate(symbols) if isinstance(symbol, float)]
    for faulty, advice in (
        (places < 0, "A symbol cannot be missing. Remove any padding, or give gaps a label of their own."),
        (np.isin(places, fractions), "A number that is a symbol must be whole. Put real values into bins."),
    ):
        if faulty.any():
            cell = faulty.argmax()
            owner = np.searchsorted(stops, cell, "right")
            position = cell - stops[owner] + sizes[owner]
            raise DataError(f"Sequence {owner} has {cells[cell]} at position {position}. {advice}")
    are_strings = all(isinstance(member, str) for member in members)
    return Sequences(np.insert(places + 1, stops, END), tuple(symbols), are_strings)


def _hashed(values: np.ndarray) -> np.ndarray:
    # The shift keeps 0 from being its own hash.
    return pd.util.hash_array(values.astype(np.uint64) + np.uint64(1))


class _Uses(NamedTuple):
    """Uses of symbols: each one's code, its sequence, and a hash of its position."""

    codes: np.ndarray
    owners: np.ndarray
    positions: np.ndarray

    def near(self, codes: np.ndarray) -> "_Uses":
        """Those of the sequences that hold any of these codes."""
        kept = np.isin(self.owners, self.owners[np.isin(self.codes, codes)])
        return _Uses(
            self.codes[kept], np.unique(self.owners[kept], return_inverse=True)[1], self.positions[kept]
        )

    def refined(self, colours: np.ndarray) -> np.ndarray:
        """Colour refinement: symbols keep one colour only if they stand alike in like sequences."""
        while True:
            sequences = np.zeros(self.owners[-1] + 1, np.uint64)
            np.add.at(sequences, self.owners, _hashed(colours[self.codes] + self.positions))
            finer = _hashed(colours)
            np.add.at(finer, self.codes, _hashed(sequences[self.owners] + self.positions))
            if len(np.unique(finer)) in {len(np.unique(colours)), len(colours)}:
                return finer
            colours = finer


def canonical(sequences: Sequences) -> Sequences:
    """The same sequences, with the commonest symbol first, and ties broken by how the symbols are used.

    So the search sees the same codes whatever the symbols are called, and breaks its own ties in one way.
    """
    frequencies = np.bincount(sequences.codes)
    frequencies[END] = len(sequences.codes)
    owners, positions = sequences.places()
    uses = _Uses(sequences.codes, owners, _hashed(positions))
    colours = _hashed(frequencies)
    has_ties = len(np.unique(colours)) < len(colours)
    colours = uses.refined(colours) if has_ties else colours
    while True:
        distinct, sizes = np.unique(colours, return_counts=True)
        if sizes.max() == 1:
            break
        tied = np.flatnonzero(colours == distinct[sizes > 1][0])
        uses = uses.near(np.flatnonzero(np.isin(colours, distinct[sizes > 1])))
        firsts = tied if len(tied) <= TRIED else tied[:1]
        marked = (np.where(np.arange(len(colours)) == first, _hashed(colours), colours) for first in firsts)
        colours = min(map(uses.refined, marked), key=sorted)
    order = np.lexsort((colours, -frequencies))
    symbols = tuple(sequences.symbols[code - 1] for code in order[1:])
    return Sequences(np.argsort(order)[sequences.codes], symbols, sequences.are_strings)
