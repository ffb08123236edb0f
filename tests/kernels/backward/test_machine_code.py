"""What the compiler made of the backward kernels. Needs no GPU."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import numba_fa
from numba_fa import KernelConfig
from numba_fa.compiler import resources
from numba_fa.compiler.cubins import get_compiled
from numba_fa.compiler.resources import count_matching as count
from numba_fa.kernels.ampere import backward_mma
from numba_fa.kernels.hopper import backward_wgmma
from numba_fa.kernels.simple import backward_simple
from numba_fa.mods.derivatives import derivative_of, gradients_of
from numba_fa.mods.functions import capture
from numba_fa.spec.element import Element
from numba_fa.spec.features import Features

from ...gpus import GPUS
from ...support.planning import launches_of, plan_passes
from ..test_machine_code import SPILL_BUDGET, uses_float64

pytestmark = pytest.mark.compiler

CAUSAL = Features(causal=True)
VARIED = Features(varlen=True, dropout=True, has_mask=True, bias=Element("float32"))


def build(module, gpu, dim, variant, may_add_dq, which):
    if not resources.find_disassembler():
        pytest.skip("needs nvdisasm")
    kernel = KernelConfig(module.__name__.rpartition("_")[2])
    config = plan_passes(kernel, GPUS[gpu], "bfloat16", (dim, dim), variant, may_add_dq)[which]
    compiled = get_compiled(module.attention_backward, config, GPUS[gpu].capability)
    instructions = resources.count_opcodes(resources.disassemble(compiled))
    assert not uses_float64(instructions)
    assert resources.local_bytes(compiled) <= SPILL_BUDGET
    return config, instructions, compiled


@pytest.mark.parametrize(
    ("gpu", "dim", "may_add_dq", "products"), [("sm_80", 128, True, 5), ("sm_86", 64, False, 3)]
)
def test_mma(gpu, dim, may_add_dq, products):
    config, instructions, _ = build(backward_mma, gpu, dim, CAUSAL, may_add_dq, 0)
    assert count(instructions, "HMMA") == products * config.m_tiles * config.block_k * dim // 128
    assert (count(instructions, "RED") > 0) == (may_add_dq)


@pytest.mark.parametrize(
    ("dim", "variant", "may_add_dq", "which"),
    [(128, CAUSAL, True, 0), (256, CAUSAL, False, 0), (64, VARIED, False, 1)],
)
def test_wgmma_keeps_its_products_in_flight(dim, variant, may_add_dq, which):
    config, instructions, compiled = build(backward_wgmma, "sm_90", dim, variant, may_add_dq, which)
    assert not re.findall(r"C75\d\d.*", compiled.log)
    assert count(instructions, "WARPGROUP.DEPBAR") == 3 + config.adds_dq
    assert count(instructions, r"REDG.*F32x4") == 8 * config.adds_dq
    assert count(instructions, "USETMAXREG") == 2


def test_wgmma_has_a_second_loop_for_rare_cases():
    if not resources.find_disassembler():
        pytest.skip("needs nvdisasm")
    [plain] = plan_passes(KernelConfig(), GPUS["sm_90"], "bfloat16", (128, 128), CAUSAL, True)
    compiled = get_compiled(
        backward_wgmma.attention_backward, replace(plain, follows_gate=True), (9, 0)
    )
    instructions = resources.count_opcodes(resources.disassemble(compiled))
    assert not re.findall(r"C75\d\d.*", compiled.log)
    assert count(instructions, r"REDG.*F32x4") == 2 * 8
    # The usual loop starts on the exponentials between its waits for S and for dP.
    after_s = "\n".join(resources.disassemble(compiled)).split("DEPBAR.LE gsb0, 0x1")
    assert max(x.split("DEPBAR")[0].count("MUFU.EX2") for x in after_s[1:]) >= 12
    assert resources.local_bytes(compiled) <= SPILL_BUDGET


def test_the_small_kernels_compile():
    x, lse = np.empty((1, 600, 2, 64), np.float16), np.empty((1, 2, 600), np.float32)
    call = partial(numba_fa.attention_backward, x, x, x, x, x, lse, sinks=x[0, 0, :, 0])
    small = {}
    for extra in {}, {"bias": x[0, :, 0, 0], "return_dbias": True}:
        launches = launches_of(partial(call, return_dsinks=True, **extra), GPUS["sm_80"])
        small = {launch.kernel.__name__: launch for launch in launches} | small
    for name in "prepare", "finish_dq", "finish_dbias", "finish_dsinks":
        compiled = get_compiled(small[name].kernel, small[name].config, (8, 0))
        assert resources.local_bytes(compiled) == 0


def test_simple_needs_nothing_that_a_t4_lacks():
    _, instructions, _ = build(backward_simple, "sm_75", 16, CAUSAL, False, 1)
    assert count(instructions, "HMMA|LDSM|LDGSTS") == 0
    assert count(instructions, "LDS") > 0


def test_split_queries_compile():
    q, k = np.empty((1, 600, 8, 128), np.float16), np.empty((1, 600, 1, 128), np.float16)
    call = partial(numba_fa.attention_backward, q, q, k, k, q, np.empty((1, 8, 600), np.float32))
    *_, split, finish, _ = launches_of(call, GPUS["sm_90"])
    assert (split.config.splits_queries, finish.kernel.__name__) == (True, "finish_key_gradients")
    for launch in split, finish:
        compiled = get_compiled(launch.kernel, launch.config, (9, 0))
        assert not re.findall(r"C75\d\d.*", compiled.log)
        assert resources.local_bytes(compiled) <= SPILL_BUDGET


@pytest.mark.parametrize(("module", "gpu"), [(backward_mma, "sm_80"), (backward_wgmma, "sm_90")])
@pytest.mark.parametrize("sums_diagonals", [False, True])
def test_a_learned_table_takes_one_addition_for_a_score_or_a_diagonal(module, gpu, sums_diagonals):
    table = np.empty((2, 64), np.float32)
    snapshot, _ = capture(lambda s, b, h, i, j: s + table[h, i - j], "score_mod", (*"sbhij",))
    function = snapshot.specialise((("float32", 2),), np.float32, np.float32)
    features = Features(
        score_mod=function,
        score_mod_derivative=derivative_of(function),
        capture_gradients=gradients_of(function, (0,), "float32")[0],
        sums_diagonals=sums_diagonals,
    )
    config, instructions, compiled = build(module, gpu, 64, features, False, 1)
    assert not re.findall(r"C75\d\d.*", compiled.log)
    each = -(-(config.key_tiles + 2) // 4) if sums_diagonals else 4 * config.key_tiles
    assert count(instructions, "RED") == config.m_tiles * each
