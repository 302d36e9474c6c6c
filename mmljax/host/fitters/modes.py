"""Finding the modes of each dataset's posterior, from seeded restarts."""

from dataclasses import replace
from functools import partial
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.dataset import Data, tree_set, tree_take
from mmljax.core.jaxpr.multimodality import (
    has_frequency,
    may_be_multimodal,
    may_be_multimodal_prior,
    may_have_narrow_modes,
)
from mmljax.core.jaxpr.risks import Risk
from mmljax.core.linalg import SMALL, matmul
from mmljax.core.optimise.loop import SolverResult
from mmljax.core.optimise.objective import Chart, Problem, Values
from mmljax.core.optimise.random_search import moves_of_problem, random_starts
from mmljax.core.programs import compiled
from mmljax.core.spaces.layout import Layout, Theta
from mmljax.core.status import Status
from mmljax.core.typing import PyTree
from mmljax.host.fitters.minimiser import MATRICES, Minimiser

# Starts are made in waves. More waves follow the first only where it found several modes.
STARTS = 8
WAVES = 4
# The most modes that are kept, and so the most pieces in a region.
KEPT = 4
# Two modes within this many squared standard errors of each other are one.
SAME = 4.0
# Scouts that have ended at one mode agree on its cost within this many nits.
LEVEL = 0.05
# A mode that costs this many nits more than the best, and one for each parameter, cannot matter.
NEGLIGIBLE = 12.0
# A mirror image is stretched by this share, and moved by up to this much along each axis.
OFFSET = 0.1
# A scale is tried at this distance in its logarithm, a factor of 55, and so are the first few of them.
SHIFT = 4.0
MOST_SCALES = 8
# A variant that is still descending after so many steps is in a funnel.
VARIANT_STEPS = 50


class Modes(NamedTuple, Generic[Values]):
    """For each dataset, `KEPT` distinct modes, best first. An empty place has an infinite cost."""

    chart: Chart
    cost: Values


def _distance(problem: Problem, chart: Chart, point: Array) -> Array:
    """The squared standard errors from a chart's anchor to a point."""
    difference = problem.layout.difference(chart.anchor, point)
    if problem.in_use is not None:
        difference = jnp.where(problem.in_use, difference, 0)
    return jnp.sum(matmul(chart.inverse, difference) ** 2)


def distance_to(problem: Problem, data: Data, key: Array, chart: Chart, point: Array) -> Array:
    return _distance(problem, chart, point)


def _are_same(problem: Problem, charts: Chart) -> Array:
    """For each pair of modes, whether they are one."""
    distances = jax.vmap(jax.vmap(partial(_distance, problem), (None, 0)), (0, None))(charts, charts.anchor)
    return jnp.maximum(distances, distances.T) < SAME + problem.parameter_count


def _distinct(problem: Problem, data: Data, key: Array, modes: Modes) -> Modes:
    modes = tree_take(modes, jnp.argsort(modes.cost))
    repeated = jnp.tril(_are_same(problem, modes.chart), -1).any(1)
    negligible = modes.cost > modes.cost[0] + NEGLIGIBLE + problem.parameter_count
    cost = jnp.where(repeated | negligible, jnp.inf, modes.cost)
    return tree_take(modes._replace(cost=cost), jnp.argsort(cost)[:KEPT])


def distinct(minimiser: Minimiser, rows: np.ndarray, modes: Modes) -> Modes:
    """For each dataset, the best of its modes that differ from one another."""
    lanes = minimiser.lanes or STARTS
    return minimiser.run(_distinct, rows, modes, lanes=lanes, any_method=True, shelved=MATRICES)


