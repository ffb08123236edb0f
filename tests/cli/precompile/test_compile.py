import errno
import subprocess
import sys

import pytest

from numba_fa.__main__ import main
from numba_fa.cli.precompile import command as command
from numba_fa.cli.precompile import filling
from numba_fa.compiler import cubin_cache
from numba_fa.compiler.cubins import Compiled
from numba_fa.spec.gpu import ARCHITECTURES

SMALL = "--dtype float16 --head-dim 16 --features none --queries 100"


def compile_with(arguments):
    return main(["compile", *arguments.split()])


@pytest.fixture
def listing(capsys):
    def lines(arguments):
        capsys.readouterr()
        assert compile_with(f"{arguments} --dry-run") == 0
        return capsys.readouterr().out.splitlines()[:-1]

    return lines


@pytest.fixture
def compiles(monkeypatch):
    """Stands in for workers that store nothing, and lists how many were asked for."""
    calls = []

    def compile_all(specs, workers):
        calls.append(workers)
        yield from (Compiled(b"machine code", "log") for _ in specs)

    monkeypatch.setattr(filling, "compile_all", compile_all)
    monkeypatch.setattr(filling, "missing_packages", list)
    monkeypatch.delenv("NUMBA_ENABLE_CUDASIM", raising=False)
    return calls


def test_a_dry_run_lists_each_kernel_once_and_writes_nothing(listing, folder):
    lines = listing("--arch sm_80 9.0 --arch 90 --dtype bfloat16 --head-dim 192:128 --causal")
    assert len(set(lines)) == len(lines)
    assert {tuple(line.split()[:2]) for line in lines} == {
        ("missing", "sm_80"),
        ("missing", "sm_90"),
    }
    usual, for_few_keys, with_counter = (x for x in lines if "wgmma" in x and "packs" not in x)
    for line in usual, for_few_keys, with_counter:
        assert {"sm_90", "bfloat16", "causal", "head_dim=192", "head_dim_v=128"} <= {*line.split()}
    assert not folder.exists()


def test_each_option_shows_in_the_kernels(listing):
    def text(arguments):
        return " ".join(listing(f"--arch sm_90 --dtype float16 --head-dim 64 {arguments}"))

    assert "append" not in text("--form paged")
    assert "append" in text("--form paged --append")
    assert "varlen" not in text("--form paged")
    assert "varlen" in text("--form paged --packed")
    assert "forward_mma" not in text("--queries 65")
    assert "wgmma" not in text("--kernel mma")
    assert "sinks=float32" in text("--features sinks:float32")
    assert "precision=tf32" in " ".join(listing("--arch sm_90 --dtype float32 --features tf32"))
    assert "out_dtype=float32" in text("--features out")
    assert "shares_kv" in text("--head-dim 576:512 --form paged --features latent")
    fp8 = text("--form paged --append --features fp8_kv,k_scale")
    assert all(x in fp8 for x in ("kv_dtype=float8_e4m3fn", "k_scale=float32", "quantises"))
    assert "sinks=bfloat16" in text("--dtype float8_e4m3fn --features sinks")


def test_says_which_combinations_do_not_exist(listing):
    lines = listing(f"--arch sm_80 {SMALL} --form dense varlen --features key_range")
    assert lines[0] == "Left out varlen with key_range: --form varlen has no key_range."
    assert any("has_key_range" in line for line in lines)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--arch sm_99", "--arch has 'sm_99'; use sm_75, sm_80"),
        ("--head-dim 513", "--head-dim has '513'"),
        ("--head-dim 64:0", "--head-dim has '64:0'"),
        ("--head-dim 64,128", "--head-dim has '64,128'"),
        ("--features score_mod", "--features has 'score_mod'"),
        ("--features none,mask", "use none alone"),
        ("--features mask:float32", "v_scale, out take a dtype"),
        ("--features bias:int8", "one of float16"),
        ("--features fp8_kv --backward", "has no backward pass"),
        ("--features bias,bias:float32", "two dtypes"),
        ("--features window,left_window", "one window"),
        ("--form varlen --features none key_range", "varlen has no key_range"),
        ("--form dense kvcache --features dropout", "kvcache has no dropout"),
        ("--append", "add --form kvcache"),
        ("--form paged --backward", "no backward pass"),
        ("--deterministic", "add --backward"),
        ("--queries 0", "--queries is 0"),
        ("--jobs 0", "--jobs is 0"),
        ("--kernel wgmma", "runs on sm_90 only"),
        ("--kernel mma --dtype float64", "no tensor cores for float64"),
        (
            "--kernel auto wgmma --head-dim 8:4",
            "--arch sm_80 --dtype float16 --head-dim 8:4 --form dense --features none "
            '--kernel wgmma: kernel "wgmma" runs on sm_90 only, and the GPU is A100 (sm_80); '
            "change one of these options\n",
        ),
    ],
)
def test_refuses(arguments, complaint, compiles, capsys, folder):
    assert compile_with(f"--arch sm_80 {arguments}") == 1
    assert complaint in capsys.readouterr().err
    assert not compiles
    assert not folder.exists()


