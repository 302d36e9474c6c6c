"""The settings of JAX under which the library's own calls run. The user's are restored afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax


@contextmanager
def standard_settings() -> Iterator[None]:
    """JAX's defaults in place of its debugging modes, in the caller's precision.

    The formulas broadcast and mix types, a failure is carried as NaN, and the solver must be compiled.
    """
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
    ):
        yield


@contextmanager
def in_float64() -> Iterator[None]:
    """`standard_settings`, in float64. Each thread has settings of its own, so a worker enters it anew."""
    with standard_settings(), jax.enable_x64():
        yield
