"""The report of `select_terms`."""

import numpy as np
import pandas as pd

from mmljax.adapters.reports.page import Page, Table, in_nits_and_bits
from mmljax.core.spaces.layout import element_names
from mmljax.host.presentation import page_of
from mmljax.searches.terms.result import Terms

# The likeliest of the terms that were left out are shown, down to this probability and up to this many.
RIVAL = 0.05
RIVALS = 5


def row_names(frame: pd.DataFrame) -> list[str]:
    """Those of the rows of a result's frame."""
    if "outcome" not in frame:
        return list(frame["term"])
    return [f"{term} ({outcome})" for term, outcome in zip(frame["term"], frame["outcome"], strict=True)]


def _other_parameters(result: Terms) -> list[tuple[str, str, str]]:
    if result.sd is not None:
        return [("sd", f"{result.sd:.6g}", "")]
    fit = result.fit
    return [
        (element, f"{value:.6g}", f"{error:.3g}")
        for name, values in fit.params.items()
        if name not in {"intercept", "coefficients"}
        for element, value, error in zip(
            element_names(name, np.shape(values)), np.ravel(values), np.ravel(fit.stderr[name]), strict=True
        )
    ]


def _probabilities(result: Terms) -> list[Table]:
    inclusion = result.inclusion
    rivals = [name for name, value in inclusion.items() if value >= RIVAL and name not in result.names]
    rows = [
        (name, "yes" if name in result.names else "no", f"{inclusion[name]:.3f}")
        for name in (*result.names, *rivals[:RIVALS])
    ]
    return [Table(("term", "chosen", "probability"), rows)] if rows else []


@page_of.register
def of_terms(result: Terms) -> Page:
    chosen = f"{len(result.terms)} of {result.candidates:,} terms"
    verdict = f"Chose {chosen}, on {result.observations:,.10g} observations."
    if result.exact:
        verdict += " They fit exactly, so `sd` and the length reflect only rounding error."
    frame = result.to_frame()
    rows = [
        (name, f"{value:.6g}", f"{error:.3g}")
        for name, value, error in zip(row_names(frame), frame["estimate"], frame["stderr"], strict=True)
    ]
    parts = {
        "naming the terms": result.naming,
        "regression": result.length - result.naming,
        "length": result.length,
        "with only the kept terms" if result.kept else "with no terms": result.null_length,
    }
    estimates = Table(("term", "estimate", "stderr"), [*rows, *_other_parameters(result)])
    model = "linear regression" if result.sd is not None else result.fit.model.name
    facts = [("model", f"{model}, with the priors of models.regression")]
    facts += [("kept", ", ".join(result.kept))] if result.kept else []
    caution = "The standard errors take the terms as given, and ignore the search."
    message = in_nits_and_bits("message", parts)
    return Page(verdict, [estimates, caution, *_probabilities(result), message, Table(None, facts)])
