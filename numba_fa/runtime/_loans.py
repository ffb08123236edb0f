"""Keeps arrays alive while kernels use them.

DLPack orders the producer's work before ours, but has no way to order ours before the producer's
next use of the memory. So the array is not given back until the kernels have finished.
"""

import threading
from collections import deque
from typing import Any

from cuda.bindings import driver

from ._driver import checked, on_device

_lock = threading.Lock()
_loans: deque[tuple[Any, Any]] = deque()  # an event, and what must live until it
_in_graphs: list[Any] = []


def keep_until_done(owners: Any, device: int, stream: int) -> None:
    """Hold `owners` until `stream` has done what is in it now, and let go of earlier ones."""
    with on_device(device), _lock:
        if checked(driver.cuStreamIsCapturing(stream)):
            return  # nothing runs yet, and a graph's arrays are for its user to keep
        while _loans and driver.cuEventQuery(_loans[0][0])[0] == driver.CUresult.CUDA_SUCCESS:
            driver.cuEventDestroy(_loans.popleft()[0])
        event = checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        checked(driver.cuEventRecord(event, stream))
        _loans.append((event, owners))


def keep_if_captured(scratch: Any, device: int, stream: int) -> None:
    """A graph writes to its scratch memory in every replay, and nobody else knows of it."""
    with on_device(device):
        if checked(driver.cuStreamIsCapturing(stream)):
            _in_graphs.append(scratch)
