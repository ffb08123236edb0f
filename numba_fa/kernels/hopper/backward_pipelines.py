"""Lays out the Hopper backward kernel's shared memory, and carries its tiles to the consumers."""

from typing import NamedTuple

import numpy as np

from ...language.arithmetic import int32
from ...language.declarations import device, struct
from ...language.memory import Pointer, ptr, reinterpret
from ...language.threads import shared_memory, sync_block, thread_index
from ...language.types import Registers
from ...ptx.hopper import barrier_sync, fence_for_async_reads, fence_mbarrier_init
from ...spec.hopper import HopperBackward
from ..backward.params import BackwardParams
from ..backward.tasks import Walk
from ..common.divisor import BY_ONE
from ..common.shared_tiles import SharedTile
from ..common.task import Step, Task
from .pipeline import Pipeline
from .shared_weights import SharedWeights
from .step_slots import StepSlots
from .task_slots import PRODUCER_THREADS, TaskSlots
from .wgmma_dq import DsTiles
from .wgmma_products import panel_tile

_CONSUMERS_BARRIER = 15  # `PingPong` takes named barriers from 1 up


class Tiles(NamedTuple):
    qk: Pointer
    ov: Pointer


@struct
class BackwardPipelines(NamedTuple):
    config: HopperBackward
    held: Pipeline  # a stage has the two 64-row tiles of each consumer warpgroup
    streamed: Pipeline  # a stage has a step's two tiles
    stats: Pointer  # each stage of `streamed` has its queries' row statistics here
    ds_tiles: DsTiles  # a config uses at most one of these two, so they share a pipeline
    weights: SharedWeights
    tasks: TaskSlots
    first_steps: StepSlots  # only a config that `announces_steps` uses these two
    steps: StepSlots

    def held_tiles(self, group: int) -> Tiles:
        qk = ptr(self.held.tile(), int32(group * self.config.group_values))
        return Tiles(qk, ptr(qk, self.config.terms * 64 * self.config.qk_width))

    def streamed_tiles(self) -> tuple[Tiles, Pointer]:
        """Return the current stage's streamed tiles, and their queries' row statistics."""
        config, qk = self.config, self.streamed.tile()
        stats = ptr(self.stats, int32(self.streamed.stage() * config.stat_values))
        return Tiles(qk, ptr(qk, config.k_values)), reinterpret(stats, np.float32)

    def receive_task(self, params: BackwardParams) -> Task:
        self.held.acquire()
        return self.tasks.read(params.tasks.sequences, BY_ONE)

    def receive_step(self) -> tuple[Tiles, Pointer]:
        self.streamed.acquire()
        return self.streamed_tiles()

    def first_step(self, walk: Walk) -> Step:
        return self.first_steps.read()[0] if self.config.announces_steps else walk.first()

    def announcement(self, step: Step) -> tuple[Step, bool]:
        """Return the next step and whether this block is partly hidden, as the producer found.

        Without a pattern the producer announces nothing, and this returns `step` and False.
        """
        return self.steps.read() if self.config.announces_steps else (step, False)

    def as_shared_tiles(self, tiles: Tiles, rows: int) -> tuple[SharedTile, SharedTile]:
        qk = panel_tile(self.config, tiles.qk, rows, self.config.head_dim)
        return qk, panel_tile(self.config, tiles.ov, rows, self.config.head_dim_v)

    def share_writes(self) -> None:
        """Wait until every consumer's stores to a tile are visible to `wgmma`."""
        fence_for_async_reads()
        barrier_sync(_CONSUMERS_BARRIER, 32 * self.config.all_warps)

    def release_step(self) -> None:
        if self.config.lanes_read_stages:  # racecheck needs each reader to arrive
            self.streamed.release_by_thread()
        else:
            self.streamed.release()


@device
def open_pipelines(config: HopperBackward, positions: Registers) -> BackwardPipelines:
    """Lay out shared memory. The whole block calls this, with 3 x 2 zeros in `positions`."""
    tiles = shared_memory(config.operand.storage)
    barriers = reinterpret(ptr(reinterpret(tiles, np.uint8), config.control_offset), np.uint64)
    gathers = config.converts
    held = Pipeline(
        tiles, config.q_stages, config.held_values, barriers, ptr(positions, 0), gathers
    )
    streamed = Pipeline(
        held.end(),
        config.stages,
        config.streamed_values,
        held.barriers_end(),
        ptr(positions, 1),
        gathers,
    )
    exchange = Pipeline(
        streamed.end(), 2, config.exchange_values, streamed.barriers_end(), ptr(positions, 2), False
    )
    if thread_index() == 0:
        warps = config.all_warps
        held.initialise(1 + PRODUCER_THREADS * gathers, 32 * warps)
        senders = PRODUCER_THREADS if gathers else 1
        streamed.initialise(senders, 32 * warps if config.lanes_read_stages else warps)
        arrivals = 32 * config.warps if config.shares_weights else warps
        exchange.initialise(arrivals, arrivals)
        fence_mbarrier_init()
    sync_block()  # the barriers are ready
    tasks = TaskSlots(config, held, reinterpret(exchange.barriers_end(), np.int32))
    ds_tiles, weights = DsTiles(config, exchange), SharedWeights(exchange)
    first_steps = StepSlots(held, tasks.end())
    slots = tasks, first_steps, StepSlots(streamed, first_steps.end())
    return BackwardPipelines(config, held, streamed, exchange.end(), ds_tiles, weights, *slots)
