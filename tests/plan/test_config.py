import dataclasses

import numpy as np
import pytest

from numba_fa import KernelConfig
from numba_fa.spec.features import Features

from ..gpus import GPUS
from ..support.planning import specialise


def test_is_frozen_and_hashable():
    config = KernelConfig("mma", block_q=np.int64(64))
    assert {config} == {KernelConfig(kernel="mma", block_q=64)}
    assert type(config.block_q) is int
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.block_q = 128


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"kernel": "fast"}, ValueError, "kernel is 'fast'; use one of"),
        ({"block_q": 64.0}, TypeError, "block_q is 64.0; use an integer"),
        ({"warps": True}, TypeError, "warps is True"),
        ({"warps": 0}, ValueError, "warps is 0; use 1 to"),
        ({"block_k": 4096}, ValueError, "block_k is 4096; use 1 to"),
        ({"block_q": 24}, ValueError, "multiple of 16"),
        ({"block_q": 64, "warps": 8}, ValueError, "each of 8 warps.*multiple of 128"),
        ({"kernel": "wgmma", "block_q": 64}, ValueError, "two to four warpgroups"),
        ({"kernel": "wgmma", "block_q": 256, "warps": 8}, ValueError, "256 and 16"),
        ({"kernel": "mma", "block_k": 24}, ValueError, "block_k is 24.*multiple of 16"),
        ({"swizzled": True, "block_k": 24}, ValueError, "multiple of 16"),
        ({"swizzled": 1}, TypeError, "swizzled is 1; use True, False or None"),
        ({"k_load_tiles": "whole"}, TypeError, 'use an integer, or "all"'),
        ({"k_load_tiles": 0}, ValueError, 'use 1 to 256, or "all"'),
        ({"block_k": "all"}, TypeError, "block_k is 'all'; use an integer, or None"),
        ({"kernel": "wgmma", "swizzled": True}, ValueError, 'only "mma" has the switch swizzled'),
        ({"kernel": "simple", "async_copy": False}, ValueError, 'only "mma" has'),
        (
            {"double_buffer_loads": True} | {f"{x}_load_tiles": "all" for x in "qkv"},
            ValueError,
            "no next batch",
        ),
    ],
)
def test_refuses_what_could_never_work(fields, error, message):
    with pytest.raises(error, match=message):
        KernelConfig(**fields)


@pytest.mark.parametrize(
    ("config", "gpu", "dtype", "message"),
    [
        (
            KernelConfig("mma", block_q=128, block_k=64, warps=8),
            "sm_86",
            "float16",
            r"131,072 bytes of shared memory, and RTX 3090 \(sm_86\) has 101,376",
        ),
        (KernelConfig("mma", block_q=128, warps=4), "sm_90", "float16", "registers per thread"),
        (KernelConfig("mma"), "sm_75", "float16", r'sm_80 or later.*T4.*kernel="simple"'),
        (KernelConfig("mma"), "sm_90", "float64", "no tensor cores for float64"),
        (KernelConfig("wgmma"), "sm_120", "float16", r'sm_90 only.*kernel="mma"'),
        (KernelConfig("wgmma", block_k=128), "sm_90", "float16", "bytes of shared memory"),
        (KernelConfig("wgmma", block_q=192), "sm_90", "float16", "registers per thread"),
        (KernelConfig(block_k=8), "sm_80", "float16", "multiple of 16"),
        (KernelConfig(block_k=16, v_load_tiles=17), "sm_80", "float16", "use 1 to 16, or"),
        (KernelConfig(swizzled=False), "sm_90", "float64", '"simple" and no switch'),
        (KernelConfig(swizzled=False), "sm_90", "float32", "need 16-bit inputs"),
    ],
)
def test_refuses_what_does_not_suit_the_problem(config, gpu, dtype, message):
    with pytest.raises(ValueError, match=message):
        specialise(config, GPUS[gpu], dtype, 256, 256, Features())


def test_load_counts_get_tiles_that_have_so_many_and_double_buffering_needs_a_second_batch():
    problem = GPUS["sm_80"], "float16", 128, 128, Features()
    assert specialise(KernelConfig(k_load_tiles=32), *problem).block_k == 64
    whole = {"q_load_tiles": "all", "k_load_tiles": "all", "v_load_tiles": 32}
    with pytest.raises(ValueError, match="each operand is one batch"):
        specialise(KernelConfig(block_k=64, double_buffer_loads=True, **whole), *problem)


def test_refuses_a_product_too_wide_for_the_registers_at_the_start():
    problem = GPUS["sm_90"], "float16", 64, 208, Features()
    with pytest.raises(ValueError, match="a thread has 128"):
        specialise(KernelConfig("wgmma", block_q=192), *problem)
    assert specialise(KernelConfig(block_q=192), *problem).kernel == "mma"


@pytest.mark.parametrize("gpu", GPUS.values(), ids=list(GPUS))
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_defaults_fit_every_gpu(gpu, dtype):
    tensor_cores = dtype != "float64" and gpu.capability >= (8, 0)
    for dim in range(1, 257):
        for dim_v in (1, dim, 256):
            config = specialise(
                KernelConfig(), gpu, dtype, dim, dim_v, Features(causal=dim % 2 == 0)
            )
            assert config.shared_bytes <= gpu.shared_bytes
            assert (config.kernel != "simple") == tensor_cores
            if dtype != "float32" or max(dim, dim_v) <= 128:
                assert (config.kernel == "wgmma") == (tensor_cores and gpu.capability == (9, 0))


@pytest.mark.parametrize(
    "fields",
    [
        {"block_q": 16},
        {"block_q": 48},
        {"block_q": 256},
        {"block_q": 512},
        {"warps": 3},
        {"warps": 8},
        {"block_k": 128},
    ],
)
@pytest.mark.parametrize("dim", [64, 128, 192])
def test_fields_that_are_given_are_kept(fields, dim):
    config = specialise(
        KernelConfig("mma", **fields), GPUS["sm_90"], "float16", dim, 64, Features()
    )
    assert dataclasses.asdict(config.as_kernel_config()).items() >= fields.items()


@pytest.mark.parametrize(
    ("fields", "kernel"),
    [({"block_q": 192}, "wgmma"), ({"warps": 4}, "mma"), ({"swizzled": True}, "mma")],
)
def test_tile_sizes_alone_get_the_fastest_kernel_that_takes_them(fields, kernel):
    assert (
        specialise(
            KernelConfig(**fields), GPUS["sm_90"], "float16", 64, 64, Features(causal=True)
        ).kernel
        == kernel
    )
