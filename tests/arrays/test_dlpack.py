"""Parts of DLPack that the common libraries never use."""

import ctypes

import numpy as np
import pytest

import numba_fa

from ..support import assert_accurate, random_qkv

DATA, BYTE_OFFSET = 0, 40  # in a DLTensor
VERSIONED_HEADER = 32


class WithByteOffset:
    """Exports an array as an earlier address and the distance from there."""

    def __init__(self, array):
        self._array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, **options):
        capsule = self._array.__dlpack__(**options | {"max_version": (1, 0)})
        opener = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        opened = opener(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
        ctypes.c_uint64.from_address(opened + VERSIONED_HEADER + DATA).value -= 64
        ctypes.c_uint64.from_address(opened + VERSIONED_HEADER + BYTE_OFFSET).value += 64
        return capsule


def test_a_byte_offset_on_the_host():
    q, k, v = random_qkv(3, 3)
    assert_accurate(numba_fa.attention(q, WithByteOffset(k), v, backend="simulator"), q, k, v)


@pytest.mark.compiler
def test_the_reader_of_device_arrays_adds_a_byte_offset():
    from cuda.core.utils import StridedMemoryView

    array = np.zeros(4)
    view = StridedMemoryView.from_dlpack(WithByteOffset(array), stream_ptr=-1)
    assert view.ptr == array.ctypes.data
