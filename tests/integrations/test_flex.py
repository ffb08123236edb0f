"""`flex_attention`, on attn-gym's examples and on masks made of block indices."""

import inspect

import pytest

from .torch_support import choose_backend, small_tiles, torch  # noqa: F401

# isort: split
from torch.nn.attention import flex_attention as pytorchs
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask

import numba_fa
from numba_fa.integrations import flex
from numba_fa.integrations.flex import flex_attention

pytestmark = pytest.mark.usefixtures("small_tiles")
simulated = pytest.mark.parametrize("backend", ["simulator"])

TOKENS = 16


@pytest.fixture(autouse=True)
def calls(torch, backend, monkeypatch):
    torch.manual_seed(0)
    with torch.device("cuda" if backend == "cuda" else "cpu"):
        yield choose_backend(monkeypatch, flex, backend)


def leaves(queries=TOKENS, keys=TOKENS, batch=1, heads=2):
    return [torch.randn(batch, heads, n, 4).requires_grad_() for n in (queries, keys, keys)]


def formula(q, k, v, score_mod=None, visible=None):
    """FlexAttention's eager formula, which unlike PyTorch's function has gradients on a CPU."""
    scores = q @ k.mT / 2
    if score_mod:
        with torch._dynamo._trace_wrapped_higher_order_op.TransformGetItemToIndex():
            mapped = pytorchs._vmap_for_bhqkv(score_mod, prefix=(0,))
            scores = mapped(scores, *map(torch.arange, scores.shape))
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    return torch._safe_softmax(scores, -1) @ v


