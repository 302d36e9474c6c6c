"""The families' densities, means, samplers and Fisher information, against SciPy and their limits."""

from decimal import Decimal
from functools import cache

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import mmljax as mml
from mmljax.core.special import log_gap, stirling_error, trigamma_excess
from mmljax.models.families import LogPoisson

# For each model, SciPy's distribution, and parameters on both sides of each switch between formulas.
CASES = {
    "poisson": (stats.poisson, [(0.02,), (3.0,), (400.0,)]),
    "geometric": (lambda p: stats.geom(p, loc=-1), [(0.01,), (0.4,), (0.98,)]),
    "negative_binomial": (
        lambda mean, size: stats.nbinom(size, size / (size + mean)),
        [(3.0, 2.0), (0.1, 0.05), (200.0, 0.3), (40.0, 300.0)],
    ),
    "gamma": (lambda k, scale: stats.gamma(k, scale=scale), [(2.5, 3.0), (0.3, 1e-9), (500.0, 1e9)]),
    "weibull": (lambda k, scale: stats.weibull_min(k, scale=scale), [(1.5, 3.0), (0.4, 1e-9), (60.0, 1e9)]),
    "student_t": (
        lambda loc, scale, df: stats.t(df, loc, scale),
        [(1.0, 2.0, 5.0), (-0.1, 0.1, 0.7), (1.0, 1.0, 29.0), (1.0, 1.0, 31.0)],
    ),
    "inverse_gaussian": (
        lambda mean, shape: stats.invgauss(mean / shape, scale=shape),
        [(2.0, 3.0), (3.0, 2.0), (1e9, 1e11)],
    ),
    "pareto_ii": (lambda k, scale: stats.lomax(k, scale=scale), [(2.5, 3.0), (0.3, 1e-9), (30.0, 1e9)]),
    "generalised_extreme_value": (
        lambda loc, scale, shape: stats.genextreme(-shape, loc, scale),
        [(1.0, 2.0, shape) for shape in (0.3, -0.2, -0.099, 0.02, 0.101, 1.5)],
    ),
    "beta": (stats.beta, [(2.0, 5.0), (0.4, 1.5), (300.0, 20.0), (2.0, 1e4)]),
}
MODELS = {name: getattr(mml.models, name)() for name in CASES}
EACH = [(name, values) for name, (_, table) in CASES.items() for values in table]


@pytest.fixture(autouse=True)
def float64(precision):
    with jax.enable_x64():
        yield


def theta_of(name, values):
    return dict(zip(MODELS[name].params, values, strict=True))


@cache
def compiled_density(name):
    return jax.jit(jax.vmap(lambda theta, y: MODELS[name].unrounded.log_prob(theta, y, None), (None, 0)))


