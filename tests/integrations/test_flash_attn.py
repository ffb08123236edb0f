"""flash-attn's functions, against what its documentation says of them."""

import math

import pytest

torch = pytest.importorskip("torch")

from numba_fa import attention, merge_attention  # noqa: E402
from numba_fa.integrations import flash_attn  # noqa: E402

from ..frameworks.torch.support import assert_trains, leaves, packed_leaves, random  # noqa: E402
from ..support import capture_into  # noqa: E402
from .flash_support import (  # noqa: E402
    assert_close,
    positional_parameters,
    put,
    rotated,
    small_tiles,
)

__all__ = ["put", "small_tiles"]

pytestmark = pytest.mark.filterwarnings("ignore:numba_fa is running in its CPU simulator")

TRAINING = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
    "alibi_slopes=None, deterministic=False, return_attn_probs=False"
)
LENGTHS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {TRAINING}",
    "flash_attn_kvpacked_func": f"q, kv, {TRAINING}",
    "flash_attn_qkvpacked_func": f"qkv, {TRAINING}",
    "flash_attn_varlen_func": (
        "q, k, v, cu_seqlens_q, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None, "
        f"{TRAINING}, block_table=None"
    ),
    "flash_attn_varlen_kvpacked_func": f"q, kv, {LENGTHS}, {TRAINING}",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {TRAINING}",
    "flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
        "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, "
        "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
        "rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False"
    ),
}


def test_names_order_and_defaults():
    assert sorted(flash_attn.__all__) == sorted([*SIGNATURES, "install"])
    for name, expected in SIGNATURES.items():
        assert positional_parameters(getattr(flash_attn, name)) == expected


# ---- Training ----


def every_option(q):
    """Positional arguments after the tensors and lengths, and their meaning."""
    slopes = torch.tensor([0.5, 0.125], device=q.device)
    meaning = {"scale": 0.3, "window": (2, 1), "softcap": 4.0, "alibi_slopes": slopes}
    return (0.0, torch.tensor(0.3, dtype=torch.float64), False, (2, 1), 4.0, slopes, True), meaning


@pytest.mark.parametrize("packs", ["", "kv", "qkv"])
def test_dense_forms(backend, torch, packs):
    q, k, v = leaves(6, 6, heads=2, kv_heads=2 if packs == "qkv" else 1, backend=backend)
    arguments, meaning = every_option(q)
    tensors = {"": lambda: (q, k, v), "kv": lambda: (q, torch.stack([k, v], 2))}.get(
        packs, lambda: [torch.stack([q, k, v], 2)]
    )()
    function = getattr(flash_attn, f"flash_attn_{packs and packs + 'packed_'}func")
    assert_trains(function(*tensors, *arguments), [q, k, v], **meaning)


@pytest.mark.parametrize("packs", ["", "kv", "qkv"])
def test_varlen_forms(backend, torch, packs):
    k_lengths = [4, 0, 2] if packs == "qkv" else [5, 1, 3]
    arrays = packed_leaves([4, 0, 2], k_lengths, backend=backend)
    q, k, v, *starts = arrays
    if packs == "qkv":
        arguments = torch.stack([q, k, v], 1), starts[0], torch.tensor(4)
    else:
        arguments = q, *([torch.stack([k, v], 1)] if packs else [k, v]), *starts, 4, 5
    function = getattr(flash_attn, f"flash_attn_varlen_{packs and packs + 'packed_'}func")
    assert_trains(function(*arguments, causal=True), arrays, causal=True)


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({}, [5, 5]),
        ({"causal": True}, [4, 5]),
        ({"window_size": (-1, 0)}, [4, 5]),
        ({"window_size": [1, -1]}, [3, 2]),
        ({"window_size": (1, 7), "causal": 1}, [2, 2]),
    ],
)
def test_how_many_keys_a_query_sees(options, seen):
    q, k = torch.zeros(1, 2, 1, 8).half(), torch.zeros(1, 5, 1, 8).half()
    _, lse, _ = flash_attn.flash_attn_func(q, k, k, return_attn_probs=True, **options)
    assert lse.exp().round().tolist() == [[seen]]


