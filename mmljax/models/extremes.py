"""Distributions of extremes: Pareto II for excesses with a heavy tail, and the generalised extreme value."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import digamma, gammaln
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from mmljax.core.fisher import extremes
from mmljax.core.fisher.extremes import GAMMA_SERIES, LEAST_REGULAR_SHAPE, NEAR_GUMBEL, TERMS
from mmljax.core.model import Model
from mmljax.core.prior.factors import Prior
from mmljax.core.prior.scales import Scales
from mmljax.core.rounding.intervals import log_one_minus_exp
from mmljax.core.spaces import positive, real
from mmljax.core.special import HALF_LOG_2PI, NEAR_ONE, polynomial
from mmljax.models import priors
from mmljax.models.families import Scalar, Terms
from mmljax.models.location_scale import (
    in_order,
    least_tail_index,
    t_location,
    t_scale,
    t_scales,
    tail_index,
)
from mmljax.models.priors import Fixed, Parameter, PriorLike, assemble, shared
from mmljax.models.shape_scale import NOT_ALL_ZEROS

# Near the exponential limit Jeffreys's prior of a Pareto II shape falls as the power 1. Under a prior that
# fell no faster, the formula would be level there, and the estimate anywhere above a million.
TAIL_DECAY = 1.5
# The scale of the prior on an extreme-value shape. Beyond it, the variance or the information is infinite.
SHAPE_WIDTH = 0.5
# In a mixture, this is the standard deviation of the log of `1 + 2 shape`. It gives about the same quartiles.
COMPONENT_SHAPE_WIDTH = 1.0
# A start is read from the quantiles at these values of a Gumbel variate: the median, and one scale each way.
VARIATES = -math.log(math.log(2)) + np.array([-1.0, 0, 1])
# A start's shape is at least this, where the information is finite and moderate.
LEAST_START = -0.3
# A start goes at most this share of the way to a shape at which the greatest value is impossible.
MARGIN = 0.9
# From this shape on, the least value pins the end of the support, and a start must respect that.
HEAVY = 1.0
# The distance from that end is refined this many times. Each cuts the error of its log about fourfold.
REFINEMENTS = 4
# A Pareto II fit starts at no greater shape. Its likelihood is level beyond, and would show no way back.
LIGHTEST_START = 10.0

MANY_ZEROS = (
    "too many of them are zero (over half, or shape/(shape + 1) of them if shape is fixed), so the Pareto II "
    "likelihood grows without limit as its scale shrinks. Model the zeros apart from the rest"
)
TIED_LEAST = (
    "too many of them equal the least (over half, or 1/(shape + 1) of them if shape is fixed), so the "
    "extreme-value likelihood grows without limit as its scale shrinks onto that value"
)


class ParetoII(Scalar):
    arg_constraints = {"concentration": constraints.positive, "scale": constraints.positive}  # noqa: RUF012
    support = constraints.positive
    concentration: Array
    scale: Array
    unimodal = False

    def log_prob(self, value: Array) -> Array:
        shape = self.concentration
        return jnp.log(shape / self.scale) - (shape + 1) * jnp.log1p(value / self.scale)

    def fisher_terms(self) -> Terms:
        return extremes.pareto_ii(self.concentration, self.scale)

    def log_interval(self, low: Array, high: Array) -> Array:
        """From the cumulative hazard at `low`, and its rise up to `high`."""
        has_high = jnp.isfinite(high)
        rise = self.concentration * jnp.log1p(jnp.where(has_high, high - low, 1) / (self.scale + low))
        log_share = jnp.where(has_high, jnp.log(-jnp.expm1(-rise)), 0)
        return log_share - self.concentration * jnp.log1p(low / self.scale)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.scale * jnp.expm1(jax.random.exponential(key, sample_shape) / self.concentration)

    @property
    def mean(self) -> Array:
        has_mean = self.concentration > 1
        return jnp.where(has_mean, self.scale / jnp.where(has_mean, self.concentration - 1, 1), jnp.inf)


def _pareto_scales(y: Array, weights: Array) -> Scales:
    above = weights * (y > 0)
    logs = priors.moments(jnp.log(jnp.where(y > 0, y, 1)), jnp.where(above.any(), above, weights))
    return {
        "centre": jnp.average(y, weights=weights),
        "geometric_mean": jnp.exp(logs["centre"]),
        "log_spread": logs["spread"],
        "tied": jnp.average(y == 0, weights=weights),
    }


def _pareto_start(scales: Scales) -> list[Array]:
    # The variance of the log is ψ₁(1) + ψ₁(shape), and ψ₁(a) is about 1/a + 1/a².
    excess = jnp.maximum(scales["log_spread"] ** 2 - math.pi**2 / 6, 1 / LIGHTEST_START)
    shape = (1 + jnp.sqrt(1 + 4 * excess)) / (2 * excess) + least_tail_index(scales)
    return [shape, scales["geometric_mean"] * jnp.exp(digamma(shape) + np.euler_gamma)]


def _has_few_zeros(scales: Scales, fixed: Fixed = None) -> ArrayLike:
    if fixed and "scale" in fixed:
        return True
    if fixed and "shape" in fixed:
        return least_tail_index(scales) < fixed["shape"]
    # All zeros have their own complaint. Past a half, the prior's lower end would decide the shape.
    return (scales["tied"] <= 0.5) | (scales["centre"] == 0)


@shared
def pareto_ii(*, shape: PriorLike = None, scale: PriorLike = None) -> Model:
    """The Pareto II or Lomax distribution of values from zero up, with survival `(1 + y/scale)^-shape`.

    As `shape` grows it tends to the exponential distribution of mean `scale/shape`.

    Args:
        shape, scale: Priors, in place of BetaPrime(2, 1.5), and one that is flat in the log.
    """
    on_scale = priors.by_shape(priors.scale("geometric_mean"), -1)
    parameters = {
        "shape": Parameter(positive(), tail_index(TAIL_DECAY), shape, NOT_ALL_ZEROS),
        "scale": Parameter(positive(), on_scale, scale, NOT_ALL_ZEROS),
    }
    requires = {MANY_ZEROS: _has_few_zeros}
    return assemble("pareto_ii", ParetoII, parameters, _pareto_scales, _pareto_start, requires)


def _to_gumbel(z: Array, shape: Array) -> Array:
    """`log(1 + shape z)/shape`, with its derivatives at a shape of zero."""
    excess = shape * z
    near = jnp.abs(excess) < NEAR_ONE
    small = jnp.where(near, excess, 0)
    # log(1 + x) = 2 atanh v.
    v = small / (2 + small)
    series = z / (2 + small) * polynomial([2 / odd for odd in range(1, 15, 2)], v * v)
    return jnp.where(near, series, jnp.log1p(excess) / jnp.where(near, 1, shape))


def _from_gumbel(variate: ArrayLike, shape: Array) -> Array:
    """The inverse of `_to_gumbel`."""
    divisor = jnp.where(shape == 0, 1, shape)
    return jnp.where(shape == 0, variate + shape * variate**2 / 2, jnp.expm1(shape * variate) / divisor)


class ExtremeValue(Scalar):
    """The generalised extreme value distribution. Its density is zero where `shape (y - loc) ≤ -scale`."""

    arg_constraints = {  # noqa: RUF012
        "loc": constraints.real,
        "scale": constraints.positive,
        "shape_parameter": constraints.real,
    }
    support = constraints.real
    loc: Array
    scale: Array
    shape_parameter: Array  # NumPyro's `shape` is that of a draw.
    unimodal = False

    def _variate(self, value: Array) -> tuple[Array, Array]:
        """The Gumbel variate of a value, or 0 in its place; and whether the density there is above zero."""
        z = (value - self.loc) / self.scale
        is_inside = self.shape_parameter * z > -1
        return _to_gumbel(jnp.where(is_inside, z, 0), self.shape_parameter), is_inside

    def log_prob(self, value: Array) -> Array:
        variate, is_inside = self._variate(value)
        inside = -jnp.log(self.scale) - (1 + self.shape_parameter) * variate - jnp.exp(-variate)
        return jnp.where(is_inside, inside, -jnp.inf)

    def fisher_terms(self) -> Terms:
        return extremes.extreme_value(self.loc, self.scale, self.shape_parameter)

    def log_interval(self, low: Array, high: Array) -> Array:
        """From `-log F` at `high`, and its fall from `low` to there."""
        shape = self.shape_parameter
        at_low, low_is_inside = self._variate(jnp.where(jnp.isfinite(low), low, self.loc))
        at_high, high_is_inside = self._variate(jnp.where(jnp.isfinite(high), high, self.loc))
        is_empty = (~low_is_inside & (shape < 0)) | (~high_is_inside & (shape > 0))
        has_low = low_is_inside & jnp.isfinite(low)
        has_high = high_is_inside & jnp.isfinite(high)
        has_both = has_low & has_high
        # The rise of the variate is worked out from the width, which may be too narrow to show in the ends.
        width = jnp.where(has_both, high - low, 0) / (self.scale * jnp.exp(shape * at_low))
        is_narrow = jnp.abs(shape * width) < NEAR_ONE
        rise = jnp.where(is_narrow, _to_gumbel(jnp.where(is_narrow, width, 0), shape), at_high - at_low)
        log_fall = jnp.where(has_both, jnp.log(-jnp.expm1(-jnp.where(has_both, rise, 1))), 0) - at_low
        log_below = jnp.where(has_high, -jnp.exp(-at_high), 0)
        return jnp.where(is_empty, -jnp.inf, log_below + jnp.where(has_low, log_one_minus_exp(log_fall), 0))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.loc + self.scale * _from_gumbel(
            jax.random.gumbel(key, sample_shape), self.shape_parameter
        )

    @property
    def mean(self) -> Array:
        shape = self.shape_parameter
        near = jnp.abs(shape) < NEAR_GUMBEL
        far = jnp.where(near | (shape >= 1), -1, shape)
        series = -polynomial(GAMMA_SERIES[1:TERMS].tolist(), -jnp.where(near, shape, 0))
        standard = jnp.where(near, series, jnp.expm1(gammaln(1 - far)) / far)
        return jnp.where(shape < 1, self.loc + self.scale * standard, jnp.inf)


def _least_variate(tied: ArrayLike) -> Array:
    """About where the least value is expected, as a Gumbel variate, from its share of the values."""
    return -jnp.log(1 - jnp.log(tied))


def _heavy_start(ordered: Array, cumulative: Array, middle: Array, tied: Array) -> Array:
    """Under a positive shape, the log of a value's distance from the end of the support is a Gumbel variate.

    Its scale is the shape. It is fitted by L-moments, in turn with the end.
    """
    shares = jnp.diff(cumulative, prepend=0) / cumulative[-1]
    ranks = cumulative / cumulative[-1] - shares / 2
    above = jnp.where(shares > 0, ordered - ordered[0], 0)
    least = _least_variate(tied)
    gap = jnp.where(middle > ordered[0], middle - ordered[0], 1) * jnp.exp(least - VARIATES[1])
    for _ in range(REFINEMENTS):
        logs = jnp.log(above + gap)
        shape = (shares * (2 * ranks - 1)) @ logs / math.log(2)
        distance = jnp.exp(shares @ logs - np.euler_gamma * shape)
        gap = distance * jnp.exp(shape * least)
    return jnp.stack([ordered[0] - gap + distance, shape * distance, shape])


def _extreme_scales(y: Array, weights: Array) -> Scales:
    ordered, cumulative = in_order(y, weights)
    places = (cumulative < cumulative[-1] * np.exp(-np.exp(-VARIATES))[:, None]).sum(1)
    is_least = y - ordered[0] <= priors.ROUNDING * jnp.abs(ordered[0])
    tied = jnp.average(is_least, weights=weights)
    return t_scales(y, weights) | {
        "quantiles": ordered[places],
        "least": ordered[0],
        "greatest": ordered[-1],
        "tied": tied,
        "heavy_start": _heavy_start(ordered, cumulative, ordered[places[1]], tied),
    }


def _greatest_shape(scales: Scales) -> Array:
    """With a heavier tail, the likelihood has an infinite spike on the least value."""
    return (1 - scales["tied"]) / scales["tied"]


def _from_quantiles(scales: Scales) -> list[Array]:
    """Match three quantiles, as far as the support then holds every value."""
    low, middle, high = scales["quantiles"]
    is_distinct = (low < middle) & (middle < high)
    shape = jnp.log(jnp.where(is_distinct, (high - middle) / (middle - low), 1))
    shape = jnp.clip(shape, LEAST_START, _greatest_shape(scales) / 2)
    # This is the slope of the quantile in the variate, at the median.
    slope = (high - low) / (_from_gumbel(1, shape) - _from_gumbel(-1, shape))
    slope = jnp.where(is_distinct, slope, scales["bulk"])
    # The density falls so steeply on the left that the least value must be about where it is expected.
    lowest = _least_variate(scales["tied"]) - VARIATES[1]
    slope = jnp.maximum(slope, (scales["least"] - middle) / _from_gumbel(lowest, shape))
    shape = jnp.maximum(shape, -MARGIN * slope / (scales["greatest"] - middle))
    return [middle + slope * _from_gumbel(-VARIATES[1], shape), slope * jnp.exp(-shape * VARIATES[1]), shape]


def _extreme_start(scales: Scales) -> list[Array]:
    """Under a heavy tail, `F` allows only tiny steps of the support's end, so that must start in place."""
    heavy = jnp.asarray(scales["heavy_start"])
    is_heavy = (heavy[2] > HEAVY) & (heavy[2] < _greatest_shape(scales) / 2)
    return list(jnp.where(is_heavy, heavy, jnp.stack(_from_quantiles(scales))))


