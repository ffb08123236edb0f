"""A kernel's machine code: from the disk cache if it is there, else from the compiler."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..language.declarations import Config, Kernel
from . import _cache
from ._tools import INSTALL_HINT, numba_is_simulating

# Named, because their classes live in the packages that may be missing.
_MISSING_LIBRARY_ERRORS = ("DynamicLibNotFoundError", "NvvmSupportError", "NvrtcSupportError")


def get_cubin(kernel: Kernel, config: Config, capability: tuple[int, int]) -> bytes:
    name = _cache.entry_name(kernel, config, capability)
    cubin = _cache.read(name)
    if cubin is None:
        with compiler_required():
            from ._compile import compile_cubin

            cubin = compile_cubin(kernel, config, capability).cubin
        _cache.write(name, cubin)
    return cubin


@contextmanager
def compiler_required() -> Iterator[None]:
    """Turn the ways in which the compiler can be absent into an error that says what to do."""
    if numba_is_simulating():
        raise RuntimeError(
            "Numba cannot compile for a GPU while NUMBA_ENABLE_CUDASIM is set; unset it, "
            'or pass backend="simulator"'
        )
    try:
        yield
    except Exception as error:
        problem = str(error).strip().partition("\n")[0]
        if type(error).__name__ == "CCSupportError":
            advice = 'for a GPU before sm_75, `pip install ".[cu12]"`'
            raise RuntimeError(f"{problem} This CUDA cannot compile for it: {advice}") from error
        if isinstance(error, ImportError) or type(error).__name__ in _MISSING_LIBRARY_ERRORS:
            message = f"numba_fa lacks a part of the CUDA compiler ({problem}): {INSTALL_HINT}"
            raise RuntimeError(message) from error
        raise
