"""Runs host arrays on the GPU, or device arrays in the simulator, through blocking copies."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import compress

import numpy as np

from ..runtime import driver
from ..spec.launch import Runner
from ..spec.layout import Layout


def dense_on(device: int, layout: Layout) -> Layout:
    """Return the layout of a host array's dense copy on a GPU. Broadcast axes keep stride 0."""
    dense = Layout.contiguous(layout.without_repeats().shape, layout.dtype, device)
    strides = tuple(
        new if old else 0 for old, new in zip(layout.strides, dense.strides, strict=True)
    )
    return dense._replace(shape=layout.shape, strides=strides)


def via_gpu(
    run: Runner, device: int, host: Sequence[tuple[Layout, bool, bool]], scratch: Sequence[Layout]
) -> Runner:
    """Wrap `run` to work on GPU copies of host arrays, each given as (layout, read, written).

    `run` gets the addresses of the copies, laid out by `dense_on`, and then those of the scratch.
    """
    layouts = [layout.without_repeats() for layout, _, _ in host]

    def run_on_copies(addresses: list[int], stream: int) -> None:
        arrays = [layout.view(address) for layout, address in zip(layouts, addresses, strict=True)]
        with driver.on_device(device), ExitStack() as allocations:
            copies = [
                allocations.enter_context(driver.device_memory(layout.size * layout.item_bytes))
                for layout in (*layouts, *scratch)
            ]
            for array, copy, (_, is_read, _) in zip(arrays, copies, host, strict=False):
                if is_read:
                    dense = np.ascontiguousarray(array)
                    driver.upload(copy, dense.ctypes.data, dense.nbytes, stream)
            run(copies, stream)
            for array, copy, (_, _, is_written) in zip(arrays, copies, host, strict=False):
                if is_written:
                    dense = (
                        array if array.flags.c_contiguous else np.empty(array.shape, array.dtype)
                    )
                    driver.download(dense.ctypes.data, copy, dense.nbytes, stream)
                    array[...] = dense

    return run_on_copies


def via_host(
    run: Runner, device: int, layouts: Sequence[Layout], written: Sequence[bool]
) -> Runner:
    """Wrap `run` to work on host copies of device arrays, with the same strides and alignment.

    Arrays whose spans meet share one copy, or writing one back would undo the writes to another.
    """

    def run_on_copies(addresses: list[int], stream: int) -> None:
        pairs = zip(addresses, layouts, strict=True)
        spans = [range(address + x.span.start, address + x.span.stop) for address, x in pairs]
        shifts, copies = [0] * len(spans), []
        with driver.on_device(device):
            for whole, members in _joined(spans):
                copies.append(copy := np.empty(len(whole) + 16, np.uint8))
                mirror = copy.ctypes.data + (whole.start - copy.ctypes.data) % 16
                driver.download(mirror, whole.start, len(whole), stream)
                for i in members:
                    shifts[i] = mirror - whole.start
            run([address + shift for address, shift in zip(addresses, shifts, strict=True)], stream)
            for span, shift in compress(zip(spans, shifts, strict=True), written):
                driver.upload(span.start, span.start + shift, len(span), stream)

    return run_on_copies


def _joined(spans: Sequence[range]) -> list[tuple[range, list[int]]]:
    """Return the unions of the spans that overlap, each with the numbers of its spans."""
    unions: list[tuple[range, list[int]]] = []
    for i in sorted(range(len(spans)), key=lambda i: spans[i].start):
        if unions and spans[i].start < unions[-1][0].stop:
            whole, members = unions.pop()
            unions.append((range(whole.start, max(whole.stop, spans[i].stop)), [*members, i]))
        else:
            unions.append((spans[i], [i]))
    return unions
