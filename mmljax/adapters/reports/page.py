"""A page of paragraphs and tables, which can be set as text or as HTML."""

import textwrap
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

WIDTH = 88


class Table(NamedTuple):
    """The first column labels the rows. The others are numbers if there is a header, and else words."""

    header: Sequence[str] | None
    rows: Sequence[Sequence[str]]

    def text(self) -> str:
        lines = [self.header, *self.rows] if self.header else self.rows
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        align = [str.ljust, *[str.rjust if self.header else str.ljust] * (len(widths) - 1)]
        cells = (zip(align, line, widths, strict=True) for line in lines)
        return "\n".join("  ".join(pad(cell, width) for pad, cell, width in line).rstrip() for line in cells)

    def html(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            sides = ["left", *["right" if self.header else "left"] * (len(cells) - 1)]
            pairs = zip(sides, cells, strict=True)
            return f"<tr>{''.join(_cell(tag, side, cell) for side, cell in pairs)}</tr>"

        head = f"<thead>{row(self.header, 'th')}</thead>" if self.header else ""
        return f"<table>{head}<tbody>{''.join(row(cells, 'td') for cells in self.rows)}</tbody></table>"


def _cell(tag: str, side: str, content: str) -> str:
    return f'<{tag} style="text-align:{side}">{escape(content)}</{tag}>'


class Page(NamedTuple):
    """A verdict on whether to believe a result, and then the rest. All text is escaped for HTML."""

    verdict: str
    blocks: Sequence[str | Table]

    def text(self) -> str:
        return "\n\n".join(
            block.text() if isinstance(block, Table) else textwrap.fill(block, WIDTH, break_on_hyphens=False)
            for block in (self.verdict, *self.blocks)
        )

    def html(self) -> str:
        parts = (
            block.html() if isinstance(block, Table) else f"<p>{escape(block)}</p>" for block in self.blocks
        )
        return f"<div><p><strong>{escape(self.verdict)}</strong></p>{''.join(parts)}</div>"
