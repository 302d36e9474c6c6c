"""Plots of results that sum up many fits: comparisons, the evidence, searches and studies."""

from collections.abc import Hashable
from itertools import cycle

import numpy as np
import pandas as pd

from mmljax.adapters.plots import canvas
from mmljax.adapters.plots.canvas import INK, Style, axes, entry, finish, name_ticks, nothing, short
from mmljax.adapters.reports.page import counted
from mmljax.adapters.reports.summaries import setting_text
from mmljax.adapters.reports.terms import row_names
from mmljax.core.spaces.layout import element_names
from mmljax.host.comparison_results import Comparison, Comparisons
from mmljax.host.evidence import Evidence
from mmljax.host.presentation import Axes, plot_of
from mmljax.searches.strict.code import StrictMML
from mmljax.searches.terms.result import Terms
from mmljax.studies.study import ERRORS, Study
from mmljax.studies.table import LEVEL

# A bar is cut off this many nits beyond the best, or at twice its length, so as not to shrink the rivals.
HOPELESS = 30.0
# Bars reach this many Monte Carlo standard errors each way.
ERROR_BAR = 2

Name = str | None

_WORDS = {
    "mse": "mean squared error of {}",
    "mae": "mean absolute error of {}",
    "bias": "bias of {}",
    "mean": "mean estimate of {}",
    "stderr": "mean standard error of {}",
    "length": "mean message length (nits)",
    "coverage": f"coverage of {LEVEL:.0%} intervals for {{}}",
    "kl": "mean Kullback-Leibler divergence (nits)",
    "choice": "rate of choice",
    "failure_rate": "rate of failure",
}
_OF_A_PARAMETER = {"mean", "stderr", *ERRORS}
_STYLES = (("-", "o"), ("--", "s"), (":", "^"), ("-.", "D"), ("-", "v"), ("--", "P"), (":", "X"), ("-.", "*"))


def _bars(ax: Axes, notes: dict[Hashable, str], lengths: np.ndarray, detail: np.ndarray, title: str) -> Axes:
    """Every bar loses the shortest detail, so that it starts at zero and its differences are true.

    The shortest message is at the top, and a model whose fit failed, with NaN, at the bottom.
    """
    assertion = lengths - detail
    order = np.argsort(assertion + detail, stable=True)[: canvas.MAX_ROWS]
    title += f" The best {canvas.MAX_ROWS} of {len(notes):,} models." * (len(order) < len(notes))
    base = np.nanmin(detail[order])
    rows = np.arange(len(order))
    first = assertion[order]
    totals = first + (detail[order] - base)
    limit = min(np.nanmax(totals), totals[0] + max(HOPELESS, totals[0]))
    start = np.minimum(first, limit)
    end = np.minimum(totals, limit)
    ax.barh(rows, start, 0.6, label="assertion")
    # A negative assertion runs to the left, and the detail comes back over it as a thinner bar.
    ax.barh(rows, end - start, np.where(first < 0, 0.3, 0.6), left=start, label="detail, less the shortest")
    ax.axvline(totals[0], color=INK, linewidth=0.8, linestyle=":")
    labels = [list(notes)[at] for at in order]
    style: Style = {"textcoords": "offset points", "va": "center", "size": "small", **canvas.PLAIN}
    for row, (label, total) in enumerate(zip(labels, totals, strict=True)):
        words = "▸ cut off: " * bool(total > limit) + (f"+{total - totals[0]:,.2f}" if row else "shortest")
        words = "" if np.isnan(total) else words
        ax.annotate(words + notes[label], (np.fmax(end[row], 0), row), (4, 0), **style)
    left = min(0, np.nanmin(first))
    right = max(limit, 0)
    ax.set_xlim(left, right + (right - left or 1) * (0.65 if any(notes.values()) else 0.45))
    # The space below the bars is the legend's.
    ax.set_ylim(len(order) - 0.5 + max(0.5, len(order) / 6), -0.5)
    name_ticks(ax.yaxis, labels)
    finish(ax, title, f"nits, less the shortest detail of {base:,.2f}")
    ax.legend(fontsize="small", loc="lower right")
    return ax


@plot_of.register
def of_comparison(comparison: Comparison, ax: Axes | None) -> Axes:
    fits = comparison.fits
    title = f"{short(comparison.best)} has the shortest message."
    title = title if comparison.ok else "A fit FAILED, so no model is chosen."
    if not any(fit.ok for fit in fits.values()):
        return nothing(axes(ax), title, "No fit succeeded.")
    detail = np.array([fit.detail for fit in fits.values()])
    notes = {label: "" if fit.ok else f"FAILED ({fit.status})" for label, fit in fits.items()}
    return _bars(axes(ax), notes, np.array(list(comparison.lengths.values())), detail, title)


