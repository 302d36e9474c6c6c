"""Matrices that stay on a card between the stages of a fit.

The host regroups datasets by indexing NumPy arrays. In the place of each dataset's matrix those hold a
*ticket*, which can be indexed and assigned in the same way, and which no arithmetic accepts.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mmljax.core.programs import compiled
from mmljax.core.typing import AnyArray

TICKET = np.dtype([("block", np.int32), ("place", np.int32)])


def is_ticket(leaf: AnyArray) -> bool:
    return leaf.dtype == TICKET


def _matrices(block: AnyArray) -> AnyArray:
    return block.reshape(math.prod(block.shape[:-2]), *block.shape[-2:])


def _gather(block: Array, places: Array, so_far: Array | None) -> Array:
    """The block's matrices at `places`, and those of `so_far` wherever a place is negative."""
    taken = _matrices(block)[jnp.maximum(places, 0)]
    return taken if so_far is None else jnp.where(places[..., None, None] < 0, so_far, taken)


class Shelf:
    """Blocks of matrices on one device. Past `room` bytes, the oldest move to the host."""

    def __init__(self, device: jax.Device, room: float) -> None:
        self._device = device
        self._room = room
        self._blocks: list[AnyArray] = []
        self._moved = 0

    def put(self, block: AnyArray) -> np.ndarray:
        """A ticket for each of the matrices on the last two axes."""
        tickets = np.empty(block.shape[:-2], TICKET)
        tickets["block"] = len(self._blocks)
        tickets["place"] = np.arange(tickets.size).reshape(tickets.shape)
        self._blocks.append(block)
        self._room -= block.nbytes
        while self._room < 0:
            self._move_oldest()
        return tickets

    def _move_oldest(self) -> None:
        block = self._blocks[self._moved] = np.array(self._blocks[self._moved])
        self._room += block.nbytes
        self._moved += 1

    def empty(self) -> None:
        """Move every block to the host."""
        while self._moved < len(self._blocks):
            self._move_oldest()

    def on_device(self, tickets: np.ndarray, size: int) -> Array:
        """The matrices, with the first axis padded to `size` by any others."""
        gather = compiled(_gather, device=self._device)
        matrices = None
        for number in np.flatnonzero(np.bincount(tickets["block"].ravel())):
            places = np.full((size, *tickets.shape[1:]), -1, np.int32)
            places[: len(tickets)] = np.where(tickets["block"] == number, tickets["place"], -1)
            matrices = gather(self._blocks[number], places, matrices)
        assert matrices is not None
        return matrices

    def on_host(self, tickets: np.ndarray) -> np.ndarray:
        matrices = np.empty((*tickets.shape, *self._blocks[0].shape[-2:]))
        for number in np.unique(tickets["block"]):
            is_here = tickets["block"] == number
            matrices[is_here] = _matrices(np.asarray(self._blocks[number]))[tickets["place"][is_here]]
        return matrices
