"""What the simulator cannot show: what the compiler made of a kernel. Needs no GPU."""

import re
import shutil
import subprocess
from collections import Counter
from importlib import metadata

import pytest

from numba_fa import KernelConfig
from numba_fa.api._forward import KERNELS
from numba_fa.config._defaults import specialise

from ..gpus import GPUS

pytestmark = pytest.mark.compiler

# At 255 registers, small edits and compiler versions move a few values in and out of memory.
SPILL_BUDGET = 128


@pytest.fixture
def build(tmp_path):
    try:
        files = metadata.files("nvidia-cuda-nvdisasm")
        nvdisasm = next(file.locate() for file in files if file.name == "nvdisasm")
    except metadata.PackageNotFoundError:
        nvdisasm = shutil.which("nvdisasm") or pytest.skip("needs nvdisasm")

    def compile_and_count(kernel, gpu, *problem):
        from numba_fa.runtime._compile import compile_cubin

        config = specialise(KernelConfig(kernel), GPUS[gpu], *problem)
        cubin, log = compile_cubin(KERNELS[kernel], config, GPUS[gpu].capability)
        (tmp_path / "kernel.cubin").write_bytes(cubin)
        listing = subprocess.check_output([nvdisasm, "-c", tmp_path / "kernel.cubin"], text=True)
        return config, Counter(re.findall(r"\*/\s+(?:@\S+ )?([A-Z][\w.]+)", listing)), log

    return compile_and_count


def count(instructions, pattern):
    return sum(n for name, n in instructions.items() if re.match(pattern, name))


def uses_float64(instructions):
    return count(instructions, r"D(ADD|MUL|FMA|SETP|MNMX)|.*\.F64|MUFU\.R\w+64H") > 0


def local_bytes(log):
    """Spills, and arrays that did not stay in registers."""
    return max(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill stores)", log)))


@pytest.mark.parametrize("gpu", ["sm_80", "sm_86", "sm_90"])
@pytest.mark.parametrize(
    "problem",
    [
        ("float16", 64, 64, False),
        ("bfloat16", 96, 96, True),
        ("bfloat16", 128, 128, False),
        ("float16", 128, 128, True),
        ("bfloat16", 256, 256, True),
    ],
    ids=str,
)
def test_mma(build, gpu, problem):
    config, instructions, log = build("mma", gpu, *problem)
    products = config.m_tiles * config.block_k * (config.head_dim + config.head_dim_v) // (16 * 8)
    mma = "HMMA.16816.F32" + (".BF16" if config.dtype == "bfloat16" else "")
    assert instructions[mma] == products  # so both loops are unrolled, and only once
    assert count(instructions, "LDSM") > 0
    assert count(instructions, "LDGSTS") > 0
    assert not uses_float64(instructions)
    assert local_bytes(log) <= SPILL_BUDGET


@pytest.mark.parametrize(
    "problem",
    [
        ("bfloat16", 64, 64, False),
        ("float16", 64, 64, True),
        ("float16", 80, 80, False),
        ("bfloat16", 128, 128, True),
        ("bfloat16", 192, 128, True),
        ("float16", 192, 192, False),
        ("bfloat16", 256, 256, True),
    ],
    ids=str,
)
def test_wgmma(build, problem):
    config, instructions, log = build("wgmma", "sm_90", *problem)
    assert count(instructions, "HGMMA") == config.qk_steps + config.pv_steps
    assert count(instructions, "UTMALDG") > 0
    assert count(instructions, "USETMAXREG") == 2
    # ptxas says so only here when it serialises the products or ignores setmaxnreg.
    assert not re.findall(r"C75\d\d.*", log)
    assert count(instructions, "WARPGROUP.DEPBAR") == 2
    # The block must start with all the registers that its warpgroups will ask for.
    at_start = int(re.search(r"Used (\d+) registers", log)[1])
    assert at_start * config.threads > 128 * config.groups * config.registers_available
    assert not uses_float64(instructions)
    assert local_bytes(log) <= SPILL_BUDGET


def test_mma_compiles_for_newer_gpus(build):
    _, instructions, _ = build("mma", "sm_120", "bfloat16", 128, 128, True)
    assert count(instructions, "HMMA") > 0


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_simple_needs_nothing_that_a_t4_lacks(build, dtype):
    _, instructions, _ = build("simple", "sm_75", dtype, 64, 64, True)
    assert count(instructions, "HMMA|LDSM|LDGSTS") == 0
    assert count(instructions, "SHFL") > 0
    assert count(instructions, "LDS") > 0
    assert uses_float64(instructions) == (dtype in ("float32", "float64"))
