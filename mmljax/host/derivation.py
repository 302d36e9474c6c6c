"""The estimate, standard error and interval of any function of a fit's parameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from scipy import special

from mmljax.core.dataset import Data
from mmljax.core.errors import ModelError
from mmljax.core.jaxpr.recording import Recording
from mmljax.core.model import Model
from mmljax.core.nesting import nested
from mmljax.core.optimise.objective import Problem
from mmljax.core.settings import cached_property, in_float64
from mmljax.core.spaces import Box
from mmljax.core.spaces.layout import Theta, element_names, jvp_columns
from mmljax.core.typing import PyTree, UserFunction
from mmljax.core.uncertainty.extremes import ball_ends
from mmljax.core.uncertainty.functions import FAR, is_one_combination, range_over, traced
from mmljax.core.uncertainty.normal import NormalApproximation
from mmljax.core.uncertainty.prediction import SIDES
from mmljax.core.user_code import call
from mmljax.host.deterministic import delta_errors
from mmljax.host.predictive.blocks import Rows, over_rows, spread_over
from mmljax.host.uncertainty.approximations import Approximations, roots_of
from mmljax.host.uncertainty.assessor import PROFILE_LANES, Run
from mmljax.host.uncertainty.intervals import normal_quantile
from mmljax.host.uncertainty.profile_ends import ends_of

# A result depends on a parameter if it changes when that moves by this many standard errors, either way.
NUDGE = 3.0


def _estimates(function: Recording, fit: tuple[Array, Array, Array], _: None) -> tuple[Array, ...]:
    """The results, their changes along a root, and the number of values on which each depends."""
    values, root, nudges = fit
    results, changes = jvp_columns(function, values, root)

    def is_moved_by(index: Array) -> Array:
        moved = jax.vmap(lambda side: function(values.at[index].add(side * nudges[index])))(
            jnp.asarray(SIDES)
        )
        return (moved != results).any(0)

    if not len(values):
        return results, changes, jnp.zeros(len(results), int)
    return results, changes, jax.lax.map(is_moved_by, jnp.arange(len(values))).sum(0)


def _images(function: Recording, ends: tuple[Array, Array], _: None) -> Array:
    return range_over(function, *ends)


def _at_draws(function: Recording, draws: Array, _: None) -> Array:
    return jax.vmap(function)(draws)


def _by_normal(
    problem: Problem, function: Recording, fit: tuple[NormalApproximation, Array], _: None
) -> Array:
    normal, z = fit

    def of_element(index: Array) -> Array:
        def result(w: Array) -> Array:
            return function(problem.layout.flatten(normal.theta(problem.layout, w)))[index]

        return ball_ends(result, normal.root.shape[1], z, jnp.zeros((), bool))

    return jax.lax.map(of_element, jnp.arange(function.shapes.size))


def _around_draws(function: Recording, fit: tuple[Array, Array, Array], _: None) -> Array:
    """The ends over a normal's confidence region, of the results that are not of one combination."""
    centre, root, z = fit

    def results(w: Array) -> Array:
        return function(centre + root @ w)

    is_plain = is_one_combination(results, root.shape[1]) | ~jax.jacfwd(results)(0 * root[0]).any(1)

    def of_element(index: Array) -> Array:
        ends = ball_ends(lambda w: results(w)[index], root.shape[1], z, is_plain[index])
        return jnp.where(is_plain[index], jnp.nan, ends)

    return jax.lax.map(of_element, jnp.arange(function.shapes.size))


def _by_profile(
    problem: Problem,
    function: Recording,
    data: Data,
    key: Array,
    values: Array,
    root: Array,
    z: Array,
    side: Array,
) -> tuple[Array, Array, Array]:
    walks, own, is_combination = traced(problem, data, key, function, values, root, z, side)
    # A result with no slope, such as the outcome of a comparison, has no profile to follow.
    return own(jnp.asarray(ends_of(walks, z))), walks.closed & (walks.errors > 0), is_combination


