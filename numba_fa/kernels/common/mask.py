"""Decides which keys a query may see, and so which blocks of keys a task needs."""

from typing import Annotated, NamedTuple

import numpy as np

from ...language.arithmetic import MINUS_INFINITY, divide, int32, unroll
from ...language.declarations import device, struct
from ...language.failures import is_marked
from ...language.memory import registers
from ...language.types import Int32, Registers, When
from ...spec.features import Features
from ...spec.specialisation import Specialisation
from .faults import MASK_MOD, SCORE_MOD, Faults
from .fragments import column_of, index_of, row_of
from .pattern import Pattern
from .summary import HIDES, SHOWS, Summary
from .task import Corner, Sequence, Task
from .tree import Tree


@struct
class Mask(NamedTuple):
    """A query sees a key that is in its task's range, in the band, and in any tree or pattern.

    The band lies around the diagonal. A causal mask is a band with no keys on its right.
    """

    left: Int32  # if windowed, a query sees this many keys before its diagonal key
    right: Int32  # if causal, a query sees this many keys after its diagonal key
    tree: Annotated[Tree, When(Tree, "has_tree")]
    pattern: Annotated[Pattern, When(Pattern, "patterned")]
    summary: Annotated[Summary, When(Summary, "patterned")]
    faults: Annotated[Faults, When(Faults, "calls_functions")]

    # ---- One token's keys. Neither limit is ever smaller for a later token. ----

    def start(self, config: Features, sequence: Sequence, token: int) -> int:
        """Return the first key that a token may see."""
        if config.windowed:
            return max(int32(token + sequence.diagonal - self.left), int32(sequence.first_key))
        return int32(sequence.first_key)

    def end(self, config: Features, sequence: Sequence, token: int) -> int:
        """Return one past the last key that a token may see."""
        if config.causal:
            return min(int32(token + (sequence.diagonal + self.right + 1)), sequence.end_key)
        return sequence.end_key

    # ---- Blocks of keys ----

    def key_span(self, config: Specialisation, task: Task) -> tuple[int, int]:
        """Return the start of the task's first block of keys, and the end of its keys."""
        start = self.start(config, task.sequence, task.token(config, task.first_query))
        end = self.end_of(config, task, task.first_query, config.block_q)
        return self.next_unmasked(config, task, _aligned(config, start), end), end

    def end_of(self, config: Specialisation, task: Task, first_query: int, queries: int) -> int:
        """Return one past the last key that these queries may see. They need not all exist."""
        last = min(int32(first_query + queries), task.queries()) - 1
        if last < first_query:
            return int32(0)
        return self.end(config, task.sequence, task.token(config, last))

    def next_unmasked(self, config: Specialisation, task: Task, key: int, end: int) -> int:
        """Return the first key from `key` on that the summary does not hide from the whole task."""
        if config.patterned:
            queries = range(task.first_query, task.first_query + config.block_q)
            found = self.summary.find(config, task, SHOWS, queries, key, end)
            return _aligned(config, found) if found < end else found
        return int32(key)

    def split(self, config: Specialisation, task: Task, splits: int) -> Sequence:
        """Return the task's part of its queries' keys. Other sequences do not move the cuts."""
        seen = self.start(config, task.sequence, task.token(config, task.first_query))
        start = _aligned(config, seen)
        end = self.end_of(config, task, task.first_query, config.block_q)
        blocks, _ = divide(max(end - start, 0) + config.block_k - 1, config.block_k)
        each, longer = divide(blocks, splits)  # the first few splits have one more block
        first = int32(start + (task.split * each + min(task.split, longer)) * config.block_k)
        end = min(int32(first + (each + (task.split < longer)) * config.block_k), end)
        return task.sequence.with_keys(max(first, seen), end)

    # ---- A warp's scores, which start at `first_query` and `first_key` ----

    def apply(
        self,
        config: Specialisation,
        scores: Registers,
        task: Task,
        first_query: int,
        first_key: int,
        failed: bool,
    ) -> None:
        """Set hidden scores to -inf. Most blocks have none.

        `failed` says that `score_mod` failed for some score. That is reported as a fault, unless
        the score is hidden.
        """
        bits, corner = registers((2, config.pattern_words), np.int32(0)), (first_query, first_key)
        is_partial = self.is_partial(config, task, corner, config.warp_rows)
        self.look_ahead(config, bits, task, corner, is_partial)
        self.hide(config, scores, bits, task, corner, failed)

    def is_partial(self, config: Specialisation, task: Task, corner: Corner, rows: int) -> bool:
        """Return whether a pattern may hide any score in so many rows of the block at `corner`."""
        if not config.patterned:
            return False
        first_query, first_key = corner
        queries = range(first_query, first_query + rows)
        end_key = min(int32(first_key + config.block_k), task.sequence.end_key)
        return self.summary.find(config, task, HIDES, queries, first_key, end_key) < end_key

    def look_ahead(
        self, config: Specialisation, bits: Registers, task: Task, corner: Corner, is_partial: bool
    ) -> None:
        """Evaluate any pattern into `bits`, if the block `is_partial`. This needs no scores."""
        if config.patterned:
            for i in unroll(range(bits.size)):
                bits[i // bits.shape[1], i % bits.shape[1]] = 0
            if is_partial:
                self.pattern.evaluate(config, bits, task, corner)

    def hide(
        self,
        config: Specialisation,
        scores: Registers,
        bits: Registers,
        task: Task,
        corner: Corner,
        failed: bool,
    ) -> None:
        """Do what `apply` does, given the `bits` that `look_ahead` has found."""
        first_query, first_key = corner
        sequence, end_key = task.sequence, int32(first_key + config.block_k)
        queries = range(first_query, first_query + 16 * scores.shape[0])
        hides = end_key > self.end(config, sequence, task.token(config, first_query))
        if config.masks_start:
            hides |= first_key < self.start(config, sequence, task.token(config, queries.stop - 1))
        if config.transposed:  # rows that do not exist would add to dQ
            hides |= queries.stop > sequence.tokens
        if hides:
            self._apply_band(config, scores, task, first_query, first_key)
        if config.has_tree:
            self.tree.apply(config, scores, task, (first_query, first_key))
        if config.patterned:
            self.pattern.hide(scores, bits)
        if config.mask_mod and self.pattern.mark_failures(config, scores, bits, task, corner):
            self._report_marks(MASK_MOD, scores, task, first_query)
        if config.score_mod and failed:
            self._report_marks(SCORE_MOD, scores, task, first_query)

    def _apply_band(
        self,
        config: Specialisation,
        scores: Registers,
        task: Task,
        first_query: int,
        first_key: int,
    ) -> None:
        for m in range(scores.shape[0]):
            for r in range(2):
                # Measuring from the lane's first column leaves comparisons with constants.
                token = task.token(config, first_query + row_of(m, r))
                start = int32(
                    self.start(config, task.sequence, token) - first_key - column_of(0, 0)
                )
                end = int32(self.end(config, task.sequence, token) - first_key - column_of(0, 0))
                if config.transposed:  # missing rows get 0; an `if` would widen `end` to 64 bits
                    end = int32(end & int32(token - task.sequence.tokens) >> 31)
                for n in range(scores.shape[1]):
                    for c in range(2):
                        if (8 * n + c >= end) | (config.masks_start & (8 * n + c < start)):
                            scores[m, n, r, c] = MINUS_INFINITY

    def _report_marks(self, fault: int, scores: Registers, task: Task, first_query: int) -> None:
        """Report `fault` if a failed function's mark remains in a row that exists."""
        found = False
        for i in unroll(range(scores.size)):
            at = index_of(scores, i)
            if first_query + row_of(at[0], at[2]) < task.queries():
                found |= is_marked(fault, scores[at])
        if found:
            self.faults.report(fault, task.batch)


@device
def _aligned(config: Specialisation, key: int) -> int:
    return int32(key // config.block_alignment * config.block_alignment)