def log_density(name, values, y):
    """In blocks of one size, which compile once."""
    blocks = np.resize(np.asarray(y, float), (-(-len(y) // 4096), 4096))
    return np.concatenate([compiled_density(name)(theta_of(name, values), b) for b in blocks])[: len(y)]


def fisher(name, *values):
    return np.asarray(mml.fisher_information(MODELS[name], theta_of(name, values)))


def reference(name, values, y):
    own = CASES[name][0](*values)
    return own.logpmf(y) if hasattr(own.dist, "pmf") else own.logpdf(y)


def nodes(name, values):
    """Outcomes and their probabilities: every count, or a double-exponential rule on the quantiles."""
    own = CASES[name][0](*values)
    if hasattr(own.dist, "pmf"):
        y = np.arange(own.isf(1e-15) + 2)
        return y, own.pmf(y)
    t = np.linspace(-3, 3, 201)
    lower, upper = special.expit(np.pi * np.sinh(t)), special.expit(-np.pi * np.sinh(t))
    return np.where(t < 0, own.ppf(lower), own.isf(upper)), 0.03 * np.pi * np.cosh(t) * lower * upper


@pytest.mark.parametrize(("name", "values"), EACH)
def test_density_and_information_are_scipys(name, values):
    y, probability = nodes(name, values)
    assert log_density(name, values, y) == pytest.approx(reference(name, values, y), rel=1e-10, abs=1e-10)
    steps = np.diag(np.abs(values)) * (3e-4 if name == "student_t" else 1e-5)
    scores = [
        (reference(name, values + h, y) - reference(name, values - h, y)) / (2 * h.sum()) for h in steps
    ]
    expected, found = (scores * probability) @ np.transpose(scores), fisher(name, *values)
    # Whitened, so that a nearly singular matrix is checked along its weak direction too.
    root = np.linalg.inv(np.linalg.cholesky(expected))
    assert root @ found @ root.T == pytest.approx(np.eye(len(values)), abs=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_draws_and_means_are_scipys(name):
    model, own = MODELS[name], CASES[name][0](*CASES[name][1][0])
    theta = theta_of(name, CASES[name][1][0])
    y, cuts = mml.sample(model, theta, n=20_000), own.ppf([0.01, 0.1, 0.5, 0.9, 0.99])
    share = own.cdf(cuts)
    assert np.all(abs((y[:, None] <= cuts).mean(0) - share) < 4 * np.sqrt(share * (1 - share) / len(y)))
    assert jax.jit(lambda t: model.unrounded.distribution(t, None).mean)(theta) == pytest.approx(
        own.mean(), rel=1e-12
    )


def test_counts_near_a_billion_keep_their_digits():
    y = 1e9 + np.arange(-500_000, 500_000, 500)
    for name, values, ratio in [
        ("poisson", (1e9,), 1e9 / (y + 1)),
        ("negative_binomial", (1e9, 1e9), (y + 1e9) / (y + 1) / 2),
    ]:
        here, above = log_density(name, values, y), log_density(name, values, y + 1)
        assert above - here == pytest.approx(np.log(ratio), abs=1e-12)
        assert 500 * np.exp(here).sum() == pytest.approx(1, abs=1e-12)
    drawn = mml.sample(MODELS["poisson"], {"rate": 1e9}, n=20_000)
    assert drawn.var() / 1e9 == pytest.approx(1, abs=4 * (2 / len(drawn)) ** 0.5)


def test_the_negative_binomial_tends_to_the_poisson_and_to_the_gamma():
    y = np.arange(30)
    found = log_density("negative_binomial", (4.0, 1e15), y)
    assert found == pytest.approx(stats.poisson.logpmf(y, 4), abs=1e-11)
    for mean, size in [(4.0, 1e12), (1e9, 1e9), (1e9, 1e18)]:
        # The first term of Fisher's series is all of it at a large size.
        first = (mean / (mean + size) / size) ** 2 / 2
        assert fisher("negative_binomial", mean, size)[1, 1] == pytest.approx(first, rel=1e-8, abs=0)
    found = fisher("negative_binomial", 1e12, 2.0)[1, 1]
    assert found == pytest.approx(special.polygamma(1, 2) - 1 / 2, rel=1e-8)


def test_the_normal_limits():
    z = np.linspace(-4, 4, 9)
    normal = stats.norm.logpdf(z)
    assert log_density("student_t", (0.0, 1.0, 1e15), z) == pytest.approx(normal, abs=1e-12)
    # One term of the Edgeworth series leaves an error of about z⁴/shape.
    found = log_density("gamma", (1e12, 1.0), 1e12 + 1e6 * z) + np.log(1e6)
    assert found == pytest.approx(normal + (z**3 - 3 * z) / 3e6, abs=1e-9)
    found = log_density("beta", (2.0**41, 2.0**41), 0.5 + z / 2**22) - np.log(2**22)
    assert found == pytest.approx(normal, abs=1e-9)
    assert fisher("student_t", 0.0, 1.0, 1e9)[2, 2] == pytest.approx(3.5e-36, rel=1e-7, abs=0)


def test_the_exponential_and_gumbel_limits():
    y = np.linspace(0, 8, 9)
    assert log_density("pareto_ii", (1e15, 2e15), y) == pytest.approx(stats.expon.logpdf(y, 0, 2), abs=1e-12)
    name = "generalised_extreme_value"
    gumbel = np.array(
        [[1, np.euler_gamma - 1], [np.euler_gamma - 1, np.pi**2 / 6 + (1 - np.euler_gamma) ** 2]]
    )
    for shape in (0.0, 1e-13, -1e-13):
        assert log_density(name, (1.0, 2.0, shape), y) == pytest.approx(stats.gumbel_r.logpdf(y, 1, 2))
        assert fisher(name, 1.0, 2.0, shape)[:2, :2] == pytest.approx(gumbel / 4, rel=1e-11)
    for switch in (-0.1, 0.1):
        inside, outside = (fisher(name, 1.0, 2.0, switch * (1 + step)) for step in (-1e-13, 1e-13))
        assert inside == pytest.approx(outside, rel=1e-9)


@pytest.mark.parametrize("name", ["inverse_gaussian", "pareto_ii", "generalised_extreme_value"])
def test_intervals_are_scipys_in_both_tails_and_have_derivatives(name):
    def log_interval(theta, low, high):
        return MODELS[name].unrounded.distribution(theta, None).log_interval(low, high)

    compiled = jax.jit(jax.vmap(jax.value_and_grad(log_interval), (None, 0, 0)))
    for values in CASES[name][1]:
        own = CASES[name][0](*values)
        y = np.append(own.ppf([1e-12, 0.1, 0.5]), own.isf([0.1, 1e-12]))
        close = y * (1 + 1e-11 * np.sign(y))
        bottom = 0.0 if own.support()[0] == 0 else -np.inf
        cases = [
            (np.full(5, bottom), y, own.logcdf(y)),
            (y, np.full(5, np.inf), own.logsf(y)),
            (y, close, own.logpdf(y) + np.log(close - y)),
            (y[:-1], y[1:], np.log(np.diff(own.cdf(y)))),
        ]
        low, high, expected = map(np.concatenate, zip(*cases, strict=True))
        found, slopes = compiled(theta_of(name, values), low, high)
        assert found == pytest.approx(expected, abs=1e-7)
        assert np.isfinite(list(slopes.values())).all()


@pytest.mark.parametrize("shape", [0.5, 1.0, 2.0])
def test_the_ends_of_the_support_have_their_limits(shape):
    for name, values, y in [
        ("gamma", (shape, 2.0), 0),
        ("weibull", (shape, 2.0), 0),
        ("beta", (shape, 3.0), 0),
        ("beta", (3.0, shape), 1),
    ]:
        with np.errstate(divide="ignore"):
            assert log_density(name, values, [y])[0] == pytest.approx(reference(name, values, y))


REMAINDERS = jax.jit(lambda x, excess: (stirling_error(x), trigamma_excess(x), log_gap(excess, 1 + excess)))


@settings(derandomize=True, deadline=None, database=None)
@given(st.floats(1e-6, 40), st.floats(-0.5, 0.5).filter(lambda excess: abs(excess) > 1e-4))
def test_remainders_are_what_the_leading_terms_leave(x, excess):
    stirling, trigamma, gap = REMAINDERS(x, excess)
    leading = (x - 0.5) * np.log(x) - x + np.log(2 * np.pi) / 2
    assert stirling == pytest.approx(special.gammaln(x) - leading, abs=1e-13)
    assert trigamma == pytest.approx(x**2 * special.polygamma(1, x) - x, abs=1e-12)
    assert gap == pytest.approx(float(Decimal(excess) - (1 + Decimal(excess)).ln()), rel=1e-13, abs=0)


@pytest.mark.parametrize("name", ["poisson", "gamma", "inverse_gaussian"])
def test_divergences_are_mean_log_ratios(name):
    model, true = MODELS[name], CASES[name][1][1]
    other = tuple(1.7 * value for value in true)
    y, probability = nodes(name, true)
    divergence = jax.jit(
        lambda p, q: model.unrounded.distribution(p, None).divergence(model.unrounded.distribution(q, None))
    )
    expected = probability @ (reference(name, true, y) - reference(name, other, y))
    assert divergence(theta_of(name, true), theta_of(name, other)) == pytest.approx(expected, rel=1e-9)


def test_a_poisson_in_logs_is_right_past_the_underflow_of_its_rate():
    y = np.array([0.0, 1, 0, 3, 7, 1e6, 0])
    log_rate = np.array([-9999, -9999, 0.3, -720, 2, np.log(1.001e6), -np.inf])
    value, slope = jax.vmap(jax.value_and_grad(lambda log, y: LogPoisson(log).log_prob(y)))(log_rate, y)
    expected = y[:-1] * log_rate[:-1] - np.exp(log_rate[:-1]) - special.gammaln(y[:-1] + 1)
    np.testing.assert_allclose(value, [*expected, 0], rtol=1e-9)
    np.testing.assert_allclose(slope, y - np.exp(log_rate), rtol=1e-9)
    assert LogPoisson(-9999).divergence(LogPoisson(1)) == pytest.approx(np.e)
    assert LogPoisson(1).divergence(LogPoisson(-9999)) == pytest.approx(np.e * 9999)
    assert LogPoisson(1).divergence(LogPoisson(1.5)) == pytest.approx(np.exp(1.5) - 1.5 * np.e)
