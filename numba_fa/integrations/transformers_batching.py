"""Makes transformers' continuous batching accept "numba_fa".

transformers has no registry for this: it tests for the names of its own implementations. So a few
of its functions are wrapped, and each wrapper calls the original for any other implementation.
"""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
import transformers
from transformers.generation import continuous_batching
from transformers.generation.continuous_batching import initialization

from .transformers_cache import UPDATE, Update, cached_layer

# The first releases run continuous batching under a second name, for which no mask is made.
_HAS_PAGED_NAMES = "paged|sdpa" in transformers.AttentionInterface()
BATCHING_NAME = "paged|numba_fa" if _HAS_PAGED_NAMES else "numba_fa"


@cache
def allow_continuous_batching() -> None:
    manager = continuous_batching.ContinuousBatchingManager
    _wrap(manager, "switch_to_cb_friendly_attn", _keep_implementation)
    _wrap(manager, "_create_batch_processor", _wait_until_cleared)
    for module in initialization, continuous_batching.cache:
        _wrap(module, "is_flash_attention_requested", _needs_no_mask)
    for name in "ensure_block_table_is_available", "ensure_decode_fast_path_is_available":
        _wrap(initialization, name, _keep_block_table)  # its name depends on the release
    paged_cache = continuous_batching.PagedAttentionCache
    if "kwargs" in inspect.signature(paged_cache.update).parameters:
        _wrap(paged_cache, "update", _defer_update)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function with `wrapper`, which gets the original as its first argument."""
    if (original := getattr(owner, name, None)) is None:
        return

    @wraps(inspect.unwrap(original))
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    setattr(owner, name, wrapped)


def _is_ours(config: Any) -> bool:
    return getattr(config, "_attn_implementation", None) in ("numba_fa", BATCHING_NAME)


def _keep_implementation(original: Any, manager: Any, model: Any, *rest: Any, **named: Any) -> None:
    """The original would refuse "numba_fa", or replace it with flash-attn."""
    if not _is_ours(model.config):
        original(manager, model, *rest, **named)
    elif model.config._attn_implementation != BATCHING_NAME:
        model.set_attn_implementation(BATCHING_NAME)
        manager._original_attn_impl = "numba_fa"  # the manager restores this when it stops


def _wait_until_cleared(original: Any, manager: Any) -> Any:
    """The original clears the inputs on a stream that the first step's copy does not wait for.

    On a busy GPU the copy can come first, and the step then runs on zeros.
    """
    processor, device = original(manager), manager.model.device
    if _is_ours(manager.model.config) and device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return processor


def _needs_no_mask(original: Any, config: Any = None, *rest: Any, **named: Any) -> bool:
    """Get flash-attn's defaults: CUDA graphs, asynchronous batching and no memory for masks."""
    return (_is_ours(config) and not rest and not named) or original(config, *rest, **named)


def _keep_block_table(original: Any, config: Any, *rest: Any, **named: Any) -> None:
    """Without a block table, the host lists every cached token in each decoding step."""
    if not _is_ours(config):
        original(config, *rest, **named)


def _defer_update(original: Any, paged_cache: Any, *rest: Any, **named: Any) -> Any:
    if not _is_ours(paged_cache.config):
        return original(paged_cache, *rest, **named)
    return _note_update(paged_cache, *rest, **named)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _note_update(
    paged_cache: Any, key_states: Any, value_states: Any, layer_idx: int, kwargs: dict[str, Any]
) -> tuple[Any, Any]:
    """The original gathers all keys. Do that only for a layer that cannot be read in place."""
    layer = cached_layer(paged_cache, layer_idx)
    if layer.slots is None:
        key_states, value_states = layer.gather(key_states, value_states, kwargs)
    kwargs[UPDATE] = Update(layer, key_states, value_states)
    return key_states, value_states
