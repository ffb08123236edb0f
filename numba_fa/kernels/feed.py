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
from .key_source import KeySource
from .pipeline import Pipeline
from .problem import Problem
from .task import Sequence, Task

NO_TASK = -1
"""The `first_query` that tells the consumers to stop."""

_TASK_WORDS = 12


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
        slot[0], slot[1], slot[2], slot[3] = task.batch, task.head, task.kv_head, task.first_query
        if self.config.ragged:
            slot[4], slot[5], slot[6], slot[7], slot[8], slot[9] = task.sequence
            slot[10] = task.split
        token = task.sequence.q_start + task.first_query
        entry = 0 if self.config.varlen else task.batch
        full = self.q.promise(self.q.stage_values)
        for row in unroll(range(0, self.config.block_q, 64)):
            for column in unroll(range(0, self.config.qk_width, 64)):
                panel = ptr(tiles, row * self.config.qk_width + 64 * column)
                tma_load(panel, q, column, token + row, task.head, entry, full)

    def send_keys(self, pipeline: Pipeline, source: KeySource, task: Task, key: int) -> None:
        """A block of K or of V."""
        tile = pipeline.claim()
        full = pipeline.promise(pipeline.stage_values)
        source.load(tile, pipeline.stage_values // self.config.block_k, task, key, full)

    def send_no_task(self) -> None:
        self.q.claim()
        slot = self._task_slot()
        for word in range(_TASK_WORDS if self.config.ragged else 4):
            slot[word] = NO_TASK
        self.q.promise(0)

    # ---- For consumers ----

    def receive_task(self, problem: Problem, group: int) -> tuple[Task, Pointer]:
        """The next task, and the warpgroup's tile of its queries."""
        tiles, slot = self.q.acquire(), self._task_slot()
        if self.config.ragged:
            limits = _agreed(slot, 6), _agreed(slot, 7), _agreed(slot, 8), _agreed(slot, 9)
            sequence, split = Sequence(int(slot[4]), int(slot[5]), *limits), int(slot[10])
        else:
            sequence, split = problem.sequences.whole(), 0
        task = Task(int(slot[0]), int(slot[1]), int(slot[2]), _agreed(slot, 3), 1, split, sequence)
        return task, ptr(tiles, group * 64 * self.config.qk_width)

    def release_step(self, is_first: bool, is_last: bool) -> None:
        """After the wait for a step's S, which is also the wait for P V of the step before."""
        self.k.release()
        if not is_first:
            self.v.release()
        # Not straight after `ldmatrix`, which the TMA could overtake. A product has used it by now.
        if is_first if self.config.q_in_registers else is_last:
            self.release_task()

    def release_task(self) -> None:
        """Every lane has read the task. Unless each says so itself, racecheck reports a race."""
        self.q.release_by_thread()

    def _task_slot(self) -> Pointer:
        return ptr(self.tasks, _TASK_WORDS * self.q.stage())


@device
def _agreed(slot: Pointer, word: int) -> int:
    """The shuffle tells the compiler that all lanes will agree on the loops that depend on it."""
    return from_lane(int32(int(slot[word])), 0)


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
