"""Polynomial regression on one covariate."""

import copy
import math
import operator
from collections.abc import Sequence
from functools import lru_cache, partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.errors import DataError, ModelError
from mmljax.core.model import Model
from mmljax.core.padding import Padding, in_use, padded_width
from mmljax.core.prior.factors import Prior
from mmljax.core.prior.scales import Scales
from mmljax.core.spaces import real
from mmljax.core.spaces.layout import Theta
from mmljax.core.template import Template
from mmljax.core.typing import AnyArray, Covariates
from mmljax.models import priors, whitening
from mmljax.models.columns import Columns, PaddedColumns
from mmljax.models.priors import KEPT_MODELS, Fixed, PriorLike, Requirements
from mmljax.models.regressions.normal import with_normal_noise

# Past this, float64 cannot tell the powers of any x apart.
MAX_DEGREE = 30
# The highest power of x is within this many factors of ten of 1, so that the Fisher information is finite.
MAGNITUDE = 100
# Points are taken to be scattered over their whole range unless a gap as wide as their widest has less than
# this chance of arising that way.
PLAUSIBLE = 0.01

Domain = tuple[float, float] | None


def _legendre(t: Array, degree: int) -> Array:
    """The Legendre polynomials up to `degree`, along a last axis."""
    values = [jnp.ones_like(t), t]
    for j in range(1, degree):
        values.append(((2 * j + 1) * t * values[j] - j * values[j - 1]) / (j + 1))
    return jnp.stack(values[: degree + 1], -1)


def _powers_in_legendre(low: Array | float, high: Array | float, degree: int) -> Array:
    """The triangular matrix from coefficients of powers to those of an interval's Legendre polynomials."""
    j = np.arange(1, degree + 1)
    times_t = np.diag(j / (2 * j - 1), -1) + np.diag(j / (2 * j + 1), 1)
    times_x = (low + high) / 2 * np.eye(degree + 1) + (high - low) / 2 * times_t
    columns = [jnp.asarray(np.eye(degree + 1)[0])]
    for _ in j:
        columns.append(jnp.matmul(times_x, columns[-1]))
    return jnp.stack(columns, 1)


def _evenness(gaps: Array, rows: Array) -> Array:
    """How far the range of the points can serve as their domain, from 0 to 1.

    It cannot if there is a stretch that many points have all avoided, as with a long tail or an outlier. They
    may then show a curve that swings widely there, and a prior against that would overrule them.
    """
    widest = gaps.max(initial=0) / jnp.where(gaps.any(), gaps.sum(), 1)
    # This bounds the chance that uniform points between the two ends leave so wide a gap.
    chance = (rows - 1) * (1 - widest) ** jnp.maximum(rows - 2, 0)
    return jnp.clip(chance / PLAUSIBLE, 0, 1)


def _over_interval(used: AnyArray) -> Array:
    """The diagonal that takes Legendre coefficients to orthonormal ones, in units of their prior SD."""
    return jnp.sqrt(used * used.sum() / (2 * np.arange(1, len(used) + 1) + 1))


def _default_root(over_points: Array, evenness: Array, used: AnyArray) -> Array:
    """The root of the prior's precision in the Legendre basis: that over the range, or over the points."""
    parts = [(evenness, jnp.diag(_over_interval(used))), (1 - evenness, over_points)]
    # The root of a share of 0 would have no derivative.
    rows = [jnp.sqrt(jnp.where(share > 0, share, 1)) * (share > 0) * root for share, root in parts]
    return whitening.triangular_factor(jnp.vstack(rows))


