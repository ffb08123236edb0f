"""Runs `flash_attn_with_kvcache` for both drop-ins."""

import numbers
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import attention_with_kvcache
from ..engine.host_checks import checks_on_host
from ..runtime.faults import deferring_faults
from .dtensors import sharded_axes
from .flash_arguments import Options, check_integers, check_tensor, explain, flag
from .flash_autograd import call_into, call_without_backward, copy_into
from .flash_latent import appends_to_copies, without_qv
from .flash_lengths import BAD_LENGTH, count_sequences, lengths_between
from .numbers import number
from .rotary import Rotary

_BAD_PAGE = -2  # an empty sequence with page -1 would pass for a filler
_APPENDING = (
    *("k", "v", "k_cache", "v_cache", "cache_seqlens", "block_table"),
    *("cu_seqlens_q", "cu_seqlens_k", "causal", "window", "key_range"),
)


class Tokens(NamedTuple):
    """These are the queries of one step, and any keys and values that it appends."""

    q: Tensor
    k: Tensor | None
    v: Tensor | None
    starts_q: Tensor | None = None  # cu_seqlens_q
    starts_k: Tensor | None = None  # cu_seqlens_k_new
    longest_q: int | None = None  # max_seqlen_q

    def checked(self) -> tuple["Tokens", int]:
        """Return the tokens, with `starts_k` set only for packed new keys, and the batch size."""
        check_tensor("q", self.q, 4 if self.starts_q is None else 3)
        batch = self.q.shape[0] if self.starts_q is None else count_sequences(self.starts_q)
        if self.starts_q is not None:
            check_integers("cu_seqlens_q", self.starts_q, batch + 1, self.q)
        if self.k is None:  # SGLang passes cu_seqlens_k_new all the same
            return Tokens(self.q, None, self.v, self.starts_q, None, self.longest_q), batch
        check_tensor("k", self.k, 4 if self.starts_k is None else 3)
        if self.starts_k is not None:
            check_integers("cu_seqlens_k_new", self.starts_k, batch + 1, self.q)
        elif self.k.shape[0] != batch:
            raise ValueError(f"k is {tuple(self.k.shape)}; use q's batch size, which is {batch}")
        return self, batch

    def are_packed_alike(self) -> bool:
        """Return whether Q and the new K are known, without reading any starts, to share them."""
        return self.starts_k is self.starts_q


class Cache(NamedTuple):
    """This is a cache as flash-attn's arguments describe it."""

    k: Tensor
    v: Tensor
    lengths: Tensor | int | None  # cache_seqlens
    rows: Tensor | None  # cache_batch_idx
    leftpad: Tensor | None  # cache_leftpad
    table: Tensor | None

    def capacity(self) -> int:
        return self.k.shape[1] * (1 if self.table is None else self.table.shape[1])

    def arguments(self, tokens: Tokens, batch: int) -> Options:
        """Return the arguments with which `attention_with_kvcache` finds each sequence."""
        check_tensor("k_cache", self.k, 4)
        check_tensor("v_cache", self.v, 4)
        k, v, table, key_range = self.k, self.v, self._block_table(batch), None
        if table is None and k.shape[0] == v.shape[0] > batch:
            if 0 in sharded_axes(k, v):
                raise ValueError(  # a slice would be a gathered copy, which takes any append
                    f"the caches are sharded by batch, and have {len(k)} rows; use q's {batch}"
                )
            k, v = k[:batch], v[:batch]
        if self.leftpad is not None:
            check_integers("cache_leftpad", self.leftpad, batch, k)
            ends = torch.full_like(self.leftpad, self.capacity())
            key_range = torch.stack([self.leftpad, ends], 1)
        return {
            "k_cache": k,
            "v_cache": v,
            "cache_seqlens": self._lengths(tokens, batch, table),
            "block_table": table,
            "key_range": key_range,
        }

    def _block_table(self, batch: int) -> Tensor | None:
        if self.table is not None:
            check_tensor("block_table", self.table, 2)
        if self.rows is None:
            return self.table
        check_integers("cache_batch_idx", self.rows, batch, self.k)
        if self.table is None:  # each row of the cache is one long page
            return self.rows[:, None]
        rows = self.rows.clamp(0, self.table.shape[0] - 1)
        return self.table[rows].masked_fill((rows != self.rows)[:, None], _BAD_PAGE)

    def _lengths(self, tokens: Tokens, batch: int, table: Tensor | None) -> Tensor:
        """Return a length per sequence. None means a full cache, and an integer applies to all."""
        q, new = tokens.q, tokens.k
        if self.lengths is None and new is not None:
            raise ValueError("k was given, but no cache_seqlens to say where it goes; pass it")
        length = self.capacity() if self.lengths is None else self.lengths
        if not isinstance(length, numbers.Integral):
            check_integers("cache_seqlens", length, batch, q)
            return length
        room = self.capacity() - (new.shape[1] if new is not None and new.ndim == 4 else 0)
        if not 0 <= int(length) <= room:
            raise ValueError(f"cache_seqlens is {length}; this cache has room for 0 to {room}")
        if new is not None and new.ndim == 4 and table is not None and length == 0:
            _check_own_pages(table)
        return torch.full((batch,), int(length), device=q.device)


