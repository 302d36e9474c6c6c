"""`cluster` reads the data, chooses between their density and their cells, and returns a `Clustering`."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import logsumexp
from threadpoolctl import threadpool_limits

from mmljax.core.binding import bind, up_to_date
from mmljax.core.dataset import Data, distinct_rows, tree_take
from mmljax.core.errors import DataError, FitError, ModelError
from mmljax.core.fisher.information import Route
from mmljax.core.mixture.fitter import MixturePrograms, estimates_of, find_scales, padded
from mmljax.core.mixture.model import Mixture
from mmljax.core.mixture.prior import requirements
from mmljax.core.model import Model
from mmljax.core.optimise.objective import Problem
from mmljax.core.prior.scales import NOT_FINITE
from mmljax.core.region.promises import SLACK
from mmljax.core.rounding.cells import AGREES, MATERIAL
from mmljax.core.settings import in_float64
from mmljax.core.status import EXPLANATIONS, MODEL_FAULTS, SUCCESSES, Status
from mmljax.host.audit.likelihood import refuse_faults
from mmljax.host.data.accuracy import Cells, cells_of, too_coarse
from mmljax.host.data.datasets import one_dataset
from mmljax.host.data.schema import Schema
from mmljax.host.fitters.pipeline import is_contradicted
from mmljax.host.fitting import whole_number
from mmljax.host.names import display_names
from mmljax.host.presentation import Presented
from mmljax.host.prior_mass import prior_defect
from mmljax.host.results import Fit
from mmljax.host.runtime.engine import Engine
from mmljax.host.sources import Sources
from mmljax.searches.clusters.search import FittedMixture, Proposals, Search, search


def responsibilities_of(proposals: Proposals, mixture: FittedMixture, data: Data) -> np.ndarray:
    """For each of any rows, the probability that it belongs to each component, in their order."""
    with in_float64():
        responsibilities = proposals.on(padded(data)).responsibilities(mixture.components)
    return responsibilities[mixture.order, : len(data.weights)].T


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Clustering(Presented):
    """The result of `cluster`. Print it for a table of the components.

    The components are in order of their first parameter.

    Attributes:
        k: The number of components.
        weights: Their proportions.
        components: The parameters of each, by name.
        responsibilities: For each row, the probability that it belongs to each component.
        length: The message length in nits. It is that of `mixture(component, k)`, and `k log 2` to state `k`.
        lengths: The shortest found for each `k` that was tried. For a loser it is an upper bound.
        resolution: What limits a component's width in each column: `accuracy`, or else inferred.
        missing: For each column of a table, the number of its missing cells.
        is_capped: Whether `k` is `max_components`, so that more components might have been better.
    """

    k: int
    weights: np.ndarray
    components: list[dict[str, np.ndarray]]
    responsibilities: np.ndarray
    length: float
    lengths: dict[int, float]
    resolution: float | np.ndarray
    missing: dict[Hashable, float]
    is_capped: bool
    _proposals: Proposals
    _best: FittedMixture
    _schema: Schema
    _accuracy_cost: float

    @property
    def labels(self) -> np.ndarray:
        """The likeliest component of each row, or -1 for a row of weight zero, which was not read."""
        return np.where(np.isnan(self.responsibilities[:, 0]), -1, self.responsibilities.argmax(1))

    @property
    def limited(self) -> list[int]:
        """The components whose width is set by `resolution`, and not by their rows."""
        return np.flatnonzero(self._best.result.last.is_limited[self._best.order]).tolist()

    @property
    def sizes(self) -> np.ndarray:
        """Each component's share of the rows, in rows."""
        return np.asarray(self._best.result.last.counts)[self._best.order]

    @property
    def precision(self) -> np.ndarray:
        """For each component, the widths to which the message states its weight and flattened parameters.

        They follow from the information in its share of the rows. Where components overlap that is finer than
        the standard errors suggest, since those allow for not knowing which rows are whose.
        """
        return self.fit.widths[0, self._places]

    @cached_property
    def distinct_labels(self) -> np.ndarray:
        """The likeliest component of each row of `fit.dataset`, which are sorted and have repeats merged."""
        return responsibilities_of(self._proposals, self._best, self._proposals.data).argmax(1)

    @property
    def _component(self) -> Model:
        return self._proposals.programs.problem.model

    @cached_property
    def model(self) -> Mixture:
        """The mixture that was chosen."""
        return Mixture(self._component, self.k)

    @property
    def _places(self) -> np.ndarray:
        return np.asarray(self.model.unrounded.exchangeable)

    @cached_property
    def fit(self) -> Fit:
        """The same estimates as a `Fit` of `model`, with standard errors. Its length does not state `k`."""
        programs = self._proposals.programs
        rows = self._proposals.data
        with in_float64():
            bound = bind(self.model, rows)
            result = tree_take(self._best.result, None)
            estimates = estimates_of(programs, self._proposals.engine, self.model, result)
        scales = programs.problem.scales | {"several": np.full(1, float(self.k > 1))}
        return Fit(
            bound=bound,
            schema=self._schema,
            method="mml",
            estimates=estimates._replace(scales=scales),
            route=Route.OWN,
            observations=float(rows.weights.sum()),
            accuracy_cost=self._accuracy_cost,
            missing=self.missing,
            sources=Sources.of_merged(bound, rows),
        )

    def _new_rows(self, y: object, x: object) -> Data:
        with in_float64():
            return self._schema.new_data(y, x, within=self._component)

    def assign(self, y: object, x: object = None) -> np.ndarray:
        """For each new row, the probability that it belongs to each component. `argmax(1)` gives labels."""
        return responsibilities_of(self._proposals, self._best, self._new_rows(y, x))

    def log_prob(self, y: object, x: object = None) -> np.ndarray:
        """The log-density of each new row under the mixture."""
        data = self._new_rows(y, x)
        with in_float64():
            logs = self._proposals.by_density().on(padded(data)).log_joint(self._best.components)
        return logsumexp(logs[:, : len(data.weights)], axis=0)

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """A row for each component and scalar parameter: its estimate, standard error and interval."""
        frame = self.fit.to_frame(level).iloc[self._places.ravel()].reset_index(drop=True)
        names = display_names(self._component, self._schema.x, self._schema.columns)
        frame["parameter"] = ["weight", *names] * self.k
        frame.insert(0, "component", np.repeat(np.arange(self.k), self._places.shape[1]))
        return frame

    def __repr__(self) -> str:
        return f"Clustering(k={self.k}, length={self.length:.3f})"


