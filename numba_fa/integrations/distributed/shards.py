"""Deals a sequence's tokens to the ranks, so that each has the same work under a causal mask.

The sequence is cut into two chunks for each rank. Rank r holds chunk r from the start, whose
queries see few keys, and chunk r from the end, whose queries see many.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .agreement import check_agreement, check_local, world_size


def chunks_of(rank: int, ranks: int) -> tuple[int, int]:
    return rank, 2 * ranks - 1 - rank


def shard_of(whole: Tensor, rank: int, ranks: int, dim: int) -> Tensor:
    size = whole.shape[dim] // (2 * ranks)
    return torch.cat([whole.narrow(dim, i * size, size) for i in chunks_of(rank, ranks)], dim)


def join_shards(shards: Any, dim: int) -> Tensor:
    """Undo `shard_of`, given the shards in the order of their ranks."""
    early, late = zip(*(x.tensor_split(2, dim) for x in shards), strict=True)
    return torch.cat(early + late[::-1], dim)


def shard(x: Tensor, group: Any = None, dim: int = 1) -> Tensor:
    """Return this rank's tokens of a whole tensor. Nothing is sent.

    Args:
        x: Any tensor with an axis of tokens, such as token ids, positions or labels.
        group: The process group that shares the sequence. The default is all ranks.
        dim: The axis of tokens. Its size must be a multiple of twice the number of ranks.
    """
    check_local("x", x)
    ranks = world_size(group)
    if x.shape[dim] % (2 * ranks):
        raise ValueError(
            f"x has {x.shape[dim]} tokens on axis {dim}; pad them to a multiple of {2 * ranks}, "
            "which is twice the number of ranks"
        )
    return shard_of(x, dist.get_rank(group), ranks, dim)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def unshard(x: Tensor, group: Any = None, dim: int = 1) -> Tensor:
    """Return the whole tensor on every rank, given each rank's `shard` of it.

    Its gradient is that of the sum of all ranks' losses.
    """
    check_agreement("unshard", group, x=x, dim=dim)
    check_local("x", x)
    if x.shape[dim] % 2:
        raise ValueError(f"x has {x.shape[dim]} tokens on axis {dim}; pass what shard returned")
    return _Unshard.apply(x, group, dim)


class _Unshard(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, dim: int) -> Tensor:
        ctx.group, ctx.dim = group, dim
        shards = [x.new_empty(x.shape) for _ in range(world_size(group))]
        dist.all_gather(shards, x.contiguous(), group)
        return join_shards(shards, dim)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        wide = torch.promote_types(gradient.dtype, torch.float32)
        total = gradient.to(wide, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return shard(total, ctx.group, ctx.dim).to(gradient.dtype), None, None
