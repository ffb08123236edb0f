"""Programs that use flash-attn through other libraries. Each needs a process of its own."""

import sys
from unittest import mock

import torch

from numba_fa.integrations.flash_attn import install

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def assert_close(found, expected):
    torch.testing.assert_close(found.float(), expected.float(), rtol=0, atol=0.03)


def transformers_model():
    import transformers

    # It insists on a GPU, and remembers these two answers.
    with mock.patch("transformers.utils.import_utils.is_torch_cuda_available", return_value=True):
        assert transformers.utils.is_flash_attn_2_available()
        assert transformers.utils.is_flash_attn_3_available()
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.LlamaConfig(num_hidden_layers=1, initializer_range=0.3, **sizes)
    model = transformers.LlamaForCausalLM(config).half().to(DEVICE)
    tokens = torch.randint(9, (2, 5), device=DEVICE)
    mask = torch.tensor([[1] * 5, [0, 0, 1, 1, 1]], device=DEVICE)
    model.set_attn_implementation("eager")
    expected = model(tokens, mask).logits[mask == 1]
    for name in "flash_attention_2", "flash_attention_3":
        with mock.patch("torch.cuda.is_available", return_value=True):
            model.set_attn_implementation(name)
        assert model.config._attn_implementation == name
        assert_close(model(tokens, mask).logits[mask == 1], expected)


def diffusers_backend():
    from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn

    q, k, v = torch.randn(3, 1, 6, 2, 8, device=DEVICE).half()
    expected = dispatch_attention_fn(q, k, v)
    for name in "flash", "flash_varlen", *["_flash_3"] * (DEVICE == "cuda"):
        with attention_backend(name):
            assert_close(dispatch_attention_fn(q, k, v), expected)


def ring_rank(rank, store):
    """Each rank checks its own tokens. gloo sends only host tensors."""
    install()
    # Its adapter for transformers imports a function that transformers no longer has.
    sys.modules["ring_flash_attn.adapters"] = mock.Mock()
    import ring_flash_attn

    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    qkv = torch.randn(3, 1, 8, 1, 8).bfloat16().float().requires_grad_()
    sdpa = torch.nn.functional.scaled_dot_product_attention
    out = sdpa(*qkv.transpose(2, 3), is_causal=True).transpose(1, 2)
    [gradient] = torch.autograd.grad(out.sum(), qkv)

    def packed(q, k, v, causal):
        attend, starts = ring_flash_attn.ring_flash_attn_varlen_func, torch.tensor([0, 4]).int()
        return attend(q[0], k[0], v[0], starts, 4, causal=causal)[None]

    halves, zigzag = [[0, 1, 2, 3], [4, 5, 6, 7]], [[0, 1, 6, 7], [2, 3, 4, 5]]
    for attend, tokens in [
        (ring_flash_attn.ring_flash_attn_func, halves[rank]),
        (ring_flash_attn.zigzag_ring_flash_attn_func, zigzag[rank]),
        (packed, halves[rank]),
    ]:
        own = qkv.detach()[:, :, tokens].bfloat16().requires_grad_()
        found = attend(*own, causal=True)
        assert_close(found, out[:, tokens])
        assert_close(*torch.autograd.grad(found.sum(), own), gradient[:, :, tokens])
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.manual_seed(0)
    if sys.argv[1] == "ring":
        torch.multiprocessing.spawn(ring_rank, (sys.argv[2],), nprocs=2)
    else:
        install()
        {"transformers": transformers_model, "diffusers": diffusers_backend}[sys.argv[1]]()
