"""Tracers, dispatch modes and tensor subclasses see the operators, also without gradients."""

import subprocess
import sys

import numpy as np
import pytest

import numba_fa

from .support import SMALL, assert_equal, leaves, on, packed_leaves, random, torch

# isort: split
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.usefixtures("small_tiles")

SIMULATED = {"backend": "simulator"}
attend = on("simulator", config=SMALL)
attend_varlen = on("simulator", numba_fa.attention_varlen, config=SMALL)
merge = on("simulator", numba_fa.merge_attention)


def inputs(tokens=5, seed=0):
    return [random(1, tokens, 2, 4, seed=seed + i) for i in range(3)]


def packed(q, k, v):
    starts = torch.arange(2, device=q.device) * q.shape[1]
    return attend_varlen(q[0], k[0], v[0], starts, starts, max_seqlen_q=q.shape[1])[None]


OPERATORS = {
    "plain": attend,
    "features": lambda q, k, v: attend(q, k, v, window=(q.shape[1] - 4, 0), sinks=q[0, 0, :, 0]),
    "dropout": lambda q, k, v: attend(q, k, v, dropout=0.5, seed=3),
    "packed": packed,
    "merge": lambda q, k, v: merge([q, k], [v[..., 0].mT.float(), v[..., 1].mT.float()])[0],
    "cache": lambda q, k, v: numba_fa.attention_with_kvcache(
        q,
        k,
        v,
        cache_seqlens=torch.full((1,), 3, device=q.device),
        config=SMALL,
        backend="simulator",
    ),
    "summary": lambda q, k, v: attend(
        q, k, v, block_summary=numba_fa.block_summary(q, k, mask=k[0, :, 0, 0] > 0, **SIMULATED)
    ),
    "backward": lambda q, k, v: numba_fa.attention_backward(
        q, q, k, v, q, q[..., 0].mT.float(), config=SMALL, **SIMULATED
    )[0],
}
OTHERS = {
    "out": lambda q, k, v: attend(q, k, v, out=torch.empty_like(q)),
    "a NumPy mask": lambda q, k, v: attend(q, k, v, mask=np.ones(5, bool)),
    "a NumPy q": lambda q, k, v: torch.from_numpy(attend(np.ones((1, 5, 2, 4)), k, v)),
}
each_operator = pytest.mark.parametrize("function", OPERATORS.values(), ids=OPERATORS)
each_other = pytest.mark.parametrize("function", OTHERS.values(), ids=OTHERS)
each_tracer = pytest.mark.parametrize(
    "how", [{}, {"pre_dispatch": True}, {"tracing_mode": "symbolic"}], ids=str
)


@each_operator
@each_tracer
def test_make_fx_gives_a_graph_that_attends(function, how):
    graph = make_fx(lambda q, k, v: function(q, k, v), **how)(*inputs())
    others = inputs(7 if "tracing_mode" in how else 5, seed=3)
    assert_equal(graph(*others), function(*others))


def test_a_traced_graph_draws_a_new_seed_in_each_run():
    graph = make_fx(lambda *x: attend(*x, dropout=0.5))(*inputs())
    assert not torch.equal(graph(*inputs()), graph(*inputs()))


@each_other
@each_tracer
def test_make_fx_refuses_what_has_no_operator(function, how):
    with pytest.raises(ValueError, match=r"under make_fx.*a PyTorch operator only if"):
        make_fx(function, **how)(*inputs())


@each_operator
def test_fake_and_meta_tensors_get_the_results_shape(function):
    real = inputs()
    with FakeTensorMode() as mode:
        fake = function(*map(mode.from_tensor, real))
    meta = function(*(x.to("meta") for x in real))
    assert fake.shape == meta.shape == real[0].shape
    assert (fake.fake_mode, meta.is_meta) == (mode, True)


@each_operator
def test_one_meta_tensor_among_real_ones_is_refused(function):
    q, k, v = inputs()
    with FlopCounterMode(display=False), pytest.raises(ValueError, match="on cpu and meta"):
        function(q, k.to("meta"), v)


@each_operator
def test_a_wrapper_subclass_dispatches_the_operator(function):
    first, second = inputs(), inputs(seed=3)
    out = function(*map(TwoTensor, first, second))
    assert_equal((out.a, out.b), (function(*first), function(*second)))


def test_a_subclass_in_any_place_reaches_the_operator():
    seen = []

    class Noting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    arrays = dict(zip("qkv", inputs(), strict=True)) | {"mask": random(5, 5) > -1}
    for name, tensor in arrays.items():
        seen.clear()
        out = attend(**arrays | {name: tensor.as_subclass(Noting)})
        assert torch.ops.numba_fa.attention.default in seen
        assert_equal(out.as_subclass(torch.Tensor), attend(**arrays))


@each_other
def test_a_wrapper_subclass_is_refused_by_what_has_no_operator(function):
    q, k, v = inputs(6)
    with pytest.raises(TypeError, match=r"k\w* is a TwoTensor.*pass a plain tensor"):
        function(q[:, 1:], TwoTensor(k, k)[:, 1:], v[:, 1:])


@each_other
def test_a_mode_that_only_watches_changes_no_result(function):
    with FlopCounterMode(display=False):
        found = function(*inputs())
    assert_equal(found, function(*inputs()))


def count_flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_flops_are_counted_as_for_sdpa(layout):
    q, k, v = leaves(5, 7, batch=2, heads=2, dim=4, dim_v=3)
    if layout == "bhsd":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    scores = 2 * 2 * 5 * 7
    with torch.no_grad():
        assert count_flops(lambda: attend(q, k, v, layout=layout)) == 2 * scores * (4 + 3)
    out = attend(q, k, v, layout=layout).sum()
    assert count_flops(out.backward) == 2 * scores * (3 * 4 + 2 * 3)


def test_flops_of_packed_sequences_follow_their_lengths():
    arrays = packed_leaves([2, 3], [6, 1], heads=2)
    assert count_flops(lambda: attend_varlen(*arrays)) == 2 * 2 * (2 * 6 + 3 * 1) * (4 + 4)


def test_a_graph_exported_at_one_length_runs_at_another_in_a_new_process(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, q, starts):
            longest = {"max_seqlen_q": q.shape[0], "max_seqlen_k": q.shape[0]}
            out, lse = attend_varlen(q, q, q, starts, starts, return_lse=True, **longest)
            return merge([out], [lse])[0]

    example = random(5, 2, 4), torch.tensor([0, 2, 5])
    exported = torch.export.export(
        Model(), example, dynamic_shapes=({0: torch.export.Dim.DYNAMIC}, None)
    )
    torch.export.save(exported, tmp_path / "model.pt2")
    other = random(7, 2, 4), torch.tensor([0, 1, 7])
    torch.save((other, Model()(*other)), tmp_path / "case.pt")
    program = """
import sys, torch, numba_fa.integrations.torch
inputs, expected = torch.load(sys.argv[1] + "/case.pt")
print(torch.equal(torch.export.load(sys.argv[1] + "/model.pt2").module()(*inputs), expected))
"""
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True) == "True\n"


@pytest.mark.parametrize("shape", [(1, 3, 1, 4), (2, 0, 2, 4), (1, 4)])
def test_results_are_what_torch_empty_would_make(backend, shape):
    q = random(*shape, dtype=torch.float32).to("cuda" if backend == "cuda" else "cpu")
    with torch.inference_mode():
        results = numba_fa.attention(q, q, q, return_lse=True, backend=backend)
    for x in results:
        assert x.stride() == torch.empty(x.shape).stride()
        assert (x.device, x.dtype, x.is_inference()) == (q.device, q.dtype, True)
