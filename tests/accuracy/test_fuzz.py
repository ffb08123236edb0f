"""A sample of the fuzzer's cases, and that it finds and reports what goes wrong."""

import json
import multiprocessing
import shlex
from collections import deque

import numpy as np
import pytest

import numba_fa
from bench.bounds.rotary import rotation
from bench.fuzz import __main__ as command
from bench.fuzz.cases import draw_case
from bench.fuzz.check import check
from bench.fuzz.variants import CASES_PER_VARIANT, draw_variant
from bench.fuzz.workers import Batch, run_batches
from numba_fa import learn

SMALL = "--small", "--backend", "simulator", "--workers", "1"


@pytest.mark.parametrize("seed", range(32))
def test_small_cases(seed):
    outcome = check(seed, "simulator", small=True)
    assert outcome.faults == [], outcome.case
    assert {"out", "lse"} <= outcome.ratios.keys()


@pytest.mark.gpu
def test_cases_on_a_gpu(cupy):
    assert command.main(["--cases", "20", "--first", str(2 * CASES_PER_VARIANT)]) == 0


def test_the_default_run_draws_every_form_kernel_dtype_and_feature():
    variants = [draw_variant(n, small=False) for n in range(10_000 // CASES_PER_VARIANT)]
    pairs = {(x.form, x.config.kernel) for x in variants if x.form != "merge"}
    assert len(pairs) == 4 * 4
    assert "merge" in {x.form for x in variants}
    for trains in True, False:
        chosen = [x for x in variants if (x.backward if trains else x.is_cached)]
        assert len({x.dtype for x in chosen}) == 4
        assert len({name for x in chosen for name in x.features}) == (11 if trains else 13)
    on_tensor_cores = [x for x in variants if x.config.kernel != "simple"]
    for kernel in "mma", "wgmma":
        own = [x for x in variants if x.config.kernel == kernel]
        assert {x.fp8 for x in own} == {"", "kv", "qkv"}
        assert {x.precision for x in own if x.dtype == "float32"} == {None, "tf32"}
        assert any(x.head_dim_v > 256 for x in own)
    assert any(x.is_latent for x in on_tensor_cores)
    assert any(x.out_dtype for x in on_tensor_cores)
    cached = [x for x in variants if x.is_cached]
    assert len({(x.form, x.packs_queries, x.few_queries) for x in cached}) == 8
    for name in "tree_mask", "rotary", "batch_invariant", "key_range":
        assert {x.packs_queries for x in cached if name in x.features} == {True, False}


def test_a_seed_alone_decides_a_case():
    first, _, again = (draw_case(seed) for seed in (7, 8, 7))
    assert first.describe() == again.describe()
    assert first.actual["q"].tobytes() == again.actual["q"].tobytes()


@pytest.mark.parametrize(
    ("feature", "result", "edit"),
    [
        (None, "out", ("mask.py", "return sequence.end_key", "return sequence.end_key - 1")),
        ("causal", "out", ("mask.py", "self.right + 1", "self.right")),
        ("window", "out", ("mask.py", "- self.left)", "- self.left + 1)")),
        (
            "dropout",
            "dv",
            ("backward/derivatives.py", "params.scoring.rescale_for_dropout", "slice"),
        ),
    ],
)
def test_finds_a_planted_bug(feature, result, edit):
    seeds = [n for n in range(100) if feature in (draw_variant(n, small=True).features or [None])]
    with learn.edited(*edit):
        assert any(check(n, "simulator", small=True).ratios.get(result, 0) > 1 for n in seeds[:8])


def cached_seeds(feature):
    variants = {n: draw_variant(n, small=True) for n in range(200)}
    return [n for n, x in variants.items() if feature in x.features and x.dtype != "float64"]


@pytest.mark.parametrize(
    ("feature", "fault", "edit"),
    [
        ("rotary", "k_cache", ("append.py", "rotary, position)", "rotary, max(position - 1, 0))")),
        ("rotary", "out", ("common/rotary.py", "token + task.sequence.diagonal", "token")),
        ("tree_mask", "out", ("tree.py", "entry == 0", "entry != 0")),
    ],
)
def test_finds_a_bug_planted_in_a_call_on_a_cache(feature, fault, edit):
    with learn.edited(*edit):
        faults = (x for n in cached_seeds(feature)[:8] for x in check(n, "simulator", True).faults)
        assert any(x.startswith(fault) for x in faults)


@pytest.mark.parametrize("feature", ["rotary", "batch_invariant"])
def test_draws_new_tokens_with_their_own_starts(feature):
    cases = ((n, draw_case(n, small=True)) for n in cached_seeds(feature))
    seed = next(n for n, case in cases if "cu_seqlens_k" in case.actual)
    assert check(seed, "simulator", small=True).faults == []


def test_finds_a_last_bit_that_depends_on_the_batch(monkeypatch):
    def attend(**arguments):
        out, lse = real(**arguments)
        return out, np.nextafter(lse, np.float32(0)) if len(arguments["cache_seqlens"]) > 1 else lse

    real = numba_fa.attention_with_kvcache
    monkeypatch.setattr(numba_fa, "attention_with_kvcache", attend)
    faults = (
        x for n in cached_seeds("batch_invariant")[:4] for x in check(n, "simulator", True).faults
    )
    assert any("other bits when it is alone" in x for x in faults)


def test_a_rotation_widens_the_bounds_only_near_a_tie():
    angles = np.random.default_rng(0).uniform(0, 7, (500, 8))
    x = np.random.default_rng(1).standard_normal((2, 500, 20)).astype(np.float16)
    _, slack = rotation(x, 0, {"rotary_cos": np.cos(angles), "rotary_sin": np.sin(angles)})
    assert 0 < np.count_nonzero(slack) < slack.size / 100
    assert not slack[..., 16:].any()


def test_runs_only_the_chosen_forms(capsys):
    assert command.main([*SMALL, "--cases", "3", "--forms", "paged"]) == 0
    assert "1 of 1 cases ran" in capsys.readouterr().out


def test_a_worker_that_dies_costs_one_case():
    others, outcomes = set(multiprocessing.active_children()), []
    for outcome in run_batches(
        [Batch(deque([2, 2, 2]))], "simulator", True, workers=1, seconds=120
    ):
        outcomes.append(outcome)
        if len(outcomes) == 1:
            (worker,) = set(multiprocessing.active_children()) - others
            worker.kill()
            worker.join(60)
    assert [len(x.faults) for x in outcomes] == [0, 1, 0]
    assert "the worker died" in outcomes[1].faults[0]


def test_writes_each_case_and_overwrites_no_file(tmp_path, capsys):
    arguments = [*SMALL, "--first", "2", "--cases", "1", "--output", str(tmp_path / "cases.jsonl")]
    assert command.main(arguments) == 0
    with pytest.raises(SystemExit):
        command.main(arguments)
    case = json.loads((tmp_path / "cases.jsonl").read_text())
    assert f"{case['ratios']['out']:.2f} (2)" in capsys.readouterr().out


def test_a_failure_prints_the_command_that_repeats_it(monkeypatch, capsys):
    def in_this_process(batches, backend, small, *_):
        return (check(seed, backend, small) for batch in batches for seed in batch.seeds)

    monkeypatch.setattr(command, "run_batches", in_this_process)
    with learn.edited("softmax.py", "+= left + right", "+= left"):
        assert command.main([*SMALL, "--first", "4", "--cases", "1"]) == 1
        report, _ = capsys.readouterr().out.split("The largest error")
        assert command.main(shlex.split(report.split("python -m bench.fuzz")[1])) == 1
    assert "break their bounds" in report
    assert capsys.readouterr().out.startswith(report)


def test_stops_when_the_time_is_up(capsys):
    command.main([*SMALL, "--seconds", "0.001"])
    assert "of 10,000 cases ran" in capsys.readouterr().out
