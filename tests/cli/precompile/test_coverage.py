"""The kernels that `numba-fa compile` chooses are those that the public functions then plan."""

import random
from functools import partial
from itertools import product

import numpy as np
import pytest

import numba_fa
from numba_fa.__main__ import main
from numba_fa.cli.precompile import command as command
from numba_fa.compiler.cubin_cache import entry_name
from numba_fa.spec.gpu import ARCHITECTURES
from numba_fa.spec.layout import numpy_dtype

from ...support.planning import launches_of

ALL_FORMS = "dense varlen kvcache paged"
CALLS = 120

# The architecture, dtype, head dims, forms and features.
CASES = [
    *((f"sm_{x}", "bfloat16", "128", "dense", "causal,key_range") for x in (75, 86, 90, 100)),
    ("sm_90", "bfloat16", "128", ALL_FORMS, "causal"),
    ("sm_90", "float16", "192:128", ALL_FORMS, "none"),
    ("sm_90", "float16", "64", ALL_FORMS, "causal,window,sinks"),
    ("sm_90", "bfloat16", "256", "dense varlen", "dropout,softcap,window"),
    ("sm_80", "float16", "64", ALL_FORMS, "mask,bias,alibi"),
    ("sm_89", "bfloat16", "35", ALL_FORMS, "left_window,bias:float32"),
    ("sm_120", "float32", "80", ALL_FORMS, "causal,mask"),
]


@pytest.fixture
def chosen(monkeypatch):
    """The command's kernels, by their names in the cache."""

    def choose(arguments):
        names = set()
        with monkeypatch.context() as patch:
            patch.setattr(
                command, "_compile", lambda specs, _: names.update(entry_name(*x) for x in specs)
            )
            assert main(["compile", *arguments.split()]) == 0
        return names

    return choose


def planned(call, gpu):
    """Return the names in the cache of the kernels that a call launches on a GPU."""
    return {entry_name(x.kernel, x.config, gpu.capability) for x in launches_of(call, gpu)}


def empty(dtype, *shape):
    """Never touched, so it takes no memory."""
    return np.empty(shape, numpy_dtype(dtype))


def random_call(rng, dtype, head_dims, form, features, deterministic=(False, True)):
    def length(most):
        return round(most ** rng.random())

    def k_and_v(*rows):
        return empty(dtype, *rows, kv_heads, dim), empty(dtype, *rows, kv_heads, dim_v)

    dim, dim_v = int(head_dims.split(":")[0]), int(head_dims.split(":")[-1])
    batch, kv_heads, tokens, keys = length(12), length(4), length(700), length(20_000)
    if rng.random() < 0.1:  # many short sequences
        batch, tokens, keys = 100 + length(100), length(70), length(70)
    heads = kv_heads * length(16)
    rows = (batch * tokens,) if form == "varlen" else (batch, tokens)
    q = empty(dtype, *rows, heads, dim)
    known = {
        "causal": {"causal": rng.choice([True, "top_left"])},
        "window": {"window": (length(5000), length(5000))},
        "left_window": {"window": (length(5000), None)},
        "key_range": {"key_range": empty("int64", batch, 2)},
        "mask": {"mask": empty("bool", batch, 1, tokens, keys)},
        "bias": {"bias": empty(dtype, heads, 1, keys)},
        "bias:float32": {"bias": empty("float32", keys)},
        "alibi": {"alibi_slopes": empty("float32", heads)},
        "sinks": {"sinks": empty(dtype, heads)},
        "softcap": {"softcap": 30},
        "dropout": {"dropout": 0.1, "seed": 3},
        "none": {},
    }
    if form == "paged":  # whole pages
        page, pages = rng.choice([1, 16, 64, 256]), length(100)
        known |= {
            "mask": {"mask": empty("bool", tokens, page * pages)},
            "bias": {"bias": empty(dtype, heads, 1, page * pages)},
            "bias:float32": {"bias": empty("float32", page * pages)},
        }
    options = {key: x for name in features.split(",") for key, x in known[name].items()}

    if form in ("kvcache", "paged"):
        caches = k_and_v(50, page) if form == "paged" else k_and_v(batch, keys)
        options |= {"block_table": empty("int32", batch, pages)} if form == "paged" else {}
        options |= rng.choice([{}, dict(zip("kv", k_and_v(batch, tokens), strict=True))])
        options |= {"cache_seqlens": empty("int32", batch), "num_splits": rng.choice([None, 1, 5])}
        return partial(numba_fa.attention_with_kvcache, q, *caches, **options)

    forward, k, v = numba_fa.attention, *k_and_v(batch, keys)
    if form == "varlen":
        forward, k, v = numba_fa.attention_varlen, *k_and_v(batch * keys)
        options |= {f"cu_seqlens_{x}": empty("int32", batch + 1) for x in "qk"}
        options |= {"max_seqlen_q": tokens, "max_seqlen_k": keys}
    if rng.random() < 0.5:
        return partial(forward, q, k, v, return_lse=rng.random() < 0.5, **options)
    out, lse = empty(dtype, *rows, heads, dim_v), empty("float32", *rows[:-1], heads, rows[-1])
    dout = rng.choice([out, np.broadcast_to(empty(dtype), out.shape)])
    options |= {f"return_d{x}": rng.random() < 0.5 for x in ("bias", "sinks") if x in options}
    options["deterministic"] = rng.choice(deterministic)
    return partial(numba_fa.attention_backward, dout, q, k, v, out, lse, **options)


