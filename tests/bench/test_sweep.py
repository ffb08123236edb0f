"""The sweep's logic on the CPU: tiny calls in the simulator, with stand-ins for the peers."""

import json
import os
import sys
from argparse import Namespace
from contextlib import nullcontext
from functools import partial
from itertools import chain
from types import SimpleNamespace

import pytest

import numba_fa
from bench import __main__ as command
from bench.serving.cases import Step
from bench.sweep.calls import MOST_BYTES, MOST_FLOPS, VARIANTS, Call, Variant, draw_calls

from ..gpus import GPUS
from ..support.planning import launches_of

torch = pytest.importorskip("torch")
pytest.importorskip("tqdm")

from torch.nn.attention import SDPBackend  # noqa: E402

from bench import compiling, contenders, graphs  # noqa: E402
from bench.sweep import suite, worker  # noqa: E402
from bench.sweep.checks import Check  # noqa: E402
from bench.sweep.contenders import function_of, preparations, run  # noqa: E402
from bench.sweep.inputs import learnt, random_arguments  # noqa: E402

from . import stand_ins  # noqa: E402

H100 = GPUS["sm_90"]
CAUSAL = ("causal",)


def tiny(form, features, requests, trains=False, kv_heads=1, **fields):
    step = Step(requests, 2, kv_heads, 4 if form == "paged" else None)
    return Call(Variant(form, 16, features, trains=trains), "square", step, window=3, **fields)


PLAIN = tiny("dense", (), [(3, 9)])
ALL_PEERS = {"FA3", "FA2", "cuDNN"}
TAKERS = [
    (tiny("dense", CAUSAL, [(9, 9)], trains=True, is_peaked=True), ALL_PEERS),
    (tiny("dense", CAUSAL, [(3, 9)] * 2), ALL_PEERS),
    (tiny("dense", ("causal", "window"), [(1, 9)]), ALL_PEERS),
    (tiny("dense", ("causal", "ALiBi"), [(9, 9)]), {"cuDNN"}),
    (tiny("dense", ("causal", "soft cap"), [(9, 9)]), {"FA3"}),
    (tiny("dense", ("bias",), [(9, 9)] * 2, shares_bias=False), {"cuDNN"}),
    (tiny("dense", ("learnt bias",), [(9, 9)] * 2, trains=True, kv_heads=2), {"efficient"}),
    (tiny("dense", ("dropout",), [(16, 16)], trains=True), {"FA2", "efficient"}),
    (tiny("packed", ("window",), [(9, 9), (5, 5)], trains=True), {"FA3", "FA2"}),
    (tiny("cache", CAUSAL, [(1, 9)] * 2), ALL_PEERS),
    (tiny("cache", CAUSAL, [(2, 9), (2, 5)]), {"FA3", "FA2"}),
    (tiny("paged", ("causal", "window"), [(5, 9), (1, 7)]), {"FA3"}),
]


@pytest.fixture
def sweep(monkeypatch):
    """Return a function that runs the suite on given calls, in this process."""
    seconds = {"numba_fa": 2e-6, "FA3": 3e-6, "FA2": 5e-6, "cuDNN": 4e-6, "efficient": 1e-6}

    def capture(calls):
        return graphs.Graph(lambda times: calls[-1](), calls[-1:])

    def measure(*calls):
        monkeypatch.setattr(suite, "draw_calls", lambda seed, count: calls)
        results = json.loads(json.dumps(suite.measure(Namespace(seed=0, count=len(calls)))))
        return results, [" ".join(x.replace("|", " ").split()) for x in suite.table(results)]

    for name in "attention", "attention_varlen", "attention_with_kvcache":
        monkeypatch.setattr(numba_fa, name, partial(getattr(numba_fa, name), backend="simulator"))
    monkeypatch.setitem(sys.modules, "flash_attn_interface", stand_ins.flash_attention_3())
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", stand_ins.flash_attention_2)
    monkeypatch.setitem(contenders.PEERS, "cuDNN", SDPBackend.FLASH_ATTENTION)  # the CPU has these
    monkeypatch.setitem(contenders.PEERS, "efficient", SDPBackend.MATH)
    monkeypatch.setattr(torch.cuda, "synchronize", nullcontext)
    monkeypatch.setattr(graphs, "capture", capture)
    monkeypatch.setattr(graphs, "seconds_per_call", lambda x, *_: {y: seconds[y] for y in x})
    monkeypatch.setattr(suite, "find_gpu", lambda: ("cpu", H100))
    monkeypatch.setattr(compiling, "compile_all", iter)
    monkeypatch.setattr(worker, "in_new_process", in_this_process)
    return measure


