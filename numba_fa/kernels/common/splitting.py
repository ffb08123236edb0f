"""Decides how many tasks share a tile's keys. The host and the device both run these rules.

A call has `tasks` before any is split, and the GPU has `room` to run so many at once.
"""

import numpy as np

from ...language.arithmetic import divide, int32, unroll
from ...language.declarations import device
from ...language.types import Float32
from ...spec.scalars import MAX_SPLITS

SPLIT_WAVES = 3
"""The tasks of split tiles fill the GPU at most so many times, and once more if they are narrow."""

_FEWEST_KEYS = 128


@device
def even_splits(tasks: int, room: int, most: int) -> int:
    """Return the splits with which tasks of one length end soonest. A wave must gain an eighth."""
    best, best_waves = int32(1), int32(divide(tasks - 1, room)[0] + 1)
    for waves in unroll(range(1, SPLIT_WAVES + 1)):
        splits = min(divide(waves * room, tasks)[0], most)
        if 8 * waves * best < 7 * best_waves * splits:
            best, best_waves = splits, int32(waves)
    return best


@device
def uneven_splits(share: Float32, tasks: int, room: int, is_narrow: bool) -> int:
    """Return the splits of a task that has this `share` of the call's work.

    A *narrow* tile is at most half full. Its partial results cost less, so it is cut finer.
    """
    added = (SPLIT_WAVES + is_narrow) * room // 2
    if 3 * tasks <= room:  # give out the idle places by length, and end in a single wave
        added = room - tasks
    return int32(1 + int(share * np.float32(int32(added))))


def most_added_tasks(tasks: int, room: int) -> int:
    """Return a limit on the tasks that either rule adds to at most `tasks`. The host runs this."""
    return room if 8 * tasks <= room else SPLIT_WAVES * room


@device
def most_splits(keys: int, rows: int, is_cheap: bool) -> int:
    """Return how many splits a tile of `rows` can have before its partial results cost too much.

    `is_cheap` means that the merge is launched anyway, and that half the GPU would be idle.
    """
    if keys < 16 * rows and not is_cheap:
        return int32(1)
    return int32(max(min(divide(keys, max(4 * rows, _FEWEST_KEYS))[0], MAX_SPLITS), 1))
