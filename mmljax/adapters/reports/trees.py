"""The report of a tree: its rules, its message, and how `y` was read."""

import math

from mmljax.adapters.reports.page import Block, Page, Table, counted, in_nits_and_bits, more, number
from mmljax.host.presentation import page_of
from mmljax.searches.trees.result import Tree
from mmljax.searches.trees.rules import rules_of

# A report shows no more than so many rules, labels in a condition, and estimates for a leaf.
MAX_RULES = 40
MAX_LABELS = 8
MAX_ESTIMATES = 6
SAY_SO = {
    "labels": 'pandas.Series(y, dtype="category") for labels',
    "counts": "leaf=models.poisson() or models.negative_binomial() for counts",
    "real values": "leaf=models.normal() for real values",
}


def outcomes(result: Tree, most: int = MAX_ESTIMATES) -> list[list[str]]:
    """For each leaf, its likeliest label with its probability, or the first `most` of its estimates."""
    estimates = result.ends.estimates()
    if result.ends.lists_labels:
        return [[f"{estimates.columns[row.argmax()]} ({row.max():.2f})"] for row in estimates.to_numpy()]
    names = estimates.columns[:most]
    rest = ["..."] * (len(names) < estimates.shape[1])
    rows = estimates.to_numpy()[:, :most]
    return [
        [f"{name} {number(value)}" for name, value in zip(names, row, strict=True)] + rest for row in rows
    ]


def _reading(result: Tree) -> str:
    if result.kind not in SAY_SO:
        return f"The model of each leaf is {result.kind}."
    words = f"`y` was read as {result.kind}"
    if result.kind == "counts":
        words += ", which are " + ("Poisson" if result.prior["size"] == math.inf else "negative binomial")
    if result.readings:
        (_, own), *others = sorted(result.readings.items(), key=lambda reading: reading[1])
        against = " and ".join(f"{length:,.1f} as {kind}" for kind, length in others)
        words += f": {own:,.1f} nits, against {against}"
    elif result.kind != "labels" or not all(type(label) is int for label in result.ends.estimates()):
        return words + "."
    ways = ", or ".join(way for kind, way in SAY_SO.items() if kind != result.kind)
    return f"{words}. To say otherwise, pass {ways}."


@page_of.register
def of_tree(result: Tree) -> Page:
    size = "one leaf" if result.leaves == 1 else f"{result.leaves:,} leaves"
    verdict = f"A tree of {size}, on {counted(result.observations, 'observation')}."
    if result.leaves == 1:
        verdict += " No fork shortens the message."
    conditions = rules_of(result.grown, result.columns, MAX_LABELS)
    leaves = zip(outcomes(result), result.grown.leaves, conditions, strict=True)
    rules = [
        [*outcome, counted(len(rows), "row"), rule if result.leaves == 1 else f"if {rule}"]
        for outcome, rows, rule in leaves
    ]
    parts = {
        "naming the tree": result.naming,
        "leaves and data": result.length - result.naming,
        "length": result.length,
        "with one leaf": result.null_length,
    }
    prior = [
        f"The message states the leaves' {name}, which is {value:.3g}."
        for name, value in result.prior.items()
        if value < math.inf
    ]
    blocks: list[Block] = [
        Table(None, rules[:MAX_RULES]),
        more(len(rules) - MAX_RULES),
        in_nits_and_bits("message", parts),
    ]
    return Page(verdict, [*blocks, " ".join(filter(None, [_reading(result), result.ends.note, *prior]))])
