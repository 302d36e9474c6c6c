"""The catalogue's shared default priors, by which like parameters cost alike, and models made of them."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, wraps
from types import MappingProxyType
from typing import NamedTuple, ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from mmljax.core.model import Model
from mmljax.core.prior.factors import Prior
from mmljax.core.prior.scales import Scales
from mmljax.core.spaces import Space
from mmljax.core.spaces.layout import Theta
from mmljax.core.typing import UserFunction
from mmljax.core.user_code import call

# What a constructor's keyword may give as a parameter's prior. None keeps the default.
PriorLike: TypeAlias = Prior | Distribution | UserFunction | None
# The values that `fix` has given to parameters, if it has given any.
Fixed: TypeAlias = Mapping[str, Array] | None
# Tests of the scales, each under the words that say what is wrong with a dataset that fails it.
Requirements: TypeAlias = Mapping[str, Callable[..., ArrayLike]]

# A location lies within this many of the data's standard deviations of their mean.
LOCATION_RANGE = 10.0
# It may also lie this many of the noise's own standard deviations away. That holds the likelihood of even two
# values, and is the wider range only if a prior puts the noise at five times the data's spread.
NOISE_RANGE = 2.0
# A scale lies within this factor of the data's own. Float64 can tell nothing beyond it, so it never binds.
SCALE_RANGE = 1e15
LOG_SCALE_RANGE = math.log(SCALE_RANGE)
# Values that differ by less than this share of their size differ only by rounding.
ROUNDING = 4 * 2.0**-52
# The width of the prior on the log of a relative spread. Half of its mass lies between 0.2 and 5.
SHAPE_WIDTH = 2.0

# A mixture's component that is hard to tell from its neighbours has about this share of the data's spread.
COMPONENT_SPREAD = 0.4
# This is the standard deviation of the log of that share.
COMPONENT_SPREAD_WIDTH = 0.6
# This is the prior probability that a component has any other spread at all.
UNUSUAL = 0.2

CONSTANT = "they are constant, or a single value, so they have no spread to estimate"
VARYING = {CONSTANT: lambda scales: scales["spread"] > 0}

Arguments = ParamSpec("Arguments")
Number = TypeVar("Number", float, Array)

# Each constructor keeps this many of the models that it has built.
KEPT_MODELS = 128


def moments(y: Array, weights: Array) -> Scales:
    """The `centre` and `spread` of each column: its weighted mean and standard deviation."""
    share = (weights / weights.sum()).reshape(-1, *[1] * (y.ndim - 1))
    # Measured from one of the values, constant data have no spread however the sum rounds.
    offsets = y - y[0]
    shift = (share * offsets).sum(0)
    size = jnp.abs(offsets).max(0)
    spread = size * jnp.sqrt((share * ((offsets - shift) / jnp.where(size > 0, size, 1)) ** 2).sum(0))
    return {"centre": y[0] + shift, "spread": jnp.where(size > ROUNDING * jnp.abs(y[0]), spread, 0)}


def correlations(y: Array, weights: Array) -> Scales:
    """The `moments` of the columns, their `correlation` matrix, and the number of `rows` that count."""
    scales = moments(y, weights)
    share = weights / weights.sum()
    standard = (y - scales["centre"]) / jnp.where(scales["spread"] > 0, scales["spread"], 1)
    # Far from zero, the rounding of the mean would lift a zero eigenvalue.
    standard -= share @ standard
    return scales | {"correlation": (standard.T * share) @ standard, "rows": (weights > 0).sum()}


def flat_between(value: Array, low: Array | float, high: Array | float) -> Array:
    """The log-density of the uniform distribution."""
    return jnp.where((value >= low) & (value <= high), -jnp.log(high - low), -jnp.inf)


def among_several(scales: Scales, alone: Array, several: Callable[[], Array]) -> Array:
    """A component of a mixture lies within the data, so in company it takes a prior that is less vague."""
    return jnp.where(scales["several"] > 0, several(), alone) if "several" in scales else alone


def log_lomax(value: Array, mean: Array) -> Array:
    """The log-density of a positive value of about this mean or less, with a tail that allows far more."""
    return jnp.log(1.5 / mean) - 4 * jnp.log1p(value / (2 * mean))


def _log_prior_of_component_spread(value: Array, spread: Array) -> Array:
    z = jnp.log(value / (COMPONENT_SPREAD * spread)) / COMPONENT_SPREAD_WIDTH
    usual = -(z**2) / 2 - jnp.log(value * COMPONENT_SPREAD_WIDTH * math.sqrt(2 * math.pi))
    return jnp.logaddexp(math.log(1 - UNUSUAL) + usual, math.log(UNUSUAL) + log_lomax(value, spread))


def _log_student(value: Array, centre: Array, spread: Array) -> Array:
    """The log-density of Student's t distribution on 3 degrees of freedom."""
    z = (value - centre) / spread
    return jnp.log(2 / (math.pi * math.sqrt(3)) / spread) - 2 * jnp.log1p(z**2 / 3)


