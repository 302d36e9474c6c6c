import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mmljax.core.linalg import largest_in_batch, lazy_cond


@pytest.mark.parametrize("values", [[1.0, 2.0], [1.0, -2.0], [-1.0, -2.0]])
def test_a_lazy_branch_runs_only_if_some_dataset_needs_it(values):
    calls = []

    def negated(value):
        calls.append(value)
        return -value

    def absolute(value):
        # A pure callback is work that XLA is free to move, and that can be counted.
        return lazy_cond(
            value > 0, value, lambda: jax.pure_callback(negated, value, value, vmap_method="expand_dims")
        )

    np.testing.assert_array_equal(jax.jit(jax.vmap(absolute))(jnp.array(values)), np.abs(values))
    assert len(calls) == (min(values) < 0)


def test_the_largest_is_taken_over_every_batch_axis():
    values = jnp.array([[1, 7], [3, 2]])
    assert jax.vmap(jax.vmap(largest_in_batch, out_axes=None), out_axes=None)(values) == 7
    assert largest_in_batch(3) == 3
