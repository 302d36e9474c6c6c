"""How a result shows itself. The adapters register a report and a plot for each kind of result."""

from functools import singledispatch
from typing import Any


@singledispatch
def page_of(result: Any) -> Any:
    """A report, with the methods `text` and `html`."""
    raise NotImplementedError(f"There is no report of a {type(result).__name__}.")


@singledispatch
def plot_of(result: Any, ax: Any, **options: Any) -> Any:
    """Draw on `ax`, or on new axes if it is None, and return the axes."""
    raise NotImplementedError(f"There is no plot of a {type(result).__name__}.")


class Presented:
    """A result that prints as a report, in a terminal or a notebook, and that can be plotted."""

    def __str__(self) -> str:
        return page_of(self).text()

    def _repr_html_(self) -> str:
        return page_of(self).html()

    def plot(self, ax: Any = None, **options: Any) -> Any:
        """Draw the result with matplotlib, on `ax` or on new axes, and return the axes."""
        return plot_of(self, ax, **options)
