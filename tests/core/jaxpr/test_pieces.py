"""Reading the edges and the corners of a log-density, however they are written."""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
import pytest
from jax.scipy import special, stats

from mmljax.core.jaxpr.graph import Dataflow
from mmljax.core.jaxpr.pieces import may_have_kink, support_tests

# Each case has whether it ends at a point that moves, and whether it has a corner.
CASES = {
    "normal": (lambda t, y: stats.norm.logpdf(y, t), False, False),
    "logistic": (lambda t, y: dist.Logistic(t).log_prob(y), False, False),
    "skew normal": (lambda t, y: stats.norm.logpdf(y, t) + special.log_ndtr(y - t), False, False),
    "mixture": (lambda t, y: special.logsumexp(stats.norm.logpdf(y, jnp.stack([t, -t]))), False, False),
    "a fixed edge": (lambda t, y: jnp.where(y > 0, -t * y, -jnp.inf), False, False),
    "uniform": (lambda t, y: stats.uniform.logpdf(y, 0, t), True, False),
    "Pareto": (lambda t, y: jnp.where(y > t, -2 * jnp.log(y / t), -jnp.inf), True, False),
    "abs": (lambda t, y: stats.laplace.logpdf(y, t), False, True),
    "maximum": (lambda t, y: -jnp.maximum(y - t, 3 * (t - y)), False, True),
    "where": (lambda t, y: jnp.where(y < t, 3, -1) * (y - t), False, True),
    "select": (lambda t, y: jnp.select([y < t, y >= t], [y - t, t - y], jnp.nan), False, True),
    "indicator": (lambda t, y: (y - t) * ((y < t) - 0.3), False, True),
    "relu": (lambda t, y: -jax.nn.relu(y - t) - 3 * jax.nn.relu(t - y), False, True),
    "mixed abs": (lambda t, y: jnp.logaddexp(-jnp.abs(y - t), -(y**2)), False, True),
}


@pytest.mark.parametrize("name", CASES)
def test_edges_and_corners(name):
    log_density, ends, has_corner = CASES[name]
    flow = Dataflow(log_density, jnp.ones(()), jnp.ones(()))
    assert (bool(support_tests(flow)), may_have_kink(flow)) == (ends, has_corner)
