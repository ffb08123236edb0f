import json

import numpy as np
import pytest

import numba_fa
from numba_fa import KernelConfig
from numba_fa.api import autotune
from numba_fa.engine import autotune_cache, timing
from numba_fa.engine.call import make_call
from numba_fa.plan.operations import check_call
from numba_fa.spec.features import Features
from numba_fa.spec.layout import Layout

from ..gpus import GPUS
from ..support import assert_accurate, random_qkv
from ..support.planning import specialise

PROBLEM = {"gpu": "A100 (sm_80)", "seq_q": 4096, "fixed": {}}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """For the winners alone: cubins stay in the cache that all tests share."""
    monkeypatch.setattr(autotune_cache, "cache_folder", lambda: tmp_path)
    return tmp_path / "autotune-1"


def search(fixed, cost, gpu="sm_80", dtype="float16"):
    """The winner by a made-up cost, and all that was tried."""
    tried = []

    def fastest(candidates):
        tried.extend(candidates)
        return min(candidates, key=cost)

    def complete(config):
        return specialise(config, GPUS[gpu], dtype, 128, 128, Features())

    return autotune.search(fixed, complete, fastest).as_kernel_config(), tried


def test_finds_tiles_and_switches_that_are_not_the_default():
    wanted = {"block_q": 64, "block_k": 32, "q_load_tiles": "all", "descending_keys": True}
    winner, _ = search(KernelConfig(), lambda c: sum(getattr(c, n) != x for n, x in wanted.items()))
    assert {name: getattr(winner, name) for name in wanted} == wanted


@pytest.mark.parametrize(
    ("gpu", "dtype", "fixed", "kernels"),
    [
        ("sm_90", "float16", {}, {"wgmma", "mma"}),
        ("sm_90", "float16", {"kernel": "wgmma"}, {"wgmma"}),
        ("sm_90", "float16", {"kernel": "mma", "block_k": 16}, {"mma"}),
        ("sm_90", "float16", {"swizzled": False}, {"mma"}),
        ("sm_90", "float32", {}, {"mma", "wgmma"}),
        ("sm_90", "float64", {}, {"simple"}),
        ("sm_86", "bfloat16", {"warps": 8}, {"mma"}),
        ("sm_75", "float16", {}, {"simple"}),
    ],
)
def test_tries_only_what_fits_and_keeps_what_is_fixed(gpu, dtype, fixed, kernels):
    _, tried = search(KernelConfig(**fixed), lambda config: 0, gpu, dtype)
    assert {config.kernel for config in tried} == kernels
    assert len(set(tried)) > 3
    for config in tried:
        assert config.shared_bytes <= GPUS[gpu].shared_bytes
        assert {name: getattr(config, name) for name in fixed} == fixed


def test_problems_are_classed_by_gpu_kind_and_rough_size():
    def classed(queries=1000, keys=1000, gpu="sm_80", options=None, **shape):
        arrays = dict(zip("qkv", random_qkv(queries, keys, **shape), strict=True))
        spec, _, scalars = make_call("forward", arrays, options or {})
        layouts = [Layout.contiguous(x.shape, str(x.dtype), 0) for x in arrays.values()]
        return json.dumps(autotune.problem_class(check_call(spec, scalars, layouts), GPUS[gpu]))

    assert classed() == classed(1024, 600)
    changes = [
        *({name: 2000} for name in ("queries", "keys")),
        *({name: 2} for name in ("batch", "dim", "dim_v")),
        {"heads": 2, "kv_heads": 1},
        {"gpu": "sm_86"},
        {"options": {"causal": True}},
        *({"options": {"window": x}} for x in [(9, None), (99, None), (None, 9)]),
        {"options": {"softcap": 30}},
        {"dtype": np.float32},
        {"options": {"config": KernelConfig("mma")}},
    ]
    assert len({classed(), *(classed(**change) for change in changes)}) == len(changes) + 1