def test_attn_probs_are_the_lse_and_an_empty_tensor():
    q, k = torch.ones(1, 2, 1, 8).half(), torch.zeros(1, 1, 1, 8).half()
    out, lse, weights = flash_attn.flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
    assert lse.tolist() == [[[math.inf, 0.0]]]
    assert (out.shape, weights.shape) == (q.shape, (0,))


def test_dropout_follows_the_seed():
    q = random(1, 8, 1, 8).half()

    def dropped(seed):
        torch.manual_seed(seed)
        return flash_attn.flash_attn_func(q, q, q, 0.5)

    assert torch.equal(dropped(1), dropped(1))
    assert not torch.equal(dropped(1), dropped(2))


def test_it_compiles_to_one_graph():
    q, k, v = leaves(3, 3)

    def layer(q, k, v):
        return flash_attn.flash_attn_qkvpacked_func(torch.stack([q, k, v], 2), window_size=(1, -1))

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_trains(compiled(q, k, v), [q, k, v], window=(1, None))


# ---- Caches ----


def textbook(q, k, v, causal=False):
    """One sequence in float64: the output and the log-sum-exp."""
    q, k, v = (x.cpu().double().transpose(0, 1) for x in (q, k, v))
    k, v = (x.repeat_interleave(len(q) // len(k), 0) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if causal:
        hidden = torch.ones(scores.shape[1:], dtype=torch.bool).triu(k.shape[1] - q.shape[1] + 1)
        scores = scores.masked_fill(hidden, -math.inf)
    return (scores.softmax(-1) @ v).transpose(0, 1), scores.logsumexp(-1)


@pytest.mark.parametrize(
    ("rows", "pads", "interleaved", "causal"),
    [
        (None, None, True, True),
        ([2, 0], None, False, True),
        (None, [3, 0], True, False),
        ([1, 2], [17, 2], False, True),
    ],
)
def test_appending_with_rotary_embedding(put, rows, pads, interleaved, causal):
    q, k, v = (put(random(2, 2, heads, 64, seed=i)) for i, heads in enumerate([2, 1, 1]))
    caches, lengths = put(random(2, 3, 23, 1, 64, seed=4)), [21, 5]
    places = list(zip(rows or [0, 1], pads or [0, 0], lengths, strict=True))
    for row, pad, length in places:
        caches[:, row, :pad] = caches[:, row, length:] = math.nan
    expected, angles = caches.cpu().double(), 6 * random(23, 16, seed=5)
    inputs = [x.clone() for x in (q, k, v)]

    out, lse = flash_attn.flash_attn_with_kvcache(
        q,
        *caches,
        k,
        v,
        put(angles.cos()),
        put(angles.sin()),
        put(lengths),
        rows and put(rows),
        pads and put(pads),
        causal=causal,
        rotary_interleaved=interleaved,
        return_softmax_lse=True,
    )
    for b, (row, pad, length) in enumerate(places):
        own = angles[length : length + 2]
        expected[0, row, length : length + 2] = rotated(k[b], own, interleaved)
        expected[1, row, length : length + 2] = v[b]
        queries = rotated(q[b], own if causal else own[:1], interleaved)
        exact = textbook(queries, *expected[:, row, pad : length + 2], causal)
        assert_close(out[b], exact[0])
        assert_close(lse[b], exact[1])
    assert torch.equal(caches.isnan().cpu(), expected.isnan())
    assert_close(caches.nan_to_num(), expected.nan_to_num())
    assert all(map(torch.equal, inputs, (q, k, v)))


@pytest.mark.parametrize(("cache_seqlens", "seen"), [(None, 32), (20, 20)])
def test_one_length_for_all_or_none(put, cache_seqlens, seen):
    q, caches = put(random(1, 1, 2, 64)), put(random(2, 3, 16, 1, 64, seed=1))
    table = put([[2, 0]])
    out = flash_attn.flash_attn_with_kvcache(
        q, *caches, cache_seqlens=cache_seqlens, block_table=table, causal=True, num_splits=2
    )
    assert_close(out[0], textbook(q[0], *caches[:, [2, 0]].flatten(1, 2)[:, :seen])[0])


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("packs", ["kv", "qkv"])
def test_a_stacked_gradient_is_written_in_place(backend, packs, create_graph):
    """With `create_graph` an operator makes the parts, and only then are they copied."""
    q, k, v = leaves(3, 3, backend=backend)
    stacked = torch.stack([q, k, v][-len(packs) :], 2).detach().requires_grad_()
    function = getattr(flash_attn, f"flash_attn_{packs}packed_func")
    out = function(*[q] * (packs == "kv"), stacked, causal=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        [found] = torch.autograd.grad(out, stacked, out.detach(), create_graph=create_graph)
    copies = {"aten::cat", "aten::stack", "aten::copy_"} & {x.name for x in profile.events()}
    assert bool(copies) == create_graph
    parts = torch.autograd.grad(attention(q, k, v, causal=True), [q, k, v], out.detach())
    assert torch.equal(found, torch.stack(parts[-len(packs) :], 2))


def test_packed_queries_against_pages(put):
    q, caches = put(random(6, 2, 64)), put(random(2, 5, 16, 1, 64, seed=1))
    table, starts_q, starts_k = [[4, 0], [1, 1], [3, 2]], [0, 1, 1, 5], [0, 20, 23, 40]
    arguments = q, *caches, put(starts_q), put(starts_k), 4, 20
    out, lse, _ = flash_attn.flash_attn_varlen_func(
        *arguments, causal=True, return_attn_probs=True, block_table=put(table)
    )
    for b in 0, 2:
        rows, keys = slice(*starts_q[b : b + 2]), starts_k[b + 1] - starts_k[b]
        exact = textbook(q[rows], *caches[:, table[b]].flatten(1, 2)[:, :keys], causal=True)
        assert_close(out[rows], exact[0])
        assert_close(lse[:, rows], exact[1])
    assert not out[5].any()


def test_a_prefix_merges_with_an_empty_cache(put):
    q, k, v = put(random(3, 1, 2, 1, 64))
    prefix = attention(q, k, v, return_lse=True)
    rest = flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=0, return_softmax_lse=True)
    assert (rest[1] == math.inf).all()
    assert all(map(torch.equal, merge_attention(*zip(prefix, rest, strict=True)), prefix))


def test_a_cache_refuses_only_the_backward_pass():
    q, k, v = random(3, 1, 1, 1, 8).half()
    caches = torch.zeros(2, 1, 4, 1, 8).half()
    out = flash_attn.flash_attn_with_kvcache(q.requires_grad_(), *caches, k, v, cache_seqlens=0)
    assert torch.equal(out, v)
    with pytest.raises(RuntimeError, match="no backward pass"):
        out.mul_(2).sum().backward()


@pytest.mark.parametrize("tokens", [1, 2], ids=["fused rotary", "rotary in PyTorch"])
def test_a_decoding_step_compiles_to_one_graph(put, tokens):
    q, k, v = put(random(3, 2, tokens, 1, 64))
    caches, tables = put(random(2, 3, 7, 1, 64, seed=1)), put(random(2, 7, 16, seed=2))
    lengths, rows, pads = put([[5, 3], [2, 0], [1, 0]])

    def step(k_cache, v_cache):
        arguments = q, k_cache, v_cache, k, v, *tables, lengths, rows, pads
        return flash_attn.flash_attn_with_kvcache(*arguments)

    ours, twins = [x.clone() for x in caches], [x.clone() for x in caches]
    out = torch.compile(step, fullgraph=True, backend="aot_eager")(*ours)
    assert torch.equal(out, step(*twins))
    assert all(map(torch.equal, ours, twins))


@pytest.mark.gpu
def test_a_decoding_step_replays_in_a_cuda_graph(torch):
    q, k, v = random(3, 2, 1, 1, 64).half().cuda()
    caches, tables = random(2, 3, 23, 1, 64).half().cuda(), random(2, 23, 16).half().cuda()
    lengths, rows, pads = torch.tensor([[5, 9], [2, 0], [1, 4]]).int().cuda()

    def step(caches):
        arguments = q, *caches, k, v, *tables, lengths, rows, pads
        return flash_attn.flash_attn_with_kvcache(*arguments, causal=True)

    step(caches.clone())
    graph, twin = torch.cuda.CUDAGraph(), caches.clone()
    with capture_into(graph):
        out = step(caches)
    lengths += 7
    graph.replay()
    assert torch.equal(out, step(twin))
    assert torch.equal(caches, twin)


# ---- What cannot be honoured ----

ONES, PAIR = torch.ones(2, 4, 1, 8).half(), torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("change", "error", "names"),
    [
        ({"return_attn_probs": True, "dropout_p": 0.1}, ValueError, "return_attn_probs"),
        ({"window_size": 3}, TypeError, "window_size"),
        ({"window_size": (1.5, 0)}, TypeError, "window_size"),
        ({"causal": "top_left"}, TypeError, "causal"),
        ({"softcap": -1.0}, ValueError, "softcap"),
        ({"q": ONES.numpy()}, TypeError, "q is"),
        ({"kv": torch.stack([ONES] * 3, 2)}, ValueError, "kv is"),
    ],
)
def test_bad_training_arguments(change, error, names):
    with pytest.raises(error, match=names):
        flash_attn.flash_attn_kvpacked_func(
            **{"q": ONES, "kv": torch.stack([ONES] * 2, 2)} | change
        )


@pytest.mark.parametrize(
    ("change", "error", "names"),
    [
        ({"cache_seqlens": None}, ValueError, "cache_seqlens"),
        ({"cache_seqlens": 13}, ValueError, "cache_seqlens"),
        ({"cache_seqlens": PAIR.float()}, TypeError, "cache_seqlens"),
        ({"cache_batch_idx": PAIR[:1]}, ValueError, "cache_batch_idx"),
        ({"cache_batch_idx": 2 * PAIR}, ValueError, "cache_batch_idx"),
        ({"cache_batch_idx": 0 * PAIR}, ValueError, "cache_batch_idx"),
        ({"cache_leftpad": -PAIR}, ValueError, "cache_leftpad"),
        ({"causal": PAIR}, TypeError, "causal"),
        ({"cache_batch_idx": PAIR, "block_table": PAIR[:, None]}, ValueError, "cache_batch_idx"),
        ({"cache_leftpad": PAIR, "block_table": PAIR[:, None]}, ValueError, "cache_leftpad"),
        ({"k": None, "v": None}, ValueError, "rotary_cos"),
        ({"k": ONES[:1]}, ValueError, "k is"),
        ({"rotary_sin": None}, TypeError, "rotary_sin"),
        (dict.fromkeys(["rotary_cos", "rotary_sin"], torch.ones(15, 4)), ValueError, "rotary_cos"),
        (dict.fromkeys(["rotary_cos", "rotary_sin"], torch.ones(16, 5)), ValueError, "rotary_cos"),
    ],
)
def test_bad_cache_arguments_write_nothing(change, error, names):
    caches = torch.zeros(2, 2, 16, 1, 8).half()
    call = {"q": ONES, "k_cache": caches[0], "v_cache": caches[1], "k": ONES, "v": ONES}
    call |= {"cache_seqlens": 0, "rotary_cos": torch.ones(16, 4), "rotary_sin": torch.ones(16, 4)}
    with pytest.raises(error, match=names):
        flash_attn.flash_attn_with_kvcache(**call | change)
    assert not caches.any()
