"""fp8 tensors, scales, `out_dtype` and `precision` under autograd and `torch.compile`."""

import pytest

import numba_fa
from numba_fa import KernelConfig, reference

from .support import SMALL, assert_equal, gradients, leaves, on, random, torch

pytestmark = pytest.mark.usefixtures("small_tiles")


def float8_call(device):
    q, k, v = (random(1, n, 2, 16, seed=n + i).to(device) for i, n in enumerate((3, 5, 5)))
    k, v = (x.to(torch.float8_e4m3fn) for x in (k, v))
    scale = torch.tensor([0.25, 2.0], device=device)
    return {"q": q.half(), "k": k, "v": v, "k_scale": scale, "v_scale": 0.5}


def test_fp8_with_scales_eagerly_and_compiled(backend):
    call = float8_call("cuda" if backend == "cuda" else "cpu")
    attend = on(backend, out_dtype=torch.float32, config=SMALL)
    out = attend(**call)
    host = {name: torch.as_tensor(x).double().cpu().numpy() for name, x in call.items()}
    exact = torch.from_numpy(reference.attention(**host))
    torch.testing.assert_close(out.cpu(), exact.float(), rtol=0, atol=1e-6)
    compiled = torch.compile(lambda call: attend(**call), fullgraph=True, backend="aot_eager")
    assert_equal(compiled(call), out)


def test_a_scale_may_be_a_symbol():
    attend, call = on("simulator", config=SMALL), float8_call("cpu")
    options = {"fullgraph": True, "dynamic": True, "backend": "aot_eager"}
    compiled = torch.compile(lambda scale: attend(**call | {"v_scale": scale}), **options)
    for scale in 0.5, 0.3:
        assert_equal(compiled(scale), attend(**call | {"v_scale": scale}))


def test_fp8_has_no_gradient():
    call = float8_call("cpu")
    call["q"].requires_grad_()
    with pytest.raises(ValueError, match="float8_e4m3fn has no backward pass"):
        on("simulator")(**call)
    with pytest.raises(ValueError, match="v_scale has no backward pass"):
        on("simulator")(*leaves(), v_scale=2.0)


@pytest.mark.parametrize("compiles", [False, True])
def test_float32_parts_train_through_a_merge(compiles):
    attend = on("simulator", config=SMALL)

    def in_parts(q, k, v):
        how = {"out_dtype": torch.float32, "return_lse": True}
        outs, lses = zip(*[attend(q, k[:, i::2], v[:, i::2], **how) for i in (0, 1)], strict=True)
        return numba_fa.merge_attention(outs, lses, out_dtype=q.dtype, backend="simulator")[0]

    arrays = [x.detach().half().requires_grad_() for x in leaves()]
    run = torch.compile(in_parts, fullgraph=True, backend="aot_eager") if compiles else in_parts
    found, expected = ((out, *gradients(out, arrays)) for out in (run(*arrays), attend(*arrays)))
    torch.testing.assert_close(found, expected, rtol=0, atol=2**-8)


def test_precision_reaches_the_backward_pass():
    """With one key, dV is dout as the products see it."""
    arrays = [x.detach().float().requires_grad_() for x in leaves(1, 1)]
    config, fine = KernelConfig("mma", block_q=16, block_k=16, warps=1), 1 + 2**-9 + 2**-22
    for precision, expected in (None, fine), ("tf32", 1 + 2**-9):
        out = on("simulator", config=config, precision=precision)(*arrays)
        _, _, dv = torch.autograd.grad(out, arrays, torch.full_like(out, fine))
        assert (dv == expected).all()


def test_a_vae_with_512_channels(backend):
    """Its one head attends over the pixels, which are stored channel by channel."""
    pixels = 9 if backend == "simulator" else 1024
    q, k, v = (random(1, 512, pixels, seed=i).half().mT[:, :, None] for i in range(3))
    exact = ((q[:, :, 0].double() @ k[:, :, 0].double().mT) / 512**0.5).softmax(-1) @ v[
        :, :, 0
    ].double()
    out = on(backend)(*(x.cuda() if backend == "cuda" else x for x in (q, k, v)))
    torch.testing.assert_close(out[:, :, 0].cpu().double(), exact, rtol=0, atol=2**-9)