@plot_of.register
def of_comparisons(comparisons: Comparisons, ax: Axes | None) -> Axes:
    ok = comparisons.ok
    fits = comparisons.fits
    title = f"Mean lengths over {ok.sum():,} datasets."
    title += f" On {(~ok).sum():,} more a fit FAILED." * (not ok.all())
    if not ok.any():
        return nothing(axes(ax), title, "No comparison succeeded.")
    lengths = np.array(list(comparisons.lengths.values()))[:, ok]
    detail = np.array([fit.detail[ok].mean() for fit in fits.values()])
    wins = np.bincount(lengths.argmin(0), minlength=len(fits))
    notes = {label: f", wins {count:,}" for label, count in zip(fits, wins, strict=True)}
    return _bars(axes(ax), notes, lengths.mean(1), detail, title)


@plot_of.register
def of_evidence(result: Evidence, ax: Axes | None) -> Axes:
    ax = axes(ax)
    length = np.array([result.length])
    canvas.forest(ax, ["I0"], length, length - 2 * result.error, length + 2 * result.error)
    ax.ticklabel_format(axis="x", useOffset=False)
    ax.locator_params(axis="x", nbins=5)
    return finish(ax, f"I0 = {result.length:.3f} nits.", "nits, ± 2 Monte Carlo standard errors")


@plot_of.register
def of_terms(result: Terms, ax: Axes | None) -> Axes:
    ax = axes(ax)
    title = f"{len(result.terms)} of {result.candidates:,} terms."
    if not result.terms:
        return nothing(ax, title, "No term shortens the message.")
    # Terms have units of their own, so only their ratios to their errors can share an axis.
    frame = result.to_frame().loc[lambda rows: rows["degree"] > 0]
    ratios = (frame["estimate"] / frame["stderr"]).to_numpy()
    names = [f"{name}: {value:.3g}" for name, value in zip(row_names(frame), frame["estimate"], strict=True)]
    title += canvas.forest(ax, names, ratios, ratios - 2, ratios + 2)
    ax.axvline(0, color=INK, linewidth=0.8)
    return finish(ax, f"{title} The errors ignore the search.", "coefficient, in standard errors (± 2)")


@plot_of.register
def of_strict(result: StrictMML, ax: Axes | None) -> Axes:
    ax = axes(ax)
    low, high = np.array(result.groups).T
    names = element_names(result.parameter, result.estimates.shape[1:])
    for name, values in zip(names, result.estimates.reshape(len(low), -1).T, strict=True):
        colour = canvas.next_colour(ax)
        finite = np.isfinite(values)
        label = entry(short(name)) if len(names) > 1 else ""
        ends = (low[finite] - 0.5, high[finite] + 0.5)
        ax.hlines(values[finite], *ends, color=colour, linewidth=2, label=label)
        for at in np.flatnonzero(~finite):
            marker, edge = ("^", 0.98) if values[at] > 0 else ("v", 0.02)
            middle = (low[at] + high[at]) / 2
            transform = ax.get_xaxis_transform()
            ax.plot(middle, edge, marker, color=colour, transform=transform, label=f"{values[at]:+}")
    ax.set_xlim(low[0] - 1, high[-1] + 1)
    canvas.whole_ticks(ax.xaxis)
    title = f"Strict MML: {counted(len(low), 'group')} of outcomes, each with one estimate."
    return finish(ax, title, "outcome", f"estimate of {result.parameter}")


def _long(study: Study, metric: Name, parameter: Name) -> tuple[pd.DataFrame, str, str]:
    """A row for each point, with the places of its setting, method and candidate; the metric; its name."""
    summary = study.summary()
    schema = study.schema
    means = [name for name in summary if f"{name}_mcse" in summary]
    start = means.index("failure_rate") + 1
    choices = means[start : start + len(schema.candidates or [])]
    metrics = ["choice"] * bool(choices) + [name for name in means if name not in choices]
    users_metrics = [name for name in metrics if name not in _WORDS and parameter is None]
    preferred = ("choice", "mse", *users_metrics, "mean", *metrics)
    metric = metric or next(name for name in preferred if name in metrics)
    canvas.place_of(metric, metrics, "metric")
    names = list(dict.fromkeys(summary["parameter"].dropna())) if "parameter" in summary else []
    if parameter is not None and metric not in _OF_A_PARAMETER:
        raise ValueError(f"The metric {metric!r} is not of one parameter. Leave `parameter` out.")
    if metric in _OF_A_PARAMETER:
        parameter = names[0 if parameter is None else canvas.place_of(parameter, names, "parameter")]
        summary = summary[summary["parameter"] == parameter]
    summary = summary.assign(method=[schema.methods.index(label) for label in summary["method"]])
    summary = summary.drop_duplicates(["setting", "n", "method"])
    keys = summary[["setting", "n", "method", "failures"]]
    columns = enumerate(choices if metric == "choice" else [metric])
    parts = [keys.assign(candidate=at, value=summary[m], error=summary[f"{m}_mcse"]) for at, m in columns]
    quantity = _WORDS[metric].format(parameter) if metric in _WORDS else f"mean {metric}"
    return pd.concat(parts), metric, quantity


