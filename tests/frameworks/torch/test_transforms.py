"""`torch.func`'s transforms, against the same transforms of the plain formula."""

from functools import partial

import pytest

import numba_fa

from . import formula
from .support import SMALL, assert_equal, leaves, on, random, torch

# isort: split
from torch.func import functionalize, grad, jacfwd, jacrev, vjp, vmap

from numba_fa.frameworks.torch import transforms
from numba_fa.integrations import flash_attn, flash_attn_3
from numba_fa.integrations.torch import scaled_dot_product_attention

pytestmark = pytest.mark.usefixtures("small_tiles")

attend = on("simulator", config=SMALL)


def plain(q, k, v, **options):
    """The formula, in operations that `vmap` can map."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5 + options.get("bias", 0)
    return (scores.softmax(-1) @ v).transpose(1, 2)


def loss_of(function):
    return lambda q, k, v, bias: function(q, k, v, bias=bias).sin().sum()


def inputs(mapped, device="cpu", width=2):
    """q, k, v and a bias, with two entries along the axes in `mapped`."""
    shapes = [(1, 3, 2, width), (1, 4, 1, width), (1, 4, 1, width), (3, 4)]
    pairs = enumerate(zip(shapes, mapped, strict=True))
    made = [(random(*[2] * (a is not None), *x, seed=i), a or 0) for i, (x, a) in pairs]
    return [x.movedim(0, axis).to(device) for x, axis in made]


ALL = 0, 1, 2, 3
MAPPINGS = [(0, 0, 0, 0), (2, 1, 4, None), (0, None, None, None), (None, None, None, 1)]
NESTINGS = {
    "vmap": lambda f, axes: vmap(lambda q, k, v, bias: f(q, k, v, bias=bias), axes),
    "vmap of grad": lambda f, axes: vmap(grad(loss_of(f), ALL), axes),
    "grad of vmap": lambda f, axes: grad(lambda *x: vmap(loss_of(f), axes)(*x).prod(), ALL),
}


@pytest.mark.parametrize("axes", MAPPINGS, ids=str)
@pytest.mark.parametrize("nesting", NESTINGS)
def test_nestings_agree_with_the_formula(backend, nesting, axes):
    ours = on(backend, config=SMALL)
    given = inputs(axes, "cuda" if backend == "cuda" else "cpu")
    found, expected = (NESTINGS[nesting](f, axes)(*given) for f in (ours, plain))
    torch.testing.assert_close(found, expected)


def test_jacrev_and_vjp():
    q, k, v, _ = inputs([None] * 4)
    q = q[:, :2, :1]
    torch.testing.assert_close(*(jacrev(f, (0, 1, 2))(q, k, v) for f in (attend, plain)))
    torch.testing.assert_close(*(vjp(f, q, k, v)[1](q) for f in (attend, plain)))


def test_two_vmaps_take_one_call(monkeypatch):
    calls, run = [], transforms.run
    monkeypatch.setattr(transforms, "run", lambda call: calls.append(call) or run(call))
    x = random(2, 3, 1, 4, 1, 2)
    torch.testing.assert_close(*(vmap(vmap(f))(x, x, x) for f in (attend, plain)))
    assert len(calls) == 1


def test_an_empty_axis_is_mapped():
    x = random(0, 1, 4, 1, 2)
    assert vmap(attend)(x, x, x).shape == x.shape


def test_autograd_runs_through_vmap():
    q, k, v = leaves(batch=2)
    mapped = vmap(attend)(q[:, None], k[:, None], v[:, None])
    found, expected = (torch.autograd.grad(x.sum(), k) for x in (mapped, attend(q, k, v)))
    assert_equal(found, expected)


def test_a_transform_may_surround_a_call_that_it_does_not_reach():
    q, k, v = leaves()
    mapped = vmap(lambda weight: weight * attend(q, k, v))(torch.ones(2))
    found, expected = (torch.autograd.grad(x.sum(), q) for x in (mapped, 2 * attend(q, k, v)))
    assert_equal(found, expected)
    found = grad(lambda weight: (weight * attend(q, k, v)).sum())(random())
    assert_equal(found, attend(q, k, v).sum())


def test_each_entry_keeps_its_own_batch_index_and_captures():
    x, tables = random(2, 1, 4, 1, 2), random(2, 4, seed=1)

    def entry(x, table):
        return attend(x, x, x, score_mod=lambda score, b, h, i, j: score * (b + 1) + table[j])

    assert_equal(vmap(entry)(x, tables), torch.stack([*map(entry, x, tables)]))


def test_the_lse_and_a_merge_pass_gradients_on():
    x = random(2, 1, 4, 1, 2)

    def in_halves(x):
        parts = [attend(x, half, half, return_lse=True) for half in x.chunk(2, 1)]
        return numba_fa.merge_attention(*zip(*parts, strict=True), backend="simulator")[0]

    functions = in_halves, lambda x: plain(x, x, x)
    found, expected = (vmap(grad(lambda x, f=f: f(x).sin().sum()))(x) for f in functions)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)  # the lse is float32


def test_packed_batches_are_mapped():
    x, starts = random(2, 5, 1, 2), torch.tensor([0, 2, 5])
    found = vmap(lambda x: on("simulator", numba_fa.attention_varlen)(x, x, x, starts, starts))(x)
    expected = [formula.attention_varlen(each, each, each, starts, starts)[0] for each in x]
    torch.testing.assert_close(found, torch.stack(expected))


@pytest.mark.parametrize(("randomness", "is_same"), [("same", True), ("different", False)])
def test_dropout_follows_vmaps_randomness(randomness, is_same):
    zeros, identity = torch.zeros(8, 8).double(), torch.eye(8).double().expand(2, 8, 8)

    def entry(v):
        out, pull_back = vjp(partial(attend, zeros, zeros, dropout=0.5), v)
        return out, pull_back(identity[0])[0]

    out, dv = vmap(entry, randomness=randomness)(identity)
    assert torch.equal(*out) == is_same
    torch.testing.assert_close(dv, out.mT)
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(entry)(identity)


def test_an_integer_seed_drops_the_same_weights_under_a_transform():
    x, drop = random(1, 1, 6, 1, 2), partial(attend, dropout=0.5, seed=2**64 - 3)
    assert_equal(vmap(drop)(x, x, x)[0], drop(x[0], x[0], x[0]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: flash_attn.flash_attn_func(x, x, x),
        lambda x: flash_attn.flash_attn_qkvpacked_func(torch.stack([x] * 3, 2)),
        lambda x: flash_attn_3.flash_attn_func(x, x, x),
        lambda x: scaled_dot_product_attention(*[x.transpose(1, 2)] * 3).transpose(1, 2),
    ],
    ids=["flash_attn", "qkvpacked", "flash_attn_3", "sdpa"],
)
def test_the_drop_ins_give_per_sample_gradients(function, monkeypatch):
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1")
    x, functions = random(2, 1, 3, 2, 2), (function, lambda x: plain(x, x, x))
    found, expected = (vmap(grad(lambda x, f=f: f(x).sin().sum()))(x) for f in functions)
    torch.testing.assert_close(found, expected)


def test_a_compiled_transform_gives_the_same_result():
    given, function = inputs([0] * 4), vmap(grad(loss_of(attend)))
    assert_equal(torch.compile(function, backend="aot_eager")(*given), function(*given))


def test_what_has_no_rule_is_refused():
    x = random(1, 3, 1, 2)

    def loss(x, **options):
        return attend(x, x, x, **options).sin().sum()

    def append(x):
        arrays = {"cache_seqlens": torch.tensor([0]), "k": x, "v": x}
        return on("simulator", numba_fa.attention_with_kvcache)(x, x + 1, x + 2, **arrays)

    for call, message in [
        (lambda: jacfwd(loss)(x), "no forward mode"),
        (lambda: grad(lambda x: grad(loss)(x).sum())(x), "no gradient of their own"),
        (lambda: grad(lambda y: loss(x, alibi_slopes=y))(random(1)), "alibi_slopes needs a"),
        (lambda: vmap(lambda x: loss(x, out=x + 1))(x[None]), "out, stream and appending"),
        (lambda: vmap(append)(x[None]), "out, stream and appending"),
        (lambda: vmap(attend)(x[None], x[None], x[None, :, :2]), r"v is \(1, 2, 1, 2\)"),
        (lambda: functionalize(loss)(x), "Functionalize"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            call()
