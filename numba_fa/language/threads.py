"""Who a thread is, and how it works with the others of its warp and block."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from .memory import Memory, Pointer, Signal

Value = TypeVar("Value")

Collective = Callable[..., Sequence[Any] | None]
"""Gets each operand as a tuple with one entry per thread. May return one result per thread."""


class SimulationError(RuntimeError):
    """A kernel did something that would hang a GPU, fault on it, or work only by luck."""


class Block(Protocol):
    """A thread block, as the simulator provides it."""

    index: int
    count: int  # of blocks in the grid
    shared: Memory
    at_prompt: bool  # a debugger is looking, which is not the kernel's doing
    state: dict[Any, Any]  # for instructions to keep their barriers in

    def new_signal(self) -> Signal: ...

    def count_tensor_instruction(self) -> None: ...


class Thread(Protocol):
    """A CUDA thread, as the simulator provides it."""

    index: int
    state: dict[str, Any]  # for instructions to keep what they have in flight

    @property
    def block(self) -> Block: ...

    @property
    def warp_signal(self) -> Signal: ...

    def place(self) -> object:
        """Where it is in the kernel's source. Its `str` is for an error message."""

    def with_warp(self, collective: Collective, *operands: Any) -> Any:
        """Wait for all 32 lanes, run `collective` once, and return this lane's part.

        Call it straight from the instruction's body: all lanes must have come by the same lines.
        """

    def wait_for_block(self) -> None:
        """Wait for all threads of the block to call this."""

    def wait_until(self, condition: Callable[[], bool], what: Callable[[], str]) -> None:
        """Let others run until `condition` holds. `what` names it, should it never do so."""


class _NoThread:
    def __getattr__(self, name: str) -> Any:
        error = AttributeError if name.startswith("_") else RuntimeError
        raise error("only a kernel can call this; run one with numba_fa.learn.launch")


NO_THREAD: Any = _NoThread()


class _Running(threading.local):
    thread: Thread = NO_THREAD


running = _Running()
"""`running.thread` is the CUDA thread that the simulator is running now."""


def thread_index() -> int:
    """`cuda.threadIdx.x`"""
    return running.thread.index


def block_index() -> int:
    """`cuda.blockIdx.x`"""
    return running.thread.block.index


def block_count() -> int:
    """`cuda.gridDim.x`"""
    return running.thread.block.count


def shared_memory(dtype: type[np.generic]) -> Pointer:
    """The start of the block's shared memory: a `cuda.shared.array` of `config.shared_bytes`."""
    return Pointer(running.thread.block.shared, 0, np.dtype(dtype))


def sync_block() -> None:
    """`cuda.syncthreads`: wait for the block, and see what it has written."""
    running.thread.with_warp(_sync_block)
    running.thread.wait_for_block()


def sync_warp() -> None:
    """`cuda.syncwarp`: wait for the warp, and see what it has written."""
    thread = running.thread
    thread.warp_signal.arrive()
    thread.with_warp(_sync_warp)
    thread.warp_signal.observe()


def from_lane(value: Value, lane: int) -> Value:
    """`cuda.shfl_sync`: the `value` that `lane` holds."""
    return running.thread.with_warp(_shuffle, value, lane % 32)


def from_lane_xor(value: Value, bits: int) -> Value:
    """`cuda.shfl_xor_sync`: the `value` of the lane whose number differs from ours in `bits`."""
    return running.thread.with_warp(_shuffle, value, (running.thread.index ^ bits) % 32)


def any_lane(condition: Any) -> bool:
    """`cuda.any_sync`: whether `condition` holds anywhere in the warp."""
    return bool(running.thread.with_warp(_vote, condition))


def _sync_block() -> None:
    """A warp reaches the barrier as one."""


def _sync_warp() -> None:
    running.thread.warp_signal.fire()


def _shuffle(values: Sequence[Any], lanes: Sequence[int]) -> list[Any]:
    return [values[lane] for lane in lanes]


def _vote(conditions: Sequence[Any]) -> list[bool]:
    return [any(conditions)] * 32
