"""FlashAttention-3's functions, against what its documentation says of them."""

import math
from itertools import pairwise

import pytest

torch = pytest.importorskip("torch")

from numba_fa import reference  # noqa: E402
from numba_fa.integrations import flash_attn_3  # noqa: E402

from ..frameworks.torch.support import assert_trains, leaves, packed_leaves, random  # noqa: E402
from ..support import assert_fault  # noqa: E402
from .flash_support import (  # noqa: E402
    assert_close,
    by_reference,
    dim,
    positional_parameters,
    put,
    rotated,
    small_tiles,
)

__all__ = ["dim", "put", "small_tiles"]

pytestmark = pytest.mark.filterwarnings("ignore:numba_fa is running in its CPU simulator")

SCALE = "softmax_scale=None, causal=False"
DESCALES = "q_descale=None, k_descale=None, v_descale=None"
WINDOW = "window_size=(-1, -1), attention_chunk=0"
TRAINING = (
    f"{SCALE}, qv=None, {DESCALES}, {WINDOW}, softcap=0.0, num_splits=1, pack_gqa=None, "
    "deterministic=False, sm_margin=0, return_attn_probs=False"
)
HINTS = "num_splits=0, pack_gqa=None, sm_margin=0"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {TRAINING}",
    "flash_attn_qkvpacked_func": (
        f"qkv, {SCALE}, {DESCALES}, {WINDOW}, softcap=0.0, deterministic=False, num_heads_q=None, "
        "sm_margin=0, return_attn_probs=False"
    ),
    "flash_attn_varlen_func": (
        "q, k, v, cu_seqlens_q, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None, "
        f"seqused_q=None, seqused_k=None, {TRAINING}"
    ),
    "flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, qv=None, rotary_cos=None, rotary_sin=None, "
        "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, page_table=None, "
        "cu_seqlens_q=None, cu_seqlens_k_new=None, max_seqlen_q=None, rotary_seqlens=None, "
        f"{DESCALES}, {SCALE}, {WINDOW}, softcap=0.0, rotary_interleaved=True, "
        f"scheduler_metadata=None, {HINTS}, return_softmax_lse=False"
    ),
    "flash_attn_combine": "out_partial, lse_partial, out=None, out_dtype=None",
    "get_scheduler_metadata": (
        "batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim, "
        "cache_seqlens, qkv_dtype=torch.bfloat16, headdim_v=None, cu_seqlens_q=None, "
        "cu_seqlens_k_new=None, cache_leftpad=None, page_size=None, max_seqlen_k_new=0, "
        f"causal=False, {WINDOW}, has_softcap=False, {HINTS}"
    ),
}


def test_names_order_and_defaults():
    assert sorted(flash_attn_3.__all__) == sorted(SIGNATURES)
    for name, expected in SIGNATURES.items():
        assert positional_parameters(getattr(flash_attn_3, name)) == expected


# ---- Training ----


@pytest.mark.parametrize("axes", [4, 5])
def test_stacked_inputs_train(backend, torch, axes):
    q, k, v = leaves(4, 4, heads=2 if axes == 4 else 1, backend=backend)
    qkv = torch.cat([q, k, v], 2) if axes == 4 else torch.stack([q, k, v], 2)
    options = {"window_size": (2, 1), "softcap": 4.0, "num_heads_q": 2, "sm_margin": 8}
    out = flash_attn_3.flash_attn_qkvpacked_func(qkv, 0.3, **options)
    assert_trains(out, [q, k, v], scale=0.3, window=(2, 1), softcap=4.0)


def test_a_row_that_sees_no_key_has_an_lse_of_minus_infinity():
    q, k = torch.ones(1, 2, 1, 8).half(), torch.zeros(1, 1, 1, 8).half()
    _, lse = flash_attn_3.flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
    assert lse.tolist() == [[[-math.inf, 0.0]]]


def test_unused_tokens_take_no_part_in_training(backend, torch):
    used = packed_leaves([2, 2], [3, 2], backend=backend)
    device, rows = used[0].device, {"q": [0, 1, 3, 4], "k": [0, 1, 2, 4, 5]}
    padded = [x.new_full((7, *x.shape[1:]), math.nan) for x in used[:3]]
    for whole, x, side in zip(padded, used, "qkk", strict=False):
        whole[rows[side]] = x
    starts, counts = torch.tensor([[0, 3, 5], [0, 4, 7]]), torch.tensor([[2, 2], [3, 2]])
    arguments = *padded, *starts.to(device), 3, 4, *counts.to(device)
    out = flash_attn_3.flash_attn_varlen_func(*arguments, causal=True)
    assert not out[2].any()
    assert_trains(out[rows["q"]], used, causal=True)


