"""Bad input is refused with a message that helps, before anything is written."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import numba_fa

from ..support import assert_accurate, assert_same_bits, attend, bfloat16, random_qkv, small_config


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


GOOD = zeros(2, 3, 4, 8)
READ_ONLY = np.frombuffer(bytes(GOOD.nbytes), np.float16).reshape(GOOD.shape)


def all_three(x):
    return {"q": x, "k": x, "v": x, "out": None}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"q": [[1.0]]}, TypeError, "q is a list; pass a CuPy"),
        ({"v": None}, TypeError, "v is a NoneType"),
        ({"k": np.ma.masked_all(GOOD.shape, np.float16)}, TypeError, "k is a masked array"),
        (
            all_three(GOOD.astype(np.float32)) | {"v": GOOD.astype(bfloat16)},
            TypeError,
            "q is float32, k is float32 and v is bfloat16",
        ),
        (all_three(GOOD.astype(np.int16)), TypeError, "q is int16.*one dtype of float16"),
        (all_three(GOOD.astype(">f4")), TypeError, "q is >f4"),
        (all_three(GOOD[0]), ValueError, r"q is \(3, 4, 8\).*\(batch, seq, heads, head_dim\)"),
        ({"q": zeros(3, 8)}, ValueError, "or all as"),
        ({"k": zeros(1, 3, 4, 8)}, ValueError, "same batch size"),
        ({"v": zeros(2, 5, 4, 8)}, ValueError, "same number of tokens"),
        ({"v": zeros(2, 3, 2, 8)}, ValueError, "same number of heads"),
        ({"k": zeros(2, 3, 3, 8), "v": zeros(2, 3, 3, 8)}, ValueError, "multiple of k's"),
        ({"k": zeros(2, 3, 0, 8), "v": zeros(2, 3, 0, 8)}, ValueError, "multiple of k's"),
        ({"k": zeros(2, 3, 4, 16)}, ValueError, "same head_dim"),
        (all_three(zeros(3, 0)), ValueError, "at least 1"),
        (all_three(zeros(3, 513)), ValueError, "at most 576, and that of V 512"),
        (all_three(np.broadcast_to(zeros(8), (2**31, 8))), ValueError, "at most 1,073,741,824"),
        (all_three(np.broadcast_to(zeros(8), (2**31, 1, 2, 8))), ValueError, "split the batch"),
        ({"scale": np.nan}, ValueError, "scale is nan; use a finite number"),
        ({"scale": -np.inf}, ValueError, "finite"),
        ({"scale": 10**400}, ValueError, "finite"),
        ({"scale": "0.5"}, TypeError, "scale is '0.5'"),
        ({"scale": True}, TypeError, "scale is True"),
        ({"scale": np.ones(2)}, TypeError, "scale is array"),
        ({"causal": "upper"}, ValueError, "causal is 'upper'.*top_left"),
        ({"causal": 1}, ValueError, "causal is 1"),
        ({"causal": np.ones((3, 3), bool)}, ValueError, "causal is array"),
        ({"window": 5}, TypeError, r"window is 5; use \(left, right\)"),
        ({"window": (1, 2, 3)}, TypeError, "window is"),
        ({"window": (1.0, 0)}, TypeError, "window is"),
        ({"window": (True, 0)}, TypeError, "window is"),
        ({"window": (-1, -1)}, ValueError, "cannot be negative.*None for no limit"),
        ({"softcap": 0}, ValueError, "softcap is 0; use a number above 0"),
        ({"softcap": np.nan}, ValueError, "softcap is nan"),
        ({"softcap": 10**400}, ValueError, "up to 1e"),
        ({"softcap": [30.0]}, TypeError, r"softcap is \[30.0\]"),
        ({"layout": "sbhd"}, ValueError, "layout is 'sbhd'"),
        ({"return_lse": "yes"}, TypeError, "return_lse is 'yes'"),
        ({"config": {"kernel": "mma"}}, TypeError, "config is .*KernelConfig"),
        ({"backend": "cpu"}, ValueError, "backend is 'cpu'"),
        ({"stream": "default"}, TypeError, "stream is 'default'"),
        ({"stream": 0}, ValueError, "stream was given"),
        ({"out": zeros(2, 3, 4, 16)}, ValueError, r"out is \(2, 3, 4, 16\); the result is"),
        ({"out": GOOD.astype(np.float32)}, TypeError, "out is float32"),
        ({"out": READ_ONLY}, ValueError, "out is read-only"),
        ({"out": as_strided(GOOD.copy(), strides=(0, 64, 16, 2))}, ValueError, "share memory"),
    ],
)
def test_refused(arguments, error, message):
    out = np.ones_like(GOOD)
    with pytest.raises(error, match=message):
        numba_fa.attention(**all_three(GOOD) | {"out": out, "backend": "simulator"} | arguments)
    assert (out == 1).all()


@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.parametrize("shift", [0, 2])
def test_out_that_overlaps_an_input(backend, request, name, shift):
    xp = request.getfixturevalue("cupy") if backend == "cuda" else np
    buffers = dict(zip("qkv", map(xp.asarray, random_qkv(5, 5)), strict=True))
    before = buffers[name].copy()
    out = buffers[name][:, shift : shift + 3]
    with pytest.raises(ValueError, match=f"out overlaps {name}"):
        numba_fa.attention(*(x[:, :3] for x in buffers.values()), out=out, backend=backend)
    assert (buffers[name] == before).all()


def test_out_may_interleave_with_the_inputs():
    fused = np.stack([*random_qkv(5, 5), zeros(1, 5, 1, 16)], axis=2)
    q, k, v, out = fused.transpose(2, 0, 1, 3, 4)
    before = fused[:, :, :3].copy()
    assert attend("simulator", q, k, v, out=out, config=small_config("mma")) is out
    assert_accurate(out, q, k, v)
    assert_same_bits(fused[:, :, :3], before)