def _log_prior_of_shape(shape: Array, scales: Scales) -> Array:
    top = _greatest_shape(scales) / SHAPE_WIDTH
    log_mass = jnp.log(priors.mass_below(top))
    z = shape / SHAPE_WIDTH
    alone = jnp.where(z < top, -1.5 * jnp.log(2 + z**2) - math.log(SHAPE_WIDTH) - log_mass, -jnp.inf)

    def several() -> Array:
        """A mixture has no code for a component whose information is infinite."""
        is_regular = shape > LEAST_REGULAR_SHAPE
        log_ratio = jnp.log1p(jnp.where(is_regular, shape, 0) / -LEAST_REGULAR_SHAPE)
        constant = math.log(-LEAST_REGULAR_SHAPE * COMPONENT_SHAPE_WIDTH) + HALF_LOG_2PI
        inside = -((log_ratio / COMPONENT_SHAPE_WIDTH) ** 2) / 2 - log_ratio - constant
        return jnp.where(is_regular, inside, -jnp.inf)

    return priors.among_several(scales, alone, several)


def _describe_shape(scales: Scales) -> str:
    if scales.get("several"):
        return f"LogNormal(0, {COMPONENT_SHAPE_WIDTH:g}) on 1 + 2 shape"
    return f"Student t(2), of scale {SHAPE_WIDTH:g}, below {_greatest_shape(scales):.3g}"


