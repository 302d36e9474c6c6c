"""A tree, drawn from its root on the left to a row for each leaf."""

from mmljax.adapters.plots.canvas import DATA, INK, MAX_ROWS, PLAIN, Style, axes, finish, short
from mmljax.adapters.reports.page import counted
from mmljax.adapters.reports.trees import outcomes
from mmljax.host.presentation import Axes, plot_of
from mmljax.searches.trees.result import Tree
from mmljax.searches.trees.rules import condition

# More levels than this leave no room for the conditions, and could have more than `MAX_ROWS` ends.
MAX_DEPTH = MAX_ROWS.bit_length() - 1
# The characters that fit across the branches of axes of the default size.
ACROSS = 88
# The most labels in a condition.
MOST_LABELS = 3
ABOVE_BRANCH: Style = {"textcoords": "offset points", "fontsize": "x-small", "color": INK}


@plot_of.register
def of_tree(result: Tree, ax: Axes | None) -> Axes:
    ax = axes(ax)
    nodes = result.grown.nodes
    words = iter(outcomes(result, 2))
    texts = {place: ", ".join(next(words)) for place, node in enumerate(nodes) if node.fork is None}
    leaves = dict.fromkeys(texts, 1)
    for place in sorted(set(range(len(nodes))) - set(texts), reverse=True):
        leaves[place] = sum(leaves[child] for child in nodes[place].children)
    depths = {0: 0}
    for place, node in enumerate(nodes):
        if depths.get(place, MAX_DEPTH) < MAX_DEPTH:
            depths |= dict.fromkeys(node.children, depths[place] + 1)
    deepest = max(depths.values())
    ends = [place for place in sorted(depths) if leaves[place] == 1 or depths[place] == MAX_DEPTH]

    heights: dict[int, float] = {place: row for row, place in enumerate(ends)}
    for place in sorted(depths.keys() - heights.keys(), reverse=True):
        _, fork, children = nodes[place]
        assert fork is not None
        heights[place] = sum(heights[child] for child in children) / 2
        for child, is_left in zip(children, (True, False), strict=True):
            start = depths[place]
            stop = deepest if child in ends else start + 1
            width = 0.6 + 3 * len(nodes[child].rows) / result.observations
            corners = [heights[place], heights[child], heights[child]]
            ax.plot([start, start, stop], corners, color=DATA, lw=width)
            text = condition(result.columns[fork.column], [(fork, is_left)], MOST_LABELS)
            text = short(text, ACROSS * (stop - start) // deepest)
            ax.annotate(text, (start, heights[child]), (4, 3), **ABOVE_BRANCH, **PLAIN)

    names = [
        f"{short(texts.get(place, f'{leaves[place]:,} leaves'))}\n{counted(len(nodes[place].rows), 'row')}"
        for place in ends
    ]
    ax.yaxis.tick_right()
    ax.set_yticks(range(len(ends)), names, fontsize="x-small", **PLAIN)
    ax.tick_params(length=0)
    ax.set(xticks=[], xlim=(-0.05, max(deepest, 1)), ylim=(len(ends) - 0.5, -0.7), frame_on=False)
    size = "One leaf" if result.leaves == 1 else f"{result.leaves:,} leaves"
    note = f" The first {MAX_DEPTH} levels." * (len(ends) < result.leaves)
    return finish(ax, f"{size}, in {result.length:,.1f} nits.{note}")
