"""A study's columns, and blocks of its rows: as arrays, and as a frame."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mmljax.core.errors import ModelError

# The level of the intervals whose coverage is recorded.
LEVEL = 0.95
KEYS = ("setting", "n", "replicate", "method", "ok", "status", "code", "choice")

# A setting is the true parameters by name, as numbers or nested lists; or else "prior" or "generate".
Setting = dict[str, float | list] | str

# The type of a word's place in a list of statuses or of codes.
PLACE = np.int16


class Span(NamedTuple):
    """The replicates from `start` up to `stop`, at one setting and size."""

    setting: int
    n: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def split(self, size: int) -> Iterator["Span"]:
        starts = range(self.start, self.stop, size)
        return (self._replace(start=at, stop=min(at + size, self.stop)) for at in starts)


@dataclass(frozen=True)
class Words:
    """An array of text with few different values, held as each one's place in `names`."""

    names: tuple[str, ...]
    places: np.ndarray

    @classmethod
    def of(cls, texts: np.ndarray) -> "Words":
        places, names = pd.factorize(texts.ravel())
        return cls(tuple(names), places.astype(PLACE).reshape(texts.shape))

    @classmethod
    def joined(cls, parts: Sequence["Words"], axis: int = 0) -> "Words":
        """The parts end to end. Their names may differ, as when other versions wrote them."""
        names = tuple(dict.fromkeys(chain.from_iterable(part.names for part in parts)))
        return cls(names, np.concatenate([part._places_in(names) for part in parts], axis))

    def _places_in(self, names: tuple[str, ...]) -> np.ndarray:
        if names[: len(self.names)] == self.names:
            return self.places
        return np.array([names.index(name) for name in self.names], PLACE).take(self.places)

    def __getitem__(self, index: Any) -> "Words":
        return Words(self.names, self.places[index])

    def spelt(self) -> np.ndarray:
        """The strings, as objects."""
        return objects(self.names)[self.places]


class Rows(NamedTuple):
    """Consecutive replicates. The last two axes of each array are (replicates, methods).

    Attributes:
        choice, failed: The places of the candidate chosen, and of the first that failed; or -1.
        numbers: It has a first axis for `StudySchema.numbers`, so that a column lies together in memory.
    """

    ok: np.ndarray
    status: Words
    code: Words
    choice: np.ndarray
    failed: np.ndarray
    numbers: np.ndarray

    def between(self, start: int, stop: int | None) -> "Rows":
        columns: Iterable[Any] = self
        return Rows(*(column[..., start:stop, :] for column in columns))


def joined(blocks: Sequence[Rows]) -> Rows:
    """The blocks end to end, in new arrays."""
    ok, status, code, choice, failed, numbers = zip(*blocks, strict=True)
    return Rows(
        ok=np.concatenate(ok),
        status=Words.joined(status),
        code=Words.joined(code),
        choice=np.concatenate(choice),
        failed=np.concatenate(failed),
        numbers=np.concatenate(numbers, 1),
    )


def as_one(blocks: Sequence[Rows]) -> Rows:
    """As `joined`, but a single block is not copied."""
    return blocks[0] if len(blocks) == 1 else joined(blocks)


def evened(blocks: Iterable[Rows], size: int) -> Iterator[Rows]:
    """The same rows in blocks of `size` replicates, so that no sum's rounding depends on the chunks."""
    held: list[Rows] = []
    room = size
    for block in blocks:
        while len(block.ok) >= room:
            yield as_one([*held, block.between(0, room)])
            block = block.between(room, None)
            held = []
            room = size
        if len(block.ok):
            held.append(block)
            room -= len(block.ok)
    if held:
        yield as_one(held)


def objects(labels: Sequence[object]) -> np.ndarray:
    """A vector of labels, even if they are tuples. The place -1 holds None."""
    return np.fromiter([*labels, None], object)


