"""Compiles many kernels at once, each in a process of its own.

Not with `multiprocessing`: a fork would break CUDA, and a spawn runs the user's script again.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..language.declarations import Config, Kernel
from ._cubins import Compiled, get_compiled, read_compiled

_MOST_WORKERS = 16  # each takes about half a gigabyte


def compile_all(
    kernels: Sequence[tuple[Kernel, Config]], capability: tuple[int, int]
) -> Iterator[Compiled]:
    """Yields them in order, and leaves them in the cache."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with ThreadPoolExecutor(min(cores or 1, _MOST_WORKERS)) as pool:
        yield from pool.map(lambda pair: _fetch(pair[0], pair[1], capability), kernels)


def _fetch(kernel: Kernel, config: Config, capability: tuple[int, int]) -> Compiled:
    if compiled := read_compiled(kernel, config, capability):
        return compiled
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange")
        exchange.write_bytes(pickle.dumps((kernel, config, capability)))
        worker = subprocess.run(
            [sys.executable, "-P", "-c", f"import {__name__} as w; w.serve()", exchange],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            capture_output=True,
        )
        if worker.returncode == 0:
            return Compiled(*pickle.loads(exchange.read_bytes()))
    reason = worker.stderr.decode(errors="replace").strip() or f"exit status {worker.returncode}"
    raise RuntimeError(f"compiling {config} failed: {reason}")


def serve() -> None:
    """A worker's whole life."""
    exchange = Path(sys.argv[1])
    try:
        compiled = get_compiled(*pickle.loads(exchange.read_bytes()))
    except RuntimeError as error:  # a missing library, which needs no traceback
        sys.exit(str(error))
    exchange.write_bytes(pickle.dumps(tuple(compiled)))
