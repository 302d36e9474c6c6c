"""Which plot a fit, a batch of fits or a clustering gets."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from mmljax.adapters.plots import canvas, distributions, labels
from mmljax.adapters.plots.canvas import INK, axes, finish, forest, nothing, place_of, short
from mmljax.adapters.plots.curves import against_covariate
from mmljax.adapters.plots.layouts import layout_of
from mmljax.adapters.plots.observations import against_fitted, series
from mmljax.adapters.plots.parameters import along_parameter
from mmljax.adapters.plots.predictors import Predictors
from mmljax.adapters.plots.residuals import quantile_plot, residual_plot, shown_residuals
from mmljax.adapters.plots.subjects import PlotSubject, subject_of
from mmljax.adapters.plots.survival import is_right_censored, survival
from mmljax.adapters.reports.fits import METHODS
from mmljax.adapters.reports.page import counted
from mmljax.core.observation import reading_of
from mmljax.core.spaces.layout import element_names
from mmljax.core.spaces.record import Record
from mmljax.host.presentation import Axes, plot_of
from mmljax.host.results import Fit, Fits
from mmljax.models.factors import FactorModel
from mmljax.searches.clusters.clustering import Clustering

Names = Sequence[Hashable]

KINDS = ("fit", "quantiles", "residuals", "survival")


class Options(NamedTuple):
    """What the user asked of a plot of `fit` over its data."""

    fit: Fit
    against: object = None
    by: object = None
    level: float | None = None


def _title(result: Fit | Fits) -> str:
    # A title may run to a second line, so a formula need not be cut as short as a label is.
    return (
        f"{short(result.bound.name or 'Model', canvas.LINE)}, by {METHODS.get(result.method, result.method)}."
    )


def _element(result: Fit | Fits, parameter: str) -> int:
    """The place among the flattened values of the one that a user names, as reports do or by position."""
    names = result.names
    plain = result.bound.layout.element_names()
    if isinstance(parameter, str) and parameter not in names:
        space = result.bound.params.get(parameter)
        elements = [parameter.replace(", ", ",")] if space is None else element_names(parameter, space.shape)
        if len(elements) > 1:
            example = names[plain.index(elements[0])]
            raise ValueError(f"{parameter!r} is an array. Name one element, such as {example!r}.")
        if elements and elements[0] in plain:
            return plain.index(elements[0])
    return place_of(parameter, names, "parameter")


def _places(column: object, names: Names) -> list[int]:
    """The one or two columns that a user names, or gives the positions of."""
    chosen = list(column) if isinstance(column, list | tuple) else [column]
    places = []
    for one in chosen:
        is_position = isinstance(one, int | np.integer) and one not in names and 0 <= one < len(names)
        places.append(place_of(one, range(len(names)) if is_position else names, "column"))
    if len(places) not in {1, 2} or len(set(places)) < len(places):
        raise ValueError(f"`column` must be one column, or two different ones, not {column!r}.")
    return places


def _response(ax: Axes, subject: PlotSubject, options: Options, title: str) -> Axes | None:
    """Rows with covariates, or with parameters of their own. None if the model gives nothing to draw."""
    if subject.y.shape[1] > 1:
        return against_fitted(ax, subject, None, title)
    predictors = Predictors.of(subject)
    if predictors.exposures:
        # Each row that is adjusted to one exposure costs a fitted value.
        subject, note = subject.sampled()
        predictors = Predictors.of(subject)
        title += note
    may_split = len(subject.proportions) == 1 and not subject.has_labels
    may_split &= subject.model.independent or bool(subject.model.groupings)
    if options.by is not None and not may_split:
        raise ValueError(
            "This plot has a curve for each label or class already, or only one. Leave `by` out."
        )
    is_one_curve = len(predictors.terms) == 1 and predictors.terms[0].as_factor() is None
    if is_right_censored(subject) and options.against is None and not (is_one_curve and options.by is None):
        return survival(ax, options.fit, subject, options.by, title)
    layout = layout_of(predictors, options.against, options.by, may_split=may_split)
    if subject.has_labels:
        return (
            labels.calibration(ax, subject, title)
            if layout is None
            else labels.along_covariate(ax, layout, title)
        )
    drawn = None if layout is None else against_covariate(ax, layout, options.level, title)
    return drawn or against_fitted(ax, subject, predictors.trials, title)


def _names(subject: PlotSubject, names: Names) -> Names:
    """Those of the elements of a row."""
    record = reading_of(subject.model, subject.rows.x)
    names = record.columns if isinstance(record, Record) else names
    return names or element_names(subject.name, subject.rows.y.shape[1:])


def _over_data(
    ax: Axes, subject: PlotSubject, column: object, names: Names, options: Options, title: str
) -> Axes | None:
    """Draw the fit over its data. Returns None if the model gives nothing to draw."""
    model = subject.model
    x = subject.rows.x
    width = subject.y.shape[1]
    names = _names(subject, names)
    places = None if column is None else _places(column, names)
    if not model.unrounded.is_pointwise and x is None:
        (place, *more) = places or [0]
        if more:
            raise ValueError("A series is drawn one `column` at a time.")
        title += f" 1 of {width} columns." * (places is None and width > 1)
        return series(ax, subject._replace(name=str(names[place])), place, options.level, title)
    if subject.ends is not None and x is None:
        return survival(ax, options.fit, subject, None, title)
    if width == 1 and not subject.columns:
        subject = subject._replace(name=str(names[0]))
        if model.independent and x is None:
            return distributions.distribution(ax, subject, title)
        return _response(ax, subject, options, title)
    if not subject.columns and (x is not None or not model.independent):
        if places is not None:
            raise ValueError("This plot shows every column against its fitted mean. Leave `column` out.")
        return _response(ax, subject, options, title)
    if places is None and isinstance(model, FactorModel) and len(subject.proportions) == 1 and width > 2:
        return distributions.correlations(ax, subject, title)
    if places is None:
        places = distributions.default_places(subject)
        title += f" {len(places)} of {width} columns." * (len(places) < width)
    for at, part in enumerate(subject.columns):
        if all(part.at.start <= place < part.at.stop for place in places):
            chosen = None if part.x(x) is not None else [names[place] for place in places]
            title += subject.missing_note(places)
            return _over_data(ax, subject.column(at), chosen, names[part.at], options, title)
    if len(places) == 2:
        return distributions.pair(ax, subject, places, names, title)
    return distributions.marginal(ax, subject, places[0], names[places[0]], title)


def _estimates(ax: Axes, fit: Fit, title: str) -> Axes:
    frame = fit.to_frame()
    if frame.empty:
        return nothing(ax, title, "No parameters, and no data to draw.")
    title += forest(ax, list(frame["parameter"]), frame["estimate"], frame["low"], frame["high"])
    return finish(ax, title, "estimate, with its 95% interval")


def _with_data(ax: Axes, subject: PlotSubject, column: object, options: Options, title: str) -> Axes:
    """The fit over its data, or else its estimates."""
    drawn = _over_data(ax, subject, column, options.fit.schema.columns or (), options, title)
    return drawn or _estimates(ax, options.fit, f"{title} The model gives no means, so no data are drawn.")


def _weightless(count: int) -> str:
    return f" Left out: {counted(count, 'row')} of weight 0." * bool(count)


def _of_kind(ax: Axes, kind: str, column: object, options: Options, title: str) -> Axes:
    fit = options.fit
    subject = subject_of(fit)
    if kind == "fit":
        return _with_data(ax, subject, column, options, title)
    names = _names(subject, fit.schema.columns or ())
    place, *more = [0] if column is None else _places(column, names)
    if more:
        raise ValueError(f"A plot of the kind {kind!r} is of one `column`.")
    title += f" 1 of {len(names)} columns." * (column is None and len(names) > 1)
    subject = subject._replace(name=str(names[place]))
    if kind == "quantiles":
        return quantile_plot(ax, shown_residuals(fit, place), subject.name, options.level, title)
    if kind == "residuals":
        return residual_plot(ax, fit, subject, place, options.against, options.level, title)
    if len(names) > 1 or subject.has_labels or not (subject.model.independent or subject.model.groupings):
        raise ValueError("A survival curve needs one number in each row, and rows that are no series.")
    return survival(ax, fit, subject, options.by, title)


def _check_options(kind: str, parameter: str | None, column: object, options: Options) -> None:
    place_of(kind, KINDS, "kind")
    level = options.level
    if level is not None and not 0 < level < 1:
        raise ValueError(f"`level` must be between 0 and 1, or None for no bands, not {level!r}.")
    given = {"column": column, "against": options.against, "by": options.by}
    given |= {"kind": None if kind == "fit" else kind}
    unused = {"quantiles": ["against", "by"], "residuals": ["by"], "survival": ["against"]}.get(kind, [])
    for name, value in given.items():
        if value is not None and parameter is not None:
            raise ValueError(f"Pass `parameter` or `{name}`, not both.")
        if value is not None and name in unused:
            raise ValueError(f"A plot of the kind {kind!r} has no use for `{name}`.")
        if value is not None and name in {"against", "by"} and options.fit.schema.x is None:
            raise ValueError(f"`{name}` names a covariate, but the model was fitted without any.")


@plot_of.register
def of_fit(
    fit: Fit,
    ax: Axes | None,
    *,
    kind: str = "fit",
    parameter: str | None = None,
    column: object = None,
    against: object = None,
    by: object = None,
    level: float | None = 0.95,
) -> Axes:
    options = Options(fit, against, by, level)
    _check_options(kind, parameter, column, options)
    if fit.dataset is None and (kind, parameter, column, against, by) != ("fit", None, None, None, None):
        raise ValueError(
            "A fit from a batch does not keep its data. Call `fit` on that dataset, and plot that."
        )
    element = None if parameter is None else _element(fit, parameter)
    title = _title(fit)
    ax = axes(ax)
    if not fit.ok:
        if not fit.is_partial or np.isnan(fit.estimates.values).any() or fit.dataset is None:
            return nothing(ax, title, f"FAILED ({fit.status})")
        title = f"FAILED ({fit.status}): the last point reached, which is not an estimate."
    if element is not None:
        return along_parameter(ax, fit, element, title)
    if fit.dataset is None:
        return _estimates(ax, fit, title)
    assert fit.sources is not None
    return _of_kind(ax, kind, column, options, title + _weightless(fit.sources.weightless(0)))


@plot_of.register
def of_clustering(clustering: Clustering, ax: Axes | None, *, column: object = None) -> Axes:
    fit = clustering.fit
    assert fit.dataset is not None
    subject = subject_of(fit)._replace(assignments=clustering.distinct_labels[fit.dataset.weights > 0])
    title = f"{clustering.k} class{'es' * (clustering.k > 1)} of {short(subject.model.name or 'the model')}."
    weightless = int(np.isnan(clustering.responsibilities[:, 0]).sum())
    return _with_data(axes(ax), subject, column, Options(fit), title + _weightless(weightless))


@plot_of.register
def of_fits(fits: Fits, ax: Axes | None, *, parameter: str | None = None) -> Axes:
    names = fits.names
    ok = fits.ok
    index = 0 if parameter is None else _element(fits, parameter)
    ax = axes(ax)
    title = f"{_title(fits)} {counted(len(fits), 'dataset')}"
    title += "." if ok.all() else f", of which {(~ok).sum():,} FAILED."
    if not ok.any():
        return nothing(ax, title, "No fit succeeded.")
    angle = bool(names) and fits.bound.layout.angles()[index]
    if angle:
        canvas.angle_ticks(ax.xaxis)
    if names and len(fits) <= canvas.MAX_ROWS:
        pairs = zip(range(len(fits)) if fits.keys is None else fits.keys, ok, strict=True)
        keys = [f"{key}{' (FAILED)' * (not good)}" for key, good in pairs]
        parts = fits.estimates.values, *fits.uncertainty.ends(0.95)
        title += forest(ax, keys, *(np.where(ok, part[:, index], np.nan) for part in parts))
        return finish(ax, title, f"{names[index]}, with its 95% interval", "dataset")
    values = (fits.estimates.values[:, index] if names else -fits.log_likelihood)[ok]
    values = values[~np.isnan(values)]
    if not len(values):
        return nothing(ax, title, f"No dataset estimates {names[index]}.")
    ones = np.ones(len(values))
    distributions.histogram(ax, values, ones, distributions.bins(values, ones, angle), len(ones), "datasets")
    if not angle:
        ax.axvline(np.median(values), color=INK, linewidth=1, label=f"median, {np.median(values):.4g}")
    return finish(ax, title, f"estimate of {names[index]}" if names else "−log-likelihood (nits)", "density")
