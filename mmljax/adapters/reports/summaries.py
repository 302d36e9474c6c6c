"""Reports of results that sum up many fits: comparisons, the evidence, searches and studies."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mmljax.adapters.reports import fits as report
from mmljax.adapters.reports.checks import checked
from mmljax.adapters.reports.fits import MAX_ROWS, PRECISION, priors, title
from mmljax.adapters.reports.page import Block, Page, Table, counted, in_nits_and_bits, lengths, more, number
from mmljax.core.errors import ModelError
from mmljax.core.fisher.information import Route
from mmljax.core.length import cell_edge
from mmljax.core.settings import in_float64
from mmljax.core.spaces.layout import element_names
from mmljax.core.status import EXPLANATIONS, Status
from mmljax.core.template import takes_covariates
from mmljax.host.comparison_results import Comparison, Comparisons
from mmljax.host.evidence import Evidence
from mmljax.host.presentation import page_of
from mmljax.host.results import Fit, Fits
from mmljax.searches.clusters.clustering import Clustering
from mmljax.searches.clusters.search import PER_COMPONENT
from mmljax.searches.strict.code import StrictMML
from mmljax.studies.study import Study
from mmljax.studies.table import LEVEL, Setting

# A lead of this many nits is strong evidence. It is odds of about 150 to 1.
STRONG = 5.0
_SCALE = "A difference of 5-6 nits is strong evidence."
# This many components stand side by side in one table.
ACROSS = 4
# Another number of components is a serious rival if it is within this many nits.
CLOSE = 3.0
# The most candidates that a report describes.
CANDIDATES = 4

_KEYS = ["setting", "n", "method"]
# Only some methods have these.
_OPTIONAL = ("stderr", "precision")


def _reason(status: str) -> str:
    """A fit's status with its cause, without the advice that follows. Any other text is its own reason."""
    if status.upper() not in Status.__members__:
        return status.rstrip(".")
    return f"{status} ({EXPLANATIONS[Status[status.upper()]].split('. ')[0]})"


def _is_prior_unchecked(fit: Fit | Fits) -> bool:
    """Whether the prior's mass could not be checked, at the scales of the first dataset that was fitted."""
    return bool(np.isfinite(fit.estimates.length).any()) and not report.prior_verdict(fit).checked


def _notes(fits: Mapping[Hashable, Fit | Fits]) -> Iterator[str]:
    def labels(test: Callable[[Fit | Fits], ArrayLike]) -> str:
        return ", ".join(repr(label) for label, fit in fits.items() if np.any(test(fit)))

    if named := labels(lambda fit: fit.code == "region"):
        yield (f"Where the MML87 formula does not hold, the length is the region code's: {named}.")
    if named := labels(lambda fit: fit.route in {Route.OBSERVED, Route.SCORES}):
        yield f"With the observed information, the cost of stating the precision is left out: {named}."
    if named := labels(lambda fit: "Laplace" in report.approximation_of(fit)):
        yield f"Random effects are integrated out by Laplace's approximation, of unknown error: {named}."
    if named := labels(lambda fit: np.isnan(fit.estimates.mass) & fit.ok):
        yield (
            "It could NOT be checked that the likelihood integrates to 1, or that a Fisher information of "
            f"the model's own is right. A dropped constant would decide the comparison: {named}."
        )
    if named := labels(_is_prior_unchecked):
        yield (
            "It could NOT be checked that the prior integrates to 1. A dropped constant would decide the "
            f"comparison: {named}."
        )
    if error := max(np.nan_to_num(fit.length_error).max(initial=0) for fit in fits.values()):
        yield (f"The Monte Carlo error of a length is at most {error:.2g} nits.")


def _methods(result: Comparison | Comparisons) -> Table:
    """The models' prior probabilities, and how each one's information was obtained."""
    routes: dict[str, list[str]] = {}
    for label, fit in result.fits.items():
        routes.setdefault(report.information(fit)[1], []).append(repr(label))
    odds = ", ".join(f"{label!r} {chance:.3g}" for label, chance in result.prior.items())
    rows = [("prior of the models", "equal" if len(set(result.prior.values())) == 1 else odds)]
    for route, labels in routes.items():
        rows.append(("Fisher information", route + f" ({', '.join(labels)})" * (len(routes) > 1)))
    return Table(None, rows)


