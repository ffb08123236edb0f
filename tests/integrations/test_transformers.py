"""Tiny random models on "numba_fa", against the same on eager attention."""

# ruff: noqa: F811
import copy

import pytest

from .torch_support import small_tiles, torch  # noqa: F401
from .transformers_support import (  # noqa: F401
    DECODER,
    SLIDING,
    assert_close,
    assert_same_generation,
    assert_same_logits,
    batch,
    calls,
    decoders,
    device,
    generate,
    gradients,
    masks_in,
    pair,
    simulated,
    transformers,
)

pytestmark = pytest.mark.usefixtures("small_tiles")


@pytest.mark.parametrize(
    ("padding", "masks"),
    [
        (None, {}),
        ("none", {}),
        ("left", {"key_range": (2, 2)}),
        ("right", {"key_range": (2, 2)}),
        ("holes", {"mask": (2, 1, 1, 6)}),
    ],
)
def test_padding_builds_no_square_mask(device, calls, padding, masks):
    assert_same_logits(decoders(device), **batch(device, padding))
    assert calls
    assert masks_in(calls) == masks


def test_gemma_4_with_heads_of_512(device, calls):
    sizes = {"global_head_dim": 512, "layer_types": ["full_attention"], "num_attention_heads": 1}
    sizes |= {"vocab_size_per_layer_input": 32, "hidden_size_per_layer_input": 8}
    assert_same_logits(
        decoders(device, "gemma4_text", **sizes), input_ids=batch(device)["input_ids"][:1]
    )
    assert calls[0][0][0].shape[-1] == 512


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
def test_generate(device, calls, padding, cache):
    assert_same_generation(decoders(device), batch(device, padding), cache_implementation=cache)
    assert len(calls) == 3
    assert set(masks_in(calls)) <= {"key_range"}


@simulated
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("window", "padding"), [(3, "holes"), (7, "left")])
def test_generate_with_a_sliding_window(device, window, padding, cache):
    models = decoders(device, "mistral", sliding_window=window)
    assert_same_generation(models, batch(device, padding), cache_implementation=cache)


@simulated
def test_generate_compiles_one_graph_for_all_steps(device):
    graphs = []

    def compiler(graph, inputs, **options):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    config = transformers.CompileConfig(fullgraph=True, backend=compiler, mode=None)
    config._compile_all_devices = True
    (ours, eager), inputs = decoders(device), batch(device, "left")
    options = {"cache_implementation": "static", "compile_config": config, "disable_compile": False}
    assert_close(generate(ours, inputs, **options).logits, generate(eager, inputs).logits)
    assert len(graphs) == 1


@pytest.mark.parametrize("backend", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_generate_replays_a_cuda_graph(device, monkeypatch):
    """As it does by default with a static cache. This one is long enough to be split."""
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: replays.append(replay(x)))
    torch.compiler.reset()
    (ours, eager), inputs = decoders(device), batch(device, "left")
    options = {"cache_implementation": "static", "max_cache_len": 1024, "disable_compile": False}
    found = generate(ours, inputs, max_new_tokens=8, **options)
    assert_close(found.logits, generate(eager, inputs, max_new_tokens=8).logits)
    assert replays


@simulated
def test_a_padded_forward_compiles(device):
    torch.compiler.reset()
    ours, eager = decoders(device)
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    assert_same_logits((compiled, eager), **batch(device, "holes"), use_cache=False)


@pytest.mark.parametrize("padding", [None, "left"])
def test_a_static_cache_hides_its_empty_slots(device, padding):
    """A prompt, then two more tokens at once, then one."""
    (ours, eager), inputs = decoders(device), batch(device, padding)
    cache, found = transformers.StaticCache(ours.config, max_cache_len=9), []
    if padding:  # it may cover the empty slots too
        padding = torch.nn.functional.pad(inputs["attention_mask"], (0, 3), value=1)
    with torch.no_grad():
        for tokens in inputs["input_ids"].split([3, 2, 1], 1):
            found.append(ours(tokens, attention_mask=padding, past_key_values=cache).logits)
        assert_close(torch.cat(found, 1)[:, 2:], eager(**inputs).logits[:, 2:])


