"""What a clustering says when it is printed."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from mmljax.host import report
from mmljax.host.names import display_names
from mmljax.host.page import Page, Table
from mmljax.searches.clusters.bench import PER_CLASS

if TYPE_CHECKING:
    from mmljax.searches.clusters.clustering import Clustering

# The classes that stand side by side in one table.
ACROSS = 4
# Another number of classes is a serious rival if it is within this many nits.
CLOSE = 3.0


def frame_of(clustering: "Clustering", level: float) -> pd.DataFrame:
    fit, model, k = clustering.fit, clustering.model, clustering.k
    places = np.hstack([np.arange(at.start, at.stop).reshape(k, -1) for at in model.layout.elements])
    frame = fit.to_frame(level).iloc[places.ravel()].reset_index(drop=True)
    frame["parameter"] = ["weight", *display_names(model.component, fit.example_x)] * k
    frame.insert(0, "component", np.repeat(np.arange(k), places.shape[1]))
    return frame


def _verdict(clustering: "Clustering") -> str:
    k, others = clustering.k, {k: own - clustering.length for k, own in clustering.lengths.items()}
    verdict = f"{k} class{'es' * (k != 1)}"
    if rivals := sorted(others.keys() - {k}, key=lambda k: others[k]):
        close = ", but only" if others[rivals[0]] < CLOSE else ","
        verdict += f"{close} {others[rivals[0]]:.1f} nits shorter than the best with {rivals[0]}"
    if clustering.is_capped:
        verdict += ". That is `max_components`, so more might be better"
    if clustering.fit.code == "region":
        verdict += ". The formula does not hold for every class, so the length is that of the region code"
    return verdict + "."


def _classes(clustering: "Clustering") -> list[str | Table]:
    frame, k = frame_of(clustering, 0.95), clustering.k
    names, values, errors = (
        frame[name].to_numpy().reshape(k, -1) for name in ("parameter", "estimate", "stderr")
    )
    shown, blocks = range(min(names.shape[1], report.MAX_ROWS)), list[str | Table]()
    for start in range(0, k, ACROSS):
        some = range(start, min(start + ACROSS, k))
        rows = [("rows", *(f"{clustering._settled.last.counts[clustering._order[j]]:,.1f}" for j in some))]
        rows += [
            (
                names[0, i],
                *(
                    f"{report.number(values[j, i], errors[j, i])} ± {float(f'{errors[j, i]:.2g}'):g}"
                    for j in some
                ),
            )
            for i in shown
        ]
        blocks.append(Table(("class", *map(str, some)), rows))
    hidden = names.shape[1] - len(shown)
    return blocks + ([f"... and {hidden:,} more for each class, in to_frame()."] if hidden else [])


def page_of(clustering: "Clustering") -> Page:
    fit = clustering.fit
    tried = [
        (str(k), f"{own:.3f}", f"{own - clustering.length:.3f}") for k, own in clustering.lengths.items()
    ]
    blocks = [
        report.title(fit, report.counted(fit.observations, "observation")),
        *report.missing_cells(fit.missing),
        *_classes(clustering),
        *report.priors(fit),
        report.lengths("message", fit.assertion + clustering.k * PER_CLASS, fit.detail),
        Table(("classes", "length", "difference"), tried),
        Table(None, [report.information(fit), *report.resolution_of(fit)]),
    ]
    return Page(_verdict(clustering), blocks)
