"""Random sizes that cross the edges of tiles, and keep the float64 reference cheap."""

from typing import NamedTuple

from .variants import Random, Variant

FEW_QUERIES = 16
SIZED_BY_LONGEST = {"mask", "bias", "mask_mod"}  # with these, the longest lengths are not hints

_TILE_EDGES = 16, 32, 48, 64, 96, 128, 128, 192, 256, 256, 384, 512, 768, 1024
_WORK = 100_000  # the reference's budget, counted in scores
_ROW_WORK = 0.5  # the cost of one value of Q or K, in scores
_LONG_WORK = 4  # times the budget, for few queries on many keys
_MOD_WORK = 8  # the reference calls a mod in Python, for each score


class Sizes(NamedTuple):
    batch: int
    kv_heads: int
    group: int
    queries: int  # the most in a sequence
    keys: int

    @property
    def heads(self) -> int:
        return self.kv_heads * self.group


def draw_sizes(rng: Random, variant: Variant, small: bool) -> Sizes:
    queries, keys = _length(rng, small), _length(rng, small)
    if rng.chance(0.25):
        keys = queries
    elif variant.backward and not variant.deterministic and rng.chance(0.4):
        keys = rng.between(64, 70) if small else rng.between(600, 1400)  # dQ is added atomically
    # So many keys are split without being asked to. The simulator has no time for their gradients.
    is_long = rng.chance(0.15) and not (small and variant.backward)
    if is_long:
        queries = rng.between(1, 20 if small else 80)
        keys = rng.between(512, 600) if small else int(rng.log_uniform(1000, 40_000))
    fewest, is_packed = 1, variant.form == "packed" or variant.packs_queries
    if variant.few_queries:
        queries = rng.pick(1, 1, 2, rng.between(0, FEW_QUERIES), FEW_QUERIES)
    elif variant.form != "packed" and queries:
        fewest = FEW_QUERIES + 1
        queries += fewest * (queries < fewest)
    extra = is_packed or "batch_invariant" in variant.features  # these need a second sequence

    if small:
        counts = [1, 1, 1]
        counts[rng.pick(0, 1, 2)] += rng.pick(0, 1) if variant.backward else rng.pick(0, 1, 2)
        sizes = Sizes(counts[0] + extra, counts[1], counts[2], queries, keys)
    else:
        # Many short tasks make each of a GPU's persistent blocks take several.
        batch = rng.pick(1, 1, 2, 3, 5, rng.between(1, 40)) + extra
        heads = rng.pick(1, 1, 2, 3, 8), rng.pick(1, 1, 1, 2, 3, 4, 8, 16)
        floors = Sizes(1 + extra, 1, 1, fewest, 16)
        budget = _WORK * rng.pick(1, 1, 1, 1, 2, 2, 3, 6) * (_LONG_WORK if is_long else 1)
        sizes = _shrunk(rng, Sizes(batch, *heads, queries, keys), floors, variant, budget)
    if variant.form == "paged":
        unit = rng.pick(1, 3, 16, 16, *(n for n in (48, 256) if n < 2 * sizes.keys))
        sizes = sizes._replace(keys=sizes.keys + -sizes.keys % unit)
    return sizes._replace(batch=0) if rng.chance(0.01) else sizes


def _length(rng: Random, small: bool) -> int:
    if rng.chance(0.02):
        return 0
    if rng.chance(0.4):
        return rng.pick(*_TILE_EDGES[: 2 if small else None]) + rng.between(-1, 1)
    if small:
        return rng.between(1, rng.pick(10, 40))
    return int(rng.pick(rng.uniform(1, 400), rng.log_uniform(1, 600), rng.log_uniform(30, 9000)))


def _shrunk(rng: Random, sizes: Sizes, floors: Sizes, variant: Variant, budget: int) -> Sizes:
    """Shrink random axes until the reference is cheap. Usually the lengths are the last to go."""
    counts, keeps_lengths = list(sizes), rng.chance(0.75)
    while _work(Sizes(*counts), variant) > budget:
        axes = [axis for axis, floor in enumerate(floors) if counts[axis] > floor]
        axis = rng.pick(*([x for x in axes if x < 3 and keeps_lengths] or axes))
        counts[axis] = max(counts[axis] * 2 // 3, floors[axis])
    return Sizes(*counts)


def _work(sizes: Sizes, variant: Variant) -> float:
    batch, _, _, queries, keys = sizes
    has_mod = {"score_mod", "mask_mod"} & set(variant.features)
    scores = queries * keys * (_MOD_WORK if has_mod else 1)
    rows = (queries + keys) * max(variant.head_dim, variant.head_dim_v) * _ROW_WORK
    return batch * sizes.heads * (scores + rows) * (0.5 if variant.backward is None else 1)
