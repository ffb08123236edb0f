import math
from itertools import product

import numpy as np
import pytest

import numba_fa
from numba_fa import KernelConfig
from numba_fa.spec.features import Features

from ...gpus import GPUS
from ...support import int32, random_qkv, rounded_forward
from ...support.planning import plan_passes


def halve(score, batch, head, q_index, k_index):
    return score / 2


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"dout": np.zeros((1, 4, 1, 8), np.float32)}, TypeError, "dout is float32"),
        ({"dout": np.zeros((1, 5, 1, 8), np.float16)}, ValueError, r"dout is \(1, 5, 1, 8\)"),
        ({"out": np.zeros((1, 4, 1, 7), np.float16)}, ValueError, r"out is \(1, 4, 1, 7\)"),
        ({"out": None}, TypeError, "out is a NoneType"),
        ({"lse": np.zeros((1, 1, 4))}, TypeError, "lse is float64; use float32"),
        ({"lse": np.zeros((1, 4, 1), np.float32)}, ValueError, r"use \(1, 1, 4\)"),
        ({"dlse": np.zeros(4, np.float32)}, ValueError, r"dlse is \(4,\)"),
        ({"deterministic": 1}, TypeError, "deterministic is 1"),
        ({"return_dbias": True}, ValueError, "but bias is None"),
        ({"return_dsinks": True}, ValueError, "but sinks is None"),
        ({"dropout": 0.1}, ValueError, "seed is None; pass that of the forward pass"),
        (
            {"score_mod": lambda s, b, h, i, j: math.gamma(s)},
            TypeError,
            "pass score_mod_derivative",
        ),
        ({"score_mod_derivative": halve}, ValueError, "but no score_mod"),
        ({"return_lse": True}, TypeError, "no keyword 'return_lse'"),
        ({"cu_seqlens_q": int32([0, 4])}, ValueError, "cu_seqlens_k is None"),
        ({"max_seqlen_q": 4}, ValueError, "cu_seqlens_q is None"),
        (
            {"cu_seqlens_q": int32([0, 4]), "cu_seqlens_k": int32([0, 6]), "layout": "bhsd"},
            ValueError,
            "layout was given",
        ),
        ({"key_range": int32([[0, 7]])}, ValueError, "key_range"),
        ({"config": KernelConfig(swizzled=False)}, ValueError, "only the forward pass has"),
        ({"config": KernelConfig("mma", block_k=256)}, ValueError, "backward pass .* registers"),
        ({"scale": [1]}, TypeError, "scale is"),
    ],
)
def test_bad_arguments(change, error, message):
    q, k, v = random_qkv(4, 6, dim=8)
    out, lse = rounded_forward(q, k, v)
    arguments = {"dout": out, "q": q, "k": k, "v": v, "out": out, "lse": lse}
    with pytest.raises(error, match=message):
        numba_fa.attention_backward(**arguments | change, backend="simulator")


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_every_head_dim_has_a_plan_that_makes_each_gradient_once(gpu, dtype):
    variants = Features(), Features(softcapped=True, score_mod=halve, varlen=True)
    for dims in [(d, d) for d in range(8, 257, 8)] + [(192, 128), (8, 256), (256, 8)]:
        for variant, may_add_dq in product(variants, (False, True)):
            passes = plan_passes(KernelConfig(), GPUS[gpu], dtype, dims, variant, may_add_dq)
            assert sum(x.adds_dq or not x.transposed for x in passes) == 1
            assert sum(x.transposed and x.makes_d_qk for x in passes) == 1
            assert sum(x.makes_d_ov for x in passes) == 1
            assert may_add_dq or not any(x.adds_dq for x in passes)
            assert all(x.shared_bytes <= GPUS[gpu].shared_bytes for x in passes)


@pytest.mark.parametrize("config", [KernelConfig(), KernelConfig("simple", block_q=64)], ids=str)
def test_a_pass_that_fits_with_no_blocks_does_not_advise_smaller_ones(config):
    with pytest.raises(ValueError, match=r"does not fit.*99,072 bytes.*narrower dtype") as error:
        plan_passes(config, GPUS["sm_75"], "float64", (256, 256), Features(), False)
    assert "block_q" not in str(error.value)


def test_blocks_that_are_too_large_are_named():
    with pytest.raises(ValueError, match=r"block_q=128.*use a smaller block_q"):
        plan_passes(
            KernelConfig(block_q=128), GPUS["sm_75"], "float64", (64, 64), Features(), False
        )