def _hull(ends: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The intervals, widened to hold the `others` wherever those are known."""
    return np.where(SIDES * others > SIDES * ends, others, ends)


@dataclass(frozen=True, eq=False)
class Flattened:
    """A function from a batch's flattened values to a vector. Each array has NaN for a fit that failed."""

    function: Recording
    approximations: Approximations

    @property
    def _positions(self) -> np.ndarray:
        return np.flatnonzero(self.approximations.succeeded)

    def _each(self, kernel: Callable[..., PyTree], fits: PyTree, *static: object) -> PyTree:
        size = sum(leaf[0].size for leaf in jax.tree.leaves(fits)) + 1
        found = over_rows(kernel, (*static, self.function), fits, Rows(None, 1), size * (1 + self.size))
        return jax.tree.map(lambda leaf: leaf[:, 0], found)

    @property
    def size(self) -> int:
        return int(self.function.shapes.size)

    @cached_property
    def _linear(self) -> list[np.ndarray]:
        """The estimates, their errors by the delta method, and the number of values on which each depends."""
        assessor = self.approximations.assessor
        count = len(assessor.estimates.status)
        positions = self._positions
        if not len(positions):
            return [np.full((count, self.size), np.nan)] * 3
        values = assessor.estimates.values[positions]
        stderr = assessor.stderr[positions]
        with in_float64():
            roots = roots_of(assessor.model, values, stderr, self.approximations.covariance[positions])
        nudges = np.where(stderr == 0, 1, NUDGE * stderr)
        estimates, changes, counts = self._each(_estimates, (values, roots, nudges))
        errors = np.where(counts == 0, 0, delta_errors(estimates, changes))
        return [spread_over(positions, part, count) for part in (estimates, errors, counts)]

    @property
    def estimates(self) -> np.ndarray:
        return self._linear[0]

    @property
    def _is_joint(self) -> np.ndarray:
        return (self._linear[2] > 1) & ~np.isnan(self.estimates)

    @cached_property
    def stderr(self) -> np.ndarray:
        """A region may lie along a curve, and its covariance would then overstate a function's spread."""
        errors = self._linear[1].copy()
        regions = self.approximations.assessor.estimates.region
        if not self._is_joint[regions].any():
            return errors
        positions, draws = self.approximations.drawn
        if len(positions):
            spread = self._each(_at_draws, draws).std(1)
            is_replaced = (self._is_joint & regions[:, None])[positions]
            errors[positions] = np.where(is_replaced, spread, errors[positions])
        return errors

    def _of_draws(self, draws: np.ndarray, z: float) -> np.ndarray:
        """The posterior's quantiles. Those of a ratio or a square are too narrow to be confidence limits.

        So they are widened to the range over a region of the unbounded values, the rest at their medians.
        """
        ends = np.moveaxis(np.quantile(self._each(_at_draws, draws), special.ndtr(z * SIDES), 1), 0, -1)
        layout = self.approximations.assessor.model.layout
        is_free = np.zeros(draws.shape[2], bool)
        for space, by in zip(layout.spaces.values(), layout.elements, strict=True):
            is_free[by] = isinstance(space, Box) and not space.curved().any()
        free = np.flatnonzero(is_free)
        if len(free) < 2:
            return ends
        deviations = np.nan_to_num(draws - draws.mean(1, keepdims=True))[..., free]
        roots = np.zeros((len(draws), draws.shape[2], len(free)))
        roots[:, free] = np.linalg.qr(deviations).R.mT / np.sqrt(draws.shape[1])
        return _hull(ends, self._each(_around_draws, (np.median(draws, 1), roots, np.full(len(draws), z))))

    def _profiled(self, positions: np.ndarray, z: float) -> np.ndarray:
        approximations = self.approximations
        assessor = approximations.assessor
        values = assessor.estimates.values
        roots = spread_over(positions, np.asarray(approximations.by_covariance(positions).root), len(values))

        def work(run: Run, some: np.ndarray) -> PyTree:
            def on(side: float) -> PyTree:
                given = values[some], roots[some], np.full(len(some), z), np.full(len(some), side)
                return run(_by_profile, some, *given, also=(self.function,), lanes=PROFILE_LANES, brief=True)

            ends, closed, is_combination = on(-1.0)
            if (is_combination | ~self._is_joint[some]).all():
                return ends, closed
            upper, is_upper_closed, _ = on(1.0)
            has_pole = np.isinf(ends).all(-1) | np.isinf(upper).all(-1)
            ends = np.stack([ends[..., 0], upper[..., 1]], -1)
            return np.where(has_pole[..., None], SIDES * np.inf, ends), closed & is_upper_closed

        with in_float64():
            ends, closed = assessor.over(positions, work)
        # As for a parameter, a profile that levels off leaves the interval to the prior, if there is one.
        is_open = ~closed & self._is_joint[positions]
        unclosed = np.flatnonzero(is_open.any(1) & (assessor.method != "ml"))
        if len(unclosed):
            sampled = self._of_draws(approximations.draws(positions[unclosed]), z)
            ends[unclosed] = np.where(
                is_open[unclosed, :, None] & ~np.isnan(sampled), sampled, ends[unclosed]
            )
        return ends

    def _of_joint(self, z: float) -> np.ndarray:
        approximations = self.approximations
        assessor = approximations.assessor
        ends = np.full((*self.estimates.shape, 2), np.nan)
        positions, draws = approximations.drawn
        if len(positions):
            ends[positions] = self._of_draws(draws, z)
        stated = np.flatnonzero(approximations.is_stated)
        if len(stated):
            fits = approximations.by_covariance(stated), np.full(len(stated), z)
            ends[stated] = self._each(_by_normal, fits, Problem(assessor.model, approximations.method))
        others = np.flatnonzero(
            approximations.succeeded & ~approximations.is_drawn & ~approximations.is_stated
        )
        if len(others):
            ends[others] = self._profiled(others, z)
        return ends

    def ends(self, level: float) -> np.ndarray:
        """The intervals, on the axes (fit, result, side). Each is widened if need be to hold its estimate."""
        z = normal_quantile(level)
        assessor = self.approximations.assessor
        ends = np.repeat(self.estimates[..., None], 2, -1)
        is_single = self._linear[2] == 1
        if is_single.any():
            low, high = assessor.ends(level)
            images = self._each(_images, (low, np.where(high < low, high + 2 * np.pi, high)))
            ends[is_single] = images[is_single]
        if self._is_joint.any():
            ends[self._is_joint] = self._of_joint(z)[self._is_joint]
        return holding(ends, self.estimates)


@dataclass(frozen=True, eq=False)
class Gathered:
    """Those of the `parts` of a batch, each with the positions of its fits among this `count`."""

    parts: Sequence[tuple[np.ndarray, Flattened]]
    count: int

    def _gathered(self, read: Callable[[Flattened], np.ndarray]) -> np.ndarray:
        positions = np.concatenate([some for some, _ in self.parts])
        return spread_over(positions, np.concatenate([read(part) for _, part in self.parts]), self.count)

    @property
    def estimates(self) -> np.ndarray:
        return self._gathered(lambda part: part.estimates)

    @property
    def stderr(self) -> np.ndarray:
        return np.where(np.isnan(self.estimates), np.nan, self._gathered(lambda part: part.stderr))

    def ends(self, level: float) -> np.ndarray:
        return self._gathered(lambda part: part.ends(level))


def holding(ends: np.ndarray, estimates: np.ndarray, angles: np.ndarray | bool = False) -> np.ndarray:
    """Intervals, with their sides on the last axis, widened to hold any estimates that are not `angles`."""
    is_beyond = SIDES * estimates[..., None] > SIDES * ends
    return np.where(is_beyond & ~np.expand_dims(angles, -1), estimates[..., None], ends)


def _as_numbers(results: PyTree) -> PyTree:
    try:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, float), results)
    except (TypeError, ValueError) as error:
        raise ModelError("`function` must return numbers: a scalar, an array, or a dict of them.") from error


