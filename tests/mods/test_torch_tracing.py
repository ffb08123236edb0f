"""Functions that are written with PyTorch's operations give PyTorch's values and derivatives."""

import math

import numpy as np
import pytest

from numba_fa.engine.captures import capture_function
from numba_fa.mods.derivatives import derivative_of
from numba_fa.mods.freezing import thaw

from .test_functions_compiled import opcodes
from .user_probe import BATCH, HEAD, KEYS, QUERIES, SCORES, configure, run

torch = pytest.importorskip("torch")
F = torch.nn.functional

TABLE = torch.linspace(-1, 1, 4 * 32 * 3).view(4, 32, 3)
OFFSET, ORDER = torch.tensor(3), torch.arange(32).flip(0)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def integers(s, b, h, q, k):
    d = 5 * q - k
    d += OFFSET
    whole = d // 3 + d % -4 + torch.div(d, 4, rounding_mode="trunc") + torch.fmod(d, 3) + d.abs()
    bits = (
        (d << 2 ^ k >> 1 | ~d & 6) + 2**q + d**2 + d.clamp(-q, q) + d.sign() + ((q > 1) + (k > 4))
    )
    return s * whole + bits + d / 7 + (~(q < k) & (k != 3)).float() + torch.minimum(q, k)


def narrow_integers(s, b, h, q, k):
    hashed = (q.int() + 77) * 1103515245 + k.int() * 2147483629
    byte, pair = (q - k).to(torch.uint8), torch.stack([q, k]).to(torch.int8) * 50
    wrapped = byte + 250, ~byte, -byte, byte << 5, pair[1], pair.sum(dtype=torch.int8)
    return s * (hashed % 1000) + (hashed < 0) + sum(x.float() for x in wrapped)


def activations(s, b, h, q, k):
    smooth = F.gelu(s) + F.gelu(s, approximate="tanh") + F.silu(s) + F.softplus(s) + s.sigmoid()
    kinked = F.relu(s) + F.leaky_relu(s) + s.clamp(max=0.3) + s.abs() ** 1.5 + s.maximum(-s / 2)
    return smooth + kinked + 2**s + (s * s + 1).rsqrt() + (1 - s).tanh() + s.masked_fill(q > k, 2)


def buckets(s, b, h, q, k):
    distance = (q - k).abs()
    far = 4 + (torch.log(distance.float() / 4) / math.log(8) * 4).long()  # -inf at a distance of 0
    return s + TABLE[h, torch.where(distance < 4, distance, far), 0]


def vectors(s, b, h, q, k):
    row, steps = TABLE[h, ORDER[k]], torch.arange(3, device=q.device)
    near = (steps == q.unsqueeze(-1)).any(-1) + torch.tensor([1.0, 2.0])[k % 2]
    return torch.dot(row, TABLE[q][k]) * s + (s * row[1:]).max() + near + TABLE[:, k, 0].mean()


def product_of_rows(s, b, h, q, k):
    return s * (TABLE[h, q] @ TABLE[h, k])


def ellipses(s, b, h, q, k):
    return s.round(decimals=1) + TABLE[h, ..., k, 1] * s + (2 * TABLE[..., k, 2])[..., q]


def roundings(s, b, h, q, k):
    coarse = (1000 * q + 37 * k).to(torch.bfloat16).float() / 999 + TABLE[h, k, 0].half().float()
    return 2 * s.half().float() + s.to(torch.bfloat16).float() + coarse + (s * 1e5).half().isinf()


LAYER, LARGE = torch.nn.Embedding(2000, 2), torch.zeros(64, 64)
HOOKED, MIXER = torch.nn.Tanh(), torch.nn.Linear(2, 1)
HOOKED.register_forward_hook(lambda module, inputs, out: 2 * out)


def modules(s, b, h, q, k):
    return s * MIXER(LAYER(k))[0] + (2 * TABLE[h, :, 0])[k]


def own_gradients(s, b, h, q, k):
    return StraightThrough.apply(3 * s) + s * s.detach() + TABLE.size(0) * b.new_ones(())


FUNCTIONS = (
    *(integers, narrow_integers, activations, buckets),
    *(vectors, product_of_rows, ellipses, roundings, modules, own_gradients),
)