@simulated
@pytest.mark.parametrize(("padding", "reads"), [(None, 1), ("left", 2)])
def test_padding_and_positions_are_each_read_on_the_host_once(device, padding, reads):
    model, inputs, seen = decoders(device, num_hidden_layers=2)[0], batch(device, padding), []

    class Listener(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("numpy", "item", "tolist", "__bool__", "__int__", "nonzero"):
                seen.append(function)
            return function(*args, **kwargs or {})

    with torch.no_grad(), Listener():
        model(**inputs)
    assert len(seen) == reads


@pytest.mark.parametrize(
    ("kind", "changes", "option"),
    [
        ("gemma2", {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4}, "softcap"),
        ("gpt_oss", {"num_local_experts": 1, "num_experts_per_tok": 1}, "sinks"),
    ],
)
def test_windows_with_soft_caps_and_sinks(device, calls, kind, changes, option):
    models = decoders(device, kind, **SLIDING, **changes, experts_implementation="eager")
    assert_same_logits(models, **batch(device, "left"))
    ((_, options),) = calls
    assert {option, "window", "key_range"} <= set(options)


def t5(device):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    sizes |= {"vocab_size": 32, "dropout_rate": 0.0, "decoder_start_token_id": 0}
    return pair(device, "t5", "AutoModelForSeq2SeqLM", **sizes, eos_token_id=None)


def test_t5(device):
    inputs = batch(device, "right") | {"decoder_input_ids": batch(device)["input_ids"][:, :4]}
    assert_same_logits(t5(device), torch.ones(2, 4, device=device), **inputs)


@simulated
def test_t5_generates_and_trains_its_position_bias(device):
    models, inputs = t5(device), batch(device, "right")
    assert_same_generation(models, inputs, max_new_tokens=2, cache_implementation="static")
    assert_close(*(gradients(model, inputs) for model in models))


def test_whisper(device):
    sizes = {"vocab_size": 32, "d_model": 8, "num_mel_bins": 4, "max_source_positions": 5}
    sizes |= {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
    for half in "encoder", "decoder":
        sizes |= {f"{half}_layers": 1, f"{half}_attention_heads": 1, f"{half}_ffn_dim": 8}
    models = pair(device, "whisper", "AutoModelForSpeechSeq2Seq", **sizes, init_std=0.3)
    sound, tokens = torch.randn(2, 4, 10, device=device), batch(device)["input_ids"]
    assert_same_logits(models, input_features=sound, decoder_input_ids=tokens)


@simulated
@pytest.mark.parametrize("padding", [None, "right"])
@pytest.mark.parametrize(("kind", "changes"), [("llama", {}), ("mistral", {"sliding_window": 2})])
def test_a_decoder_can_look_both_ways(device, calls, kind, changes, padding):
    assert_same_logits(decoders(device, kind, **changes), **batch(device, padding), is_causal=False)
    assert "mask" not in masks_in(calls)


@simulated
def test_a_config_that_looks_both_ways_outranks_a_causal_layer(device, calls):
    """StableLM does not pass `is_causal` on to its layers."""
    assert_same_logits(decoders(device, "stablelm", is_causal=False), **batch(device))
    assert not masks_in(calls)


@simulated
def test_a_canvas_sees_past_its_layers_window(device):
    """DiffusionGemma's decoder gets no mask, yet names the window of its cache."""
    text = DECODER | {"num_hidden_layers": 2, "global_head_dim": 8, "sliding_window": 3}
    text |= {"num_experts": 1, "top_k_experts": 1, "moe_intermediate_size": 8}
    vision = {"hidden_size": 8, "num_hidden_layers": 0, "position_embedding_size": 1}
    sizes = {"text_config": text, "vision_config": vision, "canvas_length": 6}
    tokens = batch(device)["input_ids"][:1]
    models = pair(device, "diffusion_gemma", "AutoModel", **sizes)
    assert_same_logits(models, input_ids=tokens, decoder_input_ids=tokens)


@simulated
def test_chunked_attention(device):
    sizes = {"attention_chunk_size": 3, "intermediate_size_mlp": 16, "moe_layers": []}
    assert_same_logits(decoders(device, "llama4_text", **sizes), **batch(device, "left"))


@simulated
@pytest.mark.parametrize("made_by", ["the user", "an overlay"])
def test_other_masks(device, made_by):
    models, inputs = decoders(device), batch(device)

    def mask_for(model):
        if made_by == "the user":
            return torch.linspace(-3, 3, 72).reshape(2, 1, 6, 6)
        return transformers.masking_utils.create_causal_mask(
            model.config, torch.ones(2, 6, 1), None, None, or_mask_function=lambda b, h, i, j: j < 3
        )

    with torch.no_grad():
        assert_close(*(x(**inputs, attention_mask=mask_for(x)).logits for x in models))


@simulated
@pytest.mark.parametrize("kind", ["doge", "bloom"])
def test_a_model_that_computes_with_the_mask_gets_eagers(device, kind):
    sizes = {"vocab_size": 32, "hidden_size": 16, "n_layer": 1, "n_head": 2}
    models = pair(device, kind, **sizes) if kind == "bloom" else decoders(device, kind)
    assert_same_logits(models, **batch(device, "left"))


@simulated
def test_a_model_that_reads_its_mask_as_booleans_gets_sdpas(device):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "subsampling_conv_channels": 4}
    ours, other = pair(
        device, "nemotron_asr_streaming_encoder", "AutoModel", **sizes, initializer_range=0.3
    )
    other.set_attn_implementation("sdpa")
    inputs = {"input_features": torch.randn(2, 32, ours.config.num_mel_bins)}
    inputs["attention_mask"] = (torch.arange(32) < torch.tensor([[32], [15]])).long()
    assert_same_logits((ours, other), torch.ones(2), **inputs)


@simulated
def test_a_mask_that_is_written_to_counts_as_written(device):
    models, inputs = decoders(device), batch(device)
    logits = []
    for model in models:
        embeddings = torch.ones(2, 6, 1)
        mask = transformers.masking_utils.create_causal_mask(model.config, embeddings, None, None)
        assert mask.to("cpu") is mask
        assert mask.to("meta").device == torch.device("meta")
        mask[:, :, 0] = 0
        logits.append(model(**inputs, attention_mask=mask).logits)
    assert_close(*logits)


@simulated
@pytest.mark.parametrize("queries", [1, 3])
def test_with_no_mask_the_module_and_the_keywords_decide(queries):
    module = torch.nn.Module()
    module.is_causal = True
    attend = transformers.AttentionInterface()["numba_fa"]
    q, (k, v) = torch.randn(1, 2, queries, 8), torch.randn(2, 1, 2, 5, 8)
    everything, diagonal = torch.ones(queries, 5).bool(), 5 - queries
    for options, visible in [
        ({}, everything.tril(diagonal)),
        ({"is_causal": False}, everything),
        ({"sliding_window": 2}, everything.tril(diagonal).triu(diagonal - 1)),
    ]:
        out, _ = attend(module, q, k, v, None, **options)
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible)
        assert_close(out, expected.transpose(1, 2))
        assert out.is_contiguous()


