"""Merges attention over separate sets of keys, by an online softmax over the parts."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

from ...language.arithmetic import (
    INFINITY,
    MINUS_INFINITY,
    exp2,
    int32,
    no_unroll,
    reciprocal,
    unroll,
)
from ...language.declarations import device, struct
from ...language.memory import Pointer, ptr, registers
from ...language.threads import block_index, from_lane_xor, thread_index
from ...language.types import Int32, Real, Registers, Repeated
from ...spec.element import Element, Elements
from ..common.matrices import Tensor
from ..common.results import LogSumExp
from ..common.scale import LOG2_E
from ..common.softmax import log_sum_exp
from ..common.tables import Table

WIDTH = 4
"""Each thread takes this many columns of the output."""
STATE = WIDTH + 2


@dataclass(frozen=True)
class MergeConfig(Elements):
    parts: int = 0
    lists_tasks: bool = False
    splits_at_once: int = 4  # a thread has the loads of so many splits in flight
    lse: Element = Element("float32")  # noqa: RUF009 - it is frozen
    threads: int = 128
    shared_bytes: int = 0


class Place(NamedTuple):
    batch: int
    head: int
    token: int


@struct
class MergeState(NamedTuple):
    """This is one row's state: some columns of O before its division by l, and then m and l."""

    config: MergeConfig
    scale: Real
    unit_weight: Real  # a score that equals m has added this much to l
    state: Registers

    def add(self, part: Pointer) -> None:
        old, new, one = self.state[WIDTH], part[WIDTH], self.config.total(1)
        peak = max(old, new)
        kept = one if old == peak else exp2((old - peak) * self.scale)
        weight = one if new == peak else exp2((new - peak) * self.scale)
        for i in unroll(range(STATE)):
            self.state[i] = peak if i == WIDTH else self.state[i] * kept + part[i] * weight

    def add_across_lanes(self, bits: int) -> None:
        """Add the states of each 2^bits neighbouring lanes."""
        part = registers((STATE,), self.config.total(0))
        for bit in no_unroll(range(int32(0), bits)):
            for i in unroll(range(STATE)):
                part[i] = from_lane_xor(self.state[i], int32(1 << bit))
            self.add(ptr(part))

    def store(self, result: "Result", place: Place, first_column: int) -> None:
        peak, total = self.state[WIDTH], self.state[WIDTH + 1]
        batch, head, token = place
        factor = reciprocal(total)
        target = ptr(result.out.at(self.config.out_element, batch, token, head), first_column)
        for i in unroll(range(WIDTH)):
            if first_column + i < result.columns:
                value = self.state[i] * factor if total else total
                target[i] = self.config.out_element.narrow(value)
        if result.lse.tokens and first_column == 0:
            row = (batch * result.heads + head) * result.tokens + token
            result.lse.data[row] = log_sum_exp(
                self.config, peak, total / self.unit_weight, self.scale
            )


@struct
class Result(NamedTuple):
    out: Tensor
    lse: LogSumExp
    batch: Int32
    heads: Int32
    tokens: Int32
    columns: Int32
    share_bits: Int32  # a row's columns take 2^share_bits threads

    def rows(self) -> int:
        return self.batch * self.heads * self.tokens

    def place(self, row: int) -> Place:
        position, token = divmod(row, self.tokens)
        batch, head = divmod(position, self.heads)
        return Place(batch, head, token)

    def thread_share(self, number: int) -> tuple[int, int]:
        """Return the row and the first column of a thread's share."""
        return number >> self.share_bits, int32(WIDTH * (number & (1 << self.share_bits) - 1))


@device
def empty_state(
    config: MergeConfig, scale: Real, unit_weight: Real, state: Registers
) -> MergeState:
    state[WIDTH] = MINUS_INFINITY
    return MergeState(config, config.total(scale), config.total(unit_weight), state)


class Part(NamedTuple):
    """A part is one of the user's outputs and its lse. The output's last index is its column."""

    out: Table
    lse: Table


class Parts(NamedTuple):
    parts: Annotated[tuple[Part, ...], Repeated(Part, "parts")]
    result: Result


def merge_parts(config: MergeConfig, work: Parts) -> None:
    """Merge the user's outputs, weighting each by its lse."""
    result = work.result
    row, first_column = result.thread_share(block_index() * config.threads + thread_index())
    if row >= result.rows() or first_column >= result.columns:
        return
    batch, head, token = place = result.place(row)
    merged = empty_state(config, LOG2_E, 1, registers((STATE,), config.total(0)))
    state = registers((STATE,), config.total(1))  # a part is normalised, so its l is 1
    for number in unroll(range(config.parts)):
        part = work.parts[number]
        state[WIDTH] = part.lse.number(config.lse, batch, head, token, 0)
        if abs(state[WIDTH]) != INFINITY:  # flash-attn marks a row that saw no key with +inf
            for i in unroll(range(WIDTH)):
                column = min(first_column + i, result.columns - 1)
                state[i] = part.out.number(config.q_element, batch, head, token, column)
            merged.add(ptr(state))
    merged.store(result, place, first_column)
