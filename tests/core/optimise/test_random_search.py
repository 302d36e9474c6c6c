"""Greedy random searches for starts."""

import jax
import jax.numpy as jnp

from mmljax.core.dataset import Data
from mmljax.core.optimise.random_search import random_search
from mmljax.core.settings import in_float64
from mmljax.core.spaces import Box, real
from mmljax.core.spaces.layout import Layout


def test_a_parameter_may_be_empty_as_the_coefficients_of_no_columns_are():
    layout = Layout({"intercept": real(), "coefficients": Box(-jnp.inf, jnp.inf, (0,))})

    def search(y):
        data = Data(y, None, jnp.ones(len(y)))
        return random_search(
            layout, lambda point: (point[0] - y.mean()) ** 2, data, jax.random.key(0), jnp.zeros(1), 0
        )

    with in_float64():
        assert abs(jax.jit(search)(jnp.array([4.0, 5.0, 6.0]))[0] - 5) < 0.5
