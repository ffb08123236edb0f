"""A forward kernel's run-time arguments. Nothing here ever causes a new compile."""

from typing import Annotated, NamedTuple

from ..config import Specialisation
from ..language.arithmetic import divide, int32
from ..language.declarations import struct
from ..language.types import Int32, Registers, When
from ..ptx.overlap import let_next_kernel_start
from .mask import Mask
from .matrices import Matrix, Tensor
from .results import LogSumExp, Partials
from .schedule import Schedule
from .scoring import Scoring
from .sequences import Sequences
from .softmax import OnlineSoftmax
from .tables import PageTable
from .task import Task


@struct
class Problem(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: LogSumExp
    scoring: Scoring
    mask: Mask
    schedule: Schedule
    sequences: Sequences
    group: Int32  # heads of Q for each of K and V
    pages: Annotated[PageTable, When(PageTable, "paged")]
    partials: Annotated[Partials, When(Partials, "splits_keys")]

    def task(self, config: Specialisation, number: int) -> Task:
        """The schedule sees a split as a sequence, a packed group as a head, varlen as batch 1."""
        batch, head, tile = self.schedule.place(number)
        first_query, split, group = int32(tile * config.block_q), int32(0), int32(1)
        if config.packs_heads:
            head, group = int32(head * self.group), self.group
        if config.splits_keys:
            let_next_kernel_start()  # the merge, which then waits, ready to go
            batch, split = divide(batch, self.partials.splits)
        if config.varlen:
            batch, first_query = self.sequences.q_packing.find_tile(tile, config.block_q)
        sequence = self.sequences.find(config, batch)
        if config.splits_keys:
            sequence = self.mask.split(config, sequence, split, self.partials.splits)
        return Task(batch, head, divide(head, self.group)[0], first_query, group, split, sequence)

    def matrices(self, config: Specialisation, task: Task) -> tuple[Matrix, Matrix, Matrix, Matrix]:
        """The task's Q, K, V and O."""
        return (
            self.q.query_rows(config, task),
            self.k.key_rows(config, task, self.pages),
            self.v.key_rows(config, task, self.pages),
            self.out.query_rows(config, task),
        )

    def leave_for_merging(
        self, softmax: OnlineSoftmax, acc: Registers, task: Task, first_query: int
    ) -> bool:
        """If other tasks have the rest of the keys, store the warp's state and say so."""
        if softmax.config.splits_keys and self.partials.splits > 1:
            self.partials.store(softmax, acc, task, first_query)
            return True
        return False
