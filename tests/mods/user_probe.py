"""A kernel that calls a score_mod or a mask_mod for each of 4 queries and 32 keys."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from numba_fa.language.arithmetic import int32, unroll
from numba_fa.language.failures import is_marked, mark_if
from numba_fa.language.memory import ptr
from numba_fa.language.threads import block_index, thread_index
from numba_fa.language.types import Int32, MachineType, Repeated
from numba_fa.mods.captured_arrays import CapturedArray, CapturedFloat, captured_array
from numba_fa.mods.functions import capture

from ..support import run_kernel

RealPointer = Annotated[object, MachineType("real", is_pointer=True)]

PARAMETERS = {
    "score_mod": ("score", "batch", "head", "q_index", "k_index"),
    "mask_mod": ("batch", "head", "q_index", "k_index"),
}
BATCH, HEAD, QUERIES, KEYS = 1, 3, 4, 32
SCORES = np.random.default_rng(0).standard_normal((QUERIES, KEYS)).astype(np.float32)


@dataclass(frozen=True)
class ModProbe:
    function: Any
    is_mask: bool
    real: Any
    keys_each: int = 1
    threads: int = 32
    shared_bytes: int = 0


class Captures(NamedTuple):
    arrays: Annotated[tuple[CapturedArray, ...], Repeated(CapturedArray, "function.array_count")]
    floats: Annotated[tuple[CapturedFloat, ...], Repeated(CapturedFloat, "function.float_count")]


class Arguments(NamedTuple):
    scores: RealPointer
    batch: Int32
    head: Int32
    captured: Captures


def mod_kernel(config: ModProbe, given: Arguments):
    query = block_index()
    scores = ptr(given.scores, (query * KEYS + thread_index()) * config.keys_each)
    for i in unroll(range(config.keys_each)):
        key = int32(thread_index() * config.keys_each + i)
        place = given.batch, given.head, query, key
        if config.is_mask:
            shown, failed = config.function(given.captured, *place)
            score = config.real(shown)
        else:
            score, failed = config.function(given.captured, scores[i], *place)
        scores[i] = score = mark_if(failed, 0, score)
        is_marked(0, score)  # the simulator raises any error here


def configure(function, name="score_mod", real=np.float32, change=lambda x: x, **options):
    snapshot, arrays = capture(function, name, PARAMETERS[name])
    kinds = tuple((x.dtype.name, x.ndim) for x in arrays.values())
    specialised = snapshot.specialise(kinds, real, bool if name == "mask_mod" else real)
    return ModProbe(change(specialised), name == "mask_mod", real, **options), list(arrays.values())


def run(backend, function, name="score_mod", real=np.float32, **options):
    config, arrays = configure(function, name, real, **options)
    scores = SCORES.astype(real)
    fields = tuple(captured_array(i, x.shape, x.strides) for i, x in enumerate(arrays, 1))
    floats = capture(function, name, PARAMETERS[name])[0].floats
    captured = Captures(fields, config.function.float_arguments(floats))
    buffers = [scores, *map(_bytes_of, arrays)]
    run_kernel(backend, mod_kernel, config, Arguments(0, BATCH, HEAD, captured), buffers, QUERIES)
    return scores


def _bytes_of(array):
    """`run_kernel` takes contiguous arrays, so this one must have no negative stride."""
    low, high = byte_bounds(array)
    first = array[(*[slice(1)] * array.ndim, None)].reshape(1).view(np.uint8)
    return np.lib.stride_tricks.as_strided(first, (high - low,), (1,))


def in_python(function, name="score_mod"):
    def call(q, k):
        score = [float(SCORES[q, k])] if name == "score_mod" else []
        return float(function(*score, BATCH, HEAD, q, k))

    return np.array([[call(q, k) for k in range(KEYS)] for q in range(QUERIES)])