def label_column(labels: Sequence[object], places: np.ndarray) -> pd.Series:
    """The labels at these places. Pandas alone would turn None into NaN, and integers into floats."""
    is_text = all(isinstance(label, str) for label in labels)
    each = pd.Series(objects(labels)[:-1], dtype=None if is_text else object)
    return each.take(places).reset_index(drop=True)


@dataclass(frozen=True, kw_only=True)
class StudySchema:
    """What a study's rows mean. It holds no model, so that a stored study opens without one.

    Attributes:
        parameters: The names of the scalar parameters of all the models.
        angles: The parameters that are angles.
        absent: For each size, the parameters that no model has there, as when each row has its own.
    """

    settings: list[Setting]
    sizes: list[int]
    methods: list[Hashable]
    candidates: list[Hashable] | None
    parameters: list[str]
    angles: list[str]
    absent: list[list[str]]
    metrics: list[str]

    def __post_init__(self) -> None:
        if clashes := [name for name, count in Counter(self.header).items() if count > 1]:
            raise ModelError(
                f"The study would have two columns named {clashes[0]!r}. Rename that parameter or metric."
            )

    def first(self, replicates: int) -> list[Span]:
        """So many replicates at each setting and size."""
        return [Span(*cell, 0, replicates) for cell in product(range(len(self.settings)), self.sizes)]

    @property
    def has_truth(self) -> bool:
        return self.settings != ["generate"]

    @property
    def shown(self) -> list[str]:
        """The columns of numbers that every frame has."""
        named = [prefix + name for prefix in ("", "true_", "stderr_") for name in self.parameters]
        return ["length", *named, *self.metrics]

    @property
    def numbers(self) -> list[str]:
        covered = self.parameters if self.has_truth and self.candidates is None else []
        return [*self.shown, *["_kl"] * self.has_truth, *(f"_covered_{name}" for name in covered)]

    @property
    def header(self) -> list[str]:
        return [*KEYS, "_choice", "_failed", *self.numbers]

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.numbers)}

    def places(self, names: Iterable[str], prefix: str = "") -> np.ndarray:
        """Where these columns are in `numbers`."""
        return np.array([self._places[prefix + name] for name in names], int)

    def blank(self, count: int) -> Rows:
        shape = (count, len(self.methods))
        return Rows(
            ok=np.zeros(shape, bool),
            status=Words(("ok",), np.zeros(shape, PLACE)),
            code=Words(("none",), np.zeros(shape, PLACE)),
            choice=np.full(shape, -1, np.int32),
            failed=np.full(shape, -1, np.int32),
            numbers=np.full((len(self.numbers), *shape), np.nan),
        )

    def frame(self, blocks: Sequence[tuple[Span, Rows]], *, extras: bool) -> pd.DataFrame:
        spans = [span for span, _ in blocks]
        names = self.numbers if extras else self.shown
        rows = joined([block._replace(numbers=block.numbers[: len(names)]) for _, block in blocks])
        width = len(self.methods)
        lengths = [width * span.size for span in spans]
        labels = objects(self.candidates or [])
        numbers = {name: rows.numbers[place].ravel() for place, name in enumerate(names)}
        columns = {
            "setting": np.repeat([span.setting for span in spans], lengths),
            "n": np.repeat([span.n for span in spans], lengths),
            "replicate": np.concatenate([np.arange(span.start, span.stop) for span in spans]).repeat(width),
            "method": label_column(self.methods, np.tile(np.arange(width), len(rows.ok))),
            "ok": rows.ok.ravel(),
            "status": label_column(rows.status.names, rows.status.places.ravel()),
            "code": label_column(rows.code.names, rows.code.places.ravel()),
            "length": numbers.pop("length"),
            "choice": pd.Series(labels[rows.choice.ravel()], dtype=object),
        }
        failed = {"_failed": pd.Series(labels[rows.failed.ravel()], dtype=object)} if extras else {}
        return pd.DataFrame(columns | numbers | failed, copy=False)
