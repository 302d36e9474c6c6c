"""Distributions with a location and a scale, which share one prior on each."""

import math
from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from scipy import special

from mmljax.core import spaces
from mmljax.core.linalg import diagonal, invert
from mmljax.core.model import Model
from mmljax.core.prior.factors import Prior
from mmljax.core.prior.scales import Scales
from mmljax.core.spaces import positive, real
from mmljax.core.spaces.layout import Theta
from mmljax.models import priors
from mmljax.models.families import StudentT
from mmljax.models.priors import Fixed, Parameter, PriorLike, assemble, shared

# Only heavy tails give a standard deviation of more than this many median deviations. The normal's is 1.5.
HEAVY = 5.0
# With a smaller eigenvalue in its correlations, a covariance matrix cannot be stored to a standard error.
COLLINEAR = 1e-10

TIES = (
    "too many of them are equal (over half, or df/(df + 1) of them if df is fixed), so the t likelihood "
    "grows without limit as its scale shrinks onto that value. Use a model for counts, or for lighter tails"
)
CONSTANT_COLUMN = {
    "a column is constant, so it has no spread to estimate": lambda scales, fixed=None: (
        "covariance" in (fixed or ()) or scales["spread"] > 0
    )
}
FULL_RANK = {
    "the columns are collinear, or too few of the rows differ, so the covariance is singular. Leave out a "
    "column that the others determine": lambda scales: scales["least_eigenvalue"] > COLLINEAR
}

# A pull of this many standard errors takes about 1% from the coverage of a 95% interval.
HARMLESS = 1 / 3


def _location(name: str, scale: str, given: PriorLike) -> Prior:
    """The shared prior. Constant data, which a known `scale` can fit, take that as their spread."""
    shared = priors.location()

    def log_density(value: Array, scales: Scales, theta: Theta, fixed: Fixed = None) -> Array:
        spread = jnp.where(scales["spread"] > 0, scales["spread"], theta[scale])
        return shared.log_density(value, scales | {"spread": spread}, fixed)

    def describe(scales: Scales, fixed: Fixed = None) -> str:
        constant = f"flat on {scales['centre']:.6g} ± {priors.LOCATION_RANGE:g} {scale}"
        return shared.describe(scales, fixed) if scales["spread"] > 0 else constant

    prior = Prior(log_density, describe, normalised=True, vague=True)
    return priors.beside_own_noise(prior, name, scale, given)


@shared
def normal(*, mean: PriorLike = None, sd: PriorLike = None) -> Model:
    """The normal distribution. Its default estimates are the mean, and the variance with divisor `n - 1`.

    Args:
        mean, sd: Priors, in place of those that are flat in the mean and in `log sd`.

    Examples:
        >>> import mmljax as mml
        >>> print(mml.fit(mml.models.normal(), [2, 4, 6]).params["sd"].round(4))
        2.0
    """
    parameters = {
        "mean": Parameter(real(), _location("mean", "sd", sd), mean),
        "sd": Parameter(positive(), priors.scale(), sd, priors.VARYING),
    }
    return assemble("normal", dist.Normal, parameters, priors.moments, itemgetter("centre", "spread"))


def in_order(y: Array, weights: Array) -> tuple[Array, Array]:
    """The values in order, and the total weight up to and including each."""
    y, weights = jax.lax.sort((y, weights), num_keys=1)
    return y, jnp.cumsum(weights)


def _middle(ordered: Array, cumulative: Array) -> tuple[Array, Array]:
    """The lower and upper medians."""
    half = cumulative[-1] / 2
    return ordered[(cumulative < half).sum()], ordered[(cumulative <= half).sum()]


def _laplace_scales(y: Array, weights: Array) -> Scales:
    median = sum(_middle(*in_order(y, weights))) / 2
    deviation = jnp.average(jnp.abs(y - median), weights=weights)
    return priors.moments(y, weights) | {"median": jnp.asarray(median), "deviation": deviation}


@shared
def laplace(*, loc: PriorLike = None, scale: PriorLike = None) -> Model:
    """The Laplace distribution. Its default estimates are the median, and `Σ|y - median|/(n - 1)`.

    Args:
        loc, scale: Priors, in place of those of `normal`.
    """
    parameters = {
        "loc": Parameter(real(), _location("loc", "scale", scale), loc),
        "scale": Parameter(positive(), priors.scale(), scale, priors.VARYING),
    }
    return assemble("laplace", dist.Laplace, parameters, _laplace_scales, itemgetter("median", "deviation"))


