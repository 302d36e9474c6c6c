"""The margins of one row, from the most that its likelihood gives: a family, a support or a sampler."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.flatten_util import ravel_pytree
from numpyro.distributions import Distribution

from mmljax.core import distributions
from mmljax.core.dataset import tree_take
from mmljax.core.densities import innermost
from mmljax.core.errors import ModelError
from mmljax.core.fisher.from_support import is_integrable, known_support, split
from mmljax.core.likelihood.base import Likelihood
from mmljax.core.margins.base import Margin, Margins
from mmljax.core.margins.closed import Closed, Listed, Normal
from mmljax.core.margins.families import element_of, formula_of, is_elementwise, rough_place
from mmljax.core.margins.mixed import mixed
from mmljax.core.margins.tabulated import MASS_TOLERANCE, Angular, Sampled, Tabulated
from mmljax.core.quadrature.integrand import is_summed_whole
from mmljax.core.quadrature.vectors import is_covered
from mmljax.core.spaces import Box, Circle, Counts, Space
from mmljax.core.spaces.base import is_traced
from mmljax.core.spaces.layout import Theta
from mmljax.core.typing import Covariates

# So many draws give a distribution function to 0.004, and residuals out to 4.
DRAWS = 2**14

NORMAL_VECTORS = (dist.MultivariateNormal, dist.LowRankMultivariateNormal)


def _space_of(family: Distribution) -> Space:
    """The support of a scalar family. A continuous one's bound may move, so one that is traced is opened."""
    low, high = distributions.bounds_of(family)
    if not distributions.elementwise(family.support).is_discrete:
        low, high = (far if is_traced(end) else end for end, far in ((low, -np.inf), (high, np.inf)))
    space = distributions.space_of(family, low, high)
    if space is None:
        raise ModelError(f"The support {family.support} has no order, so its values have no tails.")
    return space


def _log_density(family: Distribution, y: Array) -> Array:
    inside = distributions.admits(family, y).all()
    return jnp.where(inside, distributions.observe(family, y), -jnp.inf)


def _by_formula(family: Distribution, space: Space) -> Margin | None:
    """The margin of a scalar distribution, if it needs no table."""
    family = innermost(family)
    if type(family) is dist.Normal:
        return Normal(jnp.reshape(family.loc, ()), jnp.reshape(family.scale, ()))
    if type(family) is dist.MixtureSameFamily and is_elementwise(components := family.component_distribution):

        def component(k: Array) -> Margin:
            return margin_of(element_of(components, (*[0 * k] * len(family.batch_shape), k)), space)

        return mixed(component, jax.nn.log_softmax(family.mixing_distribution.logits.ravel()))
    formula = None if is_summed_whole(space) else formula_of(family)
    return formula and Closed(space, partial(_log_density, family), formula, *rough_place(family))


def margin_of(family: Distribution, space: Space | None = None) -> Margin:
    """That of a NumPyro distribution of one number."""
    space = space or _space_of(family)
    log_density = partial(_log_density, family)
    if margin := _by_formula(family, space):
        return margin
    if is_summed_whole(space):
        return Listed(space, log_density, MASS_TOLERANCE)
    return Tabulated.of(space, log_density, ravel_pytree(family)[0].astype(float))


def marginal_of(distribution: Distribution, index: Array) -> Distribution | None:
    """The distribution of one element of a flattened array, if it is known."""
    if is_elementwise(distribution):
        return element_of(distribution, jnp.unravel_index(index, distribution.shape()))
    d = innermost(distribution)
    if distribution.shape() != d.event_shape:
        return None
    if hasattr(d, "marginal"):
        return d.marginal(index)
    if type(d) in NORMAL_VECTORS:
        return dist.Normal(d.mean[index], jnp.sqrt(d.variance[index]))
    if type(d) is dist.MultivariateStudentT:
        return dist.StudentT(d.df, d.loc[index], jnp.linalg.norm(d.scale_tril[index]))
    if type(d) in {dist.MultinomialLogits, dist.MultinomialProbs}:
        return dist.BinomialProbs(d.probs[index], d.total_count)
    if type(d) not in {dist.Dirichlet, dist.DirichletMultinomial}:
        return None
    shapes = (
        d.concentration[index],
        jnp.where(jnp.arange(len(d.concentration)) == index, 0, d.concentration).sum(),
    )
    return dist.Beta(*shapes) if type(d) is dist.Dirichlet else dist.BetaBinomial(*shapes, d.total_count)


def _of_scalar(likelihood: Likelihood, theta: Theta, x: Covariates, _: Array) -> Margin:
    space = known_support(likelihood, x)
    if likelihood.has_distribution and (margin := _by_formula(likelihood.distribution(theta, x), space)):
        return margin

    def log_density(y: Array) -> Array:
        return likelihood.log_prob(theta, y, x)

    if is_summed_whole(space):
        return Listed(space, log_density, MASS_TOLERANCE)
    if isinstance(space, Circle):
        return Angular(log_density)
    frozen = jax.lax.stop_gradient((theta, x))
    cut = split(likelihood, space, *frozen)
    crossing, carried = cut.head(*frozen)
    return Tabulated(
        space, log_density, (cut.integrand(cut.standard(crossing), carried), *cut.placement(crossing))
    )


def _of_element(likelihood: Likelihood, theta: Theta, x: Covariates, index: Array) -> Margin:
    marginal = marginal_of(likelihood.distribution(theta, x), index)
    assert marginal is not None
    return margin_of(marginal)


def _has_marginals(likelihood: Likelihood, x: Covariates) -> bool:
    return marginal_of(likelihood.example_distribution(x), jnp.zeros((), int)) is not None


def _of_draws(likelihood: Likelihood, is_discrete: bool, theta: Theta, x: Covariates, index: Array) -> Margin:
    """The draws' weights are equal, and have the derivatives of their densities."""
    copies = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (DRAWS, *leaf.shape)), x)
    draws = likelihood.sample(jax.random.key(0), *jax.lax.stop_gradient((theta, copies)), DRAWS)
    logs = jax.vmap(likelihood.log_prob, (None, 0, None))(theta, draws, x)
    changes = jnp.where(jnp.isfinite(logs), logs - jax.lax.stop_gradient(logs), 0)
    space = Counts(np.inf, -np.inf) if is_discrete else Box(-np.inf, np.inf)
    return Sampled(space, draws.reshape(DRAWS, -1)[:, index], changes)


def margins_of_rows(likelihood: Likelihood, shape: tuple[int, ...], x: Covariates) -> Margins:
    """Those of a row with the covariates `x`, of a likelihood that is not made of others."""
    places = np.arange(math.prod(shape))
    space = likelihood.support_at(x)
    if is_integrable(space):
        return Margins(places, partial(_of_scalar, likelihood))
    if likelihood.has_distribution and likelihood.fact(_has_marginals, x):
        return Margins(places, partial(_of_element, likelihood))
    if not (likelihood.has_sampler or is_covered(space)):
        raise ModelError(
            "The model does not say which values are possible, so it gives no probability of a smaller one. "
            "Pass `support`, such as mml.positive(); or for a vector, `sample`."
        )
    is_discrete = likelihood.is_discrete(tree_take(x, None), 1) is not False
    return Margins(places, partial(_of_draws, likelihood, is_discrete))
