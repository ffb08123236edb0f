"""`numba_fa.attention`, and its forms for packed batches and for caches."""

from typing import Any

from ..spec.kernel_config import KernelConfig
from ..spec.scalars import Window
from .block_summary import BlockSummary, MaskMod, add_summary
from .dispatch import Axes, Backend, dispatch
from .keywords import Causal, Precision, ScoreMod, add_elements


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    causal: Causal = False,
    window: Window | None = None,
    key_range: Any = None,
    mask: Any = None,
    bias: Any = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    block_summary: BlockSummary | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    score_mod_derivative: ScoreMod | None = None,
    deterministic: bool = False,
    layout: Axes = "bshd",
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    out_dtype: Any = None,
    precision: Precision = None,
    return_lse: bool = False,
    out: Any = None,
    stream: Any = None,
    config: KernelConfig | None = None,
    backend: Backend = "auto",
) -> Any:
    """softmax(scale * q k^T) v, without ever storing the scores.

    Args:
        q: (batch, seq_q, heads, head_dim), or (seq_q, head_dim) for one head. A CuPy, Numba,
            PyTorch, JAX or NumPy array, or any with DLPack or the CUDA array interface.
        k: (batch, seq_k, heads_kv, head_dim). `heads` must be a multiple of `heads_kv`. k and v
            have q's dtype, or are float8_e4m3fn under a q of 16 bits.
        v: (batch, seq_k, heads_kv, head_dim_v).
        scale: Any finite number. The default is 1 / sqrt(head_dim).
        causal: With True or "bottom_right", query i sees the keys up to i + seq_k - seq_q.
            With "top_left" it sees those up to i. A query that sees none gets zeros.
        window: (left, right): a query sees only so many keys before and after its diagonal key,
            which is the last that it would see if causal. None leaves a side open.
        key_range: (batch, 2) integers: the first real key of each sequence, and one past the last.
        mask: Booleans, True where a query sees a key. Broadcasts to (batch, heads, seq_q, seq_k).
        bias: Added to the scores. It broadcasts as `mask` does.
        softcap: Replace each scaled score s by softcap * tanh(s / softcap).
        alibi_slopes: (heads,) or (batch, heads). Adds -slope * |key - diagonal key| to the scores.
        sinks: (heads,) logits that join the softmax's denominator only.
        score_mod: A function (score, batch, head, q_index, k_index) -> score, compiled into the
            kernel. It comes after softcap, ALiBi and bias, and may read arrays on q's device,
            which get gradients. If q is a tensor, it may use PyTorch's operations, as may mask_mod.
        mask_mod: A function (batch, head, q_index, k_index) -> whether the query sees the key.
        block_summary: A mask or mask_mod that `numba_fa.block_summary` has already gone through.
        dropout: The probability of setting a weight to 0. The others grow to make up for it.
        seed: Decides which: 0 to 2**64 - 1, an array on q's device that holds 64 bits, or a JAX
            key. By default a new one, which for PyTorch tensors comes from PyTorch's generator.
        score_mod_derivative: For autograd and jax.grad: the derivative of score_mod by its score,
            as a function of the same arguments. By default it is worked out from score_mod.
        deterministic: For autograd and jax.grad: make the gradients the same bits on every run.
        layout: "bhsd" if heads come before tokens, in the inputs and in the result.
        q_scale, k_scale, v_scale: A stored value times its scale is the real one. Each is a number,
            or an array that broadcasts to (batch, heads_kv). They are meant for fp8.
        out_dtype: float16, bfloat16 or float32. The default is q's dtype, or bfloat16 if q is fp8.
        precision: "tf32" lets float32 products keep fewer bits, for speed.
        return_lse: Also return the log of each softmax's denominator: float32,
            (batch, heads, seq_q).
        out: An array to write the result to. It must not overlap the inputs.
        stream: The CUDA stream to run on, in place of the current stream of q's library.
        config: A choice of kernel and tile sizes. By default, the best for the problem and GPU.
        backend: "simulator" runs the kernel's source on the CPU. "auto" does so only for host
            arrays where there is no GPU.

    Returns:
        An array of q's library and device, (batch, seq_q, heads, head_dim_v);
        or that and the log-sum-exp.

    Raises:
        TypeError, ValueError: For bad arguments, before anything is launched or written.
        RuntimeError: If the GPU or one of its libraries is missing.
    """
    tensors = {"q": q, "k": k, "v": v}
    optional = {
        "key_range": key_range,
        "mask": mask,
        "bias": bias,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "out": out,
    }
    options = {
        "scale": scale,
        "causal": causal,
        "window": window,
        "softcap": softcap,
        "score_mod": score_mod,
        "mask_mod": mask_mod,
        "dropout": dropout,
        "seed": seed,
        "score_mod_derivative": score_mod_derivative,
        "deterministic": deterministic,
        "layout": layout,
        "return_lse": return_lse,
        "config": config,
        "backend": backend,
    }
    if not (q_scale is k_scale is v_scale is out_dtype is precision is None):
        add_elements(tensors, options, q_scale, k_scale, v_scale, out_dtype, precision)
    return _attend(tensors, optional, options, stream, block_summary)


