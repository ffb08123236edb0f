"""`scaled_dot_product_attention`, against PyTorch's own."""

import inspect

import pytest

from .torch_support import choose_backend, small_tiles, torch  # noqa: F401

# isort: split
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from numba_fa.integrations import jagged as jagged_integration
from numba_fa.integrations import torch as integration
from numba_fa.integrations.torch import scaled_dot_product_attention as ours

pytestmark = pytest.mark.usefixtures("small_tiles")

theirs = torch.nn.functional.scaled_dot_product_attention
simulated = pytest.mark.parametrize("backend", ["simulator"])


@pytest.fixture(autouse=True)
def calls(torch, backend, monkeypatch):
    torch.manual_seed(0)
    choose_backend(monkeypatch, jagged_integration, backend)
    return choose_backend(monkeypatch, integration, backend)


def tensors(backend, q=(1, 2), k=None, v=None, dtype=torch.float32):
    """3 queries and 5 keys, with these leading axes."""
    k = q if k is None else k
    v = k if v is None else v
    device, width = ("cuda", 16) if backend == "cuda" else ("cpu", 4)
    shapes = (*q, 3, width), (*k, 5, width), (*v, 5, width)
    return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


def assert_agrees(*arguments, function=ours, **options):
    """In the result, and in the gradient of each argument that needs one."""
    leaves = [x for x in arguments if getattr(x, "requires_grad", False)]
    found = function(*arguments, **options)
    with sdpa_kernel(SDPBackend.MATH):
        expected = theirs(*arguments, **options)
    torch.testing.assert_close(found, expected)
    if leaves:
        upstream = torch.randn_like(expected)
        gradients = (torch.autograd.grad(x, leaves, upstream) for x in (found, expected))
        torch.testing.assert_close(*gradients)
    return found


@simulated
def test_it_has_pytorchs_signature():
    parameters = inspect.signature(ours).parameters.values()
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    assert [(x.name, x.kind == x.KEYWORD_ONLY) for x in parameters] == [
        (x.name, x.kwarg_only) for x in schema
    ]
    assert [x.default for x in parameters][3:] == [x.default_value for x in schema[3:]]


@pytest.mark.parametrize("options", [{}, {"scale": -0.3}, {"is_causal": True}], ids=str)
def test_options(backend, options):
    assert_agrees(*tensors(backend), **options)


@pytest.mark.parametrize(
    ("q", "k", "v", "enable_gqa"),
    [
        ((), (), (), False),
        ((2,), (2,), (2,), False),
        ((2, 1, 2), (2, 1, 2), (2, 1, 2), False),
        ((1, 2), (1, 1), (1, 1), False),
        ((1, 1), (2, 2), (2, 2), False),
        ((), (2,), (2, 1), False),
        ((2, 1, 1, 1), (2, 1, 1), (), False),
        ((0, 1, 2), (1, 2), (1, 2), False),
        ((1, 4), (1, 2), (1, 2), True),
        ((4,), (2, 2), (1,), True),
    ],
    ids=str,
)
def test_leading_axes_broadcast(backend, q, k, v, enable_gqa):
    assert_agrees(*tensors(backend, q, k, v), enable_gqa=enable_gqa)


@pytest.mark.parametrize("kind", ["bool", "float"])
def test_a_row_that_sees_nothing_is_zero(backend, kind):
    q, k, v = tensors(backend)
    mask = torch.tensor([[1, 0, 1, 1, 0], [0] * 5, [0, 1, 1, 1, 1]], device=q.device).bool()
    out = assert_agrees(q, k, v, mask if kind == "bool" else mask.float().log())
    assert not out[:, :, 1].any()


@simulated
@pytest.mark.parametrize(
    ("leading", "stored", "passed", "launches"),
    [
        ((), (1, 5), (3, 5), 1),
        ((2, 2), (2, 1, 1, 5), (2, 2, 3, 5), 1),
        ((2, 2, 1), (3, 5), (3, 5), 1),
        ((2, 2, 1), (2, 2, 1, 1, 5), (2, 2, 1, 3, 5), 1),
        ((3, 2, 1), (3, 1, 1, 3, 5), (3, 2, 1, 3, 5), 2),
        ((2, 3, 1), (3, 1, 1, 5), (3, 1, 1, 5), 2),
    ],
    ids=str,
)
def test_a_mask_is_read_in_place(backend, calls, leading, stored, passed, launches):
    mask = torch.randn(stored)
    assert_agrees(*tensors(backend, leading), mask.expand(passed))
    storages = [options["bias"].untyped_storage().data_ptr() for _, options in calls]
    assert storages == [mask.data_ptr()] * launches


