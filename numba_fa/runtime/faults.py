"""Raises the errors that kernels have recorded. `kernels.common.faults` describes the record."""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ..kernels.common import faults

FUNCTIONS = "attention", "attention_varlen", "attention_with_kvcache", "attention_backward"

_STARTS = "start at 0, never fall, and end within the tokens of"
_LONGEST = "with a mask, bias or mask_mod, use the longest length or more"
OWN_PAGE_ADVICE = "give each sequence its own page to append to"
_IN_RANGE = (
    "for each pair that is not hidden, keep its indices in range and its integer divisors from 0; "
    'backend="simulator" shows the line'
)
_ARGUMENTS = {
    faults.CACHE_SEQLENS: ("cache_seqlens", "use 0 or more, with room for any new tokens"),
    faults.BLOCK_TABLE: ("block_table", f"use only the cache's pages, and {OWN_PAGE_ADVICE}"),
    faults.KEY_RANGE: ("key_range", "use 0 <= first <= end <= the number of keys"),
    faults.CU_SEQLENS_Q: ("cu_seqlens_q", f"{_STARTS} q"),
    faults.CU_SEQLENS_K: ("cu_seqlens_k", f"{_STARTS} k"),
    faults.MAX_SEQLEN_Q: ("max_seqlen_q", _LONGEST),
    faults.MAX_SEQLEN_K: ("max_seqlen_k", _LONGEST),
    faults.SCORE_MOD: ("score_mod", _IN_RANGE),
    faults.MASK_MOD: ("mask_mod", _IN_RANGE),
}

SIMULATOR_FAULT_RECORD = ctypes.c_int64()
_records = [SIMULATOR_FAULT_RECORD]
_lock = threading.Lock()
_is_deferred = ContextVar("is_deferred", default=False)


class EarlierCallError(ValueError):
    """A kernel of an earlier call found a bad value. The present call may be valid."""


def watch(address: int) -> None:
    """Clear the fault record at `address`, which GPUs can write, and check it in later calls."""
    record = ctypes.c_int64.from_address(address)
    record.value = faults.NO_FAULT
    _records.append(record)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=_stop_watching)


def _stop_watching() -> None:
    """Forget the GPUs' records in a forked child, which would crash reading driver memory."""
    _records[:] = [SIMULATOR_FAULT_RECORD]


def raise_recorded_fault() -> None:
    """Raise ValueError if a kernel has reported a fault, and clear the record."""
    for record in _records:
        if record.value and not _is_deferred.get():
            with _lock:
                word, record.value = record.value, faults.NO_FAULT
            if word:
                raise EarlierCallError(_describe(word))


@contextmanager
def deferring_faults() -> Iterator[None]:
    """Leave any fault for a later call to raise, since other processes wait for these calls."""
    token = _is_deferred.set(True)
    try:
        yield
    finally:
        _is_deferred.reset(token)


def _describe(word: int) -> str:
    sequence, function, fault = word >> 32, word >> 16 & 0xFFFF, word & 0xFFFF
    has_no_results, fault = divmod(fault, faults.NOT_APPENDED)
    argument, advice = _ARGUMENTS[fault]
    harm = "it did not append all its new tokens" if has_no_results else "its results are NaN"
    return (
        f"an earlier call of {FUNCTIONS[function]} had a bad {argument} for sequence {sequence}, "
        f"so {harm}; {advice}. The present call has not run."
    )
