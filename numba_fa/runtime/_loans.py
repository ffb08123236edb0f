"""Keeps arrays and kernels alive while the GPU uses them.

DLPack orders the producer's work before ours, but has no way to order ours before the producer's
next use of the memory. So the array is not given back until the kernels have finished.
"""

import threading
from collections import deque
from typing import Any

from cuda.bindings import driver

from ._driver import LEGACY_STREAM, checked, on_device, sparing_any_capture

_lock = threading.Lock()
_loans: deque[tuple[Any, Any]] = deque()  # an event, and what must live until it
_in_graphs: list[Any] = []


def keep_until_done(owners: Any, device: int, stream: int) -> None:
    """Hold `owners` until `stream` has done what is in it now, and let go of earlier ones."""
    # Another thread may be capturing, which forbids asking about an event.
    with on_device(device), _lock, sparing_any_capture():
        if _is_captured(stream):
            return  # nothing runs yet, and a graph's arrays are for its user to keep
        while _loans and driver.cuEventQuery(_loans[0][0])[0] == driver.CUresult.CUDA_SUCCESS:
            driver.cuEventDestroy(_loans.popleft()[0])
        event = checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        checked(driver.cuEventRecord(event, stream or LEGACY_STREAM))
        _loans.append((event, owners))


def keep_if_captured(private: Any, device: int, stream: int) -> None:
    """A graph uses its scratch memory and kernels in every replay. Nobody else knows of them."""
    with on_device(device):
        if _is_captured(stream):
            _in_graphs.append(private)


def _is_captured(stream: int) -> bool:
    return bool(checked(driver.cuStreamIsCapturing(stream or LEGACY_STREAM)))
