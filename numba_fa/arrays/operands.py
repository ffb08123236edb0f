"""The arrays of one call, whichever libraries they come from, and the stream that it runs on."""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

from ..runtime.faults import raise_recorded_fault
from ..spec.layout import HOST, Description, Descriptions
from .library import Job, Library, Seed
from .protocols import CudaArrayInterface, DLPack
from .streams import stream_handle

# Each row gives the module and name of an array class, and then those of its adapter.
_KNOWN = (
    ("torch", "Tensor", ".torch", "Torch"),
    ("cupy", "ndarray", ".cupy", "CuPy"),
    ("jax", "Array", ".jax", "Jax"),
    ("numba.cuda.cudadrv.devicearray", "DeviceNDArrayBase", ".numba", "Numba"),
    ("numba.cuda.simulator.cudadrv.devicearray", "FakeCUDAArray", ".numba", "SimulatedNumba"),
    ("numpy", "ndarray", ".numpy", "NumPy"),  # last: Numba's managed arrays derive from it
)
_instances: dict[str, Library] = {}
_by_class: dict[type, Library] = {}
_by_class[Seed] = Library()
_MAX_CLASSES = 64  # a program may make subclasses without end


def library_of(array: Any, name: str) -> Library:
    if library := _by_class.get(type(array)):
        return library
    for module, array_class, our_module, our_class in _KNOWN:
        if isinstance(array, getattr(sys.modules.get(module), array_class, ())):
            library = getattr(import_module(our_module, __package__), our_class)()
            library = _instances.setdefault(our_class, library)
            if len(_by_class) < _MAX_CLASSES:
                _by_class[type(array)] = library
            return library
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        return DLPack()
    if hasattr(array, "__cuda_array_interface__"):
        return CudaArrayInterface()
    raise TypeError(
        f"{name} is a {type(array).__name__}; pass a CuPy, Numba, PyTorch, JAX or NumPy array, "
        "or one with DLPack or the CUDA array interface"
    )


def read_types(arrays: Mapping[str, Any], stream: Any) -> Any:
    """Return the dtype and the number of axes of each array, which may be a tracer's."""
    types: Any = ()
    for name, array in arrays.items():
        types += ((_by_class.get(type(array)) or library_of(array, name)).type_of(array),)
    if None not in types:
        return types
    read = {name: array for name, array in arrays.items() if type(array) is not Seed}
    described = dict(zip(read, Operands(read, stream).descriptions, strict=True))
    pairs = zip(arrays, types, strict=True)
    return tuple(known or (described[name][3], len(described[name][0])) for name, known in pairs)


def shape_of(array: Any, stream: Any) -> tuple[int, ...]:
    has_shape = hasattr(array, "shape")  # DLPack alone does not give it one
    return tuple(array.shape if has_shape else Operands({"q": array}, stream).descriptions[0][0])