def _scales(y: Array, weights: Array, x: Array, padding: Scales, degree: int, domain: Domain) -> Scales:
    """The powers are whitened by way of Legendre polynomials, which lose no digits to the origin of `x`."""
    used = in_use(degree, whitening.spare_columns(padding))
    low = x.min()
    high = x.max()
    gaps = jnp.diff(jnp.sort(x))
    t = (2 * x - (low + high)) / jnp.where(high > low, high - low, 1)
    scales = whitening.whiten(y, weights, _legendre(t, degree)[:, 1:] * used, centred=True) | padding

    def powers_over(low: Array | float, high: Array | float) -> Array:
        return jnp.where(used, _powers_in_legendre(low, high, degree)[:, 1:], 0)

    change = powers_over(low, high)
    if domain is not None:
        prior_root = _over_interval(used)[:, None] * powers_over(*domain)[1:]
    elif degree > 1:
        # A line cannot swing between its points, so it costs what it does in `linear_regression`.
        scales["evenness"] = _evenness(gaps, scales["rows"]) * (used.sum() > 1)
        prior_root = _default_root(scales["root"], scales["evenness"], used) @ change[1:]
    else:
        prior_root = scales["root"] @ change[1:]
    scales["means"] = change[0] + scales["means"] @ change[1:]
    scales["root"] = scales["root"] @ change[1:]
    scales["sizes"] = jnp.where(used, jnp.maximum(-low, high) ** np.arange(1, degree + 1), 0)
    scales |= {"low": low, "high": high, "distinct": 1.0 + (gaps > 0).sum()}
    return whitening.solved(scales) | {"prior_root": prior_root}


def _describe_terms(scales: Scales, degree: int, domain: Domain) -> str:
    evenness = 1 if domain else scales.get("evenness", 0)
    low, high = domain or (scales["low"], scales["high"])
    width = scales["spread"] / math.sqrt(degree)
    on_domain = f"orthonormal terms on the domain [{low:.6g}, {high:.6g}] are normal, of SD {width:.3g}"
    on_points = f"whitened terms are normal, of SD {scales['spread']:.3g}"
    if evenness == 1:
        return on_domain
    mixed = f"{on_points}, but for a share {evenness:.2g} of the precision {on_domain}"
    return mixed if evenness > 0 else on_points


def _prior(degree: int, domain: Domain) -> Prior:
    level = priors.location()

    def log_density(value: Array, scales: Scales, fixed: Fixed = None) -> Array:
        average = level.log_density(value[0] + scales["means"] @ value[1:], scales, fixed)
        root = scales["prior_root"] / scales["spread"]
        return average + whitening.normal_in(root, value[1:], whitening.used_columns(scales))

    def describe(scales: Scales, fixed: Fixed = None) -> str:
        average = f"the mean fitted value is {level.describe(scales, fixed)}"
        return f"{average}; {_describe_terms(scales, degree, domain)}" if degree else average

    return Prior(log_density, describe, normalised=True, vague=True)


def _requirements(degree: int, domain: Domain, whitened: bool) -> Requirements:
    """What is asked of `x`."""
    requires = {}
    if domain is not None:
        # The ends may come from the data. In an array they are a program's arguments, and no part of it.
        limits = np.array([domain[0], -domain[1]])
        requires[f"`x` has values outside the `domain`, {list(domain)}"] = lambda scales: (
            jnp.stack([scales["low"], -scales["high"]]) >= limits
        )
    if not (degree and whitened):
        return requires

    def has_enough_values(scales: Scales) -> Array:
        return scales["distinct"] > whitening.used_columns(scales).sum()

    def has_moderate_powers(scales: Scales) -> Array:
        return (jnp.abs(jnp.log10(scales["sizes"])) < MAGNITUDE) | ~whitening.used_columns(scales)

    return requires | {
        f"degree {degree} needs at least {degree + 1} distinct values of `x`": has_enough_values,
        f"x to the power {degree} is too large or too small for float64. Rescale x": has_moderate_powers,
        f"float64 cannot tell the powers of `x` apart up to degree {degree}. Centre x, as in "
        "x - x.mean(), or else lower the degree": lambda scales: scales["blur"] < whitening.BLURRED,
    }


