"""Margins whose tails are formulas, and the search that inverts those."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from mmljax.core.linalg import select
from mmljax.core.margins.base import Margin, Tails
from mmljax.core.spaces import Box, Counts, Space

# The search ends this near the score that was asked for. Its last step gains several more digits.
TOLERANCE = 1e-7
# So many steps widen a bracket to the end of the floats, and then halve it to rounding error.
MAX_STEPS = 400
# Until the quantile is bracketed, a step is at most this many times the last.
GROWTH = 64.0
# Secants converge within this many steps, or else every other step is a halving.
SECANTS = 8


class _Search(NamedTuple):
    """`low` is below the quantile and `high` is not. Each `gap` is a score less the one that is wanted."""

    trial: Array
    last: Array
    last_gap: Array
    low: Array
    high: Array
    steps: Array
    is_done: Array


def _search(gap_at: Callable[[Array], Array], start: Array, width: Array, *, is_whole: bool) -> Array:
    """The least point at which an increasing function is not negative, by secants within a bracket.

    The function rises by about 1 over `width`. If it `is_whole`, only whole numbers are tried.
    """

    def step(search: _Search) -> _Search:
        here = search.trial
        gap = gap_at(here)
        low = jnp.where(gap < 0, here, search.low)
        high = jnp.where(gap < 0, search.high, here)
        is_first = search.steps == 0
        run = jnp.where(is_first, width, (here - search.last) / (gap - search.last_gap))
        secant = here - gap * run
        longest = GROWTH * jnp.where(is_first, width, jnp.abs(here - search.last))
        is_bracketed = jnp.isfinite(high - low)
        is_useful = (run > 0) & (secant >= low) & (secant <= high) & (jnp.abs(gap) < jnp.inf)
        is_useful &= jnp.where(is_bracketed, (search.steps < SECANTS) | (search.steps % 2 == 0), True)
        outwards = here - jnp.sign(gap) * jnp.where(
            is_useful, jnp.minimum(jnp.abs(gap * run), longest), longest
        )
        trial = jnp.where(is_bracketed, jnp.where(is_useful, secant, (low + high) / 2), outwards)
        if is_whole:
            is_done = high - low <= jnp.maximum(1, jnp.spacing(jnp.abs(here)))
            trial = jnp.where(is_done, high, jnp.ceil(trial).clip(low + 1, high - 1))
        else:
            is_done = (jnp.abs(gap) < TOLERANCE) | (high - low <= jnp.spacing(jnp.abs(here)))
            trial = jnp.where(is_done & ~is_useful, here, trial)
        trial = jnp.where(jnp.isnan(gap), jnp.nan, trial)
        return _Search(trial, here, gap, low, high, search.steps + 1, is_done | jnp.isnan(gap))

    far = jnp.full((), jnp.inf)
    first = _Search(start, start, 0 * start, -far, far, jnp.zeros((), int), jnp.zeros((), bool))
    last = jax.lax.while_loop(lambda search: ~search.is_done & (search.steps < MAX_STEPS), step, first)
    return jnp.where(last.is_done, last.trial, jnp.nan)


class Closed(Margin):
    """`formula` gives the tails within the support. `centre` and `width` are rough, and may be NaN."""

    is_closed = True

    def __init__(
        self,
        space: Space,
        log_density: Callable[[Array], Array],
        formula: Callable[[Array], Tails],
        centre: Array,
        width: Array,
    ) -> None:
        self.space = space
        self._log_density = log_density
        self._formula = formula
        self.centre = jax.lax.stop_gradient(jnp.asarray(centre, float).reshape(()))
        self.width = jax.lax.stop_gradient(jnp.asarray(width, float).reshape(()))

    def log_density(self, y: Array) -> Array:
        return self._log_density(y)

    @property
    def hints(self) -> Array:
        return self.centre[None]

    def tails(self, y: Array) -> Tails:
        space = self.space
        if isinstance(space, Counts):
            y = jnp.floor(y)
            is_first = y < space.lower
            is_last = y >= space.upper
            inside = jnp.asarray(space.lower, float)
        else:
            assert isinstance(space, Box)
            is_first = y <= space.low
            is_last = y >= space.high
            inside = space.constrain(jnp.zeros(()))
        below, above = self._formula(jnp.where(is_first | is_last, inside, y))
        tails = Tails(below.reshape(()), above.reshape(()))
        nothing = Tails(jnp.full((), -jnp.inf), jnp.zeros(()))
        return select(is_first, nothing, select(is_last, nothing.swapped, tails))

    def quantile(self, score: Array) -> Array:
        space = self.space
        score = jax.lax.stop_gradient(score)
        if isinstance(space, Counts):
            centre = jnp.where(jnp.isfinite(self.centre), self.centre, space.lower)
            width = jnp.where(jnp.isfinite(self.width), self.width, jnp.sqrt(jnp.abs(centre))).clip(1)
            start = jnp.floor(centre + score * width).clip(space.lower, space.upper - 1)
            return _search(lambda y: self.tails(y).score - score, start, width, is_whole=True)
        assert isinstance(space, Box)
        centre = jnp.nan_to_num(space.unconstrain(self.centre), posinf=0, neginf=0)
        width = self.width * jnp.exp(-space.log_det_jacobian(centre))
        # On a log or a logit, a long tail makes the standard deviation a poor guide.
        width = jnp.where(width > 0, width, 1).clip(None, 1 if space.curved().any() else np.finfo(float).max)
        start = centre + score * width
        line = _search(lambda t: self.tails(space.constrain(t)).score - score, start, width, is_whole=False)
        return space.constrain(line)


class Normal(Closed):
    """The commonest margin, whose quantiles need no search."""

    def __init__(self, mean: Array, sd: Array) -> None:
        def log_density(y: Array) -> Array:
            return jax.scipy.stats.norm.logpdf(y, mean, sd)

        super().__init__(
            Box(-np.inf, np.inf), log_density, lambda y: Tails.of_score((y - mean) / sd), mean, sd
        )

    def quantile(self, score: Array) -> Array:
        return self.centre + self.width * score


def log_sum(logs: Array) -> Array:
    """`logsumexp`, whose derivative is zero and not NaN where every term is zero."""
    is_empty = (logs == -jnp.inf).all()
    return jnp.where(is_empty, -jnp.inf, logsumexp(jnp.where(is_empty, 0, logs)))


class Listed(Closed):
    """A few outcomes, which are all summed."""

    space: Counts

    def __init__(self, space: Counts, log_density: Callable[[Array], Array], tolerance: float) -> None:
        self._outcomes = np.arange(space.lower, space.upper + 1.0)
        logs = jax.vmap(log_density)(jnp.asarray(self._outcomes))
        log_mass = logsumexp(logs)
        self._logs = jnp.where(jnp.abs(log_mass) <= tolerance, logs - log_mass, jnp.nan)
        super().__init__(space, log_density, self._summed, jnp.zeros(()), jnp.ones(()))

    def _summed(self, y: Array) -> Tails:
        is_below = self._outcomes <= y
        return Tails(*(log_sum(jnp.where(side, self._logs, -jnp.inf)) for side in (is_below, ~is_below)))

    def quantile(self, score: Array) -> Array:
        chances = jnp.exp(self._logs)
        tail = jax.scipy.special.ndtr(-jnp.abs(score))
        from_below = (jnp.cumsum(chances)[:-1] < tail).sum()
        from_above = (jnp.cumsum(chances[::-1])[:-1] > tail).sum()
        place = jnp.where(score < 0, from_below, from_above)
        return jnp.where(jnp.isnan(chances.sum() + score), jnp.nan, self._outcomes[0] + place)
