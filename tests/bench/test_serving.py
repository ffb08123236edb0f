"""The serving suite's logic, on tiny steps in the simulator, with a stand-in for the peer."""

import json
import sys
from argparse import Namespace
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest

import numba_fa
from bench import __main__ as command
from bench.serving import cases
from bench.serving.cases import STEPS, Step

from ..gpus import GPUS
from ..support.planning import launches_of

torch = pytest.importorskip("torch")
pytest.importorskip("tqdm")

from bench import compiling, graphs  # noqa: E402
from bench.serving import suite  # noqa: E402
from bench.serving.inputs import as_append, random_arguments  # noqa: E402

TINY = {
    "mixed": Step([(1, 9), (5, 5), (2, 14), (1, 7)], 2, 1, 4),
    "dense": Step([(2, 20)], 2, 1, None),
}


def flash_attn_with_kvcache(
    q,
    k_cache,
    v_cache,
    *,
    cache_seqlens,
    page_table,
    cu_seqlens_q,
    max_seqlen_q,
    causal,
    num_splits,
):
    out = numba_fa.reference.attention_with_kvcache(
        *(x.float().numpy() for x in (q, k_cache, v_cache)),
        cache_seqlens=cache_seqlens.numpy(),
        block_table=page_table.numpy(),
        cu_seqlens_q=cu_seqlens_q.numpy(),
        causal=causal,
    )
    return torch.from_numpy(out).to(q.dtype)


def install(monkeypatch, function):
    module = function and SimpleNamespace(flash_attn_with_kvcache=function)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", module)


@pytest.fixture
def timed(monkeypatch):
    """Run the suite on the CPU, and return the list of the calls that it would have timed."""
    seen = []
    seconds = {"numba_fa": 2e-6, "batch_invariant": 5e-6, "append": 4e-6, "FA3": 3e-6, "FA2": 1e-6}

    def time(contenders, span):
        seen.append(contenders)
        return {name: seconds[name] for name in contenders}

    for name in "attention", "attention_with_kvcache":
        monkeypatch.setattr(numba_fa, name, partial(getattr(numba_fa, name), backend="simulator"))
    for module in cases, suite:
        monkeypatch.setattr(module, "STEPS", TINY)
    monkeypatch.setattr(suite, "find_gpu", lambda: ("cpu", GPUS["sm_90"]._replace(l2_bytes=10_000)))
    monkeypatch.setattr(suite, "seconds_per_replayed_call", time)
    monkeypatch.setattr(compiling, "compile_all", iter)
    return seen


def run(*patterns):
    results = json.loads(json.dumps(suite.measure(Namespace(cases=patterns))))
    return results, [" ".join(line.replace("|", " ").split()) for line in suite.table(results)]


def test_reports_each_ratio_and_keeps_keys_out_of_l2(timed, monkeypatch):
    install(monkeypatch, flash_attn_with_kvcache)
    results, lines = run("*")
    assert results["wrong"] == []
    assert "mixed 4 9 35 2:1 4 2.0 3.0 1.50 2.50 2.00" in lines
    assert "geometric mean 2.0 3.0 1.500 2.500 2.000" in lines
    assert "dense 1 2 20 2:1 FA2 2.0 1.0 0.50" in lines
    for calls in timed[0].values():
        addresses = {call.keywords["k_cache"].data_ptr() for call in calls}
        assert len(addresses) * TINY["mixed"].kv_bytes >= 40_000


def test_says_that_flash_attention_3_is_missing(timed, monkeypatch):
    install(monkeypatch, None)
    _, lines = run("mix*")
    assert any("FlashAttention-3 is not installed" in line for line in lines)
    assert "mixed 4 9 35 2:1 4 2.0 2.50 2.00" in lines
    assert len(timed) == 1


def test_a_wrong_row_is_reported_and_its_case_is_not_timed(timed, monkeypatch):
    def wrong(*arrays, **options):
        out = flash_attn_with_kvcache(*arrays, **options)
        out[-1, 0] *= 1.1  # in the sequence that is not compared with the textbook formula
        return out

    install(monkeypatch, wrong)
    results, lines = run("mixed")
    assert results["wrong"] == ["mixed: FA3 and numba_fa differ in 1 of 18 rows"]
    assert results["wrong"][0] in lines[-1]
    assert timed == []


def test_the_timed_append_writes_each_querys_own_key():
    step = TINY["mixed"]
    arguments = random_arguments(step, "cpu")
    caches = {name: torch.zeros_like(arguments[name]) for name in ("k_cache", "v_cache")}
    call = arguments | as_append(step, arguments) | caches
    numba_fa.attention_with_kvcache(**call, backend="simulator")
    for name, cache in caches.items():
        is_written = cache.flatten(2).any(-1)
        assert is_written.sum() == sum(step.queries)
        assert torch.equal(cache[is_written], arguments[name][is_written])


@pytest.mark.parametrize("name", TINY)
def test_compiles_the_kernels_that_a_call_launches(name):
    arguments = random_arguments(TINY[name], "cpu")
    function = numba_fa.attention if name == "dense" else numba_fa.attention_with_kvcache
    launched = {x[:2] for x in launches_of(partial(function, **arguments), GPUS["sm_90"])}
    assert launched <= {x[:2] for x in compiling.kernels_of(arguments, GPUS["sm_90"])}


def test_a_graphs_time_is_shared_among_its_calls(monkeypatch):
    made = []

    @contextmanager
    def capture(graph):
        made.clear()
        yield
        graph.replay = partial(sum, made.copy())

    def time(replayers, wait, span):
        return {name: replay(1) for name, replay in replayers.items()}

    monkeypatch.setattr(torch.cuda, "CUDAGraph", SimpleNamespace)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(graphs, "seconds_per_call", time)
    contenders = {
        "one": [partial(made.append, 7)],
        "three": [partial(made.append, n) for n in (1, 2, 6)],
    }
    assert graphs.seconds_per_replayed_call(contenders, 1) == {"one": 7, "three": 3}


def test_the_steps_span_what_servers_run():
    paged = [x for x in STEPS.values() if x.page_size]
    assert len(paged) >= 20
    assert {x.page_size for x in paged} == {1, 16, 64, 256}
    assert {x.heads // x.kv_heads for x in paged if max(x.queries) == 1} >= {1, 2, 4, 8, 16}
    assert all(0 < queries <= keys for x in paged for queries, keys in x.requests)


def test_an_unknown_case_is_refused_with_the_names(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["bench", "serving", "--cases", "draft-*", "drafts"])
    with pytest.raises(SystemExit):
        command.main()
    assert "no case matches 'drafts'; the cases are decode-1x4k" in capsys.readouterr().err
