"""Declares a backward kernel's run-time arguments."""

from typing import Annotated, NamedTuple

from ...language.arithmetic import int32
from ...language.declarations import struct
from ...language.memory import Pointer
from ...language.types import Real, Registers, When
from ...spec.backward import BackwardSpecialisation
from ..common.gate import Gate
from ..common.mask import Mask
from ..common.matrices import Tensor
from ..common.scoring import Scoring
from ..common.task import Step, Task
from .bias_sums import BiasSums
from .capture_sums import CaptureSums
from .key_sums import KeySums
from .notes import RowStats
from .query_sums import QuerySums
from .tasks import Tasks, Walk


class Tensors(NamedTuple):
    qk: Tensor  # this is Q or K
    ov: Tensor  # this is dO or V


class Parts(NamedTuple):
    qk: KeySums
    ov: KeySums


@struct
class BackwardParams(NamedTuple):
    held: Tensors
    streamed: Tensors
    gradients: Tensors  # the pass writes one or both of the held arrays' gradients here
    scale: Real
    scoring: Scoring
    mask: Mask
    tasks: Tasks
    notes: RowStats
    query_sums: Annotated[QuerySums, When(QuerySums, "adds_dq")]
    bias_sums: Annotated[BiasSums, When(BiasSums, "adds_dbias")]
    capture_sums: Annotated[CaptureSums, When(CaptureSums, "capture_gradients")]
    gate: Annotated[Gate, When(Gate, "reads_gate")]
    parts: Annotated[Parts, When(Parts, "splits_queries")]

    def walk(self, config: BackwardSpecialisation, task: Task) -> Walk:
        end = self.mask.end_of(config, task, task.first_query, config.block_q)
        last_head = int32(task.head + self.tasks.task_heads - 1)
        steps = self.tasks.step_splits if config.splits_queries else 1
        return Walk(config, self.mask, task, last_head, end, int32(steps * config.block_k))

    def store_if_split(
        self, config: BackwardSpecialisation, task: Task, row: int, d_qk: Registers, d_ov: Registers
    ) -> bool:
        """If the queries are split, store the warp's parts of dK and dV, and return True."""
        if config.splits_queries:
            part = self.tasks.part(task)
            if config.makes_d_qk:
                self.parts.qk.store(config.qk, d_qk, task, part, row)
            if config.makes_d_ov:
                self.parts.ov.store(config.ov, d_ov, task, part, row)
            return True
        return False

    def may_be_rare(self, config: BackwardSpecialisation) -> bool:
        """Return whether the call may have a huge lse, or a NaN in a query that sees no key."""
        return not (config.follows_gate and self.gate.is_shut())

    def padded_row(self, walk: Walk, step: Step) -> int:
        """Return the padded row of a step's first query, in a transposed pass."""
        return self.notes.row(walk.config, walk.task_at(step), step.column)

    def stats_of(self, walk: Walk, step: Step) -> Pointer:
        """Return the address of the statistics of a step's first query, in a transposed pass."""
        return self.notes.at(walk.config, self.padded_row(walk, step), 0)
