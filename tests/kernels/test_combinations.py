"""Random combinations of every feature, through each entry point and kernel.

A set of features is compiled, so a test keeps to one and varies only the values. Each config gets
a random half of the features and then the other half.
"""

import random
from itertools import product

import numpy as np
import pytest

from ..support import (
    Capturing,
    bfloat16,
    check_attention,
    check_kvcache,
    check_varlen,
    random_cache,
    random_floats,
    random_mask,
    random_qkv,
    random_varlen,
    small_config,
)
from .cases import cases
from .test_variants import CONFIGS

FEATURES = (
    *("causal", "window", "softcap", "key_range", "mask", "bias", "alibi_slopes", "sinks"),
    *("score_mod", "mask_mod", "few queries", "bfloat16", "int64", "paged", "split"),
)


def relative_bias(table):
    def score_mod(score, batch, head, q_index, k_index):
        return 0.75 * score + table[(batch + head) % 4, min(abs(q_index - k_index), 15)]

    return score_mod


def stripes(shown):
    def mask_mod(batch, head, q_index, k_index):
        return shown[(batch + head + q_index // 64 + k_index // 32) % 8] and k_index % 7 != 3

    return mask_mod


class Draw:
    """One problem's sizes and values."""

    def __init__(self, seed, backend, config, features, dtype):
        self.rng = rng = random.Random(seed)
        self.features = features
        few = "few queries" in features
        if backend == "simulator":
            self.batch, self.longest_k = 2, 48 if config.kernel == "simple" else 96
            self.longest_q = 16 if few else config.block_q + 10
            heads, kv_heads = rng.choice([(3, 1), (2, 2)] if few else [(1, 1), (2, 1)])
        else:
            self.batch, self.longest_k = rng.randint(1, 3), 480 if few else 192
            self.longest_q = 16 if few else config.block_q + 60
            heads, kv_heads = rng.choice([(1, 1), (2, 2), (3, 1), (7, 1), (6, 2)])
        self.queries = rng.randint(1 if few else 17, self.longest_q)
        self.heads = heads
        self.index = np.int64 if "int64" in features else np.int32
        self.sizes = {"heads": heads, "kv_heads": kv_heads, "dim": 8, "dtype": dtype}
        self.sizes["seed"] = self.seed()

    def seed(self):
        return self.rng.randrange(2**32)

    def lengths(self, longest):
        choices = 0, 1, longest, *(self.rng.randint(0, longest) for _ in range(6))
        return self.rng.choices(choices, k=self.batch)

    def options(self, queries, keys):
        rng, shape = self.rng, (self.batch, self.heads, queries, keys)
        mask = self._broadcast(random_mask, shape)
        if mask.shape[-1] > 32:  # a whole block to skip
            first = 32 * rng.randrange(keys // 32)
            mask[..., :64, first : first + 32] = False
        options = {
            "causal": rng.choice([True, True, "top_left"]),
            "window": (rng.randint(0, keys // 2), rng.randint(0, queries // 2)),
            "softcap": rng.choice([0.5, 30]),
            "mask": mask,
            "bias": self._broadcast(random_floats, shape),
            "alibi_slopes": abs(random_floats(*shape[rng.randint(0, 1) : 2], seed=self.seed()))
            / 32,
            "sinks": 3 * random_floats(self.heads, seed=self.seed()),
            "score_mod": Capturing(relative_bias, random_floats(4, 16, seed=self.seed())),
            "mask_mod": Capturing(stripes, random_mask(8, seed=self.seed())),
        }
        chosen = {name: x for name, x in options.items() if name in self.features}
        return chosen | {"scale": rng.choice([None, 1.0, -0.4])}

    def key_range(self, lengths, k, v):
        """With NaN outside it."""
        if "key_range" not in self.features:
            return {}
        ranges = [(self.rng.randint(0, n // 2), self.rng.randint(n // 2, n)) for n in lengths]
        for b, (first, end) in enumerate(ranges):
            k[b, :first] = v[b, :first] = k[b, end:] = v[b, end:] = np.nan
        return {"key_range": np.array(ranges, self.index)}

    def in_any_layout(self, call):
        if self.rng.random() < 0.5:
            return call
        names = {"q", "k", "v", "k_cache", "v_cache"} & call.keys()
        return (
            call | {name: call[name].swapaxes(1, 2).copy() for name in names} | {"layout": "bhsd"}
        )

    def _broadcast(self, make, shape):
        shape = [1 if self.rng.random() < 0.25 else n for n in shape[self.rng.randint(0, 2) :]]
        if self.rng.random() < 0.5:
            return make(*shape, seed=self.seed())
        return make(*shape[::-1], seed=self.seed()).T


def dense(backend, config, draw):
    keys = draw.rng.randint(draw.longest_k // 4, draw.longest_k)
    q, k, v = random_qkv(draw.queries, keys, batch=draw.batch, **draw.sizes)
    options = draw.options(draw.queries, keys) | draw.key_range([keys] * draw.batch, k, v)
    call = draw.in_any_layout({"q": q, "k": k, "v": v})
    check_attention(backend, config=config, **call, **options)


def varlen(backend, config, draw):
    q_lengths, k_lengths = draw.lengths(draw.queries), draw.lengths(draw.longest_k)
    b = draw.rng.randrange(draw.batch)
    q_lengths[b], k_lengths[b] = draw.queries, max(k_lengths[b], draw.longest_k // 2)
    spare = draw.rng.choice([0, 3])
    arrays = random_varlen(q_lengths, k_lengths, spare=spare, index=draw.index, **draw.sizes)
    options = draw.options(draw.queries, draw.longest_k)
    if options.keys() & {"mask", "bias", "mask_mod"} or "few queries" in draw.features:
        options |= {"max_seqlen_q": draw.queries, "max_seqlen_k": draw.longest_k}
    check_varlen(backend, *arrays, config=config, **options)


def kvcache(backend, config, draw):
    capacity = draw.longest_k
    new = draw.rng.choice([0, 1, min(draw.queries, capacity // 2)])
    lengths = draw.lengths(capacity - new)
    lengths[-1] = max(lengths[-1], capacity // 2)
    page_size = draw.rng.choice([16, 48]) if "paged" in draw.features else None
    shape = {"new": new, "page_size": page_size, "index": draw.index}
    call = random_cache(draw.queries, lengths, capacity, **shape, **draw.sizes)
    options = draw.options(draw.queries, capacity)
    if page_size is None:
        options |= draw.key_range([n + new for n in lengths], call["k_cache"], call["v_cache"])
    most_splits = 3 if backend == "simulator" else 20
    num_splits = draw.rng.randint(2, most_splits) if "split" in draw.features else 1
    check_kvcache(
        backend, config=config, num_splits=num_splits, **draw.in_any_layout(call), **options
    )


def run(entry, backend, config, features, dtype):
    slow_reference = features & {"score_mod", "mask_mod"}
    for i in range(1 if backend == "simulator" else 4 if slow_reference else 20):
        seed = f"{entry.__name__} {config} {sorted(features)} {i}"
        print("seed:", seed)
        entry(backend, config, Draw(seed, backend, config, features, dtype))


@cases(
    ("config", "half"),
    product(CONFIGS, [0, 1]),
    not_simulated=[(CONFIGS[-2], 0), (CONFIGS[-1], 1)],  # "wgmma" again, with more warpgroups
)
@pytest.mark.parametrize("entry", [dense, varlen, kvcache])
def test_any_combination(backend, entry, config, half):
    shuffled = random.Random(f"{entry.__name__} {config}").sample(FEATURES, len(FEATURES))
    features = set(shuffled[half::2])
    run(entry, backend, config, features, bfloat16 if "bfloat16" in features else np.float16)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("entry", [dense, varlen, kvcache])
def test_wide_dtypes_keep_their_precision_with_everything_on(backend, entry, dtype):
    left_out = {"few queries"} if dtype == np.float32 else {"paged", "int64"}
    run(entry, backend, small_config("simple"), set(FEATURES) - left_out, dtype)
