"""Decides how many tasks share a tile's keys. The host and the device both run these rules.

A call has `tasks` before any is split, and the GPU has `room` to run so many at once.
"""

import numpy as np

from ...language.arithmetic import divide, int32, unroll
from ...language.declarations import device
from ...language.types import Float32
from ...spec.scalars import MAX_SPLITS

SPLIT_WAVES = 4
"""The tasks of split tiles fill the GPU at most so many times."""

_FEWEST_KEYS = 128


@device
def even_splits(tasks: int, room: int) -> int:
    """Return the fewest splits with which tasks of one length nearly fill their last wave."""
    splits = int32(0)
    for waves in unroll(range(1, SPLIT_WAVES)):
        splits, idle = divide(waves * room, tasks)
        if 7 * idle <= waves * room:
            break
    return max(splits, int32(1))


@device
def uneven_splits(part: Float32, tasks: int, room: int) -> int:
    """Return the splits of a task that has this `part` of the call's work."""
    added = SPLIT_WAVES // 2 * room  # no piece then takes more than half a block's time
    if 3 * tasks <= room:  # give out the idle places by length, and end in a single wave
        added = room - tasks
    return int32(1 + int(part * np.float32(int32(added))))


@device
def most_splits(keys: int, rows: int) -> int:
    """Return how many splits a tile of `rows` can have before its partial results cost too much."""
    if keys < 16 * rows:
        return int32(1)
    return int32(max(min(divide(keys, max(4 * rows, _FEWEST_KEYS))[0], MAX_SPLITS), 1))
