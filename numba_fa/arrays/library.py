"""What numba_fa needs from an array library."""

import ctypes
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from ..spec.launch import Runner
from ..spec.layout import HOST, Description, Layout


@dataclass(slots=True, eq=False)
class Job:
    """A call, ready to run. Its buffers are the caller's arrays followed by the new ones."""

    new_arrays: tuple[Layout, ...]  # the results and then the scratch, all contiguous
    run: Runner
    scratch: int = 0  # how many of the new arrays are scratch
    check_writes: Callable[[Mapping[str, Any], Sequence[int]], None] | None = None


class TracedError(TypeError):
    """An array stands for values that JAX will compute later."""


@dataclass(frozen=True)
class Seed:
    """A placeholder for an array that holds these 64 bits, or random ones for None."""

    value: int | None
    dtype, ndim = "uint64", 0

    def bits(self) -> int:
        return secrets.randbits(64) if self.value is None else self.value


class Library:
    has_current_stream = False
    """Whether the library keeps one stream per device, rather than each array its own."""

    is_graph_aware = False
    """Whether memory that it allocates while a CUDA graph is captured stays that graph's."""

    type_of: Any = attrgetter("dtype", "ndim")
    """Return an array's dtype and number of axes, or None if only `describe` can tell them."""

    def describe(self, array: Any, name: str, stream: int) -> tuple[int, Description, Any]:
        """Return the address, the layout, and an object that keeps the memory alive.

        `stream` is the one that will read the array. `name` is for errors.
        """
        raise NotImplementedError

    def empty(self, like: Any, layout: Layout) -> tuple[Any, int]:
        """Return a new contiguous array, and its address."""
        raise NotImplementedError

    def seed(self, like: Any, seed: Seed, device: int, stream: int) -> Any:
        """Return a new array that holds the seed."""
        array, address = self.empty(like, Layout.contiguous((2,), "int32", device))
        if device == HOST:
            ctypes.c_uint64.from_address(address).value = seed.bits()
        else:
            from ..runtime.seeds import write_seed

            write_seed(device, address, seed.bits(), seed.value is None, stream)
        return array

    def stream_of(self, array: Any) -> int | None:
        """Return the stream on which the library would work on `array` now, if it has one."""
        return None

    def stream_of_results(self, like: Any) -> int | None:
        """Return the stream on which new arrays will be read, if another library makes them."""
        return None

    def allocating_on(self, like: Any, stream: Any, handle: int) -> AbstractContextManager[Any]:
        """Return a context in which `empty` gives memory that is safe to use on `stream`."""
        return nullcontext()

    def is_writable(self, array: Any) -> bool:
        return True

    def note_written(self, array: Any) -> None:
        """Tell the library that a kernel is going to write into one of the caller's arrays."""

    def as_foreign(self, array: Any) -> "Library":
        """Return the adapter that reads `array` when q is of another library."""
        return self

    def check_call(self, arrays: Mapping[str, Any], stream: Any) -> None:
        """Refuse what cannot be done when q is of this library."""

    def run(self, job: Job, arrays: Sequence[Any], addresses: list[int], stream: int) -> list[Any]:
        """Make the job's new arrays, start it, and return them."""
        made = []
        for layout in job.new_arrays:
            array, address = self.empty(arrays[0], layout)
            made.append(array)
            addresses.append(address)
        job.run(addresses, stream)
        return made