class Operands:
    """Reads a call's arrays. The results will be of the first one's library, and on its stream."""

    # These are class defaults, because most calls never set them.
    _needs_keep_alive = False
    _other_streams: tuple[int, ...] = ()
    _seeds: tuple[Any, ...] = ()
    _owners: tuple[Any, ...] = ()

    def __init__(self, arrays: Mapping[str, Any], stream: Any) -> None:
        raise_recorded_fault()
        self._named, self._arrays = arrays, [*arrays.values()]
        q = self._arrays[0]
        self.library = library = _by_class.get(type(q)) or library_of(q, next(iter(arrays)))
        library.check_call(arrays, stream)
        self.stream = (library.stream_of(q) or 0) if stream is None else stream_handle(stream)
        self._chosen_stream = stream
        plain = type(q) if library.has_current_stream else None  # such arrays need only be read
        if not plain and stream is None:
            self._join_stream_of_results(q)

        self.addresses: list[int] = []
        self.descriptions: Descriptions = ()
        for name, array in arrays.items():
            if type(array) is plain:
                address, description, _ = library.describe(array, name, self.stream)
            else:
                address, description, owner = self._describe_other(array, name)
                self._owners += (owner,)
            self.addresses.append(address)
            self.descriptions += (description,)
        self.device = self.descriptions[0][4]
        # This says that K and V start at one address. JAX hides all addresses behind a 0.
        self.is_aliased = len(arrays) > 2 and self.addresses[1] == self.addresses[2] != 0

    def run(self, job: Job) -> list[Any]:
        """Start `job`, and return its results."""
        if job.check_writes:
            job.check_writes(self._named, self.addresses)
        if self._chosen_stream is None and not (self._other_streams or self._needs_keep_alive):
            made = self.library.run(job, self._arrays, self.addresses, self.stream)
        else:
            made = self._run_across_streams(job)
        results = len(made) - job.scratch
        if (job.scratch or self._seeds) and not self.library.is_graph_aware and self.device != HOST:
            from ..runtime.graphs import keep_if_captured

            keep_if_captured((made[results:], self._seeds), self.device, self.stream)
        return made[:results]

    def _run_across_streams(self, job: Job) -> list[Any]:
        others = self._streams_to_order() if self._other_streams else ()
        for other in others:
            self._order(other, self.stream)
        with self._allocating():
            made = self.library.run(job, self._arrays, self.addresses, self.stream)
        for other in others:  # its next step may overwrite an input, or read `out`
            self._order(self.stream, other)
        if self._needs_keep_alive and self.device != HOST:
            from ..runtime.keep_alive import keep_until_done

            keep_until_done((self._arrays, self._owners), self.device, self.stream)
        return made

    def _join_stream_of_results(self, q: Any) -> None:
        results = self.library.stream_of_results(q)
        if results is None or results == self.stream:
            return
        if self.library.stream_of(q) is None:
            self.stream = results
        else:
            self._other_streams = (results,)

    def _streams_to_order(self) -> tuple[int, ...]:
        """Return the other streams to wait for. An event cannot lead into a graph or out of it."""
        from ..runtime.driver import is_captured

        captured = tuple(x for x in self._other_streams if is_captured(self.device, x))
        if is_captured(self.device, self.stream):
            return captured
        if captured:
            raise ValueError(
                "a CUDA graph is capturing the stream of one of the arrays' libraries, but not the "
                "one that this call runs on; pass the captured one as stream"
            )
        return self._other_streams

    def _allocating(self) -> AbstractContextManager[Any]:
        """Return a context in which new arrays are safe to use on the call's stream."""
        if self._chosen_stream is None:
            return nullcontext()
        return self.library.allocating_on(self._arrays[0], self._chosen_stream, self.stream)

    def _describe_other(self, array: Any, name: str) -> tuple[int, Description, Any]:
        """Make a seed, or note any other stream that an array is bound to. Then describe it."""
        if type(array) is Seed:
            like, device = self._arrays[0], self.descriptions[0][4]
            with self._allocating():
                seed = self.library.seed(like, array, device, self.stream)
            self._arrays[len(self.addresses)], self._seeds = seed, (seed,)
            return library_of(seed, name).describe(seed, name, self.stream)
        library = library_of(array, name)
        if library is not self.library:
            library = library.as_foreign(array)
        stream = library.stream_of(array)
        # A chosen stream takes the place of the default one, and of every library's current one.
        replaced = self._chosen_stream is not None and (library.has_current_stream or stream == 0)
        if not replaced and stream not in (None, self.stream, *self._other_streams):
            self._other_streams += (stream or 0,)
        # With no stream of its own to hold back, its owner could use the memory again too soon.
        if stream is None and isinstance(library, DLPack | CudaArrayInterface):
            self._needs_keep_alive = True
        return library.describe(array, name, self.stream)

    def _order(self, first: int, then: int) -> None:
        from ..runtime.driver import order_streams

        order_streams(self.device, first, then)