def test_gradients(device):
    inputs = batch(device, "left")
    assert_close(*(gradients(model, inputs) for model in decoders(device)))


@simulated
def test_checkpointing_repeats_the_dropout(device, calls):
    (model, _), inputs = decoders(device, attention_dropout=0.5), batch(device, "left")
    torch.manual_seed(1)
    expected = gradients(model, inputs)
    model.gradient_checkpointing_enable()
    torch.manual_seed(1)
    assert_close(gradients(model, inputs), expected)
    assert [options["dropout"] for _, options in calls] == [0.5] * 3


@simulated
def test_autocast_gives_the_inputs_one_dtype(device, calls):
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        decoders(device)[0](**batch(device))
    assert [x.dtype for x in calls[0][0]] == [torch.bfloat16] * 3


@simulated
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"output_attentions": True}, "output_attentions was given"),
        ({"head_mask": torch.ones(1, 2)}, "head_mask was given"),
        ({"indices": torch.ones(2, 6, 1)}, "indices was given"),
        ({"attention_mask": torch.ones(2, 1, 6, 5)}, r"attention_mask is \(2, 1, 6, 5\)"),
        ({"cu_seq_lens_q": torch.tensor([0, 6])}, "cu_seq_lens_k is None"),
        (dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 6])), "batch of 2"),
    ],
)
def test_refusals(device, keywords, message):
    with pytest.raises(ValueError, match=message):
        decoders(device)[0](**batch(device), **keywords)


