"""The choices that decide which kernels a case compiles. On a GPU, many cases share them."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any, TypeVar

import numpy as np

from numba_fa import KernelConfig

T = TypeVar("T")

CASES_PER_VARIANT = 160
FORMS = "dense", "packed", "cache", "paged", "merge"

# Variants step through these lists, whose lengths are coprime, so that every pair comes up.
_FORM_CYCLE = ("dense", "packed", "paged", "dense", "cache", "packed", "dense", "paged", "paged")
_CACHED_FORMS = "cache", "paged"
_KERNELS = ("wgmma", "mma", "simple", "wgmma", None, "mma", "wgmma")
# Most variants keep their dtype and head dims. "kv" and "qkv" name the arrays that become fp8.
_TYPES = None, "float32", None, "kv", "wide", None, "tf32", "kv", None, "wide", "qkv"
_COMMON_EVERY, _SERVING_EVERY, _MERGE_EVERY = 8, 16, 32

_COMMON = list(product(("dense", "packed"), (64, 128), ((), ("causal",))))
_SERVING = (), ("tree_mask", "rotary"), ("window", "batch_invariant"), ("tree_mask",), ("sinks",)

_CHANCES = {
    "causal": 0.5,
    "window": 0.3,
    "key_range": 0.4,
    "softcap": 0.2,
    "alibi_slopes": 0.15,
    "sinks": 0.25,
    "mask": 0.15,
    "bias": 0.15,
    "score_mod": 0.08,
    "mask_mod": 0.08,
    "dropout": 0.2,
}
# Variants step through these too. None stands for the plain call, with no feature.
_CERTAIN = (*_CHANCES, "causal", None)
_LACKS = {
    "packed": {"key_range"},
    "cache": {"dropout"},
    "paged": {"dropout"},
    "merge": set(_CHANCES),
}
_CACHE_CHANCES = {"tree_mask": 0.3, "rotary": 0.4, "batch_invariant": 0.3}
_DEFAULT = KernelConfig()
_TILES = {
    "wgmma": [(128, 64, 8), (128, 80, 8), (128, 176, 8), (192, 96, 12), (256, 64, 16)],
    "mma": [(16, 16, 1), (64, 48, 4), (64, 256, 4), (96, 32, 3), (128, 64, 8), (256, 32, 8)],
    "simple": [(16, 8, 1), (32, 24, 2), (128, 16, 8)],
}
_SMALL_TILES = {"wgmma": (128, 16, 8), "mma": (32, 16, 2), "simple": (16, 8, 1)}
_SWITCHES = "async_copy", "swizzled", "optimized_softmax", "descending_keys", "staged_output"


class Random(np.random.Generator):
    def __init__(self, *seed: int) -> None:
        super().__init__(np.random.PCG64(seed))

    def pick(self, *choices: T) -> T:
        return choices[self.integers(len(choices))]

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def between(self, low: int, high: int) -> int:
        """Return a random integer from `low` to `high`, both included."""
        return int(self.integers(low, high + 1))

    def log_uniform(self, low: float, high: float) -> float:
        return float(low * (high / low) ** self.random())


@dataclass(frozen=True)
class Variant:
    form: str  # one of `FORMS`
    dtype: str
    head_dim: int
    head_dim_v: int
    features: tuple[str, ...]
    logit_dtype: str = "float32"  # the dtype of the bias, the slopes and the sinks
    rotary_dtype: str = "float32"
    few_queries: bool = False  # at most 16 queries in a sequence, which may use other kernels
    packs_queries: bool = False  # whether a call on a cache has `cu_seqlens_q`
    config: KernelConfig = _DEFAULT
    backward: KernelConfig | None = _DEFAULT  # None if the form has no backward pass
    deterministic: bool = False
    precision: str | None = None
    out_dtype: str | None = None
    fp8: str = ""  # which of "qkv" are stored as fp8; their real values are drawn in `dtype`
    scale_arrays: str = ""  # which of them have an array for a scale, and not a number
    is_latent: bool = False  # the cache of V is a view of that of K

    @property
    def is_cached(self) -> bool:
        return self.form in _CACHED_FORMS


def variant_number(seed: int, small: bool) -> int:
    """Return a seed's variant. Small cases are simulated, not compiled, so none need share one."""
    return seed if small else seed // CASES_PER_VARIANT


