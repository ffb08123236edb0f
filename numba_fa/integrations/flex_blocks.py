"""Turns FlexAttention's `BlockMask` into a `BlockSummary`, from its block lists alone."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..arrays.torch import has_dispatch_mode, has_transform
from ..spec.specialisation import CELL_KEYS, CELL_TOKENS

_HIDDEN, _PARTIAL, _FULL = 0, 1, 2


class _Blocks(NamedTuple):
    kinds: Tensor  # (batch or 1, heads or 1, query blocks, key blocks)
    words: dict[str, Tensor]


_known: WeakKeyDictionary[Any, tuple[Any, _Blocks, Any]] = WeakKeyDictionary()


def read_block_mask(block_mask: Any, scores: tuple[int, ...]) -> tuple[dict[str, Tensor], Any]:
    """Return a summary's words and function, for scores of (batch, heads, seq_q, seq_k)."""
    blocks, inner = _cached_blocks(block_mask, scores), block_mask.mask_mod
    kinds, (rows, columns) = blocks.kinds.expand(*scores[:2], -1, -1), block_mask.BLOCK_SIZE

    def mask_mod(batch: Any, head: Any, q_index: Any, k_index: Any) -> Any:
        """A kernel's tile may reach into several blocks, and so asks about all kinds."""
        kind = kinds[batch, head, q_index // rows, k_index // columns]
        return (kind == _FULL) | ((kind == _PARTIAL) & inner(batch, head, q_index, k_index))

    return blocks.words, mask_mod


def _cached_blocks(mask: Any, scores: tuple[int, ...]) -> _Blocks:
    """A model's layers share one mask. Its tensors' versions tell whether it has been changed."""
    lists = [mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices]
    lists, device = [x for x in lists if x is not None], mask.kv_indices.device
    if (
        torch.compiler.is_compiling()
        or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
        or has_transform()
        or has_dispatch_mode()
        or any(map(Tensor.is_inference, lists))
    ):
        return _blocks(lists, mask.BLOCK_SIZE, scores)
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    key = [(id(x), x._version) for x in lists], mask.BLOCK_SIZE, scores, stream
    if (found := _known.get(mask)) is None or found[0] != key:
        with torch.inference_mode(False):  # a later call may save the blocks for its backward pass
            found = _known[mask] = key, _blocks(lists, mask.BLOCK_SIZE, scores), lists
    return found[1]


def _blocks(lists: list[Tensor], sizes: tuple[int, int], scores: tuple[int, ...]) -> _Blocks:
    rows, columns = ((x + size - 1) // size for x, size in zip(scores[2:], sizes, strict=True))
    pairs = [(lists[i], lists[i + 1]) for i in range(0, len(lists), 2)]
    leading = (1, 1, *lists[0].shape[:-1])[-2:]
    for counts, indices in pairs:
        fits = leading[0] in (1, scores[0]) and leading[1] in (1, scores[1])
        is_alike = counts.shape == indices.shape[:-1] == lists[0].shape
        if not (fits and is_alike and counts.ndim <= 3 and counts.shape[-1] >= rows):
            raise ValueError(
                f"block_mask has counts of {tuple(counts.shape)} and indices of "
                f"{tuple(indices.shape)}; use ({scores[0]} or 1, {scores[1]} or 1, {rows}), and "
                "one more axis for the indices"
            )
    kinds = lists[0].new_full((*leading, rows, columns + 1), _HIDDEN, dtype=torch.uint8)
    for kind, (counts, indices) in zip((_PARTIAL, _FULL), pairs, strict=False):
        places = torch.arange(indices.shape[-1], device=indices.device)
        is_listed = (places < counts[..., None]) & (indices >= 0) & (indices < columns)
        targets = torch.where(is_listed, indices, columns)[..., :rows, :].long()
        kinds.scatter_(-1, targets.expand(*leading, -1, -1), kind)  # the last column takes the rest
    kinds = kinds[..., :columns]
    words = {
        "block_summary": _words(kinds, sizes, scores[2:]),
        "transposed_summary": _words(kinds.mT, sizes[::-1], scores[:1:-1]),
    }
    return _Blocks(kinds, words)


def _words(kinds: Tensor, sizes: tuple[int, ...], lengths: tuple[int, ...]) -> Tensor:
    """Return the words that `kernels.common.summary` describes."""
    flags = torch.stack([kinds != _HIDDEN, kinds != _FULL])
    cells = _any_in_cells(flags, -1, sizes[1], CELL_KEYS, lengths[1])
    count = (cells.shape[-1] + 31) // 32
    cells = torch.nn.functional.pad(cells, (0, 32 * count - cells.shape[-1]))
    cells = cells.reshape(*cells.shape[:-1], count, 4, 8)
    shifts = torch.arange(8, dtype=torch.uint8, device=kinds.device)
    words = (cells.byte() << shifts).sum(-1, dtype=torch.uint8).contiguous().view(torch.int32)
    shows, hides = _any_in_cells(words[..., 0], -2, sizes[0], CELL_TOKENS, lengths[0])
    later = torch.arange(1, count + 1, dtype=torch.int32, device=kinds.device)
    links = torch.where(shows.roll(-1, -1) != 0, later, count).flip(-1).cummin(-1).values.flip(-1)
    return torch.stack([shows, hides, links], -1)


def _any_in_cells(x: Tensor, axis: int, block: int, cell: int, length: int) -> Tensor:
    """Along an axis of blocks, return the bitwise or of those that each cell reaches into."""
    starts = torch.arange(0, length, cell, device=x.device)
    result = x.index_select(axis, starts // block)
    for offset in () if block % cell == 0 else [*range(block, cell, block), cell - 1]:
        result |= x.index_select(axis, (starts + offset).clamp(max=length - 1) // block)
    return result
