"""The report of a Bayesian network."""

from collections.abc import Hashable
from itertools import combinations

from mmljax.adapters.reports.fits import MAX_ROWS
from mmljax.adapters.reports.page import Page, Table, counted, in_nits_and_bits, more
from mmljax.host.presentation import page_of
from mmljax.models.columns import named
from mmljax.searches.networks.network import Network

# An arc is in doubt if its columns are joined with less probability than this.
SURE = 0.9
# A missing one is mentioned if with more than this.
POSSIBLE = 0.2

_FORMS = {
    "table": "labels, by a table",
    "tree": "labels, by a tree",
    "logit": "labels, by a logit",
    "normal": "real, with no parents",
    "regression": "real, by a regression",
    "regressions": "real, by one for each group",
}


def _arcs(network: Network) -> Table:
    rows = [
        (
            f"{parent} {'--' if (parent, child) in network.unoriented else '->'} {child}",
            f"{network.probabilities[parent, child]:.2f}",
            f"{network.probabilities[child, parent]:.2f}",
        )
        for parent, child in network.arcs[:MAX_ROWS]
    ]
    return Table(("arc", "probability", "of the reverse"), rows)


def _missing(network: Network) -> str:
    either = {
        (one, other): network.probabilities[one, other] + network.probabilities[other, one]
        for one, other in combinations(network.forms, 2)
        if (one, other) not in network.arcs and (other, one) not in network.arcs
    }
    possible = sorted((pair for pair in either if either[pair] > POSSIBLE), key=lambda pair: -either[pair])
    listed = ", ".join(f"{one} -- {other} ({either[one, other]:.2f})" for one, other in possible[:MAX_ROWS])
    return f"Left out, but possible: {listed}{', ...' * (len(possible) > MAX_ROWS)}." if possible else ""


def _warps(network: Network) -> str:
    warps = list(network.warps.values())
    listed = "; ".join(warps[:MAX_ROWS]) + "; ..." * (len(warps) > MAX_ROWS)
    return f"Columns that are far from normal are modelled as {listed}." if warps else ""


@page_of.register
def of_network(network: Network) -> Page:
    size = f"{counted(len(network.forms), 'column')}, from {counted(network.observations, 'row')}"
    doubtful = int((network.to_frame()["either"] < SURE).sum())
    verdict = f"{counted(len(network.arcs), 'arc')} among {size}."
    verdict += f" {doubtful} of them may be absent." * bool(doubtful)
    verdict += f" The data cannot orient {len(network.unoriented)}, shown as --." * bool(network.unoriented)
    by_form: dict[str, list[Hashable]] = {}
    for name, form in network.forms.items():
        by_form.setdefault(form, []).append(name)
    parts = {
        "order and arcs": network.naming,
        "columns": network.length - network.naming,
        "length": network.length,
        "with no arcs": network.null_length,
    }
    return Page(
        verdict,
        [
            _arcs(network) if network.arcs else "",
            more(len(network.arcs) - MAX_ROWS),
            _missing(network),
            Table(None, [(_FORMS[form], named(names)) for form, names in by_form.items()]),
            _warps(network),
            in_nits_and_bits("message", parts),
            "An arc shows a cause only if no cause that columns share is missing from the table."
            * bool(network.arcs),
        ],
    )
