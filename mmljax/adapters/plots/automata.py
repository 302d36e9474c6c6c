"""An automaton's states and arcs."""

import pandas as pd

from mmljax.adapters.plots import canvas
from mmljax.adapters.plots.graphs import MAX_NODES, Edge, draw_graph
from mmljax.adapters.reports.page import counted
from mmljax.host.presentation import Axes, plot_of
from mmljax.searches.automata.grammar import Automaton

# More edges than this hide each other's labels.
MAX_EDGES = 30
# An edge names at most this many of its symbols.
MAX_NAMED = 3


def _label(arcs: pd.DataFrame) -> str:
    names = [canvas.short(str(symbol).strip() or repr(symbol), 10) for symbol in arcs["symbol"].dropna()]
    listed = ",".join(names[:MAX_NAMED]) + "…" * (len(names) > MAX_NAMED)
    return f"{listed}: " * bool(names) + f"{arcs['probability'].sum():.2g}"


@plot_of.register
def _automaton(result: Automaton, ax: Axes | None) -> Axes:
    """The arcs from one state to another share an edge, which is wider the more it is used."""
    ax = canvas.axes(ax)
    arcs = result.to_frame().fillna({"target": result.states})
    by_edge = arcs.groupby(["state", "target"])
    uses = by_edge["count"].sum().sort_values(ascending=False, kind="stable")
    places = {0: 0}
    edges = []
    for ends, count in uses.head(MAX_EDGES).items():
        if len(places.keys() | ends) <= MAX_NODES:
            source, target = (places.setdefault(state, len(places)) for state in ends)
            edges.append(
                Edge(source, target, _label(by_edge.get_group(ends)), 0.6 + 1.6 * count / uses.max())
            )
    draw_graph(ax, ["end" if state == result.states else state for state in places], edges)
    note = f" The {len(edges)} busiest edges of {len(uses):,}." * (len(edges) < len(uses))
    return canvas.finish(ax, f"An automaton of {counted(result.states, 'state')}, which begins in 0.{note}")
