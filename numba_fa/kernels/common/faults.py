"""Lets a kernel report a bad value, such as a length or a page number, to the host.

The host never reads those values, since it would have to wait for the GPU. A kernel that finds a
bad one makes that sequence's results NaN, and writes one word of host memory for the next call.
"""

from typing import NamedTuple

from ...language.declarations import struct
from ...language.types import Int32, Int64Pointer

# A fault is the number of the argument that holds the bad value.
NO_FAULT, CACHE_SEQLENS, BLOCK_TABLE, KEY_RANGE = 0, 1, 2, 3
CU_SEQLENS_Q, CU_SEQLENS_K, MAX_SEQLEN_Q, MAX_SEQLEN_K = 4, 5, 6, 7
SCORE_MOD, MASK_MOD = 8, 9
NOT_APPENDED = 16  # this is added to the fault of a sequence that has no results to make NaN


@struct
class Faults(NamedTuple):
    record: Int64Pointer
    function: Int32  # this numbers the public function that was called

    def report(self, fault: int, sequence: int) -> None:
        """Record a fault. This is a single store, so the host never sees parts of two faults."""
        self.record[0] = sequence << 32 | self.function << 16 | fault
