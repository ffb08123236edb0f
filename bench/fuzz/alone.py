"""Takes one sequence out of a call on a cache, to check `batch_invariant`."""

from typing import Any

import numpy as np

# The arguments that have a batch axis when they have this many axes. It may be broadcast.
_BATCHED = {
    **dict.fromkeys(("q", "k", "v", "mask", "bias"), 4),
    **dict.fromkeys(("block_table", "key_range", "alibi_slopes"), 2),
    **dict.fromkeys(("q_scale", "k_scale", "v_scale"), 2),
    "cache_seqlens": 1,
    "tree_mask": 3,
}


def sequence_alone(call: dict[str, Any], choice: int) -> tuple[int, dict[str, Any], list[Any]]:
    """Return a sequence's number, a call of it alone, and its places in the batch's out and lse."""
    has_mod = {"score_mod", "mask_mod"} & call.keys()  # it would see another batch index
    b = 0 if has_mod else choice % len(call["cache_seqlens"])
    alone, own = {name: x for name, x in call.items() if name != "out"}, slice(b, b + 1)
    caches = {} if "block_table" in call else {"k_cache": 4, "v_cache": 4}
    for name, axes in (_BATCHED | caches).items():
        if name in call and np.ndim(call[name]) == axes and len(call[name]) > 1:
            alone[name] = call[name][own]
    if "cu_seqlens_q" not in call:
        return b, alone, [own, own]
    starts = {x: call[x][b : b + 2] for x in ("cu_seqlens_q", "cu_seqlens_k") if x in call}
    rows = slice(*starts["cu_seqlens_q"])
    new = slice(*starts["cu_seqlens_k"]) if "cu_seqlens_k" in starts else rows
    alone |= {name: call[name][rows if name == "q" else new] for name in "qkv" if name in call}
    return b, alone | {name: x - x[0] for name, x in starts.items()}, [rows, np.s_[:, rows]]
