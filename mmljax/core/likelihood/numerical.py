"""Draws and means of a likelihood that has no formula for them.

A draw inverts the distribution function. On each of the adaptive rule's panels the density is a polynomial,
so the distribution function is one too. A mean comes from summation, adaptive quadrature or Monte Carlo.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from numpy.polynomial import chebyshev
from numpyro.distributions import GeometricLogits, GeometricProbs, Poisson
from scipy.special import bernoulli, factorial

from mmljax.core.dataset import BLOCK_ELEMENTS, tree_take
from mmljax.core.distributions import innermost
from mmljax.core.fisher.families import Family
from mmljax.core.fisher.from_support import density_of, is_integrable, known_support, split, verdict
from mmljax.core.likelihood.base import Likelihood
from mmljax.core.quadrature import adaptive
from mmljax.core.quadrature.adaptive import NODES, SHORTEST, Continuum, count_rules, cover_for, refine
from mmljax.core.quadrature.integrand import Integrand, is_summed_whole, least_log_probability, outcomes
from mmljax.core.spaces import Box, Censored, Counts, Space
from mmljax.core.spaces.layout import Theta
from mmljax.core.status import Status
from mmljax.core.typing import Covariates, PyTree

# From an interpolated start, this many of Newton's steps reach rounding error.
NEWTON_STEPS = 4
# A panel's distribution function is tabulated at these points of [-1, 1], to start from.
KNOTS = np.linspace(-1, 1, SHORTEST + 1)

# The sum of a table's cells may be out by this share, according to the order in which they are added.
ROUNDED_SUM = 1e-13

Quantile = Callable[[Array], Array]
Statistic = Callable[[Array], PyTree]

# One row's table of its distribution function holds this many numbers.
TABLE = 4 * adaptive.MAX_PANELS * NODES

# Towards an edge, a function that grows by more than this over the last step is a power and not a logarithm.
GROWTH = 1.5
# A mean that owes this share to the remotest tails cannot be made accurate.
HOPELESS = 1e-2
# A node is in the remotest tails if its log-probability is this share of the least that counts.
REMOTE = 0.45
# With this many draws, a Monte Carlo mean has a standard error of 0.4% of the standard deviation.
MEAN_DRAWS = 2**16
BATCH = 2**10
# One draw holds more than this share of the sum of squares only if the variance is infinite, or nearly so.
DOMINANT = 0.1


def _partial_sums(nodes: np.ndarray, step: float) -> np.ndarray:
    """From a polynomial's values at `nodes` to the Chebyshev series of its integral from -1.

    With a `step`, it is instead the midpoint sum over cells of that width, by the Euler-Maclaurin formula.
    """
    integral = chebyshev.chebint(np.linalg.inv(chebyshev.chebvander(nodes, NODES - 1)))
    series = integral.copy()
    for k in range(2, NODES, 2):
        factor = (2.0 ** (1 - k) - 1) * bernoulli(k)[k] / factorial(k) * step**k
        series[:-k] += factor * chebyshev.chebder(integral, k)
    series[0] -= chebyshev.chebval(-1, series)
    return series


@cache
def _count_series() -> np.ndarray:
    """`_partial_sums` for each length of panel that is not summed exactly."""
    series = np.zeros((len(count_rules()[0]), NODES + 1, NODES))
    for level in range(SHORTEST.bit_length(), len(series)):
        step = 2.0 ** (1 - level)
        series[level] = _partial_sums((count_rules()[0][level] + 0.5) * step - 1, step)
    return series


def choose(masses: Array, share: Array) -> tuple[Array, Array]:
    """The cell into which `share` of the total mass falls, and the share of that cell's mass below it."""
    edges = jnp.pad(jnp.cumsum(masses), (1, 0))
    # Rounding in the sums must not let a draw land in a cell that is empty.
    edges = jax.lax.cummax(jnp.where(jnp.pad(masses, (1, 0)) > 0, edges, 0))
    target = jnp.maximum(share * edges[-1], jnp.finfo(share.dtype).tiny)
    cell = jnp.searchsorted(edges[1:], target)
    return cell, (target - edges[cell]) / (edges[cell + 1] - edges[cell])


def _polynomial(series: Array, index: Array, u: Array) -> Array:
    """The Chebyshev series in one row of `series`, at `u`."""
    later = jnp.zeros_like(u)
    last = jnp.zeros_like(u)
    for k in range(NODES, 0, -1):
        later, last = series[index, k] + 2 * u * later - last, later
    return series[index, 0] + u * later - last


