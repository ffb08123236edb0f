"""The operators, as `torch.library.opcheck` and `torch.compile` see them."""

import subprocess
import sys
from types import ModuleType

import numpy as np
import pytest

import numba_fa
from numba_fa import KernelConfig

from .support import (
    SMALL,
    assert_equal,
    assert_trains,
    gradients,
    leaves,
    on,
    packed_leaves,
    random,
    torch,
)

pytestmark = pytest.mark.usefixtures("small_tiles")


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


def compiled(function, backend="simulator", fullgraph=True):
    compiler = "inductor" if backend == "cuda" else "aot_eager"
    return torch.compile(function, fullgraph=fullgraph, dynamic=True, backend=compiler)


def no_recompile():
    return torch.compiler.set_stance("fail_on_recompile")


def operator_calls(function):
    """The arguments that each of numba_fa's operators gets while `function` runs."""
    from torch.utils._python_dispatch import TorchDispatchMode

    calls = {}

    class Listener(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "numba_fa":
                calls[operator] = args
            return operator(*args, **kwargs or {})

    with Listener():
        function()
    return calls


def assert_passes_opcheck(operator, arguments):
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("form", ["dense", "packed"])
def test_opcheck_of_attention_and_its_backward(form):
    if form == "dense":
        arrays, options = leaves(dim_v=3), {"dropout": 0.25, "config": SMALL}
        options |= {"bias": random(5, 7).requires_grad_(), "sinks": random(1).requires_grad_()}
    else:
        arrays, options = packed_leaves([3], [4]), {"causal": True, "config": SMALL}
    attend = on("simulator", numba_fa.attention if form == "dense" else numba_fa.attention_varlen)
    calls = operator_calls(lambda: attend(*arrays, **options).sum().backward())
    forward, backward = torch.ops.numba_fa.attention, torch.ops.numba_fa.attention_backward
    assert_passes_opcheck(forward.default, calls[forward.default])
    if form == "dense":
        tensors, *others = calls[backward.default]
        assert_passes_opcheck(backward.default, ([x.detach() for x in tensors], *others))


def test_opcheck_of_merge_attention():
    outs = [random(1, 3, 2, 4, seed=i).requires_grad_() for i in range(2)]
    lses = [random(1, 2, 3, seed=i).float().requires_grad_() for i in range(2)]
    [call] = operator_calls(lambda: on("simulator", numba_fa.merge_attention)(outs, lses)).items()
    assert_passes_opcheck(*call)


def test_attention_compiles_once_for_all_lengths(backend, monkeypatch):
    attend = compiled(lambda q, k, v: numba_fa.attention(q, k, v, backend=backend), backend)
    arrays = leaves(5, 7, heads=2, backend=backend)
    assert_trains(attend(*arrays), arrays)
    monkeypatch.setitem(sys.modules, "imported_later", ModuleType("imported_later"))
    with no_recompile():
        arrays = leaves(9, 6, heads=2, backend=backend)
        assert_trains(attend(*arrays), arrays)


def test_options_and_a_config_pass_through_a_graph(specs):
    config = KernelConfig("mma", block_q=16, warps=1, swizzled=False, k_load_tiles="all")

    def options(q, bias):
        fixed = {"causal": "top_left", "softcap": 2, "layout": "bhsd", "return_lse": True}
        return fixed | {"scale": q.shape[-1] ** -0.25, "window": (q.shape[2] - 3, 0), "bias": bias}

    @compiled
    def attend(q, k, v, bias):
        how = {"config": config, "deterministic": True, "backend": "simulator"}
        return numba_fa.attention(q, k, v, **options(q, bias), **how)

    def check(queries, keys):
        arrays = [x.detach().half().transpose(1, 2).requires_grad_() for x in leaves(queries, keys)]
        bias = random(queries, keys).half().requires_grad_()
        assert_trains(attend(*arrays, bias), arrays, **options(arrays[0], bias))

    check(5, 7)
    with no_recompile():
        check(9, 6)
    assert [x.deterministic for x in specs if x.operation == "backward"] == [True, True]


def test_every_field_of_a_config_reaches_the_kernel(specs):
    arrays = [x.detach().half() for x in leaves()]
    fields = {"block_q": 32, "warps": 2, "swizzled": False, "k_load_tiles": "all"}

    @compiled
    def run(q, k, v):
        return numba_fa.attention(q, k, v, config=KernelConfig(**fields), backend="simulator")

    run(*arrays)
    assert [spec.config for spec in specs] == [KernelConfig(**fields)]


@pytest.mark.parametrize("config", [None, SMALL])
def test_attention_varlen_compiles_once_for_all_lengths(config):
    @compiled
    def attend(arrays, longest):
        how = {"max_seqlen_q": longest, "max_seqlen_k": longest, "config": config}
        return numba_fa.attention_varlen(*arrays, causal=True, **how, backend="simulator")

    arrays = packed_leaves([2, 3], [6, 1])
    assert_trains(attend(arrays, 6), arrays, causal=True)
    with no_recompile():
        arrays = packed_leaves([1, 0, 8, 0], [2, 0, 4, 0])
        assert_trains(attend(arrays, 8), arrays, causal=True)


def test_merge_attention_compiles_once_for_all_lengths(backend):
    def merge(outs, lses):
        return numba_fa.merge_attention(outs, lses, backend=backend)

    def check(function, queries):
        device = "cuda" if backend == "cuda" else "cpu"
        shapes = [(1, queries, 2, 64)] * 2 + [(1, 2, queries)] * 2
        x = [random(*s, seed=i).float().to(device).requires_grad_() for i, s in enumerate(shapes)]
        found, expected = function(x[:2], x[2:]), merge(x[:2], x[2:])
        assert_equal(found, expected)
        torch.testing.assert_close(gradients(found, x), gradients(expected, x))

    check(function := compiled(merge, backend), 5)
    with no_recompile():
        check(function, 9)


def test_a_graph_without_gradients(backend):
    def attend(q, k, v):
        return numba_fa.attention(q, k, v, backend=backend)

    function = compiled(attend, backend)
    first, second = (leaves(*sizes, heads=2, backend=backend) for sizes in [(5, 7), (9, 6)])
    with torch.no_grad():
        assert_equal(function(*first), attend(*first))
        with no_recompile():
            assert_equal(function(*second), attend(*second))


def test_integer_seeds_mean_the_same_in_a_graph(backend):
    def attend(arrays, seed):
        return numba_fa.attention(
            *arrays, dropout=0.5, seed=seed, deterministic=True, backend=backend
        )

    function, arrays = compiled(attend, backend), leaves(backend=backend)
    assert_equal(function(arrays, 2**64 - 1), attend(arrays, 2**64 - 1))
    with no_recompile():
        assert_equal(function(arrays, 2**40 + 7), attend(arrays, 2**40 + 7))
        assert_trains(function(arrays, 2**63 + 2**33), arrays, dropout=0.5, seed=2**63 + 2**33)


def test_dropout_in_a_graph_follows_manual_seed(backend):
    def twice(q, k, v):
        how = {"dropout": 0.5, "deterministic": True, "backend": backend}
        return numba_fa.attention(q, k, v, **how), numba_fa.attention(q, k, v, **how)

    function, (q, k, v) = compiled(twice, backend), leaves(dim_v=8, backend=backend)
    v = torch.eye(7, v.shape[-1]).to(v)[None, :, None]
    v.requires_grad_()
    torch.manual_seed(4)
    first, second = function(q, k, v)
    assert not torch.equal(first, second)
    torch.manual_seed(4)
    assert_equal(function(q, k, v), (first, second))

    # With this v the output is the weights, so it shows which the backward pass must drop.
    dout = torch.eye(5, v.shape[-1]).to(v)[None, :, None]
    [dv] = torch.autograd.grad(first, v, dout)
    assert torch.equal(dv[0, :, 0, :5].T == 0, first[0, :, 0, :7] == 0)


def test_functions_break_the_graph_and_so_are_never_stale():
    arrays, reach = leaves(), 1

    def near(b, h, i, j):
        return abs(i + 2 - j) <= reach

    def attend(q, k, v):
        return numba_fa.attention(q, k, v, mask_mod=near, config=SMALL, backend="simulator")

    with pytest.raises(torch._dynamo.exc.Unsupported, match="numba_fa keeps score_mod, mask_mod"):
        compiled(attend)(*arrays)
    function = compiled(attend, fullgraph=False)
    assert_trains(function(*arrays), arrays, window=(1, 1))
    reach = 2
    assert_trains(function(*arrays), arrays, window=(2, 2))


def test_a_numpy_number_breaks_the_graph():
    arrays, mask = leaves(), random(5, 7) > -0.8
    summary = numba_fa.block_summary(*arrays[:2], mask=mask, backend="simulator")

    def attend(q, k, v):
        return numba_fa.attention(q, k, v, block_summary=summary, scale=scale, backend="simulator")

    scale = np.float32(0.25)
    assert_trains(compiled(attend, fullgraph=False)(*arrays), arrays, mask=mask, scale=0.25)


def decoding_inputs(capacity, backend):
    """q, both caches as views of one tensor, the lengths, and a new key and value."""
    q, k, v = (x.detach() for x in leaves(1, capacity, batch=2, heads=2, backend=backend))
    lengths = torch.tensor([capacity - 1, 3], device=q.device)
    return q, torch.stack([k, v]), lengths, 2 * q[:, :, :1], 3 * q[:, :, 1:]


@pytest.mark.parametrize("appends", [False, True])
def test_a_decoding_step_is_one_graph_for_all_capacities(backend, appends):
    def step(q, cache, lengths, k, v):
        new = {"k": k, "v": v} if appends else {}
        out = numba_fa.attention_with_kvcache(
            q * 2, cache[0], cache[1], cache_seqlens=lengths, window=(5, 0), backend=backend, **new
        )
        return out, cache.sum()  # which must see the new tokens

    def check(capacity):
        ours, eager = decoding_inputs(capacity, backend), decoding_inputs(capacity, backend)
        (out, total), expected = function(*ours), step(*eager)
        assert_equal((out, ours[1]), (expected[0], eager[1]))
        torch.testing.assert_close(total, expected[1])
        assert torch.equal(ours[1], decoding_inputs(capacity, backend)[1]) != appends

    function = compiled(step, backend)
    check(16)
    with no_recompile():
        check(23)


def as_given(k, v):
    return k, v


# The views of two pools that a graph is given, and the views that it takes of those. Each axis
# before the tokens has two entries.
VIEWS = {
    "layers of two pools": (lambda a, b: (a[0], b[0]), lambda k, v: (k[1], v[1])),
    "halves of one layer": (lambda a, b: (a[1], b[1]), lambda k, v: k.unbind(1)),
    "slices of a layer": (lambda a, b: (a[1, 1], b[1, 1]), lambda k, v: (k[:, 1:], v[:, 1:])),
    "inputs in one pool": (lambda a, b: a[1].unbind(), as_given),
    "detached layers": (lambda a, b: (a[0], b[0]), lambda k, v: (k[1].detach(), v[1].detach())),
}


def assert_appends_as_eagerly(function, step, views, backend):
    q, cache, _, k, v = decoding_inputs(7, backend)
    pools = [random(2, *cache.shape, seed=i).to(q) for i in range(2)]
    copies, lengths = [x.clone() for x in pools], torch.tensor([4, 3], device=q.device)
    found = function(q, *views(*pools), lengths, k, v)
    assert_equal((found, pools), (step(q, *views(*copies), lengths, k, v), copies))
    return pools


def appending_step(views, backend):
    def step(q, first, second, lengths, k, v):
        return numba_fa.attention_with_kvcache(
            q, *views(first, second), cache_seqlens=lengths, k=k, v=v, backend=backend
        )

    return step


@pytest.mark.parametrize("name", VIEWS)
def test_inductor_appends_to_the_views_that_it_is_given(backend, name, monkeypatch):
    from numba_fa.frameworks.torch import operators

    def run(call, run=operators.run):
        written.extend(call.tensors[x].untyped_storage() for x in ("k_cache", "v_cache"))
        return run(call)

    written, (outside, inside) = [], VIEWS[name]
    monkeypatch.setattr(operators, "run", run)
    step = appending_step(inside, backend)
    # A cached graph would outlive a change to how the operator is traced.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        function = torch.compile(step, fullgraph=True, dynamic=True)
        pools = assert_appends_as_eagerly(function, step, outside, backend)
    if name != "detached layers":  # which PyTorch copies
        assert written
        assert set(written) <= {x.untyped_storage() for x in pools}


def test_a_graph_for_interleaved_caches_follows_them_to_another_layer():
    step = appending_step(as_given, "simulator")
    function = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_appends_as_eagerly(function, step, lambda a, b: a[0].unbind(1), "simulator")
    assert_appends_as_eagerly(function, step, lambda a, b: a[1].unbind(1), "simulator")


def test_opcheck_of_a_decoding_step_and_a_summary():
    q, (k_cache, v_cache), lengths, k, v = decoding_inputs(8, "simulator")

    def both():
        numba_fa.block_summary(q, k_cache, mask=random(2, 1, 1, 8) > 0, backend="simulator")
        on("simulator", numba_fa.attention_with_kvcache, config=SMALL)(
            q, k_cache.clone(), v_cache.clone(), cache_seqlens=lengths, k=k, v=v
        )

    calls = operator_calls(both)
    assert [x.__name__ for x in calls] == [
        "block_summary.default",
        "attention_with_kvcache.default",
    ]
    for call in calls.items():
        assert_passes_opcheck(*call)


def test_a_summary_is_made_and_used_in_one_graph(backend):
    def attend(q, k, v, mask):
        summary = numba_fa.block_summary(q, k, mask=mask, backend=backend)
        return numba_fa.attention(q, k, v, block_summary=summary, backend=backend)

    def check(queries, keys):
        arrays = leaves(queries, keys, backend=backend)
        mask = (random(queries, keys) > -0.8).to(arrays[0].device)
        assert_trains(function(*arrays, mask), arrays, mask=mask)

    function = compiled(attend, backend)
    check(5, 7)
    with no_recompile():
        check(9, 6)


def test_eager_training_does_not_import_dynamo():
    program = """
import sys, torch, numba_fa
x = torch.ones(3, 4, requires_grad=True)
out, lse = numba_fa.attention(x, x, x, dropout=0.5, return_lse=True, backend="simulator")
numba_fa.merge_attention([out], [lse], backend="simulator")[0].sum().backward()
print(x.grad.shape[0], "torch._dynamo" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "3 False\n"


@pytest.mark.parametrize(
    "option",
    [
        {"causal": ""},
        {"scale": True},
        {"dropout": -0.5},
    ],
    ids=str,
)
def test_a_bad_option_gets_the_same_error_as_without_compiling(option):
    def attend(q, k, v):
        return numba_fa.attention(q, k, v, backend="simulator", **option)

    with pytest.raises((TypeError, ValueError)) as eager:
        attend(*leaves())
    with pytest.raises(eager.type) as traced:
        torch.compile(attend, backend="eager")(*leaves())
    assert str(eager.value) in str(traced.value)


def test_pytorch_is_not_imported_until_needed_even_if_that_is_while_compiling():
    program = """
import sys, numpy, numba_fa
config = numba_fa.KernelConfig("simple", block_q=16, block_k=8, warps=1)
how = {"config": config, "backend": "simulator"}
x = numpy.ones((3, 4), numpy.float32)
out, lse = numba_fa.attention(x, x, x, dropout=0.5, seed=1, return_lse=True, **how)
numba_fa.attention_backward(x, x, x, x, out, lse, dropout=0.5, seed=1, **how)
numba_fa.merge_attention([out], [lse], backend="simulator")
assert "torch" not in sys.modules

import torch
@torch.compile(fullgraph=True, dynamic=True, backend="eager")
def attend(x):
    out, lse = numba_fa.attention(x, x, x, return_lse=True, **how)
    return numba_fa.merge_attention([out], [lse], backend="simulator")[0]
out = attend(torch.ones(3, 4, requires_grad=True))
with torch.compiler.set_stance("fail_on_recompile"):
    out = attend(torch.ones(5, 4, requires_grad=True))
print(out.requires_grad, round(out.sum().item(), 3))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True 20.0\n"


def test_compiling_leaves_other_modules_alone(monkeypatch):
    """A lazy module may import another when it is looked at, which fails a walk of sys.modules."""

    class Lazy:
        @property
        def __class__(self):
            monkeypatch.setitem(sys.modules, f"lazy_{len(sys.modules)}", None)
            return Lazy

    def attend(q):
        return numba_fa.attention(q, q, q, backend="simulator", config=SMALL)

    q = torch.randn(1, 2, 1, 8)
    monkeypatch.setitem(sys.modules, "lazy", Lazy())
    assert torch.equal(torch.compile(attend, backend="eager", fullgraph=True)(q), attend(q))
