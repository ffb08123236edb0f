"""Each kind of bug, planted in a shipped kernel, stops the simulator at the guilty line."""

import gc
import linecache
import re
import traceback
from dataclasses import replace
from typing import NamedTuple

import pytest

import numba_fa
from numba_fa import learn
from numba_fa.language.memory import RegisterArray

from ..support import assert_accurate, assert_same_bits, random_qkv, small_config

SIMPLE, MMA, WGMMA = map(small_config, ("simple", "mma", "wgmma"))
ORDERS = ["ascending", "descending", "lockstep", "random"]
WAIT = "wait_for_products(scores, acc, p)"
RELEASE = "feed.release_step(key == key_start, following >= key_end)"


class Bug(NamedTuple):
    config: numba_fa.KernelConfig
    edit: tuple[str, str, str]
    message: str
    guilty_line: str


def without(file, line):
    return file, line, "pass"


BUGS = {
    "no wait for cp.async": Bug(
        MMA,
        without("shared_tiles.py", "cp_async_wait()"),
        r"copy not awaited: thread \d+ reads shared memory at 0x\w+, while a copy by thread \d+"
        r".*starts that at\n  edited shared_tiles.py:\d+ in _copy: cp_async.*q_tile.start_load",
        "ldmatrix(",
    ),
    "no wait for the TMA": Bug(
        WGMMA,
        ("forward_wgmma.py", "v_tile = feed.v.acquire()", "v_tile = feed.v.tile()"),
        r"copy not awaited: thread \d+ reads .* a copy by thread 256.*tma_load",
        "config.pv_from_registers(",
    ),
    "no barrier after a write": Bug(
        SIMPLE,
        without("forward_simple.py", "sync_block()  # all of V has been written"),
        r"missing barrier: thread \d+ reads shared memory at 0x\w+, which thread "
        r"\d+ writes.*plain_tiles.py:\d+ in load",
        "even += a[i] * b[i * b_stride]|odd += a[i + 1]",
    ),
    "no barrier after a read": Bug(
        SIMPLE,
        without("forward_simple.py", "sync_block()  # every warp has finished with K"),
        r"missing barrier: thread \d+ writes shared memory at 0x\w+, which thread "
        r"\d+ read.*plain_tiles.py:\d+ in _dot",
        "self.at(row, column)[0] = value",
    ),
    "K fetched before the barrier": Bug(
        MMA,
        ("key_walk.py", "self.v_tile.wait()", "pass"),
        r"missing barrier: thread \d+ writes.*in _load_batch: ldmatrix",
        "cp_async(",
    ),
    "no barrier within a warp": Bug(
        MMA,
        without("staged_store.py", "sync_warp()"),
        r"missing barrier: thread (1|33) writes .* which thread (0|32) reads.*load_shared_chunk",
        "[0] = pair",
    ),
    "a stage released while a product reads it": Bug(
        WGMMA,
        (
            "forward_wgmma.py",
            f"{WAIT}\n        {RELEASE}",
            f"{RELEASE}\n        {WAIT}",
        ),
        r"(wgmma in flight|missing barrier): thread 256 writes.*in start_(scores|output)",
        "tma_load(",
    ),
    "a stage refilled without a wait": Bug(
        WGMMA,
        without("pipeline.py", "_wait(self._empty(), self.position[1] ^ 1)"),
        r"(copy not awaited|wgmma in flight|missing barrier): thread 256 writes",
        "tma_load(",
    ),
    "a tile that is never loaded": Bug(
        MMA,
        without("forward_mma.py", "q_tile.start_load(q, task.first_query)"),
        r"uninitialised shared memory: thread \d+ reads 0x\w+",
        "ldmatrix(",
    ),
    "a copy past the last row": Bug(
        MMA,
        ("shared_tiles.py", "(row < rows_left) & ", ""),
        r"out of bounds: 16 bytes at offset \d+ of [qkv] \(\d+ bytes\)\nThread \d+ of block",
        "cp_async(",
    ),
    "a tile past the end of shared memory": Bug(
        MMA,
        ("forward_mma.py", "k.end(), config.block_q", "k.end(), 2 * config.block_q"),
        r"out of bounds: 16 bytes at offset 4\d\d\d of shared memory \(4096 bytes\)",
        "cp_async(",
    ),
    "a misaligned chunk": Bug(
        MMA,
        ("shared_tiles.py", "first_row + lane_row), values *", "first_row + lane_row), 4 *"),
        r"misaligned: 16 bytes at offset \d+ of q .*Thread (1|33) of block 0",
        "cp_async(",
    ),
    "a branch that lanes decide alone": Bug(
        MMA,
        ("softmax.py", "return any_lane(outgrown)", "return outgrown"),
        r"divergent warp: thread \d+ is at a (vote|shuffle), and thread \d+ waits for it at a",
        "any_lane(|from_lane_xor(",
    ),
    "the accumulator read before the wait": Bug(
        WGMMA,
        without("wgmma_products.py", "wgmma_wait()"),
        r"wgmma in flight: thread \d+ reads register \[0, 0, 0, 0\] of a product's accumulator"
        r".*started at\n  edited wgmma_products.py:\d+ in start_scores",
        "scores[0, 0, r, 0]",
    ),
    "an operand written before the wait": Bug(
        WGMMA,
        ("forward_wgmma.py", "  # O += P V", "; p[0, 1] = 0"),
        r"wgmma in flight: thread \d+ writes register \[0, 1\] of a product's left operand",
        "p[0, 1] = 0",
    ),
    "the accumulator scaled as a whole before the wait": Bug(
        WGMMA,
        ("forward_wgmma.py", "  # O += P V", "; acc *= ONE"),
        r"wgmma in flight: thread \d+ writes registers of a product's accumulator",
        "acc *= ONE",
    ),
    "a product that one warp of four leaves out": Bug(
        WGMMA,
        (
            "wgmma_products.py",
            "config.pv_from_registers(",
            "thread_index() < 32 or config.pv_from_registers(",
        ),
        "deadlock.*Threads 32-127 wait for the rest of their warpgroup to start the same products",
        "wgmma_wait(|barrier_sync(|mbarrier_try_wait(",
    ),
    "a stage that is never released": Bug(
        WGMMA,
        without("pipelines.py", "self.v.release()"),
        r"deadlock.*Threads 256 wait for the mbarrier at 0x\w+ \(phase 0 has \d of 8 arrivals\)"
        r", at\n.*in wait_until_empty",
        "mbarrier_try_wait(|barrier_sync(",
    ),
    "a turn that is never passed on": Bug(
        WGMMA,
        without("forward_wgmma.py", "turns.begin()"),
        "deadlock.*Threads 0-127 wait for 256 threads at named barrier 1",
        "barrier_sync(",
    ),
}


