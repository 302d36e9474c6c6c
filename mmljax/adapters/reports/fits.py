"""What a fit, or a batch of fits, says when it is printed: first, whether to believe it."""

import inspect
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import compress, islice

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mmljax.adapters.reports.checks import checked
from mmljax.adapters.reports.page import Block, Page, Table, counted, lengths, more, number
from mmljax.core.dataset import listed, tree_take
from mmljax.core.errors import ModelError
from mmljax.core.fisher.information import Route
from mmljax.core.likelihood.product import Column
from mmljax.core.model import Model
from mmljax.core.nesting import TakesNested
from mmljax.core.prior.factors import Prior
from mmljax.core.prior.scales import Scales, objection
from mmljax.core.recorded import Recorded
from mmljax.core.settings import in_float64
from mmljax.core.spaces import wrap
from mmljax.core.spaces.layout import element_names
from mmljax.core.status import EXPLANATIONS, Status
from mmljax.core.table import factors_by_column
from mmljax.core.typing import AnyArray
from mmljax.host.presentation import page_of
from mmljax.host.prior_mass import Verdict, check_prior
from mmljax.host.results import Fit, Fits

# A table of more rows than this no longer fits on a screen.
MAX_ROWS = 40
# The probability beyond each end of a report's intervals.
TAIL = 0.025

METHODS = {"mml": "MML", "mml87": "MML87", "ml": "maximum likelihood", "map": "MAP", "mekld": "MEKLD"}
_REGION = (
    "the MML87 formula does not hold, as happens where a parameter is barely determined or the support "
    "moves. The length is that of the region code, which is safe to compare, and the standard errors and "
    "intervals are the posterior's"
)
_UNSAMPLED = (
    "are NaN: the posterior is too irregular to be sampled reliably. Use priors that are less vague, or "
    "restate the model."
)
_NO_LENGTH = ("length", "none, for this method")
PRECISION = "The precision is the width of the cell to which the message rounds an estimate."


def values_text(values: Mapping[str, ArrayLike]) -> str:
    def brief(value: ArrayLike, most: int = 4) -> str:
        first = ", ".join(f"{element:.4g}" for element in np.ravel(value)[:most])
        return f"[{first}{', ...' * (np.size(value) > most)}]" if np.ndim(value) else first

    return ", ".join(f"{name}={brief(value)}" for name, value in values.items())


def _fixed(model: Model) -> dict[str, AnyArray]:
    values = dict(model.fixed_values)
    for part in model.submodels if model.independent else ():
        values |= part.named(_fixed(part.model))
    return values


def _plain_function(model: Model) -> str:
    """A function cannot be described, so it is named, with the first line of its docstring."""
    if model.parent is not None:
        return _plain_function(model.parent)
    function = model.log_prior.function if isinstance(model.log_prior, Recorded) else model.log_prior
    function = function.function if isinstance(function, TakesNested) else function
    if not inspect.isfunction(function) or function.__module__.partition(".")[0] == "mmljax":
        return "the model's own function"
    named = f" `{function.__name__}`" * function.__name__.isidentifier()
    summary = (inspect.getdoc(function) or "").partition("\n")[0].rstrip(".")
    return f"the model's own function{named}" + f" ({summary})" * bool(summary)


def _described(prior: Prior, scales: Scales | None) -> str:
    try:
        return prior.describe(scales)
    except (ModelError, AttributeError):
        # These are what reading the absent scales gives, by index or by a method.
        if scales is not None:
            raise
        return "scaled to each dataset"


def prior_rows(model: Model, scales: Scales | None) -> list[tuple[str, str]]:
    """A line for each factor of the prior. `scales` is None where there is no one dataset to give them."""
    factors = model.factors or factors_by_column(model.submodels)
    values = _fixed(model)
    fixed = [("given the fixed", values_text(values))] * bool(values)
    names = list(factors or model.described)
    if not names:
        return [("prior", _plain_function(model))] * bool(model.params) + fixed
    # An empty array, such as the coefficients of order 0, is not stated.
    names = [name for name in names if name not in model.params or model.params[name].shape != (0,)]
    rows = [
        (f"prior of {name}", _described(factors[name], scales) if factors else model.described[name])
        for name in names[:MAX_ROWS]
    ]
    rows += [("...", f"and {len(names) - MAX_ROWS:,} more")] * (len(names) > MAX_ROWS)
    return rows + fixed