def _verdict(comparison: Comparison) -> str:
    if not comparison.ok:
        failed = (f"{label!r}: {_reason(fit.status)}" for label, fit in comparison.fits.items() if not fit.ok)
        return f"FAILED, so no model is chosen. {'; '.join(failed)}."
    (best, shortest), *others = sorted(comparison.lengths.items(), key=lambda item: item[1])
    if not others:
        return f"{best!r} is the only model."
    rival, length = others[0]
    lead = length - shortest
    strength = "strong evidence" if lead >= STRONG else "not strong evidence"
    return f"{best!r} has the shortest message, by {lead:.2f} nits over {rival!r}, which is {strength}."


@page_of.register
def of_comparison(result: Comparison) -> Page:
    frame = result.to_frame()
    nits = ["assertion", "detail", "length", "difference"]
    rows = []
    absent = []
    for label, row in zip(result.fits, frame.to_dict("records"), strict=True):
        parts = (f"{row[name]:.2f}" for name in nits)
        criteria = (f"{row[name]:.1f}".replace("nan", "NaN") for name in ("aic", "bic"))
        rows.append((str(label), str(row["parameters"]), *parts, f"{row['probability']:.3g}", *criteria))
        if np.isnan(row["aic"]):
            reason = _reason(row["ml_status"])
            absent.append(f"{label!r} has no AIC or BIC, for want of a maximum-likelihood fit: {reason}.")
    ranked = [rows[index] for index in np.argsort(frame["length"].to_numpy(), stable=True)]
    units = f"Lengths are in nits, and each assertion includes the choice of the model. {_SCALE}"
    table = Table(("model", "p", *nits, "probability", "AIC", "BIC"), ranked)
    blocks: list[Block] = [table, units, *_notes(result.fits), *absent]
    verdict = _verdict(result)
    if result.ok:
        fit = result.fits[result.best]
        message = lengths("message", fit.assertion - math.log(result.prior[result.best]), fit.detail)
        findings = checked(fit).paragraphs
        verdict += " But its residuals contradict it." * bool(findings)
        blocks += [f"The best is {result.best!r}. {title(fit)}", *findings, *report.estimates_of(fit)]
        blocks += [message, *priors(fit)]
    return Page(verdict, [*blocks, _methods(result)])


@page_of.register
def of_comparisons(comparisons: Comparisons) -> Page:
    ok = comparisons.ok
    fits = comparisons.fits
    verdict = f"The models were compared on {ok.sum():,} of {len(comparisons):,} datasets."
    verdict += f" On {(~ok).sum():,} a fit FAILED, and they are left out of the summary." * (not ok.all())
    failures = [
        f"{label!r}, on {count:,} of the datasets: {_reason(status)}."
        for label, fit in fits.items()
        for status, count in Counter(fit.status[~fit.ok]).items()
    ]
    if not ok.any():
        return Page(verdict, failures)
    totals = np.array(list(comparisons.lengths.values()))[:, ok]
    winners = totals.argmin(0)
    strong = (totals < totals.min(0) + STRONG).sum(0) == 1
    rows = []
    for at, (label, probabilities) in enumerate(comparisons.probabilities.items()):
        wins = (f"{won.sum():,}" for won in (winners == at, strong & (winners == at)))
        rows.append((str(label), *wins, f"{totals[at].mean():.2f}", f"{probabilities[ok].mean():.3g}"))
    table = Table(("model", "wins", "strong wins", "mean length", "mean probability"), rows)
    units = f"Lengths are in nits. {_SCALE} Each dataset's lengths, AIC and BIC are in to_frame()."
    label = list(fits)[np.bincount(winners).argmax()]
    usual = fits[label]
    choice = -math.log(comparisons.prior[label])
    best = f"{label!r} wins most often. This is its message, over all the datasets that were compared."
    message = lengths("mean message", usual.assertion[ok].mean() + choice, usual.detail[ok].mean())
    blocks: list[Block] = [*failures, table, units, *_notes(fits), best, message]
    return Page(verdict, [*blocks, *priors(usual), _methods(comparisons)])


@page_of.register
def of_evidence(result: Evidence) -> Page:
    verdict = f"I0 = {result.length:.3f} nits, with a Monte Carlo standard error of {result.error:.2g}."
    note = "It could NOT be checked that the {} integrates to 1. A dropped constant would shift I0."
    return Page(verdict, [note.format(part) for part in result.unchecked])


