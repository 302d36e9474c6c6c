"""The conditions that lead to each leaf, in words."""

import math
from collections.abc import Sequence

import numpy as np

from mmljax.host.data.columns import Column
from mmljax.searches.trees.forks import Fork
from mmljax.searches.trees.growth import Grown

# A cut is written to as many digits as put it within this share of its gap from the middle.
NEAR = 0.05
# Forks, each with whether it is passed on the left.
Path = Sequence[tuple[Fork, bool]]


def _written(fork: Fork) -> str:
    low, high = fork.gap
    middle = low / 2 + high / 2
    values = (float(f"{middle:.{digits}g}") for digits in range(1, 18))
    shown = next(value for value in values if abs(value - middle) <= NEAR * (high - low))
    return repr(shown).removesuffix(".0")


def _range(name: str, path: Path) -> str | None:
    """Words for the numbers that pass, which are empty if all do; or None if none does."""
    uppers = [fork for fork, is_left in path if is_left]
    lowers = [fork for fork, is_left in path if not is_left and fork.gap[0] > -math.inf]
    if any(fork.gap[0] == -math.inf for fork in uppers):
        return None
    if uppers:
        return (f"{_written(lowers[-1])} < " if lowers else "") + f"{name} <= {_written(uppers[-1])}"
    return f"{name} > {_written(lowers[-1])}" if lowers else ""


def _among(name: str, column: Column, path: Path, most: int | None) -> str | None:
    """The same for labels, of which the first `most` are shown."""
    assert column.labels is not None
    codes = np.arange(len(column.labels), dtype=float)
    passing = np.flatnonzero(np.all([fork.goes_left(codes) == is_left for fork, is_left in path], axis=0))
    if not len(passing) or len(passing) == len(codes):
        return "" if len(passing) else None
    words = [str(column.labels[code]) for code in passing[:most]]
    words += [f"and {len(passing) - len(words):,} more"] * (len(words) < len(passing))
    return f"{name} = {words[0]}" if len(words) == 1 else f"{name} in {{{', '.join(words)}}}"


def condition(column: Column, path: Path, most: int | None = None) -> str:
    """What these forks, all of one column, ask of it."""
    name = column.name if isinstance(column.name, str) else f"x[{column.name!r}]"
    known = _range(name, path) if column.labels is None else _among(name, column, path, most)
    if known is None:
        return f"{name} is missing"
    if not known:
        return f"{name} is known"
    return f"({known} or missing)" if all(fork.missing == is_left for fork, is_left in path) else known


def rules_of(grown: Grown, columns: Sequence[Column], most: int | None = None) -> list[str]:
    """For each leaf, a condition for each column on its way."""
    paths: dict[int, dict[int, Path]] = {0: {}}
    rules = []
    for place, (_, fork, children) in enumerate(grown.nodes):
        by_column = paths.pop(place)
        if fork is None:
            conditions = (condition(columns[column], path, most) for column, path in by_column.items())
            rules.append(" and ".join(conditions) or "always")
            continue
        for child, is_left in zip(children, (True, False), strict=True):
            paths[child] = by_column | {fork.column: [*by_column.get(fork.column, ()), (fork, is_left)]}
    return rules