def _moves(minimiser: Minimiser, wave: int) -> PyTree:
    """The random numbers of a wave's searches."""
    engine = minimiser.engine
    problem = engine.bound(minimiser.problem)
    # Methods differ only in whether they keep to the prior's bounds.
    problem = replace(problem, method="ml" if problem.method == "ml" else "mml")
    # A solver spends more on a few absurd trials than on a whole descent. Only a frequency needs them all.
    is_brief = Risk.LONG_RUN in minimiser.risks and not engine.known(problem, has_frequency)
    program = compiled(moves_of_problem, problem, is_brief, thorough=False)
    return jax.device_get(program(engine.seed, np.arange(STARTS) + wave * STARTS))


def _starts(
    minimiser: Minimiser, rows: np.ndarray, near: np.ndarray, moves: PyTree, *, by_samples: bool
) -> np.ndarray:
    """For each dataset, the ends of a wave's searches."""
    how = {"common": (moves,), "lanes": minimiser.lanes or STARTS, "any_method": True}
    ends, is_lost = minimiser.engine.run(random_starts, (minimiser.problem, by_samples), rows, near, **how)
    again = np.flatnonzero(is_lost.any(1))
    if len(again):
        by_all = _starts(minimiser, rows[again], near[again], moves, by_samples=False)
        ends[again] = np.where(is_lost[again, :, None], by_all, ends[again])
    return ends


def _repeats(problem: Problem, data: Data, key: Array, ends: Modes) -> Array:
    """Which of the scouts have ended where an earlier one did."""
    is_level = jnp.abs(ends.cost - ends.cost[:, None]) < LEVEL
    return jnp.tril(_are_same(problem, ends.chart) & is_level, -1).any(1)


def _as_modes(descent: SolverResult[np.ndarray]) -> Modes:
    return Modes(descent.chart, np.where(descent.status == Status.OK, descent.cost, np.inf))


def _arrivals(minimiser: Minimiser, rows: np.ndarray, anchors: np.ndarray) -> Modes:
    """The mode that each of a dataset's starts leads to. A dear `F` only confirms each mode, once."""
    each = np.repeat(rows, STARTS)
    anchors = anchors.reshape(len(each), -1)

    def by_dataset(modes: Modes) -> Modes:
        return jax.tree.map(lambda leaf: leaf.reshape(len(rows), STARTS, *leaf.shape[1:]), modes)

    if not minimiser.has_dear_fisher:
        return by_dataset(_as_modes(minimiser.approach(each, anchors)))
    ends = _as_modes(minimiser.scout(each, anchors))
    new = np.flatnonzero(~minimiser.run(_repeats, rows, by_dataset(ends), lanes=STARTS, any_method=True))
    starts = np.where(np.isfinite(ends.cost)[:, None], ends.chart.anchor, anchors)
    ends.cost[:] = np.inf
    tree_set(ends, new, _as_modes(minimiser.approach(each[new], starts[new])))
    return by_dataset(ends)


def find_modes(minimiser: Minimiser, rows: np.ndarray, near: np.ndarray) -> Modes:
    """The best modes of the posterior, or of the objective of a method with no length. `near` is a start."""

    def wave(number: int, among: np.ndarray, known: Modes | None) -> Modes:
        # Samples of the rows show whether there are several modes. It takes all the rows to rank those.
        by_samples = number == 0 and not may_be_narrow
        anchors = _starts(
            minimiser, rows[among], near[among], _moves(minimiser, number), by_samples=by_samples
        )
        if number == 0:
            anchors[:, 0] = near
        arrivals = _arrivals(minimiser, rows[among], anchors)
        both = jax.tree.map(lambda old, new: np.hstack([old[:, :KEPT], new]), known or arrivals, arrivals)
        return distinct(minimiser, rows[among], both)

    may_be_narrow = minimiser.engine.known(minimiser.problem, may_have_narrow_modes)
    modes = wave(0, np.arange(len(rows)), None)
    several = np.flatnonzero(np.isfinite(modes.cost[:, 1]) | may_be_narrow)
    for number in range(1, WAVES if len(several) else 1):
        tree_set(modes, several, wave(number, several, tree_take(modes, several)))
    return modes