class _Request(NamedTuple):
    """What the user asked for. `rows` are distinct, and are not padded."""

    component: Model
    rows: Data
    seed: int
    max_components: float


def _set_up(request: _Request, accuracy: np.ndarray | None, *, by_cells: bool) -> tuple[Proposals, str]:
    """The programs for these data, and the first requirement that the data fail, if any."""
    component = request.component
    rows = padded(request.rows, by_cells=by_cells)
    engine = Engine.of_dataset(rows, request.seed)
    only = np.zeros(1, int)
    scales, is_unmet = find_scales(engine, component, only, accuracy if by_cells else None)
    problem = Problem(component, "mml", careful=False, scales=scales)
    programs = MixturePrograms.set_up(engine, problem, only, accuracy, by_cells)
    fault = [*requirements(component), NOT_FINITE][is_unmet.argmax()] if is_unmet.any() else ""
    return Proposals(programs, request.seed, rows), fault


def _search(request: _Request, proposals: Proposals, fault: str = "") -> Search:
    scales = tree_take(proposals.programs.problem.scales, 0)
    if fault:
        unclear = np.flatnonzero(scales["unclear"]).tolist() if scales["unclear"].size > 1 else []
        which = f" The columns with few values are at the positions {unclear}." if unclear else ""
        raise DataError(f"The model cannot be fitted to these data: {fault}.{which}")
    defect = prior_defect(request.component, request.component.scales and scales)
    if defect:
        raise ModelError(
            f"{defect} The number of classes can be chosen only under a proper, normalised prior."
        )
    # The search has a thread on every core. With those of BLAS as well, it takes twice as long.
    with threadpool_limits(1, "blas"):
        return search(proposals, request.max_components)


def _on_inferred_grid(request: _Request) -> Search:
    """Search by the density, and again by the cells of any grid if their probabilities differ from it."""
    searched = _search(request, *_set_up(request, None, by_cells=False))
    programs = searched.proposals.programs
    grid = np.asarray(programs.resolution.width * programs.resolution.on_grid)[0, ...]
    if not (searched.best.status in SUCCESSES and grid.any()):
        return searched
    if searched.best.status is Status.BOUNDARY or searched.coarseness(grid).length > SLACK:
        rows = padded(request.rows, by_cells=True)
        programs = programs._replace(by_cells=True, row_count=len(rows.weights))
        return _search(request, Proposals(programs, request.seed, rows))
    return searched


