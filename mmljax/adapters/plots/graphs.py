"""A directed graph: labelled nodes, and curved edges between them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import shortest_path

from mmljax.adapters.extras import optional
from mmljax.adapters.plots.canvas import DATA, INK, PLAIN, Style, short
from mmljax.host.presentation import Axes

# More nodes than this cannot be read on one page. A caller draws the chief ones, and says so.
MAX_NODES = 60
# The characters of a node's name, and of an edge's label.
NAME = 14
LABEL = 24
# The layout has local minima, so it is the best from this many starts.
STARTS = 4
# With more nodes than this, the layout alone leaves some on top of others.
CROWD = 12
# How far an edge may bow, as a share of its length, in order of preference.
BENDS = (0.15, 0.25, 0.4, -0.25, -0.4)
# An edge keeps this far from other nodes if it can, in units of an edge's usual length.
CLEARANCE = 0.22
# The points of a loop's curve, for a node at 0 and in units of the font's size.
LOOP = np.array([1.0 + 0.5j, 4.2 + 2.4j, 4.2 - 2.4j, 1.0 - 0.5j])


class Edge(NamedTuple):
    """The ends are places among the nodes. The width is in points, and the style is matplotlib's."""

    source: int
    target: int
    label: str = ""
    width: float = 1.0
    directed: bool = True
    linestyle: str = "solid"


def _places(count: int, edges: Sequence[Edge]) -> np.ndarray:
    """Kamada and Kawai's layout, as complex numbers, turned so that edges tend to run from left to right."""
    if count < 3:
        return np.arange(count, dtype=complex)
    networkx = optional("networkx", "plot", "Plotting a graph")
    sources, targets = np.array([edge[:2] for edge in edges], int).reshape(-1, 2).T
    joined = np.zeros((count, count))
    joined[sources, targets] = 1
    steps = shortest_path(joined, directed=False)
    # Parts that no path joins lie a little further apart than most nodes that one does.
    steps[np.isinf(steps)] = steps[np.isfinite(steps)].mean() + 1
    distances = {node: dict(enumerate(row)) for node, row in enumerate(steps)}
    pairs = np.triu_indices(count, 1)
    layouts = []
    for start in np.random.default_rng(0).normal(size=(STARTS, count, 2)):
        found = networkx.kamada_kawai_layout(networkx.empty_graph(count), distances, dict(enumerate(start)))
        places = np.array([complex(*found[node]) for node in range(count)])
        ratios = np.abs(places[:, None] - places)[pairs] / steps[pairs]
        layouts.append((ratios.std() / ratios.mean(), places / ratios.mean()))
    places = min(layouts, key=lambda layout: layout[0])[1]
    # The longest axis lies across the page.
    places = places * np.exp(-0.5j * np.angle((places**2).sum()))
    places = places if (places[targets] - places[sources]).real.sum() >= 0 else -places
    return _spread(places) if count > CROWD else places


def _spread(places: np.ndarray) -> np.ndarray:
    """The nearest places in a wall of bricks, one node to a brick, so that no two names overlap."""
    side = int(np.ceil(np.sqrt(len(places))))
    rows, columns = np.divmod(np.arange(2 * side * side), side)
    bricks = 1.4 * (columns + rows % 2 / 2) + 0.5j * rows
    bricks -= bricks.mean()
    stretched = places.real * bricks.real.std() / places.real.std()
    stretched = stretched + 1j * places.imag * bricks.imag.std() / max(places.imag.std(), 1)
    return bricks[linear_sum_assignment(np.abs(stretched[:, None] - bricks) ** 2)[1]]


def _curve(start: complex, end: complex, bend: float, along: np.ndarray) -> np.ndarray:
    """Points of matplotlib's `arc3`."""
    return start + (end - start) * (along - 2j * bend * along * (1 - along))


