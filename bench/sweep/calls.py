"""Draws the calls. The variants are fixed, so that few kernels compile, and the sizes random."""

from random import Random
from typing import NamedTuple

from ..serving.cases import Requests, Step


class Variant(NamedTuple):
    """The choices that decide which kernels a call compiles, besides its sizes."""

    form: str  # "dense", "packed", "cache" or "paged"
    head_dim: int
    features: tuple[str, ...] = ()
    dtype: str = "bfloat16"
    trains: bool = False  # the call is a forward and a backward pass

    @property
    def is_cached(self) -> bool:
        return self.form in ("cache", "paged")

    @property
    def has_bias(self) -> bool:
        return "bias" in self.features or "learnt bias" in self.features


_CAUSAL = ("causal",)

# Each of these is drawn both as a forward call and as a training step.
_TRAINED = [
    Variant("dense", 32),
    Variant("dense", 64),
    Variant("dense", 64, _CAUSAL),
    Variant("dense", 80, dtype="float16"),
    Variant("dense", 96, _CAUSAL),
    Variant("dense", 128),
    Variant("dense", 128, _CAUSAL),
    Variant("dense", 128, _CAUSAL, "float16"),
    Variant("dense", 256, _CAUSAL),
    Variant("dense", 128, ("causal", "window")),
    Variant("dense", 128, ("causal", "ALiBi")),
    Variant("dense", 64, ("bias",)),
    Variant("packed", 64),
    Variant("packed", 128, _CAUSAL),
]

VARIANTS = [
    *_TRAINED,
    *(x._replace(trains=True) for x in _TRAINED),
    Variant("dense", 32, ("learnt bias",), trains=True),
    Variant("dense", 64, ("dropout",), "float16", trains=True),
    Variant("dense", 128, ("causal", "dropout"), trains=True),
    Variant("dense", 256, ("causal", "soft cap")),
    Variant("packed", 64, ("window",)),
    Variant("cache", 64, _CAUSAL, "float16"),
    Variant("cache", 128, _CAUSAL),
    Variant("cache", 256, _CAUSAL),
    *[Variant("paged", 128, _CAUSAL)] * 3,
    Variant("paged", 128, ("causal", "window")),
]

# The least and the most queries of a sequence, and likewise keys. None stands for as many keys.
_SHAPES = {
    "square": ((49, 16384), None),
    "one query": ((1, 1), (256, 131072)),
    "few queries": ((2, 512), (1024, 131072)),
    "few keys": ((1024, 32768), (16, 512)),
    "mixed step": ((64, 2048), (2048, 32768)),  # one chunk of a prompt among single queries
}
_GROUPS = 1, 1, 1, 2, 4, 4, 7, 8, 16
_KV_HEADS = 1, 2, 4, 8, 8, 12, 16, 20, 32, 64
_MOST_HEADS, _MOST_BATCH, _SHORTEST = 64, 256, 16

# A call's work must exceed either of the least, and stay under both of the most.
_LEAST_FLOPS, MOST_FLOPS = 4e9, 6e11
_LEAST_BYTES, MOST_BYTES = 2**24, 2**29


