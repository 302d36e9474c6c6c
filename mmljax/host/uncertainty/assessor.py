"""Choosing, for each fit, the method that gives its standard errors and intervals, and running it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from scipy.interpolate import make_interp_spline

from mmljax.core.code import CodeInfo
from mmljax.core.dataset import Data, tree_set, tree_take
from mmljax.core.errors import ModelError
from mmljax.core.fitter import Estimates
from mmljax.core.model import Model
from mmljax.core.optimise.objective import Problem, has_wide_fisher
from mmljax.core.programs import compiled
from mmljax.core.settings import cached_property, in_float64
from mmljax.core.status import SUCCESSES, Status
from mmljax.core.typing import PyTree
from mmljax.core.uncertainty.geometry import by_curvature, chart_at, is_discrete
from mmljax.core.uncertainty.posterior import SCORES, Spread, by_chains, by_importance
from mmljax.core.uncertainty.profile import marginals, off_the_edge
from mmljax.host.fitters.modes import KEPT
from mmljax.host.runtime.devices import in_parallel
from mmljax.host.runtime.engine import Engine, Kernel
from mmljax.host.sources import ChunkSource, Sources
from mmljax.host.uncertainty.intervals import SIDES, in_spaces, is_on_edge, normal_quantile, reaching
from mmljax.host.uncertainty.profile_ends import ends_of, profile_ends

# With this many values for each parameter, the estimates use up too little information to matter.
AMPLE = 6
# A fit's own standard errors stand unless a closer look finds them out by this factor, which is well beyond
# the Monte Carlo error of a posterior's.
WIDER = 1.1
# The data leave a parameter near its prior if they leave it this share of its width: well under the 0.71 that
# each of two terms keeps when only their sum is known.
NEAR_PRIOR = 0.6
# A vague prior moves an end by less than this share of its interval. A profile that is further from the
# posterior has missed some of it.
NEAR_POSTERIOR = 0.35

# Profiles take different numbers of steps, so few datasets take them together.
PROFILE_LANES = 32
# On a CPU, sampling is shared among the threads in tasks of this many datasets.
SAMPLING_TASK = 64

# The draws of the regions' posteriors are kept for up to this many values in all, which take 32 MB.
KEPT_VALUES = 2**12

# The largest covariance that is built on demand: that of one fit of 11,000 parameters.
COVARIANCE_BYTES = 10**9


# `Engine.run` for one problem, called as `(kernel, positions, *arguments)`. `also` is any other static ones.
Run = Callable[..., PyTree]
Work = Callable[[Run, np.ndarray], PyTree]


def unpacked(model: Model, stored: np.ndarray) -> np.ndarray:
    """A matrix for each fit. A model's own code may have packed them, or stored none."""
    p = model.layout.size
    if stored.shape[2] >= p:
        return stored
    if model.code is None or model.code.packing is None:
        raise ModelError("The covariance of so many parameters is not stored. Use `stderr`.")
    size = 8 * len(stored) * p**2
    if size > COVARIANCE_BYTES:
        raise ModelError(
            f"The covariance of {p:,} parameters would take {size / 1e9:,.1f} GB. Use `stderr`"
            + (", or the covariance of one fit at a time." if len(stored) > 1 else ".")
        )
    with in_float64():
        return np.asarray(compiled.closure(jax.vmap(model.code.packing.unpack), stored)(stored))


def _at_scores(quantiles: np.ndarray | jax.Array, scores: np.ndarray) -> np.ndarray:
    """Quantiles between and beyond those that were kept, with the scores on the first axis."""
    return np.moveaxis(quantiles @ make_interp_spline(SCORES, np.eye(len(SCORES)), k=1)(scores).T, -1, 0)


