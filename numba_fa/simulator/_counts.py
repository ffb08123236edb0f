"""Counts what a profiler would: bank conflicts, global traffic and tensor-core instructions."""

import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, fields
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..language.threads import running

_BANKS, _SECTOR_BYTES = 32, 32


@dataclass
class Counts:
    """Totals over everything that ran in a `simulation`.

    Attributes:
        tensor_instructions: Each `mma` of a warp, and each `wgmma` of a warpgroup.
        shared_passes: Shared memory serves a warp's request in passes, each of which takes one
            word from each of its 32 banks. Nsight Compute calls them wavefronts. The TMA and
            `wgmma` do not count.
        bank_conflicts: The passes that were needed only because lanes wanted the same bank.
        bytes_read, bytes_written: Of global memory, as the threads and the TMA asked for them.
        sectors_read, sectors_written: The 32-byte pieces that each such request touched.
    """

    tensor_instructions: int = 0
    shared_passes: int = 0
    bank_conflicts: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    sectors_read: int = 0
    sectors_written: int = 0

    def __str__(self) -> str:
        return "\n".join(
            f"{field.name.replace('_', ' '):<20}{getattr(self, field.name):>12,}"
            for field in fields(self)
        )


class Profiler:
    """Lanes run one after another here. This puts their accesses together again as requests.

    The lanes' nth accesses from one line, since the warp last met, are taken as one request.
    """

    def __init__(self, counts: Counts) -> None:
        self.counts = counts
        self._visits: dict[int, Counter[Any]] = defaultdict(Counter)
        self._requests: dict[int, dict[Any, dict[int, int]]] = defaultdict(dict)

    def note(self, is_shared: bool, writes: bool, address: int, size: int, valid: int) -> None:
        warp, lane = divmod(running.thread.index, 32)
        site = is_shared, writes, size, _lines(sys._getframe(2))
        visit = self._visits[warp][site, lane] = self._visits[warp][site, lane] + 1
        if valid:
            self._requests[warp].setdefault((site, visit), {})[lane] = address

    def note_bulk_read(self, addresses: NDArray[Any]) -> None:
        self.counts.bytes_read += 16 * len(addresses)
        self.counts.sectors_read += len(np.unique(addresses // _SECTOR_BYTES))

    def settle(self, warp: int) -> None:
        """The warp has met or ended, so its requests are complete."""
        self._visits.pop(warp, None)
        for ((is_shared, writes, size, _), _), lanes in self._requests.pop(warp, {}).items():
            if is_shared:
                self._count_passes(lanes, size)
                continue
            sectors = len({address // _SECTOR_BYTES for address in lanes.values()})
            if writes:
                self.counts.bytes_written += size * len(lanes)
                self.counts.sectors_written += sectors
            else:
                self.counts.bytes_read += size * len(lanes)
                self.counts.sectors_read += sectors

    def _count_passes(self, lanes: dict[int, int], size: int) -> None:
        """Wide accesses go half or a quarter of the warp at a time. Lanes may share a word."""
        words_each = max(1, size // 4)
        words = defaultdict(set)
        for lane, address in lanes.items():
            words[lane * words_each // 32].add(address // 4)  # the first word decides the rest
        for wanted in words.values():
            passes = max(Counter(word % _BANKS for word in wanted).values())
            self.counts.shared_passes += passes
            self.counts.bank_conflicts += passes - 1


def _lines(frame: FrameType | None) -> tuple[int, ...]:
    lines = []
    while frame is not None:
        lines.append(frame.f_lineno)
        frame = frame.f_back
    return tuple(lines)
