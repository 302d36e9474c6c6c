"""What a plot of a fit is about: its rows, and the model or components that were fitted to them."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from numpyro.distributions import Distribution

from mmljax.adapters.plots.canvas import entry, short, thinned
from mmljax.adapters.reports.page import counted
from mmljax.core.dataset import Data, map_in_order, tree_take
from mmljax.core.errors import ModelError
from mmljax.core.likelihood.product import Column
from mmljax.core.model import Model
from mmljax.core.observation import reading_of
from mmljax.core.programs import compiled
from mmljax.core.rounding.censoring import ends_of
from mmljax.core.settings import in_float64
from mmljax.core.spaces import Categories, Circle, wrap
from mmljax.core.spaces.record import Labels
from mmljax.core.typing import Covariates, PyTree
from mmljax.host import forecasting, prediction
from mmljax.host.data.schema import Schema
from mmljax.host.data.support import Support, support_for
from mmljax.host.results import Fit

# The points on a curve. One number for every curve lets them share a compilation.
GRID = 512
# The points on a curve of means, each of which may cost an integral.
CURVE = 128


class PlotSubject(NamedTuple):
    """A fit, or one column of it. A model that is no mixture is one component."""

    model: Model  # Of one component.
    values: np.ndarray  # Flattened, with a row for each component.
    proportions: np.ndarray
    rows: Data  # Those that have a weight, without padding.
    name: str  # Of the observations.
    label: str  # Of the fit.
    assignments: np.ndarray | None = None  # The component of each row, where that is known.
    ends: np.ndarray | None = None  # Of each row, if some are censored. `rows` then hold a point of each.
    fit: Fit | None = None  # If it succeeded, and this is the whole of it and no mixture.
    places: np.ndarray | None = None  # Of `rows` in the fit's dataset.

    @property
    def support(self) -> Support:
        return support_for(self.model, self.rows.y, self.rows.x)

    @property
    def columns(self) -> list[Column]:
        """The parts of a table's model. Any other model has none."""
        return [part for part in self.model.submodels if isinstance(part, Column)]

    @property
    def is_angle(self) -> bool:
        return self.support.kind is Circle

    @property
    def y(self) -> np.ndarray:
        """The observations, with a column for each of their elements."""
        y = self.rows.y.reshape(len(self.rows.y), -1)
        return wrap(y) if self.is_angle else y

    @property
    def labels(self) -> Sequence[Hashable] | None:
        space = reading_of(self.model, self.rows.x)
        return space.labels if isinstance(space, Labels) else None

    @property
    def has_labels(self) -> bool:
        """Whether each observation is one label, which has no mean."""
        model = self.model.submodels[0].model if self.model.groupings else self.model
        kind = self.support.kind
        is_label = (kind is not None and issubclass(kind, Categories)) or len(self.labels or ()) > 2
        return is_label and self.y.shape[1] == 1 and model.independent

    @property
    def quantity(self) -> str:
        """The name of what a mean is of. That of two labels is the share of the second."""
        labels = self.labels
        return f"share with {self.name} = {short(labels[1])}" if labels and len(labels) == 2 else self.name

    def rows_at(self, places: np.ndarray) -> np.ndarray:
        """The rows that stand at these places in the fit's dataset."""
        assert self.places is not None
        return np.searchsorted(self.places, places).clip(max=len(self.places) - 1)

    def legend(self) -> list[str]:
        """An entry for each component."""
        if len(self.proportions) == 1:
            return [entry(self.label)]
        return [f"class {at} ({share:.0%})" for at, share in enumerate(self.proportions)]

    def kept(self, rows: np.ndarray) -> "PlotSubject":
        data = Data(*(map_in_order(lambda leaf: leaf[rows], part) for part in self.rows))
        assignments = None if self.assignments is None else self.assignments[rows]
        ends, places = tree_take((self.ends, self.places), rows)
        return self._replace(rows=data, assignments=assignments, ends=ends, places=places)

    def sampled(self) -> tuple["PlotSubject", str]:
        """As many rows as are worth a fitted value each, and words for the title if that is not all."""
        count = len(self.rows.y)
        rows = thinned(count)
        return self.kept(rows), f" {len(rows):,} of {count:,} rows, at random." * (len(rows) < count)

    def missing_note(self, places: Sequence[int]) -> str:
        """Words for the title, if some rows cannot be drawn for lack of a cell in these columns."""
        missing = np.isnan(self.y[:, places]).any(1)
        return f" Missing: {counted(self.rows.weights[missing].sum(), 'row')}." * bool(missing.any())

    def column(self, place: int) -> "PlotSubject":
        """One of a table's models, on the rows in which its cells are not missing."""
        column = self.columns[place]
        ends = np.cumsum([len(part.model.layout.angles()) for part in self.columns])
        values = np.split(self.values, ends, axis=1)[place]
        cells = self.rows.y[:, column.at]
        rows = Data(cells.reshape(len(cells), *column.shape), column.x(self.rows.x), self.rows.weights)
        subject = self._replace(model=column.model, values=values, rows=rows, name=str(column.key), fit=None)
        return subject.kept(~np.isnan(cells).all(1))

    def densities(self, y: np.ndarray, x: Covariates = None) -> np.ndarray:
        """Each component's density at these scalars, times its proportion. It is zero outside the support."""
        schema = Schema(shape=self.rows.y.shape[1:], x=self.rows.x)
        return self.proportions[:, None] * np.exp(prediction.log_prob(self.model, self.values, y, x, schema))

    def of_distribution(self, read: Callable[[Distribution], PyTree]) -> PyTree:
        """The arrays that `read` takes from each component's NumPyro distribution, if it has just one.

        It is traced, because NumPyro would refuse a concrete covariance that rounding has left asymmetric.
        """
        model = self.model
        likelihood = model.unrounded
        if not likelihood.has_distribution or self.rows.x is not None:
            return None
        each = jax.vmap(lambda values: read(likelihood.distribution(model.layout.unflatten(values), None)))
        with in_float64():
            return jax.device_get(compiled.closure(each, self.values)(self.values))

    def means(self, x: Covariates) -> np.ndarray | None:
        """Each component's mean of `y` at `x`, or None if there is none or the model cannot give it."""
        n = None if self.model.independent or x is not None else len(self.rows.y)
        schema = Schema(reading_of(self.model, self.rows.x), x=self.rows.x)
        try:
            if self.fit is not None and self.model.groupings:
                return self.fit.predict(x)[None]
            if forecasting.reads_observed(self.model, self.rows):
                return forecasting.means_of(self.model, self.values[0], self.rows, x, 0)[None]
            means = prediction.known_means(self.model, self.values, x, schema, n)
        except ModelError:
            return None
        return means if np.isfinite(means).any() else None


