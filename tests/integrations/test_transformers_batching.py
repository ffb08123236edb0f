"""Continuous batching on "numba_fa", against eager attention on one prompt at a time."""

# ruff: noqa: F811
import dataclasses

import pytest

import numba_fa

from ..frameworks.torch.support import SMALL
from .torch_support import choose_backend, torch
from .transformers_support import (  # noqa: F401
    assert_close,
    calls,
    decoders,
    device,
    simulated,
    transformers,
)

# isort: split
from numba_fa.integrations import transformers_step

PAGE_SIZE, BUDGET, NEW_TOKENS = 4, 8, 3
PROMPTS = [[5, 9, 2], [7, 1, 30, 4, 4, 18, 21, 3, 11, 6, 25], [13]]
MIXED = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.fixture(autouse=True)
def steps(backend, monkeypatch):
    """A list that gets the options of each call that reads the cache in place."""
    choose_backend(monkeypatch, transformers_step, backend)
    chosen = {"backend": "simulator", "config": SMALL} if backend == "simulator" else {}
    noted = []

    def noting(*arrays, **options):
        # Reading a tensor would spoil a CUDA graph.
        noted.append({name: x.clone() if torch.is_tensor(x) else x for name, x in options.items()})
        return numba_fa.attention_with_kvcache(*arrays, **options, **chosen)

    monkeypatch.setattr(transformers_step, "attention_with_kvcache", noting)
    return noted


@pytest.fixture(autouse=True)
def _enough_memory(monkeypatch):
    """Without psutil, earlier releases find no free memory on a CPU."""
    cache = transformers.generation.continuous_batching.cache
    if handler := getattr(cache, "PagedAttentionMemoryHandler", None):
        monkeypatch.setattr(handler, "get_available_memory", lambda *_, **__: 2**30)


def generate_batch(model, prompts, **settings):
    names = {field.name for field in dataclasses.fields(transformers.ContinuousBatchingConfig)}
    defaults = {"num_blocks": 16, "max_batch_tokens": BUDGET, "return_logprobs": True}
    defaults["page_size" if "page_size" in names else "block_size"] = PAGE_SIZE
    if model.device.type == "cpu":
        defaults["use_cuda_graph"] = False  # the machine may have a GPU
    results = model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(**defaults | settings),
        progress_bar=False,
    )
    return list(results.values())


def assert_same_tokens(models, prompts=PROMPTS, **settings):
    ours, eager = models
    for prompt, result in zip(prompts, generate_batch(ours, prompts, **settings), strict=True):
        assert result.error is None
        text = torch.tensor([prompt + result.generated_tokens[:-1]], device=eager.device)
        with torch.no_grad():
            best = eager(text).logits[0, -NEW_TOKENS:].log_softmax(-1).max(-1)
        assert result.generated_tokens == best.indices.tolist()
        assert_close(torch.tensor(result.logprobs), best.values.cpu())
    assert ours.config._attn_implementation == "numba_fa"


def test_chunks_and_tokens_read_the_cache_in_place(device, steps):
    assert_same_tokens(decoders(device, num_hidden_layers=2), use_cuda_graph=False)
    assert not any("mask" in step or "bias" in step for step in steps)
    new = [step["cu_seqlens_q"].diff().tolist() for step in steps[::2]]
    assert sum(map(sum, new)) == sum(len(prompt) + NEW_TOKENS - 1 for prompt in PROMPTS)
    assert max(map(sum, new)) == BUDGET < max(map(len, PROMPTS))
    assert any(min(counts) == 1 < max(counts) for counts in new)
    assert max(new[-1]) == 1
    assert steps[-1]["block_table"].min() == -1  # it is transformers' own, so no slots were listed


@pytest.mark.parametrize("backend", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_no_step_starts_before_its_inputs_are_cleared(device, monkeypatch):
    batching = transformers.generation.continuous_batching
    processor, was_idle = batching.continuous_api.ContinuousBatchProcessor, []
    reset, prepare = processor.reset, processor.prepare_next_batch

    def reset_on_a_busy_gpu(self):
        torch.cuda._sleep(10**9)
        reset(self)

    def noting(self):
        was_idle.append(torch.cuda.default_stream().query())
        return prepare(self)

    monkeypatch.setattr(processor, "reset", reset_on_a_busy_gpu)
    monkeypatch.setattr(processor, "prepare_next_batch", noting)
    assert_same_tokens(decoders(device))
    assert was_idle[0]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mistral", {"sliding_window": 3}),
        ("gemma2", MIXED | {"sliding_window": 5, "attn_logit_softcapping": 0.5}),
        ("gpt_oss", MIXED | {"sliding_window": 5, "num_local_experts": 4}),
    ],
    ids=["window", "softcap", "sinks"],
)
def test_windows_soft_caps_and_sinks(device, kind, changes):
    # Experts in float32 wait for the GPU, so they cannot be captured.
    settings = {"use_cuda_graph": False} if kind == "gpt_oss" else {}
    assert_same_tokens(decoders(device, kind, **changes), **settings)


def test_requests_share_the_pages_of_a_prefix(device):
    prefix = PROMPTS[1][:BUDGET]
    assert_same_tokens(decoders(device), [[*prefix, 2], prefix, prefix, [*prefix, 17, 8]])


@simulated
def test_padded_steps_need_no_values_on_the_host(device, unchecked):
    """transformers pads for `torch.compile` as it does for CUDA graphs."""
    compiled = transformers.CompileConfig(backend="eager", mode=None)
    settings = {"varlen_compile_config": compiled, "decode_compile_config": compiled}
    with torch.compiler.set_stance("force_eager"):
        assert_same_tokens(decoders(device), max_requests_per_batch=4, **settings)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda"])
def test_cuda_graphs_are_replayed_by_default(device, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: replays.append(replay(x)))
    assert_same_tokens(decoders(device, num_hidden_layers=2))
    assert replays


@simulated
@pytest.mark.parametrize(
    ("kind", "message"),
    [("doge", "attention_mask was given"), ("diffllama", "does not attend to the keys and values")],
)
def test_a_model_that_would_get_wrong_tokens_is_refused(device, kind, message):
    ours, _ = decoders(device, kind, num_key_value_heads=2)
    (result,) = generate_batch(ours, PROMPTS[:1])
    assert message in result.error


@simulated
def test_other_implementations_are_left_alone(device, steps):
    _, eager = decoders(device)
    eager.set_attn_implementation("paged|eager")
    (result,) = generate_batch(eager, PROMPTS[:1])
    assert len(result.generated_tokens) == NEW_TOKENS
    assert not steps