def _clustering_verdict(clustering: Clustering) -> str:
    others = {k: length - clustering.length for k, length in clustering.lengths.items()}
    k = clustering.k
    verdict = f"{k} class{'es' * (k != 1)}"
    if rivals := sorted(others.keys() - {k}, key=lambda k: others[k]):
        close = ", but only" if others[rivals[0]] < CLOSE else ","
        verdict += f"{close} {others[rivals[0]]:.1f} nits shorter than the best with {rivals[0]}"
    if limited := ", ".join(map(str, clustering.limited)):
        verdict += f". The data's resolution, and not the rows, sets the width of class {limited}"
    if clustering.is_capped:
        verdict += ". That is `max_components`, so more might be better"
    if clustering.fit.code == "region":
        verdict += ". The formula does not hold for every class, so the length is that of the region code"
    return verdict + "."


def _with_error(value: float, error: float) -> str:
    return f"{number(value, error)} ± {float(f'{error:.2g}'):g}"


def _components(clustering: Clustering) -> list[Block]:
    frame = clustering.to_frame()
    k = clustering.k
    names, values, errors = frame[["parameter", "estimate", "stderr"]].to_numpy().T.reshape(3, k, -1)
    shown = range(min(names.shape[1], MAX_ROWS))
    blocks = list[Block]()
    widths = clustering.precision
    for start in range(0, k, ACROSS):
        some = range(start, min(start + ACROSS, k))
        rows = [("rows", *(f"{clustering.sizes[j]:,.1f}" for j in some))]
        rows += [(names[0, i], *(_with_error(values[j, i], errors[j, i]) for j in some)) for i in shown]
        rows += [(f"precision of {names[0, i]}", *(f"{widths[j, i]:.3g}" for j in some)) for i in shown]
        blocks.append(Table(("class", *map(str, some)), rows))
    hidden = more(names.shape[1] - len(shown), " for each class, in to_frame()")
    return [*blocks, hidden, f"Estimates are ± their standard errors. {PRECISION}"]


@page_of.register
def of_clustering(clustering: Clustering) -> Page:
    fit = clustering.fit
    best = clustering.length
    tried = [(str(k), f"{length:.3f}", f"{length - best:.3f}") for k, length in clustering.lengths.items()]
    message = lengths("message", fit.assertion + clustering.k * PER_COMPONENT, fit.detail)
    blocks = [title(fit), report.missing_cells(fit.missing), *_components(clustering), message]
    blocks += [Table(("classes", "length", "difference"), tried), *priors(fit)]
    facts = Table(None, [report.information(fit), *report.resolution_of(fit)])
    return Page(_clustering_verdict(clustering), [*blocks, facts])


@page_of.register
def of_strict(result: StrictMML) -> Page:
    count = len(result.groups)
    values = result.estimates.reshape(len(result.groups), -1)
    # The table shows six digits, or as many more as it takes to tell the estimates apart.
    digits = next((k for k in range(6, 17) if len({f"{v:.{k - 1}g}" for v in values[:, 0]}) == count), 17)
    rows = [
        (f"{low}" + f" to {high}" * (high > low), *(f"{v:.{digits}g}" for v in value), f"{q:.4g}")
        for (low, high), value, q in zip(result.groups, values, result.probabilities, strict=True)
    ]
    parts = {
        "I1, with an estimate": result.length,
        "I0, without one": result.evidence_length,
        "difference": result.length - result.evidence_length,
    }
    header = ("outcomes", *element_names(result.parameter, result.estimates.shape[1:]), "probability")
    verdict = f"Strict MML: {counted(count, 'group')} of outcomes, each with one estimate."
    expected = in_nits_and_bits("expected length", parts, digits=6)
    return Page(verdict, [Table(header, rows[:MAX_ROWS]), more(count - MAX_ROWS), expected])


def setting_text(setting: Setting) -> str:
    """The true parameters of one of a study's settings, on one line."""
    if isinstance(setting, str):
        return "drawn from the prior" if setting == "prior" else "data from `generate`"
    return report.values_text(setting) or "no parameters"


