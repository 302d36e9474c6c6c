"""The default priors integrate to 1, and give like parameters like priors."""

from functools import cache

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import mmljax as mml
from mmljax.core.dataset import Data, tree_take

pytestmark = pytest.mark.slow

COUNTS, VALUES = np.array([0.0, 3, 3, 9, 1]), np.array([0.1, 0.3, 0.3, 0.9, 0.5])
OUTLYING = np.array([0.1, 0.3, 0.3, 20, 0.5])
POINTS = 200_000
SCALARS = ["normal", "laplace", "student_t", "exponential", "gamma", "weibull", "lognormal", "beta"]


@pytest.fixture(autouse=True)
def float64(precision):
    with jax.enable_x64():
        yield


@cache
def compiled(name):
    """From data and a column of values for each parameter, to the log of each factor at its own column."""
    model = getattr(mml.models, name)()

    def factors(y, columns):
        scales, others = model.scales(y, np.ones(len(y))), dict.fromkeys(model.params, 2.0)

        def one(key):
            return jax.vmap(lambda value: model.factors[key].at(key, others | {key: value}, scales))

        return {key: one(key)(column) for key, column in columns.items()}

    return model, jax.jit(factors)


def density(name, y, key, values):
    model, factors = compiled(name)
    return np.exp(factors(y, dict.fromkeys(model.params, np.resize(values, POINTS)))[key])[: len(values)]


@pytest.mark.parametrize(
    ("name", "y"),
    [
        *((name, VALUES) for name in SCALARS),
        ("student_t", OUTLYING),
        *((name, y) for name in ("poisson", "geometric", "negative_binomial") for y in (COUNTS, 0 * COUNTS)),
    ],
)
def test_each_factor_integrates_to_one(name, y):
    u, step = np.linspace(-6.5, 6.5, POINTS, retstep=True)
    for key, space in compiled(name)[0].params.items():
        values, slope = np.sinh(u), np.cosh(u)
        if repr(space) == "positive()":
            values, slope = np.exp(values), slope * np.exp(values)
        elif repr(space) != "real()":
            values, slope = special.expit(values), slope * special.expit(values) * special.expit(-values)
        # The tails of a shape's prior hold 1e-4 beyond these values.
        assert step * slope @ density(name, y, key, values) == pytest.approx(1, abs=2e-4)


def test_counts_share_the_prior_of_their_mean():
    mean = np.array([0.01, 3, 40])
    expected = stats.expon.pdf(mean, scale=(2 * COUNTS.sum() + 1) / 5)
    assert density("poisson", COUNTS, "rate", mean) == pytest.approx(expected)
    assert density("negative_binomial", COUNTS, "mean", mean) == pytest.approx(expected)
    assert density("geometric", COUNTS, "p", 1 / (1 + mean)) / (1 + mean) ** 2 == pytest.approx(expected)


def test_shapes_share_the_prior_of_the_spread_of_the_log():
    spread = np.array([1e-6, 0.1, 1, 5])
    expected = stats.t.pdf(np.log(spread), 2, scale=2)
    assert density("lognormal", VALUES, "log_sd", spread) * spread == pytest.approx(expected)
    shape = stats.gumbel_l.std() / spread
    assert density("weibull", VALUES, "shape", shape) * shape == pytest.approx(expected)
    shape = np.array([0.01, 0.3, 1, 5, 1e8])
    variance, slope = special.polygamma([[1], [2]], shape)
    exact = stats.t.pdf(np.log(variance) / 2, 2, scale=2) * -slope / (2 * variance)
    assert density("gamma", VALUES, "shape", shape) == pytest.approx(exact, rel=0.1, abs=0)


def test_locations_and_scales_share_their_priors():
    values, flat = np.array([0.2, 1.5]), 1 / (2 * np.log(1e15))
    for name, key in [("normal", "mean"), ("laplace", "loc"), ("student_t", "loc")]:
        assert density(name, VALUES, key, values) == pytest.approx(1 / (20 * VALUES.std()))
    assert density("normal", VALUES, "sd", values) == pytest.approx(flat / values)
    assert density("lognormal", VALUES, "log_mean", values) == pytest.approx(flat)
    for name in ("laplace", "student_t", "exponential", "gamma", "weibull"):
        assert density(name, VALUES, "scale", values) == pytest.approx(flat / values)


@pytest.mark.parametrize("name", [*SCALARS, "poisson", "geometric", "negative_binomial"])
def test_a_keyword_overrides_each_prior(name):
    names = list(compiled(name)[0].params)
    model = getattr(mml.models, name)(**dict.fromkeys(names, dist.Exponential(2.0)))
    found = jax.jit(model.log_prior)(dict.fromkeys(names, 0.25))
    assert found == pytest.approx(len(names) * stats.expon.logpdf(0.25, scale=0.5))
    assert not any("constant" in message for message in model.requires)