def run_step(
    tokens: Tokens,
    cache: Cache,
    rotary: Rotary,
    options: Options,
    *,
    num_splits: int,
    out: Tensor | None = None,
) -> Any:
    """Rotate and append any new tokens, and return what `attention_with_kvcache` returns."""
    tokens, batch = tokens.checked()
    place, origins = cache.arguments(tokens, batch), _origins(cache, rotary)
    is_packed = tokens.starts_q is not None
    options = {**options, "num_splits": split_count(num_splits, is_packed)}
    if is_packed:
        options |= {"cu_seqlens_q": tokens.starts_q, "max_seqlen_q": number(tokens.longest_q)}

    q, k, v, has_qv = tokens.q, tokens.k, tokens.v, options.get("qv") is not None
    if rotary.cos is not None or rotary.sin is not None:
        if k is None:
            raise ValueError("rotary_cos and rotary_sin apply only to an append; pass k and v too")
        interleaved = flag("rotary_interleaved", rotary.interleaved)
        # Without a diagonal, flash-attn gives all of a sequence's queries one position.
        advances = options["causal"] or options["window"] is not None
        if not has_qv and rotary.positions is None and _queries_are_the_new_keys(tokens, advances):
            options |= {"rotary_cos": rotary.cos, "rotary_sin": rotary.sin}
            options["rotary_interleaved"] = interleaved
        else:
            rotary.check(q, k, cache.capacity())
            q, k, place["cache_seqlens"] = _rotate(tokens, rotary, place["cache_seqlens"], advances)

    arguments = {"q": q, "k": k, "v": v, **place, **options}
    if k is None or tokens.are_packed_alike():
        return attend_to_cache(arguments, out, origins)
    return _attend_packed(arguments, tokens, out, origins)


def _attend_packed(
    arguments: Options, tokens: Tokens, out: Tensor | None, origins: dict[str, str]
) -> Any:
    """Run a step whose new tokens are not packed as its queries are. A dense side is packed."""
    arguments = arguments | {"cu_seqlens_q": tokens.starts_q, "cu_seqlens_k": tokens.starts_k}
    origins = {**origins, "cu_seqlens_k": "cu_seqlens_k_new packs k"}
    if tokens.starts_k is None:
        arguments |= _packed(arguments, "k", "v")
    if tokens.starts_q is not None:
        return attend_to_cache(arguments, out, origins)

    sizes, arguments = tokens.q.shape[:2], arguments | _packed(arguments, "q", "qv")
    result, lse = attend_to_cache(arguments | {"return_lse": True}, None, origins)
    result, lse = result.unflatten(0, sizes), lse.unflatten(1, sizes).transpose(0, 1)
    result = result if out is None else copy_into(out, result)
    return (result, lse.contiguous()) if arguments["return_lse"] else result


