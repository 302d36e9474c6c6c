"""Copying a compiled program to another device of the same kind, so that many cards cost one compilation."""

import io
import pickle
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.extend.backend import get_compile_options

from mmljax.core.programs import Program


class _Reader(pickle.Unpickler):
    """It reads JAX's serialisation of a program, with `device` in the place of the one named there."""

    def __init__(self, serialised: bytes, device: jax.Device) -> None:
        super().__init__(io.BytesIO(serialised))
        self.device = device

    def persistent_load(self, reference: tuple[Any, ...]) -> object:
        client = self.device.client
        if reference[0] != "exec":
            return {"device": self.device, "client": client}[reference[0]]
        options = get_compile_options(1, 1, np.array([[self.device.id]]), backend=client)
        return client.deserialize_executable(reference[1], [self.device], options)


def copy_to(program: Program, device: jax.Device) -> Program | None:
    """None if JAX cannot serialise it, as when it holds a callback. It is then compiled again."""
    with suppress(Exception):
        # An executable that came from JAX's own cache is serialised without its code.
        if jax.config.values["jax_compilation_cache_dir"]:
            return None
        serialised, arguments, results = serialize_executable.serialize(program.executable)
        parts = _Reader(serialised, device).load()
        # Newer versions of JAX put a number before these parts, and the program's constants after them.
        unloaded, leaves, no_kwargs, constants = parts[1:] if isinstance(parts[0], int) else (*parts, [])
        copy = jax.stages.Compiled(
            unloaded.load(), constants, arguments.unflatten(leaves), results, no_kwargs
        )
        return program._replace(executable=copy)
    return None
