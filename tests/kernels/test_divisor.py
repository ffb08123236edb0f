import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from numba_fa.kernels.common.divisor import divisor

LARGEST = 2**31 - 1
near_powers = st.builds(lambda n, d: max(2**n + d, 1), st.integers(0, 30), st.integers(-1, 1))


@given(near_powers | st.integers(1, LARGEST), st.integers(0, LARGEST))
def test_a_divisor_is_exact(value, numerator):
    by = divisor(value)
    assert by.reciprocal <= np.iinfo(np.uint32).max
    last_multiple = LARGEST // value * value  # the error is largest here
    for n in 0, numerator, last_multiple - 1, last_multiple, LARGEST:
        assert by.divide(n) == divmod(n, value)
