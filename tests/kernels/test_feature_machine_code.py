"""What the compiler makes of masks, users' functions, packed batches and caches. Needs no GPU."""

import re
from functools import partial

import numpy as np
import pytest

import numba_fa
from numba_fa import KernelConfig
from numba_fa.compiler import resources
from numba_fa.compiler.cubins import get_compiled
from numba_fa.compiler.resources import count_matching as count
from numba_fa.kernels.common.faults import SCORE_MOD
from numba_fa.language.failures import MARKS

from ..gpus import GPUS
from ..support import bfloat16, random_tree, rotary_tables
from ..support.planning import launches_of
from .test_machine_code import (
    SPILL_BUDGET,
    _needs_nvdisasm,  # noqa: F401
    overwrites_its_queries,
    uses_float64,
)

pytestmark = pytest.mark.compiler

IDS, TABLE = np.zeros((2, 4096), np.int32), np.zeros((8, 8192), np.float32)
LENGTHS, PER_HEAD = np.zeros(2, np.int64), np.zeros(8, np.float32)


def same_document(batch, head, q_index, k_index):
    return IDS[batch, q_index] == IDS[batch, k_index]


def relative_bias(score, batch, head, q_index, k_index):
    return score + 0.5 * TABLE[head, q_index - k_index]


def dense(dtype):
    return dict.fromkeys("qkv", np.empty((2, 4096, 8, 128), dtype))


def packed(dtype):
    starts = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], LENGTHS)
    return {name: x[0] for name, x in dense(dtype).items()} | starts


def paged(dtype, queries):
    q, pages = np.empty((2, queries, 8, 128), dtype), np.empty((512, 16, 2, 128), dtype)
    arrays = {"q": q, "k_cache": pages, "v_cache": pages, "cache_seqlens": LENGTHS}
    return arrays | {"k": q[:, :, :2], "v": q[:, :, :2], "block_table": IDS[:, :256]}


def plan_launches(arrays, kernel, gpu, **options):
    function = numba_fa.attention_varlen if "cu_seqlens_q" in arrays else numba_fa.attention
    function = numba_fa.attention_with_kvcache if "k_cache" in arrays else function
    call = partial(function, **arrays, causal=True, config=KernelConfig(kernel), **options)
    return launches_of(call, GPUS[gpu])


def build(launch, gpu):
    compiled = get_compiled(launch.kernel, launch.config, GPUS[gpu].capability)
    return resources.count_opcodes(resources.disassemble(compiled)), compiled


@pytest.mark.parametrize(
    ("arrays", "options"),
    [
        (dense(bfloat16), {"mask_mod": same_document}),
        (dense(bfloat16) | {"alibi_slopes": PER_HEAD}, {"score_mod": relative_bias}),
        (packed(bfloat16) | {"sinks": PER_HEAD}, {"window": (127, 0)}),
        (paged(bfloat16, 100) | {"tree_mask": random_tree(1, 100)}, rotary_tables(4096, 64)),
        (paged(bfloat16, 100) | {"block_table": IDS[:, :1]}, {}),
        (paged(bfloat16, 100), {"mask": np.ones(4096, bool)}),
    ],
    ids=["documents", "score_mod", "varlen", "small pages", "whole pages", "masked pages"],
)
def test_wgmma_keeps_its_products_in_flight(arrays, options):
    launches = plan_launches(dict(arrays), "wgmma", "sm_90", **options)
    (launch,) = (x for x in launches if hasattr(x.config, "kernel"))
    instructions, compiled = build(launch, "sm_90")
    assert count(instructions, "HGMMA") == launch.config.qk_steps + launch.config.pv_steps
    assert not re.findall(r"C75\d\d.*", compiled.log)
    # ptxas must know that the warps stay converged. Only a producer whose leader drives the TMA
    # alone, between two gathers of Q, really diverges. Its code comes last.
    listing = "\n".join(resources.disassemble(compiled))
    consumers, _ = listing.split("USETMAXREG.DEALLOC")
    diverges = launch.config.packs_heads and launch.config.maps_keys
    assert "HGMMA" in consumers
    assert "BRA.DIV" not in (consumers if diverges else listing)
    assert not overwrites_its_queries(compiled)
    assert not uses_float64(instructions)
    assert resources.local_bytes(compiled) <= SPILL_BUDGET


def test_only_a_function_that_can_fail_is_checked():
    def instructions_with_a_mark(score_mod):
        arrays = dense(bfloat16) | {"alibi_slopes": PER_HEAD}
        (launch,) = plan_launches(arrays, "wgmma", "sm_90", score_mod=score_mod)
        listing = resources.disassemble(build(launch, "sm_90")[1])
        return [line for line in listing if hex(MARKS[4] + SCORE_MOD) in line]

    temperature = 0.7
    assert instructions_with_a_mark(relative_bias)
    assert not instructions_with_a_mark(lambda s, b, h, i, j: s / temperature + (i - j) % 3)


def test_decoding_stays_in_registers_and_in_float32():
    launches = plan_launches(paged(bfloat16, 1), None, "sm_90")
    assert len(launches) == 4  # list, append, attend and merge
    for launch in launches:
        instructions, compiled = build(launch, "sm_90")
        assert not uses_float64(instructions)
        assert resources.local_bytes(compiled) == 0


@pytest.mark.parametrize(
    ("kernel", "gpu", "dtype"),
    [("mma", "sm_80", np.float16), ("simple", "sm_75", bfloat16), ("simple", "sm_75", np.float64)],
)
def test_everything_at_once(kernel, gpu, dtype):
    arrays = paged(dtype, 2) | {"alibi_slopes": PER_HEAD, "sinks": PER_HEAD.astype(bfloat16)}
    arrays |= {"mask": np.ones(4096, bool), "bias": np.zeros(4096, np.float16)}
    arrays |= {"tree_mask": random_tree(1, 2), **rotary_tables(4096, 64)}
    options = {"window": (99, 0), "softcap": 9, "num_splits": 2}
    functions = {"score_mod": relative_bias, "mask_mod": same_document}
    launches = plan_launches(arrays, kernel, gpu, **options, **functions)
    listing, append, summary, attend, merge = (build(launch, gpu)[0] for launch in launches)
    assert not uses_float64(listing)
    assert uses_float64(append) == (dtype == np.float64)
    assert not uses_float64(summary)
    assert uses_float64(attend) == uses_float64(merge) == (dtype == np.float64)
    assert (count(attend, "HMMA|LDSM|LDGSTS") > 0) == (kernel == "mma")


def test_only_the_producer_searches_the_summary():
    *_, launch = plan_launches(dense(bfloat16), "wgmma", "sm_90", mask_mod=lambda b, h, i, j: i > j)
    listing = "\n".join(resources.disassemble(build(launch, "sm_90")[1]))
    consumers, producer = listing.split("USETMAXREG.DEALLOC")
    assert ("LDG" in consumers, "LDG" in producer) == (False, True)


def test_a_lane_reads_each_entry_of_a_relative_table_once():
    def score_mod(s, b, h, i, j):
        return s + TABLE[h, j - i + 4096]

    (launch,) = plan_launches(dense(bfloat16), "wgmma", "sm_90", score_mod=score_mod)
    at_the_edge, inside = launch.config.lane_scores, 2 * (launch.config.key_tiles + 1)
    assert count(build(launch, "sm_90")[0], "LDG") == at_the_edge + inside
