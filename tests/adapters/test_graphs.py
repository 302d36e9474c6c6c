"""The drawing of graphs."""

from itertools import combinations

import numpy as np
import pytest
from matplotlib.figure import Figure

from mmljax.adapters.plots.graphs import Edge, draw_graph


def drawn(names, edges):
    ax = Figure(layout="constrained").subplots()
    draw_graph(ax, names, edges)
    ax.figure.draw_without_rendering()
    return ax


@pytest.mark.parametrize("count", [1, 2, 3])
def test_every_node_and_edge_is_drawn_and_text_stays_text(count):
    names = [f"$x^^{node}$" for node in range(count)]
    ax = drawn(names, [Edge(0, node, "$^^$", directed=node < 2) for node in range(count)])
    assert [text.get_text() for text in ax.texts] == [*names, *["$^^$"] * count]
    assert len(ax.patches) == count


@pytest.mark.slow
def test_the_names_of_a_large_graph_do_not_overlap():
    rng = np.random.default_rng(0)
    ax = drawn([f"column {node}" for node in range(37)], [Edge(rng.integers(i), i) for i in range(1, 35)])
    boxes = [text.get_bbox_patch().get_window_extent() for text in ax.texts]
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