def test_using_too_many_keys_spoils_only_that_sequence(put, dim, unchecked):
    q, k, v = put(random(3, 4, 1, dim))
    starts = put([0, 2, 4])
    out = flash_attn_3.flash_attn_varlen_func(q, k, v, starts, starts, seqused_k=put([3, 1])).cpu()
    assert_fault("attention_varlen", "cu_seqlens_k")
    assert out[:2].isnan().all()
    assert_close(out[2:], v[[2, 2]])


# ---- Caches ----


def test_the_call_that_sglang_makes(put, dim):
    q, caches = put(random(4, 2, dim)), put(random(2, 9, 1, 1, dim, seed=1))
    shared = {"cache_seqlens": put([5, 2]), "cu_seqlens_q": put([0, 3, 4]), "max_seqlen_q": 3}
    shared |= {"causal": True, "sinks": put([1.0, -1.0])}
    table = put([[8, 1, 6, 3, 4], [7, 2, 0, 0, 0]])
    out, lse, *rest = flash_attn_3.flash_attn_with_kvcache(
        q=q,
        k_cache=caches[0],
        v_cache=caches[1],
        page_table=table,
        cu_seqlens_k_new=put([0, 5, 7]),
        k_descale=None,
        v_descale=None,
        return_softmax_lse=True,
        ver=3,
        **shared,
    )
    exact = by_reference(reference.attention_with_kvcache, q, *caches, block_table=table, **shared)
    assert_close(out, exact[0])
    assert_close(lse, exact[1])
    assert [x.shape for x in rest] == [(0,), (0,)]


