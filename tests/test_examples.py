import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import numba_fa
from examples import generate, score_mod

ROOT = Path(__file__).parent.parent


def run_script(example, backend, launcher=(), **variables):
    """As a user would, with the GPU hidden if the simulator is wanted."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | variables
    if backend == "simulator":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    done = subprocess.run(
        [sys.executable, *launcher, example.__file__],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert ("simulator" in done.stdout + done.stderr) == (backend == "simulator")
    return done.stdout


@pytest.fixture
def xp(backend, request):
    return request.getfixturevalue("cupy") if backend == "cuda" else np


def test_generate_runs(backend, xp):
    text = run_script(generate, backend)
    assert len(re.findall(r"-> \[\d+, \d+, \d+, \d+\]", text)) == len(generate.PROMPTS)
    assert "5 pages are in use" in text  # the prefix, one for each prompt, and one outgrown


def test_the_cache_gives_the_logits_of_starting_from_scratch(backend, xp, monkeypatch):
    server = generate.Server(generate.Transformer(xp), backend)
    server.k[...] = server.v[...] = np.nan  # a slot that was never written must not count
    chunks, step = [], server.step

    def noting(batch):
        chunks.append([len(chunk) for _, chunk in batch])
        return step(batch)

    monkeypatch.setattr(server, "step", noting)
    requests = server.generate(new_tokens=4)
    assert chunks[:3] == [[16], [3, 8, 5], [1, 1, 10]]  # the last prompt is cut

    def rotate(x):
        turn = np.exp(1j * generate.ANGLES[: len(x), None])
        first, second = np.split(x.astype(float), 2, axis=-1)
        pairs = (first + 1j * second) * turn
        return np.concatenate([pairs.real, pairs.imag], -1).astype(x.dtype)

    def attend(layer, q, k, v):
        return numba_fa.reference.attention(rotate(q)[None], rotate(k)[None], v[None], causal=True)

    model = generate.Transformer(np)
    for prompt, request in zip(generate.PROMPTS, requests, strict=True):
        logits = np.array([x.tolist() for x in request.logits])
        tokens = np.array([*generate.PREFIX, *prompt, *logits.argmax(-1)[:-1]])
        np.testing.assert_allclose(logits, model.logits(tokens, attend)[-4:], rtol=0, atol=0.01)


def test_score_mod_runs(backend):
    error = re.search(r"Largest error.*: (\S+)", run_script(score_mod, backend))[1]
    assert 0 < float(error) < 2e-3


@pytest.mark.parametrize("ignored", ["score_mod", "mask_mod"])
def test_score_mod_would_notice_an_ignored_function(ignored, monkeypatch):
    def attention(q, k, v, backend, **mods):
        return numba_fa.reference.attention(q, k, v, **mods | {ignored: None})

    monkeypatch.setattr(numba_fa, "attention", attention)
    with pytest.raises(SystemExit, match="wrong"):
        score_mod.main()


def test_train_gpt_follows_sdpa(backend, torch):
    from examples import train_gpt

    rows = re.findall(r"^ *\d+ +(\S+) +(\S+)$", run_script(train_gpt, backend), re.MULTILINE)
    ours, theirs = np.array(rows, float).T
    assert ours[-1] < ours[0] * (0.2 if backend == "cuda" else 0.9)
    # Rounding differs, and hundreds of steps magnify that.
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=0.05 if backend == "cuda" else 0.005)


def long_losses(backend, processes):
    from examples import train_long

    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    torchrun = f"-m torch.distributed.run --master-port {port} --nproc-per-node {processes}"
    text = run_script(train_long, backend, torchrun.split(), GLOO_SOCKET_IFNAME="lo")
    return np.array(re.findall(r"loss (\S+)", text), float)


def test_train_long_learns_alike_in_any_number_of_processes(backend, torch):
    alone = long_losses(backend, 1)
    assert alone[-1] < 0.9 * alone[0]
    if backend == "simulator" or torch.cuda.device_count() > 1:
        np.testing.assert_allclose(long_losses(backend, 2), alone, rtol=0, atol=0.005)


def test_the_jax_ring_gives_one_devices_gradient(jax):
    from examples import jax_ring

    text = run_script(jax_ring, "simulator", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="3")
    assert float(re.search(r"On 3 devices .* by (\S+)\.", text)[1]) < 2**-6