def as_plain(function):
    snapshot, arrays = capture_function("score_mod", function, torch.zeros(1))
    floats = [*map(float.fromhex, snapshot.floats)]
    return thaw(snapshot.function, [x.detach().numpy() for x in arrays.values()], floats)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_values_and_derivatives_are_pytorchs(backend, function):
    scores, expected = torch.tensor(SCORES, requires_grad=True), torch.empty(QUERIES, KEYS)
    for q, k in np.ndindex(QUERIES, KEYS):
        expected[q, k] = function(scores[q, k], *torch.tensor([BATCH, HEAD, q, k]))
    [slopes] = torch.autograd.grad(expected.sum(), scores)
    plain = as_plain(function)
    np.testing.assert_allclose(run(backend, plain), expected.detach(), rtol=1e-5, atol=1e-5)
    found = run(backend, plain, change=derivative_of)
    np.testing.assert_allclose(found, slopes, rtol=1e-5, atol=1e-5)


@pytest.mark.compiler
@pytest.mark.parametrize("function", FUNCTIONS)
def test_they_compile_and_stay_in_float32(function):
    for change in lambda x: x, derivative_of:
        found = opcodes(configure(as_plain(function), change=change)[0])
        assert not any(name.startswith(("DADD", "DMUL", "DFMA")) for name in found)


def distances(s, b, h, q, k):
    d = 5 * q - k
    whole = (d.abs() <= 6) * 1 + (d.abs() < 6) * 2 + (abs(d) <= 0) * 4 + (d.abs() < -2) * 8
    return (whole + (s.abs() < 1) * 16).float()


def test_a_limit_on_a_distance_includes_the_right_ends():
    plain = as_plain(distances)
    for s in -1.0, -0.5, 1.0, math.nan:
        for q, k in np.ndindex(QUERIES, KEYS):
            expected = distances(torch.tensor(s), *torch.tensor([BATCH, HEAD, q, k]))
            assert plain(s, BATCH, HEAD, q, k) == expected


@pytest.mark.compiler
def test_a_limit_on_a_distance_is_as_short_as_a_range_check():
    near = as_plain(lambda s, b, h, q, k: torch.where((q - k).abs() <= 6, s, 0))
    between = as_plain(lambda s, b, h, q, k: torch.where((q - k >= -6) & (q - k <= 6), s, 0))
    first, second = (opcodes(configure(x, keys_each=16)[0]).total() for x in (near, between))
    assert first <= second


@pytest.mark.compiler
def test_the_lowest_limit_on_a_distance_compiles():
    plain = as_plain(lambda s, b, h, q, k: torch.where((q - k).abs() <= -(2**63), 0, s))
    assert opcodes(configure(plain, change=derivative_of)[0])


def test_a_new_float_or_shape_gives_the_same_code():
    def traced(temperature, table):
        def score_mod(s, b, h, q, k):
            return torch.tanh(s / math.sqrt(temperature)) + table[k]

        return capture_function("score_mod", score_mod, table)[0]

    first, second = traced(0.7, torch.zeros(5)), traced(0.9, torch.zeros(9))
    assert first.function == second.function
    assert first.floats != second.floats


def branches(s, b, h, q, k):
    if q.clamp(max=3) > k:
        return s
    return -s


def works_in_place(s, b, h, q, k):
    return (2 * s).mul_(2)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (branches, r"needs a tensor's value.*torch\.where.*\n.*\n *if q\.clamp"),
        (works_in_place, r"mul_ is random, or works in place\n.*\n *return \(2"),
        (lambda s, b, h, q, k: s + torch.rand(()), r"rand is random.*\n.*test_torch_tracing"),
        (lambda s, b, h, q, k: s + LARGE.T[q, k], r"\(64, 64\).*index the tensor first"),
        (lambda s, b, h, q, k: s + TABLE[h, k].sort()[0][0], "a kernel has no sort"),
        (lambda s, b, h, q, k: s + torch.gcd(q, k), "a kernel has no gcd"),
        (lambda s, b, h, q, k: s + TABLE[h, k], r"one value, and not \(3,\)"),
        (lambda s, b, h, q, k: HOOKED(s), "a Tanh has hooks"),
        (lambda s, b, h, q, k: s.to(torch.float8_e5m2).float(), "cannot convert to"),
    ],
)
def test_what_cannot_compile_says_why(function, message):
    with pytest.raises(TypeError, match=message):
        as_plain(function)
