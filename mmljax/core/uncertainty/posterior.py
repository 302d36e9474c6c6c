"""A posterior's spread and quantiles: by importance sampling, or else by Hamiltonian Monte Carlo."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from optax.tree import zeros_like
from scipy import special

from mmljax.core.dataset import Data, tree_take
from mmljax.core.linalg import add_diagonal, diagonal, whiten
from mmljax.core.optimise.objective import Chart, Problem, chart_of
from mmljax.core.region.assessment import describe, importance_draws, on_lines
from mmljax.core.region.variational import over_points, student_points
from mmljax.core.spaces import wrap
from mmljax.core.typing import PyTree

DRAWS = 4096
# Draws that are worth this many independent ones give a standard deviation to 3%, and the tail that lies
# beyond an end of a 95% interval to 0.005.
EFFECTIVE_DRAWS = 1000
# A variance is not known if one draw makes this share of it.
LARGEST_SHARE = 0.05
# The most passes of importance sampling. After the first, one of the proposals is this many times too wide.
PASSES = 3
DEFENSIVE = 2.0
# So many draws are kept, which is about as many as they must be worth.
KEPT_DRAWS = 1024
# The normal scores at which quantiles are kept. A dozen draws lie beyond the last.
SCORES = np.linspace(-2.75, 2.75, 23)

# The grid reaches scales 400 times larger and smaller than the region's, in cells that are nearly uniform.
CELL = 0.25
CELLS_PER_SIDE = 24
CELLS = 2 * CELLS_PER_SIDE + 1
# The most log-scales that are tabulated, and the most numbers that their tables may hold.
MOST_SCALES = 4
TABLE_ELEMENTS = 2**24
# A coordinate is a log-scale if one standard deviation of it changes the others' volume by this many nits.
INFLUENCE = 0.4

# The cost, or its gradient, at each row of steps.
Cost = Callable[[Array], Array]

CHAINS = 32
DRAWS_PER_CHAIN = DRAWS // CHAINS
# The first round only warms up. The last keeps one draw in 32.
ROUNDS = 7
# The prior's spread is needed only roughly, and an improper prior has none to converge to.
PRIOR_ROUNDS = 3
LEAPFROGS = 8
# The step size is tuned to this acceptance rate. Each trajectory takes a size up to this many times smaller,
# so that a chain still moves where the posterior is narrow.
ACCEPTANCE = 0.75
JITTER = 10.0
ADAPTATION_RATE = 0.2
# The chains are compared on how often each is in the tails of this mass.
TAIL = 0.1
# The halves of a round may differ in those shares by this many standard errors, among all the elements.
DRIFT = 4.5


class Spread(NamedTuple):
    """A posterior's standard deviations and covariance, as in `Estimates`.

    Attributes:
        quantiles: Each element's unconstrained quantiles at `SCORES`.
        trusted: Whether the draws passed their checks.
        draws: Some equally likely draws of the flattened values.
    """

    stderr: Array
    covariance: Array
    quantiles: Array
    trusted: Array
    draws: PyTree


def lines_of(problem: Problem, values: Array, anchor: Array, steps: Array) -> Array:
    """The unconstrained elements after each step. Angles are taken to within half a turn of `values`."""
    layout = problem.layout
    drawn = jax.vmap(lambda step: layout.flatten(layout.theta(layout.move(anchor, step))))(steps)
    return on_lines(layout, jnp.where(layout.angles(), values + wrap(drawn - values), drawn))


def quantiles_of(lines: Array, weights: Array) -> Array:
    """For each column of weighted draws, its quantiles at `SCORES`."""

    def quantiles(line: Array) -> Array:
        line, ordered = jax.lax.sort_key_val(line, weights, is_stable=False)
        return jnp.interp(special.ndtr(SCORES), jnp.cumsum(ordered) - ordered / 2, line)

    return jax.vmap(quantiles, 1)(lines)


def _spread_of(
    problem: Problem, values: Array, chart: Chart, steps: Array, weights: Array, ok: Array
) -> Spread:
    """The spread of draws that lie `steps` away from the chart's anchor, with `weights` that sum to 1."""
    summary = describe(problem, chart, steps, weights)[-1]
    lines = jnp.where(weights[:, None] > 0, lines_of(problem, values, chart.anchor, steps), summary.centre)
    # The chains come in turn, so a regular thinning would favour a few. So the strata are shuffled.
    random = np.random.default_rng(0)
    shares = (random.permutation(KEPT_DRAWS) + random.random(KEPT_DRAWS)) / KEPT_DRAWS
    chosen = jnp.searchsorted(jnp.cumsum(weights), shares * weights.sum())
    layout = problem.layout
    draws = jax.vmap(lambda step: layout.flatten(layout.theta(layout.move(chart.anchor, step))))(
        steps[chosen]
    )
    return Spread(summary.stderr, summary.covariance, quantiles_of(lines, weights), ok, draws)


