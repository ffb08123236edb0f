"""Lets a consumer follow the blocks of keys that the Hopper kernel's producer loads."""

from typing import NamedTuple

from ...language.arithmetic import int32
from ...language.declarations import struct
from ...language.threads import from_lane
from ...language.types import Registers
from ...spec.hopper import HopperSpecialisation
from ..common.mask import Mask
from ..common.task import Task
from .ping_pong import PingPong
from .pipelines import Pipelines


@struct
class KeyBlocks(NamedTuple):
    """The producer loads the blocks that the whole task needs. A warpgroup may need fewer."""

    config: HopperSpecialisation
    mask: Mask
    pipelines: Pipelines
    task: Task
    end: int

    def first(self) -> int:
        """Return the first key of the first block that is not fully masked."""
        if self.config.announces_steps:
            return self.pipelines.first_steps.read()[0].column
        return self._warp_uniform(self.mask.key_span(self.config, self.task)[0])

    def after(self, key: int) -> int:
        """Return the first key of the next block that is not fully masked, before K's release."""
        if self.config.announces_steps:
            return self.pipelines.steps.read()[0].column
        key += self.config.block_k
        return self._warp_uniform(self.mask.next_unmasked(self.config, self.task, key, self.end))

    def look_ahead(self, pattern: Registers, first_query: int, key: int) -> int:
        """Evaluate any pattern in the block at `key`, and return the next block's first key."""
        config, corner = self.config, (first_query, key)
        if config.announces_steps:
            step, is_partial = self.pipelines.steps.read()
            following = step.column
        else:
            following = self.after(key)
            is_partial = self.mask.is_partial(config, self.task, corner, config.warp_rows)
        self.mask.look_ahead(config, pattern, self.task, corner, is_partial)
        return following

    def skip(self, turns: PingPong, key: int, end: int) -> int:
        """Release the blocks that start in [key, end) unused, and return the next one's start."""
        while key < min(int32(end), self.end):
            self.pipelines.k.acquire()
            key = self.after(key)
            turns.take()
            turns.pass_on()
            self.pipelines.release_k()
            self.pipelines.v.acquire()
            self.pipelines.v.release()
        return key

    def _warp_uniform(self, key: int) -> int:
        """Return `key`, and tell the compiler that it is the same in all lanes."""
        return from_lane(key, 0) if self.config.patterned else key