def _packed(arguments: Options, name: str, partner: str) -> Options:
    """Return a dense tensor packed, with its starts, and any partner that has the same tokens."""
    x = arguments[name]
    starts = torch.arange(x.shape[0] + 1, device=x.device) * x.shape[1]
    packed = {name: x.flatten(0, 1), f"cu_seqlens_{name}": starts}
    if (other := arguments.get(partner)) is not None:
        check_tensor(partner, other, 4)
        if other.shape[:2] != x.shape[:2]:
            raise ValueError(
                f"{partner} is {tuple(other.shape)} and {name} is {tuple(x.shape)}; use one batch "
                "size and one number of tokens"
            )
        packed[partner] = other.flatten(0, 1)
    return packed


def attend_to_cache(arguments: Options, out: Tensor | None, origins: dict[str, str]) -> Any:
    """Call `attention_with_kvcache`. `origins` says what its arguments were made from."""
    attend, joined = partial(call_without_backward, attention_with_kvcache), without_qv(arguments)
    try:
        result = call_into(out, attend, joined)
        if appends_to_copies(arguments):
            # Queries with no heads leave a call nothing to do but the same checks and the append.
            appending = {name: arguments[name] for name in _APPENDING if name in arguments}
            with nullcontext() if torch.compiler.is_compiling() else deferring_faults():
                attend(q=arguments["q"][..., :0, :], **appending)
        return result
    except ValueError as error:
        explain(error, origins)


def split_count(num_splits: int, is_packed: bool) -> int | None:
    """Convert `num_splits`, in which 0 leaves the choice to the library.

    For packed queries it is only an upper limit, which servers set high. To split every prompt
    that often would waste time and memory.
    """
    is_limit = is_packed and isinstance(num_splits, int) and num_splits > 1
    return None if is_limit else num_splits or None


def _origins(cache: Cache, rotary: Rotary) -> dict[str, str]:
    origins = {"key_range": "cache_leftpad gives each first key"}
    if cache.rows is not None:
        origins["block_table"] = "cache_batch_idx picks each sequence's pages"
    if rotary.positions is not None:
        origins["cache_seqlens"] = "rotary_seqlens past the tables' rows give a length of -1"
    return origins


def _queries_are_the_new_keys(tokens: Tokens, advances: bool) -> bool:
    """Return whether query i has new key i's position, which is where the kernels rotate it."""
    q, k = tokens.q, tokens.k
    if k is None or not tokens.are_packed_alike():
        return False
    if tokens.starts_q is not None:
        return advances
    return q.shape[1] == k.shape[1] and (advances or q.shape[1] == 1)


def _rotate(
    tokens: Tokens, rotary: Rotary, lengths: Tensor, advances: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return Q and the new K rotated, and the lengths, marked where a position does not exist."""
    first = lengths
    if rotary.positions is not None:
        check_integers("rotary_seqlens", first := rotary.positions, lengths.shape[0], lengths)
        count = _counts(tokens.k, tokens.starts_k)
        lengths = lengths.masked_fill(rotary.lacks(first, count), BAD_LENGTH)
        count = _counts(tokens.q, tokens.starts_q) if advances else 1
        lengths = lengths.masked_fill(rotary.lacks(first, count), BAD_LENGTH)
    q = rotary.apply(tokens.q, tokens.starts_q, first, advances)
    return q, rotary.apply(tokens.k, tokens.starts_k, first, True), lengths


def _counts(x: Tensor, starts: Tensor | None) -> Any:
    """Return each sequence's number of tokens, which is one integer if `x` is not packed."""
    return x.shape[1] if starts is None else lengths_between(starts)


def _check_own_pages(table: Tensor) -> None:
    """Refuse shared pages. Only fillers may share, and a batch of one length has none."""
    if torch.compiler.is_compiling() or not checks_on_host(by_default=not table.is_cuda):
        return
    if len(table[:, :1].unique()) < table[:, :1].numel():
        raise ValueError(
            "cache_batch_idx or block_table sends two new tokens to one slot; "
            "give each sequence its own row or page"
        )
