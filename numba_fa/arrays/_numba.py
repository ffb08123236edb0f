"""Numba device arrays. Numba has no current stream: each array names its own."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from numba import cuda

from ._layout import Layout, numpy_dtype
from ._library import Job, Library
from ._protocols import CudaArrayInterface


class _Chosen(threading.local):
    stream: Any = None


class Numba(CudaArrayInterface):
    _chosen = _Chosen()

    def empty(self, like: Any, layout: Layout) -> tuple[Any, int]:
        stream = self._chosen.stream or like.stream
        with cuda.gpus[layout.device]:
            array = cuda.device_array(layout.shape, numpy_dtype(layout.dtype), stream=stream)
        return array, array.__cuda_array_interface__["data"][0]

    @contextmanager
    def allocating_on(self, like: Any, stream: Any, handle: int) -> Iterator[None]:
        is_numbas = isinstance(stream, cuda.cudadrv.driver.Stream)
        self._chosen.stream = stream if is_numbas else cuda.external_stream(handle)
        try:
            yield
        finally:
            self._chosen.stream = None

    def run(self, job: Job, arrays: Sequence[Any], addresses: list[int], stream: int) -> list[Any]:
        return Library.run(self, job, arrays, addresses, stream)