def priors(result: Fit | Fits) -> list[Block]:
    """The prior of a fit, or of the first fit of a batch that succeeded."""
    if not result.bound.params:
        return []
    if result.method == "ml":
        return [Table(None, [("prior", "not used by maximum likelihood")])]
    if isinstance(result, Fit):
        return [Table(None, prior_rows(result.bound, result.scales))]
    first = int(np.argmax(result.ok))
    differ = any((leaf[result.ok] != leaf[first]).any() for leaf in jax.tree.leaves(result.scales))
    fit = result.partial(first)
    which = f"fits[{first}]" if result.keys is None else str(result.keys[[first]].tolist()[0])
    note = f"The prior takes its scale from each dataset. This is that of {which}."
    return [note * differ, Table(None, prior_rows(fit.bound, fit.scales))]


def title(result: Fit | Fits) -> str:
    parameters = counted(result.bound.layout.size, "parameter")
    method = METHODS.get(result.method, result.method)
    data = (result.observations, "observation") if isinstance(result, Fit) else (len(result), "dataset")
    return f"{result.bound.name or 'Model'}: {parameters}, fitted by {method} to {counted(*data)}."


def _shown(result: Fit | Fits) -> np.ndarray:
    """The flattened values that a table has room for. A long array does not crowd out those after it."""
    ranks = [rank for at in result.bound.layout.elements for rank in range(at.stop - at.start)]
    return np.sort(np.argsort(ranks, kind="stable")[:MAX_ROWS])


