"""Links LTO IR into a cubin, in a process of its own.

nvJitLink (12.8 to 13.5 at least) keeps each thread's view of its memory from one link to the next,
and can crash or hang once two threads have taken turns. PyTorch's backward pass has its own thread,
and other libraries link too, so no choice of thread is safe.

That process runs this file alone, which therefore imports nothing of numba_fa.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence

from cuda.bindings import nvjitlink

_RESULT_FOLLOWS = b"numba_fa has linked it\n"  # a site's start-up code may print too
# The linker's own cache would hold a second copy of each cubin, and it calls into the driver.
_CACHES_SINCE = 12, 5


def link(parts: Sequence[bytes], architecture: str) -> tuple[bytes, str]:
    """The cubin, and the linker's log."""
    if not sys.executable or getattr(sys, "frozen", False):  # there is no interpreter to start
        return _link_here(parts, architecture)
    process = subprocess.run(
        [sys.executable, "-P", __file__],
        input=pickle.dumps((parts, architecture)),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        capture_output=True,
    )
    _, has_result, pickled = process.stdout.partition(_RESULT_FOLLOWS)
    if not has_result:
        messages = process.stderr.decode(errors="replace")
        raise RuntimeError(f"CUDA's linker ended with status {process.returncode}\n{messages}")
    result: tuple[bytes, str] | Exception = pickle.loads(pickled)
    if isinstance(result, Exception):
        raise result
    return result


def _link_here(parts: Sequence[bytes], architecture: str) -> tuple[bytes, str]:
    # Link-time optimisation inlines the instructions. Without it, fragments leave the registers.
    options = [f"-arch={architecture}", "-lto", "-Xptxas=-v"]
    if nvjitlink.version() >= _CACHES_SINCE:
        options.append("-no-cache")
    linker = nvjitlink.create(len(options), options)

    def fetch(size_of: Callable[[int], int], fill: Callable[[int, bytearray], None]) -> bytes:
        content = bytearray(size_of(linker) + 1)  # a log ends with a zero
        fill(linker, content)
        return bytes(content[:-1])

    try:
        for part in parts:
            nvjitlink.add_data(linker, nvjitlink.InputType.LTOIR, part, len(part), "")
        nvjitlink.complete(linker)
        cubin = fetch(nvjitlink.get_linked_cubin_size, nvjitlink.get_linked_cubin)
        return cubin, _text(fetch(nvjitlink.get_info_log_size, nvjitlink.get_info_log))
    except nvjitlink.nvJitLinkError as error:
        log = _text(fetch(nvjitlink.get_error_log_size, nvjitlink.get_error_log))
        raise RuntimeError(f"CUDA's linker failed with {error}\n{log}") from None
    finally:
        nvjitlink.destroy(linker)


def _text(log: bytes) -> str:
    return log.decode(errors="replace").replace("\0", "")


def _serve() -> None:
    result: tuple[bytes, str] | Exception
    try:
        result = _link_here(*pickle.load(sys.stdin.buffer))
    except Exception as error:  # the caller explains a missing library by its class
        result = error
    sys.stdout.flush()
    sys.stdout.buffer.write(_RESULT_FOLLOWS + pickle.dumps(result))


if __name__ == "__main__":
    _serve()
