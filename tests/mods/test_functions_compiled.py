"""What the compiler makes of a user's function, and what it says if it cannot. Needs no GPU."""

import math
import pickle

import numpy as np
import pytest

from numba_fa.compiler import resources
from numba_fa.compiler.resources import count_matching as count

from .test_functions import CASES, writes
from .user_probe import configure, mod_kernel

pytestmark = pytest.mark.compiler

TABLE = np.zeros((4, 64), np.float32)
TEMPERATURE = 0.7
DOCUMENT = np.zeros((2, 64), np.int32)


def compile_probe(config):
    from numba_fa.compiler.jit import compile_cubin

    return compile_cubin(mod_kernel, config, (8, 0))


def opcodes(config):
    if not resources.find_disassembler():
        pytest.skip("needs nvdisasm")
    compiled = compile_probe(config)
    assert resources.local_bytes(compiled) == 0
    found = resources.count_opcodes(resources.disassemble(compiled))
    del found["NOP"]
    return found


@pytest.mark.parametrize("case", CASES)
def test_float32_stays_float32(case):
    function, name, real = CASES[case]
    found = opcodes(pickle.loads(pickle.dumps(configure(function, name, real)[0])))
    if real is np.float32:
        allowed = found["F2F.F32.F64"] if case == "dtypes" else 0  # reads a float64 array
        assert count(found, r"D(ADD|MUL|FMA|SETP|MNMX)|.*\.F64|MUFU\.R\w+64H") == allowed


@pytest.mark.parametrize(
    ("function", "name", "instructions", "loads"),
    [
        (lambda s, b, h, q, k: s + 0.1 * (k - q), "score_mod", 4, 16),
        (lambda s, b, h, q, k: s + 2**-h * (k - q), "score_mod", 4, 16),
        (lambda s, b, h, q, k: s / 30, "score_mod", 5, 16),
        (lambda s, b, h, q, k: s / TEMPERATURE, "score_mod", 5, 16),
        (lambda s, b, h, q, k: s / (1 + TEMPERATURE), "score_mod", 5, 16),
        (lambda s, b, h, q, k: s + TABLE[h, q - k], "score_mod", 11, 32),
        (lambda b, h, q, k: DOCUMENT[b, q] == DOCUMENT[b, k], "mask_mod", 11, 17),
        (lambda b, h, q, k: (k - q) // 56 < (k - q) % 56, "mask_mod", 9, 0),
    ],
)
def test_the_usual_ones_are_short(function, name, instructions, loads):
    found = opcodes(configure(function, name, keys_each=16)[0])
    assert count(found, r"CALL|LD$|LD\.|I2F.*64") == 0
    assert count(found, "LDG") == loads  # with those of the scores
    assert found.total() - count(found, "LDG|STG") <= 16 * instructions + 30


def sometimes_nothing(score, batch, head, q, k):
    if q > k:
        return score


def raises(score, batch, head, q, k):
    if q < 0:
        raise ValueError
    return score


def bad_helper(x):
    return math.factorial(x)


def mixes_kinds(score, batch, head, q, k):
    x = (q, k) if q else score
    return x[0]


def imports(score, batch, head, q, k):
    import math

    return math.exp(score)


@pytest.mark.parametrize(
    ("function", "reason", "line"),
    [
        (lambda s, b, h, q, k: None, "must return a number, but returns None", "k: None"),
        (lambda s, b, h, q, k: q > k, "must return a number, but returns a bool", "q > k"),
        (lambda b, h, q, k: q - k, "must return a bool", "q - k"),
        (sometimes_nothing, "returns None on some paths", "def sometimes_nothing"),
        (lambda s, b, h, q, k: TABLE[q], "returns a 1-d float32 array", "TABLE[q]"),
        (lambda s, b, h, q, k: TABLE[q, k / 2], "must be an integer, not a float", "k / 2"),
        (lambda s, b, h, q, k: TABLE[h, q, k], "3 indices are too many", "TABLE[h, q, k]"),
        (lambda s, b, h, q, k: s + TABLE, "not a 2-d float32 array", "s + TABLE"),
        (lambda s, b, h, q, k: [s, 0][q], "no lists", "[s, 0]"),
        (lambda s, b, h, q, k: s.tanh(), "no methods", "s.tanh()"),
        (lambda s, b, h, q, k: s + "x", "not the constant 'x'", 's + "x"'),
        (lambda s, b, h, q, k: abs(s, 1), "abs does not take these", "abs(s, 1)"),
        (lambda s, b, h, q, k: np.clip(s, None, 1), "not None", "np.clip"),
        (lambda s, b, h, q, k: bad_helper(q), "no math.factorial", "return math.factorial(x)"),
        (lambda s, b, h, q, k: bad_helper(q, k), "too many", "bad_helper(q, k)"),
        (lambda b, h, q, k: ~(q < k), "use `not`", "~(q < k)"),
        (raises, "cannot raise or assert", "raise ValueError"),
        (writes, "read-only", "TABLE[q, k] = score"),
        (mixes_kinds, "Cannot unify", "def mixes_kinds"),
        (imports, "IMPORT_NAME", "import"),
    ],
)
def test_errors_are_short_and_name_the_line(function, reason, line):
    name = "score_mod" if function.__code__.co_argcount == 5 else "mask_mod"
    with pytest.raises(TypeError, match=f"^{name}") as caught:
        compile_probe(configure(function, name)[0])
    heading, place, text = str(caught.value).splitlines()
    assert reason in heading
    assert function.__code__.co_filename in place
    assert line in text
    assert caught.value.__suppress_context__