def _known_spread(fixed: Fixed) -> ArrayLike:
    """The spread of the noise, if that has been fixed, and otherwise 0."""
    known = fixed or {}
    if "covariance" in known:
        return known["covariance"].diagonal() ** 0.5
    return known.get("sd", known.get("scale", 0))


def location(centre: str = "centre", spread: str = "spread") -> Prior:
    """A prior that is flat around the data. The arguments name the entries of `scales` to use.

    A fixed `sd`, `scale` or `covariance` is used where it is more than the data's spread. Values that
    happened to be close would otherwise confine the location more tightly than the likelihood does.
    """

    def log_density(value: Array, scales: Scales, fixed: Fixed = None) -> Array:
        width = jnp.maximum(scales[spread], _known_spread(fixed)) if fixed else scales[spread]
        half = LOCATION_RANGE * width
        flat = flat_between(value, scales[centre] - half, scales[centre] + half)
        return among_several(scales, flat, lambda: _log_student(value, scales[centre], half / LOCATION_RANGE))

    def describe(scales: Scales, fixed: Fixed = None) -> str:
        if scales.get("several"):
            return "Student t(3) about the data's centre, of scale their spread"
        if jnp.ndim(scales[centre]):
            return f"flat within {LOCATION_RANGE:g} standard deviations of each column's mean"
        half = LOCATION_RANGE * np.max(np.maximum(scales[spread], _known_spread(fixed)))
        return f"flat on {scales[centre]:.6g} ± {half:.3g}"

    return Prior(log_density, describe, normalised=True, vague=True)


def beside_own_noise(prior: Prior, name: str, noise: str, given: PriorLike) -> Prior:
    """The prior of the location `name`, made to follow the parameter `noise` if a prior is `given` for that.

    Such a prior may say that values are close only by chance, and they must not then confine the location.
    """
    if given is None:
        return prior
    share = (NOISE_RANGE / LOCATION_RANGE) ** (2 if noise == "covariance" else 1)

    def log_density(value: Array, scales: Scales, theta: Theta, fixed: Fixed = None) -> Array:
        return prior.at(name, {**theta, name: value}, scales, {noise: share * theta[noise], **(fixed or {})})

    return replace(prior, log_density=log_density)


def scale(size: str = "spread", *, factor: float = SCALE_RANGE) -> Prior:
    """A prior that is flat in the log, within a `factor` of the entry `size` of `scales`."""
    log_range = math.log(factor)

    def describe(scales: Scales) -> str:
        middle = "each column's own" if jnp.ndim(scales[size]) else f"{scales[size]:.3g}"
        if scales.get("several"):
            usual = f"{1 - UNUSUAL:.0%} log-normal about {COMPONENT_SPREAD:g} of {middle}, and the rest "
            return usual * (size == "spread") + f"Lomax(3), of mean {middle}"
        return f"flat in the log, within a factor of {factor:.0e} of {middle}"

    def log_density(value: Array, scales: Scales) -> Array:
        flat = flat_between(jnp.log(value / scales[size]), -log_range, log_range) - jnp.log(value)
        several = _log_prior_of_component_spread if size == "spread" else log_lomax
        return among_several(scales, flat, lambda: several(value, scales[size]))

    return Prior(log_density, describe, normalised=True, vague=True)


def by_shape(prior: Prior, power: int) -> Prior:
    """For a family whose values are about `scale · shape^power`, with a power of ±1, the `prior` of that."""

    def log_density(value: Array, scales: Scales, theta: Theta) -> Array:
        factor = theta["shape"] ** power
        return prior.log_density(value * factor, scales) + jnp.log(factor)

    suffix = "/shape" if power > 0 else " times shape"
    return Prior(log_density, lambda scales: prior.describe(scales) + suffix, normalised=True)