@pytest.mark.parametrize("order", ["ascending", "descending"])
@pytest.mark.parametrize("bug", BUGS.values(), ids=list(BUGS))
def test_stops_at_the_guilty_line(bug, order):
    q, k, v = random_qkv(30, 30 if bug.config is SIMPLE else 105)
    k *= 8  # so that some rows' maxima jump
    with (
        learn.edited(*bug.edit),
        learn.simulation(warp_order=order),
        pytest.raises(learn.SimulationError, match=re.compile(bug.message, re.S)) as caught,
    ):
        numba_fa.attention(q, k, v, scale=1, config=bug.config, backend="simulator")

    frame, line = list(traceback.walk_tb(caught.value.__traceback__))[-1]
    text = linecache.getline(frame.f_code.co_filename, line)
    assert any(part in text for part in bug.guilty_line.split("|"))
    assert f":{line} in {frame.f_code.co_name}: " in str(caught.value).splitlines()[2]


@pytest.mark.parametrize(
    "config",
    [
        SIMPLE,
        MMA,
        replace(MMA, async_copy=False, q_load_tiles="all", descending_keys=True),
        replace(MMA, eager_load_blocks=False, staged_output=False),
        WGMMA,
        replace(WGMMA, block_q=256),
    ],
    ids=repr,
)
def test_the_shipped_kernels_are_clean_in_any_order(config):
    tokens = 130 if config.kernel == "wgmma" else 40
    q, k, v = random_qkv(tokens, tokens + 9, dim=8)
    results = []
    for order in ORDERS:
        with learn.simulation(warp_order=order):
            results.append(
                numba_fa.attention(q, k, v, causal=True, config=config, backend="simulator")
            )
        assert_same_bits(results[0], results[-1])
    assert_accurate(results[0], q, k, v, causal=True)


def test_a_fault_in_the_middle_of_a_product_leaks_no_registers():
    def registers_alive():
        gc.collect()
        return sum(issubclass(type(x), RegisterArray) for x in gc.get_objects())

    before = registers_alive()
    bug = BUGS["the accumulator read before the wait"]
    with learn.edited(*bug.edit), pytest.raises(learn.SimulationError):
        numba_fa.attention(*random_qkv(30, 30), config=bug.config)
    assert registers_alive() <= before