@simulated
def test_a_mask_and_causality_combine_as_in_pytorchs_fused_kernels(backend):
    q, k, v = tensors(backend)
    mask = torch.randn(3, 5)
    both = mask + torch.ones(3, 5).tril().log()
    torch.testing.assert_close(ours(q, k, v, mask, is_causal=True), theirs(q, k, v, both))


@simulated
@pytest.mark.parametrize(("make", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 2)])
def test_causal_bias(backend, calls, make, diagonal):
    q, k, v = tensors(backend)
    expected = theirs(q, k, v, torch.ones(3, 5).tril(diagonal).bool())
    torch.testing.assert_close(ours(q, k, v, make(3, 5)), expected)
    assert not {"mask", "bias"} & set(calls[0][1])
    with pytest.raises(ValueError, match=r"CausalBias for lengths \(5, 5\); use \(3, 5\)"):
        ours(q, k, v, make(5, 5))
    with pytest.raises(ValueError, match="CausalBias and is_causal"):
        ours(q, k, v, make(3, 5), is_causal=True)


@pytest.mark.parametrize(
    ("q", "k", "mask"), [((1, 2), (1, 1), (1, 5)), ((2, 2, 1), (1,), (2, 1, 1, 3, 5))], ids=str
)
def test_gradients_reach_broadcast_inputs_and_the_mask(backend, q, k, mask):
    arguments = tensors(backend, q, k)
    arguments.append(torch.randn(mask, device=arguments[0].device))
    assert_agrees(*(x.requires_grad_() for x in arguments))


@simulated
def test_the_result_lies_in_memory_as_the_query_does(backend):
    q, k, v = tensors(backend)
    assert assert_agrees(q, k, v).is_contiguous()
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    assert assert_agrees(q, k, v).transpose(1, 2).is_contiguous()


@simulated
def test_dropout_follows_pytorchs_seed(backend):
    q, k, _ = tensors(backend)
    v = torch.eye(5).expand(1, 2, 5, 5)  # so that the result is the weights
    torch.manual_seed(1)
    dropped = ours(q, k, v, dropout_p=0.5)
    assert 0 < dropped.count_nonzero() < dropped.numel()
    torch.testing.assert_close(dropped, 2 * theirs(q, k, v) * (dropped != 0))
    torch.manual_seed(1)
    assert torch.equal(ours(q, k, v, dropout_p=0.5), dropped)


@simulated
def test_autocast_casts_all_but_float64(backend, calls):
    q, k, v = tensors(backend)
    mask = torch.randn(5).expand(3, 5)
    with torch.autocast("cpu", torch.bfloat16):
        found = ours(q, k.half(), v, mask)
        assert_agrees(*tensors(backend, dtype=torch.float64))
    rounded = (x.bfloat16().float() for x in (q, k.half(), v, mask))
    torch.testing.assert_close(found, theirs(*rounded).bfloat16())
    assert calls[0][1]["bias"].shape == (1, 5)


def test_it_compiles_to_one_graph(backend):
    torch.compiler.reset()
    function = torch.compile(ours, fullgraph=True, backend="aot_eager")
    q, k, v = tensors(backend, (1, 2), (1, 1))
    mask = torch.randn(3, 5, device=q.device)
    leaves = (x.requires_grad_() for x in (q, k, v, mask))
    assert_agrees(*leaves, function=function, enable_gqa=True)
    torch.compiler.reset()
    function = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    mask = torch.randn(2, 1, 1, 1, 5, device=q.device).expand(2, 2, 1, 3, 5)
    assert_agrees(*tensors(backend, (2, 2, 1), (1,)), mask, function=function)


@simulated
@pytest.mark.parametrize(
    ("q", "k", "options", "message"),
    [
        ((1, 4), (1, 2), {}, "enable_gqa=True"),
        ((1, 3), (1, 2), {"enable_gqa": True}, "heads must be a multiple"),
        ((), (), {"enable_gqa": True}, "heads, seq, head_dim"),
        ((2, 1), (3, 1), {}, "axis -4 must be equal"),
        ((1, 1), (1, 1), {"attn_mask": torch.ones(2, 1, 3, 5)}, "attn_mask is .* broadcasts"),
        ((), (), {"attn_mask": torch.ones(1, 3, 5)}, "attn_mask is .* broadcasts"),
        ((), (), {"attn_mask": torch.ones(3, 5).long()}, "attn_mask is torch.int64"),
        ((), (), {"attn_mask": torch.ones(3, 5).double()}, "attn_mask is torch.float64"),
        ((), (), {"attn_mask": [[True]]}, "attn_mask is a list"),
        ((), (), {"dropout_p": 1.5}, "dropout is 1.5"),
        ((), (), {"is_causal": 1}, "is_causal is 1"),
    ],
)
def test_what_pytorch_refuses_is_refused(backend, q, k, options, message):
    arguments = tensors(backend, q, k)
    with pytest.raises((RuntimeError, TypeError, IndexError)):
        theirs(*arguments, **options)
    with pytest.raises((TypeError, ValueError), match=message):
        ours(*arguments, **options)


