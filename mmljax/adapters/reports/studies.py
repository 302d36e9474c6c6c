"""What a study says when it is printed."""

from typing import Any

import jax
import numpy as np

from mmljax.adapters.reports.page import Page, Table
from mmljax.adapters.reports.priors import prior_rows
from mmljax.core.candidates import takes_covariates
from mmljax.core.data.inputs import covariates
from mmljax.core.errors import ModelError
from mmljax.core.fisher.routes import route_of
from mmljax.core.model import Model
from mmljax.host.presentation import page_of
from mmljax.studies.study import Study
from mmljax.studies.table import LEVEL

# The most lines of the summary that a report shows.
REPORT_LINES = 40
# The most elements of a true array, and the most candidates, that it describes.
ELEMENTS = CANDIDATES = 4


def setting_text(setting: Any) -> str:
    """The true parameters of one of a study's settings, on one line."""
    if isinstance(setting, str):
        return "drawn from the prior" if setting == "prior" else "data from `generate`"

    def brief(value: Any) -> str:
        first = ", ".join(f"{element:.4g}" for element in np.ravel(value)[:ELEMENTS])
        return f"[{first}{', ...' * (np.size(value) > ELEMENTS)}]" if np.ndim(value) else first

    return ", ".join(f"{name}={brief(value)}" for name, value in setting.items()) or "no parameters"


def _information(model: Model, x: Any) -> list[tuple[str, str]]:
    """Nothing, for a model that only the user's own estimators can fit."""
    try:
        with jax.enable_x64():
            route = route_of(model, x).value if model.code is None else model.code.fisher
    except ModelError:
        return []
    return [("Fisher information", route)]


def _models(study: Study) -> list[str | Table]:
    """The prior of each model that was fitted, and the route to its information."""
    if study.job is None:
        return ["A stored study holds no model, so its prior and the route to `F` are not shown."]
    n = max(study.job.designs)
    design, blocks = study.job.designs[n], list[str | Table]()
    if not any(design.fitted_by(label) for label in design.methods):
        return []
    drawn = design.x is None and (design.draw_x or design.generate)
    x = covariates(study.dataset(0, n=n)[1]) if drawn else design.x
    for label, model in list(zip(design.labels or [None], design.models, strict=True))[:CANDIDATES]:
        named = [("candidate", str(label))] * (design.labels is not None)
        own = x if takes_covariates(model) else None
        blocks.append(Table(None, [*named, *prior_rows(model, None), *_information(model, own)]))
    hidden = len(design.models) - CANDIDATES
    return blocks + [f"... and {hidden:,} more candidates."] * (hidden > 0)


@page_of.register
def of_study(result: Study) -> Page:
    summary, failed, schema = result.summary(), result.failures()["count"].sum(), result.schema
    total = result.replicates * len(schema.cells) * len(schema.methods)
    verdict = f"A study of {result.replicates:,} replicates at each setting and size. " + (
        f"{failed:,} of its {total:,} rows failed, and are left out of all but the rates: see failures()."
        if failed
        else "None failed."
    )
    keys = [name for name in ("setting", "n", "method", "parameter", "failures") if name in summary]
    hidden = {"failure_rate", "mae", *["mean"] * schema.has_truth}
    # A user's estimator gives no intervals.
    hidden |= {name for name in summary.columns.intersection(["coverage"]) if summary[name].isna().all()}
    means = [name for name in summary if f"{name}_mcse" in summary and name not in hidden]
    lines = [
        [
            *(str(row[name]) for name in keys),
            *(f"{row[name]:.4g} ({row[name + '_mcse']:.2g})" for name in means),
        ]
        for row in summary.head(REPORT_LINES).to_dict("records")
    ]
    note = "Monte Carlo standard errors are in parentheses."
    note += f" Coverage is of {LEVEL:.0%} intervals." * ("coverage" in means)
    note += f" summary() has all {len(summary):,} lines." * (len(summary) > REPORT_LINES)
    settings = [(f"setting {at}", setting_text(own)) for at, own in enumerate(schema.settings[:REPORT_LINES])]
    return Page(verdict, [Table([*keys, *means], lines), note, Table(None, settings), *_models(result)])