def _may_have_one_mode(problem: Problem, data: Data) -> bool:
    """Whether neither the likelihood nor the prior has a form that often has several peaks.

    A heavy tail on a bounded parameter, such as a half-Cauchy scale, is no heavy tail in its logarithm.
    """
    layout = problem.layout
    theta = problem.model.likelihood.example_theta()
    bounded = {name: theta.pop(name) for name, space in layout.spaces.items() if space.curved().all()}
    given = problem.given(data)

    def log_prior(free: Theta, bounded: Theta) -> Array:
        return given.log_prior({name: (free | bounded)[name] for name in layout.spaces})

    return not (may_be_multimodal(problem, data) or may_be_multimodal_prior(log_prior, theta, bounded))


def _variants(layout: Layout, points: np.ndarray) -> np.ndarray:
    """On a second axis: each point, its mirror image, and the point with each scale far larger and smaller.

    The image is moved off any plane of symmetry, so that it leaves a saddle and finds a mode's twin.
    """
    curved = layout.curved()
    places = np.arange(layout.size)
    image = np.where(curved, points, -points) * (1 + OFFSET) + OFFSET * np.sin(places + 1)
    scales = [curved & (by.start <= places) & (places < by.stop) for by in layout.steps if curved[by].any()]
    shifted = [points + sign * SHIFT * scale for scale in scales[:MOST_SCALES] for sign in (1, -1)]
    return np.stack([points, image, *shifted], 1)


def _from_variants(minimiser: Minimiser, rows: np.ndarray, reached: np.ndarray) -> tuple[Modes, np.ndarray]:
    """The modes that a point's `_variants` lead to, and whether they agree.

    A small scale may lead down a funnel, and so to no mode at all.
    """
    anchors = _variants(minimiser.problem.layout, reached)
    count = anchors.shape[1]
    each = np.repeat(rows, count)
    arrivals = _as_modes(minimiser.approach(each, anchors.reshape(len(each), -1), VARIANT_STEPS))
    firsts = np.repeat(arrivals.chart.anchor[::count], count, 0)
    distances = minimiser.run(distance_to, each, arrivals.chart, firsts, any_method=True).reshape(-1, count)
    has_arrived = np.isfinite(arrivals.cost).reshape(-1, count)
    agree = has_arrived[:, :2].all(1) & ((distances < SAME) | ~has_arrived).all(1)
    places = np.arange(len(each)).reshape(-1, count)[:, np.arange(max(count, KEPT)) % count]
    return distinct(minimiser, rows, tree_take(arrivals, places)), agree


def modes_after(minimiser: Minimiser, rows: np.ndarray, first: SolverResult, start: np.ndarray) -> Modes:
    """`find_modes`, given a `first` descent from `start`.

    A hierarchy that states its effects has a singular `F` by construction, so its first descent always fails,
    and that is no sign of another peak. Such peaks as it has differ in a sign, or in which scale explains the
    data, so those are tried. With many parameters, it is searched at random only if the trials disagree.
    """
    problem = minimiser.problem
    layout = problem.layout
    singular = np.flatnonzero((first.status == Status.UNIDENTIFIED) & problem.has_length & layout.is_flat())
    if not len(singular):
        return find_modes(minimiser, rows, start)
    found, agree = _from_variants(minimiser, rows[singular], first.chart.anchor[singular])
    modes = tree_take(found, np.zeros(len(rows), int))
    modes.cost[:] = np.inf
    tree_set(modes, singular, found)
    agree &= layout.size > SMALL and minimiser.engine.known(problem, _may_have_one_mode)
    others = np.setdiff1d(np.arange(len(rows)), singular[agree])
    if len(others):
        searched = find_modes(minimiser, rows[others], start[others])
        both = jax.tree.map(lambda *parts: np.hstack(parts), searched, tree_take(modes, others))
        tree_set(modes, others, distinct(minimiser, rows[others], both))
    return modes
