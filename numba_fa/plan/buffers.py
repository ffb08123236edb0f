"""A call's arrays as numbered buffers, and the forms in which kernels take them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..kernels.common.matrices import Tensor
from ..kernels.common.tables import Integers, Table
from ..spec.call import Spec
from ..spec.layout import Layout
from ..spec.scalars import Scalars

# The host reads no length, so it takes the longest sequence to be so many times the mean.
LONGEST_SKEW = 4


class Buffer(NamedTuple):
    number: Any  # stands in for a pointer until the launch
    layout: Layout

    def tensor(self) -> Tensor:
        """Return the kernel's form of a (batch, tokens, heads, head_dim) buffer."""
        (batch, token, head, _), width = self.layout.strides, self.layout.item_bytes
        return Tensor(self.number, batch // width, head // width, token // width)

    def table(self, trailing_axes: int = 0) -> Table:
        """Return the buffer broadcast to four axes, of which it lacks so many at the end."""
        return Table(self.number, *self.strides(4 - trailing_axes), *[0] * trailing_axes)

    def integers(self) -> Integers:
        row_stride, column_stride, *_ = *self.layout.strides, 0
        return Integers(self.number, row_stride, column_stride, self.layout.dtype == "int64")

    def strides(self, axes: int) -> tuple[int, ...]:
        """Return the strides once the buffer is broadcast to so many axes."""
        return (0,) * (axes - len(self.layout.strides)) + self.layout.strides


class Buffers:
    """A call whose arrays are known by their layouts. The results and then the scratch follow."""

    def __init__(self, spec: Spec, scalars: Scalars, layouts: Sequence[Layout]) -> None:
        self.spec, self.scalars, self.layouts = spec, scalars, list(layouts)
        self._shared: dict[str, Buffer] = {}

    def __getitem__(self, name: str) -> Buffer:
        number = self.spec.numbers[name]
        return Buffer(number, self.layouts[number])

    def layout(self, name: str) -> Layout:
        return self.layouts[self.spec.numbers[name]]

    def rows(self, name: str) -> Buffer:
        """Return an array as (batch, tokens, heads, head_dim). A packed one has a batch of 1."""
        number = self.spec.numbers[name]
        layout = self.layouts[number]
        shape, strides = layout.shape, layout.strides
        if len(shape) == 2:
            layout = layout.with_axes((1, shape[0], 1, shape[1]), (0, strides[0], 0, strides[1]))
        elif len(shape) == 3:
            layout = layout.with_axes((1, *shape), (0, *strides))
        elif self.spec.heads_first:
            layout = layout.with_axes(swap_heads(shape), swap_heads(strides))
        return Buffer(number, layout)

    def scratch(self, shape: Sequence[int], dtype: str) -> Buffer:
        self.layouts.append(Layout.contiguous(shape, dtype, self.layouts[0].device))
        return Buffer(len(self.layouts) - 1, self.layouts[-1])

    def shared_scratch(self, name: str, shape: Sequence[int], dtype: str) -> Buffer:
        """Return the same scratch memory to all who ask by this name."""
        if name not in self._shared:
            self._shared[name] = self.scratch(shape, dtype)
        return self._shared[name]


class SizedCall(Buffers):
    """A call of attention, with the sizes that its arrays' shapes give."""

    def __init__(self, spec: Spec, scalars: Scalars, layouts: Sequence[Layout]) -> None:
        super().__init__(spec, scalars, layouts)
        self.allows_counter = True  # clearing a counter of tasks takes one more launch
        self.q, self.k, self.v = map(self.rows, spec.qkv)
        # `tokens` and `keys` are the most that one sequence can have.
        self.batch, self.tokens, self.heads, self.head_dim = self.q.layout.shape
        pages, self.keys, self.kv_heads, _ = self.k.layout.shape
        self.head_dim_v = self.v.layout.shape[3]
        self.group = self.heads // self.kv_heads if self.heads and self.kv_heads else 1
        self.appended = self.rows("k").layout.shape[1] if spec.appends else 0
        self.readable_keys = self.keys  # as far as the arrays really hold them
        if spec.queries == "packed":
            self.batch = self.layout("cu_seqlens_q").shape[0] - 1
            if (
                spec.sized_by_max_seqlen
            ):  # otherwise the longest lengths are hints, and may be wrong
                self.tokens = scalars.max_seqlen_q or 0
        if spec.keys == "packed" and spec.sized_by_max_seqlen:
            self.keys = scalars.max_seqlen_k or 0
            self.readable_keys = min(self.readable_keys, self.keys)
        if spec.keys == "paged":
            self.keys *= self.layout("block_table").shape[1]
            self.readable_keys = self.keys if pages else 0

    @property
    def scores_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.heads, self.tokens, self.keys

    def guess_length(self, total: int, skew: int) -> int:
        """Return `skew` times the mean length of packed sequences with `total` tokens in all."""
        return total // max(self.batch // skew, 1)


def swap_heads(axes: tuple[int, ...]) -> tuple[int, ...]:
    """Turn the sizes or strides of "bshd" into those of "bhsd", or back."""
    return axes[0], axes[2], axes[1], axes[3]


def ceil_div(total: int, size: int) -> int:
    return -(-total // size)


def check_blocks(blocks: int, array: str, shape: Any) -> int:
    """Return `blocks`, or refuse the array that needs too many for one launch."""
    if blocks >= 2**31:
        raise ValueError(
            f"{array} is {shape}, which makes {blocks:,} blocks, and a launch takes "
            f"{2**31 - 1:,}; split the batch"
        )
    return blocks


def task_counter(call: Buffers) -> Buffer:
    """Return the word in which persistent blocks count their tasks. Each kernel leaves it at 0."""
    return call.shared_scratch("task counter", (1, 1, 1, 1), "int32")
