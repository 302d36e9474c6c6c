"""A prior written as one factor for each parameter."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, LKJCholesky

from mmljax.core import distributions
from mmljax.core.digest import split
from mmljax.core.errors import ModelError
from mmljax.core.nesting import TakesNested
from mmljax.core.prior.scales import Scales
from mmljax.core.recorded import unchanging
from mmljax.core.spaces import Correlation, Space
from mmljax.core.spaces.layout import Theta
from mmljax.core.typing import AnyArray, PyTree, UserFunction
from mmljax.core.user_code import accepts, call

# The values that `fix` has been given, by name.
Fixed = Mapping[str, AnyArray]


@dataclass(frozen=True, eq=False)
class Prior:
    """The prior of one parameter, as an entry of a dict that takes the place of `log_prior`.

    Args:
        log_density: `(value)`, `(value, scales)` or `(value, scales, theta)` to the log-density of the value
            given the other parameters. An array is summed. After `fix`, one that reads `scales` and declares
            `fixed=None` is passed the dict of fixed values, as is such a `description`.
        description: What a report says of it: text, or a function from the dataset's `scales` to text.
        sample: `(key)` to a value.
        normalised: Whether it is known to integrate to 1. The prior is not checked if every factor is.
        vague: Whether it stands for no knowledge, as one that takes its width from `y` does. Intervals then
            leave it out, however few the rows.
    """

    log_density: UserFunction
    description: str | Callable[..., str] = "the model's own function"
    sample: UserFunction | None = None
    normalised: bool = False
    vague: bool = False

    @property
    def stands_alone(self) -> bool:
        """Whether it reads neither the data's scales nor other parameters."""
        return accepts(self.log_density, 1)

    def arguments(self, name: str, theta: Theta, scales: Scales | None) -> tuple[PyTree, ...]:
        """As many of the value, the scales and `theta` as `log_density` takes."""
        count = 1 if self.stands_alone else 2 if accepts(self.log_density, 2) else 3
        return (theta[name], scales, theta)[:count]

    def at(self, name: str, theta: Theta, scales: Scales | None, fixed: Fixed | None = None) -> Array:
        arguments = self.arguments(name, theta, scales)
        return jnp.sum(call(f"log_prior[{name!r}]", self.log_density, *arguments, fixed=fixed))

    def describe(self, scales: Scales | None, fixed: Fixed | None = None) -> str:
        if not callable(self.description):
            return self.description
        return call("description", self.description, scales, fixed=fixed)

    def within(self, whole: Callable[[Theta], Theta], name: str, known: Fixed | None = None) -> "Prior":
        """The same factor, for a model that lacks the parameters which `whole` puts back.

        Those that are `known` have been fixed.
        """
        if self.stands_alone:
            return self

        def every(fixed: Fixed | None) -> Fixed | None:
            return {**(known or {}), **(fixed or {})} or None

        return replace(
            self,
            log_density=lambda _, scales, theta, fixed=None: self.at(
                name, whole(theta), scales, every(fixed)
            ),
            description=lambda scales, fixed=None: self.describe(scales, every(fixed)),
        )


def _as_call(part: object, names: Iterable[str], first: Sequence[str] = ()) -> str:
    values = {name: np.asarray(vars(part)[name]) for name in names if name in vars(part)}
    numbers = (
        f"{name}={value.flat[0]:.6g}" if value.size and np.all(value == value.flat[0]) else f"{name}=..."
        for name, value in values.items()
    )
    return f"{type(part).__name__}({', '.join([*first, *numbers])})"


def written_out(distribution: Distribution) -> str:
    inner = distributions.innermost(distribution)
    parts = []
    # A named family such as `LogNormal` has a base too, but its own arguments say all.
    if type(inner).__name__.endswith("Distribution") and hasattr(inner, "base_dist"):
        transforms = (_as_call(t, ("loc", "scale", "exponent")) for t in getattr(inner, "transforms", ()))
        parts = [written_out(inner.base_dist), *transforms]
    return _as_call(inner, inner.arg_constraints, parts)