def _solve(series: Array, index: Array, target: Array, low: Array, high: Array, start: Array) -> Array:
    """Where, between `low` and `high`, the Chebyshev series in one row of `series` reaches `target`."""

    def step(_: int, u: Array) -> Array:
        value, slope = jax.jvp(partial(_polynomial, series, index), (u,), (jnp.ones_like(u),))
        return jnp.where(slope > 0, jnp.clip(u - (value - target) / slope, low, high), u)

    return jax.lax.fori_loop(0, NEWTON_STEPS, step, start)


def _past_the_ends(cover: Continuum, side: Array, share: Array) -> Array:
    """A draw from the power law between an end of the line and the edge, which it never quite reaches."""
    line = cover.line
    ys, log_det_jacobian = cover.last_steps()
    log_value = (cover.integrand.log_density(ys) + log_det_jacobian).reshape(2, 2)
    t = line.box.unconstrain(ys).reshape(2, 2)
    decay = ((log_value[1] - log_value[0]) / (t[1] - t[0]))[side]
    y = line.at(t[0, side] + jnp.log(share) / decay)[0]
    low, high = (jnp.asarray(end, y.dtype) for end in (line.box.low, line.box.high))
    tiny = jnp.finfo(y.dtype).tiny
    least = jnp.maximum(jnp.nextafter(low, high), low + tiny)
    return jnp.clip(y, least, jnp.minimum(jnp.nextafter(high, low), high - tiny))


class Table(NamedTuple):
    """A density's distribution function on the adaptive rule's panels.

    Attributes:
        draw: From a share of the mass to a value. The masses beyond the panels come after all the others.
        quantile: The same, in the order of the values.
        masses: From a value to the mass up to it, and the mass above it.
    """

    draw: Quantile
    quantile: Quantile
    masses: Callable[[Array], tuple[Array, Array]]
    mass: Array
    error: Array


def table_of(space: Space, density: Integrand) -> Table:
    """`density` is wanted only for its `function` and its `hints`."""
    density = Integrand(density.function, lambda y: (density.function(y), jnp.zeros(0)), density.hints, 0)
    cover = cover_for(space, density)
    dtype = density.dtype
    panels, error = refine(cover)
    order = jnp.argsort(panels.low)
    low = panels.low[order]
    high = panels.high[order]
    mass = panels.summary[order, 0]
    length = jnp.where(mass > 0, high - low, 1)
    values = jnp.nan_to_num(jnp.exp(jax.vmap(cover.nodes)(low, high).log_value), posinf=0)
    if isinstance(cover, Continuum):
        series = values @ _partial_sums(2 * adaptive.LOBATTO - 1, 0).T.astype(dtype)
    else:
        matrices = jnp.asarray(_count_series(), dtype)[jnp.round(jnp.log2(length)).astype(int)]
        series = jnp.einsum("kij,kj->ki", matrices, values)
    series *= jnp.where(mass > 0, length / 2, 0)[:, None]
    below = series @ chebyshev.chebvander(KNOTS, NODES).T.astype(dtype)
    cells = jnp.maximum(jnp.diff(below), 0)
    exact = length <= cover.shortest
    if not isinstance(cover, Continuum):
        cells = jnp.where((exact & (mass > 0))[:, None], values[:, :SHORTEST], cells)
    beyond = cover.beyond()[0]

    def draw(share: Array) -> Array:
        cell, within = choose(jnp.concatenate([cells.ravel(), beyond]), share)
        panel, knot = jnp.divmod(jnp.minimum(cell, cells.size - 1), SHORTEST)
        left = (2 * knot / SHORTEST - 1).astype(dtype)
        width = 2 / SHORTEST
        target = below[panel, knot] + within * cells[panel, knot]
        u = _solve(series, panel, target, left, left + width, left + within * width)
        offset = length[panel] * (u + 1) / 2
        if not isinstance(cover, Continuum):
            rounded = jnp.minimum(jnp.floor(offset), length[panel] - 1)
            return low[panel] + jnp.where(exact[panel], knot, rounded)
        y = cover.at(low[panel] + offset)[0]
        outside = cell - cells.size
        if cover.line.bounded:
            y = jnp.where(outside >= 0, _past_the_ends(cover, outside % 2, within), y)
        # The censoring points come last among the masses beyond the panels.
        for back, end in enumerate(reversed(space.ends) if isinstance(space, Censored) else (), 1):
            y = jnp.where(outside == len(beyond) - back, getattr(space, end), y)
        return y

    # The remainders at a line's ends come in two pairs, and then the censoring points.
    is_low = [True, False] * 2 if isinstance(cover, Continuum) and cover.line.bounded else []
    is_low += [end == "low" for end in space.ends] if isinstance(space, Censored) else []
    before = jnp.where(np.array(is_low, bool), beyond, 0).sum()
    after = beyond.sum() - before
    total = cells.sum() + beyond.sum()

    def quantile(share: Array) -> Array:
        within = (share * total - before).clip(0, cells.sum() * (1 - ROUNDED_SUM))
        y = draw(within / total)
        if not isinstance(space, Box):
            return y
        is_last = (share * total > total - after) & (after > 0)
        return jnp.where(share * total <= before, space.low, jnp.where(is_last, space.high, y))

    def masses(y: Array) -> tuple[Array, Array]:
        if isinstance(cover, Continuum):
            place = jnp.arcsinh((cover.line.box.unconstrain(y) - cover.centre) / cover.width)
        else:
            place = jnp.floor(y) + 1
        holds = (mass > 0) & (low < place) & (place < high)
        panel = jnp.argmax(holds)
        part = _polynomial(series, panel, 2 * (place - low[panel]) / length[panel] - 1)
        if not isinstance(cover, Continuum):
            listed = jnp.where(np.arange(SHORTEST) < place - low[panel], cells[panel], 0).sum()
            part = jnp.where(exact[panel], listed, part)
        part = jnp.where(holds.any(), part.clip(0, mass[panel]), 0)
        under = jnp.where(high <= place, mass, 0).sum() + part
        return before + under, after + jnp.maximum(jnp.where(high > place, mass, 0).sum() - part, 0)

    return Table(draw, quantile, masses, mass.sum() + beyond.sum(), error)


