"""Solvers for a cube root, whose closed form is known."""

import jax
import jax.numpy as jnp
from jax import lax


def newton(a):
    return lax.while_loop(lambda z: jnp.abs(z**3 - a) > 1e-13, lambda z: z - (z**3 - a) / (3 * z**2), 1.0)


def bisection(a):
    def halve(_, ends):
        middle = (ends[0] + ends[1]) / 2
        return jnp.where(middle**3 < a, jnp.stack([middle, ends[1]]), jnp.stack([ends[0], middle]))

    return lax.fori_loop(0, 60, halve, jnp.array([0.0, 100.0]))[0]


def in_reverse(solve, factor=1.0):
    """Its forward pass runs the solver again, and not the function that has the rule."""
    root = jax.custom_vjp(solve)
    root.defvjp(lambda a: (solve(a),) * 2, lambda z, change: (factor * change / (3 * z**2),))
    return root
