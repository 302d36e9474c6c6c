import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy import special, stats

import mmljax as mml
from tests import zoo

RANDOM = np.random.default_rng(0)


@pytest.mark.slow
def test_counts_by_summation_and_nan_at_a_failure_a_kink_and_a_boundary():
    """The estimate is `(m + a - ½)/(N + a + b - 1)`, and the length's slope in `a` is `-∂ log h`."""

    def log_likelihood(theta, y):
        ways = special.gammaln(21.0) - special.gammaln(y + 1) - special.gammaln(21 - y)
        return ways + y * jnp.log(theta["p"]) + (20 - y) * jnp.log1p(-theta["p"])

    def solved(y, a, pull):
        model = mml.Model(
            lambda theta: (a - 1) * jnp.log(theta["p"]) - pull * jnp.abs(theta["p"] - 0.5),
            log_likelihood,
            params={"p": mml.interval(0, 0.8)},
            support=mml.counts(upper=20),
        )
        solution = mml.solve(model, y)
        return jnp.stack([solution.params["p"], solution.mml87]), solution.params["p"]

    ys = np.array([[0, 7], [20, 4], [np.nan, 1], [9, 8], [20, 19]])
    a, pull = np.array([2.0, 3, 2, 2, 2]), np.array([0.0, 0, 0, 50, 0])
    (by_y, by_a), found = jax.jit(jax.vmap(jax.jacrev(solved, (0, 1), has_aux=True)))(ys, a, pull)
    np.testing.assert_allclose(found[2:], [np.nan, 0.5, 0.8], atol=1e-4)
    total = np.array([42, 43, np.nan, np.nan, np.nan])
    p = (ys.sum(1) + a - 0.5) / total
    np.testing.assert_allclose(by_y[:, 0], np.tile(1 / total[:, None], 2), rtol=1e-5)
    np.testing.assert_allclose(by_a, np.stack([(1 - p) / total, -np.log(p)], 1), rtol=1e-5)


@pytest.mark.slow
def test_a_catalogue_prior_in_float32_leaves_nothing_behind():
    """The estimate is `(Σy + ½)/(n + 1/A)`."""
    settings = {"mean": 10.0}
    model = mml.models.poisson(rate=lambda rate: stats.expon.logpdf(rate, scale=settings["mean"]))

    def rate(y, mean):
        settings["mean"] = mean
        found = mml.solve(model, y).params["rate"]
        settings["mean"] = 10.0
        return found

    with jax.enable_x64(False), jax.checking_leaks():
        by_y, by_mean = jax.grad(jax.jit(rate), (0, 1))(jnp.array([2.0, 0, 3, 1]), 2.0)
    assert by_y.dtype == jnp.float32
    np.testing.assert_allclose(by_y, 1 / 4.5, rtol=2e-3)
    assert by_mean == pytest.approx(6.5 / 9**2, rel=2e-3)


def test_logistic_regression_in_the_data_the_covariates_and_the_prior():
    """Against the implicit derivative of the formula written out, in `y` at 0 and 1 too."""
    x, y = RANDOM.normal(size=(12, 2)), np.array([0.0, 1, 1] * 4)

    def formula(b, y, x, sd):
        p = jax.nn.sigmoid(x @ b)
        log_det = jnp.linalg.slogdet(x.T * p * (1 - p) @ x)[1]
        return log_det / 2 - stats.norm.logpdf(b, 0, sd).sum() - y @ jnp.log(p) - (1 - y) @ jnp.log1p(-p)

    def estimate(y, x, sd):
        prior = {"b": dist.Normal(0, sd).expand([2])}
        model = mml.Model.from_distributions(prior, lambda t, x: dist.Bernoulli(logits=x @ t["b"]))
        return (mml.solve(model, y, x).params["b"],) * 2

    found, b = jax.jit(jax.jacfwd(estimate, (0, 1, 2), has_aux=True))(y, x, 1.5)
    hessian, *mixed = jax.jit(jax.jacfwd(jax.grad(formula), (0, 1, 2, 3)))(b, y, x, 1.5)
    for derivative, part in zip(found, mixed, strict=True):
        np.testing.assert_allclose(derivative, -np.tensordot(np.linalg.inv(hessian), part, 1), atol=1e-7)


@pytest.mark.slow
def test_a_circle_by_quadrature_against_finite_differences():
    y, direction, step = RANDOM.vonmises(3.0, 2.0, 12), RANDOM.normal(size=12), 1e-3

    @jax.jit
    def solved(y):
        return jax.jvp(lambda y: mml.solve(zoo.von_mises(), y)[:2], (y,), (direction,))

    (up, _), (down, _), (_, found) = (solved(y + shift * direction) for shift in (step, -step, 0))
    expected = jax.tree.map(lambda a, b: (a - b) / (2 * step), up, down)
    np.testing.assert_allclose(jax.tree.leaves(found), jax.tree.leaves(expected), rtol=1e-3)
