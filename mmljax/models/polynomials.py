"""Polynomial regression on one covariate."""

import math
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.errors import DataError, ModelError
from mmljax.core.model import Model
from mmljax.core.prior.factors import Prior
from mmljax.core.spaces import real
from mmljax.core.spaces.layout import Theta
from mmljax.core.template import Template
from mmljax.models import priors, whitening
from mmljax.models.columns import Columns
from mmljax.models.predictors import with_normal_noise

# Past this, float64 cannot tell the powers of any x apart.
MAX_DEGREE = 30
# The highest power of x is within this many factors of ten of 1, so that the Fisher information is finite.
MAGNITUDE = 100
# A few scattered points may cover little of the interval that they came from, and a curve explodes beyond
# them. So each term past the linear one costs CAUTION more nits at up to FEW points, fading as n⁻⁴. That is
# about the least that keeps Wallace's ten-point study under his error without being told the interval.
CAUTION, FEW = 10.0, 10
# Points whose widest gap is this much wider than their mean gap are scattered. Even ones were chosen, and
# their range is the interval of interest.
UNEVEN = 0.25


def _legendre(t: Array, degree: int) -> Array:
    """The Legendre polynomials up to `degree`, along a last axis."""
    values = [jnp.ones_like(t), t]
    for j in range(1, degree):
        values.append(((2 * j + 1) * t * values[j] - j * values[j - 1]) / (j + 1))
    return jnp.stack(values[: degree + 1], -1)


def _powers_in_legendre(low: Any, high: Any, degree: int) -> Array:
    """The triangular matrix from coefficients of powers to those of an interval's Legendre polynomials."""
    j = np.arange(1, degree + 1)
    times_t = np.diag(j / (2 * j - 1), -1) + np.diag(j / (2 * j + 1), 1)
    times_x = (low + high) / 2 * np.eye(degree + 1) + (high - low) / 2 * times_t
    columns = [jnp.asarray(np.eye(degree + 1)[0])]
    for _ in j:
        columns.append(times_x @ columns[-1])
    return jnp.stack(columns, 1)


def _caution(gaps: Array, rows: Array) -> Array:
    unevenness = gaps.max(initial=0) * (gaps > 0).sum() / jnp.where(gaps.any(), gaps.sum(), 1) - 1
    return CAUTION * jnp.clip(unevenness / UNEVEN, 0, 1) * jnp.minimum(1, FEW / rows) ** 4


def _scales(y: Array, weights: Array, x: Array, degree: int, domain: Any) -> dict[str, Array]:
    """The powers are whitened by way of Legendre polynomials, which lose no digits to the origin of `x`."""
    low, high, gaps = x.min(), x.max(), jnp.diff(jnp.sort(x))
    t = (2 * x - (low + high)) / jnp.where(high > low, high - low, 1)
    found = whitening.whiten(y, weights, _legendre(t, degree)[:, 1:], centred=True)
    change, orders = _powers_in_legendre(low, high, degree), np.arange(1, degree + 1)
    found["means"] = change[0, 1:] + found["means"] @ change[1:, 1:]
    found["root"] = found["root"] @ change[1:, 1:]
    found["sizes"] = jnp.maximum(-low, high) ** orders
    found |= {"low": low, "high": high, "distinct": 1.0 + (gaps > 0).sum()}
    if domain is None:
        found["caution"] = _caution(gaps, found["rows"])
        root = found["root"] * jnp.exp(-found["caution"] * (orders > 1))[:, None]
    else:
        root = _powers_in_legendre(domain[0], domain[1], degree)[1:, 1:]
        root *= np.sqrt(degree / (2 * orders + 1))[:, None]
    return whitening.solved(found) | {"prior_root": root}


def _prior(degree: int, domain: Any) -> Prior:
    level = priors.location()

    def log_density(value: Array, scales: Any, fixed: Any = None) -> Array:
        average = level.log_density(value[0] + scales["means"] @ value[1:], scales, fixed)
        return average + whitening.normal_in(scales["prior_root"] / scales["spread"], value[1:])

    def describe(scales: Any, fixed: Any = None) -> str:
        average = f"the mean fitted value is {level.describe(scales, fixed)}"
        if not degree:
            return average
        if domain is not None:
            width = scales["spread"] / math.sqrt(degree)
            return f"{average}; orthonormal terms on {list(domain)} are normal, of SD {width:.3g}"
        factor = math.exp(scales["caution"])
        wider = f", times {factor:.3g} past the linear one" if degree > 1 and factor > 1.005 else ""
        return f"{average}; whitened terms are normal, of SD {scales['spread']:.3g}{wider}"

    return Prior(log_density, describe, normalised=True)