@pytest.mark.parametrize(("arch", "dtype", "head_dims", "forms", "features"), CASES)
def test_calls_of_other_sizes_need_no_other_kernel(chosen, arch, dtype, head_dims, forms, features):
    names = chosen(
        f"--arch {arch} --dtype {dtype} --head-dim {head_dims} --form {forms} "
        f"--features {features} --backward {'--append' * ('paged' in forms)}"
    )
    rng, used = random.Random(0), set()
    for _ in range(CALLS):
        call = random_call(rng, dtype, head_dims, rng.choice(forms.split()), features)
        gpu = ARCHITECTURES[arch]._replace(  # another model of the architecture
            multiprocessors=rng.randint(8, 200), l2_bytes=rng.randint(2, 128) * 2**20
        )
        used |= planned(call, gpu)
        assert used <= names, (call.func.__name__, [x.shape for x in call.args], [*call.keywords])
    assert len(used) > 0.7 * len(names)  # or it compiles much that no call needs


def test_a_long_masked_backward_pass_needs_no_other_kernel(chosen):
    names = chosen("--arch sm_90 --dtype bfloat16 --head-dim 128 --features causal,mask --backward")
    q, k = (empty("bfloat16", 1, tokens, 2, 128) for tokens in (20_000, 1500))
    arrays, mask = (q, q, k, k, q, empty("float32", 1, 2, 20_000)), empty("bool", 20_000, 1500)
    call = partial(numba_fa.attention_backward, *arrays, causal=True, mask=mask)
    assert planned(call, ARCHITECTURES["sm_90"]) <= names


def test_many_short_sequences_need_no_other_kernel(chosen):
    names = chosen(
        "--arch 90 --dtype float16 --head-dim 64 --form varlen --features causal dropout --backward"
    )
    for tokens, kv_heads, options in product(
        [8, 32, 48], [2, 8], [{"causal": True}, {"dropout": 0.1, "seed": 1}]
    ):
        q, k = (empty("float16", 64 * tokens, heads, 64) for heads in (8, kv_heads))
        starts, lse = empty("int32", 65), empty("float32", 8, 64 * tokens)
        options = options | {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
        forward = partial(numba_fa.attention_varlen, q, k, k, **options)
        for call in forward, partial(numba_fa.attention_backward, q, q, k, k, q, lse, **options):
            assert planned(call, ARCHITECTURES["sm_90"]) <= names


def test_packed_steps_need_no_other_kernel(chosen):
    features = "--features causal,tree_mask,rotary:float32 causal,batch_invariant"
    names = chosen(
        f"--arch 90 --dtype float16 --head-dim 64 --form paged --packed --append {features}"
    )
    for tokens, page, group in product([3, 20, 900], [1, 256], [1, 6, 40]):
        q, cache = empty("float16", tokens, group, 64), empty("float16", 9, page, 1, 64)
        step = {"k": q[:, :1], "v": q[:, :1], "block_table": empty("int32", 3, 600), "causal": True}
        step |= {"cache_seqlens": empty("int32", 3), "cu_seqlens_q": empty("int32", 4)}
        drafts = dict.fromkeys(["rotary_cos", "rotary_sin"], empty("float32", 600 * page, 32))
        for more in drafts | {"tree_mask": empty("bool", 1, 4, 4)}, {"batch_invariant": True}:
            call = partial(numba_fa.attention_with_kvcache, q, cache, cache, **step, **more)
            for new in {}, {"cu_seqlens_k": empty("int32", 4)}, {"k": None, "v": None}:
                assert planned(partial(call, **new), ARCHITECTURES["sm_90"]) <= names


def test_deterministic_leaves_out_only_the_other_way(chosen):
    arguments = "--arch sm_90 --dtype float16 --head-dim 64 --causal --backward"
    names, rng = chosen(f"{arguments} --deterministic"), random.Random(0)
    assert names < chosen(arguments)
    for _ in range(40):
        call = random_call(rng, "float16", "64", "dense", "causal", deterministic=[True])
        assert planned(call, ARCHITECTURES["sm_90"]) <= names


def test_a_broadcast_axis_on_hopper_is_covered_by_naming_mma(chosen):
    q = empty("float16", 1, 300, 8, 64)
    call = partial(numba_fa.attention, q, *[np.broadcast_to(q[:, :, :1], q.shape)] * 2)
    needed = planned(call, ARCHITECTURES["sm_90"])
    arguments = "--arch sm_90 --dtype float16 --head-dim 64"
    assert needed - chosen(arguments)
    assert needed <= chosen(f"{arguments} --kernel auto mma")


@pytest.mark.parametrize(
    ("arch", "dim", "features", "q", "k", "options"),
    [
        ("sm_90", 64, "causal", (2, 896, 20), (2, 896, 20), {}),
        ("sm_90", 128, "causal,left_window", (4, 8192, 8), (4, 8192, 2), {"window": (64, 0)}),
        ("sm_80", 256, "causal,left_window", (4, 16384, 21), (4, 16384, 7), {"window": (10, 0)}),
    ],
)
def test_one_length_of_queries_gets_every_way_to_share_the_work(
    chosen, arch, dim, features, q, k, options
):
    names = chosen(
        f"--arch {arch} --dtype bfloat16 --head-dim {dim} --features {features} --queries {q[1]}"
    )
    q, k = (empty("bfloat16", *shape, dim) for shape in (q, k))
    call = partial(numba_fa.attention, q, k, k, causal=True, **options)
    assert planned(call, ARCHITECTURES[arch]) <= names


def test_the_most_queries_can_be_appended(chosen):
    assert chosen("--arch sm_90 --head-dim 256 --form kvcache --append --queries 65536")
