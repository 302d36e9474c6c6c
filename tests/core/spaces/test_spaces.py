"""Each space's coordinates: round trips, and Jacobians against automatic differentiation."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmljax as mml
from mmljax.core.spaces import Ordered
from mmljax.core.spaces.correlations import CorrelationCholesky

SPACES = [
    mml.real(2),
    mml.positive((2, 2)),
    mml.interval([-np.inf, 1, -np.inf, -3], [np.inf, np.inf, 2, 5]),
    mml.simplex(4),
    mml.circle(),
    mml.sphere(4),
    mml.covariance(3),
    mml.ordered(4),
    Ordered((3,), is_positive=True),
    mml.correlation(4),
    CorrelationCholesky((4, 4)),
]


@cache
def examine(space):
    def run(step):
        origin = jnp.asarray(space.origin())
        value = space.value(space.move(origin, step))
        tangents = jax.jacfwd(lambda step: space.value(space.move(origin, step)).ravel())(step)
        volume = jnp.linalg.slogdet(space.coordinates(value, tangents))[1]
        back = space.difference(origin, space.point(value))
        return space.contains(value), back, space.log_jacobian(origin, step), volume

    return jax.jit(run)


@pytest.mark.parametrize("space", SPACES, ids=repr)
@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.floats(-3, 3), min_size=6, max_size=6))
def test_steps_stay_inside_come_back_and_have_the_stated_jacobian(space, numbers):
    step = np.array(numbers[: space.size])
    inside, back, stated, volume = examine(space)(step)
    assert inside
    np.testing.assert_allclose(back, step, atol=1e-6)
    assert stated == pytest.approx(float(volume), abs=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mml.interval(1, 1), "low < high"),
        (lambda: mml.simplex(1), "at least 2"),
        (lambda: mml.real(2.5), "fixed integer"),
        (lambda: mml.categories(10**6), "limit"),
        (lambda: mml.counts(upper=2.5), "whole number"),
        (lambda: mml.censored(mml.positive()), "needs `low`"),
        (lambda: mml.censored(mml.counts(), high=3), "Only a scalar"),
    ],
)
def test_bad_spaces_are_refused(make, message):
    with pytest.raises(mml.ModelError, match=message):
        make()