def _lines(ax: Axes, table: pd.DataFrame, across: str, names: dict[str, list[str]]) -> None:
    """The first key that varies has the colours, and the others the markers. Each is in the legend once."""
    keys = [key for key in names if key != across and table[key].nunique() > 1] or ["method"]
    keys = ["setting"] if keys == [across] else keys
    colours = {at: canvas.next_colour(ax) for at in sorted(set(table[keys[0]]))}
    others = sorted({tuple(row[1:]) for row in table[keys].to_numpy().tolist()})
    styles: dict[tuple[int, ...], Style] = {}
    for places, (line, marker) in zip(others, cycle(_STYLES), strict=False):
        # Methods often agree exactly, and open markers show through each other.
        styles[places] = {"linestyle": line * (across == "n"), "marker": marker, "fillstyle": "none"}
    groups = table.groupby(keys)
    for count, ((first, *rest), series) in enumerate(groups):
        series = series.sort_values(across)
        shift = 0 if across == "n" else 0.5 * ((count + 0.5) / len(groups) - 0.5)
        label = entry(names[keys[0]][first]) if len(keys) == 1 and across != "method" else None
        style: Style = {"color": colours[first], "label": label, **styles[tuple(rest)]}
        values = series["value"].where(np.isfinite(series["value"]))
        errors = ERROR_BAR * series["error"].where(np.isfinite(series["error"]), 0)
        ax.errorbar(series[across] + shift, values, errors, markersize=6, **style)
    if len(keys) > 1:
        for at, colour in colours.items():
            ax.plot([], [], color=colour, linewidth=4, label=entry(names[keys[0]][at]))
        for places, style in styles.items():
            label = entry(", ".join(names[key][at] for key, at in zip(keys[1:], places, strict=True)))
            ax.plot([], [], color=INK, markersize=6, label=label, **style)


@plot_of.register
def of_study(
    study: Study, ax: Axes | None, *, metric: Name = None, parameter: Name = None, setting: int | None = None
) -> Axes:
    schema = study.schema
    table, metric, quantity = _long(study, metric, parameter)
    if setting is not None:
        table = table[table["setting"] == canvas.place_of(setting, range(len(schema.settings)), "setting")]
    settings = [short(setting_text(truth)) for truth in schema.settings]
    are_distinct = len(set(settings)) == len(settings)
    names = {
        "candidate": [short(label) for label in schema.candidates or []],
        "method": [short(label) for label in schema.methods],
        "setting": settings if are_distinct else [f"setting {at}" for at in range(len(settings))],
    }
    ax = axes(ax)
    sizes = sorted(set(table["n"]))
    failures = table["failures"][table["candidate"] == 0].sum()
    title = f"{study.replicates:,} replicates" + f" of n = {sizes[0]:,}" * (len(sizes) == 1)
    title += f" at {settings[table['setting'].iloc[0]]}" * (setting is not None)
    title += f". Bars are ± {ERROR_BAR} Monte Carlo errors."
    title += f" {failures:,} fits FAILED." * bool(failures)
    finite = np.isfinite(table["value"])
    if not finite.any():
        return nothing(ax, title, f"The {quantity} is not finite.")
    title += f" {(~finite).sum():,} points are not finite." * (not finite.all())
    varying = (key for key in ("candidate", "setting") if table[key].nunique() > 1)
    across = "n" if len(sizes) > 1 else next(varying, "method")
    _lines(ax, table, across, names)
    if across == "n":
        ax.set_xscale("log")
        if len(sizes) <= 10:
            ax.set_xticks(sizes, [f"{n:,}" for n in sizes])
            ax.set_xticks([], minor=True)
        if metric in {"mse", "mae", "kl"} and (table["value"][finite] > 0).all():
            ax.set_yscale("log")
    else:
        name_ticks(ax.xaxis, names[across])
        ax.set_xlim(-0.5, len(names[across]) - 0.5)
    if metric in {"bias", "coverage"}:
        ax.axhline(LEVEL * (metric == "coverage"), color=INK, linewidth=0.8, linestyle=":")
    if metric == "choice":
        ax.set_ylim(-0.03, 1.03)
    return finish(ax, title, across, quantity)
