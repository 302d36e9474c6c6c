"""A family that a user gives as a function from the linear predictor and `theta` to a distribution.

The function is tried at two predictors, to see what the predictor is to `y`. It then gets the default priors
of the catalogue's family of that kind, so that it is as free of units and costs the same.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from mmljax.core import distributions
from mmljax.core.errors import ModelError
from mmljax.core.likelihood.base import computed_now
from mmljax.core.prior.scales import Scales
from mmljax.core.spaces import Space
from mmljax.core.spaces.layout import Layout, Theta
from mmljax.core.user_code import call, declares
from mmljax.models.regressions import links, normal, predictors, summaries
from mmljax.models.regressions.design import Design, Rows
from mmljax.models.regressions.links import Link
from mmljax.models.regressions.parts import Given, OfNumbers, Parts
from mmljax.models.regressions.scalar import Linked, ScalarFamily

# Any predictor, step and values will do, so long as no identity holds at them by accident.
PREDICTOR = 0.3
STEP = 0.4
VALUES = np.array([0.6, 1.7])
# An identity that holds is off only by rounding, which NumPyro's float32 constants may raise to this.
HOLDS = 1e-6


def _of_logs(sign: int) -> Callable[..., Scales]:
    def summarise(rows: Rows, link: Link, padding: Scales, centred: bool) -> Scales:
        return summaries.of_logs(sign * summaries.logs(rows.y), rows, padding, centred)

    return summarise


def _of_values(rows: Rows, link: Link, padding: Scales, centred: bool) -> Scales:
    return summaries.of_transformed(rows.y, rows, padding, centred)


# The link, the summaries and the prior for each thing that a predictor may be. The first that fits is used.
KINDS = {
    "location": (links.NATURAL, _of_values, predictors.OF_LOCATION),
    "log scale": (links.NATURAL, _of_logs(1), predictors.OF_POSITIVE),
    "log rate": (links.NATURAL, _of_logs(-1), predictors.OF_POSITIVE),
    "log count": (links.NATURAL, summaries.of_counts, predictors.OF_COUNTS),
    "logit": (links.OF_PROBABILITY["logit"], summaries.of_trials, predictors.OF_TRIALS),
    "other": (links.NATURAL, summaries.of_unknown, predictors.OF_UNKNOWN),
}


def _mean(distribution: Distribution) -> Array:
    try:
        return jnp.sum(distribution.mean)
    except NotImplementedError:
        return jnp.asarray(jnp.nan)


def _misfits(at: Callable[[float], Distribution]) -> dict[str, Array]:
    """How far the distributions `at` two predictors are from each kind that their support allows."""
    first = at(PREDICTOR)
    second = at(PREDICTOR + STEP)
    if distributions.elementwise(first.support).is_discrete:
        means = jnp.stack([_mean(first), _mean(second)])
        chances = jnp.log(means / (1 - means)) - np.array([PREDICTOR, PREDICTOR + STEP])
        return {"log count": jnp.log(means[1] / means[0]) - STEP, "logit": chances}
    if first.shape():
        return {}
    before = jnp.stack([distributions.unmasked(first).log_prob(value) for value in VALUES])

    def change(values: np.ndarray) -> Array:
        return jnp.stack([distributions.unmasked(second).log_prob(value) for value in values]) - before

    return {
        "location": change(VALUES + STEP),
        "log scale": change(VALUES * np.exp(STEP)) + STEP,
        "log rate": change(VALUES / np.exp(STEP)) - STEP,
    }


@dataclass(frozen=True)
class OwnFamily(OfNumbers):
    """A `Family` of a user's function. It is passed a row's `trials=` if it declares them."""

    function: Callable[..., Distribution]
    name = "own family's"
    links = ("own",)

    @property
    def takes_trials(self) -> bool:
        return declares(self.function, "trials")

    def _distribution(self, predictor: Array, theta: Theta, trials: Array | None) -> Distribution:
        distribution = call("family", self.function, predictor, theta, trials=trials)
        if not isinstance(distribution, Distribution):
            raise ModelError(
                f"`family` must return a NumPyro distribution, but returned {type(distribution).__name__}."
            )
        return distribution

    def _kind(self, spaces: Mapping[str, Space], has_trials: bool) -> str:
        layout = Layout(spaces)

        def misfits(point: Array) -> dict[str, Array]:
            theta = layout.theta(point)
            trials = jnp.ones(()) if has_trials else None
            return _misfits(lambda predictor: self._distribution(jnp.asarray(predictor), theta, trials))

        found = computed_now(misfits, layout.origin()) | {"other": 0}
        return next(kind for kind in KINDS if np.all(np.abs(found.get(kind, np.inf)) < HOLDS))

    def parts(self, design: Design, link: str, given: Given) -> Parts:
        others = {name: prior for name, prior in given.items() if name not in {"intercept", "coefficients"}}
        if wrong := [name for name, prior in others.items() if not isinstance(prior, Distribution)]:
            raise ModelError(
                f"The prior of {wrong[0]!r} must be a NumPyro distribution, whose support says where it lies."
            )
        spaces = distributions.spaces_of(others, {})
        scale, summarise, prior = KINDS[self._kind(spaces, design.has_trials)]

        def distribution(predictor: Array, theta: Theta, trials: Array | None) -> Distribution:
            return self._distribution(predictor, {name: theta[name] for name in spaces}, trials)

        requires = normal.VARYING if prior.width is predictors.matched_width else {}
        linked = Linked(scale, distribution, summarise, prior, requires)
        parts = ScalarFamily(self.name, {link: linked}).parts(design, link, given)
        return parts._replace(params=parts.params | spaces)