def draw_variant(number: int, small: bool) -> Variant:
    rng = Random(0, number)
    if number % _COMMON_EVERY == 5 and not small:
        return _common_variant(rng, number // _COMMON_EVERY)
    if number % _SERVING_EVERY == 9 and not small:
        return _serving_variant(number // _SERVING_EVERY)
    form = "merge" if (number + 1) % _MERGE_EVERY == 0 else _FORM_CYCLE[number % len(_FORM_CYCLE)]
    kernel = _KERNELS[number % len(_KERNELS)]
    wide = ("float32", "float64") * 2 if kernel == "simple" else ()
    dtype = rng.pick("float16", "bfloat16", *wide)

    head_dims: tuple[int, ...] = 1, 20, 32, 40, 64, 64, 64, 80, 96, 128, 128, 128, 160, 192, 256
    if small:
        head_dims = (1, 3, 8) if kernel == "simple" else (1, 5, 8, 16, 16, 24, 40)
    head_dim = rng.pick(*head_dims)
    head_dim_v = rng.pick(*head_dims) if rng.chance(0.25) else head_dim

    certain = _CERTAIN[number % len(_CERTAIN)]
    share = rng.pick(0.3, 0.8, 1.4) if certain else 0
    features = tuple(
        name
        for name, chance in _CHANCES.items()
        if (name == certain or rng.chance(chance * share)) and name not in _LACKS.get(form, ())
    )
    if is_cached := form in _CACHED_FORMS:
        features += tuple(name for name, chance in _CACHE_CHANCES.items() if rng.chance(chance))
    variant = Variant(
        form,
        dtype,
        head_dim,
        head_dim_v,
        features,
        logit_dtype=rng.pick(dtype, "float32", "float32", "float64"),
        few_queries=form != "packed" and rng.chance(0.5 if is_cached else 0.15),
        packs_queries=is_cached and number % 8 < 4,
        config=_draw_config(rng, kernel, small, is_forward=True),
        backward=_draw_config(rng, kernel, small) if form in ("dense", "packed") else None,
        deterministic=rng.chance(0.4),
        rotary_dtype=rng.pick(dtype, "float16", "bfloat16", "float32", "float64"),
    )
    if form == "merge" or dtype == "float64":
        return variant
    return _with_types(rng, variant, _TYPES[number % len(_TYPES)], small)


def _with_types(rng: Random, variant: Variant, kind: str | None, small: bool) -> Variant:
    if rng.chance(0.15):
        variant = replace(variant, out_dtype=rng.pick("float32", "float32", "bfloat16"))
    if kind in ("float32", "tf32"):
        return replace(variant, dtype="float32", precision="tf32" if kind == "tf32" else None)
    if kind == "wide":
        is_latent = variant.is_cached and rng.chance(0.6)
        dims = [(264, 256), (392, 384)] if small else [(576, 512), (576, 512), (320, 256)]
        if not is_latent:
            dims = [(264, 8), (8, 264)] if small else [(512, 512), (512, 512), (300, 64), (96, 392)]
        head_dim, head_dim_v = rng.pick(*dims)
        return replace(variant, head_dim=head_dim, head_dim_v=head_dim_v, is_latent=is_latent)
    if kind is None:
        return variant
    if kind == "qkv" and variant.config.kernel == "wgmma" and (keys := variant.config.block_k):
        variant = replace(variant, config=replace(variant.config, block_k=keys + keys % 32))
    features = tuple(x for x in variant.features if x != "rotary" or kind == "kv")
    arrays = "".join(name for name in kind if rng.chance(0.6))
    dtype = variant.dtype if kind == "kv" and variant.dtype == "float16" else "bfloat16"
    return replace(
        variant, dtype=dtype, features=features, fp8=kind, scale_arrays=arrays, backward=None
    )


def _common_variant(rng: Random, number: int) -> Variant:
    """Return a typical training call. These have the most fast paths, and are seldom drawn."""
    form, head_dim, features = _COMMON[number % len(_COMMON)]
    return Variant(form, rng.pick("float16", "bfloat16"), head_dim, head_dim, features)


def _serving_variant(number: int) -> Variant:
    """Return a typical step of a server, which is as seldom drawn."""
    features, is_few = ("causal", *_SERVING[number % len(_SERVING)]), number % 4 == 3
    call = Variant("paged", "bfloat16", 128, 128, features, backward=None)
    return replace(call, packs_queries=True, few_queries=is_few)


def _draw_config(
    rng: Random, kernel: str | None, small: bool, is_forward: bool = False
) -> KernelConfig:
    if kernel is None or not (small or rng.chance(0.4 if is_forward else 0.15)):
        return KernelConfig(kernel)
    block_q, block_k, warps = _SMALL_TILES[kernel] if small else rng.pick(*_TILES[kernel])
    switches: dict[str, Any] = {}
    if kernel == "mma" and is_forward and rng.chance(0.5):
        switches = {name: rng.chance(0.5) for name in _SWITCHES}
    return KernelConfig(kernel, block_q=block_q, block_k=block_k, warps=warps, **switches)
