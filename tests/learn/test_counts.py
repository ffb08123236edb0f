from dataclasses import asdict

import numpy as np
import pytest

import numba_fa
from numba_fa import KernelConfig, learn
from numba_fa.learn import shared_memory, thread_index

from ..support import random_qkv


@pytest.mark.parametrize(
    ("dtype", "stride", "passes", "conflicts"),
    [
        (np.float32, 1, 1, 0),
        (np.float32, 2, 2, 1),
        (np.float32, 32, 32, 31),
        (np.float32, 33, 1, 0),
        (np.uint16, 1, 1, 0),  # two lanes share each word
        (np.uint16, 64, 32, 31),
        (np.float64, 1, 2, 0),
        (np.float64, 2, 4, 2),
        (np.complex128, 1, 4, 0),
        (np.complex128, 8, 32, 28),
    ],
)
def test_bank_conflicts(dtype, stride, passes, conflicts):
    def kernel():
        shared_memory(dtype)[stride * thread_index()] = 0

    with learn.simulation() as counts:
        learn.launch(kernel, shared_bytes=8192, blocks=3)
    assert (counts.shared_passes, counts.bank_conflicts) == (3 * passes, 3 * conflicts)


def test_conflicts_name_their_line():
    def kernel():
        words = shared_memory(np.float32)
        words[thread_index()] = 0
        words[32 + 4 * thread_index()] = 0

    with learn.simulation() as counts:
        learn.launch(kernel, shared_bytes=1024)
    [(line, conflicts)] = counts.conflicts_by_line.items()
    assert line.startswith("test_counts.py:")
    assert line.endswith(" in kernel: words[32 + 4 * thread_index()] = 0")
    assert conflicts == 3
    assert str(counts).endswith(f"3 conflicts at {line}")


def test_a_broadcast_is_one_pass():
    def kernel():
        words = shared_memory(np.float32)
        if thread_index() == 5:
            words[0] = 1
        learn.sync_warp()
        for _ in range(4):
            words[0]

    with learn.simulation() as counts:
        learn.launch(kernel, shared_bytes=4)
    assert (counts.shared_passes, counts.bank_conflicts) == (5, 0)


@pytest.mark.parametrize(
    ("stride", "offset", "sectors"), [(1, 0, 4), (1, 1, 5), (2, 0, 8), (8, 0, 32)]
)
def test_global_bytes_and_sectors(stride, offset, sectors):
    def kernel(source, target):
        target[thread_index()] = source[stride * thread_index() + offset]

    with learn.simulation() as counts:
        learn.launch(kernel, np.zeros(300, np.float32), np.zeros(32, np.float32))
    assert counts == learn.Counts(
        bytes_read=128, bytes_written=128, sectors_read=sectors, sectors_written=4
    )


def test_an_outer_simulation_counts_an_inner_one_and_auto_means_the_simulator(recwarn):
    with learn.simulation() as outer, learn.simulation() as inner:
        numba_fa.attention(*random_qkv(4, 4))
    assert outer == inner != learn.Counts()
    assert not recwarn


def count(tokens=64, **fields):
    with learn.simulation() as counts:
        numba_fa.attention(
            *random_qkv(tokens, tokens, dim=64), config=KernelConfig(**fields), backend="simulator"
        )
    return counts


def test_the_mma_kernel():
    tiles = {"block_q": 32, "block_k": 32, "warps": 2}
    matrix = 64 * 64 * 2
    tuned, plain = count(kernel="mma", **tiles), count(swizzled=False, staged_output=False, **tiles)
    assert tuned.tensor_instructions == 2 * 64**3 // (16 * 8 * 16)
    assert tuned.bytes_read == 32 * tuned.sectors_read == (1 + 2 * 2) * matrix
    assert tuned.bytes_written == plain.bytes_written == 32 * tuned.sectors_written == matrix
    assert plain.sectors_written == 2 * tuned.sectors_written
    # Each of 4 warps loads 4 + 8 + 8 blocks in each of 2 steps, each in 4 groups of 8 lanes.
    assert (tuned.bank_conflicts, plain.bank_conflicts) == (0, 4 * 20 * 2 * 4 * 7)


def test_rows_past_the_end_cost_no_traffic():
    assert count(13, kernel="mma", block_q=16, block_k=16).bytes_read == 3 * 13 * 64 * 2


def test_the_hopper_kernel():
    counts = count(kernel="wgmma", block_q=128, block_k=64)
    assert counts.tensor_instructions == 4 + 4  # the second warpgroup has no queries
    assert (counts.bytes_read, counts.bytes_written) == (3 * 64 * 64 * 2, 64 * 64 * 2)


@pytest.mark.parametrize(
    ("step", "measured"),
    [
        ("tensor cores", (18048, 15232, 2560, 1024)),
        ("swizzle", (2816, 0, 2560, 1024)),
        ("async copies", (2816, 0, 2560, 1024)),
        ("staged output", (3200, 0, 2560, 512)),
        ("mma", (1792, 0, 1536, 512)),
    ],
)
def test_equals_nsight_compute(step, measured):
    """On an H200: memory_l1_wavefronts_shared, derived__memory_l1_wavefronts_shared_excessive,
    and l1tex__t_sectors_pipe_lsu_mem_global_op_ld and _st.
    """
    x = count(128, **asdict(numba_fa.LADDER[step]))
    assert (x.shared_passes, x.bank_conflicts, x.sectors_read, x.sectors_written) == measured