def attention_varlen(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    scale: float | None = None,
    causal: Causal = False,
    window: Window | None = None,
    mask: Any = None,
    bias: Any = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    score_mod_derivative: ScoreMod | None = None,
    deterministic: bool = False,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    out_dtype: Any = None,
    precision: Precision = None,
    return_lse: bool = False,
    out: Any = None,
    stream: Any = None,
    config: KernelConfig | None = None,
    backend: Backend = "auto",
) -> Any:
    """`attention` for sequences of any lengths that follow one another, with no padding.

    Args:
        q, k, v: (total_tokens, heads, head_dim).
        cu_seqlens_q: (batch + 1,) integers, from 0 up: sequence b has the queries from entry b to
            before entry b + 1. Queries after the last sequence see no key.
        cu_seqlens_k: The same for k and v.
        max_seqlen_q, max_seqlen_k: The longest lengths, or more. They stand for seq_q and seq_k,
            so only `mask`, `bias` and `mask_mod` need them. Without those, they change nothing.

    The other keywords are those of `attention`. Positions count from each sequence's own start.

    Returns:
        (total_q, heads, head_dim_v); or that and the log-sum-exp, (heads, total_q).
    """
    tensors = {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    optional = {
        "mask": mask,
        "bias": bias,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "out": out,
    }
    options = {
        "max_seqlen_q": max_seqlen_q,
        "max_seqlen_k": max_seqlen_k,
        "scale": scale,
        "causal": causal,
        "window": window,
        "softcap": softcap,
        "score_mod": score_mod,
        "mask_mod": mask_mod,
        "dropout": dropout,
        "seed": seed,
        "score_mod_derivative": score_mod_derivative,
        "deterministic": deterministic,
        "return_lse": return_lse,
        "config": config,
        "backend": backend,
    }
    if not (q_scale is k_scale is v_scale is out_dtype is precision is None):
        add_elements(tensors, options, q_scale, k_scale, v_scale, out_dtype, precision)
    return _attend(tensors, optional, options, stream)


def attention_with_kvcache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    *,
    cache_seqlens: Any,
    k: Any = None,
    v: Any = None,
    block_table: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    max_seqlen_q: int | None = None,
    tree_mask: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    rotary_interleaved: bool = False,
    batch_invariant: bool = False,
    num_splits: int | None = None,
    scale: float | None = None,
    causal: Causal = False,
    window: Window | None = None,
    key_range: Any = None,
    mask: Any = None,
    bias: Any = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    layout: Axes = "bshd",
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    out_dtype: Any = None,
    precision: Precision = None,
    return_lse: bool = False,
    out: Any = None,
    stream: Any = None,
    config: KernelConfig | None = None,
    backend: Backend = "auto",
) -> Any:
    """`attention` over the keys in a cache, after appending any new ones to it.

    Args:
        q: (batch, seq_q, heads, head_dim), or with `cu_seqlens_q` (total_tokens, heads, head_dim).
        k_cache, v_cache: (batch, capacity, heads_kv, head_dim), or with `block_table`
            (pages, page_size, heads_kv, head_dim). A page holds any number of tokens.
        cache_seqlens: (batch,) integers: how many tokens each sequence has in the cache, before
            the new ones. It is not changed.
        k, v: (batch, new_tokens, heads_kv, head_dim), to be written into the cache in place. With
            `cu_seqlens_q` they are packed too. For an fp8 cache they may have q's dtype, and
            are then divided by their scales and rounded.
        block_table: (batch, pages_per_sequence) integers: each sequence's pages, in order.
        cu_seqlens_q: (batch + 1,) integers, from 0 up: sequence b has the queries from entry b to
            before entry b + 1. The log-sum-exp is then (heads, total_tokens).
        cu_seqlens_k: The same for the new k and v, if they are not packed as q is.
        max_seqlen_q: The most queries of a sequence. It stands for seq_q, so only `mask`, `bias`
            and `mask_mod` need it.
        tree_mask: (batch or 1, n, n) booleans: which of the last n keys each of the n queries sees.
            It sees all earlier keys.
        rotary_cos, rotary_sin: (positions, pairs). They rotate so many pairs of the columns of q
            and of the new k, at each token's position in the cache.
        rotary_interleaved: A pair is two neighbouring columns, and not one from each half.
        batch_invariant: Give a token the same bits in any batch, cache and chunk.
        num_splits: How many thread blocks share a sequence's keys. By default, enough to fill the
            GPU evenly. With a fixed number and dense queries, a sequence's bits do not depend on
            the others.

    The other keywords are those of `attention`, for which seq_k is the cache's capacity. Each
    sequence has its own diagonal.
    """
    tensors = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "cache_seqlens": cache_seqlens}
    optional = {
        "k": k,
        "v": v,
        "block_table": block_table,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "tree_mask": tree_mask,
        "rotary_cos": rotary_cos,
        "rotary_sin": rotary_sin,
        "key_range": key_range,
        "mask": mask,
        "bias": bias,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "out": out,
    }
    options = {
        "max_seqlen_q": max_seqlen_q,
        "rotary_interleaved": rotary_interleaved,
        "batch_invariant": batch_invariant,
        "num_splits": num_splits,
        "scale": scale,
        "causal": causal,
        "window": window,
        "softcap": softcap,
        "score_mod": score_mod,
        "mask_mod": mask_mod,
        "layout": layout,
        "return_lse": return_lse,
        "config": config,
        "backend": backend,
    }
    if not (q_scale is k_scale is v_scale is out_dtype is precision is None):
        add_elements(tensors, options, q_scale, k_scale, v_scale, out_dtype, precision)
    return _attend(tensors, optional, options, stream)


def _attend(
    tensors: dict[str, Any],
    optional: dict[str, Any],
    options: dict[str, Any],
    stream: Any,
    summary: BlockSummary | None = None,
) -> Any:
    for name, array in optional.items():
        if array is not None:
            tensors[name] = array
    if summary is not None:
        add_summary(tensors, options, summary)
    results = dispatch("forward", tensors, options, stream)
    if "out" in tensors:
        results = tensors["out"], *results
    return (results[0], results[1]) if options["return_lse"] else results[0]