def in_this_process(generate):
    try:
        yield from generate()
    except SystemExit:
        raise ChildProcessError("it crashed") from None


def replace_fa3(monkeypatch, function):
    module = function and SimpleNamespace(flash_attn_func=function)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", module)


def test_a_seed_gives_the_same_calls_at_any_count():
    calls = draw_calls(0, 200)
    assert calls[:50] == draw_calls(0, 50) != draw_calls(1, 50)
    assert str(calls[0]) == "training dense, 57 x 70 x 70, 32:8 x 128, bfloat16, causal, ALiBi"


@pytest.mark.parametrize("seed", range(3))
def test_the_calls_cover_every_kind_within_the_bounds(seed):
    calls = draw_calls(seed, 200)
    assert {x.variant for x in calls} == set(VARIANTS)
    assert {kind for x in calls for kind in x.kinds} >= {
        *("forward", "training", "dense", "packed", "cache", "paged", "bfloat16", "float16"),
        *("square", "one query", "few queries", "few keys", "head_dim 32", "head_dim 256"),
        *("causal", "window", "soft cap", "ALiBi", "bias", "learnt bias", "dropout", "peaked"),
    }
    assert {x.step.heads // x.step.kv_heads for x in calls} >= {1, 2, 4, 8, 16}
    assert any(x.variant.trains and len(x.step.requests) * x.step.kv_heads <= 4 for x in calls)
    for call in calls:
        assert call.flops <= MOST_FLOPS
        assert call.bytes <= MOST_BYTES
        assert "causal" not in call.kinds or all(q <= k for q, k in call.step.requests)


def test_every_call_plans_and_they_share_few_kernels(monkeypatch):
    monkeypatch.setattr(torch, "randn", torch.empty)  # which touches no memory
    monkeypatch.setattr(torch.Tensor, "normal_", lambda x: x)
    kernels = set()
    for call in draw_calls(0, 200):
        arguments = random_arguments(call._replace(is_peaked=False), "cpu")
        kernels.update(compiling.kernels_of(arguments, H100, learnt(call)))
    assert len(kernels) <= 200


def test_compiles_the_kernels_that_a_training_step_launches():
    call = tiny("dense", ("learnt bias", "dropout"), [(40, 40)], trains=True)
    arguments = random_arguments(call, "cpu")
    q, k, v = (arguments[name] for name in "qkv")
    options = {"bias": arguments["bias"], "dropout": 0.1, "seed": 0}
    backward = partial(numba_fa.attention_backward, q, q, k, v, q, torch.zeros(1, 2, 40), **options)
    launches = launches_of(partial(function_of(call), **arguments, return_lse=True), H100)
    launches += launches_of(partial(backward, return_dbias=True), H100)
    compiled = compiling.kernels_of(arguments, H100, learnt(call))
    assert {x[:2] for x in launches} <= {x[:2] for x in compiled}


@pytest.mark.parametrize(("call", "peers"), TAKERS, ids=[str(call) for call, _ in TAKERS])
def test_each_peer_that_takes_a_call_gets_it_right(sweep, call, peers):
    (row,) = sweep(call)[0]["calls"]
    assert row["failed"] == {}
    assert row["microseconds"].keys() - {"efficient"} == {"numba_fa", *peers} - {"efficient"}
    assert row["microseconds"].keys() >= peers


@pytest.mark.parametrize("features", [("learnt bias",), ("learnt bias", "dropout")])
def test_the_check_finds_a_fault_in_each_result(sweep, features):
    call = tiny("dense", features, [(40, 40)] * 3, trains=True)
    arguments = random_arguments(call, "cpu")
    check = Check(call, arguments)
    results = run(call, preparations()["efficient"](call, arguments), arguments, check.dout)
    assert check.fault(results) is None
    for i, name in enumerate(["out", "dq", "dk", "dv", "dbias"]):
        wrong = results[i] * (0 if "dropout" in features else 1.1)
        assert check.fault([*results[:i], wrong, *results[i + 1 :]]).startswith(f"{name} is off")


def test_reports_each_ratio_as_it_comes_and_then_the_worst(sweep, capsys):
    capped = tiny("dense", ("soft cap",), [(3, 9)])
    _, lines = sweep(capped, PLAIN)
    first, second = capsys.readouterr().out.splitlines()
    assert first == f"  0 1.50 over FA3       | {capped} | numba_fa 2.0 µs, FA3 3.0 µs"
    assert second.startswith("  1 0.50 over efficient")
    assert "forward 2 1 0.87 0.50" in lines
    assert "soft cap 1 0 1.50 1.50" in lines
    assert lines.index(f"1 {PLAIN} efficient 2.0 1.0 0.50") < lines.index(
        f"0 {capped} FA3 2.0 3.0 1.50"
    )
    assert lines[-1] == "2 of 2 calls have a ratio: geometric mean 0.866, lowest 0.500."


def test_says_that_flash_attention_3_is_missing_and_which_calls_have_no_peer(sweep, monkeypatch):
    replace_fa3(monkeypatch, None)
    call = tiny("dense", ("soft cap",), [(3, 9)])
    _, lines = sweep(call)
    assert "FlashAttention-3 is not installed" in lines[1]
    assert lines[-1] == f"- call 0 ({call})"


@pytest.mark.parametrize(
    ("misbehave", "kind", "why"),
    [
        (lambda q: 1 / 0, "refused", "ZeroDivisionError: division by zero"),
        (lambda q: q * 0, "failed", "out is off by 100% of its norm"),
        (lambda q: sys.exit(), "failed", "it crashed"),
    ],
)
def test_a_peers_fault_costs_only_that_peer_on_that_call(sweep, monkeypatch, misbehave, kind, why):
    right = stand_ins.flash_attention_3().flash_attn_func
    replace_fa3(monkeypatch, lambda q, **x: right(q, **x) if x["causal"] else misbehave(q))
    results, _ = sweep(PLAIN, tiny("dense", CAUSAL, [(3, 9)]))
    first, second = results["calls"]
    assert first[kind] == {"FA3": why}
    assert second["microseconds"].keys() - first["microseconds"].keys() == {"FA3"}
    assert results["wrong"] == []


def test_a_wrong_result_of_our_own_is_not_timed(sweep, monkeypatch):
    monkeypatch.setattr(numba_fa, "attention", lambda q, **_: q * torch.nan)
    results, lines = sweep(PLAIN)
    assert results["calls"][0]["microseconds"] == {}
    assert lines[-1] == f"- call 0 ({PLAIN}), numba_fa: out is not finite"


def test_gives_up_after_many_crashes(sweep, monkeypatch):
    monkeypatch.setattr(numba_fa, "attention", lambda **_: sys.exit())
    results, _ = sweep(*[PLAIN] * 20)
    assert results["wrong"][-1] == "calls 7 to 19 were not run, after too many crashes"


def test_a_worker_passes_on_what_it_yields_and_its_death():
    assert list(worker.in_new_process(partial(iter, "ab"))) == ["a", "b"]
    events = worker.in_new_process(partial(chain, "a", map(os._exit, [3])))
    assert next(events) == "a"
    with pytest.raises(ChildProcessError, match="ended with status 3"):
        next(events)


@pytest.mark.parametrize(
    ("words", "message"),
    [("grid --seed 0", "does not take --seed"), ("sweep --count 0", "use 1 or more")],
)
def test_bad_options_are_refused(monkeypatch, capsys, words, message):
    monkeypatch.setattr(sys, "argv", ["bench", *words.split()])
    with pytest.raises(SystemExit):
        command.main()
    assert message in capsys.readouterr().err
