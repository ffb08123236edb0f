"""`learn.shared_memory`, which guards against the guess that each call makes a new array."""

import sys

import numpy as np

from ..language import threads
from ..language.memory import Pointer


def shared_memory(dtype: type[np.generic]) -> Pointer:
    """Return a pointer to the start of the block's shared memory, as values of `dtype`.

    Shared memory is fast, and all threads of one block see it. A block has only one such region,
    whose size `launch` sets with `shared_bytes`. So call this in one place. For a second array,
    take `ptr(first, count)`, which starts `count` values later; `reinterpret` changes its dtype.
    """
    caller = sys._getframe(1)
    place = caller.f_code, caller.f_lasti
    if threads.running.thread.state.setdefault("shared_memory", place) != place:
        raise threads.SimulationError(
            "shared_memory was called in a second place, and would give the same bytes again; call "
            "it once, and use ptr(first, count) for an array that starts count values later"
        )
    return threads.shared_memory(dtype)
