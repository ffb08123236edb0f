"""The tensors that a `score_mod` reads get the gradients that they would get through a bias."""

import pytest

import numba_fa

from .support import SMALL, gradients, leaves, on, packed_leaves, random, torch

pytestmark = pytest.mark.usefixtures("small_tiles")

attend = on("simulator", config=SMALL)


def distances(queries, keys):
    return torch.arange(queries)[:, None] - torch.arange(keys)


@pytest.mark.parametrize("options", [{}, {"causal": True, "dropout": 0.3, "seed": 1, "softcap": 2}])
def test_a_learned_table_in_every_kernel(backend, kernel, options, set_backward_config):
    if backend == "simulator" and kernel != "simple":
        set_backward_config(lambda _: numba_fa.KernelConfig(kernel))
    sizes = {"heads": 2, "dim": 16, "dim_v": 16, "backend": backend}
    q, k, v = (x.detach().half().requires_grad_() for x in leaves(9, 21, **sizes))
    table = random(2, 30, dtype=torch.float32).to(q.device).requires_grad_()
    run = on(backend, config=numba_fa.KernelConfig(kernel), **options)
    found = run(q, k, v, score_mod=lambda s, b, h, i, j: s + table[h, i - j])
    expected = run(q, k, v, bias=table[:, distances(9, 21)])
    found, expected = (gradients(x, (q, k, v, table)) for x in (found, expected))
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(("queries", "keys"), [(20, 140), (135, 17)])
def test_a_table_is_summed_by_diagonals_across_blocks(
    backend, kernel, queries, keys, set_backward_config, adds_dq
):
    set_backward_config(lambda _: numba_fa.KernelConfig(kernel))
    sizes = {"heads": 1, "kv_heads": 1, "dim": 8, "dim_v": 8, "backend": backend}
    q, k, v = (x.detach().half().requires_grad_() for x in leaves(queries, keys, **sizes))
    table = random(queries + keys, dtype=torch.float32).to(q.device).requires_grad_()
    run = on(backend, config=numba_fa.KernelConfig(kernel))
    found = run(q, k, v, score_mod=lambda s, b, h, i, j: s + table[i - j + keys])
    expected = run(q, k, v, bias=table[distances(queries, keys) + keys])
    found, expected = (gradients(x, (q, k, v, table)) for x in (found, expected))
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=2e-3)


def textbook(q, k, v, change):
    scores = torch.einsum("bihd,bjhd->bhij", q, k) / q.shape[-1] ** 0.5
    return torch.einsum("bhij,bjhd->bihd", change(scores).softmax(-1), v)


@pytest.mark.parametrize("style", ["plain", "pytorch", "given derivative", "dispatch mode"])
def test_arrays_that_multiply_the_score_and_each_other(style):
    q, k, v = leaves(heads=2, kv_heads=2)
    gain, rows, bias = (random(*x, seed=5).requires_grad_() for x in ([], [5, 2], [7]))
    columns = random(2, 7, seed=6).requires_grad_().T

    def plain(s, b, h, i, j):
        s = s * gain[()] + rows[i, 0] * columns[j, 0] + rows[i][1] * columns[j, 1]
        return s * gain[()] if j > i else s

    def pytorchs(s, b, h, i, j):
        s = s * gain + rows[i] @ columns[j]
        return torch.where(j > i, s * gain, s)

    def whole(s):
        s = (s + bias) * gain + rows @ columns.T
        return torch.where(distances(5, 7) < 0, s * gain, s)

    options = {"score_mod": pytorchs if style == "pytorch" else plain, "bias": bias}
    if style == "given derivative":
        options["score_mod_derivative"] = lambda s, b, h, i, j: gain[()] ** (1 + (j > i))
    counter = pytest.importorskip("torch.utils.flop_counter").FlopCounterMode(display=False)
    with counter if style == "dispatch mode" else torch.enable_grad():
        found = attend(q, k, v, **options)
    inputs = q, k, v, gain, rows, columns, bias
    torch.testing.assert_close(*(gradients(x, inputs) for x in (found, textbook(q, k, v, whole))))


def test_a_table_learns_while_the_rest_is_frozen():
    q, k, v = (x.detach() for x in leaves(heads=2, kv_heads=2))
    table = random(7, seed=5).requires_grad_()
    found = attend(q, k, v, score_mod=lambda s, b, h, i, j: s * table[j])
    expected = textbook(q, k, v, lambda s: s * table)
    torch.testing.assert_close(*(gradients(x, (table,)) for x in (found, expected)))
    masked = attend(q, k, v, mask_mod=lambda b, h, i, j: table[j] > 0)
    torch.testing.assert_close(masked, attend(q, k, v, mask=table > 0))


def test_a_packed_batch_with_an_unused_and_an_empty_table():
    *qkv, starts, _ = packed_leaves([2, 3], [2, 3])
    table, empty = random(2, 3).half().requires_grad_(), random(0).requires_grad_()
    run = on("simulator", numba_fa.attention_varlen, max_seqlen_q=3, max_seqlen_k=3)

    def score_mod(s, b, h, i, j):
        return s + (empty[0] if j > 9 else table[b, j])

    found = gradients(run(*qkv, starts, starts, score_mod=score_mod), (table, empty))
    expected = gradients(run(*qkv, starts, starts, bias=table[:, None, None]), [table])
    torch.testing.assert_close(found, (*expected, empty.detach()))


def test_per_sample_gradients_of_a_table():
    x, table = random(2, 1, 4, 1, 2), random(4)

    def loss(table, x, by_function):
        options = (
            {"score_mod": lambda s, b, h, i, j: s + table[j]} if by_function else {"bias": table}
        )
        return attend(x, x, x, **options).sin().sum()

    each = torch.vmap(torch.func.grad(loss), (None, 0, None))
    torch.testing.assert_close(each(table, x, True), each(table, x, False))


def test_a_deterministic_call_refuses_at_once():
    table = random(7).requires_grad_()
    with pytest.raises(ValueError, match=r"score_mod's table.*deterministic"):
        attend(*leaves(), score_mod=lambda s, b, h, i, j: s + table[j], deterministic=True)


def test_a_mask_passes_no_gradient_to_what_it_reads():
    gates, (q, k, v) = random(7).requires_grad_(), leaves()
    attend(q, k, v, mask_mod=lambda b, h, i, j: gates[j] > 0).sum().backward()
    assert gates.grad is None
    assert q.grad.any()


def test_a_method_reads_its_modules_current_state():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.gains = torch.nn.Parameter(random(7)), [1.0]

        def score_mod(self, s, b, h, i, j):
            return s + self.gains[0] * self.table[j.clamp(max=6)]

    layer, inputs = Layer(), leaves()
    for layer.gains[0] in 2.0, 3.0:
        found = attend(*inputs, score_mod=layer.score_mod)
        expected = attend(*inputs, bias=layer.gains[0] * layer.table)
        torch.testing.assert_close(*(gradients(x, [layer.table]) for x in (found, expected)))


def test_a_look_up_in_a_set_is_not_differentiated_as_if_it_failed():
    with pytest.raises(TypeError, match=r"(?s)only a tuple will do.*h in \{0, 2\}"):
        attend(*leaves(), score_mod=lambda s, b, h, i, j: 3 * s if h in {0, 2} else s)
