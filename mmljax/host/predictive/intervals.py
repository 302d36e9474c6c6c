"""Intervals for new values and for their means, which allow for the uncertainty of the parameters."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from mmljax.core.dataset import Data, tree_take
from mmljax.core.margins.base import Margin, Margins
from mmljax.core.margins.mixed import mixed
from mmljax.core.model import Model
from mmljax.core.optimise.objective import Problem
from mmljax.core.spaces import Circle, wrap
from mmljax.core.spaces.layout import Theta
from mmljax.core.typing import PyTree
from mmljax.core.uncertainty.normal import NormalApproximation
from mmljax.core.uncertainty.prediction import (
    DIFFERENCE,
    SIDES,
    Level,
    by_differences,
    function_ends,
    observation_ends,
)
from mmljax.host.predictive.blocks import Rows, over_datasets, over_rows
from mmljax.host.predictive.margins import in_order, row_cost

# A value's distribution is averaged over one draw in this many. A mean has no noise, and needs them all.
THINNING = 4

Approximation = NormalApproximation | Array


class Question(NamedTuple):
    """What identifies a program. `shape` is that of a row."""

    problem: Problem
    shape: tuple[int, ...]
    of_mean: bool

    @property
    def model(self) -> Model:
        return self.problem.model

    def thinned(self, draws: Array) -> Array:
        return draws if self.of_mean else draws[::THINNING]


def _moving(conditions: PyTree) -> PyTree:
    """The part of a dependent row's conditions that may change with the parameters."""
    return {name: part for name, part in conditions.items() if name != "x"}


def _at_points(question: Question, approximation: Approximation, given: tuple[Data, PyTree]) -> PyTree:
    """The conditions of dependent rows under each draw; or else at the centre, and their slopes there."""
    model = question.model

    def conditions(theta: Theta) -> PyTree:
        return model.unrounded.conditions_at(theta, *given)

    def each(thetas: Theta) -> PyTree:
        found = jax.lax.map(lambda theta: _moving(conditions(theta)), thetas)
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, 1), found)

    x = conditions(model.unrounded.example_theta())["x"]
    if not isinstance(approximation, NormalApproximation):
        return {"x": x, "each": each(model.layout.unflatten(question.thinned(approximation)))}
    steps = DIFFERENCE * np.eye(approximation.root.shape[1])
    points = np.vstack([0 * steps[:1], steps, -steps]) if len(steps) else np.zeros((1, 0))
    found = each(jax.vmap(partial(approximation.theta, question.problem.layout))(jnp.asarray(points)))

    def linear(leaf: Array) -> Array:
        slopes = jnp.subtract(*jnp.split(1.0 * leaf[:, 1:], 2, 1)) / (2 * DIFFERENCE)
        return jnp.concatenate([leaf[:, :1], slopes.astype(leaf.dtype)], 1)

    return {"x": x, "each": jax.tree.map(linear, found)}


def _noise(count: int, size: int) -> np.ndarray:
    """Evenly spread normal draws, in an order of their own for each element."""
    even = np.tile(special.ndtri((np.arange(count) + 0.5) / count), (size, 1))
    return np.random.default_rng(0).permuted(even, axis=1).T


