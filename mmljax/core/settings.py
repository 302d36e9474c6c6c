"""The settings of JAX under which the library's own calls run. The user's are restored afterwards."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeVar

import jax

Value = TypeVar("Value")

# Inside a call of the library, the user's choice of a device, which `in_float64` has taken the place of.
_choice: ContextVar[jax.Device | None] = ContextVar("choice")


class cached_property(functools.cached_property[Value]):
    """It takes no lock, as from Python 3.12. One lock for all instances can deadlock with the compiler's."""

    def __init__(self, function: Callable[..., Value]) -> None:
        super().__init__(function)
        self.lock = nullcontext()


@contextmanager
def standard_settings() -> Iterator[None]:
    """JAX's defaults in place of its debugging modes, in the caller's precision.

    The formulas broadcast and mix types, a failure is carried as NaN, and the solver must be compiled. A card
    would multiply float32 matrices in TF32, which keeps three digits.
    """
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
        jax.default_matmul_precision("highest"),
    ):
        yield


def _default_device() -> jax.Device | None:
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=device)[0] if isinstance(device, str) else device


def chosen_device() -> jax.Device | None:
    """The device that the user has named with `jax.default_device`, if any."""
    return _choice.get(_default_device())


def current_device() -> jax.Device:
    """Where JAX would put a new array."""
    return _default_device() or jax.local_devices()[0]


def _host_device() -> jax.Device:
    """The CPU, unless JAX has been told to leave it out."""
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    return jax.local_devices(backend="cpu" if "cpu" in (platforms or "cpu") else None)[0]


@contextmanager
def in_float64() -> Iterator[None]:
    """`standard_settings`, in float64, and on the CPU unless the user has chosen a device.

    Only the engine sends work to a card unasked. Each thread has settings of its own, so a worker enters this
    anew.
    """
    chosen = chosen_device()
    outer = _choice.set(chosen)
    try:
        with standard_settings(), jax.enable_x64(), jax.default_device(chosen or _host_device()):
            yield
    finally:
        _choice.reset(outer)
