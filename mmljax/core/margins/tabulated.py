"""Margins that have only a density, or only a sampler."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr

from mmljax.core.likelihood.numerical import Table, table_of
from mmljax.core.linalg import select
from mmljax.core.margins.base import Margin, Tails, complement
from mmljax.core.margins.closed import log_sum
from mmljax.core.quadrature.integrand import Integrand
from mmljax.core.quadrature.rules import log_count_tail
from mmljax.core.rounding.intervals import NODES, log_integral
from mmljax.core.spaces import Box, Censored, Circle, Counts, Space, wrap

# A density whose total is further than this from 1 has no tails. Nearer, no residual would show the fault.
MASS_TOLERANCE = 1e-3
# The table is good to 1e-8, so a smaller tail than this is integrated by itself.
REMOTE = 1e-5
# The mean direction comes from so many angles. A density that they do not resolve has no mass opposite it.
ANGLES = np.linspace(-np.pi, np.pi, 256, endpoint=False)

Density = Callable[[Array], Array]
# A density in a standard position, and the shift and the scale that take its values to the real ones.
Standard = tuple[Integrand, Array | float, Array | float]


def _standing(log_density: Density, hints: Array) -> Standard:
    """A density as it stands, with derivatives in `y` but in nothing that it closes over."""

    def frozen(y: Array) -> Array:
        at = jax.lax.stop_gradient(y)
        value, slope = jax.lax.stop_gradient(jax.jvp(log_density, (at,), (jnp.ones_like(at),)))
        return value + jnp.nan_to_num(slope) * jnp.nan_to_num(y - at)

    return Integrand(frozen, lambda y: (frozen(y), jnp.zeros(0)), jax.lax.stop_gradient(hints), 0), 0.0, 1.0


class Tabulated(Margin):
    """The adaptive rule's table finds every peak. A rule that starts at `y` keeps a far tail's digits.

    Under `vmap`, rows that have one `standard` density share its table.
    """

    def __init__(self, space: Space, log_density: Density, standard: Standard) -> None:
        self.space = space
        self._log_density = log_density
        self._integrand, self._shift, self._scale = standard

    @classmethod
    def of(cls, space: Space, log_density: Density, hints: Array) -> Margin:
        if isinstance(space, Circle):
            return Angular(log_density)
        return cls(space, log_density, _standing(log_density, hints))

    def log_density(self, y: Array) -> Array:
        return self._log_density(y)

    @property
    def hints(self) -> Array:
        moved = np.zeros(0) if isinstance(self._shift, float) else jnp.ravel(self._shift)
        return jnp.concatenate([moved, self._integrand.hints])

    def _table(self) -> tuple[Table, Array]:
        table = table_of(self.space, self._integrand)
        return table, jnp.maximum(jnp.abs(table.mass - 1), table.error) <= MASS_TOLERANCE

    def _log_tail(self, y: Array, is_upper: Array) -> Array:
        space = self.space
        if isinstance(space, Counts):
            first = jnp.floor(y) + is_upper
            return log_count_tail(self._log_density, first, jnp.where(is_upper, space.upper, space.lower))
        assert isinstance(space, Box)
        edge = jnp.where(is_upper, space.high, space.low)
        ends = jnp.sort(jnp.stack([y, edge]))
        log_tail = log_integral(lambda _, y: self._log_density(y), {}, ends, space, NODES)
        if not isinstance(space, Censored):
            return log_tail
        has_atom = space.at_censoring_point(edge)
        log_atom = jnp.where(has_atom, self._log_density(jnp.where(has_atom, edge, y)), -jnp.inf)
        return log_sum(jnp.stack([jnp.where(y == edge, -jnp.inf, log_tail), log_atom]))

    def tails(self, y: Array) -> Tails:
        space = self.space
        if isinstance(space, Counts):
            is_first = y < space.lower
            is_last = y >= space.upper
            inside = jnp.asarray(space.lower, float)
        else:
            assert isinstance(space, Box)
            has_atom = isinstance(space, Censored) and "low" in space.ends
            is_first = y < space.low if has_atom else y <= space.low
            is_last = y >= space.high
            inside = self._shift + self._scale * space.constrain(jnp.zeros(()))
        y = jnp.where(is_first | is_last, inside, y)
        table, is_sound = self._table()
        below, above = jax.lax.stop_gradient(table.masses((y - self._shift) / self._scale))
        is_upper = above < below
        share = jnp.minimum(below, above) / (below + above)
        direct = self._log_tail(y, is_upper)
        # The table's value has the derivatives of the direct one.
        change = jnp.where(jnp.isfinite(direct), direct - jax.lax.stop_gradient(direct), 0)
        smaller = jnp.where(share < REMOTE, direct, jnp.log(share) + change)
        tails = Tails(smaller, complement(smaller))
        nothing = Tails(jnp.full((), -jnp.inf), jnp.zeros(()))
        tails = select(
            is_first, nothing, select(is_last, nothing.swapped, select(is_upper, tails.swapped, tails))
        )
        return Tails(*(jnp.where(is_sound, tail, jnp.nan) for tail in tails))

    def quantile(self, score: Array) -> Array:
        table, is_sound = self._table()
        return jnp.where(is_sound, self._shift + self._scale * table.quantile(ndtr(score)), jnp.nan)


class Angular(Margin):
    """The circle is cut opposite the mean direction. Quantiles are within half a turn of that direction."""

    space = Circle()

    def __init__(self, log_density: Density) -> None:
        self._log_density = log_density
        chances = jax.nn.softmax(jax.lax.stop_gradient(jax.vmap(log_density)(jnp.asarray(ANGLES))))
        self._centre = jnp.arctan2(chances @ np.sin(ANGLES), chances @ np.cos(ANGLES))
        arc = Box(-np.pi, np.pi)
        self._turns = Tabulated.of(arc, lambda turn: log_density(wrap(self._centre + turn)), jnp.zeros(0))

    def log_density(self, y: Array) -> Array:
        return self._log_density(y)

    @property
    def hints(self) -> Array:
        return self._centre[None]

    def tails(self, y: Array) -> Tails:
        return self._turns.tails(wrap(y - self._centre))

    def quantile(self, score: Array) -> Array:
        return self._centre + self._turns.quantile(score)


class Sampled(Margin):
    """Draws, with the logs of their weights. No tail is taken as smaller than half a draw's share."""

    def __init__(self, space: Space, draws: Array, log_weights: Array) -> None:
        self.space = space
        self.draws = draws
        self.log_weights = log_weights

    def log_density(self, y: Array) -> Array:
        raise NotImplementedError("Draws give no density.")

    @property
    def hints(self) -> Array:
        return jnp.zeros(0)

    def tails(self, y: Array) -> Tails:
        count = len(self.draws)
        weights = count * jax.nn.softmax(self.log_weights)
        sums = (jnp.where(side, weights, 0).sum() for side in (self.draws <= y, self.draws > y))
        is_sound = ~jnp.isnan(self.draws).any()
        return Tails(*(jnp.where(is_sound, jnp.log((total + 0.5) / (count + 1)), jnp.nan) for total in sums))

    def quantile(self, score: Array) -> Array:
        draws, weights = jax.lax.sort_key_val(self.draws, jax.nn.softmax(self.log_weights))
        place = (jnp.cumsum(weights)[:-1] < ndtr(score)).sum()
        return jnp.where(jnp.isnan(draws[-1]), jnp.nan, draws[place])
