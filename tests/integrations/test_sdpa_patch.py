"""`patch_sdpa`, on other libraries' tiny models."""

import sys
import threading
from importlib.util import find_spec
from types import ModuleType
from unittest import mock

import pytest

import numba_fa

from .torch_support import choose_backend, small_tiles, torch  # noqa: F401

# isort: split
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

from numba_fa.integrations import torch as integration
from numba_fa.integrations.torch import patch_sdpa

pytestmark = pytest.mark.usefixtures("small_tiles")


@pytest.fixture(autouse=True)
def calls(torch, backend, monkeypatch):
    torch.manual_seed(0)
    if backend == "simulator":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.device("cuda" if backend == "cuda" else "cpu"):
        yield choose_backend(monkeypatch, integration, backend)


def import_timm():
    """timm imports torchvision, which these models do not use, and which needs a matching build."""
    parts = "ops", "ops.misc", "transforms", "transforms.functional", "datasets"
    names = ["torchvision", *(f"torchvision.{x}" for x in parts)]
    with pytest.MonkeyPatch.context() as patch:
        for name in () if find_spec("torchvision") else names:
            patch.setitem(sys.modules, name, StandIn(name))
        return pytest.importorskip("timm")


class StandIn(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return mock.Mock()


def vit():
    timm = import_timm().models
    model = timm.VisionTransformer(8, 4, num_classes=3, embed_dim=16, depth=2, num_heads=2)
    return model, (torch.randn(1, 3, 8, 8),), 2


def swin():
    timm, layers = import_timm().models, import_timm().layers
    sizes = {"embed_dim": 8, "depths": (2,), "num_heads": (1,), "window_size": 2}
    was_on = layers.use_fused_attn(), layers.use_fused_attn(experimental=True)
    layers.set_fused_attn(experimental=True)  # otherwise Swin does not call SDPA
    model = timm.SwinTransformer(8, 2, num_classes=3, drop_path_rate=0.0, **sizes)
    layers.set_fused_attn(*was_on)
    return model, (torch.randn(1, 3, 8, 8),), 2


def unet():
    model = pytest.importorskip("diffusers").UNet2DConditionModel(
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        block_out_channels=(16,),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    return model, (torch.randn(1, 4, 3, 3), 1, torch.randn(1, 5, 8)), 2


def flux():
    model = pytest.importorskip("diffusers").FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4),
    )
    texts, places = torch.randn(1, 3, 8), torch.rand(7, 3)
    return model, (torch.randn(1, 4, 4), texts, texts[:, 0], torch.ones(1), *places.split(4)), 2


def vae():
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.AutoencoderKL(block_out_channels=(16,), norm_num_groups=4)
    return model, (torch.randn(1, 3, 3, 3),), 2


def multihead():
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    return torch.nn.MultiheadAttention(16, 2, batch_first=True), (x, x, x, padding, False), 1


def encoder_layer():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 8, batch_first=True)
    return layer, (torch.randn(1, 5, 16),), 1


@pytest.mark.parametrize("build", [vit, swin, unet, flux, vae, multihead, encoder_layer])
def test_a_model_runs_here_with_the_same_results(build, calls):
    model, arguments, count = build()
    weights = [*model.eval().parameters()]

    def run():
        out = model(*arguments)[0]
        gradients = torch.autograd.grad(out.sin().mean(), weights, materialize_grads=True)
        with torch.inference_mode():
            return out, gradients, model(*arguments)[0]

    with patch_sdpa() as patch:
        found = run()
    torch.testing.assert_close(found, run(), rtol=1e-4, atol=1e-5)
    assert (patch.numba_fa, patch.pytorch, len(calls)) == (2 * count, 0, 2 * count)


def test_unsupported_calls_stay_with_pytorch_and_are_counted():
    wide, x = torch.randn(1, 1, 2, 1024), torch.randn(1, 1, 2, 8, requires_grad=True)
    expected = sdpa(wide, wide, wide)
    with patch_sdpa() as patch:
        assert torch.equal(sdpa(wide, wide, wide), expected)
        with sdpa_kernel(SDPBackend.MATH):
            [dx] = torch.autograd.grad(sdpa(x, x, x).sum(), x, create_graph=True)
        dx.sum().backward()
        torch.func.grad(lambda x: sdpa(x, x, x).sum())(x)
        with pytest.raises(RuntimeError):  # PyTorch's own error
            sdpa(x, wide, wide)
    assert (patch.numba_fa, patch.pytorch, len(patch.reasons)) == (0, 4, 4)
    assert "1024" in next(iter(patch.reasons))


def test_contexts_nest_and_leave_nothing_behind(calls):
    x = torch.randn(1, 1, 2, 8)
    with patch_sdpa() as outer:
        with pytest.raises(KeyError), patch_sdpa() as inner:  # noqa: PT012
            sdpa(x, x, x)
            raise KeyError
        thread = threading.Thread(target=sdpa, args=(x, x, x))
        thread.start()
        thread.join()
    sdpa(x, x, x)
    assert (inner.numba_fa, outer.numba_fa, len(calls)) == (1, 2, 2)
    assert torch.backends.mha.get_fastpath_enabled()


def test_autocast_and_checkpoints_work():
    x = torch.randn(1, 1, 3, 8, requires_grad=True)

    def run():
        with torch.autocast(x.device.type, torch.bfloat16):
            out = checkpoint(lambda x: sdpa(x, x, x, scale=0.5).sin(), x, use_reentrant=False)
        return out, *torch.autograd.grad(out.sum(), x)

    with patch_sdpa() as patch:
        found = run()
    torch.testing.assert_close(found, run(), rtol=0.02, atol=0.02)
    assert (patch.numba_fa, patch.pytorch) == (2, 0)


def test_a_compiled_graph_does_not_keep_the_patch(calls):
    x, compiled = torch.randn(1, 1, 3, 8), torch.compile(sdpa, backend="aot_eager", fullgraph=True)
    with patch_sdpa():
        inside = compiled(x, x, x)
    assert torch.equal(compiled(x, x, x), inside)
    assert not calls


@pytest.mark.usefixtures("unchecked")
def test_an_earlier_calls_fault_is_not_taken_for_a_refusal(backend):
    x = torch.randn(1, 2, 1, 8)
    out = numba_fa.attention(x, x, x, key_range=torch.tensor([[0, 9]]), backend=backend)
    assert out.isnan().all()
    with patch_sdpa(), pytest.raises(ValueError, match=r"an earlier call.*key_range"):
        sdpa(x, x, x)
