"""Kernel launches, described once for both back ends: the GPU and the simulator."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .language.declarations import Config, Kernel


class Launch(NamedTuple):
    kernel: Kernel
    config: Config
    arguments: Any
    """The kernel's struct. Each pointer in it is the number of a buffer: addresses come later."""
    blocks: int
    starts_early: bool = False
    """It calls `wait_for_previous_kernel` itself. From sm_90 on."""


class Work(NamedTuple):
    """Launches to run in order. It holds no address, so calls on like arrays can share it."""

    launches: tuple[Launch, ...]
    spans: tuple[range, ...]
    """For each buffer, the bytes that it covers, counted from its address."""
    names: tuple[str, ...] = ()
    """Of the first buffers, for the simulator's messages."""


Runner = Callable[[Sequence[int], int], None]
"""Runs some `Work`, given the address of each buffer and a stream."""
