"""Runs work on one side of the bus for arrays that live on the other. Both wait for the result."""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from .._work import Runner
from ..runtime import _driver
from ._layout import Layout

_INPUTS = 3  # q, k and v come first among the buffers


def via_gpu(run: Runner, device: int, host: Sequence[Layout], scratch: Sequence[Layout]) -> Runner:
    """For host arrays. `run` expects each to be contiguous on the GPU, and then the scratch."""

    def run_on_copies(addresses: Sequence[int], stream: int) -> None:
        arrays = [layout.view(address) for layout, address in zip(host, addresses, strict=True)]
        with _driver.on_device(device), ExitStack() as allocations:
            copies = [
                allocations.enter_context(_driver.device_memory(layout.size * layout.item_bytes))
                for layout in (*host, *scratch)
            ]
            for array, copy in zip(arrays[:_INPUTS], copies, strict=False):
                dense = np.ascontiguousarray(array)
                _driver.upload(copy, dense.ctypes.data, dense.nbytes, stream)
            run(copies, stream)
            for array, copy in zip(arrays[_INPUTS:], copies[_INPUTS:], strict=False):
                dense = array if array.flags.c_contiguous else np.empty(array.shape, array.dtype)
                _driver.download(dense.ctypes.data, copy, dense.nbytes, stream)
                array[...] = dense

    return run_on_copies


def via_host(run: Runner, device: int, layouts: Sequence[Layout]) -> Runner:
    """For device arrays in the simulator, which sees the same strides and alignment."""

    def run_on_copies(addresses: Sequence[int], stream: int) -> None:
        spans = [layout.span for layout in layouts]
        copies = [np.empty(len(span) + 16, np.uint8) for span in spans]
        starts = [address + span.start for address, span in zip(addresses, spans, strict=True)]
        mirrors = [
            copy.ctypes.data + (start - copy.ctypes.data) % 16
            for copy, start in zip(copies, starts, strict=True)
        ]
        places = list(zip(mirrors, starts, spans, strict=True))
        with _driver.on_device(device):
            for mirror, start, span in places:
                _driver.download(mirror, start, len(span), stream)
            run([mirror - span.start for mirror, _, span in places], stream)
            for mirror, start, span in places[_INPUTS:]:
                _driver.upload(start, mirror, len(span), stream)

    return run_on_copies