def _to_accuracy(request: _Request, cells: Cells) -> Search:
    """Search by the density if it agrees with the cells' probabilities, and otherwise by those."""
    proposals, fault = _set_up(request, cells.widths, by_cells=False)
    # Components are narrower than the whole, so if that is too coarse the first search can be spared.
    if not fault and proposals.coarseness(proposals.pooled_start(), cells.widths).worst <= AGREES:
        searched = _search(request, proposals)
        if searched.best.status in SUCCESSES and searched.coarseness(cells.widths).worst <= AGREES:
            return searched
    searched = _search(request, *_set_up(request, cells.widths, by_cells=True))
    if searched.best.status in SUCCESSES:
        widths = cells.not_integrated(proposals.data.y[None])[0]
        if searched.coarseness(widths).worst > MATERIAL:
            raise too_coarse()
    return searched


def _raise_unless_fitted(best: FittedMixture, rows: Data) -> None:
    status = best.status
    values = rows.weights.sum() * rows.y[0].size
    if status in SUCCESSES and is_contradicted(best.length, best.result.last.cost, values):
        status = Status.IMPLAUSIBLE
    if status in MODEL_FAULTS:
        raise ModelError(f"In this model {EXPLANATIONS[status]}.")
    if status in SUCCESSES:
        return
    cells = rows.y.reshape(len(rows.y), -1)
    constant = np.flatnonzero(np.nanmin(cells, 0) == np.nanmax(cells, 0))
    if len(constant):
        which = f"Column {constant[0]} of `y`" if cells.shape[1] > 1 else "`y`"
        raise DataError(f"{which} is constant, so nothing limits how narrow a class can be. Pass `accuracy`.")
    unsettled = "they did not settle. Try another `seed`, or pass the data's `accuracy`"
    cause = unsettled if status is Status.MAX_STEPS else EXPLANATIONS[status]
    raise FitError(f"The fit of {best.k} classes failed ({status.name.lower()}): {cause}.")


def cluster(
    component: Model,
    y: object,
    x: object = None,
    *,
    max_components: int | None = None,
    accuracy: object = None,
    weights: object = None,
    seed: int = 0,
) -> Clustering:
    """Find the mixture of copies of `component`, and their number, that gives the shortest message.

    Components are split, merged and deleted until no move helps. The order of the rows changes nothing.

    Args:
        component: Any model of independent rows, with a proper prior.
        max_components: The most components to consider. There is no limit by default.
        accuracy: The width to which continuous data are recorded: one number, or one for each column. By
            default it is inferred from the data, so that no component collapses onto a repeated value.
        y, x, weights: As for `fit`.
        seed: For the starts.

    Raises:
        DataError, ModelError, FitError: With the cause.
    """
    most = math.inf if max_components is None else whole_number(max_components, "max_components", 1)
    with in_float64(), up_to_date(component):
        datasets = one_dataset(component, y, x, weights)
        component = datasets.model
        group = datasets.groups[0]
        schema = datasets.schema(accuracy)
        Mixture.check_component(component)
        # This raises if the component has no route to its Fisher information.
        component.route(group.example.x)
        cost = float(datasets.accuracy_cost(accuracy)[0])
        cells = cells_of(group, schema.accuracy)
        request = _Request(component, distinct_rows(group.example), whole_number(seed, "seed", 0), most)
        searched = _on_inferred_grid(request) if cells is None else _to_accuracy(request, cells)
        proposals = searched.proposals
        best = searched.best
        thetas = [component.layout.unflatten(values) for values in best.result.values[best.order]]
        proportions = np.exp(best.components.log_weights[best.order])
        refuse_faults(component, thetas[proportions.argmax()], proposals.data)
        _raise_unless_fitted(best, proposals.data)
    given = tree_take(group.example, slice(group.own_rows(0)))
    responsibilities = responsibilities_of(proposals, best, given)
    impossible = np.flatnonzero(np.isnan(responsibilities).any(1) & (given.weights > 0))
    if len(impossible):
        raise DataError(
            f"Row {impossible[0]} of `y` has a probability of zero in every class, so it cannot be stated. "
            "Correct the data, or choose a component whose support holds them."
        )
    # A row of weight zero was not read.
    responsibilities[given.weights == 0] = np.nan
    return Clustering(
        k=best.k,
        weights=proportions,
        components=[{name: value[()] for name, value in theta.items()} for theta in thetas],
        responsibilities=responsibilities,
        length=best.length + cost,
        lengths={k: searched.by_k[k].length + cost for k in sorted(searched.by_k)},
        resolution=np.asarray(proposals.programs.resolution.width)[0],
        missing={name: float(counts[0]) for name, counts in datasets.missing.items()},
        is_capped=best.k == most,
        _proposals=proposals,
        _best=best,
        _schema=schema,
        _accuracy_cost=cost,
    )