@pytest.mark.parametrize(
    ("prior", "reference"),
    [
        (dist.Uniform(0, 1), stats.uniform()),
        (dist.HalfNormal(2.0), stats.halfnorm(scale=2)),
        (dist.Exponential(1.0), stats.expon()),
        (dist.TruncatedNormal(0.0, 1.0, high=1.0), stats.truncnorm(-np.inf, 1)),
    ],
)
def test_a_prior_is_zero_beyond_its_own_support(prior, reference):
    factor, values = mml.models.normal(mean=prior).factors["mean"], np.array([-2, 0.3, 4])
    found = jax.jit(jax.vmap(factor.log_density))(values)
    assert np.exp(found) == pytest.approx(reference.pdf(values))


@pytest.mark.parametrize(("high", "inside"), [(2 * np.pi, [1, 1, 1]), (4.0, [1, 0, 1])])
def test_the_prior_of_an_angle_may_be_on_any_turn(high, inside):
    factor = mml.models.von_mises(mu=dist.Uniform(0, high)).factors["mu"]
    found = jax.jit(jax.vmap(factor.log_density))(np.array([-3.0, -1, 1]))
    assert np.exp(found) == pytest.approx(np.array(inside) / high)


@pytest.mark.parametrize(
    ("model", "name", "y", "width"),
    [
        (mml.models.normal().fix(sd=3), "mean", VALUES, 60),
        (mml.models.normal().fix(sd=0.01), "mean", VALUES, 20 * VALUES.std()),
        (mml.models.laplace().fix(scale=3), "loc", VALUES, 60),
        (mml.models.student_t().fix(df=4).fix(scale=3), "loc", VALUES, 60),
        (mml.models.autoregressive(1).fix(sd=3).fix(coefficients=[0.5]), "mean", VALUES, 60),
        (mml.models.multivariate_normal(1).fix(covariance=[[9]]), "mean", VALUES[:, None], 60),
    ],
)
def test_a_known_spread_widens_the_range_of_a_location(model, name, y, width):
    found = jax.jit(lambda y: model.log_prior({name: y[0]}, model.scales(y, np.ones(len(y)))))(y)
    assert found == pytest.approx(-np.log(width))


NOISY = dist.LogNormal(0, 1)


@pytest.mark.parametrize(
    ("model", "name", "noise"),
    [
        (mml.models.normal(sd=NOISY), "mean", "sd"),
        (mml.models.laplace(scale=NOISY), "loc", "scale"),
        (mml.models.student_t(scale=NOISY), "loc", "scale"),
        (mml.models.autoregressive(1, sd=NOISY), "mean", "sd"),
        (mml.models.linear_regression(sd=NOISY), "intercept", "sd"),
        (mml.models.polynomial(0, sd=NOISY), "coefficients", "sd"),
        (mml.models.multivariate_normal(1, covariance=lambda value: -value), "mean", "covariance"),
    ],
)
def test_a_prior_of_the_users_on_the_noise_can_widen_the_range_of_a_location(model, name, noise):
    y = VALUES[:, None] if noise == "covariance" else VALUES
    built = model.sized(y, None)
    place = np.full(built.params[name].shape, 0.4)

    @jax.jit
    def log_prior(y, sd):
        theta = {name: place, noise: sd**2 * np.eye(1) if noise == "covariance" else sd}
        return built.factors[name].at(name, theta, built.scales(y, np.ones(len(y))))

    assert log_prior(y, 0.5) == pytest.approx(-np.log(20 * VALUES.std()))
    assert log_prior(y, 30.0) == pytest.approx(-np.log(120))


def _padding_cases():
    random = np.random.default_rng(0)
    shares = random.beta(2, 3, 9)
    counts = random.poisson(3, 9) * 1.0
    table = random.normal(size=(9, 3))
    scalars = [
        "normal",
        "laplace",
        "student_t",
        "exponential",
        "gamma",
        "weibull",
        "lognormal",
        "beta",
        "von_mises",
    ]
    yield from ((getattr(mml.models, name)(), shares, None) for name in scalars)
    yield mml.models.negative_binomial(), counts, None
    yield mml.models.multivariate_normal(3), table, None
    yield mml.models.linear_regression(), shares, table
    yield mml.models.poisson_regression(), counts, table
    yield mml.models.polynomial(2), shares, table[:, 0]


@pytest.mark.parametrize(("model", "y", "x"), list(_padding_cases()))
def test_the_scales_ignore_rows_of_weight_zero(model, y, x):
    """A fit checks this of a user's scales, but takes the catalogue's on trust."""
    rows = np.r_[:9, :5]
    data = Data(y, x, np.ones(9))
    padded = tree_take(data, rows)._replace(weights=1.0 * (np.arange(len(rows)) < 9))
    with jax.enable_x64():
        plain, longer = map(jax.jit(model.sized(y, x).scales_of), (data, padded))
    for name, value in plain.items():
        np.testing.assert_allclose(longer[name], value, rtol=1e-10, atol=1e-12, err_msg=name)