def t_scales(y: Array, weights: Array) -> Scales:
    ordered, cumulative = in_order(y, weights)
    median = sum(_middle(ordered, cumulative)) / 2
    spread = priors.moments(y, weights)["spread"]
    deviation = _middle(*in_order(jnp.abs(y - median), weights))[1]
    new = jnp.diff(ordered) > priors.ROUNDING * jnp.abs(ordered[1:])
    before_run = jax.lax.cummax(jnp.append(0, jnp.where(new, cumulative[:-1], 0)))
    return {
        "median": jnp.asarray(median),
        "spread": spread,
        # The spread of the bulk. It is the standard deviation unless outliers have inflated that.
        "bulk": jnp.where(deviation > 0, jnp.minimum(spread, HEAVY * deviation), spread),
        "tied": (cumulative - before_run).max() / cumulative[-1],
    }


def t_location() -> Prior:
    """The normal's prior, of which half stays with the bulk so that an outlier costs under a nit."""
    halves = priors.location("median", "bulk"), priors.location("median", "spread")

    def log_density(value: Array, scales: Scales, fixed: Fixed = None) -> Array:
        return jnp.logaddexp(*(half.log_density(value, scales, fixed) for half in halves)) - math.log(2)

    def describe(scales: Scales, fixed: Fixed = None) -> str:
        narrow, wide = (half.describe(scales, fixed) for half in halves)
        return narrow if narrow == wide else f"half {narrow}, and half {wide}"

    return Prior(log_density, describe, normalised=True)


def t_scale() -> Prior:
    def ends(scales: Scales) -> tuple[Array, Array]:
        return scales["bulk"] / priors.SCALE_RANGE, scales["spread"] * priors.SCALE_RANGE

    def log_density(value: Array, scales: Scales) -> Array:
        flat = priors.flat_between(jnp.log(value), *map(jnp.log, ends(scales))) - jnp.log(value)
        return priors.among_several(scales, flat, lambda: priors.log_lomax(value, scales["bulk"]))

    def describe(scales: Scales) -> str:
        flat = "flat in the log, from {:.3g} to {:.3g}".format(*ends(scales))
        return priors.scale("bulk").describe(scales) if scales.get("several") else flat

    return Prior(log_density, describe, normalised=True)


def least_tail_index(scales: Scales) -> Array:
    """With a heavier tail, the likelihood has an infinite spike on the value that is `tied`."""
    return scales["tied"] / (1 - scales["tied"])


def tail_index(decay: float) -> Prior:
    """The prior of the power at which a tail falls. Its mass above a large one falls as `power^-decay`."""

    def log_density(power: Array, scales: Scales) -> Array:
        excess = power - least_tail_index(scales)
        safe = jnp.where(excess > 0, excess, 1)
        inside = jnp.log(decay * (1 + decay) * safe) - (2 + decay) * jnp.log1p(safe)
        return jnp.where(excess > 0, inside, -jnp.inf)

    median = 1 / special.betaincinv(decay, 2, 0.5) - 1
    description = f"BetaPrime(2, {decay:g}), whose median is {median:.2g}"
    return Prior(log_density, lambda s: f"{least_tail_index(s):.3g} + {description}", normalised=True)


# It is about flat in `1/df`. Were it denser near the normal limit, a needless `df` would be free.
DF = tail_index(1)


def has_no_spike(scales: Scales, fixed: Fixed = None) -> ArrayLike:
    if fixed and "df" in fixed:
        return "scale" in fixed or least_tail_index(scales) < fixed["df"]
    # Constant data have their own complaint. Past a half, the prior's lower end would decide df.
    return (scales["tied"] <= 0.5) | (scales["spread"] == 0)


@shared
def student_t(*, loc: PriorLike = None, scale: PriorLike = None, df: PriorLike = None) -> Model:
    """Student's t distribution. At most half of the data may share one value.

    Args:
        loc, scale: Priors, in place of those of `normal`, widened so that no outlier upsets them.
        df: A prior, in place of one that is about flat in `1/df` at large `df`.
    """
    location = priors.beside_own_noise(t_location(), "loc", "scale", scale)
    parameters = {
        "loc": Parameter(real(), location, loc, priors.VARYING),
        "scale": Parameter(positive(), t_scale(), scale, priors.VARYING),
        "df": Parameter(positive(), DF, df, priors.VARYING),
    }
    requires = {TIES: has_no_spike}
    return assemble(
        "student_t", StudentT, parameters, t_scales, lambda s: [s["median"], s["bulk"] / 2, 4.0], requires
    )


