"""The directional models, against SciPy and the closed form of their length."""

import math
from decimal import Decimal, localcontext

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import integrate, optimize, special, stats

import mmljax as mml
from mmljax.core import bessel

pytestmark = pytest.mark.slow

CIRCLE, SPHERE = mml.models.von_mises(), mml.models.von_mises_fisher(3)
POLE = np.array([0.6, 0.0, -0.8])
LATTICE = {2: 0.080187537, 3: 0.078543281}

KAPPAS = np.array([1e-3, 0.3, 4, 7.1, 16, 24.99, 25.01, 90, 700, 1e5, 1e6, 1e12])


def vectors(y):
    return np.column_stack([np.cos(y), np.sin(y)]) if np.ndim(y) == 1 else y


def ratio(d, kappa):
    return special.ive(d / 2, kappa) / special.ive(d / 2 - 1, kappa)


def variance(d, kappa):
    """Beyond 1,000 the plain formula cancels, and three terms of its expansion are good to 1e-9."""
    expansion = (d - 1) / (2 * kappa**2) * (1 - (d - 3) / (2 * kappa) - 3 * (d - 3) / (4 * kappa**2))
    return expansion if kappa > 1e3 else 1 - ratio(d, kappa) ** 2 - (d - 1) * ratio(d, kappa) / kappa


def formula(y, weights=None):
    """The mean direction, and the concentration and length at the minimum of MML87."""
    y, weights = vectors(y), np.ones(len(y)) if weights is None else weights
    n, d, mu = weights.sum(), y.shape[1], weights @ y / np.linalg.norm(weights @ y)
    drop = weights @ ((y - mu) ** 2).sum(1) / 2

    def length(log_kappa):
        kappa = np.exp(log_kappa)
        prior = kappa ** (d - 1) / (1 + kappa**2) ** ((d + 1) / 2) * {2: 1 / (2 * np.pi), 3: np.pi**-2}[d]
        fisher = (n * kappa * ratio(d, kappa)) ** (d - 1) * n * variance(d, kappa)
        height = kappa ** (d / 2 - 1) / (2 * np.pi) ** (d / 2) / special.ive(d / 2 - 1, kappa)
        return (
            np.log(fisher**0.5 / prior) + d / 2 * (1 + np.log(LATTICE[d])) - n * np.log(height) + kappa * drop
        )

    best = optimize.minimize_scalar(length, bounds=(-9, 17), options={"xatol": 1e-9})
    return mu, np.exp(best.x), best.fun


def check(fit, y, weights=None):
    mu, kappa, length = formula(y, weights)
    assert vectors(np.array([fit.params["mu"]]))[0] == pytest.approx(mu, abs=1e-7)
    assert fit.params["kappa"] == pytest.approx(kappa, rel=1e-4)
    assert fit.code == "mml87" and fit.length == pytest.approx(length, abs=1e-6, rel=1e-13)


def test_ants(data_dir):
    y = np.radians(pd.read_csv(data_dir / "real" / "ants.csv")["direction_degrees"].to_numpy())
    fit = mml.fit(CIRCLE, y)
    check(fit, y)
    assert np.degrees(fit.params["mu"]) % 360 == pytest.approx(183.1, abs=0.1)
    assert fit.predict() == fit.params["mu"]
    assert fit.log_prob(y) == pytest.approx(stats.vonmises.logpdf(y, fit.params["kappa"], fit.params["mu"]))
    turned = mml.fit(CIRCLE, y + 1e9)
    assert turned.length == pytest.approx(fit.length, abs=1e-5)


def test_poles(data_dir):
    lat, long = np.radians(pd.read_csv(data_dir / "real" / "polar.csv")[["lat", "long"]].to_numpy()).T
    y = np.column_stack([np.cos(lat) * np.cos(long), np.cos(lat) * np.sin(long), np.sin(lat)])
    fit = mml.fit(SPHERE, y)
    check(fit, y)
    assert fit.params["kappa"] < stats.vonmises_fisher.fit(y)[1]
    assert fit.predict() == pytest.approx(fit.params["mu"], abs=1e-15)
    assert fit.log_prob(y) == pytest.approx(stats.vonmises_fisher(*fit.params.values()).logpdf(y))


