"""How a batch is cut into chunks, and how many of a chunk's datasets take each step together."""

from typing import NamedTuple

from mmljax.core.settings import chosen_device
from mmljax.host.runtime.devices import cards, memory_of, thread_count

# On a CPU, the datasets that step together should stay in cache, and a chunk should be worth a dispatch.
CPU_LANE_ELEMENTS = 2**15
CPU_LANES = 64
# Each turn of a loop over the rows has a fixed cost, which is best shared among this many times more.
LOOP_BREADTH = 4
CPU_CHUNK_BYTES = 2**23
CPU_CHUNK = 4096
# A CPU's call of a kernel that limits its lanes has room for this many blocks of them.
CPU_BLOCKS = 64

# On a card a whole chunk steps together. Until it has this many elements or datasets, a step's time is that
# of launching its kernels, so empty lanes cost nothing.
CARD_LANE_ELEMENTS = 2**24
CARD_LANES = 2**14
# A kernel that limits its lanes on a CPU gets this many times more on a card.
CARD_BREADTH = 2**11
# The share of a card's memory that the data of all the threads may fill.
DATA_SHARE = 0.25
# With fewer elements than this, some seconds of a core's work, a batch does not repay a card's slower
# compilation.
CARD_JOB = 2**24

# A batch of more datasets than this runs for longer than it takes to optimise its programs.
LARGE_BATCH = 256


class Shape(NamedTuple):
    """How many datasets a chunk has room for, and how many of them take each step together on a CPU.

    A job that `is_large` repays a thorough compilation. One that is `for_card` runs on a card, if any.
    """

    capacity: int
    lanes: int
    is_large: bool = False
    for_card: bool = False

    def for_kernel(self, limit: int, *, on_card: bool) -> tuple[int, int]:
        """The datasets in each call and the lanes, for a kernel with its own `limit` on those, or 0."""
        if on_card:
            return (min(limit * CARD_BREADTH or self.capacity, self.capacity),) * 2
        if not limit:
            return self.capacity, self.lanes
        lanes = min(limit, self.lanes)
        return min(self.capacity // lanes, CPU_BLOCKS) * lanes, lanes


SINGLE = Shape(1, 1)


def power_of_two(limit: float, most: int) -> int:
    """The largest that is within `limit`, but at least 1 and at most `most`."""
    return min(most, 1 << (max(1, int(limit)).bit_length() - 1))


def _card_capacity(elements: int, held_bytes: int) -> int:
    memory = sum(map(memory_of, cards()))
    room = DATA_SHARE * memory / (thread_count() * held_bytes)
    return power_of_two(min(room, CARD_LANE_ELEMENTS / elements), CARD_LANES)


def shape_for(
    count: int, rows: int, dataset_bytes: int, p: int, chunk_size: int | None, *, loops: bool = False
) -> Shape:
    """On each kind of device it is the same for any `count` above 1, so that batches share a compilation."""
    if count == 1:
        return SINGLE
    elements = (rows + p) * max(p, 1)
    held_bytes = dataset_bytes + 8 * p * p
    repays_card = count > LARGE_BATCH and count * elements >= CARD_JOB
    for_card = bool(cards()) and (repays_card or chosen_device() is not None)
    if for_card:
        capacity = _card_capacity(elements, held_bytes)
        capacity = power_of_two(chunk_size or capacity, capacity)
    else:
        capacity = (
            min(chunk_size, count) if chunk_size else power_of_two(CPU_CHUNK_BYTES / held_bytes, CPU_CHUNK)
        )
    lanes = power_of_two(
        min(CPU_LANE_ELEMENTS * (LOOP_BREADTH if loops else 1) / elements, capacity), CPU_LANES
    )
    return Shape(-(-capacity // lanes) * lanes, lanes, count > LARGE_BATCH, for_card)