class _ImportancePass(NamedTuple):
    """`pieces` are those that the next pass is to draw from."""

    number: Array
    pieces: Chart
    steps: Array
    weights: Array
    trusted: Array


def by_importance(problem: Problem, data: Data, key: Array, values: Array, pieces: Chart) -> Spread:
    """Sample from Student t's on the region's pieces, and if need be on the spread that those draws show.

    The wider proposal follows Hesterberg (1995), "Weighted average importance sampling and defensive mixture
    distributions".
    """
    layout = problem.layout
    first = tree_take(pieces, 0)

    def draw(last: _ImportancePass) -> _ImportancePass:
        points, log_weights = importance_draws(problem, data, last.pieces, student_points(layout.size, DRAWS))
        steps = jax.vmap(layout.difference, (None, 0))(first.anchor, points.reshape(DRAWS, -1))
        weights = jax.nn.softmax(log_weights.ravel())
        deviations = jnp.sqrt(weights[:, None]) * (steps - weights @ steps)
        spread_out = jnp.all(deviations**2 < LARGEST_SHARE * (deviations**2).sum(0))
        trusted = (weights @ weights < 1 / EFFECTIVE_DRAWS) & spread_out
        fitted = chart_of(layout.move(first.anchor, weights @ steps), whiten(deviations.T @ deviations)[1].T)
        refitted = jax.tree.map(
            lambda old, *new: old.at[-2:].set(jnp.stack(new)), pieces, fitted, fitted.scaled(DEFENSIVE)
        )
        return _ImportancePass(last.number + 1, refitted, steps, weights, trusted)

    blank = jnp.zeros((DRAWS, layout.size)), jnp.zeros(DRAWS), jnp.array(False)
    start = _ImportancePass(jnp.zeros((), int), pieces, *blank)
    last = jax.lax.while_loop(lambda last: ~last.trusted & (last.number < PASSES), draw, start)
    return _spread_of(problem, values, first, last.steps, last.weights, last.trusted)


class _Jumps(NamedTuple):
    """Metropolis jumps between normal approximations: from one mode to another, or along a funnel.

    In a funnel one coordinate, a log-scale, sets the spread of many others. Laplace's approximation to those
    is tabulated on a grid of the log-scale. A jump moves to another cell, and keeps its standardised place in
    the approximation. That acts as the non-centred form would, in any model. See Knorr-Held and Rue (2002),
    "On block updating in Markov random field models for disease mapping".

    Attributes:
        table: In steps from one anchor, the `pieces`, and then the cells of each log-scale.
        axes, scales: The log-scales are the first `scales` of these axes.
    """

    table: Chart
    pieces: int
    axes: Array
    scales: Array


def _log_scales(slopes: Cost, chart: Chart, most: int) -> tuple[Array, Array]:
    """The axes that most change the curvature, and how many of them change it enough to matter."""
    p = len(chart.basis)
    gradients = slopes(jnp.vstack([jnp.zeros(p), chart.basis.T, -chart.basis.T]))
    # Summed over a whitened basis, second differences of the gradient are the gradient of `log det`.
    second = gradients[1 : p + 1] + gradients[p + 1 :] - 2 * gradients[0]
    second = jnp.where(jnp.isfinite(second), second, 0)
    influence = jnp.abs(second.sum(0)) / 2 * jnp.linalg.norm(chart.basis, axis=1)
    axes = jnp.argsort(-influence)[:most]
    return axes, (influence[axes] > INFLUENCE).sum()


def _conditional(slopes: Cost, chart: Chart, held: Array, step: Array) -> Chart:
    """Laplace's approximation with the `held` axes at `step`, by one Newton step; or NaN."""
    widths = 1 / jnp.linalg.norm(chart.inverse, axis=0)
    identity = jnp.eye(len(step))
    gradients = slopes(step + jnp.vstack([jnp.zeros(len(step)), identity * widths])) * widths
    hessian = jnp.where(held | held[:, None], identity, gradients[1:] - gradients[0])
    whitening, colouring = whiten((hessian + hessian.T) / 2)
    basis = widths[:, None] * whitening
    return Chart(step - basis @ (jnp.where(held, 0, gradients[0]) @ whitening), basis, colouring / widths)


