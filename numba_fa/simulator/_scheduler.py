"""Runs the threads of one block.

A thread runs until it must meet others: at a shuffle, a tensor-core instruction or a barrier. The
last to arrive does the collective's work and wakes the rest. A warp keeps the CPU for as long as it
can, so warps drift as far apart as the barriers allow, and a missing barrier changes the result.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
from greenlet import greenlet

from ..language.memory import Memory
from ..language.threads import Collective, SimulationError, running
from ._memory import CheckedMemory


class Block:
    """Implements `language.threads.Block`."""

    def __init__(self, index: int, count: int, threads: int, shared_bytes: int) -> None:
        self.index = index
        self.count = count
        self.size = threads
        self.shared: Memory = CheckedMemory.shared(shared_bytes)
        self.state: dict[Any, Any] = {}
        self.ready: deque[SimulatedThread] = deque()
        self.at_barrier: list[SimulatedThread] = []
        self.waiting: list[tuple[SimulatedThread, Callable[[], bool]]] = []

    def run(self, body: Callable[[], None]) -> None:
        warps = [_Warp() for _ in range(self.size // 32)]
        threads = [SimulatedThread(self, warps[i // 32], i, body) for i in range(self.size)]
        self.ready.extend(threads)
        while self.ready or self._wake():
            thread = running.thread = self.ready.popleft()
            try:
                thread.coroutine.switch()
            except Exception as error:
                error.add_note(f"in simulated thread {thread.index} of block {self.index}")
                raise
        if not all(thread.coroutine.dead for thread in threads):
            raise SimulationError(f"deadlock in block {self.index}: {_who_waits(threads)}")

    def _wake(self) -> bool:
        """Ready the threads whose conditions have come true. Returns whether there are any."""
        waiting, self.waiting = self.waiting, []
        for thread, condition in waiting:
            if condition():
                self.ready.append(thread)
            else:
                self.waiting.append((thread, condition))
        return bool(self.ready)


class _Warp:
    """The lanes that have reached a collective, and what they brought."""

    def __init__(self) -> None:
        self.collective: Collective | None = None
        self.arrived: list[SimulatedThread] = []
        self.operands: list[tuple[Any, ...]] = [()] * 32
        self.results: Any = None


class SimulatedThread:
    """Implements `language.threads.Thread`."""

    def __init__(self, block: Block, warp: _Warp, index: int, body: Callable[[], None]) -> None:
        self.index = index
        self.block = block
        self.state: dict[str, Any] = {}
        self.waits_for: str | Callable[[], str] = ""
        self.coroutine = greenlet(np.errstate(all="ignore")(body))  # a GPU raises no warnings
        self._scheduler = greenlet.getcurrent()
        self._warp = warp

    def with_warp(self, collective: Collective, *operands: Any) -> Any:
        warp, lane = self._warp, self.index % 32
        if warp.arrived and warp.collective is not collective:
            other = warp.arrived[0]
            raise SimulationError(
                f"divergent warp: thread {self.index} is at {_name(collective)}, "
                f"and thread {other.index} at {_name(warp.collective)}"
            )
        warp.collective = collective
        warp.operands[lane] = operands
        warp.arrived.append(self)
        if len(warp.arrived) == 32:
            warp.results = collective(*zip(*warp.operands, strict=True))
            self.block.ready.extendleft(reversed(warp.arrived))
            warp.arrived = []
        self._pause("the rest of their warp")
        return None if warp.results is None else warp.results[lane]

    def wait_for_block(self) -> None:
        block = self.block
        block.at_barrier.append(self)
        if len(block.at_barrier) == block.size:
            block.ready.extend(block.at_barrier)
            block.at_barrier = []
        self._pause("the rest of the block")

    def wait_until(self, condition: Callable[[], bool], what: Callable[[], str]) -> None:
        if not condition():
            self.block.waiting.append((self, condition))
            self._pause(what)

    def _pause(self, waits_for: str | Callable[[], str]) -> None:
        self.waits_for = waits_for
        self._scheduler.switch()


def _name(collective: Any) -> str:
    return str(collective.__name__).lstrip("_")


def _who_waits(threads: list[SimulatedThread]) -> str:
    groups = defaultdict(list)
    for thread in threads:
        what = thread.waits_for if isinstance(thread.waits_for, str) else thread.waits_for()
        groups["have ended" if thread.coroutine.dead else f"wait for {what}"].append(thread.index)
    return "; ".join(f"threads {_runs(indices)} {state}" for state, indices in groups.items())


def _runs(indices: list[int]) -> str:
    """[0, 1, 2, 7] as "0-2, 7"."""
    starts = [i for i in indices if i - 1 not in indices]
    ends = [i for i in indices if i + 1 not in indices]
    return ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))