def test_the_ends_of_the_range():
    tight = stats.vonmises_fisher(POLE, 1e6, seed=0).rvs(50).astype(np.float32)
    check(mml.fit(SPHERE, tight), tight / np.linalg.norm(tight.astype(float), axis=1, keepdims=True))
    # The mean of these has the length 1/3000, and `A` is `κ/3` to one part in 1e7.
    axes, counts = np.resize(np.vstack([np.eye(3), -np.eye(3)]), (50, 3)), np.zeros(50)
    counts[:6] = 1e8 + np.array([1e5, 0, 0, -1e5, 0, 0])
    fit = mml.fit(SPHERE, axes, weights=counts)
    assert fit.params["kappa"] == pytest.approx(1e-3, rel=1e-5)
    assert fit.length == pytest.approx(formula(axes, counts)[2], abs=1e-4)


@pytest.mark.parametrize("d", [2, 70])
def test_the_sampler_is_exact(d):
    model, mu = CIRCLE if d == 2 else mml.models.von_mises_fisher(d), np.append(POLE, np.zeros(d))[:d]
    for kappa in (1e-3, 3, 1e6):
        y = vectors(mml.sample(model, {"mu": 3.1 if d == 2 else mu, "kappa": kappa}, n=4000))
        mu = vectors([3.1])[0] if d == 2 else mu
        grid = np.linspace(0, min(np.pi, 20 / kappa**0.5), 20001)
        density = np.sin(grid) ** (d - 2) * np.exp(-2 * kappa * np.sin(grid / 2) ** 2)
        below = integrate.cumulative_trapezoid(density, grid, initial=0)
        shares = np.interp(2 * np.arcsin(np.linalg.norm(y - mu, axis=1) / 2), grid, below / below[-1])
        assert stats.kstest(shares, "uniform").pvalue > 1e-3
        across = y @ np.linalg.svd(mu[None])[2][1:].T
        assert np.abs(across.mean(0) / across.std(0)).max() < 4.5 / 4000**0.5
        assert np.linalg.norm(y, axis=1) == pytest.approx(1, abs=1e-12)


@pytest.mark.parametrize("d", [2, 5])
def test_the_prior_is_normalised_and_its_sampler_agrees(d):
    model = CIRCLE if d == 2 else mml.models.von_mises_fisher(d)
    mu, area = (0.0, 2 * np.pi) if d == 2 else (np.eye(5)[0], 8 * np.pi**2 / 3)
    angles = np.linspace(0, np.pi / 2, 4001)[1:-1]
    with jax.enable_x64():
        logs = jax.jit(jax.vmap(lambda kappa: model.log_prior({"mu": mu, "kappa": kappa})))(np.tan(angles))
        drawn = jax.jit(jax.vmap(model.sample_prior))(jax.random.split(jax.random.key(0), 2000))
    below = integrate.cumulative_trapezoid(area * np.exp(logs) / np.cos(angles) ** 2, angles, initial=0)
    assert below[-1] == pytest.approx(1, abs=1e-3)
    assert stats.kstest(np.interp(np.arctan(drawn["kappa"]), angles, below), "uniform").pvalue > 1e-3
    assert np.abs(vectors(np.asarray(drawn["mu"])).mean(0)).max() < 0.06


def test_the_information():
    for kappa in (1e-3, 1e6):
        with jax.enable_x64():
            found = np.asarray(mml.fisher_information(SPHERE, {"mu": POLE, "kappa": kappa}, n=7))
        expected = 7 * np.array([kappa * ratio(3, kappa)] * 2 + [variance(3, kappa)])
        assert np.diag(found) == pytest.approx(expected, rel=1e-9, abs=0)


def test_the_divergence():
    p, q = stats.vonmises(3, 0.4), stats.vonmises(0.5, -2)
    expected = integrate.quad(lambda y: p.pdf(y) * (p.logpdf(y) - q.logpdf(y)), -np.pi, np.pi)[0]
    true, fitted = (
        CIRCLE.unrounded.distribution({"mu": mu, "kappa": kappa}, None) for kappa, mu in (p.args, q.args)
    )
    assert jax.jit(lambda: true.divergence(fitted))() == pytest.approx(expected, rel=1e-5)


