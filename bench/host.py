"""What a call costs besides its kernel: host time, memory, and the wait for a first result."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

import numba_fa

from .report import Results, markdown

# The import is timed too. After it, a new length should need neither compiler nor cache.
_FIRST_RESULT = """
import sys, time, torch
q = torch.randn(2, 1024, 8, 128, device="cuda", dtype=torch.bfloat16)
torch.cuda.synchronize()
for tokens in 1024, 777:
    start = time.perf_counter()
    import numba_fa
    x = q[:, :tokens]
    numba_fa.attention(x, x, x, causal=True, config=numba_fa.KernelConfig(sys.argv[1]))
    torch.cuda.synchronize()
    print(time.perf_counter() - start)
"""


def measure(options: Namespace) -> Results:
    figures = {
        kernel: _host_time(kernel) | _extra_memory(kernel) | _first_results(kernel)
        for kernel in options.kernels
    }
    return {"host": figures}


def table(results: Results) -> list[str]:
    lines = []
    for kernel, figures in results["host"].items():
        rows = [[name, f"{value:.3g}"] for name, value in figures.items()]
        lines += [*markdown([f'"{kernel}"', ""], rows), ""]
    return lines[:-1]


def _host_time(kernel: str) -> dict[str, float]:
    """On a problem so small that the GPU never holds the host up."""
    q, k, v = torch.randn(3, 1, 64, 4, 64, device="cuda", dtype=torch.float16)
    ours = partial(numba_fa.attention, config=numba_fa.KernelConfig(kernel))
    calls = {
        "PyTorch SDPA": partial(
            scaled_dot_product_attention, *(x.transpose(1, 2) for x in (q, k, v))
        ),
        "PyTorch tensors": partial(ours, q, k, v),
    }
    try:
        import cupy
    except ImportError:
        pass
    else:
        calls["CuPy arrays"] = partial(ours, *map(cupy.from_dlpack, (q, k, v)))
    rounds = [[_microseconds(call) for call in calls.values()] for _ in range(15)]
    medians = map(statistics.median, zip(*rounds, strict=True))
    return {f"host time, {name} (us)": us for name, us in zip(calls, medians, strict=True)}


def _microseconds(call: Callable[[], Any], times: int = 500) -> float:
    call()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(times):
        call()
    return (time.perf_counter() - start) / times * 1e6


def _extra_memory(kernel: str) -> dict[str, float]:
    q = torch.randn(4, 4096, 16, 128, device="cuda", dtype=torch.bfloat16)
    torch.cuda.empty_cache()  # a reused block can be larger than what was asked for
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = numba_fa.attention(q, q, q, return_lse=True, config=numba_fa.KernelConfig(kernel))
    extra = torch.cuda.max_memory_allocated() - before - sum(x.nbytes for x in results)
    return {"memory beyond the output and LSE (bytes)": extra}


def _first_results(kernel: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", _FIRST_RESULT, kernel]
        environment = os.environ | {"NUMBA_FA_CACHE_DIR": cache}
        cold, warm = (subprocess.check_output(command, env=environment).split() for _ in range(2))
    return {
        "first result, empty cache (s)": float(cold[0]),
        "first result, second process (s)": float(warm[0]),
        "first result at a new length (s)": float(warm[1]),
    }