def _covariance_prior(d: int) -> Prior:
    """Each standard deviation has the prior of `normal`'s, and the correlation matrix is uniform.

    For the share `scales["partial_share"]`, the same holds of the deviations given the other columns and of
    the partial correlations. With two columns that is the same prior.

    Uniform correlations make it very improbable that many columns are all strongly correlated, and then
    shrink every variance by about `d²/n`. Uniform partial correlations do not, but resist a single tight
    relation among all the columns. Each has far more density than the other just where that one pulls hard,
    so a mixture of the two does neither.
    """
    each = priors.scale()
    k = np.arange(1, d)
    log_volume = float(k @ (k * np.log(2) + special.betaln((k + 1) / 2, (k + 1) / 2)))

    def by_correlations(value: Array, scales: Scales) -> Array:
        sd = jnp.sqrt(jnp.diag(value))
        # The lower triangle has the measure Π 2 sd^d, per unit of the deviations and correlations.
        return (each.log_density(sd, scales) - math.log(2) - d * jnp.log(sd)).sum() - log_volume

    def by_partial_correlations(value: Array, scales: Scales) -> Array:
        precision, pivots = invert(value)
        sd = diagonal(precision) ** -0.5
        of_precision = (each.log_density(sd, scales) - math.log(2) + (d + 2) * jnp.log(sd)).sum()
        # Inversion has the Jacobian det(value)^-(d + 1).
        return of_precision - log_volume - (d + 1) * jnp.log(pivots).sum()

    def log_density(value: Array, scales: Scales) -> Array:
        usual = by_correlations(value, scales)
        if "partial_share" not in scales:
            return usual
        # The correlations of the whole data say nothing of those within a component of a mixture.
        share = priors.among_several(scales, scales["partial_share"], lambda: jnp.zeros(()))

        def mixed() -> Array:
            weight = jnp.where(share > 0, share, 0.5)
            other = by_partial_correlations(value, scales)
            return jnp.logaddexp(jnp.log1p(-weight) + usual, jnp.log(weight) + other)

        return jax.lax.cond(share > 0, mixed, lambda: usual)

    def describe(scales: Scales) -> str:
        share = 0 if scales.get("several") else scales.get("partial_share", 0)
        other = f"; or with probability {share:.2g}, the same given the other columns" if share else ""
        return f"uniform correlations; deviations {each.describe(scales)}{other}"

    return Prior(log_density, describe, normalised=True, vague=True)


def _vector_scales(y: Array, weights: Array) -> Scales:
    """`partial_share` weighs uniform partial correlations: 0 while uniform ones are harmless, and up to ½."""
    scales = priors.correlations(y, weights)
    correlation = scales["correlation"]
    d = len(correlation)
    if d > 2:
        # To first order, this is how far uniform correlations move the estimate, in standard errors.
        squared_pull = (d + 1) ** 2 * ((correlation - np.eye(d)) ** 2).sum() / (2 * weights.sum())
        scales["partial_share"] = jnp.clip(squared_pull / HARMLESS**2 - 1, 0, 1) / 2
    return scales | {"least_eigenvalue": jnp.linalg.eigvalsh(correlation)[0]}


def _vector_start(scales: Scales) -> list[Array]:
    return [scales["centre"], scales["correlation"] * jnp.outer(scales["spread"], scales["spread"])]


@shared
def multivariate_normal(d: int, *, mean: PriorLike = None, covariance: PriorLike = None) -> Model:
    """The normal distribution of rows of `d` values. It needs more rows than that.

    Args:
        d: The number of columns.
        mean, covariance: Priors. By default each column has those of `normal`, and the correlation matrix
            is uniform, which shrinks a weak correlation by about `(n - 1)/(n + d)`. If the columns are
            strongly correlated, half of the prior makes the partial correlations uniform instead.
    """
    matrices = spaces.covariance(d)
    few = f"there are too few rows: a covariance of {d} columns needs at least {d + 1}"
    of_covariance = {few: lambda scales: scales["rows"] > d} | CONSTANT_COLUMN | FULL_RANK
    location = priors.beside_own_noise(priors.location(), "mean", "covariance", covariance)
    parameters = {
        "mean": Parameter(real(d), location, mean, CONSTANT_COLUMN),
        "covariance": Parameter(matrices, _covariance_prior(d), covariance, of_covariance),
    }
    # NumPyro's check of a covariance can tell nothing from a tracer, and compiles twenty small programs.
    family = partial(dist.MultivariateNormal, validate_args=False)
    model = assemble("multivariate_normal", family, parameters, _vector_scales, _vector_start)
    model.column_axes = {"mean": (-1,), "covariance": (-2, -1)}
    return model
