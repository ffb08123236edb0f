"""`flash_attn_varlen_func` of both drop-ins, on pages and with the keywords that vLLM passes."""

import math

import pytest

torch = pytest.importorskip("torch")

from numba_fa import reference  # noqa: E402
from numba_fa.integrations import flash_attn, flash_attn_3  # noqa: E402

from ..frameworks.torch.support import random  # noqa: E402
from ..support import assert_fault  # noqa: E402
from .flash_support import assert_close, by_reference, dim, put, small_tiles  # noqa: E402

__all__ = ["dim", "put", "small_tiles"]

pytestmark = pytest.mark.filterwarnings("ignore:numba_fa is running in its CPU simulator")

varlen = flash_attn.flash_attn_varlen_func
both = pytest.mark.parametrize("module", [flash_attn, flash_attn_3], ids=["2", "3"])


@both
def test_the_call_that_vllm_makes(put, dim, module):
    q, caches = put(random(5, 2, dim)), put(random(2, 4, 4, 1, dim, seed=1))
    slopes, sinks = put([0.5, 0.25]).float(), put([1.0, -1.0])
    shared = {"cu_seqlens_q": put([0, 4, 5]), "block_table": put([[3, 0], [1, 2]])}
    shared |= {"causal": True, "alibi_slopes": slopes, "softcap": 3.0}
    given, lengths = torch.empty_like(q), put([6, 8])
    out, lse = module.flash_attn_varlen_func(
        q=q,
        k=caches[0],
        v=caches[1],
        out=given,
        max_seqlen_q=4,
        seqused_k=lengths,
        max_seqlen_k=8,
        softmax_scale=0.2,
        window_size=[4, 0],
        scheduler_metadata=flash_attn_3.get_scheduler_metadata(2, 4, 8, 2, 1, dim, lengths),
        fa_version=3,
        q_descale=None,
        k_descale=None,
        v_descale=None,
        cp_world_size=1,
        num_splits=32,
        s_aux=sinks,
        return_softmax_lse=True,
        **shared,
    )
    meaning = {"cache_seqlens": lengths, "scale": 0.2, "window": (4, 0), "sinks": sinks}
    exact = by_reference(reference.attention_with_kvcache, q, *caches, **shared, **meaning)
    assert out is given
    assert_close(out, exact[0])
    assert_close(lse, exact[1])


def test_used_keys_of_a_padded_batch(put, dim):
    q, (k, v) = put(random(3, 1, dim)), put(random(2, 2, 4, 1, dim, seed=1))
    k[0, 3:] = v[1] = math.nan
    options = {"seqused_k": put([3, 0]), "window_size": None, "return_softmax_lse": True}
    slopes = put([[0.5], [0.125]]).float()
    out, lse = varlen(q, k, v, put([0, 2, 3]), alibi_slopes=slopes, **options)
    used = q[None, :2], k[:1, :3], v[:1, :3]
    exact = by_reference(reference.attention, *used, alibi_slopes=slopes[0])
    assert_close(out[:2], exact[0][0])
    assert (out[2].any(), lse[0, 2]) == (False, math.inf)


def test_a_single_token_beside_a_prompt_reads_only_its_window(put, dim):
    """The hints are too small, and the unused pages hold NaN or do not exist."""
    q, caches = put(random(21, 1, dim)), put(random(2, 5, 16, 1, dim, seed=1))
    caches[:, 2:4] = math.nan
    arguments = q, *caches, put([0, 20, 21, 21]), put([0, 20, 60, 64]), 2, 3
    table = put([[0, 1, -1], [2, 3, 4], [9, 9, 9]])
    out = varlen(*arguments, causal=True, window_size=(7, 0), block_table=table)
    prompt = caches[:, None, :2].flatten(2, 3)[:, :, :20]
    exact, _ = by_reference(reference.attention, q[None, :20], *prompt, window=(7, 0))
    assert_close(out[:20], exact[0])
    assert_close(
        out[20:], by_reference(reference.attention, q[None, 20:], *caches[:, 4:, :8])[0][0]
    )


@pytest.mark.parametrize(
    ("starts_q", "starts_k", "bad_rows", "argument"),
    [
        ([0, 1, 2, 3], [1, 3, 5, 7], [0], "cache_seqlens"),
        ([0, 1, 2, 3], [0, 2, 4, 3], [2], "cache_seqlens"),
        ([0, 1, 2, 3], [0, 2, 4, 9], [2], "cache_seqlens"),
        ([0, 1, 1, 3], [0, 2, 1, 3], [1, 2], "cache_seqlens"),
        ([0, 1, 99, 3], [0, 2, 4, 6], [1, 2], "cu_seqlens_q"),
    ],
)
def test_bad_starts_on_the_device(put, dim, unchecked, starts_q, starts_k, bad_rows, argument):
    q, caches = put(random(3, 1, dim)), put(random(2, 3, 4, 1, dim, seed=1))
    out = varlen(q, *caches, put(starts_q), put(starts_k), block_table=put([[0], [1], [2]])).cpu()
    assert_fault("attention_with_kvcache", argument)
    assert out.isnan().flatten(1).all(1).tolist() == [row in bad_rows for row in range(3)]


ONES, PAIR = torch.ones(2, 1, 8).half(), torch.tensor([0, 1])
PAGED = {"q": ONES, "k": ONES[None], "v": ONES[None], "block_table": PAIR[None, :1]}
PAGED |= {"cu_seqlens_q": 2 * PAIR, "cu_seqlens_k": 2 * PAIR}


@both
def test_pages_refuse_only_the_backward_pass(module):
    q, given = ONES.clone().requires_grad_(), torch.zeros_like(ONES)
    module.flash_attn_varlen_func(**PAGED | {"q": q}, out=given)
    assert torch.equal(given, ONES)
    with pytest.raises(RuntimeError, match="no backward pass"):
        given.sum().backward()


def test_a_paged_call_compiles_to_one_graph():
    def layer(q, out):
        return varlen(**PAGED | {"q": q}, out=out, fa_version=2, return_softmax_lse=True)

    q, given = ONES.clone().requires_grad_(), torch.zeros_like(ONES)
    with torch.no_grad():
        _, lse = torch.compile(layer, fullgraph=True, backend="aot_eager")(q, given)
    assert torch.equal(given, ONES)
    assert_close(lse, torch.full((1, 2), math.sqrt(8) + math.log(2)))


@both
@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"dropout_p": 0.1}, ValueError),
        ({"cu_seqlens_q": 5 * PAIR}, ValueError),
        ({"cu_seqlens_k": 1 + PAIR}, ValueError),
        ({"cu_seqlens_k": -PAIR}, ValueError),
        ({"cu_seqlens_k": None}, ValueError),
        ({"seqused_k": 3 + PAIR[:1]}, ValueError),
        ({"seqused_k": PAIR}, ValueError),
        ({"seqused_k": 3 + PAIR[:1], "k": ONES, "v": ONES, "block_table": None}, ValueError),
        ({"out": ONES[:1].clone()}, ValueError),
        ({"out": ONES.float(), "q": ONES.clone().requires_grad_()}, ValueError),
        ({"num_splits": -1}, ValueError),
        ({"k_descale": torch.ones(1, 1), "q_v": ONES}, NotImplementedError),
        ({"cp_world_size": 2}, NotImplementedError),
        ({"sliding_window": 2}, TypeError),
    ],
)
def test_bad_arguments(module, change, error):
    with pytest.raises(error, match=next(iter(change))):
        module.flash_attn_varlen_func(**PAGED | change)
