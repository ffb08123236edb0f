"""Lets a consumer follow the blocks of keys that the Hopper kernel's producer loads."""

from typing import NamedTuple

from ...language.arithmetic import int32
from ...language.declarations import struct
from ...language.threads import from_lane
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
    task: Task
    end: int

    def after(self, key: int) -> int:
        """Return the first key of the next block that is not fully masked."""
        key += self.config.block_k
        return self.warp_uniform(self.mask.next_unmasked(self.config, self.task, key, self.end))

    def warp_uniform(self, key: int) -> int:
        """Return `key`, and tell the compiler that it is the same in all lanes."""
        return from_lane(key, 0) if self.config.patterned else key

    def skip(self, pipelines: Pipelines, turns: PingPong, key: int, end: int) -> int:
        """Release the blocks that start in [key, end) unused, and return the next one's start."""
        while key < min(int32(end), self.end):
            pipelines.k.acquire()
            turns.take()
            turns.pass_on()
            pipelines.release_k()
            pipelines.v.acquire()
            pipelines.v.release()
            key = self.after(key)
        return key