class Layer(torch.nn.Module):
    """Of another author's model, whose eager function follows."""


def eager_attention_forward(module, query, key, value, attention_mask, gate=None, **kwargs):
    return gate, kwargs.get("temperature")


@simulated
@pytest.mark.parametrize("kind", [Layer, type("Derived", (Layer,), {"__module__": "builtins"})])
@pytest.mark.parametrize("name", ["gate", "temperature"])
def test_a_keyword_that_only_the_eager_function_knows_is_refused(kind, name):
    attend = transformers.AttentionInterface()["numba_fa"]
    q = torch.randn(1, 2, 3, 8)
    with pytest.raises(ValueError, match=f"{name} was given"):
        attend(kind(), q, q, q, None, **{name: torch.ones(2)})
    out, _ = attend(kind(), q, q, q, None, **{name: None}, num_items_in_batch=3)
    assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, q, q).transpose(1, 2))


@pytest.mark.parametrize("shape", [(2,), (1, 2, 1, 1), (2, 2, 3, 1)])
@pytest.mark.parametrize("queries", [1, 3])
def test_sinks_may_differ_for_each_query(device, shape, queries):
    attend = transformers.AttentionInterface()["numba_fa"]
    sinks = torch.randn(shape)[..., :queries, :] if len(shape) > 1 else torch.randn(shape)
    leaves = torch.randn(2, 2, queries, 8), *torch.randn(2, 2, 2, 5, 8), sinks
    leaves = q, k, v, sinks = [x.to(device).requires_grad_() for x in leaves]
    out, _ = attend(torch.nn.Module(), q, k, v, None, scaling=0.5, sinks=sinks)
    column = (sinks if sinks.ndim > 1 else sinks[:, None, None]).expand(2, 2, queries, 1)
    weights = torch.cat([q @ k.mT * 0.5, column], -1).softmax(-1)[..., :-1]
    expected = (weights @ v).transpose(1, 2)
    assert_close(out, expected)
    assert out.is_contiguous()
    assert_close(*(torch.autograd.grad(x.square().sum(), leaves) for x in (out, expected)))


@simulated
def test_a_layer_that_is_not_training_drops_nothing():
    attend = transformers.AttentionInterface()["numba_fa"]
    q, layer = torch.randn(1, 2, 3, 8), torch.nn.Module().eval()
    assert_close(attend(layer, q, q, q, None, dropout=0.5), attend(layer, q, q, q, None))


@simulated
def test_a_4d_mask_of_integers_is_refused(device):
    with pytest.raises(TypeError, match=r"attention_mask is torch\.int64"):
        decoders(device)[0](**batch(device), attention_mask=torch.ones(2, 1, 6, 6).long())


@pytest.mark.parametrize("backend", [pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("tokens", [200])
def test_bfloat16_llama_is_as_accurate_as_eager(device, tokens):
    sizes = {"hidden_size": 256, "head_dim": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
    ours, eager = (x.bfloat16() for x in decoders(device, **sizes, initializer_range=0.08))
    exact = copy.deepcopy(eager).float()
    real = torch.arange(tokens, device=device) >= torch.tensor([[0], [tokens // 3]], device=device)
    inputs = {"input_ids": torch.randint(1, 32, real.shape, device=device)}
    inputs["attention_mask"] = real.long()

    def assert_accurate(results, factor):
        found, plain, expected = (x.float() for x in results)
        assert (found - expected).norm() <= factor * (plain - expected).norm()

    with torch.no_grad():
        assert_accurate([x(**inputs).logits[real] for x in (ours, eager, exact)], 2)
        generated = generate(ours, inputs)
        # The others read the same tokens, since rounding could make them choose different ones.
        longer = torch.nn.functional.pad(real.long(), (0, 2), value=1)
        text = {"input_ids": generated.sequences[:, :-1], "attention_mask": longer}
        text["position_ids"] = (longer.cumsum(1) - 1).clamp(min=0)
        steps = [x(**text).logits[:, -3:] for x in (eager, exact)]
        assert_accurate([torch.stack(generated.logits, 1), *steps], 2)
    for results in zip(*(gradients(x, inputs).values() for x in (ours, eager, exact)), strict=True):
        assert_accurate(results, 3)
