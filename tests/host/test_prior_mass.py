import re

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy import stats
from jax.scipy.special import multigammaln
from scipy.special import gammaln, ndtr

import mmljax as mml
from mmljax.host.prior_mass import check_prior, prior_defect

R, P = mml.real(), mml.positive()
CORRELATED = np.array([[1, 0.9, 0.5], [0.9, 1, 0.7], [0.5, 0.7, 1]])


def model(log_prior, shift=0.0, **params):
    return mml.Model(lambda t: log_prior(**t) + shift, lambda t, y: 0.0, params=params)


def inverse_wishart(s, df=6):
    d = len(s)
    constant = -df * d / 2 * np.log(2) - multigammaln(df / 2, d)
    return constant - (df + d + 1) / 2 * jnp.linalg.slogdet(s)[1] - jnp.trace(jnp.linalg.inv(s)) / 2


def mixture(*parts):
    return jnp.logaddexp(*parts) - np.log(2)


NORMALISED = {
    "extreme scales": (
        lambda a, b, c: (
            stats.norm.logpdf(a, 1e9, 1) + stats.laplace.logpdf(b, 3e-9, 1e-9) + stats.expon.logpdf(c, 0, 1e9)
        ),
        {"a": R, "b": R, "c": P},
    ),
    "heavy tails": (
        lambda a, b: stats.t.logpdf(a, 0.02) + stats.cauchy.logpdf(b, -1e9, 1e3),
        {"a": R, "b": R},
    ),
    "vague": (
        lambda a, b, c: (
            stats.gamma.logpdf(a, 1e-3, scale=1e3)
            + stats.gamma.logpdf(1 / b, 1e-3, scale=1e3)
            - 2 * jnp.log(b)
            + stats.beta.logpdf(c, 0.5, 0.01)
        ),
        {"a": P, "b": P, "c": mml.interval(0, 1)},
    ),
    "box and circle": (
        lambda a, b, c: (
            jnp.where((a > 1e9) & (a < 1e9 + 2) & (jnp.abs(b) < 3), -np.log(12), -jnp.inf)
            + stats.vonmises.logpdf(c - 3, 50)
        ),
        {"a": R, "b": R, "c": mml.circle()},
    ),
    "spikes and gaps": (
        lambda a, b: (
            mixture(stats.norm.logpdf(a, 7.3, 1e-7), stats.norm.logpdf(a, 0, 100))
            + mixture(stats.uniform.logpdf(b, 1.1, 0.001), stats.uniform.logpdf(b, 50, 6))
        ),
        {"a": R, "b": R},
    ),
    "pole": (lambda a: stats.gamma.logpdf(jnp.abs(a), 0.3) - np.log(2), {"a": R}),
    "vectors": (
        lambda a, b: (
            stats.laplace.logpdf(a, 0, 2).sum() + stats.norm.logpdf(b, 0, np.logspace(-9, 9, 7)).sum()
        ),
        {"a": mml.real(100), "b": mml.real(7)},
    ),
    "correlated": (
        lambda b: stats.multivariate_normal.logpdf(b, np.array([1e3, 0, -5]), CORRELATED),
        {"b": mml.real(3)},
    ),
    "sparse simplex": (lambda p: stats.dirichlet.logpdf(p, np.full(30, 0.1)), {"p": mml.simplex(30)}),
    "sphere": (lambda v: 5 * v[0] + np.log(5 / (4 * np.pi * np.sinh(5))), {"v": mml.sphere(3)}),
    "covariance": (inverse_wishart, {"s": mml.covariance(3)}),
    "conjugate": (
        lambda m, v: stats.norm.logpdf(m, 2, jnp.sqrt(v)) + stats.gamma.logpdf(1 / v, 2) - 2 * jnp.log(v),
        {"m": R, "v": P},
    ),
    "ordered": (
        lambda a: jnp.where((jnp.diff(a) > 0).all(), stats.norm.logpdf(a).sum() + gammaln(5), -jnp.inf),
        {"a": mml.real(4)},
    ),
    "hierarchy": (
        lambda b, s: stats.norm.logpdf(b, 0, s).sum() + stats.cauchy.logpdf(s) + np.log(2),
        {"b": mml.real(4), "s": P},
    ),
}
# Priors that the checks may be unable to integrate, and must then let pass.
HARD = {
    "vague hierarchy": (
        lambda b, t: stats.norm.logpdf(b, 0, t**-0.5).sum() + stats.gamma.logpdf(t, 1e-3, scale=1e3),
        {"b": mml.real(2), "t": P},
    ),
    "deep funnel": (
        lambda b, s: stats.norm.logpdf(b, 0, s).sum() + stats.cauchy.logpdf(s) + np.log(2),
        {"b": mml.real(20), "s": P},
    ),
    "two far modes": (
        lambda b: mixture(stats.norm.logpdf(b, -40, 1).sum(), stats.norm.logpdf(b, 900, 1).sum()),
        {"b": mml.real(2)},
    ),
    "log-Cauchy": (lambda s: stats.cauchy.logpdf(jnp.log(s), 0, 20) - jnp.log(s), {"s": P}),
}
IMPROPER = {
    "flat": (lambda a, s: stats.expon.logpdf(s), {"a": R, "s": P}, "a"),
    "scale": (lambda a, s: stats.norm.logpdf(a, 1e9) - jnp.log(s), {"a": R, "s": P}, "s"),
    "one element": (lambda b: stats.norm.logpdf(b[1:]).sum(), {"b": mml.real(3)}, "b[0]"),
    "Haldane": (lambda p: -jnp.log(p) - jnp.log1p(-p), {"p": mml.interval(0, 1)}, "p"),
    "Haldane simplex": (lambda p: -jnp.log(p).sum(), {"p": mml.simplex(4)}, "p"),
    "random walk": (lambda b: stats.norm.logpdf(jnp.diff(b)).sum(), {"b": mml.real(5)}, "b"),
    "scale mixture": (lambda m, s: stats.norm.logpdf(m, 0, s) - jnp.log(s), {"m": R, "s": P}, "s"),
    "Jeffreys covariance": (lambda s: -2 * jnp.linalg.slogdet(s)[1], {"s": mml.covariance(3)}, "s"),
}


