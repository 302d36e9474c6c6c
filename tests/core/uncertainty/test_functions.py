"""The range of a function over an interval."""

import jax
import jax.numpy as jnp
import numpy as np

from mmljax.core.uncertainty.functions import range_over


def test_a_range_knows_a_pole_and_a_gap_from_a_jump():
    def function(x):
        return jnp.hstack(
            [1 / (1 - x), 5 + 1 / (x + 0.29), jnp.log(x + 0.1), 1 / (x + 0.31), x % 1, x**2, x > 1]
        )

    ends = jax.jit(range_over, static_argnums=0)(function, np.array([-0.3]), np.array([1.2]))
    whole = [-np.inf, np.inf]
    expected = [whole, whole, [np.nan, np.log(1.3)], [1 / 1.51, 100], [0, 1], [0, 1.44], [0, 1]]
    np.testing.assert_allclose(ends, expected, atol=0.025)
