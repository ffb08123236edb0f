"""Evaluates the user's `mask` and `mask_mod` into one bit for each of a lane's scores.

That needs no score, so a kernel can do it while it waits for Q K^T.
"""

from typing import Annotated, NamedTuple

from ...language.arithmetic import MINUS_INFINITY, int32, lowest_bit, unroll
from ...language.declarations import device, struct
from ...language.failures import mark_if
from ...language.threads import any_lane
from ...language.types import Registers, When
from ...spec.features import Features
from ...spec.specialisation import Specialisation
from .captures import MaskCaptures
from .faults import MASK_MOD
from .fragments import column_of, index_of, row_of
from .tables import Table
from .task import Corner, Task

# The bits are in registers of the shape (2, `pattern_words`), with a row for each of these.
_HIDDEN, _FAILED = 0, 1


@struct
class Pattern(NamedTuple):
    """The pattern combines the user's `mask` and `mask_mod`."""

    mask: Annotated[Table, When(Table, "has_mask")]
    captured: Annotated[MaskCaptures, When(MaskCaptures, "mask_mod")]

    def shows(
        self, config: Features, batch: int, head: int, token: int, key: int
    ) -> tuple[bool, bool]:
        """Return whether a score is shown, and whether `mask_mod` failed where `mask` shows it."""
        shown, failed = True, False
        if config.has_mask:
            shown &= bool(self.mask.at(batch, head, token, key)[0])
        if config.mask_mod:
            kept, failed = config.mask_mod(self.captured, int32(batch), int32(head), token, key)
            shown, failed = shown & kept, shown & failed
        return shown, failed

    def evaluate(self, config: Specialisation, bits: Registers, task: Task, corner: Corner) -> None:
        """Set the `bits` of the scores that are hidden or that fail."""
        if task.has_all_keys(config, corner):
            self._evaluate(config, bits, task, corner, True)
        else:
            self._evaluate(config, bits, task, corner, False)

    def hide(self, scores: Registers, bits: Registers) -> None:
        """Set the hidden scores to -inf."""
        if any_lane(_has_any(bits, _HIDDEN)):
            for i in unroll(range(scores.size)):
                if _is_set(bits, _HIDDEN, i):
                    scores[index_of(scores, i)] = MINUS_INFINITY

    def mark_failures(
        self, config: Specialisation, scores: Registers, bits: Registers, task: Task, corner: Corner
    ) -> bool:
        """Mark the visible scores for which `mask_mod` failed. Return whether any may be marked."""
        if not _has_any(bits, _FAILED):
            return False
        for word in unroll(range(bits.shape[1])):
            for i in unroll(range(32 * word, min(32 * word + 32, scores.size))):
                m, _, r, _ = at = index_of(scores, i)
                if (scores[at] == MINUS_INFINITY) | (corner[0] + row_of(m, r) >= task.queries()):
                    bits[_FAILED, word] = int32(int(bits[_FAILED, word]) & ~(1 << i % 32))
            if bits[_FAILED, word]:  # the simulator raises the latest error, so repeat this one
                m, n, r, c = index_of(scores, 32 * word + lowest_bit(int(bits[_FAILED, word])))
                place = task.locate(config, corner[0] + row_of(m, r), corner[1] + column_of(n, c))
                self.shows(config, task.batch, *place)
        for i in unroll(range(scores.size)):
            at = index_of(scores, i)
            scores[at] = mark_if(_is_set(bits, _FAILED, i), MASK_MOD, scores[at])
        return True

    def _evaluate(
        self, config: Specialisation, bits: Registers, task: Task, corner: Corner, is_whole: bool
    ) -> None:
        for i in unroll(range(config.lane_scores)):
            m, n, r, c = i // 4 // config.key_tiles, i // 4 % config.key_tiles, i // 2 % 2, i % 2
            key = _aligned_key(config, corner[1], n, c)
            place = task.place(config, corner[0] + row_of(m, r), key, False, is_whole)
            shown, failed = self.shows(config, task.batch, *place)
            bits[_HIDDEN, i // 32] = int32(
                int(bits[_HIDDEN, i // 32]) | (0 if shown | failed else 1 << i % 32)
            )
            bits[_FAILED, i // 32] = int32(
                int(bits[_FAILED, i // 32]) | (1 << i % 32 if failed else 0)
            )


@device
def _aligned_key(config: Specialisation, first_key: int, n: int, c: int) -> int:
    """Return a score's key, in a form that shows the compiler which keys share their high bits.

    It then computes a term such as `blocks[k_index // 128]` only once for each run of such keys.
    Clearing the sign bit shows it that no key is negative, which makes a division shorter.
    """
    run = config.known_alignment
    if config.known_alignment < 8:
        return int32(first_key + column_of(n, c))
    start = int32(int32(first_key + 8 * n // run * run) & (2**31 - run))
    return int32(start | int32(int32(column_of(n % (run // 8), c)) & run - 1))


@device
def _has_any(bits: Registers, row: int) -> bool:
    found = False
    for word in unroll(range(bits.shape[1])):
        found |= bits[row, word] != 0
    return found


@device
def _is_set(bits: Registers, row: int, i: int) -> bool:
    return int32(int(bits[row, i // 32]) & 1 << i % 32) != 0
