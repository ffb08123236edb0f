"""The adapter for concrete JAX arrays. `frameworks.jax` handles those that are being traced.

JAX arrays are immutable and XLA owns their streams, so kernels run in a callback that XLA starts.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from ..runtime.faults import raise_recorded_fault
from ..spec.layout import HOST, Description, numpy_dtype
from .library import Job, Library, Seed, TracedError
from .numpy import NumPy
from .protocols import DLPack
from .versions import require_supported

require_supported(jax)

_DLPACK_CPU = 1


class Jax(Library):
    is_graph_aware = True

    def type_of(self, array: Any) -> tuple[Any, int]:
        is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        return ("uint32", 1) if is_key else (array.dtype, array.ndim)

    def describe(self, array: Any, name: str, stream: int) -> tuple[int, Description, Any]:
        if name == "seed":
            array = key_words(array)
        device = _device(array, name)
        if device.platform == "cpu":
            return NumPy().describe(np.asarray(array), name, stream)
        # The callback learns the address, and is always handed aligned, contiguous arrays.
        return 0, (array.shape, None, True, array.dtype, device.local_hardware_id, 0), array

    def empty(self, like: Any, layout: Any) -> tuple[Any, int]:
        return NumPy().empty(like, layout)

    def seed(self, like: Any, seed: Seed, device: int, stream: int) -> Any:
        return jax.device_put(seed_words(seed), _device(like, "q"))

    def is_writable(self, array: Any) -> bool:
        return False

    def as_foreign(self, array: Any) -> Library:
        return self if _device(array, "an argument").platform == "cpu" else _ForeignOnGpu()

    def check_call(self, arrays: Mapping[str, Any], stream: Any) -> None:
        refuse_stream_and_out(arrays, stream)
        for name, array in arrays.items():
            _refuse_tracer(array, name)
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
        return list(_as_jax_function(job, device.local_hardware_id)(*map(key_words, arrays)))


class _ForeignOnGpu(DLPack):
    def stream_in_a_capture(self, name: str) -> int:
        """Refuse the array, since JAX cannot export it without making our stream wait."""
        raise ValueError(
            f"{name} is a JAX array, which a CUDA graph cannot capture; convert it with "
            "from_dlpack before the capture"
        )


def refuse_stream_and_out(arrays: Mapping[str, Any], stream: Any) -> None:
    if stream is not None:
        raise ValueError("stream was given, but JAX chooses its own streams; leave it out")
    if "out" in arrays and "dout" not in arrays:
        raise ValueError("out was given, but with JAX arrays the result is new; leave it out")


def seed_words(seed: Seed) -> Any:
    return np.array([seed.bits()], "<u8").view("<u4")


def key_words(array: Any) -> Any:
    """Return a PRNG key as the two words of a seed, and any other array as it is."""
    if not jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return array
    if array.shape:
        raise ValueError(f"seed holds keys of shape {array.shape}; pass a single key")
    words = jax.random.key_data(array)
    if words.shape == (2,):
        return words
    mixed = jax.random.key(0, impl="threefry2x32")
    for word in words:
        mixed = jax.random.fold_in(mixed, word)
    return jax.random.key_data(mixed)


def in_callback(jobs: Mapping[int, Job]) -> Callable[..., Any]:
    """Return a JAX function that runs the job for whichever device XLA calls it on.

    The jobs differ only in their device. XLA allocates their new arrays, scratch included.
    """
    from jax.experimental.buffer_callback import buffer_callback

    return buffer_callback(partial(run_job, jobs), new_types(jobs))


def new_types(jobs: Mapping[int, Job]) -> list[Any]:
    new_arrays = next(iter(jobs.values())).new_arrays
    return [jax.ShapeDtypeStruct(new.shape, numpy_dtype(new.dtype)) for new in new_arrays]


def run_job(jobs: Mapping[int, Job], context: Any, made: Sequence[Any], *arrays: Any) -> None:
    """Launch on XLA's buffers, inside its callback."""
    raise_recorded_fault()  # a compiled function runs nothing else of ours
    kind, device = arrays[0].__dlpack_device__()
    device, stream = (HOST, 0) if kind == _DLPACK_CPU else (device, context.stream)
    if device not in jobs:
        raise RuntimeError(
            f"this call was compiled for GPUs {list(jobs)}, and GPU {device} is of another "
            "model; call it under jax.default_device, with that GPU"
        )
    jobs[device].run([_address(x, device, stream) for x in (*arrays, *made)], stream)


def _address(buffer: Any, device: int, stream: int) -> int:
    if device == HOST:  # NumPy's DLPack has no bfloat16
        return np.asarray(buffer).ctypes.data
    return DLPack().describe(buffer, "a buffer", stream)[0]


def _refuse_tracer(array: Any, name: str) -> None:
    if isinstance(array, jax.core.Tracer):
        raise TracedError(
            f"{name} is being traced by JAX, and this call needs its values; "
            "make it outside jax.jit, grad and vmap"
        )


def _device(array: Any, name: str) -> Any:
    _refuse_tracer(array, name)
    devices = array.devices()
    if len(devices) != 1:
        raise ValueError(f"{name} is spread over {len(devices)} devices; put it on one")
    (device,) = devices
    if device.platform not in ("cpu", "gpu"):
        raise TypeError(f"{name} is on {device}; move it to a CUDA device or the CPU")
    return device


@lru_cache(maxsize=256)
def _as_jax_function(job: Job, device: int) -> Any:
    # An array that is never read must still place the call on its device.
    return jax.jit(in_callback({device: job}), keep_unused=True)
