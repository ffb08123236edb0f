"""Whatever has no gradient says so, and bad options are refused as they are without autograd."""

import gc
import math

import numpy as np
import pytest

import numba_fa

from .support import SMALL, assert_equal, leaves, on, random, torch

pytestmark = pytest.mark.usefixtures("small_tiles")

attend = on("simulator", config=SMALL)
merge = on("simulator", numba_fa.merge_attention)


def test_alibi_slopes_have_no_gradient():
    with pytest.raises(ValueError, match=r"alibi_slopes needs a gradient.*alibi_slopes\.detach"):
        attend(*leaves(), alibi_slopes=random(1).requires_grad_())


def test_a_missing_derivative_shows_before_the_forward_pass():
    with pytest.raises(TypeError, match=r"lgamma has no derivative.*pass score_mod_derivative"):
        attend(*leaves(), score_mod=lambda score, b, h, i, j: math.lgamma(score))


def test_a_cache_has_no_gradient():
    with pytest.raises(ValueError, match=r"q needs a gradient.*torch\.no_grad"):
        on("simulator", numba_fa.attention_with_kvcache)(*leaves(), cache_seqlens=torch.tensor([3]))


def test_gradients_have_no_gradient():
    q, k, v = leaves()
    [dq] = torch.autograd.grad(attend(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        dq.sum().backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forward_mode_is_refused_beside_reverse_mode():
    from torch.autograd import forward_ad

    (q, k, v), lse = leaves(), torch.zeros(1, 1, 5)
    with forward_ad.dual_level():
        with pytest.raises(ValueError, match=r"k needs a gradient.*reverse mode"):
            attend(q, forward_ad.make_dual(k.detach(), k.detach()), v)
        with pytest.raises(ValueError, match=r"lses\[0\] needs a gradient.*reverse mode"):
            merge([q], [forward_ad.make_dual(lse, lse)])


@pytest.mark.parametrize(
    "option", [{"out": random(1, 5, 1, 4)}, {"stream": 0}], ids=["out", "stream"]
)
def test_out_and_stream_are_refused(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} was given, but autograd"):
        attend(*leaves(), **option)


def test_merge_refuses_a_stream_and_other_arrays():
    out, lse = leaves()[0], torch.zeros(1, 1, 5)
    with pytest.raises(ValueError, match="stream was given, but autograd"):
        merge([out], [lse], stream=0)
    with pytest.raises(TypeError, match=r"lses\[0\] is a ndarray.*pass a tensor"):
        merge([out], [lse.numpy()])
    with pytest.raises(ValueError, match="backend is None"):
        merge([out], [lse], backend=None)


@pytest.mark.parametrize(
    "option",
    [
        {"mask": np.ones(7, bool)},
        {"sinks": np.zeros(2)},
        {"seed": np.ones(1, np.int64), "dropout": 0.5},
    ],
    ids=["mask", "sinks", "seed"],
)
def test_extras_must_be_tensors(option):
    with pytest.raises(TypeError, match=rf"{next(iter(option))} is a \w+, .*pass a tensor"):
        attend(*leaves(), **option)


def test_a_gradient_is_not_lost_when_q_is_of_another_library():
    q, k, v = leaves()
    with pytest.raises(ValueError, match="k needs a gradient"):
        attend(q.detach().numpy(), k, v)


def test_a_captured_tensor_must_not_change_before_the_backward_pass():
    is_real = torch.ones(7, dtype=torch.bool)
    out = attend(*leaves(), mask_mod=lambda b, h, i, j: is_real[j])
    is_real[0] = False
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_traced_graph_cannot_keep_a_function():
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(lambda *x: attend(*x, mask_mod=lambda b, h, i, j: i < j).detach())(*leaves())
    gc.collect()
    with pytest.raises(RuntimeError, match="graph cannot hold score_mod"):
        graph(*leaves())


@pytest.mark.parametrize(
    "option",
    [
        {"causal": "yes"},
        {"causal": None},
        {"scale": float("nan")},
        {"window": 3},
        {"window": (-1, 0)},
        {"softcap": 0},
        {"dropout": 1.5},
        {"seed": -1},
        {"seed": torch.zeros(1), "dropout": 0.5},
        {"deterministic": "yes"},
        {"return_lse": 1},
        {"layout": "sbhd"},
        {"config": "mma"},
        {"config": numba_fa.KernelConfig("mma")},
        {"backend": None},
        {"bias": torch.zeros(3, 3)},
        {"block_summary": 1},
        {"score_mod_derivative": lambda score, b, h, i, j: 1.0},
    ],
    ids=lambda option: next(iter(option)),
)
def test_a_bad_option_gets_the_same_error_as_without_autograd(option):
    with torch.no_grad(), pytest.raises((TypeError, ValueError)) as plain:
        attend(*leaves(), **option)
    with pytest.raises(plain.type) as recorded:
        attend(*leaves(), **option)
    assert str(recorded.value) == str(plain.value)


def test_numbers_that_an_operator_could_not_take_are_converted():
    options = {"scale": np.float32(0.5), "window": (2**70, np.int8(1)), "deterministic": np.True_}
    with torch.no_grad():
        expected = attend(*leaves(), **options)
    assert_equal(attend(*leaves(), **options), expected)