def shape(log_spread: Callable[[Array], Array], spread: str) -> Prior:
    """A prior for the shape of positive data, by way of the standard deviation that it gives their log.

    That is about the coefficient of variation, and means the same in every family. Its log, the monotonic
    `log_spread` of the shape, has Student's distribution on 2 degrees of freedom, whose pull on an estimate
    fades in the tails. A report calls the standard deviation `spread`.
    """

    def log_density(value: Array) -> Array:
        z, slope = jax.jvp(lambda value: log_spread(value) / SHAPE_WIDTH, (value,), (value,))
        return jnp.log(jnp.abs(slope)) - jnp.log(value) - 1.5 * jnp.log(2 + z**2)

    description = f"Student t(2), of scale {SHAPE_WIDTH:g}, on the log of {spread}"
    return Prior(log_density, description, normalised=True)


def mass_below(z: Number) -> Number:
    """The distribution function of Student's t on 2 degrees of freedom."""
    return (1 + z / (2 + z**2) ** 0.5) / 2


def gamma_shape(name: str = "shape") -> Prior:
    """`shape`, for the gamma distribution. It approximates the variance of the log to within a fifth."""
    excess = math.pi**2 / 6 - 1
    return shape(lambda k: jnp.log(k + excess) / 2 - jnp.log(k), f"√({name} + {excess:.3f})/{name}")


def chosen(defaults: dict[str, Prior], **given: PriorLike) -> dict[str, PriorLike]:
    """The defaults, except where a constructor's keyword gives a prior."""
    return defaults | {name: prior for name, prior in given.items() if prior is not None}


def shared(constructor: Callable[Arguments, Model]) -> Callable[Arguments, Model]:
    """Make the models that a constructor builds from the same plain numbers share their functions.

    A function is traced once, so such a model costs nothing to build again, and like columns of a table are
    known to be alike. Each caller gets a copy of its own.
    """
    kept: Callable[..., Model] = lru_cache(KEPT_MODELS, typed=True)(constructor)

    @wraps(constructor)
    def build(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Model:
        if all(value is None or type(value) in {int, float} for value in (*arguments, *keywords.values())):
            return copy.copy(kept(*arguments, **keywords))
        return constructor(*arguments, **keywords)

    return build


class Parameter(NamedTuple):
    """One parameter of a catalogue model, with its `default` prior and any that the user has `given`.

    What the default `requires` of the data lapses if the default is overridden, or dropped by `fix`.
    """

    space: Space
    default: Prior
    given: PriorLike
    requires: Requirements = MappingProxyType({})


def lapsing(requires: Requirements, *groups: set[str]) -> dict[str, Callable[..., ArrayLike]]:
    """Requirements that lapse once all the parameters in any one of the `groups` are fixed."""

    def unless_fixed(test: Callable[..., ArrayLike]) -> Callable[..., ArrayLike]:
        return lambda scales, fixed=None: (
            any(names.issubset(fixed or ()) for names in groups)
            or call("requires", test, scales, fixed=fixed)
        )

    return {message: unless_fixed(test) for message, test in requires.items()}


def assemble(
    name: str,
    family: Callable[..., Distribution],
    parameters: Mapping[str, Parameter],
    scales: Callable[..., Scales],
    start: Callable[[Scales], Sequence[ArrayLike]],
    requires: Requirements = MappingProxyType({}),
) -> Model:
    """A model of independent observations from `family`, with no covariates.

    The family takes the `parameters` in order, and `start` gives their starting values in order, from the
    `scales`. `requires` is what the likelihood requires of the data, whatever the priors.
    """
    defaults = {key: parameter for key, parameter in parameters.items() if parameter.given is None}
    requires = dict(requires)
    for parameter in defaults.values():
        for message, test in parameter.requires.items():
            owners = {key for key in defaults if message in defaults[key].requires}
            requires |= lapsing({message: test}, owners)
    return Model.from_distributions(
        {key: one.default if one.given is None else one.given for key, one in parameters.items()},
        lambda theta: family(*(theta[key] for key in parameters)),
        params={key: parameter.space for key, parameter in parameters.items()},
        init=lambda y, *, scales: dict(zip(parameters, start(scales), strict=True)),
        name=name,
        scales=scales,
        requires=requires,
    )
