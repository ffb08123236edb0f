"""What the simulator cannot show: what the compiler made of a kernel. Needs no GPU."""

import re
from dataclasses import replace

import pytest

from numba_fa import KernelConfig
from numba_fa.compiler import resources
from numba_fa.compiler.cubins import get_compiled
from numba_fa.compiler.resources import count_matching as count
from numba_fa.plan.families import FAMILIES
from numba_fa.spec.features import Features

from ..gpus import GPUS
from ..support.planning import specialise

pytestmark = pytest.mark.compiler

# At 255 registers, small edits and compiler versions move a few values in and out of memory.
SPILL_BUDGET = 128


@pytest.fixture(autouse=True)
def _needs_nvdisasm():
    if not resources.find_disassembler():
        pytest.skip("needs nvdisasm")


def compile_for(config, gpu, dtype, dim, dim_v, causal, windowed=False, softcapped=False):
    variant = Features(causal=causal, windowed=windowed, softcapped=softcapped)
    chosen = specialise(config, GPUS[gpu], dtype, dim, dim_v, variant)
    return chosen, get_compiled(FAMILIES[chosen.kernel].forward, chosen, GPUS[gpu].capability)


def build(kernel, gpu, *problem):
    config, compiled = compile_for(KernelConfig(kernel), gpu, *problem)
    return config, resources.count_opcodes(resources.disassemble(compiled)), compiled


def uses_float64(instructions):
    return count(instructions, r"D(ADD|MUL|FMA|SETP|MNMX)|.*\.F64|MUFU\.R\w+64H") > 0


def overwrites_its_queries(compiled):
    """Whether the main loop writes to a register in which Q K^T expects to find Q."""
    code = resources.disassemble(compiled)
    products = [i for i, line in enumerate(code) if "HGMMA" in line]
    operands = (re.search(r" R\d+, R(\d+), gdesc\[\w+\],", code[i]) for i in products)
    queries = {f"R{int(first[1]) + i}" for first in operands if first for i in range(4)}
    targets = (re.match(r"(?:@\S+ )?\S+ (R\d+),", x) for x in code[products[0] : products[-1]])
    return any(target and target[1] in queries for target in targets)


# A problem's GPUs follow one another, so that they share most of Numba's work.
@pytest.mark.parametrize(
    ("gpu", "problem"),
    [
        ("sm_80", ("float16", 64, 64, False)),
        ("sm_90", ("float16", 64, 64, False)),
        ("sm_86", ("bfloat16", 96, 96, True)),
        ("sm_80", ("bfloat16", 128, 128, True, True, True)),  # with a window and a soft cap
        ("sm_80", ("float16", 128, 128, True)),
        ("sm_86", ("float16", 128, 128, True)),
        ("sm_90", ("float16", 128, 128, True)),
        ("sm_80", ("bfloat16", 256, 256, True)),
        ("sm_86", ("bfloat16", 256, 256, True)),  # in less shared memory
    ],
    ids=str,
)
def test_mma(gpu, problem):
    config, instructions, compiled = build("mma", gpu, *problem)
    products = config.m_tiles * config.block_k * (config.head_dim + config.head_dim_v) // (16 * 8)
    mma = "HMMA.16816.F32" + (".BF16" if config.dtype == "bfloat16" else "")
    assert instructions[mma] == products  # so both loops are unrolled, and only once
    assert count(instructions, "LDSM") > 0
    assert count(instructions, "LDGSTS") > 0
    assert not uses_float64(instructions)
    assert resources.local_bytes(compiled) <= SPILL_BUDGET


def test_mma_compiles_for_newer_gpus():
    _, instructions, _ = build("mma", "sm_120", "float16", 128, 128, True)
    assert count(instructions, "HMMA") > 0


@pytest.mark.parametrize(
    "problem",
    [
        ("bfloat16", 64, 64, False),
        ("float16", 80, 80, False),
        ("bfloat16", 128, 128, True),
        ("bfloat16", 64, 64, True, True, False),  # with a window
        ("bfloat16", 256, 256, True, True, True),  # and a soft cap
        ("bfloat16", 192, 128, True),
    ],
    ids=str,
)
def test_wgmma(problem):
    config, instructions, compiled = build("wgmma", "sm_90", *problem)
    assert count(instructions, "HGMMA") == config.qk_steps + config.pv_steps
    assert count(instructions, "UTMALDG") > 0
    assert count(instructions, "USETMAXREG") == 2
    # ptxas says so only here when it serialises the products or ignores setmaxnreg.
    assert not re.findall(r"C75\d\d.*", compiled.log)
    assert count(instructions, "WARPGROUP.DEPBAR") == 2
    assert not overwrites_its_queries(compiled)
    # The block must start with all the registers that its warpgroups will ask for.
    at_start = resources.registers_used(compiled)
    assert at_start * config.threads > 128 * config.groups * config.registers_available
    assert not uses_float64(instructions)
    assert resources.local_bytes(compiled) <= SPILL_BUDGET


def test_simple_with_a_window_and_a_soft_cap_stays_in_registers_and_in_float32():
    _, instructions, compiled = build("simple", "sm_80", "bfloat16", 128, 128, True, True, True)
    assert not uses_float64(instructions)
    assert resources.local_bytes(compiled) <= SPILL_BUDGET


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_simple_needs_nothing_that_a_t4_lacks(dtype):
    """`test_everything_at_once` compiles the other two dtypes for it."""
    _, instructions, _ = build("simple", "sm_75", dtype, 64, 64, True)
    assert count(instructions, "HMMA|LDSM|LDGSTS") == 0
    assert count(instructions, "SHFL") > 0
    assert count(instructions, "LDS") > 0
    assert uses_float64(instructions) == (dtype == "float32")


@pytest.mark.parametrize(
    ("change", "marks"),
    [
        ({"block_q": 128, "block_k": 32, "warps": 8}, {"HMMA": -1, "LDGSTS": -1}),
        ({"async_copy": False}, {"LDGSTS": -1, r"LDG\.": 1}),
        ({"eager_load_blocks": False}, {"LDGSTS": -1}),
        ({"swizzled": False}, {"LOP3": -1}),
        ({"q_load_tiles": "all"}, {"BAR": 1}),
        ({"k_load_tiles": "all"}, {}),
        ({"v_load_tiles": "all"}, {}),
        ({"double_buffer_loads": True}, {}),
        ({"optimized_softmax": False}, {"VOTE": -1}),
        ({"descending_keys": True}, {}),
        ({"staged_output": False}, {"STS": -1, "STG": 1}),
    ],
    ids=str,
)
def test_each_switch_changes_the_machine_code(change, marks):
    """`marks` says which instructions must become more frequent, or rarer.

    ptxas moves each load a little ahead by itself, so only large batches are sure to show.
    """
    base = KernelConfig(block_q=64, block_k=64, warps=4, k_load_tiles=8, v_load_tiles=8)
    before, after = (
        compile_for(config, "sm_80", "float16", 128, 128, False)[1]
        for config in (base, replace(base, **change))
    )
    old, new = map(resources.disassemble, (before, after))
    assert old != new
    for pattern, direction in marks.items():
        old_count, new_count = (count(resources.count_opcodes(x), pattern) for x in (old, new))
        assert (new_count - old_count) * direction > 0, pattern
    assert resources.local_bytes(after) <= SPILL_BUDGET  # so every index is still a constant