def _unless_unknown(function: Callable[[Array], PyTree], values: Array, places: np.ndarray) -> PyTree:
    """`function(values[places])`, with NaN for each result that reads an unknown value, whose place is -1.

    A comparison hides a NaN, so the unknown values are also tried far out on either side.
    """
    known = values[places]
    if (places >= 0).all():
        return function(known)
    far = FAR * (1 + np.arange(len(places)))
    tried = [_as_numbers(function(jnp.where(places < 0, fill, known))) for fill in (np.nan, -far, far)]
    return jax.tree.map(lambda one, low, high: jnp.where((one == low) & (one == high), one, jnp.nan), *tried)


def recorded(model: Model, function: Callable[[Theta], PyTree]) -> tuple[Recording, PyTree]:
    """A function of the flat `theta` as one from flattened values to a vector; and its results' shapes."""
    shapes = []

    def flat(values: Array) -> Array:
        results = _as_numbers(function(model.layout.unflatten(values)))
        shapes.append(jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, float), results))
        leaves = jax.tree.leaves(results)
        if not sum(leaf.size for leaf in leaves):
            raise ModelError("`function` returned no numbers. Return a scalar, an array, or a dict of them.")
        return jnp.concatenate([leaf.ravel() for leaf in leaves])

    with in_float64():
        return Recording(flat, jax.ShapeDtypeStruct(model.layout.angles().shape, float)), shapes[0]


