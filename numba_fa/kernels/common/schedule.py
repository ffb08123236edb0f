"""Decides which queries each thread block takes, in all kernels."""

from typing import NamedTuple

from ...language.arithmetic import divide, int32
from ...language.declarations import struct
from ...language.types import Int32


@struct
class Schedule(NamedTuple):
    """The schedule numbers the tasks in the order in which they should start.

    Causal tasks differ in length, and the GPU finishes most evenly if the long ones start first.
    But tasks that run together should share their K and V in the L2 cache. So the heads of all
    sequences are cut into *sections* whose K and V fit there. Within a section, the last queries go
    first.
    """

    heads: Int32
    all_heads: Int32  # this is batch x heads
    section_heads: Int32
    tasks_per_head: Int32

    def tasks(self) -> int:
        return self.all_heads * self.tasks_per_head

    def place(self, number: int) -> tuple[int, int, int]:
        """Return a task's batch entry, head and tile of queries."""
        section, number = divide(number, self.section_heads * self.tasks_per_head)
        first_head = int32(section * self.section_heads)
        rank, head = divide(number, min(self.section_heads, int32(self.all_heads - first_head)))
        batch, head = divide(first_head + head, self.heads)
        return batch, head, int32(self.tasks_per_head - 1 - rank)


def section_size(heads: int, head_bytes: int, l2_bytes: int, wanted: int = 1) -> int:
    """Return the heads in a section, if tasks read `head_bytes` of each. This runs on the host.

    A section may have the `wanted` heads even if they do not fit.
    """
    # Q and O pass through L2 as well. Sections of equal size leave no short one at the end.
    sections = -(-heads // max(1, wanted, l2_bytes // 3 // max(head_bytes, 1)))
    return -(-heads // sections) if heads else 1