def stated_mass(defect):
    return float(re.search(r"integrates to (?:about )?([\d.e+-]+),", defect)[1])


@pytest.mark.parametrize("name", ["extreme scales", "vague", "sphere", "covariance", "hierarchy", *HARD])
@pytest.mark.slow
def test_a_normalised_prior_passes(name):
    log_prior, params = (NORMALISED | HARD)[name]
    assert prior_defect(model(log_prior, **params)) is None


@pytest.mark.parametrize("name", NORMALISED)
def test_a_dropped_constant_is_measured(name):
    log_prior, params = NORMALISED[name]
    defect = prior_defect(model(log_prior, np.log(2.5), **params))
    assert stated_mass(defect) == pytest.approx(2.5, rel=0.1 if "about" in defect else 1e-3)


@pytest.mark.parametrize("name", IMPROPER)
@pytest.mark.slow
def test_an_improper_direction_is_named(name):
    log_prior, params, label = IMPROPER[name]
    defect = prior_defect(model(log_prior, **params))
    assert "improper" in defect
    assert repr(label) in defect


@settings(max_examples=5, derandomize=True, deadline=None)
@given(st.floats(-9, 9), st.floats(-3, 3))
def test_a_normal_cut_off_at_zero_loses_its_tail(log_scale, z):
    scale = 10**log_scale
    defect = prior_defect(model(lambda s: stats.norm.logpdf(s, z * scale, scale), s=P))
    assert (stated_mass(defect) if defect else 1) == pytest.approx(ndtr(z), rel=0.011)


def test_numpyro_priors():
    def build(prior):
        return mml.Model.from_distributions({"m": prior}, lambda t: dist.Normal(t["m"].sum(), 1))

    assert "improper" in prior_defect(build(dist.ImproperUniform(dist.constraints.real, (), ())))
    assert "improper" in prior_defect(build(dist.Normal(0, 1).mask(False)))
    assert prior_defect(build(dist.TruncatedNormal(1, 2, low=0).expand([2]))) is None
    assert prior_defect(build(dist.Wishart(5, jnp.eye(2)))) is None


def test_a_model_without_parameters():
    assert prior_defect(model(lambda: 0.0)) is None
    assert stated_mass(prior_defect(model(lambda: 1.0))) == pytest.approx(np.e, rel=1e-2)


def test_a_mixture_that_lacks_mass_is_left_unchecked():
    def two_modes(b):
        return mixture(stats.norm.logpdf(b, -1, 1).sum(), stats.norm.logpdf(b, 1, 1).sum())

    assert check_prior(model(two_modes, b=mml.real(2))) == (None, True)
    assert check_prior(model(two_modes, -1.0, b=mml.real(2))) == (None, False)


@pytest.mark.slow
def test_reports_name_a_prior_that_could_not_be_checked():
    lacking = mml.Model(
        lambda t: mixture(stats.norm.logpdf(t["b"], -1, 1).sum(), stats.norm.logpdf(t["b"], 1, 1).sum()) - 1,
        lambda t, y, x: stats.norm.logpdf(y, t["b"][0] + t["b"][1] * x),
        params={"b": mml.real(2)},
        support=R,
    )
    y, x = [0.31, 1.27, 1.93, 3.42], np.arange(4.0)
    for result in (mml.compare({"lacking": lacking}, y, x), mml.evidence(lacking, y, x)):
        assert "NOT be checked that the prior" in " ".join(str(result).split())
