"""Hugging Face transformers: after `register()`, `attn_implementation="numba_fa"` works."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.utils import is_tracing

from .. import attention, attention_varlen
from .torch import _autocast

__all__ = ["register"]

# Models pass on whatever keywords they got, so an unknown one is no error. These change attention.
_REFUSED = frozenset({"output_attentions", "head_mask", "indices", "block_indices"})


def register() -> None:
    """Add the attention function "numba_fa", and the function that makes its masks."""
    AttentionInterface.register("numba_fa", _attend)
    AttentionMaskInterface.register("numba_fa", _make_mask)


def _attend(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Any = None,
    position_bias: Any = None,
    cu_seq_lens_q: Any = None,
    cu_seq_lens_k: Any = None,
    deterministic: bool = False,
    **others: Any,
) -> tuple[Any, None]:
    """Takes (batch, heads, seq, head_dim), and returns a contiguous (batch, seq, heads, head_dim).

    As in eager attention, a mask holds the causality and the window, so `is_causal` and
    `sliding_window` count only where there is none.
    """
    for name in others:
        if name in _REFUSED and others[name] is not None and others[name] is not False:
            raise ValueError(
                f"{name} was given, but numba_fa can neither show nor select attention weights; "
                'leave it out, or use attn_implementation="eager"'
            )
    if torch.is_autocast_enabled("cuda" if query.is_cuda else "cpu"):
        query, key, value = _autocast(query), _autocast(key), _autocast(value)
    batch, _, queries, _ = query.shape
    shape = batch, 1, queries, key.shape[2]
    mask = attention_mask
    if mask is None:
        is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        mask = _implied_mask(bool(is_causal), sliding_window, shape)
    options = {"scale": scaling, "dropout": dropout, "softcap": softcap, "sinks": s_aux}
    if deterministic:
        options["deterministic"] = True

    is_flattened = cu_seq_lens_q is not None or cu_seq_lens_k is not None
    if is_flattened:
        _check_flattened(cu_seq_lens_q, cu_seq_lens_k, batch)
    if type(mask) is not _Mask or mask.shape != shape or mask.additive is not None:
        values = mask.tensor() if type(mask) is _Mask else mask
        options["mask" if values.dtype == torch.bool else "bias"] = values
    elif is_flattened and mask.band is not None and position_bias is None:
        q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
        options |= mask.band.keywords()
        return attention_varlen(q, k, v, cu_seq_lens_q, cu_seq_lens_k, **options)[None], None
    else:
        options |= mask.keywords()

    if position_bias is not None:
        options["bias"] = options["bias"] + position_bias if "bias" in options else position_bias
    if is_flattened:
        rows = _sequence_numbers(cu_seq_lens_q, queries)
        together = rows[:, None] == _sequence_numbers(cu_seq_lens_k, shape[3])
        options["mask"] = options["mask"] & together if "mask" in options else together
    if (filled := options.pop("filled", None)) is not None:
        key, value = key[:, :, :filled], value[:, :, :filled]
        options |= {x: options[x][..., :filled] for x in ("mask", "bias") if x in options}

    if queries == 1:  # both layouts are then the same memory, and this one takes fewer views
        return attention(query, key, value, layout="bhsd", **options).transpose(1, 2), None
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return attention(q, k, v, **options), None


def _check_flattened(cu_seq_lens_q: Any, cu_seq_lens_k: Any, batch: int) -> None:
    if cu_seq_lens_q is None or cu_seq_lens_k is None:
        missing = "cu_seq_lens_q" if cu_seq_lens_q is None else "cu_seq_lens_k"
        raise ValueError(f"{missing} is None; pass cu_seq_lens_q and cu_seq_lens_k, or neither")
    if batch != 1:
        raise ValueError(f"cu_seq_lens_q was given with a batch of {batch}; flatten it to one row")


def _sequence_numbers(starts: Any, tokens: int) -> Any:
    return torch.bucketize(torch.arange(tokens, device=starts.device), starts, right=True)


class _Band(NamedTuple):
    """Which keys a query sees, around the one at its own position."""

    causal: bool
    reach: int | None = None  # how many on each side

    def keywords(self) -> dict[str, Any]:
        if self.reach is None:
            return {"causal": self.causal}
        return {"causal": self.causal, "window": (self.reach, self.reach)}


class _Mask:
    """A mask as keywords of `attention`.

    Some models compute with their mask, or attend by themselves. To them it is eager attention's
    additive mask, which is built when they first touch it. They may write to that, so it then
    takes the keywords' place. This is no subclass of `Tensor`, which `torch.compile` traces badly.
    """

    ndim = 4

    def __init__(
        self,
        shape: tuple[int, int, int, int],
        recipe: dict[str, Any],
        band: _Band | None,
        keywords: dict[str, Any] | None,
    ) -> None:
        self.shape = shape
        self.recipe = recipe  # the arguments of transformers' own mask functions
        self.band = band  # if it is all that the mask does within a sequence
        self.additive: Any = None
        self._keywords = keywords

    def keywords(self) -> dict[str, Any]:
        """With "filled" among them, only so many of the keys are to be passed."""
        if self._keywords is None:
            self._keywords = {"mask": _booleans(self.recipe)}
        return self._keywords

    def tensor(self) -> Any:
        if self.additive is None:
            self.additive = masking_utils.eager_mask(**self.recipe)
        return self.additive

    @property
    def dtype(self) -> Any:
        return self.recipe["dtype"]

    @property
    def device(self) -> Any:
        return torch.device(self.recipe["device"])

    def dim(self) -> int:
        return self.ndim

    def to(self, *arguments: Any, **keywords: Any) -> Any:
        """A model that is spread over devices calls this before each layer."""
        here = torch.empty(0, dtype=self.dtype, device=self.device)
        there = here.to(*arguments, **keywords)
        if there is here:
            return self
        if there.dtype != here.dtype or self.additive is not None:
            return self.tensor().to(*arguments, **keywords)
        recipe, moved = tree_map_only(
            torch.Tensor, lambda x: x.to(there.device), (self.recipe, self.keywords())
        )
        return _Mask(self.shape, recipe | {"device": there.device}, self.band, moved)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.tensor, (args, kwargs or {}))
        return function(*args, **kwargs)


def _on_tensor(name: str) -> Callable[..., Any]:
    return lambda mask, *others: getattr(mask.tensor(), name)(*others)


# Python looks for operators on the class, and not through `__getattr__`.
for _name in (
    *("getitem", "setitem", "eq", "ne", "lt", "le", "gt", "ge", "neg"),
    *("add", "radd", "sub", "rsub", "mul", "rmul", "truediv"),
):
    setattr(_Mask, f"__{_name}__", _on_tensor(f"__{_name}__"))


def _implied_mask(causal: bool, window: int | None, shape: tuple[int, int, int, int]) -> _Mask:
    band = _Band(causal, None if window is None else window - 1)
    return _Mask(shape, {}, band, band.keywords())  # no model sees it, so it needs no recipe


def _make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    dtype: Any = torch.float32,
    device: Any = "cpu",
    use_vmap: bool = False,
    **hints: Any,
) -> _Mask | None:
    """The offsets are the positions of the first query and key, and `attention_mask` the padding.

    A model calls it once for all layers of a kind. It waits for the GPU only to read the padding.
    """
    if type(attention_mask) is _Mask:  # for a static cache, `generate` has made it already
        return attention_mask
    if isinstance(q_offset, torch.Tensor):
        q_offset = q_offset.clone()  # a static cache counts on in place
    shape = batch_size, 1, q_length, kv_length
    recipe = {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "attention_mask": attention_mask,
        "dtype": dtype,
        "device": device,
        "use_vmap": use_vmap,
    }
    band, is_packed = _recognise(mask_function)
    if band is None:
        return _Mask(shape, recipe, None, {"mask": _booleans(recipe)})
    if is_packed:  # not built yet, since layers that get cu_seq_lens_q need none
        return _Mask(shape, recipe, band if attention_mask is None else None, None)

    first = q_offset - kv_offset  # the first query's own key
    padding: dict[str, Any] = {}
    is_step = band.causal and q_length == 1
    if attention_mask is not None:
        real = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        real = real[:, kv_offset : kv_offset + kv_length].expand(batch_size, -1)
        if is_tracing(real):
            padding = {"mask": real[:, None, None]}
        elif isinstance(first, torch.Tensor) and not is_step:
            first = first.to("cpu", non_blocking=True)  # arrives with the padding
            padding, first = _read_padding(real), int(first)
        else:
            padding = _read_padding(real)

    if band == _Band(causal=False):
        if allow_is_bidirectional_skip and not padding:
            return None
        keywords = padding
    elif is_step and (isinstance(first, torch.Tensor) or not allow_is_causal_skip):
        keywords = padding | {"key_range": _step_range(band, first, padding, batch_size, device)}
    elif placed := _place(band, first, q_length, kv_length):
        keywords = padding | placed
        if "filled" in keywords and "key_range" in keywords:
            keywords["key_range"] = keywords["key_range"].clamp(max=keywords["filled"])
    else:
        return _Mask(shape, recipe, None, {"mask": _booleans(recipe)})
    is_band_only = not (padding or "filled" in keywords or "key_range" in keywords)
    return _Mask(shape, recipe, band if is_band_only else None, keywords)


def _booleans(recipe: dict[str, Any]) -> Any:
    return masking_utils.sdpa_mask(**recipe, allow_is_causal_skip=False)


def _read_padding(real: Any) -> dict[str, Any]:
    """Keywords that hide the keys where `real`, (batch, keys), is False."""
    on_host = real.cpu().numpy()
    if on_host.all():
        return {}
    runs = on_host[:, 0] + (on_host[:, 1:] > on_host[:, :-1]).sum(1)
    if runs.max() > 1:
        return {"mask": real[:, None, None]}
    start = real.byte().argmax(1)
    return {"key_range": torch.stack([start, start + real.sum(1)], 1)}


def _place(band: _Band, first: Any, queries: int, keys: int) -> dict[str, Any] | None:
    """The band as keywords, whose diagonal ends at the last key. None if it cannot be moved so."""
    if isinstance(first, torch.Tensor) or not 0 < (filled := first + queries) <= keys:
        return None
    if filled < keys and not band.causal:
        return None
    hides_nothing = band.reach is None or band.reach >= max(filled, queries) - 1
    keywords = _Band(band.causal, None if hides_nothing else band.reach).keywords()
    return keywords if filled == keys else keywords | {"filled": filled}


def _step_range(band: _Band, own: Any, padding: dict[str, Any], batch: int, device: Any) -> Any:
    """The keys of one causal query. In a tensor they can move without a new compiled graph."""
    zeros = torch.zeros(batch, dtype=torch.int64, device=device)
    end = zeros + own + 1
    start = zeros if band.reach is None else (end - 1 - band.reach).clamp(min=0)
    if "key_range" in padding:
        real_start, real_end = padding["key_range"].unbind(1)
        start, end = start.maximum(real_start), end.minimum(real_end)
    return torch.stack([start.minimum(end), end], 1)


# transformers composes a mask of closures, which only their code tells apart.
_AND = masking_utils.and_masks().__code__
_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_TWO_SIDED_WINDOW = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_PACKED = masking_utils.packed_sequence_mask_function(None).__code__


def _recognise(function: Any) -> tuple[_Band | None, bool]:
    """The band that a mask function is, if any, and whether it also keeps sequences apart."""
    if function is masking_utils.causal_mask_function:
        return _Band(causal=True), False
    if function is masking_utils.bidirectional_mask_function:
        return _Band(causal=False), False
    if torch.compiler.is_compiling():  # it cannot look into a closure
        return None, False
    match _captured(function, _AND):
        case (inner, packed) if _captured(packed, _PACKED) is not None:
            return _recognise(inner)[0], True
        case (window, masking_utils.causal_mask_function):
            if size := _captured(window, _WINDOW):
                return _Band(True, size - 1), False
        case (window, masking_utils.bidirectional_mask_function):
            if (reach := _captured(window, _TWO_SIDED_WINDOW)) is not None:
                return _Band(False, reach), False
    return None, False


def _captured(function: Any, code: Any) -> Any:
    """The one value in the closure of `function`, if it has this code."""
    if getattr(function, "__code__", None) is not code:
        return None
    (cell,) = function.__closure__
    return cell.cell_contents
