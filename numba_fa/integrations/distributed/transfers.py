"""Transfers that run in the background, under the kernels."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class Transfer(NamedTuple):
    received: Tensor
    work: Any

    def wait(self) -> Tensor:
        """Return what was received. On a GPU it is the stream that waits, and not the host."""
        self.work.wait()
        return self.received


def start_all_to_all(parts: Tensor, group: Any) -> Transfer:
    """Send `parts[i]` to rank i, and receive one part from each rank."""
    received = parts.new_empty(parts.shape)
    work = dist.all_to_all_single(received, parts.contiguous(), group=group, async_op=True)
    return Transfer(received, work)


def start_shift(parts: Tensor, distance: int, count: int, group: Any) -> Transfer:
    """Send `parts` to the rank `distance` ahead, and receive `count` from the one as far behind.

    This is a collective, since gloo has no other way to send from a GPU.
    """
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    received = parts.new_empty((count, *parts.shape[1:]))
    incoming, outgoing = [0] * ranks, [0] * ranks
    incoming[(rank - distance) % ranks], outgoing[(rank + distance) % ranks] = count, len(parts)
    work = dist.all_to_all_single(received, parts, incoming, outgoing, group, async_op=True)
    return Transfer(received, work)


def one_ahead(items: Iterable[T]) -> Iterator[T]:
    """Yield each item only once the next has been made, which starts the next one's transfer."""
    held: list[T] = []
    for item in items:
        held.append(item)
        if len(held) == 2:
            yield held.pop(0)
    yield from held