@dataclass(frozen=True, eq=False, repr=False)
class Derivation:
    """The result of `derive`. A field has the form of the function's result, after any axis of datasets."""

    _flattened: Flattened | Gathered
    _shapes: PyTree
    _is_single: bool

    @classmethod
    def of(
        cls,
        function: UserFunction,
        approximations: Approximations,
        *,
        is_single: bool,
        seen_as: tuple[Model, np.ndarray] | None = None,
    ) -> "Derivation":
        """`seen_as` is the model whose parameters the function takes, and their places in the fits' or -1."""
        if not callable(function):
            kind = type(function).__name__
            raise TypeError(
                f"`derive` takes a function of the parameters, such as lambda theta: ..., not {kind}."
            )
        model = approximations.assessor.model

        def with_fixed(theta: Theta) -> PyTree:
            whole = {**model.fixed_values, **theta}
            return call("function", function, nested(whole, whole))

        def as_user_sees(theta: Theta) -> PyTree:
            if seen_as is None:
                return with_fixed(theta)
            seen, places = seen_as
            return _unless_unknown(
                lambda values: with_fixed(seen.layout.unflatten(values)), model.layout.flatten(theta), places
            )

        recording, shapes = recorded(model, as_user_sees)
        return cls(Flattened(recording, approximations), shapes, is_single)

    def _parts(self, flat: np.ndarray) -> list[np.ndarray]:
        leaves = jax.tree.leaves(self._shapes)
        parts = np.split(flat.copy(), np.cumsum([leaf.size for leaf in leaves])[:-1], 1)
        shaped = (part.reshape(len(flat), *leaf.shape) for part, leaf in zip(parts, leaves, strict=True))
        return [part[0] if self._is_single else part for part in shaped]

    def _shaped(self, parts: list) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self._shapes), parts)

    @property
    def estimate(self) -> Any:
        """The function at the estimates."""
        return self._shaped(self._parts(self._flattened.estimates))

    @property
    def stderr(self) -> Any:
        """Its standard error, by the delta method or from a region's posterior."""
        return self._shaped(self._parts(self._flattened.stderr))

    def interval(self, level: float = 0.95) -> Any:
        """`(low, high)`, element by element. For a dict of results, it is a dict of such pairs."""
        low, high = map(self._parts, np.moveaxis(self._flattened.ends(level), -1, 0))
        return self._shaped(list(zip(low, high, strict=True)))

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """A row for each scalar result, and in a batch for each dataset."""
        flat = self._flattened
        names = [
            name
            for path, leaf in jax.tree.leaves_with_path(self._shapes)
            for name in element_names(
                jax.tree_util.keystr(path, simple=True, separator=".") or "value", leaf.shape
            )
        ]
        count = len(flat.estimates)
        columns = {} if self._is_single else {"dataset": np.repeat(np.arange(count), len(names))}
        numbers = (flat.estimates, flat.stderr, *np.moveaxis(flat.ends(level), -1, 0))
        labelled = zip(("estimate", "stderr", "low", "high"), map(np.ravel, numbers), strict=True)
        return pd.DataFrame(columns | {"name": names * count} | dict(labelled))

    def __repr__(self) -> str:
        return f"Derivation(estimate={self.estimate}, stderr={self.stderr})"