def assert_trains_alike(found, expected, inputs):
    results = [(x, *torch.autograd.grad(x.sin().sum(), inputs)) for x in (found, expected)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def offsets():
    return torch.tensor([0, 5, 6, 16], dtype=torch.int32)


MASKS = {
    "causal": lambda gym: gym.causal_mask,
    "batchify": lambda gym: gym.batchify_mask_mod(gym.causal_mask, 5),
    "block diffusion": lambda gym: gym.generate_block_diffusion_mask(8, 2),
    "dilated": lambda gym: gym.generate_dilated_sliding_window(5, 2),
    "documents": lambda gym: gym.generate_doc_mask_mod(gym.generate_sliding_window(3), offsets()),
    "packed causal": lambda gym: gym.generate_packed_causal_doc_mask_mod(offsets()),
    "flamingo": lambda gym: gym.generate_vision_cross_attention_mask_mod(
        torch.tensor([[0, 6], [4, 13]]), 8
    ),
    "global": lambda gym: gym.generate_global_sliding_window(2, torch.arange(TOKENS) % 7 == 0),
    "tree": lambda gym: gym.generate_jetspec_tree_causal_mask_mod(3, torch.rand(16, 16) > 0.5),
    "jetspec training": lambda gym: gym.generate_jetspec_training_mask_mod(3, 4),
    "natten": lambda gym: gym.generate_natten(4, 4, 3, 3),
    "tiled natten": lambda gym: gym.generate_tiled_natten(4, 4, 3, 3, 2, 2),
    "morton natten": lambda gym: gym.generate_morton_natten(4, 4, 3, 3),
    "prefix": lambda gym: gym.generate_prefix_lm_mask(5),
    "shared prefix": lambda gym: gym.generate_shared_prefix_mask_mod(
        offsets(), torch.tensor([0, 0, 1])
    ),
    "window": lambda gym: gym.generate_sliding_window(3),
    "sta 2d": lambda gym: gym.generate_sta_mask_mod_2d((2, 6), (2, 4), (1, 2), 3),
    "sta 3d": lambda gym: gym.generate_sta_mask_mod_3d((2, 2, 4), (1, 2, 2), (1, 1, 2)),
    "spatial": lambda gym: gym.generate_spatial_head_mask_mod(2, 2, 3, 1, True, 2),
    "temporal": lambda gym: gym.generate_temporal_head_mask_mod(2, 2, 7, 1),
    "vsa": lambda gym: gym.generate_vsa_mask_mod(
        torch.randint(4, (1, 2, 4, 2)), 4, torch.tensor([4, 2, 3, 4])
    ),
}


@pytest.fixture(params=["eager", "compiled"])
def attend(request):
    torch._dynamo.reset()
    if request.param == "eager":
        return flex_attention
    return torch.compile(flex_attention, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("name", MASKS)
def test_attn_gyms_masks(name, attend):
    mask_mod, inputs = MASKS[name](pytest.importorskip("attn_gym.masks")), leaves()
    sizes = 1, 2, TOKENS, TOKENS, inputs[0].device
    found = attend(*inputs, block_mask=create_block_mask(mask_mod, *sizes, BLOCK_SIZE=4))
    assert_trains_alike(found, formula(*inputs, visible=create_mask(mask_mod, *sizes)), inputs)


@simulated
@pytest.mark.parametrize("name", ["causal", "vsa"])
def test_attn_gyms_block_masks(name, attend):
    gym, inputs = pytest.importorskip(f"attn_gym.masks.{name}"), leaves()
    if name == "causal":
        mask_mod = gym.causal_mask
        block_mask = gym.create_causal_block_mask_fast(None, None, TOKENS, TOKENS, "cpu", 4)
    else:  # its lists choose the blocks, and its own function only hides their padding
        choice = torch.rand(1, 2, 4, 4).topk(2).indices, 4
        sizes = torch.tensor([4, 2, 3, 4])
        mask_mod = gym.generate_vsa_mask_mod(*choice, sizes)
        block_mask = gym.create_vsa_block_mask(*choice, 4, sizes)
    expected = formula(*inputs, visible=create_mask(mask_mod, 1, 2, TOKENS, TOKENS, "cpu"))
    assert_trains_alike(attend(*inputs, block_mask=block_mask), expected, inputs)


def integers(high, *more):
    return torch.randint(high, (1, TOKENS, TOKENS, *more))


MODS = {
    "activation": (lambda gym: gym.generate_activation_score_mod(), []),
    "alibi": (lambda gym: gym.generate_alibi_bias(2), []),
    "soft cap": (lambda gym: gym.generate_tanh_softcap(2), []),
    "approximate soft cap": (lambda gym: gym.generate_tanh_softcap(2, approx=True), []),
    "sandwich": (lambda gym: gym.generate_sandwich_bias(2, 16, 8, torch.get_default_device()), []),
    "spatial": (lambda gym, x: gym.generate_graphormer_spatial_bias(x, integers(5)), [(2, 5)]),
    "edges": (
        lambda gym, x: gym.generate_graphormer_edge_bias(x, integers(4, 3), integers(4)),
        [(2, 3, 4)],
    ),
    "latent": (
        lambda gym, q, k: gym.generate_mla_rope_score_mod(q, k, 2, 0.5),
        [(1, 2, TOKENS, 3), (1, 1, TOKENS, 3)],
    ),
}


@pytest.mark.parametrize("name", MODS)
def test_attn_gyms_score_functions(name, attend):
    (make, shapes), gym, inputs = MODS[name], pytest.importorskip("attn_gym.mods"), leaves()
    learned = [torch.randn(shape).requires_grad_() for shape in shapes]
    score_mod = make(gym, *learned)
    found = attend(*inputs, score_mod)
    if name == "approximate soft cap":  # only PyTorch's compiler can map its operator
        score_mod = gym.generate_tanh_softcap(2)
    if name == "latent":  # and only it can differentiate a row of a table
        bias = 0.5 * learned[0] @ learned[1].mT
        score_mod = lambda s, b, h, i, j: s + bias[b, h, i, j]  # noqa: E731
    assert_trains_alike(found, formula(*inputs, score_mod), inputs + learned)


@simulated
def test_it_has_pytorchs_signature_and_results():
    ours, theirs = (
        inspect.signature(x).parameters for x in (flex_attention, pytorchs.flex_attention)
    )
    assert all(
        (x.kind, x.default) == (ours[x.name].kind, ours[x.name].default) for x in theirs.values()
    )
    assert [*ours][: len(theirs)] == [*theirs]

    q, (k, v) = torch.randn(2, 6, 4, 4).transpose(1, 2), torch.randn(2, 1, 2, 9, 4)
    mask = create_block_mask(lambda b, h, i, j: i > j + b, 2, None, 6, 9, "cpu")
    arguments = q, k, v, lambda s, b, h, i, j: s * (h + 1), mask, 0.3, True
    out, lse = flex_attention(*arguments, return_lse=True)
    torch.testing.assert_close(out, pytorchs.flex_attention(*arguments))
    assert out.stride() == q.stride()
    assert lse.isneginf()[:, 0].tolist() == [[i <= b for i in range(6)] for b in range(2)]


def listed(kinds, kind):
    chosen = (kinds == kind).int()
    return chosen.sum(-1).int(), chosen.argsort(descending=True).int()


@pytest.mark.parametrize("sizes", [(64, 32), (24, 20), (66, 48)])
def test_block_lists_decide_and_no_kernel_goes_through_the_mask(sizes, monkeypatch):
    monkeypatch.setattr(numba_fa.plan.summaries, "_summary_launches", None)
    inputs, lengths = leaves(70, 100, heads=1), (70, 100)
    shape = [-(-n // size) for n, size in zip(lengths, sizes, strict=True)]
    kinds = (torch.arange(shape[0] * shape[1]).view(1, 1, *shape) * 2 // 3 + 1) % 3
    mask = BlockMask.from_kv_blocks(
        *listed(kinds, 1), *listed(kinds, 2), sizes, lambda b, h, i, j: j % 3 == 0, lengths
    )
    each = kinds.repeat_interleave(sizes[0], 2).repeat_interleave(sizes[1], 3)[..., :70, :100]
    visible = (each == 2) | ((each == 1) & (torch.arange(100) % 3 == 0))
    found = flex_attention(*inputs, block_mask=mask)
    assert_trains_alike(found, formula(*inputs, visible=visible), inputs)


def test_blocks_that_are_far_apart():
    inputs, kinds = leaves(2, 4200, heads=1), torch.zeros(1, 1, 1, 33, dtype=torch.int32)
    kinds[..., 0], kinds[..., 25], kinds[..., 32] = 1, 1, 2
    mask = BlockMask.from_kv_blocks(
        *listed(kinds, 1), *listed(kinds, 2), 128, lambda b, h, i, j: j % 128 < 3, (2, 4200)
    )
    keys = torch.arange(4200)
    visible = (keys >= 4096) | (keys % 3200 < 3)
    found = flex_attention(*(x.detach() for x in inputs), block_mask=mask)
    torch.testing.assert_close(found, formula(*inputs, visible=visible))


@pytest.mark.parametrize("heads", [None, 4])
def test_one_query_of_grouped_heads(backend, heads, monkeypatch):
    """With `H=None`, the lists of one head serve them all."""
    monkeypatch.setattr(
        flex, "attention", lambda *x, **y: numba_fa.attention(*x, **y, backend=backend)
    )
    q, (k, v) = torch.randn(1, 4, 1, 4), torch.randn(2, 1, 1, 70, 4)

    def mask_mod(b, h, i, j):
        return j > (20 * h if heads else 40)

    mask = create_block_mask(mask_mod, None, heads, 1, 70, q.device, BLOCK_SIZE=32)
    expected = formula(q, k, v, visible=create_mask(mask_mod, 1, 4, 1, 70, q.device))
    torch.testing.assert_close(flex_attention(q, k, v, None, mask, enable_gqa=True), expected)


def test_a_block_mask_may_change_between_calls():
    inputs, first = leaves(4, 8), torch.tensor([0])
    mask = BlockMask.from_kv_blocks(
        torch.ones(1, 1, 1).int(), torch.tensor([[[[0, 1]]]]).int(), BLOCK_SIZE=4
    )
    mask.mask_mod = lambda b, h, i, j: j >= first[0]
    with torch.inference_mode():
        flex_attention(*inputs, block_mask=mask)
    for block, start in (0, 0), (1, 0), (1, 6):
        if block:
            mask.kv_indices[..., 0], first[0] = block, start
        visible = (torch.arange(8) // 4 == block) & (torch.arange(8) >= start)
        found = flex_attention(*inputs, block_mask=mask)
        assert_trains_alike(found, formula(*inputs, visible=visible), inputs)


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_it_runs_inside_a_compiled_model(compiler):
    qkv, table = torch.stack(leaves()), torch.randn(TOKENS, requires_grad=True)
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, TOKENS, TOKENS, qkv.device)

    def model(qkv):
        doubled = 2 * table
        return flex_attention(*(qkv + 1), lambda s, b, h, i, j: s + doubled[j].sin(), mask) * 2

    torch._dynamo.reset()
    found = torch.compile(model, backend=compiler, fullgraph=True)(qkv)
    assert_trains_alike(found, model(qkv), [qkv, table])


@simulated
def test_a_compiled_graph_follows_new_lengths_and_captured_values():
    torch._dynamo.reset()
    counter = pytest.importorskip("torch._dynamo.testing").CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(flex_attention, backend=counter, fullgraph=True)

    def check(tokens, reach):
        inputs, table = leaves(tokens, tokens), torch.randn(tokens, requires_grad=True)
        visible = torch.rand(tokens, tokens) > 0.3

        def score_mod(s, b, h, i, j):
            return s + table[j] * (i - j < reach)

        sizes = None, None, tokens, tokens, "cpu", 4
        mask = create_block_mask(lambda b, h, i, j: visible[i, j], *sizes)
        found = compiled(*inputs, score_mod, mask)
        assert_trains_alike(found, formula(*inputs, score_mod, visible), [*inputs, table])

    for tokens, reach in (9, 2), (10, 3), (11, 5), (12, 4):
        check(tokens, reach)
    assert counter.frame_count == 2  # one for the first sizes, and one for any


@simulated
@pytest.mark.parametrize("learner", range(4))
def test_a_compiled_function_keeps_its_own_derivative(learner):
    class StraightThrough(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x.round())
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, gradient: gradient)

    inputs = [x.detach() for x in (*leaves(), torch.randn(TOKENS))]
    inputs[learner].requires_grad_()
    *qkv, table = inputs
    arguments = *qkv, lambda s, b, h, i, j: StraightThrough.apply(s + table[j])
    torch._dynamo.reset()
    found = torch.compile(flex_attention, backend="aot_eager", fullgraph=True)(*arguments)
    assert_trains_alike(found, flex_attention(*arguments), inputs[learner])


@simulated
def test_a_compiled_function_that_no_kernel_can_run_names_its_line():
    def score_mod(s, b, h, i, j):
        return s + torch.special.airy_ai(s.detach())

    torch._dynamo.reset()
    compiled = torch.compile(flex_attention, backend="aot_eager", fullgraph=True)
    with pytest.raises(TypeError, match=r"(?s)test_flex.py.*airy_ai\(s.detach"):
        compiled(*leaves(), score_mod)


@simulated
def test_a_compiled_graph_follows_a_captured_float():
    def model(q, k, v, cap):
        return flex_attention(q, k, v, lambda s, b, h, i, j: cap * torch.tanh(s / cap))

    torch._dynamo.reset()
    compiled, inputs = torch.compile(model, backend="aot_eager", fullgraph=True), leaves(4, 4)
    for cap in 0.5, 0.7:
        assert_trains_alike(compiled(*inputs, cap), model(*inputs, cap), inputs)


@simulated
def test_a_function_that_dynamo_cannot_trace_breaks_the_graph_and_still_counts():
    def model(*inputs):
        return flex_attention(*inputs, lambda s, b, h, i, j: s if i > j else 3 * s)

    torch._dynamo.reset()
    inputs = leaves(4, 4)
    assert_trains_alike(torch.compile(model, backend="aot_eager")(*inputs), model(*inputs), inputs)


@simulated
def test_a_graph_with_a_function_is_not_exported():
    class Model(torch.nn.Module):
        def forward(self, *inputs):
            return flex_attention(*inputs, lambda s, b, h, i, j: s + j)

    with pytest.raises(Exception, match="exported graph cannot hold"):
        torch.export.export(Model(), tuple(leaves(4, 4)), strict=True)


@simulated
def test_bad_arguments_are_refused():
    q, k, v = leaves()
    mask = create_block_mask(lambda b, h, i, j: i >= j, 3, None, TOKENS, TOKENS, "cpu")
    for call, message in [
        (lambda: flex_attention(q, k[:, :1], v[:, :1]), "enable_gqa=True"),
        (lambda: flex_attention(q[0], k, v), "query is .*4 axes"),
        (lambda: flex_attention(q, k, v, None, torch.ones(16, 16)), "pass a BlockMask"),
        (lambda: flex_attention(q[:, :, :3], k, v, None, mask), r"made for the lengths \(16, 16\)"),
        (lambda: flex_attention(q, k, v, None, mask), r"counts of \(3, 1, 1\)"),
        (lambda: flex_attention(q, k, v, return_aux=pytorchs.AuxRequest(True, True)), "max_scores"),
    ]:
        with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
            call()


def test_a_module_is_a_score_function(attend):
    class Relative(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(2 * TOKENS, 2)

        def forward(self, s, b, h, i, j):
            return s + self.table.weight[i - j + TOKENS, h]

    module, inputs = Relative(), leaves()
    expected = formula(*inputs, module.forward)
    assert_trains_alike(attend(*inputs, module), expected, [*inputs, module.table.weight])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_conversion_to_fewer_bits_rounds(attend, dtype):
    def score_mod(s, b, h, i, j):
        return s + ((j + 4096).to(dtype).float() - 4096) / 8

    inputs = leaves()
    assert_trains_alike(attend(*inputs, score_mod), formula(*inputs, score_mod), inputs)


def test_operators_that_python_has_too_keep_pytorchs_meaning(attend):
    small, inputs = torch.randint(9, (TOKENS,), dtype=torch.uint8), leaves()

    def score_mod(s, b, h, i, j):
        return s * ((i > j) + (j > 1)) + (small[i] - small[j]) / 100 + 1 / (1 + 1 / abs(i - j))

    def mask_mod(b, h, i, j):
        return (i >= j) + (j < 3)

    sizes = 1, 2, TOKENS, TOKENS, inputs[0].device
    found = attend(*inputs, score_mod, create_block_mask(mask_mod, *sizes))
    assert_trains_alike(found, formula(*inputs, score_mod, create_mask(mask_mod, *sizes)), inputs)


def test_a_callable_object_reads_a_dict_at_each_call():
    class Biased:
        def __init__(self):
            self.settings = {"table": torch.randn(TOKENS, requires_grad=True), "reach": 2}

        def __call__(self, s, b, h, i, j):
            return s + self.settings["table"][j] * (i - j < self.settings["reach"])

    biased, inputs = Biased(), leaves()
    for biased.settings["reach"] in 2, 5:
        found, expected = flex_attention(*inputs, biased), formula(*inputs, biased)
        assert_trains_alike(found, expected, [*inputs, biased.settings["table"]])
