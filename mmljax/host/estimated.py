"""What a result says of its parameters and its message, for one fit or for many."""

import copy
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

import jax
import numpy as np

from mmljax.core.binding import BoundModel
from mmljax.core.fisher.information import Route
from mmljax.core.fitter import Estimates
from mmljax.core.length import cell_edge
from mmljax.core.model import Model
from mmljax.core.nesting import nested
from mmljax.core.prior.scales import Scales
from mmljax.core.settings import cached_property
from mmljax.core.status import SUCCESSES, Status
from mmljax.host.data.schema import Schema
from mmljax.host.deterministic import Derived, derived
from mmljax.host.names import display_names, labels_of
from mmljax.host.presentation import Presented
from mmljax.host.records import code_names
from mmljax.host.sources import Sources
from mmljax.host.uncertainty.assessor import Assessor, unpacked

Number = TypeVar("Number", bound=float | np.ndarray)
Whole = TypeVar("Whole")
Flag = TypeVar("Flag")
Text = TypeVar("Text")

# Arrays of these share one string for each name, so a million statuses take 8 MB.
STATUS_NAMES = np.array([Status(code).name.lower() for code in range(len(Status))], object)


def read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Estimated(Presented, Generic[Number, Whole, Flag, Text]):
    """The fields of `Fit` and `Fits`. `estimates` has a leading axis, which a `Fit` drops on the way out."""

    # The model as it was at the fit. Every later call uses it, and never the user's functions.
    bound: BoundModel
    schema: Schema
    method: str
    estimates: Estimates
    route: Route
    observations: Number
    accuracy_cost: Number
    missing: dict[Hashable, Number] = field(default_factory=dict)
    # The datasets, from which intervals, fitted values and plots are worked out when they are asked for.
    sources: Sources | None = None
    is_partial: bool = False
    _is_single: ClassVar[bool] = False

    @cached_property
    def model(self) -> Model:
        """The user's model, or the one that a template built. It reads tables as the fit read them."""
        if self.schema.reading is None:
            return self.bound.source
        model = copy.copy(self.bound.source)
        model.reader = self.schema.reading
        return model

    def _out(self, array: np.ndarray) -> Any:
        return read_only(array)

    @cached_property
    def _ok(self) -> np.ndarray:
        return np.isin(self.estimates.status, SUCCESSES)

    @cached_property
    def _visible(self) -> np.ndarray:
        return self._ok | self.is_partial

    def _shown(self, array: np.ndarray) -> np.ndarray:
        """`array`, with NaN for the datasets that have no result."""
        return array if self._visible.all() else np.where(self._visible, array.T, np.nan).T

    def _by_name(self, elements: np.ndarray) -> dict[str, Any]:
        return nested(self._by_flat_name(elements), self.bound.params)

    def _by_flat_name(self, elements: np.ndarray) -> dict[str, np.ndarray]:
        parts = self.bound.layout.unflatten(read_only(elements))
        return {name: part[0] if self._is_single else part for name, part in parts.items()}

    @cached_property
    def _values(self) -> np.ndarray:
        return self._shown(self.estimates.values)

    @cached_property
    def uncertainty(self) -> Assessor:
        """The standard errors and intervals of the flattened values, for reports and plots."""
        return Assessor(self.bound, self.method, self.estimates, self.sources, np.ravel(self.observations))

    @cached_property
    def _stderr(self) -> np.ndarray:
        return self._shown(self.uncertainty.stderr)

    @property
    def params(self) -> dict[str, np.ndarray]:
        """The estimates, by name."""
        return self._by_name(self._values)

    @property
    def stderr(self) -> dict[str, np.ndarray]:
        """The standard errors, in the shapes of the estimates."""
        return self._by_name(self._stderr)

    @cached_property
    def _derived(self) -> dict[str, Derived]:
        if self.bound.deterministic is None or self.sources is None or np.isnan(self._values).any(1).all():
            return {}
        covariance = self.covariance.reshape(len(self._values), *self.covariance.shape[-2:])
        by_row = self._is_single
        return derived(self.bound, self.sources, self._values, self._stderr, covariance, by_row=by_row)

    @property
    def deterministic(self) -> dict[str, np.ndarray]:
        """A NumPyro program's deterministic sites, at the estimates. A batch omits those that read `x`."""
        return {name: self._masked(read_only(site.estimate)) for name, site in self._derived.items()}

    @property
    def deterministic_stderr(self) -> dict[str, np.ndarray]:
        """The standard errors of `deterministic`, by the delta method."""
        return {name: self._masked(read_only(site.stderr)) for name, site in self._derived.items()}

    @cached_property
    def widths(self) -> np.ndarray:
        """`precision`, with a row of flattened values for each dataset."""
        estimates = self.estimates
        edge = cell_edge(self.bound.layout.size)
        widths = estimates.stderr * edge if estimates.precision is None else estimates.precision
        return self._shown(np.where(np.isnan(estimates.length)[:, None], np.nan, widths))

    @property
    def precision(self) -> dict[str, np.ndarray]:
        """The width of the cell to which the message rounds each estimate. NaN where there is no message."""
        return self._by_name(self.widths)

    @property
    def parameter_counts(self) -> np.ndarray:
        """For each dataset, the number of free parameters that were fitted."""
        return np.broadcast_to(self.bound.layout.size, len(self.estimates.status))

    @property
    def names(self) -> list[str]:
        """What reports and frames call the scalar parameters, such as `sd`, `b[0]` and `mean[height]`."""
        return display_names(self.bound, self.schema.x, self.schema.columns)

    @property
    def labels(self) -> dict[str, list[Hashable]]:
        """For each parameter whose last axis runs over named columns or over categories, their names."""
        axes = labels_of(self.bound, self.schema.x, self.schema.columns)
        return {name: list(names[-1]) for name, names in axes.items() if -1 in names}

    @cached_property
    def covariance(self) -> np.ndarray:
        """`F⁻¹`, or for a region the posterior's covariance, in the coordinates of `fisher_information`."""
        covariance = unpacked(self.bound, self.estimates.covariance)
        return self._out(self._shown(self.uncertainty.with_posterior_covariance(covariance)))

    @cached_property
    def length(self) -> Number:
        """The message length in nits: `assertion + detail`. It is NaN for a method that has none."""
        return self._out(self._shown(self.estimates.length + self.accuracy_cost))

    @cached_property
    def assertion(self) -> Number:
        """The length of the first part, which states the estimate."""
        return self._out(self._shown(self.estimates.length - self.estimates.detail))

    @cached_property
    def detail(self) -> Number:
        """The length of the second part, which states the data."""
        return self._out(self._shown(self.estimates.detail + self.accuracy_cost))

    @cached_property
    def mml87(self) -> Number:
        """The bare MML87 formula at `params`."""
        return self._out(self._shown(self.estimates.mml87 + self.accuracy_cost))

    @cached_property
    def length_error(self) -> Number:
        """The Monte Carlo standard error of `length`."""
        return self._out(self._shown(np.where(np.isnan(self.estimates.length), np.nan, self.estimates.error)))

    @cached_property
    def log_likelihood(self) -> Number:
        """At `params`, as a log-density. Less `accuracy_cost`, it is the log-probability of the cells."""
        return self._out(self._shown(self.estimates.log_likelihood))

    @cached_property
    def ok(self) -> Flag:
        """Whether the fit reached a minimum."""
        return self._out(self._ok)

    @cached_property
    def status(self) -> Text:
        """How the fit ended: "ok", "boundary", or the reason that it failed."""
        return self._out(STATUS_NAMES[self.estimates.status])

    @cached_property
    def code(self) -> Text:
        """The code whose length is reported: "mml87", "region", the model's own, or "none"."""
        return self._out(np.where(self._ok, code_names(self.bound, self.estimates), "none"))

    @property
    def scales(self) -> Scales | None:
        """What the prior took from the data, or None if the model has no `scales`."""
        return jax.tree.map(self._out, self.estimates.scales)

    @property
    def resolution(self) -> float | np.ndarray | None:
        """For a mixture, what limits a component's width in each column: `accuracy`, or else inferred."""
        if self.bound.unrounded.exchangeable is None:
            return None
        accuracy = self.schema.accuracy
        inferred = self.estimates.scales["resolution"]
        return self._out(inferred if accuracy is None else np.broadcast_to(accuracy, inferred.shape))

    @cached_property
    def steps(self) -> Whole:
        """The steps that the optimiser took."""
        return self._out(self.estimates.steps)

    @cached_property
    def undetermined(self) -> Any:
        """A tuple of the names of the scalar parameters that the data leave near their prior."""
        flags = self.uncertainty.undetermined
        names = np.array(self.names if flags.any() else [], object)
        tuples = np.empty(len(flags), object)
        tuples.fill(())
        for row in np.flatnonzero(flags.any(1)):
            tuples[row] = tuple(names[flags[row]])
        return self._out(tuples)

    def interval(self, level: float = 0.95) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """`(low, high)` for each parameter, element by element, inside its space.

        An angle's interval runs anticlockwise from `low` to `high`, so `low > high` if it passes through π.
        """
        low, high = (self._by_flat_name(self._shown(end)) for end in self.uncertainty.ends(level))
        return nested({name: (low[name], high[name]) for name in low}, self.bound.params)

    def _masked(self, array: np.ndarray) -> np.ndarray:
        # A model without parameters has no NaN among its values to mark a failed fit.
        shown = self._shown(array)
        return shown[0] if self._is_single else shown