def jagged(backend, lengths, heads):
    """A leaf of packed tokens, and their offsets."""
    device, width = ("cuda", 16) if backend == "cuda" else ("cpu", 4)
    leaf = torch.randn(sum(lengths), *heads, width, device=device, requires_grad=True)
    return leaf, torch.tensor([0, *lengths], device=device).cumsum(0)


def nested(values, offsets):
    return torch.nested.nested_tensor_from_jagged(values, offsets).transpose(1, -2)


@pytest.mark.parametrize("heads", [((2,), (1,)), ((), ())], ids=["grouped", "no heads"])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_jagged_tensors_attend_within_each_sequence(backend, heads, is_compiled):
    (q, q_offsets), (k, offsets) = map(jagged, [backend] * 2, ([3, 0, 2], [4, 1, 2]), heads)
    v, query = torch.randn_like(k, requires_grad=True), nested(q, q_offsets)
    options = {"is_causal": True, "enable_gqa": bool(heads[0])}
    function = torch.compile(ours, fullgraph=True, backend="aot_eager") if is_compiled else ours
    out = function(query, nested(k, offsets), nested(v, offsets), **options)
    found = (out + query).transpose(1, -2).values()

    parts = zip(q.split([3, 0, 2]), k.split([4, 1, 2]), v.split([4, 1, 2]), strict=True)
    with sdpa_kernel(SDPBackend.MATH):
        outs = [theirs(*(x.transpose(0, -2) for x in each), **options) for each in parts]
    expected = q + torch.cat([x.transpose(0, -2) for x in outs])
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(x.square().sum(), (q, k, v)) for x in (found, expected))
    torch.testing.assert_close(*gradients)


@simulated
def test_nested_tensors_that_are_not_packed_batches_are_refused(backend):
    values, offsets = jagged(backend, [3, 2], [2])
    x = nested(values, offsets)
    gaps = torch.nested.nested_tensor_from_jagged(values, offsets, lengths=torch.tensor([2, 2]))
    for arguments, message in [
        ((x, x, torch.ones(2, 2, 3, 4)), "value has the layout torch.strided"),
        ((x.transpose(1, 2), x, x), r"query is .*use \(batch, heads, jagged seq"),
        ((x, x, nested(values, torch.tensor([0, 1, 5]))), "same offsets in key and value"),
        ((gaps.transpose(1, 2), x, x), "query has gaps"),
        ((x, *[nested(values[:, :1], offsets)] * 2), "pass enable_gqa=True"),
        ((x, x, x, torch.ones(3, 3)), "attn_mask was given"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            ours(*arguments)


@simulated
@pytest.mark.parametrize(
    "order", [(2, 0, 1), (1, 0, 2), (2, 1, 0), (0, 2, 1), (1, 0), (3, 1, 0, 2)], ids=str
)
def test_the_result_has_the_querys_strides_in_any_order_of_axes(backend, order):
    q, k, v = tensors(backend, (2,) * (len(order) - 1))
    order = *order, len(order)
    q = q.permute(order).contiguous().permute([order.index(x) for x in range(q.ndim)])
    assert assert_agrees(q.requires_grad_(), k, v).stride() == q.stride()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="eager")
    torch.compiler.reset()
    assert compiled(q, k, v).stride() == q.stride()


@simulated
def test_meta_tensors_and_the_flop_counter():
    from torch.utils.flop_counter import FlopCounterMode

    x = torch.empty(1, 2, 8, 8, device="meta")
    with FlopCounterMode(display=False) as counter, torch.autocast("cpu"):
        out = ours(x, x, x)
    assert (out.shape, out.is_meta, counter.get_total_flops()) == (x.shape, True, 4096)


@simulated
def test_make_fx_gives_a_graph_that_attends(backend):
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(lambda q, k, v: ours(q, k, v))(*tensors(backend))
    assert_agrees(*tensors(backend), function=graph)