@dataclass(frozen=True)
class _Row:
    """One row under one fit. A `point` is the number of a draw, or else the `w` of a normal approximation."""

    question: Question
    approximation: Approximation
    conditions: PyTree

    def given(self, point: Array) -> tuple[Theta, PyTree]:
        """The parameters and the conditions."""
        model = self.question.model
        approximation = self.approximation
        if isinstance(approximation, NormalApproximation):
            p = approximation.root.shape[1]
            theta = approximation.theta(self.question.problem.layout, point[:p])
            noise = point[p:]

            def taken(leaf: Array) -> Array:
                is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
                return leaf[0] + jnp.tensordot(point[:p], leaf[1:], 1) if is_float else leaf[0]
        else:
            theta = model.layout.unflatten(approximation[point])
            noise = jnp.asarray(_noise(len(approximation), model.unrounded.latent_size))[point]

            def taken(leaf: Array) -> Array:
                return leaf[point]

        if model.independent:
            return theta, self.conditions
        return theta, jax.tree.map(taken, self.conditions["each"]) | {
            "x": self.conditions["x"],
            "noise": noise,
        }

    @property
    def origin(self) -> Array:
        if isinstance(self.approximation, NormalApproximation):
            return jnp.zeros(self.approximation.root.shape[1] + self.question.model.unrounded.latent_size)
        return jnp.zeros((), int)

    def of_value(self, level: Level, margins: Margins, index: Array) -> Array:
        def at(point: Array) -> Margin:
            return margins.at(*self.given(point), index)

        approximation = self.approximation
        if isinstance(approximation, NormalApproximation):
            return observation_ends(at, approximation.root.shape[1], len(self.origin), level)
        margin = mixed(at, jnp.full(len(approximation), -np.log(len(approximation))))
        return jax.vmap(margin.quantile)(level.z * SIDES)

    def of_mean(self, level: Level, margins: Margins, index: Array) -> Array:
        model = self.question.model
        is_angle = isinstance(margins.at(*self.given(self.origin), index).space, Circle)

        def direct(point: Array) -> Array:
            mean = model.unrounded.mean_at(*self.given(point), jax.random.key(0))
            return jnp.ravel(mean).astype(float)[jnp.asarray(margins.places)[index]]

        centre = direct(self.origin) if is_angle else 0

        def mean(point: Array) -> Array:
            return centre + wrap(direct(point) - centre) if is_angle else direct(point)

        approximation = self.approximation
        is_formula = model.unrounded.has_mean_formula_at(self.given(self.origin)[1])
        if isinstance(approximation, NormalApproximation):
            gradient = jax.grad(mean) if is_formula else by_differences(mean)
            return jnp.sort(function_ends(mean, gradient, approximation, len(self.origin), level))
        draws = jnp.arange(len(approximation))
        means = jax.vmap(mean)(draws) if is_formula else jax.lax.map(mean, draws)
        # A t has no mean under a few of the draws.
        return jnp.nanquantile(means, jax.scipy.special.ndtr(level.z * SIDES), method="linear")


def _of_row(question: Question, fit: tuple[Approximation, Level], conditions: PyTree) -> Array:
    approximation, level = fit
    if not isinstance(approximation, NormalApproximation):
        approximation = question.thinned(approximation)
    row = _Row(question, approximation, conditions)

    def ends(margins: Margins, index: Array) -> Array:
        found = (row.of_mean if question.of_mean else row.of_value)(level, margins, index)
        if not isinstance(margins.at(*row.given(row.origin), index).space, Circle):
            return found
        return jnp.where(
            found[1] - found[0] < 2 * np.pi, wrap(found), np.array([np.nextafter(-np.pi, 0), np.pi])
        )

    return in_order(question.model.unrounded.margins(question.shape, row.given(row.origin)[1]), ends)


def ends_of_rows(question: Question, approximation: PyTree, level: Level, rows: Rows) -> np.ndarray:
    """The ends on the axes (fit, row, ..., side)."""
    model = question.model
    example = rows.arrays
    if not model.independent:
        noise = np.zeros((1, 1, model.unrounded.latent_size))
        example = jax.tree.map(lambda leaf: leaf[:, :, 0], example["each"]) | {
            "x": example["x"],
            "noise": noise,
        }
    cost = row_cost(model, question.shape, example)
    count = len(jax.tree.leaves(approximation)[0])
    if isinstance(approximation, NormalApproximation):
        cost += (
            approximation.root.shape[2] * (4 + approximation.probed.shape[2]) * int(np.prod(question.shape))
        )
    else:
        cost *= approximation.shape[1] // THINNING // 8
    ends = over_rows(_of_row, (question,), (approximation, level.repeated(count)), rows, cost)
    return ends.reshape(count, rows.length, *question.shape, 2)


def dependent_rows(question: Question, approximation: PyTree, data: Data, new: PyTree) -> Rows:
    """The conditions of one fit's own rows, or of `new` ones."""
    given = tree_take((data, new), None)
    found = over_datasets(_at_points, (question,), approximation, given)
    return Rows(found, jax.tree.leaves(found)[0].shape[1])