def _model(
    columns: Columns, degree: int, domain: Domain, coefficients: PriorLike = None, sd: PriorLike = None
) -> Model:
    """The polynomial in the only one of `columns`. A constant may have none."""

    def values(x: Covariates, rows: tuple[int, ...]) -> Array:
        return jnp.zeros(rows) if x is None else columns.table(x, rows, jnp)[..., 0]

    def mean(theta: Theta, x: Covariates) -> Array:
        at = values(x, ())
        spare = whitening.spare_columns(columns.padding_scales(x))
        terms = jnp.unstack(theta["coefficients"] * in_use(degree + 1, spare))
        total = terms[degree]
        for term in reversed(terms[:degree]):
            total = total * at + term
        return total

    def scales(y: Array, weights: Array, x: Covariates = None) -> Scales:
        return _scales(y, weights, values(x, y.shape), columns.padding_scales(x), degree, domain)

    default = priors.beside_own_noise(_prior(degree, domain), "coefficients", "sd", sd)
    return with_normal_noise(
        mean,
        {"coefficients": real(degree + 1)},
        priors.chosen({"coefficients": default}, coefficients=coefficients),
        sd=sd,
        scaled=coefficients is None,
        scales=scales,
        start=lambda constant, slopes: {"coefficients": jnp.append(constant, slopes)},
        requires=_requirements(degree, domain, coefficients is None),
        advice="Centre x, as in x - x.mean()",
    ).model()


_with_default_priors = lru_cache(KEPT_MODELS)(_model)


def _ends(domain: Sequence[float]) -> Domain:
    ends = np.asarray(domain)
    if ends.shape != (2,) or ends.dtype.kind not in "fiu" or not -np.inf < ends[0] < ends[1] < np.inf:
        raise ModelError(f"`domain` must be a pair of finite numbers, (low, high), not {domain!r}.")
    return float(ends[0]), float(ends[1])


def polynomial(
    degree: int,
    *,
    domain: Sequence[float] | None = None,
    coefficients: PriorLike = None,
    sd: PriorLike = None,
) -> Model:
    """`y` is a polynomial in `x`, plus normal noise. `coefficients` are those of its powers, lowest first.

    The default prior says that the curve varies about as much as `y` does over the whole domain, which tames
    it where there are no points.

    Args:
        degree: The highest power, from 0.
        domain: `(low, high)`, the interval that holds `x` and in which predictions are wanted. By default it
            is the range of `x`, or the points themselves if they plainly avoid a part of that range.
        coefficients, sd: Priors, in place of the defaults.

    Examples:
        >>> import mmljax as mml
        >>> fit = mml.fit(mml.models.polynomial(2), [5.1, 1.9, 1.0, 2.1, 4.9, 10.0], [-2, -1, 0, 1, 2, 3])
        >>> print(fit.params["coefficients"].round(1) + 0)
        [1. 0. 1.]
    """
    if isinstance(degree, bool) or not hasattr(degree, "__index__") or not 0 <= degree <= MAX_DEGREE:
        raise ModelError(f"`degree` must be a whole number from 0 to {MAX_DEGREE}, not {degree!r}.")
    degree = operator.index(degree)
    ends = None if domain is None else _ends(domain)
    if ends is not None and coefficients is not None:
        raise ModelError("`domain` shapes the default prior, which `coefficients` replaces. Pass only one.")

    def build(y: np.ndarray | None, x: Covariates) -> Model:
        columns = Columns(x)
        if columns.has_labels:
            raise DataError("A polynomial needs numbers, but `x` holds labels. Use `linear_regression`.")
        if len(columns.names) != 1 and (degree or x is not None):
            raise DataError(f"A polynomial needs one column of `x`, but was given {len(columns.names)}.")
        if coefficients is not None or sd is not None:
            return _model(columns, degree, ends, coefficients, sd)
        model = copy.copy(_with_default_priors(columns, degree, ends))
        width = padded_width(degree)
        if width and columns.names:
            twin = _with_default_priors(PaddedColumns(1), width, ends)
            model.padding = Padding(twin, "coefficients", width - degree, partial(columns.table, xp=np))
        return model

    return Template(build, name=f"polynomial of degree {degree}")