def _parameters(result: Fit | Fits, header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[Block]:
    return [Table(header, rows), more(result.estimates.values.shape[1] - len(rows))] if rows else []


def _fit_at(result: Fit | Fits, position: int) -> Fit:
    """A batch's fits may differ in their columns, so each has its own model and scales."""
    return result if isinstance(result, Fit) else result.partial(position)


def prior_verdict(result: Fit | Fits) -> Verdict:
    """Whether the prior integrates to 1, at the scales of the first dataset that was fitted."""
    fit = _fit_at(result, int(np.argmax(np.isfinite(result.estimates.length))))
    return check_prior(fit.bound, tree_take(fit.estimates.scales, 0))


def _explanation(result: Fit | Fits, position: int) -> str:
    status = Status(result.estimates.status[position])
    rows = np.ravel(result.observations)[position]
    for column, counts in result.missing.items() if status is Status.MISSING_DATA else ():
        if math.isclose(np.ravel(counts)[position], rows):
            return f"column {column!r} is wholly missing"
    if status is not Status.UNSUITABLE:
        return EXPLANATIONS[status]
    with in_float64():
        fit = _fit_at(result, position)
        return objection(fit.bound.requires, tree_take(fit.estimates.scales, 0)) or EXPLANATIONS[status]


def _routes(result: Fit | Fits) -> dict[Route, list[str]]:
    """The routes that were taken, each with the columns of a table that took it."""
    routes: dict[Route, list[str]] = {}
    with in_float64():
        for part in result.bound.submodels:
            if isinstance(part, Column) and part.model.params:
                routes.setdefault(part.model.route(part.x(result.schema.x)), []).append(str(part.key))
    return routes or {result.route: []}


def missing_cells(missing: Mapping[Hashable, float | np.ndarray]) -> str:
    """A line that counts each column's missing cells, over all the datasets, if there are any."""
    totals = {name: np.nansum(counts) for name, counts in missing.items()}
    counts = [f"{total:,.10g} in {name}" for name, total in totals.items() if total]
    return f"Missing cells, left out of the message: {', '.join(counts)}." if counts else ""


def information(result: Fit | Fits) -> tuple[str, str]:
    routes = _routes(result)
    sampled = result.estimates.sampled
    if sampled is not None and sampled.astype(bool).any() and not np.isfinite(result.mml87).any():
        state = "infinite" if np.all(result.mml87 == np.inf) else "not used"
        return "Fisher information", f"{state}, since the support moves with the parameters"
    if len(routes) > 1:
        parts = (f"{route.value} ({', '.join(columns)})" for route, columns in routes.items())
        return "Fisher information", "; ".join(parts)
    return "Fisher information", result.route.value if result.bound.code is None else result.bound.code.fisher


def approximation_of(result: Fit | Fits) -> str:
    """The name of the method by which random effects were integrated out, unless that was exact."""
    if not (result.bound.groupings and result.sources):
        return ""
    with in_float64():
        model = result.sources.parts[0].fitted_model(bool(np.any(result.estimates.by_cells)))
        return model.likelihood.approximation(result.schema.x)


def _effects(result: Fit | Fits) -> list[tuple[str, str]]:
    groupings = " and ".join(result.bound.groupings)
    how = f"by {method}" if (method := approximation_of(result)) else "exactly"
    return [("random effects", f"of {groupings}, integrated out {how}")] if groupings else []


def resolution_of(fit: Fit) -> list[tuple[str, str]]:
    """The fact that says what limits the width of a mixture's components, where anything does."""
    if fit.resolution is None:
        return []
    widths = np.ravel(fit.resolution)
    if (record := fit.schema.record) is not None:
        columns = zip(record.columns, widths, record.continuous, strict=True)
        cells = [f"{width:.3g} in {name}" for name, width, is_continuous in columns if is_continuous]
    else:
        cells = [f"{width:.3g}" for width in widths[:MAX_ROWS]] if widths.any() else []
    source = "inferred from the data" if fit.schema.accuracy is None else "from `accuracy`"
    return [("resolution", f"{', '.join(cells)} ({source})")] if cells else []


def _length_notes(result: Fit | Fits) -> Iterator[str]:
    """Sentences on whatever limits the meaning of a length."""
    if result.method == "mml87":
        yield (
            "The length is the bare MML87 formula, which is too short where a parameter is barely "
            'determined. Use method="mml" to compare models.'
        )
    if result.sources and any(part.model.uncensored for part in result.sources.parts):
        yield "Some rows are censored. How their ends came about is not modelled, and is not in the length."
    if not {Route.OBSERVED, Route.SCORES}.isdisjoint(_routes(result)):
        yield ("The information is observed, so the cost of stating the precision is left out.")
    if defect := prior_verdict(result).defect:
        yield (f"{defect} The length is defined only up to a constant, and `compare` refuses it.")


def _undetermined(names: Sequence[str], where: str = "") -> str:
    listed = ", ".join(names[:MAX_ROWS]) + f" and {len(names) - MAX_ROWS:,} more" * (len(names) > MAX_ROWS)
    cause = "the likelihood ignores them, or cannot separate them"
    return f"Not determined by the data alone{where} ({cause}): {listed}." if names else ""


def _precision_note(result: Fit | Fits, has_widths: bool) -> str:
    if not result.bound.layout.size or result.method not in {"mml", "mml87"}:
        return ""
    return PRECISION if has_widths else "The model's own code does not give the precision."


def estimates_of(fit: Fit) -> list[Block]:
    """The table of a successful fit's parameters."""
    has_widths = not np.isnan(fit.widths).all()
    frame = fit.to_frame().assign(width=fit.widths[0]).iloc[_shown(fit)]
    rows = []
    for name, value, error, low, high, width in frame.itertuples(index=False):
        ends = (number(low, error), number(high, error))
        rows.append([name, number(value, error), number(error), *ends] + [number(width)] * has_widths)
    header = ["parameter", "estimate", "stderr", "2.5%", "97.5%"] + ["precision"] * has_widths
    return [*_parameters(fit, header, rows), _precision_note(fit, has_widths)]


def deterministic_of(fit: Fit) -> list[Block]:
    """The table of a program's deterministic sites. A long array does not crowd out the others."""
    errors = fit.deterministic_stderr
    rows = []
    for name, values in sorted(fit.deterministic.items(), key=lambda site: site[1].size > MAX_ROWS):
        cells = zip(element_names(name, values.shape), values.flat, errors[name].flat, strict=True)
        rows += [
            [label, number(value, error), number(error)] for label, value, error in islice(cells, MAX_ROWS)
        ]
    hidden = sum(error.size for error in errors.values()) - MAX_ROWS
    return (
        [Table(["deterministic", "estimate", "stderr"], rows[:MAX_ROWS]), more(max(hidden, 0))]
        if rows
        else []
    )


@page_of.register
def of_fit(fit: Fit) -> Page:
    blocks: list[Block] = [_undetermined(fit.undetermined)]
    if fit.uncertainty.unsampled:
        blocks.append(f"The standard errors and intervals {_UNSAMPLED}")
    if len(fit.uncertainty.rivalled) and (shares := fit.estimates.rivals[0].shares).max() > TAIL:
        blocks.append(
            f"Other minima hold {shares.sum():.0%} of the probability. The intervals reach to them, and the "
            "standard errors describe only this one."
        )
    blocks += [title(fit), missing_cells(fit.missing)]
    if not fit.ok:
        values = fit.estimates.values[0]
        if fit.is_partial and not np.isnan(values).all():
            names = fit.names
            blocks.append("This is the last point reached. It is not an estimate.")
            rows = [(names[at], number(values[at])) for at in _shown(fit)]
            blocks += _parameters(fit, ("parameter", "value"), rows)
        return Page(f"FAILED ({fit.status}): {_explanation(fit, 0)}.", blocks)
    verdict = f"Converged (ok), but {_REGION}." if fit.code == "region" else "Converged (ok)."
    if fit.status == "boundary":
        verdict = f"Converged on a boundary: {EXPLANATIONS[Status.BOUNDARY]}."
    findings, unchecked = checked(fit)
    verdict += " But the residuals contradict the model." * bool(findings)
    blocks = [*findings, *blocks, *estimates_of(fit), *deterministic_of(fit)]
    facts = [*_effects(fit), information(fit), *resolution_of(fit), *unchecked]
    facts.append(("log-likelihood", f"{fit.log_likelihood:.3f}"))
    if fit.bound.coding is not None:
        facts.append(("labels, from code 0", listed(fit.bound.coding.labels)))
    if fit.code == "none":
        return Page(verdict, [*blocks, *priors(fit), Table(None, [*facts, _NO_LENGTH])])
    facts.append(("code", fit.code + f" (the formula gives {fit.mml87:.3f} nits)" * (fit.code == "region")))
    if fit.length_error > 0:
        facts.append(("Monte Carlo error", f"{fit.length_error:.2g} nits, in the length"))
    if fit.accuracy_cost:
        facts.append(("accuracy", f"{fit.accuracy_cost:.3f} nits of the detail"))
    blocks += [lengths("message", fit.assertion, fit.detail), *priors(fit), Table(None, facts)]
    return Page(verdict, [*blocks, *_length_notes(fit)])


def _doubts(fits: Fits, regions: int) -> Iterator[str]:
    """A line for each way, other than plain convergence, in which some of the fits ended."""
    codes, firsts, counts = np.unique(fits.estimates.status, return_index=True, return_counts=True)
    for status, first, count in zip(map(Status, codes), firsts, counts, strict=True):
        if status is not Status.OK:
            where = f"{counted(count, 'dataset')}, first fits[{first}]"
            yield f"{status.name.lower()} ({where}): {_explanation(fits, first)}."
    if regions:
        yield f"In {counted(regions, 'dataset')} {_REGION}."
    if unsampled := fits.uncertainty.unsampled:
        yield f"The standard errors and intervals of {counted(unsampled, 'dataset')} {_UNSAMPLED}"
    if lacking := int((fits.ok & np.isnan(fits.estimates.values).any(1)).sum()):
        yield (
            f"In {counted(lacking, 'dataset')} a factor lacks a level, so some coefficients are NaN and left "
            "out of the summary. fits[i] has those of its own levels."
        )
    undetermined = fits.uncertainty.undetermined
    named = list(compress(fits.names, np.ravel(undetermined.any(0))))
    yield _undetermined(named, f" in {counted(undetermined.any(1).sum(), 'dataset')}")


def _quantiles(fits: Fits) -> list[Block]:
    """The table of a batch's parameters, over the fits that succeeded."""
    has_widths = not np.isnan(fits.widths).all()
    names = fits.names
    angles = fits.bound.layout.angles()
    rows = []
    for at in _shown(fits):
        # A table has no coefficient for a level that it lacks.
        has_it = fits.ok & ~np.isnan(fits.estimates.values[:, at])
        if not has_it.any():
            rows.append((names[at], *["NaN"] * (4 + has_widths)))
            continue
        values = fits.estimates.values[has_it, at]
        if angles[at]:
            # Angles are ranked round their mean direction, not from -π.
            middle = np.angle(np.exp(1j * values).sum())
            values = middle + wrap(values - middle)
        quantiles = np.quantile(values, [0.5, 0.025, 0.975])
        error = pd.Series(fits.uncertainty.stderr[has_it, at]).median()
        cells = (number(value, error) for value in (wrap(quantiles) if angles[at] else quantiles))
        width = [number(float(np.median(fits.widths[has_it, at])))] if has_widths else []
        rows.append((names[at], *cells, number(error), *width))
    header = ["estimates of", "median", "2.5%", "97.5%", "median stderr"] + ["median precision"] * has_widths
    return [*_parameters(fits, header, rows), _precision_note(fits, has_widths)]


@page_of.register
def of_fits(fits: Fits) -> Page:
    ok = fits.ok
    good = int(ok.sum())
    verdict = f"{good:,} of {counted(len(fits), 'fit')} converged."
    if good < len(fits):
        verdict += f" {len(fits) - good:,} FAILED: the results are NaN, and left out of the summary."
    regions = int((fits.code == "region").sum())
    blocks: list[Block] = [*_doubts(fits, regions), title(fits), missing_cells(fits.missing)]
    if not good:
        return Page(verdict, blocks)
    blocks += _quantiles(fits)
    facts = [*_effects(fits), information(fits)]
    if np.isnan(fits.length[ok]).all():
        return Page(verdict, [*blocks, *priors(fits), Table(None, [*facts, _NO_LENGTH])])
    usual = "mml87" if fits.bound.code is None else fits.bound.code.name
    facts.append(("code", f"{usual} in {good - regions:,}, region in {regions:,}"))
    if fits.length_error[ok].any():
        facts.append(("Monte Carlo error", f"at most {fits.length_error[ok].max():.2g} nits, in a length"))
    means = lengths("mean message", fits.assertion[ok].mean(), fits.detail[ok].mean())
    return Page(verdict, [*blocks, means, *priors(fits), Table(None, facts), *_length_notes(fits)])
