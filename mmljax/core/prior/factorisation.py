"""Finding where a prior's mass lies, and the groups of parameters that are independent under it."""

from collections.abc import Collection
from itertools import combinations
from types import EllipsisType

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.sparse.csgraph import connected_components
from scipy.special import expit

from mmljax.core.jaxpr.graph import Dataflow
from mmljax.core.jaxpr.primitives import EXPONENTIALS, KNOWN, LOGARITHMS, POWERS, SUMS
from mmljax.core.prior.line import (
    LogDensity,
    Mass,
    Profile,
    breakpoints,
    constrain,
    integrate_line,
    unconstrain,
)
from mmljax.core.prior.support import (
    LogPrior,
    PriorSupport,
    batched,
    box_bounds,
    candidate_bounds,
    evaluated,
    trace,
)
from mmljax.core.spaces import Box, Circle, Correlation, Covariance, Ordered
from mmljax.core.spaces.layout import Layout, Theta, element_names, unit_of

Index = np.ndarray | EllipsisType

# The numbers in one compiled call: enough to hide its overhead, and few enough to stay in cache.
BATCH_ELEMENTS = 2**15
# A matrix with a conditional variance below this share of the marginal is singular but for rounding.
LEAST_PIVOT = 1e-13
# A log or a logit beyond this is about to underflow or overflow.
LARGEST_LOG = 300.0
# A value this close to an edge, relative to the edge, is about to be rounded onto it.
NEAREST_EDGE = 1e-14
# An axis is moved while it lies this far into a tail of its own density.
OUTLYING = 1e-4
# Correlated axes approach a distant mean by a constant factor a sweep.
MAX_SWEEPS = 40
# Beyond this size, rounding in a log-density hides the differences between its values.
SWAMPED = 1e6
# Two differences of log-densities are equal if they agree this well, relative to the values.
AGREEMENT = 1e-9
# The log-ratios and log-scales of constrained parameters lose all their digits beyond this.
STEP_LIMIT = 30.0
# Dependence is looked for from about this many points, shared among the axes.
VIEW_BUDGET = 4096

# Operations that bring the elements of an array together.
_GATHERING = {"reduce_sum", "dot_general", "triangular_solve", "slice", "gather", "dynamic_slice", "unstack"}
_LARGEST = {"max", "reduce_max", "cumlogsumexp"}


def well_conditioned(layout: Layout, theta: Theta) -> Array:
    """False where the inverse of a covariance matrix is noise, which could pass for a huge density."""
    sound = jnp.asarray(True)
    for name, space in layout.spaces.items():
        if isinstance(unit_of(space), Covariance | Correlation):
            pivots = jnp.linalg.diagonal(jnp.linalg.cholesky(theta[name])) ** 2
            sound &= jnp.all(pivots > LEAST_PIVOT * jnp.linalg.diagonal(theta[name]))
    return sound


