"""Axes, text on them, and rows of estimates. Users' text is never read as mathematics."""

import textwrap
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mmljax.adapters.extras import optional
from mmljax.adapters.reports.page import visible
from mmljax.host.presentation import Axes, Axis

# The keywords of one of matplotlib's calls.
Style = dict[str, Any]
# These keywords make text appear as it is written.
PLAIN: Style = {"parse_math": False, "usetex": False}
# The data are grey, so that fits can take the colours of the axes' cycle.
DATA = "0.45"
BARS = "0.8"
INK = "0.15"
# More points than this only blot each other out, and make a vector file huge.
MAX_POINTS = 5000
# The characters that fit across axes of the default size, in a title and in a label beside them.
LINE = 64
LABEL = 32
# More rows than this leave no room for their labels.
MAX_ROWS = 30
# A legend's entry takes this share of the height of the axes, and at most so many are given room.
ENTRY_HEIGHT = 0.055
ROOM_ENTRIES = 6


def axes(ax: Axes | None) -> Axes:
    """`ax`, or those of a new figure."""
    if ax is None:
        return optional("matplotlib.pyplot", "plot", "Plotting").subplots(layout="constrained")[1]
    if not isinstance(ax, optional("matplotlib.axes", "plot", "Plotting").Axes):
        raise TypeError(
            f"`ax` must be one matplotlib Axes, not {type(ax).__name__}. Options go by keyword, as in "
            'plot(parameter="sd").'
        )
    return ax


def short(label: object, most: int = LABEL) -> str:
    """A label that leaves room for the plot. It loses its middle, since names often differ at the end."""
    text = visible(str(label))
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def entry(text: str) -> str:
    """The label of an artist. One that a legend would drop, as empty or led by `_`, gets a blank prefix."""
    return "\N{ZERO WIDTH SPACE}" * (text[:1] in {"", "_"}) + visible(text).replace("$", r"\$")


def next_colour(ax: Axes) -> str:
    """The next colour in the axes' cycle, so that several results can share the axes."""
    (line,) = ax.plot([], [])
    line.remove()
    return line.get_color()  # type: ignore[return-value]


def name_ticks(axis: Axis, labels: Sequence[Hashable], **style: Any) -> None:
    """Label the places 0, 1, 2, ... of `ax.xaxis` or `ax.yaxis`."""
    texts = [short(label) for label in labels]
    if axis is axis.axes.xaxis and len(texts) * max(map(len, texts), default=0) > LINE * 3 // 4:
        style |= {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axis.set_ticks(range(len(texts)), texts, **PLAIN, **style)


def whole_ticks(axis: Axis) -> None:
    axis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]


def angle_ticks(axis: Axis) -> None:
    axis.set_ticks(np.linspace(-np.pi, np.pi, 5), ["−π", "−π/2", "0", "π/2", "π"])


def thinned(count: int) -> np.ndarray:
    """The rows to draw as points: all, or a random sample that is the same each time."""
    if count <= MAX_POINTS:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, MAX_POINTS, replace=False))


def sample_note(count: int) -> str:
    """Words for a label, if `thinned` leaves some of so many points out."""
    return f" ({MAX_POINTS:,} of {count:,}, at random)" * (count > MAX_POINTS)


def forest(ax: Axes, names: Sequence[Hashable], values: ArrayLike, low: ArrayLike, high: ArrayLike) -> str:
    """A row for each estimate, the first at the top. Returns words for the title, if some are left out."""
    shown = min(len(names), MAX_ROWS)
    colour = next_colour(ax)
    rows = np.arange(shown)
    values, low, high = np.array([values, low, high])[:, :shown]
    # An angle's interval that passes through π is drawn in two pieces.
    split = low > high
    ax.hlines(rows, low, np.where(split, np.pi, high), color=colour)
    if split.any():
        ax.hlines(rows[split], -np.pi, high[split], color=colour)
    ax.plot(values, rows, "o", color=colour, markersize=4)
    name_ticks(ax.yaxis, names[:shown], fontsize="small")
    ax.set_ylim(shown - 0.5, -0.5)
    note = f" The first {shown} of {len(names):,}." * (shown < len(names))
    # A failed fit has no estimate either, and its caller names it.
    undrawn = np.count_nonzero(~np.isnan(values) & ~np.isfinite(low + high))
    return note + f" No finite interval for {undrawn:,}." * bool(undrawn)


def diagonal(ax: Axes, values: ArrayLike, colour: str = INK) -> None:
    ends = [np.min(values), np.max(values)]
    ax.plot(ends, ends, color=colour, linewidth=1, label="observed = fitted")


def finish(ax: Axes, title: str, x: str | None = None, y: str | None = None) -> Axes:
    """Add the words, and a legend if anything is labelled. Returns the axes."""
    ax.set_title(textwrap.fill(visible(title), LINE), fontsize="medium", **PLAIN)
    for setter, label in (ax.set_xlabel, x), (ax.set_ylabel, y):
        if label is not None:
            setter(textwrap.fill(visible(label), LINE), **PLAIN)
    if count := len(ax.get_legend_handles_labels()[0]):
        for text in ax.legend(fontsize="small", loc="best", ncols=-(-count // 10)).get_texts():
            text.set(parse_math=True, usetex=False)
    return ax


def leave_room_for_legend(ax: Axes) -> None:
    """Raise the top of a plot whose points fill its whole width."""
    low, high = ax.get_ylim()
    entries = min(len(ax.get_legend_handles_labels()[0]), ROOM_ENTRIES)
    ax.set_ylim(low, low + (high - low) / (1 - ENTRY_HEIGHT * entries))


def nothing(ax: Axes, title: str, why: str) -> Axes:
    """Say why there is nothing to draw, so that one failure does not stop a sheet of plots."""
    ax.text(0.5, 0.5, visible(why), ha="center", va="center", transform=ax.transAxes, **PLAIN)
    ax.set(xticks=[], yticks=[])
    return finish(ax, title)


def place_of(choice: object, names: Sequence[Hashable], option: str) -> int:
    """Where the value of an option stands among the names that it may take."""
    if choice not in list(names):
        listed = ", ".join(map(repr, names[:20])) + ", ..." * (len(names) > 20)
        raise ValueError(f"There is no {option} {choice!r}. " + (f"Choose from {listed}." * bool(listed)))
    return list(names).index(choice)
