"""Which accesses of a block are certain to come before which, kept as vector clocks.

A thread's *time* counts its arrivals at barriers. What it *knows* is, for every other thread, the
last time of that thread that barriers have put before its present. A signal has a time too, for
the copies that report to it. Threads and signals are both *agents*.
"""

from typing import Any

import numpy as np

from ..language.threads import SimulationError, running

MOST_SIGNALS = 256


class Clock:
    """A thread's."""

    __slots__ = ("agent", "block", "knows", "time")

    def __init__(self, block: int, agent: int, threads: int) -> None:
        self.block = block
        self.agent = agent
        self.time = 1
        self.knows = np.zeros(threads + MOST_SIGNALS, np.int64)


class Signal:
    """Implements `language.memory.Signal`."""

    def __init__(self, number: int, threads: int) -> None:
        if number >= MOST_SIGNALS:
            raise SimulationError(f"the simulator follows at most {MOST_SIGNALS} barriers a block")
        self.agent = threads + number
        self.time = 1
        self._arrived = np.zeros(threads + MOST_SIGNALS, np.int64)
        self._fired = self._arrived.copy()

    def arrive(self) -> None:
        clock = running_clock()
        np.maximum(self._arrived, clock.knows, out=self._arrived)
        self._arrived[clock.agent] = clock.time
        clock.time += 1

    def fire(self) -> None:
        self._arrived[self.agent] = self.time
        self.time += 1
        self._fired = self._arrived.copy()

    def observe(self) -> None:
        knows = running_clock().knows
        np.maximum(knows, self._fired, out=knows)


def running_clock() -> Clock:
    thread: Any = running.thread
    return thread.clock
