"""DeepSpeed-Ulysses: ranks trade tokens for heads, attend to whole sequences, and trade back.

A rank's heads go in rounds, so that one round travels while another is computed.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .blocks import Block, Pattern
from .shards import join_shards, shard_of
from .transfers import Transfer, one_ahead, start_all_to_all

_MOST_ROUNDS = 4


class Ulysses:
    def __init__(self, pattern: Pattern, group: Any, heads_kv: int) -> None:
        self._pattern, self._group, self._heads_kv = pattern, group, heads_kv
        self._rank, self._ranks = dist.get_rank(group), dist.get_world_size(group)
        # Each rank needs whole heads of K and V, so several may get copies of one.
        self._copies = self._ranks // math.gcd(heads_kv, self._ranks)
        own_heads = heads_kv * self._copies // self._ranks
        self._rounds = max(n for n in range(1, _MOST_ROUNDS + 1) if own_heads % n == 0)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Any
    ) -> tuple[Tensor, tuple[Any, ...]]:
        """Return the output, and what `backward` needs."""
        k, v = (x.repeat_interleave(self._copies, 2) for x in (k, v))
        saved, outs = list[Tensor](), []
        for round, inputs in enumerate(self._gathered(q, k, v)):
            out, lse = self._block(round).forward(*inputs, sinks=self._own(sinks, round))
            saved += *inputs, out, lse
            outs.append(self._start_return(out))
        return _by_heads(outs), tuple(saved)

    def backward(self, dout: Tensor, saved: tuple[Tensor, ...], sinks: Any) -> list[Any]:
        transfers, dsinks = [], None if sinks is None else sinks.new_zeros(sinks.shape)
        for round, (whole,) in enumerate(self._gathered(dout)):
            arrays = saved[5 * round : 5 * round + 5]
            made = self._block(round).backward(whole, *arrays, sinks=self._own(sinks, round))
            transfers.append([*map(self._start_return, made[:3])])
            if dsinks is not None:
                self._own(dsinks, round).copy_(made[3])
        dq, dk, dv = (_by_heads(x) for x in zip(*transfers, strict=True))
        dk, dv = (x.unflatten(2, (self._heads_kv, self._copies)).sum(3) for x in (dk, dv))
        return [dq, dk, dv, dsinks]

    def _block(self, round: int) -> Block:
        tokens = range(self._pattern.starts[-1])
        block = self._pattern.block(tokens, tokens, self._rank * self._rounds + round)
        assert block is not None
        return block

    def _own(self, sinks: Any, round: int) -> Any:
        parts = self._ranks * self._rounds
        return (
            None if sinks is None else sinks.tensor_split(parts)[self._rank * self._rounds + round]
        )

    def _gathered(self, *shards: Tensor) -> Iterator[list[Tensor]]:
        """Yield all tokens of each round's heads, while those of the next are on their way."""
        sizes = self._ranks, self._rounds
        parts = [x.unflatten(2, (*sizes, x.shape[2] // math.prod(sizes))) for x in shards]
        rounds = (
            [start_all_to_all(x[:, :, :, round].movedim(2, 0), self._group) for x in parts]
            for round in range(self._rounds)
        )
        for transfers in one_ahead(rounds):
            yield [join_shards(x.wait(), 1) for x in transfers]

    def _start_return(self, whole: Tensor) -> Transfer:
        shards = [shard_of(whole, rank, self._ranks, 1) for rank in range(self._ranks)]
        return start_all_to_all(torch.stack(shards), self._group)


def _by_heads(rounds: Any) -> Tensor:
    """Return this rank's tokens of all heads, given each round's from each rank."""
    parts = zip(*(transfer.wait() for transfer in rounds), strict=True)
    return torch.cat([x for of_one_rank in parts for x in of_one_rank], 2)
