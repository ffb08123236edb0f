"""A kind of call, and calls of that kind on arrays that are only described."""

from typing import Any, NamedTuple

from ...engine.call import describe_call
from ...plan.buffers import SizedCall, ceil_div
from ...plan.forward import with_v_in_k
from ...plan.operations import check_call
from ...spec.call import Operation, for_training
from ...spec.element import FLOAT8
from ...spec.kernel_config import KernelConfig
from ...spec.layout import Layout
from ...spec.tensors import SCALES, TENSORS
from .features import FeatureSet

TRAINED_FORMS, CACHED_FORMS = ("dense", "varlen"), ("kvcache", "paged")
FORMS = *TRAINED_FORMS, *CACHED_FORMS

_FOR_CACHES = {"tree_mask", "rotary", "batch_invariant"}
_LACKS = {"dense": _FOR_CACHES, "varlen": {"key_range", *_FOR_CACHES}}
_LACKS |= {form: {"dropout"} for form in CACHED_FORMS}
_WINDOW_KEYS = 2**20  # so wide that the lengths decide; a narrow one acts as short keys do
_DEVICE = 0


_FORM_INPUTS = {
    "dense": ("q", "k", "v"),
    "varlen": ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k"),
    "kvcache": ("q", "k_cache", "v_cache", "cache_seqlens"),
    "paged": ("q", "k_cache", "v_cache", "cache_seqlens", "block_table"),
}
_FEATURE_INPUTS = [(x, x) for x in ("key_range", "mask", "tree_mask", "bias", "sinks", *SCALES)]
_FEATURE_INPUTS += [("alibi", "alibi_slopes"), ("dropout", "seed")]
_FEATURE_INPUTS += [("rotary", "rotary_cos"), ("rotary", "rotary_sin")]


class Sample(NamedTuple):
    """What differs between the calls of a workload."""

    batch: int
    heads: int
    kv_heads: int
    tokens: int
    keys: int
    top_left: bool = False  # the alignment, if the call is causal
    strided: bool = False  # q cannot be read in place
    num_splits: int | None = None
    page_size: int = 1


class Workload(NamedTuple):
    dtype: str
    head_dims: tuple[int, int]  # of Q and K, and of V
    form: str
    features: FeatureSet
    kernel: str | None = None
    appends: bool = False  # if the form has a cache
    packs_queries: bool = False  # if the form has a cache
    backward: bool = False  # if the form has a backward pass
    only_deterministic: bool = False
    queries: tuple[int, ...] = ()  # the only lengths, if there are any

    def call(self, sample: Sample, learnt: tuple[str, ...] = (), **options: Any) -> SizedCall:
        """Return a checked forward call, after which the `learnt` inputs get gradients."""
        appended = ("k", "v") * (self.appends and self.form in CACHED_FORMS)
        starts = ("cu_seqlens_q",) * self._has_packed_queries
        dtypes = dict.fromkeys(_FORM_INPUTS[self.form] + appended + starts, "")
        given = self.features.dtypes
        dtypes |= {name: given[x] for x, name in _FEATURE_INPUTS if x in given}
        if "fp8_kv" in given:  # a cache's new tokens keep q's dtype
            dtypes |= dict.fromkeys(_FORM_INPUTS[self.form][1:3], FLOAT8)
        return self._checked("forward", dtypes, sample, self._options(sample) | options, learnt)

    @property
    def _has_packed_queries(self) -> bool:
        return self.form == "varlen" or (self.packs_queries and self.form in CACHED_FORMS)

    def summary_call(self, sample: Sample) -> SizedCall:
        dense = self._replace(form="dense")
        return dense._checked("summary", dict.fromkeys(("q", "k", "mask"), ""), sample, {}, ())

    def _checked(
        self,
        operation: Operation,
        dtypes: dict[str, str],
        sample: Sample,
        options: dict[str, Any],
        learnt: tuple[str, ...],
    ) -> SizedCall:
        layouts = [self._layout(name, dtype, sample) for name, dtype in dtypes.items()]
        types = tuple((x.dtype, len(x.shape)) for x in layouts)
        spec, scalars = describe_call(operation, (*dtypes,), types, (*options,), *options.values())
        spec = for_training(spec, learnt) if learnt else spec
        if "latent" in self.features.dtypes and operation == "forward":
            layouts[2] = layouts[2]._replace(strides=layouts[1].strides)
            spec = with_v_in_k(spec, layouts)
        return check_call(spec, scalars, layouts)

    def _layout(self, name: str, dtype: str, sample: Sample) -> Layout:
        """Return a typical layout for an input, from the axes and dtypes in its table entry."""
        batch, heads, kv_heads, tokens, keys = sample[:5]
        argument, pages = TENSORS[name], ceil_div(keys, sample.page_size)
        sizes = {
            "batch": batch,
            "heads": heads,
            "heads_kv": kv_heads,
            "seq_q": tokens,
            "seq_k": keys,
        }
        sizes |= {"head_dim": self.head_dims[0], "head_dim_v": self.head_dims[1]}
        sizes |= {"batch + 1": batch + 1, "pages_per_sequence": pages, "seed_words": 1}
        sizes |= {"drafts": tokens, "positions": pages * sample.page_size, "pairs": 0}
        shape = [sizes[axis] if isinstance(axis, str) else axis for axis in argument.axes]
        if name in ("k", "v") and self.form in CACHED_FORMS:
            shape[1] = tokens
        elif name.endswith("_cache") and self.form == "paged":
            shape[:2] = batch * pages, sample.page_size
        if argument.has_head_dim and self._has_packed_queries and not name.endswith("_cache"):
            shape[:2] = [shape[0] * shape[1]]
        is_float = "float64" in argument.dtypes
        usual = self.dtype if is_float else argument.dtypes[0]
        usual = "bfloat16" if usual not in argument.dtypes else usual  # beside an fp8 q
        dtype = dtype or ("float32" if name in ("alibi_slopes", *SCALES) else usual)
        layout = Layout.contiguous(
            (tokens, 1) if name in ("mask", "bias") else shape, dtype, _DEVICE
        )
        step = 2 if name == "q" and sample.strided else 1
        return layout._replace(strides=tuple(step * x for x in layout.strides))

    def _options(self, sample: Sample) -> dict[str, Any]:
        names = self.features.dtypes.keys()
        is_top_left = sample.top_left and not names & {"tree_mask", "rotary"}
        left = _WINDOW_KEYS if names & {"window", "left_window"} else None
        return {
            "causal": "causal" in names and ("top_left" if is_top_left else True),
            "config": KernelConfig(self.kernel),
            "window": (left, _WINDOW_KEYS if "window" in names else None),
            "softcap": 1.0 if "softcap" in names else None,
            "dropout": 0.5 if "dropout" in names else 0.0,
            "max_seqlen_q": sample.tokens if self._has_packed_queries else None,
            "max_seqlen_k": sample.keys if self.form == "varlen" else None,
            "num_splits": None if "batch_invariant" in names else sample.num_splits,
            "batch_invariant": "batch_invariant" in names,
            "k_scale": 2.0 if "scaled" in names else None,
            "out_dtype": (self.features.dtypes["out"] or "float32") if "out" in names else None,
            "precision": "tf32" if "tf32" in names else None,
        }


def lacking(form: str, features: FeatureSet) -> list[str]:
    """Return the features for which the form has no keyword."""
    return sorted(features.dtypes.keys() & _LACKS[form])
