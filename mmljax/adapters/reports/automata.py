"""The report of an automaton."""

from collections.abc import Hashable

from mmljax.adapters.reports.page import Page, Table, counted, in_nits_and_bits, more
from mmljax.adapters.reports.summaries import CLOSE
from mmljax.host.presentation import page_of
from mmljax.searches.automata.grammar import Automaton

# More arcs than this would not fit on a screen.
MAX_ARCS = 50


def _name(symbol: Hashable) -> str:
    """Text is quoted, so that a space shows and no symbol is taken for the end."""
    return "end" if symbol is None else repr(symbol)


def _rival(result: Automaton) -> str:
    others = {states: length for states, length in result.lengths.items() if states != result.states}
    if not others:
        return ""
    states = min(others, key=others.__getitem__)
    lead = others[states] - result.length
    rival = f"The best found of another size has {counted(states, 'state')}, and is {lead:,.1f} nits longer"
    return rival + (", so the number of states is in doubt." if lead < CLOSE else ".")


@page_of.register
def _automaton(result: Automaton) -> Page:
    arcs = result.to_frame()
    is_end = arcs["target"].isna()
    sequences = counted(arcs["count"][is_end].sum(), "sequence")
    symbols = counted(arcs["count"][~is_end].sum(), "symbol")
    verdict = f"An automaton of {counted(result.states, 'state')}, from {sequences} with {symbols} in all."
    if result.is_capped:
        verdict += " The search stopped at its limit, so a shorter message is likely to exist."
    rows = [
        (
            str(state),
            _name(symbol),
            "" if symbol is None else str(target),
            f"{count:,}",
            f"{chance:#.3g}",
        )
        for state, symbol, target, count, chance in arcs.head(MAX_ARCS).itertuples(index=False)
    ]
    parts = {
        "states and arcs": result.structure_length,
        "probabilities and sequences": result.length - result.structure_length,
        "length": result.length,
    }
    return Page(
        verdict,
        [
            Table(list(arcs.columns), rows),
            more(len(arcs) - MAX_ARCS),
            "Every sequence begins in state 0. " + _rival(result),
            in_nits_and_bits("message", parts),
        ],
    )
