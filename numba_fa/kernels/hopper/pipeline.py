"""Hands tiles from the threads that load them to the warps that use them."""

from typing import NamedTuple

from ...language.arithmetic import int32
from ...language.declarations import device, struct
from ...language.memory import Pointer, ptr
from ...language.threads import sync_warp, thread_index
from ...ptx.hopper import (
    cp_async_arrive,
    fence_for_async_reads,
    mbarrier_arrive,
    mbarrier_arrive_expect,
    mbarrier_init,
    mbarrier_try_wait,
)
from ...spec.element import Element


@struct
class Pipeline(NamedTuple):
    """A pipeline is a ring of *stages* in shared memory, which every thread visits in order.

    Each stage has two mbarriers. "Full" says that its copy has finished, and "empty" that every
    consumer has finished with it. Each trip round the ring is a new phase of the same barriers,
    so a wait names the phase's parity.
    """

    data: Pointer
    stages: int
    stage_values: int
    barriers: Pointer
    position: Pointer  # two registers hold this thread's stage, and the parity of its phase
    is_gathered: bool  # threads fill it, and not the TMA

    def end(self) -> Pointer:
        return ptr(self.data, self.stages * self.stage_values)

    def barriers_end(self) -> Pointer:
        return ptr(self.barriers, 2 * self.stages)

    def initialise(self, producers: int, consumers: int) -> None:
        """Initialise the barriers, for so many arrivals that fill a stage, and that release it."""
        for stage in range(self.stages):
            mbarrier_init(ptr(self.barriers, stage), producers)
            mbarrier_init(ptr(self.barriers, self.stages + stage), consumers)

    def stage(self) -> int:
        return 0 if self.stages == 1 else int(self.position[0])

    def tile(self) -> Pointer:
        return ptr(self.data, int32(self.stage() * self.stage_values))

    # ---- For the producer ----

    def wait_until_empty(self) -> Pointer:
        """Wait until the next stage is empty, and return its tile. All stages start empty."""
        _wait(self._empty(), self.position[1] ^ 1)
        return self.tile()

    def expect_bytes(self, size: int) -> Pointer:
        """Make the stage full once `size` bytes have arrived. Return the barrier for the copies."""
        return self.expect_bytes_if(True, size)

    def expect_bytes_if(self, is_first: bool, size: int) -> Pointer:
        """Do so for several threads that copy. The first announces all their bytes."""
        full = self._full()
        if is_first:
            mbarrier_arrive_expect(full, size)
        self._advance()
        return full

    def announce(self) -> None:
        """Count one arrival for the stage, after which consumers see this thread's plain writes."""
        mbarrier_arrive(self._full())

    def arrive_after_gather(self, stored: Element) -> None:
        """Count one arrival for the stage, once this thread's share of `stored` values is there."""
        if stored.is_operand:
            cp_async_arrive(self._full())
            self._advance()
        else:  # they were converted in registers
            self.arrive_after_stores()

    def arrive_after_stores(self) -> None:
        """Count one arrival for the stage, after which `wgmma` sees what this thread has stored."""
        fence_for_async_reads()
        self.announce()
        self._advance()

    # ---- For consumers ----

    def acquire(self) -> Pointer:
        """Wait until the next stage is full, and return its tile."""
        _wait(self._full(), self.position[1])
        if self.is_gathered:
            fence_for_async_reads()
        return self.tile()

    def wait_again(self) -> None:
        """Wait for the stage that is already full, to limit how ptxas orders the code.

        This ends at once, but it is a loop, and ptxas does not move a later `wgmma_wait` before it.
        """
        _wait(self._full(), self.position[1])

    def release(self) -> None:
        """Signal that this warp has finished with the stage that it acquired."""
        self.arrive_warp()
        self._advance()

    def pass_over(self) -> None:
        """Move on to the next stage, with no arrival at this one."""
        self._advance()

    def release_by_thread(self) -> None:
        """Signal that this thread has finished with the stage that it acquired."""
        self.arrive_thread()
        self._advance()

    def arrive_thread(self) -> None:
        """Do so, but stay at the stage."""
        mbarrier_arrive(self._empty())

    # ---- For consumers that fill a stage themselves, for one another ----

    def arrive_warp(self) -> None:
        """Signal that this warp has done its part of the stage."""
        sync_warp()  # one lane arrives for the whole warp
        if thread_index() % 32 == 0:
            mbarrier_arrive(self._empty())

    def wait_for_warps(self) -> Pointer:
        """Wait until every warp has done its part of the stage, and return its tile."""
        tile = self.tile()
        _wait(self._empty(), self.position[1])
        self._advance()
        return tile

    def _full(self) -> Pointer:
        return ptr(self.barriers, self.stage())

    def _empty(self) -> Pointer:
        return ptr(self.barriers, int32(self.stages + self.stage()))

    def _advance(self) -> None:
        stage = int32(self.stage() + 1)
        self.position[0] = 0 if stage == self.stages else stage
        self.position[1] ^= stage == self.stages


@device
def _wait(barrier: Pointer, parity: int) -> None:
    while not mbarrier_try_wait(barrier, parity):
        pass