def test_a_winner_saved_in_format_1_is_recalled(folder):
    folder.mkdir()
    record = {"format": 1, "problem": PROBLEM, "config": {"kernel": "mma", "q_load_tiles": "all"}}
    (folder / "df52a17d9c6406d87520c8a1bcda1584c13f9523.json").write_text(json.dumps(record))
    assert autotune_cache.recall(PROBLEM) == KernelConfig("mma", q_load_tiles="all")
    assert autotune_cache.recall(PROBLEM | {"seq_q": 8192}) is None


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b"\xff",
        b"[]",
        b"{}",
        json.dumps({"format": 1, "problem": PROBLEM, "config": 3}).encode(),
    ],
)
def test_a_damaged_record_costs_only_a_search(folder, damage):
    autotune_cache.remember(PROBLEM, KernelConfig("mma"))
    (path,) = folder.iterdir()
    path.write_bytes(damage)
    assert autotune_cache.recall(PROBLEM) is None
    autotune_cache.remember(PROBLEM, numba_fa.LADDER["swizzle"])
    assert autotune_cache.recall(PROBLEM) == numba_fa.LADDER["swizzle"]


def test_says_when_it_cannot_save(folder, monkeypatch):
    monkeypatch.setattr("numba_fa.compiler.cubin_cache._warned", [])
    folder.write_text("a file in its place stops root too")
    with pytest.warns(RuntimeWarning, match="cannot write.*autotun"):
        autotune_cache.remember(PROBLEM, KernelConfig("mma"))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "q is on the host"),
        ({"refresh": 1}, TypeError, "refresh is 1"),
        ({"causal": "yes"}, ValueError, "causal is 'yes'"),
    ],
)
def test_refuses_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        numba_fa.autotune(*random_qkv(8, 8), **options)


@pytest.mark.compiler
def test_on_a_made_up_gpu_the_winner_is_timed_remembered_and_refreshed(folder, monkeypatch, capsys):
    from numba_fa.runtime import driver

    now, best_block_k = [0.0], [96]

    def attention(*arrays, config, backend, **options):
        assert backend == "cuda"  # even within learn.simulation
        now[0] += 0.01 if config.block_k == best_block_k[0] else 0.02

    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])
    monkeypatch.setattr(driver, "describe_device", lambda device: GPUS["sm_90"])
    monkeypatch.setattr(driver, "wait_for_device", lambda device: None)
    monkeypatch.setattr(autotune, "HOST", None)
    monkeypatch.setattr(autotune, "require_gpu", lambda: None)
    monkeypatch.setattr(autotune, "compile_all", iter)
    monkeypatch.setattr(autotune, "attention", attention)

    arrays = random_qkv(100, 100, dim=64)
    assert numba_fa.autotune(*arrays).block_k == 96
    assert "autotune, timing: 100%" in capsys.readouterr().err
    best_block_k[0] = 48
    assert numba_fa.autotune(*arrays).block_k == 96
    assert numba_fa.autotune(*arrays, refresh=True, progress=False).block_k == 48
    assert numba_fa.autotune(*arrays).block_k == 48
    assert capsys.readouterr().err == ""


@pytest.mark.gpu
def test_searches_once_and_then_remembers(cupy, folder, capsys):
    q, k, v = random_qkv(1000, 1000, heads=8, dim=64)
    arrays = [cupy.asarray(x) for x in (q, k, v)]
    options = {"causal": True, "config": KernelConfig(block_q=128)}
    winner = numba_fa.autotune(*arrays, **options)
    assert "autotune, timing: 100%" in capsys.readouterr().err
    assert winner.block_q == 128
    out = numba_fa.attention(*arrays, causal=True, config=winner)
    assert_accurate(out.get(), q, k, v, causal=True)

    assert numba_fa.autotune(*(x[:, :900] for x in arrays), **options) == winner
    assert capsys.readouterr().err == ""
    assert len(list(folder.iterdir())) == 1