def quantile_of(space: Space, density: Integrand) -> Quantile:
    """A map from a uniform number on (0, 1] to a draw, or to NaN if the density fails its checks."""
    if is_summed_whole(space):
        masses = jnp.exp(density.log_density(jnp.asarray(outcomes(space, density.dtype))))
        mass = masses.sum()
        error = jnp.zeros(())

        def quantile(share: Array) -> Array:
            return space.lower + choose(masses, share)[0].astype(float)
    else:
        quantile, _, _, mass, error = table_of(space, density)  # type: ignore[assignment]
    sound = verdict(mass, jnp.zeros(()), error) == Status.OK.value
    return lambda share: jnp.where(sound, quantile(share), jnp.nan)


def is_inverted(likelihood: Likelihood, x: Covariates) -> bool:
    """Whether rows with these covariates are drawn by inverting their distribution function.

    NumPyro's compound counts are, because their samplers end in JAX's Poisson.
    """
    if not likelihood.independent or (likelihood.has_sampler and not likelihood.has_distribution):
        return False
    space = likelihood.support_of_rows(x)
    if not likelihood.has_distribution:
        return is_integrable(space)
    unlimited = isinstance(space, Counts) and isinstance(space.upper, float) and space.upper == float("inf")
    if not (unlimited and is_integrable(space)):
        return False
    family = innermost(likelihood.example_distribution(tree_take(x, 0)))
    return not isinstance(family, Poisson | GeometricLogits | GeometricProbs | Family)


