"""Loops and rules for derivatives, once adapted, have the derivatives of the closed form that they find."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax import lax
from jax.experimental.ode import odeint
from jax.scipy import special
from scipy.special import hyp1f1

from mmljax.core.jaxpr.recording import Recording
from mmljax.core.jaxpr.risks import Risk
from mmljax.core.jaxpr.solvers import adapted
from tests.roots import bisection, in_reverse, newton

TIMES = np.array([0.0, 0.5, 2.0])


@jax.custom_jvp
def in_forward(a):
    return bisection(a)


@in_forward.defjvp
def _(values, changes):
    z = bisection(values[0])
    return z, changes[0] / (3 * z**2)


@jax.custom_vjp
def log_root(a):
    return jnp.log(bisection(a))


log_root.defvjp(lambda a: (log_root(a), bisection(a)), lambda z, change: (change / (3 * z**3),))


def by_custom_root(a):
    return lax.custom_root(lambda z: z**3 - a, 1.0, lambda *_: newton(a), lambda f, b: b / f(1.0))


def by_callback(a):
    return jax.pure_callback(np.cbrt, jax.ShapeDtypeStruct((), a.dtype), a, vmap_method="expand_dims")


def by_odeint(k, times=TIMES, **options):
    return odeint(lambda c, _: -k * c, 1.0, times, rtol=1e-11, atol=1e-11, **options)


def by_diffrax(k):
    term = diffrax.ODETerm(lambda t, c, _: -k * c)
    control = diffrax.PIDController(1e-11, 1e-11)
    saved = diffrax.SaveAt(ts=TIMES)
    return diffrax.diffeqsolve(
        term, diffrax.Tsit5(), 0.0, 2.0, None, 1.0, saveat=saved, stepsize_controller=control
    ).ys


def replayed(function):
    return Recording(function, jax.ShapeDtypeStruct((), float))


def derivatives(function, a):
    """The value, the slope in forward mode, and the slope of that in reverse."""

    def with_slope(a):
        value, slope = jax.jvp(replayed_function, (a,), (1.0,))
        return slope, value

    replayed_function = replayed(function)
    (slope, value), curvature = jax.jit(jax.vmap(jax.value_and_grad(with_slope, has_aux=True)))(a)
    return value, slope, curvature


ROOTS = {
    "while_loop": newton,
    "custom_vjp of a loop": in_reverse(newton),
    "custom_vjp of bisection": in_reverse(bisection),
    "custom_vjp of a callback": in_reverse(by_callback),
    "custom_vjp that keeps another value": lambda a: jnp.exp(log_root(a)),
    "custom_jvp of bisection": in_forward,
    "custom_root": by_custom_root,
    "within jit and cond": jax.jit(lambda a: lax.cond(a > 0, newton, jnp.negative, a)),
}


@pytest.mark.parametrize("name", ROOTS)
def test_a_root_has_two_derivatives(name):
    a = np.array([0.3, 2.0, 11.0])
    expected = np.cbrt(a), a ** (-2 / 3) / 3, -2 / 9 * a ** (-5 / 3)
    np.testing.assert_allclose(derivatives(ROOTS[name], a), expected, rtol=1e-6)


@pytest.mark.parametrize("solve", [by_odeint, pytest.param(by_diffrax, marks=pytest.mark.slow)])
def test_an_ode_has_two_derivatives(solve):
    k = np.array([0.1, 1.5])
    expected = [(-2) ** order * np.exp(-2 * k) for order in range(3)]
    np.testing.assert_allclose(derivatives(lambda k: solve(k)[-1], k), expected, rtol=1e-7)


@pytest.mark.slow
def test_a_series_of_jax_has_two_derivatives():
    z = np.array([0.5, 2.0])
    expected = [hyp1f1(0.5, 1.5, z), hyp1f1(1.5, 2.5, z) / 3, hyp1f1(2.5, 3.5, z) / 5]
    np.testing.assert_allclose(derivatives(lambda z: special.hyp1f1(0.5, 1.5, z), z), expected, rtol=1e-7)


def cycling(a):
    """For a negative `a` there is no root, and the iteration wanders for ever."""
    return lax.while_loop(lambda z: jnp.abs(z**2 - a) > 1e-9, lambda z: (z + a / z) / 2, 0.7)


@pytest.mark.parametrize(
    ("function", "good", "bad", "expected"),
    [
        (cycling, 4.0, -1.0, 2.0),
        (lambda a: lax.custom_root(lambda z: z**2 - a, 1.0, lambda *_: cycling(a), lambda f, b: b), 4, -1, 2),
        (lambda k: by_odeint(k)[-1], 1.0, 1e9, np.exp(-2)),
        (lambda k: by_odeint(k, mxstep=200)[-1], 1.0, 1e3, np.exp(-2)),
        (lambda t: by_odeint(1.0, jnp.array([0, 1, t]))[-1], 2.0, 0.1, np.exp(-2)),
        (lambda k: by_diffrax(k)[-1], 1.0, 1e9, np.exp(-2)),
    ],
    ids=["loop", "custom_root", "stiff odeint", "mxstep", "times out of order", "stiff diffrax"],
)
def test_a_failure_is_nan_for_its_own_member_of_a_batch(function, good, bad, expected):
    results = jax.jit(jax.vmap(replayed(function)))(np.array([good, bad], float))
    np.testing.assert_allclose(results, [expected, np.nan], rtol=1e-8)


def test_a_loop_that_counts_its_passes_keeps_its_own_limit():
    def total(a):
        return lax.while_loop(lambda s: s[0] < 50_000, lambda s: (s[0] + 1, s[1] + a), (0, 0.0))[1]

    assert replayed(total)(2.0) == 100_000


def test_a_long_series_of_times_gets_the_steps_that_it_needs():
    times = np.arange(4000.0)

    def wave(speed):
        return odeint(lambda z, _: speed * jnp.array([z[1], -z[0]]), jnp.array([0.0, 1.0]), times)[:, 0]

    np.testing.assert_allclose(replayed(wave)(1.0), np.sin(times), atol=1e-3)


def test_a_rule_that_changes_is_another_function():
    digests = {replayed(in_reverse(newton, factor)).identity.digest for factor in (1.0, 1.0, 2.0)}
    assert len(digests) == 2


ORDINARY = {
    "relu": jax.nn.relu,
    "logit": special.logit,
    "a determinant": lambda a: jnp.linalg.slogdet(a * jnp.eye(4))[1],
    "interpolation": lambda a: jnp.interp(a, TIMES, TIMES),
    "a sampler": lambda a: jax.random.poisson(jax.random.key(0), a),
    "densities in a scan": lambda a: lax.scan(
        lambda c, y: (a * c + y, dist.Gamma(c, a).log_prob(y)), a, TIMES
    ),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_code_is_neither_changed_nor_checked(name):
    recording = replayed(ORDINARY[name])
    assert recording.risks == Risk.NONE
    assert adapted(recording.jaxpr) is recording.jaxpr


def test_solvers_are_checked():
    assert replayed(bisection).risks == replayed(in_forward).risks == Risk.WRONG_SLOPE
    assert replayed(newton).risks == replayed(by_custom_root).risks == Risk.ALL