def test_needs_an_architecture_where_there_is_no_gpu(monkeypatch, capsys):
    monkeypatch.setattr(command, "why_no_gpu", lambda: "no driver")
    assert compile_with("") == 1
    assert "pass --arch" in capsys.readouterr().err


def test_compiles_only_what_is_missing(compiles, listing, folder, capsys):
    assert compile_with(f"--arch sm_80 {SMALL} --jobs 3") == 0
    assert "[4/4]" in capsys.readouterr().out
    assert compile_with(f"--arch sm_80 {SMALL}") == 0
    assert compiles == [3]
    states = [line.split()[0] for line in listing(f"--arch sm_80 sm_86 {SMALL}")]
    assert states == ["cached"] * 4 + ["missing"] * 4


@pytest.mark.parametrize(("mode", "is_private"), [(0o700, True), (0o755, False)])
def test_says_if_other_users_cannot_read_the_folder(compiles, folder, capsys, mode, is_private):
    folder.mkdir()
    folder.chmod(mode)
    assert compile_with(f"--arch sm_80 {SMALL}") == 0
    assert ("private" in capsys.readouterr().out) == is_private


def test_fails_before_compiling_if_the_folder_cannot_be_written(compiles, folder, capsys):
    folder.write_text("a file in its place stops root too")
    assert compile_with(f"--arch sm_80 {SMALL}") == 1
    assert f"cannot write to the cache in {folder}" in capsys.readouterr().err
    assert not compiles


def test_fails_if_the_disk_fills_up(compiles, folder, monkeypatch, capsys):
    def write_bytes(path, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(type(folder), "write_bytes", write_bytes)
    assert compile_with(f"--arch sm_80 {SMALL}") == 1
    assert "No space left" in capsys.readouterr().err
    assert not list(folder.iterdir())


@pytest.mark.compiler
def test_really_compiles(listing):
    arguments = "--arch sm_75 --dtype float32 --head-dim 8 --features none --queries 100"
    assert compile_with(f"{arguments} --jobs 1") == 0
    assert [line.split()[:3] for line in listing(arguments)] == [
        ["cached", "sm_75", "forward_simple.attention_forward"],
        ["cached", "sm_75", "copy.copy_rows"],
        ["cached", "sm_75", "forward_simple.attention_forward"],  # this one splits the keys
        ["cached", "sm_75", "merge_splits.merge_splits"],
    ]
    assert all(b"\x7fELF" in cubin_cache.read(entry.path.name) for entry in cubin_cache.entries())


@pytest.mark.parametrize("name", ["sm_110", "110", "11.0"])
def test_takes_sm_110(listing, name):
    lines = listing(f"--arch {name} {SMALL} --backward")
    assert ["missing", "sm_110", "forward_mma.attention_forward"] in [x.split()[:3] for x in lines]


@pytest.mark.gpu
def test_a_new_process_then_runs_without_numba(folder, listing):
    from numba_fa.runtime.driver import current_device, describe_device

    gpu = describe_device(current_device())
    if gpu.architecture not in ARCHITECTURES:
        pytest.skip(f"--arch does not know {gpu}")
    assert ARCHITECTURES[gpu.architecture].shared_bytes == gpu.shared_bytes
    arguments = "--dtype float16 --head-dim 64 --causal"
    assert set(listing(f"--arch {gpu.architecture} {arguments}")) <= set(listing(arguments))
    assert compile_with(f"--arch {gpu.architecture} {arguments}") == 0
    before = set(folder.iterdir())

    program = """
import sys, numpy as np, numba_fa
rng = np.random.default_rng(0)
for tokens, keys, heads in (300, 300, 2), (1, 3000, 4), (7, 50, 16):
    q = rng.standard_normal((2, tokens, heads, 64)).astype(np.float16)
    k, v = rng.standard_normal((2, 2, keys, 2, 64)).astype(np.float16)
    out = numba_fa.attention(q, k, v, causal=True, backend="cuda")
    assert np.abs(out - numba_fa.reference.attention(q, k, v, causal=True)).max() < 0.01
print("numba" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
    assert set(folder.iterdir()) == before