def _from_distribution(name: str, distribution: Distribution, space: Space) -> Prior:
    if space.shape[max(0, len(space.shape) - len(distribution.shape())) :] != distribution.shape():
        raise ModelError(
            f"The prior of {name!r} has the shape {distribution.shape()}, but `params` puts it in {space}. "
            "Make them agree, with the distribution's .expand(shape) if need be."
        )
    if isinstance(space, Correlation) and isinstance(distributions.innermost(distribution), LKJCholesky):
        raise ModelError(
            f"The prior of {name!r} is that of a Cholesky factor, but `params` puts it in {space}. Use "
            "dist.LKJ for the matrix itself."
        )
    # The prior keeps its own copy of each array, so that it cannot change if the user writes over one.
    skeleton, arrays = split(distribution, lambda part: isinstance(part, np.ndarray | Array))
    distribution = skeleton.fill([np.copy(part) if isinstance(part, np.ndarray) else part for part in arrays])
    whole = distributions.expanded(distributions.as_written(distribution), space)
    log_density = distributions.prior_density(whole, space)

    def sample(key: Array) -> Array:
        return distributions.widen(whole).sample(key)

    is_traced = any(isinstance(part, jax.core.Tracer) for part in arrays)
    if skeleton.is_portable and not skeleton.foreign_classes and not is_traced:
        unchanging(log_density)
        unchanging(sample)
    return Prior(log_density, lambda _: written_out(distribution), sample)


def seeing_nested(log_prior: PyTree, names: Iterable[str]) -> PyTree:
    """A prior, or a flat dict of factors, whose functions see `theta` nested as these `names` are."""
    if not isinstance(log_prior, Mapping):
        return TakesNested(log_prior, names) if callable(log_prior) else log_prior

    def factor(prior: PyTree) -> PyTree:
        if isinstance(prior, Prior):
            return replace(prior, log_density=factor(prior.log_density))
        is_function = callable(prior) and not isinstance(prior, Distribution)
        return TakesNested(prior, names, 2) if is_function and not accepts(prior, 1) else prior

    return {name: factor(prior) for name, prior in log_prior.items()}


def factors_of(
    priors: Mapping[str, Prior | Distribution | UserFunction], params: Mapping[str, Space]
) -> dict[str, Prior]:
    """A `Prior` for each parameter, from a dict of them, of NumPyro distributions and of functions."""
    if set(priors) != set(params):
        raise ModelError(f"There are priors for {list(priors)}, but the parameters are {list(params)}.")
    factors = {}
    for name, space in params.items():
        prior = priors[name]
        if isinstance(prior, Distribution):
            prior = _from_distribution(name, prior, space)
        elif callable(prior):
            prior = Prior(prior)
        elif not isinstance(prior, Prior):
            raise ModelError(
                f"The prior of {name!r} must be a NumPyro distribution, a log-density function or an "
                f"mml.Prior, not {type(prior).__name__}. To hold it at a value, use the model's `fix`."
            )
        factors[name] = prior
    return factors


@dataclass(frozen=True, eq=False)
class ProductPrior:
    """The `log_prior` that some factors make."""

    factors: Mapping[str, Prior]

    def __call__(self, theta: Theta, scales: Scales | None = None) -> ArrayLike:
        return sum(prior.at(name, theta, scales) for name, prior in self.factors.items())


@dataclass(frozen=True, eq=False)
class FactorSampler:
    """A `sample_prior` that draws each parameter by itself."""

    draws: Mapping[str, UserFunction]

    @classmethod
    def of(cls, factors: Mapping[str, Prior]) -> Self | None:
        """None unless every factor can be drawn from."""
        draws = {name: prior.sample for name, prior in factors.items() if prior.sample is not None}
        return cls(draws) if len(draws) == len(factors) else None

    def __call__(self, key: Array) -> Theta:
        keys = jax.random.split(key, len(self.draws))
        return {name: draw(key) for key, (name, draw) in zip(keys, self.draws.items(), strict=True)}