class Call(NamedTuple):
    variant: Variant
    shape: str  # a key of `_SHAPES`
    step: Step
    window: int = 256  # the keys on a side of the diagonal, if the variant has a window
    shares_bias: bool = True  # among the sequences, if the variant has a bias
    is_peaked: bool = False

    @property
    def flops(self) -> float:
        """A window is not counted, since some peers compute the scores that it hides."""
        is_causal = "causal" in self.variant.features
        scores = sum(q * k - is_causal * q * q / 2 for q, k in self.step.requests)
        return (14 if self.variant.trains else 4) * scores * self.step.heads * self.variant.head_dim

    @property
    def bytes(self) -> int:
        """The size of q, k, v, the output, and any bias. Peers take ALiBi as a bias."""
        step, variant, batch = self.step, self.variant, len(self.step.requests)
        keys = batch * max(step.keys) if variant.form == "cache" else sum(step.keys)
        size = 2 * (sum(step.queries) * step.heads + keys * step.kv_heads) * variant.head_dim
        if variant.has_bias or "ALiBi" in variant.features:
            size += (1 if self.shares_bias else batch) * step.heads * step.queries[0] * step.keys[0]
        return 2 * size

    @property
    def kinds(self) -> list[str]:
        """The groups of the summary that the call counts in."""
        variant, step = self.variant, self.step
        return [
            "training" if variant.trains else "forward",
            variant.form,
            self.shape,
            variant.dtype,
            f"head_dim {variant.head_dim}",
            *variant.features,
            *["peaked"] * self.is_peaked,
            *["GQA"] * (step.heads > step.kv_heads),
            *["under 8 key heads in the batch"] * (len(step.requests) * step.kv_heads < 8),
        ]

    def __str__(self) -> str:
        variant, step = self.variant, self.step
        queries, keys = (
            f"{min(x)}-{max(x)}" if min(x) < max(x) else x[0] for x in (step.queries, step.keys)
        )
        details = [f"window {self.window}" if x == "window" else x for x in variant.features]
        details += ["a bias for each sequence"] * (not self.shares_bias)
        details += ["peaked"] * self.is_peaked
        details += [f"pages of {step.page_size}"] * bool(step.page_size)
        sizes = f"{len(step.requests)} x {queries} x {keys}"
        heads = f"{step.heads}:{step.kv_heads} x {variant.head_dim}"
        return ", ".join([" ".join(self.kinds[:2]), sizes, heads, variant.dtype, *details])


def draw_calls(seed: int, count: int) -> list[Call]:
    """Go through the variants in shuffled rounds. A lower count gives the first of the calls."""
    random, calls = Random(seed), list[Call]()
    while len(calls) < count:
        calls += [_draw_call(random, x) for x in random.sample(VARIANTS, len(VARIANTS))]
    return calls[:count]


def _draw_call(random: Random, variant: Variant) -> Call:
    shape = random.choice(_shapes_of(variant))
    while True:
        # Models with a bias have no groups, and the peers that take a bias mostly refuse them.
        group, kv_heads = (
            1 if variant.has_bias else random.choice(_GROUPS),
            random.choice(_KV_HEADS),
        )
        page_size = random.choice((1, 16, 16, 64, 256)) if variant.form == "paged" else None
        call = Call(
            variant,
            shape,
            Step(_draw_requests(random, variant, shape), group * kv_heads, kv_heads, page_size),
            window=random.choice((64, 128, 512, 1024, 4096)),
            shares_bias=not variant.has_bias or random.random() < 0.7,
            is_peaked="dropout" not in variant.features and random.random() < 0.2,
        )
        if _is_wanted(call):
            return call


def _is_wanted(call: Call) -> bool:
    return (
        call.step.heads <= _MOST_HEADS
        and (call.flops >= _LEAST_FLOPS or call.bytes >= _LEAST_BYTES)
        and call.flops <= MOST_FLOPS
        and call.bytes <= MOST_BYTES
        and ("window" not in call.variant.features or call.window < max(call.step.keys))
    )


def _shapes_of(variant: Variant) -> list[str]:
    if variant.is_cached:
        prompts = ["square", "mixed step"] if variant.form == "paged" else []
        return ["one query", "one query", "few queries", *prompts]
    if variant.form == "packed" or variant.has_bias:
        return ["square"]
    if "causal" not in variant.features:
        return ["square", "square", "few queries", "few keys"]
    return ["square"] if variant.trains else [*["square"] * 4, "few queries", "one query"]


def _draw_requests(random: Random, variant: Variant, shape: str) -> Requests:
    def length(least: int, most: int) -> int:
        """Log-uniform, and one time in three a power of two."""
        n = int(least * ((most + 1) / least) ** random.random())
        return max(1 << n.bit_length() - 1, least) if random.random() < 1 / 3 else n

    query_range, key_range = _SHAPES[shape]
    batch, queries = length(1, _MOST_BATCH), length(*query_range)
    keys = length(*key_range) if key_range else queries
    lengths = [keys] * batch
    if variant.form == "packed" or (variant.is_cached and random.random() < 0.6):
        least = max(_SHORTEST, queries if key_range else 0, keys // 32)
        lengths[1:] = [length(least, keys) for _ in range(batch - 1)]
    if shape == "mixed step":
        return [(queries, keys), *((1, n) for n in lengths)]
    return [(queries if key_range else n, n) for n in lengths]
