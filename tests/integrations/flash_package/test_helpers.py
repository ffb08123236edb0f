"""What other libraries import from flash-attn beside its attention functions."""

import pytest

from ..flash_support import assert_close, dim, put, rotated, small_tiles, torch  # noqa: F401

# isort: split
from numba_fa.integrations import flash_attn
from numba_fa.integrations.flash_package import padding, passes
from numba_fa.integrations.flash_package.rotary import apply_rotary_emb


def test_unpadding_and_padding_are_inverses():
    x = torch.arange(1.0, 9.0).view(2, 4, 1).requires_grad_()
    mask, unused = torch.tensor([[[0, 1, 1, 0], [1, 0, 0, 0]], [[0, 0, 0, 1], [0, 0, 0, 0]]])
    packed, indices, starts, longest, used = padding.unpad_input(x, mask, unused)
    assert [y.flatten().tolist() for y in (packed, starts, used)] == [
        [2, 3, 4, 5],
        [0, 3, 4],
        [2, 1],
    ]
    assert (longest, starts.dtype, used.dtype) == (3, torch.int32, torch.int32)
    again, kept = padding.pad_input(packed, indices, 2, 4), (mask + unused)[..., None]
    assert torch.equal(again, x * kept)
    assert torch.equal(torch.autograd.grad(again.sum(), x)[0], kept)
    with pytest.raises(ValueError, match=r"the mask is \(4, 2\)"):
        padding.unpad_input(x, mask.T)


def test_rows_of_several_sequences_are_unpadded():
    x, lengths = torch.arange(8).view(2, 4), torch.tensor([[1, 2, 0, 0], [2, 0, 0, 0]])
    packed, _, starts, longest = padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (packed.tolist(), starts.tolist(), longest) == ([0, 1, 2, 4, 5], [0, 1, 3, 5], 2)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding_dense_packed_and_in_place(interleaved):
    torch.manual_seed(0)
    x, angles = torch.randn(2, 3, 2, 6), torch.rand(5, 2).double()
    tables, offsets = (angles.cos(), angles.sin(), interleaved), torch.tensor([2, 0])
    expected = torch.stack(
        [rotated(x[i], angles[n : n + 3], interleaved) for i, n in enumerate(offsets)]
    )
    assert_close(apply_rotary_emb(x, *tables, seqlen_offsets=offsets), expected)
    packed = apply_rotary_emb(x.flatten(0, 1), *tables, False, offsets, torch.tensor([0, 3, 6]), 3)
    assert_close(packed, expected.flatten(0, 1))
    assert apply_rotary_emb(x, *tables, inplace=True, seqlen_offsets=2) is x
    assert_close(x[0], expected[0])


def test_a_position_past_the_rotary_tables_is_loud():
    x, table = torch.ones(1, 3, 1, 2), torch.ones(4, 1)
    with pytest.raises(ValueError, match="cos has 4 rows"):
        apply_rotary_emb(x, table, table, seqlen_offsets=2)
    found = apply_rotary_emb(x, table, table, seqlen_offsets=torch.tensor([2]))
    assert found.isnan().all(-1).flatten().tolist() == [False, False, True]


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_separate_passes_equal_autograd(put, dim, is_packed):  # noqa: F811
    """The first two queries see no key, so their lse is +inf."""
    torch.manual_seed(0)
    q, k, v, dout = (put(torch.randn(1, n, 2, dim)).requires_grad_() for n in (5, 3, 3, 5))
    expected = flash_attn.flash_attn_func(q, k, v, 0.0, 0.3, True, (1, -1), 2.0)
    expected = expected, *torch.autograd.grad(expected, (q, k, v), dout)
    forward, backward, packing = passes._flash_attn_forward, passes._flash_attn_backward, ()
    if is_packed:
        forward, backward = passes._flash_attn_varlen_forward, passes._flash_attn_varlen_backward
        q, k, v, dout, packing = q[0], k[0], v[0], dout[0], (put([0, 5]), put([0, 3]), 5, 3)
    options = *packing, 0.0, 0.3, True, 1, -1, 2.0, None, False
    out, lse, _, state = forward(q, k, v, *options)
    gradients = [torch.empty_like(x) for x in (q, k, v)]
    delta = backward(dout, q, k, v, out, lse, *gradients, *options, state)
    assert lse[..., :2].isposinf().all()
    assert delta.shape == lse.shape
    for ours, autograds in zip((out, *gradients), expected, strict=True):
        assert_close(ours.view_as(autograds), autograds)


def test_the_rng_state_carries_dropout_to_the_backward_pass(put, dim):  # noqa: F811
    zeros, identity = put(torch.zeros(1, dim, 1, dim)), put(torch.eye(dim)[None, :, None])
    options, dv = (0.5, None, False, -1, -1, 0.0, None, False), torch.empty_like(identity)
    out, lse, _, state = passes._flash_attn_forward(zeros, zeros, identity, *options)
    arguments = identity, zeros, zeros, identity, out, lse, None, None, dv, *options
    passes._flash_attn_backward(*arguments, state)
    assert (out == 0).any()
    assert_close(dv, out.transpose(1, 3))
    with pytest.raises(ValueError, match="rng_state is None"):
        passes._flash_attn_backward(*arguments)


def test_the_packed_forward_pass_reads_pages(put, dim):  # noqa: F811
    q, k, v = (put(torch.randn(*shape, 1, dim)) for shape in ([2], [2, 4], [2, 4]))
    packing, table = (put([0, 2]), put([0, 6]), 2, 6), put([[1, 0]])
    found = passes._flash_attn_varlen_forward(q, k, v, *packing, 0.0, None, True, block_table=table)
    k, v = (x.flip(0).flatten(0, 1)[None, :6] for x in (k, v))
    assert_close(found[0], flash_attn.flash_attn_func(q[None], k, v, causal=True)[0])
