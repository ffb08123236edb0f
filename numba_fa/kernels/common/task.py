"""A task is the piece of work that one thread block does at a time."""

from typing import NamedTuple

from ...language.arithmetic import int32
from ...language.declarations import struct
from ...spec.specialisation import Specialisation
from .divisor import Divisor

WHOLE = -1

Corner = tuple[int, int]  # a warp's scores start at this query and this key


@struct
class Sequence(NamedTuple):
    """A sequence's place in the arrays. The positions of its tokens count from its own start."""

    q_start: int  # it starts at this token of Q and O, which is 0 unless they are packed
    k_start: int  # it starts at this token of K and V
    tokens: int  # it has this many tokens in Q
    first_key: int  # the task reads no key before this one
    end_key: int  # the task reads no key from this one on
    diagonal: int  # this key lies on the first token's diagonal
    fault: int  # if a length is bad, this is one of the numbers in `faults`

    def with_keys(self, first_key: int, end_key: int) -> "Sequence":
        q_start, k_start, tokens, _, _, diagonal, fault = self
        return Sequence(q_start, k_start, tokens, int32(first_key), int32(end_key), diagonal, fault)


class Step(NamedTuple):
    """In each step, a task takes the block of scores that starts at one column."""

    head: int  # this is a head of Q
    column: int


class Span(NamedTuple):
    """A span is the tokens of one sequence and one head in some array."""

    batch: int
    head: int
    start: int
    tokens: int
    first: int  # with `starts_before_keys`, the tokens before this one are read as zeros


@struct
class Task(NamedTuple):
    """A task is `block_q` queries of one sequence, which all use one head of K and V.

    A *query* is a row of a tile. It is a token of `head`, or with `packs_heads` a token of one of
    `group` heads from `head` on: all heads of token 0 come first, then those of token 1. So a few
    tokens fill a tile, and the group reads its keys once.
    """

    batch: int
    head: int
    kv_head: int
    first_query: int
    group: Divisor
    split: int
    sequence: Sequence
    partial: int  # the split's results start at this row of `Partials`; it is `WHOLE` if unsplit

    def queries(self) -> int:
        """Return the number of queries in the whole sequence."""
        return int32(self.sequence.tokens * self.group.value)

    def token(self, config: Specialisation, query: int) -> int:
        return self.group.divide(query)[0] if config.packs_heads else query

    def head_and_token(self, config: Specialisation, query: int) -> tuple[int, int]:
        """Return a query's head and token. Rows past the end get those of the last query."""
        query = min(int32(query), int32(self.queries() - 1))
        if config.packs_heads:
            token, member = self.group.divide(query)
            return int32(self.head + member), token
        return int32(self.head), query

    def has_all_keys(self, config: Specialisation, corner: Corner) -> bool:
        """Return whether all keys of the block at `corner` exist."""
        return corner[1] + config.block_k <= self.sequence.end_key

    def has_all_scores(self, config: Specialisation, corner: Corner) -> bool:
        """Return whether all keys of the block at `corner`, and all the warp's queries, exist."""
        return self.has_all_keys(config, corner) & (corner[0] + config.warp_rows <= self.queries())

    def locate(self, config: Specialisation, query: int, key: int) -> tuple[int, int, int]:
        """Return a score's head, token and key as the user counts them, clamped into range."""
        return self.place(config, query, key, False, False)

    def place(
        self, config: Specialisation, query: int, key: int, has_query: bool, has_key: bool
    ) -> tuple[int, int, int]:
        """Do what `locate` does, but leave out the clamp of an index that is known to exist.

        The indices of a lane's scores then differ by constants, and so can their addresses.
        """
        head, token = self.head_and_token(config, query)
        token = int32(query) if has_query and not config.packs_heads else token
        key = int32(key) if has_key else min(int32(key), int32(self.sequence.end_key - 1))
        return (head, key, token) if config.transposed else (head, token, key)

    def keys(self) -> Span:
        sequence = self.sequence
        return Span(
            self.batch, self.kv_head, sequence.k_start, sequence.end_key, sequence.first_key
        )
