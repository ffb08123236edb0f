"""Lays out the "mma" backward kernel's held tiles, and two stages of streamed tiles."""

from typing import NamedTuple

import numpy as np

from ...language.arithmetic import int32, unroll
from ...language.declarations import device, struct
from ...language.memory import Pointer, ptr, reinterpret
from ...language.threads import shared_memory, thread_index
from ...ptx.ampere import cp_async
from ...ptx.chunks import Chunk
from ...spec.ampere import AmpereBackward
from ..backward.params import BackwardParams
from ..backward.tasks import Walk, held_span
from ..common.shared_tiles import SharedTile, shared_tile
from ..common.task import Step


class Tiles(NamedTuple):
    qk: SharedTile
    ov: SharedTile


@struct
class Stages(NamedTuple):
    """A stage holds a step's two tiles, then its dS if needed, and then its row statistics."""

    config: AmpereBackward
    params: BackwardParams
    walk: Walk
    data: Pointer

    def tiles(self, stage: int) -> Tiles:
        start = ptr(self.data, int32(stage * self.config.stage_values))
        return _tiles(self.config, start, self.config.block_k)

    def shared_ds(self, stage: int) -> SharedTile:
        config, start = self.config, self.tiles(stage).ov.end()
        return shared_tile(config, config.operand, start, config.block_q, config.block_k)

    def stats(self, stage: int) -> Pointer:
        return reinterpret(ptr(self.tiles(stage).ov.end(), self.config.ds_values), np.float32)

    def begin(self, held: Tiles, step: Step) -> Step:
        """Load all that the first step needs, start loading the second step, and return it."""
        config, task, arrays = self.config, self.walk.task, self.params.held
        if self.walk.has(step):
            span = held_span(config, task)
            held.qk.start_load(arrays.qk.rows(config.element, span), task.first_query)
            if config.makes_d_qk:
                held.ov.start_load(arrays.ov.rows(config.element, span), task.first_query)
        self.start_load(0, step)
        held.qk.wait()
        following = self.walk.after(step)
        self.start_load(1, following)
        return following

    def start_load(self, stage: int, step: Step) -> None:
        """Start loading a step into a stage, unless the walk has ended before that step."""
        config, arrays, tiles = self.config, self.params.streamed, self.tiles(stage)
        if not self.walk.has(step):
            return
        tiles.qk.start_load(arrays.qk.rows(config.element, self.walk.span(step)), step.column)
        tiles.ov.start_load(arrays.ov.rows(config.element, self.walk.span(step)), step.column)
        if config.transposed:
            source = reinterpret(self.params.stats_of(self.walk, step), config.operand.storage)
            target = reinterpret(self.stats(stage), config.operand.storage)
            values = config.operand.chunk_values
            for first in unroll(range(0, config.stat_values, values * config.threads)):
                offset = first + values * thread_index()
                if offset < config.stat_values:
                    chunk = reinterpret(ptr(source, offset), Chunk)
                    cp_async(reinterpret(ptr(target, offset), Chunk), chunk, True)


@device
def lay_out_tiles(
    config: AmpereBackward, params: BackwardParams, walk: Walk
) -> tuple[Tiles, Stages]:
    """Return the held tiles and the stages.

    A pass that makes only dV does not hold V. It uses that tile only to stage its result, in K's
    place.
    """
    start = shared_memory(config.operand.storage)
    held = _tiles(config, start, config.block_q)
    if not config.makes_d_qk:
        dv = shared_tile(config.ov, config.operand, start, config.block_q, config.head_dim_v)
        held = Tiles(held.qk, dv)
    return held, Stages(config, params, walk, ptr(start, config.held_values))


@device
def _tiles(config: AmpereBackward, start: Pointer, rows: int) -> Tiles:
    qk = shared_tile(config.qk, config.operand, start, rows, config.head_dim)
    return Tiles(qk, shared_tile(config.ov, config.operand, qk.end(), rows, config.head_dim_v))
