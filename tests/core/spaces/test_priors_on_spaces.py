"""NumPyro's priors on ordered vectors and correlations are normalised under the spaces' measures."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import transforms
from scipy import special, stats

import mmljax as mml
from mmljax.host.prior_mass import SOUND, check_prior

ORDERED = transforms.OrderedTransform()
PRIORS = {
    "LKJ": lambda: dist.LKJ(3, 1.7),
    "LKJCholesky": lambda: dist.LKJCholesky(3, 1.7),
    "gaps": lambda: dist.TransformedDistribution(dist.Normal(0.3, 0.8).expand([3]), ORDERED),
    "shares": lambda: dist.TransformedDistribution(
        dist.Dirichlet(np.array([3.0, 2, 4, 3])), transforms.SimplexToOrderedTransform(1.5)
    ),
}


def model_with(prior, **options):
    return mml.Model.from_distributions({"a": prior}, lambda theta: dist.Normal(), **options)


@pytest.mark.parametrize("name", PRIORS)
def test_the_prior_integrates_to_one(name):
    model = model_with(PRIORS[name]())
    space = model.params["a"]
    line, spacing = np.linspace(-9, 9, 45, retstep=True)
    points = np.stack(np.meshgrid(line, line, line), -1).reshape(-1, 3)

    def log_density(point):
        return model.log_prior_at({"a": space.value(point)}) + space.log_jacobian(point, 0 * point)

    logs = np.nan_to_num(jax.jit(jax.vmap(log_density))(points), nan=-np.inf)
    assert special.logsumexp(logs) + 3 * np.log(spacing) == pytest.approx(0, abs=1e-3)


def test_one_correlation_has_a_beta_density():
    value = model_with(dist.LKJ(2, 3.0)).log_prior_at({"a": np.array([[1, 0.4], [0.4, 1]])})
    assert value == pytest.approx(stats.beta.logpdf(0.4, 3, 3, -1, 2))


@pytest.mark.slow
def test_the_check_of_a_prior_reaches_these_spaces():
    far = dist.TransformedDistribution(dist.Normal(np.array([5e3, 2, 3]), np.array([100, 1, 1])), ORDERED)
    assert check_prior(model_with(far)) == check_prior(model_with(dist.LKJ(3, 2.0))) == SOUND
    unsorted = model_with(dist.Normal(0, 5), params={"a": mml.ordered(3)})
    assert "0.167" in check_prior(unsorted).defect


def test_the_prior_of_a_factor_is_not_taken_for_that_of_a_matrix():
    with pytest.raises(mml.ModelError, match=r"Use dist\.LKJ"):
        model_with(dist.LKJCholesky(3), params={"a": mml.correlation(3)})
