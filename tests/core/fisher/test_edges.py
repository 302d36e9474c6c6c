"""The fixed rule, on densities that end at a point that moves with their parameters."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import mmljax as mml
from mmljax.core.dataset import Data
from mmljax.core.fisher.information import Query
from mmljax.core.status import Status


def extreme_value(y, loc, scale, shape):
    z = 1 + shape * (y - loc) / scale
    log_z = jnp.log(jnp.where(z > 0, z, 1))
    return jnp.where(z > 0, -jnp.log(scale) - (1 + 1 / shape) * log_z - jnp.exp(-log_z / shape), -jnp.inf)


def of_extreme_value(loc, scale, shape):
    p = (1 + shape) ** 2 * special.gamma(1 + 2 * shape)
    g = special.gamma(2 + shape)
    q = g * (special.digamma(1 + shape) + (1 + shape) / shape)
    k = 1 - np.euler_gamma
    upper = [
        [p, (g - p) / shape, (p / shape - q) / shape],
        [0, (1 - 2 * g + p) / shape**2, -(k + (1 - g) / shape - q + p / shape) / shape**2],
        [0, 0, (np.pi**2 / 6 + (k + 1 / shape) ** 2 - 2 * q / shape + p / shape**2) / shape**2],
    ]
    units = np.array([scale, scale, 1])
    return (upper + np.triu(upper, 1).T) / units / units[:, None]


def pareto(y, _, scale, shape):
    """It is NaN beyond its edge."""
    return -jnp.log(scale) - (1 + 1 / shape) * jnp.log1p(shape * y / scale)


def of_pareto(_, scale, shape):
    matrix = [[0, 0, 0], [0, (1 + shape) / scale**2, 1 / scale], [0, 1 / scale, 2]]
    return np.array(matrix) / ((1 + shape) * (1 + 2 * shape))


def shifted_gamma(y, loc, scale, shape):
    z = (y - loc) / scale
    return (shape - 1) * jnp.log(z) - z - jax.scipy.special.gammaln(shape) - jnp.log(scale)


def of_shifted_gamma(loc, scale, shape):
    cross = 1 / (shape - 1)
    matrix = np.array([[1 / (shape - 2), 1, cross], [1, shape, 1], [cross, 1, special.polygamma(1, shape)]])
    units = np.array([scale, scale, 1])
    return matrix / units / units[:, None]


SHAPES = st.floats(-0.44, -0.05) | st.floats(0.05, 1)
CASES = {
    "extreme value": (extreme_value, of_extreme_value, mml.real(), SHAPES),
    "Pareto": (pareto, of_pareto, mml.positive(), SHAPES),
    "shifted gamma": (shifted_gamma, of_shifted_gamma, mml.real(), st.floats(2.3, 50)),
}


@cache
def fixed_rule(name):
    """The slope of the information's last entry, and the information."""
    log_density, _, support, _ = CASES[name]
    params = {"loc": mml.real(), "scale": mml.positive(), "shape": mml.real()}
    model = mml.Model(
        lambda t: 0.0, lambda t, y: log_density(y, *map(t.get, params)), params=params, support=support
    )

    def run(values):
        theta = dict(zip(params, values, strict=True))
        query = Query(theta, jnp.eye(3), False, jax.random.key(0), theta)
        information = model.likelihood.fisher(query, Data(None, None, jnp.ones(1)))
        return information.matrix[2, 2], information

    return jax.jit(jax.grad(run, has_aux=True))


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=40, derandomize=True, deadline=None)
@given(data=st.data(), loc=st.floats(-1e6, 1e6), log_scale=st.floats(-10, 10))
def test_the_fixed_rule_gives_the_closed_form_and_its_slope(name, data, loc, log_scale):
    _, closed_form, _, shapes = CASES[name]
    scale, shape = np.exp(log_scale), data.draw(shapes)
    slope, information = fixed_rule(name)(np.array([loc, scale, shape]))
    assert information.fault == Status.OK
    assert np.asarray(information.matrix) == pytest.approx(closed_form(loc, scale, shape), rel=1e-5, abs=0)
    above, below = (closed_form(loc, scale, shape + step)[2, 2] for step in (1e-5, -1e-5))
    assert slope[2] == pytest.approx((above - below) / 2e-5, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("extreme value", [-0.5, -0.7, -1, -2]),
        ("Pareto", [-0.5, -0.7, -1]),
        ("shifted gamma", [0.5, 1, 1.5, 2]),
    ],
)
def test_infinite_information_is_never_vouched_for(name, shapes):
    for shape in shapes:
        assert fixed_rule(name)(np.array([0, 1.0, shape]))[1].fault == Status.INEXACT_FISHER