@dataclass(frozen=True, eq=False)
class Assessor:
    """The uncertainty of a batch of fits. Each part is worked out when it is first asked for.

    Attributes:
        sources: The datasets. Without them, the fits' own normal approximations stand.
        observations: The sum of each dataset's weights.
        in_thread: Whether the caller is already one of several threads. If not, it works on every core.
    """

    model: Model
    method: str
    estimates: Estimates
    sources: Sources | None
    observations: np.ndarray
    in_thread: bool = False
    _ends: dict[float, np.ndarray] = field(default_factory=dict)

    def over(self, positions: np.ndarray, work: Work, most: int = 0) -> PyTree:
        """`work(run, some)` on every core, for the fits at `positions`.

        A core takes at `most` so many at once. A card takes a whole chunk's, as it is no quicker with fewer.
        """
        sources = self.sources
        assert sources is not None
        method = "ml" if self.method == "ml" else "mml"
        by_cells = self.estimates.by_cells
        by_cells = np.zeros(len(sources.rows), bool) if by_cells is None else by_cells

        def perform(task: tuple[ChunkSource, np.ndarray]) -> PyTree:
            source, chosen = task
            model = source.fitted_model(by_cells[chosen[0]])
            engine = Engine(source.read(), source.shape, 0)
            # The scales are known, so no program need find them again.
            by_row = np.zeros(source.count, int)
            by_row[sources.rows[chosen]] = chosen
            problem = Problem(model, method, careful=False, scales=tree_take(self.estimates.scales, by_row))

            def run(
                kernel: Kernel, some: np.ndarray, *arguments: PyTree, also: tuple = (), **how: Any
            ) -> PyTree:
                if engine.known(problem, has_wide_fisher):
                    how["lanes"] = 1
                return engine.run(kernel, (problem, *also), sources.rows[some], *arguments, **how)

            return work(run, chosen)

        tasks = [
            (source, part)
            for kind in (False, True)
            for source, chosen in sources.grouped(positions[by_cells[positions] == kind])
            for part in np.split(
                chosen, [] if source.shape.for_card or not most else range(most, len(chosen), most)
            )
        ]
        order = np.argsort(np.concatenate([chosen for _, chosen in tasks]))
        parts = (map if self.in_thread else in_parallel)(perform, tasks)
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[order], *parts)

    def _charts(self, run: Run, some: np.ndarray) -> PyTree:
        covariance = unpacked(self.model, self.estimates.covariance[some])
        return run(chart_at, some, self.estimates.values[some], covariance, lanes=1, brief=True)

    def sampled(
        self,
        positions: np.ndarray,
        *,
        prior_only: bool = False,
        keeps_draws: bool = False,
        charts: Work | None = None,
    ) -> Spread:
        """The posteriors' spreads: by importance sampling, or by Markov chains where that is not trusted."""
        fits = self.estimates

        def kept(run: Run, some: np.ndarray) -> Spread:
            spread = work(run, some)
            return spread if keeps_draws else spread._replace(draws=None)

        def work(run: Run, some: np.ndarray) -> Spread:
            # Sampling starts from each fit's region, or else from its normal approximation.
            if not charts and fits.pieces is not None and (fits.region & ~self.is_sampled)[some].all():
                pieces = jax.tree.map(lambda *parts: np.stack(parts), *fits.pieces[some])
            else:
                starts = (charts or self._charts)(run, some)
                pieces = jax.tree.map(lambda leaf: np.repeat(leaf[:, None], KEPT, 1), starts)
            given = fits.values[some], pieces, np.full(len(some), prior_only)
            # A singular `F` marks a hierarchy, whose funnel can hold mass that no importance draw reaches.
            regular = np.isfinite(fits.mml87[some]) | ~fits.region[some]
            if prior_only or not regular.any():
                return run(by_chains, some, *given, lanes=1)
            spread = run(by_importance, some, fits.values[some], pieces, lanes=1)
            doubted = np.flatnonzero(~(spread.trusted & regular))
            if len(doubted):
                tree_set(spread, doubted, run(by_chains, some[doubted], *tree_take(given, doubted), lanes=1))
            return spread

        return self.over(positions, kept, SAMPLING_TASK)

    def _profiled(self, positions: np.ndarray, z: float) -> tuple[np.ndarray, np.ndarray]:
        """The unconstrained ends, with the axes (end, dataset, element); and which profiles closed."""
        assert self.sources is not None
        # The shape decides, and not the number of fits, so that no rounding depends on a study's chunks.
        is_large = any(part.shape.is_large or part.shape.for_card for part in self.sources.parts)

        def work(run: Run, some: np.ndarray) -> PyTree:
            values = self.estimates.values[some]
            zs = np.full(len(some), z)
            edge = self.estimates.status[some] == Status.BOUNDARY
            if edge.any():
                values[edge] = run(off_the_edge, some[edge], values[edge], zs[edge], brief=True)
            if is_large:
                return run(profile_ends, some, values, zs, lanes=PROFILE_LANES, brief=True)
            walks = run(marginals, some, values, zs, lanes=PROFILE_LANES, brief=True)
            return ends_of(walks, z), walks.closed

        ends, closed = self.over(positions, work)
        return np.moveaxis(ends, -1, 0), closed

    def _by_curvature(self, run: Run, some: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        fits = self.estimates
        return run(by_curvature, some, fits.values[some], fits.covariance[some], brief=True)

    @property
    def _example(self) -> Data:
        """The form of a dataset. The others differ from it only in their number of rows."""
        assert self.sources is not None
        part = self.sources.parts[0]
        data = part.unchecked(0, 1).select(0).data
        return data if part.model.uncensored is None else part.model.submodels[0].data(data)

    @property
    def has_formula(self) -> bool:
        """Whether the dense formula describes the fits. If not, their code states their uncertainty."""
        code = self.model.code
        is_dense = code is None or (isinstance(code, CodeInfo) and code.is_dense)
        return self.sources is not None and self.model.layout.size > 0 and is_dense

    @cached_property
    def interior(self) -> np.ndarray:
        """Which fits can be looked at more closely."""
        inside = (self.estimates.status == Status.OK) & ~is_on_edge(self.estimates).all(1)
        return inside & self.has_formula & ~self.is_sampled & (not self.has_copies)

    @property
    def has_copies(self) -> bool:
        """Whether the posterior has relabelled copies of each peak, into which a profile would stray."""
        return self.model.unrounded.state_places is not None

    @cached_property
    def is_sampled(self) -> np.ndarray:
        """Which fits have drawn from their posteriors already."""
        sampled = self.estimates.sampled
        return np.zeros(len(self.estimates.status), bool) if sampled is None else sampled.astype(bool)

    @cached_property
    def _regions(self) -> np.ndarray:
        return np.flatnonzero(self.interior & self.estimates.region)

    @cached_property
    def _posterior(self) -> Spread:
        """The spread of each region's posterior. It is NaN where no sampler could be trusted."""
        spread = self.sampled(
            self._regions, keeps_draws=self.estimates.values[self._regions].size <= KEPT_VALUES
        )
        for part in (spread.stderr, spread.covariance, spread.quantiles):
            part[~spread.trusted] = np.nan
        return spread

    def with_draws(self, positions: np.ndarray) -> Spread:
        """`sampled`, with its draws. Those of the regions may be at hand already."""
        if (
            np.isin(positions, self._regions).all()
            and self.estimates.values[self._regions].size <= KEPT_VALUES
        ):
            return tree_take(self._posterior, np.searchsorted(self._regions, positions))
        return self.sampled(positions, keeps_draws=True)

    @property
    def unsampled(self) -> int:
        """The number of regions whose posterior no sampler could be trusted with."""
        return int((~self._posterior.trusted).sum()) if len(self._regions) else 0

    @cached_property
    def _misjudged(self) -> np.ndarray:
        """Which of the regions are not as wide as their posteriors."""
        if not len(self._regions):
            return np.zeros(0, bool)
        stated = self.estimates.stderr[self._regions]
        sampled = self._posterior.stderr
        return ~((sampled <= WIDER * stated) & (stated <= WIDER * sampled)).all(1)

    def _scarce(self) -> np.ndarray:
        """The fits by the dense formula that have few values for each parameter."""
        if not self.has_formula or self.model.code is not None or self.method not in {"mml", "mml87"}:
            return np.zeros(0, int)
        values = self.observations * np.prod(self._example.y.shape[1:])
        is_scarce = values < AMPLE * self.model.layout.size
        return np.flatnonzero(self.interior & ~self.estimates.region & is_scarce)

    @cached_property
    def _observed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """The fits whose `F` overstates their precision, with their standard errors and covariances."""
        fits = self.estimates
        positions = np.flatnonzero(np.isin(fits.status, SUCCESSES) & ~fits.region)
        if not (self.model.unrounded.has_observed_errors and self.has_formula and len(positions)):
            return None
        stderr, covariance = self.over(positions, self._by_curvature)
        unknown = np.flatnonzero(np.isnan(stderr).any(1) & (self.method != "ml"))
        if len(unknown):
            spread = self.sampled(positions[unknown])
            stderr[unknown[spread.trusted]] = spread.stderr[spread.trusted]
            covariance[unknown[spread.trusted]] = spread.covariance[spread.trusted]
        # On an edge there is no curvature to measure, and `F` still serves the other parameters.
        stands = np.isnan(stderr).any(1) & (fits.status[positions] == Status.BOUNDARY)
        return positions[~stands], stderr[~stands], covariance[~stands]

    @cached_property
    def stderr(self) -> np.ndarray:
        scarce = self._scarce()
        if not len(self._regions) and not len(scarce) and not self._observed:
            return self.estimates.stderr
        stderr = self.estimates.stderr.copy()
        if self._observed:
            stderr[self._observed[0]] = self._observed[1]
        if self._misjudged.any():
            stderr[self._regions[self._misjudged]] = self._posterior.stderr[self._misjudged]
        if len(scarce):
            errors = self.over(scarce, self._by_curvature)[0]
            stderr[scarce] = np.where(errors > WIDER * stderr[scarce], errors, stderr[scarce])
        return stderr

    def with_posterior_covariance(self, covariance: np.ndarray) -> np.ndarray:
        """The fits' own `covariance`, with the posterior's wherever a region's is not near that."""
        if self._observed:
            covariance = covariance.copy()
            covariance[self._observed[0]] = self._observed[2]
        if self._misjudged.any():
            covariance = covariance.copy()
            covariance[self._regions[self._misjudged]] = self._posterior.covariance[self._misjudged]
        return covariance

    @cached_property
    def undetermined(self) -> np.ndarray:
        """Of the values that `F` says nothing about, those that a region's data leave near their prior."""
        flags = self.estimates.undetermined
        places = np.flatnonzero(flags[self._regions].any(1))
        if not len(places):
            return flags
        positions = self._regions[places]
        scores = normal_quantile(0.9) * np.array([-1.0, 0.0, 1.0])
        low, median, high = _at_scores(self._posterior.quantiles[places], scores)
        prior = self.sampled(positions, prior_only=True).quantiles
        prior_low, _, prior_high = _at_scores(prior, scores)
        narrowed = high - low < NEAR_PRIOR * (prior_high - prior_low)
        moved = (median < prior[..., 0]) | (median > prior[..., -1])
        flags = flags.copy()
        flags[positions] &= ~narrowed & ~moved
        return flags

    def _of_minima(self, positions: np.ndarray, z: float, normal: np.ndarray) -> np.ndarray:
        """The unconstrained ends for fits at a minimum. `normal` are those of the normal approximation."""
        lines, closed = self._profiled(positions, z)
        # A profile that levels off or meets a bound leaves the interval to the prior, if there is one.
        unclosed = np.flatnonzero(~closed.all(1))
        if self.method != "ml" and len(unclosed):
            spread = self.sampled(positions[unclosed])
            replaced = ~closed[unclosed] & spread.trusted[:, None]
            sampled = _at_scores(spread.quantiles, z * SIDES.ravel())
            lines[:, unclosed] = np.where(replaced, sampled, lines[:, unclosed])
        return np.where(np.isnan(lines), normal, lines)

    def of_regions(self, z: float) -> tuple[np.ndarray, np.ndarray]:
        """The posterior's unconstrained ends, or the profile's; and the positions of those that are profiles.

        Small excesses over many parameters can call for a region in a regular model. A vague prior must then
        still give way.
        """
        lines = _at_scores(self._posterior.quantiles, z * SIDES.ravel())
        pieces = self.estimates.pieces
        if pieces is None or is_discrete(self.model, self._example):
            return lines, self._regions[:0]
        single = np.array([not np.ptp(chart.anchor, axis=0).any() for chart in pieces[self._regions]])
        regular = np.flatnonzero(single & np.isfinite(self.estimates.mml87[self._regions]))
        if len(regular):
            ends, closed = self._profiled(self._regions[regular], z)
            with np.errstate(invalid="ignore"):
                near = np.abs(ends - lines[:, regular]) < NEAR_POSTERIOR * np.ptp(lines[:, regular], axis=0)
            replaced = (closed & near.all(0)).all(1)
            regular = regular[replaced]
            lines[:, regular] = ends[:, replaced]
        return lines, self._regions[regular]

    @cached_property
    def rivalled(self) -> np.ndarray:
        """The positions of the fits that have other minima."""
        rivals = self.estimates.rivals
        return np.flatnonzero([] if rivals is None else rivals.astype(bool) & self.interior)

    def ends(self, level: float) -> np.ndarray:
        """The intervals of the flattened values, with the axes (end, dataset, element)."""
        z = normal_quantile(level)
        if z not in self._ends:
            # Only one level is kept, since a batch's intervals are as large as its estimates.
            self._ends.clear()
            with in_float64():
                self._ends[z] = self._ends_at(z)
        return self._ends[z]

    def _ends_at(self, z: float) -> np.ndarray:
        estimates = self.estimates
        # A model's own code may put an estimate exactly on an edge, where this is `inf - inf`.
        with np.errstate(invalid="ignore"):
            factors = (
                np.where(estimates.stderr > 0, self.stderr / estimates.stderr, 1) if self._observed else 1
            )
            lines = estimates.centre + z * SIDES * estimates.spread * factors
        # It may also state quantiles.
        places = dict(zip(self.model.layout.spaces, self.model.layout.elements, strict=True))
        for name, quantiles in (estimates.quantiles or {}).items():
            ends = _at_scores(quantiles.reshape(*quantiles.shape[:2], -1).mT, z * SIDES.ravel())
            np.copyto(lines[..., places[name]], ends, where=~np.isnan(ends))
        if len(self._regions):
            lines[:, self._regions] = self.of_regions(z)[0]
        minima = np.flatnonzero(self.interior & ~estimates.region)
        if len(minima):
            lines[:, minima] = self._of_minima(minima, z, lines[:, minima])
        if self.is_sampled.any():
            quantiles = np.stack([one.lines for one in estimates.sampled[self.is_sampled]])
            lines[:, self.is_sampled] = _at_scores(quantiles, z * SIDES.ravel())
        on_edge = is_on_edge(estimates) & ~self.is_sampled[:, None]
        edges = np.flatnonzero((estimates.status == Status.BOUNDARY) & ~self.is_sampled)
        if self.has_formula and not self.has_copies and len(edges):
            lines[:, edges] = self._profiled(edges, z)[0]
            on_edge[edges] = np.isnan(lines[:, edges]).any(0)
        # Maximum likelihood ignores the prior, and so the prior's bounds too.
        layout = self.model.layout if self.method == "ml" else self.model.prior_support.layout
        for position in self.rivalled:
            lines[:, position] = reaching(lines[:, position], estimates.rivals[position], z, layout.angles())
        return in_spaces(layout, estimates, lines, z, on_edge)