def by_inversion(likelihood: Likelihood, key: Array, theta: Theta, x: Covariates, n: int) -> Array:
    """Draw `n` rows. Under `vmap` over `key` alone, the distribution function is tabulated once."""

    def row(x: Covariates, shares: Array) -> Array:
        density, to_y = density_of(likelihood, theta, x)
        return to_y(jax.vmap(quantile_of(known_support(likelihood, x), density))(shares))

    shares = 1 - jax.random.uniform(key, (n,))
    if x is None:
        return row(None, shares)
    first = tree_take(x, 0)
    space = known_support(likelihood, first)
    if is_summed_whole(space):
        table = space.upper + 1
    elif likelihood.support_varies or split(likelihood, space, theta, first).depends_on_row:
        table = TABLE
    else:
        table = 1
    size = max(1, BLOCK_ELEMENTS // table)
    if size >= n:
        return jax.vmap(row)(x, shares[:, None])[:, 0]
    # Whole blocks, filled up with copies of the last row, compile once.
    index = np.minimum(np.arange(-(-n // size) * size), n - 1).reshape(-1, size)
    return jax.lax.map(lambda rows: jax.vmap(row)(tree_take(x, rows), shares[rows, None]), index).ravel()[:n]


class Observable(Integrand):
    """A density whose nodes carry the vector to be averaged, in place of the score."""

    def summary(self, probability: Array, scores: Array) -> Array:
        """The mass, the means, the mean sizes, and the part of those that comes from the remotest tails."""
        remote = jnp.abs(probability) < jnp.exp(REMOTE * least_log_probability(probability.dtype))
        columns = [jnp.ones((len(scores), 1)), scores, jnp.abs(scores), jnp.abs(scores) * remote[:, None]]
        return probability @ jnp.hstack(columns)

    def scale(self, summary: Array) -> Array:
        _, sizes, remote = summary[1:].reshape(3, -1)
        # No panels are spent on a mean that is seen to diverge.
        sizes = jnp.where(remote > HOPELESS * sizes, jnp.inf, sizes)
        return jnp.concatenate([jnp.ones(1), sizes, jnp.full(2 * len(sizes), jnp.inf)])


def integrals(likelihood: Likelihood, f: Statistic, theta: Theta, x: Covariates) -> tuple[Array, PyTree]:
    """The mass of one row's density over its scalar support, and the mean of `f(y)`.

    Each is NaN if it does not converge, and so is the mean if the mass is not 1.
    """
    space = known_support(likelihood, x)
    density, to_y = density_of(likelihood, theta, x)
    shapes = jax.eval_shape(f, jnp.zeros(()))
    zeros, unravel = ravel_pytree(jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), shapes))

    def with_values(standard: Array) -> tuple[Array, Array]:
        vector = ravel_pytree(f(to_y(standard.astype(float))))[0]
        return density.function(standard), vector.astype(float)

    observable = Observable(density.function, with_values, density.hints, len(zeros))
    unsettled = jnp.zeros(())
    if is_summed_whole(space):
        total = observable.summary(*observable.terms(jnp.asarray(outcomes(space, observable.dtype)), 1.0))
        error = unsettled
    else:
        cover = cover_for(space, observable)
        panels = refine(cover)[0]
        probability, values = cover.beyond()
        total = panels.summary.sum(0) + observable.summary(probability, values)
        # Each mean answers for its own error, so that one that diverges spoils no other.
        errors = jnp.abs(panels.error).sum(0)
        error = errors[0]
        unsettled = errors[1 : 1 + observable.size]
        if isinstance(cover, Continuum) and cover.line.bounded:
            edge, inner = jnp.abs(jax.vmap(observable.score)(cover.last_steps()[0])[1]).reshape(2, 2, -1)
            unsettled += jnp.where(edge > GROWTH * inner, 2 * probability[:2, None] * edge, 0).sum(0)
    mean, size, remote = total[1:].reshape(3, -1)
    if not is_summed_whole(space):
        unsettled += remote
    errors = error + unsettled / (size + jnp.finfo(observable.dtype).tiny)
    mass = total[0]
    is_settled = verdict(mass, jnp.zeros(()), error) != Status.INEXACT_FISHER.value
    is_sound = verdict(mass, jnp.zeros(()), errors) == Status.OK.value
    return jnp.where(is_settled, mass, jnp.nan), unravel(jnp.where(is_sound, mean / mass, jnp.nan))


def mean_by_sampling(value: Callable[[Array], PyTree], key: Array) -> PyTree:
    """The means of `value(key)` over many keys, each NaN if a single draw dominates its variance."""

    def tally(values: Array) -> Array:
        values = values.astype(float)
        squares = (values - values.mean(0)) ** 2
        return jnp.stack([values.mean(0), squares.sum(0), squares.max(0)])

    def batch(key: Array) -> PyTree:
        return jax.tree.map(tally, jax.vmap(value)(jax.random.split(key, BATCH)))

    def pooled(tallies: Array) -> Array:
        means, sums, largest = tallies.swapaxes(0, 1)
        return jnp.where(largest.max(0) > DOMINANT * sums.sum(0), jnp.nan, means.mean(0))

    return jax.tree.map(pooled, jax.lax.map(batch, jax.random.split(key, MEAN_DRAWS // BATCH)))
