"""FlashAttention-3, from its usual module, with the keywords of numba_fa's functions."""

from importlib import import_module
from typing import Any

NAME = "FA3"

_MODULE = "flash_attn_interface"
_RENAMED = {"window": "window_size", "block_table": "page_table"}


def why_missing() -> str | None:
    try:
        import_module(_MODULE)
    except ImportError as error:
        return f"FlashAttention-3 is not installed, so it is left out ({error})."
    return None


def attend(**arguments: Any) -> Any:
    """Return the output of its function for dense, packed or cached keys."""
    module = import_module(_MODULE)
    if "k_cache" in arguments:
        function = module.flash_attn_with_kvcache
    elif "cu_seqlens_k" in arguments:
        function = module.flash_attn_varlen_func
    else:
        function = module.flash_attn_func
    # With 0 it chooses the splits itself, which not all of its releases do by default.
    out = function(**{_RENAMED.get(name, name): x for name, x in arguments.items()}, num_splits=0)
    return out[0] if isinstance(out, tuple) else out  # early releases add the log-sum-exp
