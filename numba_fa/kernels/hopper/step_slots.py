"""Lets a Hopper kernel's producer tell its consumers what it has found in a block summary.

A search is a long chain of instructions that wait for each other. The producer has the time for it,
and a consumer would take a fifth longer over each step.
"""

from typing import NamedTuple

from ...language.arithmetic import int32
from ...language.declarations import struct
from ...language.memory import Pointer, ptr
from ...language.threads import from_lane, thread_index
from ...spec.hopper import STEP_WORDS
from ..common.task import Step
from .pipeline import Pipeline


@struct
class StepSlots(NamedTuple):
    """Each stage of `pipeline` names the next step, and says if its own block is partly hidden."""

    pipeline: Pipeline
    words: Pointer

    def end(self) -> Pointer:
        return ptr(self.words, STEP_WORDS * self.pipeline.stages)

    def write(self, following: Step, is_partial: bool) -> None:
        """Fill the slot. Call this between the stage's `wait_until_empty` and its arrival."""
        slot = self._slot()
        slot[0], slot[1], slot[2] = following.head, following.column, is_partial

    def read(self) -> tuple[Step, bool]:
        """Return what `write` was given. Call this between the stage's `acquire` and `release`."""
        return Step(self._read(0), self._read(1)), self._read(2) != 0

    def _read(self, word: int) -> int:
        """Only the lane that releases the stage reads it, or racecheck would report a race."""
        value = int(self._slot()[word]) if thread_index() % 32 == 0 else 0
        return from_lane(int32(value), 0)

    def _slot(self) -> Pointer:
        return ptr(self.words, STEP_WORDS * self.pipeline.stage())