class Axes:
    """Elements of boxes and angles are axes as they stand, so that a prior's factors stay apart.

    A simplex, sphere or covariance matrix has as its axes the steps from its part of `anchor`. Build and use
    this with float64 enabled.

    Attributes:
        plain: Which axes are the user's own values.
        located: Which others have the user's units, as the first of some ordered values does.
        units: The axes of each thing that cannot be split: an element, or a whole constrained parameter.
        owners, labels: The parameter that each axis belongs to, and what a message calls the axis.
        start: The anchor, on the axes.
    """

    def __init__(self, log_density: LogPrior, layout: Layout, anchor: np.ndarray) -> None:
        self.layout = layout
        self.anchor = np.asarray(anchor)
        size = layout.size
        self.low = np.full(size, -np.inf)
        self.high = np.full(size, np.inf)
        self.plain = np.zeros(size, bool)
        self.located = np.zeros(size, bool)
        self.units: list[np.ndarray] = []
        self.owners: list[str] = []
        self.labels: list[str] = []
        line = np.zeros(size)
        for name, space, at, by in layout:
            axes = np.arange(by.start, by.stop)
            self.plain[by] = plain = isinstance(space, Box | Circle)
            self.located[by] = isinstance(unit_of(space), Ordered) & ~space.curved()
            self.units += list(axes[:, None]) if plain or not space.size else [axes]
            self.owners += [name] * space.size
            self.labels += element_names(name, space.shape) if plain else [name] * space.size
            if isinstance(space, Circle):
                self.low[by] = -np.pi
                self.high[by] = np.pi
            elif isinstance(space, Box):
                self.low[by], self.high[by] = box_bounds(space)
                line[by] = self.anchor[at]
        self.start = self.constrain(line)[0]

        def on_axes(x: Array) -> Array:
            theta, log_jacobian = self.theta(x)
            value = log_density(theta) + log_jacobian
            return jnp.where(jnp.isfinite(value) & well_conditioned(layout, theta), value, -jnp.inf)

        self.evaluate = batched(on_axes, int(np.clip(BATCH_ELEMENTS // size, 32, 512)))

    def theta(self, x: Array | np.ndarray) -> tuple[Theta, Array]:
        """The parameters, and the log of their measure per unit volume of the axes."""
        theta = {}
        log_jacobian = jnp.zeros(())
        x = jnp.asarray(x)
        for name, space, at, by in self.layout:
            if isinstance(space, Box | Circle):
                theta[name] = x[by].reshape(space.shape)
            else:
                anchor = jnp.asarray(self.anchor[at])
                theta[name] = space.value(space.move(anchor, x[by]))
                log_jacobian += space.log_jacobian(anchor, x[by])
        return theta, log_jacobian

    def values(self, x: np.ndarray) -> dict[str, np.ndarray]:
        return evaluated(self.theta, x)[0]

    def section(self, base: np.ndarray, axes: np.ndarray) -> LogDensity:
        """The log-density of rows of values for some axes, with the others held at `base`."""

        def evaluate(values: np.ndarray) -> np.ndarray:
            parts = [np.zeros(0)]
            stride = max(1, 32 * BATCH_ELEMENTS // len(base))
            for first in range(0, len(values), stride):
                part = values[first : first + stride].reshape(-1, len(axes))
                rows = np.tile(base, (len(part), 1))
                rows[:, axes] = part
                parts.append(self.evaluate(rows))
            return np.concatenate(parts)

        return evaluate

    def constrain(self, u: np.ndarray, axes: Index = ...) -> tuple[np.ndarray, np.ndarray]:
        """The values of some axes at unconstrained coordinates, and their log-derivatives."""
        return constrain(u, self.low[axes], self.high[axes])

    def overflows(self, u: np.ndarray, axes: Index = ...) -> np.ndarray:
        """Which rows of unconstrained coordinates lie where floats are about to run out."""
        x = self.constrain(u, axes)[0]
        limits = np.where(self.layout.curved()[axes], LARGEST_LOG, np.exp(LARGEST_LOG / 3))
        near = [np.abs(x - end) < NEAREST_EDGE * np.abs(end) for end in (self.low[axes], self.high[axes])]
        return ((np.abs(u) > limits) | near[0] | near[1]).any(1)

    def unconstrain(self, x: np.ndarray, axes: Index = ...) -> np.ndarray:
        return unconstrain(x, self.low[axes], self.high[axes])


def _agree(first: np.ndarray, second: np.ndarray, size: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        close = np.abs(first - second) <= AGREEMENT * (1 + np.abs(size))
    return np.where(np.isfinite(first) & np.isfinite(second), close, first == second)


def _mixes(flow: Dataflow) -> bool:
    """Whether the prior takes the log of a sum of joint densities of several axes, as a mixture must."""
    reached = [flow.downstream([leaf]) for leaf in flow.arguments[0]]
    varying = set().union(*reached)
    gathered = [
        op.outputs[0]
        for op in flow.operations
        if sum(op.outputs[0] in values for values in reached) > 1
        or (op.name in _GATHERING and varying.intersection(op.inputs))
    ]
    joint = flow.downstream(gathered)
    operations = [operation for operation in flow.operations if joint.intersection(operation.inputs)]

    def after(names: Collection[str], among: set[int]) -> set[int]:
        chosen = (op for op in flow.operations if op.name in names and not among.isdisjoint(op.inputs))
        return flow.downstream(op.outputs[0] for op in chosen)

    densities = after(EXPONENTIALS, joint)
    sums = after(SUMS, densities)
    log_densities = after(LOGARITHMS | POWERS | {"dot_general"}, varying)
    return any(
        (operation.name in LOGARITHMS and operation.inputs[0] in sums)
        or (operation.name == "log1p" and operation.inputs[0] in densities)
        # The larger of two log-densities has the peaks of both.
        or (operation.name in _LARGEST and log_densities.issuperset(operation.inputs))
        or operation.name not in KNOWN
        for operation in operations
    )


class PriorFactorisation:
    """A prior with at least one parameter, as a product over blocks of axes. It needs float64 enabled.

    Attributes:
        base, level: A point in general position in the bulk of the prior, and the log-density there.
        profiles: The density along each axis through `base`.
        settled: Whether such a point was found. If not, nothing is known.
        blocks: The axes of each factor.
        mixes: Whether the prior may be a mixture, with modes that cannot be seen from one another.
    """

    def __init__(self, log_prior: LogPrior, prior_support: PriorSupport) -> None:
        self.axes = Axes(log_prior, prior_support.layout, prior_support.origin)
        flow = trace(log_prior, prior_support.layout)
        self.marks = candidate_bounds(flow, exact=True)
        self.mixes = len(self.axes.low) > 1 and _mixes(flow)
        self.random = np.random.default_rng(0)
        self.base = self._general_position()
        self.profiles: list[Profile] = []
        still = any(not self._sweep() for _ in range(MAX_SWEEPS))
        self.level = float(self.axes.evaluate(self.base[None])[0])
        self.settled = still and abs(self.level) < SWAMPED
        self.blocks = self._blocks() if self.settled else [np.arange(len(self.base))]

    def _general_position(self) -> np.ndarray:
        """Exact zeros would mislead: given b = 0, a proper prior of b's scale may not be integrable."""
        scales = np.repeat([0.3, 1e-2, 1e-5, 0], 4)[:, None]
        line = self.axes.unconstrain(self.axes.start)
        rows = self.axes.constrain(line + scales * self.random.normal(size=(len(scales), len(line))))[0]
        return rows[np.argmax(np.isfinite(self.axes.evaluate(rows)))]

    def _bounds(self, axis: int) -> tuple[float, float]:
        if self.axes.plain[axis] or self.axes.located[axis]:
            return self.axes.low[axis], self.axes.high[axis]
        return -STEP_LIMIT, STEP_LIMIT

    def _sweep(self) -> bool:
        """Profile each axis in turn, and move it if it is outlying. Returns whether any was."""
        self.profiles = []
        moved = False
        probes = seen = np.zeros(0)
        for axis in range(len(self.base)):
            density = self.axes.section(self.base, np.array([axis]))
            bounds = self._bounds(axis)
            alike = len(probes) and self._bounds(axis - 1) == bounds
            profile = self._repeated(density, probes, seen) if alike else None
            if profile is None:
                profile = integrate_line(density, *bounds, np.append(self.marks, self.base[axis]))
            self.profiles.append(profile)
            probes = np.zeros(0)
            if profile.proper:
                probes = np.append(profile.quantile([0.5, 0.01, 0.2, 0.8, 0.99]), breakpoints(*bounds)[::24])
                seen = density(probes)
                first, last = profile.quantile([OUTLYING, 1 - OUTLYING])
                if not first <= self.base[axis] <= last or density(self.base[[axis]])[0] == -np.inf:
                    choices = profile.quantile(self.random.uniform(0.25, 0.75, 4))
                    self.base[axis] = choices[density(choices).argmax()]
                    moved = True
        return moved

    def _repeated(self, density: LogDensity, probes: np.ndarray, seen: np.ndarray) -> Profile | None:
        """The last axis's profile, if this axis has the same. It spares a long vector most of its work."""
        values = density(probes)
        last = self.profiles[-1]
        if values[0] == -np.inf or not _agree(values - values[0], seen - seen[0], values).all():
            return None
        return last._replace(mass=Mass(last.mass.log + values[0] - seen[0], last.mass.error))

    def _scatter(self, count: int) -> np.ndarray:
        """Points whose axes are drawn separately, with more than their share in the tails."""
        shape = (count, len(self.base))
        noise = self.random.normal(size=shape) * np.where(self.axes.plain, 3, 0.3)
        rows = self.axes.constrain(self.axes.unconstrain(self.base) + noise)[0]
        levels = np.clip(expit(3 * self.random.normal(size=shape)), OUTLYING, 1 - OUTLYING)
        for axis, profile in enumerate(self.profiles):
            if profile.proper and self.axes.plain[axis]:
                rows[:, axis] = profile.quantile(levels[:, axis])
        return rows

    def _views(self, count: int, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Points that differ from `base` on some axes, drawn back until the prior allows them."""
        rows = np.tile(self.base, (count, 1))
        rows[:, axes] = self._scatter(count)[:, axes]
        while not np.isfinite(values := self.axes.evaluate(rows)).all():
            undone = ~np.isfinite(values)[:, None] & (self.random.random(rows.shape) < 0.3)
            rows = np.where(undone, self.base, rows)
        return rows, values

    def _depends(self, axes: np.ndarray, views: tuple[np.ndarray, np.ndarray], probes: np.ndarray) -> bool:
        """Whether a move of these axes changes the log-density differently at `base` and elsewhere."""
        rows, values = views
        moved = rows.copy()
        alone = self.axes.section(self.base, axes)
        moved[:, axes] = probes[:, axes]
        after = self.axes.evaluate(moved)
        start = alone(rows[:, axes])
        end = alone(probes[:, axes])
        with np.errstate(invalid="ignore"):
            size = np.abs([values, after, start, end]).sum(0)
            return not _agree(after - values, end - start, size).all()

    def _blocks(self) -> list[np.ndarray]:
        count = int(np.clip(VIEW_BUDGET // len(self.base), 16, 512))
        views = self._views(count, np.arange(len(self.base)))
        probes = self._scatter(count)
        blocks = []
        by_name = dict[str, list[int]]()
        for unit in self.axes.units:
            if self._depends(unit, views, probes):
                by_name.setdefault(self.axes.owners[unit[0]], []).extend(unit)
            else:
                blocks.append(unit)
        groups = [np.array(axes) for axes in by_name.values()]
        linked = np.zeros((len(groups), len(groups)), bool)
        for i, j in combinations(range(len(groups)), 2):
            linked[i, j] = self._depends(groups[i], self._views(count, groups[j]), probes)
        labels = connected_components(linked, directed=False)[1] if groups else []
        for label in np.unique(labels):
            blocks.append(np.concatenate([g for g, k in zip(groups, labels, strict=True) if k == label]))
        return blocks

    def names(self, block: np.ndarray) -> list[str]:
        return list(dict.fromkeys(self.axes.owners[axis] for axis in block))

    def on_line(self, block: np.ndarray) -> LogDensity:
        """A block's log-density in unconstrained coordinates, relative to `level`."""
        section = self.axes.section(self.base, block)

        def evaluate(u: np.ndarray) -> np.ndarray:
            x, log_det_jacobian = self.axes.constrain(u, block)
            values = section(x) - self.level + log_det_jacobian.sum(-1)
            return np.where(np.isfinite(values), values, -np.inf)

        return evaluate

    def widths(self, block: np.ndarray) -> np.ndarray:
        """The spread of each axis through `base` in unconstrained coordinates, or 1 if it has none."""
        ends = [
            self.axes.unconstrain(self.profiles[axis].quantile([0.16, 0.84]), np.array([axis]))
            if self.profiles[axis].proper
            else np.array([-1.0, 1.0])
            for axis in block
        ]
        return np.diff(ends)[:, 0] / 2
