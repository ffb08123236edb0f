"""Lets a Hopper kernel's producer tell its consumers what it has found in a block summary.

A search is a long chain of instructions that wait for each other. The producer has the time for it,
and a consumer would take a fifth longer over each step.
"""

from typing import NamedTuple

from ...language.declarations import struct
from ...language.memory import Pointer, ptr
from ...spec.hopper import STEP_WORDS
from ..common.task import Step
from .pipeline import Pipeline
from .task_slots import uniform_word


@struct
class StepSlots(NamedTuple):
    """Each stage of `pipeline` has a slot, which names the step that comes after that stage.

    A task's stage so names its first step. A step's stage also says if its block is partly hidden.
    """

    pipeline: Pipeline
    words: Pointer

    def end(self) -> Pointer:
        return ptr(self.words, STEP_WORDS * self.pipeline.stages)

    def write(self, following: Step, is_partial: bool) -> None:
        """Fill the slot. Call this between the stage's `wait_until_empty` and its arrival."""
        slot = self._slot()
        slot[0], slot[1], slot[2] = following.head, following.column, is_partial

    def read(self) -> tuple[Step, bool]:
        """Return what `write` was given. Each thread that reads must release the stage itself."""
        slot = self._slot()
        return Step(uniform_word(slot, 0), uniform_word(slot, 1)), uniform_word(slot, 2) != 0

    def _slot(self) -> Pointer:
        return ptr(self.words, STEP_WORDS * self.pipeline.stage())