def _tabulate(slopes: Cost, pieces: Chart) -> _Jumps:
    """The pieces are anchored at steps, as the cells are."""
    first = tree_take(pieces, 0)
    p = len(first.basis)
    most = min(MOST_SCALES, p - 1, TABLE_ELEMENTS // (CELLS * p * p))
    axes, count = _log_scales(slopes, first, most)
    held = jnp.zeros(p, bool).at[axes].set(jnp.arange(most) < count)

    def cell(place: Array) -> Chart:
        number, offset = jnp.divmod(place, CELLS)
        step = (jnp.arange(p) == axes[number]) * CELL * (offset - CELLS_PER_SIDE)
        return jax.lax.cond(
            number < count, lambda: _conditional(slopes, first, held, step), lambda: zeros_like(first)
        )

    cells = jax.lax.map(cell, np.arange(most * CELLS)) if most else tree_take(pieces, slice(0))
    table = jax.tree.map(lambda *parts: jnp.concatenate(parts), pieces, cells)
    return _Jumps(table, len(pieces.anchor), jnp.append(axes, 0), count)


def _propose(jumps: _Jumps, number: Array, step: Array, uniform: Array) -> tuple[Array, Array]:
    """A step that is as likely to jump back, and the log of the jump's Jacobian.

    Jump -1 is between pieces, and the others along each log-scale. `uniform` holds two random numbers.
    """
    cell = jnp.round(step[jumps.axes[number]] / CELL)
    # _Jumps of every length are tried, from one cell to half of the grid.
    other = cell + jnp.where(uniform[0] < 0.5, -1, 1) * jnp.floor(CELLS_PER_SIDE ** uniform[1])
    cells = jnp.stack([cell, other])
    on_grid = jumps.pieces + number * CELLS + CELLS_PER_SIDE + cells
    places = jnp.where(number < 0, uniform * jumps.pieces, on_grid)
    source, target = (tree_take(jumps.table, place) for place in places.astype(int))
    moved = target.anchor + target.basis @ (source.inverse @ (step - source.anchor))
    log_jacobian = jnp.log(diagonal(target.basis) / diagonal(source.basis)).sum()
    return moved, jnp.where((number < 0) | jnp.all(jnp.abs(cells) <= CELLS_PER_SIDE), log_jacobian, -jnp.inf)


class _Chains(NamedTuple):
    steps: Array
    costs: Array
    size: Array


def _metropolis(old: _Chains, steps: Array, costs: Array, gain: Array, key: Array) -> tuple[_Chains, Array]:
    """The chains after a Metropolis test, and which accepted. `gain` is the log-ratio's part beside cost."""
    accepted = old.costs - costs + gain > -jax.random.exponential(key, (CHAINS,))
    steps = jnp.where(accepted[:, None], steps, old.steps)
    return _Chains(steps, jnp.where(accepted, costs, old.costs), old.size), accepted


def _transition(
    costs: Cost, slopes: Cost, jumps: _Jumps, root: Array, chains: _Chains, key: Array
) -> _Chains:
    """A Hamiltonian trajectory in the metric `root @ root.T`, and then a jump of each kind."""
    keys = jax.random.split(key, 4)
    momenta = jax.random.normal(keys[0], chains.steps.shape)
    sizes = chains.size * JITTER ** -jax.random.uniform(keys[1], (CHAINS, 1))

    def leapfrog(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        steps, momenta = state
        middle = steps + sizes / 2 * momenta @ root.T
        momenta = momenta - sizes * slopes(middle) @ root
        return middle + sizes / 2 * momenta @ root.T, momenta

    steps, final = jax.lax.fori_loop(0, LEAPFROGS, leapfrog, (chains.steps, momenta))
    kinetic_drop = (momenta**2 - final**2).sum(1) / 2
    chains, accepted = _metropolis(chains, steps, costs(steps), kinetic_drop, keys[2])
    size = chains.size * jnp.exp(ADAPTATION_RATE * (accepted.mean(dtype=float) - ACCEPTANCE))

    def jump(number: Array, chains: _Chains) -> _Chains:
        choice, test = jax.random.split(jax.random.fold_in(keys[3], number + 1))
        uniform = jax.random.uniform(choice, (CHAINS, 2))
        steps, log_jacobians = jax.vmap(_propose, (None, None, 0, 0))(jumps, number, chains.steps, uniform)
        return _metropolis(chains, steps, costs(steps), log_jacobians, test)[0]

    return jax.lax.fori_loop(-1, jumps.scales, jump, chains._replace(size=size))


def _adapted(root: Array, draws: Array) -> Array:
    """A root of the draws' covariance. The fewer they are for each parameter, the more of `root` it keeps."""
    whitened = jnp.linalg.solve(root, (draws - draws.mean(0)).T)
    covariance = whitened @ whitened.T / len(draws)
    shrinkage = len(root) / (len(root) + EFFECTIVE_DRAWS / 4)
    shrunk = add_diagonal((1 - shrinkage) * covariance, shrinkage * diagonal(covariance))
    new = root @ jnp.linalg.cholesky(shrunk)
    return jnp.where(jnp.isfinite(new).all(), new, root)


def agree(lines: Array) -> Array:
    """Whether the chains, and the two halves of the round, visit each element's tails equally often.

    `lines` has the axes (draw, chain, element).
    """
    chains = lines.shape[1]
    low, high = jnp.quantile(lines, np.array([TAIL, 1 - TAIL]), axis=(0, 1))
    visits = jnp.stack([lines < low, lines > high], -1).astype(float)
    halves = visits.reshape(2, len(lines) // 2, *visits.shape[1:]).mean(1)
    variances = halves.mean(0).var(0, ddof=1) / chains
    drift = halves[1] - halves[0]
    steady = drift.mean(0) ** 2 <= DRIFT**2 * drift.var(0, ddof=1) / chains
    return jnp.all(steady & (variances < TAIL * (1 - TAIL) / EFFECTIVE_DRAWS) & (low < high)[:, None])


class _Round(NamedTuple):
    number: Array
    chains: _Chains
    root: Array
    draws: Array
    agreed: Array


def by_chains(
    problem: Problem, data: Data, key: Array, values: Array, pieces: Chart, prior_only: Array
) -> Spread:
    """The spread of the posterior, or with `prior_only` that of the prior. Do not `vmap` it.

    Many short chains start from the region. They run in rounds, each twice as long as the last, until they
    agree. See Neal (2011), "MCMC using Hamiltonian dynamics".
    """
    layout = problem.layout
    first = tree_take(pieces, 0)

    @jax.jit
    def cost(step: Array) -> Array:
        theta = layout.theta(layout.move(first.anchor, step))
        log_likelihood = jax.lax.cond(
            prior_only, lambda: jnp.zeros(()), lambda: problem.model.likelihood.total(theta, data)
        )
        value = -log_likelihood - problem.log_weight(first.anchor, step)
        return jnp.where(jnp.isfinite(value) & ~layout.wraps(step), value, jnp.inf)

    costs = partial(over_points, cost, data=data)
    slopes = partial(over_points, jax.grad(cost), data=data)
    pieces = pieces._replace(anchor=jax.vmap(layout.difference, (None, 0))(first.anchor, pieces.anchor))
    jumps = _tabulate(slopes, pieces)

    def run_round(last: _Round) -> _Round:
        def draw(chains: _Chains, key: Array) -> tuple[_Chains, Array]:
            def advance(count: Array, chains: _Chains) -> _Chains:
                return _transition(costs, slopes, jumps, last.root, chains, jax.random.fold_in(key, count))

            chains = jax.lax.fori_loop(0, 1 << jnp.maximum(last.number - 1, 0), advance, chains)
            return chains, chains.steps

        keys = jax.random.split(jax.random.fold_in(key, last.number), DRAWS_PER_CHAIN)
        chains, draws = jax.lax.scan(draw, last.chains, keys)
        draws = draws.reshape(DRAWS, -1)
        agreed = agree(lines_of(problem, values, first.anchor, draws).reshape(DRAWS_PER_CHAIN, CHAINS, -1))
        return _Round(last.number + 1, chains, _adapted(last.root, draws), draws, agreed & (last.number > 0))

    still = jnp.zeros((DRAWS, layout.size))
    chains = _Chains(still[:CHAINS], jnp.full(CHAINS, cost(still[0])), jnp.ones(()))
    start = _Round(jnp.zeros((), int), chains, first.basis, still, jnp.array(False))
    rounds = jnp.where(prior_only, PRIOR_ROUNDS, ROUNDS)
    last = jax.lax.while_loop(lambda last: ~last.agreed & (last.number < rounds), run_round, start)
    return _spread_of(problem, values, first, last.draws, jnp.full(DRAWS, 1 / DRAWS), last.agreed)
