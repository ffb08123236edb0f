"""JAX arrays, outside `jit`.

They are immutable and XLA owns their streams, so the kernels run in a callback that XLA schedules.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from ._layout import Description, numpy_dtype
from ._library import Job, Library, Seed
from ._numpy import NumPy
from ._protocols import DLPack


class Jax(Library):
    looks_after_graphs = True

    def describe(self, array: Any, name: str, stream: int) -> tuple[int, Description, Any]:
        device = _device(array, name)
        if device.platform == "cpu":
            return NumPy().describe(np.asarray(array), name, stream)
        # The callback learns the address, and is always handed aligned, contiguous arrays.
        return 0, (array.shape, None, True, array.dtype, device.local_hardware_id, 0), array

    def empty(self, like: Any, layout: Any) -> tuple[Any, int]:
        return NumPy().empty(like, layout)

    def seed(self, like: Any, seed: Seed, device: int, stream: int) -> Any:
        words = np.array([seed.bits()], "<u8").view("<u4")
        return jax.device_put(words, _device(like, "q"))

    def is_writable(self, array: Any) -> bool:
        return False

    def as_guest(self, array: Any) -> Library:
        return self if _device(array, "an argument").platform == "cpu" else DLPack()

    def check_call(self, arrays: Mapping[str, Any], stream: Any) -> None:
        if stream is not None:
            raise ValueError("stream was given, but JAX chooses its own streams; leave it out")
        if "out" in arrays and "dout" not in arrays:
            raise ValueError("out was given, but with JAX arrays the result is new; leave it out")
        for name, array in arrays.items():
            if not isinstance(array, jax.Array | Seed):
                raise TypeError(
                    f"{next(iter(arrays))} is a JAX array and {name} a {type(array).__name__}; "
                    f"convert {name} with jax.numpy.asarray or jax.dlpack.from_dlpack"
                )

    def run(self, job: Job, arrays: Sequence[Any], addresses: list[int], stream: int) -> list[Any]:
        device = _device(arrays[0], "q")
        if device.platform == "cpu":
            made = super().run(job, arrays, addresses, stream)
            return [jax.device_put(array, device) for array in made]
        return list(_as_jax_function(job)(*arrays))


def _device(array: Any, name: str) -> Any:
    if isinstance(array, jax.core.Tracer):
        raise TypeError(
            f"{name} is being traced, and numba_fa does not yet work under jax.jit, grad or vmap; "
            "call it on concrete arrays"
        )
    devices = array.devices()
    if len(devices) != 1:
        raise ValueError(f"{name} is spread over {len(devices)} devices; put it on one")
    (device,) = devices
    if device.platform not in ("cpu", "gpu"):
        raise TypeError(f"{name} is on {device}; move it to a CUDA device or the CPU")
    return device


@lru_cache(maxsize=256)
def _as_jax_function(job: Job) -> Any:
    try:
        from jax.experimental.buffer_callback import buffer_callback
    except ImportError as error:
        raise RuntimeError("JAX arrays on a GPU need a newer JAX: pip install -U jax") from error

    def callback(context: Any, made: Sequence[Any], *arrays: Any) -> None:
        stream = context.stream
        buffers = [DLPack().describe(buffer, "a buffer", stream) for buffer in (*arrays, *made)]
        job.run([address for address, _, _ in buffers], stream)

    results = [jax.ShapeDtypeStruct(new.shape, numpy_dtype(new.dtype)) for new in job.new_arrays]
    # An array that is never read must still place the call on its device.
    return jax.jit(buffer_callback(callback, results), keep_unused=True)
