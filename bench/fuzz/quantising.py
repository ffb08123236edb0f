"""Stores a case's arrays as fp8, with scales that suit their values."""

import numpy as np

from numba_fa.reference.inputs import Array, floats
from numba_fa.reference.kvcache import quantised

from .case import Case
from .variants import Random


def stored(rng: Random, case: Case, name: str, x: Array, alike: Array | None = None) -> Array:
    """Return "q", "k" or "v" as the variant stores it, and add any scale to the arguments.

    The sequences where `alike` is True get one scale.
    """
    if name not in case.variant.fp8:
        return x
    batch, kv_heads = case.sizes[:2]
    is_array = name in case.variant.scale_arrays
    shape = rng.pick((), (kv_heads,), (batch, kv_heads), (batch, kv_heads)) if is_array else ()
    largest = np.nanmax(abs(floats(x)), initial=1e-6)
    scale = np.array(largest / 448 * 2 ** rng.uniform(-1, 3, shape), np.float32)  # some saturate
    if alike is not None and scale.ndim == 2:
        scale[alike] = scale[alike][:1]
    case.arguments[f"{name}_scale"] = scale if is_array else float(scale)
    by_head = np.broadcast_to(scale, (batch, kv_heads)).repeat(x.shape[2] // kv_heads, axis=1)
    return quantised(x, by_head[:, None, :, None])
