"""The plot of a Bayesian network."""

from collections import Counter
from itertools import chain

from mmljax.adapters.plots.canvas import axes, finish
from mmljax.adapters.plots.graphs import MAX_NODES, Edge, draw_graph
from mmljax.adapters.reports.networks import SURE
from mmljax.adapters.reports.page import counted
from mmljax.host.presentation import Axes, plot_of
from mmljax.searches.networks.network import Network


@plot_of.register
def of_network(network: Network, ax: Axes | None) -> Axes:
    ax = axes(ax)
    degrees = Counter(chain(*network.arcs))
    names = sorted(network.forms, key=lambda name: -degrees[name])[:MAX_NODES]
    edges = []
    for (parent, child), either in zip(network.arcs, network.to_frame()["either"], strict=True):
        if parent in names and child in names:
            is_oriented = (parent, child) not in network.unoriented
            edge = Edge(names.index(parent), names.index(child), directed=is_oriented)
            edges.append(edge if either >= SURE else edge._replace(label=f"{either:.2f}", linestyle="dashed"))
    draw_graph(ax, names, edges)
    title = f"{counted(len(network.arcs), 'arc')}."
    title += " The data cannot orient those without arrows." * bool(network.unoriented)
    title += " A doubtful one is dashed, with its probability." * any(edge.label for edge in edges)
    title += f" The {MAX_NODES} columns with most arcs." * (len(names) < len(network.forms))
    return finish(ax, title)
