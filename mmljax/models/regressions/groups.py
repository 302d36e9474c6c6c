"""The random effects of a regression."""

from typing import NamedTuple


class Grouping(NamedTuple):
    """The random effects that the labels of one column share, as ``(1 + days | subject)`` states them.

    The effects of one `Grouping` are correlated. Several with the same `by` are independent of one another.
    """

    by: str
    """The column of `x` that holds the labels."""
    columns: tuple[str, ...] = ()
    """The numeric columns of `x` that have a random slope."""
    intercept: bool = True
    """Whether there is a random intercept."""
