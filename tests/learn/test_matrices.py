import numpy as np
import pytest

from numba_fa import learn
from numba_fa.learn import as_matrix, ptr, registers, thread_index


def shown(make):
    results = []
    learn.launch(lambda: results.append(as_matrix(make())))
    for result in results:
        np.testing.assert_array_equal(result, results[0])
    return results[0]


@pytest.mark.parametrize(
    ("part", "rows", "columns"), [((), 32, 24), ((0,), 16, 24), ((0, 0), 16, 8)]
)
def test_an_accumulator(part, rows, columns):
    def make():
        x = registers((2, 3, 2, 2), np.float32(0))
        for m, n, r, c in np.ndindex(x.shape):
            x[m, n, r, c] = 100 * learn.row_of(m, r) + learn.column_of(n, c)
        return x[part]

    np.testing.assert_array_equal(shown(make), np.add.outer(100 * np.arange(rows), range(columns)))


def test_operands_multiply_as_mma_does():
    def kernel():
        values = np.random.default_rng(thread_index()).integers(-9, 9, 12).astype(np.float16)
        a, b = values[:8].view(np.uint32), values[8:].view(np.uint32)
        c = registers((2, 2), np.float32(0))
        learn.mma_float16(ptr(c), a, b)
        product = as_matrix(a.view(np.float16)) @ as_matrix(b.view(np.float16))
        assert product.any()
        np.testing.assert_array_equal(as_matrix(c), product)

    learn.launch(kernel)


@pytest.mark.parametrize(
    ("array", "error", "message"),
    [
        (np.zeros(4, np.uint32), TypeError, r"x.view\(np.float16\)"),
        (np.zeros(3, np.float32), ValueError, "no layout of the tensor cores"),
    ],
)
def test_refuses_what_is_no_matrix(array, error, message):
    with pytest.raises(error, match=message):
        shown(lambda: array)
