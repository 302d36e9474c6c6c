"""Each fit's uncertainty in all its parameters at once: as a normal approximation, or as posterior draws."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from mmljax.core.code import Code
from mmljax.core.likelihood.base import computed_now
from mmljax.core.model import Model
from mmljax.core.optimise.objective import Problem
from mmljax.core.programs import compiled
from mmljax.core.settings import cached_property, in_float64
from mmljax.core.status import SUCCESSES, Status
from mmljax.core.typing import PyTree
from mmljax.core.uncertainty.normal import NormalApproximation, by_length, by_tangents, charted
from mmljax.core.uncertainty.profile import off_the_edge
from mmljax.host.uncertainty.assessor import PROFILE_LANES, Assessor, Run, unpacked
from mmljax.host.uncertainty.intervals import normal_quantile

# With more rows than this, what a region leaves vague hardly moves a prediction, and sampling is slow.
MANY_ROWS = 2000


def roots_of(model: Model, values: np.ndarray, stderr: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Square roots of the flattened values' covariances, with their correlations and the stated errors."""
    layout = model.layout
    embeddings = computed_now(jax.vmap(lambda values: layout.embedding(layout.unflatten(values))), values)
    is_known = np.isfinite(covariance).all((1, 2))[:, None, None]
    with np.errstate(invalid="ignore", divide="ignore"):
        scales = np.sqrt(np.diagonal(covariance, 0, 1, 2))[..., None]
        variances, axes = np.linalg.eigh(
            np.where(is_known, np.nan_to_num(covariance / scales / scales.mT), 0)
        )
        roots = embeddings @ (scales * axes * np.sqrt(np.maximum(variances, 0))[:, None])
        sizes = np.linalg.norm(roots, axis=2, keepdims=True)
        return np.where(is_known, np.where(sizes > 0, roots / sizes, 0) * stderr[..., None], np.nan)


def _stated(problem: Problem, values: Array, roots: Array) -> NormalApproximation:
    return jax.vmap(lambda values, root: by_tangents(problem.layout, values, root))(values, roots)


class Approximated(NamedTuple):
    """Some fits, each with a `NormalApproximation`, or else with draws of its flattened values."""

    positions: np.ndarray
    each: PyTree


@dataclass(frozen=True, eq=False)
class Approximations:
    """Each part is worked out when it is first asked for, and has no entry for a fit that failed."""

    assessor: Assessor

    @property
    def method(self) -> str:
        """That of the `Problem` in whose layout the approximations are."""
        return "ml" if self.assessor.method == "ml" else "mml"

    @cached_property
    def succeeded(self) -> np.ndarray:
        return np.isin(self.assessor.estimates.status, SUCCESSES)

    @cached_property
    def is_drawn(self) -> np.ndarray:
        """Which fits no normal describes: at an edge or a wall, or with a vague region or no covariance."""
        assessor = self.assessor
        fits = assessor.estimates
        code = assessor.model.code
        if isinstance(code, Code) and code.packing is None and assessor.sources is not None:
            # A model brings its own code because the curvature does not describe it.
            return self.succeeded & ~self.is_stated
        if not assessor.has_formula or assessor.has_copies:
            return np.zeros(len(fits.status), bool)
        is_drawn = (fits.status == Status.BOUNDARY) | assessor.is_sampled
        # Few groups leave a variance vague, however many rows they have.
        is_small = (assessor.observations <= MANY_ROWS) | bool(assessor.model.groupings)
        is_vague = assessor.interior & fits.region & is_small
        if is_vague.any():
            with in_float64():
                is_vague[assessor.of_regions(normal_quantile(0.95))[1]] = False
        return (is_drawn | is_vague) & self.succeeded

    @cached_property
    def is_stated(self) -> np.ndarray:
        """Which fits have a code that states their covariance, or relabelled copies of each peak."""
        assessor = self.assessor
        if assessor.has_formula and not assessor.has_copies:
            return np.zeros(len(self.succeeded), bool)
        return self.succeeded & np.isfinite(self.covariance).all((1, 2))

    @cached_property
    def covariance(self) -> np.ndarray:
        assessor = self.assessor
        return assessor.with_posterior_covariance(unpacked(assessor.model, assessor.estimates.covariance))

    def by_covariance(self, positions: np.ndarray) -> NormalApproximation:
        assessor = self.assessor
        values = assessor.estimates.values[positions]
        covariance = self.covariance[positions]
        stderr = assessor.stderr[positions]
        with in_float64():
            roots = roots_of(assessor.model, values, stderr, covariance)
            return jax.device_get(compiled(_stated, Problem(assessor.model, self.method))(values, roots))

    def _by_length(self, positions: np.ndarray) -> NormalApproximation:
        values = self.assessor.estimates.values

        def work(run: Run, some: np.ndarray) -> PyTree:
            return run(by_length, some, values[some], lanes=PROFILE_LANES, brief=True)

        return self.assessor.over(positions, work)

    def draws(self, positions: np.ndarray) -> np.ndarray:
        """Posterior draws, which are NaN where no sampler can be trusted.

        At an edge the likelihood alone may have no finite mass, so there every method has the prior.
        """
        assessor = self.assessor
        fits = assessor.estimates
        on_edge = (fits.status[positions] == Status.BOUNDARY) & ~assessor.is_sampled[positions]
        # A fit that has no covariance to start from is sampled as one at an edge is.
        on_edge |= not assessor.has_formula and ~self.is_stated[positions]
        with_prior = replace(assessor, method="mml")

        def inside(run: Run, some: np.ndarray) -> PyTree:
            values = run(off_the_edge, some, fits.values[some], np.ones(len(some)), brief=True)
            return run(charted, some, values, brief=True)

        parts = []
        with in_float64():
            if (~on_edge).any():
                parts.append(assessor.with_draws(positions[~on_edge]))
            if on_edge.any():
                parts.append(with_prior.sampled(positions[on_edge], keeps_draws=True, charts=inside))
        draws = np.concatenate([np.where(part.trusted[:, None, None], part.draws, np.nan) for part in parts])
        return draws[np.argsort(on_edge, kind="stable").argsort()]

    @cached_property
    def drawn(self) -> Approximated:
        positions = np.flatnonzero(self.is_drawn)
        return Approximated(positions, self.draws(positions) if len(positions) else np.zeros(0))

    @cached_property
    def parts(self) -> list[Approximated]:
        stated = np.flatnonzero(self.is_stated)
        others = np.flatnonzero(self.succeeded & ~self.is_stated & ~self.is_drawn)
        parts = [self.drawn] if self.is_drawn.any() else []
        if len(stated):
            parts.append(Approximated(stated, self.by_covariance(stated)))
        if len(others):
            with in_float64():
                parts.append(Approximated(others, self._by_length(others)))
        return parts
