"""Carries tasks and tiles from the Hopper forward kernel's producer to its consumers."""

from typing import NamedTuple

import numpy as np

from ...language.arithmetic import int32, unroll
from ...language.declarations import device, struct
from ...language.memory import Pointer, ptr, reinterpret
from ...language.tensor_maps import TensorMap
from ...language.threads import shared_memory, sync_block, thread_index
from ...language.types import Registers
from ...ptx.chunks import Chunk
from ...ptx.hopper import fence_mbarrier_init, tma_load
from ...spec.hopper import HopperSpecialisation
from ..common.forward_params import ForwardParams
from ..common.matrices import Matrix
from ..common.page_lookups import PageLookups
from ..common.task import Span, Task
from .handover import Handover
from .key_source import KeySource
from .pipeline import Pipeline
from .step_slots import StepSlots
from .task_slots import PRODUCER_THREADS, PRODUCER_WARPS, TaskSlots, is_leader, sync_producer
from .transposition import transpose_tile
from .wgmma_products import panel_tile, query_tile


@struct
class Pipelines(NamedTuple):
    """Q, K and V each have a pipeline. A task is sent in the same stage as its queries."""

    config: HopperSpecialisation
    q: Pipeline  # a stage holds a 64-row tile for each consumer warpgroup
    k: Pipeline
    v: Pipeline
    loaded_v: Pipeline  # V is loaded into this. It is `v`, unless the producer transposes V.
    handover: Handover  # only a config that `splits_columns` uses this
    tasks: TaskSlots
    first_steps: StepSlots  # only a config that `announces_steps` uses these two
    steps: StepSlots

    # ---- For the producer ----

    def send_task(self, task: Task, q: TensorMap) -> None:
        tiles = self.q.wait_until_empty()
        self.tasks.write(task)
        token = task.sequence.q_start + task.first_query
        entry = 0 if self.config.varlen else task.batch
        element = self.config.q_element
        full = self.q.expect_bytes(self.q.stage_values * element.bytes)
        for row in unroll(range(0, self.config.block_q, 64)):
            for column in unroll(range(0, self.config.qk_width, element.panel_values)):
                panel = reinterpret(ptr(tiles, row * self.config.qk_width + 64 * column), Chunk)
                tma_load(panel, q, column, token + row, task.head, entry, full)

    def gather_task(self, task: Task, q: Matrix) -> None:
        """Do what `send_task` does, with all the producer's threads."""
        config, tiles = self.config, self.q.wait_until_empty()
        if is_leader(config):
            self.tasks.write(task)
        for row in range(0, config.block_q, 64):
            tile = query_tile(config, ptr(tiles, row * config.terms * config.qk_width))
            tile.start_gather(q, int32(task.first_query + row), PRODUCER_WARPS)
        self.tasks.finish_gather()

    def send_keys(self, pipeline: Pipeline, source: KeySource, task: Task, key: int) -> None:
        """Start loading a block of K or of V into the pipeline's next stage."""
        tile = pipeline.wait_until_empty()
        full = pipeline.expect_bytes(pipeline.stage_values * self.config.kv_element.bytes)
        rows = self.config.block_k
        source.load(tile, rows, pipeline.stage_values // rows, task.keys(), key, full)

    def send_pages(
        self,
        pipeline: Pipeline,
        source: KeySource,
        pages: PageLookups,
        span: Span,
        key: int,
        box_rows: int,
    ) -> None:
        """Do what `send_keys` does, in boxes that lie within pages, with a thread for each."""
        element, rows = self.config.kv_element, self.config.block_k
        row, width = pages.first_row(), pipeline.stage_values // rows
        corner = source.clipped_corner(span, key + row, box_rows, *pages.find(key + row, 0))
        tile = pipeline.wait_until_empty()
        full = pipeline.expect_bytes_if(row == 0, pipeline.stage_values * element.bytes)
        source.load_box(ptr(tile, int32(row * element.panel_values)), rows, width, corner, full)

    def gather_keys(self, pipeline: Pipeline, matrix: Matrix, columns: int, key: int) -> None:
        """Do what `send_keys` does, with all the producer's threads."""
        data = pipeline.wait_until_empty()
        tile = panel_tile(self.config, data, self.config.block_k, columns)
        tile.start_gather(matrix, key, PRODUCER_WARPS)
        pipeline.arrive_after_gather(matrix.element)

    def transpose_values(self) -> None:
        """Pass the oldest block of `loaded_v` on to `v`, with all the producer's threads."""
        data, stages, values, barriers, _, _ = self.loaded_v
        source = Pipeline(data, stages, values, barriers, self.v.position, False)  # they keep step
        loaded, transposed = source.acquire(), self.v.wait_until_empty()
        sync_producer()  # after a `sync_warp`, a lane that has waited alone may still run alone
        transpose_tile(self.config, loaded, transposed)
        source.arrive_thread()
        self.v.arrive_after_stores()

    # ---- For consumers ----

    def receive_task(self, params: ForwardParams, first_row: int) -> tuple[Task, Pointer]:
        """Wait for the next task. Return it, and the warpgroup's tile of its queries."""
        tiles = self.q.acquire()
        task = self.tasks.read(params.sequences, params.group)
        return task, ptr(tiles, first_row * self.config.terms * self.config.qk_width)

    def release_step(self, is_first: bool, is_last: bool) -> None:
        """Release the tiles of this step's S and the previous step's P V, after their wait."""
        self.release_k()
        if not (is_first or self.config.waits_for_output):
            self.v.release()
        # The TMA could overtake `ldmatrix`, so Q is released only after a product has used it.
        if is_first if self.config.q_in_registers else is_last:
            self.tasks.release()

    def release_k(self) -> None:
        """A tile that also holds V stays until V is released."""
        if self.config.shares_kv:
            self.k.pass_over()
        elif self.config.announces_steps:
            self.k.release_by_thread()
        else:
            self.k.release()


@device
def open_pipelines(config: HopperSpecialisation, positions: Registers) -> Pipelines:
    """Lay out shared memory. The whole block calls this, with 5 x 2 zeros in `positions`."""
    tiles = shared_memory(config.operand.storage)
    barriers = reinterpret(ptr(reinterpret(tiles, np.uint8), config.control_offset), np.uint64)
    gathers = not config.maps_queries
    q = Pipeline(tiles, config.q_stages, config.q_values, barriers, ptr(positions, 0), gathers)
    stages, gathers = config.stages, config.gathers_keys
    k = Pipeline(q.end(), stages, config.k_values, q.barriers_end(), ptr(positions, 1), gathers)
    tiles, barriers = (k.data, k.barriers) if config.shares_kv else (k.end(), k.barriers_end())
    v = loaded = Pipeline(tiles, stages, config.v_values, barriers, ptr(positions, 2), gathers)
    if config.multiplies_float8:
        values, barriers = config.transposed_values, loaded.barriers_end()
        v = Pipeline(loaded.end(), stages, values, barriers, ptr(positions, 3), False)
    last = v
    if config.splits_columns:
        last = Pipeline(v.end(), 1, 0, v.barriers_end(), ptr(positions, 4), False)
    if thread_index() == 0:
        q.initialise(1 + PRODUCER_THREADS * q.is_gathered, 32 * config.all_warps)
        senders = PRODUCER_THREADS if gathers else 1
        readers = config.all_warps if config.shares_kv else config.warps
        k.initialise(senders, 32 * readers if config.announces_steps else readers)
        if config.multiplies_float8:
            loaded.initialise(senders, PRODUCER_THREADS)
            v.initialise(PRODUCER_THREADS, config.all_warps)
        elif not config.shares_kv:
            v.initialise(senders, config.all_warps)
        if config.splits_columns:
            last.initialise(128, 128)
        fence_mbarrier_init()
    sync_block()  # the barriers are ready
    slots = TaskSlots(config, q, reinterpret(last.barriers_end(), np.int32))
    first_steps = StepSlots(q, slots.end())
    steps = StepSlots(k, first_steps.end())
    return Pipelines(config, q, k, v, loaded, Handover(config, last, v), slots, first_steps, steps)
