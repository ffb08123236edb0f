"""Brings the other lanes of a debugged thread's warp to the point where that thread has stopped.

It runs first in its warp, so they are still where the warp last met, and their registers are stale.
"""

import dis
import sys
from collections.abc import Iterator
from itertools import pairwise
from types import FrameType
from typing import Any

from ..language.threads import SimulationError, running
from ._places import kernel_frames, runs
from ._threads import SimulatedThread

Stack = list[FrameType]


class CatchUp:
    def __init__(self, leader: SimulatedThread) -> None:
        self._leader = leader
        self._goal: Any = None  # an event, its code and instruction, and `_position` there
        self._stopped: dict[int, Stack] = {}

    def bring_to(self, frame: FrameType, event: str) -> list[Stack]:
        """The stack of each lane, once it is where the leader's `frame` is at this trace event."""
        warp, goal = self._leader.warp, (event, frame.f_code, frame.f_lasti, _position(frame))
        self._stopped[self._leader.index] = list(kernel_frames(frame))
        self._goal, debugger = goal, sys.gettrace()
        try:
            for lane in list(warp.ready):
                sys.settrace(lane.block.trace)
                # Python does not trace while a trace function runs, and the debugger is one.
                sys.call_tracing(self._advance, (lane,))
        finally:
            self._goal, running.thread = None, self._leader
            sys.settrace(debugger)
        if absent := [lane.index for lane in warp.lanes if lane.index not in self._stopped]:
            raise SimulationError(f"threads {runs(absent)} have taken another path")
        return [self._stopped[index] for index in sorted(self._stopped)]

    def _advance(self, lane: SimulatedThread) -> None:
        scheduler = lane.coroutine.parent
        assert scheduler is not None
        for frame in kernel_frames(lane.coroutine.gr_frame):
            frame.f_trace = self._trace
        lane.own_trace, lane.coroutine.parent = self._trace, self._leader.coroutine
        try:
            lane.resume()
        finally:
            lane.coroutine.parent, lane.own_trace = scheduler, None
            if lane.index not in self._stopped:  # it has met its warp elsewhere, or has ended
                lane.warp.ready.remove(lane)

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        goal, lane = self._goal, running.thread
        if (
            goal
            and (event, frame.f_code, frame.f_lasti) == goal[:3]
            and _position(frame) == goal[3]
        ):
            # Now, because the frames of a waiting greenlet cannot be walked safely.
            self._stopped[lane.index] = list(kernel_frames(frame))
            sys.call_tracing(lane.pause, ("a debugger",))  # type: ignore[attr-defined]
            del self._stopped[lane.index]
        return self._trace


def _position(frame: FrameType) -> list[Any]:
    """Each line on the stack, and how far the loops around it have come."""
    return [
        (f.f_code, f.f_lineno, [repr(f.f_locals.get(name)) for name in _loop_variables(f)])
        for f in kernel_frames(frame)
    ]


def _loop_variables(frame: FrameType) -> Iterator[str]:
    code = list(dis.get_instructions(frame.f_code))
    for loop, store in pairwise(code):
        if loop.opname == "FOR_ITER" and store.offset < frame.f_lasti < loop.argval:
            yield store.argval[0] if isinstance(store.argval, tuple) else store.argval