@pytest.mark.parametrize(
    ("starts_q", "starts_k", "causal", "positions"),
    [
        ([0, 3, 4], "the same tensor", True, None),
        ([0, 3, 4], "the same tensor", False, None),
        ([0, 3, 4], [0, 1, 4], True, [4, 0]),
        ([0, 3, 4], None, True, None),
        (None, [0, 0, 4], True, None),
        (None, None, True, [0, 5]),
    ],
)
def test_appending_with_rotary_embedding(put, dim, starts_q, starts_k, causal, positions):
    """None stands for a dense batch of two tokens each. Sequence 0 has one key of padding."""
    (q, k, v), caches = put(random(3, 4, 1, dim)), put(random(2, 8, 2, 1, dim, seed=1))
    table, lengths = torch.tensor([[7, 0, 3, 2], [1, 6, 4, 5]]), [3, 2]
    angles, expected = 6 * random(8, dim // 4, seed=2), caches.cpu().double()
    cu_q = starts_q and put(starts_q)
    is_same = isinstance(starts_k, str)
    starts_k, cu_k = (starts_q, cu_q) if is_same else (starts_k, starts_k and put(starts_k))

    out = flash_attn_3.flash_attn_with_kvcache(
        q if starts_q else q.unflatten(0, (2, 2)),
        *caches,
        *(x if starts_k else x.unflatten(0, (2, 2)) for x in (k, v)),
        rotary_cos=put(angles.cos()),
        rotary_sin=put(angles.sin()),
        cache_seqlens=put(lengths),
        cache_batch_idx=put([1, 0]),
        cache_leftpad=put([1, 0]),
        page_table=put(table),
        cu_seqlens_q=cu_q,
        cu_seqlens_k_new=cu_k,
        rotary_seqlens=positions and put(positions),
        causal=causal,
    ).view_as(q)
    queries, keys = ([slice(*x) for x in pairwise(y or [0, 2, 4])] for y in (starts_q, starts_k))
    for b, (rows, new) in enumerate(zip(queries, keys, strict=True)):
        own, end = angles[(positions or lengths)[b] :], lengths[b] + len(k[new])
        tokens = expected[:, table[1 - b]].flatten(1, 2)
        tokens[0, lengths[b] : end] = rotated(k[new], own[: len(k[new])], True)
        tokens[1, lengths[b] : end] = v[new]
        expected[:, table[1 - b]] = tokens.unflatten(1, (4, 2))
        turned = rotated(q[rows], own[: len(q[rows]) if causal else 1], True)
        seen = tokens[:, None, 1 - b : end]
        exact, _ = by_reference(reference.attention, turned[None], *seen, causal=causal)
        assert_close(out[rows], exact[0])
    assert_close(caches, expected)


def test_a_packed_step_compiles_to_one_graph():
    (q, k, v), (cos, sin) = random(3, 3, 1, 8).half(), random(2, 4, 4, seed=1)
    starts, lengths = torch.tensor([0, 2, 3]), torch.tensor([1, 3])

    def step(k_cache, v_cache):
        options = {"cu_seqlens_q": starts, "cu_seqlens_k_new": starts, "causal": True}
        arguments = q, k_cache, v_cache, k, v, None, cos, sin, lengths
        return flash_attn_3.flash_attn_with_kvcache(*arguments, **options)

    ours, twins = ([random(2, 4, 1, 8, seed=i).half() for i in (2, 3)] for _ in range(2))
    out = torch.compile(step, fullgraph=True, backend="aot_eager")(*ours)
    assert torch.equal(out, step(*twins))
    assert all(map(torch.equal, ours, twins))


# ---- Combining ----


@pytest.mark.parametrize("splits", [2, 33])
def test_combining(put, splits):
    outs, lses = put(random(splits, 1, 3, 2, 8)).float(), put(random(splits, 1, 3, 2)).float()
    outs[0], lses[0] = math.nan, -math.inf
    given = torch.empty_like(outs[0]).half()
    out, lse = flash_attn_3.flash_attn_combine(outs, lses, given, torch.float16)
    exact = reference.merge_attention(list(outs.cpu().numpy()), list(lses.mT.cpu().numpy()))
    assert out is given
    assert_close(out, torch.from_numpy(exact[0]))
    assert_close(lse, torch.from_numpy(exact[1]).mT)


# ---- Descales and qv ----


def call_in_form(form, q, k, v, qv=None, **options):
    """Attend two sequences of equal lengths through one of the functions."""
    if form == "dense":
        return flash_attn_3.flash_attn_func(q, k, v, qv=qv, **options)
    if form == "cache":
        return flash_attn_3.flash_attn_with_kvcache(q, k, v, qv=qv, **options)
    steps = torch.arange(3, device=q.device, dtype=torch.int32)
    options |= {"cu_seqlens_q": q.shape[1] * steps, "seqused_k": 0 * steps[1:] + k.shape[1]}
    options |= {"block_table": steps[:2, None]} if form == "paged" else {}
    qv = None if qv is None else qv.flatten(0, 1)
    out = flash_attn_3.flash_attn_varlen_func(q.flatten(0, 1), k, v, qv=qv, **options)
    return out.unflatten(0, (2, -1))


@pytest.mark.parametrize("form", ["dense", "cache", "packed", "paged"])
def test_descales(put, form):
    """Whole q and k make each weight a power of two, which fp8 tensor cores take unrounded."""
    arrays = [put(random(2, n, 1, 16, seed=i)) for i, n in enumerate((2, 5, 5))]
    arrays[:2] = (x.round().clamp(-1, 1) for x in arrays[:2])
    arrays, scale = [x.to(torch.float8_e4m3fn) for x in arrays], 8 * math.log(2)
    factors = put([[[0.5], [2.0]], [[0.25], [0.125]], [[0.5], [0.125]]]).float()
    descales = {f"{x}_descale": factors[i] for i, x in enumerate("qkv")}
    out = call_in_form(form, *arrays, softmax_scale=scale, **descales)
    real = (x.float() * factor[..., None, None] for x, factor in zip(arrays, factors, strict=True))
    assert out.dtype == torch.bfloat16
    assert_close(out, by_reference(reference.attention, *real, scale=scale)[0])


@pytest.mark.parametrize("form", ["dense", "cache", "packed", "paged"])
def test_qv(put, form):
    q, qv, k, v = (
        put(random(2, *x, seed=sum(x))) for x in ((2, 2, 8), (2, 2, 16), (5, 1, 8), (5, 1, 16))
    )
    joined = torch.cat([q, qv], -1), torch.cat([k, v], -1)
    assert_close(call_in_form(form, q, k, v, qv), by_reference(reference.attention, *joined, v)[0])


def test_qv_appends_to_a_latent_cache_and_does_not_copy_it(put):
    cache, new, q = (
        put(random(1, 6, 1, 24)),
        put(random(1, 1, 1, 24, seed=1)),
        put(random(1, 1, 2, 24)),
    )
    (v_cache, k_cache), (v, k), (qv, rest) = (x.split([16, 8], -1) for x in (cache, new, q))
    with torch.profiler.profile(record_shapes=True) as profile:
        out = flash_attn_3.flash_attn_with_kvcache(
            rest, k_cache, v_cache, k, v, qv, cache_seqlens=5
        )
    assert sum(x.name == "aten::cat" for x in profile.events()) == 2  # the queries and new tokens
    assert torch.equal(cache[:, 5:], new)
    assert_close(out, by_reference(reference.attention, q, cache, v_cache)[0])


@pytest.mark.parametrize("form", ["adjacent qv", "separate qv", "packed k", "other starts"])
def test_an_append_over_a_shared_key_is_refused_in_every_form(put, unchecked, form):
    cache, new, q = (put(random(*x, 24, seed=sum(x))) for x in ((4, 4, 1), (2, 1, 1), (2, 1, 2)))
    (v_cache, k_cache), (v, k), (qv, rest) = (x.split([16, 8], -1) for x in (cache, new, q))
    if form != "adjacent qv":
        k_cache, v_cache = k_cache.clone(), v_cache.clone()
    step = {"k": k, "v": v, "qv": qv, "cache_seqlens": put([1, 3]), "page_table": put([[1], [1]])}
    keys = cache[1:2].clone()
    keys[0, 3] = new[1, 0]
    queries, attended = q, keys
    if "qv" not in form:
        step |= {"k": k[:, 0], "v": v[:, 0], "qv": None, "cu_seqlens_k_new": put([0, 1, 2])}
        queries, attended = rest, keys[..., 16:]
    if form == "other starts":
        rest, step["cu_seqlens_q"] = rest[:, 0], put([0, 1, 2])
    out = flash_attn_3.flash_attn_with_kvcache(rest, k_cache, v_cache, **step).view(2, 1, 2, 16)
    assert out[0].isnan().all()
    assert_fault("attention_with_kvcache", "block_table", 0)
    assert torch.equal(torch.cat([v_cache, k_cache], -1)[1:2], keys)
    assert_close(
        out[1:], by_reference(reference.attention, queries[1:], attended, keys[..., :16])[0]
    )


def test_qv_appends_nothing_if_another_argument_is_bad(put):
    q, new = put(random(1, 1, 2, 8)), put(random(1, 1, 1, 8))
    caches = put(torch.zeros(2, 1, 4, 1, 8))
    with pytest.raises(ValueError, match="sinks"):
        flash_attn_3.flash_attn_with_kvcache(
            q, *caches, new, new, q, cache_seqlens=1, sinks=put([0.0] * 3)
        )
    assert not caches.any()


# ---- What cannot be honoured ----

ONES, PAIR = torch.ones(2, 1, 1, 8).half(), torch.tensor([0, 1])
CALLS = {
    "flash_attn_func": [ONES] * 3,
    "flash_attn_qkvpacked_func": [torch.stack([ONES] * 3, 2)],
    "flash_attn_varlen_func": [ONES[0]] * 3 + [PAIR] * 2,
    "flash_attn_with_kvcache": [ONES] * 3,
}


@pytest.mark.parametrize("function", CALLS)
def test_options_that_would_change_the_result_are_refused(function):
    with pytest.raises(NotImplementedError, match="attention_chunk"):
        getattr(flash_attn_3, function)(*CALLS[function], attention_chunk=4)


@pytest.mark.parametrize(
    "change",
    [
        {"rotary_seqlens": 4 * PAIR},
        {"rotary_seqlens": -PAIR},
        {"cache_batch_idx": 2 * PAIR, "page_table": PAIR[:, None]},
        {"cu_seqlens_k_new": torch.tensor([0, 2, 1]), "k": ONES[:, 0], "v": ONES[:, 0]},
        {"cu_seqlens_q": torch.tensor([1, 1]), "q": ONES[:, 0], "k": None, "v": None},
    ],
    ids=lambda change: next(iter(change)),
)
def test_bad_cache_arguments_write_nothing(change):
    caches = torch.zeros(2, 2, 4, 1, 8).half()
    call = {"q": ONES, "k_cache": caches[0], "v_cache": caches[1], "k": ONES, "v": ONES}
    if change.get("k", ONES) is not None:
        call |= dict.fromkeys(["rotary_cos", "rotary_sin"], torch.ones(4, 4))
    with pytest.raises(ValueError, match=next(iter(change))):
        flash_attn_3.flash_attn_with_kvcache(**call | change, cache_seqlens=1)
    assert not caches.any()


def test_bad_shapes_to_split_or_combine():
    with pytest.raises(ValueError, match="num_heads_q"):
        flash_attn_3.flash_attn_qkvpacked_func(torch.ones(1, 1, 4, 8), num_heads_q=1)
    with pytest.raises(ValueError, match="lse_partial"):
        flash_attn_3.flash_attn_combine(torch.ones(2, 1, 3, 2, 8), torch.ones(2, 1, 2, 3))
