"""Rules of quadrature over effects that have been centred and scaled."""

from collections.abc import Iterator
from functools import cache, reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special
from scipy.stats import qmc

from mmljax.core.typing import AnyArray

# For each dimension: the nodes in a block, and the nodes along one axis in each rule of the ladder. Each rule
# has at least twice the nodes of the last, and all of them fill at most about a hundred blocks.
LADDERS = {
    1: (10, (10, 20, 40, 80, 160, 320, 640)),
    2: (64, (8, 11, 16, 24, 36, 54)),
    3: (256, (6, 8, 12, 17, 24)),
    4: (1024, (4, 5, 7, 10, 14)),
    5: (1024, (3, 4, 5, 7, 9)),
    6: (1024, (3, 4, 5, 6)),
}
# For each dimension, the nodes along one axis for the inner effects of several groupings.
INNER_NODES = {1: 16, 2: 7, 3: 5, 4: 4, 5: 3, 6: 3}
# Gauss-Hermite rules with more nodes than this spend them far out. They converge slowly on a skewed
# integrand, as of a group whose binary outcomes all agree, where the trapezium rule in `asinh` does not.
HERMITE_NODES = 24
# Under a normal law a rule reaches this many conditional standard deviations, which is enough for a group of
# like binary outcomes whose effects have a standard deviation of 100. Rows with heavy tails need more, so a
# rule with more nodes reaches as many as it has, and a comparison of two rules sees what one leaves out.
NORMAL_REACH = 40.0
# Under any other law, `asinh` of the reach is this multiple of the root of the number of nodes. That balances
# the two errors for tails that fall as a power, and lets a comparison of two rules see both.
POWER_REACH = 0.9
# An average over the law needs only to be smooth. This many points, so far apart, are that for a logit whose
# standard deviation is up to about 10.
POINTS = 17
SPACING = 0.4
# In more dimensions it takes this many quasi-random points for each.
POINTS_PER_AXIS = 16


class Rule(NamedTuple):
    """`∫ f(z) dz / (2π)^(d/2) ≈ Σ exp(log_weights) f(nodes)`."""

    nodes: AnyArray
    log_weights: AnyArray


def product_rule(count: int, size: int, *, is_normal: bool) -> Rule:
    """`count` nodes along each of `size` axes."""
    if is_normal and count <= HERMITE_NODES:
        nodes, weights = special.roots_hermitenorm(count)
        log_weights = np.log(weights) + nodes**2 / 2
    else:
        # The nodes are evenly spaced within `bend` of the centre, and geometrically beyond it.
        bend = 2.0 if is_normal else 1.0
        end = np.arcsinh(max(NORMAL_REACH, count) / bend) if is_normal else POWER_REACH * np.sqrt(count)
        steps, step = np.linspace(-end, end, count, retstep=True)
        nodes = bend * np.sinh(steps)
        log_weights = np.log(bend * step * np.cosh(steps))
    grid = np.stack(np.meshgrid(*[nodes] * size, indexing="ij"), -1).reshape(-1, size)
    return Rule(grid, reduce(np.add.outer, [log_weights - np.log(2 * np.pi) / 2] * size).ravel())


def inner_rule(size: int) -> Rule:
    return product_rule(INNER_NODES[size], size, is_normal=True)


class Ladder(NamedTuple):
    """Ever finer rules, cut into blocks of one size on the first axis. `is_last` marks the end of a rule."""

    nodes: np.ndarray
    log_weights: np.ndarray
    is_last: np.ndarray

    @property
    def longest(self) -> int:
        """The most blocks in one rule."""
        return int(np.diff(np.flatnonzero(self.is_last)).max())

    def block(self, number: Array) -> Rule:
        return Rule(jnp.asarray(self.nodes)[number], jnp.asarray(self.log_weights)[number])


@cache
def ladder_for(size: int, is_normal: bool) -> Ladder:
    block, counts = LADDERS[size]

    def blocks(count: int) -> Iterator[np.ndarray]:
        nodes, log_weights = product_rule(count, size, is_normal=is_normal)
        spare = -len(nodes) % block
        yield np.pad(nodes, [(0, spare), (0, 0)]).reshape(-1, block, size)
        yield np.pad(log_weights, (0, spare), constant_values=-np.inf).reshape(-1, block)
        yield np.arange(len(nodes) + spare, 0, -block) == block

    return Ladder(*map(np.concatenate, zip(*map(blocks, counts), strict=True)))


@cache
def normal_points(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Points and weights with the mean and covariance of a standard normal. The first point is its centre."""
    if size == 1:
        half = SPACING * np.arange(1.0, POINTS // 2 + 1)[:, None]
    else:
        sobol = qmc.Sobol(size, seed=0).random_base2((POINTS_PER_AXIS * size // 2 - 1).bit_length())
        half = special.ndtri(sobol)
    points = np.vstack([np.zeros(size), half, -half])
    weights = np.exp(-(points[:, 0] ** 2) / 2) if size == 1 else np.ones(len(points))
    weights /= weights.sum()
    root = np.linalg.cholesky(points.T * weights @ points)
    return np.linalg.solve(root, points.T).T, weights


def starting_points(size: int) -> np.ndarray:
    """Where searches for a mode start: the centre of the law, and points all over its body."""
    return normal_points(size)[0][::2]
