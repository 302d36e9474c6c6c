"""Integrating one dataset's posterior by sequential Monte Carlo, and drawing from it."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.random import Generator

from mmljax.core.binding import BoundModel
from mmljax.core.dataset import Data
from mmljax.core.errors import FitError, ModelError
from mmljax.core.jaxpr.risks import Risk
from mmljax.core.model import Model
from mmljax.core.optimise.objective import Problem
from mmljax.core.prior.factorisation import LARGEST_LOG, NEAREST_EDGE, well_conditioned
from mmljax.core.prior.line import LogDensity
from mmljax.core.prior.normalisation import DIVERGENT
from mmljax.core.prior.scales import Scales
from mmljax.core.prior.support import in_batches
from mmljax.core.programs import compiled
from mmljax.core.spaces import Circle, Sphere
from mmljax.core.spaces.layout import Layout, Theta
from mmljax.core.typing import PyTree
from mmljax.host.prior_mass import prior_survey
from mmljax.host.smc.proposal import Proposal, blend, student
from mmljax.host.smc.rounds import MAX_DIMENSION, TOO_FEW, Integral, Spills, integrate, pilot_run
from mmljax.host.smc.tempering import Effort

# The centre of each of some normal approximations to the posterior, and a square root of its covariance.
Regions: TypeAlias = list[tuple[np.ndarray, np.ndarray]]

# The observed values that one compiled call goes through, over all its points; and limits on those.
BATCH_VALUES = 2**18
FEWEST_POINTS = 4
MOST_POINTS = 1024
# Points that step together all wait for the one at which a solver runs longest, so few of them do.
SOLVER_LANES = 4
# The degrees of freedom of the first proposals, whose shapes are only a guess.
FIRST_DOF = 4
# Along an axis on which the prior gives no scale, a search starts this many times wider than the best mode.
WIDENING = 10.0
# A posterior is improper if it has not fallen by this many nits across one of the stretches below.
LEAST_FALL = 1e-3
# Logs of distances from the posterior's bulk: before rounding can spoil a likelihood, and far beyond that.
STRETCHES = np.array([[10.0, 14.0, 18.0], [40.0, 50.0, 60.0]])
ROUNDS = 12
ISLANDS = 16
# The particles on an island: fewer for a dataset of more than `MANY_VALUES`, where each costs more and the
# posterior is nearer to normal.
PARTICLES = 512
FEWER_PARTICLES = 192
MANY_VALUES = 5_000
# Draws that are handed out are moved until about 2% of each, at most, is left from before its resampling.
DRAW_RENEWALS = 4.0
DRAW_SWEEPS = 100


def check_dimension(model: Model) -> None:
    if model.layout.size > MAX_DIMENSION:
        raise ModelError(
            f"The model has {model.layout.size} parameters, past the limit of {MAX_DIMENSION} for "
            '`evidence`, `posterior` and "mekld". Use `fit` and `compare`, or a Markov chain sampler.'
        )


def _untrusted(fault: str) -> FitError:
    return FitError(
        f"The posterior could not be integrated reliably: {fault}. It may be improper, or too irregular. Use "
        "priors that are proper and less vague, restate the model so that its parameters depend less on one "
        "another, or pass the model an `init` near the best fit."
    )


def _unrolled(layout: Layout, arcs: Array) -> tuple[Array, Array]:
    """The layout's steps, from ones that are arc lengths on circles and spheres; and the log-Jacobian.

    An arc ends at the antipode. So nothing wraps round, and a diffuse posterior has no heavy tail.
    """
    steps = []
    log_jacobian = jnp.zeros(())
    for space, by in layout.units():
        step = arcs[by]
        if isinstance(space, Circle | Sphere):
            half = jnp.linalg.norm(step) / 2
            log_jacobian += jnp.where(half < np.pi / 2, 0, -jnp.inf)
        if isinstance(space, Sphere):
            stretch = jnp.sinc(half / np.pi) / jnp.cos(half)
            step = stretch * step
            log_jacobian += (space.size - 1) * jnp.log(stretch) - 2 * jnp.log(jnp.cos(half))
        steps.append(step)
    return jnp.concatenate(steps), log_jacobian


def _log_density(model: Model, data: Data, scales: Scales | None, anchor: Array, arcs: Array) -> Array:
    layout = model.prior_support.layout
    step, log_jacobian = _unrolled(layout, arcs)
    value = log_jacobian - Problem(model, "mml", False, scales).cost(data, anchor, step)[0]
    sound = jnp.isfinite(value) & well_conditioned(layout, layout.theta(layout.move(anchor, step)))
    return jnp.where(sound, value, -jnp.inf)


def _values(model: Model, anchor: Array, arcs: Array) -> Array:
    layout = model.prior_support.layout
    return layout.flatten(layout.theta(layout.move(anchor, _unrolled(layout, arcs)[0])))


def _spills(model: Model, anchor: Array, arcs: Array) -> Array:
    """Whether floats are about to run out."""
    layout = model.prior_support.layout
    point = layout.move(anchor, _unrolled(layout, arcs)[0])
    rounded = layout.curved() & ~(layout.resolution(point) * NEAREST_EDGE < 1)
    far = (jnp.abs(layout.logarithms(point)) > LARGEST_LOG) | (jnp.abs(arcs) > np.exp(LARGEST_LOG / 3))
    return (rounded | far).any()


def _over_rows(function: Callable[..., Array], model: Model, shared: PyTree, rows: Array) -> Array:
    of_row = partial(function, model, *shared)
    if function is _log_density and isinstance(model, BoundModel) and Risk.LONG_RUN in model.risks:
        return jax.lax.map(of_row, rows, batch_size=SOLVER_LANES)
    return jax.vmap(of_row)(rows)


def _point(model: Model, theta: Theta) -> Array:
    return model.prior_support.layout.point(theta)


class Posterior:
    """`h f`, per unit volume of steps from the best of the solver's `regions`, if any. It needs float64.

    Attributes:
        log_density, values: Functions of rows of steps: the log of `h f`, and the flattened parameters.
        integral: That of `h f`. One that cannot be trusted is an error.
    """

    def __init__(self, model: Model, data: Data, scales: Scales | None, regions: Regions, random: Generator):
        self.layout = model.prior_support.layout
        self.regions = regions
        self.factorisation = prior_survey(model, scales)
        typical = self.factorisation.axes.values(self.factorisation.base)
        self.typical = np.asarray(compiled(_point, model)(typical))
        self.anchor = np.asarray(regions[0][0]) if regions else self.typical

        def by_rows(function: Callable[..., Array], size: int, *shared: PyTree) -> LogDensity:
            program = compiled(_over_rows, function, model, thorough=function is _log_density)
            return in_batches(partial(program, jax.device_put((*shared, self.anchor))), size)

        size = int(np.clip(BATCH_VALUES // data.y.size, FEWEST_POINTS, MOST_POINTS))
        self.log_density = by_rows(_log_density, size, data, scales)
        self.values = by_rows(_values, MOST_POINTS)
        self.effort = Effort(ISLANDS, PARTICLES if data.y.size <= MANY_VALUES else FEWER_PARTICLES)
        self.integral = self._integrate(by_rows(_spills, MOST_POINTS), random)

    def _integrate(self, spills: Spills, random: Generator) -> Integral:
        effort = self.effort
        modes = [student(self._steps_to(at), np.asarray(basis), FIRST_DOF) for at, basis in self.regions]
        broad = self._broad()
        starts = [blend(modes)] if modes else []
        starts += pilot_run(self.log_density, broad, effort.islands * effort.size // 2, random)
        starts = starts or [broad]
        integral = integrate(self.log_density, starts, spills, effort, ROUNDS, random)
        points = integral.points if len(integral.points) else starts[0].sample(effort.size, random)
        self._check_proper(points)
        if integral.fault is not None:
            raise _untrusted(integral.fault)
        return integral

    def draw(self, count: int, random: Generator) -> np.ndarray:
        """Rows of flattened parameters: equally weighted, in random order, and nearly independent."""
        effort = self.effort._replace(renewals=DRAW_RENEWALS, sweeps=DRAW_SWEEPS)
        parts = []
        for _ in range(-(-count // (effort.islands * effort.size))):
            run = self.integral.tempering.run(self.log_density, effort, random)
            if run is None:
                raise _untrusted(TOO_FEW)
            parts.append(self.values(run.points))
        return random.permutation(np.concatenate(parts))[:count]

    def _steps_to(self, point: np.ndarray) -> np.ndarray:
        steps = np.array(self.layout.difference(jnp.asarray(self.anchor), jnp.asarray(point)))
        for space, by in self.layout.units():
            if isinstance(space, Sphere):
                half = np.arctan(np.linalg.norm(steps[by]) / 2)
                # Every direction leads to the antipode.
                steps[by] = np.nan_to_num(steps[by] * np.cos(half) / np.sinc(half / np.pi))
        return steps

    def _broad(self) -> Proposal:
        """A proposal about as wide as the prior, from which modes that the regions missed can be found."""
        factorisation = self.factorisation
        size = self.layout.size
        centre = self._steps_to(self.typical)
        widths = factorisation.widths(np.arange(size))
        for axis, profile in enumerate(factorisation.profiles):
            if profile.proper:
                ends = np.array([factorisation.base[axis], profile.quantile(0.5)])
                centre[axis] += np.diff(factorisation.axes.unconstrain(ends, np.array([axis])))[0]
            elif self.regions:
                centre[axis] = 0
                widths[axis] = WIDENING * np.linalg.norm(self.regions[0][1][axis])
        for space, by in self.layout.units():
            if isinstance(space, Circle | Sphere):
                centre[by] = 0
                widths[by] = np.pi / 2 / np.sqrt(space.size)
        return student(centre, np.diag(widths), FIRST_DOF)

    def _check_proper(self, points: np.ndarray) -> None:
        """Refuse an axis along which the prior is improper and the likelihood levels off.

        A sampler cannot be relied on to notice, because the plateau may lie far below the mode.
        """
        base = points[np.argmax(self.log_density(points[:100]))]
        curved = self.layout.curved()
        labels = self.factorisation.axes.labels
        for axis, profile in enumerate(self.factorisation.profiles):
            if profile.mass != DIVERGENT:
                continue
            distances = STRETCHES if curved[axis] else points[:, axis].std() * np.exp(STRETCHES)
            rows = np.tile(base, (2, *STRETCHES.shape, 1))
            rows[..., axis] += [distances, -distances]
            values = self.log_density(rows.reshape(-1, len(base))).reshape(rows.shape[:-1])
            with np.errstate(invalid="ignore"):
                rises = np.diff(values) + (0 if curved[axis] else np.diff(STRETCHES))
            if (np.isfinite(rises) & (rises > -LEAST_FALL)).all(-1).any():
                raise ModelError(
                    f"The posterior is improper: so is the prior of {labels[axis]!r}, and the data do not "
                    "rule out its extreme values. Give it a proper prior."
                )
