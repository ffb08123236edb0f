"""What would hang or fault a GPU is an error, and what would race changes the result."""

import subprocess
import sys

import numpy as np
import pytest

import numba_fa
from numba_fa.kernels import forward_mma, forward_simple
from numba_fa.language.memory import ptr, registers
from numba_fa.language.threads import (
    SimulationError,
    any_lane,
    from_lane,
    shared_memory,
    sync_block,
    thread_index,
)
from numba_fa.ptx.ampere import load_shared_chunk

from ..probes import Probe, probe
from ..support import random_qkv, small_config


def reads_past_the_end(config, arrays):
    arrays.target[0] = arrays.source[thread_index()]


def writes_before_shared_memory(config, arrays):
    shared_memory(np.uint32)[-1] = 0


def loads_a_misaligned_chunk(config, arrays):
    load_shared_chunk(registers((4,), np.uint32(0)), ptr(shared_memory(np.uint16), 4))


def skips_a_barrier(config, arrays):
    if thread_index() < 40:
        sync_block()


def diverges(config, arrays):
    from_lane(0, 0) if thread_index() < 16 else any_lane(True)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (
            reads_past_the_end,
            r"(?s)out of bounds: 4 bytes at offset 32 of buffer 0.*thread 8 of block 0",
        ),
        (writes_before_shared_memory, "out of bounds: 4 bytes at offset -4 of shared memory"),
        (loads_a_misaligned_chunk, "misaligned: 16 bytes at offset 8"),
        (skips_a_barrier, "threads 0-39 wait for the rest of the block; threads 40-63 have ended"),
        (diverges, "thread 16 is at vote, and thread 0 at shuffle"),
    ],
)
def test_faults_are_errors(kernel, message):
    with pytest.raises(SimulationError, match=message):
        probe("simulator", kernel, Probe(threads=64), np.zeros(8, np.uint32), 8)


@pytest.mark.parametrize(
    ("module", "removed"),
    [(forward_simple, "sync_block"), (forward_mma, "sync_block"), (forward_mma, "cp_async_wait")],
)
def test_a_kernel_without_its_waits_goes_wrong(monkeypatch, module, removed):
    monkeypatch.setattr(module, removed, lambda: None)
    q, k, v = random_qkv(32, 48)
    config = small_config(module.__name__.rpartition("_")[2])
    out = numba_fa.attention(q, k, v, config=config, backend="simulator")
    assert not np.abs(out - numba_fa.reference.attention(q, k, v)).max() < 0.1


def test_needs_no_nvidia_package():
    program = """
import sys
sys.modules.update(dict.fromkeys(["cuda", "numba", "numba_cuda", "llvmlite", "cupy"]))
from numba_fa.__main__ import main
sys.exit(main(["demo"]) or main(["info"]))
"""
    text = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "Running in the CPU simulator" in text
    assert "Largest error against float64" in text
    assert 'pip install ".[cu12]"' in text.partition("Missing")[2]