def _models(study: Study) -> list[Block]:
    """The prior of each model that was fitted, and the route to its information."""
    if study.job is None:
        return ["A stored study holds no model, so its prior and the route to `F` are not shown."]
    if study.is_outdated:
        return ["The rows were stored by another version, whose priors and intervals may not be today's."]
    n = max(study.job.designs)
    design = study.job.designs[n]
    if not any(design.fitted_by(label) for label in design.methods):
        return []
    blocks: list[Block] = []
    x = study.job.examples[n].x
    for label, model in list(zip(design.labels or [None], design.fitted, strict=True))[:CANDIDATES]:
        rows = [("candidate", str(label))] * (design.labels is not None) + report.prior_rows(model, None)
        # A model that only the user's own estimators can fit has no route to its information.
        with suppress(ModelError), in_float64():
            seen = x if takes_covariates(model.uncensored or model) else None
            route = model.route(seen).value if model.code is None else model.code.fisher
            rows.append(("Fisher information", route))
        blocks.append(Table(None, rows))
    return [*blocks, more(len(design.models) - CANDIDATES, " candidates")]


def _table(summary: pd.DataFrame, keys: Sequence[str], means: Sequence[str]) -> Table:
    """Each mean has its Monte Carlo error beside it, where the summary has one."""

    def cell(row: Mapping[Hashable, float], name: str) -> str:
        if name in _OPTIONAL and np.isnan(row[name]):
            return ""
        return f"{row[name]:.4g}" + (f" ({row[name + '_mcse']:.2g})" if f"{name}_mcse" in row else "")

    rows = summary.head(MAX_ROWS).to_dict("records")
    lines = [[*(str(row[name]) for name in keys), *(cell(row, name) for name in means)] for row in rows]
    return Table([*keys, *means], lines)


def _estimates(study: Study, summary: pd.DataFrame) -> list[Block]:
    if "parameter" not in summary:
        return []
    summary = summary[summary["parameter"].notna()]
    models = {n: design.models[0] for n, design in study.job.designs.items()} if study.job else {}
    edges = {n: cell_edge(model.layout.size) for n, model in models.items() if not model.code}
    precision = (summary["stderr"] * summary["n"].map(edges).astype(float)).where(summary["length"].notna())
    # A user's metric may be called "precision" too.
    summary = summary.drop(columns="precision_mcse", errors="ignore").assign(precision=precision)
    means = ["mean", "sd", *(name for name in _OPTIONAL if summary[name].notna().any())]
    note = "`mean` and `sd` are of the estimates, and `stderr` is the mean of their standard errors."
    return [_table(summary, [*_KEYS, "parameter"], means), note + f" {PRECISION}" * ("precision" in means)]


def _lengths(summary: pd.DataFrame) -> list[Block]:
    firsts = summary[summary["length"].notna()].drop_duplicates(_KEYS).copy()
    nits = firsts[["length", "length_mcse"]]
    firsts[["mean length, nits", "mean length, nits_mcse"]] = nits
    firsts[["bits", "bits_mcse"]] = nits / math.log(2)
    return [_table(firsts, _KEYS, ["mean length, nits", "bits"])] * (len(firsts) > 0)


@page_of.register
def of_study(result: Study) -> Page:
    summary = result.summary()
    failed = result.failures()["count"].sum()
    schema = result.schema
    total = result.replicates * len(schema.settings) * len(schema.sizes) * len(schema.methods)
    verdict = f"A study of {result.replicates:,} replicates at each setting and size. "
    left_out = "are left out of all but the rates: see failures()"
    verdict += f"{failed:,} of its {total:,} rows failed, and {left_out}." if failed else "None failed."
    keys = [name for name in (*_KEYS, "parameter", "failures") if name in summary]
    hidden = {"failure_rate", "mae", "mean", "stderr", "length"}
    # A user's estimator gives no intervals.
    hidden |= {name for name in summary.columns.intersection(["coverage"]) if summary[name].isna().all()}
    means = [name for name in summary if f"{name}_mcse" in summary and name not in hidden]
    note = "Monte Carlo standard errors are in parentheses."
    note += f" Coverage is of {LEVEL:.0%} intervals." * ("coverage" in means)
    note += f" summary() has all {len(summary):,} lines." * (len(summary) > MAX_ROWS)
    settings = [(f"setting {at}", setting_text(truth)) for at, truth in enumerate(schema.settings[:MAX_ROWS])]
    blocks = [_table(summary, keys, means), note, *_estimates(result, summary), *_lengths(summary)]
    return Page(verdict, [*blocks, Table(None, settings), *_models(result)])