def _requirements(degree: int, domain: Any, whitened: bool) -> whitening.Requirements:
    """What is asked of `x`."""
    requires: whitening.Requirements = {}
    if domain is not None:
        low, high = domain
        requires[f"`x` has values outside the `domain`, {list(domain)}"] = lambda scales: (
            (scales["low"] >= low) & (scales["high"] <= high)
        )
    if degree and whitened:
        requires[f"degree {degree} needs at least {degree + 1} distinct values of `x`"] = lambda scales: (
            scales["distinct"] > degree
        )
        requires[f"x to the power {degree} is too large or too small for float64. Rescale x"] = (
            lambda scales: jnp.abs(jnp.log10(scales["sizes"][-1])) < MAGNITUDE
        )
        requires[
            f"float64 cannot tell the powers of `x` apart up to degree {degree}. Centre x, as in "
            "x - x.mean(), or else lower the degree"
        ] = lambda scales: scales["blur"] < whitening.BLURRED
    return requires


def _checked(degree: Any, domain: Any) -> tuple[int, tuple[float, float] | None]:
    if isinstance(degree, bool) or not hasattr(degree, "__index__") or not 0 <= degree <= MAX_DEGREE:
        raise ModelError(f"`degree` must be a whole number from 0 to {MAX_DEGREE}, not {degree!r}.")
    if domain is None:
        return operator.index(degree), None
    ends = np.asarray(domain)
    if ends.shape != (2,) or ends.dtype.kind not in "fiu" or not -np.inf < ends[0] < ends[1] < np.inf:
        raise ModelError(f"`domain` must be a pair of finite numbers, (low, high), not {domain!r}.")
    return operator.index(degree), (float(ends[0]), float(ends[1]))


def polynomial(degree: int, *, domain: Any = None, coefficients: Any = None, sd: Any = None) -> Model:
    """`y` is a polynomial in `x`, plus normal noise. `coefficients` are those of its powers, lowest first.

    The default prior is that of `linear_regression` on the powers. With under about 20 unevenly spaced points
    it makes curved terms dearer, unless `domain` is given.

    Args:
        degree: The highest power, from 0.
        domain: `(low, high)`, the interval that holds `x` and in which predictions are wanted. The prior then
            says that the curve varies about as much as `y` does over all of it, which tames the curve where
            there are no points. Give it whenever it is known and points are few.
        coefficients, sd: Priors, in place of the defaults.

    Examples:
        >>> import mmljax as mml
        >>> fit = mml.fit(mml.models.polynomial(2), [5.1, 1.9, 1.0, 2.1, 4.9, 10.0], [-2, -1, 0, 1, 2, 3])
        >>> print(fit.params["coefficients"].round(1) + 0)
        [1. 0. 1.]
    """
    degree, domain = _checked(degree, domain)
    if domain is not None and coefficients is not None:
        raise ModelError("`domain` shapes the default prior, which `coefficients` replaces. Pass only one.")
    prior = priors.chosen({"coefficients": _prior(degree, domain)}, coefficients=coefficients)

    def build(y: Any, x: Any) -> Model:
        columns = Columns(x)
        if columns.has_labels:
            raise DataError("A polynomial needs numbers, but `x` holds labels. Use `linear_regression`.")
        if len(columns.names) != 1 and (degree or x is not None):
            raise DataError(f"A polynomial needs one column of `x`, but was given {len(columns.names)}.")

        def values(x: Any, rows: tuple[int, ...]) -> Array:
            return jnp.zeros(rows) if x is None else columns.table(x, rows, jnp)[..., 0]

        def mean(theta: Theta, x: Any) -> Array:
            at, total = values(x, ()), theta["coefficients"][degree]
            for power in reversed(range(degree)):
                total = total * at + theta["coefficients"][power]
            return total

        return with_normal_noise(
            mean,
            {"coefficients": real(degree + 1)},
            prior,
            sd=sd,
            scaled=coefficients is None,
            scales=lambda y, weights, x=None: _scales(y, weights, values(x, y.shape), degree, domain),
            start=lambda constant, slopes: {"coefficients": jnp.append(constant, slopes)},
            requires=_requirements(degree, domain, coefficients is None),
            advice="Centre x, as in x - x.mean()",
        )

    return Template(build, name=f"polynomial of degree {degree}")