def _has_few_least(scales: Scales, fixed: Fixed = None) -> ArrayLike:
    if fixed and "shape" in fixed:
        return "scale" in fixed or fixed["shape"] < _greatest_shape(scales)
    # Constant data have their own complaint. Past a half, the prior's upper end would decide the shape.
    return (scales["tied"] <= 0.5) | (scales["spread"] == 0)


@shared
def generalised_extreme_value(
    *, loc: PriorLike = None, scale: PriorLike = None, shape: PriorLike = None
) -> Model:
    """The distribution of maxima, with `F(y) = exp(-(1 + shape (y - loc)/scale)^(-1/shape))`.

    A positive `shape` gives a heavy upper tail, a negative one an upper bound, and zero Gumbel's
    distribution. It is minus the `c` of SciPy's `genextreme`.

    Args:
        loc, scale: Priors, in place of those of `student_t`.
        shape: A prior, in place of a Student t(2) of scale 0.5.
    """
    location = priors.beside_own_noise(t_location(), "loc", "scale", scale)
    on_shape = Prior(_log_prior_of_shape, _describe_shape, normalised=True)
    parameters = {
        "loc": Parameter(real(), location, loc, priors.VARYING),
        "scale": Parameter(positive(), t_scale(), scale, priors.VARYING),
        "shape": Parameter(real(), on_shape, shape, priors.VARYING),
    }
    requires = {TIED_LEAST: _has_few_least}
    name = "generalised_extreme_value"
    return assemble(name, ExtremeValue, parameters, _extreme_scales, _extreme_start, requires)
