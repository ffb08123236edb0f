"""The table of all the arrays that a call can take.

The checks, the PyTorch operators, JAX's batching and `numba-fa compile` all read it.
"""

from collections.abc import Container
from typing import NamedTuple

from .element import FLOAT8, ITEM_BYTES

FLOATS, INDICES = tuple(x for x in ITEM_BYTES if x != FLOAT8), ("int32", "int64")
SCALES = "q_scale", "k_scale", "v_scale"
_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))


class TensorArgument(NamedTuple):
    axes: tuple[str | int, ...]  # the names of its sizes, in a dense call with layout="bshd"
    dtypes: tuple[str, ...]
    has_gradient: bool = False
    broadcasts: bool = False  # any axis may have size 1, and leading axes may be left out
    batch_is_optional: bool = False

    @property
    def has_head_dim(self) -> bool:
        """Return whether this holds rows of Q, K, V or O, whose dtypes must suit one another."""
        return self.axes[-1:] in (("head_dim",), ("head_dim_v",))


_Q, _K = ("batch", "seq_q", "heads", "head_dim"), ("batch", "seq_k", "heads_kv", "head_dim")
_OUT, _V = (*_Q[:3], "head_dim_v"), (*_K[:3], "head_dim_v")
_SCORES = "batch", "heads", "seq_q", "seq_k"
_STORED = *FLOATS, FLOAT8

TENSORS = {
    "q": TensorArgument(_Q, _STORED, has_gradient=True),
    "k": TensorArgument(_K, _STORED, has_gradient=True),
    "v": TensorArgument(_V, _STORED, has_gradient=True),
    "k_cache": TensorArgument(_K, _STORED),
    "v_cache": TensorArgument(_V, _STORED),
    "out": TensorArgument(_OUT, FLOATS),
    "dout": TensorArgument(_OUT, FLOATS),
    "lse": TensorArgument(_SCORES[:3], ("float32",)),
    "dlse": TensorArgument(_SCORES[:3], ("float32",)),
    "outs": TensorArgument(_OUT, FLOATS, has_gradient=True),
    "lses": TensorArgument(_SCORES[:3], ("float32",), has_gradient=True),
    "cu_seqlens_q": TensorArgument(("batch + 1",), INDICES),
    "cu_seqlens_k": TensorArgument(("batch + 1",), INDICES),
    "cache_seqlens": TensorArgument(("batch",), INDICES),
    "block_table": TensorArgument(("batch", "pages_per_sequence"), INDICES),
    "key_range": TensorArgument(("batch", 2), INDICES),
    "mask": TensorArgument(_SCORES, ("bool",), broadcasts=True),
    "tree_mask": TensorArgument(("batch", "drafts", "drafts"), ("bool",), broadcasts=True),
    "bias": TensorArgument(_SCORES, FLOATS, has_gradient=True, broadcasts=True),
    "alibi_slopes": TensorArgument(("batch", "heads"), FLOATS, batch_is_optional=True),
    "sinks": TensorArgument(("heads",), FLOATS, has_gradient=True),
    **dict.fromkeys(SCALES, TensorArgument(("batch", "heads_kv"), FLOATS, broadcasts=True)),
    "rotary_cos": TensorArgument(("positions", "pairs"), FLOATS),
    "rotary_sin": TensorArgument(("positions", "pairs"), FLOATS),
    "seed": TensorArgument(("seed_words",), ("int64", "uint64", "int32", "uint32")),
    "block_summary": TensorArgument(("summary_words",), ("int32",)),
    "transposed_summary": TensorArgument(("summary_words",), ("int32",)),
}

CAPTURED = TensorArgument((), ("bool", *_INTEGERS, *FLOATS), has_gradient=True)
"""This stands for an array that a user's function reads, which may have any shape."""


def tensor_argument(name: str) -> TensorArgument:
    """Return the table's entry for a name such as "q", "outs[1]" or "score_mod's table"."""
    return TENSORS.get(name.partition("[")[0], CAPTURED)


def has_gradient(operation: str, inputs: Container[str], name: str) -> bool:
    """Return whether a call on these inputs can be differentiated by the named one."""
    is_differentiable = operation == "merge" or (operation == "forward" and "k_cache" not in inputs)
    return is_differentiable and tensor_argument(name).has_gradient
