"""Everything that passes from the Hopper kernel's producer to its consumers."""

from typing import NamedTuple

import numpy as np

from ..config import HopperSpecialisation
from ..language.arithmetic import int32, unroll
from ..language.declarations import device, struct
from ..language.memory import Pointer, ptr, reinterpret
from ..language.tensor_maps import TensorMap
from ..language.threads import from_lane, shared_memory, sync_block, thread_index
from ..language.types import Registers
from ..ptx.hopper import fence_mbarrier_init, tma_load
from .pipeline import Pipeline
from .schedule import Task

NO_TASK = -1
"""The `first_query` that tells the consumers to stop."""


@struct
class Feed(NamedTuple):
    """Each task travels with its queries, so only the producer works out the schedule."""

    config: HopperSpecialisation
    q: Pipeline  # a stage holds a 64-row tile for each consumer warpgroup
    k: Pipeline
    v: Pipeline
    tasks: Pointer  # one for each stage of q

    # ---- For the producer ----

    def send_task(self, task: Task, q: TensorMap) -> None:
        tiles, slot = self.q.claim(), self._task_slot()
        slot[0], slot[1], slot[2], slot[3] = task
        full = self.q.promise(self.q.stage_values)
        for row in unroll(range(0, self.config.block_q, 64)):
            for column in unroll(range(0, self.config.qk_width, 64)):
                panel = ptr(tiles, row * self.config.qk_width + 64 * column)
                tma_load(panel, q, column, task.first_query + row, task.head, task.batch, full)

    def send_keys(self, pipeline: Pipeline, source: TensorMap, task: Task, key: int) -> None:
        """A block of K or of V."""
        tile = pipeline.claim()
        full = pipeline.promise(pipeline.stage_values)
        for column in unroll(range(0, pipeline.stage_values // self.config.block_k, 64)):
            panel = ptr(tile, column * self.config.block_k)
            tma_load(panel, source, column, key, task.kv_head, task.batch, full)

    def send_no_task(self) -> None:
        self.q.claim()
        slot = self._task_slot()
        slot[0], slot[1], slot[2], slot[3] = 0, 0, 0, NO_TASK
        self.q.promise(0)

    # ---- For consumers ----

    def receive_task(self, group: int) -> tuple[Task, Pointer]:
        """The next task, and the warpgroup's tile of its queries."""
        tiles, slot = self.q.acquire(), self._task_slot()
        # The shuffle tells the compiler that all lanes will agree on the loops that depend on it.
        task = Task(int(slot[0]), int(slot[1]), int(slot[2]), from_lane(int32(int(slot[3])), 0))
        return task, ptr(tiles, group * 64 * self.config.qk_width)

    def release_step(self, key: int, key_start: int, key_end: int) -> None:
        """After the wait for S at `key`, which is also the wait for P V of the step before."""
        self.k.release()
        if key > key_start:
            self.v.release()
        # Not straight after `ldmatrix`, which the TMA could overtake. A product has used it by now.
        is_last = int32(key + self.config.block_k) >= key_end
        if key == key_start if self.config.q_in_registers else is_last:
            self.release_task()

    def release_task(self) -> None:
        """Every lane has read the task. Unless each says so itself, racecheck reports a race."""
        self.q.release_by_thread()

    def _task_slot(self) -> Pointer:
        return ptr(self.tasks, 4 * self.q.stage())


@device
def open_feed(config: HopperSpecialisation, positions: Registers) -> Feed:
    """The whole block lays out shared memory. `positions` is 3 x 2 zeros."""
    tiles = shared_memory(np.uint16)
    barriers = reinterpret(ptr(tiles, config.control_offset), np.uint64)
    q_values = config.block_q * config.qk_width
    k_values, v_values = config.block_k * config.qk_width, config.block_k * config.v_width
    q = Pipeline(tiles, config.q_stages, q_values, barriers, ptr(positions, 0))
    k = Pipeline(q.end(), config.stages, k_values, q.barriers_end(), ptr(positions, 1))
    v = Pipeline(k.end(), config.stages, v_values, k.barriers_end(), ptr(positions, 2))
    if thread_index() == 0:
        q.initialise(32 * config.warps)
        k.initialise(config.warps)
        v.initialise(config.warps)
        fence_mbarrier_init()
    sync_block()  # the barriers are ready
    return Feed(config, q, k, v, reinterpret(v.barriers_end(), np.int32))