def _bend(places: np.ndarray, edge: Edge) -> float:
    """The least bend that keeps an edge clear of the other nodes, or else the one that comes nearest."""
    others = np.delete(places, edge[:2])
    along = np.linspace(0, 1, 21)[:, None]
    gaps = np.array(
        [_curve(places[edge.source], places[edge.target], bend, along) - others for bend in BENDS]
    )
    # A name is wider than it is tall.
    return BENDS[np.hypot(gaps.real / 2, gaps.imag).min((1, 2), initial=CLEARANCE).argmax()]


def _free_side(places: np.ndarray, node: int, edges: Sequence[Edge]) -> complex:
    """The direction from a node that is furthest from its edges."""
    neighbours = list({end for edge in edges if node in edge[:2] for end in edge[:2]} - {node})
    sides = 1j * np.exp(2j * np.pi * np.arange(16) / 16)
    angles = np.abs(np.angle((places[neighbours] - places[node]) / sides[:, None]))
    return sides[angles.min(1, initial=np.pi).argmax()]


def _xy(point: complex) -> tuple[float, float]:
    return point.real, point.imag


def draw_graph(ax: Axes, names: Sequence[object], edges: Sequence[Edge]) -> None:
    """Draw at most one edge from each node to each, itself included. The caller adds the title."""
    patches = optional("matplotlib.patches", "plot", "Plotting")
    transforms = optional("matplotlib.transforms", "plot", "Plotting")
    path = optional("matplotlib.path", "plot", "Plotting").Path
    places = _places(len(names), edges)
    size = float(np.clip(36 / np.sqrt(max(len(names), 1)), 5, 10))
    words: Style = {"ha": "center", "va": "center", "color": INK, **PLAIN}
    box = {"boxstyle": "round,pad=0.45,rounding_size=0.8", "facecolor": "0.95", "edgecolor": INK}
    # An arrow stops at a node's box, whose place is known only once it is drawn. So nodes are drawn first.
    nodes = [
        ax.text(*_xy(place), short(name, NAME), fontsize=size, bbox=box, zorder=1, **words)
        for name, place in zip(names, places, strict=True)
    ]
    words |= {"fontsize": 0.8 * size, "bbox": {"facecolor": "white", "edgecolor": "none", "pad": 0.5}}
    for edge in edges:
        start = places[edge.source]
        end = places[edge.target]
        style: Style = {"arrowstyle": "-|>" if edge.directed else "-", "mutation_scale": 1.2 * size}
        style |= {"linewidth": edge.width, "linestyle": edge.linestyle, "color": DATA, "zorder": 2}
        if edge.source == edge.target:
            side = _free_side(places, edge.source, edges) * size
            curve = path(list(map(_xy, LOOP * side)), [path.MOVETO, *[path.CURVE4] * 3])
            in_points = transforms.Affine2D().scale(1 / 72) + ax.figure.dpi_scale_trans
            at_node = in_points + transforms.ScaledTranslation(*_xy(start), ax.transData)
            arrow = patches.FancyArrowPatch(path=curve, transform=at_node, clip_on=False, **style)
            middle = start
            offset = LOOP[1].real * side
        else:
            bend = _bend(places, edge)
            style |= {"patchA": nodes[edge.source].get_bbox_patch(), "connectionstyle": f"arc3,rad={bend}"}
            style |= {"patchB": nodes[edge.target].get_bbox_patch()}
            arrow = patches.FancyArrowPatch(_xy(start), _xy(end), clip_on=False, **style)
            # Short of halfway, the labels of opposite edges and of crossing ones do not meet.
            middle = _curve(start, end, bend, np.array(0.4)).item()
            offset = 0j
        ax.add_artist(arrow)
        if edge.label:
            ax.annotate(
                short(edge.label, LABEL), _xy(middle), _xy(offset), textcoords="offset points", **words
            )
    margin = (0.35 + 0.04 * np.ptp(places.real)) * (1 + 1j) if len(places) else 0
    ax.update_datalim([_xy(corner) for corner in np.append(places - margin, places + margin)])
    ax.margins(0)
    ax.set_aspect("equal", adjustable="datalim")
    ax.autoscale_view()
    ax.set_axis_off()
