"""A forward kernel's run-time arguments. Nothing here ever causes a new compile."""

from typing import NamedTuple

from ..config import Specialisation
from ..language.arithmetic import int32
from ..language.declarations import struct
from ..language.memory import Pointer, ptr
from ..language.threads import thread_index
from ..language.types import ElementPointer, Float32Pointer, Int32, Int64
from .fragments import row_of
from .mask import Mask
from .scale import Scale
from .schedule import Schedule, Task
from .softmax import OnlineSoftmax


@struct
class Matrix(NamedTuple):
    """One head of one sequence in global memory: a row per token."""

    data: Pointer
    rows: int
    stride: int

    def at(self, row: int, column: int) -> Pointer:
        return ptr(self.data, row * self.stride + column)


@struct
class Tensor(NamedTuple):
    """A (batch, tokens, heads, head_dim) array in global memory. Strides count elements."""

    data: ElementPointer
    batch_stride: Int64
    head_stride: Int64
    token_stride: Int32
    tokens: Int32

    def matrix(self, batch: int, head: int) -> Matrix:
        start = ptr(self.data, batch * self.batch_stride + head * self.head_stride)
        return Matrix(start, self.tokens, self.token_stride)


@struct
class LogSumExp(NamedTuple):
    """A contiguous (batch, heads, queries) array. With no queries, nothing is written."""

    data: Float32Pointer
    heads: Int32
    queries: Int32

    def store(self, softmax: OnlineSoftmax, task: Task, first_query: int) -> None:
        """Write the warp's rows, which start at `first_query`."""
        head = ptr(self.data, (task.batch * self.heads + task.head) * self.queries)
        for m in range(softmax.row_max.shape[0]):
            for r in range(2):
                query = int32(first_query + row_of(m, r))
                if query < self.queries and thread_index() % 4 == 0:
                    head[query] = softmax.log_sum_exp(m, r)


@struct
class Problem(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: LogSumExp
    scale: Scale
    mask: Mask
    schedule: Schedule

    def matrices(self, task: Task) -> tuple[Matrix, Matrix, Matrix, Matrix]:
        """The task's Q, K, V and O."""
        return (
            self.q.matrix(task.batch, task.head),
            self.k.matrix(task.batch, task.kv_head),
            self.v.matrix(task.batch, task.kv_head),
            self.out.matrix(task.batch, task.head),
        )

    def key_span(self, config: Specialisation, first_query: int, queries: int) -> tuple[int, int]:
        """The first key that any of these queries sees, and one past the last. Some of the queries
        may not exist. If they see no key, the end is not after the start.
        """
        last_query = min(int32(first_query + queries), self.q.tokens) - 1
        end = int32(self.mask.end(config, last_query) if first_query <= last_query else 0)
        return self.mask.start(config, first_query), end
