"""Refuses calls that PyTorch's own context parallelism would have spread over the ranks."""

import torch


def refuse_pytorchs_context_parallel() -> None:
    """Its context replaces SDPA, and leaves each rank with plain tensors of its own tokens."""
    sdpa = torch.nn.functional.scaled_dot_product_attention
    is_replaced = sdpa is not torch._C._nn.scaled_dot_product_attention
    if is_replaced and str(getattr(sdpa, "__module__", "")).startswith("torch.distributed"):
        raise ValueError(
            "inside PyTorch's context_parallel this call would see only this rank's tokens; use "
            "PyTorch's SDPA there, or numba_fa.integrations.distributed in the context's place"
        )
