"""Means and densities of single rows, whose effects are either given or drawn afresh from their laws."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.dataset import BLOCK_ELEMENTS
from mmljax.core.effects.conditional import Conditional, held
from mmljax.core.effects.groups import separate_rows
from mmljax.core.effects.integral import ACCURACY, with_error
from mmljax.core.effects.modes import Integrand, quadratic_mode
from mmljax.core.effects.rules import Rule, normal_points, product_rule
from mmljax.core.likelihood.base import row_form
from mmljax.core.likelihood.numerical import TABLE
from mmljax.core.margins.rows import margin_of
from mmljax.core.spaces import Circle, wrap
from mmljax.core.spaces.layout import Theta
from mmljax.core.typing import AnyArray, Covariates, PyTree

# By dimension, the nodes along each axis with which a mean is averaged over the effects.
MEAN_NODES = {1: 160, 2: 54, 3: 17, 4: 9, 5: 6, 6: 5}
# Nodes that lie further out than this, on any axis, are in the remotest tails of a law that is not normal.
REMOTE = 100.0
# A mean that owes more than this share to those does not exist, or cannot be made accurate.
REMOTE_SHARE = 0.01


def _rule(size: int, is_normal: bool) -> Rule:
    if size in MEAN_NODES:
        return product_rule(MEAN_NODES[size], size, is_normal=is_normal)
    points, weights = normal_points(size)
    return Rule(points, np.log(weights) + (points**2).sum(1) / 2)


def means(conditional: Conditional, theta: Theta, x: Covariates, given: PyTree, key: Array) -> Array:
    """`given` is as for `Conditional.term`, with an entry for each row. Flags of None stand for all true."""
    row = conditional.row
    n = len(jax.tree.leaves(x)[0])
    cost = 1 if row.has_mean_formula(row_form(x)) else TABLE

    def each(effects: Theta) -> Array:
        def of_row(own: tuple[Covariates, PyTree]) -> Array:
            return row.mean(theta | held(effects, own[1]), own[0], key, None).astype(float)

        if n * cost <= BLOCK_ELEMENTS:
            return jax.vmap(of_row)((x, given))
        return jax.lax.map(of_row, (x, given), batch_size=BLOCK_ELEMENTS // cost)

    if is_all_given(conditional, given):
        return each({})
    frames = conditional.frames(theta)
    nodes, log_weights = _rule(conditional.size, conditional.is_normal)
    effects, log_densities = jax.vmap(lambda z: conditional.effects(theta, frames, z))(nodes)
    logs = sum(log_densities) + log_weights
    chances = jax.nn.softmax(jnp.where(jnp.isfinite(logs), logs, -jnp.inf))
    is_angle = isinstance(row.support_of_rows(x), Circle)

    def add(sums: Array, node: tuple[Theta, Array, Array]) -> tuple[Array, None]:
        effects, chance, is_remote = node
        mean = each(effects)
        size = jnp.abs(mean)
        parts = jnp.stack(
            [jnp.sin(mean), jnp.cos(mean), 0 * size] if is_angle else [mean, size, size * is_remote]
        )
        # The mean may overflow at a node that has no probability.
        return sums + jnp.where(chance > jnp.finfo(chance.dtype).eps ** 4, chance * parts, 0), None

    shape = jax.eval_shape(each, jax.tree.map(lambda part: part[0], effects)).shape
    are_remote = np.abs(nodes).max(1) > REMOTE
    mean, size, remote = jax.lax.scan(add, jnp.zeros((3, *shape)), (effects, chances, are_remote))[0]
    if is_angle:
        return wrap(jnp.arctan2(mean, size))
    return jnp.where(jnp.isfinite(size) & (remote <= REMOTE_SHARE * size), mean, jnp.nan)


def is_all_given(conditional: Conditional, given: PyTree) -> bool:
    return all(law.name in given and given[law.name][0] is None for law in conditional.laws)


def log_probs(
    conditional: Conditional, theta: Theta, y: Array, x: Covariates, given: PyTree, is_linear: bool
) -> Array:
    """Each row's log-density. All are NaN unless their mean is accurate."""
    if is_all_given(conditional, given):
        each = jax.vmap(lambda y, x, given: conditional.row.log_prob(theta | held({}, given), y, x))
        return each(y, x, given)
    groups = separate_rows(len(y), max(conditional.groupings) + 1, conditional.size)
    rows = (y, x, jnp.ones(len(y)), groups.shares, given)
    integrand = Integrand(conditional.term, (theta, conditional.frames(theta)), rows, groups)
    if is_linear:
        return quadratic_mode(integrand).laplace
    logs, error = with_error(integrand, conditional.is_normal)
    return jnp.where(error <= ACCURACY * len(y), logs, jnp.nan)


class NewRows(NamedTuple):
    """Rows to be predicted.

    Attributes:
        rows: By grouping, a fitted row of each one's group, or -1. One row serves all if it can.
        is_new: Whether each one's group is new, for those groupings that have any new group.
    """

    x: Covariates
    rows: Mapping[str, AnyArray]
    is_new: Mapping[str, AnyArray]


def of_groups(
    conditional: Conditional, z: Array, covariance: Array, rows: Mapping[str, AnyArray]
) -> tuple[Array, Array]:
    """The fitted rows' `z` and its covariance, for new rows. Groups that never met are independent."""
    sources = jnp.stack([rows[law.by] for law in conditional.laws for _ in range(law.size)], 1)
    axes = np.arange(conditional.size)
    is_known = sources >= 0
    have_met = is_known[:, None] & (sources[:, None] == sources[..., None])
    unknown = np.eye(conditional.size) * ~is_known[:, None]
    return is_known * z[sources, axes], jnp.where(have_met, covariance[sources, axes], unknown)


def drawn_afresh(conditional: Conditional, theta: Theta, is_new: Mapping[str, Array], noise: Array) -> Theta:
    """The effects whose laws are not normal, with that of a new group at the normal score `noise`."""
    effects = {}
    for law, at in zip(conditional.laws, conditional.places, strict=True):
        if law.is_normal or law.by not in is_new:
            continue
        score = noise[at][0]
        frozen = margin_of(law.distribution(jax.lax.stop_gradient(theta)))
        level = jax.lax.stop_gradient(score)
        value = frozen.quantile(level)
        # This step is zero, and has the quantile's derivatives.
        slope = jnp.exp(jax.scipy.stats.norm.logpdf(level) - frozen.log_density(value))
        value += slope * (score - margin_of(law.distribution(theta)).tails(value).score)
        effects[law.name] = jnp.where(is_new[law.by], value, theta[law.name])
    return effects