def test_bad_input_is_named():
    with pytest.raises(mml.DataError, match="not of unit length: its norm is 2"):
        mml.fit(SPHERE, 2 * np.eye(3))
    with pytest.raises(mml.DataError, match="all point in one direction"):
        mml.fit(CIRCLE, [0.1, 0.1 + 2 * np.pi, 0.1, 3.0], weights=[1, 1, 5, 0])
    with pytest.raises(mml.DataError, match="all point in one direction"):
        mml.fit(CIRCLE.fix(mu=0.1), [0.1, 0.1])
    fits = mml.fit_many(SPHERE, [[POLE], [POLE, POLE], [POLE, 2 * POLE]])
    assert list(fits.status) == ["unsuitable", "unsuitable", "outside_support"]
    with pytest.raises(mml.ModelError, match="at least 2"):
        mml.models.von_mises_fisher(1)


def test_identical_directions_are_fitted_where_that_is_sound():
    (is_dispersed,) = CIRCLE.fix(mu=0.6).requires.values()
    assert is_dispersed({"mean": vectors([0.1])[0], "spread": 0})
    assert mml.fit(CIRCLE.fix(mu=0.1).fix(kappa=5), [0.1]).length == pytest.approx(
        -stats.vonmises.logpdf(0, 5)
    )
    assert not mml.models.von_mises(kappa=dist.Exponential(0.1)).requires


def log_scaled(order, kappa):
    """`log(I_ν(κ) / (κ^ν e^κ))`, less a constant, by the power series or by Hankel's expansion."""
    total, term, k = 0, Decimal(1), 0
    while abs(term) > abs(total) * Decimal("1e-110"):
        total, k = total + term, k + 1
        term *= (
            kappa**2 / (4 * k * (k + order))
            if kappa < 1e4
            else ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k * kappa)
        )
    if kappa < 1e4:
        return total.ln() - kappa - Decimal(math.lgamma(order + 1)) - order * Decimal(2).ln()
    return total.ln() - (order + Decimal("0.5")) * kappa.ln() - Decimal(2 * math.pi).ln() / 2


def exact(d, kappa):
    with localcontext(prec=120):
        step = Decimal(kappa) * Decimal("1e-20")
        f = [log_scaled(Decimal(d) / 2 - 1, Decimal(kappa) + k * step) for k in range(4)]
        value, first, second, third = (np.diff(f, k)[0] / step**k for k in range(4))
        return [float(value) + d / 2 * math.log(2 * math.pi), *map(float, (first, second, third, 1 + first))]


@pytest.mark.parametrize("d", [2, 49, 1001])
def test_values_and_derivatives(d):
    def found(kappa):
        first = jax.grad(lambda kappa: bessel.log_normaliser(d, kappa))
        variance, skew = jax.value_and_grad(bessel.cosine_variance, 1)(d, kappa)
        derivatives = (first(kappa), *jax.value_and_grad(jax.grad(first))(kappa))
        return (
            bessel.log_normaliser(d, kappa),
            *derivatives,
            bessel.mean_cosine(d, kappa),
            variance,
            skew,
        )

    with jax.enable_x64():
        values = np.array(jax.jit(jax.vmap(found))(KAPPAS))
    expected = np.array([exact(d, kappa) for kappa in KAPPAS]).T[[0, 1, 2, 3, 4, 2, 3]]
    assert values[0] == pytest.approx(expected[0], rel=1e-13, abs=1e-13)
    for row, tolerance in enumerate([1e-12, 1e-10, 1e-8, 1e-13, 1e-10, 1e-8], 1):
        assert values[row] == pytest.approx(expected[row], rel=tolerance, abs=0)
    ratios = special.ive(d / 2, KAPPAS[8:11]) / special.ive(d / 2 - 1, KAPPAS[8:11])
    assert values[4, 8:11] == pytest.approx(ratios, rel=1e-11)


def test_single_precision():
    expected = [exact(3, kappa)[2] for kappa in KAPPAS]
    assert np.asarray(bessel.cosine_variance(3, KAPPAS)) == pytest.approx(expected, rel=1e-3, abs=0)