def subject_of(fit: Fit) -> PlotSubject:
    """The subject of a fit that has kept its dataset."""
    data = fit.dataset
    assert data is not None
    # A formula is too long for a legend, and the title gives it.
    label = short(fit.bound.name or "fit") if fit.schema.reading is None else "fitted mean"
    reading = fit.schema.reading
    name = "y" if reading is None else reading.response
    subject = PlotSubject(fit.bound, fit.estimates.values, np.ones(1), data, name, label)
    subject = subject._replace(fit=fit if fit.ok else None, places=np.arange(len(data.weights)))
    assert fit.sources is not None
    if fit.sources.parts[0].model.uncensored is not None:
        ends = np.column_stack(ends_of(data.y))
        finite = np.where(np.isfinite(ends), ends, 0).sum(1) / np.isfinite(ends).sum(1).clip(1)
        subject = subject._replace(rows=data._replace(y=finite), ends=ends)
        return subject.kept((data.weights > 0) & np.isfinite(ends).any(1))
    if (places := fit.bound.unrounded.exchangeable) is not None:
        (part,) = fit.bound.submodels
        table = fit.estimates.values[0, places]
        subject = PlotSubject(
            part.model, table[:, 1:], table[:, 0], part.data(data), name, label, places=subject.places
        )
    return subject.kept(data.weights > 0)


def weighted_quantiles(values: np.ndarray, weights: np.ndarray, levels: ArrayLike) -> np.ndarray:
    """The least values at which the weight so far reaches each level."""
    totals = pd.Series(weights).groupby(values).sum().cumsum()
    places = np.searchsorted(totals.to_numpy(), np.multiply(levels, totals.iloc[-1]))
    return totals.index.to_numpy()[np.minimum(places, len(totals) - 1)]
